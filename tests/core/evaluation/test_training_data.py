"""A model's training data is recognised after edits, and from another project."""

import pytest
from support.log_edits import (
    drop_first_frames,
    shift_radar_timestamps,
    write_long_recording,
    write_recording,
    write_recordings,
)
from support.logs import edit_text

from dopplerlens.core import LabelSettings, UserError, open_project
from dopplerlens.core.evaluation.model_card import ModelCard, find_card, save_card
from dopplerlens.core.evaluation.requests import Request, choose_scenes, resolve_training_scenes
from dopplerlens.core.simulator import simulate_kradar, simulate_nuscenes
from dopplerlens.core.snapshots.pixel_builder import create_label_snapshot
from dopplerlens.core.snapshots.splits import Split


def create_card(project):
    return ModelCard(kind="compact").replace_scenes(
        {part: project.scenes([part]) for part in ("train", "val")}
    )


def get_scored_frames(project, card, run):
    """Return the frames by scene name that `eval --split all` scores, with None for all of a scene's."""
    save_card(run, card)
    card = resolve_training_scenes(find_card(run), project, Request(str(run)), "ground")
    return {scene.name: frames for scene, frames in choose_scenes(project, ["all"], card)[0].items()}


def test_edited_recordings_count_as_trained_on_in_any_project(tmp_path):
    project = open_project(log := write_recordings(tmp_path / "log"))
    card = create_card(project)
    (val,) = project.scenes(["val"])
    train = project.scenes(["train"])
    shift_radar_timestamps(log)
    drop_first_frames(log / train[0].name, 1)
    (log / train[1].name).rename(log / "renamed")
    for path in (log / train[2].name / "radar").iterdir():
        edit_text(path, lambda text: text.replace(",", ";"))
    write_recording(log / "new", 7)
    for directory in (None, tmp_path / "other"):
        assert get_scored_frames(open_project(log, directory), card, tmp_path).keys() == {val.name, "new"}


def test_another_log_with_the_same_first_sweep_is_scored(tmp_path):
    first, second = (
        open_project(write_recording(tmp_path / str(speed), 0, speed_mps=speed, start_us=0))
        for speed in (5, 9)
    )
    assert first.scenes()[0].id == second.scenes()[0].id
    card = ModelCard(kind="compact").replace_scenes({"train": first.scenes(), "val": []})
    assert get_scored_frames(second, card, tmp_path) == {"log": None}


def test_recording_with_other_scene_boundaries_counts_as_trained_on(tmp_path):
    project = open_project(log := write_long_recording(tmp_path / "log"))
    card = create_card(project)
    expected = {project.scenes(["val"])[0].name: None}
    shift_radar_timestamps(log)
    assert get_scored_frames(open_project(log, tmp_path / "same cuts"), card, tmp_path) == expected
    drop_first_frames(log, 10)
    assert get_scored_frames(open_project(log), card, tmp_path) == expected
    with pytest.raises(UserError, match="trained on every scene"):
        get_scored_frames(open_project(log, tmp_path / "other cuts"), card, tmp_path)


def test_held_out_frames_are_mapped_to_a_renamed_recording(tmp_path):
    project = open_project(write_long_recording(tmp_path / "logs" / "a", seconds=6))
    card = ModelCard.from_snapshot(
        create_label_snapshot(project, tmp_path / "labels", Split(within_scene=1), LabelSettings()), "compact"
    )
    assert (
        "a/0011"
        in get_scored_frames(open_project(tmp_path / "logs", tmp_path / "other"), card, tmp_path)["a"]
    )


def test_simulated_scenes_count_as_trained_on_at_any_length(project, tmp_path):
    simulate_nuscenes(tmp_path / "short", scenes=2, seed=0, seconds=1, image_width=64, corner_radars=False)
    scored = get_scored_frames(open_project(tmp_path / "short"), create_card(project), tmp_path)
    assert scored.keys() == {project.scenes(["val"])[0].name}


def test_simulated_kradar_sequences_count_as_trained_on_at_any_length(simulated_kradar, tmp_path):
    project = open_project(simulated_kradar)
    simulate_kradar(tmp_path / "short", scenes=2, seed=2, seconds=1, points=100, images=False)
    scored = get_scored_frames(open_project(tmp_path / "short"), create_card(project), tmp_path)
    assert scored.keys() == {project.scenes(["val"])[0].name}
