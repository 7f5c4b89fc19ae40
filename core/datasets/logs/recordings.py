"""A log's cached index: the validated tables of each recording, and its division into scenes."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dopplerlens.core.datasets.logs.calibration import convert_fields, read_json
from dopplerlens.core.datasets.logs.identity import RecordingSource, read_first_sweeps
from dopplerlens.core.datasets.logs.radar_files import POINT_SUFFIXES
from dopplerlens.core.datasets.logs.tables import find_table, read_table
from dopplerlens.core.datasets.logs.timeline import (
    Captures,
    get_frame_name,
    group_captures_by_sensor,
    match_sweeps_to_images,
)
from dopplerlens.core.datasets.logs.trajectories import (
    EMPTY_TRAJECTORY,
    TrackTable,
    Trajectory,
    read_objects,
    read_poses,
)
from dopplerlens.core.datasets.registry import StoredScene
from dopplerlens.core.datasets.signatures import get_name_order
from dopplerlens.core.utils.arrays import Ints
from dopplerlens.core.utils.errors import DatasetError
from dopplerlens.core.utils.files import compute_digest, get_or_build_cache_entry
from dopplerlens.core.utils.progress import Progress

_SCENE_DURATION_US = 30_000_000

_FORMAT = 4
_TABLES = ("timestamps", "poses", "tracks")


class SceneCut(NamedTuple):
    part: int
    start_index: int  # among the recording's frames
    frame_count: int
    first_frame: str
    last_frame: str

    def to_stored_scene(self, recording_id: str) -> StoredScene:
        return StoredScene(f"{recording_id}-{self.part}", self.part, self.first_frame, self.last_frame)


def split_by_time(frame_names: Sequence[str], frames_us: Ints) -> list[SceneCut]:
    """Return scenes of 30 s. The last includes a short remainder."""
    last_part = max(round((frames_us[-1] - frames_us[0]) / _SCENE_DURATION_US), 1) - 1
    parts = np.minimum((frames_us - frames_us[0]) // _SCENE_DURATION_US, last_part)
    columns = (column.tolist() for column in np.unique(parts, return_index=True, return_counts=True))
    return [
        SceneCut(part, start, frame_count, frame_names[start], frame_names[start + frame_count - 1])
        for part, start, frame_count in zip(*columns, strict=True)
    ]


def is_consistent_with_stored(cuts: Sequence[SceneCut], stored_scenes: Sequence[StoredScene]) -> bool:
    """Return whether the result of `split_by_time` can be used without reading the frame names."""
    if not stored_scenes or len(cuts) == len(stored_scenes) == 1:
        return True
    stored_bounds = [(scene.part, scene.first_frame, scene.last_frame) for scene in stored_scenes]
    return [(cut.part, cut.first_frame, cut.last_frame) for cut in cuts] == stored_bounds


def split_as_stored(
    stored_scenes: Sequence[StoredScene], frame_names: Sequence[str], frames_us: Ints
) -> list[SceneCut]:
    """Return the stored scenes that still have frames, and new scenes for 15 s or more of appended frames."""
    indices = {name: index for index, name in enumerate(frame_names)}

    def find_start(name: str) -> int:
        return indices.get(name, bisect_left(frame_names, get_name_order(name), key=get_name_order))

    starts = list(accumulate([0, *(find_start(scene.first_frame) for scene in stored_scenes[1:])], max))
    last_frame = stored_scenes[-1].last_frame
    following_index = bisect_right(frame_names, get_name_order(last_frame), key=get_name_order)
    stop = (
        max(indices.get(last_frame, following_index - 1) + 1, starts[-1]) if last_frame else len(frame_names)
    )
    appended = []
    if stop < len(frame_names) and frames_us[-1] - frames_us[stop] >= _SCENE_DURATION_US / 2:
        appended = [
            cut._replace(part=stored_scenes[-1].part + 1 + cut.part, start_index=stop + cut.start_index)
            for cut in split_by_time(frame_names[stop:], frames_us[stop:])
        ]
    bounds = pairwise([*starts, stop if appended else len(frame_names)])
    return [
        SceneCut(scene.part, start, end - start, scene.first_frame, scene.last_frame)
        for scene, (start, end) in zip(stored_scenes, bounds, strict=True)
        if end > start
    ] + appended


class RecordingMetadata(Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `recording.json`."""

    conditions: tuple[str, ...] = ()
    road: str = ""
    description: str = ""
    licence: str = ""
    simulated: bool = False


class RecordingSummary(Struct, frozen=True):
    """The properties of a recording that are needed to open the dataset."""

    measures_height: bool
    metadata: RecordingMetadata
    scenes: list[SceneCut]  # by time alone
    has_poses: bool
    has_tracks: bool


class RecordingTables(NamedTuple):
    captures: dict[str, Captures]
    sweep_indices: Ints  # for each frame, an index into the files of `Calibration.frame_sensor`
    frames_us: Ints
    poses: Trajectory
    objects: TrackTable | None

    def get_frame_names(self) -> list[str]:
        """Return the frame names, from the files of the first radar, or without one of the first camera."""
        all_files = [captures.files for captures in self.captures.values() if len(captures.files)]
        radar_files = next(
            (files for files in all_files if files[0].lower().endswith(POINT_SUFFIXES)), all_files[0]
        )
        return [get_frame_name(file) for file in radar_files[self.sweep_indices].tolist()]


def ensure_index(sources: Sequence[RecordingSource], cache_directory: Path, progress: Progress) -> Path:
    """Return the directory of an index of the current tables, building it if necessary."""
    state = [
        (
            source.name,
            source.calibration.cameras,
            source.calibration.radars,
            source.calibration.settings,
            _read_table_states(source.directory),
        )
        for source in sources
    ]
    # The order of the sensors matters, and a digest sorts keys.
    order = [[*source.calibration.cameras, *source.calibration.radars] for source in sources]

    def write_index(output_directory: Path) -> None:
        summaries = []
        for recording_index, source in enumerate(sources):
            progress("Indexing", recording_index / len(sources))
            summaries.append(_index_recording(source, output_directory / f"{recording_index}.npz"))
        (output_directory / "recordings.json").write_bytes(msgspec.json.encode(summaries))

    return get_or_build_cache_entry(
        cache_directory / "index", compute_digest((_FORMAT, state, order)), write_index
    )


def load_summaries(index: Path) -> list[RecordingSummary]:
    return msgspec.json.decode((index / "recordings.json").read_bytes(), type=list[RecordingSummary])


@lru_cache(maxsize=8)
def load_tables(index: Path, recording_index: int) -> RecordingTables:
    with np.load(index / f"{recording_index}.npz", allow_pickle=False) as archive:
        groups: dict[str, list[NDArray[Any]]] = {}
        for name in archive.files:
            groups.setdefault(name.rpartition(".")[0], []).append(archive[name])
    captures = {name[1:]: Captures(*arrays) for name, arrays in groups.items() if name.startswith("@")}
    sweep_indices, frames_us = groups["frames"]
    objects = TrackTable(*groups["objects"]) if "objects" in groups else None
    return RecordingTables(captures, sweep_indices, frames_us, Trajectory(*groups["poses"]), objects)


def _read_table_states(directory: Path) -> list[tuple[str, int, int]]:
    paths = [*(find_table(directory, stem) for stem in _TABLES), directory / "recording.json"]
    states = {path.name: path.stat() for path in paths if path and path.exists()}
    return [(name, status.st_size, status.st_mtime_ns) for name, status in states.items()]


def _index_recording(source: RecordingSource, output_path: Path) -> RecordingSummary:
    directory = source.directory
    calibration = source.calibration
    captures = group_captures_by_sensor(read_table(source.timestamps_path, ["file"]), calibration)
    sweep_indices, image_indices = match_sweeps_to_images(source.timestamps_path, captures, calibration)
    frames_us = captures[next(iter(calibration.cameras))].times_us[image_indices]
    poses = EMPTY_TRAJECTORY
    objects = None
    if path := find_table(directory, "poses"):
        poses = read_poses(path, calibration.settings.pose_quaternion_order)
        _require_same_clock(path, poses.times_us, frames_us)
    if path := find_table(directory, "tracks"):
        objects = read_objects(path)
        _require_same_clock(path, objects.times_us, frames_us)
    groups = {f"@{name}": group for name, group in captures.items()}
    array_groups = groups | {"frames": (sweep_indices, frames_us), "poses": poses, "objects": objects or ()}
    arrays: dict[str, Any] = {
        f"{name}.{index}": array for name, group in array_groups.items() for index, array in enumerate(group)
    }
    np.savez(output_path, **arrays)
    return RecordingSummary(
        measures_height=bool(calibration.radars) and read_first_sweeps(source, 1)[0].measures_height,
        metadata=read_metadata(directory),
        scenes=split_by_time(
            RecordingTables(captures, sweep_indices, frames_us, poses, objects).get_frame_names(), frames_us
        ),
        has_poses=len(poses.times_us) > 0,
        has_tracks=objects is not None,
    )


def _require_same_clock(path: Path, times_us: Ints, frames_us: Ints) -> None:
    if len(times_us) and (times_us.max() < frames_us[0] - 1e5 or times_us.min() > frames_us[-1] + 1e5):
        raise DatasetError(
            f"{path} runs from {times_us.min() / 1e6:.1f} to {times_us.max() / 1e6:.1f} s, "
            f"and the frames from {frames_us[0] / 1e6:.1f} to {frames_us[-1] / 1e6:.1f} s. "
            "Put both on one clock, and check the units."
        )


def read_metadata(directory: Path) -> RecordingMetadata:
    path = directory / "recording.json"
    return (
        convert_fields(read_json(path), RecordingMetadata, str(path))
        if path.exists()
        else RecordingMetadata()
    )
