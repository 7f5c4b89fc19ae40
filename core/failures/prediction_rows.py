"""Read a pixel or scene predictions file into the arrays of `Results`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from dopplerlens.core.evaluation.predictions import (
    EGO,
    PREDICTIONS_FILE,
    STATIC,
    STATIC_WORLD,
    PredictionMetadata,
)
from dopplerlens.core.evaluation.scene_predictions import (
    TRUTH_PREFIX,
    WindowTable,
    read_proposals,
    read_scene_predictions,
)
from dopplerlens.core.evaluation.scores import read_scene_scores
from dopplerlens.core.evaluation.tasks import PIXEL_TASKS, SCENE_TASKS, Columns, Task
from dopplerlens.core.evaluation.text import LABEL_SOURCE_TEXTS
from dopplerlens.core.failures.results import (
    STEM_SQL,
    CameraFrame,
    FieldArrays,
    LabelIdIndex,
    normalize_track_numbers,
)
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.scenes.labels import label_scenes, make_scene_label_id
from dopplerlens.core.scenes.ontology import CLASSES, VELOCITY, AnswerValue, format_scene_answer
from dopplerlens.core.scenes.predictions import DIRECT, LANGUAGE, RULES
from dopplerlens.core.snapshots.pixel_snapshot import (
    LABEL_SOURCES,
    MANIFEST_FILE,
    SNAPSHOT_DIRECTORY,
    LabelSource,
    read_manifest,
)
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.database import Connection, build_file_source
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress

FrameLocator = Callable[[Sequence[tuple[str, str]]], list[CameraFrame]]  # takes (frame id, camera) pairs

_PREDICTION_PATH_TITLES = {DIRECT: "Direct heads", LANGUAGE: "Language path"}
_ABSOLUTE_ERROR_SQL: str = Columns._field_defaults["error"]


def list_label_sources(database: Connection, run: Path) -> list[LabelSource]:
    """Return the label sources that the pixel predictions of `run` were scored against."""
    source_rows = database.execute(
        f"SELECT DISTINCT against FROM {build_file_source(run / PREDICTIONS_FILE)}"
    ).fetchall()
    return [name for name in LABEL_SOURCES if (name,) in source_rows]


def read_pixel_rows(
    database: Connection,
    run: Path,
    metadata: PredictionMetadata,
    label_source: str | None,
    locate_frames: FrameLocator,
) -> dict[str, Any]:
    """Return the keyword arguments of `Results` for `label_source`, by default the run's first."""
    view_titles: dict[str, str] = {
        name: f"Against {LABEL_SOURCE_TEXTS[name]}" for name in list_label_sources(database, run)
    }
    label_source = label_source or next(iter(view_titles))
    if label_source not in view_titles:
        raise UserError(
            f"{metadata.name} was not scored against {label_source}. Choose {' or '.join(view_titles)}."
        )
    source = build_file_source(run / PREDICTIONS_FILE)
    database.execute(f"CREATE VIEW questions AS FROM {source} WHERE against IN ('{label_source}', '{EGO}')")
    read_floats = partial(_read_float_columns, database)
    settings = (
        read_manifest(run / SNAPSHOT_DIRECTORY).settings
        if (run / SNAPSHOT_DIRECTORY / MANIFEST_FILE).is_file()
        else None
    )
    return {
        "view": label_source,
        "view_titles": view_titles,
        "settings": structs.replace(settings or LabelSettings(), source=label_source),
        **_read_row_indices(database, locate_frames),
        "uv": np.stack(read_floats("u", "v")),
        "range_m": read_floats("depth_m")[0],
        "speed_mps": read_floats("abs(true_radial_ground_mps)")[0],
        "fields": {
            task.field: _read_pixel_field(database, metadata, task)
            for task in PIXEL_TASKS
            if not task.movers_only and _is_scalar(task)
        },
    }


def _is_scalar(task: Task) -> bool:
    """Return whether `FieldArrays` can hold `task`: a class, or a number scored by its absolute error.

    A vector task has its own error expression. It is scored in `scores.json`, and has no cases here.
    """
    return task.columns.error == _ABSOLUTE_ERROR_SQL


def _read_row_indices(database: Connection, locate_frames: FrameLocator) -> dict[str, Any]:
    """Return the `Results` fields that index each question's camera frame, id stem and track.

    A cast to an enum preserves the file's row order, which a join does not.
    """
    database.execute(
        f"""CREATE TABLE frame_cameras AS SELECT DISTINCT frame, camera FROM questions ORDER BY ALL;
        CREATE TYPE camera_frame AS ENUM (
            SELECT frame || ':' || camera FROM frame_cameras ORDER BY frame, camera);
        CREATE TABLE stems AS SELECT DISTINCT {STEM_SQL} AS stem,
            if(against = 'boxes', hash(split_part(stem, ':', -1)) >> 1, 0)::BIGINT AS track FROM questions;
        CREATE TYPE stem AS ENUM (SELECT stem FROM stems ORDER BY stem)"""
    )
    frame_camera_pairs = database.execute("FROM frame_cameras").fetchall()
    stems, tracks = database.execute("FROM stems ORDER BY stem").fetchnumpy().values()
    camera_frame_indices = _read_column(database, "enum_code((frame || ':' || camera)::camera_frame)::INT")
    row_stems = _read_column(database, f"enum_code(({STEM_SQL})::stem)::INT")
    frames, frame_indices = np.unique([frame for frame, _ in frame_camera_pairs], return_inverse=True)
    return {
        "camera_frames": locate_frames(frame_camera_pairs),
        "camera_frame_indices": camera_frame_indices,
        "ids": LabelIdIndex(
            frames.tolist(), frame_indices.astype(np.int32)[camera_frame_indices], stems.tolist(), row_stems
        ),
        "track_numbers": normalize_track_numbers(tracks)[row_stems],
    }


def _read_column(database: Connection, sql: str) -> NDArray[Any]:
    """Fetch one column. A fetch holds the GIL and blocks the GUI, so columns are read one at a time."""
    (column,) = database.execute(f"SELECT {sql} FROM questions").fetchnumpy().values()
    return column


def _read_float_columns(database: Connection, *columns: str) -> list[Floats]:
    """Return one float32 array per SQL expression in `columns`, with NaN for NULL."""
    arrays = (_read_column(database, f"coalesce({sql}, 'NaN'::DOUBLE)::FLOAT") for sql in columns)
    return [_make_constant_column(np.nan, array) if np.isnan(array).all() else array for array in arrays]


def _make_constant_column(value: float, template: Floats) -> Floats:
    """Return a broadcast array of `value` with the shape of `template`, which allocates no memory."""
    return np.broadcast_to(np.float32(value), template.shape)


def _read_pixel_field(database: Connection, metadata: PredictionMetadata, task: Task) -> FieldArrays:
    """Return the truth, predictions, uncertainty and baselines of `task`, from the view `questions`."""
    columns = task.columns
    value_expressions = (columns.truth, columns.prediction.format(target=metadata.target))
    truth, predicted, *uncertainty = _read_float_columns(
        database, *(_encode_column(task, sql) for sql in value_expressions), *columns.uncertainty
    )
    static_value = task.static_value
    if static_value is None and metadata.card:
        static_value = metadata.card.mean_ego_speed_mps
    if static_value is None:
        static_value = np.nansum(truth, dtype=float) / max(np.count_nonzero(~np.isnan(truth)), 1)
    baselines = {STATIC: _make_constant_column(static_value, truth)}
    # Omit `STATIC_WORLD` where it is the truth, or equals `STATIC` (over ground, or without poses).
    if metadata.target == "relative" and columns.static_world and columns.static_world != columns.truth:
        (static_world,) = _read_float_columns(database, columns.static_world)
        if static_world.any():
            baselines[STATIC_WORLD] = static_world
    return FieldArrays(truth, predicted, baselines, bool(task.classes), tuple(uncertainty))


def _encode_column(task: Task, sql: str) -> str:
    """Return SQL for the class index of the expression `sql`, or `sql` itself for a regression task."""
    terms = [f"{index} * ({sql} = '{name}')::INT" for index, name in enumerate(task.classes) if index]
    return " + ".join(terms) or sql


def read_scene_rows(
    project: Project, run: Path, prediction_path: str | None, locate_frames: FrameLocator, progress: Progress
) -> dict[str, Any]:
    """Return the keyword arguments of `Results` for `prediction_path`, by default the direct heads."""
    table = read_scene_predictions(run / PREDICTIONS_FILE)
    prediction_path = prediction_path or DIRECT
    view_titles = {
        name: title for name, title in _PREDICTION_PATH_TITLES.items() if table[f"has_{name}"].any()
    }
    if prediction_path not in view_titles:
        raise UserError(f"{run.name} has no {prediction_path} answers. Choose {' or '.join(view_titles)}.")
    table = table.select_answered(prediction_path)
    frames = table["frame"].tolist()
    camera_frames = locate_frames([(frame, "") for frame in frames])
    scored_ids = set(table["scene_id"])
    scenes = [scene for scene in project.dataset.scenes if scene.id in scored_ids]
    windows_by_frame = {window.frame: window for window in label_scenes(project.dataset, scenes, progress)}
    windows = [windows_by_frame.get(frame) for frame in frames]
    movers = [window.nearest if window else None for window in windows]
    field_names = [
        name for name in read_scene_scores(run).fields if (name, prediction_path) != (VELOCITY, LANGUAGE)
    ]
    return {
        "view": prediction_path,
        "view_titles": view_titles,
        "settings": LabelSettings().adapt_to_dataset(project.dataset),
        "camera_frames": camera_frames,
        "ids": LabelIdIndex.from_ids(map(make_scene_label_id, frames)),
        "camera_frame_indices": np.arange(len(frames)),
        "track_numbers": normalize_track_numbers(
            np.array([crc32(mover.track.encode()) + 1 if mover else 0 for mover in movers])
        ),
        "uv": np.full((2, len(frames)), np.nan),
        "range_m": np.array([mover.range_m if mover else np.nan for mover in movers]),
        "speed_mps": np.abs(table[f"{TRUTH_PREFIX}_{VELOCITY}"]),
        "fields": {
            name: _read_scene_field(table, SCENE_TASKS[name], prediction_path) for name in field_names
        },
        "windows": windows,
        "proposals": read_proposals(run / PREDICTIONS_FILE),
    }


def encode_answer(field: str, value: AnswerValue) -> float:
    """Return `value` as `FieldArrays` stores it: a class index, a number or NaN."""
    if field in CLASSES:
        return CLASSES[field].index(format_scene_answer(field, value))
    return np.nan if isinstance(value, str) else value


def _read_scene_field(windows: WindowTable, task: Task, prediction_path: str) -> FieldArrays:
    names = (STATIC, RULES) if windows[f"has_{RULES}"].any() else (STATIC,)
    baselines = {name: windows.get_values(name, task) for name in names}
    return FieldArrays(
        windows.get_values(TRUTH_PREFIX, task),
        windows.get_values(prediction_path, task),
        baselines,
        bool(task.classes),
    )
