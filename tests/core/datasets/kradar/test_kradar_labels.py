from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.kradar_files import (
    format_label_filename,
    format_label_header,
    format_label_row,
    load_first_scene,
    write_file,
    write_labels,
    write_poses,
)

from dopplerlens.core import open_project
from dopplerlens.core.datasets.kradar import index
from dopplerlens.core.datasets.kradar.index import parse_labels
from dopplerlens.core.utils.errors import DatasetError


def get_tracks_and_speeds(data):
    frames = load_first_scene(data).frames
    return [f.boxes.tracks for f in frames], [f.boxes.relative_mps[:, 0].round(2).tolist() for f in frames]


@pytest.mark.parametrize(
    ("version", "ids", "visible"),
    [("v1.0", "0, 0", None), ("v1.1", "R, 0, 0", [True]), ("v2.0", "7", None), ("v2.1", "L1, 7", [False])],
)
def test_every_version_gives_the_same_box(tmp_path, version, ids, visible):
    frames = [
        [format_label_row(ids, 20 + frame_index / 2, 3.0, "Bus or Truck", yaw=450.0)]
        for frame_index in range(3)
    ]
    data = write_labels(tmp_path / "data" / "5", frames)
    assert open_project(data).dataset.version == f"labels {version}"
    boxes = load_first_scene(data).frames[1].boxes
    assert boxes.categories == ["Bus or Truck"]
    assert boxes.centres_m.tolist() == [[20.5, 3, -1]]
    assert boxes.size_m.tolist() == [[4, 2, 1.5]]
    assert boxes.world_from_box[0, :3, 0] == pytest.approx([0, 1, 0])
    assert boxes.relative_mps[0] == pytest.approx([5, 0, 0])
    assert (None if boxes.radar_visible is None else boxes.radar_visible.tolist()) == visible


@pytest.mark.parametrize(
    "text",
    [
        f"{format_label_header(0)}{format_label_row(1, 9.5)}",
        f"{format_label_header(0)} \n{format_label_row('LR, 1', 9.5)}\n\n",
        f"\ufeff{format_label_header(0)}\r\n{format_label_row('0, -1', 9.5)}\r\n",
        f"{format_label_header(0)}\n# 0, -1, Sedan, 10, 20, 30, 40\n{format_label_row(0, '95e-1')}",
        "* radar idx: 00033, lidar idx: 00001, camera idx: 00002, time: 1643184735.0, "
        f"prev lidar idx: -1, sequence: 9\r\n{format_label_row('0, -1', 9.5)}",
    ],
)
def test_irregular_files_parse(text):
    file = parse_labels(text.encode())
    assert (file.radar, file.lidar, file.front, file.timestamp_us) == (33, 1, 2, 1_643_184_735_000_000)
    assert file.boxes == [(9.5, 0, -1, 0, 2, 1, 0.75)]


@given(st.integers(0, 220), st.integers(0, 12), st.binary(max_size=6))
def test_corrupt_file_parses_to_valid_boxes_or_raises(byte_offset, removed, inserted):
    original = "\n".join(
        [format_label_header(0), format_label_row("R, 1", 9.5), format_label_row("L, 2", 12.0)]
    ).encode()
    with suppress(ValueError):
        file = parse_labels(original[:byte_offset] + inserted + original[byte_offset + removed :])
        assert len(file.rows) == len(file.boxes)
        assert np.isfinite(file.boxes).all()


@pytest.mark.parametrize(
    "content",
    [
        "",
        "\0" * 50,
        f"{format_label_header(4)}\n*, R, 100, Sedan, 22.0, 0",
        f"{format_label_header(4)}\n{format_label_row(1, 'nan')}",
        format_label_header(3),
    ],
)
def test_damaged_file_is_reported_and_other_frames_load(data, content):
    write_poses(data, 1, range(12))
    path = write_file(data / "1" / "info_label" / format_label_filename(4), content)
    assert any(str(path) in note for note in open_project(data).dataset.list_missing_components())
    scene_data = load_first_scene(data)
    assert [frame.id for frame in scene_data.frames[3:5]] == ["1/00036", "1/00038"]
    assert scene_data.frames[4].world_from_ego[0, 3] == 5
    assert scene_data.frames[4].boxes.velocity_mps[0, 0] == pytest.approx(15)


def test_labels_that_are_all_damaged_are_refused_by_name(tmp_path):
    write_file(tmp_path / "data" / "1" / format_label_filename(0), "nothing")
    with pytest.raises(DatasetError, match=format_label_filename(0)):
        open_project(tmp_path / "data")


def test_v1_tracks_follow_the_previous_index(tmp_path):
    frames = [
        [format_label_row("0, -1", 10), format_label_row("1, -1", 30)],
        [format_label_row("0, 1", 29), format_label_row("1, 0", 11)],
        [format_label_row("0, 1", 12), format_label_row("1, -1", 28), format_label_row(2, 50)],
    ]
    (first, second, third), speeds = get_tracks_and_speeds(write_labels(tmp_path / "data" / "1", frames))
    assert first == second
    assert set(first) & set(third) == {first[0]}
    assert speeds[1] == [10, -10]


def test_unknown_and_repeated_ids_are_separate_tracks(tmp_path):
    frames = [
        [format_label_row(-1, 10), format_label_row(-1, 11), format_label_row(5, 30), format_label_row(5, 33)]
        for _ in range(3)
    ]
    tracks, speeds = get_tracks_and_speeds(write_labels(tmp_path / "data" / "1", frames))
    assert [len(set(frame_tracks)) for frame_tracks in tracks] == [4, 4, 4]
    assert np.isnan(speeds).all()


@pytest.mark.parametrize("jump_m", [3, 12])
def test_a_jump_gives_no_false_velocity(tmp_path, jump_m):
    frames = [
        [format_label_row(5, 20 + frame_index / 2 + jump_m * (frame_index >= 3))] for frame_index in range(6)
    ]
    tracks, speeds = get_tracks_and_speeds(write_labels(tmp_path / "data" / "1", frames))
    assert tracks == [["5"]] * 3 + [["5.2"]] * 3
    assert speeds == [[5]] * 6


def test_oncoming_traffic_is_not_split_as_a_position_jump(tmp_path):
    frames = [[format_label_row(5, 90 - 5.5 * frame_index)] for frame_index in range(4)]
    assert get_tracks_and_speeds(write_labels(tmp_path / "data" / "1", frames))[1] == [[-55]] * 4


def test_newest_label_version_is_used_per_sequence(tmp_path):
    data = tmp_path / "data"
    path_templates = {
        "0, 0": "{}/info_label",
        "R, 0, 0": "kradar_revised_label_v1_1/{}_info_label_revised",
        "1": "kradar_revised_label_v2_0/KRadar_refined_label_by_UWIPL/{}",
        "R, 1": "{}/info_label_rev2",
    }
    for version_rank, (ids, path_template) in enumerate(path_templates.items(), start=1):
        for sequence in range(version_rank, 5):
            write_labels(data / path_template.format(sequence), [[], [format_label_row(ids, version_rank)]])
    dataset = open_project(data).dataset
    assert [scene_data.frames[1].boxes.centres_m[0, 0] for scene_data in dataset.drives(dataset.scenes)] == [
        1,
        2,
        3,
        4,
    ]


def test_index_is_rebuilt_only_when_a_file_changes(data, monkeypatch):
    before = open_project(data).dataset.compute_signature(())
    with monkeypatch.context() as patch:
        patch.delattr(index, "read_label_file")
        assert open_project(data).dataset.compute_signature(()) == before
    write_labels(data / "1" / "info_label", [[format_label_row("R, 100", 20.25)]])
    assert load_first_scene(data).frames[0].boxes.centres_m[0, 0] == 20.25
    assert open_project(data).dataset.compute_signature(()) != before
