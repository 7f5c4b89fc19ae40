"""The review queue by object: labels grouped by the object at their pixel, over the whole scene.

A label belongs to the tracked object that the camera sees at its pixel, which may hide the return itself. So
the background returns behind a passing car are outliers of that car, and one decision removes them.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from msgspec import structs

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.labels.filters import VELOCITY_TOLERANCE_MPS
from dopplerlens.core.labels.records import LABEL_COLUMNS, Label
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.radar.objects import CLASS_NAMES
from dopplerlens.core.review.error_signals import compute_error_signals
from dopplerlens.core.review.object_decisions import LIKELY_WRONG_SUSPICION, ObjectLabel
from dopplerlens.core.review.queue import (
    MIN_REASON_SCORE,
    PAGE_ROWS,
    REASONS,
    QueueFilter,
    build_filter_conditions,
    format_model_warnings,
    rank_labels,
)
from dopplerlens.core.utils.database import (
    Connection,
    create_database,
    fetch_rows,
    load_rows,
    run_with_progress,
    to_sql_literal,
    write_table,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, compute_digest
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.verdicts.log import LazyEventSequence
from dopplerlens.core.verdicts.overwrite_guard import check_safe_to_overwrite
from dopplerlens.core.verdicts.schema import (
    GROUP_SOURCE,
    apply_verdicts,
    parse_group_event_id,
    parse_label_frame_id,
)

BACKGROUND = "background"  # the name of a scene's item for all static objects without outliers
UNTRACKED = "untracked"  # likewise, for the returns that belong to no confirmed object
OBJECT_SOURCE = "object"  # the prefix of an object's id in a sheet
MEMBERS_FORMAT = 1
MEMBER_COLUMNS = (*LABEL_COLUMNS, *ObjectLabel._fields[1:])
_POOL_TITLES = {BACKGROUND: "static background", UNTRACKED: "untracked returns"}
_PENDING_STATUSES = ("unreviewed", "stale")


class ObjectItem(NamedTuple):
    """An object's row in the queue."""

    scene: str
    camera: str
    name: str  # the track id, `BACKGROUND` or `UNTRACKED`
    object_class: str
    is_regrouped: bool  # by a split or a merge
    label_count: int
    outlier_count: int
    expected_wrong: float  # the expected count of wrong labels that a decision removes
    range_m: float  # the median depth of its labels; without outliers if it has others
    start_s: float
    end_s: float
    reason: str | None  # the key in `REASONS` with the highest total score
    label_id: str  # of its representative label, which is an outlier if it has one
    status_counts: Mapping[str, int]  # of its labels, by `ReviewStatus`

    @property
    def title(self) -> str:
        class_name = self.object_class.rpartition(".")[2]  # a box's category may be hierarchical
        title = _POOL_TITLES.get(self.name) or f"{class_name} #{self.name[:6]}"
        return title + " (edited)" * self.is_regrouped

    @property
    def track(self) -> str | None:
        return None if self.name in _POOL_TITLES else self.name

    @property
    def reason_text(self) -> str:
        return REASONS[self.reason] if self.reason else "No check flagged its labels"

    @property
    def pending_count(self) -> int:
        return sum(count for status, count in self.status_counts.items() if status in _PENDING_STATUSES)


class ObjectQueue(Sequence[ObjectItem]):
    """A ranking of objects that is fixed at construction. Its methods may be called from any thread.

    An object is listed if any of its labels matches `queue_filter`. With `pool_background`, a scene's static
    objects without outliers are one item, since there is nothing to decide about each.
    """

    def __init__(
        self,
        project: Project,
        signal_store: LabelStore,
        queue_filter: QueueFilter,
        progress: Progress = ignore_progress,
        *,
        pool_background: bool = True,
    ) -> None:
        self.project = project
        self._loaded_event_count = project.verdicts.count_events()
        self._updated_status_counts: dict[int, Mapping[str, int]] = {}
        self._update_lock = Lock()
        self._database = database = create_database()
        match_sql = " AND ".join(["true", *build_filter_conditions(queue_filter)])
        unfiltered = structs.replace(queue_filter, verdict=None, reason=None, motion=None)
        self.warnings = format_model_warnings(
            rank_labels(database, project, signal_store, unfiltered, progress)
        )
        _load_groups(database, project)
        statement = _build_grouping_sql(match_sql, pool_background=pool_background)
        run_with_progress(database, {statement: 1}, "Grouping labels", progress)[0].result()
        self._count = int(database.execute("SELECT count(*) FROM objects").fetchall()[0][0])
        self._get_page = lru_cache(64)(self._read_page)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> ObjectItem:  # type: ignore[override]
        if not 0 <= index < self._count:
            raise IndexError(index)
        item = self._get_page(index // PAGE_ROWS)[index % PAGE_ROWS]
        return item._replace(status_counts=self._updated_status_counts.get(index, item.status_counts))

    def read_labels(self, index: int) -> list[ObjectLabel]:
        """Return the labels of the object at `index` in time order, each with its current status."""
        query = (
            f"SELECT {', '.join(MEMBER_COLUMNS)} FROM members WHERE object_index = {index:d} ORDER BY rowid"
        )
        members = list(map(decode_member, fetch_rows(self._database, query)))
        verdicts = self.project.verdicts.get_active_verdicts(list({member.label.frame for member in members}))
        return [
            member._replace(status=apply_verdicts(member.label, verdicts.get(member.label.id, ())).status)
            for member in members
        ]

    def read_representative_frame(self, index: int) -> list[ObjectLabel]:
        """Return the labels of the object at `index` in the frame of its `ObjectItem.label_id`."""
        query = (
            f"SELECT {', '.join(MEMBER_COLUMNS)} FROM members WHERE object_index = {index:d} AND frame = ?"
        )
        rows = fetch_rows(self._database, query, parse_label_frame_id(self[index].label_id))
        return list(map(decode_member, rows))

    def find_index(self, label_id: str) -> int | None:
        """Return the index of the object that has the label `label_id`, or None if there is none."""
        return next(iter(self._find_indices([label_id])), None)

    def find_track_index(self, track_id: str, time_s: float) -> int | None:
        """Return the index of the object that has the label of `track_id` closest to `time_s`, or None."""
        query = "SELECT arg_min(object_index, abs(time_s - ?)) FROM members WHERE object_name = ?"
        ((index,),) = fetch_rows(self._database, query, time_s, track_id)
        return None if index is None else int(index)

    def load_new_verdicts(self, max_event_count: int) -> bool:
        """Update the items' `status_counts` from the events that were logged since the last call.

        Return False if the queue must be ranked again instead: after a split or a merge, or if there are more
        than `max_event_count` such events.
        """
        log = self.project.verdicts
        with self._update_lock:
            sequence_numbers = range(self._loaded_event_count + 1, log.count_events() + 1)
            if len(sequence_numbers) > max_event_count:
                return False
            label_ids = {event.label_id for event in LazyEventSequence(log, sequence_numbers)}
            if any(map(parse_group_event_id, label_ids)):
                return False
            for index in self._find_indices(label_ids):
                self._updated_status_counts[index] = Counter(
                    member.status for member in self.read_labels(index)
                )
            self._loaded_event_count += len(sequence_numbers)
        return True

    def write_table(self, output_path: Path, progress: Progress = ignore_progress) -> None:
        """Save the queue as CSV or Parquet, with a row per object and empty columns for the reviewer.

        Each object's labels are saved in the project under its id, so the sheet imports with any settings.
        """
        check_safe_to_overwrite(output_path)
        database = self._database
        database.execute(
            f"""CREATE OR REPLACE TABLE object_ids AS
            SELECT object_index,
                printf('{OBJECT_SOURCE}:%016x', bit_xor(hash({", ".join(MEMBER_COLUMNS)}))) AS object_id
            FROM members GROUP BY 1"""
        )
        key = compute_digest(database.execute("SELECT bit_xor(hash(object_id)) FROM object_ids").fetchall())
        with atomic_write(get_members_directory(self.project) / f"{key}.parquet") as temporary_path:
            database.execute(
                f"""COPY (
                    SELECT object_id, {", ".join(MEMBER_COLUMNS)}
                    FROM members JOIN object_ids USING (object_index)
                ) TO {to_sql_literal(temporary_path)} (KV_METADATA {{format: '{MEMBERS_FORMAT}'}})"""
            )
        query = """SELECT object_id AS id, scene, camera, name AS track, object_class AS class,
                split_part(label_id, ':', 2) AS frame, round(range_m, 1) AS range_m, label_count AS labels,
                outlier_count AS outliers, round(expected_wrong, 2) AS expected_wrong, reason AS why,
                round(start_s, 2) AS start_s, round(end_s, 2) AS end_s,
                NULL::VARCHAR AS verdict, NULL::VARCHAR AS apply_to, NULL::VARCHAR AS value_from
            FROM objects JOIN object_ids USING (object_index) ORDER BY object_index"""
        with atomic_write(output_path) as temporary_path:
            write_table(database, query, temporary_path, progress)

    def _find_indices(self, label_ids: Iterable[str]) -> list[int]:
        query = """SELECT DISTINCT object_index FROM members
            WHERE id IN (SELECT unnest(string_split(?, chr(10))))"""
        return [index for (index,) in fetch_rows(self._database, query, "\n".join(label_ids))]

    def _read_page(self, page_index: int) -> list[ObjectItem]:
        first_index = page_index * PAGE_ROWS
        query = f"""SELECT {", ".join(ObjectItem._fields)} FROM objects
            WHERE object_index BETWEEN {first_index} AND {first_index + PAGE_ROWS - 1}
            ORDER BY object_index"""
        return [ObjectItem(*row) for row in fetch_rows(self._database, query)]


def read_track_labels(
    project: Project, settings: LabelSettings, scene: Scene, track_id: str, time_s: float, progress: Progress
) -> list[ObjectLabel]:
    """Return the labels of the object that the track `track_id` of `scene` belongs to at `time_s`."""
    signal_store = compute_error_signals(project.dataset, project.cache, settings, progress, [scene])
    queue_filter = QueueFilter(verdict=None, needs_image=False)
    queue = ObjectQueue(project, signal_store, queue_filter, progress, pool_background=False)
    if (index := queue.find_track_index(track_id, time_s)) is None:
        raise UserError("This object has no kept label on this camera, so there is nothing to review.")
    return queue.read_labels(index)


def get_members_directory(project: Project) -> Path:
    """Return the directory that holds the labels of the objects in every sheet that the project wrote."""
    return project.folder / "sheets" / "objects"


def decode_member(row: Sequence[Any]) -> ObjectLabel:
    """Convert a row of `MEMBER_COLUMNS` to an `ObjectLabel`."""
    return ObjectLabel(Label(*row[: len(LABEL_COLUMNS)]), *row[len(LABEL_COLUMNS) :])


def _load_groups(database: Connection, project: Project) -> None:
    """Create the table `label_groups`, with the group that a split or a merge last gave each label."""
    rows = (
        {"id": parse_group_event_id(event_id), "group_id": events[-1].answer}
        for event_id, events in project.verdicts.get_source_verdicts(GROUP_SOURCE).items()
    )
    load_rows(database, "label_groups", {"id": "VARCHAR", "group_id": "VARCHAR"}, rows)


def _build_grouping_sql(match_sql: str, *, pool_background: bool) -> str:
    """Return SQL that replaces the table `items` with `objects` and `members`, both in ranking order.

    `match_sql` is the condition on a row of `items` for which its object is listed.
    """
    track_key = "scene, camera, object_name"
    reason_scores = ", ".join(f"sum({name}_score * weight)" for name in REASONS)
    class_names = [name or "" for name in CLASS_NAMES]
    return f"""
        CREATE VIEW scored_items AS
        SELECT *, ({match_sql}) AS is_match, suspicion >= {LIKELY_WRONG_SUSPICION}
                OR coalesce(abs(radial_ground_mps - track_radial_mps) > {VELOCITY_TOLERANCE_MPS}, false)
                AS is_outlier,
            coalesce({class_names}[occluder_class::INT + 1], object_class) AS seen_class,
            if(seen_class IS NULL, '{UNTRACKED}', coalesce(occluder_track::BIGINT::VARCHAR, track))
                AS object_name
        FROM items WHERE time_s IS NOT NULL;

        -- A label that was not listed during a split or a merge joins its track's nearest earlier group.
        CREATE TABLE inherited_groups AS
        SELECT id, coalesce(
                last_value(group_id IGNORE NULLS) OVER track_order,
                first_value(group_id IGNORE NULLS) OVER (
                    track_order ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING)) AS group_id
        FROM scored_items SEMI JOIN (FROM scored_items JOIN label_groups USING (id)) USING ({track_key})
            LEFT JOIN label_groups USING (id)
        WINDOW track_order AS (PARTITION BY {track_key} ORDER BY time_s, id);

        CREATE TABLE background_tracks AS
        SELECT {track_key}, true AS is_background FROM scored_items GROUP BY ALL
        HAVING {pool_background} AND bool_and(seen_class = 'static') AND NOT bool_or(is_outlier);

        CREATE VIEW keyed_items AS
        SELECT *, coalesce(group_id, if(is_background, '{BACKGROUND}', object_name)) AS object_key,
            if(is_match, suspicion, 0) AS weight
        FROM scored_items LEFT JOIN inherited_groups USING (id)
            LEFT JOIN background_tracks USING ({track_key});

        CREATE TABLE objects AS
        SELECT * EXCLUDE (reason_scores),
            if(list_max(reason_scores) >= {MIN_REASON_SCORE},
                {list(REASONS)}[list_position(reason_scores, list_max(reason_scores))], NULL) AS reason,
            row_number() OVER (ORDER BY expected_wrong DESC, label_count DESC, label_id) - 1 AS object_index
        FROM (
            SELECT scene, camera, object_key, [{reason_scores}] AS reason_scores,
                if(object_key = '{BACKGROUND}', object_key, arg_min(object_name, (time_s, id))) AS name,
                coalesce(arg_min(seen_class, (time_s, id)), '') AS object_class,
                count(group_id) > 0 AS is_regrouped,
                count(*) AS label_count, count_if(is_outlier)::BIGINT AS outlier_count,
                sum(weight * is_outlier::INT) AS expected_wrong,
                coalesce(median(depth_m) FILTER (NOT is_outlier), median(depth_m)) AS range_m,
                min(time_s) AS start_s, max(time_s) AS end_s, histogram(status) AS status_counts,
                arg_max(id, (is_match, is_outlier, has_image, -depth_m, id)) AS label_id
            FROM keyed_items GROUP BY scene, camera, object_key HAVING bool_or(is_match))
        ORDER BY object_index;

        CREATE TABLE members AS
        SELECT object_index, object_name, {", ".join(f"keyed_items.{name}" for name in MEMBER_COLUMNS)}
        FROM keyed_items JOIN objects USING (scene, camera, object_key) ORDER BY object_index, time_s, id;
        DROP TABLE items"""
