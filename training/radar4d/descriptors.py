"""Inputs of the temporal Doppler descriptor: measurements along each proposal's ten-sweep track."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.records import WINDOW_SWEEPS
from dopplerlens.core.geometry.velocity import wrap_speed
from dopplerlens.core.radar.associations import ASSOCIATION_RADIUS_M
from dopplerlens.core.radar.peaks import RadarPeaks, to_complex_xy
from dopplerlens.core.radar.proposal_paths import track_proposals
from dopplerlens.core.utils.arrays import ComplexXY, Floats, Ints
from dopplerlens.training.radar4d.proposals.detector import SweepProposals

STEP_FEATURE_COUNT = 10
_PEAK_SIGMA_M = 1.0  # the scale on which a peak's weight falls with its distance from the track
_CENTRE_SIGMA_M = 1.5  # likewise for an earlier proposal's score
_DISTANCE_PENALTY_DB_PER_M = 15.0  # of a seed peak's strength, beyond `_BOX_MARGIN_M` from the box
_BOX_MARGIN_M = 0.4
_TANGENTIAL_SWEEP_COUNT = 5  # the latest sweeps, whose displacement gives the tangential velocity


class EncodedSweep(NamedTuple):
    """The peaks and proposals of one sweep, which ten windows share."""

    peaks: RadarPeaks
    proposals: SweepProposals


class TrackSummary(NamedTuple):
    """Track statistics over a window. Each field has one value per proposal."""

    speed_mps: Floats  # relative and radial, at the centre
    range_rate_mps: Floats  # fitted to the peak ranges only
    doppler_mps: Floats  # as measured, so possibly aliased
    doppler_residual_mps: Floats  # `doppler_mps - range_rate_mps`, modulo the Doppler period
    displacement_x_m: Floats  # over the window, in the radar frame
    displacement_y_m: Floats
    is_speed_resolved: Floats  # 1 if tracking unwrapped the Doppler, else 0
    detection_fraction: Floats  # of the sweeps that have a peak on the track
    past_score: Floats  # mean score of the earlier sweeps' proposals on the track
    peak_distance_m: Floats  # from the tracked peak to the proposal's box
    duplicate_score: Floats  # score of a higher-ranked proposal with the same peak or an overlapping box


def compute_descriptors(
    history: Sequence[EncodedSweep], times_s: Floats, proposals: SweepProposals, period_mps: float | None
) -> tuple[Floats, Floats]:
    """Return each proposal's per-sweep features and its track summary.

    The shapes are (proposals, 10, STEP_FEATURE_COUNT), newest sweep first, and (proposals, `TrackSummary`
    fields).
    """
    proposal_count = len(proposals.score)
    current_peaks = history[-1].peaks
    steps = np.zeros((proposal_count, WINDOW_SWEEPS, STEP_FEATURE_COUNT), np.float32)
    if not len(current_peaks.xyz_m):
        return steps, np.zeros((proposal_count, len(TrackSummary._fields)), np.float32)
    nonempty_indices = [index for index, sweep in enumerate(history) if len(sweep.peaks.xyz_m)]
    history = [history[index] for index in nonempty_indices]
    times_s = times_s[nonempty_indices]
    centres = to_complex_xy(proposals.centres_m)
    seed_indices, peak_distance_m = _select_seed_peaks(proposals, current_peaks)
    paths_m, speed_mps = track_proposals(
        [sweep.peaks for sweep in history], times_s, current_peaks.xyz_m[seed_indices], period_mps
    )
    path = to_complex_xy(paths_m)
    range_m, match_weights = np.zeros((2, *path.shape))
    path_mps = np.gradient(np.abs(path), times_s, axis=1) if len(nonempty_indices) > 1 else 0 * range_m
    for index, (peaks, sweep_proposals) in enumerate(history):
        peak_indices = peaks.find_nearest(path[:, index].real, path[:, index].imag)
        offset_m = (peaks.xy_m[peak_indices] - path[:, index]) * np.exp(-1j * np.angle(path[:, index]))
        match_weights[:, index] = np.exp(-0.5 * (np.abs(offset_m) / _PEAK_SIGMA_M) ** 2)
        range_m[:, index] = np.abs(peaks.xy_m[peak_indices])
        distance_m = np.abs(
            to_complex_xy(sweep_proposals.centres_m) - (centres + path[:, index] - path[:, -1])[:, None]
        )
        track_scores = sweep_proposals.score * np.exp(-0.5 * (distance_m / _CENTRE_SIGMA_M) ** 4)
        residual_mps = _compute_doppler_residual(
            peaks.doppler_mps[peak_indices], path_mps[:, index], period_mps
        )
        weights = match_weights[:, index]
        values = [  # the divisors bring each feature to about unit scale
            track_scores.max(axis=1),
            weights,
            weights * offset_m.real,  # radial
            weights * offset_m.imag,  # tangential
            weights * (peaks.contrast_db[peak_indices] / 10),
            weights * (peaks.strength_db[peak_indices] - current_peaks.strength_db[seed_indices]) / 10,
            weights * np.tanh(residual_mps),
            weights * np.abs(np.tanh(residual_mps)),
            np.tanh((path_mps[:, index] - path_mps[:, -1]) / 2),
            np.ones(proposal_count),  # 0 remains for a missing sweep
        ]
        steps[:, len(history) - 1 - index] = np.column_stack(values)

    range_rate_mps = _fit_range_rate(times_s, range_m, match_weights)
    doppler_mps = current_peaks.doppler_mps[seed_indices]
    radial_mps = np.where(np.isnan(speed_mps), range_rate_mps, speed_mps)
    displacement_m = path[:, -1] - path[:, 0]
    summary = TrackSummary(
        speed_mps=_project_to_centre(radial_mps, path, times_s, centres),
        range_rate_mps=range_rate_mps,
        doppler_mps=np.nan_to_num(doppler_mps),
        doppler_residual_mps=_compute_doppler_residual(doppler_mps, range_rate_mps, period_mps),
        displacement_x_m=displacement_m.real,
        displacement_y_m=displacement_m.imag,
        is_speed_resolved=np.isfinite(speed_mps) * 1.0,
        detection_fraction=match_weights.mean(axis=1),
        past_score=steps[:, 1:, 0].sum(axis=1) / max(len(nonempty_indices) - 1, 1),
        peak_distance_m=np.minimum(peak_distance_m, ASSOCIATION_RADIUS_M),
        duplicate_score=_compute_duplicate_score(proposals, seed_indices),
    )
    return steps, np.column_stack(summary).astype(np.float32)


def _compute_box_distances(proposals: SweepProposals, positions: ComplexXY) -> Floats:
    """Return the (proposals, positions) distances to each proposal's box, zero inside it."""
    length_m, width_m, _, sine, cosine = proposals.priors[:, 4:, None].transpose(1, 0, 2)
    local = (positions - to_complex_xy(proposals.centres_m)[:, None]) * np.exp(-1j * np.arctan2(sine, cosine))
    distance_m: Floats = np.hypot(
        (np.abs(local.real) - length_m / 2).clip(0), (np.abs(local.imag) - width_m / 2).clip(0)
    )
    return distance_m


def _select_seed_peaks(proposals: SweepProposals, peaks: RadarPeaks) -> tuple[Ints, Floats]:
    """Return the index of the strongest peak in or near each proposal's box, and its distance to the box.

    A vehicle reflects from its near side, metres from its centre, so the nearest peak would be a poor choice.
    """
    peak_distance_m = _compute_box_distances(proposals, peaks.xy_m)
    seed_indices = (
        peaks.strength_db - _DISTANCE_PENALTY_DB_PER_M * (peak_distance_m - _BOX_MARGIN_M).clip(0)
    ).argmax(axis=1)
    return seed_indices, peak_distance_m[np.arange(len(seed_indices)), seed_indices]


def _compute_duplicate_score(proposals: SweepProposals, seed_indices: Ints) -> Floats:
    """Return the (proposals,) values of `TrackSummary.duplicate_score`."""
    is_duplicate = (seed_indices[:, None] == seed_indices) | (
        _compute_box_distances(proposals, to_complex_xy(proposals.centres_m)).T == 0
    )
    duplicate_score: Floats = (np.tril(is_duplicate, -1) * proposals.score).max(axis=1)
    return duplicate_score


def _compute_doppler_residual(doppler_mps: Floats, speed_mps: Floats, period_mps: float | None) -> Floats:
    return np.nan_to_num(
        wrap_speed(doppler_mps - speed_mps, period_mps) if period_mps else doppler_mps - speed_mps
    )


def _fit_range_rate(times_s: Floats, range_m: Floats, weights: Floats) -> Floats:
    """Return the weighted least-squares slope in m/s of each row of (proposals, sweeps) `range_m`."""
    weights = weights + 1e-6
    centred_times_s = times_s - (weights @ times_s / weights.sum(axis=1))[:, None]
    range_rate_mps: Floats = (weights * centred_times_s * range_m).sum(axis=1) / (
        (weights * centred_times_s**2).sum(axis=1) + 1e-3
    )
    return range_rate_mps


def _project_to_centre(radial_mps: Floats, path: ComplexXY, times_s: Floats, centres: ComplexXY) -> Floats:
    """Convert the radial velocity at the peak to that at the box centre.

    At short range their lines of sight differ, so the peak's tangential velocity contributes.
    """
    first = max(len(times_s) - _TANGENTIAL_SWEEP_COUNT, 0)
    radial_direction = np.exp(1j * np.angle(path[:, -1]))
    tangential_mps = ((path[:, -1] - path[:, first]) / radial_direction).imag / max(
        -float(times_s[first]), 1e-3
    )
    speed_mps: Floats = (
        (radial_mps + 1j * tangential_mps) * radial_direction * np.exp(-1j * np.angle(centres))
    ).real
    return speed_mps
