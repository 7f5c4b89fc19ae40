"""One interface to MCAP, ROS 1 and ROS 2 SQLite files: a cached message index, and random access."""

import io
import os
import re
import shutil
import sqlite3
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast
from zipfile import BadZipFile

import msgspec
import numpy as np
import zstandard

from dopplerlens.core.datasets.bags.chunked_files import (
    DECODING_ERRORS,
    ROW_LENGTH,
    FileScanner,
    ScanResult,
    check_message_limit,
    iter_message_streams,
)
from dopplerlens.core.datasets.bags.message_types import (
    Message,
    MessageError,
    decode_message,
    get_role,
    get_stamp_prefix_bytes,
    parse_stamp_ns,
)
from dopplerlens.core.datasets.bags.records import (
    Channel,
    McapLayout,
    RecordLayout,
    Ros1Layout,
    create_channel,
    read_exactly,
)
from dopplerlens.core.utils.arrays import Ints
from dopplerlens.core.utils.errors import DatasetError, SensorFileError, UserError
from dopplerlens.core.utils.files import (
    atomic_write,
    compute_digest,
    get_data_home,
    get_or_build_cache_entry,
)
from dopplerlens.core.utils.input_limits import (
    MAX_BAG_COMPRESSION_RATIO,
    MAX_SENSOR_BYTES,
    format_size_limit,
)
from dopplerlens.core.utils.progress import Progress, ignore_progress

# The columns of `FileIndex.rows`. In a SQLite file, the message offset is the row id.
CHANNEL_ID, LOG_TIME_NS, CHUNK_OFFSET, MESSAGE_OFFSET = range(ROW_LENGTH)

_FORMAT = 1  # of the cached index
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_SQLITE_MAGIC = b"SQLite format 3\0"
_MESSAGE_NAME = re.compile(r"(-?\d+)_(-?\d+)_(-?\d+)\.(\w+)-(\w+)-(\w+)")
_BUFFER_BYTES = 4096  # most reads are of a header between large skipped blocks
_COPY_BLOCK_BYTES = 2**22
_RESERVED_DISK_BYTES = 2**30
_ROWS_PER_PROGRESS_REPORT = 4096


class FileIndex(NamedTuple):
    channels: dict[int, Channel]  # including the unsupported ones
    rows: Ints  # (N, 4): the messages of the supported channels, in the order of their log times
    warnings: list[str]  # each completes a sentence that begins with the file's name


def get_cache_directory(path: Path) -> Path:
    """Return the directory of all cached data about the bag file at `path`. Projects share it."""
    return get_data_home() / "cache" / "bags" / compute_digest(os.fsencode(path))


def compute_file_state(path: Path) -> str:
    """Return a digest that changes when the file, or its SQLite write-ahead log, is modified."""
    try:
        statuses = [path.stat(), *([log.stat()] if (log := _get_write_ahead_log(path)).exists() else [])]
    except OSError as error:
        raise DatasetError(f"Cannot read {path}: {error.strerror}.") from error
    return compute_digest([_FORMAT, *((status.st_size, status.st_mtime_ns) for status in statuses)])


def _get_write_ahead_log(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def load_file_index(path: Path, progress: Progress = ignore_progress) -> FileIndex:
    """Return the index of a bag file, and scan the file only if the cached index is outdated."""
    state = compute_file_state(path)
    cache_path = get_cache_directory(path) / "index.npz"
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile):  # absent, outdated or damaged
        return _read_cached_index(cache_path, state)
    try:
        channels, values, warnings = _scan_file(path, progress)
    except OSError as error:
        raise DatasetError(f"Cannot read {path}: {error.strerror}.") from error
    rows = np.frombuffer(values, np.int64).reshape(-1, ROW_LENGTH)
    rows = rows[np.argsort(rows[:, LOG_TIME_NS], kind="stable")]
    with suppress(UserError), atomic_write(cache_path) as temporary_path:  # the cache is optional
        metadata = msgspec.json.encode((state, channels, warnings))
        np.savez(temporary_path, rows=rows, metadata=np.frombuffer(metadata, np.uint8))
    return FileIndex(channels, rows, warnings)


@lru_cache(maxsize=16)
def _read_cached_index(cache_path: Path, state: str) -> FileIndex:
    with np.load(cache_path, allow_pickle=False) as archive:
        cached_state, channels, warnings = msgspec.json.decode(
            archive["metadata"].tobytes(), type=tuple[str, dict[int, Channel], list[str]]
        )
        if cached_state != state:
            raise KeyError(state)
        return FileIndex(channels, archive["rows"], warnings)


def _scan_file(path: Path, progress: Progress) -> ScanResult:
    seekable_path = _get_seekable_path(path, progress)
    with seekable_path.open("rb", _BUFFER_BYTES) as file:
        layout = _detect_layout(path, file)
        if layout is None:
            return _scan_database(path, seekable_path, progress)
        return FileScanner(path, file, layout).scan_records(progress)


def _detect_layout(path: Path, file: BinaryIO) -> RecordLayout | None:
    """Return the record layout that the first bytes of `file` announce, or None for SQLite."""
    magic = file.read(len(_SQLITE_MAGIC))
    if magic == _SQLITE_MAGIC:
        return None
    for layout_type in (McapLayout, Ros1Layout):
        if magic.startswith(layout_type.magic):
            return layout_type()
    cause = "is not an MCAP file, a ROS 1 bag of version 2.0 or a SQLite bag" if magic else "is empty"
    raise DatasetError(f"{path} {cause}. Copy it again.")


def _get_seekable_path(path: Path, progress: Progress = ignore_progress) -> Path:
    """Return `path`, or a decompressed copy in the cache if the whole file is one zstd stream.

    Such a stream, which `ros2 bag record --compression-mode file` writes, allows no random access.
    """
    if path.suffix.lower() != ".zstd":
        return path

    def decompress_file(output_directory: Path) -> None:
        file_bytes = path.stat().st_size
        free_bytes = shutil.disk_usage(output_directory).free - _RESERVED_DISK_BYTES
        with path.open("rb") as file, (output_directory / "bag").open("wb") as output_file:
            reader = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
            with suppress(zstandard.ZstdError):  # the scan reports the copy as truncated
                while block := reader.read1(_COPY_BLOCK_BYTES):
                    progress("Decompressing", file.tell() / file_bytes)
                    output_file.write(block)
                    if output_file.tell() > MAX_BAG_COMPRESSION_RATIO * file.tell() + MAX_SENSOR_BYTES:
                        raise DatasetError(
                            f"{path} expands over the limit of {MAX_BAG_COMPRESSION_RATIO:,} times. "
                            "Decompress it with zstd, and open the result."
                        )
                    if output_file.tell() > free_bytes:
                        raise DatasetError(
                            f"{path} is read from a decompressed copy, for which {get_data_home()} has no "
                            "space. Free some, or convert the bag to MCAP with compressed chunks."
                        )

    directory = get_cache_directory(path) / "decompressed"
    return get_or_build_cache_entry(directory, compute_file_state(path), decompress_file) / "bag"


def _connect_database(path: Path) -> "closing[sqlite3.Connection]":
    """Open a SQLite bag without locking it or creating a file beside it."""
    has_log = _get_write_ahead_log(path).exists()  # left by a killed recorder; `immutable` would ignore it
    options = f"mode=ro&vfs={'win32' if os.name == 'nt' else 'unix'}-none" if has_log else "immutable=1"
    database = sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)
    database.text_factory = lambda content: content.decode(errors="replace")
    database.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
    database.setconfig(sqlite3.SQLITE_DBCONFIG_WRITABLE_SCHEMA)  # accepts a file that lacks its last pages
    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the log's index in memory
    return closing(database)


def _scan_database(path: Path, seekable_path: Path, progress: Progress) -> ScanResult:
    channels = {}
    rows = array("q")
    warnings = []
    try:
        with _connect_database(seekable_path) as database:
            for topic_id, *fields in database.execute(
                "SELECT rowid, name, serialization_format, type FROM topics"
            ):
                channels[topic_id] = create_channel(*map(str, fields))
            supported_ids = {topic_id for topic_id, channel in channels.items() if get_role(channel)}
            last_row_id = 0
            with suppress(sqlite3.DatabaseError):  # only for the progress bar
                last_row_id = database.execute("SELECT max(rowid) FROM messages").fetchone()[0]
            for row_id, topic_id, log_time_ns in database.execute(
                "SELECT rowid, topic_id, timestamp FROM messages NOT INDEXED"
            ):
                if topic_id in supported_ids and isinstance(log_time_ns, int):
                    rows.extend((topic_id, log_time_ns, 0, row_id))
                if row_id % _ROWS_PER_PROGRESS_REPORT == 0:
                    progress("Indexing", row_id / max(last_row_id, row_id, 1))
                    check_message_limit(path, len(rows) // ROW_LENGTH)
    except (sqlite3.Error, UnicodeError) as error:
        if not rows:
            raise DatasetError(f"{path} is not a readable ROS 2 bag ({error}). Copy it again.") from error
        warnings.append("is truncated or damaged, and is read up to there")
    return ScanResult(channels, rows, warnings)


def iter_payloads(
    path: Path, rows: Ints, max_byte_counts: Sequence[int] | None = None
) -> Iterator[bytes | SensorFileError]:
    """Yield the serialized message of each index row, or the error that prevents reading it.

    `max_byte_counts` limits each message to a prefix. Rows in file order share the decompression of a chunk.
    """
    max_byte_counts = max_byte_counts or [MAX_SENSOR_BYTES] * len(rows)
    try:
        with (seekable_path := _get_seekable_path(path)).open("rb", _BUFFER_BYTES) as file:
            if layout := _detect_layout(path, file):
                streams = iter_message_streams(file, layout, rows[:, CHUNK_OFFSET:].tolist())
                for message, log_time_ns, max_bytes in zip(
                    streams, rows[:, LOG_TIME_NS].tolist(), max_byte_counts, strict=True
                ):
                    # Another log time means that the file has been rewritten since the row was stored.
                    if message is None or message[1].log_time_ns != log_time_ns:
                        yield _create_damage_error(path, log_time_ns)
                    else:
                        yield _read_payload(path, log_time_ns, message[0], message[1].data_bytes, max_bytes)
                return
        with _connect_database(seekable_path) as database:
            for (_, log_time_ns, _, row_id), max_bytes in zip(rows.tolist(), max_byte_counts, strict=True):
                yield _read_database_payload(path, database, log_time_ns, row_id, max_bytes)
    except (OSError, sqlite3.Error) as error:
        raise DatasetError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error


def _read_database_payload(
    path: Path, database: sqlite3.Connection, log_time_ns: int, row_id: int, max_bytes: int
) -> bytes | SensorFileError:
    with suppress(sqlite3.Error, UnicodeError):
        query = "SELECT 1 FROM messages NOT INDEXED WHERE rowid = ? AND timestamp = ?"
        if database.execute(query, (row_id, log_time_ns)).fetchone():
            with database.blobopen("messages", "data", row_id, readonly=True) as blob:
                return _read_payload(path, log_time_ns, cast(BinaryIO, blob), len(blob), max_bytes)
    return _create_damage_error(path, log_time_ns)


def _read_payload(
    path: Path, log_time_ns: int, stream: BinaryIO, byte_count: int, max_bytes: int
) -> bytes | SensorFileError:
    """Read a message from `stream`, and decompress it if the recorder compressed each message."""
    try:
        if byte_count <= MAX_SENSOR_BYTES:
            payload = read_exactly(stream, min(byte_count, max_bytes), MAX_SENSOR_BYTES)
            if not payload.startswith(_ZSTD_MAGIC):
                return payload
            payload += read_exactly(stream, byte_count - len(payload), MAX_SENSOR_BYTES)
            if len(payload := _decompress_prefix(payload, max_bytes + 1)) <= MAX_SENSOR_BYTES:
                return payload
    except DECODING_ERRORS:
        return _create_damage_error(path, log_time_ns)
    return SensorFileError(
        f"{describe_message(path, log_time_ns)} is over the limit of {format_size_limit(MAX_SENSOR_BYTES)}."
    )


def _decompress_prefix(content: bytes, max_bytes: int) -> bytes:
    reader = zstandard.ZstdDecompressor().stream_reader(content)
    output = io.BytesIO()
    while block := reader.read(min(max_bytes - output.tell(), _COPY_BLOCK_BYTES)):
        output.write(block)
    return output.getvalue()


def format_message_name(channel: Channel, row: Sequence[int]) -> str:
    """Return the name under which a message is addressed as if its bag file were a directory.

    The name holds all that is needed to read the message, so a worker process needs no index.
    """
    return "{}_{}_{}.{}-{}".format(*row[LOG_TIME_NS:], channel.encoding, channel.type_name.replace("/", "-"))


class MessageAddress(NamedTuple):
    file: Path
    channel: Channel  # without its topic
    row: Ints  # (1, 4), without its channel id

    @property
    def description(self) -> str:
        return describe_message(self.file, int(self.row[0, LOG_TIME_NS]))


def parse_message_path(path: str) -> MessageAddress:
    """Parse the path of a bag file, followed by a name from `format_message_name`."""
    file, name = os.path.split(path)
    if not (match := _MESSAGE_NAME.fullmatch(name)):
        raise SensorFileError(f"{path} names no message of {file}.")
    *numbers, encoding, package, type_name = match.groups()
    row = np.array([[0, *map(int, numbers)]])
    return MessageAddress(Path(file), Channel("", encoding, f"{package}/{type_name}"), row)


def read_message(address: MessageAddress) -> Message:
    """Return the decoded message, or raise `SensorFileError`."""
    (payload,) = iter_payloads(address.file, address.row)
    if isinstance(payload, SensorFileError):
        raise payload
    with report_message_errors(address):
        return decode_message(address.channel, payload)


def read_message_times_ns(path: str) -> tuple[int, int]:
    """Return the header stamp, or 0, and the log time of the cloud or image message at `path`."""
    address = parse_message_path(path)
    (prefix,) = iter_payloads(address.file, address.row, [get_stamp_prefix_bytes(address.channel)])
    stamp_ns = 0 if isinstance(prefix, SensorFileError) else parse_stamp_ns(address.channel, prefix)
    return stamp_ns, int(address.row[0, LOG_TIME_NS])


@contextmanager
def report_message_errors(address: MessageAddress) -> Iterator[None]:
    """Turn a `MessageError` into a `SensorFileError` that names the message."""
    try:
        yield
    except MessageError as error:
        raise SensorFileError(f"{address.description} {error}.") from error


def describe_message(path: Path, log_time_ns: int) -> str:
    return f"The message at {log_time_ns / 1e9:.3f} s in {path}"


def _create_damage_error(path: Path, log_time_ns: int) -> SensorFileError:
    return SensorFileError(
        f"{describe_message(path, log_time_ns)} is damaged, or the bag was rewritten. Restore the bag."
    )
