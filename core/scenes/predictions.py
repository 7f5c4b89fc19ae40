"""The scene model protocol and its predictions, with radar-free baselines for proposal recall."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from msgspec import Struct

from dopplerlens.core.radar.sweeps import SweepInput
from dopplerlens.core.scenes.ontology import REGION_HALF_WIDTH_M, REGION_LENGTH_M, AnswerValue
from dopplerlens.core.utils.arrays import Floats

DIRECT, LANGUAGE, RULES = "direct", "language", "rules"  # the prediction paths

_LATTICE_STEP_X_M = 6.0
_LATTICE_STEP_Y_M = 6.65
# Five staggered lines of 63 points in total cover almost all of the region within 4 m. The 64th is padding.
LATTICE_M: Floats = np.array(
    [
        (
            REGION_LENGTH_M / 2 + (point_index - (point_count - 1) / 2) * _LATTICE_STEP_X_M,
            line_index * _LATTICE_STEP_Y_M,
        )
        for line_index, point_count in enumerate((13, 12, 13, 12, 13), -2)
        for point_index in range(point_count)
    ]
    + [(REGION_LENGTH_M / 2 - 4.5 * _LATTICE_STEP_X_M, 0.0)]
)


class ScenePrediction(Struct, frozen=True, eq=False):
    """A scene model's answers and object proposals for one window."""

    # By prediction path, and then by field: a member of its `CLASSES`, or the velocity as a number.
    # The language path predicts no velocity, and is absent if it is not requested or not supported.
    answers: dict[str, dict[str, AnswerValue]]
    centres_m: Floats  # (proposals, 3) in the upright radar frame, by descending score
    score: Floats  # of each proposal, from 0 to 1
    radial_relative_mps: Floats
    categories: list[str]
    weights: Floats  # of each proposal in the kinematic token; they sum to 1

    @property
    def proposals(self) -> Floats:
        """A (proposals, 5) array of x, y, z, score and relative radial velocity in m/s."""
        return np.column_stack([self.centres_m, self.score, self.radial_relative_mps])


@runtime_checkable
class SceneModel(Protocol):
    """A radar model that caches per-sweep results, so that a sliding window processes one new sweep."""

    def get_max_point_count(self) -> int:
        """Return the maximum number of points per input sweep."""

    def predict_scene(
        self, sweeps: Sequence[SweepInput], period_mps: float | None, language: bool = True
    ) -> ScenePrediction:
        """Predict from consecutive `sweeps`, oldest first: ten, or fewer at the start of a scene."""


def sample_random_centres(rng: np.random.Generator) -> Floats:
    """Return as many (x, y) centres as `LATTICE_M` has, sampled uniformly over the region."""
    return rng.uniform((0, -REGION_HALF_WIDTH_M), (REGION_LENGTH_M, REGION_HALF_WIDTH_M), LATTICE_M.shape)


def count_recalled_targets(targets_xy: Floats, centres_xy: Floats, radius_m: float) -> int:
    """Count the (K, 2) targets that lie within the radius of any of the (P, 2) centres."""
    offsets_m = np.reshape(targets_xy, (-1, 1, 2)) - np.reshape(centres_xy, (1, -1, 2))
    return int((np.linalg.norm(offsets_m, axis=2) <= radius_m).any(axis=1).sum())
