"""Read the columns of a verdict sheet, including those that a reviewer added."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dopplerlens.core.labels.records import REASON_NAMES
from dopplerlens.core.scenes.ontology import FIELDS
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.utils.sheets import Row, RowError, is_blank
from dopplerlens.core.utils.tables import Column, Schema, allow_blank, open_table, parse_text
from dopplerlens.core.verdicts.overwrite_guard import (
    FIELD_VERDICT_COLUMNS,
    KNOWN_COLUMNS,
    OBJECT_COLUMNS,
    list_correction_columns,
    list_note_columns,
    make_names_unique,
)
from dopplerlens.core.verdicts.pixel_verdicts import parse_user_speed
from dopplerlens.core.verdicts.schema import STATUS_BY_KIND, STATUSES, VERDICT_KINDS, VerdictKind

# Spreadsheets save numbers at their displayed precision, so comparisons allow for rounding.
SPEED_TOLERANCE_MPS = 0.051
_POSITION_TOLERANCE = 1.0
NOTE_WITHOUT_VERDICT = "It has a note but no verdict. Give it one, such as unsure, or clear the note."
RESTORE_VALUE_HINT = "Write correct, or put the value back."
_KIND_BY_NAME: dict[str, VerdictKind] = {
    word: kind for kind in VERDICT_KINDS for word in (kind, STATUS_BY_KIND[kind])
}

# The key in `Row.cells` for the names of a row's filled unknown columns. No column can have this name.
UNKNOWN_COLUMNS = "unknown columns"
REJECT_REASON = "reject reason"  # likewise, for the reason that an object's row gives each of its labels
_GENERATED_REASONS = frozenset((*REASON_NAMES, *STATUSES))
VECTOR_COLUMNS = ("velocity_x_mps", "velocity_y_mps")
_VALUE_COLUMNS = (
    "radial_ground_mps",
    "ego_speed_mps",
    "u",
    "v",
    *FIELDS,
    "answer",
    "x_m",
    "y_m",
    *VECTOR_COLUMNS,
)


def _parse_kind(cell: str) -> VerdictKind | None:
    kind = _KIND_BY_NAME.get(cell.lower())
    if kind is None and not is_blank(cell):
        raise UserError(f"{cell[:40]!r} is not a verdict. Use {', '.join(VERDICT_KINDS)}.")
    return kind


# The value columns stay text, since a row's label determines which of them apply and how they are parsed.
_SCHEMA = Schema(
    [
        Column("id", required=True),
        Column("verdict", _parse_kind, required=True),
        Column("note", parse_text),
        *map(Column, (*_VALUE_COLUMNS, "reviewer")),
    ],
    "Reading verdicts",
)
parse_speed = allow_blank(parse_user_speed)


def is_same_coordinate(cell: str, expected: float | None) -> bool:
    """Return False only if `cell` is a number that differs from `expected`, in pixels or metres.

    A comma or a point may be the decimal or the thousands separator, so either interpretation may match.
    """
    if is_blank(cell) or cell == str(expected):
        return True
    candidates = []
    for thousands_separator in ",.":
        with suppress(ValueError):
            candidates.append(float(cell.replace(thousands_separator, "").replace(",", ".")))
    return (
        expected is None
        or not candidates
        or any(abs(candidate - expected) <= _POSITION_TOLERANCE for candidate in candidates)
    )


class VerdictSheet:
    """A CSV or .xlsx file of verdicts, with one row per label, object or scene question."""

    def __init__(self, path: Path) -> None:
        table = open_table(path, _SCHEMA)
        self.path = table.path
        self.columns = make_names_unique(table.columns)
        self._table = table.rename_columns(self.columns)
        self.ignored_columns: dict[str, None] = {}  # an ordered set, which `read_rows` fills

    def read_rows(self, progress: Progress) -> Iterator[Row]:
        """Yield rows with every note column joined into `note`.

        Raise `RowError` if an unknown column that is named like a correction has a value.
        """
        note_columns = list_note_columns(self.columns)
        correction_columns = list_correction_columns(self.columns)
        added_columns = [name for name in self.columns if name and name not in KNOWN_COLUMNS]
        optional_columns = [
            name for name in (*FIELD_VERDICT_COLUMNS.values(), *OBJECT_COLUMNS) if name in self.columns
        ]
        has_filter_reason = "reason" in self.columns and "reason" not in note_columns
        extra_names = dict.fromkeys(
            (*note_columns, *added_columns, *optional_columns, *["kept", "reason"] * has_filter_reason)
        )
        extra_columns = (
            Column(name, parse_text if name in note_columns else None)
            for name in extra_names
            if name != "note"
        )
        schema = replace(_SCHEMA, columns=[*_SCHEMA.columns, *extra_columns])
        has_added_columns = bool(added_columns) or note_columns not in ([], ["note"])
        for row in self._table.read_rows(schema, progress):
            cells = row.cells
            typed_reason = _pop_typed_reason(cells) if has_filter_reason else ""
            if not (has_added_columns or typed_reason):
                yield row
                continue
            texts = (*(cells[name] for name in note_columns), typed_reason)
            cells["note"] = "; ".join(dict.fromkeys(filter(None, texts)))
            filled_columns = [name for name in added_columns if not is_blank(cells.pop(name))]
            for name in filled_columns:
                if name in correction_columns:
                    raise RowError(self.path, row.number, describe_dropped_value(name))
                if name not in note_columns:
                    self.ignored_columns[name] = None
            cells[UNKNOWN_COLUMNS] = ", ".join(filled_columns)
            yield row


def _pop_typed_reason(cells: dict[str, Any]) -> str:
    """Remove the filter's columns from `cells`, and return `reason` if the filter cannot have written it."""
    kept = cells.pop("kept")
    reason = str(cells.pop("reason"))
    is_generated = not reason or (reason.lower() in _GENERATED_REASONS and kept.lower() != "true")
    return "" if is_generated or is_blank(reason) else reason


def describe_dropped_value(column: str) -> str:
    return (
        f"Its value in the column {column[:120]} would be ignored. Put a correction in a known column, "
        "such as radial_ground_mps, and a remark in note; or delete the column."
    )
