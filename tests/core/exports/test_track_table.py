import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import duckdb
import numpy as np
import pytest
from support.data import edit_table, load_scene_data, read_csv
from support.logs import CAR_MPS, write_log
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import UserError, open_project
from dopplerlens.core.exports.track_table import TRACK_COLUMNS, build_detections, build_track_rows
from dopplerlens.core.labels import bulk
from dopplerlens.core.radar.objects import ObjectClass
from dopplerlens.core.radar.tracks import track_scene

TURN_RADPS = 0.2


@pytest.fixture
def turning_project(tmp_path):
    """A 10 Hz log whose ego vehicle turns, while a car drives from (40, 2) along the world's x axis."""
    return open_project(write_log(tmp_path / "log", poses=True, tracks=False, turn_radps=TURN_RADPS))


def get_numbers(row, *names):
    return [float(row[name]) for name in names]


def test_rows_follow_a_known_car_in_the_ego_and_world_frames(turning_project, tmp_path):
    manifest = turning_project.export_tracks(tmp_path / "tracks.csv")
    rows = read_csv(tmp_path / "tracks.csv")
    frames = load_scene_data(turning_project).frames
    assert list(rows[0]) == list(TRACK_COLUMNS) and manifest["rows"] == len(rows)
    assert [(row["frame"], row["track"], row["object_class"], row["return_count"]) for row in rows] == [
        (frame.id, "1", "vehicle", "1") for frame in frames
    ]
    row = rows[15]
    yaw_rad = -TURN_RADPS * 1.5
    world_m = get_numbers(row, "world_x_m", "world_y_m", "world_z_m")
    length_m, width_m, height_m = get_numbers(row, "length_m", "width_m", "height_m")
    assert length_m > width_m and world_m[2] == pytest.approx(height_m / 2)
    assert world_m[0] == pytest.approx(40 + CAR_MPS * 1.5, abs=length_m / 2 + 0.5)
    assert world_m[1] == pytest.approx(2, abs=width_m / 2)
    ego_m = get_numbers(row, "x_m", "y_m", "z_m")
    assert (frames[15].world_from_ego @ [*ego_m, 1])[:3] == pytest.approx(world_m, abs=1e-3)
    assert get_numbers(row, "yaw_rad", "world_yaw_rad") == pytest.approx([yaw_rad, 0], abs=0.05)
    assert get_numbers(row, "velocity_x_mps", "velocity_y_mps", "speed_mps") == pytest.approx(
        [CAR_MPS * np.cos(yaw_rad), CAR_MPS * np.sin(yaw_rad), CAR_MPS], abs=0.3
    )
    xx, xy, yy = get_numbers(row, *(f"covariance_{axes}_m2ps2" for axes in ("xx", "xy", "yy")))
    assert 0 < xx < yy and xy**2 < xx * yy  # Doppler measures x better than y
    assert row["relative_x_mps"] == ""


def test_relative_velocity_excludes_the_assumed_ego_motion(turning_project):
    scene_data = load_scene_data(turning_project)
    frame = scene_data.frames[0]
    tracks = track_scene(turning_project.dataset, scene_data)
    objects = replace(tracks.sample_objects(frame), assumed_ego_mps=10 + 2j)
    tracks_without_poses = SimpleNamespace(sample_objects=lambda _: objects, get_returns=tracks.get_returns)
    (row,) = build_track_rows(tracks_without_poses, frame)
    assert get_numbers(row, "relative_x_mps", "relative_y_mps") == pytest.approx([CAR_MPS - 10, -2], abs=0.3)


def test_without_poses_the_velocity_is_relative_and_json_is_refused(simulated_kradar, tmp_path, monkeypatch):
    monkeypatch.setattr("dopplerlens.core.radar.objects.MIN_EXISTENCE", 0)  # the sequence is short
    ignore_poses = shutil.ignore_patterns("odometry", "simulated.json")
    project = open_project(shutil.copytree(simulated_kradar, tmp_path / "data", ignore=ignore_poses))
    scene_data = load_scene_data(project)
    assert not scene_data.has_poses
    project.export_tracks(tmp_path / "tracks.csv", scene_data.scene.name)
    rows = read_csv(tmp_path / "tracks.csv")
    assert {row[name] for row in rows for name in ("velocity_x_mps", "speed_mps", "world_x_m")} == {""}
    assert all(row["relative_x_mps"] for row in rows)
    with pytest.raises(UserError, match="has no poses"):
        project.export_tracks(tmp_path / "tracks.json")
    assert not list(tmp_path.glob("tracks.json*")) and not list(tmp_path.glob(".partial*"))


def test_the_devkit_loads_the_json_and_it_matches_the_table(dataset_copy, tmp_path):
    from nuscenes.eval.common.loaders import load_prediction
    from nuscenes.eval.common.utils import quaternion_yaw
    from nuscenes.eval.detection.data_classes import DetectionBox
    from nuscenes.eval.detection.utils import detection_name_to_rel_attributes
    from pyquaternion import Quaternion

    edit_table(
        dataset_copy, "sample", lambda rows: [row | {"timestamp": row["timestamp"] + 30_000} for row in rows]
    )
    samples = json.loads(next(dataset_copy.glob("v1.0-*/sample.json")).read_text())
    sample_times_us = {sample["token"]: sample["timestamp"] for sample in samples}
    project = open_project(dataset_copy)
    for history in load_scene_data(project, 1).radar_records.values():
        for record in history:
            Path(record.path).unlink(missing_ok=True)
    project.export_tracks(tmp_path / "tracks.csv")
    manifest = project.export_tracks(tmp_path / "tracks.json")
    results, meta = load_prediction(str(tmp_path / "tracks.json"), 500, DetectionBox)
    assert set(results.sample_tokens) == set(sample_times_us) and meta["use_radar"] and not meta["use_camera"]
    assert manifest["sensor_files"]["missing"] and len(manifest["warnings"]) == 1
    assert len(results.all) == manifest["rows"]
    assert all(
        box.attribute_name in detection_name_to_rel_attributes(box.detection_name) for box in results.all
    )

    residuals = []
    for row in read_csv(tmp_path / "tracks.csv"):
        speed_mps, yaw_rad, *size_m = get_numbers(row, "speed_mps", "world_yaw_rad", "width_m", "length_m")
        if speed_mps > 5:
            velocity_mps = speed_mps * np.array([np.cos(yaw_rad), np.sin(yaw_rad)])
            lag_s = (sample_times_us[row["frame"]] - int(row["timestamp_us"])) * 1e-6
            expected_m = get_numbers(row, "world_x_m", "world_y_m") + velocity_mps * lag_s
            box = min(results[row["frame"]], key=lambda box: np.linalg.norm(box.translation[:2] - expected_m))
            yaw_error = abs(np.exp(1j * quaternion_yaw(Quaternion(box.rotation))) - np.exp(1j * yaw_rad))
            differences = (
                box.translation[:2] - expected_m,
                box.velocity - velocity_mps,
                np.subtract(box.size[:2], size_m),
            )
            residuals.append([*map(np.linalg.norm, differences), yaw_error])
    assert (np.median(residuals, axis=0) < [0.1, 0.3, 0.1, 0.05]).all()


def test_detections_are_the_500_likeliest(turning_project):
    scene_data = load_scene_data(turning_project)
    objects = track_scene(turning_project.dataset, scene_data).sample_objects(scene_data.frames[10])
    states = replace(
        objects.states[np.flatnonzero(objects.is_listed).repeat(600)],
        existence=np.linspace(0.4005, 0.9995, 600) / 2 + 0.5,
        object_class=np.tile([ObjectClass.PEDESTRIAN, ObjectClass.VEHICLE], 300),
        velocity_mps=np.zeros(600, complex),
        size_m=np.tile([9, 2.5, 3], (600, 1)),
    )
    detections = build_detections(replace(objects, states=states), "frame")
    assert [item["detection_score"] for item in detections] == pytest.approx(
        states.existence[:99:-1], abs=1e-4
    )
    assert {(item["detection_name"], item["attribute_name"]) for item in detections} == {
        ("truck", "vehicle.stopped"),
        ("pedestrian", "pedestrian.standing"),
    }


def test_shards_give_the_same_files_and_ids_match_the_labels(project, tmp_path, monkeypatch):
    arguments = ["tracks", project.dataset.root, "--project", project.folder, "--out", tmp_path / "a.parquet"]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert "simulated frames" in result.stdout
    project.export_tracks(tmp_path / "a.json")
    monkeypatch.setattr(bulk, "_VIEWS_PER_SHARD", 1)
    for name in ("b.parquet", "b.json"):
        project.export_tracks(tmp_path / name)
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()
    tracks, sharded_tracks = (duckdb.read_parquet(str(tmp_path / f"{name}.parquet")) for name in "ab")
    assert tracks.fetchall() == sharded_tracks.fetchall()
    differences_mps = duckdb.sql(
        f"""SELECT tracks.velocity_x_mps - labels.velocity_x_mps FROM tracks
        JOIN {project.label().table} AS labels USING (frame, track) WHERE labels.velocity_x_mps NOTNULL"""
    ).fetchall()
    assert differences_mps and np.abs(differences_mps).max() < 1e-3


def test_invalid_outputs_are_refused(project, tmp_path):
    (tmp_path / "sheet.csv").write_text("id,verdict\na,accept\n")
    for path, message in {
        tmp_path / "tracks.xml": "End the name in",
        tmp_path / "sheet.csv": "has verdicts",
        project.dataset.root / "tracks.json": "dataset",
    }.items():
        with pytest.raises(UserError, match=message):
            project.export_tracks(path)
