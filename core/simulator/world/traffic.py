"""Traffic generation for lanes, parking bays, side streets and pavements.

Vehicles on the main road follow the intelligent driver model (IDM) and obey the signals.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from dopplerlens.core.simulator.world.actors import (
    HATCHBACK,
    PEDESTRIAN,
    SALOON,
    STEP_S,
    SUV,
    VEHICLES,
    Actor,
    ActorType,
    Traffic,
    create_vehicle_actor,
)
from dopplerlens.core.simulator.world.road import (
    CROSSWALK_M,
    KERB_HEIGHT_M,
    LANE_WIDTH_M,
    PARKING_WIDTH_M,
    PAVEMENT_WIDTH_M,
    SIDE_KERB_M,
    SIDE_STREET_LENGTH_M,
    STOP_LINE_M,
    Road,
)
from dopplerlens.core.utils.arrays import Floats

_ACCELERATION_MPS2 = 1.8  # this and the next five are the driver model's parameters
_BRAKING_MPS2 = 2.5
_CORNERING_MPS2 = 3.0
_HEADWAY_S = 1.1
_MIN_GAP_M = 2.5
_RESPONSE_TIME_S = 0.25

_PEDESTRIAN_CLEARANCE_M = 0.6


@dataclass(frozen=True)
class TrafficFlow:
    speeds_mps: tuple[float, float]  # minimum and maximum of the lanes' mean speeds
    gap_scale: float  # relative to urban gaps
    leader_probability: float  # that the ego car has a lead vehicle


_URBAN_FLOW = TrafficFlow((5, 14), 1, 0.8)


@dataclass(frozen=True)
class _Driver:
    actor_type: ActorType
    station_m: float
    lane: int  # counted from the centre line; negative on the ego car's side
    cruise_mps: float


def sample_vehicle_type(rng: np.random.Generator) -> ActorType:
    return VEHICLES[rng.choice(len(VEHICLES), p=[0.3, 0.24, 0.22, 0.11, 0.06, 0.07])]


def simulate_lane_traffic(
    rng: np.random.Generator,
    road: Road,
    green_times_s: Floats,
    times_s: Floats,
    start_m: float,
    cruise_mps: float,
    flow: TrafficFlow = _URBAN_FLOW,
) -> list[Actor]:
    """Return the ego car, which starts at station `start_m`, and then all other vehicles in the lanes."""
    ego = _Driver(HATCHBACK, start_m, -int(rng.integers(1, road.lane_count + 1)), cruise_mps)
    drivers = [ego, *_sample_other_drivers(rng, road, green_times_s, ego, flow)]
    lanes = np.array([driver.lane for driver in drivers])
    offsets_m = (lanes - np.sign(lanes) / 2) * LANE_WIDTH_M + rng.uniform(-0.15, 0.15, len(lanes))
    stations_m = _simulate_car_following(rng, road, green_times_s, times_s, drivers, offsets_m)
    actors = []
    for driver, path_m, offset_m in zip(drivers, stations_m.T, offsets_m, strict=True):
        # The rear axle follows the lane, since it has no lateral slip.
        direction = -np.sign(driver.lane)
        axle_m = path_m - direction * compute_rear_axle_offset_m(driver.actor_type)
        forward = direction * road.compute_tangent(axle_m)
        centre_m = road.to_world(axle_m, offset_m) + forward * compute_rear_axle_offset_m(driver.actor_type)
        actors.append(create_vehicle_actor(driver.actor_type, centre_m, forward))
    return actors


def compute_rear_axle_offset_m(actor_type: ActorType) -> float:
    """Return the distance from the vehicle's centre back to its rear axle."""
    return min(0.3 * actor_type.length_m, 1.6)


def _sample_other_drivers(
    rng: np.random.Generator, road: Road, green_times_s: Floats, ego: _Driver, flow: TrafficFlow
) -> list[_Driver]:
    drivers = []
    if rng.random() < flow.leader_probability:
        gap_m = 9 + ego.cruise_mps * rng.uniform(0.7, 1.6)
        actor_type = (SALOON, HATCHBACK, SUV)[rng.integers(3)]
        drivers.append(
            _Driver(actor_type, ego.station_m + gap_m, ego.lane, ego.cruise_mps * rng.uniform(0.7, 1.3))
        )
    for lane in [*range(-road.lane_count, 0), *range(1, road.lane_count + 1)]:
        spacing_m = rng.uniform(10, 24) * road.lane_count if lane > 0 else rng.uniform(20, 45)
        lane_mps = ego.cruise_mps if lane == ego.lane else rng.uniform(*flow.speeds_mps)
        station_m = rng.uniform(0, 30)
        while station_m < road.length_m:
            if lane != ego.lane or not -20 < station_m - ego.station_m < 50:
                drivers.append(
                    _Driver(sample_vehicle_type(rng), station_m, lane, lane_mps * rng.uniform(0.8, 1.3))
                )
            station_m += 16 + rng.exponential(spacing_m * flow.gap_scale)
    red_junctions_m = road.junctions_m[green_times_s > 0]
    return [
        driver
        for driver in drivers
        if (
            np.abs(red_junctions_m - driver.station_m) > STOP_LINE_M + driver.actor_type.length_m / 2 + 1
        ).all()
    ]


def _simulate_car_following(
    rng: np.random.Generator,
    road: Road,
    green_times_s: Floats,
    times_s: Floats,
    drivers: list[_Driver],
    offsets_m: Floats,
) -> Floats:
    """Integrate the intelligent driver model, and return the (steps, drivers) stations."""
    lane = np.array([driver.lane for driver in drivers])
    station_m = np.array([driver.station_m for driver in drivers])
    half_length_m = np.array([driver.actor_type.length_m / 2 for driver in drivers])
    cruise_mps = np.array([driver.cruise_mps for driver in drivers])
    direction = -np.sign(lane)
    speed_variation_phase, speed_variation_radps = rng.uniform(
        [0, 0.3], [2 * np.pi, 0.8], (len(drivers), 2)
    ).T

    ahead_m = (station_m - station_m[:, None]) * direction[:, None]
    ahead_m[(lane != lane[:, None]) | (ahead_m <= 0)] = np.inf
    leader_indices = ahead_m.argmin(axis=1)
    has_no_leader = np.isinf(ahead_m.min(axis=1))

    stations_m = np.empty((len(times_s), len(drivers)))
    speed_mps = cruise_mps
    acceleration_mps2 = np.zeros(len(drivers))
    for step, time_s in enumerate(times_s):
        stations_m[step] = station_m
        to_leader_m = (
            (station_m[leader_indices] - station_m) * direction
            - half_length_m
            - half_length_m[leader_indices]
        )
        to_leader_m[has_no_leader] = np.inf
        to_junction_m = (road.junctions_m[:, None] - station_m) * direction
        must_stop = (to_junction_m > 0) & (green_times_s[:, None] > time_s)
        to_line_m = np.where(must_stop, to_junction_m - STOP_LINE_M - half_length_m + 2, np.inf).min(
            axis=0, initial=np.inf
        )
        gaps_m = np.maximum([to_leader_m, to_line_m], 0.1)

        curvature = np.abs(road.interpolate_curvature(station_m + direction * speed_mps * 1.5)) + 1e-6
        desired_mps = cruise_mps * (1 + 0.2 * np.sin(speed_variation_phase + speed_variation_radps * time_s))
        desired_mps = np.minimum(desired_mps, np.sqrt(_CORNERING_MPS2 / curvature))
        if step == 0:  # Limit the initial speed by the stopping distance.
            free_gap_m = np.maximum(gaps_m - _MIN_GAP_M, 0)
            speed_mps = np.minimum(desired_mps, np.sqrt(free_gap_m * [[8.0], [3.5]]).min(axis=0))

        closing_mps = np.array([speed_mps - speed_mps[leader_indices], speed_mps])
        dynamic_gap_m = speed_mps * (
            _HEADWAY_S + closing_mps / (2 * np.sqrt(_ACCELERATION_MPS2 * _BRAKING_MPS2))
        )
        interaction_term = (((_MIN_GAP_M + np.maximum(dynamic_gap_m, 0)) / gaps_m) ** 2).max(axis=0)
        target_mps2 = np.maximum(
            _ACCELERATION_MPS2 * (1 - (speed_mps / desired_mps) ** 4 - interaction_term), -7
        )
        acceleration_mps2 += (target_mps2 - acceleration_mps2) * STEP_S / _RESPONSE_TIME_S
        speed_mps = np.maximum(speed_mps + acceleration_mps2 * STEP_S, 0)
        station_m = station_m + direction * speed_mps * STEP_S / (
            1 - road.interpolate_curvature(station_m) * offsets_m
        )
    return stations_m


def generate_traffic(
    rng: np.random.Generator,
    road: Road,
    green_times_s: Floats,
    times_s: Floats,
    start_m: float,
    cruise_mps: float,
) -> Traffic:
    """Return all actors of an urban drive.

    Each junction's signal turns green for the main road at its entry of `green_times_s`, and stays green.
    """
    actors = simulate_lane_traffic(rng, road, green_times_s, times_s, start_m, cruise_mps)
    pedestrians: list[Actor] = []
    for junction_m, green_time_s in zip(road.junctions_m, green_times_s, strict=True):
        if green_time_s > 0:
            actors += _generate_crossing_vehicles(rng, road, times_s, junction_m, green_time_s)
            pedestrians += _generate_crossing_pedestrians(rng, road, times_s, junction_m, green_time_s)
        else:
            actors += _generate_waiting_vehicles(rng, road, times_s, junction_m)
    pedestrians += generate_pavement_pedestrians(rng, road, times_s)
    for pedestrian in pedestrians:
        if not any(_has_collision(pedestrian, other) for other in actors):
            actors.append(pedestrian)
    return Traffic([*actors, *_generate_parked_vehicles(rng, road, times_s)])


def _create_actor(
    road: Road,
    actor_type: ActorType,
    station_m: Floats | float,
    offset_m: Floats | float,
    relative_heading: complex,
    *,
    parked: bool = False,
) -> Actor:
    """Create an actor from road coordinates, at least one of which has a value per time step.

    `relative_heading` is 1 along the road and 1j to its left.
    """
    stations_m, offsets_m = np.broadcast_arrays(station_m, offset_m)
    inside_kerb_m = np.minimum(
        np.abs(offsets_m) - road.kerb_offset_m, road.compute_junction_distance_m(stations_m) - SIDE_KERB_M
    )
    ground_m = KERB_HEIGHT_M * np.clip(inside_kerb_m / 0.5 + 1, 0, 1)
    centre_m = road.to_world(stations_m, offsets_m)
    forward = relative_heading * road.compute_tangent(stations_m)
    return Actor(actor_type, centre_m, forward, ground_m, np.abs(offsets_m) < SIDE_STREET_LENGTH_M, parked)


def _generate_parked_vehicles(rng: np.random.Generator, road: Road, times_s: Floats) -> Iterator[Actor]:
    for side, (start_m, end_m) in product((1, -1), road.list_blocks(STOP_LINE_M + 8)):
        occupancy = rng.uniform(0.15, 0.7)
        offset_m = np.full(len(times_s), side * (road.kerb_offset_m - PARKING_WIDTH_M / 2 + 0.05))
        for bay_m in np.arange(start_m, end_m, 7.2):
            if rng.random() < occupancy:
                actor_type = VEHICLES[rng.choice(4, p=[0.33, 0.33, 0.24, 0.1])]
                yield _create_actor(
                    road, actor_type, bay_m + rng.uniform(-0.3, 0.3), offset_m, -side, parked=True
                )


def _generate_crossing_vehicles(
    rng: np.random.Generator, road: Road, times_s: Floats, junction_m: float, green_time_s: float
) -> Iterator[Actor]:
    """Yield side-street vehicles that clear the junction before the main road turns green."""
    for lateral_sign in (1, -1):
        speed_mps = rng.uniform(5, 10)
        crossing_time_s = green_time_s - (road.kerb_offset_m + 6) / speed_mps - rng.uniform(0, 1.5)
        while crossing_time_s > -3:
            offset_m = lateral_sign * speed_mps * (times_s - crossing_time_s)
            yield _create_actor(
                road, sample_vehicle_type(rng), junction_m + lateral_sign * 1.8, offset_m, lateral_sign * 1j
            )
            crossing_time_s -= (14 + rng.exponential(12)) / speed_mps


def _generate_waiting_vehicles(
    rng: np.random.Generator, road: Road, times_s: Floats, junction_m: float
) -> Iterator[Actor]:
    """Yield side-street vehicles that wait at a red signal for the whole drive."""
    for lateral_sign in (1, -1):
        front_offset_m = road.kerb_offset_m + 0.5
        for _ in range(rng.integers(3)):
            actor_type = sample_vehicle_type(rng)
            offset_m = np.full(len(times_s), -lateral_sign * (front_offset_m + actor_type.length_m / 2))
            yield _create_actor(
                road, actor_type, junction_m + lateral_sign * 1.8, offset_m, lateral_sign * 1j
            )
            front_offset_m += actor_type.length_m + 2


def _generate_crossing_pedestrians(
    rng: np.random.Generator, road: Road, times_s: Floats, junction_m: float, green_time_s: float
) -> Iterator[Actor]:
    for crosswalk_sign, lateral_sign in product((1, -1), repeat=2):
        for _ in range(rng.integers(3)):
            arrival_time_s = green_time_s + rng.uniform(-5, 1.5)
            offset_m = lateral_sign * (
                road.kerb_offset_m + rng.uniform(1.1, 1.7) * (times_s - arrival_time_s)
            )
            station_m = junction_m + crosswalk_sign * CROSSWALK_M + lateral_sign * rng.uniform(0.4, 1.2)
            yield _create_actor(road, PEDESTRIAN, station_m, offset_m, lateral_sign * 1j)


def generate_pavement_pedestrians(rng: np.random.Generator, road: Road, times_s: Floats) -> Iterator[Actor]:
    for _ in range(round(road.length_m / rng.uniform(6, 12))):
        side, direction = rng.choice([1, -1], 2).tolist()
        speed_mps = rng.uniform(0.9, 1.7) if rng.random() < 0.85 else 0.0
        station_m = rng.uniform(0, road.length_m) + direction * speed_mps * times_s
        offset_m = side * (
            road.kerb_offset_m + PAVEMENT_WIDTH_M / 2 + 0.3 + direction * rng.uniform(0.3, 0.9)
        )
        yield _create_actor(road, PEDESTRIAN, station_m, offset_m, direction)


def _has_collision(pedestrian: Actor, other: Actor) -> bool:
    """Return whether `pedestrian` comes within `_PEDESTRIAN_CLEARANCE_M` of `other` at any step."""
    offset_m = pedestrian.centre_m - other.centre_m
    if np.abs(offset_m).min() > other.actor_type.length_m + 2 * _PEDESTRIAN_CLEARANCE_M:
        return False
    offset_m = offset_m / other.forward
    overlaps_longitudinally = np.abs(offset_m.real) < other.actor_type.length_m / 2 + _PEDESTRIAN_CLEARANCE_M
    return bool(
        (
            overlaps_longitudinally
            & (np.abs(offset_m.imag) < other.actor_type.width_m / 2 + _PEDESTRIAN_CLEARANCE_M)
        ).any()
    )
