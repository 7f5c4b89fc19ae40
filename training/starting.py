"""The training job: create its run directory, optionally packed for another machine, and run it.

Imports no torch, so the GUI can call it.
"""

import shutil
from importlib.resources import files
from pathlib import Path
from typing import Any

from msgspec import Struct

from dopplerlens.core.evaluation.scores import SceneScores, Scores, read_scene_scores, read_scores
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.jobs.control import run_in_foreground
from dopplerlens.core.jobs.records import Job, LaunchConfig
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.snapshots.arguments import (
    build_label_arguments,
    build_project_arguments,
    format_options,
)
from dopplerlens.core.snapshots.pixel_snapshot import LabelSnapshot
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS
from dopplerlens.core.snapshots.splits import Split
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.names import normalize_name_fields
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.training.model_kind import LoopRecipe, ModelKind
from dopplerlens.training.recipes import load_recipe, read_recipe, save_recipe
from dopplerlens.training.registry import get_model_kind
from dopplerlens.training.runs import prepare_job, validate_run_directory

_PACK_IGNORE_PATTERNS = shutil.ignore_patterns("__pycache__", "simulator")

_LOCAL_LAUNCH = LaunchConfig()


def pack_run(run: Path, snapshot: LabelSnapshot | None, progress: Progress) -> None:
    """Copy the images and the code into `run`, so that it can train on another machine."""
    if snapshot:
        snapshot.copy_images(progress)
    for package in ("core", "training"):
        shutil.copytree(
            str(files(f"dopplerlens.{package}")),
            run / "code" / "dopplerlens" / package,
            ignore=_PACK_IGNORE_PATTERNS,
        )
    # A regular package takes precedence over any Dopplerlens installed on the target machine.
    (run / "code" / "dopplerlens" / "__init__.py").touch()
    for name in ("run.py", "requirements.txt"):
        (run / name).write_bytes((files("dopplerlens.resources") / "packed" / name).read_bytes())


class Training(Struct, frozen=True):
    """A training request: the model kind, recipe, split and label settings."""

    model: str = "compact"
    recipe: str = "default"  # a preset or a TOML file
    max_steps: int | None = None  # overrides the recipe's steps
    seed: int | None = None
    split: Split = Split()
    settings: LabelSettings | None = None  # by default the project's
    target: VelocityFrame = "ground"
    packed: bool = False  # whether the run includes its images and code, to train on another machine
    changes: tuple[str, ...] = ()  # recipe overrides, such as marker=arrow

    def __post_init__(self) -> None:
        normalize_name_fields(self, "changes")

    @property
    def kind(self) -> ModelKind[Any]:
        return get_model_kind(self.model)

    def get_settings(self, project: Project) -> LabelSettings:
        """Return `settings`, or else the project's, if those apply to the model kind."""
        return self.settings or (project.label_settings if self.kind.uses_label_settings else LabelSettings())

    def load_recipe(self, launch: LaunchConfig) -> LoopRecipe:
        field_overrides = (
            f"{name}={value}"
            for name, value in (("steps", self.max_steps), ("seed", self.seed))
            if value is not None
        )
        return load_recipe(self.model, self.recipe, [*self.changes, *field_overrides], launch)

    def resolve_split(self, recipe: LoopRecipe) -> Split:
        """Return `split`, or the recipe's validation scenes if `split` is the default."""
        return Split(val=recipe.val) if self.split == Split() else self.split

    def build_arguments(self, project: Project, output_directory: Path) -> list[str]:
        """Return the `dopplerlens` command-line arguments that reproduce this request."""
        split = self.split
        options = format_options(
            {
                "out": [output_directory],
                "recipe": [] if self.recipe == "default" else [self.recipe],
                "set": self.changes,
                "max-steps": [self.max_steps],
                "seed": [self.seed],
                "train": split.train,
                "val": split.val,
                "fold": ["{}/{}".format(*split.fold)] if split.fold else [],
                "within-scene": [split.within_scene],
                "target": [] if self.target == "ground" else [self.target],
            }
        )
        settings = self.get_settings(project)
        label_options = [
            *build_label_arguments(project, settings),
            "--source",
            settings.adapt_to_dataset(project.dataset).source,
        ]
        return [
            "train",
            self.model,
            *build_project_arguments(project),
            *options,
            *(label_options if self.kind.uses_label_settings else []),
            *["--pack"] * self.packed,
        ]


def prepare_training(
    project: Project,
    training: Training,
    output_directory: Path | str,
    launch: LaunchConfig = _LOCAL_LAUNCH,
    command: str = "",
    progress: Progress = ignore_progress,
) -> Path:
    """Write the labels and the recipe to the new `output_directory`, and return its absolute path."""
    recipe = training.load_recipe(launch)
    run = validate_run_directory(project, output_directory)
    job = Job("train", f"Train {training.model}: {run.name}", launch, command)
    with prepare_job(project, run, job) as staging_directory:
        write_training_inputs(project, training, recipe, staging_directory, progress)
    return run


def write_training_inputs(
    project: Project, training: Training, recipe: LoopRecipe, run: Path, progress: Progress
) -> None:
    """Write the label snapshot and `recipe` to `run`, and for a packed run the images and the code."""
    split = training.resolve_split(recipe)
    settings = training.get_settings(project)
    snapshot = training.kind.create_training_snapshot(
        project, run, recipe, split, settings, training.target, progress
    )
    save_recipe(run, recipe)
    if training.packed:
        pack_run(run, snapshot, progress)


def train_model(
    project: Project,
    out: Path | str,
    training: Training | None = None,
    launch: LaunchConfig = _LOCAL_LAUNCH,
    progress: Progress = ignore_progress,
) -> Scores | SceneScores:
    """Train as a job, wait for it, and return the scores on the held-out frames."""
    run = prepare_training(project, training or Training(), out, launch, progress=progress)
    final_status = run_in_foreground(run, progress)
    if not final_status.has_scores:
        raise UserError(final_status.explanation)
    return read_scene_scores(run) if (run / WINDOWS).is_dir() else read_scores(run)


def run_training(run: Path, reporter: Reporter) -> None:
    """Run a prepared training or audit from its last checkpoint."""
    with reporter.handle_stop():
        recipe = read_recipe(run)
        get_model_kind(recipe.kind_name).run_training(run, recipe, reporter)
