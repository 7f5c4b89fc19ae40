"""Type aliases for NumPy arrays, dataclasses whose fields are parallel arrays, and an interval join."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
ComplexXY = NDArray[np.complexfloating[Any, Any]]  # horizontal positions or velocities, as x + iy
Image = NDArray[np.uint8]  # (height, width, 3), RGB


@dataclass(frozen=True, eq=False)
class ColumnTable:
    """A base for dataclasses in which every field is an array with one row per element."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, selection: Bools | Ints | slice) -> Self:
        if isinstance(selection, slice):
            selection = np.arange(len(self))[selection]
        indices = np.flatnonzero(selection) if np.asarray(selection).dtype == bool else selection
        # `take` is several times faster than fancy indexing on columns with several dimensions.
        return type(self)(*(getattr(self, field.name).take(indices, axis=0) for field in fields(self)))


def concatenate_tables[Table: ColumnTable](tables: Iterable[Table]) -> Table:
    """Concatenate the rows of `tables`, which must not be empty."""
    parts = list(tables)
    names = [field.name for field in fields(parts[0])]
    return type(parts[0])(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))


def find_interval_pairs(positions: Floats, centres: Floats, half_widths: Floats | float) -> tuple[Ints, Ints]:
    """Return all index pairs (i, j) with `abs(positions[i] - centres[j]) <= half_widths[j]`.

    It sorts and bisects, which avoids an all-pairs matrix.
    """
    order = np.argsort(positions)
    sorted_positions = positions[order]
    first_indices = sorted_positions.searchsorted(centres - half_widths, "left")
    counts = sorted_positions.searchsorted(centres + half_widths, "right") - first_indices
    offsets = (first_indices - counts.cumsum() + counts).repeat(counts)
    return order[offsets + np.arange(len(offsets))], np.arange(len(centres)).repeat(counts)


def select_tuple_rows[Columns: tuple[Any, ...]](columns: Columns, rows: Ints | slice) -> Columns:
    """Return `rows` of a named tuple whose fields are all arrays."""
    return type(columns)(*(column[rows] for column in columns))


def select_rows[Arrays: Struct](arrays: Arrays, indices: Ints) -> Arrays:
    """Return the rows at `indices` of a struct whose fields are equal-length arrays or None."""
    fields = structs.astuple(arrays)  # `ndarray.take` is several times faster than fancy indexing
    return type(arrays)(*(None if field is None else field.take(indices, axis=0) for field in fields))
