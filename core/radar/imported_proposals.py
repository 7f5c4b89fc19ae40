"""Proposal centres from an external detector, imported from a table and stored in the project by name."""

from array import array
from collections import defaultdict
from contextlib import suppress
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.radar.associations import MAX_PROPOSAL_COUNT
from dopplerlens.core.radar.peaks import MAX_RANGE_M
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest, expand_user_path
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.utils.tables import (
    Column,
    Schema,
    allow_blank,
    locate_frames,
    open_table,
    parse_fraction,
    parse_frame_id,
)

NUMERIC_COLUMNS = ("x_m", "y_m", "z_m", "score")

MAX_NAME_CHARACTERS = 60
_FORMAT_VERSION = 1
_STORAGE_DTYPE = "<f4"
_CORRUPT_FILE_HINT = "Delete it, and import its sheet again."


def _parse_coordinate(column: str, cell: str) -> float:
    with suppress(ValueError):
        # Valid values are below 1,000, so a comma can only be a decimal separator.
        if abs(value_m := float(cell.replace(",", ".").replace("−", "-").removesuffix("m"))) <= MAX_RANGE_M:
            return value_m
    raise UserError(
        f"{column} is {cell[:40]!r}. Write a number of metres within {MAX_RANGE_M:.0f} of the radar."
    )


def _parse_score(cell: str) -> float:
    if (score := parse_fraction(cell)) is None:
        raise UserError(f"score is {cell[:40]!r}. Write a number from 0 to 1.")
    return score


_SCHEMA = Schema(
    [
        Column("frame", parse_frame_id, required=True),
        Column("x_m", partial(_parse_coordinate, "x_m"), required=True),
        Column("y_m", partial(_parse_coordinate, "y_m"), required=True),
        Column("z_m", allow_blank(partial(_parse_coordinate, "z_m"), np.nan)),
        Column("score", allow_blank(_parse_score, np.nan)),
    ],
    "Reading centres",
)


class CentreTable(NamedTuple):
    by_frame: dict[str, Floats]  # (N, 4) rows of `NUMERIC_COLUMNS`, keyed by canonical frame id
    frame_errors: list[str]  # one for each unknown frame, as is normal in a partial download
    unused_columns: list[str]


def read_centre_table(dataset: Dataset, path: Path, progress: Progress) -> CentreTable:
    """Parse the table at `path` and group its centres by frame."""
    table = open_table(path, _SCHEMA)
    unused_columns = [name for name in table.columns if name and name not in _SCHEMA.names]
    get_numbers = itemgetter(*NUMERIC_COLUMNS)
    values_by_id: dict[str, array[float]] = defaultdict(lambda: array("f"))
    for _, cells in table.read_rows(_SCHEMA, progress):
        values_by_id[cells["frame"]].extend(get_numbers(cells))
    locations, errors = locate_frames(values_by_id, dataset.find_frame, progress)
    by_scene: dict[Scene, dict[int, array[float]]] = {}
    for frame_id, (scene, index) in locations.items():
        by_scene.setdefault(scene, {}).setdefault(index, array("f")).extend(values_by_id[frame_id])
    by_frame: dict[str, Floats] = {
        scene_data.frames[index].id: np.array(values, np.float32).reshape(-1, len(NUMERIC_COLUMNS))
        for scene_data in (
            dataset.drives(list(by_scene), dataset.radars[:1], boxes=False) if by_scene else ()
        )
        for index, values in by_scene[scene_data.scene].items()
    }
    return CentreTable(by_frame, list(errors.values()), unused_columns)


class ImportedCentresSummary(Struct, frozen=True, eq=False):
    """The header fields of a stored set of centres. `frames` and `centres` are counts."""

    format: int
    name: str
    frames: int
    centres: int

    @property
    def description(self) -> str:
        return f"{self.name}: {self.centres:,} centres in {self.frames:,} frames"


class ImportedCentres(ImportedCentresSummary, frozen=True, eq=False):
    by_frame: dict[str, bytes]

    def get_centres(self, frame_id: str) -> Floats:
        """Return rows of x, y, z and score by descending score. A missing z or score is NaN."""
        return np.frombuffer(self.by_frame.get(frame_id, b""), _STORAGE_DTYPE).reshape(
            -1, len(NUMERIC_COLUMNS)
        )


class CentreImportResult(NamedTuple):
    imported: ImportedCentres
    warnings: list[str]


def import_centres(
    dataset: Dataset,
    project_directory: Path,
    table_path: Path,
    name: str = "",
    progress: Progress = ignore_progress,
) -> CentreImportResult:
    """Store the centres of `table_path` atomically under `name`, by default the file's stem."""
    table_path = expand_user_path(table_path)
    name = name.strip() or table_path.stem[:MAX_NAME_CHARACTERS].strip()
    if not name.isprintable() or not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise UserError(f"Give the centres a name of up to {MAX_NAME_CHARACTERS} printable characters.")
    if _get_centres_path(project_directory, name).exists():
        raise UserError(f"The project has centres called {name!r}. Choose another name, or remove those.")
    by_frame, frame_errors, unused_columns = read_centre_table(dataset, table_path, progress)
    if not by_frame:
        cause = f"names no frame of this dataset. {frame_errors[0]}" if frame_errors else "has no centres."
        raise UserError(f"{table_path.name} {cause}")
    top_rows_by_frame = {
        frame_id: _sort_by_score(rows)[:MAX_PROPOSAL_COUNT] for frame_id, rows in by_frame.items()
    }
    centre_count = sum(map(len, top_rows_by_frame.values()))
    imported = ImportedCentres(
        _FORMAT_VERSION,
        name,
        len(top_rows_by_frame),
        centre_count,
        {frame_id: rows.astype(_STORAGE_DTYPE).tobytes() for frame_id, rows in top_rows_by_frame.items()},
    )
    progress("Saving centres", 1)
    save_document(_get_centres_path(project_directory, name), imported)
    warnings = [f"Frames left out: {len(frame_errors):,}. {frame_errors[0]}"] if frame_errors else []
    if dropped_count := sum(map(len, by_frame.values())) - centre_count:
        warnings.append(f"Centres left out, beyond a frame's best {MAX_PROPOSAL_COUNT}: {dropped_count:,}.")
    if unused_columns:
        warnings.append(f"Columns not read: {', '.join(unused_columns)[:200]}.")
    return CentreImportResult(imported, warnings)


def list_centres(project_directory: Path) -> list[ImportedCentresSummary]:
    summaries = (
        read_document(path, ImportedCentresSummary, _FORMAT_VERSION, _CORRUPT_FILE_HINT)
        for path in _get_proposals_directory(project_directory).glob("*.json")
    )
    return sorted(summaries, key=lambda summary: summary.name.casefold())


def read_centres(project_directory: Path, name: str) -> ImportedCentres:
    imported = read_document(
        path := _require_centres_path(project_directory, name),
        ImportedCentres,
        _FORMAT_VERSION,
        _CORRUPT_FILE_HINT,
    )
    if any(len(rows) % (4 * len(NUMERIC_COLUMNS)) for rows in imported.by_frame.values()):
        raise UserError(f"{path} is damaged. {_CORRUPT_FILE_HINT}")
    return imported


def remove_centres(project_directory: Path, name: str) -> None:
    _require_centres_path(project_directory, name).unlink()


def find_unused_name(project_directory: Path, table_path: Path) -> str:
    """Return the stem of `table_path`, with a numeric suffix if that name is in use."""
    name = stem = table_path.stem[: MAX_NAME_CHARACTERS - 5].strip()
    number = 1
    while _get_centres_path(project_directory, name).exists():
        name = f"{stem} {(number := number + 1)}"
    return name


def _get_proposals_directory(project_directory: Path) -> Path:
    return project_directory / "proposals"


def _get_centres_path(project_directory: Path, name: str) -> Path:
    return (
        _get_proposals_directory(project_directory) / f"{compute_digest(ascii(name.strip().casefold()))}.json"
    )


def _require_centres_path(project_directory: Path, name: str) -> Path:
    if not (path := _get_centres_path(project_directory, name)).is_file():
        names = ", ".join(summary.name for summary in list_centres(project_directory)) or "none"
        raise UserError(f"No centres are called {name!r}. Imported: {names}.")
    return path


def _sort_by_score(rows: Floats) -> Floats:
    return rows[np.argsort(-rows[:, 3], kind="stable")]
