"""A dense model's per-pixel predictions for one frame, which can be queried without the model."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from msgspec import Struct, structs

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.questions.records import TARGET_TEXTS, Answer, Question
from dopplerlens.core.utils.arrays import Bools, Floats, Image

_UNSUPERVISED_NOTE = "Outside the trained image region: the answer comes from the nearest trained row."


class MotionDistribution(Struct, frozen=True, eq=False):
    """Per-position motion logits, with a radial velocity and its margin for each motion class."""

    moving_logit: Floats  # under equal priors for moving and stationary
    moving_mps: Floats
    moving_margin_mps: Floats
    stationary_mps: Floats
    stationary_margin_mps: Floats

    @property
    def moving_probability(self) -> Floats:
        return compute_sigmoid(self.moving_logit)

    @property
    def moving(self) -> Bools:
        return self.moving_logit > 0

    @property
    def radial_mps(self) -> Floats:
        return np.where(self.moving, self.moving_mps, self.stationary_mps)

    def compute_interval_mps(self, uncertain_logit_range: tuple[float, float]) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of the more probable class's velocity interval.

        Where the logit is within `uncertain_logit_range`, the bounds cover the intervals of both classes.
        """
        is_plausible = np.stack(
            [self.moving_logit > uncertain_logit_range[0], self.moving_logit <= uncertain_logit_range[1]]
        )
        speeds_mps = np.stack([self.moving_mps, self.stationary_mps])
        margins_mps = np.stack([self.moving_margin_mps, self.stationary_margin_mps])
        return np.where(is_plausible, speeds_mps - margins_mps, np.inf).min(0), np.where(
            is_plausible, speeds_mps + margins_mps, -np.inf
        ).max(0)


class MotionMap(Struct, frozen=True, eq=False):
    """A grid of `MotionDistribution` values over one image, and the predicted ego speed."""

    model: str
    target: VelocityFrame
    extent_px: tuple[float, float, float, float]  # of `cells` in the source image: left, top, width, height
    cells: Floats  # (5, rows, columns): the fields of `MotionDistribution`
    uncertain_logit_range: tuple[float, float]  # a negative and a positive logit threshold
    supervised_v: tuple[float, float]  # the source image's rows in which training had labels
    ego_speed_mps: float
    ego_interval_mps: tuple[float, float]
    note: str = ""
    images: tuple[Image, ...] = ()
    # (2, rows, columns) over ground, x forward and y left, given that a cell moves; None if not predicted.
    velocity_mps: Floats | None = None
    has_intervals: bool = True  # False outside the domain that they were calibrated on

    @property
    def distribution(self) -> MotionDistribution:
        return MotionDistribution(*self.cells)

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        """Answer questions about this map's frame."""
        uv = np.array([(question.u, question.v) for question in questions], float).reshape(-1, 2)
        uv[:, 1] = uv[:, 1].clip(*self.supervised_v)
        normalized_uv = (uv - self.extent_px[:2]) / self.extent_px[2:]
        distribution = MotionDistribution(*sample_bilinear(self.cells, normalized_uv))
        columns = [
            distribution.moving_probability,
            distribution.radial_mps,
            *distribution.compute_interval_mps(self.uncertain_logit_range),
        ]
        answers = []
        for question, is_moving, (probability, speed_mps, low_mps, high_mps) in zip(
            questions, distribution.moving, (np.transpose(columns).round(3) + 0.0).tolist(), strict=True
        ):
            is_supervised = self.supervised_v[0] <= question.v <= self.supervised_v[1]
            target_note = f"It was trained on velocity {TARGET_TEXTS[self.target]} only."
            notes = (
                _UNSUPERVISED_NOTE * (not is_supervised),
                target_note * (question.target != self.target),
                self.note,
            )
            answer = Answer(
                self.model,
                "moving" if is_moving else "stationary",
                speed_mps if self.target == "ground" else None,
                speed_mps if self.target == "relative" else None,
                self.ego_speed_mps,
                moving_probability=probability,
                radial_interval_mps=(low_mps, high_mps) if question.target == self.target else None,
                ego_interval_mps=self.ego_interval_mps,
                note=" ".join(filter(None, notes)),
                evidence={"supervised": is_supervised},
                images=self.images,
            )
            answers.append(answer if self.has_intervals else answer.drop_intervals())
        if self.velocity_mps is None:
            return answers
        velocities_mps = sample_bilinear(self.velocity_mps, normalized_uv) * distribution.moving
        vectors = (np.vstack([velocities_mps, np.hypot(*velocities_mps)]).T.round(3) + 0.0).tolist()
        return [
            structs.replace(answer, velocity_x_mps=x_mps, velocity_y_mps=y_mps, speed_mps=speed_mps)
            for answer, (x_mps, y_mps, speed_mps) in zip(answers, vectors, strict=True)
        ]


@runtime_checkable
class DenseModel(Protocol):
    def predict_motion_map(self, clip: Sequence[CameraRecord]) -> MotionMap | None:
        """Return the motion map for the last image of `clip`, or None if it has only one image."""


def compute_sigmoid(logit: Floats) -> Floats:
    probability: Floats = (1 + np.tanh(logit / 2)) / 2
    return probability


def sample_bilinear(cells: Floats, normalized_uv: Floats) -> Floats:
    """Interpolate (channels, rows, columns) `cells` bilinearly, and return (channels, N) values.

    `normalized_uv` is (N, 2), in fractions of the width and height. Values are located at cell centres.
    """
    max_index = np.array(cells.shape[:0:-1]) - 1
    grid_xy = np.clip(normalized_uv * (max_index + 1) - 0.5, 0, max_index)
    top_left_index = np.minimum(grid_xy.astype(int), max_index - 1)
    (column, row), (weight_x, weight_y) = top_left_index.T, (grid_xy - top_left_index).T
    upper, lower = (
        cells[:, row_index, column] * (1 - weight_x) + cells[:, row_index, column + 1] * weight_x
        for row_index in (row, row + 1)
    )
    values: Floats = upper * (1 - weight_y) + lower * weight_y
    return values
