"""The training module of the tokens, heads and projector, on the frozen proposal network's outputs."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dopplerlens.core.scenes.ontology import AnswerValue
from dopplerlens.core.snapshots.radar_snapshot import AnnotatedFrame, RadarSnapshot
from dopplerlens.core.utils.progress import Progress
from dopplerlens.training.checkpoints import gather_state_dict
from dopplerlens.training.radar4d.inference import (
    ModelConfig,
    decode_direct_answers,
    list_windows,
    sample_window_rows,
    save_model,
)
from dopplerlens.training.radar4d.inputs import InputEncoder, Inputs
from dopplerlens.training.radar4d.language import Backbone, BackboneLoader, read_hidden_size
from dopplerlens.training.radar4d.losses import (
    Targets,
    build_targets,
    compute_class_weights,
    compute_direct_loss,
    compute_language_loss,
)
from dopplerlens.training.radar4d.model import NetworkConfig, Outputs, Radar4D
from dopplerlens.training.radar4d.recipe import Radar4DRecipe
from dopplerlens.training.radar4d.rules import RuleBaseline, compute_core_balanced_accuracy, fit_rules
from dopplerlens.training.weights import Tensors, read_tensors, save_tensors

_BEST_WEIGHTS_FILENAME = "selected.safetensors"
_VALIDATION_WINDOW_COUNT = 512  # unless `recipe.selection` is set


class Radar4DTrainingModule:
    def __init__(
        self,
        directory: Path,
        snapshot: RadarSnapshot,
        recipe: Radar4DRecipe,
        encoder: InputEncoder,
        load_backbone: BackboneLoader = Backbone,
    ) -> None:
        self._directory = directory
        self._scenes = snapshot.scenes
        self._recipe = recipe
        self._encoder = encoder
        self._load_backbone = load_backbone

    def prepare_data(self, progress: Progress) -> None:
        self._encoder.build_inputs(
            [*self._scenes["train"], *self._scenes["val"]], self._recipe.without, progress=progress
        )

    def build_model(self) -> nn.Module:
        self._class_weights = compute_class_weights(self._targets)  # before the loader workers fork
        network = Radar4D(self._network_config)
        if self._recipe.objective == "none" and network.projector:
            for weight in network.projector.parameters():
                weight.register_hook(_require_zero_gradient)  # type: ignore[no-untyped-call]
        return network

    def sample_batch(self, rng: np.random.Generator, batch_size: int) -> tuple[Inputs, Targets]:
        rows = torch.from_numpy(rng.integers(len(self._inputs.score), size=batch_size))
        return self._inputs.select_rows(rows), self._targets.select_rows(rows)

    def compute_loss(self, network: nn.Module, batch: tuple[Inputs, Targets]) -> Tensor:
        (inputs, targets) = batch
        objective = self._recipe.objective
        outputs: Outputs = network(inputs, self._recipe.language_batch)
        assert outputs.prefix is not None
        loss = compute_direct_loss(outputs, targets, self._class_weights)
        if objective == "none":
            return loss + 0 * outputs.prefix.sum()
        deranged = objective == "deranged"
        return loss + compute_language_loss(
            self._backbone, outputs.prefix, targets, self._class_weights, deranged=deranged
        )

    def validate_model(self, network: nn.Module, device: torch.device) -> dict[str, float]:
        with torch.autocast(device.type, enabled=False):  # bf16 autocast cannot concatenate fp16 inputs
            inputs, truth = self._validation_data
        batches = (
            inputs.select_rows(slice(start, start + 128), device) for start in range(0, len(truth), 128)
        )
        score = compute_core_balanced_accuracy(
            truth, [answer for batch in batches for answer in decode_direct_answers(network(batch))]
        )
        if (
            self._recipe.selection
            and (weights := gather_state_dict(network))
            and score > self._read_best_weights()[1]
        ):
            save_tensors(self._directory / _BEST_WEIGHTS_FILENAME, weights, {"score": str(score)})
        baseline_score = compute_core_balanced_accuracy(truth, self._rules.answer(inputs))
        return {"val_core_balanced_accuracy": score, "rules_core_balanced_accuracy": baseline_score}

    def save_model(self, weights: Tensors, steps: int, device: torch.device) -> None:
        base = "" if self._recipe.objective == "none" else self._recipe.base
        config = ModelConfig(self._network_config, self._recipe.points, base, self._rules, steps)
        save_model(self._directory, self._read_best_weights()[0] or weights, config)

    def delete_cache(self) -> None:
        """Keep the best weights, since a resume after the last step could not recover them."""

    def _read_best_weights(self) -> tuple[Tensors, float]:
        if not (self._directory / _BEST_WEIGHTS_FILENAME).exists():
            return {}, -1.0
        weights, metadata = read_tensors(self._directory / _BEST_WEIGHTS_FILENAME, "Delete it to reselect.")
        return weights, float(metadata["score"])

    @cached_property
    def _network_config(self) -> NetworkConfig:
        (cells, channels) = self._inputs.context.shape[1:]
        recipe = self._recipe
        return NetworkConfig(recipe.width, channels, cells, read_hidden_size(recipe.base), recipe.without)

    @cached_property
    def _backbone(self) -> Backbone:
        with torch.random.fork_rng([]):  # loading must not advance the RNG that dropout uses
            return self._load_backbone(self._recipe.base, self._encoder.device)

    @cached_property
    def _inputs(self) -> Inputs:
        return self._encoder.build_inputs(self._scenes["train"], self._recipe.without)

    @cached_property
    def _targets(self) -> Targets:
        return build_targets(list_windows(self._scenes["train"]), self._inputs)

    @cached_property
    def _rules(self) -> RuleBaseline:
        return fit_rules(self._inputs, _get_true_answers(list_windows(self._scenes["train"])))

    @cached_property
    def _validation_data(self) -> tuple[Inputs, list[dict[str, AnswerValue]]]:
        windows = list_windows(self._scenes["val"])
        rows = sample_window_rows(windows, self._recipe.selection or _VALIDATION_WINDOW_COUNT)
        inputs = self._encoder.build_inputs(self._scenes["val"], self._recipe.without).select_rows(rows)
        return inputs, _get_true_answers([windows[row] for row in rows])


def _get_true_answers(windows: list[AnnotatedFrame]) -> list[dict[str, AnswerValue]]:
    return [window.answers or {} for window in windows]


def _require_zero_gradient(gradient: Tensor) -> None:
    # A gradient that is not finite belongs to a step that mixed precision skips.
    if gradient.nan_to_num(0, 0, 0).any():
        raise RuntimeError("The projector has a gradient although there is no language objective.")
