"""The scene predictions file: a row per window with its truth, so scoring needs no dataset."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.predictions import (
    SCENE_KEY,
    STATIC,
    PredictionMetadata,
    find_metadata,
    format_parquet_options,
    is_scene_predictions,
)
from dopplerlens.core.evaluation.scores import LATTICE, MODEL, RANDOM
from dopplerlens.core.evaluation.slices import get_conditions
from dopplerlens.core.evaluation.tasks import RECALL_RADII_M, Task
from dopplerlens.core.scenes.ontology import (
    CLASSES,
    FIELDS,
    VELOCITY,
    AnswerValue,
    RadarFrameObject,
    format_scene_answer,
)
from dopplerlens.core.scenes.predictions import (
    DIRECT,
    LANGUAGE,
    LATTICE_M,
    RULES,
    count_recalled_targets,
    sample_random_centres,
)
from dopplerlens.core.utils.arrays import Bools, Floats
from dopplerlens.core.utils.database import (
    PARQUET_ERRORS,
    build_file_source,
    connect,
    load_rows,
    make_parquet_error,
    to_sql_literal,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write

TRUTH_PREFIX = "true"  # of the truth columns
# The ways in which a scene model answers. Each is also the prefix of its prediction columns.
PREDICTION_PATHS = (DIRECT, LANGUAGE, RULES)
PROPOSAL_SOURCES = (MODEL, LATTICE, RANDOM)
_PROPOSAL_WIDTH = 5  # x, y, z, score and relative radial velocity
_DEFAULT_METADATA = PredictionMetadata(name="")
_LOCATION_COLUMNS = ("scene_id", "scene", "weather", "time_of_day", "frame")
_CLASS_COLUMNS = {
    f"{prefix}_{field}": names
    for prefix in (TRUTH_PREFIX, *PREDICTION_PATHS)
    for field, names in CLASSES.items()
}


def get_recall_column(proposal_source: str, metric: str) -> str:
    """Return the name of the column that counts the targets recalled under `metric`."""
    return f"{proposal_source}_found{metric.removeprefix('proposal_recall')}"


_NULLABLE_COLUMNS = (
    *(f"{prefix}_{VELOCITY}" for prefix in (TRUTH_PREFIX, *PREDICTION_PATHS)),
    *(get_recall_column(MODEL, metric) for metric in RECALL_RADII_M),
)
_COLUMNS = (
    dict.fromkeys(_LOCATION_COLUMNS, "VARCHAR")
    | {f"has_{prediction_path}": "BOOLEAN" for prediction_path in PREDICTION_PATHS}
    | {
        f"{prefix}_{field}": "VARCHAR" if field in CLASSES else "DOUBLE"
        for prefix in (TRUTH_PREFIX, *PREDICTION_PATHS)
        for field in FIELDS
    }
    | {"targets": "INTEGER", "proposals": "FLOAT[]"}
    | {
        get_recall_column(proposal_source, metric): "INTEGER"
        for proposal_source in PROPOSAL_SOURCES
        for metric in RECALL_RADII_M
    }
)


class AnsweredWindow(Struct, frozen=True, eq=False):
    """One window's predictions and truth."""

    scene: Scene
    frame: str
    truth: dict[str, AnswerValue]  # a field is absent if review left it out
    answers: dict[str, dict[str, AnswerValue]]  # by prediction path, and then by field
    targets_m: Floats  # (targets, 2), those inside the region
    proposals: Floats | None  # as in `ScenePrediction.proposals`; None if the model has none


def get_target_positions(objects: Iterable[RadarFrameObject]) -> Floats:
    """Return the (N, 2) x and y, in metres, of the objects inside the region."""
    return np.array([radar_object[:2] for radar_object in objects if radar_object.in_region], float).reshape(
        -1, 2
    )


@dataclass(frozen=True, eq=False)
class WindowTable:
    """A predictions file's columns. A class is its index in `CLASSES` or -1; a missing number is NaN."""

    columns: Mapping[str, NDArray[Any]]

    def __len__(self) -> int:
        return len(self["frame"])

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.columns[name]

    def get_values(self, predictor: str, task: Task) -> Floats:
        """Return (windows,) class indices or numbers, NaN where unknown.

        `predictor` is one of `PREDICTION_PATHS`, `STATIC` or `TRUTH_PREFIX`.
        """
        if predictor == STATIC:
            return np.full(len(self), task.static_value, float)
        values = self[f"{predictor}_{task.field}"]
        return np.where(values < 0, np.nan, values) if task.classes else values

    def select_rows(self, rows: Bools) -> "WindowTable":
        return WindowTable({name: column[rows] for name, column in self.columns.items()})

    def select_answered(self, prediction_path: str) -> "WindowTable":
        return self.select_rows(self[f"has_{prediction_path}"])

    def select_shared(self, other: "WindowTable") -> "WindowTable":
        other_keys = set(zip(other["scene_id"], other["frame"], strict=True))
        return self.select_rows(
            np.array([key in other_keys for key in zip(self["scene_id"], self["frame"], strict=True)])
        )


def write_scene_predictions(
    path: Path, windows: Iterable[AnsweredWindow], metadata: PredictionMetadata = _DEFAULT_METADATA
) -> None:
    with connect() as database, atomic_write(path) as temporary_path:
        load_rows(database, "windows", _COLUMNS, map(_build_window_row, windows))
        database.execute(
            f"COPY windows TO {to_sql_literal(temporary_path)} "
            f"({format_parquet_options(SCENE_KEY, metadata)})"
        )


def read_scene_predictions(path: Path) -> WindowTable:
    expressions = [
        f"coalesce(list_position([{', '.join(map(to_sql_literal, names))}], {column}), 0) - 1 AS {column}"
        for column, names in _CLASS_COLUMNS.items()
    ]
    expressions += [f"coalesce({column}, 'NaN'::DOUBLE) AS {column}" for column in _NULLABLE_COLUMNS]
    return WindowTable(_read_columns(path, f"* EXCLUDE (proposals) REPLACE ({', '.join(expressions)})"))


def read_proposals(path: Path) -> Mapping[str, Floats]:
    """Return the (N, 5) proposals (x, y, z, score, relative m/s) of each frame that has any."""
    values_sql = "list_transform(proposals, lambda value: coalesce(value, 'NaN')::DOUBLE) AS numbers"
    columns = _read_columns(path, f"frame, {values_sql}", "len(proposals) > 0")
    return {
        frame: np.asarray(values).reshape(-1, _PROPOSAL_WIDTH)
        for frame, values in zip(columns["frame"], columns["numbers"], strict=True)
    }


def _read_columns(path: Path, columns: str, condition: str = "true") -> dict[str, NDArray[Any]]:
    with connect() as database:
        if not (is_scene_predictions(path) and find_metadata(database, path)):
            raise UserError(f"{path} does not hold a scene model's predictions. Evaluate that model again.")
        try:
            result = database.execute(f"SELECT {columns} FROM {build_file_source(path)} WHERE {condition}")
            return {name: np.asarray(column) for name, column in result.fetchnumpy().items()}
        except PARQUET_ERRORS as error:
            raise make_parquet_error(path) from error


def _build_window_row(window: AnsweredWindow) -> dict[str, object]:
    scene = window.scene
    row: dict[str, object] = {"targets": len(window.targets_m)}
    row |= zip(_LOCATION_COLUMNS, (scene.id, scene.name, *get_conditions(scene), window.frame), strict=True)
    row |= {
        f"has_{prediction_path}": prediction_path in window.answers for prediction_path in PREDICTION_PATHS
    }
    for prefix, values in {TRUTH_PREFIX: window.truth, **window.answers}.items():
        row |= {f"{prefix}_{field}": _encode_cell(field, value) for field, value in values.items()}
    # Seeded by the frame, so that every model is compared with the same random centres.
    random_centres_m = sample_random_centres(np.random.default_rng(crc32(window.frame.encode())))
    centres = {LATTICE: LATTICE_M, RANDOM: random_centres_m}
    if window.proposals is not None:
        centres[MODEL] = window.proposals[:, :2]
        row["proposals"] = window.proposals.ravel().tolist()
    for proposal_source, centres_m in centres.items():
        for metric, radius_m in RECALL_RADII_M.items():
            row[get_recall_column(proposal_source, metric)] = count_recalled_targets(
                window.targets_m, centres_m, radius_m
            )
    return row


def _encode_cell(field: str, value: AnswerValue) -> str | float | None:
    if field != VELOCITY:
        return str(format_scene_answer(field, value))
    return None if isinstance(value, str) or not isfinite(value) else float(value)
