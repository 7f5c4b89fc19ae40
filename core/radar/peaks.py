"""Peak extraction, which bounds the cost of tracking over ten sweeps of any size.

Clustering the peaks gives the baseline proposals, without a neural network.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dopplerlens.core.datasets.records import (
    RadarRecord,
    RadarSweep,
    ReturnQuality,
    compute_strength_db,
    select_strongest,
)
from dopplerlens.core.utils.arrays import ComplexXY, Floats, Ints

MAX_RANGE_M = 320.0
_MAX_PEAK_COUNT = 800
MAX_SPARSE_RETURN_COUNT = 2000  # a larger sweep is a thresholded tensor, with sidelobes and noise
_RANGE_STEP_M, _ANGLE_STEP_RAD = 0.462890625, np.pi / 180  # K-Radar's bin sizes
_SIDELOBE_DB = 17.0  # below the strongest cell at the same range
_FLOOR_MARGIN_DB = 2.0  # assumed level of the discarded cells below the weakest retained ones
_MIN_CONTRAST_DB = 1.5
_GRID_CELL_M = 0.6

_MIN_CENTRE_DISTANCE_M = 2.2


@dataclass(frozen=True, eq=False)
class RadarPeaks:
    """The local maxima of one sweep, in the radar frame."""

    radar_record: RadarRecord
    xyz_m: Floats
    strength_db: Floats
    contrast_db: Floats  # above the noise and sidelobes at its range
    doppler_mps: Floats  # relative, and wrapped if the radar's is; NaN where there is none
    row_indices: Ints | None = None  # in the sweep; None for a snapshot's peaks

    @cached_property
    def xy_m(self) -> ComplexXY:
        return to_complex_xy(self.xyz_m)

    @cached_property
    def radial_from_radar(self) -> ComplexXY:
        """The unit complex factor that rotates each peak's line of sight onto the real axis."""
        return np.asarray(self.xy_m.conj() / np.abs(self.xy_m))

    @cached_property
    def noise_fraction(self) -> Floats:
        return 10 ** (-self.contrast_db / 10)

    def find_nearest(self, x_m: Floats, y_m: Floats) -> Ints:
        """Return the index of the peak nearest to each ground-plane position, to within one grid cell."""
        corner_m, grid = self._nearest_peak_grid
        rows, columns = (
            np.minimum(np.maximum((coordinate_m - start_m) / _GRID_CELL_M, 0), size - 1).astype(np.intp)
            for coordinate_m, start_m, size in zip((x_m, y_m), corner_m.tolist(), grid.shape, strict=True)
        )
        peak_indices: Ints = grid.take(rows * grid.shape[1] + columns).astype(np.intp)
        return peak_indices

    @cached_property
    def _nearest_peak_grid(self) -> tuple[Floats, Ints]:
        import cv2

        corner_m = self.xyz_m[:, :2].min(axis=0)
        cells = tuple(((self.xyz_m[:, :2] - corner_m) / _GRID_CELL_M).astype(int).T)
        empty = np.ones([axis.max() + 1 for axis in cells], np.uint8)
        empty[cells] = 0
        labels = cv2.distanceTransformWithLabels(empty, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)[1]
        peak_by_label = np.zeros(int(labels.max()) + 1, np.int16)
        peak_by_label[labels[cells]] = np.arange(len(self.xyz_m))
        return corner_m, peak_by_label.take(labels.astype(np.intp))


def to_complex_xy(xyz_m: Floats) -> ComplexXY:
    return np.asarray(xyz_m[..., 0] + 1j * xyz_m[..., 1], np.complex64)


def extract_peaks(radar_record: RadarRecord, sweep: RadarSweep) -> tuple[RadarPeaks, Floats]:
    """Return the sweep's peaks, and every return's contrast in decibels."""
    x, y, z = axes = np.ascontiguousarray(sweep.xyz_m.T, np.float32)
    planar_range_m2, strength = x * x + y * y, compute_strength_db(sweep).astype(np.float32)
    range_m = np.sqrt(planar_range_m2 + z * z)
    usable = (planar_range_m2 > 1) & (range_m < MAX_RANGE_M) & (sweep.quality != ReturnQuality.INVALID.value)
    rows, contrast_db = np.flatnonzero(usable), np.zeros(len(x), np.float32)
    if len(rows) > MAX_SPARSE_RETURN_COUNT:
        peak_indices, xyz_m, contrast_db[rows] = _find_local_maxima(
            np.compress(usable, axes, axis=1), range_m[rows], strength[rows]
        )
        rows = rows[peak_indices]
    else:
        xyz_m, median_db = sweep.xyz_m[rows], np.median(strength[rows]) if len(rows) else 0
        contrast_db[rows] = np.clip(10 + (strength[rows] - median_db) / 2, 3, 25)
    top_indices = select_strongest(contrast_db[rows], _MAX_PEAK_COUNT)
    doppler_mps, rows = (
        sweep.radial_relative_mps if sweep.wrapped_mps is None else sweep.wrapped_mps,
        rows[top_indices],
    )
    values = (xyz_m[top_indices], strength[rows], contrast_db[rows], doppler_mps[rows])
    xyz_m, strength, peak_contrast_db, doppler_mps = (array.astype(np.float32) for array in values)
    return RadarPeaks(radar_record, xyz_m, strength, peak_contrast_db, doppler_mps, rows), contrast_db


def _find_local_maxima(xyz_m: Floats, range_m: Floats, strength: Floats) -> tuple[Ints, Floats, Floats]:
    """Return the peaks' row indices, their sub-bin positions, and every row's contrast in decibels."""
    x, y, z = xyz_m
    range_bin = np.rint(range_m / _RANGE_STEP_M).astype(np.int32)
    azimuth_bin = np.rint(np.arctan2(y, x) / _ANGLE_STEP_RAD).astype(np.int32)
    elevation_bin = np.rint(np.arcsin(z / range_m) / _ANGLE_STEP_RAD).astype(np.int32)
    azimuth_bin, elevation_bin = azimuth_bin - (azimuth_bin.min() - 1), elevation_bin - elevation_bin.min()
    floor_db = np.partition(strength[::8], len(strength) // 800)[len(strength) // 800] - _FLOOR_MARGIN_DB
    above_floor_db = np.maximum(strength - floor_db, 0)
    image = np.zeros(
        (range_bin.max() + 2, azimuth_bin.max() + 2), np.float32
    )  # the strongest of all elevations
    cube, cell = (
        np.zeros((image.size, elevation_bin.max() + 1), np.float32),
        range_bin * image.shape[1] + azimuth_bin,
    )
    np.maximum.at(image.ravel(), cell, above_floor_db)
    np.maximum.at(cube.ravel(), cell * cube.shape[1] + elevation_bin, above_floor_db)
    contrast_db = (
        above_floor_db - np.maximum(np.median(image, axis=1), image.max(axis=1) - _SIDELOBE_DB)[range_bin]
    )
    candidates = np.flatnonzero((above_floor_db == image.ravel()[cell]) & (contrast_db > _MIN_CONTRAST_DB))
    candidates = candidates[np.unique(cell[candidates], return_index=True)[1]]
    # Prefer neighbours at the same elevation, so that a tree does not suppress a pedestrian under it.
    neighbour_cells = cell[candidates] + np.multiply.outer([-1, 1], [image.shape[1], 1])[..., None]
    neighbour_db = cube[neighbour_cells, elevation_bin[candidates]]
    left_drop_db, right_drop_db = above_floor_db[candidates] - np.where(
        neighbour_db > 0, neighbour_db, image.ravel()[neighbour_cells]
    )
    is_peak = np.minimum(left_drop_db, right_drop_db).min(axis=0) >= 0
    range_offset, azimuth_offset = (
        (left_drop_db - right_drop_db) / np.maximum(2 * (left_drop_db + right_drop_db), 1e-3)
    )[:, is_peak]  # parabolic fit
    peak_indices = candidates[is_peak]
    xy_m = (x[peak_indices] + 1j * y[peak_indices]) * np.exp(1j * _ANGLE_STEP_RAD * azimuth_offset)
    range_scale = 1 + range_offset * _RANGE_STEP_M / range_m[peak_indices]
    return peak_indices, (np.array([xy_m.real, xy_m.imag, z[peak_indices]]) * range_scale).T, contrast_db


def cluster_centres(peaks: RadarPeaks, max_count: int) -> Floats:
    """Return up to `max_count` centres by descending contrast. Each is its cluster's top peak."""
    xy_m = peaks.xy_m
    is_unsuppressed, centre_indices = np.ones(len(xy_m), bool), list[int]()
    order: Ints = np.argsort(-peaks.contrast_db, kind="stable")
    for peak_index in order.tolist():
        if is_unsuppressed[peak_index] and len(centre_indices) < max_count:
            centre_indices.append(peak_index)
            is_unsuppressed &= np.abs(xy_m - xy_m[peak_index]) > _MIN_CENTRE_DISTANCE_M
    return peaks.xyz_m[centre_indices]
