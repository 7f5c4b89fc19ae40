"""Notification widgets: the error banner, status bar, next-step banner and welcome page."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QFrame, QProgressBar, QPushButton, QSizePolicy, QStatusBar, QToolButton, QWidget

from dopplerlens.app.gui.state.jobs import JobMonitor
from dopplerlens.app.gui.state.segmentation import SegmentationController
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import TaskRunner
from dopplerlens.app.gui.widgets import (
    create_action_button,
    create_column,
    create_icon,
    create_label,
    create_row,
    show_text,
    wrap_layout,
)
from dopplerlens.core.datasets.validation.validator import MisconfiguredSensorError, format_settings, save_fix
from dopplerlens.core.masks.cache import DEFAULT_DOWNLOAD_BYTES
from dopplerlens.core.projects.directory import get_demo_directory

if TYPE_CHECKING:
    from dopplerlens.core.jobs.status import JobStatus

_MESSAGE_TIMEOUT_MS = 15_000

_DEMO_PROMPT_ANSWERED_KEY = "demo_offer_answered"
_TRAIN_PROMPT = (
    "Train a small model on these scenes? It takes a few minutes, and predicts from the camera alone."
)
_SEGMENTATION_PROMPT = (
    "Outline the objects, so that a click anywhere on one gives its velocity? "
    f"This downloads two models once ({DEFAULT_DOWNLOAD_BYTES / 1e6:.0f} MB), and runs on this computer."
)


class ErrorBanner(QFrame):
    """The latest error. For a misconfigured sensor, a button stores the fix and reopens the project."""

    def __init__(self, session: Session, reopen_project: Callable[[], None]) -> None:
        super().__init__()
        self._session = session
        self._reopen_project = reopen_project
        self._misconfiguration: MisconfiguredSensorError | None = None
        self.fix_button = QPushButton()
        self.fix_button.clicked.connect(self._fix_misconfiguration)
        self.setObjectName("banner")
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        self.text = create_label()
        dismiss = QToolButton()
        dismiss.setToolTip("Dismiss")
        self.text.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        dismiss.setIcon(create_icon("close"))
        dismiss.clicked.connect(self.hide)
        self.setLayout(create_row(self.text, self.fix_button, dismiss, margin=6))
        session.error_reported.connect(self._show_error)
        session.misconfiguration_detected.connect(self._show_misconfiguration)
        session.project_opened.connect(self.hide)
        self.hide()

    def _show_error(self, message: str) -> None:
        if self._misconfiguration and message == str(self._misconfiguration):  # from another background task
            self._show_misconfiguration(self._misconfiguration)
            return
        self.text.setText(message)
        self.fix_button.hide()
        self.show()

    def _show_misconfiguration(self, error: MisconfiguredSensorError) -> None:
        self._misconfiguration = error
        finding = error.finding
        remedy = f"\nThe fix stores {format_settings(finding)} in the project." if finding.settings else ""
        self.text.setText(finding.evidence + remedy)
        self.fix_button.setText("Apply fix" if finding.settings else "Ignore")
        self.fix_button.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        self.fix_button.show()
        self.show()

    def _fix_misconfiguration(self) -> None:
        project, error = self._session.project, self._misconfiguration
        assert project and error
        self.hide()
        self._session.tasks.start_task(
            "Fixing the sensor settings",
            lambda _: save_fix(project.dataset, project.folder, error.finding, error.rig),
            lambda _: self._reopen_project(),
        )


class TaskProgress(QWidget):
    """The stage and progress of the latest background task, with a button that cancels all tasks."""

    def __init__(self, tasks: TaskRunner) -> None:
        super().__init__()
        self._tasks = tasks
        self.stage = create_label(role="muted", wrap=False)
        self.bar = QProgressBar(textVisible=False)
        self.bar.setFixedSize(180, 8)
        self.cancel = QPushButton("Cancel")
        self.cancel.clicked.connect(tasks.cancel_all)
        self.setLayout(create_row(self.stage, self.bar, self.cancel))
        tasks.changed.connect(self._refresh_widgets)
        self.hide()

    def _refresh_widgets(self) -> None:
        running = [task for task in self._tasks.running if not task.cancelled]
        self.setVisible(bool(running))
        if running:
            self.stage.setText(f"{running[-1].stage}…")
            self.bar.setMaximum(100 if running[-1].progress else 0)
            self.bar.setValue(round(running[-1].progress * 100))


class StatusBar(QStatusBar):
    def __init__(self, session: Session, segmentation: SegmentationController) -> None:
        super().__init__(sizeGripEnabled=False)
        self.segmentation_label = create_label(role="muted", wrap=False)
        self.addPermanentWidget(self.segmentation_label)
        segmentation.changed.connect(
            lambda: self.segmentation_label.setText(
                f"Segmenting: {segmentation.remaining_count} left" * bool(segmentation.remaining_count)
            )
        )
        self.task_progress = TaskProgress(session.tasks)
        self.addPermanentWidget(self.task_progress)
        self.task_progress.hide()
        self.setMinimumHeight(28)  # so that showing a task's progress does not shift the layout
        session.message_shown.connect(self._on_message_shown)
        session.error_reported.connect(
            self.clearMessage
        )  # an earlier "Saved" must not seem to describe a failure

    def _on_message_shown(self, message: str) -> None:
        self.showMessage(message, _MESSAGE_TIMEOUT_MS)


class NextStepBanner(QFrame):
    """A banner that suggests training on the demo dataset, or opening a scored run's failures."""

    def __init__(
        self,
        session: Session,
        jobs: JobMonitor,
        train: Callable[[], object],
        show_failures: Callable[[Path], object],
    ) -> None:
        super().__init__()
        self._session = session
        self._train = train
        self._show_failures = show_failures
        self._next_step = train
        self.setObjectName("offer")
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        self.text = create_label()
        self.accept_step_button = QPushButton()
        self.dismiss_step_button = QPushButton("Not now")
        for button in (self.accept_step_button, self.dismiss_step_button):
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            button.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
            button.clicked.connect(self._on_prompt_answered)
        self.accept_step_button.clicked.connect(lambda: self._next_step())
        self.setLayout(create_row(self.text, self.accept_step_button, self.dismiss_step_button, margin=6))
        session.project_opened.connect(self._on_project_opened)
        jobs.ended.connect(self._on_job_ended)
        self.hide()

    def _on_project_opened(self) -> None:
        project = self._session.project
        self.hide()
        is_demo = project is not None and project.dataset.root.resolve() == get_demo_directory().resolve()
        if is_demo and not self._session.preferences.get_value(_DEMO_PROMPT_ANSWERED_KEY, bool, False):
            self._show_prompt(_TRAIN_PROMPT, "Train…", self._train, "Also available as Model → Train model…")

    def _on_job_ended(self, run: Path, status: JobStatus) -> None:
        project = self._session.project
        job = status.job
        is_project_job = project and job.is_in_project(project.folder)
        if is_project_job and status.has_scores and job.kind in ("train", "eval"):
            text = f"{job.title}: {status.state}, and scored."
            self._show_prompt(
                text,
                "Show failures",
                partial(self._show_failures, run),
                "Also available in the Evaluate workspace",
            )

    def _show_prompt(
        self, text: str, button_text: str, next_step: Callable[[], object], dismiss_tooltip: str
    ) -> None:
        self._next_step = next_step
        self.text.setText(text)
        self.accept_step_button.setText(button_text)
        self.dismiss_step_button.setToolTip(dismiss_tooltip)
        self.show()

    def _on_prompt_answered(self) -> None:
        if self._next_step is self._train:
            self._session.preferences.set_value(_DEMO_PROMPT_ANSWERED_KEY, True)
        self.hide()


class SegmentationBanner(QFrame):
    """The one-time offer to download the segmenter."""

    def __init__(self, segmentation: SegmentationController) -> None:
        super().__init__()
        self.setObjectName("offer")
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        self.text = create_label(_SEGMENTATION_PROMPT)
        self.accept_button = QPushButton("Download and segment")
        self.decline_button = QPushButton("No thanks")
        self.decline_button.setToolTip("Also available as Model → Segment images")
        for button, is_accepted in ((self.accept_button, True), (self.decline_button, False)):
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            button.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
            button.clicked.connect(lambda _, is_enabled=is_accepted: segmentation.set_enabled(is_enabled))
        self.setLayout(create_row(self.text, self.accept_button, self.decline_button, margin=6))
        segmentation.changed.connect(lambda: self.setVisible(segmentation.is_offered))
        self.hide()


class WelcomePage(QWidget):
    def __init__(self, session: Session, *actions: QAction) -> None:
        super().__init__()
        self.error_label = create_label(role="error")
        self.task_progress = TaskProgress(session.tasks)
        self.error_label.hide()
        card = wrap_layout(
            create_column(
                create_label("Dopplerlens", "title"),
                create_label(
                    "Open nuScenes, K-Radar or TruckScenes as you downloaded it, or your own bag or log. "
                    "Partial downloads work, and nothing is written to the dataset. The demo has "
                    "simulated scenes.",
                    "muted",
                ),
                create_row(*map(create_action_button, actions), None),
                create_row(self.task_progress, None),
                self.error_label,
            )
        )
        card.setFixedWidth(480)
        self.setLayout(create_column(None, create_row(None, card, None), None))
        session.error_reported.connect(partial(show_text, self.error_label))
        for action in actions:
            action.triggered.connect(self.error_label.hide)
