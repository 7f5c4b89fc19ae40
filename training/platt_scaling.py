"""Platt scaling: a logistic regression that calibrates a classifier's logits."""

import numpy as np

from dopplerlens.core.questions.motion_map import compute_sigmoid
from dopplerlens.core.utils.arrays import Bools, Floats

_NEWTON_STEPS = 20
_IDENTITY = np.array([1.0, 0.0])  # slope and offset


def fit_platt_scaling(
    logits: Floats, is_positive: Bools, weights: Floats | float, prior_precision: float, min_slope: float
) -> tuple[float, float]:
    """Return the slope and offset for which `logistic(slope * logits + offset)` best fits `is_positive`.

    The arrays are (N,). `prior_precision` is that of a Gaussian prior centred on slope 1 and offset 0.
    """
    inputs = np.stack([logits, np.ones_like(logits)])

    def run_newton(initial_slope: float, free_parameters: slice) -> Floats:
        parameters = np.array([initial_slope, 0.0])  # near zero, the steps do not overshoot
        for _ in range(_NEWTON_STEPS):
            probability = compute_sigmoid(parameters @ inputs)
            gradient = inputs @ (weights * (probability - is_positive))
            gradient += prior_precision * (parameters - _IDENTITY)
            hessian = (inputs * weights * probability * (1 - probability)) @ inputs.T
            hessian += prior_precision * np.eye(2)
            parameters[free_parameters] -= np.linalg.solve(
                hessian[free_parameters, free_parameters], gradient[free_parameters]
            )
        return parameters

    slope, offset = run_newton(0.0, slice(None))
    if slope < min_slope:
        slope, offset = run_newton(min_slope, slice(1, None))
    return float(slope), float(offset)
