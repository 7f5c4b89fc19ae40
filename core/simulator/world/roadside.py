"""Roadside layout: buildings, trees, lamp posts and guard rails."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product

import numpy as np

from dopplerlens.core.geometry.poses import to_xyz
from dopplerlens.core.simulator.world.actors import EGO_INDEX, Actor
from dopplerlens.core.simulator.world.road import (
    LANE_WIDTH_M,
    PAVEMENT_WIDTH_M,
    SIDE_KERB_M,
    SIDE_STREET_LENGTH_M,
    STOP_LINE_M,
    Footprints,
    Points,
    Road,
    project_onto,
)
from dopplerlens.core.utils.arrays import Bools

RAIL_HEIGHT_M = 0.75
_RAIL_SPAN_M = 2.0
_BUILDING_DEPTH_M = 11.0
LAMP_ARM_M = 2.2

_URBAN_ROAD_TYPES = ("urban", "alleyway", "university")
_GUARD_RAIL_ROAD_TYPES = ("highway", "shoulder", "mountain")
_TWO_LANE_ROAD_TYPES = ("urban", "highway", "shoulder")
_REAR_MARGIN_M = 30.0  # a fitted road extends this far behind the ego trajectory
_FRONT_MARGIN_M = 240.0  # and this far ahead
_STATION_STEP_M = 1.0
_CLEARANCE_M = 2.0  # the minimum distance from a roadside object to any trajectory
_OCCLUSION_CHECK_STRIDE = 5  # in time steps


@dataclass(frozen=True, eq=False)
class Roadside:
    """The world positions of the static objects beside a road."""

    # Each building's facade, from left to right as seen from the street.
    front_left_m: Points
    front_right_m: Points
    trees_m: Points
    lamp_posts_m: Points
    lamp_heads_m: Points
    rails_m: Points = field(default_factory=lambda: np.zeros((0, 2), complex))  # the ends of each span

    @cached_property
    def buildings(self) -> Footprints:
        """The building footprints. Each facade is on the right of `forward`."""
        span_m = self.front_right_m - self.front_left_m
        forward = span_m / np.abs(span_m)
        centre_m = self.front_left_m + span_m / 2 + 1j * forward * _BUILDING_DEPTH_M / 2
        return Footprints(centre_m, forward, np.abs(span_m), np.full(len(span_m), _BUILDING_DEPTH_M))


def plan_urban_roadside(rng: np.random.Generator, road: Road) -> Roadside:
    facades_m = np.array(_plan_main_road_facades(rng, road) + _plan_side_street_facades(road))
    trees_m = []
    posts_m = []
    heads_m = []
    for side, (start_m, end_m) in product((1, -1), road.list_blocks(STOP_LINE_M + 6)):
        tree_probability = rng.uniform(0.45, 1.0)
        for index, station_m in enumerate(np.arange(start_m, end_m, 9.0), start=side):
            base_m = road.to_world(station_m, side * (road.kerb_offset_m + 0.7))
            if index % 3 == 1:
                posts_m.append(base_m)
                heads_m.append(road.to_world(station_m, side * (road.kerb_offset_m + 0.7 - LAMP_ARM_M)))
            elif rng.random() < tree_probability:
                trees_m.append(base_m)
    return Roadside(facades_m[:, 0], facades_m[:, 1], np.array(trees_m), np.array(posts_m), np.array(heads_m))


def plan_rural_roadside(rng: np.random.Generator, road: Road, *, rails: bool) -> Roadside:
    """Return the trees, lamp posts and optional guard rails beside a rural road."""
    tree_count = round(road.length_m / rng.uniform(5, 14))
    offsets_m = rng.choice([-1, 1], tree_count) * (
        road.kerb_offset_m + PAVEMENT_WIDTH_M + rng.exponential(7, tree_count)
    )
    trees_m = road.to_world(rng.uniform(0, road.length_m, tree_count), offsets_m)
    lamps_m = np.arange(0, road.length_m, 38.0)
    sides = (-1) ** np.arange(len(lamps_m))
    posts_m, heads_m = (
        road.to_world(lamps_m, sides * (road.kerb_offset_m + 1 - arm_m)) for arm_m in (0, LAMP_ARM_M)
    )
    starts_m = np.arange(0, road.length_m * rails, _RAIL_SPAN_M)
    spans_m = np.column_stack([starts_m, starts_m + _RAIL_SPAN_M])
    rails_m = np.concatenate([road.to_world(spans_m, side * (road.kerb_offset_m + 0.3)) for side in (1, -1)])
    return Roadside(np.zeros(0, complex), np.zeros(0, complex), trees_m, posts_m, heads_m, rails_m)


def _plan_main_road_facades(rng: np.random.Generator, road: Road) -> list[Points]:
    """Return each facade's (2,) left and right ends, as seen from the street."""
    facades_m = []
    for side, (start_m, end_m) in product((1, -1), road.list_blocks(SIDE_KERB_M + PAVEMENT_WIDTH_M)):
        cumulative_widths = np.cumsum(rng.uniform(0.7, 1.3, max(1, round((end_m - start_m) / 13))))
        for ends_m in pairwise(
            [start_m, *(start_m + (end_m - start_m) * cumulative_widths / cumulative_widths[-1])]
        ):
            # On the outside of a bend, a straight facade would cut across the pavement.
            curvature = max(0, float((-side * road.interpolate_curvature(np.array(ends_m))).max()))
            setback_m = rng.choice([0, 0, 0.3, 0.7]) + curvature * (ends_m[1] - ends_m[0]) ** 2 / 6
            facades_m.append(
                road.to_world(
                    np.array(ends_m)[::side], side * (road.kerb_offset_m + PAVEMENT_WIDTH_M + setback_m)
                )
            )
    return facades_m


def _plan_side_street_facades(road: Road) -> list[Points]:
    offsets_m = np.linspace(
        road.kerb_offset_m + PAVEMENT_WIDTH_M + _BUILDING_DEPTH_M + 0.7, SIDE_STREET_LENGTH_M, 4
    )
    facades_m = []
    for junction_m, side, station_sign in product(road.junctions_m, (1, -1), (1, -1)):
        station_m = junction_m + station_sign * (SIDE_KERB_M + PAVEMENT_WIDTH_M)
        facades_m += [
            road.to_world(station_m, side * np.array(ends)[:: -side * station_sign])
            for ends in pairwise(offsets_m)
        ]
    return facades_m


def fit_road_to_actors(
    rng: np.random.Generator, actors: list[Actor], road_type: str
) -> tuple[Road, Roadside]:
    """Return a road along the ego trajectory, and a roadside that fits `actors`.

    Roadside objects near any trajectory are removed, as are buildings that occlude an actor from the ego car.
    """
    from scipy.spatial import KDTree

    ego = actors[EGO_INDEX]
    road = _fit_road_to_ego(ego, 2 if road_type in _TWO_LANE_ROAD_TYPES else 1)
    roadside = (
        plan_urban_roadside(rng, road)
        if road_type in _URBAN_ROAD_TYPES
        else plan_rural_roadside(rng, road, rails=road_type in _GUARD_RAIL_ROAD_TYPES)
    )

    positions_m = np.column_stack([actor.centre_m for actor in actors])
    present = np.column_stack([actor.present for actor in actors])
    is_occluder = np.zeros(len(roadside.front_left_m), bool)
    for step in range(0, len(positions_m), _OCCLUSION_CHECK_STRIDE):
        is_occluder |= roadside.buildings.compute_occlusion(
            ego.centre_m[step], positions_m[step, present[step]]
        ).any(axis=1)
    position_tree = KDTree(to_xyz(positions_m[present], 0.0))

    def is_clear(points_m: Points) -> Bools:
        return np.asarray(position_tree.query(to_xyz(points_m, 0.0))[0] > _CLEARANCE_M)

    is_lamp_clear = is_clear(roadside.lamp_posts_m)
    return road, Roadside(
        roadside.front_left_m[~is_occluder],
        roadside.front_right_m[~is_occluder],
        roadside.trees_m[is_clear(roadside.trees_m)],
        roadside.lamp_posts_m[is_lamp_clear],
        roadside.lamp_heads_m[is_lamp_clear],
        roadside.rails_m[is_clear(roadside.rails_m[:, 0])],
    )


def _fit_road_to_ego(ego: Actor, lane_count: int) -> Road:
    """Return a road whose inner right lane follows the ego trajectory, extended straight at both ends."""
    progress_m = np.cumsum(project_onto(np.diff(ego.centre_m, prepend=ego.centre_m[0]), ego.forward))
    ego_stations_m = _REAR_MARGIN_M + np.maximum.accumulate(progress_m)
    stations_m = np.arange(0, ego_stations_m[-1] + _FRONT_MARGIN_M, _STATION_STEP_M)
    heading_rad = np.interp(stations_m, ego_stations_m, np.unwrap(np.angle(ego.forward)))
    overshoot_m = stations_m - np.clip(stations_m, ego_stations_m[0], ego_stations_m[-1])
    line_m = np.interp(stations_m, ego_stations_m, ego.centre_m) + (
        overshoot_m + 0.5j * LANE_WIDTH_M
    ) * np.exp(1j * heading_rad)
    return Road(
        lane_count, stations_m, line_m, heading_rad, np.gradient(heading_rad, stations_m), np.zeros(0)
    )
