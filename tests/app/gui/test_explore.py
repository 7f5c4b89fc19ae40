import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QLabel
from support.data import edit_table, load_scene_data, read_csv
from support.driver import wait_until

from dopplerlens.app.gui.dialogs.base import EvidenceDialog
from dopplerlens.app.gui.dialogs.help import ManualDialog
from dopplerlens.app.rendering.planes import map_points
from dopplerlens.core import open_project
from dopplerlens.core.datasets.nuscenes import index
from dopplerlens.core.questions.records import Answer
from dopplerlens.training.worker import ModelWorker

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def get_answer_cells(gui, predictor):
    return [cell.text() for cell in gui.window.inspector.answers.cells[predictor][1:]]


def find_isolated_marker(gui, predicate):
    """Return the index of the matching marker that is furthest from any other."""
    uv = gui.state.frames.markers.uv
    neighbor_distances_px = np.sort(np.linalg.norm(uv[:, None] - uv, axis=2), axis=1)[:, 1]
    return max(
        (
            marker_index
            for marker_index, row in enumerate(gui.state.frames.markers.rows)
            if predicate(row.label)
        ),
        key=neighbor_distances_px.__getitem__,
    )


def test_main_workflow_on_real_scenes_with_smolvlm(launch, real_nuscenes, tmp_path):
    def save_screenshot(name):
        if directory := os.environ.get("DOPPLERLENS_SCREENSHOTS"):
            (gui.dialog or gui.window).grab().save(f"{directory}/{name}.png")

    gui = launch(real_nuscenes)
    assert gui.state.frames.location.scene.name == "scene-0061"
    gui.press_keys(*["Right"] * 12)
    gui.press_keys("Ctrl+M")
    gui.type_text(SMOLVLM)
    gui.press_keys("Return")
    wait_until(lambda: gui.window.inference.model_status != "loading", 600)
    assert gui.window.inference.model_status == "ready", gui.failures

    van = max(
        (row.label for row in gui.state.frames.rows[1:] if row.label.kept and row.label.motion == "moving"),
        key=lambda label: -abs(label.u - 800),
    )
    gui.click_pixel(van.u, van.v - 40)
    assert get_answer_cells(gui, "model")[0] == "running…"
    wait_until(lambda: not gui.window.inference.is_pending, 300)
    answer, (radar, box) = gui.window.inference.answer, gui.window.inference.reference_answers
    assert answer.model == SMOLVLM and all(exchange.reply.strip() for exchange in answer.exchanges)
    assert get_answer_cells(gui, "model")[0] in ("moving", "stationary")
    assert "Untuned" in gui.window.inspector.answers.warning.text()
    assert box.evidence["category"].startswith("vehicle") and box.motion == radar.motion == "moving"
    assert radar.radial_ground_mps == pytest.approx(box.radial_ground_mps, abs=1)
    save_screenshot("1-answer")

    gui.click(gui.window.camera, gui.map_pixel_to_widget(van.u, van.v), Qt.KeyboardModifier.ShiftModifier)
    corrected = gui.state.selection.selected.label.id
    gui.press_keys("C")
    gui.type_text("-4,25")
    save_screenshot("2-correct")
    gui.press_keys("Return")
    gui.close()

    gui = launch(None)
    assert gui.state.frames.location.frame_index == 12
    assert [row.label.id for row in gui.state.frames.rows if row.status == "corrected"] == [corrected]
    gui.press_keys("Ctrl+E")
    gui.type_text(str(tmp_path / "labels.csv"))
    save_screenshot("3-export")
    gui.press_keys("Return")
    save_screenshot("4-restarted")
    (row,) = (row for row in read_csv(tmp_path / "labels.csv") if row["id"] == corrected)
    assert (row["radial_ground_mps"], row["verdict"]) == ("-4.25", "corrected")


def test_image_bev_and_table_share_one_selection(gui):
    window = gui.window
    window.workspaces.raise_dock("Labels")
    marker_index = find_isolated_marker(gui, lambda label: label.kept and label.depth_m < 40)
    label = gui.state.frames.markers.rows[marker_index].label
    gui.click_pixel(label.u, label.v)
    assert window.table.rows[window.table.current].label == label
    assert get_answer_cells(gui, "radar")[1] == f"{label.radial_ground_mps:+.2f}".replace("-", "−").replace(
        "−0.00", "+0.00"
    )

    gui.press_keys("Esc")
    assert gui.state.selection.selected is None and window.inference.question is None
    bev_point = window.bev_view.get_marker_points(gui.state.frames.current, gui.state.frames.markers)[
        marker_index
    ]
    gui.click(
        window.bev_view,
        QPointF(
            *map_points(window.bev_view.get_view_transform(gui.state.frames.current), bev_point)
        ).toPoint(),
    )
    assert gui.state.selection.selected.label.depth_m == pytest.approx(label.depth_m, abs=1)


def test_hovering_filtered_return_shows_reason_and_occluder(gui):
    label = gui.state.frames.markers.rows[
        find_isolated_marker(gui, lambda label: label.reason == "occluded")
    ].label
    gui.move_mouse(gui.window.camera, gui.map_pixel_to_widget(label.u, label.v))
    assert (
        "hidden by a nearer return or object. The square marks the occluder"
        in gui.window.camera.format_hovered_label()
    )
    gui.press_keys("H")
    assert all(row.label.kept for row in gui.state.frames.markers.rows + gui.window.table.rows)


def test_sky_has_no_radar_evidence(gui):
    gui.click_pixel(160, 3)
    assert get_answer_cells(gui, "radar")[:2] == ["–", "–"]
    assert "No radar evidence" in gui.window.inspector.answers.notes.text()
    assert [text for _, _, text in gui.window.camera.list_answer_rows()] == ["no evidence at this pixel"]


def test_model_dialog_loads_the_typed_name_and_tool_bar_fits_a_small_screen(gui):
    loaded_names = []
    gui.window.inference.load_model = loaded_names.append
    gui.press_keys("Ctrl+M")
    gui.type_text("runs/mine")
    gui.press_keys("Return")
    assert loaded_names == ["runs/mine"]

    tool_bar = gui.window.tool_bar
    tool_bar.model.setText("Loading: SmolVLM-256…")
    tool_bar.jobs.setText("1 running")
    gui.window.commands["heat"].setVisible(True)
    gui.window.showNormal()
    gui.window.resize(1366, 768)
    wait_until(lambda: tool_bar.width() == 1366)
    assert tool_bar.jobs.isVisible() and tool_bar.radars.width() >= tool_bar.radars.sizeHint().width()


def test_colour_scale_fits_the_scene_until_it_is_set(gui):
    frames = gui.state.frames
    fitted_limit_mps = frames.display.scale.high
    assert fitted_limit_mps == frames.current.velocity_limits["ground"]
    fitted_colours = [style.colour for style in frames.markers.styles]
    menu = gui.window.tool_bar.colour.menu()
    menu.aboutToShow.emit()
    next(action for action in menu.actions() if action.text() == "±2 m/s").trigger()
    assert frames.display.scale.high == 2 < fitted_limit_mps
    assert [style.colour for style in frames.markers.styles] != fitted_colours


def test_zoom_keeps_the_pixel_under_the_cursor_and_a_drag_is_not_a_click(gui):
    camera, cursor_position = gui.window.camera, gui.map_pixel_to_widget(160, 90) + QPoint(40, 10)
    pixel = camera.get_view_transform(gui.state.frames.current).inverted()[0].map(QPointF(cursor_position))
    QTest.wheelEvent(
        gui.activate_top_window(), QPointF(camera.mapTo(gui.window, cursor_position)), QPoint(0, 600)
    )
    assert (
        camera.zoom > 3
        and (gui.map_pixel_to_widget(pixel.x(), pixel.y()) - cursor_position).manhattanLength() <= 2
    )
    start = camera.mapTo(gui.window, cursor_position)
    QTest.mousePress(gui.activate_top_window(), Qt.MouseButton.LeftButton, pos=start)
    QTest.mouseMove(gui.activate_top_window(), start + QPoint(50, 0))
    QTest.mouseRelease(gui.activate_top_window(), Qt.MouseButton.LeftButton, pos=start + QPoint(50, 0))
    assert gui.map_pixel_to_widget(pixel.x(), pixel.y()).x() == pytest.approx(cursor_position.x() + 50, abs=2)
    assert gui.window.inference.question is None


def test_playback_runs_to_the_end_and_the_timeline_scrubs(gui):
    gui.window.playback.set_rate(20)
    gui.press_keys("Space")
    wait_until(lambda: not gui.window.playback.is_playing)
    assert gui.state.frames.location.frame_index == gui.state.frames.location.scene.frame_count - 1
    gui.click_plot(gui.window.timeline.plot, (0, 1))
    assert gui.state.frames.current.labelled.frame.index == 0


def test_verdict_keys_work_from_every_dock_and_undo_crosses_frames(gui, project):
    window = gui.window
    for key, focus in zip(
        "ARU1", (window.scenes.tree, window.bev_view, window.table, window.camera), strict=True
    ):
        gui.press_keys("Down")
        focus.setFocus()
        gui.press_keys(key)
    assert [row.status for row in window.table.rows[:4]] == [
        "accepted",
        "rejected",
        "unsure",
        "rejected",
    ]
    assert project.verdicts.read_events()[-1].reason == "occluded"
    gui.press_keys("PgDown", "Right", "Ctrl+Z")
    assert (gui.state.frames.location.scene, gui.state.frames.location.frame_index) == (
        project.dataset.scenes[0],
        0,
    )
    assert gui.state.selection.selected.status == "unreviewed"
    gui.press_keys("Ctrl+Shift+Z")
    assert gui.state.selection.selected.status == "rejected"


def test_typing_in_scene_filter_records_no_verdict(gui, project):
    gui.press_keys("Down")
    gui.click(gui.window.scenes.search)
    gui.type_text("night ar")
    assert project.verdicts.read_events() == []
    gui.press_keys("Backspace", "Backspace")
    assert [gui.window.scenes.tree.topLevelItem(row_index).isHidden() for row_index in (0, 1)] == [
        True,
        False,
    ]


def test_invalid_correction_keeps_dialog_open_and_saves_nothing(gui, project):
    gui.press_keys("Down", "Down", "C")
    gui.type_text("120")
    gui.press_keys("Return")
    assert "km/h" in gui.dialog.error_label.text() and project.verdicts.read_events() == []
    gui.type_text(" km/h approaching")
    gui.press_keys("Return")
    assert gui.state.selection.selected.label.radial_ground_mps == pytest.approx(-33.33, abs=0.01)


def test_late_answer_is_not_shown_on_another_frame(gui):
    started, release = threading.Event(), threading.Event()

    class BlockingWorker:
        def answer(self, questions):
            started.set()
            release.wait(30)
            return [Answer("held", note=questions[0].frame)]

        def close(self):
            release.set()

    gui.window.inference.worker = BlockingWorker()
    gui.click_pixel(100, 100)
    started.wait(30)
    answers = []
    gui.window.inference.answers_changed.connect(lambda: answers.append(gui.window.inference.answer))
    gui.press_keys("Right")
    gui.click_pixel(120, 100)
    release.set()
    wait_until(lambda: not gui.window.inference.is_pending)
    assert {answer.note for answer in answers if answer} == {gui.state.frames.current.labelled.frame.id}


def test_killed_worker_is_reported_and_restarts(launch, simulated, tiny_model):
    gui = launch(simulated, model=str(tiny_model))
    inference_controller = gui.window.inference
    wait_until(lambda: inference_controller.model_status == "ready", 120)
    os.kill(inference_controller.worker.pid, signal.SIGKILL)
    wait_until(lambda: inference_controller.model_status == "dead")
    assert "killed" in gui.window.banner.text.text() and gui.window.banner.isVisible()
    gui.press_keys("Right")
    gui.click_pixel(100, 100)
    gui.window.commands["restart_model"].trigger()
    wait_until(lambda: inference_controller.answer is not None, 120)
    assert isinstance(inference_controller.worker, ModelWorker)
    gui.press_keys("E")
    evidence = gui.window.findChild(EvidenceDialog)
    assert len(evidence.images) == 2 and "red arrow" in evidence.transcript.toPlainText()


def test_corrupt_files_are_reported_and_valid_data_is_shown(launch, dataset_copy):
    first, second, third = load_scene_data(open_project(dataset_copy)).frames[:3]
    Path(first.camera_records["CAM_FRONT"].path).write_bytes(b"not a picture")
    Path(second.radar_records["RADAR_FRONT"].path).write_bytes(b"")
    gui = launch(dataset_copy)
    assert (
        "not a whole, readable image" in gui.state.frames.current.background.loaded_image.error_message
        and gui.state.frames.markers.rows
    )
    gui.press_keys("Right")
    assert (
        "is empty" in gui.window.inspector.frame_diagnostics.warning.text()
        and gui.state.frames.current.background.loaded_image.image
    )
    gui.press_keys("Right")
    assert (
        gui.state.frames.current.labelled.frame.id == third.id
        and not gui.window.inspector.frame_diagnostics.warning.isVisible()
    )


def test_invalid_directory_is_reported_on_welcome_page(launch, tmp_path):
    gui = launch(tmp_path)
    assert (
        gui.window.welcome.error_label.isVisible()
        and "No dataset found" in gui.window.welcome.error_label.text()
    )
    gui.press_keys("Right", "A", "Ctrl+Z", "Ctrl+E", "Space", "PgDown", "N", "Down")
    assert len(gui.failures) == 1


def test_several_versions_offer_a_choice(launch, dataset_copy):
    shutil.copytree(dataset_copy / "v1.0-mini", dataset_copy / "v1.0-test")
    gui = launch(dataset_copy)
    gui.press_keys("Down", "Return")
    assert gui.state.session.project.dataset.version == "v1.0-test"


def test_indexing_can_be_cancelled(launch, simulated, home, monkeypatch):
    gui, started, cancelled = launch(None), threading.Event(), threading.Event()

    def run_blocking(database, statements, stage, progress):
        started.set()
        cancelled.wait(30)
        progress(stage, 0.5)

    monkeypatch.setattr(index, "run_with_progress", run_blocking)
    gui.window.opener.open_dataset(simulated)
    wait_until(started.is_set)
    QTest.mouseClick(gui.window.welcome.task_progress.cancel, Qt.MouseButton.LeftButton)
    cancelled.set()
    gui.wait_until_idle()
    assert gui.state.session.project is None and not gui.failures and not list(home.rglob("*.parquet"))


def test_user_text_is_not_rendered_as_markup(launch, dataset_copy):
    edit_table(dataset_copy, "scene", lambda rows: rows[0].update(name="<b>a</b>", description="<img src=x>"))
    gui = launch(dataset_copy)
    assert "&lt;img" in gui.window.scenes.tree.topLevelItem(0).toolTip(0)
    assert {label.textFormat() for label in gui.window.findChildren(QLabel)} == {Qt.TextFormat.PlainText}


def test_keys_can_be_remapped_and_conflicts_are_rejected(gui, launch, project, simulated):
    gui.press_keys("Ctrl+K")
    gui.dialog.editors["accept"].setKeySequence("R")
    gui.dialog.accept()
    assert "Accept" in gui.dialog.error_label.text()
    gui.dialog.editors["accept"].setKeySequence("J")
    gui.dialog.accept()
    gui.close()
    gui = launch(simulated, project.folder)
    gui.press_keys("Down", "A", "J")
    assert [event.kind for event in project.verdicts.read_events()] == ["accept"]


def test_saved_shortcut_overrides_newer_default(gui, launch, project, simulated):
    gui.state.session.preferences.set_value("keys", {"accept": "Ctrl+4"})
    gui.close()
    launch(simulated, project.folder).press_keys("Down", "Ctrl+4")
    assert [event.kind for event in project.verdicts.read_events()] == ["accept"]


def test_the_window_imports_no_heavy_library_and_cannot_import_torch(simulated):
    script = """if True:
        import importlib, pkgutil, sys
        from pathlib import Path
        from PySide6.QtWidgets import QApplication, QWidget
        from support.driver import GuiDriver
        from dopplerlens.app import gui as window
        from dopplerlens.app.gui import launch

        class Application(QApplication):
            def exec(self):
                gui = GuiDriver(next(filter(QWidget.isVisible, self.topLevelWidgets())))
                gui.click_pixel(100, 100)
                for module in pkgutil.walk_packages(window.__path__, f"{window.__name__}."):
                    importlib.import_module(module.name)  # also those that the window imports late
                try:
                    import torch
                except ImportError:
                    heavy = {"torch", "open3d", "nuscenes", "transformers"}
                    print(gui.state.frames.is_ready, heavy & set(sys.modules))
                gui.close()

        launch.QApplication = Application
        launch.run_window(Path(sys.argv[1]), None, None, None)"""
    tests_directory = Path(__file__).parents[2]
    result = subprocess.run(
        [sys.executable, "-c", script, simulated], cwd=tests_directory, capture_output=True, text=True
    )
    assert result.stdout.strip() == "True set()", result.stderr


def test_help_opens_manual_that_lists_every_shortcut(gui):
    gui.press_keys("F1")
    text = gui.window.findChild(ManualDialog).page.toPlainText()
    keys = set(gui.window.commands.default_keys.values()) - {"", "F1", "Ctrl+K", "Ctrl+Q"}
    assert keys <= {word.removesuffix(",") or word for word in text.split()}
    assert all(list(gui.window.commands.default_keys.values()).count(key) == 1 for key in keys)
