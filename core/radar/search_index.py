"""Detections sorted for search by time and position, and each one's clutter and shadowing."""

from math import atan2, exp, floor, pi, sqrt
from typing import Any, NamedTuple

import numpy as np

from dopplerlens.core.radar.detections import Detections
from dopplerlens.core.radar.kalman import compile_kernel
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

CELL_M, GRID_SIZE = 4.0, 32  # the grid repeats every 128 m
CLUTTER_SPAN_MPS = 6.0  # the Doppler spread of moving clutter, and of an object's outliers

_MAP_SIZE, _MAP_HALF_WINDOW_S = 256, 0.75
# Channels of the clutter map. Moving clutter is counted over a wide area, so that an object's own returns
# are a small part of it.
_STATIC, _MOVING, _MOVING_WIDE = range(3)
_MAP_CELLS_M = (1.0, 1.0, 4.0)  # by channel
_STATIC_PRIOR_COUNT, _MOVING_PRIOR_COUNT = 2.0, 0.2  # added to the count in 3 x 3 cells of 1 m

_BEARING_BIN_COUNT = 720
_SHADOW_HALF_WIDTH_M, _MAX_SHADOW_RAD, _SHADOW_GAP_M = 1.0, 0.1, 2.0


class SearchIndex(NamedTuple):
    """Detections sorted by step and grid cell."""

    detections: Detections
    cell_starts: Ints  # the first detection of each cell of each step
    times_s: Floats  # of each step
    period_mps: float  # 0 if the Doppler does not wrap
    # If a fragment must resemble its seed, space for the current seed's height and strength. Otherwise empty.
    seed_features: Floats


@compile_kernel
def compute_normal_pdf(residual: float, variance: float) -> float:
    return exp(-0.5 * residual**2 / variance) / sqrt(2 * pi * variance)


@compile_kernel
def get_cell(step: int, row: int, column: int) -> int:
    return (step * GRID_SIZE + row % GRID_SIZE) * GRID_SIZE + column % GRID_SIZE


@compile_kernel
def sort_into_cells(detections: Detections, step_count: int) -> tuple[Ints, Ints]:
    """Return the order that sorts `detections` by step and cell, and `SearchIndex.cell_starts`."""
    cells, starts = np.empty(len(detections), np.int64), np.zeros(step_count * GRID_SIZE**2 + 2, np.int32)
    for index in range(len(detections)):
        detection = detections[index]
        cells[index] = get_cell(
            int(detection.step), floor(detection.x_m / CELL_M), floor(detection.y_m / CELL_M)
        )
        starts[cells[index] + 2] += 1
    for cell in range(1, len(starts)):
        starts[cell] += starts[cell - 1]
    order = np.empty(len(detections), np.int64)
    for index in range(len(detections)):
        order[starts[cells[index] + 1]] = index
        starts[cells[index] + 1] += 1
    return order, starts


@compile_kernel
def _add_to_map(counts: Ints, detection: Any, increment: int) -> None:
    for channel in range(int(detection.is_moving), 3 if detection.is_moving else 1):
        row, column = (
            floor(detection.x_m / _MAP_CELLS_M[channel]),
            floor(detection.y_m / _MAP_CELLS_M[channel]),
        )
        counts[channel, row % _MAP_SIZE, column % _MAP_SIZE] += increment


@compile_kernel
def _count_neighbors(counts: Ints, detection: Any, channel: int) -> int:
    """Return the number of other detections of `channel` in the 3 x 3 cells around `detection`."""
    row, column = floor(detection.x_m / _MAP_CELLS_M[channel]), floor(detection.y_m / _MAP_CELLS_M[channel])
    count = -int(detection.is_moving == (channel != _STATIC))
    for other_row in range(row - 1, row + 2):
        for other_column in range(column - 1, column + 2):
            count += counts[channel, other_row % _MAP_SIZE, other_column % _MAP_SIZE]
    return count


@compile_kernel
def measure_clutter(index: SearchIndex) -> None:
    """Set each detection's neighbour counts, and its `clutter` in returns per step, square metre and m/s."""
    detections, times_s = index.detections, index.times_s
    counts, span_mps = np.zeros((3, _MAP_SIZE, _MAP_SIZE), np.int32), index.period_mps or CLUTTER_SPAN_MPS
    start = stop = 0  # the detections in the map
    for position in range(len(detections)):
        detection = detections[position]
        time_s = times_s[detection.step]
        while stop < len(detections) and times_s[detections[stop].step] <= time_s + _MAP_HALF_WINDOW_S:
            _add_to_map(counts, detections[stop], 1)
            stop += 1
        while times_s[detections[start].step] < time_s - _MAP_HALF_WINDOW_S:
            _add_to_map(counts, detections[start], -1)
            start += 1
        detection.static_count = _count_neighbors(counts, detection, _STATIC)
        if detection.is_moving:
            detection.moving_count = _count_neighbors(counts, detection, _MOVING)
        static_pdf = compute_normal_pdf(float(detection.radial_mps), float(detection.radial_std_mps) ** 2)
        if detection.is_blind_if_static:
            static_pdf = 1 / span_mps
        moving_count = _count_neighbors(counts, detection, _MOVING_WIDE) / _MAP_CELLS_M[_MOVING_WIDE] ** 2
        intensity = (detection.static_count + _STATIC_PRIOR_COUNT) * static_pdf
        intensity += (moving_count + _MOVING_PRIOR_COUNT) / span_mps
        detection.clutter = intensity / (9 * (detections[stop - 1].step - detections[start].step + 1))


@compile_kernel
def find_shadowed(index: SearchIndex) -> Bools:
    """Return the mask of the detections behind one of another track, or of none, in the same step."""
    detections, bins_per_rad = index.detections, _BEARING_BIN_COUNT / (2 * pi)
    is_shadowed, bins = np.zeros(len(detections), np.bool_), np.empty(len(detections), np.int64)
    nearest_m, nearest_track = np.empty(_BEARING_BIN_COUNT), np.empty(_BEARING_BIN_COUNT, np.int64)
    for step in range(len(index.times_s)):
        start, stop = index.cell_starts[step * GRID_SIZE**2], index.cell_starts[(step + 1) * GRID_SIZE**2]
        for column in range(_BEARING_BIN_COUNT):
            nearest_m[column] = np.inf
        for position in range(start, stop):
            detection = detections[position]
            bins[position] = floor(atan2(detection.sight_y, detection.sight_x) * bins_per_rad)
            half_width = int(min(_SHADOW_HALF_WIDTH_M / detection.range_m, _MAX_SHADOW_RAD) * bins_per_rad)
            for bearing in range(bins[position] - half_width, bins[position] + half_width + 1):
                column = bearing % _BEARING_BIN_COUNT
                if detection.range_m < nearest_m[column]:
                    nearest_m[column], nearest_track[column] = detection.range_m, detection.track
        for position in range(start, stop):
            detection, column = detections[position], bins[position] % _BEARING_BIN_COUNT
            is_behind = nearest_m[column] < detection.range_m - _SHADOW_GAP_M
            is_shadowed[position] = is_behind and nearest_track[column] != detection.track
    return is_shadowed
