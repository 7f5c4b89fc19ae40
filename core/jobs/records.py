"""A job's specification in `job.json`, and the per-user index of the runs that were started."""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, compute_digest, get_data_home

JOB_FILE = "job.json"
_FORMAT = 1
# A job is found by its name and stopped by its signal, and `wrap` would run a command.
_RESERVED_OPTIONS = ("job-name", "output", "error", "signal", "nodes", "ntasks-per-node", "array", "wrap")

Device = Literal["auto", "cpu", "cuda", "mps"]


class SlurmConfig(Struct, frozen=True):
    partition: str | None = None
    nodes: int = 1
    minutes: int = 240
    gpus: int = 0  # per node
    account: str | None = None
    extra: dict[str, str] = {}  # sbatch's long options without their dashes; a flag's value is empty
    cpus: int | None = None  # per node

    def __post_init__(self) -> None:
        if min(self.nodes, self.minutes, 1 if self.cpus is None else self.cpus, self.gpus + 1) < 1:
            raise UserError("Slurm needs at least 1 node, 1 minute and 1 CPU, and 0 or more GPUs.")
        # These become lines of a shell script, and a run directory may come from an untrusted source.
        for value in (self.partition or "", self.account or "", *self.extra.values()):
            if not value.isprintable():
                raise UserError(
                    f"{value!r} is not a valid Slurm option value. Remove its control characters."
                )
        for name in self.extra:
            if not re.fullmatch("[a-z][a-z-]+", name):
                raise UserError(f"{name!r} is not an option of sbatch. Write one like mem=32G.")
            if any(reserved.startswith(name) for reserved in _RESERVED_OPTIONS):  # abbreviations
                raise UserError(f"Dopplerlens manages sbatch's --{name} itself. Leave it out.")

    def format_extra_options(self) -> list[str]:
        return [f"{name}={value}" if value else name for name, value in self.extra.items()]


def parse_sbatch_options(options: list[str]) -> dict[str, str]:
    """Parse options such as `mem=32G` or `--exclusive` into a mapping from name to value."""
    return dict(option.lstrip("-").partition("=")[::2] for option in options)


class LaunchConfig(Struct, frozen=True):
    """Where a job runs: the device, the process count and optional Slurm resources."""

    device: Device = "auto"
    processes: int = 1  # per node
    slurm: SlurmConfig | None = None

    def __post_init__(self) -> None:
        if self.processes < 1:
            raise UserError("A job needs at least 1 process.")

    def require_one_process(self) -> None:
        if self.processes * (self.slurm.nodes if self.slurm else 1) > 1:
            raise UserError("Only train and segment can use several processes. Use 1 process on 1 node.")

    def to_arguments(self, *, is_training: bool = False) -> list[str]:
        """Return the command-line options that reproduce this configuration."""
        arguments = _format_changed_options(self, LaunchConfig(), ("device", "processes"))
        if is_training and self.processes == 1 and self.slurm and self.slurm.gpus > 1:
            arguments += ["--processes", "1"]  # the command's default is one per GPU
        if self.slurm:
            names = ("partition", "nodes", "minutes", "gpus", "cpus", "account")
            arguments += ["--slurm", *_format_changed_options(self.slurm, SlurmConfig(), names)]
            arguments += [
                argument for option in self.slurm.format_extra_options() for argument in ("--sbatch", option)
            ]
        return arguments


def _format_changed_options(config: Struct, default: Struct, names: tuple[str, ...]) -> list[str]:
    changed = [name for name in names if getattr(config, name) != getattr(default, name)]
    return [argument for name in changed for argument in (f"--{name}", str(getattr(config, name)))]


class Job(Struct, frozen=True):
    kind: Literal["train", "eval", "audit", "stress", "segment"]
    title: str
    launch: LaunchConfig = LaunchConfig()
    command: str = ""  # the equivalent command: shown, never run
    data: str | None = None  # the dataset's path
    project: str | None = None  # the project directory
    model: str | None = None  # the model that an evaluation or a stress test scores
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
    format: int = _FORMAT

    def is_in_project(self, project_directory: Path) -> bool:
        return self.project is not None and Path(self.project).resolve() == project_directory.resolve()

    def __post_init__(self) -> None:
        if self.kind not in ("train", "segment"):
            self.launch.require_one_process()


def save_job(run_directory: Path, job: Job) -> None:
    save_document(run_directory / JOB_FILE, job)


def read_job(run_directory: Path) -> Job:
    if not (run_directory / JOB_FILE).is_file():
        raise UserError(
            f"{run_directory} is not a run directory: it has no {JOB_FILE}. `dopplerlens jobs` lists runs."
        )
    return read_document(run_directory / JOB_FILE, Job, _FORMAT, "It is damaged, so start a new job.")


def require_training(run_directory: Path) -> None:
    if read_job(run_directory).kind != "train":
        raise UserError(f"{run_directory} holds scores, not a model. Name the directory of a training run.")


def _get_index_directory() -> Path:
    return get_data_home() / "jobs" / "listed"


def _get_index_entry_path(run_directory: Path) -> Path:
    return _get_index_directory() / compute_digest(os.fsencode(run_directory.resolve()))


def register_run(run_directory: Path) -> None:
    with atomic_write(_get_index_entry_path(run_directory)) as temporary_path:
        temporary_path.write_bytes(os.fsencode(run_directory.resolve()))


def unregister_run(run_directory: Path) -> None:
    _get_index_entry_path(run_directory).unlink(missing_ok=True)


def list_runs() -> list[Path]:
    """Return the registered run directories, most recently started first.

    An unavailable directory, as on an unmounted disk, is skipped but stays registered.
    """
    runs = []
    for entry in _get_index_directory().glob("[!.]*"):
        with suppress(OSError, ValueError):
            run_directory = Path(os.fsdecode(entry.read_bytes()))
            if run_directory.is_absolute() and (run_directory / JOB_FILE).is_file():
                runs.append((entry.stat().st_mtime_ns, run_directory))
    return [run_directory for _, run_directory in sorted(runs, reverse=True)]
