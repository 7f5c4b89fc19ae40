"""Sensor extrinsics on the ego car, and sensor timestamps."""

from dataclasses import dataclass

import numpy as np

from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.poses import build_pose_matrix
from dopplerlens.core.simulator.world.drive import WARMUP_S, DriveKey
from dopplerlens.core.utils.arrays import Floats, Ints

KEYFRAME_HZ = 2
_RADAR_PERIOD_US = 75_000
_FOCAL_LENGTHS_PER_WIDTH = 0.79


@dataclass(frozen=True)
class Mount:
    """A sensor's name and pose in the ego frame."""

    channel: str
    position_m: tuple[float, float, float]
    rotation_wxyz: tuple[float, float, float, float]

    @property
    def ego_from_sensor(self) -> Floats:
        return build_pose_matrix(np.array(self.position_m), np.array(self.rotation_wxyz))


def _create_radar_mount(channel: str, position_m: tuple[float, float, float], yaw_deg: float) -> Mount:
    half_rad = np.radians(yaw_deg) / 2
    return Mount(channel, position_m, (float(np.cos(half_rad)), 0.0, 0.0, float(np.sin(half_rad))))


CAMERA_MOUNT = Mount("CAM_FRONT", (1.7, 0.0, 1.5), (0.5, -0.5, 0.5, -0.5))
RADAR_MOUNTS = (
    _create_radar_mount("RADAR_FRONT", (3.4, 0.0, 0.5), 0),
    _create_radar_mount("RADAR_FRONT_LEFT", (2.4, 0.8, 0.75), 90),
    _create_radar_mount("RADAR_FRONT_RIGHT", (2.4, -0.8, 0.75), -90),
    _create_radar_mount("RADAR_BACK_LEFT", (-0.6, 0.6, 0.5), 175),
    _create_radar_mount("RADAR_BACK_RIGHT", (-0.6, -0.6, 0.5), -175),
)


@dataclass(frozen=True)
class Rig:
    """The sensors of a simulated nuScenes vehicle."""

    image_width: int
    camera_sweeps: int  # images between two keyframes
    radars: tuple[Mount, ...]

    @property
    def camera(self) -> Camera:
        width, height = self.image_width, round(self.image_width * 9 / 16)
        focal_px = _FOCAL_LENGTHS_PER_WIDTH * width
        return Camera(
            np.array([[focal_px, 0, width / 2], [0, focal_px, 0.54 * height], [0, 0, 1]]), width, height
        )

    def compute_image_times_us(self, key: DriveKey, keyframe_index: int) -> Ints:
        """Return the times of the images since the previous keyframe. The last is this keyframe's."""
        times_us = compute_keyframe_times_us(key)[max(keyframe_index - 1, 0) : keyframe_index + 1]
        if keyframe_index == 0:
            return times_us
        return np.asarray(np.linspace(times_us[0], times_us[1], self.camera_sweeps + 2)[1:].round(), np.int64)


def compute_keyframe_times_us(key: DriveKey) -> Ints:
    """Return the camera's keyframe times. As in real logs, some intervals deviate by 50 ms."""
    rng = key.create_rng("keyframes")
    count = round(key.seconds * KEYFRAME_HZ)
    jitter_us = rng.choice([0, 50_000], count, p=[0.93, 0.07]) + rng.integers(0, 1000, count)
    return np.asarray(
        round(WARMUP_S * 1e6) + np.arange(count) * (1_000_000 // KEYFRAME_HZ) + jitter_us, np.int64
    )


def compute_sweep_times_us(key: DriveKey, mount: Mount, keyframe_index: int) -> Ints:
    """Return a free-running radar's times since the previous keyframe. The last is this keyframe's."""
    rng = key.create_rng(f"clock {mount.channel}")
    camera_times_us = compute_keyframe_times_us(key)
    count = camera_times_us[-1] // _RADAR_PERIOD_US + 3
    times_us = (
        rng.integers(_RADAR_PERIOD_US) + np.arange(count) * _RADAR_PERIOD_US + rng.integers(0, 800, count)
    )
    key_sweep_indices = np.searchsorted(times_us, camera_times_us - 4000)
    start_index = key_sweep_indices[keyframe_index - 1] + 1 if keyframe_index else key_sweep_indices[0]
    return np.asarray(times_us[start_index : key_sweep_indices[keyframe_index] + 1], np.int64)
