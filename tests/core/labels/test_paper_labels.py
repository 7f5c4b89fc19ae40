from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from benchmarks.devkit_labels import write_devkit_labels
from msgspec import structs
from support.data import StubDataset, edit_table, load_scene_data, make_car_boxes, read_csv, read_stored_rows

from dopplerlens.core import LabelSettings, PaperFilter, open_project
from dopplerlens.core.exports.export import write_label_table
from dopplerlens.core.labels import bulk
from dopplerlens.core.utils.progress import Cancelled

PAPER = LabelSettings(PaperFilter())


def test_real_labels_agree_with_the_devkit(real_nuscenes, tmp_path):
    write_devkit_labels(real_nuscenes, tmp_path / "devkit.csv")
    write_label_table(open_project(real_nuscenes).label(PAPER), tmp_path / "ours.csv")
    actual, expected = (
        sorted(read_csv(tmp_path / f), key=lambda r: r["frame"]) for f in ("ours.csv", "devkit.csv")
    )
    assert (len(actual), sum(row["kept"] == "true" for row in actual)) == (12_379, 5_904)
    assert sum(row["motion"] == "moving" for row in actual) == 1_429
    assert [(r["scene"], r["frame"], r["kept"]) for r in actual] == [
        (r["scene"], r["frame"], r["kept"]) for r in expected
    ]
    tolerances = {
        "u": 0.05,
        "v": 0.05,
        "depth_m": 0.001,
        "radial_relative_mps": 0.001,
        "radial_ground_mps": 0.001,
    }
    for name, tolerance in tolerances.items():
        assert (
            np.abs([float(a[name]) - float(b[name]) for a, b in zip(actual, expected, strict=True)]).max()
            <= tolerance
        )


def test_paper_filter_marks_occluded_and_masked_returns():
    returns = [(40, 0, 0), (40.2, 0, 0), (50, 0, 0), (50, 2, 0), (45, 2, 0, 1), (-5, 0, 0)]
    labelled = StubDataset([returns]).compute_labelled_frame(PAPER)
    assert [row.reason for row in labelled.labels.rows()] == [None, None, "occluded", None, "masked"]
    assert labelled.labels.filter_result.occluder_xyz_m[2].tolist() == [40, 0, 0.5]


def test_box_labels_mark_occlusion_and_unknown_velocity():
    bench = StubDataset([[]], make_car_boxes((20, 0, -5), (40, 0, 3), (30, 8, np.nan), (30, -8, 0)))
    near, far, unknown, parked = bench.compute_labelled_frame(LabelSettings(source="boxes")).labels.rows()
    assert (near.motion, near.kept, near.radial_ground_mps) == ("moving", True, pytest.approx(-5, abs=0.01))
    assert (far.reason, unknown.reason, parked.motion) == ("behind_box", "no_velocity", "stationary")
    assert unknown.radial_ground_mps is None and unknown.motion is None


@pytest.mark.parametrize("settings", [PAPER, LabelSettings(), LabelSettings(source="boxes")])
def test_bulk_table_matches_per_frame_labels(project, settings):
    frames = [frame for scene in (0, 1) for frame in load_scene_data(project, scene).frames]
    expected = [row for frame in frames for row in project.frame(frame.id, settings=settings).labels.rows()]
    assert read_stored_rows(project.label(settings)) == [structs.astuple(row) for row in expected]


@pytest.mark.parametrize("rule", [PaperFilter(), LabelSettings().filter])
def test_batched_labelling_matches_per_frame_labelling(real_nuscenes, rule, monkeypatch):
    dataset = open_project(real_nuscenes).dataset
    settings = LabelSettings(rule, cameras=("all",))

    def label_first_frames():
        frames = bulk.iter_labelled_frames(dataset, dataset.scenes[:1], settings, [], boxes=False)
        return [labelled.labels.rows() for labelled in islice(frames, 18)]

    batched_rows = label_first_frames()
    monkeypatch.setattr(bulk, "_RETURNS_PER_BATCH", -1)
    assert label_first_frames() == batched_rows and len({rows[0].camera for rows in batched_rows if rows}) > 1


def test_worker_processes_give_the_same_rows(project, simulated, tmp_path, monkeypatch):
    serial_rows = read_stored_rows(project.label())
    monkeypatch.setattr(bulk, "_MAX_SERIAL_VIEW_COUNT", 0)
    monkeypatch.setattr(bulk, "_VIEWS_PER_SHARD", 1)
    assert read_stored_rows(open_project(simulated, tmp_path / "other").label()) == serial_rows


def test_a_filter_never_moves_or_renames_a_return(project):
    paper, default = (read_stored_rows(project.label(settings)) for settings in (PAPER, LabelSettings()))
    assert [row[:10] for row in paper] == [row[:10] for row in default]
    assert len({row[0] for row in paper}) == len(paper)


def test_invalid_files_are_counted_and_a_repair_invalidates_the_cache(dataset_copy):
    project = open_project(dataset_copy)
    original = project.label(PAPER).summary
    truncated, empty, absent, _ = paths = [
        Path(f.radar_records["RADAR_FRONT"].path) for f in load_scene_data(project).frames[:4]
    ]
    saved = [path.read_bytes() for path in paths]
    truncated.write_bytes(saved[0][:-200])
    empty.write_bytes(b"")
    absent.unlink()
    summary = project.label(PAPER).summary
    assert (summary.damaged_files, summary.missing_files) == (2, 1) and 0 < summary.labels < original.labels
    assert [
        any(name in problem for problem in summary.problems) for name in (truncated.name, empty.name)
    ] == [
        True,
        True,
    ]
    for path, content in zip(paths, saved, strict=True):
        path.write_bytes(content)
    assert project.label(PAPER).summary == original


def test_a_frame_that_the_tables_leave_incomplete_is_counted(dataset_copy):
    removed_name = Path(
        load_scene_data(open_project(dataset_copy)).frames[1].camera_records["CAM_FRONT"].path
    ).name
    edit_table(
        dataset_copy, "sample_data", lambda rows: [row for row in rows if removed_name not in row["filename"]]
    )
    summary = open_project(dataset_copy).label().summary
    assert summary.missing_files == 1 and summary.kept > 0


def test_every_camera_gets_labels_from_the_radars_that_face_it(real_nuscenes):
    store = open_project(real_nuscenes).label(LabelSettings(PaperFilter(), cameras=("all",)), ["scene-0103"])
    rows = read_stored_rows(store)
    assert len({row[3] for row in rows}) == 6 and len({row[0].split(":")[3] for row in rows}) == 5


def test_cancelling_leaves_no_labels(project):
    def cancel_labelling(stage, fraction):
        if fraction:
            raise Cancelled

    with pytest.raises(Cancelled):
        project.label(progress=cancel_labelling)
    assert not list((project.cache / "labels").iterdir())
