"""Controllers for failure cases: navigation, cause annotations, and background diagnosis."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from PySide6.QtCore import QObject, QSize, QTimer, Signal
from PySide6.QtGui import QImage

from dopplerlens.app.gui.state.evaluation import EvaluationController
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.loader import FrameLocation
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import AsyncCache
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.app.rendering.case_geometry import CaseGeometry
from dopplerlens.app.rendering.case_images import CaseRenderer
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.failures.causes.annotations import Suggestion
from dopplerlens.core.failures.causes.diagnosis import CachedDiagnoser
from dopplerlens.core.failures.records import Case
from dopplerlens.core.failures.results import LabelIdIndex
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.utils.errors import UserError

if TYPE_CHECKING:
    from dopplerlens.core.failures.cases import CaseList
    from dopplerlens.core.failures.causes.annotations import CauseAnnotation

_MAX_THUMBNAILS = 400
_MAX_SUGGESTIONS = 2000
_MAX_GEOMETRIES = 6
_RESUME_DELAY_MS = 40


class _AnnotationChange(NamedTuple):
    label_id: str
    previous: CauseAnnotation | None


class FailureCaseController(QObject):
    flush_requested = Signal()  # save pending input: the case or its annotation is about to change
    current_changed = Signal()  # to another case, or back to the overview
    changed = Signal()  # also when the case list, its labels or its annotations change

    def __init__(
        self,
        session: Session,
        options: Options,
        selection: Selection,
        verdicts: VerdictStore,
        frames: Frames,
        evaluation: EvaluationController,
    ) -> None:
        super().__init__(session)
        self._session = session
        self._options = options
        self._selection = selection
        self._frames = frames
        self._evaluation = evaluation
        self.cases: CaseList | None = None
        self.current_index = -1
        self.is_open = False
        self.annotations: dict[str, CauseAnnotation] = {}  # by label id
        self._label_id_by_index: dict[int, str] = {}
        self._undo_stack: list[_AnnotationChange | None] = []  # None stands for a verdict
        self._redo_stack: list[_AnnotationChange | None] = []
        self._highlighted_ids: set[str] = set()
        evaluation.changed.connect(self._on_evaluation_changed)
        evaluation.active_changed.connect(self._on_active_changed)
        verdicts.saved.connect(lambda: self._undo_stack.append(None))
        frames.changed.connect(self._update_object_highlight)
        self.current_changed.connect(self._update_object_highlight)
        session.project_about_to_close.connect(self.close_case)

    @property
    def case(self) -> Case | None:
        return self.cases[self.current_index] if self.cases and self.is_open else None

    @property
    def is_off_case(self) -> bool:
        """Whether the frame or selection has left the open case, so a verdict would not apply to it."""
        case = self.case
        if case is None or self._frames.location is None:
            return False
        if self._selection.selected:
            return self._selection.selected.label.id != case.id
        is_case_frame = self._frames.location[:2] == (case.scene, case.frame_index)
        return not is_case_frame or (case.kind == "pixel" and not self._frames.is_label_picked)

    def get_annotation(self, index: int) -> CauseAnnotation | None:
        return self.annotations.get(self._label_id_by_index.get(index, ""))

    def get_timeline_indices(self, scene: Scene) -> tuple[Iterable[int], Iterable[int]]:
        """Return the frame indices in `scene` of all cases, and those of the open case's event."""
        if not (self.cases and (case := self.case)):
            return (), ()
        return self.cases.list_frame_indices(scene.id), case.frame_indices if case.scene == scene else ()

    def open_case(self, index: int) -> None:
        if not (self.cases and 0 <= index < len(self.cases)):
            return
        self.flush_requested.emit()
        self.current_index = index
        self.is_open = True
        self.current_changed.emit()
        case = self.cases[index]
        settings = self.cases.results.settings
        if case.kind == "pixel":
            self._options.apply_settings_override(self, settings)
            self._options.set_target(case.target)
            self._frames.seek_label(case.id)
        else:
            self._selection.clear_selection()
            self._frames.seek_frame(FrameLocation(case.scene, case.frame_index, case.camera))
        self.changed.emit()

    def step_case(self, offset: int) -> None:
        if self.is_open and self.cases and self.current_index + offset == len(self.cases):
            self._session.show_message("That is the last case.")
        self.open_case(self.current_index + offset if self.is_open else max(self.current_index, 0))

    def close_case(self) -> None:
        self.flush_requested.emit()
        self._options.restore_settings(self)
        if self._evaluation.is_active:
            self._frames.pick_label(None)  # verdict keys must not apply to a label hidden by the overview
        self.is_open = False
        self.current_changed.emit()
        self.changed.emit()

    def set_cause(self, cause: str | None) -> bool:
        """Set the open case's cause, or clear it for None. Return whether it was saved."""
        self.flush_requested.emit()
        annotation = self.get_annotation(self.current_index)
        return self._annotate_case(cause, annotation.note if annotation else "")

    def set_note(self, note: str) -> bool:
        """Set the open case's note without confirming a cause. Return whether it was saved."""
        annotation = self.get_annotation(self.current_index)
        return self._annotate_case(annotation.cause if annotation else None, note)

    def undo_change(self, undo_verdict: Callable[[], None]) -> None:
        """Undo the last cause or note, or call `undo_verdict` if a verdict is more recent."""
        self.flush_requested.emit()
        change = self._undo_stack.pop() if self._undo_stack else None
        if change is None:
            self._redo_stack.append(None)
            undo_verdict()
        else:
            self._revert_change(change, self._redo_stack, "Undid")

    def redo_change(self, redo_verdict: Callable[[], None]) -> None:
        """Restore the last undone cause or note, or call `redo_verdict` if a verdict was undone later."""
        self.flush_requested.emit()
        change = self._redo_stack.pop() if self._redo_stack else None
        if change is None:
            redo_verdict()  # its `saved` signal extends the undo stack
        else:
            self._revert_change(change, self._undo_stack, "Restored")

    def _revert_change(
        self, change: _AnnotationChange, inverse_stack: list[_AnnotationChange | None], verb: str
    ) -> None:
        """Save `change.previous`, push the inverse change on `inverse_stack`, and open its case."""
        inverse_change = _AnnotationChange(change.label_id, self.annotations.get(change.label_id))
        content = change.previous.content if change.previous else (None, "")
        if self._save_annotation(change.label_id, *content):
            inverse_stack.append(inverse_change)
            self._session.show_message(f"{verb} the last cause or note.")
            if self.is_open:
                self.open_case(next(iter(self._map_case_indices([change.label_id])), self.current_index))

    def _annotate_case(self, cause: str | None, note: str) -> bool:
        from dopplerlens.core.failures.causes.annotations import get_annotation_id

        if (case := self.case) is None:
            return False
        change = _AnnotationChange(
            self._label_id_by_index.get(self.current_index, get_annotation_id(case)),
            self.get_annotation(self.current_index),
        )
        if is_saved := self._save_annotation(change.label_id, cause, note):
            self._undo_stack.append(change)
            self._redo_stack.clear()
        return is_saved

    def _save_annotation(self, label_id: str, cause: str | None, note: str) -> bool:
        from dopplerlens.core.failures.causes.annotations import save_annotation

        project = self._session.project
        cases = self.cases
        assert project and cases is not None
        try:
            self._set_annotations(save_annotation(project, cases.results.metadata, label_id, cause, note))
        except UserError as error:
            self._session.report_error(str(error))
            return False
        finally:
            self.changed.emit()
        return True

    def _update_object_highlight(self) -> None:
        """Highlight the labels of a scene case's moving object.

        They are not selected, because verdict keys would then apply to a label instead of the scene answer.
        """
        track = self.case.mover_track if self.case else None
        if track or self._highlighted_ids:
            label_ids = (row.label.id for row in self._frames.rows)
            self._highlighted_ids = {
                label_id for label_id in label_ids if LabelId.from_string(label_id).key == track
            }
            self._selection.set_highlighted_ids(self._highlighted_ids)

    def _on_active_changed(self) -> None:
        self.close_case()
        self._undo_stack.clear()
        self._redo_stack.clear()

    def _on_evaluation_changed(self) -> None:
        analysis = self._evaluation.analysis
        project = self._session.project
        previous_cases = self.cases
        if (cases := analysis.cases if analysis else None) is previous_cases:
            return
        if cases is None or previous_cases is None or cases.rows is not previous_cases.rows:
            self.close_case()  # first, so that a note is saved on the case that it was typed for
            self.current_index = -1
        if cases is None or previous_cases is None or cases.results.ids is not previous_cases.results.ids:
            self._undo_stack.clear()
            self._redo_stack.clear()
        self.cases = cases
        if cases is not None and project:
            from dopplerlens.core.failures.causes.annotations import read_annotations

            try:
                self._set_annotations(read_annotations(project, cases.results.metadata))
            except UserError as error:
                self._set_annotations({})
                self._session.report_error(str(error))
        self.changed.emit()

    def _set_annotations(self, annotations: dict[str, CauseAnnotation]) -> None:
        self.annotations = annotations
        self._label_id_by_index = self._map_case_indices(annotations)

    def _map_case_indices(self, label_ids: Iterable[str]) -> dict[int, str]:
        from dopplerlens.core.failures.causes.annotations import match_annotations

        assert self.cases is not None
        return match_annotations(self.cases, label_ids)


class CaseDetailLoader(QObject):
    """Loads and caches the thumbnails, suggested causes and BEV geometry of cases in the background."""

    loaded = Signal()

    def __init__(self, session: Session, frames: Frames, failure_cases: FailureCaseController) -> None:
        super().__init__(session)
        self._session = session
        self._frames = frames
        self._failure_cases = failure_cases
        self.diagnoser: CachedDiagnoser | None = None
        self._renderer: CaseRenderer | None = None
        self._run_ids: LabelIdIndex | None = None  # identifies the run whose cases are cached
        self._visible_cases: Sequence[Case] = ()
        self._thumbnail_size = QSize()
        self._thumbnails = AsyncCache[QImage](session.tasks, "thumbnails", _MAX_THUMBNAILS, self.loaded.emit)
        self._suggestions = AsyncCache[Suggestion](
            session.tasks, "causes", _MAX_SUGGESTIONS, self.loaded.emit
        )
        self._geometries = AsyncCache[CaseGeometry](
            session.tasks, "geometries", _MAX_GEOMETRIES, self.loaded.emit
        )
        self._caches = (self._thumbnails, self._suggestions, self._geometries)
        self._is_paused = False
        self._resume_timer = QTimer(self, singleShot=True, interval=_RESUME_DELAY_MS)
        self._resume_timer.timeout.connect(self._try_resume)
        for slot in (self.pause_loading, self.schedule_resume):  # so the next case is painted first
            failure_cases.flush_requested.connect(slot)
        frames.changed.connect(lambda: self.schedule_resume() if self._resume_timer.isActive() else None)
        failure_cases.changed.connect(self._on_cases_changed)
        self._on_cases_changed()

    @property
    def is_idle(self) -> bool:
        return not self._is_paused and all(cache.is_idle for cache in self._caches)

    def get_thumbnail(self, case: Case) -> QImage | str | None:
        return self._thumbnails.get_result((case.id, case.task.field, self._thumbnail_size.width()))

    def get_suggestion(self, case: Case) -> Suggestion | str | None:
        return self._suggestions.get_result(case.key)

    def get_geometry(self, case: Case) -> CaseGeometry | str | None:
        return self._geometries.get_result(case.key)

    def set_visible_cases(self, cases: Sequence[Case], size: QSize) -> None:
        """Set the cases that are visible in the gallery, and the thumbnail `size` in device pixels."""
        self._visible_cases = cases
        self._thumbnail_size = size
        self._request_details()

    def pause_loading(self) -> None:
        """Start no work until `schedule_resume`, to free the CPU for scoring another slice."""
        self._is_paused = True
        self._resume_timer.stop()
        for cache in self._caches:
            cache.request_results({})

    def schedule_resume(self) -> None:
        """Resume loading once the new scores and any loading frame have been painted."""
        self._resume_timer.start()

    def stop_loading(self) -> None:
        self.pause_loading()
        for cache in self._caches:
            cache.stop_worker()

    def _on_cases_changed(self) -> None:
        cases = self._failure_cases.cases
        project = self._session.project
        if (label_ids := None if cases is None else cases.results.ids) is not self._run_ids:
            self._run_ids = label_ids
            self._visible_cases = ()
            self.diagnoser = None
            self._renderer = None
            for cache in self._caches:
                cache.clear_results()
            if cases is not None and project:
                results = cases.results
                self.diagnoser = CachedDiagnoser(project, results)
                self._renderer = CaseRenderer(project, results.settings, results.metadata.name)
        self._request_details()

    def _try_resume(self) -> None:
        if self._frames.is_ready or self._frames.error_message:
            self._is_paused = False
            self._request_details()
        else:
            self.schedule_resume()

    def _request_details(self) -> None:
        failure_cases = self._failure_cases
        renderer = self._renderer
        diagnoser = self.diagnoser
        size = self._thumbnail_size
        if self._is_paused or not (renderer and diagnoser and failure_cases.cases):
            return
        indices = range(
            failure_cases.current_index, min(failure_cases.current_index + 2, len(failure_cases.cases))
        )
        open_cases = [failure_cases.cases[index] for index in indices] if failure_cases.is_open else []
        render_thumbnail = partial(renderer.render_thumbnail, width_px=size.width(), height_px=size.height())
        self._geometries.request_results(
            {case.key: partial(renderer.load_geometry, case) for case in open_cases}
        )
        self._thumbnails.request_results(
            {
                (case.id, case.task.field, size.width()): partial(render_thumbnail, case)
                for case in self._visible_cases
            }
        )
        self._suggestions.request_results(
            {case.key: partial(diagnoser, case) for case in (*open_cases, *self._visible_cases)}
        )
