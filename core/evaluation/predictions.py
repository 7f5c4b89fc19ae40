"""The pixel predictions file: question selection, columns and metadata.

It has a row for each question with its truth, so it can be scored again without the dataset. Its column
`against` is the label source of the truth. The snapshot calls that `teacher`, and its `view` is a
`ClipSample.number`.
"""

from collections import Counter
from collections.abc import Collection
from itertools import compress
from pathlib import Path

import msgspec
from msgspec import Struct

from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.slices import get_conditions
from dopplerlens.core.evaluation.tasks import PIXEL_TASKS, REQUIRED_PIXEL_FIELDS
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.records import DECIMALS, LabelId
from dopplerlens.core.snapshots.pixel_snapshot import VELOCITY_COLUMNS, ClipSample, LabelSnapshot, LabelSource
from dopplerlens.core.utils.database import (
    PARQUET_ERRORS,
    Connection,
    build_path_literal,
    connect,
    load_rows,
    make_parquet_error,
    run_with_progress,
    to_sql_literal,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write
from dopplerlens.core.utils.progress import Progress

PREDICTIONS_FILE = "predictions.parquet"
# The metadata keys of a pixel and a scene file's format version.
PIXEL_KEY = "format"
SCENE_KEY = "scene_format"
_FORMAT = 1

STATIC = "static"
STATIC_WORLD = "static_world"
BASELINE_TEXTS = {
    STATIC: "always stationary, zero, and the mean ego speed",
    STATIC_WORLD: "nothing moves, and the true ego speed is known",
}

EGO = "ego"  # in the column `against`: a row that is scored with every label source
IMAGE_GAPS = ("no_image", "no_earlier_image")  # the values of `ClipSample.skip_reason`
_SAMPLE_SEED = 0
_LOCATION_COLUMNS = ("scene_id", "scene", "weather", "time_of_day", "frame", "camera")
_SAMPLE_COLUMNS = {"view": "INTEGER", "ego_id": "VARCHAR", "ego": "DOUBLE"} | dict.fromkeys(
    _LOCATION_COLUMNS, "VARCHAR"
)


class PredictionRow(Struct, frozen=True, omit_defaults=True, gc=False):
    """A model's prediction for one label; None where unknown. Low and high bound 90% intervals."""

    id: str
    motion: str | None = None
    moving_probability: float | None = None
    radial_ground_mps: float | None = None
    radial_relative_mps: float | None = None
    radial_low_mps: float | None = None
    radial_high_mps: float | None = None
    ego_speed_mps: float | None = None
    ego_low_mps: float | None = None
    ego_high_mps: float | None = None
    velocity_x_mps: float | None = None
    velocity_y_mps: float | None = None
    velocity_std_mps: float | None = None  # of each component
    untuned: bool = False


ANSWER_COLUMNS = {
    name: "VARCHAR" if name == "motion" else "DOUBLE" for name in PredictionRow.__struct_fields__[1:-1]
}
PREDICTION_COLUMNS = {"id": "VARCHAR", **ANSWER_COLUMNS, "untuned": "BOOLEAN"}


class PredictionMetadata(Struct, frozen=True, kw_only=True):
    """The model and the question set of a predictions file, stored in its Parquet metadata."""

    name: str
    card: ModelCard | None = None  # None if the training data is unknown
    untuned: bool = False
    # The scored `Task.field`s: also an optional one if it was answered, and not one that an import lacks.
    tasks: tuple[str, ...] = REQUIRED_PIXEL_FIELDS
    target: VelocityFrame = "ground"
    snapshot_hash: str = msgspec.field(default="", name="label_set")  # of the label snapshot
    simulated: bool = False
    max_questions: int | None = None  # set if the questions were subsampled
    left_out: dict[str, int] = {}  # the counts of excluded scenes, frames and rows, by reason


def add_optional_tasks(database: Connection, metadata: PredictionMetadata) -> PredictionMetadata:
    """Return `metadata` with each optional task that has a value in both `questions` and `predictions`."""
    fields = dict.fromkeys(metadata.tasks)
    for field, columns in {task.field: task.columns for task in PIXEL_TASKS if task.is_optional}.items():
        query = f"""SELECT EXISTS (FROM predictions WHERE {columns.prediction} IS NOT NULL)
            AND EXISTS (FROM questions WHERE {columns.truth} IS NOT NULL)"""
        if database.execute(query).fetchall()[0][0]:
            fields[field] = None
    return msgspec.structs.replace(metadata, tasks=tuple(fields))


def write_predictions(
    database: Connection, metadata: PredictionMetadata, path: Path, progress: Progress
) -> None:
    """Save the table `questions` joined with `predictions`. Unanswered questions are kept."""
    counts = database.execute(
        f"SELECT {', '.join(f'count({name})' for name in ANSWER_COLUMNS)} FROM predictions"
    )
    # Empty columns are kept out of the join and the sort, which may spill to disk.
    nonempty_columns = list(compress(ANSWER_COLUMNS, counts.fetchall()[0]))
    answers = {name: f"NULL::{sql_type}" for name, sql_type in ANSWER_COLUMNS.items()}
    # Rounded like user-entered speeds, so that the file scores the same when it is imported.
    answers |= {name: name if name == "motion" else f"round({name}, {DECIMALS})" for name in nonempty_columns}
    with atomic_write(path) as temporary_path:
        statement = f"""COPY (
            SELECT COLUMNS(lambda name: name NOT IN {list(ANSWER_COLUMNS)}),
                {", ".join(f"{sql} AS {name}" for name, sql in answers.items())}
            FROM (SELECT {", ".join(["questions.* EXCLUDE (view, row_index)", *nonempty_columns])}
                FROM questions LEFT JOIN predictions ON lower(questions.id) = lower(predictions.id)
                ORDER BY view, row_index)
        ) TO {to_sql_literal(temporary_path)} ({format_parquet_options(PIXEL_KEY, metadata)})"""
        run_with_progress(database, {statement: 1}, "Saving predictions", progress)[0].result()


def format_parquet_options(key: str, metadata: PredictionMetadata) -> str:
    """Return the `COPY` options that store the format version under `key`, and `metadata`."""
    key_values = f"{key}: '{_FORMAT}', subject: {to_sql_literal(msgspec.json.encode(metadata).decode())}"
    return f"FORMAT parquet, KV_METADATA {{{key_values}}}"


def _read_key_values(database: Connection, path: Path) -> dict[bytes, bytes]:
    return dict(
        database.execute(f"SELECT key, value FROM parquet_kv_metadata({build_path_literal(path)})").fetchall()
    )


def find_metadata(database: Connection, path: Path) -> PredictionMetadata | None:
    """Return the metadata of a predictions file, or None if another program wrote it."""
    try:
        key_values = _read_key_values(database, path)
        version = key_values.get(SCENE_KEY.encode(), key_values.get(PIXEL_KEY.encode()))
        if version is None or b"subject" not in key_values:
            return None
        if int(version) > _FORMAT:
            raise UserError(f"{path} was written by a newer Dopplerlens. Upgrade to open it.")
        return msgspec.json.decode(key_values[b"subject"], type=PredictionMetadata)
    except PARQUET_ERRORS as error:
        raise make_parquet_error(path) from error


def read_metadata(database: Connection, run: Path) -> PredictionMetadata:
    if (metadata := find_metadata(database, run / PREDICTIONS_FILE)) is None:
        raise UserError(
            f"{run / PREDICTIONS_FILE} is from another program. Score it with eval --predictions."
        )
    return metadata


def is_scene_predictions(path: Path) -> bool:
    """Return whether Dopplerlens wrote this Parquet file for a scene model."""
    with connect() as database:
        try:
            return SCENE_KEY.encode() in _read_key_values(database, path)
        except PARQUET_ERRORS as error:
            raise make_parquet_error(path) from error


def read_pixel_metadata(database: Connection, run: Path) -> PredictionMetadata:
    if is_scene_predictions(run / PREDICTIONS_FILE):
        raise UserError(
            f"{run / PREDICTIONS_FILE} answers scene questions, not pixels. Choose a pixel "
            "model's evaluation."
        )
    return read_metadata(database, run)


def check_max_questions(max_questions: int | None) -> None:
    if max_questions is not None and not 0 < max_questions < 2**63:
        raise UserError("--max-questions takes 1 or more. Omit it to score every question.")


def choose_samples(
    snapshot: LabelSnapshot, card: ModelCard | None, allowed_gaps: Collection[str | None] = ()
) -> tuple[list[ClipSample], dict[str, int]]:
    """Return the held-out samples to score, and the counts of excluded frames by reason.

    A sample with missing images is excluded unless its gap is in `allowed_gaps`.
    """
    trained_ids, held_out_frames = (
        (set(card.trained_on), set(card.held_out_frames)) if card else (set(), set())
    )
    samples = []
    reasons = {}
    for sample in snapshot.get_samples("val"):
        if sample.scene.id in trained_ids and sample.frame not in held_out_frames:
            reasons[sample.frame] = "trained_on"
        elif sample.skip_reason and sample.skip_reason not in allowed_gaps:
            reasons[sample.frame] = sample.skip_reason
        else:
            samples.append(sample)
    if not samples:
        raise UserError(
            "No frame to score has its image and an earlier one. Download the camera images, or choose "
            "other scenes with --split."
        )
    scored_frames = {sample.frame for sample in samples}
    return samples, Counter(
        f"frames_{reason}" for frame, reason in reasons.items() if frame not in scored_frames
    )


def load_questions(
    database: Connection,
    snapshot: LabelSnapshot,
    samples: Collection[ClipSample],
    label_sources: Collection[LabelSource],
    max_questions: int | None,
) -> bool:
    """Create the SQL view `questions`, and return whether `max_questions` subsampled it.

    Each frame with a pixel question also gets one ego-speed question.
    """
    check_max_questions(max_questions)
    load_rows(database, "scored_samples", _SAMPLE_COLUMNS, map(_build_sample_row, samples))
    database.execute(
        f"""CREATE OR REPLACE VIEW eligible_labels AS FROM {snapshot.table} JOIN scored_samples USING (view)
        WHERE teacher IN ({", ".join(map(to_sql_literal, label_sources))})"""
    )
    question_count = database.execute("SELECT count(*) FROM eligible_labels").fetchall()[0][0]
    if not question_count:
        raise UserError(
            f"The frames to score have no kept label from {' or '.join(label_sources)}. "
            "Choose other scenes with --split, or see what is missing with `dopplerlens info`."
        )
    is_sample = max_questions is not None and max_questions < question_count
    # The MD5 order is the same in every DuckDB version, and gives every model the same questions.
    limit_sql = f"ORDER BY md5_number_lower('{_SAMPLE_SEED}' || id), id LIMIT {max_questions}" * is_sample
    location = ", ".join(_LOCATION_COLUMNS)
    true_velocity = ", ".join(
        f"{name if snapshot.manifest.has_velocity_columns else 'NULL::DOUBLE'} AS true_{name}"
        for name in VELOCITY_COLUMNS
    )
    database.execute(
        f"""CREATE OR REPLACE {"TABLE" if is_sample else "VIEW"} selected_labels AS
        FROM eligible_labels {limit_sql};
        CREATE OR REPLACE VIEW questions AS
        SELECT view, file_row_number AS row_index, id, teacher AS against, {location}, u, v, depth_m,
            motion AS true_motion, radial_{snapshot.manifest.target}_mps AS true_radial_mps,
            radial_ground_mps AS true_radial_ground_mps, {true_velocity}
        FROM selected_labels
        UNION ALL BY NAME
        SELECT view, -1 AS row_index, ego_id AS id, '{EGO}' AS against, {location}, ego AS true_ego_speed_mps
        FROM scored_samples
        WHERE ego IS NOT NULL AND view IN (SELECT min(view) FROM selected_labels GROUP BY frame)"""
    )
    return is_sample


def format_ego_id(frame: str) -> str:
    return str(LabelId("ego", frame, "", "speed"))


def _build_sample_row(sample: ClipSample) -> dict[str, object]:
    location = (
        sample.scene.id,
        sample.scene.name,
        *get_conditions(sample.scene),
        sample.frame,
        sample.clip[-1].sensor,
    )
    ego = {"ego_id": format_ego_id(sample.frame), "ego": sample.ego_speed_mps}
    return {"view": sample.number, **ego, **dict(zip(_LOCATION_COLUMNS, location, strict=True))}
