"""Score a pixel predictions file. One SQL pass sums each scene's slices; the scorer works on those sums."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from dopplerlens.core.evaluation.metrics import (
    Samples,
    bootstrap_mean_ratio,
    subtract_samples,
    summarize_samples,
)
from dopplerlens.core.evaluation.predictions import (
    BASELINE_TEXTS,
    EGO,
    PREDICTIONS_FILE,
    STATIC,
    STATIC_WORLD,
    PredictionMetadata,
    read_pixel_metadata,
)
from dopplerlens.core.evaluation.scores import (
    CAVEAT_TEXTS,
    DIFFERENCE,
    MODEL,
    PixelResult,
    Scores,
    SlicedResult,
)
from dopplerlens.core.evaluation.slices import SLICES, get_slice_sort_key
from dopplerlens.core.evaluation.tasks import PIXEL_TASKS, UNPARSED, VELOCITY_MAE, Statistic, Task
from dopplerlens.core.questions.radar_answers import RADAR
from dopplerlens.core.questions.records import CAMERA
from dopplerlens.core.snapshots.pixel_snapshot import LABEL_SOURCES
from dopplerlens.core.utils.arrays import Bools, Floats
from dopplerlens.core.utils.database import Connection, build_file_source, connect, to_sql_literal

_IS_MOVER = "true_motion = 'moving'"
_COUNTS = {
    "questions": "count(u)",
    "movers": f"count(*) FILTER ({_IS_MOVER})",
    "frames": "count(true_ego_speed_mps)",
}
_INTERVAL_STATISTICS = ("coverage", "interval_width")


class Ratio(NamedTuple):
    """The numerator and the denominator, as SQL aggregates."""

    total: str
    row_count: str


_Ratios = Mapping[str, Mapping[str, list[Ratio]]]  # by predictor, then by metric key


def score_predictions(run: Path) -> Scores:
    """Return the scores of a run's saved predictions. Neither the model nor the dataset is read."""
    with connect() as database:
        metadata = read_pixel_metadata(database, run)
        table = build_file_source(run / PREDICTIONS_FILE)
        mean_mps, interval_fields = _inspect_predictions(database, table, metadata)
        ratios = {MODEL: build_ratios(MODEL, metadata, mean_mps, interval_fields)}
        ratios |= {baseline: build_ratios(baseline, metadata, mean_mps) for baseline in BASELINE_TEXTS}
        sums = _sum_rows(database, table, ratios, SLICES)
    by_source: dict[str, SlicedResult] = {source: sums.score_slices(source) for source in sums.label_sources}
    return Scores(
        **structs.asdict(next(iter(by_source.values()))),
        name=metadata.name,
        target=metadata.target,
        snapshot_hash=metadata.snapshot_hash,
        caveats=_select_caveats(metadata, set(sums.groups["scene_id"]), bool(interval_fields), by_source),
        left_out=metadata.left_out,
        results_by_label_source=by_source,
    )


def bootstrap_model(run: Path) -> dict[str, dict[str, Samples]]:
    """Return the model's samples by label source and metric key, for paired comparisons between runs."""
    with connect() as database:
        metadata = read_pixel_metadata(database, run)
        table = build_file_source(run / PREDICTIONS_FILE)
        mean_mps, _ = _inspect_predictions(database, table, metadata)
        interval_fields = [task.field for task in _list_interval_tasks(metadata)]
        sums = _sum_rows(
            database, table, {MODEL: build_ratios(MODEL, metadata, mean_mps, interval_fields)}, {}
        )
    return {
        source: sums.bootstrap_metrics(sums.sum_by_scene(sums.select_rows(source)))[MODEL]
        for source in sums.label_sources
    }


def build_ratios(
    predictor: str,
    metadata: PredictionMetadata,
    mean_ego_speed_mps: float,
    interval_fields: Collection[str] = (),
) -> dict[str, list[Ratio]]:
    """Return the ratios whose mean is each metric of `predictor` (`MODEL` or a baseline), in report order.

    Rows without a truth are not scored. Missing predictions follow `metrics.compute_losses`, and a missing
    interval covers nothing. Only the tasks in `interval_fields` get interval metrics.
    """
    ratios: dict[Statistic, dict[str, list[Ratio]]] = {statistic: {} for statistic in get_args(Statistic)}
    unparsed = []
    for task in _list_scored_tasks(metadata):
        static = task.columns.static or _build_static_prediction(task, mean_ego_speed_mps)
        prediction = {
            MODEL: task.columns.prediction.format(target=metadata.target),
            STATIC: static,
            STATIC_WORLD: task.columns.static_world or static,
        }[predictor]
        is_predicted = predictor != MODEL or task.field in metadata.tasks
        is_scored = f"{task.columns.truth} IS NOT NULL" if is_predicted else "false"
        if task.movers_only:
            is_scored += f" AND {_IS_MOVER}"
        elif not task.is_optional:  # so that models with and without such a task stay comparable
            unparsed += _build_statistic("unparsed", task, prediction, static, is_scored)
        for statistic, key, _ in task.metrics:
            if statistic not in _INTERVAL_STATISTICS or task.field in interval_fields:
                ratios[statistic][key] = _build_statistic(statistic, task, prediction, static, is_scored)
    pooled_unparsed = Ratio(*map(" + ".join, zip(*unparsed, strict=True)))
    ratios["unparsed"] = {UNPARSED: [pooled_unparsed], **ratios["unparsed"]}
    return {key: terms for by_key in ratios.values() for key, terms in by_key.items()}


def _build_static_prediction(task: Task, mean_ego_speed_mps: float) -> str:
    if task.static_value is None:
        return f"{mean_ego_speed_mps}::DOUBLE"
    return to_sql_literal(task.classes[int(task.static_value)]) if task.classes else str(task.static_value)


def _build_statistic(
    statistic: Statistic, task: Task, prediction: str, static: str, is_scored: str
) -> list[Ratio]:
    truth = task.columns.truth
    if statistic == "mean_error":
        error = task.columns.error.format(prediction=f"coalesce({prediction}, {static})", truth=truth)
        return [_build_mean(error, is_scored)]
    if statistic == "unparsed":
        return [_build_mean(f"{prediction} IS NULL", is_scored)]
    if statistic == "coverage":
        is_covered = task.columns.is_covered.format(
            *task.columns.uncertainty, prediction=prediction, truth=truth
        )
        return [_build_mean(f"coalesce({is_covered}, false)", is_scored)]
    if statistic == "interval_width":
        low, high = task.columns.uncertainty
        return [_build_mean(f"{high} - {low}", f"{is_scored} AND {high} - {low} IS NOT NULL")]
    is_correct = f"coalesce({prediction} = {truth}, false)"
    if statistic == "accuracy":
        return [_build_mean(is_correct, is_scored)]
    return [
        _build_mean(is_correct, f"{is_scored} AND {truth} = {to_sql_literal(name)}") for name in task.classes
    ]


def _build_mean(value: str, condition: str) -> Ratio:
    return Ratio(f"sum(if({condition}, ({value})::DOUBLE, 0))", _build_count(condition))


def _build_count(condition: str) -> str:
    return f"sum(if({condition}, 1, 0))"


def _list_scored_tasks(metadata: PredictionMetadata) -> list[Task]:
    """Return the tasks that have metrics. An older file has neither an optional task nor its columns."""
    return [task for task in PIXEL_TASKS if not task.is_optional or task.field in metadata.tasks]


def _list_interval_tasks(metadata: PredictionMetadata) -> list[Task]:
    return [task for task in _list_scored_tasks(metadata) if task.columns.uncertainty and not task.classes]


def _inspect_predictions(
    database: Connection, table: str, metadata: PredictionMetadata
) -> tuple[float, set[str]]:
    """Return the static baseline's ego speed in m/s, and the fields for which any row has an interval."""
    counts = {task.field: f"count({task.columns.uncertainty[0]})" for task in _list_interval_tasks(metadata)}
    ((mean_mps, *interval_counts),) = database.execute(
        f"SELECT avg(true_ego_speed_mps), {', '.join(counts.values())} FROM {table}"
    ).fetchall()
    if metadata.card and metadata.card.mean_ego_speed_mps is not None:
        mean_mps = metadata.card.mean_ego_speed_mps
    return mean_mps or 0.0, {field for field, count in zip(counts, interval_counts, strict=True) if count}


@dataclass(frozen=True)
class _GroupSums:
    """The SQL aggregates, with a row for each label source, scene and combination of slices."""

    ratios: _Ratios
    groups: Mapping[str, NDArray[Any]]  # (rows,) values of each grouping column
    aggregates: list[str]
    values: Floats  # (rows, aggregates)

    @property
    def label_sources(self) -> list[str]:
        return [source for source in LABEL_SOURCES if source in self.groups["against"]]

    def select_rows(self, label_source: str) -> Bools:
        return np.isin(self.groups["against"], [label_source, EGO])

    def sum_by_scene(self, rows: Bools) -> dict[str, Floats]:
        """Return (scenes,) sums of the selected rows by aggregate, with the scenes sorted by id."""
        scene_ids, scene_indices = np.unique(self.groups["scene_id"][rows], return_inverse=True)
        sums = np.zeros((len(scene_ids), len(self.aggregates)))
        np.add.at(sums, scene_indices, self.values[rows])
        return dict(zip(self.aggregates, sums.T, strict=True))

    def bootstrap_metrics(self, sums: Mapping[str, Floats]) -> dict[str, dict[str, Samples]]:
        """Return the samples by predictor and metric key, from the result of `sum_by_scene`."""

        def bootstrap_metric(terms: list[Ratio]) -> Samples:
            totals = np.column_stack([sums[term.total] for term in terms])
            return bootstrap_mean_ratio(totals, np.column_stack([sums[term.row_count] for term in terms]))

        return {
            predictor: {key: bootstrap_metric(terms) for key, terms in by_key.items()}
            for predictor, by_key in self.ratios.items()
        }

    def score_slices(self, label_source: str) -> SlicedResult:
        rows = self.select_rows(label_source)
        slices = {
            kind: {
                name: self._score_rows(rows & (self.groups[kind] == name))
                for name in sorted(set(self.groups[kind][rows]) - {""}, key=partial(get_slice_sort_key, kind))
            }
            for kind in SLICES
        }
        return SlicedResult(**structs.asdict(self._score_rows(rows)), slices=slices)

    def _score_rows(self, rows: Bools) -> PixelResult:
        sums = self.sum_by_scene(rows)
        samples = self.bootstrap_metrics(sums)
        samples[DIFFERENCE] = subtract_samples(samples[MODEL], samples[STATIC])
        metrics, intervals = summarize_samples(samples)
        question_counts = sums[_COUNTS["questions"]]
        return PixelResult(
            model=metrics.pop(MODEL),
            model_minus_static=metrics.pop(DIFFERENCE),
            baselines=metrics,
            intervals=intervals,
            scenes=int(np.count_nonzero(question_counts)) or len(question_counts),
            **{name: int(sums[sql].sum()) for name, sql in _COUNTS.items()},
        )


def _sum_rows(database: Connection, table: str, ratios: _Ratios, slices: Mapping[str, str]) -> _GroupSums:
    """Return the aggregates in `ratios`, grouped by label source, scene and the SQL expressions `slices`."""
    terms = (term for by_key in ratios.values() for terms in by_key.values() for term in terms)
    aggregates = list(dict.fromkeys([*_COUNTS.values(), *(sql for term in terms for sql in term)]))
    groups = {"against": "against", "scene_id": "scene_id", **slices}
    expressions = [f'{sql} AS "{name}"' for name, sql in groups.items()]
    expressions += [f"({sql})::DOUBLE AS sum_{index}" for index, sql in enumerate(aggregates)]
    columns = database.execute(
        f"SELECT {', '.join(expressions)} FROM {table} GROUP BY ALL ORDER BY ALL"
    ).fetchnumpy()
    values = np.column_stack([columns.pop(f"sum_{index}") for index in range(len(aggregates))])
    return _GroupSums(
        ratios, {name: np.asarray(column) for name, column in columns.items()}, aggregates, values
    )


def _select_caveats(
    metadata: PredictionMetadata,
    scene_ids: set[str],
    has_intervals: bool,
    results: Mapping[str, SlicedResult],
) -> list[str]:
    card = metadata.card
    radar_metrics = results["radar"].model if "radar" in results else {}
    applies = {
        "simulated": metadata.simulated,
        "trained_on_simulated": card and card.simulated and not metadata.simulated,
        "untuned": metadata.untuned,
        "within_scene": card and card.has_shared_recording(scene_ids),
        "calibrated_here": card and has_intervals and scene_ids.intersection(card.calibrated_on),
        "training_unknown": not (card or metadata.untuned or metadata.name in (RADAR, CAMERA)),
        "tracked_velocity": radar_metrics.get(VELOCITY_MAE) is not None,
        "sample": metadata.max_questions,
    }
    return [caveat for caveat in CAVEAT_TEXTS if applies.get(caveat)]
