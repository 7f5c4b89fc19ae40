"""The 69 radar tokens and their heads, by equations 2 to 4 of the paper."""

from typing import NamedTuple

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad

from dopplerlens.core.datasets.records import WINDOW_SWEEPS
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.scenes import ontology
from dopplerlens.core.scenes.ontology import CLASSES, REGION_HALF_WIDTH_M, REGION_LENGTH_M
from dopplerlens.training.radar4d.descriptors import STEP_FEATURE_COUNT, TrackSummary
from dopplerlens.training.radar4d.inputs import Inputs
from dopplerlens.training.radar4d.proposals.backbone import CATEGORIES
from dopplerlens.training.radar4d.recipe import Ablation

# Six weighted means, and two encodings of the count, sector, motion, risk, speed and category probabilities.
STATISTIC_COUNT = 6 + 2 * (4 + 3 + 2 + 3 + 3 + 4)
_RANGE_SCALE_M = 20.0  # of the decay of a proposal's weight with its range, in equation 4
_BEARING_ERROR_DEG = 0.5  # typical errors, which set the softness of the class boundaries
_SPEED_ERROR_MPS = 0.1

MAX_PROJECTOR_WEIGHTS = 1_200_000
_SCENE_TOKEN_COUNT = 4
_ATTENTION_HEAD_COUNT = 4
_MAX_RANK = 256
_DROPOUT = 0.1


def compute_kinematics(
    inputs: Inputs, mover_logit: Tensor, speed_mps: Tensor, category_logits: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the proposal weights, the kinematic statistics and the likeliest nearest mover's speed."""
    range_m = inputs.centres_m[..., :2].norm(dim=-1)
    summary_fields = inputs.summary_fields
    weights = (logsigmoid(mover_logit) + (inputs.score + 1e-6).log() - range_m / _RANGE_SCALE_M).softmax(-1)
    values = [
        range_m / 10,
        speed_mps,
        speed_mps.abs(),
        *(summary_fields[name] for name in ("range_rate_mps", "doppler_mps", "doppler_residual_mps")),
    ]
    weighted = (torch.stack(values, -1) * weights[..., None]).sum(1).asinh()

    # A proposal is the nearest mover if it moves and none nearer does.
    is_nearer = range_m[:, :, None] > range_m[:, None]
    nearest_probability = (
        logsigmoid(mover_logit) + (is_nearer * logsigmoid(-mover_logit)[:, None]).sum(-1)
    ).exp()
    classes = torch.cat([_compute_soft_classes(inputs.centres_m, speed_mps), category_logits.softmax(-1)], -1)
    probabilities = torch.cat(
        [
            _compute_count_distribution(mover_logit.sigmoid()),
            (classes * nearest_probability[..., None]).sum(1),
        ],
        -1,
    )
    statistics = torch.cat([weighted, 4 * probabilities - 1, (probabilities + 0.01).log() / 2 + 1], -1)
    return weights, statistics, speed_mps.gather(1, nearest_probability.argmax(1, keepdim=True))[:, 0]


def _compute_count_distribution(moving_probability: Tensor) -> Tensor:
    """Return the (windows, 4) probabilities of 0, 1, 2 and more than 2 movers."""
    distribution = pad(torch.ones_like(moving_probability[:, :1]), (0, 2))
    for probability in moving_probability.T[..., None]:
        distribution = torch.lerp(distribution, pad(distribution[:, :-1], (1, 0)), probability)
    return torch.cat([distribution, (1 - distribution.sum(1, keepdim=True)).clamp(min=0)], 1)


def _compute_soft_classes(centres_m: Tensor, speed_mps: Tensor) -> Tensor:
    """Return each proposal's sector, motion, risk and speed bin probabilities, given typical errors."""
    x_m, y_m, _ = centres_m.unbind(-1)
    bearing_deg = y_m.atan2(x_m).rad2deg()
    half_deg = ontology.FRONT_HALF_ANGLE_DEG
    range_m = x_m.hypot(y_m)
    closing_mps = -speed_mps
    bins = [
        _to_bin_probabilities(
            (bearing_deg + half_deg) / _BEARING_ERROR_DEG, (bearing_deg - half_deg) / _BEARING_ERROR_DEG
        ),
        _to_bin_probabilities(speed_mps / _SPEED_ERROR_MPS),
        _to_bin_probabilities(
            *(
                (closing_mps - range_m / time_to_collision_s) / _SPEED_ERROR_MPS
                for time_to_collision_s in (ontology.MEDIUM_RISK_S, ontology.HIGH_RISK_S)
            )
        ),
        _to_bin_probabilities(
            *(
                (speed_mps.abs() - edge_mps) / _SPEED_ERROR_MPS
                for edge_mps in (ontology.MEDIUM_SPEED_MPS, ontology.FAST_SPEED_MPS)
            )
        ),
    ]
    return torch.cat(bins, -1)


def _to_bin_probabilities(*edge_logits: Tensor) -> Tensor:
    """Convert the logits of exceeding each of several ascending edges to bin probabilities."""
    survival = torch.stack(edge_logits, -1).sigmoid()
    return (pad(survival, (1, 0), value=1) - pad(survival, (0, 1))).clamp(min=0)


class NetworkConfig(Struct, frozen=True):
    width: int  # of a radar token
    channels: int  # of the proposal network's features
    cells: int  # of its context
    language_width: int  # 0 for a model without the language stack
    without: tuple[Ablation, ...] = ()


class Outputs(NamedTuple):
    logits: dict[str, Tensor]  # by field
    radial_mps: Tensor  # (windows,): of the nearest mover, relative to the radar
    mover_logit: Tensor  # (windows, 64)
    proposal_mps: Tensor  # (windows, 64): radial, relative to the radar
    weights: Tensor  # (windows, 64): each proposal's weight in the kinematic token
    category_logits: Tensor  # (windows, 64, categories)
    prefix: Tensor | None  # (windows, tokens, language width)


class Radar4D(nn.Module):
    """64 object tokens, 4 scene tokens and a kinematic token, and the heads that read them.

    The attribute names are checkpoint keys. `places` holds the context cells' position embeddings, and
    `state` pools all tokens for the heads.
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        half_width = config.width // 2
        self.semantic = nn.Sequential(
            nn.LayerNorm(config.channels), nn.Dropout(0.3), nn.Linear(config.channels, half_width)
        )
        self.geometry = _build_mlp(9, half_width)
        self.prior = _build_mlp(9, half_width)
        self.step = _build_mlp(STEP_FEATURE_COUNT, width // 4)
        self.descriptor = _build_mlp(width // 4 * 3 + len(TrackSummary._fields) + 3, width)
        self.object = nn.Sequential(nn.GELU(), _build_mlp(3 * half_width + width, width), nn.LayerNorm(width))
        self.proposal_heads = nn.Linear(width, 2 + len(CATEGORIES))

        self.context = nn.Sequential(
            nn.LayerNorm(config.channels), nn.Dropout(0.3), nn.Linear(config.channels, width)
        )
        self.places, self.scene_queries, self.state_query = (
            nn.Parameter(0.02 * torch.randn(count, width)) for count in (config.cells, _SCENE_TOKEN_COUNT, 1)
        )
        self.scene = _CrossAttention(width)
        self.state = _CrossAttention(width)
        if "kinematic" not in config.without:
            self.kinematic = _build_mlp(STATISTIC_COUNT, width)
            self.kinematic_norm = nn.LayerNorm(width)
        self.heads = nn.Sequential(
            nn.Dropout(_DROPOUT), _build_mlp(width, sum(map(len, CLASSES.values())) + 1, width)
        )
        self.projector = _build_projector(width, config.language_width) if config.language_width else None

    def forward(self, inputs: Inputs, prefix_count: int = 0) -> Outputs:
        """Run the heads on `inputs`, and project the first `prefix_count` windows for the language model."""
        objects = self._encode_object_tokens(inputs)
        mover_logit, residual_mps, category_logits = (
            self.proposal_heads(objects).float().split([1, 1, len(CATEGORIES)], -1)
        )
        # Both are residuals, on the proposal's score and on its tracked speed.
        mover_logit = 2 * mover_logit[..., 0] + inputs.score.logit(1e-3) / 2
        proposal_mps = inputs.summary_fields["speed_mps"] + residual_mps[..., 0]
        weights, statistics, nearest_mps = compute_kinematics(
            inputs, mover_logit.detach(), proposal_mps.detach(), category_logits.detach()
        )

        window_count = len(objects)
        scene = self.scene(
            self.scene_queries.expand(window_count, -1, -1), self.context(inputs.context) + self.places
        )
        tokens = torch.cat([objects, scene], 1)
        query = self.state_query.expand(window_count, -1, -1)
        if "kinematic" not in self.config.without:
            kinematic = self.kinematic_norm(
                weights[:, None] @ objects * 0.3 + self.kinematic(statistics)[:, None]
            )
            tokens = torch.cat([tokens, kinematic], 1)
        if "tokens" in self.config.without:
            tokens = tokens.mean(1, keepdim=True)
        if {"kinematic", "tokens"}.isdisjoint(self.config.without):
            query = query + kinematic
        else:
            nearest_mps = nearest_mps * 0
        *logits, residual_mps = (
            self.heads(self.state(query, tokens)[:, 0]).float().split([*map(len, CLASSES.values()), 1], -1)
        )
        return Outputs(
            dict(zip(CLASSES, logits, strict=True)),
            nearest_mps + residual_mps[:, 0],
            mover_logit,
            proposal_mps,
            weights,
            category_logits,
            self.projector(tokens[:prefix_count]) if self.projector and prefix_count else None,
        )

    def _encode_object_tokens(self, inputs: Inputs) -> Tensor:
        x_m, y_m, z_m = inputs.centres_m.unbind(-1)
        boundary_distance_m = torch.minimum(REGION_LENGTH_M - x_m, REGION_HALF_WIDTH_M - y_m.abs())
        position_features = [  # each scaled to about [-1, 1] inside the region
            x_m / 36 - 1,
            y_m / 16,
            y_m.abs() / 8 - 1,
            z_m / 2,
            5 / (5 + x_m.abs()),
            (y_m.abs() / (x_m.abs() + 1)).tanh(),
        ]
        geometry = torch.stack(
            [*position_features, boundary_distance_m.tanh(), inputs.score, inputs.score.logit(1e-3) / 4], -1
        )
        steps = self.step(inputs.steps)
        speed_mps = inputs.summary_fields["speed_mps"].abs()
        motion = [((speed_mps - MOVING_THRESHOLD_MPS) / scale_mps).tanh() for scale_mps in (0.15, 0.6, 3)]
        recent = steps[:, :, : WINDOW_SWEEPS // 3].mean(2)
        descriptor = torch.cat(
            [steps.mean(2), steps.amax(2), recent, inputs.summary.asinh(), torch.stack(motion, -1)], -1
        )
        parts = [self.semantic(inputs.features), self.geometry(geometry), self.prior(inputs.priors.asinh())]
        objects: Tensor = self.object(torch.cat([*parts, self.descriptor(descriptor)], -1))
        return objects


class _CrossAttention(nn.Module):
    """LN(Q + MHA(Q, C, C))."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.MultiheadAttention(width, _ATTENTION_HEAD_COUNT, _DROPOUT, batch_first=True)
        self.norm = nn.LayerNorm(width)

    def forward(self, queries: Tensor, context: Tensor) -> Tensor:
        attended: Tensor = self.norm(queries + self.attend(queries, context, context, need_weights=False)[0])
        return attended


def _build_mlp(in_features: int, out_features: int, hidden_features: int = 0) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, hidden_features or 2 * out_features),
        nn.GELU(),
        nn.Linear(hidden_features or 2 * out_features, out_features),
    )


def _build_projector(width: int, language_width: int) -> nn.Sequential:
    rank = min((MAX_PROJECTOR_WEIGHTS - 1 - language_width) // (width + 1 + language_width), _MAX_RANK)
    with torch.random.fork_rng([]):  # so that dropout and the other weights are the same for every backbone
        return _build_mlp(width, language_width, rank)
