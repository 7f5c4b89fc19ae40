"""Score a scene model's predictions, and save both in a run directory."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.metrics import (
    ClassAccumulator,
    Samples,
    bootstrap_mean_ratio,
    compute_losses,
    get_resample_weights,
    score_task,
    subtract_samples,
    summarize_samples,
)
from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.predictions import PREDICTIONS_FILE, STATIC, PredictionMetadata
from dopplerlens.core.evaluation.scene_predictions import (
    TRUTH_PREFIX,
    AnsweredWindow,
    WindowTable,
    get_recall_column,
    read_scene_predictions,
    write_scene_predictions,
)
from dopplerlens.core.evaluation.scores import (
    CHANCE,
    LATTICE,
    MINUS_RULES,
    MODEL,
    RANDOM,
    SCORES_FILE,
    SceneResult,
    SceneScores,
)
from dopplerlens.core.evaluation.tasks import (
    ALL_TASKS_ACCURACY,
    CORE,
    RECALL_RADII_M,
    SCENE_AVERAGES,
    SCENE_TASKS,
    Task,
)
from dopplerlens.core.scenes.ontology import CORE_FIELDS, FIELDS, VELOCITY
from dopplerlens.core.scenes.predictions import DIRECT, LANGUAGE, RULES
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.documents import save_document
from dopplerlens.core.utils.errors import UserError

_SLICES = ("weather", "time_of_day")


class SceneScorer:
    """Scores one or more windows. `predictor` is `DIRECT`, `LANGUAGE`, `RULES`, `STATIC` or `CHANCE`."""

    def __init__(self, windows: WindowTable) -> None:
        self._windows = windows
        self.scene_ids, self._scene_indices = np.unique(windows["scene_id"], return_inverse=True)

    def count_classes(self, task: Task) -> Floats:
        """Return (scenes, classes) counts of the windows that have a truth for `task`."""
        return self._sum_losses(CHANCE, task)[1]

    def bootstrap_tasks(self, predictor: str) -> dict[str, Samples]:
        """Return the samples of each task and each average, by metric key.

        Regression tasks are omitted for `CHANCE`.
        """
        tasks = [task for task in SCENE_TASKS.values() if task.classes or predictor != CHANCE]
        by_field = {task.field: self._score_task(predictor, task) for task in tasks}
        # An average is NaN if one of its tasks is, since a partial average would be a different metric.
        averages = {
            key: np.mean([by_field[field] for field in fields], axis=0)
            for key, fields in SCENE_AVERAGES.items()
        }
        return {
            CORE: averages[CORE],
            **{task.metric_key: by_field[task.field] for task in tasks if task.classes},
            ALL_TASKS_ACCURACY: averages[ALL_TASKS_ACCURACY],
            **{task.metric_key: by_field[task.field] for task in tasks if not task.classes},
        }

    def bootstrap_recalls(self, proposal_source: str) -> dict[str, Samples]:
        """Return the samples of the proposal recalls of `MODEL`, `LATTICE` or `RANDOM`, by metric key."""
        target_counts = self._sum_column("targets")
        return {
            key: bootstrap_mean_ratio(
                self._sum_column(get_recall_column(proposal_source, key)), target_counts
            )
            for key in RECALL_RADII_M
        }

    def score_core_by_scene(self, predictor: str) -> Floats:
        """Return (scenes,) core balanced accuracies, each over the classes that occur in its scene."""
        scene_weights = np.eye(len(self.scene_ids))
        accuracies = [self._score_task(predictor, SCENE_TASKS[field], scene_weights) for field in CORE_FIELDS]
        means: Floats = np.mean(accuracies, axis=0)
        return means

    def _score_task(self, predictor: str, task: Task, scene_weights: Floats | None = None) -> Floats:
        losses, counts = self._sum_losses(predictor, task)
        scores = score_task(task, losses, counts, scene_weights)
        if predictor == CHANCE:  # a perfect score, divided by the number of classes that occur
            weights = get_resample_weights(len(counts)) if scene_weights is None else scene_weights
            scores /= np.maximum(np.count_nonzero(weights @ counts, axis=1), 1)
        return scores

    def _sum_losses(self, predictor: str, task: Task) -> tuple[Floats, Floats]:
        """Return the (scenes, classes) loss sums, which are zero for `CHANCE`, and the window counts."""
        truth = self._windows.get_values(TRUTH_PREFIX, task)
        predicted = truth if predictor == CHANCE else self._windows.get_values(predictor, task)
        rows = np.isfinite(truth)
        losses = compute_losses(
            truth[rows], predicted[rows], task.static_value or 0, is_class=bool(task.classes)
        )
        accumulator = ClassAccumulator(task, truth[rows], self._scene_indices[rows], len(self.scene_ids))
        return accumulator.sum_rows(losses), accumulator.sum_rows()

    def _sum_column(self, name: str) -> Floats:
        """Return (scenes, 1) sums of a column."""
        return np.bincount(self._scene_indices, self._windows[name])[:, None].astype(float)


def score_scenes(
    run: Path,
    answered_windows: Iterable[AnsweredWindow],
    name: str,
    snapshot_hash: str,
    caveats: Sequence[str],
    left_out: Mapping[str, int],
    card: ModelCard | None = None,
    fields: Sequence[str] = FIELDS,
) -> SceneScores:
    """Save the predictions and the scores in `run`. `caveats` are keys of `CAVEAT_TEXTS`.

    Only `fields` are scored. The `rules` baseline and the proposals are scored only if every window has them.
    """
    if not (answered_windows := list(answered_windows)):
        raise UserError(
            "The scenes to score have no labelled window of ten sweeps. Choose others with --split."
        )
    metadata = PredictionMetadata(
        name=name,
        card=card,
        target="relative",
        snapshot_hash=snapshot_hash,
        simulated="simulated" in caveats,
        left_out=dict(left_out),
    )
    write_scene_predictions(run / PREDICTIONS_FILE, answered_windows, metadata)
    windows = read_scene_predictions(run / PREDICTIONS_FILE)
    score_prediction_path = partial(
        _score_prediction_path,
        unscored_metrics=_list_unscored_metrics(fields),
        has_rules=bool(windows[f"has_{RULES}"].all()),
        has_proposals=all(window.proposals is not None for window in answered_windows),
    )
    language_windows = windows.select_answered(LANGUAGE)
    slices = {
        kind: {
            slice_name: score_prediction_path(windows.select_rows(windows[kind] == slice_name), DIRECT)
            for slice_name in sorted(set(windows[kind]))
        }
        for kind in _SLICES
    }
    scores = SceneScores(
        **structs.asdict(score_prediction_path(windows, DIRECT)),
        name=name,
        snapshot_hash=snapshot_hash,
        caveats=list(caveats),
        left_out=dict(left_out),
        slices=slices,
        language=score_prediction_path(language_windows, LANGUAGE) if len(language_windows) else None,
        fields=tuple(fields),
        unanswered=sum(not window.answers.get(DIRECT) for window in answered_windows),
    )
    save_document(run / SCORES_FILE, scores)
    return scores


def select_scene_caveats(simulated: bool, scenes: Iterable[Scene], card: ModelCard | None) -> list[str]:
    """Return the keys of `CAVEAT_TEXTS` that apply to a scene model's scores on `scenes`."""
    scene_ids = {scene.id for scene in scenes}
    caveats = {
        "simulated": simulated,
        "trained_on_simulated": card and card.simulated and not simulated,
        "within_scene": card and card.has_shared_recording(scene_ids),
        "training_unknown": card is None,
        "development_validation": card and scene_ids.intersection(card.calibrated_on),
    }
    return [caveat for caveat, applies in caveats.items() if applies]


def _list_unscored_metrics(fields: Sequence[str]) -> list[str]:
    """Return the keys of the metrics that require a field outside `fields`."""
    required = {task.metric_key: (field,) for field, task in SCENE_TASKS.items()} | SCENE_AVERAGES
    return [key for key, required_fields in required.items() if not set(required_fields) <= set(fields)]


def _score_prediction_path(
    windows: WindowTable,
    prediction_path: str,
    unscored_metrics: list[str],
    has_rules: bool,
    has_proposals: bool,
) -> SceneResult:
    """Return the scores of `prediction_path` (`DIRECT` or `LANGUAGE`) and its baselines on `windows`."""
    scorer = SceneScorer(windows)
    baselines = (RULES, STATIC, CHANCE) if prediction_path == DIRECT else (DIRECT, RULES, CHANCE)
    samples = {MODEL: scorer.bootstrap_tasks(prediction_path)}
    samples |= {name: scorer.bootstrap_tasks(name) for name in baselines if name != RULES or has_rules}
    undefined = np.full_like(samples[MODEL][CORE], np.nan)
    samples[MODEL] |= dict.fromkeys(unscored_metrics, undefined)
    if has_rules:
        samples[MINUS_RULES] = subtract_samples(samples[MODEL], samples[RULES])
    if prediction_path == DIRECT and has_proposals:
        samples[MODEL] |= scorer.bootstrap_recalls(MODEL)
        samples |= {name: scorer.bootstrap_recalls(name) for name in (LATTICE, RANDOM)}
    elif prediction_path == DIRECT:
        samples[MODEL] |= dict.fromkeys(RECALL_RADII_M, undefined)
    else:  # the language path predicts no velocity
        samples = {name: {key: by_key[key] for key in samples[CHANCE]} for name, by_key in samples.items()}
    metrics, intervals = summarize_samples(samples)
    return SceneResult(
        model=metrics.pop(MODEL),
        model_minus_rules=metrics.pop(MINUS_RULES, {}),
        baselines=metrics,
        intervals=intervals,
        supports={
            field: dict(zip(task.classes, map(int, scorer.count_classes(task).sum(axis=0)), strict=True))
            for field, task in SCENE_TASKS.items()
            if task.classes
        },
        windows=len(windows),
        movers=int(scorer.count_classes(SCENE_TASKS[VELOCITY]).sum()),
        targets=int(windows["targets"].sum()),
        scenes=len(scorer.scene_ids),
    )
