"""The detected objects of one image, each with a class, a box and an instance mask."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from dopplerlens.core.utils.arrays import Bools, Floats, Image
from dopplerlens.core.utils.input_limits import MAX_IMAGE_SIDE

Category = Literal["car", "truck", "bus", "motorcycle", "bicycle", "cyclist", "pedestrian", "animal"]
LARGE_VEHICLE_CATEGORIES = frozenset({"car", "truck", "bus"})  # a detector often confuses these
_Pixel = Annotated[int, Meta(ge=0, le=MAX_IMAGE_SIDE)]
_APPEARANCE_BAND_COUNT = 3
_INNER_BOX_FRACTION = 0.75  # of each side of a vehicle's box, which the vehicle fills
_CLICK_TOLERANCE_M = 0.25  # a mask's edge is inexact, and it omits windows and the gaps between limbs


class ClassPrior(NamedTuple):
    """The typical dimensions and speeds of a class of road users."""

    size_m: tuple[float, float, float]  # length, width and height
    log_size_std: tuple[float, float, float]
    speed_std_mps: float


PRIORS: dict[Category, ClassPrior] = {
    "car": ClassPrior((4.4, 1.85, 1.6), (0.1, 0.06, 0.13), 10),
    "truck": ClassPrior((6.0, 2.15, 2.5), (0.3, 0.15, 0.28), 10),
    "bus": ClassPrior((10.5, 2.55, 3.2), (0.25, 0.08, 0.12), 10),
    "motorcycle": ClassPrior((2.0, 0.75, 1.5), (0.12, 0.2, 0.18), 10),
    "bicycle": ClassPrior((1.7, 0.55, 1.1), (0.1, 0.2, 0.15), 3),
    "cyclist": ClassPrior((1.75, 0.6, 1.75), (0.1, 0.2, 0.07), 5),
    "pedestrian": ClassPrior((0.6, 0.6, 1.7), (0.25, 0.2, 0.07), 1),
    "animal": ClassPrior((1.2, 0.5, 0.9), (0.5, 0.4, 0.5), 2),
}


class Instance(Struct, frozen=True, eq=False, dict=True):
    """One object in one image. Coordinates are source pixels, and boxes are (left, top, right, bottom)."""

    category: Category
    score: float  # the detector's confidence
    box_px: tuple[float, float, float, float]  # the detector's box
    bounds_px: tuple[_Pixel, _Pixel, _Pixel, _Pixel]  # of the mask; right and bottom are exclusive
    compressed_mask: bytes  # the pixels within `bounds_px`, bit-packed and deflated
    appearance: bytes  # the mean RGB colour of each of the mask's horizontal bands

    @cached_property
    def mask(self) -> Bools:
        """The (height, width) mask within `bounds_px`."""
        left, top, right, bottom = self.bounds_px
        pixel_count = (bottom - top) * (right - left)
        packed_bits = zlib.decompressobj().decompress(self.compressed_mask, pixel_count // 8 + 1)
        bits = np.unpackbits(np.frombuffer(packed_bits, np.uint8), count=pixel_count)
        return bits.view(bool).reshape(bottom - top, right - left)

    @cached_property
    def outlines_px(self) -> list[Floats]:
        """The (N, 2) closed outer polygon of each connected part of the mask."""
        import cv2

        contours, _ = cv2.findContours(self.mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        return [
            cv2.approxPolyDP(contour, 1.0, True)[:, 0].astype(float) + np.add(self.bounds_px[:2], 0.5)
            for contour in contours
        ]

    def contains_pixels(self, uv: Floats) -> Bools:
        """Return whether each of the (N, 2) pixels `uv` lies on the mask."""
        height, width = self.mask.shape
        column, row = (uv - self.bounds_px[:2]).T
        is_inside: Bools = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        is_inside[is_inside] = self.mask[row[is_inside].astype(int), column[is_inside].astype(int)]
        return is_inside

    def sample_pixels(self, rng: np.random.Generator, count: int) -> Floats:
        """Return the (count, 2) centres of random pixels of the mask."""
        rows, columns = np.divmod(rng.choice(np.flatnonzero(self.mask), count), self.mask.shape[1])
        uv: Floats = np.column_stack([columns, rows]) + np.add(self.bounds_px[:2], 0.5)
        return uv


def find_instance_index(instances: Sequence[Instance], u: float, v: float) -> int | None:
    """Return the index of the instance whose mask is at pixel (u, v) or just beside it, or None."""
    distances_px = {}
    for index, instance in enumerate(instances):
        left, top, right, bottom = instance.bounds_px
        radius_px = _CLICK_TOLERANCE_M * (bottom - top) / PRIORS[instance.category].size_m[2]
        if not (left - radius_px <= u < right + radius_px and top - radius_px <= v < bottom + radius_px):
            continue
        if instance.contains_pixels(np.array([[u, v]]))[0]:
            return index
        first_row, first_column = max(int(v - top - radius_px), 0), max(int(u - left - radius_px), 0)
        rows, columns = np.nonzero(
            instance.mask[
                first_row : int(v - top + radius_px) + 1, first_column : int(u - left + radius_px) + 1
            ]
        )
        distance_px = np.hypot(columns + first_column + left + 0.5 - u, rows + first_row + top + 0.5 - v)
        if distance_px.min(initial=np.inf) <= radius_px:
            distances_px[index] = distance_px.min()
    if distances_px:
        return min(distances_px, key=distances_px.__getitem__)
    # A mask may hold only a part of its vehicle, as at night, while the detector's box is right.
    for index, instance in enumerate(instances):
        top_left_px, bottom_right_px = np.reshape(instance.box_px, (2, 2))
        offset_px = np.abs(2 * np.array([u, v]) - top_left_px - bottom_right_px)
        is_inside = (offset_px < _INNER_BOX_FRACTION * (bottom_right_px - top_left_px)).all()
        if is_inside and instance.category in LARGE_VEHICLE_CATEGORIES:
            return index
    return None


def build_instance(
    category: Category,
    score: float,
    box_px: tuple[float, float, float, float],
    mask: Bools,
    origin_px: tuple[int, int],
    image: Image,
) -> Instance:
    """Return the instance of a non-empty `mask`, whose top left pixel is at (u, v) `origin_px` in `image`."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    mask = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    left, top = origin_px[0] + int(columns[0]), origin_px[1] + int(rows[0])
    right, bottom = left + mask.shape[1], top + mask.shape[0]
    colours = image[top:bottom, left:right][mask]  # in row order, so that equal parts are horizontal bands
    bands = np.array_split(colours.repeat(_APPEARANCE_BAND_COUNT, axis=0), _APPEARANCE_BAND_COUNT)
    appearance = np.array([band.mean(axis=0) for band in bands]).round().astype(np.uint8)
    compressed_mask = zlib.compress(np.packbits(mask).tobytes())
    return Instance(
        category, score, box_px, (left, top, right, bottom), compressed_mask, appearance.tobytes()
    )
