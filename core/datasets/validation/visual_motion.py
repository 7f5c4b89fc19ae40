"""Measure a camera's motion from tracked corners, and from that its yaw and time offset to the poses."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from dopplerlens.core.datasets.records import CameraRecord, SceneData
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.datasets.validation.regression import Estimate, fit_line, fit_time_shift
from dopplerlens.core.datasets.validation.samples import has_measured_poses, select_spread
from dopplerlens.core.geometry.poses import build_pose_matrix, invert_pose
from dopplerlens.core.geometry.velocity import compute_unit_directions
from dopplerlens.core.utils.arrays import Floats, Image
from dopplerlens.core.utils.errors import SensorFileError

_MAX_IMAGE_PAIR_COUNT = 40  # per scene
_IMAGE_INTERVAL_RANGE_US = (180_000, 600_000)
_MIN_BASELINE_M = 0.5
_MAX_IMAGE_WIDTH = 800
_MAX_CORNER_COUNT = 600
_MAX_ROUND_TRIP_PX = 0.7  # of a corner that is tracked forwards and back
_MIN_INLIER_COUNT = 30
_MIN_PARALLAX_PX = 2.0  # of the upper quartile of the inliers; with less, the direction is unobservable
_ROBUST_SCALES_PX = (8, 4, 2, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.5)  # of each Gauss-Newton iteration


class VisualMotion(NamedTuple):
    """Both vectors are (3,), in the axes of the first camera."""

    first: CameraRecord
    second: CameraRecord
    rotation_vector_rad: Floats
    travel_direction: Floats


def measure_visual_motions(pairs: Sequence[tuple[CameraRecord, CameraRecord]]) -> Iterator[VisualMotion]:
    """Yield the motion of each pair of images that are readable and show enough static texture."""
    images: dict[CameraRecord, Image] = {}
    for first, second in pairs:
        with suppress(SensorFileError):
            images = {
                record: images[record] if record in images else _read_grey_image(record)
                for record in (first, second)
            }
            if motion := _measure_motion(first, second, images[first], images[second]):
                yield motion


def _read_grey_image(camera_record: CameraRecord) -> Image:
    import cv2

    is_large = camera_record.camera.width >= 2 * _MAX_IMAGE_WIDTH
    image = cv2.cvtColor(read_image(camera_record, half_size=is_large), cv2.COLOR_RGB2GRAY)
    scale = min(_MAX_IMAGE_WIDTH / image.shape[1], 1)
    return cast(Image, cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))


def _measure_motion(
    first: CameraRecord, second: CameraRecord, first_image: Image, second_image: Image
) -> VisualMotion | None:
    import cv2

    camera = first.camera
    scale = np.divide(first_image.shape[::-1], (camera.width, camera.height))
    corners = cv2.goodFeaturesToTrack(first_image, _MAX_CORNER_COUNT, 0.005, first_image.shape[1] / 100)
    if corners is None or len(corners) < _MIN_INLIER_COUNT:
        return None
    start_px = corners[:, 0].astype(np.float32)
    first_rays = compute_unit_directions(camera.compute_rays((start_px + 0.5) / scale - 0.5))
    # The poses give only the starting point: the rotation for tracking, and both for the fit.
    rotation: Floats = first.world_from_camera[:3, :3].T @ second.world_from_camera[:3, :3]
    direction: Floats = (second.world_from_camera - first.world_from_camera)[:3, 3] @ first.world_from_camera[
        :3, :3
    ]
    predicted_px = (camera.project_points(first_rays @ rotation) + 0.5) * scale - 0.5
    shift_px = np.nan_to_num(predicted_px - start_px).astype(np.float32)

    def track_corners(source: Image, target: Image, source_px: Floats, guess_px: Floats) -> Floats:
        target_px, is_found, _ = cv2.calcOpticalFlowPyrLK(
            source,
            target,
            source_px,
            guess_px,
            winSize=(15, 15),
            maxLevel=4,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        )
        return np.where(is_found, target_px, np.float32(-1e4))

    end_px = track_corners(first_image, second_image, start_px, start_px + shift_px)
    round_trip_px = track_corners(second_image, first_image, end_px, end_px - shift_px)
    is_tracked = np.hypot(*(round_trip_px - start_px).T) < _MAX_ROUND_TRIP_PX
    if is_tracked.sum() < _MIN_INLIER_COUNT:
        return None
    first_rays = first_rays[is_tracked]
    second_rays = compute_unit_directions(camera.compute_rays((end_px[is_tracked] + 0.5) / scale - 0.5))
    rad_per_px = 1 / (camera.intrinsics[0, 0] * scale[0])
    rotation, direction, residuals_rad = _fit_epipolar_geometry(
        first_rays, second_rays, rotation, direction, rad_per_px
    )
    is_inlier = np.abs(residuals_rad) < rad_per_px
    if is_inlier.sum() < max(_MIN_INLIER_COUNT, len(is_inlier) / 2):
        return None
    parallax_rad = np.linalg.norm(second_rays @ rotation.T - first_rays, axis=1)[is_inlier]
    if np.quantile(parallax_rad, 0.75) < _MIN_PARALLAX_PX * rad_per_px:
        return None
    return VisualMotion(first, second, np.ravel(cv2.Rodrigues(rotation)[0]).astype(float), direction)


def _fit_epipolar_geometry(
    first_rays: Floats, second_rays: Floats, rotation: Floats, direction: Floats, rad_per_px: float
) -> tuple[Floats, Floats, Floats]:
    """Refine the (3, 3) `first_from_second` rotation and the travel direction, with a Cauchy loss.

    Also return each match's (N,) angle from its epipolar plane.
    """
    for scale_px in _ROBUST_SCALES_PX:
        direction = direction / np.linalg.norm(direction)
        rotated_rays = second_rays @ rotation.T
        normals = np.cross(direction, first_rays)
        norms = np.sqrt((normals**2 + np.cross(direction, rotated_rays) ** 2).sum(axis=1) / 2 + 1e-6)
        residuals_rad = (normals * rotated_rays).sum(axis=1) / norms
        tangents = np.linalg.svd(direction[None])[2][1:]  # two unit vectors normal to `direction`
        # The second term differentiates `norms`; without it, the direction is biased to the image centre.
        direction_jacobian = (
            np.cross(first_rays, rotated_rays)
            + (residuals_rad * (first_rays @ direction) / norms)[:, None] * first_rays
        )
        jacobian = (
            np.hstack([np.cross(rotated_rays, normals), direction_jacobian @ tangents.T]) / norms[:, None]
        )
        root_weights = (1 + (residuals_rad / (scale_px * rad_per_px)) ** 2) ** -0.5
        step = np.linalg.lstsq(jacobian * root_weights[:, None], -residuals_rad * root_weights)[0]
        rotation = build_pose_matrix(np.zeros(3), np.append(1, step[:3] / 2))[:3, :3] @ rotation
        direction = direction + step[3:] @ tangents
    return rotation, direction / np.linalg.norm(direction), residuals_rad


def select_image_pairs(history: Sequence[CameraRecord]) -> list[tuple[CameraRecord, CameraRecord]]:
    """Return evenly spaced pairs of calibrated images, between which the camera travels."""
    spaced_records = list(history[:1])
    for record in history:
        if record.timestamp_us - spaced_records[-1].timestamp_us >= _IMAGE_INTERVAL_RANGE_US[0]:
            spaced_records.append(record)
    pairs = [
        (first, second)
        for first, second in pairwise(spaced_records)
        if first.camera.calibrated
        and second.timestamp_us - first.timestamp_us <= _IMAGE_INTERVAL_RANGE_US[1]
        and np.linalg.norm((second.world_from_camera - first.world_from_camera)[:3, 3]) > _MIN_BASELINE_M
    ]
    return select_spread(pairs, _MAX_IMAGE_PAIR_COUNT)


def estimate_camera_yaw_deg(motions: Sequence[tuple[SceneData, list[VisualMotion]]]) -> Estimate | None:
    """Compare the direction of travel in the images with that of the poses."""
    rows = []
    for scene_data, scene_motions in motions:
        for first, second, rotation_vector_rad, direction in scene_motions:
            travel_m = (second.world_from_camera - first.world_from_camera)[:3, 3]
            expected = travel_m @ first.world_from_camera[:3, :3]
            if not has_measured_poses(scene_data):
                # Estimated poses share the radar's yaw error, so assume a circular arc of the rear axle.
                frame = min(scene_data.frames, key=lambda frame: abs(frame.timestamp_us - first.timestamp_us))
                frame_record = frame.camera_records.get(first.sensor, first)
                ego_from_camera = invert_pose(frame.world_from_ego) @ frame_record.world_from_camera
                turn_rad = ego_from_camera[2, :3] @ rotation_vector_rad
                distance_m = travel_m @ frame.world_from_ego[:3, 0]
                expected = (
                    np.array([distance_m, turn_rad * (distance_m / 2 + ego_from_camera[0, 3]), 0])
                    @ ego_from_camera[:3, :3]
                )
            yaw_deg = np.angle(
                complex(expected[2], expected[0]) / complex(direction[2], direction[0]), deg=True
            )
            curvature = first.world_from_camera[2, :3] @ rotation_vector_rad / np.linalg.norm(travel_m)
            rows.append((first.timestamp_us * 1e-6, float(curvature), float(yaw_deg)))
    # An error in the camera's position or clock also turns that direction, but only in curves.
    return fit_line(np.reshape(rows, (-1, 3)))[0]


def estimate_camera_time_s(motions: Sequence[tuple[SceneData, list[VisualMotion]]]) -> Estimate | None:
    """Align the turn between each pair of images with that of the poses, allowing for a yaw-rate bias."""
    series = []
    for scene_data, scene_motions in motions:
        # The radar's poses are the densest: a dataset may have only a few images per second.
        radar_records = next(iter(scene_data.radar_records.values()), [])
        poses_by_time = {record.timestamp_us: record.world_from_radar for record in radar_records} or {
            frame.timestamp_us: frame.world_from_ego for frame in scene_data.frames
        }
        if scene_motions and has_measured_poses(scene_data):
            headings_rad = np.unwrap([np.arctan2(pose[1, 0], pose[0, 0]) for pose in poses_by_time.values()])
            pose_times_s = np.array(list(poses_by_time)) * 1e-6
            pairs = [
                (
                    first.timestamp_us * 1e-6,
                    second.timestamp_us * 1e-6,
                    first.world_from_camera[2, :3] @ rotation_vector_rad,
                )
                for first, second, rotation_vector_rad, _ in scene_motions
            ]
            series.append((pose_times_s, headings_rad, np.array(pairs)))

    def compute_rows(shift_s: float) -> Floats:
        rows = [np.zeros((0, 4))]
        for pose_times_s, headings_rad, pairs in series:
            start_rad, stop_rad = np.interp(
                pairs[:, :2] + shift_s, pose_times_s, headings_rad, np.nan, np.nan
            ).T
            rows.append(
                np.column_stack(
                    [
                        pairs[:, 0],
                        np.degrees(pairs[:, 2]),
                        np.degrees(stop_rad - start_rad),
                        np.ones(len(pairs)),
                    ]
                )
            )
        return np.vstack(rows)

    return fit_time_shift(compute_rows)
