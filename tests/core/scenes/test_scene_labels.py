import json
import tarfile
from math import nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import edit_table, load_scene_data, read_csv
from support.kradar_files import create_tracks_project, write_tracks
from typer.testing import CliRunner

from dopplerlens.core import LabelSettings, UserError, open_project
from dopplerlens.core.datasets.records import RadarRecord, SceneData, compute_window_lengths, get_sweep_window
from dopplerlens.core.scenes.labels import count_answer_classes, label_scene_windows, list_radar_frame_objects
from dopplerlens.core.scenes.ontology import (
    CLASSES,
    CORE_FIELDS,
    RadarFrameObject,
    SceneAnswers,
    answers_for,
    are_contradictory,
    format_scene_answer,
    map_category,
)


def test_guessing_scores_the_papers_chance_level():
    assert np.mean([1 / len(CLASSES[field]) for field in CORE_FIELDS]) == pytest.approx(0.2833, abs=5e-5)


@pytest.mark.parametrize(
    ("x_m", "y_m", "rate_mps", "expected"),
    [
        (20, 0, -8, ("front", "approaching", "high", "fast")),
        (20, 4, -4, ("left", "approaching", "medium", "medium")),
        (20, -4, -1, ("right", "approaching", "low", "slow")),
        (2, 0, 0.5, ("front", "receding", "low", "slow")),
        *(
            (*object_state, ("none", "none", "low", "none"))
            for object_state in [(20, 0, 0.49), (20, 0, nan), (-1, 0, 5)]
        ),
        *(
            (*object_state, ("none", "none", "low", "none"))
            for object_state in [(72, 0, 5), (20, 16, 5), (20, -16, 5)]
        ),
    ],
)
def test_answers_for_a_single_object(x_m, y_m, rate_mps, expected):
    answers, _ = answers_for([RadarFrameObject(x_m, y_m, rate_mps, "sedan")])
    assert (answers.sector, answers.motion, answers.risk, answers.speed_bin) == expected


@given(
    st.lists(
        st.builds(
            RadarFrameObject, st.floats(-9, 80), st.floats(-20, 20), st.floats(-30, 30), st.just("other")
        )
    )
)
def test_the_rules_answers_are_in_the_closed_sets_and_never_contradict(objects):
    answers, nearest = answers_for(objects)
    pairs = list(answers.to_dict().items())
    assert all(format_scene_answer(field, value) in CLASSES[field] for field, value in pairs[:-1])
    assert not any(
        are_contradictory(first_answer, second_answer, nearest.range_m if nearest else None)
        for first_answer in pairs
        for second_answer in pairs
    )


@pytest.mark.parametrize(
    ("category", "names"),
    [
        ("sedan", "Sedan,vehicle.car,vehicle.emergency.police,CAR,VAN,PassengerCar,cars"),
        ("large_vehicle", "Bus or Truck,vehicle.bus.bendy,vehicle.construction,vehicle.train,TRUCK,buses"),
        (
            "pedestrian",
            "Pedestrian Group,human.pedestrian.construction_worker,human.pedestrian.police_officer",
        ),
        ("other", "Bicycle Group,vehicle.motorcycle,vehicle.other,animal,cart,"),
        (None, "movable_object.trafficcone,static_object.bicycle_rack,vehicle.ego_trailer,traffic cone"),
    ],
)
def test_category_names(category, names):
    assert {name: map_category(name) for name in names.split(",")} == dict.fromkeys(
        names.split(","), category
    )


def test_labels_alone_give_the_known_answers(tmp_path):
    windows = create_tracks_project(tmp_path).label_scenes()
    assert [window.frame for window in windows] == [f"1/{index:05}" for index in range(10, 15)]
    first = windows[0]
    assert first.answers == SceneAnswers(2, "front", "approaching", "medium", "sedan", "medium", -4.0)
    assert first.nearest == RadarFrameObject(20.0, 0.0, -4.0, "sedan", "0")


def test_a_window_never_crosses_a_dropped_sweep(tmp_path):
    project = create_tracks_project(tmp_path, indices=[*range(1, 12), *range(13, 24)])
    assert [window.frame[2:] for window in project.label_scenes()] == ["00010", "00011", "00022", "00023"]
    assert (
        "sweep 1 since the start or a gap"
        in list(label_scene_windows(load_scene_data(project), project.dataset.radars[0]))[11]
    )


@given(st.lists(st.sampled_from([70, 100, 100, 100, 130, 200, 5000]), max_size=40))
def test_single_sweep_window_matches_the_scene_window_lengths(steps):
    radar_records = [
        RadarRecord("R", int(time), "", np.eye(4), np.zeros(3)) for time in np.cumsum([0, *steps])
    ]
    scene_data = SceneData(None, [], {}, {"R": radar_records})
    lengths = compute_window_lengths(radar_records)
    for index, radar_record in enumerate(radar_records):
        assert (
            get_sweep_window(scene_data, radar_record)
            == radar_records[index + 1 - lengths[radar_record.timestamp_us] : index + 1]
        )


def test_range_rates_with_poses_match_the_box_labels(project):
    scene_data = load_scene_data(project)
    errors_mps = []
    frame_objects = list_radar_frame_objects(scene_data, project.dataset.radars[0])
    for frame in scene_data.frames[1:-1]:
        rows = project.frame(frame.id, settings=LabelSettings(source="boxes")).labels.rows()
        by_track = {row.id.rpartition(":")[2]: row.radial_relative_mps for row in rows if row.kept}
        errors_mps += [
            radar_object.range_rate_mps - by_track[radar_object.track]
            for radar_object in frame_objects[frame.index]
            if radar_object.track in by_track
        ]
    assert len(errors_mps) > 5 and np.abs(errors_mps).max() < 0.3


def test_scene_labelling_without_tracks_raises_user_error(dataset_copy):
    edit_table(dataset_copy, "sample_annotation", lambda rows: [])
    with pytest.raises(UserError, match="answered from tracks"):
        open_project(dataset_copy).label_scenes()


def test_cli_labels_imports_and_exports_scene_answers(tmp_path):
    from dopplerlens.app.cli import app

    def run_cli(command, *options):
        result = CliRunner().invoke(
            app, [*command.split(), str(data), *map(str, options)], catch_exceptions=False
        )
        return json.loads(result.stdout)

    data = write_tracks(tmp_path / "labels")
    sheet = tmp_path / "windows.csv"
    summary = run_cli("label", "--kind", "scene", "--scene", "urban", "--out", sheet, "--json")
    assert summary["windows"] == len(read_csv(sheet)) == summary["classes"]["category"]["sedan"] == 5
    header, first, *_ = sheet.read_text().splitlines()
    sheet.write_text(f"{header},verdict\n{first.replace('sedan', 'Large vehicle')},correct")
    assert run_cli("review import", sheet, "--json")["recorded"] == 1
    status = run_cli("review status", "--json")
    assert (status["scene_answers"]["verdicts"], status["verdicts"], status["elsewhere"]) == (
        {"corrected": 1},
        {},
        0,
    )
    assert run_cli("export", "--kind", "scene", "--out", tmp_path / "out.csv", "--json")["rows"] == 5
    assert read_csv(tmp_path / "out.csv")[0]["category"] == "large_vehicle"
    with pytest.raises(UserError, match="Leave out --filter"):
        run_cli("label", "--kind", "scene", "--filter", "paper")


def test_the_real_labels_give_the_papers_counts(real_nuscenes, tmp_path):
    with tarfile.open(real_nuscenes.parent / "kradar" / "labels_v2_1.tar.xz", "r|xz") as archive:
        for member in archive:
            *_, sequence, name = ["", *member.name.split("/")]
            if member.isfile() and sequence in map(str, range(41, 49)):
                (tmp_path / "labels" / sequence).mkdir(parents=True, exist_ok=True)
                (tmp_path / "labels" / sequence / name).write_bytes(archive.extractfile(member).read())
    windows = open_project(tmp_path / "labels").label_scenes()
    counts = count_answer_classes(windows)
    assert len(windows) == 4208
    assert list(counts["category"].values()) == pytest.approx([1371, 1993, 524, 320, 0], abs=10)
    assert counts["risk"]["low"] == pytest.approx(3355, abs=20)
