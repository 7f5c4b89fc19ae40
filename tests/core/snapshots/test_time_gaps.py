"""Tests that train and validation splits of one recording share no image and no sweep."""

import json
from pathlib import Path

import pytest
from support.log_edits import write_long_recording, write_recording

from dopplerlens.core import LabelSettings, open_project
from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.scene_scoring import select_scene_caveats
from dopplerlens.core.snapshots.pixel_builder import create_label_snapshot
from dopplerlens.core.snapshots.radar_builder import create_radar_snapshot
from dopplerlens.core.snapshots.radar_snapshot import open_radar_snapshot
from dopplerlens.core.snapshots.splits import Split, split_scenes


@pytest.fixture(scope="module")
def long_log(tmp_path_factory):
    return write_long_recording(tmp_path_factory.mktemp("long") / "log")


def get_min_distance_s(first_times_us, second_times_us):
    return min(abs(first - second) for first in first_times_us for second in second_times_us) / 1e6


@pytest.mark.parametrize(
    ("split", "min_gap_s"),
    [
        (Split(), 3),
        (Split(fold=(1, 2)), 3),
        (Split(train=("log~001",)), 3),
        (Split(val=("log~001",)), 3),
        (Split(within_scene=5), 0),
    ],
)
def test_pixel_splits_have_a_time_gap_and_share_a_recording(long_log, tmp_path, split, min_gap_s):
    snapshot = create_label_snapshot(open_project(long_log), tmp_path / "labels", split, LabelSettings())
    train, val = (
        {
            camera_record.timestamp_us
            for sample in snapshot.get_samples(split_name)
            for camera_record in sample.clip
        }
        for split_name in ("train", "val")
    )
    assert get_min_distance_s(train, val) > min_gap_s
    assert snapshot.manifest.frames_left_out["between_parts"] > 0
    val_ids = [scene.id for scene in snapshot.manifest.scenes["val"]]
    assert ModelCard.from_snapshot(snapshot, "compact").has_shared_recording(val_ids)


@pytest.fixture(scope="module")
def tracked_log(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("tracked") / "log", 0, 460, speed_mps=0, tracks=True)


def test_exported_scene_questions_have_a_time_gap(tracked_log, tmp_path):
    manifest = open_project(tracked_log).export_scenes(path := tmp_path / "questions.jsonl")
    records = list(map(json.loads, path.read_text().splitlines()))
    sweeps = [(record["split"], Path(sweep).stem) for record in records for sweep in record["sweeps"]]
    train, val = (
        {int(stem) * 100_000 for split, stem in sweeps if split == split_name}
        for split_name in ("train", "val")
    )
    assert get_min_distance_s(train, val) > 2
    assert manifest["rows"] == len(records) and manifest["left_out"]["frames_between_parts"] > 0


@pytest.mark.parametrize("val_name", ["log~001", "log~002"])
def test_radar_splits_have_a_time_gap_and_are_marked_within_scene(tracked_log, tmp_path, val_name):
    project = open_project(tracked_log)
    scenes_by_split = dict(zip(("train", "val"), split_scenes(project, Split(val=(val_name,))), strict=True))
    manifest = create_radar_snapshot(project, tmp_path / "windows", scenes_by_split, 50)
    train, val = (
        scenes[0].index.times_us for scenes in open_radar_snapshot(tmp_path / "windows").scenes.values()
    )
    assert get_min_distance_s(train, val) > 2 and manifest.left_out["frames_between_parts"] > 0
    card = ModelCard(kind="radar4d").replace_scenes(manifest.scenes)
    assert select_scene_caveats(False, scenes_by_split["val"], card) == ["within_scene"]


def test_folds_keep_a_recording_whole(tmp_path):
    for seed in range(2):
        write_long_recording(tmp_path / "log" / f"rec{seed}", seed)
    project = open_project(tmp_path / "log")
    folds = [[scene.name for scene in split_scenes(project, Split(fold=(fold, 2)))[1]] for fold in (1, 2)]
    assert sorted(folds) == [["rec0~001", "rec0~002"], ["rec1~001", "rec1~002"]]


def test_trainer_export_excludes_the_frames_between_splits(long_log, tmp_path):
    manifest = open_project(long_log).export(tmp_path / "export", "llamafactory", max_labels=2)
    assert manifest["left_out"]["between_parts"] > 0
