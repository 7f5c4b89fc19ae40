"""A dataset keeps its project, verdicts and splits through the edits that users make."""

import csv
import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.data import edit_table, find_kept_label, read_csv
from support.log_edits import (
    drop_first_frames,
    shift_radar_timestamps,
    write_long_recording,
    write_recording,
    write_recordings,
)
from support.logs import START_US, edit_text, write_calibration
from support.workbooks import write_workbook

from dopplerlens.core import UserError, judge, open_project
from dopplerlens.core.datasets.logs import identity
from dopplerlens.core.labels.records import make_ego_label
from dopplerlens.core.projects.directory import AmbiguousProjectError
from dopplerlens.core.review.verdict_exchange import export_verdicts, merge_verdicts
from dopplerlens.core.snapshots.splits import Split, split_scenes


def reject_label(project, frame_id):
    label = project.frame(frame_id).labels.rows()[0]
    project.verdicts.record([judge(label, "reject")])
    return label


def get_status(project, label):
    return next(
        row.status for row in project.reviewed(project.frame(label.frame)) if row.label.id == label.id
    )


def get_splits(project):
    return {scene.name: (scene.id, scene.split) for scene in project.scenes()}


@pytest.fixture
def log(tmp_path):
    return write_recordings(tmp_path / "log")


def test_corrected_timestamps_keep_the_project_verdicts_and_splits(log, tmp_path):
    label = reject_label(before := open_project(log), "rec00/0002")
    shift_radar_timestamps(log)
    after = open_project(log)
    assert (after.folder, get_splits(after)) == (before.folder, get_splits(before))
    assert open_project(log, before.folder).folder == before.folder
    after.export(tmp_path / "labels.csv")
    exported_ids = {row["id"] for row in read_csv(tmp_path / "labels.csv")}
    assert exported_ids and label.id not in exported_ids


def test_added_recordings_move_no_split_or_fold_and_a_fifth_stays_held_out(log):
    def get_folds(project):
        val_scenes_by_fold = (split_scenes(project, Split(fold=(fold, 3)))[1] for fold in (1, 2, 3))
        return {scene.name: fold for fold, scenes in enumerate(val_scenes_by_fold) for scene in scenes}

    previous = open_project(log)
    for seed in range(5, 11):
        write_recording(log / f"a{seed}", seed, start_us=START_US - seed * 10**9)
        project = open_project(log)
        assert project.folder == previous.folder
        assert get_splits(project).items() > get_splits(previous).items()
        assert get_folds(project).items() > get_folds(previous).items()
        previous = project
    assert len(previous.scenes(["val"])) == 2


def test_a_recordings_own_directory_shares_the_project(log):
    label = reject_label(full_project := open_project(log), "rec03/0002")
    single = open_project(log / "rec03")
    assert single.folder == full_project.folder and get_status(single, label) == "rejected"
    assert get_splits(single) == {"rec03": get_splits(full_project)["rec03"]}


def test_a_reviewed_recording_keeps_its_verdicts_inside_a_larger_log(log):
    label = reject_label(open_project(log / "rec03"), "log/0002")
    assert get_status(open_project(log), label) == "rejected"


def test_a_new_recording_does_not_inherit_the_verdicts_of_its_directory_name(log):
    label = reject_label(open_project(log), "rec01/0002")
    (log / "rec01").rename(log / "highway")
    write_recording(log / "rec01", 7)
    project = open_project(log)
    assert get_status(project, label) == "rejected"
    assert "/highway/" in project.frame(label.frame).shot.path
    assert "/rec01/" in project.frame("rec01+2/0002").shot.path


@pytest.mark.parametrize("same_directory", [False, True])
def test_logs_with_zero_based_clocks_and_one_first_sweep_have_separate_projects(tmp_path, same_directory):
    first_log = write_recording(tmp_path / "first", 0, start_us=0, speed_mps=5)
    first_sweep = (first_log / "radar/0000.csv").read_bytes()
    reject_label(first := open_project(first_log), "log/0002")
    second_log = write_recording(first_log if same_directory else tmp_path / "second", 1, start_us=0)
    (second_log / "radar/0000.csv").write_bytes(first_sweep)
    second = open_project(second_log)
    assert second.folder != first.folder and not second.verdicts.count_events()
    with pytest.raises(UserError, match="another dataset"):
        open_project(second_log, first.folder)


def test_merged_logs_name_both_projects_and_remember_the_choice(log, tmp_path):
    reject_label(first := open_project(log), "rec00/0002")
    reject_label(second := open_project(write_recording(tmp_path / "other" / "x", 9).parent), "x/0002")
    shutil.copytree(tmp_path / "other" / "x", log / "x")
    with pytest.raises(AmbiguousProjectError) as error:
        open_project(log)
    assert all(f"--project {project.folder} (1 verdict," in str(error.value) for project in (first, second))
    assert len(list(first.folder.parent.iterdir())) == 2
    open_project(log, second.folder)
    assert open_project(log).folder == second.folder


def test_the_verdicts_of_the_project_that_is_not_chosen_merge_as_the_error_says(tmp_path):
    """Each recording was reviewed in its own directory, so both have the name `log` in their frame ids."""
    log = write_recordings(tmp_path / "log", 2)
    first_label = reject_label(first := open_project(log / "rec00"), "log/0002")
    reject_label(second := open_project(log / "rec01"), "log/0001")
    with pytest.raises(AmbiguousProjectError, match=r"review export .* --project OTHER .*review merge"):
        open_project(log)
    export_verdicts(open_project(log, second.folder), exchange_path := tmp_path / "other.json")
    with pytest.raises(UserError, match="recording 'log', whose sweeps this log lacks"):
        merge_verdicts(open_project(log / "rec00", first.folder), exchange_path)
    assert merge_verdicts(open_project(log, first.folder), exchange_path).added == 1
    project = open_project(log)
    assert get_status(project, first_label) == "rejected"
    assert get_status(project, project.frame("rec01/0001").labels.rows()[0]) == "rejected"


def test_a_copy_with_a_recording_of_another_reviewed_log_is_ambiguous(log, tmp_path):
    reject_label(first := open_project(log), "rec00/0002")
    other_log = write_recording(tmp_path / "other" / "x", 8).parent
    write_recording(other_log / "y", 9)
    reject_label(second := open_project(other_log), "x/0002")
    shutil.copytree(other_log / "x", shutil.copytree(log, tmp_path / "copy") / "x")
    with pytest.raises(AmbiguousProjectError) as error:
        open_project(tmp_path / "copy")
    assert set(error.value.candidates) == {first.folder, second.folder}


@pytest.mark.parametrize("edit", [shift_radar_timestamps, lambda copy: drop_first_frames(copy, 1)])
def test_an_edited_copy_of_a_recording_is_refused(log, edit):
    edit(shutil.copytree(log / "rec01", log / "rec01_fixed"))
    with pytest.raises(UserError, match="rec01_fixed has the same sweeps as rec01"):
        open_project(log)


def test_a_renamed_recording_keeps_its_verdicts_when_its_radar_files_are_rewritten(log):
    label = reject_label(before := open_project(log), "rec01/0002")
    for path in (log / "rec01").rename(log / "highway").glob("radar/*.csv"):
        edit_text(path, lambda text: text.replace(",", ";"))
    after = open_project(log)
    assert get_splits(after) == get_splits(before) and get_status(after, label) == "rejected"


def test_tables_saved_as_workbooks_keep_the_project_and_the_labels(tmp_path):
    log = write_recording(tmp_path / "log", 0, tracks=True)
    label = reject_label(before := open_project(log), "log/0002")
    expected_rows = before.frame(label.frame).labels.rows()
    for path in list(log.glob("*.csv")):
        header, *rows = csv.reader(path.read_text().splitlines())
        rows = [[cell if cell[0].isalpha() else float(cell) for cell in row] for row in rows]
        write_workbook(path.with_suffix(".xlsx"), Sheet1=[header, *rows])
        path.unlink()
    after = open_project(log)
    labelled = after.frame(label.frame)
    assert labelled.labels.rows() == expected_rows and get_status(after, label) == "rejected"
    assert labelled.frame.boxes and not labelled.scene_data.poses_estimated


def test_a_log_that_shares_one_recording_is_ambiguous_and_can_start_empty(log, tmp_path):
    reject_label(first := open_project(log), "rec00/0002")
    other_log = write_recording(tmp_path / "other" / "x", 9).parent
    shutil.copytree(log / "rec00", other_log / "rec00")
    with pytest.raises(AmbiguousProjectError) as error:
        open_project(other_log)
    assert list(error.value.candidates) == [first.folder]
    open_project(other_log, error.value.new_directory)
    assert open_project(other_log).folder == error.value.new_directory
    assert open_project(log).folder == first.folder


def test_rewritten_radar_files_are_ambiguous_and_keep_their_verdicts_once_chosen(log):
    label = reject_label(before := open_project(log), "rec00/0002")
    for path in log.glob("*/radar/*.csv"):
        edit_text(path, lambda text: text.replace(",", ";"))
    with pytest.raises(AmbiguousProjectError, match=before.folder.name):
        open_project(log)
    after = open_project(log, before.folder)
    assert get_splits(after) == get_splits(before) and get_status(after, label) == "rejected"


def test_a_damaged_project_is_reported_for_its_own_log_only(log, tmp_path):
    (open_project(log).folder / "recordings.json").write_text("{")
    assert open_project(write_recording(tmp_path / "other", 9)).scenes()
    with pytest.raises(UserError, match=r"recordings\.json.*Restore it"):
        open_project(log)


def test_an_unchanged_log_opens_without_reading_a_radar_file(log):
    expected_splits = get_splits(open_project(log))
    with patch.object(identity, "_compute_entry", side_effect=AssertionError):
        assert get_splits(open_project(log)) == expected_splits


def test_frames_stay_in_their_scene_when_a_long_recording_is_trimmed_or_extended(tmp_path):
    def get_scene_by_frame(project):
        scene_data_iterator = project.dataset.drives(project.scenes())
        return {
            frame.id: (scene_data.scene.id, scene_data.scene.split)
            for scene_data in scene_data_iterator
            for frame in scene_data.frames
        }

    before = get_scene_by_frame(open_project(log := write_long_recording(tmp_path / "log")))
    assert {split for _, split in before.values()} == {"train", "val"}
    write_long_recording(log, seconds=90)
    drop_first_frames(log, 25)
    after = get_scene_by_frame(open_project(log))
    assert len(after) == 155 and len(set(after.values())) == 3
    assert all(after[frame] == before[frame] for frame in after.keys() & before.keys())


def test_nuscenes_keeps_its_project_and_splits_when_the_first_scene_is_removed(dataset_copy):
    before = open_project(dataset_copy)
    before.verdicts.record([judge(label := find_kept_label(before, scene=1), "reject")])
    scene_table_text = (dataset_copy / "v1.0-mini" / "scene.json").read_text()
    for kept_index in (1, 0):
        (dataset_copy / "v1.0-mini" / "scene.json").write_text(
            json.dumps([json.loads(scene_table_text)[kept_index]])
        )
        after = open_project(dataset_copy)
        assert after.folder == before.folder and get_splits(after).items() < get_splits(before).items()
    assert label.id in after.verdicts.get_active_verdicts()


def test_nuscenes_without_a_registry_or_a_cache_is_matched_by_its_verdicts(dataset_copy):
    before = open_project(dataset_copy)
    before.verdicts.record([judge(label := find_kept_label(before, scene=1), "reject")])
    (before.folder / "recordings.json").unlink()
    shutil.rmtree(before.cache)
    shutil.rmtree(before.folder.parents[1] / "datasets")
    edit_table(dataset_copy, "scene", lambda rows: [row for row in rows if row["name"] == label.scene])
    after = open_project(dataset_copy)
    assert after.folder == before.folder and get_status(after, label) == "rejected"


def test_converted_datasets_with_equal_tokens_have_separate_projects(dataset_copy, tmp_path):
    other = shutil.copytree(dataset_copy, tmp_path / "other")
    for path in other.glob("samples/RADAR_FRONT/*.pcd"):
        path.write_bytes(path.read_bytes() + b"\n")
    retimed = shutil.copytree(dataset_copy, tmp_path / "retimed")
    edit_table(
        retimed, "sample_data", lambda rows: [row | {"timestamp": row["timestamp"] + 5} for row in rows]
    )
    assert open_project(dataset_copy).folder == open_project(retimed).folder != open_project(other).folder


def test_simulated_kradar_keeps_its_splits_when_a_sequence_is_removed(simulated_kradar, tmp_path):
    before = open_project(simulated_kradar)
    (val,) = before.scenes(["val"])
    (train,) = before.scenes(["train"])
    ignore_filter = shutil.ignore_patterns(train.name, "*.png")
    after = open_project(shutil.copytree(simulated_kradar, tmp_path / "part", ignore=ignore_filter))
    assert after.folder == before.folder and get_splits(after) == {val.name: (val.id, "val")}


class EditedLog:
    """Applies edits to a log, and tracks the verdict and the split that each recording must keep."""

    def __init__(self, directory):
        self.directory = directory
        self.root = write_recordings(directory / "log", 3, frames=3)
        self.directories = {seed: f"rec{seed:02d}" for seed in range(3)}
        self.expected = {}
        self.edit_count = 0

    def apply_edit(self, edit, choice):
        self.edit_count += 1
        seed = sorted(self.directories)[choice % len(self.directories)]
        recording = self.root / self.directories[seed]
        new_name = f"{'az'[choice % 2]}{self.edit_count}"
        # One reviewed recording must remain, or the log is another log.
        is_removable = bool(self.directories.keys() & self.expected.keys() - {seed})
        if edit == "add":
            write_recording(
                self.root / new_name, 2 + self.edit_count, 3, start_us=[0, START_US // 2][choice % 2]
            )
            self.directories[2 + self.edit_count] = new_name
        elif edit == "remove" and is_removable:
            shutil.rmtree(recording)
            del self.directories[seed]
        elif edit == "rename":
            recording.rename(self.root / new_name)
            self.directories[seed] = new_name
        elif edit == "move":
            self.root = self.root.rename(self.directory / new_name)
        elif edit == "retime":
            shift_radar_timestamps([recording, self.root][choice % 2], 2_000)
        elif edit == "calibrate":
            write_calibration(recording, radar={"height_m": 0.5 + choice / 10})
        elif edit == "clear_cache":
            for cache in list((self.directory / "home").rglob("cache")):
                shutil.rmtree(cache)
        elif edit == "open":
            self.check_and_review()

    def check_and_review(self):
        project = open_project(self.root)
        seeds = {name: seed for seed, name in self.directories.items()}
        for scene_data in project.dataset.drives(project.scenes()):
            frame = scene_data.frames[1]
            scene = scene_data.scene
            seed = seeds[Path(frame.radar_records["radar"].path).parts[-3]]
            if seed not in self.expected:
                (verdict,) = project.verdicts.record([judge(make_ego_label(frame), "reject")])
                self.expected[seed] = (verdict.label_id, scene.id, scene.split)
            (label_id,) = project.verdicts.get_active_verdicts([frame.id])
            assert (label_id, scene.id, scene.split) == self.expected[seed]


EDITS = ("add", "remove", "rename", "move", "retime", "calibrate", "clear_cache", "open")


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(EDITS), st.integers(0, 5)), min_size=4, max_size=10))
def test_no_sequence_of_edits_loses_a_verdict_or_moves_a_split(edits):
    with TemporaryDirectory() as directory, patch.dict(os.environ, DOPPLERLENS_HOME=f"{directory}/home"):
        log = EditedLog(Path(directory))
        for edit, choice in [("open", 0), *edits, ("open", 0)]:
            log.apply_edit(edit, choice)
        assert len(list(Path(directory, "home", "projects").iterdir())) == 1
