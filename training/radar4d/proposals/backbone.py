"""The proposal network: RTNH's three sparse stages, height compression to BEV, and a dense detection head.

The head's targets, loss and decoding are here too.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dopplerlens.core.scenes.ontology import CLASSES
from dopplerlens.core.snapshots.radar_snapshot import DetectionTarget
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.training.radar4d.proposals.sparse import (
    BEV_SHAPE,
    CELL_CENTRES_M,
    VOXEL_FEATURE_COUNT,
    VOXEL_GRID_SHAPE,
    HeightCompression,
    KernelMap,
    SparseConvolution,
    Voxels,
    compute_voxel_features,
)
from dopplerlens.training.weights import Tensors

_INITIAL_LOGIT_BIAS = -4.0  # nearly every cell is empty

CATEGORIES = CLASSES["category"][1:]
# Score; class; centre; log size over the anchor's; sine and cosine of twice the yaw; direction.
_CHANNEL_SPLITS = [1, len(CATEGORIES), 3, 3, 2, 1]
HEAD_CHANNEL_COUNT = sum(_CHANNEL_SPLITS)

# Length, width and height for each category. The first two are RTNH's.
_ANCHORS_M = np.array([[4.2, 2.1, 2.0], [9.5, 3.2, 3.7], [0.7, 0.7, 1.7], [2.0, 0.8, 1.6]], np.float32)
_DIRECTION_OFFSET_RAD = np.pi / 4  # puts the boundary between the two direction bins at a rare heading
_MIN_SIGMA_M = 0.6  # of a box's Gaussian in the heatmap
_SIGMA_PER_SIZE = 0.15
_MIN_HEATMAP_VALUE = 0.05
# The weights of the box loss terms.
_CLASS_WEIGHT = 0.3
_OFFSET_WEIGHT = 0.5
_SHAPE_WEIGHT = 0.2
_DIRECTION_WEIGHT = 0.05


class ProposalNetwork(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = 2 * width
        context_channels = 3 * width
        self.stem = nn.Sequential(
            nn.Linear(VOXEL_FEATURE_COUNT, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()
        )
        self.stages = nn.ModuleList(
            [_SparseStage(width, width), _SparseStage(width, 2 * width), _SparseStage(2 * width, 4 * width)]
        )
        self.fine = HeightCompression(width, self.channels, VOXEL_GRID_SHAPE[2], stride=2)
        self.middle = HeightCompression(2 * width, self.channels, VOXEL_GRID_SHAPE[2] // 2)
        self.coarse = HeightCompression(4 * width, context_channels, VOXEL_GRID_SHAPE[2] // 4)
        # A lorry's centre lies over 5 m behind its returns, further than sparse layers reach through a gap.
        self.context = nn.ModuleList(
            _add_norm_and_relu(
                nn.Conv2d(
                    context_channels, context_channels, 3, padding=dilation, dilation=dilation, bias=False
                )
            )
            for dilation in (1, 2, 4)
        )
        self.place = nn.Linear(3, context_channels)  # the position embedding
        self.up = _add_norm_and_relu(nn.ConvTranspose2d(context_channels, self.channels, 2, 2, bias=False))
        self.neck = _add_norm_and_relu(nn.Conv2d(self.channels, self.channels, 3, padding=1, bias=False))
        self.head = nn.Linear(self.channels, HEAD_CHANNEL_COUNT)
        with torch.no_grad():
            self.head.weight *= 0.1
            self.head.bias.zero_()[0] = _INITIAL_LOGIT_BIAS

    def forward(self, points: Tensor, sweep_count: int) -> tuple[Tensor, Tensor]:
        """Return the (sweeps, cells, channels) map of packed points, and the head's outputs on it."""
        voxels, features = compute_voxel_features(points, sweep_count)
        features = self.stem(features)
        maps = []
        for stage_index, compression in enumerate((self.fine, self.middle, self.coarse)):
            voxels, entry_map = voxels.build_coarse_level() if stage_index else (voxels, voxels.submanifold)
            features = self.stages[stage_index](features, entry_map, voxels)
            maps.append(compression(features, voxels))
        fine, middle, coarse = maps
        coarse = coarse + self.place(_compute_coarse_positions(points)).permute(0, 3, 1, 2)
        for layer in self.context:
            coarse = coarse + layer(coarse)
        cells = self.neck(fine + middle + self.up(coarse)).permute(0, 2, 3, 1).flatten(1, 2)
        return cells, self.head(cells).float()


class _SparseStage(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.entry, self.first, self.second = (
            _SparseConvBlock(channels, out_channels) for channels in (in_channels, out_channels, out_channels)
        )

    def forward(self, features: Tensor, entry_map: KernelMap, voxels: Voxels) -> Tensor:
        shortcut: Tensor = self.entry(features, entry_map)
        residual: Tensor = self.second(self.first(shortcut, voxels.submanifold), voxels.submanifold)
        return shortcut + residual


class _SparseConvBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.convolution = SparseConvolution(in_channels, out_channels)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, features: Tensor, kernel_map: KernelMap) -> Tensor:
        return torch.relu_(self.norm(self.convolution(features, kernel_map)))


def _add_norm_and_relu(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU(inplace=True))


def _compute_coarse_positions(reference: Tensor) -> Tensor:
    """Return each coarse cell's normalised position, a location prior for objects without returns."""
    x_m, y_m = reference.new_tensor(CELL_CENTRES_M).view(1, *BEV_SHAPE, 2)[:, ::2, ::2].unbind(-1)
    return torch.stack([x_m / 36 - 1, y_m / 16, y_m.abs() / 16], -1)


def to_box_array(targets: Sequence[DetectionTarget]) -> Floats:
    """Return (K, 8) boxes: centre, size, yaw and category index."""
    return np.array(
        [(*target[:7], CATEGORIES.index(target.category)) for target in targets], np.float32
    ).reshape(-1, 8)


def rotate_to_box_frame(offsets_m: Floats, yaw_rad: Floats) -> tuple[Floats, Floats]:
    x_m = offsets_m[..., 0]
    y_m = offsets_m[..., 1]
    cosine = np.cos(yaw_rad)
    sine = np.sin(yaw_rad)
    return x_m * cosine + y_m * sine, y_m * cosine - x_m * sine


def build_head_targets(boxes_by_sweep: Sequence[Floats]) -> Tensors:
    """Return a Gaussian heatmap that peaks at box centres, its nonzero cells' indices and their boxes."""
    heatmap = np.zeros((len(boxes_by_sweep), len(CELL_CENTRES_M)), np.float32)
    cell_boxes: list[Floats] = [np.empty((0, 8))]
    for sweep_heatmap, boxes in zip(heatmap, boxes_by_sweep, strict=True):
        if not len(boxes):
            continue
        along_m, across_m = rotate_to_box_frame(CELL_CENTRES_M - boxes[:, None, :2], boxes[:, 6:7])
        sigma_m = np.maximum(_SIGMA_PER_SIZE * boxes[:, 3:5], _MIN_SIGMA_M)
        squared_distances = (along_m / sigma_m[:, :1]) ** 2 + (across_m / sigma_m[:, 1:]) ** 2
        squared_distances -= squared_distances.min(axis=1, keepdims=True).clip(max=1)
        sweep_heatmap[:] = np.exp(-squared_distances.min(axis=0).clip(max=50) / 2)
        sweep_heatmap[sweep_heatmap < _MIN_HEATMAP_VALUE] = 0
        cell_boxes.append(boxes[squared_distances[:, sweep_heatmap > 0].argmin(axis=0)])
    sweeps, cells = np.nonzero(heatmap)
    positive_boxes = np.concatenate(cell_boxes, dtype=np.float32)
    positive_boxes[:, :2] -= CELL_CENTRES_M[cells]
    arrays = {
        "heatmap": heatmap,
        "positive_indices": sweeps * heatmap.shape[1] + cells,
        "boxes": positive_boxes,
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def compute_head_loss(outputs: Tensor, targets: Tensors) -> Tensor:
    heatmap = targets["heatmap"]
    positive_indices = targets["positive_indices"]
    boxes = targets["boxes"]
    logits = outputs[..., 0]
    focal = functional.binary_cross_entropy_with_logits(logits, heatmap, reduction="none")
    focal = focal * (logits.sigmoid() - heatmap).abs()
    _, classes, offset_m, log_size, axis, direction = torch.split(
        outputs.flatten(0, 1)[positive_indices], _CHANNEL_SPLITS, 1
    )
    yaw_rad = boxes[:, 6:7]
    category = boxes[:, 7].long()
    true_log_size = (boxes[:, 3:6].clamp(min=0.1) / boxes.new_tensor(_ANCHORS_M)[category]).log()
    true_axis = torch.cat([(2 * yaw_rad).sin(), (2 * yaw_rad).cos()], 1)
    is_reversed = ((yaw_rad - _DIRECTION_OFFSET_RAD).sin() < 0).float()
    box_losses = (
        _CLASS_WEIGHT * functional.cross_entropy(classes, category, reduction="none")
        + _OFFSET_WEIGHT * _compute_smooth_l1(offset_m, boxes[:, :3])
        + _SHAPE_WEIGHT * (_compute_smooth_l1(log_size, true_log_size) + _compute_smooth_l1(axis, true_axis))
        + _DIRECTION_WEIGHT
        * functional.binary_cross_entropy_with_logits(direction, is_reversed, reduction="none")[:, 0]
    )
    return (focal.sum() + (box_losses * heatmap.flatten()[positive_indices]).sum()) / heatmap.sum().clamp(
        min=len(heatmap)
    )


def decode_head(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's logit, its centre (3) and its priors (9)."""
    logit, classes, offset_m, log_size, axis, direction = torch.split(outputs, _CHANNEL_SPLITS, -1)
    classes = classes.softmax(-1)
    centres_m = offset_m + functional.pad(outputs.new_tensor(CELL_CENTRES_M), (0, 1))
    size_m = outputs.new_tensor(_ANCHORS_M)[classes.argmax(-1)] * log_size.clamp(-2, 2).exp()
    yaw_rad = torch.atan2(axis[..., :1], axis[..., 1:]) / 2
    yaw_rad = yaw_rad + np.pi * (((yaw_rad - _DIRECTION_OFFSET_RAD).sin() < 0) != (direction > 0))
    return logit[..., 0], centres_m, torch.cat([classes, size_m, yaw_rad.sin(), yaw_rad.cos()], -1)


def _compute_smooth_l1(values: Tensor, truth: Tensor) -> Tensor:
    return functional.smooth_l1_loss(values, truth, reduction="none", beta=1 / 9).sum(1)
