"""The supported ROS and Foxglove message types, and their deserialization.

Messages are decoded by the published definitions below, and never by those in a bag: rosbags compiles a
definition to Python code, and SQLite bags before ROS 2 Iron contain none.
"""

import json
import struct
from collections.abc import Callable
from functools import cache
from importlib import import_module
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal

from dopplerlens.core.datasets.bags.records import Channel
from dopplerlens.core.utils.input_limits import MAX_SENSOR_BYTES

if TYPE_CHECKING:
    from rosbags.typesys.store import Typestore

Role = Literal["cloud", "image", "camera_info", "transforms", "odometry"]
Message = Any  # an instance of a class that rosbags or protobuf generates

_FOXGLOVE_ROLES: dict[str, Role] = {
    "PointCloud": "cloud",
    "RawImage": "image",
    "CompressedImage": "image",
    "CompressedVideo": "image",
    "CameraCalibration": "camera_info",
    "FrameTransform": "transforms",
    "FrameTransforms": "transforms",
}
_ROS_ROLES: dict[str, Role] = {
    "sensor_msgs/PointCloud2": "cloud",
    "sensor_msgs/PointCloud": "cloud",
    "radar_msgs/RadarScan": "cloud",
    "sensor_msgs/Image": "image",
    "sensor_msgs/CompressedImage": "image",
    "ffmpeg_image_transport_msgs/FFMPEGPacket": "image",
    "sensor_msgs/CameraInfo": "camera_info",
    "tf2_msgs/TFMessage": "transforms",
    "tf/tfMessage": "transforms",
    "nav_msgs/Odometry": "odometry",
    **{f"foxglove_msgs/{name}": role for name, role in _FOXGLOVE_ROLES.items()},
}
_PROTOBUF_ROLES: dict[str, Role] = {
    "foxglove/Odometry": "odometry",
    **{f"foxglove/{name}": role for name, role in _FOXGLOVE_ROLES.items()},
}
_ROLES_BY_ENCODING = {
    "ros1": _ROS_ROLES,
    "cdr": _ROS_ROLES,
    "protobuf": _PROTOBUF_ROLES,
    "json": _PROTOBUF_ROLES,
}

# The fields of the types that rosbags' ROS 1 or ROS 2 type store lacks.
_STAMPED = "builtin_interfaces/Time timestamp; string frame_id"
_DEFINITIONS = {
    "tf2_msgs/TFMessage": "geometry_msgs/TransformStamped[] transforms",
    "tf/tfMessage": "geometry_msgs/TransformStamped[] transforms",
    "radar_msgs/RadarScan": "std_msgs/Header header; radar_msgs/RadarReturn[] returns",
    "radar_msgs/RadarReturn": (
        "float32 range; float32 azimuth; float32 elevation; float32 doppler_velocity; float32 amplitude"
    ),
    "ffmpeg_image_transport_msgs/FFMPEGPacket": (
        "std_msgs/Header header; int32 width; int32 height; string encoding; uint64 pts; uint8 flags; "
        "bool is_bigendian; uint8[] data"
    ),
    "foxglove_msgs/PointCloud": (
        f"{_STAMPED}; geometry_msgs/Pose pose; uint32 point_stride; "
        "foxglove_msgs/PackedElementField[] fields; uint8[] data"
    ),
    "foxglove_msgs/PackedElementField": "string name; uint32 offset; uint8 type",
    "foxglove_msgs/RawImage": (
        f"{_STAMPED}; uint32 width; uint32 height; string encoding; uint32 step; uint8[] data"
    ),
    "foxglove_msgs/CompressedImage": f"{_STAMPED}; uint8[] data; string format",
    "foxglove_msgs/CompressedVideo": f"{_STAMPED}; uint8[] data; string format",
    "foxglove_msgs/CameraCalibration": (
        f"{_STAMPED}; uint32 width; uint32 height; string distortion_model; float64[] d; float64[9] k; "
        "float64[9] r; float64[12] p"
    ),
    "foxglove_msgs/FrameTransform": (
        "builtin_interfaces/Time timestamp; string parent_frame_id; string child_frame_id; "
        "geometry_msgs/Vector3 translation; geometry_msgs/Quaternion rotation"
    ),
    "foxglove_msgs/FrameTransforms": "foxglove_msgs/FrameTransform[] transforms",
}
_STAMP_PREFIX_BYTES = 32
_NS_PER_S = 10**9
_REGISTRATION_LOCK = Lock()


class MessageError(Exception):
    """The text completes a sentence that begins with the message's description."""


def get_role(channel: Channel) -> Role | None:
    """Return what the channel's messages hold, or None if their type is not supported."""
    return _ROLES_BY_ENCODING.get(channel.encoding, {}).get(channel.type_name)


def decode_message(channel: Channel, payload: bytes) -> Message:
    """Deserialize `payload`, or raise `MessageError`."""
    decode, error_types = _create_decoder(channel.encoding, channel.type_name)
    try:
        return decode(payload)
    except error_types as error:
        raise MessageError(f"is not a valid {channel.type_name}") from error


@cache
def _create_decoder(
    encoding: str, type_name: str
) -> tuple[Callable[[bytes], Message], tuple[type[Exception], ...]]:
    """Return a function that deserializes the type, and the exceptions that it raises on invalid input."""
    if encoding in ("ros1", "cdr"):
        from rosbags.serde import SerdeError

        store = load_type_store(encoding, type_name)
        full_name = type_name.replace("/", "/msg/")
        deserialize = store.deserialize_ros1 if encoding == "ros1" else store.deserialize_cdr
        return lambda payload: deserialize(memoryview(payload), full_name), (SerdeError,)

    from google.protobuf import json_format
    from google.protobuf.message import DecodeError

    name = type_name.partition("/")[2]
    message_class = getattr(import_module(f"foxglove_schemas_protobuf.{name}_pb2"), name)
    if encoding == "protobuf":
        return message_class.FromString, (DecodeError,)

    def decode_json(payload: bytes) -> Message:
        fields = json.loads(payload, object_hook=_convert_json_timestamp)
        return json_format.ParseDict(fields, message_class(), ignore_unknown_fields=True)

    return decode_json, (json_format.Error, ValueError, TypeError, OverflowError, RecursionError)


def _convert_json_timestamp(fields: dict[str, Any]) -> object:
    """Return protobuf's JSON form of a Foxglove timestamp, and any other object unchanged."""
    from google.protobuf.timestamp_pb2 import Timestamp

    if fields.keys() != {"sec", "nsec"}:
        return fields
    return Timestamp(seconds=fields["sec"], nanos=fields["nsec"]).ToJsonString()


def load_type_store(encoding: str, type_name: str) -> "Typestore":
    """Return the rosbags type store for `encoding`, with `type_name` and its field types registered."""
    from rosbags.typesys import get_types_from_msg

    store = _create_type_store(encoding)
    if type_name in _DEFINITIONS and (full_name := type_name.replace("/", "/msg/")) not in store.types:
        fields = _DEFINITIONS[type_name].split("; ")
        for field in fields:
            load_type_store(encoding, field.split()[0].removesuffix("[]"))
        with _REGISTRATION_LOCK:  # rosbags registers through a shared entry of `sys.modules`
            store.register(get_types_from_msg("\n".join(fields), full_name))
    return store


@cache
def _create_type_store(encoding: str) -> "Typestore":
    from rosbags.typesys import Stores, get_typestore

    # The supported types have the same fields in every ROS 2 distribution.
    return get_typestore(Stores.ROS1_NOETIC if encoding == "ros1" else Stores.ROS2_HUMBLE)


def get_frame_id(message: Message) -> str:
    return normalize_frame_id(message.header.frame_id if hasattr(message, "header") else message.frame_id)


def normalize_frame_id(frame_id: str) -> str:
    """Return `frame_id` without the leading slash, which tf2 ignores."""
    return frame_id.strip().lstrip("/")[:200]


def get_stamp_ns(message: Message) -> int:
    """Return the header stamp of a decoded message."""
    stamp = message.header.stamp if hasattr(message, "header") else message.timestamp
    if hasattr(stamp, "nanos"):
        return _combine_stamp(stamp.seconds, stamp.nanos)
    return _combine_stamp(stamp.sec, stamp.nanosec)


def _combine_stamp(seconds: int, nanoseconds: int) -> int:
    """Return nanoseconds, or 0 for a time that ROS cannot represent."""
    return seconds * _NS_PER_S + nanoseconds if 0 <= seconds < 2**32 else 0


def get_stamp_prefix_bytes(channel: Channel) -> int:
    """Return how many bytes of a cloud or an image `parse_stamp_ns` needs."""
    return MAX_SENSOR_BYTES if channel.encoding == "json" else _STAMP_PREFIX_BYTES


def parse_stamp_ns(channel: Channel, prefix: bytes) -> int:
    """Return the header stamp of a serialized cloud or image, whose first field it is; 0 if it has none."""
    try:
        if channel.encoding == "cdr":  # after four bytes whose second gives the byte order
            return _combine_stamp(*struct.unpack_from("<iI" if prefix[1] else ">iI", prefix, 4))
        if channel.encoding == "ros1":  # a ROS 1 header begins with a sequence number
            offset = 0 if channel.type_name.startswith("foxglove") else 4
            return _combine_stamp(*struct.unpack_from("<II", prefix, offset))
        if channel.encoding == "protobuf":  # 0x0A is the tag of field 1, and its length follows
            prefix = prefix[: 2 + prefix[1]] if prefix[0] == 0x0A else b""
        return get_stamp_ns(decode_message(channel, prefix))
    except (struct.error, IndexError, MessageError):
        return 0
