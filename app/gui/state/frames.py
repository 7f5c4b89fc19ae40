"""The current frame: navigation, playback, asynchronous loading, and its labels with verdicts applied."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from msgspec import structs
from PySide6.QtCore import QObject, Qt, QTimer, Signal

from dopplerlens.app.gui.state.loader import FrameLoader, FrameLocation, FrameRequest, LoadedFrame
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import describe_error
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.app.rendering.objects import NO_OBJECTS, ObjectLayer
from dopplerlens.app.rendering.overlay import Markers, build_markers
from dopplerlens.app.rendering.point_cloud import ProjectedCloud
from dopplerlens.core.datasets.records import Scene, SceneData
from dopplerlens.core.datasets.validation.validator import MisconfiguredSensorError
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.radar.tracks import SceneTracks
from dopplerlens.core.verdicts.application import review_frame
from dopplerlens.core.verdicts.schema import ReviewedLabel

_PREFETCH_DELAY_MS = 20  # until after the paint, with which loading would compete for the GIL


class Frames(QObject):
    """Navigation emits `location_changed` at once, then `rows_changed` and `changed` after the load."""

    location_changed = Signal()
    rows_changed = Signal()  # also when the verdicts or the options change
    changed = Signal()
    loaded = Signal()  # any frame, including a prefetched one

    def __init__(
        self, session: Session, options: Options, selection: Selection, verdicts: VerdictStore
    ) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._selection = selection
        self._verdicts = verdicts
        self.location: FrameLocation | None = None  # as requested; `current` lags behind it during a load
        self.current: LoadedFrame | None = None
        self.error_message = ""  # the load error, if `current` is None
        self.rows: list[ReviewedLabel] = []
        self.markers: Markers | None = None
        self.display = options.display  # as resolved for `current`
        self._loader: FrameLoader | None = None
        self._request: FrameRequest | None = None
        self._mask_version = 0
        self._pending_load: Future[LoadedFrame] | None = None
        self._tracking: tuple[Scene, Future[SceneTracks]] | None = None
        self._pending_label_id: str | None = None  # selected when the load finishes
        self._get_prefetch_locations: Callable[[], Sequence[FrameLocation]] | None = None
        # Connected before any view, so that `rows` is up to date when the views receive these signals.
        options.changed.connect(self._on_options_changed)
        verdicts.changed.connect(self._update_rows)

    @property
    def is_open(self) -> bool:
        return self._loader is not None

    @property
    def is_ready(self) -> bool:
        """Return whether `current` is the requested frame."""
        return self.current is not None and self._pending_load is None

    @property
    def is_idle(self) -> bool:
        """Return whether no frame is loading or being prefetched, and no scene is being tracked."""
        is_waiting = self._pending_load is not None or self._tracking is not None
        return not is_waiting and (self._loader is None or self._loader.is_idle())

    @property
    def is_label_picked(self) -> bool:
        """Return whether a label is selected, or will be when the load finishes."""
        return self._selection.selected is not None or self._pending_label_id is not None

    @property
    def label_target(self) -> VelocityFrame:
        """Return the velocity frame of the current labels. Without ego poses it is always `relative`."""
        return "relative" if self.current and self.current.labelled.is_relative_only else self._options.target

    @property
    def camera_settings(self) -> LabelSettings:
        """Return the window's label settings, restricted to the current camera."""
        cameras = (self.location.camera,) if self.location else ()
        return structs.replace(self._options.settings, cameras=cameras)

    @property
    def cloud(self) -> ProjectedCloud | None:
        """Return the current frame's radar point cloud, or None during a blind audit."""
        return self.current.cloud if self.current and not self._options.is_blind else None

    @property
    def object_layer(self) -> ObjectLayer:
        """Return the current frame's objects, or none during a blind audit."""
        return self.current.object_layer if self.current and not self._options.is_blind else NO_OBJECTS

    def open_project(self, project: Project, start: FrameLocation) -> None:
        self.location = None
        self.current = None
        self.error_message = ""
        self._loader = FrameLoader(
            project.dataset,
            project.verdicts,
            lambda: self._session.tasks.enqueue_call(self._on_load_finished),
        )
        self._update_rows()
        self.seek_frame(start)

    def close_project(self) -> None:
        assert self._loader
        self._loader.stop_threads()
        self._loader = self._pending_load = self._tracking = None
        self._verdicts.set_scene_log(None)

    def seek_frame(self, location: FrameLocation, label_id: str | None = None) -> None:
        """Load the frame at `location`, and select `label_id` in it when it has loaded."""
        if location == self.location and self._pending_load is None:
            self._selection.select_label(label_id or self._selection.selected_id)
            return
        if self.location and location.camera != self.location.camera:
            self._options.drop_calibration_preview()
        if self.location and location.scene != self.location.scene:
            self._selection.pin_track(None)
        self.location = location
        # A key press during the load must not review a label of the previous frame.
        self._selection.clear_selection()
        self._pending_label_id = label_id
        self.location_changed.emit()
        self.reload_frame()

    def seek_label(self, label_id: str) -> None:
        """Show a label, switching to its source and radar if needed, without saving them in the project."""
        project = self._session.project
        options = self._options
        assert project
        parsed_id = LabelId.from_string(label_id)
        location = self.get_label_location(label_id)
        if not options.is_blind and parsed_id.source in ("radar", "boxes"):
            options.show_settings(options.settings.select_source(parsed_id.source, project.dataset))
            if parsed_id.radar not in (
                "",
                *options.settings.resolve_radars(project.dataset, location.camera),
            ):
                options.show_settings(structs.replace(options.settings, radars=("all",)))
        self.seek_frame(location, label_id)

    def get_label_location(self, label_id: str) -> FrameLocation:
        """Return the location of a label. One without a camera gets the current camera."""
        assert self._session.project and self.location
        _, frame_id, camera, _ = LabelId.from_string(label_id)
        return FrameLocation(
            *self._session.project.dataset.find_frame(frame_id), camera or self.location.camera
        )

    def step_frame(self, offset: int) -> None:
        """Move by `offset` frames, unless that leaves the scene."""
        if self.location and 0 <= self.location.frame_index + offset < self.location.scene.frame_count:
            self.seek_frame(self.location._replace(frame_index=self.location.frame_index + offset))

    def step_scene(self, offset: int) -> None:
        """Move by `offset` scenes, wrapping around, to that scene's first frame."""
        if self._session.project and self.location:
            scenes = self._session.project.dataset.scenes
            scene = scenes[(scenes.index(self.location.scene) + offset) % len(scenes)]
            self.seek_frame(FrameLocation(scene, 0, self.location.camera))

    def pick_label(self, label_id: str | None) -> None:
        """Select a label for the user, also across a pending load. A blind audit ignores this."""
        if not self._options.is_blind:
            self._selection.select_label(label_id)
            if self._pending_load is not None:
                self._pending_label_id = label_id

    def reload_frame(self) -> None:
        if self.location and self._loader:
            self._request = self._build_request(self.location)
            self._pending_load = self._loader.request_frame(self._request, self.current)
            if not self._pending_load.done():
                self._prefetch_frames()
            self._show_if_loaded()

    def refresh_masks(self) -> None:
        """Reload the frame with the masks that the cache has now, keeping the selection."""
        self._mask_version += 1
        self._on_options_changed()

    def set_prefetch_source(self, get_locations: Callable[[], Sequence[FrameLocation]] | None) -> None:
        """Prefetch `get_locations()`, each with its previous image. For None, prefetch adjacent frames."""
        self._get_prefetch_locations = get_locations

    def set_image_width(self, width_px: int) -> None:
        """Set the width, in device pixels, to which the loader scales the camera image."""
        if self._loader:
            self._loader.scaled_width_px = width_px

    def get_loaded_frames(self) -> list[LoadedFrame]:
        """Return `current` and the prefetched frames after it, or [] while `current` is loading."""
        if not (self.is_ready and self.current and self._loader):
            return []
        return [self.current, *self._loader.get_frames_after(self.current.request)]

    def _build_request(self, location: FrameLocation) -> FrameRequest:
        options = self._options
        return FrameRequest(
            location,
            options.audit_settings or options.settings,
            self._get_prefetch_locations is not None,
            options.display.proposals,
            options.preview_offset,
            options.centres,
            options.model_point_count,
            self._mask_version,
        )

    def _on_options_changed(self) -> None:
        options = self._options
        selected = self._selection.selected
        if selected and (options.preview_offset is not None or not options.display.is_visible(selected)):
            self._selection.clear_selection()
        self._update_rows()
        if self.location and self._build_request(self.location) != self._request:
            self._pending_label_id = self._selection.selected_id or self._pending_label_id
            self.reload_frame()

    def _on_load_finished(self) -> None:
        self._show_if_loaded()
        self.loaded.emit()

    def _show_if_loaded(self) -> None:
        if self._pending_load is None or not self._pending_load.done():
            return
        future = self._pending_load
        self._pending_load = None
        error = future.exception()
        self.current, self.error_message = (None, describe_error(error)) if error else (future.result(), "")
        if isinstance(error, MisconfiguredSensorError):
            self.error_message = "The sensor settings contradict the data, so this scene is not labelled."
            self._session.misconfiguration_detected.emit(error)
        if self.current:
            self._verdicts.set_scene_log(self.current.scene_log)
        self._selection.reset_hover()
        self._update_rows(self._pending_label_id)
        is_label_missing = self._pending_label_id and self.current and self._selection.selected is None
        if is_label_missing and self._options.preview_offset is None:
            self._session.show_message("That label is not in this image.")
        self._pending_label_id = None
        self.changed.emit()
        QTimer.singleShot(_PREFETCH_DELAY_MS, self, self._prefetch_frames)
        if self.current and self.current.is_provisional:
            self._start_tracking(self.current.labelled.scene_data)

    def _start_tracking(self, scene_data: SceneData) -> None:
        if self._loader is None or (self._tracking and self._tracking[0] == scene_data.scene):
            return
        if self._tracking:
            self._tracking[1].cancel()
        future = self._loader.track_scene(scene_data)
        self._tracking = tracking = (scene_data.scene, future)
        on_finished = partial(self._on_scene_tracked, tracking)
        future.add_done_callback(lambda _: self._session.tasks.enqueue_call(on_finished))

    def _on_scene_tracked(self, tracking: tuple[Scene, Future[SceneTracks]]) -> None:
        if tracking is self._tracking and self._loader:
            self._tracking = None
            self._loader.mark_tracked(tracking[0])
            if self.location and self.location.scene == tracking[0]:
                self._pending_label_id = self._selection.selected_id or self._pending_label_id
                self.reload_frame()

    def _update_rows(self, label_id: str | None = None) -> None:
        """Apply the verdicts to the current labels, then select `label_id` or else the selected label."""
        label_id = label_id or self._selection.selected_id
        self.rows = []
        self.markers = None
        if self._loader:
            self._loader.display = self._options.display
        if self.current:
            labelled = self.current.labelled
            verdicts = self._verdicts.get_active_verdicts(labelled.frame.id)
            self.rows = review_frame(labelled.labels, verdicts) if verdicts else self.current.unreviewed_rows
            self.display = self._options.display.resolve_for_frame(labelled, self.current.velocity_limits)
            precomputed_markers = None if verdicts else self.current.unreviewed_markers.get(self.display)
            self.markers = precomputed_markers or build_markers(labelled, self.rows, self.display)
        self._selection.set_rows(self.rows)
        self.rows_changed.emit()
        self._selection.select_label(label_id)

    def _prefetch_frames(self) -> None:
        if self._request and self._loader and self._options.preview_offset is None:
            get_locations = self._get_prefetch_locations
            self._loader.prefetch_frames(self._request, get_locations() if get_locations else None)


class Playback(QObject):
    changed = Signal()

    def __init__(self, session: Session, selection: Selection, frames: Frames) -> None:
        super().__init__(session)
        self._frames = frames
        self.rate = 1.0
        self._timer = QTimer(self, timerType=Qt.TimerType.PreciseTimer)
        self._timer.timeout.connect(self._advance_frame)
        session.project_opened.connect(self.stop_playback)
        selection.label_changed.connect(
            lambda: self.stop_playback() if selection.selected and self.is_playing else None
        )

    @property
    def is_playing(self) -> bool:
        return self._timer.isActive()

    def set_rate(self, rate: float) -> None:
        """Set the playback speed, as a multiple of real time."""
        self.rate = rate

    def toggle_playback(self) -> None:
        location = self._frames.location
        if self.is_playing or location is None:
            self.stop_playback()
            return
        if location.frame_index + 1 == location.scene.frame_count:
            self._frames.seek_frame(location._replace(frame_index=0))
        self._timer.start(0)
        self.changed.emit()

    def stop_playback(self) -> None:
        self._timer.stop()
        self.changed.emit()

    def _advance_frame(self) -> None:
        location = self._frames.location
        current_frame = self._frames.current
        if location is None or location.frame_index + 1 == location.scene.frame_count:
            self.stop_playback()
        elif self._frames.is_ready or self._frames.error_message:  # frames are never skipped
            if current_frame and len(frames := current_frame.labelled.scene_data.frames) > 1:
                frame_interval_ms = (
                    (frames[-1].timestamp_us - frames[0].timestamp_us) / (len(frames) - 1) / 1000
                )
                self._timer.setInterval(round(frame_interval_ms / self.rate))
            self._frames.step_frame(1)
