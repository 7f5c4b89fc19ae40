"""The training targets and the loss of equation 5. Tracks reach the model only through this module."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dopplerlens.core.scenes.ontology import CLASSES, VELOCITY, AnswerValue, format_scene_answer
from dopplerlens.core.snapshots.radar_snapshot import AnnotatedFrame
from dopplerlens.core.utils.arrays import Ints
from dopplerlens.training.radar4d.inputs import Inputs
from dopplerlens.training.radar4d.language import Backbone
from dopplerlens.training.radar4d.model import Outputs
from dopplerlens.training.radar4d.proposals.backbone import CATEGORIES

IGNORE_INDEX = -100  # PyTorch's default `ignore_index`
_MATCH_RADIUS_M = 2.0
_SCORE_BONUS_M = 3.0  # in matching, a proposal with a score of 1 counts as this much nearer
_MIN_CLASS_FRACTION = 1 / 50  # limits the loss weight of a rare class

# The weights of the terms of equation 5.
_LANGUAGE_WEIGHT = 0.2
_TASK_WEIGHT = 1.0
_VELOCITY_WEIGHT = 0.05
_MOVER_WEIGHT = 20.0
_CATEGORY_WEIGHT = 0.3
_PROPOSAL_VELOCITY_WEIGHT = 0.2


class Targets(NamedTuple):
    classes: Tensor  # (windows, fields)
    radial_mps: Tensor  # (windows,): of the nearest mover, relative to the radar; NaN with no mover
    is_moving: Tensor  # (windows, 64): 1 if the proposal matches a mover; NaN where its track has no speed
    category: Tensor  # (windows, 64): an index in `CATEGORIES`, or IGNORE_INDEX for an unmatched proposal
    proposal_mps: Tensor  # (windows, 64): the matched object's range rate, or NaN

    def select_rows(self, indices: Tensor) -> "Targets":
        return Targets(*(field[indices] for field in self))


def build_targets(windows: Sequence[AnnotatedFrame], inputs: Inputs) -> Targets:
    """Return the targets of `windows`, matching each annotated object to a nearby proposal."""
    classes = encode_classes([window.answers or {} for window in windows])
    radial_mps = np.full(len(windows), np.nan)
    shape = inputs.score.shape
    is_moving = np.zeros(shape)
    category = np.full(shape, IGNORE_INDEX)
    proposal_mps = np.full(shape, np.nan)
    for row, window in enumerate(windows):
        if isinstance(speed_mps := (window.answers or {}).get(VELOCITY), int | float):
            radial_mps[row] = speed_mps
        centres_m = inputs.centres_m[row, :, :2].numpy()
        bonus_m = _SCORE_BONUS_M * inputs.score[row].numpy()
        for target in sorted(window.targets, key=lambda target: target.x_m):
            distance_m = np.hypot(*(centres_m - target[:2]).T)
            is_candidate = (category[row] == IGNORE_INDEX) & (
                distance_m < max(_MATCH_RADIUS_M, target.length_m / 2)
            )
            if is_candidate.any():
                index = np.where(is_candidate, distance_m - bonus_m, np.inf).argmin()
                rate_mps = target.range_rate_mps
                category[row, index] = CATEGORIES.index(target.category)
                if rate_mps is None:
                    is_moving[row, index] = np.nan
                else:
                    proposal_mps[row, index] = rate_mps
                    is_moving[row, index] = target.is_moving
    return Targets(
        classes=torch.tensor(classes),
        radial_mps=torch.tensor(radial_mps, dtype=torch.float32),
        is_moving=torch.tensor(is_moving, dtype=torch.float32),
        category=torch.tensor(category),
        proposal_mps=torch.tensor(proposal_mps, dtype=torch.float32),
    )


def encode_classes(answers: Sequence[dict[str, AnswerValue]]) -> Ints:
    """Return (windows, fields) class indices, with IGNORE_INDEX for a missing answer."""
    return np.array(
        [
            [
                names.index(format_scene_answer(field, window_answers[field]))
                if field in window_answers
                else IGNORE_INDEX
                for field, names in CLASSES.items()
            ]
            for window_answers in answers
        ]
    )


def compute_class_weights(targets: Targets) -> list[Tensor]:
    """Return each field's inverse-frequency class weights, to match balanced accuracy."""
    weights = []
    for field_classes, names in zip(targets.classes.T, CLASSES.values(), strict=True):
        counts = field_classes[field_classes != IGNORE_INDEX].bincount(minlength=len(names)).float()
        weights.append(
            counts.mean().clamp(min=1) / counts.clamp(min=counts.sum().item() * _MIN_CLASS_FRACTION + 1)
        )
    return weights


def compute_direct_loss(outputs: Outputs, targets: Targets, weights: Sequence[Tensor]) -> Tensor:
    task_losses = torch.stack(
        [
            _compute_weighted_nll(
                -outputs.logits[field].log_softmax(-1), targets.classes[:, index], weights[index]
            )
            for index, field in enumerate(CLASSES)
        ]
    )
    is_labelled = targets.is_moving.isfinite()
    mover_loss = functional.binary_cross_entropy_with_logits(
        outputs.mover_logit, targets.is_moving.nan_to_num(), is_labelled.float()
    )
    category_loss = _compute_weighted_nll(
        -outputs.category_logits.flatten(0, 1).log_softmax(-1), targets.category.flatten()
    )
    return (
        _TASK_WEIGHT * task_losses.mean()
        + _VELOCITY_WEIGHT * _compute_masked_smooth_l1(outputs.radial_mps, targets.radial_mps)
        + _MOVER_WEIGHT * mover_loss
        + _CATEGORY_WEIGHT * category_loss
        + _PROPOSAL_VELOCITY_WEIGHT * _compute_masked_smooth_l1(outputs.proposal_mps, targets.proposal_mps)
    )


def compute_language_loss(
    backbone: Backbone, prefix: Tensor, targets: Targets, weights: Sequence[Tensor], *, deranged: bool
) -> Tensor:
    """Return the mean negative log-likelihood of an answer's tokens."""
    likelihoods = backbone.compute_log_likelihoods(prefix)
    lengths = backbone.answer_lengths
    losses = []
    for index, field in enumerate(CLASSES):
        # The derangement gives every class the next one's word.
        costs = (-likelihoods[field] / lengths[field]).roll(-deranged, 1)
        losses.append(_compute_weighted_nll(costs, targets.classes[: len(prefix), index], weights[index]))
    return _LANGUAGE_WEIGHT * torch.stack(losses).mean()


def _compute_weighted_nll(costs: Tensor, classes: Tensor, weights: Tensor | None = None) -> Tensor:
    total = functional.nll_loss(
        -costs, classes, None if weights is None else weights.to(costs), reduction="sum"
    )
    return total / (classes != IGNORE_INDEX).sum().clamp(min=1)


def _compute_masked_smooth_l1(predicted: Tensor, expected: Tensor) -> Tensor:
    is_known = expected.isfinite()
    losses = functional.smooth_l1_loss(predicted, expected.nan_to_num(), reduction="none", beta=0.2)
    return (losses * is_known).sum() / is_known.sum().clamp(min=1)
