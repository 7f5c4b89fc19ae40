"""Panels for the open failure case: predictions, labels, cause and radar evidence."""

from PySide6.QtCore import QRectF, QSignalBlocker, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QGridLayout, QLabel, QLineEdit, QPushButton, QWidget

from dopplerlens.app.gui.state.evaluation import EvaluationController
from dopplerlens.app.gui.state.failure_cases import CaseDetailLoader, FailureCaseController
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.widgets import (
    ActionRegistry,
    ValueComboBox,
    create_action_button,
    create_column,
    create_icon,
    create_label,
    create_row,
    set_scored_text,
    show_text,
)
from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.case_panels import draw_case_panels
from dopplerlens.app.rendering.markers import create_small_font, draw_caption
from dopplerlens.core.evaluation.slices import get_conditions
from dopplerlens.core.failures import text
from dopplerlens.core.failures.causes.annotations import CAUSES, Suggestion
from dopplerlens.core.failures.exploring import SliceAnalysis
from dopplerlens.core.failures.records import NO_ANSWER, Case, format_value
from dopplerlens.core.questions.records import TARGET_TEXTS
from dopplerlens.core.utils.formatting import format_count
from dopplerlens.core.verdicts.pixel_verdicts import MAX_NOTE_CHARACTERS

_COLUMNS = ("label", "model", "other")
_MAX_FIELD_COUNT = 7


class CasePanel(QWidget):
    """The open case's labels and predictions, with controls for its cause and note."""

    def __init__(
        self,
        selection: Selection,
        frames: Frames,
        evaluation: EvaluationController,
        case_controller: FailureCaseController,
        detail_loader: CaseDetailLoader,
        actions: ActionRegistry,
    ) -> None:
        super().__init__()
        self._evaluation = evaluation
        self._case_controller = case_controller
        self._detail_loader = detail_loader
        self.title = create_label(role="heading")
        self.context_label = create_label(role="muted")
        self.score = create_label()
        self.units = create_label(role="muted")
        self.status = create_label()
        self.evidence = create_label(role="muted")
        self.cells: list[list[QLabel]] = [
            [create_label(wrap=False) for _ in range(4)] for _ in range(_MAX_FIELD_COUNT + 1)
        ]
        grid = QGridLayout()
        grid.setSpacing(3)
        for row_index, cells in enumerate(self.cells):
            for column_index, cell in enumerate(cells):
                cell.setProperty("role", "" if row_index and column_index else "muted")
                grid.addWidget(cell, row_index, column_index)
        self.cause = ValueComboBox("Change the cause", case_controller.set_cause)
        self.cause.set_flexible_width()
        self.cause.setPlaceholderText("No cause")
        self.note = QLineEdit(placeholderText="A note on this case", maxLength=MAX_NOTE_CHARACTERS)
        self.note.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.note.editingFinished.connect(self._save_note)
        self._unsaved_notes: dict[object, str] = {}  # notes that failed to save, by case key
        self.return_button = QPushButton(create_icon("target"), "Return to case")
        self.return_button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.return_button.clicked.connect(lambda: case_controller.step_case(0))
        self.buttons = {
            name: create_action_button(actions[name])
            for name in ("confirm", "label_wrong", "correct", "case_model")
        }
        step_buttons = [
            create_action_button(actions[name], text=False) for name in ("previous_label", "next_label")
        ]
        buttons = self.buttons
        self.setLayout(
            create_column(
                create_row(self.title, *step_buttons),
                self.context_label,
                grid,
                self.units,
                self.status,
                create_row(self.cause, buttons["confirm"]),
                self.evidence,
                self.note,
                create_row(buttons["label_wrong"], buttons["correct"], self.return_button, None),
                self.score,
                create_row(buttons["case_model"], None),
                None,
                margin=8,
            )
        )
        case_controller.changed.connect(self._refresh_widgets)
        case_controller.flush_requested.connect(self._save_note)
        for signal in (frames.location_changed, frames.changed, selection.label_changed):
            signal.connect(self._update_return_button)
        detail_loader.loaded.connect(self._show_cause)

    def confirm_cause(self) -> None:
        """Save the displayed cause and advance to the next case. A correct prediction needs no cause."""
        case = self._case_controller.case
        cause = self._get_cause()
        if self._case_controller.set_cause(cause) if cause else case and not case.is_failure:
            self._case_controller.step_case(1)

    def _get_cause(self) -> str | None:
        """Return the open case's confirmed cause, or else its suggested cause, or None."""
        case = self._case_controller.case
        annotation = self._case_controller.get_annotation(self._case_controller.current_index)
        suggestion = self._detail_loader.get_suggestion(case) if case and case.is_failure else None
        return (annotation.cause if annotation else None) or (
            suggestion.cause if isinstance(suggestion, Suggestion) else None
        )

    def _get_case_key(self) -> object:
        cases = self._case_controller.cases
        case = self._case_controller.case
        return (cases.results.run, case.id, case.task.field) if cases and case else None

    def _save_note(self) -> None:
        if (key := self._get_case_key()) and (self.note.isModified() or key in self._unsaved_notes):
            self.note.setModified(False)
            self._unsaved_notes[key] = self.note.text()
            if self._case_controller.set_note(self.note.text()):
                del self._unsaved_notes[key]
        with QSignalBlocker(self.note):
            self.note.clearFocus()  # otherwise it captures the navigation and verdict shortcuts

    def _refresh_widgets(self) -> None:
        case_controller = self._case_controller
        analysis = self._evaluation.analysis
        if not (analysis and (case := case_controller.case)):
            return
        self.title.setText(f"Case {case_controller.current_index + 1:,} of {len(analysis.cases):,}")
        size_text = (
            f"{format_count(case.question_count, 'question')} in "
            f"{format_count(len(case.frame_indices), 'frame')}"
        )
        range_text = "" if case.range_m is None else f"; {case.range_m:.0f} m away"
        conditions = ", ".join(get_conditions(case.scene))
        largest_error_text = f" Largest error of {size_text}." * (case.question_count > 1)
        self.context_label.setText(
            f"{text.format_scene_name(case.scene)}: {conditions}{range_text}.{largest_error_text}"
        )
        self._show_fields(analysis, case)
        self.units.setText(
            f"m/s {TARGET_TEXTS[case.target]}, + receding"
            if case.pixel or case.kind == "scene"
            else "Speeds in m/s"
        )
        self.score.setText(text.summarize_score(analysis.results, analysis.detail.score))
        self.buttons["case_model"].setVisible(analysis.model is not None)
        if not self.note.isModified():
            annotation = case_controller.get_annotation(case_controller.current_index)
            self.note.setText(
                self._unsaved_notes.get(self._get_case_key(), annotation.note if annotation else "")
            )
            self.note.setCursorPosition(0)
        self._update_return_button()
        self._show_cause()

    def _update_return_button(self) -> None:
        """Replace the label buttons with the return button after the user navigates off the case.

        Otherwise they would act on a different label or frame.
        """
        has_left_case = self._case_controller.is_off_case
        for name in ("label_wrong", "correct"):
            self.buttons[name].setVisible(not has_left_case)
        self.return_button.setVisible(has_left_case)

    def _show_fields(self, analysis: SliceAnalysis, case: Case) -> None:
        tasks = {
            task.field: task for task in analysis.results.tasks if task.field in case.truth | case.predicted
        }
        is_compared = analysis.results.other_metadata is not None
        rows: list[list[tuple[str, bool | None]]] = [[(name, None) for name in ("", *_COLUMNS)]]
        for field, task in tasks.items():
            answers = [
                (format_value(prediction.get(field, NO_ANSWER)), case.is_wrong(field, prediction))
                for prediction in (case.predicted, case.other_predicted)
            ]
            rows.append([(task.title, None), (format_value(case.truth.get(field)), None), *answers])
        for row_index, cells in enumerate(self.cells):
            for column_index, cell in enumerate(cells):
                cell.setVisible(row_index < len(rows) and (column_index < 3 or is_compared))
                cell.setWordWrap(is_compared)
                cell.setFont(create_small_font() if is_compared else self.font())  # to fit four columns
                if row_index < len(rows):
                    set_scored_text(cell, *rows[row_index][column_index])

    def _show_cause(self) -> None:
        if (case := self._case_controller.case) is None:
            return
        suggestion = self._detail_loader.get_suggestion(case)
        annotation = self._case_controller.get_annotation(self._case_controller.current_index)
        confirmed = annotation if annotation and annotation.cause else None
        options: dict[str, object] = {title: cause for cause, title in CAUSES.items()}
        self.cause.set_options(
            options | ({"(Clear cause)": None} if confirmed else {}), self._get_cause() or ""
        )
        if confirmed:
            status = f"Cause, by {confirmed.reviewer}"
            colour = colours.ACCENT
        elif not case.is_failure:
            status = "Correct prediction"
            colour = colours.BOX
        else:
            status = "Suggested cause" if suggestion else "Diagnosing…"
            colour = colours.WARNING
        self.status.setText(status)
        self.status.setStyleSheet(f"font-weight: 600; color: {colour}")
        lines = (
            [f"• {line}" for line in suggestion.evidence]
            if isinstance(suggestion, Suggestion)
            else [suggestion or ""]
        )
        if (
            confirmed
            and case.is_failure
            and isinstance(suggestion, Suggestion)
            and suggestion.cause != confirmed.cause
        ):
            lines.insert(0, f"Suggested: {CAUSES[suggestion.cause].lower()}")
        show_text(self.evidence, "\n".join(lines))


class CaseGeometryView(QWidget):
    """Three plots of the open case: raw returns, proposal associations and ground truth."""

    def __init__(self, case_controller: FailureCaseController, detail_loader: CaseDetailLoader) -> None:
        super().__init__()
        self._case_controller = case_controller
        self._detail_loader = detail_loader
        self.setMinimumSize(360, 120)
        case_controller.changed.connect(self.update)
        detail_loader.loaded.connect(self._on_detail_loaded)
        self._painted_geometry: object = None

    def _on_detail_loaded(self) -> None:
        """Repaint only if the geometry changed: painting is slow, and most results are thumbnails."""
        if (case := self._case_controller.case) and self._detail_loader.get_geometry(
            case
        ) is not self._painted_geometry:
            self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        case = self._case_controller.case
        area = QRectF(self.rect())
        self._painted_geometry = geometry = (
            self._detail_loader.get_geometry(case) if case else "Open a case under Evaluate."
        )
        with QPainter(self) as painter:
            painter.fillRect(area, QColor(colours.PANEL))  # visible in the gaps between the plots
            if isinstance(geometry, str):
                draw_caption(painter, area, Qt.AlignmentFlag.AlignCenter, geometry, colours.MUTED)
            elif geometry is not None:
                draw_case_panels(painter, area.adjusted(2, 0, -2, 0), geometry)
