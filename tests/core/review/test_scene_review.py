import json
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, count

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.data import find_kept_label, read_csv
from support.kradar_files import DEFAULT_OBJECTS, create_tracks_project

from dopplerlens.core import LabelSettings, UserError, judge
from dopplerlens.core.review.scene_verdicts import accept_pending_answers, judge_answer
from dopplerlens.core.review.sheet_import import import_verdicts
from dopplerlens.core.review.status import compute_agreements, compute_review_status
from dopplerlens.core.review.verdict_exchange import export_verdicts, merge_verdicts
from dopplerlens.core.scenes.ontology import CLASSES, COUNT, FIELDS, VELOCITY, are_contradictory
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.scene_answers import (
    check_answer,
    compute_scene_review_status,
    parse_scene_answer,
)

AUTOMATIC = [2, "front", "approaching", "medium", "sedan", "medium", -4.0]
NO_MOVER = [0, "none", "none", "low", "none", "none", "none"]
WINDOW = "scene:1/00010::window"


@pytest.fixture
def tracked_project(tmp_path):
    return create_tracks_project(tmp_path)


def get_first_window(project):
    return project.reviewed_window(project.label_scenes()[0])


def record_answer_verdict(project, field, kind, value=None):
    project.verdicts.record([judge_answer(get_first_window(project), field, kind, value)])


def get_values(project):
    return [answer.value for answer in get_first_window(project).answers.values()]


def get_statuses(project):
    return {a.field: a.status for a in get_first_window(project).answers.values() if a.status != "unreviewed"}


@pytest.mark.parametrize("accepted_before", [False, True])
@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        (VELOCITY, 1.5, [2, "front", "receding", "low", "sedan", "slow", 1.5]),
        (VELOCITY, -9, [2, "front", "approaching", "high", "sedan", "fast", -9]),
        (COUNT, 0, NO_MOVER),
        ("category", "other", [2, "front", "approaching", "medium", "other", "medium", -4]),
    ],
)
def test_a_correction_updates_what_depends_on_it_until_undone(
    tracked_project, field, value, expected, accepted_before
):
    if accepted_before:
        tracked_project.verdicts.record(accept_pending_answers(get_first_window(tracked_project)))
    record_answer_verdict(tracked_project, field, "correct", value)
    assert get_values(tracked_project) == expected
    tracked_project.verdicts.undo_batch()
    assert (
        get_values(tracked_project) == AUTOMATIC and len(get_statuses(tracked_project)) == 7 * accepted_before
    )


def test_a_class_that_rules_out_the_velocity_leaves_it_unknown(tracked_project):
    record_answer_verdict(tracked_project, "motion", "correct", "receding")
    assert get_values(tracked_project) == [2, "front", "receding", "low", "sedan", "medium", None]
    assert get_first_window(tracked_project).answers[VELOCITY].exclusion_reason == "contradicted"


def test_a_missed_mover_has_unknown_answers_until_they_are_given(tmp_path):
    tracked_project = create_tracks_project(tmp_path, DEFAULT_OBJECTS[2:])
    tracked_project.verdicts.record(accept_pending_answers(get_first_window(tracked_project)))
    record_answer_verdict(tracked_project, COUNT, "correct", 1)
    record_answer_verdict(tracked_project, VELOCITY, "correct", 3)
    assert get_values(tracked_project) == [1, None, "receding", "low", None, "medium", 3]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("motion", "receding", "contradicts radial_relative_mps = -4"),
        ("sector", "none", "contradicts moving_count = 2"),
        (VELOCITY, 0.2, "no mover"),
        (VELOCITY, 90, "km/h"),
        (VELOCITY, float("nan"), "limit"),
        (COUNT, -1, "whole number"),
        ("risk", "none", "low, medium, high"),
        ("colour", "red", "no scene question"),
    ],
)
def test_invalid_corrections_are_rejected(tracked_project, field, value, message):
    tracked_project.verdicts.record(accept_pending_answers(get_first_window(tracked_project)))
    with pytest.raises(UserError, match=message):
        record_answer_verdict(tracked_project, field, "correct", value)


def test_single_reviewer_cannot_create_a_contradiction(tracked_project, tmp_path):
    window = tracked_project.label_scenes()[0]
    names = count()
    choices = CLASSES | {COUNT: (0, 1, 2), VELOCITY: ("none", -9.0, -4.0, 1.0)}
    steps = [(field, "correct", value) for field in FIELDS for value in choices[field]]
    steps += [(field, kind, None) for field in FIELDS for kind in ("accept", "reject")]

    @settings(max_examples=40)
    @given(st.lists(st.sampled_from([*steps, *["undo", "all"] * 4]), min_size=4, max_size=8))
    def check_actions(actions):
        project = replace(tracked_project, verdicts=VerdictLog(tmp_path / f"{next(names)}.sqlite", "ann"))
        for action in actions:
            reviewed = project.reviewed_window(window)
            with suppress(UserError):
                if action == "undo":
                    project.verdicts.undo_batch()
                else:
                    project.verdicts.record(
                        accept_pending_answers(reviewed)
                        if action == "all"
                        else [judge_answer(reviewed, *action)]
                    )
            answers = project.reviewed_window(window).answers.values()
            kept = [(answer.field, answer.value) for answer in answers if not answer.exclusion_reason]
            assert not any(are_contradictory(*pair, reviewed.range_m) for pair in combinations(kept, 2))
            assert "conflict" not in {answer.status for answer in answers}

    check_actions()


@given(st.sampled_from(FIELDS), st.text(max_size=12))
def test_any_typed_answer_is_read_or_refused(field, text):
    with suppress(UserError):
        check_answer(field, parse_scene_answer(field, text))


def test_a_verdict_goes_stale_with_its_value_or_its_track(tracked_project, tmp_path):
    tracked_project.verdicts.record(accept_pending_answers(get_first_window(tracked_project)))
    faster = create_tracks_project(tmp_path / "a", [("R", "Sedan", 20, 0, -4.5), DEFAULT_OBJECTS[1]])
    renumbered = create_tracks_project(tmp_path / "b", DEFAULT_OBJECTS[::-1])
    shorter = create_tracks_project(tmp_path / "c", indices=range(2, 15))
    for changed, stale in ((faster, [VELOCITY]), (renumbered, FIELDS[1:]), (shorter, FIELDS)):
        status = compute_scene_review_status(changed.dataset, tracked_project.verdicts.get_active_verdicts())
        assert status.stale == [f"scene:1/00010::{field}" for field in stale]


def test_merging_finds_conflicts_within_and_between_fields(tracked_project, tmp_path):
    other_reviewer = create_tracks_project(tmp_path, reviewer="bob")
    (
        record_answer_verdict(tracked_project, "category", "accept"),
        record_answer_verdict(other_reviewer, "category", "correct", "other"),
    )
    (
        record_answer_verdict(tracked_project, "motion", "accept"),
        record_answer_verdict(other_reviewer, VELOCITY, "correct", 3),
    )
    export_verdicts(other_reviewer, tmp_path / "bob.json")
    assert merge_verdicts(tracked_project, tmp_path / "bob.json").conflicts == 3
    assert (
        "0 of 1 scene answers"
        in compute_agreements(tracked_project.verdicts.iter_multi_event_histories())[0].text
    )
    (
        record_answer_verdict(tracked_project, VELOCITY, "correct", 3),
        record_answer_verdict(tracked_project, "category", "accept"),
    )
    assert get_values(tracked_project) == [2, "front", "receding", "low", "sedan", "medium", 3]
    assert "conflict" not in get_statuses(tracked_project).values()

    (tmp_path / "bad.json").write_text((tmp_path / "bob.json").read_text().replace('"other"', '"tank"'))
    with pytest.raises(UserError, match=r"event 1.*not a category"):
        merge_verdicts(tracked_project, tmp_path / "bad.json")


@pytest.fixture
def import_sheet(tracked_project, tmp_path):
    def write_and_import(text):
        (tmp_path / "sheet.csv").write_text(text)
        return import_verdicts(tracked_project, tmp_path / "sheet.csv", LabelSettings())

    return write_and_import


def test_sheet_with_field_and_window_rows_imports(tracked_project, import_sheet):
    sheet = (
        "ID;Verdict;Answer;Motion;Radial relative (m/s)\n"
        f"{WINDOW.upper()};Correct;;approaching;2,5\n"
        "scene:1/00010::category;correct;Large Vehicle\nscene:1/00011::window;accept;;;-4,04\n"
        "scene:1/00012::sector;correct;none\nscene:1/00013::window;reject\nscene:1/00014::window\n"
    )
    result = import_sheet(sheet)
    assert (result.recorded, result.without_verdict) == (17, 1)
    assert get_values(tracked_project) == [2, "front", "receding", "low", "large_vehicle", "medium", 2.5]
    assert (import_sheet(sheet).recorded, import_sheet(sheet).unchanged) == (0, 17)
    assert len(tracked_project.verdicts.undo_batch()) == 17


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (f"{WINDOW},accept,receding,,", "changes motion"),
        (f"{WINDOW},,receding,,", "changes motion"),
        (f"{WINDOW},correct,approaching,-4,", "needs a changed value"),
        (f"{WINDOW},correct,receding,-8,", "contradicts"),
        (f"{WINDOW},correct,sideways,,", "not a motion"),
        (f"{WINDOW},accept,,,35", "not the window's any more"),
        (f"{WINDOW},accept,,,\nscene:1/00010::risk,reject,,,", "Row 3 gives"),
        ("scene:1/00003::window,accept,,,", "ends no window"),
        ("scene:1/00010::colour,accept,,,", "no scene question"),
    ],
)
def test_a_bad_row_imports_nothing(tracked_project, import_sheet, rows, message):
    with pytest.raises(UserError, match=rf"row [34]: .*{message}"):
        import_sheet(f"id,verdict,motion,radial_relative_mps,x_m\nscene:1/00014::window,accept,,,\n{rows}")
    assert not tracked_project.verdicts.read_events()


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("sector,sector_verdict", "accept,front,rejected", "sector_verdict is not imported"),
        ("answer", "accept,left", "answer would be ignored"),
        ("corrected_sector", "accept,left", "corrected_sector would be ignored"),
        ("comment", ",check later", "note but no verdict"),
    ],
)
def test_a_cell_that_would_be_dropped_is_refused(import_sheet, columns, cells, expected):
    with pytest.raises(UserError, match=expected):
        import_sheet(f"id,verdict,{columns}\n{WINDOW},{cells}\n")


def test_exports_hold_corrections_and_count_what_is_left_out(tracked_project, import_sheet, tmp_path):
    import_sheet(
        "id,verdict,answer,note\nscene:1/00010::radial_relative_mps,correct,1.5,=1+1\nscene:1/00010::sector,unsure\n"
        "scene:1/00011::window,reject\nscene:1/00012::moving_count,correct,0\nscene:1/00013::moving_count,correct,5"
    )
    manifest = tracked_project.export_scenes(tmp_path / "out.csv")
    assert (manifest["rows"], manifest["left_out"]) == (4, {"rejected": 7, "unsure": 1})
    corrected, emptied, *_ = rows = read_csv(tmp_path / "out.csv")
    assert [corrected[field] for field in FIELDS] == ["2", "", "receding", "low", "sedan", "slow", "1.5"]
    assert (corrected["sector_verdict"], corrected["note"]) == ("unsure", "'=1+1")
    assert (emptied["category"], emptied[VELOCITY], emptied["track"]) == ("none", "", "")

    tracked_project.export_scenes(tmp_path / "out.parquet")
    assert duckdb.read_parquet(str(tmp_path / "out.parquet")).columns == list(rows[0])
    size = tracked_project.estimate_scenes("jsonl")
    manifest = tracked_project.export_scenes(tmp_path / "out.jsonl")
    records = {r["id"]: r for r in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())}
    assert len(records) == manifest["rows"] == size.rows == 6 + 6 + 7 + 7
    assert records["scene:1/00013::moving_count"]["answer"] == "3+"
    assert [path[-9:-4] for path in records["scene:1/00010::risk"]["sweeps"]] == [
        f"{n:05}" for n in range(1, 11)
    ]

    header, *lines = (tmp_path / "out.csv").read_text().splitlines()
    assert import_sheet("\n".join([f"{header},verdict", *lines])).recorded == 0
    with pytest.raises(UserError, match="no format 'trl'"):
        tracked_project.export_scenes(tmp_path / "folder", "trl")


def test_scene_verdicts_do_not_affect_pixel_labels(project, tmp_path):
    def collect_results():
        manifest = project.export(tmp_path / "pixels.csv")
        status = compute_review_status(project, project.label())
        return manifest | {"created": ""}, status.verdicts, status.elsewhere, status.stale

    project.verdicts.record([judge(find_kept_label(project), "reject")])
    before = collect_results()
    project.verdicts.record(accept_pending_answers(get_first_window(project)))
    assert collect_results() == before and len(project.verdicts.get_active_verdicts()) == 8
