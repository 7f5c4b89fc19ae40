"""The checks of a pixel or ego-speed failure case, in order of diagnostic value."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from dopplerlens.core.datasets.records import Frame, SceneData
from dopplerlens.core.evaluation.tasks import EGO_SPEED, MOTION
from dopplerlens.core.failures.causes.annotations import Finding
from dopplerlens.core.failures.checks.label_checks import MIN_RETURN_COUNT, check_label
from dopplerlens.core.failures.checks.query_points import (
    DatasetCache,
    QueryPoint,
    are_speeds_different,
    check_known_wrap,
    check_undeclared_wrap,
    find_query_point,
    format_mps,
    is_on_box,
    list_neighbouring_frames,
)
from dopplerlens.core.failures.checks.visibility import check_contrast, check_occlusion, describe_box
from dopplerlens.core.failures.records import Case, SensorModality
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS, compute_norms
from dopplerlens.core.labels.filters import SAME_OBJECT_RADIUS_M, find_box_hits
from dopplerlens.core.labels.records import LabelId, Reason
from dopplerlens.core.questions.radar_answers import get_radar_answer
from dopplerlens.core.questions.records import Answer
from dopplerlens.core.utils.arrays import Bools, Floats
from dopplerlens.core.utils.errors import DatasetError, SensorFileError
from dopplerlens.core.utils.formatting import format_count

_OCCLUSION_REASONS = (Reason.OCCLUDED, Reason.BEHIND_BOX, Reason.BEHIND_LIDAR, Reason.OTHER_OBJECT)


def check_radar(cache: DatasetCache, point: QueryPoint) -> Iterator[Finding]:
    """Yield findings on whether the object has returns, and whether they give its true speed."""
    if not point.has_position or point.case.pixel is None:
        yield Finding(None, "The pixel has no depth, so the radar was not checked.")
        return
    if not cache.dataset.radars:
        return
    try:
        world_m = cache.get_returns(point.radar_record).world_m
    except SensorFileError:
        yield Finding("no_return", f"This frame's {point.radar_record.sensor} file is absent or damaged.")
        return
    answer = get_radar_answer(point.labelled, {}, *point.case.pixel)
    if has_doppler := cache.dataset.has_unambiguous_doppler:
        world_m = point.labelled.radar_labels.world_m
    is_on_object = _compute_object_mask(point, world_m)
    if has_doppler:
        yield from _check_doppler_wrap(cache, point, is_on_object, answer)
    if not is_on_object.any():
        if point.box_index is not None:
            yield check_occlusion(
                point.boxes, point.box_index, point.radar_record.world_from_radar[:3, 3], "radar"
            )
        yield Finding("no_return", f"The object has no return, of {len(world_m)} in view in this sweep.")
        return
    if (period_mps := cache.dataset.doppler_period_mps) and are_speeds_different(
        point.predicted_mps, point.true_mps
    ):
        yield check_known_wrap(point.predicted_mps, point.true_mps, period_mps)
    if has_doppler:
        yield from _check_radar_answer(point, is_on_object, answer)
    yield Finding(None, f"The object has {format_count(int(is_on_object.sum()), 'return')} in this sweep.")


def _compute_object_mask(point: QueryPoint, world_m: Floats) -> Bools:
    """Return a mask of the (N, 3) `world_m` on the point's box or, with no box, near the point."""
    if point.box_index is None:
        return compute_norms((world_m - point.world_m) * [1, 1, 0]) < SAME_OBJECT_RADIUS_M
    return is_on_box(point.boxes.extrapolate_to(point.radar_record.timestamp_us), point.box_index, world_m)


def _check_doppler_wrap(
    cache: DatasetCache, point: QueryPoint, is_on_object: Bools, answer: Answer
) -> Iterator[Finding]:
    """Check the return at the pixel for wrap, then the object's returns, which the filter may drop."""
    object_mps = point.labelled.radar_labels.radial_relative_mps[is_on_object]
    true_mps = point.to_relative_mps(point.true_mps)
    stationary_mps = -point.ego_radial_mps
    max_speed_mps = cache.get_max_speed_mps(point.labelled.scene_data, point.radar_record.sensor)
    for measured_mps in (
        answer.radial_relative_mps,
        float(np.median(object_mps)) if len(object_mps) else None,
    ):
        if measured_mps is None or not are_speeds_different(measured_mps, stationary_mps):
            continue
        if wrap_finding := check_undeclared_wrap(measured_mps, true_mps, max_speed_mps):
            yield wrap_finding
            return


def _check_radar_answer(point: QueryPoint, is_on_object: Bools, answer: Answer) -> Iterator[Finding]:
    """Check the radar's answer at the pixel. `is_on_object` masks the object's returns."""
    labels = point.labelled.radar_labels
    measured_mps = answer.get_radial_mps(point.case.target)
    reasons = set(labels.filter_result.reason[is_on_object].tolist())
    returns_text = f"The object has {format_count(int(is_on_object.sum()), 'return')}"
    if Reason.KEPT not in reasons and not reasons.intersection(_OCCLUSION_REASONS):
        if Reason.AMBIGUOUS in reasons:
            yield Finding("doppler_wrap", f"{returns_text}, but the radar marks the Doppler as ambiguous.")
        else:
            yield Finding("no_return", f"{returns_text}, but none that the filter keeps.")
    elif measured_mps is None and Reason.KEPT in reasons:
        yield Finding("no_return", f"{returns_text}, but no kept one near this pixel.")
    elif measured_mps is not None and "label" in answer.evidence:
        row = labels.keys.index(LabelId.from_string(answer.evidence["label"]).key)
        yield from _check_return(point, measured_mps, None if is_on_object[row] else labels.world_m[row])
    if Reason.KEPT not in reasons and reasons.intersection(_OCCLUSION_REASONS):
        if is_on_object.sum() >= MIN_RETURN_COUNT:
            yield Finding(
                "occlusion", f"{returns_text}, but the filter keeps none: a nearer object occludes it."
            )
            return
        if point.box_index is not None:
            yield check_occlusion(
                point.boxes, point.box_index, point.radar_record.world_from_radar[:3, 3], "radar"
            )
        yield Finding("no_return", f"{returns_text}, too few to outweigh the nearer ones in the filter.")


def _check_return(
    point: QueryPoint, measured_mps: float, off_object_position_m: Floats | None
) -> Iterator[Finding]:
    """Check the return at the pixel. `off_object_position_m` is its position if it is not on the object."""
    matches_prediction = not are_speeds_different(measured_mps, point.predicted_mps)
    if off_object_position_m is not None:
        distance_m = np.linalg.norm(off_object_position_m - point.world_m)
        text = (
            f"The return at this pixel, of {format_mps(measured_mps)}, lies {distance_m:.1f} m "
            "from the object."
        )
        yield Finding("wrong_association" if matches_prediction else None, text)
    elif (
        are_speeds_different(measured_mps, point.true_mps)
        and not are_speeds_different(measured_mps, point.stationary_mps)
        and matches_prediction
    ):
        yield Finding(
            "wrong_association", "The return at this pixel is stationary, like the road.", weak=True
        )
    elif (
        point.case.truth.get(MOTION) == "moving"
        and abs(point.true_mps - point.stationary_mps) < MOVING_THRESHOLD_MPS
    ):
        yield Finding(None, "The object moves across the line of sight, which Doppler cannot show.")


def check_pixel(
    cache: DatasetCache,
    modalities: frozenset[SensorModality],
    scene_data: SceneData,
    frame: Frame,
    case: Case,
) -> Iterator[Finding]:
    """Yield the findings on the label, and then on each sensor in the model's `modalities`."""
    camera = case.camera or cache.settings.resolve_cameras(cache.dataset)[0]
    point = None
    if case.task.field == EGO_SPEED:
        yield from _check_ego_label(cache, scene_data, frame, case)
    else:
        try:
            point = find_query_point(case, cache.get_labelled_frame(scene_data, frame, camera))
        except DatasetError as error:
            yield Finding(None, f"The label was not checked. {error}")
    if point:
        yield from check_label(cache, point)
        yield from _check_occluded_return(cache, point)
    if "camera" in modalities and camera in frame.camera_records:
        yield check_contrast(cache, frame.camera_records[camera], case.pixel, case.range_m)
    if point and "camera" in modalities:
        yield from _check_camera_occlusion(point)
    if point and "radar" in modalities:
        yield from check_radar(cache, point)


def _check_ego_label(
    cache: DatasetCache, scene_data: SceneData, frame: Frame, case: Case
) -> Iterator[Finding]:
    """Compare an ego-speed label with the neighbouring frames and with the odometer."""
    true_mps, predicted_mps = (
        float(values.get(EGO_SPEED, np.nan)) for values in (case.truth, case.predicted)
    )
    neighbour_mps = [
        neighbour.ego_speed_mps
        for neighbour in list_neighbouring_frames(scene_data, frame)
        if neighbour is not frame
    ]
    speeds_by_source_mps = {}
    if known_mps := [speed for speed in neighbour_mps if speed is not None]:
        speeds_by_source_mps["The neighbouring frames"] = float(np.median([*known_mps, true_mps]))
    with suppress(SensorFileError):
        speeds_by_source_mps["The odometer"] = float(
            cache.dataset.read_odometer_speeds_mps(scene_data)[frame.index]
        )
    for source_name, speed_mps in speeds_by_source_mps.items():
        if are_speeds_different(speed_mps, true_mps):
            is_weak = not abs(predicted_mps - speed_mps) < abs(predicted_mps - true_mps)
            yield Finding(
                "suspect_label", f"{source_name}: {speed_mps:.2f} m/s, which contradicts the label.", is_weak
            )
        elif np.isfinite(speed_mps):
            yield Finding(None, f"{source_name}: {speed_mps:.2f} m/s, which agrees with the label.")


def _check_occluded_return(cache: DatasetCache, point: QueryPoint) -> Iterator[Finding]:
    """Check whether a radar label belongs to an object behind the one visible at its pixel."""
    if point.radar_row is None or not len(point.boxes):
        return
    labels = point.labelled.radar_labels
    planar = not cache.dataset.radar_measures_height
    entry_m = find_box_hits(
        labels, point.labelled.shot, point.radar_record, point.boxes, planar=planar
    ).entry_m[point.radar_row]
    if (behind_m := np.linalg.norm(point.world_m - entry_m)) > SAME_OBJECT_RADIUS_M:
        occluder_index = int(point.boxes.compute_footprint_distances(entry_m[None]).argmin())
        if occluder_index != point.box_index and are_speeds_different(
            occluder_mps := point.compute_track_mps(occluder_index), point.true_mps
        ):
            yield Finding(
                "occlusion",
                f"{describe_box(point.boxes, occluder_index, point.camera_position_m)} covers this pixel "
                f"and moves at {format_mps(occluder_mps)}. The label's return lies {behind_m:.0f} m "
                "behind it.",
                weak=not abs(point.predicted_mps - occluder_mps) < abs(point.predicted_mps - point.true_mps),
            )


def _check_camera_occlusion(point: QueryPoint) -> Iterator[Finding]:
    if point.box_index is not None and point.boxes.mostly_hidden[point.box_index]:
        yield Finding("occlusion", "The object is annotated as under 40% visible.")
    elif point.box_index is not None:
        yield check_occlusion(point.boxes, point.box_index, point.camera_position_m, "camera")
    elif point.labelled.boxes is None:
        yield Finding(None, "There are no boxes, so occlusion was not checked.")
