"""Textured triangle meshes, primitive solids and texture drawing. Colours are sRGB from 0 to 255."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from dopplerlens.core.geometry.poses import to_xyz
from dopplerlens.core.simulator.world.road import Points
from dopplerlens.core.utils.arrays import ColumnTable, Floats

TEXTURE_SIZE = 256
Rgb = tuple[float, float, float]
WHITE: Rgb = (255, 255, 255)
BLACK: Rgb = (0, 0, 0)

UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
_QUAD_TRIANGLES = [[0, 1, 2], [0, 2, 3]]

TEXTURES: list["Texture"] = []


def generate_noise(seed: int, base_frequency: int, octaves: int = 1, size: int = TEXTURE_SIZE) -> Floats:
    """Return smooth tileable noise with mean 0 and standard deviation 1."""
    frequency = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size)) * size
    spectrum = sum(
        np.exp(-((frequency / (base_frequency * 2**octave)) ** 2)) / 3.4**octave for octave in range(octaves)
    )
    white_spectrum = np.fft.rfft2(np.random.default_rng(seed).standard_normal((size, size)))
    field = np.fft.irfft2(white_spectrum * spectrum)
    return np.asarray((field - field.mean()) / field.std(), np.float32)


class Canvas:
    """A square texture with drawing coordinates in metres, x to the right and y up.

    Each texel stores a colour, the weight of the mesh's tint, an emission colour and a gloss value.
    """

    def __init__(
        self,
        width_m: float,
        height_m: float,
        colour: Rgb = WHITE,
        *,
        tint_weight: float = 1.0,
        gloss: float = 0.0,
    ) -> None:
        self._texels_per_m = np.array([TEXTURE_SIZE / width_m, TEXTURE_SIZE / height_m])
        self.texels = np.empty((TEXTURE_SIZE, TEXTURE_SIZE, 8), np.float32)
        self.texels[:] = (*colour, 255 * tint_weight, *BLACK, 255 * gloss)
        self.x_m, self.y_m = np.meshgrid(
            *((np.arange(TEXTURE_SIZE) + 0.5) / self._texels_per_m[:, None]), sparse=True
        )

    def fill_mask(
        self,
        coverage: Floats,
        colour: Rgb,
        *,
        tint_weight: float = 0.0,
        gloss: float = 0.0,
        emission: Rgb = BLACK,
    ) -> None:
        """Blend a material into each texel, weighted by `coverage` from 0 to 1."""
        channels = np.array([*colour, 255 * tint_weight, *emission, 255 * gloss], np.float32)
        x, y, width, height = cv2.boundingRect((coverage > 0).astype(np.uint8))
        region = np.s_[y : y + height, x : x + width]
        self.texels[region] += (channels - self.texels[region]) * coverage[region][..., None].astype(
            np.float32
        )

    def scale_brightness(self, factor: Floats) -> None:
        self.texels[..., :3] *= factor[..., None]

    def rasterize_box(
        self, left_m: float, bottom_m: float, right_m: float, top_m: float, radius_m: float = 0.0
    ) -> Floats:
        """Return the coverage mask of a rectangle with rounded corners."""
        distance_x_m = np.abs(self.x_m - (left_m + right_m) / 2) - abs(right_m - left_m) / 2
        distance_y_m = np.abs(self.y_m - (bottom_m + top_m) / 2) - (top_m - bottom_m) / 2
        texels_per_m_x, texels_per_m_y = self._texels_per_m
        coverage: Floats = np.clip(0.5 - distance_x_m * texels_per_m_x, 0, 1) * np.clip(
            0.5 - distance_y_m * texels_per_m_y, 0, 1
        )
        if radius_m:
            corner_m = np.hypot(
                np.maximum(distance_x_m + radius_m, 0), np.maximum(distance_y_m + radius_m, 0)
            )
            coverage *= np.clip(0.5 + (radius_m - corner_m) * self._texels_per_m.mean(), 0, 1)
        return coverage

    def rasterize_disc(self, x_m: float, y_m: float, radius_m: float) -> Floats:
        return self.rasterize_box(x_m - radius_m, y_m - radius_m, x_m + radius_m, y_m + radius_m, radius_m)

    def rasterize_polygon(self, corners_m: ArrayLike) -> Floats:
        mask = np.zeros((TEXTURE_SIZE, TEXTURE_SIZE), np.uint8)
        corners = np.round(np.asarray(corners_m) * self._texels_per_m * 16).astype(np.int32)
        cv2.fillPoly(mask, [corners], (255,), cv2.LINE_AA, shift=4)
        return mask / 255

    def rasterize_text(
        self, text: str, left_m: float, bottom_m: float, right_m: float, top_m: float
    ) -> Floats:
        """Return the coverage mask of one line of upper-case `text`, scaled to a rectangle."""
        (width, height), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_DUPLEX, 2, 5)
        text_image = np.zeros((height + 8, width), np.uint8)
        cv2.putText(text_image, text, (0, height + 2), cv2.FONT_HERSHEY_DUPLEX, 2, (255,), 5, cv2.LINE_AA)
        (x0, y0), (x1, y1) = (np.array([[left_m, bottom_m], [right_m, top_m]]) * self._texels_per_m).astype(
            int
        )
        coverage = np.zeros((TEXTURE_SIZE, TEXTURE_SIZE))
        coverage[y0:y1, x0:x1] = (
            cv2.resize(text_image[::-1], (x1 - x0, y1 - y0), interpolation=cv2.INTER_AREA) / 255
        )
        return coverage


class Texture:
    """A tileable texture. The constructor registers it in `TEXTURES`, so call it only at import time."""

    def __init__(self, paint: Callable[[], Canvas], *, snow_retention: float = 1.0) -> None:
        self.paint = paint
        self.snow_retention = snow_retention
        self.index = len(TEXTURES)
        TEXTURES.append(self)


@dataclass(frozen=True, eq=False)
class Mesh(ColumnTable):
    """Textured triangles, one per row."""

    corners_m: Floats  # (N, 3, 3)
    uv: Floats  # (N, 3, 2), in tiles
    texture: NDArray[np.int32]
    tint: Floats  # (N, 3) sRGB
    emission: Floats  # scales the texture's emission colour

    def apply_pose(
        self, position_m: Points | complex, forward: Points | complex = 1, height_m: float = 0
    ) -> "Mesh":
        """Return the mesh with its origin at a position and its x axis along `forward`."""
        x_m, y_m, z_m = np.moveaxis(self.corners_m, -1, 0)
        corners_m = to_xyz(position_m + (x_m + 1j * y_m) * forward, z_m + height_m)
        return replace(self, corners_m=corners_m.astype(np.float32))

    def apply_scale(self, factors: Floats) -> "Mesh":
        return replace(self, corners_m=self.corners_m * factors.astype(np.float32))


def build_triangles(
    corners_m: ArrayLike,
    uv: ArrayLike,
    texture: Texture,
    tint: Rgb | Floats = WHITE,
    emission: Floats | float = 0,
) -> Mesh:
    corners = np.asarray(corners_m, np.float32).reshape(-1, 3, 3)
    count = len(corners)
    return Mesh(
        corners,
        np.full((count, 3, 2), uv, np.float32),
        np.full(count, texture.index, np.int32),
        np.full((count, 3), tint, np.float32),
        np.full(count, emission, np.float32),
    )


def build_quads(
    corners_m: ArrayLike,
    texture: Texture,
    tint: Rgb | Floats = WHITE,
    *,
    uv: ArrayLike = UNIT_SQUARE,
    emission: Floats | float = 0,
) -> Mesh:
    """Return a mesh of the (..., 4, 3) `corners_m`. `emission` is a scalar or one value per quad."""
    corners = np.asarray(corners_m).reshape(-1, 4, 3)
    corner_uv = np.full((len(corners), 4, 2), uv, np.float32)[:, _QUAD_TRIANGLES].reshape(-1, 3, 2)
    emissions = np.full(len(corners), emission).repeat(2)
    return build_triangles(corners[:, _QUAD_TRIANGLES], corner_uv, texture, tint, emissions)


def get_grid_cells(grid: Floats) -> Floats:
    """Return the (cells, 4, D) corners of the cells of a (rows, columns, D) grid."""
    corners = [grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]]
    cells: Floats = np.stack(corners, axis=2).reshape(-1, 4, grid.shape[-1])
    return cells


def build_loft(slices: ArrayLike, radius_m: float, corner_point_count: int = 3) -> Floats:
    """Return the (N, 4, 3) quads of a capped solid whose horizontal slices are rounded rectangles.

    Each slice is (z, rear x, front x, half width), from the bottom up.
    """
    z_m, rear_m, front_m, half_width_m = np.asarray(slices, float).T[:, :, None]
    radii_m = np.minimum(radius_m, 0.95 * np.minimum(half_width_m, (front_m - rear_m) / 2))
    arc = radii_m * np.exp(0.5j * np.pi * np.linspace(0, 1, corner_point_count))
    ahead_m = front_m - radii_m
    behind_m = rear_m + radii_m
    left_m = 1j * (half_width_m - radii_m)
    centres_m = [ahead_m + left_m, behind_m + left_m, behind_m - left_m, ahead_m - left_m]
    rings_m = np.hstack([centre_m + arc * 1j**quadrant for quadrant, centre_m in enumerate(centres_m)])
    grid = to_xyz(np.hstack([rings_m, rings_m[:, :1]]), z_m)
    half_count = 2 * corner_point_count
    top_cap = np.stack([grid[-1, half_count : 2 * half_count][::-1], grid[-1, :half_count]])
    return np.concatenate([get_grid_cells(grid), get_grid_cells(top_cap)])


def build_cuboid(low_m: ArrayLike, high_m: ArrayLike) -> Floats:
    """Return the (6, 4, 3) faces of the box between two opposite corners."""
    faces = [np.insert(UNIT_SQUARE, axis, end, axis=1) for axis in range(3) for end in (0, 1)]
    return np.where(np.array(faces, bool), high_m, low_m)


def build_post(bottom_m: float, top_m: float, bottom_radius_m: float, top_radius_m: float) -> Floats:
    """Return the (N, 4, 3) quads of a tapered vertical post on the z axis."""
    slices = [
        (z_m, -radius_m, radius_m, radius_m)
        for z_m, radius_m in ((bottom_m, bottom_radius_m), (top_m, top_radius_m))
    ]
    return build_loft(slices, 0.6 * bottom_radius_m, 2)
