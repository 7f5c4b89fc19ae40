"""Reader for sheets: .xlsx workbooks, and delimited text in common encodings.

Letter case in the header, title rows above it and blank rows are ignored.
"""

import csv
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO
from zipfile import BadZipFile, ZipFile

from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import check_file_size, expand_user_path, report_read_errors
from dopplerlens.core.utils.input_limits import (
    MAX_COLUMNS,
    MAX_LINE_CHARACTERS,
    MAX_ROWS,
    MAX_TABLE_BYTES,
    MAX_WORKBOOK_CELLS,
    format_size_limit,
)

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_BLOCK_BYTES = 2**20
# Each matches only a cell with content. Excel also writes an empty element for a cell that is just formatted.
_COLUMN_LETTERS = re.compile(rb' r="([A-Z]{1,3})\d+"[^>/]*>')
_ROW_NUMBER = re.compile(rb' r="[A-Z]{1,3}(\d{1,9})"[^>/]*>')
_SHARED_STRING_INDEX = re.compile(rb' t="s"[^>/]*><(?:\w+:)?v>(\d{1,9})<')
_SHARED_STRING_END = re.compile(rb"</(?:\w+:)?si>")
_ZIP_ERRORS = (BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)

SEPARATORS = ",;\t|"
SHEET_PATTERNS = " ".join(f"*{suffix}" for suffix in (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES))
_MAX_HEADER_ROW = 50  # the last row that is searched for the header
_MAX_UNCHECKED_BYTES = 2**23  # smaller files skip the row count and line length checks
# Matches a column name that suggests a speed.
_SPEED_COLUMN = re.compile("(?!.*_verdict$).*(radial|veloc|speed)")
_BLANK_VALUES = frozenset(("", "unreviewed", "na", "n/a", "#n/a", "nan", "null", "none", "-"))

HeaderPredicate = Callable[[list[str]], bool]


def detect_encoding(path: Path, block_bytes: int = _BLOCK_BYTES) -> str | None:
    """Return the codec of the file at `path`, or `None` if it is none of `_ENCODINGS`.

    Only its first non-ASCII block of `block_bytes`, a multiple of 4, is decoded.
    """
    from charset_normalizer import from_bytes  # absent in a packed run

    # The library's statistics misjudge short tables: "−4" in UTF-8 scores better as cp1252. A one-byte sample
    # with no threshold disables them, so the first codec that decodes all of `content` wins.
    content = _read_first_non_ascii_block(path, block_bytes)
    match = from_bytes(
        content, steps=1, chunk_size=1, threshold=inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        return None
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def _read_first_non_ascii_block(path: Path, block_bytes: int) -> bytes:
    """Return the first non-ASCII block, extended to a character boundary, or b"" if there is none."""
    with path.open("rb") as file:
        while (block := file.read(block_bytes)) and block.isascii():
            pass
        tail_bytes = bytearray(block[-1:])
        while not tail_bytes[-1:].isascii() and len(tail_bytes) < block_bytes and (code_unit := file.read(4)):
            tail_bytes += code_unit
    return block[:-1] + tail_bytes


def read_worksheets(path: Path) -> dict[str, Callable[[], Iterator[list[str]]]]:
    """Return, by each visible worksheet's name, a function that yields its rows from row 1."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum  # absent in a packed run

    try:
        with ZipFile(path) as archive:
            _check_workbook_limits(path, archive)
        with CalamineWorkbook.from_path(path) as workbook:
            return {
                sheet.name: partial(
                    _read_rows, workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
                )
                for sheet in workbook.sheets_metadata
                if sheet.visible == SheetVisibleEnum.Visible
            }
    except (CalamineError, *_ZIP_ERRORS) as error:
        raise UserError(
            f"{path.name} is damaged, has a password or is not a workbook ({str(error)[:100]}). "
            "Save it again as .xlsx or CSV, without a password."
        ) from error


def _read_rows(worksheet: "CalamineSheet") -> Iterator[list[str]]:
    return (list(map(_format_cell, row)) for row in worksheet.iter_rows(preserve_errors=True))


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return str(int(value) if value.is_integer() else value)  # a workbook stores every number as a float
    return str(getattr(value, "value", value))  # an error cell's `value` is its text, such as #DIV/0!


def _check_workbook_limits(path: Path, archive: ZipFile) -> None:
    """Raise `UserError` for a workbook that would exhaust memory, on which calamine aborts.

    Calamine allocates the bounding rectangle of a worksheet's cells, and copies a shared string for each use.
    """
    size_bytes = sum(member.file_size for member in archive.infolist())
    string_use_counts = Counter[bytes]()
    if size_bytes <= MAX_TABLE_BYTES:
        cell_count = sum(_scan_cells(archive, name, string_use_counts) for name in archive.namelist())
        if cell_count > MAX_WORKBOOK_CELLS:
            raise UserError(
                f"{path.name} spans {cell_count:,} cells, over the limit of {MAX_WORKBOOK_CELLS:,}. "
                "Delete stray cells far outside the table, or save it as CSV."
            )
        for name in archive.namelist():
            if name.lower().endswith("sharedstrings.xml"):
                strings = enumerate(_SHARED_STRING_END.split(archive.read(name)))
                size_bytes += sum(
                    len(text) * max(string_use_counts[b"%d" % index] - 1, 0) for index, text in strings
                )
    if size_bytes > MAX_TABLE_BYTES:
        raise UserError(
            f"{path.name} is over the limit of {format_size_limit(MAX_TABLE_BYTES)} once unpacked. Split it."
        )


def _scan_cells(archive: ZipFile, member_name: str, string_use_counts: Counter[bytes]) -> int:
    """Return the cell count from A1 to a member's last cell, and update `string_use_counts`."""
    row_count = 0
    column_count = 0
    remainder = b""
    with archive.open(member_name) as member:
        while block := member.read(_BLOCK_BYTES):
            xml, _, remainder = (remainder[-_BLOCK_BYTES:] + block).rpartition(b"c>")  # whole cells only
            row_count = max([row_count, *map(int, set(_ROW_NUMBER.findall(xml)))])
            column_count = max([column_count, *map(_parse_column, set(_COLUMN_LETTERS.findall(xml)))])
            string_use_counts.update(_SHARED_STRING_INDEX.findall(xml))
    return row_count * column_count


def _parse_column(letters: bytes) -> int:
    """Return the one-based number of a spreadsheet column, such as 27 for "AA"."""
    return reduce(lambda number, letter: number * 26 + letter - ord("A") + 1, letters, 0)


class Row(NamedTuple):
    number: int  # one-based, as in a spreadsheet
    cells: dict[str, Any]  # by column name: text, until a schema's parser replaces it


class RowError(UserError):
    """An import error whose message names the file and the row."""

    def __init__(self, path: Path, row_number: int, cause: object) -> None:
        super().__init__(f"{path.name}, row {row_number}: {cause} Nothing was imported.")


@dataclass(frozen=True)
class Sheet:
    """A worksheet or a delimited text file whose header has been located."""

    path: Path
    header_row: int
    columns: list[str]  # normalized by `normalize_column_name`
    read_cells: Callable[[], Iterator[list[str]]]  # yields every row, from row 1
    separator: str = ""  # empty for a workbook

    def read_rows(
        self, required_columns: Collection[str], optional_columns: Collection[str]
    ) -> Iterator[Row]:
        """Yield each non-empty row, with its cells in `required_columns` and `optional_columns`."""
        path = self.path
        header = self.columns
        separator = self.separator
        requested_columns = {*required_columns, *optional_columns}
        self._check_header(requested_columns)
        column_indices = [(name, index) for index, name in enumerate(header) if name in requested_columns]
        row_number = self.header_row
        column_count = len(header)
        blank_cells = dict.fromkeys(requested_columns, "")
        # Repeated header rows are skipped. Testing for `name_prefix` first avoids normalizing every row.
        name_prefix = min(required_columns).partition("_")[0]
        required_index = header.index(min(required_columns))
        rows = enumerate(islice(self.read_cells(), self.header_row, None), self.header_row + 1)
        try:
            for row_number, cells in rows:
                if not "".join(cells).strip():
                    continue
                if len(cells) > column_count and _has_split_cell(cells, column_count, separator):
                    cause = f"It has more cells than the header. Quote any cell that holds {separator!r}."
                    raise RowError(path, row_number, cause)
                if len(cells) < column_count:
                    cells.extend([""] * (column_count - len(cells)))
                values = blank_cells.copy()
                for name, index in column_indices:
                    values[name] = cells[index].strip()
                if name_prefix not in cells[required_index].lower() or any(
                    normalize_column_name(values[name]) != name for name in required_columns
                ):
                    yield Row(row_number, values)
        except csv.Error as error:
            raise RowError(
                path, row_number + 1, f"A quotation mark is not closed or is misplaced ({error})."
            ) from error

    def _check_header(self, requested_columns: Collection[str]) -> None:
        """Raise `RowError` for a duplicate column, or a column that an import of speeds would ignore."""
        counts = Counter(self.columns)
        if duplicate_columns := [
            name for name, count in counts.items() if count > 1 and name in requested_columns
        ]:
            raise RowError(self.path, self.header_row, f"The column {duplicate_columns[0]} is there twice.")
        speed_columns = [
            name for name in counts if _SPEED_COLUMN.match(name) and name not in requested_columns
        ]
        names = " or ".join(sorted(name for name in requested_columns if name.startswith("radial_")))
        if speed_columns and names and "radial_ground_mps" not in counts:
            cause = f"The column {speed_columns[0]} would be ignored. Speeds go in {names}."
            raise RowError(self.path, self.header_row, cause)


def open_sheet(
    path: Path,
    required_columns: Collection[str],
    *alternatives: Collection[str],
    separators: str = SEPARATORS,
) -> Sheet:
    """Return the sheet whose header is the first row that has all `required_columns`.

    If there is none, each column set in `alternatives` is tried in order.
    """
    with report_read_errors(path := expand_user_path(path)):
        check_file_size(path, MAX_TABLE_BYTES)
        find_sheet = (
            _load_workbook(path) if path.suffix.lower() in WORKBOOK_SUFFIXES else _load_text(path, separators)
        )
        for columns in (required_columns, *alternatives):
            if sheet := find_sheet(set(columns).issubset):
                return sheet
    raise UserError(
        f"{path.name} has no header with the column{'s' * (len(required_columns) > 1)} "
        f"{', '.join(required_columns)} in its first {_MAX_HEADER_ROW} rows."
    )


def find_header(
    path: Path, rows: Iterator[list[str]], is_header: HeaderPredicate
) -> tuple[int, list[str]] | None:
    """Return the number and column names of the first row that `is_header` accepts, or None."""
    with suppress(csv.Error):
        for row_number, cells in enumerate(islice(rows, _MAX_HEADER_ROW), 1):
            if len(cells) > MAX_COLUMNS:
                raise RowError(path, row_number, f"It is over the limit of {MAX_COLUMNS:,} columns.")
            if is_header(columns := list(map(normalize_column_name, cells))):
                return row_number, columns
    return None


def split_cells(file: TextIO, separator: str, *, strict: bool = True) -> Iterator[list[str]]:
    # `numpy.savetxt` starts its header with "# ", which is not a cell.
    lines = (line.lstrip("# ") for line in file) if separator == " " else file
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def is_blank(cell: str) -> bool:
    """Return whether `cell` is empty, or a placeholder such as "n/a"."""
    return cell.lower() in _BLANK_VALUES


def _load_workbook(path: Path) -> Callable[[HeaderPredicate], Sheet | None]:
    """Return a function that finds the one worksheet whose header satisfies a predicate."""
    worksheets = read_worksheets(path)

    def find_sheet(is_header: HeaderPredicate) -> Sheet | None:
        sheets = {
            name: Sheet(path, *header, read_cells)
            for name, read_cells in worksheets.items()
            if (header := find_header(path, read_cells(), is_header))
        }
        if len(sheets) > 1:
            names = ", ".join(map(repr, sheets))[:200]
            raise UserError(
                f"{path.name} has such a table in each of the worksheets {names}. "
                "Save each as a file of its own, or hide those that should not be read."
            )
        return next(iter(sheets.values()), None)

    return find_sheet


def _load_text(path: Path, separators: str) -> Callable[[HeaderPredicate], Sheet | None]:
    """Return a function that finds the separator with which a row satisfies a header predicate."""
    if path.stat().st_size > _MAX_UNCHECKED_BYTES:
        _check_text_limits(path)
    if (encoding := detect_encoding(path)) is None:
        raise UserError(
            f"{path.name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as .xlsx or CSV UTF-8."
        )

    def read_cells(separator: str, *, strict: bool = True) -> Iterator[list[str]]:
        with report_read_errors(path), path.open(encoding=encoding) as file:
            try:
                yield from split_cells(file, separator, strict=strict)
            except UnicodeError as error:
                raise UserError(
                    f"{path.name} is damaged or mixes encodings ({error}). Save it as .xlsx or CSV UTF-8."
                ) from error

    def find_sheet(is_header: HeaderPredicate) -> Sheet | None:
        for separator in separators:
            if header := find_header(path, read_cells(separator, strict=False), is_header):
                return Sheet(path, *header, partial(read_cells, separator), separator)
        return None

    return find_sheet


def _check_text_limits(path: Path) -> None:
    """Check the row count and line length by scanning bytes, which is much faster than parsing."""
    line_feed_count = carriage_return_count = 0
    with path.open("rb") as file:
        while block := file.read(MAX_LINE_CHARACTERS):
            if len(block) == MAX_LINE_CHARACTERS and b"\n" not in block and b"\r" not in block:
                raise UserError(
                    f"{path.name} has a line over the limit of {MAX_LINE_CHARACTERS:,} characters. "
                    "Check that it is a table."
                )
            line_feed_count += block.count(b"\n")
            carriage_return_count += 0 if line_feed_count else block.count(b"\r")
            if max(line_feed_count, carriage_return_count) > MAX_ROWS + 1:
                raise UserError(f"{path.name} is over the limit of {MAX_ROWS:,} rows. Split it.")


def _has_split_cell(cells: list[str], column_count: int, separator: str) -> bool:
    """Return whether the extra cells come from an unquoted value such as 4,2.

    A trailing separator also produces extra cells, but is harmless.
    """
    return any(map(str.strip, cells[column_count:])) or (
        separator == "," and bool(re.search(r"(^|,)[-+−]?\d+,\d+(,|$)", ",".join(cells)))
    )


def normalize_column_name(cell: str) -> str:
    """Return a header cell in lower snake case, with a trailing "m/s" as `_mps`."""
    name = "_".join(re.findall(r"[^\W_]+", cell.lower()))
    return re.sub(r"(_mps)?_m_s$", "_mps", name)  # as in "Radial ground (m/s)"
