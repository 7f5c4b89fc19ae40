import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs
from support.data import edit_table, find_kept_label, load_labelled_frame, read_csv

from dopplerlens.core import LabelSettings, PaperFilter, UserError, judge, open_project
from dopplerlens.core.labels.records import Label
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.verdicts.application import create_manual_label
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.pixel_verdicts import parse_user_speed
from dopplerlens.core.verdicts.schema import apply_verdicts
from dopplerlens.training.models import load_model

LABEL = Label("radar:f:C:R:1", "s", "f", "C", "radar", 10, 20, 30, -8, 2, "moving", "speed", 10)


def export_rows(project, tmp_path, **options):
    manifest = project.export(tmp_path / "out.csv", **options)
    return {row["id"]: row for row in read_csv(tmp_path / "out.csv")}, manifest


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"speed_mps": -3}, (-3, -13, "moving")),
        ({"speed_mps": 0.2}, (0.2, -9.8, "stationary")),
        ({"motion": "stationary"}, (0, -10, "stationary")),
        ({"speed_mps": 0, "motion": "moving"}, (0, -10, "moving")),
    ],
)
def test_a_correction_updates_what_depends_on_it(entry, expected):
    row = apply_verdicts(LABEL, [judge(LABEL, "correct", **entry)])
    assert (row.label.radial_ground_mps, row.label.radial_relative_mps, row.label.motion) == expected
    assert row.automatic == LABEL


@pytest.mark.parametrize(
    "entry", [{}, {"speed_mps": 5, "motion": "stationary"}, {"speed_mps": 90}, {"speed_mps": float("nan")}]
)
def test_impossible_corrections_are_refused(entry):
    with pytest.raises(UserError):
        judge(LABEL, "correct", **entry)


@pytest.mark.parametrize(
    ("text", "speed"), [("−4,2", -4.2), (" +.5 M/S", 0.5), ("36 km/h approaching", -10), ("-1e-2", -0.01)]
)
def test_typed_speeds(text, speed):
    assert parse_user_speed(text) == speed


@pytest.mark.parametrize("text", ["-4 receding", "1,234.5", "fast", "4 5", "nan", "4 m"])
def test_unclear_speeds_are_refused(text):
    with pytest.raises(UserError):
        parse_user_speed(text)


@settings(max_examples=50)
@given(st.lists(st.sampled_from(["accept", "reject", "undo", "redo"]), max_size=10))
def test_undo_and_redo_follow_stack_semantics(tmp_path_factory, steps):
    log = VerdictLog(tmp_path_factory.mktemp("log") / "v.sqlite", "a")
    undo_stack = []
    redo_stack = []
    for step in steps:
        if step in ("undo", "redo"):
            source, target = (undo_stack, redo_stack) if step == "undo" else (redo_stack, undo_stack)
            assert len(getattr(log, f"{step}_batch")()) == bool(source)
            target.extend([source.pop()] if source else [])
        else:
            log.record([judge(LABEL, step)])
            undo_stack = [*undo_stack, step]
            redo_stack = []
        assert [verdict.kind for verdict in log.get_active_verdicts().get(LABEL.id, ())] == undo_stack[-1:]


def test_the_log_is_append_only_and_refuses_a_newer_format(project):
    project.verdicts.record([judge(LABEL, "accept")])
    with sqlite3.connect(project.verdicts.path) as database:
        with pytest.raises(sqlite3.IntegrityError):
            database.execute("DELETE FROM events")
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(UserError, match="newer"):
        project.verdicts.record([judge(LABEL, "reject")])


def test_an_accepted_label_survives_a_filter_that_would_not_list_it(project, tmp_path):
    paper = LabelSettings(PaperFilter())
    masked = next(
        row for row in load_labelled_frame(project, settings=paper).labels.rows() if row.reason == "masked"
    )
    assert masked.id not in export_rows(project, tmp_path, settings=paper)[0]
    project.verdicts.record([judge(masked, "accept")])
    assert export_rows(project, tmp_path, settings=paper)[0][masked.id]["kept"] == "true"


def test_ego_verdict_applies_to_every_label_of_its_frame(project, tmp_path):
    labelled = load_labelled_frame(project)
    ego = project.reviewed(labelled)[0].automatic
    for verdict, speed in [(judge(ego, "correct", speed_mps=3), 3.0), (judge(ego, "reject"), None)]:
        project.verdicts.record([verdict])
        rows = export_rows(project, tmp_path)[0].values()
        assert {row["ego_speed_mps"] for row in rows if row["frame"] == ego.frame} == {str(speed or "")}
        assert {row.label.ego_speed_mps for row in project.reviewed(labelled)[1:]} == {speed}


def test_an_added_label_is_exported_until_undone(project, tmp_path):
    labelled = load_labelled_frame(project)
    label = create_manual_label(labelled.frame, "CAM_FRONT", 12, 34)
    project.verdicts.record([judge(label, "correct", speed_mps=-2)])
    row = export_rows(project, tmp_path)[0][label.id]
    assert (row["u"], row["radial_ground_mps"], row["depth_m"], row["source"]) == (
        "12.0",
        "-2.0",
        "",
        "manual",
    )
    assert project.reviewed(labelled)[-1].label.motion == "moving"
    project.verdicts.undo_batch()
    assert label.id not in export_rows(project, tmp_path)[0]


@pytest.mark.parametrize("shift_px", [3, 5000])
def test_a_new_calibration_makes_a_verdict_stale(dataset_copy, tmp_path, shift_px):
    project = open_project(dataset_copy)
    label = find_kept_label(project)
    project.verdicts.record([judge(label, "accept")])

    def move_principal_point(rows):
        for row in filter(lambda row: row["camera_intrinsic"], rows):
            row["camera_intrinsic"][0][2] += shift_px

    edit_table(dataset_copy, "calibrated_sensor", move_principal_point)
    rows, manifest = export_rows(open_project(dataset_copy), tmp_path)
    assert label.id not in rows and manifest["left_out"]["stale"] == 1


def test_accepting_under_one_filter_erases_no_class_under_another():
    unknown = structs.replace(LABEL, motion=None)
    assert apply_verdicts(LABEL, [judge(unknown, "accept")]).label.motion == "moving"
    assert apply_verdicts(unknown, [judge(LABEL, "accept")]).label.motion == "moving"


def test_radar_model_applies_verdicts(project):
    label = find_kept_label(project)
    labelled = load_labelled_frame(project)
    question = question_at(labelled.scene_data, label.frame, labelled.shot, label.u, label.v, "ground")
    project.verdicts.record([judge(label, "correct", speed_mps=-4)])
    (answer,) = load_model("radar", project).answer([question])
    assert answer.radial_ground_mps == -4 and "corrected" in answer.note
    project.verdicts.record([judge(label, "reject")])
    assert load_model("radar", project).answer([question])[0].evidence.get("label") != label.id


@pytest.mark.parametrize(
    ("is_kept", "kind", "values", "keeps_vector"),
    [
        (True, "accept", {}, True),
        (True, "correct", {"speed_mps": 2.1}, True),
        (True, "correct", {"speed_mps": -3}, False),
        (True, "correct", {"motion": "stationary"}, False),
        (False, "accept", {}, False),
    ],
)
def test_verdict_drops_a_velocity_vector_that_it_may_contradict(is_kept, kind, values, keeps_vector):
    automatic = structs.replace(LABEL, kept=is_kept, track="7", velocity_x_mps=2.0, velocity_y_mps=1.0)
    label = apply_verdicts(automatic, [judge(automatic, kind, **values)]).label
    expected = (2, 1) if keeps_vector else (None, None)
    assert (label.track, label.velocity_x_mps, label.velocity_y_mps) == ("7", *expected)
