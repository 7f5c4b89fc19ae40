"""Radar4D-VLM's proposal associations: a sweep's top-ranked centres, and the returns near each.

A detector's proposal centres are box centres, not surface points.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

from dopplerlens.core.datasets.records import CameraRecord, RadarRecord, RadarSweep
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import (
    MOVING_THRESHOLD_MPS,
    VelocityFrame,
    compute_norms,
    compute_unit_directions,
)
from dopplerlens.core.radar.peaks import RadarPeaks
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

MAX_PROPOSAL_COUNT, ASSOCIATION_RADIUS_M = 64, 3.6
MIN_CONFIDENT_SCORE = 0.3  # a proposal with a lower score only pads the fixed-size set


RETURN_KIND_NAMES = ("unassigned", "near-static", "approaching", "receding", "no speed")

_PICK_RADIUS_PX = 12
# Half the length, width and height of a typical object aligned with the radar's x axis.
_HALF_SIZES_M = {"pedestrian": (0.3, 0.3, 0.9), "large_vehicle": (4.5, 1.3, 1.7)}
_CAR_HALF_SIZE_M = (2.2, 0.9, 0.8)
_BOX_TOLERANCE_M = np.array([0.8, 1.2, 0.6])  # for a centre error, or a rotated object


class ReturnKind(IntEnum):
    UNASSIGNED = 0
    NEAR_STATIC = 1
    APPROACHING = 2
    RECEDING = 3
    UNRESOLVED = 4


class ProposalSource(NamedTuple):
    """The detector that produced the proposal centres."""

    kind: Literal["stand-in", "imported", "model"] = "stand-in"
    name: str = ""

    @property
    def title(self) -> str:
        return {
            "stand-in": "Clustering baseline",
            "imported": f"Imported detections: {self.name}",
            "model": f"Trained proposals: {self.name}",
        }[self.kind]


CLUSTERING_BASELINE = ProposalSource()


class ProposalHistory(NamedTuple):
    """The peaks near one proposal in every sweep of the window."""

    world_m: Floats
    range_m: Floats
    time_s: Floats  # zero for the newest sweep
    sweep_times_s: Floats
    current_range_m: float  # of the proposal's highest-contrast peak

    @property
    def age_fraction(self) -> Floats:
        return self.time_s / min(float(self.sweep_times_s[0]), -1e-6)


@dataclass(frozen=True, eq=False)
class Associations:
    """One sweep's proposals, their tracked paths, and the assignment of returns to them."""

    sweep: RadarSweep
    history: list[RadarPeaks]  # oldest first, ending with this sweep's
    times_s: Floats  # of those sweeps, up to zero
    period_mps: float | None
    paths_m: Floats  # (proposals, sweeps, 3), by rank, each in its sweep's radar frame
    radial_relative_mps: Floats  # of each proposal; NaN where it could not be unwrapped
    proposal_indices: Ints  # each return's proposal, or -1
    prominence: Floats  # of each return, from 0 to 1
    source: ProposalSource = CLUSTERING_BASELINE
    score: Floats | None = None  # of each proposal; NaN where its detector gave none
    categories: Sequence[str] = ()  # only a model sets `categories` and the kinematic token's `weights`
    weights: Floats | None = None

    @property
    def is_confident(self) -> Bools:
        return np.ones(len(self.paths_m), bool) if self.score is None else ~(self.score < MIN_CONFIDENT_SCORE)

    @property
    def radar_record(self) -> RadarRecord:
        return self.history[-1].radar_record

    @property
    def centres_m(self) -> Floats:
        return self.paths_m[:, -1]

    @property
    def world_m(self) -> Floats:
        return transform_points(self.radar_record.world_from_radar, self.centres_m)

    def compute_radial_mps(self, velocity_frame: VelocityFrame) -> Floats:
        if velocity_frame == "relative":
            return self.radial_relative_mps
        sensor_radial_mps: Floats = (
            compute_unit_directions(self.centres_m) @ self.radar_record.local_velocity_mps
        )
        return self.radial_relative_mps + sensor_radial_mps

    def classify_proposals(self, velocity_frame: VelocityFrame) -> Ints:
        return _classify_speeds(self.compute_radial_mps(velocity_frame)) * self.is_confident

    def classify_returns(self, velocity_frame: VelocityFrame) -> Ints:
        """Return each return's `ReturnKind`, from its speed or, if the Doppler wraps, its proposal's.

        The returns of a low-score proposal count as unassigned, so that they are not displayed as an object.
        """
        if self.period_mps:
            proposal_kinds: Ints = np.append(
                self.classify_proposals(velocity_frame), np.int8(ReturnKind.UNASSIGNED)
            )
            return proposal_kinds[self.proposal_indices]
        return_mps = (
            self.sweep.radial_relative_mps if velocity_frame == "relative" else self.sweep.radial_ground_mps
        )
        kinds: Ints = (
            _classify_speeds(return_mps) * np.append(self.is_confident, False)[self.proposal_indices]
        )
        return kinds

    def build_history(self, index: int) -> ProposalHistory:
        times_s, path_m = self.times_s, self.paths_m[index]
        nearby_xyz_m = [
            peaks.xyz_m[compute_norms(peaks.xyz_m - centre_m) <= ASSOCIATION_RADIUS_M]
            for peaks, centre_m in zip(self.history, path_m, strict=True)
        ]
        world_m = [
            transform_points(peaks.radar_record.world_from_radar, xyz_m)
            for peaks, xyz_m in zip(self.history, nearby_xyz_m, strict=True)
        ]
        time_s = times_s.repeat(list(map(len, nearby_xyz_m)))
        # A box's centre is metres behind its peaks, so a range-time line through it would miss them all.
        current_peaks = self.history[-1]
        nearby_indices = np.flatnonzero(
            compute_norms(current_peaks.xyz_m - path_m[-1])
            <= ASSOCIATION_RADIUS_M * (self.source != CLUSTERING_BASELINE)
        )
        front_m = (
            current_peaks.xyz_m[nearby_indices[current_peaks.contrast_db[nearby_indices].argmax()]]
            if len(nearby_indices)
            else path_m[-1]
        )
        return ProposalHistory(
            np.concatenate(world_m),
            compute_norms(np.concatenate(nearby_xyz_m)),
            time_s,
            times_s,
            float(np.linalg.norm(front_m)),
        )

    def find_matching_proposal(self, other: "Associations", index: int) -> int | None:
        """Return the proposal that matches proposal `index` of `other` in their last common sweep."""
        other_index_by_path = {
            peaks.radar_record.path: sweep_index for sweep_index, peaks in enumerate(other.history)
        }
        common_sweeps = [
            (sweep_index, other_index_by_path[peaks.radar_record.path])
            for sweep_index, peaks in enumerate(self.history)
            if peaks.radar_record.path in other_index_by_path
        ]
        if not common_sweeps or not len(self.paths_m):
            return None
        distance_m = compute_norms(
            self.paths_m[:, common_sweeps[-1][0]] - other.paths_m[index, common_sweeps[-1][1]]
        )
        if other.is_confident[index]:
            distance_m[~self.is_confident] = np.inf
        return int(distance_m.argmin()) if distance_m.min() <= ASSOCIATION_RADIUS_M else None


def _classify_speeds(speed_mps: Floats) -> Ints:
    cases = [speed_mps < -MOVING_THRESHOLD_MPS, speed_mps > MOVING_THRESHOLD_MPS, np.isnan(speed_mps)]
    return np.select(
        cases, [ReturnKind.APPROACHING, ReturnKind.RECEDING, ReturnKind.UNRESOLVED], ReturnKind.NEAR_STATIC
    ).astype(np.int8)


def find_proposal_at_pixel(
    associations: Associations, camera_record: CameraRecord, u: float, v: float
) -> int | None:
    """Return the index of the confident proposal at pixel (`u`, `v`), or None.

    In order of priority: a centre within `_PICK_RADIUS_PX`, the first box on the pixel's ray, and the nearest
    centre whose box the ray misses by less than `_BOX_TOLERANCE_M`.
    """
    if not (camera_record.camera.calibrated and len(associations.centres_m)):
        return None
    radar_from_camera = (
        invert_pose(associations.radar_record.world_from_radar) @ camera_record.world_from_camera
    )
    ray = radar_from_camera[:3, :3] @ camera_record.camera.compute_rays(np.array([[u, v]], float))[0]
    offset_m = associations.centres_m - radar_from_camera[:3, 3]
    half_sizes_m = np.array(
        [_HALF_SIZES_M.get(category, _CAR_HALF_SIZE_M) for category in associations.categories or [""]]
    )
    uv = camera_record.camera.project_points(
        transform_points(invert_pose(radar_from_camera), associations.centres_m)
    )
    distance_px, entry_m = (
        np.nan_to_num(np.hypot(*(uv - (u, v)).T), nan=1e9),
        _compute_entry_depths(offset_m, half_sizes_m, ray),
    )
    for is_candidate, cost in (
        (distance_px <= _PICK_RADIUS_PX, distance_px),
        (np.isfinite(entry_m), entry_m),
        (np.isfinite(_compute_entry_depths(offset_m, half_sizes_m + _BOX_TOLERANCE_M, ray)), distance_px),
    ):
        if (is_candidate := is_candidate & associations.is_confident).any():
            return int(np.where(is_candidate, cost, np.inf).argmin())
    return None


def _compute_entry_depths(offset_m: Floats, half_size_m: Floats, ray: Floats) -> Floats:
    """Return the depth at which `ray` enters each box; inf for a miss or a box containing the camera."""
    with np.errstate(divide="ignore", invalid="ignore"):
        faces_m = np.array([offset_m - half_size_m, offset_m + half_size_m]) / ray
    entry_m, exit_m = faces_m.min(axis=0).max(axis=1), faces_m.max(axis=0).min(axis=1)
    depth_m: Floats = np.where((entry_m > 0) & (entry_m <= exit_m), entry_m, np.inf)
    return depth_m


def find_nearest_proposal(associations: Associations, distance_m: Floats) -> int | None:
    """Return the nearest confident proposal within the association radius, or None.

    `distance_m` is each centre's distance from the queried ground position.
    """
    is_candidate = associations.is_confident & (distance_m <= ASSOCIATION_RADIUS_M)
    return int(np.where(is_candidate, distance_m, np.inf).argmin()) if is_candidate.any() else None
