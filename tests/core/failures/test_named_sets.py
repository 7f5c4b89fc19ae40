import json

import msgspec
import numpy as np
import pytest
from support.data import read_csv
from support.evaluation_runs import create_imported_run, is_moving_label

from dopplerlens.core import LabelSettings, PaperFilter, UserError, judge, open_project
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.evaluation.tasks import TASKS
from dopplerlens.core.exports.named_sets import list_sets, make_unique_set_name, remove_set
from dopplerlens.core.failures.cases import CaseList, find_cases, save_set
from dopplerlens.core.failures.causes.annotations import SUSPECT_LABEL, save_annotation
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.records import Slice
from dopplerlens.core.review.error_signals import compute_error_signals
from dopplerlens.core.review.queue import REASONS, QueueFilter, ReviewQueue
from dopplerlens.core.utils.progress import ignore_progress
from dopplerlens.training.evaluating import evaluate_model

NAME = "../Fog's <worst> é*"


@pytest.fixture
def results(project, tmp_path):
    return open_results(project, create_imported_run(project, tmp_path / "run", is_moving_label))


def save_radial_set(project, results, name=NAME):
    cases = find_cases(results, Slice("radial"))
    save_set(project, name, cases, "why")
    return set(results.ids.get_ids(cases.rows))


def list_queue_items(project, **filter_fields):
    error_signals = compute_error_signals(project.dataset, project.cache, LabelSettings(), ignore_progress)
    return list(ReviewQueue(project, error_signals, QueueFilter(**filter_fields)))


def test_sets_are_named_listed_and_removed(project, results):
    cases = find_cases(results, selection := Slice("radial", time_of_day="day"))
    saved = save_set(project, NAME, cases, "why")
    assert list_sets(project.folder) == [saved] and len(cases) < saved.count == len(cases.rows)
    assert (saved.name, msgspec.convert(saved.where, Slice), saved.view) == (NAME, selection, "radar")
    for name, problem in ((f" {NAME} ", "already"), ("", "one line"), ("a\nb", "one line")):
        with pytest.raises(UserError, match=problem):
            save_set(project, name, cases, "")
    with pytest.raises(UserError, match="no cases"):
        save_set(project, "none", find_cases(results, Slice("motion")), "")
    assert make_unique_set_name(project.folder, NAME) == f"{NAME} 2"

    (record,) = project.folder.glob("sets/*/set.json")
    record.write_text(json.dumps({"format": 2}))
    assert list_sets(project.folder, problems := []) == [] and "newer" in problems[0]
    remove_set(project.folder, NAME)
    with pytest.raises(UserError, match="no set called"):
        project.estimate("csv", label_set=NAME)


def test_the_queue_lists_a_set_and_puts_a_label_marked_wrong_first(project, results):
    ids = save_radial_set(project, results)
    items = list_queue_items(project, label_set=NAME)
    assert {item.label.id for item in items} == ids and len(ids) < len(list_queue_items(project))
    save_annotation(project, results.metadata, last_label_id := items[-1].label.id, SUSPECT_LABEL)
    save_annotation(project, results.metadata, items[-2].label.id, "occlusion")
    first = list_queue_items(project)[0]
    assert (first.label.id, first.reasons[0]) == (last_label_id, REASONS["marked"])
    assert [item.label.id for item in list_queue_items(project, reason="marked")] == [last_label_id]


def test_export_contains_only_the_set_with_current_verdicts_applied(project, results, tmp_path):
    ids = save_radial_set(project, results)
    rejected, changed, *_ = (item.label for item in list_queue_items(project, label_set=NAME))
    label_outside_set = next(item.label for item in list_queue_items(project) if item.label.id not in ids)
    project.verdicts.record(
        [
            judge(rejected, "reject"),
            judge(changed, "correct", speed_mps=7.5),
            judge(label_outside_set, "accept"),
        ]
    )
    manifest = project.export(tmp_path / "set.csv", label_set=NAME)
    rows = {row["id"]: row for row in read_csv(tmp_path / "set.csv")}
    assert rows.keys() == ids - {rejected.id} and rows[changed.id]["radial_ground_mps"] == "7.5"
    assert (manifest["set"]["name"], manifest["warnings"]) == (NAME, [])
    assert (manifest["verdicts"], manifest["left_out"]) == ({"corrected": 1, "rejected": 1}, {"rejected": 1})
    assert project.estimate("csv", label_set=NAME).rows == len(rows)

    skipped_count = project.export(tmp_path / "set.jsonl", label_set=NAME)["left_out"]["no_earlier_image"]
    exported_ids = {json.loads(line)["id"] for line in (tmp_path / "set.jsonl").read_text().splitlines()}
    assert exported_ids < rows.keys() and len(exported_ids) + skipped_count == len(rows)
    assert "set" not in project.export(tmp_path / "all.csv")
    partial_manifest = project.export(tmp_path / "part.csv", scenes=["val"], label_set=NAME)
    assert partial_manifest["left_out"]["not_found"] > 0 and "other scenes" in partial_manifest["warnings"][0]
    with pytest.raises(UserError, match="its label source"):
        project.export(tmp_path / "x.csv", settings=LabelSettings(PaperFilter()), label_set=NAME)
    with pytest.raises(UserError, match="holds pixel labels"):
        project.export_scenes(tmp_path / "x.csv", label_set=NAME)


def test_ego_speed_set_can_be_queued_and_exported(project, results, tmp_path):
    task = TASKS["pixel"][-1]
    rows = np.flatnonzero(results.get_scored_mask(task))[1:3]  # the first frame has no earlier image
    save_set(project, "ego", CaseList(results, task, rows), "")
    ids = sorted(results.ids.get_ids(rows))
    assert sorted(item.label.id for item in list_queue_items(project, label_set="ego")) == ids
    project.export(tmp_path / "ego.csv", label_set="ego")
    assert sorted(row["id"] for row in read_csv(tmp_path / "ego.csv")) == ids
    assert project.export(tmp_path / "ego.jsonl", label_set="ego")["rows"] == 2


def test_a_set_of_windows_exports_as_a_sheet(simulated_kradar, tmp_path):
    project = open_project(simulated_kradar)
    project.export_scenes(sheet := tmp_path / "all.csv")
    request = Request("theirs", ("all",), predictions=str(sheet), trained_on=("none",))
    evaluate_model(project, request, tmp_path / "run")
    results = open_results(project, tmp_path / "run")
    save_set(project, "two", CaseList(results, results.tasks[0], np.array([0, 2])), "")
    manifest = project.export_scenes(tmp_path / "two.csv", label_set="two")
    frames = [row["frame"] for row in read_csv(tmp_path / "two.csv")]
    assert frames == [results.camera_frames[index].frame for index in (0, 2)]
    assert (manifest["set"]["count"], project.estimate_scenes("csv", label_set="two").rows) == (2, 2)
