import shlex

from support.driver import DEFAULT_LABEL_OPTIONS, wait_until

from dopplerlens.app.gui.dialogs.scores import ScoresDialog
from dopplerlens.app.gui.panels.stress_panel import StressPanel


def test_panel_starts_stress_test_and_shows_curves(gui, project, compact_run):
    window = gui.window
    panel = StressPanel(gui.state.session, window.jobs, window.job_launcher.open_stress_test)
    panel.setParent(window)
    panel.setGeometry(0, 0, 1000, 560)
    panel.show()
    panel.show_model("radar")
    gui.wait_until_idle()
    assert "does not use the images" in panel.placeholder_label.text() and not panel.start_button.isVisible()

    panel.show_model(str(compact_run))
    gui.click(panel.start_button)
    dialog = gui.dialog
    dialog.weather.setCurrentText("snow")
    dialog.frames.setValue(2)
    options = ["--model", str(compact_run), *DEFAULT_LABEL_OPTIONS, "--weather", "snow", "--max-frames", "2"]
    arguments = shlex.split(dialog.command_text)
    assert arguments[1] == "stress" and arguments[5:] == [*options, "--background"]
    gui.click(dialog.start_button)
    wait_until(panel.bar.isVisible)
    assert "simulated snow" in panel.activity.text() and not panel.start_button.isVisible()
    wait_until(lambda: panel.view and not panel.bar.isVisible(), 120)

    view = panel.view
    curves = view.report.curves_by_label_source["radar"]
    assert view.caveats_label.text().startswith("Simulated weather")
    view.metric_combo.textActivated.emit("Ego-speed error (m/s)")
    assert [list(series.y) for series in view.plot.series if series.style == "line"] == [
        [level_scores.model["ego_speed_mae_mps"] for level_scores in curves.levels.values()],
        [curves.baselines["static"]["ego_speed_mae_mps"]] * 2,
    ]
    visible_samples = [sample for sample in view.samples.values() if sample.isVisible()]
    assert len(visible_samples) == 5 and not any(sample.sample_pixmap.isNull() for sample in visible_samples)
    assert panel.minimumSizeHint().width() <= 1000 and panel.minimumSizeHint().height() <= 560

    window.commands["job_scores"].trigger()
    scores = window.findChild(ScoresDialog)
    assert scores.caveats_label.text().startswith("Simulated weather")
    assert scores.tables["Radial error (m/s)"].cells[4][0] == "snow, visibility 100 m, 200 flakes/m³"
    scores.close()
    panel.show_model(None)
    assert not view.isVisible() and not gui.failures
