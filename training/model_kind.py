"""The base classes of the model kinds, and the recipe fields common to all. Imports no torch."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, cast

from msgspec import Meta, Struct, structs

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.model_card import ModelCard, find_card
from dopplerlens.core.evaluation.runner import evaluate_snapshot
from dopplerlens.core.evaluation.scores import SceneScores, Scores
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.jobs.records import Device, read_job
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.labels.records import Label
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.questions.records import Answer, Model, Question
from dopplerlens.core.review.predictions import add_run_predictions
from dopplerlens.core.scenes.predictions import SceneModel
from dopplerlens.core.snapshots.dense_snapshot import create_dense_labels
from dopplerlens.core.snapshots.pixel_builder import create_label_snapshot
from dopplerlens.core.snapshots.pixel_snapshot import SNAPSHOT_DIRECTORY, LabelSnapshot, open_label_snapshot
from dopplerlens.core.snapshots.splits import Split, split_scenes
from dopplerlens.core.utils.progress import Progress

if TYPE_CHECKING:
    import torch

    from dopplerlens.training.loop import TrainingModule


class LoopRecipe(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The recipe fields that the training loop reads. Each model kind subclasses it."""

    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    steps: Annotated[int, Meta(ge=1, le=10**8)] = 2000
    batch: Annotated[int, Meta(ge=1, le=4096)] = 8  # per process and micro-batch
    accumulate: Annotated[int, Meta(ge=1, le=4096)] = 1  # micro-batches per optimiser step
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 0.002
    weight_decay: Annotated[float, Meta(ge=0, le=1)] = 0.3
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    parallel: Literal["ddp", "fsdp"] = "ddp"
    checkpoint_every: Annotated[int, Meta(ge=1)] = 200  # steps between checkpoints and validations
    loaders: Annotated[int, Meta(ge=0, le=64)] = 0  # DataLoader worker processes
    scored: Annotated[int, Meta(ge=0)] = 0  # held-out questions scored after training; 0 for all
    val: tuple[str, ...] = ()  # scenes to hold out, unless the command specifies a split

    path_fields: ClassVar[tuple[str, ...]] = ()  # case-sensitive, and made absolute if they name a directory
    list_fields: ClassVar[tuple[str, ...]] = ("val",)  # may be written as `a,b` or `a+b`

    @property
    def kind_name(self) -> str:
        """The name in the registry. A subclass declares it as `tag`, with `tag_field="model"`."""
        return str(self.__struct_config__.tag)

    @property
    def selects_checkpoint(self) -> bool:
        """Whether validation decides which weights are kept."""
        return False


def merge_base_card(card: ModelCard, base_model: str | Path) -> ModelCard:
    """Return `card` merged with the training provenance of `base_model`, if that has a card."""
    base_card = find_card(base_model) or card
    return structs.replace(
        card,
        simulated=card.simulated or base_card.simulated,
        trained_on=tuple(dict.fromkeys(card.trained_on + base_card.trained_on)),
        recordings=tuple(dict.fromkeys(card.recordings + base_card.recordings)),
        within_recording=tuple(dict.fromkeys(card.within_recording + base_card.within_recording)),
        trained_in=tuple(sorted({*card.trained_in, *base_card.trained_in})),
    )


class GpuPreset(NamedTuple):
    """The default preset on a GPU with at least `min_memory_gib`. Elsewhere the default is `cpu`."""

    name: str
    min_memory_gib: float


class ModelKind[Recipe: LoopRecipe](ABC):
    """The interface through which jobs, commands and the GUI use one kind of model.

    Subclass `PixelModelKind` or `SceneModelKind`, and import torch only inside methods. Presets are optional,
    in `resources/recipes/<name>/`.
    """

    recipe_type: type[Recipe]
    title: ClassVar[str]  # in the training dialog
    example_overrides: ClassVar[str] = "batch=16"
    gpu_preset: ClassVar[GpuPreset | None] = None
    uses_label_settings: ClassVar[bool]  # whether the project's pixel label settings apply
    is_dense: ClassVar[bool] = False  # whether one forward pass answers every pixel of a frame

    @abstractmethod
    def split_scenes(self, project: Project, split: Split) -> tuple[list[Scene], list[Scene]]:
        """Return the training and the validation scenes."""

    @abstractmethod
    def create_training_snapshot(
        self,
        project: Project,
        run: Path,
        recipe: Recipe,
        split: Split,
        settings: LabelSettings,
        target: VelocityFrame,
        progress: Progress,
    ) -> LabelSnapshot | None:
        """Write the training data to `run`. Return the snapshot whose images a packed run needs, if any."""

    @abstractmethod
    def build_card(self, run: Path, recipe: Recipe) -> ModelCard:
        """Return the card that `run` has, or will have once it has trained."""

    @abstractmethod
    def run_training(self, run: Path, recipe: Recipe, reporter: Reporter) -> None:
        """Train from the last checkpoint in `run`, then save the model, its card and its scores there."""

    @abstractmethod
    def load_model(self, name: str, card: ModelCard | None, device: Device) -> Model | SceneModel:
        """Load the run directory `name`. Only `PRETRAINED_KIND` is also given names without a `card`."""


class SceneModelKind[Recipe: LoopRecipe](ModelKind[Recipe]):
    """A kind that answers scene questions from windows of radar sweeps. Its cards have `sensor="radar"`."""

    uses_label_settings = False

    @abstractmethod
    def create_evaluation_snapshot(
        self,
        project: Project,
        run: Path,
        model_directory: Path,
        scenes: list[Scene],
        settings: LabelSettings,
        progress: Progress,
    ) -> None:
        """Write the windows of `scenes` to the evaluation directory `run`."""

    @abstractmethod
    def run_evaluation(
        self,
        run: Path,
        model_directory: Path,
        card: ModelCard,
        max_questions: int | None,
        left_out: dict[str, int],
        progress: Progress,
    ) -> SceneScores:
        """Score the model on the snapshot in `run`, and save the scores there."""

    @abstractmethod
    def build_example_preview(self, recipe: Recipe, project: Project, frame: str) -> Answer:
        """Return the inputs and targets of the training window at `frame`, without importing torch."""


class PixelModelKind[Recipe: LoopRecipe](ModelKind[Recipe]):
    """A camera model kind.

    A subclass implements `build_training_module`, `load_model` and `build_example_preview`.
    """

    uses_label_settings = True
    # How many held-out questions are scored when the user stops a training early; 0 for none.
    max_questions_on_stop: ClassVar[int] = 0

    @abstractmethod
    def build_training_module(
        self, run: Path, snapshot: LabelSnapshot, recipe: Recipe, device: "torch.device"
    ) -> "TrainingModule[Any]":
        """Return the network, batches and loss for the training loop."""

    @abstractmethod
    def build_example_preview(self, recipe: Recipe, question: Question, label: Label) -> Answer:
        """Return the inputs and targets of one training example, without importing torch."""

    def split_scenes(self, project: Project, split: Split) -> tuple[list[Scene], list[Scene]]:
        return split_scenes(project, split)

    def create_training_snapshot(
        self,
        project: Project,
        run: Path,
        recipe: Recipe,
        split: Split,
        settings: LabelSettings,
        target: VelocityFrame,
        progress: Progress,
    ) -> LabelSnapshot:
        snapshot = create_label_snapshot(project, run / SNAPSHOT_DIRECTORY, split, settings, target, progress)
        if self.uses_dense_labels(recipe):
            create_dense_labels(project, snapshot, progress)
        return snapshot

    def uses_dense_labels(self, recipe: Recipe) -> bool:
        """Return whether the snapshot also gets the dense labels of its segmented training images."""
        return False

    def build_card(self, run: Path, recipe: Recipe) -> ModelCard:
        return self.build_card_from_labels(open_label_snapshot(run / SNAPSHOT_DIRECTORY), recipe)

    def build_card_from_labels(self, snapshot: LabelSnapshot, recipe: Recipe) -> ModelCard:
        return ModelCard.from_snapshot(snapshot, recipe.kind_name)

    def run_training(self, run: Path, recipe: Recipe, reporter: Reporter) -> None:
        from dopplerlens.training.devices import create_accelerator
        from dopplerlens.training.loop import TrainingResult, finalize_training, run_training_loop

        job = read_job(run)
        snapshot = open_label_snapshot(run / SNAPSHOT_DIRECTORY)
        card = self.build_card_from_labels(snapshot, recipe)
        accelerator = create_accelerator(job.launch.device, recipe)
        module = self.build_training_module(run, snapshot, recipe, accelerator.device)

        def score_model(result: TrainingResult, progress: Progress) -> Scores | None:
            # After a stop, the user or Slurm is waiting for the job to exit.
            if not (result.is_complete or self.max_questions_on_stop):
                return None
            sample_size = (recipe.scored or None) if result.is_complete else self.max_questions_on_stop
            model = cast(Model, self.load_model(str(run), card, job.launch.device))
            return evaluate_snapshot(
                model,
                run.name,
                snapshot,
                run,
                progress,
                max_questions=sample_size,
                weights_version=str(result.steps),
            )

        result = run_training_loop(run, module, recipe, accelerator, reporter)
        is_main_process = finalize_training(run, module, result, card, score_model, accelerator, reporter)
        if is_main_process and job.project and (answer_count := add_run_predictions(Path(job.project), run)):
            print(f"Gave {answer_count:,} out-of-fold answers to the review queue.")
