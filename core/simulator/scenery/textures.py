"""Procedural street and building textures, and the atlas that samples them."""

from functools import cache, partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.simulator.scenery.mesh import (
    TEXTURE_SIZE,
    TEXTURES,
    WHITE,
    Canvas,
    Rgb,
    Texture,
    generate_noise,
)
from dopplerlens.core.simulator.world.road import LANE_WIDTH_M
from dopplerlens.core.utils.arrays import Floats, Ints

ROAD_TILE_M = 8.0  # a tile is this long and one lane wide, with its line down the middle
PAVING_TILE_M = 2.4
BAY_M = 3.0  # the width of a facade tile, which has one window
FLOOR_M = 3.1  # its height: one storey
SHOP_M = 6.0  # the width of a shop front
SHOP_HEIGHT_M = 4.0

_ROAD_PAINT: Rgb = (226, 226, 220)
_ROOM_LIGHT: Rgb = (255, 214, 150)


PLAIN = Texture(partial(Canvas, 1, 1))

_LEVEL_SIZES = TEXTURE_SIZE >> np.arange(TEXTURE_SIZE.bit_length())
# Start of each ripmap level, in texels. Each level has one texel of wrap-around padding on both sides.
_LEVEL_OFFSETS = np.cumsum([0, *(_LEVEL_SIZES + 2)])


def _draw_asphalt(*lines: tuple[float, float, float, Rgb]) -> Canvas:
    """Draw asphalt with `lines`, each a tuple of offset from the centre, width, length and colour."""
    canvas = Canvas(LANE_WIDTH_M, ROAD_TILE_M, (98, 98, 101))
    canvas.scale_brightness(1 - 0.05 * np.cos(4 * np.pi * canvas.x_m / LANE_WIDTH_M + np.pi))  # wheel tracks
    paint_opacity = np.clip(0.95 + 0.12 * generate_noise(3, 30, 3), 0, 1)
    for offset_m, width_m, length_m, colour in lines:
        left_m = LANE_WIDTH_M / 2 + offset_m - width_m / 2
        canvas.fill_mask(canvas.rasterize_box(left_m, 0, left_m + width_m, length_m) * paint_opacity, colour)
    canvas.scale_brightness(1 + 0.04 * generate_noise(1, 110) + 0.025 * generate_noise(2, 8, 4))
    return canvas


def _draw_masonry(
    canvas: Canvas, block_m: tuple[float, float], joint_brightness: float, variation: float
) -> None:
    """Draw staggered blocks of size `block_m` onto `canvas`."""
    row = canvas.y_m / block_m[1]
    column = canvas.x_m / block_m[0] + row.astype(int) % 2 / 2
    shades = np.random.default_rng(4).normal(1, variation, (64, 64))[row.astype(int), column.astype(int)]
    in_joint = (row % 1 * block_m[1] < 0.016) | (column % 1 * block_m[0] < 0.016)
    canvas.scale_brightness(
        np.where(in_joint, joint_brightness, shades) * (1 + 0.02 * generate_noise(5, 20, 3))
    )


def _draw_paving() -> Canvas:
    canvas = Canvas(PAVING_TILE_M, PAVING_TILE_M, (235, 235, 235))
    _draw_masonry(canvas, (0.6, 0.6), 0.68, 0.04)
    return canvas


def _draw_rough_surface() -> Canvas:
    canvas = Canvas(1, 1, (235, 235, 235))
    canvas.scale_brightness(1 + 0.05 * generate_noise(6, 6, 4))
    return canvas


def _draw_foliage() -> Canvas:
    canvas = Canvas(1, 1, (205, 205, 205))
    canvas.scale_brightness(np.clip(1 + 0.25 * generate_noise(7, 7, 2), 0.4, 1.24))
    return canvas


def _draw_lamp() -> Canvas:
    canvas = Canvas(1, 1)
    canvas.fill_mask(canvas.rasterize_box(0, 0, 1, 1), (190, 190, 190), tint_weight=1, emission=WHITE)
    return canvas


def _draw_awning() -> Canvas:
    canvas = Canvas(1, 1)
    canvas.fill_mask(canvas.rasterize_box(0, 0, 0.45, 1), (232, 228, 216))
    return canvas


def _draw_window(
    canvas: Canvas, edges_m: tuple[float, float, float, float], pane_count: int, frame_colour: Rgb
) -> None:
    left_m, bottom_m, right_m, top_m = edges_m
    canvas.fill_mask(
        canvas.rasterize_box(left_m - 0.07, bottom_m - 0.07, right_m + 0.07, top_m + 0.07), frame_colour
    )
    pane_m = (right_m - left_m) / pane_count
    for start_m in left_m + pane_m * np.arange(pane_count):
        pane = canvas.rasterize_box(start_m + 0.03, bottom_m, start_m + pane_m - 0.03, top_m)
        canvas.fill_mask(pane, (36, 46, 56), gloss=1, emission=_ROOM_LIGHT)
    canvas.scale_brightness(
        1 - 0.45 * canvas.rasterize_box(left_m - 0.07, top_m - 0.08, right_m + 0.07, top_m + 0.07)
    )


def _draw_facade(style: str) -> Canvas:
    canvas = Canvas(BAY_M, FLOOR_M, (240, 240, 240))
    if style == "office":
        _draw_masonry(canvas, (1.5, 0.775), 0.75, 0.02)
        _draw_window(canvas, (0.3, 0.85, 2.7, 2.7), 3, (58, 62, 68))
        return canvas
    if style == "brick":
        _draw_masonry(canvas, (0.25, FLOOR_M / 32), 1.12, 0.07)
        canvas.fill_mask(canvas.rasterize_box(0.72, 2.55, 2.28, 2.78), (206, 198, 182))
    else:
        canvas.scale_brightness(1 + 0.015 * generate_noise(8, 5, 5))
        canvas.fill_mask(canvas.rasterize_box(0.68, 0.7, 2.32, 2.72), (238, 234, 224))
    if style == "shutters":
        for left_m in (0.32, 2.22):
            canvas.fill_mask(canvas.rasterize_box(left_m, 0.78, left_m + 0.46, 2.55), (66, 98, 92))
    _draw_window(canvas, (0.88, 0.85, 2.12, 2.48), 2, (236, 234, 228))
    for left_m in (0.92, 1.86):
        canvas.fill_mask(
            0.6 * canvas.rasterize_box(left_m, 0.86, left_m + 0.22, 2.4),
            (170, 168, 160),
            emission=(190, 130, 80),
        )
    canvas.fill_mask(canvas.rasterize_box(0.85, 1.95, 2.15, 2.01), (236, 234, 228))
    canvas.fill_mask(canvas.rasterize_box(0.7, 0.66, 2.3, 0.78), (222, 216, 204))
    canvas.scale_brightness(1 - 0.4 * canvas.rasterize_box(0.7, 0.58, 2.3, 0.66))
    return canvas


def _draw_shop(name: str, shopfront_colour: Rgb) -> Canvas:
    rng = np.random.default_rng(list(name.encode()))
    canvas = Canvas(SHOP_M, SHOP_HEIGHT_M, (225, 225, 225))
    _draw_masonry(canvas, (0.75, 0.4), 0.75, 0.04)
    canvas.fill_mask(canvas.rasterize_box(0.3, 0, 5.7, 3.8), shopfront_colour)
    _draw_window(canvas, (0.55, 0.6, 4.2, 2.8), 2, (30, 30, 32))
    _draw_window(canvas, (4.55, 0.2, 5.45, 2.8), 1, (30, 30, 32))
    for row_bottom_m in (0.66, 1.35):
        for left_m in np.arange(0.7, 3.9, 0.42):
            red, green, blue = rng.uniform(60, 120) + rng.uniform(-40, 60, 3) * [1.4, 0.7, 0.6]
            item_mask = canvas.rasterize_box(
                left_m, row_bottom_m, left_m + 0.3, row_bottom_m + rng.uniform(0.2, 0.5), 0.05
            )
            canvas.fill_mask(item_mask, (red, green, blue), gloss=1, emission=(red, green, blue))
    half_width_m = 0.24 * len(name)
    canvas.fill_mask(
        canvas.rasterize_text(name, 3 - half_width_m, 3.12, 3 + half_width_m, 3.64),
        (244, 238, 220),
        emission=WHITE,
    )
    return canvas


def _draw_entrance() -> Canvas:
    canvas = Canvas(SHOP_M, SHOP_HEIGHT_M, (225, 225, 225))
    _draw_masonry(canvas, (0.75, 0.4), 0.7, 0.04)
    for left_m in (0.6, 4.2):
        _draw_window(canvas, (left_m, 1.2, left_m + 1.2, 3.0), 2, (236, 234, 228))
    canvas.fill_mask(canvas.rasterize_box(2.25, 0, 3.75, 3.2), (228, 224, 212))
    canvas.fill_mask(canvas.rasterize_box(2.45, 0.15, 3.55, 2.45), (74, 46, 34), gloss=0.2)
    _draw_window(canvas, (2.5, 2.6, 3.5, 3.0), 1, (74, 46, 34))
    return canvas


def _create_road_texture(*lines: tuple[float, float, float, Rgb]) -> Texture:
    return Texture(partial(_draw_asphalt, *lines), snow_retention=0.55)


ROUGH = Texture(_draw_rough_surface)
FOLIAGE = Texture(_draw_foliage, snow_retention=0.7)
LAMP = Texture(_draw_lamp)
PAVING = Texture(_draw_paving)
AWNING = Texture(_draw_awning)
ASPHALT = _create_road_texture()
DASHED_LINE = _create_road_texture((0, 0.14, 3.0, _ROAD_PAINT))
EDGE_LINE = _create_road_texture((0, 0.12, ROAD_TILE_M, _ROAD_PAINT))
CENTRE_LINES = _create_road_texture(
    *((offset_m, 0.11, ROAD_TILE_M, (228, 186, 70)) for offset_m in (-0.12, 0.12))
)
ZEBRA = _create_road_texture(
    *((LANE_WIDTH_M / 3 * stripe_index, 0.56, ROAD_TILE_M, _ROAD_PAINT) for stripe_index in (-1, 0, 1))
)
ROAD_PAINT = _create_road_texture((0, LANE_WIDTH_M, ROAD_TILE_M, _ROAD_PAINT))
BRICK, PLASTER, SHUTTERS, OFFICE = (
    Texture(partial(_draw_facade, style)) for style in ("brick", "plaster", "shutters", "office")
)
ENTRANCE = Texture(_draw_entrance)
SHOPS = (
    Texture(partial(_draw_shop, "CAFE", (112, 34, 36))),
    Texture(partial(_draw_shop, "BOOKS", (30, 56, 96))),
    Texture(partial(_draw_shop, "GROCER", (34, 84, 60))),
    Texture(partial(_draw_shop, "BAKERY", (150, 98, 44))),
    Texture(partial(_draw_shop, "CYCLES", (40, 42, 46))),
)


class Atlas:
    """All textures in one image, each as a ripmap: downsampled independently in width and height.

    This anisotropic filtering keeps road markings sharp across the road while averaging them along it.
    """

    def __init__(self) -> None:
        side_length = _LEVEL_OFFSETS[-1]
        # In two images, because `cv2.remap` takes four channels at most.
        images = np.empty((2, len(TEXTURES), side_length, side_length, 4), np.uint8)
        for texture in TEXTURES:
            texels = np.clip(texture.paint().texels + 0.5, 0, 255).astype(np.uint8)
            images[:, texture.index] = [
                _build_ripmap(channel_group) for channel_group in np.split(texels, 2, axis=2)
            ]
        self._channel_groups = images.reshape(2, -1, side_length, 4)
        self.snow_retention = np.array([texture.snow_retention for texture in TEXTURES], np.float32)

    def sample_texels(self, texture: Ints | Floats, uv: Floats, footprint: Floats) -> Floats:
        """Return the (8, N) channels of a `Canvas`, from 0 to 1.

        `uv` is the (2, N) texture coordinates, and `footprint` the (2, N) extent of a pixel there, both in
        tiles.
        """
        # Round log2 of the footprint in texels, with a bias of 0.25 towards the coarser level.
        level = np.clip(np.floor(np.log2(footprint * TEXTURE_SIZE + 1e-6) + 0.75), 0, len(_LEVEL_SIZES) - 1)
        size = TEXTURE_SIZE * np.exp2(-level)
        # `2 * (TEXTURE_SIZE - size + level)` is `_LEVEL_OFFSETS[level]` in closed form.
        x, y = 2 * (TEXTURE_SIZE - size + level) + 0.5 + (uv - np.floor(uv)) * size
        y += texture * np.float32(_LEVEL_OFFSETS[-1])
        channels = np.empty((8, len(x)), np.float32)
        for group_index, image in enumerate(self._channel_groups):
            channels[4 * group_index : 4 * group_index + 4] = cv2.remap(
                image, x[None], y[None], cv2.INTER_LINEAR
            )[0].T
        channels *= 1 / 255
        return channels


@cache
def get_atlas() -> Atlas:
    return Atlas()


def _build_ripmap(texels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return `texels` at every pair of power-of-two height and width, laid out by `_LEVEL_OFFSETS`."""
    for _ in range(2):  # once per axis; each pass ends with a transpose
        levels: list[Any] = [np.ascontiguousarray(texels)]
        while len(levels[-1]) > 1:
            levels.append(cv2.addWeighted(levels[-1][::2], 0.5, levels[-1][1::2], 0.5, 0))
        bordered = [part for level in levels for part in (level[-1:], level, level[:1])]
        texels = np.asarray(cv2.transpose(np.concatenate(bordered)), np.uint8)
    return texels
