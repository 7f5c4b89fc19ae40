"""A simulated K-Radar sequence: sensor extrinsics, timestamps, weather tags and labels."""

from dataclasses import dataclass, replace

import numpy as np

from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.poses import build_pose_matrix, invert_pose, to_xyz, transform_points
from dopplerlens.core.simulator.world import actors
from dopplerlens.core.simulator.world.actors import EGO_INDEX, TrafficState
from dopplerlens.core.simulator.world.drive import (
    WARMUP_S,
    WEATHER_PRESETS,
    DriveKey,
    SimulatedDrive,
    Weather,
    plan_drive_for_road_type,
)
from dopplerlens.core.utils.arrays import Floats

FRAME_HZ = 10
LIDAR_HEIGHT_M = 1.78
RADAR_FROM_LIDAR_M = (-2.54, 0.3, 0.7)  # added to a lidar point

# Intrinsics and extrinsics like those of K-Radar's front camera.
FRONT_CAMERA = Camera(
    np.array([[568.0, 0, 629.0], [0, 577.0, 369.0], [0, 0, 1]]),
    1280,
    720,
    np.array([-0.029, 0.0006, 0.004, -0.005, 0.0]),
)
# The matrix in the calibration file. As in the real data, `FRONT_CAMERA.intrinsics` is
# `cv2.getOptimalNewCameraMatrix` of it, with alpha=0.
CALIBRATION_FILE_INTRINSICS = np.array([[589.088, 0, 641.0155], [0, 583.4133, 365.8934], [0, 0, 1]])
CAMERA_ROLL_PITCH_YAW_DEG = (89.5, -0.5, 88.8)
CAMERA_FROM_LIDAR_M = (-0.1, -0.05, -0.35)

_CLEAR, _NIGHT, _RAIN, _FOG, _SNOW = WEATHER_PRESETS
_WEATHER_BY_TAG = {
    "normal": _CLEAR,
    "overcast": replace(
        _RAIN,
        visibility_m=2000,
        wetness=0,
        raindrop_count=0,
        radar_loss_db=0,
        radar_loss_db_per_km=0,
        radar_clutter=0,
    ),
    "rain": _RAIN,
    "fog": _FOG,
    "sleet": replace(_RAIN, visibility_m=350, snowflake_count=3000, radar_loss_db=4.0, radar_clutter=9.0),
    "lightsnow": replace(
        _SNOW,
        visibility_m=700,
        snowflake_count=3000,
        radar_loss_db=1.0,
        radar_loss_db_per_km=2.0,
        radar_clutter=4.0,
    ),
    "heavysnow": _SNOW,
}

# The lengths 5 and 8 are coprime, so every road type is combined with every condition.
_ROAD_TYPES = ("urban", "highway", "countryside", "shoulder", "urban")
_CONDITIONS = (
    ("day", "normal"),
    ("night", "normal"),
    ("day", "rain"),
    ("day", "fog"),
    ("day", "heavysnow"),
    ("day", "overcast"),
    ("night", "sleet"),
    ("day", "lightsnow"),
)
_CATEGORY_BY_ACTOR_TYPE = {
    actors.TRUCK: "Bus or Truck",
    actors.BUS: "Bus or Truck",
    actors.PEDESTRIAN: "Pedestrian",
}
_CAMERA_HZ = 30
_LABEL_RANGE_M = 100.0
_REAR_LABEL_RANGE_M = 5.0


@dataclass(frozen=True, eq=False)
class BoxLabel:
    """A box in the lidar's frame."""

    actor: int
    track: str
    category: str
    centre_m: Floats
    yaw_deg: float
    size_m: Floats


@dataclass(frozen=True)
class SequenceFrame:
    """One labelled frame. Times are on the drive's clock."""

    time_us: int
    camera_time_us: int
    radar_index: int
    lidar_index: int
    camera_index: int
    labels: list[BoxLabel]


@dataclass(frozen=True, eq=False)
class Sequence:
    number: int
    description: str  # road, time and weather, as K-Radar's tags
    epoch_us: int  # the Unix time at which the drive's clock starts
    drive: SimulatedDrive
    ego_from_lidar: Floats
    frames: list[SequenceFrame]


def build_ego_from_lidar(height_m: float = LIDAR_HEIGHT_M, pitch_rad: float = 0.0) -> Floats:
    """Return `ego_from_lidar`, for an ego frame on the ground under the car's centre."""
    return build_pose_matrix(
        np.array([0, 0, height_m]), np.array([np.cos(pitch_rad / 2), 0, np.sin(pitch_rad / 2), 0])
    )


def compute_world_from_ego(traffic_state: TrafficState) -> Floats:
    half_angle_rotation = np.sqrt(traffic_state.footprints.forward[EGO_INDEX])
    return build_pose_matrix(
        to_xyz(traffic_state.footprints.centre_m[EGO_INDEX], 0.0),
        np.array([half_angle_rotation.real, 0, 0, half_angle_rotation.imag]),
    )


def build_lidar_from_radar() -> Floats:
    return build_pose_matrix(-np.array(RADAR_FROM_LIDAR_M), np.array([1.0, 0, 0, 0]))


def build_camera_from_lidar() -> Floats:
    from scipy.spatial.transform import Rotation

    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("XYZ", CAMERA_ROLL_PITCH_YAW_DEG, degrees=True).as_matrix()
    pose[:3, 3] = CAMERA_FROM_LIDAR_M
    return pose


def get_weather(tag: str, *, night: bool) -> Weather:
    """Return the weather for K-Radar's `tag`. An unknown tag gives clear weather."""
    weather = _WEATHER_BY_TAG.get(tag, _CLEAR)
    if not night:
        return weather
    return replace(
        _NIGHT,
        visibility_m=min(weather.visibility_m, _NIGHT.visibility_m),
        wetness=weather.wetness,
        raindrop_count=weather.raindrop_count,
        snowflake_count=weather.snowflake_count,
        radar_loss_db=weather.radar_loss_db,
        radar_loss_db_per_km=weather.radar_loss_db_per_km,
        radar_clutter=weather.radar_clutter,
    )


def generate_sequence(key: DriveKey) -> Sequence:
    """Return a sequence with synthetic traffic."""
    road_type = _ROAD_TYPES[key.index % len(_ROAD_TYPES)]
    time_of_day, weather = _CONDITIONS[key.index % len(_CONDITIONS)]
    drive = plan_drive_for_road_type(road_type, key, get_weather(weather, night=time_of_day == "night"))
    rng = key.create_rng("clocks")
    frame_count = round(key.seconds * FRAME_HZ)
    ego_from_lidar = build_ego_from_lidar()
    times_s = WARMUP_S + np.arange(frame_count) / FRAME_HZ + rng.uniform(-0.002, 0.002, frame_count)
    radar_index_offset = int(rng.integers(2, 40))
    camera_phase = rng.random()
    camera_indices = np.rint(times_s * _CAMERA_HZ - camera_phase).astype(int).tolist()
    frames = [
        SequenceFrame(
            round(time_s * 1e6),
            round((camera_index + camera_phase) / _CAMERA_HZ * 1e6),
            index + radar_index_offset,
            index,
            camera_index,
            _build_labels(drive, time_s, ego_from_lidar),
        )
        for index, (time_s, camera_index) in enumerate(zip(times_s, camera_indices, strict=True), start=1)
    ]
    return Sequence(
        key.index + 1, f"{road_type},{time_of_day},{weather}", key.epoch_us, drive, ego_from_lidar, frames
    )


def _build_labels(drive: SimulatedDrive, time_s: float, ego_from_lidar: Floats) -> list[BoxLabel]:
    """Return labels for the actors in range and ahead, except those that a building occludes."""
    traffic = drive.traffic
    traffic_state = drive.traffic.interpolate_state(time_s)
    positions_m = traffic_state.footprints.centre_m
    forwards = traffic_state.footprints.forward
    centres_m = transform_points(
        invert_pose(compute_world_from_ego(traffic_state) @ ego_from_lidar), traffic_state.centres_m
    )
    is_labelled = (
        traffic_state.present
        & (np.abs(positions_m - positions_m[EGO_INDEX]) < _LABEL_RANGE_M)
        & (centres_m[:, 0] > -_REAR_LABEL_RANGE_M)
    )
    is_labelled[EGO_INDEX] = False
    is_labelled[is_labelled] = ~drive.roadside.buildings.compute_occlusion(
        positions_m[EGO_INDEX], positions_m[is_labelled]
    ).any(axis=0)
    yaws_deg = np.angle(forwards / forwards[EGO_INDEX], deg=True)
    return [
        BoxLabel(
            actor,
            str(actor),
            _CATEGORY_BY_ACTOR_TYPE.get(traffic.actor_types[actor], "Sedan"),
            centres_m[actor],
            yaws_deg[actor],
            traffic.size_m[actor],
        )
        for actor in np.flatnonzero(is_labelled).tolist()
    ]
