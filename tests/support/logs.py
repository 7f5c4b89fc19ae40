"""Write logs in the plain directory layout, from a synthetic world or from another dataset's scene."""

import csv
import json

import numpy as np
from scipy.spatial.transform import Rotation

from dopplerlens.core import open_project
from dopplerlens.core.geometry.poses import invert_pose

CAMERA = {
    "vehicle_from_sensor": [[0, 0, 1, 1.5], [-1, 0, 0, 0], [0, -1, 0, 1.4], [0, 0, 0, 1]],
    "intrinsics": [[100, 0, 80], [0, 100, 45], [0, 0, 1]],
    "width": 160,
    "height": 90,
}
RADAR = {
    "vehicle_from_sensor": [[1, 0, 0, 3.5], [0, 1, 0, 0], [0, 0, 1, 0.5], [0, 0, 0, 1]],
    "doppler_positive": "receding",
}
POINT_COLUMNS = ["x_m", "y_m", "z_m", "doppler_mps"]
POSE_COLUMNS = ["x_m", "y_m", "z_m", "qx", "qy", "qz", "qw"]
SIZE_COLUMNS = ["length_m", "width_m", "height_m"]
START_US = 1_700_000_000_000_000
CAR_MPS = 6.0


def write_csv(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def write_calibration(directory, camera=None, radar=None, **overrides):
    rig = {"cameras": {"camera": CAMERA | (camera or {})}, "radars": {"radar": RADAR | (radar or {})}}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "calibration.json").write_text(json.dumps({"format": 1} | rig | overrides))


def write_log(
    directory, frames=20, speed_mps=10.0, turn_radps=0.0, poses=False, tracks=True, seed=0, start_us=START_US
):
    """Write a 10 Hz log of an ego vehicle that drives among 30 static poles.

    Row 0 of each sweep is a car that moves along the world's x axis at `CAR_MPS`.
    """
    rng = np.random.default_rng(seed)
    pole_positions = rng.uniform(20, 90, 30) + 1j * rng.uniform(-25, 25, 30)
    timestamp_rows = []
    pose_rows = []
    boxes = []
    for index in range(frames):
        time_s = index / 10
        time_us = start_us + index * 100_000
        heading = np.exp(1j * turn_radps * time_s)
        ego_position = speed_mps * ((heading - 1) / (1j * turn_radps) if turn_radps else time_s + 0j)
        car_position = 40 + CAR_MPS * time_s + 2j
        radar_positions = (np.append(car_position, pole_positions) - ego_position) / heading - 3.5
        velocity = np.append(CAR_MPS, 0 * pole_positions) / heading - (speed_mps + 3.5j * turn_radps)
        doppler = (velocity * radar_positions.conj()).real / np.abs(radar_positions)
        points = np.column_stack(
            [radar_positions.real, radar_positions.imag, np.zeros(len(radar_positions)), doppler]
        )
        write_csv(directory / f"radar/{index:04d}.csv", POINT_COLUMNS, points.round(4).tolist())
        timestamp_rows += [(f"radar/{index:04d}.csv", time_us), (f"camera/{index:04d}.jpg", time_us)]
        pose_rows.append((time_us, ego_position.real, ego_position.imag, turn_radps * time_s))
        boxes.append(
            (
                time_us,
                "7",
                "Car",
                radar_positions[0].real + 3.5,
                radar_positions[0].imag,
                0.7,
                -turn_radps * time_s,
                4,
                2,
                1.4,
            )
        )
    write_calibration(directory)
    write_csv(directory / "timestamps.csv", ["file", "time_us"], timestamp_rows)
    if poses:
        write_csv(directory / "poses.csv", ["time_us", "x_m", "y_m", "yaw_rad"], pose_rows)
    if tracks:
        header = ["time_us", "track", "category", "x_m", "y_m", "z_m", "yaw_rad", *SIZE_COLUMNS]
        write_csv(directory / "tracks.csv", header, boxes)
    return directory


def _flatten_pose(pose):
    return [*pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()]


def write_scene_as_log(dataset, scene_data, directory, poses):
    """Write every sweep of the first radar as a frame with no image file."""
    radar_records = scene_data.radar_records[dataset.radars[0]]
    frame = scene_data.frames[0]

    # SceneData stores no extrinsics, so derive them from the frame with the least radar-camera time offset.
    def get_offset_us(keyframe):
        return abs(keyframe.radar_records[radar_records[0].sensor].timestamp_us - keyframe.timestamp_us)

    for candidate in scene_data.frames:
        frame = min(frame, candidate, key=get_offset_us)
    ego_from_radar = (
        invert_pose(frame.world_from_ego) @ frame.radar_records[radar_records[0].sensor].world_from_radar
    )
    write_calibration(directory, radar={"vehicle_from_sensor": ego_from_radar.tolist()})
    timestamp_rows = []
    pose_rows = []
    for index, radar_record in enumerate(radar_records):
        sweep = dataset.read_sweep(radar_record)
        points = np.column_stack([sweep.xyz_m, sweep.radial_relative_mps])
        write_csv(directory / f"radar/{index}.csv", POINT_COLUMNS, points.tolist())
        timestamp_rows += [
            (f"radar/{index}.csv", radar_record.timestamp_us),
            (f"camera/{index}.jpg", radar_record.timestamp_us),
        ]
        pose_rows.append(
            [
                radar_record.timestamp_us,
                *_flatten_pose(radar_record.world_from_radar @ invert_pose(ego_from_radar)),
            ]
        )
    write_csv(directory / "timestamps.csv", ["file", "time_us"], timestamp_rows)
    if poses:
        write_csv(directory / "poses.csv", ["time_us", *POSE_COLUMNS], pose_rows)
    boxes = [
        [
            keyframe.timestamp_us,
            track,
            category,
            *_flatten_pose(invert_pose(keyframe.world_from_ego) @ pose),
            *size,
        ]
        for keyframe in scene_data.frames
        for frame_boxes in [keyframe.boxes.extrapolate_to(keyframe.timestamp_us)]
        for track, category, pose, size in zip(
            frame_boxes.tracks,
            frame_boxes.categories,
            frame_boxes.world_from_box,
            frame_boxes.size_m,
            strict=True,
        )
    ]
    write_csv(directory / "tracks.csv", ["time_us", "track", "category", *POSE_COLUMNS, *SIZE_COLUMNS], boxes)


def open_log_scene(directory):
    """Return a log's dataset and the `SceneData` of its first scene."""
    dataset = open_project(directory).dataset
    return dataset, next(dataset.drives(dataset.scenes))


def edit_text(path, edit):
    path.write_text(edit(path.read_text("utf-8")), "utf-8")


def edit_points(log, convert):
    """Replace each sweep's (N, 4) array of `POINT_COLUMNS` with `convert(array)`, and return `log`."""
    for path in log.glob("radar/*.csv"):
        write_csv(path, POINT_COLUMNS, convert(np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2)).tolist())
    return log
