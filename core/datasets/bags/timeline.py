"""The times of a recording's messages, its frames, and the stamps and poses of one scene.

A bag's index has only log times, at which the recorder received the messages. The header stamps, at which
the sensors measured, are inside the chunks. So in a large bag the frames are chosen by log times less each
topic's median latency, and the stamps are read when a scene is loaded.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dopplerlens.core.datasets.bags.message_types import parse_stamp_ns
from dopplerlens.core.datasets.bags.rig import BagRig
from dopplerlens.core.datasets.bags.topics import RecordingTopics, Topic, iter_transforms
from dopplerlens.core.datasets.bags.transforms import Edge, compose_trajectory
from dopplerlens.core.datasets.logs.scenes import SceneTables
from dopplerlens.core.datasets.logs.timeline import Captures, pair_nearest_times
from dopplerlens.core.datasets.logs.trajectories import Trajectory
from dopplerlens.core.datasets.sensor_files import NO_IMAGE_NAME
from dopplerlens.core.utils.arrays import Bools, Floats, Ints
from dopplerlens.core.utils.errors import DatasetError
from dopplerlens.core.utils.files import compute_digest, get_or_build_cache_entry
from dopplerlens.core.utils.input_limits import MAX_FULLY_READ_BAG_BYTES
from dopplerlens.core.utils.progress import Progress, ignore_progress

_FORMAT = 1  # of the cached stamps
_MAX_JITTER_US = 250_000  # of the latency, in three of four samples
_MAX_LATENCY_US = 1_000_000  # a larger offset between topics means that they have different clocks
_MAX_DELAY_US = 3_000_000  # of a single message, as when the recorder's disk stalls
_SCENE_MARGIN_US = 3_000_000  # for the ego-motion estimate, and for the history of a scene's first frame
_MESSAGES_PER_PROGRESS_REPORT = 256
_LOG_TIME_NOTE = "its times come from the recorder, and include the driver's latency."


class TopicClock(NamedTuple):
    """Relates a topic's log times and header stamps to the recording's clock."""

    log_offset_us: int  # added to a log time
    stamp_offset_us: int | None = 0  # added to a stamp; None if the stamps are constant


def _fit_steady_offset_us(topic: Topic) -> int | None:
    """Return the median of stamp less log time, or None unless most sampled stamps follow the log times."""
    log_times_us, stamps_us = np.array(topic.stamp_samples_us, np.int64).reshape(-1, 2).T
    offsets_us = (stamps_us - log_times_us)[stamps_us > 0]
    if not len(offsets_us) or _has_constant_stamps(topic):
        return None
    median_us = np.sort(offsets_us)[len(offsets_us) // 2]
    return int(median_us) if np.mean(np.abs(offsets_us - median_us) <= _MAX_JITTER_US) >= 0.75 else None


def _has_constant_stamps(topic: Topic) -> bool:
    stamps_us = [stamp_us for _, stamp_us in topic.stamp_samples_us if stamp_us]
    return len(stamps_us) > 2 and len(set(stamps_us)) == 1


def fit_clocks(topics: Sequence[Topic]) -> dict[str, TopicClock] | None:
    """Return each topic's clock, or None if the log times say nothing about the valid stamps.

    That happens when a converter writes the time of conversion, or a bag is recorded from a slowed replay.
    """
    offsets_us = {topic.name: _fit_steady_offset_us(topic) for topic in topics}
    stamped_sensors = [
        topic
        for topic in topics
        if topic.role in ("cloud", "image")
        and any(stamp_us for _, stamp_us in topic.stamp_samples_us)
        and not _has_constant_stamps(topic)
    ]
    if stamped_sensors and all(offsets_us[topic.name] is None for topic in stamped_sensors):
        return None
    # With simulated time, every topic is far from the log times. Otherwise the nearest has the host's clock.
    nearest_us = min((offset for offset in offsets_us.values() if offset is not None), key=abs, default=0)
    reference_us = nearest_us if abs(nearest_us) > _MAX_LATENCY_US else 0
    clocks = {}
    for topic in topics:
        if (offset_us := offsets_us[topic.name]) is None:
            clocks[topic.name] = TopicClock(reference_us, None if _has_constant_stamps(topic) else 0)
        elif abs(offset_us - reference_us) > _MAX_LATENCY_US:
            clocks[topic.name] = TopicClock(reference_us, reference_us - offset_us)
        else:
            clocks[topic.name] = TopicClock(offset_us)
    return clocks


class Frames(NamedTuple):
    names: list[str]  # the number of each frame's sweep, in time order
    indices_by_name: dict[str, int]
    times_us: Ints  # estimated
    message_indices: Ints  # of each frame's image; of its sweep if there is no camera


class Timeline:
    """The frames of one recording with one choice of topics. `cache_directory` is for its stamps."""

    def __init__(self, contents: RecordingTopics, rig: BagRig, cache_directory: Path) -> None:
        self._contents = contents
        self._rig = rig
        self._cache_directory = cache_directory
        self._recording = contents.open_recording()
        self._moving_edges = [edge for edge in rig.pose_edges if edge.is_moving]
        self._topics = list(
            dict.fromkeys([*rig.topics.values(), *(edge.topic for edge in self._moving_edges)])
        )
        self._clocks = fit_clocks([contents.topics[topic] for topic in self._topics])
        self._radar = next(iter(rig.calibration.radars))
        camera = next(iter(rig.calibration.cameras))
        self._frame_sensor = camera if camera in rig.topics else self._radar
        self._progress: Progress = ignore_progress

    def select_frames(self, progress: Progress) -> Frames:
        """Return `frames`, with progress reports if that needs the stamps of all messages."""
        self._progress = progress
        try:
            return self.frames
        finally:
            self._progress = ignore_progress

    @cached_property
    def frames(self) -> Frames:
        sweeps_us = self.get_sorted_times(self._radar)[1]
        image_indices, images_us = self.get_sorted_times(self._frame_sensor)
        sweep_ranks, image_ranks = pair_nearest_times(sweeps_us, images_us)
        if not len(image_ranks):
            raise DatasetError(
                f"{self._contents.files[0]} has no image of {self._rig.topics[self._frame_sensor]} "
                f"within 0.1 s of a sweep of {self._rig.topics[self._radar]}: they begin at "
                f"{images_us[0] / 1e6:.1f} and {sweeps_us[0] / 1e6:.1f} s.\n"
                "Choose with `dopplerlens topics DATA --camera`."
            )
        names = [f"{rank:06d}" for rank in sweep_ranks.tolist()]
        indices_by_name = {name: index for index, name in enumerate(names)}
        return Frames(names, indices_by_name, images_us[image_ranks], image_indices[image_ranks])

    def get_sorted_times(self, sensor: str) -> tuple[Ints, Ints]:
        """Return the indices of a sensor's usable messages in time order, and their estimated times."""
        topic = self._contents.topics[self._rig.topics[sensor]]
        times_us, indices = np.unique(self._estimated_us[topic.name][topic.first_index :], return_index=True)
        return indices + topic.first_index, times_us + self._get_time_offset_us(sensor)

    def _get_time_offset_us(self, sensor: str) -> int:
        calibration = self._rig.calibration
        return (calibration.cameras.get(sensor) or calibration.radars[sensor]).time_offset_us

    @cached_property
    def _estimated_us(self) -> dict[str, Ints]:
        """The time of each message by topic, in the order of the log times. It is exact in a small bag."""
        log_times_us = {topic: self._recording.get_messages(topic).log_times_us for topic in self._topics}
        is_small = sum(file.stat().st_size for file in self._recording.files) <= MAX_FULLY_READ_BAG_BYTES
        exact_topics = log_times_us if self._clocks is None else self._rig.topics.values() if is_small else ()
        all_indices = {topic: np.arange(len(log_times_us[topic])) for topic in exact_topics}
        arrays = self._load_stamps("all", all_indices, ()) if all_indices else {}
        times_us = {}
        for topic, topic_log_times_us in log_times_us.items():
            if self._clocks is None:
                times_us[topic] = _fill_missing_stamps(arrays[topic], topic_log_times_us)
                continue
            times_us[topic] = topic_log_times_us + self._clocks[topic].log_offset_us
            if topic in arrays:
                times_us[topic] = self._correct_stamps(topic, arrays[topic], times_us[topic])[0]
        return times_us

    def _correct_stamps(self, topic: str, stamps_us: Ints, estimated_us: Ints) -> tuple[Ints, Bools]:
        """Return the messages' times, and a mask of those that come from a valid stamp."""
        offset_us = self._clocks[topic].stamp_offset_us if self._clocks else 0
        times_us = stamps_us + (offset_us or 0)
        is_valid = (
            (stamps_us > 0) & (np.abs(times_us - estimated_us) <= _MAX_DELAY_US) & (offset_us is not None)
        )
        return np.where(is_valid, times_us, estimated_us), is_valid

    def load_scene(self, scene_id: str, frame_slice: slice) -> SceneTables:
        """Return the measured times of the messages around the frames in `frame_slice`, and the poses."""
        start_us, stop_us = self.frames.times_us[frame_slice][[0, -1]] + (-_SCENE_MARGIN_US, _SCENE_MARGIN_US)
        indices_by_topic = {}
        for topic, times_us in self._estimated_us.items():
            indices = np.flatnonzero((times_us >= start_us) & (times_us <= stop_us))
            indices_by_topic[topic] = indices[indices >= self._contents.topics[topic].first_index]
        arrays = self._load_stamps(scene_id, indices_by_topic, self._moving_edges)
        captures = {}
        limitations = list(self._rig.limitations)
        for sensor, topic in self._rig.topics.items():
            indices = indices_by_topic[topic]
            times_us, is_valid = self._correct_stamps(
                topic, arrays[topic], self._estimated_us[topic][indices]
            )
            times_us += self._get_time_offset_us(sensor)
            limitations += self._describe_stamps(topic, is_valid)
            if sensor == self._frame_sensor:
                frames_us = np.sort(times_us[indices.searchsorted(self.frames.message_indices[frame_slice])])
            times_us, order = np.unique(times_us, return_index=True)
            paths = self._recording.get_relative_paths(topic, indices[order])
            captures[sensor] = Captures(times_us, np.array(paths, str))
        for camera in self._rig.calibration.cameras.keys() - captures.keys():  # the bag has radar alone
            path = f"{self._recording.files[0].name}/{NO_IMAGE_NAME}"
            captures[camera] = Captures(frames_us, np.full(len(frames_us), path))
        trajectories = []
        for edge_index, edge in enumerate(self._moving_edges):
            indices, stamps_us = arrays[f"{edge_index} stamps"].T
            times_us, is_valid = self._correct_stamps(
                edge.topic, stamps_us, self._estimated_us[edge.topic][indices]
            )
            limitations += self._describe_stamps(edge.topic, is_valid)
            times_us, order = np.unique(times_us, return_index=True)
            poses = arrays[f"{edge_index} poses"][order]
            trajectories.append(Trajectory(times_us, poses[:, :3], poses[:, 3:]))
        trajectory = compose_trajectory(self._rig.pose_edges, trajectories, self._rig.child_from_vehicle)
        return SceneTables(
            captures,
            self.frames.names[frame_slice],
            frames_us,
            trajectory,
            None,
            list(dict.fromkeys(limitations)),
        )

    def _describe_stamps(self, topic: str, is_valid: Bools) -> list[str]:
        if not is_valid.all():
            subject = "Some header stamps" if is_valid.any() else "The header stamps"
            return [f"{subject} of {topic} are zero or implausible, so {_LOG_TIME_NOTE}"]
        if self._clocks and (offset_us := self._clocks[topic].stamp_offset_us):
            return [
                f"The header stamps of {topic} are {abs(offset_us) / 1e6:,.1f} s off the others' clock, "
                f"so {_LOG_TIME_NOTE}"
            ]
        return []

    def _load_stamps(
        self,
        name: str,
        indices_by_topic: Mapping[str, Ints],
        edges: Sequence[Edge],
    ) -> dict[str, Any]:
        """Return the stamps of the given messages by topic, and the stamps and poses of each edge; cached."""
        keys = [
            *indices_by_topic,
            *(f"{i} {kind}" for i in range(len(edges)) for kind in ("stamps", "poses")),
        ]

        def write_arrays(output_directory: Path) -> None:
            np.savez(output_directory / "stamps.npz", *self._read_stamps(indices_by_topic, edges))

        request = [(topic, indices.tobytes()) for topic, indices in indices_by_topic.items()]
        digest = compute_digest((_FORMAT, self._contents.state, request, edges))
        directory = get_or_build_cache_entry(self._cache_directory / name, digest, write_arrays)
        with np.load(directory / "stamps.npz", allow_pickle=False) as archive:
            return dict(zip(keys, archive.values(), strict=True))

    def _read_stamps(
        self, indices_by_topic: Mapping[str, Ints], edges: Sequence[Edge]
    ) -> list[Ints | Floats]:
        stamps_us = {
            topic: np.zeros(self._contents.topics[topic].message_count, np.int64)
            for topic in indices_by_topic
        }
        samples: dict[tuple[str, ...], list[tuple[int, int, Any]]] = {
            (edge.topic, edge.parent, edge.child): [] for edge in edges
        }
        total_count = sum(map(len, indices_by_topic.values()))
        for count, (topic, index, payload) in enumerate(
            self._recording.iter_stamped_payloads(indices_by_topic)
        ):
            if count % _MESSAGES_PER_PROGRESS_REPORT == 0:
                self._progress("Reading stamps", count / total_count)
            if self._contents.topics[topic].role in ("cloud", "image"):
                channel = self._recording.get_messages(topic).channel
                stamps_us[topic][index] = parse_stamp_ns(channel, payload) // 1000
                continue
            for parent, child, stamp_ns, pose in iter_transforms(self._recording, topic, payload):
                stamps_us[topic][index] = max(stamps_us[topic][index], stamp_ns // 1000)
                samples.get((topic, parent, child), []).append((index, stamp_ns // 1000, pose))
        arrays: list[Ints | Floats] = [
            stamps_us[topic][indices] for topic, indices in indices_by_topic.items()
        ]
        for edge_samples in samples.values():
            arrays.append(np.array([sample[:2] for sample in edge_samples], np.int64).reshape(-1, 2))
            arrays.append(np.array([sample[2] for sample in edge_samples], float).reshape(-1, 7))
        return arrays


def _fill_missing_stamps(stamps_us: Ints, log_times_us: Ints) -> Ints:
    """Interpolate the zero stamps by message index. Without any stamp, return `log_times_us`."""
    valid_indices = np.flatnonzero(stamps_us)
    if not len(valid_indices):
        return log_times_us
    interpolated_us = np.interp(np.arange(len(stamps_us)), valid_indices, stamps_us[valid_indices])
    return np.where(stamps_us > 0, stamps_us, interpolated_us.astype(np.int64))
