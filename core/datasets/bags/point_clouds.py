"""Decode radar point clouds, and recognise their fields.

The names and conventions come from the sources of these drivers. All give metres, radians and metres per
second, and none documents a Doppler that is positive when approaching. Sensor validation checks the sign.

| Driver | Message | Doppler | Strength |
|---|---|---|---|
| Continental ARS548 (ars548_ros) | PointCloud2 | v | RCS |
| Continental ARS548 (Nebula) | PointCloud2, RadarScan | range_rate, doppler_velocity | rcs, amplitude |
| Continental ARS408, as in nuScenes | PointCloud2 | vx and vy | rcs |
| TI mmWave (ti_mmwave_rospkg) | PointCloud2 | velocity | intensity |
| Smartmicro (umrr_ros2_driver) | PointCloud2 | radial_speed | rcs, power |
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.datasets.bags.containers import parse_message_path, read_message, report_message_errors
from dopplerlens.core.datasets.bags.message_types import Message, MessageError
from dopplerlens.core.datasets.logs.calibration import Quantity
from dopplerlens.core.utils.input_limits import MAX_LOG_RETURNS
from dopplerlens.core.utils.sheets import normalize_column_name

Fields = dict[str, NDArray[Any]]  # one value per return, by normalized field name

# The field that `decode_cloud` adds to a cloud with `vx` and `vy`: their component along the line of sight.
PROJECTED_VELOCITY = "vx_vy"

# By datatype number. The two formats number the signed and unsigned types in opposite order.
_ROS_DTYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "u1"), 1))
_FOXGLOVE_DTYPES = dict(enumerate(("u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"), 1))
_RADAR_RETURN_FIELDS = ("range", "azimuth", "elevation", "doppler_velocity", "amplitude")
_MAX_FIELD_COUNT = 256

# Field names without their underscores. Names of the speed over ground, such as v_r_compensated, are absent.
_DOPPLER_NAMES = frozenset(
    {"doppler", "dopplermps", "dopplervelocity", "dopplerspeed", "vdoppler", "vdopplermps", "rangerate"}
    | {"radialspeed", "speedradial", "radialvelocity", "velocityradial", "radialvel", "vradial"}
    | {"radarrelativeradialvelocity", "vr", "vrel"}
)
_GENERIC_SPEED_NAMES = frozenset({"velocity", "v", "vel", "speed"})
_FieldNames = dict[Quantity, tuple[str, ...]]
_POSITION_NAMES: tuple[_FieldNames, _FieldNames] = (
    {"x_m": ("x", "xm"), "y_m": ("y", "ym"), "z_m": ("z", "zm")},
    {
        "range_m": ("range", "rangem", "r", "distance"),
        "azimuth_rad": ("azimuth", "azimuthangle", "azimuthrad"),
        "elevation_rad": ("elevation", "elevationangle", "elevationrad"),
    },
)
_STRENGTH_NAMES: _FieldNames = {
    "rcs_dbsm": ("rcs", "rcsdbsm"),
    "power_db": ("power", "amplitude", "snr", "snrdb", "intensity", "signaltonoiseratio"),
}


def read_cloud(path: str) -> Fields:
    """Return the fields of the cloud message at `path`, or raise `SensorFileError`."""
    address = parse_message_path(path)
    with report_message_errors(address):
        return decode_cloud(read_message(address))


def decode_cloud(message: Message) -> Fields:
    """Return the fields of any supported cloud message, or raise `MessageError`."""
    fields: Fields
    if hasattr(message, "returns"):
        _check_point_count(len(message.returns))
        fields = {
            name: np.array([getattr(radar_return, name) for radar_return in message.returns], float)
            for name in _RADAR_RETURN_FIELDS
        }
    elif hasattr(message, "channels"):
        _check_point_count(len(message.points))
        fields = {axis: np.array([getattr(point, axis) for point in message.points], float) for axis in "xyz"}
        fields |= {
            normalize_column_name(channel.name): channel.values
            for channel in message.channels[:_MAX_FIELD_COUNT]
            if len(channel.values) == len(message.points)
        }
    else:
        fields = _decode_packed_points(message)
    if fields.keys() >= {"x", "y", "vx", "vy"}:
        axes = "xyz" if fields.keys() >= {"z", "vz"} else "xy"
        with np.errstate(all="ignore"):
            position_m = np.array([fields[axis] for axis in axes], float)
            velocity_mps = np.array([fields[f"v{axis}"] for axis in axes], float)
            fields[PROJECTED_VELOCITY] = (position_m * velocity_mps).sum(0) / np.linalg.norm(
                position_m, axis=0
            )
    return fields


def _decode_packed_points(message: Message) -> Fields:
    """Decode a PointCloud2 or a Foxglove point cloud. Of a field with several values, the first is used."""
    data = np.frombuffer(message.data, np.uint8)
    if hasattr(message, "point_stride"):
        point_bytes = message.point_stride
        row_count = 1
        byte_order = "<"
        column_count = len(data) // max(point_bytes, 1)
        row_bytes = 0
        layout = [(field.name, field.offset, _FOXGLOVE_DTYPES.get(field.type)) for field in message.fields]
    else:
        point_bytes = message.point_step
        row_count = message.height
        column_count = message.width
        byte_order = ">" if message.is_bigendian else "<"
        row_bytes = max(message.row_step, column_count * point_bytes)  # some drivers leave it at 0
        layout = [(field.name, field.offset, _ROS_DTYPES.get(field.datatype)) for field in message.fields]
    _check_point_count(point_count := row_count * column_count)
    if point_count and len(data) < (row_count - 1) * row_bytes + column_count * point_bytes:
        raise MessageError(f"is truncated: its {len(data):,} bytes do not hold {point_count:,} points")
    fields: Fields = {}
    for name, offset, type_code in layout[:_MAX_FIELD_COUNT]:
        if not type_code:
            continue
        dtype = np.dtype(byte_order + type_code)
        if not point_count:
            values = np.zeros((0, 0), dtype)
        elif offset + dtype.itemsize <= point_bytes:
            values = np.ndarray((row_count, column_count), dtype, data, offset, (row_bytes, point_bytes))
        else:
            raise MessageError(f"has the field {name[:40]!r} outside its points of {point_bytes} bytes")
        fields.setdefault(normalize_column_name(name[:80]), values.reshape(-1))
    return fields


def _check_point_count(point_count: int) -> None:
    if point_count > MAX_LOG_RETURNS:
        raise MessageError(f"is over the limit of {MAX_LOG_RETURNS:,} points")


def find_doppler_fields(field_names: Collection[str]) -> list[str]:
    """Return the fields that may hold the relative radial velocity, from the most specific names present."""
    for names in (_DOPPLER_NAMES, _GENERIC_SPEED_NAMES, {PROJECTED_VELOCITY.replace("_", "")}):
        if matches := [name for name in field_names if name.replace("_", "") in names]:
            return matches
    return []


def detect_columns(field_names: Collection[str], *, polar: bool = False) -> dict[Quantity, str]:
    """Map the position and strength quantities to their fields. Unless `polar`, x and y are preferred."""
    fields_by_name = {name.replace("_", ""): name for name in field_names}

    def match_quantities(candidates: _FieldNames) -> dict[Quantity, str]:
        return {
            quantity: fields_by_name[name]
            for quantity, names in candidates.items()
            for name in reversed(names)
            if name in fields_by_name
        }

    cartesian_columns, polar_columns = map(match_quantities, _POSITION_NAMES)
    strength = match_quantities(_STRENGTH_NAMES)
    if "rcs_dbsm" in strength:
        strength.pop("power_db", None)
    return (
        polar_columns if polar or not cartesian_columns.keys() >= {"x_m", "y_m"} else cartesian_columns
    ) | strength
