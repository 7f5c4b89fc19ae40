"""Ground truth: each radar return's source and the surface at its pixel, and the `truth/` tables."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.poses import invert_pose, to_xyz, transform_points
from dopplerlens.core.masks.instances import Category, Instance, build_instance
from dopplerlens.core.simulator.scenery.raycasting import RaycastScene
from dopplerlens.core.simulator.sensors.radar import PropagationPath, SimulatedSweep
from dopplerlens.core.simulator.world.actors import EGO_INDEX, NO_ACTOR, ActorType, TrafficState
from dopplerlens.core.simulator.world.road import project_onto
from dopplerlens.core.utils.arrays import Bools, Floats, Image, Ints

# A static surface within this distance in front of a static scatterer counts as the same object.
_SAME_OBJECT_M = 1.0
_MIN_MASK_RAY_COUNT = 4
_MASK_CATEGORIES: dict[str, Category] = {
    "van": "truck",
    "truck": "truck",
    "bus": "bus",
    "pedestrian": "pedestrian",
}


@dataclass(frozen=True, eq=False)
class CameraExposure:
    """The camera and the world at one exposure."""

    time_us: int
    camera: Camera
    world_from_camera: Floats
    scene: RaycastScene
    traffic: TrafficState

    def find_first_surfaces(self, points_m: Floats) -> tuple[Floats, Ints]:
        """Return the distance from the first surface hit to each (N, 3) point, and that surface's actor.

        The distance is positive if the surface is between the camera and the point.
        """
        rays_m = points_m - self.scene.camera_position_m
        ray_parameters, triangles = self.scene.cast_rays(np.zeros((3, 1)), rays_m.T)
        return (1 - ray_parameters) * np.linalg.norm(rays_m, axis=1), self.scene.actor_indices[triangles]

    def compute_instances(self, image: Image, actor_types: Sequence[ActorType]) -> tuple[Instance, ...]:
        """Return the true mask of each actor in `image`, from one ray per 2×2 pixels."""
        height, width = image.shape[:2]
        v, u = 2 * np.indices((-(-height // 2), -(-width // 2))) + 0.5
        rays = self.camera.compute_rays(np.column_stack([u.ravel(), v.ravel()]))
        triangles = self.scene.cast_rays(np.zeros((3, 1)), self.world_from_camera[:3, :3] @ rays.T)[1]
        actor_map = self.scene.actor_indices[triangles].reshape(u.shape)
        actors, ray_counts = np.unique(actor_map[actor_map != NO_ACTOR], return_counts=True)
        instances = []
        for actor in actors[(ray_counts >= _MIN_MASK_RAY_COUNT) & (actors != EGO_INDEX)]:
            rows, columns = np.nonzero(actor_map == actor)
            left, top = 2 * int(columns.min()), 2 * int(rows.min())
            mask = actor_map[top // 2 : rows.max() + 1, left // 2 : columns.max() + 1] == actor
            mask = mask.repeat(2, axis=0).repeat(2, axis=1)[: height - top, : width - left]
            box_px = (left, top, left + mask.shape[1], top + mask.shape[0])
            category = _MASK_CATEGORIES.get(actor_types[actor].name, "car")
            instances.append(build_instance(category, 1.0, box_px, mask, (left, top), image))
        return tuple(instances)

    def compute_visible_fractions(self, actors: Ints) -> Floats:
        """Return the unoccluded fraction of each actor, ignoring the camera's field of view."""
        x, y, z = np.stack(np.meshgrid([-0.3, 0, 0.3], [-0.3, 0, 0.3], [0.3, 0.55])).reshape(3, -1, 1)
        footprints = self.traffic.footprints[actors]
        height_m = self.traffic.height_m[actors]
        xy_m = (
            footprints.centre_m + (x * footprints.length_m + 1j * y * footprints.width_m) * footprints.forward
        )
        points_m = to_xyz(xy_m, z * height_m)
        occlusion_depth_m, hit_actors = (
            values.reshape(len(x), -1) for values in self.find_first_surfaces(points_m.reshape(-1, 3))
        )
        return np.asarray(((occlusion_depth_m <= 0) | (hit_actors == actors)).mean(axis=0))


@dataclass(frozen=True, eq=False)
class ReturnTruth:
    """The ground truth of one sweep, with one entry per return."""

    kinds: list[str]  # direct, hidden, ghost or clutter
    actors: Ints  # the reflecting actor's index, or `NO_ACTOR`
    radial_ground_mps: Floats  # NaN for ghosts and clutter
    visible_radial_ground_mps: Floats  # of the surface at the return's pixel; NaN outside the image


def compute_return_truth(sweep: SimulatedSweep, exposure: CameraExposure) -> ReturnTruth:
    """Classify each return as direct, hidden, ghost or clutter, and compute its true radial speeds."""
    sources = sweep.sources
    is_real = sources.propagation_path == PropagationPath.DIRECT
    offset_m = sources.position_m - sweep.antenna.position_m
    radial_mps = project_onto(sources.velocity_mps, offset_m / np.abs(offset_m))
    kinds = np.select(
        [
            sources.propagation_path == PropagationPath.MULTIPATH,
            sources.propagation_path == PropagationPath.CLUTTER,
            _is_occluded(sweep, exposure),
        ],
        ["ghost", "clutter", "hidden"],
        "direct",
    )
    return ReturnTruth(
        kinds.tolist(),
        sources.actor,
        np.where(is_real, radial_mps, np.nan),
        _compute_visible_radial_mps(sweep, exposure),
    )


def _is_occluded(sweep: SimulatedSweep, exposure: CameraExposure) -> Bools:
    """Return a mask of the returns whose source is behind another object, as seen from the camera."""
    sources = sweep.sources
    at_exposure_m = sources.position_m + sources.velocity_mps * (exposure.time_us - sweep.time_us) * 1e-6
    occlusion_depth_m, hit_actors = exposure.find_first_surfaces(
        to_xyz(at_exposure_m, sweep.mount.position_m[2])
    )
    return np.where(
        hit_actors == sources.actor,
        (hit_actors == NO_ACTOR) & (occlusion_depth_m > _SAME_OBJECT_M),
        occlusion_depth_m > 0,
    )


def _compute_visible_radial_mps(sweep: SimulatedSweep, exposure: CameraExposure) -> Floats:
    """Return the radial speed over ground of the surface at each return's pixel; NaN outside the image."""
    returns_m = transform_points(sweep.world_from_radar, to_xyz(sweep.position_m, 0.0))
    in_camera_m = transform_points(invert_pose(exposure.world_from_camera), returns_m)
    occlusion_depth_m, hit_actors = exposure.find_first_surfaces(returns_m)
    rays_m = returns_m - exposure.scene.camera_position_m
    surfaces_m = (
        returns_m
        - rays_m
        * (np.where(hit_actors == NO_ACTOR, 0, occlusion_depth_m) / np.linalg.norm(rays_m, axis=1))[:, None]
    )
    velocity_mps = exposure.traffic.compute_point_velocity(
        hit_actors, surfaces_m[:, 0] + 1j * surfaces_m[:, 1]
    )
    direction = sweep.antenna.forward * sweep.position_m / np.abs(sweep.position_m)
    is_in_image = exposure.camera.is_in_image(exposure.camera.project_points(in_camera_m), in_camera_m[:, 2])
    return np.where(is_in_image, project_onto(velocity_mps, direction), np.nan)


_RETURN_COLUMNS = ("frame", "radar", "row", "kind", "track", "radial_ground_mps", "seen_radial_ground_mps")


class TrackTruth(NamedTuple):
    """The range and radial speeds of an actor's centre, measured from the radar."""

    track: str
    range_m: float
    radial_relative_mps: float
    radial_ground_mps: float


class FrameTruth(NamedTuple):
    """The ground truth of one K-Radar frame."""

    frame: str
    ego_speed_mps: float
    tracks: list[TrackTruth]


class TruthTables:
    """Appends rows to the CSV files in `root/truth`."""

    def __init__(self, root: Path) -> None:
        self._directory = root / "truth"
        self._directory.mkdir()

    def add_frame(
        self,
        frame_id: str,
        ego_speed_mps: float,
        radars: Mapping[str, ReturnTruth],
        tracks: Mapping[int, str],
    ) -> None:
        """Append a frame's ego speed and returns. `tracks` maps actor indices to the dataset's track ids."""
        self._add_speed(frame_id, ego_speed_mps)
        for radar, truth in radars.items():
            columns = zip(
                truth.kinds,
                truth.actors,
                truth.radial_ground_mps,
                truth.visible_radial_ground_mps,
                strict=True,
            )
            rows = [
                (
                    frame_id,
                    radar,
                    row_index,
                    kind,
                    tracks.get(actor, ""),
                    _format_number(true_mps),
                    _format_number(visible_mps),
                )
                for row_index, (kind, actor, true_mps, visible_mps) in enumerate(columns)
            ]
            self._append_rows("returns.csv", _RETURN_COLUMNS, rows)

    def add_tracks(self, truth: FrameTruth) -> None:
        self._add_speed(truth.frame, truth.ego_speed_mps)
        rows = [(truth.frame, track.track, *map(_format_number, track[1:])) for track in truth.tracks]
        self._append_rows("tracks.csv", ("frame", *TrackTruth._fields), rows)

    def _add_speed(self, frame_id: str, ego_speed_mps: float) -> None:
        self._append_rows(
            "frames.csv", ("frame", "ego_speed_mps"), [(frame_id, _format_number(ego_speed_mps))]
        )

    def _append_rows(self, name: str, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
        with (self._directory / name).open("a", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(rows if file.tell() else [columns, *rows])


def _format_number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:z.4f}"
