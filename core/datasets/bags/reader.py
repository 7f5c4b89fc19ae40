"""The bag implementation of the Dataset protocol."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from msgspec import Struct, structs

from dopplerlens.core.datasets.bags.discovery import KIND, BagSettingsError
from dopplerlens.core.datasets.bags.point_clouds import PROJECTED_VELOCITY, read_cloud
from dopplerlens.core.datasets.bags.rig import (
    AmbiguousTopicsError,
    BagRig,
    MissingRadarError,
    UnknownDopplerError,
    resolve_rig,
)
from dopplerlens.core.datasets.bags.settings import (
    BagSettings,
    load_recording_settings,
    read_project_settings,
)
from dopplerlens.core.datasets.bags.timeline import Timeline
from dopplerlens.core.datasets.bags.topics import BagContents, RecordingTopics
from dopplerlens.core.datasets.logs.identity import RecordingSource
from dopplerlens.core.datasets.logs.recordings import RecordingSummary, read_metadata, split_by_time
from dopplerlens.core.datasets.logs.scenes import RecordedDataset, SceneTables
from dopplerlens.core.datasets.nuscenes.radar_files import RADAR_FIELDS, complete_sweep, convert_radar_fields
from dopplerlens.core.datasets.records import RadarRecord, RadarSweep, Scene
from dopplerlens.core.datasets.registry import RecordingRegistry
from dopplerlens.core.datasets.sensor_files import BAG_SUFFIX
from dopplerlens.core.datasets.sensor_settings import RadarSettings
from dopplerlens.core.utils.arrays import Bools, Ints
from dopplerlens.core.utils.errors import DatasetError, UserError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress

_ARS408_CONVENTIONS = structs.asdict(RadarSettings(azimuth_positive="left"))
del _ARS408_CONVENTIONS["time_offset_s"]


class _Bag(Struct, frozen=True, eq=False):
    """All that builds a recording's `Timeline`, which is too large to keep for every recording of a fleet."""

    recording: RecordingTopics
    rig: BagRig
    cache_directory: Path


@lru_cache(maxsize=4)
def _load_timeline(bag: _Bag) -> Timeline:
    return Timeline(bag.recording, bag.rig, bag.cache_directory)


def resolve_rigs(
    root: Path, contents: BagContents, project_directory: Path, settings: BagSettings | None = None
) -> tuple[list[tuple[RecordingTopics, BagRig]], list[str]]:
    """Return each recording that has the radar with its rig, and the errors of those that lack it.

    `settings` are by default the project's. It raises `BagSettingsError` if they fit no recording, or are
    ambiguous or invalid for one.
    """
    rigs = []
    errors = list[BagSettingsError]()
    for recording in contents.recordings:
        try:
            settings = settings or read_project_settings(project_directory)
            merged_settings, path = load_recording_settings(
                root, recording.directory, project_directory, settings
            )
            rigs.append((recording, resolve_rig(recording, merged_settings, path)))
        except UserError as error:
            is_ambiguity = isinstance(error, AmbiguousTopicsError | UnknownDopplerError)
            errors.append(
                BagSettingsError(str(error), project_directory, recording, is_ambiguity=is_ambiguity)
            )
            if not isinstance(error, MissingRadarError):
                raise errors[-1] from error
    if not rigs:
        raise errors[0]
    return rigs, list(map(str, errors))


class BagDataset(RecordedDataset):
    format = KIND

    def __init__(
        self,
        root: Path,
        contents: BagContents,
        registry: RecordingRegistry,
        project_directory: Path,
        progress: Progress,
    ) -> None:
        rigs, errors = resolve_rigs(root, contents, project_directory)
        suffixes = {
            BAG_SUFFIX.findall(file)[0][0].lower() for recording, _ in rigs for file in recording.files
        }
        self.version = f"({', '.join(sorted(suffixes))})"
        self._errors = [*contents.errors, *errors]
        entries = registry.add_recordings([recording.signature for recording, _ in rigs])
        sources = [RecordingSource("", recording.directory, rig.calibration) for recording, rig in rigs]
        super().__init__(root, sources, entries, project_directory)
        self._bags = [
            _Bag(
                recording,
                structs.replace(rig, calibration=source.calibration),
                self._cache_directory / "bags" / entry.signature.id,
            )
            for (recording, rig), source, entry in zip(rigs, self._sources, entries, strict=True)
        ]
        self._recording_indices_by_file = {
            file: index for index, bag in enumerate(self._bags) for file in bag.recording.files
        }
        self._add_scenes(
            [self._summarize_recording(bag, project_directory, progress) for bag in self._bags],
            entries,
            registry,
        )

    def _summarize_recording(
        self, bag: _Bag, project_directory: Path, progress: Progress
    ) -> RecordingSummary:
        timeline = _load_timeline(bag)
        try:
            timeline.select_frames(progress)
        except DatasetError as error:
            raise BagSettingsError(
                str(error), project_directory, bag.recording, is_ambiguity=False
            ) from error
        radar = next(iter(bag.rig.calibration.radars.values()))
        return RecordingSummary(
            measures_height=bag.rig.measures_height and radar.height_m is None,
            metadata=read_metadata(bag.recording.directory),
            scenes=split_by_time(timeline.frames.names, timeline.frames.times_us),
            has_poses=bool(bag.rig.pose_edges),
            has_tracks=False,
        )

    def get_vehicle_frame(self, scene: Scene) -> str:
        """Return the TF frame that is the scene's ego frame; empty if the bag names none."""
        return self._bags[self._scene_offsets[scene][0]].rig.vehicle_frame

    def _load_frames(self, recording_index: int) -> tuple[Sequence[str], Ints]:
        frames = _load_timeline(self._bags[recording_index]).frames
        return frames.names, frames.times_us

    def _find_frame_index(self, recording_index: int, name: str) -> int | None:
        return _load_timeline(self._bags[recording_index]).frames.indices_by_name.get(name)

    def _load_scene_tables(self, scene: Scene, recording_index: int, frame_slice: slice) -> SceneTables:
        return _load_timeline(self._bags[recording_index]).load_scene(scene.id, frame_slice)

    def _list_captures(self, recording_index: int) -> Iterator[tuple[str, Ints, Bools]]:
        bag = self._bags[recording_index]
        for sensor in bag.rig.topics:
            times_us = _load_timeline(bag).get_sorted_times(sensor)[1]
            yield sensor, times_us, np.ones(len(times_us), bool)

    def _get_recording_state(self, recording_index: int) -> str:
        recording = self._bags[recording_index].recording
        rig = self._bags[recording_index].rig
        sensors = [*rig.calibration.radars.items(), *rig.calibration.cameras.items()]
        return compute_digest(
            (recording.state, sensors, rig.topics, rig.pose_edges, rig.child_from_vehicle.tolist())
        )

    def _find_recording_index(self, radar_record: RadarRecord) -> int:
        return self._recording_indices_by_file[str(Path(radar_record.path).parent)]

    def _find_source(self, radar_record: RadarRecord) -> RecordingSource:
        return self._sources[self._find_recording_index(radar_record)]

    def read_sweep(self, radar_record: RadarRecord) -> RadarSweep:
        """Read one message. An ARS408's also has speeds over ground and validity states, as in nuScenes."""
        bag = self._bags[self._find_recording_index(radar_record)]
        radar = bag.rig.calibration.radars[radar_record.sensor]
        field_names = bag.recording.topics[bag.rig.topics[radar_record.sensor]].field_names
        is_ars408 = radar.columns.get("doppler_mps") == PROJECTED_VELOCITY and RADAR_FIELDS.issubset(
            field_names
        )
        if not (is_ars408 and RADAR_FIELDS.issubset(cloud := read_cloud(radar_record.path))):
            return super().read_sweep(radar_record)
        radar_sweep = complete_sweep(convert_radar_fields(cloud), radar_record)
        if not len(radar_sweep.xyz_m) or all(
            getattr(radar, key) == value for key, value in _ARS408_CONVENTIONS.items()
        ):
            return radar_sweep
        # The radar's speeds over ground share the fault that the settings correct.
        sweep = super().read_sweep(radar_record)
        return structs.replace(sweep, quality=np.maximum(sweep.quality, radar_sweep.quality))

    def list_missing_components(self) -> list[str]:
        descriptions = [text for text in self._describe_missing_tables() if not text.startswith("tracks")]
        return descriptions + [f"a recording. {' '.join(error.split())}" for error in self._errors]

    def compute_signature(self, sensors: Collection[str]) -> str:
        states = [self._get_recording_state(index) for index in range(len(self._bags))]
        return compute_digest((states, self._cuts, [source.name for source in self._sources]))
