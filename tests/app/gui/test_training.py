import shlex
import shutil

import psutil
from support.driver import DEFAULT_LABEL_OPTIONS, wait_until
from support.training import write_tiny_recipe

from dopplerlens.app.rendering import overlay
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.evaluation.scores import read_scores
from dopplerlens.core.jobs import control
from dopplerlens.core.projects.directory import get_demo_directory
from dopplerlens.core.review.predictions import build_predictions_query
from dopplerlens.core.utils.database import connect
from dopplerlens.training.evaluating import evaluate_model
from dopplerlens.training.runs import load_network


def test_train_close_reopen_reattach_load_and_click(gui, launch, simulated, project, tmp_path):
    gui.press_keys("Ctrl+T")
    dialog = gui.dialog
    dialog.train_on.setText("clear")
    dialog.val_edit.setText("clear")
    gui.click(dialog.start_button)
    assert "both" in dialog.error_label.text()
    dialog.val_edit.clear()
    dialog.recipe.addItem(recipe := write_tiny_recipe(tmp_path / "tiny.toml"))
    dialog.recipe.setCurrentText(recipe)
    run = project.folder / "runs" / "run-1"
    assert shlex.split(dialog.command_text)[-15:] == [
        "--out",
        str(run),
        "--recipe",
        recipe,
        "--train",
        "clear",
        *DEFAULT_LABEL_OPTIONS,
        "--source",
        "radar",
        "--background",
    ]
    gui.click(dialog.start_button)
    gui.close()

    try:
        gui = launch(simulated, project.folder)
        jobs, panel, inference_controller = gui.window.jobs, gui.window.jobs_panel, gui.window.inference
        gui.press_keys("Ctrl+J")
        wait_until(lambda: jobs.selected_status)
        assert jobs.selected == run and jobs.selected_status.is_active
        wait_until(lambda: not jobs.selected_status.is_active, 120)
    finally:
        control.wait_for_job(run)
    assert jobs.selected_status.state == "finished" and "val_loss" in jobs.curves
    assert "out-of-fold answers" in (run / "log.txt").read_text()
    assert any((project.folder / "predictions").iterdir()) and not project.verdicts.read_events()

    evaluate_model(project, Request(str(run), ("all",), max_questions=2))
    with connect() as database:  # a smaller evaluation removes no stored predictions
        assert len(database.sql(build_predictions_query(project))) == read_scores(run).questions

    gui.click(panel.buttons["load_job_model"])
    gui.press_keys("Right", "Right")
    wait_until(lambda: inference_controller.motion_maps.current_map, 60)
    gui.click_pixel(160, 110)
    question = inference_controller.question
    (expected,) = load_network(str(run), "cpu").answer([question])
    assert inference_controller.answer.radial_interval_mps == expected.radial_interval_mps
    assert gui.window.inspector.answers.cells["model"][1].text() == expected.motion
    assert "90%" in gui.window.inspector.answers.uncertainty_label.text() and not gui.failures


def test_cached_frame_answers_under_cursor_without_worker(launch, simulated, project, compact_run):
    gui = launch(simulated, project.folder, str(compact_run))
    inference_controller, camera = gui.window.inference, gui.window.camera
    gui.click_pixel(160, 110)
    wait_until(lambda: inference_controller.answer, 60)
    assert (
        inference_controller.answer.motion is None
        and "No earlier image" in gui.window.inspector.answers.warning.text()
    )
    gui.press_keys("Right")
    wait_until(lambda: inference_controller.motion_maps.current_map)
    gui.press_keys("Left", "Right")

    psutil.Process(inference_controller.worker.pid).suspend()
    gui.move_mouse(camera, gui.map_pixel_to_widget(160, 110))
    assert "90%" in camera.format_cursor_prediction()
    gui.click_pixel(160, 10)
    assert inference_controller.answer.evidence == {"supervised": False}
    assert (
        "Outside the trained image region" in gui.window.inspector.answers.warning.text()
        and "Outside the trained image region" in camera.format_cursor_prediction()
    )

    inference_controller.motion_maps.current_map.cells[0] = (
        9  # the tiny model predicts no motion, so force it
    )
    overlay._render_heatmap.cache_clear()
    with_layer = camera.grab().toImage()
    gui.press_keys("V")
    assert camera.grab().toImage() != with_layer
    gui.state.options.set_blind(True)  # an audit must hide predictions
    assert inference_controller.motion_maps.current_map is None


def test_the_demo_offers_training_once(launch, gui, simulated):
    assert not gui.window.next_step_banner.isVisible()
    gui.close()
    gui = launch(shutil.copytree(simulated, get_demo_directory()))
    gui.click(gui.window.next_step_banner.accept_step_button)
    assert "--recipe quick" in gui.dialog.command_text
    gui.press_keys("Esc")
    gui.close()
    assert not launch(get_demo_directory()).window.next_step_banner.isVisible()
