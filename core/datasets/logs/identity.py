"""Find a log's recordings, and compute their signatures with a cache, so that opening reads no radar file."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from dopplerlens.core.datasets.logs.calibration import Calibration, read_calibration
from dopplerlens.core.datasets.logs.radar_files import POINT_SUFFIXES, read_points
from dopplerlens.core.datasets.logs.tables import find_table, read_table
from dopplerlens.core.datasets.logs.timeline import normalize_id_component, parse_file_column
from dopplerlens.core.datasets.signatures import RecordingSignature, find_copy, hash_sweeps, sample_files
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import DatasetError, SensorFileError, UserError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress

ROOT_RECORDING_NAME = "log"  # of a recording in the log's root directory, which may be renamed
_SEARCH_ROW_LIMITS = (32, 2000, None)
_MAX_INVALID_FILES = 50
_DIGESTED_RETURN_COUNT = 16

_FORMAT = 1


class RecordingSource(NamedTuple):
    name: str
    directory: Path
    calibration: Calibration

    @property
    def timestamps_path(self) -> Path:
        return find_table(self.directory, "timestamps") or self.directory / "timestamps.csv"


class FirstSweep(NamedTuple):
    file: str
    time_us: int
    ranges_dm: tuple[int, ...]  # of the first returns
    ranges_digest: str  # of all returns
    measures_height: bool


def find_sources(root: Path, directories: Sequence[Path]) -> list[RecordingSource]:
    if not directories:
        raise DatasetError(
            f"{root} has no timestamps.csv or .xlsx, nor has any subdirectory. List the files' times there."
        )
    read_cached_calibration = cache(read_calibration)
    sources: dict[str, RecordingSource] = {}
    for directory in directories:
        path = next(
            (
                candidate
                for parent in (directory, root)
                if (candidate := parent / "calibration.json").exists()
            ),
            None,
        )
        if path is None:
            raise DatasetError(
                f"{directory} has no calibration.json. Add one, or open the directory that holds it."
            )
        name = ROOT_RECORDING_NAME if directory == root else normalize_id_component(directory.name)
        if name.lower() in sources:
            raise DatasetError(f"Two recordings in {root} would be called {name}. Rename {directory.name}.")
        sources[name.lower()] = RecordingSource(name, directory, read_cached_calibration(path))
    return list(sources.values())


def compute_recording_id(first_time_us: int, first_ranges_dm: Sequence[int]) -> str:
    """Return the id that a recording gets in a new project. Model cards store it, so it must not change."""
    return compute_digest((round(first_time_us, -3), first_ranges_dm))


def read_first_sweeps(source: RecordingSource, count: int) -> list[FirstSweep]:
    """Return the first 1 to `count` listed sweeps of the first radar that have returns."""
    sweeps: list[FirstSweep] = []
    name, radar = next(iter(source.calibration.radars.items()))
    path = source.timestamps_path
    searched_count = 0
    errors = list[str]()
    for max_rows in _SEARCH_ROW_LIMITS:
        table = read_table(path, ["file"], max_rows)
        rows = list(
            zip(*parse_file_column(table, source.calibration), table.parse_times_us().tolist(), strict=True)
        )
        for sensor, file, time_us in rows[searched_count:]:
            if sensor != name or len(errors) == _MAX_INVALID_FILES:
                continue
            try:
                xyz_m = read_points(f"{source.directory}/{file}", structs.replace(radar, height_m=None)).xyz_m
            except SensorFileError as error:
                errors.append(str(error))
                continue
            xyz_m = xyz_m[np.linalg.norm(xyz_m, axis=1) > 0]
            if len(xyz_m):
                ranges_dm = np.rint(np.linalg.norm(xyz_m, axis=1) * 10).astype(int).tolist()
                measures_height = radar.height_m is None and bool(xyz_m[:, 2].any())
                first_ranges_dm = tuple(ranges_dm[:_DIGESTED_RETURN_COUNT])
                sweeps.append(
                    FirstSweep(file, time_us, first_ranges_dm, compute_digest(ranges_dm), measures_height)
                )
                if len(sweeps) == count:
                    return sweeps
        searched_count = len(rows)
    if sweeps:
        return sweeps
    raise DatasetError(errors[0] if errors else f"{path} lists no sweep of {name} that holds a return.")


class _Entry(Struct):
    paths: list[str]  # the files and directories that the signature depends on, relative to the recording
    state: str
    signature: RecordingSignature


class _Cache(Struct):
    format: int
    entries: dict[str, _Entry]  # by recording name


def load_signatures(
    sources: Sequence[RecordingSource], cache_path: Path | None, progress: Progress
) -> list[RecordingSignature]:
    cached_entries = {}
    entries = {}
    if cache_path:
        with suppress(UserError):  # an absent or damaged cache is rebuilt
            cached_entries = read_document(cache_path, _Cache, _FORMAT, "").entries
    for index, source in enumerate(sources):
        entry = cached_entries.get(source.name)
        if entry is None or entry.state != _compute_state(source, entry.paths):
            progress("Identifying recordings", index / len(sources))
            entry = _compute_entry(source)
        entries[source.name] = entry
    signatures = [entry.signature for entry in entries.values()]
    if entries != cached_entries:
        _reject_duplicate_recordings(sources, signatures)
        if cache_path:
            with suppress(UserError, UnicodeError):  # the cache is optional
                save_document(cache_path, _Cache(_FORMAT, entries))
    return signatures


def _compute_camera_entry(source: RecordingSource) -> _Entry:
    """Return the entry of a recording without a radar, which its first camera's images identify."""
    camera = source.calibration.frame_sensor
    directories = [path.name for path in source.directory.iterdir() if path.name.lower() == camera.lower()]
    files = [
        f"{name}/{file}" for name in directories for file in sample_files(source.directory / name, ("",))
    ]
    if not (image_hashes := hash_sweeps(source.directory, files)):
        raise DatasetError(f"{source.directory / camera} has no image. Put that camera's images there.")
    first_time_us = int(read_table(source.timestamps_path, ["file"]).parse_times_us().min(initial=2**62))
    signature = RecordingSignature(
        id=compute_digest((round(first_time_us, -3), image_hashes.split()[0])),
        name=source.name,
        sweeps=image_hashes,
        first_file=files[0],
        first_time_us=first_time_us,
    )
    paths = [source.timestamps_path.name, *directories, *files]
    return _Entry(paths, _compute_state(source, paths), signature)


def _compute_entry(source: RecordingSource) -> _Entry:
    if not source.calibration.radars:
        return _compute_camera_entry(source)
    sweeps = read_first_sweeps(source, 2)
    sweep = sweeps[0]
    radars = {name.lower() for name in source.calibration.radars}
    directories = sorted(path.name for path in source.directory.iterdir() if path.name.lower() in radars)
    files = [
        f"{directory}/{name}"
        for directory in directories
        for name in sample_files(source.directory / directory, POINT_SUFFIXES)
    ]
    paths = list(
        dict.fromkeys([source.timestamps_path.name, *directories, sweep.file, sweeps[-1].file, *files])
    )
    signature = RecordingSignature(
        id=compute_recording_id(sweep.time_us, sweep.ranges_dm),
        name=source.name,
        sweeps=hash_sweeps(source.directory, files),
        first_file=sweep.file,
        first_time_us=sweep.time_us,
        first_ranges_dm=sweep.ranges_dm,
        ranges_digest=compute_digest([sweep.ranges_digest, sweeps[-1].ranges_digest]),
    )
    return _Entry(paths, _compute_state(source, paths), signature)


def _compute_state(source: RecordingSource, paths: Sequence[str]) -> str:
    """Include the change time, since a copy of another recording can have equal sizes and mtimes."""
    states = []
    for path in paths:
        with suppress(OSError):
            status = os.stat(f"{source.directory}/{path}")  # noqa: PTH116 - a Path costs as much as the call
            states.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return compute_digest((list(source.calibration.radars.items()), states))


def _reject_duplicate_recordings(
    sources: Sequence[RecordingSource], signatures: Sequence[RecordingSignature]
) -> None:
    if indices := find_copy(signatures):
        original, copy = (sources[index] for index in indices)
        raise DatasetError(
            f"{copy.directory} has the same sweeps as {original.name}, so they could be in both "
            "train and val. "
            "Move one of the two out of the log."
        )
