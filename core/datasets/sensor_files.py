"""Read images, PCD point clouds and NumPy arrays, with errors that name the file.

The PCD decoder supports the ascii, binary and binary_compressed encodings.
"""

import io
import os
import re
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, compress, filterfalse, islice
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.datasets.availability import require_no_broken_link
from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.datasets.signatures import sample_files
from dopplerlens.core.utils.arrays import Floats, Image
from dopplerlens.core.utils.errors import MissingSensorFileError, SensorFileError
from dopplerlens.core.utils.input_limits import (
    MAX_IMAGE_SIDE,
    MAX_POINTS,
    MAX_SENSOR_BYTES,
    format_size_limit,
)

# ROS 1 appends .active while it records, and leaves it if it is killed.
BAG_SUFFIX = re.compile(r"\.(bag(\.active)?|(mcap|db3)(\.zstd)?)$", re.IGNORECASE)
NO_IMAGE_NAME = "no-image"  # of the placeholder images in a bag without a camera

_MAX_HEADER_BYTES = 8192
_MAX_VALUES_PER_POINT = 65536
_HEADER_END = re.compile(rb"\nDATA[ \t]+\w+[ \t]*\r?\n")
_PCD_DTYPES = {("F", str(size)): f"<f{size}" for size in (2, 4, 8)} | {
    (type_code, str(size)): f"<{type_code.lower()}{size}" for type_code in "IU" for size in (1, 2, 4, 8)
}
_PADDING_FIELD = "_"

_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")
_IMAGE_SUFFIXES = (".png", ".pgm", ".ppm", ".tif", ".tiff")  # of the formats that can hold 16 bits
_BIT_DEPTHS = (8, 10, 12, 14, 16)
_INVALID_IMAGE_MESSAGE = "is not a whole, readable image"


class PcdError(Exception):
    """The message completes a sentence that begins with the file's name."""


def decode_pcd(content: bytes, requested_fields: tuple[str, ...] = ()) -> NDArray[Any]:
    """Return a structured array of the points, without padding. A multi-value field is a subarray.

    Fields outside `requested_fields` may be omitted, which avoids parsing them in an ascii file.
    """
    header_end = _HEADER_END.search(content, 0, _MAX_HEADER_BYTES)
    if header_end is None:
        raise PcdError("has no valid PCD header")
    try:
        encoding, point_dtype, columns, point_count = _parse_pcd_header(
            content[: header_end.end()], requested_fields
        )
    except ValueError as error:
        raise PcdError(f"has a PCD header that cannot be used ({error})") from error
    if not point_count:
        return np.empty(0, point_dtype)
    if encoding == "binary":
        _require_point_count((len(content) - header_end.end()) // point_dtype.itemsize, point_count)
        return np.frombuffer(content, point_dtype, point_count, header_end.end())
    if encoding == "ascii":
        return _decode_ascii_points(content[header_end.end() :], point_dtype, columns, point_count)
    return _decode_lzf_points(content[header_end.end() :], point_dtype, point_count)


@lru_cache(maxsize=4096)
def _parse_pcd_header(
    header: bytes, requested_fields: tuple[str, ...]
) -> tuple[str, np.dtype[Any], list[int] | None, int]:
    """Return the encoding, the point dtype, the ascii columns to read (None for all) and the point count."""
    lines = {
        tokens[0]: tokens[1:] for line in header.decode("latin-1").split("\n") if (tokens := line.split())
    }
    if missing_fields := [
        key for key in ("FIELDS", "SIZE", "TYPE", "WIDTH", "HEIGHT", "POINTS") if key not in lines
    ]:
        raise ValueError(f"it has no {missing_fields[0]} line")
    (encoding,) = lines["DATA"]
    names = lines["FIELDS"]
    if encoding not in ("ascii", "binary", "binary_compressed"):
        raise ValueError("DATA must be ascii, binary or binary_compressed")
    counts = [int(token) for token in lines.get("COUNT", "1" * len(names))]
    if not len(names) == len(lines["SIZE"]) == len(lines["TYPE"]) == len(counts):
        raise ValueError("FIELDS, SIZE, TYPE and COUNT differ in length")
    # A field of COUNT 0 occupies no bytes and no column. PCL writes one for empty padding.
    names = list(compress(names, counts))
    type_keys = list(compress(zip(lines["TYPE"], lines["SIZE"], strict=True), counts))
    counts = list(filter(None, counts))
    if unknown_types := [type_key for type_key in type_keys if type_key not in _PCD_DTYPES]:
        raise ValueError(f"no number has TYPE {unknown_types[0][0]!r} and SIZE {unknown_types[0][1]!r}")
    field_indices = [index for index, name in enumerate(names) if name != _PADDING_FIELD]
    if not field_indices or min(counts) < 1 or sum(counts) > _MAX_VALUES_PER_POINT:
        raise ValueError(f"a point must hold from 1 to {_MAX_VALUES_PER_POINT} values")
    if encoding == "ascii":
        field_indices = [
            index for index in field_indices if names[index] in requested_fields
        ] or field_indices
    types = [
        np.dtype((_PCD_DTYPES[type_key], (value_count,) if value_count > 1 else ()))
        for type_key, value_count in zip(type_keys, counts, strict=True)
    ]
    *offsets, itemsize = accumulate((dtype.itemsize for dtype in types), initial=0)
    fields: dict[str, list[Any]] = {"names": names, "formats": types, "offsets": offsets}
    layout: Any = {key: [values[index] for index in field_indices] for key, values in fields.items()}
    column_starts = list(accumulate(counts, initial=0))
    columns = [
        column for index in field_indices for column in range(column_starts[index], column_starts[index + 1])
    ]
    width, height, point_count = (int(" ".join(lines[key])) for key in ("WIDTH", "HEIGHT", "POINTS"))
    if point_count != width * height or point_count < 0:
        raise ValueError("POINTS is not WIDTH × HEIGHT")
    if point_count > MAX_POINTS or point_count * itemsize > MAX_SENSOR_BYTES:
        raise ValueError(
            f"it is over the limit of {MAX_POINTS:,} points or {format_size_limit(MAX_SENSOR_BYTES)}"
        )
    if encoding == "ascii":
        packed_dtype = np.dtype([(names[index], types[index]) for index in field_indices])
        return encoding, packed_dtype, columns if len(columns) < sum(counts) else None, point_count
    return encoding, np.dtype(layout | {"itemsize": itemsize}), None, point_count


def _require_point_count(actual_count: int, expected_count: int) -> None:
    if actual_count < expected_count:
        raise PcdError(f"is truncated: it holds {actual_count} of {expected_count} points")


def _decode_ascii_points(
    body: bytes, point_dtype: np.dtype[Any], columns: list[int] | None, point_count: int
) -> NDArray[Any]:
    if len(body) < point_count or body.isspace():
        raise PcdError(f"is truncated: it is too short for {point_count} points")

    def parse_points(dtype: Any) -> NDArray[Any]:
        # `islice` bounds the rows, since `loadtxt` with `max_rows` warns about blank lines.
        lines = islice(filterfalse(bytes.isspace, io.BytesIO(body)), point_count + 1)
        points: NDArray[Any] = np.loadtxt(
            lines, dtype, comments=None, usecols=columns, ndmin=1, encoding="latin-1"
        )
        _require_point_count(len(points), point_count)
        if len(points) > point_count:
            raise PcdError(f"holds more than the {point_count} points that its header states")
        return points

    with suppress(ValueError):
        return parse_points(point_dtype)
    names = point_dtype.names or ()
    try:  # some writers print integers as 3.0
        values = parse_points([(name, float, point_dtype[name].shape) for name in names])
    except ValueError as error:
        raise PcdError(f"has a point that cannot be read ({str(error).rstrip('.')[:120]})") from error
    with np.errstate(all="ignore"):
        points = values.astype(point_dtype)
    for name in names:
        if point_dtype[name].base.kind != "f" and not np.array_equal(points[name], values[name]):
            raise PcdError(f"has a value of {name!r} that its TYPE and SIZE cannot hold")
    return points


def _decode_lzf_points(body: bytes, point_dtype: np.dtype[Any], point_count: int) -> NDArray[Any]:
    """Decode LZF-compressed points, which are stored field by field without padding."""
    import lzf

    names = point_dtype.names or ()
    packed_size = int.from_bytes(body[:4], "little")
    size = int.from_bytes(body[4:8], "little")
    if len(body) < 8 + packed_size:
        raise PcdError("is truncated: its compressed points end early")
    if size != point_count * sum(point_dtype[name].itemsize for name in names) or not packed_size:
        raise PcdError(f"has compressed data of the wrong size for {point_count} points")
    try:
        block = lzf.decompress(body[8 : 8 + packed_size], size)
    except ValueError:
        block = None
    if block is None or len(block) != size:
        raise PcdError("has damaged compressed data")
    points = np.zeros(point_count, point_dtype)
    start = 0
    for name in names:
        points[name] = np.frombuffer(block, point_dtype[name], point_count, start)
        start += point_count * point_dtype[name].itemsize
    return points


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - a Path costs as much as the read
            if (size := os.fstat(file.fileno()).st_size) > MAX_SENSOR_BYTES:
                raise SensorFileError(f"{path} is over the limit of {format_size_limit(MAX_SENSOR_BYTES)}.")
            content = file.read(size)
    except FileNotFoundError:
        raise create_missing_file_error(path) from None
    except OSError as error:
        _require_reachable_path(path)
        raise SensorFileError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise SensorFileError(f"{path!r} cannot name a file. Check the table that lists it.") from error
    if not content:
        raise create_corrupt_file_error(path, "is empty")
    return content


def create_missing_file_error(
    path: str, hint: str = "Download the archive that holds it."
) -> MissingSensorFileError:
    _require_reachable_path(path)
    return MissingSensorFileError(f"{path} is missing. {hint}")


def _require_reachable_path(path: str) -> None:
    if not path.endswith(".json"):  # the CAN bus only checks the poses, so it is optional
        require_no_broken_link(path)


def check_point_limit(path: str, point_count: int, max_count: int = MAX_POINTS) -> None:
    if point_count > max_count:
        raise SensorFileError(f"{path} is over the limit of {max_count:,} points. Keep the strongest.")


def create_corrupt_file_error(path: str, cause: str) -> SensorFileError:
    return SensorFileError(f"{path} {cause}. Extract it again.")


def has_image(camera_record: CameraRecord) -> bool:
    """Return whether the image exists, without reading it."""
    path = camera_record.path
    return os.path.exists(path) or (is_bag_message(path) and not path.endswith(NO_IMAGE_NAME))  # noqa: PTH110


def is_bag_message(path: str) -> bool:
    """Return whether `path` names a message in a bag, whose file is then the parent in `path`."""
    parent = os.path.split(path)[0]
    return bool(BAG_SUFFIX.search(parent)) and os.path.isfile(parent)  # noqa: PTH113


def read_encoded_image(path: str, *, compress: bool = False) -> bytes:
    """Return the content of an image file, or an equivalent for an image in a bag.

    A bag's raw or video image becomes a PNG if `compress` is set, and otherwise a PPM, which is faster.
    """
    if not is_bag_message(path):
        return read_bytes(path)
    from dopplerlens.core.datasets.bags.images import read_message_image

    return read_message_image(path, compress=compress)


def read_image(camera_record: CameraRecord, *, half_size: bool = False) -> Image:
    """Return the 8-bit RGB image; the left half of a stereo pair. `half_size` decodes a JPEG faster.

    An EXIF orientation is applied, unless only the stored pixels have the calibrated size.
    """
    import cv2

    path = camera_record.path
    camera = camera_record.camera
    content = read_encoded_image(path)
    # The header is checked first, since a small file can decompress to any size.
    width, height = read_image_size(path, content)
    has_calibrated_size = (width // (1 + camera.stereo), height) == (camera.width, camera.height)
    size_error = SensorFileError(
        f"{path} is {width // (1 + camera.stereo)}×{height}, not the calibrated "
        f"{camera.width}×{camera.height}. Save it at that size, or calibrate for this one."
    )
    if not has_calibrated_size and (height, width) != (camera.width, camera.height):
        raise size_error
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_REDUCED_GRAYSCALE_2 * half_size
    image = _decode_image(path, content, flags)
    is_transposed = (image.shape[1] > image.shape[0]) != (width > height)
    if is_transposed and has_calibrated_size:
        image = _decode_image(path, content, flags | cv2.IMREAD_IGNORE_ORIENTATION)
    elif not (is_transposed or has_calibrated_size):
        raise size_error
    if image.dtype == np.uint16:
        image = convert_to_8_bit(image, _sample_max_level(Path(path).parent))
    return cast(Image, np.ascontiguousarray(image[:, : image.shape[1] // 2]) if camera.stereo else image)


def convert_to_8_bit(image: NDArray[np.uint16], max_level: int = 0) -> Image:
    """Scale a 16-bit image whose sensor has 8 to 16 bits: the fewest that hold its levels and `max_level`.

    Pass the highest level in the camera's other images, so that a dark image is not brightened.
    """
    used_bits = max(int(image.max()), max_level).bit_length()
    bit_depth = next(bit_depth for bit_depth in _BIT_DEPTHS if bit_depth >= used_bits)
    return (image >> (bit_depth - 8)).astype(np.uint8)


@lru_cache(maxsize=64)
def _sample_max_level(directory: Path) -> int:
    """Return the highest level in a deterministic sample of the images in `directory`."""
    import cv2

    max_level = 0
    for name in sample_files(directory, _IMAGE_SUFFIXES):
        with suppress(SensorFileError):
            content = read_bytes(path := str(directory / name))
            read_image_size(path, content)  # enforces the size limit
            max_level = max(max_level, int(_decode_image(path, content, cv2.IMREAD_COLOR_RGB).max()))
    return max_level


def _decode_image(path: str, content: bytes, flags: int) -> NDArray[Any]:
    """Return the image with 8 or 16 bits per channel."""
    import cv2

    image = cv2.imdecode(np.frombuffer(content, np.uint8), flags | cv2.IMREAD_ANYDEPTH)
    if image is None or image.dtype not in (np.uint8, np.uint16):
        raise create_corrupt_file_error(path, _INVALID_IMAGE_MESSAGE)
    return image


def read_image_size(path: str, content: bytes) -> tuple[int, int]:
    """Return the width and height in the header of `content`, or raise `SensorFileError` for `path`."""
    import PIL.Image

    size_error = SensorFileError(f"{path} is over the limit of {MAX_IMAGE_SIDE:,} pixels a side. Resize it.")
    try:
        size = PIL.Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS).size
    except PIL.Image.DecompressionBombError:
        raise size_error from None
    except (OSError, ValueError) as error:
        raise create_corrupt_file_error(path, _INVALID_IMAGE_MESSAGE) from error
    if max(size) > MAX_IMAGE_SIDE:
        raise size_error
    return size


def read_pcd(path: str, requested_fields: tuple[str, ...] = ()) -> NDArray[Any]:
    """Return a record for each point, with fields named by the file's header."""
    try:
        return decode_pcd(read_bytes(path), requested_fields)
    except PcdError as error:
        raise create_corrupt_file_error(path, str(error)) from error


def read_pcd_fields(path: str, names: tuple[str, ...]) -> Floats:
    """Return (N, len(names)) values, with NaN for infinities."""
    points = read_pcd(path, names)
    field_names = points.dtype.names or ()
    if missing_fields := [name for name in names if name not in field_names or points[name].ndim > 1]:
        raise create_corrupt_file_error(path, f"lacks the fields {', '.join(missing_fields)}")
    with np.errstate(invalid="ignore"):
        numbers = np.array([points[name] for name in names], float)
    numbers[np.isinf(numbers)] = np.nan
    return numbers.T


def read_npy(path: str) -> NDArray[Any]:
    """Return a read-only view of the file's bytes, so that a header cannot force a larger allocation."""
    content = read_bytes(path)
    npy = cast(Any, np.lib.format)
    try:
        is_first_version = npy.read_magic(stream := io.BytesIO(content)) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(stream)
        if min(shape, default=0) < 0 or prod(shape) * dtype.itemsize != len(content) - stream.tell():
            raise ValueError("The header does not fit the file's size.")
        values = np.frombuffer(content, dtype, offset=stream.tell())
        return values.reshape(shape, order="F" if is_fortran_order else "C")
    except (ValueError, TypeError, SyntaxError, TokenError, OverflowError, RecursionError) as error:
        raise SensorFileError(
            f"{path} is not a valid NumPy array of numbers. Get or save it again."
        ) from error
