"""Derive a job's status from its run directory, in any process."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from dopplerlens.core.jobs import explanations, queue, slurm, state_files
from dopplerlens.core.jobs.records import Job, list_runs, read_job
from dopplerlens.core.jobs.state_files import (
    Attempt,
    CurveReader,
    LogReader,
    Outcome,
    ProgressRecord,
    TerminalState,
)
from dopplerlens.core.utils.errors import UserError

__all__ = ["CurveReader", "JobStatus", "LogReader", "get_all_statuses", "get_status", "list_runs"]

State = Literal["queued", "running", "stopping"] | TerminalState


class JobStatus(Struct, frozen=True):
    job: Job
    state: State
    stage: str = ""
    done: float = 0.0  # the completed fraction of `stage`
    seconds_left: float | None = None
    explanation: str = ""
    waits_for: str | None = None  # while queued: the title of the blocking job, or Slurm's reason
    has_model: bool = False
    has_scores: bool = False

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running", "stopping")

    @property
    def is_resumable(self) -> bool:
        return not self.is_active and self.state != "finished"

    @property
    def activity(self) -> str:
        """A one-line description of what the job is doing, or why it ended."""
        if self.state == "queued":
            return f"Waiting for {self.waits_for or 'the device'}"
        if self.state == "running" and self.seconds_left is not None:
            return f"{self.stage}, {format_duration(self.seconds_left)} left"
        return {"running": self.stage, "stopping": "Stopping"}.get(self.state, self.explanation)


def format_duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def get_status(run_directory: Path) -> JobStatus:
    job = read_job(run_directory)
    status = _read_status(run_directory, job)
    has_scores = any(
        (run_directory / name).is_file() for name in ("scores.json", "audit.json", "stress.json")
    )
    return structs.replace(status, has_model=(run_directory / "model.json").is_file(), has_scores=has_scores)


def get_all_statuses() -> dict[Path, JobStatus]:
    """Return the status of each listed run. One that cannot be read is shown as failed, with the reason."""
    statuses = {}
    for run_directory in list_runs():
        try:
            statuses[run_directory] = get_status(run_directory)
        except (UserError, OSError) as error:
            placeholder_job = Job("train", run_directory.name, created=datetime.fromtimestamp(0, UTC))
            statuses[run_directory] = JobStatus(placeholder_job, "failed", explanation=str(error))
    return statuses


def _read_status(run_directory: Path, job: Job) -> JobStatus:
    if not state_files.get_state_directory(run_directory).is_dir():
        return _build_terminal_status(job, explanations.NOT_STARTED, None)
    with state_files.check_lock(state_files.get_lock_path(run_directory)) as is_locked:
        attempt = state_files.read_state(run_directory, Attempt)
        outcome = state_files.read_state(run_directory, Outcome)
        progress = state_files.read_state(run_directory, ProgressRecord)
    if attempt is None:
        return (
            JobStatus(job, "queued")
            if is_locked
            else _build_terminal_status(job, explanations.NOT_STARTED, None)
        )
    if is_locked:
        blocking_entries = [] if progress else queue.list_blocking_entries(attempt.token)
        return _build_active_status(
            run_directory, job, progress, blocking_entries[-1].title if blocking_entries else None
        )
    if outcome:
        return _build_terminal_status(job, outcome, progress)
    if attempt.has_remote_supervisor:
        return _build_active_status(run_directory, job, progress, f"a device on {attempt.host}")
    if not attempt.in_slurm:
        return _build_terminal_status(
            job,
            Outcome("interrupted", explanations.describe_missing_outcome(run_directory, attempt)),
            progress,
        )
    job_info = slurm.get_job_info(run_directory, attempt)
    if job_info.is_active:
        wait_reason = f"Slurm (job {job_info.id or 'unknown'}: {job_info.reason})".replace(": None)", ")")
        return _build_active_status(
            run_directory, job, None if job_info.state == "PENDING" else progress, wait_reason
        )
    return _build_terminal_status(job, _infer_slurm_outcome(run_directory, job_info, progress), progress)


def _infer_slurm_outcome(
    run_directory: Path, job_info: slurm.SlurmJobInfo, progress: ProgressRecord | None
) -> Outcome:
    if outcome := state_files.read_state(run_directory, Outcome):  # written during the Slurm query
        return outcome
    if state_files.has_flag(run_directory, "cancel"):
        return explanations.CANCELLED
    if state_files.has_flag(run_directory, "stop") and progress is None:
        return explanations.STOPPED
    state = (
        "TIMEOUT"
        if state_files.has_flag(run_directory, "out-of-time") and not job_info.state
        else job_info.state
    )
    return Outcome("interrupted", explanations.describe_slurm_state(state))


def _build_active_status(
    run_directory: Path, job: Job, progress: ProgressRecord | None, waits_for: str | None
) -> JobStatus:
    state: State = "running" if progress else "queued"
    if state_files.has_flag(run_directory, "stop") or state_files.has_flag(run_directory, "cancel"):
        state = "stopping"
    if progress is None:
        return JobStatus(job, state, waits_for=waits_for)
    return JobStatus(job, state, progress.stage, progress.fraction, progress.seconds_left)


def _build_terminal_status(job: Job, outcome: Outcome, progress: ProgressRecord | None) -> JobStatus:
    progress = progress or ProgressRecord("", 0.0)
    done = 1.0 if outcome.state == "finished" else progress.fraction
    return JobStatus(job, outcome.state, progress.stage, done, explanation=outcome.explanation)
