import json

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.log_edits import edit_rows
from support.logs import (
    CAMERA,
    CAR_MPS,
    POINT_COLUMNS,
    RADAR,
    START_US,
    write_calibration,
    write_csv,
    write_log,
)
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import open_project
from dopplerlens.core.datasets.validation.offsets import estimate_offsets
from dopplerlens.core.geometry.poses import invert_pose, transform_points

TIMES_S = np.arange(70) / 10
_PATH_TIMES_S = np.arange(-1, 8, 0.001)
_SPEEDS_MPS = 9 + 2 * np.sin(_PATH_TIMES_S)
_YAWS_RAD = 0.15 * np.sin(1.3 * _PATH_TIMES_S)
_POSITIONS_M = np.cumsum(_SPEEDS_MPS * np.exp(1j * _YAWS_RAD)) / 1000


def get_world_from_ego(time_s):
    index = round((time_s + 1) * 1000)
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("z", _YAWS_RAD[index]).as_matrix()
    pose[:2, 3] = _POSITIONS_M[index].real, _POSITIONS_M[index].imag
    return pose


def turn_mount(config, yaw_deg):
    mount = np.array(config["vehicle_from_sensor"], float)
    mount[:3, :3] = Rotation.from_euler("z", yaw_deg, degrees=True).as_matrix() @ mount[:3, :3]
    return mount


def write_winding_log(log, radar_yaw_deg=0.0, radar_time_s=0.0, camera_yaw_deg=0.0, camera_time_s=0.0):
    """Write a drive through a cloud of bright spots, with sensors that need the given corrections."""
    spots_m = np.random.default_rng(0).uniform((10, -25, 0), (120, 25, 8), (900, 3))
    intrinsics = np.array([[300, 0, 200], [0, 300, 100], [0, 0, 1]])
    write_calibration(log, camera={"intrinsics": intrinsics.tolist(), "width": 400, "height": 200})
    (log / "camera").mkdir()
    timestamp_rows, pose_rows = [], []
    for index, time_s in enumerate(TIMES_S):
        before_m, xyz_m, after_m = (
            transform_points(
                invert_pose(
                    get_world_from_ego(time_s + radar_time_s + step_s) @ turn_mount(RADAR, radar_yaw_deg)
                ),
                spots_m[:60] * (1, 1, 0),
            )
            for step_s in (-0.01, 0, 0.01)
        )
        doppler_mps = (np.linalg.norm(after_m, axis=1) - np.linalg.norm(before_m, axis=1)) / 0.02
        write_csv(log / f"radar/{index}.csv", POINT_COLUMNS, np.column_stack([xyz_m, doppler_mps]).tolist())
        world_from_camera = get_world_from_ego(time_s + camera_time_s) @ turn_mount(CAMERA, -camera_yaw_deg)
        uvw = transform_points(invert_pose(world_from_camera), spots_m) @ intrinsics.T
        image = np.zeros((200, 400), np.uint8)
        for u, v, depth_m in uvw[(uvw[:, 2] > 3) & (index % 2 == 0)]:
            cv2.circle(image, (round(16 * u / depth_m), round(16 * v / depth_m)), 20, 255, -1, cv2.LINE_AA, 4)
        cv2.imwrite(log / f"camera/{index}.png", cv2.GaussianBlur(image, (5, 5), 1))
        time_us = START_US + index * 100_000
        timestamp_rows += [(f"radar/{index}.csv", time_us), (f"camera/{index}.png", time_us)]
        pose = get_world_from_ego(time_s)
        pose_rows.append((time_us, *pose[:2, 3], np.arctan2(pose[1, 0], pose[0, 0])))
    write_csv(log / "timestamps.csv", ["file", "time_us"], timestamp_rows)
    write_csv(log / "poses.csv", ["time_us", "x_m", "y_m", "yaw_rad"], pose_rows)
    return log


def test_offsets_of_both_sensors_are_recovered_and_stored(tmp_path):
    planted = {"radar_yaw_deg": -2.5, "radar_time_s": 0.09, "camera_yaw_deg": 1.5, "camera_time_s": -0.06}
    log = write_winding_log(tmp_path / "log", **planted)
    for expected in (planted, dict.fromkeys(planted, 0)):
        result = CliRunner().invoke(
            app, ["validate", str(log), "--offsets", "--fix", "--json"], catch_exceptions=False
        )
        offsets = json.loads(result.stdout)["offsets"]
        for name, value in expected.items():
            assert offsets[name]["value"] == pytest.approx(value, abs=0.3 if "yaw" in name else 0.02), name


def test_time_offset_is_unknown_at_constant_velocity(tmp_path):
    project = open_project(write_log(tmp_path / "log", frames=50, poses=True, tracks=False))
    offsets = project.estimate_offsets(project.dataset.scenes[0], "camera")
    assert offsets.radar_yaw_deg.value == pytest.approx(0, abs=0.01)
    assert (offsets.radar_time_s, offsets.camera_yaw_deg, offsets.camera_time_s) == (None, None, None)


def test_boxes_give_the_time_offset_at_constant_velocity(tmp_path):
    log = write_log(tmp_path / "log", frames=50, poses=True)
    rows = []
    for index in range(50):  # the car is a point on its box's rear face, and a parked box has pole 0 there
        _, pole, *_ = np.loadtxt(log / f"radar/{index:04d}.csv", delimiter=",", skiprows=1)
        time_us = START_US + index * 100_000 + 70_000
        rows.append([time_us, "car", "car", 42 + (CAR_MPS - 10) * index / 10, 2, 0.7, 0, 4, 2, 1.4])
        rows.append([time_us, "parked", "car", pole[0] + 5.5, pole[1], 0.7, 0, 4, 2, 1.4])
    write_csv(
        log / "tracks.csv",
        ["time_us", "track", "category", "x_m", "y_m", "z_m", "yaw_rad", "length_m", "width_m", "height_m"],
        rows,
    )
    edit_rows(log / "poses.csv", lambda row: row | {"time_us": int(row["time_us"]) + 70_000})
    project = open_project(log)
    assert project.estimate_offsets(project.dataset.scenes[0], "camera").time_s == pytest.approx(
        0.07, abs=0.01
    )


def test_masks_give_the_offsets_of_a_standing_vehicle(tmp_path):
    log = write_log(tmp_path / "log", frames=60, speed_mps=0, poses=True, tracks=False)
    velocities_mps = np.array([[4.0, 0, 0], [-6, 0, 0]])

    def get_cars_m(time_s):
        return np.array([[12.0, -4, 0], [55, 5, 0]]) + velocities_mps * time_s

    for index in range(60):
        xyz_m = get_cars_m(index / 10 + 0.08) - (3.5, 0, 0)
        doppler_mps = (xyz_m * velocities_mps).sum(axis=1) / np.linalg.norm(xyz_m, axis=1)
        write_csv(
            log / f"radar/{index:04d}.csv", POINT_COLUMNS, np.column_stack([xyz_m, doppler_mps]).tolist()
        )

    def read_mask_bounds(record):
        feet_m = transform_points(
            invert_pose(turn_mount(CAMERA, -2)), get_cars_m((record.timestamp_us - START_US) / 1e6)
        )
        corners_uv = (
            record.camera.project_points(feet_m + offset_m) for offset_m in ((-0.9, -1.5, 0), (0.9, 0, 0))
        )
        return np.hstack(list(corners_uv))

    dataset = open_project(log).dataset
    offsets = estimate_offsets(dataset, dataset.scenes, "camera", "radar", read_mask_bounds)
    assert (offsets.yaw_deg, offsets.time_s) == (pytest.approx(2, abs=0.1), pytest.approx(0.08, abs=0.02))
