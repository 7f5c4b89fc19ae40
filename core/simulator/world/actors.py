"""Road user types and their trajectories.

`Points` holds ground-plane vectors as complex numbers, x + iy.
"""

from dataclasses import dataclass

import numpy as np

from dopplerlens.core.geometry.poses import to_xyz
from dopplerlens.core.simulator.world.road import Footprints, Points
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

STEP_S = 0.05  # the sampling period of all trajectories
EGO_INDEX = 0  # the ego car's index among the actors
NO_ACTOR = -1  # the actor index of the static environment
MIN_MOVING_SPEED_MPS = 0.2


@dataclass(frozen=True)
class ActorType:
    name: str
    length_m: float
    width_m: float
    height_m: float
    rcs_dbsm: float  # radar cross-section of one scattering centre
    scatterer_count: int  # scattering centres on the sides that face a radar

    @property
    def size_m(self) -> tuple[float, float, float]:
        return self.length_m, self.width_m, self.height_m


SALOON = ActorType("saloon", 4.6, 1.82, 1.44, 6.0, 4)
HATCHBACK = ActorType("hatchback", 4.1, 1.78, 1.48, 5.0, 4)
SUV = ActorType("suv", 4.6, 1.9, 1.7, 7.0, 4)
VAN = ActorType("van", 5.3, 1.98, 2.25, 9.0, 5)
TRUCK = ActorType("truck", 7.2, 2.36, 3.2, 13.0, 7)
BUS = ActorType("bus", 11.0, 2.5, 3.1, 13.0, 9)
PEDESTRIAN = ActorType("pedestrian", 0.7, 0.62, 1.75, -2.0, 1)

VEHICLES = (SALOON, HATCHBACK, SUV, VAN, TRUCK, BUS)


@dataclass(frozen=True, eq=False)
class Actor:
    """One road user, with a pose every `STEP_S` from time zero."""

    actor_type: ActorType
    centre_m: Points
    forward: Points  # heading vector
    ground_m: Floats  # height of the supporting surface
    present: Bools  # per step; false after the actor exits by a side street
    parked: bool = False
    size_m: Floats | None = None  # overrides the size of `actor_type`


def create_vehicle_actor(actor_type: ActorType, centre_m: Points, forward: Points) -> Actor:
    """Return a vehicle that stays on level ground for the whole drive."""
    return Actor(actor_type, centre_m, forward, np.zeros(len(centre_m)), np.ones(len(centre_m), bool))


@dataclass(frozen=True, eq=False)
class TrafficState:
    """The state of every actor at one time."""

    footprints: Footprints
    ground_m: Floats
    height_m: Floats
    present: Bools
    velocity_mps: Points
    yaw_rate_radps: Floats
    acceleration_mps2: Floats  # along the direction of travel

    @property
    def centres_m(self) -> Floats:
        """The (actors, 3) box centres."""
        return to_xyz(self.footprints.centre_m, self.ground_m + self.height_m / 2)

    def compute_point_velocity(self, actor_indices: Ints, points_m: Points) -> Points:
        """Return the velocity of `points_m`, rigidly attached to `actor_indices`; zero for `NO_ACTOR`."""
        lever_arm_m = points_m - self.footprints.centre_m[actor_indices]
        velocity_mps = (
            self.velocity_mps[actor_indices] + 1j * self.yaw_rate_radps[actor_indices] * lever_arm_m
        )
        point_velocity_mps: Points = np.where(actor_indices == NO_ACTOR, 0, velocity_mps)
        return point_velocity_mps


class Traffic:
    """The trajectories of all actors, with derivatives from finite differences."""

    def __init__(self, actors: list[Actor]) -> None:
        self.actors = actors
        self.actor_types = [actor.actor_type for actor in actors]
        self.parked = np.array([actor.parked for actor in actors])
        self.is_pedestrian = np.array([actor_type == PEDESTRIAN for actor_type in self.actor_types])
        self.size_m = np.array(
            [actor.actor_type.size_m if actor.size_m is None else actor.size_m for actor in actors]
        )
        # The private arrays have the shape (steps, actors).
        self._centre_m = np.column_stack([actor.centre_m for actor in actors])
        self._yaw_rad = np.unwrap(np.angle(np.column_stack([actor.forward for actor in actors])), axis=0)
        self._ground_m = np.column_stack([actor.ground_m for actor in actors])
        self._present = np.column_stack([actor.present for actor in actors])
        self._velocity_mps = np.gradient(self._centre_m, STEP_S, axis=0)
        self._yaw_rate_radps = np.gradient(self._yaw_rad, STEP_S, axis=0)
        self._acceleration_mps2 = np.gradient(np.abs(self._velocity_mps), STEP_S, axis=0)
        self.mean_speed_mps = np.abs(self._velocity_mps).mean(axis=0)

    def interpolate_state(self, time_s: float) -> TrafficState:
        """Return every actor's state at `time_s` on the drive's clock, by linear interpolation."""
        step = int(time_s / STEP_S)
        fraction = time_s / STEP_S % 1
        centre_m, yaw_rad, ground_m, velocity_mps, yaw_rate_radps, acceleration_mps2 = (
            series[step] * (1 - fraction) + series[step + 1] * fraction
            for series in (
                self._centre_m,
                self._yaw_rad,
                self._ground_m,
                self._velocity_mps,
                self._yaw_rate_radps,
                self._acceleration_mps2,
            )
        )
        length_m, width_m, height_m = self.size_m.T
        present = self._present[step]
        footprints = Footprints(centre_m, np.exp(1j * yaw_rad), length_m, width_m)
        return TrafficState(
            footprints, ground_m, height_m, present, velocity_mps, yaw_rate_radps, acceleration_mps2
        )
