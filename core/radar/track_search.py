"""Association of detections into track fragments: test hypotheses from a seed, then grow the best one.

A hypothesis is a motion model and, for wrapped Doppler, a wrap count. Its score is the log likelihood ratio
against the clutter that is measured around each detection. So a detection with static Doppler supports a
crossing or stopping vehicle only where static returns are rare, and snow raises the evidence that a track
needs. With wrapped Doppler each fragment follows one scatterer, whose path tells wrap counts apart far better
than a whole vehicle's.
"""

from math import exp, floor, log, pi, sqrt
from typing import Any

import numpy as np

from dopplerlens.core.radar.detections import UNASSIGNED
from dopplerlens.core.radar.kalman import (
    MEAN,
    MIN_HEADING_SPEED_MPS,
    PEDESTRIAN_SIZE_M,
    VEHICLE_SIZE_M,
    compile_kernel,
    compute_doppler_residual,
    compute_heading,
    compute_position_noise,
    copy_estimate,
    predict_estimate,
    reset_estimate,
    update_estimate,
    update_position,
)
from dopplerlens.core.radar.search_index import (
    CELL_M,
    CLUTTER_SPAN_MPS,
    GRID_SIZE,
    SearchIndex,
    compute_normal_pdf,
    get_cell,
)
from dopplerlens.core.utils.arrays import Floats, Ints

MAX_WALKING_SPEED_MPS = 2.5
_MAX_SPEED_MPS = 44.0  # over ground, of a wrap count's hypothesis

# The motion models: a pedestrian, a vehicle parallel to the ego vehicle, one with any heading, and a parallel
# one at a blind speed.
_WALKING, _PARALLEL, _CROSSING, _BLIND = range(4)
_LOG_PRIORS = (0.0, 0.0, -2.0, -3.0)  # by model
_SPEED_PRIOR_SCALE_MPS = 5.0  # of an exponential prior on the speed over ground
_SEED_STD_MPS, _WALKING_STD_MPS, _CROSSING_STD_MPS = 0.3, 1.2, 6.0
_LANE_STD_MPS, _LANE_STD_RAD = 0.7, 0.1  # of a parallel vehicle's sideways speed, and of its heading

_DETECTION_PROBABILITY = 0.6  # of at least one return from an object in one step
_RETURNS_PER_STEP = 3.0  # expected of an object, when deciding whether a detection is its own
_OUTLIER_RATE, _LIMB_OUTLIER_RATE = 0.1, 0.9  # an imaging radar resolves a pedestrian's limbs
_BLIND_STD_MPS = 0.05
_BLIND_WEIGHT = 0.36  # makes a steady blind speed as likely as a steady measured one, since both repeat
_SHORT_TERM_VARIANCE = 0.7  # the fraction of the position noise that changes from step to step
_GATE, _MAX_GATE_RADIUS_M = 12.0, 12.0  # a position's squared Mahalanobis distance, and its distance
# The spread of one scatterer's peaks, and the likelihood ratio of a peak that equals its seed in both.
_HEIGHT_STD_M, _ELEVATION_STD_RAD, _STRENGTH_STD_DB = 0.2, 0.015, 6.6
_FEATURE_RATIO = 4.0

_TRIAL_STEPS, _TRIAL_SCORE_DROP, _MIN_TRIAL_SCORE = 8, 3.5, 3.0
# Limits of a step's score while growing. Errors persist, so no step is conclusive. An object may be hidden.
_MAX_STEP_SCORE, _MIN_STEP_SCORE = 4.0, -0.2
_STOPPED_STEP_SCORE = 0.2  # a stopped vehicle's returns are themselves the static clutter
_MAX_COAST_S = 1.5


@compile_kernel
def _wrap_speed(speed_mps: float, period_mps: float) -> float:
    return speed_mps - period_mps * floor(speed_mps / period_mps + 0.5) if period_mps else speed_mps


@compile_kernel
def _compute_speed(estimate: Floats) -> float:
    return sqrt(estimate[MEAN, 2] ** 2 + estimate[MEAN, 3] ** 2)


@compile_kernel
def _is_walking(estimate: Floats, is_compact: bool) -> bool:
    return is_compact and _compute_speed(estimate) < MAX_WALKING_SPEED_MPS + 1


@compile_kernel
def _is_stopped(estimate: Floats, is_compact: bool) -> bool:
    return not is_compact and _compute_speed(estimate) < MIN_HEADING_SPEED_MPS


@compile_kernel
def _advance_estimate(estimate: Floats, interval_s: float, is_compact: bool) -> None:
    cosine, sine, certainty = compute_heading(estimate)
    predict_estimate(estimate, interval_s, _is_walking(estimate, is_compact), cosine, sine, certainty)


@compile_kernel
def _compute_noise(detection: Any, estimate: Floats, is_compact: bool) -> tuple[float, float, float]:
    length_m, width_m, _ = PEDESTRIAN_SIZE_M if is_compact else VEHICLE_SIZE_M
    cosine, sine, certainty = compute_heading(estimate)
    xx, xy, yy = compute_position_noise(detection, length_m, width_m, cosine, sine, certainty)
    return _SHORT_TERM_VARIANCE * xx, _SHORT_TERM_VARIANCE * xy, _SHORT_TERM_VARIANCE * yy


@compile_kernel
def _evaluate_doppler(
    detection: Any, estimate: Floats, is_compact: bool, period_mps: float
) -> tuple[float, float, float, float]:
    """Return the Doppler's densities as an inlier and an outlier, its unwrapped value and its variance."""
    residual_mps, variance = compute_doppler_residual(detection, estimate)
    predicted_mps, residual_mps = detection.radial_mps - residual_mps, _wrap_speed(residual_mps, period_mps)
    x, y = detection.sight_x, detection.sight_y
    predicted_variance = estimate[2, 2] * x * x + 2 * estimate[2, 3] * x * y + estimate[3, 3] * y * y
    outlier_rate = _LIMB_OUTLIER_RATE if period_mps and _is_walking(estimate, is_compact) else _OUTLIER_RATE
    if detection.is_ambiguous:
        outlier_rate = 1.0 if period_mps else 0.5
    inlier_pdf = compute_normal_pdf(residual_mps, predicted_variance + variance)
    outlier_pdf = outlier_rate / (period_mps or CLUTTER_SPAN_MPS)
    if period_mps:
        blind_mps = _wrap_speed(detection.sensor_radial_mps - predicted_mps, period_mps)
        blind_pdf = _BLIND_WEIGHT * compute_normal_pdf(blind_mps, predicted_variance + _BLIND_STD_MPS**2)
        if blind_pdf > inlier_pdf:  # the measurement is arbitrary, which shows that the speed is a blind one
            residual_mps, variance = blind_mps, _BLIND_STD_MPS**2
        inlier_pdf += blind_pdf
    elif detection.is_ambiguous:  # only a fast object is aliased
        outlier_pdf *= abs(predicted_mps) > MAX_WALKING_SPEED_MPS
    else:  # a wheel moves at between zero and twice the body's speed
        outlier_pdf *= abs(residual_mps) < abs(predicted_mps) + 1
    return (1 - outlier_rate) * inlier_pdf, outlier_pdf, predicted_mps + residual_mps, variance


@compile_kernel
def _associate_detection(
    detection: Any,
    seed_features: Floats,
    lag_s: float,
    estimate: Floats,
    is_compact: bool,
    period_mps: float,
    track: int,
    apply: bool,
) -> float:
    """Return the likelihood ratio that `detection`, `lag_s` after `estimate`, is the object's, not clutter.

    With `apply`, also update `estimate`, and assign the detection to `track` if it is more likely than not,
    or plausible for a stopped vehicle, whose returns are themselves counted as static clutter.
    """
    x_m, y_m = detection.x_m - estimate[MEAN, 2] * lag_s, detection.y_m - estimate[MEAN, 3] * lag_s
    noise_xx, noise_xy, noise_yy = _compute_noise(detection, estimate, is_compact)
    xx, xy, yy = noise_xx + estimate[0, 0], noise_xy + estimate[0, 1], noise_yy + estimate[1, 1]
    dx, dy, determinant = x_m - estimate[MEAN, 0], y_m - estimate[MEAN, 1], xx * yy - xy * xy
    distance = (dx * dx * yy - 2 * dx * dy * xy + dy * dy * xx) / determinant
    if distance > _GATE:
        return 0.0
    inlier_pdf, outlier_pdf, radial_mps, variance = _evaluate_doppler(
        detection, estimate, is_compact, period_mps
    )
    position_pdf = exp(-0.5 * distance) / (2 * pi * sqrt(determinant))
    ratio: float = position_pdf * (inlier_pdf + outlier_pdf) / detection.clutter
    if len(seed_features):
        height_std_m = _HEIGHT_STD_M + _ELEVATION_STD_RAD * detection.range_m
        distance = ((detection.height_m - seed_features[0]) / height_std_m) ** 2
        distance += ((detection.strength_db - seed_features[1]) / _STRENGTH_STD_DB) ** 2
        ratio *= _FEATURE_RATIO * exp(-0.5 * distance)
    probability = _RETURNS_PER_STEP * ratio / (1 + _RETURNS_PER_STEP * ratio)
    if apply and probability > 0.2:
        if inlier_pdf > outlier_pdf:
            update_estimate(
                estimate,
                2,
                float(detection.sight_x),
                float(detection.sight_y),
                radial_mps,
                variance / probability,
            )
        update_position(
            estimate, x_m, y_m, noise_xx / probability, noise_xy / probability, noise_yy / probability
        )
        if track != UNASSIGNED and (probability > 0.5 or _is_stopped(estimate, is_compact)):
            detection.track, detection.is_inlier = track, inlier_pdf > outlier_pdf
            detection.unwrapped_mps = radial_mps
    return ratio


@compile_kernel
def _update_step(
    index: SearchIndex, step: int, estimate: Floats, is_compact: bool, track: int, candidates: Ints
) -> float:
    """Update `estimate` with the unassigned detections of `step`; return their summed likelihood ratio.

    `candidates` is scratch space for their indices.
    """
    detections, time_s, period_mps = index.detections, index.times_s[step], index.period_mps
    radius_m = 3 * sqrt(max(estimate[0, 0], estimate[1, 1]) + (0.5 if is_compact else 2.0))
    radius_m, x_m, y_m = min(radius_m, _MAX_GATE_RADIUS_M), estimate[MEAN, 0], estimate[MEAN, 1]
    total_ratio, best_ratio, count = 0.0, 0.0, 0
    for row in range(floor((x_m - radius_m) / CELL_M), floor((x_m + radius_m) / CELL_M) + 1):
        for column in range(floor((y_m - radius_m) / CELL_M), floor((y_m + radius_m) / CELL_M) + 1):
            cell = get_cell(step, row, column)
            for position in range(index.cell_starts[cell], index.cell_starts[cell + 1]):
                detection = detections[position]
                if (
                    detection.track != UNASSIGNED
                    or max(abs(detection.x_m - x_m), abs(detection.y_m - y_m)) > radius_m + 1
                ):
                    continue
                ratio = _associate_detection(
                    detection,
                    index.seed_features,
                    detection.time_s - time_s,
                    estimate,
                    is_compact,
                    period_mps,
                    track,
                    False,
                )
                total_ratio += ratio
                if ratio > 0.05:
                    candidates[count] = position
                    if ratio > best_ratio:
                        candidates[count], candidates[0], best_ratio = candidates[0], position, ratio
                    count += 1
    # The best goes first, so that a wide gate over two objects does not average them.
    for candidate in range(count):
        detection = detections[candidates[candidate]]
        _associate_detection(
            detection,
            index.seed_features,
            detection.time_s - time_s,
            estimate,
            is_compact,
            period_mps,
            track,
            True,
        )
    return total_ratio


@compile_kernel
def _follow_object(
    index: SearchIndex,
    estimate: Floats,
    seed_step: int,
    direction: int,
    is_compact: bool,
    track: int,
    candidates: Ints,
    work: Floats,
) -> float:
    """Follow the object at `estimate` from `seed_step`, forwards or backwards, and return the highest score.

    It assigns detections to `track`. If that is `UNASSIGNED`, this is a short trial instead, and `estimate`
    becomes what the best step implies for `seed_step`. `work` is scratch space for an estimate.
    """
    times_s, is_trial = index.times_s, track == UNASSIGNED
    copy_estimate(estimate, work)
    score = best_score = 0.0
    best_step = seen_step = step = seed_step
    while (
        0 <= step + direction < len(times_s)
        and abs(times_s[step + direction] - times_s[seen_step]) <= _MAX_COAST_S
    ):
        step += direction
        _advance_estimate(work, times_s[step] - times_s[step - direction], is_compact)
        ratio = _update_step(index, step, work, is_compact, track, candidates)
        step_score = log(1 - _DETECTION_PROBABILITY + _DETECTION_PROBABILITY * ratio)
        if not is_trial:
            is_stopped = _is_stopped(work, is_compact) and ratio > 0.1
            step_score = min(
                max(step_score, _STOPPED_STEP_SCORE if is_stopped else _MIN_STEP_SCORE), _MAX_STEP_SCORE
            )
        score += step_score
        if step_score > 0:
            seen_step = step
        if score > best_score:
            best_score, best_step = score, step
            if is_trial:
                copy_estimate(work, estimate)
        if is_trial and (abs(step - seed_step) >= _TRIAL_STEPS or score < best_score - _TRIAL_SCORE_DROP):
            break
    if is_trial:
        _advance_estimate(estimate, times_s[seed_step] - times_s[best_step], is_compact)
    else:  # release the detections that were taken after the object was lost
        for lost_step in range(best_step + direction, step + direction, direction):
            cell = lost_step * GRID_SIZE**2
            for position in range(index.cell_starts[cell], index.cell_starts[cell + GRID_SIZE**2]):
                if index.detections[position].track == track:
                    index.detections[position].track = UNASSIGNED
    return best_score


@compile_kernel
def _create_hypothesis(
    index: SearchIndex, seed: Any, radial_mps: float, model: int, is_compact: bool, estimate: Floats
) -> float:
    """Set `estimate` to the prior of `model` at `seed`, and return the hypothesis' log prior."""
    sight_x, sight_y = float(seed.sight_x), float(seed.sight_y)
    reset_estimate(
        estimate, float(seed.x_m), float(seed.y_m), 10.0, _WALKING_STD_MPS if model == _WALKING else 30.0
    )
    radial_std_mps = index.period_mps / 3 if seed.is_ambiguous else _SEED_STD_MPS
    update_estimate(estimate, 2, sight_x, sight_y, radial_mps, radial_std_mps**2)
    if model == _CROSSING:
        update_estimate(estimate, 2, -sight_y, sight_x, 0.0, _CROSSING_STD_MPS**2)
    elif model != _WALKING:
        variance = _LANE_STD_MPS**2 + (_LANE_STD_RAD * radial_mps) ** 2
        update_estimate(estimate, 2, -float(seed.ego_heading_y), float(seed.ego_heading_x), 0.0, variance)
    xx, xy, yy = _compute_noise(seed, estimate, is_compact)
    update_position(estimate, float(seed.x_m), float(seed.y_m), xx, xy, yy)
    _advance_estimate(estimate, index.times_s[seed.step] - seed.time_s, is_compact)
    return _LOG_PRIORS[model] - _compute_speed(estimate) / _SPEED_PRIOR_SCALE_MPS


@compile_kernel
def find_fragments(index: SearchIndex, seeds: Ints) -> Floats:
    """Grow a fragment from each unassigned detection in `seeds`, in order, and set the detections' `track`.

    Returns a row per fragment: its score, 1 for a pedestrian, and its trial's margin over other wrap counts.
    """
    detections, period_mps = index.detections, index.period_mps
    fragments, fragment_count = np.empty((len(seeds), 3)), 0
    candidates, is_tried = np.empty(len(detections), np.int64), np.zeros(len(detections), np.bool_)
    estimate, best, work = np.empty((5, 4)), np.empty((5, 4)), np.empty((5, 4))
    max_wrap_count = int(_MAX_SPEED_MPS / period_mps + 0.5) if period_mps else 0
    trial: Any = np.int64(UNASSIGNED)  # not a literal, for which Numba would compile the callees again
    for position in seeds:
        seed = detections[position]
        if seed.track != UNASSIGNED or is_tried[position]:
            continue
        step: Any = np.int64(seed.step)
        is_best_compact, best_radial_mps = False, 0.0
        if len(index.seed_features):
            index.seed_features[0], index.seed_features[1] = seed.height_m, seed.strength_db
        best_score = second_score = -np.inf
        for wrap_count in range(-max_wrap_count, max_wrap_count + 1):
            for model in range(4 if period_mps else 3):
                radial_mps, is_compact = (
                    seed.radial_mps + wrap_count * period_mps,
                    model == _WALKING or period_mps > 0,
                )
                if model == _BLIND:
                    radial_mps += _wrap_speed(seed.sensor_radial_mps - radial_mps, period_mps)
                is_clutter = abs(radial_mps) < 1 and (model == _BLIND or not seed.is_moving)
                if is_clutter or (model == _WALKING and abs(radial_mps) > MAX_WALKING_SPEED_MPS):
                    continue
                score = _create_hypothesis(index, seed, radial_mps, model, is_compact, estimate)
                for direction in (1, -1):
                    score += _follow_object(
                        index, estimate, step, direction, is_compact, trial, candidates, work
                    )
                radial_mps = estimate[MEAN, 2] * seed.sight_x + estimate[MEAN, 3] * seed.sight_y
                if abs(radial_mps - best_radial_mps) > period_mps / 2:
                    second_score = max(second_score, min(score, best_score))
                if score > best_score:
                    best_score, is_best_compact, best_radial_mps = score, is_compact, radial_mps
                    copy_estimate(estimate, best)
        # Neighbours with the same Doppler would repeat these trials, at a cost quadratic in their density.
        cell = get_cell(step, floor(seed.x_m / CELL_M), floor(seed.y_m / CELL_M))
        for other in range(index.cell_starts[cell], index.cell_starts[cell + 1]):
            neighbor = detections[other]
            is_near = abs(neighbor.x_m - seed.x_m) + abs(neighbor.y_m - seed.y_m) < CELL_M / 2
            is_tried[other] |= is_near and abs(neighbor.radial_mps - seed.radial_mps) < 0.5
        if best_score >= _MIN_TRIAL_SCORE:
            track: Any = np.int64(fragment_count)
            score = 0.0
            seed.unwrapped_mps = best_radial_mps  # which stands if the seed turns out to be an outlier
            _update_step(index, step, best, is_best_compact, track, candidates)
            seed.track = track
            for direction in (1, -1):
                score += _follow_object(
                    index, best, step, direction, is_best_compact, track, candidates, work
                )
            fragments[track, 0], fragments[track, 1] = score, _is_walking(best, is_best_compact)
            fragments[track, 2], fragment_count = best_score - second_score, fragment_count + 1
    return fragments[:fragment_count]
