"""Tests of the Review workspace by object."""

import json
import math

import pytest
from PySide6.QtCore import Qt
from support.data import read_csv
from support.driver import wait_until

from dopplerlens.core import ConsensusFilter, PaperFilter
from dopplerlens.core.radar import tracking


def wait_for_object(gui):
    gui.wait_until_idle()
    wait_until(lambda: not gui.window.review_queue.is_busy and gui.window.object_review.detail)
    gui.wait_until_idle()
    return gui.window.object_review.detail.labels


@pytest.fixture
def review(gui):
    """Open the object queue with the paper's filter, and return its controller."""
    gui.state.options.update_settings(filter=PaperFilter())
    gui.press_keys("Ctrl+2")
    wait_for_object(gui)
    return gui.window.object_review


def get_active_kinds(project):
    return {
        label_id: verdicts[-1].kind for label_id, verdicts in project.verdicts.get_active_verdicts().items()
    }


def test_keys_decide_objects_and_undo_returns_to_them(gui, review, project):
    panel = gui.window.object_panel
    first_labels = review.detail.labels
    assert panel.isVisible() and panel.filmstrip.count() == len(
        {member.label.frame for member in first_labels}
    )
    wait_until(lambda: panel.plot.canvas)
    gui.press_keys("X")
    expected = {member.label.id: "reject" for member in first_labels if member.is_outlier}
    second_labels = wait_for_object(gui)
    assert get_active_kinds(project) == expected != {} and review.current_index == 1

    gui.press_keys("A")
    wait_for_object(gui)
    assert get_active_kinds(project) == expected | {member.label.id: "accept" for member in second_labels}
    assert gui.window.review_queue_panel.object_list.table.get_table_row(1).cells[0] == "✓"
    gui.press_keys("Ctrl+Z")
    assert wait_for_object(gui) == second_labels and get_active_kinds(project) == expected

    gui.press_keys("Down")
    label_id = review.current.label_id
    gui.press_keys("Ctrl+1", "Ctrl+2")
    wait_for_object(gui)
    assert review.current.label_id == label_id and not gui.failures


def test_time_range_split_and_merge_in_the_grid(gui, review, project):
    review.select_object(
        next(index for index, item in enumerate(review.queue) if item.track and item.end_s > item.start_s)
    )
    labels = wait_for_object(gui)
    assert gui.state.selection.pinned_track == review.current.track
    object_count = len(review.queue)
    last_ids = {member.label.id for member in labels if member.time_s == labels[-1].time_s}
    filmstrip = gui.window.object_panel.filmstrip
    gui.click(filmstrip.viewport(), filmstrip.visualItemRect(filmstrip.item(filmstrip.count() - 1)).center())
    gui.press_keys(",", "R")
    assert get_active_kinds(project) == dict.fromkeys(last_ids, "reject") and review.range_s is None
    project.verdicts.undo_batch()

    gui.press_keys("/")
    wait_for_object(gui)
    indices = [review.queue.find_index(member.label.id) for member in (labels[0], labels[-1])]
    assert len(review.queue) == object_count + 1 and indices[0] != indices[1]

    def select_tiles(indices):
        grid = gui.window.review_queue_panel.object_list.grid
        for index, modifier in zip(indices, (Qt.NoModifier, Qt.ControlModifier), strict=True):
            grid.scrollTo(model_index := grid.model().index(index, 0))
            gui.click(grid.viewport(), grid.visualRect(model_index).center(), modifier)
        wait_for_object(gui)
        wait_until(lambda: review.get_thumbnail(indices[-1]) is not None)

    gui.press_keys("G")
    select_tiles(indices)
    gui.press_keys("M")
    wait_for_object(gui)
    assert len(review.queue) == object_count

    select_tiles([0, 2])
    expected_ids = {member.label.id for index in (0, 2) for member in review.queue.read_labels(index)}
    gui.press_keys("A")
    assert {
        label_id for label_id, kind in get_active_kinds(project).items() if kind == "accept"
    } == expected_ids
    assert not gui.failures


def test_clicked_label_gets_the_verdict_and_typed_correction_applies_to_the_object(gui, review, project):
    labels = review.detail.labels
    gui.press_keys("C")
    gui.dialog.motion.setCurrentText("stationary")
    gui.press_keys("Return")
    wait_for_object(gui)
    assert get_active_kinds(project) == {member.label.id: "correct" for member in labels}

    label = next(row.label for row in gui.state.frames.rows[1:] if row.label.id == review.current.label_id)
    gui.click_pixel(label.u, label.v)
    wait_until(lambda: gui.state.selection.is_painted)
    gui.press_keys("U")
    assert list(get_active_kinds(project).values()).count("unsure") == 1 and review.current_index == 1


@pytest.mark.parametrize("fixture_name", ["simulated", "real_nuscenes"])
def test_pinned_vehicle_is_corrected_in_one_action_and_exported_after_a_restart(
    launch, request, tmp_path, monkeypatch, fixture_name
):
    """In the real data, this is the van that drives ahead in scene-0061."""
    data_directory = request.getfixturevalue(fixture_name)
    gui = launch(data_directory, tmp_path / "project")
    frames = gui.state.frames
    gui.press_keys("Right")
    wait_until(lambda: not frames.current.is_provisional)
    scene = frames.location.scene
    assert scene.name == "scene-0061" or fixture_name == "simulated"
    centre_u = frames.current.labelled.shot.camera.width / 2
    vehicles = (row.label for row in frames.rows if row.label.kept and row.label.object_class == "vehicle")
    label = min(
        (label for label in vehicles if label.motion == "moving"), key=lambda label: abs(label.u - centre_u)
    )
    gui.click_pixel(label.u, label.v)
    assert gui.state.selection.pinned_track == label.track

    gui.send_key("Space")
    wait_until(lambda: frames.current.labelled.frame.index >= 3)
    gui.window.playback.stop_playback()
    gui.wait_until_idle()
    assert gui.state.selection.pinned_track == gui.window.pinned.shape.track == label.track
    gui.press_keys("T")
    corrections = {event.label_id: event for event in gui.state.session.project.verdicts.read_events()}
    assert len({label_id.split(":")[1] for label_id in corrections}) > scene.frame_count / 2
    assert corrections[label.id].speed_mps == pytest.approx(label.radial_ground_mps, abs=1)
    assert any(event.speed_mps != event.judged_mps for event in corrections.values()) and not gui.failures
    gui.close()

    for name in ("_MIN_SCORE", "_MIN_SCORE_PER_STEP"):  # the tracker then confirms no object
        monkeypatch.setattr(tracking, name, math.inf)
    gui = launch(data_directory, tmp_path / "project")
    gui.state.options.update_settings(filter=ConsensusFilter(sweeps=5, half_width_m=3))
    gui.press_keys("Ctrl+E")
    gui.dialog.scenes.setCurrentText(scene.name)
    gui.dialog.path.setText(str(tmp_path / "labels.csv"))
    gui.press_keys("Return")
    rows = {row["id"]: row for row in read_csv(tmp_path / "labels.csv") if row["verdict"] == "corrected"}
    assert rows[label.id]["object_class"] != "vehicle"
    actual_mps = {label_id: float(row["radial_ground_mps"]) for label_id, row in rows.items()}
    assert actual_mps == {label_id: event.speed_mps for label_id, event in corrections.items()}
    assert (
        json.loads((tmp_path / "labels.csv.manifest.json").read_text())["settings"]["filter"]["sweeps"] == 5
    )
