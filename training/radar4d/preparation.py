"""Write and read the inputs of a Radar4D-VLM training or audit in its run directory. Imports no torch."""

import shutil
from pathlib import Path
from typing import get_args

from msgspec import UNSET, Struct, structs

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.model_card import ModelCard, find_card, resolve_card, save_card
from dopplerlens.core.jobs.records import Job, LaunchConfig
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.snapshots.radar_builder import create_radar_snapshot
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS, read_radar_manifest
from dopplerlens.core.snapshots.splits import Split, split_scenes
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.training.model_kind import merge_base_card
from dopplerlens.training.radar4d.recipe import Ablation, Objective, Radar4DRecipe
from dopplerlens.training.recipes import read_recipe
from dopplerlens.training.runs import prepare_job, validate_run_directory
from dopplerlens.training.starting import Training, write_training_inputs

DETECTOR_PATH = Path("proposals/proposals.safetensors")  # relative to the run directory

PLAN_FILENAME = "plan.json"


OBJECTIVES: tuple[Objective, ...] = get_args(Objective)
ABLATIONS: dict[str, Ablation] = {
    "no_history": "history",
    "no_doppler": "doppler",
    "no_priors": "priors",
    "no_kinematic": "kinematic",
    "pooled_token": "tokens",
    "grid_tokens": "proposals",
}


PAPER_SEEDS = (41, 42, 43)


_FORMAT = 1


def write_run_inputs(
    project: Project, run: Path, split: Split, recipe: Radar4DRecipe, progress: Progress
) -> None:
    """Write the radar snapshot to `run`, and copy the proposal network of `recipe.proposals`, if set."""
    train, val = split_radar_scenes(project, split)
    if recipe.proposals:
        card = resolve_card(read_radar_card(recipe.proposals), project.dataset.scenes, recipe.proposals)
        if (points := read_radar_recipe(Path(recipe.proposals)).points) != recipe.points:
            raise UserError(
                f"The proposals of {recipe.proposals} read {points} points. Add --set points={points}."
            )
        if leaked_scenes := [scene.name for scene in val if scene.id in card.trained_on]:
            raise UserError(
                f"The proposals of {recipe.proposals} trained on {leaked_scenes[0]}. Hold out other scenes."
            )
        (run / DETECTOR_PATH).parent.mkdir(parents=True)
        shutil.copyfile(Path(recipe.proposals) / DETECTOR_PATH, run / DETECTOR_PATH)
        save_card((run / DETECTOR_PATH).parent, card)
    create_radar_snapshot(project, run / WINDOWS, {"train": train, "val": val}, recipe.points, progress)


def reject_pixel_settings(settings: LabelSettings) -> None:
    if structs.replace(settings, source="radar", unwrap_doppler=UNSET) != LabelSettings():
        raise UserError(
            "Radar4D-VLM reads the first radar, unfiltered. Leave out --filter, --camera, --radar and --also."
        )


def split_radar_scenes(project: Project, split: Split) -> tuple[list[Scene], list[Scene]]:
    if len(project.scenes()) < 2:
        raise UserError(
            "Radar4D-VLM is scored on whole scenes that it has not seen, so it needs two or more."
        )
    if split.within_scene is not None:
        raise UserError("Radar4D-VLM holds out whole scenes. Leave out --within-scene, or use --fold.")
    requested_names = {name.lower() for name in split.train + split.val}
    # The paper reserves K-Radar's sequences 49-58, so a test scene is used only if it is named.
    train, val = (
        [scene for scene in scenes if scene.split != "test" or requested_names & {"test", scene.name.lower()}]
        for scenes in split_scenes(project, split)
    )
    if not (train and val):
        raise UserError(
            f"No scene is left to {'hold out' if train else 'train on'}. Name some with --train or --val."
        )
    return train, val


def read_radar_card(run: str | Path) -> ModelCard:
    if not (card := find_card(run)) or card.kind != "radar4d":
        raise UserError(f"{run} holds no Radar4D-VLM. Name the directory of a finished `train radar4d`.")
    return card


def read_radar_recipe(run: Path) -> Radar4DRecipe:
    if not isinstance(recipe := read_recipe(run), Radar4DRecipe):
        raise UserError(f"{run} has another model's recipe. Copy the run directory again.")
    return recipe


def build_radar_card(run: Path, recipe: Radar4DRecipe) -> ModelCard:
    """Return the card that a run has, or will have once it has trained."""
    manifest = read_radar_manifest(run / WINDOWS)
    card = ModelCard(
        kind=recipe.kind_name,
        sensor="radar",
        target="relative",
        snapshot_hash=manifest.hash,
        simulated=manifest.simulated,
        calibrated_on=tuple(scene.id for scene in manifest.scenes["val"] if recipe.selection),
    ).replace_scenes(manifest.scenes)
    return merge_base_card(card, (run / DETECTOR_PATH).parent)


class AuditPlan(Struct, frozen=True):
    seeds: tuple[int, ...] = PAPER_SEEDS
    ablations: tuple[str, ...] = tuple(ABLATIONS)
    backbones: tuple[str, ...] = ()  # in addition to the recipe's base
    format: int = _FORMAT

    def __post_init__(self) -> None:
        if unknown := set(self.ablations) - ABLATIONS.keys():
            raise UserError(
                f"There is no ablation {min(unknown)}. Choose none, or from {', '.join(ABLATIONS)}."
            )
        if len(set(self.seeds)) < max(len(self.seeds), 2):
            raise UserError("An audit needs two or more different seeds. The paper has three.")

    def list_trainings(self, recipe: Radar4DRecipe) -> list[tuple[str, Radar4DRecipe]]:
        """Return each variant's name with its recipe, once for every seed."""
        aligned = structs.replace(recipe, objective="aligned")
        variants: dict[str, Radar4DRecipe] = {
            name: structs.replace(recipe, objective=name) for name in OBJECTIVES
        }
        variants |= {
            name: structs.replace(aligned, without=(*recipe.without, ABLATIONS[name]))
            for name in self.ablations
        }
        variants |= {f"backbone {name}": structs.replace(aligned, base=name) for name in self.backbones}
        return [
            (name, structs.replace(variant_recipe, seed=seed))
            for name, variant_recipe in variants.items()
            for seed in self.seeds
        ]


def read_plan(run: Path) -> AuditPlan:
    return read_document(run / PLAN_FILENAME, AuditPlan, _FORMAT, "Start a new audit.")


def prepare_audit(
    project: Project,
    training: Training,
    plan: AuditPlan,
    output_directory: Path | str,
    launch: LaunchConfig,
    command: str = "",
    progress: Progress = ignore_progress,
) -> Path:
    """Write the training inputs and `plan` to the new `output_directory`, and return its absolute path."""
    recipe = training.load_recipe(launch)
    run = validate_run_directory(project, output_directory)
    with prepare_job(project, run, Job("audit", f"Audit: {run.name}", launch, command)) as staging_directory:
        write_training_inputs(project, training, recipe, staging_directory, progress)
        save_document(staging_directory / PLAN_FILENAME, plan)
    return run
