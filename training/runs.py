"""Create a job's run directory, and read a run's model, card and warnings. Importing this loads no torch."""

import re
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from pkgutil import resolve_name

from msgspec import structs

from dopplerlens.core.evaluation.model_card import ModelCard, find_card
from dopplerlens.core.jobs.records import JOB_FILE, Device, Job, require_training, save_job
from dopplerlens.core.masks.cache import MaskCache
from dopplerlens.core.project import Project
from dopplerlens.core.questions.records import Model
from dopplerlens.core.scenes.predictions import SceneModel
from dopplerlens.core.snapshots.arguments import get_data_directory
from dopplerlens.core.snapshots.pixel_snapshot import SNAPSHOT_DIRECTORY, read_manifest
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS, read_radar_manifest
from dopplerlens.core.utils.errors import ModelError, UserError
from dopplerlens.core.utils.files import atomic_write, compute_digest, expand_user_path, require_replaceable
from dopplerlens.training.recipes import read_recipe
from dopplerlens.training.registry import BUILT_IN_MODELS, PRETRAINED_KIND, get_model_kind


@contextmanager
def prepare_job(project: Project, run: Path, job: Job) -> Iterator[Path]:
    """Yield a staging directory for the job's inputs, which becomes `run` if the block succeeds.

    `job` is saved there with the paths of `project` and its dataset.
    """
    with atomic_write(run) as staging_directory:
        yield staging_directory
        paths = {"data": str(get_data_directory(project)), "project": str(project.folder)}
        save_job(staging_directory, structs.replace(job, **paths))


def choose_run_directory(
    project: Project, output_directory: Path | str | None, job_kind: str, model_name: str
) -> Path:
    """Return the validated `output_directory`, or else a new timestamped path in the project."""
    if output_directory:
        return validate_run_directory(project, output_directory)
    stem = f"{job_kind}-{make_slug(model_name, 40).strip('-')}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(path for name in names if not (path := project.folder / "runs" / name).exists())


def validate_run_directory(project: Project, output_directory: Path | str) -> Path:
    """Return the absolute `output_directory`. Raise `UserError` if it cannot hold a new run."""
    run = project.checked_output(output_directory).resolve()
    if (run / JOB_FILE).exists():  # as when a command is repeated after a crash
        raise UserError(
            f"{run} already exists and is not an empty directory. Name a new one.\n"
            f"If its job is unfinished, resume with: {format_resume_command(run)}"
        )
    require_replaceable(run)
    return run


def format_resume_command(run: Path) -> str:
    return f"dopplerlens jobs resume {shlex.quote(str(run))}"


def make_slug(text: str, max_length: int) -> str:
    """Replace non-alphanumeric runs in `text` by hyphens, and return the last `max_length` characters."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[-max_length:]


def get_next_run_directory(project: Project) -> Path:
    runs_directory = project.folder / "runs"
    numbers = [
        int(suffix)
        for run in runs_directory.glob("run-*")
        if (suffix := run.name.removeprefix("run-")).isdecimal()
    ]
    return runs_directory / f"run-{max(numbers, default=0) + 1}"


def get_model_card(model: str) -> ModelCard | None:
    """Return the card of `model`, if any. For an unfinished training, derive it from the snapshot."""
    if model.lower() in BUILT_IN_MODELS:
        return None
    if (card := find_card(model)) or not (Path(model) / JOB_FILE).is_file():
        return card
    require_training(Path(model))
    recipe = read_recipe(Path(model))
    return get_model_kind(recipe.kind_name).build_card(Path(model), recipe)


def compute_weights_fingerprint(model: str) -> str:
    """Return a digest of the names and modification times of the safetensors files in `model`.

    This detects a model that trained further between the stop and the resume of an evaluation.
    """
    return compute_digest(
        sorted((path.name, path.stat().st_mtime_ns) for path in Path(model).glob("*.safetensors"))
    )


def read_snapshot_warnings(run: Path) -> list[str]:
    """Return the data warnings that were recorded when the snapshot of `run` was created."""
    if (run / WINDOWS).is_dir():
        return read_radar_manifest(run / WINDOWS).warnings
    return read_manifest(run / SNAPSHOT_DIRECTORY).warnings if (run / SNAPSHOT_DIRECTORY).is_dir() else []


def load_network(name: str, device: Device = "auto", masks: MaskCache | None = None) -> Model | SceneModel:
    """Load `name` with the kind on its model card; without a card, as a vision-language model.

    A built-in model needs `masks`, the project's mask cache.
    """
    if name.lower() in BUILT_IN_MODELS:
        if masks is None:
            raise ModelError(
                f"The model {name} works only on an open dataset, and answers only about pixels."
            )
        built_in_model: Model = resolve_name(BUILT_IN_MODELS[name.lower()])(masks, device)
        return built_in_model
    directory = expand_user_path(name)
    if card := find_card(name):
        return get_model_kind(card.kind).load_model(str(directory), card, device)
    if (directory / JOB_FILE).exists():
        require_training(directory)
        raise ModelError(f"{name} holds no model. Let its training finish, or stop it and keep the model.")
    return get_model_kind(PRETRAINED_KIND).load_model(name, None, device)


def load_pixel_network(name: str, device: Device = "auto", masks: MaskCache | None = None) -> Model:
    if isinstance(model := load_network(name, device, masks), SceneModel):
        raise ModelError(f"{name} sees only radar, so it cannot answer about an image.")
    return model
