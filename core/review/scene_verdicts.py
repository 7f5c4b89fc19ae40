"""Create and validate verdicts on the scene answers of a window."""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

from dopplerlens.core.scenes.ontology import (
    NONE,
    PRECEDENCE,
    VELOCITY,
    AnswerValue,
    are_contradictory,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.verdicts.pixel_verdicts import check_kind_and_note
from dopplerlens.core.verdicts.scene_answers import (
    ReviewedWindow,
    check_answer,
    check_field,
    get_confirmed_values,
    get_judged_track,
)
from dopplerlens.core.verdicts.schema import Verdict, VerdictKind


class VerdictInput(NamedTuple):
    kind: VerdictKind
    value: AnswerValue | None = None  # the corrected or accepted value; None accepts the current value
    note: str = ""


def judge_answer(
    reviewed: ReviewedWindow, field: str, kind: VerdictKind, value: AnswerValue | None = None, note: str = ""
) -> Verdict:
    """Return a validated verdict on `field`. The caller records it."""
    return create_answer_verdicts(reviewed, {field: VerdictInput(kind, value, note)})[0]


def accept_pending_answers(reviewed: ReviewedWindow) -> list[Verdict]:
    """Return an `accept` verdict for each field from `list_pending_fields`."""
    return create_answer_verdicts(
        reviewed, dict.fromkeys(list_pending_fields(reviewed), VerdictInput("accept"))
    )


def list_pending_fields(reviewed: ReviewedWindow) -> list[str]:
    """Return the unreviewed or stale fields whose automatic answer contradicts no confirmed value."""
    confirmed_values = get_confirmed_values(reviewed).items()
    return [
        field
        for field, answer in reviewed.answers.items()
        if answer.status in ("unreviewed", "stale")
        and not any(
            are_contradictory(pair, (field, answer.automatic), reviewed.range_m) for pair in confirmed_values
        )
    ]


def create_answer_verdicts(reviewed: ReviewedWindow, entries: Mapping[str, VerdictInput]) -> list[Verdict]:
    """Return one verdict per entry, to record as one batch.

    Each overrules earlier verdicts on the fields that depend on its field. Any other contradiction raises
    `UserError`.
    """
    values = {field: _resolve_value(reviewed, field, entry) for field, entry in entries.items()}
    new_values = {field: value for field, value in values.items() if value is not None}
    for first, second in combinations(new_values.items(), 2):
        if are_contradictory(first, second, reviewed.range_m):
            raise UserError(
                f"{_format_answer(*first)} contradicts {_format_answer(*second)}. Change one of them."
            )
    overruled_uuids: dict[str, list[str]] = {field: [] for field in entries}
    for prior in _list_prior_verdicts(reviewed, entries):
        conflicts = [
            new_value
            for new_value in new_values.items()
            if are_contradictory(new_value, prior.field_value, reviewed.range_m)
        ]
        higher_precedence = [
            name for name, _ in conflicts if PRECEDENCE.index(name) < PRECEDENCE.index(prior.field_value[0])
        ]
        if higher_precedence or (conflicts and not prior.is_confirmed):
            overruled_uuids[higher_precedence[0] if higher_precedence else conflicts[0][0]].append(prior.uuid)
        elif conflicts:
            raise UserError(
                f"{_format_answer(*conflicts[0])} contradicts {_format_answer(*prior.field_value)}, which "
                "has a verdict. "
                "Correct that instead, and this follows."
            )
    return [
        _create_verdict(reviewed, field, entries[field], values[field], overruled_uuids[field])
        for field in entries
    ]


class _PriorVerdict(NamedTuple):
    field_value: tuple[str, AnswerValue]
    uuid: str
    is_confirmed: bool  # False while it is overruled or in conflict; then any field's verdict may overrule it


def _list_prior_verdicts(
    reviewed: ReviewedWindow, entries: Mapping[str, VerdictInput]
) -> list[_PriorVerdict]:
    confirmed_values = get_confirmed_values(reviewed)
    return [
        _PriorVerdict(
            (field, verdict.answer),
            verdict.uuid,
            field in confirmed_values and verdict in answer.active_verdicts,
        )
        for field, answer in reviewed.answers.items()
        for verdict in (*answer.active_verdicts, *reviewed.overridden_verdicts)
        if field not in entries and verdict.label_id == reviewed.window.get_label_id(field)
        if verdict.answer is not None and answer.status != "stale"
    ]


def _resolve_value(reviewed: ReviewedWindow, field: str, entry: VerdictInput) -> AnswerValue | None:
    check_field(field)
    check_kind_and_note(entry.kind, entry.note)
    if entry.kind not in ("accept", "correct"):
        return None
    answer = reviewed.answers[field]
    value = answer.value if entry.kind == "accept" and entry.value is None else entry.value
    if value is None:
        raise UserError(f"There is no value for {field}. Correct it, and give one.")
    if value != answer.automatic:
        check_answer(field, value)
    return float(value) if field == VELOCITY and value != NONE else value


def _create_verdict(
    reviewed: ReviewedWindow,
    field: str,
    entry: VerdictInput,
    value: AnswerValue | None,
    overruled_uuids: list[str],
) -> Verdict:
    window = reviewed.window
    automatic = reviewed.answers[field].automatic
    return Verdict(
        window.get_label_id(field),
        entry.kind if value is None else "accept" if value == automatic else "correct",
        note=entry.note,
        replaces=" ".join(overruled_uuids),
        judged_answer=automatic,
        judged_track=get_judged_track(window, field),
        answer=value,
    )


def _format_answer(field: str, value: AnswerValue) -> str:
    return f"{field} = {value}"
