"""Sample a radar's sweeps, and predict their Doppler from the poses, the boxes and scan matching."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import (
    Frame,
    RadarRecord,
    Scene,
    SceneData,
    find_record_index,
)
from dopplerlens.core.datasets.scan_matching import (
    MATCH_INTERVALS_US,
    DopplerFit,
    ScanMatch,
    compute_cell_weights,
    fit_doppler_velocity,
    match_scans,
    select_strongest_points,
)
from dopplerlens.core.datasets.sensor_settings import Cause, Points, RadarSettings, Rig, SettingValue
from dopplerlens.core.geometry.boxes import NO_BOXES, Boxes
from dopplerlens.core.geometry.poses import transform_points
from dopplerlens.core.geometry.velocity import compute_norms, compute_unit_directions
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.errors import SensorFileError

MIN_SPEED_MPS = 1.5  # slower motion cannot tell the conventions apart
_MAX_SCENE_COUNT = 4
_SPREAD_FRAME_COUNT = 10  # per scene
_SPARSE_FRAME_COUNT = 60  # if most sweeps have few returns, or no reference for their Doppler
_MIN_DENSE_RETURN_COUNT = 25
_TURNING_FRAME_COUNT = 3  # a mirrored axis shows in turns
_MIN_MOVING_SAMPLE_COUNT = 6  # with fewer, another scene is sampled
_INTERVAL_RANGE_S = (0.09, 0.8)
_BOX_MARGIN_M = 0.5
_WEIGHT_CELL_M = 6.0


class Finding(Struct, frozen=True):
    """A contradiction between the data and the settings. The field names are keys of `validate --json`."""

    cause: Cause
    sensor: str  # or `RIG`
    evidence: str  # a sentence with the cause and the estimated value
    settings: dict[str, SettingValue] = {}  # the values that fit the data; empty if no setting does
    is_warning: bool = False  # the evidence is too weak for a refusal


class DopplerPrediction(NamedTuple):
    """Arrays with a row per return. NaN means unknown."""

    relative_mps: Floats
    ego_mps: Floats  # the radar's own velocity along the line of sight


@dataclass(frozen=True, eq=False)
class SweepSample:
    """A frame's sweep, thinned to its strongest returns, and another sweep shortly before or after it."""

    record: RadarRecord
    raw_points: Points
    settings: RadarSettings
    vehicle_from_radar: Floats
    boxes: Boxes  # at the sweep's timestamp
    has_independent_poses: bool  # measured, or estimated from another radar
    other_record: RadarRecord | None = None
    other_raw_xyz_m: Floats | None = None

    @cached_property
    def xyz_m(self) -> Floats:
        return self.settings.convert_positions(self.raw_points.xyz_m, self.vehicle_from_radar)

    @cached_property
    def other_xyz_m(self) -> Floats:
        raw_xyz_m = np.zeros((0, 3)) if self.other_raw_xyz_m is None else self.other_raw_xyz_m
        return self.settings.convert_positions(raw_xyz_m, self.vehicle_from_radar)

    @cached_property
    def offsets_m(self) -> Floats:
        """The (N, 3) positions relative to the radar, in the vehicle's axes."""
        offsets_m: Floats = self.xyz_m @ self.vehicle_from_radar[:3, :3].T
        return offsets_m

    @cached_property
    def directions(self) -> Floats:
        return compute_unit_directions(self.offsets_m)

    @cached_property
    def doppler_mps(self) -> Floats:
        return self.settings.convert_doppler(self.raw_points.doppler_mps)

    @cached_property
    def weights(self) -> Floats:
        return compute_cell_weights(self.offsets_m, _WEIGHT_CELL_M)

    @cached_property
    def pose_velocity_mps(self) -> Floats:
        """The radar's (3,) velocity in the vehicle's axes; NaN unless the poses are independent."""
        velocity_mps: Floats = self.vehicle_from_radar[:3, :3] @ self.record.local_velocity_mps
        return velocity_mps if self.has_independent_poses else np.full(3, np.nan)

    @cached_property
    def scan_match(self) -> ScanMatch | None:
        if self.other_record is None:
            return None
        interval_s = (self.other_record.timestamp_us - self.record.timestamp_us) * 1e-6
        return match_scans(self.offsets_m, self.other_xyz_m @ self.vehicle_from_radar[:3, :3].T, interval_s)

    @cached_property
    def doppler_fit(self) -> DopplerFit | None:
        """The fit in the vehicle's axes; None also if the Doppler is wrapped or compensated."""
        if self.settings.doppler_period_mps or self.settings.doppler_frame == "ground":
            return None
        is_known = np.isfinite(self.doppler_mps)
        fit = fit_doppler_velocity(
            self.directions[is_known, :2], self.doppler_mps[is_known], self.weights[is_known]
        )
        if fit is None:
            return None
        is_inlier = is_known.copy()
        is_inlier[is_known] = fit.is_inlier
        return DopplerFit(fit.velocity_mps, is_inlier)

    @property
    def is_moving(self) -> bool:
        if np.isfinite(speed_mps := np.linalg.norm(self.pose_velocity_mps)):
            return bool(speed_mps > MIN_SPEED_MPS)
        return self.scan_match is not None and abs(self.scan_match.forward_mps) > MIN_SPEED_MPS

    @cached_property
    def box_relative_mps(self) -> Floats:
        """The (box_count, 3) velocities relative to the radar, in world axes."""
        boxes = self.boxes
        return (
            boxes.velocity_mps - self.record.velocity_mps
            if boxes.relative_mps is None
            else boxes.relative_mps
        )

    @cached_property
    def box_indices(self) -> Ints:
        """The box whose footprint contains each return, or -1."""
        if not len(self.boxes):
            return np.full(len(self.xyz_m), -1)
        world_m = transform_points(self.record.world_from_radar, self.xyz_m)
        outside_m = self.boxes.compute_footprint_distances(world_m)
        return np.where(outside_m.min(axis=0) < _BOX_MARGIN_M, outside_m.argmin(axis=0), -1)

    @cached_property
    def box_rates_mps(self) -> Floats:
        """The range rate of the box that contains each return, or NaN."""
        velocities_mps = np.vstack([self.box_relative_mps, np.full(3, np.nan)])[self.box_indices]
        directions = compute_unit_directions(self.xyz_m) @ self.record.world_from_radar[:3, :3].T
        rates_mps: Floats = (directions * velocities_mps).sum(axis=1)
        return rates_mps

    def predict_doppler(self) -> DopplerPrediction:
        """Predict each return's Doppler from its box, or else its matched group, or else as static."""
        ego_mps: Floats = self.directions @ self.pose_velocity_mps
        relative_mps = -ego_mps
        pose_forward_mps = self.pose_velocity_mps[0]
        if (match := self.scan_match) and not abs(match.forward_mps - pose_forward_mps) < MIN_SPEED_MPS:
            group_mps = self.directions[:, 0] * match.forward_mps
            if np.isnan(pose_forward_mps):
                ego_mps = group_mps
            elif abs(match.forward_mps + pose_forward_mps) < MIN_SPEED_MPS:
                relative_mps[:] = np.nan  # the mount or the poses point backwards, which is not a sign error
            relative_mps = np.where(match.is_matched, -group_mps, relative_mps)
        return DopplerPrediction(
            np.where(np.isnan(self.box_rates_mps), relative_mps, self.box_rates_mps), ego_mps
        )


def select_spread[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return up to `max_count` evenly spaced items, including the first."""
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]


def load_samples(dataset: Dataset, rig: Rig, radar: str) -> tuple[list[SweepSample], list[Frame]]:
    """Return sweeps of a few of the rig's scenes, and the frames of those that have measured poses."""
    samples: list[SweepSample] = []
    posed_frames: list[Frame] = []
    for scene_data in iter_scenes(dataset, select_spread(rig.scenes, _MAX_SCENE_COUNT), [radar]):
        frames = [frame for frame in scene_data.frames if radar in frame.radar_records]
        scene_samples = _read_samples(dataset, rig, scene_data, radar, _select_frames(frames))
        informative_count = sum(
            len(sample.xyz_m) >= _MIN_DENSE_RETURN_COUNT
            and bool(sample.has_independent_poses or sample.scan_match)
            for sample in scene_samples
        )
        if informative_count < len(scene_samples) / 2 and len(frames) > len(scene_samples):
            scene_samples = _read_samples(
                dataset, rig, scene_data, radar, select_spread(frames, _SPARSE_FRAME_COUNT)
            )
        samples += scene_samples
        posed_frames += scene_data.frames if has_measured_poses(scene_data) else []
        if sum(sample.is_moving for sample in samples) >= min(_MIN_MOVING_SAMPLE_COUNT, len(frames) or 1):
            break
    return samples, posed_frames


def _read_samples(
    dataset: Dataset, rig: Rig, scene_data: SceneData, radar: str, frames: Sequence[Frame]
) -> list[SweepSample]:
    samples = []
    for frame, interval_us in zip(frames, cycle(MATCH_INTERVALS_US)):
        record = frame.radar_records[radar]
        other_record = _find_other_record(scene_data.radar_records[radar], record, interval_us)
        with suppress(SensorFileError):  # labelling reports it
            samples.append(read_sample(dataset, rig, scene_data, record, frame.boxes, other_record))
    return samples


def iter_scenes(dataset: Dataset, scenes: Sequence[Scene], sensors: Sequence[str]) -> Iterator[SceneData]:
    """Load one scene at a time, since a caller may stop early and a reader loads in batches."""
    for scene in scenes:
        yield from dataset.drives([scene], sensors)


def has_measured_poses(scene_data: SceneData) -> bool:
    return scene_data.has_poses and not scene_data.poses_estimated


def read_sample(
    dataset: Dataset,
    rig: Rig,
    scene_data: SceneData,
    record: RadarRecord,
    boxes: Boxes | None = None,
    other_record: RadarRecord | None = None,
) -> SweepSample:
    """Read the sweeps of `record` and `other_record`, or raise `SensorFileError`."""
    return SweepSample(
        record,
        select_strongest_points(dataset.read_raw_points(record)),
        rig.radars[record.sensor],
        rig.mounts[record.sensor],
        boxes.extrapolate_to(record.timestamp_us) if boxes else NO_BOXES,
        has_measured_poses(scene_data) or (scene_data.has_poses and record.sensor != next(iter(rig.radars))),
        other_record,
        None
        if other_record is None
        else select_strongest_points(dataset.read_raw_points(other_record)).xyz_m,
    )


def _select_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Return evenly spaced frames, in motion if there are enough, and those with the highest yaw rate."""
    moving_frames = [frame for frame in frames if (frame.ego_speed_mps or 0) > MIN_SPEED_MPS]
    candidates = moving_frames if len(moving_frames) >= _MIN_MOVING_SAMPLE_COUNT else frames
    if len(candidates) <= _SPREAD_FRAME_COUNT + _TURNING_FRAME_COUNT:
        return list(candidates)
    headings = np.array([frame.world_from_ego[:3, 0] for frame in candidates])
    intervals_us = np.maximum(np.diff([frame.timestamp_us for frame in candidates]), 1)
    turning_indices = np.argsort(compute_norms(np.diff(headings, axis=0)) / intervals_us)[
        -_TURNING_FRAME_COUNT:
    ]
    turning_frames = [candidates[index] for index in turning_indices]
    return list(dict.fromkeys([*select_spread(candidates, _SPREAD_FRAME_COUNT), *turning_frames]))


def _find_other_record(
    history: Sequence[RadarRecord], record: RadarRecord, interval_us: int
) -> RadarRecord | None:
    """Return a sweep about `interval_us` after `record`, or before it at the end of `history`."""
    candidates = (
        history[min(find_record_index(history, record.timestamp_us + interval_us), len(history) - 1)],
        history[max(find_record_index(history, record.timestamp_us - interval_us) - 1, 0)],
    )
    other_record = min(
        candidates, key=lambda other: abs(abs(other.timestamp_us - record.timestamp_us) - interval_us)
    )
    interval_s = abs(other_record.timestamp_us - record.timestamp_us) * 1e-6
    return other_record if _INTERVAL_RANGE_S[0] < interval_s < _INTERVAL_RANGE_S[1] else None
