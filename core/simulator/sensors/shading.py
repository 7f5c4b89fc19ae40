"""Ray shading, with sky, lamp and ambient occlusion models. Vectors and linear colours are (3, N) float32."""

from collections.abc import Callable
from functools import cache

import cv2
import numpy as np

from dopplerlens.core.simulator.scenery.mesh import generate_noise
from dopplerlens.core.simulator.scenery.raycasting import RaycastScene
from dopplerlens.core.simulator.scenery.textures import get_atlas
from dopplerlens.core.simulator.world.actors import EGO_INDEX, NO_ACTOR, TrafficState
from dopplerlens.core.simulator.world.drive import Colour, SimulatedDrive, Weather
from dopplerlens.core.simulator.world.road import Points
from dopplerlens.core.utils.arrays import Floats, Ints

_LAMPLIGHT: Colour = (0.62, 0.43, 0.22)
_HEADLIGHT: Colour = (0.85, 0.85, 0.8)

_FAR_M = 2000.0  # the distance given to a ray that hits nothing
_RAY_OFFSET_M = 0.01  # prevents self-intersection of secondary rays
_MAX_GROUND_HEIGHT_M = 0.2  # road and pavement lie below this


def to_column_vector(values: Colour | Floats) -> Floats:
    """Return a colour or a vector as (3, 1), to broadcast with (3, N) arrays."""
    return np.array(values, np.float32)[:, None]


@cache
def _get_noise_tile() -> Floats:
    return generate_noise(11, 5, 6, size=512)


def sample_noise(x: Floats, y: Floats) -> Floats:
    """Return noise with a standard deviation of 1, whose large features are about 50 units across."""
    return np.asarray(
        cv2.remap(_get_noise_tile(), x[None], y[None], cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)[0]
    )


def compute_sky_colour(weather: Weather, directions: Floats) -> Floats:
    """Return the (3, N) colours of the sky along (3, N) unit directions."""
    up = np.maximum(directions[2], 0)
    colour = to_column_vector(weather.horizon) + (
        to_column_vector(weather.zenith) - to_column_vector(weather.horizon)
    ) * (1 - np.exp(-4.5 * up))
    x, y = directions[:2] * (85 / (up + 0.14))
    coverage = np.clip(0.6 * sample_noise(x, y) - 0.15, 0, 1) * np.minimum(8 * up, 1)
    sky_colour: Floats = colour + (to_column_vector(weather.cloud) - colour) * coverage
    return sky_colour


class _GroundMap:
    """A square grid around `centre_m`. Cells are aligned to the world, which prevents temporal aliasing."""

    def __init__(self, centre_m: complex, camera_position_m: Floats, cell_m: float, cell_count: int) -> None:
        self._cell_m = cell_m
        self._corner_m = (complex(np.round(centre_m / cell_m)) - cell_count / 2 * (1 + 1j)) * cell_m
        self._camera_cell = (complex(camera_position_m[0], camera_position_m[1]) - self._corner_m) / cell_m
        self._values = np.zeros((cell_count, cell_count), np.float32)

    def add_profile(
        self, centre_m: complex, forward: complex, radius_m: float, profile: Callable[[Points], Floats]
    ) -> None:
        """Add `profile` within `radius_m`. It takes positions in the frame of `centre_m` and `forward`."""
        centre = (centre_m - self._corner_m) / self._cell_m
        radius = radius_m / self._cell_m
        cell_count = len(self._values)
        x0, x1, y0, y1 = (
            min(max(int(coordinate + offset), 0), cell_count)
            for coordinate in (centre.real, centre.imag)
            for offset in (-radius, radius)
        )
        if x0 < x1 and y0 < y1:
            grid = np.arange(x0, x1) + 1j * np.arange(y0, y1)[:, None]
            self._values[y0:y1, x0:x1] += profile((grid - centre) * (self._cell_m / forward))

    def sample_values(self, points_m: Floats) -> Floats:
        x = points_m[0] / self._cell_m + self._camera_cell.real
        y = points_m[1] / self._cell_m + self._camera_cell.imag
        return np.asarray(cv2.remap(self._values, x[None], y[None], cv2.INTER_LINEAR)[0])


class Lighting:
    """Precomputed ground maps of artificial light and of ambient occlusion under vehicles.

    Methods take (3, N) points relative to `camera_position_m`, and their heights above the road.
    """

    def __init__(self, drive: SimulatedDrive, traffic_state: TrafficState, camera_position_m: Floats) -> None:
        footprints = traffic_state.footprints
        traffic = drive.traffic
        map_centre_m = complex(footprints.centre_m[EGO_INDEX] + 55 * footprints.forward[EGO_INDEX])
        self._occlusion_map = _GroundMap(map_centre_m, camera_position_m, 0.16, 1024)
        self._lamp_map, self._headlight_map = (
            _GroundMap(map_centre_m, camera_position_m, 0.5, 640) for _ in range(2)
        )
        for actor in np.flatnonzero(traffic_state.present):
            centre_m = footprints.centre_m[actor]
            forward = footprints.forward[actor]
            length_m, width_m = traffic.size_m[actor, :2] * (0.3 if traffic.is_pedestrian[actor] else 1)
            if actor != EGO_INDEX:
                self._occlusion_map.add_profile(
                    centre_m, forward, length_m / 2 + 1.5, _create_occlusion_profile(length_m, width_m)
                )
            if drive.weather.is_night and not (traffic.parked[actor] or traffic.is_pedestrian[actor]):
                self._headlight_map.add_profile(
                    centre_m + forward * length_m / 2, forward, 40, _compute_headlight_intensity
                )
        for head_m in drive.roadside.lamp_heads_m if drive.weather.is_night else ():
            self._lamp_map.add_profile(head_m, 1, 24, _compute_lamp_intensity)

    def compute_sky_visibility(self, points_m: Floats, height_m: Floats) -> Floats:
        """Return the fraction of skylight that no vehicle occludes."""
        occlusion: Floats = np.minimum(self._occlusion_map.sample_values(points_m), 0.92) * np.clip(
            1.4 - 3 * height_m, 0, 1
        )
        return 1 - occlusion

    def compute_artificial_light(self, points_m: Floats, height_m: Floats) -> Floats:
        lamps = self._lamp_map.sample_values(points_m) * np.clip(1.3 - height_m / 8, 0, 1)
        beams = self._headlight_map.sample_values(points_m) * np.clip(1.1 - height_m / 1.8, 0, 1)
        light: Floats = to_column_vector(_LAMPLIGHT) * lamps + to_column_vector(_HEADLIGHT) * beams
        return light


def _create_occlusion_profile(length_m: float, width_m: float) -> Callable[[Points], Floats]:
    def compute_occlusion(local_m: Points) -> Floats:
        distance_x_m = np.abs(local_m.real) - length_m / 2 + 0.3
        distance_y_m = np.abs(local_m.imag) - width_m / 2 + 0.2
        outside_m = np.hypot(np.maximum(distance_x_m, 0), np.maximum(distance_y_m, 0))
        return np.asarray(min(width_m + 0.3, 1) * np.exp(-((outside_m / 0.5) ** 2)))

    return compute_occlusion


def _compute_lamp_intensity(local_m: Points) -> Floats:
    return np.asarray(np.maximum((1 + np.abs(local_m) ** 2 / 49) ** -1.5 - 0.022, 0))


def _compute_headlight_intensity(local_m: Points) -> Floats:
    ahead_m = np.maximum(local_m.real, 0)
    lateral_falloff = np.exp(-((local_m.imag / (0.9 + 0.2 * ahead_m)) ** 2))
    return np.asarray(lateral_falloff * np.minimum(ahead_m / 4, 1) * np.maximum(1 - ahead_m / 38, 0) ** 2)


_SNOW_ALBEDO = to_column_vector((0.8, 0.82, 0.86))


def _compute_dot(left: Floats, right: Floats) -> Floats:
    """Return the (N,) dot products of (3, N) vectors."""
    product: Floats = left[0] * right[0] + left[1] * right[1] + left[2] * right[2]
    return product


def _compute_cross(left: Floats, right: Floats) -> Floats:
    return np.array(
        [
            left[1] * right[2] - left[2] * right[1],
            left[2] * right[0] - left[0] * right[2],
            left[0] * right[1] - left[1] * right[0],
        ]
    )


def _build_surface_table(scene: RaycastScene) -> Floats:
    """Return a row per triangle, as `Shader._shade_surfaces` unpacks it, then a zero row for the sky."""
    mesh = scene.mesh
    origin_m, *other_corners_m = np.ascontiguousarray(scene.corners_m.transpose(1, 2, 0))
    uv, *other_uvs = np.ascontiguousarray(mesh.uv.transpose(1, 2, 0))
    first_edge_m = other_corners_m[0] - origin_m
    second_edge_m = other_corners_m[1] - origin_m
    normal = _compute_cross(first_edge_m, second_edge_m)
    area = np.sqrt(_compute_dot(normal, normal)) + 1e-12
    normal /= area
    # The gradients of u and v in the triangle's plane.
    uv_gradients = (other_uvs[0] - uv)[:, None] * (_compute_cross(second_edge_m, normal) / area)
    uv_gradients += (other_uvs[1] - uv)[:, None] * (_compute_cross(normal, first_edge_m) / area)
    uv_at_camera = uv - (uv_gradients * origin_m).sum(axis=1)
    is_ground = (
        (scene.actor_indices[:-1] == NO_ACTOR)
        & (mesh.corners_m[:, 0, 2] < _MAX_GROUND_HEIGHT_M)
        & (np.abs(normal[2]) > 0.9)
    )
    rows = [normal, *uv_gradients, uv_at_camera, (uv_gradients**2).sum(axis=1), mesh.tint.T / 255]
    columns = np.vstack([*rows, mesh.texture, mesh.emission, is_ground], dtype=np.float32)
    table = np.zeros((len(mesh) + 1, len(columns)), np.float32)
    table[:-1] = columns.T
    return table


class Shader:
    """Computes the colours of rays in one scene. `pixel_rad` is the angular size of a pixel."""

    def __init__(self, drive: SimulatedDrive, scene: RaycastScene, time_s: float, pixel_rad: float) -> None:
        self._weather = drive.weather
        self._scene = scene
        self._pixel_rad = pixel_rad
        self._sun_direction = to_column_vector(drive.sun_direction)
        self._camera_position_m = to_column_vector(scene.camera_position_m)
        self._lighting = Lighting(drive, drive.traffic.interpolate_state(time_s), scene.camera_position_m)
        self._atlas = get_atlas()
        self._surfaces = _build_surface_table(scene)

    def trace_primary_rays(self, directions: Floats) -> tuple[Floats, Floats, Ints]:
        """Return the colour, hit distance and triangle index along each unit direction from the camera."""
        return self._trace_rays(np.zeros((3, 1), np.float32), directions, reflected=False)

    def _trace_rays(
        self, origins_m: Floats, directions: Floats, *, reflected: bool
    ) -> tuple[Floats, Floats, Ints]:
        distance_m, triangle = self._scene.cast_rays(origins_m, directions)
        missed_rays = np.flatnonzero(np.isinf(distance_m))
        distance_m[missed_rays] = _FAR_M
        points_m = origins_m + directions * distance_m
        surfaces = np.ascontiguousarray(self._surfaces.take(triangle, axis=0).T)
        colour = self._shade_surfaces(surfaces, points_m, directions, distance_m, reflected=reflected)

        haze = 1 - np.exp(distance_m * (-3 / self._weather.visibility_m))
        colour += (to_column_vector(self._weather.horizon) - colour) * haze
        if len(missed_rays):
            colour[:, missed_rays] = compute_sky_colour(self._weather, directions.take(missed_rays, axis=1))
        return colour, distance_m, triangle

    def _shade_surfaces(
        self, surfaces: Floats, points_m: Floats, directions: Floats, distance_m: Floats, *, reflected: bool
    ) -> Floats:
        """Return the (3, N) colours at `points_m`. `surfaces` has their rows of `_build_surface_table`.

        A `reflected` ray gets neither shadows nor a further reflection.
        """
        normal, u_gradient, v_gradient, uv_at_camera, gradients_squared, tint = np.split(
            surfaces[:16], [3, 6, 9, 11, 13]
        )
        texture, emission, is_ground = surfaces[16:]
        weather = self._weather
        height_m = points_m[2] + self._camera_position_m[2]
        cos_incidence = _compute_dot(normal, directions)
        normal *= -np.sign(cos_incidence)
        cos_incidence = np.maximum(np.abs(cos_incidence), 1e-3)

        uv = uv_at_camera + np.array([_compute_dot(u_gradient, points_m), _compute_dot(v_gradient, points_m)])
        uv_stretch = (
            np.array([_compute_dot(u_gradient, directions), _compute_dot(v_gradient, directions)])
            / cos_incidence
        )
        footprint = np.sqrt(gradients_squared + uv_stretch * uv_stretch) * (
            distance_m * self._pixel_rad * (1 + 3 * reflected)
        )
        texels = self._atlas.sample_texels(texture, uv, footprint)
        tint = 1 + (tint - 1) * texels[3]
        albedo = np.square(texels[:3] * tint)
        emitted = np.square(texels[4:7] * tint)
        gloss = texels[7]

        # Noise for stains, puddles and snow hides the tiling. It fades with distance to avoid aliasing.
        x, y = (points_m[:2] + self._camera_position_m[:2] % 64) * 8
        ground_noise = sample_noise(x, y) * is_ground * np.square(30 / np.maximum(distance_m, 30))
        albedo *= 1 + 0.09 * ground_noise - 0.45 * weather.wetness * is_ground
        if weather.snowflake_count:
            snow_retention = self._atlas.snow_retention[texture.astype(np.intp)]
            coverage = np.clip(
                snow_retention * (np.clip(3 * normal[2] - 1.2, 0, 0.9) + 0.3 * ground_noise), 0, 1
            )
            albedo += (_SNOW_ALBEDO - albedo) * coverage * coverage
            gloss *= 1 - coverage

        colour: Floats = (
            albedo * self._compute_illumination(points_m, normal, height_m, shadows=not reflected)
            + emitted * emission
        )
        if not reflected:
            puddles = weather.wetness * is_ground * np.clip(0.55 + 0.25 * ground_noise, 0.1, 1)
            reflectance = gloss * 0.11 + (0.55 * gloss + puddles) * (
                0.03 + np.square(np.square(1 - cos_incidence))
            )
            reflective_rays = np.flatnonzero(reflectance > 0.03)
            if len(reflective_rays):
                reflected_directions = (directions + 2 * cos_incidence * normal).take(reflective_rays, axis=1)
                # Rough asphalt blurs its reflections vertically.
                roughness_noise = np.sin(
                    texels[0, reflective_rays] * 900 + ground_noise[reflective_rays] * 60
                )
                reflected_directions[2] *= 1 + 0.25 * is_ground[reflective_rays] * roughness_noise
                ray_origins_m = (points_m + _RAY_OFFSET_M * normal).take(reflective_rays, axis=1)
                reflected_colour = self._trace_rays(ray_origins_m, reflected_directions, reflected=True)[0]
                for channel in range(3):
                    colour[channel, reflective_rays] += (
                        reflected_colour[channel] - colour[channel, reflective_rays]
                    ) * reflectance[reflective_rays]
        return colour

    def _compute_illumination(
        self, points_m: Floats, normal: Floats, height_m: Floats, *, shadows: bool
    ) -> Floats:
        """Return the (3, N) incident light from the sky, the lamps and the sun."""
        weather = self._weather
        cos_sun = _compute_dot(normal, self._sun_direction)
        light: Floats = to_column_vector(weather.ambient) * (0.78 + 0.22 * normal[2] + 0.1 * cos_sun)
        if weather.is_night:
            light += self._lighting.compute_artificial_light(points_m, height_m)
        light *= self._lighting.compute_sky_visibility(points_m, height_m)
        if weather.sun is not None:
            direct_sunlight = np.maximum(cos_sun, 0)
            if shadows and len(sunlit_points := np.flatnonzero(direct_sunlight)):
                ray_origins_m = (points_m + _RAY_OFFSET_M * normal).take(sunlit_points, axis=1)
                direct_sunlight[
                    sunlit_points[self._scene.is_occluded(ray_origins_m, self._sun_direction)]
                ] = 0
            # Walls also receive sunlight reflected by the street.
            light += to_column_vector(weather.sun) * (direct_sunlight + 0.1 * (1 - np.abs(normal[2])))
        return light
