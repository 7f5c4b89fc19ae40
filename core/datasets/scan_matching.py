"""Estimate a radar's motion from one or two sweeps: from positions alone, or from Doppler alone."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.records import build_sweep, compute_strength_db, select_strongest
from dopplerlens.core.datasets.sensor_settings import Points
from dopplerlens.core.geometry.velocity import compute_norms, compute_unit_directions, wrap_speed
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

_MAX_RETURN_COUNT = 150  # per sweep
_MIN_DENSE_COUNT = 600  # a denser sweep is first reduced to the strongest return in each cell
_MAX_DENSE_COUNT = 4000
_PEAK_CELL_M = 2.0
_RANGE_LIMITS_M = (2.0, 1000.0)  # closer returns are reflections from the ego vehicle
MATCH_INTERVALS_US = (250_000, 350_000, 450_000)  # varied, so that regularly spaced posts alias differently
_MATCH_STEP_US = 150_000  # between the sweeps that are matched to unwrap Doppler
_MATCH_WINDOW_US = 1_000_000  # on either side, in the median of their speeds
_MIN_WINDOW_MATCH_COUNT = 2

_MAX_SPEED_MPS = 60.0
_MAX_YAW_RATE_RADPS = 0.6
_MIN_FORWARD_COSINE = 0.4  # further to the side, the range changes too little
_MAX_LATERAL_CHANGE_M = 0.3
_DISTANCE_BIN_M = 0.2
_YAW_BIN_RAD = np.radians(0.5)
_PEAK_SEPARATION_BINS = 5
_MIN_VOTES = 4.0
_MIN_PEAK_RATIO = 1.5  # to the second peak; regularly spaced posts give several equal peaks
_VOTE_CELL_M = 3.0

_RANSAC_TRIAL_COUNT = 64
_INLIER_TOLERANCE_MPS = 0.3
_INLIER_TOLERANCE_FRACTION = 0.015  # of the speed, for the azimuth noise
_MIN_INLIER_COUNT = 6


class ScanMatch(NamedTuple):
    """The motion of the radar relative to the largest rigid group of returns, usually the static world."""

    forward_mps: float
    is_matched: Bools  # the first sweep's returns that belong to that group


class DopplerFit(NamedTuple):
    velocity_mps: complex  # x + iy of the radar, relative to the largest rigid group of returns
    is_inlier: Bools


def select_strongest_points(points: Points) -> Points:
    """Return the strongest of the returns that have a Doppler value and a plausible range."""
    xyz_m, doppler_mps, rcs_dbsm, power = points
    ranges_m = compute_norms(xyz_m.astype(float))
    indices = np.flatnonzero(
        (ranges_m > _RANGE_LIMITS_M[0]) & (ranges_m < _RANGE_LIMITS_M[1]) & np.isfinite(doppler_mps)
    )
    if len(indices) > _MAX_RETURN_COUNT:
        strength_db = compute_strength_db(build_sweep(xyz_m, rcs_dbsm=rcs_dbsm, power=power))
        if len(indices) > _MIN_DENSE_COUNT:  # the strongest would all lie on a few objects
            indices = indices[select_strongest(strength_db[indices], _MAX_DENSE_COUNT)]
            indices = indices[np.argsort(-strength_db[indices], kind="stable")]
            cells = np.rint(xyz_m[indices, :2] / _PEAK_CELL_M) @ (2**20, 1)
            indices = indices[np.unique(cells, return_index=True)[1]]
        indices = indices[select_strongest(strength_db[indices], _MAX_RETURN_COUNT)]
    return Points(xyz_m[indices].astype(float), doppler_mps[indices].astype(float))


def compute_cell_weights(xy_m: Floats, cell_size_m: float) -> Floats:
    """Return (N,) weights that sum to 1 in each grid cell, so that a large vehicle counts little."""
    cells = np.rint(xy_m[:, :2] / cell_size_m) @ (2**20, 1)
    _, cell_indices, counts = np.unique(cells, return_inverse=True, return_counts=True)
    weights: Floats = 1 / counts[cell_indices]
    return weights


def match_scans(first_xy_m: Floats, second_xy_m: Floats, interval_s: float) -> ScanMatch | None:
    """Estimate the forward speed between two sweeps without Doppler; None if no motion clearly wins.

    Positions are finite and relative to the radar, in the vehicle's axes. Each pair of returns votes for the
    distance that explains its range change, and for the yaw that explains the rest of its bearing change.
    """
    first_m, second_m = first_xy_m[:, :2] @ (1, 1j), second_xy_m[:, :2] @ (1, 1j)
    max_distance_m, max_yaw_rad = _MAX_SPEED_MPS * abs(interval_s), _MAX_YAW_RATE_RADPS * abs(interval_s)
    lateral_change_m = np.abs(second_m.imag - first_m.imag[:, None])
    first_indices, second_indices = np.nonzero(
        (np.abs(second_m.real - first_m.real[:, None]) < max_distance_m)
        & (lateral_change_m < 1 + max_yaw_rad * np.abs(first_m.real[:, None]))
    )
    start_m, end_m = first_m[first_indices], second_m[second_indices]
    with np.errstate(all="ignore"):
        forward_cosine = (start_m + end_m).real / (np.abs(start_m) + np.abs(end_m))
        # To the side, a yaw and a distance move a return alike, so those pairs vote for driving straight.
        is_sideways = np.abs(forward_cosine) < _MIN_FORWARD_COSINE
        distance_m = np.where(
            is_sideways, (start_m - end_m).real, (np.abs(start_m) - np.abs(end_m)) / forward_cosine
        )
        yaw_rad = np.where(is_sideways, 0, np.angle(end_m / (start_m - distance_m)))
    is_feasible = (
        (~is_sideways | (np.abs((start_m - end_m).imag) < _MAX_LATERAL_CHANGE_M))
        & (np.abs(distance_m) < max_distance_m)
        & (np.abs(yaw_rad) < max_yaw_rad)
    )
    first_indices, second_indices = first_indices[is_feasible], second_indices[is_feasible]
    distance_m = distance_m[is_feasible]
    distance_bins = ((distance_m + max_distance_m) / _DISTANCE_BIN_M).astype(int) + 1
    yaw_bins = ((yaw_rad[is_feasible] + max_yaw_rad) / _YAW_BIN_RAD).astype(int) + 1
    shape = int(2 * max_distance_m / _DISTANCE_BIN_M) + 3, int(2 * max_yaw_rad / _YAW_BIN_RAD) + 3
    weights = np.sqrt(
        compute_cell_weights(first_xy_m, _VOTE_CELL_M)[first_indices]
        * compute_cell_weights(second_xy_m, _VOTE_CELL_M)[second_indices]
    )
    histogram = np.bincount(distance_bins * shape[1] + yaw_bins, weights, shape[0] * shape[1]).reshape(shape)
    votes = histogram[:-2] + histogram[1:-1] + histogram[2:]
    votes = (
        votes[:, :-2] + votes[:, 1:-1] + votes[:, 2:]
    )  # cell (i, j) sums the 3 × 3 bins around (i + 1, j + 1)
    distance_bin, yaw_bin = np.unravel_index(votes.argmax(), votes.shape)
    is_other_peak = np.abs(np.arange(len(votes)) - distance_bin) > _PEAK_SEPARATION_BINS
    if votes.max() < max(_MIN_VOTES, _MIN_PEAK_RATIO * votes[is_other_peak].max(initial=0)):
        return None
    in_peak = (np.abs(distance_bins - distance_bin - 1) <= 1) & (np.abs(yaw_bins - yaw_bin - 1) <= 1)
    is_matched = np.zeros(len(first_m), bool)
    is_matched[first_indices[in_peak]] = True
    return ScanMatch(float(np.median(distance_m[in_peak])) / interval_s, is_matched)


def unwrap_static_doppler(
    times_us: Ints, sweeps: Sequence[Points], vehicle_from_radar: Floats, period_mps: float
) -> list[Points]:
    """Unwrap each return's Doppler as if it were static, at the ego speed that scan matching gives.

    Moving returns get wrong values, which a robust fit ignores. Without a speed, the Doppler becomes NaN.
    """
    offsets_m = [sweep.xyz_m @ vehicle_from_radar[:3, :3].T for sweep in sweeps]
    first_indices = np.unique((times_us - times_us[0]) // _MATCH_STEP_US, return_index=True)[1]
    matches = []
    for first, interval_us in zip(first_indices, cycle(MATCH_INTERVALS_US)):
        second = min(times_us.searchsorted(times_us[first] + interval_us), len(times_us) - 1)
        interval_s = (times_us[second] - times_us[first]) * 1e-6
        if 0.1 < interval_s < 1 and (match := match_scans(offsets_m[first], offsets_m[second], interval_s)):
            matches.append(((times_us[first] + times_us[second]) / 2, match.forward_mps))
    match_times_us, speeds_mps = np.reshape(matches, (-1, 2)).T
    unwrapped_sweeps = []
    for time_us, sweep, sweep_offsets_m in zip(times_us, sweeps, offsets_m, strict=True):
        window_mps = speeds_mps[np.abs(match_times_us - time_us) <= _MATCH_WINDOW_US]
        speed_mps = np.median(window_mps) if len(window_mps) >= _MIN_WINDOW_MATCH_COUNT else np.nan
        static_mps = -speed_mps * compute_unit_directions(sweep_offsets_m)[:, 0]
        unwrapped_sweeps.append(
            Points(sweep.xyz_m, static_mps + wrap_speed(sweep.doppler_mps - static_mps, period_mps))
        )
    return unwrapped_sweeps


def fit_doppler_velocity(directions: Floats, doppler_mps: Floats, weights: Floats) -> DopplerFit | None:
    """Fit the radar's velocity to one sweep by RANSAC; None if too few returns agree.

    `directions` are the (N, 2) horizontal components of the unit lines of sight. All inputs are finite.
    """
    if len(doppler_mps) < _MIN_INLIER_COUNT:
        return None
    first, second = np.random.default_rng(0).integers(len(doppler_mps), size=(2, _RANSAC_TRIAL_COUNT))
    rays = directions @ (1, 1j)
    determinant = (rays[first].conj() * rays[second]).imag
    determinant[np.abs(determinant) < 0.05] = np.nan  # the two lines of sight are nearly parallel
    candidates_mps = (
        (doppler_mps[first] * rays[second] - doppler_mps[second] * rays[first]) * (1 / determinant) * 1j
    )

    def find_inliers(velocities_mps: "np.typing.NDArray[np.complex128]") -> Bools:
        residuals_mps = doppler_mps + (velocities_mps[:, None] * rays.conj()).real
        tolerances_mps = _INLIER_TOLERANCE_MPS + _INLIER_TOLERANCE_FRACTION * np.abs(velocities_mps)
        is_inlier: Bools = np.abs(residuals_mps) < tolerances_mps[:, None]
        return is_inlier

    inliers_by_candidate = find_inliers(candidates_mps)
    is_inlier = inliers_by_candidate[(inliers_by_candidate @ weights).argmax()]
    for _ in range(2):
        if is_inlier.sum() < _MIN_INLIER_COUNT:
            return None
        velocity_mps = complex(*np.linalg.lstsq(directions[is_inlier], -doppler_mps[is_inlier])[0])
        (is_inlier,) = find_inliers(np.array([velocity_mps]))
    return DopplerFit(velocity_mps, is_inlier)
