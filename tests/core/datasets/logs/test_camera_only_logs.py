import shutil

import cv2
import numpy as np
import pytest
from support.logs import CAR_MPS, RADAR, open_log_scene, write_calibration, write_csv, write_log

from dopplerlens.core import open_project
from dopplerlens.core.utils.errors import DatasetError


def write_camera_log(directory, seed=0, poses=True):
    """Write the synthetic log with noise images, and without its radar."""
    write_log(directory, frames=6, poses=poses)
    shutil.rmtree(directory / "radar")
    write_calibration(directory, radars={})
    timestamps_path = directory / "timestamps.csv"
    lines = timestamps_path.read_text().splitlines(keepends=True)
    timestamps_path.write_text("".join(line for line in lines if not line.startswith("radar/")))
    (directory / "camera").mkdir()
    rng = np.random.default_rng(seed)
    for index in range(6):
        cv2.imwrite(str(directory / f"camera/{index:04d}.jpg"), rng.integers(0, 256, (90, 160), np.uint8))
    return directory


def test_log_without_radar_has_box_labels_along_the_cameras_line_of_sight(tmp_path):
    project = open_project(write_camera_log(tmp_path / "log"))
    assert not project.dataset.radars and not project.dataset.has_unambiguous_doppler
    labelled = project.frame("log/0002")
    (label,) = labelled.labels.rows()
    offset_m = np.array([40 + 0.2 * (CAR_MPS - 10) - 1.5, 2, -0.7])
    cosine = offset_m[0] / np.linalg.norm(offset_m)
    assert (label.radial_ground_mps, label.radial_relative_mps) == pytest.approx(
        (CAR_MPS * cosine, (CAR_MPS - 10) * cosine), abs=0.01
    )
    assert labelled.warnings == []
    with pytest.raises(DatasetError, match="has no radar"):
        project.label_scenes()


def test_log_without_radar_or_poses_has_only_relative_speeds(tmp_path):
    labelled = open_project(write_camera_log(tmp_path / "log", poses=False)).frame("log/0002")
    (label,) = labelled.labels.rows()
    assert labelled.is_relative_only and label.radial_ground_mps is None
    assert label.radial_relative_mps == pytest.approx(CAR_MPS - 10, abs=0.05)


def test_images_identify_a_log_without_radar(tmp_path):
    project_directory = open_project(write_camera_log(tmp_path / "first")).folder
    assert open_project(write_camera_log(tmp_path / "second", seed=1)).folder != project_directory
    assert open_project(shutil.move(tmp_path / "first", tmp_path / "moved")).folder == project_directory


def test_radar_without_doppler_opens_once_it_is_declared(tmp_path):
    log = write_log(tmp_path / "log", frames=4, poses=True)
    for index, path in enumerate(sorted(log.glob("radar/*"))):
        write_csv(path, ["x_m", "y_m"], [(20 + index, 1), (30, -2)])
    with pytest.raises(DatasetError, match="has_doppler"):
        open_project(log)
    radar = {"vehicle_from_sensor": RADAR["vehicle_from_sensor"], "has_doppler": False}
    write_calibration(log, radars={"radar": radar})
    dataset, scene_data = open_log_scene(log)
    sweep = dataset.read_sweep(scene_data.frames[1].radar_records["radar"])
    assert sweep.xyz_m[:, 0].tolist() == [21, 30] and np.isnan(sweep.radial_ground_mps).all()
    assert (
        not dataset.has_unambiguous_doppler and open_project(log).frame("log/0001").labels.source == "boxes"
    )
