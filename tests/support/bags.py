"""Write a dataset's scene as ROS messages, and ROS messages as a bag in each container."""

import shutil
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from itertools import chain

import cv2
import numpy as np
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from msgspec import structs
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation
from support.logs import write_log

from dopplerlens.core import open_project
from dopplerlens.core.datasets.sensor_files import has_image, read_pcd
from dopplerlens.core.geometry.poses import invert_pose
from dopplerlens.core.labels.frames import label_frame

CLOUD, IMAGE = "sensor_msgs/msg/PointCloud2", "sensor_msgs/msg/Image"
COMPRESSED, CAMERA_INFO = "sensor_msgs/msg/CompressedImage", "sensor_msgs/msg/CameraInfo"
TF, ODOMETRY = "tf2_msgs/msg/TFMessage", "nav_msgs/msg/Odometry"
RADAR_SCAN, VIDEO = "radar_msgs/msg/RadarScan", "foxglove_msgs/msg/CompressedVideo"
FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
RADAR_TOPIC, IMAGE_TOPIC, INFO_TOPIC = "/radar/points", "/camera/image_raw/compressed", "/camera/camera_info"
CONTAINERS = (
    *("mcap", "mcap-lz4", "mcap-uncompressed", "mcap-unchunked", "mcap-ros1"),
    *("ros2-mcap", "ros2-sqlite", "ros2-sqlite-message-zstd", "ros2-sqlite-file-zstd", "ros2-mcap-file-zstd"),
    *("ros2-split", "ros1", "ros1-bz2", "ros1-lz4"),
)
_LATENCIES_NS = {CLOUD: 15_000_000, COMPRESSED: 70_000_000}
_DATATYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}
_DEFINITIONS = {
    TF: "geometry_msgs/TransformStamped[] transforms",
    "radar_msgs/msg/RadarReturn": "\n".join(
        f"float32 {name}" for name in ("range", "azimuth", "elevation", "doppler_velocity", "amplitude")
    ),
    RADAR_SCAN: "std_msgs/Header header\nradar_msgs/RadarReturn[] returns",
    FFMPEG_PACKET: (
        "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
        "bool is_bigendian\nuint8[] data"
    ),
    VIDEO: "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format",
}


@dataclass(eq=False)
class BagMessage:
    topic: str
    type_name: str
    log_time_ns: int
    fields: dict = field(default_factory=dict)  # nested like the message; an omitted field is zero


def make_stamp(time_us):
    return {"sec": int(time_us // 10**6), "nanosec": int(time_us % 10**6 * 1000)}


def make_message(topic, type_name, time_us, frame_id, **fields):
    """Return a message that was measured at `time_us`, and logged after its sensor's latency."""
    header = {"stamp": make_stamp(time_us), "frame_id": frame_id}
    log_time_ns = int(time_us) * 1000 + _LATENCIES_NS.get(type_name, 2_000_000)
    return BagMessage(topic, type_name, log_time_ns, {"header": header, **fields})


def select_messages(messages, *type_names):
    return [message for message in messages if message.type_name in type_names]


def copy_topic(messages, topic, new_topic, frame_id=None):
    """Append a copy of each message of `topic` to `messages`, and return the copies."""
    copies = [deepcopy(message) for message in messages if message.topic == topic]
    for message in copies:
        message.topic = new_topic
        message.fields["header"]["frame_id"] = frame_id or message.fields["header"]["frame_id"]
    messages += copies
    return copies


def make_cloud_fields(points):
    """Return the fields of a PointCloud2 that holds the structured array `points`."""
    layout = [
        {"name": name, "offset": offset, "datatype": _DATATYPES[dtype.str[1:]], "count": 1}
        for name, (dtype, offset) in points.dtype.fields.items()
    ]
    return {
        "height": 1,
        "width": len(points),
        "fields": layout,
        "is_bigendian": points.dtype[0].str[0] == ">",
        "point_step": points.itemsize,
        "row_step": points.nbytes,
        "data": np.frombuffer(points.tobytes(), np.uint8),
    }


def read_cloud_points(message):
    type_codes = {number: code for code, number in _DATATYPES.items()}
    dtype = [(item["name"], type_codes[item["datatype"]]) for item in message.fields["fields"]]
    return message.fields["data"].view(dtype)


def _split_pose(pose):
    quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat()
    return dict(zip("xyz", pose[:3, 3], strict=True)), dict(zip("xyzw", quaternion, strict=True))


def make_transform(parent, child, time_us, parent_from_child):
    translation, rotation = _split_pose(parent_from_child)
    return {
        "header": {"stamp": make_stamp(time_us), "frame_id": parent},
        "child_frame_id": child,
        "transform": {"translation": translation, "rotation": rotation},
    }


def make_odometry(topic, transform_message):
    """Return an Odometry message with the pose of a TF message."""
    (transform,) = transform_message.fields["transforms"]
    pose = dict(zip(("position", "orientation"), transform["transform"].values(), strict=True))
    fields = {key: transform[key] for key in ("header", "child_frame_id")} | {"pose": {"pose": pose}}
    return BagMessage(topic, ODOMETRY, transform_message.log_time_ns, fields)


def make_camera_info_fields(camera):
    distortion = np.zeros(5) if camera.distortion is None else camera.distortion
    model = "plumb_bob" if len(distortion) <= 5 else "rational_polynomial"
    return {
        "width": camera.width,
        "height": camera.height,
        "distortion_model": "equidistant" if camera.distortion_model == "equidistant" else model,
        "d": distortion,
        "k": camera.intrinsics.ravel(),
        "r": np.eye(3).ravel(),
        "p": np.column_stack([camera.intrinsics, np.zeros(3)]).ravel(),
    }


def convert_scene(dataset, scene_data):
    """Return the messages of the radars and the first camera, with the mounts and any measured poses.

    nuScenes' radar files keep their 18 fields, as in Foxglove's converter. Absent files are left out.
    """
    camera = dataset.cameras[0]
    mounts = dataset.get_rig(scene_data.scene).mounts
    messages, poses_by_time = [], {}
    for record in chain.from_iterable(scene_data.radar_records.values()):
        radar = record.sensor
        if dataset.format == "nuscenes":
            points = read_pcd(record.path)
        else:
            xyz_m, doppler_mps, rcs_dbsm, _ = dataset.read_raw_points(record)
            columns = [*xyz_m.T, doppler_mps, np.full(len(xyz_m), np.nan) if rcs_dbsm is None else rcs_dbsm]
            points = np.rec.fromarrays(columns, [(name, "f4") for name in ("x", "y", "z", "doppler", "rcs")])
        fields = make_cloud_fields(points)
        messages.append(make_message(f"/{radar}/points", CLOUD, record.timestamp_us, radar, **fields))
        poses_by_time[record.timestamp_us] = record.world_from_radar @ invert_pose(mounts[radar])
    for record in filter(has_image, scene_data.camera_records[camera]):
        data = np.fromfile(record.path, np.uint8)
        arguments = (record.timestamp_us, f"{camera}_optical")
        messages += [
            make_message(f"/{camera}/image_raw/compressed", COMPRESSED, *arguments, format="jpeg", data=data),
            make_message(
                f"/{camera}/camera_info", CAMERA_INFO, *arguments, **make_camera_info_fields(record.camera)
            ),
        ]
        poses_by_time[record.timestamp_us] = record.world_from_camera @ invert_pose(mounts[camera])
    if scene_data.has_poses and not scene_data.poses_estimated:
        messages += [
            BagMessage(
                "/tf",
                TF,
                time_us * 1000,
                {"transforms": [make_transform("odom", "base_link", time_us, pose)]},
            )
            for time_us, pose in poses_by_time.items()
        ]
    static_transforms = [
        make_transform("base_link", frame, 0, mounts[sensor])
        for sensor, frame in [
            *zip(dataset.radars, dataset.radars, strict=True),
            (camera, f"{camera}_optical"),
        ]
    ]
    messages.append(
        BagMessage("/tf_static", TF, min(poses_by_time) * 1000, {"transforms": static_transforms})
    )
    return sorted(messages, key=lambda message: message.log_time_ns)


def write_source_log(directory, **options):
    """Write `write_log`'s drive with poses and images, and open it. Image `i` has the level 5 i."""
    write_log(directory / "log", **{"poses": True, "tracks": False, "turn_radps": 0.1} | options)
    (directory / "log/camera").mkdir()
    for index in range(options.get("frames", 20)):
        cv2.imwrite(
            directory / f"log/camera/{index:04d}.jpg", np.full((90, 160, 3), 5 * index % 256, np.uint8)
        )
    return open_project(directory / "log", directory / "project")


@cache
def get_type_store(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_JAZZY)
    for name, definition in _DEFINITIONS.items():
        store.register(get_types_from_msg(definition, name))
    return store


def _build_value(store, description, value):
    kind, detail = description
    if kind == Nodetype.BASE:
        return ("" if detail[0] == "string" else 0) if value is None else value
    if kind == Nodetype.NAME:
        fields = value or {}
        values = [
            _build_value(store, item, fields.get(name.lower())) for name, item in store.fielddefs[detail][1]
        ]
        return store.types[detail](*values)
    item, length = detail
    if item[0] == Nodetype.NAME:
        return [_build_value(store, item, element) for element in value or ()]
    return np.ascontiguousarray(np.zeros(length) if value is None else value, item[1][0])


def serialize_message(message, is_ros1=False):
    store = get_type_store(is_ros1)
    instance = _build_value(store, (Nodetype.NAME, message.type_name), message.fields)
    return bytes((store.serialize_ros1 if is_ros1 else store.serialize_cdr)(instance, message.type_name))


def write_mcap(path, messages, is_ros1=False, chunk_size=8000, **options):
    """Write with the MCAP project's writer. Each channel is defined just before its first message."""
    with path.open("wb") as file:
        writer, channel_ids = McapWriter(file, chunk_size, **options), {}
        writer.start("ros1" if is_ros1 else "ros2")
        for message in messages:
            if message.topic not in channel_ids:
                definition = get_type_store(is_ros1).generate_msgdef(message.type_name, 1 if is_ros1 else 2)[
                    0
                ]
                name = message.type_name.replace("/msg/", "/") if is_ros1 else message.type_name
                schema_id = writer.register_schema(
                    name, "ros1msg" if is_ros1 else "ros2msg", definition.encode()
                )
                channel_ids[message.topic] = writer.register_channel(
                    message.topic, "ros1" if is_ros1 else "cdr", schema_id
                )
            payload = serialize_message(message, is_ros1)
            writer.add_message(channel_ids[message.topic], message.log_time_ns, payload, message.log_time_ns)
        writer.finish()
    return path


def _write_with_rosbags(writer, messages, is_ros1):
    with writer:
        connections = {}
        for message in messages:
            if message.topic not in connections:
                connections[message.topic] = writer.add_connection(
                    message.topic, message.type_name, typestore=get_type_store(is_ros1)
                )
            writer.write(connections[message.topic], message.log_time_ns, serialize_message(message, is_ros1))


def write_bag(directory, messages, container="mcap", name="drive"):
    """Write `messages` in one of `CONTAINERS`, and return the path that opens the bag."""
    directory.mkdir(parents=True, exist_ok=True)
    family, *variants = container.split("-")
    if family == "mcap":
        compression = {"lz4": CompressionType.LZ4, "uncompressed": CompressionType.NONE}
        return write_mcap(
            directory / f"{name}.mcap",
            messages,
            is_ros1="ros1" in variants,
            compression=compression.get("".join(variants), CompressionType.ZSTD),
            use_chunking="unchunked" not in variants,
        )
    if family == "ros1":
        writer = rosbag1.Writer(directory / f"{name}.bag")
        writer.chunk_threshold = 8000
        if variants:
            writer.set_compression(writer.CompressionFormat[variants[0].upper()])
        _write_with_rosbags(writer, messages, is_ros1=True)
        return directory / f"{name}.bag"
    if "split" in variants:  # only the first part has /tf_static, and the tenth sorts before the second
        (directory / name).mkdir()
        for index, part in enumerate(np.array_split(np.array(messages), 3), 9):
            part_directory = write_bag(directory, part, "ros2-sqlite", "part")
            next(part_directory.glob("*.db3")).rename(directory / name / f"{name}_{index}.db3")
            shutil.rmtree(part_directory)
        return directory / name
    storage = rosbag2.StoragePlugin.MCAP if "mcap" in variants else rosbag2.StoragePlugin.SQLITE3
    writer = rosbag2.Writer(directory / name, version=9, storage_plugin=storage)
    if "zstd" in variants:
        writer.set_compression(rosbag2.CompressionMode[variants[1].upper()], rosbag2.CompressionFormat.ZSTD)
    _write_with_rosbags(writer, messages, is_ros1=False)
    return directory / name


def collect_labels(project, scenes=None):
    """Map each image's timestamp to its labels' rows: u, v, relative and ground speed, and whether kept.

    A nuScenes keyframe is paired with the sweep nearest to its image, as in a bag. Its own is often the next.
    """
    rows_by_time = {}
    for scene_data in project.dataset.drives(scenes or project.dataset.scenes):
        for frame in scene_data.frames:
            record = frame.camera_records.get(project.dataset.cameras[0])
            if record and has_image(record):
                if project.dataset.format == "nuscenes":
                    sweeps = scene_data.radar_records[project.dataset.radars[0]]
                    sweep = min(sweeps, key=lambda sweep: abs(sweep.timestamp_us - record.timestamp_us))
                    frame = structs.replace(frame, radar_records={sweep.sensor: sweep})
                labels = label_frame(
                    project.dataset, scene_data, frame, record.sensor, project.label_settings
                ).labels
                columns = [
                    labels.uv,
                    labels.radial_relative_mps,
                    labels.radial_ground_mps,
                    [row.kept for row in labels.rows()],
                ]
                rows_by_time[record.timestamp_us] = np.column_stack(columns)
    return rows_by_time


def assert_same_labels(actual, expected):
    """Require the same frames and labels from `collect_labels`, within 0.5 px and 0.01 m/s."""
    assert list(actual) == list(expected)
    assert list(map(len, actual.values())) == list(map(len, expected.values()))
    actual_rows, expected_rows = (np.concatenate(list(labels.values())) for labels in (actual, expected))
    assert len(expected_rows)
    np.testing.assert_allclose(actual_rows[:, :2], expected_rows[:, :2], rtol=0, atol=0.5)
    np.testing.assert_allclose(actual_rows[:, 2:], expected_rows[:, 2:], rtol=0, atol=0.01)
