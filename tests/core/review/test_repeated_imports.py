"""An import applies a sheet's edits, and never reverts a newer verdict."""

import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from support.corruption import make_fuzz_settings
from support.data import find_kept_label, read_csv
from support.kradar_files import create_tracks_project
from support.workbooks import write_table_file

from dopplerlens.core import LabelSettings, judge, open_project
from dopplerlens.core.review.scene_verdicts import judge_answer
from dopplerlens.core.review.sheet_import import import_verdicts

WINDOW = "scene:1/00010::window"


def import_rows(project, directory, rows, name="sheet", age_s=0, replace=False):
    path = write_table_file(directory, rows, name=name)
    os.utime(path, (time.time() - age_s,) * 2)
    return import_verdicts(project, path, LabelSettings(), replace=replace)


@pytest.fixture
def label(project):
    return find_kept_label(project)


@pytest.fixture
def import_verdict(project, label, tmp_path):
    def import_one(kind, note="", **options):
        return import_rows(project, tmp_path, [["id", "verdict", "note"], [label.id, kind, note]], **options)

    return import_one


def list_active_verdicts(project, label):
    return [(verdict.kind, verdict.speed_mps) for verdict in project.verdicts.get_active_verdicts()[label.id]]


def record_correction(project, label):
    project.verdicts.record([judge(label, "correct", speed_mps=3.5)])


@pytest.mark.parametrize("change", [{}, {"name": "copy"}, {"note": "edited"}])
def test_importing_again_keeps_a_newer_correction(project, label, import_verdict, change):
    import_verdict("reject")
    record_correction(project, label)
    result = import_verdict("reject", **change)
    assert (result.recorded, result.outdated_rows) == (0, [2]) and "Skipped 1 row" in result.text
    assert list_active_verdicts(project, label) == [("correct", 3.5)]


def test_importing_again_keeps_a_colleagues_newer_correction(project, simulated, label, import_verdict):
    import_verdict("reject")
    record_correction(open_project(simulated, project.folder, "colleague"), label)
    assert import_verdict("reject").outdated_rows == [2]
    assert list_active_verdicts(project, label) == [("correct", 3.5)]


def test_a_sheet_that_an_older_release_imported_reverts_nothing(project, label, import_verdict):
    event = structs.replace(judge(label, "reject"), uuid="1" * 32, batch="2" * 32, reviewer="tester")
    project.verdicts.merge_events([event])
    record_correction(project, label)
    assert import_verdict("reject").outdated_rows == [2]


def test_a_row_older_than_a_verdict_is_skipped_until_it_is_edited(project, label, import_verdict):
    record_correction(project, label)
    assert import_verdict("reject", age_s=60).outdated_rows == [2]
    assert import_verdict("reject").outdated_rows == [2]
    assert import_verdict("unsure").replaced == 1


@pytest.mark.parametrize("age_s", [0, 60])
def test_a_sheet_of_unknown_age_replaces_a_verdict_only_with_replace(project, label, import_verdict, age_s):
    import_verdict("reject", name="first")
    assert import_verdict("accept", name="second", age_s=age_s).outdated_rows == [2]
    assert import_verdict("accept", name="second", age_s=age_s, replace=True).replaced == 1
    project.verdicts.undo_batch()
    assert import_verdict("accept", name="second").outdated_rows == [2]
    assert list_active_verdicts(project, label) == [("reject", None)]


@pytest.mark.parametrize("first_kind", ["", "accept"])
def test_an_edit_that_may_predate_a_correction_is_skipped(project, label, import_verdict, first_kind):
    import_verdict(first_kind)
    record_correction(project, label)
    assert import_verdict("reject").outdated_rows == [2]
    assert list_active_verdicts(project, label) == [("correct", 3.5)]


def test_an_older_file_moved_over_an_imported_sheet_is_skipped(import_verdict):
    import_verdict("reject")
    assert import_verdict("accept", age_s=60).outdated_rows == [2]


def test_new_sheet_may_restore_a_directly_recorded_verdict(project, label, import_verdict, tmp_path):
    project.verdicts.record([judge(label, "reject")])
    record_correction(project, label)
    project.export(tmp_path / "sheet.csv")
    assert import_verdict("reject").replaced == 1


def test_an_undone_import_can_be_repeated(project, import_verdict):
    import_verdict("reject")
    project.verdicts.undo_batch()
    assert import_verdict("reject").recorded == 1


@make_fuzz_settings(8)
@given(steps=st.lists(st.sampled_from(["accept", "reject", "unsure", "window"]), min_size=3, max_size=7))
def test_latest_edit_or_verdict_is_active(project, label, import_verdict, steps):
    project.verdicts.path.unlink(missing_ok=True)
    row_kind = expected = None
    for step in steps:
        if step == "window":
            record_correction(project, label)
            expected = "correct"
        elif step != row_kind:
            row_kind = expected = step
        import_verdict(row_kind)
        assert [kind for kind, _ in list_active_verdicts(project, label)] == [expected]


@pytest.fixture
def tracked_project(tmp_path):
    return create_tracks_project(tmp_path)


def get_answers(project):
    answers = project.reviewed_window(project.label_scenes()[0]).answers
    return {field: answer.value for field, answer in answers.items()}


def record_answer_correction(project, field, value):
    reviewed = project.reviewed_window(project.label_scenes()[0])
    project.verdicts.record([judge_answer(reviewed, field, "correct", value)])


@pytest.mark.parametrize("age_s", [0, 60])
@pytest.mark.parametrize(("field", "value"), [("category", "other"), ("moving_count", 0)])
@pytest.mark.parametrize("row", [[WINDOW, "correct", "pedestrian"], [WINDOW, "accept", ""]])
def test_a_scene_sheet_keeps_a_newer_correction(tracked_project, tmp_path, row, field, value, age_s):
    rows = [["id", "verdict", "category"], row]
    if not age_s:
        import_rows(tracked_project, tmp_path, rows)
    record_answer_correction(tracked_project, field, value)
    expected = get_answers(tracked_project)
    import_rows(tracked_project, tmp_path, rows, age_s=age_s)
    assert get_answers(tracked_project) == expected and expected[field] == value


def test_edits_to_a_scene_sheet_apply(tracked_project, tmp_path):
    automatic = get_answers(tracked_project)
    for category in ("other", "pedestrian", "other", automatic["category"], automatic["category"]):
        import_rows(tracked_project, tmp_path, [["id", "verdict", "category"], [WINDOW, "correct", category]])
        assert get_answers(tracked_project) == automatic | {"category": category}


def test_an_edited_scene_export_does_not_restore_its_old_corrections(tracked_project, tmp_path):
    record_answer_correction(tracked_project, "category", "other")
    tracked_project.export_scenes(tmp_path / "export.csv")
    record_answer_correction(tracked_project, "category", "pedestrian")
    row = read_csv(tmp_path / "export.csv")[0] | {"verdict": "correct", "moving_count": "5"}
    import_rows(tracked_project, tmp_path, [list(row), list(row.values())])
    assert (get_answers(tracked_project)["category"], get_answers(tracked_project)["moving_count"]) == (
        "pedestrian",
        5,
    )
