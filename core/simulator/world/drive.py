"""Plans one simulated drive: road, roadside, weather, traffic and the ego trajectory."""

from dataclasses import dataclass, replace

import numpy as np

from dopplerlens.core.geometry.poses import build_pose_matrix, to_xyz
from dopplerlens.core.simulator.world.actors import EGO_INDEX, STEP_S, Actor, Traffic
from dopplerlens.core.simulator.world.road import PARKING_WIDTH_M, Road, plan_open_road, plan_road
from dopplerlens.core.simulator.world.roadside import Roadside, plan_rural_roadside, plan_urban_roadside
from dopplerlens.core.simulator.world.traffic import (
    TrafficFlow,
    compute_rear_axle_offset_m,
    generate_pavement_pedestrians,
    generate_traffic,
    simulate_lane_traffic,
)
from dopplerlens.core.utils.arrays import Floats

Colour = tuple[float, float, float]  # linear RGB


@dataclass(frozen=True)
class Weather:
    """A weather condition, with its effects on lighting and on radar."""

    name: str
    zenith: Colour
    horizon: Colour  # also the haze colour
    cloud: Colour
    ambient: Colour
    visibility_m: float  # where contrast falls to 5%
    sun: Colour | None = None
    is_night: bool = False
    headlights: bool = True
    wetness: float = 0.0
    raindrop_count: int = 0
    snowflake_count: int = 0
    radar_loss_db: float = 0.0  # from water or ice on the radome
    radar_loss_db_per_km: float = 0.0  # one way
    radar_clutter: float = 0.0  # mean number of precipitation and spray returns per sweep

    def compute_attenuation_db(self, range_m: Floats) -> Floats:
        """Return the two-way radar attenuation at `range_m`, including the radome loss."""
        return self.radar_loss_db + 2e-3 * range_m * self.radar_loss_db_per_km


WEATHER_PRESETS = (
    Weather(
        "clear",
        zenith=(0.07, 0.24, 0.74),
        horizon=(0.60, 0.74, 0.92),
        cloud=(1.15, 1.12, 1.08),
        ambient=(0.50, 0.56, 0.70),
        visibility_m=3000,
        sun=(1.45, 1.26, 0.98),
        headlights=False,
    ),
    Weather(
        "night",
        zenith=(0.002, 0.004, 0.014),
        horizon=(0.016, 0.018, 0.036),
        cloud=(0.012, 0.012, 0.02),
        ambient=(0.022, 0.028, 0.05),
        visibility_m=900,
        is_night=True,
    ),
    Weather(
        "rain",
        zenith=(0.24, 0.27, 0.32),
        horizon=(0.40, 0.43, 0.47),
        cloud=(0.48, 0.50, 0.54),
        ambient=(0.56, 0.60, 0.67),
        visibility_m=650,
        wetness=1.0,
        raindrop_count=5000,
        radar_loss_db=2.0,
        radar_loss_db_per_km=10.0,
        radar_clutter=7.0,
    ),
    Weather(
        "fog",
        zenith=(0.56, 0.58, 0.60),
        horizon=(0.56, 0.58, 0.60),
        cloud=(0.56, 0.58, 0.60),
        ambient=(0.72, 0.74, 0.77),
        visibility_m=110,
        radar_loss_db=0.5,
        radar_loss_db_per_km=1.0,
        radar_clutter=0.5,
    ),
    Weather(
        "snow",
        zenith=(0.54, 0.58, 0.66),
        horizon=(0.66, 0.69, 0.74),
        cloud=(0.70, 0.72, 0.76),
        ambient=(0.84, 0.88, 0.97),
        visibility_m=300,
        snowflake_count=9000,
        radar_loss_db=3.0,
        radar_loss_db_per_km=5.0,
        radar_clutter=10.0,
    ),
)


# Sensors start this late, so that velocities are centred differences and the driver model has settled.
WARMUP_S = 0.5
_FIRST_DRIVE_US = 1_700_000_000_000_000  # a Unix time
_DRIVE_SPACING_US = 600_000_000
_MAX_CRUISE_MPS = 15.0
_PITCH_RAD_PER_MPS2 = 0.002  # the suspension pitches under acceleration

_REAR_MARGIN_M = 250.0  # leaves room for traffic that comes from behind
_MAX_SPEED_MPS = 36.0


@dataclass(frozen=True)
class DriveKey:
    """The values that fully determine a drive."""

    seed: int
    index: int
    seconds: float

    @property
    def epoch_us(self) -> int:
        """The Unix time at which the drive's clock starts."""
        return _FIRST_DRIVE_US + self.index * _DRIVE_SPACING_US

    def create_rng(self, stream_name: str, *stream_indices: int) -> np.random.Generator:
        """Return an independent random stream, so that results do not depend on call order or process.

        `stream_name` is part of the seed: renaming a stream changes the simulated data.
        """
        return np.random.default_rng(
            [self.seed, self.index, int.from_bytes(stream_name.encode()), *stream_indices]
        )


@dataclass(frozen=True, eq=False)
class EgoState:
    """The ego frame has its origin on the ground under the rear axle, x forward and z up."""

    position_m: Floats
    rotation_wxyz: Floats
    speed_mps: float
    acceleration_mps2: float
    yaw_rate_radps: float

    @property
    def world_from_ego(self) -> Floats:
        return build_pose_matrix(self.position_m, self.rotation_wxyz)


@dataclass(frozen=True, eq=False)
class SimulatedDrive:
    """The planned world of one drive, independent of any sensor."""

    key: DriveKey
    weather: Weather
    road: Road
    roadside: Roadside
    green_times_s: Floats  # when each junction's signal turns green for the main road
    traffic: Traffic
    sun_direction: Floats

    def get_ego_state(self, time_s: float) -> EgoState:
        traffic_state = self.traffic.interpolate_state(time_s)
        forward = traffic_state.footprints.forward[EGO_INDEX]
        axle_m = traffic_state.footprints.centre_m[EGO_INDEX] - forward * compute_rear_axle_offset_m(
            self.traffic.actor_types[EGO_INDEX]
        )
        acceleration_mps2 = float(traffic_state.acceleration_mps2[EGO_INDEX])
        roughness_rad = 0.001 * (np.sin(0.9 * axle_m.real) + np.sin(0.7 * axle_m.imag))
        pitch_rad = roughness_rad - _PITCH_RAD_PER_MPS2 * acceleration_mps2
        yaw_rad = np.angle(forward)
        cos_half_pitch = np.cos(pitch_rad / 2)
        sin_half_pitch = np.sin(pitch_rad / 2)
        cos_half_yaw = np.cos(yaw_rad / 2)
        sin_half_yaw = np.sin(yaw_rad / 2)
        return EgoState(
            position_m=to_xyz(axle_m, 0.0),
            rotation_wxyz=np.array(
                [
                    cos_half_yaw * cos_half_pitch,
                    -sin_half_yaw * sin_half_pitch,
                    cos_half_yaw * sin_half_pitch,
                    sin_half_yaw * cos_half_pitch,
                ]
            ),
            speed_mps=float(abs((traffic_state.velocity_mps[EGO_INDEX] / forward).real)),
            acceleration_mps2=acceleration_mps2,
            yaw_rate_radps=float(traffic_state.yaw_rate_radps[EGO_INDEX]),
        )


def plan_drive(key: DriveKey) -> SimulatedDrive:
    """Plan an urban drive. The weather cycles through `WEATHER_PRESETS` with `key.index`."""
    rng = key.create_rng("drive")
    # Long enough for the ego trajectory, and for the oncoming traffic at its end.
    road = plan_road(key.create_rng("road"), 380 + 2 * _MAX_CRUISE_MPS * key.seconds)
    cruise_mps = rng.uniform(4, _MAX_CRUISE_MPS)
    # A drive starts on the approach to either a junction or a bend.
    to_junction_m = 18 + cruise_mps * rng.uniform(1.8, 3.8) if rng.random() < 0.6 else -rng.uniform(14, 30)
    start_m = road.junctions_m[1] - to_junction_m
    arrival_s = (road.junctions_m - start_m) / cruise_mps
    is_red = (arrival_s > 0) & (rng.random(len(arrival_s)) < np.where(arrival_s < 10, 0.55, 0.25))
    green_times_s = np.where(is_red, arrival_s + rng.uniform(0.5, 4, len(arrival_s)), 0)

    times_s = compute_step_times_s(key)
    traffic = generate_traffic(key.create_rng("traffic"), road, green_times_s, times_s, start_m, cruise_mps)
    sun_direction = sample_sun_direction(rng, road, start_m)
    weather = WEATHER_PRESETS[key.index % len(WEATHER_PRESETS)]
    return SimulatedDrive(
        key,
        weather,
        road,
        plan_urban_roadside(key.create_rng("town"), road),
        green_times_s,
        traffic,
        sun_direction,
    )


def compute_step_times_s(key: DriveKey) -> Floats:
    """Return the times at which trajectories are sampled, which extend a second past the drive."""
    return np.arange(0, WARMUP_S + key.seconds + 1, STEP_S)


def sample_sun_direction(rng: np.random.Generator, road: Road, start_m: float) -> Floats:
    """Return the unit vector to a sun behind the ego car at `start_m`, which avoids backlighting."""
    bearing = -road.compute_tangent(start_m) * np.exp(1j * rng.choice([-1, 1]) * rng.uniform(0.5, 1.0))
    elevation_rad = rng.uniform(0.7, 0.95)
    return to_xyz(bearing * np.cos(elevation_rad), np.sin(elevation_rad))


def plan_drive_for_road_type(road_type: str, key: DriveKey, weather: Weather) -> SimulatedDrive:
    """Plan a drive with sparser traffic than `plan_drive`.

    `road_type` is urban, countryside, highway, or shoulder for an ego car stopped beside a highway.
    """
    rng = key.create_rng("open road")
    if road_type == "urban":
        drive = plan_drive(key)
        return replace(drive, weather=weather, traffic=Traffic(_subsample_actors(rng, drive.traffic.actors)))

    is_highway = road_type != "countryside"
    times_s = compute_step_times_s(key)
    start_m = _REAR_MARGIN_M + _MAX_SPEED_MPS * key.seconds
    road = plan_open_road(rng, 2 * start_m + _MAX_SPEED_MPS * key.seconds, 2 if is_highway else 1)
    flow = TrafficFlow((18, 35) if is_highway else (9, 22), rng.uniform(1.5, 9 if is_highway else 24), 0.4)
    actors = simulate_lane_traffic(
        rng, road, np.zeros(0), times_s, start_m, rng.uniform(*flow.speeds_mps), flow
    )
    if road_type == "shoulder":
        station_m = np.full(len(times_s), start_m)
        centre_m = road.to_world(station_m, PARKING_WIDTH_M / 2 - road.kerb_offset_m)
        actors[EGO_INDEX] = replace(
            actors[EGO_INDEX], centre_m=centre_m, forward=road.compute_tangent(station_m)
        )
    if not is_highway:
        actors += [
            pedestrian
            for pedestrian in generate_pavement_pedestrians(rng, road, times_s)
            if rng.random() < 0.04
        ]
    roadside = plan_rural_roadside(rng, road, rails=is_highway)
    return SimulatedDrive(
        key, weather, road, roadside, np.zeros(0), Traffic(actors), sample_sun_direction(rng, road, start_m)
    )


def _subsample_actors(rng: np.random.Generator, actors: list[Actor]) -> list[Actor]:
    parked_fraction, active_fraction = rng.uniform([0, 0.15], [0.5, 0.7])
    return [
        actor
        for index, actor in enumerate(actors)
        if index == EGO_INDEX or rng.random() < (parked_fraction if actor.parked else active_fraction)
    ]
