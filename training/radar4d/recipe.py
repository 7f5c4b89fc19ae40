"""Radar4D-VLM's recipe, and its language model's prompts and answer vocabulary. Imports no torch."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from dopplerlens.core.scenes.ontology import CLASSES, COUNT
from dopplerlens.training.model_kind import LoopRecipe

Objective = Literal["aligned", "deranged", "none"]  # supervision of the language path


Ablation = Literal["history", "doppler", "priors", "kinematic", "tokens", "proposals"]

PROMPTS = {
    COUNT: "\nMoving objects:",
    "sector": "\nNearest mover's side:",
    "motion": "\nNearest mover is:",
    "risk": "\nCollision risk:",
    "category": "\nNearest mover's kind:",
    "speed_bin": "\nNearest mover's speed:",
}
_WORD_BY_CLASS = {"0": "zero", "1": "one", "2": "two", "3+": "many", "large_vehicle": "truck", "sedan": "car"}


class Radar4DRecipe(LoopRecipe, frozen=True, kw_only=True, tag_field="model", tag="radar4d"):
    """The inherited loop fields apply to the tokens and heads, which train after the proposals."""

    steps: Annotated[int, Meta(ge=1, le=10**8)] = 800
    batch: Annotated[int, Meta(ge=1, le=4096)] = 32
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 0.002
    weight_decay: Annotated[float, Meta(ge=0, le=1)] = 0.05
    checkpoint_every: Annotated[int, Meta(ge=1)] = 100
    scored: Annotated[int, Meta(ge=0)] = 200  # windows that the language path answers at the end; 0 for all
    points: Annotated[int, Meta(ge=16, le=200_000)] = 3000  # maximum per sweep
    proposals: str = ""  # a run whose proposal network to use, instead of training one
    proposal_steps: Annotated[int, Meta(ge=1, le=10**8)] = 3000
    proposal_batch: Annotated[int, Meta(ge=1, le=4096)] = 4
    proposal_learning_rate: Annotated[float, Meta(gt=0, le=1)] = 0.003
    proposal_width: Annotated[int, Meta(ge=4, le=128)] = 16  # channels of the first stage; RTNH has 64
    width: Annotated[int, Meta(ge=8, le=512, multiple_of=8)] = 64  # of a radar token
    base: Annotated[str, Meta(min_length=1)] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    objective: Objective = "aligned"
    language_batch: Annotated[int, Meta(ge=1, le=4096)] = 2  # windows per batch in the language loss
    selection: Annotated[int, Meta(ge=0)] = 0  # held-out windows that choose the checkpoint; 0 takes the last
    without: tuple[Ablation, ...] = ()

    path_fields: ClassVar[tuple[str, ...]] = ("base", "proposals")
    list_fields: ClassVar[tuple[str, ...]] = ("val", "without")

    @property
    def selects_checkpoint(self) -> bool:
        return self.selection > 0


def list_answer_words(field: str) -> list[str]:
    return [f" {_WORD_BY_CLASS.get(name, name)}" for name in CLASSES[field]]
