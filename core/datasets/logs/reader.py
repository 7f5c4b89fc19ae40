"""The log implementation of the Dataset protocol."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from dopplerlens.core.datasets.logs.identity import RecordingSource
from dopplerlens.core.datasets.logs.radar_files import read_file_state
from dopplerlens.core.datasets.logs.recordings import (
    ensure_index,
    load_summaries,
    load_tables,
)
from dopplerlens.core.datasets.logs.scenes import RecordedDataset, SceneTables
from dopplerlens.core.datasets.records import (
    RadarRecord,
    Scene,
)
from dopplerlens.core.datasets.registry import RecordingRegistry
from dopplerlens.core.datasets.signatures import RecordingSignature
from dopplerlens.core.utils.arrays import Ints
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress


class LogDataset(RecordedDataset):
    format = "log"
    version = "format 1"

    def __init__(
        self,
        root: Path,
        sources: Sequence[RecordingSource],
        signatures: Sequence[RecordingSignature],
        registry: RecordingRegistry,
        project_directory: Path,
        progress: Progress,
    ) -> None:
        entries = registry.add_recordings(signatures)
        super().__init__(root, sources, entries, project_directory)
        self._unlinked_names = registry.get_absent_names()
        self._sources_by_directory = {str(source.directory): source for source in self._sources}
        self._index = ensure_index(self._sources, self._cache_directory, progress)
        self._add_scenes(load_summaries(self._index), entries, registry)

    def _load_frames(self, recording_index: int) -> tuple[Sequence[str], Ints]:
        return _load_frame_names(self._index, recording_index), load_tables(
            self._index, recording_index
        ).frames_us

    def _find_frame_index(self, recording_index: int, name: str) -> int | None:
        return _load_frame_indices(self._index, recording_index).get(name)

    def _load_scene_tables(self, scene: Scene, recording_index: int, frame_slice: slice) -> SceneTables:
        tables = load_tables(self._index, recording_index)
        frame_names = tables._replace(sweep_indices=tables.sweep_indices[frame_slice]).get_frame_names()
        return SceneTables(
            tables.captures, frame_names, tables.frames_us[frame_slice], tables.poses, tables.objects, ()
        )

    def _list_captures(self, recording_index: int) -> Iterator[tuple[str, Ints, Sequence[bool]]]:
        directory = self._sources[recording_index].directory
        for sensor, (times_us, files) in load_tables(self._index, recording_index).captures.items():
            yield sensor, times_us, _check_files_exist(directory, files.tolist())

    def _get_recording_state(self, recording_index: int) -> str:
        return self._index.name

    def _find_source(self, radar_record: RadarRecord) -> RecordingSource:
        return self._sources_by_directory[radar_record.path.rsplit("/", 2)[0]]

    def list_missing_components(self) -> list[str]:
        return self._describe_missing_tables() + [
            f"the recording {name}, which has verdicts (if its directory was renamed, restore that name)"
            for name in self._unlinked_names
        ]

    def compute_signature(self, sensors: Collection[str]) -> str:
        total = 0
        for recording_index, source in enumerate(self._sources):
            captures = load_tables(self._index, recording_index).captures
            # Without poses, the ego motion depends on the first radar's files.
            for sensor in {*sensors, source.calibration.frame_sensor}.intersection(captures):
                files = captures[sensor].files.tolist()
                total += hash(tuple(read_file_state(f"{source.directory}/{file}") for file in files))
        return compute_digest((self._index.name, self._cuts, str(total)))


@lru_cache(maxsize=8)
def _load_frame_names(index: Path, recording_index: int) -> list[str]:
    return load_tables(index, recording_index).get_frame_names()


@lru_cache(maxsize=8)
def _load_frame_indices(index: Path, recording_index: int) -> dict[str, int]:
    return {name.lower(): frame for frame, name in enumerate(_load_frame_names(index, recording_index))}


def _check_files_exist(directory: Path, files: list[str]) -> list[bool]:
    listing: set[str] = set()
    for name in {file.partition("/")[0] for file in files}:
        with suppress(OSError), os.scandir(directory / name) as entries:
            listing.update(f"{name}/{entry.name}" for entry in entries if entry.is_file())
    return [file in listing for file in files]
