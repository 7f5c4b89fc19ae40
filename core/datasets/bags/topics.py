"""Summarise each topic of a recording from a sample of its messages, and identify the recording."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np
from msgspec import Struct

from dopplerlens.core.datasets.bags.containers import get_cache_directory, read_message, report_message_errors
from dopplerlens.core.datasets.bags.images import (
    MAX_KEYFRAME_INTERVAL,
    get_video_codec,
    is_keyframe,
    read_message_image,
)
from dopplerlens.core.datasets.bags.message_types import (
    Message,
    MessageError,
    Role,
    decode_message,
    get_frame_id,
    get_role,
    parse_stamp_ns,
)
from dopplerlens.core.datasets.bags.point_clouds import (
    Fields,
    decode_cloud,
    detect_columns,
    find_doppler_fields,
)
from dopplerlens.core.datasets.bags.recordings import Recording, group_recordings
from dopplerlens.core.datasets.bags.transforms import (
    Edge,
    Pose,
    Transform,
    convert_pose,
    extract_transforms,
    is_static_topic,
    summarize_edges,
)
from dopplerlens.core.datasets.logs.timeline import normalize_id_component
from dopplerlens.core.datasets.sensor_files import read_image_size
from dopplerlens.core.datasets.signatures import SAMPLED_INDICES, RecordingSignature, find_copy
from dopplerlens.core.utils.arrays import Ints
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import DatasetError, SensorFileError, UserError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress

_FORMAT = 1  # of the cached summary
_STAMP_SAMPLE_COUNT = 12
_MAX_INVALID_MESSAGES = 20  # that are skipped at the start of a topic
_MAX_TOPIC_COUNT = 500  # of the supported types
# TF is sampled in bursts, since each publisher sends its own messages: a long one first, and then short ones.
_FIRST_BURST = (500, 3_000_000)  # the most messages, and the longest time in microseconds
_LATER_BURST = (40, 150_000)


class CameraInfo(Struct, frozen=True):
    """The fields of a CameraInfo message. The matrices are in row-major order."""

    width: int
    height: int
    distortion_model: str
    distortion: list[float]
    intrinsics: list[float]  # K
    rectification: list[float]  # R
    projection: list[float]  # P
    binning: tuple[int, int]  # x, y
    region: tuple[int, int, int, int]  # x, y, width and height; zeros for the whole image


class Topic(Struct, omit_defaults=True):
    name: str
    type_name: str
    role: Role | None  # None if the type is not supported
    message_count: int = 0  # counted only for a supported type
    error: str = ""  # why the topic cannot be used
    frame_id: str = ""
    stamp_samples_us: list[tuple[int, int]] = []  # log time and header stamp
    first_index: int = 0  # of the first message that can be decoded, such as a video's first keyframe
    field_names: list[str] = []  # this and the next three fields describe a cloud
    has_heights: bool = False
    origin: Pose | None = None  # of a Foxglove cloud in its frame
    content_hashes: str = ""  # as in `RecordingSignature.sweeps`
    image_size: tuple[int, int] = (0, 0)
    camera_info: CameraInfo | None = None
    edges: list[Edge] = []

    @property
    def is_radar(self) -> bool:
        return bool(find_doppler_fields(self.field_names)) and "lidar" not in self.name.lower()


class RecordingTopics(Struct):
    format: int
    state: str  # from `Recording.compute_state`
    signature: RecordingSignature
    topics: dict[str, Topic]
    warnings: list[str]
    files: tuple[str, ...] = ()  # not cached, since a path need not be valid UTF-8

    @property
    def directory(self) -> Path:
        return Path(self.files[0]).parent

    def open_recording(self) -> Recording:
        return Recording(list(map(Path, self.files)))

    def list_usable(self, role: Role) -> list[Topic]:
        return [topic for topic in self.topics.values() if topic.role == role and not topic.error]


class BagContents(NamedTuple):
    recordings: list[RecordingTopics]
    errors: list[str]  # why each of the other files or recordings is left out


def load_bag_contents(files: Sequence[Path], progress: Progress) -> BagContents:
    """Return the recordings in `files` that have point clouds, or raise `DatasetError` if there are none."""
    recordings, errors = group_recordings(files, progress)
    summaries = []
    while recordings:  # each is released in turn, with its indexes
        try:
            summaries.append(_load_recording_topics(recordings.pop(0), progress))
        except DatasetError as error:
            errors.append(str(error))
    if not summaries:
        raise DatasetError(errors[0])
    if indices := find_copy([summary.signature for summary in summaries]):
        original, copy = (summaries[index].files[0] for index in indices)
        raise DatasetError(
            f"{copy} has the same sweeps as {original}, so they could be in both train and val. "
            "Open one of the two, or move the other away."
        )
    return BagContents(summaries, errors)


def _load_recording_topics(recording: Recording, progress: Progress) -> RecordingTopics:
    state = recording.compute_state()
    cache_path = get_cache_directory(recording.files[0]) / f"topics-{len(recording.files)}.json"
    summary = None
    with suppress(UserError):  # an absent or damaged cache is rebuilt
        summary = read_document(cache_path, RecordingTopics, _FORMAT, "")
    if summary is None or (summary.format, summary.state) != (_FORMAT, state):
        topics = _summarize_topics(recording, progress)
        warnings = recording.list_warnings()
        signature = _compute_signature(recording, topics, warnings)
        summary = RecordingTopics(_FORMAT, state, signature, topics, warnings)
        with suppress(UserError, UnicodeError):  # the cache is optional
            save_document(cache_path, summary)
    summary.files = tuple(map(str, recording.files))
    return summary


def _summarize_topics(recording: Recording, progress: Progress) -> dict[str, Topic]:
    topics = {
        name: Topic(name, channel.type_name, get_role(channel))
        for name, channel in sorted(recording.list_channels().items())
    }
    supported_topics = [topic for topic in topics.values() if topic.role]
    if len(supported_topics) > _MAX_TOPIC_COUNT:
        raise DatasetError(
            f"{recording.files[0]} is over the limit of {_MAX_TOPIC_COUNT} sensor and pose topics. Filter it."
        )
    for index, topic in enumerate(supported_topics):
        progress("Reading topics", index / len(supported_topics))
        topic.message_count = len(recording.get_messages(topic.name).rows)
        try:
            if not topic.message_count:
                topic.error = "It has no messages."
            elif topic.role in ("transforms", "odometry"):
                _summarize_transforms(recording, topic)
            elif topic.role == "camera_info":
                _summarize_camera_info(recording, topic)
            else:
                (_summarize_cloud if topic.role == "cloud" else _summarize_image)(recording, topic)
                _sample_stamps(recording, topic)
        except SensorFileError as error:
            topic.error = str(error)
    return topics


def _select_even_indices(topic: Topic) -> Ints:
    return np.unique(np.linspace(0, topic.message_count - 1, _STAMP_SAMPLE_COUNT, dtype=int))


def _sample_stamps(recording: Recording, topic: Topic) -> None:
    messages = recording.get_messages(topic.name)
    topic.stamp_samples_us = [
        (int(messages.log_times_us[index]), parse_stamp_ns(messages.channel, payload) // 1000)
        for _, index, payload in recording.iter_stamped_payloads({topic.name: _select_even_indices(topic)})
    ]


def _summarize_cloud(recording: Recording, topic: Topic) -> None:
    """Sample the first messages sparsely. A driver may publish its first sweeps without points or fields."""
    hashes = []
    errors = []
    for index in sorted({min(index, topic.message_count - 1) for index in SAMPLED_INDICES}):
        address = recording.get_address(topic.name, index)
        try:
            with report_message_errors(address):
                fields = decode_cloud(message := read_message(address))
        except SensorFileError as error:
            errors.append(error)
            continue
        topic.frame_id = topic.frame_id or get_frame_id(message)
        topic.field_names = topic.field_names or list(fields)
        topic.origin = convert_pose(message.pose) if hasattr(message, "pose") else None
        columns = detect_columns(fields)
        if height_field := columns.get("z_m") or columns.get("elevation_rad"):
            topic.has_heights |= bool(np.nan_to_num(fields[height_field]).any())
        hashes.append(f"{crc32(f'{topic.name}{index}'.encode()):x}:{_hash_positions(fields)}")
    if not hashes:
        raise errors[0]
    topic.content_hashes = " ".join(hashes)


def _hash_positions(fields: Fields) -> str:
    """Return a hash that does not depend on the container, the field layout or the stamps."""
    columns = detect_columns(fields)
    name = columns.get("x_m") or columns.get("range_m") or next(iter(fields), "")
    with np.errstate(all="ignore"):
        return sha256(np.asarray(fields.get(name, ()), "<f4").tobytes()).hexdigest()[:12]


def _summarize_image(recording: Recording, topic: Topic) -> None:
    errors = []
    for index in range(min(topic.message_count, MAX_KEYFRAME_INTERVAL)):
        address = recording.get_address(topic.name, index)
        try:
            with report_message_errors(address):
                codec = get_video_codec(message := read_message(address))
            if codec and not is_keyframe(codec, bytes(message.data)):
                continue
            (path,) = recording.get_relative_paths(topic.name, np.array([index]))
            content = read_message_image(f"{address.file.parent}/{path}")
            topic.image_size = read_image_size(address.description, content)
        except SensorFileError as error:
            errors.append(error)
            if len(errors) == _MAX_INVALID_MESSAGES:
                break
        else:
            topic.frame_id = get_frame_id(message)
            topic.first_index = index
            return
    raise errors[0] if errors else SensorFileError("The video has no keyframe.")


def _summarize_camera_info(recording: Recording, topic: Topic) -> None:
    """Use the first calibrated message. ROS marks an uncalibrated camera with a focal length of 0."""
    for index in _select_even_indices(topic).tolist():
        with suppress(SensorFileError):
            message = read_message(recording.get_address(topic.name, index))
            topic.frame_id = get_frame_id(message)
            if (camera_info := _convert_camera_info(message)) is not None:
                topic.camera_info = camera_info
                return
    topic.error = "It holds no calibration."


def _convert_camera_info(message: Message) -> CameraInfo | None:
    # ROS 1 and Foxglove's protobuf schema spell the matrices in upper case.
    distortion, intrinsics, rectification, projection = (
        list(map(float, getattr(message, name if hasattr(message, "k") else name.upper())[:20]))
        for name in "dkrp"
    )
    values = [*distortion, *intrinsics, *rectification, *projection]
    if len(intrinsics) != 9 or not any([intrinsics[0], *projection[:1]]) or not np.isfinite(values).all():
        return None
    roi = getattr(message, "roi", None)
    return CameraInfo(
        message.width,
        message.height,
        message.distortion_model[:40],
        distortion,
        intrinsics,
        rectification,
        projection,
        (getattr(message, "binning_x", 0) or 1, getattr(message, "binning_y", 0) or 1),
        (roi.x_offset, roi.y_offset, roi.width, roi.height) if roi else (0, 0, 0, 0),
    )


def iter_transforms(recording: Recording, topic_name: str, payload: bytes) -> Iterator[Transform]:
    """Yield the valid transforms of a serialized message; none if it is damaged."""
    with suppress(MessageError):
        yield from extract_transforms(decode_message(recording.get_messages(topic_name).channel, payload))


def _summarize_transforms(recording: Recording, topic: Topic) -> None:
    log_times_us = recording.get_messages(topic.name).log_times_us
    start_indices = _select_even_indices(topic)
    bursts = []
    for start in start_indices.tolist():
        max_count, max_duration_us = _LATER_BURST if start else _FIRST_BURST
        stop = log_times_us.searchsorted(log_times_us[start] + max_duration_us, "right")
        is_bounded = topic.role == "transforms" and not is_static_topic(topic.name)
        count = 1 if topic.role == "odometry" else min(max_count, stop - start) if is_bounded else max_count
        bursts.append(np.arange(start, min(start + count, topic.message_count)))
    transforms_by_index = defaultdict[int, list[Transform]](list)
    for _, index, payload in recording.iter_stamped_payloads({topic.name: np.unique(np.concatenate(bursts))}):
        transforms_by_index[index] += iter_transforms(recording, topic.name, payload)
    topic.edges = summarize_edges(
        topic.name,
        (transform for index in sorted(transforms_by_index) for transform in transforms_by_index[index]),
    )
    topic.stamp_samples_us = [
        (int(log_times_us[index]), max(transform.stamp_ns for transform in transforms) // 1000)
        for index in start_indices.tolist()
        if (transforms := transforms_by_index[index])
    ]
    if not topic.edges:
        topic.error = "It holds no valid transform."


def _compute_signature(
    recording: Recording, topics: dict[str, Topic], warnings: list[str]
) -> RecordingSignature:
    """Identify the recording by its radars' points, whichever topics a project chooses."""
    clouds = [topic for topic in topics.values() if topic.role == "cloud"]
    readable_clouds = [topic for topic in clouds if not topic.error]
    if not readable_clouds:
        listing = ", ".join(f"{name} ({topic.type_name})" for name, topic in topics.items())[:300]
        cause = (
            f"{clouds[0].name} cannot be read. {clouds[0].error}"
            if clouds
            else f"Record it as PointCloud2 or radar_msgs/RadarScan. The topics are: {listing or 'none'}."
        )
        raise DatasetError(f"{recording.files[0]} has no radar data. {' '.join([*warnings, cause])}")
    radars = [topic for topic in readable_clouds if topic.is_radar] or readable_clouds
    sweeps = " ".join(topic.content_hashes for topic in radars[:2])
    start_us = int(recording.get_messages(radars[0].name).log_times_us[0])
    return RecordingSignature(
        id=compute_digest((start_us // 1000, radars[0].content_hashes.split()[:2])),
        name=normalize_id_component(recording.name) or "bag",
        sweeps=sweeps,
        first_time_us=start_us,
    )
