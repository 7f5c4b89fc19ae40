"""The scorer for all tasks: losses, per-scene sums, and the scene-level bootstrap.

Every metric is a mean of ratios of sums over rows, so any set of scenes is scored from per-scene sums.
The bootstrap resamples whole scenes, because consecutive frames are strongly correlated.

A `Samples` array is (1 + resamples,): the metric on all scenes, then on each resample; NaN where it is
undefined. Equal scene counts get equal resamples, so the difference of two such arrays is a paired test.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.evaluation.tasks import Task
from dopplerlens.core.labels.records import DECIMALS
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

Samples = Floats
Interval = tuple[float, float]
Metrics = dict[str, float | None]  # by metric key; None where the metric is undefined
Intervals = dict[str, Interval | None]  # 95%, by metric key

_RESAMPLE_COUNT = 2000
_SEED = 0
_RESAMPLES_PER_BATCH = 64  # keeps each `bincount` in the CPU cache
_PERCENTILES = (2.5, 97.5)


class MetricEstimate(NamedTuple):
    value: float | None
    interval: Interval | None = None  # 95%

    @classmethod
    def from_samples(cls, samples: Samples) -> "MetricEstimate":
        return cls(get_point_estimate(samples), compute_interval(samples))


def compute_losses(truth: Floats, predicted: Floats, static: Floats | float, *, is_class: bool) -> Floats:
    """Return (rows,) losses: 1 for a wrong class index and 0 for a correct one, or the absolute error.

    A NaN class is wrong. A NaN number is scored as the `static` baseline's prediction, so a model cannot
    beat that baseline by abstaining. `scoring.build_ratios` applies the same rules in SQL.
    """
    if is_class:
        return np.asarray(predicted != truth, np.float32)
    errors: Floats = np.abs(np.where(np.isnan(predicted), static, predicted) - truth)
    return errors


class ClassAccumulator:
    """Sums row values by group, such as the scene, and by true class. Every row must have a known truth."""

    def __init__(self, task: Task, truth: Floats, group_indices: Ints, group_count: int) -> None:
        self._shape = (group_count, len(task.classes) or 1)
        self._cell_indices = (
            group_indices * len(task.classes) + truth.astype(np.intp) if task.classes else group_indices
        )

    def sum_rows(self, values: Floats | Bools | None = None) -> Floats:
        """Return (groups, classes) sums of (rows,) `values`, or row counts. A regression has one class."""
        sums = np.bincount(self._cell_indices, values, self._shape[0] * self._shape[1])
        return sums.reshape(self._shape).astype(float, copy=False)


def score_task(task: Task, losses: Floats, counts: Floats, scene_weights: Floats | None = None) -> Floats:
    """Return the balanced accuracy or mean error, from (scenes, classes) sums of losses and row counts.

    The result is `Samples`, or one value for each row of (weightings, scenes) `scene_weights`.
    """
    totals = counts - losses if task.classes else losses
    if scene_weights is None:
        return bootstrap_mean_ratio(totals, counts, skip_absent=task.skips_absent_classes)
    return _compute_mean_ratio(totals, counts, scene_weights, task.skips_absent_classes)


def bootstrap_mean_ratio(totals: Floats, counts: Floats, *, skip_absent: bool = False) -> Samples:
    """Return the samples of the mean over columns of `totals / counts`, both (scenes, columns).

    A column whose count is zero is left out of the mean if `skip_absent`; otherwise the mean is NaN.
    """
    if not len(counts):
        return np.full(1, np.nan)
    samples = _compute_mean_ratio(totals, counts, get_resample_weights(len(counts)), skip_absent)
    scene_count = counts.any(axis=1).sum() if skip_absent else (counts > 0).sum(axis=0).min()
    if scene_count < 2:  # one scene gives no estimate of the variance between scenes
        samples[1:] = np.nan
    return samples


def _compute_mean_ratio(totals: Floats, counts: Floats, scene_weights: Floats, skip_absent: bool) -> Floats:
    weighted_counts = scene_weights @ counts
    with np.errstate(invalid="ignore", divide="ignore"):
        ratios = (scene_weights @ totals) / (
            np.maximum(weighted_counts, 1) if skip_absent else weighted_counts
        )
        column_count = np.count_nonzero(weighted_counts, axis=1) if skip_absent else counts.shape[1]
        means: Floats = ratios.sum(axis=1) / column_count
    return means


def get_point_estimate(samples: Samples) -> float | None:
    """Return the rounded metric on all scenes, or None if it is undefined."""
    return _round_metric(samples[0]) if np.isfinite(samples[0]) else None


def compute_interval(samples: Samples) -> Interval | None:
    """Return the rounded 95% percentile interval, or None if no resample defines the metric."""
    finite_samples = samples[1:][np.isfinite(samples[1:])]
    if not len(finite_samples):
        return None
    low, high = np.percentile(finite_samples, _PERCENTILES)
    return _round_metric(low), _round_metric(high)


def subtract_samples(first: Mapping[str, Samples], second: Mapping[str, Samples]) -> dict[str, Samples]:
    """Return the paired differences `first - second`, for each metric key that both have."""
    return {key: samples - second[key] for key, samples in first.items() if key in second}


def summarize_samples(
    samples: Mapping[str, Mapping[str, Samples]],
) -> tuple[dict[str, Metrics], dict[str, Intervals]]:
    """Return the point estimates and the intervals, keyed like `samples` by predictor and then by metric."""
    estimates = {}
    intervals = {}
    for predictor, by_metric in samples.items():
        estimates[predictor] = {key: get_point_estimate(values) for key, values in by_metric.items()}
        intervals[predictor] = {key: compute_interval(values) for key, values in by_metric.items()}
    return estimates, intervals


def _round_metric(value: float) -> float:
    return round(float(value), DECIMALS) + 0.0  # the addition turns -0.0 into 0.0


@lru_cache(maxsize=2)
def get_resample_weights(scene_count: int) -> Floats:
    """Return (1 + resamples, scenes): a row of ones, then each scene's multiplicity in each resample."""
    return _draw_resamples(scene_count).astype(float)


@lru_cache(maxsize=64)  # each band of each slice has its own scene count
def _draw_resamples(scene_count: int) -> NDArray[np.uint8]:
    shape = (_RESAMPLE_COUNT + 1, scene_count)
    scene_indices = np.random.default_rng(_SEED).integers(scene_count, size=shape, dtype=np.int32)
    scene_indices[0] = np.arange(scene_count)
    counts = np.empty(shape, np.uint8)
    for start in range(0, len(counts), _RESAMPLES_PER_BATCH):
        batch = scene_indices[start : start + _RESAMPLES_PER_BATCH]
        cells = (batch + np.arange(0, batch.size, scene_count)[:, None]).ravel()
        counts[start : start + len(batch)] = np.bincount(cells, minlength=batch.size).reshape(batch.shape)
    return counts
