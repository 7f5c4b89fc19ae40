from types import SimpleNamespace

import numpy as np
import pytest
from benchmarks.click_quality import answer_clicks, sample_clicks
from msgspec import structs
from support.data import StubDataset
from support.label_references import link_without_annotations
from support.logs import CAR_MPS, edit_text, write_calibration, write_csv, write_log

from dopplerlens.core import ConsensusFilter, LabelSettings, judge, open_project
from dopplerlens.core.datasets.records import Frame, RadarRecord, SceneData, build_sweep
from dopplerlens.core.geometry.velocity import wrap_speed
from dopplerlens.core.labels.frames import label_frame
from dopplerlens.core.questions.radar_answers import get_radar_answer
from dopplerlens.core.radar.objects import ObjectClass
from dopplerlens.core.radar.tracks import track_scene

STEP_S = 0.075
CAR_SCATTERERS_M = np.array([-2.1 + 0.6j, -2.1 - 0.6j, 0.8j, -0.8j, 1.5])


def track_paths(
    paths,
    step_count,
    *,
    scatterers_m=CAR_SCATTERERS_M,
    radars=("front",),
    is_seen=None,
    clutter_count=5,
    period_mps=None,
):
    """Track objects from noisy sweeps of standing radars, and return the listed objects at each step.

    Each path maps a time to a complex position. `is_seen(radar, time_s)` is false where a radar misses them.
    """
    rng, sweeps = np.random.default_rng(0), {}
    for radar in radars:
        for step in range(step_count):
            time_s = step * STEP_S
            positions_m = [rng.uniform(5, 80, clutter_count) * np.exp(1j * rng.uniform(-1, 1, clutter_count))]
            radial_mps = [rng.uniform(-10, 10, clutter_count)]
            for path in paths if is_seen is None or is_seen(radar, time_s) else ():
                velocity_mps = (path(time_s + 0.01) - path(time_s - 0.01)) / 0.02
                points_m = path(time_s) + scatterers_m * np.exp(1j * np.angle(path(99) - path(-99)))
                noise = rng.normal(0, 1, (3, len(points_m)))
                positions_m.append(points_m + 0.15 * (noise[0] + 1j * noise[1]))
                radial_mps.append((velocity_mps * points_m.conj()).real / abs(points_m) + 0.05 * noise[2])
            xy_m, doppler_mps = np.concatenate(positions_m), np.concatenate(radial_mps)
            xyz_m = np.column_stack([xy_m.real, xy_m.imag, np.zeros(len(xy_m))])
            record = RadarRecord(radar, round(time_s * 1e6), "", np.eye(4), np.zeros(3))
            sweeps[record] = (
                build_sweep(xyz_m, wrapped_mps=wrap_speed(doppler_mps, period_mps))
                if period_mps
                else build_sweep(xyz_m, doppler_mps, np.zeros(3))
            )
    dataset = SimpleNamespace(
        radars=radars,
        read_sweep=sweeps.get,
        doppler_period_mps=period_mps,
        has_unambiguous_doppler=not period_mps,
        radar_measures_height=False,
    )
    frames = [
        Frame(str(step), "s", step, round(step * STEP_S * 1e6), np.eye(4), 0.0, {}, {}, None)
        for step in range(step_count)
    ]
    records = {radar: [record for record in sweeps if record.sensor == radar] for radar in radars}
    tracks = track_scene(dataset, SceneData(None, frames, {}, records))
    return [objects.states[objects.is_listed] for objects in map(tracks.sample_objects, frames)]


def test_a_crossing_car_keeps_its_id_and_full_velocity_through_zero_doppler():
    states = track_paths([lambda time_s: 25 + 8j * (time_s - 2.25)], 60)
    assert {tuple(state.track) for state in states} == {(1,)}
    # These scatterers do not shift to the side that faces the radar, as the model expects.
    np.testing.assert_allclose([state.velocity_mps[0] for state in states[10:50]], 8j, atol=0.8)
    assert abs(states[30].position_m[0] - 25) < 1 and states[30].object_class[0] == ObjectClass.VEHICLE
    assert 4 < states[30].size_m[0, 0] < 5.5 and abs(states[30].heading[0] - 1j) < 0.1


def test_a_car_keeps_its_id_through_a_stop():
    def get_position_m(time_s):
        return 30 + 3j - max(2 - time_s, 0) ** 2 + max(time_s - 6, 0) ** 2

    states = track_paths([get_position_m], 110)
    assert {tuple(state.track) for state in states} == {(1,)}
    np.testing.assert_allclose(
        [states[step].velocity_mps[0] for step in (5, 53, 104)], [3.25, 0, 3.6], atol=0.4
    )


def test_a_vehicle_that_ends_where_it_began_is_not_listed():
    def get_position_m(time_s):
        return 30 + 3j - max(2 - time_s, 0) ** 2 - max(time_s - 3, 0) ** 2

    assert not any(map(len, track_paths([get_position_m], 66)))


def test_radars_are_fused_and_a_gap_between_their_views_is_bridged():
    def is_seen(radar, time_s):
        return time_s < 1.8 if radar == "left" else time_s > 2.7

    states = track_paths([lambda time_s: 15 + 4j + 9 * time_s], 60, radars=("left", "right"), is_seen=is_seen)
    assert {tuple(state.track) for state in states} == {(1,)}
    assert abs(states[30].velocity_mps[0] - 9) < 0.4


def test_tracking_goes_on_after_the_radar_with_the_most_sweeps_stops():
    dataset = StubDataset.from_constant_velocity([(20, 0.4, 6), (20, -0.4, 6)])
    (first_record, *_), dataset.radars = dataset.drive.radar_records["RADAR"], ("RADAR", "FAST")
    dataset.drive.radar_records["FAST"] = [
        structs.replace(first_record, sensor="FAST", timestamp_us=-3_000_000 + 40_000 * index, path="-1")
        for index in range(30)
    ]
    dataset.sweeps.append([])
    assert dataset.list_filter_reasons(LabelSettings(radars=("RADAR",))) == [None, None]


def test_a_scene_is_tracked_again_when_its_missing_sweeps_return(tmp_path):
    log = write_log(tmp_path / "log", poses=True)
    dataset = open_project(log).dataset
    (scene_data,) = dataset.drives(dataset.scenes)

    def label_car():
        return label_frame(
            dataset, scene_data, scene_data.frames[15], "camera", LabelSettings()
        ).labels.rows()

    paths = sorted((log / "radar").iterdir())[8:]
    for path in paths:
        path.rename(path.with_suffix(".absent"))
    assert label_car() == []
    for path in paths:
        path.with_suffix(".absent").rename(path)
    assert label_car()[0].object_class == "vehicle"


def test_cars_in_adjacent_lanes_stay_apart_and_a_bus_is_one_object():
    cars = track_paths([lambda time_s: 20 + 10 * time_s, lambda time_s: 21 + 3.5j + 10 * time_s], 40)[20]
    assert sorted(cars.position_m.imag) == pytest.approx([0, 3.5], abs=0.7)
    bus = track_paths([lambda time_s: 25 + 5j + 7 * time_s], 40, scatterers_m=np.arange(-6, 6.1, 1.5) - 1.2j)[
        20
    ]
    assert len(bus) == 1 and bus.size_m[0, 0] == pytest.approx(12, abs=2)


def test_a_pedestrian_is_classified_and_clutter_makes_no_object():
    walker = track_paths([lambda time_s: 15 + (1 + 1j) * time_s], 60, scatterers_m=np.zeros(1))[30]
    assert (
        walker.object_class.tolist() == [ObjectClass.PEDESTRIAN]
        and abs(walker.velocity_mps[0] - (1 + 1j)) < 0.3
    )
    assert not any(map(len, track_paths([], 60, clutter_count=60)))


def test_the_covariance_is_larger_across_the_line_of_sight():
    (covariance,) = track_paths([lambda time_s: 50 + 10 * time_s], 30)[15].velocity_covariance
    assert 0 < 2 * covariance[0, 0] < covariance[1, 1] < 1


@pytest.mark.parametrize("speed_mps", [-21.0, 9.0])
def test_wrapped_doppler_is_unwrapped_by_the_track(speed_mps):
    (velocity_mps,) = track_paths([lambda time_s: 60 + 3j + speed_mps * time_s], 25, period_mps=3.865)[
        12
    ].velocity_mps
    assert velocity_mps.real == pytest.approx(speed_mps, abs=0.3)


@pytest.mark.parametrize("poses", [True, False])
def test_labels_carry_the_track_and_the_velocity_in_the_ego_frame(tmp_path, poses):
    project = open_project(write_log(tmp_path / "log", turn_radps=0.1, poses=poses))
    car, *poles = project.frame("log/0010").labels.rows()
    assert (car.track, car.object_class) == ("1", "vehicle")
    assert complex(car.velocity_x_mps, car.velocity_y_mps) == pytest.approx(CAR_MPS * np.exp(-0.1j), abs=0.3)
    assert {(pole.object_class, pole.velocity_x_mps) for pole in poles} == {("static", 0)}
    assert all(pole.track for pole in poles)


def test_a_log_with_a_declared_period_gets_radar_labels(tmp_path):
    log, period_mps = write_log(tmp_path / "log", poses=True), 5.2
    expected = {
        label.id: label for label in open_project(log, tmp_path / "a").frame("log/0010").labels.rows()
    }
    for path in (log / "radar").iterdir():
        rows = np.loadtxt(path, delimiter=",", skiprows=1)
        rows[:, 3] = wrap_speed(rows[:, 3], period_mps)
        write_csv(path, ["x_m", "y_m", "z_m", "doppler_mps"], rows.tolist())
    write_calibration(log, radar={"doppler_period_mps": period_mps})
    kept = [
        label for label in open_project(log, tmp_path / "b").frame("log/0010").labels.rows() if label.kept
    ]
    assert len(kept) > len(expected) / 2 and kept[0].motion == "moving"
    for label in kept:
        assert label.radial_ground_mps == pytest.approx(expected[label.id].radial_ground_mps, abs=0.01)
        assert label.radial_relative_mps == pytest.approx(expected[label.id].radial_relative_mps, abs=0.01)


def test_kradar_gives_radar_labels_only_on_request(simulated_kradar):
    project = open_project(simulated_kradar)
    frame = next(project.dataset.drives(project.dataset.scenes)).frames[6]
    assert project.frame(frame.id).labels.source == "boxes"
    labels = project.frame(frame.id, settings=LabelSettings().select_source("radar", project.dataset)).labels
    rows = labels.rows()
    assert labels.source == "radar" and sum(row.kept for row in rows) > 5
    assert all((row.radial_relative_mps is None) == (row.reason == "ambiguous") for row in rows)


def test_road_returns_do_not_occlude_where_height_is_measured(tmp_path):
    log = write_log(tmp_path / "log", speed_mps=0.0, poses=True, tracks=False)

    def label_car(height_m):
        for path in (log / "radar").iterdir():
            lines = [f"{x_m},{x_m / 20},{height_m - 0.5},0\n" for x_m in np.arange(20, 30, 0.25)]
            edit_text(path, lambda text, lines=lines: "".join([*text.splitlines(True)[:2], *lines]))
        return open_project(log).frame("log/0010").labels.rows()[0]

    assert label_car(0.0).kept and label_car(1.2).reason == "occluded"


def test_dense_sweeps_are_cut_to_the_limit_and_counted(tmp_path):
    log = write_log(tmp_path / "log", frames=3, speed_mps=0.0, poses=True, tracks=False)
    points = np.random.default_rng(0).uniform((15, -8, 0, 0), (25, 8, 0, 0), (3500, 4))
    for path in (log / "radar").iterdir():
        write_csv(path, ["x_m", "y_m", "z_m", "doppler_mps"], points.tolist())
    summary = open_project(log).label().summary
    assert (summary.kept, summary.returns_over_limit) == (9000, 1500)


def test_a_click_answers_from_the_first_object_and_never_borrows_another():
    dataset = StubDataset.from_constant_velocity([(20, 0.4, 6), (20, -0.4, 6), (45, 0, -12), (45, 0.5, -12)])
    labelled = dataset.compute_labelled_frame(LabelSettings())
    near = get_radar_answer(labelled, {}, 800, 486)  # the pixel of the far car's hidden returns is 800, 478
    assert (near.track, near.motion) == (labelled.labels.rows()[0].track, "moving")
    assert (near.speed_mps, near.velocity_x_mps, near.velocity_y_mps) == pytest.approx((6, 6, 0), abs=0.2)
    assert near.radial_interval_mps[0] < 6 < near.radial_interval_mps[1] and 0 < near.velocity_std_mps < 1
    assert get_radar_answer(labelled, {}, 800, 478).radial_ground_mps == pytest.approx(6, abs=0.2)
    for pixel in ((1000, 500), (800, 700), (800, 200)):  # beside it, the road and the sky
        assert get_radar_answer(labelled, {}, *pixel).radial_ground_mps is None


def test_verdicts_on_an_objects_labels_override_its_track(tmp_path):
    project = open_project(write_log(tmp_path / "log", poses=True))
    labelled = project.frame("log/0010")
    car = labelled.labels.rows()[0]

    def answer_above_return():
        return get_radar_answer(
            labelled, project.verdicts.get_active_verdicts([car.frame]), car.u, car.v - 2.5
        )

    assert answer_above_return().speed_mps == pytest.approx(CAR_MPS, abs=0.3)
    project.verdicts.record([judge(car, "correct", speed_mps=3.0)])
    assert (answer_above_return().radial_ground_mps, answer_above_return().speed_mps) == (3.0, None)
    project.verdicts.record([judge(car, "reject")])
    assert answer_above_return().radial_ground_mps is None


def test_zero_confirming_sweeps_keeps_a_single_return_and_lets_it_occlude():
    sweeps = [[(50, 0, 0)] for _ in range(11)]
    sweeps[5].append((20, 0, 5))
    assert StubDataset(sweeps).list_filter_reasons(LabelSettings()) == [None, "ghost"]
    assert StubDataset(sweeps).list_filter_reasons(LabelSettings(ConsensusFilter(sweeps=0))) == [
        "occluded",
        None,
    ]


def test_a_batch_of_real_sweeps_equals_single_reads(real_nuscenes):
    dataset = open_project(real_nuscenes).dataset
    records = next(dataset.drives(dataset.scenes)).radar_records["RADAR_BACK_LEFT"]
    (batch, counts), sweeps = dataset.read_sweep_batch(records), list(map(dataset.read_sweep, records))
    assert counts.tolist() == [len(sweep.xyz_m) for sweep in sweeps]
    for name in ("xyz_m", "radial_ground_mps", "radial_relative_mps", "quality"):
        np.testing.assert_array_equal(
            getattr(batch, name), np.concatenate([getattr(sweep, name) for sweep in sweeps])
        )


def test_real_clicks_without_annotations(real_nuscenes, tmp_path):
    clicks = sample_clicks(open_project(real_nuscenes).dataset, seed=0, needs_image=False)
    project = open_project(link_without_annotations(real_nuscenes, tmp_path / "blind"), tmp_path / "project")
    errors_mps = np.abs(
        answer_clicks(project, "radar", clicks, tmp_path)[:, 0] - [click.radial_mps for click in clicks]
    )
    groups = np.array([click.group for click in clicks])
    for group, min_correct, max_wrong in (
        ("Moving vehicles", 0.86, 0.09),
        ("Stationary vehicles", 0.85, 0.035),
        ("Road", 0, 0.03),
    ):
        assert np.mean(errors_mps[groups == group] <= 1) >= min_correct
        assert np.mean(errors_mps[groups == group] > 1) <= max_wrong
