"""A log's tables as columns of numbers and times. Each column's name states its unit."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from dopplerlens.core.utils.arrays import Bools, Floats, Ints
from dopplerlens.core.utils.errors import DatasetError, UserError
from dopplerlens.core.utils.sheets import SEPARATORS, WORKBOOK_SUFFIXES, is_blank, open_sheet

RADIANS_PER_UNIT = {"rad": 1.0, "deg": np.pi / 180}
_MICROSECONDS_PER_UNIT = {"s": 1e6, "ms": 1e3, "us": 1.0, "µs": 1.0, "μs": 1.0, "ns": 1e-3}
_TIME_COLUMN = re.compile(rf"time(?:_?stamp)?(?:_({'|'.join(_MICROSECONDS_PER_UNIT)}))?")
_SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,](\d*))?e\+?(\d{1,3})", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d.*")
_MAX_TIME_US = 2.0**53
_MAX_VALUE = 1e8  # more than any coordinate on Earth


@dataclass(frozen=True)
class Table:
    path: Path
    row_numbers: Sequence[int]  # as a spreadsheet numbers them
    columns: dict[str, list[str]]

    def create_row_error(self, row_index: int, cause: str) -> DatasetError:
        return DatasetError(f"{self.path}, row {self.row_numbers[row_index]}: {cause}")

    def require_rows(self, is_valid: Bools, cause: str) -> None:
        if not is_valid.all():
            raise self.create_row_error(int(is_valid.argmin()), cause)

    def get_strings(self, name: str) -> list[str]:
        if name not in self.columns:
            raise DatasetError(f"{self.path} has no column {name}. It has {', '.join(self.columns)[:200]}.")
        return self.columns[name]

    def parse_numbers(self, name: str) -> Floats:
        """Return a column with NaN in its blank cells."""
        cells = self.get_strings(name)
        with suppress(ValueError):
            return np.array(cells, float)
        has_decimal_points = any("." in cell for cell in cells)
        values = np.full(len(cells), np.nan)
        for row_index, cell in enumerate(cells):
            normalized_cell = cell.lstrip("'").replace("−", "-")
            try:
                # In a column with decimal points, a comma may be a thousands separator.
                values[row_index] = (
                    np.nan
                    if is_blank(cell)
                    else float(normalized_cell if has_decimal_points else normalized_cell.replace(",", "."))
                )
            except ValueError:
                raise self.create_row_error(
                    row_index,
                    f"{cell[:40]!r} in {name} is not a plain number. "
                    "Use one decimal mark throughout, with no unit and no thousands separator.",
                ) from None
        return values

    def parse_required_numbers(self, *names: str) -> Floats:
        """Return the (N, len(names)) values. Raise `DatasetError` for a blank or out-of-range cell."""
        values = np.column_stack([self.parse_numbers(name) for name in names])
        for name, column in zip(names, values.T, strict=True):
            self.require_rows(np.abs(column) < _MAX_VALUE, f"{name} is blank or out of range.")
        return values

    def parse_quaternions(self) -> Floats:
        """Return (N, 4) rotations as w, x, y, z."""
        if "qw" in self.columns:
            wxyz = self.parse_required_numbers("qw", "qx", "qy", "qz")
            self.require_rows(
                np.abs(np.linalg.norm(wxyz, axis=1) - 1) < 0.02, "qw, qx, qy, qz is not of length 1."
            )
            return wxyz
        if "yaw_deg" in self.columns:
            return convert_yaw_to_quaternions(np.radians(self.parse_required_numbers("yaw_deg")[:, 0]))
        if "yaw_rad" in self.columns:
            return convert_yaw_to_quaternions(self.parse_required_numbers("yaw_rad")[:, 0])
        raise DatasetError(f"{self.path} needs the column yaw_rad or yaw_deg, or qw, qx, qy and qz.")

    def parse_times_us(self) -> Ints:
        matches = [match for match in map(_TIME_COLUMN.fullmatch, self.columns) if match]
        matches = [match for match in matches if match[1]] or matches
        if len(matches) != 1:
            raise DatasetError(
                f"{self.path} needs one time column: time_s, time_ms, time_us, time_ns, or time for dates."
            )
        name = matches[0][0]
        unit = matches[0][1]
        if unit is None:
            return np.array(
                [self._parse_date_us(name, row_index) for row_index in range(len(self.row_numbers))], np.int64
            )
        self._reject_reformatted_times(name, _MICROSECONDS_PER_UNIT[unit])
        values = self.parse_numbers(name)
        scale = _MICROSECONDS_PER_UNIT[unit]
        self.require_rows(
            np.abs(values) < _MAX_TIME_US / scale, f"{name} is blank, or too large for its unit."
        )
        times_us: Ints = np.rint(values * scale).astype(np.int64)
        return times_us

    def _reject_reformatted_times(self, name: str, unit_us: float) -> None:
        for row_index, cell in enumerate(self.columns[name]):
            if (match := _SCIENTIFIC_NOTATION.fullmatch(cell)) and int(match[2]) >= 9:
                if 10.0 ** min(int(match[2]) - len(match[1] or ""), 30) * unit_us > 1e4:
                    raise self.create_row_error(
                        row_index,
                        f"The time {cell} has lost digits, as in a spreadsheet. Write the file again.",
                    )
            elif unit_us < 1e6 and _THOUSANDS.fullmatch(cell):
                raise self.create_row_error(
                    row_index, f"The comma in {cell} may mark decimals or thousands. Use a point or none."
                )

    def _parse_date_us(self, name: str, row_index: int) -> int:
        cell = self.columns[name][row_index]
        with suppress(ValueError, OverflowError):
            if _ISO_TIME.fullmatch(cell):
                timestamp = datetime.fromisoformat(cell)
                return round(timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() * 1e6)
        raise self.create_row_error(
            row_index,
            f"{cell[:40]!r} is not a time like 2024-01-31T08:15:00.250. "
            "For numbers, name the column time_s, time_ms, time_us or time_ns.",
        )


def convert_yaw_to_quaternions(yaw_rad: Floats) -> Floats:
    return np.column_stack([np.cos(yaw_rad / 2), 0 * yaw_rad, 0 * yaw_rad, np.sin(yaw_rad / 2)])


def find_table(directory: Path, stem: str) -> Path | None:
    """Return the CSV file named `stem`, or else the workbook. The CSV file may have been saved from it."""
    paths = (directory / f"{stem}{suffix}" for suffix in (".csv", *WORKBOOK_SUFFIXES))
    # Unlike Path.is_file, os.path.isfile never raises for an unreadable directory, such as lost+found.
    return next(filter(os.path.isfile, paths), None)


def read_table(path: Path, required: Collection[str], max_rows: int | None = None) -> Table:
    """Read a table whose header has the `required` columns, parsing at most `max_rows` rows."""
    with _convert_to_dataset_error(path):
        sheet = open_sheet(path, required, separators=f"{SEPARATORS} ")
        names = [name for name in dict.fromkeys(sheet.columns) if name]
        table = Table(path, rows := [], {name: [] for name in names})
        for row in sheet.read_rows(required, names):
            rows.append(row.number)
            for name, cells in table.columns.items():
                cells.append(row.cells[name])
            if len(rows) == max_rows:
                break
    return table


@contextmanager
def _convert_to_dataset_error(path: Path) -> Iterator[None]:
    """Re-raise `UserError` as `DatasetError` with the full path, since recordings share file names."""
    try:
        yield
    except UserError as error:
        message = str(error).removesuffix(" Nothing was imported.")
        directory_prefix = f"{path.parent}/" if message.startswith(path.name) else ""
        raise DatasetError(directory_prefix + message) from error
