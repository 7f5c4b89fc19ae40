"""The tracker's input: the returns of many sweeps as one table, in a frame that is fixed to the ground."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.geometry.poses import rotate_point_groups
from dopplerlens.core.geometry.velocity import compute_norms, wrap_speed
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

UNASSIGNED = -1
AZIMUTH_STD_RAD = 0.01
# K-Radar drops the bin of zero Doppler, so it reports arbitrary values in a band around each multiple of the
# period: its blind speeds.
BLIND_WIDTH_MPS = 0.42
_MIN_DOPPLER_STD_MPS = 0.08
_STATIC_LIMIT_MPS = 0.6  # a sweep's Doppler noise is estimated from the returns that are slower than this
_STD_PER_MEAN_ABSOLUTE = 1.25  # of a normal distribution
_MOVING_SIGMAS = 3.0

_FIELD_TYPES = {
    # `sight` is the unit vector from the radar to the return, without its vertical component.
    **dict.fromkeys(
        ("time_s", "x_m", "y_m", "height_m", "sight_x", "sight_y", "range_m", "strength_db"), "f4"
    ),
    **dict.fromkeys(("radial_mps", "radial_std_mps"), "f4"),  # over ground, and wrapped if the Doppler is
    "sensor_radial_mps": "f4",  # the radar's velocity along `sight`
    **dict.fromkeys(("ego_heading_x", "ego_heading_y"), "f4"),
    "step": "i4",  # the radar cycle, which holds about one sweep of each radar
    **dict.fromkeys(("is_moving", "is_blind_if_static", "is_ambiguous"), "?"),
    # The tracker writes the remaining fields.
    "is_inlier": "?",  # the Doppler agrees with the track's
    **dict.fromkeys(("clutter", "unwrapped_mps", "track_residual_mps"), "f4"),
    **dict.fromkeys(("track", "moving_count", "static_count"), "i4"),  # the counts are of nearby detections
}
_DETECTION = np.dtype(list(_FIELD_TYPES.items()), align=True)
Detections = NDArray[Any]  # of `_DETECTION`


class SweepPoses(NamedTuple):
    """Each sweep's time and radar state in the tracking frame, whose x and y axes are horizontal."""

    time_s: Floats
    step: Ints
    tracking_from_radar: Floats  # (N, 4, 4)
    velocity_mps: Floats  # (N, 3)
    tracking_from_ground: Floats  # (N, 4, 4); the ego frame, moved vertically to the road


class Returns(NamedTuple):
    """The returns of consecutive sweeps, each in its radar's frame."""

    counts: Ints  # per sweep
    xyz_m: Floats
    relative_mps: Floats  # wrapped if the radar's Doppler is
    ground_mps: Floats  # NaN where it is to be derived from `relative_mps`
    strength_db: Floats
    is_ambiguous: Bools  # the radar reports that the Doppler may be aliased, or a wrapped Doppler is absent


def build_detections(poses: SweepPoses, returns: Returns, period_mps: float | None) -> Detections:
    """Return a detection for each return. Positions and the radars' velocities must be finite."""
    counts, radar_m = returns.counts, poses.tracking_from_radar[:, :3, 3]
    sweep_index = np.arange(len(counts)).repeat(counts)
    offset_m = rotate_point_groups(poses.tracking_from_radar[:, :3, :3], counts, returns.xyz_m)
    range_m = compute_norms(offset_m)

    def project_offsets(axes: Floats) -> Floats:
        projections: Floats = np.einsum("ij,ij->i", offset_m, axes.repeat(counts, axis=0))
        return projections

    sensor_radial_mps = project_offsets(poses.velocity_mps) / range_m
    radial_mps = np.where(
        np.isnan(returns.ground_mps), returns.relative_mps + sensor_radial_mps, returns.ground_mps
    )
    is_blind = np.zeros(len(range_m), bool)
    if period_mps:
        is_blind = returns.is_ambiguous | (
            np.abs(wrap_speed(sensor_radial_mps, period_mps)) < BLIND_WIDTH_MPS / 2
        )
        radial_mps = wrap_speed(np.nan_to_num(radial_mps), period_mps)
    is_slow = np.abs(radial_mps) < _STATIC_LIMIT_MPS
    slow_sums_mps = np.bincount(sweep_index, is_slow * np.abs(radial_mps), len(counts))
    mean_mps = slow_sums_mps / (np.bincount(sweep_index, is_slow, len(counts)) + 1)
    std_mps = np.maximum(_STD_PER_MEAN_ABSOLUTE * mean_mps, _MIN_DOPPLER_STD_MPS)

    forward, _, up, ground_m = np.moveaxis(poses.tracking_from_ground[:, :3], 2, 0)
    sweep_values = np.zeros(len(counts), _DETECTION)
    sweep_values["time_s"], sweep_values["step"] = poses.time_s, poses.step
    sweep_values["x_m"], sweep_values["y_m"] = radar_m[:, :2].T
    sweep_values["height_m"] = np.vecdot(radar_m - ground_m, up)
    sweep_values["ego_heading_x"], sweep_values["ego_heading_y"] = forward[:, :2].T
    sweep_values["radial_std_mps"], sweep_values["track"] = std_mps, UNASSIGNED
    detections = sweep_values.repeat(counts)
    detections["x_m"] += offset_m[:, 0]
    detections["y_m"] += offset_m[:, 1]
    detections["height_m"] += project_offsets(up)
    detections["sight_x"], detections["sight_y"] = offset_m[:, :2].T / range_m
    detections["range_m"], detections["strength_db"] = range_m, returns.strength_db
    detections["radial_mps"], detections["sensor_radial_mps"] = radial_mps, sensor_radial_mps
    detections["is_moving"] = (np.abs(radial_mps) > _MOVING_SIGMAS * std_mps[sweep_index]) & ~is_blind
    detections["is_blind_if_static"], detections["is_ambiguous"] = is_blind, returns.is_ambiguous
    return detections
