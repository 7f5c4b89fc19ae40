"""The format-independent records that every dataset reader returns, and functions on them."""

from bisect import bisect_left
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from msgspec import UNSET, Struct, UnsetType, structs
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dopplerlens.core.datasets.signatures import RecordingSignature
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.velocity import Motion, classify_motion, compute_unit_directions
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

_MIN_STRENGTH_DB = -150.0

WINDOW_SWEEPS = 10
_GAP_INTERVAL_RATIO = 1.6  # to the median; K-Radar's jitter reaches 1.4, and a dropped sweep gives 2
_MEDIAN_HALF_WIDTH = 9  # intervals on each side, in the rolling median

_MAX_TRACK_GAP_S = 1.5  # nuscenes-devkit's limit for each side of a finite difference
_MAX_TRACK_SPEED_MPS = 70.0  # over ground; a higher speed indicates a track discontinuity


class SceneOrigin(Struct, frozen=True):
    """The recording that a scene belongs to."""

    recording: RecordingSignature
    span: tuple[str, str]  # the names of its first and last frame, where a recording is cut into scenes
    rank: int  # the recording's number in the project, in a seeded order. It decides the fold.


class Scene(Struct, frozen=True, cache_hash=True):
    id: str  # the same in every copy of the dataset, unlike the name
    name: str
    description: str
    conditions: tuple[str, ...]  # the weather, and `night`
    split: str
    frame_count: int
    road: str = ""  # such as highway; empty if the dataset has no road type
    # Unset in a snapshot of format 1. It is then not encoded, so that the snapshot's hash is unchanged.
    origin: SceneOrigin | UnsetType = UNSET

    @property
    def recording_id(self) -> str:
        return self.origin.recording.id if self.origin else self.id


class CameraRecord(Struct, frozen=True, eq=False):
    """One camera image, which may be absent from disk."""

    sensor: str
    timestamp_us: int
    path: str
    world_from_camera: Floats
    camera: Camera


class RadarRecord(Struct, frozen=True, eq=False):
    """One radar file, which may be absent from disk."""

    sensor: str
    timestamp_us: int
    path: str
    world_from_radar: Floats
    velocity_mps: Floats  # of the radar, in world axes; NaN where unknown

    @property
    def local_velocity_mps(self) -> Floats:
        """Return the radar's velocity in its own axes."""
        velocity_mps: Floats = self.velocity_mps @ self.world_from_radar[:3, :3]
        return velocity_mps


class LidarRecord(Struct, frozen=True, eq=False):
    """One lidar file, which may be absent from disk."""

    path: str
    world_from_lidar: Floats


class Frame(Struct, frozen=True, eq=False):
    """A labelled instant. Each sensor record has its own time and pose, and may be missing."""

    id: str
    scene: str
    index: int
    timestamp_us: int
    world_from_ego: Floats
    ego_speed_mps: float | None
    camera_records: dict[str, CameraRecord]
    radar_records: dict[str, RadarRecord]
    boxes: Boxes | None  # None where the dataset has none, or they were not requested
    lidar_record: LidarRecord | None = None
    sample_timestamp_us: int | None = None  # nuScenes' own time of the frame, at which its boxes are scored


class SceneData(Struct, frozen=True, eq=False):
    """A loaded scene: its frames, and each sensor's records in time order.

    Without poses the world frame is the ego frame: `world_from_ego` is the identity, and every speed over
    ground is unknown.
    """

    scene: Scene
    frames: list[Frame]
    camera_records: dict[str, list[CameraRecord]]
    radar_records: dict[str, list[RadarRecord]]
    has_poses: bool = True
    poses_estimated: bool = False  # from the radar's static returns
    limitations: tuple[str, ...] = ()  # user-facing messages: which data this scene lacks, and why


class ReturnQuality(IntEnum):
    """The validity that the radar reports for a return, from best to worst."""

    STANDARD = 0  # passes the mask that the dataset's own tools apply
    VALID = 1  # documented as valid, yet outside that mask
    DOUBTFUL = 2  # valid, with a warning of an artefact or a wrong angle
    AMBIGUOUS = 3  # the Doppler value was not resolved
    INVALID = 4


class RadarSweep(Struct, frozen=True, eq=False):
    """All returns of one radar file, in file order, so that a row index identifies a return."""

    xyz_m: Floats  # (N, 3) in the radar frame
    radial_relative_mps: Floats  # NaN where unknown; never a wrapped value
    radial_ground_mps: Floats
    rcs_dbsm: Floats
    quality: Ints  # a `ReturnQuality`
    motion: Ints  # a `Motion`, as classified by the radar
    crossing: Bools  # the radar reports tangential motion, which Doppler cannot measure
    # Relative and receding positive, within half of `Dataset.doppler_period_mps`. It is aliased.
    wrapped_mps: Floats | None = None
    power: Floats | None = None  # linear and uncalibrated, from a radar that gives no cross-section


def build_sweep(
    xyz_m: Floats,
    relative_mps: Floats | None = None,
    velocity_mps: Floats | None = None,
    rcs_dbsm: Floats | None = None,
    wrapped_mps: Floats | None = None,
    power: Floats | None = None,
) -> RadarSweep:
    """Build the sweep of a radar that does not classify its returns.

    `velocity_mps` is the (3,) velocity of the radar, in the radar frame.
    """
    nan_values = np.full(len(xyz_m), np.nan, xyz_m.dtype)
    ground_mps = nan_values
    quality = np.zeros(len(xyz_m), np.int8)
    motion = np.full(len(xyz_m), Motion.UNKNOWN, np.int8)
    if relative_mps is not None:
        quality[~np.isfinite(relative_mps + xyz_m.sum(axis=1))] = ReturnQuality.INVALID.value
        if velocity_mps is not None:
            ground_mps = relative_mps + compute_unit_directions(xyz_m) @ velocity_mps
            motion[:] = classify_motion(ground_mps)
    return RadarSweep(
        xyz_m,
        nan_values if relative_mps is None else relative_mps,
        ground_mps,
        nan_values if rcs_dbsm is None else rcs_dbsm,
        quality,
        motion,
        np.zeros(len(xyz_m), bool),
        wrapped_mps,
        power,
    )


class SweepBatch(NamedTuple):
    """The returns of consecutive sweeps as one, and the number in each."""

    sweep: RadarSweep
    counts: Ints


def concatenate_sweeps(sweeps: Sequence[RadarSweep]) -> RadarSweep:
    """Return the returns of all `sweeps` as one. An optional field is None unless every sweep has it."""
    columns: Any = zip(*map(structs.astuple, sweeps or [build_sweep(np.zeros((0, 3)))]), strict=True)
    fields: Any = (
        None if any(part is None for part in parts) else np.concatenate(parts) for parts in columns
    )
    return RadarSweep(*fields)


class SensorFileCount(Struct, frozen=True):
    """The number of one sensor's files that a scene lists, and the number on disk."""

    scene: str
    sensor: str
    is_keyframe: bool  # False for the records between frames
    listed_count: int
    present_count: int


def find_record_index(history: Sequence[CameraRecord] | Sequence[RadarRecord], timestamp_us: int) -> int:
    """Return the index of the first record in `history` at or after `timestamp_us`."""
    return bisect_left(history, timestamp_us, key=lambda record: record.timestamp_us)


def compute_strength_db(sweep: RadarSweep) -> Floats:
    """Return each return's power or cross-section in dB. Values are comparable only within a radar."""
    with np.errstate(all="ignore"):
        decibels = sweep.rcs_dbsm if sweep.power is None else 10 * np.log10(sweep.power)
    strength_db: Floats = np.where(np.isfinite(decibels), decibels, _MIN_STRENGTH_DB)
    return strength_db


def select_strongest(strength: Floats, max_count: int) -> Ints:
    """Return the sorted indices of the `max_count` largest values. Ties are sampled evenly."""
    if len(strength) <= max_count:
        return np.arange(len(strength))
    threshold = np.partition(strength, -max_count)[-max_count]
    above_indices = np.flatnonzero(strength > threshold)
    tied_indices = np.flatnonzero(strength == threshold)
    tie_sample = np.linspace(0, len(tied_indices), max_count - len(above_indices), endpoint=False).astype(int)
    return np.sort(np.concatenate([above_indices, tied_indices[tie_sample]]))


def get_sweep_window(
    scene_data: SceneData, radar_record: RadarRecord, max_count: int = WINDOW_SWEEPS
) -> list[RadarRecord]:
    """Return up to `max_count` consecutive records that end with `radar_record`, oldest first.

    The window is shorter at the start of a scene, and never crosses a gap in the recording.
    """
    history = scene_data.radar_records[radar_record.sensor]
    stop = find_record_index(history, radar_record.timestamp_us) + 1
    context_records = history[max(stop - max_count - _MEDIAN_HALF_WIDTH, 0) : stop + _MEDIAN_HALF_WIDTH]
    return history[
        stop - compute_window_lengths(context_records, max_count)[radar_record.timestamp_us] : stop
    ]


def compute_window_lengths(history: Sequence[RadarRecord], max_count: int = WINDOW_SWEEPS) -> dict[int, int]:
    """Map each timestamp to the number of consecutive sweeps that end there, up to `max_count`."""
    times_us = [radar_record.timestamp_us for radar_record in history]
    indices = np.arange(len(times_us))
    follows_gap = np.zeros(len(times_us), bool)
    if len(times_us) > 1:
        intervals_us = np.diff(times_us)
        neighbor_intervals_us = sliding_window_view(
            np.pad(intervals_us, _MEDIAN_HALF_WIDTH, "symmetric"), 2 * _MEDIAN_HALF_WIDTH + 1
        )
        follows_gap[1:] = (
            intervals_us > _GAP_INTERVAL_RATIO * np.sort(neighbor_intervals_us)[:, _MEDIAN_HALF_WIDTH]
        )
    lengths = np.minimum(indices - np.maximum.accumulate(indices * follows_gap) + 1, max_count)
    # Reversed, so that the first of two records with equal timestamps is used, as in `find_record_index`.
    return dict(zip(times_us[::-1], lengths[::-1].tolist(), strict=True))


def estimate_sweep_interval_s(times_us: Sequence[int]) -> float:
    """Return the constant sweep interval that fits `times_us` by least squares.

    K-Radar's timestamps jitter by 40 ms, which is over a metre at driving speed.
    """
    elapsed_s = (np.array(times_us) - times_us[0]) * 1e-6
    return max(float(np.polyfit(range(len(times_us)), elapsed_s, 1)[0]), 1e-6) if len(times_us) > 1 else 0.0


class TrackAnnotations(Struct, frozen=True, eq=False):
    """A row for each box, ordered by track and then time. A track is in a frame once at most."""

    frame: Ints  # counted from the scene's start
    track: NDArray[Any]
    category: NDArray[Any]
    world_from_box: Floats
    size_m: Floats
    motion: Ints | None = None
    mostly_hidden: Bools | None = None
    radar_visible: Bools | None = None


def build_frame_boxes(
    annotations: TrackAnnotations, frame_times_us: Ints, *, has_poses: bool = True
) -> list[Boxes]:
    """Return the boxes of each frame. Without poses, the velocities are relative to the ego vehicle."""
    box_count = len(annotations.frame)
    velocity_mps = compute_track_velocities_mps(
        annotations.track, annotations.world_from_box[:, :3, 3], frame_times_us[annotations.frame]
    )
    velocity_mps[np.linalg.norm(velocity_mps, axis=1) > _MAX_TRACK_SPEED_MPS * (1 if has_poses else 2)] = (
        np.nan
    )
    ground_mps = velocity_mps if has_poses else np.full((box_count, 3), np.nan)
    motion = np.full(box_count, Motion.UNKNOWN, np.int8) if annotations.motion is None else annotations.motion
    mostly_hidden = (
        np.zeros(box_count, bool) if annotations.mostly_hidden is None else annotations.mostly_hidden
    )
    order = np.argsort(annotations.frame, kind="stable")
    rows_by_frame = np.split(order, annotations.frame[order].searchsorted(np.arange(1, len(frame_times_us))))
    return [
        Boxes(
            int(time_us),
            annotations.track[row_indices].tolist(),
            annotations.category[row_indices].tolist(),
            motion[row_indices],
            mostly_hidden[row_indices],
            annotations.world_from_box[row_indices],
            annotations.size_m[row_indices],
            ground_mps[row_indices],
            None if has_poses else velocity_mps[row_indices],
            None if annotations.radar_visible is None else annotations.radar_visible[row_indices],
        )
        for time_us, row_indices in zip(frame_times_us, rows_by_frame, strict=True)
    ]


def compute_track_velocities_mps(tracks: NDArray[Any], centres_m: Floats, times_us: Ints) -> Floats:
    """Return (N, 3) central-difference velocities; NaN for a single-box track or across a long gap."""
    same_track = tracks[1:] == tracks[:-1]
    previous_indices = np.arange(len(tracks))
    next_indices = np.arange(len(tracks))
    previous_indices[1:] -= same_track
    next_indices[:-1] += same_track
    gap_s = (times_us[next_indices] - times_us[previous_indices]) * 1e-6
    gap_s[(gap_s == 0) | (gap_s > _MAX_TRACK_GAP_S * (next_indices - previous_indices))] = np.nan
    velocity_mps: Floats = (centres_m[next_indices] - centres_m[previous_indices]) / gap_s[:, None]
    return velocity_mps
