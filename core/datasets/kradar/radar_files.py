"""Read each of K-Radar's radar products as points.

Tesseracts, polar arrays and cubes are reduced to their strongest cells and cached. MATLAB files are parsed
here, because SciPy's reader can crash on a corrupt file.
"""

import os
import struct
import threading
import zlib
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from dopplerlens.core.datasets.kradar.discovery import FileGroup
from dopplerlens.core.datasets.records import select_strongest
from dopplerlens.core.datasets.sensor_files import (
    check_point_limit,
    create_corrupt_file_error,
    create_missing_file_error,
    read_npy,
)
from dopplerlens.core.geometry.velocity import wrap_speed
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.errors import SensorFileError
from dopplerlens.core.utils.files import atomic_write, compute_digest
from dopplerlens.core.utils.input_limits import MAX_TENSOR_BYTES, format_size_limit

PERIOD_MPS = 3.865182
_CUBE_SHIFT_M = {"sprdr": 0.2, "rdr_sparse_doppler": 0.2, "spcube": 0.2}  # they were saved half a cell low
_DOPPLER_PRODUCTS = ("rpc", "rdr_sparse_doppler", "polar3d", "tesseract")

_MAT_DESCRIPTION_BYTES = 124
_MAT_VERSION = b"\x00\x01IM"  # little-endian, of MATLAB 5 to 7
_MAT_MATRIX_TYPE = 14
_MAT_COMPRESSED_TYPE = 15
_MAT_DTYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_MAT_NUMERIC_CLASSES = range(6, 16)
_MAT_COMPLEX_FLAG = 0x08
_VARIABLE_HEADER_BYTES = 512  # enough for a variable's class, shape and name
_BLOCK_BYTES = 2**20
_MAT_TAG = struct.Struct("<II")  # an element's type and size

TENSOR_PRODUCTS = ("polar3d", "tesseract", "cube")
MAX_TENSOR_CELLS = 20_000
_FORMAT = 1
_DOPPLER_BIN_COUNT = 64
_RANGE_BIN_COUNT = 256
_ELEVATION_BIN_COUNT = 37
_AZIMUTH_BIN_COUNT = 107
_RANGE_STEP_M = 0.462890625
_MIN_RANGE_M = 2.0  # closer cells contain transmitter leakage, which is stronger than any target
_CUBE_SHAPE = (150, 400, 250)
_CUBE_STEP_M = 0.4
_CUBE_ORIGIN_M = (0, -80, -30)
_POWER_UNIT = 1e13  # that of the published points
_tensor_lock = threading.Lock()  # a tesseract takes half a gigabyte


class Points(NamedTuple):
    xyz_m: Floats
    power: Floats
    stored_mps: Floats | None  # Doppler by K-Radar's table of bins, not yet decoded


def has_doppler(product: FileGroup, doppler_cubes: FileGroup | None) -> bool:
    if product.kind == "spcube":
        for name in sorted(product.list_file_names())[:3]:
            with suppress(SensorFileError):
                return read_points(str(product.path / name)).stored_mps is not None
    return product.kind in _DOPPLER_PRODUCTS or (product.kind == "cube" and doppler_cubes is not None)


def get_product_name(path: str) -> str:
    return Path(path).name.rpartition("_")[0]


def read_array(path: str) -> Floats:
    array = read_npy(path)
    if array.dtype.kind not in "fiu":
        raise create_corrupt_file_error(path, "is not a NumPy array of numbers")
    return array


def read_points(path: str) -> Points:
    """Read an array with the columns x, y, z, power and, optionally, Doppler."""
    rows = read_array(path)
    if rows.ndim != 2 or rows.shape[1] < 4:
        raise create_corrupt_file_error(
            path, f"has the shape {rows.shape}, not a row of x, y, z and power for each point"
        )
    check_point_limit(path, len(rows))
    with np.errstate(over="ignore", invalid="ignore"):
        xyz_m = np.empty((len(rows), 3), np.float32)
        for axis in range(3):  # faster than a strided (N, 3) copy
            xyz_m[:, axis] = rows[:, axis]
        xyz_m += _CUBE_SHIFT_M.get(get_product_name(path), 0)
        if rows.shape[1] == 4:
            return Points(xyz_m, rows[:, 3].astype(np.float32), None)
        stored_mps = rows[:, 4].astype(np.float32)
        stored_mps[np.abs(stored_mps) > 0.51 * PERIOD_MPS] = np.nan  # -10 marks cells outside the view
        return Points(xyz_m, rows[:, 3].astype(np.float32), stored_mps)


def read_mat(path: str, name: str, shape: tuple[int, ...]) -> Floats:
    """Return the real array `name` of `shape` from a MATLAB 5 to 7 file, or raise `SensorFileError`."""
    try:
        with Path(path).open("rb") as file:
            array = _find_mat_array(file, name, shape)
    except OSError as error:
        raise SensorFileError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, LookupError, struct.error, zlib.error) as error:
        raise create_corrupt_file_error(path, "is not a valid MATLAB file of version 5 to 7") from error
    if array is None:
        raise create_corrupt_file_error(path, f"holds no {name} of real numbers and of the shape {shape}")
    return array


def _find_mat_array(file: BinaryIO, name: str, shape: tuple[int, ...]) -> Floats | None:
    if file.read(_MAT_DESCRIPTION_BYTES + len(_MAT_VERSION))[_MAT_DESCRIPTION_BYTES:] != _MAT_VERSION:
        raise ValueError("unsupported MAT version")
    while tag := file.read(_MAT_TAG.size):
        (element_type, size) = _MAT_TAG.unpack(tag)
        start = file.tell()
        # The header is checked first, since a small file can decompress to any size.
        if (
            offset := _find_values_offset(
                _read_mat_variable(file, element_type, size, _VARIABLE_HEADER_BYTES), name, shape
            )
        ) is not None:
            file.seek(start)
            value_type, values, _ = _parse_mat_element(
                _read_mat_variable(file, element_type, size, _VARIABLE_HEADER_BYTES + 8 * prod(shape), True),
                offset,
            )
            return np.frombuffer(values, f"<{_MAT_DTYPES[value_type]}").reshape(shape, order="F")
        file.seek(start + size)
    return None


def _read_mat_variable(
    file: BinaryIO, element_type: int, size: int, max_bytes: int, require_eof: bool = False
) -> memoryview:
    """Return the first bytes of a variable's elements."""
    if element_type == _MAT_MATRIX_TYPE:
        return memoryview(file.read(min(size, max_bytes)))
    if element_type != _MAT_COMPRESSED_TYPE:
        raise ValueError("the element is not a variable")
    decompressor = zlib.decompressobj()
    content = bytearray()
    while len(content) < max_bytes and (block := file.read(min(size, _BLOCK_BYTES))):
        content += decompressor.decompress(block, max_bytes - len(content))
        size -= len(block)
    if require_eof and not decompressor.eof:  # the checksum comes last
        raise ValueError("the element is truncated")
    return memoryview(content)[_MAT_TAG.size :]


def _find_values_offset(header: memoryview, name: str, shape: tuple[int, ...]) -> int | None:
    _, flags, offset = _parse_mat_element(header, 0)
    if flags[0] not in _MAT_NUMERIC_CLASSES or flags[1] & _MAT_COMPLEX_FLAG:
        return None
    _, dimensions, offset = _parse_mat_element(header, offset)
    _, variable_name, offset = _parse_mat_element(header, offset)
    return (
        offset
        if variable_name == name.encode() and tuple(np.frombuffer(dimensions, "<i4")) == shape
        else None
    )


def _parse_mat_element(content: memoryview, offset: int) -> tuple[int, memoryview, int]:
    """Return the type and data of the element at `offset`, and the offset of the next element."""
    element_type, size = _MAT_TAG.unpack_from(content, offset)
    if element_type >> 16:  # up to four bytes are kept in the tag itself
        return element_type & 0xFFFF, content[offset + 4 : offset + 8][: element_type >> 16], offset + 8
    if offset + 8 + size > len(content):
        raise ValueError("the element is truncated")
    return element_type, content[offset + 8 : offset + 8 + size], offset + 8 + size + -size % 8


def read_product(path: str, doppler_cubes: FileGroup | None, cache_directory: Path) -> Points:
    """Return the points of any product. A cube takes its Doppler from a second file, if there is one."""
    product = get_product_name(path)
    if product not in TENSOR_PRODUCTS:
        return read_points(path)
    sources = [path]
    if product == "cube" and doppler_cubes:
        sources += filter(os.path.exists, doppler_cubes.get_file_paths([int(Path(path).stem[-5:])]))
    key = compute_digest((_FORMAT, Path(path).parts[-3:], list(map(_read_file_state, sources))))
    cache_path = cache_directory / "points" / f"{key}.npy"
    with suppress(SensorFileError):
        return read_points(str(cache_path))
    with _tensor_lock:
        with suppress(SensorFileError):  # another thread may have cached the same file
            return read_points(str(cache_path))
        with np.errstate(all="ignore"):
            rows = _read_cube_rows(*sources) if product == "cube" else _read_polar_rows(path)
            rows = rows.astype(np.float32)
        with atomic_write(cache_path) as temporary_path:
            np.save(temporary_path, rows)
    return read_points(str(cache_path))


def _read_file_state(path: str) -> tuple[int, int]:
    try:
        status = Path(path).stat()
    except OSError:
        raise create_missing_file_error(path) from None
    if status.st_size > MAX_TENSOR_BYTES:
        raise SensorFileError(
            f"{path} is over the limit of {format_size_limit(MAX_TENSOR_BYTES)} a radar tensor."
        )
    return status.st_size, status.st_mtime_ns


def _select_strongest_cells(power: Floats) -> tuple[Ints, ...]:
    """Return the indices of the strongest cells, leaving out those without power."""
    flat_power = np.nan_to_num(power.ravel(), posinf=0)
    cells = np.flatnonzero(flat_power > 0)
    return np.unravel_index(cells[select_strongest(flat_power[cells], MAX_TENSOR_CELLS)], power.shape)


def _read_polar_rows(path: str) -> Floats:
    if is_tesseract := get_product_name(path) == "tesseract":
        spectra = read_mat(
            path, "arrDREA", (_DOPPLER_BIN_COUNT, _RANGE_BIN_COUNT, _ELEVATION_BIN_COUNT, _AZIMUTH_BIN_COUNT)
        ).swapaxes(2, 3)
        power = spectra.mean(axis=0, dtype=float) / _POWER_UNIT
    else:
        planes = read_array(path)
        if planes.shape != (shape := (2, _RANGE_BIN_COUNT, _AZIMUTH_BIN_COUNT, _ELEVATION_BIN_COUNT)):
            raise create_corrupt_file_error(path, f"has the shape {planes.shape}, not {shape}")
        power = planes[0].astype(float)
    power[np.arange(_RANGE_BIN_COUNT) * _RANGE_STEP_M < _MIN_RANGE_M] = 0
    ranges, azimuths, elevations = cells = _select_strongest_cells(power)
    stored_mps = (
        _estimate_peak_doppler_mps(spectra[:, ranges, azimuths, elevations])
        if is_tesseract
        else planes[1][cells]
    )
    # K-Radar's tables use the opposite sign for both angles.
    azimuth = np.radians(_AZIMUTH_BIN_COUNT // 2 - azimuths)
    elevation = np.radians(_ELEVATION_BIN_COUNT // 2 - elevations)
    unit_vectors = np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)
    return np.column_stack(
        [*(ranges * _RANGE_STEP_M * axis for axis in unit_vectors), power[cells], stored_mps]
    )


def _estimate_peak_doppler_mps(spectra: Floats) -> Floats:
    """Return the Doppler at the centroid of each column's peak. The bins are circular."""
    peaks = spectra.argmax(axis=0)
    bin_offsets = np.array([[-1], [0], [1]])
    peak_powers = np.take_along_axis(spectra, (peaks + bin_offsets) % _DOPPLER_BIN_COUNT, axis=0).astype(
        float
    )
    centres = peaks + (peak_powers * bin_offsets).sum(axis=0) / peak_powers.sum(axis=0)
    return wrap_speed((centres / _DOPPLER_BIN_COUNT - 0.5) * PERIOD_MPS, PERIOD_MPS)


def _read_cube_rows(path: str, doppler_path: str | None = None) -> Floats:
    power = read_mat(path, "arr_zyx", _CUBE_SHAPE)[::-1].T  # stored with z descending
    cells = _select_strongest_cells(power)
    xyz_m = np.column_stack(cells) * _CUBE_STEP_M + _CUBE_ORIGIN_M
    columns = [xyz_m, power[cells] / _POWER_UNIT]
    if doppler_path:
        columns.append(read_mat(doppler_path, "arr_zyx", _CUBE_SHAPE)[::-1].T[cells])
    return np.column_stack(columns)
