"""The compact model's training module: targets, augmentation, loss and validation."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor, nn
from torch.nn import functional

from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.velocity import Motion
from dopplerlens.core.snapshots.pixel_snapshot import ClipSample, LabelSnapshot, SampleLabels
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.progress import Progress
from dopplerlens.training.compact import motion_inputs
from dopplerlens.training.compact.calibration import ValidationPredictions, fit_calibration
from dopplerlens.training.compact.images import ROWS, undistort_labels
from dopplerlens.training.compact.inference import ModelConfig, build_network, save_model
from dopplerlens.training.compact.kind import CompactRecipe
from dopplerlens.training.compact.model import (
    LABEL_HEIGHT_OFFSETS_M,
    Outputs,
    Rig,
    create_speed_bins_mps,
    estimate_camera_height,
    estimate_rig,
    sample_cells,
    to_tensors,
)
from dopplerlens.training.compact.motion_estimation import MIRRORED_PATCH_ORDER
from dopplerlens.training.compact.motion_inputs import MotionInputs
from dopplerlens.training.weights import Tensors

# Positions and lengths are in grid coordinates, -1 to 1 over the cells that the network reads. `contact_y` is
# the row of the label's ground contact, and `grid_per_m` the vertical extent of one metre at its depth.
_TARGET_KEYS = ("grid_x", "grid_y", "grid_per_m", "contact_y", "occlusion_radius", "radial_mps", "motion")
_CLEARANCE_M = 1.5  # margin in front of a return, which the object's body may occupy
_OCCLUSION_RADIUS_M = 1.8  # lateral distance within which a moving object may occlude the road

_MAX_LOG_TIME_SCALE = 0.3  # of the time-scaling augmentation

_MAX_VALIDATION_SAMPLES = 96
_MAX_CALIBRATION_SAMPLES = 2000
_VALIDATION_BATCH_SIZE = 16
_STATIC_SAMPLE_STRIDE = 16
_OFFSET_LABEL_WEIGHT = 0.15
_ROAD_WEIGHT = 0.2
_VELOCITY_WEIGHT, _SPREAD_WEIGHT = 0.4, 0.1  # of the L1 error and of the Laplace likelihood
_EGO_TOLERANCE_MPS = 0.3  # the width of the soft target over the speed bins


def build_targets(snapshot: LabelSnapshot, clip_samples: Sequence[ClipSample], rig: Rig) -> Tensors:
    """Return (samples, labels) tensors, padded with labels of unknown motion, and the ego speeds."""
    tables = [
        _build_target_table(*undistort_labels(snapshot, clip_sample), rig) for clip_sample in clip_samples
    ]
    padded = np.zeros(
        (len(_TARGET_KEYS), len(clip_samples), max(1, *(table.shape[1] for table in tables))), np.float32
    )
    for index, table in enumerate(tables):
        padded[:, index, : table.shape[1]] = table
    targets = dict(zip(_TARGET_KEYS, torch.from_numpy(padded), strict=True))
    ego_mps = np.array([clip_sample.ego_speed_mps for clip_sample in clip_samples], np.float32)
    return targets | {"motion": targets["motion"].long(), "ego_speed_mps": torch.from_numpy(ego_mps)}


def set_static_targets(batch: Tensors, is_static: torch.Tensor) -> Tensors:
    """Return `batch` with stationary labels and zero ego speed for the examples in `is_static`."""
    return batch | {
        "motion": torch.where(
            is_static[:, None], batch["motion"].clamp(max=Motion.STATIONARY), batch["motion"]
        ),
        "radial_mps": batch["radial_mps"].masked_fill(is_static[:, None], 0),
        "ego_speed_mps": batch["ego_speed_mps"].masked_fill(is_static, 0),
    }


def add_road_targets(batch: Tensors, fractions: torch.Tensor) -> Tensors:
    """Add a stationary road target below each radar return.

    It lies at `fractions` of the distance from the return's ground contact point to the last row. Radar never
    labels the road, so a network would assign it the speed of the vehicles on it. But the beam crossed free
    space to reach the return, and the ground under that space is stationary.
    """
    grid_x = batch["grid_x"]
    contact_y = batch["contact_y"]
    grid_y = contact_y + (1 - contact_y) * fractions
    overlaps_in_x = (grid_x[:, :, None] - grid_x[:, None]).abs() < batch["occlusion_radius"][:, None]
    is_occluded = (
        overlaps_in_x
        & (grid_y[:, :, None] < contact_y[:, None])
        & (batch["motion"] == Motion.MOVING)[:, None]
    )
    return batch | {
        "road_y": grid_y,
        "is_road": (contact_y < 1) & (batch["motion"] != Motion.UNKNOWN) & ~is_occluded.any(2),
    }


def _build_target_table(camera: Camera, labels: SampleLabels, rig: Rig) -> Floats:
    """Return the (len(_TARGET_KEYS), labels) targets of one sample."""
    (u, v) = labels.uv.T
    (focal_px, centre_v) = camera.intrinsics[1, 1:]
    grid_per_px = ROWS / camera.height / len(rig.rows) * 2
    top = -rig.rows.start / len(rig.rows) * 2 - 1
    px_per_m = np.nan_to_num(focal_px / labels.depth_m)  # a label that a reviewer added has no depth
    contact_v = centre_v + focal_px * rig.camera_height_m / (labels.depth_m - _CLEARANCE_M).clip(min=1)
    contact_y = top + np.nan_to_num(contact_v, nan=camera.height) * grid_per_px
    occlusion_radius = _OCCLUSION_RADIUS_M * px_per_m / camera.width * 2
    columns = (
        u / camera.width * 2 - 1,
        top + v * grid_per_px,
        px_per_m * grid_per_px,
        contact_y,
        occlusion_radius,
    )
    return np.array([*columns, labels.radial_mps, labels.motion])


def augment_batch(batch: Tensors, rng: np.random.Generator) -> Tensors:
    """Apply random mirroring, time scaling, colour jitter and label height offsets, and add road targets."""

    def sample_uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        return torch.from_numpy(rng.uniform(low, high, (len(batch["grid_y"]), *shape)).astype(np.float32))

    batch = _mirror_batch(batch) if rng.random() < 0.5 else batch
    road_fractions = sample_uniform(0, 1, batch["grid_y"].shape[1]) ** 2  # denser near objects
    batch = add_road_targets(batch, road_fractions)
    # Scaling the time gaps scales all speeds inversely, so the network cannot infer speed from appearance.
    time_scale = sample_uniform(-_MAX_LOG_TIME_SCALE, _MAX_LOG_TIME_SCALE, 1).exp()
    colour = (
        (batch["colour"] / 255) ** sample_uniform(-0.5, 0.5, 1, 1, 1).exp()
        * 255
        * sample_uniform(0.85, 1.15, 1, 1, 3)
    )
    return batch | {
        "time_scale": time_scale,
        "gaps_s": batch["gaps_s"] * time_scale,
        "ego_speed_mps": batch["ego_speed_mps"] / time_scale[:, 0],
        "radial_mps": batch["radial_mps"] / time_scale,
        "colour": colour + sample_uniform(-5, 5, *colour.shape[1:3], 1),
        "offset_y": batch["grid_y"]
        - batch["grid_per_m"] * sample_uniform(*LABEL_HEIGHT_OFFSETS_M, batch["grid_y"].shape[1]),
    }


def _mirror_batch(batch: Tensors) -> Tensors:
    rays = batch["rays"].clone()
    flow = batch["flow"].flip(3)
    rays[:, 0, 0] = -(rays[:, 0, 0] + rays[:, 1, 0] * (flow.shape[3] - 1))
    flow[:, 1] *= -1
    return {
        **batch,
        "mirror_sign": torch.tensor(-1),
        "rays": rays,
        "yaw_rad": -batch["yaw_rad"],
        "road": batch["road"][:, :, MIRRORED_PATCH_ORDER],
        "flow": flow,
        **{key: batch[key].flip(2) for key in ("colour", "texture") if key in batch},
        "grid_x": -batch["grid_x"],
    }


class CompactTrainingModule:
    def __init__(self, run_directory: Path, snapshot: LabelSnapshot, recipe: CompactRecipe) -> None:
        self._run_directory = run_directory
        self._snapshot = snapshot
        self._recipe = recipe
        self._initial_rig = estimate_rig(snapshot)
        self._training_samples = snapshot.get_samples("train")
        # Repeating one image simulates a stopped ego vehicle in a static scene, which recordings rarely have.
        self._static_samples = self._training_samples[::_STATIC_SAMPLE_STRIDE]
        motion = np.concatenate(
            [snapshot.get_labels(clip_sample).motion for clip_sample in self._training_samples]
        )
        # Balance the classes, since only about a tenth of the labels are moving.
        self._class_weights = len(self._training_samples) / np.bincount(motion, minlength=len(Motion)).clip(
            min=1
        )

    def prepare_data(self, progress: Progress) -> None:
        self._snapshot.check_images()
        clip_samples = sorted(
            self._training_samples + self._snapshot.get_samples("val"),
            key=lambda clip_sample: clip_sample.number,
        )
        static_clips = (
            [structs.replace(record, path=clip_sample.clip[-1].path) for record in clip_sample.clip]
            for clip_sample in self._static_samples
        )
        motion_inputs.write_input_cache(
            self._run_directory,
            [*(clip_sample.clip for clip_sample in clip_samples), *static_clips],
            self._initial_rig.rows,
            progress,
        )

    def build_model(self) -> nn.Module:
        return build_network(self._recipe.width, self._rig, self._snapshot.manifest.target)

    def sample_batch(self, rng: np.random.Generator, batch_size: int) -> Tensors:
        indices = rng.integers(-len(self._static_samples), len(self._training_samples), size=batch_size)
        static_samples = self._static_samples
        clip_samples = [
            static_samples[index] if index < 0 else self._training_samples[index] for index in indices
        ]
        batch = self._build_batch(
            clip_samples,
            np.where(
                indices < 0, indices, np.array([clip_sample.number for clip_sample in clip_samples], int)
            ),
        )
        is_static = torch.from_numpy(indices < 0)
        batch = augment_batch(set_static_targets(batch, is_static), rng)
        return self.add_training_targets(batch, clip_samples, is_static, rng)

    def add_training_targets(
        self, batch: Tensors, clip_samples: Sequence[ClipSample], is_static: Tensor, rng: np.random.Generator
    ) -> Tensors:
        """Return the augmented `batch` with any targets beyond the radar labels. A subclass overrides it."""
        return batch

    def compute_loss(self, network: nn.Module, batch: Tensors) -> Tensor:
        outputs = network(batch)
        grid_y = batch["grid_y"]
        grid_x = batch["grid_x"]
        exact_loss, offset_loss = (
            self.compute_label_loss(sample_cells(outputs.unet_cells, grid_x, rows), batch)
            for rows in (grid_y, batch["offset_y"])
        )
        road_losses = (
            functional.softplus(sample_cells(outputs.unet_cells[:, :1], grid_x, batch["road_y"])[0])
            * batch["is_road"]
        )
        road_loss = _ROAD_WEIGHT * self._class_weights[Motion.STATIONARY] * road_losses.sum() / len(grid_y)
        # The local network takes a cell's depth from its row, which is valid only without a height offset.
        local_loss = self.compute_label_loss(sample_cells(outputs.local_cells, grid_x, grid_y), batch)
        loss: Tensor = (
            compute_ego_loss(outputs.speed_logits, batch)
            + exact_loss.lerp(offset_loss, _OFFSET_LABEL_WEIGHT)
            + road_loss
            + local_loss
        )
        return loss

    def validate_model(self, network: nn.Module, device: torch.device) -> dict[str, float]:
        batch_outputs = list(self._iter_validation_outputs(network, device, _MAX_VALIDATION_SAMPLES))
        losses = (
            compute_ego_loss(outputs.speed_logits, batch) + 2 * self.compute_label_loss(label_cells, batch)
            for outputs, label_cells, batch in batch_outputs
        )
        loss = sum(losses) / len(batch_outputs)
        return {"val_loss": float(loss)} | _collect_predictions(batch_outputs).compute_metrics(
            self._snapshot.manifest.mean_ego_speed_mps
        )

    def save_model(self, weights: Tensors, steps: int, device: torch.device) -> None:
        network = self.build_model().to(device).eval()
        network.load_state_dict(weights)
        with torch.no_grad():
            calibration = fit_calibration(
                _collect_predictions(
                    list(self._iter_validation_outputs(network, device, _MAX_CALIBRATION_SAMPLES))
                )
            )
        config = ModelConfig(self._recipe.width, self._rig, calibration, steps, self._recipe.steps)
        save_model(self._run_directory, weights, config)

    def delete_cache(self) -> None:
        motion_inputs.delete_input_cache(self._run_directory)

    @property
    def _motion_inputs(self) -> MotionInputs:
        """The memory-mapped input cache. Reopened on each access, since Windows cannot delete open files."""
        return motion_inputs.open_input_cache(self._run_directory)

    @cached_property
    def _rig(self) -> Rig:
        return estimate_camera_height(self._initial_rig, self._snapshot, self._motion_inputs)

    def _build_batch(self, clip_samples: Sequence[ClipSample], cache_indices: Ints) -> Tensors:
        return to_tensors(self._motion_inputs[cache_indices]) | build_targets(
            self._snapshot, clip_samples, self._rig
        )

    def compute_label_loss(self, label_cells: Tensor, batch: Tensors) -> Tensor:
        """Return the class-balanced classification and velocity loss of (5, batch, labels) `label_cells`."""
        motion = batch["motion"]
        radial_mps = batch["radial_mps"]
        is_moving = motion == Motion.MOVING
        weights = radial_mps.new_tensor(self._class_weights)[motion]
        logit, moving_mps, moving_log_scale, stationary_mps, stationary_log_scale = label_cells
        error_mps = (torch.where(is_moving, moving_mps, stationary_mps) - radial_mps.nan_to_num()).abs()
        log_spread = torch.where(is_moving, moving_log_scale, stationary_log_scale)
        velocity_loss = _VELOCITY_WEIGHT * error_mps + _SPREAD_WEIGHT * (
            error_mps.detach() / log_spread.exp() + log_spread
        )
        label_losses = (
            functional.softplus(torch.where(is_moving, -logit, logit)) + velocity_loss * radial_mps.isfinite()
        )
        return (label_losses * weights * (motion != Motion.UNKNOWN)).sum() / len(motion)

    def predict_label_cells(self, network: nn.Module, batch: Tensors) -> tuple[Any, Tensor]:
        """Return the network's outputs, and its (5, batch, labels) cells at the radar labels."""
        outputs = network(batch)
        return outputs, sample_cells(outputs.cells, batch["grid_x"], batch["grid_y"])

    def _iter_validation_outputs(
        self, network: nn.Module, device: torch.device, max_count: int
    ) -> Iterator[tuple[Outputs, Tensor, Tensors]]:
        clip_samples = self._snapshot.get_samples("val")
        clip_samples = clip_samples[:: 1 + (len(clip_samples) - 1) // max_count]
        for start in range(0, len(clip_samples), _VALIDATION_BATCH_SIZE):
            batch_samples = clip_samples[start : start + _VALIDATION_BATCH_SIZE]
            batch = self._build_batch(
                batch_samples, np.array([clip_sample.number for clip_sample in batch_samples])
            )
            batch = {name: tensor.to(device) for name, tensor in batch.items()}
            yield *self.predict_label_cells(network, batch), batch


def compute_ego_loss(speed_logits: Tensor, batch: Tensors) -> Tensor:
    ego_mps = batch["ego_speed_mps"][:, None]
    bin_errors_mps = (create_speed_bins_mps(ego_mps.device) - ego_mps.nan_to_num()).abs()
    return functional.cross_entropy(
        speed_logits, (-bin_errors_mps / _EGO_TOLERANCE_MPS).softmax(1) * ego_mps.isfinite()
    )


def _collect_predictions(batch_outputs: Sequence[tuple[Outputs, Tensor, Tensors]]) -> ValidationPredictions:
    label_values = []
    frame_values = []
    for outputs, label_cells, batch in batch_outputs:
        values = [*label_cells, batch["radial_mps"], batch["motion"]]
        label_values.append(
            torch.stack(values)[:, (batch["motion"] != Motion.UNKNOWN) & batch["radial_mps"].isfinite()]
        )
        values = [outputs.ego_speed_mps, outputs.ego_spread_mps, batch["ego_speed_mps"]]
        frame_values.append(torch.stack(values)[:, batch["ego_speed_mps"].isfinite()])
    labels, frames = (torch.cat(parts, 1).cpu().double().numpy() for parts in (label_values, frame_values))
    return ValidationPredictions(labels[:5], labels[5], labels[6] == Motion.MOVING, *frames)
