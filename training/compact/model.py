"""The compact network, its input features and the camera rig statistics that it depends on.

An ego speed head reads the road-plane correlations, and two branches predict each cell. A U-Net has global
context and learns vehicle appearance. A small local branch reads only the flow around a cell, so it cannot
memorise the training scenes. Their errors are complementary.

Flow is converted to metric speeds and positions beforehand, so that the layers need not learn the camera
geometry from few labels.
"""

from math import ceil, floor
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct, field, structs
from torch import Tensor, nn
from torch.nn import functional

from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.snapshots.pixel_snapshot import LabelSnapshot
from dopplerlens.core.utils.errors import UserError
from dopplerlens.training.compact.images import FRAME_COUNT, ROWS, undistort_labels
from dopplerlens.training.compact.motion_estimation import (
    ASSUMED_HEIGHT_M,
    ROAD_PATCHES,
    SHIFT_COUNT,
    STEP_M,
    ZOOMS,
)
from dopplerlens.training.compact.motion_inputs import MotionInputs
from dopplerlens.training.weights import Tensors

_POOLING_WINDOWS = ((3, 3), (5, 7), (9, 13), (15, 41))  # (rows, columns) in cells, for far to near vehicles
FLOW_FEATURE_COUNT = 8 + len(ZOOMS)
FEATURE_COUNT = FLOW_FEATURE_COUNT * (1 + len(_POOLING_WINDOWS)) + 7 * len(_POOLING_WINDOWS) + 9 + 12
MIN_RAY_SLOPE = 0.012  # closer to the horizon, the image row does not determine depth

# A planar radar measures no elevation, so training also offsets each label vertically within this range.
LABEL_HEIGHT_OFFSETS_M = (-0.2, 0.8)
_OUTLIER_FRACTION = 0.02  # of the labels, above and below the supervised rows
_CONTEXT_ROWS, _BLOCK_ROWS = (6, 1), 8  # above and below the labels; the U-Net downsamples by 8
_CANDIDATE_HEIGHTS_M = np.geomspace(0.5, 4, 209)
_MIN_EGO_SPEED_MPS = 2.0  # for a sample to constrain the camera height
_MAX_SAMPLE_COUNT = 2000

_SPEED_STEP_MPS = 0.25
_SPEED_BIN_COUNT = 176


def compute_cell_rays(motion_inputs: Tensors) -> tuple[Tensor, Tensor]:
    """Return each cell's x and y at depth 1, shaped to broadcast against (batch, 1, rows, columns)."""
    rows, columns = (
        torch.arange(count, device=motion_inputs["rays"].device) for count in motion_inputs["flow"].shape[2:]
    )
    (first_x, first_y), (step_x, step_y) = motion_inputs["rays"].permute(1, 2, 0)[..., None, None, None]
    return first_x + step_x * columns, first_y + step_y * rows[:, None]


def compute_features(motion_inputs: Tensors, image: Tensor, ego_mps: Tensor, label_drop_m: float) -> Tensor:
    """Return (batch, FEATURE_COUNT, rows, columns) features of roughly unit scale."""
    x, y = compute_cell_rays(motion_inputs)
    depth_m = label_drop_m / y.clamp(min=MIN_RAY_SLOPE)  # of a label in this row
    flow_features = compute_flow_features(motion_inputs, x, y, depth_m, ego_mps)
    confidence = (6 * flow_features[:, :1]).exp()
    weighted = torch.cat([flow_features * confidence, confidence], 1)
    features = [flow_features]
    for window in _POOLING_WINDOWS:
        sums = _apply_box_filter(weighted, window)
        features.append(means := sums[:, :-1] / sums[:, -1:])
        # All three speed estimates are zero for a stationary point, and disagree where the flow is wrong.
        speeds = means[:, 4:7]
        lateral_flow = means[:, 7:8]
        features.append(
            (torch.cat([speeds, speeds - speeds.roll(1, 1), lateral_flow], 1).abs() + 0.05).log() / 2 + 0.5
        )

    yaw_radps = (motion_inputs["yaw_rad"] / motion_inputs["gaps_s"][:, 0])[:, None, None, None]
    # Traffic keeps to one side of the road, so a mirrored example carries a sign flag.
    mirror_sign = motion_inputs.get("mirror_sign", 1)
    lateral_m = x * depth_m
    lateral_features = (
        2 * (offset_m / scale_m).tanh()
        for offset_m, scale_m in ((lateral_m * mirror_sign, 8), (lateral_m.abs(), 8), (lateral_m.abs(), 3))
    )
    context_features = (
        5 * yaw_radps,
        ego_mps / 10,
        2 * x,
        2 * x * mirror_sign,
        5 * y,
        (depth_m / 20).log(),
        *lateral_features,
    )
    features += [feature.expand_as(confidence) for feature in context_features]
    return torch.cat([*features, _compute_colour_features(image)], 1).contiguous(
        memory_format=torch.channels_last
    )


def compute_flow_features(
    motion_inputs: Tensors, x: Tensor, y: Tensor, depth_m: Tensor, ego_mps: Tensor
) -> Tensor:
    """Return the per-cell flow features, (batch, FLOW_FEATURE_COUNT, rows, columns).

    The channels are the best correlation, three closing rates, their ground speeds, the lateral flow, and the
    correlation at each zoom.
    """
    correlation, previous_x, previous_y, *zoom_correlations = (
        motion_inputs["flow"].float()[:, :, None].unbind(1)
    )
    gap_s = motion_inputs["gaps_s"][:, 0, None, None, None]
    step_x, step_y = motion_inputs["rays"][:, 1].T[..., None, None, None]
    local_scale = (
        torch.gradient(previous_x, dim=3)[0] / step_x + torch.gradient(previous_y, dim=2)[0] / step_y
    ) / 2
    # Three estimates of the previous-to-current scale ratio: from x, from y, and from the flow's divergence.
    scale_ratios = (
        (previous_x * x + 1e-4) / (x * x + 1e-4),
        (previous_y * y + 1e-5) / (y * y + 1e-5),
        _apply_box_filter(local_scale.clamp(0.4, 1.4), (3, 3)),
    )
    closing_per_s = (1 / torch.cat(scale_ratios, 1).clamp(0.3, 1.6) - 1) / gap_s
    ground_speeds = ((ego_mps - depth_m * closing_per_s) / 10).clamp(-2, 2)
    lateral_flow = (
        torch.asinh(100 * (previous_x * y - previous_y * x) / (x * x + y * y + 1e-4).sqrt() / gap_s) / 2
    )
    return torch.cat([correlation, closing_per_s, ground_speeds, lateral_flow, *zoom_correlations], 1)


def _compute_colour_features(image: Tensor) -> Tensor:
    """Return brightness, red-green and blue-green, with local means and extrema that expose lamps."""
    red, green, blue = functional.avg_pool2d(image, 2).chunk(3, 1)
    channels = torch.cat([(red + green + blue) / 3, 2 * (red - green), 2 * (blue - green)], 1)
    signed_channels = torch.cat([channels, -channels], 1).contiguous(memory_format=torch.channels_last)
    return torch.cat(
        [channels, _apply_box_filter(channels, (3, 5)), functional.max_pool2d(signed_channels, 5, 1, 2)], 1
    )


def _apply_box_filter(values: Tensor, window: tuple[int, int]) -> Tensor:
    """Return the mean over `window`, as two matrix products, which outrun pooling on a CPU."""
    row_filter, column_filter = (
        functional.normalize(values.new_ones(count, count).triu(-(size // 2)).tril(size // 2), p=1)
        for count, size in zip(values.shape[2:], window, strict=True)
    )
    return row_filter @ (values @ column_filter.T)


class Rig(Struct, frozen=True):
    """Sensor geometry estimated from the training labels: their image rows and the camera height."""

    cameras: tuple[str, ...]
    # The first and last rows with labels, as fractions of the image height.
    supervised_fractions: tuple[float, float] = field(name="supervised")
    label_drop_m: float  # how far below the camera a label typically lies
    camera_height_m: float = ASSUMED_HEIGHT_M
    # The radar in the camera's frame. It is set only for dense labels, which select `DenseNetwork`.
    sensor_position_m: tuple[float, float, float] | None = None

    @property
    def rows(self) -> range:
        """The cell rows that the network reads. The other rows have no supervision."""
        first_row = max(floor(self.supervised_fractions[0] * ROWS) - _CONTEXT_ROWS[0], 0)
        row_count = min(
            ceil((self.supervised_fractions[1] * ROWS + _CONTEXT_ROWS[1] - first_row) / _BLOCK_ROWS)
            * _BLOCK_ROWS,
            ROWS,
        )
        first_row = min(first_row, ROWS - row_count)
        return range(first_row, first_row + row_count)


def estimate_rig(snapshot: LabelSnapshot) -> Rig:
    """Estimate the supervised image rows and the label drop from the training labels."""
    clip_samples = snapshot.get_samples("train")
    v_fractions = []
    drops_m = []
    for clip_sample in clip_samples[:: 1 + len(clip_samples) // _MAX_SAMPLE_COUNT]:
        camera, labels = undistort_labels(snapshot, clip_sample)
        focal_px, centre_v = camera.intrinsics[1, 1:]
        raised_v = (
            labels.uv[:, 1] - offset_m * focal_px / labels.depth_m for offset_m in LABEL_HEIGHT_OFFSETS_M
        )
        v_fractions.append(np.concatenate([labels.uv[:, 1], *raised_v]) / camera.height)
        drops_m.append((labels.uv[:, 1] - centre_v) / focal_px * labels.depth_m)
    if not len(drop_m := np.concatenate(drops_m)):
        raise UserError("The training frames have no kept label. Loosen the filter, or choose other scenes.")
    top, bottom = (
        np.nanquantile(np.concatenate(v_fractions), [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION])
        .clip(0, 1)
        .tolist()
    )
    cameras = tuple(sorted({clip_sample.clip[-1].sensor for clip_sample in clip_samples}))
    finite_drop_m = drop_m[np.isfinite(drop_m)]  # a label that a reviewer added has no depth
    return Rig(cameras, (top, bottom), float(np.median(finite_drop_m)) if len(finite_drop_m) else 1.0)


def estimate_camera_height(rig: Rig, snapshot: LabelSnapshot, motion_inputs: MotionInputs) -> Rig:
    """Return `rig` with the camera height that maximises road correlation at the true ego speeds."""
    moving_samples = [
        clip_sample
        for clip_sample in snapshot.get_samples("train")
        if (clip_sample.ego_speed_mps or 0) > _MIN_EGO_SPEED_MPS
    ]
    scores = np.zeros(len(_CANDIDATE_HEIGHTS_M))
    for clip_sample in moving_samples[:: 1 + len(moving_samples) // _MAX_SAMPLE_COUNT]:
        sample_inputs = motion_inputs[clip_sample.number]
        distances_m = (
            sample_inputs["gaps_s"][0] * clip_sample.ego_speed_mps * ASSUMED_HEIGHT_M / _CANDIDATE_HEIGHTS_M
        )
        scores += np.interp(
            distances_m, np.arange(SHIFT_COUNT) * STEP_M, sample_inputs["road"][0].sum(axis=0), right=0
        )
    return (
        structs.replace(rig, camera_height_m=float(_CANDIDATE_HEIGHTS_M[scores.argmax()]))
        if scores.any()
        else rig
    )


class Outputs(NamedTuple):
    unet_cells: Tensor  # (batch, 5, rows, columns): motion map channels, with log Laplace scales as margins
    local_cells: Tensor
    speed_logits: Tensor  # (batch, speeds)
    ego_speed_mps: Tensor  # (batch,)
    ego_spread_mps: Tensor

    @property
    def cells(self) -> Tensor:
        """The two branches fused: the minimum of their moving logits, and the mean of the rest.

        Only the U-Net can distinguish the road from a vehicle on it, so both branches must predict motion.
        """
        logit = torch.minimum(self.unet_cells[:, :1], self.local_cells[:, :1])
        return torch.cat([logit, (self.unet_cells[:, 1:] + self.local_cells[:, 1:]) / 2], 1)


def to_tensors(motion_inputs: MotionInputs) -> Tensors:
    return {name: torch.from_numpy(np.array(motion_inputs[name])) for name in motion_inputs.dtype.names or ()}


def sample_cells(cells: Tensor, grid_x: Tensor, grid_y: Tensor) -> Tensor:
    """Sample `cells` bilinearly at normalised coordinates, and return (channels, batch, labels)."""
    grid = torch.stack([grid_x, grid_y], -1)[:, None]
    return functional.grid_sample(cells, grid, padding_mode="border", align_corners=False)[:, :, 0].transpose(
        0, 1
    )


def normalize_colours(colour: Tensor) -> Tensor:
    """Return (batch, rows, columns, 3) images as (batch, 3, rows, columns) with zero mean and unit scale."""
    image = colour.permute(0, 3, 1, 2).float()
    return (image - image.mean((1, 2, 3), keepdim=True)) / (image.std((1, 2, 3), keepdim=True) + 5)


def create_speed_bins_mps(device: torch.device) -> Tensor:
    return torch.arange(_SPEED_BIN_COUNT, device=device) * _SPEED_STEP_MPS


class EgoSpeedNetwork(nn.Module):
    """The base of both compact networks. `speedometer`, a stored key, reads the road-plane correlations."""

    def __init__(self, rig: Rig, target: VelocityFrame) -> None:
        super().__init__()
        self._rig = rig
        self._target = target
        self.speedometer = nn.Sequential(
            nn.Conv1d((FRAME_COUNT - 1) * len(ROAD_PATCHES) + 1, 24, 7, padding=3),
            nn.ReLU(),
            nn.Conv1d(24, 24, 5, padding=4, dilation=2),
            nn.ReLU(),
            nn.Conv1d(24, 1, 1),
        )

    def compute_speed_logits(self, motion_inputs: Tensors) -> Tensor:
        """Return (batch, speed bins) logits from the road correlation at each bin's travel distance."""
        road = motion_inputs["road"].float()  # (batch, steps, patches, shifts)
        speeds_mps = create_speed_bins_mps(road.device)
        distances_m = (
            speeds_mps * motion_inputs["gaps_s"][..., None] * ASSUMED_HEIGHT_M / self._rig.camera_height_m
        )
        grid_x = (distances_m / (STEP_M * (SHIFT_COUNT - 1)) * 2 - 1).flatten(0, 1)[:, None]
        grid = torch.stack([grid_x, torch.zeros_like(grid_x)], -1)
        correlations = functional.grid_sample(road.flatten(0, 1)[:, :, None], grid, align_corners=True)
        zero_speed_indicator = torch.exp(-speeds_mps).expand(len(road), 1, -1)  # a lead car also matches at 0
        logits: Tensor = self.speedometer(
            torch.cat([5 * correlations.view(len(road), -1, _SPEED_BIN_COUNT), zero_speed_indicator], 1)
        )
        return 3 * logits[:, 0].float()


class CompactNetwork(EgoSpeedNetwork):
    """Predicts each cell's moving logit and radial velocity, in the image rows that have radar labels.

    The submodules' names are the keys of stored weights. `looks` encodes appearance, `motion` projects the
    flow features, `wide` is the U-Net and `local` the per-cell branch.
    """

    def __init__(self, width: int, rig: Rig, target: VelocityFrame) -> None:
        super().__init__(rig, target)
        self.looks = nn.Sequential(build_conv_block(3, 16, stride=2), build_conv_block(16, 16))
        self.motion = nn.Sequential(nn.Conv2d(FEATURE_COUNT, 32, 1), nn.ReLU())
        self.wide = nn.Sequential(build_conv_block(16 + 32, width), build_unet_levels(width), nn.ReLU())
        self.local = nn.Sequential(
            nn.Conv2d(FEATURE_COUNT, 3 * width, 1), nn.ReLU(), nn.Conv2d(3 * width, 2 * width, 1), nn.ReLU()
        )
        self.wide_head = nn.Conv2d(width, 5, 1)
        self.local_head = nn.Conv2d(2 * width, 5, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, motion_inputs: Tensors) -> Outputs:
        speed_logits = self.compute_speed_logits(motion_inputs)
        ego_mps, ego_spread_mps = compute_median_and_spread(speed_logits.detach())
        cell_ego_mps = ego_mps[:, None, None, None]
        image = normalize_colours(motion_inputs["colour"])
        with torch.autocast(ego_mps.device.type, enabled=False):
            features = compute_features(motion_inputs, image, cell_ego_mps, self._rig.label_drop_m)
        unet_features = self.wide(torch.cat([self.looks(image), self.motion(features)], 1))
        local_features = self.local(features)
        with torch.autocast(ego_mps.device.type, enabled=False):  # half precision would round the speeds
            stationary_mps = (
                -cell_ego_mps
                / (1 + compute_cell_rays(motion_inputs)[0] ** 2).sqrt()
                * (self._target == "relative")
            )
            branch_cells = (
                _decode_head(self.wide_head(unet_features.float()), cell_ego_mps, stationary_mps),
                _decode_head(self.local_head(local_features.float()), cell_ego_mps, stationary_mps),
            )
        return Outputs(*branch_cells, speed_logits, ego_mps, ego_spread_mps)


class _UNetLevel(nn.Module):
    """One U-Net level: downsample by 2, apply `inner_level`, upsample and add to the input."""

    def __init__(self, width: int, inner_level: nn.Module) -> None:
        super().__init__()
        self.down = nn.Sequential(
            build_conv_block(width, 2 * width, stride=2),
            build_conv_block(2 * width, 2 * width),
            inner_level,
        )
        self.up = nn.Sequential(build_conv_block(2 * width, 2 * width), nn.Conv2d(2 * width, width, 1))

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = functional.interpolate(self.up(self.down(features)), scale_factor=2)
        return features + residual


def build_unet_levels(width: int) -> nn.Module:
    bottom_level = build_conv_block(8 * width, 8 * width)
    return _UNetLevel(width, _UNetLevel(2 * width, _UNetLevel(4 * width, bottom_level)))


def build_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _decode_head(head: Tensor, ego_mps: Tensor, stationary_mps: Tensor) -> Tensor:
    """Convert raw head outputs to the moving logit and each class's velocity and log scale."""
    logit, residual, ego_speed_gain, moving_log_scale, stationary_log_scale = head.chunk(5, 1)
    moving_mps = stationary_mps + 5 * residual + ego_speed_gain * ego_mps  # traffic tends to match ego speed
    return torch.cat(
        [
            logit,
            moving_mps,
            moving_log_scale.clamp(-5, 4),
            stationary_mps.expand_as(residual),
            stationary_log_scale.clamp(-5, 4),
        ],
        1,
    )


def compute_median_and_spread(speed_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the median of the speed distribution and its mean absolute deviation, in m/s."""
    probabilities = speed_logits.softmax(1)
    exclusive_cdf = probabilities.cumsum(1) - probabilities
    median_mps = (((0.5 - exclusive_cdf) / (probabilities + 1e-9)).clamp(0, 1).sum(1) - 0.5).clamp(
        min=0
    ) * _SPEED_STEP_MPS
    return median_mps, (
        probabilities * (create_speed_bins_mps(probabilities.device) - median_mps[:, None]).abs()
    ).sum(1) + 0.05
