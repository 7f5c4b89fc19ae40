"""The controller of the Evaluate workspace: the selected run and slice, and their analysis."""

from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QObject, Signal

from dopplerlens.app.gui.state.jobs import JobMonitor
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import Task
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.core.failures.records import Choice, Slice
from dopplerlens.core.project import Project
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress

if TYPE_CHECKING:
    from dopplerlens.core.failures.exploring import RowSelection, SliceAnalysis

_UNFILTERED_SLICE = Slice("")


class EvaluationController(QObject):
    active_changed = Signal()
    slice_requested = Signal()  # `changed` follows
    changed = Signal()

    def __init__(self, session: Session, verdicts: VerdictStore, jobs: JobMonitor) -> None:
        super().__init__(session)
        self._session = session
        self.is_active = False
        self.runs: list[Path] = []
        self.analysis: SliceAnalysis | None = None
        self.error_message = ""
        self._choice: Choice | None = None  # requested, as are the next two; `analysis` lags behind
        self._slice = _UNFILTERED_SLICE
        self._row_selection: RowSelection | None = None
        self._task: Task | None = None
        verdicts.changed.connect(self._on_verdicts_changed)
        session.project_closing.connect(self._on_project_closing)
        session.tasks.changed.connect(self._on_tasks_changed)
        jobs.ended.connect(self._on_job_ended)

    @property
    def is_busy(self) -> bool:
        return self._task is not None

    def open_workspace(self, choice: Choice | None = None) -> None:
        if self._session.project:
            self.is_active = True
            self.active_changed.emit()
            if choice and not (self._choice and self._choice.run == choice.run):
                self.select_run(choice)
            else:
                self._start_analysis(list_runs=True)

    def close_workspace(self) -> None:
        if self.is_active:
            self.is_active = False
            self.active_changed.emit()

    def select_run(self, choice: Choice) -> None:
        self._choice = choice
        self._slice = Slice(self._slice.task)
        self._row_selection = None
        self._start_analysis(list_runs=True)

    def select_slice(self, data_slice: Slice, row_selection: RowSelection | None = None) -> None:
        """Analyze `data_slice` of the displayed run. This is ignored while another run is loading."""
        if self.analysis is None or self.analysis.choice == self._choice:
            self._slice = data_slice
            self._row_selection = row_selection
            self.slice_requested.emit()
            self._start_analysis()

    def _start_analysis(self, *, list_runs: bool = False) -> None:
        project = self._session.project
        choice = self._choice
        data_slice = self._slice
        row_selection = self._row_selection
        runs = None if list_runs else self.runs
        previous_analysis = self.analysis
        assert project

        def run_analysis(progress: Progress) -> tuple[list[Path], SliceAnalysis | str | None]:
            return _analyze_run(project, runs, choice, data_slice, row_selection, previous_analysis, progress)

        self._cancel_task()
        self._task = self._session.tasks.start_task(
            "Scoring", run_analysis, lambda result: self._on_analysis_finished(*result)
        )
        if previous_analysis is None:
            self.changed.emit()

    def _on_analysis_finished(self, runs: list[Path], analysis: SliceAnalysis | str | None) -> None:
        self.runs = runs
        self._task = None
        self.error_message = ""
        if isinstance(analysis, str) and self.analysis:
            self._session.report_error(analysis)
        elif isinstance(analysis, str):
            self.error_message = analysis
        else:
            self.analysis = analysis
        self._reset_request()

    def _reset_request(self) -> None:
        """Reset the requested run, slice and rows to the displayed ones, also after an error."""
        analysis = self.analysis
        self._choice, self._slice, self._row_selection = (
            (analysis.choice, analysis.data_slice, analysis.selection)
            if analysis
            else (None, _UNFILTERED_SLICE, None)
        )
        self.changed.emit()

    def _cancel_task(self) -> None:
        if self._task:
            self._task.cancelled = True
            self._task = None

    def _on_verdicts_changed(self) -> None:
        if self.is_active and (self.analysis or self.is_busy):
            self._start_analysis()

    def _on_job_ended(self, run_directory: Path) -> None:
        if self.analysis and run_directory in self.analysis.choice:  # it was resumed and scored again
            self.analysis = None
        if self.is_active:
            self._start_analysis(list_runs=True)

    def _on_tasks_changed(self) -> None:
        if self._task and self._task not in self._session.tasks.running:  # it failed or was cancelled
            self._task = None
            self._reset_request()

    def _on_project_closing(self) -> None:
        self._cancel_task()
        self.runs = []
        self.analysis = None
        self.error_message = ""
        self.close_workspace()
        self._reset_request()


def _analyze_run(
    project: Project,
    runs: list[Path] | None,
    choice: Choice | None,
    data_slice: Slice,
    row_selection: RowSelection | None,
    previous_analysis: SliceAnalysis | None,
    progress: Progress,
) -> tuple[list[Path], SliceAnalysis | str | None]:
    """Return the scored runs, and the analysis of `choice` or else of the newest run.

    The analysis is None if there is no run, and an error message if it fails.
    """
    from dopplerlens.core.failures.exploring import look_at  # deferred for fast startup
    from dopplerlens.core.failures.loading import list_scored_runs

    runs = list_scored_runs(project) if runs is None else runs
    if choice is None and not runs:
        return runs, None
    try:
        return runs, look_at(
            project, choice or Choice(runs[0]), data_slice, row_selection, previous_analysis, progress
        )
    except UserError as error:
        return runs, str(error)
