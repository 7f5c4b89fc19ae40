"""Run a job's worker processes until they exit, and determine the outcome."""

import platform
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import msgspec

from dopplerlens.core.jobs import explanations, state_files
from dopplerlens.core.jobs.state_files import Failure, LogReader, Outcome
from dopplerlens.core.jobs.watchdog import DETACHED_POPEN_OPTIONS, run_watchdog

POLL_INTERVAL_S = 0.1
_PYTHON = (sys.executable, "-P")
_PACKAGES = ("dopplerlens", "torch", "accelerate", "transformers", "numpy")
_UNBUFFERED_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
# Port 0 selects a free port, so jobs on one machine never join the same rendezvous.
_SINGLE_NODE_RENDEZVOUS = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


def build_command(
    run_directory: Path, entry_point: Sequence[str], process_count: int, rendezvous: Sequence[str] = ()
) -> list[str]:
    """Return the command that runs `entry_point`, under torchrun if there are several processes.

    `rendezvous` holds torchrun's options for several nodes.
    """
    worker_command = [*_PYTHON, *entry_point, str(run_directory)]
    if process_count == 1 and not rendezvous:
        return worker_command
    options = [f"--nproc-per-node={process_count}", *(rendezvous or _SINGLE_NODE_RENDEZVOUS), "--no-python"]
    escaped = (argument.replace("$", "$$") for argument in worker_command[1:])  # torchrun expands `$`
    return [*_PYTHON, "-m", "torch.distributed.run", *options, worker_command[0], *escaped]


def record_start(run_directory: Path) -> None:
    """Record that the job has left the queue, and write the package versions to `versions.json`."""
    versions: dict[str, str | None] = {"python": platform.python_version(), "platform": platform.platform()}
    for name in _PACKAGES:
        versions[name] = None
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    (run_directory / "versions.json").write_bytes(msgspec.json.format(msgspec.json.encode(versions)))
    with suppress(FileNotFoundError):
        if not (run_directory / state_files.METRICS_FILE).read_bytes().endswith(b"\n"):  # truncated last line
            _append_line(run_directory / state_files.METRICS_FILE, "")
    append_log(run_directory, f"Started on {platform.node()}")
    state_files.write_state(run_directory, state_files.ProgressRecord("Starting", 0.0))


def append_log(run_directory: Path, text: str) -> None:
    _append_line(run_directory / state_files.LOG_FILE, f"--- {time.strftime('%Y-%m-%d %H:%M:%S')} {text}")


def _append_line(path: Path, line: str) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"{line}\n")


def execute_command(
    run_directory: Path, token: str, command: Sequence[str], on_poll: Callable[[], None]
) -> Outcome:
    """Run `command` until it exits. `on_poll` is called periodically, and may raise to kill the processes."""
    log_reader = LogReader(run_directory)
    log_reader.read_new_text()  # skips the output of earlier attempts
    with (run_directory / state_files.LOG_FILE).open("ab") as file, run_watchdog(token) as environment:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=environment | _UNBUFFERED_ENVIRONMENT,
            **DETACHED_POPEN_OPTIONS,
        )
        try:
            while (exit_code := process.poll()) is None:
                on_poll()
                time.sleep(POLL_INTERVAL_S)
        finally:
            process.kill()
            process.wait()
    if exit_code:
        on_poll()  # a cancel through Slurm may reach the processes first
        failure = state_files.read_state(run_directory, Failure)
        fallback_explanation = (
            explanations.DISK_FULL if state_files.has_flag(run_directory, "disk-full") else None
        )
        reported_explanation = failure.explanation if failure else fallback_explanation
        return Outcome(
            "failed", explanations.describe_exit(exit_code, log_reader.read_new_text(), reported_explanation)
        )
    if not state_files.has_flag(run_directory, "stopped-early"):
        return Outcome("finished")
    return (
        explanations.OUT_OF_TIME
        if state_files.has_flag(run_directory, "out-of-time")
        else explanations.STOPPED
    )
