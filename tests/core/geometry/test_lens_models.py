import cv2
import numpy as np
import pytest
from support.logs import write_calibration, write_csv, write_log

from dopplerlens.core import open_project
from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.geometry.camera import create_camera
from dopplerlens.core.snapshots.pixel_snapshot import ClipSample, decode_samples, encode_samples

INTRINSICS = np.array([[170.0, 0, 160], [0, 170, 90], [0, 0, 1]])
FISHEYE = [-0.02, 0.005, -0.002, 0.0003]
WIDE = [-0.33, 0.11, 0, 0, -0.017]


def project_with_opencv(xyz_m, distortion, model):
    lens_module = cv2.fisheye if model == "equidistant" else cv2
    uv, _ = lens_module.projectPoints(
        xyz_m[:, None], np.zeros(3), np.zeros(3), INTRINSICS, np.array(distortion, float)
    )
    return uv[:, 0]


@pytest.mark.parametrize(
    ("model", "distortion"),
    [
        ("equidistant", FISHEYE),
        ("equidistant", [0, 0, 0, 0]),
        ("plumb_bob", WIDE),
        ("plumb_bob", [-0.33, 0.11, 0.002, -0.003, -0.012]),
        ("rational_polynomial", [2.1, 0.6, 0.001, -0.001, 0.02, 2.45, 1.25, 0.12]),
    ],
)
def test_projection_matches_opencv_and_inverts_up_to_57_degrees(model, distortion):
    camera = create_camera(INTRINSICS, 320, 180, distortion, model)
    slopes = np.tan(np.radians(np.linspace(-57, 57, 39)))
    xyz_m = np.column_stack([slopes * 0.96, slopes * 0.28, np.ones(39)])
    expected = project_with_opencv(xyz_m, distortion, model)
    assert camera.project_points(7 * xyz_m) == pytest.approx(expected)
    assert camera.compute_rays(expected) == pytest.approx(xyz_m, abs=1e-4)


def test_points_beyond_the_fold_are_not_mapped_into_the_image():
    camera = create_camera(INTRINSICS, 320, 180, WIDE)
    xyz_m = np.array([[2.2, 0, 1]])
    assert 0 < project_with_opencv(xyz_m, WIDE, "plumb_bob")[0, 0] < 320
    assert np.isnan(camera.project_points(xyz_m)).all()
    assert np.isfinite(camera.compute_rays(np.array([[0.0, 0]]))).all()


@pytest.mark.parametrize(
    ("model", "distortion", "message"),
    [("omni", [], "'omni' is unknown"), ("fisheye", WIDE, "k1 to k4"), ("", [np.nan] * 4, "finite")],
)
def test_invalid_lens_is_refused(model, distortion, message):
    with pytest.raises(ValueError, match=message):
        create_camera(INTRINSICS, 320, 180, distortion, model)


@pytest.mark.parametrize(("model", "distortion"), [("equidistant", FISHEYE), ("plumb_bob", WIDE)])
def test_log_labels_use_the_declared_lens(tmp_path, model, distortion):
    log = write_log(tmp_path / "log", frames=3, speed_mps=0, poses=True, tracks=False)
    lens = {"distortion": distortion, "distortion_model": model}
    write_calibration(log, camera=lens | {"intrinsics": INTRINSICS.tolist(), "width": 320, "height": 180})
    write_csv(log / "radar/0001.csv", ["x_m", "y_m", "doppler_mps"], [[10, 15, 0]])  # 51° to the left
    expected = project_with_opencv(np.array([[-15, 0.9, 12]]), distortion, model)
    assert open_project(log).frame("log/0001").labels.uv == pytest.approx(expected)


def test_snapshot_stores_the_lens_model(project, tmp_path):
    scene = project.dataset.scenes[0]
    camera = create_camera(INTRINSICS, 320, 180, FISHEYE, "equidistant")
    clip = (CameraRecord("camera", 0, f"{tmp_path}/0.png", np.eye(4), camera),)
    content = encode_samples([ClipSample(0, "train", scene, "frame", clip, None, None)], tmp_path)
    (sample,) = decode_samples(content, [scene], tmp_path)
    xyz_m = np.array([[3.0, 1, 4]])
    assert sample.clip[0].camera.project_points(xyz_m) == pytest.approx(camera.project_points(xyz_m))
