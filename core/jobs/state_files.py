"""The files through which a job, its supervisor and the GUI communicate: state, locks, metrics and log.

The files in `RUN/state` describe the latest attempt only. A run directory without them is a job that has not
been started.

A process is alive while it holds its lock. Unlike a pid, a lock cannot outlast a reboot. Testing a lock
acquires it briefly, so every test or acquisition is serialized by the directory's mutex. Some network file
systems keep locks local to a host, so other hosts also check the supervisor's heartbeat.
"""

import codecs
import math
import os
import platform
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
from filelock import BaseFileLock, FileLock, Timeout
from msgspec import Struct

from dopplerlens.core.utils.errors import is_disk_full
from dopplerlens.core.utils.files import replace_atomically

LOG_FILE = "log.txt"
METRICS_FILE = "metrics.jsonl"
HEARTBEAT_TIMEOUT_S = 120  # NFS may cache a file for 60 s, and clocks differ

TerminalState = Literal["finished", "stopped", "cancelled", "failed", "interrupted"]
Flag = Literal["stop", "cancel", "stopped-early", "out-of-time", "disk-full"]

Curves = dict[str, tuple[list[int], list[float]]]  # by name: steps, and the value at each


class Attempt(Struct, frozen=True):
    """One start of a job."""

    token: str  # a random id, which marks the attempt's processes, queue entry and Slurm job
    host: str  # where it was started
    booted_s: float  # that host's boot time, as a Unix timestamp
    in_slurm: bool
    heartbeat_s: float = 0.0  # the Unix time at which its supervisor last rewrote this record

    @property
    def has_remote_supervisor(self) -> bool:
        """Whether its supervisor was recently alive on another host, whose lock may not be visible here."""
        is_remote = self.host != platform.node() and not self.in_slurm
        return is_remote and abs(time.time() - self.heartbeat_s) < HEARTBEAT_TIMEOUT_S


class ProgressRecord(Struct, frozen=True):
    """A job's progress. It is absent until the job leaves the queue."""

    stage: str
    fraction: float = msgspec.field(name="done")  # of the stage, from 0 to 1
    seconds_left: float | None = None


class Failure(Struct, frozen=True):
    """The error that the job's process reported."""

    explanation: str


class Outcome(Struct, frozen=True):
    """The terminal state of an attempt."""

    state: TerminalState
    explanation: str = ""


class MetricsRecord(Struct, frozen=True):
    """A line of `metrics.jsonl`. JSON holds NaN as null."""

    step: int
    values: dict[str, float | None]


_STATE_FILES = {
    Attempt: "attempt.json",
    ProgressRecord: "advance.json",
    Failure: "failure.json",
    Outcome: "outcome.json",
}


def get_state_directory(run_directory: Path) -> Path:
    return run_directory / "state"


def get_lock_path(run_directory: Path) -> Path:
    return get_state_directory(run_directory) / "run.lock"


def _get_state_path[Record: (Attempt, ProgressRecord, Failure, Outcome)](
    run_directory: Path, record_type: type[Record]
) -> Path:
    return get_state_directory(run_directory) / _STATE_FILES[record_type]


def write_state[Record: (Attempt, ProgressRecord, Failure, Outcome)](
    run_directory: Path, record: Record
) -> None:
    """Write `record` to `run_directory/state` atomically."""
    path = _get_state_path(run_directory, type(record))
    temporary_path = path.with_suffix(f".{os.getpid()}")
    path.parent.mkdir(exist_ok=True)  # no parents: a deleted run directory must not be recreated
    try:
        temporary_path.write_bytes(msgspec.json.encode(record))
        replace_atomically(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def try_write_state[Record: (Attempt, ProgressRecord, Failure, Outcome)](
    run_directory: Path, record: Record
) -> None:
    """Write `record` to `run_directory/state`, ignoring `OSError`. A full disk sets the `disk-full` flag."""
    try:
        write_state(run_directory, record)
    except OSError as error:
        with suppress(OSError):
            if is_disk_full(error):
                set_flag(run_directory, "disk-full")


def read_state[Record: (Attempt, ProgressRecord, Failure, Outcome)](
    run_directory: Path, record_type: type[Record]
) -> Record | None:
    """Return the record of `record_type`, or None if its file is missing or unreadable."""
    with suppress(OSError, ValueError, msgspec.DecodeError):  # a power cut can leave an empty file
        return msgspec.json.decode(_get_state_path(run_directory, record_type).read_bytes(), type=record_type)
    return None


def set_flag(run_directory: Path, flag: Flag) -> None:
    """Create an empty file named `flag`, which succeeds even on a full disk."""
    get_state_directory(run_directory).mkdir(exist_ok=True)
    (get_state_directory(run_directory) / flag).touch()


def has_flag(run_directory: Path, flag: Flag) -> bool:
    return (get_state_directory(run_directory) / flag).exists()


def reset_state(run_directory: Path, attempt: Attempt) -> None:
    """Record `attempt` and delete the previous attempt's state. The caller must hold the run's lock."""
    write_state(run_directory, attempt)
    for path in get_state_directory(run_directory).iterdir():
        if path.suffix != ".lock" and path != _get_state_path(run_directory, Attempt):
            path.unlink()


def create_mutex(directory: Path) -> BaseFileLock:
    """Return the lock that serializes testing and acquiring the other locks in `directory`."""
    return FileLock(directory / "gate.lock", poll_interval=0.005)


def try_acquire_lock(path: Path) -> BaseFileLock | None:
    """Acquire and return the lock, or return None if it is held. The caller must hold the mutex."""
    lock = FileLock(path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    return lock


def is_lock_held(path: Path) -> bool:
    """Return whether the lock at `path` is held. The caller must hold the mutex."""
    if lock := try_acquire_lock(path):
        lock.release()
    return lock is None


@contextmanager
def check_lock(path: Path) -> Iterator[bool]:
    """Yield whether the lock at `path` is held. No process can acquire it until the block exits."""
    with ExitStack() as stack:
        try:
            stack.enter_context(create_mutex(path.parent))
            is_locked = is_lock_held(path)
        except OSError:  # a read-only directory, in which no job could run
            is_locked = False
        yield is_locked


class CurveReader:
    """An incremental reader of a job's `metrics.jsonl`."""

    def __init__(self, run_directory: Path) -> None:
        self._path = run_directory / METRICS_FILE
        self._offset = 0
        self._points: dict[str, list[tuple[int, float]]] = defaultdict(list)

    def read_curves(self) -> Curves:
        """Return the whole curves so far. A value that was not finite is NaN."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):  # still being written
                    break
                self._offset += len(line)
                with suppress(ValueError, msgspec.DecodeError):  # truncated when the job was killed
                    self._add_record(msgspec.json.decode(line, type=MetricsRecord))
        return {
            name: ([step for step, _ in points], [value for _, value in points])
            for name, points in self._points.items()
        }

    def _add_record(self, record: MetricsRecord) -> None:
        for name, value in record.values.items():
            points = self._points[name]
            while points and points[-1][0] >= record.step:  # a resumed job repeats steps
                points.pop()
            points.append((record.step, math.nan if value is None else value))


class LogReader:
    """An incremental reader of a job's `log.txt`."""

    def __init__(self, run_directory: Path, max_bytes: int = 2**16) -> None:
        self._path = run_directory / LOG_FILE
        self._max_bytes = max_bytes
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def read_new_text(self) -> str:
        """Return the text appended since the last call, truncated to its last `max_bytes` bytes."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(max(self._offset, file.seek(0, os.SEEK_END) - self._max_bytes))
            data = file.read()
            self._offset = file.tell()
            return self._decoder.decode(data)
        return ""
