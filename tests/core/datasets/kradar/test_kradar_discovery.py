import json
import pickle
import shutil
import zipfile

import pytest
from support.kradar_files import (
    format_camera_calibration,
    load_first_scene,
    make_receding_rows,
    write_array,
    write_file,
    write_labels,
    write_poses,
)
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import UserError, open_project
from dopplerlens.core.datasets.formats import find_dataset
from dopplerlens.core.datasets.kradar.discovery import link_directory


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def mark_simulated(data, name="a", **extra_fields):
    write_file(data / "simulated.json", json.dumps({"format": 1, "seed": 0, "id": name} | extra_fields))


@pytest.fixture
def clone(tmp_path):
    resources = tmp_path / "K-Radar" / "resources"
    write_poses(resources / "odometry" / "gt", 1, range(12))
    (resources / "cam_calib").mkdir()
    for name, fx in (("calib_seq", 400), ("calib_seq_v2", 500)):
        with zipfile.ZipFile(resources / "cam_calib" / f"{name}.zip", "w") as archive:
            archive.writestr(
                f"{name}/seq_01/cam_1.yml", format_camera_calibration(fx=fx, k1=0, k2=0, k3=0, k4=0)
            )
    return resources.parent


@pytest.mark.parametrize("level", range(4))
def test_labels_alone_open_at_any_level(tmp_path, level):
    sequence = write_labels(
        tmp_path / "downloads" / "v2_1" / "KRadar_revised_visibility" / "46", make_receding_rows()
    )
    dataset = open_project([sequence, *sequence.parents][level]).dataset
    (scene,) = dataset.scenes
    assert (scene.name, scene.split, scene.road, scene.frame_count) == ("46", "val", "highway", 12)
    assert scene.conditions == ("snow", "heavy snow", "night")
    assert (list(dataset.cameras), list(dataset.radars), list(dataset.lidars)) == (
        ["cam-front"],
        ["radar"],
        [],
    )


def test_other_numbered_directories_are_not_detected_as_kradar(tmp_path):
    write_file(tmp_path / "other" / "1" / "description.txt", "a,b,c")
    write_file(tmp_path / "other" / "1" / "00001.txt", "")
    with pytest.raises(UserError, match="No dataset found"):
        find_dataset(tmp_path / "other")


def test_locate_accepts_sequence_and_radar_index(data):
    dataset = pickle.loads(pickle.dumps(open_project(data).dataset))
    assert dataset.find_frame("1/00035") == dataset.find_frame(" 01/35") == (dataset.scenes[0], 2)
    for invalid_id, hint in {"1/99": "between 33 and 44", "2/33": "such as 1/00033", "é": "such as"}.items():
        with pytest.raises(UserError, match=hint):
            dataset.find_frame(invalid_id)


def test_description_file_overrides_the_published_table(data):
    write_file(data / "1" / "description.txt", "Mountain, day, lightsnow\r\n")
    (scene,) = open_project(data).dataset.scenes
    assert (scene.road, scene.conditions) == ("mountain", ("snow", "light snow"))


def test_the_project_survives_moving_and_downloading_more(data, tmp_path):
    before = open_project(data)
    write_labels(data / "58" / "info_label", make_receding_rows())
    after = open_project(shutil.move(data, tmp_path / "moved"))
    assert (after.folder, after.dataset.scenes[0].id) == (before.folder, before.dataset.scenes[0].id)
    assert [scene.split for scene in after.dataset.scenes] == ["train", "test"]


def test_simulated_download_has_a_separate_project(data, tmp_path):
    write_labels(data / "46" / "info_label", make_receding_rows())
    write_poses(data, 46, range(12))
    real = open_project(data)
    mark_simulated(data)
    project = open_project(data)
    dataset = project.dataset
    assert dataset.simulated and "free to use" in dataset.licence and "BY-NC-ND" in real.dataset.licence
    assert project.folder != real.folder and dataset.scenes[0].id != real.dataset.scenes[0].id
    assert [(scene.conditions, scene.road) for scene in dataset.scenes] == [((), "")] * 2
    assert {scene.split for scene in dataset.scenes} == {"train", "val"}
    assert next(dataset.drives(dataset.scenes[1:])).has_poses
    assert open_project(data / "46").folder == project.folder
    mark_simulated(data, "b", licence="CC BY-NC-ND")
    other = open_project(data)
    assert other.folder != project.folder and other.dataset.licence.endswith("CC BY-NC-ND")


def test_simulated_and_real_parts_cannot_be_combined(tmp_path):
    both = tmp_path / "both"
    for name in ("real", "made"):
        write_labels(both / name / "1", make_receding_rows())
    mark_simulated(both / "made")
    with pytest.raises(UserError, match="several downloads"):
        open_project(both)
    with pytest.raises(UserError, match="another download"):
        link_directory(open_project(both / "real").folder, both / "made")


def test_linked_clone_provides_v2_calibration_and_poses_until_removed(data, clone):
    unlinked = open_project(data).dataset.compute_signature(())
    assert "camera calibration (1 sequence), poses (1 sequence)" in run_cli("link", data, clone)
    scene_data = load_first_scene(data)
    assert scene_data.limitations == () and scene_data.frames[0].camera_records[
        "cam-front"
    ].camera.intrinsics[0, 0] == pytest.approx(500)
    assert open_project(data).dataset.compute_signature(()) != unlinked
    with pytest.raises(UserError, match="never written to"):
        open_project(data).checked_output(clone / "labels.csv")
    run_cli("link", data, clone, "--remove")
    assert not load_first_scene(data).has_poses
    with pytest.raises(UserError, match="is not linked"):
        run_cli("link", data, clone, "--remove")


def test_linking_rejects_directories_without_dataset_parts(data, tmp_path):
    project = open_project(data).folder
    (tmp_path / "empty").mkdir()
    for directory, message in {
        "empty": "holds no part",
        "absent": "does not exist",
        ".": "project itself",
    }.items():
        with pytest.raises(UserError, match=message):
            link_directory(project, tmp_path / directory)
    assert open_project(data).dataset.linked_directories == []


def test_linking_rejects_other_formats(project, clone):
    with pytest.raises(UserError, match="not K-Radar"):
        link_directory(project.folder, clone)


def test_an_unmounted_disk_is_reported(data, tmp_path):
    disk = write_labels(tmp_path / "disk" / "2" / "info_label", make_receding_rows()).parents[1]
    run_cli("link", data, disk)
    assert len(open_project(data).dataset.scenes) == 2
    assert len(open_project(data / "1").dataset.scenes) == 1
    shutil.rmtree(disk)
    info = json.loads(run_cli("info", data, "--json"))
    assert info["scenes"] == 1 and any("not mounted" in note for note in info["missing"])
    run_cli("link", data, disk, "--remove")
    assert "not mounted" not in run_cli("info", data)


def test_labels_can_be_linked_to_a_download_without_any(data, tmp_path):
    points = tmp_path / "points"
    write_array(points / "pc1p" / "1" / "rpc_00033.npy", [[9.0, 0, 0, 1, 0]])
    with pytest.raises(UserError, match="dopplerlens link"):
        open_project(points)
    run_cli("link", points, data)
    assert "radar keyframes: 11 of 12 files" in run_cli("info", points)


def test_info_groups_the_scenes_by_limit(data):
    for sequence in (2, 46):
        write_labels(data / str(sequence), make_receding_rows())
    text = run_cli("info", data)
    assert "Every scene: There is no camera calibration" in text
    assert "Scenes 1, 2: There are no poses" in text
    assert "Scene 46: K-Radar flags" in text


def test_label_summary_lists_scenes_per_limitation_and_omits_missing_file_counts(data):
    write_labels(data / "46", make_receding_rows())
    results = [CliRunner().invoke(app, ["label", str(data), *options]) for options in (["--json"], [])]
    assert all("There are no labels" in str(result.exception) for result in results)  # it has no calibration
    summary = json.loads(results[0].stdout)
    assert any(line.startswith("Scene 46: K-Radar flags") for line in summary["problems"])
    assert summary["missing_files"] is None and "0 missing" not in results[1].stdout


def test_export_without_calibration_reports_that_no_label_is_kept(data, tmp_path):
    with pytest.raises(UserError, match="no label is kept"):
        open_project(data).export(tmp_path / "questions.jsonl")
