import cv2
import numpy as np
import pytest
from support.kradar_files import (
    START_S,
    format_camera_calibration,
    format_label_row,
    load_first_scene,
    make_receding_rows,
    write_file,
    write_labels,
    write_poses,
)

from dopplerlens.core import open_project
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.geometry.poses import invert_pose, transform_points


def get_ego_speeds(scene_data):
    return np.array([frame.ego_speed_mps for frame in scene_data.frames], float)


def test_poses_give_speeds_over_ground(data):
    write_poses(data, 1, range(12))
    frame = load_first_scene(data).frames[5]
    assert frame.ego_speed_mps == pytest.approx(10)
    assert frame.radar_records["radar"].velocity_mps == pytest.approx([10, 0, 0])
    assert frame.radar_records["radar"].world_from_radar[:3, 3] == pytest.approx([7.54, -0.3, -0.7])
    assert frame.boxes.velocity_mps[0] == pytest.approx([15, 0, 0])


@pytest.mark.parametrize(
    ("sequence", "x_m", "message"),
    [
        (1, None, "no poses"),
        (1, range(11), "11 poses for 12 label files"),
        (1, ["nan"] * 12, "damaged"),
        (1, ["x"] * 12, "damaged"),
        (46, range(12), "severe weather"),
        (47, range(12), "severe weather"),
        (52, range(12), "tunnel"),
    ],
)
def test_only_relative_velocity_is_known_without_valid_poses(tmp_path, sequence, x_m, message):
    data = write_labels(tmp_path / "data" / str(sequence), make_receding_rows()).parent
    if x_m:
        write_poses(data, sequence, x_m)
    scene_data = load_first_scene(data)
    frame = scene_data.frames[5]
    assert not scene_data.has_poses and any(message in limitation for limitation in scene_data.limitations)
    assert frame.ego_speed_mps is None and (frame.world_from_ego == np.eye(4)).all()
    assert np.isnan([frame.radar_records["radar"].velocity_mps, frame.boxes.velocity_mps[0]]).all()
    assert frame.boxes.relative_mps[0] == pytest.approx([5, 0, 0])


def test_timestamp_jitter_does_not_affect_speeds(data):
    times_s = [index / 10 + (0.02, 0.01, -0.02)[index % 3] for index in range(12)]
    write_labels(data / "1" / "info_label", make_receding_rows(), times_s)
    write_poses(data, 1, range(12))
    frames = load_first_scene(data).frames
    assert [frame.boxes.velocity_mps[0, 0] for frame in frames] == pytest.approx([15] * 12)
    assert frames[2].timestamp_us == frames[2].boxes.timestamp_us == round((START_S + 0.18) * 1e6)


def test_speeds_are_not_differenced_across_a_gap(tmp_path):
    numbers = [*range(6), *range(300, 306)]
    data = write_labels(
        tmp_path / "data" / "1", {index: [format_label_row(1, 20)] for index in numbers}
    ).parent
    write_poses(data, 1, range(12))
    assert get_ego_speeds(load_first_scene(data)) == pytest.approx([10] * 12)


def test_ground_speed_is_unknown_where_odometry_slips(tmp_path):
    data = write_labels(tmp_path / "data" / "1", make_receding_rows(120)).parent
    write_poses(data, 1, np.cumsum([0.3] * 20 + [2.5] * 30 + [1.3] * 40 + [2.5] * 30))
    scene_data = load_first_scene(data)
    speeds = get_ego_speeds(scene_data)
    assert speeds[np.isfinite(speeds)] == pytest.approx(25) and np.isfinite(speeds).sum() > 30
    assert any("slip" in limitation for limitation in scene_data.limitations)
    boxes = scene_data.frames[70].boxes
    assert np.isnan(boxes.velocity_mps).all() and boxes.relative_mps[0] == pytest.approx([5, 0, 0])
    project = open_project(data)
    assert [project.frame(scene_data.frames[index].id).is_relative_only for index in (70, 110)] == [
        True,
        False,
    ]


def test_hard_braking_is_not_detected_as_slip(tmp_path):
    data = write_labels(tmp_path / "data" / "1", make_receding_rows(30)).parent
    write_poses(data, 1, np.cumsum(2.5 - 0.08 * np.arange(30)))
    assert np.isfinite(get_ego_speeds(load_first_scene(data))).all()


@pytest.mark.parametrize(("text", "x_m"), [("frame difference,x,y\n32,-2.0,0.3", 2.0), ("nothing", 2.54)])
def test_the_radar_offset_is_read(data, text, x_m):
    write_file(data / "1" / "info_calib" / "calib_radar_lidar.txt", text)
    scene_data = load_first_scene(data)
    assert scene_data.frames[0].radar_records["radar"].world_from_radar[0, 3] == x_m
    assert any("calib_radar_lidar.txt" in limitation for limitation in scene_data.limitations) == (
        text == "nothing"
    )


def test_camera_projects_into_the_left_stereo_image(data):
    write_file(data / "calib" / "seq_01" / "cam_1.yml", format_camera_calibration(x_ldr2cam=0.5))
    pair = np.zeros((720, 2560, 3), np.uint8)
    pair[:, :1280] = 200
    write_file(data / "1" / "cam_front" / "cam_front_00005.png", cv2.imencode(".png", pair)[1].tobytes())
    camera_record = load_first_scene(data).frames[1].camera_records["cam-front"]
    assert read_image(camera_record).shape == (720, 1280, 3) and read_image(camera_record).min() == 200
    point_m = transform_points(invert_pose(camera_record.world_from_camera), np.array([[10.0, 4, 1]]))
    assert point_m[0] == pytest.approx([-3.5, -1, 10])
    assert camera_record.camera.distortion.tolist() == [-0.02887, 0.0006, 0.00396, -0.00505, 0]


@pytest.mark.parametrize("text", [None, "", "fx: [", format_camera_calibration(fx=".nan"), b"\xff\x00"])
def test_camera_without_valid_calibration_defaults_to_facing_forward(data, text):
    if text is not None:
        write_file(data / "calib" / "seq_01" / "cam_1.yml", text)
    scene_data = load_first_scene(data)
    camera_record = scene_data.frames[0].camera_records["cam-front"]
    assert not camera_record.camera.calibrated and camera_record.world_from_camera[:3, 2] == pytest.approx(
        [1, 0, 0]
    )
    assert any(
        ("calibration" if text is None else "cam_1.yml") in limitation
        for limitation in scene_data.limitations
    )


def test_listed_times_give_the_images_between_frames(data):
    write_poses(data, 1, range(12))
    lines = [f"cam-front_{index:05}.png, {START_S + (index - 2) / 30 + 0.01:.6f}\r\n" for index in range(90)]
    write_file(data / "1" / "time_info" / "cam-front.txt", "".join(lines))
    scene_data = load_first_scene(data)
    history = scene_data.camera_records["cam-front"]
    assert len(history) == 38  # the images within 0.1 s of a pose
    assert scene_data.frames[1].camera_records["cam-front"] is history[5]
    assert history[6].path.endswith("cam-front_00006.png")
    assert history[6].world_from_camera[0, 3] == pytest.approx(4 / 3 + 0.1, abs=1e-4)


def test_side_cameras_and_lidar_are_listed_where_present(data):
    write_file(data / "1" / "cam-rear" / "cam-rear_00007.png", "")
    fields = "FIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
    body = "WIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA ascii\n0 0 0 0\n5 1 -1.5 9\n"
    write_file(data / "1" / "os2-64" / "os2-64_00002.pcd", f"VERSION 0.7\n{fields}{body}")
    dataset, frame = open_project(data).dataset, load_first_scene(data).frames[1]
    assert list(dataset.cameras) == ["cam-front", "cam-rear"]
    assert frame.camera_records["cam-rear"].world_from_camera[:3, 2] == pytest.approx([-1, 0, 0])
    assert dataset.read_point_cloud(frame.lidar_record).tolist() == [[5, 1, -1.5]]
    present = {entry.sensor: entry.present_count for entry in dataset.count_sensor_files()}
    assert present == {"cam-front": 0, "cam-rear": 1, "radar": 0, "os2-64": 1}
