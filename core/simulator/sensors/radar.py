"""An automotive radar that measures range, azimuth and Doppler, but no elevation.

It models direct returns, occlusion, multipath and clutter. The imaging radar shares its antenna and occlusion
models.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from dopplerlens.core.simulator.sensors.rig import Mount
from dopplerlens.core.simulator.world.actors import EGO_INDEX, MIN_MOVING_SPEED_MPS, NO_ACTOR, TrafficState
from dopplerlens.core.simulator.world.drive import SimulatedDrive
from dopplerlens.core.simulator.world.road import Points, project_onto
from dopplerlens.core.utils.arrays import Bools, ColumnTable, Floats, Ints, concatenate_tables

MAX_RANGE_M = 110.0
HALF_FOV_RAD = np.radians(60)

# Waves reflect off the road under a vehicle, so a radar detects objects that are occluded in the image.
_VEHICLE_LOSS_DB = 8.0

_WALL_LOSS_DB = 12.0
_DOUBLE_BOUNCE_LOSS_DB = 6.0
_MEAN_FALSE_ALARM_COUNT = 2.0

MAX_RETURNS = 125  # per sweep

_RANGE_OF_0_DBSM_M = 95.0  # where a target of 0 dBsm straight ahead just reaches the threshold
_EDGE_OF_FIELD_LOSS_DB = 22.0
_MIN_RCS_DBSM = -5.0  # weaker echoes are not reported, however near
_CELL_RANGE_M = 0.8  # this and the next two are the size of a resolution cell
_CELL_AZIMUTH_RAD = np.radians(3)
_CELL_DOPPLER_MPS = 0.5
_POSITION_STEP_M = 0.2  # the quantization of reported positions
_LIMB_DOPPLER_MPS = 0.3  # standard deviation of a walking pedestrian's Doppler


@dataclass(frozen=True, eq=False)
class Antenna:
    """A radar's position, boresight direction and velocity in the world's ground plane."""

    position_m: complex
    forward: complex
    velocity_mps: complex

    def is_in_field_of_view(self, points_m: Points, margin_m: float = 0.0) -> Bools:
        """Return a mask of the world `points_m` within about `margin_m` of the field of view."""
        local_m = (points_m - self.position_m) / self.forward
        is_in_sector = np.abs(np.angle(local_m + 1.2 * margin_m)) < HALF_FOV_RAD
        is_covered: Bools = is_in_sector & (np.abs(local_m) < MAX_RANGE_M + margin_m)
        return is_covered


def compute_antenna_state(traffic_state: TrafficState, world_from_radar: Floats) -> Antenna:
    position_m = complex(*world_from_radar[:2, 3])
    forward = complex(*world_from_radar[:2, 0])
    velocity_mps = complex(traffic_state.compute_point_velocity(np.array(EGO_INDEX), np.array(position_m)))
    return Antenna(position_m, forward / abs(forward), velocity_mps)


@dataclass(frozen=True, eq=False)
class Reflectors(ColumnTable):
    """Point reflectors in the world frame."""

    position_m: Points
    velocity_mps: Points
    rcs_dbsm: Floats  # the mean, minus any path loss
    actor: Ints  # each reflector's actor index, or `NO_ACTOR`


def apply_occlusion[ReflectorTable: Reflectors](
    reflectors: ReflectorTable,
    drive: SimulatedDrive,
    antenna: Antenna,
    traffic_state: TrafficState,
    actors: Ints,
    margin_m: float,
) -> ReflectorTable:
    """Drop the reflectors behind buildings, and attenuate those behind the vehicles among `actors`."""
    buildings = drive.roadside.buildings
    buildings = buildings[antenna.is_in_field_of_view(buildings.centre_m, margin_m)]
    reflectors = reflectors[
        ~buildings.compute_occlusion(antenna.position_m, reflectors.position_m).any(axis=0)
    ]
    vehicles = actors[~drive.traffic.is_pedestrian[actors]]
    is_occluded = traffic_state.footprints[vehicles].compute_occlusion(
        antenna.position_m, reflectors.position_m
    )
    loss_db = _VEHICLE_LOSS_DB * (is_occluded & (vehicles[:, None] != reflectors.actor)).sum(axis=0)
    return replace(reflectors, rcs_dbsm=reflectors.rcs_dbsm - loss_db)


class PropagationPath(IntEnum):
    DIRECT = 0
    MULTIPATH = 1
    CLUTTER = 2


@dataclass(frozen=True, eq=False)
class Echoes(Reflectors):
    """Noise-free echoes in the world frame, with their apparent position and velocity."""

    propagation_path: Ints


def _create_echoes(
    position_m: Points, velocity_mps: Points, rcs_dbsm: Floats, propagation_path: PropagationPath
) -> Echoes:
    """Return echoes that belong to no actor."""
    count = len(position_m)
    return Echoes(
        position_m, velocity_mps, rcs_dbsm, np.full(count, NO_ACTOR), np.full(count, int(propagation_path))
    )


class EchoModel:
    """Generates a drive's echoes from scattering centres and obstacles in the ground plane."""

    def __init__(self, drive: SimulatedDrive) -> None:
        self._drive = drive
        self._static_echoes = _generate_static_scatterers(drive)
        self._rcs_dbsm = np.array([actor_type.rcs_dbsm for actor_type in drive.traffic.actor_types])
        self._scatterer_counts = np.array(
            [actor_type.scatterer_count for actor_type in drive.traffic.actor_types]
        )

    def generate_echoes(
        self, rng: np.random.Generator, antenna: Antenna, traffic_state: TrafficState
    ) -> Echoes:
        actors = np.flatnonzero(
            traffic_state.present & antenna.is_in_field_of_view(traffic_state.footprints.centre_m, margin_m=6)
        )
        actors = actors[actors != EGO_INDEX]
        direct_echoes = concatenate_tables(
            [self._static_echoes, self._generate_actor_echoes(rng, antenna, traffic_state, actors)]
        )
        direct_echoes = direct_echoes[antenna.is_in_field_of_view(direct_echoes.position_m)]
        direct_echoes = apply_occlusion(
            direct_echoes, self._drive, antenna, traffic_state, actors, margin_m=10
        )
        vehicle_echoes = direct_echoes[
            (direct_echoes.actor != NO_ACTOR) & ~self._drive.traffic.is_pedestrian[direct_echoes.actor]
        ]
        wall_reflections = self._generate_wall_reflections(rng, vehicle_echoes, antenna)
        ghosts = concatenate_tables(
            [wall_reflections, _generate_double_bounces(rng, vehicle_echoes, antenna)]
        )
        return concatenate_tables(
            [
                direct_echoes,
                ghosts[antenna.is_in_field_of_view(ghosts.position_m)],
                self._generate_clutter(rng, antenna),
            ]
        )

    def _generate_actor_echoes(
        self, rng: np.random.Generator, antenna: Antenna, traffic_state: TrafficState, actors: Ints
    ) -> Echoes:
        """Sample scattering centres on the two sides of each actor that face `antenna`."""
        actor = np.repeat(actors, self._scatterer_counts[actors])
        footprints = traffic_state.footprints[actor]
        antenna_local_m = (antenna.position_m - footprints.centre_m) / footprints.forward
        end_weight = footprints.width_m * np.maximum(
            np.abs(antenna_local_m.real) - footprints.length_m / 2, 0
        )
        side_weight = footprints.length_m * np.maximum(
            np.abs(antenna_local_m.imag) - footprints.width_m / 2, 0
        )
        on_end = rng.random(len(actor)) * (end_weight + side_weight) < end_weight
        lateral_fraction, inset = rng.uniform([[-0.95], [0.85]], 0.97, (2, len(actor)))
        x_m = (
            footprints.length_m
            / 2
            * np.where(on_end, np.sign(antenna_local_m.real) * inset, lateral_fraction)
        )
        y_m = (
            footprints.width_m / 2 * np.where(on_end, lateral_fraction, np.sign(antenna_local_m.imag) * inset)
        )
        is_pedestrian = self._drive.traffic.is_pedestrian[actor]
        position_m = footprints.centre_m + (x_m + 1j * y_m) * footprints.forward * np.where(
            is_pedestrian, 0.3, 1
        )
        propagation_path = np.full(len(actor), int(PropagationPath.DIRECT))
        return Echoes(
            position_m,
            traffic_state.compute_point_velocity(actor, position_m),
            self._rcs_dbsm[actor],
            actor,
            propagation_path,
        )

    def _generate_wall_reflections(
        self, rng: np.random.Generator, vehicles: Echoes, antenna: Antenna
    ) -> Echoes:
        """Return the mirror images of `vehicles` in facades, reflected on both legs of the path."""
        roadside = self._drive.roadside
        is_near = np.abs(roadside.front_left_m - antenna.position_m) < 60
        origin_m = roadside.front_left_m[is_near, None]
        forward = roadside.buildings.forward[is_near, None]
        # In a wall's frame the wall runs along x from 0, and the street is at negative y.
        source_m = (antenna.position_m - origin_m) / forward
        mirror_image_m = ((vehicles.position_m - origin_m) / forward).conj()
        fraction = np.abs(source_m.imag) / (np.abs(source_m.imag) + np.abs(mirror_image_m.imag))
        intersection_m = source_m.real + (mirror_image_m.real - source_m.real) * fraction
        on_wall = (intersection_m > 0) & (intersection_m < roadside.buildings.length_m[is_near, None])
        wall_indices, vehicle_indices = np.nonzero(on_wall & (source_m.imag < 0) & (mirror_image_m.imag > 0))
        return _create_echoes(
            origin_m[wall_indices, 0]
            + mirror_image_m[wall_indices, vehicle_indices] * forward[wall_indices, 0],
            vehicles.velocity_mps[vehicle_indices].conj() * forward[wall_indices, 0] ** 2,
            vehicles.rcs_dbsm[vehicle_indices] - rng.normal(_WALL_LOSS_DB, 4, len(wall_indices)),
            PropagationPath.MULTIPATH,
        )

    def _generate_clutter(self, rng: np.random.Generator, antenna: Antenna) -> Echoes:
        """Return false alarms at any speed, and nearby precipitation that drifts with the wind."""
        false_alarm_count, precipitation_count = rng.poisson(
            [_MEAN_FALSE_ALARM_COUNT, self._drive.weather.radar_clutter]
        )
        range_m = np.concatenate(
            [rng.uniform(3, MAX_RANGE_M, false_alarm_count), 1.5 + rng.exponential(8, precipitation_count)]
        )
        direction = antenna.forward * np.exp(1j * np.clip(rng.normal(0, 0.45, len(range_m)), -1, 1))
        radial_mps = np.concatenate(
            [rng.uniform(-15, 15, false_alarm_count), rng.normal(0, 1.5, precipitation_count)]
        )
        rcs_dbsm = np.concatenate(
            [rng.normal(0, 3, false_alarm_count), rng.normal(-1, 3, precipitation_count)]
        )
        return _create_echoes(
            antenna.position_m + range_m * direction,
            radial_mps * direction,
            rcs_dbsm,
            PropagationPath.CLUTTER,
        )


def _generate_double_bounces(rng: np.random.Generator, vehicles: Echoes, antenna: Antenna) -> Echoes:
    """Return double-bounce ghosts of `vehicles`, at twice the range and twice the relative speed."""
    ahead_m = project_onto(vehicles.position_m - antenna.position_m, antenna.forward)
    is_near_boresight = ahead_m > 0.97 * np.abs(vehicles.position_m - antenna.position_m)
    sources = vehicles[is_near_boresight & (ahead_m < 25) & (rng.random(len(vehicles)) < 0.2)]
    position_m = 2 * sources.position_m - antenna.position_m
    velocity_mps = 2 * sources.velocity_mps - antenna.velocity_mps
    return _create_echoes(
        position_m, velocity_mps, sources.rcs_dbsm - _DOUBLE_BOUNCE_LOSS_DB, PropagationPath.MULTIPATH
    )


def _generate_static_scatterers(drive: SimulatedDrive) -> Echoes:
    """Return door frames and pipes on the walls, posts, trunks, and drains along the kerbs."""
    rng = drive.key.create_rng("scatterers")
    roadside = drive.roadside
    road = drive.road
    footprints = roadside.buildings[np.repeat(np.arange(len(roadside.front_left_m)), 20)]
    drain_count = round(road.length_m / 4)
    groups = (
        (footprints.sample_outline_points(rng), 6.5, 6.0),
        (roadside.lamp_posts_m, 8.0, 2.0),
        (roadside.trees_m, 1.0, 2.0),
        (
            road.to_world(
                rng.uniform(0, road.length_m, drain_count),
                rng.choice([-1, 1], drain_count) * road.kerb_offset_m,
            ),
            -2.0,
            3.0,
        ),
    )
    position_m = np.concatenate([points_m for points_m, _, _ in groups])
    rcs_dbsm = np.concatenate(
        [rng.normal(mean_dbsm, std_db, len(points_m)) for points_m, mean_dbsm, std_db in groups]
    )
    return _create_echoes(position_m, np.zeros_like(position_m), rcs_dbsm, PropagationPath.DIRECT)


@dataclass(frozen=True, eq=False)
class SimulatedSweep:
    """Returns in order of range. Measured values are in the radar's frame."""

    mount: Mount
    time_us: int
    world_from_radar: Floats
    antenna: Antenna
    position_m: Points
    radial_relative_mps: Floats
    rcs_dbsm: Floats
    margin_db: Floats  # above the detection threshold
    sources: Echoes  # the true source of each return
    from_stopped_vehicle: Bools


class Radar:
    """Simulates a drive's sweeps: detection, resolution cells and measurement noise."""

    def __init__(self, drive: SimulatedDrive) -> None:
        self._drive = drive
        self._echo_model = EchoModel(drive)

    def simulate_sweep(self, mount: Mount, time_us: int) -> SimulatedSweep:
        drive = self._drive
        time_s = time_us * 1e-6
        rng = drive.key.create_rng(mount.channel, time_us)
        traffic_state = drive.traffic.interpolate_state(time_s)
        world_from_radar = drive.get_ego_state(time_s).world_from_ego @ mount.ego_from_sensor
        antenna = compute_antenna_state(traffic_state, world_from_radar)

        echoes = self._echo_model.generate_echoes(rng, antenna, traffic_state)
        offset_m = echoes.position_m - antenna.position_m
        range_m = np.abs(offset_m)
        azimuth_rad = np.angle(offset_m / antenna.forward)
        doppler_mps = project_onto(echoes.velocity_mps - antenna.velocity_mps, offset_m / range_m)
        rcs_dbsm = echoes.rcs_dbsm + 10 * np.log10(rng.gamma(2, 0.5, len(echoes)))  # Swerling III fading
        rcs_dbsm -= drive.weather.compute_attenuation_db(range_m)
        margin_db = rcs_dbsm + 40 * np.log10(_RANGE_OF_0_DBSM_M / range_m)
        margin_db -= _EDGE_OF_FIELD_LOSS_DB * (azimuth_rad / HALF_FOV_RAD) ** 2

        # The strongest echo of each resolution cell is reported, up to `MAX_RETURNS`.
        detected_indices = np.flatnonzero((margin_db > 0) & (rcs_dbsm >= _MIN_RCS_DBSM))
        strongest_first = detected_indices[np.argsort(-margin_db[detected_indices])]
        cell_keys = range_m // _CELL_RANGE_M + 1e3 * (
            azimuth_rad // _CELL_AZIMUTH_RAD + 1e2 * (doppler_mps // _CELL_DOPPLER_MPS)
        )
        reported_indices = strongest_first[
            np.sort(np.unique(cell_keys[strongest_first], return_index=True)[1])[:MAX_RETURNS]
        ]
        reported_indices = reported_indices[np.argsort(range_m[reported_indices])]
        sources = echoes[reported_indices]
        is_actor = echoes.actor[reported_indices] != NO_ACTOR

        noise_scale = 1 + 1.5 * 10 ** (-margin_db[reported_indices] / 20)
        range_error, azimuth_error, doppler_error, limb_noise = rng.standard_normal(
            (4, len(reported_indices))
        )
        azimuth_error *= noise_scale * np.radians(
            0.2 + 0.7 * (azimuth_rad[reported_indices] / HALF_FOV_RAD) ** 2
        )
        measured_m = (range_m[reported_indices] + 0.1 * noise_scale * range_error) * np.exp(
            1j * (azimuth_rad[reported_indices] + azimuth_error)
        )
        measured_m = np.round(measured_m / _POSITION_STEP_M) * _POSITION_STEP_M
        is_pedestrian = is_actor & drive.traffic.is_pedestrian[sources.actor]
        is_moving = np.abs(sources.velocity_mps) > MIN_MOVING_SPEED_MPS
        return SimulatedSweep(
            mount,
            time_us,
            world_from_radar,
            antenna,
            position_m=np.maximum(measured_m.real, _POSITION_STEP_M) + 1j * measured_m.imag,
            radial_relative_mps=doppler_mps[reported_indices]
            + 0.06 * noise_scale * doppler_error
            + _LIMB_DOPPLER_MPS * limb_noise * (is_pedestrian & is_moving),
            rcs_dbsm=np.round(2 * rcs_dbsm[reported_indices]) / 2,
            margin_db=margin_db[reported_indices],
            sources=sources,
            from_stopped_vehicle=is_actor
            & ~is_pedestrian
            & ~is_moving
            & ~drive.traffic.parked[sources.actor],
        )
