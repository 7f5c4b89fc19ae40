import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from benchmarks.label_scorer import score_labels
from msgspec import structs
from support.data import StubDataset, edit_table, load_scene_data, make_car_boxes, read_csv

from dopplerlens.core import ConsensusFilter, LabelSettings, PaperFilter, UserError, open_project
from dopplerlens.core.datasets.sensor_files import read_pcd
from dopplerlens.core.exports.export import write_label_table
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.labels.records import count_kept_and_dropped
from dopplerlens.core.labels.settings import load_filter, save_filter

DEFAULT = LabelSettings()


def test_real_scores_without_box_annotations(real_nuscenes, tmp_path):
    unannotated = tmp_path / "blind"
    shutil.copytree(real_nuscenes / "v1.0-mini", unannotated / "v1.0-mini", copy_function=shutil.copyfile)
    for directory in ("samples", "sweeps"):
        (unannotated / directory).symlink_to(real_nuscenes / directory)
    for table in ("sample_annotation", "instance"):
        edit_table(unannotated, table, lambda rows: [])
    write_label_table(open_project(unannotated).label(), tmp_path / "labels.csv")
    score = score_labels(real_nuscenes, tmp_path / "labels.csv")
    assert score["wrong_fraction"] <= 0.025 and score["right_on_movers"] >= 950 and score["kept"] >= 14_000


def test_consensus_filter_has_fewer_errors_and_keeps_more_than_the_paper_filter(project, simulated, tmp_path):
    truth = {
        f"radar:{row['frame']}:CAM_FRONT:{row['radar']}:{row['row']}": row["seen_radial_ground_mps"]
        for row in read_csv(simulated / "truth" / "returns.csv")
    }

    def list_error_flags(settings):
        write_label_table(project.label(settings), tmp_path / "labels.csv")
        kept = [
            row for row in read_csv(tmp_path / "labels.csv") if row["kept"] == "true" and truth[row["id"]]
        ]
        return [abs(float(row["radial_ground_mps"]) - float(truth[row["id"]])) > 1 for row in kept]

    consensus, paper = list_error_flags(DEFAULT), list_error_flags(LabelSettings(PaperFilter()))
    assert np.mean(consensus) < np.mean(paper) / 2 and len(consensus) > len(paper)


def test_oncoming_traffic_behind_a_parked_car_is_dropped():
    labelled = StubDataset.from_constant_velocity(
        [(15, 3, 0), (16, 3.6, 0), (45, 9.6, -21)]
    ).compute_labelled_frame(DEFAULT)
    assert [row.reason for row in labelled.labels.rows()] == [None, None, "occluded"]
    assert 13.5 < labelled.labels.filter_result.occluder_xyz_m[2, 0] < 16
    assert count_kept_and_dropped(labelled.labels).tolist() == [
        [[0, 0], [2, 0]],
        [[0, 0]] * 2,
        [[0, 1], [0, 0]],
        [[0, 0]] * 2,
    ]


def test_wall_is_kept_where_the_paper_filter_drops_it():
    bench = StubDataset.from_constant_velocity([(forward_m, 5, 0) for forward_m in range(15, 40)])
    assert set(bench.list_filter_reasons(DEFAULT)) == {None}
    assert bench.list_filter_reasons(LabelSettings(PaperFilter())).count("occluded") == 24


def test_passing_car_does_not_occlude_itself():
    def measure(x_m, y_m):
        return x_m, y_m, -9 * x_m / np.hypot(x_m, y_m)

    times_s = np.arange(-5, 6) * StubDataset.SWEEP_INTERVAL_S
    sweeps = [[measure(8.5 - 9 * time_s, 3.6), measure(6.5 - 9 * time_s, 3)] for time_s in times_s]
    assert StubDataset(sweeps).list_filter_reasons(DEFAULT) == [None, None]


def test_a_tracked_object_occludes_and_precipitation_does_not():
    assert StubDataset.from_constant_velocity([(10, 0, 4), (50, 0, 0)]).list_filter_reasons(DEFAULT) == [
        None,
        "occluded",
    ]
    rng = np.random.default_rng(0)
    snow = [
        [(50, 0, 0), *rng.uniform((4, -6, 1.5), (20, 6, 6), (18, 3)) * [1, 1, rng.choice([-1, 1])]]
        for _ in range(21)
    ]
    pole_reason, *snow_reasons = StubDataset(snow).list_filter_reasons(DEFAULT)
    assert pole_reason is None and set(snow_reasons) == {"ghost"}


def test_occluder_missing_from_the_current_sweep_still_occludes():
    dataset = StubDataset.from_constant_velocity([(50, 0, 0), (20, 0, 5)])
    del dataset.sweeps[10][1]
    assert dataset.list_filter_reasons(DEFAULT) == ["occluded"]


def test_single_sweep_mover_is_a_ghost_only_with_neighbouring_sweeps():
    assert StubDataset([[], [], [(30, 0, 9), (30, 9, 0)], [], []]).list_filter_reasons(DEFAULT) == [
        "ghost",
        None,
    ]
    assert StubDataset([[(30, 0, 9)]]).list_filter_reasons(DEFAULT) == [None]


def test_quality_states_and_confidence():
    bench = StubDataset.from_constant_velocity(
        [(30, left_m, 0, quality) for quality, left_m in enumerate((-16, -8, 0, 8, 16))]
    )
    rows = bench.compute_labelled_frame(DEFAULT).labels.rows()
    assert [row.reason for row in rows] == [None, None, "artefact", "ambiguous", "invalid"]
    lone = StubDataset([[], [], [(30, -16, 0)], [], []]).compute_labelled_frame(DEFAULT).labels.rows()[0]
    assert 0.5 < lone.confidence < rows[0].confidence < 1


def test_real_stopped_vehicles_are_stationary_and_ambiguous_motion_is_unknown(real_nuscenes):
    project, stopped, ambiguous = open_project(real_nuscenes), [], []
    for frame in load_scene_data(project, 2).frames:
        codes = read_pcd(frame.radar_records["RADAR_FRONT"].path)["dyn_prop"]
        rows = project.frame(frame.id).labels.rows()
        for row in (row for row in rows if row.kept and row.motion_basis != "track"):
            code, slow = codes[int(row.id.rpartition(":")[2])], abs(row.radial_ground_mps) <= 0.5
            stopped += [row.motion] * bool(code == 7 and slow)
            ambiguous += [row.motion] * bool(code in (1, 3) and not slow)
    assert set(stopped) == {"stationary"} and set(ambiguous) == {None}


def test_box_occlusion_detects_an_occluder_without_returns_only_when_enabled():
    bench = StubDataset.from_constant_velocity(
        [(50, 0, 0), (50, -15, 0)], make_car_boxes((20, 0, 8), (20, -6, 0))
    )
    assert bench.list_filter_reasons(DEFAULT) == [None, None]
    assert bench.list_filter_reasons(LabelSettings(box_occlusion=True)) == ["behind_box", None]


def test_lidar_occlusion_detects_a_wall_and_ignores_the_road(dataset_copy):
    def append_row(table, **row):
        edit_table(dataset_copy, table, lambda rows: [*rows, row])

    frame = load_scene_data(open_project(dataset_copy)).frames[1]
    records = json.loads((dataset_copy / "v1.0-mini" / "sample_data.json").read_text())
    record = next(row for row in records if frame.camera_records["CAM_FRONT"].path.endswith(row["filename"]))
    append_row("sensor", token="s", channel="LIDAR_TOP", modality="lidar")
    append_row(
        "calibrated_sensor",
        token="c",
        sensor_token="s",
        translation=[0, 0, 2],
        rotation=[1, 0, 0, 0],
        camera_intrinsic=[],
    )
    append_row(
        "sample_data",
        **record | {"token": "l", "calibrated_sensor_token": "c", "filename": "samples/LIDAR_TOP/a.bin"},
    )
    project, settings = open_project(dataset_copy), LabelSettings(lidar_occlusion=True)
    assert "a.bin is missing" in project.frame(frame.id, settings=settings).warnings[0]

    wall = np.mgrid[10:10.1:1, 0:9:0.03, -1.6:1:0.1].reshape(3, -1).T
    road = np.mgrid[4:60:0.3, -20:20:0.1, -2:-1.9:1].reshape(3, -1).T
    path = Path(dataset_copy / "samples" / "LIDAR_TOP" / "a.bin")
    path.parent.mkdir()
    np.pad(np.vstack([wall, road]), ((0, 0), (0, 2))).astype("<f4").tofile(path)
    before, after = (
        project.frame(frame.id, settings=label_settings).labels for label_settings in (DEFAULT, settings)
    )
    forward_m, left_m, _ = transform_points(invert_pose(frame.world_from_ego), before.world_m).T
    reasons = np.array([row.reason for row in after.rows()])[before.filter_result.reason == 0]
    forward_m, left_m = forward_m[before.filter_result.reason == 0], left_m[before.filter_result.reason == 0]
    assert set(reasons[(left_m > 1) & (forward_m > 15)]) == {"behind_lidar"} and set(
        reasons[left_m < -1]
    ) == {None}


def test_presets_round_trip_and_invalid_presets_are_rejected(tmp_path):
    rule = structs.replace(ConsensusFilter(), sweeps=1)
    save_filter("night run", rule, tmp_path)
    assert load_filter("night run", tmp_path) == rule
    for name in ("Paper", "../up", ""):
        with pytest.raises(UserError, match="Name it"):
            save_filter(name, rule, tmp_path)
    (tmp_path / "bad.json").write_text('{"type": "paper", "radius_px": -1}')
    with pytest.raises(UserError, match="radius_px"):
        load_filter("bad", tmp_path)
    (tmp_path / "bad.json").write_text('{"format": 2, "type": "paper"}')
    with pytest.raises(UserError, match="newer"):
        load_filter("bad", tmp_path)


def test_the_21_mps_return_of_the_first_real_frame_is_dropped(real_nuscenes):
    rows = open_project(real_nuscenes).frame("ca9a282c9e77460f8360f564131a8af5", "CAM_BACK").labels.rows()
    assert [row.kept for row in rows if abs(row.radial_ground_mps) > 20] == [False]
