"""Review by object: the current object of the object queue, its time range, and decisions on it.

Outside the object queue, decisions apply to the pinned object.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple

from msgspec import structs
from PySide6.QtCore import QObject, Signal
from PySide6.QtGui import QImage

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.loader import FrameLocation
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.pinned_object import ANNOTATION_PREFIX, PinnedObjectController
from dopplerlens.app.gui.state.review_queue import ReviewQueueController
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import AsyncCache
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.app.gui.state.verdicts import VerdictController, format_verdict_count
from dopplerlens.app.rendering.object_crops import ObjectCrop, render_crop, select_filmstrip_frames
from dopplerlens.core.datasets.records import Scene, SceneData
from dopplerlens.core.project import Project
from dopplerlens.core.review.object_decisions import (
    ModelValue,
    ObjectDecision,
    ObjectLabel,
    add_model_values,
    create_merge_events,
    create_object_verdicts,
    create_split_events,
)
from dopplerlens.core.review.object_queue import ObjectItem, ObjectQueue, read_track_labels
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.verdicts.schema import STATUS_BY_KIND, Verdict

_PREFETCH_COUNT = 2
_MAX_CACHED_DETAILS = 8
_MAX_CACHED_THUMBNAILS = 300
_MAX_CACHED_SCENES = 32
_MAX_SCANNED_ITEMS = 2000  # for the next pending one, on the GUI thread

CreateEvents = Callable[[list[list[ObjectLabel]]], list[Verdict]]  # from the labels of each selected object


class ObjectDetail(NamedTuple):
    labels: list[ObjectLabel]  # in time order; their statuses are as of the load
    crops: list[ObjectCrop]


class ObjectReviewController(QObject):
    current_changed = Signal()  # `current_index` or `detail`
    range_changed = Signal()
    thumbnail_loaded = Signal()

    def __init__(
        self,
        session: Session,
        options: Options,
        selection: Selection,
        verdicts: VerdictStore,
        frames: Frames,
        verdict_controller: VerdictController,
        review_queue: ReviewQueueController,
        pinned: PinnedObjectController,
    ) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._selection = selection
        self._verdicts = verdicts
        self._frames = frames
        self._review_queue = review_queue
        self._pinned = pinned
        self.queue: ObjectQueue | None = None
        self.current_index = -1
        self.selected_indices: list[int] = []  # several after a multiple selection
        self.range_s: tuple[float, float] | None = None
        self.detail: ObjectDetail | None = None  # of the current object; None while it loads
        self._details = AsyncCache[ObjectDetail](
            session.tasks, "objects", _MAX_CACHED_DETAILS, self._on_loaded
        )
        self._thumbnails = AsyncCache[QImage](
            session.tasks, "thumbnails", _MAX_CACHED_THUMBNAILS, self.thumbnail_loaded.emit
        )
        self._get_scene_data = lru_cache(_MAX_CACHED_SCENES)(self._load_scene_data)
        review_queue.changed.connect(self._on_queue_changed)
        verdict_controller.reversed.connect(self._show_reversed_object)

    @property
    def current(self) -> ObjectItem | None:
        return self.queue[self.current_index] if self.queue and self.current_index >= 0 else None

    @property
    def is_idle(self) -> bool:
        return self._details.is_idle and self._thumbnails.is_idle

    @property
    def takes_label_keys(self) -> bool:
        """Whether the keys for a label's verdicts apply to the current object, as no label is selected."""
        return self._review_queue.mode == "objects" and not self._frames.is_label_picked

    @property
    def current_time_s(self) -> float | None:
        """The time of the displayed frame since its scene's first frame; None outside the object's scene."""
        labelled = self._frames.current.labelled if self._frames.current else None
        if labelled is None or (self.current and self.current.scene != labelled.frame.scene):
            return None
        return (labelled.frame.timestamp_us - labelled.scene_data.frames[0].timestamp_us) * 1e-6

    def select_object(self, index: int) -> None:
        """Make the object at `index` current, and show the frame of its representative label."""
        if not (self.queue and 0 <= index < len(self.queue)):
            return
        item = self.queue[index]
        self.current_index = index
        self.detail = None
        self.set_range(None)
        self._review_queue.save_position(item.label_id)
        self._selection.clear_selection()
        self._frames.seek_frame(self._frames.get_label_location(item.label_id))
        prefix = ANNOTATION_PREFIX if item.label_id.startswith("boxes:") else ""
        self._selection.pin_track(item.track and prefix + item.track)
        indices = [index, *islice(self._iter_pending_indices(), _PREFETCH_COUNT)]
        self._details.request_results(
            {index: partial(self._load_detail, self.queue, index) for index in indices}
        )
        self._on_loaded()
        self.current_changed.emit()

    def step_object(self, offset: int) -> None:
        self.select_object(self.current_index + offset)

    def set_selected_indices(self, indices: list[int]) -> None:
        self.selected_indices = indices

    def seek_time(self, time_s: float) -> None:
        """Show the frame of the current object's label that is closest to `time_s`."""
        if self.detail:
            member = min(self.detail.labels, key=lambda member: abs(member.time_s - time_s))
            self._frames.seek_frame(self._frames.get_label_location(member.label.id))

    def set_range(self, range_s: tuple[float, float] | None) -> None:
        """Restrict the next decision to `range_s`, or for None apply it to the whole object."""
        self.range_s = range_s
        self.range_changed.emit()

    def mark_range_limit(self, *, is_start: bool) -> None:
        """Start or end the time range at the displayed frame."""
        if self.current and (time_s := self.current_time_s) is not None:
            start_s, end_s = self.range_s or (self.current.start_s, self.current.end_s)
            self.set_range((time_s, max(end_s, time_s)) if is_start else (min(start_s, time_s), time_s))

    def get_thumbnail(self, index: int) -> QImage | None:
        thumbnail = self._thumbnails.get_result(index)
        return thumbnail if isinstance(thumbnail, QImage) else None

    def request_thumbnails(self, indices: Sequence[int]) -> None:
        if self.queue:
            requests: dict[Hashable, Callable[[], QImage]] = {
                index: partial(self._load_thumbnail, self.queue, index) for index in indices
            }
            self._thumbnails.request_results(requests)

    def submit_decision(self, decision: ObjectDecision) -> None:
        """Record `decision` on the selected objects, within `range_s`, as one undo step."""
        range_s = self.range_s if len(self._get_target_indices()) == 1 else None
        decision = structs.replace(decision, range_s=range_s)
        model_values = self._get_model_values()
        self._start_write(
            lambda objects: create_object_verdicts(
                (add_model_values(labels, model_values) for labels in objects), decision
            ),
            lambda events: f"Saved: {format_verdict_count(events)} {STATUS_BY_KIND[decision.kind]}.",
            advance=range_s is None,  # other time ranges of the object may need a decision too
        )

    def split_object(self) -> None:
        """Make the object's labels from the displayed frame on a separate object."""
        if len(self._get_target_indices()) > 1:
            self._session.show_message("Select a single object to split it.")
        elif (time_s := self.current_time_s) is not None:
            self._start_write(
                lambda objects: create_split_events(objects[0], time_s),
                lambda _: f"Split the object at {time_s:.1f} s.",
            )

    def merge_objects(self) -> None:
        self._start_write(
            create_merge_events, lambda events: f"Merged {len(events):,} labels into one object."
        )

    def stop_loading(self) -> None:
        self._details.stop_worker()
        self._thumbnails.stop_worker()

    def _get_target_indices(self) -> list[int]:
        if self.current is None:
            return []
        return self.selected_indices if len(self.selected_indices) > 1 else [self.current_index]

    def _get_pinned_label_track(self) -> str | None:
        """Return the pinned object's id in the current label source, as in `Label.track`."""
        track = self._selection.pinned_track
        if self._frames.current and self._frames.current.labelled.labels.source == "boxes":
            return self._pinned.history.annotation_track if self._pinned.history else None
        return None if track is None or track.startswith(ANNOTATION_PREFIX) else track

    def _get_model_values(self) -> dict[str, ModelValue]:
        """Return the loaded model's answers for the target object, by frame id."""
        is_target_pinned = self.current is None or (
            len(self._get_target_indices()) == 1 and self.current.track == self._get_pinned_label_track()
        )
        if not (is_target_pinned and self._pinned.history and self._frames.current):
            return {}
        frames = self._frames.current.labelled.scene_data.frames
        return {
            frames[frame_index].id: ModelValue(answer.radial_ground_mps, answer.motion)
            for frame_index, answer in self._pinned.history.answers["model"].items()
            if answer.radial_ground_mps is not None
        }

    def _create_label_reader(self) -> Callable[[Progress], list[list[ObjectLabel]]] | None:
        """Return a function that reads the labels of each target object, or None if there is no target."""
        project = self._session.project
        queue = self.queue
        location = self._frames.location
        track_id = self._get_pinned_label_track()
        time_s = self.current_time_s
        settings = self._frames.camera_settings
        indices = self._get_target_indices()

        def read_selected_objects(progress: Progress) -> list[list[ObjectLabel]]:
            assert queue
            objects = []
            for position, index in enumerate(indices):
                progress("Saving", position / len(indices))
                objects.append(queue.read_labels(index))
            return objects

        if self._options.is_blind or self._options.preview_offset is not None:
            self._session.show_message("Objects are not reviewed in a blind audit or a calibration preview.")
        elif self._review_queue.mode == "objects":
            # A key press during a load must not decide an object that was never displayed.
            return read_selected_objects if self.detail else None
        elif project and location and track_id is not None and time_s is not None:
            return lambda progress: [
                read_track_labels(project, settings, location.scene, track_id, time_s, progress)
            ]
        else:
            self._session.show_message("Pin an object of the label source first: click it.")
        return None

    def _start_write(
        self,
        create_events: CreateEvents,
        format_message: Callable[[list[Verdict]], str],
        *,
        advance: bool = False,
    ) -> None:
        """Record the result of `create_events` in a task, since an object can have thousands of labels."""
        project = self._session.project
        if project is None or (read_objects := self._create_label_reader()) is None:
            return
        if self._verdicts.write_task in self._session.tasks.running:
            self._session.show_message("Nothing was saved, since the last change is still being saved.")
            return
        queue = self.queue
        decided_indices = self._get_target_indices()

        def on_saved(events: list[Verdict]) -> None:
            self._session.show_message(format_message(events))
            if self._session.project is not project:
                return
            self._verdicts.notify_saved()
            if queue is self.queue and self.current_index in decided_indices:
                self.set_range(None)
                if advance:
                    self._select_next_object(decided_indices)
            self._verdicts.refresh_events()

        def save_events(progress: Progress) -> None:
            events = create_events(read_objects(progress))
            progress("Saving", 1)  # the last cancellation point; the result is always reported after it
            self._session.tasks.enqueue_call(partial(on_saved, project.verdicts.record(events)))

        self._verdicts.set_write_task(self._session.tasks.start_task("Saving", save_events, lambda _: None))

    def _select_next_object(self, decided_indices: list[int]) -> None:
        excluded_indices = set(decided_indices)
        index = next((index for index in self._iter_pending_indices() if index not in excluded_indices), None)
        if index is not None:
            self.select_object(index)
        elif self.queue:
            self._session.show_message("Saved. That was the last item.")

    def _iter_pending_indices(self) -> Iterator[int]:
        """Yield the indices after `current_index` of the objects that match the status filter."""
        queue = self.queue or ()
        status = self._review_queue.queue_filter.verdict
        indices = islice(range(self.current_index + 1, len(queue)), _MAX_SCANNED_ITEMS)
        return (index for index in indices if status is None or status in queue[index].status_counts)

    def _get_prefetch_locations(self) -> list[FrameLocation]:
        queue = self.queue or ()
        indices = islice(self._iter_pending_indices(), _PREFETCH_COUNT)
        return [self._frames.get_label_location(queue[index].label_id) for index in indices]

    def _on_queue_changed(self) -> None:
        if self._review_queue.objects is self.queue:
            return
        self.queue = self._review_queue.objects
        self.current_index = -1
        self.selected_indices = []
        self.detail = None
        self.set_range(None)
        self._details.clear_results()
        self._thumbnails.clear_results()
        self._get_scene_data.cache_clear()
        self._selection.set_highlighted_ids(set())
        self.current_changed.emit()
        if self.queue:
            self._frames.set_prefetch_source(self._get_prefetch_locations)
            self.select_object(self._review_queue.start_index or 0)

    def _on_loaded(self) -> None:
        result = self._details.get_result(self.current_index)
        if isinstance(result, str):
            self._session.report_error(result)
        elif result is not None and result is not self.detail:
            self.detail = result
            self._selection.set_highlighted_ids({member.label.id for member in result.labels})
            self.current_changed.emit()

    def _show_reversed_object(self, label_id: str) -> None:
        def on_index_loaded(index: int | None) -> None:
            if index is not None and queue is self.queue:
                self.select_object(index)

        if queue := self.queue:
            self._session.tasks.start_task(
                "Finding the object", lambda _: queue.find_index(label_id), on_index_loaded
            )

    def _load_scene_data(self, scene: Scene, camera: str) -> SceneData:
        assert self._session.project
        (scene_data,) = self._session.project.dataset.drives([scene], [camera], boxes=False)
        return scene_data

    def _render_crop(self, project: Project, frame_labels: list[ObjectLabel]) -> ObjectCrop:
        label = frame_labels[0].label
        scene, frame_index = project.dataset.find_frame(label.frame)
        frame = self._get_scene_data(scene, label.camera).frames[frame_index]
        return render_crop(frame.camera_records[label.camera], frame_labels)

    def _load_detail(self, queue: ObjectQueue, index: int) -> ObjectDetail:
        labels = queue.read_labels(index)
        return ObjectDetail(
            labels,
            [
                self._render_crop(queue.project, frame_labels)
                for frame_labels in select_filmstrip_frames(labels)
            ],
        )

    def _load_thumbnail(self, queue: ObjectQueue, index: int) -> QImage:
        return self._render_crop(queue.project, queue.read_representative_frame(index)).image
