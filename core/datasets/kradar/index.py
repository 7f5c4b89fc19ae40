"""Parse a sequence's label files, of versions 1.0 to 2.1, into a cached index of arrays.

Box ids are split into tracks that have at most one box per frame and no position jumps.
"""

import os
import re
from collections import Counter
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.datasets.kradar.discovery import LABEL_FILE, FileGroup, hash_file_stats
from dopplerlens.core.geometry.velocity import compute_norms
from dopplerlens.core.utils.arrays import Bools, Floats, Ints
from dopplerlens.core.utils.errors import ProjectError
from dopplerlens.core.utils.files import compute_digest, get_or_build_cache_entry
from dopplerlens.core.utils.input_limits import MAX_LABEL_FILE_BYTES, format_size_limit

_NUMBER = rb"(\d{1,5})"
_TIME = rb"(\d{1,11}(?:\.\d*)?)"
_HEADER = re.compile(rb"\* idx\([^)]*\)=%b_%b_%b_\d+_%b, *timestamp=%b" % (*[_NUMBER] * 4, _TIME))
_OLD_HEADER = re.compile(
    rb"\* radar idx: %b, lidar idx: %b, camera idx: %b(), time: %b[^*\n]*" % (*[_NUMBER] * 3, _TIME)
)
_ID = rb" *(-?\d{1,9}) *,"
_ROW = re.compile(rb"\*,(?: *([A-Za-z]\w*) *,)?%b(?:%b)? *([A-Za-z][A-Za-z _-]*),(.*)" % (_ID, _ID))
_BoxValue = Annotated[float, msgspec.Meta(ge=-1e4, le=1e4)]
Box = tuple[
    _BoxValue, _BoxValue, _BoxValue, _BoxValue, _BoxValue, _BoxValue, _BoxValue
]  # x, y, z, yaw and half the size
_BOX_DECODER = msgspec.json.Decoder(list[Box])

# Flag, id, previous id, class and the box's text. A version without the flag or previous id leaves it empty.
Row = tuple[bytes, bytes, bytes, bytes, bytes]

_FRAME_INTERVAL_S = 0.1
_MAX_STEP_M = 8.0  # between frames; oncoming highway traffic moves 5 m
_MAX_STEP_CHANGE_M = 2.0  # from one step to the next; 0.15% of the real steps change by more
_MAX_TRACK_GAP_S = 0.55  # after a longer gap, an id may be reused for another object

_FORMAT = 4
_VERSION_SAMPLE_ROWS = 20
_INDICES = [(name, "i4") for name in ("line", "radar", "lidar", "front", "sides")]
_FRAME_DTYPE = np.dtype([*_INDICES, ("timestamp_us", "i8")])  # `line` indexes the sorted files
_BOX_DTYPE = np.dtype(
    [("frame", "i4"), ("track", "i4"), ("category", "i4"), ("visible", "?"), ("box", "f8", 7)]
)

Table = NDArray[Any]

_MAX_FRAME_GAP_US = 500_000
_LIDAR_PERIOD_US = 100_000


class LabelFile(NamedTuple):
    radar: int  # the file indices of each sensor
    lidar: int
    front: int  # the front camera
    sides: int  # the other cameras; -1 if the header has no such index
    timestamp_us: int
    rows: list[Row]
    boxes: list[Box]


def read_label_file(path: str) -> LabelFile:
    """Parse the label file at `path`. Raise `OSError`, or `ValueError` with the cause."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))  # a third of the cost of `open`
    try:
        return parse_labels(os.read(descriptor, MAX_LABEL_FILE_BYTES + 1))
    finally:
        os.close(descriptor)


def parse_labels(content: bytes) -> LabelFile:
    if len(content) > MAX_LABEL_FILE_BYTES:
        raise ValueError(f"it is over the limit of {format_size_limit(MAX_LABEL_FILE_BYTES)}")
    content = content.removeprefix(b"\xef\xbb\xbf")
    header = _HEADER.match(content) or _OLD_HEADER.match(content)
    if header is None:
        raise ValueError("its first line gives no indices and time")
    # The first object may follow the header on the same line.
    body = content[header.end() :]
    rows: list[Row] = _ROW.findall(body)
    if len(rows) != len(lines := body.strip().splitlines()):
        # Lines that start with # are 2D boxes.
        objects = [line for line in map(bytes.strip, lines) if line and not line.startswith(b"#")]
        if len(objects) != len(rows):
            raise ValueError("a line is no object")
    try:
        boxes = _BOX_DECODER.decode(b"[[%b]]" % b"],[".join([row[4] for row in rows])) if rows else []
    except msgspec.DecodeError:
        boxes = []
    if len(boxes) != len(rows):
        raise ValueError("an object lacks its seven numbers")
    radar, lidar, front, sides, time_s = header.groups()
    time_us = round(float(time_s) * 1e6)
    return LabelFile(int(radar), int(lidar), int(front), int(sides or -1), time_us, rows, boxes)


def detect_label_version(rows: list[Row]) -> str:
    """Infer the label version from the columns, since directory names vary. Empty if there are no rows."""
    has_flags = any(row[0] for row in rows)
    has_previous_ids = any(row[2] for row in rows)
    return f"v{1 if has_previous_ids else 2}.{int(has_flags)}" if rows else ""


def link_track_ids(frames: Ints, ids: Ints, previous_ids: Ints) -> Ints:
    """Return persistent track ids for v1.x boxes, which reference only an index in the previous frame."""
    track_ids: dict[tuple[int, int], int] = {}
    linked_ids = []
    for row, (frame, box_id, previous_id) in enumerate(
        zip(frames.tolist(), ids.tolist(), previous_ids.tolist(), strict=True)
    ):
        linked_ids.append(track_ids.get((frame - 1, previous_id), row))
        if box_id >= 0:
            track_ids[frame, box_id] = linked_ids[-1]
    return np.array(linked_ids, int)


def split_tracks(ids: Ints, times_s: Floats, centres_m: Floats) -> tuple[Ints, list[str]]:
    """Return each box's track index and the track names, for boxes in time order.

    A track's name is its id, with a suffix such as `100.2` for each later segment.
    """
    _, inverse, counts = np.unique(ids + 1j * times_s, return_inverse=True, return_counts=True)
    is_isolated = (ids < 0) | (counts[inverse] > 1)  # a duplicate id within a frame is ambiguous
    order = np.lexsort((is_isolated, ids))
    ids = ids[order]
    is_isolated = is_isolated[order]
    gap_s = np.diff(times_s[order])
    steps_m = np.diff(centres_m[order], axis=0) / np.maximum(np.rint(gap_s / _FRAME_INTERVAL_S), 1)[:, None]
    is_linked = (ids[1:] == ids[:-1]) & ~is_isolated[1:] & (gap_s <= _MAX_TRACK_GAP_S)
    is_linked &= compute_norms(steps_m) <= _MAX_STEP_M
    starts = np.ones(len(ids), bool)
    starts[1:] = ~is_linked | _find_step_outliers(np.where(is_linked[:, None], steps_m, np.nan))
    names = []
    segment_counts = Counter[int]()
    for box_id in np.maximum(ids[starts], -1).tolist():
        segment_counts[box_id] += 1
        names.append(f"{'none' if box_id < 0 else box_id}.{segment_counts[box_id]}".removesuffix(".1"))
    tracks = np.empty(len(ids), int)
    tracks[order] = np.cumsum(starts) - 1
    return tracks, names


def _find_step_outliers(steps_m: Floats) -> Bools:
    """Flag the steps that differ from both adjacent steps, as in an id switch to the next lane."""
    changes_m = compute_norms(np.diff(steps_m, axis=0, prepend=np.nan, append=np.nan))
    is_outlier: Bools = np.fmin(changes_m[:-1], changes_m[1:]) > _MAX_STEP_CHANGE_M
    return is_outlier


class _Summary(msgspec.Struct, frozen=True):
    version: str
    file_count: int
    frame_count: int
    box_count: int
    errors_by_file: dict[str, str]  # the parse error of each corrupt file


class LabelIndex(msgspec.Struct, frozen=True):
    """The cached arrays in the directory `index`, built from the label files in `source`."""

    source: Path
    index: Path
    summary: _Summary

    def load_frames(self) -> Table:
        return self._load_table("frames")

    def load_boxes(self) -> tuple[Table, Table, Table]:
        """Return the boxes by track and then time, and the names of the tracks and of the categories."""
        return self._load_table("boxes"), self._load_table("tracks"), self._load_table("categories")

    def _load_table(self, name: str) -> Table:
        try:
            table: Table = np.load(self.index / f"{name}.npy")
        except (OSError, ValueError, EOFError) as error:
            raise _create_corrupt_index_error(self.index) from error
        return table


def select_newest_labels(candidates: list[FileGroup]) -> FileGroup:
    # For equal versions, `info_label` has the original labels and the other directory the revised ones.
    if len(candidates) == 1:
        return candidates[0]
    return max(
        candidates,
        key=lambda file_group: (_sample_label_version(file_group), file_group.path.name != "info_label"),
    )


def ensure_index(file_group: FileGroup, cache_directory: Path) -> LabelIndex:
    sequence_cache = cache_directory / "labels" / str(file_group.sequence)
    key = compute_digest((_FORMAT, hash_file_stats(file_group.path)))
    index = get_or_build_cache_entry(
        sequence_cache, key, lambda output_directory: _build_index(file_group, output_directory)
    )
    try:
        summary = msgspec.json.decode((index / "summary.json").read_bytes(), type=_Summary)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise _create_corrupt_index_error(index) from error
    return LabelIndex(file_group.path, index, summary)


def _create_corrupt_index_error(index: Path) -> ProjectError:
    return ProjectError(f"The index is damaged. Delete {index} and open the dataset again.")


def _list_label_files(file_group: FileGroup) -> list[str]:
    return sorted(filter(LABEL_FILE.fullmatch, file_group.list_file_names()))


def _sample_label_version(file_group: FileGroup) -> str:
    rows = []
    for name in _list_label_files(file_group):
        with suppress(OSError, ValueError):
            rows += read_label_file(f"{file_group.path}/{name}").rows
        if len(rows) >= _VERSION_SAMPLE_ROWS:
            break
    return detect_label_version(rows)


def _read_label_files(file_group: FileGroup) -> tuple[list[tuple[int, LabelFile]], dict[str, str]]:
    """Return the valid files in time order with their pose line, and the errors by file name."""
    by_time: dict[int, tuple[int, LabelFile]] = {}
    radar_indices = set[int]()
    corrupt_files = dict[str, str]()
    directory = str(file_group.path)
    for line, name in enumerate(_list_label_files(file_group)):
        try:
            file = read_label_file(f"{directory}/{name}")
            if file.timestamp_us in by_time or file.radar in radar_indices:
                raise ValueError("an earlier file has the same time or radar index")
        except (OSError, ValueError) as error:
            corrupt_files[name] = str(getattr(error, "strerror", error))
            continue
        by_time[file.timestamp_us] = line, file
        radar_indices.add(file.radar)
    return [by_time[time_us] for time_us in sorted(by_time)], corrupt_files


def _build_index(file_group: FileGroup, output_directory: Path) -> None:
    files, corrupt_files = _read_label_files(file_group)
    frames: Table = np.array([(line, *file[:5]) for line, file in files], _FRAME_DTYPE)
    rows = [row for _, file in files for row in file.rows]
    version = detect_label_version(rows)
    boxes: Table = np.empty(len(rows), _BOX_DTYPE)
    boxes["frame"] = np.repeat(np.arange(len(files)), [len(file.rows) for _, file in files])
    numbers = chain.from_iterable(box for _, file in files for box in file.boxes)
    boxes["box"] = np.fromiter(numbers, float, 7 * len(rows)).reshape(-1, 7)
    boxes["visible"] = [row[0] == b"R" for row in rows]
    categories: dict[bytes, int] = {}
    boxes["category"] = [categories.setdefault(row[3], len(categories)) for row in rows]
    ids = np.array([int(row[1]) for row in rows], int)
    if version.startswith("v1"):
        previous_ids = np.array([int(row[2] or -1) for row in rows], int)
        ids = link_track_ids(frames["line"][boxes["frame"]], ids, previous_ids)
    times_s = frames["timestamp_us"][boxes["frame"]] * 1e-6
    boxes["track"], tracks = split_tracks(ids, times_s, boxes["box"][:, :3])

    np.save(output_directory / "frames.npy", frames)
    np.save(output_directory / "boxes.npy", boxes[np.argsort(boxes["track"], kind="stable")])
    np.save(output_directory / "tracks.npy", np.array(tracks, str))
    np.save(
        output_directory / "categories.npy", np.array([name.decode().strip() for name in categories], str)
    )
    summary = _Summary(version, len(files) + len(corrupt_files), len(files), len(rows), corrupt_files)
    (output_directory / "summary.json").write_bytes(msgspec.json.encode(summary))


def split_at_time_gaps(times_us: Ints) -> list[Ints]:
    """Return the indices of each segment of `times_us` that has no gap over `_MAX_FRAME_GAP_US`."""
    return np.split(np.arange(len(times_us)), np.flatnonzero(np.diff(times_us) > _MAX_FRAME_GAP_US) + 1)


def compute_dejittered_times_us(frames: Table) -> Ints:
    """Return frame times computed from the lidar's revolution count.

    The lidar rotates at a constant rate, but its timestamps are 58 to 139 ms apart, which would cause a
    proportional error in every speed.
    """
    times_us: Ints = frames["timestamp_us"].copy()
    for segment in split_at_time_gaps(times_us):
        nominal_us = (frames["lidar"][segment] - frames["lidar"][segment[0]]).astype(
            np.int64
        ) * _LIDAR_PERIOD_US
        if (np.abs(np.diff(times_us[segment] - nominal_us)) < _LIDAR_PERIOD_US / 2).all():
            times_us[segment] = times_us[segment[0]] + nominal_us
    return times_us
