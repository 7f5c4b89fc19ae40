import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import duckdb
import numpy as np
import pytest
from support.data import load_labelled_frame, load_scene_data

from dopplerlens.core import LabelSettings, UserError, judge, open_project
from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.geometry.velocity import MOTION_NAMES, Motion
from dopplerlens.core.snapshots.pixel_builder import ClipCandidate, create_label_snapshot, split_within_scene
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot
from dopplerlens.core.snapshots.splits import Split
from dopplerlens.core.verdicts.application import create_manual_label


def create_snapshot(project, directory, target="ground", settings=LabelSettings()):  # noqa: B008
    return create_label_snapshot(
        project, directory, Split(train=(project.dataset.scenes[0].name,)), settings, target
    )


def list_label_ids(snapshot, sample, source=None):
    ids = [row[0] for row in duckdb.sql(f"SELECT id FROM {snapshot.table}").fetchall()]
    return [ids[row] for row in snapshot.get_row_range(sample, source)]


def test_sample_contains_the_kept_labels_and_the_clip_of_its_frame(project, tmp_path):
    create_snapshot(project, tmp_path / "it's a [set]", "relative")
    snapshot = open_label_snapshot(tmp_path / "it's a [set]")
    train = snapshot.get_samples("train")
    val = snapshot.get_samples("val")
    scene_data = load_scene_data(project)
    assert [(sample.frame, len(sample.clip)) for sample in train] == [
        (scene_data.frames[index].id, index + 1) for index in (1, 2, 3)
    ]
    assert snapshot.manifest.frames_left_out == {"no_earlier_image": 2}
    speeds = [frame.ego_speed_mps for frame in scene_data.frames[1:]]
    assert snapshot.manifest.mean_ego_speed_mps == pytest.approx(np.mean(speeds), abs=1e-3)

    labelled = load_labelled_frame(project, 2)
    labels = snapshot.get_labels(train[1])
    kept = {row.id: row for row in labelled.labels.rows() if row.kept}
    rows = [kept.pop(label_id) for label_id in list_label_ids(snapshot, train[1])]
    assert rows and not kept
    assert labels.uv.tolist() == [[row.u, row.v] for row in rows]
    assert labels.radial_mps.tolist() == [row.radial_relative_mps for row in rows]
    assert labels.radial_ground_mps.tolist() == [row.radial_ground_mps for row in rows]
    assert [MOTION_NAMES[code] for code in labels.motion] == [row.motion for row in rows]
    camera_record = train[1].clip[-1]
    assert (camera_record.path, camera_record.timestamp_us) == (
        labelled.shot.path,
        labelled.shot.timestamp_us,
    )
    assert camera_record.world_from_camera == pytest.approx(labelled.shot.world_from_camera, abs=1e-7)
    assert (camera_record.camera.intrinsics == labelled.shot.camera.intrinsics).all()
    assert not any(snapshot.get_row_range(sample, "boxes") for sample in train)
    assert all(
        snapshot.get_row_range(sample, "boxes") and snapshot.get_row_range(sample, "radar") for sample in val
    )


def test_boxes_can_be_the_label_source(project, tmp_path):
    snapshot = create_snapshot(project, tmp_path / "set", settings=LabelSettings(source="boxes"))
    train = snapshot.get_samples("train")[0]
    val = snapshot.get_samples("val")[0]
    assert {label_id.split(":")[0] for label_id in list_label_ids(snapshot, train)} == {"boxes"}
    assert not snapshot.get_row_range(train, "radar") and snapshot.get_row_range(val, "radar")


def test_verdicts_are_applied_and_counted(project, tmp_path):
    before = create_snapshot(project, tmp_path / "before")
    labelled = load_labelled_frame(project, 1)
    ego, *rows = (row.automatic for row in project.reviewed(labelled))
    rejected, unsure, corrected = [row for row in rows if row.kept][:3]
    added = create_manual_label(labelled.frame, labelled.shot.sensor, 10, 20)
    project.verdicts.record(
        [
            judge(rejected, "reject"),
            judge(unsure, "unsure"),
            judge(corrected, "correct", speed_mps=-7.5),
            judge(added, "correct", motion="moving"),
            judge(ego, "correct", speed_mps=33.0),
            judge(project.reviewed(load_labelled_frame(project, 2))[0].automatic, "reject"),
        ]
    )
    after = create_snapshot(project, tmp_path / "after")
    first, second, _ = after.get_samples("train")
    ids = list_label_ids(after, first)
    labels = after.get_labels(first)
    assert set(ids) ^ set(list_label_ids(before, before.get_samples("train")[0])) == {
        rejected.id,
        unsure.id,
        added.id,
    }
    assert (labels.radial_mps[ids.index(corrected.id)], labels.motion[ids.index(added.id)]) == (
        -7.5,
        Motion.MOVING,
    )
    assert np.isnan(labels.radial_mps[ids.index(added.id)])
    assert (first.ego_speed_mps, second.ego_speed_mps) == (33.0, None)
    assert (after.manifest.left_out["rejected"], after.manifest.left_out["unsure"]) == (2, 1)
    assert (
        after.manifest.hash != before.manifest.hash == open_label_snapshot(tmp_path / "before").manifest.hash
    )


def test_packed_snapshot_has_the_same_hash_and_needs_no_dataset(project, dataset_copy, tmp_path):
    snapshot = create_snapshot(open_project(dataset_copy), tmp_path / "set")
    assert snapshot.manifest.hash == create_snapshot(project, tmp_path / "elsewhere").manifest.hash
    snapshot.copy_images()
    shutil.rmtree(dataset_copy)
    with pytest.raises(UserError, match=r"8 of this run's images are missing.*image_root\.txt"):
        snapshot.check_images()
    packed = open_label_snapshot((tmp_path / "set").rename(tmp_path / "moved"))
    packed.check_images()
    assert Path(packed.get_samples("val")[0].clip[0].path).is_relative_to(tmp_path / "moved")
    assert packed.manifest.hash == snapshot.manifest.hash


def test_changed_or_damaged_snapshot_is_rejected(project, tmp_path):
    valid_snapshot = create_snapshot(project, tmp_path / "good")

    def make_table_rewriter(change):
        return lambda path: duckdb.sql(
            f"COPY (SELECT * EXCLUDE (file_row_number) {change} FROM {valid_snapshot.table}) TO '{path}'"
        )

    def make_manifest_editor(**fields):
        return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    make_table_rewriter("")(shutil.copytree(valid_snapshot.directory, tmp_path / "same") / "labels.parquet")
    assert open_label_snapshot(tmp_path / "same").manifest.hash == valid_snapshot.manifest.hash
    for index, (name, corrupt_file, message) in enumerate(
        [
            (
                "labels.parquet",
                make_table_rewriter("REPLACE (-radial_ground_mps AS radial_ground_mps)"),
                "have changed",
            ),
            ("labels.parquet", make_table_rewriter("REPLACE (id || 'x' AS id)"), "have changed"),
            ("labels.parquet", lambda path: path.write_bytes(path.read_bytes()[:99]), "damaged"),
            ("views.json", Path.unlink, "damaged"),
            ("manifest.json", make_manifest_editor(target="relative"), "have changed"),
            ("manifest.json", make_manifest_editor(format=99), "newer Dopplerlens"),
        ]
    ):
        corrupt_file(shutil.copytree(valid_snapshot.directory, tmp_path / str(index)) / name)
        with pytest.raises(UserError, match=message):
            open_label_snapshot(tmp_path / str(index))


def test_frames_without_images_are_excluded_and_an_empty_split_is_rejected(dataset_copy, tmp_path):
    project = open_project(dataset_copy)
    with pytest.raises(UserError, match="inside the dataset"):
        create_snapshot(project, dataset_copy / "set")
    Path(load_labelled_frame(project, 3).shot.path).unlink()
    manifest = create_snapshot(project, tmp_path / "set").manifest
    assert (manifest.frames, manifest.frames_left_out["no_image"]) == ({"train": 2, "val": 3}, 1)
    for camera_record in load_scene_data(project, 1).camera_records["CAM_FRONT"]:
        Path(camera_record.path).unlink(missing_ok=True)
    with pytest.raises(UserError, match=r"No validation scene.*--val.*--within-scene"):
        create_snapshot(project, tmp_path / "none")
    with pytest.raises(UserError, match="No training scene"):
        create_label_snapshot(
            project, tmp_path / "none", Split(train=(project.dataset.scenes[1].name,)), LabelSettings()
        )
    assert not (tmp_path / "none").exists()


def test_a_within_scene_split_trains_only_before_the_first_held_out_image(project, tmp_path):
    camera_records = [SimpleNamespace(timestamp_us=index) for index in range(10)]
    skip_reasons = {0: "no_earlier_image", 9: "no_image"}
    candidates = [
        ClipCandidate(
            None,
            str(index),
            "CAM",
            tuple(camera_records[max(index - 3, 0) : index + 1]),
            0.0,
            skip_reasons.get(index),
        )
        for index in range(10)
    ]
    assignments = [
        candidate.split_name or candidate.skip_reason for candidate in split_within_scene(candidates, 2)
    ]
    assert assignments == [
        "no_earlier_image",
        *["train"] * 3,
        *["between_parts"] * 3,
        "val",
        "val",
        "no_image",
    ]
    with pytest.raises(UserError, match="Lower --within-scene"):
        create_label_snapshot(project, tmp_path / "none", Split(within_scene=1), LabelSettings())


def test_within_scene_splits_of_a_real_scene_share_no_image(real_nuscenes, tmp_path):
    split = Split(train=("scene-0061",), within_scene=10)
    snapshot = create_label_snapshot(open_project(real_nuscenes), tmp_path / "set", split, LabelSettings())
    train, val = (
        {camera_record.path for sample in snapshot.get_samples(split_name) for camera_record in sample.clip}
        for split_name in ("train", "val")
    )
    assert (snapshot.manifest.frames, train & val) == ({"train": 24, "val": 10}, set())
    card = ModelCard.from_snapshot(snapshot, "test")
    assert card.trained_on == card.calibrated_on and len(card.held_out_frames) == 10


def test_reading_and_scoring_import_no_gui_or_optional_dependencies(project, tmp_path):
    create_snapshot(project, tmp_path / "set")
    code = """
import pathlib, sys
import dopplerlens.core.evaluation.runner
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot
open_label_snapshot(pathlib.Path(sys.argv[1])).check_images()
assert not {"PySide6", "open3d", "nuscenes", "torch", "dopplerlens.core.project"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "set"], check=True)
