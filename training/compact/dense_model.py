"""The compact network for dense labels, which answers over the whole image and predicts a velocity vector.

A U-Net predicts, for each cell, whether it shows an object, and that object's box and depth. A small head
fits one scale and shift to the flow within the box, and turns them into a velocity by the camera's geometry.
All pixels of an object thus share its evidence, and the head sees too little appearance to memorise scenes.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.training.compact.images import CELL_PX, COLUMNS, MID_GREY, ROWS
from dopplerlens.training.compact.model import (
    FLOW_FEATURE_COUNT,
    MIN_RAY_SLOPE,
    EgoSpeedNetwork,
    Rig,
    build_conv_block,
    build_unet_levels,
    compute_cell_rays,
    compute_flow_features,
    compute_median_and_spread,
    normalize_colours,
    sample_cells,
)
from dopplerlens.training.weights import Tensors

REFERENCE_DEPTH_M = 20.0  # depths are predicted as log ratios to this
BOX_OFFSET_CELLS = 1.0  # added to the distance to a box's side before its logarithm
_BOX_SAMPLE_OFFSETS = (-0.72, -0.24, 0.24, 0.72)  # in each direction, as fractions of the box's half size
_HEAD_INPUT_COUNT, _CLOSING_CANDIDATE_COUNT = 41, 5
_MAX_SCALE_RANGE = (0.3, 1.6)  # of an object's earlier size to its current one


class DenseOutputs(NamedTuple):
    """Values at the requested points: (batch, channels, 1, points), or (batch, channels, rows, columns)."""

    cells: Tensor  # the motion map's five channels, with log Laplace scales as margins
    head_logit: Tensor  # one channel: the moving logit, given that the point is on an object
    detection: Tensor  # the object logit, the log depth ratio, and the log distances to the box's four sides
    velocity_mps: Tensor  # over ground, along the camera's x and z axes
    log_depth: Tensor  # one channel: the head's refinement of the log depth ratio
    speed_logits: Tensor  # (batch, speeds)
    ego_speed_mps: Tensor  # (batch,)
    ego_spread_mps: Tensor


class _BoxFlow(NamedTuple):
    """The similarity transform that fits the flow within each point's box. All are (batch, points)."""

    x: Tensor  # the weighted centre, at depth 1
    y: Tensor
    previous_x: Tensor
    previous_y: Tensor
    scale: Tensor  # earlier size over current size
    residual: Tensor  # the fit's root mean square error, at depth 1


class DenseNetwork(EgoSpeedNetwork):
    """Predicts at the inputs' `point_x` and `point_y`, in grid coordinates, or else at every cell.

    An input `crop` (first row, first column, rows, columns) restricts the U-Net to those cells.
    """

    def __init__(self, width: int, rig: Rig, target: VelocityFrame) -> None:
        super().__init__(rig, target)
        self.appearance_encoder = nn.Sequential(build_conv_block(7, 24, stride=2), build_conv_block(24, 24))
        self.flow_encoder = nn.Sequential(nn.Conv2d(FLOW_FEATURE_COUNT + 3, 16, 1), nn.ReLU())
        self.unet = nn.Sequential(build_conv_block(24 + 16, width), build_unet_levels(width), nn.ReLU())
        self.detection_head = nn.Conv2d(width, 6, 1)
        # The weights of a flow sample's correlation, object probability and disagreement with the others.
        self.sample_weights = nn.Parameter(torch.tensor([1.0, 0.5, -0.4]))
        self.velocity_head = nn.Sequential(
            nn.Linear(_HEAD_INPUT_COUNT, 4 * width),
            nn.SiLU(),
            nn.Linear(4 * width, 3 * width),
            nn.SiLU(),
            nn.Linear(3 * width, _CLOSING_CANDIDATE_COUNT + 8),
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, inputs: Tensors) -> DenseOutputs:
        speed_logits = self.compute_speed_logits(inputs)
        ego_mps, ego_spread_mps = compute_median_and_spread(speed_logits.detach())
        image = normalize_colours(inputs["colour"])
        detection_cells = self._detect_objects(inputs, image, ego_mps)
        if "point_x" in inputs:
            point_x, point_y = inputs["point_x"], inputs["point_y"]
            shape = (len(ego_mps), -1, 1, point_x.shape[1])
        else:
            centres = [(torch.arange(count).to(ego_mps) + 0.5) / count * 2 - 1 for count in (COLUMNS, ROWS)]
            point_x, point_y = (
                grid.flatten().expand(len(ego_mps), -1) for grid in torch.meshgrid(*centres, indexing="xy")
            )
            shape = (len(ego_mps), -1, ROWS, COLUMNS)
        with torch.autocast(ego_mps.device.type, enabled=False):  # half precision would round the speeds
            detection = sample_cells(detection_cells, point_x, point_y)
            cells, head_logit, velocity_mps, log_depth = self._predict_velocities(
                inputs,
                image,
                detection_cells.detach(),
                detection.detach(),
                point_x,
                point_y,
                ego_mps[:, None],
            )
        point_outputs = (cells, head_logit[None], detection, velocity_mps, log_depth[None])
        cells, head_logit, detection, velocity_mps, log_depth = (
            values.transpose(0, 1).reshape(shape) for values in point_outputs
        )
        return DenseOutputs(
            cells, head_logit, detection, velocity_mps, log_depth, speed_logits, ego_mps, ego_spread_mps
        )

    def _detect_objects(self, inputs: Tensors, image: Tensor, ego_mps: Tensor) -> Tensor:
        """Return the (batch, 6, ROWS, COLUMNS) detection channels, which are zero outside the crop."""
        top, left, rows, columns = inputs["crop"].tolist() if "crop" in inputs else (0, 0, ROWS, COLUMNS)

        def crop_cells(values: Tensor, cell_px: int = 1) -> Tensor:
            row_slice = slice(top * cell_px, (top + rows) * cell_px)
            return values[..., row_slice, left * cell_px : (left + columns) * cell_px]

        texture = (crop_cells(inputs["texture"][:, None], CELL_PX).float() - MID_GREY) / 64
        appearance = torch.cat([crop_cells(image, CELL_PX // 2), functional.pixel_unshuffle(texture, 2)], 1)
        with torch.autocast(ego_mps.device.type, enabled=False):
            x, y = (crop_cells(rays.expand(-1, 1, ROWS, COLUMNS)) for rays in compute_cell_rays(inputs))
            road_depth_m = self._rig.camera_height_m / y.clamp(min=MIN_RAY_SLOPE)
            cell_ego_mps = ego_mps[:, None, None, None]
            cropped_inputs = inputs | {"flow": crop_cells(inputs["flow"])}
            flow_features = compute_flow_features(cropped_inputs, x, y, road_depth_m, cell_ego_mps)
            flow_features = torch.cat([flow_features, 2 * x, 5 * y, cell_ego_mps.expand_as(x) / 10], 1)
        features = [
            encoder(values.contiguous(memory_format=torch.channels_last))
            for encoder, values in ((self.appearance_encoder, appearance), (self.flow_encoder, flow_features))
        ]
        detection = self.detection_head(self.unet(torch.cat(features, 1))).float()
        detection = detection * detection.new_tensor([4.0, 1, 1, 1, 1, 1])[:, None, None]
        return functional.pad(detection, (left, COLUMNS - left - columns, top, ROWS - top - rows))

    def _predict_velocities(
        self,
        inputs: Tensors,
        image: Tensor,
        detection_cells: Tensor,
        detection: Tensor,
        point_x: Tensor,
        point_y: Tensor,
        ego_mps: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the (5, batch, points) cells, the moving logit, the velocity and the log depth ratio."""
        to_left, to_top, to_right, to_bottom = (detection[2:].clamp(max=5).exp() - BOX_OFFSET_CELLS).clamp(
            min=0.2
        )
        offsets = point_x.new_tensor(_BOX_SAMPLE_OFFSETS)
        offset_x, offset_y = (grid.flatten() for grid in torch.meshgrid(offsets, offsets, indexing="xy"))
        sample_x = (point_x + (to_right - to_left) / COLUMNS)[..., None]
        sample_x = sample_x + ((to_left + to_right) / COLUMNS)[..., None] * offset_x
        sample_y = (point_y + (to_bottom - to_top) / ROWS)[..., None]
        sample_y = sample_y + ((to_top + to_bottom) / ROWS)[..., None] * offset_y
        sample_x, sample_y = sample_x.clamp(-1, 1), sample_y.clamp(-1, 1)

        cell_x, cell_y = compute_cell_rays(inputs)
        flow = inputs["flow"].float()
        red, green, blue = functional.avg_pool2d(image.float(), 2).chunk(3, 1)
        cell_values = [flow[:, 1:2] - cell_x, flow[:, 2:3] - cell_y, detection_cells[:, :2], flow[:, :1]]
        cell_values += [flow[:, 3:], (red + green + blue) / 3, 2 * (red - green), 2 * (blue - green)]
        samples = sample_cells(torch.cat(cell_values, 1), sample_x.flatten(1), sample_y.flatten(1))
        shift_x, shift_y, object_logits, log_depths, *descriptors = samples.view(-1, *sample_x.shape)
        first_ray, ray_step = inputs["rays"].permute(1, 2, 0)[..., None]  # each (2, batch, 1)

        def to_rays(grid_x: Tensor, grid_y: Tensor) -> tuple[Tensor, Tensor]:
            columns, rows = (
                (grid_x.flatten(1) + 1) * COLUMNS / 2 - 0.5,
                (grid_y.flatten(1) + 1) * ROWS / 2 - 0.5,
            )
            x, y = first_ray + ray_step * torch.stack([columns, rows])
            return x.view_as(grid_x), y.view_as(grid_y)

        box_width, box_height = (to_left + to_right) * ray_step[0], (to_top + to_bottom) * ray_step[1]
        deviations = sum((shift - shift.median(2, keepdim=True).values) ** 2 for shift in (shift_x, shift_y))
        tolerances = (0.002 + 0.1 * box_width)[..., None]
        weight_inputs = torch.stack(
            [descriptors[0], object_logits.sigmoid(), (deviations / tolerances**2).log1p()], 3
        )
        weights = (5 * weight_inputs @ self.sample_weights).softmax(2)
        box_flow = _fit_box_flow(weights, *to_rays(sample_x, sample_y), shift_x, shift_y)

        gap_s, mirror_sign = inputs["gaps_s"][:, :1], inputs.get("mirror_sign", 1)
        point_ray_x, point_ray_y = to_rays(point_x, point_y)
        object_weights = object_logits.softmax(2)
        log_depth = (object_weights * log_depths).sum(2).clamp(-3, 3)
        depth_m = REFERENCE_DEPTH_M * log_depth.exp()
        # Three estimates of the scale change: from the size, and from the centre's x and y within a lane.
        scales = (
            box_flow.scale,
            (box_flow.previous_x * box_flow.x + 1e-5) / (box_flow.x**2 + 1e-5),
            (box_flow.previous_y * box_flow.y + 1e-5) / (box_flow.y**2 + 1e-5),
        )
        closing_per_s = (1 / torch.stack(scales).clamp(*_MAX_SCALE_RANGE) - 1) / gap_s
        ground_speeds = ((ego_mps - depth_m * closing_per_s) / 10).clamp(-3, 3)

        def compute_lateral_mps(depth_m: Tensor, closing_per_s: Tensor) -> Tensor:
            return (depth_m * (box_flow.x - (1 + closing_per_s * gap_s) * box_flow.previous_x) / gap_s).clamp(
                -30, 30
            )

        lateral_m = box_flow.x * depth_m
        turn_mps = (inputs["yaw_rad"][:, None] * ego_mps).expand_as(depth_m)
        contact_slope = (point_ray_y + to_bottom * ray_step[1]).clamp(min=MIN_RAY_SLOPE)
        head_inputs = [
            *ground_speeds,
            *(torch.cat([ground_speeds, ground_speeds - ground_speeds.roll(1, 0)]).abs() + 0.03).log() / 2
            + 0.5,
            *closing_per_s.asinh(),
            *(
                compute_lateral_mps(depth_m, closing).asinh() / 2
                for closing in (closing_per_s[0], ego_mps / depth_m)
            ),
            *((weights * values).sum(2) for values in descriptors),
            *(values.amax(2) / 2 for values in descriptors[-3:]),
            log_depth,
            detection[1] - log_depth,
            (self._rig.camera_height_m / contact_slope / depth_m).log(),
            (box_width * depth_m).log(),
            (box_height * depth_m).log(),
            (box_flow.residual * depth_m + 0.02).log() / 2,
            object_logits.sigmoid().mean(2),
            (ego_mps / 10).expand_as(depth_m),
            turn_mps,
            turn_mps * mirror_sign,
            2 * box_flow.x,
            (box_flow.x.abs() + 0.01).log() / 2,
            *(2 * (lateral_m * mirror_sign / scale_m).tanh() for scale_m in (3, 10)),
            2 * (lateral_m.abs() / 5).tanh(),
            5 * inputs["yaw_rad"][:, None].abs().expand_as(depth_m),
        ]
        logit, depth_change, forward_residual, lateral_gate, lateral_residual, turn_gain, *rest = (
            self.velocity_head(torch.stack(head_inputs, 2)).permute(2, 0, 1)
        )
        log_depth = log_depth + 0.4 * depth_change.tanh()
        depth_m = REFERENCE_DEPTH_M * log_depth.exp()
        # Two more candidates: the object keeps its distance, or it stands still.
        candidates = torch.cat([closing_per_s, torch.stack([torch.zeros_like(depth_m), ego_mps / depth_m])])
        chosen_closing_per_s = ((3 * torch.stack(rest[2:])).softmax(0) * candidates).sum(0)
        velocity_z_mps = ego_mps - depth_m * chosen_closing_per_s + 3 * forward_residual
        velocity_x_mps = lateral_gate.sigmoid() * compute_lateral_mps(depth_m, chosen_closing_per_s.detach())
        velocity_x_mps = velocity_x_mps + lateral_residual + turn_gain * turn_mps

        sensor_x_m, sensor_y_m, sensor_z_m = self._rig.sensor_position_m or (0, 0, 0)
        offset_m = [depth_m * point_ray_x - sensor_x_m * mirror_sign, depth_m * point_ray_y - sensor_y_m]
        direction_x, _, direction_z = functional.normalize(
            torch.stack([*offset_m, depth_m - sensor_z_m]), dim=0
        ).detach()
        stationary_mps = -ego_mps * direction_z * (self._target == "relative")
        moving_mps = stationary_mps + velocity_x_mps * direction_x + velocity_z_mps * direction_z
        logit = 3 * logit
        cells = [
            torch.minimum(logit, detection[0]),
            moving_mps,
            rest[0].clamp(-5, 4),
            stationary_mps,
            rest[1].clamp(-5, 4),
        ]
        return torch.stack(cells), logit, torch.stack([velocity_x_mps, velocity_z_mps]), log_depth


def _fit_box_flow(weights: Tensor, x: Tensor, y: Tensor, shift_x: Tensor, shift_y: Tensor) -> _BoxFlow:
    """Fit a scale and a shift by weighted least squares. All inputs are (batch, points, samples)."""
    values = torch.stack([x, y, shift_x, shift_y])
    means = (weights * values).sum(3)
    positions, shifts = (values - means[..., None]).chunk(2)
    slope = (weights * positions * shifts).sum((0, 3)) / ((weights * positions**2).sum((0, 3)) + 1e-7)
    residual = ((weights * (shifts - slope[..., None] * positions) ** 2).sum((0, 3)) + 1e-10).sqrt()
    return _BoxFlow(means[0], means[1], means[0] + means[2], means[1] + means[3], 1 + slope, residual)
