"""Synthetic fog and snow, added in linear light with an approximate depth map.

`CorruptedInputModel` wraps a model to corrupt its clips. A corrupted image is on disk only while a clip needs
it.
"""

import dataclasses
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.datasets.sensor_files import has_image, read_image
from dopplerlens.core.geometry.camera import NEAR_PLANE_M, Camera
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.questions.records import Answer, Model, Question
from dopplerlens.core.snapshots.pixel_snapshot import ClipSample, LabelSnapshot
from dopplerlens.core.stress.report import CorruptionLevel
from dopplerlens.core.utils.arrays import Floats, Image
from dopplerlens.core.utils.files import atomic_write, compute_digest

_GRID_WIDTH = 200  # columns of the coarse depth map
_MAX_DEPTH_M = 150.0  # this and the next two describe the assumed street
_STREET_HALF_WIDTH_M = 12.0
_ROOF_HEIGHT_M = 10.0
_OBJECT_RADIUS_M = 1.0  # the extent around a label that takes the label's depth
_OBJECT_HEIGHT_M = 1.5
_DEFAULT_HEIGHT_M = 1.5  # of the camera above the road, if its world z is outside the next two
_MIN_HEIGHT_M = 0.5
_MAX_HEIGHT_M = 4.0
_PRIOR_WEIGHT = 0.3  # of the assumed street's depth, against the labels' depths
_MAX_POINT_COUNT = 200  # an imaging radar gives thousands

_CONTRAST_AT_VISIBILITY = 0.05
_GAMMA = 2.2
_LINEAR_LIGHT_LUT = ((np.arange(256) / 255) ** _GAMMA).astype(np.float32)
_AIRLIGHT_PERCENTILE = 85  # the sky by day; by night, well below the lamps
_MAX_AIRLIGHT = 0.6  # a camera would expose for the fog, and not leave it white
_SKY_BLUE_RANGE = (0.2, 0.4)  # from the blue of a wall to that of a sky by day
_NOISE_STD = 1.5  # sensor noise, in grey levels of 255
_FLAKE_DEPTHS_M = (0.5, 6.0)  # minimum and maximum of the individually drawn flakes
_FLAKE_SIZES_M = (0.003, 0.008)  # minimum and maximum diameter
_FALL_MPS = 1.2
_EXPOSURE_S = 0.005
_MIN_FLAKE_BRIGHTNESS = 0.5  # headlights illuminate the near flakes
_SUBPIXEL_BITS = 3  # fractional bits of OpenCV's drawing coordinates

_JPEG_QUALITY = 95
_SAMPLE_QUALITY = 85  # JPEG quality of each level's example image
_SAMPLE_PX = 640  # its width


def compute_label_points(snapshot: LabelSnapshot, sample: ClipSample, record: CameraRecord) -> Floats:
    """Return a sample's (N, 3) label points in the camera frame of `record`, at its timestamp."""
    last_record = sample.clip[-1]
    label_groups = snapshot.get_labels(sample, "radar"), snapshot.get_labels(sample, "boxes")
    uv, depth_m, ground_mps = (
        np.concatenate([getattr(labels, name) for labels in label_groups])
        for name in ("uv", "depth_m", "radial_ground_mps")
    )
    if not (has_depth := depth_m > NEAR_PLANE_M).any():
        return np.empty((0, 3))
    xyz_m = last_record.camera.compute_rays(uv[has_depth]) * depth_m[has_depth, None]
    displacement_m = (
        np.nan_to_num(ground_mps[has_depth]) * (record.timestamp_us - last_record.timestamp_us) * 1e-6
    )
    xyz_m *= (1 + displacement_m / np.linalg.norm(xyz_m, axis=1))[:, None]
    return transform_points(invert_pose(record.world_from_camera) @ last_record.world_from_camera, xyz_m)


def estimate_distance_map(record: CameraRecord, points_m: Floats) -> tuple[Floats, Floats]:
    """Return, on a coarse grid, the distance along each ray in metres and its rise per unit depth."""
    camera = record.camera
    row_count = max(round(_GRID_WIDTH * camera.height / camera.width), 1)
    u, v = np.meshgrid(
        (np.arange(_GRID_WIDTH) + 0.5) * camera.width / _GRID_WIDTH,
        (np.arange(row_count) + 0.5) * camera.height / row_count,
    )
    rays = camera.compute_rays(np.column_stack([u.ravel(), v.ravel()])).reshape(row_count, _GRID_WIDTH, 3)
    ray_x = rays[..., 0]
    ray_slope = rays @ record.world_from_camera[2, :3]
    height_m = _estimate_camera_height_m(record)
    # Work in inverse depth, which is zero instead of infinite at the horizon.
    prior_inverse_depth = np.maximum(
        np.hypot(ray_x / _STREET_HALF_WIDTH_M, ray_slope.clip(0) / _ROOF_HEIGHT_M), 1 / _MAX_DEPTH_M
    )
    weighted_log_sum = _PRIOR_WEIGHT * np.log(prior_inverse_depth)
    weights = np.full_like(prior_inverse_depth, _PRIOR_WEIGHT)
    # Blend each label's depth smoothly into its neighbourhood: an edge in the fog would be trackable.
    points_m = points_m[points_m[:, 2] > NEAR_PLANE_M]
    for x_m, _, depth_m in points_m[:: 1 + len(points_m) // _MAX_POINT_COUNT].tolist():
        above_m = (height_m + ray_slope * depth_m - _OBJECT_HEIGHT_M).clip(0)
        spread = 1 + ((ray_x * depth_m - x_m) ** 2 + above_m**2) / _OBJECT_RADIUS_M**2
        point_weight = depth_m / spread**2  # a distant object must dominate its few pixels
        weighted_log_sum -= point_weight * np.log(depth_m)
        weights += point_weight
    road_inverse_depth = -ray_slope / height_m  # nothing lies below the road
    inverse_depth = np.maximum(np.exp(weighted_log_sum / weights), road_inverse_depth)
    return np.linalg.norm(rays, axis=2) / inverse_depth, ray_slope


def _estimate_camera_height_m(record: CameraRecord) -> float:
    """Return the camera's world z, or a car's typical height if the road is evidently not at z = 0."""
    height_m = float(record.world_from_camera[2, 3])
    return height_m if _MIN_HEIGHT_M <= height_m <= _MAX_HEIGHT_M else _DEFAULT_HEIGHT_M


def add_weather(
    image: Image,
    record: CameraRecord,
    points_m: Floats,
    level: CorruptionLevel,
    ego_speed_mps: float,
    seed: int,
) -> Image:
    """Apply Koschmieder's law, then draw any flakes. `points_m` are labels in the camera frame."""
    if level.visibility_m is None:
        return image
    rng = np.random.default_rng(seed)
    image_size = image.shape[1::-1]
    distance_m, ray_slope = estimate_distance_map(record, points_m)
    light: Any = cv2.LUT(image, _LINEAR_LIGHT_LUT)
    coarse_light = cv2.resize(light, distance_m.shape[::-1], interpolation=cv2.INTER_AREA)
    airlight = _estimate_airlight(coarse_light)
    coarse_transmission = _CONTRAST_AT_VISIBILITY ** (distance_m / level.visibility_m) * (
        1 - _estimate_sky_mask(coarse_light, ray_slope)
    )
    transmission: Any = cv2.resize(coarse_transmission.astype(np.float32), image_size)
    # Blending attenuates the image's sensor noise, which real fog does not, so add it back.
    noise = rng.standard_normal(transmission.shape, np.float32) * np.sqrt(1 - transmission**2) * _NOISE_STD
    scattered_light = (1 - transmission) * airlight
    if level.flakes_per_m3:
        coverage = _render_flake_opacity(record.camera, level.flakes_per_m3, ego_speed_mps, rng)
        transmission *= 1 - coverage
        scattered_light += coverage * (max(1.5 * airlight, _MIN_FLAKE_BRIGHTNESS) - scattered_light)
    light = light * cv2.merge([transmission] * 3) + cv2.merge([scattered_light] * 3)
    intensities = cv2.pow(light, 1 / _GAMMA) * np.float32(255)
    return np.asarray(cv2.add(intensities, cv2.merge([noise] * 3), dtype=cv2.CV_8U), np.uint8)


def _estimate_airlight(light: Floats) -> float:
    """Return the fog's brightness, estimated from the illumination in the image's upper half."""
    upper_half_light = light[: (len(light) + 1) // 2].mean(axis=2)
    return min(float(np.percentile(upper_half_light, _AIRLIGHT_PERCENTILE)), _MAX_AIRLIGHT)


def _estimate_sky_mask(light: Floats, ray_slope: Floats) -> Floats:
    """Return a soft mask of blue sky, which fog hides completely.

    A white wall misclassified as sky is harmless, since it already has the fog's colour.
    """
    red = light[..., 0]
    blue = light[..., 2]
    sky_mask = (
        np.interp(blue, _SKY_BLUE_RANGE, (0, 1))
        * np.clip(10 * (blue - red) + 1, 0, 1)
        * np.clip(20 * ray_slope, 0, 1)
    )
    return np.asarray(cv2.GaussianBlur(sky_mask, (0, 0), 0.7)).clip(0, 1)


def _render_flake_opacity(
    camera: Camera, flakes_per_m3: int, ego_speed_mps: float, rng: np.random.Generator
) -> Floats:
    """Return the per-pixel opacity of near flakes, motion-blurred by their fall and the ego speed."""
    near_m, far_m = _FLAKE_DEPTHS_M
    image_size = np.array([camera.width, camera.height])
    focal_px = camera.intrinsics[0, 0]
    principal_point = camera.intrinsics[:2, 2]
    flake_count = round(flakes_per_m3 * image_size.prod() / focal_px**2 * (far_m**3 - near_m**3) / 3)
    depth_m = np.cbrt(rng.uniform(near_m**3, far_m**3, flake_count))[:, None]  # uniform in volume
    starts_uv = rng.random((flake_count, 2)) * image_size
    drift_mps = rng.normal((0, _FALL_MPS), 0.4, (flake_count, 2))
    ends_uv = (
        starts_uv
        + (drift_mps * focal_px + (starts_uv - principal_point) * ego_speed_mps) * _EXPOSURE_S / depth_m
    )
    widths_px = rng.uniform(*_FLAKE_SIZES_M, flake_count) * focal_px / depth_m[:, 0]
    streaks = (np.stack([starts_uv, ends_uv], axis=1) * 2**_SUBPIXEL_BITS).astype(np.int32)
    coverage = np.zeros((camera.height, camera.width), np.uint8)
    width_bins = np.ceil(2 * widths_px).astype(int)
    for width_bin in np.unique(width_bins).tolist():  # half a pixel wide each; far flakes first
        width_px = width_bin / 2
        is_selected = width_bins == width_bin
        # A streak spreads one flake over its whole area, and smoothing draws it a pixel wider.
        length_px = np.linalg.norm((ends_uv - starts_uv)[is_selected], axis=1).mean()
        thickness = max(int(width_px), 1)
        drawn_px = thickness + 1
        strength = 255 * np.pi / 4 * width_px**2 / (drawn_px * (drawn_px + length_px))
        cv2.polylines(
            coverage, list(streaks[is_selected]), False, (strength,), thickness, cv2.LINE_AA, _SUBPIXEL_BITS
        )
    opacity: Floats = np.asarray(cv2.GaussianBlur(coverage, (3, 3), 0.7), np.float32) / 255
    return opacity


class ImageCorruptor:
    """Corrupts a snapshot's images at one level, deterministically across clips and resumed runs."""

    def __init__(self, snapshot: LabelSnapshot, level: CorruptionLevel) -> None:
        self._snapshot = snapshot
        self.level = level
        # An image takes its depths from the first labelled sample at or after it.
        latest_first = sorted(snapshot.get_samples("val"), key=lambda sample: -sample.clip[-1].timestamp_us)
        self._samples = {_get_record_key(record): sample for sample in latest_first for record in sample.clip}

    def compute_image_id(self, record: CameraRecord) -> str:
        """Return a hexadecimal image id that is the same on every machine."""
        return compute_digest((self._find_sample(record).scene.id, record.sensor, record.timestamp_us))

    def corrupt_image(self, record: CameraRecord) -> Image:
        sample = self._find_sample(record)
        points_m = compute_label_points(self._snapshot, sample, record)
        seed = int(self.compute_image_id(record), 16)
        return add_weather(
            read_image(record), record, points_m, self.level, sample.ego_speed_mps or 0.0, seed
        )

    def _find_sample(self, record: CameraRecord) -> ClipSample:
        """Return the sample whose clip has `record`, or for another image the sample nearest in time."""
        return self._samples.get(_get_record_key(record)) or min(
            self._samples.values(),
            key=lambda sample: (
                sample.clip[-1].sensor != record.sensor,
                abs(sample.clip[-1].timestamp_us - record.timestamp_us),
            ),
        )

    def save_sample(self, sample: ClipSample, path: Path) -> None:
        image = self.corrupt_image(sample.clip[-1])
        size = _SAMPLE_PX, round(_SAMPLE_PX * image.shape[0] / image.shape[1])
        thumbnail = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        if self.level.severity:  # the file may be shared without its report
            caption = f"Simulated {self.level.title.lower()}"
            (width, height), _ = cv2.getTextSize(caption, cv2.FONT_HERSHEY_SIMPLEX, 0.6, 1)
            cv2.rectangle(thumbnail, (0, 0), (width + 12, height + 14), (14, 17, 22), cv2.FILLED)
            cv2.putText(
                thumbnail,
                caption,
                (6, height + 5),
                cv2.FONT_HERSHEY_SIMPLEX,
                0.6,
                (242, 193, 78),
                1,
                cv2.LINE_AA,
            )
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(_encode_jpeg(thumbnail, _SAMPLE_QUALITY))


class CorruptedInputModel:
    """A `Model` that forwards questions to another model, with corrupted copies of their clips."""

    def __init__(self, model: Model, corruptor: ImageCorruptor, directory: Path) -> None:
        self._model = model
        self._corruptor = corruptor
        self._directory = directory
        self._corrupted_records: dict[tuple[str, int], CameraRecord] = {}

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        answers = []
        for (clip, context), clip_questions in groupby(
            questions, lambda question: (question.clip, question.context)
        ):
            neighbors = filter(has_image, context.neighbors) if context else ()
            records = self._corrupt_clip([*clip, *neighbors])
            changes = {
                "clip": records[: len(clip)],
                "context": context and structs.replace(context, neighbors=records[len(clip) :]),
            }
            answers += self._model.answer(
                [structs.replace(question, **changes) for question in clip_questions]
            )
        return answers

    def _corrupt_clip(self, clip: Sequence[CameraRecord]) -> tuple[CameraRecord, ...]:
        for stale_key in self._corrupted_records.keys() - map(_get_record_key, clip):
            Path(self._corrupted_records.pop(stale_key).path).unlink()
        for record in clip:
            if _get_record_key(record) not in self._corrupted_records:
                self._corrupted_records[_get_record_key(record)] = self._write_corrupted_image(record)
        return tuple(self._corrupted_records[_get_record_key(record)] for record in clip)

    def _write_corrupted_image(self, record: CameraRecord) -> CameraRecord:
        # Models cache images by path, so each level needs distinct file names.
        path = self._directory / f"{self._corruptor.level.key}-{self._corruptor.compute_image_id(record)}.jpg"
        self._directory.mkdir(exist_ok=True)
        path.write_bytes(_encode_jpeg(self._corruptor.corrupt_image(record), _JPEG_QUALITY))
        return structs.replace(
            record, path=str(path), camera=dataclasses.replace(record.camera, stereo=False)
        )


def _get_record_key(record: CameraRecord) -> tuple[str, int]:
    return record.path, record.timestamp_us


def _encode_jpeg(image: cv2.typing.MatLike, quality: int) -> bytes:
    _, content = cv2.imencode(
        ".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality]
    )
    return content.tobytes()
