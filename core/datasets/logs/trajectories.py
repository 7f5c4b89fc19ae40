"""Read ego poses (`poses.csv`) and object tracks (`tracks.csv`), and interpolate them to frames."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.datasets.logs.tables import read_table
from dopplerlens.core.datasets.logs.timeline import PAIRING_TOLERANCE_US, find_nearest_indices
from dopplerlens.core.datasets.records import TrackAnnotations, build_frame_boxes
from dopplerlens.core.datasets.sensor_settings import (
    QuaternionOrder,
    reorder_box_quaternions,
    reorder_quaternions,
)
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.poses import build_pose_matrix
from dopplerlens.core.geometry.velocity import estimate_path_velocity
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

MAX_GAP_US = 1_100_000  # accepts poses at 1 Hz
_MAX_SPEED_MPS = 100.0  # a higher speed indicates a pose discontinuity

_MAX_EXTRAPOLATION_US = 50_000  # beyond a track's ends
_MAX_SIZE_M = 60.0
_MAX_NAME_LENGTH = 64


class Trajectory(NamedTuple):
    """Poses at increasing times. The pose is unknown within a gap of over `MAX_GAP_US`."""

    times_us: Ints
    xyz_m: Floats
    wxyz: Floats

    def crop_to_interval(self, start_us: int, stop_us: int) -> "Trajectory":
        """Return the poses from `start_us` to `stop_us`, with a margin of twice `MAX_GAP_US`."""
        first, stop = self.times_us.searchsorted([start_us - 2 * MAX_GAP_US, stop_us + 2 * MAX_GAP_US])
        return Trajectory(self.times_us[first:stop], self.xyz_m[first:stop], self.wxyz[first:stop])

    def split_at_gaps(self) -> list["Trajectory"]:
        """Return the continuous segments, split at time gaps and position jumps."""
        steps_us = np.diff(self.times_us)
        is_jump = np.linalg.norm(np.diff(self.xyz_m, axis=0), axis=1) > _MAX_SPEED_MPS * steps_us * 1e-6 + 2
        cuts = np.flatnonzero((steps_us > MAX_GAP_US) | is_jump) + 1
        segments = zip(
            np.split(self.times_us, cuts), np.split(self.xyz_m, cuts), np.split(self.wxyz, cuts), strict=True
        )
        return [Trajectory(*segment) for segment in segments if len(segment[0])]

    def contains_times(self, query_times_us: Ints, tolerance_us: float = PAIRING_TOLERANCE_US) -> Bools:
        """Return a mask of the query times within `tolerance_us` of this continuous segment."""
        is_covered: Bools = (query_times_us >= self.times_us[0] - tolerance_us) & (
            query_times_us <= self.times_us[-1] + tolerance_us
        )
        return is_covered

    def interpolate_poses(self, query_times_us: Ints) -> Floats:
        """Return the (N, 4, 4) poses of `interpolate`."""
        _, xyz_m, wxyz = self.interpolate(query_times_us)
        return build_pose_matrix(xyz_m, wxyz)

    def interpolate(self, query_times_us: Ints) -> "Trajectory":
        """Resample a continuous segment, extrapolating linearly. The quaternions are not normalised."""
        next_indices = self.times_us.searchsorted(query_times_us).clip(1).clip(max=len(self.times_us) - 1)
        previous_indices = (next_indices - 1).clip(0)
        steps_us = np.maximum(self.times_us[next_indices] - self.times_us[previous_indices], 1)
        fraction = ((query_times_us - self.times_us[previous_indices]) / steps_us)[:, None]
        start = self.wxyz[previous_indices]
        end = self.wxyz[next_indices]
        end = np.where((start * end).sum(axis=1, keepdims=True) < 0, -end, end)
        xyz_m = self.xyz_m[previous_indices] + fraction * (
            self.xyz_m[next_indices] - self.xyz_m[previous_indices]
        )
        return Trajectory(query_times_us, xyz_m, start + fraction * (end - start))

    def sample_motion(
        self, query_times_us: Ints, vehicle_from_sensor: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Return the (N, 4, 4) poses and (N, 3) world-frame velocities of a rigidly attached sensor.

        Where the trajectory is unknown, the velocity is NaN and the pose is the nearest known one.
        """
        vehicle_from_sensor = np.eye(4) if vehicle_from_sensor is None else vehicle_from_sensor
        velocity_mps = np.full((len(query_times_us), 3), np.nan)
        if not len(self.times_us):
            return np.tile(vehicle_from_sensor, (len(query_times_us), 1, 1)), velocity_mps
        nearest_indices = find_nearest_indices(self.times_us, query_times_us)
        poses = build_pose_matrix(self.xyz_m[nearest_indices], self.wxyz[nearest_indices])
        for segment in self.split_at_gaps():
            in_segment = segment.contains_times(query_times_us) & segment.contains_times(
                self.times_us[nearest_indices], 0
            )
            if in_segment.any():
                poses[in_segment] = segment.interpolate_poses(query_times_us[in_segment])
                sensor_positions_m = (
                    build_pose_matrix(segment.xyz_m, segment.wxyz) @ vehicle_from_sensor[:, 3]
                )[:, :3]
                times_s, query_times_s = (
                    (timestamps_us - segment.times_us[0]) * 1e-6
                    for timestamps_us in (segment.times_us, query_times_us[in_segment])
                )
                velocity_mps[in_segment] = estimate_path_velocity(times_s, sensor_positions_m, query_times_s)
        return poses @ vehicle_from_sensor, velocity_mps


class EgoMotion(NamedTuple):
    trajectory: Trajectory
    limitations: list[str]  # user-facing messages
    estimated: bool = True


EMPTY_TRAJECTORY = Trajectory(np.zeros(0, np.int64), np.zeros((0, 3)), np.zeros((0, 4)))


def read_poses(path: Path, quaternion_order: QuaternionOrder | None = None) -> Trajectory:
    table = read_table(path, ("x_m", "y_m"))
    times_us = table.parse_times_us()
    wxyz = table.parse_quaternions()
    if "qw" in table.columns:
        wxyz = reorder_quaternions(wxyz, quaternion_order)
    height_m = table.parse_required_numbers("z_m") if "z_m" in table.columns else np.zeros(len(times_us))
    xyz_m = np.column_stack([table.parse_required_numbers("x_m", "y_m"), height_m])
    unique_times_us, first_indices, inverse = np.unique(times_us, return_index=True, return_inverse=True)
    table.require_rows(
        np.abs(xyz_m - xyz_m[first_indices][inverse]).max(axis=1) < 0.05,
        "An earlier row has another position at this time. If a spreadsheet rounded the times, "
        "write the file again.",
    )
    return Trajectory(unique_times_us, xyz_m[first_indices], wxyz[first_indices])


class TrackTable(NamedTuple):
    """One row per box annotation, ordered by track and then time, in the vehicle frame."""

    times_us: Ints
    track: NDArray[Any]
    category: NDArray[Any]
    xyz_m: Floats
    wxyz: Floats
    size_m: Floats


def read_objects(path: Path) -> TrackTable:
    table = read_table(path, ("track", "x_m"))
    names = table.get_strings("track")
    categories = [
        " ".join(name.lower().split())[:_MAX_NAME_LENGTH] or "unknown"
        for name in table.get_strings("category")
    ]
    table.require_rows(
        np.array([0 < len(name) <= _MAX_NAME_LENGTH for name in names], bool),
        f"The track needs a name of up to {_MAX_NAME_LENGTH} characters.",
    )
    size_m = table.parse_required_numbers("length_m", "width_m", "height_m")
    table.require_rows(
        ((size_m > 0) & (size_m < _MAX_SIZE_M)).all(axis=1),
        f"A size must be between 0 and {_MAX_SIZE_M:.0f} m.",
    )
    track = np.array(names, str)
    times_us = table.parse_times_us()
    order = np.lexsort((times_us, track))
    is_duplicate = (track[order][1:] == track[order][:-1]) & (np.diff(times_us[order]) == 0)
    if is_duplicate.any():
        raise table.create_row_error(
            order[is_duplicate.argmax() + 1],
            "This track is listed twice at this time. If a spreadsheet rounded long numbers, "
            "write the file again.",
        )
    xyz_m = table.parse_required_numbers("x_m", "y_m", "z_m")
    columns: tuple[NDArray[Any], ...] = (
        times_us,
        track,
        np.array(categories, str),
        xyz_m,
        reorder_box_quaternions(table.parse_quaternions()),
        size_m,
    )
    return TrackTable(*(column[order] for column in columns))


def interpolate_boxes(objects: TrackTable, frames_us: Ints, ego_trajectory: Trajectory) -> list[Boxes]:
    """Return each frame's boxes. If `ego_trajectory` is empty, velocities are relative to the ego."""
    in_interval = (objects.times_us > frames_us[0] - MAX_GAP_US) & (
        objects.times_us < frames_us[-1] + MAX_GAP_US
    )
    observations = TrackTable(*(column[in_interval] for column in objects))
    world_from_ego, ego_mps = ego_trajectory.sample_motion(frames_us)
    # Interpolate in the world frame, since linear motion is curved in the frame of a turning vehicle.
    observation_poses = ego_trajectory.sample_motion(observations.times_us)[0]
    world_m = (
        np.einsum("nij,nj->ni", observation_poses[:, :3, :3], observations.xyz_m)
        + observation_poses[:, :3, 3]
    )
    tolerance_us = min(_MAX_EXTRAPOLATION_US, np.diff(frames_us).min(initial=10**6) / 2 - 1)
    frames = [np.zeros(0, int)]
    rows = [np.zeros(0, int)]
    poses: list[Floats] = [np.zeros((0, 4, 4))]
    breaks = (observations.track[1:] != observations.track[:-1]) | (
        np.diff(observations.times_us) > MAX_GAP_US
    )
    for track_rows in (
        np.split(np.arange(len(observations.track)), np.flatnonzero(breaks) + 1) if in_interval.any() else ()
    ):
        trajectory = Trajectory(
            observations.times_us[track_rows], world_m[track_rows], observations.wxyz[track_rows]
        )
        frames.append(np.flatnonzero(trajectory.contains_times(frames_us, tolerance_us)))
        rows.append(track_rows[find_nearest_indices(trajectory.times_us, frames_us[frames[-1]])])
        poses.append(trajectory.interpolate_poses(frames_us[frames[-1]]))
    frame = np.concatenate(frames)
    row = np.concatenate(rows)
    world_from_box = np.concatenate(poses)
    world_from_box[:, :3, :3] = world_from_ego[frame, :3, :3] @ world_from_box[:, :3, :3]
    annotations = TrackAnnotations(
        frame, observations.track[row], observations.category[row], world_from_box, observations.size_m[row]
    )
    boxes = build_frame_boxes(annotations, frames_us, has_poses=len(ego_trajectory.times_us) > 0)
    for frame_boxes, is_unknown in zip(boxes, _expand_gap_mask(np.isnan(ego_mps[:, 0])), strict=True):
        if is_unknown:
            frame_boxes.velocity_mps[:] = np.nan
    return boxes


def count_untracked_frames(objects: TrackTable, frames_us: Ints) -> int:
    """Count the frames over `MAX_GAP_US` outside the span of `objects`, which may be unannotated."""
    if not len(objects.times_us):
        return len(frames_us)
    first_us = objects.times_us.min() - MAX_GAP_US
    last_us = objects.times_us.max() + MAX_GAP_US
    return int(((frames_us < first_us) | (frames_us > last_us)).sum())


def _expand_gap_mask(is_unknown: Bools) -> Bools:
    """Dilate `is_unknown` by one frame, since a box's velocity uses both adjacent frames."""
    padded = np.pad(is_unknown, 1)
    is_near_gap: Bools = padded[:-2] | is_unknown | padded[2:]
    return is_near_gap
