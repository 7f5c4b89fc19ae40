"""K-Radar's camera intrinsics, and the camera and radar extrinsics in the lidar frame."""

import zipfile
import zlib
from typing import Annotated

import msgspec
import numpy as np

from dopplerlens.core.datasets.kradar.discovery import FileGroup
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.poses import invert_pose
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import DatasetError, UserError
from dopplerlens.core.utils.files import read_user_file
from dopplerlens.core.utils.input_limits import MAX_CAMERA_FILE_BYTES, format_size_limit

_WIDTH, _HEIGHT = 1280, 720
# The number of each stereo pair's left camera, and its nominal yaw in degrees.
_CAMERA_MOUNTS = {"cam-front": (1, 90), "cam-right": (3, 180), "cam-rear": (5, -90), "cam-left": (7, 0)}
_RADAR_FROM_LIDAR_M = (-2.54, 0.3, 0.7)
_MAX_OFFSET_M = 10  # both sensors are on one car
# Release 88f3be8's simulator wrote these, and rendered with them as they are. No real file has them.
_LEGACY_SIMULATOR_INTRINSICS = [[568, 0, 629], [0, 577, 369], [0, 0, 1]]
_FocalLength = Annotated[float, msgspec.Meta(ge=1, le=1e5)]
_Number = Annotated[float, msgspec.Meta(ge=-1e5, le=1e5)]


class _CameraFile(msgspec.Struct):
    fx: _FocalLength
    fy: _FocalLength
    px: _Number
    py: _Number
    k1: _Number
    k2: _Number
    k3: _Number
    k4: _Number
    k5: _Number
    roll_ldr2cam: _Number
    pitch_ldr2cam: _Number
    yaw_ldr2cam: _Number
    x_ldr2cam: _Number
    y_ldr2cam: _Number
    z_ldr2cam: _Number


def read_camera(calibration: FileGroup, name: str) -> tuple[Camera, Floats]:
    """Return the camera and `lidar_from_camera`, or raise `DatasetError`."""
    import yaml

    member = f"{calibration.prefix}cam_{_CAMERA_MOUNTS[name][0]}.yml"
    try:
        path = zipfile.Path(calibration.path, member) if calibration.prefix else calibration.path / member
        with path.open("rb") as stream:
            content = stream.read(MAX_CAMERA_FILE_BYTES + 1)
        if len(content) > MAX_CAMERA_FILE_BYTES:
            raise ValueError(f"it is over the limit of {format_size_limit(MAX_CAMERA_FILE_BYTES)}")
        file = msgspec.convert(yaml.safe_load(content), _CameraFile, strict=False)
        camera = _build_camera(file)
    except (
        OSError,
        KeyError,
        ValueError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        yaml.YAMLError,
        msgspec.ValidationError,
    ) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise DatasetError(
            f"{calibration.path / member} cannot be used ({cause}), so nothing is drawn on {name}. "
            "Copy it again from the K-Radar repository."
        ) from error
    camera_from_lidar = _build_rotation(file.roll_ldr2cam, file.pitch_ldr2cam, file.yaw_ldr2cam)
    camera_from_lidar[:3, 3] = file.x_ldr2cam, file.y_ldr2cam, file.z_ldr2cam
    return camera, invert_pose(camera_from_lidar)


def _build_camera(file: _CameraFile) -> Camera:
    """Return the camera that the dataset's extrinsics were tuned against, or raise `ValueError`.

    The authors project with OpenCV's optimal new camera matrix for alpha=0. With the matrix in the file,
    points project 14-35 px too far right.
    """
    import cv2

    intrinsics: Floats = np.array([[file.fx, 0, file.px], [0, file.fy, file.py], [0, 0, 1]])
    distortion = np.array([file.k1, file.k2, file.k3, file.k4, file.k5])
    if intrinsics.tolist() != _LEGACY_SIMULATOR_INTRINSICS:
        intrinsics = np.asarray(
            cv2.getOptimalNewCameraMatrix(intrinsics, distortion, (_WIDTH, _HEIGHT), 0)[0], float
        )
    if not (np.isfinite(intrinsics).all() and min(intrinsics[0, 0], intrinsics[1, 1]) >= 1):
        raise ValueError("its distortion coefficients k1 to k5 give no valid camera matrix")
    return Camera(intrinsics, _WIDTH, _HEIGHT, distortion, stereo=True)


def build_nominal_camera(name: str) -> tuple[Camera, Floats]:
    """Return an uncalibrated camera of the correct image size, and its nominal `lidar_from_camera`."""
    intrinsics = np.array([[570, 0, _WIDTH / 2], [0, 570, _HEIGHT / 2], [0, 0, 1]])
    camera = Camera(intrinsics, _WIDTH, _HEIGHT, stereo=True, calibrated=False)
    return camera, invert_pose(_build_rotation(90, 0, _CAMERA_MOUNTS[name][1]))


def read_radar_extrinsics(offset_files: FileGroup | None, limitations: list[str]) -> Floats:
    """Return `lidar_from_radar`. The file has only the x and y offsets; the rotation is the identity."""
    lidar_from_radar = np.eye(4)
    lidar_from_radar[:3, 3] -= _RADAR_FROM_LIDAR_M
    if offset_files and (path := offset_files.path / "calib_radar_lidar.txt").exists():
        try:
            _, x, y = map(float, read_user_file(path).splitlines()[1].split(",")[:3])
            if not abs(x) + abs(y) < _MAX_OFFSET_M:
                raise ValueError
            lidar_from_radar[:2, 3] = -x, -y
        except (UserError, ValueError, IndexError):
            limitations.append(f"{path} is damaged, so the radar has its default pose. Extract it again.")
    return lidar_from_radar


def _build_rotation(roll_deg: float, pitch_deg: float, yaw_deg: float) -> Floats:
    """Return Rx(roll) · Ry(pitch) · Rz(yaw) as a transform."""
    pose = np.eye(4)
    for (first_axis, second_axis), angle in zip(
        ((1, 2), (2, 0), (0, 1)), np.radians([roll_deg, pitch_deg, yaw_deg]), strict=True
    ):
        rotation = np.eye(4)
        rotation[
            [first_axis, first_axis, second_axis, second_axis],
            [first_axis, second_axis, first_axis, second_axis],
        ] = np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)
        pose = pose @ rotation
    return pose
