"""Propagate one verdict to all labels of an object, in one frame or along its track."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Literal

import numpy as np

from dopplerlens.core.labels.filters import VELOCITY_TOLERANCE_MPS
from dopplerlens.core.labels.frames import LabelledFrame, MissingRecordError, label_frame
from dopplerlens.core.labels.records import Label, LabelId
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.review.error_signals import find_neighbor_pairs
from dopplerlens.core.utils.arrays import Bools
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.verdicts.pixel_verdicts import judge
from dopplerlens.core.verdicts.schema import Verdict, is_relative_only

Scope = Literal["label", "object", "track"]
SCOPES: tuple[Scope, ...] = ("label", "object", "track")
NO_TRACK_MESSAGE = "This label has no track: no box contains it, and the radar tracks no object there."
_BOX_MARGIN_M = 0.5  # radar ranges and annotated boxes differ by about this much


def find_object_labels(labelled: LabelledFrame, label: Label) -> list[Label]:
    """Return the kept labels in the box of `label` or, without one, its neighbors of similar velocity."""
    labels = labelled.labels
    key = LabelId.from_string(label.id).key
    if key not in labels.keys:
        return []
    if box_id := _find_box_id(labelled, label):
        return _select_kept_labels(labelled, _compute_box_mask(labelled, box_id))
    label_index = labels.keys.index(key)
    first_indices, second_indices = find_neighbor_pairs(labels.world_m, labels.world_m)
    radial_mps = labels.radial_relative_mps if is_relative_only(label) else labels.radial_ground_mps
    has_similar_velocity = np.abs(radial_mps - radial_mps[label_index]) <= VELOCITY_TOLERANCE_MPS
    # Direct neighbors only: a transitive closure would connect static returns along walls and kerbs.
    return _select_kept_labels(
        labelled,
        np.isin(np.arange(len(labels.keys)), second_indices[first_indices == label_index])
        & has_similar_velocity,
    )


def has_track(labelled: LabelledFrame, label: Label) -> bool:
    """Return whether the scope `track` applies to `label`, which needs an annotated box or a radar track."""
    return _find_box_id(labelled, label) is not None or label.object_class is not None


def propagate_verdict(
    project: Project,
    labelled: LabelledFrame,
    settings: LabelSettings,
    label: Label,
    verdict: Verdict,
    scope: Scope,
) -> list[Verdict]:
    """Return `verdict` and an equivalent verdict for each other kept, unreviewed label in `scope`."""
    if scope == "label":
        return [verdict]
    verdict_fields = {name: getattr(verdict, name) for name in ("speed_mps", "motion", "reason", "note")}
    if scope == "object":
        other_labels = find_object_labels(labelled, label)
    elif verdict.kind == "correct" and is_relative_only(label):
        if verdict.speed_mps != label.radial_relative_mps or verdict.motion is None:
            raise UserError("A relative speed changes along a track. Correct only the motion class of one.")
        other_labels = list(_iter_track_labels(project, labelled, settings, label))
        verdict_fields["speed_mps"] = None
    elif verdict.kind == "correct" and verdict.motion != "stationary":
        raise UserError(
            "A moving object's radial speed changes along its track. Correct one frame's object at a time."
        )
    else:
        other_labels = list(_iter_track_labels(project, labelled, settings, label))
    active_verdicts = project.verdicts.get_active_verdicts(sorted({other.frame for other in other_labels}))
    assert verdict.kind != "undo"
    unreviewed_labels = (
        other for other in other_labels if other.id != label.id and other.id not in active_verdicts
    )
    return [verdict, *(judge(other, verdict.kind, **verdict_fields) for other in unreviewed_labels)]


def _iter_track_labels(
    project: Project, labelled: LabelledFrame, settings: LabelSettings, label: Label
) -> Iterator[Label]:
    """Yield the scene's kept labels in the box of `label` or, if it is in none, on its radar track."""
    if not has_track(labelled, label):
        raise UserError(f"{NO_TRACK_MESSAGE} Judge its object instead.")
    box_id = _find_box_id(labelled, label)
    label_other_frame = partial(label_frame, project.dataset, labelled.scene_data)
    for frame in labelled.scene_data.frames:
        with suppress(MissingRecordError):
            if box_id is None:
                other_frame = label_other_frame(frame, label.camera, settings, "always")
                yield from _select_kept_labels(other_frame, other_frame.labels.objects.track == label.track)
            elif frame.boxes is not None and box_id in frame.boxes.tracks:
                other_frame = label_other_frame(frame, label.camera, settings)
                yield from _select_kept_labels(other_frame, _compute_box_mask(other_frame, box_id))


def _find_box_id(labelled: LabelledFrame, label: Label) -> str | None:
    labels = labelled.labels
    key = LabelId.from_string(label.id).key
    if label.source == "boxes":
        return key
    if labelled.boxes is None or key not in labels.keys:
        return None
    outside_m = labelled.boxes.compute_footprint_distances(labels.world_m[[labels.keys.index(key)]])[:, 0]
    return labelled.boxes.tracks[outside_m.argmin()] if (outside_m <= _BOX_MARGIN_M).any() else None


def _compute_box_mask(labelled: LabelledFrame, box_id: str) -> Bools:
    labels = labelled.labels
    boxes = labelled.boxes
    if labels.source == "boxes" or boxes is None:
        return np.array([key == box_id for key in labels.keys], bool)
    outside_m = boxes.compute_footprint_distances(labels.world_m)
    box_index = boxes.tracks.index(box_id)
    is_inside: Bools = (outside_m[box_index] <= _BOX_MARGIN_M) & (outside_m.argmin(axis=0) == box_index)
    return is_inside


def _select_kept_labels(labelled: LabelledFrame, mask: Bools) -> list[Label]:
    return [
        row for row, is_selected in zip(labelled.labels.rows(), mask, strict=True) if is_selected and row.kept
    ]
