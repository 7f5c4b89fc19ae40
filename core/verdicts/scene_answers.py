"""Parsing of user-entered scene answers, and application of verdicts to scene answers.

Each field is reviewed separately, and the resulting values are checked for consistency.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from msgspec import Struct

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.scenes.labels import SceneWindow, is_scene_id, label_scenes
from dopplerlens.core.scenes.ontology import (
    CLASSES,
    COUNT,
    FIELDS,
    NONE,
    PRECEDENCE,
    VELOCITY,
    AnswerValue,
    are_contradictory,
    infer_implied_answers,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.verdicts.application import ActiveVerdicts, find_scenes_with_frames
from dopplerlens.core.verdicts.pixel_verdicts import check_speed, parse_user_speed
from dopplerlens.core.verdicts.schema import ReviewStatus, Verdict, get_review_status, is_same_answer

MAX_COUNT = 999


def parse_scene_answer(field: str, text: str) -> AnswerValue:
    """Parse user-entered `text` as a count, a velocity in m/s or a class name, depending on `field`."""
    normalized_text = "_".join(text.lower().replace("-", " ").split())
    if field == VELOCITY and normalized_text != NONE:
        return parse_user_speed(text)
    count_match = re.fullmatch(r"([0-9]{1,9})([.,]0+)?", text.strip())
    return int(count_match[1]) if field == COUNT and count_match else normalized_text


def check_answer(field: str, value: AnswerValue | None) -> None:
    """Raise `UserError` unless `value` is a valid answer for `field`."""
    if field == COUNT:
        if type(value) is not int or not 0 <= value <= MAX_COUNT:
            raise UserError(f"{str(value)[:40]!r} is not a count. Use a whole number up to {MAX_COUNT}.")
    elif field != VELOCITY:
        if value not in CLASSES[field]:
            raise UserError(f"{str(value)[:40]!r} is not a {field}. Use {', '.join(CLASSES[field])}.")
    elif isinstance(value, int | float):
        check_speed(value)
        if abs(value) < MOVING_THRESHOLD_MPS:
            raise UserError(
                f"An object under {MOVING_THRESHOLD_MPS} m/s is no mover. Give the nearest mover's "
                "velocity, or none."
            )
    elif value != NONE:
        raise UserError("The velocity must be a number, or none where nothing moves.")


def check_field(field: str) -> None:
    if field not in FIELDS:
        raise UserError(f"There is no scene question {field[:40]!r}. Use {', '.join(FIELDS)}.")


CONFIRMED_STATUSES = ("accepted", "corrected")


class ReviewedAnswer(Struct, frozen=True):
    """One field of a window, with its verdicts applied."""

    field: str
    value: AnswerValue | None  # None if a correction contradicts the automatic value and implies no other
    automatic: AnswerValue
    status: ReviewStatus = "unreviewed"
    active_verdicts: tuple[Verdict, ...] = ()  # oldest first
    # The field whose correction changed this one, which has no verdict itself.
    derived_from: str | None = None

    @property
    def exclusion_reason(self) -> str | None:
        """The reason that exports exclude this answer, or None if they include it."""
        if self.status not in ("unreviewed", *CONFIRMED_STATUSES):
            return self.status
        return "contradicted" if self.value is None else None


class ReviewedWindow(Struct, frozen=True):
    window: SceneWindow
    answers: dict[str, ReviewedAnswer]  # in the order of `FIELDS`
    overridden_verdicts: tuple[Verdict, ...] = ()  # by an active verdict on another field

    @property
    def range_m(self) -> float | None:
        return self.window.nearest.range_m if self.window.nearest else None


def get_judged_track(window: SceneWindow, field: str) -> str | None:
    """Return the id of the track that `field` describes, or None if it describes no single track."""
    return window.nearest.track if window.nearest and field != COUNT else None


def get_judged_frame_ids(label_ids: Iterable[str]) -> set[str]:
    """Return the frame ids of the scene labels among `label_ids`."""
    return {LabelId.from_string(label_id).frame for label_id in label_ids if is_scene_id(label_id)}


def review_window(window: SceneWindow, verdicts: Mapping[str, Sequence[Verdict]]) -> ReviewedWindow:
    """Apply the active `verdicts`, keyed by label id, to the answers of `window`."""
    automatic = window.answers.to_dict()
    verdicts_by_field = {field: verdicts.get(window.get_label_id(field), ()) for field in FIELDS}
    events = [verdict for field_verdicts in verdicts_by_field.values() for verdict in field_verdicts]
    replaced_uuids = {uuid for verdict in events for uuid in verdict.replaces.split()}
    answers = {
        field: _review_answer(
            window,
            field,
            automatic[field],
            [verdict for verdict in field_verdicts if verdict.uuid not in replaced_uuids],
        )
        for field, field_verdicts in verdicts_by_field.items()
    }
    reviewed = ReviewedWindow(
        window, answers, tuple(verdict for verdict in events if verdict.uuid in replaced_uuids)
    )
    if events:
        _mark_contradictions(reviewed)
        _propagate_corrections(reviewed)
    return reviewed


def get_confirmed_values(reviewed: ReviewedWindow) -> dict[str, AnswerValue]:
    """Return the values that a reviewer accepted or corrected, in `PRECEDENCE` order."""
    answers = (reviewed.answers[field] for field in PRECEDENCE)
    return {
        answer.field: answer.value
        for answer in answers
        if answer.status in CONFIRMED_STATUSES and answer.active_verdicts and answer.value is not None
    }


def _review_answer(
    window: SceneWindow, field: str, automatic: AnswerValue, verdicts: Sequence[Verdict]
) -> ReviewedAnswer:
    track = get_judged_track(window, field)
    current_verdicts = [
        verdict
        for verdict in verdicts
        if verdict.judged_track == track and is_same_answer(verdict.judged_answer, automatic)
    ]
    status = "stale" if verdicts and not current_verdicts else get_review_status(current_verdicts)
    value = current_verdicts[-1].answer if status == "corrected" else automatic
    return ReviewedAnswer(field, value, automatic, status, tuple(current_verdicts or verdicts))


def _mark_contradictions(reviewed: ReviewedWindow) -> None:
    """Mark contradictory confirmed values, which independent reviewers can produce, as conflicts."""
    for pair in combinations(get_confirmed_values(reviewed).items(), 2):
        if are_contradictory(*pair, reviewed.range_m):
            for field, _ in pair:
                previous = reviewed.answers[field]
                reviewed.answers[field] = ReviewedAnswer(
                    field, previous.automatic, previous.automatic, "conflict", previous.active_verdicts
                )


def _propagate_corrections(reviewed: ReviewedWindow) -> None:
    """Replace each unreviewed value that contradicts a confirmed one with the implied value, or None."""
    confirmed_values = get_confirmed_values(reviewed)
    range_m = reviewed.range_m
    for field, previous in reviewed.answers.items():
        contradictions = [
            pair
            for pair in confirmed_values.items()
            if are_contradictory(pair, (field, previous.automatic), range_m)
        ]
        if previous.status == "unreviewed" and contradictions:
            values = (infer_implied_answers(*pair, range_m).get(field) for pair in confirmed_values.items())
            value = next((value for value in values if value is not None), None)
            reviewed.answers[field] = ReviewedAnswer(
                field, value, previous.automatic, "corrected", (), contradictions[0][0]
            )


class SceneReviewStatus(Struct, frozen=True):
    """Scene verdict counts by status, and the ids of stale and conflicting answers."""

    verdicts: dict[str, int]
    stale: list[str]
    conflicts: list[str]


def compute_scene_review_status(dataset: Dataset, verdicts: ActiveVerdicts) -> SceneReviewStatus:
    """Return the review status of scene answers, labelling only the scenes that have verdicts."""
    judged_scenes = find_scenes_with_frames(dataset, get_judged_frame_ids(verdicts))
    scenes = [scene for scene in dataset.scenes if scene in judged_scenes]
    windows = label_scenes(dataset, scenes) if scenes and dataset.has_boxes else []
    return summarize_window_verdicts(dataset, scenes, windows, verdicts)


def summarize_window_verdicts(
    dataset: Dataset, scenes: Sequence[Scene], windows: Iterable[SceneWindow], verdicts: ActiveVerdicts
) -> SceneReviewStatus:
    """Return the review status of `windows`, which must be all the windows of `scenes`.

    A verdict in those scenes whose window no longer exists counts as stale.
    """
    frame_ids = get_judged_frame_ids(verdicts)
    statuses: dict[str, str] = {}
    for window in windows:
        if window.frame in frame_ids:
            frame_ids.remove(window.frame)
            answers = review_window(window, verdicts).answers.values()
            statuses |= {
                window.get_label_id(answer.field): answer.status
                for answer in answers
                if answer.active_verdicts
            }
    covered_scenes = set(scenes)
    orphaned_frame_ids = {
        frame_id for frame_id in frame_ids if find_scenes_with_frames(dataset, [frame_id]) & covered_scenes
    }
    statuses |= {
        label_id: "stale"
        for label_id in verdicts
        if is_scene_id(label_id) and LabelId.from_string(label_id).frame in orphaned_frame_ids
    }
    return SceneReviewStatus(
        dict(sorted(Counter(statuses.values()).items())),
        [label_id for label_id, status in statuses.items() if status == "stale"],
        [label_id for label_id, status in statuses.items() if status == "conflict"],
    )
