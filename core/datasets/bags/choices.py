"""Describe and preview a choice of topics, for the `topics` command and its dialog."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from dopplerlens.core.datasets.availability import format_unavailable_message
from dopplerlens.core.datasets.bags.discovery import find_bags
from dopplerlens.core.datasets.bags.point_clouds import find_doppler_fields
from dopplerlens.core.datasets.bags.rig import AmbiguousTopicsError, BagRig, resolve_rig
from dopplerlens.core.datasets.bags.settings import (
    AUTOMATIC_SETTINGS,
    BagSettings,
    SensorEntries,
    SensorEntry,
    choose_topics,
    load_recording_settings,
    read_project_settings,
)
from dopplerlens.core.datasets.bags.timeline import fit_clocks
from dopplerlens.core.datasets.bags.topics import RecordingTopics, Topic
from dopplerlens.core.datasets.logs.radar_files import read_points
from dopplerlens.core.datasets.logs.timeline import find_nearest_indices
from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.datasets.sensor_files import BAG_SUFFIX, read_image
from dopplerlens.core.datasets.sensor_settings import read_overrides
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.utils.arrays import Floats, Image, Ints
from dopplerlens.core.utils.documents import save_document
from dopplerlens.core.utils.errors import DatasetError, UserError

_CHOICE_OPTIONS = ("--radar", "--camera", "--poses")


class TopicRow(Struct, frozen=True):
    """One line of `dopplerlens topics`. The field names are JSON keys."""

    topic: str
    type: str
    messages: int
    frame: str
    details: str
    used_as: str  # such as "radar front"; empty if it is not used


def describe_topic(topic: Topic) -> str:
    if topic.error:
        return topic.error
    if topic.role == "cloud":
        doppler_fields = " or ".join(find_doppler_fields(topic.field_names))
        return (
            f"Doppler in {doppler_fields}"
            if doppler_fields
            else f"fields {', '.join(topic.field_names)[:120]}"
        )
    if topic.role == "image":
        return "{}×{}".format(*topic.image_size)
    if topic.camera_info:
        return f"{topic.camera_info.width}×{topic.camera_info.height} {topic.camera_info.distortion_model}"
    moving_edges = [f"{edge.parent} → {edge.child}" for edge in topic.edges if edge.is_moving]
    return f"moves {', '.join(moving_edges)[:120]}" if moving_edges else "constant"


def list_topic_rows(recording: RecordingTopics, rig: BagRig | None) -> list[TopicRow]:
    """Return the topics of the supported types, with the use that `rig` makes of each."""
    uses = {}
    if rig:
        uses = {edge.topic: "poses" for edge in rig.pose_edges if edge.is_moving}
        uses |= {topic: f"calibration of {camera}" for camera, topic in rig.camera_info_topics.items()}
        uses |= {
            topic: f"{'radar' if sensor in rig.calibration.radars else 'camera'} {sensor}"
            for sensor, topic in rig.topics.items()
        }
    return [
        TopicRow(
            name,
            topic.type_name,
            topic.message_count,
            topic.frame_id,
            describe_topic(topic),
            uses.get(name, ""),
        )
        for name, topic in recording.topics.items()
        if topic.role
    ]


class TopicChooser(NamedTuple):
    """Tries settings on one recording of the bags at `root`."""

    root: Path
    recording: RecordingTopics
    project_directory: Path

    def _merge_with_calibration_file(self, settings: BagSettings) -> tuple[BagSettings, str]:
        return load_recording_settings(self.root, self.recording.directory, self.project_directory, settings)

    def resolve_rig(self, settings: BagSettings) -> BagRig:
        """Return the rig for `settings`, with the project's sensor overrides, or raise `UserError`."""
        rig = resolve_rig(self.recording, *self._merge_with_calibration_file(settings))
        overrides = read_overrides(self.project_directory)
        return structs.replace(
            rig, calibration=rig.calibration.apply_overrides(overrides, self.recording.signature.name)
        )

    def propose_settings(self) -> BagSettings:
        """Return the project's settings, with the first candidate for each choice that they leave open."""
        settings = AUTOMATIC_SETTINGS
        with suppress(UserError):  # the caller reports it when it resolves the result
            settings = read_project_settings(self.project_directory)
            for _ in _CHOICE_OPTIONS:
                try:
                    self.resolve_rig(settings)
                    break
                except AmbiguousTopicsError as error:
                    radars, cameras, poses = (
                        [error.topics[0]] if error.option == option else None for option in _CHOICE_OPTIONS
                    )
                    settings = choose_topics(settings, radars, cameras, poses[0] if poses else None)
        return settings

    def export_settings(self, settings: BagSettings, output_path: Path) -> None:
        """Write a file that makes the same choices on any bag of this vehicle.

        Mounts and lenses are included only where the user gave them, since each bag brings its own.
        """
        if BAG_SUFFIX.search(output_path.name) or output_path.resolve().is_relative_to(self.root):
            raise UserError(f"{output_path} is a bag or inside the dataset, which is never written to.")
        rig = self.resolve_rig(settings)
        settings = self._merge_with_calibration_file(settings)[0]
        entries = {**(settings.radars or {}), **(settings.cameras or {})}

        def pin_entries(names: Iterable[str]) -> SensorEntries:
            return {
                name: entries.get(name, {}) | {"topic": rig.topics[name]}
                for name in names
                if name in rig.topics
            }

        radars = pin_entries(rig.calibration.radars)
        cameras = pin_entries(rig.calibration.cameras)
        save_document(output_path, structs.replace(settings, radars=radars, cameras=cameras))


def create_chooser(
    path: Path, project_directory: Path, recording: RecordingTopics | None = None
) -> TopicChooser:
    """Return a chooser for the bags at `path`, on `recording` or else on the first one with a radar."""
    if not (bags := find_bags(path)):
        raise DatasetError(format_unavailable_message(path))
    recordings = [recording] if recording else bags.load_contents().recordings
    recording = max(recordings, key=lambda other: any(topic.is_radar for topic in other.topics.values()))
    return TopicChooser(bags.root, recording, project_directory)


def set_radar_field(settings: BagSettings, doppler_field: str) -> BagSettings:
    """Return `settings` with `doppler_field` as the Doppler of each listed radar."""
    if not settings.radars:
        raise UserError("Name the radar's topic with --radar, together with --doppler-field.")

    def set_field(entry: SensorEntry) -> SensorEntry:
        columns = dict(entry["columns"]) if isinstance(entry.get("columns"), dict) else {}
        return entry | {
            "columns": columns | {"doppler_kmh" if "doppler_kmh" in columns else "doppler_mps": doppler_field}
        }

    return structs.replace(
        settings, radars={name: set_field(entry) for name, entry in settings.radars.items()}
    )


def set_camera_keys(settings: BagSettings, **keys: str | bool | None) -> BagSettings:
    """Return `settings` with `keys` in the first camera's entry. None removes a key."""
    if not settings.cameras:
        raise UserError("Name the camera's topic with --camera, together with its other options.")
    name, entry = next(iter(settings.cameras.items()))
    entry = {key: value for key, value in (entry | keys).items() if value is not None}
    return structs.replace(settings, cameras=settings.cameras | {name: entry})


class Preview(NamedTuple):
    """One instant of the chosen sensors, without compensation for the ego motion between their stamps."""

    image: Image | None
    uv: Floats  # (N, 2) pixels of the returns; NaN where they do not project
    vehicle_xy_m: Floats  # (N, 2)
    radial_relative_mps: Floats


def load_preview(recording: RecordingTopics, rig: BagRig, camera_name: str, fraction: float) -> Preview:
    """Return the sweeps and a camera's image at `fraction` of the recording's duration."""
    messages = recording.open_recording()
    clocks = fit_clocks([recording.topics[topic] for topic in rig.topics.values()]) or {}

    def get_times_us(topic: str) -> Ints:
        log_times_us = messages.get_messages(topic).log_times_us
        if topic in clocks:
            return log_times_us + clocks[topic].log_offset_us
        samples_us = np.array(recording.topics[topic].stamp_samples_us).reshape(-1, 2)
        stamps_us: Ints = np.sort(np.interp(log_times_us, *samples_us.T).astype(np.int64))
        return stamps_us

    def find_path(sensor: str, time_us: int) -> tuple[str, int]:
        topic = recording.topics[rig.topics[sensor]]
        times_us = get_times_us(topic.name)
        indices = find_nearest_indices(times_us, np.array([time_us])).clip(topic.first_index)
        return f"{recording.directory}/{messages.get_relative_paths(topic.name, indices)[0]}", int(
            times_us[indices[0]]
        )

    sweeps_us = get_times_us(rig.topics[next(iter(rig.calibration.radars))])
    time_us = int(sweeps_us[round(fraction * (len(sweeps_us) - 1))])
    camera = rig.calibration.cameras[camera_name]
    image = None
    if camera_name in rig.topics:
        path, time_us = find_path(camera_name, time_us)
        image = read_image(CameraRecord(camera_name, time_us, path, camera.extrinsics, camera.camera))
    positions_m = []
    speeds_mps = []
    for name, radar in rig.calibration.radars.items():
        points = read_points(find_path(name, time_us)[0], radar)
        positions_m.append(transform_points(radar.extrinsics, points.xyz_m))
        speeds_mps.append(points.doppler_mps)
    vehicle_m = np.concatenate(positions_m)
    uv = camera.camera.project_points(transform_points(invert_pose(camera.extrinsics), vehicle_m))
    return Preview(image, uv, vehicle_m[:, :2], np.concatenate(speeds_mps))
