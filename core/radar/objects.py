"""The objects that the tracker finds: their states over time, and all of them at one instant.

Horizontal positions, velocities and headings are complex numbers, x + iy.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.poses import to_xyz
from dopplerlens.core.geometry.velocity import Motion, classify_motion
from dopplerlens.core.utils.arrays import Bools, ColumnTable, ComplexXY, Floats, Ints

MIN_EXISTENCE = 0.5  # of a moving object that is listed, drawn and labelled
_FADE_TIME_S = 1.0  # time constant of a moving object's existence, before and after its track
_FADE_DELAY_S = 0.1


class ObjectClass(IntEnum):
    STATIC = 0  # a group of returns that never moved: a parked car, a post or a piece of wall
    VEHICLE = 1
    PEDESTRIAN = 2
    UNCONFIRMED = 3  # one moving return that belongs to no track


CLASS_NAMES = ("static", "vehicle", "pedestrian", None)  # indexed by `ObjectClass`


@dataclass(frozen=True, eq=False)
class ObjectStates(ColumnTable):
    """A row per state. A moving object has one for each radar cycle, and any other object has only one."""

    track: Ints  # the object's id, unique in its scene
    object_class: Ints
    time_s: Floats
    start_s: Floats  # the state applies from here to `stop_s`, extrapolated from `time_s`
    stop_s: Floats
    position_m: ComplexXY  # of the centre
    velocity_mps: ComplexXY
    velocity_covariance: Floats  # (N, 2, 2)
    heading: ComplexXY  # of unit length
    size_m: Floats  # (N, 3) length, width, and the height of the top above the road
    bottom_m: Floats  # height above the road
    # The probability that the object is real and not multipath or clutter, or if static, that it is solid.
    existence: Floats
    detection_rate: Floats  # the fraction of nearby cycles in which a moving object has a return
    sweep_count: Ints  # the count of cycles in which the object has a return

    def sample_states(self, time_s: float) -> "ObjectStates":
        """Return each object's state at `time_s`."""
        states = self[np.flatnonzero((self.start_s <= time_s) & (time_s < self.stop_s))]
        lag_s = (time_s - states.time_s) * (states.object_class != ObjectClass.STATIC.value)
        fade = np.exp(-np.maximum(np.abs(lag_s) - _FADE_DELAY_S, 0) / _FADE_TIME_S)
        return replace(
            states,
            position_m=states.position_m + states.velocity_mps * lag_s,
            existence=states.existence * fade,
            detection_rate=states.detection_rate * fade,
        )

    def transform_states(self, origin_m: complex, forward: complex) -> "ObjectStates":
        """Return the states in the frame at `origin_m` whose x axis is the unit vector `forward`."""
        rotation = np.array([[forward.real, forward.imag], [-forward.imag, forward.real]])
        return replace(
            self,
            position_m=(self.position_m - origin_m) / forward,
            velocity_mps=self.velocity_mps / forward,
            velocity_covariance=(
                self.velocity_covariance.reshape(-1, 4) @ np.kron(rotation, rotation).T
            ).reshape(-1, 2, 2),
            heading=self.heading / forward,
        )


@dataclass(frozen=True, eq=False)
class FrameObjects:
    """The objects at one timestamp, in the ground frame: the ego frame, moved vertically to the road."""

    timestamp_us: int
    states: ObjectStates
    world_from_ground: Floats
    # The estimated ego velocity of a scene without poses; None with poses. Subtract it from
    # `states.velocity_mps` to get velocities relative to the ego vehicle.
    assumed_ego_mps: complex | None

    @cached_property
    def is_listed(self) -> Bools:
        """The mask of the vehicles and pedestrians that are more likely real than not."""
        is_tracked = np.isin(self.states.object_class, (ObjectClass.VEHICLE, ObjectClass.PEDESTRIAN))
        return is_tracked & (self.states.existence >= MIN_EXISTENCE)

    @property
    def ground_velocity_mps(self) -> ComplexXY:
        """Each object's velocity over ground; NaN without poses, and for an unconfirmed object."""
        is_known = (self.states.object_class != ObjectClass.UNCONFIRMED.value) & (
            self.assumed_ego_mps is None
        )
        return np.where(is_known, self.states.velocity_mps, complex(np.nan, np.nan))

    def find_rows(self, tracks: Ints) -> Ints:
        """Return the row of `states` for each id in `tracks`, or -1 if that object is absent now."""
        order = np.argsort(self.states.track)
        rows = np.append(order, -1)[self.states.track.searchsorted(tracks, sorter=order)]
        return np.where(np.append(self.states.track, -1)[rows] == tracks, rows, -1)

    def build_boxes(self, rows: Ints | None = None) -> Boxes:
        """Return world-frame boxes of `rows`, by default of the listed objects."""
        rows = np.flatnonzero(self.is_listed) if rows is None else rows
        states, rotation = self.states[rows], self.world_from_ground[:3, :3]
        ground_from_box = np.tile(np.eye(4), (len(rows), 1, 1))
        ground_from_box[:, :3, 0] = to_xyz(states.heading)
        ground_from_box[:, :3, 1] = to_xyz(1j * states.heading)
        ground_from_box[:, :3, 3] = to_xyz(states.position_m, (states.bottom_m + states.size_m[:, 2]) / 2)
        velocity_mps, ego_mps = self.ground_velocity_mps[rows], self.assumed_ego_mps
        return Boxes(
            self.timestamp_us,
            list(map(str, states.track.tolist())),
            [CLASS_NAMES[code] or "unconfirmed" for code in states.object_class],
            np.where(np.isnan(velocity_mps), Motion.UNKNOWN, classify_motion(np.abs(velocity_mps))),
            np.zeros(len(rows), bool),
            self.world_from_ground @ ground_from_box,
            states.size_m - states.bottom_m[:, None] * [0, 0, 1],
            to_xyz(velocity_mps) @ rotation.T,
            None if ego_mps is None else to_xyz(states.velocity_mps - ego_mps) @ rotation.T,
        )
