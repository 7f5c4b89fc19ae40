"""The Model, Evaluate and Jobs menus: querying, training and evaluating models."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from PySide6.QtCore import QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QWidget

from dopplerlens.app.gui.dialogs.base import EvidenceDialog, ModelDialog
from dopplerlens.app.gui.state.evaluation import EvaluationController
from dopplerlens.app.gui.state.failure_cases import FailureCaseController
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.inference import FollowUpController, InferenceController
from dopplerlens.app.gui.state.jobs import JobMonitor
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.proposals import ProposalController
from dopplerlens.app.gui.state.segmentation import SegmentationController
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.verdicts import VerdictController
from dopplerlens.app.gui.widgets import ActionRegistry
from dopplerlens.core.questions.radar_answers import RADAR
from dopplerlens.core.utils.errors import UserError

if TYPE_CHECKING:
    from dopplerlens.app.gui.dialogs.job_dialog import JobDialog
    from dopplerlens.app.gui.evaluate.workspace import EvaluateWorkspace
    from dopplerlens.core.jobs.status import JobStatus


class JobLauncher:
    """Opens the dialogs that start a job. They are imported on first use, so that the window opens sooner."""

    def __init__(
        self,
        window: QWidget,
        session: Session,
        options: Options,
        selection: Selection,
        frames: Frames,
        inference: InferenceController,
        jobs: JobMonitor,
        show_jobs: Callable[[Path], None],
    ) -> None:
        self._session = session
        self._options = options
        self._selection = selection
        self._frames = frames
        self._window = window
        self._inference = inference
        self._jobs = jobs
        self._show_jobs = show_jobs

    def open_training(self, recipe: str = "default") -> None:
        from dopplerlens.app.gui.dialogs.training import TrainDialog

        if project := self._session.project:
            dialog = TrainDialog(
                self._window,
                self._session,
                self._options,
                self._selection,
                self._frames,
                project,
                self._show_jobs,
            )
            dialog.recipe.setCurrentText(recipe)
            self._open_dialog(dialog)

    def open_evaluation(self) -> None:
        from dopplerlens.app.gui.dialogs.evaluation import EvaluateDialog

        if project := self._session.project:
            self._open_dialog(
                EvaluateDialog(
                    self._window,
                    self._session,
                    self._options,
                    self._frames,
                    project,
                    self._inference.model_name,
                    self._show_jobs,
                )
            )

    def open_stress_test(self, model: str, *, show_jobs: bool = False) -> None:
        """Without `show_jobs`, the started job is only selected, for a panel that shows its progress."""
        from dopplerlens.app.gui.dialogs.evaluation import StressDialog

        if project := self._session.project:
            on_launched = self._show_jobs if show_jobs else self._jobs.select_job
            self._open_dialog(
                StressDialog(
                    self._window, self._session, self._options, self._frames, project, model, on_launched
                )
            )

    def _open_dialog(self, dialog: JobDialog) -> None:
        if self._inference.worker and self._inference.model_status != "dead":
            dialog.loaded_model = self._inference.model_name
        dialog.open()


def build_model_menu(
    actions: ActionRegistry,
    selection: Selection,
    frames: Frames,
    inference: InferenceController,
    follow_ups: FollowUpController,
    verdict_controller: VerdictController,
    proposals: ProposalController,
    launcher: JobLauncher,
    segmentation: SegmentationController,
    show_dock: Callable[[str], None],
) -> None:
    window = actions.window
    add_action = partial(actions.add_action, "&Model")

    def query_selected_label() -> None:
        if (
            (selected := verdict_controller.get_selected_label())
            and selected.label.u is not None
            and selected.label.v is not None
        ):
            inference.query_pixel(selected.label.u, selected.label.v)
            show_dock("Inspector")

    def run_probes() -> None:
        follow_ups.run_probes()
        show_dock("Inspector")

    def show_evidence() -> None:
        if inference.answer:
            EvidenceDialog(window, inference.answer).show()

    def clear_query() -> None:
        inference.clear_query()
        frames.pick_label(None)
        selection.pin_track(None)
        proposals.select_proposal(None)

    def open_stress_test() -> None:
        launcher.open_stress_test(
            "" if inference.model_name == RADAR else inference.model_name, show_jobs=True
        )

    add_action(
        "load_model",
        "Load model…",
        lambda: ModelDialog(window, inference.load_model).open(),
        "Ctrl+M",
        "brain",
    )
    add_action(
        "restart_model", "Restart model", lambda: inference.load_model(inference.model_name), "", "restart"
    )
    segment_action = add_action(
        "segment", "Segment images", lambda: segmentation.set_enabled(not segmentation.is_enabled)
    )
    segment_action.setCheckable(True)
    segmentation.changed.connect(lambda: segment_action.setChecked(segmentation.is_enabled))
    add_action("ask", "Query at selected label", query_selected_label, "Q")
    add_action("evidence", "Model inputs and outputs", show_evidence, "E", "text-box-search-outline")
    add_action("probe", "Run motion probes", run_probes, "P", "test-tube")
    add_action("clear", "Clear query and selection", clear_query, "Esc")
    actions.get_menu("&Model").addSeparator()
    add_action("train", "Train model…", launcher.open_training, "Ctrl+T", "school-outline").setIconText(
        "Train…"
    )
    add_action("evaluate", "Evaluate model…", launcher.open_evaluation, "", "scale-balance").setIconText(
        "Evaluate…"
    )
    add_action("stress", "Weather stress test…", open_stress_test, "", "weather-fog").setIconText(
        "Stress test…"
    )


def build_evaluate_menu(
    actions: ActionRegistry,
    evaluation: EvaluationController,
    failure_cases: FailureCaseController,
    open_workspace: Callable[[str], None],
    get_workspace: Callable[[], EvaluateWorkspace],
) -> None:
    """Build the Evaluate menu. Only its actions may call `get_workspace`, which builds the workspace."""
    add_action = partial(actions.add_action, "&Evaluate")

    def update_enabled_actions() -> None:
        for name in ("overview", "confirm", "label_wrong", "case_model"):
            actions[name].setEnabled(failure_cases.is_open)
        for name in ("save_set", "report"):
            actions[name].setEnabled(evaluation.is_active and evaluation.analysis is not None)

    add_action(
        "failures",
        "Metrics and failures",
        partial(open_workspace, "Evaluate"),
        "Ctrl+4",
        "chart-box-outline",
    )
    add_action(
        "overview", "Back to overview", failure_cases.close_case, "Backspace", "arrow-left"
    ).setIconText("Overview")
    actions.get_menu("&Evaluate").addSeparator()
    confirm_action = add_action(
        "confirm",
        "Confirm cause and go to next case",
        lambda: get_workspace().case_panel.confirm_cause(),
        "Y",
        "check",
    )
    confirm_action.setIconText("Confirm")
    add_action("label_wrong", "Label error", lambda: get_workspace().mark_label_wrong(), "W", "flag-outline")
    add_action("case_model", "Load evaluated model", lambda: get_workspace().load_model(), "", "brain")
    actions.get_menu("&Evaluate").addSeparator()
    add_action(
        "save_set",
        "Save cases as set…",
        lambda: get_workspace().sets_menu.open_save_dialog(),
        "",
        "bookmark-plus-outline",
    )
    report_action = add_action(
        "report", "Save report…", lambda: get_workspace().write_report(), "", "file-chart-outline"
    )
    report_action.setIconText("Report…")
    update_enabled_actions()
    failure_cases.changed.connect(update_enabled_actions)


_JOB_ACTION_PREDICATES: dict[str, Callable[[JobStatus], bool]] = {
    "stop_job": lambda status: status.state in ("queued", "running"),
    "cancel_job": lambda status: status.is_active,
    "resume_job": lambda status: status.is_resumable,
    "load_job_model": lambda status: status.has_model and status.job.kind == "train",
    "job_scores": lambda status: status.has_scores,
    "job_failures": lambda status: status.has_scores and status.job.kind in ("train", "eval"),
    "job_folder": lambda status: True,
    "forget_job": lambda status: not status.is_active,
}


def build_jobs_menu(
    actions: ActionRegistry,
    session: Session,
    jobs: JobMonitor,
    inference: InferenceController,
    show_jobs: Callable[[], None],
    show_failures: Callable[[Path], None],
) -> None:
    window = actions.window
    add_action = partial(actions.add_action, "&Jobs")

    def bind_selected_job(action: Callable[[Path], object]) -> Callable[[], object]:
        return lambda: jobs.selected and action(jobs.selected)

    def send_job_command(stage: str, command: Literal["stop", "cancel", "resume", "unregister"]) -> None:
        from dopplerlens.core.jobs import control  # deferred for fast startup

        jobs.run_action(stage, getattr(control, f"{command}_job"))

    def show_scores(run_directory: Path) -> None:
        from dopplerlens.app.gui.dialogs.scores import ScoresDialog

        try:
            ScoresDialog(window, run_directory).show()
        except UserError as error:
            session.report_error(str(error))

    def open_directory(run_directory: Path) -> None:
        if not QDesktopServices.openUrl(QUrl.fromLocalFile(run_directory)):
            session.show_message(f"No file manager is available. The run directory is {run_directory}")

    def update_enabled_actions() -> None:
        for name, is_enabled in _JOB_ACTION_PREDICATES.items():
            actions[name].setEnabled(jobs.selected_status is not None and is_enabled(jobs.selected_status))

    def on_job_ended(run_directory: Path, status: JobStatus) -> None:
        if status.state in ("failed", "interrupted"):
            session.report_error(f"{status.job.title}: {status.explanation}")
        else:
            session.show_message(f"{status.job.title}: {status.state}.")

    add_action("jobs", "Show jobs", show_jobs, "Ctrl+J", "progress-clock")
    actions.get_menu("&Jobs").addSeparator()
    add_action("stop_job", "Stop and save", partial(send_job_command, "Stopping", "stop"), "", "pause")
    add_action("cancel_job", "Cancel", partial(send_job_command, "Cancelling", "cancel"), "", "stop")
    add_action("resume_job", "Resume", partial(send_job_command, "Resuming", "resume"), "", "play")
    add_action(
        "load_job_model",
        "Load model",
        bind_selected_job(lambda run_directory: inference.load_model(str(run_directory))),
        "",
        "brain",
    )
    add_action("job_scores", "Metrics", bind_selected_job(show_scores), "", "table")
    add_action("job_failures", "Failures", bind_selected_job(show_failures), "", "chart-box-outline")
    add_action("job_folder", "Open directory", bind_selected_job(open_directory), "", "folder-open-outline")
    add_action(
        "forget_job",
        "Remove from list",
        partial(send_job_command, "Removing the job", "unregister"),
        "",
        "playlist-remove",
    )
    update_enabled_actions()
    jobs.changed.connect(update_enabled_actions)
    jobs.ended.connect(on_job_ended)
