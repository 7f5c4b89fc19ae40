"""The tracker's motion and measurement models, as a Kalman filter and smoother compiled with Numba.

An estimate is a (5, 4) array. Rows 0 to 3 are the covariance of the state x, y, vx, vy, and row `MEAN` is its
mean. Numba's cache of a caller in another file does not notice a change here: delete `__pycache__` after one.
"""

from collections.abc import Callable
from math import sqrt
from typing import Any, cast

import numba
import numpy as np

from dopplerlens.core.radar.detections import AZIMUTH_STD_RAD, Detections
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

MEAN = 4
VEHICLE_SIZE_M = (4.5, 1.9, 1.6)  # length, width and height of a typical car
PEDESTRIAN_SIZE_M = (0.7, 0.7, 1.75)
MIN_HEADING_SPEED_MPS = 0.7  # below it, the velocity's direction is mostly noise

# Process noise, as the standard deviation of the velocity's change in one second.
_BRAKING_STD_MPS, _WALKING_STD_MPS = 1.2, 0.3
_YAW_RATE_STD_RADPS, _MAX_STEERING_STD_MPS = 0.15, 1.0
_POSITION_STD_M = 0.2  # of a return, apart from its azimuth error
_SPREAD_FRACTION = 0.27  # standard deviation of an object's returns, as a fraction of its length or width
_BODY_DOPPLER_STD_MPS = 0.15  # from wheels, limbs and rotation
# Most returns come from the sides that face the radar. Their mean offset is this fraction of the size.
_NEAR_SIDE_FRACTION = 0.22
_CORRELATION_FACTOR = 3.0  # consecutive returns come from the same scatterer, so their errors persist
_ROBUST_SCALE = 4.0  # the squared normalised residual at which a measurement's weight is halved
_SMOOTHING_ITERATIONS = 3


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` at its first call, cache the result on disk, and release the GIL while it runs."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


@compile_kernel
def copy_estimate(source: Floats, target: Floats) -> None:
    for row in range(5):
        for column in range(4):
            target[row, column] = source[row, column]


@compile_kernel
def reset_estimate(estimate: Floats, x_m: float, y_m: float, position_std_m: float, std_mps: float) -> None:
    """Set `estimate` to an isotropic prior at (`x_m`, `y_m`) with zero mean velocity."""
    for row in range(5):
        for column in range(4):
            estimate[row, column] = 0.0
    estimate[MEAN, 0], estimate[MEAN, 1] = x_m, y_m
    estimate[0, 0] = estimate[1, 1] = position_std_m**2
    estimate[2, 2] = estimate[3, 3] = std_mps**2


@compile_kernel
def compute_heading(estimate: Floats) -> tuple[float, float, float]:
    """Return the velocity's unit direction, and a weight from 0 to 1 for how well it is known."""
    vx, vy = estimate[MEAN, 2], estimate[MEAN, 3]
    speed_mps = sqrt(vx * vx + vy * vy) + 1e-9
    variance = estimate[2, 2] + estimate[3, 3] + MIN_HEADING_SPEED_MPS**2
    return (vx + 1e-9) / speed_mps, vy / speed_mps, speed_mps**2 / (speed_mps**2 + variance)


@compile_kernel
def predict_estimate(
    estimate: Floats, interval_s: float, is_pedestrian: bool, cosine: float, sine: float, certainty: float
) -> None:
    """Advance `estimate` in place by `interval_s`, which may be negative, at constant velocity.

    A vehicle accelerates along its heading (`cosine`, `sine`), and across it only in proportion to its speed.
    """
    along = across = _WALKING_STD_MPS**2
    if not is_pedestrian:
        speed_squared = estimate[MEAN, 2] ** 2 + estimate[MEAN, 3] ** 2
        along = _BRAKING_STD_MPS**2
        across = min(_YAW_RATE_STD_RADPS**2 * (speed_squared + 1), _MAX_STEERING_STD_MPS**2)
        across += (1 - certainty) * (along - across)
    for row in range(5):
        for axis in range(2):
            estimate[row, axis] += interval_s * estimate[row, axis + 2]
    for axis in range(2):
        for column in range(4):
            estimate[axis, column] += interval_s * estimate[axis + 2, column]
    heading, duration_s = (cosine, sine), abs(interval_s)
    for row in range(2):
        for column in range(2):
            noise = duration_s * (
                (along - across) * heading[row] * heading[column] + across * (row == column)
            )
            estimate[row, column] += noise * interval_s**2 / 3
            estimate[row, column + 2] += noise * interval_s / 2
            estimate[row + 2, column] += noise * interval_s / 2
            estimate[row + 2, column + 2] += noise


@compile_kernel
def update_estimate(
    estimate: Floats, column: int, axis_x: float, axis_y: float, measured: float, variance: float
) -> None:
    """Apply a measurement of the position (`column` 0) or velocity (`column` 2) along an axis, in place."""
    cross = (
        estimate[0, column] * axis_x + estimate[0, column + 1] * axis_y,
        estimate[1, column] * axis_x + estimate[1, column + 1] * axis_y,
        estimate[2, column] * axis_x + estimate[2, column + 1] * axis_y,
        estimate[3, column] * axis_x + estimate[3, column + 1] * axis_y,
    )
    precision = 1 / (cross[column] * axis_x + cross[column + 1] * axis_y + variance)
    innovation = measured - estimate[MEAN, column] * axis_x - estimate[MEAN, column + 1] * axis_y
    for row in range(4):
        gain = cross[row] * precision
        estimate[MEAN, row] += gain * innovation
        for other in range(4):
            estimate[row, other] -= gain * cross[other]


@compile_kernel
def update_position(estimate: Floats, x_m: float, y_m: float, xx: float, xy: float, yy: float) -> None:
    """Apply a position measurement with covariance [[`xx`, `xy`], [`xy`, `yy`]], in place."""
    slope = xy / xx
    update_estimate(estimate, 0, 1.0, 0.0, x_m, xx)
    update_estimate(estimate, 0, -slope, 1.0, y_m - slope * x_m, yy - slope * xy)


@compile_kernel
def compute_position_noise(
    detection: Any, length_m: float, width_m: float, cosine: float, sine: float, certainty: float
) -> tuple[float, float, float]:
    """Return xx, xy and yy of the covariance of a return's position about its object's mean return."""
    elongation = _SPREAD_FRACTION**2 * (length_m**2 - width_m**2)
    isotropic = _POSITION_STD_M**2 + (_SPREAD_FRACTION * width_m) ** 2 + (1 - certainty) * elongation / 2
    along, lateral = certainty * elongation, (AZIMUTH_STD_RAD * detection.range_m) ** 2
    return (
        isotropic + along * cosine**2 + lateral * detection.sight_y**2,
        along * cosine * sine - lateral * detection.sight_x * detection.sight_y,
        isotropic + along * sine**2 + lateral * detection.sight_x**2,
    )


@compile_kernel
def compute_doppler_residual(detection: Any, estimate: Floats) -> tuple[float, float]:
    """Return a detection's radial velocity minus the one that `estimate` predicts, and its noise variance."""
    vx, vy = estimate[MEAN, 2], estimate[MEAN, 3]
    tangential_mps = vy * detection.sight_x - vx * detection.sight_y
    return (
        detection.radial_mps - vx * detection.sight_x - vy * detection.sight_y,
        detection.radial_std_mps**2 + _BODY_DOPPLER_STD_MPS**2 + (2 * AZIMUTH_STD_RAD * tangential_mps) ** 2,
    )


@compile_kernel
def _smooth_step(filtered: Floats, predicted: Floats, later: Floats, interval_s: float, work: Floats) -> None:
    """Turn `filtered` into the Rauch-Tung-Striebel estimate in place. `work` is (4, 8) scratch space."""
    for row in range(4):
        for column in range(4):
            work[row, column] = predicted[row, column]
            work[row, column + 4] = filtered[row, column] + (row < 2) * interval_s * filtered[row | 2, column]
    for pivot in range(4):  # Gauss-Jordan elimination leaves the transposed gain in the right half.
        scale = 1 / work[pivot, pivot]
        for column in range(8):
            work[pivot, column] *= scale
        for row in range(4):
            factor = work[row, pivot] * (row != pivot)
            for column in range(8):
                work[row, column] -= factor * work[pivot, column]
    for row in range(4):
        for inner in range(4):
            filtered[MEAN, row] += work[inner, row + 4] * (later[MEAN, inner] - predicted[MEAN, inner])
            product = 0.0
            for other in range(4):
                product += work[other, row + 4] * (later[other, inner] - predicted[other, inner])
            for column in range(4):
                filtered[row, column] += product * work[inner, column + 4]


@compile_kernel
def _fill_headings(estimates: Floats, headings: Floats) -> None:
    """Write each step's `compute_heading`. A stopped vehicle keeps the heading with which it last moved."""
    for step in range(len(estimates)):
        headings[step, 0], headings[step, 1], headings[step, 2] = compute_heading(estimates[step])
    for direction in (1, -1):
        for count in range(1, len(estimates)):
            step = count if direction == 1 else len(estimates) - 1 - count
            if headings[step, 2] < min(0.8, headings[step - direction, 2]):
                for column in range(3):
                    headings[step, column] = headings[step - direction, column]


@compile_kernel
def _estimate_length(
    members: Detections, first_step: int, estimates: Floats, headings: Floats, times_s: Floats
) -> float:
    """Return the length that explains the spread of a vehicle's returns along its heading."""
    total_m2, degrees_of_freedom = 20 * (_SPREAD_FRACTION * VEHICLE_SIZE_M[0]) ** 2, 20  # the prior
    sum_m = 0.0
    for index in range(len(members)):
        member, step = members[index], members[index].step - first_step
        lag_s, mean = member.time_s - times_s[step], estimates[step, MEAN]
        along_m = (member.x_m - mean[0] - mean[2] * lag_s) * headings[step, 0]
        along_m += (member.y_m - mean[1] - mean[3] * lag_s) * headings[step, 1]
        total_m2, degrees_of_freedom = total_m2 + along_m**2, degrees_of_freedom + 1
        sum_m += along_m
    mean_m = sum_m / len(members)
    variance_m2 = (total_m2 - len(members) * mean_m**2) / degrees_of_freedom
    return min(max(sqrt(variance_m2) / _SPREAD_FRACTION, VEHICLE_SIZE_M[0]), 18.0)


@compile_kernel
def _smooth_track(
    members: Detections, times_s: Floats, is_pedestrian: bool, estimates: Floats, headings: Floats
) -> None:
    """Fit `estimates` and `headings` at `times_s` to a track's time-ordered `members`.

    Each iteration takes the heading, the length and the robust weights from the one before.
    """
    length_m, width_m, _ = PEDESTRIAN_SIZE_M if is_pedestrian else VEHICLE_SIZE_M
    predictions, estimate, work = np.empty((len(times_s), 5, 4)), np.empty((5, 4)), np.empty((4, 8))
    first_step = members[0].step
    for iteration in range(_SMOOTHING_ITERATIONS):
        reset_estimate(estimate, members[0].x_m, members[0].y_m, 10.0, 1.2 if is_pedestrian else 8.0)
        index = 0
        for step in range(len(times_s)):
            cosine, sine, certainty = headings[step, 0], headings[step, 1], headings[step, 2]
            interval_s = times_s[step] - times_s[max(step - 1, 0)]
            predict_estimate(estimate, interval_s, is_pedestrian, cosine, sine, certainty)
            copy_estimate(estimate, predictions[step])
            previous = estimates[step] if iteration else estimate
            while index < len(members) and members[index].step == first_step + step:
                member, index = members[index], index + 1
                residual_mps, variance = compute_doppler_residual(member, previous)
                variance += (iteration > 0) * residual_mps**2 / _ROBUST_SCALE
                if member.is_inlier:
                    update_estimate(estimate, 2, member.sight_x, member.sight_y, member.radial_mps, variance)
                forward = member.sight_x * cosine + member.sight_y * sine
                leftward = member.sight_y * cosine - member.sight_x * sine
                along_m = (
                    _NEAR_SIDE_FRACTION * min(length_m, VEHICLE_SIZE_M[0]) * max(min(2 * forward, 1.0), -1.0)
                )
                across_m = _NEAR_SIDE_FRACTION * width_m * max(min(4 * leftward, 1.0), -1.0)
                lag_s = member.time_s - times_s[step]
                x_m = member.x_m + (along_m * cosine - across_m * sine) - previous[MEAN, 2] * lag_s
                y_m = member.y_m + (along_m * sine + across_m * cosine) - previous[MEAN, 3] * lag_s
                xx, xy, yy = compute_position_noise(member, length_m, width_m, cosine, sine, certainty)
                dx, dy = x_m - previous[MEAN, 0], y_m - previous[MEAN, 1]
                distance = (dx * dx * yy - 2 * dx * dy * xy + dy * dy * xx) / (xx * yy - xy * xy)
                scale = _CORRELATION_FACTOR * (1 + (iteration > 0) * distance / (2 * _ROBUST_SCALE))
                update_position(estimate, x_m, y_m, scale * xx, scale * xy, scale * yy)
            copy_estimate(estimate, estimates[step])
        for step in range(len(times_s) - 2, -1, -1):
            interval_s = times_s[step + 1] - times_s[step]
            _smooth_step(estimates[step], predictions[step + 1], estimates[step + 1], interval_s, work)
        _fill_headings(estimates, headings)
        if not is_pedestrian:
            length_m = _estimate_length(members, first_step, estimates, headings, times_s)
            width_m = min(VEHICLE_SIZE_M[1] + 0.2 * (length_m - VEHICLE_SIZE_M[0]), 2.6)


@compile_kernel
def smooth_tracks(
    members: Detections, member_starts: Ints, state_starts: Ints, times_s: Floats, is_pedestrian: Bools
) -> tuple[Floats, Floats]:
    """Return the (states, 5, 4) estimates and the (states, 3) `compute_heading` values of all tracks.

    Track i owns `members[member_starts[i]:member_starts[i + 1]]`, and a state for every step from its
    first member's to its last member's. `times_s` holds the time of each step.
    """
    estimates, headings = np.empty((state_starts[-1], 5, 4)), np.zeros((state_starts[-1], 3))
    for track in range(len(is_pedestrian)):
        start, stop = state_starts[track], state_starts[track + 1]
        first_step = members[member_starts[track]].step
        _smooth_track(
            members[member_starts[track] : member_starts[track + 1]],
            times_s[first_step : first_step + stop - start],
            is_pedestrian[track],
            estimates[start:stop],
            headings[start:stop],
        )
    return estimates, headings
