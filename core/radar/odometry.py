"""A radar's path from its own peaks, for sweeps without poses whose Doppler may wrap.

The displacement of the peaks gives the yaw rate and a coarse speed, and the Doppler that most of them share
refines the speed. The radar is assumed to face the direction of travel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.datasets.records import WINDOW_SWEEPS, select_strongest
from dopplerlens.core.geometry.poses import to_xyz
from dopplerlens.core.geometry.velocity import wrap_speed
from dopplerlens.core.radar.detections import BLIND_WIDTH_MPS
from dopplerlens.core.radar.peaks import RadarPeaks
from dopplerlens.core.utils.arrays import ComplexXY, Floats

_MAX_SPEED_MPS = 44.0
_PEAK_COUNT, _MATCHED_SWEEP_COUNT = 48, 4
_RANGE_STD_M, _POSITION_STD_M = 0.2, 1.5  # of a static peak between sweeps
_DOPPLER_STD_MPS, _NOISE_STD_MPS = 0.12, 0.45  # the base standard deviation, and the most that noise adds
_OUTLIER_DENSITY = 0.1  # per m/s, relative to the static peaks
_COARSE_YAW_RATES_RADPS = np.linspace(-0.45, 0.45, 7, dtype=np.float32)
_YAW_OFFSETS_RADPS = np.linspace(-0.1, 0.1, 21, dtype=np.float32)
_FINE_POSITION_STD_M = 0.5
_TURN_PENALTY_S = 10.0  # in matched peaks per rad/s, so that a few peaks do not imply a turn
_MIN_REFINING_COUNT = 3  # fewer peaks may all belong to one moving object
_SEARCH_OFFSETS_MPS = np.linspace(-1, 1, 41, dtype=np.float32)
_STATIC_TOLERANCE_MPS, _MIN_STATIC_COUNT = 0.375, 8


class RadarPath(NamedTuple):
    """A radar's planar motion, in its frame at the last of `time_s`."""

    time_s: Floats
    position_m: ComplexXY
    yaw_rad: Floats
    speed_mps: Floats  # along its x axis; NaN where positions and Doppler contradict each other

    def sample_motion(self, times_s: Floats) -> tuple[Floats, Floats]:
        """Return the radar's (N, 4, 4) poses and (N, 3) velocities at `times_s`."""
        position_m, yaw_rad, speed_mps = (np.interp(times_s, self.time_s, values) for values in self[1:])
        forward = np.asarray(np.exp(1j * yaw_rad), complex)
        poses = np.tile(np.eye(4), (len(times_s), 1, 1))
        poses[:, :3, 0], poses[:, :3, 1] = to_xyz(forward), to_xyz(1j * forward)
        poses[:, :3, 3] = to_xyz(np.asarray(position_m, complex))
        return poses, to_xyz(forward * speed_mps)


def estimate_radar_path(
    history: Sequence[RadarPeaks], times_s: Floats, period_mps: float | None
) -> RadarPath:
    """Return the path over the sweeps of `history`, none of which may be empty."""
    speeds_mps, yaw_rates_radps = np.zeros((2, len(history)))
    for stop in range(len(history), 0, -WINDOW_SWEEPS):
        start = max(stop - WINDOW_SWEEPS, 0)
        matched = slice(start, min(start + WINDOW_SWEEPS, len(history)))
        peaks, ages_s = history[matched], times_s[matched][-1] - times_s[matched]
        recent = slice(-_MATCHED_SWEEP_COUNT - 1, None)
        speed_mps, yaw_radps = _match_displacements(
            peaks[recent], ages_s[recent], np.arange(_MAX_SPEED_MPS), _COARSE_YAW_RATES_RADPS, _POSITION_STD_M
        )
        for index in range(stop - 1, start - 1, -1):
            speeds_mps[index] = speed_mps = _refine_speed(history[index], speed_mps, period_mps)
        mean_mps = speeds_mps[start:stop].mean(keepdims=True)
        _, yaw_rates_radps[start:stop] = _match_displacements(
            peaks, ages_s, mean_mps, yaw_radps + _YAW_OFFSETS_RADPS, _FINE_POSITION_STD_M
        )
        if period_mps and _is_doppler_inconsistent(history[stop - 1], speeds_mps[stop - 1], period_mps):
            speeds_mps[start:stop] = np.nan  # as with wrong timestamps
    yaw_rad = integrate_to_last(times_s, yaw_rates_radps)
    position_m = integrate_to_last(times_s, np.nan_to_num(speeds_mps) * np.exp(1j * yaw_rad))
    return RadarPath(times_s, position_m, yaw_rad, speeds_mps)


def _match_displacements(
    history: Sequence[RadarPeaks],
    ages_s: Floats,
    speeds_mps: Floats,
    yaw_rates_radps: Floats,
    position_std_m: float,
) -> tuple[float, float]:
    """Return the speed and yaw rate at which the last sweep's peaks best match those of the earlier ones."""
    speed_mps, yaw_radps = (
        grid.astype(np.float32).reshape(-1, 1) for grid in np.meshgrid(speeds_mps, yaw_rates_radps)
    )
    latest_m = history[-1].xy_m[select_strongest(history[-1].contrast_db, _PEAK_COUNT)]
    match_scores = -_TURN_PENALTY_S * np.abs(yaw_radps[:, 0])
    for peaks, age_s in zip(history[:-1], ages_s.tolist(), strict=False):
        half_turn = np.exp(0.5j * yaw_radps * age_s)
        predicted_m = (latest_m * half_turn + speed_mps * age_s) * half_turn
        matched_m = peaks.xy_m[peaks.find_nearest(predicted_m.real, predicted_m.imag)]
        squared_distance = ((abs(matched_m) - abs(predicted_m)) / _RANGE_STD_M) ** 2
        squared_distance += (abs(matched_m - predicted_m) / position_std_m) ** 2
        match_scores += np.exp(-0.5 * np.minimum(squared_distance, 40)).sum(axis=1)
    return float(speed_mps[match_scores.argmax(), 0]), float(yaw_radps[match_scores.argmax(), 0])


def _compute_residuals(peaks: RadarPeaks, speeds_mps: Floats, period_mps: float | None) -> Floats:
    """Return the (speeds, peaks) differences between the Doppler and that of a static point."""
    residuals_mps: Floats = peaks.doppler_mps + speeds_mps[:, None] * peaks.radial_from_radar.real
    return wrap_speed(residuals_mps, period_mps) if period_mps else residuals_mps


def _refine_speed(peaks: RadarPeaks, speed_mps: float, period_mps: float | None) -> float:
    """Return the speed within 1 m/s of `speed_mps` at which the Doppler of `peaks` is most likely."""
    if np.isfinite(peaks.doppler_mps).sum() < _MIN_REFINING_COUNT:
        return speed_mps
    candidates_mps = np.float32(speed_mps) + _SEARCH_OFFSETS_MPS
    std_mps = _DOPPLER_STD_MPS + _NOISE_STD_MPS * peaks.noise_fraction
    normalised = np.nan_to_num(_compute_residuals(peaks, candidates_mps, period_mps) / std_mps, nan=9)
    density = np.exp(-0.5 * np.minimum(normalised**2, 40)) / (np.sqrt(2 * np.pi) * std_mps) + _OUTLIER_DENSITY
    if period_mps:
        sensor_radial_mps = wrap_speed(candidates_mps[:, None] * peaks.radial_from_radar.real, period_mps)
        density += (np.abs(sensor_radial_mps) < BLIND_WIDTH_MPS / 4) / period_mps
    return float(candidates_mps[(np.log(density) @ peaks.contrast_db).argmax()])


def _is_doppler_inconsistent(peaks: RadarPeaks, speed_mps: float, period_mps: float) -> bool:
    """Return whether another speed explains the Doppler of over four times as many peaks as `speed_mps`."""
    if abs(speed_mps) < BLIND_WIDTH_MPS:
        return False
    residuals_mps = _compute_residuals(peaks, np.r_[speed_mps, :_MAX_SPEED_MPS:0.25], period_mps)
    strongest = select_strongest(peaks.contrast_db, _PEAK_COUNT)
    static_counts = (np.abs(residuals_mps[:, strongest]) < _STATIC_TOLERANCE_MPS).sum(axis=1)
    return bool(static_counts.max() >= _MIN_STATIC_COUNT and static_counts[0] < static_counts.max() / 4)


def integrate_to_last(times_s: Floats, rates: NDArray[Any]) -> NDArray[Any]:
    """Return the integral of `rates` along their last axis at each of `times_s`, being zero at the last."""
    steps = np.diff(times_s) * (rates[..., 1:] + rates[..., :-1]) / 2
    totals = np.cumulative_sum(steps, axis=-1, include_initial=True)
    return np.asarray(totals - totals[..., -1:])
