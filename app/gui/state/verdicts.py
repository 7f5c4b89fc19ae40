"""The controller that records, undoes and redoes verdicts. A verdict is shown only after it is on disk."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import structs
from PySide6.QtCore import QObject, Signal

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.loader import FrameLocation
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.core.labels.records import Label
from dopplerlens.core.project import Project
from dopplerlens.core.review.object_verdicts import (
    NO_TRACK_MESSAGE,
    SCOPES,
    Scope,
    find_object_labels,
    has_track,
    propagate_verdict,
)
from dopplerlens.core.scenes.labels import is_scene_id
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.formatting import format_count
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.verdicts.pixel_verdicts import accept_current_values, judge
from dopplerlens.core.verdicts.schema import (
    STATUS_BY_KIND,
    ReviewedLabel,
    Verdict,
    VerdictKind,
    parse_group_event_id,
)


class _ReversalSummary(NamedTuple):
    first_label_id: str
    description: str


class VerdictController(QObject):
    recorded = Signal()
    scope_changed = Signal()
    reversed = Signal(str)  # after an undo or a redo, with the id of its first label

    def __init__(
        self, session: Session, options: Options, selection: Selection, verdicts: VerdictStore, frames: Frames
    ) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._selection = selection
        self._verdicts = verdicts
        self._frames = frames
        self.scope: Scope = "label"
        self._undo_location: FrameLocation | None = None
        # A wider scope lasts for one verdict, so that it cannot apply to a later one by accident.
        selection.label_changed.connect(lambda: self.set_scope("label"))

    def set_scope(self, scope: Scope) -> None:
        current_frame = self._frames.current
        selected = self._selection.selected
        scope = scope if current_frame and selected and not self._options.is_blind else "label"
        if (
            current_frame
            and selected
            and scope == "track"
            and not has_track(current_frame.labelled, selected.automatic)
        ):
            scope = "label"
            self._session.show_message(f"{NO_TRACK_MESSAGE} The next verdict applies to it alone.")
        if scope != self.scope:
            self.scope = scope
            scope_labels = (
                find_object_labels(current_frame.labelled, selected.automatic)
                if current_frame and selected and scope != "label"
                else []
            )
            self._selection.set_highlighted_ids({label.id for label in scope_labels})
            if scope != "label":
                track_suffix = ", and its track's labels in every other frame" * (scope == "track")
                self._session.show_message(
                    f"The next verdict applies to {format_count(max(len(scope_labels), 1), 'label')} "
                    f"here{track_suffix}."
                )
        self.scope_changed.emit()

    def advance_scope(self) -> None:
        """Cycle to the next verdict scope in `SCOPES`."""
        self.set_scope(SCOPES[(SCOPES.index(self.scope) + 1) % len(SCOPES)])

    def get_selected_label(self) -> ReviewedLabel | None:
        """Return the selected label, or None if there is none or no view has painted it yet."""
        if self._selection.selected is None:
            self._session.show_message("Select a label first: click a marker or a row.")
        # Key presses queued during a stall must not record verdicts on labels that were never painted.
        return self._selection.selected if self._selection.is_painted else None

    def submit_verdict(self, kind: VerdictKind, reason: str = "") -> None:
        """Record a verdict of `kind` on the selected label."""
        try:
            if selected := self.get_selected_label():
                verdict = (
                    accept_current_values(selected)
                    if kind == "accept"
                    else judge(selected.automatic, kind, reason=reason)
                )
                self.create_recorder(selected.automatic)(verdict)
        except UserError as error:
            self._session.report_error(str(error))

    def create_recorder(self, automatic_label: Label) -> Callable[[Verdict], None]:
        """Return a callback that saves a verdict on `automatic_label`, or raises `UserError`.

        The callback is bound to the current frame and scope.
        """
        project = self._session.project
        current_frame = self._frames.current
        scope = self.scope
        assert project and current_frame

        def record_verdict(verdict: Verdict) -> None:
            verdict = structs.replace(verdict, audit=self._options.is_blind)
            verdicts = propagate_verdict(
                project,
                current_frame.labelled,
                current_frame.request.settings,
                automatic_label,
                verdict,
                scope,
            )
            events = self._verdicts.record_verdicts(verdicts)
            self.set_scope("label")
            self._selection.select_label(verdict.label_id)
            self._session.show_message(
                f"Saved: {format_verdict_count(events)} {STATUS_BY_KIND[verdict.kind]}."
            )
            self.recorded.emit()

        return record_verdict

    def undo_verdict(self) -> None:
        self._start_reversal(is_undo=True)

    def redo_verdict(self) -> None:
        self._start_reversal(is_undo=False)

    def _start_reversal(self, *, is_undo: bool) -> None:
        """Undo or redo in a background task, since the last step may be an entire import."""
        project = self._session.project
        previous_task = self._verdicts.write_task
        is_blind = self._options.is_blind
        if project is None:
            return
        # A running import may still fail or be cancelled.
        if previous_task and previous_task.confirm_on_quit and previous_task in self._session.tasks.running:
            self._session.report_error(
                "Nothing was changed, since an import or merge is still under way. Try again."
            )
            return

        def apply_reversal(progress: Progress) -> None:
            if previous_task:
                previous_task.thread.join()
            progress(stage, 0)  # the last cancellation point; the result is always reported after it
            events = (project.verdicts.undo_batch if is_undo else project.verdicts.redo_batch)(
                audit_only=is_blind
            )
            summary = _summarize_reversal(events) if events else None
            self._session.tasks.enqueue_call(partial(self._on_reversal_finished, project, is_undo, summary))

        self._undo_location = self._frames.location
        stage = "Undoing" if is_undo else "Redoing"
        self._verdicts.set_write_task(self._session.tasks.start_task(stage, apply_reversal, lambda _: None))

    def _on_reversal_finished(
        self, project: Project, is_undo: bool, summary: _ReversalSummary | None
    ) -> None:
        if summary is None:
            self._session.show_message(f"Nothing to {'undo' if is_undo else 'redo'}.")
            return
        self._session.show_message(f"{'Undid' if is_undo else 'Restored'} {summary.description}.")
        if self._session.project is not project:
            return
        if not is_undo:
            self._verdicts.notify_saved()
        self._verdicts.refresh_events()
        if self._frames.location == self._undo_location:  # the user has not navigated since
            try:
                if is_scene_id(summary.first_label_id):
                    self._frames.seek_frame(self._frames.get_label_location(summary.first_label_id))
                else:
                    self._frames.seek_label(summary.first_label_id)
            except UserError as error:
                self._session.report_error(str(error))
            self._undo_location = self._frames.location
            self.reversed.emit(summary.first_label_id)


def _summarize_reversal(events: Sequence[Verdict]) -> _ReversalSummary:
    if regrouped_label_id := parse_group_event_id(events[0].label_id):
        return _ReversalSummary(regrouped_label_id, "the split or merge")
    return _ReversalSummary(events[0].label_id, f"the verdict on {format_verdict_count(events)}")


def format_verdict_count(events: Sequence[Verdict]) -> str:
    noun = "scene answer" if all(is_scene_id(event.label_id) for event in events) else "label"
    return format_count(len(events), noun)
