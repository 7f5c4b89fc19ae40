"""Resolve a recording's topics, TF tree and the user's settings into a calibration and a source of poses."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct, structs

from dopplerlens.core.datasets.bags.cameras import (
    BODY_FROM_OPTICAL,
    create_uncalibrated_config,
    derive_lens,
    drop_redundant_transports,
    find_camera_info,
    is_rectified_topic,
)
from dopplerlens.core.datasets.bags.discovery import NO_CAMERA_NAME
from dopplerlens.core.datasets.bags.message_types import Role, normalize_frame_id
from dopplerlens.core.datasets.bags.point_clouds import (
    PROJECTED_VELOCITY,
    detect_columns,
    find_doppler_fields,
)
from dopplerlens.core.datasets.bags.settings import (
    NONE,
    BagSettings,
    SensorEntries,
    SensorEntry,
    TopicChoice,
    create_entries,
    get_sensor_name,
)
from dopplerlens.core.datasets.bags.topics import RecordingTopics, Topic
from dopplerlens.core.datasets.bags.transforms import Edge, FrameTree, build_matrix
from dopplerlens.core.datasets.logs.calibration import (
    MAX_SENSORS,
    Calibration,
    CameraConfig,
    RadarConfig,
    convert_fields,
)
from dopplerlens.core.datasets.sensor_settings import RigSettings
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import DatasetError
from dopplerlens.core.utils.sheets import normalize_column_name

_COMMAND = "dopplerlens topics DATA"
_CALIBRATION_HINT = f"Supply it with `{_COMMAND} --calibration FILE`."
_UNNAMED_FRAME_PREFIX = "the unnamed frame of "
_MOUNT_KEY = "vehicle_from_sensor"
_PLACEHOLDER_IMAGE_SIZE = (1280, 720)
_MAX_LISTED_COUNT = 8


class MissingRadarError(DatasetError):
    """The recording lacks the radar topic. It is left out if other recordings have one."""


class UnknownDopplerError(MissingRadarError):
    """No field of a cloud, or more than one, has a name that means Doppler."""


class AmbiguousTopicsError(DatasetError):
    """Several `topics` fit one purpose. `option` is the command-line option that chooses among them."""

    def __init__(self, cause: str, topics: Sequence[Topic], option: str) -> None:
        # A derived topic, such as /radar/points/filtered, usually has a longer name than the sensor's own.
        topics = sorted(topics, key=lambda topic: len(get_sensor_name(topic.name)))
        super().__init__(
            f"{cause}: {_format_names(topics)}.\nChoose with `{_COMMAND} {option} {topics[0].name}`."
        )
        self.topics = [topic.name for topic in topics]
        self.option = option


class BagRig(Struct, frozen=True):
    calibration: Calibration
    topics: dict[str, str]  # by sensor name; without the placeholder camera of a bag that has radar alone
    camera_info_topics: dict[str, str]  # by camera name
    vehicle_frame: str
    pose_edges: list[Edge]  # from the vehicle up to the world frame; empty without poses
    child_from_vehicle: Floats  # into the child frame of the first pose edge
    measures_height: bool
    limitations: list[str]


def resolve_rig(recording: RecordingTopics, settings: BagSettings, settings_path: str) -> BagRig:
    """Detect what `settings` leave open. Raise `DatasetError` for an ambiguous or invalid choice."""
    return _RigResolver(recording, settings, settings_path).create_rig()


def _format_names(topics: Sequence[Topic]) -> str:
    names = [topic.name for topic in topics]
    return ", ".join(names[:_MAX_LISTED_COUNT]) + ", …" * (len(names) > _MAX_LISTED_COUNT) or "none"


class _RigResolver:
    def __init__(self, recording: RecordingTopics, settings: BagSettings, settings_path: str) -> None:
        self._recording = recording
        self._settings = settings
        self._settings_path = settings_path
        self._name = recording.signature.name
        # Static transforms come first, so that a moving one for the same frame replaces them.
        edges = [edge for topic in recording.list_usable("transforms") for edge in topic.edges]
        self._tree = FrameTree(sorted(edges, key=lambda edge: edge.is_moving))
        self._limitations = list(recording.warnings)
        self._camera_info_topics: dict[str, str] = {}

    def create_rig(self) -> BagRig:
        radar_entries = self._complete_entries(self._settings.radars or None, "cloud", ())
        camera_entries = self._complete_entries(self._settings.cameras, "image", list(radar_entries))
        frames = {
            name: self._find_frame(name, entry, "radar", is_only_sensor=len(radar_entries) == 1)
            for name, entry in radar_entries.items()
        }
        # The first radar with a known mount determines the vehicle's frame.
        anchor = max(
            frames, key=lambda name: _MOUNT_KEY in radar_entries[name] or frames[name] in self._tree.frames
        )
        self._vehicle_frame = self._find_vehicle_frame(frames[anchor], _MOUNT_KEY in radar_entries[anchor])
        radars = self._create_radars(radar_entries, frames)
        cameras = {
            name: self._create_camera(name, entry, next(iter(radars.values())), len(camera_entries) == 1)
            for name, entry in camera_entries.items()
        }
        if self._settings.cameras is None:  # the calibrated camera that faces forward most is the default
            cameras = dict(
                sorted(
                    cameras.items(),
                    key=lambda item: (not item[1].camera.calibrated, -round(item[1].extrinsics[0, 2], 1)),
                )
            )
        if not cameras:
            cameras[NO_CAMERA_NAME] = create_uncalibrated_config(
                *_PLACEHOLDER_IMAGE_SIZE, next(iter(radars.values())).extrinsics
            )
            self._limitations.append("There is no camera, so there are tracks but no pixel labels.")
        entries = {name: radar_entries[name] for name in radars} | camera_entries
        pose_edges, child_from_vehicle = self._find_pose_edges()
        return BagRig(
            Calibration(
                self._settings_path,
                cameras,
                radars,
                RigSettings(ignored_checks=self._settings.ignored_checks),
            ),
            {name: entry["topic"] for name, entry in entries.items()},
            self._camera_info_topics,
            "" if self._vehicle_frame.startswith(_UNNAMED_FRAME_PREFIX) else self._vehicle_frame,
            pose_edges,
            child_from_vehicle,
            self._get_topic(entries[next(iter(radars))]).has_heights,
            self._limitations,
        )

    def _get_topic(self, entry: SensorEntry) -> Topic:
        return self._recording.topics[entry["topic"]]

    def _require_topic(self, name: str, roles: Sequence[Role], option: str) -> Topic:
        topics = self._recording.topics
        topic = topics.get(name) or topics.get(f"/{name}")
        error_type = MissingRadarError if "cloud" in roles else DatasetError
        if topic is None or topic.role not in roles:
            candidates = [candidate for role in roles for candidate in self._recording.list_usable(role)]
            raise error_type(
                f"{self._name} has no topic {name[:100]} for `{_COMMAND} {option}`. "
                f"It has: {_format_names(candidates)}."
            )
        if topic.error:
            raise error_type(f"{topic.name} cannot be used. {topic.error} Choose with `{_COMMAND} {option}`.")
        return topic

    def _complete_entries(
        self, entries: SensorEntries | None, role: Role, reserved_names: Sequence[str]
    ) -> SensorEntries:
        """Return the entries of the radars or of the cameras, each with a usable topic."""
        option = "--radar" if role == "cloud" else "--camera"
        if entries is None:
            topics = self._detect_topics(role, option)[:MAX_SENSORS]
            return create_entries([topic.name for topic in topics], reserved_names)
        completed = {}
        for name, entry in entries.items():
            if (topic_name := self._parse_choice(name, entry).topic) is None:
                topics = self._detect_topics(role, option)
                if len(topics) > 1 or len(entries) > 1:
                    topics = [
                        topic for topic in topics if get_sensor_name(topic.name).lower() == name.lower()
                    ]
                if len(topics) != 1:
                    raise DatasetError(
                        f'{self._settings_path}, {name}: Add its "topic". {self._name} has: '
                        f"{_format_names(self._recording.list_usable(role))}."
                    )
                topic_name = topics[0].name
            completed[name] = entry | {"topic": self._require_topic(topic_name, [role], option).name}
        return completed

    def _parse_choice(self, name: str, entry: SensorEntry) -> TopicChoice:
        return convert_fields(entry, TopicChoice, f"{self._settings_path}, {name}")

    def _detect_topics(self, role: Role, option: str) -> list[Topic]:
        """Return one topic for each sensor, where a sensor is a TF frame."""
        topics = self._recording.list_usable(role)
        if role == "image":
            topics = drop_redundant_transports(topics)
            if not topics:
                unusable = [topic for topic in self._recording.topics.values() if topic.role == role]
                self._limitations += [f"{topic.name} is left out. {topic.error}" for topic in unusable]
        elif radars := [topic for topic in topics if topic.is_radar]:
            # A cloud with vx and vy beside one with Doppler holds the radar's tracked objects.
            topics = [
                topic for topic in radars if find_doppler_fields(topic.field_names) != [PROJECTED_VELOCITY]
            ]
            topics += [
                topic for topic in radars if topic.frame_id not in {other.frame_id for other in topics}
            ]
        elif len(topics) > 1 or not self._settings.radars:
            topic = max(topics, key=lambda topic: "radar" in topic.name.lower())
            raise self._create_doppler_error(topic, "no field of a known Doppler name")
        topics_by_frame = defaultdict(list)
        for topic in topics:
            topics_by_frame[topic.frame_id].append(topic)
        for frame, frame_topics in topics_by_frame.items():
            # Several radars may publish in the vehicle's frame, but so may a radar and its filtered copy.
            if len(frame_topics) > 1:
                description = f"{option[2:]} topics in the frame {frame!r}"
                raise AmbiguousTopicsError(f"{self._name} has several {description}", frame_topics, option)
        return topics

    def _create_doppler_error(self, topic: Topic, cause: str) -> DatasetError:
        return UnknownDopplerError(
            f"{topic.name} in {self._name} has {cause}; it has {', '.join(topic.field_names)[:200]}.\n"
            f"Choose with `{_COMMAND} --radar {topic.name} --doppler-field FIELD`."
        )

    def _find_frame(
        self, name: str, entry: SensorEntry, keyword: str, *, is_only_sensor: bool, default_frame: str = ""
    ) -> str:
        """Return a sensor's TF frame. For an empty frame id, that is the only frame with a fitting name."""
        topic = self._get_topic(entry)
        frame = normalize_frame_id(self._parse_choice(name, entry).frame or topic.frame_id or default_frame)
        if frame or _MOUNT_KEY in entry:
            return frame
        pattern = keyword if is_only_sensor else rf"^{re.escape(name)}(_optical|_frame|_link)*$"
        candidates = [frame for frame in self._tree.frames if re.search(pattern, frame, re.IGNORECASE)]
        candidates = [frame for frame in candidates if "optical" in frame] or candidates
        if len(candidates) != 1:
            return f"{_UNNAMED_FRAME_PREFIX}{topic.name}"
        self._limitations.append(f"{topic.name} has no frame id, so {candidates[0]!r} is assumed.")
        return candidates[0]

    def _find_vehicle_frame(self, radar_frame: str, has_given_mount: bool) -> str:
        if not has_given_mount:
            return self._tree.find_vehicle_frame(radar_frame)
        odometry_frames = [
            edge.child for topic in self._recording.list_usable("odometry") for edge in topic.edges
        ]
        named_frames = self._tree.list_vehicle_frames()
        if radar_frame in self._tree.frames and not named_frames:
            return self._tree.find_vehicle_frame(radar_frame)
        return next(filter(None, [*named_frames, *odometry_frames]), "base_link")

    def _create_radars(self, entries: SensorEntries, frames: dict[str, str]) -> dict[str, RadarConfig]:
        radars = {}
        unmounted_names = []
        for name, entry in entries.items():
            topic = self._get_topic(entry)
            mount = self._tree.find_mount(self._vehicle_frame, frames[name])
            if mount is None and _MOUNT_KEY not in entry:
                unmounted_names.append(name)
                continue
            fields = {"doppler_positive": "receding", "azimuth_positive": "left"}  # as REP 103 has it
            if mount is not None:
                fields |= {
                    _MOUNT_KEY: (mount @ build_matrix(topic.origin) if topic.origin else mount).tolist()
                }
            location = f"{self._settings_path if _MOUNT_KEY in entry else self._name}, {name}"
            radar = convert_fields(fields | _select_config_keys(entry), RadarConfig, location)
            if message := radar.find_error():
                raise DatasetError(f"{location}: {message}")
            radars[name] = self._complete_columns(radar, topic)
        unmounted_topics = [self._get_topic(entries[name]) for name in unmounted_names]
        if unmounted_names and self._settings.radars:
            raise DatasetError(
                f"{self._name} has no TF mount for {_format_names(unmounted_topics)}. {_CALIBRATION_HINT}"
            )
        if unmounted_names and self._vehicle_frame not in self._tree.frames:
            topics = [self._get_topic(entry) for entry in entries.values()]
            raise AmbiguousTopicsError(
                f"{self._name} has several radars, and no TF that relates them", topics, "--radar"
            )
        self._limitations += [
            f"{topic.name} is left out, since TF has no mount for it." for topic in unmounted_topics
        ]
        if self._settings.radars:
            return radars
        return dict(sorted(radars.items(), key=lambda item: -round(item[1].extrinsics[0, 0], 1)))

    def _complete_columns(self, radar: RadarConfig, topic: Topic) -> RadarConfig:
        """Add the detected field of each quantity that `radar.columns` does not name."""
        quantities = {key.partition("_")[0] for key in radar.columns}
        detected = detect_columns(topic.field_names, polar=bool(quantities & {"range", "azimuth"}))
        if "doppler" not in quantities:
            if len(doppler_fields := find_doppler_fields(topic.field_names)) != 1:
                cause = "several Doppler fields" if doppler_fields else "no field of a known Doppler name"
                raise self._create_doppler_error(topic, cause)
            detected["doppler_mps"] = doppler_fields[0]
        columns = {key: name for key, name in detected.items() if key.partition("_")[0] not in quantities}
        for name in radar.columns.values():
            if normalize_column_name(str(name)) not in topic.field_names:
                raise MissingRadarError(str(self._create_doppler_error(topic, f"no field {name}")))
        quantities |= {key.partition("_")[0] for key in columns}
        if not (quantities >= {"x", "y"} or quantities >= {"range", "azimuth"}):
            raise DatasetError(
                f"{topic.name} has neither x and y nor range and azimuth; it has "
                f'{", ".join(topic.field_names)[:200]}. Name them under "columns" in a calibration file.'
            )
        return structs.replace(radar, columns=columns | radar.columns)

    def _create_camera(
        self, name: str, entry: SensorEntry, radar: RadarConfig, is_only_camera: bool
    ) -> CameraConfig:
        """Return the camera's calibration, or else an uncalibrated one and a limitation that says why."""
        topic = self._get_topic(entry)
        choice = self._parse_choice(name, entry)
        width, height = topic.image_size
        camera_infos = self._recording.list_usable("camera_info")
        info_topic = (
            self._require_topic(choice.camera_info, ["camera_info"], "--camera-info")
            if choice.camera_info
            else find_camera_info(topic, camera_infos, is_only_camera=is_only_camera)
        )
        info_frame = info_topic.frame_id if info_topic else ""
        frame = self._find_frame(name, entry, "cam", is_only_sensor=is_only_camera, default_frame=info_frame)
        fields: SensorEntry = {"width": width, "height": height}
        frame_from_camera: Floats = np.eye(4)
        try:
            if "intrinsics" not in entry:
                if not (info_topic and info_topic.camera_info):
                    raise ValueError(f"it has no CameraInfo; the bag has: {_format_names(camera_infos)}")
                lens_fields, frame_from_camera, resize_warning = derive_lens(
                    info_topic.camera_info,
                    topic.image_size,
                    rectified=is_rectified_topic(topic.name)
                    if choice.rectified is None
                    else choice.rectified,
                    shares_frame=sum(other.frame_id == frame for other in camera_infos) > 1,
                )
                fields |= lens_fields
                self._camera_info_topics[name] = info_topic.name
                self._limitations += [f"{topic.name}: {resize_warning}."] * bool(resize_warning)
            if _MOUNT_KEY not in entry:
                fields[_MOUNT_KEY] = (
                    self._find_camera_mount(topic, frame, info_frame) @ frame_from_camera
                ).tolist()
            location = f"{self._settings_path}, {name}"
            camera = convert_fields(fields | _select_config_keys(entry), CameraConfig, location)
            if (camera.width, camera.height) != topic.image_size:
                raise DatasetError(
                    f"{location}: The images of {topic.name} are {width}×{height}. Calibrate for that size."
                )
            if message := camera.find_error():
                if _select_config_keys(entry):
                    raise DatasetError(f"{location}: {message}")
                raise ValueError(f"its calibration is invalid: {message.rstrip('.')}")
        except ValueError as error:
            self._limitations.append(f"{topic.name} gets no labels, since {error}. {_CALIBRATION_HINT}")
            return create_uncalibrated_config(width, height, radar.extrinsics)
        return camera

    def _find_camera_mount(self, topic: Topic, frame: str, info_frame: str) -> Floats:
        for candidate in filter(None, (frame, info_frame)):
            if (mount := self._tree.find_mount(self._vehicle_frame, candidate)) is None:
                continue
            if candidate == self._vehicle_frame and abs(mount[2, 2]) > 0.7:
                break  # an image that is stamped with the vehicle's frame has no mount of its own
            if mount[2, 2] > 0.7:  # z points up
                self._limitations.append(
                    f"{candidate!r} is not an optical frame, so the camera is taken to face along x."
                )
                mount = np.asarray(mount @ BODY_FROM_OPTICAL)
            return mount
        raise ValueError(f"TF has no mount from {self._vehicle_frame!r} to {frame!r}")

    def _find_pose_edges(self) -> tuple[list[Edge], Floats]:
        """Return the chain of poses, from TF if it has them and otherwise from the only odometry topic."""
        if (choice := self._settings.poses or "").lower() == NONE:
            return [], np.eye(4)
        topics = self._recording.list_usable("odometry")
        chosen_topic = self._require_topic(choice, ["transforms", "odometry"], "--poses") if choice else None
        edges = self._tree.find_pose_edges(self._vehicle_frame)
        if chosen_topic and chosen_topic.role == "odometry":
            edges = []
            topics = [chosen_topic]
        elif chosen_topic and not edges:
            raise DatasetError(
                f"{chosen_topic.name} has no poses of the vehicle. Choose with `{_COMMAND} --poses`."
            )
        if edges:
            mount = self._tree.find_mount(edges[0].child, self._vehicle_frame)
            return edges, np.eye(4) if mount is None else mount
        mounts = {
            topic.name: self._tree.find_mount(
                topic.edges[0].child or self._vehicle_frame, self._vehicle_frame
            )
            for topic in topics
        }
        # Odometry that reports only a twist leaves its pose constant.
        usable_topics = [
            topic
            for topic in topics
            if mounts[topic.name] is not None and (topic.edges[0].is_moving or chosen_topic)
        ]
        if len(usable_topics) > 1:
            raise AmbiguousTopicsError(f"{self._name} has several odometry topics", usable_topics, "--poses")
        for topic in topics:
            if (mount := mounts[topic.name]) is None:
                self._limitations += [
                    f"{topic.name} is left out, since TF has no mount from {topic.edges[0].child!r} to the "
                    f"radar. {_CALIBRATION_HINT}"
                ] * (not usable_topics)
            elif topic in usable_topics:
                return [structs.replace(topic.edges[0], is_moving=True)], mount
        return [], np.eye(4)


def _select_config_keys(entry: SensorEntry) -> SensorEntry:
    return {key: value for key, value in entry.items() if key not in TopicChoice.__struct_fields__}
