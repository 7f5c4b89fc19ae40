import threading

import numpy as np
import pytest
from PySide6.QtCore import QPointF
from support.drawn_scenes import install_true_masks
from support.driver import wait_until

from dopplerlens.app.rendering.planes import map_points
from dopplerlens.core.questions.records import Answer
from dopplerlens.core.radar import tracks


def click_nearest_vehicle(gui):
    """Click the nearest moving vehicle that has a kept label, and return its track id."""
    gui.press_keys("Right")  # the first frame has no earlier sweeps
    labels = (row.label for row in gui.state.frames.rows)
    label = min(
        (
            label
            for label in labels
            if label.kept and label.object_class == "vehicle" and label.motion == "moving"
        ),
        key=lambda label: label.depth_m,
    )
    gui.click_pixel(label.u, label.v)
    return label.track


def get_plotted_values(gui, name):
    return next(
        (np.array(series.y) for series in gui.window.timeline.plot.series if series.name == name), None
    )


def test_click_pins_an_object_through_steps_until_the_scene_changes(gui):
    window, selection, frames = gui.window, gui.state.selection, gui.state.frames
    track = click_nearest_vehicle(gui)
    assert selection.pinned_track == track == window.object_table.shapes[window.object_table.current].track
    assert [source for source, _, _ in window.camera.list_answer_rows()] == ["radar", "box"]

    gui.press_keys("Right")
    shape, answers = window.pinned.shape, window.pinned.answers_by_source
    assert window.inference.question is None and shape.track == track
    assert window.inspector.answers.title.text() == f"Vehicle #{track}"
    annotation_index = frames.current.labelled.boxes.tracks.index(answers["box"].track)
    true_speed_mps = np.linalg.norm(frames.current.labelled.boxes.velocity_mps[annotation_index])
    assert answers["radar"].speed_mps == pytest.approx(true_speed_mps, abs=1) and true_speed_mps > 2
    assert window.pinned.get_trail_m()[-1, :2] == pytest.approx(shape.world_m[:2], abs=1)

    wait_until(lambda: get_plotted_values(gui, "box radial") is not None)
    assert get_plotted_values(gui, "radar speed")[2] == answers["radar"].speed_mps
    gui.click_plot(window.timeline.plot, (0, 0))
    assert frames.location.frame_index == 0 and window.pinned.shape.track == track
    gui.press_keys("PgDown")
    assert selection.pinned_track is None and window.pinned.history is None and not gui.failures


def test_table_and_bev_pin_objects_and_an_audit_hides_them(gui):
    window, selection, frames = gui.window, gui.state.selection, gui.state.frames
    gui.click_row(window.object_table, 0)
    shape = window.pinned.shape
    assert shape is window.object_table.shapes[0]
    window.camera.setFocus()
    gui.press_keys("Esc")
    assert selection.pinned_track is None

    centre = window.bev_view.project_to_plane(frames.current, shape.world_m)
    point = map_points(window.bev_view.get_view_transform(frames.current), centre)
    gui.click(window.bev_view, QPointF(*point).toPoint())
    assert selection.pinned_track == shape.track
    gui.press_keys("Ctrl+3")
    assert selection.pinned_track is None and not frames.object_layer.shapes and not window.object_table.count


def test_pinned_object_is_outlined_by_its_mask(launch, project, simulated):
    install_true_masks(project)
    gui = launch(simulated, project.folder)
    track = click_nearest_vehicle(gui)
    shape, segmentation = gui.window.pinned.shape, gui.state.frames.current.labelled.segmentation
    instance = segmentation.instances[segmentation.track_ids.index(track)]
    assert shape.image.outline.boundingRect().getCoords() == pytest.approx(instance.bounds_px, abs=2)
    assert instance.contains_pixels(np.array([shape.pixel])).all() and shape.category == instance.category


def test_model_is_queried_on_the_pinned_object_in_each_visited_frame(gui):
    questions = []

    class RecordingWorker:
        def answer(self, batch):
            questions.extend(batch)
            return [Answer("recorder", radial_ground_mps=float(len(questions)))]

        def close(self):
            pass

    gui.window.inference.worker = RecordingWorker()
    click_nearest_vehicle(gui)
    model_answers = gui.window.pinned.history.answers["model"]
    wait_until(lambda: 1 in model_answers)
    gui.press_keys("Right")
    wait_until(lambda: np.size(get_plotted_values(gui, "model radial")) == 2)
    assert get_plotted_values(gui, "model radial").tolist() == [1, 2]
    assert (questions[1].u, questions[1].v) == pytest.approx(gui.window.pinned.shape.pixel, abs=1)


def test_frame_is_shown_before_its_scene_is_tracked(gui, monkeypatch):
    frames, release, track_scene = gui.state.frames, threading.Event(), tracks.track_scene

    def track_when_released(*arguments):
        release.wait(30)
        return track_scene(*arguments)

    monkeypatch.setattr(tracks, "track_scene", track_when_released)
    gui.send_key("PgDown")
    wait_until(lambda: frames.is_ready)
    assert frames.current.is_provisional and frames.markers.rows and not frames.object_layer.shapes
    frames.pick_label(label_id := frames.markers.rows[-1].label.id)
    release.set()
    gui.wait_until_idle()
    assert frames.current.labelled.objects and gui.state.selection.selected_id == label_id
