"""Synthetic radar windows with known predictions, for testing scene metrics and the ablation study."""

import numpy as np

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.ablation_study import AblationCell
from dopplerlens.core.evaluation.scene_predictions import AnsweredWindow, write_scene_predictions
from dopplerlens.core.scenes.ontology import CLASSES, VELOCITY

NO_CENTERS = np.empty((0, 2))


def make_scene(index, *conditions):
    return Scene(f"id{index}", f"drive {index}", "", conditions, "val", 1)


def make_ground_truth(index):
    """Return the targets of window `index`. Any 12 consecutive windows have balanced core classes."""
    return {field: names[index % min(len(names), 4)] for field, names in CLASSES.items()} | {VELOCITY: -2.0}


def make_prediction(index, is_correct):
    return {
        field: value
        for field, value in make_ground_truth(index + (not is_correct)).items()
        if field != VELOCITY
    }


def make_scene_predictions(scene, correct_cycles_by_path, cycle_count=10):
    """Return `12 * cycle_count` windows of `scene`, with a prediction from each inference path.

    Each path is correct in the first `12 * correct_cycles_by_path[path]` windows and wrong in the rest.
    """
    return [
        AnsweredWindow(
            scene,
            f"{scene.id}/{index}",
            make_ground_truth(index),
            {
                path: make_prediction(index, index // 12 < count)
                for path, count in correct_cycles_by_path.items()
            },
            NO_CENTERS,
            NO_CENTERS,
        )
        for index in range(12 * cycle_count)
    ]


def write_ablation_cell(directory, variant, seed, control, windows):
    path = directory / f"{len(list(directory.glob('*.parquet')))}.parquet"
    write_scene_predictions(path, windows)
    return AblationCell(variant, seed, control, path)
