"""Select and score the rows of a slice, and list the caveats on its score.

Each task's rows are summed once by scene, band and class. A slice is scored from those sums.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.metrics import (
    ClassAccumulator,
    MetricEstimate,
    Samples,
    get_point_estimate,
    score_task,
)
from dopplerlens.core.evaluation.scores import MODEL
from dopplerlens.core.evaluation.slices import get_conditions, list_band_names
from dopplerlens.core.evaluation.tasks import Task
from dopplerlens.core.failures.records import NO_ANSWER, Slice
from dopplerlens.core.failures.results import OTHER, FieldArrays, Results
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

PROBABILITY_EDGES = (0, 0.1, 0.3, 0.5, 0.7, 0.9)  # lower edges of the calibration bins
WIDTH_EDGES_MPS = (0, 0.5, 1, 2, 4, 8)  # the same for a predicted interval's width
_NEAR_TOLERANCE_MPS = 0.5  # around `Slice.near_mps`

BANDS = ("range", "speed")  # the quantities that are sliced into bands
MIN_SCENE_COUNT = 5  # for a reliable interval; with fewer, all differences often share a sign by chance

# Keys of the summed counts. The other keys are predictor names, whose sums are losses.
_QUESTIONS = "questions"
_WRONG = "wrong"
_UNANSWERED_PREFIX = "unanswered "


def get_scene_mask(results: Results, data_slice: Slice) -> Bools:
    """Return a mask of the labelled `results.scenes` that have the slice's weather and time of day."""
    mask = results.scene_has_label.copy()
    for requested_condition, conditions in zip(
        (data_slice.weather, data_slice.time_of_day), results.conditions, strict=True
    ):
        mask &= requested_condition is None or conditions == requested_condition
    return mask


def get_band_indices(data_slice: Slice) -> dict[str, int]:
    """Return the band index that the slice selects, by "range" and "speed"; absent if it selects all."""
    names = {"range": data_slice.range, "speed": data_slice.speed}
    return {kind: list_band_names(kind).index(name) for kind, name in names.items() if name}


def select_scored_rows(results: Results, data_slice: Slice) -> Ints:
    """Return the indices of the rows that contribute to the slice's score."""
    mask = (
        results.get_scored_mask(results.get_task(data_slice.task))
        & get_scene_mask(results, data_slice)[results.scene_indices]
    )
    for kind, band in get_band_indices(data_slice).items():
        mask &= results.bands[kind] == band
    return np.flatnonzero(mask)


def select_case_rows(results: Results, data_slice: Slice) -> Ints:
    """Return the rows of the slice's failures, or all its rows if it selects by predicted value."""
    task = results.get_task(data_slice.task)
    rows = select_scored_rows(results, data_slice)
    arrays = results.fields[task.field]
    if data_slice.truth is not None and data_slice.predicted is not None:
        is_cell = arrays.truth[rows] == task.classes.index(data_slice.truth)
        mask = is_cell & (
            get_predicted_classes(arrays, task, rows)
            == (*task.classes, NO_ANSWER).index(data_slice.predicted)
        )
    elif data_slice.near_mps is not None:
        distance_mps = np.maximum(
            abs(arrays.truth[rows] - data_slice.near_mps[0]),
            abs(arrays.predicted[rows] - data_slice.near_mps[1]),
        )
        mask = distance_mps <= _NEAR_TOLERANCE_MPS
    elif data_slice.change is not None and OTHER in arrays.references:
        mask = get_change_mask(arrays, data_slice.change)[rows]
    else:
        mask = arrays.is_wrong[rows]
    selected_rows: Ints = rows[mask]
    if data_slice.uncertainty_bin is None:
        return selected_rows
    return selected_rows.compress(
        compute_uncertainty_bins(arrays, selected_rows) == data_slice.uncertainty_bin
    )


def get_change_mask(arrays: FieldArrays, change: str) -> Bools:
    """Return a mask of the rows that are "fixed" or "broken" relative to the compared run."""
    is_other_wrong = arrays.find_failures(arrays.references[OTHER])
    return is_other_wrong & ~arrays.is_wrong if change == "fixed" else arrays.is_wrong & ~is_other_wrong


def get_predicted_classes(arrays: FieldArrays, task: Task, rows: Ints) -> Ints:
    """Return the predicted class index of each of `rows`, or the class count for no answer."""
    return np.nan_to_num(arrays.predicted[rows], nan=len(task.classes)).astype(np.intp)


def compute_uncertainty_bins(arrays: FieldArrays, rows: Ints) -> Ints:
    """Return the bin index of each predicted probability or interval width; -1 if there is none."""
    if not arrays.uncertainty:
        return np.full(len(rows), -1)
    uncertainty = (
        arrays.uncertainty[0][rows]
        if arrays.is_class
        else arrays.uncertainty[1][rows] - arrays.uncertainty[0][rows]
    )
    edges = PROBABILITY_EDGES if arrays.is_class else WIDTH_EDGES_MPS
    bins = np.full(len(rows), -1, np.int8)
    for edge in edges:  # much faster than a binary search for so few edges
        bins += uncertainty >= edge
    return bins


class SliceScore(NamedTuple):
    """A slice's score on one task, for the model and its reference predictors."""

    data_slice: Slice
    task: Task
    model: MetricEstimate
    rivals: dict[str, MetricEstimate]  # the reference predictors: each baseline, and `OTHER`
    differences: dict[str, MetricEstimate]  # the model minus each of `rivals`, paired by scene
    uncorrected_value: float | None  # the model's score before corrections, if they changed it
    question_count: int
    wrong_count: int
    unanswered_counts: dict[str, int]  # by `MODEL`, and by `OTHER`; they count as wrong
    scene_count: int

    @property
    def best_baseline(self) -> str:
        """The name of the baseline with the best score."""
        return max(
            (name for name in self.rivals if name != OTHER),
            key=lambda name: self.task.direction * (self.rivals[name].value or 0),
        )

    def compare_with(self, reference: str) -> int:
        """Return 1 if the interval shows the model better than `reference`, -1 if worse, else 0."""
        interval = self.differences[reference].interval
        if interval is None or self.scene_count < MIN_SCENE_COUNT:
            return 0
        low, high = interval
        return ((low > 0) - (high < 0)) * self.task.direction


class SliceScorer:
    """Scores any slice of `results` from precomputed sums."""

    def __init__(self, results: Results, uncorrected: "SliceScorer | None" = None) -> None:
        """`uncorrected` is an existing scorer of `results.uncorrected`, whose sums are reused."""
        self.results = results
        self._scene_order = np.argsort([scene.id for scene in results.scenes])  # to match `eval`'s resamples
        self._sums = {task: _sum_by_band(results, task) for task in results.tasks}
        self.uncorrected: SliceScorer | None = (
            (uncorrected or SliceScorer(results.uncorrected)) if results.uncorrected else None
        )

    def score_slice(self, data_slice: Slice) -> SliceScore:
        task = self.results.get_task(data_slice.task)
        sums = self._sum_by_scene(task, data_slice)
        question_counts = sums.pop(_QUESTIONS)
        wrong_counts = sums.pop(_WRONG)
        unanswered_counts = {
            predictor: int(sums.pop(_UNANSWERED_PREFIX + predictor).sum())
            for predictor in (MODEL, OTHER)
            if predictor in sums
        }
        samples = {
            predictor: _compute_slice_samples(task, losses, question_counts)
            for predictor, losses in sums.items()
        }
        model_samples = samples.pop(MODEL)
        uncorrected_value = self.uncorrected.compute_point_estimate(data_slice) if self.uncorrected else None
        return SliceScore(
            data_slice,
            task,
            MetricEstimate.from_samples(model_samples),
            {
                predictor: MetricEstimate.from_samples(reference_samples)
                for predictor, reference_samples in samples.items()
            },
            {
                predictor: MetricEstimate.from_samples(model_samples - reference_samples)
                for predictor, reference_samples in samples.items()
            },
            None if uncorrected_value == get_point_estimate(model_samples) else uncorrected_value,
            int(question_counts.sum()),
            int(wrong_counts.sum()),
            unanswered_counts,
            len(question_counts),
        )

    def compute_point_estimate(self, data_slice: Slice) -> float | None:
        sums = self._sum_by_scene(task := self.results.get_task(data_slice.task), data_slice)
        return get_point_estimate(_compute_slice_samples(task, sums[MODEL], sums[_QUESTIONS]))

    def _sum_by_scene(self, task: Task, data_slice: Slice) -> dict[str, Floats]:
        """Return the sums of `_sum_by_band` over the slice, as (scenes that have a question, classes)."""
        scene_indices = self._scene_order[get_scene_mask(self.results, data_slice)[self._scene_order]]
        band_indices = get_band_indices(data_slice)
        band_slices = [
            slice(band_indices[kind], band_indices[kind] + 1) if kind in band_indices else slice(None)
            for kind in BANDS
        ]
        sums = {
            name: band_sums[scene_indices, band_slices[0], band_slices[1]].sum(axis=(1, 2))
            for name, band_sums in self._sums[task].items()
        }
        has_questions = sums[_QUESTIONS].any(axis=1)
        return {name: scene_sums[has_questions] for name, scene_sums in sums.items()}


def _compute_slice_samples(task: Task, losses: Floats, counts: Floats) -> Samples:
    """Score the classes that occur in the slice, since a speed band may contain only one."""
    is_class_present = counts.any(axis=0)
    return score_task(task, losses[:, is_class_present], counts[:, is_class_present])


def _sum_by_band(results: Results, task: Task) -> dict[str, Floats]:
    """Return the counts, and each predictor's loss sums, as (scenes, range bands, speed bands, classes)."""
    is_scored = results.get_scored_mask(task)
    sums = dict[str, Floats]()
    shape = (len(results.scenes), *(len(list_band_names(kind)) + 1 for kind in BANDS))
    for block in results.iter_blocks():
        arrays = results.fields[task.field].select_rows(rows := block[is_scored[block]])
        group_indices = np.ravel_multi_index(
            (results.scene_indices[rows], *(results.bands[kind][rows] for kind in BANDS)), shape
        )
        accumulator = ClassAccumulator(task, arrays.truth, group_indices, int(np.prod(shape)))
        predictions = {MODEL: arrays.predicted, **arrays.references}
        values: dict[str, Floats | Bools | None] = {_QUESTIONS: None, _WRONG: arrays.is_wrong}
        values |= {name: arrays.compute_loss(predicted) for name, predicted in predictions.items()}
        values |= {
            _UNANSWERED_PREFIX + name: np.isnan(predictions[name])
            for name in (MODEL, OTHER)
            if name in predictions
        }
        for name, row_values in values.items():
            sums[name] = sums.get(name, 0.0) + accumulator.sum_rows(row_values).reshape(*shape, -1)
    return sums


def list_slice_caveats(results: Results, data_slice: Slice) -> list[str]:
    """Return a sentence for each confounded or untrained condition, and for too few scenes."""
    mask = get_scene_mask(results, data_slice)
    slice_scenes, other_scenes = (
        list(compress(results.scenes, selection)) for selection in (mask, results.scene_has_label & ~mask)
    )
    conditions = [name for name in (data_slice.weather, data_slice.time_of_day) if name]
    caveats = []
    if conditions and (
        confounders := [
            confounder
            for confounder in _find_confounders(slice_scenes, other_scenes)
            if confounder not in conditions
        ]
    ):
        confounding_text = f"{' at '.join(conditions)} always comes with {' and '.join(confounders)}"
        caveats.append(f"Here {confounding_text}, so their effects cannot be told apart.")
    card = results.metadata.card
    if untrained_conditions := [
        name for name in conditions if card and card.trained_in and name not in card.trained_in
    ]:
        caveats.append(f"The model never trained in {' or '.join(untrained_conditions)}.")
    if len(slice_scenes) == 1:
        caveats.append("One scene cannot show how scenes vary, so there is no interval.")
    elif len(slice_scenes) < MIN_SCENE_COUNT:
        caveats.append(f"With only {len(slice_scenes)} scenes, the intervals are likely too narrow.")
    return caveats


def _find_confounders(slice_scenes: Sequence[Scene], other_scenes: Sequence[Scene]) -> list[str]:
    """Return the conditions common to all `slice_scenes` and at most half of `other_scenes`."""
    if not slice_scenes or not other_scenes:
        return []
    return [
        condition
        for condition in _list_conditions(slice_scenes[0])
        if all(condition in _list_conditions(scene) for scene in slice_scenes)
        and sum(condition in _list_conditions(scene) for scene in other_scenes) <= len(other_scenes) / 2
    ]


def _list_conditions(scene: Scene) -> list[str]:
    return [name for name in (*get_conditions(scene), scene.road and f"{scene.road} roads") if name]
