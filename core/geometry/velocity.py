"""Velocity estimation and motion classification. Radial velocity is positive when receding."""

from enum import IntEnum
from typing import Literal

import numpy as np

from dopplerlens.core.utils.arrays import Floats, Ints

VelocityFrame = Literal["ground", "relative"]  # the reference frame of a radial velocity

# Long enough to average out localisation jitter, short enough to follow braking.
_HALF_WINDOW_S = 0.25

MOVING_THRESHOLD_MPS = 0.5


MOTION_NAMES = (None, "stationary", "moving")  # display and storage names, indexed by `Motion`


def compute_norms(xyz_m: Floats) -> Floats:
    """Return the (N,) row norms; several times faster than `np.linalg.norm` on small arrays."""
    norms_m: Floats = np.sqrt(np.einsum("ij,ij->i", xyz_m, xyz_m))
    return norms_m


def compute_unit_directions(xyz_m: Floats) -> Floats:
    """Return (N, 3) unit vectors from the origin to each point; NaN for the origin itself."""
    range_m = compute_norms(xyz_m)
    directions: Floats = xyz_m / np.where(range_m > 0, range_m, np.nan)[:, None]
    return directions


def compute_radial_speed(xyz_m: Floats, velocity_mps: Floats) -> Floats:
    """Return (N,) speeds along the line of sight. Both inputs are (N, 3), with the radar at the origin."""
    radial_mps: Floats = (compute_unit_directions(xyz_m) * velocity_mps).sum(axis=1)
    return radial_mps


def estimate_path_velocity(times_s: Floats, xyz_m: Floats, query_times_s: Floats) -> Floats:
    """Return (M, 3) velocities at `query_times_s` of a path sampled at increasing `times_s`.

    The result is NaN if the path has zero duration. A parabola through three positions keeps the estimate
    unbiased at the path's ends.
    """
    if len(times_s) < 2 or times_s[-1] <= times_s[0]:
        return np.full((len(query_times_s), 3), np.nan)
    half_window_s = min(
        max(_HALF_WINDOW_S, float(np.diff(times_s).max())), float(times_s[-1] - times_s[0]) / 2
    )
    centre_s = np.clip(query_times_s, times_s[0] + half_window_s, times_s[-1] - half_window_s)
    knots_s = centre_s + np.array([[-half_window_s], [0], [half_window_s]])
    before_m, centre_m, after_m = np.stack([np.interp(knots_s, times_s, axis) for axis in xyz_m.T], axis=-1)
    centre_velocity_mps = (after_m - before_m) / (2 * half_window_s)
    acceleration_mps2 = (after_m - 2 * centre_m + before_m) / half_window_s**2
    velocity_mps: Floats = centre_velocity_mps + acceleration_mps2 * (query_times_s - centre_s)[:, None]
    return velocity_mps


def estimate_sensor_velocity(xyz_m: Floats, relative_mps: Floats, ground_mps: Floats) -> Floats:
    """Return the radar's (vx, vy) in its frame, by least squares on `ground_mps - relative_mps`.

    The result is NaN unless the (N, 3) points `xyz_m` lie in at least two directions.
    """
    directions = compute_unit_directions(xyz_m)[:, :2]
    difference_mps = ground_mps - relative_mps
    is_finite = np.isfinite(difference_mps) & np.isfinite(directions).all(axis=1)
    velocity_mps, _, rank, _ = np.linalg.lstsq(directions[is_finite], difference_mps[is_finite], rcond=None)
    return velocity_mps if rank == 2 else np.full(2, np.nan)


def wrap_speed(speed_mps: Floats, period_mps: float) -> Floats:
    """Return `speed_mps` modulo `period_mps`, in [-period_mps / 2, period_mps / 2)."""
    wrapped_mps: Floats = speed_mps - period_mps * np.floor(speed_mps / period_mps + 0.5)  # faster than %
    return wrapped_mps


class Motion(IntEnum):
    """Motion class. `UNKNOWN` is a separate value, since `STATIONARY` asserts a measured standstill."""

    UNKNOWN = 0
    STATIONARY = 1
    MOVING = 2


def classify_motion(speed_mps: Floats) -> Ints:
    """Return a `Motion` for each signed speed over ground; `UNKNOWN` for NaN."""
    magnitude_mps = np.abs(speed_mps)
    is_stationary = magnitude_mps <= MOVING_THRESHOLD_MPS
    is_moving = magnitude_mps > MOVING_THRESHOLD_MPS
    return is_stationary * Motion.STATIONARY + is_moving * Motion.MOVING
