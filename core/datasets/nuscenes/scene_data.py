"""Load the frames, sensor records and boxes of a batch of scenes from the Parquet index."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.datasets.logs.trajectories import Trajectory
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
from dopplerlens.core.datasets.sensor_settings import (
    QuaternionOrder,
    Rig,
    reorder_box_quaternions,
    reorder_quaternions,
)
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.camera import Camera, create_camera
from dopplerlens.core.geometry.poses import build_pose_matrix
from dopplerlens.core.geometry.velocity import Motion, estimate_path_velocity
from dopplerlens.core.utils.arrays import Bools, Floats, Ints
from dopplerlens.core.utils.database import Connection, to_sql_literal
from dopplerlens.core.utils.errors import DatasetError

Columns = Mapping[str, NDArray[Any]]

_MOVING_ATTRIBUTES = ("vehicle.moving", "pedestrian.moving")
_STATIONARY_ATTRIBUTES = (
    "vehicle.parked",
    "vehicle.stopped",
    "pedestrian.standing",
    "pedestrian.sitting_lying_down",
)

_CAPTURES_QUERY = """
    SELECT * EXCLUDE (pose) FROM (
        SELECT * EXCLUDE (file_row_number) FROM ego_pose WHERE file_row_number BETWEEN {rows[0]} AND {rows[1]}
    ) JOIN (
        SELECT * EXCLUDE (file_row_number), file_row_number AS record FROM sample_data
        WHERE {frames} AND calibration IN (SELECT calibration FROM calibrations WHERE channel IN ({sensors}))
    ) USING (pose) ORDER BY frame"""
_POSE_ROWS_QUERY = (
    "SELECT coalesce(min(first_row), 0), coalesce(max(last_row), 0) FROM pose_rows WHERE {frames}"
)
_BOXES_QUERY = "FROM sample_annotation WHERE {frames} ORDER BY frame"


def build_poses(rows: Columns, order: QuaternionOrder | None = None) -> Floats:
    """Return the (N, 4, 4) poses of `rows`, whose rotations are stored in `order`."""
    return build_pose_matrix(_get_translations(rows), reorder_quaternions(_get_quaternions(rows), order))


def _get_translations(rows: Columns) -> Floats:
    return np.column_stack([rows[key] for key in ("x", "y", "z")])


def _get_quaternions(rows: Columns) -> Floats:
    return np.column_stack([rows[key] for key in ("qw", "qx", "qy", "qz")])


def convert_annotations(rows: Columns, frame_times_us: Ints) -> list[Boxes]:
    """Return each frame's boxes. `rows` are ordered by track and time, with scene-relative `frame`."""
    codes = dict.fromkeys(_MOVING_ATTRIBUTES, Motion.MOVING) | dict.fromkeys(
        _STATIONARY_ATTRIBUTES, Motion.STATIONARY
    )
    if ((rows["track"][1:] == rows["track"][:-1]) & (np.diff(frame_times_us[rows["frame"]]) == 0)).any():
        raise DatasetError("sample_annotation.json lists an instance twice in one sample.")
    annotations = TrackAnnotations(
        frame=rows["frame"],
        track=rows["track"],
        category=rows["category"],
        world_from_box=build_pose_matrix(
            _get_translations(rows), reorder_box_quaternions(_get_quaternions(rows))
        ),
        size_m=np.column_stack([rows["length"], rows["width"], rows["height"]]),
        motion=np.array([codes.get(name, Motion.UNKNOWN) for name in rows["attribute"]], np.int8),
        mostly_hidden=rows["mostly_hidden"],
    )
    return build_frame_boxes(annotations, frame_times_us)


def load_scene_batch(
    database: Connection,
    root: Path,
    first_frames: Mapping[Scene, int],
    sensors: Collection[str],
    reference_sensors: list[str],
    with_boxes: bool,
    rig: Rig,
) -> Iterator[SceneData]:
    """Load the scenes in `first_frames` with one query per table.

    The poses of `reference_sensors` define the ego trajectory, and the first defines the frame timestamps.
    """
    spans = {scene: (first, first + scene.frame_count) for scene, first in first_frames.items()}
    frame_condition = " OR ".join(f"frame BETWEEN {first} AND {stop - 1}" for first, stop in spans.values())
    # The outer range lets DuckDB skip row groups.
    frame_condition = (
        f"frame BETWEEN {min(spans.values())[0]} AND {max(spans.values())[1]} AND ({frame_condition})"
    )
    names = ", ".join(map(to_sql_literal, {*sensors, *reference_sensors}))
    frames = database.execute(f"FROM frames WHERE {frame_condition} ORDER BY frame").fetchnumpy()
    pose_rows = database.execute(_POSE_ROWS_QUERY.format(frames=frame_condition)).fetchone()
    captures = database.execute(
        _CAPTURES_QUERY.format(frames=frame_condition, sensors=names, rows=pose_rows)
    ).fetchnumpy()
    if len(np.unique(captures["record"])) < len(captures["record"]):
        raise DatasetError("ego_pose.json holds a token twice. Extract the metadata archive again.")
    annotations = (
        database.execute(_BOXES_QUERY.format(frames=frame_condition)).fetchnumpy() if with_boxes else None
    )
    calibration_ids = ", ".join(map(str, [-1, *np.unique(captures["calibration"])]))
    calibrations = database.execute(
        f"FROM calibrations WHERE calibration IN ({calibration_ids}) ORDER BY calibration"
    ).fetchnumpy()
    for scene, span in spans.items():
        scene_frames = _select_frame_range(frames, span)
        boxes = None
        if annotations is not None:
            rows = _select_frame_range(annotations, span)
            boxes = convert_annotations(
                _select_rows(rows, np.argsort(rows["track"], kind="stable")), scene_frames["timestamp"]
            )
        rows = _select_frame_range(captures, span)
        yield _build_scene_data(
            root,
            scene,
            scene_frames,
            _select_rows(rows, np.argsort(rows["timestamp"])),
            calibrations,
            reference_sensors,
            boxes,
            rig,
        )


def _select_rows(rows: Columns, indices: Ints | slice) -> Columns:
    return {name: values[indices] for name, values in rows.items()}


def _select_frame_range(rows: Columns, span: tuple[int, int]) -> Columns:
    selected_rows = _select_rows(rows, slice(*np.searchsorted(rows["frame"], span)))
    return {**selected_rows, "frame": selected_rows["frame"] - span[0]}


def _shift_captures(captures: Columns, is_shifted: Bools, offset_us: int) -> Columns:
    """Return `captures` with one sensor's timestamps shifted, and its ego poses interpolated to them."""
    shifted = {name: values.copy() for name, values in captures.items()}
    rows = _select_rows(captures, np.flatnonzero(is_shifted))
    pose_times_us = rows.get("pose_timestamp", rows["timestamp"])
    trajectory = Trajectory(pose_times_us, _get_translations(rows), _get_quaternions(rows))
    poses = trajectory.interpolate(pose_times_us + offset_us)
    for key, values in zip(
        ("x", "y", "z", "qw", "qx", "qy", "qz"), (*poses.xyz_m.T, *poses.wxyz.T), strict=True
    ):
        shifted[key][is_shifted] = values
    for key in shifted.keys() & {"timestamp", "pose_timestamp"}:
        shifted[key][is_shifted] += offset_us
    return shifted


def _build_scene_data(
    root: Path,
    scene: Scene,
    frames: Columns,
    captures: Columns,
    calibrations: Columns,
    reference_sensors: list[str],
    boxes: list[Boxes] | None,
    rig: Rig,
) -> SceneData:
    calibration_rows = np.searchsorted(calibrations["calibration"], captures["calibration"])
    channels = calibrations["channel"][calibration_rows]
    for sensor, settings in (*rig.cameras.items(), *rig.radars.items()):
        if settings.time_offset_us:
            captures = _shift_captures(captures, channels == sensor, settings.time_offset_us)
    world_from_ego = build_poses(captures, rig.settings.pose_quaternion_order)
    world_from_sensor = (
        world_from_ego @ build_poses(calibrations, rig.settings.mount_quaternion_order)[calibration_rows]
    )
    times_s = (captures["timestamp"] - frames["timestamp"][0]) * 1e-6
    # If a capture references the nearest pose, use the pose's time: the offset would bias the velocity.
    pose_times_s = (captures.get("pose_timestamp", captures["timestamp"]) - frames["timestamp"][0]) * 1e-6
    scene_data = SceneData(scene, [], {}, {})
    camera_records: list[dict[str, CameraRecord]] = [{} for _ in range(scene.frame_count)]
    radar_records: list[dict[str, RadarRecord]] = [{} for _ in range(scene.frame_count)]
    lidar_records: dict[int, LidarRecord] = {}
    is_reference = np.zeros(len(calibration_rows), bool)
    for sensor in sorted(set(channels)):
        sensor_rows = np.flatnonzero(channels == sensor)
        is_reference[sensor_rows] = sensor in reference_sensors
        poses = world_from_sensor[sensor_rows]
        paths = (f"{root}/" + captures["filename"][sensor_rows]).tolist()
        common_fields = (
            [sensor] * len(sensor_rows),
            captures["timestamp"][sensor_rows].tolist(),
            paths,
            poses,
        )
        keyframes = [
            (record_index, captures["frame"][sensor_rows[record_index]])
            for record_index in np.flatnonzero(captures["is_key_frame"][sensor_rows])
        ]
        modality = calibrations["modality"][calibration_rows[sensor_rows[0]]]
        if modality == "lidar":
            lidar_records = {
                int(frame): LidarRecord(paths[record_index], poses[record_index])
                for record_index, frame in keyframes
            }
        elif modality == "camera":
            scene_data.camera_records[sensor] = list(
                map(
                    CameraRecord,
                    *common_fields,
                    _build_cameras(
                        calibrations, calibration_rows[sensor_rows], _select_rows(captures, sensor_rows)
                    ),
                )
            )
            for record_index, frame in keyframes:
                camera_records[frame][sensor] = scene_data.camera_records[sensor][record_index]
        else:
            velocity_mps = estimate_path_velocity(
                pose_times_s[sensor_rows], poses[:, :3, 3], times_s[sensor_rows]
            )
            scene_data.radar_records[sensor] = list(map(RadarRecord, *common_fields, velocity_mps))
            for record_index, frame in keyframes:
                radar_records[frame][sensor] = scene_data.radar_records[sensor][record_index]
    if not is_reference.any():
        raise DatasetError(
            f"{scene.name} has no poses for {' or '.join(reference_sensors)}. Check ego_pose.json."
        )

    # The sample's timestamp is the lidar's, but labels refer to the image timestamp.
    times_us = [
        frame_records[reference_sensors[0]].timestamp_us
        if reference_sensors[0] in frame_records
        else int(sample_us)
        for frame_records, sample_us in zip(camera_records, frames["timestamp"], strict=True)
    ]
    query_times_s = (np.array(times_us) - frames["timestamp"][0]) * 1e-6
    reference_rows = np.flatnonzero(is_reference)[np.argsort(pose_times_s[is_reference], kind="stable")]
    frame_poses, speeds_mps = _sample_ego_state(
        pose_times_s[reference_rows], world_from_ego[reference_rows], query_times_s
    )
    for index, token in enumerate(frames["token"]):
        frame = Frame(
            id=token,
            scene=scene.name,
            index=index,
            timestamp_us=times_us[index],
            world_from_ego=frame_poses[index],
            ego_speed_mps=speeds_mps[index],
            camera_records=camera_records[index],
            radar_records=radar_records[index],
            boxes=boxes[index] if boxes else None,
            lidar_record=lidar_records.get(index),
            sample_timestamp_us=int(frames["timestamp"][index]),
        )
        scene_data.frames.append(frame)
    return scene_data


def _build_cameras(calibrations: Columns, calibration_rows: Ints, captures: Columns) -> list[Camera]:
    keys = list(
        zip(calibration_rows.tolist(), captures["width"].tolist(), captures["height"].tolist(), strict=True)
    )
    cameras = {}
    for calibration_row, width, height in set(keys):
        rows = calibrations["camera_intrinsic"][calibration_row]
        channel = calibrations["channel"][calibration_row]
        if not _is_camera_matrix(rows):
            raise DatasetError(f"calibrated_sensor.json has no valid 3×3 intrinsics for {channel}.")
        if min(width, height) < 1:
            raise DatasetError(f"sample_data.json gives no image size for {channel}.")
        try:
            distortion = (
                np.ravel(json.loads(calibrations["distortion"][calibration_row])).astype(float).tolist()
            )
            cameras[calibration_row, width, height] = create_camera(
                np.stack(rows), width, height, distortion, calibrations["distortion_model"][calibration_row]
            )
        except (ValueError, TypeError) as error:
            raise DatasetError(
                f"calibrated_sensor.json has no valid camera_distortion for {channel}: {error}"
            ) from error
    return [cameras[key] for key in keys]


def _is_camera_matrix(rows: Sequence[Floats]) -> bool:
    matrix = np.array([row.tolist() for row in rows if np.shape(row) == (3,)], float)  # null becomes NaN
    if not len(rows) == len(matrix) == 3:
        return False
    return bool((np.abs(matrix) < 1e6).all() and matrix.diagonal().min() >= 1 and matrix[2, 2] == 1)


def _sample_ego_state(
    times_s: Floats, world_from_ego: Floats, query_times_s: Floats
) -> tuple[Floats, list[float | None]]:
    speeds_mps = np.linalg.norm(
        estimate_path_velocity(times_s, world_from_ego[:, :3, 3], query_times_s), axis=1
    )
    nearest_indices = np.abs(times_s - query_times_s[:, None]).argmin(axis=1)
    return world_from_ego[nearest_indices], [
        None if np.isnan(speed) else speed for speed in speeds_mps.tolist()
    ]
