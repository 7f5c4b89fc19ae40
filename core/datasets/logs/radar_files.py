"""Read a text, PCD or NPY radar file, or a bag's message, as positions and Doppler in SI units."""

import io
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.datasets.logs.calibration import Quantity, RadarConfig
from dopplerlens.core.datasets.logs.tables import RADIANS_PER_UNIT, read_table
from dopplerlens.core.datasets.sensor_files import (
    check_point_limit,
    create_missing_file_error,
    is_bag_message,
    read_bytes,
    read_npy,
    read_pcd,
)
from dopplerlens.core.datasets.sensor_settings import Points
from dopplerlens.core.geometry.velocity import compute_norms
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import DatasetError, SensorFileError
from dopplerlens.core.utils.input_limits import MAX_LOG_RETURNS
from dopplerlens.core.utils.sheets import normalize_column_name

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
POINT_SUFFIXES = (*_TEXT_SUFFIXES, ".pcd", ".npy")
MISSING_FILE_STATE = (-1, -1)
_MAX_VALUE = 1e5  # of a length or a speed; larger values are sentinels for missing data
_MAX_ANGLE_RAD = 2 * np.pi + 0.01
_MAX_POWER_DB = 300.0
_MAX_HEADER_BYTES = 4096
_NON_WHITESPACE = re.compile(rb"\S")
_MPS_PER_UNIT = {"mps": 1.0, "kmh": 1 / 3.6}


class _Columns(NamedTuple):
    names: Sequence[str]
    get_values: Callable[[int], NDArray[Any]]


def read_points(path: str, radar: RadarConfig) -> Points:
    """Return the file's points, or raise `SensorFileError`. The arrays are cached and read-only."""
    if (state := read_file_state(path)) == MISSING_FILE_STATE:
        raise create_missing_file_error(path, "Restore it, or take it out of timestamps.csv.")
    if not state[0]:
        raise SensorFileError(f"{path} is empty. A sweep without returns still needs its header.")
    return _read_points(path, msgspec.json.encode(radar), state)


def read_file_state(path: str) -> tuple[int, int]:
    """Return the file's size and mtime in nanoseconds, or `MISSING_FILE_STATE`."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path costs as much as the call
    except OSError:
        if is_bag_message(path):  # its size is unknown without reading it
            return 1, read_file_state(os.path.split(path)[0])[1]
        return MISSING_FILE_STATE
    return status.st_size, status.st_mtime_ns


def read_raw_points(path: str, radar: RadarConfig) -> Points:
    """Return the file's points before `radar.convert_points`, or raise `SensorFileError`."""
    return _assemble_points(path, _read_quantities(path, _open_columns(path, radar), radar), radar)


@lru_cache(maxsize=32)
def _decode_config(encoded_config: bytes) -> tuple[RadarConfig, Floats]:
    radar = msgspec.json.decode(encoded_config, type=RadarConfig)
    return radar, radar.extrinsics


@lru_cache(maxsize=24)  # the filter and the windows read each sweep for several frames
def _read_points(path: str, encoded_config: bytes, state: tuple[int, int]) -> Points:
    radar, vehicle_from_radar = _decode_config(encoded_config)
    points = radar.convert_points(read_raw_points(path, radar), vehicle_from_radar)
    for values in points:
        if values is not None:
            values.flags.writeable = False
    return points


def _open_columns(path: str, radar: RadarConfig) -> _Columns:
    if not path.lower().endswith(POINT_SUFFIXES):
        from dopplerlens.core.datasets.bags.point_clouds import read_cloud

        cloud = read_cloud(path)
        # Some drivers publish an empty sweep without fields.
        names = list(cloud) or [normalize_column_name(str(name)) for name in radar.columns.values()]
        return _Columns(names, lambda index: cloud.get(names[index], np.zeros(0)))
    if path.lower().endswith(_TEXT_SUFFIXES):
        doppler_column = next(
            (name for key, name in radar.columns.items() if "doppler" in key), "doppler_mps"
        )
        if not radar.has_doppler:
            return _open_csv(path, None)
        return _open_csv(path, normalize_column_name(str(doppler_column)))
    array = read_pcd(path) if path.lower().endswith(".pcd") else read_npy(path)
    check_point_limit(path, len(array) if array.ndim else 0, MAX_LOG_RETURNS)
    if (fields := array.dtype.names) and array.ndim == 1:
        return _Columns([normalize_column_name(name) for name in fields], lambda index: array[fields[index]])
    if array.shape == (0,):
        array = np.zeros((0, 64))  # what an empty list of rows is saved as
    if array.ndim != 2:
        raise SensorFileError(f"{path} has the shape {array.shape}. Save a row for each return.")
    return _Columns([str(index) for index in range(min(array.shape[1], 64))], lambda index: array[:, index])


def _open_csv(path: str, doppler_column: str | None) -> _Columns:
    content = read_bytes(path)
    check_point_limit(path, max(content.count(b"\n"), content.count(b"\r")) - 1, MAX_LOG_RETURNS)
    with suppress(ValueError):  # a file with non-numeric cells falls back to `read_table`
        lines = io.BytesIO(content)
        names, delimiter = _parse_header(lines.readline(_MAX_HEADER_BYTES))
        if doppler_column in (*names, None) and _NON_WHITESPACE.search(content, lines.tell()):
            array = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2, encoding="ascii")
            if array.shape[1] == len(names) == len(set(names)):
                return _Columns(names, lambda index: array[:, index])
    try:
        table = read_table(Path(path), [doppler_column] if doppler_column else [])
    except DatasetError as error:
        hint = ' Name its columns under "columns" in calibration.json, or set "has_doppler": false.'
        raise SensorFileError(f"{error}{hint * ('no header' in str(error))}") from error
    names = list(table.columns)
    return _Columns(names, lambda index: table.parse_numbers(names[index]))


@lru_cache(maxsize=32)
def _parse_header(header: bytes) -> tuple[list[str], str | None]:
    """Return the column names, and the delimiter: a comma, or None for whitespace."""
    delimiter = "," if b"," in header else None
    cells = header.decode("utf-8-sig").lstrip("#").split(delimiter) if header.endswith(b"\n") else []
    return list(map(normalize_column_name, cells)), delimiter


def _read_quantities(path: str, columns: _Columns, radar: RadarConfig) -> dict[str, Floats]:
    configured_columns = {key: normalize_column_name(str(name)) for key, name in radar.columns.items()}
    # A quantity that is configured in one unit is not looked up in another.
    configured_quantities = {key.partition("_")[0] for key in configured_columns}
    unconfigured_keys = (
        key for key in get_args(Quantity) if key.partition("_")[0] not in configured_quantities
    )
    default_columns = {
        key: key
        for key in unconfigured_keys
        if key in columns.names and key not in configured_columns.values()
    }
    quantities = {}
    for key, name in (configured_columns | default_columns).items():
        if name not in columns.names:
            raise _create_missing_column_error(
                path, f"{name}, which calibration.json gives for {key}", columns
            )
        try:
            values = columns.get_values(columns.names.index(name))
        except DatasetError as error:
            raise SensorFileError(str(error)) from error
        if values.ndim != 1 or values.dtype.kind not in "fiu":
            raise SensorFileError(f"{path} must hold one number for each return in {name}.")
        with np.errstate(invalid="ignore"):
            quantities[key] = values.astype(float)
            quantities[key][~(np.abs(quantities[key]) < (np.inf if key == "power" else _MAX_VALUE))] = np.nan
    if quantities and not radar.has_doppler:
        quantities.pop("doppler_kmh", None)
        quantities["doppler_mps"] = np.full_like(next(iter(quantities.values())), np.nan)
    quantity_names = {key.partition("_")[0] for key in quantities}
    if "doppler" not in quantity_names or not (
        quantity_names >= {"x", "y"} or quantity_names >= {"range", "azimuth"}
    ):
        required_columns = (
            "x_m and y_m, or range_m and azimuth_rad or _deg"
            if "doppler" in quantity_names
            else 'doppler_mps (without Doppler, set "has_doppler": false)'
        )
        raise _create_missing_column_error(path, required_columns, columns)
    height_quantity = "z" if quantity_names >= {"x", "y"} else "elevation"
    if height_quantity not in quantity_names and any(
        name.partition("_")[0] == height_quantity for name in columns.names
    ):
        raise _create_missing_column_error(
            path, "z_m" if height_quantity == "z" else "elevation_rad or _deg", columns
        )
    return quantities


def _create_missing_column_error(path: str, required_columns: str, columns: _Columns) -> SensorFileError:
    return SensorFileError(
        f"{path} has no column {required_columns}; it has {', '.join(columns.names)[:120]}. "
        'Say which is which under the radar\'s "columns" in calibration.json.'
    )


def _assemble_points(path: str, quantities: dict[str, Floats], radar: RadarConfig) -> Points:
    if radar.doppler_unit is None:  # the column's name gives the unit
        doppler = _convert_to_si(quantities, "doppler", _MPS_PER_UNIT)
    else:
        doppler = _convert_to_si(quantities, "doppler", dict.fromkeys(_MPS_PER_UNIT, 1.0))
    if "x_m" in quantities and "y_m" in quantities:
        xyz_m = np.column_stack(
            [quantities["x_m"], quantities["y_m"], quantities.get("z_m", np.zeros(len(doppler)))]
        )
    else:
        if radar.azimuth_positive is None:
            raise SensorFileError(
                f'{path} gives azimuths. State the radar\'s "azimuth_positive", "left" or "right", '
                "in calibration.json."
            )
        azimuth = _convert_to_si(quantities, "azimuth", RADIANS_PER_UNIT)
        elevation = _convert_to_si(quantities, "elevation", RADIANS_PER_UNIT)
        if (np.abs(azimuth) > _MAX_ANGLE_RAD).any() or (np.abs(elevation) > _MAX_ANGLE_RAD).any():
            raise SensorFileError(
                f"{path} has angles of more than a turn. For degrees, end their names in _deg."
            )
        cos_elevation = np.cos(elevation)
        unit_vectors = np.column_stack(
            [cos_elevation * np.cos(azimuth), cos_elevation * np.sin(azimuth), np.sin(elevation)]
        )
        xyz_m = np.maximum(quantities["range_m"], 0)[:, None] * unit_vectors
    xyz_m[compute_norms(xyz_m) == 0] = np.nan  # recorders pad a sweep to a fixed length with zeros
    power = quantities.get("power")
    if "power_db" in quantities:
        power = 10 ** (quantities["power_db"].clip(max=_MAX_POWER_DB) / 10)
    return Points(xyz_m, doppler, quantities.get("rcs_dbsm"), power)


def _convert_to_si(quantities: dict[str, Floats], quantity: str, scales: dict[str, float]) -> Floats:
    """Return `quantity` in SI units, or zeros if the radar does not measure it."""
    for unit, scale in scales.items():
        if f"{quantity}_{unit}" in quantities:
            return quantities[f"{quantity}_{unit}"] * scale
    return np.zeros(len(next(iter(quantities.values()))))
