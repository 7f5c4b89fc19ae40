"""Application of verdicts to pixel labels: per frame in Python, and per `LabelStore` in DuckDB.

Reading a million verdicts from the log takes seconds. The log is append-only, so the active verdicts of its
older events are cached as a Parquet snapshot.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Frame, Scene
from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.labels.records import LABEL_COLUMNS, Label, LabelId, Labels, make_ego_label
from dopplerlens.core.scenes.labels import SCENE_SOURCE
from dopplerlens.core.utils.database import (
    Connection,
    build_parquet_source,
    enable_disk_spilling,
    fetch_rows,
    load_rows,
    to_sql_literal,
)
from dopplerlens.core.utils.errors import DatasetError, UserError
from dopplerlens.core.utils.files import compute_digest, get_or_build_cache_entry
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.schema import (
    GROUP_SOURCE,
    STATUS_BY_KIND,
    ReviewedLabel,
    Verdict,
    apply_verdicts,
    get_active_verdicts,
    get_reviewed_ego_speed,
    is_stale,
    make_added_label,
    parse_label_frame_id,
)

_SNAPSHOT_FORMAT = 3  # increment when the columns or the definition of an active verdict change
_EVENTS_PER_SNAPSHOT = 50_000
# Maps each text column to its SQL expression in the log.
_TEXT_COLUMNS = {"id": "label_id", "kind": "kind", "verdict_motion": "coalesce(motion, '')"}
_TEXT_COLUMNS |= {"reviewer": "reviewer", "note": "note", "reject_reason": "reason"}
_NUMERIC_COLUMNS = {"seq": "BIGINT"} | dict.fromkeys(
    ("judged_u", "judged_v", "judged_mps", "speed_mps"), "DOUBLE"
)

# Most verdicts are simple: the only active one on an unchanged label, and modifying none of its values.
# Their status follows from their kind in SQL, which avoids a call of `apply_verdicts` per label.
_IS_SIMPLE_SQL = """origin = 'store' AND NOT has_several AND kind <> 'correct'
    AND judged_u = u AND judged_v = v AND judged_mps = radial_ground_mps
    AND (kind <> 'accept' OR kept AND verdict_motion = coalesce(motion, ''))"""
_STATUS_CASES_SQL = " ".join(
    f"WHEN {to_sql_literal(kind)} THEN {to_sql_literal(status)}" for kind, status in STATUS_BY_KIND.items()
)
_STATUS_SQL = f"CASE kind {_STATUS_CASES_SQL} END"
_VALUE_COLUMNS = (
    "radial_relative_mps",
    "radial_ground_mps",
    "motion",
    "motion_basis",
    "ego_speed_mps",
    "object_class",
    "velocity_x_mps",
    "velocity_y_mps",
)

ActiveVerdicts = Mapping[str, Sequence[Verdict]]
REVIEW_COLUMNS = dict.fromkeys(("verdict", "reviewer", "note"), "VARCHAR")


def attach_active_verdicts(database: Connection, log: VerdictLog, cache_directory: Path) -> None:
    """Create the view `active_verdicts`, with one row per active verdict on a pixel or ego-speed label.

    `first_seq` is the sequence number of the label's first event, and `has_several` is true if the label has
    more than one active verdict.
    """
    last_sequence = log.count_events()
    after_sequence = 0
    snapshot_sql = ""
    if cached_count := last_sequence - last_sequence % _EVENTS_PER_SNAPSHOT:

        def build_snapshot(output_directory: Path) -> None:
            _load_event_range(database, log, 0, cached_count)
            path_sql = to_sql_literal(output_directory / "active_verdicts.parquet")
            database.execute(f"COPY new_verdicts TO {path_sql} (COMPRESSION lz4)")

        key = compute_digest((_SNAPSHOT_FORMAT, log.compute_fingerprint(cached_count)))
        with suppress(UserError):  # as in a read-only project
            snapshot = build_parquet_source(
                get_or_build_cache_entry(cache_directory / "active_verdicts", key, build_snapshot),
                "active_verdicts",
            )
            after_sequence = cached_count
            snapshot_sql = f"UNION ALL FROM {snapshot} ANTI JOIN updated_labels USING (first_seq)"
    _load_event_range(database, log, after_sequence, last_sequence)
    database.execute(f"CREATE OR REPLACE VIEW active_verdicts AS FROM new_verdicts {snapshot_sql}")


def _load_event_range(database: Connection, log: VerdictLog, after_sequence: int, last_sequence: int) -> None:
    """Create `new_verdicts` and `updated_labels` for events in (`after_sequence`, `last_sequence`].

    `new_verdicts` holds the active verdicts of the labels with an event in that range. `updated_labels`
    holds the first sequence number of each such label that has several events.
    """
    # Both arrays are indexed by sequence number.
    first_sequences = np.arange(last_sequence + 1)
    has_several = np.zeros(last_sequence + 1, bool)
    updated_sequences = []
    first_sequences[: after_sequence + 1] = 0  # 0 marks an event that is not loaded
    for sequence_numbers, history in log.iter_changed_histories(after_sequence, last_sequence):
        active_verdicts = get_active_verdicts(history)
        updated_sequences.append(sequence_numbers[0])
        for sequence_number, event in zip(sequence_numbers, history, strict=True):
            first_sequences[sequence_number] = sequence_numbers[0] if event in active_verdicts else 0
            has_several[sequence_number] = len(active_verdicts) > 1
    columns = [*(f"{name} VARCHAR" for name in _TEXT_COLUMNS), *map(" ".join, _NUMERIC_COLUMNS.items())]
    database.register("batch", {"first_seq": np.array(updated_sequences, int)})
    database.execute(
        f"""CREATE OR REPLACE TABLE updated_labels AS FROM batch;
        CREATE OR REPLACE TABLE new_verdicts ({", ".join(columns)}, first_seq BIGINT, has_several BOOLEAN)"""
    )
    insert_sql = f"""INSERT INTO new_verdicts FROM batch WHERE kind <> 'undo'
        AND NOT starts_with(id, '{SCENE_SOURCE}:') AND NOT starts_with(id, '{GROUP_SOURCE}:')"""
    for rows in log.iter_column_batches(
        ", ".join([*_TEXT_COLUMNS.values(), *_NUMERIC_COLUMNS]), map(int, first_sequences.nonzero()[0])
    ):
        values = zip((*_TEXT_COLUMNS, *_NUMERIC_COLUMNS), zip(*rows, strict=True), strict=True)
        batch = {
            name: np.array(column_values, object if name in _TEXT_COLUMNS else float)
            for name, column_values in values
        }
        batch_sequences = batch["seq"].astype(int)
        database.register(
            "batch",
            batch
            | {"first_seq": first_sequences[batch_sequences], "has_several": has_several[batch_sequences]},
        )
        database.execute(insert_sql)
    database.unregister("batch")


def attach_judged_labels(database: Connection, dataset: Dataset, store: LabelStore, log: VerdictLog) -> int:
    """Create the table `judged`, of automatic labels, and the view `outcomes`, with verdicts applied.

    Both have `verdict`, which is the status, and `origin`: `store`, `added`, `ego`, or `orphaned` for a stale
    label that is no longer in the image, as after a calibration change. `first_seq` is the review order.

    Return the number of judged labels whose scene, sensor or source is not in `store`.
    """
    attach_active_verdicts(database, log, store.directory.parents[1])
    # The casts give the columns their types even if the store is empty.
    typed_columns = ", ".join(f"{name}::{sql_type} AS {name}" for name, sql_type in LABEL_COLUMNS.items())
    store_query = f"SELECT {typed_columns}, 'store' AS origin FROM {store.table}"
    database.execute(f"CREATE OR REPLACE TABLE judged AS {_build_verdict_join(store_query)}")
    _load_unmatched_labels(database, dataset, store)
    database.execute(f"INSERT INTO judged BY NAME {_build_verdict_join('FROM unmatched')}")
    _apply_remaining_verdicts(database)
    expressions = {
        name: f"if(computed_outcomes.seq IS NULL, judged.{name}, computed_outcomes.{name})"
        for name in _VALUE_COLUMNS
    }
    expressions |= {"kept": "verdict IN ('accepted', 'corrected')"}
    expressions |= {"reason": f"if({expressions['kept']}, NULL, verdict)"}
    database.execute(
        f"""CREATE OR REPLACE VIEW outcomes AS
        SELECT {", ".join(f"{expressions.get(name, name)} AS {name}" for name in LABEL_COLUMNS)},
            verdict, reviewer, note, origin, first_seq
        FROM judged LEFT JOIN computed_outcomes ON computed_outcomes.seq = judged.seq"""
    )
    count_query = (
        "SELECT (SELECT count(DISTINCT first_seq) FROM active_verdicts) - (SELECT count(*) FROM judged)"
    )
    ((uncovered_count,),) = database.execute(count_query).fetchall()
    database.execute("DROP VIEW active_verdicts; DROP TABLE new_verdicts; DROP TABLE unmatched")
    return int(uncovered_count)


def find_scenes_with_frames(dataset: Dataset, frame_ids: Iterable[str]) -> set[Scene]:
    """Return the scenes that contain any of `frame_ids`, ignoring unknown ids."""
    scenes = set()
    for frame_id in frame_ids:
        with suppress(DatasetError):  # the frame may no longer be in the dataset
            scenes.add(dataset.find_frame(frame_id)[0])
    return scenes


def iter_ego_labels(dataset: Dataset, store: LabelStore, frame_ids: set[str]) -> Iterator[Label]:
    """Yield the ego-speed label of each frame in `frame_ids` that `store` covers."""
    scenes = find_scenes_with_frames(dataset, frame_ids)
    for scene_data in dataset.drives([scene for scene in store.scenes if scene in scenes], (), boxes=False):
        yield from (make_ego_label(frame) for frame in scene_data.frames if frame.id in frame_ids)


def _build_verdict_join(label_query: str) -> str:
    """Return SQL that joins `label_query` to the active verdicts; only simple verdicts get a status."""
    return f"""
        SELECT labels.*, if({_IS_SIMPLE_SQL}, {_STATUS_SQL}, NULL) AS verdict, speed_mps,
            nullif(verdict_motion, '') AS verdict_motion, reviewer, nullif(note, '') AS note, seq, first_seq
        FROM ({label_query}) AS labels JOIN active_verdicts USING (id)"""


def _load_unmatched_labels(database: Connection, dataset: Dataset, store: LabelStore) -> None:
    """Create the table `unmatched`: judged labels of the store's frames and sensors that its table lacks."""
    settings = store.settings
    cameras = settings.resolve_cameras(dataset)
    radars = (f"{camera}:{radar}" for camera in cameras for radar in settings.resolve_radars(dataset, camera))
    database.execute(
        "CREATE OR REPLACE TABLE unmatched AS FROM active_verdicts ANTI JOIN judged USING (first_seq)"
    )
    database.execute(
        """CREATE OR REPLACE TABLE unmatched AS
        SELECT id, split_part(id, ':', 1) AS source, split_part(id, ':', 2) AS frame,
            split_part(id, ':', 3) AS camera, judged_u AS u, judged_v AS v
        FROM unmatched
        WHERE source = 'ego' OR source IN ('manual', ?) AND list_contains(?, camera)
            AND (source <> 'radar' OR list_contains(?, regexp_extract(id, '^[^:]*:[^:]*:(.*):', 1)))
        QUALIFY seq = max(seq) OVER (PARTITION BY first_seq)""",
        [settings.source, list(cameras), list(radars)],
    )
    frame_ids = {
        frame_id for (frame_id,) in database.execute("SELECT DISTINCT frame FROM unmatched").fetchall()
    }
    load_rows(database, "unmatched_frames", LABEL_COLUMNS, iter_ego_labels(dataset, store, frame_ids))
    database.execute(
        """CREATE OR REPLACE TABLE unmatched AS
        SELECT *, 'ego' AS origin FROM unmatched_frames SEMI JOIN unmatched USING (id)
        UNION ALL BY NAME
        SELECT unmatched.*, scene, ego_speed_mps, false AS kept,
            if(unmatched.source = 'manual', NULL, 'stale') AS reason,
            if(unmatched.source = 'manual', 'added', 'orphaned') AS origin
        FROM unmatched JOIN unmatched_frames USING (frame) WHERE unmatched.source <> 'ego';
        DROP TABLE unmatched_frames"""
    )


def _apply_remaining_verdicts(database: Connection) -> None:
    """Create the table `computed_outcomes` by calling `apply_verdicts` on the labels that have no status yet.

    Afterwards, `judged` has exactly one row per label.
    """
    columns = {"seq": "BIGINT", "status": "VARCHAR"} | {name: LABEL_COLUMNS[name] for name in _VALUE_COLUMNS}
    rows = fetch_rows(
        database,
        f"""SELECT remaining.first_seq, origin, seq, kind, judged_u, judged_v, judged_mps,
            remaining.speed_mps, remaining.verdict_motion,
            {", ".join(f"remaining.{name}" for name in LABEL_COLUMNS)}
        FROM active_verdicts JOIN (FROM judged WHERE verdict IS NULL) AS remaining USING (seq)
        ORDER BY remaining.first_seq, seq""",
    )
    load_rows(
        database,
        "computed_outcomes",
        columns,
        (_compute_outcome(list(label_rows)) for _, label_rows in groupby(rows, itemgetter(0))),
    )
    database.execute(
        """UPDATE judged SET verdict = status FROM computed_outcomes WHERE computed_outcomes.seq = judged.seq;
        DELETE FROM judged WHERE verdict IS NULL"""
    )


def _compute_outcome(rows: list[tuple[Any, ...]]) -> dict[str, object]:
    """Return one label's status and values, with the `seq` of its last verdict, preferring non-stale.

    Each row is (first_seq, origin, seq, the leading fields of a `Verdict`, the fields of the `Label`).
    """
    label = Label(*rows[0][-len(LABEL_COLUMNS) :])
    is_orphaned = rows[0][1] == "orphaned"
    verdicts = {row[2]: Verdict(label.id, *row[3 : -len(LABEL_COLUMNS)]) for row in rows}
    outcome = apply_verdicts(label, list(verdicts.values()))
    seq = max(verdicts, key=lambda seq: (not is_stale(verdicts[seq], label), seq))
    values = {name: getattr(label if is_orphaned else outcome.label, name) for name in _VALUE_COLUMNS}
    return values | {"seq": seq, "status": "stale" if is_orphaned else outcome.status}


def create_manual_label(frame: Frame, camera: str, u: float, v: float) -> Label:
    """Return an empty manual label at pixel (u, v). It is stored once a correction gives it values."""
    label_id = str(LabelId("manual", frame.id, camera, uuid4().hex))
    return Label(label_id, frame.scene, frame.id, camera, "manual", round(u, 1), round(v, 1), kept=False)


def review_ego(frame: Frame, verdicts: ActiveVerdicts) -> ReviewedLabel:
    """Return the ego-speed label of `frame`, with its verdicts applied."""
    label = make_ego_label(frame)
    return apply_verdicts(label, verdicts.get(label.id, ()))


def review_frame(labels: Labels, verdicts: ActiveVerdicts) -> list[ReviewedLabel]:
    """Return a frame's reviewed labels: the ego speed, then `labels` in order, then manual labels."""
    frame = labels.frame
    ego = review_ego(frame, verdicts)
    rows = labels.rows() + [
        make_added_label(label_verdicts[-1], frame.scene, None)
        for label_id, label_verdicts in verdicts.items()
        if LabelId.from_string(label_id)[:3] == ("manual", frame.id, labels.camera)
    ]
    speed_mps = get_reviewed_ego_speed(ego)
    has_manual_labels = len(rows) > len(labels.keys)
    if has_manual_labels or speed_mps != ego.automatic.ego_speed_mps:
        rows = [structs.replace(row, ego_speed_mps=speed_mps) for row in rows]
    return [ego, *(apply_verdicts(row, verdicts.get(row.id, ())) for row in rows)]


def attach_reviewed_labels(database: Connection, dataset: Dataset, store: LabelStore, log: VerdictLog) -> int:
    """Create the view `reviewed`, which is the table of `store` with verdicts applied.

    Also create the relations of `attach_judged_labels`, and return the number of judged labels that `store`
    does not cover.
    """
    with enable_disk_spilling(database, store.directory.parent):
        uncovered_count = attach_judged_labels(database, dataset, store, log)
    database.execute(
        f"""CREATE OR REPLACE TABLE ego_speeds AS
        SELECT frame, if(kept, ego_speed_mps, NULL) AS reviewed_mps FROM outcomes WHERE origin = 'ego';
        CREATE OR REPLACE VIEW reviewed AS
        SELECT labels.* REPLACE (if(ego_speeds.frame IS NULL, ego_speed_mps, reviewed_mps) AS ego_speed_mps)
        FROM (
            SELECT {", ".join(LABEL_COLUMNS)}, 'unreviewed' AS verdict, NULL AS reviewer, NULL AS note
            FROM {store.table} ANTI JOIN judged USING (id)
            UNION ALL
            SELECT {", ".join(LABEL_COLUMNS | REVIEW_COLUMNS)}
            FROM outcomes WHERE origin IN ('store', 'added')
        ) AS labels LEFT JOIN ego_speeds ON ego_speeds.frame = labels.frame"""
    )
    return uncovered_count


def find_ego_labels(database: Connection, dataset: Dataset, store: LabelStore, id_table: str) -> list[Label]:
    """Return the ego-speed labels whose ids are in `id_table`. A store holds only pixel labels."""
    rows = database.execute(f"SELECT DISTINCT id FROM {id_table} WHERE starts_with(id, 'ego:')").fetchall()
    return list(iter_ego_labels(dataset, store, {parse_label_frame_id(label_id) for (label_id,) in rows}))
