"""The objects of a segmented image, each with its radar track and motion, and the filter that they give."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.records import CameraRecord, Frame, SceneData
from dopplerlens.core.geometry.boxes import NO_BOXES, Boxes
from dopplerlens.core.labels.records import Labels, Reason
from dopplerlens.core.masks.association import assign_boxes, compute_box_geometry, score_associations
from dopplerlens.core.masks.body_model import Measurements, RadarMeasurements
from dopplerlens.core.masks.cache import MaskCache
from dopplerlens.core.masks.instances import LARGE_VEHICLE_CATEGORIES, Instance, find_instance_index
from dopplerlens.core.masks.object_fit import ObjectMotion, estimate_road_plane, fit_object_motions
from dopplerlens.core.masks.silhouettes import (
    Silhouettes,
    link_silhouettes,
    measure_silhouettes,
    select_window_records,
)
from dopplerlens.core.radar.objects import FrameObjects, ObjectClass
from dopplerlens.core.radar.tracks import SceneTracks
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

_MIN_EXISTENCE = 0.2  # of a track that may be associated; a detection confirms a doubtful one
_STATIC_PENALTY = 1.0  # in log likelihood: static returns are everywhere, so agreeing with one means less
_CLASS_PENALTY = 2.0  # for a pedestrian's mask on a vehicle's track, or the reverse
_MAX_RUNNING_SPEED_MPS = 4.0
_UNTRACKED_RADIAL_STD_MPS = 1.0
_MIN_OCCLUDED_SCORE, _MIN_ROUGH_SCORE = 1.2, -1.0  # log likelihood ratios
_RANGE_STD_M, _RADIAL_STD_MPS = 1.0, 0.25  # of a track, as one image's measurement


class _Window(NamedTuple):
    silhouettes: list[Silhouettes]
    frames: list[Frame]
    reference_index: int
    links: Ints


class _Association(NamedTuple):
    boxes: list[Boxes]  # the candidates at each image of the window
    rows: Ints  # of `FrameObjects.states`, for each instance; -1 if it has no track
    scores: Floats  # the log likelihood ratio of each instance's association
    is_near_track: Bools  # whether any moving track roughly fits each instance


class FrameSegmentation:
    """The masks of one image. The work on its neighbours and its tracks is done on first use."""

    def __init__(
        self,
        instances: tuple[Instance, ...],
        cache: MaskCache,
        scene_data: SceneData,
        frame: Frame,
        camera_record: CameraRecord,
        tracks: SceneTracks | None,
    ) -> None:
        self.instances = instances
        self.objects = tracks.sample_objects(frame, camera_record.timestamp_us) if tracks else None
        self._cache = cache
        self._scene_data = scene_data
        self._frame = frame
        self._camera_record = camera_record
        self._tracks = tracks
        self._motions: dict[int, ObjectMotion] = {}

    @property
    def rows(self) -> Ints:
        """Each instance's row of `objects.states`, which is a track or a static group, or -1 for none."""
        return self._association.rows

    @cached_property
    def track_ids(self) -> list[str | None]:
        return [
            str(self.objects.states.track[row]) if self.objects and row >= 0 else None for row in self.rows
        ]

    def is_association_certain(self, index: int) -> bool:
        """Return whether instance `index` has a track that is safe to train on. Occluded masks rarely do."""
        is_whole = not self._window.silhouettes[self._window.reference_index].is_edge_hidden[index].any()
        return bool(self._association.scores[index] > (0 if is_whole else _MIN_OCCLUDED_SCORE))

    def has_moving_track(self, index: int) -> bool:
        return (
            self.objects is not None
            and self.rows[index] >= 0
            and not _is_static(self.objects)[self.rows[index]]
        )

    def has_vehicle_track(self, index: int) -> bool:
        """Return whether instance `index` moves with a track whose own velocity needs no refinement."""
        return self.has_moving_track(index) and self.instances[index].category != "pedestrian"

    def get_motions(self, indices: Sequence[int]) -> list[ObjectMotion]:
        """Return the motion of the instances at `indices`: that of a vehicle's track, or else a fit.

        The fit joins the bearing and the size in the images with any track's range and Doppler.
        """
        pending_indices = [index for index in indices if index not in self._motions]
        self._motions |= {
            index: self._get_track_motion(index) for index in pending_indices if self.has_vehicle_track(index)
        }
        if fitted_indices := [index for index in pending_indices if index not in self._motions]:
            window = self._window
            motions = fit_object_motions(
                window.silhouettes,
                window.reference_index,
                window.links[fitted_indices],
                self._camera_height_m,
                radar=self._measure_tracks(fitted_indices),
            )
            self._motions.update(zip(fitted_indices, motions, strict=True))
        return [self._motions[index] for index in indices]

    @property
    def _camera_height_m(self) -> float:
        return float(self._camera_record.world_from_camera[2, 3] - self._frame.world_from_ego[2, 3])

    @cached_property
    def _window(self) -> _Window:
        reference = self._camera_record
        frames = {frame.camera_records.get(reference.sensor): frame for frame in self._scene_data.frames}
        entries = [(measure_silhouettes(reference, self.instances), self._frame)]
        for record in select_window_records(self._scene_data, reference):
            if masks := self._cache.read_masks(record):
                entries.append((measure_silhouettes(record, masks.instances), frames[record]))
        entries.sort(key=lambda entry: entry[0].camera_record.timestamp_us)
        silhouettes = [entry[0] for entry in entries]
        reference_index = [image.camera_record for image in silhouettes].index(reference)
        links = link_silhouettes(silhouettes, reference_index)
        return _Window(silhouettes, [entry[1] for entry in entries], reference_index, links)

    @cached_property
    def _association(self) -> _Association:
        objects, tracks, window = self.objects, self._tracks, self._window
        if not (objects and tracks and self.instances):
            zeros = np.zeros(len(self.instances), int)
            return _Association([NO_BOXES] * len(window.frames), zeros - 1, zeros * 1.0, zeros > 0)
        rows = _select_candidate_rows(objects, self._camera_record)
        boxes = []
        for image, frame in zip(window.silhouettes, window.frames, strict=True):
            image_objects = tracks.sample_objects(frame, image.camera_record.timestamp_us)
            image_rows = image_objects.find_rows(objects.states.track[rows])
            image_rows = image_rows[image_rows >= 0]
            boxes.append(
                image_objects.build_boxes(
                    image_rows[image_objects.states.existence[image_rows] >= _MIN_EXISTENCE]
                )
            )
        road = estimate_road_plane(window.silhouettes, self._camera_height_m)
        scores = score_associations(window.silhouettes, window.reference_index, window.links, boxes, road)
        states, is_static = objects.states[rows], _is_static(objects)[rows]
        is_pedestrian = np.array([instance.category == "pedestrian" for instance in self.instances])[:, None]
        is_pedestrian_track = states.object_class == ObjectClass.PEDESTRIAN.value
        is_too_fast = np.abs(states.velocity_mps) > _MAX_RUNNING_SPEED_MPS
        scores += np.log(states.existence) / 2 - _STATIC_PENALTY * is_static
        scores -= _CLASS_PENALTY * np.where(is_pedestrian, 2 * is_too_fast, is_pedestrian_track / 2)
        box_indices = assign_boxes(scores)
        if len(rows):  # several pedestrians may share a track, since radar does not resolve a group
            group_scores = np.where(is_pedestrian & ~is_static & ~is_too_fast, scores, 0)
            is_in_group = (box_indices < 0) & (group_scores.max(axis=1) > 0)
            box_indices[is_in_group] = group_scores.argmax(axis=1)[is_in_group]
        chosen_scores = np.pad(scores, ((0, 0), (0, 1)))[np.arange(len(scores)), box_indices]
        is_near_track = (scores[:, ~is_static] > _MIN_ROUGH_SCORE).any(axis=1)
        return _Association(boxes, np.append(rows, -1)[box_indices], chosen_scores, is_near_track)

    def _get_track_motion(self, index: int) -> ObjectMotion:
        assert self.objects
        window, row = self._window, self.rows[index]
        box = self.objects.build_boxes(np.array([row]))
        rotation = self.objects.world_from_ground[:2, :2]
        return ObjectMotion(
            self.instances[index].category,
            int((window.links[index] >= 0).sum()),
            float(compute_box_geometry(box, self._camera_record.world_from_camera[:3, 3]).ranges_m[0]),
            1.0,
            _get_velocities_mps(box)[0],
            rotation @ self.objects.states.velocity_covariance[row] @ rotation.T,
        )

    def _measure_tracks(self, indices: Sequence[int]) -> RadarMeasurements:
        """Return the range and the Doppler of the instances at `indices`, at each image of the window.

        Radar rarely misses a vehicle that approaches or recedes, so one without a track gets a weak zero.
        """
        window = self._window
        values = np.full((3, len(indices), len(window.frames)), np.nan)
        ranges_m, radial_mps, azimuths_rad = values
        for image_index, image in enumerate(window.silhouettes):
            boxes = self._association.boxes[image_index]
            geometry = compute_box_geometry(boxes, image.camera_position_m)
            velocity_x_mps, velocity_y_mps = _get_velocities_mps(boxes).T
            box_radial_mps = velocity_x_mps * np.cos(geometry.azimuths_rad) + velocity_y_mps * np.sin(
                geometry.azimuths_rad
            )
            box_values = np.array([geometry.ranges_m, box_radial_mps, geometry.azimuths_rad])
            for position, index in enumerate(indices):
                if (track_id := self.track_ids[index]) in boxes.tracks:
                    values[:, position, image_index] = box_values[:, boxes.tracks.index(str(track_id))]
        radial_stds_mps = np.full(ranges_m.shape, _RADIAL_STD_MPS)
        has_ground = self.objects is not None and self.objects.assumed_ego_mps is None
        for position, index in enumerate(indices):
            is_untracked = self.rows[index] < 0 and not self._association.is_near_track[index]
            if has_ground and is_untracked and self.instances[index].category in LARGE_VEHICLE_CATEGORIES:
                radial_mps[position], radial_stds_mps[position] = 0, _UNTRACKED_RADIAL_STD_MPS
                azimuths_rad[position] = window.silhouettes[window.reference_index].azimuths_rad[index]
        return RadarMeasurements(
            Measurements(ranges_m, np.full(ranges_m.shape, _RANGE_STD_M)),
            Measurements(radial_mps, radial_stds_mps),
            azimuths_rad,
        )


def _is_static(objects: FrameObjects) -> Bools:
    return np.asarray(objects.states.object_class == ObjectClass.STATIC.value)


def _get_velocities_mps(boxes: Boxes) -> Floats:
    """Return the (N, 2) velocities in the world frame, which without poses moves with the ego vehicle."""
    return (boxes.velocity_mps if boxes.relative_mps is None else boxes.relative_mps)[:, :2]


def _select_candidate_rows(objects: FrameObjects, camera_record: CameraRecord) -> Ints:
    """Return the rows of the tracks and static groups that are not far outside the camera's field of view."""
    states, camera = objects.states, camera_record.camera
    ground_from_camera = np.linalg.inv(objects.world_from_ground) @ camera_record.world_from_camera
    offsets_m = (states.position_m - complex(*ground_from_camera[:2, 3])) / complex(
        *ground_from_camera[:2, 2]
    )
    edge_rays = camera.compute_rays(np.array([[0, camera.height / 2], [camera.width, camera.height / 2]]))
    is_in_view = np.abs(offsets_m.imag) < np.abs(edge_rays[:, 0]).max() * offsets_m.real + states.size_m[:, 0]
    is_tracked = states.object_class != ObjectClass.UNCONFIRMED.value
    return np.flatnonzero(is_in_view & is_tracked & (states.existence >= _MIN_EXISTENCE))


def load_segmentation(
    cache: MaskCache | None,
    scene_data: SceneData,
    frame: Frame,
    camera_record: CameraRecord,
    tracks: SceneTracks | None,
) -> FrameSegmentation | None:
    """Return the image's segmentation, or None if it has no masks or its camera has no calibration."""
    if cache and camera_record.camera.calibrated and (masks := cache.read_masks(camera_record)):
        return FrameSegmentation(masks.instances, cache, scene_data, frame, camera_record, tracks)
    return None


def drop_other_objects(
    labels: Labels, segmentation: FrameSegmentation, radar_position_m: Floats, tolerance_mps: float
) -> None:
    """Drop, in place, each kept return whose pixel shows something with another velocity than its own.

    That is the mask of a track with another Doppler or, for the return of a track that has a mask, anything
    but a mask that moves.
    """
    objects, instances = segmentation.objects, segmentation.instances
    moving_indices = [index for index in range(len(instances)) if segmentation.has_moving_track(index)]
    if objects is None or not moving_indices:
        return
    boxes = objects.build_boxes(segmentation.rows[moving_indices])
    offsets_m = labels.world_m - radar_position_m
    directions = offsets_m / np.linalg.norm(offsets_m, axis=1, keepdims=True)
    radial_mps = labels.radial_ground_mps if boxes.relative_mps is None else labels.radial_relative_mps
    is_dropped = np.zeros(len(labels.keys), bool)
    for index, track_id, velocity_mps in zip(
        moving_indices, boxes.tracks, _get_velocities_mps(boxes), strict=True
    ):
        is_own = labels.objects.track == track_id
        differs = np.abs(directions[:, :2] @ velocity_mps - radial_mps) > tolerance_mps
        is_dropped |= instances[index].contains_pixels(labels.uv) & differs & ~is_own
    is_fast = np.abs(labels.radial_ground_mps) > tolerance_mps
    for label_index in np.flatnonzero(np.isin(labels.objects.track, boxes.tracks) & is_fast & ~is_dropped):
        is_dropped[label_index] = find_instance_index(instances, *labels.uv[label_index]) is None
    labels.filter_result.reason[is_dropped & (labels.filter_result.reason == Reason.KEPT)] = (
        Reason.OTHER_OBJECT
    )
