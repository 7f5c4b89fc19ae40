from types import SimpleNamespace

import numpy as np
import pytest
from support.unwrapping import compute_track_errors

from dopplerlens.core import open_project
from dopplerlens.core.datasets.records import RadarRecord, SceneData, build_sweep
from dopplerlens.core.geometry.velocity import wrap_speed
from dopplerlens.core.radar.associations import ASSOCIATION_RADIUS_M, MAX_PROPOSAL_COUNT, ReturnKind
from dopplerlens.core.radar.proposer import Proposer, assign_returns
from dopplerlens.core.simulator import simulate_kradar
from dopplerlens.core.utils.errors import SensorFileError

PERIOD_MPS = 3.865182


def associate_objects(
    objects,
    sweep_count=10,
    period_mps=PERIOD_MPS,
    sensor_mps=np.nan,
    corrupt_indices=(),
    times_s=None,
    sweep_index=-1,
    clock_scale=1,
):
    """Simulate sweeps of `objects` and return the association at `sweep_index`.

    Each object is (x_m, y_m, relative speed along x in m/s), positioned at the last sweep.
    """
    times_s = np.arange(1 - sweep_count, 1) / 10 if times_s is None else times_s
    rows = np.array(objects, float).reshape(-1, 3)
    radar_records = [
        RadarRecord("r", round(1e9 + t * clock_scale * 1e6), str(n), np.eye(4), np.array([sensor_mps, 0, 0]))
        for n, t in enumerate(times_s)
    ]

    def read_sweep(radar_record):
        if int(radar_record.path) in corrupt_indices:
            raise SensorFileError("damaged")
        xyz_m = np.column_stack(
            [rows[:, 0] + rows[:, 2] * times_s[int(radar_record.path)], rows[:, 1], 0 * rows[:, 1]]
        )
        speed_mps = rows[:, 2] * xyz_m[:, 0] / np.linalg.norm(xyz_m, axis=1)
        if period_mps:
            return build_sweep(xyz_m, wrapped_mps=wrap_speed(speed_mps, period_mps))
        return build_sweep(xyz_m, speed_mps, radar_record.local_velocity_mps)

    dataset = SimpleNamespace(read_sweep=read_sweep, doppler_period_mps=period_mps)
    return Proposer(dataset).associate_baseline(
        SceneData(None, [], {}, {"r": radar_records}), radar_records[sweep_index]
    )


@pytest.mark.parametrize("speed_mps", [-30, -7.73, -1, 0, 4.88, 7.73, 29])
def test_a_wrapped_speed_is_unwrapped(speed_mps):
    proposals = associate_objects([(45, 0, speed_mps)])
    assert proposals.radial_relative_mps == pytest.approx([speed_mps], abs=0.05)
    assert (
        np.isnan(proposals.compute_radial_mps("ground")).all()
        and np.isnan(proposals.sweep.radial_relative_mps).all()
    )


def test_too_few_sweeps_give_no_speed_and_a_gap_ends_the_window():
    assert associate_objects([(45, 0, 7.7)], sweep_count=2).classify_returns("relative").tolist() == [
        ReturnKind.UNRESOLVED
    ]
    after_gap = associate_objects([(45, 0, 7.7)], times_s=np.r_[np.arange(-12, -4), -1, 0] / 10)
    assert len(after_gap.history) == 2 and np.isnan(after_gap.radial_relative_mps).all()


@pytest.mark.parametrize("period_mps", [PERIOD_MPS, None])
def test_motion_classes_depend_on_the_velocity_frame(period_mps):
    proposals = associate_objects(
        [(30, 8, -10), (50, -4, -25), (20, 0, 3)], period_mps=period_mps, sensor_mps=10
    )
    assert proposals.classify_returns("ground").tolist() == [
        ReturnKind.NEAR_STATIC,
        ReturnKind.APPROACHING,
        ReturnKind.RECEDING,
    ]
    assert proposals.classify_returns("relative").tolist() == [
        ReturnKind.APPROACHING,
        ReturnKind.APPROACHING,
        ReturnKind.RECEDING,
    ]


def test_trajectory_contains_one_object_and_is_matched_across_sweeps():
    objects = [(40, 0, -20), (40, 12, 5)]
    proposals = associate_objects(objects)
    trajectory = proposals.build_history(0)
    assert (
        np.polyfit(trajectory.time_s, trajectory.range_m, 1) == pytest.approx([-20, 40], abs=0.01)
        and len(trajectory.time_s) == 10
    )
    assert proposals.find_matching_proposal(associate_objects(objects[::-1], sweep_index=-2), 0) == 1


def test_corrupt_earlier_sweep_is_skipped_and_an_empty_sweep_has_no_proposals():
    assert associate_objects([(45, 0, 12)], corrupt_indices=(3, 4)).radial_relative_mps == pytest.approx(
        [12], abs=0.05
    )
    with pytest.raises(SensorFileError):
        associate_objects([(45, 0, 12)], corrupt_indices=(9,))
    assert associate_objects([]).centres_m.shape == (0, 3)


def test_returns_are_assigned_to_the_nearest_centre_within_the_radius():
    rng = np.random.default_rng(0)
    xyz_m, centres_m = (
        rng.uniform(-20, 20, (5000, 3)) * [1, 1, 0.1],
        rng.uniform(-20, 20, (40, 3)) * [1, 1, 0.1],
    )
    xyz_m[0] = np.nan
    distances_m = np.nan_to_num(np.linalg.norm(xyz_m[:, None] - centres_m, axis=2), nan=99)
    assert (
        assign_returns(xyz_m, centres_m)
        == np.where(distances_m.min(axis=1) < ASSOCIATION_RADIUS_M, distances_m.argmin(axis=1), -1)
    ).all()


def test_simulated_tracks_are_unwrapped(tmp_path):
    simulate_kradar(tmp_path / "k", scenes=6, seed=5, seconds=2, images=False)
    dataset = open_project(tmp_path / "k").dataset
    true_mps, _, error_mps, _ = compute_track_errors(dataset, step=3).T
    assert (
        len(true_mps) > 30
        and np.abs(true_mps).max() > 3 * PERIOD_MPS
        and (np.abs(error_mps) <= 0.5).mean() > 0.9
    )


def test_only_the_top_64_clusters_are_proposed():
    proposals = associate_objects(
        [(10 + 8 * row, 8 * column, 0) for row in range(10) for column in range(-4, 5)]
    )
    assert (
        len(proposals.centres_m) == MAX_PROPOSAL_COUNT
        and (proposals.classify_returns("relative") == ReturnKind.UNASSIGNED).sum() == 90 - MAX_PROPOSAL_COUNT
    )


def test_timestamps_that_contradict_the_doppler_give_no_speeds():
    posts = [(20 + 5.3 * index, (-1) ** index * (3 + index % 4), -30) for index in range(12)]
    assert np.isfinite(associate_objects(posts, period_mps=8).radial_relative_mps).all()
    assert np.isnan(associate_objects(posts, period_mps=8, clock_scale=1.2).radial_relative_mps).all()
