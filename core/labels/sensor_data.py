"""Sensor data for labelling, and the pooling of several frames' radar returns into one batch.

A view is one frame on one camera. Each sweep is transformed to the world frame with its own pose.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct, structs

from dopplerlens.core.datasets.records import (
    CameraRecord,
    Frame,
    RadarRecord,
    RadarSweep,
    ReturnQuality,
    concatenate_sweeps,
)
from dopplerlens.core.geometry.poses import rotate_point_groups
from dopplerlens.core.geometry.velocity import classify_motion
from dopplerlens.core.radar.detections import UNASSIGNED
from dopplerlens.core.radar.scene_returns import select_labelled_rows
from dopplerlens.core.radar.tracks import SceneTracks, TrackedReturns
from dopplerlens.core.utils.arrays import Bools, Floats, Ints, select_rows
from dopplerlens.core.utils.errors import SensorFileError


class FrameSensorData(Struct, frozen=True, eq=False):
    """One frame on one camera, with its radar sweeps loaded."""

    frame: Frame
    camera: str
    camera_record: CameraRecord
    radar_records: list[RadarRecord]  # of this frame, including those with unreadable files
    sweeps: dict[RadarRecord, RadarSweep]  # the readable ones
    errors: list[SensorFileError]


def transform_to_cameras(views: Sequence[FrameSensorData], view_index: Ints, world_m: Floats) -> Floats:
    """Transform (N, 3) world points to the camera frame of `views[view_index]`.

    `view_index` must be sorted in ascending order.
    """
    world_from_camera = np.array([view.camera_record.world_from_camera for view in views])
    point_counts = np.bincount(view_index, minlength=len(views))
    return rotate_point_groups(
        world_from_camera[:, :3, :3].swapaxes(1, 2),
        point_counts,
        world_m - world_from_camera[:, :3, 3].repeat(point_counts, axis=0),
    )


def project_to_images(
    views: Sequence[FrameSensorData], view_index: Ints, in_camera_m: Floats
) -> tuple[Floats, Bools]:
    """Return each point's pixel in the image of `views[view_index]`, and whether it is inside it."""
    uv, is_in_image = np.empty((len(view_index), 2)), np.empty(len(view_index), bool)
    for camera in {view.camera_record.camera for view in views}:
        indices = np.flatnonzero(
            np.array([view.camera_record.camera is camera for view in views])[view_index]
        )
        points_m = in_camera_m.take(indices, axis=0)
        uv[indices] = pixels = camera.project_points(points_m)
        is_in_image[indices] = camera.is_in_image(pixels, points_m[:, 2])
    return uv, is_in_image


def get_view_slices(view_count: int, view_index: Ints) -> list[slice]:
    """Return each view's slice of the sorted array `view_index`."""
    starts = view_index.searchsorted(np.arange(view_count + 1)).tolist()
    return list(map(slice, starts, starts[1:]))


class PooledReturns(Struct, frozen=True, eq=False):
    """The radar returns of several views, as arrays with a row per return."""

    view_index: Ints  # index into the views, in ascending order
    sweep_index: Ints  # index into the sweeps of all views, in their order
    row_index: Ints  # in that sweep's file
    track: Ints  # the id of the return's object, or -1
    tracked_mps: Floats  # as `TrackedReturns.radial_mps`
    world_m: Floats
    offset_m: Floats  # from the radar to the return, in world axes
    radial_relative_mps: Floats
    radial_ground_mps: Floats
    rcs_dbsm: Floats
    quality: Ints
    motion: Ints
    crossing: Bools


def pool_returns(views: Sequence[FrameSensorData], tracks: SceneTracks | None) -> PooledReturns:
    """Concatenate the sweeps of all `views`, with positions in the world frame and any Doppler unwrapped."""
    records = [record for view in views for record in view.sweeps]
    sweeps, tracked = [sweep for view in views for sweep in view.sweeps.values()], []
    for index, (record, sweep) in enumerate(zip(records, sweeps, strict=True)):
        tracked.append(
            (tracks and tracks.get_returns(record)) or _build_untracked(select_labelled_rows(sweep))
        )
        if len(tracked[-1].row_index) < len(sweep.xyz_m):
            sweeps[index] = select_rows(sweep, tracked[-1].row_index)
    return_counts = np.array([len(sweep.xyz_m) for sweep in sweeps], int)
    row_index, track, tracked_mps, sensor_mps = map(
        np.concatenate, zip(_build_untracked(np.zeros(0, int)), *tracked, strict=True)
    )
    sweep = concatenate_sweeps(sweeps)
    if sweep.wrapped_mps is not None:
        has_poses = np.array([np.isfinite(record.velocity_mps).all() for record in records]).repeat(
            return_counts
        )
        sweep = _apply_unwrapping(sweep, tracked_mps - sensor_mps, np.where(has_poses, tracked_mps, np.nan))
    world_from_radar = np.array([record.world_from_radar for record in records]).reshape(-1, 4, 4)
    offset_m = rotate_point_groups(world_from_radar[:, :3, :3], return_counts, sweep.xyz_m)
    return PooledReturns(
        view_index=np.arange(len(views)).repeat([len(view.sweeps) for view in views]).repeat(return_counts),
        sweep_index=np.arange(len(sweeps)).repeat(return_counts),
        row_index=row_index,
        track=track,
        tracked_mps=tracked_mps,
        world_m=offset_m + world_from_radar[:, :3, 3].repeat(return_counts, axis=0),
        offset_m=offset_m,
        radial_relative_mps=sweep.radial_relative_mps,
        radial_ground_mps=sweep.radial_ground_mps,
        rcs_dbsm=sweep.rcs_dbsm,
        quality=sweep.quality,
        motion=sweep.motion,
        crossing=sweep.crossing,
    )


def _build_untracked(row_index: Ints) -> TrackedReturns:
    unknown_mps = np.full(len(row_index), np.nan)
    return TrackedReturns(row_index, np.full(len(row_index), UNASSIGNED), unknown_mps, unknown_mps)


def _apply_unwrapping(sweep: RadarSweep, relative_mps: Floats, ground_mps: Floats) -> RadarSweep:
    """Return `sweep` with unwrapped speeds. A return whose `relative_mps` is NaN becomes ambiguous."""
    return structs.replace(
        sweep,
        radial_relative_mps=relative_mps,
        radial_ground_mps=ground_mps,
        quality=np.maximum(sweep.quality, np.isnan(relative_mps) * ReturnQuality.AMBIGUOUS.value),
        motion=classify_motion(ground_mps),
    )
