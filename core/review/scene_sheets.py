"""Parse verdicts on scene questions from sheet rows, each for one field or a whole window."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.project import Project
from dopplerlens.core.review.outdated_rows import OutdatedRows
from dopplerlens.core.review.scene_verdicts import VerdictInput, create_answer_verdicts, list_pending_fields
from dopplerlens.core.review.verdict_sheets import (
    NOTE_WITHOUT_VERDICT,
    RESTORE_VALUE_HINT,
    SPEED_TOLERANCE_MPS,
    is_same_coordinate,
)
from dopplerlens.core.scenes.labels import WINDOW_KEY, label_scenes
from dopplerlens.core.scenes.ontology import FIELDS, NONE, VELOCITY, AnswerValue, are_contradictory
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.utils.sheets import Row, RowError, is_blank
from dopplerlens.core.utils.tables import DuplicateCheck, add_row_context, locate_frames
from dopplerlens.core.verdicts.application import ActiveVerdicts
from dopplerlens.core.verdicts.overwrite_guard import FIELD_VERDICT_COLUMNS
from dopplerlens.core.verdicts.scene_answers import (
    ReviewedWindow,
    check_field,
    get_judged_frame_ids,
    parse_scene_answer,
    review_window,
)
from dopplerlens.core.verdicts.schema import STATUSES, SheetOrigin, Verdict, group_events_by_label

# What an export writes in a `<field>_verdict` column beside a value, and beside an empty cell.
_STATUSES_WITH_VALUE = ("accepted", "corrected")
_STATUSES_WITHOUT_VALUE = (*STATUSES, "contradicted")


def parse_scene_verdicts(
    project: Project,
    path: Path,
    rows: Sequence[Row],
    active_verdicts: ActiveVerdicts,
    outdated_rows: OutdatedRows,
    progress: Progress,
) -> tuple[list[Verdict], int, int]:
    """Return the new verdicts, the count of those already recorded, and the count of blank rows."""
    log = project.verdicts
    new_verdicts = []
    recorded_count = 0
    blank_count = 0
    histories = group_events_by_label(log.read_events(list(get_judged_frame_ids(active_verdicts))))
    # A sheet does not show other reviewers' verdicts, so a row neither overrides them nor fails on them.
    reviewer_verdicts = {
        name: [event for event in label_verdicts if event.reviewer == log.reviewer]
        for name, label_verdicts in active_verdicts.items()
    }
    for reviewed, window_rows in _group_by_window(project.dataset, path, rows, active_verdicts, progress):
        entries: dict[str, tuple[int, VerdictInput]] = {}
        exported_by: dict[str, str] = {}  # by field, where the row may copy an export's correction
        duplicates = DuplicateCheck(path, "answer", "verdict")
        for row_number, cells in window_rows:
            with add_row_context(path, row_number):
                _reject_ignored_cells(cells)
                row_entries = _parse_entries(reviewed, cells, outdated_rows.origin)
            for field, entry in row_entries.items():
                if duplicates.add_row(row_number, field, entry):
                    entries[field] = row_number, entry
                if cells.get(FIELD_VERDICT_COLUMNS[field], "").lower() == "corrected":
                    exported_by[field] = log.reviewer
            blank_count += cells["verdict"] is None
        with add_row_context(path, window_rows[-1].number):
            verdicts = create_answer_verdicts(
                review_window(reviewed.window, {}), {name: pair[1] for name, pair in entries.items()}
            )
            new_entries = {}
            for (field, (row_number, entry)), verdict in zip(entries.items(), verdicts, strict=True):
                history = histories.get(verdict.label_id, ())
                opposing_verdicts = _list_opposing_verdicts(reviewed, field, verdict)
                if _is_recorded(reviewed, field, entry, reviewer_verdicts):
                    recorded_count += 1
                elif not outdated_rows.check_row(
                    row_number, verdict, history, opposing_verdicts, exported_by.get(field, "")
                ):
                    new_entries[field] = entry
            new_verdicts += create_answer_verdicts(
                review_window(reviewed.window, reviewer_verdicts), new_entries
            )
    return new_verdicts, recorded_count, blank_count


def _list_opposing_verdicts(reviewed: ReviewedWindow, field: str, new_verdict: Verdict) -> list[Verdict]:
    """Return the active verdicts on `field`, and those on other fields that `new_verdict` contradicts."""
    return [
        verdict
        for name, answer in reviewed.answers.items()
        for verdict in answer.active_verdicts
        if name == field
        or (
            new_verdict.answer is not None
            and verdict.answer is not None
            and answer.status != "stale"
            and are_contradictory((field, new_verdict.answer), (name, verdict.answer), reviewed.range_m)
        )
    ]


def _reject_ignored_cells(cells: Mapping[str, Any]) -> None:
    is_window = LabelId.from_string(cells["id"].lower()).key == WINDOW_KEY
    kind = cells["verdict"]
    for column in ("radial_ground_mps", *(["answer"] if is_window else [])):
        if not is_blank(cells[column]):
            raise UserError(f"Its value in the column {column} would be ignored. Use the field's own column.")
    statuses = {field: cells.get(column, "").lower() for field, column in FIELD_VERDICT_COLUMNS.items()}
    statuses = {field: status for field, status in statuses.items() if not is_blank(status)}
    for field, status in statuses.items():
        has_exported_value = cells[field] and kind != "correct"
        if status not in (_STATUSES_WITH_VALUE if has_exported_value else _STATUSES_WITHOUT_VALUE):
            raise UserError(
                f"The column {FIELD_VERDICT_COLUMNS[field]} is not imported. Give the verdict in the column "
                f"verdict, in a row whose id ends in ::{field}."
            )
    # An export fills in `note` for a window with verdicts, and has no column `verdict`.
    if kind is None and not is_blank(cells["note"]) and not statuses:
        raise UserError(NOTE_WITHOUT_VERDICT)


def _group_by_window(
    dataset: Dataset, path: Path, rows: Sequence[Row], active_verdicts: ActiveVerdicts, progress: Progress
) -> Iterator[tuple[ReviewedWindow, list[Row]]]:
    frame_ids = [LabelId.from_string(row.cells["id"]).frame for row in rows]
    locations, errors = locate_frames(frame_ids, dataset.find_frame)
    rows_by_frame: dict[str, list[Row]] = {}
    for frame_id, row in zip(frame_ids, rows, strict=True):
        if frame_id in errors:
            raise RowError(path, row.number, errors[frame_id])
        rows_by_frame.setdefault(frame_id.lower(), []).append(row)
    scenes = list(dict.fromkeys(scene for scene, _ in locations.values()))
    windows = (
        {window.frame.lower(): window for window in label_scenes(dataset, scenes, progress)} if rows else {}
    )
    for frame_id, frame_rows in rows_by_frame.items():
        if frame_id not in windows:
            cause = "Its frame ends no window of sweeps, so it has no scene questions."
            raise RowError(path, frame_rows[0].number, cause)
        yield review_window(windows[frame_id], active_verdicts), frame_rows


def _parse_entries(
    reviewed: ReviewedWindow, cells: Mapping[str, Any], origin: SheetOrigin
) -> dict[str, VerdictInput]:
    key = LabelId.from_string(cells["id"].lower()).key
    kind = cells["verdict"]
    note = cells["note"]
    if key != WINDOW_KEY:
        check_field(key)
    texts = {key: cells["answer"] or cells[key]} if key in FIELDS else {name: cells[name] for name in FIELDS}
    values = {
        field: _restore_precision(reviewed, field, parse_scene_answer(field, text))
        for field, text in texts.items()
        if text.lower() == NONE or not is_blank(text)
    }
    answers = reviewed.answers
    changed_values = {field: value for field, value in values.items() if value != answers[field].automatic}
    edited_fields = [field for field, value in changed_values.items() if value != answers[field].value]
    if edited_fields and kind in (None, "accept"):
        raise UserError(
            f"It changes {edited_fields[0]}, but its verdict is not correct. {RESTORE_VALUE_HINT}"
        )
    if kind is None:
        return {}
    nearest = reviewed.window.nearest
    if nearest and not (
        is_same_coordinate(cells["x_m"], nearest.x_m) and is_same_coordinate(cells["y_m"], nearest.y_m)
    ):
        raise UserError("Its nearest mover is not the window's any more. Judge it again.")
    if kind == "accept":
        accepted = [field for field, answer in answers.items() if answer.status == "accepted"]
        accepted_fields = list_pending_fields(reviewed) + accepted if key == WINDOW_KEY else [key]
        return {field: VerdictInput(kind, answers[field].value, note) for field in accepted_fields} | {
            field: VerdictInput(kind, value, note) for field, value in values.items()
        }
    if kind != "correct":
        return dict.fromkeys(texts, VerdictInput(kind, None, note))
    # In a window's row, cells that keep the automatic answer are derived from the changed cells.
    corrections = changed_values if key == WINDOW_KEY else values
    corrections = {
        field: value
        for field, value in corrections.items()
        if field in edited_fields or field == key or not answers[field].derived_from
    }
    # A cell that an earlier version of this sheet corrected may have been reverted since.
    imported_verdicts = [
        (name, verdict)
        for name in values
        for verdict in answers[name].active_verdicts
        if origin.is_origin_of(verdict)
    ]
    corrections |= {name: values[name] for name, verdict in imported_verdicts if verdict.kind == "correct"}
    if not corrections and not any(verdict.replaces for _, verdict in imported_verdicts):
        raise UserError("A correction needs a changed value.")
    return {field: VerdictInput(kind, value, note) for field, value in corrections.items()}


def _restore_precision(reviewed: ReviewedWindow, field: str, value: AnswerValue) -> AnswerValue:
    """Return the window's exact value if `value` is its rounded or `3+` form, and otherwise `value`."""
    answer = reviewed.answers[field]
    for known_value in (answer.value, answer.automatic):
        if field == VELOCITY and isinstance(known_value, float) and isinstance(value, float):
            if abs(known_value - value) <= SPEED_TOLERANCE_MPS:
                return known_value
        elif value == "3+" and isinstance(known_value, int) and known_value >= 3:
            return known_value
    return value


def _is_recorded(
    reviewed: ReviewedWindow, field: str, entry: VerdictInput, reviewer_verdicts: ActiveVerdicts
) -> bool:
    answer = reviewed.answers[field]
    field_verdicts = [
        verdict
        for verdict in reviewer_verdicts.get(reviewed.window.get_label_id(field), ())
        if verdict in answer.active_verdicts
    ]
    candidates = field_verdicts if answer.status == "conflict" else answer.active_verdicts
    return answer.status != "stale" and any(
        verdict.answer == entry.value
        and (entry.value is not None or verdict.kind == entry.kind)
        and entry.note in ("", verdict.note)
        for verdict in candidates
    )
