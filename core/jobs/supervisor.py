"""Supervise a job: lock its run directory, wait for the device, run it, and record its outcome.

Run as a program, this module is the detached supervisor.
"""

import os
import platform
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from uuid import uuid4

import msgspec
import psutil
from msgspec import structs

from dopplerlens.core.jobs import explanations, process, queue, slurm, state_files
from dopplerlens.core.jobs.records import JOB_FILE, Job, register_run, save_job
from dopplerlens.core.jobs.state_files import Attempt, Outcome
from dopplerlens.core.utils.errors import UserError, is_disk_full
from dopplerlens.core.utils.files import PARTIAL_PREFIX
from dopplerlens.core.utils.progress import Cancelled

STARTED = "started"  # the detached supervisor's reply once the job is queued
_HEARTBEAT_INTERVAL_S = state_files.HEARTBEAT_TIMEOUT_S / 12
_RENDEZVOUS_PORTS = range(20_000, 30_000)  # indexed by the Slurm job id, so that jobs rarely collide


@contextmanager
def _lock_run(run_directory: Path, job: Job) -> Iterator[Attempt]:
    try:
        with state_files.create_mutex(state_files.get_state_directory(run_directory)):
            lock = state_files.try_acquire_lock(state_files.get_lock_path(run_directory))
    except OSError as error:
        if is_disk_full(error):
            raise UserError(explanations.DISK_FULL) from error
        raise UserError(
            f"Cannot write to {run_directory}: {error.strerror}. Copy it to a writable directory."
        ) from error
    try:
        if not lock or _is_running_elsewhere(run_directory):
            raise UserError(f"{run_directory} is already running. Stop it first, or wait until it ends.")
        in_slurm = job.launch.slurm is not None
        attempt = Attempt(uuid4().hex, platform.node(), psutil.boot_time(), in_slurm, time.time())
        _remove_temporary_directories(run_directory)
        save_job(run_directory, job)
        state_files.reset_state(run_directory, attempt)
        register_run(run_directory)
        yield attempt
    finally:
        if lock:
            lock.release()


def _is_running_elsewhere(run_directory: Path) -> bool:
    """Return whether the latest attempt is active in Slurm or on another host, where no lock shows it."""
    attempt = state_files.read_state(run_directory, Attempt)
    if attempt is None or state_files.read_state(run_directory, Outcome):
        return False
    if attempt.in_slurm:
        return slurm.get_job_info(run_directory, attempt).is_active
    return attempt.has_remote_supervisor


@contextmanager
def _send_heartbeats(run_directory: Path, attempt: Attempt) -> Iterator[None]:
    """Update `attempt.heartbeat_s` on disk from a thread, until the block exits."""
    has_exited = threading.Event()

    def update_heartbeat() -> None:
        while not has_exited.wait(_HEARTBEAT_INTERVAL_S):
            with suppress(OSError):  # the disk may be full, or the run deleted
                state_files.write_state(run_directory, structs.replace(attempt, heartbeat_s=time.time()))

    thread = threading.Thread(target=update_heartbeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_exited.set()
        thread.join()


def _remove_temporary_directories(run_directory: Path) -> None:
    """Delete partial checkpoints, which can take gigabytes. No process of the job is running on any node."""
    for temporary_directory in list(run_directory.rglob(f"{PARTIAL_PREFIX}*")):
        shutil.rmtree(temporary_directory, ignore_errors=True)


def run_job(run_directory: Path, job: Job, entry_point: Sequence[str], on_poll: Callable[[], None]) -> None:
    """Run the job on this machine. `on_poll` is first called once it is queued, and may raise `Cancelled`."""

    def poll_job() -> None:
        _check_cancelled(run_directory)
        on_poll()

    def run_when_dequeued() -> Outcome:
        with queue.enqueue_job(attempt.token, job.title, job.launch.device):
            while queue.list_blocking_entries(attempt.token):
                if state_files.has_flag(run_directory, "stop"):
                    return explanations.STOPPED
                poll_job()
                time.sleep(process.POLL_INTERVAL_S)
            process.record_start(run_directory)
            return process.execute_command(
                run_directory,
                attempt.token,
                process.build_command(run_directory, entry_point, job.launch.processes),
                poll_job,
            )

    with _lock_run(run_directory, job) as attempt, _send_heartbeats(run_directory, attempt):
        _run_and_record_outcome(run_directory, run_when_dequeued)


def submit_job(run_directory: Path, job: Job, entry_point: Sequence[str]) -> None:
    with _lock_run(run_directory, job) as attempt:
        try:
            slurm.submit_job(
                run_directory,
                attempt,
                job.launch,
                partial(_run_on_node, run_directory, attempt, job, tuple(entry_point)),
            )
        except UserError as error:
            state_files.write_state(run_directory, Outcome("failed", str(error)))
            raise


def _run_on_node(run_directory: Path, attempt: Attempt, job: Job, entry_point: Sequence[str]) -> None:
    """Run one node's processes of a Slurm job. Only node 0 records the start and the outcome."""
    from submitit import JobEnvironment

    def on_time_limit(*_: object) -> None:
        state_files.set_flag(run_directory, "out-of-time")
        state_files.set_flag(run_directory, "stop")

    def poll_job() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
        _check_cancelled(run_directory)
        if state_files.read_state(run_directory, Outcome):  # node 0 has exited, so the others would block
            raise Cancelled

    # Slurm sends SIGUSR2 to every process before the time limit. Workers inherit this mask, and so survive.
    signal.signal(signal.SIGUSR2, on_time_limit)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    # SIGTERM deliberately records no outcome: Slurm has the reason, and may requeue the job.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    environment = JobEnvironment()
    rendezvous = [
        f"--nnodes={environment.num_nodes}",
        f"--node-rank={environment.node}",
        f"--master-addr={environment.hostnames[0]}",
        f"--master-port={_RENDEZVOUS_PORTS[int(environment.raw_job_id) % len(_RENDEZVOUS_PORTS)]}",
    ]
    command = process.build_command(
        run_directory, entry_point, job.launch.processes, rendezvous if environment.num_nodes > 1 else ()
    )
    execute = partial(
        process.execute_command, run_directory, f"{attempt.token}-{environment.node}", command, poll_job
    )
    if environment.node == 0:
        process.record_start(run_directory)
        _run_and_record_outcome(run_directory, execute)
    else:
        with suppress(Cancelled):
            execute()


def _check_cancelled(run_directory: Path) -> None:
    is_deleted = not (run_directory / JOB_FILE).exists()
    if is_deleted or state_files.has_flag(run_directory, "cancel"):
        raise Cancelled


def _run_and_record_outcome(run_directory: Path, task: Callable[[], Outcome]) -> None:
    try:
        outcome = task()
    except (Cancelled, KeyboardInterrupt):
        outcome = explanations.CANCELLED
    except OSError as error:
        outcome = Outcome("failed", explanations.describe_error(error))
    state_files.try_write_state(run_directory, outcome)
    with suppress(OSError):
        process.append_log(run_directory, outcome.explanation or "Finished.")


def _send_reply(text: str) -> None:
    """Write `text` to the parent process on the first call, and close the pipe to it."""
    if not sys.stdout.closed:
        with suppress(OSError):  # the parent may have exited
            os.write(1, text.encode(errors="backslashreplace"))
        sys.stdout.close()
        with Path(os.devnull).open("wb") as devnull:
            os.dup2(devnull.fileno(), 1)
            os.dup2(devnull.fileno(), 2)


if __name__ == "__main__":
    requested_job = msgspec.json.decode(sys.stdin.buffer.read(), type=Job)
    try:
        run_job(Path(sys.argv[1]), requested_job, sys.argv[2:], partial(_send_reply, STARTED))
        _send_reply(STARTED)
    except (UserError, OSError) as startup_error:
        _send_reply(str(startup_error))
