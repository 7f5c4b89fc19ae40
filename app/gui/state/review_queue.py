"""The review mode and ranking, and the current item of the label queue or blind audit.

`ObjectReviewController` has the current item of the object queue.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

from msgspec import Struct, structs
from PySide6.QtCore import QObject, QTimer, Signal

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.loader import FrameLocation
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import Task
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.app.gui.state.verdicts import VerdictController
from dopplerlens.core.exports.named_sets import NamedSetMetadata, list_sets
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.review.audit import (
    Audit,
    ErrorRateEstimate,
    RemainingErrors,
    estimate_error_rate,
    estimate_remaining_errors,
    load_latest_audit,
    sample_audit,
)
from dopplerlens.core.review.error_signals import compute_error_signals
from dopplerlens.core.review.object_queue import ObjectQueue
from dopplerlens.core.review.queue import QueueFilter, QueueItem, ReviewQueue, VerdictCache
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.verdicts.schema import ReviewStatus, apply_verdicts, get_active_verdicts

ReviewMode = Literal["closed", "objects", "queue", "audit"]  # "queue" is by label; the names are stored
_RANK_DEBOUNCE_MS = 700  # so that a dragged slider does not start a ranking at every step
_PREFETCH_COUNT = 4
_MAX_INCREMENTAL_EVENTS = 2000  # read on the GUI thread; more start a new ranking
_MAX_INCREMENTAL_OBJECT_EVENTS = 50_000  # read in a task
_RANKED_MODES = ("objects", "queue")


class _Position(Struct):
    """The item that was current when a queue with `queue_filter` was last open. It is a preference."""

    queue_filter: QueueFilter = QueueFilter()
    label_id: str = ""


class _Ranking(NamedTuple):
    queue: ReviewQueue | ObjectQueue
    verdict_cache: VerdictCache
    named_sets: list[NamedSetMetadata]
    start_index: int | None  # of the saved `_Position`, if the queue still has that item


class ReviewQueueController(QObject):
    changed = Signal()
    current_changed = Signal()

    def __init__(
        self,
        session: Session,
        options: Options,
        selection: Selection,
        verdicts: VerdictStore,
        frames: Frames,
        verdict_controller: VerdictController,
    ) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._selection = selection
        self._verdicts = verdicts
        self._frames = frames
        self.mode: ReviewMode = "closed"
        self.queue_filter = QueueFilter()
        self.items: Sequence[QueueItem] = ()
        self.objects: ObjectQueue | None = None  # instead of `items`, in the mode "objects"
        self.start_index: int | None = None  # in `objects`, of the saved position
        self.current_index = -1
        self.warnings: list[str] = []  # about the ranking
        self.named_sets: list[NamedSetMetadata] = []  # of pixel labels, as of the last ranking
        self._named_set: NamedSetMetadata | None = None  # the one that `queue_filter` names
        self.audit: Audit | None = None
        self.remaining_errors: RemainingErrors | None = None
        self._estimate_task: Task | None = None
        self._is_estimate_outdated = False
        self.shows_previous_frame = False  # in the crop view
        self._verdict_cache: VerdictCache | None = None
        self._task: Task | None = None
        self._ranked_settings: LabelSettings | None = None
        self._visited_indices: dict[str, int] = {}
        self._debounce_timer = QTimer(self, singleShot=True, interval=_RANK_DEBOUNCE_MS)
        self._debounce_timer.timeout.connect(self._start_ranking)
        options.changed.connect(self._on_settings_changed)
        frames.location_changed.connect(self._on_settings_changed)
        verdicts.changed.connect(self._refresh_verdicts)
        selection.label_changed.connect(self._on_selection_changed)
        session.tasks.changed.connect(self._on_tasks_changed)
        session.project_closing.connect(self._on_project_closing)
        verdict_controller.recorded.connect(self._on_verdict_recorded)

    @property
    def is_busy(self) -> bool:
        return self._task is not None or self._debounce_timer.isActive()

    @property
    def current(self) -> QueueItem | None:
        """The item at `current_index`, or None unless its label is the selected one."""
        item = self.items[self.current_index] if self.current_index >= 0 else None
        selected = self._selection.selected
        return item if item and selected and selected.label.id == item.label.id else None

    @property
    def error_estimate(self) -> ErrorRateEstimate | None:
        return (
            estimate_error_rate(self.audit, self._verdict_cache.events_by_label)
            if self.audit and self._verdict_cache
            else None
        )

    def get_status(self, item: QueueItem) -> ReviewStatus:
        events = self._verdict_cache.events_by_label.get(item.label.id) if self._verdict_cache else None
        return (
            apply_verdicts(
                item.label, get_active_verdicts(self._verdicts.filter_visible_events(events))
            ).status
            if events
            else item.status
        )

    def set_mode(self, mode: ReviewMode) -> None:
        if self._session.project is None or (
            mode == self.mode and (self.items or self.objects or self.is_busy or mode == "closed")
        ):
            return
        self.mode = mode
        self.audit = None
        if mode == "objects":  # a named set lists labels
            self._named_set = None
            self.queue_filter = structs.replace(self.queue_filter, label_set=None)
        self._clear_items()
        self._apply_set_settings()
        self._frames.set_prefetch_source(None if mode == "closed" else self._get_prefetch_locations)
        self._options.set_blind(mode == "audit")
        self._frames.reload_frame()
        if mode in _RANKED_MODES:
            self.update_filter()
        elif mode == "audit":
            self.start_audit(None)
        self.changed.emit()

    def open_named_set(self, named_set: NamedSetMetadata | None) -> None:
        """Open the queue on `named_set`, with its label source and sensors; for None, on all labels."""
        if named_set and named_set.kind != "pixel":
            self._session.show_message(
                "The queue holds pixel labels. Export this set to review it as a sheet."
            )
            return
        self._named_set = named_set
        self.queue_filter = QueueFilter(label_set=named_set.name if named_set else None)
        self._selection.clear_selection()
        if named_set:
            self.named_sets = [
                named_set,
                *(other for other in self.named_sets if other.name != named_set.name),
            ]
        if self.mode == "queue":
            self._apply_set_settings()
            self._start_ranking()
        else:
            self.set_mode("queue")

    def restore_filter(self, queue_filter: QueueFilter) -> None:
        """Set the filter that the next ranking uses, without starting one."""
        self.queue_filter = queue_filter

    def update_filter(self, **changes: Any) -> None:
        self.queue_filter = structs.replace(self.queue_filter, **changes)
        self._selection.clear_selection()
        self._start_ranking()

    def start_audit(self, size: int | None, seed: int | None = None) -> None:
        """Sample a new audit of `size` labels, or resume the latest audit if `size` is None."""
        project = self._session.project
        settings = self._get_label_settings()
        assert project

        def load_audit(progress: Progress) -> tuple[Audit | None, VerdictCache]:
            if size is not None:
                error_signals = compute_error_signals(project.dataset, project.cache, settings, progress)
                sample_audit(project, error_signals, size, seed)
            audit = load_latest_audit(project)
            return audit, VerdictCache(project.verdicts, set(audit.frames if audit else ()))

        def on_audit_loaded(result: tuple[Audit | None, VerdictCache]) -> None:
            self.audit = audit = result[0]
            self._options.set_blind(True, audit.settings if audit else None)
            self._set_items([QueueItem(label, 0, []) for label in audit.labels] if audit else (), result[1])

        self._clear_items()
        self._task = self._session.tasks.start_task("Preparing the audit", load_audit, on_audit_loaded)

    def select_item(self, index: int) -> None:
        if 0 <= index < len(self.items):
            self.current_index = self._visited_indices[self.items[index].label.id] = index
            if self.mode == "queue":
                self.save_position(self.items[index].label.id)
            self._frames.seek_label(self.items[index].label.id)
            self.current_changed.emit()

    def save_position(self, label_id: str) -> None:
        """Make the queue of the current mode and filter reopen at the item that has `label_id`."""
        self._session.preferences.set_value(self._position_key, _Position(self.queue_filter, label_id))

    def step_item(self, offset: int) -> None:
        """Move by `offset` items, or return to the current item if its label is not selected."""
        is_off_item = self.current is None and self.current_index >= 0 and self._frames.is_ready
        self.select_item(self.current_index + (0 if is_off_item else offset))

    def toggle_previous_frame(self) -> None:
        self.shows_previous_frame = not self.shows_previous_frame
        self.current_changed.emit()

    @property
    def _position_key(self) -> str:
        assert self._session.project
        return f"{self.mode}-position/{compute_digest(str(self._session.project.folder))}"

    def _apply_set_settings(self) -> None:
        if self._named_set and self.mode == "queue":
            self._options.apply_settings_override(self, self._named_set.settings)
        else:
            self._options.restore_settings(self)

    def _get_label_settings(self) -> LabelSettings:
        if self._named_set and self.mode == "queue":  # a set may span cameras; stepping must not re-rank it
            return structs.replace(
                self._options.settings,
                source=self._named_set.settings.source,
                unwrap_doppler=self._named_set.settings.unwrap_doppler,
                cameras=self._named_set.settings.cameras,
            )
        return self._frames.camera_settings

    def _clear_items(self) -> None:
        if self._task:
            self._task.cancelled = True
        self._debounce_timer.stop()
        self.items = ()
        self.objects = None
        self.current_index = -1
        self._visited_indices = {}
        self._task = None
        self._ranked_settings = None
        self._verdict_cache = None
        self.changed.emit()

    def _start_ranking(self) -> None:
        project = self._session.project
        if self.mode not in _RANKED_MODES or project is None:
            return
        self._clear_items()
        settings = self._get_label_settings()
        queue_filter = self.queue_filter
        self._ranked_settings = settings
        queue_type = ObjectQueue if self.mode == "objects" else ReviewQueue
        position = self._session.preferences.get_value(self._position_key, _Position, _Position())

        def rank_labels(progress: Progress) -> _Ranking:
            error_signals = compute_error_signals(project.dataset, project.cache, settings, progress)
            verdict_cache = VerdictCache(project.verdicts)  # first, to catch verdicts during ranking
            queue = queue_type(project, error_signals, queue_filter, progress)
            start_index = (
                queue.find_index(position.label_id) if position.queue_filter == queue_filter else None
            )
            return _Ranking(queue, verdict_cache, list_sets(project.folder), start_index)

        def on_labels_ranked(ranking: _Ranking) -> None:
            self.named_sets = [named_set for named_set in ranking.named_sets if named_set.kind == "pixel"]
            self.warnings = ranking.queue.warnings
            if isinstance(ranking.queue, ReviewQueue):
                self._set_items(ranking.queue, ranking.verdict_cache, ranking.start_index)
                return
            self.objects = ranking.queue
            self.start_index = ranking.start_index
            self._task = None
            self.changed.emit()
            self._refresh_verdicts()

        self._task = self._session.tasks.start_task("Ranking labels", rank_labels, on_labels_ranked)
        self.changed.emit()

    def _set_items(
        self, items: Sequence[QueueItem], verdict_cache: VerdictCache, start_index: int | None = None
    ) -> None:
        self.items = items
        self._verdict_cache = verdict_cache
        self._task = None
        self._refresh_verdicts()
        # Keep a label that the user selected during the ranking, so that the next key applies to it.
        if not self._frames.is_label_picked or self.mode == "audit":
            self.select_item(next(self._iter_pending_indices(), 0) if start_index is None else start_index)

    def _iter_pending_indices(self) -> Iterator[int]:
        """Yield the indices that match the status filter, starting after `current_index`.

        The search wraps around only if there is a status filter.
        """
        pending_status = "unreviewed" if self.mode == "audit" else self.queue_filter.verdict
        indices = chain(
            range(self.current_index + 1, len(self.items)), range(self.current_index if pending_status else 0)
        )
        return (index for index in indices if pending_status in (None, self.get_status(self.items[index])))

    def _get_prefetch_locations(self) -> list[FrameLocation]:
        return [
            self._frames.get_label_location(self.items[index].label.id)
            for index in islice(self._iter_pending_indices(), _PREFETCH_COUNT)
        ]

    def _on_verdict_recorded(self) -> None:
        if self.current is None:
            return
        if (next_index := next(self._iter_pending_indices(), None)) is not None:
            self.select_item(next_index)
        else:
            self._session.show_message("Saved. That was the last item.")

    def _on_selection_changed(self) -> None:
        """Move `current_index` to the selected label if it has been visited, as after an undo."""
        selected = self._selection.selected
        if selected:
            self.current_index = self._visited_indices.get(selected.label.id, self.current_index)
        self.shows_previous_frame = False
        self.current_changed.emit()

    def _refresh_verdicts(self) -> None:
        if objects := self.objects:
            self._refresh_object_statuses(objects)
            self._update_remaining_errors()
        if self._verdict_cache and self.mode != "closed":
            try:
                if (
                    self.mode == "queue" and self._verdict_cache.pending_event_count > _MAX_INCREMENTAL_EVENTS
                ):  # as after an import
                    self._start_ranking()
                else:
                    self._verdict_cache.load_new_events()
            except UserError as error:
                self._session.report_error(str(error))
            self._update_remaining_errors()
            self.changed.emit()

    def _refresh_object_statuses(self, objects: ObjectQueue) -> None:
        def on_loaded(is_up_to_date: bool) -> None:
            if objects is self.objects and not is_up_to_date:
                self._start_ranking()
            self.changed.emit()

        self._session.tasks.start_task(
            "Updating the queue",
            lambda _: objects.load_new_verdicts(_MAX_INCREMENTAL_OBJECT_EVENTS),
            on_loaded,
        )

    def _update_remaining_errors(self) -> None:
        """Recompute `remaining_errors` in the background, after any computation that is still running."""
        project = self._session.project
        self._is_estimate_outdated = self._estimate_task in self._session.tasks.running
        if project is None or self._is_estimate_outdated or not (project.folder / "audits").is_dir():
            return

        def on_estimated(remaining_errors: RemainingErrors | None) -> None:
            if self._session.project is project:
                self.remaining_errors = remaining_errors
                self.current_changed.emit()
            if self._is_estimate_outdated:
                self._update_remaining_errors()

        self._estimate_task = self._session.tasks.start_task(
            "Estimating", lambda _: estimate_remaining_errors(project), on_estimated
        )

    def _on_settings_changed(self) -> None:
        if (
            self.mode in _RANKED_MODES
            and self._ranked_settings
            and self._ranked_settings != self._get_label_settings()
        ):
            self._debounce_timer.start()

    def _on_tasks_changed(self) -> None:
        if self._task and self._task not in self._session.tasks.running:  # it failed or was cancelled
            self._task = None
            self.changed.emit()

    def _on_project_closing(self) -> None:
        self.set_mode("closed")
        self.queue_filter = QueueFilter()
        self.remaining_errors = None
        self._verdict_cache = None
        self._named_set = None
        self.named_sets = []
