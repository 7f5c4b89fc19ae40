"""The `Verdict` record, and the rules that apply verdicts to a label.

The suffix of `Verdict.batch` records its origin: `<uuid>:direct` is from the GUI, `review judge` or Python,
and `<uuid>:sheet:<key>` is from a sheet. A bare `<uuid>` predates the suffixes, and may be either.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from msgspec import Struct, structs

from dopplerlens.core.labels.records import DECIMALS, Label, LabelId

VerdictKind = Literal["accept", "reject", "correct", "unsure"]
VERDICT_KINDS: tuple[VerdictKind, ...] = ("accept", "reject", "correct", "unsure")
ReviewStatus = Literal["unreviewed", "accepted", "rejected", "corrected", "unsure", "stale", "conflict"]
STATUSES: tuple[ReviewStatus, ...] = get_args(ReviewStatus)
STATUS_BY_KIND: dict[str, ReviewStatus] = {
    "accept": "accepted",
    "reject": "rejected",
    "correct": "corrected",
    "unsure": "unsure",
}
REJECT_REASONS = ("occluded", "ghost", "wrong object", "aliased")
# The default reasons for a label that is rejected with its object. Only an outlier is likely wrong itself.
OUTLIER_REASON = "outlier"
WHOLE_OBJECT_REASON = "part of its object"
STALE_TOLERANCE_PX = 0.5
_STALE_TOLERANCE_MPS = 0.01
_AGREEMENT_TOLERANCE_MPS = 0.25

DIRECT_SUFFIX = ":direct"
GROUP_SOURCE = "group"  # the id prefix of an event that assigns a label to an object, named by `answer`


class Verdict(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    """One event in the verdict log: a reviewer's decision on a label, or an undo."""

    label_id: str
    kind: VerdictKind | Literal["undo"]
    # The judged values. The verdict goes stale when the automatic label no longer matches.
    judged_u: float | None = None
    judged_v: float | None = None
    judged_mps: float | None = None  # from `get_judged_speed`
    # The confirmed values, for accept and correct.
    speed_mps: float | None = None
    motion: str | None = None
    reason: str = ""
    note: str = ""
    audit: bool = False  # recorded in a blind audit of a random sample
    # Filled in by the log.
    uuid: str = ""
    batch: str = ""  # a UUID and an origin suffix; see the module docstring
    reviewer: str = ""
    time: str = ""
    replaces: str = ""  # space-separated UUIDs of the active verdicts that this one replaced
    reverses: str = ""  # for an undo, the UUID of the reversed event
    # Used instead of the pixel and speed fields in a verdict on a scene answer.
    judged_answer: int | float | str | None = None
    judged_track: str | None = None  # of the nearest moving object, if the question is about it
    answer: int | float | str | None = None


class ReviewedLabel(Struct, frozen=True, gc=False):
    """A label with its verdicts applied, and the automatic label that it derives from."""

    label: Label  # with the verdict applied; `kept` says whether it is exported and trained on
    automatic: Label
    status: ReviewStatus = "unreviewed"
    active_verdicts: tuple[Verdict, ...] = ()  # oldest first; several only after a merge


def parse_label_frame_id(label_id: str) -> str:
    """Return the frame part of `label_id`, five times faster than `LabelId.from_string`."""
    return label_id.partition(":")[2].partition(":")[0]


def format_group_event_id(label_id: str) -> str:
    """Return `group:frame:camera:key:source`, under which the log holds the object of `label_id`."""
    source, _, remainder = label_id.partition(":")
    return f"{GROUP_SOURCE}:{remainder}:{source}"


def parse_group_event_id(event_id: str) -> str | None:
    """Return the label id that `format_group_event_id` turned into `event_id`; None for any other id."""
    if not event_id.startswith(f"{GROUP_SOURCE}:"):
        return None
    remainder, _, source = event_id.partition(":")[2].rpartition(":")
    return f"{source}:{remainder}"


def get_judged_speed(label: Label) -> float | None:
    """Return the speed that a reviewer judges, in m/s: over ground if known, and otherwise relative."""
    if label.source == "ego":
        return label.ego_speed_mps
    return label.radial_relative_mps if is_relative_only(label) else label.radial_ground_mps


def is_relative_only(label: Label) -> bool:
    """Return whether `label` has a relative but no ground velocity, as in a scene without poses."""
    return label.radial_ground_mps is None and label.radial_relative_mps is not None


def drop_undone_events(events: Sequence[Verdict]) -> list[Verdict]:
    """Return the verdicts in `events` that have not been undone, oldest first."""
    undone_uuids = set()
    verdicts = []
    for event in reversed(events):
        if event.uuid not in undone_uuids:
            if event.kind == "undo":
                undone_uuids.add(event.reverses)
            else:
                verdicts.append(event)
    return verdicts[::-1]


def get_active_verdicts(events: Sequence[Verdict]) -> tuple[Verdict, ...]:
    """Return the verdicts in one label's `events` that are neither undone nor replaced."""
    if len(events) == 1 and events[0].kind != "undo":  # fast path for the common case
        return (events[0],)
    verdicts = drop_undone_events(events)
    replaced_uuids = {uuid for verdict in verdicts for uuid in verdict.replaces.split()}
    return tuple(verdict for verdict in verdicts if verdict.uuid not in replaced_uuids)


def are_in_agreement(first: Verdict, second: Verdict) -> bool:
    """Return whether two verdicts have the same kind and, for corrections, matching values."""
    if first.kind != second.kind:
        return False
    is_same_correction = (
        _is_close(first.speed_mps, second.speed_mps, _AGREEMENT_TOLERANCE_MPS)
        and first.motion == second.motion
    )
    return first.kind != "correct" or (
        is_same_correction and _is_close(first.answer, second.answer, _AGREEMENT_TOLERANCE_MPS)
    )


def get_review_status(verdicts: Sequence[Verdict]) -> ReviewStatus:
    """Return the status that a label's active `verdicts` imply, ignoring staleness."""
    if not verdicts:
        return "unreviewed"
    is_unanimous = len(verdicts) == 1 or all(are_in_agreement(verdict, verdicts[-1]) for verdict in verdicts)
    return STATUS_BY_KIND[verdicts[-1].kind] if is_unanimous else "conflict"


def is_stale(verdict: Verdict, label: Label) -> bool:
    """Return whether the pixel or speed of `label` has changed since `verdict` was recorded."""
    same_pixel = _is_close(verdict.judged_u, label.u, STALE_TOLERANCE_PX) and _is_close(
        verdict.judged_v, label.v, STALE_TOLERANCE_PX
    )
    return not (same_pixel and _is_close(verdict.judged_mps, get_judged_speed(label), _STALE_TOLERANCE_MPS))


def is_same_answer(first: float | str | None, second: float | str | None) -> bool:
    return _is_close(first, second, _STALE_TOLERANCE_MPS)


def _is_close(first: float | str | None, second: float | str | None, tolerance: float) -> bool:
    return first == second or (
        isinstance(first, int | float)
        and isinstance(second, int | float)
        and abs(first - second) <= tolerance
    )


def apply_verdicts(automatic: Label, verdicts: Sequence[Verdict]) -> ReviewedLabel:
    """Apply a label's active `verdicts` to its `automatic` values."""
    if not verdicts:
        return ReviewedLabel(automatic, automatic)
    current_verdicts = [verdict for verdict in verdicts if not is_stale(verdict, automatic)]
    status = get_review_status(current_verdicts) if current_verdicts else "stale"
    if status not in ("accepted", "corrected"):
        return ReviewedLabel(
            structs.replace(automatic, kept=False, reason=status), automatic, status, tuple(verdicts)
        )
    verdict = current_verdicts[-1]
    label = structs.replace(automatic, kept=True, reason=None)
    if label.source == "ego":
        label = structs.replace(label, ego_speed_mps=verdict.speed_mps)
    elif status == "accepted":
        # Filters differ on when motion is unknown, so keep the class that the reviewer accepted.
        if verdict.motion not in (None, label.motion):
            label = structs.replace(label, motion=verdict.motion, motion_basis="reviewer")
    elif is_relative_only(label):
        label = structs.replace(label, radial_relative_mps=verdict.speed_mps)
        if verdict.motion:
            label = structs.replace(label, motion=verdict.motion, motion_basis="reviewer")
    else:
        relative_mps = None
        if (
            label.radial_relative_mps is not None
            and label.radial_ground_mps is not None
            and verdict.speed_mps is not None
        ):
            # The two velocities differ by the sensor's ego motion, which a correction does not change.
            relative_mps = round(
                label.radial_relative_mps - label.radial_ground_mps + verdict.speed_mps, DECIMALS
            )
        label = structs.replace(
            label,
            radial_ground_mps=verdict.speed_mps,
            radial_relative_mps=relative_mps,
            motion=verdict.motion,
            motion_basis="reviewer",
        )
    if _contradicts_object(label, automatic):
        is_class_wrong = (label.object_class, label.motion) == ("static", "moving")
        object_class = None if is_class_wrong else label.object_class
        label = structs.replace(label, velocity_x_mps=None, velocity_y_mps=None, object_class=object_class)
    return ReviewedLabel(label, automatic, status, tuple(current_verdicts))


def _contradicts_object(reviewed: Label, automatic: Label) -> bool:
    """Return whether the velocity vector of the label's object may disagree with its `reviewed` values.

    Nothing confirms the vector of a label that the filter dropped: it may have been dropped for disagreeing.
    """
    is_same_speed = _is_close(
        get_judged_speed(reviewed), get_judged_speed(automatic), _AGREEMENT_TOLERANCE_MPS
    )
    return not (automatic.kept and is_same_speed and reviewed.motion == automatic.motion)


def make_added_label(verdict: Verdict, scene: str, ego_speed_mps: float | None) -> Label:
    """Return the placeholder automatic label for a label that a reviewer added."""
    _, frame, camera, _ = LabelId.from_string(verdict.label_id)
    common_fields = (verdict.label_id, scene, frame, camera)
    return Label(
        *common_fields, "manual", verdict.judged_u, verdict.judged_v, ego_speed_mps=ego_speed_mps, kept=False
    )


def get_reviewed_ego_speed(ego: ReviewedLabel) -> float | None:
    """Return the reviewed ego speed for the frame's other labels, or None if it is not kept."""
    return ego.label.ego_speed_mps if ego.label.kept else None


def group_events_by_label(events: Iterable[Verdict]) -> dict[str, list[Verdict]]:
    grouped: dict[str, list[Verdict]] = {}
    for event in events:
        grouped.setdefault(event.label_id, []).append(event)
    return grouped


def group_active_verdicts(events: Iterable[Verdict]) -> dict[str, tuple[Verdict, ...]]:
    """Return the active verdicts by label id, omitting labels that have none."""
    return {
        label_id: verdicts
        for label_id, label_events in group_events_by_label(events).items()
        if (verdicts := get_active_verdicts(label_events))
    }


def select_audit_events(events: Iterable[Verdict], reviewer: str) -> list[Verdict]:
    """Return the audit events of `reviewer`, which are the only ones visible in a blind audit."""
    return [event for event in events if event.audit and event.reviewer == reviewer]


def parse_time_s(event: Verdict) -> float:
    """Return when `event` was recorded, in seconds since the epoch, or 0 if its `time` is invalid."""
    with suppress(ValueError, OverflowError):  # a merged event's `time` is not validated
        return datetime.fromisoformat(event.time).timestamp()
    return 0.0


class SheetOrigin(NamedTuple):
    """The sheet that a batch of verdicts is imported from, and the time at which the import began."""

    key: str  # the same for every version of one sheet
    import_start_s: float  # since the epoch

    @property
    def batch_suffix(self) -> str:
        return f":sheet:{self.key}"

    def is_origin_of(self, event: Verdict) -> bool:
        return event.batch.endswith(self.batch_suffix)

    def is_older_than(self, event: Verdict) -> bool:
        """Return whether `event` was recorded after this import began."""
        return parse_time_s(event) > self.import_start_s


def is_direct(event: Verdict) -> bool:
    """Return whether `event` was recorded in the GUI, by `review judge` or from Python."""
    return event.batch.endswith(DIRECT_SUFFIX)
