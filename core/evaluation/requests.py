"""An evaluation request, and the selection of its scenes and velocity target."""

from collections.abc import Collection, Iterable

from msgspec import UNSET, Struct, structs

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.datasets.time_gaps import select_same_recording
from dopplerlens.core.evaluation.model_card import ModelCard, resolve_card
from dopplerlens.core.evaluation.slices import collect_conditions
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.snapshots.arguments import (
    build_label_arguments,
    build_project_arguments,
    format_options,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.names import normalize_name_fields


class Request(Struct, frozen=True):
    model: str  # radar, a run directory, a Hugging Face name or directory, or any name for `predictions`
    split: tuple[str, ...] = ()  # all, or scene names, splits or conditions; by default val
    settings: LabelSettings | None = None  # by default the project's, which do not apply to Radar4D-VLM
    target: VelocityFrame | None = None  # by default the model's own, or ground
    max_questions: int | None = None
    predictions: str | None = None  # a .csv or .parquet file of external predictions
    trained_on: tuple[str, ...] = ()  # for a model without a card: scene names, splits, conditions or none

    def __post_init__(self) -> None:
        normalize_name_fields(self, "split", "trained_on")

    def get_settings(self, project: Project) -> LabelSettings:
        """Return `settings`, or else the project's. Evaluation scores both label sources, radar first."""
        settings = self.settings or structs.replace(project.label_settings, source="radar")
        return structs.replace(
            settings, unwrap_doppler=UNSET
        )  # no option records it, so K-Radar uses its boxes

    def build_arguments(self, project: Project) -> list[str]:
        """Return the command-line arguments, after `dopplerlens`, that reproduce this request."""
        options: dict[str, Iterable[object]] = {
            "model": [self.model],
            "predictions": [self.predictions],
            "trained-on": self.trained_on,
            "split": self.split,
            "target": [self.target],
            "max-questions": [self.max_questions],
        }
        return [
            "eval",
            *build_project_arguments(project),
            *format_options(options),
            *(build_label_arguments(project, self.settings) if self.settings else []),
        ]


def resolve_training_scenes(
    card: ModelCard | None, project: Project, request: Request, target: VelocityFrame
) -> ModelCard | None:
    """Resolve the card's training data in this project, and add the scenes in `request.trained_on`."""
    scenes = project.dataset.scenes
    names = request.trained_on
    card = card and resolve_card(card, scenes, request.model)
    if not names:
        return card
    trained_scenes = [] if [name.lower() for name in names] == ["none"] else project.scenes(names)
    card = card or ModelCard(kind="other", target=target)
    ids = tuple(sorted({*card.trained_on, *(scene.id for scene in trained_scenes)}))
    sharing_ids = (scene.id for scene in select_same_recording(scenes, trained_scenes))
    return structs.replace(
        card,
        trained_on=ids,
        trained_in=collect_conditions(trained_scenes, *card.trained_in),
        within_recording=tuple(sorted({*card.within_recording, *sharing_ids}.difference(ids))),
    )


def choose_target(
    requested: VelocityFrame | None, card: ModelCard | None, default: VelocityFrame = "ground"
) -> VelocityFrame:
    """Return the card's target, else `requested`, else `default`. Raise if the first two differ."""
    if card and requested not in (None, card.target):
        raise UserError(f"The model was trained for --target {card.target}. Leave that option out.")
    return card.target if card else requested or default


def choose_scenes(
    project: Project, split: Collection[str], card: ModelCard | None
) -> tuple[dict[Scene, frozenset[str] | None], int]:
    """Return the frames to score by scene (None for all), and the count of excluded training scenes."""
    trained_ids, held_out_frames = (
        (set(card.trained_on), frozenset(card.held_out_frames)) if card else (set(), frozenset())
    )
    scenes = project.scenes()
    if split:
        scenes = scenes if "all" in map(str.lower, split) else project.scenes(list(split))
    elif held_out_frames and (trained_scenes := [scene for scene in scenes if scene.id in trained_ids]):
        scenes = trained_scenes
    elif not (scenes := [scene for scene in scenes if scene.split == "val"]):
        raise UserError("This dataset has no val scenes. Use --split all, or name scenes with --split.")
    selected = {
        scene: held_out_frames if scene.id in trained_ids else None
        for scene in scenes
        if held_out_frames or scene.id not in trained_ids
    }
    if not selected:
        raise UserError("The model trained on every scene to score. Try --split all, or another dataset.")
    return selected, len(scenes) - len(selected)
