"""The compact model's training module for dense labels: pixel targets from masks, crops and their losses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor, nn
from torch.nn import functional

from dopplerlens.core.geometry.velocity import Motion
from dopplerlens.core.labels.dense import BACKGROUND_INDEX, DenseLabels
from dopplerlens.core.snapshots.pixel_snapshot import ClipSample, LabelSnapshot
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.training.compact.dense_model import BOX_OFFSET_CELLS, REFERENCE_DEPTH_M, DenseOutputs
from dopplerlens.training.compact.images import COLUMNS, ROWS, to_pinhole_camera
from dopplerlens.training.compact.kind import CompactRecipe
from dopplerlens.training.compact.module import CompactTrainingModule, compute_ego_loss
from dopplerlens.training.weights import Tensors

_OBJECT_PIXEL_COUNT, _BACKGROUND_PIXEL_COUNT = 256, 256  # per example
_CROP_ROWS, _CROP_COLUMNS = 40, 96
_HORIZON_CROP_PROBABILITY = 0.7  # the other crops lie anywhere, and teach the sky and the near road
# `pixel_kind` is 0 for padding, 1 for background and 2 for an object.
_PADDING, _BACKGROUND, _OBJECT = range(3)
_PIXEL_KEYS = (
    *("pixel_x", "pixel_y", "pixel_kind", "pixel_motion", "pixel_radial_mps", "pixel_log_depth"),
    *("velocity_x_mps", "velocity_z_mps", "to_left", "to_top", "to_right", "to_bottom"),
)
_SPEED_KEYS = ("pixel_radial_mps", "velocity_x_mps", "velocity_z_mps")
_RADIAL_WEIGHT, _VECTOR_WEIGHT, _DEPTH_WEIGHT = 0.4, 0.1, 3.0


class DenseTrainingModule(CompactTrainingModule):
    """Trains on the radar labels, and on pixels that it samples anew from each example's dense labels."""

    def __init__(
        self,
        run_directory: Path,
        snapshot: LabelSnapshot,
        recipe: CompactRecipe,
        dense_labels: Sequence[DenseLabels | None],
    ) -> None:
        super().__init__(run_directory, snapshot, recipe)
        self._dense_labels = dense_labels
        x_m, y_m, z_m = np.median(
            [labels.sensor_position_m for labels in dense_labels if labels], axis=0
        ).tolist()
        self._horizon_row = round(np.mean(self._initial_rig.supervised_fractions) * ROWS)
        self._initial_rig = structs.replace(
            self._initial_rig, supervised_fractions=(0.0, 1.0), sensor_position_m=(x_m, y_m, z_m)
        )

    def add_training_targets(
        self, batch: Tensors, clip_samples: Sequence[ClipSample], is_static: Tensor, rng: np.random.Generator
    ) -> Tensors:
        """Add the sampled pixels and a crop to the augmented `batch`, with the same augmentation."""
        table = np.zeros((len(_PIXEL_KEYS), len(clip_samples), _OBJECT_PIXEL_COUNT + _BACKGROUND_PIXEL_COUNT))
        for index, clip_sample in enumerate(clip_samples):
            if dense_labels := self._dense_labels[clip_sample.number]:
                columns = self._sample_pixel_targets(clip_sample, dense_labels, rng)
                table[:, index, : columns.shape[1]] = columns
        pixels = dict(zip(_PIXEL_KEYS, torch.from_numpy(table).float(), strict=True))
        for key in _SPEED_KEYS:
            pixels[key] = (pixels[key] / batch["time_scale"]).masked_fill(is_static[:, None], 0)
        pixels["pixel_motion"][is_static] = Motion.STATIONARY
        if "mirror_sign" in batch:
            pixels |= {key: -pixels[key] for key in ("pixel_x", "velocity_x_mps")}
            pixels |= {"to_left": pixels["to_right"], "to_right": pixels["to_left"]}
        top = rng.integers(ROWS - _CROP_ROWS + 1)
        if rng.random() < _HORIZON_CROP_PROBABILITY:
            top = np.clip(self._horizon_row - rng.integers(12, _CROP_ROWS - 12), 0, ROWS - _CROP_ROWS)
        crop = torch.tensor([top, rng.integers(COLUMNS - _CROP_COLUMNS + 1), _CROP_ROWS, _CROP_COLUMNS])
        pixels["pixel_kind"] *= _is_in_crop(pixels["pixel_x"], pixels["pixel_y"], crop)
        return (
            batch
            | pixels
            | {
                "crop": crop,
                "motion": batch["motion"] * _is_in_crop(batch["grid_x"], batch["grid_y"], crop),
                "point_x": torch.cat([batch["grid_x"], pixels["pixel_x"]], 1),
                "point_y": torch.cat([batch["grid_y"], pixels["pixel_y"]], 1),
            }
        )

    def _sample_pixel_targets(
        self, clip_sample: ClipSample, dense_labels: DenseLabels, rng: np.random.Generator
    ) -> Floats:
        """Return the (len(_PIXEL_KEYS), pixels) targets, in the undistorted image."""
        camera = clip_sample.clip[-1].camera
        pinhole = to_pinhole_camera(camera)
        labels = dense_labels.sample_pixels(camera, rng, _OBJECT_PIXEL_COUNT, _BACKGROUND_PIXEL_COUNT)

        def to_cells(uv: Floats) -> Floats:
            uv = uv if pinhole is camera else pinhole.project_points(camera.compute_rays(uv))
            return uv * (COLUMNS / camera.width, ROWS / camera.height)

        bounds_px = np.array(
            [*(label.instance.bounds_px for label in dense_labels.objects), (0, 0, 1, 1)], float
        )
        bounds_cells = to_cells(bounds_px.reshape(-1, 2)).reshape(-1, 4)[labels.object_indices]
        cells = to_cells(labels.uv)
        side_distances = np.hstack([cells - bounds_cells[:, :2], bounds_cells[:, 2:] - cells]).clip(min=0)
        return np.array(
            [
                *(cells / (COLUMNS, ROWS) * 2 - 1).T,
                np.where(labels.object_indices == BACKGROUND_INDEX, _BACKGROUND, _OBJECT),
                labels.motion,
                labels.get_radial_mps(self._snapshot.manifest.target),
                np.log(labels.depth_m / REFERENCE_DEPTH_M),
                *labels.velocity_mps.T[[0, 2]],
                *np.log(side_distances + BOX_OFFSET_CELLS).T,
            ]
        )

    def compute_loss(self, network: nn.Module, batch: Tensors) -> Tensor:
        outputs: DenseOutputs = network(batch)
        label_count = batch["grid_x"].shape[1]
        label_cells, pixel_cells = _split_points(outputs.cells, label_count)
        label_logit, pixel_logit = _split_points(outputs.head_logit, label_count)
        label_detection, detection = _split_points(outputs.detection, label_count)
        velocity_x_mps, velocity_z_mps = _split_points(outputs.velocity_mps, label_count)[1]
        (log_depth,) = _split_points(outputs.log_depth, label_count)[1]
        is_object, is_background = batch["pixel_kind"] == _OBJECT, batch["pixel_kind"] == _BACKGROUND
        is_moving = is_object & (batch["pixel_motion"] == Motion.MOVING)
        is_parked = is_object & (batch["pixel_motion"] == Motion.STATIONARY)
        has_depth = is_object & batch["pixel_log_depth"].isfinite()

        def compute_error(values: Tensor, key: str) -> Tensor:
            return (values - batch[key].nan_to_num()).abs()

        box_errors = sum(map(compute_error, detection[2:], _PIXEL_KEYS[-4:]), torch.zeros_like(log_depth))
        depth_errors = compute_error(detection[1], "pixel_log_depth") + compute_error(
            log_depth, "pixel_log_depth"
        )
        detection_loss = (
            _compute_mean(functional.softplus(-detection[0]) + box_errors / 2, is_object)
            + _compute_mean(functional.softplus(detection[0]), is_background)
            + 0.2 * _compute_mean(functional.softplus(-label_detection[0]), batch["motion"] == Motion.MOVING)
            + _DEPTH_WEIGHT * _compute_mean(depth_errors, has_depth)
        )
        velocity_errors = _RADIAL_WEIGHT * compute_error(
            pixel_cells[1], "pixel_radial_mps"
        ) + _VECTOR_WEIGHT * (
            compute_error(velocity_x_mps, "velocity_x_mps") + compute_error(velocity_z_mps, "velocity_z_mps")
        )
        motion_loss = (
            _compute_mean(functional.softplus(-pixel_logit[0]) + velocity_errors, is_moving)
            + 0.8 * _compute_mean(functional.softplus(pixel_logit[0]), is_parked)
            + 0.2 * _compute_mean(functional.softplus(pixel_logit[0]), is_background)
        )
        label_loss = self.compute_label_loss(torch.cat([label_logit, label_cells[1:]]), batch)
        return compute_ego_loss(outputs.speed_logits, batch) + detection_loss + motion_loss + label_loss

    def predict_label_cells(self, network: nn.Module, batch: Tensors) -> tuple[Any, Tensor]:
        outputs = network(batch | {"point_x": batch["grid_x"], "point_y": batch["grid_y"]})
        return outputs, outputs.cells[:, :, 0].transpose(0, 1)


def _is_in_crop(grid_x: Tensor, grid_y: Tensor, crop: Tensor) -> Tensor:
    """Return whether each point is at least half a cell inside `crop`, or at the image's own border."""
    top, left, rows, columns = crop.tolist()
    row = ((grid_y + 1) / 2 * ROWS).clamp(0.5, ROWS - 0.5)
    column = ((grid_x + 1) / 2 * COLUMNS).clamp(0.5, COLUMNS - 0.5)
    is_inside: Tensor = (row >= top + 0.5) & (row <= top + rows - 0.5)
    is_inside &= (column >= left + 0.5) & (column <= left + columns - 0.5)
    return is_inside


def _split_points(values: Tensor, label_count: int) -> tuple[Tensor, Tensor]:
    """Return the (channels, batch, points) values at the radar labels, and those at the sampled pixels."""
    values = values[:, :, 0].transpose(0, 1)
    return values[..., :label_count], values[..., label_count:]


def _compute_mean(values: Tensor, is_selected: Tensor) -> Tensor:
    return torch.where(is_selected, values, 0).sum() / is_selected.sum().clamp(min=1)
