"""A radar model's input for one sweep. It contains no pose, track or speed over ground."""

from typing import NamedTuple

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.records import (
    RadarRecord,
    RadarSweep,
    ReturnQuality,
    compute_strength_db,
    select_strongest,
)
from dopplerlens.core.radar.peaks import RadarPeaks, extract_peaks
from dopplerlens.core.utils.arrays import Floats

# Wider than the questions' region of interest, so that a rotated sweep still covers that region.
_MIN_XYZ_M, _MAX_XYZ_M = np.array([0, -24, -2]), np.array([78, 24, 7.6])


class SweepInput(NamedTuple):
    timestamp_us: int
    points: Floats  # (N, 5) float16: x, y, z, strength and contrast in decibels
    peaks: Floats  # (M, 6): the arrays of `RadarPeaks`, as columns

    @property
    def radar_peaks(self) -> RadarPeaks:
        placeholder_record = RadarRecord("", self.timestamp_us, "", np.eye(4), np.full(3, np.nan))
        return RadarPeaks(placeholder_record, self.peaks[:, :3], *np.ascontiguousarray(self.peaks[:, 3:].T))


def correct_inverted_mount(radar_record: RadarRecord, xyz_m: Floats) -> Floats:
    """Rotate `xyz_m` by 180 degrees about x if the radar is mounted upside down. Self-inverse."""
    return xyz_m if radar_record.world_from_radar[2, 2] > 0 else xyz_m * np.array([1, -1, -1], xyz_m.dtype)


def build_sweep_input(
    radar_record: RadarRecord,
    sweep: RadarSweep,
    max_points: int,
    precomputed_peaks: tuple[RadarPeaks, Floats] | None = None,
) -> SweepInput:
    """Return the peaks and the `max_points` points with the highest contrast over noise and sidelobes.

    `precomputed_peaks` is the result of `extract_peaks`, if the caller already has it.
    """
    if (xyz_m := correct_inverted_mount(radar_record, sweep.xyz_m)) is not sweep.xyz_m:
        sweep, precomputed_peaks = structs.replace(sweep, xyz_m=xyz_m), None
    radar_peaks, contrast_db = precomputed_peaks or extract_peaks(radar_record, sweep)
    inside = sweep.quality != ReturnQuality.INVALID.value
    for coordinates_m, min_m, max_m in zip(
        sweep.xyz_m.T, _MIN_XYZ_M.tolist(), _MAX_XYZ_M.tolist(), strict=True
    ):
        inside &= (coordinates_m > min_m) & (coordinates_m < max_m)
    rows = np.flatnonzero(inside)
    rows = rows[select_strongest(contrast_db[rows], max_points)]
    points = np.column_stack([sweep.xyz_m[rows], compute_strength_db(sweep)[rows], contrast_db[rows]])
    peaks = np.column_stack(
        [radar_peaks.xyz_m, radar_peaks.strength_db, radar_peaks.contrast_db, radar_peaks.doppler_mps]
    )
    return SweepInput(radar_record.timestamp_us, points.astype(np.float16), peaks.astype(np.float32))
