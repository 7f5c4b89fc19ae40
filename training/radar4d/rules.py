"""The rule-based baseline: persistent proposals, their unwrapped speeds, and fitted thresholds."""

from collections.abc import Sequence
from itertools import product

import msgspec
import numpy as np
import torch

from dopplerlens.core.evaluation.scene_predictions import TRUTH_PREFIX, WindowTable
from dopplerlens.core.evaluation.scene_scoring import SceneScorer
from dopplerlens.core.scenes.ontology import (
    CLASSES,
    VELOCITY,
    AnswerValue,
    RadarFrameObject,
    answers_for,
    format_scene_answer,
)
from dopplerlens.core.scenes.predictions import DIRECT
from dopplerlens.training.radar4d.inputs import Inputs
from dopplerlens.training.radar4d.losses import encode_classes
from dopplerlens.training.radar4d.proposals.backbone import CATEGORIES

_FIT_WINDOW_COUNT = 1000
_MIN_SCORES = [step / 20 for step in range(1, 15)]  # the grid that `fit_rules` searches
_PAST_WEIGHTS = (0.0, 0.25, 0.5, 0.75)


def compute_core_balanced_accuracy(
    truth: Sequence[dict[str, AnswerValue]], predicted: Sequence[dict[str, AnswerValue]]
) -> float:
    """Return the core balanced accuracy of `predicted`, with all windows pooled."""
    pooled = np.zeros(len(truth))  # as one scene
    columns = {"frame": pooled, "scene_id": pooled, f"{TRUTH_PREFIX}_{VELOCITY}": pooled}
    for predictor, answers in ((TRUTH_PREFIX, truth), (DIRECT, predicted)):
        columns |= {
            f"{predictor}_{field}": class_indices
            for field, class_indices in zip(CLASSES, encode_classes(answers).T, strict=True)
        }
    return float(SceneScorer(WindowTable(columns)).score_core_by_scene(DIRECT)[0])


class RuleBaseline(msgspec.Struct, frozen=True):
    """Answers from the proposals whose score, blended with their past score, exceeds `min_score`."""

    min_score: float = msgspec.field(default=0.4, name="least_score")
    past_weight: float = msgspec.field(default=0.5, name="past_share")  # of `past_score` in the blend

    def answer(self, inputs: Inputs) -> list[dict[str, AnswerValue]]:
        summary_fields = inputs.summary_fields
        score = inputs.score.lerp(summary_fields["past_score"], self.past_weight)
        is_detection = (
            (score > self.min_score) & (summary_fields["duplicate_score"] < self.min_score)
        ).numpy()
        states = torch.cat([inputs.centres_m[..., :2], summary_fields["speed_mps"][..., None]], -1).numpy()
        category_indices = inputs.priors[..., : len(CATEGORIES)].argmax(-1).numpy()
        answers: list[dict[str, AnswerValue]] = []
        for window, mask in enumerate(is_detection):
            rows = zip(states[window, mask].tolist(), category_indices[window, mask], strict=True)
            scene_answers, _ = answers_for(
                RadarFrameObject(x_m, y_m, speed_mps, CATEGORIES[category_index])
                for (x_m, y_m, speed_mps), category_index in rows
            )
            answers.append(
                {field: format_scene_answer(field, value) for field, value in scene_answers.to_dict().items()}
            )
            answers[-1][VELOCITY] = round(scene_answers.radial_relative_mps or 0.0, 2)
        return answers


def fit_rules(inputs: Inputs, truth: Sequence[dict[str, AnswerValue]]) -> RuleBaseline:
    """Grid-search both parameters on training windows, so that the baseline is competitive."""
    sample = slice(None, None, max(len(truth) // _FIT_WINDOW_COUNT, 1))
    inputs = inputs.select_rows(sample)
    truth = truth[sample]
    candidates = [
        RuleBaseline(min_score, past_weight) for min_score, past_weight in product(_MIN_SCORES, _PAST_WEIGHTS)
    ]
    return max(candidates, key=lambda rules: compute_core_balanced_accuracy(truth, rules.answer(inputs)))
