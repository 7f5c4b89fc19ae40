import base64
import json
from fractions import Fraction
from importlib import import_module

import av
import cv2
import numpy as np
import pytest
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st
from mcap.writer import Writer
from support.bags import (
    CAMERA_INFO,
    CLOUD,
    COMPRESSED,
    FFMPEG_PACKET,
    IMAGE,
    IMAGE_TOPIC,
    RADAR_SCAN,
    TF,
    VIDEO,
    BagMessage,
    assert_same_labels,
    collect_labels,
    make_cloud_fields,
    read_cloud_points,
    select_messages,
    serialize_message,
    write_bag,
)
from support.logs import open_log_scene

from dopplerlens.core import open_project
from dopplerlens.core.datasets.bags import images
from dopplerlens.core.datasets.bags.message_types import MessageError, decode_message
from dopplerlens.core.datasets.bags.point_clouds import decode_cloud
from dopplerlens.core.datasets.bags.records import Channel
from dopplerlens.core.datasets.sensor_files import read_image

COLOUR = (200, 90, 30)
# The fields of each driver's PointCloud2 as name, type and offset, and its point size.
DRIVER_LAYOUTS = {
    "ars548_ros": ("x f4 0, y f4 4, z f4 8, v f4 12, r f4 16, RCS i1 20, azimuth f4 21, elevation f4 25", 29),
    "nebula": ("x f4 0, y f4 4, z f4 8, azimuth f4 16, range f4 32, range_rate f4 40, rcs i1 48", 64),
    "ti_mmwave": ("x f4 0, y f4 4, z f4 8, intensity f4 16, velocity f4 20", 32),
    "smartmicro": ("x f4 0, y f4 4, z f4 8, radial_speed f4 12, power f4 16, RCS f4 20, Noise f4 24", 28),
    "vectors": ("x f4 0, y f4 4, vx f4 8, vy f4 12", 16),
    "big_endian_polar": ("Speed_Radial >f8 0, Azimuth >f8 8, Range >f8 16, Elevation >f8 24", 32),
}


def compute_quantities(points):
    range_m, azimuth_rad = np.hypot(points["x"], points["y"]), np.arctan2(points["y"], points["x"])
    doppler_names = ("v", "range_rate", "velocity", "radial_speed", "speed_radial", "doppler_velocity")
    quantities = dict.fromkeys(doppler_names, points["doppler"]) | {"x": points["x"], "y": points["y"]}
    quantities |= {
        "vx": points["doppler"] * np.cos(azimuth_rad),
        "vy": points["doppler"] * np.sin(azimuth_rad),
    }
    return quantities | {"r": range_m, "range": range_m, "azimuth": azimuth_rad, "rcs": 7}


@pytest.mark.parametrize("driver", DRIVER_LAYOUTS)
def test_driver_layout_gives_the_source_labels(driver, messages, source_labels, tmp_path):
    layout, point_bytes = DRIVER_LAYOUTS[driver]
    names, formats, offsets = zip(*map(str.split, layout.split(", ")), strict=True)
    dtype = np.dtype(
        {"names": names, "formats": formats, "offsets": list(map(int, offsets)), "itemsize": point_bytes}
    )
    for message in select_messages(messages, CLOUD):
        quantities, points = compute_quantities(read_cloud_points(message)), np.zeros(31, dtype)
        for name in names:
            points[name] = quantities.get(name.lower(), 0)
        message.fields |= make_cloud_fields(points)
    project = open_project(write_bag(tmp_path, messages))
    assert_same_labels(collect_labels(project), source_labels)
    assert (project.frame("drive/000001").labels.rcs_dbsm == 7).all() == ("rcs" in layout.lower())


@pytest.mark.parametrize("container", ["ros1", "ros2-sqlite"])
def test_radar_scan_gives_the_source_labels(container, messages, source_labels, tmp_path):
    for message in select_messages(messages, CLOUD):
        quantities = compute_quantities(read_cloud_points(message))
        names = ("range", "azimuth", "doppler_velocity")
        message.type_name = RADAR_SCAN
        message.fields["returns"] = [{name: quantities[name][index] for name in names} for index in range(31)]
    assert_same_labels(collect_labels(open_project(write_bag(tmp_path, messages, container))), source_labels)


def test_first_point_cloud_type_gives_the_source_labels(messages, source_labels, tmp_path):
    for message in select_messages(messages, CLOUD):
        points = read_cloud_points(message)
        message.type_name = "sensor_msgs/msg/PointCloud"
        message.fields["points"] = [{axis: point[axis] for axis in "xyz"} for point in points]
        message.fields["channels"] = [{"name": "Doppler", "values": points["doppler"]}]
    assert_same_labels(collect_labels(open_project(write_bag(tmp_path, messages, "ros1"))), source_labels)


def test_organized_cloud_with_padded_rows_and_a_first_sweep_without_fields(messages, tmp_path):
    first_sweep, *sweeps = select_messages(messages, CLOUD)
    expected_x_m = read_cloud_points(sweeps[0])["x"][:30]
    first_sweep.fields = {"header": first_sweep.fields["header"]}
    for sweep in sweeps:
        rows = np.pad(sweep.fields["data"][:600].reshape(3, 200), ((0, 0), (0, 8)))
        sweep.fields |= {"height": 3, "width": 10, "row_step": 208, "data": rows.ravel()}
    dataset, scene_data = open_log_scene(write_bag(tmp_path, messages))
    first, second = map(dataset.read_sweep, scene_data.radar_records["radar"][:2])
    assert len(first.xyz_m) == 0
    np.testing.assert_array_equal(second.xyz_m[:, 0], expected_x_m)


small_integers = st.integers(0, 12) | st.sampled_from([255, 2**31, 2**32 - 1])


@settings(max_examples=60)
@given(sizes=st.tuples(*[small_integers] * 5), datatype=st.integers(0, 12), byte_count=st.integers(0, 200))
def test_any_cloud_header_gives_equally_long_fields_or_an_error(sizes, datatype, byte_count):
    height, width, point_step, row_step, offset = sizes
    fields = {"height": height, "width": width, "point_step": point_step, "row_step": row_step}
    fields |= {
        "fields": [{"name": "x", "offset": offset, "datatype": datatype}],
        "data": np.zeros(byte_count),
    }
    payload = serialize_message(BagMessage("", CLOUD, 0, fields))
    try:
        cloud = decode_cloud(decode_message(Channel("", "cdr", "sensor_msgs/PointCloud2"), payload))
    except MessageError as error:
        assert any(cause in str(error) for cause in ("over the limit", "truncated", "outside its points"))
    else:
        assert [len(values) for values in cloud.values()] == [height * width] * (1 <= datatype <= 11)


def convert_to_foxglove(message):
    """Yield the schema name and the JSON form of each Foxglove message that equals a ROS message."""

    def convert_header(header, frame_key="frame_id"):
        return {
            "timestamp": {"sec": header["stamp"]["sec"], "nsec": header["stamp"]["nanosec"]},
            frame_key: header["frame_id"],
        }

    fields = message.fields
    if message.type_name == TF:
        for item in fields["transforms"]:
            yield (
                "FrameTransform",
                convert_header(item["header"], "parent_frame_id")
                | {"child_frame_id": item["child_frame_id"], **item["transform"]},
            )
        return
    common = convert_header(fields["header"])
    if message.type_name == CAMERA_INFO:
        matrices = {name.upper(): fields[name].tolist() for name in "dkrp"}
        yield (
            "CameraCalibration",
            common | matrices | {key: fields[key] for key in ("width", "height", "distortion_model")},
        )
        return
    common["data"] = base64.b64encode(fields["data"]).decode()
    if message.type_name == COMPRESSED:
        yield "CompressedImage", common | {"format": "jpeg"}
    else:
        layout = [{"name": item["name"], "offset": item["offset"], "type": 7} for item in fields["fields"]]
        yield "PointCloud", common | {"point_stride": fields["point_step"], "fields": layout}


@pytest.mark.parametrize("encoding", ["protobuf", "json"])
def test_foxglove_schemas_give_the_source_labels(encoding, messages, source_labels, tmp_path):
    with (tmp_path / "drive.mcap").open("wb") as file:
        writer, channel_ids = Writer(file), {}
        writer.start()
        for message in messages:
            for name, fields in convert_to_foxglove(message):
                topic = message.topic.removesuffix("_static")  # Foxglove's converters use one topic
                if topic not in channel_ids:
                    channel_ids[topic] = writer.register_channel(
                        topic, encoding, writer.register_schema(f"foxglove.{name}", encoding, b"")
                    )
                payload = json.dumps(fields).encode()
                if encoding == "protobuf":
                    stamp = fields.pop("timestamp")
                    message_class = getattr(import_module(f"foxglove_schemas_protobuf.{name}_pb2"), name)
                    instance = message_class(timestamp={"seconds": stamp["sec"], "nanos": stamp["nsec"]})
                    payload = json_format.ParseDict(fields, instance).SerializeToString()
                writer.add_message(channel_ids[topic], message.log_time_ns, payload, 0)
        writer.finish()
    project = open_project(tmp_path / "drive.mcap")
    assert_same_labels(collect_labels(project), source_labels)
    assert project.frame("drive/000004").warnings == []
    assert read_image(project.frame("drive/000004").shot).mean() == pytest.approx(20, abs=1)


def encode_uniform_image(encoding):
    """Return the rows of a 160×90 image of `COLOUR`, as bytes in `encoding`."""
    red, green, blue = COLOUR
    luma, u, v = 114, 85, 180  # BT.601, with limited range
    if encoding.startswith("bayer"):
        levels = [{"r": red, "g": green, "b": blue}[letter] for letter in encoding[6:10]]
        mosaic = np.tile(np.reshape(levels, (2, 2)), (45, 80))
        return (mosaic << 4).astype(">u2").view(np.uint8) if encoding.endswith("16") else mosaic  # 12 bits
    if encoding.startswith("nv"):
        return np.vstack(
            [np.full((90, 160), luma), np.tile((u, v) if encoding == "nv12" else (v, u), (45, 80))]
        )
    pattern = {
        "rgb8": (red, green, blue) * 2,
        "bgr8": (blue, green, red) * 2,
        "rgba8": (red, green, blue, 255) * 2,
        "bgra8": (blue, green, red, 255) * 2,
        "mono8": (green, green),
        "mono16": (green, 0) * 2,
        "yuv422": (u, luma, v, luma),
        "yuv422_yuy2": (luma, u, luma, v),
    }[encoding]
    return np.tile(pattern, (90, 80))


def test_raw_encodings_decode_to_the_same_colour(messages, tmp_path):
    encodings = ["rgb8", "bgr8", "rgba8", "bgra8", "mono8", "mono16", "yuv422", "yuv422_yuy2", "nv12", "nv21"]
    encodings += ["bayer_rggb8", "bayer_bggr8", "bayer_gbrg8", "bayer_grbg8", "bayer_rggb16"]
    image_message = select_messages(messages, COMPRESSED)[0]
    topics = {}
    for encoding in encodings:
        rows = np.pad(encode_uniform_image(encoding), ((0, 0), (0, 4)))  # rows may be padded
        fields = {"width": 160, "height": 90, "encoding": encoding, "is_bigendian": 1, "step": rows.shape[1]}
        topics[encoding] = IMAGE, fields | {"data": rows.ravel()}
    mosaic_png = cv2.imencode(".png", encode_uniform_image("bayer_grbg8").astype(np.uint8))[1]
    topics["png"] = COMPRESSED, {"format": "bayer_grbg8; png compressed bayer_grbg8", "data": mosaic_png}
    topics["depth"] = IMAGE, topics["mono16"][1] | {"encoding": "16UC1"}
    for name, (type_name, fields) in topics.items():
        header = image_message.fields["header"] | {"frame_id": name}
        messages.append(
            BagMessage(f"/{name}/image", type_name, image_message.log_time_ns, fields | {"header": header})
        )
    dataset, scene_data = open_log_scene(write_bag(tmp_path, messages))
    assert set(dataset.cameras) == {"camera", "png", *encodings}
    for name in ["png", *encodings]:
        image = read_image(scene_data.camera_records[name][0])
        expected = (COLOUR[1],) * 3 if name.startswith("mono") else COLOUR
        np.testing.assert_allclose(image, np.broadcast_to(expected, (90, 160, 3)), atol=3, err_msg=name)


@pytest.mark.parametrize(
    ("encoder", "options", "type_name", "container"),
    [
        ("libx264", {"x264-params": "keyint=8:bframes=0"}, VIDEO, "ros2-split"),
        ("libx264", {"x264-params": "keyint=8:bframes=2:b-adapt=0"}, FFMPEG_PACKET, "mcap"),
        ("libx265", {"x265-params": "keyint=8:bframes=0:log-level=none:pools=none"}, VIDEO, "ros1"),
    ],
)
def test_video_frames_are_read_in_any_order(encoder, options, type_name, container, messages, tmp_path):
    """The recording starts two packets after a keyframe, and a split bag's parts start between keyframes."""
    codec = av.CodecContext.create(encoder, "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = 160, 90, "yuv420p", Fraction(1, 10)
    codec.options = options | {"preset": "ultrafast", "qp": "10"}
    packets = []
    for index in range(20):
        frame = av.VideoFrame.from_ndarray(np.full((90, 160, 3), 10 * index, np.uint8), "rgb24")
        frame.pts = index
        packets += codec.encode(frame)
    image_messages = select_messages(messages, COMPRESSED)
    messages = [message for message in messages if message.topic != IMAGE_TOPIC]
    for packet, logged_message in list(zip(packets + codec.encode(None), image_messages, strict=True))[2:]:
        fields = {
            "timestamp": image_messages[packet.pts].fields["header"]["stamp"],
            "frame_id": "camera_optical",
        }
        fields |= {"data": np.frombuffer(bytes(packet), np.uint8), "format": f"h{encoder[-3:]}"}
        fields |= {"header": image_messages[packet.pts].fields["header"], "encoding": encoder}
        messages.append(BagMessage("/camera/video", type_name, logged_message.log_time_ns, fields))
    messages.sort(key=lambda message: message.log_time_ns)
    frames = open_log_scene(write_bag(tmp_path, messages, container))[1].frames
    assert [frame.id for frame in frames] == [f"drive/{index:06d}" for index in range(8, 20)]
    for index in [11, 3, 4, 0, 7, 6, 10, 8]:
        if index % 2:
            images._open_video_stream.cache_clear()
        assert read_image(frames[index].camera_records["camera"]).mean() == pytest.approx(
            10 * (8 + index), abs=3
        )
