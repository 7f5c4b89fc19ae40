"""Assembles the street and actor meshes at one time into a ray-casting scene."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dopplerlens.core.simulator.scenery.actors import (
    PedestrianModel,
    apply_lights,
    build_pedestrian,
    build_vehicle,
)
from dopplerlens.core.simulator.scenery.mesh import Mesh
from dopplerlens.core.simulator.scenery.street import build_signals, build_street
from dopplerlens.core.simulator.world.actors import (
    EGO_INDEX,
    MIN_MOVING_SPEED_MPS,
    NO_ACTOR,
    PEDESTRIAN,
    TrafficState,
)
from dopplerlens.core.simulator.world.drive import SimulatedDrive
from dopplerlens.core.utils.arrays import Bools, Floats, Ints, concatenate_tables

_DRAW_DISTANCE_M = 240.0
_ACTOR_DRAW_DISTANCE_M = 180.0


class RaycastScene:
    """The triangles at one time, relative to `camera_position_m` to preserve float32 precision."""

    def __init__(self, mesh: Mesh, actor_indices: Ints, camera_position_m: Floats) -> None:
        import open3d

        self.mesh = mesh
        self.camera_position_m = camera_position_m
        self.corners_m = mesh.corners_m - camera_position_m.astype(np.float32)
        self.actor_indices = np.append(actor_indices, NO_ACTOR)  # one per triangle, then one for the sky
        self._to_tensor = open3d.core.Tensor.from_numpy
        # One thread, since frames already run in parallel processes.
        self._raycaster = open3d.t.geometry.RaycastingScene(nthreads=1)
        indices = np.arange(3 * len(mesh), dtype=np.uint32).reshape(-1, 3)
        self._raycaster.add_triangles(
            self._to_tensor(self.corners_m.reshape(-1, 3)), self._to_tensor(indices)
        )

    def cast_rays(self, origins_m: Floats, directions: Floats) -> tuple[Floats, Ints]:
        """Return each (3, N) ray's hit distance and triangle index; inf and `len(mesh)` for a miss."""
        hits = self._raycaster.cast_rays(self._pack_rays(origins_m, directions), nthreads=1)
        triangles = np.minimum(hits["primitive_ids"].numpy(), len(self.mesh))
        return hits["t_hit"].numpy(), triangles.astype(np.intp)

    def is_occluded(self, origins_m: Floats, directions: Floats) -> Bools:
        is_occluded: Bools = self._raycaster.test_occlusions(
            self._pack_rays(origins_m, directions), nthreads=1
        ).numpy()
        return is_occluded

    def _pack_rays(self, origins_m: Floats, directions: Floats) -> Any:
        rays = np.empty((max(origins_m.shape[1], directions.shape[1]), 6), np.float32)
        for column, values in enumerate([*origins_m, *directions]):
            rays[:, column] = values
        return self._to_tensor(rays)


@dataclass(frozen=True, eq=False)
class SceneBuilder:
    """Holds a drive's meshes, and poses them for any time."""

    drive: SimulatedDrive
    street: Mesh
    models: list[Mesh | PedestrianModel]  # one for each actor

    def build_scene(self, time_s: float, camera_position_m: Floats) -> RaycastScene:
        traffic = self.drive.traffic
        traffic_state = self.drive.traffic.interpolate_state(time_s)
        meshes = [self._cull_street(camera_position_m, traffic_state), *build_signals(self.drive, time_s)]
        actor_indices = [NO_ACTOR] * len(meshes)
        centres_m = traffic_state.footprints.centre_m
        forwards = traffic_state.footprints.forward
        is_in_range = traffic_state.present & (
            np.abs(centres_m - centres_m[EGO_INDEX]) < _ACTOR_DRAW_DISTANCE_M
        )
        for actor_index in np.flatnonzero(is_in_range).tolist():
            if actor_index != EGO_INDEX:
                actor_mesh = self._get_animated_mesh(actor_index, traffic_state, time_s).apply_scale(
                    traffic.size_m[actor_index] / traffic.actor_types[actor_index].size_m
                )
                meshes.append(
                    actor_mesh.apply_pose(
                        centres_m[actor_index], forwards[actor_index], traffic_state.ground_m[actor_index]
                    )
                )
                actor_indices.append(actor_index)
        return RaycastScene(
            concatenate_tables(meshes),
            np.repeat(actor_indices, [len(mesh) for mesh in meshes]),
            camera_position_m,
        )

    def _cull_street(self, camera_position_m: Floats, traffic_state: TrafficState) -> Mesh:
        """Return the street's triangles that the camera or a radar could see."""
        x_m, y_m, z_m = self.street.corners_m[:, 0].T
        local_m = (
            x_m - camera_position_m[0] + 1j * (y_m - camera_position_m[1])
        ) / traffic_state.footprints.forward[EGO_INDEX]
        # Keep low triangles outside the frustum, since they may occlude a corner radar's returns.
        is_near_frustum = (local_m.real > -25) & (np.abs(local_m.imag) < 45 + 0.65 * local_m.real)
        is_drawn = (np.abs(local_m) < _DRAW_DISTANCE_M) & (is_near_frustum | (z_m < 2))
        return self.street[is_drawn | (z_m < 0)]

    def _get_animated_mesh(self, actor_index: int, traffic_state: TrafficState, time_s: float) -> Mesh:
        model = self.models[actor_index]
        traffic = self.drive.traffic
        weather = self.drive.weather
        speed_mps = abs(traffic_state.velocity_mps[actor_index])
        if isinstance(model, PedestrianModel):
            return model.compute_walk_pose(traffic.mean_speed_mps[actor_index] * time_s)
        if traffic.parked[actor_index]:
            return model
        braking = traffic_state.acceleration_mps2[actor_index] < -0.7 or speed_mps < MIN_MOVING_SPEED_MPS
        front_emission = 9.0 if weather.is_night else 2.5 if weather.headlights else 0.2
        return apply_lights(
            model, traffic.actor_types[actor_index], front_emission, 2.2 * braking + 0.9 * weather.headlights
        )


def create_scene_builder(drive: SimulatedDrive) -> SceneBuilder:
    rng = drive.key.create_rng("looks")
    models = [
        build_pedestrian(rng) if actor_type == PEDESTRIAN else build_vehicle(rng, actor_type)
        for actor_type in drive.traffic.actor_types
    ]
    return SceneBuilder(drive, build_street(drive), models)
