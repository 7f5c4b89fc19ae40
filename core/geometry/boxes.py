"""Oriented 3D boxes at one timestamp, in the world frame."""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations, product

import numpy as np

from dopplerlens.core.utils.arrays import Bools, Floats, Ints

_CORNER_SIGNS = np.array(list(product((1, -1), repeat=3)))
# Pairs of corner indices. The ends of an edge differ in one sign, and so their indices in one bit.
_EDGES = np.array([pair for pair in combinations(range(8), 2) if (pair[0] ^ pair[1]).bit_count() == 1])
_FOOTPRINT_EDGES = _EDGES[(_EDGES % 2 == 1).all(axis=1)]  # the four edges on the ground


@dataclass(frozen=True, eq=False)
class Boxes:
    timestamp_us: int
    tracks: list[str]
    categories: list[str]
    motion: Ints  # a `Motion` as annotated; unknown if the dataset has no such attribute
    mostly_hidden: Bools  # as annotated
    world_from_box: Floats  # (N, 4, 4); x forward, origin at the centre
    size_m: Floats  # (N, 3) length, width, height
    velocity_mps: Floats  # (N, 3) over ground; NaN where unknown
    relative_mps: Floats | None = None  # (N, 3) relative to the ego vehicle, in a scene without poses
    radar_visible: Bools | None = None  # as annotated; None if the dataset has no such flag

    def __len__(self) -> int:
        return len(self.tracks)

    @property
    def centres_m(self) -> Floats:
        return self.world_from_box[:, :3, 3]

    def extrapolate_to(self, timestamp_us: int) -> "Boxes":
        """Return the boxes extrapolated to `timestamp_us` at constant velocity."""
        world_from_box = self.world_from_box.copy()
        velocity_mps = self.velocity_mps if self.relative_mps is None else self.relative_mps
        world_from_box[:, :3, 3] += np.nan_to_num(velocity_mps) * (timestamp_us - self.timestamp_us) * 1e-6
        return replace(self, timestamp_us=timestamp_us, world_from_box=world_from_box)

    def compute_edges_m(self, *, footprint: bool = False) -> Floats:
        """Return the (M, 2, 3) endpoints of each box's 12 edges, or its 4 bottom edges if `footprint`."""
        offsets_m = _CORNER_SIGNS * self.size_m[:, None] / 2
        corners_m: Floats = (
            offsets_m @ self.world_from_box[:, :3, :3].transpose(0, 2, 1) + self.centres_m[:, None]
        )
        return corners_m[:, _FOOTPRINT_EDGES if footprint else _EDGES].reshape(-1, 2, 3)

    def compute_footprint_distances(self, points_m: Floats) -> Floats:
        """Return (N boxes, M points) signed distances to each footprint's sides; negative inside."""
        local_m = (points_m - self.centres_m[:, None]) @ self.world_from_box[:, :3, :2]
        outside_m: Floats = (np.abs(local_m) - self.size_m[:, None, :2] / 2).max(axis=2)
        return outside_m

    def compute_entry_distances(self, origin_m: Floats, rays: Floats, *, planar: bool = False) -> Floats:
        """Return the (N boxes, M rays) ray parameter at which each ray enters each box; inf for a miss.

        `planar` ignores height, for returns of a radar that does not measure elevation.
        """
        axes = self.world_from_box[:, :3, : 2 if planar else 3]
        half_size_m = self.size_m[:, None, : axes.shape[2]] / 2
        local_origin = (origin_m - self.centres_m)[:, None] @ axes
        local_direction = rays @ axes
        with np.errstate(divide="ignore", invalid="ignore"):
            to_lower_face = (-half_size_m - local_origin) / local_direction
            to_upper_face = (half_size_m - local_origin) / local_direction
        # Pairwise, since NumPy reduces a short last axis slowly.
        entry_distance = reduce(np.maximum, np.moveaxis(np.minimum(to_lower_face, to_upper_face), 2, 0))
        exit_distance = reduce(np.minimum, np.moveaxis(np.maximum(to_lower_face, to_upper_face), 2, 0))
        distances: Floats = np.where(
            (entry_distance > 0) & (entry_distance < exit_distance), entry_distance, np.inf
        )
        return distances


NO_BOXES = Boxes(
    0, [], [], np.zeros(0, int), np.zeros(0, bool), np.zeros((0, 4, 4)), np.zeros((0, 3)), np.zeros((0, 3))
)
