"""The failure explorer's analysis of one run: the grid of conditions by tasks, and one slice in detail."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from dopplerlens.core.evaluation.slices import list_band_names
from dopplerlens.core.evaluation.tasks import Task
from dopplerlens.core.failures.cases import CaseList, find_cases
from dopplerlens.core.failures.corrections import apply_corrections
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.records import Choice, Slice
from dopplerlens.core.failures.results import OTHER, FieldArrays, Results
from dopplerlens.core.failures.slice_scores import (
    BANDS,
    PROBABILITY_EDGES,
    WIDTH_EDGES_MPS,
    SliceScore,
    SliceScorer,
    compute_uncertainty_bins,
    get_change_mask,
    get_predicted_classes,
    get_scene_mask,
    list_slice_caveats,
    select_scored_rows,
)
from dopplerlens.core.failures.text import describe_slice
from dopplerlens.core.jobs.records import JOB_FILE, read_job
from dopplerlens.core.project import Project
from dopplerlens.core.questions.radar_answers import RADAR
from dopplerlens.core.questions.records import CAMERA
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.progress import Progress, ignore_progress

ALL_SCENES = "All scenes"
COVERAGE = 0.9  # the nominal coverage of a predicted interval
_MAX_POINT_COUNT = 1500  # evenly sampled points in the scatter plot
_WORST_POINT_COUNT = 50  # largest errors that it shows in addition


class ConditionRow(NamedTuple):
    """One row of the grid: all scenes, a weather or a time of day."""

    name: str
    scene_count: int
    caveats: list[str]
    scores: list[SliceScore]  # by task


class CalibrationBin(NamedTuple):
    """One bin of the model's predicted uncertainty."""

    bin_index: int
    name: str
    expected: float  # the mean probability of moving, or the interval's nominal coverage
    observed: float
    question_count: int


class SliceDetail(NamedTuple):
    """The data behind one slice's charts."""

    score: SliceScore
    caveats: list[str]
    bands: dict[str, dict[str, SliceScore]]  # by range or speed, and then by band
    confusion: Ints  # (true classes, predicted classes and no answer); empty for a velocity
    points_mps: Floats  # (2, points): true and predicted, of the worst and of an even sample
    calibration: list[CalibrationBin]
    changes: dict[str, int]  # questions fixed and broken, in a comparison


def build_condition_grid(scorer: SliceScorer) -> list[ConditionRow]:
    """Return each task's score on all scenes, and for each weather and time of day."""
    results = scorer.results
    times_of_day = sorted(set(results.conditions[1, results.scene_has_label].tolist()))
    slices = {ALL_SCENES: Slice("")} | {name: Slice("", weather=name) for name in results.weathers}
    slices |= {name: Slice("", time_of_day=name) for name in times_of_day}
    return [
        ConditionRow(
            name,
            int(get_scene_mask(results, data_slice).sum()),
            list_slice_caveats(results, data_slice),
            [scorer.score_slice(structs.replace(data_slice, task=task.name)) for task in results.tasks],
        )
        for name, data_slice in slices.items()
    ]


def compute_slice_detail(scorer: SliceScorer, data_slice: Slice) -> SliceDetail:
    """Return a slice's score, with its bands, confusion matrix, scatter points and calibration."""
    results = scorer.results
    data_slice = data_slice.scoring_slice
    task = results.get_task(data_slice.task)
    rows = select_scored_rows(results, data_slice)
    arrays = results.fields[task.field]
    class_count = len(task.classes)
    bands = {
        kind: {
            name: scorer.score_slice(structs.replace(data_slice, **{kind: name}))
            for name in list_band_names(kind)
        }
        for kind in BANDS
    }
    confusion_cell_indices = (
        arrays.truth[rows].astype(np.intp) * (class_count + 1) + get_predicted_classes(arrays, task, rows)
        if class_count
        else rows[:0]
    )
    return SliceDetail(
        scorer.score_slice(data_slice),
        list_slice_caveats(results, data_slice),
        bands,
        np.bincount(confusion_cell_indices, minlength=class_count * (class_count + 1)).reshape(
            class_count, class_count + 1
        ),
        _sample_scatter_points(arrays, rows[:0] if class_count else rows),
        _compute_calibration(arrays, task, rows),
        {
            name: int(get_change_mask(arrays, name)[rows].sum())
            for name in ("fixed", "broken")
            if OTHER in arrays.references
        },
    )


def _sample_scatter_points(arrays: FieldArrays, rows: Ints) -> Floats:
    """Return the (2, points) true and predicted velocities of a sample of the answered `rows`."""
    rows = rows[~np.isnan(arrays.predicted[rows])]
    if len(rows) > _MAX_POINT_COUNT:
        errors_mps = np.abs(arrays.predicted[rows] - arrays.truth[rows])
        worst_indices = np.argpartition(-errors_mps, _WORST_POINT_COUNT)[:_WORST_POINT_COUNT]
        rows = rows[np.union1d(worst_indices, np.linspace(0, len(rows) - 1, _MAX_POINT_COUNT, dtype=int))]
    return np.stack([arrays.truth[rows], arrays.predicted[rows]])


def _compute_calibration(arrays: FieldArrays, task: Task, rows: Ints) -> list[CalibrationBin]:
    """Return the non-empty bins of predicted probability or, for a regression task, of interval width."""
    bins = compute_uncertainty_bins(arrays, rows)
    rows = rows[bins >= 0]
    bins = bins[bins >= 0]
    if not len(rows):
        return []
    truth = arrays.truth[rows]
    counts = np.bincount(bins)
    if task.classes:
        edges = PROBABILITY_EDGES
        last_suffix = "–1"
        expected_sums = np.bincount(bins, arrays.uncertainty[0][rows])
        observed_sums = np.bincount(bins, truth)
    else:
        edges = WIDTH_EDGES_MPS
        last_suffix = "+"
        low, high = (bound[rows] for bound in arrays.uncertainty)
        expected_sums = np.asarray(counts * COVERAGE)
        observed_sums = np.bincount(bins, (low <= truth) & (truth <= high))
    bin_names = [f"{low:g}–{high:g}" for low, high in pairwise(edges)] + [f"{edges[-1]:g}{last_suffix}"]
    return [
        CalibrationBin(
            index,
            bin_names[index],
            float(expected_sums[index] / count),
            float(observed_sums[index] / count),
            count,
        )
        for index, count in enumerate(counts.tolist())
        if count
    ]


class RowSelection(NamedTuple):
    """A selection of questions other than a slice, such as by cause or by saved set."""

    title: str
    select_rows: Callable[[Results], Ints]


class SliceAnalysis(NamedTuple):
    """The scores and failure cases of one slice of a run."""

    choice: Choice
    model: str | None  # as `--model` takes it
    revision: object  # of the verdict log, to detect new verdicts
    scorer: SliceScorer
    grid: list[ConditionRow]
    data_slice: Slice
    selection: RowSelection | None
    detail: SliceDetail
    cases: CaseList

    @property
    def results(self) -> Results:
        return self.scorer.results

    @property
    def title(self) -> str:
        return self.selection.title if self.selection else describe_slice(self.results, self.data_slice)


def look_at(
    project: Project,
    choice: Choice,
    data_slice: Slice,
    selection: RowSelection | None = None,
    previous: SliceAnalysis | None = None,
    progress: Progress = ignore_progress,
) -> SliceAnalysis:
    """Return the analysis of `data_slice`, reusing what is still valid in `previous`.

    `selection` lists its own rows as the cases, instead of the slice's failures. The cases keep their order
    while the slice is unchanged, although corrections change its scores.
    """
    revision = project.verdicts.get_revision()
    previous = previous if previous and previous.choice == choice else None
    if previous is None:
        scorer = SliceScorer(load_chosen_results(project, choice, progress))
    elif previous.revision != revision:
        scorer = SliceScorer(
            apply_corrections(previous.results, project.verdicts),
            previous.scorer.uncorrected or previous.scorer,
        )
    else:
        scorer = previous.scorer
    results = scorer.results
    data_slice = structs.replace(data_slice, task=(task := results.get_task(data_slice.task)).name)
    if previous and (previous.data_slice, previous.selection) == (data_slice, selection):
        cases = previous.cases.replace_results(results)
    else:
        cases = (
            CaseList(results, task, selection.select_rows(results), data_slice=data_slice)
            if selection
            else find_cases(results, data_slice)
        )
    next(iter(cases), None)  # prefetch the first page, so that drawing does not block
    grid = previous.grid if previous and scorer is previous.scorer else build_condition_grid(scorer)
    model = previous.model if previous else get_model_argument(choice.run)
    return SliceAnalysis(
        choice,
        model,
        revision,
        scorer,
        grid,
        data_slice,
        selection,
        compute_slice_detail(scorer, data_slice),
        cases,
    )


def load_chosen_results(project: Project, choice: Choice, progress: Progress) -> Results:
    return open_results(project, choice.run, choice.view, progress, choice.other)


def get_model_argument(run: Path) -> str | None:
    """Return the run's model as a `--model` value, or None if it cannot be loaded, as when imported."""
    if not (run / JOB_FILE).is_file():
        return None
    job = read_job(run)
    if job.kind == "train":
        return str(run)
    return (
        job.model
        if job.model and (job.model.lower() in (RADAR, CAMERA) or Path(job.model).parent.name)
        else None
    )
