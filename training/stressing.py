"""The weather stress test job: create its run directory from a project, and execute it."""

from pathlib import Path

from msgspec import Struct

from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.requests import choose_target, resolve_training_scenes
from dopplerlens.core.jobs.records import Job, LaunchConfig, read_job
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.project import Project, open_project
from dopplerlens.core.questions.records import Model
from dopplerlens.core.snapshots.pixel_builder import create_evaluation_snapshot
from dopplerlens.core.snapshots.pixel_snapshot import SNAPSHOT_DIRECTORY, open_label_snapshot
from dopplerlens.core.stress.finding import get_unsupported_reason
from dopplerlens.core.stress.report import StressReport, Weather
from dopplerlens.core.stress.requests import SLOW_MODEL_QUESTIONS, StressRequest, choose_frames
from dopplerlens.core.stress.runner import run_stress_test
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.training import evaluating
from dopplerlens.training.registry import BUILT_IN_MODELS, MODEL_KINDS, get_model_kind
from dopplerlens.training.runs import (
    choose_run_directory,
    compute_weights_fingerprint,
    get_model_card,
    load_pixel_network,
    prepare_job,
)

_FORMAT = 1
_PLAN_FILENAME = "stress-plan.json"
_LOCAL_LAUNCH = LaunchConfig()


class _StressPlan(Struct, frozen=True):
    model: str
    name: str
    card: ModelCard | None
    weathers: tuple[Weather, ...]
    max_questions: int | None
    format: int = _FORMAT


def prepare_stress(
    project: Project,
    request: StressRequest,
    output_directory: Path | str | None = None,
    launch: LaunchConfig = _LOCAL_LAUNCH,
    command: str = "",
    progress: Progress = ignore_progress,
    *,
    loads_model: bool = True,
) -> Path:
    """Write the label snapshot and the plan to a new run directory, and return its path."""
    evaluation_request, name = evaluating.resolve_request(request.evaluation)
    if loads_model and (error_message := get_unsupported_reason(evaluation_request.model)):
        raise UserError(error_message)
    evaluating.check_request(project, evaluation_request, output_directory, launch)
    run = choose_run_directory(project, output_directory, "stress", name)
    card = get_model_card(evaluation_request.model)
    target = choose_target(None, card)
    is_dense = card is not None and card.kind in MODEL_KINDS and get_model_kind(card.kind).is_dense
    card = resolve_training_scenes(card, project, evaluation_request, target)
    frames = choose_frames(project, request, card, progress)
    max_questions = request.max_questions or (
        None if is_dense or name in BUILT_IN_MODELS else SLOW_MODEL_QUESTIONS
    )
    title = f"Stress {name} with simulated {' and '.join(request.weathers)}"
    with prepare_job(
        project, run, Job("stress", title, launch, command, model=evaluation_request.model)
    ) as staging_directory:
        settings = evaluation_request.get_settings(project)
        create_evaluation_snapshot(
            project, staging_directory / SNAPSHOT_DIRECTORY, frames, settings, target, progress
        )
        save_document(
            staging_directory / _PLAN_FILENAME,
            _StressPlan(evaluation_request.model, name, card, request.weathers, max_questions),
        )
    return run


def run_stress(run: Path, reporter: Reporter) -> None:
    """Execute a prepared run, resuming from its saved progress."""
    with reporter.handle_stop():
        _execute_plan(run, reporter.report_progress_or_stop)


def stress_model(
    project: Project,
    request: StressRequest | str,
    out: Path | str | None = None,
    answerer: Model | None = None,
    progress: Progress = ignore_progress,
) -> StressReport:
    """Run the stress test in this process, bypassing the job queue.

    If `answerer` is given, it is the model under test, and the request's `model` only provides its name.
    """
    request = StressRequest(request) if isinstance(request, str) else request
    run = prepare_stress(project, request, out, progress=progress, loads_model=answerer is None)
    return _execute_plan(run, progress, answerer)


def _execute_plan(run: Path, progress: Progress, model: Model | None = None) -> StressReport:
    plan = read_document(run / _PLAN_FILENAME, _StressPlan, _FORMAT, "Start a new stress test.")
    snapshot = open_label_snapshot(run / SNAPSHOT_DIRECTORY)
    snapshot.check_images()
    progress("Loading the model", 0)
    job = read_job(run)
    project = open_project(job.data or "", job.project) if plan.model in BUILT_IN_MODELS else None
    return run_stress_test(
        model or load_pixel_network(plan.model, job.launch.device, project.masks if project else None),
        plan.name,
        snapshot,
        run,
        progress,
        weathers=plan.weathers,
        card=plan.card,
        max_questions=plan.max_questions,
        weights_version=compute_weights_fingerprint(plan.model),
        context_dataset=project.dataset if project else None,
    )
