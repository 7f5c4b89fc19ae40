import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.data import make_car_boxes

from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.poses import build_pose_matrix, invert_pose
from dopplerlens.core.geometry.velocity import (
    compute_radial_speed,
    estimate_path_velocity,
    estimate_sensor_velocity,
)

INTRINSICS = np.array([[1000, 0, 640], [0, 1000, 360], [0, 0, 1.0]])


def test_poses_match_scipy_and_invert():
    rotations = Rotation.random(5, random_state=0)
    poses = build_pose_matrix(np.arange(15.0).reshape(5, 3), np.roll(rotations.as_quat(), 1, axis=1))
    assert poses[:, :3, :3] == pytest.approx(rotations.as_matrix())
    assert invert_pose(poses[3]) @ poses[3] == pytest.approx(np.eye(4))


def test_receding_is_positive_and_crossing_is_zero():
    velocities = np.array([[3.0, 0, 0], [-3, 0, 0], [0, 8, 0]])
    assert compute_radial_speed(np.tile([20.0, 0, 0], (3, 1)), velocities) == pytest.approx([3, -3, 0])


def test_braking_speed_is_right_at_the_ends_of_a_path():
    times_s = np.linspace(0, 4, 81)
    path_m = np.outer(12 * times_s - 1.5 * times_s**2, [1, 0, 0])
    assert estimate_path_velocity(times_s, path_m, np.array([0, 2, 4.0]))[:, 0] == pytest.approx(
        [12, 6, 0], abs=1e-6
    )
    assert np.isnan(estimate_path_velocity(times_s[:1], path_m[:1], times_s[:1])).all()


def test_sensor_velocity_comes_from_the_two_doppler_values():
    xyz_m = np.array([[10.0, 2, 0], [30, -8, 0], [15, 15, 0]])
    ground = np.array([0, 4.0, -1])
    relative = ground - compute_radial_speed(xyz_m, np.array([[9, 0.5, 0]]))
    assert estimate_sensor_velocity(xyz_m, relative, ground) == pytest.approx([9, 0.5])
    assert np.isnan(estimate_sensor_velocity(xyz_m[:1], relative[:1], ground[:1])).all()


def test_distortion_round_trips_and_rejects_points_outside_the_valid_field_of_view():
    camera = Camera(INTRINSICS, 1280, 720, np.array([-0.1, 0, 0, 0, 0]))
    uv = np.array([[100.0, 80], [900, 500]])
    assert camera.project_points(camera.compute_rays(uv) * 7) == pytest.approx(uv, abs=0.01)
    assert np.isnan(camera.project_points(np.array([[3.1, 0, 1], [0, 0, -5]]))).all()


@pytest.mark.parametrize("tilt", [[], [0.03, -0.05]])
def test_distortion_matches_opencv_and_segments_keep_their_visible_part(tilt):
    distortion = np.array(
        [-0.3, 0.1, 0.004, -0.005, -0.01, 0.02, 0.01, 0.001, 0.002, 0.001, -0.002, 0.001, *tilt]
    )
    camera, xyz_m = Camera(INTRINSICS, 1280, 720, distortion), np.array([[2, -1, 7.0], [-3, 1.5, 9]])
    expected = cv2.projectPoints(xyz_m, np.zeros(3), np.zeros(3), camera.intrinsics * 1.0, distortion)[0]
    assert camera.project_points(xyz_m) == pytest.approx(expected[:, 0])
    assert len(camera.project_segments(np.array([[[0, 0, 5.0], [12, 0, 5]]]))) > 0


def test_segment_is_clipped_at_the_near_plane():
    segments = np.array([[[0.5, 0, -3], [0.5, 0, 5.0]], [[0, 0, -1], [1, 0, -2]]])
    assert Camera(INTRINSICS, 1280, 720).project_segments(segments).tolist() == [[[1140, 360], [740, 360]]]


def test_rays_intersect_motion_compensated_boxes():
    boxes, camera_position_m, rays = (
        make_car_boxes((20, 0, 10)).extrapolate_to(100_000),
        np.array([0, 0, 1.0]),
        np.array([[1, 0, 0], [1, 0, 0.5]]),
    )
    assert boxes.compute_entry_distances(camera_position_m, rays).tolist() == [[19, np.inf]]
    assert boxes.compute_entry_distances(camera_position_m, rays, planar=True).tolist() == [[19, 19]]
