"""A scene's objects from its radars alone: reading the sweeps, tracking them, and looking up the result.

Importing this module does not import Numba; tracking the first scene does.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.logs.radar_files import read_file_state
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import (
    Frame,
    RadarRecord,
    SceneData,
)
from dopplerlens.core.geometry.poses import invert_pose
from dopplerlens.core.radar.detections import UNASSIGNED, SweepPoses, build_detections
from dopplerlens.core.radar.objects import FrameObjects, ObjectStates
from dopplerlens.core.radar.odometry import RadarPath, estimate_radar_path
from dopplerlens.core.radar.scene_returns import (
    SceneReturns,
    SweepKey,
    get_sweep_key,
    read_scene_returns,
    select_usable_returns,
)
from dopplerlens.core.utils.arrays import Floats, Ints, select_tuple_rows
from dopplerlens.core.utils.errors import SensorFileError

_ASSUMED_MOUNT_HEIGHT_M = 1.0  # of a radar below the ego origin, which then cannot be on the road
_JITTER_HALF_WINDOW = 4  # sweeps
_CACHED_SCENE_COUNT = 6


class TrackedReturns(NamedTuple):
    """The tracker's result for each selected return of one or more sweeps."""

    row_index: Ints  # in the sweep's file
    track: Ints  # the id of the return's object, or -1
    radial_mps: Floats  # unwrapped, and comparable with `ObjectStates.velocity_mps`; NaN where unknown
    sensor_radial_mps: Floats  # the radar's own velocity along the line of sight


class _Odometry(NamedTuple):
    """The estimated motion of an ego vehicle without poses, whose world frame moves with it."""

    path: RadarPath
    world_from_radar: Floats

    def sample_motion(self, times_s: Floats) -> tuple[Floats, Floats]:
        """Return (N, 4, 4) `tracking_from_world`, and the (N, 3) ego velocity in the tracking frame."""
        poses, velocity_mps = self.path.sample_motion(times_s)
        tracking_from_world = self.world_from_radar @ poses @ invert_pose(self.world_from_radar)
        return tracking_from_world, velocity_mps @ self.world_from_radar[:3, :3].T


@dataclass(frozen=True, eq=False)
class SceneTracks:
    """The objects of one scene. `states` are in the tracking frame, and count time from `start_us`."""

    states: ObjectStates
    start_us: int
    errors: dict[SweepKey, SensorFileError]  # of the sweeps that could not be read
    _tracking_from_world: Floats
    _ego_from_ground: Floats
    _odometry: _Odometry | None  # None if the scene has poses
    _returns: TrackedReturns
    _rows_by_sweep: dict[SweepKey, slice]

    def sample_objects(self, frame: Frame, timestamp_us: int | None = None) -> FrameObjects:
        """Return the objects in the ground frame of `frame`, at `timestamp_us` or else the frame's time."""
        timestamp_us = frame.timestamp_us if timestamp_us is None else timestamp_us
        time_s = (timestamp_us - self.start_us) * 1e-6
        world_from_ground = frame.world_from_ego @ self._ego_from_ground
        tracking_from_world, ego_mps = self._tracking_from_world, None
        if self._odometry:
            (tracking_from_world,), (velocity_mps,) = self._odometry.sample_motion(np.array([time_s]))
            ego_mps = complex(*velocity_mps @ (tracking_from_world @ world_from_ground)[:3, :2])
        forward, _, _, origin_m = ([1, 1j] @ (tracking_from_world @ world_from_ground)[:2]).tolist()
        states = self.states.sample_states(time_s).transform_states(origin_m, forward / abs(forward))
        return FrameObjects(timestamp_us, states, world_from_ground, ego_mps)

    def get_returns(self, radar_record: RadarRecord) -> TrackedReturns | None:
        """Return the result for one sweep, or None if it could not be read."""
        rows = self._rows_by_sweep.get(get_sweep_key(radar_record))
        return None if rows is None else select_tuple_rows(self._returns, rows)


def track_scene(dataset: Dataset, scene_data: SceneData) -> SceneTracks:
    """Track the readable sweeps of every radar in `scene_data`, which should include all radars."""
    from dopplerlens.core.radar.tracking import track_detections

    scene_returns = read_scene_returns(dataset, scene_data)
    period_mps = dataset.doppler_period_mps
    frames = scene_data.frames
    tracking_from_world = invert_pose(frames[len(frames) // 2].world_from_ego)
    ego_from_ground = _find_ground(frames)
    poses, step_times_s = _build_poses(
        scene_data, scene_returns.records, tracking_from_world, ego_from_ground, period_mps
    )
    odometry = None if scene_data.has_poses else _estimate_odometry(scene_returns, poses.time_s, period_mps)
    if odometry:
        motion, velocity_mps = odometry.sample_motion(poses.time_s)
        poses = poses._replace(
            tracking_from_radar=motion @ poses.tracking_from_radar,
            velocity_mps=velocity_mps,
            tracking_from_ground=motion @ poses.tracking_from_ground,
        )

    returns, used_indices = select_usable_returns(
        scene_returns.sweep, scene_returns.counts, poses, period_mps
    )
    detections = build_detections(
        poses._replace(velocity_mps=np.nan_to_num(poses.velocity_mps)), returns, period_mps
    )
    tracking = track_detections(
        detections, step_times_s, period_mps, measures_height=dataset.radar_measures_height
    )
    unknown_mps = np.full((2, len(scene_returns.row_index)), np.nan, np.float32)
    tracked = TrackedReturns(
        scene_returns.row_index, np.full(len(scene_returns.row_index), UNASSIGNED), *unknown_mps
    )
    tracked.track[used_indices], tracked.radial_mps[used_indices] = tracking.tracks, tracking.radial_mps
    tracked.sensor_radial_mps[used_indices] = detections["sensor_radial_mps"]
    stops = scene_returns.counts.cumsum().tolist()
    rows_by_sweep = dict(
        zip(map(get_sweep_key, scene_returns.records), map(slice, [0, *stops], stops), strict=True)
    )
    return SceneTracks(
        tracking.states,
        frames[0].timestamp_us,
        scene_returns.errors,
        tracking_from_world,
        ego_from_ground,
        odometry,
        tracked,
        rows_by_sweep,
    )


def _find_ground(frames: Sequence[Frame]) -> Floats:
    """Return `ego_from_ground`. It is the identity, unless the ego origin is above a radar, as in K-Radar."""
    ego_from_ground = np.eye(4)
    if frame := next((frame for frame in frames if frame.radar_records), None):
        record = next(iter(frame.radar_records.values()))
        height_m = (invert_pose(frame.world_from_ego) @ record.world_from_radar)[2, 3]
        ego_from_ground[2, 3] = height_m - _ASSUMED_MOUNT_HEIGHT_M if height_m < 0 else 0
    return ego_from_ground


def _build_poses(
    scene_data: SceneData,
    records: Sequence[RadarRecord],
    tracking_from_world: Floats,
    ego_from_ground: Floats,
    period_mps: float | None,
) -> tuple[SweepPoses, Floats]:
    """Return the poses of `records`, and the time of each step."""
    start_us = scene_data.frames[0].timestamp_us
    time_s = np.array([record.timestamp_us - start_us for record in records]) * 1e-6
    _, radar_index = np.unique([record.sensor for record in records], return_inverse=True)
    if period_mps:
        for radar in np.unique(radar_index):
            time_s[radar_index == radar] = _remove_jitter(time_s[radar_index == radar])
    step_times_s = _choose_step_times(time_s, radar_index) if records else np.zeros(1)
    frame_times_s = np.array([frame.timestamp_us - start_us for frame in scene_data.frames]) * 1e-6
    steps, frame_indices = (_find_nearest(times_s, time_s) for times_s in (step_times_s, frame_times_s))
    world_from_ground = np.array([frame.world_from_ego for frame in scene_data.frames]) @ ego_from_ground
    poses = SweepPoses(
        time_s,
        steps,
        tracking_from_world @ np.array([record.world_from_radar for record in records]).reshape(-1, 4, 4),
        np.array([record.velocity_mps for record in records]).reshape(-1, 3) @ tracking_from_world[:3, :3].T,
        (tracking_from_world @ world_from_ground)[frame_indices],
    )
    return poses, step_times_s


def _find_nearest(sorted_times_s: Floats, query_times_s: Floats) -> Ints:
    indices: Ints = ((sorted_times_s[1:] + sorted_times_s[:-1]) / 2).searchsorted(query_times_s)
    return indices


def _choose_step_times(times_s: Floats, radar_index: Ints) -> Floats:
    """Return the sweep times of the radar that has the most, with its gaps filled from the other radars."""
    step_times_s: Floats = np.unique(times_s[radar_index == np.bincount(radar_index).argmax()])
    if len(step_times_s) < 2:
        return step_times_s
    step_s = np.median(np.diff(step_times_s))
    uncovered_s = times_s[np.abs(times_s - step_times_s[_find_nearest(step_times_s, times_s)]) > 1.5 * step_s]
    _, first_indices = np.unique(np.rint(uncovered_s / step_s), return_index=True)
    return np.union1d(step_times_s, uncovered_s[first_indices])


def _remove_jitter(times_s: Floats) -> Floats:
    """Return one radar's timestamps on a locally regular grid. K-Radar's timestamps jitter by 40 ms."""
    if len(times_s) < 3 or not (interval_s := np.median(np.diff(times_s))):
        return times_s
    cycles = np.append(0, np.maximum(np.rint(np.diff(times_s) / interval_s), 1).cumsum())
    offsets_s = np.pad(times_s - cycles * interval_s, _JITTER_HALF_WINDOW, "symmetric")
    window = np.full(2 * _JITTER_HALF_WINDOW + 1, 1 / (2 * _JITTER_HALF_WINDOW + 1))
    regular_s: Floats = cycles * interval_s + np.convolve(offsets_s, window, "valid")
    return regular_s


def _estimate_odometry(scene_returns: SceneReturns, times_s: Floats, period_mps: float | None) -> _Odometry:
    """Return the first radar's motion, estimated from its peaks, or zero motion if there are no peaks.

    Only wrapped Doppler has peaks. For other Doppler, the dataset reader has already tried to estimate poses.
    """
    history = {
        index: peaks
        for index, peaks in enumerate(scene_returns.peaks)
        if peaks.radar_record.sensor == scene_returns.records[0].sensor and len(peaks.xyz_m)
    }
    if not history:
        return _Odometry(RadarPath(np.zeros(1), np.zeros(1, complex), np.zeros(1), np.zeros(1)), np.eye(4))
    path = estimate_radar_path(list(history.values()), times_s[list(history)], period_mps)
    return _Odometry(path, scene_returns.records[0].world_from_radar)


class _TrackCache:
    """The tracks of the most recently tracked scenes, shared by labelling, pixel queries and the GUI."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._tracks = OrderedDict[Hashable, SceneTracks]()
        self._last_key: tuple[SceneData, Hashable] | None = None

    def get_tracks(self, dataset: Dataset, scene_data: SceneData) -> SceneTracks | None:
        """Return the cached tracks, or None. It never waits for tracking."""
        return self._tracks.get(self._compute_key(dataset, scene_data))

    def load_tracks(self, dataset: Dataset, scene_data: SceneData) -> SceneTracks:
        """Return the cached tracks, tracking the scene with all of the dataset's radars if there are none."""
        key = self._compute_key(dataset, scene_data)
        if tracks := self._tracks.get(key):
            return tracks
        with self._lock:
            if key not in self._tracks:
                if not scene_data.radar_records.keys() >= set(dataset.radars):
                    (scene_data,) = dataset.drives([scene_data.scene], dataset.radars, boxes=False)
                self._tracks[key] = track_scene(dataset, scene_data)
                if len(self._tracks) > _CACHED_SCENE_COUNT:
                    self._tracks.popitem(last=False)
            return self._tracks[key]

    def _compute_key(self, dataset: Dataset, scene_data: SceneData) -> Hashable:
        """Return a key that changes with the dataset object and the scene's radar files."""
        last_key = self._last_key
        tracks = last_key and self._tracks.get(last_key[1])
        # The files of the same scene data are checked again only if some were unreadable.
        if not last_key or last_key[0] is not scene_data or (tracks and tracks.errors):
            records = (record for history in scene_data.radar_records.values() for record in history)
            files_hash = hash(
                tuple((record.timestamp_us, read_file_state(record.path)) for record in records)
            )
            last_key = self._last_key = scene_data, (_Identity(dataset), scene_data.scene, files_hash)
        return last_key[1]


@dataclass(frozen=True, eq=False)
class _Identity:
    """A key that compares `value` by identity, and keeps it alive so that the identity is not reused."""

    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


TRACK_CACHE = _TrackCache()
