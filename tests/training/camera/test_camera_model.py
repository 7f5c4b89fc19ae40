from pathlib import Path

import cv2
import numpy as np
import pytest
from msgspec import structs
from support.data import load_labelled_frame
from support.drawn_scenes import CAMERA, EGO_FROM_CAMERA, install_true_masks

from dopplerlens.core import open_project
from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.masks.cache import ImageMasks
from dopplerlens.core.masks.instances import build_instance
from dopplerlens.core.masks.silhouettes import measure_silhouettes
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.questions.sensor_answers import get_box_answer, repeat_last_image
from dopplerlens.core.stress.requests import StressRequest
from dopplerlens.training.camera.model import CameraModel
from dopplerlens.training.camera.scale_change import measure_scale_changes
from dopplerlens.training.camera.segmenter import Segmenter
from dopplerlens.training.evaluating import evaluate_model
from dopplerlens.training.stressing import stress_model


@pytest.fixture
def segmented_project(project):
    install_true_masks(project)
    return project


def build_question(labelled, u, v):
    return question_at(labelled.scene_data, labelled.frame.id, labelled.shot, u, v, "ground")


def find_moving_pixel(project, labelled):
    """Return a pixel of the largest mask on a vehicle that drives, and the box's answer."""
    for instance in sorted(
        project.masks.read_masks(labelled.shot).instances, key=lambda other: -other.mask.sum()
    ):
        u, v = np.reshape(instance.bounds_px, (2, 2)).mean(axis=0)
        if ((expected := get_box_answer(labelled, u, v)).speed_mps or 0) > 3:
            return u, v, expected
    raise AssertionError("The frame shows no moving vehicle.")


def test_alignment_measures_the_scale_despite_wrong_masks():
    texture = cv2.GaussianBlur(np.random.default_rng(0).uniform(0, 255, (450, 800)), (0, 0), 2)
    texture = cv2.normalize(texture, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    images, window = {}, []
    for index, (scale, half_side_px) in enumerate([(1, 40), (1.1, 47)]):  # the second mask is 7% too large
        record = CameraRecord("camera", index, "", EGO_FROM_CAMERA, CAMERA)
        images[record] = cv2.warpAffine(texture, cv2.getRotationMatrix2D((400, 225), 0, scale), (800, 450))
        left, top = 400 - half_side_px, 225 - half_side_px
        mask = np.ones((2 * half_side_px,) * 2, bool)
        box_px = (left, top, left + len(mask), top + len(mask))
        instance = build_instance("car", 1.0, box_px, mask, (left, top), np.dstack([texture] * 3))
        window.append(measure_silhouettes(record, (instance,)))
    log_scales = measure_scale_changes(window, np.zeros((1, 2), int), images.__getitem__).values
    assert np.isnan(log_scales[0, 0]) and np.exp(log_scales[0, 1]) == pytest.approx(1.1, abs=0.005)


def test_answers_have_the_vector_and_say_what_is_smoothed_or_inferred(segmented_project):
    labelled = load_labelled_frame(segmented_project)
    u, v, expected = find_moving_pixel(segmented_project, labelled)
    question = build_question(labelled, u, v)
    moving, sky, repeated = CameraModel(segmented_project.masks).answer(
        [question, build_question(labelled, 160, 1), repeat_last_image(question)]
    )
    assert moving.motion == "moving" and "2 of them later" in moving.note and moving.velocity_std_mps > 0
    for name in ("radial_ground_mps", "radial_relative_mps", "velocity_x_mps", "velocity_y_mps"):
        assert getattr(moving, name) == pytest.approx(getattr(expected, name), abs=1.5), name
    assert moving.ego_speed_mps == pytest.approx(labelled.frame.ego_speed_mps, abs=0.3)
    assert (sky.motion, sky.speed_mps, sky.velocity_std_mps) == (
        "stationary",
        0,
        None,
    ) and "inferred" in sky.note
    assert (repeated.motion, repeated.ego_speed_mps) == ("stationary", 0)


def test_unknown_stays_unknown_without_poses_other_images_or_the_image(dataset_copy, tmp_path):
    install_true_masks(project := open_project(dataset_copy, tmp_path / "project"))
    labelled = load_labelled_frame(project)
    question = build_question(labelled, *find_moving_pixel(project, labelled)[:2])
    (without_poses,) = CameraModel(project.masks).answer(
        [structs.replace(question, context=structs.replace(question.context, has_poses=False))]
    )
    assert (without_poses.motion, without_poses.radial_ground_mps, without_poses.speed_mps) == (None,) * 3
    assert without_poses.radial_relative_mps is not None
    for records, expected_note in (
        (question.context.neighbors, "no other image"),
        (question.clip[-1:], "missing"),
    ):
        for record in records:
            Path(record.path).unlink()
        (answer,) = CameraModel(project.masks).answer([question])
        assert answer.radial_ground_mps is None and expected_note in answer.note


def test_evaluation_beats_the_static_baseline_and_opens_in_the_failure_explorer(segmented_project, tmp_path):
    scores = evaluate_model(segmented_project, Request("Camera", ("clear",)), tmp_path / "run")
    assert scores.name == "camera" and "training_unknown" not in scores.caveats
    assert scores.model["mover_radial_mae_mps"] < 0.6 * scores.baselines["static"]["mover_radial_mae_mps"]
    assert open_results(segmented_project, tmp_path / "run").senses == {"camera"}


def test_stress_test_also_corrupts_the_later_images(segmented_project, monkeypatch):
    images = []

    def segment_images(self, batch):
        images.extend(batch)
        return [ImageMasks(segmented_project.masks.read_models(), ())] * len(batch)

    monkeypatch.setattr(Segmenter, "__init__", lambda self, *_: setattr(self, "batch_size", 1))
    monkeypatch.setattr(Segmenter, "segment_images", segment_images)
    report = stress_model(segmented_project, StressRequest("camera", ("fog",), ("clear",), max_frames=1))
    assert len(images) == segmented_project.scenes("clear")[0].frame_count * (len(report.levels) - 1)
