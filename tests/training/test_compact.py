import shutil
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from msgspec import structs
from support.data import load_labelled_frame

from dopplerlens.core.geometry.velocity import Motion
from dopplerlens.core.questions.clip import build_clip, question_at
from dopplerlens.core.questions.motion_map import MotionDistribution, sample_bilinear
from dopplerlens.core.snapshots.pixel_snapshot import SampleLabels, open_label_snapshot
from dopplerlens.core.utils.errors import ModelError, UserError
from dopplerlens.training.compact.calibration import ValidationPredictions, fit_calibration
from dopplerlens.training.compact.images import load_preprocessed_image
from dopplerlens.training.compact.inference import load_model
from dopplerlens.training.compact.model import estimate_camera_height, estimate_rig, to_tensors
from dopplerlens.training.compact.module import add_road_targets, build_targets
from dopplerlens.training.compact.motion_estimation import STEP_M, estimate_rotation, to_rotation_matrix
from dopplerlens.training.compact.motion_inputs import MotionInputReader
from dopplerlens.training.runs import load_network

ROWS = range(32, 64)


@pytest.fixture
def clip(project):
    scene_data = next(project.dataset.drives(project.scenes(["clear"])))
    return build_clip(scene_data, scene_data.frames[-1].camera_records["CAM_FRONT"], 4)


def replace_image(camera_record, path, image):
    cv2.imwrite(str(path), image)
    return structs.replace(camera_record, path=str(path), timestamp_us=camera_record.timestamp_us - 500_000)


def create_earlier_record(camera_record, path, earlier_from_now):
    intrinsics = camera_record.camera.intrinsics
    size = (camera_record.camera.width, camera_record.camera.height)
    warp = intrinsics @ earlier_from_now @ np.linalg.inv(intrinsics)
    return replace_image(
        camera_record,
        path,
        cv2.warpPerspective(cv2.imread(camera_record.path), warp, size, flags=cv2.INTER_CUBIC),
    )


def test_known_rotation_is_recovered(clip, tmp_path):
    rotation_rad = np.array([0.06, -0.008, 0])
    earlier = create_earlier_record(clip[-1], tmp_path / "turned.png", to_rotation_matrix(rotation_rad))
    assert estimate_rotation(
        load_preprocessed_image(earlier), load_preprocessed_image(clip[-1])
    ) == pytest.approx(rotation_rad, abs=0.002)


def test_flow_recovers_known_scale_change(clip, tmp_path):
    motion_inputs = MotionInputReader(ROWS).compute_inputs(
        [create_earlier_record(clip[-1], tmp_path / "far.png", np.diag([0.66, 0.66, 1])), clip[-1]]
    )
    x = motion_inputs["rays"][0, 0] + motion_inputs["rays"][1, 0] * np.arange(motion_inputs["flow"].shape[2])
    assert np.median(motion_inputs["flow"][1, :16, :32] / x[:32]) == pytest.approx(0.66, abs=0.01)


def apply_lens_distortion(camera_record, path):
    """Return `camera_record` with barrel distortion applied, at the same focal length."""
    camera = replace(camera_record.camera, distortion=np.array([-0.35, 0.12, 0, 0]))
    uv = np.dstack(np.meshgrid(np.arange(camera.width), np.arange(camera.height))) + 0.5
    source_uv = (
        camera_record.camera.project_points(camera.compute_rays(uv.reshape(-1, 2)))
        .reshape(uv.shape)
        .astype(np.float32)
        - 0.5
    )
    cv2.imwrite(str(path), cv2.remap(cv2.imread(camera_record.path), source_uv, None, cv2.INTER_CUBIC))
    return structs.replace(camera_record, path=str(path), camera=camera)


def test_lens_distortion_does_not_bias_rotation_or_flow(clip, tmp_path):
    change = to_rotation_matrix(np.array([0.1, 0, 0])) @ np.diag([0.84, 0.84, 1])
    pair = create_earlier_record(clip[-1], tmp_path / "before.png", change), clip[-1]
    motion_inputs = MotionInputReader(ROWS).compute_inputs(
        [apply_lens_distortion(record, tmp_path / f"{index}.png") for index, record in enumerate(pair)]
    )
    x = motion_inputs["rays"][0, 0] + motion_inputs["rays"][1, 0] * np.arange(motion_inputs["flow"].shape[2])
    assert motion_inputs["yaw_rad"] == pytest.approx(0.1, abs=0.002)
    assert np.median(motion_inputs["flow"][1, :16, 12:28] / x[12:28]) == pytest.approx(0.84, abs=0.005)


def test_inference_and_training_sample_same_location_under_distortion(clip, compact_run, tmp_path):
    distorted_clip = [
        apply_lens_distortion(camera_record, tmp_path / f"{index}.png")
        for index, camera_record in enumerate(clip[-2:])
    ]
    model = load_network(str(compact_run), "cpu")
    (_, config) = load_model(compact_run, "ground")
    outputs = model._network(
        to_tensors(MotionInputReader(config.rig.rows).compute_inputs(distorted_clip)[None])
    )
    # Set both speed channels to the cell's normalized coordinates, as used in the training targets.
    cell_coordinates = [(torch.arange(count) + 0.5) / count * 2 - 1 for count in outputs.unet_cells.shape[2:]]
    cells = torch.zeros_like(outputs.unet_cells)
    cells[0, 1], cells[0, 3] = torch.meshgrid(*cell_coordinates, indexing="ij")
    model._network = lambda _: outputs._replace(unet_cells=cells, local_cells=cells)
    motion_map = model.predict_motion_map(distorted_clip)

    middle_v = np.mean(motion_map.supervised_v)
    uv = np.array([[30, middle_v], [100, middle_v - 5], [270, middle_v + 5]])
    snapshot = SimpleNamespace(get_labels=lambda _: SampleLabels(uv, *np.ones((4, 3))))
    targets = build_targets(snapshot, [SimpleNamespace(clip=distorted_clip, ego_speed_mps=0)], config.rig)
    sampled = MotionDistribution(
        *sample_bilinear(motion_map.cells, (uv - motion_map.extent_px[:2]) / motion_map.extent_px[2:])
    )
    assert sampled.stationary_mps == pytest.approx(targets["grid_x"][0], abs=0.002)
    assert sampled.moving_mps == pytest.approx(targets["grid_y"][0], abs=0.002)
    assert targets["grid_x"][0, 1] > uv[1, 0] / 160 - 1 + 0.03  # distortion shifts it by over 5 px


def test_road_match_peaks_at_ego_displacement(clip):
    displacement_m = np.linalg.norm(clip[-1].world_from_camera[:3, 3] - clip[-2].world_from_camera[:3, 3])
    assert displacement_m > 1.5
    assert MotionInputReader(ROWS).compute_inputs(clip)["road"][0].sum(
        axis=0
    ).argmax() * STEP_M == pytest.approx(displacement_m, abs=0.4)


def test_camera_height_is_fitted_from_ego_speeds(compact_run):
    snapshot = open_label_snapshot(compact_run / "labels")
    clip_samples = sorted(
        snapshot.get_samples("train") + snapshot.get_samples("val"),
        key=lambda clip_sample: clip_sample.number,
    )
    motion_inputs = np.array(
        [MotionInputReader(ROWS).compute_inputs(clip_sample.clip) for clip_sample in clip_samples]
    )
    rig = estimate_rig(snapshot)
    assert rig.label_drop_m == pytest.approx(1.0, abs=0.1)
    assert estimate_camera_height(rig, snapshot, motion_inputs).camera_height_m == pytest.approx(1.5, abs=0.1)
    motion_inputs["gaps_s"] *= 2  # the same images over twice the displacement imply twice the camera height
    assert estimate_camera_height(rig, snapshot, motion_inputs).camera_height_m == pytest.approx(3.0, abs=0.2)


def test_answers_ignore_poses_and_follow_true_time_gaps(project, compact_run):
    labelled = load_labelled_frame(project)
    model = load_network(str(compact_run), "cpu")
    question = question_at(labelled.scene_data, "f", labelled.shot, 160, 110, "ground")

    def predict_with_changes(**changes):
        camera_records = [
            structs.replace(
                record, **{name: compute_value(record) for name, compute_value in changes.items()}
            )
            for record in question.clip
        ]
        return load_network(str(compact_run), "cpu").answer(
            [structs.replace(question, clip=tuple(camera_records))]
        )[0]

    (answer,) = model.answer([question])
    assert predict_with_changes(world_from_camera=lambda _: np.eye(4)).to_document() == answer.to_document()
    assert (
        predict_with_changes(timestamp_us=lambda camera_record: 2 * camera_record.timestamp_us).ego_speed_mps
        != answer.ego_speed_mps
    )
    (relative_answer,) = model.answer([structs.replace(question, target="relative")])
    assert relative_answer.radial_relative_mps is None and "over ground only" in relative_answer.note


def test_blank_images_give_finite_answers(clip, compact_run, tmp_path):
    blank = replace_image(clip[-1], tmp_path / "blank.png", np.zeros_like(cv2.imread(clip[-1].path)))
    motion_map = load_network(str(compact_run), "cpu").predict_motion_map(
        [blank, structs.replace(clip[-1], path=blank.path)]
    )
    assert np.isfinite(motion_map.cells).all() and np.isfinite(motion_map.ego_interval_mps).all()
    assert "too little texture" in motion_map.note


def test_corrupt_or_unfinished_run_raises_specific_error(compact_run, tmp_path):
    run = shutil.copytree(compact_run, tmp_path / "run")
    (run / "model.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(ModelError, match="damaged"):
        load_network(str(run))
    (run / "model.json").unlink()
    with pytest.raises(ModelError, match="holds no model"):
        load_network(str(run))
    (run / "job.json").write_text((run / "job.json").read_text().replace('"train"', '"eval"', 1))
    with pytest.raises(UserError, match="holds scores"):
        load_network(str(run))


def test_road_before_return_is_stationary_target_unless_occluded_by_moving_object():
    batch = {
        "grid_x": torch.tensor([[0.0, 0.05, 0.8]]),
        "contact_y": torch.tensor([[0.5, -0.5, -0.5]]),
        "occlusion_radius": torch.tensor([[0.2, 0.02, 0.02]]),
        "motion": torch.tensor([[Motion.MOVING, Motion.STATIONARY, Motion.STATIONARY]]),
    }
    assert add_road_targets(batch, torch.zeros(1, 3))["is_road"].tolist() == [[True, False, True]]


def test_map_sampling_matches_grid_sample():
    cells = torch.rand(1, 2, 5, 7)
    normalized_uv = torch.rand(1, 1, 50, 2) * 1.2 - 0.1
    expected = torch.nn.functional.grid_sample(
        cells, normalized_uv * 2 - 1, padding_mode="border", align_corners=False
    )
    assert sample_bilinear(cells[0].numpy(), normalized_uv[0, 0].numpy()) == pytest.approx(
        expected[0, :, 0].numpy(), abs=1e-5
    )


def create_overconfident_predictions(seed, count=60_000):
    rng = np.random.default_rng(seed)
    is_moving = rng.random(count) < 0.12
    evidence = rng.normal(np.where(is_moving, 1.5, -1.5))  # the class-balanced logit is 3 * evidence
    moving_mps = rng.normal(0, 8, count)
    ego_mps = rng.uniform(0, 15, 2000)
    radial_mps = np.where(is_moving, moving_mps + rng.laplace(0, 2, count), rng.laplace(0, 0.05, count))
    cells = np.stack([9 * evidence - 2, moving_mps, *np.full((3, count), [[-0.5], [0], [-4]])])
    return ValidationPredictions(
        cells, radial_mps, is_moving, ego_mps + rng.normal(0, 1, 2000), np.full(2000, 0.1), ego_mps
    )


def test_calibration_makes_an_overconfident_network_cover_both_classes():
    calibration = fit_calibration(create_overconfident_predictions(0))
    held_out = create_overconfident_predictions(1)
    assert (calibration.slope, calibration.offset) == pytest.approx((1 / 3, 2 / 3), abs=0.12)
    low, high = MotionDistribution(*calibration.calibrate_cells(held_out.cells)).compute_interval_mps(
        calibration.uncertain_logit_range
    )
    covered = (low <= held_out.radial_mps) & (held_out.radial_mps <= high)
    assert [covered[held_out.is_moving].mean(), covered.mean()] == pytest.approx([0.85, 0.9], abs=0.03)
    assert calibration.ego_interval_scale * 0.1 == pytest.approx(1.645, abs=0.1)
    assert not fit_calibration(create_overconfident_predictions(0, count=30)).is_fitted
