"""Sequences whose actors follow K-Radar's annotated tracks.

The labels keep their annotation jitter, and the actors' trajectories are smoothed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from dopplerlens.core.datasets import records
from dopplerlens.core.datasets.formats import find_dataset
from dopplerlens.core.datasets.kradar.discovery import REAL_PROVENANCE, detect_provenance, find_file_groups
from dopplerlens.core.datasets.kradar.index import Table
from dopplerlens.core.datasets.kradar.reader import KRadarDirectory
from dopplerlens.core.datasets.kradar.sequences import index_recordings
from dopplerlens.core.datasets.registry import RecordingRegistry
from dopplerlens.core.geometry.poses import transform_points
from dopplerlens.core.simulator.kradar.sequence import (
    LIDAR_HEIGHT_M,
    BoxLabel,
    Sequence,
    SequenceFrame,
    build_ego_from_lidar,
    get_weather,
)
from dopplerlens.core.simulator.world import actors as actor_types
from dopplerlens.core.simulator.world.actors import STEP_S, Actor, Traffic, create_vehicle_actor
from dopplerlens.core.simulator.world.drive import (
    WARMUP_S,
    DriveKey,
    SimulatedDrive,
    compute_step_times_s,
    sample_sun_direction,
)
from dopplerlens.core.simulator.world.roadside import fit_road_to_actors
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import resolve_directory_path
from dopplerlens.core.utils.progress import Progress

_SMOOTHING_S = 0.15  # the Gaussian kernel's standard deviation
_PADDING_STEPS = 25  # extrapolated past each end of a track
# Of the ego car without poses, by road type.
_FALLBACK_SPEEDS_MPS = {"highway": 20.0, "countryside": 12.0, "mountain": 12.0, "shoulder": 0.0}
_FALLBACK_URBAN_SPEED_MPS = 7.0
_MAX_PLAUSIBLE_SPEED_MPS = 70.0
_SIZE_LIMITS_M = (0.2, 30.0)
_MAX_SECONDS = 600
_MAX_TRACK_SECONDS = 250_000  # tracks times duration, since each is stored over the whole sequence


def build_sequence_from_tracks(scene_data: records.SceneData, sensor_indices: Table, seed: int) -> Sequence:
    """Return a sequence whose actors follow the boxes of `scene_data`.

    `sensor_indices` has each frame's radar, lidar and front camera index.
    """
    number = int(scene_data.scene.name)
    epoch_us = scene_data.frames[0].timestamp_us - round(WARMUP_S * 1e6)
    sequence_frames = _build_frames(scene_data, sensor_indices, epoch_us)
    tracks = defaultdict[int, list[tuple[float, BoxLabel]]](list)
    for sequence_frame in sequence_frames:
        for label in sequence_frame.labels:
            tracks[label.actor].append((sequence_frame.time_us * 1e-6, label))
    key = DriveKey(seed, number, sequence_frames[-1].time_us * 1e-6 - WARMUP_S)
    if key.seconds > _MAX_SECONDS or key.seconds * len(tracks) > _MAX_TRACK_SECONDS:
        raise UserError(
            f"Sequence {number} has {len(tracks):,} tracks over {key.seconds:,.0f} s, over the limit of "
            f"{_MAX_SECONDS} s or {_MAX_TRACK_SECONDS:,} track-seconds. Check its timestamps, or choose "
            "other sequences."
        )

    tags = scene_data.scene.description.split(", ")
    road_type, time_of_day, weather = tags if len(tags) == 3 else ("urban", "day", "normal")
    step_times_s = compute_step_times_s(key)
    ego_from_lidar = _estimate_lidar_mount(
        [label for sequence_frame in sequence_frames for label in sequence_frame.labels]
    )
    ego = _build_ego_actor(
        scene_data,
        np.array([sequence_frame.time_us * 1e-6 for sequence_frame in sequence_frames]),
        step_times_s,
        road_type,
    )
    actors = [
        ego,
        *(_build_actor(annotations, ego, ego_from_lidar, step_times_s) for annotations in tracks.values()),
    ]
    rng = key.create_rng("roadside plan")
    road, roadside = fit_road_to_actors(rng, actors, road_type)
    weather_preset = get_weather(weather, night=time_of_day == "night")
    drive = SimulatedDrive(
        key, weather_preset, road, roadside, np.zeros(0), Traffic(actors), sample_sun_direction(rng, road, 0)
    )
    return Sequence(
        number, f"{road_type},{time_of_day},{weather}", epoch_us, drive, ego_from_lidar, sequence_frames
    )


def _build_frames(scene_data: records.SceneData, sensor_indices: Table, epoch_us: int) -> list[SequenceFrame]:
    actor_by_track: dict[str, int] = {}
    exposures_us: dict[int, int] = {}  # frames share an image where the real camera had stopped
    sequence_frames = []
    for frame, row in zip(
        scene_data.frames, sensor_indices[["radar", "lidar", "front"]].tolist(), strict=True
    ):
        labels = []
        time_us = frame.timestamp_us - epoch_us
        if boxes := frame.boxes:
            poses = np.linalg.solve(frame.world_from_ego, boxes.world_from_box)
            for track, category, pose, size_m in zip(
                boxes.tracks, boxes.categories, poses, boxes.size_m, strict=True
            ):
                actor = actor_by_track.setdefault(track, len(actor_by_track) + 1)
                yaw_deg = float(np.degrees(np.arctan2(pose[1, 0], pose[0, 0])))
                labels.append(BoxLabel(actor, track, category, pose[:3, 3], yaw_deg, size_m))
        radar_index, lidar_index, camera_index = row
        camera_index = camera_index if camera_index >= 0 else radar_index  # the oldest headers name no image
        sequence_frames.append(
            SequenceFrame(
                time_us,
                exposures_us.setdefault(camera_index, time_us),
                radar_index,
                lidar_index,
                camera_index,
                labels,
            )
        )
    return sequence_frames


def _estimate_lidar_mount(labels: list[BoxLabel]) -> Floats:
    """Return the `ego_from_lidar` that best fits the bottoms of `labels` to a flat ground plane."""
    box_bottoms_m = [(label.centre_m[0], label.centre_m[2] - label.size_m[2] / 2) for label in labels]
    # Points of a level road, which dominate the fit if there are few boxes.
    prior_points_m = [(0.0, -LIDAR_HEIGHT_M), (50.0, -LIDAR_HEIGHT_M)] * 10
    x_m, z_m = np.array(box_bottoms_m + prior_points_m).T
    slope, intercept_m = np.polyfit(x_m, z_m, 1)
    return build_ego_from_lidar(float(np.clip(-intercept_m, 1.4, 2.2)), float(np.clip(slope, -0.03, 0.03)))


def _build_ego_actor(
    scene_data: records.SceneData, times_s: Floats, step_times_s: Floats, road_type: str
) -> Actor:
    """Return the ego actor along the 2D real poses, or else straight at the speed of `road_type`."""
    poses = np.array([frame.world_from_ego for frame in scene_data.frames])
    is_discontinuous = np.linalg.norm(
        np.diff(poses[:, :2, 3], axis=0), axis=1
    ) > _MAX_PLAUSIBLE_SPEED_MPS * np.diff(times_s)
    if scene_data.has_poses and not is_discontinuous.any():
        series = [poses[:, 0, 3], poses[:, 1, 3], np.unwrap(np.arctan2(poses[:, 1, 0], poses[:, 0, 0]))]
        x_m, y_m, yaw_rad = (_smooth_series(times_s, values, step_times_s) for values in series)
    else:
        x_m = step_times_s * _FALLBACK_SPEEDS_MPS.get(road_type, _FALLBACK_URBAN_SPEED_MPS)
        y_m = yaw_rad = np.zeros(len(step_times_s))
    return create_vehicle_actor(actor_types.HATCHBACK, x_m + 1j * y_m, np.exp(1j * yaw_rad))


def _build_actor(
    annotations: list[tuple[float, BoxLabel]], ego: Actor, ego_from_lidar: Floats, step_times_s: Floats
) -> Actor:
    """Return the smoothed world-frame actor of one track's (time in seconds, label) `annotations`."""
    times_s = np.array([time_s for time_s, _ in annotations])
    labels = [label for _, label in annotations]
    centres_m = transform_points(ego_from_lidar, np.array([label.centre_m for label in labels]))
    # Unwrap with period pi, since an annotator may flip a box's heading by 180 degrees.
    yaws_rad = np.unwrap(np.radians([label.yaw_deg for label in labels]), period=np.pi)
    x_m, y_m, z_m, yaw_rad = (
        _smooth_series(times_s, values, step_times_s) for values in (*centres_m.T, yaws_rad)
    )
    size_m = np.clip(np.median([label.size_m for label in labels], axis=0), *_SIZE_LIMITS_M)
    centre_m = ego.centre_m + (x_m + 1j * y_m) * ego.forward
    present = (step_times_s > times_s[0] - 1.5 * STEP_S) & (step_times_s < times_s[-1] + STEP_S / 2)
    parked = bool(np.abs(centre_m[present] - centre_m[present][0]).max() < 1)
    actor_type = _select_actor_type(labels[0].category, size_m)
    forward = ego.forward * np.exp(1j * yaw_rad)
    return Actor(actor_type, centre_m, forward, z_m - size_m[2] / 2, present, parked, size_m)


def _select_actor_type(category: str, size_m: Floats) -> actor_types.ActorType:
    if category == "Bus or Truck":
        return actor_types.BUS if size_m[0] > 9 else actor_types.TRUCK if size_m[0] > 6 else actor_types.VAN
    if category == "Sedan":
        return actor_types.SUV if size_m[2] > 1.9 else actor_types.SALOON
    return actor_types.PEDESTRIAN


def _smooth_series(times_s: Floats, values: Floats, step_times_s: Floats) -> Floats:
    """Return `values` smoothed and resampled at `step_times_s`, extrapolated briefly past both ends."""
    from scipy.ndimage import gaussian_filter1d

    if len(times_s) == 1:
        return np.full(len(step_times_s), values[0])
    uniform_times_s = np.linspace(times_s[0], times_s[-1], 2 + int((times_s[-1] - times_s[0]) / STEP_S))
    padded_s, padded = (
        np.pad(series, _PADDING_STEPS, "reflect", reflect_type="odd")
        for series in (uniform_times_s, np.interp(uniform_times_s, times_s, values))
    )
    smoothed: Floats = np.interp(step_times_s, padded_s, gaussian_filter1d(padded, _SMOOTHING_S / STEP_S))
    return smoothed


class LabelDirectory:
    """Real K-Radar labels, as a source of sequences. `identity` distinguishes different label sets."""

    def __init__(
        self,
        directory: Path,
        sequence_numbers: Collection[int],
        pose_directory: Path | None,
        temporary_directory: Path,
        progress: Progress,
    ) -> None:
        """Open the K-Radar labels in `directory`. An empty `sequence_numbers` selects all sequences.

        `temporary_directory` holds the index, and must outlive this object.
        """
        source = find_dataset(directory)
        if (
            not isinstance(source, KRadarDirectory)
            or detect_provenance(source.root, source.file_groups) != REAL_PROVENANCE
        ):
            raise UserError(f"{directory} is not the real K-Radar. Choose a directory of its labels.")
        file_groups = [
            group for group in source.file_groups if group.kind in ("labels", "description", "poses")
        ]
        if pose_directory is not None:
            if not (
                pose_groups := [
                    group
                    for group in find_file_groups(resolve_directory_path(pose_directory))
                    if group.kind == "poses"
                ]
            ):
                raise UserError(
                    f"{pose_directory} holds no poses such as gt_01.txt. Choose K-Radar's repository."
                )
            file_groups = pose_groups + file_groups
        file_groups = [
            group for group in file_groups if not sequence_numbers or group.sequence in sequence_numbers
        ]
        if missing_numbers := set(sequence_numbers) - {
            group.sequence for group in file_groups if group.kind == "labels"
        }:
            raise UserError(
                f"{directory} has no labels of sequence {min(missing_numbers)}. Choose among those it has."
            )

        signature = source.compute_signature(None, progress)
        self.dataset = replace(source, file_groups=file_groups).open_dataset(
            temporary_directory, signature, RecordingRegistry(), progress
        )
        # `SceneData` omits the lidar and camera indices that the label files contain.
        recordings = index_recordings(file_groups, temporary_directory / "cache" / "kradar", progress)
        self._labels = {str(recording.number): recording.labels for recording in recordings}
        self.identity = [
            (
                recording.number,
                recording.labels.summary.frame_count,
                recording.labels.summary.box_count,
                "poses" in recording.file_groups,
            )
            for recording in recordings
        ]

    def iter_sequences(self, seed: int) -> Iterator[Sequence]:
        for scene_data in self.dataset.drives(self.dataset.scenes, sensors=()):
            yield build_sequence_from_tracks(
                scene_data, self._labels[scene_data.scene.name].load_frames(), seed
            )
