"""Decisions on an object over time, and the splitting and merging of objects.

Both are recorded against the object's labels and never against a track id, so they survive a change of the
tracker or the filter.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, get_args
from uuid import uuid4

from msgspec import Struct

from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.labels.filters import VELOCITY_TOLERANCE_MPS
from dopplerlens.core.labels.records import DECIMALS, Label
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.verdicts.pixel_verdicts import judge
from dopplerlens.core.verdicts.schema import (
    OUTLIER_REASON,
    WHOLE_OBJECT_REASON,
    ReviewStatus,
    Verdict,
    VerdictKind,
    format_group_event_id,
    is_relative_only,
)

ValueSource = Literal["track", "box", "model"]
VALUE_SOURCES: tuple[ValueSource, ...] = get_args(ValueSource)
LIKELY_WRONG_SUSPICION = 0.5  # the `ObjectLabel.suspicion` from which a label is an outlier
_MAX_CONSTANT_SPEED_DURATION_S = 1.0  # over which one typed radial velocity may apply
_TIME_TOLERANCE_S = 0.006  # a sheet shows times to 0.01 s
_MISSING_VALUE_HINTS = {
    "track": "A track gives a value only in a scene with poses.",
    "box": "No annotated box covers them.",
    "model": "Evaluate a model on this scene, or load one and step through the frames.",
}


class ModelValue(NamedTuple):
    """A model's answer for an object in one frame."""

    radial_mps: float  # over ground
    motion: str | None = None


class ObjectLabel(NamedTuple):
    """A label of an object, with each source's radial velocity and speed over ground at its pixel."""

    label: Label  # before verdicts are applied
    status: ReviewStatus
    time_s: float  # since the scene's first frame
    suspicion: float  # 0 to 1: the noisy-OR of the error checks' scores
    is_outlier: bool  # its suspicion is high, or its radial velocity disagrees with its track's
    # `*_radial_mps` is signed, positive if receding. `*_speed_mps` is the magnitude of the velocity vector.
    track_radial_mps: float | None
    track_speed_mps: float | None
    box_radial_mps: float | None
    box_speed_mps: float | None
    model_radial_mps: float | None
    model_motion: str | None  # None if unknown: the review cache stores only a model's radial velocity

    @property
    def may_be_beside_object(self) -> bool:
        """Whether this is an outlier of low suspicion, near the object's uncertain edge."""
        return self.is_outlier and self.suspicion < LIKELY_WRONG_SUSPICION

    def get_source_value(self, source: ValueSource) -> tuple[float, str | None] | None:
        """Return the radial velocity and motion class that `source` gives, or None if it has no value.

        The class is "moving", or None for `judge` to infer it from the radial velocity. That inference alone
        would classify a crossing object as stationary, since its radial velocity is near zero.
        """
        radial_mps, speed_mps = {
            "track": (self.track_radial_mps, self.track_speed_mps),
            "box": (self.box_radial_mps, self.box_speed_mps),
            "model": (self.model_radial_mps, None),
        }[source]
        if (
            radial_mps is None
            or (source == "track" and self.may_be_beside_object)
            or is_relative_only(self.label)
        ):
            return None
        if source == "model":
            is_moving = self._is_moving_by_model(radial_mps)
        else:
            is_moving = speed_mps is not None and speed_mps > MOVING_THRESHOLD_MPS
        return round(radial_mps, DECIMALS) + 0.0, "moving" if is_moving else None

    def _is_moving_by_model(self, model_radial_mps: float) -> bool:
        """Return whether the model's class is moving or, without one, it agrees with a moving label."""
        if self.model_motion is not None:
            return self.model_motion == "moving"
        label_radial_mps = self.label.radial_ground_mps
        return (
            self.label.motion == "moving"
            and label_radial_mps is not None
            and abs(model_radial_mps - label_radial_mps) <= VELOCITY_TOLERANCE_MPS
        )


class ObjectDecision(Struct, frozen=True):
    """One verdict for an object's labels. A correction needs `value_source`, `radial_mps` or `motion`."""

    kind: VerdictKind
    outliers_only: bool = False
    range_s: tuple[float, float] | None = None  # inclusive, in `ObjectLabel.time_s`
    value_source: ValueSource | None = None
    radial_mps: float | None = None
    motion: str | None = None
    reason: str = ""
    note: str = ""


def add_model_values(
    labels: Sequence[ObjectLabel], values_by_frame: Mapping[str, ModelValue]
) -> list[ObjectLabel]:
    """Return `labels` with a model's answers for their object. `values_by_frame` is keyed by frame id."""
    return [
        member._replace(model_radial_mps=value.radial_mps, model_motion=value.motion)
        if (value := values_by_frame.get(member.label.frame)) and not member.may_be_beside_object
        else member
        for member in labels
    ]


def select_decided_labels(labels: Sequence[ObjectLabel], decision: ObjectDecision) -> list[ObjectLabel]:
    """Return those of one object's `labels` that `decision` applies to.

    Labels that have a verdict keep it, unless every selected label has one, in which case the reviewer is
    revising an earlier decision.
    """
    start_s, end_s = decision.range_s or (-float("inf"), float("inf"))
    selected = [
        member
        for member in labels
        if start_s - _TIME_TOLERANCE_S <= member.time_s <= end_s + _TIME_TOLERANCE_S
        and (member.is_outlier or not decision.outliers_only)
        and (decision.value_source is None or member.get_source_value(decision.value_source))
    ]
    return [member for member in selected if member.status in ("unreviewed", "stale")] or selected


def create_object_verdicts(
    objects: Iterable[Sequence[ObjectLabel]], decision: ObjectDecision
) -> list[Verdict]:
    """Return the verdicts of `decision` on each of `objects`. Raise `UserError` if it applies to no label."""
    verdicts = []
    for labels in objects:
        selected = select_decided_labels(labels, decision)
        times_s = [member.time_s for member in selected]
        if decision.radial_mps and times_s and max(times_s) - min(times_s) > _MAX_CONSTANT_SPEED_DURATION_S:
            raise UserError(
                "A radial velocity changes along a track. Take the track's value, or select a time range of "
                f"at most {_MAX_CONSTANT_SPEED_DURATION_S:g} s."
            )
        verdicts += [_create_verdict(member, decision) for member in selected]
    if not verdicts:
        subject = ("outlier" if decision.outliers_only else "label") + " in this time range" * bool(
            decision.range_s
        )
        if source := decision.value_source:
            raise UserError(f"No {subject} has a value from the {source}. {_MISSING_VALUE_HINTS[source]}")
        raise UserError(f"This object has no {subject}.")
    return verdicts


def _create_verdict(member: ObjectLabel, decision: ObjectDecision) -> Verdict:
    source_value = member.get_source_value(decision.value_source) if decision.value_source else None
    radial_mps, motion = source_value or (decision.radial_mps, decision.motion)
    reason = decision.reason
    if decision.kind == "reject" and not reason:
        reason = OUTLIER_REASON if member.is_outlier else WHOLE_OBJECT_REASON
    return judge(
        member.label, decision.kind, speed_mps=radial_mps, motion=motion, reason=reason, note=decision.note
    )


def create_split_events(labels: Sequence[ObjectLabel], time_s: float) -> list[Verdict]:
    """Return the log events that make the `labels` from `time_s` on a separate object."""
    earlier = [member for member in labels if member.time_s < time_s - _TIME_TOLERANCE_S]
    later = [member for member in labels if member.time_s >= time_s - _TIME_TOLERANCE_S]
    if not (earlier and later):
        raise UserError("Split an object at a frame after its first label, and no later than its last.")
    return _create_group_events(earlier) + _create_group_events(later)


def create_merge_events(objects: Sequence[Sequence[ObjectLabel]]) -> list[Verdict]:
    """Return the log events that make all the labels of `objects` one object."""
    members = [member for labels in objects for member in labels]
    if len(objects) < 2 or len({(member.label.scene, member.label.camera) for member in members}) > 1:
        raise UserError("Select two or more objects of one scene and camera to merge.")
    return _create_group_events(members)


def _create_group_events(members: Sequence[ObjectLabel]) -> list[Verdict]:
    """Return log events that assign `members` to a new group.

    The log stores only verdicts, so each event is a "correct" verdict on the label's group event id, with the
    group id as its answer. It does not change the label's value or status.
    """
    group_id = uuid4().hex
    return [Verdict(format_group_event_id(member.label.id), "correct", answer=group_id) for member in members]
