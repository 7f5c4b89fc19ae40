"""The proposal network's training module: augmentation, loss, validation and score calibration."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dopplerlens.core.evaluation.scene_predictions import get_target_positions
from dopplerlens.core.scenes.ontology import RadarFrameObject
from dopplerlens.core.scenes.predictions import LATTICE_M, count_recalled_targets
from dopplerlens.core.snapshots.radar_snapshot import AnnotatedFrame, RadarSnapshot, SnapshotScene
from dopplerlens.core.utils.arrays import Bools, Floats
from dopplerlens.core.utils.progress import Progress
from dopplerlens.training.devices import has_cpu_bf16
from dopplerlens.training.platt_scaling import fit_platt_scaling
from dopplerlens.training.radar4d.proposals.backbone import (
    ProposalNetwork,
    build_head_targets,
    compute_head_loss,
    to_box_array,
)
from dopplerlens.training.radar4d.proposals.detector import (
    Detector,
    DetectorConfig,
    SweepProposals,
    build_frozen_detector,
    save_detector,
)
from dopplerlens.training.radar4d.proposals.sparse import pack_points
from dopplerlens.training.radar4d.recipe import Radar4DRecipe
from dopplerlens.training.weights import Tensors

# The augmentation.
_MAX_ROTATION_RAD = 0.2
_MAX_SCALE_JITTER = 0.06
_MAX_Z_OFFSET_M = 0.15
_GAIN_SIGMA_DB = 1.0
_MIN_KEEP_FRACTION = 0.8
_MAX_SEAM_AZIMUTH_RAD = 0.4
_MAX_SEAM_ATTEMPTS = 6
_SEAM_CLEARANCE_M = 0.7

Example = tuple[Floats, Floats]  # (N, 5) points and (K, 8) boxes

_MATCH_RADIUS_M = 2.0
_PRIOR_PRECISION = 2.0  # of the Platt scaling; it keeps the head's logits when there are few objects

_MAX_VALIDATION_FRAMES = 64
_MAX_CALIBRATION_FRAMES = 500
_RECALL_RADIUS_M = 1.5
_SPLICE_PROBABILITY = 0.6


def augment_example(points: Floats, boxes: Floats, rng: np.random.Generator) -> Example:
    """Apply random point dropout, mirroring, rotation, scaling, height offset and gain."""
    points = points[rng.random(len(points)) < rng.uniform(_MIN_KEEP_FRACTION, 2 - _MIN_KEEP_FRACTION)].astype(
        np.float32
    )
    boxes = boxes.copy()
    mirror_sign = rng.choice([-1, 1])
    rotation_rad = rng.triangular(-_MAX_ROTATION_RAD, 0, _MAX_ROTATION_RAD)
    scale = 1 + rng.uniform(-_MAX_SCALE_JITTER, _MAX_SCALE_JITTER)
    z_offset_m = rng.uniform(-_MAX_Z_OFFSET_M, _MAX_Z_OFFSET_M)
    cosine = np.cos(rotation_rad)
    sine = np.sin(rotation_rad)
    transform = scale * np.array([[cosine, sine], [-mirror_sign * sine, mirror_sign * cosine]])
    for rows in (points, boxes):
        rows[:, :2] = rows[:, :2] @ transform
        rows[:, 2] += z_offset_m
    points[:, 3] += rng.normal(0, _GAIN_SIGMA_DB)
    boxes[:, 3:5] *= scale
    boxes[:, 6] = mirror_sign * boxes[:, 6] + rotation_rad
    return points, boxes


def splice_examples(left: Example, right: Example, rng: np.random.Generator) -> Example:
    """Join two sweeps along a radial line that intersects no box, which preserves occlusions.

    Returns `left` if no such line is found.
    """
    boxes = np.concatenate([left[1], right[1]])
    for seam_rad in rng.uniform(-_MAX_SEAM_AZIMUTH_RAD, _MAX_SEAM_AZIMUTH_RAD, _MAX_SEAM_ATTEMPTS):
        normal = np.array([-np.sin(seam_rad), np.cos(seam_rad)])
        relative_yaw_rad = boxes[:, 6] - seam_rad
        half_extent_m = (
            boxes[:, 3] * np.abs(np.sin(relative_yaw_rad)) + boxes[:, 4] * np.abs(np.cos(relative_yaw_rad))
        ) / 2
        if (np.abs(boxes[:, :2] @ normal) > half_extent_m + _SEAM_CLEARANCE_M).all():
            points, boxes = (
                np.concatenate([first[first[:, :2] @ normal > 0], second[second[:, :2] @ normal <= 0]])
                for first, second in zip(left, right, strict=True)
            )
            return points, boxes
    return left


def match_centres(centres_m: Floats, targets_m: Floats) -> Bools:
    """Return which centres, taken best first, greedily match a target within _MATCH_RADIUS_M."""
    distances_m = np.linalg.norm(centres_m[:, None, :2] - targets_m[:, :2], axis=2)
    is_matched = np.zeros(len(centres_m), bool)
    for row in np.flatnonzero((distances_m < _MATCH_RADIUS_M).any(axis=1)):
        if distances_m[row].min() < _MATCH_RADIUS_M:
            is_matched[row] = True
            distances_m[:, distances_m[row].argmin()] = np.inf
    return is_matched


def fit_score_calibration(scores: Floats, is_matched: Bools) -> tuple[float, float]:
    """Return the slope and shift of Platt's scaling."""
    probabilities = scores.astype(float).clip(1e-7, 1 - 1e-7)
    logits = np.log(probabilities / (1 - probabilities))
    return fit_platt_scaling(logits, is_matched, 1.0, _PRIOR_PRECISION, min_slope=0.1)


class ProposalTrainingModule:
    def __init__(self, path: Path, snapshot: RadarSnapshot, recipe: Radar4DRecipe) -> None:
        self._path = path
        self._width = recipe.proposal_width
        self._has_auto_precision = recipe.precision == "auto"
        self._training_frames, self._validation_frames = (
            [(scene, frame) for scene in scenes for frame in scene.index.frames]
            for scenes in (snapshot.scenes["train"], snapshot.scenes["val"])
        )

    def prepare_data(self, progress: Progress) -> None:
        """Do nothing: the snapshot's sweeps need no preprocessing."""

    def build_model(self) -> nn.Module:
        return ProposalNetwork(self._width)

    def sample_batch(self, rng: np.random.Generator, batch_size: int) -> Tensors:
        def sample_example() -> Example:
            return augment_example(
                *_load_example(*self._training_frames[rng.integers(len(self._training_frames))]), rng
            )

        examples = (
            splice_examples(sample_example(), sample_example(), rng) if should_splice else sample_example()
            for should_splice in rng.random(batch_size) < _SPLICE_PROBABILITY
        )
        points, boxes = zip(*examples, strict=True)
        return {"points": pack_points(points)} | build_head_targets(boxes)

    def compute_loss(self, network: nn.Module, batch: Tensors) -> Tensor:
        # The loop leaves a CPU in fp32, but this network trains over twice as fast on one that has bf16.
        uses_cpu_bf16 = self._has_auto_precision and has_cpu_bf16(batch["points"].device)
        with torch.autocast("cpu", torch.bfloat16) if uses_cpu_bf16 else nullcontext():
            outputs = network(batch["points"], len(batch["heatmap"]))[1]
        return compute_head_loss(outputs, batch)

    def validate_model(self, network: nn.Module, device: torch.device) -> dict[str, float]:
        recalled_count = lattice_count = target_count = 0
        for proposals, boxes in self._predict_frames(
            Detector(network, DetectorConfig(self._width), device),
            self._validation_frames,
            _MAX_VALIDATION_FRAMES,
        ):
            targets_m = get_target_positions(RadarFrameObject(x_m, y_m, 0, "") for x_m, y_m in boxes[:, :2])
            recalled_count += count_recalled_targets(targets_m, proposals.centres_m[:, :2], _RECALL_RADIUS_M)
            lattice_count += count_recalled_targets(targets_m, LATTICE_M, _RECALL_RADIUS_M)
            target_count += len(targets_m)
        return (
            {
                "val_proposal_recall": recalled_count / target_count,
                "lattice_proposal_recall": lattice_count / target_count,
            }
            if target_count
            else {}
        )

    def save_model(self, weights: Tensors, steps: int, device: torch.device) -> None:
        config = DetectorConfig(self._width)
        # On training frames, so that the held-out ones stay unseen.
        if predictions := self._predict_frames(
            build_frozen_detector(weights, config, device), self._training_frames, _MAX_CALIBRATION_FRAMES
        ):
            scores = np.concatenate([proposals.score for proposals, _ in predictions])
            is_matched = np.concatenate(
                [match_centres(proposals.centres_m, boxes) for proposals, boxes in predictions]
            )
            config = DetectorConfig(self._width, *fit_score_calibration(scores, is_matched))
        save_detector(self._path, weights, config)

    def delete_cache(self) -> None:
        """Do nothing: this module has no cache."""

    def _predict_frames(
        self, detector: Detector, frames: list[tuple[SnapshotScene, AnnotatedFrame]], max_count: int
    ) -> list[tuple[SweepProposals, Floats]]:
        examples = [_load_example(*frame) for frame in frames[:: 1 + len(frames) // (max_count + 1)]]
        proposals = detector.predict_proposals([points for points, _ in examples])
        return [
            (frame_proposals, boxes) for frame_proposals, (_, boxes) in zip(proposals, examples, strict=True)
        ]


def _load_example(scene: SnapshotScene, frame: AnnotatedFrame) -> Example:
    return scene.load_sweep(frame.sweeps[-1]).points, to_box_array(frame.targets)
