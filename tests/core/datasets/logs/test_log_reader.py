import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.data import read_csv
from support.logs import (
    CAMERA,
    CAR_MPS,
    RADAR,
    START_US,
    edit_text,
    open_log_scene,
    write_calibration,
    write_csv,
    write_log,
)
from support.manual import read_example

from dopplerlens.core import open_project
from dopplerlens.core.datasets.logs import radar_files
from dopplerlens.core.datasets.summary import summarize_dataset
from dopplerlens.core.geometry.poses import transform_points
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.review.sheet_import import import_verdicts
from dopplerlens.core.utils.errors import DatasetError

ROOT = Path(__file__).parents[4]
AIMOTIVE = ROOT.parent / "shared" / "data" / "aimotive"


@pytest.mark.parametrize("poses", [True, False])
def test_ground_speeds_are_correct_during_a_turn(tmp_path, poses):
    dataset, scene_data = open_log_scene(write_log(tmp_path / "log", turn_radps=0.2, poses=poses))
    assert any("estimated" in limitation for limitation in scene_data.limitations) != poses
    for frame in scene_data.frames[::6]:
        radar_record = frame.radar_records["radar"]
        sweep = dataset.read_sweep(radar_record)
        assert frame.ego_speed_mps == pytest.approx(10, abs=0.05)
        assert np.abs(sweep.radial_ground_mps[1:]).max() < 0.05
        assert sweep.radial_ground_mps[0] == pytest.approx(CAR_MPS, abs=0.1)
        assert np.linalg.norm(frame.boxes.velocity_mps[0]) == pytest.approx(CAR_MPS, abs=0.3)
        assert (
            frame.boxes.compute_footprint_distances(
                transform_points(radar_record.world_from_radar, sweep.xyz_m[:1])
            )
            < 0
        )


def test_log_is_summarized_and_labelled_without_being_modified(log):
    before = sorted(log.rglob("*"))
    (log / "radar/0005.csv").write_text("x_m,y_m,doppler_mps\n1,two,3\n")
    project = open_project(log)
    dataset_summary, summary = (
        summarize_dataset(pickle.loads(pickle.dumps(project.dataset))),
        project.label().summary,
    )
    assert (dataset_summary.format, dataset_summary.frames, dataset_summary.conditions) == (
        "log",
        20,
        {"unknown": 1},
    )
    assert "camera keyframes: 20 of 20 files" in dataset_summary.missing
    assert summary.kept > 200
    assert summary.damaged_files == 1
    assert "0005.csv, row 2: 'two' in y_m" in summary.problems[0]
    assert sorted(log.rglob("*")) == before


def test_editing_a_radar_file_invalidates_the_labels(log):
    before = open_project(log).label().summary.labels
    edit_text(log / "radar/0005.csv", lambda text: text + "30,0,0,-10\n")
    assert open_project(log).label().summary.labels == before + 1


def test_ids_and_the_project_survive_moving_and_adding(tmp_path):
    write_log(tmp_path / "logs/b 12:30", frames=5)
    project = open_project(tmp_path / "logs")
    moved = Path(shutil.move(tmp_path / "logs", tmp_path / "moved"))
    write_log(moved / "b 12:30", frames=8)
    write_calibration(moved / "b 12:30", radar={"height_m": 0.9})
    write_log(moved / "a", frames=5, seed=1, start_us=START_US + 10**9)
    grown = open_project(moved)
    assert grown.folder == project.folder
    scene, index = grown.dataset.find_frame(" B-12-30/0003")
    assert (scene.id, index) == (project.dataset.scenes[0].id, 3)
    assert {scene.split for scene in grown.dataset.scenes} == {"train", "val"}
    with pytest.raises(DatasetError, match="no frame 'a/0007'"):
        grown.dataset.find_frame("a/0007")


def test_logs_from_one_rig_and_clock_have_their_own_projects(tmp_path):
    logs = [write_log(tmp_path / str(seed), frames=2, seed=seed, start_us=0) for seed in range(2)]
    assert len({open_project(log).folder for log in logs}) == 2


def test_a_copied_recording_is_refused(tmp_path):
    shutil.copytree(write_log(tmp_path / "logs/a", frames=2), tmp_path / "logs/b")
    with pytest.raises(DatasetError, match="same sweeps as a"):
        open_project(tmp_path / "logs")


def test_long_log_is_split_into_scenes_and_opens_without_checking_every_file(log, monkeypatch):
    (log / "poses.csv").unlink()
    files = [
        f"{kind}/{n:04d}.{end}" for n in range(3000) for kind, end in (("radar", "csv"), ("camera", "jpg"))
    ]
    write_csv(
        log / "timestamps.csv",
        ["file", "time_us"],
        [(f, START_US + n // 2 * 10**5) for n, f in enumerate(files)],
    )
    checked_paths = []
    monkeypatch.setattr(
        radar_files,
        "read_file_state",
        lambda path, real=radar_files.read_file_state: checked_paths.append(path) or real(path),
    )
    dataset = open_project(log).dataset
    assert 0 < len(checked_paths) < 20
    assert [scene.frame_count for scene in dataset.scenes] == [300] * 10
    assert dataset.find_frame("log/2999") == (dataset.scenes[-1], 299)
    assert sum(file_count.listed_count for file_count in dataset.count_sensor_files()) == 6000


def test_sensors_have_independent_timestamps(log):
    rear = RADAR | {"vehicle_from_sensor": [[-1, 0, 0, -1], [0, -1, 0, 0], [0, 0, 1, 0.5], [0, 0, 0, 1]]}
    write_calibration(log, radars={"radar": RADAR, "rear": rear})
    times = [(f"radar/{n:04d}.csv", START_US + n * 100_000) for n in range(20)]
    times += [(f"camera\\{n}.png", START_US + 20_000 + n * 500_000) for n in range(4)]
    write_csv(log / "timestamps.csv", ["file", "time_us"], [*times, ("rear/a.npy", START_US + 490_000)])
    dataset, scene_data = open_log_scene(log)
    assert [frame.id for frame in scene_data.frames] == ["log/0000", "log/0005", "log/0010", "log/0015"]
    assert ["rear" in frame.radar_records for frame in scene_data.frames] == [False, True, False, False]
    assert len(scene_data.radar_records["radar"]) == 20
    assert dataset.get_facing_radars("camera") == ["radar"]
    assert scene_data.frames[1].world_from_ego[0, 3] == pytest.approx(5.2)
    assert scene_data.frames[1].boxes.centres_m[0, 0] == pytest.approx(40 + CAR_MPS * 0.52)


def test_a_gap_in_the_poses_leaves_speeds_unknown(tmp_path):
    log = write_log(tmp_path / "log", frames=40, speed_mps=4, poses=True)
    edit_text(log / "poses.csv", lambda text: "\n".join(text.splitlines()[:11] + text.splitlines()[31:]))
    dataset, scene_data = open_log_scene(log)
    gap_frame = scene_data.frames[20]
    assert [scene_data.frames[n].ego_speed_mps for n in (8, 20, 32)] == [
        pytest.approx(4),
        None,
        pytest.approx(4),
    ]
    assert np.isnan(dataset.read_sweep(gap_frame.radar_records["radar"]).radial_ground_mps).all()
    assert np.isnan(gap_frame.boxes.velocity_mps).all()
    assert scene_data.limitations == ("Speeds over ground are unknown in 18 of 40 frames.",)


def test_frames_beyond_the_tracks_are_flagged(log):
    edit_text(log / "tracks.csv", lambda text: "\n".join(text.splitlines()[:4]))
    assert open_log_scene(log)[1].limitations == (
        "6 of 20 frames lie outside tracks.csv, and count as empty.",
    )


def test_wrapped_doppler_is_not_used_as_radial_velocity(tmp_path):
    log = write_log(tmp_path / "log")
    write_calibration(log, radar={"doppler_period_mps": 3.0})
    dataset, scene_data = open_log_scene(log)
    sweep = dataset.read_sweep(scene_data.frames[0].radar_records["radar"])
    assert (dataset.has_unambiguous_doppler, dataset.doppler_period_mps, scene_data.has_poses) == (
        False,
        3.0,
        True,
    )
    assert np.isnan([sweep.radial_relative_mps, sweep.radial_ground_mps]).all()
    assert sweep.wrapped_mps[0] == pytest.approx(-1, abs=0.02)
    assert scene_data.frames[5].boxes.velocity_mps[0] == pytest.approx([CAR_MPS, 0, 0], abs=0.05)


@pytest.mark.parametrize(
    ("world", "evidence"),
    [
        ({"poses": True, "tracks": False}, "the poses"),
        ({"speed_mps": 0, "frames": 22}, "the tracks"),
        ({"tracks": False}, "change in range"),
    ],
)
def test_a_flipped_sign_is_refused(tmp_path, world, evidence):
    log = write_log(tmp_path / "log", **world)
    write_calibration(log, radar={"doppler_positive": "approaching"})
    with pytest.raises(DatasetError, match=f'{evidence}.*\\n.*"doppler_positive": "receding"'):
        open_log_scene(log)


def test_slow_reversing_and_a_wrong_unit_are_flagged(tmp_path, log):
    assert "seems to reverse" in open_log_scene(write_log(tmp_path / "back", speed_mps=-3))[1].limitations[1]
    write_calibration(log, radar={"columns": {"doppler_kmh": "doppler_mps"}})
    with pytest.raises(DatasetError, match='"doppler_unit": "mps"'):
        open_log_scene(log)


def _transform_matrix(matrix, change):
    return change(np.array(matrix, float)).tolist()


MOUNT = CAMERA["vehicle_from_sensor"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"camera": {"vehicle_from_sensor": _transform_matrix(MOUNT, np.transpose)}},
            "camera: vehicle_from_sensor is transposed",
        ),
        ({"camera": {"vehicle_from_sensor": _transform_matrix(MOUNT, np.linalg.inv)}}, "sideways"),
        ({"camera": {"vehicle_from_sensor": np.eye(4).tolist()}}, "x right, y down"),
        ({"radar": {"vehicle_from_sensor": np.diag([1.1, 1, 1, 1]).tolist()}}, "radar: .* not rigid"),
        ({"radar": {"vehicle_from_sensor": np.diag([1, -1, 1, 1]).tolist()}}, "is a reflection"),
        ({"radar": {"vehicle_from_sensor": [[1, 0, 0, 3500], *np.eye(4)[1:].tolist()]}}, "metres"),
        (
            {"camera": {"intrinsics": _transform_matrix(CAMERA["intrinsics"], np.transpose)}},
            "intrinsics is transposed",
        ),
        ({"camera": {"width": 60}}, "principal point"),
        ({"camera": {"distorsion": []}}, "camera: .*distorsion"),
        ({"camera": {"distortion": [0.1, 0.2]}}, "distortion takes"),
        ({"radar": {"doppler_positive": "yes"}}, "doppler_positive"),
        ({"radar": {"columns": {"doppler": "v"}}}, "'doppler'"),
        ({"radars": {"a:b": RADAR}}, "cannot name a sensor"),
        (
            {"radars": {"radar": RADAR, "b": RADAR | {"doppler_period_mps": 4}}},
            "differ in doppler_period_mps",
        ),
        ({"format": 2, "lidars": {}}, "newer Dopplerlens"),
    ],
)
def test_a_wrong_calibration_is_refused_by_name(log, change, message):
    write_calibration(log, **change)
    with pytest.raises(DatasetError, match=message):
        open_project(log)


def test_the_manuals_calibration_opens(log):
    (log / "calibration.json").write_text(read_example("datasets.md", "Own logs", "json"))
    assert open_project(log).dataset.radars == ["radar"]


@pytest.mark.skipif(not AIMOTIVE.is_dir(), reason="needs the aiMotive sample")
def test_the_manuals_example_converts_a_real_log(tmp_path):
    (source,) = AIMOTIVE.glob("data/*/*/*")
    exec(read_example("datasets.md", "Own logs"), {"SOURCE": source, "LOG": tmp_path / "log"})
    project = open_project(tmp_path / "log")
    (scene_data,) = project.dataset.drives(project.dataset.scenes)
    errors_mps, receding, on_a_vehicle = [], 0, []
    for frame, path in zip(scene_data.frames, sorted(source.glob("dynamic/box/3d_body/*")), strict=True):
        objects = {
            str(annotation["ObjectId"]): annotation
            for annotation in json.loads(path.read_text())["CapturedObjects"]
        }
        labelled = project.frame(frame.id)
        labels, camera_position_m = labelled.labels, labelled.shot.world_from_camera[:3, 3]
        movers = labels.radial_ground_mps > 2
        outside_m = frame.boxes.compute_footprint_distances(labels.world_m)
        for index in np.flatnonzero(movers & (outside_m.min(axis=0) < 1)):
            box = objects[frame.boxes.tracks[outside_m[:, index].argmin()]]
            errors_mps.append(labels.radial_relative_mps[index] - box["Relative Velocity X"])
        receding += movers.sum()
        hit = np.isfinite(
            frame.boxes.compute_entry_distances(camera_position_m, labels.world_m - camera_position_m)
        ).any(axis=0)
        on_a_vehicle += hit[movers & (labels.filter_result.reason == 0)].tolist()
    assert len(errors_mps) > 0.7 * receding > 150
    assert np.median(np.abs(errors_mps)) < 0.1
    assert np.mean(on_a_vehicle) > 0.85

    project.export(tmp_path / "before.csv")
    rejected, *others = [row["id"] for row in read_csv(tmp_path / "before.csv")]
    write_csv(tmp_path / "verdicts.csv", ["id", "verdict"], [[rejected, "reject"]])
    import_verdicts(project, tmp_path / "verdicts.csv", LabelSettings())
    assert "aiMotive" in project.export(tmp_path / "after.csv")["licence"]
    assert [row["id"] for row in read_csv(tmp_path / "after.csv")] == others


@pytest.mark.parametrize("height_m", [None, 0.6])
def test_padding_and_sentinel_values_are_never_labelled(log, height_m):
    write_calibration(log, radar={"azimuth_positive": "left", "height_m": height_m})
    rows = [(20, 0, -10), (0, 0, 0), (-1, 3.1, 0), (8, 0.3, 999), (9, -0.3, -32768)]
    write_csv(log / "radar/0005.csv", ["range_m", "azimuth_rad", "doppler_mps"], rows)
    labels = open_project(log).frame("log/0005").labels.rows()
    assert [label.id[-1] for label in labels if label.reason != "invalid"] == ["0"]
