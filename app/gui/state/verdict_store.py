"""The window's access to the verdict log, with the current scene's events cached in memory."""

from collections.abc import Sequence

from PySide6.QtCore import QObject, Signal

from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import Task
from dopplerlens.core.datasets.records import SceneData
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.verdicts.application import ActiveVerdicts
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.schema import (
    Verdict,
    group_active_verdicts,
    parse_label_frame_id,
    select_audit_events,
)


class VerdictStore(QObject):
    saved = Signal()  # by this window, as one undo step
    changed = Signal()

    def __init__(self, session: Session, options: Options) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self.write_task: Task | None = None  # the latest background task that writes to the log
        self._scene_cache: SceneVerdictCache | None = None

    def set_scene_log(self, scene_log: SceneVerdictCache | None) -> None:
        if scene_log is not self._scene_cache:
            self._scene_cache = scene_log
            self._read_new_events()

    def set_write_task(self, task: Task) -> None:
        """Make `record_verdicts` raise `UserError` until `task` has finished."""
        self.write_task = task

    def record_verdicts(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Save `verdicts` as one undo step and return the stored events, or raise `UserError`."""
        assert self._session.project
        # The task holds the log's lock, and if it is an undo it could revert these verdicts.
        if self.write_task in self._session.tasks.running:
            raise UserError(
                "Nothing was saved, since another change to the verdicts is still under way. Try again."
            )
        events = self._session.project.verdicts.record(verdicts)
        self.notify_saved()
        self.refresh_events()
        return events

    def notify_saved(self) -> None:
        """Emit `saved`. Call it after an import or redo, which bypasses `record_verdicts`."""
        self.saved.emit()

    def refresh_events(self) -> None:
        self._read_new_events()
        self.changed.emit()

    def poll_log(self) -> None:
        """Refresh if another process has written to the log."""
        # A read would block the GUI thread while a long import or undo commits.
        is_writing = any(
            task.confirm_on_quit or task is self.write_task for task in self._session.tasks.running
        )
        if self._scene_cache and self._scene_cache.is_stale and not is_writing:
            self.refresh_events()

    def filter_visible_events(self, events: list[Verdict]) -> list[Verdict]:
        """Return `events` without those that a blind audit hides."""
        project = self._session.project
        return (
            select_audit_events(events, project.verdicts.reviewer)
            if self._options.is_blind and project
            else events
        )

    def get_active_verdicts(self, frame_id: str) -> ActiveVerdicts:
        """Return the verdicts in effect, by label id, for a frame of the current scene."""
        return group_active_verdicts(self._get_events(frame_id))

    def get_history(self, label_id: str) -> list[Verdict]:
        """Return the visible events of a label in the current scene, oldest first."""
        return [
            event for event in self._get_events(parse_label_frame_id(label_id)) if event.label_id == label_id
        ]

    def _get_events(self, frame_id: str) -> list[Verdict]:
        return (
            self.filter_visible_events(self._scene_cache.events_by_frame.get(frame_id, []))
            if self._scene_cache
            else []
        )

    def _read_new_events(self) -> None:
        try:
            if self._scene_cache:
                self._scene_cache.read_new_events()
        except UserError as error:  # `poll_log` retries
            self._session.report_error(str(error))


_MAX_INCREMENTAL_EVENTS = 2000  # with more new events, reloading the whole scene is faster


class SceneVerdictCache:
    """The verdict events of one scene, by frame id."""

    def __init__(self, log: VerdictLog, scene_data: SceneData) -> None:
        self._log = log
        self.events_by_frame: dict[str, list[Verdict]] = {frame.id: [] for frame in scene_data.frames}
        self._revision: tuple[int, int] | None = None
        self._event_count = 0

    @property
    def is_stale(self) -> bool:
        return self._log.get_revision() != self._revision

    def read_new_events(self) -> None:
        """Reload the frames for which any process has logged events since the last call."""
        revision = self._log.get_revision()
        event_count = self._log.count_events()
        if (revision, event_count) == (self._revision, self._event_count):
            return
        is_incremental = self._event_count and 0 < event_count - self._event_count <= _MAX_INCREMENTAL_EVENTS
        frames = (
            self._log.count_events_by_frame(after_sequence=self._event_count)
            if is_incremental
            else self.events_by_frame
        )
        reloaded_events: dict[str, list[Verdict]] = {
            frame_id: [] for frame_id in frames if frame_id in self.events_by_frame
        }
        for event in self._log.read_events(list(reloaded_events)):
            reloaded_events[parse_label_frame_id(event.label_id)].append(event)
        self.events_by_frame |= reloaded_events
        self._revision = revision
        self._event_count = event_count
