"""Panels for scene questions: labels with their verdicts, and a radar model's predictions."""

from functools import partial

from PySide6.QtCore import QSize, Qt
from PySide6.QtWidgets import QGridLayout, QLabel, QPushButton, QSizePolicy, QToolButton, QWidget

from dopplerlens.app.gui.dialogs.corrections import AnswerDialog, format_answer_value
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.scene_predictions import ScenePredictionCache
from dopplerlens.app.gui.state.scene_questions import SceneQuestionController
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.app.gui.widgets import (
    create_column,
    create_icon,
    create_label,
    format_tooltip,
    set_scored_text,
    show_text,
    wrap_layout,
)
from dopplerlens.app.label_text import STATUS_SYMBOLS
from dopplerlens.core.evaluation.model_proposals import list_model_caveats
from dopplerlens.core.questions.records import format_speed
from dopplerlens.core.review.scene_verdicts import list_pending_fields
from dopplerlens.core.scenes.labels import SceneWindow
from dopplerlens.core.scenes.ontology import (
    CLASSES,
    FIELD_TITLES,
    FIELDS,
    VELOCITY,
    AnswerValue,
    format_scene_answer,
    format_scene_question,
)
from dopplerlens.core.scenes.predictions import DIRECT, LANGUAGE
from dopplerlens.core.utils.formatting import UNKNOWN
from dopplerlens.core.verdicts.scene_answers import ReviewedAnswer
from dopplerlens.core.verdicts.schema import STATUS_BY_KIND, Verdict, VerdictKind

_ICONS: dict[VerdictKind, str] = {
    "accept": "check",
    "reject": "close",
    "correct": "pencil-outline",
    "unsure": "help",
}
_STATUS_HINTS = {
    "stale": "the answer has changed. Review it again",
    "conflict": "reviewers disagree. Your verdict resolves it",
}
_DESCRIPTION = (
    "From tracks over ten sweeps. Motion and velocity are relative to the ego vehicle, "
    "so a parked car can be a mover."
)

LABEL = "label"
MATCH_SYMBOL = "✓"
MISMATCH_SYMBOL = "✕"
_COLUMNS = (LABEL, LANGUAGE, DIRECT)
# Four columns must fit beside the inspector's scroll bar. Tooltips show the full class names.
_ABBREVIATIONS = {"approaching": "closing", "large_vehicle": "large", "pedestrian": "person"}


class ScenePanel(QWidget):
    """The frame's scene answers, each with its verdict buttons."""

    def __init__(self, session: Session, options: Options, verdicts: VerdictStore, frames: Frames) -> None:
        super().__init__()
        self.questions = SceneQuestionController(session, options, verdicts, frames)
        self.message = create_label(role="muted")
        self.nearest = create_label()
        self.values: dict[str, QLabel] = {}
        self.verdicts: dict[str, QLabel] = {}
        self.buttons: dict[tuple[str, VerdictKind], QToolButton] = {}
        self.accept_all = QPushButton(create_icon("check-all"), "Accept all")
        self.accept_all.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.accept_all.setToolTip("Accept every answer here that has no verdict yet")
        self.accept_all.clicked.connect(self.questions.accept_remaining)
        grid = QGridLayout()
        grid.setSpacing(3)
        grid.setColumnStretch(1, 1)
        for row_index, field in enumerate(FIELDS):
            self._add_field(grid, 2 * row_index, field)
        self._answers = wrap_layout(
            create_column(self.nearest, grid, self.accept_all, create_label(_DESCRIPTION, "muted"))
        )
        self.setLayout(create_column(self.message, self._answers, None, margin=8))
        self._is_in_view = False
        self.questions.changed.connect(lambda: self._refresh_widgets() if self._is_in_view else None)
        self._refresh_widgets()

    def set_in_view(self, is_in_view: bool) -> None:
        """Refresh only while the panel is in view, which keeps frame steps fast."""
        self._is_in_view = is_in_view
        self._refresh_widgets()

    def open_correction_dialog(self, field: str) -> None:
        if reviewed := self.questions.current:
            AnswerDialog(self.window(), reviewed, field, self.questions.record_verdicts).open()

    def _add_field(self, grid: QGridLayout, row_index: int, field: str) -> None:
        title = create_label(f"{FIELD_TITLES[field]} ", "muted", wrap=False)
        title.setToolTip(format_tooltip(format_scene_question(field)))
        self.values[field] = create_label(role="figure")
        self.verdicts[field] = create_label(role="warning")
        grid.addWidget(title, row_index, 0)
        grid.addWidget(self.values[field], row_index, 1)
        grid.addWidget(self.verdicts[field], row_index + 1, 1, 1, 1 + len(_ICONS))
        for column_index, (kind, icon_name) in enumerate(_ICONS.items(), 2):
            button = self.buttons[field, kind] = QToolButton()
            button.setCheckable(True)
            button.setIcon(create_icon(icon_name))
            button.setIconSize(QSize(14, 14))
            button.setFixedSize(22, 22)
            button.setStyleSheet("padding: 0")
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            button.setToolTip(f"{FIELD_TITLES[field]}: {kind}")
            button.setAccessibleName(button.toolTip())
            button.clicked.connect(partial(self._on_verdict_clicked, field, kind))
            grid.addWidget(button, row_index, column_index)

    def _on_verdict_clicked(self, field: str, kind: VerdictKind) -> None:
        self._refresh_widgets()  # a button stays checked only after its verdict is saved
        if kind == "correct":
            self.open_correction_dialog(field)
        else:
            self.questions.submit_verdict(field, kind)

    def _refresh_widgets(self) -> None:
        reviewed = self.questions.current
        show_text(self.message, self.questions.unavailable_reason)
        self._answers.setVisible(reviewed is not None)
        if reviewed is None:
            return
        self.nearest.setText(_format_nearest_mover(reviewed.window))
        self.accept_all.setEnabled(bool(list_pending_fields(reviewed)))
        for field, answer in reviewed.answers.items():
            value_text = format_answer_value(field, answer.value)
            self.values[field].setText(
                f"{value_text}  {STATUS_SYMBOLS.get(answer.exclusion_reason or '', '')}".strip()
            )
            self.values[field].setToolTip(
                format_tooltip("\n".join(map(_format_reviewer_verdict, answer.active_verdicts)))
            )
            show_text(self.verdicts[field], _format_verdict_status(answer))
            for kind in _ICONS:
                is_recorded = bool(answer.active_verdicts) and answer.status == STATUS_BY_KIND[kind]
                self.buttons[field, kind].setChecked(is_recorded)


def _format_nearest_mover(window: SceneWindow) -> str:
    text = "No track moves within the region."
    mover = window.nearest
    if mover:
        side = f"{abs(mover.y_m):.1f} m {'left' if mover.y_m > 0 else 'right'}"
        text = f"Nearest mover: box {mover.track[:6]}, {mover.x_m:.1f} m ahead and {side}."
    return text + f" Tracks with no velocity: {window.unmeasured}." * bool(window.unmeasured)


def _format_verdict_status(answer: ReviewedAnswer) -> str:
    """Return the status line, or "" if the checked button suffices, so that rows do not shift."""
    original_text = f"was {format_answer_value(answer.field, answer.automatic)}"
    if answer.derived_from:
        return f"follows {FIELD_TITLES[answer.derived_from].lower()}; {original_text}"
    detail = original_text if answer.status == "corrected" else _STATUS_HINTS.get(answer.status)
    return f"{STATUS_SYMBOLS[answer.status]} {answer.status}; {detail}" if detail else ""


def _format_reviewer_verdict(verdict: Verdict) -> str:
    value = "" if verdict.answer is None else f" {verdict.answer}"
    return f"{verdict.reviewer}: {STATUS_BY_KIND[verdict.kind]}{value}" + f" “{verdict.note}”" * bool(
        verdict.note
    )


class ScenePredictionPanel(QWidget):
    """A radar model's language-path and direct-path predictions beside the scene labels."""

    def __init__(
        self,
        options: Options,
        frames: Frames,
        predictions: ScenePredictionCache,
        questions: SceneQuestionController,
    ) -> None:
        super().__init__()
        self._options = options
        self._frames = frames
        self._predictions = predictions
        self._questions = questions
        self.velocity_error = create_label(wrap=False)
        self.notes = create_label(role="muted")
        self.warning = create_label(role="warning")
        self.cells: dict[tuple[str, str], QLabel] = {}
        grid = QGridLayout()
        grid.setSpacing(3)
        grid.setContentsMargins(0, 0, 0, 0)
        for column_index, path in enumerate(_COLUMNS, 1):
            grid.addWidget(_ignore_width_hint(create_label(path, "muted", wrap=False)), 0, column_index)
            grid.setColumnStretch(column_index, 4 if path == LABEL else 5)
        for row_index, field in enumerate(FIELDS, 1):
            title = create_label(f"{FIELD_TITLES[field]} ", "muted", wrap=False)
            title.setToolTip(format_tooltip(format_scene_question(field)))
            grid.addWidget(title, row_index, 0)
            for column_index, path in enumerate(_COLUMNS, 1):
                self.cells[field, path] = _ignore_width_hint(create_label(wrap=False))
                grid.addWidget(self.cells[field, path], row_index, column_index)
        grid.addWidget(_ignore_width_hint(self.velocity_error), len(FIELDS) + 1, 0, 1, 4)
        self.setLayout(
            create_column(create_label("Scene answers", "heading"), grid, self.notes, self.warning)
        )
        for signal in (predictions.changed, questions.changed, options.changed):
            signal.connect(self._refresh_widgets)
        self.hide()

    def _refresh_widgets(self) -> None:
        predictions = self._predictions
        current_frame = self._frames.current
        reviewed = self._questions.current
        self.setVisible(predictions.is_available and not self._options.is_blind)
        if self.isHidden():
            return
        prediction = predictions.current_prediction
        language_answers = predictions.language_answers
        labels = reviewed.answers if reviewed else {}
        truths = {field: answer.value for field, answer in labels.items() if not answer.exclusion_reason}
        direct_answers = prediction.prediction.answers[DIRECT] if prediction else {}
        for field in FIELDS:
            self._show_label(field, labels.get(field))
            self._show_answer(field, DIRECT, direct_answers.get(field), truths.get(field))
            self._show_answer(
                field,
                LANGUAGE,
                None if isinstance(language_answers, str) else language_answers.get(field),
                truths.get(field),
            )
        self.velocity_error.setText(
            _format_velocity_error(direct_answers.get(VELOCITY), truths.get(VELOCITY))
        )
        # Always show a status line, so that the widgets below do not shift between frames.
        status = f"{MATCH_SYMBOL} matches the label, {MISMATCH_SYMBOL} differs"
        if not prediction or isinstance(language_answers, str):
            status = (
                str(language_answers)
                if prediction
                else predictions.error_message or "Running the radar model…"
            )
        self.notes.setText("\n".join([status, *self._list_label_notes()]))
        if current_frame:
            sweep_count = (
                None
                if isinstance(current_frame.radar_window, str)
                else len(current_frame.radar_window.sweeps)
            )
            show_text(
                self.warning,
                " ".join(
                    list_model_caveats(predictions.card, current_frame.labelled.scene_data.scene, sweep_count)
                ),
            )

    def _list_label_notes(self) -> list[str]:
        if (reviewed := self._questions.current) is None:
            return [f"No label. {self._questions.unavailable_reason}"]
        return [
            f"{FIELD_TITLES[field]} is not marked: its label is {answer.exclusion_reason}."
            for field, answer in reviewed.answers.items()
            if answer.exclusion_reason
        ]

    def _show_label(self, field: str, answer: ReviewedAnswer | None) -> None:
        cell = self.cells[field, LABEL]
        if answer is None or answer.exclusion_reason:
            _set_cell_text(cell, UNKNOWN, None, "")
        else:
            text = _format_short_value(field, answer.value) + "*" * (answer.status == "corrected")
            _set_cell_text(cell, text, None, f"{format_answer_value(field, answer.value)} ({answer.status})")

    def _show_answer(
        self, field: str, path: str, predicted: AnswerValue | None, truth: AnswerValue | None
    ) -> None:
        is_wrong = None
        if predicted is not None and truth is not None and field in CLASSES:
            is_wrong = format_scene_answer(field, predicted) != format_scene_answer(field, truth)
        tooltip_text = "" if predicted is None else format_answer_value(field, predicted)
        if (field, path) == (VELOCITY, LANGUAGE):
            tooltip_text = "The language path answers from closed sets, so it gives no velocity."
        _set_cell_text(self.cells[field, path], _format_short_value(field, predicted), is_wrong, tooltip_text)


def _ignore_width_hint(label: QLabel) -> QLabel:
    """Return `label` with its width hint ignored, so that long text cannot resize the layout."""
    label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
    return label


def _set_cell_text(cell: QLabel, text: str, is_wrong: bool | None, tooltip_text: str) -> None:
    set_scored_text(cell, text, is_wrong)
    cell.setToolTip(tooltip_text)


def _format_short_value(field: str, value: AnswerValue | None) -> str:
    if value is None:
        return UNKNOWN
    if isinstance(value, str):
        return _ABBREVIATIONS.get(value, value)
    return format_speed(value) if field == VELOCITY else str(value)


def _format_velocity_error(predicted: AnswerValue | None, truth: AnswerValue | None) -> str:
    if isinstance(predicted, int | float) and isinstance(truth, int | float):
        return f"Velocity error: {format_speed(abs(predicted - truth), signed=False)} m/s"
    return "Velocity error: " + ("no mover" if isinstance(truth, str) else UNKNOWN)
