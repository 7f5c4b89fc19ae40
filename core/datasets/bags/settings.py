"""The user's choice of a bag's topics, and the calibration that the bag lacks.

The format is that of a log's `calibration.json`, with every key optional and a `topic` for each sensor. Such
a file may lie beside the bags, and the project's file takes precedence over it.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from dopplerlens.core.datasets.bags.discovery import ROS2_METADATA_FILE, SETTINGS_FILE
from dopplerlens.core.datasets.logs.calibration import (
    MAX_SENSORS,
    check_sensor_names,
    convert_fields,
    read_json,
)
from dopplerlens.core.datasets.sensor_settings import Cause
from dopplerlens.core.utils.documents import check_format_version, save_document

NONE = "none"  # instead of a topic
CALIBRATION_FILE = "calibration.json"

SensorEntry = dict[str, Any]  # the keys of `TopicChoice`, and those of `RadarConfig` or `CameraConfig`
SensorEntries = Annotated[dict[str, SensorEntry], Meta(max_length=MAX_SENSORS)]

_FORMAT = 1
_MAX_NAME_LENGTH = 36
# The last components of a topic that name its content rather than its sensor.
_CONTENT_SUFFIX = re.compile(
    r"(/(image\w*|compressed|ffmpeg|foxglove|video|h26[45]|raw|points?\d?(_raw)?|point_?cloud\d?|cloud|scan"
    r"|detections|targets))+$",
    re.IGNORECASE,
)


class TopicChoice(Struct, frozen=True):
    """The keys of a sensor's entry that only a bag has. None leaves the choice to detection."""

    topic: str | None = None
    frame: str | None = None  # in TF
    camera_info: str | None = None  # a topic
    rectified: bool | None = None


class BagSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """None leaves a choice to detection. The first radar and the first camera define the frames."""

    format: int
    radars: SensorEntries | None = None
    cameras: SensorEntries | None = None  # empty for radar alone
    poses: str | None = None  # a TF or odometry topic, or `NONE`
    ignored_checks: tuple[Cause, ...] = ()


AUTOMATIC_SETTINGS = BagSettings(_FORMAT)


def read_settings(path: Path) -> BagSettings:
    fields = {"format": _FORMAT} | read_json(path)
    if isinstance(fields["format"], int):
        check_format_version(path, fields["format"], _FORMAT)
    settings = convert_fields(fields, BagSettings, str(path))
    check_sensor_names(path, [*(settings.radars or ()), *(settings.cameras or ())])
    return settings


def read_project_settings(project_directory: Path) -> BagSettings:
    path = project_directory / SETTINGS_FILE
    return read_settings(path) if path.exists() else AUTOMATIC_SETTINGS


def save_project_settings(project_directory: Path, settings: BagSettings) -> None:
    save_document(project_directory / SETTINGS_FILE, settings)


def load_recording_settings(
    root: Path, recording_directory: Path, project_directory: Path, project_settings: BagSettings
) -> tuple[BagSettings, str]:
    """Return the project's settings over those of the nearest `calibration.json`, and the file to edit.

    That file is in the recording's directory or in a parent up to `root`, or beside a ROS 2 bag's directory.
    """
    directories = [
        directory
        for directory in (recording_directory, *recording_directory.parents)
        if directory.is_relative_to(root) or directory == recording_directory
    ]
    if root == recording_directory and (root / ROS2_METADATA_FILE).exists():
        directories.append(root.parent)
    project_path = str(project_directory / SETTINGS_FILE)
    for path in (directory / CALIBRATION_FILE for directory in directories):
        if path.is_file():
            is_overridden = project_settings != AUTOMATIC_SETTINGS
            return merge_settings(
                read_settings(path), project_settings
            ), f"{path} or {project_path}" if is_overridden else str(path)
    return project_settings, project_path


def merge_settings(base: BagSettings, override: BagSettings) -> BagSettings:
    """Return the sensors and the poses that `override` chooses, with the values that `base` has for them."""
    return BagSettings(
        _FORMAT,
        _merge_entries(base.radars, override.radars),
        _merge_entries(base.cameras, override.cameras),
        override.poses or base.poses,
        base.ignored_checks + override.ignored_checks,
    )


def _merge_entries(base: SensorEntries | None, override: SensorEntries | None) -> SensorEntries | None:
    if base is None or override is None:
        return base if override is None else override
    merged = {}
    for name, entry in override.items():
        base_name = _find_entry(base, entry.get("topic"), name, is_only_sensor=len(override) == 1)
        is_renamed = base_name is not None and base_name not in override and base_name not in merged
        merged[base_name if base_name and is_renamed else name] = base.get(base_name or "", {}) | entry
    return merged


def _find_entry(entries: SensorEntries, topic: object, name: str, *, is_only_sensor: bool) -> str | None:
    """Return the name of the entry that has `topic`, or else of one without a topic that fits the sensor."""
    for entry_name, entry in entries.items():
        if topic and entry.get("topic") == topic:
            return entry_name
    for entry_name, entry in entries.items():
        if "topic" not in entry and (entry_name == name or (is_only_sensor and len(entries) == 1)):
            return entry_name
    return None


def choose_topics(
    settings: BagSettings,
    radar_topics: Sequence[str] | None = None,
    camera_topics: Sequence[str] | None = None,
    poses: str | None = None,
) -> BagSettings:
    """Return `settings` with the given choices. A sensor that stays keeps its name and its other keys."""
    radars = settings.radars
    cameras = settings.cameras
    if radar_topics is not None:
        radars = _merge_entries(radars, create_entries(radar_topics, cameras or ()))
    if camera_topics is not None:
        topics = [topic for topic in camera_topics if topic.lower() != NONE]
        cameras = _merge_entries(cameras, create_entries(topics, radars or ()))
    return structs.replace(settings, radars=radars, cameras=cameras, poses=poses or settings.poses)


def create_entries(topics: Sequence[str], reserved_names: Collection[str] = ()) -> SensorEntries:
    """Return an entry for each topic, under a unique sensor name such as camera_front."""
    entries: SensorEntries = {}
    used_names = {"all", *map(str.lower, reserved_names)}
    for topic in dict.fromkeys(topics):
        name = stem = get_sensor_name(topic)
        suffix = 1
        while name.lower() in used_names:
            name = f"{stem}_{(suffix := suffix + 1)}"
        used_names.add(name.lower())
        entries[name] = {"topic": topic}
    return entries


def get_sensor_name(topic: str) -> str:
    path = _CONTENT_SUFFIX.sub("", topic).strip("/") or topic
    name = "_".join(re.findall(r"[A-Za-z0-9]+", path))[-_MAX_NAME_LENGTH:].lstrip("_")
    return name if name[:1].isalpha() else f"s{name}"
