"""The compact model's recipe and its entry in the model registry. Imports no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.jobs.records import Device
from dopplerlens.core.labels.records import Label
from dopplerlens.core.questions.records import TARGET_TEXTS, Answer, Model, Question, format_speed
from dopplerlens.core.snapshots.dense_snapshot import read_dense_labels
from dopplerlens.core.snapshots.pixel_snapshot import LabelSnapshot
from dopplerlens.training.compact.images import FRAME_COUNT, load_preprocessed_image
from dopplerlens.training.model_kind import LoopRecipe, PixelModelKind

if TYPE_CHECKING:
    import torch

    from dopplerlens.training.loop import TrainingModule


class CompactRecipe(LoopRecipe, frozen=True, kw_only=True, tag_field="model", tag="compact"):
    width: Annotated[int, Meta(ge=4, le=128)] = 32  # channels of the finest level
    dense: bool = True  # whether to train on masks too, if any training image has them


class CompactKind(PixelModelKind[CompactRecipe]):
    recipe_type = CompactRecipe
    title = "Compact: small and quick, answers every pixel"
    is_dense = True
    max_questions_on_stop = 300

    def uses_dense_labels(self, recipe: CompactRecipe) -> bool:
        return recipe.dense

    def build_training_module(
        self, run_directory: Path, snapshot: LabelSnapshot, recipe: CompactRecipe, device: "torch.device"
    ) -> "TrainingModule[Any]":
        from dopplerlens.training.compact.dense_module import DenseTrainingModule
        from dopplerlens.training.compact.module import CompactTrainingModule

        if dense_labels := read_dense_labels(snapshot.directory):
            return DenseTrainingModule(run_directory, snapshot, recipe, dense_labels)
        return CompactTrainingModule(run_directory, snapshot, recipe)

    def load_model(self, name: str, card: ModelCard | None, device: Device) -> Model:
        from dopplerlens.training.compact.inference import CompactModel

        assert card
        return CompactModel(Path(name), card, device)

    def build_example_preview(self, recipe: CompactRecipe, question: Question, label: Label) -> Answer:
        radial_mps = label.radial_ground_mps if question.target == "ground" else label.radial_relative_mps
        motion = label.motion or "motion unknown"
        note = (
            f"The input is the optical flow between these images. "
            f"At pixel ({question.u:.0f}, {question.v:.0f}) of the last, "
            f"the target is: {motion}, {format_speed(radial_mps)} m/s {TARGET_TEXTS[question.target]}."
        )
        images = tuple(load_preprocessed_image(record).colour for record in question.clip[-FRAME_COUNT:])
        return Answer("the compact model", note=note, images=images)
