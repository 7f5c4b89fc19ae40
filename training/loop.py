"""The training loop, for any device and process count, and the saving and scoring that follow it."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from msgspec import structs
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from dopplerlens.core.evaluation.model_card import ModelCard, save_card
from dopplerlens.core.evaluation.predictions import PREDICTIONS_FILE
from dopplerlens.core.evaluation.scores import SCORES_FILE
from dopplerlens.core.failures.run_reports import AnyScores, summarize_any_scores
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Cancelled, Progress
from dopplerlens.training.checkpoints import gather_state_dict, restore_checkpoint, save_checkpoint
from dopplerlens.training.devices import format_training_setup, prepare_network_and_optimiser
from dopplerlens.training.model_kind import LoopRecipe
from dopplerlens.training.weights import Tensors

_WARMUP_FRACTION = 0.1
_MAX_GRADIENT_NORM = 1.0
_LOSS_LOG_INTERVAL = 5  # steps between points of the loss curve


class TrainingModule[Batch](Protocol):
    """The model-specific part of the training loop: data, network, loss, validation and saving."""

    def prepare_data(self, progress: Progress) -> None:
        """Precompute the data that all steps share. Called at every start, on the main process only."""

    def build_model(self) -> nn.Module:
        """Return the untrained network. FSDP shards each trainable `ModuleList` block separately."""

    def sample_batch(self, rng: np.random.Generator, batch_size: int) -> Batch:
        """Sample a training batch, with `rng` as the only source of randomness."""

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor: ...

    def validate_model(self, network: nn.Module, device: torch.device) -> dict[str, float]:
        """Return `val_<metric>` values, each with its `static_<metric>` baseline."""

    def save_model(self, weights: Tensors, steps: int, device: torch.device) -> None:
        """Save a model that `load_network` can load."""

    def delete_cache(self) -> None:
        """Delete the files that only a resume would need."""


@dataclass(frozen=True)
class TrainingResult:
    weights: Tensors  # empty in all but the main process
    steps: int
    is_complete: bool  # false after a stop before the recipe's last step


@dataclass(frozen=True)
class _BatchDataset(Dataset[Any]):
    """Batches that depend only on the seed and their index, so a resume needs no loader state."""

    sample_batch: Callable[[np.random.Generator, int], Any]
    recipe: LoopRecipe

    def __getitem__(self, batch_index: int) -> Any:
        return self.sample_batch(np.random.default_rng([self.recipe.seed, batch_index]), self.recipe.batch)


def _prepare_on_main_process(
    module: TrainingModule[Any], accelerator: Accelerator, reporter: Reporter
) -> None:
    """Run `module.prepare_data` on the main process. On a stop request, all ranks raise `Cancelled`."""
    try:
        if accelerator.is_main_process:
            module.prepare_data(reporter.report_progress_or_stop)
    except Cancelled:
        accelerator.set_trigger()
    if accelerator.check_trigger():
        accelerator.end_training()
        raise Cancelled


def run_training_loop(
    run: Path, module: TrainingModule[Any], recipe: LoopRecipe, accelerator: Accelerator, reporter: Reporter
) -> TrainingResult:
    """Train from the run's checkpoint, if any, until the recipe ends or the user asks for a stop."""
    _prepare_on_main_process(module, accelerator, reporter)
    torch.manual_seed(recipe.seed)
    network, optimiser = prepare_network_and_optimiser(module.build_model(), recipe, accelerator)
    settings = {name: str(value) for name, value in structs.asdict(recipe).items()} | {
        "processes": str(accelerator.num_processes)
    }
    step = restore_checkpoint(run, network, optimiser.optimizer, accelerator.scaler, settings)
    if step and recipe.selects_checkpoint:  # the job may have ended before validating that checkpoint
        _run_validation(module, network, accelerator)
    accelerator.print(
        f"Step {step} of {recipe.steps}, on {format_training_setup(accelerator, network)}", flush=True
    )
    batches = _iter_batches(module, recipe, accelerator, step)
    is_main_process = accelerator.is_main_process
    losses: list[Tensor] = []
    should_stop = False
    while step < recipe.steps and not should_stop:
        torch.manual_seed(hash((recipe.seed, step, accelerator.process_index)))  # for dropout
        for group in optimiser.param_groups:
            group["lr"] = recipe.learning_rate * _compute_lr_factor(step, recipe.steps)
        for remaining_count in reversed(range(recipe.accumulate)):
            with accelerator.no_sync(network) if remaining_count else nullcontext():
                with accelerator.autocast():
                    loss = module.compute_loss(network, next(batches))
                accelerator.backward(loss / recipe.accumulate)
            losses.append(loss.detach())
        accelerator.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
        optimiser.step()
        optimiser.zero_grad()
        step += 1

        if is_main_process and reporter.is_stop_requested():
            accelerator.set_trigger()
        should_stop = accelerator.check_trigger()
        should_save = should_stop or step == recipe.steps or step % recipe.checkpoint_every == 0
        metrics = {}
        if should_save or step % _LOSS_LOG_INTERVAL == 0:
            metrics["loss"] = _reduce_mean_loss(losses, accelerator)
            losses = []
        if should_save:
            # Before validation, which may run out of memory or past Slurm's time limit.
            save_checkpoint(run, network, optimiser.optimizer, accelerator.scaler, settings, step)
            metrics |= _run_validation(module, network, accelerator)
            metrics_text = ", ".join(f"{name} {value:.3f}" for name, value in metrics.items())
            accelerator.print(f"Step {step}: {metrics_text}", flush=True)
        if is_main_process:
            reporter.report_progress("Training", step / recipe.steps)
            if metrics:
                reporter.log_metrics(step, metrics)
    return TrainingResult(gather_state_dict(network), step, step >= recipe.steps)


def _iter_batches(
    module: TrainingModule[Any], recipe: LoopRecipe, accelerator: Accelerator, step: int
) -> Iterator[Any]:
    batches_per_step = recipe.accumulate * accelerator.num_processes
    batch_indices = range(
        step * batches_per_step + accelerator.process_index,
        recipe.steps * batches_per_step,
        accelerator.num_processes,
    )
    # A module's models and caches cannot be pickled, so loaders are forked. Only Linux does that safely.
    worker_count = recipe.loaders if sys.platform == "linux" else 0
    loader = DataLoader(
        _BatchDataset(module.sample_batch, recipe),
        batch_size=None,
        collate_fn=_collate_identity,
        sampler=batch_indices,
        num_workers=worker_count,
        multiprocessing_context="fork" if worker_count else None,
        pin_memory=accelerator.device.type == "cuda",
        generator=torch.Generator(),  # otherwise the loader would advance the global RNG, which dropout uses
    )
    return (send_to_device(batch, accelerator.device, non_blocking=loader.pin_memory) for batch in loader)


def _collate_identity[Batch](batch: Batch) -> Batch:
    return batch


def _compute_lr_factor(step: int, total_steps: int) -> float:
    """Return the learning rate multiplier at `step`: linear warm-up, then cosine decay."""
    return (
        min((step + 1) / (_WARMUP_FRACTION * total_steps), 1)
        * (1 + math.cos(math.pi * step / total_steps))
        / 2
    )


def _reduce_mean_loss(losses: list[Tensor], accelerator: Accelerator) -> float:
    loss = float(accelerator.reduce(torch.stack(losses).mean(), "mean"))
    if not math.isfinite(loss):
        raise UserError("Training diverged: the loss is not a number. Retrain with a lower learning_rate.")
    return loss


def _run_validation(
    module: TrainingModule[Any], network: nn.Module, accelerator: Accelerator
) -> dict[str, float]:
    with torch.no_grad(), accelerator.autocast():  # on every rank, since each holds an FSDP shard
        metrics = module.validate_model(network.eval(), accelerator.device)
    network.train()
    return metrics


Scorer = Callable[[TrainingResult, Progress], AnyScores | None]


def finalize_training(
    run: Path,
    module: TrainingModule[Any],
    result: TrainingResult,
    card: ModelCard,
    score_model: Scorer,
    accelerator: Accelerator,
    reporter: Reporter,
) -> bool:
    """Save and score the model on the main process, and return whether this is the main process.

    Raises `Cancelled` afterwards if `result` is incomplete.
    """
    is_main_process = accelerator.is_main_process
    device = accelerator.device
    accelerator.end_training()
    if not is_main_process:
        return False
    reporter.report_progress("Saving the model", 0)
    for filename in (SCORES_FILE, PREDICTIONS_FILE):  # from the model that an earlier stop saved
        (run / filename).unlink(missing_ok=True)
    module.save_model(result.weights, result.steps, device)
    result.weights.clear()
    accelerator.free_memory()  # before scoring loads the model again
    save_card(run, card)
    # The stop request that ended the training must not also cancel the scoring.
    is_stopping = reporter.is_stop_requested() or not result.is_complete
    if scores := score_model(
        result, reporter.report_progress if is_stopping else reporter.report_progress_or_stop
    ):
        print(*summarize_any_scores(scores), sep="\n")
    if not result.is_complete:
        raise Cancelled
    module.delete_cache()
    return True
