"""STAR-VLM's training module: LoRA or full tuning, with next-token loss on a clip's packed answers."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn import functional

from dopplerlens.core.questions.prompts import save_prompt_config
from dopplerlens.core.snapshots.pixel_snapshot import LabelSnapshot
from dopplerlens.core.utils.errors import ModelError, UserError
from dopplerlens.core.utils.files import create_temporary_directory, flush_to_disk
from dopplerlens.core.utils.progress import Progress
from dopplerlens.training.devices import has_gpu_bf16
from dopplerlens.training.star.examples import ExampleSampler, TrainingExample
from dopplerlens.training.star.model import (
    TREE_FAMILIES,
    PackedTree,
    TreeNetwork,
    load_processor,
    load_weights,
    read_model_family,
)
from dopplerlens.training.star.prompts import PromptBuilder
from dopplerlens.training.star.recipe import StarRecipe
from dopplerlens.training.star.tree import PrefixTree
from dopplerlens.training.weights import Tensors


def configure_tuning(model: Any, recipe: StarRecipe) -> Any:
    """Configure `model` in place for the recipe's tuning, and return the object to save.

    That is `model` itself for full tuning, and its PEFT wrapper for LoRA.
    """
    # By identity: names such as q_proj also match a vision tower.
    text_modules = {*model.get_decoder().modules(), model.get_output_embeddings()}
    if recipe.checkpointing:
        model.activation_checkpointing_enable()
    if recipe.tuning == "full":
        model.requires_grad_(recipe.vision)
        for module in text_modules:
            module.requires_grad_(True)
        return model
    target_names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not model.get_output_embeddings()
        if recipe.vision or module in text_modules
    ]
    return get_peft_model(
        model, LoraConfig(r=recipe.rank, lora_alpha=2 * recipe.rank, target_modules=target_names)
    )


def format_trainable_counts(model: nn.Module) -> str:
    counts = Counter[str]()
    for name, parameter in model.named_parameters():
        counts[".".join(name.split(".")[:2])] += parameter.numel() * parameter.requires_grad
    return "Trainable parameters: " + ", ".join(f"{prefix} {count:,}" for prefix, count in counts.items())


class StarBatch(NamedTuple):
    packed: PackedTree
    target_tokens: Tensor  # one for each output row
    question_count: int


def create_prompt_builder(recipe: StarRecipe) -> PromptBuilder:
    """Return the prompt builder for `recipe.base`. Raise `UserError` if that model cannot be trained."""
    if (family := read_model_family(recipe.base)) not in TREE_FAMILIES:
        raise UserError(
            f"{recipe.base} is a {family} model. Training needs one of {', '.join(TREE_FAMILIES)}."
        )
    if (Path(recipe.base) / "adapter_config.json").exists():
        raise UserError(
            f"{recipe.base} is a LoRA adapter, and cannot be the base of another run. Name a full model."
        )
    prompt_builder = PromptBuilder(load_processor(recipe.base), recipe.prompt_config)
    if not prompt_builder.replies_directly:
        raise UserError(f"{recipe.base} emits reasoning tokens first. Train its Instruct version.")
    return prompt_builder


def add_examples(
    tree: PrefixTree, prompt_builder: PromptBuilder, examples: Sequence[TrainingExample]
) -> list[tuple[int, int]]:
    """Add `examples` to `tree`, and return a (predicting node, token) pair for each answer token."""
    supervised = []
    for question, task, answer in examples:
        prompt = prompt_builder.build_task_prompt(question, task)
        node = tree.add_path(prompt_builder.tokenize_prompt(prompt))
        *tokens, end_token = prompt_builder.tokenize_reply(answer)
        for token in tokens:
            supervised.append((node, token))
            node = tree.add_path([token], node)
        supervised.append((node, end_token))
    return list(dict.fromkeys(supervised))  # with marker=coordinates, all labels share one ego speed prompt


def _load_trained_weights(model: nn.Module, weights: Tensors) -> None:
    """Load `weights`, which lack the frozen ones. Raise `ModelError` unless they are the trainable ones."""
    trainable_names = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    unexpected_names = model.load_state_dict(weights, strict=False).unexpected_keys
    if mismatched := sorted({*unexpected_names, *(trainable_names - weights.keys())}):
        raise ModelError(
            f"{len(mismatched):,} trained weights, such as {mismatched[0]}, do not match the base model. "
            "Restore the base that the run started with, and resume."
        )


class StarTrainingModule:
    def __init__(self, run: Path, snapshot: LabelSnapshot, recipe: StarRecipe, device: torch.device) -> None:
        self._run = run
        self._snapshot = snapshot
        self._recipe = recipe
        self._device = device
        self._prompt_builder = create_prompt_builder(recipe)
        self._training_sampler, self._validation_sampler = (
            ExampleSampler(snapshot, split_name, recipe.tasks, recipe.labels)
            for split_name in ("train", "val")
        )
        # FlashAttention requires a GPU with bf16 support, and half precision.
        self._has_flash_attention = has_gpu_bf16(device) and recipe.precision != "fp32"
        self._network: TreeNetwork | None = None  # without the wrapper that the loop may add

    def prepare_data(self, progress: Progress) -> None:
        self._snapshot.check_images()
        progress("Loading the base model", 0)

    def build_model(self) -> nn.Module:
        recipe = self._recipe
        # Trainable weights need fp32. Frozen weights may use bf16, which halves their memory.
        uses_half_precision = recipe.tuning == "lora" and recipe.precision in ("auto", "bf16")
        model = load_weights(recipe.base, self._device, None if uses_half_precision else torch.float32)
        configure_tuning(model, self._recipe)
        print(format_trainable_counts(model))
        self._network = TreeNetwork(model, self._prompt_builder, frozen_vision=not self._recipe.vision)
        return self._network

    def sample_batch(self, rng: np.random.Generator, batch_size: int) -> StarBatch:
        if self._recipe.memorise:
            return self._pack_clips([self._training_sampler.select_fixed_examples(self._recipe.memorise)])
        return self._pack_clips([self._training_sampler.sample_examples(rng) for _ in range(batch_size)])

    def _pack_clips(self, clips: Sequence[Sequence[TrainingExample]]) -> StarBatch:
        assert self._network
        tree = self._network.create_tree()
        supervised = [pair for clip in clips for pair in add_examples(tree, self._prompt_builder, clip)]
        if not supervised:
            raise UserError(
                "A clip's labels answer none of the recipe's tasks. Add one to `tasks` that they answer."
            )
        nodes, tokens = zip(*supervised, strict=True)
        packed = self._network.pack_tree(tree, nodes, has_flash_attention=self._has_flash_attention)
        return StarBatch(packed, torch.tensor(tokens), tokens.count(self._prompt_builder.end_id))

    def compute_loss(self, network: nn.Module, batch: StarBatch) -> Tensor:
        return functional.cross_entropy(network(batch.packed), batch.target_tokens)

    def validate_model(self, network: nn.Module, device: torch.device) -> dict[str, float]:
        rng = np.random.default_rng(0)
        batches = (
            self._pack_clips([self._validation_sampler.sample_examples(rng)])
            for _ in range(self._recipe.validation_clips)
        )
        losses = [self.compute_loss(network, send_to_device(batch, device)) for batch in batches]
        return {"val_loss": float(torch.stack(losses).mean())}

    def save_model(self, weights: Tensors, steps: int, device: torch.device) -> None:
        self._network = None  # the last reference to the trained network
        dtype = torch.float32 if self._recipe.tuning == "full" else torch.bfloat16  # an adapter saves no base
        model = load_weights(self._recipe.base, torch.device("cpu"), dtype)
        tuned_model = configure_tuning(model, self._recipe)
        _load_trained_weights(model, {name.removeprefix("model."): weights[name] for name in weights})
        with create_temporary_directory(self._run) as temporary_directory:
            tuned_model.save_pretrained(temporary_directory)
            self._prompt_builder.processor.save_pretrained(temporary_directory)
            for file in list(temporary_directory.iterdir()):
                flush_to_disk(file)
                file.replace(self._run / file.name)
        save_prompt_config(self._run, self._prompt_builder.prompt_config)

    def delete_cache(self) -> None:
        """Do nothing: image features are cached in memory only."""
