"""The checks of a scene failure case, in order of diagnostic value."""

from collections.abc import Iterator
from math import hypot

import numpy as np

from dopplerlens.core.datasets.records import Frame, SceneData
from dopplerlens.core.failures.causes.annotations import Finding
from dopplerlens.core.failures.checks.query_points import (
    DatasetCache,
    WorldFrameReturns,
    are_speeds_different,
    check_known_wrap,
    format_mps,
    is_on_box,
    smooth_objects,
)
from dopplerlens.core.failures.checks.visibility import check_occlusion
from dopplerlens.core.failures.records import Case, format_value
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.radar.associations import ASSOCIATION_RADIUS_M, MIN_CONFIDENT_SCORE
from dopplerlens.core.scenes.ontology import (
    COUNT,
    VELOCITY,
    AnswerValue,
    RadarFrameObject,
    answers_for,
    format_scene_answer,
    select_moving_objects,
)
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import SensorFileError
from dopplerlens.core.utils.formatting import format_count

MIN_CONTRAST_DB = 6.0  # a trained detector seldom finds a simulated object whose peaks are all weaker
_SCORE_COLUMN = 3  # of `Case.proposals`
_SPEED_COLUMN = 4


def check_scene(cache: DatasetCache, scene_data: SceneData, frame: Frame, case: Case) -> Iterator[Finding]:
    """Yield the findings on the label, on false moving proposals, and on each relevant mover."""
    if frame.boxes is None or (radar_record := frame.radar_records.get(cache.dataset.radars[0])) is None:
        yield Finding(None, "This frame has no tracks or no sweep, so nothing was checked.")
        return
    objects_by_frame = cache.get_objects(scene_data)
    objects = objects_by_frame[frame.index]
    yield _check_answer(case, objects, smooth_objects(scene_data, frame, objects_by_frame))
    try:
        returns = cache.get_returns(radar_record)
    except SensorFileError:
        yield Finding("no_return", f"This frame's {radar_record.sensor} file is absent or damaged.")
        return
    movers = select_moving_objects(objects)
    checked_movers = movers if case.task.field == COUNT else movers[:1]
    findings = [
        finding for mover in checked_movers for finding in _check_mover(cache, frame, returns, case, mover)
    ]
    max_range_m = movers[0].range_m if movers and case.task.field != COUNT else np.inf
    yield from _check_false_movers(cache, case, objects, max_range_m)
    yield from findings
    if case.proposals is None:
        yield Finding(None, "No proposals were saved with these predictions, so they were not checked.")


def _compute_answer(field: str, objects: list[RadarFrameObject]) -> AnswerValue:
    value = answers_for(objects)[0].to_dict()[field]
    return value if field == VELOCITY else format_scene_answer(field, value)


def _is_same_value(first: AnswerValue | None, second: AnswerValue | None) -> bool:
    are_numbers = isinstance(first, float | int) and isinstance(second, float | int)
    return not are_speeds_different(first, second) if are_numbers else first == second  # type: ignore[arg-type]


def _check_answer(
    case: Case, objects: list[RadarFrameObject], smoothed_objects: list[RadarFrameObject]
) -> Finding:
    """Check the label against the answer that the tracks give once they are smoothed over time."""
    field = case.task.field
    answer = _compute_answer(field, smoothed_objects)
    text = f"The tracks over the neighbouring frames: {format_value(answer)}"
    text += " m/s" * isinstance(answer, float)
    if _is_same_value(answer, case.truth.get(field)) or _is_same_value(
        answer, _compute_answer(field, objects)
    ):
        return Finding(None, f"{text}, which agrees with this frame's tracks.")
    if _is_same_value(answer, case.predicted.get(field)):
        return Finding("suspect_label", f"{text}, which agrees with the model, not the label.")
    return Finding("suspect_label", f"{text}, which contradicts the label.", weak=True)


def _describe_mover(mover: RadarFrameObject) -> str:
    return f"the {format_value(mover.category)} at {mover.range_m:.0f} m"


def _compute_distances_m(proposals: Floats, target: RadarFrameObject) -> Floats:
    """Return the ground-plane distance from each row of `proposals` to `target`."""
    return np.asarray(np.hypot(proposals[:, 0] - target.x_m, proposals[:, 1] - target.y_m))


def _check_mover(
    cache: DatasetCache, frame: Frame, returns: WorldFrameReturns, case: Case, mover: RadarFrameObject
) -> Iterator[Finding]:
    """Yield findings on whether `mover` has returns, a confident proposal and the right speed."""
    assert frame.boxes is not None
    boxes = frame.boxes.extrapolate_to(returns.radar_record.timestamp_us)
    mover_text = _describe_mover(mover)
    proposal = None
    box_index = boxes.tracks.index(mover.track)
    contrast_db = returns.contrast_db[is_on_box(boxes, box_index, returns.world_m)]
    peak_count = int((contrast_db >= MIN_CONTRAST_DB).sum())
    if case.proposals is not None:
        nearby_proposals = case.proposals[_compute_distances_m(case.proposals, mover) <= ASSOCIATION_RADIUS_M]
        confident_proposals = nearby_proposals[~(nearby_proposals[:, _SCORE_COLUMN] < MIN_CONFIDENT_SCORE)]
        proposal = (
            confident_proposals[_compute_distances_m(confident_proposals, mover).argmin()]
            if len(confident_proposals)
            else None
        )
    if proposal is not None and not are_speeds_different(proposal[_SPEED_COLUMN], mover.range_rate_mps):
        yield Finding(None, f"A proposal finds {mover_text}, at {format_mps(proposal[_SPEED_COLUMN])}.")
        return
    if not peak_count:
        yield check_occlusion(boxes, box_index, returns.radar_record.world_from_radar[:3, 3], "radar")
        text = f"The radar has no return of {mover_text}."
        if len(contrast_db):
            text = f"The best return of {mover_text} is only {contrast_db.max():.1f} dB over the noise."
        yield Finding("no_return", text)
        return
    if proposal is not None:
        yield _check_speed(cache, float(proposal[_SPEED_COLUMN]), mover)
    elif case.proposals is not None:
        best_text = (
            f"the best scores {nearby_proposals[:, _SCORE_COLUMN].max():.2f}"
            if len(nearby_proposals)
            else "there is none at all"
        )
        yield Finding(
            "proposal_missed",
            f"No confident proposal is within {ASSOCIATION_RADIUS_M} m of {mover_text}: {best_text}.",
        )
    elif (period_mps := cache.dataset.doppler_period_mps) and isinstance(
        predicted_mps := case.predicted.get(VELOCITY), float
    ):
        yield check_known_wrap(predicted_mps, float(case.truth.get(VELOCITY, np.nan)), period_mps)
    yield Finding(None, f"The radar has {format_count(peak_count, 'clear return')} of {mover_text}.")


def _check_speed(cache: DatasetCache, proposal_mps: float, matched_object: RadarFrameObject) -> Finding:
    """Attribute a proposal's wrong speed to a Doppler wrap, or else to a wrong association."""
    text = (
        f"The proposal on {_describe_mover(matched_object)} has {format_mps(proposal_mps)}, and its track "
        f"{format_mps(matched_object.range_rate_mps)}."
    )
    if period_mps := cache.dataset.doppler_period_mps:
        wrap_finding = check_known_wrap(proposal_mps, matched_object.range_rate_mps, period_mps)
        if wrap_finding.cause:
            return wrap_finding._replace(text=f"{text} {wrap_finding.text}")
    return Finding("wrong_association", text)


def _check_false_movers(
    cache: DatasetCache, case: Case, objects: list[RadarFrameObject], max_range_m: float
) -> Iterator[Finding]:
    """Yield findings for confident moving proposals within `max_range_m` that match no mover."""
    if case.proposals is None:
        return
    rows = case.proposals[(case.proposals[:, _SCORE_COLUMN] >= MIN_CONFIDENT_SCORE)].tolist()
    for mover in select_moving_objects(
        RadarFrameObject(x_m, y_m, speed_mps, "") for x_m, y_m, _, _, speed_mps in rows
    ):
        distances_m = [hypot(candidate.x_m - mover.x_m, candidate.y_m - mover.y_m) for candidate in objects]
        matched_object = (
            objects[int(np.argmin(distances_m))]
            if min(distances_m, default=np.inf) <= ASSOCIATION_RADIUS_M
            else None
        )
        if mover.range_m >= max_range_m:
            return
        matches_prediction = not are_speeds_different(
            mover.range_rate_mps, float(case.predicted.get(VELOCITY, np.nan))
        )
        if matched_object is None:
            text = (
                f"A proposal at {mover.range_m:.0f} m has {format_mps(mover.range_rate_mps)}, but no "
                "track is there."
            )
            yield Finding("wrong_association", text, weak=not matches_prediction or case.task.field == COUNT)
        elif abs(matched_object.range_rate_mps) < MOVING_THRESHOLD_MPS and are_speeds_different(
            mover.range_rate_mps, matched_object.range_rate_mps
        ):
            yield _check_speed(cache, mover.range_rate_mps, matched_object)
