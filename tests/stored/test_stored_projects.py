"""Projects written by earlier versions load fully. `make.py` describes the contents of each."""

import json

import numpy as np
import pytest
from support.data import load_labelled_frame
from support.stored_work import (
    assert_export_matches_stored,
    assert_radar4d_reproduces_scores,
    evaluate_on_stored_labels,
)
from support.training import load_run_weights, run_jobs_in_process

from dopplerlens.core import ConsensusFilter, LabelSettings, judge, open_project
from dopplerlens.core.datasets.calibration import ExtrinsicOffset, read_calibrations
from dopplerlens.core.datasets.kradar.discovery import read_linked_directories
from dopplerlens.core.evaluation.scores import read_scene_scores, read_scores
from dopplerlens.core.exports.named_sets import open_set
from dopplerlens.core.failures.cases import find_cases
from dopplerlens.core.failures.causes.annotations import read_annotations
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.records import Slice
from dopplerlens.core.jobs.control import run_in_foreground
from dopplerlens.core.jobs.status import CurveReader
from dopplerlens.core.labels.settings import load_filter
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.radar.imported_proposals import read_centres
from dopplerlens.core.review.audit import (
    estimate_error_rate,
    estimate_remaining_errors,
    load_latest_audit,
    sample_audit,
)
from dopplerlens.core.review.error_signals import compute_error_signals
from dopplerlens.core.review.predictions import build_predictions_query
from dopplerlens.core.review.verdict_exchange import merge_verdicts
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot
from dopplerlens.core.snapshots.radar_snapshot import open_radar_snapshot
from dopplerlens.core.stress.report import read_stress
from dopplerlens.core.utils.database import create_database
from dopplerlens.core.utils.progress import ignore_progress
from dopplerlens.core.verdicts.schema import group_events_by_label
from dopplerlens.training.evaluating import evaluate_model
from dopplerlens.training.radar4d.inference import prune_language_stack
from dopplerlens.training.runs import load_network

parametrize_projects = pytest.mark.parametrize("name", ["first", "second"])


def index_rows_by_note(project):
    scene_data = next(project.dataset.drives(project.scenes()))
    rows = [row for frame in scene_data.frames[1:3] for row in project.reviewed(project.frame(frame.id))]
    return {
        row.active_verdicts[-1].note: row
        for row in rows
        if row.active_verdicts and not row.active_verdicts[-1].audit
    }


@parametrize_projects
def test_all_verdicts_are_active_and_undo_can_be_redone(open_stored_project, name):
    rows = index_rows_by_note(project := open_stored_project(name))
    assert {note: (row.status, row.label.kept) for note, row in rows.items()} == {
        "accepted": ("accepted", True),
        "rejected": ("rejected", False),
        "corrected é 雷达": ("corrected", True),
        "unsure": ("unsure", False),
        "added": ("corrected", True),
        "ego": ("corrected", True),
    }
    added = rows["added"].label
    assert (added.u, added.v, added.radial_ground_mps) == (12, 34, 2.5)
    assert (
        rows["corrected é 雷达"].label.radial_ground_mps == -4.25 and rows["ego"].label.ego_speed_mps == 7.5
    )
    events = project.verdicts.read_events()
    assert [event.reverses for event in events if event.kind == "undo"] == [events[6].uuid]
    assert project.verdicts.undo_batch()[-1] == events[-1]
    project.verdicts.redo_batch()
    assert index_rows_by_note(project) == rows


@parametrize_projects
def test_reviewed_label_export_matches_stored_export(open_stored_project, name, tmp_path):
    assert_export_matches_stored(open_stored_project(name), tmp_path / "now.csv", reviewed_count=6)


def test_audit_of_the_earlier_filter_keeps_its_rate_but_not_for_current_labels(open_stored_project):
    project = open_stored_project("first")

    def accept_sample(audit):
        project.verdicts.record(judge(label, "accept", audit=True) for label in audit.labels)
        return estimate_error_rate(audit, group_events_by_label(project.verdicts.read_events()))

    estimate = accept_sample(load_latest_audit(project))
    assert estimate.error_rate == 0 and estimate.outdated and "draw a new audit" in estimate.text
    assert estimate_remaining_errors(project) is None

    signals = compute_error_signals(project.dataset, project.cache, LabelSettings(), ignore_progress)
    sample_audit(project, signals, 20, 1)
    assert not accept_sample(load_latest_audit(project)).outdated
    assert estimate_remaining_errors(project).count == 0


def test_set_export_contains_or_counts_every_stored_label(open_stored_project, tmp_path):
    project = open_stored_project("second")
    manifest = project.export(tmp_path / "set.csv", label_set="Worst é")
    assert manifest["rows"] + sum(manifest["left_out"].values()) == manifest["set"]["count"] == 10
    assert manifest["rows"] and manifest["left_out"].keys() <= {"ghost", "occluded"}


@parametrize_projects
def test_preset_audit_predictions_and_verdict_export_load(
    open_stored_project, name, stored_dataset, tmp_path
):
    project = open_stored_project(name)
    assert load_filter("wide", project.filters) == ConsensusFilter(sweeps=3, half_width_m=2.5)
    audit, events = load_latest_audit(project), project.verdicts.read_events()
    estimate = estimate_error_rate(audit, group_events_by_label(events))
    assert (audit.seed, audit.settings, len(audit.labels)) == (1, LabelSettings(), 20)
    assert (estimate.judged, estimate.wrong) == (3, 0)
    assert (events[6].label_id, "elsewhere", 9.0) in create_database().execute(
        build_predictions_query(project)
    ).fetchall()
    merge_verdicts(
        other_project := open_project(stored_dataset, tmp_path / "other"), project.folder / "handed-over.json"
    )
    assert other_project.verdicts.read_events() == events[:11]


def test_formats_added_in_second_project_load(open_stored_project):
    project = open_stored_project("second")
    window = project.label_scenes()[0]
    risk = project.reviewed_window(window).answers["risk"]
    assert (risk.status, risk.active_verdicts[0].note) == ("unsure", "scene")
    assert read_calibrations(project.folder).overrides == {
        "tilted": {"CAM_FRONT": {window.scene.name: ExtrinsicOffset(pitch_deg=1.5)}}
    }
    np.testing.assert_equal(
        read_centres(project.folder, "detector").get_centres(window.frame), [[20, -1.5, np.nan, 0.75]]
    )
    assert [directory.name for directory in read_linked_directories(project.folder / "k-radar")] == ["kradar"]
    worst, results = (
        open_set(project.folder, "Worst é"),
        open_results(project, project.folder / "runs" / "evaluated"),
    )
    assert worst.metadata.about == "wrong speeds" and len(worst.read_label_ids()) == worst.metadata.count > 0
    ((case_id, annotation),) = read_annotations(project, results.metadata).items()
    assert case_id in worst.read_label_ids() and (annotation.cause, annotation.note) == (
        "occlusion",
        "behind a van",
    )


@run_jobs_in_process()
def test_model_reproduces_stored_scores_and_resumes_from_checkpoint(open_stored_project):
    runs = (project := open_stored_project("second")).folder / "runs"
    trained_run, expected = runs / "trained", read_scores(runs / "evaluated")
    actual = evaluate_on_stored_labels(project, trained_run, runs / "evaluated")
    assert (actual.snapshot_hash, actual.questions) == (expected.snapshot_hash, expected.questions)
    relabelled = evaluate_model(project, str(trained_run))  # the filter does not affect its box labels
    for metric in ("radial_mae_mps", "ego_speed_mae_mps"):
        assert actual.model[metric] == pytest.approx(expected.model[metric], abs=0.02)
        expected_value = expected.results_by_label_source["boxes"].model[metric]
        assert relabelled.results_by_label_source["boxes"].model[metric] == pytest.approx(
            expected_value, abs=0.02
        )
    assert len(read_stress(runs / "stressed").levels) == 5

    before, recipe = load_run_weights(trained_run), trained_run / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("steps = 4", "steps = 5"))
    assert run_in_foreground(trained_run).state == "finished", (trained_run / "log.txt").read_text()
    assert CurveReader(trained_run).read_curves()["loss"][0] == [4, 5]
    changes = [
        np.abs(actual - before[name]).max()
        for name, actual in load_run_weights(trained_run).items()
        if actual.ndim > 1
    ]
    assert 0 < max(changes) < 0.01  # the update of a single step


def test_radar4d_run_lists_cases_and_reproduces_stored_scores(open_stored_project, tmp_path):
    runs = (project := open_stored_project("third")).folder / "runs"
    run, scores = runs / "radar4d", read_scene_scores(runs / "radar4d")
    (window,) = open_radar_snapshot(run / "windows").scenes["val"][0].windows
    (case,) = find_cases(open_results(project, run), Slice("radial_relative_mps"))
    assert (case.frame, case.truth["sector"], case.proposals.shape) == (window.frame, "left", (64, 5))
    error_mps = case.predicted["radial_relative_mps"] - window.answers["radial_relative_mps"]
    assert abs(error_mps) == pytest.approx(scores.model["radial_mae_mps"], abs=1e-3)
    assert scores.language.windows == 1 and scores.caveats == ["simulated"]

    prune_language_stack(run, tmp_path / "direct")  # its language model is not stored
    expected = read_scene_scores(runs / "radar4d-evaluated")
    assert_radar4d_reproduces_scores(project, "third", tmp_path / "direct", expected)


def test_star_run_lists_cases_and_uses_its_training_prompt_format(open_stored_project, tiny_model):
    run = (project := open_stored_project("third")).folder / "runs" / "star"
    scores, (case,) = read_scores(run), find_cases(open_results(project, run), Slice("mover_radial"))
    error_mps = case.predicted["radial"] - case.truth["radial"]
    assert abs(error_mps) == pytest.approx(scores.model["mover_radial_mae_mps"], abs=1e-3)
    assert scores.caveats == ["simulated", "sample"]
    assert case.frame in {sample.frame for sample in open_label_snapshot(run / "labels").get_samples("val")}

    adapter = json.loads((path := run / "adapter_config.json").read_text())
    path.write_text(json.dumps(adapter | {"base_model_name_or_path": str(tiny_model)}))
    labelled = load_labelled_frame(project, 2)
    question = question_at(labelled.scene_data, labelled.frame.id, labelled.shot, *case.pixel, "ground")
    (answer,) = load_network(str(run), "cpu").answer([question])
    assert len(answer.images) == 3 and "grid" not in answer.exchanges[0].prompt and not answer.untuned
