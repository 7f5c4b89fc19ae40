import pytest
from support.data import read_csv

from dopplerlens.core.scenes.ontology import VELOCITY


@pytest.fixture
def panel(gui):
    panel = gui.window.scene_panel
    gui.window.workspaces.raise_dock("Scene")
    gui.wait_until_idle()
    assert "needs 10 sweeps" in panel.message.text() and not panel.accept_all.isVisible()
    gui.press_keys("Right", "Right")
    return panel


def get_checked_verdicts(panel):
    return {field: kind for (field, kind), button in panel.buttons.items() if button.isChecked()}


def test_judge_correct_undo_and_export(gui, panel, project, tmp_path):
    gui.click(panel.buttons["sector", "reject"])
    gui.click(panel.accept_all)
    assert list(get_checked_verdicts(panel).values()) == ["accept", "reject", *["accept"] * 5]
    assert not panel.accept_all.isEnabled()

    gui.click(panel.buttons[VELOCITY, "correct"])
    gui.type_text("0.1")
    gui.press_keys("Return")
    assert "no mover" in gui.dialog.error_label.text()
    gui.dialog.answer.clear()
    gui.type_text("72 km/h receding")
    gui.press_keys("Return")
    assert [panel.values[field].text() for field in ("motion", "speed_bin")] == ["receding", "fast"]
    assert "follows velocity" in panel.verdicts["motion"].text()

    gui.press_keys("PgDown", "Ctrl+Z")
    assert gui.state.frames.location.frame_index == 2 and get_checked_verdicts(panel)[VELOCITY] == "accept"
    gui.press_keys("Ctrl+Shift+Z", "Ctrl+E")
    gui.dialog.content.setCurrentText("Scene questions")
    gui.wait_until_idle()
    assert gui.dialog.format_combo.count() == 3 and gui.dialog.size_label.text().startswith(
        f"{len(project.label_scenes())} rows"
    )
    gui.type_text(str(tmp_path / "scenes.csv"))
    gui.press_keys("Return")
    row = read_csv(tmp_path / "scenes.csv")[0]
    assert (row[VELOCITY], row["sector"]) == ("20.0", "") and not gui.failures


def test_panel_is_narrow_and_hides_answers_during_audit(gui, panel):
    assert panel.minimumSizeHint().width() <= 260 and panel.values["risk"].isVisible()
    gui.state.options.set_blind(True)
    gui.wait_until_idle()
    assert not panel.values["risk"].isVisible() and "audit" in panel.message.text()
