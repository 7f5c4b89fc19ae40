import shutil

import numpy as np
import pytest
from msgspec import structs

from dopplerlens.core import UserError, open_project
from dopplerlens.core.radar.sweeps import build_sweep_input
from dopplerlens.core.review.scene_verdicts import judge_answer
from dopplerlens.core.snapshots.radar_builder import create_radar_snapshot
from dopplerlens.core.snapshots.radar_snapshot import open_radar_snapshot


def create_snapshot(data, directory, points=200):
    project = open_project(data, directory.with_suffix(".project"))
    create_radar_snapshot(project, directory, {"val": project.scenes()}, points)
    return open_radar_snapshot(directory)


def test_tracks_and_poses_affect_targets_and_not_sweeps(simulated_kradar, tmp_path):
    other = shutil.copytree(
        simulated_kradar, tmp_path / "other", ignore=shutil.ignore_patterns("*.png", "odometry")
    )
    for path in other.glob("kradar_revised*/*/*/*.txt"):
        path.write_text(path.read_text().splitlines()[0] + "\n*, R, 1, Sedan, 30, 2, 0, 0, 2, 1, 1")
    create_snapshot(simulated_kradar, tmp_path / "a"), create_snapshot(other, tmp_path / "b")
    is_equal_by_name = {
        path.name: path.read_bytes() == (tmp_path / "b" / path.name).read_bytes()
        for path in (tmp_path / "a").iterdir()
    }
    assert (
        {name for name, is_equal in is_equal_by_name.items() if is_equal}
        == {name for name in is_equal_by_name if name.endswith(".npy")}
        != set()
    )


def test_windows_hold_the_scene_labels_under_their_verdicts(simulated_kradar, tmp_path):
    project = open_project(simulated_kradar, tmp_path / "set.project")
    windows = project.label_scenes()
    project.verdicts.record([judge_answer(project.reviewed_window(windows[0]), "sector", "reject")])
    snapshot = create_snapshot(simulated_kradar, tmp_path / "set")
    snapshot_windows = [window for scene in snapshot.scenes["val"] for window in scene.windows]
    assert [window.answers for window in snapshot_windows[1:]] == [
        window.answers.to_dict() for window in windows[1:]
    ]
    assert "sector" not in snapshot_windows[0].answers and snapshot.manifest.left_out == {
        "answers_rejected": 1
    }
    assert (
        snapshot_windows[0].sweeps == list(range(10))
        and len(snapshot.scenes["val"][0].load_sweep(9).points) == 200
    )


def test_missing_sweep_drops_its_windows_and_a_changed_snapshot_is_rejected(simulated_kradar, tmp_path):
    data = shutil.copytree(simulated_kradar, tmp_path / "data", ignore=shutil.ignore_patterns("*.png"))
    sorted(data.glob("pc1p/1/*"))[1].unlink()
    manifest = create_snapshot(data, tmp_path / "set").manifest
    assert manifest.left_out == {"windows_lacking_a_sweep": 2} and manifest.windows["val"] == 6
    assert "missing" in manifest.warnings[0]
    next((tmp_path / "set").glob("*.peaks.npy")).write_bytes(b"")
    with pytest.raises(UserError, match="have changed"):
        open_radar_snapshot(tmp_path / "set")
    shutil.rmtree(data / "pc1p")
    with pytest.raises(UserError, match="No held-out scene has ten radar sweeps"):
        create_snapshot(data, tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_inverted_radar_mount_gives_the_same_sweep(project):
    (scene_data,) = project.dataset.drives(project.scenes()[:1])
    radar_record = scene_data.frames[0].radar_records["RADAR_FRONT"]
    sweep = project.dataset.read_sweep(radar_record)
    axis_signs = np.array([1, -1, -1, 1.0])
    inverted_record = structs.replace(
        radar_record, world_from_radar=radar_record.world_from_radar * axis_signs
    )
    inverted_sweep = build_sweep_input(
        inverted_record, structs.replace(sweep, xyz_m=sweep.xyz_m * axis_signs[:3]), 500
    )
    assert (
        len(inverted_sweep.points)
        and (inverted_sweep.points == build_sweep_input(radar_record, sweep, 500).points).all()
    )
