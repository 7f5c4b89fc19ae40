"""Match a bag's image topics to their CameraInfo, and derive the lens model of the recorded images."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.bags.settings import SensorEntry
from dopplerlens.core.datasets.bags.topics import CameraInfo, Topic
from dopplerlens.core.datasets.logs.calibration import CameraConfig
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.utils.arrays import Floats

# The optical frame (x right, y down, z forward) in a body frame (x forward, y left, z up).
BODY_FROM_OPTICAL = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])

_RECTIFIED_TOPIC = re.compile(r"(?<![a-z])(rect|undist)", re.IGNORECASE)  # as in image_proc's image_rect
_TRANSPORT_SUFFIX = re.compile(r"[/_](compressed|ffmpeg|foxglove|h26[45])$")
_MAX_ASPECT_ERROR = 0.01


class UncalibratedCameraConfig(CameraConfig, frozen=True):
    """A camera whose images can be shown, but into which nothing is projected."""

    @property
    def camera(self) -> Camera:
        return Camera(np.array(self.intrinsics), self.width, self.height, calibrated=False)


def create_uncalibrated_config(width: int, height: int, vehicle_from_body: Floats) -> CameraConfig:
    return UncalibratedCameraConfig(
        vehicle_from_sensor=(vehicle_from_body @ BODY_FROM_OPTICAL).tolist(),
        width=width,
        height=height,
        intrinsics=((width, 0, width / 2), (0, width, height / 2), (0, 0, 1)),
    )


class Lens(NamedTuple):
    fields: SensorEntry  # the keys of `CameraConfig`, other than the mount
    frame_from_camera: Floats  # from the frame that the intrinsics describe to the image's TF frame
    resize_warning: str


def drop_redundant_transports(images: Sequence[Topic]) -> list[Topic]:
    """Keep one of image_transport's topics for each image: the fullest, and of those the raw or JPEG one."""
    topics_by_base: dict[str, Topic] = {}
    for topic in sorted(images, key=lambda topic: (-round(topic.message_count, -1), topic.name)):
        topics_by_base.setdefault(_TRANSPORT_SUFFIX.sub("", topic.name), topic)
    return [topic for topic in images if topic in topics_by_base.values()]


def find_camera_info(image: Topic, camera_infos: Sequence[Topic], *, is_only_camera: bool) -> Topic | None:
    """Return the CameraInfo in the nearest namespace above `image`, or else the one in its frame."""

    def get_namespace(camera_info: Topic) -> str:
        return camera_info.name.rpartition("/")[0]

    def is_in_same_frame(camera_info: Topic) -> bool:
        return camera_info.frame_id == image.frame_id != ""

    neighbors = [info for info in camera_infos if f"{image.name}/".startswith(f"{get_namespace(info)}/")]
    if neighbors:
        namespace = max(map(get_namespace, neighbors), key=len)
        neighbors = [info for info in neighbors if get_namespace(info) == namespace]
        if (
            len(neighbors) == 1
            and (namespace or is_only_camera)
            and not is_in_other_frame(neighbors[0], image)
        ):
            return neighbors[0]
    for candidates in (neighbors, camera_infos):
        if len(matches := list(filter(is_in_same_frame, candidates))) == 1:
            return matches[0]
    return camera_infos[0] if is_only_camera and len(camera_infos) == 1 else None


def is_in_other_frame(camera_info: Topic, image: Topic) -> bool:
    return "" not in (camera_info.frame_id, image.frame_id) and camera_info.frame_id != image.frame_id


def is_rectified_topic(topic: str) -> bool:
    return bool(_RECTIFIED_TOPIC.search(topic))


def derive_lens(
    info: CameraInfo, image_size: tuple[int, int], *, rectified: bool, shares_frame: bool
) -> Lens:
    """Return the lens of images of `image_size`. Raise `ValueError` with a message if `info` does not fit.

    A raw image has K and D, and a rectified one has R and P. `shares_frame` means that the two cameras of a
    stereo pair name one TF frame, so that the baseline in P is the only record of their offset.
    """
    frame_from_camera = np.eye(4)
    has_projection = len(info.projection) == 12 and info.projection[0] > 0
    if has_projection and (rectified or not info.intrinsics[0]):
        projection = np.reshape(info.projection, (3, 4))
        intrinsics = projection[:, :3].copy()
        if len(info.rectification) == 9 and any(info.rectification):
            frame_from_camera[:3, :3] = np.reshape(info.rectification, (3, 3)).T
        if shares_frame and projection[1, 1]:
            frame_from_camera[:2, 3] = -projection[:2, 3] / np.diag(projection)[:2]
    else:
        intrinsics = np.reshape(info.intrinsics, (3, 3))
    intrinsics[2] = (0, 0, 1)

    left_px, top_px, region_width, region_height = info.region
    intrinsics[:2, 2] -= (left_px, top_px)
    calibrated_size = np.array([region_width or info.width, region_height or info.height])
    expected_size = np.where(calibrated_size, calibrated_size // info.binning, image_size)
    scale = np.divide(image_size, np.maximum(expected_size, 1))
    sizes = "its images are {}×{}, and its CameraInfo is for {}×{}".format(*image_size, *expected_size)
    if abs(scale[0] / scale[1] - 1) > _MAX_ASPECT_ERROR:
        raise ValueError(sizes)
    intrinsics[:2] *= (scale / info.binning)[:, None]

    fields: SensorEntry = {"intrinsics": intrinsics.tolist()}
    if not rectified and info.intrinsics[0]:
        fields |= {"distortion": info.distortion, "distortion_model": info.distortion_model}
    return Lens(
        fields, frame_from_camera, f"{sizes}, so the intrinsics are scaled" * bool((scale != 1).any())
    )
