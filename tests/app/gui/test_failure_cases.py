"""Causes, notes and verdicts are saved to the intended failure case and are never lost."""

import shutil

import pytest
from support.evaluation_runs import compute_mover_error, create_run_with_errors

from dopplerlens.core.failures.causes.annotations import read_annotations
from dopplerlens.core.failures.records import Choice, Slice
from dopplerlens.core.labels.settings import ConsensusFilter, PaperFilter


@pytest.fixture
def run(project):
    return create_run_with_errors(project, "first", compute_mover_error)


@pytest.fixture
def case_controller(run, gui):
    gui.press_keys("Ctrl+4", "Down")
    return gui.window.failure_cases


def write_note(gui, text):
    gui.click(gui.window.evaluate_workspace.case_panel.note)
    gui.type_text(text)


def test_note_is_saved_on_step_slice_change_and_quit_without_confirming_cause(gui, case_controller, project):
    metadata, expected = case_controller.cases.results.metadata, {}
    exit_actions = [
        lambda: gui.press_keys("Down"),
        lambda: gui.window.evaluation.select_slice(Slice("radial", range="30-50 m")),
        gui.close,
    ]
    for index, exit_action in enumerate(exit_actions):
        case_controller.open_case(index)
        gui.wait_until_idle()
        write_note(gui, str(index))
        expected[case_controller.case.id] = (None, str(index))
        exit_action()
        if exit_action is not exit_actions[-1]:
            gui.wait_until_idle()
            gui.window.evaluation.select_slice(Slice("mover_radial"))
            gui.wait_until_idle()
    assert {
        case_id: annotation.content for case_id, annotation in read_annotations(project, metadata).items()
    } == expected


def test_unsaved_note_is_retained_with_its_case(gui, case_controller, project):
    (blocking_file := project.folder / "causes").touch()
    write_note(gui, "a ghost")
    gui.press_keys("Down")
    note = gui.window.evaluate_workspace.case_panel.note
    assert "Nothing was saved" in gui.failures[-1] and not note.text()
    blocking_file.unlink()
    gui.press_keys("Up")
    assert note.text() == "a ghost"
    gui.press_keys("W")
    assert case_controller.get_annotation(0).content == ("suspect_label", "a ghost")
    case_controller.set_cause(None)
    assert case_controller.get_annotation(0).content == (None, "a ghost")


def test_undo_and_redo_interleave_causes_and_verdicts(gui, case_controller, project):
    gui.window.camera.repaint()
    gui.press_keys("A", "Down", "W", "Down")
    gui.press_keys("Ctrl+Z")
    assert (
        not case_controller.annotations
        and case_controller.current_index == 1
        and len(project.verdicts.read_events()) == 1
    )
    gui.press_keys("Ctrl+Z")
    assert project.verdicts.read_events()[-1].kind == "undo"

    gui.press_keys("Ctrl+Shift+Z")
    assert gui.state.selection.selected.status == "accepted" and not case_controller.annotations
    gui.press_keys("Ctrl+Shift+Z")
    assert case_controller.get_annotation(1).cause == "suspect_label"
    gui.press_keys("Ctrl+Z")
    assert not case_controller.annotations


def test_panel_acts_only_on_the_case_label(gui, case_controller):
    panel, case = gui.window.evaluate_workspace.case_panel, case_controller.case
    assert "static" in panel.score.text() and panel.buttons["correct"].isVisible()
    gui.state.frames.pick_label(
        next(row.label.id for row in gui.state.frames.rows if row.label.id != case.id)
    )
    gui.press_keys("W")
    assert not case_controller.annotations and not panel.buttons["correct"].isVisible()
    gui.click(panel.return_button)
    assert gui.state.selection.selected.label.id == case.id and panel.buttons["correct"].isVisible()


def test_case_overrides_filter_temporarily(run, gui, launch, project, simulated):
    gui.state.options.update_settings(filter=(custom_filter := PaperFilter(radius_px=12)))
    gui.press_keys("Ctrl+4", "Down")
    assert gui.state.options.settings.filter == ConsensusFilter()
    gui.press_keys("Ctrl+1")
    assert gui.state.options.settings.filter == custom_filter
    gui.press_keys("Ctrl+4", "Down")
    gui.close()
    gui = launch(simulated, project.folder)
    assert gui.state.options.settings.filter == custom_filter
    assert gui.window.workspaces.current == "Evaluate" and gui.window.evaluation.analysis.choice.run == run


def test_a_click_on_the_old_run_is_not_applied_to_the_new_one(gui, case_controller, project, run):
    evaluation, other_run = gui.window.evaluation, shutil.copytree(run, run.with_name("second")).resolve()
    evaluation.select_run(Choice(other_run))
    evaluation.select_slice(Slice("radial", range="30-50 m"))
    gui.wait_until_idle()
    assert (evaluation.analysis.choice.run, evaluation.analysis.data_slice) == (
        other_run,
        Slice("mover_radial"),
    )
