"""Radar4D-VLM's training and audit jobs: first the proposals, then the tokens and heads.

An audit saves each training and each set of predictions as a file, so it can resume at any point.
"""

import shutil
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import torch
from accelerate import Accelerator
from msgspec import structs

from dopplerlens.core.evaluation.ablation_report import summarize_audit, write_audit
from dopplerlens.core.evaluation.ablation_study import AblationCell
from dopplerlens.core.evaluation.scene_predictions import write_scene_predictions
from dopplerlens.core.evaluation.scores import SceneScores
from dopplerlens.core.jobs.records import read_job
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS, RadarSnapshot, open_radar_snapshot
from dopplerlens.core.utils.progress import Cancelled, Progress
from dopplerlens.training.devices import create_accelerator
from dopplerlens.training.loop import TrainingResult, finalize_training, run_training_loop
from dopplerlens.training.radar4d.inference import (
    Radar4DModel,
    get_score_caveats,
    predict_scenes,
    score_model,
)
from dopplerlens.training.radar4d.inputs import CACHE_DIRECTORY, CONTROLS, InputEncoder
from dopplerlens.training.radar4d.language import Backbone, BackboneLoader, read_hidden_size
from dopplerlens.training.radar4d.module import Radar4DTrainingModule
from dopplerlens.training.radar4d.preparation import DETECTOR_PATH, OBJECTIVES, build_radar_card, read_plan
from dopplerlens.training.radar4d.proposals.module import ProposalTrainingModule
from dopplerlens.training.radar4d.recipe import Radar4DRecipe
from dopplerlens.training.runs import make_slug
from dopplerlens.training.weights import MODEL_FILENAME

_PROPOSAL_CHECKPOINT_COUNT = 20


class StageReporter(Reporter):
    """Report one of a job's several trainings under its own name."""

    def __init__(self, run: Path, title: str, loss_name: str = "loss", first_step: int | None = 0) -> None:
        """`first_step` offsets the steps of the reported curves; None disables the curves."""
        super().__init__(run)
        self._title = title
        self._loss_name = loss_name
        self._first_step = first_step

    def report_progress(self, stage: str, fraction: float) -> None:
        super().report_progress(f"{self._title}: {stage.lower()}", fraction)

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        if self._first_step is not None:
            renamed_values = {
                self._loss_name if name == "loss" else name: value for name, value in values.items()
            }
            super().log_metrics(self._first_step + step, renamed_values)


def train_radar4d(run: Path, recipe: Radar4DRecipe, reporter: Reporter) -> None:
    snapshot = open_radar_snapshot(run / WINDOWS)
    card = build_radar_card(run, recipe)
    accelerator = create_accelerator(read_job(run).launch.device, recipe)
    load_backbone = lru_cache(1)(Backbone)
    check_backbone(recipe, load_backbone, accelerator.device)
    encoder = ensure_proposal_network(run, snapshot, recipe, accelerator)

    def score_trained_model(result: TrainingResult, progress: Progress) -> SceneScores:
        # After a stop, the user is waiting for the job to exit, so skip the slow language path.
        language_window_count = recipe.scored if result.is_complete else None
        model = Radar4DModel(run, encoder.device, load_backbone)
        return score_model(model, run.name, encoder, card, run, snapshot, language_window_count, {}, progress)

    stage_reporter = StageReporter(
        run, "Tokens and heads", first_step=0 if recipe.proposals else recipe.proposal_steps
    )
    module = Radar4DTrainingModule(run, snapshot, recipe, encoder, load_backbone)
    result = run_training_loop(run, module, recipe, accelerator, stage_reporter)
    if finalize_training(run, module, result, card, score_trained_model, accelerator, reporter):
        shutil.rmtree(encoder.cache_directory, ignore_errors=True)


def check_backbone(recipe: Radar4DRecipe, load_backbone: BackboneLoader, device: torch.device) -> None:
    """Load the language model or its config, so that an invalid `recipe.base` fails before training."""
    if recipe.objective == "none":
        read_hidden_size(recipe.base)
    else:
        load_backbone(recipe.base, device)


def ensure_proposal_network(
    run: Path, snapshot: RadarSnapshot, recipe: Radar4DRecipe, accelerator: Accelerator
) -> InputEncoder:
    """Train the proposal network unless `run` has one, and return an `InputEncoder` that uses it."""
    if not (run / DETECTOR_PATH).exists():
        directory = (run / DETECTOR_PATH).parent
        stage_reporter = StageReporter(run, "Proposals", "proposal_loss")
        proposal_recipe = structs.replace(
            recipe,
            steps=recipe.proposal_steps,
            batch=recipe.proposal_batch,
            learning_rate=recipe.proposal_learning_rate,
            checkpoint_every=max(
                recipe.proposal_steps // _PROPOSAL_CHECKPOINT_COUNT, min(recipe.checkpoint_every, 100)
            ),
        )
        module = ProposalTrainingModule(run / DETECTOR_PATH, snapshot, recipe)
        result = run_training_loop(directory, module, proposal_recipe, accelerator, stage_reporter)
        if not result.is_complete:
            accelerator.end_training()
            raise Cancelled
        if accelerator.is_main_process:
            module.save_model(result.weights, result.steps, accelerator.device)
        accelerator.free_memory()
    return InputEncoder(
        run / DETECTOR_PATH, run / CACHE_DIRECTORY, snapshot.manifest.period_mps, accelerator.device
    )


def run_audit(run: Path, recipe: Radar4DRecipe) -> None:
    snapshot = open_radar_snapshot(run / WINDOWS)
    accelerator = create_accelerator(read_job(run).launch.device, recipe)
    trainings = read_plan(run).list_trainings(recipe)
    load_backbone = lru_cache(1)(Backbone)
    cells = []
    for variant_recipe in {
        variant_recipe.base: variant_recipe
        for _, variant_recipe in trainings
        if variant_recipe.objective == "aligned"
    }.values():
        check_backbone(variant_recipe, load_backbone, accelerator.device)
    encoder = ensure_proposal_network(run, snapshot, recipe, accelerator)
    for number, (variant, variant_recipe) in enumerate(trainings, 1):
        directory = run / "trainings" / f"{number:02d}-{make_slug(variant, 50)}-{variant_recipe.seed}"
        stage_reporter = StageReporter(
            run, f"{number} of {len(trainings)}, {variant}, seed {variant_recipe.seed}", first_step=None
        )
        if not (directory / MODEL_FILENAME).exists():
            print(f"Training {variant}, seed {variant_recipe.seed}.", flush=True)
            module = Radar4DTrainingModule(directory, snapshot, variant_recipe, encoder, load_backbone)
            result = run_training_loop(directory, module, variant_recipe, accelerator, stage_reporter)
            if not result.is_complete:
                raise Cancelled
            module.save_model(result.weights, result.steps, encoder.device)
            accelerator.free_memory()
        model = Radar4DModel(directory, encoder.device, load_backbone)
        for control in CONTROLS if variant in OBJECTIVES else CONTROLS[:1]:
            cells.append(
                cell := AblationCell(variant, variant_recipe.seed, control, directory / f"{control}.parquet")
            )
            if not cell.predictions.exists():
                # A deranged model's language path is wrong by design, so only its direct path is compared.
                language_window_count = (
                    variant_recipe.scored if variant_recipe.objective == "aligned" else None
                )
                scenes = snapshot.scenes["val"]
                write_scene_predictions(
                    cell.predictions,
                    predict_scenes(
                        model,
                        encoder,
                        scenes,
                        control,
                        language_window_count,
                        stage_reporter.report_progress_or_stop,
                    ),
                )
    caveats = get_score_caveats(snapshot, build_radar_card(run, recipe))
    print(*summarize_audit(write_audit(run, cells, caveats, snapshot.manifest.simulated)), sep="\n")
    shutil.rmtree(run / CACHE_DIRECTORY, ignore_errors=True)
