"""Detect a full or partial K-Radar download, and implement the Dataset protocol for it."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.kradar.discovery import (
    CAMERAS,
    DOPPLER_CUBE,
    LIDAR,
    RADAR_PRODUCTS,
    REAL_PROVENANCE,
    FileGroup,
    Provenance,
    detect_provenance,
    find_file_groups,
    find_sequence_file_groups,
    read_linked_directories,
)
from dopplerlens.core.datasets.kradar.doppler_check import (
    DEFAULT_ENCODING,
    DopplerCheck,
    check_doppler,
    decode_doppler,
)
from dopplerlens.core.datasets.kradar.radar_files import PERIOD_MPS, read_product
from dopplerlens.core.datasets.kradar.scene_data import get_file_indices, get_sensor_files, load_scene_data
from dopplerlens.core.datasets.kradar.sequences import (
    RADAR,
    Recording,
    check_description,
    describe_scenes,
    index_recordings,
)
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import (
    LidarRecord,
    RadarRecord,
    RadarSweep,
    ReturnQuality,
    Scene,
    SceneData,
    SensorFileCount,
    build_sweep,
)
from dopplerlens.core.datasets.registry import RecordingRegistry
from dopplerlens.core.datasets.sensor_files import read_pcd_fields
from dopplerlens.core.datasets.sensor_settings import Points, Rig
from dopplerlens.core.datasets.signatures import DatasetSignature
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import DatasetError
from dopplerlens.core.utils.files import compute_digest, resolve_directory_path
from dopplerlens.core.utils.progress import Progress

_FRAME_ID = re.compile(r"([0-9]{1,3})/([0-9]{1,9})")
_METADATA_KINDS = ("poses", "calibration", "radar offset", "camera times", "description")
_MAX_LISTED_FILES = 3


class NoLabelsError(DatasetError):
    def __init__(self, root: Path, project_directory: Path, notes: list[str]) -> None:
        hint = (
            f"Missing: {notes[0]}." if notes else "Extract them, or link them: dopplerlens link DATA FOLDER."
        )
        super().__init__(f"{root} holds no readable K-Radar labels, which define the frames. {hint}")
        self.project = project_directory


class KRadar:
    format = "kradar"
    radar_measures_height = True
    has_unambiguous_doppler = False
    doppler_period_mps: float | None = PERIOD_MPS
    radars: Sequence[str] = (RADAR,)

    def __init__(
        self,
        root: Path,
        provenance: Provenance,
        file_groups: list[FileGroup],
        linked_directories: Sequence[Path],
        unavailable_directories: list[Path],
        project_directory: Path,
        registry: RecordingRegistry,
        progress: Progress,
    ) -> None:
        self.root = root
        self.linked_directories = linked_directories
        self.simulated = provenance != REAL_PROVENANCE
        self.licence = provenance.licence
        self._cache_directory = project_directory / "cache" / "kradar"
        indexed_recordings = index_recordings(
            file_groups, self._cache_directory, progress, simulated=self.simulated
        )
        self._missing_components = [
            f"the linked {directory}, which is not mounted or holds nothing now"
            for directory in unavailable_directories
        ]
        self._missing_components += [
            note for recording in indexed_recordings for note in _describe_corrupt_labels(recording)
        ]
        recordings = [recording for recording in indexed_recordings if recording.labels.summary.frame_count]
        if not recordings:
            raise NoLabelsError(root, project_directory, self._missing_components)
        self._recordings = {str(recording.number): recording for recording in recordings}
        unlabelled_sequences = {file_group.sequence for file_group in file_groups if file_group.suffix} - {
            recording.number for recording in indexed_recordings
        }
        if unlabelled_sequences:
            self._missing_components.append(
                f"labels for {len(unlabelled_sequences)} sequences with sensor files, "
                f"such as {min(unlabelled_sequences)}"
            )
        versions = sorted({recording.labels.summary.version for recording in recordings} - {""})
        self.version = " ".join(["labels", "+".join(versions)]).strip()
        self.has_boxes = any(recording.labels.summary.box_count for recording in recordings)
        kinds = {CAMERAS[0], *(kind for recording in recordings for kind in recording.file_groups)}
        self.cameras: Sequence[str] = [name for name in CAMERAS if name in kinds]
        self.lidars: Sequence[str] = [LIDAR] * (LIDAR in kinds)
        scenes = describe_scenes(recordings, provenance)
        simulations = {
            scene.id: f"{provenance.simulation}-{scene.name}" for scene in scenes if self.simulated
        }
        self.scenes: Sequence[Scene] = registry.register_scenes(scenes, simulations)
        self._doppler_cubes = {
            recording.file_groups[RADAR].path: recording.file_groups.get(DOPPLER_CUBE)
            for recording in recordings
            if RADAR in recording.file_groups
        }
        self.doppler_check = check_doppler(recordings, self._cache_directory, progress)

    def get_facing_radars(self, camera: str) -> Sequence[str]:
        return self.radars

    def find_frame(self, frame_id: str) -> tuple[Scene, int]:
        if match := _FRAME_ID.fullmatch(frame_id.strip()):
            for scene in (scene for scene in self.scenes if int(scene.name) == int(match[1])):
                indices = self._recordings[scene.name].labels.load_frames()["radar"].tolist()
                if int(match[2]) in indices:
                    return scene, indices.index(int(match[2]))
                raise DatasetError(
                    f"Sequence {scene.name} has no frame {frame_id!r}. "
                    f"Its radar indices lie between {min(indices)} and {max(indices)}."
                )
        name, first_recording = next(iter(self._recordings.items()))
        raise DatasetError(
            f"K-Radar has no frame {frame_id!r} here. A frame's id is its sequence and radar index, "
            f"such as {name}/{first_recording.labels.load_frames()['radar'][0]:05}."
        )

    def drives(
        self, scenes: Sequence[Scene], sensors: Collection[str] | None = None, *, boxes: bool = True
    ) -> Iterator[SceneData]:
        requested_sensors = {*self.cameras, *self.lidars}
        requested_sensors = requested_sensors if sensors is None else requested_sensors.intersection(sensors)
        for scene in scenes:
            recording = self._recordings[scene.name]
            limitations = list(_iter_limitations(recording, self.doppler_check))
            yield load_scene_data(
                self.root, scene, recording, requested_sensors, limitations, boxes=boxes and self.has_boxes
            )

    def read_sweep(self, radar_record: RadarRecord) -> RadarSweep:
        points = read_product(
            radar_record.path, self._doppler_cubes.get(Path(radar_record.path).parent), self._cache_directory
        )
        encoding = self.doppler_check.decoded_as if self.doppler_check else None
        wrapped_mps = None
        if points.stored_mps is not None and encoding:
            wrapped_mps = decode_doppler(points.stored_mps, encoding)
        sweep = build_sweep(points.xyz_m, wrapped_mps=wrapped_mps, power=points.power)
        if not (finite := np.isfinite(points.xyz_m)).all():
            sweep.quality[~finite.all(axis=1)] = ReturnQuality.INVALID.value
            return structs.replace(sweep, xyz_m=np.where(finite, points.xyz_m, np.float32("nan")))
        return sweep

    def get_rig(self, scene: Scene) -> Rig:
        """Return a rig without settings: K-Radar has one rig, and `doppler_check` infers its decoding."""
        return Rig(scene.name, [scene], self._recordings[scene.name].labels.index.name)

    def read_raw_points(self, radar_record: RadarRecord) -> Points:
        sweep = self.read_sweep(radar_record)
        doppler_mps = sweep.radial_relative_mps if sweep.wrapped_mps is None else sweep.wrapped_mps
        return Points(sweep.xyz_m, doppler_mps, power=sweep.power)

    def read_point_cloud(self, lidar_record: LidarRecord) -> Floats:
        xyz_m = read_pcd_fields(lidar_record.path, ("x", "y", "z"))
        valid_xyz_m: Floats = xyz_m[xyz_m.any(axis=1)]  # a beam without a return is stored at the origin
        return valid_xyz_m

    def read_odometer_speeds_mps(self, scene_data: SceneData) -> Floats:
        return np.full(len(scene_data.frames), np.nan)

    def count_sensor_files(self) -> list[SensorFileCount]:
        counts = []
        for name, recording in self._recordings.items():
            table = recording.labels.load_frames()
            for sensor in (*self.cameras, RADAR, *self.lidars):
                files = get_sensor_files(self.root, recording, sensor)
                file_names = files.list_file_names()
                indices = get_file_indices(table, sensor).tolist() if file_names else []
                present_count = sum(files.get_file_name(index) in file_names for index in indices)
                counts.append(SensorFileCount(name, sensor, True, len(table), present_count))
        return counts

    def list_missing_components(self) -> list[str]:
        recordings = self._recordings.values()
        missing_counts = {
            name: sum(kind not in recording.file_groups for recording in recordings)
            for kind, name in {"calibration": "camera calibration", "poses": "poses", LIDAR: "lidar"}.items()
        }
        messages = [
            f"{name} for {count} of {len(recordings)} scenes"
            for name, count in missing_counts.items()
            if count
        ]
        return ["3D boxes"] * (not self.has_boxes) + messages + self._missing_components

    def compute_signature(self, sensors: Collection[str]) -> str:
        kinds = [*_METADATA_KINDS, *sorted(sensors), *[DOPPLER_CUBE] * (RADAR in sensors)]
        states = [
            (name, recording.labels.index.name, recording.hash_files(kinds))
            for name, recording in self._recordings.items()
        ]
        return compute_digest((states, self.doppler_check))


def _describe_corrupt_labels(recording: Recording) -> list[str]:
    source = recording.labels.source
    errors = list(recording.labels.summary.errors_by_file.items())
    notes = [
        f"the damaged {source / name} ({cause}); extract it again"
        for name, cause in errors[:_MAX_LISTED_FILES]
    ]
    extra_count = len(errors) - _MAX_LISTED_FILES
    return notes + [f"{extra_count:,} more damaged label files in {source}"] * (extra_count > 0)


def _iter_limitations(recording: Recording, check: DopplerCheck | None) -> Iterator[str]:
    if recording.labels.summary.errors_by_file:
        yield "Frames whose label file is damaged are left out. dopplerlens info names the files."
    if message := check_description(recording.file_groups.get("description")):
        yield message
    if RADAR in recording.file_groups and not recording.has_doppler:
        product = RADAR_PRODUCTS[recording.file_groups[RADAR].kind]
        yield f"The radar's {product} have no Doppler. Link polar points, or cube points with Doppler."
    if recording.has_doppler and check and check.decoded_as != DEFAULT_ENCODING:
        yield check.format_message()


@dataclass(frozen=True)
class KRadarDirectory:
    root: Path
    file_groups: list[FileGroup]

    def compute_signature(self, cache_directory: Path | None, progress: Progress) -> DatasetSignature:
        fingerprint = detect_provenance(self.root, self.file_groups).fingerprint
        return DatasetSignature(self.root, fingerprint, fingerprint)

    def open_dataset(
        self,
        project_directory: Path,
        signature: DatasetSignature,
        registry: RecordingRegistry,
        progress: Progress,
    ) -> Dataset:
        linked_directories = read_linked_directories(project_directory)
        groups_by_directory = {directory: find_file_groups(directory) for directory in linked_directories}
        file_groups = [
            *self.file_groups,
            *(file_group for linked_groups in groups_by_directory.values() for file_group in linked_groups),
        ]
        if sequence_groups := find_sequence_file_groups(self.root):  # `root` is a single sequence
            file_groups = [
                file_group for file_group in file_groups if file_group.sequence == sequence_groups[0].sequence
            ]
        unavailable_directories = [
            directory for directory, linked_groups in groups_by_directory.items() if not linked_groups
        ]
        return KRadar(
            self.root,
            detect_provenance(self.root, self.file_groups),
            file_groups,
            linked_directories,
            unavailable_directories,
            project_directory,
            registry,
            progress,
        )


def find_kradar(directory: Path) -> KRadarDirectory | None:
    directory = resolve_directory_path(directory)
    if directory.name.startswith("info_label"):
        directory = directory.parent
    file_groups = find_file_groups(directory)
    # Calibration and pose files alone do not define a sequence.
    has_sequences = any(file_group.kind not in ("calibration", "poses") for file_group in file_groups)
    return KRadarDirectory(directory, file_groups) if has_sequences else None
