"""Camera rendering: adaptive ray tracing, then glare, precipitation and sensor noise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.simulator.scenery.raycasting import RaycastScene, SceneBuilder
from dopplerlens.core.simulator.sensors.shading import Shader
from dopplerlens.core.simulator.world.drive import SimulatedDrive
from dopplerlens.core.utils.arrays import Bools, Floats, Image, Ints

_PARTICLE_CELL_M = np.array([24.0, 24.0, 7.0])  # the same particles repeat in every cell of this size
_SUBPIXEL_BITS = 3  # fractional bits of OpenCV's drawing coordinates

# Takes the (N,) u and v of pixels, and returns what `_trace_pixels` does.
_Tracer = Callable[[Floats, Floats], tuple[Floats, Floats, Ints]]

# Small enough to stay in the processor's cache, and for `cv2.remap`, which needs a width below 32,767.
_RAY_BATCH_SIZE = 16_000
_DETAIL_CONTRAST = 0.06  # above which a pixel is traced instead of interpolated
_EDGE_CONTRAST = 0.1  # above which an edge is anti-aliased
_EDGE_SAMPLES_PX = ((-0.36, -0.3), (0.36, 0.3))  # (u, v) offsets of the anti-aliasing rays

_BASELINE_M = 0.12  # between the stereo camera's eyes
_DOWNSCALE_FACTOR = 2


def draw_precipitation(
    image: Image,
    distance_m: Floats,
    drive: SimulatedDrive,
    camera: Camera,
    world_from_camera: Floats,
    time_s: float,
) -> None:
    """Draw motion-blurred rain or snow onto `image`, where a particle is nearer than `distance_m`."""
    weather = drive.weather
    particle_count = weather.raindrop_count + weather.snowflake_count
    if not particle_count:
        return
    fall_mps, size_m, opacity, exposure_s = (
        (8, 0.003, 0.3, 0.025) if weather.raindrop_count else (1.2, 0.011, 0.8, 0.006)
    )
    rng = drive.key.create_rng("precipitation")
    ego = drive.get_ego_state(time_s)
    velocity_mps = rng.normal([0.8, 0.4, -fall_mps], 0.25, (particle_count, 3))
    position_m = rng.random((particle_count, 3)) * _PARTICLE_CELL_M + velocity_mps * time_s
    cell_centre_m = 10 * world_from_camera[:3, 2] + [0, 0, 2]
    from_camera_m = (
        (position_m - world_from_camera[:3, 3] - cell_centre_m + _PARTICLE_CELL_M / 2) % _PARTICLE_CELL_M
        - _PARTICLE_CELL_M / 2
        + cell_centre_m
    )
    blur_m = (velocity_mps - ego.speed_mps * ego.world_from_ego[:3, 0]) * exposure_s
    starts_m = from_camera_m @ world_from_camera[:3, :3]
    ends_m = (from_camera_m - blur_m) @ world_from_camera[:3, :3]
    starts_uv = camera.project_points(starts_m)
    ends_uv = camera.project_points(ends_m)

    visible_indices = np.flatnonzero(camera.is_in_image(starts_uv, starts_m[:, 2]))
    u, v = starts_uv[visible_indices].astype(int).T
    visible_indices = visible_indices[np.linalg.norm(starts_m[visible_indices], axis=1) < distance_m[v, u]]
    visible_indices = visible_indices[np.argsort(-starts_m[visible_indices, 2])]
    widths_px = size_m * camera.intrinsics[0, 0] / starts_m[visible_indices, 2]
    streaks = (
        np.stack([starts_uv[visible_indices], ends_uv[visible_indices]], axis=1) * 2**_SUBPIXEL_BITS
    ).astype(int)
    coverage = np.zeros(image.shape[:2], np.uint8)
    for (start_uv, end_uv), width_px in zip(streaks.tolist(), widths_px.tolist(), strict=True):
        strength = 255 * opacity * min(width_px**0.5, 1)
        cv2.line(
            coverage, start_uv, end_uv, (strength,), max(1, round(width_px)), cv2.LINE_AA, _SUBPIXEL_BITS
        )
    overlay = cv2.cvtColor(cv2.GaussianBlur(coverage, (3, 3), 0.6), cv2.COLOR_GRAY2RGB)
    cv2.add(image, cv2.multiply(255 - image, overlay, scale=1 / 255), dst=image)


def capture_image(
    drive: SimulatedDrive, scene: RaycastScene, camera: Camera, world_from_camera: Floats, time_s: float
) -> Image:
    """Return the rendered image with sensor noise."""
    image = render_image(drive, scene, camera, world_from_camera, time_s)[0]
    noise_amplitude = 4 if drive.weather.is_night else 2
    noise = drive.key.create_rng("grain", round(time_s * 1e6)).integers(
        0, 2 * noise_amplitude + 1, image.shape[:2], np.uint8
    )
    return np.asarray(
        cv2.addWeighted(image, 1, cv2.cvtColor(noise, cv2.COLOR_GRAY2RGB), 1, -noise_amplitude), np.uint8
    )


def render_image(
    drive: SimulatedDrive, scene: RaycastScene, camera: Camera, world_from_camera: Floats, time_s: float
) -> tuple[Image, Floats]:
    """Return the image without sensor noise, and each pixel's hit distance."""
    shader = Shader(drive, scene, time_s, pixel_rad=float(1 / camera.intrinsics[0, 0]))
    direction_from_pixel = (world_from_camera[:3, :3] @ np.linalg.inv(camera.intrinsics)).astype(np.float32)
    linear_image, distance_m = _trace_adaptively(
        partial(_trace_pixels, shader, direction_from_pixel), camera.height, camera.width
    )
    if drive.weather.headlights:
        linear_image += _compute_glare(linear_image)
    image = _apply_tone_mapping(linear_image)
    draw_precipitation(image, distance_m, drive, camera, world_from_camera, time_s)
    return image, distance_m


def _trace_adaptively(trace_pixels: _Tracer, height: int, width: int) -> tuple[Floats, Floats]:
    """Return linear colours and hit distances.

    Every second pixel of every second row is traced. The others are traced where their neighbours differ and
    interpolated elsewhere. Object edges get two more rays for anti-aliasing.
    """
    lattice_shape = (height // 2 + 1, width // 2 + 1)
    lattice_v, lattice_u = 2 * np.indices(lattice_shape, np.float32).reshape(2, -1)
    lattice_colours, *other_channels = trace_pixels(lattice_u, lattice_v)
    lattice_colours = lattice_colours.reshape(*lattice_shape, 3)
    linear_image = cv2.warpAffine(lattice_colours, np.array([[2.0, 0, 0], [0, 2, 0]]), (width, height))
    distance_m, triangle = (
        _upsample_nearest(values.reshape(lattice_shape), height, width) for values in other_channels
    )

    # The range of each colour over the four lattice points around a pixel.
    local_contrast = cv2.morphologyEx(
        np.sqrt(lattice_colours), cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8), anchor=(0, 0)
    )
    needs_ray = _upsample_nearest(
        np.maximum.reduce(cv2.split(local_contrast)) > _DETAIL_CONTRAST, height, width
    )
    needs_ray[::2, ::2] = False
    v, u = np.nonzero(needs_ray)
    linear_image[v, u], distance_m[v, u], triangle[v, u] = trace_pixels(
        u.astype(np.float32), v.astype(np.float32)
    )

    v, u = np.nonzero(_detect_edges(np.sqrt(linear_image[..., 1]), triangle))
    u_offsets_px, v_offsets_px = np.array(_EDGE_SAMPLES_PX).T
    extra_samples = trace_pixels(
        np.add.outer(u, u_offsets_px).astype(np.float32).ravel(),
        np.add.outer(v, v_offsets_px).astype(np.float32).ravel(),
    )[0]
    linear_image[v, u] = (
        linear_image[v, u]
        + sum(extra_samples[sample_index :: len(u_offsets_px)] for sample_index in range(len(u_offsets_px)))
    ) / (1 + len(u_offsets_px))
    return np.asarray(linear_image, np.float32), distance_m


def _upsample_nearest(values: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    return values.repeat(2, axis=1).repeat(2, axis=0)[:height, :width]


def _trace_pixels(
    shader: Shader, direction_from_pixel: Floats, u: Floats, v: Floats
) -> tuple[Floats, Floats, Ints]:
    """Return (N, 3) colours, distances and triangles."""
    colour = np.empty((len(u), 3), np.float32)
    distance_m = np.empty(len(u), np.float32)
    triangle = np.empty(len(u), np.int32)
    direction_per_u, direction_per_v, origin_direction = direction_from_pixel.T[:, :, None]
    for start in range(0, len(u), _RAY_BATCH_SIZE):
        batch = slice(start, start + _RAY_BATCH_SIZE)
        directions = direction_per_u * u[batch] + direction_per_v * v[batch] + origin_direction
        directions /= np.sqrt(np.square(directions).sum(axis=0))
        colour.T[:, batch], distance_m[batch], triangle[batch] = shader.trace_primary_rays(directions)
    return np.maximum(colour, 0, out=colour), distance_m, triangle


def _detect_edges(brightness: Floats, triangle: Ints) -> Bools:
    """Return a mask of the pixels on either side of a brightness step between two triangles."""
    is_edge = np.zeros(brightness.shape, bool)
    for before, after in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
        is_step = np.abs(brightness[before] - brightness[after]) > _EDGE_CONTRAST
        is_step &= triangle[before] != triangle[after]
        is_edge[before] |= is_step
        is_edge[after] |= is_step
    return is_edge


def _compute_glare(linear_image: Floats) -> Floats:
    """Return the halo of the pixels that are near saturation, to be added to `linear_image`."""
    height, width = linear_image.shape[:2]
    excess_brightness = np.maximum(
        cv2.resize(linear_image, (320, 180), interpolation=cv2.INTER_AREA) - 0.9, 0
    )
    halo = 0.3 * cv2.GaussianBlur(excess_brightness, (0, 0), 1.5) + 0.3 * cv2.GaussianBlur(
        excess_brightness, (0, 0), 6
    )
    return np.asarray(cv2.resize(halo, (width, height)))


def _apply_tone_mapping(linear_image: Floats) -> Image:
    """Compress the highlights and encode with gamma 2, the inverse of texture decoding."""
    tone_mapped = linear_image * linear_image
    tone_mapped += 1
    np.divide(linear_image, np.sqrt(tone_mapped, out=tone_mapped), out=tone_mapped)
    return np.asarray(cv2.convertScaleAbs(np.sqrt(tone_mapped, out=tone_mapped), alpha=262), np.uint8)


class StereoCamera:
    """A stereo camera with lens distortion. For speed it renders one view, at reduced resolution."""

    def __init__(self, camera: Camera) -> None:
        self._size = (camera.width, camera.height)
        width, height = camera.width // _DOWNSCALE_FACTOR, camera.height // _DOWNSCALE_FACTOR
        pixels = (
            np.indices((width, height)).T.reshape(-1, 2) * _DOWNSCALE_FACTOR + (_DOWNSCALE_FACTOR - 1) / 2
        )
        # The smallest pinhole image that covers the distorted camera's field of view.
        focal_px = camera.intrinsics.diagonal()[:2] / _DOWNSCALE_FACTOR
        undistorted_px = camera.compute_rays(pixels)[:, :2] * focal_px
        centre_px = -undistorted_px.min(axis=0)
        self._distortion_map = (undistorted_px + centre_px).reshape(height, width, 2).astype(np.float32)
        intrinsics = np.diag([*focal_px, 1])
        intrinsics[:2, 2] = centre_px
        max_u, max_v = self._distortion_map.max(axis=(0, 1))
        self._pinhole = Camera(intrinsics, int(max_u) + 2, int(max_v) + 2)

    def render_pair(self, scene_builder: SceneBuilder, world_from_camera: Floats, time_s: float) -> Image:
        """Return a side-by-side stereo pair. The right view is the left one shifted by its disparity."""
        scene = scene_builder.build_scene(time_s, world_from_camera[:3, 3])
        image, distance_m = render_image(scene_builder.drive, scene, self._pinhole, world_from_camera, time_s)
        (focal_px, _, centre_u), (_, _, centre_v), _ = self._pinhole.intrinsics
        u, v = self._distortion_map[..., 0], self._distortion_map[..., 1]
        distance_per_depth = np.sqrt(1 + ((u - centre_u) ** 2 + (v - centre_v) ** 2) / focal_px**2)
        depth_m = (
            cv2.remap(distance_m, u, v, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
            / distance_per_depth
        )
        right_u = (u + focal_px * _BASELINE_M / depth_m).astype(np.float32)
        eye_images = [
            cv2.remap(image, source_u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
            for source_u in (u, right_u)
        ]
        return np.asarray(
            np.hstack([cv2.resize(eye_image, self._size) for eye_image in eye_images]), np.uint8
        )
