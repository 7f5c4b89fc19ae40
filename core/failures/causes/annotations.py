"""Failure causes: the user's annotations, stored in the project for each model, and counts by weather."""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from msgspec import Struct

from dopplerlens.core.evaluation.predictions import PredictionMetadata
from dopplerlens.core.evaluation.tasks import Task
from dopplerlens.core.failures.cases import CaseList
from dopplerlens.core.failures.records import Case, Slice
from dopplerlens.core.failures.results import Results
from dopplerlens.core.failures.slice_scores import select_case_rows
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.project import Project
from dopplerlens.core.scenes.labels import make_scene_label_id
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.verdicts.pixel_verdicts import check_note

MAX_EXAMINED_CASES = 40  # of a weather's worst cases; each needs its image and sweep read
CAUSES = {
    "camera_blind": "Camera blind",
    "no_return": "No radar return",
    "proposal_missed": "Proposal missed",
    "wrong_association": "Wrong association",
    "doppler_wrap": "Doppler wrap",
    "occlusion": "Occlusion",
    "suspect_label": "Suspect label",
    "model": "Model error",  # no check found a data fault
}

SUSPECT_LABEL = "suspect_label"
_FORMAT = 1
_LOCK_TIMEOUT_S = 3


class Suggestion(NamedTuple):
    """A failure case's most likely cause."""

    cause: str  # a key of `CAUSES`
    evidence: list[str]  # sentences with measured values, those for the cause first


class Finding(NamedTuple):
    """The result of one data check."""

    cause: str | None  # None if the check passed or could not run
    text: str
    weak: bool = False  # if true, its cause is suggested only where no other finding has one


class CauseAnnotation(Struct, frozen=True):
    """A reviewer's cause and note for one failure case."""

    cause: str | None  # None for a note alone
    note: str
    reviewer: str
    time: str

    @property
    def content(self) -> tuple[str | None, str]:
        return self.cause, self.note


class _AnnotationFile(Struct, frozen=True):
    format: int
    model: str
    by_label: dict[str, CauseAnnotation]


def get_annotation_id(case: Case) -> str:
    """Return a case's annotation id: one per pixel label for all tasks, or one per scene field."""
    return case.id if case.kind == "pixel" else make_scene_label_id(case.frame, case.task.field)


def match_annotations(cases: CaseList, annotation_ids: Iterable[str]) -> dict[int, str]:
    """Return the annotation id by case index. An annotation on any question applies to its event."""
    return cases.find_case_indices(find_annotated_rows(cases.results, cases.task, annotation_ids))


def find_annotated_rows(results: Results, task: Task, annotation_ids: Iterable[str]) -> dict[str, int]:
    """Return the row of each annotation id that applies to `task`."""
    question_ids = {annotation_id: annotation_id for annotation_id in annotation_ids}
    if results.kind == "scene":
        parsed_ids = {annotation_id: LabelId.from_string(annotation_id) for annotation_id in question_ids}
        question_ids = {
            annotation_id: make_scene_label_id(label_id.frame)
            for annotation_id, label_id in parsed_ids.items()
            if label_id.key == task.field
        }
    rows = results.ids.find_rows(question_ids.values())
    return {
        annotation_id: rows[question_id]
        for annotation_id, question_id in question_ids.items()
        if question_id in rows
    }


def read_annotations(project: Project, metadata: PredictionMetadata) -> dict[str, CauseAnnotation]:
    """Return a model's annotations by label id, in chronological order."""
    return _read_annotation_file(_get_annotations_path(project, metadata))


def save_annotation(
    project: Project, metadata: PredictionMetadata, label_id: str, cause: str | None, note: str = ""
) -> dict[str, CauseAnnotation]:
    """Store `cause` and `note`, or delete the annotation if both are empty. Return all annotations."""
    if cause not in (None, *CAUSES):
        raise UserError(f"There is no cause {cause!r}. Choose one of {', '.join(CAUSES)}.")
    check_note(note)
    path = _get_annotations_path(project, metadata)
    try:
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_suffix(".lock"), _LOCK_TIMEOUT_S):  # another process may be writing
            annotations = {
                name: annotation
                for name, annotation in _read_annotation_file(path).items()
                if name != label_id
            }
            if cause or note:
                annotations[label_id] = CauseAnnotation(
                    cause, note, project.verdicts.reviewer, datetime.now(UTC).isoformat()
                )
            save_document(path, _AnnotationFile(_FORMAT, metadata.name, annotations))
    except OSError as error:
        raise UserError(
            f"Nothing was saved to {path}: {error.strerror or 'another program holds it'}."
        ) from error
    return annotations


def list_suspect_labels(project: Project) -> set[str]:
    """Return the ids of the labels annotated as `SUSPECT_LABEL`, for any model."""
    model_annotations = (_read_annotation_file(path) for path in (project.folder / "causes").glob("*.json"))
    return {
        label_id
        for annotations in model_annotations
        for label_id, annotation in annotations.items()
        if annotation.cause == SUSPECT_LABEL
    }


def _get_annotations_path(project: Project, metadata: PredictionMetadata) -> Path:
    return (
        project.folder
        / "causes"
        / f"{compute_digest((metadata.name, metadata.card and metadata.card.snapshot_hash))}.json"
    )


def _read_annotation_file(path: Path) -> dict[str, CauseAnnotation]:
    return (
        read_document(path, _AnnotationFile, _FORMAT, "Restore it from a backup.").by_label
        if path.is_file()
        else {}
    )


class CauseCounts(NamedTuple):
    """The causes of one weather's examined cases."""

    cases: CaseList
    case_indices: dict[str, list[int]]  # by cause
    confirmed_counts: dict[str, int]  # by cause, the cases that a reviewer annotated

    @property
    def examined_count(self) -> int:
        return sum(map(len, self.case_indices.values()))


def count_causes(
    results: Results,
    task_name: str,
    annotations: Mapping[str, CauseAnnotation],
    suggest_cause: Callable[[Case], Suggestion],
    progress: Progress = ignore_progress,
) -> dict[str, CauseCounts]:
    """Count causes by weather: the annotated ones, and suggestions for the other worst cases."""
    confirmed_annotations = {
        annotation_id: annotation for annotation_id, annotation in annotations.items() if annotation.cause
    }
    counts_by_weather = {}
    for weather_index, weather in enumerate(results.weathers):
        cases = find_cases_with_annotated(results, Slice(task_name, weather), confirmed_annotations)
        counts = CauseCounts(cases, {}, {})
        annotation_ids_by_case = match_annotations(cases, confirmed_annotations)
        examined_indices = sorted({*range(min(len(cases), MAX_EXAMINED_CASES)), *annotation_ids_by_case})
        for step, case_index in enumerate(examined_indices):
            progress(
                "Suggesting causes", (weather_index + step / len(examined_indices)) / len(results.weathers)
            )
            confirmed_cause = (
                confirmed_annotations[annotation_ids_by_case[case_index]].cause
                if case_index in annotation_ids_by_case
                else None
            )
            cause = confirmed_cause or suggest_cause(cases[case_index]).cause
            counts.case_indices.setdefault(cause, []).append(case_index)
            counts.confirmed_counts[cause] = counts.confirmed_counts.get(cause, 0) + (
                case_index in annotation_ids_by_case
            )
        counts_by_weather[weather] = counts
    return counts_by_weather


def find_cases_with_annotated(
    results: Results, data_slice: Slice, annotations: Mapping[str, CauseAnnotation]
) -> CaseList:
    """Return a slice's cases, plus annotated ones that failed before their labels were corrected."""
    task = results.get_task(data_slice.task)
    rows = select_case_rows(results, data_slice)
    if results.uncorrected:
        annotated_rows = np.fromiter(find_annotated_rows(results, task, annotations).values(), np.intp)
        rows = np.union1d(
            rows, np.intersect1d(annotated_rows, select_case_rows(results.uncorrected, data_slice))
        )
    return CaseList(results, task, rows, data_slice=data_slice)
