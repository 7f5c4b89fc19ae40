"""The frozen proposal network: its file format, and the selection of 64 centres from its heatmap."""

from collections.abc import Iterable
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dopplerlens.core.radar.associations import MAX_PROPOSAL_COUNT
from dopplerlens.core.scenes.predictions import LATTICE_M
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.training.radar4d.proposals.backbone import ProposalNetwork, decode_head
from dopplerlens.training.radar4d.proposals.sparse import BEV_SHAPE, CELL_CENTRES_M, pack_points
from dopplerlens.training.weights import Tensors, read_network, save_network

# The suppression radius is interpolated by logit, and is larger for a low-confidence candidate.
_NMS_LOGITS = (-6.0, -2.0)
_NMS_RADII_M = (4.5, 1.5)
_BOX_MARGIN_M = 0.3
_SUPPRESSION_PENALTY = 1000.0  # finite, so that 64 proposals remain however dense the candidates are

CONTEXT_GRID = (9, 4)  # squares of 8 m: near to far, and right to left within each
_FORMAT = 1
_SWEEP_BATCH_SIZE = 4
_LATTICE_CELLS = np.linalg.norm(LATTICE_M[:, None, :2] - CELL_CENTRES_M, axis=2).argmin(axis=1)


def select_proposals(logits: Floats, centres_m: Floats, priors: Floats) -> Ints:
    """Return the cell indices of the 64 proposals after non-maximum suppression, best first."""
    x_m, y_m = np.ascontiguousarray(centres_m[:, :2].T)
    squared_radius_m2 = np.interp(logits, _NMS_LOGITS, _NMS_RADII_M).astype(np.float32) ** 2
    penalized_logits = logits.copy()
    cells = []
    for _ in range(MAX_PROPOSAL_COUNT):
        cell = int(penalized_logits.argmax())
        length_m, width_m, _, sine, cosine = priors[cell, 4:].tolist()
        dx_m = x_m - x_m[cell]
        dy_m = y_m - y_m[cell]
        in_box = np.abs(dx_m * cosine + dy_m * sine) < length_m / 2 + _BOX_MARGIN_M
        in_box &= np.abs(dy_m * cosine - dx_m * sine) < width_m / 2 + _BOX_MARGIN_M
        penalized_logits[in_box | (dx_m**2 + dy_m**2 < squared_radius_m2)] -= _SUPPRESSION_PENALTY
        penalized_logits[cell] = -np.inf
        cells.append(cell)
    return np.array(cells)[np.argsort(-logits[cells], kind="stable")]


class SweepProposals(NamedTuple):
    centres_m: Floats  # (64, 3), best first
    score: Floats  # (64,) probabilities of a road user within 2 m
    features: Floats  # (64, C)
    priors: Floats  # (64, 9): each category's probability; length, width, height; yaw's sine and cosine
    context: Floats  # (36, C): the map's mean over each square of `CONTEXT_GRID`
    lattice: Floats  # (64, C): the map at `LATTICE_M`


class DetectorConfig(msgspec.Struct, frozen=True):
    width: int  # the channels of the first stage
    slope: float = 1.0  # with `shift`, the Platt scaling of the head's logit
    shift: float = 0.0


class Detector:
    def __init__(self, network: nn.Module, config: DetectorConfig, device: torch.device) -> None:
        self.network = network
        self.config = config
        self._device = device

    def predict_proposals(self, points: Iterable[Floats]) -> list[SweepProposals]:
        """Return each sweep's proposals, given its (N, 5) points: x, y, z, strength and contrast."""
        proposals: list[SweepProposals] = []
        with torch.no_grad():
            for batch in batched(points, _SWEEP_BATCH_SIZE):
                proposals += map(
                    self._decode_proposals, *self.network(pack_points(batch).to(self._device), len(batch))
                )
        return proposals

    def _decode_proposals(self, cells: Tensor, outputs: Tensor) -> SweepProposals:
        logits, centres_m, priors = decode_head(outputs)
        score = (self.config.slope * logits + self.config.shift).sigmoid()
        context = functional.adaptive_avg_pool2d(cells.T.reshape(-1, *BEV_SHAPE), CONTEXT_GRID).flatten(1).T
        logit, centre_m, prior, probabilities, features, pooled = (
            tensor.float().cpu().numpy() for tensor in (logits, centres_m, priors, score, cells, context)
        )
        selected = select_proposals(logit, centre_m, prior)
        return SweepProposals(
            centre_m[selected],
            probabilities[selected],
            features[selected],
            prior[selected],
            pooled,
            features[_LATTICE_CELLS],
        )


def save_detector(path: Path, weights: Tensors, config: DetectorConfig) -> None:
    save_network(path, weights, config, _FORMAT)


def build_frozen_detector(weights: Tensors, config: DetectorConfig, device: torch.device) -> Detector:
    return Detector(_build_frozen_network(weights, config).to(device), config, device)


def load_detector(path: Path, device: torch.device) -> Detector:
    network, config = read_network(path, DetectorConfig, _FORMAT, _build_frozen_network, "a proposal network")
    return Detector(network.to(device), config, device)


def _build_frozen_network(weights: Tensors, config: DetectorConfig) -> ProposalNetwork:
    network = ProposalNetwork(config.width)
    network.load_state_dict(weights)
    return network.eval().requires_grad_(False)
