import numpy as np
import pytest

from dopplerlens.core.simulator.world.actors import EGO_INDEX
from dopplerlens.core.simulator.world.drive import WARMUP_S, DriveKey, plan_drive
from dopplerlens.core.simulator.world.road import Footprints

TIMES_S = WARMUP_S + np.arange(0, 10, 0.25)
OUTLINE = np.array([1, 1 + 1j, 1j, -1 + 1j, -1, -1 - 1j, -1j, 1 - 1j, 0]) / 2


@pytest.fixture(scope="module")
def drives():
    return [plan_drive(DriveKey(seed=3, index=index, seconds=10.0)) for index in range(12)]


def compute_overlaps(footprints, others):
    """Return an (N, M) mask: an outline point of `footprints[n]` lies inside `others[m]`."""
    local_m = OUTLINE.real * footprints.length_m[:, None] + 1j * OUTLINE.imag * footprints.width_m[:, None]
    points_m = footprints.centre_m[:, None] + local_m * footprints.forward[:, None]
    inside_m = (points_m[..., None] - others.centre_m) / others.forward
    return ((abs(inside_m.real) < others.length_m / 2) & (abs(inside_m.imag) < others.width_m / 2)).any(
        axis=1
    )


def test_actors_never_overlap_actors_or_buildings(drives):
    for drive in drives:
        for time_s in TIMES_S:
            traffic_state = drive.traffic.interpolate_state(time_s)
            actors = traffic_state.footprints[traffic_state.present]
            assert compute_overlaps(actors, actors).sum() == traffic_state.present.sum()
            assert not compute_overlaps(actors, drive.roadside.buildings).any()


def test_the_ego_car_turns_and_brakes_at_varied_speeds(drives):
    states = [[drive.get_ego_state(time_s) for time_s in TIMES_S] for drive in drives]
    speeds_mps = np.array([[state.speed_mps for state in drive] for drive in states])
    assert np.ptp(speeds_mps.mean(axis=1)) > 5
    assert min(state.acceleration_mps2 for drive in states for state in drive) < -1.5
    assert max(abs(state.yaw_rate_radps) for drive in states for state in drive) > 0.1


def test_ego_velocity_is_aligned_with_its_heading(drives):
    for drive in drives:
        before, ego, after = (drive.get_ego_state(time_s) for time_s in (3.9, 4.0, 4.1))
        velocity_mps = (after.position_m - before.position_m) / 0.2 @ ego.world_from_ego[:3, :3]
        assert velocity_mps[:2] == pytest.approx([ego.speed_mps, 0], abs=0.05)


def test_traffic_includes_leading_oncoming_and_crossing_actors(drives):
    headings = []
    for drive in drives:
        traffic_state = drive.traffic.interpolate_state(WARMUP_S + 2)
        near = abs(traffic_state.footprints.centre_m - traffic_state.footprints.centre_m[EGO_INDEX]) < 50
        movers = near & (abs(traffic_state.velocity_mps) > 3) & (np.arange(len(near)) != EGO_INDEX)
        headings += list(
            traffic_state.footprints.forward[movers] / traffic_state.footprints.forward[EGO_INDEX]
        )
    assert {round(abs(np.angle(heading, deg=True)) / 90) for heading in headings} == {0, 1, 2}


def test_a_rectangle_blocks_only_the_lines_that_cross_it():
    wall = Footprints(np.array([10 + 0j]), np.array([1j]), np.array([4.0]), np.array([1.0]))
    assert wall.compute_occlusion(0j, np.array([20, 5, 20 + 3j, 20 + 5j, -20])).tolist() == [
        [True, False, True, False, False]
    ]
