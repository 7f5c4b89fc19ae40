"""The SQLite schema of the verdict log, its migration, and the statements that append and reverse events."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec
from msgspec import structs

from dopplerlens.core.utils.documents import check_format_version
from dopplerlens.core.utils.errors import ProjectError
from dopplerlens.core.verdicts.schema import (
    DIRECT_SUFFIX,
    SheetOrigin,
    Verdict,
    get_active_verdicts,
    group_events_by_label,
    parse_label_frame_id,
    select_audit_events,
)

LOG_FORMAT = 2
EVENT_COLUMNS_SQL = ", ".join(Verdict.__struct_fields__)
EVENTS_BY_SEQUENCE_SQL = "json_each(?) CROSS JOIN events ON seq = value"  # preserves the list's order
_CACHE_SPILL_PAGES = 150_000  # 600 MB. A write blocks all readers once it spills a page to the file.
_FORMAT_1_SCHEMA = (
    """CREATE TABLE events (
        seq INTEGER PRIMARY KEY, frame TEXT NOT NULL, label_id TEXT NOT NULL, kind TEXT NOT NULL,
        judged_u REAL, judged_v REAL, judged_mps REAL, speed_mps REAL, motion TEXT,
        reason TEXT NOT NULL, note TEXT NOT NULL, audit INTEGER NOT NULL,
        uuid TEXT NOT NULL UNIQUE, batch TEXT NOT NULL, reviewer TEXT NOT NULL, time TEXT NOT NULL,
        replaces TEXT NOT NULL, reverses TEXT NOT NULL)""",
    "CREATE INDEX events_by_frame ON events (frame, label_id)",
    "CREATE TRIGGER no_update BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END",
    "CREATE TRIGGER no_delete BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END",
)
_FORMAT_2_COLUMNS = ("judged_answer", "judged_track", "answer")  # untyped, to preserve numeric values
_SQLITE_ERROR_MESSAGES = {
    "SQLITE_FULL": "the disk is full. Free some space and try again",
    "SQLITE_IOERR": "the disk failed or is full. Check it and try again",
    "SQLITE_READONLY": "it is read-only. Make the project directory writable, or work on a copy of it",
    "SQLITE_CANTOPEN": "it is read-only or inaccessible. Make the project directory writable",
    "SQLITE_BUSY": "another program has locked it. Try again",
    "SQLITE_NOTADB": "it is not a verdict log",
    "SQLITE_CORRUPT": "it is damaged. Restore it from a backup",
}


@contextmanager
def open_transaction(path: Path, busy_timeout_s: float, *, write: bool) -> Iterator[sqlite3.Connection]:
    """Yield a connection to the log at `path` in a transaction, and commit it on success.

    An SQLite error is raised as `ProjectError`.
    """
    try:
        # The rollback journal, unlike WAL, also works on network shares and in read-only directories.
        with closing(sqlite3.connect(path, timeout=busy_timeout_s, isolation_level=None)) as database:
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute(f"PRAGMA cache_spill = {_CACHE_SPILL_PAGES}")
            database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            check_format_version(path, version, LOG_FORMAT)
            for statement in (
                _build_migration_statements(version, write=write) if version < LOG_FORMAT else ()
            ):
                database.execute(statement)
            if write:
                # This index only speeds up undo, so it needs no new format version.
                database.execute("CREATE INDEX IF NOT EXISTS events_by_reviewer ON events (reviewer)")
            yield database
            database.execute("COMMIT")
    except sqlite3.Error as error:
        error_name = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        action = "Nothing was saved to" if write else "Cannot read"
        raise ProjectError(f"{action} {path}: {_SQLITE_ERROR_MESSAGES.get(error_name, error)}.") from error


def _build_migration_statements(version: int, *, write: bool) -> list[str]:
    """Return the SQL that migrates a log from format `version`.

    Without `write`, it only creates a temporary view, so that reading leaves the file unchanged.
    """
    if write:
        alter_statements = (f"ALTER TABLE events ADD COLUMN {name}" for name in _FORMAT_2_COLUMNS)
        return [
            *(_FORMAT_1_SCHEMA if version == 0 else ()),
            *alter_statements,
            f"PRAGMA user_version = {LOG_FORMAT}",
        ]
    missing_columns = _FORMAT_2_COLUMNS if version else ("seq", "frame", *Verdict.__struct_fields__)
    query_suffix = ", * FROM main.events" if version else " LIMIT 0"
    return [
        (
            "CREATE TEMP VIEW events AS SELECT "
            f"{', '.join(f'NULL AS {name}' for name in missing_columns)}{query_suffix}"
        )
    ]


def to_json_parameter(value: object) -> str:
    """Encode a list or mapping as a single query parameter for SQLite's `json_each`."""
    return msgspec.json.encode(value).decode()


def decode_events(rows: Iterable[Sequence[Any]]) -> list[Verdict]:
    """Convert rows of `EVENT_COLUMNS_SQL` to `Verdict` objects. Column 9, `audit`, is an integer."""
    return [Verdict(*row[:9], bool(row[9]), *row[10:]) for row in rows]  # type: ignore[call-arg]


def insert_events(database: sqlite3.Connection, events: Iterable[Verdict]) -> int:
    """Insert the `events` whose UUID is not yet in the log, and return their count."""
    placeholders = ", ".join("?" * (len(Verdict.__struct_fields__) + 1))
    rows = ((parse_label_frame_id(event.label_id), *structs.astuple(event)) for event in events)
    statement = (
        f"INSERT INTO events (frame, {EVENT_COLUMNS_SQL}) VALUES ({placeholders}) "
        "ON CONFLICT (uuid) DO NOTHING"
    )
    return database.executemany(statement, rows).rowcount


def append_batch(
    database: sqlite3.Connection,
    chunks: Iterable[Sequence[Verdict]],
    reviewer: str,
    *,
    overrule_others: bool,
    sheet: SheetOrigin | None = None,
) -> Iterator[list[Verdict]]:
    """Append `chunks` as one batch, and yield each chunk as stored.

    Each verdict replaces the active verdicts of `reviewer` on its label and, with `overrule_others`, those of
    other reviewers. A verdict recorded after the import of `sheet` began is never replaced.
    """
    (last_sequence,) = database.execute("SELECT coalesce(max(seq), 0) FROM events").fetchone()
    batch, timestamp, uuid_prefix = _create_batch_metadata()
    batch += sheet.batch_suffix if sheet else DIRECT_SUFFIX
    uuid_counter = count()
    query = f"""SELECT {EVENT_COLUMNS_SQL} FROM json_each(?)
        CROSS JOIN events ON frame = value AND label_id = key
        WHERE seq <= ? ORDER BY seq"""
    for verdicts in chunks:
        frame_by_label = (
            {verdict.label_id: parse_label_frame_id(verdict.label_id) for verdict in verdicts}
            if last_sequence
            else {}
        )
        histories = group_events_by_label(
            decode_events(database.execute(query, (to_json_parameter(frame_by_label), last_sequence)))
        )
        stored_verdicts = []
        for verdict in verdicts:
            replaces = verdict.replaces.split()
            if events := histories.get(verdict.label_id):
                active_verdicts = get_active_verdicts(
                    select_audit_events(events, reviewer) if verdict.audit else events
                )
                replaces += [
                    previous.uuid
                    for previous in active_verdicts
                    if (overrule_others or previous.reviewer == reviewer)
                    and not (sheet and sheet.is_older_than(previous))
                ]
            uuid = f"{uuid_prefix}{next(uuid_counter):08x}"
            stored_verdicts.append(
                structs.replace(
                    verdict,
                    uuid=uuid,
                    batch=batch,
                    reviewer=reviewer,
                    time=timestamp,
                    replaces=" ".join(replaces),
                )
            )
        insert_events(database, stored_verdicts)
        yield stored_verdicts


def find_last_batch(
    database: sqlite3.Connection, reviewer: str, *, undo: bool, audit_only: bool
) -> list[int]:
    """Return the sequence numbers of the events that an undo or redo would reverse, newest first."""
    query = """SELECT seq, uuid, batch, kind = 'undo', reverses, reason = 'redo', audit
        FROM events WHERE reviewer = ? ORDER BY seq DESC"""
    reversed_uuids: set[str] = set()
    sequence_numbers = []
    target_batch = None
    for sequence_number, uuid, batch, is_undo, reverses, is_redo, audit in database.execute(
        query, (reviewer,)
    ):
        if target_batch not in (None, batch):
            break
        if uuid in reversed_uuids:
            reversed_uuids.remove(uuid)
            continue
        if is_undo:
            reversed_uuids.add(reverses)
            if undo or is_redo:
                continue
        elif not undo:
            break
        target_batch = batch
        if audit or not audit_only:
            sequence_numbers.append(sequence_number)
    return sequence_numbers


def append_undo_events(
    database: sqlite3.Connection, sequence_numbers: list[int], reviewer: str, *, undo: bool
) -> None:
    """Append an event that reverses each event in `sequence_numbers`."""
    batch, timestamp, uuid_prefix = _create_batch_metadata()
    database.execute(
        f"""INSERT INTO events
            (frame, label_id, kind, reason, note, audit, uuid, batch, reviewer, time, replaces, reverses)
        SELECT frame, label_id, 'undo', ?, '', audit, ? || printf('%08x', key), ?, ?, ?, '', uuid
        FROM {EVENTS_BY_SEQUENCE_SQL}""",
        (
            "" if undo else "redo",
            uuid_prefix,
            batch,
            reviewer,
            timestamp,
            to_json_parameter(sequence_numbers),
        ),
    )


def _create_batch_metadata() -> tuple[str, str, str]:
    """Return a new batch's id, its timestamp, and a random prefix for its events' UUIDs.

    The UUIDs are the prefix plus a counter, since fully random ones would each write a different index page.
    """
    return uuid4().hex, datetime.now(UTC).isoformat(), uuid4().hex[:24]
