"""Import and scoring of external pixel predictions: a table with a row per label id."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from dopplerlens.core.evaluation.predictions import (
    ANSWER_COLUMNS,
    PredictionMetadata,
    choose_samples,
    find_metadata,
    format_ego_id,
)
from dopplerlens.core.evaluation.runner import prepare_questions, save_and_score
from dopplerlens.core.evaluation.scores import Scores
from dopplerlens.core.geometry.velocity import MOTION_NAMES, VelocityFrame
from dopplerlens.core.labels.records import DECIMALS, SOURCES, LabelId
from dopplerlens.core.questions.prompts import TASKS
from dopplerlens.core.snapshots.pixel_snapshot import LABEL_SOURCES, LabelSnapshot
from dopplerlens.core.utils.database import (
    Connection,
    build_file_source,
    create_database,
    is_parquet,
    to_sql_literal,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.utils.tables import (
    Column,
    DuplicateCheck,
    Parser,
    Schema,
    SqlParser,
    allow_blank,
    open_table,
    parse_fraction,
)
from dopplerlens.core.verdicts.pixel_verdicts import parse_user_speed

_INTERVAL_COLUMNS = (("radial_low_mps", "radial_high_mps"), ("ego_low_mps", "ego_high_mps"))
_MOTION_ALIASES = {"static": "stationary", "unknown": None} | {name: name for name in MOTION_NAMES if name}
# A label id in printable ASCII. Its frame and camera parts have no colon.
_ID_PATTERN = f"({'|'.join(SOURCES)}):[ -9;-~]*:[ -9;-~]*:[ -~]+"
_NUMBER_PATTERN = r"-?[0-9]{1,9}(\.[0-9]{1,30})?(e[-+]?[0-9]{1,3})?"


def _parse_label_id(cell: str) -> str:
    label_id = LabelId.from_string(cell.lower())
    if label_id.source not in SOURCES or not label_id.key or not cell.isprintable():
        raise UserError(f"{cell[:120]!r} is not a label id. Take the ids from `dopplerlens label`.")
    return str(label_id)


def _parse_motion(cell: str) -> str | None:
    if cell.lower() not in _MOTION_ALIASES:
        raise UserError(f"{cell[:40]!r} is not a motion class. Use moving or stationary.")
    return _MOTION_ALIASES[cell.lower()]


def _parse_probability(cell: str) -> float:
    if (probability := parse_fraction(cell)) is None:
        raise UserError(f"{cell[:40]!r} is not a probability. Write it from 0 to 1.")
    return probability


def _check_row(values: Mapping[str, Any]) -> None:
    for low_name, high_name in _INTERVAL_COLUMNS:
        low = values[low_name]
        high = values[high_name]
        if (low is None) != (high is None) or (low or 0) > (high or 0):
            raise UserError(f"An interval needs both {low_name} and {high_name}, the lower first.")
    if (values["velocity_x_mps"] is None) != (values["velocity_y_mps"] is None):
        raise UserError("A velocity vector needs both velocity_x_mps and velocity_y_mps.")
    if (values["velocity_std_mps"] or 0) < 0:
        raise UserError("velocity_std_mps is negative. Give the standard deviation of one component.")


def _make_answer_column(name: str) -> Column:
    """Return the column `name`, with a Python parser and a faster SQL one for the cells where they agree."""
    parse: Parser
    number = f"nullif(try_cast({name} AS DOUBLE), 'NaN')"
    is_number = f"regexp_full_match({name}, '{_NUMBER_PATTERN}')"
    if name == "motion":
        cases = " ".join(
            f"WHEN '{word}' THEN '{motion}'" for word, motion in _MOTION_ALIASES.items() if motion
        )
        parse = _parse_motion
        value = f"CASE lower(motion) {cases} END"
        is_exact = f"lower(motion) IN ({', '.join(map(to_sql_literal, _MOTION_ALIASES))})"
    elif name == "moving_probability":
        parse = _parse_probability
        value = number
        is_exact = f"{is_number} AND {number} BETWEEN 0 AND 1"
    else:
        parse = parse_user_speed
        value = f"round({number}, {DECIMALS}) + 0e0"
        # DuckDB and Python round a near tie differently.
        is_exact = (
            f"{is_number} AND abs({number}) < 1e4 AND abs(abs({number} * 1e{DECIMALS}) % 1 - 0.5) > 1e-6"
        )
    sql = SqlParser(ANSWER_COLUMNS[name], value, f"lower({name}) IN ('', 'nan') OR {is_exact}")
    return Column(name, allow_blank(parse), sql=sql)


_ID_SQL = SqlParser(
    "VARCHAR", "lower(id)", f"regexp_full_match(lower(id), '{_ID_PATTERN}') AND strlen(id) = length(id)"
)
_SCHEMA = Schema(
    [Column("id", _parse_label_id, required=True, sql=_ID_SQL), *map(_make_answer_column, ANSWER_COLUMNS)],
    "Reading predictions",
    _check_row,
    " AND ".join(
        f"coalesce({low} <= {high}, {low} IS NULL AND {high} IS NULL)" for low, high in _INTERVAL_COLUMNS
    )
    + " AND (velocity_x_mps IS NULL) = (velocity_y_mps IS NULL) AND coalesce(velocity_std_mps, 0) >= 0",
)


def _add_ego_rows(database: Connection) -> None:
    """Add a missing ego row to each frame, with the upper median of its other rows' ego speeds."""
    database.execute(
        """INSERT INTO predictions SELECT * EXCLUDE (ego_id) REPLACE (ego_id AS id)
        FROM (SELECT *, format(?, split_part(id, ':', 2)) AS ego_id
            FROM predictions WHERE ego_speed_mps NOTNULL)
        WHERE ego_id NOT IN (SELECT id FROM predictions WHERE starts_with(id, 'ego:'))
        QUALIFY row_number() OVER (PARTITION BY ego_id ORDER BY ego_speed_mps, id)
            = count(*) OVER (PARTITION BY ego_id) // 2 + 1""",
        [format_ego_id("{}")],
    )


@dataclass(frozen=True)
class ImportedPixelPredictions:
    path: Path
    columns: list[str]
    database: Connection  # has the table `predictions`, which can be too large for Python objects
    metadata: PredictionMetadata | None  # if Dopplerlens wrote the file

    @property
    def target(self) -> VelocityFrame:
        if self.metadata:
            return self.metadata.target
        only_relative = "radial_relative_mps" in self.columns and "radial_ground_mps" not in self.columns
        return "relative" if only_relative else "ground"

    def move_to_disk(self, directory: Path) -> None:
        """Move the table `predictions` to a file in the scratch `directory`, to free its memory."""
        path = directory / ".predictions.parquet"
        self.database.execute(
            f"""COPY predictions TO {to_sql_literal(path)}; DROP TABLE predictions;
            CREATE VIEW predictions AS FROM {build_file_source(path)}"""
        )

    def list_tasks(self, target: VelocityFrame) -> tuple[str, ...]:
        """Return the required tasks that have a column. A blank cell is wrong."""
        radial_column = f"radial_{target}_mps"
        if radial_column not in self.columns and f"radial_{self.target}_mps" in self.columns:
            raise UserError(f"{self.path.name} has no column {radial_column}. Use --target {self.target}.")
        columns = dict[str, str](zip(TASKS, ("motion", radial_column, "ego_speed_mps"), strict=True))
        return tuple(
            task
            for task, column in columns.items()
            if column in self.columns and (not self.metadata or task in self.metadata.tasks)
        )


def read_pixel_table(
    path: Path, progress: Progress = ignore_progress, database: Connection | None = None
) -> ImportedPixelPredictions:
    """Read all pixel predictions in `path`, or raise a `UserError` that names the invalid row.

    A large file requires a `database` that can spill to disk.
    """
    database = database or create_database()
    metadata = find_metadata(database, path) if is_parquet(path) else None
    table = open_table(path, _SCHEMA)
    answer_columns = ("motion", "radial_ground_mps", "radial_relative_mps", "ego_speed_mps", "velocity_x_mps")
    if not set(answer_columns).intersection(table.columns):
        raise UserError(
            f"{path.name} needs the column id, and one or more of {', '.join(answer_columns)}. "
            "Answers to scene questions need the column frame."
        )
    table.load_values(database, "predictions", _SCHEMA, progress)
    DuplicateCheck(path, "label", "answer").delete_duplicates(database, "predictions", "id")
    _add_ego_rows(database)
    return ImportedPixelPredictions(path, table.columns, database, metadata)


def evaluate_imported(
    imported: ImportedPixelPredictions,
    metadata: PredictionMetadata,
    snapshot: LabelSnapshot,
    run: Path,
    max_questions: int | None = None,
    progress: Progress = ignore_progress,
) -> Scores:
    """Score every question of the label sources in the file, including unanswered ones."""
    database = imported.database
    id_parts = database.execute(
        "SELECT DISTINCT split_part(id, ':', 1), split_part(id, ':', 2) FROM predictions"
    )
    sources, frames = map(set, zip(*id_parts.fetchall() or [("", "")], strict=True))
    label_sources = [source for source in LABEL_SOURCES if source in sources] or LABEL_SOURCES
    # A model that answers any frame without images is scored on all such frames.
    gaps = {sample.skip_reason for sample in snapshot.get_samples("val") if sample.frame.lower() in frames}
    samples, left_out = choose_samples(snapshot, metadata.card, gaps)
    metadata = structs.replace(metadata, tasks=imported.list_tasks(snapshot.manifest.target))
    metadata = prepare_questions(database, metadata, snapshot, samples, label_sources, max_questions)
    ((matched_count, unmatched_count),) = database.execute(
        """SELECT count(questions.id),
            count(*) FILTER (questions.id IS NULL AND NOT starts_with(predictions.id, 'ego:'))
        FROM predictions LEFT JOIN questions ON lower(questions.id) = predictions.id"""
    ).fetchall()
    if not matched_count:
        raise UserError(
            f"No id in {imported.path.name} is that of a kept label in the scenes to score. "
            "Choose its scenes with --split, and its labels with --filter and --camera."
        )
    left_out = {**metadata.left_out, **left_out} | (
        {"rows_not_asked": unmatched_count} if unmatched_count else {}
    )
    return save_and_score(database, structs.replace(metadata, left_out=left_out), run, progress)
