"""The review queue, which ranks kept labels by error signals, and the cache of their verdicts."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from dopplerlens.core.exports.named_sets import open_set
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.labels.filters import VELOCITY_TOLERANCE_MPS
from dopplerlens.core.labels.records import LABEL_COLUMNS, Label
from dopplerlens.core.project import Project
from dopplerlens.core.questions.records import format_speed
from dopplerlens.core.review.predictions import build_predictions_query, find_weak_models
from dopplerlens.core.utils.database import (
    Connection,
    create_database,
    enable_disk_spilling,
    load_rows,
    run_with_progress,
    to_sql_literal,
    write_table,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.verdicts.application import attach_judged_labels, find_ego_labels
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.overwrite_guard import check_safe_to_overwrite
from dopplerlens.core.verdicts.schema import STATUSES, ReviewStatus, Verdict, group_events_by_label

PAGE_ROWS = 128
MIN_REASON_SCORE = 0.05


# Each reason scores 0 to 1. They combine by noisy-OR, so one high score is enough to rank a label first.
_IS_PARKED_SQL = f"coalesce(other_speed_mps < {MOVING_THRESHOLD_MPS}, false)"
_IS_FAST_SQL = f"abs(radial_ground_mps) > {VELOCITY_TOLERANCE_MPS}"
REASONS = {
    "marked": "Marked wrong while evaluating",
    "track": "Disagrees with its track",
    "hidden": "Behind an object that moves differently",
    "box": "Doppler against the box track",
    "parked": "Fast return on a parked object",
    "signs": "Mixed signs on one object",
    "ghost": "Likely ghost: no track confirms it",
    "model": "A model disagrees",
}


def _build_disagreement_sql(other_column: str) -> str:
    """Return SQL for a score that is 0 within the tolerance, and grows from 0.5 to 1 with the difference."""
    difference = f"abs(radial_ground_mps - {other_column})"
    return (
        f"if({difference} > {VELOCITY_TOLERANCE_MPS}, {difference} / ({difference} + "
        f"{VELOCITY_TOLERANCE_MPS}), 0)"
    )


# The coefficients weight the reasons by how reliably each indicates a wrong label.
_SCORE_SQL = {
    "marked": "(id IN (FROM marked))::INT",
    "track": f"if(occluder_track IS NULL, {_build_disagreement_sql('track_mps')}, 0)",
    "hidden": "disagreement * least(greatest(difference_mps - 0.5, 0), 1)",
    "box": f"if({_IS_PARKED_SQL}, 0, {_build_disagreement_sql('other_mps')})",
    "parked": f"if({_IS_PARKED_SQL}, {_build_disagreement_sql('other_mps')}, 0)",
    "signs": "0.6 * opposing_fraction",
    "ghost": f"if({_IS_FAST_SQL}, 0.3 * unconfirmed, 0)",
    "model": f"0.7 * {_build_disagreement_sql('model_mps')}",
}


class QueueFilter(Struct, frozen=True):
    scenes: tuple[str, ...] = ()  # names, splits or conditions, any of which a scene must match
    condition: str | None = None
    reason: str | None = None
    verdict: str | None = "unreviewed"  # None for any
    motion: str | None = None
    use_boxes: bool = True
    needs_image: bool = True
    label_set: str | None = None  # its labels are listed even if the current filter drops them


class QueueItem(NamedTuple):
    label: Label  # before verdicts are applied
    suspicion: float  # 0 to 1: the noisy-OR of the reasons' scores
    reasons: list[str]  # highest score first
    status: ReviewStatus = "unreviewed"  # when the queue was ranked


class ReviewQueue(Sequence[QueueItem]):
    """A ranking that is fixed at construction, so that a verdict moves no row. Rows are read in pages."""

    def __init__(
        self,
        project: Project,
        signal_store: LabelStore,
        queue_filter: QueueFilter,
        progress: Progress = ignore_progress,
    ):
        self._database = create_database()
        self.warnings = format_model_warnings(
            rank_labels(self._database, project, signal_store, queue_filter, progress)
        )
        self._count = int(self._database.execute("SELECT count(*) FROM items").fetchall()[0][0])
        self._get_page = lru_cache(64)(self._read_page)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> QueueItem:  # type: ignore[override]
        if not 0 <= index < self._count:
            raise IndexError(index)
        return self._get_page(index // PAGE_ROWS)[index % PAGE_ROWS]

    def find_index(self, label_id: str) -> int | None:
        """Return the index of the item whose label has `label_id`, or None if there is none."""
        rows = self._database.execute("SELECT rowid FROM items WHERE id = ?", [label_id]).fetchall()
        return rows[0][0] if rows else None

    def write_table(self, output_path: Path, progress: Progress = ignore_progress) -> None:
        """Save the queue as CSV or Parquet. With its `verdict` column filled in, it can be imported."""
        names_sql = ", ".join(f"if({name}_score >= {MIN_REASON_SCORE}, '{name}', NULL)" for name in REASONS)
        columns = (
            f"{', '.join(LABEL_COLUMNS)}, round(suspicion, 4) AS suspicion, concat_ws(' ', "
            f"{names_sql}) AS why"
        )
        check_safe_to_overwrite(output_path)
        with atomic_write(output_path) as temporary_path:
            write_table(
                self._database,
                f"SELECT {columns}, NULL::VARCHAR AS verdict FROM items",
                temporary_path,
                progress,
            )

    def _read_page(self, page_index: int) -> list[QueueItem]:
        first_row = page_index * PAGE_ROWS
        column_count = len(LABEL_COLUMNS)
        query = f"""SELECT {", ".join(LABEL_COLUMNS)}, suspicion, status, other_mps, track_mps, model,
                model_mps, {", ".join(f"{name}_score" for name in REASONS)}
            FROM items WHERE rowid BETWEEN {first_row} AND {first_row + PAGE_ROWS - 1} ORDER BY rowid"""
        return [
            _create_item(Label(*row[:column_count]), *row[column_count:])
            for row in self._database.execute(query).fetchall()
        ]


def rank_labels(
    database: Connection,
    project: Project,
    signal_store: LabelStore,
    queue_filter: QueueFilter,
    progress: Progress,
) -> list[str]:
    """Create the table `items`, of the labels that match `queue_filter` with their scores, highest first.

    Return the names of the models whose predictions were ignored.
    """
    conditions = build_filter_conditions(queue_filter)
    scenes = set(project.scenes(queue_filter.scenes)) & set(project.scenes(queue_filter.condition or ()))
    load_rows(database, "scenes", {"scene": "VARCHAR"}, ({"scene": scene.name} for scene in scenes))
    _load_referenced_labels(database, project, signal_store, queue_filter.label_set)
    with enable_disk_spilling(database, signal_store.directory.parent):
        attach_judged_labels(database, project.dataset, signal_store, project.verdicts)
        _extract_statuses(database)
        weak_models = find_weak_models(database, project, signal_store)
        predictions_sql = build_predictions_query(project, weak_models)
        statement = _build_ranking_sql(signal_store, predictions_sql, queue_filter, conditions)
        run_with_progress(database, {statement: 1}, "Ranking labels", progress)[0].result()
    return weak_models


def format_model_warnings(weak_models: Sequence[str]) -> list[str]:
    return [f"{model} does not beat the static baseline, so it ranks no label." for model in weak_models]


def build_filter_conditions(queue_filter: QueueFilter) -> list[str]:
    """Return SQL conditions on a row of `items` for the verdict, reason and motion of `queue_filter`."""
    if queue_filter.reason not in (None, *REASONS):
        raise UserError(f"There is no reason {queue_filter.reason!r}. Choose one of {', '.join(REASONS)}.")
    if queue_filter.verdict not in (None, *STATUSES):
        raise UserError(f"There is no verdict {queue_filter.verdict!r}. Choose one of {', '.join(STATUSES)}.")
    conditions = []
    if queue_filter.verdict:
        conditions.append(f"status = {to_sql_literal(queue_filter.verdict)}")
    if queue_filter.reason:
        conditions.append(f"{queue_filter.reason}_score >= {MIN_REASON_SCORE}")
    if queue_filter.motion:
        conditions.append(f"motion = {to_sql_literal(queue_filter.motion)}")
    return conditions


def _extract_statuses(database: Connection) -> None:
    """Replace the table `judged` with `statuses` (id, verdict) and `unstored_labels` (not in the store)."""
    database.execute(
        f"""CREATE TABLE statuses AS SELECT id, verdict FROM judged;
        CREATE TABLE unstored_labels AS SELECT {", ".join(LABEL_COLUMNS)} FROM judged WHERE origin <> 'store';
        DROP TABLE judged"""
    )


def _load_referenced_labels(
    database: Connection, project: Project, signal_store: LabelStore, label_set: str | None
) -> None:
    """Create the id tables `marked` and `in_set`, and `ego_labels`, the ego-speed labels they refer to."""
    from dopplerlens.core.failures.causes.annotations import list_suspect_labels  # lazy, for GUI startup time

    load_rows(
        database, "marked", {"id": "VARCHAR"}, ({"id": label_id} for label_id in list_suspect_labels(project))
    )
    if label_set is not None:
        open_set(project.folder, label_set, "pixel").load_id_table(database)
    id_table = "marked" if label_set is None else "in_set"
    load_rows(
        database,
        "ego_labels",
        LABEL_COLUMNS,
        find_ego_labels(database, project.dataset, signal_store, id_table),
    )


def _build_ranking_sql(
    signal_store: LabelStore, predictions_sql: str, queue_filter: QueueFilter, filter_conditions: list[str]
) -> str:
    scores = {
        name: sql if queue_filter.use_boxes or name not in ("box", "parked") else "0"
        for name, sql in _SCORE_SQL.items()
    }
    is_judged_or_marked = "verdict IS NOT NULL OR marked_score > 0"  # even if filtered out or imageless
    is_listed = (
        f"(kept OR {is_judged_or_marked})" if queue_filter.label_set is None else "id IN (FROM in_set)"
    )
    conditions = ["scene IN (FROM scenes)", is_listed, *filter_conditions]
    if queue_filter.needs_image and queue_filter.label_set is None:
        conditions.append(f"(has_image = 1 OR {is_judged_or_marked})")
    suspicion = "1 - " + " * ".join(f"(1 - {name}_score)" for name in scores)
    score_columns = ", ".join(f"coalesce({sql}, 0)::FLOAT AS {name}_score" for name, sql in scores.items())
    return f"""
        CREATE TABLE items AS
        SELECT {", ".join(LABEL_COLUMNS)}, {suspicion} AS suspicion, status, other_mps, model, model_mps,
            {", ".join(f"{name}_score" for name in scores)}, has_image,
            time_s, occluder_track, occluder_class, track_mps, track_speed_mps,
            track_mps AS track_radial_mps, model_mps AS model_radial_mps, NULL::VARCHAR AS model_motion,
            if(source = 'boxes', radial_ground_mps, other_mps) AS box_radial_mps,
            other_speed_mps AS box_speed_mps
        FROM (
            SELECT *, coalesce(verdict, 'unreviewed') AS status, {score_columns}
            FROM (
                FROM {signal_store.table}
                UNION ALL BY NAME FROM ego_labels ANTI JOIN unstored_labels USING (id)
                UNION ALL BY NAME FROM unstored_labels
            ) LEFT JOIN statuses USING (id) LEFT JOIN ({predictions_sql}) USING (id))
        WHERE {" AND ".join(conditions)}
        ORDER BY suspicion DESC, hash(id)"""


def _create_item(
    label: Label,
    suspicion: float,
    status: ReviewStatus,
    other_mps: float | None,
    track_mps: float | None,
    model: str | None,
    model_mps: float | None,
    *scores: float,
) -> QueueItem:
    label_speed = format_speed(label.radial_ground_mps)
    other_speed = format_speed(other_mps)
    doppler_speed = other_speed if label.source == "boxes" else label_speed
    box_speed = label_speed if label.source == "boxes" else other_speed
    texts = REASONS | {
        "track": f"{label_speed} m/s, but its track has {format_speed(track_mps)}",
        "box": f"Doppler {doppler_speed}, box track {box_speed} m/s",
        "parked": f"{label_speed} m/s on a parked object",
        "model": f"{model} says {format_speed(model_mps)} m/s, not {label_speed}",
    }
    ranked = sorted(zip(scores, texts.values(), strict=True), reverse=True)
    return QueueItem(label, suspicion, [text for score, text in ranked if score >= MIN_REASON_SCORE], status)


class VerdictCache:
    """The part of the verdict log that a queue keeps in memory, to show label statuses without a query.

    It holds the events of `frame_ids` or, by default, of each frame that was judged after its construction.
    """

    def __init__(self, log: VerdictLog, frame_ids: Collection[str] | None = None) -> None:
        self._log = log
        self._frame_ids = frame_ids
        self._loaded_event_count = log.count_events()
        self.events_by_label: dict[str, list[Verdict]] = group_events_by_label(
            log.read_events(list(frame_ids or ()))
        )

    @property
    def pending_event_count(self) -> int:
        return self._log.count_events() - self._loaded_event_count

    def load_new_events(self) -> None:
        """Load the events that any process has appended since the last call."""
        event_count = self._log.count_events()
        counts = self._log.count_events_by_frame(after_sequence=self._loaded_event_count)
        requested_counts = {
            frame: count
            for frame, count in counts.items()
            if self._frame_ids is None or frame in self._frame_ids
        }
        for events in self._log.iter_event_batches(requested_counts):
            self.events_by_label |= group_events_by_label(events)
        self._loaded_event_count = event_count
