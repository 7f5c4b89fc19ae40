"""The written dataset, read with nuscenes-devkit and compared with its own boxes, poses and truth."""

import csv
import json
from collections import Counter, defaultdict
from dataclasses import fields, replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from nuscenes.nuscenes import NuScenes
from nuscenes.utils.data_classes import RadarPointCloud
from nuscenes.utils.geometry_utils import transform_matrix, view_points
from pyquaternion import Quaternion

from dopplerlens.core.simulator import simulate_nuscenes
from dopplerlens.core.simulator.nuscenes.radar_files import encode_radar_file
from dopplerlens.core.simulator.sensors.radar import Radar
from dopplerlens.core.simulator.sensors.rig import RADAR_MOUNTS
from dopplerlens.core.simulator.world.drive import DriveKey, plan_drive

ALL_STATES = {"invalid_states": range(18), "dynprop_states": range(8), "ambig_states": range(5)}


@pytest.fixture(scope="module")
def nusc(tmp_path_factory):
    root = tmp_path_factory.mktemp("simulated") / "data"
    simulate_nuscenes(root, scenes=5, seed=0, seconds=2, image_width=160)
    return NuScenes("v1.0-mini", str(root), verbose=False)


@pytest.fixture(scope="module")
def truth(nusc):
    """The rows of returns.csv by frame and radar."""
    rows = defaultdict(list)
    for row in read_csv(nusc, "returns.csv"):
        rows[row["frame"], row["radar"]].append(row)
    return rows


def read_csv(nusc, name):
    with Path(nusc.dataroot, "truth", name).open(newline="") as file:
        return list(csv.DictReader(file))


def get_sample_data(nusc, frame, channel):
    return nusc.get("sample_data", nusc.get("sample", frame)["data"][channel])


def read_radar_points(nusc, data):
    return RadarPointCloud.from_file(f"{nusc.dataroot}/{data['filename']}", **ALL_STATES).points


def compute_world_from_sensor(nusc, data):
    ego, mount = (nusc.get(table, data[f"{table}_token"]) for table in ("ego_pose", "calibrated_sensor"))
    world_from_ego, ego_from_sensor = (
        transform_matrix(row["translation"], Quaternion(row["rotation"])) for row in (ego, mount)
    )
    return world_from_ego @ ego_from_sensor


def compute_radial_speed(points, first_row):
    return (points[first_row : first_row + 2] * points[:2]).sum(axis=0) / np.hypot(*points[:2])


def parse_float_column(rows, column):
    return np.array([float(row[column] or "nan") for row in rows])


def test_scenes_are_marked_and_cycle_through_the_weathers(nusc):
    assert [scene["name"] for scene in nusc.scene] == [f"sim-0-000{index}" for index in range(5)]
    assert {(log["vehicle"], log["location"]) for log in nusc.log} == {("simulator", "simulated")}
    for scene, weather in zip(nusc.scene, [None, "night", "rain", "fog", "snow"], strict=True):
        assert scene["description"].startswith("Simulated")
        named_weathers = [
            word for word in ("night", "rain", "fog", "snow") if word in scene["description"].lower()
        ]
        assert named_weathers == ([weather] if weather else [])


def test_every_file_exists_and_links_are_bidirectional(nusc):
    assert len(nusc.sample) == 20
    assert all(len(sample["data"]) == 6 for sample in nusc.sample)
    assert all(Path(nusc.dataroot, data["filename"]).is_file() for data in nusc.sample_data)
    for table in ("sample", "sample_data", "sample_annotation"):
        for row in getattr(nusc, table):
            assert not row["next"] or nusc.get(table, row["next"])["prev"] == row["token"]
    camera = get_sample_data(nusc, nusc.sample[0]["token"], "CAM_FRONT")
    assert cv2.imread(f"{nusc.dataroot}/{camera['filename']}").shape == (camera["height"], camera["width"], 3)
    assert (camera["width"], camera["height"]) == (160, 90)


def test_radar_timestamps_are_independent_of_the_camera(nusc):
    radars = [get_sample_data(nusc, sample["token"], "RADAR_FRONT") for sample in nusc.sample]
    cameras = [get_sample_data(nusc, sample["token"], "CAM_FRONT") for sample in nusc.sample]
    lags_us = [
        radar["timestamp"] - camera["timestamp"] for radar, camera in zip(radars, cameras, strict=True)
    ]
    assert -5_000 < min(lags_us) < 20_000 < 50_000 < max(lags_us) < 73_000
    gaps_us = [
        nusc.get("sample_data", radar["next"])["timestamp"] - radar["timestamp"]
        for radar in radars
        if radar["next"]
    ]
    assert gaps_us == pytest.approx([75_000] * len(gaps_us), abs=1000)


def test_the_default_mask_drops_about_half_of_a_realistic_sweep(nusc):
    radars = [get_sample_data(nusc, sample["token"], "RADAR_FRONT") for sample in nusc.sample]
    sweeps = [read_radar_points(nusc, radar) for radar in radars]
    valid_count = sum(
        RadarPointCloud.from_file(f"{nusc.dataroot}/{radar['filename']}").nbr_points() for radar in radars
    )
    points = np.hstack(sweeps)
    assert all(50 <= sweep.shape[1] <= 125 for sweep in sweeps)
    assert 0.35 < valid_count / points.shape[1] < 0.65
    assert not points[2].any()
    assert points[8] * points[1] - points[9] * points[0] == pytest.approx(0, abs=1e-3)


def test_doppler_recovers_the_radar_velocity(nusc):
    for data in nusc.sample_data:
        if data["sensor_modality"] == "radar" and data["is_key_frame"] and data["prev"] and data["next"]:
            before, after = (nusc.get("sample_data", data[link]) for link in ("prev", "next"))
            moved_m = (compute_world_from_sensor(nusc, after) - compute_world_from_sensor(nusc, before))[
                :3, 3
            ]
            sensor_mps = moved_m / (after["timestamp"] - before["timestamp"]) * 1e6
            points = read_radar_points(nusc, data)
            direction = compute_world_from_sensor(nusc, data)[:3, :2] @ (points[:2] / np.hypot(*points[:2]))
            assert compute_radial_speed(points, 8) - compute_radial_speed(points, 6) == pytest.approx(
                sensor_mps @ direction, abs=0.08
            )


def test_doppler_agrees_with_the_boxes_and_the_truth(nusc, truth):
    box_errors_mps = []
    noise_mps = []
    for (frame, channel), rows in truth.items():
        data = get_sample_data(nusc, frame, channel)
        sample = nusc.get("sample", frame)
        points = read_radar_points(nusc, data)
        pose = compute_world_from_sensor(nusc, data)
        assert [int(row["row"]) for row in rows] == list(range(points.shape[1]))
        noise_mps += list(compute_radial_speed(points, 8) - parse_float_column(rows, "radial_ground_mps"))
        boxes = {nusc.get("sample_annotation", box)["instance_token"]: box for box in sample["anns"]}
        for row, point, measured_mps in zip(rows, points.T, compute_radial_speed(points, 8), strict=True):
            if row["track"] and sample["prev"] and sample["next"]:
                velocity_mps = nusc.box_velocity(boxes[row["track"]])
                if np.linalg.norm(velocity_mps) > 3:
                    direction = pose[:3, :2] @ point[:2] / np.hypot(*point[:2])
                    box_errors_mps.append(abs(measured_mps - velocity_mps @ direction))
    assert len(box_errors_mps) > 100
    assert np.percentile(box_errors_mps, 90) < 0.5
    assert 0.05 < np.nanstd(noise_mps) < 0.3


def test_occluded_returns_contradict_the_image_and_direct_returns_rarely_do(truth):
    rows = [
        row for (_, channel), sweep_rows in truth.items() if channel == "RADAR_FRONT" for row in sweep_rows
    ]
    kinds = np.array([row["kind"] for row in rows])
    true_mps = parse_float_column(rows, "radial_ground_mps")
    visible_mps = parse_float_column(rows, "seen_radial_ground_mps")
    assert min(Counter(kinds)[kind] for kind in ("direct", "hidden", "ghost", "clutter")) > 20
    assert (np.isnan(true_mps) == np.isin(kinds, ["ghost", "clutter"])).all()
    is_wrong = abs(true_mps - visible_mps) > 1
    assert is_wrong[(kinds == "direct") & np.isfinite(visible_mps)].mean() < 0.1
    assert is_wrong[(kinds == "hidden") & np.isfinite(visible_mps)].mean() > 0.25


def test_visible_surface_velocity_is_known_only_inside_the_image(nusc, truth):
    for (frame, channel), rows in truth.items():
        radar = get_sample_data(nusc, frame, channel)
        camera = get_sample_data(nusc, frame, "CAM_FRONT")
        pose = np.linalg.inv(compute_world_from_sensor(nusc, camera)) @ compute_world_from_sensor(nusc, radar)
        points_m = pose[:3, :3] @ read_radar_points(nusc, radar)[:3] + pose[:3, 3:]
        intrinsics = nusc.get("calibrated_sensor", camera["calibrated_sensor_token"])["camera_intrinsic"]
        u, v, _ = view_points(points_m, np.array(intrinsics), normalize=True)
        is_in_image = (points_m[2] > 1) & (u > 1) & (u < 159) & (v > 1) & (v < 89)
        assert (np.isfinite(parse_float_column(rows, "seen_radial_ground_mps")) == is_in_image).all()


def test_true_ego_speed_agrees_with_the_can_bus(nusc):
    frames = read_csv(nusc, "frames.csv")
    assert [row["frame"] for row in frames] == [sample["token"] for sample in nusc.sample]
    for row in frames:
        scene = nusc.get("scene", nusc.get("sample", row["frame"])["scene_token"])
        can_bus_rows = json.loads(Path(nusc.dataroot, "can_bus", f"{scene['name']}_pose.json").read_text())
        time_us = get_sample_data(nusc, row["frame"], "CAM_FRONT")["timestamp"]
        speed_mps = np.interp(
            time_us, [pose["utime"] for pose in can_bus_rows], [pose["vel"][0] for pose in can_bus_rows]
        )
        assert float(row["ego_speed_mps"]) == pytest.approx(speed_mps, abs=0.01)


def test_an_empty_sweep_is_written_as_one_nan_point(tmp_path):
    sweep = Radar(plan_drive(DriveKey(0, 0, 1.0))).simulate_sweep(RADAR_MOUNTS[0], 500_000)
    columns = {field.name: getattr(sweep, field.name) for field in fields(sweep)}
    empty = replace(
        sweep, **{name: values[:0] for name, values in columns.items() if hasattr(values, "__len__")}
    )
    path = tmp_path / "empty.pcd"
    path.write_bytes(encode_radar_file(empty, np.random.default_rng(0)))
    assert b"POINTS 1\n" in path.read_bytes()
    assert RadarPointCloud.from_file(str(path), **ALL_STATES).nbr_points() == 0
