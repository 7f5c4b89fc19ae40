"""The append-only verdict log, stored in SQLite. A write returns only once it is on disk.

Each write appends one batch: new verdicts, or events that reverse a reviewer's last batch.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, overload

from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.verdicts.log_storage import (
    EVENT_COLUMNS_SQL,
    EVENTS_BY_SEQUENCE_SQL,
    append_batch,
    append_undo_events,
    decode_events,
    find_last_batch,
    insert_events,
    open_transaction,
    to_json_parameter,
)
from dopplerlens.core.verdicts.schema import (
    SheetOrigin,
    Verdict,
    group_active_verdicts,
    parse_group_event_id,
)

_BUSY_TIMEOUT_S = 3
_EVENTS_PER_BATCH = 10_000
_UUIDS_PER_BATCH = 200_000


@dataclass(frozen=True)
class VerdictLog:
    """A reviewer's handle to the verdict log at `path`.

    Each call opens its own connection, so threads and processes can share a log. A reader blocks writers, so
    a long log is read in batches. An event's sequence number never changes.
    """

    path: Path
    reviewer: str

    def record(self, verdicts: Iterable[Verdict], *, overrule_others: bool = True) -> list[Verdict]:
        """Append `verdicts` atomically as one batch, and return them as stored.

        A verdict replaces only the verdicts that were visible to its reviewer. It may conflict with others.
        """
        with self._open_transaction(write=True) as database:
            chunks = append_batch(
                database, batched(verdicts, _EVENTS_PER_BATCH), self.reviewer, overrule_others=overrule_others
            )
            return list(chain.from_iterable(chunks))

    def record_sheet(self, verdicts: Iterable[Verdict], sheet: SheetOrigin | None = None) -> int:
        """Append `verdicts` atomically as one batch, and return how many replace an earlier one.

        A sheet does not show other reviewers' verdicts, so it cannot replace them.
        """
        with self._open_transaction(write=True) as database:
            chunks = append_batch(
                database,
                batched(verdicts, _EVENTS_PER_BATCH),
                self.reviewer,
                overrule_others=False,
                sheet=sheet,
            )
            return sum(bool(stored.replaces) for chunk in chunks for stored in chunk)

    def merge_events(self, events: Iterable[Verdict]) -> int:
        """Append the `events` of another log that this one lacks, and return their count."""
        with self._open_transaction(write=True) as database:
            return insert_events(database, events)

    def undo_batch(self, *, audit_only: bool = False) -> "LazyEventSequence":
        """Reverse this reviewer's last batch that is not already undone, and return its verdicts.

        This takes seconds for a large import, so the GUI calls it on a worker thread.
        """
        return self._undo_or_redo(undo=True, audit_only=audit_only)

    def redo_batch(self, *, audit_only: bool = False) -> "LazyEventSequence":
        """Reverse this reviewer's last undo, unless they have recorded a verdict since."""
        return self._undo_or_redo(undo=False, audit_only=audit_only)

    def read_events(self, frames: Sequence[str] | None = None) -> list[Verdict]:
        """Return the events of `frames`, or all events if it is None, oldest first."""
        if frames is None:
            return list(self.get_all_events())
        query = (
            f"SELECT {EVENT_COLUMNS_SQL} FROM events WHERE frame IN (SELECT value FROM json_each(?)) "
            "ORDER BY seq"
        )
        return decode_events(self._fetch_rows(query, to_json_parameter(list(frames))))

    def get_all_events(self) -> "LazyEventSequence":
        return LazyEventSequence(self, range(1, self.count_events() + 1))

    def get_active_verdicts(self, frames: Sequence[str] | None = None) -> dict[str, tuple[Verdict, ...]]:
        """Return the active verdicts of `frames`, or of all frames, by label id."""
        return group_active_verdicts(self.read_events(frames))

    def get_source_verdicts(self, source: str) -> dict[str, tuple[Verdict, ...]]:
        """Return the active verdicts by label id for one `source`, such as `ego`, reading no others."""
        query = "SELECT seq FROM events WHERE label_id GLOB ?"  # an index-only scan
        return group_active_verdicts(
            LazyEventSequence(self, sorted(seq for (seq,) in self._fetch_rows(query, f"{source}:*")))
        )

    def iter_multi_event_histories(self) -> Iterator[list[Verdict]]:
        """Yield the history of each label with several events, which covers all conflicts and agreements."""
        histories = (history for _, history in self.iter_changed_histories(0, self.count_events()))
        return (history for history in histories if not parse_group_event_id(history[0].label_id))

    def iter_changed_histories(
        self, after_sequence: int, last_sequence: int
    ) -> Iterator[tuple[list[int], list[Verdict]]]:
        """Yield the sequence numbers and events of each label with several events up to `last_sequence`.

        Only labels whose latest such event follows `after_sequence` are included.
        """
        query = """SELECT group_concat(seq) FROM events
            WHERE frame IN (SELECT value FROM json_each(?)) AND seq <= ?
            GROUP BY frame, label_id HAVING count(*) > 1 AND max(seq) > ?"""
        for frames in _group_frames_into_batches(self.count_events_by_frame(after_sequence)):
            rows = self._fetch_rows(query, to_json_parameter(frames), last_sequence, after_sequence)
            groups = [sorted(map(int, sequence_numbers.split(","))) for (sequence_numbers,) in rows]
            events = iter(LazyEventSequence(self, list(chain.from_iterable(groups))))
            yield from (
                (sequence_numbers, list(islice(events, len(sequence_numbers)))) for sequence_numbers in groups
            )

    def iter_column_batches(self, columns: str, sequence_numbers: Iterable[int]) -> Iterator[list[Any]]:
        """Yield batches of rows with the SQL `columns` of the events in `sequence_numbers`."""
        for batch in batched(sequence_numbers, _EVENTS_PER_BATCH):
            yield self._fetch_rows(
                f"SELECT {columns} FROM {EVENTS_BY_SEQUENCE_SQL}", to_json_parameter(batch)
            )

    def compute_fingerprint(self, last_sequence: int) -> str:
        """Hash the event UUIDs up to `last_sequence`, to detect a log that was restored from a backup."""
        query = "SELECT group_concat(uuid) FROM events WHERE seq > ?1 AND seq <= min(?1 + ?2, ?3)"
        starts = range(0, last_sequence, _UUIDS_PER_BATCH)
        return compute_digest(
            [
                compute_digest(self._fetch_rows(query, start, _UUIDS_PER_BATCH, last_sequence))
                for start in starts
            ]
        )

    def has_several_reviewers(self) -> bool:
        query = "SELECT (SELECT min(reviewer) FROM events) < (SELECT max(reviewer) FROM events)"
        return any(has_several for (has_several,) in self._fetch_rows(query))

    def count_events(self) -> int:
        return sum(count for (count,) in self._fetch_rows("SELECT coalesce(max(seq), 0) FROM events"))

    def count_events_by_frame(self, after_sequence: int = 0) -> dict[str, int]:
        """Return the number of events after `after_sequence` for each frame."""
        # The unary plus stops SQLite from scanning the entire frame index for a few new events.
        frame_sql = "+frame" if after_sequence else "frame"
        return dict(
            self._fetch_rows(
                f"SELECT frame, count(*) FROM events WHERE seq > ? GROUP BY {frame_sql}", after_sequence
            )
        )

    def iter_event_batches(self, counts: Mapping[str, int]) -> Iterator[list[Verdict]]:
        """Yield the events of the frames in `counts`, in batches of whole frames, to bound memory use."""
        return map(self.read_events, _group_frames_into_batches(counts))

    def get_revision(self) -> tuple[int, int]:
        """Return a value that changes when any process writes, without waiting on its lock."""
        try:
            file_stat = self.path.stat()
        except OSError:
            return 0, 0
        return file_stat.st_mtime_ns, file_stat.st_size

    def _open_transaction(self, *, write: bool) -> AbstractContextManager[sqlite3.Connection]:
        return open_transaction(self.path, _BUSY_TIMEOUT_S, write=write)

    def _fetch_rows(self, query: str, *values: object) -> list[Any]:
        if not self.path.exists():
            return []
        with self._open_transaction(write=False) as database:
            return database.execute(query, values).fetchall()

    def _undo_or_redo(self, *, undo: bool, audit_only: bool) -> "LazyEventSequence":
        with self._open_transaction(write=True) as database:
            sequence_numbers = find_last_batch(database, self.reviewer, undo=undo, audit_only=audit_only)
            append_undo_events(database, sequence_numbers, self.reviewer, undo=undo)
        return LazyEventSequence(self, sequence_numbers[::-1])


@dataclass(frozen=True)
class LazyEventSequence(Sequence[Verdict]):
    """A lazily loaded sequence of log events. One import can add millions."""

    log: VerdictLog
    sequence_numbers: Sequence[int]

    def __len__(self) -> int:
        return len(self.sequence_numbers)

    @overload
    def __getitem__(self, index: int) -> Verdict: ...

    @overload
    def __getitem__(self, index: slice) -> list[Verdict]: ...

    def __getitem__(self, index: int | slice) -> Verdict | list[Verdict]:
        if isinstance(index, slice):
            return list(LazyEventSequence(self.log, self.sequence_numbers[index]))
        return next(iter(LazyEventSequence(self.log, [self.sequence_numbers[index]])))

    def __iter__(self) -> Iterator[Verdict]:
        return chain.from_iterable(
            map(decode_events, self.log.iter_column_batches(EVENT_COLUMNS_SQL, self.sequence_numbers))
        )


def _group_frames_into_batches(counts: Mapping[str, int]) -> Iterator[list[str]]:
    """Yield lists of frame ids, each with about `_EVENTS_PER_BATCH` events according to `counts`."""
    frames = []
    batch_event_count = 0
    for frame, event_count in counts.items():
        frames.append(frame)
        if (batch_event_count := batch_event_count + event_count) >= _EVENTS_PER_BATCH:
            yield frames
            frames = []
            batch_event_count = 0
    if frames:
        yield frames
