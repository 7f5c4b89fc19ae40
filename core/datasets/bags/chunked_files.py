"""Index an MCAP or ROS 1 bag file, and read single messages from it.

The libraries' readers need the summary at the end of a file, and decompress whole chunks of any size. This
one follows the records from the start and skips each chunk that has an index, so a truncated file is indexed
as fast as a whole one. A chunk is decompressed as a stream, and only up to the requested message.
"""

import bz2
import io
import os
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import lz4.frame
import zstandard

from dopplerlens.core.datasets.bags.message_types import get_role
from dopplerlens.core.datasets.bags.records import (
    Channel,
    CorruptRecordError,
    RecordHeader,
    RecordKind,
    RecordLayout,
    read_exactly,
)
from dopplerlens.core.utils.errors import DatasetError
from dopplerlens.core.utils.input_limits import (
    MAX_BAG_CHUNK_BYTES,
    MAX_BAG_MESSAGES,
    MAX_FULLY_READ_BAG_BYTES,
    format_size_limit,
)
from dopplerlens.core.utils.progress import Progress

# lz4 raises RuntimeError, and bz2 raises OSError, on corrupt input.
DECODING_ERRORS = (CorruptRecordError, struct.error, zstandard.ZstdError, RuntimeError, OSError, EOFError)
ROW_LENGTH = 4  # channel id, log time in nanoseconds, chunk offset, message offset

_COMPRESSIONS = ("", "zstd", "lz4", "bz2")
_MAX_DEFINITION_BYTES = 2**24
_MAX_INDEX_BYTES = 16 * MAX_BAG_MESSAGES
_MAX_CACHED_CHUNK_BYTES = 2**24
_CRC_BLOCK_BYTES = 2**20
_ZSTD_READ_BYTES = 2**17


class ScanResult(NamedTuple):
    channels: dict[int, Channel]
    rows: "array[int]"  # `ROW_LENGTH` values per message. The chunk offset is 0 outside a chunk.
    warnings: list[str]  # each completes a sentence that begins with the file's name


class _Chunk(NamedTuple):
    offset: int  # of its record in the file
    data_offset: int
    header: RecordHeader


class _ChunkContent:
    """The uncompressed content of a chunk. Positions must not decrease between calls of `seek`."""

    def __init__(self, file: BinaryIO, chunk: _Chunk) -> None:
        self._start = 0
        self.size = chunk.header.uncompressed_bytes
        file.seek(chunk.data_offset)
        match chunk.header.compression:
            case "zstd":
                reader = zstandard.ZstdDecompressor().stream_reader(
                    file, _ZSTD_READ_BYTES, read_across_frames=True, closefd=False
                )
                self.stream = cast(BinaryIO, reader)
            case "lz4":
                self.stream = lz4.frame.open(file)
            case "bz2" if max(self.size, chunk.header.data_bytes) <= _MAX_CACHED_CHUNK_BYTES:
                self.stream = io.BytesIO(_decompress_bz2(file.read(chunk.header.data_bytes), self.size))
                self.size = len(self.stream.getvalue())
            case "bz2":
                self.stream = cast(BinaryIO, bz2.open(file))  # noqa: SIM115 - `file` has the descriptor
            case "":
                self.stream = file
                self._start = chunk.data_offset
                self.size = min(chunk.header.data_bytes, os.fstat(file.fileno()).st_size - chunk.data_offset)
            case _:
                raise CorruptRecordError

    def get_position(self) -> int:
        return self.stream.tell() - self._start

    def seek(self, position: int) -> None:
        if not self.get_position() <= position <= self.size:
            raise CorruptRecordError
        if self.stream.seek(self._start + position) != self._start + position:
            raise CorruptRecordError


@lru_cache(maxsize=4)  # bzip2 takes about 40 ms per chunk, and consecutive reads share chunks
def _decompress_bz2(content: bytes, max_bytes: int) -> bytes:
    return bz2.BZ2Decompressor().decompress(content, max_bytes)


def iter_message_streams(
    file: BinaryIO, layout: RecordLayout, addresses: Iterable[tuple[int, int]]
) -> Iterator[tuple[BinaryIO, RecordHeader] | None]:
    """Yield a stream at the data of each (chunk offset, message offset), or None for a corrupt message."""
    content = None
    content_offset = 0
    for chunk_offset, message_offset in addresses:
        try:
            if not chunk_offset:
                content = None
                file.seek(message_offset)
            else:
                if not content or content_offset != chunk_offset or message_offset < content.get_position():
                    file.seek(content_offset := chunk_offset)
                    header = layout.read_header(file)
                    if header.kind is not RecordKind.CHUNK or header.uncompressed_bytes > MAX_BAG_CHUNK_BYTES:
                        raise CorruptRecordError
                    content = _ChunkContent(file, _Chunk(chunk_offset, file.tell(), header))
                content.seek(message_offset)
            stream = content.stream if content else file
            header = layout.read_header(stream)
        except DECODING_ERRORS:
            content = None
            yield None
        else:
            yield (stream, header) if header.kind is RecordKind.MESSAGE else None


class FileScanner:
    """Lists the messages of the supported types. `path` names the file in errors."""

    def __init__(self, path: Path, file: BinaryIO, layout: RecordLayout) -> None:
        self._path = path
        self._file = file
        self._layout = layout
        self._file_bytes = os.fstat(file.fileno()).st_size
        self._rows = array("q")
        self._unread_chunks: list[_Chunk] = []  # they may hold the definitions of later channels
        self._corrupt_chunk_count = 0

    def scan_records(self, progress: Progress) -> ScanResult:
        chunk = None
        indexes = list[tuple[int, bytes]]()
        offset = len(self._layout.magic)
        warnings = []
        try:
            while True:
                self._file.seek(offset)
                header = self._layout.read_header(self._file)
                data_offset = offset + header.header_bytes
                if chunk and header.kind is not RecordKind.INDEX:
                    self._add_chunk(chunk, indexes)
                    chunk = None
                    indexes = []
                    self._file.seek(data_offset)
                    progress("Indexing", offset / self._file_bytes)
                if header.kind is RecordKind.END:
                    break
                if header.kind is RecordKind.CHUNK:
                    chunk = self._require_readable_chunk(_Chunk(offset, data_offset, header))
                if data_offset + header.data_bytes > self._file_bytes:
                    raise CorruptRecordError
                if header.kind is RecordKind.INDEX:
                    data = read_exactly(self._file, header.data_bytes, _MAX_INDEX_BYTES)
                    indexes.append((header.channel_id, data))
                elif header.kind is RecordKind.MESSAGE:
                    self._add_messages(header.channel_id, 0, [(header.log_time_ns, offset)])
                else:
                    self._read_definition(self._file, header)
                offset = data_offset + header.data_bytes
        except (CorruptRecordError, struct.error):
            if chunk:  # its indexes may be incomplete
                self._read_chunk_records(chunk, with_messages=True)
            warnings.append(
                f"is truncated or damaged at byte {offset:,} of {self._file_bytes:,}, and is read up to there"
            )
        if self._corrupt_chunk_count:
            warnings.append(f"has {self._corrupt_chunk_count:,} damaged chunks, whose messages are left out")
        return ScanResult(self._layout.channels, self._rows, warnings)

    def _require_readable_chunk(self, chunk: _Chunk) -> _Chunk:
        header = chunk.header
        if header.compression not in _COMPRESSIONS:
            if not header.compression.isalnum():
                raise CorruptRecordError
            raise DatasetError(
                f"{self._path} is compressed with {header.compression[:20]!r}. Convert it to zstd or lz4."
            )
        if header.uncompressed_bytes > MAX_BAG_CHUNK_BYTES:
            if self._rows:  # the recorder's earlier chunks were within the limit
                raise CorruptRecordError
            raise DatasetError(
                f"{self._path} has a chunk over the limit of {format_size_limit(MAX_BAG_CHUNK_BYTES)}. "
                "Write it again with smaller chunks."
            )
        return chunk

    def _add_chunk(self, chunk: _Chunk, indexes: list[tuple[int, bytes]]) -> None:
        if not self._is_checksum_valid(chunk):
            self._read_chunk_records(chunk, with_messages=False)
            self._corrupt_chunk_count += 1
        elif not indexes:
            self._corrupt_chunk_count += not self._read_chunk_records(chunk, with_messages=True)
        else:
            self._unread_chunks.append(chunk)
            for channel_id, data in indexes:
                self._find_definition(channel_id)
                self._add_messages(channel_id, chunk.offset, self._layout.iter_index_entries(data))

    def _find_definition(self, channel_id: int) -> None:
        """Read chunks until one defines `channel_id`: the latest, and then the others from the first on."""
        if channel_id not in self._layout.channels and self._unread_chunks:
            self._read_chunk_records(self._unread_chunks.pop(), with_messages=False)
            while channel_id not in self._layout.channels and self._unread_chunks:
                self._read_chunk_records(self._unread_chunks.pop(0), with_messages=False)

    def _is_checksum_valid(self, chunk: _Chunk) -> bool:
        if not chunk.header.crc or self._file_bytes > MAX_FULLY_READ_BAG_BYTES:
            return True
        crc = 0
        try:
            content = _ChunkContent(self._file, chunk)
            for position in range(0, content.size, _CRC_BLOCK_BYTES):
                block = read_exactly(content.stream, min(_CRC_BLOCK_BYTES, content.size - position))
                crc = zlib.crc32(block, crc)
        except DECODING_ERRORS:
            return False
        return crc == chunk.header.crc

    def _read_chunk_records(self, chunk: _Chunk, *, with_messages: bool) -> bool:
        """Decompress `chunk` for its definitions and its messages, and return whether it is intact."""
        try:
            content = _ChunkContent(self._file, chunk)
            while (position := content.get_position()) < content.size:
                header = self._layout.read_header(content.stream)
                next_position = content.get_position() + header.data_bytes
                self._read_definition(content.stream, header)
                content.seek(next_position)
                if with_messages and header.kind is RecordKind.MESSAGE:
                    self._add_messages(header.channel_id, chunk.offset, [(header.log_time_ns, position)])
        except DECODING_ERRORS:
            return False
        return True

    def _read_definition(self, stream: BinaryIO, header: RecordHeader) -> None:
        if header.kind in (RecordKind.SCHEMA, RecordKind.CHANNEL):
            data = read_exactly(stream, header.data_bytes, _MAX_DEFINITION_BYTES)
            self._layout.add_definition(header, data)

    def _add_messages(self, channel_id: int, chunk_offset: int, entries: Iterable[tuple[int, int]]) -> None:
        if (channel := self._layout.channels.get(channel_id)) and get_role(channel):
            for log_time_ns, message_offset in entries:
                self._rows.extend((channel_id, log_time_ns, chunk_offset, message_offset))
            check_message_limit(self._path, len(self._rows) // ROW_LENGTH)


def check_message_limit(path: Path, message_count: int) -> None:
    if message_count > MAX_BAG_MESSAGES:
        raise DatasetError(
            f"{path} is over the limit of {MAX_BAG_MESSAGES:,} sensor and pose messages. Split it."
        )
