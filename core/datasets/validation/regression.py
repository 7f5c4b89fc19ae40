"""Robust regression on time series, with standard errors that allow for correlated noise."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from dopplerlens.core.utils.arrays import Floats

_BLOCK_S = 1.5  # errors are taken as correlated within a block, and independent between blocks
_MIN_BLOCK_COUNT = 3
_MAX_SHIFT_ITERATIONS = 20
_SHIFT_TOLERANCE_S = 0.001
_MAX_SHIFT_S = 0.5


class Estimate(Struct, frozen=True):
    value: float
    standard_error: float


def _fit_robustly(times_s: Floats, design: Floats, values: Floats) -> list[Estimate | None]:
    """Fit `values` ≈ `design` @ coefficients with a Cauchy loss; None with too few independent blocks.

    The standard errors come from the sandwich estimator over blocks of `_BLOCK_S`.
    """
    is_known = np.isfinite(values + design.sum(axis=1))
    design, values = design[is_known], values[is_known]
    blocks, block_indices = np.unique(times_s[is_known] // _BLOCK_S, return_inverse=True)
    column_count = design.shape[1]
    if len(blocks) < _MIN_BLOCK_COUNT or len(values) < 4 * column_count + 2:
        return [None] * column_count
    weights = np.ones(len(values))
    for _ in range(15):
        normal_matrix = (design.T * weights) @ design
        inverse = np.linalg.inv(normal_matrix + 1e-9 * np.eye(column_count))
        coefficients = inverse @ (design.T * weights) @ values
        residuals = values - design @ coefficients
        scale = 3 * np.median(np.abs(residuals)) + 1e-4
        weights = 1 / (1 + (residuals / scale) ** 2)
    block_scores = np.zeros((len(blocks), column_count))
    np.add.at(block_scores, block_indices, design * (weights * residuals)[:, None])
    # The second term is the variance for independent errors, which is large if a column does not vary.
    variances = np.maximum(
        ((block_scores @ inverse) ** 2).sum(axis=0) * len(blocks) / max(len(blocks) - column_count, 1),
        inverse.diagonal() * (scale / 2) ** 2,
    )
    return list(map(Estimate, coefficients.tolist(), np.sqrt(variances).tolist()))


def fit_line(rows: Floats) -> list[Estimate | None]:
    """Return the intercept and slope for (N, 3) rows of time in seconds, x and y."""
    times_s, x, y = rows.T
    return _fit_robustly(times_s, np.column_stack([np.ones(len(x)), x]), y)


def fit_constant(rows: Sequence[tuple[float, float]]) -> Estimate | None:
    """Return the robust mean for rows of time in seconds and value."""
    times_s, values = np.reshape(rows, (-1, 2)).T
    return _fit_robustly(times_s, np.ones((len(values), 1)), values)[0]


def fit_time_shift(compute_rows: Callable[[float], Floats]) -> Estimate | None:
    """Return the shift at which a prediction matches a measurement, by Gauss-Newton iteration.

    `compute_rows(shift_s)` returns (N, 4) rows of time, measurement, prediction and a nuisance regressor.
    """
    shift_s, step_s = 0.0, 0.1
    for _ in range(_MAX_SHIFT_ITERATIONS):
        times_s, measured, predicted, nuisance = compute_rows(shift_s).T
        rates = (compute_rows(shift_s + step_s) - compute_rows(shift_s - step_s))[:, 2] / (2 * step_s)
        if (
            update := _fit_robustly(times_s, np.column_stack([rates, nuisance]), measured - predicted)[0]
        ) is None:
            return None
        shift_s += update.value
        if abs(update.value) < _SHIFT_TOLERANCE_S:
            return Estimate(shift_s, update.standard_error) if abs(shift_s) < _MAX_SHIFT_S else None
    return None


def limit_error(estimate: Estimate | None, max_error: float) -> Estimate | None:
    """Return `estimate`, or None if its standard error exceeds `max_error`."""
    return estimate if estimate and estimate.standard_error <= max_error else None


def combine_estimates(*estimates: Estimate | None) -> Estimate | None:
    """Return the mean of the known estimates, weighted by inverse variance."""
    if not (known := [estimate for estimate in estimates if estimate]):
        return None
    weights = np.array([estimate.standard_error for estimate in known]) ** -2
    return Estimate(
        float(weights @ [estimate.value for estimate in known] / weights.sum()), float(weights.sum() ** -0.5)
    )
