"""Estimate optical flow, camera rotation and distance driven between two images.

With the rotation removed, forward motion moves static points radially away from the image centre.
"""

from typing import Any

import cv2
import numpy as np
import torch

from dopplerlens.core.utils.arrays import Floats
from dopplerlens.training.compact.images import CELL_PX, MID_GREY, WIDTH, PreprocessedImage, warp_texture

# DIS flow is not scale-invariant, so the earlier image is matched at several scales. 1 is constant range.
ZOOMS = (1.0, 0.84, 0.68, 0.54)
FLOW_CHANNEL_COUNT = 3 + len(ZOOMS)
_NOISE_VARIANCE = 30  # in grey levels: regularises the correlation of faint texture

STEP_M, SHIFT_COUNT = 0.125, 177  # of the bird's-eye view (BEV); up to 22 m between frames
ASSUMED_HEIGHT_M = 1.5  # of the camera. The true height only scales the result, and training fits it.
# BEV row and column bounds of the whole road, near ego lane, left and right. Vehicles may occlude some.
ROAD_PATCHES = ((0, 120, 3, 125), (0, 50, 40, 88), (20, 160, 3, 52), (20, 160, 76, 125))
MIRRORED_PATCH_ORDER = [0, 1, 3, 2]
_MAX_LATERAL_SHIFT = 3  # of the ego vehicle between frames, in units of STEP_M
_RAY_FROM_ROAD = np.array([[STEP_M, 0, -8], [0, 0, ASSUMED_HEIGHT_M], [0, STEP_M, 5]])
_BEV_SIZE = (128, 160 + SHIFT_COUNT)

_MAX_HAMMING_DISTANCE = 64
_MIN_MATCH_COUNT = 8
_GRID_SEARCH_MATCH_COUNT = 80
# Yaw, pitch and roll in radians, about two pixels apart.
_ROTATION_GRID = np.stack(np.meshgrid(np.arange(-50, 51) * 0.006, np.arange(-2, 3) * 0.006, 0), -1).reshape(
    -1, 3
)
_TOLERANCES_PX = (2.5, 2, 1.5, 1.2, 1.2, 1.2)  # the robust scale of each Gauss-Newton iteration
_ROTATION_REGULARIZATION = np.array([0, 0, 0.1])  # roll is small and poorly observable
_FINITE_DIFFERENCE_RAD = 1e-5


def estimate_flow(
    earlier: PreprocessedImage, later: PreprocessedImage, earlier_from_later: Floats, rows: range
) -> Floats:
    """Return (FLOW_CHANNEL_COUNT, rows, columns) flow for the cells of the `later` image.

    The channels are the best match's correlation; its ray's x and y in the `earlier` image, with the rotation
    removed; and the correlation at each zoom.
    """
    top = rows.start * CELL_PX
    height = len(rows) * CELL_PX
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    flow_estimator.setFinestScale(0)
    ray_from_pixel = np.linalg.inv(later.intrinsics) @ np.array([[1, 0, 0], [0, 1, top], [0, 0, 1]])
    later_texture = later.texture[top : top + height]
    pixels = np.dstack(np.meshgrid(np.arange(WIDTH), np.arange(height))).astype(np.float32)
    centred_texture = later_texture.astype(np.float32) - MID_GREY
    variance = _compute_local_mean(centred_texture * centred_texture) + _NOISE_VARIANCE
    matches = []
    for zoom in ZOOMS:
        zoomed_ray_from_pixel = np.diag([zoom, zoom, 1]) @ ray_from_pixel
        earlier_texture = warp_texture(earlier, earlier_from_later @ zoomed_ray_from_pixel, (WIDTH, height))
        matched_uv = pixels + flow_estimator.calc(later_texture, earlier_texture, None)  # type: ignore[call-overload]
        matched_texture = (
            cv2.remap(earlier_texture, matched_uv, None, cv2.INTER_LINEAR, borderValue=MID_GREY).astype(
                np.float32
            )
            - MID_GREY
        )
        correlation = _compute_local_mean(centred_texture * matched_texture) / np.sqrt(
            variance * (_compute_local_mean(matched_texture * matched_texture) + _NOISE_VARIANCE)
        )
        rays = (
            _downsample_to_cells(matched_uv) * zoomed_ray_from_pixel.diagonal()[:2]
            + zoomed_ray_from_pixel[:2, 2]
        )
        matches.append([correlation, rays[..., 0], rays[..., 1]])
    best_zoom_indices = np.argmax([cv2.blur(correlation, (3, 3)) for correlation, _, _ in matches], axis=0)
    stacked = np.array(matches, np.float32)
    return np.concatenate([np.take_along_axis(stacked, best_zoom_indices[None, None], 0)[0], stacked[:, 0]])


def _downsample_to_cells(values: Any) -> Any:
    return cv2.resize(values, None, fx=1 / CELL_PX, fy=1 / CELL_PX, interpolation=cv2.INTER_AREA)


def _compute_local_mean(values: Any) -> Any:
    return cv2.blur(_downsample_to_cells(values), (3, 3))


def compute_road_correlations(
    earlier: PreprocessedImage, later: PreprocessedImage, earlier_from_later: Floats
) -> Floats:
    """Return (patches, SHIFT_COUNT) road-plane correlations, one per candidate travel distance."""
    earlier_bev = _warp_to_bev(earlier, earlier_from_later)
    later_bev = _warp_to_bev(later, np.eye(3))
    correlations = [
        cv2.matchTemplate(
            earlier_bev[near : far + SHIFT_COUNT - 1, left - _MAX_LATERAL_SHIFT : right + _MAX_LATERAL_SHIFT],
            later_bev[near:far, left:right],
            cv2.TM_CCORR_NORMED,
        ).max(axis=1)
        for near, far, left, right in ROAD_PATCHES
    ]
    return np.array(correlations)


def _warp_to_bev(image: PreprocessedImage, rotation: Floats) -> Floats:
    road = warp_texture(image, rotation @ _RAY_FROM_ROAD, _BEV_SIZE).astype(np.float32) - MID_GREY
    high_pass: Floats = road - cv2.blur(road, (1, 17))  # lines along the road match at any distance
    return high_pass


def estimate_rotation(earlier: PreprocessedImage, later: PreprocessedImage) -> Floats:
    """Return yaw, pitch and roll in radians, or zeros if too few corners match."""
    if earlier.is_blank or later.is_blank:
        return np.zeros(3)
    earlier_xy, later_xy = _match_corners(earlier, later)
    if len(earlier_xy) < _MIN_MATCH_COUNT:
        return np.zeros(3)
    rad_per_px = 1 / later.intrinsics[0, 0]
    best_matches = slice(_GRID_SEARCH_MATCH_COUNT)
    residuals, is_plausible = _compute_epipolar_residuals(
        *(
            values.astype(np.float32)
            for values in (earlier_xy[best_matches], later_xy[best_matches], _ROTATION_GRID)
        )
    )
    angles_rad: Floats = _ROTATION_GRID[
        (np.maximum(1 - (residuals / np.float32(3 * rad_per_px)) ** 2, 0) * is_plausible).sum(1).argmax()
    ]
    for tolerance_px in _TOLERANCES_PX:  # Gauss-Newton, with outliers such as other cars weighted down
        residuals, is_plausible = _compute_epipolar_residuals(
            earlier_xy, later_xy, angles_rad + np.vstack([np.zeros(3), _FINITE_DIFFERENCE_RAD * np.eye(3)])
        )
        jacobian = (residuals[1:] - residuals[0]) / _FINITE_DIFFERENCE_RAD
        weighted_jacobian = (
            jacobian * is_plausible[0] / (1 + (residuals[0] / (tolerance_px * rad_per_px)) ** 2) ** 2
        )
        angles_rad = angles_rad - np.linalg.solve(
            weighted_jacobian @ jacobian.T + np.diag(_ROTATION_REGULARIZATION + 1e-3),
            weighted_jacobian @ residuals[0] + _ROTATION_REGULARIZATION * angles_rad,
        )
    return angles_rad


def to_rotation_matrix(angles_rad: Floats) -> Floats:
    """Return the (3, 3) `earlier_from_later` rotation for (yaw, pitch, roll) `angles_rad`."""
    yaw, pitch, roll = angles_rad
    rotation: Floats = cv2.Rodrigues(np.array([0, yaw, 0]))[0] @ cv2.Rodrigues(np.array([pitch, 0, -roll]))[0]
    return rotation


def _match_corners(earlier: PreprocessedImage, later: PreprocessedImage) -> tuple[Floats, Floats]:
    """Return the mutual nearest-neighbour corners of both images, by increasing Hamming distance."""
    # With bits as signs, one product gives all Hamming distances, in a third of the time of OpenCV's matcher.
    bits = [
        torch.from_numpy(np.unpackbits(image.descriptors, axis=1)) * 2.0 - 1 for image in (earlier, later)
    ]
    similarity = (bits[0] @ bits[1].T).numpy()
    best_index = similarity.argmax(axis=1)
    max_similarity = similarity.max(axis=1)
    mutual_indices = np.flatnonzero(
        (max_similarity == similarity.max(axis=0)[best_index])
        & (max_similarity > bits[0].shape[1] - 2 * _MAX_HAMMING_DISTANCE)
    )
    mutual_indices = mutual_indices[np.argsort(-max_similarity[mutual_indices], kind="stable")]
    return earlier.corners[mutual_indices], later.corners[best_index[mutual_indices]]


def _compute_epipolar_residuals(
    earlier_xy: Floats, later_xy: Floats, angles_rad: Floats
) -> tuple[Floats, Floats]:
    """Return each match's distance from its epipolar line, and whether its scale change is plausible.

    Both are (rotations, matches), and assume forward translation.
    """
    yaw, pitch, roll = angles_rad.T[..., None]
    depth = np.sin(yaw) * earlier_xy[:, 0] + np.cos(yaw)
    x = (np.cos(yaw) * earlier_xy[:, 0] - np.sin(yaw)) / depth
    y = earlier_xy[:, 1] / depth
    x, y = x - roll * y + pitch * x * y, y + roll * x + pitch * (1 + y * y)
    squared_radius = (later_xy * later_xy).sum(1)
    residuals = (later_xy[:, 0] * y - later_xy[:, 1] * x) / np.sqrt(
        (squared_radius + x * x + y * y) / 2 + 1e-4
    )
    zoom = (later_xy[:, 0] * x + later_xy[:, 1] * y) / (squared_radius + 1e-6)
    return residuals, (zoom > 0.5) & (zoom < 1.1)
