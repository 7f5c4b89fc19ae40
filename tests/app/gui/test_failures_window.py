import shutil

import pytest
from PySide6.QtWidgets import QFileDialog
from support.driver import wait_until
from support.evaluation_runs import compute_mover_error, create_run_with_errors
from support.training import write_tiny_recipe

from dopplerlens.core import open_project
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.exports.named_sets import list_sets
from dopplerlens.core.failures.causes.annotations import read_annotations
from dopplerlens.core.failures.records import Choice, Slice
from dopplerlens.core.projects.directory import get_demo_directory
from dopplerlens.core.simulator import simulate_nuscenes
from dopplerlens.training.evaluating import evaluate_model


def click_cell(gui, grid, target):
    ((row, column),) = [
        (row_index, column_index)
        for row_index, cells in enumerate(grid.rows)
        for column_index, cell in enumerate(cells)
        if cell.payload == target
    ]
    gui.click(grid.viewport(), grid.get_cell_rect(row, column).center())
    return grid.rows[row][column]


def open_case(gui, index=0):
    gallery, case_loader = (
        gui.window.evaluate_workspace.case_list.gallery,
        gui.window.evaluate_workspace.detail_loader,
    )
    gui.click(gallery.viewport(), gallery.get_entry_rect(index).center())
    case = gui.window.failure_cases.case
    wait_until(
        lambda: (
            case_loader.get_suggestion(case)
            and case_loader.get_geometry(case)
            and case_loader.get_thumbnail(case)
        )
    )
    assert not any(
        isinstance(get_result(case), str)
        for get_result in (case_loader.get_suggestion, case_loader.get_geometry, case_loader.get_thumbnail)
    )
    return case


def test_fog_case_is_annotated_corrected_and_rescored(launch, compact_run, tmp_path):
    simulate_nuscenes(tmp_path / "data", scenes=4, seed=1, seconds=1.5, image_width=320, corner_radars=False)
    project = open_project(tmp_path / "data")
    evaluate_model(project, Request(str(compact_run), ("all",)))
    gui = launch(tmp_path / "data")
    window, fog = gui.window, Slice("mover_radial", "fog")
    gui.click(window.tabs, window.tabs.tabRect(2).center())
    overview, panel = window.evaluate_workspace.overview, window.evaluate_workspace.case_panel
    before = click_cell(gui, overview.grid, fog)
    assert "never trained in fog" in overview.slice_warnings_label.text()

    case = open_case(gui)
    assert case.scene.conditions == ("fog",) and window.camera.isVisible() and window.bev_view.isVisible()
    assert (gui.state.frames.current.labelled.frame.id, gui.state.selection.selected.label.id) == (
        case.frame,
        case.id,
    )
    assert panel.cause.currentText() == "Camera blind" and "contrast" in panel.evidence.text()
    assert (
        panel.cells[1][2].text().startswith("✕")
        and case.frame_index in window.failure_cases.get_timeline_indices(case.scene)[0]
    )

    gui.click(panel.note)
    gui.type_text("a ghost")
    gui.click(panel.buttons["label_wrong"])
    annotation = read_annotations(project, window.evaluation.analysis.results.metadata)[case.id]
    assert (annotation.cause, annotation.note) == ("suspect_label", "a ghost")
    gui.press_keys("C")
    gui.type_text(str(case.predicted["radial"]))
    gui.dialog.motion.setCurrentText("moving")
    gui.press_keys("Return")
    score = window.evaluation.analysis.detail.score
    assert f"{score.uncorrected_value:.2f}" == before.text and score.model.value < score.uncorrected_value
    assert "before corrections" in panel.score.text() and panel.cells[1][2].text().startswith("✓")

    gui.press_keys("Backspace")
    after = click_cell(gui, overview.grid, fog)
    assert (
        after.text != before.text
        and f"was {before.text}" in after.subtitle
        and gui.state.selection.selected is None
    )
    gui.press_keys("Ctrl+L")
    assert (
        window.review_queue.current.label.id != case.id and not window.evaluation.is_active
    )  # it is reviewed
    assert not gui.failures


def test_prompts_lead_from_demo_to_failure_case(launch, simulated, tmp_path):
    gui = launch(shutil.copytree(simulated, get_demo_directory()))
    window = gui.window
    gui.press_keys("Ctrl+4")
    assert "No model has been scored" in window.evaluate_workspace.page.placeholder_label.text()
    gui.press_keys("Ctrl+1")
    gui.click(window.next_step_banner.accept_step_button)
    gui.dialog.recipe.addItem(recipe := write_tiny_recipe(tmp_path / "tiny.toml", steps=2))
    gui.dialog.recipe.setCurrentText(recipe)
    gui.click(gui.dialog.start_button)
    wait_until(window.next_step_banner.isVisible, 120)
    assert window.next_step_banner.accept_step_button.text() == "Show failures"
    gui.click(window.next_step_banner.accept_step_button)
    assert "Click one" in window.evaluate_workspace.case_list.case_count_label.text()
    case = open_case(gui)
    assert case.is_wrong("radial") and case.scene.split == "val" and not gui.failures


def test_keys_step_and_confirm_causes_and_update_counts(gui, project):
    create_run_with_errors(project, "first", compute_mover_error)
    window, case_controller = gui.window, gui.window.failure_cases
    gui.press_keys("Ctrl+4")
    first = open_case(gui)
    cause = window.evaluate_workspace.detail_loader.get_suggestion(first).cause
    gui.press_keys("Y")
    assert case_controller.current_index == 1 and case_controller.get_annotation(0).cause == cause
    assert gui.state.selection.selected.label.id == case_controller.case.id != first.id
    second = case_controller.case
    gui.press_keys("W", "Up")
    assert gui.state.selection.selected.label.id == first.id
    gui.press_keys("Backspace", "A")
    assert not project.verdicts.read_events()  # the label is not visible

    tabs, causes = window.evaluate_workspace.page.tabs, window.evaluate_workspace.causes
    gui.click(tabs, tabs.tabRect(1).center())
    assert "confirmed" in click_cell(gui, causes.grid, ("clear", "suspect_label")).subtitle
    assert (
        second.id in [case.id for case in case_controller.cases]
        and len(case_controller.cases) < causes.cause_counts_by_weather["clear"].examined_count
    )
    gui.press_keys("Ctrl+L")
    assert window.review_queue.current.label.id in (first.id, second.id) and not gui.failures


def test_bars_points_and_comparison_open_cases_that_save_as_set(gui, project, monkeypatch, tmp_path):
    other_run = create_run_with_errors(project, "<b>other", lambda label: 3.0 * (label.u < 160))
    run = create_run_with_errors(project, "first", compute_mover_error)
    evaluation = gui.window.evaluation
    gui.press_keys("Ctrl+4")
    overview, page = gui.window.evaluate_workspace.overview, gui.window.evaluate_workspace.page
    click_cell(gui, overview.grid, Slice("radial"))
    chart = overview.band_charts["range"]
    gui.click_plot(chart.plot, (1, 0.05))
    assert evaluation.analysis.data_slice.range == "15-30 m" and all(
        15 < case.range_m <= 30 for case in evaluation.analysis.cases
    )
    point = evaluation.analysis.detail.points_mps[:, 0]
    gui.click_plot(overview.scatter.plot, point)
    assert (
        evaluation.analysis.data_slice.near_mps == pytest.approx(point, abs=0.5) and evaluation.analysis.cases
    )
    click_cell(gui, overview.grid, Slice("motion"))
    cell = click_cell(gui, overview.confusion, Slice("motion", truth="moving", predicted="stationary"))
    assert cell.text == str(len(evaluation.analysis.cases.rows))

    page.comparison_combo.textActivated.emit("vs <b>other")
    gui.wait_until_idle()
    click_cell(gui, overview.grid, Slice("motion", change="broken"))
    assert overview.change_buttons["broken"].isChecked()
    assert (
        evaluation.analysis.choice == Choice(run.resolve(), other_run.resolve())
        and open_case(gui).pixel[0] >= 160
    )
    gui.window.commands["save_set"].trigger()
    gui.type_text("R&D")
    gui.press_keys("Return")
    ((saved),) = list_sets(project.folder)
    assert (saved.name, saved.count) == ("R&D", evaluation.analysis.detail.changes["broken"])

    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "r.html"), ""))
    monkeypatch.setattr("PySide6.QtGui.QDesktopServices.openUrl", lambda _: True)
    gui.window.commands["report"].trigger()
    gui.wait_until_idle(60)
    assert "&lt;b&gt;other" in (tmp_path / "r.html").read_text()

    menu = gui.window.evaluate_workspace.sets_menu
    menu.aboutToShow.emit()
    entries = {action.text(): action for action in menu.actions()[-1].menu().actions()}
    entries["Show cases"].trigger()
    gui.wait_until_idle()
    assert evaluation.analysis.title == "R&D" and len(evaluation.analysis.cases.rows) == saved.count
    entries["Send to review"].trigger()
    gui.wait_until_idle()
    assert len(gui.window.review_queue.items) == saved.count and not evaluation.is_active and not gui.failures


def test_scene_case_marks_every_field_and_can_be_corrected(launch, simulated_kradar, radar4d_run):
    gui = launch(simulated_kradar)
    window = gui.window
    window.show_failures(radar4d_run)
    gui.wait_until_idle()
    click_cell(gui, window.evaluate_workspace.overview.grid, Slice("radial_relative_mps"))
    case = open_case(gui)
    assert [label_id.rpartition(":")[2] for label_id in gui.state.selection.highlighted_ids] == [
        case.mover_track
    ]
    symbols = [cells[2].text()[0] for cells in window.evaluate_workspace.case_panel.cells[1:]]
    assert symbols == ["✕" if case.is_wrong(field) else "✓" for field in case.truth]
    gui.press_keys("C")
    gui.type_text("9.5")
    gui.press_keys("Return")
    assert window.failure_cases.case.truth["radial_relative_mps"] == 9.5 and not gui.failures
