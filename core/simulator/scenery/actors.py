"""Vehicle and pedestrian meshes.

A vehicle is a lofted shell with projected side, front and rear textures. Its lengths are measured from the
rear bumper, and its heights from the ground. A pedestrian has animated arms and legs.
"""

from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from dopplerlens.core.simulator.scenery import textures
from dopplerlens.core.simulator.scenery.mesh import (
    WHITE,
    Canvas,
    Mesh,
    Rgb,
    Texture,
    build_cuboid,
    build_loft,
    build_quads,
    build_triangles,
    get_grid_cells,
)
from dopplerlens.core.simulator.world import actors
from dopplerlens.core.simulator.world.actors import ActorType
from dopplerlens.core.utils.arrays import Floats, concatenate_tables

_GLASS_COLOUR: Rgb = (24, 31, 38)
_TRIM_COLOUR: Rgb = (30, 30, 33)
_PAINT_GLOSS = 0.4
_CAR_COLOURS: tuple[Rgb, ...] = (
    (232, 232, 230),
    (176, 180, 186),
    (104, 110, 118),
    (40, 42, 48),
    (176, 34, 36),
    (36, 78, 156),
    (92, 140, 178),
    (48, 92, 76),
    (214, 160, 48),
)
_BUS_COLOURS: tuple[Rgb, ...] = ((196, 44, 40), (40, 112, 176), (226, 180, 52))
_PAINT_TEXTURE = Texture(partial(Canvas, 1, 1, gloss=_PAINT_GLOSS))

_COAT_COLOURS: tuple[Rgb, ...] = (
    (178, 52, 46),
    (48, 84, 148),
    (214, 176, 72),
    (62, 66, 74),
    (220, 218, 210),
    (70, 118, 90),
)
_TROUSER_COLOURS: tuple[Rgb, ...] = ((48, 60, 92), (40, 40, 44), (140, 124, 98))
_SKIN_COLOURS: tuple[Rgb, ...] = ((232, 188, 160), (196, 144, 108), (124, 84, 62))
_HAIR_COLOURS: tuple[Rgb, ...] = ((36, 30, 28), (96, 64, 40), (184, 156, 104))
_STRIDE_M = 1.45  # two steps

# Horizontal slices for `build_loft`: height, rear x, front x and half width, in metres.
_TORSO_SLICES = [
    (0.82, -0.12, 0.12, 0.18),
    (1.08, -0.11, 0.12, 0.17),
    (1.38, -0.13, 0.13, 0.21),
    (1.49, -0.07, 0.06, 0.12),
]
_HEAD_SLICES = [(1.47, -0.04, 0.05, 0.045), (1.56, -0.07, 0.1, 0.07), (1.68, -0.09, 0.1, 0.08)]
_HAIR_SLICES = [(1.56, -0.1, 0.0, 0.075), (1.69, -0.11, 0.105, 0.09), (1.75, -0.06, 0.06, 0.05)]
_LEG_SLICES = [
    (0.0, -0.07, 0.17, 0.05),
    (0.1, -0.06, 0.05, 0.05),
    (0.5, -0.05, 0.08, 0.065),
    (0.9, -0.1, 0.1, 0.09),
]
_ARM_SLICES = [(0.8, -0.01, 0.07, 0.035), (1.12, -0.06, 0.04, 0.045), (1.44, -0.06, 0.06, 0.055)]


@dataclass(frozen=True)
class _VehicleShape:
    slices: list[tuple[float, float, float, float]]  # height, and the insets from the rear, front and side
    glass_m: tuple[float, float]  # bottom and top of the windows
    side_glass_m: tuple[float, float, float, float]  # rear and front end at the bottom, then at the top
    pillars_m: tuple[float, ...]
    axles_m: tuple[float, float]
    wheel_radius_m: float
    light_height_m: float
    rear_window: bool = True


# fmt: off
_SHAPES = {
    actors.SALOON: _VehicleShape(
        [(0.2, 0.15, 0.12, 0.06), (0.36, 0, 0, 0), (0.62, 0, 0, 0), (0.78, 0.04, 0.12, 0.01),
         (0.96, 0.1, 1.15, 0.05), (1.0, 0.65, 1.28, 0.08), (1.38, 1.25, 2.0, 0.25), (1.44, 1.6, 2.35, 0.36)],
        (1.01, 1.35), (0.95, 3.15, 1.5, 2.5), (2.1,), (0.92, 3.72), 0.33, 0.78),
    actors.HATCHBACK: _VehicleShape(
        [(0.2, 0.12, 0.12, 0.06), (0.36, 0, 0, 0), (0.62, 0, 0, 0), (0.8, 0.04, 0.12, 0.01),
         (0.98, 0.08, 0.95, 0.05), (1.42, 0.45, 1.72, 0.22), (1.48, 0.7, 2.05, 0.34)],
        (1.02, 1.38), (0.6, 2.95, 0.85, 2.3), (1.8,), (0.72, 3.28), 0.32, 0.83),
    actors.SUV: _VehicleShape(
        [(0.26, 0.12, 0.12, 0.06), (0.44, 0, 0, 0), (0.75, 0, 0, 0), (0.98, 0.03, 0.1, 0.01),
         (1.13, 0.06, 1.15, 0.05), (1.63, 0.36, 1.8, 0.2), (1.7, 0.6, 2.1, 0.32)],
        (1.17, 1.58), (0.45, 3.25, 0.7, 2.72), (1.15, 2.15), (0.92, 3.7), 0.38, 0.98),
    actors.VAN: _VehicleShape(
        [(0.26, 0.06, 0.1, 0.04), (0.44, 0, 0, 0), (0.98, 0, 0.06, 0), (1.25, 0.01, 0.7, 0.02),
         (1.95, 0.05, 1.35, 0.1), (2.17, 0.08, 1.65, 0.15), (2.25, 0.25, 2.0, 0.3)],
        (1.3, 1.88), (3.25, 4.4, 3.25, 3.88), (), (1.05, 4.35), 0.36, 0.92),
    actors.TRUCK: _VehicleShape(
        [(0.4, 0.1, 0.05, 0.08), (0.55, 0.02, 0, 0.05), (1.45, 0.02, 0.02, 0.05), (2.35, 0.02, 0.3, 0.12),
         (2.5, 0.1, 0.6, 0.25)],
        (1.5, 2.25), (5.7, 6.85, 5.7, 6.65), (), (1.7, 6.0), 0.46, 0.78, rear_window=False),
    actors.BUS: _VehicleShape(
        [(0.3, 0.1, 0.1, 0.03), (0.45, 0, 0, 0), (1.3, 0, 0, 0), (2.85, 0.06, 0.18, 0.04),
         (3.03, 0.15, 0.32, 0.12), (3.1, 0.5, 0.7, 0.35)],
        (1.4, 2.55), (0.5, 10.5, 0.5, 10.4), (1.9, 3.3, 4.7, 6.1, 7.5, 8.9), (3.0, 8.6), 0.48, 0.88),
}
# fmt: on


def _draw_body_panel(width_m: float, actor_type: ActorType) -> Canvas:
    shape = _SHAPES[actor_type]
    canvas = Canvas(width_m, actor_type.height_m, gloss=_PAINT_GLOSS)
    brightness = np.interp(canvas.y_m, [0.2, 0.6, shape.glass_m[0]], [0.7, 0.92, 1.0])
    canvas.scale_brightness(np.asarray(brightness))
    canvas.fill_mask(canvas.rasterize_box(-1, 0, width_m + 1, shape.slices[1][0]), _TRIM_COLOUR)
    return canvas


def _draw_side_view(actor_type: ActorType) -> Canvas:
    shape = _SHAPES[actor_type]
    canvas = _draw_body_panel(actor_type.length_m, actor_type)
    bottom_m, top_m = shape.glass_m
    rear_m, front_m, top_rear_m, top_front_m = shape.side_glass_m
    glass = canvas.rasterize_polygon(
        [(rear_m, bottom_m), (front_m, bottom_m), (top_front_m, top_m), (top_rear_m, top_m)]
    )
    canvas.fill_mask(glass, _GLASS_COLOUR, gloss=1)
    for pillar_m in shape.pillars_m:
        canvas.fill_mask(
            glass * canvas.rasterize_box(pillar_m - 0.05, 0, pillar_m + 0.05, top_m + 1), _TRIM_COLOUR
        )
    for seam_m in (*shape.pillars_m[-1:], front_m, max(rear_m, shape.axles_m[0] + 0.3)):
        canvas.scale_brightness(1 - 0.5 * canvas.rasterize_box(seam_m - 0.01, 0.3, seam_m + 0.01, bottom_m))
        if seam_m != front_m:
            canvas.scale_brightness(
                1 - 0.5 * canvas.rasterize_box(seam_m + 0.1, bottom_m - 0.16, seam_m + 0.3, bottom_m - 0.12)
            )
    for axle_m in shape.axles_m:
        canvas.fill_mask(
            canvas.rasterize_disc(axle_m, shape.wheel_radius_m, shape.wheel_radius_m + 0.06), (10, 10, 11)
        )
    return canvas


def _draw_end_view(actor_type: ActorType, *, front: bool) -> Canvas:
    shape = _SHAPES[actor_type]
    canvas = _draw_body_panel(actor_type.width_m, actor_type)
    width_m = actor_type.width_m
    middle_m = actor_type.width_m / 2
    bottom_m, top_m = shape.glass_m
    if front or shape.rear_window:
        heights_m, *_, insets_m = np.array(shape.slices).T
        low_m, high_m = np.interp(shape.glass_m, heights_m, insets_m) + 0.11
        corners_m = [
            (low_m, bottom_m),
            (width_m - low_m, bottom_m),
            (width_m - high_m, top_m),
            (high_m, top_m),
        ]
        canvas.fill_mask(canvas.rasterize_polygon(corners_m), _GLASS_COLOUR, gloss=1)
    lights_m = shape.light_height_m - 0.1 * front
    for left_m in (0.05, width_m - 0.47):
        canvas.fill_mask(
            canvas.rasterize_box(left_m - 0.015, lights_m - 0.08, left_m + 0.435, lights_m + 0.08, 0.05),
            _TRIM_COLOUR,
        )
        lens = canvas.rasterize_box(left_m, lights_m - 0.06, left_m + 0.42, lights_m + 0.06, 0.04)
        canvas.fill_mask(
            lens,
            (226, 232, 238) if front else (168, 18, 20),
            emission=(255, 246, 224) if front else (255, 34, 22),
        )
    plate_m = lights_m - (0.3 if front else 0.2)
    if front:
        canvas.fill_mask(
            canvas.rasterize_box(0.56, lights_m - 0.12, width_m - 0.56, lights_m + 0.06, 0.05), _TRIM_COLOUR
        )
    else:
        canvas.scale_brightness(1 - 0.45 * canvas.rasterize_box(0, plate_m - 0.05, width_m, plate_m - 0.03))
    canvas.fill_mask(
        canvas.rasterize_box(middle_m - 0.26, plate_m, middle_m + 0.26, plate_m + 0.12, 0.01), (232, 230, 216)
    )
    canvas.fill_mask(
        canvas.rasterize_text("SIM 77", middle_m - 0.21, plate_m + 0.02, middle_m + 0.21, plate_m + 0.11),
        _TRIM_COLOUR,
    )
    return canvas


def _draw_wheel_face() -> Canvas:
    canvas = Canvas(2, 2, (26, 26, 28), tint_weight=0)
    canvas.fill_mask(canvas.rasterize_disc(1, 1, 0.66), (176, 180, 186))
    canvas.fill_mask(canvas.rasterize_disc(1, 1, 0.54) - canvas.rasterize_disc(1, 1, 0.2), (104, 108, 114))
    return canvas


def _draw_cargo_panel() -> Canvas:
    canvas = Canvas(1, 1, (120, 124, 130), tint_weight=0)
    for left_m in np.linspace(0.025, 0.785, 5):
        canvas.fill_mask(canvas.rasterize_box(left_m + 0.004, 0.03, left_m + 0.186, 0.97), (226, 226, 222))
    canvas.fill_mask(
        canvas.rasterize_polygon([(0.025, 0.2), (0.975, 0.5), (0.975, 0.68), (0.025, 0.32)]),
        WHITE,
        tint_weight=1,
    )
    return canvas


_CARGO_TEXTURE = Texture(_draw_cargo_panel)
_WHEEL_TEXTURE = Texture(_draw_wheel_face)
_SIDE_TEXTURES = {
    actor_type: Texture(partial(_draw_side_view, actor_type), snow_retention=0) for actor_type in _SHAPES
}
_FRONT_TEXTURES = {
    actor_type: Texture(partial(_draw_end_view, actor_type, front=True), snow_retention=0)
    for actor_type in _SHAPES
}
_REAR_TEXTURES = {
    actor_type: Texture(partial(_draw_end_view, actor_type, front=False), snow_retention=0)
    for actor_type in _SHAPES
}


def build_vehicle(rng: np.random.Generator, actor_type: ActorType) -> Mesh:
    """Return a vehicle mesh in a random colour, at the origin and facing +x."""
    colours = _BUS_COLOURS if actor_type == actors.BUS else _CAR_COLOURS
    mesh = _build_base_mesh(actor_type)
    is_untinted = (mesh.tint == WHITE).all(axis=1, keepdims=True)
    return replace(
        mesh, tint=np.where(is_untinted, np.array(colours[rng.integers(len(colours))], np.float32), mesh.tint)
    )


def apply_lights(mesh: Mesh, actor_type: ActorType, front_emission: float, rear_emission: float) -> Mesh:
    emission = front_emission * (mesh.texture == _FRONT_TEXTURES[actor_type].index) + rear_emission * (
        mesh.texture == _REAR_TEXTURES[actor_type].index
    )
    return replace(mesh, emission=emission.astype(np.float32))


@cache
def _build_base_mesh(actor_type: ActorType) -> Mesh:
    shape = _SHAPES[actor_type]
    half_width_m = actor_type.width_m / 2
    slices = [
        (z, rear, actor_type.length_m - front, half_width_m - side) for z, rear, front, side in shape.slices
    ]
    shell = build_loft(slices, 0.3 if actor_type.height_m < 2 else 0.18, 4)
    normal = np.cross(shell[:, 2] - shell[:, 0], shell[:, 3] - shell[:, 1])
    normal_x, normal_y, _ = (normal / np.linalg.norm(normal, axis=1, keepdims=True)).T
    is_side = (np.abs(normal_y) > 0.5) & (np.abs(normal_y) > 1.5 * np.abs(normal_x))
    is_front = ~is_side & (normal_x > 0.3)
    is_rear = ~is_side & (normal_x < -0.3)
    # Clamp the UVs, so that the opposite edge of the tiled texture does not bleed in.
    side_uv = np.clip(shell[..., [0, 2]] / [actor_type.length_m, actor_type.height_m], 0.01, 0.99)
    end_uv = np.clip(shell[..., [1, 2]] / [actor_type.width_m, actor_type.height_m] + [0.5, 0], 0.01, 0.99)
    end_uv[is_rear, :, 0] = 1 - end_uv[is_rear, :, 0]
    parts = [
        build_quads(shell[is_side], _SIDE_TEXTURES[actor_type], uv=side_uv[is_side]),
        build_quads(shell[is_front], _FRONT_TEXTURES[actor_type], uv=end_uv[is_front]),
        build_quads(shell[is_rear], _REAR_TEXTURES[actor_type], uv=end_uv[is_rear]),
        build_quads(shell[~(is_side | is_front | is_rear)], _PAINT_TEXTURE),
    ]
    for side in (1, -1):
        parts += [
            _build_wheel(axle_m, side * (half_width_m + 0.01), shape.wheel_radius_m)
            for axle_m in shape.axles_m
        ]
        x_m = shape.side_glass_m[1] - 0.1
        z_m = shape.glass_m[0]
        mirror = build_cuboid(
            (x_m - 0.08, side * (half_width_m - 0.1), z_m), (x_m, side * (half_width_m + 0.11), z_m + 0.11)
        )
        parts.append(build_quads(mirror, textures.PLAIN, _TRIM_COLOUR))
    if actor_type == actors.TRUCK:
        cargo = build_cuboid((0, -half_width_m, 1.05), (5.4, half_width_m, actor_type.height_m))
        parts.append(build_quads(cargo, _CARGO_TEXTURE))
    return concatenate_tables(parts).apply_pose(-actor_type.length_m / 2)


def _build_wheel(x_m: float, outside_m: float, radius_m: float) -> Mesh:
    angles = np.linspace(0, 2 * np.pi, 15)
    circle: Floats = np.column_stack([np.cos(angles), np.zeros(15), np.sin(angles)])
    hub_m = np.array([x_m, outside_m, radius_m])
    rim_m = hub_m + circle * radius_m
    tread = get_grid_cells(np.stack([rim_m, rim_m - [0, np.sign(outside_m) * 0.24, 0]]))
    fan = np.stack([np.zeros((14, 3)), circle[:-1], circle[1:]], axis=1)
    face = build_triangles(hub_m + fan * radius_m, 0.5 + fan[..., [0, 2]] / 2, _WHEEL_TEXTURE)
    return concatenate_tables([face, build_quads(tread, _WHEEL_TEXTURE, uv=np.full((4, 2), 0.1))])


@dataclass(frozen=True, eq=False)
class PedestrianModel:
    rest_mesh: Mesh  # on the origin, facing +x
    swing_m: Floats  # (N, 3) forward displacement of each vertex at full stride
    phase_rad: float

    def compute_walk_pose(self, walked_m: float) -> Mesh:
        corners_m = self.rest_mesh.corners_m.copy()
        corners_m[..., 0] += self.swing_m * np.sin(self.phase_rad + 2 * np.pi * walked_m / _STRIDE_M)
        return replace(self.rest_mesh, corners_m=corners_m)


def build_pedestrian(rng: np.random.Generator) -> PedestrianModel:
    coat, trousers, skin, hair = (
        palette[rng.integers(len(palette))]
        for palette in (_COAT_COLOURS, _TROUSER_COLOURS, _SKIN_COLOURS, _HAIR_COLOURS)
    )
    parts = [(_TORSO_SLICES, coat, 0.0, 0.0), (_HEAD_SLICES, skin, 0.0, 0.0), (_HAIR_SLICES, hair, 0.0, 0.0)]
    for side in (1, -1):
        parts += [
            (_LEG_SLICES, trousers, side * 0.09, side * 0.33),
            (_ARM_SLICES, coat, side * 0.25, -side * 0.3),
        ]
    meshes = []
    swings_m = []
    for slices, colour, left_m, swing in parts:
        meshes.append(
            build_quads(build_loft(slices, 0.06, 2), textures.ROUGH, colour).apply_pose(1j * left_m)
        )
        swings_m.append(swing * (slices[-1][0] - meshes[-1].corners_m[..., 2]))
    return PedestrianModel(concatenate_tables(meshes), np.concatenate(swings_m), rng.uniform(0, 2 * np.pi))
