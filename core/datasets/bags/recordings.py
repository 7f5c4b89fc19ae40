"""Group the parts of a split bag into one recording, and list its messages by topic."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.bags.containers import (
    CHANNEL_ID,
    CHUNK_OFFSET,
    LOG_TIME_NS,
    MESSAGE_OFFSET,
    FileIndex,
    MessageAddress,
    compute_file_state,
    format_message_name,
    iter_payloads,
    load_file_index,
)
from dopplerlens.core.datasets.bags.discovery import ROS2_METADATA_FILE, list_bag_files
from dopplerlens.core.datasets.bags.message_types import get_role, get_stamp_prefix_bytes
from dopplerlens.core.datasets.bags.records import Channel
from dopplerlens.core.datasets.sensor_files import BAG_SUFFIX
from dopplerlens.core.utils.arrays import Ints
from dopplerlens.core.utils.errors import DatasetError, SensorFileError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.input_limits import MAX_SENSOR_BYTES
from dopplerlens.core.utils.progress import Progress

_MAX_SPLIT_GAP_NS = 1_000_000_000  # between the last message of a part and the first of the next
_PART_NUMBER = re.compile(r"_\d+$")


class TopicMessages(NamedTuple):
    """The messages of one topic, in the order of their log times."""

    channel: Channel
    file_indices: Ints  # into `Recording.files`
    rows: Ints  # (N, 4), as in `FileIndex`

    @property
    def log_times_us(self) -> Ints:
        return self.rows[:, LOG_TIME_NS] // 1000


class Recording:
    """The files of one uninterrupted recording, which share a directory."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self._messages_by_topic: dict[str, TopicMessages] = {}

    @cached_property
    def _indexes(self) -> list[FileIndex]:
        return list(map(load_file_index, self.files))

    @property
    def name(self) -> str:
        """The name of a ROS 2 bag's directory, or of the first file without its suffixes and part number."""
        directory = self.files[0].parent
        stem = BAG_SUFFIX.sub("", self.files[0].name)
        if (directory / ROS2_METADATA_FILE).exists() or _PART_NUMBER.sub("", stem) == directory.name:
            return directory.name
        return _PART_NUMBER.sub("", stem) if len(self.files) > 1 else stem

    def compute_state(self) -> str:
        """Return a digest that changes when a file is modified, added or renamed."""
        return compute_digest([(ascii(file.name), compute_file_state(file)) for file in self.files])

    def list_channels(self) -> dict[str, Channel]:
        """Map each topic to its channel. Of several types on one topic, the first supported one is used."""
        channels: dict[str, Channel] = {}
        for index in self._indexes:
            for channel in index.channels.values():
                if channel.topic not in channels or not get_role(channels[channel.topic]):
                    channels[channel.topic] = channel
        return channels

    def list_warnings(self) -> list[str]:
        return [
            f"{file.name} {warning}."
            for file, index in zip(self.files, self._indexes, strict=True)
            for warning in index.warnings
        ]

    def get_messages(self, topic: str) -> TopicMessages:
        if topic not in self._messages_by_topic:
            channel = self.list_channels()[topic]
            parts = []
            for channels, rows, _ in self._indexes:
                # ROS 1 has a channel for each publisher of a topic.
                channel_ids = [channel_id for channel_id in channels if channels[channel_id] == channel]
                parts.append(rows[np.isin(rows[:, CHANNEL_ID], channel_ids)])
            rows = np.concatenate(parts)
            file_indices = np.arange(len(parts)).repeat([len(part) for part in parts])
            order = np.argsort(rows[:, LOG_TIME_NS], kind="stable")
            self._messages_by_topic[topic] = TopicMessages(channel, file_indices[order], rows[order])
        return self._messages_by_topic[topic]

    def get_address(self, topic: str, index: int) -> MessageAddress:
        channel, file_indices, rows = self.get_messages(topic)
        return MessageAddress(self.files[file_indices[index]], channel, rows[index : index + 1])

    def get_relative_paths(self, topic: str, indices: Ints) -> list[str]:
        """Return the paths of a topic's messages, relative to the recording's directory."""
        channel, file_indices, rows = self.get_messages(topic)
        return [
            f"{self.files[file_index].name}/{format_message_name(channel, row)}"
            for file_index, row in zip(file_indices[indices].tolist(), rows[indices].tolist(), strict=True)
        ]

    def iter_stamped_payloads(self, indices_by_topic: Mapping[str, Ints]) -> Iterator[tuple[str, int, bytes]]:
        """Yield the topic, index and payload of the requested messages that can be read, in file order.

        Of a cloud or an image, only the prefix with the stamp is read. Each chunk is decompressed once.
        """
        topics = list(indices_by_topic)
        tables = [np.zeros((0, 8), np.int64)]
        for topic_index, (topic, indices) in enumerate(indices_by_topic.items()):
            channel, file_indices, rows = self.get_messages(topic)
            is_large = get_role(channel) in ("cloud", "image")
            max_bytes = get_stamp_prefix_bytes(channel) if is_large else MAX_SENSOR_BYTES
            constants = np.tile([topic_index, max_bytes], (len(indices), 1))
            tables.append(np.column_stack([rows[indices], file_indices[indices], indices, constants]))
        table = np.concatenate(tables)
        table = table[np.lexsort(table[:, [MESSAGE_OFFSET, CHUNK_OFFSET, 4]].T)]
        for file_table in np.split(table, np.flatnonzero(np.diff(table[:, 4])) + 1) if len(table) else ():
            file_indices, indices, topic_indices, max_byte_counts = file_table[:, 4:].T.tolist()
            payloads = iter_payloads(self.files[file_indices[0]], file_table[:, :4], max_byte_counts)
            for topic_index, index, payload in zip(topic_indices, indices, payloads, strict=True):
                if not isinstance(payload, SensorFileError):
                    yield topics[topic_index], index, payload


def group_recordings(files: Sequence[Path], progress: Progress) -> tuple[list[Recording], list[str]]:
    """Return the recordings in the sorted `files`, and an error message for each unreadable file.

    The files of a ROS 2 bag's directory are one recording, and so are files that follow without a pause.
    """
    groups: list[list[Path]] = []
    errors = []
    for directory, directory_files in groupby(files, lambda file: file.parent):
        previous_index = None
        is_ros2_bag = (directory / ROS2_METADATA_FILE).exists()
        for file in directory_files:
            try:
                index = load_file_index(file, progress)
            except DatasetError as error:
                errors.append(str(error))
                continue
            if previous_index and (is_ros2_bag or _is_continuation(previous_index, index)):
                groups[-1].append(file)
            else:
                groups.append([file])
            previous_index = index
    return list(map(Recording, groups)), errors


def _is_continuation(previous_index: FileIndex, index: FileIndex) -> bool:
    """Compare the sensor messages only, since a recorder repeats /tf_static with its first log time."""
    previous_ns, next_ns = map(_get_sensor_times_ns, (previous_index, index))
    if not (len(previous_ns) and len(next_ns)):
        return False
    is_later = next_ns[0] > previous_ns[len(previous_ns) // 2]
    return bool(is_later and abs(int(next_ns[0]) - int(previous_ns[-1])) <= _MAX_SPLIT_GAP_NS)


def _get_sensor_times_ns(index: FileIndex) -> Ints:
    channel_ids = [key for key, channel in index.channels.items() if get_role(channel) in ("cloud", "image")]
    return index.rows[np.isin(index.rows[:, CHANNEL_ID], channel_ids), LOG_TIME_NS]


def find_previous_file(file: Path) -> Path | None:
    """Return the part of a split bag that precedes `file`, if there is one."""
    with suppress(OSError, ValueError, DatasetError):
        files = list_bag_files(file.parent)
        if position := files.index(file):
            indexes = (load_file_index(part) for part in files[position - 1 : position + 1])
            return files[position - 1] if _is_continuation(*indexes) else None
    return None
