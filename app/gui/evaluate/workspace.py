"""The Evaluate workspace: its central page, run selectors and commands."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from PySide6.QtCore import QObject, Qt
from PySide6.QtWidgets import QFileDialog, QStackedWidget, QTabBar, QWidget

from dopplerlens.app.gui.dialogs.base import save_report
from dopplerlens.app.gui.evaluate.case_panel import CaseGeometryView, CasePanel
from dopplerlens.app.gui.evaluate.gallery import CaseList
from dopplerlens.app.gui.evaluate.overview import CauseTable, Overview
from dopplerlens.app.gui.evaluate.sets_menu import SetsMenu
from dopplerlens.app.gui.panels.stress_panel import StressPanel
from dopplerlens.app.gui.state.evaluation import EvaluationController
from dopplerlens.app.gui.state.failure_cases import CaseDetailLoader, FailureCaseController
from dopplerlens.app.gui.state.jobs import JobMonitor
from dopplerlens.app.gui.state.opening import State
from dopplerlens.app.gui.state.review_queue import ReviewQueueController
from dopplerlens.app.gui.widgets import (
    ActionRegistry,
    ValueComboBox,
    create_action_button,
    create_column,
    create_label,
    create_row,
    show_text,
    wrap_layout,
)
from dopplerlens.core.failures import records, text
from dopplerlens.core.failures.causes.annotations import SUSPECT_LABEL
from dopplerlens.core.utils.progress import Progress

_NO_RUNS_MESSAGE = (
    "No model has been scored on this dataset yet.\n"
    "Train one, or evaluate one that you have. Its failures then appear here."
)
_BROWSE_ITEM = "Other run directory…"
_TIMESTAMPED_NAME_PATTERN = re.compile(r"(.+)-\d{4}(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)")


class EvaluatePage(QWidget):
    """The central page: run selectors above the result tabs, or a placeholder without a run."""

    def __init__(
        self,
        evaluation: EvaluationController,
        jobs: JobMonitor,
        actions: ActionRegistry,
        tabs: Mapping[str, QWidget],
    ) -> None:
        super().__init__()
        self._evaluation = evaluation
        self._jobs = jobs
        self.run = ValueComboBox("Run", lambda run: self._select_results(run=run))
        self.comparison_combo = ValueComboBox(
            "Run to compare with, on the questions common to both", self._select_comparison
        )
        self.view = ValueComboBox(
            "Which labels or answers are scored", lambda view: self._select_results(view=view)
        )
        self.tabs = QTabBar(expanding=False, drawBase=False, usesScrollButtons=False)
        self._tab_pages = QStackedWidget()
        self.tabs.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        for title, widget in tabs.items():
            self.tabs.addTab(title)
            self._tab_pages.addWidget(widget)
        self.tabs.currentChanged.connect(self._tab_pages.setCurrentIndex)
        self.caveats_label = create_label(role="warning")
        self.placeholder_label = create_label(role="muted")
        self.placeholder_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.start_job_buttons = {name: create_action_button(actions[name]) for name in ("train", "evaluate")}
        self.report = create_action_button(actions["report"])
        self._pages = QStackedWidget()
        self._pages.addWidget(
            wrap_layout(
                create_column(
                    None,
                    self.placeholder_label,
                    create_row(None, *self.start_job_buttons.values(), None),
                    None,
                )
            )
        )
        self._pages.addWidget(self._tab_pages)
        for combo_box in (self.run, self.comparison_combo):
            combo_box.set_flexible_width()
        header = create_row(
            self.tabs,
            self.run,
            self.comparison_combo,
            self.view,
            create_action_button(actions["evaluate"]),
            self.report,
        )
        self.setLayout(create_column(header, self.caveats_label, self._pages, margin=4))
        evaluation.changed.connect(self._refresh_widgets)
        jobs.changed.connect(self._update_placeholder)
        self._refresh_widgets()

    def _select_results(self, run: Path | str | None = None, view: str | None = None) -> None:
        analysis = self._evaluation.analysis
        if run and (directory := self._resolve_run_directory(run)):
            self._evaluation.select_run(records.Choice(directory))
        elif analysis and view:
            self._evaluation.select_run(analysis.choice._replace(view=view))
        self._refresh_widgets()

    def _select_comparison(self, other_run: Path | str | None) -> None:
        directory = self._resolve_run_directory(other_run) if other_run else None
        if (analysis := self._evaluation.analysis) and (directory or not other_run):
            self._evaluation.select_run(records.Choice(analysis.choice.run, directory))
        self._refresh_widgets()

    def _resolve_run_directory(self, run: Path | str) -> Path | None:
        """Return the absolute run directory, prompting for `_BROWSE_ITEM`; None if cancelled."""
        selected_path = (
            QFileDialog.getExistingDirectory(self, "Select a run directory") if run == _BROWSE_ITEM else run
        )
        return Path(selected_path).resolve() if selected_path else None

    def _refresh_widgets(self) -> None:
        analysis = self._evaluation.analysis
        choice = analysis.choice if analysis else None
        runs = list(dict.fromkeys(filter(None, [*self._evaluation.runs, *(choice[:2] if choice else ())])))
        names = [_format_run_title(Path(run)) for run in runs]
        runs_by_title: dict[str, object] = {
            name if names.count(name) == 1 else str(run): run for name, run in zip(names, runs, strict=True)
        }
        self.run.set_options(runs_by_title | {_BROWSE_ITEM: _BROWSE_ITEM}, choice.run if choice else None)
        self.run.setPlaceholderText("Choose a run")
        self._pages.setCurrentIndex(analysis is not None)
        for widget in (self.tabs, self.comparison_combo, self.view, self.report):
            widget.setVisible(analysis is not None)
        results = analysis.results if analysis else None
        caveats = " ".join([*results.caveats, text.describe_corrections(results)]) if results else ""
        show_text(
            self.caveats_label, caveats.strip().replace("--trained-on", "“Trained on”, in Evaluate model")
        )
        if results and choice:
            comparison_runs = {f"vs {name}": run for name, run in runs_by_title.items() if run != choice.run}
            self.comparison_combo.set_options(
                {
                    "No comparison" if choice.other else "Compare with…": None,
                    **comparison_runs,
                    _BROWSE_ITEM: _BROWSE_ITEM,
                },
                choice.other,
            )
            self.view.set_options({title: view for view, title in results.view_titles.items()}, results.view)
        self._update_placeholder()

    def _update_placeholder(self) -> None:
        evaluation = self._evaluation
        active_job_lines = [
            f"{status.job.title}: {status.activity}"
            for status in self._jobs.statuses.values()
            if status.is_active
        ]
        is_loading = evaluation.is_busy and not evaluation.error_message
        self.placeholder_label.setText(
            "Reading the predictions…"
            if is_loading
            else "\n\n".join([evaluation.error_message or _NO_RUNS_MESSAGE, *active_job_lines])
        )
        for button in self.start_job_buttons.values():
            button.setVisible(not is_loading)


def _format_run_title(run: Path) -> str:
    """Shorten a run's name so that the timestamp, which distinguishes evaluations, is not elided."""
    return _TIMESTAMPED_NAME_PATTERN.sub(r"\1 \2-\3 \4:\5:\6", run.name).removeprefix("eval-")


class EvaluateWorkspace(QObject):
    """Builds and connects the workspace's widgets, and implements its commands."""

    def __init__(
        self,
        actions: ActionRegistry,
        state: State,
        evaluation: EvaluationController,
        case_controller: FailureCaseController,
        review_queue: ReviewQueueController,
        jobs: JobMonitor,
        open_stress_test: Callable[[str], None],
        load_model: Callable[[str], None],
    ) -> None:
        super().__init__(actions.window)
        self._window = actions.window
        self._state = state
        self._load_model = load_model
        self._evaluation = evaluation
        self._case_controller = case_controller
        self.detail_loader = CaseDetailLoader(state.session, state.frames, case_controller)
        self.sets_menu = SetsMenu(
            actions, state.session, state.options, state.frames, evaluation, case_controller, review_queue
        )
        self.overview = Overview(evaluation)
        self.causes = CauseTable(state.session, evaluation, case_controller, self.detail_loader)
        self.stress = StressPanel(state.session, jobs, open_stress_test)
        tabs = {"Overview": self.overview, "Causes": self.causes, "Stress test": self.stress}
        self.page = EvaluatePage(evaluation, jobs, actions, tabs)
        self.case_list = CaseList(evaluation, case_controller, self.detail_loader, actions, self.sets_menu)
        self.case_panel = CasePanel(
            state.selection, state.frames, evaluation, case_controller, self.detail_loader, actions
        )
        self.case_geometry_view = CaseGeometryView(case_controller, self.detail_loader)
        evaluation.slice_requested.connect(self.detail_loader.pause_loading)
        evaluation.changed.connect(self.detail_loader.schedule_resume)
        evaluation.changed.connect(
            lambda: self.stress.show_model(evaluation.analysis.model if evaluation.analysis else None)
        )

    def mark_label_wrong(self) -> None:
        case = self._case_controller.case
        if self._case_controller.is_off_case and self._state.selection.selected:
            self._state.session.show_message(
                "That is not this case's label, so nothing was saved. Reject or correct it."
            )
        elif case and self._case_controller.set_cause(SUSPECT_LABEL):
            queue_note = "The label is now first in the review queue. " * (case.kind == "pixel")
            self._state.session.show_message(f"Saved. {queue_note}Correct it here if you know its value.")

    def load_model(self) -> None:
        if (analysis := self._evaluation.analysis) and analysis.model:
            self._load_model(analysis.model)

    def write_report(self) -> None:
        state = self._state
        analysis = self._evaluation.analysis
        if not (analysis and (project := state.session.project)):
            return
        runs = [run for run in (analysis.choice.run, analysis.choice.other) if run]

        def write_html(output_path: Path, progress: Progress) -> None:
            from dopplerlens.app.report import write_report

            write_report(project, runs, output_path, analysis.results.view, progress)

        save_report(self._window, state.session, "report.html", write_html)
