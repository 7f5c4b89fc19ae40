"""Builds a sweep's associations. Recent sweeps' peaks are cached, so playback reads each file once."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.protocol import Dataset, get_primary_radar
from dopplerlens.core.datasets.records import (
    WINDOW_SWEEPS,
    Frame,
    RadarRecord,
    RadarSweep,
    SceneData,
    estimate_sweep_interval_s,
    get_sweep_window,
)
from dopplerlens.core.radar.associations import (
    ASSOCIATION_RADIUS_M,
    CLUSTERING_BASELINE,
    MAX_PROPOSAL_COUNT,
    MIN_CONFIDENT_SCORE,
    Associations,
    ProposalSource,
)
from dopplerlens.core.radar.peaks import RadarPeaks, cluster_centres, extract_peaks
from dopplerlens.core.radar.proposal_paths import track_proposals
from dopplerlens.core.radar.sweeps import SweepInput, build_sweep_input
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.errors import MissingSensorFileError, SensorFileError

_FULL_CONTRAST_DB = 12.0


class RadarWindow(NamedTuple):
    """A radar model's input for one frame, and the returns to assign to its proposals."""

    sweeps: list[SweepInput]
    unassigned: Associations


class Proposer:
    """Builds `Associations`. Its methods raise `SensorFileError` if the current sweep is unreadable."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._get_sweep = lru_cache(2)(self._read_sweep)
        self._get_peaks = lru_cache(4 * WINDOW_SWEEPS)(lambda radar_record: self._get_sweep(radar_record)[1])
        self._get_sweep_input = lru_cache(4 * WINDOW_SWEEPS)(self._build_sweep_input)

    def get_primary_record(self, frame: Frame) -> RadarRecord:
        """Return the first radar's record, which models read and imported centres refer to."""
        if (radar := get_primary_radar(self._dataset)) not in frame.radar_records:
            raise MissingSensorFileError(f"This frame has no {radar} sweep.")
        return frame.radar_records[radar]

    def associate_baseline(self, scene_data: SceneData, radar_record: RadarRecord) -> Associations:
        """Return the associations of the clustering baseline."""
        associations = self.build_unassigned(scene_data, radar_record)
        centres_m = cluster_centres(associations.history[-1], MAX_PROPOSAL_COUNT)
        paths_m, speeds_mps = track_proposals(
            associations.history, associations.times_s, centres_m, associations.period_mps
        )
        proposal_indices = assign_returns(associations.sweep.xyz_m, centres_m)
        return replace(
            associations, paths_m=paths_m, radial_relative_mps=speeds_mps, proposal_indices=proposal_indices
        )

    def associate_imported(
        self, scene_data: SceneData, radar_record: RadarRecord, name: str, rows: Floats
    ) -> Associations:
        """Return the associations of imported `rows` of x, y, z and score.

        Each centre takes the motion of its highest-contrast peak, if it has one.
        """
        associations = self.build_unassigned(scene_data, radar_record, ProposalSource("imported", name))
        centres_m, score, peaks = np.nan_to_num(rows[:, :3]), rows[:, 3], associations.history[-1]
        contrast_order = np.argsort(-peaks.contrast_db, kind="stable")
        seeded_proposals, first_indices = np.unique(
            assign_returns_by_score(peaks.xyz_m[contrast_order], centres_m, score), return_index=True
        )
        seeded_proposals, seeds_m = (
            seeded_proposals[seeded_proposals >= 0],
            peaks.xyz_m[contrast_order[first_indices[seeded_proposals >= 0]]],
        )
        paths_m, speeds_mps = (
            centres_m[:, None].repeat(len(associations.history), 1),
            np.full(len(rows), np.nan),
        )
        tracked_m, speeds_mps[seeded_proposals] = track_proposals(
            associations.history, associations.times_s, seeds_m, associations.period_mps
        )
        paths_m[seeded_proposals] += tracked_m - seeds_m[:, None]
        proposal_indices = assign_returns_by_score(associations.sweep.xyz_m, centres_m, score)
        return replace(
            associations,
            paths_m=paths_m,
            radial_relative_mps=speeds_mps,
            proposal_indices=proposal_indices,
            score=score,
        )

    def build_window(self, scene_data: SceneData, radar_record: RadarRecord, max_points: int) -> RadarWindow:
        """Return a model's input. Sweeps must be consecutive, so they start after the last unreadable one."""
        sweeps: list[SweepInput] = []
        for window_record in get_sweep_window(scene_data, radar_record):
            try:
                sweeps.append(self._get_sweep_input(window_record, max_points))
            except SensorFileError:
                sweeps = []
        return RadarWindow(sweeps, self.build_unassigned(scene_data, radar_record))

    def build_unassigned(
        self, scene_data: SceneData, radar_record: RadarRecord, source: ProposalSource = CLUSTERING_BASELINE
    ) -> Associations:
        """Return the sweep and its history without proposals, skipping unreadable earlier sweeps."""
        window, history, window_indices = get_sweep_window(scene_data, radar_record), [], []
        for window_index, window_record in enumerate(window[:-1]):
            with suppress(SensorFileError):
                if len((peaks := self._get_peaks(window_record)).xyz_m):
                    history.append(peaks)
                    window_indices.append(window_index)
        sweep, _, contrast_db = self._get_sweep(window[-1])
        history.append(self._get_peaks(window[-1]))
        return Associations(
            sweep,
            history,
            (np.array([*window_indices, len(window) - 1]) - (len(window) - 1))
            * estimate_sweep_interval_s([record.timestamp_us for record in window]),
            self._dataset.doppler_period_mps,
            np.zeros((0, len(history), 3)),
            np.zeros(0),
            np.full(len(contrast_db), -1, np.int16),
            np.clip(contrast_db / _FULL_CONTRAST_DB, 0, 1),
            source,
        )

    def _build_sweep_input(self, radar_record: RadarRecord, max_points: int) -> SweepInput:
        sweep, _, contrast_db = self._get_sweep(radar_record)
        return build_sweep_input(
            radar_record, sweep, max_points, (self._get_peaks(radar_record), contrast_db)
        )

    def _read_sweep(self, radar_record: RadarRecord) -> tuple[RadarSweep, RadarPeaks, Floats]:
        sweep = self._dataset.read_sweep(radar_record)
        return sweep, *extract_peaks(radar_record, sweep)


def assign_returns_by_score(xyz_m: Floats, centres_m: Floats, score: Floats) -> Ints:
    """Assign returns to the confident centres first, and the remaining returns to the other centres."""
    order = np.argsort(score < MIN_CONFIDENT_SCORE, kind="stable")
    proposal_indices = assign_returns(
        xyz_m, centres_m[order], len(score) - int((score < MIN_CONFIDENT_SCORE).sum())
    )
    return np.append(order, -1).astype(np.int16)[proposal_indices]


def assign_returns(xyz_m: Floats, centres_m: Floats, priority_count: int | None = None) -> Ints:
    """Return the index of the nearest centre within the association radius of each return, or -1.

    The first `priority_count` centres keep their returns even if a later centre is nearer.
    """
    proposal_indices, min_distance_m2 = (
        np.full(len(xyz_m), -1, np.int16),
        np.full(len(xyz_m), ASSOCIATION_RADIUS_M**2, np.float32),
    )
    # Sort by integer x, which is fast, so that each centre searches only a slice of the returns.
    integer_x_m = np.nan_to_num(xyz_m[:, 0]).clip(-30000, 30000).astype(np.int16)
    order = np.argsort(integer_x_m, kind="stable")
    x, y, z = (np.ascontiguousarray(axis[order], np.float32) for axis in xyz_m.T)
    spans = integer_x_m[order].searchsorted(
        np.rint(centres_m[:, :1] + [-ASSOCIATION_RADIUS_M - 1.5, ASSOCIATION_RADIUS_M + 1.5]).astype(np.int16)
    )
    for index, ((centre_x, centre_y, centre_z), span) in enumerate(
        zip(centres_m.tolist(), spans.tolist(), strict=True)
    ):
        if index == priority_count:
            min_distance_m2[proposal_indices >= 0] = 0
        nearby = slice(*span)
        distance_m2 = (x[nearby] - centre_x) ** 2 + (y[nearby] - centre_y) ** 2 + (z[nearby] - centre_z) ** 2
        np.putmask(proposal_indices[nearby], distance_m2 < min_distance_m2[nearby], index)
        np.fmin(min_distance_m2[nearby], distance_m2, out=min_distance_m2[nearby])
    unsorted_indices = np.empty_like(proposal_indices)
    unsorted_indices[order] = proposal_indices
    return unsorted_indices
