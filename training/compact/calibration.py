"""Calibrate the compact model's probabilities and 90% intervals on held-out scenes."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec import Struct, field, structs

from dopplerlens.core.questions.motion_map import MotionDistribution
from dopplerlens.core.utils.arrays import Bools, Floats
from dopplerlens.training.platt_scaling import fit_platt_scaling

_COVERAGE = 0.9
_MOVING_COVERAGE = 0.85  # some moving objects appear static, and covering them would widen every interval
_MISS_RATES = (0.03, 0.05, 0.07, 0.09, 0.11, 0.13)  # candidates; see `_fit_interval_scales`
_LAPLACE_INTERVAL_SCALE = 2.3  # gives 90% coverage if the predicted Laplace scale is correct
_INTERVAL_SCALES = np.geomspace(0.3, 30, 400).tolist()
_MIN_SAMPLE_COUNT = 10
_PRIOR_PRECISION = 40.0  # high, because the labels of one scene are strongly correlated


@dataclass(frozen=True)
class ValidationPredictions:
    """The network's outputs at held-out labels and frames, with the ground truth."""

    cells: Floats  # (5, labels): the channels of `Outputs.cells`
    radial_mps: Floats
    is_moving: Bools
    ego_mps: Floats  # (frames,)
    ego_spread_mps: Floats
    true_ego_mps: Floats

    def compute_metrics(self, mean_ego_mps: float | None) -> dict[str, float]:
        """Return the `val_` metrics and their `static_` baselines, omitting those without ground truth."""
        estimates = MotionDistribution(*Calibration().calibrate_cells(self.cells))
        is_moving = self.is_moving
        metrics: dict[str, tuple[float, ...]] = {}
        if is_moving.any() and not is_moving.all():
            recalls = estimates.moving[is_moving].mean(), 1 - estimates.moving[~is_moving].mean()
            metrics["balanced_accuracy"] = float(np.mean(recalls)), 0.5
            metrics["mover_radial_mae_mps"] = _compute_maes(
                self.radial_mps[is_moving], estimates.radial_mps[is_moving], 0
            )
        if len(self.ego_mps) and mean_ego_mps is not None:
            metrics["ego_speed_mae_mps"] = _compute_maes(self.true_ego_mps, self.ego_mps, mean_ego_mps)
        return {
            f"{prefix}_{name}": float(value)
            for name, pair in metrics.items()
            for prefix, value in zip(("val", "static"), pair, strict=True)
        }


class Calibration(Struct, frozen=True):
    """Platt scaling of the moving logit, and factors from predicted spreads to interval margins.

    Within `uncertain_logit_range`, the interval spans both the moving and the stationary estimate.
    """

    slope: float = 1.0
    offset: float = 0.0
    # The `name` of each field is its key in stored models.
    uncertain_logit_range: tuple[float, float] = field(default=(-3.0, 3.0), name="doubtful")
    moving_interval_scale: float = field(default=_LAPLACE_INTERVAL_SCALE, name="mover_widening")
    stationary_interval_scale: float = field(default=_LAPLACE_INTERVAL_SCALE, name="still_widening")
    ego_interval_scale: float = field(default=_LAPLACE_INTERVAL_SCALE, name="ego_widening")
    is_fitted: bool = field(default=False, name="fitted")  # False if the held-out labels were too few

    def calibrate_cells(self, cells: Floats) -> Floats:
        """Convert the network's five channels to the calibrated channels of a `MotionMap`."""
        logit, moving_mps, moving_log_scale, stationary_mps, stationary_log_scale = cells
        margins = (
            self.moving_interval_scale * np.exp(moving_log_scale),
            self.stationary_interval_scale * np.exp(stationary_log_scale),
        )
        return np.stack(
            [self.slope * logit + self.offset, moving_mps, margins[0], stationary_mps, margins[1]]
        )


def fit_calibration(predictions: ValidationPredictions) -> Calibration:
    """Fit a `Calibration`, or return the default if there are too few samples.

    Moving labels have their own coverage target, since intervals could cover 90% of all labels by ignoring
    them.
    """
    is_moving = predictions.is_moving
    if min(int(is_moving.sum()), int((~is_moving).sum()), len(predictions.ego_mps)) < _MIN_SAMPLE_COUNT:
        return Calibration()
    class_counts = np.bincount(is_moving)
    weights = (class_counts.min() / class_counts)[is_moving.astype(int)]  # both classes weigh the same
    slope, offset = fit_platt_scaling(
        predictions.cells[0], is_moving, weights, _PRIOR_PRECISION, min_slope=0.01
    )
    normalized_ego_errors = (
        np.abs(predictions.ego_mps - predictions.true_ego_mps) / predictions.ego_spread_mps
    )
    calibration = Calibration(
        slope, offset, ego_interval_scale=float(np.quantile(normalized_ego_errors, _COVERAGE)), is_fitted=True
    )
    candidates = [_fit_interval_scales(calibration, predictions, miss_rate) for miss_rate in _MISS_RATES]
    return min(
        candidates,
        key=lambda candidate: float(np.ptp(_compute_intervals(candidate, predictions), axis=0).mean()),
    )


def _fit_interval_scales(
    calibration: Calibration, predictions: ValidationPredictions, miss_rate: float
) -> Calibration:
    """Return `calibration` with the narrowest intervals that meet the coverage targets.

    `miss_rate` is the fraction of each class whose interval may exclude that class's estimate.
    """
    is_moving = predictions.is_moving
    true_mps = predictions.radial_mps
    logit = calibration.calibrate_cells(predictions.cells)[0]
    min_logit = float(np.quantile(logit[is_moving], miss_rate))
    max_logit = float(np.quantile(logit[~is_moving], 1 - miss_rate))
    calibration = structs.replace(
        calibration, uncertain_logit_range=(min(min_logit, 0.0), max(max_logit, 0.0))
    )

    def has_coverage(field_name: str, mask: Bools, min_coverage: float, interval_scale: float) -> bool:
        low, high = _compute_intervals(
            structs.replace(calibration, **{field_name: interval_scale}), predictions
        )
        return bool(((low <= true_mps) & (true_mps <= high))[mask].mean() >= min_coverage)

    constraints = (
        ("moving_interval_scale", is_moving, _MOVING_COVERAGE),
        ("stationary_interval_scale", np.ones_like(is_moving), _COVERAGE),
    )
    for field_name, mask, min_coverage in constraints * 2:  # each affects the other
        scale_index = bisect_left(
            _INTERVAL_SCALES,
            True,
            hi=len(_INTERVAL_SCALES) - 1,
            key=partial(has_coverage, field_name, mask, min_coverage),
        )
        calibration = structs.replace(calibration, **{field_name: _INTERVAL_SCALES[scale_index]})
    return calibration


def _compute_intervals(calibration: Calibration, predictions: ValidationPredictions) -> tuple[Floats, Floats]:
    return MotionDistribution(*calibration.calibrate_cells(predictions.cells)).compute_interval_mps(
        calibration.uncertain_logit_range
    )


def _compute_maes(true_mps: Floats, *estimates: Floats | float) -> tuple[float, ...]:
    return tuple(float(np.abs(estimate - true_mps).mean()) for estimate in estimates)
