"""Import the verdicts in a sheet atomically."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from msgspec import Struct

from dopplerlens.core.labels.records import Label
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.review.label_sheets import SheetRows
from dopplerlens.core.review.object_sheets import ObjectRows
from dopplerlens.core.review.outdated_rows import OutdatedRows, is_repeat
from dopplerlens.core.review.scene_sheets import parse_scene_verdicts
from dopplerlens.core.review.verdict_sheets import (
    NOTE_WITHOUT_VERDICT,
    REJECT_REASON,
    RESTORE_VALUE_HINT,
    SPEED_TOLERANCE_MPS,
    UNKNOWN_COLUMNS,
    VECTOR_COLUMNS,
    VerdictSheet,
    describe_dropped_value,
    is_same_coordinate,
    parse_speed,
)
from dopplerlens.core.scenes.labels import is_scene_id
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.formatting import format_count
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.utils.sheets import Row, RowError, is_blank
from dopplerlens.core.utils.tables import DuplicateCheck
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.pixel_verdicts import check_motion, judge
from dopplerlens.core.verdicts.schema import (
    Verdict,
    apply_verdicts,
    are_in_agreement,
    get_active_verdicts,
    get_judged_speed,
    group_events_by_label,
    is_relative_only,
)

Cells = Mapping[str, Any]

_MAX_LISTED_ROWS = 10


class ImportResult(Struct, frozen=True):
    """Counts of the verdicts in an import. The field names are the JSON keys of `review import`."""

    recorded: int
    replaced: int  # of those, how many replace an earlier verdict of the same reviewer
    conflicts: int  # of those, how many differ from another reviewer's
    unchanged: int  # the log had the verdict already
    without_verdict: int
    outdated_rows: list[int]  # skipped, since they could revert a newer verdict
    ignored_columns: list[str]  # filled, but neither known nor named like a note or a correction

    @property
    def text(self) -> str:
        return self.format_text("`review import --replace`")

    def format_text(self, replace_command: str) -> str:
        """Return a summary. If rows were skipped, it names `replace_command`, which imports them too."""
        lines = [
            f"Recorded {format_count(self.recorded, 'verdict')}, of which {self.replaced:,} "
            "replace yours and "
            f"{self.conflicts:,} conflict with another reviewer's. Already recorded: {self.unchanged:,}. "
            f"Rows without a verdict: {self.without_verdict:,}."
        ]
        if rows := self.outdated_rows:
            numbers = ", ".join(map(str, rows[:_MAX_LISTED_ROWS])) + ", …" * (len(rows) > _MAX_LISTED_ROWS)
            lines.append(
                f"Skipped {format_count(len(rows), 'row')}, to keep a verdict that may be newer: row "
                f"{numbers}.\n"
                f"If the sheet is current, use {replace_command}. Otherwise judge those labels again."
            )
        if self.ignored_columns:
            lines.append(f"Columns not read: {', '.join(self.ignored_columns)[:200]}.")
        return "\n".join(lines)


def import_verdicts(
    project: Project,
    path: Path,
    settings: LabelSettings,
    progress: Progress = ignore_progress,
    *,
    replace: bool = False,
) -> ImportResult:
    """Record a sheet's verdicts as one batch, which a single undo reverts.

    With `replace`, a row replaces the reviewer's verdict even if it is not known to be newer.
    """
    log = project.verdicts
    counts = Counter[str]()
    sheet = VerdictSheet(path)
    outdated_rows = OutdatedRows(project, sheet, replace=replace)
    scene_rows: list[Row] = []
    object_rows = ObjectRows(project, path)
    pixel_rows = object_rows.expand_rows(_filter_pixel_rows(sheet.read_rows(progress), scene_rows))
    rows = SheetRows(project, path, pixel_rows)
    active_verdicts = log.get_source_verdicts("scene") if scene_rows else {}
    scene_answer_verdicts, counts["unchanged"], counts["blank"] = parse_scene_verdicts(
        project, path, scene_rows, active_verdicts, outdated_rows, progress
    )
    counts["blank"] += object_rows.blank_count
    counts["conflicts"] = sum(
        _has_conflict(new_verdict, active_verdicts.get(new_verdict.label_id, ()), log.reviewer)
        for new_verdict in scene_answer_verdicts
    )
    new_verdicts: list[tuple[int, Verdict]] = []  # each with its row number
    for pairs in rows.iter_labelled_batches(settings, progress):
        new_verdicts += _collect_new_verdicts(path, pairs, log, counts, outdated_rows)
    recorded_count = len(new_verdicts) + len(scene_answer_verdicts)
    # Yield in row order, and free each verdict once the log has consumed it.
    new_verdicts.sort(key=itemgetter(0), reverse=True)
    ordered_verdicts = (new_verdicts.pop()[1] for _ in range(len(new_verdicts)))
    replaced_count = log.record_sheet(chain(ordered_verdicts, scene_answer_verdicts), outdated_rows.origin)
    outdated_rows.save_sheet_version()
    result_counts = recorded_count, replaced_count, counts["conflicts"], counts["unchanged"], counts["blank"]
    return ImportResult(*result_counts, sorted(outdated_rows.row_numbers), list(sheet.ignored_columns))


def _filter_pixel_rows(rows: Iterable[Row], scene_rows: list[Row]) -> Iterator[Row]:
    """Yield the pixel-label rows, and append the scene-question rows to `scene_rows`."""
    for row in rows:
        if is_scene_id(row.cells["id"].lower()):
            scene_rows.append(row)
        else:
            yield row


def _collect_new_verdicts(
    path: Path,
    pairs: Sequence[tuple[Row, Label]],
    log: VerdictLog,
    counts: Counter[str],
    outdated_rows: OutdatedRows,
) -> list[tuple[int, Verdict]]:
    """Return the verdicts that the log lacks and that revert nothing newer, with their row numbers."""
    histories = group_events_by_label(log.read_events(list({label.frame for _, label in pairs})))
    duplicates = DuplicateCheck(path, "label", "verdict")
    new_verdicts = []
    for (row_number, cells), label in pairs:
        history = histories.get(label.id, ())
        try:
            verdict = _parse_verdict(cells, label, history)
        except UserError as error:  # `add_row_context` would add 10% to the run time
            raise RowError(path, row_number, error) from error
        if verdict is None:
            counts["blank"] += 1
            continue
        if not duplicates.add_row(row_number, label.id, verdict):
            continue
        if not history:
            new_verdicts.append((row_number, verdict))
        elif _is_recorded(
            verdict, active_verdicts := get_active_verdicts(history), (log.reviewer, cells["reviewer"])
        ):
            counts["unchanged"] += 1
        elif not outdated_rows.check_row(row_number, verdict, history, active_verdicts, cells["reviewer"]):
            new_verdicts.append((row_number, verdict))
            counts["conflicts"] += _has_conflict(verdict, active_verdicts, log.reviewer)
    return new_verdicts


def _is_recorded(new_verdict: Verdict, active_verdicts: Sequence[Verdict], reviewers: Sequence[str]) -> bool:
    return any(
        is_repeat(new_verdict, verdict)
        for verdict in active_verdicts
        if len(active_verdicts) == 1 or verdict.reviewer in reviewers
    )


def _has_conflict(new_verdict: Verdict, active_verdicts: Iterable[Verdict], reviewer: str) -> bool:
    return any(
        other.reviewer != reviewer and not are_in_agreement(other, new_verdict) for other in active_verdicts
    )


def _is_same_speed(cell_mps: float | None, expected_mps: float | None) -> bool:
    return cell_mps is None or (
        expected_mps is not None and abs(cell_mps - expected_mps) <= SPEED_TOLERANCE_MPS
    )


def _parse_verdict(cells: Cells, automatic: Label, history: Sequence[Verdict]) -> Verdict | None:
    kind = cells["verdict"]
    note = cells["note"]
    column = "radial_relative_mps" if is_relative_only(automatic) else "radial_ground_mps"
    speed_mps = parse_speed(cells["ego_speed_mps" if automatic.source == "ego" else column])
    if is_relative_only(automatic) and not is_blank(cells["radial_ground_mps"]):
        raise UserError("Its scene has no poses, so no speed over ground. Give radial_relative_mps instead.")
    motion = None if is_blank(cells["motion"]) else cells["motion"].lower()
    check_motion(motion)

    def has_same_values(label: Label) -> bool:
        # The filters differ on when motion is unknown, so a class is an edit only against another class.
        return _is_same_speed(speed_mps, get_judged_speed(label)) and (
            motion is None or label.motion in (None, motion)
        )

    if cells["answer"] and not is_blank(cells["answer"]):
        raise UserError(describe_dropped_value("answer"))
    if kind is None:
        if not (
            has_same_values(automatic)
            or has_same_values(apply_verdicts(automatic, get_active_verdicts(history)).label)
        ):
            raise UserError(f"It changes a value but has no verdict. {RESTORE_VALUE_HINT}")
        if not is_blank(note) and all(note != event.note for event in history):
            raise UserError(NOTE_WITHOUT_VERDICT)
        return None
    if not (is_same_coordinate(cells["u"], automatic.u) and is_same_coordinate(cells["v"], automatic.v)):
        raise UserError("Its pixel is not the label's any more, as after a new calibration. Judge it again.")
    if kind == "accept" and not has_same_values(automatic):
        raise UserError(f"It accepts the label but changes its value. {RESTORE_VALUE_HINT}")
    relative_edited = not _is_same_speed(
        parse_speed(cells["radial_relative_mps"]), automatic.radial_relative_mps
    )
    if (
        relative_edited
        and kind in ("accept", "correct")
        and _is_same_speed(speed_mps, get_judged_speed(automatic))
    ):
        raise UserError(
            "It changes only radial_relative_mps, which follows from radial_ground_mps. Correct that."
        )
    if (
        kind == "correct"
        and _is_same_speed(speed_mps, get_judged_speed(automatic))
        and motion in (None, automatic.motion)
    ):
        _reject_misplaced_correction(cells, automatic)
    return judge(automatic, kind, speed_mps=speed_mps, motion=motion, reason=cells[REJECT_REASON], note=note)


def _reject_misplaced_correction(cells: Cells, automatic: Label) -> None:
    """Raise `UserError` if a `correct` row with unchanged values has its edit in another column."""
    if columns := cells.get(UNKNOWN_COLUMNS):
        raise UserError(f"It says correct but changes no value. {describe_dropped_value(columns)}")
    if not all(_is_same_speed(parse_speed(cells[name]), getattr(automatic, name)) for name in VECTOR_COLUMNS):
        raise UserError(
            "It changes only the velocity vector, which the track gives. Correct radial_ground_mps."
        )
    if not _is_same_speed(parse_speed(cells["ego_speed_mps"]), automatic.ego_speed_mps):
        raise UserError(
            f"It changes only ego_speed_mps. Correct that in a row with the id ego:{automatic.frame}::speed."
        )
