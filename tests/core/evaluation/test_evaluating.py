import shutil

import duckdb
import numpy as np
import pytest
from support.data import load_scene_data
from support.evaluation_runs import list_kept_labels

from dopplerlens.core import LabelSettings, PaperFilter, UserError, judge, open_project
from dopplerlens.core.evaluation.model_card import ModelCard, find_card, save_card
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.evaluation.runner import evaluate_snapshot
from dopplerlens.core.evaluation.scores import read_scores
from dopplerlens.core.evaluation.scoring import score_predictions
from dopplerlens.core.exports.export import write_label_table
from dopplerlens.core.jobs import state_files
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.review.predictions import add_run_predictions, build_predictions_query
from dopplerlens.core.snapshots.pixel_builder import create_label_snapshot
from dopplerlens.core.snapshots.splits import Split
from dopplerlens.core.utils.progress import Cancelled
from dopplerlens.training.evaluating import evaluate_model, prepare_evaluation, run_evaluation

ALL = ("all",)


def create_trained_run(project, run, target="ground"):
    """Save the model card of a run trained on the first scene, and return its label snapshot."""
    split = Split(train=(project.dataset.scenes[0].name,))
    snapshot = create_label_snapshot(project, run / "labels", split, LabelSettings(), target)
    save_card(run, ModelCard.from_snapshot(snapshot, "test"))
    return snapshot


def read_queue_predictions(project):
    return dict(duckdb.sql(f"SELECT id, model_mps FROM ({build_predictions_query(project)})").fetchall())


def test_a_training_run_is_scored_without_its_project(project, oracle, tmp_path):
    run = tmp_path / "it's a [run]"
    model = oracle()
    snapshot = create_trained_run(project, run)
    shutil.rmtree(project.folder)
    scores = evaluate_snapshot(model, "mine", snapshot, run)
    for result in scores.results_by_label_source.values():
        assert list(result.model.values())[:7] == [1, 1, 1, 1, 2, 0, 1]
    assert {label.scene for label in model.recorded_requests} == {project.dataset.scenes[1].name}
    assert (
        len(model.recorded_requests)
        == len(set(model.recorded_requests))
        == sum(result.questions for result in scores.results_by_label_source.values())
    )
    errors = [
        abs(sample.ego_speed_mps - snapshot.manifest.mean_ego_speed_mps)
        for sample in snapshot.get_samples("val")
    ]
    assert scores.baselines["static"]["ego_speed_mae_mps"] == pytest.approx(np.mean(errors), abs=1e-4)
    assert (scores.frames, scores.caveats) == (3, ["simulated", "calibrated_here"])
    shutil.rmtree(run / "labels")
    assert score_predictions(run) == scores
    assert sorted(path.name for path in run.iterdir()) == ["model.json", "predictions.parquet", "scores.json"]


def test_a_stopped_evaluation_resumes_unless_the_weights_have_changed(project, oracle, tmp_path):
    snapshot = create_trained_run(project, tmp_path / "run")
    model = oracle()
    expected = evaluate_snapshot(model, "m", snapshot, tmp_path / "run")
    count = len(model.recorded_requests)

    def cancel_evaluation(stage, fraction):
        if fraction > 0.3:
            raise Cancelled

    for weights, repeats in (("", False), ("later", True)):
        model.recorded_requests.clear()
        with pytest.raises(Cancelled):
            evaluate_snapshot(model, "m", snapshot, tmp_path / "run", cancel_evaluation)
        (journal,) = (tmp_path / "run").glob("answers-*")
        journal.write_bytes(journal.read_bytes() + b'{"replies":[{"id":"cut sh')
        assert evaluate_snapshot(model, "m", snapshot, tmp_path / "run", weights_version=weights) == expected
        assert (
            len(set(model.recorded_requests)) == count and (len(model.recorded_requests) > count) == repeats
        )


def test_a_sample_is_seeded_and_marked(project, oracle):
    model = oracle(untuned=True, ego_speed_mps=np.float32("nan"))
    scores, _ = (
        evaluate_model(project, Request(name, ALL, max_questions=9), answerer=model) for name in "ab"
    )
    assert model.recorded_requests[:9] == model.recorded_requests[9:]
    assert scores.frames == len({label.frame for label in model.recorded_requests})
    assert scores.caveats == ["simulated", "untuned", "sample"]
    assert scores.model["unparsed"] > 0 and scores.model_minus_static["ego_speed_mae_mps"] == 0


def test_training_scenes_are_left_out_by_identity_and_the_card_sets_the_target(
    project, oracle, dataset_copy, tmp_path
):
    run = tmp_path / "run"
    (first, second) = project.dataset.scenes
    create_trained_run(project, run, "relative")
    table = next(dataset_copy.glob("v1.0-*/scene.json"))
    table.write_text(table.read_text().replace(first.name, "z-renamed"))
    scores = evaluate_model(open_project(dataset_copy), Request(str(run), ALL), answerer=(model := oracle()))
    assert {label.scene for label in model.recorded_requests} == {second.name}
    assert (scores.name, scores.target, scores.model["radial_mae_mps"]) == ("run", "relative", 1)
    assert scores.left_out == {"scenes_trained_on": 1, "frames_no_earlier_image": 1}
    with pytest.raises(UserError, match="is not a directory"):
        prepare_evaluation(project, Request(str(run / "absent")))
    with pytest.raises(UserError, match="trained on every scene"):
        prepare_evaluation(project, Request(str(run), (first.name,)))
    with pytest.raises(UserError, match="trained for --target relative"):
        prepare_evaluation(project, Request(str(run), target="ground"))


def test_within_scene_model_is_scored_on_held_out_frames_and_not_queued(project, oracle, tmp_path):
    scene_data = load_scene_data(project)
    model = oracle()
    save_card(
        tmp_path / "run",
        ModelCard(kind="x", trained_on=(scene_data.scene.id,), held_out_frames=(scene_data.frames[3].id,)),
    )
    assert find_card(tmp_path / "run").kind == "x" and find_card("some/hub-name") is None
    scores = evaluate_model(project, str(tmp_path / "run"), answerer=model)
    assert {label.frame for label in model.recorded_requests} == {scene_data.frames[3].id}
    assert (scores.caveats, scores.left_out) == (["simulated", "within_scene"], {"frames_trained_on": 3})
    assert read_queue_predictions(project) == {}


def test_the_radar_is_scored_against_boxes_and_needs_no_images(dataset_copy):
    for image in dataset_copy.glob("*/CAM_FRONT/*"):
        image.unlink()
    project = open_project(dataset_copy)
    run = prepare_evaluation(project, Request("Radar"))
    state_files.set_flag(run, "stop")
    run_evaluation(run, Reporter(run))
    assert state_files.has_flag(run, "stopped-early") and not (run / "scores.json").exists()
    (state_files.get_state_directory(run) / "stop").unlink()
    run_evaluation(run, Reporter(run))
    scores = read_scores(run)
    assert (list(scores.results_by_label_source), scores.frames, scores.caveats) == (
        ["boxes"],
        4,
        ["simulated"],
    )
    assert (
        scores.model == scores.results_by_label_source["boxes"].model
        and scores.model["ego_speed_mae_mps"] == 0
    )
    assert scores.model["mover_velocity_mae_mps"] < scores.baselines["static"]["mover_velocity_mae_mps"]
    with pytest.raises(UserError, match="No frame to score has its image"):
        prepare_evaluation(project, Request("some/model"))
    with pytest.raises(UserError, match="inside the dataset"):
        prepare_evaluation(project, Request("radar"), dataset_copy / "run")
    assert len(list((project.folder / "runs").iterdir())) == 1


@pytest.mark.parametrize("target", ["ground", "relative"])
def test_out_of_fold_predictions_update_the_queue_without_verdicts(project, oracle, tmp_path, target):
    snapshot = create_trained_run(project, tmp_path / "run", target)
    model = oracle(error_mps=9.0)
    evaluate_snapshot(model, "mine", snapshot, tmp_path / "run")
    expected = {
        label.id: label.radial_ground_mps + 9 for label in model.recorded_requests if label.source == "radar"
    }
    assert add_run_predictions(project.folder, tmp_path / "run") == len(expected)
    assert read_queue_predictions(project) == pytest.approx(expected, abs=1e-3)
    assert project.verdicts.read_events() == []
    assert (
        add_run_predictions(tmp_path / "absent", tmp_path / "run") == 0 and not (tmp_path / "absent").exists()
    )


def test_only_a_tuned_model_with_known_training_scenes_updates_the_queue(project, oracle):
    evaluate_model(project, Request("untuned", trained_on=("none",)), answerer=oracle(untuned=True))
    assert "training_unknown" in evaluate_model(project, "external", answerer=oracle()).caveats
    assert read_queue_predictions(project) == {}
    evaluate_model(project, Request("known", trained_on=("train",)), answerer=oracle())
    assert read_queue_predictions(project) and project.verdicts.read_events() == []


def test_static_baseline_matches_the_reference_on_real_scenes(real_nuscenes, tmp_path):
    project = open_project(real_nuscenes)
    settings = LabelSettings(PaperFilter())
    write_label_table(project.label(settings), tmp_path / "labels.csv")
    scores = evaluate_model(
        project, Request("labels", ALL, settings, predictions=str(tmp_path / "labels.csv"))
    )
    static = scores.baselines["static"]
    assert (round(static["accuracy"], 3), round(static["radial_mae_mps"], 2)) == (0.834, 1.01)
    assert (scores.scenes, scores.model["accuracy"], scores.model["radial_mae_mps"]) == (6, 1, 0)


def test_a_corrected_label_is_not_scored_on_the_vector_of_its_track(project, tmp_path):
    def read_vector_ids(name):
        snapshot = create_trained_run(project, tmp_path / name)
        query = f"SELECT id FROM {snapshot.table} WHERE teacher = 'radar' AND velocity_x_mps IS NOT NULL"
        return {label_id for (label_id,) in duckdb.sql(query).fetchall()}

    vector_ids = read_vector_ids("before")
    label = next(label for label in list_kept_labels(project) if label.id in vector_ids)
    project.verdicts.record([judge(label, "correct", speed_mps=label.radial_ground_mps + 5)])
    assert read_vector_ids("after") == vector_ids - {label.id}
