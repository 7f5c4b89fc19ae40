"""Polls the status of this machine's jobs, and the selected job's curves and log, on a thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PySide6.QtCore import QObject, QTimer, Signal

from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import describe_error
from dopplerlens.core.jobs.state_files import CurveReader, Curves, LogReader

if TYPE_CHECKING:
    from dopplerlens.core.jobs.status import JobStatus

_ACTIVE_POLL_INTERVAL_MS = 500
_IDLE_POLL_INTERVAL_MS = 2000


class _OutputReaders(NamedTuple):
    curves: CurveReader
    log: LogReader


class _PollResult(NamedTuple):
    statuses: dict[Path, JobStatus]
    curves: Curves
    log: str


def _poll_jobs(readers: _OutputReaders | None) -> _PollResult:
    from dopplerlens.core.jobs.status import get_all_statuses  # deferred for fast startup

    job_statuses = get_all_statuses()
    return (
        _PollResult(job_statuses, readers.curves.read_curves(), readers.log.read_new_text())
        if readers
        else _PollResult(job_statuses, {}, "")
    )


class JobMonitor(QObject):
    changed = Signal()
    ended = Signal(object, object)  # the run and its status, for a job that was live while this window polled
    selection_changed = Signal()
    curves_changed = Signal()
    log_appended = Signal(str)  # new text in the selected job's log

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._session = session
        self.statuses: dict[Path, JobStatus] = {}  # most recently started first
        self.selected: Path | None = None
        self.curves: Curves = {}
        self._readers: _OutputReaders | None = None
        self._live_runs: set[Path] = set()
        self._pending_poll: Future[_PollResult] | None = None
        self._is_poll_stale = False  # a refresh was requested after the pending poll started
        self._last_error = ""
        self._executor = ThreadPoolExecutor(1, "jobs")
        self._poll_timer = QTimer(self, singleShot=True)
        self._poll_timer.timeout.connect(self.refresh_statuses)
        self._poll_timer.start(0)

    @property
    def selected_status(self) -> JobStatus | None:
        """The status of the selected job, if it is known."""
        return self.statuses.get(self.selected) if self.selected else None

    def select_job(self, run: Path | None) -> None:
        run = run.resolve() if run else None
        if run != self.selected:
            self.selected = run
            self.curves = {}
            self._readers = _OutputReaders(CurveReader(run), LogReader(run)) if run else None
            self.selection_changed.emit()
            self.curves_changed.emit()
            self.changed.emit()
        if run and run not in self.statuses:  # just started, and it may end before its first poll
            self._live_runs.add(run)
        self.refresh_statuses()

    def refresh_statuses(self) -> None:
        self._is_poll_stale = self._pending_poll is not None
        if not self._is_poll_stale:
            self._poll_timer.stop()
            future = self._pending_poll = self._executor.submit(_poll_jobs, self._readers)
            callback = partial(self._on_poll_finished, future, self._readers)
            future.add_done_callback(lambda _: self._session.tasks.enqueue_call(callback))

    def run_action(self, stage: str, action: Callable[[Path], object]) -> None:
        """Call `action` with the selected job's run directory in a background task."""
        if run := self.selected:
            self._session.tasks.start_task(stage, lambda _: action(run), lambda _: self.refresh_statuses())

    def stop_polling(self) -> None:
        """Stop polling. The jobs keep running."""
        self._poll_timer.stop()
        self._executor.shutdown()

    def _on_poll_finished(self, future: Future[_PollResult], readers: _OutputReaders | None) -> None:
        if error := future.exception():
            if str(error) != self._last_error:  # once, not at every poll
                self._session.report_error(describe_error(error))
        else:
            if readers is self._readers:
                self._update_output(future.result())
            if not self._is_poll_stale:
                self._update_statuses(future.result().statuses)
        self._last_error = str(error)
        self._pending_poll = None
        self._poll_timer.start(
            0
            if self._is_poll_stale
            else _ACTIVE_POLL_INTERVAL_MS
            if self._live_runs
            else _IDLE_POLL_INTERVAL_MS
        )

    def _update_output(self, result: _PollResult) -> None:
        if result.curves != self.curves:
            self.curves = result.curves
            self.curves_changed.emit()
        if result.log:
            self.log_appended.emit(result.log)

    def _update_statuses(self, job_statuses: dict[Path, JobStatus]) -> None:
        live_runs = {run for run, status in job_statuses.items() if status.is_active}
        ended_runs = [run for run in self._live_runs - live_runs if run in job_statuses]
        self._live_runs = live_runs
        if job_statuses != self.statuses:
            self.statuses = job_statuses
            self.changed.emit()
        if self.selected not in job_statuses and (job_statuses or self.selected):
            self.select_job(min(job_statuses, key=lambda run: run not in live_runs, default=None))
        for run in ended_runs:
            self.ended.emit(run, job_statuses[run])
