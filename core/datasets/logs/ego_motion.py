"""Estimate the ego motion from one radar's static returns, for a log without poses.

Each return votes for the ego velocities at which it would be static, and the returns in one position-Doppler
cell share one vote. Moving traffic can outvote the static returns in a sweep, so the Viterbi algorithm
selects the best speed sequence within an acceleration limit. The inliers of that sequence give the radar's
velocity by least squares, and dead reckoning gives the trajectory.

The velocities are computed on first use and cached in the project. Box velocities are corrected for the
yaw-rate error, which gives distant objects a spurious tangential velocity.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dopplerlens.core.datasets.logs.calibration import RadarConfig
from dopplerlens.core.datasets.logs.identity import RecordingSource
from dopplerlens.core.datasets.logs.radar_files import read_file_state, read_points
from dopplerlens.core.datasets.logs.tables import convert_yaw_to_quaternions
from dopplerlens.core.datasets.logs.timeline import Captures
from dopplerlens.core.datasets.logs.trajectories import EMPTY_TRAJECTORY, MAX_GAP_US, EgoMotion, Trajectory
from dopplerlens.core.datasets.scan_matching import select_strongest_points, unwrap_static_doppler
from dopplerlens.core.datasets.sensor_settings import Points
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS, compute_norms
from dopplerlens.core.utils.arrays import Bools, Floats, Ints
from dopplerlens.core.utils.errors import SensorFileError
from dopplerlens.core.utils.files import compute_digest, get_or_build_cache_entry

_STEP_MPS = 0.25
_FORWARD_MPS = np.arange(-70, 70.1, _STEP_MPS)  # symmetric, so that a flipped Doppler sign is detected
_LATERAL_MPS = np.arange(-3, 3.1, _STEP_MPS)
_FEASIBLE_VELOCITIES = np.abs(_LATERAL_MPS[:, None]) <= 0.3 + 0.7 * np.abs(_FORWARD_MPS)
_MAX_RETURN_COUNT = 1000
_MIN_RANGE_M = 1.5  # closer returns are reflections from the ego vehicle
_CELL_SIZE_M = 6.0
_MAX_ACCELERATION_MPS2 = 10.0
_COST_PER_MPS = 0.3  # transition cost of a speed change, relative to the log votes per second
_MIN_VOTES = 3.5  # four static objects, allowing for the histogram smoothing
_JUMP_ACCELERATION_MPS2 = 5.0  # a faster speed change is a switch to moving traffic
_PEAK_SEPARATION_MPS = 1.5
_PEAK_RATIO_WINDOW_US = 4_000_000
_MIN_PEAK_RATIO = 1.25  # of the selected speed's votes to those of the second peak
_TOLERANCES_MPS = (0.6, 0.4, 0.25)  # the inlier threshold of each least-squares iteration

_MIN_LEVER_ARM_M = 1.0
_MAX_MOUNTING_ERROR_RAD = np.radians(1.5)
_YAW_RATE_SMOOTHING_US = 250_000

_FORMAT = 1  # increment when the estimate changes
_MARGIN_US = 3_000_000  # of sweeps before and after the scene
_MIN_STEP_US = 45_000  # between the sweeps that are read
_DENSE_STEP_US = 250_000  # the same, for files over `_DENSE_BYTES`
_DENSE_BYTES = 500_000

_YAW_UNCERTAINTY_RAD_PER_M = 0.03  # per metre driven; a stationary vehicle has no yaw rate
_MAX_YAW_UNCERTAINTY_RADPS = 0.15
_RESIDUAL_YAW_UNCERTAINTY_RADPS = 0.004
_RELATIVE_SPEED_UNCERTAINTY = 0.03  # a fraction of the ego speed
_MIN_REFERENCE_RANGE_M = 8.0
_MIN_REFERENCE_COUNT = 3


class DopplerMeasurements(NamedTuple):
    """One sweep's usable returns."""

    directions: Floats  # (N, 2) horizontal components of the line-of-sight unit vectors, vehicle frame
    doppler_mps: Floats
    weight: Floats


def extract_measurements(
    xyz_m: Floats, doppler_mps: Floats, vehicle_from_radar: Floats
) -> DopplerMeasurements:
    is_usable = (compute_norms(xyz_m) > _MIN_RANGE_M) & np.isfinite(doppler_mps)
    offset_m = xyz_m[is_usable] @ vehicle_from_radar[:3, :3].T
    doppler_mps = doppler_mps[is_usable]
    cells = np.column_stack([offset_m[:, :2] / _CELL_SIZE_M, doppler_mps / 2]).round().astype(np.int64)
    _, cell_indices, counts = np.unique(cells @ (2**40, 2**20, 1), return_inverse=True, return_counts=True)
    return DopplerMeasurements(
        offset_m[:, :2] / compute_norms(offset_m)[:, None], doppler_mps, 1 / counts[cell_indices]
    )


def estimate_radar_velocities(times_us: Ints, sweeps: Sequence[DopplerMeasurements]) -> Floats:
    """Return the radar's (N, 2) velocity in the vehicle frame; NaN where the votes are inconclusive."""
    votes, lateral_mps = (
        np.array(column) for column in zip(*map(_compute_velocity_votes, sweeps), strict=True)
    )
    path = _decode_viterbi_path(times_us, np.log1p(votes))
    sweep_indices = np.arange(len(times_us))
    path_votes = votes[sweep_indices, path]
    second_peak_votes = (
        votes * (np.abs(_FORWARD_MPS - _FORWARD_MPS[path, None]) > _PEAK_SEPARATION_MPS)
    ).max(axis=1)
    in_window = np.abs(times_us - times_us[:, None]) <= _PEAK_RATIO_WINDOW_US
    is_dominant = in_window @ path_votes > _MIN_PEAK_RATIO * (in_window @ second_peak_votes)
    supported_indices = np.flatnonzero(path_votes >= _MIN_VOTES)
    velocity_mps = np.full((len(times_us), 2), np.nan)
    for index in supported_indices[
        is_dominant[supported_indices]
        & _mask_speed_jumps(times_us[supported_indices], _FORWARD_MPS[path[supported_indices]])
    ]:
        velocity_mps[index] = _refine_velocity(
            sweeps[index], np.array([_FORWARD_MPS[path[index]], lateral_mps[index, path[index]]])
        )
    return velocity_mps


def _compute_velocity_votes(sweep: DopplerMeasurements) -> tuple[Floats, Floats]:
    """Return the maximum votes for each forward speed, and the lateral speed that attains them."""
    is_informative = np.abs(sweep.directions[:, 0]) > 0.3
    (direction_x, direction_y) = sweep.directions[is_informative].T
    width = len(_FORWARD_MPS)
    forward_mps = -(sweep.doppler_mps[is_informative] + direction_y * _LATERAL_MPS[:, None]) / direction_x
    bin_indices = np.rint((forward_mps - _FORWARD_MPS[0]) / _STEP_MPS).astype(int)
    in_range = (bin_indices >= 0) & (bin_indices < width)
    bin_indices += width * np.arange(len(_LATERAL_MPS))[:, None]
    histogram = np.bincount(
        bin_indices[in_range], (in_range * sweep.weight[is_informative])[in_range], _FEASIBLE_VELOCITIES.size
    )
    votes = (
        np.convolve(histogram, (0.7, 1, 0.7), "same").reshape(_FEASIBLE_VELOCITIES.shape)
        * _FEASIBLE_VELOCITIES
    )
    # Ties go to the smallest lateral speed.
    best = (votes - 0.01 * np.abs(_LATERAL_MPS[:, None])).argmax(axis=0)
    return votes[best, np.arange(width)], _LATERAL_MPS[best]


def _decode_viterbi_path(times_us: Ints, scores: Floats) -> Ints:
    """Return each sweep's index into the forward speeds, by the Viterbi algorithm."""
    steps_s = np.diff(times_us) * 1e-6
    scores = scores * (np.median(steps_s) if len(steps_s) else 1)
    path_scores = scores[0]
    backpointers = []
    speeds = np.arange(scores.shape[1])
    for step_s, sweep_scores in zip(steps_s, scores[1:], strict=True):
        max_bin_change = min(int(np.ceil(_MAX_ACCELERATION_MPS2 * step_s / _STEP_MPS)), len(speeds))
        cost = _COST_PER_MPS * _STEP_MPS * np.abs(np.arange(-max_bin_change, max_bin_change + 1))
        transition_scores = (
            sliding_window_view(np.pad(path_scores, max_bin_change, constant_values=-np.inf), len(cost))
            - cost
        )
        best = transition_scores.argmax(axis=1)
        backpointers.append(speeds + best - max_bin_change)
        path_scores = transition_scores[speeds, best] + sweep_scores
    path = [path_scores.argmax()]
    for backpointer in reversed(backpointers):
        path.append(backpointer[path[-1]])
    return np.array(path[::-1])


def _mask_speed_jumps(times_us: Ints, forward_mps: Floats) -> Bools:
    """Mask out the segments between speed jumps, unless over twice as long as both neighbours.

    At an implausible jump, the estimate on one side has locked on to moving traffic.
    """
    is_jump = (
        np.abs(np.diff(forward_mps))
        > _PEAK_SEPARATION_MPS + _JUMP_ACCELERATION_MPS2 * np.diff(times_us) * 1e-6
    )
    counts = np.diff([0, *(np.flatnonzero(is_jump) + 1), len(times_us)])
    padded = np.pad(counts, 1)
    return np.repeat(counts > 2 * np.maximum(padded[:-2], padded[2:]), counts)


def _refine_velocity(sweep: DopplerMeasurements, velocity_mps: Floats) -> Floats:
    for tolerance_mps in _TOLERANCES_MPS:
        residuals_mps = sweep.doppler_mps + sweep.directions @ velocity_mps
        weighted = sweep.directions.T * (sweep.weight * (np.abs(residuals_mps) < tolerance_mps))
        # The ridge term constrains the lateral speed when every return is straight ahead.
        velocity_mps = velocity_mps - np.linalg.solve(
            weighted @ sweep.directions + 0.01 * np.eye(2), weighted @ residuals_mps
        )
    return velocity_mps


def is_yaw_rate_observable(vehicle_from_radar: Floats) -> bool:
    """Return whether the radar's lever arm from the rear axle makes the yaw rate observable.

    The yaw rate is the radar's lateral velocity divided by that lever arm.
    """
    return bool(abs(vehicle_from_radar[0, 3]) >= _MIN_LEVER_ARM_M)


def compute_dead_reckoning(times_us: Ints, velocity_mps: Floats, vehicle_from_radar: Floats) -> Trajectory:
    """Integrate the radar's (N, 2) velocity into the vehicle's trajectory, omitting long outages."""
    is_known = np.isfinite(velocity_mps[:, 0])
    if is_known.sum() < 2:
        return EMPTY_TRAJECTORY
    times_s = (times_us - times_us[0]) * 1e-6
    forward_mps, left_mps = (np.interp(times_s, times_s[is_known], axis) for axis in velocity_mps[is_known].T)
    yaw_rate_radps = np.zeros(len(times_s))
    if is_yaw_rate_observable(vehicle_from_radar):
        # Vehicles mostly drive straight, so a small constant lateral velocity is an extrinsic yaw error.
        is_straight = (
            is_known & (forward_mps > 3) & (np.abs(left_mps) < _MAX_MOUNTING_ERROR_RAD * forward_mps)
        )
        yaw_bias_rad = (
            np.median(left_mps[is_straight] / forward_mps[is_straight]) if is_straight.any() else 0.0
        )
        lateral_mps = left_mps - forward_mps * yaw_bias_rad
        kernel = np.exp(
            -0.5 * np.minimum(np.abs(times_us - times_us[:, None]) / _YAW_RATE_SMOOTHING_US, 9) ** 2
        )
        yaw_rate_radps = kernel @ lateral_mps / kernel.sum(axis=1) / vehicle_from_radar[0, 3]
    yaw_rad = _compute_cumulative_integral(times_s, yaw_rate_radps)
    heading = np.exp(1j * yaw_rad)
    world_mps = heading * (forward_mps + 1j * left_mps)
    radar_m = _compute_cumulative_integral(times_s, world_mps.real) + 1j * _compute_cumulative_integral(
        times_s, world_mps.imag
    )
    origin_m = radar_m - heading * complex(*vehicle_from_radar[:2, 3])
    is_valid = _mask_interpolable_sweeps(times_us, is_known)
    xyz_m = np.column_stack([origin_m.real, origin_m.imag, np.zeros(len(times_s))])
    return Trajectory(times_us[is_valid], xyz_m[is_valid], convert_yaw_to_quaternions(yaw_rad[is_valid]))


def _compute_cumulative_integral(times_s: Floats, rate: Floats) -> Floats:
    return np.concatenate([[0], np.cumsum(np.diff(times_s) * (rate[1:] + rate[:-1]) / 2)])


def _mask_interpolable_sweeps(times_us: Ints, is_known: Bools) -> Bools:
    """Return a mask of the sweeps with a known velocity, or in an outage of up to `MAX_GAP_US`."""
    known_us = times_us[is_known]
    next_indices = known_us.searchsorted(times_us).clip(1, len(known_us) - 1)
    is_interior = (times_us > known_us[0]) & (times_us < known_us[-1])
    is_interpolable: Bools = is_known | (
        is_interior & (known_us[next_indices] - known_us[next_indices - 1] <= MAX_GAP_US)
    )
    return is_interpolable


def estimate_ego_motion(
    source: RecordingSource, captures: Captures, frames_us: Ints, cache_directory: Path
) -> EgoMotion:
    """Estimate the ego trajectory over `frames_us` from the first radar, with cached velocities."""
    name, radar = next(iter(source.calibration.radars.items()))
    if radar.doppler_frame == "ground":
        return EgoMotion(
            EMPTY_TRAJECTORY, ["There are no poses, and ego-compensated Doppler cannot give the ego speed."]
        )
    start, stop = captures.times_us.searchsorted([frames_us[0] - _MARGIN_US, frames_us[-1] + _MARGIN_US])
    times_us = captures.times_us[start:stop]
    paths = [f"{source.directory}/{file}" for file in captures.files[start:stop]]
    states = [read_file_state(path) for path in paths]
    is_dense = np.median([size for size, _ in states]) > _DENSE_BYTES
    time_bins = (times_us - times_us[0]) // (_DENSE_STEP_US if is_dense else _MIN_STEP_US)
    sampled_indices = np.union1d(np.unique(time_bins, return_index=True)[1], [len(time_bins) - 1])

    def write_velocities(output_directory: Path) -> None:
        vehicle_from_radar = radar.extrinsics
        all_points = [_read_thinned_points(paths[index], radar) for index in sampled_indices]
        if radar.doppler_period_mps:
            all_points = unwrap_static_doppler(
                times_us[sampled_indices], all_points, vehicle_from_radar, radar.doppler_period_mps
            )
        sweeps = [
            extract_measurements(xyz_m, doppler_mps, vehicle_from_radar)
            for xyz_m, doppler_mps, *_ in all_points
        ]
        np.save(
            output_directory / "velocity.npy", estimate_radar_velocities(times_us[sampled_indices], sweeps)
        )

    directory = get_or_build_cache_entry(
        cache_directory, compute_digest((_FORMAT, radar, times_us.tolist(), states)), write_velocities
    )
    velocity_mps = np.load(directory / "velocity.npy", allow_pickle=False)
    trajectory = compute_dead_reckoning(times_us[sampled_indices], velocity_mps, radar.extrinsics)
    if not len(trajectory.times_us):
        return EgoMotion(
            trajectory, [f"There are no poses, and the returns of {name!r} do not determine ego speed."]
        )
    limitations = [f"There are no poses: the ego motion is estimated from the static returns of {name!r}."]
    if not is_yaw_rate_observable(radar.extrinsics):
        limitations.append("Yaw rate is unobservable this near the vehicle's origin, so turns shift boxes.")
    forward_mps = velocity_mps[np.abs(velocity_mps[:, 0]) > 1, 0]
    if len(forward_mps) and (forward_mps < 0).mean() > 0.9:
        limitations.append(
            f'The vehicle seems to reverse. If it does not, "doppler_positive" of {name} is wrong.'
        )
    return EgoMotion(trajectory, limitations)


def _read_thinned_points(path: str, radar: RadarConfig) -> Points:
    try:
        points = read_points(path, radar)
    except SensorFileError:  # labelling reports it
        return Points(np.zeros((0, 3)), np.zeros(0))
    if radar.doppler_period_mps:  # scan matching needs the returns that recur
        return select_strongest_points(points)
    step = len(points.xyz_m) // _MAX_RETURN_COUNT + 1
    return Points(points.xyz_m[::step].copy(), points.doppler_mps[::step].copy())


def apply_yaw_rate_correction(boxes: Boxes, radar_m: Floats, ego_speed_mps: float) -> None:
    """Subtract the rotation common to the static boxes from `boxes.velocity_mps`, in place.

    Doppler determines the radar's velocity, so the remaining error is a rotation about `radar_m`. A velocity
    that cannot be distinguished from that error becomes NaN.
    """
    offset_m = (boxes.centres_m - radar_m)[:, :2] @ (1, 1j)
    range_m = np.abs(offset_m)
    direction = np.exp(1j * np.angle(offset_m))
    velocity_mps = boxes.velocity_mps[:, :2] @ (1, 1j) / direction  # the real part is radial
    uncertainty_radps = min(_YAW_UNCERTAINTY_RAD_PER_M * ego_speed_mps, _MAX_YAW_UNCERTAINTY_RADPS)
    tolerance_mps = MOVING_THRESHOLD_MPS + _RELATIVE_SPEED_UNCERTAINTY * ego_speed_mps

    def find_static_candidates() -> Bools:
        tangential_tolerance_mps = tolerance_mps + uncertainty_radps * range_m
        is_candidate: Bools = (np.abs(velocity_mps.real) < tolerance_mps) & (
            np.abs(velocity_mps.imag) < tangential_tolerance_mps
        )
        return is_candidate

    is_reference = find_static_candidates() & (range_m > _MIN_REFERENCE_RANGE_M)
    if is_reference.sum() >= _MIN_REFERENCE_COUNT:
        error_radps = np.median(velocity_mps.imag[is_reference] / range_m[is_reference])
        velocity_mps -= 1j * np.clip(error_radps, -uncertainty_radps, uncertainty_radps) * range_m
        uncertainty_radps = min(uncertainty_radps, _RESIDUAL_YAW_UNCERTAINTY_RADPS)
    world_mps = velocity_mps * direction
    boxes.velocity_mps[:, :2] = np.column_stack([world_mps.real, world_mps.imag])
    boxes.velocity_mps[find_static_candidates() & (np.abs(velocity_mps) > MOVING_THRESHOLD_MPS)] = np.nan
