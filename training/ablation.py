"""Ablation study: train a recipe and its single-override variants, and compare their scores."""

import shlex
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path

from msgspec import structs

from dopplerlens.core.evaluation.scores import Scores, read_scores
from dopplerlens.core.jobs.control import resume_in_foreground
from dopplerlens.core.jobs.records import JOB_FILE, LaunchConfig, read_job
from dopplerlens.core.jobs.status import get_status
from dopplerlens.core.project import Project
from dopplerlens.core.snapshots.pixel_snapshot import SNAPSHOT_DIRECTORY, read_manifest
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.training.recipes import parse_overrides, read_recipe
from dopplerlens.training.runs import make_slug
from dopplerlens.training.starting import Training, prepare_training

PAPER_ABLATIONS = (
    "marker=arrow",
    "marker=coordinates",
    "tasks=motion",
    "tasks=radial",
    "tasks=motion+radial",
    "source=boxes",
)
BASELINE_NAME = "as the recipe"
_LABEL_OPTIONS = ("--filter", "--source", "--camera", "--radar", "--also")
_LOCAL_LAUNCH = LaunchConfig()


def apply_override(project: Project, training: Training, override: str) -> Training:
    """Return `training` with `override` applied.

    `override` is one recipe setting, or `source=boxes` or `source=radar` to select the label source.
    """
    name, value = next(iter(parse_overrides([override]).items()))
    if name != "source":
        return structs.replace(training, changes=(*training.changes, override))
    if value.lower() not in ("radar", "boxes"):
        raise UserError(f"The source is radar or boxes, not {value!r}.")
    settings = training.get_settings(project).select_source(value.lower(), project.dataset)
    return structs.replace(training, settings=settings)


def _has_same_labels(project: Project, run: Path, training: Training, command: str) -> bool:
    """Return whether `run` was created with the same split and label settings as `training`.

    Compares the snapshot's settings instead of the command's label options, which older runs spell
    differently.
    """
    recorded, expected = (
        list(takewhile(lambda argument: argument not in _LABEL_OPTIONS, shlex.split(text)))
        for text in (read_job(run).command, command)
    )
    settings = training.get_settings(project).adapt_to_dataset(project.dataset)
    settings = structs.replace(settings, cameras=tuple(settings.resolve_cameras(project.dataset)))
    return recorded == expected and read_manifest(run / SNAPSHOT_DIRECTORY).settings == settings


def run_ablation(
    project: Project,
    training: Training,
    overrides: Sequence[str],
    output_directory: Path,
    launch: LaunchConfig = _LOCAL_LAUNCH,
    progress: Progress = ignore_progress,
) -> dict[str, Scores]:
    """Train the baseline and one variant per override, and return their scores by name.

    Each is a job in a subdirectory of `output_directory`. A repeated call resumes unfinished jobs.
    """

    def report_progress(name: str, stage: str, fraction: float) -> None:
        progress(f"{name}: {stage}", fraction)

    training = structs.replace(training, settings=training.get_settings(project))
    trainings = {BASELINE_NAME: training} | {
        override: apply_override(project, training, override) for override in overrides
    }
    recipes = {name: variant.load_recipe(launch) for name, variant in trainings.items()}  # validates early
    for name in overrides:
        if (recipes[name], trainings[name].settings) == (recipes[BASELINE_NAME], training.settings):
            raise UserError(f"{name} changes nothing in this recipe. Name other variations with --vary.")
    output_directory = project.checked_output(output_directory).resolve()
    runs = {name: output_directory / f"{index}-{make_slug(name, 50)}" for index, name in enumerate(trainings)}
    for name, run in runs.items():  # prepare all runs first, so that they use the same verdicts
        command = shlex.join(["dopplerlens", *trainings[name].build_arguments(project, run)])
        if not (run / JOB_FILE).exists():
            prepare_training(project, trainings[name], run, launch, command, progress)
        elif read_recipe(run) != recipes[name] or not _has_same_labels(
            project, run, trainings[name], command
        ):
            raise UserError(f"{run} holds a run of another recipe, split or filter. Choose a new directory.")
    for name, run in runs.items():
        if get_status(run).state != "finished":
            final_status = resume_in_foreground(run, partial(report_progress, name), launch)
            if final_status.state != "finished":
                raise UserError(f"{name}: {final_status.explanation}\nRun the same command again to resume.")
    return {name: read_scores(run) for name, run in runs.items()}
