"""STAR-VLM's entry in the model registry. Imports no torch."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from dopplerlens.core.evaluation.model_card import ModelCard, find_card, resolve_card
from dopplerlens.core.exports.mask_labels import NO_MASKS_MESSAGE
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.jobs.records import Device
from dopplerlens.core.labels.records import Label
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.questions.records import Answer, Model, PromptResponse, Question
from dopplerlens.core.snapshots.dense_snapshot import read_dense_labels
from dopplerlens.core.snapshots.pixel_snapshot import LabelSnapshot
from dopplerlens.core.snapshots.splits import Split
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress
from dopplerlens.training.model_kind import GpuPreset, PixelModelKind, merge_base_card
from dopplerlens.training.star.examples import format_answers
from dopplerlens.training.star.recipe import StarRecipe

if TYPE_CHECKING:
    import torch

    from dopplerlens.training.loop import TrainingModule


class StarKind(PixelModelKind[StarRecipe]):
    recipe_type = StarRecipe
    title = "STAR-VLM: a fine-tuned vision-language model"
    example_overrides = "marker=arrow tasks=motion+radial"
    gpu_preset = GpuPreset("lora", min_memory_gib=15)

    def create_training_snapshot(
        self,
        project: Project,
        run: Path,
        recipe: StarRecipe,
        split: Split,
        settings: LabelSettings,
        target: VelocityFrame,
        progress: Progress,
    ) -> LabelSnapshot:
        snapshot = super().create_training_snapshot(project, run, recipe, split, settings, target, progress)
        _check_base_leakage(snapshot, recipe.base)
        if recipe.mask_pixels and not read_dense_labels(snapshot.directory):
            raise UserError(f"mask_pixels=true {NO_MASKS_MESSAGE}")
        return snapshot

    def uses_dense_labels(self, recipe: StarRecipe) -> bool:
        return recipe.mask_pixels

    def build_card_from_labels(self, snapshot: LabelSnapshot, recipe: StarRecipe) -> ModelCard:
        card = super().build_card_from_labels(snapshot, recipe)
        return merge_base_card(structs.replace(card, calibrated_on=()), recipe.base)

    def build_training_module(
        self, run: Path, snapshot: LabelSnapshot, recipe: StarRecipe, device: "torch.device"
    ) -> "TrainingModule[Any]":
        from dopplerlens.training.star.module import StarTrainingModule

        return StarTrainingModule(run, snapshot, recipe, device)

    def load_model(self, name: str, card: ModelCard | None, device: Device) -> Model:
        from dopplerlens.training.star.inference import load_language_model

        return load_language_model(name, device)

    def build_example_preview(self, recipe: StarRecipe, question: Question, label: Label) -> Answer:
        # The processor imports torch, so it loads in another process.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(_build_example, recipe, question, label).result()


def _check_base_leakage(snapshot: LabelSnapshot, base: str) -> None:
    """Raise `UserError` if the model `base` trained on a validation frame of `snapshot`."""
    if card := find_card(base):
        card = resolve_card(card, snapshot.manifest.scenes["val"], base)
        trained_scene_ids = set(card.trained_on)
        held_out_frames = set(card.held_out_frames)
        for clip_sample in snapshot.get_samples("val"):
            if clip_sample.scene.id in trained_scene_ids and clip_sample.frame not in held_out_frames:
                raise UserError(
                    f"The base {base} trained on {clip_sample.scene.name}. Hold out other scenes."
                )


def _build_example(recipe: StarRecipe, question: Question, label: Label) -> Answer:
    from dopplerlens.training.star.module import create_prompt_builder

    prompt_builder = create_prompt_builder(recipe)
    radial_mps = label.radial_ground_mps if question.target == "ground" else label.radial_relative_mps
    answers = format_answers(label.motion, radial_mps, label.ego_speed_mps)
    exchanges = (
        PromptResponse(
            prompt_builder.build_task_prompt(question, task).text,
            prompt_builder.tokenizer.decode(prompt_builder.tokenize_reply(answer)),
        )
        for task in recipe.tasks
        if (answer := answers[task])
    )
    return Answer(
        recipe.base,
        exchanges=tuple(exchanges),
        images=tuple(map(prompt_builder.render_image, prompt_builder.list_image_inputs(question))),
    )
