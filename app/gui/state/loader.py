"""Reads, labels, decodes and prefetches frames on background threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import structs
from PySide6.QtGui import QImage

from dopplerlens.app.gui.state.verdict_store import SceneVerdictCache
from dopplerlens.app.rendering.boxes import build_box_groups
from dopplerlens.app.rendering.objects import ObjectLayer, build_object_layer
from dopplerlens.app.rendering.overlay import (
    Background,
    DisplayOptions,
    LoadedImage,
    Markers,
    VelocityLimits,
    build_markers,
    fit_scene_limits,
    load_image,
)
from dopplerlens.app.rendering.point_cloud import ProjectedCloud, ProposalCentres, load_cloud
from dopplerlens.core.datasets.calibration import ExtrinsicOffset, get_calibrations, transform_camera_poses
from dopplerlens.core.datasets.protocol import Dataset, get_primary_radar
from dopplerlens.core.datasets.records import CameraRecord, Frame, Scene, SceneData
from dopplerlens.core.datasets.summary import estimate_doppler_ego_speed_mps
from dopplerlens.core.geometry.poses import invert_pose
from dopplerlens.core.labels.frames import LabelledFrame, label_frame
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.questions.clip import build_clip
from dopplerlens.core.radar.associations import CLUSTERING_BASELINE
from dopplerlens.core.radar.proposer import Proposer, RadarWindow
from dopplerlens.core.radar.tracks import TRACK_CACHE, SceneTracks
from dopplerlens.core.utils.errors import SensorFileError, UserError
from dopplerlens.core.verdicts.application import review_frame
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.schema import ReviewedLabel

_MAX_CACHED_FRAMES = 16
_MAX_CACHED_SCENES = 8
_PREFETCH_OFFSETS = (1, 2, 3)  # relative to the current frame index


class FrameLocation(NamedTuple):
    scene: Scene
    frame_index: int
    camera: str


class FrameRequest(NamedTuple):
    location: FrameLocation
    settings: LabelSettings
    with_previous_image: bool = False
    with_proposals: bool = False
    preview_offset: ExtrinsicOffset | None = None  # used instead of the saved extrinsic offset
    centres: ProposalCentres = CLUSTERING_BASELINE
    model_point_count: int = 0  # points per sweep that a radar model reads; 0 without one
    mask_version: int = 0  # increases when images are segmented, which outdates the loaded frames


class LoadedFrame(NamedTuple):
    request: FrameRequest
    labelled: LabelledFrame
    background: Background
    cloud: ProjectedCloud | None
    unreviewed_rows: list[ReviewedLabel]  # precomputed, since most frames have no verdicts
    clip: tuple[CameraRecord, ...]
    previous_image: QImage | None  # the clip's previous image, if it was requested and exists
    odometer_mps: float
    doppler_ego_mps: float
    warnings: list[str]
    radar_window: RadarWindow | str  # a radar model's input, or an error message
    scene_log: SceneVerdictCache  # after the load, only the GUI thread updates it
    velocity_limits: VelocityLimits  # of the scene's colour scale
    object_layer: ObjectLayer
    unreviewed_markers: dict[DisplayOptions, Markers]  # of `unreviewed_rows`, for the options at the load
    is_provisional: bool  # the scene is not tracked yet, so there are no objects and the filter drops less


class _LoadedScene(NamedTuple):
    scene_data: SceneData
    log: SceneVerdictCache
    odometer_mps: list[float]
    warnings: list[str]
    velocity_limits: VelocityLimits


class FrameLoader:
    def __init__(self, dataset: Dataset, log: VerdictLog, on_finished: Callable[[], None]) -> None:
        self._dataset = dataset
        self._log = log
        self._on_finished = on_finished
        self.scaled_width_px = 0  # of the image in the camera view, when last painted
        self.display = DisplayOptions()  # the window's, for which the markers are precomputed
        self._frame_executor = ThreadPoolExecutor(1, "frames")
        self._image_executor = ThreadPoolExecutor(2, "images")
        self._futures: dict[FrameRequest, Future[LoadedFrame]] = {}  # least recently requested first
        self._tracking_executor = ThreadPoolExecutor(1, "tracks")
        self._tracked_scenes: set[Scene] = set()
        self._proposer = Proposer(dataset)
        self._get_scene = lru_cache(_MAX_CACHED_SCENES)(self._load_scene)

    def request_frame(self, request: FrameRequest, current_frame: LoadedFrame | None) -> Future[LoadedFrame]:
        """Return the future of `request`, cancelling queued loads so that it runs first.

        The image of `current_frame` is reused if the location is the same, as when only the filter changed.
        """
        future = self._futures.get(request)
        if future is None or not future.done() or future.exception():
            self._drop_unfinished()
            if request not in self._futures:
                is_same_location = (
                    current_frame is not None and current_frame.request.location == request.location
                )
                self._futures[request] = self._submit_load(
                    request,
                    current_frame.background.loaded_image if current_frame and is_same_location else None,
                )
        return self._futures[request]

    def prefetch_frames(self, current: FrameRequest, upcoming: Sequence[FrameLocation] | None) -> None:
        """Keep `current` cached, and load `upcoming` with its settings; for None, adjacent frames."""
        locations = (
            _list_adjacent_locations(current.location, (*_PREFETCH_OFFSETS, -1))
            if upcoming is None
            else upcoming
        )
        for request in (current, *(current._replace(location=location) for location in locations)):
            self._futures[request] = (
                self._futures.pop(request) if request in self._futures else self._submit_load(request, None)
            )
        for request in list(self._futures)[:-_MAX_CACHED_FRAMES]:
            self._futures.pop(request).cancel()

    def get_frames_after(self, current: FrameRequest) -> list[LoadedFrame]:
        """Return the prefetched frames after `current` that have loaded successfully."""
        futures = (
            self._futures.get(current._replace(location=location))
            for location in _list_adjacent_locations(current.location, _PREFETCH_OFFSETS)
        )
        return [future.result() for future in futures if future and future.done() and not future.exception()]

    def track_scene(self, scene_data: SceneData) -> Future[SceneTracks]:
        """Track a scene on a separate thread, so that its frames keep loading. Then call `mark_tracked`."""
        return self._tracking_executor.submit(TRACK_CACHE.load_tracks, self._dataset, scene_data)

    def mark_tracked(self, scene: Scene) -> None:
        """Drop the provisional frames of `scene`. Its later loads include the tracks, or their error."""
        self._tracked_scenes.add(scene)
        for request in [request for request in self._futures if request.location.scene == scene]:
            del self._futures[request]

    def is_idle(self) -> bool:
        return all(future.done() for future in self._futures.values())

    def stop_threads(self) -> None:
        self._frame_executor.shutdown(cancel_futures=True)
        self._image_executor.shutdown()
        self._tracking_executor.shutdown(cancel_futures=True)

    def _drop_unfinished(self) -> None:
        for request, future in list(self._futures.items()):
            if future.cancel() or (future.done() and future.exception()):
                del self._futures[request]

    def _submit_load(self, request: FrameRequest, image: LoadedImage | None) -> Future[LoadedFrame]:
        future = self._frame_executor.submit(self._load_frame, request, image)
        future.add_done_callback(lambda completed: None if completed.cancelled() else self._on_finished())
        return future

    def _load_scene(self, scene: Scene, sensors: frozenset[str]) -> _LoadedScene:
        (scene_data,) = self._dataset.drives([scene], sensors)
        log = SceneVerdictCache(self._log, scene_data)
        with suppress(UserError):  # the GUI thread tries again, and reports it
            log.read_new_events()
        try:
            odometer_mps = self._dataset.read_odometer_speeds_mps(scene_data).tolist()
            warnings = []
        except SensorFileError as error:
            odometer_mps = [float("nan")] * len(scene_data.frames)
            warnings = [str(error)]
        return _LoadedScene(
            scene_data, log, odometer_mps, warnings, fit_scene_limits(self._dataset, scene_data)
        )

    def _load_frame(self, request: FrameRequest, image: LoadedImage | None) -> LoadedFrame:
        scene, frame_index, camera = request.location
        sensors = structs.replace(request.settings, cameras=(camera,)).resolve_sensors(self._dataset)
        if request.model_point_count or request.centres != CLUSTERING_BASELINE:  # needed for any camera
            sensors |= {get_primary_radar(self._dataset)}
        scene_data, scene_log, odometer_mps, warnings, velocity_limits = self._get_scene(scene, sensors)
        if request.preview_offset is not None:
            saved_offset = get_calibrations(self._dataset).get_offset(camera, scene.name)
            scene_data = transform_camera_poses(
                scene_data,
                camera,
                invert_pose(saved_offset.original_from_adjusted)
                @ request.preview_offset.original_from_adjusted,
            )
        frame = scene_data.frames[frame_index]
        camera_record = frame.camera_records.get(camera)
        clip = build_clip(scene_data, camera_record) if camera_record else ()
        previous_future = (
            self._image_executor.submit(load_image, clip[-2])
            if request.with_previous_image and len(clip) > 1
            else None
        )
        image_future = self._image_executor.submit(
            lambda: image or load_image(clip[-1], self.scaled_width_px)
        )
        # The review queue must show the labels that it ranked, so only Explore shows a provisional frame.
        needs_tracks = request.with_previous_image or scene in self._tracked_scenes
        labelled = label_frame(
            self._dataset, scene_data, frame, camera, request.settings, "always" if needs_tracks else "cached"
        )
        if labelled.objects:  # compile or load the kernel of a click here, and not on the GUI thread
            from dopplerlens.core.radar.visibility import find_objects_at_pixels

            find_objects_at_pixels(labelled.objects, labelled.shot, np.zeros((1, 2)))
        radar_window = (
            self._load_radar_window(scene_data, frame, request.model_point_count)
            if request.model_point_count
            else ""
        )
        cloud, cloud_warnings = load_cloud(self._proposer, labelled, request.with_proposals, request.centres)
        box_groups = build_box_groups(labelled)
        rows = review_frame(labelled.labels, {})
        display = self.display.resolve_for_frame(labelled, velocity_limits)
        return LoadedFrame(
            request,
            labelled,
            Background(image_future.result(), box_groups),
            cloud,
            rows,
            clip,
            previous_future.result().image if previous_future else None,
            odometer_mps[frame_index],
            estimate_doppler_ego_speed_mps(self._dataset, frame)
            if labelled.has_unambiguous_doppler
            else float("nan"),
            list(dict.fromkeys(cloud_warnings + labelled.warnings + warnings)),
            radar_window,
            scene_log,
            velocity_limits,
            build_object_layer(labelled),
            {display: build_markers(labelled, rows, display)},
            labelled.objects is None and not needs_tracks,
        )

    def _load_radar_window(self, scene_data: SceneData, frame: Frame, point_count: int) -> RadarWindow | str:
        try:
            return self._proposer.build_window(
                scene_data, self._proposer.get_primary_record(frame), point_count
            )
        except SensorFileError as error:
            return str(error)


def _list_adjacent_locations(location: FrameLocation, offsets: Sequence[int]) -> list[FrameLocation]:
    indices = (location.frame_index + offset for offset in offsets)
    return [
        location._replace(frame_index=index) for index in indices if 0 <= index < location.scene.frame_count
    ]
