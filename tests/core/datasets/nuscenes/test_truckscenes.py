import pickle
import shutil

import numpy as np
import pytest
from support.data import edit_table, load_labelled_frame, load_scene_data, read_csv
from support.truckscenes import CHANNELS, RADAR_FIELDS, WALL_M, convert_to_truckscenes, write_pcd

from dopplerlens.core import LabelSettings, UserError, open_project
from dopplerlens.core.datasets.nuscenes.truckscenes import parse_conditions
from dopplerlens.core.datasets.summary import summarize_dataset
from dopplerlens.core.geometry.velocity import Motion
from dopplerlens.core.labels.records import Reason


@pytest.fixture(scope="module")
def truck_dataset(simulated, tmp_path_factory):
    return convert_to_truckscenes(simulated, tmp_path_factory.mktemp("trucks") / "truck's [é] data")


@pytest.fixture
def truck_project(truck_dataset):
    return open_project(truck_dataset)


@pytest.fixture
def truck_copy(truck_dataset, tmp_path):
    return shutil.copytree(truck_dataset, tmp_path / "trucks")


def list_frames(project):
    return [
        frame for scene_data in project.dataset.drives(project.dataset.scenes) for frame in scene_data.frames
    ]


def test_same_version_and_tokens_are_distinct_from_nuscenes(truck_project, simulated):
    car_project = open_project(simulated)
    assert (truck_project.dataset.format, car_project.dataset.format) == ("truckscenes", "nuscenes")
    assert (
        truck_project.folder.name.replace("truckscenes", "nuscenes")
        == car_project.folder.name
        != truck_project.folder.name
    )
    summary = summarize_dataset(pickle.loads(pickle.dumps(truck_project.dataset)))
    assert (summary.scenes, summary.frames, summary.frames_with_image, summary.missing) == (2, 8, 8, [])
    assert summary.ego_speed_check["can_bus"].max_gap_mps < 0.15
    assert truck_project.dataset.get_facing_radars("CAMERA_LEFT_FRONT") == [
        "RADAR_LEFT_FRONT",
        "RADAR_LEFT_SIDE",
    ]
    assert {scene.road for scene in truck_project.dataset.scenes} == {"city"}


def test_every_radar_gives_the_ground_speeds_of_the_simulator(truck_project, project):
    for truck_frame, car_frame in zip(list_frames(truck_project), list_frames(project), strict=True):
        assert truck_frame.ego_speed_mps == pytest.approx(car_frame.ego_speed_mps, abs=0.02)
        for radar, radar_record in car_frame.radar_records.items():
            truck_record = truck_frame.radar_records[CHANNELS[radar]]
            sweep, expected = (
                truck_project.dataset.read_sweep(truck_record),
                project.dataset.read_sweep(radar_record),
            )
            np.testing.assert_allclose(truck_record.velocity_mps, radar_record.velocity_mps, atol=0.02)
            np.testing.assert_allclose(sweep.radial_relative_mps, expected.radial_relative_mps, atol=1e-4)
            assert np.median(np.abs(sweep.radial_ground_mps - expected.radial_ground_mps)) < 0.15


def test_ground_speeds_of_a_parked_and_an_oncoming_car(truck_copy):
    project = open_project(truck_copy)
    radar_record = load_scene_data(project).frames[1].radar_records["RADAR_LEFT_FRONT"]
    speed_mps = np.linalg.norm(radar_record.local_velocity_mps)
    direction = radar_record.local_velocity_mps / speed_mps
    rows = [[*direction * 30, *direction * -(speed_mps + closing_mps), 5] for closing_mps in (0, 7)] + [
        [0] * 7,
        [np.inf] * 7,
    ]
    columns = dict(zip(RADAR_FIELDS, np.array(rows, "f4").T, strict=True))
    write_pcd(truck_copy / radar_record.path, dict(reversed(columns.items())))
    sweep = project.dataset.read_sweep(radar_record)
    assert speed_mps > 2
    np.testing.assert_allclose(sweep.radial_ground_mps, [0, -7, np.nan, np.nan], atol=1e-4)
    assert sweep.motion.tolist() == [Motion.STATIONARY, Motion.MOVING, Motion.UNKNOWN, Motion.UNKNOWN]


def test_boxes_keep_visibility_and_exclude_the_ego_trailer(truck_project, project):
    pairs = [
        (a.boxes, b.boxes) for a, b in zip(list_frames(truck_project), list_frames(project), strict=True)
    ]
    for actual, expected in pairs:
        assert (actual.tracks, actual.mostly_hidden.tolist()) == (
            expected.tracks,
            expected.mostly_hidden.tolist(),
        )
        np.testing.assert_allclose(actual.velocity_mps, expected.velocity_mps, atol=1e-6)
    assert {bool(hidden) for actual, _ in pairs for hidden in actual.mostly_hidden} == {True, False}


@pytest.mark.parametrize("settings", [LabelSettings(box_occlusion=True), LabelSettings(source="boxes")])
def test_utm_coordinates_preserve_precision(truck_project, simulated, tmp_path, settings):
    near = open_project(
        convert_to_truckscenes(simulated, tmp_path / "near", origin_m=(0, 0, 0)), tmp_path / "p"
    )
    for name, project in {"far": truck_project, "near": near}.items():
        project.export(tmp_path / f"{name}.csv", settings=settings)
    far, near = read_csv(tmp_path / "far.csv"), read_csv(tmp_path / "near.csv")
    assert len(far) > 10 and [row["id"] for row in far] == [row["id"] for row in near]
    for column in ("u", "v", "depth_m", "radial_ground_mps"):
        values = (np.array([row[column] or "nan" for row in rows], float) for rows in (far, near))
        np.testing.assert_allclose(*values, atol=0.011)


def test_left_lidar_occludes_returns_behind_a_wall(truck_project):
    assert truck_project.dataset.lidars == ["LIDAR_LEFT"]
    labelled = load_labelled_frame(truck_project, settings=LabelSettings(lidar_occlusion=True))
    np.testing.assert_array_equal(truck_project.dataset.read_point_cloud(labelled.frame.lidar_record), WALL_M)
    assert Reason.BEHIND_LIDAR in labelled.labels.filter_result.reason


@pytest.mark.parametrize(
    ("description", "conditions"),
    [
        ("weather.clear;area.terminal;daytime.noon;lighting.glare", ("clear",)),
        ("weather.clear;daytime.night;lighting.illuminated", ("night",)),
        ("weather.snow;daytime.evening;lighting.dark;structure.regular", ("night", "snow")),
        ("weather.overcast;daytime.noon;lighting.dark;structure.tunnel", ("overcast",)),
        ("weather.hail; daytime.morning;", ("hail",)),
        ("weather.other_weather;daytime.noon", ()),
        ("", ()),
    ],
)
def test_conditions_are_parsed_from_the_description(description, conditions):
    assert parse_conditions(description) == conditions


def test_later_versions_and_their_splits(truck_copy):
    shutil.copytree(truck_copy / "v1.0-mini", truck_copy / "v1.2-test")
    (truck_copy / "v1.0-mini").rename(truck_copy / "v1.1-trainval")
    (truck_copy / "v2.0-notes").mkdir()
    with pytest.raises(UserError, match=r"several versions: v1\.1-trainval, v1\.2-test\. "):
        open_project(truck_copy)
    for version, splits in {"v1.1-trainval": ["train", "val"], "v1.2-test": ["test", "test"]}.items():
        assert sorted(scene.split for scene in open_project(truck_copy / version).dataset.scenes) == splits


def test_minimal_download_opens_and_labels(truck_copy):
    for directory in ("sweeps", "samples/LIDAR_LEFT", "samples/CAMERA_LEFT_FRONT"):
        shutil.rmtree(truck_copy / directory)
    for table in ("ego_motion_cabin", "ego_motion_chassis", "visibility", "log"):
        (truck_copy / "v1.0-mini" / f"{table}.json").unlink()
    edit_table(truck_copy, "sample_annotation", lambda rows: [])
    project = open_project(truck_copy)
    summary = summarize_dataset(project.dataset)
    assert project.label().summary.kept > 0
    assert {"3D boxes", "the cabin's ego motion"} < set(summary.missing)
    assert "can_bus" not in summary.ego_speed_check and "CC BY-NC-SA" in summary.licence


def test_radar_file_without_velocities_is_skipped_with_a_warning(truck_copy):
    project = open_project(truck_copy)
    radar_record = load_scene_data(project).frames[1].radar_records["RADAR_LEFT_SIDE"]
    write_pcd(truck_copy / radar_record.path, dict.fromkeys(("x", "y", "z", "rcs"), np.ones(2, "f4")))
    labelled = load_labelled_frame(project)
    assert labelled.warnings == [
        f"{radar_record.path} lacks the fields vrel_x, vrel_y, vrel_z. Extract it again."
    ]
    assert labelled.labels.keys


@pytest.mark.parametrize("table", ["sensor", "ego_pose", "ego_motion_cabin", "visibility"])
def test_damaged_table_error_names_the_file(truck_copy, table):
    path = truck_copy / "v1.0-mini" / f"{table}.json"
    path.write_text(path.read_text().replace(":", ";", 1))
    with pytest.raises(UserError, match=rf"{table}\.json is damaged"):
        open_project(truck_copy)
