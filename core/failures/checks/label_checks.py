"""Cross-checks of a pixel label against independent velocity measurements."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.records import RadarRecord
from dopplerlens.core.evaluation.tasks import MOTION
from dopplerlens.core.failures.causes.annotations import Finding
from dopplerlens.core.failures.checks.query_points import (
    DatasetCache,
    QueryPoint,
    WorldFrameReturns,
    are_speeds_different,
    check_undeclared_wrap,
    compute_doppler_residuals,
    format_mps,
    smooth_track,
)
from dopplerlens.core.geometry.velocity import MOTION_NAMES, MOVING_THRESHOLD_MPS, compute_norms, wrap_speed
from dopplerlens.core.labels.filters import (
    SAME_OBJECT_RADIUS_M,
    VELOCITY_TOLERANCE_MPS,
    list_adjacent_records,
)
from dopplerlens.core.labels.frames import classify_box_motion
from dopplerlens.core.utils.formatting import format_count

MIN_RETURN_COUNT = 3  # for a Doppler measurement
MIN_INLIER_FRACTION = 0.25  # of the returns that must agree with the label to corroborate it
MAX_BOX_OFFSET_M = 1.0  # from the box's smoothed track
_STATIONARY_MPS = 0.1  # a slower track is certainly stationary
_PRECISE_TOLERANCE_MPS = 0.5  # for a `Measurement` that `is_precise`
_ANNOTATION_RANGE_M = 50.0  # further away, a dataset may leave an object without a box


class Measurement(NamedTuple):
    """A radial velocity at the query point, from a source other than the label."""

    name: str
    speed_mps: float  # in the velocity frame `Case.target`
    is_doppler: bool = False
    is_precise: bool = False  # measured like the label, so even a small difference is significant
    motion: str | None = None


def check_label(cache: DatasetCache, point: QueryPoint) -> Iterator[Finding]:
    """Yield a finding for each independent measurement, on whether it agrees with the label."""
    measurements = [
        measurement for measurement in _iter_measurements(cache, point) if np.isfinite(measurement.speed_mps)
    ]
    if not measurements:
        yield Finding(None, "No other source covers this point, so the label was not checked.")
    if wrap_finding := _check_label_wrap(cache, point, measurements):
        yield wrap_finding
    is_corroborated = any(not _is_contradictory(point, measurement) for measurement in measurements)
    for measurement in measurements:
        text = f"{measurement.name}: {format_mps(measurement.speed_mps)}"
        if measurement.motion:
            text += f", {measurement.motion}"
        if not _is_contradictory(point, measurement):
            yield Finding(None, f"{text}, which agrees with the label.")
        elif _supports_prediction(point, measurement):
            differs_from_prediction = (
                point.case.task.field != MOTION
                and abs(measurement.speed_mps - point.predicted_mps) > VELOCITY_TOLERANCE_MPS
            )
            relation = (
                "is nearer to the model than the label is"
                if differs_from_prediction
                else "agrees with the model, not the label"
            )
            yield Finding("suspect_label", f"{text}, which {relation}.")
        else:
            yield Finding(
                None if is_corroborated else "suspect_label",
                f"{text}, which contradicts the label.",
                weak=len(measurements) < 2,
            )
    if point.source == "boxes" and point.box_index is not None:
        yield from _check_box_position(point, point.box_index)


def _is_contradictory(point: QueryPoint, measurement: Measurement) -> bool:
    """Return whether `measurement` differs from the label, in speed or in the task's class."""
    truth = point.case.truth.get(MOTION)
    has_other_class = point.case.task.field == MOTION and measurement.motion not in (None, truth)
    confirms_prediction = (
        abs(measurement.speed_mps - point.predicted_mps)
        <= VELOCITY_TOLERANCE_MPS
        < abs(point.true_mps - point.predicted_mps)
    )
    if (
        measurement.is_precise
        and confirms_prediction
        and abs(measurement.speed_mps - point.true_mps) > _PRECISE_TOLERANCE_MPS
    ):
        return True
    return has_other_class or are_speeds_different(measurement.speed_mps, point.true_mps)


def _supports_prediction(point: QueryPoint, measurement: Measurement) -> bool:
    """Return whether `measurement` has the predicted class, or is nearer the prediction than the label is."""
    if point.case.task.field == MOTION:
        is_moving = abs(measurement.speed_mps - point.stationary_mps) > MOVING_THRESHOLD_MPS
        return (measurement.motion or MOTION_NAMES[1 + is_moving]) == point.case.predicted.get(MOTION)
    return abs(point.predicted_mps - measurement.speed_mps) < abs(point.predicted_mps - point.true_mps)


def _check_label_wrap(
    cache: DatasetCache, point: QueryPoint, measurements: list[Measurement]
) -> Finding | None:
    """Return a finding if a radar label differs from the track, or the background, by a Doppler wrap."""
    if point.radar_row is None:
        return None
    expected_mps = next(
        (measurement.speed_mps for measurement in measurements if not measurement.is_doppler),
        point.stationary_mps,
    )
    if not are_speeds_different(expected_mps, point.true_mps):
        return None
    max_speed_mps = cache.get_max_speed_mps(point.labelled.scene_data, point.radar_record.sensor)
    return check_undeclared_wrap(
        point.to_relative_mps(point.true_mps), point.to_relative_mps(expected_mps), max_speed_mps
    )


def _iter_measurements(cache: DatasetCache, point: QueryPoint) -> Iterator[Measurement]:
    """Yield the speeds at `point` from its track or the static background, and from other returns."""
    if not point.has_position:
        return
    scene_data = point.labelled.scene_data
    frame = point.labelled.frame
    box_index = point.box_index
    if box_index is not None and point.source != "boxes":
        yield Measurement(
            "The object's track", point.compute_track_mps(box_index), motion=_get_box_motion(point, box_index)
        )
    elif box_index is not None and (
        smoothed_state := smooth_track(scene_data, frame, point.boxes.tracks[box_index])
    ):
        _, velocity_mps = smoothed_state
        speed_mps = point.project_velocity(velocity_mps) + (
            point.stationary_mps if scene_data.has_poses else 0
        )
        motion = _classify_motion(float(np.hypot(*velocity_mps[:2]))) if scene_data.has_poses else None
        yield Measurement("The track over the neighbouring frames", speed_mps, is_precise=True, motion=motion)
    elif (
        box_index is None and frame.boxes is not None and (point.case.range_m or np.inf) < _ANNOTATION_RANGE_M
    ):
        yield Measurement("The background, as no box is here", point.stationary_mps)
    if box_index is not None and point.source != "radar":
        yield from _measure_box_doppler(cache, point, box_index)
    elif cache.dataset.has_unambiguous_doppler and (
        box_index is None or are_speeds_different(point.compute_track_mps(box_index), point.true_mps)
    ):
        # Where the track agrees this adds nothing: ground returns outnumber those of a pedestrian.
        yield from _measure_nearby_doppler(cache, point)


def _get_box_motion(point: QueryPoint, box_index: int) -> str | None:
    return MOTION_NAMES[classify_box_motion(point.boxes)[0][box_index]]


def _classify_motion(speed_mps: float) -> str | None:
    """Return the motion class, or None at low speeds, which annotators label inconsistently."""
    if speed_mps > VELOCITY_TOLERANCE_MPS:
        return "moving"
    return "stationary" if speed_mps < _STATIONARY_MPS else None


def _read_neighbouring_sweeps(
    cache: DatasetCache, point: QueryPoint, radar_record: RadarRecord
) -> list[WorldFrameReturns]:
    if not cache.dataset.radars:
        return []
    sweep_radius = 2 if cache.dataset.has_unambiguous_doppler else 1  # a dense sweep is slow to read
    return cache.list_readable_returns(
        [radar_record, *list_adjacent_records(point.labelled.scene_data, radar_record, sweep_radius)]
    )


def _measure_box_doppler(cache: DatasetCache, point: QueryPoint, box_index: int) -> Iterator[Measurement]:
    """Yield the box's Doppler only if several returns agree, since a box also contains ground returns."""
    track_mps = point.compute_track_mps(box_index)
    period_mps = cache.dataset.doppler_period_mps
    sweeps = _read_neighbouring_sweeps(cache, point, point.radar_record)
    residuals_mps = np.concatenate(
        [[], *(compute_doppler_residuals(returns, point.boxes, box_index) for returns in sweeps)]
    )
    if len(residuals_mps) < MIN_RETURN_COUNT or not np.isfinite(point.true_mps):
        return
    errors_mps = residuals_mps + track_mps - point.true_mps
    errors_mps = wrap_speed(errors_mps, period_mps) if period_mps else errors_mps
    is_inlier = np.abs(errors_mps) <= VELOCITY_TOLERANCE_MPS
    selected_mps = errors_mps[is_inlier] if is_inlier.mean() >= MIN_INLIER_FRACTION else errors_mps
    speed_mps = point.true_mps + float(np.median(selected_mps))
    if is_inlier.mean() < MIN_INLIER_FRACTION:
        if (
            period_mps
            or (np.abs(selected_mps - np.median(selected_mps)) <= VELOCITY_TOLERANCE_MPS).sum()
            < MIN_RETURN_COUNT
        ):
            return
        max_speed_mps = cache.get_max_speed_mps(point.labelled.scene_data, point.radar_record.sensor)
        wrap_finding = check_undeclared_wrap(
            point.to_relative_mps(speed_mps), point.to_relative_mps(point.true_mps), max_speed_mps
        )
        if wrap_finding or not are_speeds_different(speed_mps, point.stationary_mps):
            return
    name = f"The Doppler of {format_count(len(selected_mps), 'return')} on the object"
    yield Measurement(name + ", up to whole periods" * bool(period_mps), speed_mps, is_doppler=True)


def _measure_nearby_doppler(cache: DatasetCache, point: QueryPoint) -> Iterator[Measurement]:
    """Yield the median Doppler of the returns near `point`, excluding a radar label's own sweep."""
    speeds_mps = []
    for returns in _read_neighbouring_sweeps(cache, point, point.radar_record):
        if returns.radar_record is not point.radar_record or point.radar_row is None:
            radial_mps = returns.ground_mps if point.case.target == "ground" else returns.relative_mps
            speeds_mps += radial_mps[
                compute_norms((returns.world_m - point.world_m) * [1, 1, 0]) < SAME_OBJECT_RADIUS_M
            ].tolist()
    speeds_mps = [speed for speed in speeds_mps if np.isfinite(speed)]
    inliers_mps = [speed for speed in speeds_mps if not are_speeds_different(speed, point.true_mps)]
    if len(speeds_mps) >= MIN_RETURN_COUNT:
        selected_mps = (
            inliers_mps if len(inliers_mps) >= MIN_INLIER_FRACTION * len(speeds_mps) else speeds_mps
        )
        name = f"The Doppler of {format_count(len(selected_mps), 'return')} here in the neighbouring sweeps"
        yield Measurement(name, float(np.median(selected_mps)), is_doppler=True)


def _check_box_position(point: QueryPoint, box_index: int) -> Iterator[Finding]:
    """Yield a finding if the box is over `MAX_BOX_OFFSET_M` from its smoothed track."""
    frame = point.labelled.frame
    if frame.boxes and (
        smoothed_state := smooth_track(point.labelled.scene_data, frame, frame.boxes.tracks[box_index])
    ):
        smoothed_centre_m, _ = smoothed_state
        centre_m = frame.boxes.extrapolate_to(frame.timestamp_us).centres_m[box_index]
        offset_m = float(np.hypot(*(centre_m - smoothed_centre_m)[:2]))
        if offset_m > MAX_BOX_OFFSET_M:
            yield Finding("suspect_label", f"The box is {offset_m:.1f} m off the path of its own track.")
