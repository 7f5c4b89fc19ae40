"""The record layouts of MCAP and ROS 1 bag files, decoded to one form.

Both are a sequence of records. A chunk holds compressed messages and channel definitions, and is followed by
an index of its messages for each channel. The layouts are those of mcap.dev/spec and of ROS's bag format 2.0.
"""

import struct
from collections.abc import Iterator
from enum import Enum, auto
from typing import BinaryIO, NamedTuple, Protocol

from msgspec import Struct

MAX_HEADER_BYTES = 2**20  # of a record's header, or of a definition

_MCAP_PREFIX = struct.Struct("<BQ")  # opcode, length
_MCAP_MESSAGE = struct.Struct("<H4xq8x")  # channel id, log time
_MCAP_CHUNK = struct.Struct("<16xQII")  # uncompressed size, CRC, length of the compression's name
_MCAP_INDEX = struct.Struct("<H4x")  # channel id
_ROS1_TIME = struct.Struct("<II")
_NS_PER_S = 10**9


class CorruptRecordError(Exception):
    """A record is truncated or malformed."""


class RecordKind(Enum):
    MESSAGE = auto()
    CHUNK = auto()
    INDEX = auto()
    SCHEMA = auto()
    CHANNEL = auto()
    END = auto()  # of the data; the summary follows
    OTHER = auto()


class RecordHeader(NamedTuple):
    """The fields that precede a record's data."""

    kind: RecordKind
    header_bytes: int
    data_bytes: int  # from the end of this header to the next record
    channel_id: int = 0
    log_time_ns: int = 0
    topic: str = ""  # of a ROS 1 connection
    compression: str = ""  # this and the following fields describe a chunk
    uncompressed_bytes: int = 0
    crc: int = 0  # of the uncompressed content; 0 if the writer computed none


class Channel(Struct, frozen=True):
    topic: str
    encoding: str  # ros1, cdr, protobuf or json
    type_name: str  # such as sensor_msgs/Image


def create_channel(topic: str, encoding: str, type_name: str) -> Channel:
    """Return a channel whose type name has the form package/Name, in any of the writers' spellings."""
    for separator in ("::", "."):
        type_name = type_name.replace(separator, "/")
    return Channel(topic, encoding, type_name.replace("/msg/", "/"))


class RecordLayout(Protocol):
    """Decodes the records of one file, and collects its channel definitions."""

    magic: bytes
    channels: dict[int, Channel]

    def read_header(self, stream: BinaryIO) -> RecordHeader:
        """Read a record up to its data, or raise `CorruptRecordError`."""

    def add_definition(self, header: RecordHeader, data: bytes) -> None:
        """Decode a `SCHEMA` or `CHANNEL` record into `channels`."""

    def iter_index_entries(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield the log time in nanoseconds and the offset in the chunk of each message of an index."""


def read_exactly(stream: BinaryIO, byte_count: int, max_bytes: int = MAX_HEADER_BYTES) -> bytes:
    if not 0 <= byte_count <= max_bytes or len(content := stream.read(byte_count)) < byte_count:
        raise CorruptRecordError
    return content


class McapLayout:
    magic = b"\x89MCAP0\r\n"
    _KINDS_BY_OPCODE = (
        *(None, RecordKind.OTHER, RecordKind.END, RecordKind.SCHEMA, RecordKind.CHANNEL),
        *(RecordKind.MESSAGE, RecordKind.CHUNK, RecordKind.INDEX, *[RecordKind.OTHER] * 7, RecordKind.END),
        *[RecordKind.OTHER] * 240,  # reserved and private records
    )

    def __init__(self) -> None:
        self.channels: dict[int, Channel] = {}
        self._schema_names = {0: ""}  # 0 is the id of no schema
        self._channel_records: dict[int, bytes] = {}  # those whose schema has not been read yet

    def read_header(self, stream: BinaryIO) -> RecordHeader:
        opcode, length = _MCAP_PREFIX.unpack(read_exactly(stream, _MCAP_PREFIX.size))
        match kind := self._KINDS_BY_OPCODE[opcode]:
            case RecordKind.MESSAGE:
                channel_id, log_time_ns = _MCAP_MESSAGE.unpack(read_exactly(stream, _MCAP_MESSAGE.size))
                header = RecordHeader(
                    kind,
                    _MCAP_PREFIX.size + _MCAP_MESSAGE.size,
                    length - _MCAP_MESSAGE.size,
                    channel_id,
                    log_time_ns,
                )
            case RecordKind.INDEX:
                (channel_id,) = _MCAP_INDEX.unpack(read_exactly(stream, _MCAP_INDEX.size))
                header = RecordHeader(
                    kind, _MCAP_PREFIX.size + _MCAP_INDEX.size, length - _MCAP_INDEX.size, channel_id
                )
            case RecordKind.CHUNK:
                size, crc, name_length = _MCAP_CHUNK.unpack(read_exactly(stream, _MCAP_CHUNK.size))
                name_and_length = read_exactly(stream, name_length + 8)
                header = RecordHeader(
                    kind,
                    _MCAP_PREFIX.size + _MCAP_CHUNK.size + len(name_and_length),
                    length - _MCAP_CHUNK.size - len(name_and_length),
                    compression=name_and_length[:name_length].decode("latin-1"),
                    uncompressed_bytes=size,
                    crc=crc,
                )
            case None:
                raise CorruptRecordError
            case _:
                header = RecordHeader(kind, _MCAP_PREFIX.size, length)
        if header.data_bytes < 0:
            raise CorruptRecordError
        return header

    def add_definition(self, header: RecordHeader, data: bytes) -> None:
        record_id = int.from_bytes(data[:2], "little")
        if header.kind is RecordKind.SCHEMA:
            self._schema_names[record_id] = _decode_text(next(_iter_prefixed_fields(data[2:]), b""))
        else:
            self._channel_records[record_id] = data
        for channel_id in list(self._channel_records) if header.kind is RecordKind.SCHEMA else [record_id]:
            schema_id = int.from_bytes(self._channel_records[channel_id][2:4], "little")
            if schema_id in self._schema_names:
                fields = map(_decode_text, _iter_prefixed_fields(self._channel_records.pop(channel_id)[4:]))
                topic = next(fields, "")
                encoding = next(fields, "")
                self.channels[channel_id] = create_channel(topic, encoding, self._schema_names[schema_id])

    def iter_index_entries(self, data: bytes) -> Iterator[tuple[int, int]]:
        return struct.iter_unpack("<qq", data)


class Ros1Layout:
    magic = b"#ROSBAG V2.0\n"

    def __init__(self) -> None:
        self.channels: dict[int, Channel] = {}

    def read_header(self, stream: BinaryIO) -> RecordHeader:
        content = read_exactly(stream, int.from_bytes(read_exactly(stream, 4), "little") + 4)
        fields = _parse_named_fields(content[:-4])
        sizes = 4 + len(content), int.from_bytes(content[-4:], "little")
        channel_id = int.from_bytes(fields.get(b"conn", b"")[:4], "little")
        match fields.get(b"op"):
            case b"\x02":
                seconds, nanoseconds = _ROS1_TIME.unpack(fields.get(b"time", b""))
                return RecordHeader(RecordKind.MESSAGE, *sizes, channel_id, seconds * _NS_PER_S + nanoseconds)
            case b"\x03":
                return RecordHeader(RecordKind.OTHER, *sizes)
            case b"\x04":
                return RecordHeader(RecordKind.INDEX, *sizes, channel_id)
            case b"\x05":
                return RecordHeader(
                    RecordKind.CHUNK,
                    *sizes,
                    compression=_decode_text(fields.get(b"compression", b"")).replace("none", ""),
                    uncompressed_bytes=int.from_bytes(fields.get(b"size", b""), "little"),
                )
            case b"\x06":
                return RecordHeader(RecordKind.END, *sizes)
            case b"\x07":
                topic = _decode_text(fields.get(b"topic", b""))
                return RecordHeader(RecordKind.CHANNEL, *sizes, channel_id, topic=topic)
        raise CorruptRecordError

    def add_definition(self, header: RecordHeader, data: bytes) -> None:
        type_name = _decode_text(_parse_named_fields(data).get(b"type", b""))
        self.channels[header.channel_id] = create_channel(header.topic, "ros1", type_name)

    def iter_index_entries(self, data: bytes) -> Iterator[tuple[int, int]]:
        for seconds, nanoseconds, offset in struct.iter_unpack("<III", data):
            yield seconds * _NS_PER_S + nanoseconds, offset


def _iter_prefixed_fields(content: bytes) -> Iterator[bytes]:
    """Yield the fields of `content`, each of which follows its 32-bit length."""
    start = 4
    while start <= len(content):
        stop = start + int.from_bytes(content[start - 4 : start], "little")
        yield content[start:stop]
        start = stop + 4


def _parse_named_fields(content: bytes) -> dict[bytes, bytes]:
    return dict(field.partition(b"=")[::2] for field in _iter_prefixed_fields(content))


def _decode_text(content: bytes) -> str:
    return content[:512].decode(errors="replace")
