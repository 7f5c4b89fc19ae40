"""The part of the Dataset protocol that logs and bags share: calibrated recordings, cut into scenes."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.logs.calibration import CameraConfig, RadarConfig
from dopplerlens.core.datasets.logs.ego_motion import apply_yaw_rate_correction, estimate_ego_motion
from dopplerlens.core.datasets.logs.identity import RecordingSource
from dopplerlens.core.datasets.logs.radar_files import read_points, read_raw_points
from dopplerlens.core.datasets.logs.recordings import (
    RecordingSummary,
    SceneCut,
    is_consistent_with_stored,
    split_as_stored,
)
from dopplerlens.core.datasets.logs.timeline import (
    PAIRING_TOLERANCE_US,
    Captures,
    find_nearest_indices,
)
from dopplerlens.core.datasets.logs.trajectories import (
    EgoMotion,
    TrackTable,
    Trajectory,
    count_untracked_frames,
    interpolate_boxes,
)
from dopplerlens.core.datasets.records import (
    CameraRecord,
    Frame,
    LidarRecord,
    RadarRecord,
    RadarSweep,
    Scene,
    SceneData,
    SensorFileCount,
)
from dopplerlens.core.datasets.registry import RecordingRegistry, StoredRecording, assign_splits
from dopplerlens.core.datasets.sensor_settings import Points, Rig, read_overrides
from dopplerlens.core.utils.arrays import Bools, Floats, Ints
from dopplerlens.core.utils.errors import DatasetError, MissingSensorFileError
from dopplerlens.core.utils.files import compute_digest

_HISTORY_US = 1_500_000  # on either side, for clips, windows and the filter

_NO_LICENCE = "Your own recording; no licence is stated"


class SceneTables(NamedTuple):
    captures: dict[str, Captures]  # by sensor; they include the scene's history
    frame_names: Sequence[str]
    frames_us: Ints
    poses: Trajectory
    objects: TrackTable | None
    limitations: Sequence[str]


def _build_scene_data(
    scene: Scene,
    source: RecordingSource,
    tables: SceneTables,
    motion: EgoMotion,
    sensors: Collection[str] | None,
    with_boxes: bool,
) -> SceneData:
    calibration = source.calibration
    frames_us = tables.frames_us
    ego_trajectory = motion.trajectory
    limitations = [*tables.limitations, *motion.limitations]
    primary_sensors = (next(iter(calibration.cameras)), calibration.frame_sensor)
    camera_records: dict[str, list[CameraRecord]] = {}
    radar_records: dict[str, list[RadarRecord]] = {}
    for sensor, (times_us, files) in tables.captures.items():
        time_slice = slice(*times_us.searchsorted([frames_us[0] - _HISTORY_US, frames_us[-1] + _HISTORY_US]))
        if time_slice.start == time_slice.stop or not (
            sensors is None or sensor in sensors or sensor in primary_sensors
        ):
            continue
        camera_config = calibration.cameras.get(sensor)
        poses, velocity_mps = ego_trajectory.sample_motion(
            times_us[time_slice], (camera_config or calibration.radars[sensor]).extrinsics
        )
        common_fields = (
            repeat(sensor),
            times_us[time_slice].tolist(),
            [f"{source.directory}/{file}" for file in files[time_slice]],
        )
        if camera_config is None:
            radar_records[sensor] = list(map(RadarRecord, *common_fields, poses, velocity_mps))
        else:
            camera_records[sensor] = list(
                map(CameraRecord, *common_fields, poses, repeat(camera_config.camera))
            )

    poses, velocity_mps = ego_trajectory.sample_motion(frames_us)
    speeds_mps = np.linalg.norm(velocity_mps, axis=1)
    boxes = (
        interpolate_boxes(tables.objects, frames_us, ego_trajectory)
        if with_boxes and tables.objects is not None
        else None
    )
    if boxes and motion.estimated and len(ego_trajectory.times_us):
        radars_m = poses @ calibration.radars[primary_sensors[1]].extrinsics[:, 3]
        for frame_boxes, radar_m, speed_mps in zip(boxes, radars_m, speeds_mps, strict=True):
            apply_yaw_rate_correction(frame_boxes, radar_m[:3], speed_mps)
    camera_records_by_frame = _match_records_to_frames(camera_records, frames_us)
    radar_records_by_frame = _match_records_to_frames(radar_records, frames_us)
    frames = [
        Frame(
            id=f"{source.name}/{frame_name}",
            scene=scene.name,
            index=index,
            timestamp_us=int(frames_us[index]),
            world_from_ego=poses[index],
            ego_speed_mps=None if np.isnan(speeds_mps[index]) else float(speeds_mps[index]),
            camera_records=camera_records_by_frame[index],
            radar_records=radar_records_by_frame[index],
            boxes=boxes[index] if boxes else None,
        )
        for index, frame_name in enumerate(tables.frame_names)
    ]
    if unknown_count := np.isnan(speeds_mps).sum():
        limitations = [
            *limitations,
            f"Speeds over ground are unknown in {unknown_count} of {len(frames)} frames.",
        ]
    if tables.objects is not None and (untracked_count := count_untracked_frames(tables.objects, frames_us)):
        limitations = [
            *limitations,
            f"{untracked_count} of {len(frames)} frames lie outside tracks.csv, and count as empty.",
        ]
    return SceneData(
        scene,
        frames,
        camera_records,
        radar_records,
        has_poses=len(ego_trajectory.times_us) > 0,
        poses_estimated=motion.estimated,
        limitations=tuple(limitations),
    )


def _match_records_to_frames[Capture: (CameraRecord, RadarRecord)](
    histories: dict[str, list[Capture]], frames_us: Ints
) -> list[dict[str, Capture]]:
    records_by_frame: list[dict[str, Capture]] = [{} for _ in frames_us]
    for sensor, history in histories.items():
        times_us = np.array([record.timestamp_us for record in history])
        nearest_indices = find_nearest_indices(times_us, frames_us)
        for index in np.flatnonzero(np.abs(times_us[nearest_indices] - frames_us) <= PAIRING_TOLERANCE_US):
            records_by_frame[index][sensor] = history[nearest_indices[index]]
    return records_by_frame


class RecordedDataset(ABC):
    """A dataset of the user's own recordings. A subclass calls `_add_scenes` once it can load frames."""

    format: str
    linked_directories: Sequence[Path] = ()
    lidars: Sequence[str] = ()

    def __init__(
        self,
        root: Path,
        sources: Sequence[RecordingSource],
        entries: Sequence[StoredRecording],
        project_directory: Path,
    ) -> None:
        overrides = read_overrides(project_directory)
        self.root = root
        self._sources = sources = [
            source._replace(
                name=entry.signature.name,
                calibration=source.calibration.apply_overrides(overrides, entry.signature.name),
            )
            for source, entry in zip(sources, entries, strict=True)
        ]
        self._cache_directory = project_directory / "cache"
        self._recording_indices = {
            source.name.lower(): recording_index for recording_index, source in enumerate(sources)
        }
        self.cameras: Sequence[str] = list(
            {name: 0 for source in sources for name in source.calibration.cameras}
        )
        self.radars: Sequence[str] = list(
            {name: 0 for source in sources for name in source.calibration.radars}
        )
        self.doppler_period_mps = _get_common_doppler_period(sources)
        has_doppler = {source.calibration.has_doppler for source in sources}
        if len(has_doppler) > 1:
            raise DatasetError(
                f"Only some recordings in {root} have Doppler. Give the others a log of their own."
            )
        self.has_unambiguous_doppler = has_doppler == {True} and self.doppler_period_mps is None

    @abstractmethod
    def _load_frames(self, recording_index: int) -> tuple[Sequence[str], Ints]:
        """Return the names and the times of a recording's frames."""

    @abstractmethod
    def _find_frame_index(self, recording_index: int, name: str) -> int | None:
        """Return the index in its recording of the frame whose lower-case name is `name`."""

    @abstractmethod
    def _load_scene_tables(self, scene: Scene, recording_index: int, frame_slice: slice) -> SceneTables: ...

    @abstractmethod
    def _list_captures(self, recording_index: int) -> Iterator[tuple[str, Ints, Sequence[bool] | Bools]]:
        """Yield each sensor's name, the sorted times of its captures, and whether each is present."""

    @abstractmethod
    def _get_recording_state(self, recording_index: int) -> object:
        """Return a JSON-serializable value that changes with the recording's index."""

    @abstractmethod
    def _find_source(self, radar_record: RadarRecord) -> RecordingSource: ...

    def _add_scenes(
        self,
        summaries: Sequence[RecordingSummary],
        entries: Sequence[StoredRecording],
        registry: RecordingRegistry,
    ) -> None:
        """Cut the recordings into scenes, and store the new scenes and their splits in `registry`."""
        self._summaries = summaries
        self._cuts = [
            self._split_recording(recording_index, entry) for recording_index, entry in enumerate(entries)
        ]
        registry.assign_ranks(entries)
        assign_splits(entries)
        self._scenes_by_recording = list(map(_describe_scenes, entries, summaries, self._cuts))
        self._scene_offsets = {
            scene: (recording_index, cut.start_index)
            for recording_index, scenes in enumerate(self._scenes_by_recording)
            for scene, cut in zip(scenes, self._cuts[recording_index], strict=True)
        }
        self.scenes: Sequence[Scene] = list(self._scene_offsets)
        self.has_boxes = any(summary.has_tracks for summary in summaries)
        self.radar_measures_height = all(summary.measures_height for summary in summaries)
        self.simulated = any(summary.metadata.simulated for summary in summaries)
        self.licence = "; ".join(
            dict.fromkeys(summary.metadata.licence or _NO_LICENCE for summary in summaries)
        )

    def _split_recording(self, recording_index: int, entry: StoredRecording) -> list[SceneCut]:
        """Return a recording's scenes, and add the new ones to `entry`."""
        cuts = self._summaries[recording_index].scenes
        if not is_consistent_with_stored(cuts, entry.scenes):
            cuts = split_as_stored(entry.scenes, *self._load_frames(recording_index))
        stored_parts = {scene.part for scene in entry.scenes}
        entry.scenes += [
            cut.to_stored_scene(entry.signature.id) for cut in cuts if cut.part not in stored_parts
        ]
        return cuts

    def get_facing_radars(self, camera: str) -> Sequence[str]:
        calibration = next(
            source.calibration for source in self._sources if camera in source.calibration.cameras
        )
        return calibration.get_facing_radars(camera) or self.radars

    def find_frame(self, frame_id: str) -> tuple[Scene, int]:
        recording, _, name = frame_id.strip().lower().partition("/")
        if (recording_index := self._recording_indices.get(recording)) is not None:
            frame_index = self._find_frame_index(recording_index, name)
            for scene, cut in zip(
                self._scenes_by_recording[recording_index], self._cuts[recording_index], strict=True
            ):
                if frame_index is not None and 0 <= frame_index - cut.start_index < cut.frame_count:
                    return scene, frame_index - cut.start_index
        raise DatasetError(
            f"This {self.format} has no frame {frame_id[:120]!r}. A frame's id is its recording and the "
            f"name of its {self._sources[0].calibration.frame_sensor} "
            f"{'sweep' if self.radars else 'image'}, like "
            f"{self._sources[0].name}/{self._load_frames(0)[0][0]}."
        )

    def drives(
        self, scenes: Sequence[Scene], sensors: Collection[str] | None = None, *, boxes: bool = True
    ) -> Iterator[SceneData]:
        """Load `scenes`. The first load of a scene without poses estimates them from its radar files."""
        for scene in scenes:
            recording_index, first_frame_index = self._scene_offsets[scene]
            source = self._sources[recording_index]
            frame_slice = slice(first_frame_index, first_frame_index + scene.frame_count)
            tables = self._load_scene_tables(scene, recording_index, frame_slice)
            frames_us = tables.frames_us
            poses = tables.poses.crop_to_interval(frames_us[0], frames_us[-1])
            motion = EgoMotion(poses, [], estimated=False)
            if source.calibration.has_doppler and np.isnan(poses.sample_motion(frames_us)[1]).all():
                captures = tables.captures[source.calibration.frame_sensor]
                motion = estimate_ego_motion(
                    source, captures, frames_us, self._cache_directory / "ego" / scene.id
                )
            yield _build_scene_data(scene, source, tables, motion, sensors, boxes)

    def get_rig(self, scene: Scene) -> Rig:
        recording_index = self._scene_offsets[scene][0]
        name, _, calibration = self._sources[recording_index]
        configs: dict[str, CameraConfig | RadarConfig] = {**calibration.cameras, **calibration.radars}
        return Rig(
            name,
            self._scenes_by_recording[recording_index],
            compute_digest(
                (self._get_recording_state(recording_index), scene.origin and scene.origin.recording.sweeps)
            ),
            calibration.radars if calibration.has_doppler else {},  # validation relies on Doppler
            calibration.cameras,
            {sensor: config.extrinsics for sensor, config in configs.items()},
            calibration.settings,
            calibration.path,
        )

    def read_sweep(self, radar_record: RadarRecord) -> RadarSweep:
        radar = self._get_radar_config(radar_record)
        return radar.build_sweep(read_points(radar_record.path, radar), radar_record)

    def read_raw_points(self, radar_record: RadarRecord) -> Points:
        return read_raw_points(radar_record.path, self._get_radar_config(radar_record))

    def _get_radar_config(self, radar_record: RadarRecord) -> RadarConfig:
        return self._find_source(radar_record).calibration.radars[radar_record.sensor]

    def read_point_cloud(self, lidar_record: LidarRecord) -> Floats:
        raise MissingSensorFileError(f"No lidar is read from a {self.format}.")

    def read_odometer_speeds_mps(self, scene_data: SceneData) -> Floats:
        return np.full(len(scene_data.frames), np.nan)

    def count_sensor_files(self) -> list[SensorFileCount]:
        file_counts = []
        for recording_index in range(len(self._sources)):
            frames_us = self._load_frames(recording_index)[1]
            names = [scene.name for scene in self._scenes_by_recording[recording_index]]
            starts = [cut.start_index for cut in self._cuts[recording_index][1:]]
            for sensor, times_us, is_present in self._list_captures(recording_index):
                if not len(times_us):
                    continue
                nearest_indices = find_nearest_indices(times_us, frames_us)
                is_keyframe = np.zeros(len(times_us), bool)
                is_keyframe[
                    nearest_indices[np.abs(times_us[nearest_indices] - frames_us) <= PAIRING_TOLERANCE_US]
                ] = True
                scene = np.searchsorted(starts, find_nearest_indices(frames_us, times_us), "right")
                groups = scene * 2 + is_keyframe
                listed_counts = np.bincount(groups)
                present_counts = np.bincount(groups, is_present)
                file_counts += [
                    SensorFileCount(
                        names[group // 2],
                        sensor,
                        bool(group % 2),
                        int(listed_counts[group]),
                        int(present_counts[group]),
                    )
                    for group in np.flatnonzero(listed_counts)
                ]
        return file_counts

    def _describe_missing_tables(self) -> list[str]:
        counts = {
            "poses": sum(not summary.has_poses for summary in self._summaries),
            "tracks": sum(not summary.has_tracks for summary in self._summaries),
            "conditions": sum(not summary.metadata.conditions for summary in self._summaries),
        }
        total = len(self._summaries)
        return [f"{name} for {count} of {total} recordings" for name, count in counts.items() if count]


def _get_common_doppler_period(sources: Sequence[RecordingSource]) -> float | None:
    calibrations = [source.calibration for source in sources]
    periods = {
        radar.doppler_period_mps: f"{name} in {calibration.path}"
        for calibration in calibrations
        for name, radar in calibration.radars.items()
    }
    if len(periods) > 1:
        first_radar, second_radar, *_ = periods.values()
        raise DatasetError(
            f"{first_radar} and {second_radar} differ in doppler_period_mps. Give each a log of its own."
        )
    return next(iter(periods), None)


def _describe_scenes(
    entry: StoredRecording, summary: RecordingSummary, cuts: Sequence[SceneCut]
) -> list[Scene]:
    metadata = summary.metadata
    name = entry.signature.name
    tags = [tag.strip().lower() for tag in metadata.conditions]
    conditions = tuple(dict.fromkeys(tag for tag in tags if tag not in ("", "day")))
    stored_scenes = {scene.part: scene for scene in entry.scenes}
    scenes = []
    for cut in cuts:
        scene = Scene(
            id=stored_scenes[cut.part].id,
            name=name if len(stored_scenes) == 1 else f"{name}~{cut.part + 1:03d}",
            description=metadata.description,
            conditions=conditions or ("clear" if tags else "unknown",),
            split="",
            frame_count=cut.frame_count,
            road=metadata.road.strip().lower(),
        )
        scenes.append(entry.apply_to(scene, stored_scenes[cut.part]))
    return scenes
