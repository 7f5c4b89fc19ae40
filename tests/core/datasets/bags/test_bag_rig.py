import json
import re
from copy import deepcopy

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.bags import (
    CAMERA_INFO,
    CLOUD,
    COMPRESSED,
    assert_same_labels,
    collect_labels,
    copy_topic,
    make_odometry,
    make_stamp,
    make_transform,
    select_messages,
    write_bag,
)
from support.logs import CAMERA, CAR_MPS, RADAR, open_log_scene

from dopplerlens.core import open_project
from dopplerlens.core.datasets.bags import timeline
from dopplerlens.core.datasets.bags.discovery import BagSettingsError
from dopplerlens.core.datasets.validation.validator import remove_validation
from dopplerlens.core.geometry.poses import convert_to_quaternions, invert_pose, transform_points


def get_stamp_us(message):
    stamp = message.fields["header"]["stamp"]
    return stamp["sec"] * 10**6 + stamp["nanosec"] // 1000


def drop_topics(messages, *topics):
    return [message for message in messages if message.topic not in topics]


def get_static_transforms(messages):
    return next(message for message in messages if message.topic == "/tf_static").fields["transforms"]


def list_pose_messages(messages):
    return [message for message in messages if message.topic == "/tf"]


def open_bag(tmp_path, messages):
    """Return the labels, and the limitations of the scene as one text."""
    project = open_project(write_bag(tmp_path / "bags", messages))
    return collect_labels(project), " ".join(next(project.dataset.drives(project.dataset.scenes)).limitations)


def test_quaternions_match_scipy():
    rotations = Rotation.concatenate([Rotation.random(50, 0), Rotation.from_rotvec(np.pi * np.eye(3))])
    products = (convert_to_quaternions(rotations.as_matrix()) * rotations.as_quat(scalar_first=True)).sum(
        axis=1
    )
    np.testing.assert_allclose(np.abs(products), 1)


def shuffle_log_times(messages):
    rng = np.random.default_rng(0)
    for message in messages:
        message.log_time_ns += int(rng.integers(0, 180_000_000))


def log_with_simulated_time(messages):
    for message in messages:
        message.log_time_ns += 86_400 * 10**9


def log_the_time_of_conversion(messages):
    for index, message in enumerate(sorted(messages, key=lambda message: message.topic)):
        message.log_time_ns = 1_800_000_000 * 10**9 + index * 20_000


def use_odometry_of_an_imu(messages):
    base_from_imu = np.array([[0.0, -1, 0, 1], [1, 0, 0, 0.5], [0, 0, 1, 0.3], [0, 0, 0, 1]])
    get_static_transforms(messages).append(make_transform("base_link", "imu", 0, base_from_imu))
    for message in list_pose_messages(messages):
        (transform,) = message.fields["transforms"]
        pose = np.eye(4)
        pose[:3, 3], quaternion = (list(values.values()) for values in transform["transform"].values())
        pose[:3, :3] = Rotation.from_quat(quaternion).as_matrix()
        message.fields["transforms"] = [
            make_transform("odom", "imu", message.log_time_ns // 1000, pose @ base_from_imu)
        ]
        messages[messages.index(message)] = make_odometry("/odom", message)


def add_map_frame_that_jumps(messages):
    for index, message in enumerate(list_pose_messages(messages)):
        map_from_odom = np.eye(4)
        map_from_odom[0, 3] = index // 5
        message.fields["transforms"].append(
            make_transform("map", "odom", message.log_time_ns // 1000, map_from_odom)
        )


def publish_mounts_on_tf_with_slashes(messages):
    transforms = get_static_transforms(messages)
    for message in list_pose_messages(messages):
        message.fields["transforms"] += [
            item | {"child_frame_id": f"/{item['child_frame_id']}"} for item in transforms
        ]
    transforms.clear()


def mount_camera_on_the_radar(messages):
    radar_from_camera = invert_pose(np.array(RADAR["vehicle_from_sensor"])) @ CAMERA["vehicle_from_sensor"]
    get_static_transforms(messages)[1] = make_transform("radar", "camera_optical", 0, radar_from_camera)


def add_lidar_and_second_transport(messages):
    for message in copy_topic(messages, "/radar/points", "/points_raw", "lidar"):
        message.fields["fields"][3]["name"] = "intensity"
    copy_topic(messages, "/camera/image_raw/compressed", "/camera/image_raw/foxglove")


def clear_frame_ids(messages):
    for message in select_messages(messages, CLOUD, COMPRESSED, CAMERA_INFO):
        message.fields["header"]["frame_id"] = ""


def use_camera_body_frame(messages):
    vehicle_from_body = np.eye(4)
    vehicle_from_body[:3, 3] = np.array(CAMERA["vehicle_from_sensor"])[:3, 3]
    get_static_transforms(messages)[1] = make_transform("base_link", "camera_optical", 0, vehicle_from_body)


def calibrate_for_double_size(messages):
    for message in select_messages(messages, CAMERA_INFO):
        message.fields |= {
            "width": 320,
            "height": 180,
            "k": np.multiply(message.fields["k"], [2] * 6 + [1] * 3),
        }


def bin_and_crop(messages):
    for message in select_messages(messages, CAMERA_INFO):
        region = {"x_offset": 40, "y_offset": 10, "width": 320, "height": 180}
        message.fields |= {"width": 640, "height": 480, "binning_x": 2, "binning_y": 2, "roi": region}
        message.fields["k"] = [200, 0, 200, 0, 200, 100, 0, 0, 1]


def rectify_images(messages):
    """The raw camera is turned by 2° and has other intrinsics, so only R and P describe the images."""
    rectified_from_raw = np.eye(4)
    rectified_from_raw[:3, :3] = Rotation.from_euler("y", 2, degrees=True).as_matrix()
    vehicle_from_raw = CAMERA["vehicle_from_sensor"] @ rectified_from_raw
    get_static_transforms(messages)[1] = make_transform("base_link", "camera_optical", 0, vehicle_from_raw)
    for message in select_messages(messages, CAMERA_INFO):
        message.fields |= {
            "k": [120, 0, 70, 0, 120, 40, 0, 0, 1],
            "d": [-0.3, 0, 0, 0, 0],
            "r": rectified_from_raw[:3, :3].ravel(),
        }
    for message in select_messages(messages, COMPRESSED):
        message.topic = "/camera/image_rect_color/compressed"


def use_right_camera_of_a_stereo_pair(messages):
    """Both cameras name the left one's frame, so only P has the baseline of 0.3 m."""
    vehicle_from_left = np.array(CAMERA["vehicle_from_sensor"], float)
    vehicle_from_left[1, 3] += 0.3
    get_static_transforms(messages)[1] = make_transform("base_link", "camera_optical", 0, vehicle_from_left)
    copy_topic(messages, "/camera/camera_info", "/left/camera_info")
    for message in messages:
        if message.topic == "/camera/camera_info":
            message.fields["p"] = [100, 0, 80, -100 * 0.3, 0, 100, 45, 0, 0, 0, 1, 0]
        message.topic = message.topic.replace("image_raw", "image_rect")


@pytest.mark.parametrize(
    ("edit", "expected_limitation"),
    [
        (shuffle_log_times, ""),
        (log_with_simulated_time, ""),
        (log_the_time_of_conversion, ""),
        (use_odometry_of_an_imu, ""),
        (add_map_frame_that_jumps, ""),
        (publish_mounts_on_tf_with_slashes, ""),
        (mount_camera_on_the_radar, ""),
        (add_lidar_and_second_transport, ""),
        (bin_and_crop, ""),
        (rectify_images, ""),
        (use_right_camera_of_a_stereo_pair, ""),
        (clear_frame_ids, ".*no frame id, so 'radar' is assumed.*so 'camera_optical' is assumed."),
        (use_camera_body_frame, "'camera_optical' is not an optical frame.*"),
        (calibrate_for_double_size, ".*CameraInfo is for 320×180, so the intrinsics are scaled."),
    ],
)
def test_equivalent_bag_gives_the_source_labels(edit, expected_limitation, messages, source_labels, tmp_path):
    edit(messages)
    labels, limitations = open_bag(tmp_path, messages)
    assert_same_labels(labels, source_labels)
    assert re.fullmatch(expected_limitation, limitations)


@pytest.mark.parametrize("max_fully_read_bytes", [0, 2**20])
@pytest.mark.parametrize(
    ("change_stamp", "cause"),
    [
        (lambda time_us: 0, "The header stamps of /radar/points are zero or implausible"),
        (lambda time_us: 5_000_000, "The header stamps of /radar/points are zero or implausible"),
        (lambda time_us: time_us * (time_us % 500_000 > 0), "Some header stamps of /radar/points are zero"),
        (lambda time_us: time_us + 37_000_000, "/radar/points are 37.0 s off"),
    ],
)
def test_invalid_stamps_are_replaced_and_reported(
    change_stamp, cause, max_fully_read_bytes, messages, tmp_path, monkeypatch
):
    monkeypatch.setattr(timeline, "MAX_FULLY_READ_BAG_BYTES", max_fully_read_bytes)
    sweeps = select_messages(messages, CLOUD)
    true_times_us = list(map(get_stamp_us, sweeps))
    for sweep, time_us in zip(sweeps, true_times_us, strict=True):
        sweep.fields["header"]["stamp"] = make_stamp(change_stamp(time_us))
    scene_data = open_log_scene(write_bag(tmp_path, messages))[1]
    times_us = [frame.radar_records["radar"].timestamp_us for frame in scene_data.frames]
    np.testing.assert_allclose(times_us, true_times_us, rtol=0, atol=15_000)  # the radar's latency
    assert cause in scene_data.limitations[0]


@pytest.mark.parametrize(
    ("model", "coefficients"),
    [
        ("plumb_bob", [-0.3, 0.1, 0.002, -0.001, -0.01]),
        ("rational_polynomial", [0.4, 0.05, 0.001, 0.002, 0.001, 0.7, 0.1, 0.01]),
        ("equidistant", [-0.02, 0.01, -0.003, 0.001]),
    ],
)
def test_lens_models_project_as_opencv_does(model, coefficients, messages, tmp_path):
    for message in select_messages(messages, CAMERA_INFO):
        message.fields |= {"distortion_model": model, "d": coefficients}
    frame = open_project(write_bag(tmp_path, messages, "ros1")).frame("drive/000010")
    camera_m = transform_points(invert_pose(frame.shot.world_from_camera), frame.labels.world_m)
    project_points = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    expected_uv = project_points(
        camera_m[None],
        np.zeros(3),
        np.zeros(3),
        np.array(CAMERA["intrinsics"], float),
        np.array(coefficients),
    )[0]
    assert len(camera_m) > 20
    np.testing.assert_allclose(frame.labels.uv, expected_uv.reshape(-1, 2), atol=0.01)


def test_poses_are_estimated_from_the_radar_without_tf(messages, tmp_path):
    scene_data = open_log_scene(write_bag(tmp_path, drop_topics(messages, "/tf")))[1]
    assert scene_data.poses_estimated
    assert scene_data.frames[10].ego_speed_mps == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize(
    ("topic", "cause"), [("/camera/camera_info", "has no CameraInfo"), ("/tf_static", "TF has no mount")]
)
def test_calibration_file_supplies_what_is_absent(topic, cause, messages, source_labels, tmp_path):
    path = write_bag(tmp_path / "bags", drop_topics(messages, topic), "ros2-mcap")
    frame = open_project(path).frame("drive/000003")
    assert not frame.labels.keys
    assert re.search(f"{cause}.*--calibration FILE", frame.warnings[0])
    calibration = {"format": 1, "cameras": {"front": CAMERA}, "radars": {"bumper": RADAR}}  # as for a log
    (tmp_path / "bags/calibration.json").write_text(json.dumps(calibration))
    for data in (path, tmp_path / "bags"):
        project = open_project(data)
        assert project.dataset.radars == ["bumper"]
        assert_same_labels(collect_labels(project), source_labels)


def test_radar_alone_opens_with_its_returns_and_ego_speed(messages, tmp_path):
    frame = open_project(write_bag(tmp_path, select_messages(messages, CLOUD))).frame("drive/000010")
    assert len(frame.out_of_image_xyz_m) == 31
    np.testing.assert_allclose(frame.out_of_image_mps[:, 1], [CAR_MPS] + [0] * 30, atol=0.1)
    assert frame.frame.ego_speed_mps == pytest.approx(10, abs=0.1)
    assert "There is no camera" in frame.warnings[0]


def test_sensors_that_face_forward_come_first(messages, tmp_path):
    half_turn = np.diag([-1.0, -1, 1, 1])
    copy_topic(messages, "/radar/points", "/back/radar", "back_radar")
    copy_topic(messages, "/radar/points", "/loose/radar", "loose_radar")
    copy_topic(messages, "/camera/image_raw/compressed", "/back/image", "back_camera")
    copy_topic(messages, "/camera/camera_info", "/back/camera_info", "back_camera")
    for frame, config in (("back_radar", RADAR), ("back_camera", CAMERA)):
        get_static_transforms(messages).append(
            make_transform("base_link", frame, 0, half_turn @ config["vehicle_from_sensor"])
        )
    # The copied returns contradict the rear mount.
    dataset = remove_validation(open_project(write_bag(tmp_path, messages)).dataset)
    assert (dataset.radars, dataset.cameras) == (["radar", "back_radar"], ["camera", "back"])
    assert dataset.get_facing_radars("back") == ["back_radar"]
    assert "/loose/radar is left out" in next(dataset.drives(dataset.scenes)).limitations[0]


def add_two_odometry_topics(messages):
    for message in list_pose_messages(messages):
        messages.remove(message)
        messages += [make_odometry(topic, deepcopy(message)) for topic in ("/gnss", "/wheels")]


def rename_doppler_field(messages):
    for message in select_messages(messages, CLOUD):
        message.fields["fields"][3]["name"] = "w"


@pytest.mark.parametrize(
    ("edit", "hint"),
    [
        (
            lambda messages: copy_topic(messages, "/radar/points", "/radar/filtered"),
            "--radar /radar/points",
        ),
        (
            lambda messages: copy_topic(messages, "/camera/image_raw/compressed", "/camera/debug"),
            "--camera /camera/image_raw/compressed",
        ),
        (add_two_odometry_topics, "--poses /gnss"),
        (rename_doppler_field, "--radar /radar/points --doppler-field FIELD"),
    ],
)
def test_ambiguous_bag_names_the_option(edit, hint, messages, tmp_path):
    edit(messages)
    with pytest.raises(BagSettingsError, match=f"`dopplerlens topics DATA {hint}`"):
        open_project(write_bag(tmp_path, messages))
