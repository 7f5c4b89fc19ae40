"""The evaluation job: create its run directory from a project, and execute it."""

from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.pixel_import import (
    ImportedPixelPredictions,
    evaluate_imported,
    read_pixel_table,
)
from dopplerlens.core.evaluation.predictions import (
    PREDICTIONS_FILE,
    PredictionMetadata,
    check_max_questions,
    choose_samples,
    is_scene_predictions,
)
from dopplerlens.core.evaluation.requests import (
    Request,
    choose_scenes,
    choose_target,
    resolve_training_scenes,
)
from dopplerlens.core.evaluation.runner import evaluate_snapshot, get_evaluation_scope
from dopplerlens.core.evaluation.scene_import import (
    ImportedScenePredictions,
    is_scene_table,
    read_scene_table,
    score_imported_scenes,
)
from dopplerlens.core.evaluation.scores import (
    SCORES_FILE,
    SceneScores,
    Scores,
    read_scene_scores,
    read_scores,
)
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.jobs.records import Job, LaunchConfig, read_job
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.labels.frames import NO_DOPPLER_MESSAGE
from dopplerlens.core.labels.settings import LabelSettings, has_doppler
from dopplerlens.core.project import Project, open_project
from dopplerlens.core.questions.clip import ContextModel
from dopplerlens.core.questions.radar_answers import RADAR
from dopplerlens.core.questions.records import Model
from dopplerlens.core.review.predictions import add_run_predictions
from dopplerlens.core.snapshots.pixel_builder import create_evaluation_snapshot
from dopplerlens.core.snapshots.pixel_snapshot import SNAPSHOT_DIRECTORY, LabelSnapshot, open_label_snapshot
from dopplerlens.core.utils.database import Connection, connect, enable_disk_spilling
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import ModelError, UserError
from dopplerlens.core.utils.files import expand_user_path
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.training import models
from dopplerlens.training.model_kind import SceneModelKind
from dopplerlens.training.registry import BUILT_IN_MODELS, get_model_kind
from dopplerlens.training.runs import (
    choose_run_directory,
    compute_weights_fingerprint,
    get_model_card,
    load_pixel_network,
    prepare_job,
    validate_run_directory,
)

_FORMAT = 1
_PLAN_FILENAME = "evaluation.json"
_LOCAL_LAUNCH = LaunchConfig()


class _EvaluationPlan(Struct, frozen=True):
    request: Request
    name: str
    card: ModelCard | None
    left_out: dict[str, int]
    format: int = _FORMAT


def prepare_evaluation(
    project: Project,
    request: Request,
    output_directory: Path | str | None = None,
    launch: LaunchConfig = _LOCAL_LAUNCH,
    command: str = "",
    progress: Progress = ignore_progress,
) -> Path:
    """Write the label snapshot and the plan to a new run directory, and return its path.

    Imported predictions are scored immediately.
    """
    request, name = resolve_request(request)
    check_request(project, request, output_directory, launch)
    run = choose_run_directory(project, output_directory, "eval", name)
    if request.predictions or name == RADAR:
        launch = structs.replace(launch, device="cpu")  # no network runs, so it does not queue for a GPU
    job = Job("eval", f"Evaluate {name}", launch, command, model=request.model)
    with (
        connect() as database,
        enable_disk_spilling(database, run.parent),
        prepare_job(project, run, job) as staging_directory,
    ):
        imported = _read_predictions(database, request, progress)
        card, target = _resolve_card_and_target(project, request, name, imported)
        scenes, trained_scene_count = choose_scenes(project, request.split, card)
        left_out = {"scenes_trained_on": trained_scene_count} if trained_scene_count else {}
        if isinstance(imported, ImportedScenePredictions):
            score_imported_scenes(
                project, imported, name, card, scenes, left_out, staging_directory, progress
            )
        elif card and card.is_scene_model:
            if imported:
                raise UserError(
                    f"{imported.path.name} has pixel predictions, but {name} is a scene model. Name another."
                )
            _get_scene_kind(card).create_evaluation_snapshot(
                project,
                staging_directory,
                Path(request.model),
                list(scenes),
                request.settings or LabelSettings(),
                progress,
            )
        else:
            if imported:
                imported.move_to_disk(staging_directory.parent)  # deleted after staging
            settings = request.get_settings(project)
            request = structs.replace(request, settings=settings)  # unaffected by later project edits
            snapshot = create_evaluation_snapshot(
                project, staging_directory / SNAPSHOT_DIRECTORY, scenes, settings, target, progress
            )
            left_out = {
                f"frames_{reason}": count for reason, count in snapshot.manifest.frames_left_out.items()
            } | left_out
            if imported:
                imported_metadata = imported.metadata
                prediction_metadata = PredictionMetadata(
                    name=name,
                    card=card,
                    untuned=bool(imported_metadata and imported_metadata.untuned),
                    left_out=left_out,
                )
                sample_size = request.max_questions or (
                    imported_metadata.max_questions if imported_metadata else None
                )
                evaluate_imported(
                    imported, prediction_metadata, snapshot, staging_directory, sample_size, progress
                )
            else:
                _, allowed_gaps = get_evaluation_scope(name, card)
                choose_samples(snapshot, card, allowed_gaps)  # raises before the job is queued
        save_document(staging_directory / _PLAN_FILENAME, _EvaluationPlan(request, name, card, left_out))
    return run


def _get_scene_kind(card: ModelCard) -> SceneModelKind[Any]:
    if not isinstance(kind := get_model_kind(card.kind), SceneModelKind):
        raise ModelError(f"A model of kind {card.kind!r} cannot read radar. Copy the run directory again.")
    return kind


def _resolve_card_and_target(
    project: Project,
    request: Request,
    name: str,
    imported: ImportedPixelPredictions | ImportedScenePredictions | None,
) -> tuple[ModelCard | None, VelocityFrame]:
    metadata = imported.metadata if imported else None
    card = None
    if metadata:
        card = metadata.card
    elif name != RADAR:
        card = get_model_card(request.model)
    target: VelocityFrame = "relative"
    if not isinstance(imported, ImportedScenePredictions):
        target = choose_target(request.target, card, imported.target if imported else "ground")
    return resolve_training_scenes(card, project, request, target), target


def _read_predictions(
    database: Connection, request: Request, progress: Progress
) -> ImportedPixelPredictions | ImportedScenePredictions | None:
    if not request.predictions:
        return None
    if not is_scene_table(path := expand_user_path(request.predictions)):
        return read_pixel_table(path, progress, database)
    if request.target == "ground":
        raise UserError("Scene questions ask for the relative velocity. Leave out --target.")
    if request.max_questions:
        raise UserError("Imported scene answers are scored on every window. Leave out --max-questions.")
    return read_scene_table(path)


def check_request(
    project: Project, request: Request, output_directory: Path | str | None, launch: LaunchConfig
) -> None:
    """Raise `UserError` for the invalid arguments that can be detected without slow work."""
    if not request.model.strip():
        raise UserError(
            "Name the model with --model: radar, camera, a run directory, "
            "or a Hugging Face name or directory."
        )
    if request.model.lower() == RADAR and not request.predictions and not project.dataset.has_boxes:
        raise UserError(f"radar is scored against box labels only, and {project.dataset.version} has none.")
    if request.model.lower() == RADAR and not request.predictions and not has_doppler(project.dataset):
        raise UserError(f"{NO_DOPPLER_MESSAGE} Score a trained model instead.")
    is_path = request.model.startswith((".", "~")) or Path(request.model).is_absolute()
    if is_path and not request.predictions and not Path(request.model).is_dir():
        raise UserError(
            f"{request.model} is not a directory. Name a run directory; `dopplerlens jobs` lists them."
        )
    check_max_questions(request.max_questions)
    launch.require_one_process()
    if output_directory:
        validate_run_directory(project, output_directory)


def run_evaluation(run: Path, reporter: Reporter) -> None:
    """Execute a prepared run, resuming from its saved progress."""
    with reporter.handle_stop():
        _execute_plan(run, reporter.report_progress_or_stop)


def evaluate_model(
    project: Project,
    request: Request | str,
    out: Path | str | None = None,
    answerer: Model | None = None,
    progress: Progress = ignore_progress,
) -> Scores | SceneScores:
    """Score a model in this process, bypassing the job queue.

    If `answerer` is given, it is the model under test, and the request's `model` only provides its name.
    """
    request = Request(request) if isinstance(request, str) else request
    return _execute_plan(prepare_evaluation(project, request, out, progress=progress), progress, answerer)


def _execute_plan(run: Path, progress: Progress, model: Model | None = None) -> Scores | SceneScores:
    job = read_job(run)
    plan = read_document(run / _PLAN_FILENAME, _EvaluationPlan, _FORMAT, "Start a new evaluation.")
    if plan.request.predictions and is_scene_predictions(run / PREDICTIONS_FILE):
        return read_scene_scores(run)
    if plan.card and plan.card.is_scene_model:
        return _get_scene_kind(plan.card).run_evaluation(
            run, Path(plan.request.model), plan.card, plan.request.max_questions, plan.left_out, progress
        )
    if not (run / SCORES_FILE).is_file():  # imported predictions are scored already
        snapshot = open_label_snapshot(run / SNAPSHOT_DIRECTORY)
        progress("Loading the model", 0)
        evaluate_snapshot(
            model or _load_pixel_model(job, plan, snapshot),
            plan.name,
            snapshot,
            run,
            progress,
            card=plan.card,
            max_questions=plan.request.max_questions,
            left_out=plan.left_out,
            weights_version=compute_weights_fingerprint(plan.request.model),
        )
    if job.project:
        add_run_predictions(Path(job.project), run)
    return read_scores(run)


def _load_pixel_model(job: Job, plan: _EvaluationPlan, snapshot: LabelSnapshot) -> Model:
    if plan.name == RADAR:
        return models.load_model(RADAR, open_project(job.data or "", job.project), plan.request.settings)
    snapshot.check_images()
    if plan.name in BUILT_IN_MODELS:
        project = open_project(job.data or "", job.project)
        return ContextModel(load_pixel_network(plan.name, job.launch.device, project.masks), project.dataset)
    return load_pixel_network(plan.request.model, job.launch.device)


def resolve_request(request: Request) -> tuple[Request, str]:
    """Return `request` with an absolute model path, and the model name that scores display."""
    model = request.model.strip()
    reserved_names = (RADAR, *BUILT_IN_MODELS)
    if model.lower() in reserved_names:
        return structs.replace(request, model=model.lower()), model.lower()
    if model and expand_user_path(model).is_dir():
        directory = expand_user_path(model).resolve()
        name = str(directory) if directory.name in reserved_names else directory.name
        return structs.replace(request, model=str(directory)), name
    return structs.replace(request, model=model), model
