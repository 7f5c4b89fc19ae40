"""Measure an object's change in apparent size between images, by aligning its texture.

A mask's height jitters by a few percent, which at 30 m is metres of range. Alignment is several times finer.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.masks.body_model import Measurements
from dopplerlens.core.masks.silhouettes import Silhouettes
from dopplerlens.core.utils.arrays import Bools, Floats, Image, Ints

_PATCH_HEIGHT_PX = 56  # of the object within its patch
_PATCH_MARGIN_PX = 8
_MAX_ASPECT_RATIO = 4
_MIN_HEIGHT_PX = 16
_MIN_CORRELATION = 0.6
_MAX_LOG_CORRECTION = 0.25  # beyond this, the alignment contradicts the masks
_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 25, 1e-3)


class _Patch(NamedTuple):
    """An object as an upright camera that points at it would see it."""

    intensities: Floats  # with local contrast normalisation
    mask: Bools


def measure_scale_changes(
    window: Sequence[Silhouettes], links: Ints, read_grey_image: Callable[[CameraRecord], Image]
) -> Measurements:
    """Return each object's log size ratio to the previous image that shows it; NaN if alignment fails."""
    log_scales = np.full(links.shape, np.nan)
    stds = np.ones(links.shape)
    for object_index, instance_indices in enumerate(links):
        image_indices = np.flatnonzero(instance_indices >= 0).tolist()
        views = {index: (window[index], instance_indices[index]) for index in image_indices}
        aspect_ratio = max(
            (silhouettes.edges[index, 0] - silhouettes.edges[index, 1]) / silhouettes.heights[index]
            for silhouettes, index in views.values()
        )
        patches = {
            image_index: _extract_patch(
                silhouettes, index, min(aspect_ratio, _MAX_ASPECT_RATIO), read_grey_image
            )
            for image_index, (silhouettes, index) in views.items()
        }
        for earlier_index, later_index in pairwise(image_indices):
            earlier_height, later_height = (
                silhouettes.heights[index]
                for silhouettes, index in (views[earlier_index], views[later_index])
            )
            height_px = min(earlier_height, later_height) * window[0].camera_record.camera.intrinsics[1, 1]
            alignment = height_px >= _MIN_HEIGHT_PX and _align_patches(
                patches[earlier_index], patches[later_index]
            )
            if alignment:
                log_correction, correlation = alignment
                log_scale = np.log(later_height / earlier_height) + log_correction
                log_scales[object_index, later_index] = log_scale
                # The parts of a body are at different ranges, so a large change is also less exact.
                stds[object_index, later_index] = (
                    0.002 + 0.2 / height_px + 0.04 * (1 - correlation) + 0.08 * abs(log_scale)
                )
    return Measurements(log_scales, stds)


def _extract_patch(
    silhouettes: Silhouettes,
    index: int,
    aspect_ratio: float,
    read_grey_image: Callable[[CameraRecord], Image],
) -> _Patch:
    record, instance = silhouettes.camera_record, silhouettes.instances[index]
    step = silhouettes.heights[index] / _PATCH_HEIGHT_PX
    width, height = (round(_PATCH_HEIGHT_PX * ratio) + 2 * _PATCH_MARGIN_PX for ratio in (aspect_ratio, 1))
    azimuths_rad, slopes = np.meshgrid(
        silhouettes.azimuths_rad[index] - (np.arange(width) - width / 2) * step,
        silhouettes.edges[index, 2] - (np.arange(height) - _PATCH_MARGIN_PX) * step,
    )
    rays = np.dstack([np.cos(azimuths_rad), np.sin(azimuths_rad), slopes]).reshape(-1, 3)
    uv = np.nan_to_num(record.camera.project_points(rays @ record.world_from_camera[:3, :3]), nan=-1)
    image = read_grey_image(record)
    left, top = np.clip(uv.min(axis=0) - 2, 0, np.subtract(image.shape[::-1], 1)).astype(int)
    right, bottom = np.maximum(uv.max(axis=0) + 3, (left + 1, top + 1)).astype(int)
    blur_px = max(0.5 * step * record.camera.intrinsics[1, 1], 0.3)  # against aliasing
    region = cv2.GaussianBlur(image[top:bottom, left:right], (0, 0), blur_px).astype(np.float32)
    pixel_map = (uv - (left + 0.5, top + 0.5)).reshape(height, width, 2).astype(np.float32)
    intensities = cv2.remap(region, pixel_map, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    high_pass = intensities - cv2.GaussianBlur(intensities, (0, 0), 5)
    contrast = np.sqrt(cv2.GaussianBlur(high_pass**2, (0, 0), 5) + 25)
    return _Patch(high_pass / contrast, instance.contains_pixels(uv).reshape(height, width))


def _align_patches(earlier: _Patch, later: _Patch) -> tuple[float, float] | None:
    """Return the log vertical scale from `earlier` to `later` and their correlation, or None on failure.

    The horizontal scale is free, since it also changes when the object turns.
    """
    log_scales, correlations = [], []
    for template, target in ((earlier, later), (later, earlier)):
        warp = np.eye(2, 3, dtype=np.float32)
        try:
            for blur_size_px in (9, 3):
                correlation, warp = cv2.findTransformECC(  # type: ignore[assignment]
                    template.intensities,
                    target.intensities,
                    warp,
                    cv2.MOTION_AFFINE,
                    _CRITERIA,
                    target.mask.view(np.uint8),
                    blur_size_px,
                )
        except cv2.error:  # it raises if the iteration diverges
            return None
        log_scales.append(np.log(max(warp[1, 1], 1e-3)))
        correlations.append(correlation)
    log_scale = float(log_scales[0] - log_scales[1]) / 2
    is_consistent = abs(sum(log_scales)) < 0.05 and abs(log_scale) < _MAX_LOG_CORRECTION
    return (log_scale, min(correlations)) if is_consistent and min(correlations) > _MIN_CORRELATION else None
