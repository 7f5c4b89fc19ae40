import json
import shutil

import numpy as np
import pytest
from msgspec import structs
from support.data import load_scene_data
from support.drawn_scenes import install_true_masks

from dopplerlens.core import LabelSettings, PaperFilter, UserError, open_project
from dopplerlens.core.exports.mask_labels import build_dense_labels
from dopplerlens.core.geometry.velocity import Motion
from dopplerlens.core.labels.dense import BACKGROUND_INDEX
from dopplerlens.core.masks.cache import ImageMasks, SegmenterModels
from dopplerlens.core.masks.instances import build_instance
from dopplerlens.core.questions.radar_answers import get_radar_answer
from dopplerlens.core.questions.sensor_answers import get_box_answer


@pytest.fixture
def tracked_vehicle(project):
    """Segment the project, and return the frame and the index of the largest moving vehicle's mask."""
    install_true_masks(project)
    candidates = [
        (instance.mask.sum(), labelled, index)
        for frame in load_scene_data(project).frames
        for labelled in [project.frame(frame.id)]
        for index, instance in enumerate(labelled.segmentation.instances)
        if labelled.segmentation.has_vehicle_track(index)
        and labelled.segmentation.is_association_certain(index)
        and np.hypot(*labelled.segmentation.get_motions([index])[0].velocity_mps) > 3
    ]
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def get_roof_pixel(instance):
    return instance.bounds_px[0] + np.flatnonzero(instance.mask[1]).mean(), instance.bounds_px[1] + 1.5


def test_click_on_a_roof_has_the_vehicles_velocity_and_the_road_is_inferred(tracked_vehicle):
    labelled, index = tracked_vehicle
    pixel = get_roof_pixel(labelled.segmentation.instances[index])
    answer, expected = get_radar_answer(labelled, {}, *pixel), get_box_answer(labelled, *pixel)
    assert answer.track == labelled.segmentation.track_ids[index]
    assert answer.radial_ground_mps == pytest.approx(expected.radial_ground_mps, abs=0.7)
    road = get_radar_answer(labelled, {}, 160, 178)
    assert (road.motion, road.radial_ground_mps, road.evidence) == ("stationary", 0, {"inferred": True})
    assert road.radial_relative_mps < 0
    assert get_radar_answer(structs.replace(labelled, segmentation=None), {}, 160, 178).motion is None


def test_return_on_another_objects_mask_is_filtered_and_the_label_cache_follows(project, tracked_vehicle):
    labelled, index = tracked_vehicle
    scene_name = labelled.frame.scene
    dropped_count = project.label(scenes=scene_name).summary.dropped.get("other_object", 0)
    vehicle = labelled.segmentation.instances[index]
    left, top, right, bottom = vehicle.bounds_px
    static_labels = [label for label in labelled.labels.rows() if label.kept and label.motion == "stationary"]
    label = min(static_labels, key=lambda label: np.hypot(label.u - (left + right) / 2, label.v - bottom))
    # Extend the vehicle's mask to that label's pixel.
    mask = np.zeros((labelled.shot.camera.height, labelled.shot.camera.width), bool)
    mask[top:bottom, left:right] = vehicle.mask
    mask[int(label.v), int(label.u)] = True
    extended = build_instance(vehicle.category, 1.0, vehicle.box_px, mask, (0, 0), np.zeros((*mask.shape, 3)))
    instances = (structs.replace(extended, appearance=vehicle.appearance),)
    project.masks.save_masks(labelled.shot, ImageMasks(SegmenterModels(), instances))

    def get_reason(settings):
        rows = project.frame(labelled.frame.id, settings=settings).labels.rows()
        return next(row.reason for row in rows if row.id == label.id)

    assert get_reason(LabelSettings()) == "other_object" != get_reason(LabelSettings(PaperFilter()))
    assert project.label(scenes=scene_name).summary.dropped["other_object"] != dropped_count


def test_dense_labels_follow_each_pixels_line_of_sight_and_the_verdicts(project, tracked_vehicle):
    labelled, index = tracked_vehicle
    rows = project.reviewed(labelled)
    dense_labels = build_dense_labels(labelled, labelled.segmentation, rows)
    pixels = dense_labels.sample_pixels(labelled.shot.camera, np.random.default_rng(0), 300, 100)
    is_own, is_background = pixels.object_indices == index, pixels.object_indices == BACKGROUND_INDEX
    expected_mps = [get_radar_answer(labelled, {}, u, v).radial_ground_mps for u, v in pixels.uv[is_own]]
    assert np.median(np.abs(pixels.radial_ground_mps[is_own] - expected_mps)) < 0.01
    assert np.ptp(pixels.radial_ground_mps[is_own]) > 0 and (pixels.motion[is_own] == Motion.MOVING).all()
    assert is_background.sum() > 30 and not pixels.radial_ground_mps[is_background].any()
    for instance in labelled.segmentation.instances:
        assert not instance.contains_pixels(pixels.uv[is_background]).any()

    track = dense_labels.objects[index].track
    rows = [structs.replace(row, status="rejected") if row.label.track == track else row for row in rows]
    assert build_dense_labels(labelled, labelled.segmentation, rows).objects[index].velocity_mps is None


def test_export_with_mask_pixels_has_the_same_rows_at_marked_pixels_of_whole_objects(project, tmp_path):
    def export_radial_records(name, **options):
        project.export(tmp_path / name, scenes="clear", **options)
        records = map(json.loads, (tmp_path / name).read_text().splitlines())
        return [record for record in records if record["task"] == "radial"]

    plain, moved = (
        export_radial_records("plain.jsonl"),
        export_radial_records("moved.jsonl", mask_pixels=True),
    )
    assert moved == export_radial_records("again.jsonl", mask_pixels=True)
    pairs = [(before, after) for before, after in zip(plain, moved, strict=True) if before != after]
    assert pairs and all(after["id"] == before["id"].replace("radar:", "mask:", 1) for before, after in pairs)
    moving_pairs = [(before, after) for before, after in pairs if abs(float(before["answer"])) > 2]
    assert np.mean([before["pixel"][1] - after["pixel"][1] for before, after in moving_pairs]) > 1
    assert (
        np.median([abs(float(before["answer"]) - float(after["answer"])) for before, after in moving_pairs])
        < 0.5
    )
    with pytest.raises(UserError, match="only to question formats"):
        project.export(tmp_path / "table.csv", mask_pixels=True)


def test_mask_pixels_without_masks_name_the_remedy(dataset_copy, tmp_path):
    shutil.rmtree(dataset_copy / "truth" / "masks")
    with pytest.raises(UserError, match="dopplerlens segment"):
        open_project(dataset_copy).export(tmp_path / "questions.jsonl", mask_pixels=True)
