from support.data import read_csv
from support.driver import wait_until
from support.evaluation_runs import create_imported_run, is_moving_label

from dopplerlens.app.gui.dialogs.export import ExportDialog
from dopplerlens.core.failures.cases import find_cases, save_set
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.records import Slice


def test_set_is_reviewed_and_exported_with_its_label_source(gui, project, tmp_path):
    results = open_results(
        project, create_imported_run(project, tmp_path / "run", is_moving_label, source="boxes"), "boxes"
    )
    cases = find_cases(results, Slice("radial"))
    saved, ids = save_set(project, "<b>Fog</b>", cases, "why"), set(results.ids.get_ids(cases.rows))

    dialog = ExportDialog(
        gui.window, gui.state.session, gui.state.options, gui.state.frames, project, label_set=saved.name
    )
    dialog.open()
    gui.wait_until_idle()
    assert gui.state.options.settings.source == "radar" and dialog.size_label.text().startswith(
        f"{len(ids)} rows"
    )
    gui.type_text(str(tmp_path / "set.csv"))
    gui.press_keys("Return")
    assert {row["id"] for row in read_csv(tmp_path / "set.csv")} == ids

    review_queue, set_combo_box = gui.window.review_queue, gui.window.review_queue_panel.label_set
    review_queue.open_named_set(saved)
    wait_until(lambda: not review_queue.is_busy)
    gui.wait_until_idle()
    assert {
        item.label.id for item in review_queue.items
    } == ids and gui.state.selection.selected.label.id in ids
    assert set_combo_box.isVisible() and set_combo_box.currentText() == "Set: <b>Fog</b>"
    set_combo_box.textActivated.emit("All labels")
    wait_until(lambda: not review_queue.is_busy)
    assert len(review_queue.items) > len(ids)
