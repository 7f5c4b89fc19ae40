"""A slice's failure cases, one per event and worst first, and saving them as a named set."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import lru_cache, partial

import numpy as np
from msgspec import structs, to_builtins

from dopplerlens.core.evaluation.tasks import RADIAL, Task
from dopplerlens.core.exports.named_sets import (
    NamedSetMetadata,
    validate_set_name,
    write_set,
)
from dopplerlens.core.failures.records import Case, Slice
from dopplerlens.core.failures.results import OTHER, Results
from dopplerlens.core.failures.slice_scores import select_case_rows
from dopplerlens.core.project import Project
from dopplerlens.core.scenes.ontology import VELOCITY, AnswerValue
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.errors import UserError

_PAGE_SIZE = 24  # cases that are built together
_CACHED_PAGE_COUNT = 64


class CaseList(Sequence[Case]):
    """A slice's cases, built lazily by page. The order is fixed, so a correction moves no case."""

    def __init__(
        self,
        results: Results,
        task: Task,
        rows: Ints,
        *,
        rank_by_other_run: bool = False,
        data_slice: Slice | None = None,
    ) -> None:
        """Group the question indices `rows` by event.

        `rank_by_other_run` ranks by the compared run's error, for the questions that this run has fixed.
        """
        self.results = results
        self.task = task
        self.rows = rows
        self.data_slice = data_slice or Slice(task.name)
        self._events = results.events[task.field][rows]
        severity = _compute_severity(results, task, rows, rank_by_other_run)
        event_sizes = np.bincount(self._events)
        max_severity = np.full(len(event_sizes), -1, severity.dtype)
        worst_row_by_event = np.zeros(len(event_sizes), np.intp)
        np.maximum.at(max_severity, self._events, severity)
        is_worst = severity == max_severity[self._events]
        worst_row_by_event[self._events[is_worst]] = rows[is_worst]
        present_events = np.flatnonzero(event_sizes)
        # All class errors are equally severe, so classification events are ranked by length.
        sort_keys = (
            max_severity[present_events],
            event_sizes[present_events],
        )  # `np.lexsort` sorts by the last key first
        order = np.lexsort(sort_keys if task.classes else sort_keys[::-1])
        self._ranked_events = present_events[order[::-1]]
        self.worst_rows: Ints = worst_row_by_event[self._ranked_events]
        self._get_page = lru_cache(_CACHED_PAGE_COUNT)(self._make_page)

    def __len__(self) -> int:
        return len(self._ranked_events)

    def __getitem__(self, index: int) -> Case:  # type: ignore[override]
        if not 0 <= index < len(self):
            raise IndexError(index)
        return self._get_page(index // _PAGE_SIZE)[index % _PAGE_SIZE]

    def replace_results(self, results: Results) -> "CaseList":
        """Return a copy in the same order, with the labels of the newly corrected `results`."""
        updated_cases = copy(self)
        updated_cases.results = results
        updated_cases._get_page = lru_cache(_CACHED_PAGE_COUNT)(updated_cases._make_page)
        return updated_cases

    def get_event_rows(self, indices: Iterable[int]) -> Ints:
        """Return the rows of all questions in the events at the case `indices`."""
        return self.rows[np.isin(self._events, self._ranked_events[list(indices)])]

    def find_case_indices(self, rows_by_key: Mapping[str, int]) -> dict[int, str]:
        """Map the index of each case whose event contains a row of `rows_by_key` to that row's key."""
        events = self.results.events[self.task.field][list(rows_by_key.values())].tolist()
        indices = np.flatnonzero(np.isin(self._ranked_events, events))
        index_by_event = dict(zip(self._ranked_events[indices].tolist(), indices.tolist(), strict=True))
        return {
            index_by_event[event]: key
            for key, event in zip(rows_by_key, events, strict=True)
            if event in index_by_event
        }

    def list_frame_indices(self, scene_id: str) -> list[int]:
        """Return the frame indices of the cases in one scene."""
        results = self.results
        is_scene = np.array([scene.id == scene_id for scene in results.scenes])
        scene_rows = self.worst_rows[is_scene[results.scene_indices[self.worst_rows]]]
        camera_frame_indices = np.unique(results.camera_frame_indices[scene_rows])
        return [results.camera_frames[index].frame_index for index in camera_frame_indices.tolist()]

    def _make_page(self, page_index: int) -> list[Case]:
        indices = range(page_index * _PAGE_SIZE, min((page_index + 1) * _PAGE_SIZE, len(self)))
        rows = self.worst_rows[indices]
        event_rows = self.get_event_rows(indices)
        events = self.results.events[self.task.field][event_rows]
        return [
            _build_case(
                self.results, self.task, label_id, row, event_rows[events == self._ranked_events[index]]
            )
            for index, row, label_id in zip(
                indices, rows.tolist(), self.results.ids.get_ids(rows), strict=True
            )
        ]


def find_cases(results: Results, data_slice: Slice) -> CaseList:
    rows = select_case_rows(results, data_slice)
    return CaseList(
        results,
        results.get_task(data_slice.task),
        rows,
        rank_by_other_run=data_slice.change == "fixed",
        data_slice=data_slice,
    )


def _compute_severity(results: Results, task: Task, rows: Ints, rank_by_other_run: bool) -> Floats:
    """Return each row's velocity error, which also ranks the rows of a classification task."""
    field = task.field if not task.classes else RADIAL if RADIAL in results.fields else VELOCITY
    if field not in results.fields:
        return np.zeros(len(rows))
    arrays = results.fields[field].select_rows(rows)
    return np.nan_to_num(
        arrays.compute_loss(
            arrays.references.get(OTHER, arrays.predicted) if rank_by_other_run else arrays.predicted
        )
    )


def _build_case(results: Results, task: Task, label_id: str, row: int, event_rows: Ints) -> Case:
    """Return the case for `row`, the worst of one event's `event_rows`."""
    camera_frame = results.camera_frames[results.camera_frame_indices[row]]
    u, v = results.uv[:, row].tolist()
    truth: dict[str, AnswerValue] = {}
    predicted: dict[str, AnswerValue] = {}
    other_predicted: dict[str, AnswerValue] = {}
    for field_task in results.tasks:
        arrays = results.fields[field_task.field]
        for field_values, column in zip(
            (truth, predicted, other_predicted),
            (arrays.truth, arrays.predicted, arrays.references.get(OTHER)),
            strict=True,
        ):
            if column is not None and not np.isnan(column[row]):
                field_values[field_task.field] = (
                    field_task.classes[int(column[row])] if field_task.classes else _round_value(column[row])
                )
    window = results.windows[row] if results.windows else None
    return Case(
        id=label_id,
        kind=results.kind,
        task=task,
        scene=results.scenes[camera_frame.scene_index],
        frame=camera_frame.frame,
        frame_index=camera_frame.frame_index,
        camera=camera_frame.camera,
        pixel=None if np.isnan(u) else (_round_value(u), _round_value(v)),
        range_m=None if np.isnan(results.range_m[row]) else _round_value(results.range_m[row]),
        mover_track=window.nearest.track if window and window.nearest else None,
        target=results.metadata.target,
        truth=truth,
        predicted=predicted,
        other_predicted=other_predicted,
        proposals=results.proposals.get(camera_frame.frame),
        question_count=len(event_rows),
        frame_indices=tuple(
            sorted(
                results.camera_frames[index].frame_index
                for index in np.unique(results.camera_frame_indices[event_rows]).tolist()
            )
        ),
    )


def _round_value(value: float) -> float:
    return round(float(value), 4)


def save_set(project: Project, name: str, cases: CaseList, description: str) -> NamedSetMetadata:
    """Save the label ids of all questions in `cases` as the set `name`."""
    name = validate_set_name(project.folder, name)
    results = cases.results
    if not len(cases.rows):
        raise UserError("This slice has no cases, so there is nothing to save.")
    camera_frames = [
        results.camera_frames[index]
        for index in np.flatnonzero(np.bincount(results.camera_frame_indices[cases.rows])).tolist()
    ]
    metadata = NamedSetMetadata(
        name=name,
        kind=results.kind,
        count=len(cases.rows),
        about=description,
        run=str(results.run),
        view=results.view,
        where=to_builtins(cases.data_slice),
        settings=structs.replace(
            results.settings, cameras=tuple(sorted({frame.camera for frame in camera_frames}))
        ),
        scenes=tuple(
            results.scenes[index].name for index in sorted({frame.scene_index for frame in camera_frames})
        ),
    )
    write_set(project.folder, metadata, partial(results.ids.save_ids, cases.rows))
    return metadata
