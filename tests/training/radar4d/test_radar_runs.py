import json
import shutil
from types import SimpleNamespace

import duckdb
import numpy as np
import pytest
from msgspec import structs
from support.radar4d import prepare_tiny_radar4d, run_to_completion
from support.training import load_run_weights, run_jobs_in_process
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import UserError, open_project
from dopplerlens.core.evaluation.ablation_report import read_audit
from dopplerlens.core.evaluation.model_card import find_card
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.evaluation.scores import read_scene_scores
from dopplerlens.core.jobs import state_files
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.review.scene_verdicts import judge_answer
from dopplerlens.core.snapshots.radar_builder import load_nearest_window
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS, open_radar_snapshot
from dopplerlens.core.snapshots.splits import Split
from dopplerlens.training.evaluating import evaluate_model
from dopplerlens.training.radar4d import preparation
from dopplerlens.training.radar4d.kind import build_window_preview
from dopplerlens.training.radar4d.language import Backbone
from dopplerlens.training.radar4d.preparation import AuditPlan
from dopplerlens.training.recipes import load_recipe
from dopplerlens.training.runs import load_network
from dopplerlens.training.starting import run_training
from dopplerlens.training.weights import read_tensors, save_tensors


@pytest.fixture
def radar_project(simulated_kradar):
    return open_project(simulated_kradar)


def load_window_sweeps(run):
    (scene,) = open_radar_snapshot(run / WINDOWS).scenes["val"]
    return [[scene.load_sweep(index) for index in window.sweeps] for window in scene.windows]


def run_with_stops(run, monkeypatch, stops=()):
    """Run the job in this process, stopping at the stop checks numbered in `stops`.

    Return the number of starts needed to finish.
    """
    check_numbers = iter(range(1, 10**6))
    monkeypatch.setattr(Reporter, "is_stop_requested", lambda _: next(check_numbers) in stops)
    for start_count in range(1, len(stops) + 2):
        (state_files.get_state_directory(run) / "stopped-early").unlink(missing_ok=True)
        run_training(run, Reporter(run))
        if not state_files.has_flag(run, "stopped-early"):
            return start_count
    raise AssertionError("it never finished")


def test_stepping_encodes_one_sweep_and_matches_saved_predictions(radar4d_run):
    model = load_network(str(radar4d_run), "cpu")
    encoded = []
    predict_proposals = model.detector.predict_proposals
    model.detector.predict_proposals = lambda points: encoded.append(len(points)) or predict_proposals(points)
    predictions = [model.predict_scene(sweeps, 3.865182) for sweeps in load_window_sweeps(radar4d_run)]
    assert encoded == [10, 1, 1, 1] and set(predictions[0].answers) == {"direct", "language", "rules"}
    query = "SELECT direct_sector, direct_radial_relative_mps FROM read_parquet(?) ORDER BY frame"
    expected = duckdb.execute(query, [str(radar4d_run / "predictions.parquet")]).fetchall()
    actual = [
        (
            prediction.answers["direct"]["sector"],
            pytest.approx(prediction.answers["direct"]["radial_relative_mps"], abs=0.02),
        )
        for prediction in predictions
    ]
    assert expected == actual
    assert (
        len(model.predict_scene(load_window_sweeps(radar4d_run)[0][:1], None, language=False).weights) == 64
    )


def test_preview_matches_snapshot_window_and_applies_verdicts(radar4d_run, radar_project):
    (scene,) = open_radar_snapshot(radar4d_run / WINDOWS).scenes["val"]
    recipe = preparation.read_radar_recipe(radar4d_run)
    window = scene.windows[0]
    too_early = scene.index.frames[0].frame
    sweeps, nearest = load_nearest_window(radar_project, too_early, recipe.points)
    assert (nearest.frame, nearest.targets, nearest.answers) == (window.frame, window.targets, window.answers)
    for sweep, index in zip(sweeps, window.sweeps, strict=True):
        np.testing.assert_equal(sweep, scene.load_sweep(index))

    (labelled,) = [candidate for candidate in radar_project.label_scenes() if candidate.frame == window.frame]
    radar_project.verdicts.record([judge_answer(radar_project.reviewed_window(labelled), "sector", "unsure")])
    aligned, deranged, without_language = (
        build_window_preview(structs.replace(recipe, objective=name), radar_project, window.frame)
        for name in ("aligned", "deranged", "none")
    )
    risk = window.answers["risk"]
    assert (
        "sector left out" in aligned.note
        and f"risk {risk}" in aligned.note
        and not without_language.exchanges
    )
    assert len(aligned.exchanges) == 5 and aligned.exchanges[2].reply == f" {risk}"
    assert deranged.exchanges[2].reply == {"low": " medium", "medium": " high", "high": " low"}[risk]
    x_m, y_m = next(point[:2] for point in sweeps[0].points.tolist() if point[0] < 70 and 5 < point[1] < 15)
    assert len(aligned.images) == 10 and aligned.images[0][int(180 - 2.5 * x_m), int(40 - 2.5 * y_m)].all()


def test_a_pruned_model_needs_no_language_model_and_gives_the_same_direct_outputs(
    radar4d_run, radar_project, tmp_path
):
    assert (
        CliRunner().invoke(app, ["prune", str(radar4d_run), "--out", str(tmp_path / "direct")]).exit_code == 0
    )
    assert not any("projector" in name for name in load_run_weights(tmp_path / "direct"))
    sweeps = load_window_sweeps(radar4d_run)[0]
    unpruned, pruned = (
        load_network(str(run), "cpu").predict_scene(sweeps, 3.865182)
        for run in (radar4d_run, tmp_path / "direct")
    )
    assert pruned.answers == {path: unpruned.answers[path] for path in ("direct", "rules")}
    assert (pruned.weights == unpruned.weights).all()
    assert (
        evaluate_model(radar_project, str(tmp_path / "direct")).model == read_scene_scores(radar4d_run).model
    )


@run_jobs_in_process()
def test_eval_excludes_training_scene_and_accepts_another_radar(radar4d_run, simulated_kradar, project):
    result = CliRunner().invoke(
        app, ["eval", str(simulated_kradar), "--model", str(radar4d_run), "--split", "all", "--json"]
    )
    scores = json.loads(result.stdout)
    assert scores["left_out"] == {"scenes_trained_on": 1} and "simulated" in scores["marks"]
    assert {"core_balanced_accuracy", "radial_mae_mps", "proposal_recall"} <= scores["model"].keys()
    assert {"rules", "static", "lattice", "random"} <= scores["baselines"].keys()
    assert evaluate_model(project, Request(str(radar4d_run), ("all",))).scenes == 2


def test_a_job_stopped_in_any_stage_resumes_to_the_same_weights(
    radar_project, tiny_llama, tmp_path, monkeypatch
):
    runs = [
        prepare_tiny_radar4d(radar_project, tmp_path / name, tiny_llama, selection=3)
        for name in ("whole", "stopped")
    ]
    # Stopping triggers validation, so checkpoint every step to give both runs the same candidates.
    for run in runs:
        (run / "recipe.toml").write_text((run / "recipe.toml").read_text().replace("every = 2", "every = 1"))
    loads = []
    load = Backbone.__init__
    monkeypatch.setattr(Backbone, "__init__", lambda *args: loads.append(load(*args)))
    assert run_with_stops(runs[0], monkeypatch) == 1 and len(loads) == 1  # language model loads
    assert run_with_stops(runs[1], monkeypatch, (2, 5, 11)) == 4
    uninterrupted, stopped = map(load_run_weights, runs)
    assert all((uninterrupted[name] == stopped[name]).all() for name in uninterrupted)
    assert "development_validation" in read_scene_scores(runs[1]).caveats

    # A job killed after training, before it records completion, still uses the selected weights.
    selected, metadata = read_tensors(path := runs[0] / "selected.safetensors", "")
    save_tensors(path, {name: 0 * weight for name, weight in selected.items()}, metadata)
    run_with_stops(runs[0], monkeypatch)
    assert not any(weight.any() for weight in load_run_weights(runs[0]).values())


def test_two_processes_train_both_stages(radar_project, tiny_llama, tmp_path):
    run = run_to_completion(
        prepare_tiny_radar4d(radar_project, tmp_path / "run", tiny_llama, processes=2, objective="none")
    )
    assert (run / "log.txt").read_text().count("on 2 × cpu") == 2 and read_scene_scores(run).language is None


def test_an_audit_resumes_and_compares_every_variant_and_control(
    radar4d_run, radar_project, tiny_llama, tmp_path, monkeypatch
):
    other_base = shutil.copytree(tiny_llama, tmp_path / "other")
    plan = AuditPlan((1, 2), ("grid_tokens",), (str(other_base),))
    run = prepare_tiny_radar4d(
        radar_project, tmp_path / "audit", tiny_llama, audit=plan, proposals=radar4d_run, steps=2
    )
    assert run_with_stops(run, monkeypatch, (3, 40)) == 3
    assert len(list(run.glob("trainings/*/*.parquet"))) == 2 * (3 * 6 + 2)
    text = (run / "audit.md").read_text()
    assert (
        read_audit(run).simulated and (run / "audit.png").stat().st_size > 10_000 and find_card(run) is None
    )
    assert all(word in text.lower() for word in ("deranged", "shuffl", "grid", "other"))


def test_test_split_is_excluded_and_proposals_trained_on_held_out_scenes_are_rejected(
    radar4d_run, radar_project, tmp_path, monkeypatch
):
    recipe = load_recipe("radar4d", "paper")
    snapshot_splits = []
    with pytest.raises(UserError, match="trained on"):
        preparation.write_run_inputs(
            radar_project,
            tmp_path,
            Split(val=("train",)),
            structs.replace(recipe, proposals=str(radar4d_run), points=300),
            print,
        )
    with pytest.raises(UserError, match="whole scenes"):
        preparation.write_run_inputs(radar_project, tmp_path, Split(within_scene=3), recipe, print)
    scene = radar_project.dataset.scenes[0]
    scenes = [structs.replace(scene, id=split, name=split, split=split) for split in ("train", "val", "test")]
    project = SimpleNamespace(
        scenes=lambda names=(): [candidate for candidate in scenes if not names or candidate.name in names]
    )
    monkeypatch.setattr(
        preparation, "create_radar_snapshot", lambda _, __, splits, *___: snapshot_splits.append(splits)
    )
    preparation.write_run_inputs(project, tmp_path, Split(val=("val",)), recipe, print)
    assert snapshot_splits == [{"train": scenes[:1], "val": scenes[1:2]}] and recipe.selection == 1024
