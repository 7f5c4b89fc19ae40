"""Apply the verdicts recorded after a run to its labels.

A correction replaces its label. A rejected or unsure label is still scored: otherwise, reviewing only a
model's failures would raise its score by removing them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import isclose, isnan

import numpy as np

from dopplerlens.core.evaluation.tasks import EGO_SPEED, MOTION, RADIAL
from dopplerlens.core.failures.prediction_rows import encode_answer
from dopplerlens.core.failures.results import Results
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.scenes.ontology import VELOCITY
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.scene_answers import get_judged_frame_ids, review_window
from dopplerlens.core.verdicts.schema import (
    STALE_TOLERANCE_PX,
    Verdict,
    get_active_verdicts,
    get_review_status,
    group_active_verdicts,
    group_events_by_label,
)

_ROUNDING_TOLERANCE = 1e-3  # labels are stored with fewer digits than a verdict has
_SPEED_KEY = "speed"  # of the corrected `Results.speed_mps`, among a row's values by field
_DISPUTED_STATUSES = ("rejected", "unsure", "conflict")


# A row index, its corrected values by field, and whether its label is disputed.
RowCorrection = tuple[int, Mapping[str, float], bool]


def apply_corrections(results: Results, log: VerdictLog) -> Results:
    """Return `results` under the current verdicts, reading only frames with new log events."""
    original = results.uncorrected or results
    log_length = log.count_events()
    new_event_counts = log.count_events_by_frame(after_sequence=results.verdict_offset)
    scored_frame_event_counts = {
        frame.frame: new_event_counts[frame.frame]
        for frame in original.camera_frames
        if frame.frame in new_event_counts
    }
    if not scored_frame_event_counts:
        return replace(results, verdict_offset=log_length)
    truths = {field: arrays.truth.copy() for field, arrays in results.fields.items()}
    speed_mps = results.speed_mps.copy()
    disputed_rows = set(results.disputed_rows)
    iter_corrections = _iter_pixel_corrections if original.kind == "pixel" else _iter_window_corrections
    for events in log.iter_event_batches(scored_frame_event_counts):
        for row, values, is_disputed in iter_corrections(original, events):
            if original.other_metadata and not original.has_label[row]:
                continue  # the other run has no answer to it
            (disputed_rows.add if is_disputed else disputed_rows.discard)(row)
            speed_mps[row] = values.get(_SPEED_KEY, original.speed_mps[row])
            for field, truth in truths.items():
                original_value = original.fields[field].truth.item(row)
                truth[row] = (
                    original_value
                    if _is_close(values.get(field, original_value), original_value)
                    else values[field]
                )
    is_changed = np.zeros(len(speed_mps), bool)
    for field, truth in truths.items():
        original_truth = original.fields[field].truth
        is_changed |= (truth != original_truth) & ~(np.isnan(truth) & np.isnan(original_truth))
    updated = replace(original, verdict_offset=log_length, disputed_rows=disputed_rows)
    if not is_changed.any():
        return updated
    fields = {field: replace(arrays, truth=truths[field]) for field, arrays in original.fields.items()}
    return replace(
        updated,
        fields=fields,
        speed_mps=speed_mps,
        uncorrected=original,
        corrected_count=int(is_changed.sum()),
    )


def _is_close(first: float, second: float) -> bool:
    return isclose(first, second, rel_tol=1e-5, abs_tol=_ROUNDING_TOLERANCE) or (
        isnan(first) and isnan(second)
    )


def _iter_pixel_corrections(results: Results, events: Sequence[Verdict]) -> Iterator[RowCorrection]:
    events_by_label = group_events_by_label(events)
    row_u, row_v = results.uv
    for label_id, row in results.ids.find_rows(events_by_label).items():
        verdicts = get_active_verdicts(events_by_label[label_id])
        last_verdict = (
            verdicts[-1]
            if verdicts
            else next(event for event in events_by_label[label_id] if event.kind != "undo")
        )
        # With every verdict undone, the label is the automatic one again.
        speed_mps = last_verdict.speed_mps if verdicts else last_verdict.judged_mps
        coordinate_pairs = (
            (last_verdict.judged_u, row_u.item(row)),
            (last_verdict.judged_v, row_v.item(row)),
        )
        if any(
            judged_px is not None and abs(judged_px - current_px) > STALE_TOLERANCE_PX
            for judged_px, current_px in coordinate_pairs
        ):
            yield row, {}, False  # the verdict is on another pixel, as after a recalibration
        elif (is_disputed := get_review_status(verdicts) in _DISPUTED_STATUSES) or speed_mps is None:
            yield row, {}, is_disputed
        elif label_id.startswith("ego:"):
            yield row, {EGO_SPEED: speed_mps}, False
        else:
            yield row, _compute_pixel_truth(results, row, speed_mps, verdicts), False


def _compute_pixel_truth(
    results: Results, row: int, speed_mps: float, verdicts: Sequence[Verdict]
) -> dict[str, float]:
    """Return the values by field of a pixel label whose active `verdicts` give it `speed_mps`.

    `speed_mps` is over ground where that is known. The radial value is in the run's velocity frame.
    """
    radial_arrays = results.fields[RADIAL]
    motion = verdicts[-1].motion if verdicts else None
    values = {MOTION: float(motion == "moving")} if motion else {}
    if isnan(results.speed_mps.item(row)):  # only the relative speed is known, and that is what was judged
        return values | ({RADIAL: speed_mps} if results.metadata.target == "relative" else {})
    stationary_mps = (
        float(radial_arrays.references["static_world"][row])
        if "static_world" in radial_arrays.references
        else 0.0
    )
    if not verdicts and abs(speed_mps + stationary_mps - radial_arrays.truth[row]) > _ROUNDING_TOLERANCE:
        values[MOTION] = float(abs(speed_mps) > MOVING_THRESHOLD_MPS)
    return values | {RADIAL: speed_mps + stationary_mps, _SPEED_KEY: abs(speed_mps)}


def _iter_window_corrections(results: Results, events: Sequence[Verdict]) -> Iterator[RowCorrection]:
    verdicts = group_active_verdicts(events)
    judged_frame_ids = get_judged_frame_ids(event.label_id for event in events)
    for row, window in enumerate(results.windows):
        if window and window.frame in judged_frame_ids:
            answers = review_window(window, verdicts).answers
            values = {
                name: encode_answer(name, answer.value)
                for name, answer in answers.items()
                if answer.value is not None and not answer.exclusion_reason
            }
            speed_values = {_SPEED_KEY: abs(values[VELOCITY])} if VELOCITY in values else {}
            yield (
                row,
                values | speed_values,
                any(answer.status in _DISPUTED_STATUSES for answer in answers.values()),
            )
