"""The window saves the user's label settings in the project, and never those of a case, set or label."""

from support.data import load_labelled_frame
from support.driver import wait_until
from support.evaluation_runs import create_imported_run, is_moving_label

from dopplerlens.app.gui.dialogs.export import ExportDialog
from dopplerlens.core import LabelSettings, PaperFilter
from dopplerlens.core.failures.cases import find_cases, save_set
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.records import Slice

PAPER = LabelSettings(PaperFilter())


def test_window_saves_settings_and_reloads_external_changes(gui, project):
    gui.window.filter_panel.preset.textActivated.emit("paper")
    wait_until(lambda: project.label_settings == PAPER)
    dialog = ExportDialog(gui.window, gui.state.session, gui.state.options, gui.state.frames, project)
    assert dialog.description_label.text().startswith("Filter: paper.")
    dialog.reject()

    project.save_label_settings(LabelSettings(box_occlusion=True))
    wait_until(lambda: gui.state.options.settings == LabelSettings(box_occlusion=True))
    assert gui.window.filter_panel.preset.currentText() == "default"

    (project.folder / "label_settings.json").write_text('{"format": 99}')
    gui.window.filter_panel.preset.textActivated.emit("paper")
    wait_until(lambda: any("were not saved" in failure for failure in gui.failures))
    assert gui.state.options.settings.filter == PaperFilter()


def test_settings_of_a_set_or_label_are_not_saved(gui, project, tmp_path):
    results = open_results(
        project, create_imported_run(project, tmp_path / "run", is_moving_label, source="boxes"), "boxes"
    )
    saved = save_set(project, "worst", find_cases(results, Slice("radial")), "")
    state, panel = gui.state, gui.window.filter_panel
    state.options.update_settings(filter=PaperFilter())

    gui.window.review_queue.open_named_set(saved)
    state.options.update_settings(box_occlusion=True)
    assert state.options.settings == LabelSettings(source="boxes", box_occlusion=True)
    assert "temporary" in panel.scope.text() and "Filter: paper." in panel.scope.text()
    gui.window.review_queue.set_mode("closed")
    assert state.options.settings == PAPER and panel.restore.isHidden()

    state.frames.seek_label(
        load_labelled_frame(project, settings=LabelSettings(source="boxes")).labels.rows()[0].id
    )
    assert state.options.settings.source == "boxes"
    panel.restore.click()
    assert state.options.settings == PAPER
    gui.close()
    assert project.label_settings == PAPER
