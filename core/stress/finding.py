"""Validation of a stress test's model, and lookup of its finished tests in a project."""

from contextlib import suppress
from pathlib import Path

from dopplerlens.core.evaluation.model_card import find_card
from dopplerlens.core.jobs.records import JOB_FILE, Job, list_runs, read_job
from dopplerlens.core.project import Project
from dopplerlens.core.questions.radar_answers import RADAR
from dopplerlens.core.questions.records import CAMERA
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS
from dopplerlens.core.stress.report import STRESS_FILE, StressReport, read_stress
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import expand_user_path

_NO_CAMERA_MESSAGE = (
    "does not use the images, so fog or snow on them would change nothing. Choose a camera model."
)
_SAVED_PREDICTIONS_MESSAGE = (
    "A stress test runs a model on corrupted images, so saved predictions do not serve"
)


def get_unsupported_reason(model: str) -> str | None:
    """Return why `model` cannot be stress-tested, with a hint, or None if it can."""
    path = expand_user_path(model := model.strip())
    if not model:
        return "Name the model: camera, a run directory, or a Hugging Face name or directory."
    if model.lower() == RADAR:
        return f"{RADAR} {_NO_CAMERA_MESSAGE}"
    if model.lower() == CAMERA:
        return None
    if path.is_file() or ((path / JOB_FILE).is_file() and read_job(path).kind != "train"):
        return (
            f"{path.name} is not a model. {_SAVED_PREDICTIONS_MESSAGE}. Choose a training run or a "
            "Hugging Face model."
        )
    if (path / WINDOWS).is_dir() or ((card := find_card(path)) and card.is_scene_model):
        return f"{path.name} is a Radar4D-VLM, which {_NO_CAMERA_MESSAGE}"
    if not path.is_dir() and "/" not in model:
        return (
            f"{model} is neither a run directory nor a Hugging Face name such as owner/model. "
            f"{_SAVED_PREDICTIONS_MESSAGE}."
        )
    return None


def is_stress_job(job: Job, project: Project, model: str) -> bool:
    return (
        job.kind == "stress"
        and _is_same_model(job.model or "", model.strip())
        and job.is_in_project(project.folder)
    )


def latest_stress(project: Project, model: str) -> StressReport | None:
    """Return the newest finished stress test of `model`, or None. Damaged reports are skipped.

    `model` is a run directory or a Hugging Face name.
    """
    reports = []
    for run in {*list_runs(), *(project.folder / "runs").glob("[!.]*")}:
        with suppress(UserError, OSError):
            if (run / STRESS_FILE).is_file() and is_stress_job(job := read_job(run), project, model):
                reports.append((job.created, read_stress(run)))
    return max(reports, key=lambda entry: entry[0])[1] if reports else None


def _is_same_model(job_model: str, requested_model: str) -> bool:
    return job_model == requested_model or bool(
        job_model
        and requested_model
        and Path(job_model).resolve() == expand_user_path(requested_model).resolve()
    )
