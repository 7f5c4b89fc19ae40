"""Default projects and runs that release 88f3be8 wrote for custom logs load fully, also after edits."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.log_edits import drop_first_frames, shift_radar_timestamps, write_recording
from support.logs import START_US, write_calibration
from support.stored_work import (
    assert_export_matches_stored,
    assert_radar4d_reproduces_scores,
    evaluate_on_stored_labels,
)

from dopplerlens.core import open_project
from dopplerlens.core.evaluation.model_card import find_card
from dopplerlens.core.evaluation.requests import Request, resolve_training_scenes
from dopplerlens.core.evaluation.runner import evaluate_snapshot
from dopplerlens.core.evaluation.scores import read_scene_scores, read_scores
from dopplerlens.core.evaluation.scoring import score_predictions
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.projects.directory import AmbiguousProjectError
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.questions.records import Answer
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot
from dopplerlens.core.snapshots.radar_snapshot import open_radar_snapshot
from dopplerlens.training.evaluating import evaluate_model
from dopplerlens.training.radar4d.inference import prune_language_stack
from dopplerlens.training.runs import load_network

PROJECT_NAME, LONG_PROJECT_NAME = "log-420a8f37b8125124", "log-83b88a7d5b35dcc3"


@pytest.fixture
def log_directory(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("fourth.tar.xz"), tmp_path)
    monkeypatch.setenv("DOPPLERLENS_HOME", str(tmp_path / "fourth" / "home"))
    return tmp_path / "fourth" / "log"


@pytest.fixture
def project_directory(log_directory):
    return log_directory.parent / "home" / "projects" / PROJECT_NAME


def read_stored_splits(project_directory):
    manifest = json.loads((project_directory / "runs/compact/labels/manifest.json").read_text())
    return {
        scene["name"]: (scene["id"], split)
        for split, scenes in manifest["scenes"].items()
        for scene in scenes
    }


def get_scored_names(project, run):
    card = resolve_training_scenes(find_card(run), project, Request(str(run)), "ground")
    return {scene.name for scene in project.scenes() if scene.id not in card.trained_on}


def record_root(project_directory, root):
    """Make `root` the directory that the release last opened."""
    (project_directory / "cache" / "places.json").write_text(json.dumps({"format": 1, "roots": [str(root)]}))


def apply_all_edits(log):
    shutil.rmtree(log / "rec00")
    write_recording(log / "older", 7, start_us=START_US // 2)
    shift_radar_timestamps(log)
    write_calibration(log / "rec01", radar={"height_m": 0.7})


EDITS = {
    "none": lambda log: None,
    "timestamps": shift_radar_timestamps,
    "older_recording": lambda log: write_recording(log / "older", 7, start_us=START_US // 2),
    "oldest_removed": lambda log: shutil.rmtree(log / "rec00"),
    "everything": apply_all_edits,
    "cache_deleted": lambda log: shutil.rmtree(log.parent / "home" / "projects" / PROJECT_NAME / "cache"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_log_has_its_verdicts_splits_and_training_data(log_directory, project_directory, edit):
    EDITS[edit](log_directory)
    expected = {
        name: value
        for name, value in read_stored_splits(project_directory).items()
        if (log_directory / name).exists()
    }
    unseen_names = {name for name, (_, split) in expected.items() if split == "val"}
    unseen_names |= {path.name for path in log_directory.glob("older")}
    runs = [project_directory / "runs" / name for name in ("compact", "star", "radar4d")]
    other_project = open_project(log_directory, log_directory.parent / "other")
    assert all(get_scored_names(other_project, run) == unseen_names for run in runs)

    project = open_project(log_directory)
    assert project.folder == project_directory
    assert {scene.name: (scene.id, scene.split) for scene in project.scenes()}.items() >= expected.items()
    for name in expected:
        notes = [
            row.active_verdicts[-1].note
            for row in project.reviewed(project.frame(f"{name}/0005"))
            if row.active_verdicts
        ]
        assert name in notes
    assert all(get_scored_names(project, run) == unseen_names for run in runs)


@pytest.mark.parametrize("deleted", [(), ("cache",), ("cache", "runs")])
@pytest.mark.parametrize(
    "renames",
    [{"rec00": "zone", "rec03": "highway"}, {"rec01": "city", "rec02": "rec01"}],
    ids=["new", "reused"],
)
def test_recordings_renamed_before_the_migration_keep_their_verdicts(
    log_directory, project_directory, renames, deleted
):
    expected_splits = read_stored_splits(project_directory)
    for name in deleted:
        shutil.rmtree(project_directory / name)
    for old_name, new_name in renames.items():
        (log_directory / old_name).rename(log_directory / new_name)
    project = open_project(log_directory)
    assert project.folder == project_directory
    assert {scene.name: (scene.id, scene.split) for scene in project.scenes()} == expected_splits
    for old_name, new_name in renames.items():
        labelled = project.frame(f"{old_name}/0005")
        assert f"/{new_name}/" in labelled.shot.path
        assert {row.status for row in project.reviewed(labelled) if row.active_verdicts} - {"stale"}


def test_restoring_a_directory_name_links_verdicts_that_no_label_matches(log_directory):
    write_calibration((log_directory / "rec03").rename(log_directory / "highway"), radar={"height_m": 3.0})
    assert (
        "the recording rec03, which has verdicts"
        in open_project(log_directory).dataset.list_missing_components()[-1]
    )
    (log_directory / "highway").rename(log_directory / "rec03")
    project = open_project(log_directory)
    assert any(row.active_verdicts for row in project.reviewed(project.frame("rec03/0005")))
    assert "rec03" not in str(project.dataset.list_missing_components())


def test_renamed_and_retimed_recordings_without_a_cache_offer_the_project(log_directory, project_directory):
    shutil.rmtree(project_directory / "cache")
    shift_radar_timestamps(log_directory)
    for path in list(log_directory.glob("rec*/")):
        path.rename(path.with_name(f"new_{path.name}"))
    with pytest.raises(AmbiguousProjectError, match=PROJECT_NAME):
        open_project(log_directory)
    assert "/new_rec03/" in open_project(log_directory, project_directory).frame("rec03/0005").shot.path


def test_label_export_matches_stored_export(log_directory, tmp_path):
    assert_export_matches_stored(open_project(log_directory), tmp_path / "now.csv", reviewed_count=6)


@pytest.mark.parametrize("is_moved", [False, True])
def test_one_recordings_directory_finds_the_project_first(log_directory, project_directory, is_moved):
    if not is_moved:
        record_root(project_directory, log_directory)
    project = open_project(log_directory / "rec03")
    assert project.folder == project_directory and project.verdicts.get_active_verdicts(["rec03/0005"])
    assert [scene.name for scene in project.scenes()] == ["rec03"]
    splits = {scene.name: (scene.id, scene.split) for scene in open_project(log_directory).scenes()}
    assert splits == read_stored_splits(project_directory)


def test_a_long_recording_keeps_its_scenes_after_a_correction(log_directory):
    long_log = log_directory.parent / "long"
    expected = [
        (scene.id, scene.split) for scene in open_project(long_log, log_directory.parent / "other").scenes()
    ]
    shift_radar_timestamps(long_log)
    project = open_project(long_log)
    assert project.folder.name == LONG_PROJECT_NAME and project.verdicts.get_active_verdicts(["log/0005"])
    drop_first_frames(long_log, 5)
    scenes = open_project(long_log).scenes()
    assert [(scene.id, scene.split) for scene in scenes] == expected
    assert [scene.frame_count for scene in scenes] == [55, 60]


def test_another_log_with_same_first_sweep_gets_separate_project(log_directory):
    long_log = log_directory.parent / "long"
    record_root(log_directory.parent / "home" / "projects" / LONG_PROJECT_NAME, long_log)
    other_log = write_recording(log_directory.parent / "other", 9, speed_mps=7, start_us=START_US)
    assert open_project(other_log).folder.name == f"{LONG_PROJECT_NAME}-2"
    assert open_project(long_log).folder.name == LONG_PROJECT_NAME


def test_corrected_timestamps_without_a_cache_offer_the_project(log_directory, project_directory):
    shutil.rmtree(project_directory / "cache")
    shift_radar_timestamps(log_directory)
    with pytest.raises(AmbiguousProjectError, match=PROJECT_NAME):
        open_project(log_directory)
    project = open_project(log_directory, project_directory)
    expected = read_stored_splits(project_directory)
    assert {scene.name: (scene.id, scene.split) for scene in project.scenes()} == expected
    assert open_project(log_directory).verdicts.get_active_verdicts(["rec03/0005"])


def test_files_without_velocity_vectors_are_scored_as_before(project_directory, tmp_path):
    run = project_directory / "runs" / "compact"
    assert score_predictions(run) == read_scores(run)
    answer = Answer("vectors", "moving", velocity_x_mps=1.0, velocity_y_mps=0.0)
    model = SimpleNamespace(answer=lambda questions: [answer] * len(questions))
    scores = evaluate_snapshot(model, "vectors", open_label_snapshot(run / "labels"), tmp_path / "scored")
    assert scores.snapshot_hash == read_scores(run).snapshot_hash and "velocity_mae_mps" not in scores.model


def test_runs_open_and_reproduce_stored_scores(log_directory, project_directory, tiny_model, tmp_path):
    project, runs = open_project(log_directory), project_directory / "runs"
    for name in ("compact", "star"):
        assert (
            open_label_snapshot(runs / name / "labels").manifest.hash
            == read_scores(runs / name).snapshot_hash
        )
    assert (
        open_radar_snapshot(runs / "radar4d/windows").manifest.hash
        == find_card(runs / "radar4d").snapshot_hash
    )
    for name in ("compact", "star", "radar4d"):
        assert open_results(project, runs / name).scenes == project.scenes(["val"])

    expected = read_scores(runs / "compact")
    on_stored_labels = evaluate_on_stored_labels(project, runs / "compact", runs / "compact")
    relabelled = evaluate_model(project, str(runs / "compact"))  # the filter does not affect its box labels
    for source, actual in (("radar", on_stored_labels), ("boxes", relabelled)):
        assert (
            actual.results_by_label_source[source].questions
            == expected.results_by_label_source[source].questions
        )
        expected_mps = expected.results_by_label_source[source].model["radial_mae_mps"]
        assert actual.results_by_label_source[source].model["radial_mae_mps"] == pytest.approx(
            expected_mps, abs=0.05
        )

    prune_language_stack(runs / "radar4d", tmp_path / "direct")  # its language model is not stored
    expected = read_scene_scores(runs / "radar4d-evaluated")
    assert_radar4d_reproduces_scores(project, "fourth", tmp_path / "direct", expected)

    adapter = json.loads((path := runs / "star" / "adapter_config.json").read_text())
    path.write_text(json.dumps(adapter | {"base_model_name_or_path": str(tiny_model)}))
    labelled = project.frame("rec00/0011")
    question = question_at(labelled.scene_data, labelled.frame.id, labelled.shot, 80, 45, "ground")
    (answer,) = load_network(str(runs / "star"), "cpu").answer([question])
    assert len(answer.images) == 3 and not answer.untuned


def test_stored_card_excludes_its_simulated_scenes_at_another_duration(open_stored_project, project):
    stored_project = open_stored_project("second")  # 1.5 s of the scenes that last 2 s in `project`
    scored_names = get_scored_names(project, stored_project.folder / "runs" / "trained")
    assert scored_names == {scene.name for scene in stored_project.scenes(["val"])}
