"""The controller for the current frame's scene questions and their verdicts."""

from collections.abc import Callable, Sequence

from PySide6.QtCore import QObject, Signal

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import Task
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.app.gui.state.verdicts import format_verdict_count
from dopplerlens.core.datasets.protocol import Dataset, get_primary_radar
from dopplerlens.core.datasets.records import Scene, SceneData
from dopplerlens.core.review.scene_verdicts import accept_pending_answers, judge_answer
from dopplerlens.core.scenes.labels import SceneWindow, label_scene_windows, require_tracks
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.verdicts.scene_answers import ReviewedWindow, review_window
from dopplerlens.core.verdicts.schema import STATUS_BY_KIND, Verdict, VerdictKind


class SceneQuestionController(QObject):
    changed = Signal()

    def __init__(self, session: Session, options: Options, verdicts: VerdictStore, frames: Frames) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._verdicts = verdicts
        self._frames = frames
        self.current: ReviewedWindow | None = None
        self.unavailable_reason = ""
        self._scene: Scene | None = None
        self._windows: Sequence[SceneWindow | str] = ()  # by frame
        self._task: Task | None = None
        frames.changed.connect(self._on_frame_changed)
        frames.rows_changed.connect(self._update_current)  # also when verdicts change or an audit starts
        session.project_closing.connect(self._reset_scene)
        self._on_frame_changed()
        self._update_current()

    def submit_verdict(self, field: str, kind: VerdictKind) -> None:
        self._try_record_verdicts(lambda reviewed: [judge_answer(reviewed, field, kind)])

    def accept_remaining(self) -> None:
        self._try_record_verdicts(accept_pending_answers)

    def record_verdicts(self, verdicts: Sequence[Verdict]) -> None:
        """Save `verdicts` as one undo step, or raise `UserError`."""
        if verdicts and self._session.project:
            events = self._verdicts.record_verdicts(verdicts)
            self._session.show_message(
                f"Saved: {format_verdict_count(events)} {STATUS_BY_KIND[events[0].kind]}."
            )

    def _try_record_verdicts(self, build_verdicts: Callable[[ReviewedWindow], Sequence[Verdict]]) -> None:
        try:
            if self.current:
                self.record_verdicts(build_verdicts(self.current))
        except UserError as error:
            self._session.report_error(str(error))
            self.changed.emit()

    def _reset_scene(self) -> None:
        if self._task:
            self._task.cancelled = True
        self._scene = None
        self._windows = ()
        self._task = None

    def _on_frame_changed(self) -> None:
        scene_data = self._frames.current.labelled.scene_data if self._frames.current else None
        has_failed = not self._windows and self._task not in self._session.tasks.running
        if scene_data and self._session.project and (scene_data.scene != self._scene or has_failed):
            self._reset_scene()
            self._scene = scene_data.scene
            dataset = self._session.project.dataset
            self._task = self._session.tasks.start_task(
                "Reading tracks", lambda _: _load_windows(dataset, scene_data), self._on_windows_loaded
            )
            self._update_current()

    def _on_windows_loaded(self, windows: Sequence[SceneWindow | str]) -> None:
        self._windows = windows
        self._update_current()

    def _update_current(self) -> None:
        window = self._get_current_window()
        if isinstance(window, str):
            self.current = None
            self.unavailable_reason = window
        else:
            self.current = review_window(window, self._verdicts.get_active_verdicts(window.frame))
            self.unavailable_reason = ""
        self.changed.emit()

    def _get_current_window(self) -> SceneWindow | str:
        """Return the current frame's window, or a message that says why it is unavailable."""
        current_frame = self._frames.current
        if self._options.is_blind:
            return "Scene answers are hidden during an audit."
        if current_frame is None:
            return "Open a frame to see its scene questions."
        if not self._windows or current_frame.labelled.scene_data.scene != self._scene:
            return "Reading the tracks…"
        return self._windows[current_frame.labelled.frame.index]


def _load_windows(dataset: Dataset, scene_data: SceneData) -> Sequence[SceneWindow | str]:
    try:
        radar = get_primary_radar(dataset)
        require_tracks(dataset)
    except UserError as error:
        return [str(error)] * len(scene_data.frames)
    if radar not in scene_data.radar_records:  # only the radars that face the current camera were loaded
        (scene_data,) = dataset.drives([scene_data.scene], [radar])
    return list(label_scene_windows(scene_data, radar))
