"""Submit, query and cancel Slurm jobs.

File locks are unreliable across a cluster's nodes, so Slurm determines whether a job is active. It is queried
with squeue: submitit's status query needs an accounting database, and loads pickles from the run directory.
"""

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dopplerlens.core.jobs.records import LaunchConfig
from dopplerlens.core.jobs.state_files import Attempt
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest

_QUERY_INTERVAL_S = 5  # a cluster's controller is shared by all its users
_SIGNAL_LEAD_TIME_S = 120  # between Slurm's warning and its time limit, and at most a quarter of that limit
# The host memory of a node, unless one of `_MEMORY_OPTIONS` is given. A cluster's default is often under
# 4 GiB, whereas saving a fully tuned 4B model, from four GPUs, holds up to three copies of its 18 GB.
_MEMORY_PER_GPU_GIB = 24
_MEMORY_PER_PROCESS_GIB = 8
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")  # sbatch accepts only one of them
_TERMINAL_STATES = {"", "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_TERMINAL_STATES |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}


class SlurmJobInfo(NamedTuple):
    state: str = ""  # empty when Slurm does not know the job, as some minutes after it ends
    id: str = ""
    reason: str = ""  # why a pending job has not started

    @property
    def is_active(self) -> bool:
        return self.state not in _TERMINAL_STATES


_job_info_cache: dict[str, tuple[float, SlurmJobInfo]] = {}


def _get_job_name(run_directory: Path, attempt: Attempt) -> str:
    """Return a job name that, unlike an id, is unique across clusters and copied run directories."""
    return f"dopplerlens-{compute_digest([attempt.token, os.fsencode(run_directory.resolve())])}"


def submit_job(
    run_directory: Path, attempt: Attempt, launch: LaunchConfig, node_task: Callable[[], None]
) -> None:
    """Submit `node_task`, which runs once on each node of `launch.slurm`."""
    slurm = launch.slurm
    assert slurm
    if not shutil.which("sbatch"):
        raise UserError("Slurm's sbatch is not on this machine. Submit from a login node, or without Slurm.")
    if set(str(run_directory)) & set("%\\") or not str(run_directory).isprintable():
        raise UserError(
            f"Slurm cannot log to {run_directory}. Choose a directory without % or \\ in its path."
        )
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError

    memory_gib = max(_MEMORY_PER_GPU_GIB * slurm.gpus, _MEMORY_PER_PROCESS_GIB * launch.processes)
    default_memory = None if any(name in slurm.extra for name in _MEMORY_OPTIONS) else f"{memory_gib}G"
    executor = SlurmExecutor(run_directory / "slurm")
    executor.update_parameters(
        job_name=_get_job_name(run_directory, attempt),
        partition=slurm.partition,
        account=slurm.account,
        nodes=slurm.nodes,
        ntasks_per_node=1,
        gpus_per_node=slurm.gpus or None,
        cpus_per_task=slurm.cpus,
        mem=default_memory,
        srun_args=[f"--cpus-per-task={slurm.cpus}"] if slurm.cpus else [],  # srun does not inherit it
        time=slurm.minutes,
        signal_delay_s=min(_SIGNAL_LEAD_TIME_S, slurm.minutes * 60 // 4),
        stderr_to_stdout=True,
        additional_parameters={name: value or True for name, value in slurm.extra.items()},
    )
    try:
        executor.submit(node_task)
    except FailedJobError as error:
        message = str(error).replace("sbatch: error: ", "").replace("sbatch: ", "").strip().partition("\n")[0]
        hint = f"\nIt requested {default_memory} of memory per node; --sbatch mem=SIZE changes that."
        raise UserError(
            f"Slurm refused the job: {message}. Change its Slurm options.{hint if default_memory else ''}"
        ) from error


def get_job_info(run_directory: Path, attempt: Attempt) -> SlurmJobInfo:
    """Return Slurm's state of the job, cached for `_QUERY_INTERVAL_S` or, once it has ended, permanently."""
    name = _get_job_name(run_directory, attempt)
    queried_s, job_info = _job_info_cache.get(name, (0.0, None))
    if job_info is None or (job_info.is_active and time.monotonic() - queried_s > _QUERY_INTERVAL_S):
        job_info = _query_job_info(name)
        _job_info_cache[name] = (time.monotonic(), job_info)
    return job_info


def _query_job_info(name: str) -> SlurmJobInfo:
    if not shutil.which("squeue"):  # the run directory was copied from a cluster
        return SlurmJobInfo()
    try:
        output = _run_command(
            "squeue", "--noheader", "--all", "--states=all", f"--name={name}", "--format=%T|%i|%r"
        )
    except UserError:  # the job may still be running, and must not be started twice
        return SlurmJobInfo("UNKNOWN", reason="squeue failed")
    return SlurmJobInfo(*output.strip().partition("\n")[0].split("|", 2))


def cancel_job(run_directory: Path, attempt: Attempt) -> None:
    _run_command("scancel", f"--name={_get_job_name(run_directory, attempt)}")
    _job_info_cache.pop(_get_job_name(run_directory, attempt), None)


def _run_command(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise UserError(f"{command[0]} failed or timed out. Try again when Slurm responds.") from error
