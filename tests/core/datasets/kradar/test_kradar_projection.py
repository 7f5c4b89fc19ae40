"""K-Radar's extrinsics were tuned against another camera matrix than the one in its calibration files."""

import json

import numpy as np
import pytest
from msgspec import structs
from support.data import load_labelled_frame, read_csv
from support.kradar_files import (
    format_camera_calibration,
    load_first_scene,
    make_receding_rows,
    write_file,
    write_labels,
)

from dopplerlens.core import judge, open_project
from dopplerlens.core.datasets.calibration import (
    ExtrinsicOffset,
    read_calibrations,
    save_extrinsic_offset,
    set_active_calibration,
)
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.simulator.kradar.sequence import FRONT_CAMERA

FILE_INTRINSICS = np.array([[567.7208, 0, 628.7208], [0, 577.2137, 369.3069], [0, 0, 1]])
FORMAT_1_CALIBRATIONS = {
    "format": 1,
    "active": "mine",
    "overrides": {"mine": {"cam-front": {"*": {"yaw_deg": 1.5}, "2": {"yaw_deg": 1.0}}}},
}


@pytest.fixture
def calibrated_data(tmp_path):
    write_labels(tmp_path / "data" / "1" / "info_label", make_receding_rows())
    write_file(tmp_path / "data" / "calib" / "seq_01" / "cam_1.yml", format_camera_calibration())
    return tmp_path / "data"


def get_box_label(project):
    (label,) = load_labelled_frame(project).labels.rows()
    return label


def get_front_camera(data):
    return load_first_scene(data).frames[0].camera_records["cam-front"].camera


def test_camera_matrix_matches_the_reference_projection(calibrated_data):
    (fx, _, px), (_, fy, py), _ = get_front_camera(calibrated_data).intrinsics
    assert (fx, fy, px, py) == pytest.approx((545.3, 570.7, 615.0, 372.5), abs=0.1)


def test_distortion_that_gives_no_camera_matrix_is_reported(calibrated_data):
    write_file(calibrated_data / "calib" / "seq_01" / "cam_1.yml", format_camera_calibration(k3=5, k4=5))
    scene_data = load_first_scene(calibrated_data)
    assert not scene_data.frames[0].camera_records["cam-front"].camera.calibrated
    assert any("k1 to k5" in limitation for limitation in scene_data.limitations)


def test_simulated_calibration_gives_the_camera_that_rendered_the_images(simulated_kradar):
    assert get_front_camera(simulated_kradar).intrinsics == pytest.approx(FRONT_CAMERA.intrinsics, abs=1e-3)


def test_calibration_written_by_the_previous_simulator_is_used_unchanged(calibrated_data):
    text = format_camera_calibration(fx=568.0, fy=577.0, px=629.0, py=369.0, k1=-0.029, k3=0.004, k4=-0.005)
    write_file(calibrated_data / "calib" / "seq_01" / "cam_1.yml", text)
    assert get_front_camera(calibrated_data).intrinsics.tolist() == FRONT_CAMERA.intrinsics.tolist()


def test_verdict_on_the_previous_pixel_is_stale_and_not_exported(calibrated_data, tmp_path):
    project = open_project(calibrated_data)
    labelled, label = load_labelled_frame(project), get_box_label(project)
    previous_camera = Camera(FILE_INTRINSICS, 1280, 720, labelled.shot.camera.distortion)
    centre_m = transform_points(invert_pose(labelled.shot.world_from_camera), labelled.boxes.centres_m)
    ((u, v),) = previous_camera.project_points(centre_m).tolist()
    assert u - label.u == pytest.approx(13.8, abs=0.1)
    project.verdicts.record([judge(structs.replace(label, u=u, v=v), "accept")])
    assert project.reviewed(load_labelled_frame(project))[1].status == "stale"
    assert project.export(tmp_path / "labels.csv")["left_out"]["stale"] == 1
    assert label.id not in {row["id"] for row in read_csv(tmp_path / "labels.csv")}


def test_previous_override_is_kept_turned_off_and_reported(calibrated_data, tmp_path):
    project = open_project(calibrated_data)
    expected_u = get_box_label(project).u
    project.label()  # the cached summary has no warning
    (project.folder / "calibrations.json").write_text(json.dumps(FORMAT_1_CALIBRATIONS))
    for _ in range(2):  # the second opening reads the migrated file
        project = open_project(calibrated_data)
        assert get_box_label(project).u == expected_u
        assert any("'mine'" in text and "turned off" in text for text in project.label().summary.problems)
    assert read_calibrations(project.folder).overrides["mine"]["cam-front"]["*"] == ExtrinsicOffset(
        yaw_deg=1.5
    )

    set_active_calibration(project.folder, "mine")
    project = open_project(calibrated_data)
    assert get_box_label(project).u == pytest.approx(expected_u - 14.3, abs=0.2)
    assert any("twice" in text for text in project.export(tmp_path / "labels.csv")["warnings"])
    save_extrinsic_offset(
        project.folder, "copy", "cam-front", "*", ExtrinsicOffset(yaw_deg=0.1)
    )  # inherits scene 2's offset
    assert "twice" in read_calibrations(project.folder).warning

    set_active_calibration(project.folder, "")
    save_extrinsic_offset(project.folder, "new", "cam-front", "*", ExtrinsicOffset(yaw_deg=0.1))
    saved = read_calibrations(open_project(calibrated_data).folder)
    assert (saved.active, saved.outdated, saved.warning) == ("new", ("copy", "mine"), "")


@pytest.mark.parametrize("dataset", ["simulated", "simulated_kradar"])
def test_previous_override_stays_active_where_the_projection_is_unchanged(dataset, request):
    data = request.getfixturevalue(dataset)
    (open_project(data).folder / "calibrations.json").write_text(json.dumps(FORMAT_1_CALIBRATIONS))
    saved = open_project(data).dataset.calibrations
    assert (saved.active, saved.warning) == ("mine", "")
