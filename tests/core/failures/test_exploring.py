from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec import structs, to_builtins
from support.evaluation_runs import (
    ErrorInjectingModel,
    compute_mover_error,
    create_run_with_errors,
    list_kept_labels,
)

from dopplerlens.core import judge, open_project
from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.evaluation.scores import read_scene_scores, read_scores
from dopplerlens.core.evaluation.tasks import PIXEL_TASKS, TASKS, Columns, Task
from dopplerlens.core.failures import loading, prediction_rows
from dopplerlens.core.failures.cases import CaseList, find_cases
from dopplerlens.core.failures.causes.annotations import (
    Suggestion,
    count_causes,
    get_annotation_id,
    list_suspect_labels,
    match_annotations,
    read_annotations,
    save_annotation,
)
from dopplerlens.core.failures.exploring import get_model_argument, look_at
from dopplerlens.core.failures.loading import find_events, list_scored_runs, open_results
from dopplerlens.core.failures.records import Choice, Slice
from dopplerlens.core.failures.results import CameraFrame, FieldArrays, LabelIdIndex
from dopplerlens.core.failures.slice_scores import SliceScorer, list_slice_caveats
from dopplerlens.core.failures.text import format_score_lines
from dopplerlens.core.review.scene_verdicts import judge_answer
from dopplerlens.core.utils.errors import UserError
from dopplerlens.training.evaluating import evaluate_model

METRICS = {
    "mover_radial": "mover_radial_mae_mps",
    "radial": "radial_mae_mps",
    "motion": "balanced_accuracy",
    "ego_speed": "ego_speed_mae_mps",
}
MOVERS = Slice("mover_radial")


@pytest.fixture
def run(project):
    return create_run_with_errors(project, "first", compute_mover_error)


def get_case_label(project, case):
    return next(label for label in list_kept_labels(project) if label.id == case.id)


@pytest.mark.parametrize(("label_source", "target"), [("radar", "ground"), ("boxes", "relative")])
def test_every_slice_scores_as_eval_does(project, label_source, target):
    run = create_run_with_errors(
        project,
        "partly_answered",
        lambda label: None if label.u < 60 else compute_mover_error(label),
        target=target,
    )
    scorer = SliceScorer(open_results(project, run, label_source))
    saved_scores = read_scores(run).results_by_label_source[label_source]
    slices = [
        ({kind: name}, slice_scores)
        for kind, scores_by_name in saved_scores.slices.items()
        for name, slice_scores in scores_by_name.items()
    ]
    compared_count = 0
    for slice_filter, expected in [({}, saved_scores), *slices]:
        for task, metric in METRICS.items():
            if expected.model[metric] is not None:
                score = scorer.score_slice(Slice(task, **slice_filter))
                assert score.model.value == pytest.approx(expected.model[metric], abs=2e-4)
                assert score.model.interval == pytest.approx(expected.intervals["model"][metric], abs=2e-4)
                assert score.rivals["static"].value == pytest.approx(
                    expected.baselines["static"][metric], abs=2e-4
                )
                compared_count += 1
    assert compared_count > 25


def test_a_scene_model_scores_as_eval_does_and_follows_a_corrected_answer(
    simulated_kradar, radar4d_run, tmp_path
):
    project = open_project(simulated_kradar, tmp_path / "project")
    analysis = look_at(project, Choice(radar4d_run), Slice("risk"))
    saved_scores = read_scene_scores(radar4d_run)
    for score in analysis.grid[0].scores:
        metric = f"{score.task.name}_balanced_accuracy" if score.task.classes else "radial_mae_mps"
        assert score.model.value == pytest.approx(saved_scores.model[metric], abs=2e-4)
        assert score.rivals["rules"].value == pytest.approx(saved_scores.baselines["rules"][metric], abs=2e-4)
    selection = Slice("radial_relative_mps")
    case = find_cases(analysis.results, selection)[0]
    assert case.proposals.shape == (64, 5) and case.is_wrong(selection.task)
    window = next(candidate for candidate in project.label_scenes() if candidate.frame == case.frame)
    corrected_mps = case.truth[selection.task] * 1.01 + 0.1
    project.verdicts.record(
        [judge_answer(project.reviewed_window(window), selection.task, "correct", corrected_mps)]
    )
    after = look_at(project, analysis.choice, selection, previous=analysis)
    assert after.results.corrected_count == 1 and after.detail.score.uncorrected_value == pytest.approx(
        saved_scores.model["radial_mae_mps"], abs=2e-4
    )
    assert "radial_relative_mps" not in open_results(project, radar4d_run, "language").fields


def test_cases_are_sorted_by_error_and_cover_every_failure_once(project, run):
    results = open_results(project, run)
    cases = find_cases(results, Slice("radial"))
    errors = [abs(case.predicted["radial"] - case.truth["radial"]) for case in cases]
    assert errors == sorted(errors, reverse=True) and min(errors) > 2
    assert sum(case.question_count for case in cases) == read_scores(run).movers > len(cases)
    label = get_case_label(project, cases[0])
    assert cases[0].pixel == pytest.approx((label.u, label.v), abs=1e-3)
    assert project.dataset.find_frame(label.frame) == (cases[0].scene, cases[0].frame_index)


def test_consecutive_failures_of_one_object_form_one_event(project, run):
    # An approaching car, then a car far to its side, a receding car at its pixel, and itself after a gap.
    time_s = np.concatenate([np.arange(40) / 10, [0, 0, 9]])
    u = np.concatenate([np.linspace(800, 500, 40), [1500, 800, 500]])
    truth = np.array([-5.0] * 41 + [5, -5])
    results = replace(
        open_results(project, run),
        camera_frames=[
            CameraFrame(0, str(index), index, timestamp_s, "camera", 1600)
            for index, timestamp_s in enumerate(time_s)
        ],
        camera_frame_indices=np.arange(43),
        uv=np.stack([u, u]),
        range_m=np.concatenate([np.linspace(40, 15, 40), [40, 40, 15]]),
        speed_mps=abs(truth),
        track_numbers=np.zeros(43, int),
        fields={"radial": FieldArrays(truth, 0 * truth, {"static": 0 * truth}, False)},
    )
    events = find_events(results, "radial")
    assert len(set(events[:40])) == 1 and len(set(events[39:])) == 4


def test_every_bar_cell_and_point_selects_exactly_its_questions(project, run):
    analysis = look_at(project, Choice(run), Slice("motion"))
    results = analysis.results
    classes = analysis.detail.score.task.classes
    assert analysis.detail.confusion[1].tolist() == [read_scores(run).movers, 0, 0]
    for (truth, predicted), count in np.ndenumerate(analysis.detail.confusion[:, :2]):
        assert (
            len(find_cases(results, Slice("motion", truth=classes[truth], predicted=classes[predicted])).rows)
            == count
        )
    detail = look_at(project, analysis.choice, Slice("radial"), previous=analysis).detail
    for band in detail.bands["range"].values():
        assert len(find_cases(results, band.data_slice).rows) == band.wrong_count
    (calibration_bin,) = detail.calibration
    assert (calibration_bin.name, calibration_bin.observed) == (
        "2–4",
        pytest.approx(1 - detail.score.wrong_count / calibration_bin.question_count),
    )
    assert (
        len(find_cases(results, Slice("radial", uncertainty_bin=calibration_bin.bin_index)).rows)
        == detail.score.wrong_count
    )
    point = tuple(detail.points_mps[:, 0].tolist())
    near_cases = find_cases(results, Slice("radial", near_mps=point))
    assert near_cases and all(abs(case.predicted["radial"] - point[1]) <= 0.501 for case in near_cases)


@pytest.mark.parametrize("target", ["ground", "relative"])
def test_a_correction_changes_the_score_as_a_new_evaluation_would(project, target):
    analysis = look_at(
        project, Choice(create_run_with_errors(project, "first", compute_mover_error, target=target)), MOVERS
    )
    label = get_case_label(project, analysis.cases[0])
    original_value = analysis.detail.score.model.value
    project.verdicts.record([judge(label, "correct", speed_mps=label.radial_ground_mps + 2, motion="moving")])
    after = look_at(project, analysis.choice, MOVERS, previous=analysis)
    new_scores = evaluate_model(
        project,
        Request("again", ("all",), target=target),
        answerer=ErrorInjectingModel(project, compute_mover_error),
    )
    assert after.detail.score.model.value == pytest.approx(new_scores.model["mover_radial_mae_mps"], abs=2e-4)
    assert after.detail.score.uncorrected_value == original_value > after.detail.score.model.value
    assert after.cases[0].id == label.id and not after.cases[0].is_wrong("radial")
    project.verdicts.undo_batch()
    undone = look_at(project, analysis.choice, MOVERS, previous=after).detail.score
    assert (undone.model.value, undone.uncorrected_value) == (original_value, None)


def test_a_rejected_label_still_counts_and_a_verdict_on_another_pixel_is_not_used(project, run):
    analysis = look_at(project, Choice(run), MOVERS)
    first, second = (get_case_label(project, case) for case in list(analysis.cases)[:2])
    moved = structs.replace(second, u=second.u + 3)
    project.verdicts.record([judge(first, "reject"), judge(moved, "correct", speed_mps=30)])
    after = look_at(project, Choice(run), MOVERS)
    assert after.detail.score == analysis.detail.score and (
        after.results.disputed_count,
        after.results.corrected_count,
    ) == (
        1,
        0,
    )


def test_two_runs_are_compared_on_the_questions_that_they_share(project, run):
    scene = project.dataset.scenes[0].name
    other = create_run_with_errors(project, "second", lambda label: 3.0 * (label.u < 160), split=(scene,))
    assert list_scored_runs(project) == [other.resolve(), run.resolve()]
    analysis = look_at(project, Choice(run, other), Slice("radial"))
    score = analysis.detail.score
    assert score.question_count == read_scores(other).questions < read_scores(run).questions
    assert score.rivals["other"].value == pytest.approx(read_scores(other).model["radial_mae_mps"], abs=2e-4)
    assert analysis.grid[0].scene_count == 1 and "One scene" in analysis.detail.caveats[-1]
    for change, is_left in {"fixed": True, "broken": False}.items():
        cases = find_cases(analysis.results, Slice("radial", change=change))
        assert len(cases.rows) == analysis.detail.changes[change] > 0
        for case in cases:
            assert (
                (case.pixel[0] < 160)
                == is_left
                == case.is_wrong("radial", case.other_predicted)
                != case.is_wrong("radial")
            )


def test_a_run_is_read_once_to_compare_it_with_the_radar(project, run, tmp_path, monkeypatch):
    evaluate_model(project, Request("radar", ("all",)), tmp_path / "radar")
    monkeypatch.setattr(loading, "read_pixel_rows", read := Mock(wraps=loading.read_pixel_rows))
    for runs in [(run, tmp_path / "radar"), (tmp_path / "radar", run)]:
        assert look_at(project, Choice(*runs), MOVERS).results.view == "boxes"
    assert read.call_count == 4


def test_a_vector_task_is_left_out_and_changes_no_other_score(project, run, monkeypatch):
    expected_grid = look_at(project, Choice(run), MOVERS).grid
    columns = Columns(
        "[true_radial_mps, 0]", "[radial_ground_mps, 0]", error="list_distance({prediction}, {truth})"
    )
    vector_task = Task("vector", "Vector", "vector", (), columns=columns)
    monkeypatch.setattr(prediction_rows, "PIXEL_TASKS", (*PIXEL_TASKS, vector_task))
    monkeypatch.setitem(TASKS, "pixel", (*TASKS["pixel"], vector_task))
    analysis = look_at(project, Choice(run), MOVERS)
    assert "vector" not in analysis.results.fields and analysis.grid == expected_grid


def test_a_slice_keeps_its_stored_keys():
    data_slice = Slice("motion", predicted="moving", uncertainty_bin=2)
    assert to_builtins(data_slice) == {"task": "motion", "said": "moving", "stated": 2}


def test_per_scene_blocks_change_no_score_or_case(project, run, monkeypatch):
    single_block = look_at(project, Choice(run), Slice("motion", truth="stationary", predicted="stationary"))
    monkeypatch.setattr("dopplerlens.core.failures.results._BLOCK_ROWS", 1)
    multi_block = look_at(project, Choice(run), single_block.data_slice)
    assert (len(list(single_block.results.iter_blocks())), multi_block.grid) == (2, single_block.grid)
    assert multi_block.cases.worst_rows.tolist() == single_block.cases.worst_rows.tolist() != []


def test_ids_are_looked_up_by_component():
    names = ["radar:f:A:R:1", "ego:g::speed", "boxes:f:A:car", "radar:g:A:R:1"]
    ids = LabelIdIndex.from_ids(names)
    others = LabelIdIndex.from_ids(["radar:g:A:R:1", "radar:h:A:R:1", "boxes:f:A:car"])
    assert ids.get_ids(np.arange(4)) == names and ids.match_rows(others).tolist() == [-1, -1, 2, 0]
    assert ids.find_rows([names[2], "boxes:g:A:car", "radar:h:A:R:1", "radar"]) == {names[2]: 2}


def test_verdict_does_not_add_an_unshared_question_to_a_comparison(project, run):
    scene = project.dataset.scenes[0].name
    choice = Choice(run, create_run_with_errors(project, "second", compute_mover_error, split=(scene,)))
    before = look_at(project, choice, MOVERS)
    unshared = next(case for case in look_at(project, Choice(run), MOVERS).cases if case.scene.name != scene)
    project.verdicts.record(
        [judge(get_case_label(project, unshared), "correct", speed_mps=9, motion="moving")]
    )
    assert look_at(project, choice, MOVERS, previous=before).grid == before.grid


def test_missing_answers_are_counted_and_a_task_without_a_column_is_not_scored(project, run, tmp_path):
    moving_labels = [
        label for label in list_kept_labels(project) if label.source == "radar" and label.motion == "moving"
    ]
    sheet = tmp_path / "theirs.csv"
    imported = tmp_path / "imported"
    sheet.write_text("id,radial_ground_mps\n" + "".join(f"{label.id},0\n" for label in moving_labels[3:]))
    evaluate_model(project, Request("theirs", ("all",), predictions=str(sheet)), imported)
    analysis = look_at(project, Choice(run, imported), MOVERS)
    assert [task.name for task in analysis.results.tasks] == ["mover_radial", "radial"]
    assert get_model_argument(imported) is None
    unanswered_count = analysis.detail.score.unanswered_counts["other"]
    answered_rows = analysis.results.ids.find_rows(label.id for label in moving_labels[3:])
    assert 0 < unanswered_count == analysis.detail.score.question_count - len(answered_rows)
    assert f"0 unanswered, and {unanswered_count} by theirs" in format_score_lines(
        analysis.results, analysis.detail.score
    )


def test_unreadable_or_incomparable_runs_raise_user_errors(project, run, simulated_kradar, tmp_path):
    names = [scene.name for scene in project.dataset.scenes]
    disjoint_runs = [
        create_run_with_errors(project, name, compute_mover_error, split=(name,)) for name in names
    ]
    relative = create_run_with_errors(project, "relative", compute_mover_error, target="relative")
    for choice, message in [
        (Choice(*disjoint_runs), "share no question"),
        (Choice(run, relative), "different velocities"),
        (Choice(tmp_path), "has no predictions"),
        (Choice(run, view="language"), "Choose radar or boxes"),
    ]:
        with pytest.raises(UserError, match=message):
            look_at(project, choice, MOVERS)
    with pytest.raises(UserError, match="which this dataset lacks"):
        open_results(open_project(simulated_kradar, tmp_path / "other"), run)


def test_confounded_or_untrained_conditions_produce_warnings(project, run):
    results = open_results(project, run)
    conditions_and_roads = (
        [(("heavy snow", "night"), "highway")] * 2
        + [((), "urban")] * 4
        + [(("night",), "urban"), (("fog",), "urban")]
    )
    scenes = [
        structs.replace(results.scenes[0], conditions=conditions, road=road)
        for conditions, road in conditions_and_roads
    ]
    card = ModelCard(kind="other", trained_in=("clear", "day", "night"))
    camera_frames = [
        camera_frame._replace(scene_index=index % len(scenes))
        for index, camera_frame in enumerate(results.camera_frames * 8)
    ]
    results = replace(
        results,
        scenes=scenes,
        camera_frames=camera_frames,
        camera_frame_indices=np.arange(len(results.camera_frame_indices)) % len(camera_frames),
        metadata=structs.replace(results.metadata, card=card),
    )
    confounded, unseen, few_scenes = list_slice_caveats(results, Slice("", "heavy snow"))
    assert "always comes with night and highway" in confounded and "never trained in heavy snow" in unseen
    assert "only 2 scenes" in few_scenes and not list_slice_caveats(results, Slice(""))
    assert len(list_slice_caveats(results, Slice("", time_of_day="night"))) == 1


def test_annotations_override_suggestions_and_apply_to_the_whole_event(project, run):
    results = open_results(project, run)
    cases = find_cases(results, MOVERS)
    metadata = results.metadata
    index = next(index for index, case in enumerate(cases) if case.question_count > 1)
    member_id = next(
        label_id
        for label_id in results.ids.get_ids(cases.get_event_rows([index]))
        if label_id != cases[index].id
    )
    save_annotation(project, metadata, member_id, "suspect_label", "<b>ghost</b>")
    annotations = read_annotations(project, metadata)
    assert (annotations[member_id].note, annotations[member_id].reviewer, list_suspect_labels(project)) == (
        "<b>ghost</b>",
        "tester",
        {member_id},
    )
    (cause_counts,) = count_causes(
        results, MOVERS.task, annotations, lambda _: Suggestion("model", [])
    ).values()
    assert cause_counts.case_indices["suspect_label"] == [index] and cause_counts.examined_count == len(cases)
    assert cause_counts.confirmed_counts == {"model": 0, "suspect_label": 1}
    assert not read_annotations(project, structs.replace(metadata, name="another model"))
    assert save_annotation(project, metadata, member_id, None) == {} and not list_suspect_labels(project)
    with pytest.raises(UserError, match="no cause"):
        save_annotation(project, metadata, member_id, "unknown_cause")


def test_annotated_case_is_counted_after_correction_and_a_note_confirms_no_cause(project, run):
    results = open_results(project, run)
    cases = find_cases(results, MOVERS)
    mislabelled_case = next(case for case in cases if case.question_count == 1)
    save_annotation(project, results.metadata, mislabelled_case.id, "suspect_label")
    annotations = save_annotation(
        project,
        results.metadata,
        next(case.id for case in cases if case.id != mislabelled_case.id),
        None,
        "a note",
    )
    project.verdicts.record(
        [judge(get_case_label(project, mislabelled_case), "correct", speed_mps=0, motion="stationary")]
    )
    after = open_results(project, run)
    assert mislabelled_case.id not in [case.id for case in find_cases(after, MOVERS)]
    (cause_counts,) = count_causes(
        after, MOVERS.task, annotations, lambda _: Suggestion("model", [])
    ).values()
    assert cause_counts.confirmed_counts == {
        "model": 0,
        "suspect_label": 1,
    } and cause_counts.examined_count == len(cases)


def test_annotation_applies_to_one_answer_of_a_window(simulated_kradar, radar4d_run, tmp_path):
    results = open_results(open_project(simulated_kradar, tmp_path / "project"), radar4d_run)
    rows = np.arange(len(results.camera_frame_indices))
    risks, sectors = (CaseList(results, results.get_task(name), rows) for name in ("risk", "sector"))
    annotation_id = get_annotation_id(risks[0])
    assert match_annotations(risks, [annotation_id]) == {0: annotation_id} and not match_annotations(
        sectors, [annotation_id]
    )
