"""A minimal model kind that learns its recipe's `target_mps` and predicts it for every question."""

from pathlib import Path

import torch

from dopplerlens.core.questions.records import Answer
from dopplerlens.training.model_kind import LoopRecipe, PixelModelKind
from dopplerlens.training.weights import MODEL_FILENAME, read_tensors, save_tensors


class ToyRecipe(LoopRecipe, frozen=True, kw_only=True, tag_field="model", tag="toy"):
    steps: int = 40
    learning_rate: float = 0.5
    weight_decay: float = 0.0
    target_mps: float = 0.0


class ToyTrainingModule:
    def __init__(self, run, recipe):
        self.run, self.recipe = run, recipe

    def prepare_data(self, progress):
        """There is nothing to precompute."""

    def build_model(self):
        return torch.nn.Linear(1, 1, bias=False)

    def sample_batch(self, rng, size):
        return torch.ones(size, 1)

    def compute_loss(self, network, batch):
        return (network(batch) - self.recipe.target_mps).square().mean()

    def validate_model(self, network, device):
        return {}

    def save_model(self, weights, steps, device):
        save_tensors(self.run / MODEL_FILENAME, weights)

    def delete_cache(self):
        """There is nothing to delete."""


class ToyModel:
    def __init__(self, run):
        self.radial_mps = read_tensors(run / MODEL_FILENAME, "Train it again.")[0]["weight"].item()

    def answer(self, questions):
        return [Answer("toy", "moving", self.radial_mps) for _ in questions]


class ToyKind(PixelModelKind[ToyRecipe]):
    recipe_type = ToyRecipe
    title = "Toy: one radial velocity for every pixel"

    def build_training_module(self, run, snapshot, recipe, device):
        return ToyTrainingModule(run, recipe)

    def load_model(self, name, card, device):
        return ToyModel(Path(name))

    def build_example_preview(self, recipe, question, label):
        return Answer("toy", radial_ground_mps=recipe.target_mps)
