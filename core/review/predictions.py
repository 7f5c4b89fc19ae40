"""Store predictions on held-out scenes. They rank the review queue, and change no verdict."""

from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

import duckdb

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.predictions import PREDICTIONS_FILE, read_pixel_metadata
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.projects.matching import MARKER_FILE
from dopplerlens.core.review.label_sheets import SheetRows
from dopplerlens.core.utils.database import (
    Connection,
    build_file_source,
    build_glob_literal,
    build_parquet_source,
    connect,
    enable_disk_spilling,
    load_rows,
    to_sql_literal,
)
from dopplerlens.core.utils.documents import check_format_version
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, compute_digest
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.utils.tables import Column, DuplicateCheck, Schema, allow_blank, open_table
from dopplerlens.core.verdicts.pixel_verdicts import parse_user_speed
from dopplerlens.core.verdicts.schema import parse_label_frame_id

_FORMAT = 1
_MIN_SCORED_LABELS = 30  # fewer predictions are too few to score a model, or to displace other queue items
_MAX_ERROR_RATIO = 0.9  # of a model's error to the baseline's; noise alone can reach a ratio just under 1
_COLUMNS = {"id": "VARCHAR", "model": "VARCHAR", "model_mps": "DOUBLE"}
_SCHEMA = Schema(
    [Column("id", required=True), Column("radial_ground_mps", allow_blank(parse_user_speed), required=True)],
    "Reading predictions",
)


def save_predictions(
    project: Project, model: str, radial_ground_mps: Mapping[str, float], trained_on: Collection[Scene]
) -> int:
    """Replace one model's predictions, keyed by label id, and return the number saved.

    Predictions on `trained_on` scenes are excluded, since the model has also fitted their incorrect labels.
    """
    if not model.strip():
        raise UserError("Give the model a name.")
    training_scene_ids = {scene.id for scene in trained_on}
    is_held_out = cache(lambda frame: project.dataset.find_frame(frame)[0].id not in training_scene_ids)
    rows = (
        {"id": label_id, "model": model, "model_mps": speed_mps}
        for label_id, speed_mps in radial_ground_mps.items()
        if is_held_out(parse_label_frame_id(label_id))
    )
    with connect() as database:
        load_rows(database, "predictions", _COLUMNS, rows)
        return replace_predictions(database, project.folder, model)


def import_predictions(
    project: Project,
    path: Path,
    model: str,
    trained_on: Collection[Scene],
    progress: Progress = ignore_progress,
) -> int:
    """Replace one model's predictions with those in the table at `path`, and return the number saved."""
    rows = SheetRows(project, path, open_table(path, _SCHEMA).read_rows(_SCHEMA, progress))
    predicted_mps: dict[str, float] = {}
    for batch in rows.iter_labelled_batches(LabelSettings(), progress):
        duplicates = DuplicateCheck(path, "label", "answer")  # a batch has all the rows of its scenes
        for (row_number, cells), label in batch:
            speed_mps = cells["radial_ground_mps"]
            if speed_mps is not None and duplicates.add_row(row_number, label.id, speed_mps):
                predicted_mps[label.id] = speed_mps
    return save_predictions(project, model, predicted_mps, trained_on)


def update_predictions(database: Connection, project_directory: Path, key: str) -> None:
    """Save the table `predictions`, keeping the predictions saved under `key` for other labels."""
    if (project_directory / "predictions" / f"{compute_digest(key)}.parquet").exists():
        _check_formats(project_directory)
        previous_source = build_parquet_source(project_directory / "predictions", compute_digest(key))
        database.execute(f"INSERT INTO predictions FROM {previous_source} ANTI JOIN predictions USING (id)")
    replace_predictions(database, project_directory, key)


def replace_predictions(database: Connection, project_directory: Path, key: str) -> int:
    """Save the table `predictions`, replacing any saved under `key`, and return its row count."""
    _check_formats(project_directory)
    with atomic_write(project_directory / "predictions" / f"{compute_digest(key)}.parquet") as temporary_path:
        statement = (
            f"COPY predictions TO {to_sql_literal(temporary_path)} (KV_METADATA {{format: '{_FORMAT}'}})"
        )
        return int(database.execute(statement).fetchall()[0][0])


def find_weak_models(database: Connection, project: Project, store: LabelStore) -> list[str]:
    """Return the models that do not beat the static baseline, which predicts 0, on the labels of `store`.

    A model must have a lower radial error and a balanced accuracy above 0.5. Both metrics weight moving and
    stationary labels equally, since most labels are stationary.
    """
    if not any((project.folder / "predictions").glob("*.parquet")):
        return []
    _check_formats(project.folder)
    query = f"""
        SELECT model FROM (
            SELECT model, abs(radial_ground_mps) > {MOVING_THRESHOLD_MPS} AS is_moving, count(*) AS row_count,
                avg(abs(model_mps - radial_ground_mps)) AS model_error_mps,
                avg(abs(radial_ground_mps)) AS baseline_error_mps,
                avg(((abs(model_mps) > {MOVING_THRESHOLD_MPS}) = is_moving)::INT) AS recall
            FROM {build_parquet_source(project.folder / "predictions", "*")} JOIN {store.table} USING (id)
            WHERE kept AND radial_ground_mps IS NOT NULL GROUP BY model, is_moving)
        GROUP BY model HAVING sum(row_count) >= {_MIN_SCORED_LABELS}
            AND (avg(recall) <= 0.5 OR sum(model_error_mps) > {_MAX_ERROR_RATIO} * sum(baseline_error_mps))
        ORDER BY model"""
    return [model for (model,) in database.execute(query).fetchall()]


def build_predictions_query(project: Project, excluded_models: Collection[str] = ()) -> str:
    """Return SQL for one prediction per label: the median over the models, except `excluded_models`."""
    directory = project.folder / "predictions"
    if not any(directory.glob("*.parquet")):
        null_columns = ", ".join(f"NULL::{sql_type} AS {name}" for name, sql_type in _COLUMNS.items())
        return f"SELECT {null_columns} LIMIT 0"
    _check_formats(project.folder)
    return f"""
        SELECT id, string_agg(model, ', ' ORDER BY model) AS model, median(model_mps) AS model_mps
        FROM {build_parquet_source(directory, "*")}
        WHERE NOT list_contains([{", ".join(map(to_sql_literal, excluded_models))}]::VARCHAR[], model)
        GROUP BY id"""


def _check_formats(project_directory: Path) -> None:
    check_parquet_formats(
        project_directory / "predictions", _FORMAT, "Delete it, and evaluate its model again."
    )


def check_parquet_formats(directory: Path, max_version: int, hint: str) -> None:
    """Raise `UserError` if a Parquet file in `directory` is newer than `max_version`, or damaged (`hint`)."""
    with connect(threads=1) as database:
        for path in directory.glob("*.parquet"):
            metadata = f"parquet_kv_metadata({build_glob_literal(path.parent, path.name)})"
            try:
                rows = database.execute(f"SELECT value FROM {metadata} WHERE key = 'format'").fetchall()
                check_format_version(path, int(rows[0][0]) if rows else max_version, max_version)
            except (duckdb.Error, ValueError) as error:
                raise UserError(f"{path} is damaged. {hint}") from error


def add_run_predictions(project_directory: Path, run_directory: Path) -> int:
    """Add the predictions in `run_directory` to a project's review queue, and return their count.

    No verdict changes. Nothing is added for an untuned model, whose predictions are uninformative, or for one
    with unknown training scenes, which may have fitted the incorrect labels. Nothing is added either if
    `project_directory` contains no project, as on another machine.
    """
    with connect() as database, enable_disk_spilling(database, run_directory):
        metadata = read_pixel_metadata(database, run_directory)
        if metadata.card is None or metadata.untuned or not (project_directory / MARKER_FILE).is_file():
            return 0
        # Ground and relative velocity differ by the sensor's motion, for the label and the prediction alike.
        ground_velocity_sql = f"radial_{metadata.target}_mps"
        if metadata.target == "relative":
            ground_velocity_sql += " - true_radial_mps + true_radial_ground_mps"
        ((prediction_count,),) = database.execute(
            f"""CREATE TABLE predictions AS
            SELECT id, ?::VARCHAR AS model, {ground_velocity_sql} AS model_mps
            FROM {build_file_source(run_directory / PREDICTIONS_FILE)}
            WHERE starts_with(id, 'radar:') AND model_mps IS NOT NULL
                AND scene_id NOT IN (SELECT unnest(?::VARCHAR[]))""",
            [metadata.name, list(metadata.card.trained_on)],
        ).fetchall()
        # The snapshot hash distinguishes the folds of one model, whose runs may share a name.
        key = metadata.name + metadata.card.snapshot_hash
        if prediction_count:
            update_predictions(database, project_directory, key)
        return int(prediction_count)
