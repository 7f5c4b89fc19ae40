"""Protection of review sheets: a check before a file is overwritten, and a history of each sheet's versions.

The columns that hold a reviewer's verdicts, corrections or notes are recognized by name.

The history records when each sheet was last written or imported, which bounds the age of its edits. The
file's modification time is unsuitable: saving or copying an old sheet would make all its rows look new.
"""

import csv
import hashlib
import io
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

import msgspec
from msgspec import Struct

from dopplerlens.core.labels.records import LABEL_COLUMNS
from dopplerlens.core.scenes.ontology import FIELDS
from dopplerlens.core.utils.database import PARQUET_ERRORS, build_file_source, connect
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest, read_user_bytes, report_read_errors
from dopplerlens.core.utils.input_limits import MAX_TABLE_BYTES
from dopplerlens.core.utils.sheets import (
    SEPARATORS,
    detect_encoding,
    find_header,
    is_blank,
    normalize_column_name,
    split_cells,
)

FIELD_VERDICT_COLUMNS = {field: f"{field}_verdict" for field in FIELDS}
OBJECT_COLUMNS = ("apply_to", "value_from", "start_s", "end_s")  # that an import reads in an object's row
_OBJECT_QUEUE_COLUMNS = ("class", "range_m", "labels", "outliers", "expected_wrong", *OBJECT_COLUMNS)
# The columns that `label`, `export` and `review queue` write, or that an import reads.
KNOWN_COLUMNS = frozenset(
    (*LABEL_COLUMNS, "suspicion", "why", "verdict", "reviewer", "note", "split", "answer")
) | {*FIELDS, *FIELD_VERDICT_COLUMNS.values(), "track", "x_m", "y_m", "unmeasured", *_OBJECT_QUEUE_COLUMNS}

_NOTE_COLUMN_PATTERN = re.compile(
    r"(^|_)(not(e|a|iz)(s|en)?|memo|reason|why|grund)(_|\d|$)"
    r"|comment|comentari|kommentar|remar[kq]|merkung|begründung|feedback|explanation"
)
_CORRECTION_COLUMN_PATTERN = re.compile(
    r"verdict|urteil|corre[cg]|corrig|korrek|korrig|speed|veloc|vitesse|geschwindigkeit|radial|doppler|motion"
    r"|(^|_)(new|neu|fix|fixed|true|actual|should|edited|revised|override|unnamed|mps|kmh|km_h|mph)(_|\d|$)"
)

_PREFIX_BYTES = 2**16
_VERDICT_FILE_KEY = '"dopplerlens_verdicts"'
# No command writes these formats to an output path, so replacing one is never a repeated export.
_FORMATS_BY_SIGNATURE = {
    b"SQLite format 3\0": "a database, such as a verdict log",
    b"PK\x03\x04": "a workbook or an archive",
    b"\xd0\xcf\x11\xe0": "a workbook or another Office file",
}


def list_note_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns whose names suggest a reviewer's note.

    `reason` is excluded if `kept` is present, and `why` if `suspicion` or `expected_wrong` is, since the
    filter and the review queues generate those.
    """
    siblings = (("reason", "kept"), ("why", "suspicion"), ("why", "expected_wrong"))
    generated_columns = {name for name, sibling in siblings if sibling in columns}
    return [name for name in columns if _NOTE_COLUMN_PATTERN.search(name) and name not in generated_columns]


def list_correction_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns that an import does not read, but whose names suggest a value or a verdict."""
    return [
        name
        for name in columns
        if name not in KNOWN_COLUMNS
        and _CORRECTION_COLUMN_PATTERN.search(name)
        and not _NOTE_COLUMN_PATTERN.search(name)
    ]


def make_names_unique(columns: Sequence[str]) -> list[str]:
    """Add the column number to repeated unknown names and to empty names.

    Leading unnamed columns are row indices, and stay unnamed.
    """
    names: list[str] = []
    for column_number, name in enumerate(columns, 1):
        if not name and any(names):
            name = f"unnamed_{column_number}"
        elif name and name not in KNOWN_COLUMNS and name in names:
            name = f"{name}_{column_number}"
        names.append(name)
    return names


class _Manifest(msgspec.Struct):
    sha256: dict[str, str]


def check_safe_to_overwrite(path: Path) -> None:
    """Raise `UserError` if replacing `path` could lose verdicts or notes.

    Unlike an import, this applies no input limits and tolerates corruption, since such a file may still hold
    verdicts.
    """
    with report_read_errors(path):
        if not path.is_file():
            return
        with path.open("rb") as file:
            file_prefix = file.read(_PREFIX_BYTES)
        for signature, description in _FORMATS_BY_SIGNATURE.items():
            if file_prefix.startswith(signature):
                raise UserError(f"{path} is {description}, and may hold verdicts. Choose another name.")
        if _is_unchanged_export(path):
            return
        if (
            _has_verdicts_in_parquet(path)
            if file_prefix.startswith(b"PAR1")
            else _has_verdicts_in_text(path, file_prefix)
        ):
            raise UserError(
                f"{path} has verdicts or notes filled in. "
                "Choose another name, or delete it once it is imported or merged."
            )


def _is_unchanged_export(path: Path) -> bool:
    """Return whether `path` matches its manifest's hash, in which case its verdicts are in a log."""
    with suppress(UserError, ValueError, RecursionError, msgspec.DecodeError):
        content = read_user_bytes(get_manifest_path(path), MAX_TABLE_BYTES)
        hashes = msgspec.json.decode(content, type=_Manifest).sha256
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() in hashes.values()
    return False


def get_manifest_path(export_file: Path) -> Path:
    return export_file.with_name(f"{export_file.name}.manifest.json")


def _find_review_columns(columns: Sequence[str]) -> list[int]:
    """Return the indices of the columns that a reviewer fills in, if `columns` is a sheet's header."""
    names = {*list_note_columns(columns), *list_correction_columns(columns)}
    indices = [index for index, name in enumerate(columns) if name in names or "verdict" in name]
    return indices if "id" in columns else []


def _has_verdicts_in_text(path: Path, file_prefix: bytes) -> bool:
    encoding = detect_encoding(path, _PREFIX_BYTES) or "utf_8"
    text = file_prefix.decode(encoding, "replace")
    if text.lstrip().startswith("{") and _VERDICT_FILE_KEY in text:
        return True
    for separator in SEPARATORS:
        rows = split_cells(io.StringIO(text, newline=None), separator, strict=False)
        with suppress(UserError):  # a row with too many columns is not a header
            if header := find_header(path, rows, lambda columns: bool(_find_review_columns(columns))):
                return _has_verdicts_in_rows(path, encoding, separator, *header)
    return False


def _has_verdicts_in_rows(
    path: Path, encoding: str, separator: str, header_row: int, columns: list[str]
) -> bool:
    indices = _find_review_columns(columns)
    column_count = len(columns)
    get_cells = itemgetter(*indices, indices[0])
    last_cells = None
    with path.open(encoding=encoding, errors="replace") as file:
        rows = split_cells(file, separator, strict=False)
        for _ in range(header_row):
            next(rows)
        try:
            for row in split_cells(file, separator):
                if len(row) != column_count:
                    if "".join(row[column_count:]).strip():
                        return True
                    row += [""] * column_count
                if (cells := get_cells(row)) != last_cells:
                    if not all(is_blank(cell.strip()) for cell in cells):
                        return True
                    last_cells = cells
        except csv.Error:  # the rows after an unclosed quotation mark cannot be checked
            return True
    return False


def _has_verdicts_in_parquet(path: Path) -> bool:
    with connect() as database, suppress(*PARQUET_ERRORS):
        columns = list(map(normalize_column_name, database.sql(f"FROM {build_file_source(path)}").columns))
        for index in _find_review_columns(columns):
            query = f"SELECT DISTINCT #{index + 1}::VARCHAR FROM {build_file_source(path)} LIMIT 1000"
            if any(cell and not is_blank(cell.strip()) for (cell,) in database.execute(query).fetchall()):
                return True
    return False


_HISTORY_FORMAT = 1


class SheetVersion(Struct, frozen=True):
    """A sheet as it was last written or imported."""

    time_s: float = 0.0  # since the epoch; 0 for a sheet that the project has never seen
    skipped_rows: dict[str, str] = {}  # a digest of each skipped row's verdict, by label id


class _SheetHistory(Struct):
    format: int
    written: SheetVersion = SheetVersion()
    imported: dict[str, SheetVersion] = {}  # by reviewer


def read_last_version(project_directory: Path, sheet_path: Path, reviewer: str) -> SheetVersion:
    """Return the version that `reviewer` last imported or, failing that, the one that was written."""
    history = _read_history(project_directory, sheet_path)
    return history.imported.get(ascii(reviewer), history.written)


def record_sheet_output(project_directory: Path, sheet_path: Path) -> None:
    """Record that `sheet_path` holds no edits now, since it is about to be written."""
    _try_save_history(
        project_directory, sheet_path, _SheetHistory(_HISTORY_FORMAT, SheetVersion(time.time()))
    )


def record_sheet_import(
    project_directory: Path, sheet_path: Path, reviewer: str, skipped_rows: dict[str, str]
) -> None:
    history = _read_history(project_directory, sheet_path)
    history.imported[ascii(reviewer)] = SheetVersion(time.time(), skipped_rows)
    _try_save_history(project_directory, sheet_path, history)


def _get_history_path(project_directory: Path, sheet_path: Path) -> Path:
    return project_directory / "sheets" / f"{compute_digest(ascii(str(sheet_path.resolve())))}.json"


def _read_history(project_directory: Path, sheet_path: Path) -> _SheetHistory:
    path = _get_history_path(project_directory, sheet_path)
    return (
        read_document(path, _SheetHistory, _HISTORY_FORMAT, "Delete it.")
        if path.exists()
        else _SheetHistory(_HISTORY_FORMAT)
    )


def _try_save_history(project_directory: Path, sheet_path: Path, history: _SheetHistory) -> None:
    # A read-only project can still export. Without this record, an import only skips more rows.
    with suppress(UserError):
        save_document(_get_history_path(project_directory, sheet_path), history)
