"""Preprocess images for optical flow, and map outputs back to the distorted source pixels."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.questions.motion_map import MotionMap, sample_bilinear
from dopplerlens.core.snapshots.pixel_snapshot import ClipSample, LabelSnapshot, SampleLabels
from dopplerlens.core.utils.arrays import Floats, Image

FRAME_COUNT = 3  # per input clip
INPUT_SIZE = WIDTH, HEIGHT = 512, 288
CELL_PX = 4  # stride of the flow and of the outputs
ROWS = HEIGHT // CELL_PX
COLUMNS = WIDTH // CELL_PX
MID_GREY = 128
_NOISE_VARIANCE = 4  # in grey levels: fainter texture than this is not amplified
_TEXTURE_GAIN = 45  # grey levels per local standard deviation
_MIN_CORNER_COUNT = 20
_MAX_RAY_SLOPE = 2.5  # 68° off axis; a pinhole cannot hold a fisheye's whole field of view
_CORNER_ROWS = round(0.7 * HEIGHT)  # the road below moves too far between frames to match


def to_pinhole_camera(camera: Camera) -> Camera:
    """Return a distortion-free camera with the same image size and field of view as `camera`."""
    if camera.distortion is None:
        return camera
    u, v = camera.intrinsics[:2, 2]
    size = np.array([camera.width, camera.height])
    first_xy, last_xy = (
        camera.compute_rays(np.array([[x, v], [u, y]]))[:, :2]
        .diagonal()
        .clip(-_MAX_RAY_SLOPE, _MAX_RAY_SLOPE)
        for x, y in ((0, 0), size)
    )
    fx, fy = size / (last_xy - first_xy)
    x, y = first_xy
    return replace(
        camera, intrinsics=np.array([[fx, 0, -fx * x], [0, fy, -fy * y], [0, 0, 1]]), distortion=None
    )


def scale_intrinsics(camera: Camera, width: int, height: int) -> Floats:
    """Return the intrinsics for an image resized to `width` × `height`, with integer pixel centres."""
    scale = np.array([[width / camera.width, 0, -0.5], [0, height / camera.height, -0.5], [0, 0, 1]])
    intrinsics: Floats = scale @ camera.intrinsics
    return intrinsics


def undistort_image(camera: Camera, image: Any) -> Any:
    """Remap `image`, at any resolution, from `camera` to its pinhole equivalent."""
    if camera.distortion is None:
        return image
    size = image.shape[1::-1]
    source_intrinsics, pinhole_intrinsics = (
        scale_intrinsics(camera_model, *size) for camera_model in (camera, to_pinhole_camera(camera))
    )
    lens_module = cv2.fisheye if camera.distortion_model == "equidistant" else cv2
    coordinate_map, interpolation_map = lens_module.initUndistortRectifyMap(
        source_intrinsics, camera.distortion, np.eye(3), pinhole_intrinsics, size, cv2.CV_16SC2
    )
    return cv2.remap(
        image, coordinate_map, interpolation_map, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )


def undistort_labels(snapshot: LabelSnapshot, clip_sample: ClipSample) -> tuple[Camera, SampleLabels]:
    """Return the pinhole camera of `clip_sample`, and its labels in that camera's pixels."""
    camera = clip_sample.clip[-1].camera
    labels = snapshot.get_labels(clip_sample)
    pinhole = to_pinhole_camera(camera)
    if pinhole is not camera and len(labels.uv):
        labels = structs.replace(labels, uv=pinhole.project_points(camera.compute_rays(labels.uv)))
    return pinhole, labels


def resample_to_source(camera: Camera, motion_map: MotionMap) -> MotionMap:
    """Resample `motion_map` from the pinhole image to the distorted image, where its rows are curved."""
    if camera.distortion is None:
        return motion_map
    pinhole = to_pinhole_camera(camera)
    rows, columns = motion_map.cells.shape[1:]
    u = (np.arange(columns) + 0.5) / columns * camera.width
    outline_v = camera.project_points(
        pinhole.compute_rays(_build_pixel_grid(u, np.array(motion_map.supervised_v)))
    )[:, 1]
    top, bottom = np.nanquantile(outline_v, [0, 1]).clip(0, camera.height).tolist()
    v = top + (np.arange(rows) + 0.5) / rows * (bottom - top)
    uv = pinhole.project_points(camera.compute_rays(_build_pixel_grid(u, v)))
    uv[:, 1] = uv[:, 1].clip(*motion_map.supervised_v)
    normalized_uv = (uv - motion_map.extent_px[:2]) / motion_map.extent_px[2:]

    def resample_cells(cells: Floats) -> Floats:
        return sample_bilinear(cells, normalized_uv).reshape(cells.shape)

    return structs.replace(
        motion_map,
        extent_px=(0, top, camera.width, bottom - top),
        cells=resample_cells(motion_map.cells),
        velocity_mps=None if motion_map.velocity_mps is None else resample_cells(motion_map.velocity_mps),
        supervised_v=(top, bottom),
    )


def _build_pixel_grid(u: Floats, v: Floats) -> Floats:
    return np.dstack(np.meshgrid(u, v)).reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class PreprocessedImage:
    """An undistorted, resized camera image with its normalised texture and ORB features."""

    colour: Image  # at half of INPUT_SIZE
    texture: Any  # (HEIGHT, WIDTH) uint8 centred on MID_GREY, with local contrast normalisation
    intrinsics: Floats  # pinhole, at INPUT_SIZE, with integer pixel centres
    corners: Floats  # (N, 2) rays' x and y at depth 1
    descriptors: Any  # (N, 32) bytes

    @property
    def is_blank(self) -> bool:
        return len(self.corners) < _MIN_CORNER_COUNT


def load_preprocessed_image(record: CameraRecord) -> PreprocessedImage:
    image = undistort_image(record.camera, read_image(record, half_size=record.camera.width >= 2 * WIDTH))
    image = cv2.resize(image, INPUT_SIZE, interpolation=cv2.INTER_AREA)
    intrinsics = scale_intrinsics(to_pinhole_camera(record.camera), *INPUT_SIZE)
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    high_pass = grey - cv2.GaussianBlur(grey, (0, 0), 3)
    contrast = np.sqrt(cv2.blur(high_pass * high_pass, (21, 21)) + _NOISE_VARIANCE)
    texture = np.clip(high_pass / contrast * _TEXTURE_GAIN + MID_GREY, 0, 255).astype(np.uint8)

    detector = cv2.ORB.create(
        nfeatures=900, scaleFactor=1.15, nlevels=4, edgeThreshold=16, patchSize=21, fastThreshold=30
    )
    keypoints = detector.detect(texture[: _CORNER_ROWS + 16])
    for keypoint in keypoints:
        keypoint.angle = 0  # a car hardly rolls, and upright descriptors match twice as often
    keypoints, descriptors = detector.compute(texture[: _CORNER_ROWS + 16], keypoints)
    uv = np.array([keypoint.pt for keypoint in keypoints]).reshape(-1, 2)
    corners = (uv - intrinsics[:2, 2]) / intrinsics.diagonal()[:2]
    colour = np.asarray(cv2.resize(image, (WIDTH // 2, HEIGHT // 2), interpolation=cv2.INTER_AREA), np.uint8)
    return PreprocessedImage(colour, texture, intrinsics, corners, descriptors)


def warp_texture(image: PreprocessedImage, ray_from_pixel: Floats, size: tuple[int, int] = INPUT_SIZE) -> Any:
    """Resample `image.texture` to `size`. `ray_from_pixel` maps output pixels to camera rays."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(
        image.texture, image.intrinsics @ ray_from_pixel, size, flags=flags, borderValue=(MID_GREY,)
    )
