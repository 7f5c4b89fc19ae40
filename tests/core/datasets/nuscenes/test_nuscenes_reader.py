import shutil

import numpy as np
import pytest
from nuscenes.nuscenes import NuScenes
from nuscenes.utils.splits import create_splits_scenes
from support.data import edit_table, load_labelled_frame, load_scene_data, read_csv

from dopplerlens.core import LabelSettings, UserError, open_project
from dopplerlens.core.datasets.nuscenes.scenes import get_official_splits, parse_conditions
from dopplerlens.core.datasets.summary import summarize_dataset


def test_box_velocities_match_the_devkit(real_nuscenes):
    devkit, project = NuScenes("v1.0-mini", str(real_nuscenes), verbose=False), open_project(real_nuscenes)
    for frame in load_scene_data(project).frames:
        annotations = [
            devkit.get("sample_annotation", token) for token in devkit.get("sample", frame.id)["anns"]
        ]
        expected = {row["instance_token"]: devkit.box_velocity(row["token"]) for row in annotations}
        expected_mps = np.array([expected[track] for track in frame.boxes.tracks])
        np.testing.assert_allclose(frame.boxes.velocity_mps, expected_mps, atol=1e-4)


def test_real_dataset_summary(real_nuscenes):
    summary = summarize_dataset(open_project(real_nuscenes).dataset)
    assert (summary.scenes, summary.frames, len(summary.cameras), len(summary.radars)) == (6, 243, 6, 5)
    assert summary.conditions == {"clear": 5, "night": 1} and not summary.simulated
    assert "CAM_FRONT keyframes: 203 of 243 files" in summary.missing
    assert all(summary.ego_speed_check[source].median_gap_mps < 0.1 for source in ("can_bus", "doppler"))


def test_ego_speed_matches_the_simulators_truth(project, simulated):
    truth = {
        row["frame"]: float(row["ego_speed_mps"]) for row in read_csv(simulated / "truth" / "frames.csv")
    }
    speeds = {
        f.id: f.ego_speed_mps
        for scene_data in project.dataset.drives(project.dataset.scenes)
        for f in scene_data.frames
    }
    assert speeds == pytest.approx(truth, abs=0.15)


@pytest.mark.parametrize(("version", "split"), [("v1.0-mini", "train"), ("v1.0-trainval", "val")])
def test_official_splits_depend_on_the_version(dataset_copy, version, split):
    assert "scene-0553" in create_splits_scenes()["val"]
    edit_table(dataset_copy, "scene", lambda rows: rows[0].update(name="scene-0553"))
    (dataset_copy / "v1.0-mini").rename(dataset_copy / version)
    assert open_project(dataset_copy).scenes(["scene-0553"])[0].split == split


@pytest.mark.parametrize(
    ("version", "names"),
    [("v1.0-mini", ["mini_train", "mini_val"]), ("v1.0-trainval", ["train", "val", "test"])],
)
def test_official_splits_match_the_devkit(version, names):
    expected = {scene: name.removeprefix("mini_") for name in names for scene in create_splits_scenes()[name]}
    assert get_official_splits(version) == expected


def test_other_scenes_get_a_hold_out_split(project):
    assert sorted(scene.split for scene in project.dataset.scenes) == ["train", "val"]


def test_conditions_are_parsed_from_the_description():
    assert parse_conditions("Night, rain, parked truck") == ("night", "rain")
    assert parse_conditions("After rain, train crossing, rough terrain") == ("clear",)


def test_opening_accepts_the_table_directory_and_does_not_modify_the_dataset(dataset_copy):
    before = {path: path.stat().st_mtime_ns for path in dataset_copy.rglob("*")}
    project = open_project(dataset_copy / "v1.0-mini")
    project.label()
    assert project.folder == open_project(dataset_copy).folder
    assert {path: path.stat().st_mtime_ns for path in dataset_copy.rglob("*")} == before


def test_project_is_located_after_a_move_and_a_further_download(dataset_copy, tmp_path):
    shutil.move(dataset_copy / "sweeps", tmp_path / "later")
    directory = open_project(dataset_copy).folder
    moved = dataset_copy.rename(tmp_path / "elsewhere")
    shutil.move(tmp_path / "later", moved / "sweeps")
    assert open_project(moved).folder == directory


def test_changed_tables_invalidate_the_index(dataset_copy):
    assert open_project(dataset_copy).dataset.has_boxes
    edit_table(dataset_copy, "sample_annotation", lambda rows: [])
    assert not open_project(dataset_copy).dataset.has_boxes


def test_minimal_download_opens_and_labels(dataset_copy):
    for directory in ("sweeps", "maps", "can_bus", "samples/CAM_FRONT"):
        shutil.rmtree(dataset_copy / directory)
    for table in ("sample_annotation", "instance"):
        edit_table(dataset_copy, table, lambda rows: [])
    project = open_project(dataset_copy)
    assert project.label().summary.kept > 0
    assert load_labelled_frame(project).warnings == [
        "4 neighbouring radar sweeps are missing, so the filter sees less."
    ]
    assert {"3D boxes", "maps", "CAN bus for 2 of 2 scenes"} < set(summarize_dataset(project.dataset).missing)
    with pytest.raises(UserError, match="no 3D boxes"):
        project.label(LabelSettings(source="boxes"))


@pytest.mark.parametrize("table", ["scene", "sample", "sample_data", "ego_pose", "sample_annotation"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text[: text.rindex("]", 0, -9) + 1] if "]" in text[:-9] else "",
        lambda text: text.replace(":", ";", 1),
        lambda text: text.replace('token"', 'other"'),
        lambda text: "",
    ],
)
def test_damaged_table_error_names_the_file(dataset_copy, home, table, damage):
    path = dataset_copy / "v1.0-mini" / f"{table}.json"
    path.write_text(damage(path.read_text()))
    with pytest.raises(UserError, match=rf"{table}\.json is (truncated|damaged)"):
        open_project(dataset_copy)
    assert not list(home.rglob("*.parquet"))


def test_invalid_dataset_directories_are_rejected(dataset_copy, tmp_path):
    for path, message in [
        (tmp_path / "no", "does not exist"),
        (dataset_copy / "samples", "No dataset found"),
    ]:
        with pytest.raises(UserError, match=message):
            open_project(path)
    shutil.copytree(dataset_copy / "v1.0-mini", dataset_copy / "v1.0-test")
    with pytest.raises(UserError, match=r"several versions: v1\.0-mini, v1\.0-test"):
        open_project(dataset_copy)


@pytest.mark.parametrize(
    ("table", "change"),
    [
        *(
            (table, lambda rows: rows + rows)
            for table in ("scene", "sample", "ego_pose", "calibrated_sensor", "sample_annotation")
        ),
        ("ego_pose", lambda rows: rows[3].update(rotation=[0, 0, 0, 0])),
        ("ego_pose", lambda rows: rows[3].update(translation=[1, None, 0])),
        ("sample_data", lambda rows: [row | {"width": 0} for row in rows]),
    ],
)
def test_inconsistent_table_error_names_the_file(dataset_copy, table, change):
    edit_table(dataset_copy, table, change)
    with pytest.raises(UserError, match=rf"{table}\.json"):
        load_scene_data(open_project(dataset_copy))
