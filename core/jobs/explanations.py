"""User-facing messages that state why a job ended and how to continue."""

import platform
import re
import signal
import traceback
from pathlib import Path

import psutil

from dopplerlens.core.jobs.state_files import LOG_FILE, Attempt, Outcome, has_flag
from dopplerlens.core.utils.errors import UserError, is_disk_full
from dopplerlens.core.utils.files import is_out_of_space

RESUME_HINT = "Resume to continue from the last checkpoint."
STOPPED = Outcome("stopped", "Stopped on request. Resume to continue.")
CANCELLED = Outcome("cancelled", f"Cancelled. {RESUME_HINT}")
NOT_STARTED = Outcome("stopped", "Not started yet. Resume to start it.")
OUT_OF_TIME = Outcome("stopped", "Stopped and saved just before Slurm's time limit. Resume to continue.")

_OUT_OF_MEMORY_HINT = "Close other programs and resume, or retrain with a smaller batch."
DISK_FULL = "The disk is full. Free some space, then resume."
_BOOT_TIME_TOLERANCE_S = 30  # clock adjustments shift the reported boot time
_TORCHRUN_REPORT = re.compile(r"^[WE]\d{4} .*torch.distributed.elastic", re.MULTILINE)
_TORCHRUN_CODE = re.compile(r"failed \(exitcode: (-?\d+)\)")
_SLURM_STATE_MESSAGES = {
    "TIMEOUT": "Slurm ended the job at its time limit. Resume it, with a larger --minutes if possible.",
    "OUT_OF_MEMORY": "Slurm ended the job at its memory limit. Resume with more, as in --sbatch mem=64G.",
    "PREEMPTED": f"Slurm gave the job's nodes to another job. {RESUME_HINT}",
    "NODE_FAIL": f"One of the job's nodes failed. {RESUME_HINT}",
    "CANCELLED": f"The job was cancelled in Slurm. {RESUME_HINT}",
}


def describe_error(error: Exception) -> str:
    """Describe an error inside the job. Torch's errors are matched by message, as torch is not imported."""
    text = str(error).lower()
    if is_disk_full(error):
        return DISK_FULL
    if isinstance(error, UserError):
        return str(error)
    if "out of memory" in text and ("cuda" in text or "mps" in text):
        return f"The GPU ran out of memory. {_OUT_OF_MEMORY_HINT}"
    if isinstance(error, MemoryError) or "can't allocate memory" in text:
        return f"The job ran out of memory. {_OUT_OF_MEMORY_HINT}"
    return _format_crash_message(traceback.format_exception_only(error)[-1].strip().partition("\n")[0])


def describe_exit(exit_code: int, output: str, reported_explanation: str | None) -> str:
    """Describe a non-zero `exit_code`, from the tail of the job's `output` and its `reported_explanation`."""
    if worker_match := _TORCHRUN_CODE.search(output):
        exit_code = int(worker_match[1])
        output = _TORCHRUN_REPORT.split(output)[0]
    # A signal takes precedence, since the surviving workers only report a lost connection.
    if exit_code == -9:  # SIGKILL
        return f"The job was killed, most likely because the machine ran out of memory. {_OUT_OF_MEMORY_HINT}"
    if exit_code < 0:
        return f"The job was ended by a signal: {signal.strsignal(-exit_code)}. {RESUME_HINT}"
    return reported_explanation or _format_crash_message(
        (output.strip().splitlines() or [f"exit code {exit_code}"])[-1]
    )


def _format_crash_message(error_line: str) -> str:
    return f"The job crashed: {error_line[:300].rstrip('.')}. See {LOG_FILE} for the details, then resume."


def describe_missing_outcome(run_directory: Path, attempt: Attempt) -> str:
    """Describe a job whose supervisor exited without recording an outcome."""
    if has_flag(run_directory, "disk-full"):
        return DISK_FULL
    if attempt.host != platform.node():
        return f"The job was last running on {attempt.host}. If it has ended there, resume it."
    if abs(psutil.boot_time() - attempt.booted_s) > _BOOT_TIME_TOLERANCE_S:
        return f"The machine was restarted while the job ran. {RESUME_HINT}"
    if is_out_of_space(run_directory):
        return DISK_FULL
    return f"The job's supervisor was killed, for example because its terminal was closed. {RESUME_HINT}"


def describe_slurm_state(state: str) -> str:
    default_message = (
        f"The job saved no state, and Slurm no longer runs it. See the run's slurm directory. {RESUME_HINT}"
    )
    return _SLURM_STATE_MESSAGES.get(state, default_message)
