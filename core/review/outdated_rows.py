"""Distinguish the edited rows of a verdict sheet from those that could revert a newer verdict.

A row replaces its reviewer's verdict only if it is known to be the newer of the two: the verdict was recorded
before the sheet was last written or imported, and the row has changed since.
"""

import time
from collections.abc import Sequence

from dopplerlens.core.project import Project
from dopplerlens.core.review.verdict_sheets import VerdictSheet
from dopplerlens.core.utils.files import compute_digest, report_read_errors
from dopplerlens.core.verdicts.overwrite_guard import SheetVersion, read_last_version, record_sheet_import
from dopplerlens.core.verdicts.schema import SheetOrigin, Verdict, drop_undone_events, is_direct, parse_time_s

_CLOCK_TOLERANCE_S = 0.05  # file systems take modification times from a coarse clock


class OutdatedRows:
    """The rows that one import skips. With `replace`, the reviewer declares that the sheet is current."""

    def __init__(self, project: Project, sheet: VerdictSheet, *, replace: bool) -> None:
        self._project_directory = project.folder
        self._sheet_path = sheet.path
        self._reviewer = project.verdicts.reviewer
        self._replace = replace
        key = compute_digest([ascii(sheet.path.resolve()), sheet.columns, ascii(self._reviewer)])
        self.origin = SheetOrigin(key, time.time())
        self.row_numbers: set[int] = set()
        self._skipped_rows: dict[str, str] = {}
        with report_read_errors(sheet.path):
            modified_s = sheet.path.stat().st_mtime + _CLOCK_TOLERANCE_S
        last_version = read_last_version(project.folder, sheet.path, self._reviewer)
        # An older file may have been moved to this path.
        self._last_version = SheetVersion(min(last_version.time_s, modified_s), last_version.skipped_rows)

    def check_row(
        self,
        row_number: int,
        new_verdict: Verdict,
        history: Sequence[Verdict],
        opposing_verdicts: Sequence[Verdict],
        exported_reviewer: str = "",
    ) -> bool:
        """Return whether the row that gives `new_verdict` is outdated, and if so add it to `row_numbers`.

        `history` holds its label's events. `opposing_verdicts` are the active verdicts that are on that label
        or contradict `new_verdict`. `exported_reviewer` is the row's `reviewer` cell, which an export fills.
        """
        # A changed note is an edit only if the row's verdict is active, so it never restores a replaced one.
        changes_only_note = any(_get_values(event) == _get_values(new_verdict) for event in opposing_verdicts)
        matching_events = [
            event
            for event in history
            if (
                is_repeat(new_verdict, event)
                if changes_only_note
                else _get_values(event) == _get_values(new_verdict)
            )
        ]
        may_revert = self._can_revert_verdict(
            new_verdict, opposing_verdicts, changes_only_note, exported_reviewer
        )
        if may_revert or self._is_unedited(matching_events, drop_undone_events(history), exported_reviewer):
            self.row_numbers.add(row_number)
            return True
        return False

    def save_sheet_version(self) -> None:
        """Record this version of the sheet. Call it once its verdicts are in the log."""
        record_sheet_import(self._project_directory, self._sheet_path, self._reviewer, self._skipped_rows)

    def _can_revert_verdict(
        self,
        new_verdict: Verdict,
        opposing_verdicts: Sequence[Verdict],
        changes_only_note: bool,
        exported_reviewer: str,
    ) -> bool:
        """Return whether the row may be older than one of the reviewer's `opposing_verdicts`."""
        reviewer_verdicts = [event for event in opposing_verdicts if event.reviewer == self._reviewer]
        if not reviewer_verdicts:
            return False
        row_digest = compute_digest(
            [_get_values(new_verdict), new_verdict.note if changes_only_note else "", exported_reviewer]
        )
        was_skipped = self._last_version.skipped_rows.get(new_verdict.label_id) == row_digest
        if was_skipped or any(
            parse_time_s(event) >= self._last_version.time_s for event in reviewer_verdicts
        ):
            self._skipped_rows[new_verdict.label_id] = row_digest  # even with `replace`, which may be undone
            return not self._replace
        return False

    def _is_unedited(
        self, matching_events: Sequence[Verdict], verdicts: Sequence[Verdict], exported_reviewer: str
    ) -> bool:
        """Return whether the row is a copy of one of `matching_events`, the verdicts with its values."""
        imported_verdicts = [event for event in verdicts if self.origin.is_origin_of(event)]
        if imported_verdicts and imported_verdicts[-1] not in matching_events:
            return False  # the row was edited since this sheet's last import
        return any(event.reviewer == exported_reviewer for event in matching_events) or (
            not self._replace
            and any(
                event.reviewer == self._reviewer and event in verdicts and not is_direct(event)
                for event in matching_events
            )
        )


def is_repeat(new_verdict: Verdict, earlier_verdict: Verdict) -> bool:
    """Return whether `new_verdict` has the values of `earlier_verdict` and adds no note."""
    return _get_values(new_verdict) == _get_values(earlier_verdict) and new_verdict.note in (
        "",
        earlier_verdict.note,
    )


def _get_values(verdict: Verdict) -> tuple[object, ...]:
    judged_values = (
        verdict.judged_u,
        verdict.judged_v,
        verdict.judged_mps,
        verdict.judged_answer,
        verdict.judged_track,
    )
    motion = verdict.motion if verdict.kind == "correct" else None  # an accepted class depends on the filter
    return *judged_values, verdict.kind, verdict.speed_mps, motion, verdict.answer
