"""Answers for a pixel of a segmented image: on an object whose motion is known, or on the background."""

from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.geometry.velocity import MOTION_NAMES, classify_motion, compute_radial_speed
from dopplerlens.core.labels.records import DECIMALS
from dopplerlens.core.masks.object_fit import ObjectMotion
from dopplerlens.core.masks.silhouettes import compute_world_rays
from dopplerlens.core.questions.records import Answer, round_speed
from dopplerlens.core.utils.arrays import Floats

_BACKGROUND_NOTE = "No object was detected at this pixel, so it is inferred to be stationary."
_NO_POSES_NOTE = "There are no poses, so speeds over ground are unknown."
_BACKGROUND_RANGE_M = 30.0  # assumed above the road; it only sets the direction from the radar
_MIN_CAMERA_HEIGHT_M = 0.5


class Viewpoint(NamedTuple):
    """The poses and velocities that turn an object's velocity into an answer. Vectors are in world axes."""

    camera_record: CameraRecord
    world_from_ego: Floats
    sensor_position_m: Floats  # the origin of the line of sight
    sensor_velocity_mps: Floats
    ego_speed_mps: float | None
    has_poses: bool  # if False, the world frame is the ego frame


def build_object_answer(
    model: str,
    viewpoint: Viewpoint,
    u: float,
    v: float,
    motion: ObjectMotion,
    note: str,
    track: str | None = None,
) -> Answer:
    """Return the answer at pixel (u, v) of an object, along that pixel's own line of sight."""
    offset_m = _compute_sensor_offset_m(viewpoint, u, v, motion.range_m)
    velocity_mps = np.append(motion.velocity_mps, 0)
    direction = offset_m[:2] / np.linalg.norm(offset_m)
    evidence = {
        "category": motion.category,
        "range_m": round(motion.range_m, 1),
        "images": motion.image_count,
        "radial_std_mps": round_speed(np.sqrt(direction @ motion.velocity_covariance @ direction)),
    }
    if not viewpoint.has_poses:
        relative_mps = _compute_radial_mps(offset_m, velocity_mps)
        return Answer(
            model, None, None, relative_mps, track=track, note=f"{note} {_NO_POSES_NOTE}", evidence=evidence
        )
    speed_mps = np.hypot(*motion.velocity_mps)
    velocity_x_mps, velocity_y_mps, _ = velocity_mps @ viewpoint.world_from_ego[:3, :3]
    return Answer(
        model,
        MOTION_NAMES[classify_motion(speed_mps)],
        _compute_radial_mps(offset_m, velocity_mps),
        _compute_radial_mps(offset_m, velocity_mps - viewpoint.sensor_velocity_mps),
        viewpoint.ego_speed_mps,
        moving_probability=round(motion.moving_probability, DECIMALS),
        velocity_x_mps=round_speed(velocity_x_mps),
        velocity_y_mps=round_speed(velocity_y_mps),
        speed_mps=round_speed(speed_mps),
        velocity_std_mps=round_speed(np.sqrt(np.trace(motion.velocity_covariance) / 2)),
        track=track,
        note=note,
        evidence=evidence,
    )


def build_background_answer(model: str, viewpoint: Viewpoint, u: float, v: float) -> Answer:
    """Return the answer at a pixel that no mask covers. It has no uncertainty, since nothing was measured."""
    if not viewpoint.has_poses:
        return Answer(model, note=f"No object was detected at this pixel. {_NO_POSES_NOTE}")
    record = viewpoint.camera_record
    camera_height_m = max(
        record.world_from_camera[2, 3] - viewpoint.world_from_ego[2, 3], _MIN_CAMERA_HEIGHT_M
    )
    slope = compute_world_rays(record, np.array([[u, v]]))[0, 2]
    range_m = camera_height_m / max(-slope, camera_height_m / _BACKGROUND_RANGE_M)
    return Answer(
        model,
        "stationary",
        0.0,
        _compute_radial_mps(
            _compute_sensor_offset_m(viewpoint, u, v, range_m), -viewpoint.sensor_velocity_mps
        ),
        viewpoint.ego_speed_mps,
        velocity_x_mps=0.0,
        velocity_y_mps=0.0,
        speed_mps=0.0,
        note=_BACKGROUND_NOTE,
        evidence={"inferred": True},
    )


def _compute_sensor_offset_m(viewpoint: Viewpoint, u: float, v: float, range_m: float) -> Floats:
    """Return the vector from the sensor to the point of pixel (u, v) at the horizontal range `range_m`."""
    record = viewpoint.camera_record
    point_m = record.world_from_camera[:3, 3] + compute_world_rays(record, np.array([[u, v]]))[0] * range_m
    offset_m: Floats = point_m - viewpoint.sensor_position_m
    return offset_m


def _compute_radial_mps(offset_m: Floats, velocity_mps: Floats) -> float | None:
    return round_speed(compute_radial_speed(offset_m[None], velocity_mps[None])[0])
