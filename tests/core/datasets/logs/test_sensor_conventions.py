import cv2
import numpy as np
import PIL.Image
import pytest
from support.logs import (
    CAR_MPS,
    START_US,
    edit_points,
    edit_text,
    open_log_scene,
    write_calibration,
    write_log,
)

from dopplerlens.core import open_project
from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.datasets.sensor_files import decode_pcd, read_image
from dopplerlens.core.datasets.sensor_settings import ALL, Override, read_overrides, save_overrides
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.utils.errors import SensorFileError, UserError


def read_first_sweep(log):
    dataset, scene_data = open_log_scene(log)
    return dataset.read_sweep(scene_data.frames[0].radar_records["radar"])


def compensate_doppler(points):
    return points + np.outer(10 * points[:, 0] / np.hypot(*points[:, :2].T), [0, 0, 0, 1])


@pytest.mark.parametrize(
    ("settings", "convert"),
    [
        ({"azimuth_positive": "right"}, lambda points: points * [1, -1, 1, 1]),
        ({"yaw_offset_deg": -90}, lambda points: points[:, [1, 0, 2, 3]] * [-1, 1, 1, 1]),
        ({"doppler_unit": "kmh"}, lambda points: points * [1, 1, 1, 3.6]),
        ({"doppler_unit": "cmps"}, lambda points: points * [1, 1, 1, 100]),
        ({"doppler_frame": "ground"}, compensate_doppler),
    ],
)
def test_declared_convention_gives_the_true_returns(tmp_path, settings, convert):
    log = edit_points(write_log(tmp_path / "log", frames=4, poses=True), convert)
    write_calibration(log, radar=settings)
    sweep = read_first_sweep(log)
    assert sweep.xyz_m[0] == pytest.approx([36.5, 2, 0])
    assert sweep.radial_ground_mps == pytest.approx([CAR_MPS] + [0] * 30, abs=0.02)
    assert sweep.radial_relative_mps[0] == pytest.approx(CAR_MPS - 10, abs=0.02)


def test_project_override_applies_without_changing_the_log(tmp_path):
    log = write_log(tmp_path / "log", frames=4, poses=True)
    calibration, project_directory = (log / "calibration.json").read_text(), open_project(log).folder
    save_overrides(project_directory, [Override(ALL, "radar", "time_offset_s", 0.02)])
    radar_record = open_log_scene(log)[1].frames[0].radar_records["radar"]
    assert radar_record.timestamp_us == START_US + 20_000
    assert radar_record.world_from_radar[0, 3] == pytest.approx(3.7)
    assert (log / "calibration.json").read_text() == calibration
    with pytest.raises(UserError, match="doppler_unit cannot be 'knots'"):
        save_overrides(project_directory, [Override(ALL, "radar", "doppler_unit", "knots")])
    assert len(read_overrides(project_directory).overrides) == 1


@pytest.mark.parametrize(("prefix", "separator"), [("", " "), ("# ", " "), ("  ", "   "), ("", "\t")])
def test_whitespace_separated_files_give_the_same_sweep(tmp_path, prefix, separator):
    log = write_log(tmp_path / "log", frames=4, poses=True)
    expected = read_first_sweep(log)
    for path in log.rglob("*.csv"):
        edit_text(path, lambda text: prefix + text.replace(",", separator))
    actual = read_first_sweep(log)
    assert np.array_equal(actual.xyz_m, expected.xyz_m)
    assert np.array_equal(actual.radial_ground_mps, expected.radial_ground_mps)


@pytest.mark.parametrize(
    ("encoding", "body"), [("binary", np.float32([1, 2]).tobytes()), ("ascii", b"1 2\n")]
)
def test_pcd_field_of_count_zero_is_skipped(encoding, body):
    header = "FIELDS x _ tag y\nSIZE 4 1 0 4\nTYPE F U U F\nCOUNT 1 0 0 1\nWIDTH 1\nHEIGHT 1\nPOINTS 1\nDATA "
    assert decode_pcd(f"{header}{encoding}\n".encode() + body).tolist() == [(1, 2)]


def read_camera_image(path, width=32, height=16, **options):
    return read_image(
        CameraRecord("camera", 0, str(path), np.eye(4), Camera(np.eye(3), width, height)), **options
    )


@pytest.mark.parametrize(("bit_depth", "channel_count"), [(10, 1), (12, 1), (12, 3), (14, 1), (16, 3)])
def test_16_bit_images_are_scaled_by_the_cameras_bit_depth(tmp_path, bit_depth, channel_count):
    for level in (200, 10):
        cv2.imwrite(
            tmp_path / f"{level}.png", np.full((16, 32, channel_count), level << bit_depth - 8, np.uint16)
        )
    for level in (200, 10):
        image = read_camera_image(tmp_path / f"{level}.png")
        assert (image.shape, image.dtype, np.unique(image).tolist()) == ((16, 32, 3), np.uint8, [level])


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(6, 1), (8, 3), (3, 2), (6, 0)])
def test_exif_orientation_is_applied_where_it_gives_the_calibrated_size(tmp_path, orientation, quarter_turns):
    upright = np.zeros((16, 32, 3), np.uint8)
    upright[:8, :16] = 255
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = orientation
    PIL.Image.fromarray(np.rot90(upright, quarter_turns)).save(tmp_path / "0.jpg", exif=exif)
    assert np.array_equal(read_camera_image(tmp_path / "0.jpg") > 128, upright > 128)
    assert read_camera_image(tmp_path / "0.jpg", half_size=True).shape == (8, 16, 3)


def test_transposed_image_without_an_orientation_is_refused(tmp_path):
    cv2.imwrite(tmp_path / "0.jpg", np.zeros((32, 16), np.uint8))
    with pytest.raises(SensorFileError, match="16×32, not the calibrated 32×16"):
        read_camera_image(tmp_path / "0.jpg")
