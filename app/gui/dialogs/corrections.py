"""Dialogs that correct a pixel label, an object or a scene answer."""

from collections.abc import Callable, Sequence

from PySide6.QtCore import QPoint
from PySide6.QtWidgets import QComboBox, QLineEdit, QWidget

from dopplerlens.app.gui.dialogs.base import FormDialog
from dopplerlens.app.gui.widgets import create_label
from dopplerlens.app.label_text import format_label_name, format_label_values
from dopplerlens.core.labels.records import Label
from dopplerlens.core.questions.records import format_speed
from dopplerlens.core.review.object_decisions import ObjectDecision
from dopplerlens.core.review.scene_verdicts import judge_answer
from dopplerlens.core.scenes.ontology import (
    CLASSES,
    COUNT,
    FIELD_TITLES,
    VELOCITY,
    AnswerValue,
    format_scene_question,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.verdicts.pixel_verdicts import MAX_NOTE_CHARACTERS, judge, parse_user_speed
from dopplerlens.core.verdicts.scene_answers import ReviewedWindow, parse_scene_answer
from dopplerlens.core.verdicts.schema import Verdict, get_judged_speed, is_relative_only

_NO_POSES_MESSAGE = "This scene has no ego poses, so enter the speed relative to the ego vehicle."

_PLACEHOLDERS = {COUNT: "The exact number, such as 4", VELOCITY: "-4.2, 15 km/h approaching, or none"}


class CorrectionDialog(FormDialog):
    def __init__(self, parent: QWidget, automatic: Label, record: Callable[[Verdict], object]) -> None:
        title = "Add label" if automatic.source == "manual" else f"Correct {format_label_name(automatic)}"
        super().__init__(parent, title, "Save", lambda: record(self._build_verdict()))
        self._automatic = automatic
        is_ego = automatic.source == "ego"
        self.speed = QLineEdit(
            placeholderText="8.5, or 30 km/h" if is_ego else "-4.2, or 15 km/h approaching"
        )
        self.motion = QComboBox(self)
        self.note = QLineEdit(maxLength=MAX_NOTE_CHARACTERS)
        is_relative = is_relative_only(automatic)
        self.motion.addItems(["unknown" if is_relative else "derived from speed", "moving", "stationary"])
        self.interpretation_label = create_label(role="muted")
        if automatic.source != "manual":
            self.form.addRow("Auto-label", create_label(format_label_values(automatic)))
        if is_relative:
            self.form.addRow(create_label(_NO_POSES_MESSAGE, "muted"))
        radial_title = "Radial m/s, relative" if is_relative else "Radial m/s over ground"
        self.form.addRow("Ego speed, m/s" if is_ego else radial_title, self.speed)
        self.form.addRow("", self.interpretation_label)
        self.form.addRow("Motion", self.motion)
        self.form.setRowVisible(self.motion, not is_ego)
        self.form.addRow("Note", self.note)
        self.speed.textChanged.connect(self._show_interpretation)
        self.motion.currentIndexChanged.connect(self._show_interpretation)
        self.speed.setFocus()
        self.adjustSize()  # then move to the corner, so that the dialog does not cover the label
        self.move(parent.geometry().bottomRight() - self.rect().bottomRight() - QPoint(16, 64))

    def _build_verdict(self) -> Verdict:
        speed_mps, motion = _parse_correction(self.speed, self.motion)
        return judge(self._automatic, "correct", speed_mps=speed_mps, motion=motion, note=self.note.text())

    def _show_interpretation(self) -> None:
        """Show the parsed speed in both units, to expose a sign or unit error before it is saved."""
        try:
            verdict = self._build_verdict()
        except UserError:
            self.interpretation_label.clear()
            return
        speed_mps = verdict.speed_mps or 0
        automatic_mps = get_judged_speed(self._automatic) or 0
        parts = [f"{format_speed(verdict.speed_mps)} m/s, or {abs(speed_mps) * 3.6:.0f} km/h", verdict.motion]
        if self._automatic.source != "ego" and speed_mps:
            parts.append("receding" if speed_mps > 0 else "approaching")
        if speed_mps * automatic_mps < -1:
            parts.append("opposite sign to the auto-label")
        self.interpretation_label.setText(", ".join(filter(None, parts)))


class ObjectCorrectionDialog(FormDialog):
    def __init__(
        self, parent: QWidget, object_title: str, submit: Callable[[ObjectDecision], object]
    ) -> None:
        super().__init__(parent, f"Correct {object_title}", "Save", lambda: submit(self._build_decision()))
        self.speed = QLineEdit(placeholderText="-4.2, for a time range of at most 1 s")
        self.motion = QComboBox()
        self.motion.addItems(["derived from speed", "moving", "stationary"])
        self.note = QLineEdit(maxLength=MAX_NOTE_CHARACTERS)
        self.form.addRow("Radial m/s over ground", self.speed)
        self.form.addRow("Motion", self.motion)
        self.form.addRow("Note", self.note)
        self.speed.setFocus()

    def _build_decision(self) -> ObjectDecision:
        radial_mps, motion = _parse_correction(self.speed, self.motion)
        if radial_mps is None and motion is None:
            raise UserError("A correction needs a speed or a motion class.")
        return ObjectDecision("correct", radial_mps=radial_mps, motion=motion, note=self.note.text())


def _parse_correction(speed_field: QLineEdit, motion_combo: QComboBox) -> tuple[float | None, str | None]:
    """Return the entered speed in m/s and motion class, each None if it was left at its default."""
    speed_mps = parse_user_speed(speed_field.text()) if speed_field.text().strip() else None
    return speed_mps, motion_combo.currentText() if motion_combo.currentIndex() else None


def format_answer_value(field: str, value: AnswerValue | None) -> str:
    if field == VELOCITY and isinstance(value, int | float):
        return f"{format_speed(value)} m/s"
    return "unknown" if value is None else str(value).replace("_", " ")


class AnswerDialog(FormDialog):
    def __init__(
        self,
        parent: QWidget,
        reviewed: ReviewedWindow,
        field: str,
        record: Callable[[Sequence[Verdict]], object],
    ) -> None:
        def save_correction() -> None:
            text = self.answer.text() if isinstance(self.answer, QLineEdit) else self.answer.currentText()
            record(
                [judge_answer(reviewed, field, "correct", parse_scene_answer(field, text), self.note.text())]
            )

        super().__init__(parent, f"Correct: {FIELD_TITLES[field]}", "Save", save_correction)
        current_answer = reviewed.answers[field]
        self.answer: QLineEdit | QComboBox
        if field in _PLACEHOLDERS:
            self.answer = QLineEdit(placeholderText=_PLACEHOLDERS[field])
        else:
            self.answer = QComboBox()
            self.answer.addItems([format_answer_value(field, name) for name in CLASSES[field]])
            self.answer.setCurrentText(format_answer_value(field, current_answer.value))
        self.note = QLineEdit(maxLength=MAX_NOTE_CHARACTERS)
        self.form.addRow(create_label(format_scene_question(field).partition(" Answer with")[0], "muted"))
        self.form.addRow("Auto-label", create_label(format_answer_value(field, current_answer.automatic)))
        self.form.addRow("Correct answer", self.answer)
        self.form.addRow("Note", self.note)
        self.answer.setFocus()
