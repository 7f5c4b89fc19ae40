"""Evaluate a model at each corruption level, and compare the levels with a paired bootstrap."""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.evaluation.metrics import Samples, subtract_samples, summarize_samples
from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.predictions import (
    choose_samples,
)
from dopplerlens.core.evaluation.runner import evaluate_snapshot
from dopplerlens.core.evaluation.scores import MODEL, SCORES_FILE, PixelResult, read_scores
from dopplerlens.core.evaluation.scoring import bootstrap_model
from dopplerlens.core.questions.clip import ContextModel
from dopplerlens.core.questions.records import Model
from dopplerlens.core.snapshots.pixel_snapshot import LABEL_SOURCES, LabelSnapshot
from dopplerlens.core.stress.corruption import CorruptedInputModel, ImageCorruptor
from dopplerlens.core.stress.report import (
    STRESS_FILE,
    UNCORRUPTED,
    WEATHERS,
    CorruptionLevel,
    LevelMetrics,
    StressCurves,
    StressReport,
    get_sample_image_path,
    read_stress,
    select_levels,
)
from dopplerlens.core.stress.requests import is_clear
from dopplerlens.core.utils.documents import save_document
from dopplerlens.core.utils.progress import Progress, ignore_progress

LEVELS_DIRECTORY = "grades"
SCRATCH_DIRECTORY = "degraded"


def compare_levels(
    directories: Mapping[CorruptionLevel, Path],
    scene_names: list[str],
    frame_count: int,
    caveat_keys: list[str],
) -> StressReport:
    """Return the report for `directories`, which hold finished evaluations of the same questions."""
    scores = {level: read_scores(directory) for level, directory in directories.items()}
    bootstrap_samples = {level: bootstrap_model(directory) for level, directory in directories.items()}
    uncorrupted_scores = scores[UNCORRUPTED]
    curves_by_source = {}
    for label_source, uncorrupted_result in uncorrupted_scores.results_by_label_source.items():
        curves_by_source[label_source] = StressCurves(
            questions=uncorrupted_result.questions,
            movers=uncorrupted_result.movers,
            frames=uncorrupted_result.frames,
            scenes=uncorrupted_result.scenes,
            baselines=uncorrupted_result.baselines,
            baseline_intervals={
                name: uncorrupted_result.intervals[name] for name in uncorrupted_result.baselines
            },
            levels={
                level.key: _compare_level(
                    level_scores.results_by_label_source[label_source],
                    bootstrap_samples[level][label_source],
                    bootstrap_samples[UNCORRUPTED][label_source],
                )
                for level, level_scores in scores.items()
            },
        )
    return StressReport(
        name=uncorrupted_scores.name,
        target=uncorrupted_scores.target,
        snapshot_hash=uncorrupted_scores.snapshot_hash,
        caveats=[*caveat_keys, *uncorrupted_scores.caveats],
        scenes=scene_names,
        frames=frame_count,
        levels=list(directories),
        curves_by_label_source=curves_by_source,
    )


def _compare_level(
    result: PixelResult, samples: Mapping[str, Samples], uncorrupted: Mapping[str, Samples]
) -> LevelMetrics:
    """Return the model's metrics in `result`, with their paired changes from `uncorrupted`."""
    differences = subtract_samples({key: samples[key] for key in result.model}, uncorrupted)
    changes, change_intervals = summarize_samples({MODEL: differences})
    return LevelMetrics(result.model, result.intervals[MODEL], changes[MODEL], change_intervals[MODEL])


def run_stress_test(
    model: Model,
    name: str,
    snapshot: LabelSnapshot,
    run: Path,
    progress: Progress = ignore_progress,
    *,
    weathers: Collection[str] = WEATHERS,
    card: ModelCard | None = None,
    max_questions: int | None = None,
    weights_version: str = "",
    context_dataset: Dataset | None = None,
) -> StressReport:
    """Evaluate `model` at each level, and save the report in `run`. An interrupted call resumes.

    With `context_dataset`, each question also gets the images around its clip, equally corrupted.
    """
    levels = select_levels(weathers)
    samples = choose_samples(snapshot, card)[0]
    directories = {level: run / LEVELS_DIRECTORY / level.key for level in levels}
    densest_sample = max(
        samples,
        key=lambda sample: sum(len(snapshot.get_row_range(sample, source)) for source in LABEL_SOURCES),
    )
    _discard_stale_levels(run / LEVELS_DIRECTORY, weights_version)
    try:
        for index, (level, directory) in enumerate(directories.items()):
            if (directory / SCORES_FILE).is_file():
                continue
            corruptor = ImageCorruptor(snapshot, level)
            corruptor.save_sample(densest_sample, get_sample_image_path(run, level))
            level_model = (
                CorruptedInputModel(model, corruptor, run / SCRATCH_DIRECTORY) if level.severity else model
            )
            evaluate_snapshot(
                ContextModel(level_model, context_dataset) if context_dataset else level_model,
                f"{name} in simulated {level.title.lower()}" if level.severity else name,
                snapshot,
                directory,
                _make_level_progress(progress, level, index, len(levels)),
                card=card,
                max_questions=max_questions,
            )
            shutil.rmtree(run / SCRATCH_DIRECTORY, ignore_errors=True)
    finally:
        shutil.rmtree(run / SCRATCH_DIRECTORY, ignore_errors=True)
    scenes = list(dict.fromkeys(sample.scene for sample in samples))
    caveat_keys = ["simulated_weather", *["not_clear"] * (not all(map(is_clear, scenes)))]
    scene_names = [scene.name for scene in scenes]
    frame_count = len({sample.frame for sample in samples})
    save_document(run / STRESS_FILE, compare_levels(directories, scene_names, frame_count, caveat_keys))
    return read_stress(run)


def _discard_stale_levels(levels_directory: Path, weights_version: str) -> None:
    """Delete the results of another `weights_version`, so that all levels score the same model."""
    marker_path = levels_directory / f"weights-{weights_version}"
    if not marker_path.exists():
        shutil.rmtree(levels_directory, ignore_errors=True)
        levels_directory.mkdir(parents=True)
        marker_path.touch()


def _make_level_progress(
    progress: Progress, level: CorruptionLevel, index: int, level_count: int
) -> Progress:
    """Return a callback that maps one level's progress into its share of the whole test."""
    max_fraction = 0.0

    def report_progress(_: str, fraction: float) -> None:
        nonlocal max_fraction
        max_fraction = max(max_fraction, fraction)  # the scoring stage restarts at zero
        progress(f"{level.title} ({index + 1} of {level_count})", (index + max_fraction) / level_count)

    return report_progress
