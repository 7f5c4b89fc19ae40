"""Start, stop, cancel and resume the job in a run directory."""

import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from dopplerlens.core.datasets.availability import resolve_moved_directory
from dopplerlens.core.jobs import slurm, state_files, supervisor
from dopplerlens.core.jobs.process import POLL_INTERVAL_S
from dopplerlens.core.jobs.records import Job, LaunchConfig, read_job, unregister_run
from dopplerlens.core.jobs.status import JobStatus, get_all_statuses, get_status
from dopplerlens.core.jobs.watchdog import DETACHED_POPEN_OPTIONS
from dopplerlens.core.projects.directory import find_run_project
from dopplerlens.core.snapshots.pixel_snapshot import SNAPSHOT_DIRECTORY, update_moved_image_root
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Cancelled, Progress, ignore_progress

# The interpreter's arguments. They are never read from the run directory, which may be untrusted.
ENTRY_POINT: Sequence[str] = ("-m", "dopplerlens.training.jobs")


def start_job(run_directory: Path, launch: LaunchConfig | None = None) -> None:
    """Detach the job, and return as soon as it is queued. `launch` replaces the saved `LaunchConfig`."""
    job = _load_job(run_directory, launch)
    run_directory = run_directory.resolve()
    if job.launch.slurm:
        supervisor.submit_job(run_directory, job, ENTRY_POINT)
        return
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", supervisor.__name__, str(run_directory), *ENTRY_POINT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **DETACHED_POPEN_OPTIONS,
    )
    threading.Thread(target=child.wait, daemon=True).start()  # reaps the child process
    assert child.stdin and child.stdout
    with child.stdin:
        child.stdin.write(msgspec.json.encode(job))
    with child.stdout:
        reply = child.stdout.read().decode(errors="replace").strip()
    if not reply.endswith(supervisor.STARTED):  # a library may have printed a warning first
        raise UserError(
            reply.rpartition("\n")[2] or "The job's supervisor was killed during start-up. Try again."
        )


def run_in_foreground(
    run_directory: Path, progress: Progress = ignore_progress, launch: LaunchConfig | None = None
) -> JobStatus:
    """Queue the job and block until it ends. Ctrl+C cancels it, as does `Cancelled` from `progress`."""
    job = _load_job(run_directory, launch)
    run_directory = run_directory.resolve()
    if not job.launch.slurm:
        supervisor.run_job(
            run_directory, job, ENTRY_POINT, lambda: _report_progress(get_status(run_directory), progress)
        )
        return get_status(run_directory)
    supervisor.submit_job(run_directory, job, ENTRY_POINT)
    try:
        return wait_for_job(run_directory, progress)
    except (Cancelled, KeyboardInterrupt):
        cancel_job(run_directory)
        return wait_for_job(run_directory)


def resume_job(run_directory: Path, launch: LaunchConfig | None = None) -> None:
    _require_unfinished(run_directory)
    start_job(run_directory, launch)


def resume_in_foreground(
    run_directory: Path, progress: Progress = ignore_progress, launch: LaunchConfig | None = None
) -> JobStatus:
    _require_unfinished(run_directory)
    return run_in_foreground(run_directory, progress, launch)


def wait_for_job(run_directory: Path, progress: Progress = ignore_progress) -> JobStatus:
    """Wait until the job ends, whichever process started it, and return its final status."""
    while (job_status := get_status(run_directory)).is_active:
        _report_progress(job_status, progress)
        time.sleep(POLL_INTERVAL_S)
    return job_status


def stop_job(run_directory: Path) -> None:
    """Request that the job save a checkpoint and its model, and exit."""
    _request_termination(run_directory, "stop")


def cancel_job(run_directory: Path) -> None:
    """Terminate the job immediately. Its checkpoints are kept."""
    _request_termination(run_directory, "cancel")


def unregister_job(run_directory: Path) -> None:
    """Remove the run from the index of runs. Its directory is kept."""
    job_status = get_all_statuses().get(run_directory.resolve())
    if job_status is None:
        raise UserError(f"{run_directory} is not listed. `dopplerlens jobs` lists the runs.")
    if job_status.is_active:
        raise UserError(f"{run_directory} is still running. Stop or cancel it first.")
    unregister_run(run_directory)


def _load_job(run_directory: Path, launch: LaunchConfig | None) -> Job:
    job = _update_moved_paths(run_directory, read_job(run_directory))
    return msgspec.structs.replace(job, launch=launch or job.launch)


def _update_moved_paths(run_directory: Path, job: Job) -> Job:
    """Return `job` with the current paths of a moved or copied project and of a moved dataset."""
    if not (job.data and (project := find_run_project(run_directory, job.project))):
        return job
    update_moved_image_root(run_directory / SNAPSHOT_DIRECTORY, project)
    return msgspec.structs.replace(
        job, project=str(project), data=str(resolve_moved_directory(project, Path(job.data)))
    )


def _report_progress(job_status: JobStatus, progress: Progress) -> None:
    progress(job_status.activity, job_status.done)


def _require_unfinished(run_directory: Path) -> None:
    if get_status(run_directory).state == "finished":
        raise UserError(f"{run_directory} has finished, so there is nothing to resume. Start a new job.")


def _request_termination(run_directory: Path, flag: state_files.Flag) -> None:
    job_status = get_status(run_directory)
    if not job_status.is_active:
        raise UserError(f"{run_directory} is not running: it is {job_status.state}.")
    state_files.set_flag(run_directory, flag)
    attempt = state_files.read_state(run_directory, state_files.Attempt)
    if (
        attempt
        and attempt.in_slurm
        and (flag == "cancel" or state_files.read_state(run_directory, state_files.ProgressRecord) is None)
    ):
        slurm.cancel_job(run_directory, attempt)
