"""Road geometry: straights and bends, with a signalled junction on every urban straight.

A road position is a station (distance along the centre line) and an offset (to the left of it). Traffic keeps
to the right. A ground-plane point or vector is the complex number x + iy, so rotation is multiplication.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.utils.arrays import Bools, ColumnTable, Floats

Points = NDArray[np.complexfloating[Any, Any]]

LANE_WIDTH_M = 3.4
PARKING_WIDTH_M = 2.3
PAVEMENT_WIDTH_M = 4.2
KERB_HEIGHT_M = 0.13
SIDE_STREET_LENGTH_M = 60.0
# Distances from a junction's centre, along the main road.
SIDE_KERB_M = 3.8
CROSSWALK_M = SIDE_KERB_M + PAVEMENT_WIDTH_M / 2
STOP_LINE_M = 9.5

_STEP_M = 0.1  # between samples of the centre line


def project_onto(vectors: Points | complex, directions: Points | complex) -> Floats:
    """Return the component of each vector along a unit direction."""
    return np.asarray(vectors * np.conj(directions)).real


@dataclass(frozen=True, eq=False)
class Footprints(ColumnTable):
    """Oriented rectangles in the ground plane."""

    centre_m: Points
    forward: Points
    length_m: Floats
    width_m: Floats

    def sample_outline_points(self, rng: np.random.Generator) -> Points:
        """Sample a point just outside each rectangle, on the side right of `forward` (60%) or on an end."""
        outline = np.interp(
            rng.random(len(self.forward)), [0, 0.2, 0.8, 1], [-1 + 1j, -1 - 1j, 1 - 1j, 1 + 1j]
        )
        local_m = outline.real * (self.length_m / 2 + 0.05) + 1j * outline.imag * (self.width_m / 2 + 0.05)
        return np.asarray(self.centre_m + local_m * self.forward)

    def compute_occlusion(self, origin_m: complex, targets_m: Points) -> Bools:
        """Return an (N, M) mask of the rectangles that cross the segments from `origin_m` to M targets."""
        local_origin_m = ((origin_m - self.centre_m) / self.forward).astype(np.complex64)[:, None]
        local_segment_m = np.outer(
            self.forward.conj().astype(np.complex64), (targets_m - origin_m).astype(np.complex64)
        )
        half_x = self.length_m.astype(np.float32)[:, None] / 2
        half_y = self.width_m.astype(np.float32)[:, None] / 2
        # A segment misses a rectangle if either of the rectangle's axes, or its own normal, separates them.
        half_dx, half_dy = local_segment_m.real / 2, local_segment_m.imag / 2
        extent_x, extent_y = np.abs(half_dx), np.abs(half_dy)
        is_occluded: Bools = (
            (np.abs(local_origin_m.real + half_dx) < half_x + extent_x)
            & (np.abs(local_origin_m.imag + half_dy) < half_y + extent_y)
            & (
                np.abs(local_origin_m.real * half_dy - local_origin_m.imag * half_dx)
                < half_x * extent_y + half_y * extent_x
            )
        )
        return is_occluded


@dataclass(frozen=True, eq=False)
class Road:
    """A centre line sampled at `stations_m`, with the stations of its junctions."""

    lane_count: int  # in each direction
    stations_m: Floats
    centre_line_m: Points
    heading_rad: Floats
    curvature_per_m: Floats
    junctions_m: Floats

    @property
    def length_m(self) -> float:
        return float(self.stations_m[-1])

    @property
    def kerb_offset_m(self) -> float:
        return self.lane_count * LANE_WIDTH_M + PARKING_WIDTH_M

    def compute_tangent(self, station_m: Floats | float) -> Points:
        """Return the road's unit direction at each station."""
        return np.asarray(np.exp(1j * np.interp(station_m, self.stations_m, self.heading_rad)))

    def to_world(self, station_m: Floats | float, offset_m: Floats | float) -> Points:
        """Convert stations and offsets to world positions, extrapolating linearly past the road's ends."""
        overshoot_m = station_m - np.clip(station_m, 0, self.length_m)
        centre_m = np.interp(station_m, self.stations_m, self.centre_line_m)
        return np.asarray(centre_m + (overshoot_m + 1j * offset_m) * self.compute_tangent(station_m))

    def interpolate_curvature(self, station_m: Floats) -> Floats:
        return np.interp(station_m, self.stations_m, self.curvature_per_m)

    def compute_junction_distance_m(self, station_m: Floats | float) -> Floats:
        """Return the distance to the nearest junction's centre."""
        return np.asarray(np.abs(np.subtract.outer(station_m, self.junctions_m)).min(axis=-1, initial=np.inf))

    def list_blocks(self, margin_m: float) -> list[tuple[float, float]]:
        """Return the station intervals between junctions, ending `margin_m` from their centres."""
        starts = [0.0, *(self.junctions_m + margin_m)]
        ends = [*(self.junctions_m - margin_m), self.length_m]
        return list(zip(starts, ends, strict=True))


def plan_road(rng: np.random.Generator, min_length_m: float) -> Road:
    """Return an urban road of alternating straights and bends, at least `min_length_m` long."""
    curvature_segments: list[Floats] = []
    junctions_m: list[float] = []
    length_m = 0.0
    turn_sign = rng.choice([-1, 1])
    while length_m < min_length_m:
        straight_m, radius_m, angle_rad = rng.uniform([65, 48, 0.45], [115, 85, 0.9])
        junctions_m.append(length_m + straight_m / 2)
        curvature_segments.append(np.zeros(round(straight_m / _STEP_M)))
        curvature_segments.append(np.full(round(radius_m * angle_rad / _STEP_M), turn_sign / radius_m))
        length_m += straight_m + radius_m * angle_rad
        turn_sign = -turn_sign  # so that the road never intersects itself
    smoothing_kernel = np.hanning(round(16 / _STEP_M))
    curvature = np.convolve(
        np.concatenate(curvature_segments), smoothing_kernel / smoothing_kernel.sum(), mode="same"
    )
    layout = _integrate_curvature(rng, curvature)
    return Road(int(rng.integers(1, 3)), *layout, curvature, np.array(junctions_m))


def plan_open_road(rng: np.random.Generator, length_m: float, lane_count: int) -> Road:
    """Return a road of long, gentle bends without junctions."""
    phase_rad, wavelength_m, radius_m = rng.uniform(
        [0, 500, 250 * lane_count], [2 * np.pi, 900, 900 * lane_count]
    )
    curvature = np.sin(phase_rad + 2 * np.pi * np.arange(0, length_m, _STEP_M) / wavelength_m) / radius_m
    return Road(lane_count, *_integrate_curvature(rng, curvature), curvature, np.zeros(0))


def _integrate_curvature(rng: np.random.Generator, curvature: Floats) -> tuple[Floats, Points, Floats]:
    """Return the stations, the world positions and the headings of a line with `curvature` per metre."""
    heading_rad = rng.uniform(-np.pi, np.pi) + np.cumsum(curvature) * _STEP_M
    line_m = np.cumsum(np.exp(1j * (heading_rad - curvature * _STEP_M / 2))) * _STEP_M
    line_m += complex(100 - line_m.real.min(), 100 - line_m.imag.min())
    return np.arange(len(line_m)) * _STEP_M, line_m, heading_rad
