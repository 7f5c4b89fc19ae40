"""Dense labels: each mask carries its object's velocity to all its pixels, and the background is static."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.velocity import Motion, VelocityFrame, classify_motion, compute_radial_speed
from dopplerlens.core.masks.instances import Instance, find_instance_index
from dopplerlens.core.utils.arrays import Floats, Ints

Vector = tuple[float, float, float]
BACKGROUND_INDEX = -1
_MAX_BACKGROUND_DEPTH_M = 30.0  # assumed above the road; it only sets the direction from the radar
_ASSUMED_CAMERA_HEIGHT_M = 1.5
_NEAR_OBJECT_FRACTION = 0.5  # of the background pixels, which lie around objects and teach their outlines
_SURROUNDINGS_SCALE = 1.8  # of an object's bounds


class MaskLabel(Struct, frozen=True, eq=False):
    instance: Instance
    track: str | None = None  # None if no track was associated, which leaves the rest unknown
    range_m: float | None = None  # horizontal, from the camera to the nearest surface
    velocity_mps: Vector | None = None  # over ground, in the camera's axes


class PixelLabels(NamedTuple):
    """Labels at sampled pixels. An unknown value is NaN."""

    uv: Floats  # (N, 2)
    object_indices: Ints  # into `DenseLabels.objects`, or `BACKGROUND_INDEX`
    depth_m: Floats
    velocity_mps: Floats  # (N, 3) over ground, in the camera's axes
    radial_ground_mps: Floats
    radial_relative_mps: Floats
    motion: Ints  # a `Motion`

    def get_radial_mps(self, target: VelocityFrame) -> Floats:
        return self.radial_ground_mps if target == "ground" else self.radial_relative_mps


class DenseLabels(Struct, frozen=True, eq=False):
    """The dense labels of one image. Positions and velocities are in the camera's frame."""

    objects: tuple[MaskLabel, ...]
    # Boxes (left, top, right, bottom) around moving returns that no mask explains. They are not background.
    unknown_regions_px: tuple[tuple[float, float, float, float], ...]
    sensor_position_m: Vector  # the origin of the line of sight
    sensor_velocity_mps: Vector

    def sample_pixels(
        self, camera: Camera, rng: np.random.Generator, object_count: int, background_count: int
    ) -> PixelLabels:
        """Return `object_count` pixels, equally many per mask, and up to `background_count` others."""
        indices = np.zeros(0, int)
        if self.objects:
            indices = np.sort(np.resize(rng.permutation(len(self.objects)), object_count))
        uv = []
        for index, pixel_count in zip(*np.unique(indices, return_counts=True), strict=True):
            uv.append(self.objects[index].instance.sample_pixels(rng, pixel_count))
        background_uv = self._sample_background(camera, rng, background_count)
        indices = np.append(indices, np.full(len(background_uv), BACKGROUND_INDEX))
        return self.label_pixels(camera, np.concatenate([*uv, background_uv]), indices)

    def resample_pixels(
        self, camera: Camera, uv: Floats, motion: Ints, rng: np.random.Generator
    ) -> tuple[Ints, PixelLabels]:
        """Move radar labels at `uv` within what they lie on, and return their indices and new labels.

        A label on a mask of the same `motion` moves within it. Half of the stationary labels beside all masks
        move anywhere on the background, so that a pixel's row does not give its class away.
        """
        background_uv = list(self._sample_background(camera, rng, len(uv)))
        instances = [label.instance for label in self.objects]
        rows = []
        for index, (pixel, label_motion) in enumerate(zip(uv, motion, strict=True)):
            if (object_index := find_instance_index(instances, *pixel)) is not None:
                rows.append((index, object_index, *instances[object_index].sample_pixels(rng, 1)[0]))
            elif label_motion == Motion.STATIONARY and background_uv and rng.random() < 0.5:
                rows.append((index, BACKGROUND_INDEX, *background_uv.pop(rng.integers(len(background_uv)))))
        table = np.array(rows).reshape(-1, 4)
        indices, object_indices = table[:, :2].astype(int).T
        labels = self.label_pixels(camera, table[:, 2:], object_indices)
        is_moved = (labels.motion == motion[indices]) & (labels.motion != Motion.UNKNOWN)
        return indices[is_moved], PixelLabels(*(column[is_moved] for column in labels))

    def label_pixels(self, camera: Camera, uv: Floats, object_indices: Ints) -> PixelLabels:
        """Return the labels of the pixels `uv`, each along its own line of sight."""
        rays = camera.compute_rays(uv) if len(uv) else np.zeros((0, 3))
        ranges_m = np.array([*(label.range_m for label in self.objects), None], float)[object_indices]
        velocity_mps = np.array([*(label.velocity_mps or [np.nan] * 3 for label in self.objects), [0.0] * 3])
        velocity_mps = velocity_mps[object_indices]
        depth_m = ranges_m / np.hypot(rays[:, 0], 1)
        road_depth_m = _ASSUMED_CAMERA_HEIGHT_M / rays[:, 1].clip(
            min=_ASSUMED_CAMERA_HEIGHT_M / _MAX_BACKGROUND_DEPTH_M
        )
        offset_m = rays * np.where(np.isnan(depth_m), road_depth_m, depth_m)[:, None] - self.sensor_position_m
        motion = classify_motion(np.linalg.norm(velocity_mps, axis=1))
        return PixelLabels(
            uv,
            object_indices,
            depth_m,
            velocity_mps,
            compute_radial_speed(offset_m, velocity_mps),
            compute_radial_speed(offset_m, velocity_mps - self.sensor_velocity_mps),
            np.where(np.isnan(velocity_mps[:, 0]), Motion.UNKNOWN, motion),
        )

    def _sample_background(self, camera: Camera, rng: np.random.Generator, count: int) -> Floats:
        size_px = np.array([camera.width, camera.height])
        uv: Floats = rng.random((count, 2)) * size_px
        if self.objects:
            near_count = int(count * _NEAR_OBJECT_FRACTION)
            bounds_px = rng.choice([label.instance.bounds_px for label in self.objects], near_count)
            offsets_px = (rng.random((near_count, 2)) - 0.5) * (bounds_px[:, 2:] - bounds_px[:, :2])
            uv[:near_count] = (bounds_px[:, :2] + bounds_px[:, 2:]) / 2 + _SURROUNDINGS_SCALE * offsets_px
        is_background = ((uv >= 0) & (uv < size_px)).all(axis=1)
        for label in self.objects:
            is_background &= ~label.instance.contains_pixels(uv)
        for region_px in self.unknown_regions_px:
            is_background &= ~((uv >= region_px[:2]) & (uv <= region_px[2:])).all(axis=1)
        return uv[is_background]
