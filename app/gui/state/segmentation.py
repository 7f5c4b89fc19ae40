"""Background segmentation of the current frame and its neighbours, and the one-time offer to enable it."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
from PySide6.QtCore import QObject, QTimer, Signal

from dopplerlens.app.gui.state.frames import Frames, Playback
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import describe_error
from dopplerlens.core.datasets.records import CameraRecord, SceneData
from dopplerlens.core.datasets.sensor_files import has_image
from dopplerlens.core.masks.silhouettes import select_window_records
from dopplerlens.core.project import Project
from dopplerlens.core.questions.records import CAMERA
from dopplerlens.training.worker import ModelWorker

_PREFERENCE_KEY = "segmentation"  # true or false once the user has answered the offer
_START_DELAY_MS = 250  # after a frame change, so that stepping through frames queues nothing
_FOLLOWING_FRAME_COUNT = 3  # whose own windows are segmented after the current one's
_WORKER_NICENESS = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10)  # the class exists only on Windows


class SegmentationController(QObject):
    """Segments one image at a time in a worker, so that the current frame is always next."""

    changed = Signal()
    window_segmented = Signal()  # the current image and all of its neighbours are in the cache

    def __init__(self, session: Session, options: Options, frames: Frames, playback: Playback) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._frames = frames
        self._playback = playback
        self._choice: bool | None = session.preferences.get_value(_PREFERENCE_KEY, bool | None, None)  # type: ignore[arg-type]
        self.remaining_count = 0  # of the images that are queued or being segmented
        self._executor = ThreadPoolExecutor(2, "segmentation")  # one thread waits for the worker
        self._worker: ModelWorker | None = None
        self._future: Future[list[CameraRecord]] | None = None
        self._unreadable_paths: set[str] = set()
        self._has_new_masks = False  # which the displayed frame does not include yet
        self._timer = QTimer(self, interval=_START_DELAY_MS, singleShot=True)
        self._timer.timeout.connect(self._find_pending_images)
        self._timer.timeout.connect(self._prefetch_motions)
        for signal in (frames.changed, playback.changed):
            signal.connect(self._timer.start)
        frames.changed.connect(self.changed)
        session.project_closing.connect(self._stop_worker)

    @property
    def is_enabled(self) -> bool:
        return bool(self._choice)

    @property
    def is_offered(self) -> bool:
        """Whether to ask the user, which happens at the first real, calibrated image without masks."""
        project, current_frame = self._session.project, self._frames.current
        if self._choice is not None or not (project and current_frame) or project.dataset.simulated:
            return False
        is_segmentable = (
            current_frame.labelled.shot.camera.calibrated and not current_frame.labelled.segmentation
        )
        return is_segmentable and current_frame.background.loaded_image.image is not None

    def set_enabled(self, is_enabled: bool, *, save: bool = True) -> None:
        self._choice = is_enabled
        if save:
            self._session.preferences.set_value(_PREFERENCE_KEY, is_enabled)
        if is_enabled:
            self._timer.start()
        else:
            self._stop_worker()
        self.changed.emit()

    def stop_segmentation(self) -> None:
        self._timer.blockSignals(True)
        self._choice = False
        self._stop_worker()
        self._executor.shutdown(cancel_futures=True)

    def _stop_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self._future = None
        self.remaining_count = 0
        self.changed.emit()

    def _prefetch_motions(self) -> None:
        """Fit the current frame's objects in the background, so that a radar click is a lookup."""
        segmentation = self._frames.current.labelled.segmentation if self._frames.current else None
        if segmentation and segmentation.objects and not self._playback.is_playing:
            self._executor.submit(segmentation.get_motions, range(len(segmentation.instances)))

    def _find_pending_images(self, record_to_segment: CameraRecord | None = None) -> None:
        """Segment `record_to_segment`, if any, then list the current frame's images that lack masks."""
        project, current_frame = self._session.project, self._frames.current
        if self._future or not (self.is_enabled and project and current_frame) or self._playback.is_playing:
            return
        if record_to_segment and not self._worker:
            self._worker = ModelWorker(CAMERA, project)
            with suppress(psutil.Error):
                psutil.Process(self._worker.pid).nice(_WORKER_NICENESS)
        worker, labelled = self._worker, current_frame.labelled

        def segment_and_list() -> list[CameraRecord]:
            if worker and record_to_segment and not worker.segment_image(record_to_segment):
                self._unreadable_paths.add(record_to_segment.path)
            records = _list_unsegmented_records(
                project, labelled.scene_data, labelled.frame.index, labelled.shot
            )
            return [record for record in records if record.path not in self._unreadable_paths]

        future = self._future = self._executor.submit(segment_and_list)
        on_finished = partial(self._on_images_listed, future, labelled.shot, record_to_segment)
        future.add_done_callback(lambda _: self._session.tasks.enqueue_call(on_finished))

    def _on_images_listed(
        self, future: Future[list[CameraRecord]], reference: CameraRecord, segmented: CameraRecord | None
    ) -> None:
        if future is not self._future:  # the worker was stopped
            return
        self._future = None
        if error := future.exception():
            self.set_enabled(False, save=False)
            self._session.report_error(f"{describe_error(error)} To retry, use Model → Segment images.")
            return
        pending_records, current_frame = future.result(), self._frames.current
        self._has_new_masks |= segmented is not None
        self.remaining_count = len(pending_records) * (not self._playback.is_playing)
        self.changed.emit()
        if current_frame is None or current_frame.labelled.shot.path != reference.path:
            self._find_pending_images()
            return
        window_records = (reference, *select_window_records(current_frame.labelled.scene_data, reference))
        is_complete = not {record.path for record in window_records} & {
            record.path for record in pending_records
        }
        is_reference = segmented is not None and segmented.path == reference.path
        # A blind audit judges a fixed sample, so its labels must not change.
        if self._has_new_masks and (is_reference or is_complete) and not self._options.is_blind:
            self._has_new_masks = False
            self._frames.refresh_masks()
        if is_complete:
            self.window_segmented.emit()
        if pending_records:
            self._find_pending_images(pending_records[0])


def _list_unsegmented_records(
    project: Project, scene_data: SceneData, frame_index: int, reference: CameraRecord
) -> list[CameraRecord]:
    """Return the images without masks: `reference`, its neighbours by distance, then later ones."""
    following_frames = scene_data.frames[frame_index + 1 :][:_FOLLOWING_FRAME_COUNT]
    following_records = [frame.camera_records.get(reference.sensor) for frame in following_frames]
    records = []
    for centre in (reference, *filter(None, following_records)):
        window_records = (centre, *select_window_records(scene_data, centre))
        records += sorted(
            window_records, key=lambda record: abs(record.timestamp_us - reference.timestamp_us)
        )
    return [
        record
        for record in dict.fromkeys(records)
        if has_image(record) and not project.masks.read_masks(record)
    ]
