"""RTNH's voxel grid, the voxelisation of sweeps, and sparse 3D convolution on the occupied voxels.

The convolution is a gather and a matrix product in plain PyTorch, which is deterministic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dopplerlens.core.utils.arrays import Floats

_KERNEL_VOLUME = 27
_ROW_MULTIPLE = 256  # the CPU compiles a bf16 product anew for each shape, which takes as long as running it

GRID_ORIGIN_M = np.array([0, -16, -2], np.float32)
VOXEL_M = 0.4
VOXEL_GRID_SHAPE = (180, 80, 24)
CELL_M = 2 * VOXEL_M
BEV_SHAPE = (VOXEL_GRID_SHAPE[0] // 2, VOXEL_GRID_SHAPE[1] // 2)  # of the bird's-eye map
CELL_CENTRES_M = (GRID_ORIGIN_M[:2] + CELL_M * (np.indices(BEV_SHAPE).reshape(2, -1).T + 0.5)).astype(
    np.float32
)
VOXEL_FEATURE_COUNT = 10

# Batch norm needs two rows, even of an empty sweep. These corners are outside any radar's field of view.
_PADDING_POINTS = np.array([[0.1, -15.9, 7.5, 0, 0], [0.1, 15.9, 7.5, 0, 0]], np.float32)


class KernelMap(NamedTuple):
    """The feature row at each offset of a 3³ kernel. The index past the last row is an empty voxel."""

    inputs: Tensor  # (output voxels, 27): the input row that each output reads
    outputs: Tensor  # (input voxels, 27): the output row that each input contributes to


@dataclass(frozen=True, eq=False)
class Voxels:
    """The occupied voxels of a batch of grids."""

    coordinates: Tensor  # (N, 4) integers: sweep, x, y, z
    shape: tuple[int, ...]  # of the same four axes

    @cached_property
    def submanifold(self) -> KernelMap:
        neighbours = self._find_neighbours(self.coordinates)
        return KernelMap(neighbours, neighbours.flip(1))

    def build_coarse_level(self) -> tuple["Voxels", KernelMap]:
        """Return the occupied voxels at half the resolution, and the stride-2 kernel map to them."""
        stride = (1, 2, 2, 2)
        coarse = find_occupied_voxels(self.coordinates, self.shape, stride)[0]
        inputs = self._find_neighbours(coarse.coordinates * self.coordinates.new_tensor(stride))
        outputs = inputs.new_full((len(self.coordinates) + 1, _KERNEL_VOLUME), len(inputs))
        rows = torch.arange(len(inputs), dtype=inputs.dtype, device=inputs.device)
        outputs.scatter_(0, inputs.long(), rows[:, None].expand_as(inputs))
        return coarse, KernelMap(inputs, outputs[:-1])

    def _find_neighbours(self, centres: Tensor) -> Tensor:
        rows = self._dense_index
        strides = centres.new_tensor(rows.stride())
        kernel_offsets = (
            torch.cartesian_prod(*[torch.arange(3, device=strides.device)] * 3) * strides[1:]
        ).sum(1)
        return rows.take((centres * strides).sum(1, keepdim=True) + kernel_offsets)

    @cached_property
    def _dense_index(self) -> Tensor:
        """The feature row of every grid voxel, padded so that no kernel offset reaches another sweep."""
        padded = (self.shape[0], *(size + 2 for size in self.shape[1:]))
        rows = self.coordinates.new_full(padded, len(self.coordinates), dtype=torch.int32)
        rows[:, 1:, 1:, 1:][self.coordinates.unbind(1)] = torch.arange(len(self.coordinates)).to(rows)
        return rows


def find_occupied_voxels(
    coordinates: Tensor, shape: tuple[int, ...], stride: tuple[int, ...]
) -> tuple[Voxels, Tensor]:
    """Return the occupied voxels of a grid `stride` times coarser, and each coordinate's row in them."""
    shape = tuple(-(-size // step) for size, step in zip(shape, stride, strict=True))
    coordinates = coordinates // coordinates.new_tensor(stride)
    keys, rows = torch.unique(to_flat_indices(coordinates, shape), return_inverse=True)
    return Voxels(coordinates.new_empty(len(keys), 4).index_copy_(0, rows, coordinates), shape), rows


def to_flat_indices(coordinates: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return indices into the flattened grid."""
    sweep, x, y, z = coordinates.unbind(1)
    return ((sweep * shape[1] + x) * shape[2] + y) * shape[3] + z


class SparseConvolution(nn.Module):
    """Equals a padded 3³ `conv3d` of the zero-filled grid, read at the kernel map's output voxels."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(
            torch.randn(_KERNEL_VOLUME, in_channels, out_channels) / (_KERNEL_VOLUME * in_channels) ** 0.5
        )

    def forward(self, features: Tensor, kernel_map: KernelMap) -> Tensor:
        device = features.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else features.dtype
        convolved: Tensor = _SparseConvFunction.apply(features.to(dtype), self.weight.to(dtype), kernel_map)
        return convolved


class HeightCompression(nn.Module):
    """A convolution as tall as the grid and `stride` voxels wide, which makes a dense bird's-eye map."""

    def __init__(self, in_channels: int, out_channels: int, height: int, stride: int = 1) -> None:
        super().__init__()
        self._block = (1, stride, stride, height)
        self.linear = nn.Linear(stride * stride * height * in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, features: Tensor, voxels: Voxels) -> Tensor:
        columns, rows = find_occupied_voxels(voxels.coordinates, voxels.shape, self._block)
        block_volume = self.linear.in_features // features.shape[1]
        slots = rows * block_volume + to_flat_indices(
            voxels.coordinates % rows.new_tensor(self._block), self._block
        )
        stacked = features.new_zeros(len(columns.coordinates) * block_volume, features.shape[1]).index_copy_(
            0, slots, features
        )
        compressed: Tensor = self.norm(self.linear(stacked.view(len(columns.coordinates), -1))).relu()
        sweep_count, length, width, _ = columns.shape
        cells = compressed.new_zeros(sweep_count * length * width, compressed.shape[1])
        cells.index_copy_(0, to_flat_indices(columns.coordinates, columns.shape), compressed)
        return cells.view(sweep_count, length, width, -1).permute(0, 3, 1, 2)


class _SparseConvFunction(torch.autograd.Function):
    """Autograd's own backward pass would keep the 27-fold gather, and scatter its gradient slowly."""

    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
        context.save_for_backward(features, weight, kernel_map.outputs)
        return (_gather_rows(features, kernel_map.inputs) @ weight.flatten(0, 1))[: len(kernel_map.inputs)]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        features, weight, outputs = context.saved_tensors
        gathered_gradient = _gather_rows(gradient, outputs)
        padded = functional.pad(features, (0, 0, 0, len(gathered_gradient) - len(features)))
        weight_gradient = (
            (padded.T @ gathered_gradient).view(features.shape[1], _KERNEL_VOLUME, -1).transpose(0, 1)
        )
        return (
            (gathered_gradient @ weight.transpose(1, 2).flatten(0, 1))[: len(features)],
            weight_gradient,
            None,
        )


def _gather_rows(features: Tensor, rows: Tensor) -> Tensor:
    rows = functional.pad(rows, (0, 0, 0, -len(rows) % _ROW_MULTIPLE), value=len(features))
    padded = functional.pad(features, (0, 0, 0, 1))
    return padded.index_select(0, rows.flatten()).view(len(rows), _KERNEL_VOLUME * features.shape[1])


def pack_points(sweeps: Sequence[Floats]) -> Tensor:
    """Return the points inside the grid as (N, 9): the voxel's sweep, x, y and z, then the point itself."""
    rows = []
    for sweep_index, sweep in enumerate(sweeps):
        points = np.concatenate([sweep, _PADDING_POINTS], dtype=np.float32)
        coordinates = np.floor((points[:, :3] - GRID_ORIGIN_M) / VOXEL_M)
        inside = ((coordinates >= 0) & (coordinates < VOXEL_GRID_SHAPE)).all(axis=1)
        rows.append(
            np.column_stack([np.full(len(points), sweep_index, np.float32), coordinates, points])[inside]
        )
    return torch.from_numpy(np.concatenate(rows)).nan_to_num(0, 0, 0)  # some radars give no strength


def compute_voxel_features(points: Tensor, sweep_count: int) -> tuple[Voxels, Tensor]:
    """Return the occupied voxels of packed `points`, and the features of each voxel's mean point."""
    voxels, rows = find_occupied_voxels(points[:, :4].long(), (sweep_count, *VOXEL_GRID_SHAPE), (1, 1, 1, 1))
    counts = rows.bincount()[:, None]
    means = points.new_zeros(len(counts), 5).index_add_(0, rows, points[:, 4:]) / counts
    xyz_m = means[:, :3]
    decibels = means[:, 3:]
    voxel_offset = (xyz_m - means.new_tensor(GRID_ORIGIN_M)) / VOXEL_M - voxels.coordinates[:, 1:] - 0.5
    log_range = xyz_m.norm(dim=1, keepdim=True).log1p()
    position = xyz_m / means.new_tensor([40, 16, 2])  # to about unit scale
    return voxels, torch.cat([voxel_offset, position, log_range, decibels / 4, counts.log()], 1)
