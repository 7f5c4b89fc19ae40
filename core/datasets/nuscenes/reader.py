"""The nuScenes implementation of the Dataset protocol, and the base class shared with TruckScenes."""

import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, ClassVar

import duckdb
import msgspec
import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.nuscenes.index import NUSCENES, Schema, list_index_tables
from dopplerlens.core.datasets.nuscenes.radar_files import complete_sweep, read_published_radars, read_radar
from dopplerlens.core.datasets.nuscenes.scene_data import build_poses, load_scene_batch
from dopplerlens.core.datasets.nuscenes.scenes import SceneRow, describe_scenes, read_scene_rows
from dopplerlens.core.datasets.records import (
    LidarRecord,
    RadarRecord,
    RadarSweep,
    ReturnQuality,
    Scene,
    SceneData,
    SensorFileCount,
    SweepBatch,
)
from dopplerlens.core.datasets.registry import RecordingRegistry
from dopplerlens.core.datasets.sensor_files import (
    check_point_limit,
    create_corrupt_file_error,
    read_bytes,
)
from dopplerlens.core.datasets.sensor_settings import (
    ALL,
    Points,
    RadarSettings,
    Rig,
    RigSettings,
    SensorOverrides,
    SensorSettings,
    select_facing_radars,
)
from dopplerlens.core.geometry.velocity import compute_norms
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.database import Connection, build_parquet_source, create_database
from dopplerlens.core.utils.errors import DatasetError, MissingSensorFileError, ProjectError
from dopplerlens.core.utils.files import compute_digest

_SCENES_PER_QUERY = 64
_MAX_READING_GAP_US = 100_000
# The first calibration of each sensor, with the default sensors first.
_SENSORS_QUERY = """
    FROM calibrations QUALIFY row_number() OVER (PARTITION BY channel ORDER BY calibration) = 1
    ORDER BY channel != ?, channel NOT ILIKE '%FRONT%', length(channel), channel"""
_NO_LICENCE = "Converted to the nuScenes layout; no licence is stated"
_DEFAULT_RADAR_SETTINGS = RadarSettings()
_DEFAULT_RIG_SETTINGS = RigSettings(pose_quaternion_order="wxyz", mount_quaternion_order="wxyz")
_FILE_COUNT_QUERY = """
    SELECT scene_token, channel, is_key_frame, count(*), count(on_disk)
    FROM sample_data JOIN frames USING (frame) JOIN calibrations USING (calibration)
        LEFT JOIN (SELECT unnest(string_split(?, chr(0))) AS on_disk) ON on_disk = filename
    GROUP BY ALL ORDER BY ALL"""

_RADARS_FACING = {
    "CAM_FRONT": ("RADAR_FRONT",),
    "CAM_FRONT_LEFT": ("RADAR_FRONT_LEFT", "RADAR_FRONT"),
    "CAM_FRONT_RIGHT": ("RADAR_FRONT_RIGHT", "RADAR_FRONT"),
    "CAM_BACK_LEFT": ("RADAR_FRONT_LEFT", "RADAR_BACK_LEFT"),
    "CAM_BACK_RIGHT": ("RADAR_FRONT_RIGHT", "RADAR_BACK_RIGHT"),
    "CAM_BACK": ("RADAR_BACK_LEFT", "RADAR_BACK_RIGHT"),
}
_LIDAR_POINT = np.dtype(("<f4", 5))  # x, y, z, intensity, ring
_Speed = Annotated[float, msgspec.Meta(ge=-1000, le=1000)]


class IndexedDataset(ABC):
    """Base class of the datasets that are read from a Parquet index of nuScenes-style tables."""

    schema: ClassVar[Schema]
    _LICENCE: ClassVar[str]
    _PUBLISHED_FILE_NAME: ClassVar[str]  # a pattern that tells the published data from converted data
    _RADARS_FACING: ClassVar[Mapping[str, tuple[str, ...]]]
    _LIDAR: ClassVar[str]  # the one that is read, where there are several

    format: str
    linked_directories: Sequence[Path] = ()

    def __init__(
        self,
        table_directory: Path,
        index: Path,
        registry: RecordingRegistry,
        overrides: SensorOverrides,
        sweeps_digest: str,
    ) -> None:
        self.root = table_directory.parent
        self.version = table_directory.name
        self._index = index
        with self._open_cursor() as database:
            frame_ranges = database.execute(
                "SELECT scene_token, min(frame), count(*) FROM frames GROUP BY 1"
            ).fetchall()
            sensors = database.execute(_SENSORS_QUERY, [self._LIDAR]).fetchnumpy()
            self._directories = database.execute("FROM directories ORDER BY 1, 2").fetchall()
            self.has_boxes = bool(database.execute("FROM sample_annotation LIMIT 1").fetchall())
            self.simulated = bool(database.execute("FROM logs WHERE vehicle = 'simulator'").fetchall())
        self._first_frames = {token: first for token, first, _ in frame_ranges}
        frame_counts = {token: count for token, _, count in frame_ranges}
        rows = [row for row in read_scene_rows(table_directory) if row.token in frame_counts]
        scenes = self._build_scenes(sorted(rows, key=lambda row: row.name), frame_counts)
        # The simulator names a scene after its seed and index, whereas the token also depends on its length.
        simulations = {scene.id: scene.name for scene in scenes if self.simulated}
        self.scenes: Sequence[Scene] = registry.register_scenes(scenes, simulations)
        self._scenes_by_id = {scene.id: scene for scene in self.scenes}
        settings = overrides.apply_to(_DEFAULT_RIG_SETTINGS, ALL)
        names = sensors["channel"].tolist()
        mounts = dict(zip(names, build_poses(sensors, settings.mount_quaternion_order), strict=True))
        cameras, radars, lidars = (
            sensors["channel"][sensors["modality"] == modality].tolist()
            for modality in ("camera", "radar", "lidar")
        )
        if not (self.scenes and cameras and radars):
            raise DatasetError(f"The tables in {table_directory} list no frames, no camera or no radar.")
        self.cameras: Sequence[str] = _order_front_first(cameras, self._RADARS_FACING, mounts, 2)
        self.radars: Sequence[str] = _order_front_first(
            radars, set().union(*self._RADARS_FACING.values()), mounts, 0
        )
        self.lidars: Sequence[str] = lidars[:1]
        is_published = any(
            re.search(self._PUBLISHED_FILE_NAME, filename) for *_, filename in self._directories
        )
        self._is_converted = not (is_published or self.simulated)
        self.licence = self._LICENCE if is_published else _NO_LICENCE
        if self.simulated:
            self.licence = "Simulated by Dopplerlens; free to use"
        self._rig = Rig(
            ALL,
            self.scenes,
            compute_digest((index.name, sweeps_digest, overrides)),
            {name: overrides.apply_to(_DEFAULT_RADAR_SETTINGS, ALL, name) for name in self.radars},
            {name: overrides.apply_to(SensorSettings(), ALL, name) for name in self.cameras},
            {name: mounts[name] for name in (*self.cameras, *self.radars)},
            settings,
        )
        self.doppler_period_mps = self._rig.radars[self.radars[0]].doppler_period_mps
        self.has_unambiguous_doppler = self.doppler_period_mps is None

    def get_rig(self, scene: Scene) -> Rig:
        return self._rig

    def get_facing_radars(self, camera: str) -> Sequence[str]:
        mounts = self._rig.mounts
        return (
            [radar for radar in self._RADARS_FACING.get(camera, ()) if radar in self.radars]
            or select_facing_radars(mounts[camera], {radar: mounts[radar] for radar in self.radars})
            or self.radars
        )

    def read_sweep(self, radar_record: RadarRecord) -> RadarSweep:
        file_sweep = self._read_file_sweep(radar_record)
        if (settings := self._rig.radars[radar_record.sensor]) == _DEFAULT_RADAR_SETTINGS:
            return file_sweep
        # The file's speeds over ground share the corrected fault, so they are computed again.
        raw_points = Points(file_sweep.xyz_m, file_sweep.radial_relative_mps, file_sweep.rcs_dbsm)
        sweep = settings.build_sweep(
            settings.convert_points(raw_points, self._rig.mounts[radar_record.sensor]), radar_record
        )
        return structs.replace(sweep, quality=np.maximum(sweep.quality, file_sweep.quality))

    def read_raw_points(self, radar_record: RadarRecord) -> Points:
        sweep = self._read_file_sweep(radar_record)
        is_valid = sweep.quality <= ReturnQuality.VALID
        return Points(sweep.xyz_m, np.where(is_valid, sweep.radial_relative_mps, np.nan), sweep.rcs_dbsm)

    def find_frame(self, frame_id: str) -> tuple[Scene, int]:
        frames = _load_frames_by_token(self._index, list_index_tables(self.schema))
        token, frame = frames.get(frame_id.strip().lower(), ("", 0))
        if token not in self._scenes_by_id:
            raise DatasetError(f"{self.version} has no frame {frame_id!r}. A frame's id is its sample token.")
        return self._scenes_by_id[token], frame - self._first_frames[token]

    def drives(
        self, scenes: Sequence[Scene], sensors: Collection[str] | None = None, *, boxes: bool = True
    ) -> Iterator[SceneData]:
        requested_sensors = [*self.cameras, *self.radars, *self.lidars] if sensors is None else sensors
        reference_sensors = [self.cameras[0], self.radars[0]]
        with self._open_cursor() as database:
            for start in range(0, len(scenes), _SCENES_PER_QUERY):
                first_frames = {
                    scene: self._first_frames[scene.id] for scene in scenes[start : start + _SCENES_PER_QUERY]
                }
                yield from load_scene_batch(
                    database,
                    self.root,
                    first_frames,
                    requested_sensors,
                    reference_sensors,
                    boxes and self.has_boxes,
                    self._rig,
                )

    def count_sensor_files(self) -> list[SensorFileCount]:
        with self._open_cursor() as database:
            sensors = [
                row[0] for row in database.execute("SELECT DISTINCT channel FROM calibrations").fetchall()
            ]
            listing = "\0".join(
                posixpath.join(directory, entry.name) for directory, entry in self._iter_sensor_files(sensors)
            )
            rows = database.execute(_FILE_COUNT_QUERY, [listing.encode(errors="replace").decode()]).fetchall()
        scenes = self._scenes_by_id
        return [SensorFileCount(scenes[token].name, *counts) for token, *counts in rows if token in scenes]

    def list_missing_components(self) -> list[str]:
        return [] if self.has_boxes else ["3D boxes"]

    def compute_signature(self, sensors: Collection[str]) -> str:
        total = 0
        for _, entry in self._iter_sensor_files(sensors):
            with suppress(OSError):  # a broken link counts as absent
                status = entry.stat()
                total += hash((status.st_ino, status.st_size, status.st_mtime_ns))
        return compute_digest((self._rig.state, total))

    @abstractmethod
    def _read_file_sweep(self, radar_record: RadarRecord) -> RadarSweep:
        """Read one radar file with the format's conventions."""

    @abstractmethod
    def _build_scenes(self, rows: list[SceneRow], frame_counts: dict[str, int]) -> list[Scene]:
        """Return the scenes, with an empty split where there is no official one."""

    def _iter_sensor_files(self, sensors: Collection[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
        for directory in {directory: None for sensor, directory, _ in self._directories if sensor in sensors}:
            with suppress(OSError), os.scandir(self.root / directory) as entries:
                yield from ((directory, entry) for entry in entries)

    def _open_cursor(self) -> Connection:
        return _open_index(self._index, list_index_tables(self.schema)).cursor()


def _order_front_first(
    names: list[str], published_names: Container[str], mounts: Mapping[str, Floats], axis_index: int
) -> list[str]:
    """Order sensors by how nearly their axis `axis_index` points forward, unless all have published names."""
    if all(name in published_names for name in names):
        return names
    return sorted(names, key=lambda name: -round(mounts[name][0, axis_index], 1))


def sample_readings_at_frames(scene_data: SceneData, times_us: Ints, values: Floats) -> Floats:
    """Return the value nearest in time to each frame; NaN if none is within `_MAX_READING_GAP_US`."""
    if not len(times_us):
        return np.full(len(scene_data.frames), np.nan)
    gaps_us = np.abs(np.array([[frame.timestamp_us] for frame in scene_data.frames]) - times_us)
    readings: Floats = np.where(
        gaps_us.min(axis=1) <= _MAX_READING_GAP_US, values[gaps_us.argmin(axis=1)], np.nan
    )
    return readings


@lru_cache(maxsize=4)
def _load_frames_by_token(index: Path, tables: tuple[str, ...]) -> dict[str, tuple[str, int]]:
    with _open_index(index, tables).cursor() as database:
        rows = database.execute("SELECT lower(token), scene_token, frame FROM frames").fetchall()
    return {token: (scene, frame) for token, scene, frame in rows}


@lru_cache(maxsize=4)  # a cursor costs a hundredth of a new database
def _open_index(index: Path, tables: tuple[str, ...]) -> Connection:
    database = create_database()
    database.execute("SET GLOBAL parquet_metadata_cache = true")
    try:
        for name in tables:
            source = build_parquet_source(
                index, name, f", file_row_number = {name in ('ego_pose', 'sample_data')}"
            )
            database.execute(f"CREATE VIEW {name} AS FROM {source}")
    except duckdb.Error as error:
        raise ProjectError(f"The index is damaged. Delete {index} and open the dataset again.") from error
    return database


class _CanPose(msgspec.Struct):
    utime: Annotated[int, msgspec.Meta(ge=0, le=2**53)]
    vel: tuple[_Speed, _Speed, _Speed]


class NuScenes(IndexedDataset):
    format = "nuscenes"
    radar_measures_height = False
    schema = NUSCENES
    _PUBLISHED_FILE_NAME = r"n0(08|15)-2018-"
    _LICENCE = "nuScenes © Motional, CC BY-NC-SA 4.0 and its terms of use: non-commercial use only"
    _RADARS_FACING = _RADARS_FACING
    _LIDAR = "LIDAR_TOP"

    def _read_file_sweep(self, radar_record: RadarRecord) -> RadarSweep:
        return complete_sweep(read_radar(radar_record.path, is_converted=self._is_converted), radar_record)

    def read_sweep_batch(self, radar_records: Sequence[RadarRecord]) -> SweepBatch | None:
        """Read one radar's sweeps as `read_sweep` would but faster, or return None if they need its care."""
        if self._is_converted or self._rig.radars[radar_records[0].sensor] != _DEFAULT_RADAR_SETTINGS:
            return None
        return read_published_radars([record.path for record in radar_records])

    def read_point_cloud(self, lidar_record: LidarRecord) -> Floats:
        content = read_bytes(lidar_record.path)
        if len(content) % _LIDAR_POINT.itemsize:
            raise create_corrupt_file_error(lidar_record.path, "is truncated")
        check_point_limit(lidar_record.path, len(content) // _LIDAR_POINT.itemsize)
        return np.frombuffer(content, _LIDAR_POINT)[:, :3].astype(float)

    def read_odometer_speeds_mps(self, scene_data: SceneData) -> Floats:
        path = str(self._get_can_bus_path(scene_data.scene))
        try:
            readings = msgspec.json.decode(read_bytes(path), type=list[_CanPose])
        except MissingSensorFileError:
            readings = []
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise create_corrupt_file_error(path, f"is damaged ({error})") from error
        speeds_mps = compute_norms(np.array([reading.vel for reading in readings]).reshape(-1, 3))
        return sample_readings_at_frames(
            scene_data, np.array([reading.utime for reading in readings]), speeds_mps
        )

    def list_missing_components(self) -> list[str]:
        missing_can_count = sum(not self._get_can_bus_path(scene).exists() for scene in self.scenes)
        absent = {
            "maps": not (self.root / "maps").is_dir(),
            f"CAN bus for {missing_can_count} of {len(self.scenes)} scenes": missing_can_count > 0,
        }
        return super().list_missing_components() + [name for name, is_absent in absent.items() if is_absent]

    def _build_scenes(self, rows: list[SceneRow], frame_counts: dict[str, int]) -> list[Scene]:
        return describe_scenes(self.version, rows, frame_counts)

    def _get_can_bus_path(self, scene: Scene) -> Path:
        return self.root / "can_bus" / f"{scene.name}_pose.json"
