"""Decode the images of a bag: compressed, raw in ROS's encodings, or H.264 and H.265 video."""

import os
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.datasets.bags.containers import (
    CHANNEL_ID,
    LOG_TIME_NS,
    MessageAddress,
    compute_file_state,
    load_file_index,
    parse_message_path,
    read_message,
    report_message_errors,
)
from dopplerlens.core.datasets.bags.message_types import Message, MessageError
from dopplerlens.core.datasets.bags.recordings import Recording, find_previous_file
from dopplerlens.core.datasets.sensor_files import NO_IMAGE_NAME, convert_to_8_bit, read_image_size
from dopplerlens.core.utils.arrays import Image
from dopplerlens.core.utils.errors import MissingSensorFileError, SensorFileError
from dopplerlens.core.utils.input_limits import MAX_IMAGE_SIDE

if TYPE_CHECKING:
    import av

Pixels = NDArray[Any]  # (height, width, 3) RGB or (height, width) grey, of 8 or 16 bits

MAX_KEYFRAME_INTERVAL = 1000  # in video messages

# Each encoding's values per pixel, and its conversion to RGB. The name's 8 or 16 bits are left out. OpenCV's
# four-letter Bayer names agree with those of ROS, unlike its two-letter ones.
_ENCODINGS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, None),
    "8uc1": (1, None),
    "8uc3": (3, cv2.COLOR_BGR2RGB),
    "8uc4": (4, cv2.COLOR_BGRA2RGB),
    "bayer_rggb": (1, cv2.COLOR_BayerRGGB2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerBGGR2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGBRG2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGRBG2RGB),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUYV),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUYV),
    "nv12": (1, cv2.COLOR_YUV2RGB_NV12),
    "nv21": (1, cv2.COLOR_YUV2RGB_NV21),
}
_LEVEL_SAMPLE_COUNT = 8
_BAYER_FORMAT = re.compile(r"bayer_[rgb]{4}")
_NAL_START = re.compile(rb"\x00\x00\x01(.)", re.DOTALL)
# NAL unit types, from the H.264 and H.265 standards.
_PARAMETER_SET_TYPES = {"h264": range(7, 9), "hevc": range(32, 35)}
_KEYFRAME_TYPES = {"h264": range(5, 6), "hevc": range(16, 22)}
_NAL_SEARCH_BYTES = 8192
_FRAME_CACHE_PIXELS = 64_000_000  # per stream, at 1.5 bytes each
_MAX_REORDER_COUNT = 16  # the packets by which B-frames can delay a picture


def read_message_image(path: str, *, compress: bool = False) -> bytes:
    """Return the image of the message at `path` as the content of a file, or raise `SensorFileError`.

    A compressed image is returned as it is. Other images become PPM, or PNG if `compress` is set.
    """
    if os.path.basename(path) == NO_IMAGE_NAME:  # noqa: PTH119
        raise MissingSensorFileError("This bag has no camera.")
    address = parse_message_path(path)
    with report_message_errors(address):
        image = _decode_image(address)
        if isinstance(image, bytes):
            return image
        if image.dtype == np.uint16:
            stream_key = (address.file, compute_file_state(address.file), _find_topic(address))
            image = convert_to_8_bit(image, _sample_max_level(*stream_key))
    if compress:
        return cv2.imencode(".png", image[..., ::-1] if image.ndim == 3 else image)[1].tobytes()
    height, width = image.shape[:2]
    return f"P{6 if image.ndim == 3 else 5} {width} {height} 255\n".encode() + image.tobytes()


def _decode_image(address: MessageAddress) -> bytes | Pixels:
    message = read_message(address)
    if codec := get_video_codec(message):
        stream = _open_video_stream(
            address.file, compute_file_state(address.file), _find_topic(address), codec
        )
        return stream.read_frame(address)
    if not hasattr(message, "format"):
        return _decode_raw_image(message)
    if "depth" in get_image_format(message):
        raise MessageError("is a depth image")
    if bayer_format := _BAYER_FORMAT.match(message.format):
        return _decode_compressed_bayer(address, bytes(message.data), bayer_format[0])
    return bytes(message.data)


def _find_topic(address: MessageAddress) -> str:
    channels, rows, _ = load_file_index(address.file)
    channel_ids = rows[(rows[:, LOG_TIME_NS:] == address.row[0, LOG_TIME_NS:]).all(axis=1), CHANNEL_ID]
    if not len(channel_ids):
        raise MessageError("is in a damaged chunk")
    return channels[int(channel_ids[0])].topic


@lru_cache(maxsize=64)
def _sample_max_level(file: Path, file_state: str, topic: str) -> int:
    """Return the highest level in a sample of a topic's 16-bit images, which gives the sensor's bit depth."""
    recording = Recording([file])
    max_level = 0
    for index in np.linspace(0, len(recording.get_messages(topic).rows) - 1, _LEVEL_SAMPLE_COUNT, dtype=int):
        with suppress(SensorFileError, MessageError):
            if not isinstance(image := _decode_image(recording.get_address(topic, index)), bytes):
                max_level = max(max_level, int(image.max()))
    return max_level


def get_image_format(message: Message) -> str:
    return str(message.format if hasattr(message, "format") else message.encoding).lower()


def get_video_codec(message: Message) -> str | None:
    """Return FFmpeg's name for the codec of a video message, or None for a single image."""
    image_format = get_image_format(message)  # ffmpeg_image_transport names the encoder, such as libx264
    if "264" in image_format:
        return "h264"
    if "265" in image_format or "hevc" in image_format:
        return "hevc"
    if hasattr(message, "pts") or image_format in ("vp9", "av1"):
        raise MessageError(f"is video in the format {image_format[:40]!r}, and not H.264 or H.265")
    return None


def _decode_raw_image(message: Message) -> Pixels:
    encoding = get_image_format(message)
    family = encoding if encoding in _ENCODINGS else encoding.removesuffix("8").removesuffix("16")
    if family not in _ENCODINGS:
        raise MessageError(f"has the encoding {encoding[:40]!r}, which is not that of a camera image")
    channel_count, conversion = _ENCODINGS[family]
    if not 2 <= min(message.width, message.height) <= max(message.width, message.height) <= MAX_IMAGE_SIDE:
        raise MessageError(f"is empty, or over the limit of {MAX_IMAGE_SIDE:,} pixels a side")
    byte_order = ">" if getattr(message, "is_bigendian", False) else "<"
    dtype = np.dtype(f"{byte_order}u{2 if encoding.endswith('16') else 1}")
    row_count = message.height * 3 // 2 if family.startswith("nv") else message.height  # chroma rows follow
    pixel_bytes = channel_count * dtype.itemsize
    row_bytes = max(message.step, message.width * pixel_bytes)
    try:
        shape = (row_count, message.width, channel_count)
        strides = (row_bytes, pixel_bytes, dtype.itemsize)
        values = np.ndarray(shape, dtype, message.data, 0, strides).astype(dtype.newbyteorder("="))
        if conversion is not None:
            return cv2.cvtColor(values, conversion)
    except (TypeError, ValueError, cv2.error) as error:
        raise MessageError(f"does not hold {message.width}×{message.height} pixels of {encoding}") from error
    return values if channel_count > 1 else values[..., 0]


def _decode_compressed_bayer(address: MessageAddress, content: bytes, family: str) -> Pixels:
    read_image_size(address.description, content)  # checks the size limit
    mosaic = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_ANYDEPTH)
    if mosaic is None or (conversion := _ENCODINGS.get(family, (1, None))[1]) is None:
        raise MessageError("is not a whole, readable image")
    return cv2.cvtColor(mosaic, conversion)


def _iter_nal_units(codec: str, data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the type and the offset of the first NAL units in an Annex B packet."""
    for match in _NAL_START.finditer(data, 0, _NAL_SEARCH_BYTES):
        yield (match[1][0] & 0x1F if codec == "h264" else match[1][0] >> 1 & 0x3F), match.start()


def is_keyframe(codec: str, data: bytes) -> bool:
    """Return whether decoding can start at this packet. An H.264 recovery point repeats the parameters."""
    return any(
        nal_type in _KEYFRAME_TYPES[codec] or nal_type == _PARAMETER_SET_TYPES[codec][0]
        for nal_type, _ in _iter_nal_units(codec, data)
    )


def _extract_parameter_sets(codec: str, data: bytes) -> bytes:
    units = [*_iter_nal_units(codec, data), (-1, len(data))]
    return b"".join(
        data[start:stop]
        for (nal_type, start), (_, stop) in pairwise(units)
        if nal_type in _PARAMETER_SET_TYPES[codec]
    )


class _VideoStream:
    """Decodes the pictures of one video topic in any order, and keeps the latest ones."""

    def __init__(self, recording: Recording, topic: str, codec: str) -> None:
        self._recording = recording
        self._topic = topic
        self._codec = codec
        self._messages = recording.get_messages(topic)
        self._frames = OrderedDict[int, "av.VideoFrame"]()  # by message index
        self._decoder: av.VideoCodecContext | None = None
        self._next_index = 0  # of the message that `_decoder` expects
        self._lock = Lock()

    def read_frame(self, address: MessageAddress) -> Image:
        is_match = (self._messages.rows[:, LOG_TIME_NS:] == address.row[0, LOG_TIME_NS:]).all(axis=1)
        index = int(np.flatnonzero(is_match)[-1])
        with self._lock:
            if index not in self._frames:
                start_index = self._find_start(index)
                self._decode_range(start_index, index)
                if index not in self._frames and start_index > 0:  # it refers to the previous keyframe
                    self._decoder = None
                    self._decode_range(self._find_start(start_index - 1), index)
            if index not in self._frames:
                raise MessageError("is a video frame that cannot be decoded, since a packet is missing")
            self._frames.move_to_end(index)
            pixels: Image = self._frames[index].to_ndarray(format="rgb24").astype(np.uint8, copy=False)
            return pixels

    def _read_packet(self, index: int) -> bytes:
        try:
            return bytes(read_message(self._recording.get_address(self._topic, index)).data)
        except SensorFileError:
            return b""

    def _find_start(self, index: int) -> int:
        """Return the latest message up to `index` at which decoding can start or continue."""
        for start_index in range(index, max(index - MAX_KEYFRAME_INTERVAL, -1), -1):
            if self._decoder and start_index == self._next_index:
                return start_index
            if is_keyframe(self._codec, self._read_packet(start_index)):
                self._decoder = None
                return start_index
        raise MessageError("is a video frame without a keyframe before it")

    def _decode_range(self, start_index: int, target_index: int) -> None:
        import av

        prefix = b""
        if self._decoder is None:
            self._decoder = cast("av.VideoCodecContext", av.CodecContext.create(self._codec, "r"))
            self._decoder.options = {"max_pixels": str(MAX_IMAGE_SIDE**2)}
            # Some encoders send the parameter sets only once.
            prefix = _extract_parameter_sets(self._codec, self._read_packet(0))
        decoder = self._decoder
        for index in range(start_index, target_index + _MAX_REORDER_COUNT + 1):
            packet = None  # flushes the delayed pictures at the end of the stream
            if index == len(self._messages.rows):
                self._decoder = None
            elif data := self._read_packet(index):
                packet = av.Packet(prefix + data)
                prefix = b""
                packet.pts = index
            else:
                continue
            self._next_index = index + 1
            with suppress(av.FFmpegError):  # only this picture is lost
                for frame in decoder.decode(packet):
                    self._keep_frame(frame)
            if target_index in self._frames or packet is None:
                return

    def _keep_frame(self, frame: "av.VideoFrame") -> None:
        if frame.pts is not None and not frame.is_corrupt:
            self._frames[frame.pts] = frame
        while len(self._frames) > max(
            _FRAME_CACHE_PIXELS // (frame.width * frame.height), _MAX_REORDER_COUNT
        ):
            self._frames.popitem(last=False)


@lru_cache(maxsize=4)
def _open_video_stream(file: Path, file_state: str, topic: str, codec: str) -> _VideoStream:
    """Include the previous file of a split bag, which holds the keyframe of this one's first pictures."""
    previous_file = find_previous_file(file)
    return _VideoStream(Recording([previous_file, file] if previous_file else [file]), topic, codec)
