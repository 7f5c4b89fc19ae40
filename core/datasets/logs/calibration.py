"""Parse and validate a log's `calibration.json`: the intrinsics and extrinsics of its sensors."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct, field, structs

from dopplerlens.core.datasets.sensor_settings import (
    Cause,
    QuaternionOrder,
    RadarSettings,
    RigSettings,
    SensorOverrides,
    SensorSettings,
    select_facing_radars,
)
from dopplerlens.core.geometry.camera import Camera, create_camera
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import DatasetError, UserError
from dopplerlens.core.utils.files import read_user_file
from dopplerlens.core.utils.input_limits import MAX_IMAGE_SIDE

Quantity = Literal[
    "x_m", "y_m", "z_m", "range_m", "azimuth_rad", "azimuth_deg", "elevation_rad", "elevation_deg",
    "doppler_mps", "doppler_kmh", "rcs_dbsm", "power", "power_db",
]  # fmt: skip
_ImageSide = Annotated[int, Meta(ge=8, le=MAX_IMAGE_SIDE)]
_Row3 = tuple[float, float, float]
_Row4 = tuple[float, float, float, float]
_Matrix4 = tuple[_Row4, _Row4, _Row4, _Row4]

_FORMAT = 1
_NAME = re.compile(r"[A-Za-z][\w-]{0,39}", re.ASCII)
MAX_SENSORS = 32
_MAX_OFFSET_M = 30.0
_ROTATION_TOLERANCE = 5e-3  # three decimals are enough


def _orthonormalize_mount(vehicle_from_sensor: _Matrix4) -> Floats:
    matrix = np.array(vehicle_from_sensor, float)
    left, _, right = np.linalg.svd(matrix[:3, :3])
    matrix[:3, :3] = left @ right
    return matrix


def _find_mount_error(vehicle_from_sensor: _Matrix4) -> str | None:
    """Return a message that describes the first invalid value, or None."""
    matrix = np.array(vehicle_from_sensor)
    rotation = matrix[:3, :3]
    if np.abs(matrix[3] - (0, 0, 0, 1)).max() > 1e-6:
        cause = "is transposed" if not matrix[:3, 3].any() else "must end in the row 0, 0, 0, 1"
        return f"vehicle_from_sensor {cause}. The translation goes in the last column."
    if np.abs(matrix[:3, 3]).max() > _MAX_OFFSET_M:
        return f"vehicle_from_sensor puts it over {_MAX_OFFSET_M:.0f} m from the vehicle. Give metres."
    if np.abs(rotation).max() > 2 or np.abs(rotation @ rotation.T - np.eye(3)).max() > _ROTATION_TOLERANCE:
        return "vehicle_from_sensor is not rigid. Its upper left 3×3 must be a rotation."
    if np.linalg.det(rotation) < 0:
        return "vehicle_from_sensor is a reflection. Use right-handed axes."
    return None


class CameraConfig(SensorSettings, frozen=True):
    vehicle_from_sensor: _Matrix4
    width: _ImageSide
    height: _ImageSide
    intrinsics: tuple[_Row3, _Row3, _Row3]
    distortion: tuple[float, ...] = ()
    distortion_model: str = ""

    @property
    def extrinsics(self) -> Floats:
        """The (4, 4) `vehicle_from_sensor`, with its rotation orthonormalised."""
        return _orthonormalize_mount(self.vehicle_from_sensor)

    @property
    def camera(self) -> Camera:
        return create_camera(
            np.array(self.intrinsics), self.width, self.height, self.distortion, self.distortion_model
        )

    def find_error(self) -> str | None:
        (fx, _, cx), (lower_left, fy, cy), last_row = self.intrinsics
        if last_row != (0, 0, 1) or lower_left or min(fx, fy) < 2:
            cause = "is transposed" if any(last_row[:2]) and not (cx or cy) else "is not a camera matrix"
            return f"intrinsics {cause}. Write [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], in pixels."
        if not (0 < cx < self.width and 0 < cy < self.height):
            return "The principal point lies outside width and height. Give intrinsics for the saved images."
        try:
            create_camera(np.eye(3), self.width, self.height, self.distortion, self.distortion_model)
        except ValueError as error:
            return str(error)
        message = _find_mount_error(self.vehicle_from_sensor)
        if message is None and abs(self.vehicle_from_sensor[2][1]) < 0.3:
            return (
                "vehicle_from_sensor rolls the image sideways, as an inverse or transposed rotation does. "
                "A camera's axes are x right, y down, z forward."
            )
        return message


class RadarConfig(RadarSettings, frozen=True):
    vehicle_from_sensor: _Matrix4
    doppler_positive: Literal["receding", "approaching"]  # required here, unlike in the base class
    has_doppler: bool = True
    # The names or indices of the columns in the files.
    columns: dict[Quantity, str | Annotated[int, Meta(ge=0)]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.doppler_unit is None and "doppler_kmh" in self.columns:
            structs.force_setattr(self, "doppler_unit", "kmh")

    @property
    def extrinsics(self) -> Floats:
        """The (4, 4) `vehicle_from_sensor`, with its rotation orthonormalised."""
        return _orthonormalize_mount(self.vehicle_from_sensor)

    def find_error(self) -> str | None:
        message = _find_mount_error(self.vehicle_from_sensor)
        if message is None and abs(self.vehicle_from_sensor[2][2]) < 0.5:
            return "vehicle_from_sensor rolls it sideways. A radar's axes are x forward, y left, z up."
        return message


class Calibration(Struct, frozen=True):
    path: str
    cameras: dict[str, CameraConfig]
    radars: dict[str, RadarConfig]
    settings: RigSettings

    @property
    def frame_sensor(self) -> str:
        """The sensor whose files name the frames: the first radar, or without one the first camera."""
        return next(iter(self.radars or self.cameras))

    @property
    def has_doppler(self) -> bool:
        return bool(self.radars) and all(radar.has_doppler for radar in self.radars.values())

    def get_facing_radars(self, camera: str) -> list[str]:
        radar_mounts = {name: radar.extrinsics for name, radar in self.radars.items()}
        return select_facing_radars(self.cameras[camera].extrinsics, radar_mounts)

    def apply_overrides(self, overrides: SensorOverrides, recording: str) -> "Calibration":
        return Calibration(
            self.path,
            {name: overrides.apply_to(camera, recording, name) for name, camera in self.cameras.items()},
            {name: overrides.apply_to(radar, recording, name) for name, radar in self.radars.items()},
            overrides.apply_to(self.settings, recording),
        )


class _CalibrationFile(Struct, forbid_unknown_fields=True):
    format: Literal[1]
    cameras: Annotated[dict[str, Any], Meta(min_length=1, max_length=MAX_SENSORS)]
    radars: Annotated[dict[str, Any], Meta(max_length=MAX_SENSORS)] = {}
    pose_quaternion_order: QuaternionOrder = "wxyz"
    ignored_checks: tuple[Cause, ...] = ()


def read_calibration(path: Path) -> Calibration:
    fields = read_json(path)
    if isinstance(format_version := fields.get("format"), int) and format_version > _FORMAT:
        raise DatasetError(
            f"{path} has format {format_version}, from a newer Dopplerlens. Upgrade to open it."
        )
    document = convert_fields(fields, _CalibrationFile, str(path))
    check_sensor_names(path, [*document.cameras, *document.radars])
    cameras = {
        name: convert_fields(sensor_fields, CameraConfig, f"{path}, {name}")
        for name, sensor_fields in document.cameras.items()
    }
    radars = {
        name: convert_fields(_fill_unused_sign(sensor_fields), RadarConfig, f"{path}, {name}")
        for name, sensor_fields in document.radars.items()
    }
    configs: dict[str, CameraConfig | RadarConfig] = {**cameras, **radars}
    for name, config in configs.items():
        if message := config.find_error():
            raise DatasetError(f"{path}, {name}: {message}")
    settings = RigSettings(
        pose_quaternion_order=document.pose_quaternion_order, ignored_checks=document.ignored_checks
    )
    return Calibration(str(path), cameras, radars, settings)


def check_sensor_names(path: Path, names: list[str]) -> None:
    for name in names:
        if not _NAME.fullmatch(name) or ["all", *map(str.lower, names)].count(name.lower()) > 1:
            raise DatasetError(
                f"{path}: {name[:50]!r} cannot name a sensor. Give each its own name of letters, digits, _ "
                'and -, starting with a letter, other than "all".'
            )


def _fill_unused_sign(radar_fields: object) -> object:
    """Return `radar_fields` with the otherwise required `doppler_positive`, if `has_doppler` is false."""
    if isinstance(radar_fields, dict) and radar_fields.get("has_doppler") is False:
        return {"doppler_positive": "receding"} | radar_fields
    return radar_fields


def read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(read_user_file(path), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise DatasetError(f"{path} is not a JSON object: {error}.") from error
    except UserError as error:
        raise DatasetError(str(error)) from error


def convert_fields[Document](fields: object, target_type: type[Document], location: str) -> Document:
    try:
        return msgspec.convert(fields, target_type, strict=False)  # accepts 1280.0 as an int
    except msgspec.ValidationError as error:
        cause = str(error).replace("`$.", "`")[:200]
        raise DatasetError(f'{location}: {cause}. See "Own logs" on the manual\'s Datasets page.') from error
