"""The inspector: answers at the query pixel, the selected label's details, and frame diagnostics."""

from math import isnan

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QGridLayout, QLabel, QLineEdit, QSizePolicy, QWidget

from dopplerlens.app.gui.panels.proposal_panel import SelectedProposalPanel
from dopplerlens.app.gui.panels.scene_panel import ScenePredictionPanel
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.inference import FollowUpController, InferenceController
from dopplerlens.app.gui.state.opening import State
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.pinned_object import PinnedObjectController
from dopplerlens.app.gui.state.proposals import ProposalController
from dopplerlens.app.gui.state.review_queue import ReviewQueueController
from dopplerlens.app.gui.state.scene_questions import SceneQuestionController
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.app.gui.state.verdicts import VerdictController
from dopplerlens.app.gui.widgets import (
    ActionRegistry,
    ValueComboBox,
    create_action_button,
    create_column,
    create_label,
    create_row,
    set_text_colour,
    show_text,
    wrap_layout,
)
from dopplerlens.app.label_text import (
    format_answer_speed,
    format_filter_result,
    format_label_name,
    format_label_values,
    format_pairs,
    format_status,
    format_uncertainty,
    format_verdict,
)
from dopplerlens.app.rendering.colours import SOURCE_COLOURS
from dopplerlens.core.questions.prompts import build_question_pairs
from dopplerlens.core.questions.radar_answers import RADAR
from dopplerlens.core.questions.records import TARGET_TEXTS, format_speed
from dopplerlens.core.review.object_verdicts import SCOPES
from dopplerlens.core.utils.formatting import UNKNOWN

_ANSWER_SOURCES = ("model", "radar", "box")

_EMPTY_HINT = "Click an object to get its velocity and to follow it."
_ABSENT_HINT = "It is not in this frame. Click its curve in the timeline, or press Esc to unpin it."
_EGO_SPEED_TOLERANCE_MPS = 1.0

_VERDICTS = ("accept", "reject", "correct", "unsure")
_SCOPES = dict(zip(("this label", "its object", "its track"), SCOPES, strict=True))
_EXPLANATIONS = {
    "stale": "The pixel or velocity has changed since this verdict. Review the label again.",
    "conflict": "Reviewers disagree. Your verdict resolves the conflict.",
}


class AnswersPanel(QWidget):
    """The model's, radar's and box's answers at the query pixel, or else for the pinned object."""

    def __init__(
        self,
        options: Options,
        pinned: PinnedObjectController,
        inference: InferenceController,
        evidence_action: QAction,
        restart_action: QAction,
    ) -> None:
        super().__init__()
        self._options = options
        self._pinned = pinned
        self._inference = inference
        self._evidence_action = evidence_action
        self.title = create_label(role="heading")
        self.hint = create_label(role="muted")
        self.warning = create_label(role="warning")
        self.notes = create_label(role="muted")
        self.uncertainty_label = create_label()
        self._evidence_button = create_action_button(evidence_action)
        self._restart_button = create_action_button(restart_action)
        self.cells: dict[str, list[QLabel]] = {}
        grid = QGridLayout()
        grid.setContentsMargins(0, 0, 0, 0)
        for row_index, source in enumerate(("", *_ANSWER_SOURCES)):
            texts = (source, "", "", "", "") if source else ("", "motion", "radial", "speed", "ego")
            self.cells[source] = [create_label(text, "muted" if text else "", wrap=False) for text in texts]
            for column_index, cell in enumerate(self.cells[source]):
                grid.addWidget(
                    cell,
                    row_index,
                    column_index,
                    Qt.AlignmentFlag.AlignRight if column_index > 1 else Qt.AlignmentFlag.AlignLeft,
                )
        grid.setHorizontalSpacing(8)
        grid.setVerticalSpacing(4)
        for source in _ANSWER_SOURCES:
            set_text_colour(self.cells[source][0], SOURCE_COLOURS[source])
        self._grid = wrap_layout(grid)
        self._grid.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        buttons = create_row(self._evidence_button, self._restart_button, None)
        self.setLayout(
            create_column(
                self.title, self._grid, self.hint, self.uncertainty_label, self.warning, self.notes, buttons
            )
        )
        inference.answers_changed.connect(self._refresh_widgets)
        inference.model_changed.connect(self._refresh_widgets)
        pinned.changed.connect(self._refresh_widgets)
        options.changed.connect(lambda: self.setVisible(not options.is_blind))
        self._refresh_widgets()

    def _refresh_widgets(self) -> None:
        inference = self._inference
        question = inference.question
        answer = inference.answer
        has_model = inference.model_name != RADAR
        target = inference.answer_target
        self._grid.setVisible(question is not None or self._pinned.shape is not None)
        image_answer = None if inference.scene_predictions.is_available else answer
        self._evidence_action.setEnabled(image_answer is not None)
        self._evidence_button.setVisible(image_answer is not None)
        self._restart_button.setVisible(inference.model_status == "dead")
        caveat = "Untuned model. " * image_answer.untuned + image_answer.note if image_answer else ""
        show_text(self.warning, inference.model_error or inference.error_message or caveat)
        show_text(self.uncertainty_label, format_uncertainty(answer) if answer else "")
        notes = [f"model: {answer.note}"] if answer and not image_answer else []
        show_text(
            self.notes,
            "\n".join(
                notes
                + [
                    f"{source_answer.model}: {source_answer.note}"
                    for source_answer in inference.reference_answers
                ]
            ),
        )
        pixel_text = f"Pixel ({question.u:.0f}, {question.v:.0f})" if question else ""
        self.title.setText("  ·  ".join(filter(None, [self._pinned.name, pixel_text])) or "Object")
        if self._grid.isHidden():
            self.hint.setText(_ABSENT_HINT if self._pinned.name else _EMPTY_HINT)
            return
        self.hint.setText(f"m/s; radial {TARGET_TEXTS[target]}, + receding")
        for cell in self.cells["model"]:
            cell.setVisible(has_model)
        answers = self._pinned.answers_by_source
        for source in _ANSWER_SOURCES:
            texts = ("running…" if inference.is_pending and source == "model" else UNKNOWN, "", "", "")
            if source_answer := answers.get(source):
                texts = (
                    source_answer.motion or UNKNOWN,
                    format_speed(source_answer.get_radial_mps(target)),
                    format_answer_speed(source_answer),
                    format_speed(source_answer.ego_speed_mps, signed=False),
                )
            for cell, text in zip(self.cells[source][1:], texts, strict=True):
                cell.setText(text)


class FollowUpPanel(QWidget):
    """Free-text questions to a language model about the current clip, and its responses."""

    def __init__(
        self, inference: InferenceController, follow_ups: FollowUpController, probe_action: QAction
    ) -> None:
        super().__init__()
        self._inference = inference
        self._follow_ups = follow_ups
        self.field = QLineEdit(placeholderText="Ask about this clip…", maxLength=2000)
        self.replies = create_label()
        self.setLayout(
            create_column(create_row(create_action_button(probe_action), None), self.field, self.replies)
        )
        self.field.returnPressed.connect(self._send_question)
        for signal in (inference.answers_changed, inference.model_changed, follow_ups.changed):
            signal.connect(self._refresh_widgets)
        self.hide()

    def _send_question(self) -> None:
        self._follow_ups.send_prompt(self.field.text())
        self.field.clear()
        self.field.clearFocus()  # so that key presses trigger shortcuts again

    def _refresh_widgets(self) -> None:
        self.setVisible(
            self._inference.answer is not None and not self._inference.scene_predictions.is_available
        )
        self.field.setVisible(self._inference.is_language_model)
        show_text(
            self.replies,
            "\n".join(f"{question}\n→ {reply}" for question, reply in self._follow_ups.replies.items()),
        )


class FrameDiagnostics(QWidget):
    """The frame's ego speed from each source, radar-to-camera time offset and warnings."""

    def __init__(self, session: Session, frames: Frames) -> None:
        super().__init__()
        self._session = session
        self._frames = frames
        self.diagnostics_label = create_label(role="muted", wrap=False)
        self.warning = create_label(role="warning")
        self.setLayout(create_column(create_label("Frame", "heading"), self.diagnostics_label, self.warning))
        frames.changed.connect(self._refresh_widgets)

    def _refresh_widgets(self) -> None:
        current_frame = self._frames.current
        if current_frame is None:
            self.diagnostics_label.clear()
            show_text(self.warning, "")
            return
        labelled = current_frame.labelled
        pose_speed_mps = current_frame.labelled.frame.ego_speed_mps
        reference_speeds_mps = {"CAN": current_frame.odometer_mps, "Doppler": current_frame.doppler_ego_mps}
        reference_speeds_mps = {
            name: speed for name, speed in reference_speeds_mps.items() if not isnan(speed)
        }
        delay_ms = (labelled.radar_records[0].timestamp_us - labelled.shot.timestamp_us) / 1000
        ego_speed_source = "radar" if labelled.scene_data.poses_estimated else "poses"
        lines = [
            "Ego speed unknown"
            if pose_speed_mps is None
            else f"Ego {format_speed(pose_speed_mps, signed=False)} m/s from {ego_speed_source}",
            ", ".join(f"{speed:.2f} from {name}" for name, speed in reference_speeds_mps.items())
            or "No CAN or Doppler to check it",
            f"Radar {abs(delay_ms):.0f} ms {'before' if delay_ms < 0 else 'after'} the camera"
            if delay_ms
            else "Radar at the camera's timestamp",
        ]
        self.diagnostics_label.setText("\n".join(lines if labelled.frame.radar_records else lines[:1]))
        disagreements = [
            f"The ego speed from poses disagrees with {name}."
            for name, speed in reference_speeds_mps.items()
            if pose_speed_mps is not None and abs(speed - pose_speed_mps) > _EGO_SPEED_TOLERANCE_MPS
        ]
        assert self._session.project
        warnings = "\n\n".join(current_frame.warnings + disagreements)
        show_text(self.warning, warnings.replace(f"{self._session.project.dataset.root}/", ""))


class LabelDetails(QWidget):
    """The selected label's values, verdict buttons, history and question-answer pairs."""

    def __init__(
        self,
        session: Session,
        options: Options,
        selection: Selection,
        verdicts: VerdictStore,
        frames: Frames,
        verdict_controller: VerdictController,
        review_queue: ReviewQueueController,
        actions: ActionRegistry,
    ) -> None:
        super().__init__()
        self._session = session
        self._options = options
        self._selection = selection
        self._verdicts = verdicts
        self._frames = frames
        self._review_queue = review_queue
        self.scope = ValueComboBox("Scope of the next verdict", verdict_controller.set_scope)
        self.scope.set_flexible_width()
        verdict_controller.scope_changed.connect(
            lambda: self.scope.set_options(_SCOPES, verdict_controller.scope)
        )
        self.title = create_label(role="heading")
        self.values = create_label()
        self.origin = create_label(role="muted")
        self.warning = create_label(role="warning")
        self.pairs = create_label(role="muted")
        self.history = create_label(role="muted")
        self._buttons = wrap_layout(
            create_row(*(create_action_button(actions[name], text=False) for name in _VERDICTS), self.scope)
        )
        widgets = (
            self.title,
            self.values,
            self._buttons,
            self.warning,
            self.origin,
            self.history,
            self.pairs,
        )
        self.setLayout(create_column(*widgets))
        review_queue.current_changed.connect(self._refresh_widgets)
        selection.changed.connect(self._refresh_widgets)
        self._refresh_widgets()

    def _refresh_widgets(self) -> None:
        selected = self._selection.selected
        self._buttons.setVisible(selected is not None)
        self.scope.setEnabled(not self._options.is_blind)
        if selected is None or self._frames.current is None or self._session.project is None:
            self.title.setText("Label")
            show_text(self.origin, "Click a marker or a table row to review it.")
            for widget in (self.values, self.warning, self.pairs, self.history):
                show_text(widget, "")
            return
        label = selected.label
        automatic = selected.automatic
        self.title.setText(f"{format_label_name(label)}  ·  {format_status(selected)}")
        show_text(self.values, format_label_values(label))
        reasons = item.reasons if (item := self._review_queue.current) else []
        show_text(self.warning, "\n".join(filter(None, [_EXPLANATIONS.get(selected.status), *reasons])))
        is_corrected = selected.status == "corrected" and label.source != "manual"
        origin = [
            f"Auto-label: {format_label_values(automatic)}." * is_corrected,
            format_filter_result(automatic) * (not self._options.is_blind),
        ]
        if label.source == "radar" and not self._session.project.dataset.radar_measures_height:
            origin.append("Its height is assumed.")
        show_text(self.origin, " ".join(filter(None, origin)))
        show_text(
            self.history, "\n".join(map(format_verdict, reversed(self._verdicts.get_history(label.id))))
        )
        pairs = build_question_pairs(label, self._frames.current.clip, self._frames.label_target)
        show_text(self.pairs, format_pairs(pairs))


class Inspector(QWidget):
    def __init__(
        self,
        state: State,
        inference: InferenceController,
        follow_ups: FollowUpController,
        verdict_controller: VerdictController,
        review_queue: ReviewQueueController,
        proposals: ProposalController,
        pinned: PinnedObjectController,
        questions: SceneQuestionController,
        actions: ActionRegistry,
    ) -> None:
        super().__init__()
        self.scene_prediction_panel = ScenePredictionPanel(
            state.options, state.frames, inference.scene_predictions, questions
        )
        self.selected_proposal_panel = SelectedProposalPanel(proposals)
        self.answers = AnswersPanel(
            state.options, pinned, inference, actions["evidence"], actions["restart_model"]
        )
        self.follow_up = FollowUpPanel(inference, follow_ups, actions["probe"])
        self.details = LabelDetails(
            state.session,
            state.options,
            state.selection,
            state.verdicts,
            state.frames,
            verdict_controller,
            review_queue,
            actions,
        )
        self.frame_diagnostics = FrameDiagnostics(state.session, state.frames)
        widgets = (
            self.scene_prediction_panel,
            self.selected_proposal_panel,
            self.answers,
            self.follow_up,
            self.details,
            None,
            self.frame_diagnostics,
        )
        layout = create_column(*widgets, margin=8)
        layout.setSpacing(14)
        self.setLayout(layout)
