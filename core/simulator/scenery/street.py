"""Meshes of the static environment: road, pavements, buildings, trees, lamps and signals."""

from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np

from dopplerlens.core.geometry.poses import to_xyz
from dopplerlens.core.simulator.scenery import textures
from dopplerlens.core.simulator.scenery.mesh import (
    UNIT_SQUARE,
    WHITE,
    Mesh,
    Rgb,
    Texture,
    build_cuboid,
    build_loft,
    build_post,
    build_quads,
    build_triangles,
    get_grid_cells,
)
from dopplerlens.core.simulator.scenery.textures import BAY_M, FLOOR_M, SHOP_HEIGHT_M, SHOP_M
from dopplerlens.core.simulator.world.drive import SimulatedDrive
from dopplerlens.core.simulator.world.road import (
    CROSSWALK_M,
    KERB_HEIGHT_M,
    LANE_WIDTH_M,
    PAVEMENT_WIDTH_M,
    SIDE_KERB_M,
    SIDE_STREET_LENGTH_M,
    STOP_LINE_M,
    Points,
    Road,
)
from dopplerlens.core.simulator.world.roadside import LAMP_ARM_M, RAIL_HEIGHT_M
from dopplerlens.core.utils.arrays import Floats, concatenate_tables

_FACADE_STYLES: tuple[tuple[Texture, Rgb], ...] = (
    (textures.BRICK, (172, 98, 76)),
    (textures.BRICK, (146, 88, 72)),
    (textures.BRICK, (200, 164, 122)),
    (textures.PLASTER, (230, 216, 188)),
    (textures.PLASTER, (172, 190, 200)),
    (textures.PLASTER, (216, 166, 142)),
    (textures.SHUTTERS, (230, 198, 138)),
    (textures.SHUTTERS, (226, 222, 210)),
    (textures.OFFICE, (186, 184, 178)),
)
_AWNING_COLOURS: tuple[Rgb, ...] = ((168, 44, 44), (40, 104, 76), (44, 76, 132), (206, 132, 48))
_STONE_COLOUR: Rgb = (222, 216, 204)

_PAVEMENT_COLOUR: Rgb = (176, 170, 160)
_KERB_COLOUR: Rgb = (200, 198, 192)
_METAL_COLOUR: Rgb = (58, 64, 68)
_KERB_WIDTH_M = 0.25

Span = tuple[float, float]


def create_building(rng: np.random.Generator, length_m: float, depth_m: float, *, is_night: bool) -> Mesh:
    """Return a building centred on the origin, whose front faces -y."""
    facade, colour = _FACADE_STYLES[rng.integers(len(_FACADE_STYLES))]
    tint = np.array(colour) * rng.uniform(0.92, 1.04)
    floors_m = SHOP_HEIGHT_M + FLOOR_M * np.arange(rng.integers(2, 5) + 2 * (facade is textures.OFFICE))
    x_m = length_m / 2
    y_m = depth_m / 2
    roof_m = floors_m[-1]
    corners_m = [complex(-x_m, y_m), complex(-x_m, -y_m), complex(x_m, -y_m), complex(x_m, y_m)]

    parts = []
    for wall_index, (left_m, right_m) in enumerate(
        zip(corners_m, [*corners_m[1:], corners_m[0]], strict=True)
    ):
        bays = _build_wall_panels(left_m, right_m, BAY_M, floors_m)
        window_emission = np.where(rng.random(len(bays)) < 0.35, rng.uniform(0.15, 0.9, len(bays)), 0.0)
        parts.append(build_quads(bays, facade, tint, emission=window_emission * is_night))
        for panel in _build_wall_panels(left_m, right_m, SHOP_M, np.array([0, SHOP_HEIGHT_M])):
            if wall_index == 3 or rng.random() < 0.3:
                parts.append(
                    build_quads(panel, textures.ENTRANCE, tint, emission=0.3 * is_night * rng.integers(2))
                )
                continue
            shop = textures.SHOPS[rng.integers(len(textures.SHOPS))]
            parts.append(build_quads(panel, shop, tint, emission=rng.uniform(0.2, 0.8) if is_night else 0.03))
            if wall_index == 1 and rng.random() < 0.4:
                parts.append(
                    _build_awning(
                        panel[0, 0] + 0.4, panel[1, 0] - 0.4, -y_m, _AWNING_COLOURS[rng.integers(4)]
                    )
                )

    for bottom_m, top_m, overhang_m in (
        (SHOP_HEIGHT_M - 0.05, SHOP_HEIGHT_M + 0.2, 0.12),
        (roof_m, roof_m + 0.4, 0.35),
    ):
        ledge = build_cuboid(
            (-x_m - overhang_m, -y_m - overhang_m, bottom_m), (x_m + overhang_m, y_m + overhang_m, top_m)
        )
        parts.append(build_quads(ledge, textures.ROUGH, _STONE_COLOUR))
    if facade is not textures.OFFICE and rng.random() < 0.6:
        eaves = to_xyz(np.array([*corners_m, corners_m[0]]), roof_m + 0.4)
        slopes = get_grid_cells(np.stack([eaves, eaves * [0.85, 0.5, 1] + [0, 0, 2.6]]))
        parts.append(
            build_quads(slopes, textures.ROUGH, (92, 94, 104) if rng.random() < 0.5 else (150, 84, 62))
        )
        chimney = build_cuboid((x_m - 1.6, -y_m + 1.2, roof_m), (x_m - 0.9, -y_m + 2.6, roof_m + 3.6))
        parts.append(build_quads(chimney, textures.ROUGH, tint * 0.85))
    return concatenate_tables(parts)


def _build_wall_panels(left_m: complex, right_m: complex, width_m: float, heights_m: Floats) -> Floats:
    """Divide a wall into an integer number of panels, each about `width_m` wide."""
    count = max(1, round(abs(right_m - left_m) / width_m))
    return get_grid_cells(to_xyz(np.linspace(left_m, right_m, count + 1), heights_m[:, None]))


def _build_awning(left_m: float, right_m: float, wall_m: float, colour: Rgb) -> Mesh:
    profile_m = [(wall_m, 3.05), (wall_m - 1.3, 2.6), (wall_m - 1.3, 2.4)]
    cloth = get_grid_cells(
        np.array([[(x_m, y_m, z_m) for x_m in (left_m, right_m)] for y_m, z_m in profile_m])
    )
    return build_quads(cloth, textures.AWNING, colour, uv=UNIT_SQUARE * [10, 1])


def build_street(drive: SimulatedDrive) -> Mesh:
    rng = drive.key.create_rng("street")
    roadside = drive.roadside
    footprints = drive.roadside.buildings
    parts = [
        *_build_carriageway(drive.road),
        *(_build_rails(roadside.rails_m) if len(roadside.rails_m) else _build_pavements(drive.road)),
    ]
    for centre_m, forward, length_m, depth_m in zip(
        footprints.centre_m, footprints.forward, footprints.length_m, footprints.width_m, strict=True
    ):
        parts.append(
            create_building(rng, length_m, depth_m, is_night=drive.weather.is_night).apply_pose(
                centre_m, forward
            )
        )
    trees = [_build_tree(rng) for _ in range(6)]
    parts += [
        trees[rng.integers(6)].apply_pose(base_m, 1j ** rng.uniform(0, 4)) for base_m in roadside.trees_m
    ]
    lamp = _build_lamp_post(LAMP_ARM_M, lit=drive.weather.is_night)
    for base_m, arm_m in zip(
        roadside.lamp_posts_m, roadside.lamp_heads_m - roadside.lamp_posts_m, strict=True
    ):
        parts.append(lamp.apply_pose(base_m, arm_m / abs(arm_m)))
    return concatenate_tables(parts)


def build_signals(drive: SimulatedDrive, time_s: float) -> list[Mesh]:
    road = drive.road
    parts = []
    for junction_m, green_s in zip(road.junctions_m, drive.green_times_s, strict=True):
        signal = _build_signal(green=time_s >= green_s)
        for direction in (1, -1):
            base_m = road.to_world(
                junction_m + direction * STOP_LINE_M, -direction * (road.kerb_offset_m + 0.5)
            )
            parts.append(signal.apply_pose(base_m, direction * road.compute_tangent(junction_m)))
    return parts


def _build_strip(
    road: Road,
    stations_m: Span,
    offsets_m: Span,
    texture: Texture,
    tint: Rgb = WHITE,
    height_m: Floats | float = 0.0,
    line_m: float = 0.0,
) -> Mesh:
    """Return a strip along the road, with its texture centred at the lateral offset `line_m`."""
    steps = int(np.ceil(abs(stations_m[1] - stations_m[0]) / 2.5))
    offset_m, station_m = np.meshgrid(offsets_m, np.linspace(*stations_m, steps + 1))
    is_paved = texture in (textures.PAVING, textures.ROUGH)
    tile_m = [textures.PAVING_TILE_M] * 2 if is_paved else [LANE_WIDTH_M, textures.ROAD_TILE_M]
    uv = np.stack([offset_m - line_m + height_m, station_m], axis=-1) / tile_m + [0.5, 0]
    return build_quads(
        get_grid_cells(to_xyz(road.to_world(station_m, offset_m), height_m)),
        texture,
        tint,
        uv=get_grid_cells(uv),
    )


def _build_carriageway(road: Road) -> Iterator[Mesh]:
    ground_corners_m = complex(road.centre_line_m.mean()) + 2 * road.length_m * 1j ** np.arange(4)
    yield build_quads(to_xyz(ground_corners_m, -0.05), textures.PLAIN, (120, 122, 112))
    kerb_m = road.kerb_offset_m
    edge_m = road.lane_count * LANE_WIDTH_M
    for block in road.list_blocks(STOP_LINE_M):
        for line in range(-road.lane_count, road.lane_count + 1):
            texture = textures.EDGE_LINE if abs(line) == road.lane_count else textures.DASHED_LINE
            if line == 0 and road.lane_count > 1:
                texture = textures.CENTRE_LINES
            right_m = -kerb_m if line == -road.lane_count else (line - 0.5) * LANE_WIDTH_M
            left_m = kerb_m if line == road.lane_count else (line + 0.5) * LANE_WIDTH_M
            yield _build_strip(road, block, (right_m, left_m), texture, line_m=line * LANE_WIDTH_M)
    for junction_m in road.junctions_m:
        crossing = (junction_m - STOP_LINE_M, junction_m + STOP_LINE_M)
        yield _build_strip(road, crossing, (-SIDE_STREET_LENGTH_M, SIDE_STREET_LENGTH_M), textures.ASPHALT)
        for side in (1, -1):
            crosswalk_m = junction_m + side * CROSSWALK_M
            stop_m = junction_m + side * STOP_LINE_M
            yield _build_strip(
                road, (crosswalk_m - 1.6, crosswalk_m + 1.6), (-kerb_m, kerb_m), textures.ZEBRA, WHITE, 0.004
            )
            yield _build_strip(
                road, (stop_m - 0.4, stop_m), (0, side * edge_m), textures.ROAD_PAINT, WHITE, 0.004
            )


def _build_pavements(road: Road) -> Iterator[Mesh]:
    top_m = KERB_HEIGHT_M
    step_m = np.array([0, KERB_HEIGHT_M])
    for side, block in product((1, -1), road.list_blocks(SIDE_KERB_M)):
        kerb_m = side * road.kerb_offset_m
        inner_m = side * (road.kerb_offset_m + _KERB_WIDTH_M)
        wall_m = side * (road.kerb_offset_m + PAVEMENT_WIDTH_M + 2)
        end_m = side * SIDE_STREET_LENGTH_M
        yield _build_strip(road, block, (kerb_m - side * 0.02, kerb_m), textures.ROUGH, _KERB_COLOUR, step_m)
        yield _build_strip(road, block, (kerb_m, inner_m), textures.ROUGH, _KERB_COLOUR, top_m)
        yield _build_strip(road, block, (inner_m, wall_m), textures.PAVING, _PAVEMENT_COLOUR, top_m)
        for corner_m, inwards in zip(block, (1, -1), strict=True):
            side_pavement = (corner_m, corner_m + inwards * (PAVEMENT_WIDTH_M + 2))
            yield _build_strip(road, side_pavement, (wall_m, end_m), textures.PAVING, _PAVEMENT_COLOUR, top_m)
            face = to_xyz(road.to_world(corner_m, np.array([kerb_m, end_m])), step_m[:, None])
            yield build_quads(get_grid_cells(face), textures.ROUGH, _KERB_COLOUR)


def _build_rails(spans_m: Points) -> Iterator[Mesh]:
    heights_m = RAIL_HEIGHT_M * np.array([0.55, 0.55, 1, 1])
    yield build_quads(to_xyz(spans_m[:, [0, 1, 1, 0]], heights_m), textures.PLAIN, _KERB_COLOUR)
    post_bases_m = spans_m[:, :1] + 0.07 * np.array([[-1, 1, 1, -1], [-1j, 1j, 1j, -1j]])[:, None]
    yield build_quads(
        to_xyz(post_bases_m, RAIL_HEIGHT_M * np.array([0, 0, 0.55, 0.55])), textures.PLAIN, _METAL_COLOUR
    )


def _build_tree(rng: np.random.Generator) -> Mesh:
    """Return a tree mesh: a trunk, a dark crown core, and clusters of leaf triangles around it."""
    radius_m = rng.uniform(1.6, 2.2)
    leaf_colour = np.array([rng.uniform(92, 132), rng.uniform(140, 158), 58])
    centre_m = np.array([0, 0, 3.2 + 1.15 * radius_m])
    axis_scale = np.array([1, 1, 1.15])
    # A Fibonacci lattice distributes the clusters evenly over the crown.
    heights = np.linspace(-0.85, 0.97, 32)
    clusters = to_xyz(np.sqrt(1 - heights**2) * np.exp(2.4j * np.arange(32)), heights)[:, None]
    clusters *= rng.uniform(0.62, 0.92, (32, 1, 1))
    leaves = (clusters + rng.uniform(-0.22, 0.22, (32, 20, 3))).reshape(-1, 1, 3)
    corners_m = centre_m + leaves * radius_m * axis_scale + rng.uniform(-0.34, 0.34, (len(leaves), 3, 3))
    shades = rng.uniform(0.85, 1.1, (len(leaves), 1)) * (1 + 0.18 * leaves[:, :, 2])
    core = build_loft(
        [
            (z, -radius, radius, radius)
            for z, radius in ((-0.65, 0.1), (-0.35, 0.55), (0.2, 0.6), (0.65, 0.2))
        ],
        1,
    )
    return concatenate_tables(
        [
            build_quads(build_post(0, centre_m[2], 0.17, 0.1), textures.FOLIAGE, (112, 94, 76)),
            build_quads(centre_m + core * radius_m * axis_scale, textures.FOLIAGE, leaf_colour * 0.7),
            build_triangles(corners_m, UNIT_SQUARE[:3] * 0.5, textures.FOLIAGE, leaf_colour * shades),
        ]
    )


def _build_lamp_post(arm_m: float, *, lit: bool) -> Mesh:
    metal_quads = [
        build_post(0, 1.1, 0.12, 0.1),
        build_post(1.1, 7.1, 0.075, 0.05),
        build_cuboid((0, -0.04, 7.02), (arm_m, 0.04, 7.1)),
    ]
    metal_quads.append(build_cuboid((arm_m - 0.45, -0.17, 6.98), (arm_m + 0.45, 0.17, 7.12)))
    bulb = build_cuboid((arm_m - 0.35, -0.13, 6.86), (arm_m + 0.35, 0.13, 6.98))
    return concatenate_tables(
        [
            build_quads(np.concatenate(metal_quads), textures.PLAIN, _METAL_COLOUR),
            build_quads(bulb, textures.LAMP, (255, 226, 176), emission=14 * lit),
        ]
    )


@cache
def _build_signal(*, green: bool) -> Mesh:
    """Return a traffic signal whose arm extends along +y, with lights that face -x."""
    metal_quads = [build_post(0, 5.6, 0.1, 0.07), build_cuboid((-0.04, 0, 5.4), (0.04, 4.2, 5.5))]
    parts = []
    for y_m, z_m in ((4.2, 4.7), (0.0, 2.5)):
        metal_quads.append(build_cuboid((-0.25, y_m - 0.19, z_m), (0.0, y_m + 0.19, z_m + 1.05)))
        lights = (((40, 255, 150), green), ((255, 180, 40), False), ((255, 44, 30), not green))
        for row, (colour, lit) in enumerate(lights):
            lens = build_post(0, 0.02, 0.12, 0.12)[..., ::-1] * [-1, 1, 1] + [
                -0.25,
                y_m,
                z_m + 0.2 + 0.32 * row,
            ]
            parts.append(
                build_quads(lens, textures.LAMP, np.array(colour) * (1 if lit else 0.3), emission=4 * lit)
            )
    return concatenate_tables(
        [build_quads(np.concatenate(metal_quads), textures.PLAIN, _METAL_COLOUR), *parts]
    )
