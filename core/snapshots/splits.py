"""Assign scenes to the training and validation splits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.names import normalize_name_fields

if TYPE_CHECKING:
    from dopplerlens.core.datasets.records import Scene
    from dopplerlens.core.project import Project


class Split(Struct, frozen=True):
    """A split specification, by default the dataset's train and val.

    If only one of `train` and `val` is given, the other is its complement.
    """

    train: tuple[str, ...] = ()  # scene names, splits or conditions
    val: tuple[str, ...] = ()
    fold: tuple[int, int] | None = None  # hold out fold i of k, counted from 1, of `train` or of all scenes
    within_scene: int | None = None  # hold out this many last frames of each named scene, or of all

    def __post_init__(self) -> None:
        normalize_name_fields(self, "train", "val")


def split_scenes(project: Project, split: Split) -> tuple[list[Scene], list[Scene]]:
    """Return the scenes to train on and those to hold out. Only a within-scene split has any in both."""
    if split.within_scene is not None:
        if split.fold:
            raise UserError("--within-scene and --fold are two ways to hold out frames. Choose one.")
        if split.within_scene < 1:
            raise UserError("--within-scene takes the number of frames to hold out: 1 or more.")
        scenes = project.scenes(split.train + split.val)
        return scenes, scenes
    if split.fold:
        if split.val:
            raise UserError("--fold chooses the scenes to hold out. Leave out --val.")
        return _split_by_fold(project.scenes(split.train), *split.fold)
    scenes = project.scenes()
    if not (split.train or split.val):
        train = [scene for scene in scenes if scene.split == "train"]
        val = [scene for scene in scenes if scene.split == "val"]
        return train, val
    train, val = (project.scenes(names) if names else [] for names in (split.train, split.val))
    if overlap := [scene.name for scene in _filter_scenes(train, val)]:
        suffix = f" and {len(overlap) - 1:,} more are" if overlap[1:] else " is"
        raise UserError(
            f"{overlap[0]}{suffix} in both the training and the validation split, so the score would be "
            "inflated. Name only one of --train and --val, and the other is the rest."
        )
    return (
        train or _filter_scenes(scenes, val, include=False),
        val or _filter_scenes(scenes, train, include=False),
    )


def _split_by_fold(scenes: list[Scene], fold: int, fold_count: int) -> tuple[list[Scene], list[Scene]]:
    if not (fold_count > 1 and 1 <= fold <= fold_count):
        raise UserError(f"There is no fold {fold} of {fold_count}. Count from 1, with 2 folds or more.")
    if fold_count > len(scenes):
        raise UserError(
            f"{fold_count} folds need {fold_count} scenes, and there are {len(scenes)}. Use fewer folds."
        )
    fold_indices = _assign_folds(scenes, fold_count)
    val = [scene for scene in scenes if fold_indices[scene.id] == fold - 1]
    return _filter_scenes(scenes, val, include=False), _filter_scenes(scenes, val)


def _assign_folds(scenes: list[Scene], fold_count: int) -> dict[str, int]:
    """Return each scene's fold index. Recordings are divided only if they are fewer than the folds."""
    ranks = {scene.id: scene.origin.rank for scene in scenes if scene.origin}
    if len(set(ranks.values())) < fold_count:
        ranks = {
            scene_id: rank
            for rank, scene_id in enumerate(sorted((scene.id for scene in scenes), key=compute_digest))
        }
    elif len({rank % fold_count for rank in ranks.values()}) < fold_count:  # a fold would be empty
        dense_ranks = {rank: index for index, rank in enumerate(sorted(set(ranks.values())))}
        ranks = {scene_id: dense_ranks[rank] for scene_id, rank in ranks.items()}
    return {scene_id: rank % fold_count for scene_id, rank in ranks.items()}


def _filter_scenes(
    scenes: list[Scene], reference_scenes: list[Scene], *, include: bool = True
) -> list[Scene]:
    """Return the `scenes` that are in `reference_scenes`, or those that are not if `include` is false."""
    ids = {scene.id for scene in reference_scenes}
    return [scene for scene in scenes if (scene.id in ids) == include]
