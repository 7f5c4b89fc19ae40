from PySide6.QtWidgets import QFileDialog


def test_the_review_menu_saves_a_report_but_not_during_an_audit(gui, tmp_path, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "review"), ""))
    monkeypatch.setattr("PySide6.QtGui.QDesktopServices.openUrl", lambda _: True)
    gui.press_keys("Down", "Down", "2")
    gui.window.commands["review_report"].trigger()
    gui.wait_until_idle()
    output_path = tmp_path / "review.html"
    assert "Rejected as ghost" in output_path.read_text("utf-8")
    output_path.unlink()
    gui.press_keys("Ctrl+3")
    gui.window.commands["review_report"].trigger()
    gui.wait_until_idle()
    assert gui.state.options.is_blind and not output_path.exists()
