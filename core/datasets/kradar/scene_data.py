"""Load the frames, sensor records and poses of one K-Radar sequence from its index.

The ego frame is the lidar frame. Poses come from the K-Radar repository, and are used only where they are
reliable.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from math import isnan
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.kradar.calibration import (
    build_nominal_camera,
    read_camera,
    read_radar_extrinsics,
)
from dopplerlens.core.datasets.kradar.discovery import CAMERAS, LIDAR, FileGroup
from dopplerlens.core.datasets.kradar.index import LabelIndex, Table, split_at_time_gaps
from dopplerlens.core.datasets.kradar.sequences import RADAR, Recording
from dopplerlens.core.datasets.records import (
    CameraRecord,
    Frame,
    LidarRecord,
    RadarRecord,
    Scene,
    SceneData,
    TrackAnnotations,
    build_frame_boxes,
)
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.poses import build_pose_matrix
from dopplerlens.core.geometry.velocity import compute_norms, estimate_path_velocity
from dopplerlens.core.utils.arrays import Bools, Floats, Ints
from dopplerlens.core.utils.errors import DatasetError, UserError
from dopplerlens.core.utils.files import read_user_file
from dopplerlens.core.utils.input_limits import MAX_LIST_BYTES

LINK_REPOSITORY_HINT = "Link a clone of the K-Radar repository: File → Link directory, or dopplerlens link."
_UNKNOWN_SPEED_CLAUSE = "so ego speed and velocity over ground are unknown"
_MAX_ACCELERATION_MPS2 = 10.0  # above the limit of tyre friction
_ACCELERATION_HALF_WINDOW = 2
_MAX_DROPOUT_FRAMES = 200
_DROPOUT_SPEED_CHANGE_MPS = 3.0
# The authors also flag 30, 37, 44 and 45 as stationary. Their poses are correct, so they are used.
_UNRELIABLE_POSE_REASONS = {
    **dict.fromkeys((14, 52, 53), "a tunnel"),
    **dict.fromkeys((46, 47, 49, 51), "severe weather"),
    **dict.fromkeys((16, 29, 31), "missing stretches"),
}

_IMAGE_TIME_LINE = re.compile(
    r"(\d{1,9})(?:\.png)? *, *(\d{1,11}(?:\.\d*)?)\s*$", re.MULTILINE | re.IGNORECASE
)
_MAX_LAG_US = 100_000

_NO_CALIBRATION_MESSAGE = (
    f"There is no camera calibration, so nothing is drawn on the images. {LINK_REPOSITORY_HINT}"
)
_ODOMETRY_DROPOUT_MESSAGE = (
    "The poses slip in some frames, and there ego speed and velocity over ground are unknown."
)


def read_poses(sequence: int, file_group: FileGroup | None, label_count: int, *, simulated: bool) -> Floats:
    """Return (label_count, 4, 4) `world_from_lidar`, or raise `DatasetError` with the reason."""
    if not simulated and sequence in _UNRELIABLE_POSE_REASONS:
        raise DatasetError(
            f"K-Radar flags these poses as unreliable ({_UNRELIABLE_POSE_REASONS[sequence]}), "
            f"{_UNKNOWN_SPEED_CLAUSE}."
        )
    if file_group is None:
        raise DatasetError(f"There are no poses, {_UNKNOWN_SPEED_CLAUSE}. {LINK_REPOSITORY_HINT}")
    try:
        rows = np.array(read_user_file(file_group.path, MAX_LIST_BYTES).split(), float).reshape(-1, 3, 4)
        rotations = rows[..., :3]
        if not (np.abs(rows) < 1e8).all() or not np.allclose(
            rotations @ rotations.swapaxes(1, 2), np.eye(3), atol=1e-2
        ):
            raise ValueError
    except (UserError, ValueError) as error:
        raise DatasetError(
            f"{file_group.path} is damaged, {_UNKNOWN_SPEED_CLAUSE}. Copy it again."
        ) from error
    if len(rows) != label_count:
        raise DatasetError(
            f"{file_group.path} has {len(rows):,} poses for {label_count:,} label files, "
            f"{_UNKNOWN_SPEED_CLAUSE}. Extract the whole sequence's labels."
        )
    poses = np.tile(np.eye(4), (label_count, 1, 1))
    poses[:, :3] = rows
    return poses


def compute_velocities_mps(times_us: Ints, poses: Floats) -> Floats:
    """Return the (N, 3) world-frame velocity at each pose, never differencing across a time gap."""
    times_s = (times_us - times_us[0]) * 1e-6
    segments = split_at_time_gaps(times_us)
    return np.concatenate(
        [
            estimate_path_velocity(times_s[segment], poses[segment, :3, 3], times_s[segment])
            for segment in segments
        ]
    )


def detect_odometry_dropouts(times_us: Ints, velocity_mps: Floats) -> Bools:
    """Return a mask of the frames with implausible poses, which many unflagged sequences have.

    During a dropout the odometry underestimates the speed. A dropout begins at the first frame or with an
    implausible deceleration, and ends with an implausible acceleration.
    """
    span = 2 * _ACCELERATION_HALF_WINDOW
    change_mps = velocity_mps[span:] - velocity_mps[:-span]
    duration_s = (times_us[span:] - times_us[:-span]) * 1e-6
    speeds_mps = compute_norms(velocity_mps)
    is_dropout = np.zeros(len(times_us), bool)
    dropout_start: int | None = 0
    for start in np.flatnonzero(compute_norms(change_mps) > _MAX_ACCELERATION_MPS2 * duration_s).tolist():
        is_dropout[
            max(start - _ACCELERATION_HALF_WINDOW, 0) : start + span + _ACCELERATION_HALF_WINDOW + 1
        ] = True
        speed_change_mps = speeds_mps[start + span] - speeds_mps[start]
        if speed_change_mps < -_DROPOUT_SPEED_CHANGE_MPS:
            dropout_start = start
        elif speed_change_mps > _DROPOUT_SPEED_CHANGE_MPS and dropout_start is not None:
            is_dropout[dropout_start:start] |= start - dropout_start < _MAX_DROPOUT_FRAMES
            dropout_start = None
    return is_dropout


def interpolate_poses(times_us: Ints, poses: Floats, query_times_us: Ints) -> Floats:
    """Return (N, 4, 4) poses at `query_times_us`, by linear interpolation or short extrapolation."""
    if len(times_us) < 2:
        return np.repeat(poses, len(query_times_us), axis=0)
    next_indices = np.clip(times_us.searchsorted(query_times_us), 1, len(times_us) - 1)
    fraction = (query_times_us - times_us[next_indices - 1]) / (
        times_us[next_indices] - times_us[next_indices - 1]
    )
    interpolated: Floats = poses[next_indices - 1] + fraction[:, None, None] * (
        poses[next_indices] - poses[next_indices - 1]
    )
    rotations = interpolated[:, :3, :3]
    rotations[:] = (
        1.5 * rotations - 0.5 * rotations @ rotations.swapaxes(1, 2) @ rotations
    )  # re-orthonormalise
    return interpolated


def resolve_image_times_us(
    camera: str, time_files: FileGroup | None, indices: Ints, frame_times_us: Ints, limitations: list[str]
) -> tuple[dict[int, int], list[int]]:
    """Return the timestamps by image index in time order, and each frame's image index or -1."""
    times_by_index = _read_image_times_us(camera, time_files, indices, limitations) if time_files else {}
    is_synchronized = (
        np.abs([times_by_index.get(index, -(2**60)) for index in indices.tolist()] - frame_times_us)
        <= _MAX_LAG_US
    )
    if 2 * is_synchronized.sum() > len(is_synchronized):
        next_indices = np.clip(
            frame_times_us.searchsorted(query_times_us := np.array(list(times_by_index.values()))), 1, None
        )
        neighbor_times_us = frame_times_us[
            np.clip([next_indices - 1, next_indices], 0, len(is_synchronized) - 1)
        ]
        has_pose = np.abs(neighbor_times_us - query_times_us).min(axis=0) <= _MAX_LAG_US
        times_by_index = {
            index: time_us
            for (index, time_us), keep in zip(times_by_index.items(), has_pose, strict=True)
            if keep
        }
    else:
        # Frames share an image where the camera had stopped, and then its time is unknown.
        _, inverse, counts = np.unique(indices, return_inverse=True, return_counts=True)
        is_synchronized = (counts[inverse] == 1) & (indices >= 0)
        times_by_index = dict(
            zip(indices[is_synchronized].tolist(), frame_times_us[is_synchronized].tolist(), strict=True)
        )
    return dict(sorted(times_by_index.items(), key=lambda image: image[1])), np.where(
        is_synchronized, indices, -1
    ).tolist()


def _read_image_times_us(
    camera: str, time_files: FileGroup, indices: Ints, limitations: list[str]
) -> dict[int, int]:
    path = (
        time_files.path / f"{camera if camera == 'cam-front' else 'cam-left'}.txt"
    )  # the other 3 are in sync
    times_by_index = {}
    with suppress(UserError):
        lines = _IMAGE_TIME_LINE.findall(read_user_file(path, MAX_LIST_BYTES))
        times_by_index = {int(index): round(float(time_s) * 1e6) for index, time_s in lines}
    requested_indices = set(indices[indices >= 0].tolist())
    if path.exists() and 2 * len(requested_indices & times_by_index.keys()) < len(requested_indices):
        limitations.append(f"{path} lacks most images, so they take their frames' times. Extract it again.")
    return times_by_index


class _EgoTrajectory(NamedTuple):
    clock_us: Ints
    poses: Floats
    is_velocity_unknown: Bools  # the frames without a velocity
    has_poses: bool

    def compute_velocity_mps(self, world_from_sensor: Floats) -> Floats:
        return np.where(
            self.is_velocity_unknown[:, None],
            np.nan,
            compute_velocities_mps(self.clock_us, world_from_sensor),
        )


def get_sensor_files(root: Path, recording: Recording, sensor: str) -> FileGroup:
    """Return the file group of `sensor`, or one at the default path if the recording has none."""
    number = recording.number
    if sensor in recording.file_groups:
        return recording.file_groups[sensor]
    if sensor == RADAR:
        return FileGroup(number, "rpc", root / "pc1p" / str(number), "rpc_", ".npy")
    sequence_directory = root if root.name == str(number) else root / str(number)
    return FileGroup(
        number, sensor, sequence_directory / sensor, f"{sensor}_", ".pcd" if sensor == LIDAR else ".png"
    )


def get_file_indices(table: Table, sensor: str) -> Table:
    return table[{RADAR: "radar", LIDAR: "lidar", CAMERAS[0]: "front"}.get(sensor, "sides")]


def load_scene_data(
    root: Path,
    scene: Scene,
    recording: Recording,
    sensors: Collection[str],
    limitations: list[str],
    *,
    boxes: bool,
) -> SceneData:
    """Load one sequence. The front camera and the radar are loaded regardless of `sensors`."""
    table = recording.labels.load_frames()
    times_us = table["timestamp_us"].tolist()
    trajectory = _load_ego_trajectory(recording, table, limitations)

    def get_file_paths(sensor: str) -> list[str]:
        return get_sensor_files(root, recording, sensor).get_file_paths(
            get_file_indices(table, sensor).tolist()
        )

    world_from_radar = trajectory.poses @ read_radar_extrinsics(
        recording.file_groups.get("radar offset"), limitations
    )
    velocity_mps = trajectory.compute_velocity_mps(world_from_radar)
    radar_records = list(
        map(RadarRecord, repeat(RADAR), times_us, get_file_paths(RADAR), world_from_radar, velocity_mps)
    )
    history: dict[str, list[CameraRecord]] = {}
    records_by_frame: list[dict[str, CameraRecord]] = [{} for _ in times_us]
    for name in (name for name in CAMERAS if name in sensors or name == CAMERAS[0]):
        by_index, image_indices = _build_camera_records(
            get_sensor_files(root, recording, name), recording, table, trajectory.poses, limitations
        )
        history[name] = list(by_index.values())
        for frame_records, index in zip(records_by_frame, image_indices, strict=True):
            if index >= 0:
                frame_records[name] = by_index[index]
    frames = map(
        Frame,
        [f"{scene.name}/{index:05}" for index in table["radar"].tolist()],
        repeat(scene.name),
        range(len(table)),
        times_us,
        trajectory.poses,
        [
            None if isnan(speed) else speed
            for speed in compute_norms(trajectory.compute_velocity_mps(trajectory.poses)).tolist()
        ],
        records_by_frame,
        [{RADAR: radar_record} for radar_record in radar_records],
        _build_boxes(recording.labels, times_us, trajectory) if boxes else repeat(None),
        map(LidarRecord, get_file_paths(LIDAR), trajectory.poses) if LIDAR in sensors else repeat(None),
    )
    unique_limitations = tuple(dict.fromkeys(limitations))
    return SceneData(
        scene,
        list(frames),
        history,
        {RADAR: radar_records},
        has_poses=trajectory.has_poses,
        limitations=unique_limitations,
    )


def _load_ego_trajectory(recording: Recording, table: Table, limitations: list[str]) -> _EgoTrajectory:
    clock_us = recording.get_clock_us(table)
    file_count = recording.labels.summary.file_count
    simulated = recording.simulated
    try:
        poses = read_poses(
            recording.number, recording.file_groups.get("poses"), file_count, simulated=simulated
        )
    except DatasetError as error:
        limitations.append(str(error))
        return _EgoTrajectory(
            clock_us, np.tile(np.eye(4), (len(table), 1, 1)), np.ones(len(table), bool), False
        )
    poses = poses[table["line"]]
    is_dropout = detect_odometry_dropouts(clock_us, compute_velocities_mps(clock_us, poses)) & (not simulated)
    if is_dropout.any():
        limitations.append(_ODOMETRY_DROPOUT_MESSAGE)
    return _EgoTrajectory(clock_us, poses, is_dropout, True)


def _build_camera_records(
    images: FileGroup, recording: Recording, table: Table, poses: Floats, limitations: list[str]
) -> tuple[dict[int, CameraRecord], list[int]]:
    """Return a camera's records by image index, and each frame's image index or -1."""
    name = images.kind
    times_us = table["timestamp_us"]
    camera, ego_from_camera = build_nominal_camera(name)
    try:
        if "calibration" not in recording.file_groups:
            raise DatasetError(_NO_CALIBRATION_MESSAGE)
        camera, ego_from_camera = read_camera(recording.file_groups["calibration"], name)
    except DatasetError as error:
        limitations.append(str(error))
    times_by_index, image_indices = resolve_image_times_us(
        name, recording.file_groups.get("camera times"), get_file_indices(table, name), times_us, limitations
    )
    world_from_camera = (
        interpolate_poses(times_us, poses, np.array(list(times_by_index.values()), np.int64))
        @ ego_from_camera
    )
    camera_records = map(
        CameraRecord,
        repeat(name),
        times_by_index.values(),
        images.get_file_paths(times_by_index),
        world_from_camera,
        repeat(camera),
    )
    return dict(zip(times_by_index, camera_records, strict=True)), image_indices


def _build_boxes(labels: LabelIndex, times_us: list[int], trajectory: _EgoTrajectory) -> list[Boxes]:
    rows, tracks, categories = labels.load_boxes()
    half_yaw_rad = np.radians(rows["box"][:, 3]) / 2
    zeros = np.zeros(len(rows))
    rotation_wxyz = np.column_stack([np.cos(half_yaw_rad), zeros, zeros, np.sin(half_yaw_rad)])
    ego_from_box = build_pose_matrix(rows["box"][:, :3], rotation_wxyz)
    annotations = TrackAnnotations(
        rows["frame"],
        tracks[rows["track"]],
        categories[rows["category"]],
        trajectory.poses[rows["frame"]] @ ego_from_box,
        2 * np.abs(rows["box"][:, 4:]),
        radar_visible=rows["visible"] if labels.summary.version.endswith(".1") else None,
    )
    boxes = build_frame_boxes(annotations, trajectory.clock_us, has_poses=trajectory.has_poses)
    if trajectory.has_poses and trajectory.is_velocity_unknown.any():
        # The tracks still give relative velocity during an odometry dropout.
        ego_frame_boxes = build_frame_boxes(
            structs.replace(annotations, world_from_box=ego_from_box), trajectory.clock_us, has_poses=False
        )
        for index in np.flatnonzero(trajectory.is_velocity_unknown):
            ego_relative_mps = ego_frame_boxes[index].relative_mps
            assert ego_relative_mps is not None
            relative_mps = ego_relative_mps @ trajectory.poses[index, :3, :3].T
            boxes[index] = replace(
                boxes[index], velocity_mps=relative_mps * np.nan, relative_mps=relative_mps
            )
    return [
        frame_boxes if frame_boxes.timestamp_us == time_us else replace(frame_boxes, timestamp_us=time_us)
        for frame_boxes, time_us in zip(boxes, times_us, strict=True)
    ]
