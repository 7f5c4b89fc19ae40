"""Fuzz tests: a corrupt user-supplied file loads valid data or raises `UserError`."""

import math
from contextlib import suppress

import duckdb
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.corruption import corrupt_bytes, make_corruption_strategy, make_fuzz_settings
from support.data import load_labelled_frame
from support.kradar_files import create_tracks_project

from dopplerlens.core import LabelSettings, UserError, judge
from dopplerlens.core.datasets.calibration import ExtrinsicOffset, read_calibrations, save_extrinsic_offset
from dopplerlens.core.evaluation.pixel_import import read_pixel_table
from dopplerlens.core.evaluation.scene_import import is_scene_table, read_scene_table
from dopplerlens.core.evaluation.tad import read_items
from dopplerlens.core.labels.settings import PRESETS, load_filter, save_filter
from dopplerlens.core.review.scene_verdicts import judge_answer
from dopplerlens.core.review.sheet_import import import_verdicts
from dopplerlens.core.review.verdict_exchange import export_verdicts, merge_verdicts
from dopplerlens.core.verdicts.pixel_verdicts import parse_user_speed
from dopplerlens.training.recipes import load_recipe, save_recipe

PIXEL_ANSWERS = (
    "id,motion,moving_probability,radial_ground_mps\nradar:f:c:1,moving,0.8,-4.5\nradar:f:c:2,,,0\n"
)
SCENE_ANSWERS = "frame,moving_count,sector,radial_relative_mps\n1/00010,2,front,-4.5\n1/00011,0,none,\n"
TAD_ITEMS = "idx,scene_token,sample_token,question,answer\n0,s,k,What now?,Stopped\n1,s,k,And then?,Left\n"


def write_table(path, text):
    path.with_suffix(".csv").write_text(text)
    if path.suffix == ".parquet":
        duckdb.read_csv(str(path.with_suffix(".csv"))).write_parquet(str(path))
    return path


def corrupt_file(path, data):
    path.write_bytes(data.draw(make_corruption_strategy(path)))
    return path


@make_fuzz_settings(200)
@given(st.data(), st.sampled_from([b"-4.25 m/s", b"15,5 km/h approaching", b"1e1"]))
def test_corrupt_speed_text_parses_or_raises(data, speed_text):
    with suppress(UserError):
        assert math.isfinite(parse_user_speed(data.draw(corrupt_bytes(speed_text)).decode("latin-1")))


def test_long_digit_string_is_rejected_as_a_speed():
    for text in ("9" * 130_000, "9" * 130_000 + "x"):
        with pytest.raises(UserError, match="is not a speed"):
            parse_user_speed(text)


@pytest.mark.parametrize("name", ["answers.csv", "answers.parquet"])
@make_fuzz_settings(25)
@given(data=st.data())
def test_corrupt_pixel_predictions_load_or_raise(tmp_path, name, data):
    with suppress(UserError):
        path = corrupt_file(write_table(tmp_path / name, PIXEL_ANSWERS), data)
        is_scene_table(path)
        query = "SELECT radial_ground_mps, moving_probability FROM predictions"
        for speed_mps, probability in read_pixel_table(path).database.execute(query).fetchall():
            assert math.isfinite(speed_mps or 0) and 0 <= (probability or 0) <= 1


@pytest.mark.parametrize("name", ["answers.csv", "answers.parquet"])
@make_fuzz_settings(25)
@given(data=st.data())
def test_corrupt_scene_predictions_load_or_raise(tmp_path, name, data):
    with suppress(UserError):
        assert all(
            row.frame
            for row in read_scene_table(corrupt_file(write_table(tmp_path / name, SCENE_ANSWERS), data)).rows
        )


@make_fuzz_settings(25)
@given(data=st.data())
def test_corrupt_tad_parquet_loads_or_raises(tmp_path, data):
    corrupt_file(write_table(tmp_path / "mc_action.parquet", TAD_ITEMS), data)
    with suppress(UserError):
        assert len(read_items(tmp_path, "mc_action")) <= 2


@pytest.fixture
def tracks(tmp_path):
    return create_tracks_project(tmp_path)


@pytest.fixture
def pixel_sheet(project):
    first, second = [row for row in load_labelled_frame(project).labels.rows() if row.kept][:2]
    return (
        project,
        f"id,verdict,radial_ground_mps,u\n{first.id},correct,-4.5,{first.u}\n{second.id},reject,,\n",
    )


@pytest.fixture
def scene_sheet(tracks):
    rows = "scene:1/00010::window,correct,,left,-9\nscene:1/00011::moving_count,correct,3,,\n"
    return tracks, f"id,verdict,answer,sector,radial_relative_mps\n{rows}"


@pytest.mark.parametrize("sheet", ["pixel_sheet", "scene_sheet"])
@make_fuzz_settings(50)
@given(data=st.data())
def test_verdict_sheet_import_is_atomic(request, tmp_path, sheet, data):
    project, text = request.getfixturevalue(sheet)
    project.verdicts.path.unlink(missing_ok=True)
    recorded_count = 0
    with suppress(UserError):
        path = corrupt_file(write_table(tmp_path / "sheet.csv", text), data)
        recorded_count = import_verdicts(project, path, LabelSettings()).recorded
    assert len(project.verdicts.read_events()) == recorded_count


@pytest.fixture
def pixel_verdict(project):
    label = next(row for row in load_labelled_frame(project).labels.rows() if row.kept)
    return project, judge(label, "correct", speed_mps=3)


@pytest.fixture
def scene_verdict(tracks):
    return tracks, judge_answer(tracks.reviewed_window(tracks.label_scenes()[0]), "sector", "correct", "left")


@pytest.mark.parametrize("verdict_fixture", ["pixel_verdict", "scene_verdict"])
@make_fuzz_settings(50)
@given(data=st.data())
def test_merging_a_corrupt_file_leaves_a_usable_log(request, tmp_path, verdict_fixture, data):
    project, verdict = request.getfixturevalue(verdict_fixture)
    if not (original_path := tmp_path / "whole.json").exists():
        project.verdicts.record([verdict])
        export_verdicts(project, original_path)
    project.verdicts.path.unlink(missing_ok=True)
    (tmp_path / "theirs.json").write_bytes(data.draw(make_corruption_strategy(original_path)))
    added_count = 0
    with suppress(UserError):
        added_count = merge_verdicts(project, tmp_path / "theirs.json").added
    assert len(project.verdicts.read_events()) == added_count
    if verdict_fixture == "pixel_verdict":
        project.reviewed(load_labelled_frame(project))


@pytest.mark.parametrize("change", [{"answer": 2**63}, {"kind": "accept"}])
def test_an_impossible_event_is_not_merged(pixel_verdict, tmp_path, change):
    project, verdict = pixel_verdict
    event = msgspec.structs.replace(verdict, uuid="u", batch="b", **change)
    (path := tmp_path / "theirs.json").write_bytes(
        msgspec.json.encode({"dopplerlens_verdicts": 2, "events": [event]})
    )
    with pytest.raises(UserError, match="event 1"):
        merge_verdicts(project, path)


@make_fuzz_settings(100)
@given(data=st.data(), name=st.sampled_from(list(PRESETS)))
def test_corrupt_filter_preset_loads_or_raises(tmp_path, data, name):
    (tmp_path / "mine.json").unlink(missing_ok=True)
    save_filter("mine", PRESETS[name], tmp_path)
    corrupt_file(tmp_path / "mine.json", data)
    with suppress(UserError):
        assert all(0 <= value <= 100 for value in msgspec.structs.astuple(load_filter("mine", tmp_path)))


@make_fuzz_settings(100)
@given(data=st.data(), model=st.sampled_from(["compact", "star", "radar4d"]))
def test_corrupt_recipe_loads_or_raises(tmp_path, data, model):
    save_recipe(tmp_path, load_recipe(model, "cpu" if model != "compact" else "default"))
    with suppress(UserError):
        assert 0 < load_recipe(model, str(corrupt_file(tmp_path / "recipe.toml", data))).learning_rate <= 1


@make_fuzz_settings(60)
@given(data=st.data())
def test_corrupt_calibration_file_loads_or_raises(tmp_path, data):
    (path := tmp_path / "calibrations.json").unlink(missing_ok=True)
    save_extrinsic_offset(tmp_path, "mine", "CAM", "*", ExtrinsicOffset(1))
    corrupt_file(path, data)
    with suppress(UserError):
        assert abs(read_calibrations(tmp_path).get_offset("CAM", "any").yaw_deg) <= 10
