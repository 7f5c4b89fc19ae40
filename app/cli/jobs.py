"""Launch a prepared job from a command, and the commands that list, follow, stop and resume jobs."""

import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from dopplerlens.app.cli.console import (
    print_result,
    print_result_with_filter,
    print_warnings,
    show_progress_bar,
)
from dopplerlens.app.cli.options import Background, Json, LaunchOptions, expand_option_groups
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress

if TYPE_CHECKING:
    from dopplerlens.core.jobs.records import LaunchConfig
    from dopplerlens.core.jobs.status import JobStatus
    from dopplerlens.core.project import Project

app = Typer(help="List, follow, stop and resume jobs.", rich_markup_mode=None)

Run = Annotated[Path, Argument(help="The run directory.")]


def get_invoked_command() -> str:
    return shlex.join(["dopplerlens", *sys.argv[1:]])


def format_command(arguments: list[str], launch: LaunchConfig, output_directory: Path | None = None) -> str:
    """Return the command to record in a run. Unlike the invoked one, it spells out the label settings."""
    launch_arguments = launch.to_arguments(is_training=arguments[0] == "train")
    return shlex.join(
        [
            "dopplerlens",
            *arguments,
            *(["--out", str(output_directory)] if output_directory else []),
            *launch_arguments,
        ]
    )


def is_pixel_model(model: str) -> bool:
    """Return False for a scene model, which the project's label settings do not apply to."""
    from dopplerlens.core.evaluation.model_card import find_card

    card = find_card(model.strip())
    return card is None or not card.is_scene_model


def print_run_result(
    project: Project, run_directory: Path, document: object, lines: list[str], as_json: bool
) -> None:
    """Call `print_result`, naming the filter of the label snapshot in `run_directory`, if there is one."""
    from dopplerlens.core.snapshots.pixel_snapshot import MANIFEST_FILE, SNAPSHOT_DIRECTORY, read_manifest

    settings = (
        read_manifest(run_directory / SNAPSHOT_DIRECTORY).settings
        if (run_directory / SNAPSHOT_DIRECTORY / MANIFEST_FILE).is_file()
        else None
    )
    print_result_with_filter(project, settings, document, lines, as_json)


def launch_job(run_directory: Path, background: bool, launch: LaunchConfig | None = None) -> JobStatus:
    """Detach the job, or run it in the foreground and raise `UserError` unless it finishes or stops."""
    from dopplerlens.core.jobs import control
    from dopplerlens.core.jobs.status import get_status

    if background:
        control.resume_job(run_directory, launch)
        print(
            f"Started. Watch it with: dopplerlens jobs follow {shlex.quote(str(run_directory))}",
            file=sys.stderr,
        )
        return get_status(run_directory)
    with show_job_progress() as progress:
        return require_success(control.resume_in_foreground(run_directory, progress, launch))


def run_scoring_job(
    project: Project, run_directory: Path, background: bool = False, as_json: bool = False
) -> bool:
    """Launch a new evaluation or stress test, and return whether its scores are available."""
    from dopplerlens.training.runs import format_resume_command, read_snapshot_warnings

    print_warnings(read_snapshot_warnings(run_directory))
    state = launch_job(run_directory, background).state
    if background:
        print_run_result(
            project, run_directory, {"run": str(run_directory), "state": state}, [str(run_directory)], as_json
        )
    elif state != "finished":
        raise UserError(
            f"Stopped before the last question. Resume with: {format_resume_command(run_directory)}"
        )
    return not background


@contextmanager
def show_job_progress() -> Iterator[Progress]:
    from rich.markup import escape

    with show_progress_bar() as progress:  # a stage may hold another job's title
        yield lambda stage, fraction: progress(escape(stage), fraction)


def require_success(status: JobStatus) -> JobStatus:
    """Return `status` if the job finished or stopped, and otherwise raise `UserError`."""
    if status.state not in ("finished", "stopped"):
        raise UserError(status.explanation)
    return status


def _format_status(run_directory: Path, status: JobStatus) -> str:
    heading = f"{status.state:<11} {status.done:>4.0%}  {status.job.title}  {run_directory}"
    return f"{heading}\n{'':18}{status.activity}" if status.activity else heading


def _serialize_status(run_directory: Path, status: JobStatus) -> dict[str, object]:
    from msgspec.structs import asdict

    return {"run": str(run_directory), **asdict(status)}


def _print_status(run_directory: Path, status: JobStatus, as_json: bool) -> None:
    print_result(
        _serialize_status(run_directory.resolve(), status), [_format_status(run_directory, status)], as_json
    )


@app.callback(invoke_without_command=True)
def list_jobs(context: Context, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        return
    from dopplerlens.core.jobs.status import get_all_statuses

    run_statuses = get_all_statuses().items()
    lines = [_format_status(*run_status) for run_status in run_statuses] or [
        "No jobs yet. Start one with `dopplerlens train`."
    ]
    print_result({"jobs": [_serialize_status(*run_status) for run_status in run_statuses]}, lines, as_json)


@app.command("follow")
def watch_job(run: Run, as_json: Json = False) -> None:
    """Show a job's progress until it ends. Ctrl+C leaves it running."""
    _print_status(run, require_success(_wait_with_progress(run)), as_json)


def _wait_with_progress(run_directory: Path) -> JobStatus:
    from dopplerlens.core.jobs import control

    with show_job_progress() as progress:
        return control.wait_for_job(run_directory, progress)


@app.command("stop")
def stop_job(run: Run, as_json: Json = False) -> None:
    """Have a job save a checkpoint and its model, and wait until it has."""
    from dopplerlens.core.jobs import control

    control.stop_job(run)
    watch_job(run, as_json)


@app.command("cancel")
def cancel_job(run: Run, as_json: Json = False) -> None:
    """End a job at once. Its checkpoints stay."""
    from dopplerlens.core.jobs import control

    control.cancel_job(run)
    _print_status(run, _wait_with_progress(run), as_json)


@app.command("resume")
@expand_option_groups()
def resume_job(
    run: Run,
    *,
    launch_options: LaunchOptions,
    background: Background = False,
    as_json: Json = False,
) -> None:
    """Continue from the last checkpoint. Omitted options keep their saved values."""
    from dopplerlens.core.jobs.records import read_job

    job = read_job(run)
    launch = launch_options.to_launch_config(job.launch, is_training=job.kind in ("train", "segment"))
    _print_status(run, launch_job(run, background, launch), as_json)


@app.command("log")
def print_log(
    run: Run, follow: Annotated[bool, Option("--follow", help="Keep printing until the job ends.")] = False
) -> None:
    """Print a job's log."""
    from dopplerlens.core.jobs.status import LogReader, get_status

    reader = LogReader(run, max_bytes=sys.maxsize)
    while True:
        is_active = get_status(run).is_active
        print(reader.read_new_text(), end="", flush=True)
        if not (follow and is_active):
            return
        time.sleep(0.2)


@app.command("forget")
def unregister_job(run: Run) -> None:
    """Remove a run from the list. Its directory is kept."""
    from dopplerlens.core.jobs import control

    control.unregister_job(run)
    print(f"{run} is no longer listed. Its directory is untouched.")
