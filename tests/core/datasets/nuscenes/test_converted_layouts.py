import numpy as np
import pytest
from support.converted_nuscenes import (
    BACK_CAMERA,
    CAR_MPS,
    EGO_MPS,
    FRONT_CAMERA,
    POST_COUNT,
    START_US,
    write_converted_nuscenes,
)

from dopplerlens.core import open_project
from dopplerlens.core.datasets.summary import summarize_dataset
from dopplerlens.core.geometry.camera import create_camera
from dopplerlens.core.geometry.velocity import Motion
from dopplerlens.core.utils.errors import DatasetError


def open_converted(tmp_path, **options):
    return open_project(write_converted_nuscenes(tmp_path / "data", **options))


@pytest.mark.parametrize(
    ("field", "value"),
    [("vx_comp", "vx"), ("vx_comp", 0), ("vx", 0), ("dyn_prop", 0), ("dyn_prop", 1), ("ambig_state", 0)],
)
def test_unfilled_radar_field_is_computed_from_the_poses(tmp_path, field, value):
    def fill_field(points):
        points[field] = points[value] if isinstance(value, str) else value

    project = open_converted(tmp_path, edit_points=fill_field)
    sweep = project.dataset.read_sweep(project.frame("s5").radar_records[0])
    assert sweep.radial_ground_mps == pytest.approx([CAR_MPS] + [0] * POST_COUNT, abs=1e-4)
    assert sweep.radial_relative_mps[0] == pytest.approx(CAR_MPS - EGO_MPS)
    assert sweep.motion.tolist() == [Motion.MOVING] + [Motion.STATIONARY] * POST_COUNT
    assert not sweep.quality.any()


@pytest.mark.parametrize(
    ("lens", "model"),
    [
        ({"camera_distortion": [-0.3, 0.07, 0, 0, 0]}, ""),
        ({"distortion": [[-0.02, 0.005, 0, 0]], "distortion_model": "equidistant"}, "equidistant"),
    ],
)
def test_distortion_is_applied(tmp_path, lens, model):
    labelled = open_converted(tmp_path, cameras={"CAM_FRONT": FRONT_CAMERA | lens}).frame("s0")
    pinhole_labelled = open_converted(tmp_path / "pinhole").frame("s0")
    pinhole = pinhole_labelled.shot.camera
    camera = create_camera(pinhole.intrinsics, 320, 180, np.ravel(next(iter(lens.values()))), model)
    expected = camera.project_points(pinhole.compute_rays(pinhole_labelled.labels.uv))
    assert labelled.labels.uv == pytest.approx(expected)
    assert np.abs(expected - pinhole_labelled.labels.uv).max() > 3


def test_invalid_distortion_is_refused(tmp_path):
    with pytest.raises(DatasetError, match="camera_distortion for CAM_FRONT"):
        open_converted(tmp_path, cameras={"CAM_FRONT": FRONT_CAMERA | {"distortion": "none"}}).frame("s0")


@pytest.mark.parametrize(("back", "front"), [("cam_back", "cam_front"), ("front_of_trailer", "camera_1")])
def test_default_camera_is_chosen_by_geometry(tmp_path, back, front):
    project = open_converted(tmp_path, cameras={back: BACK_CAMERA, front: FRONT_CAMERA}, radar="ars")
    assert project.dataset.cameras == [front, back]
    assert project.label().summary.labels == 10 * (POST_COUNT + 1)


@pytest.mark.parametrize(
    ("start_us", "units_per_us"), [(START_US, 1000), (0, 1000), (START_US, 1e-3), (START_US, 1e-6), (0, 1)]
)
def test_timestamp_unit_is_inferred(tmp_path, start_us, units_per_us):
    def convert_timestamp(table, row):
        if "timestamp" in row:
            row["timestamp"] = (row["timestamp"] - START_US + start_us) * units_per_us

    frame = open_converted(tmp_path, edit_row=convert_timestamp).frame("s3").frame
    assert frame.timestamp_us == pytest.approx(start_us + 300_000, abs=1)
    assert frame.ego_speed_mps == pytest.approx(EGO_MPS, abs=0.01)


def test_mixed_timestamp_units_are_refused(tmp_path):
    def convert_timestamp(table, row):
        if table == "sample_data":
            row["timestamp"] *= 1000

    with pytest.raises(DatasetError, match=r"sample_data\.json.*one unit"):
        open_converted(tmp_path, edit_row=convert_timestamp)


def test_files_are_counted_in_any_directory_and_no_licence_is_assumed(tmp_path):
    summary = summarize_dataset(open_converted(tmp_path, directory="drive/raw").dataset)
    assert (summary.frames_with_image, summary.holdings[:15]) == (10, "10 radar sweeps")
    assert "no licence is stated" in summary.licence
