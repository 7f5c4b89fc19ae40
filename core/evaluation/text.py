"""Formatting of pixel and scene scores for the terminal, the GUI and the HTML report."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import mean
from typing import Protocol

from msgspec import structs

from dopplerlens.core.evaluation.predictions import BASELINE_TEXTS, STATIC
from dopplerlens.core.evaluation.scores import (
    CAVEAT_TEXTS,
    CHANCE,
    DIFFERENCE,
    LATTICE,
    MINUS_RULES,
    MODEL,
    RANDOM,
    PixelResult,
    SceneResult,
    SceneScores,
    Scores,
    SlicedResult,
    get_estimate,
)
from dopplerlens.core.evaluation.tasks import (
    CORE,
    METRIC_TEXTS,
    PIXEL_TASKS,
    RADIAL_MAE,
    RECALL_RADII_M,
    SCENE_TASKS,
    UNPARSED,
)
from dopplerlens.core.questions.records import TARGET_TEXTS
from dopplerlens.core.scenes.ontology import CLASSES, CORE_FIELDS, FIELDS
from dopplerlens.core.scenes.predictions import DIRECT, LANGUAGE, RULES
from dopplerlens.core.utils.formatting import (
    Section,
    Table,
    align_columns,
    format_count,
    format_number,
    format_with_interval,
)

LABEL_SOURCE_TEXTS = {"radar": "radar labels", "boxes": "box labels"}
INTERVAL_LEGEND = "In brackets: 95% intervals from resampling scenes, which need two scenes or more."
LEGEND = "; ".join(f"{name}: {text}" for name, text in BASELINE_TEXTS.items()) + f". {INTERVAL_LEGEND}"
COUNT_TITLES = ("Scenes", "Questions", "Movers")
_LEFT_OUT_TEXTS = {
    "scenes_trained_on": ("scene", "that the model trained on"),
    "frames_trained_on": ("frame", "of scenes that the model trained on"),
    "frames_no_image": ("frame", "without an image"),
    "frames_no_earlier_image": ("frame", "without an earlier image"),
    "rows_not_asked": ("imported row", "outside the kept labels that were scored"),
}
_PRIMARY_METRICS = tuple(task.metric_key for task in PIXEL_TASKS)
_COMPARED_METRICS = ("accuracy", *_PRIMARY_METRICS, UNPARSED)

SCENE_BASELINE_TEXTS = {STATIC: "no mover, low risk, and zero", RULES: "the same proposals and fixed physics"}
_SCENE_LEGEND = f"{STATIC}: {SCENE_BASELINE_TEXTS[STATIC]}. {INTERVAL_LEGEND}"
_RULES_LEGEND = f"{RULES}: {SCENE_BASELINE_TEXTS[RULES]}; {_SCENE_LEGEND}"
_NO_RULES_NOTE = (
    "There is no rules baseline and no recall: both need a Radar4D-VLM's proposals in every window."
)
_ALL_CLASSES_CHANCE = mean(1 / len(CLASSES[field]) for field in CORE_FIELDS)  # when every class occurs


class HasCaveats(Protocol):
    @property
    def caveats(self) -> list[str]: ...


def format_caveats(scores: HasCaveats) -> list[str]:
    """Return the caveat sentence for each key in `scores.caveats`."""
    return [CAVEAT_TEXTS.get(caveat, caveat) for caveat in scores.caveats]


def _format_cell(result: PixelResult | SceneResult, predictor: str, metric: str) -> str:
    """Return "value [low, high]", with signs if `predictor` is a difference."""
    return format_with_interval(
        *get_estimate(result, predictor, metric), signed=predictor in (DIFFERENCE, MINUS_RULES)
    )


def _format_predictor(predictor: str) -> str:
    return predictor.replace("_minus_", " − ")


def _build_score_table(
    result: PixelResult | SceneResult, metrics: Iterable[str], predictors: Sequence[str]
) -> Table:
    """Return a row for each metric, and a column for each of `predictors` that `result` has."""
    predictors = [predictor for predictor in predictors if predictor in result.intervals]
    rows = [
        [METRIC_TEXTS[metric], *(_format_cell(result, predictor, metric) for predictor in predictors)]
        for metric in metrics
    ]
    return [["Metric", *map(_format_predictor, predictors)], *rows]


def _build_slice_table[Result](
    slices: Mapping[str, Mapping[str, Result]],
    count_titles: Sequence[str],
    titles: Iterable[str],
    format_cells: Callable[[Result], list[str]],
) -> Table:
    """Return a row for each slice. Each of `count_titles`, in lower case, is an attribute of a result."""
    rows = [
        [
            f"{kind.replace('_', ' ')}: {name}",
            *(f"{getattr(result, title.lower()):,}" for title in count_titles),
            *format_cells(result),
        ]
        for kind, results in slices.items()
        for name, result in results.items()
    ]
    return [["Slice", *count_titles, *titles], *rows]


def describe_scores(scores: Scores, label_source: str) -> str:
    """Return a description of the questions that were scored against `label_source`."""
    result = scores.results_by_label_source[label_source]
    return (
        f"{scores.name} against {LABEL_SOURCE_TEXTS[label_source]}: "
        f"{format_count(result.questions, 'question')} "
        f"({format_count(result.movers, 'mover')}) in {format_count(result.scenes, 'scene')}, and the "
        "ego speed of "
        f"{format_count(result.frames, 'frame')}. Radial velocity is {TARGET_TEXTS[scores.target]}."
    )


def format_exclusions(scores: Scores) -> str:
    parts = [
        f"{format_count(count, noun)} {reason}"
        for name, (noun, reason) in _LEFT_OUT_TEXTS.items()
        if (count := scores.left_out.get(name))
    ]
    return f"Left out: {', '.join(parts)}." if parts else ""


def build_metric_table(result: PixelResult) -> Table:
    return _build_score_table(result, result.model, [MODEL, *result.baselines, DIFFERENCE])


def build_metric_slice_table(sliced_result: SlicedResult, metric: str) -> Table:
    predictors = [MODEL, *sliced_result.baselines, DIFFERENCE]
    return _build_slice_table(
        sliced_result.slices,
        COUNT_TITLES,
        map(_format_predictor, predictors),
        lambda result: [_format_cell(result, predictor, metric) for predictor in predictors],
    )


def summarize_scores(scores: Scores) -> list[str]:
    """Return the lines that the command line prints."""
    lines = [*format_caveats(scores), format_exclusions(scores)]
    lines = [line for line in lines if line]
    for label_source, result in scores.results_by_label_source.items():
        lines += [
            *[""] * bool(lines),
            describe_scores(scores, label_source),
            *align_columns(build_metric_table(result)),
        ]
    first_source = LABEL_SOURCE_TEXTS[next(iter(scores.results_by_label_source))]
    heading = f"Slices against {first_source}, as model / {' / '.join(scores.baselines)}:"
    return [*lines, "", heading, *align_columns(_build_slice_overview(scores)), "", LEGEND]


def format_comparison(runs: Mapping[str, Scores]) -> list[str]:
    """Return the lines that compare runs on the same questions, with the first run's baselines."""
    first = next(iter(runs.values()))
    lines = list(dict.fromkeys(caveat for scores in runs.values() for caveat in format_caveats(scores)))
    for label_source, result in first.results_by_label_source.items():
        metrics = {
            name: scores.results_by_label_source[label_source].model for name, scores in runs.items()
        } | result.baselines
        keys = [key for key in _COMPARED_METRICS if any(key in values for values in metrics.values())]
        rows = [[name, *(format_number(values.get(key)) for key in keys)] for name, values in metrics.items()]
        lines += ["", describe_scores(structs.replace(first, name="Each run"), label_source)]
        lines += align_columns([["Run", *(METRIC_TEXTS[key] for key in keys)], *rows])
    return lines


def _build_slice_overview(sliced_result: SlicedResult) -> Table:
    """Return each task's primary metric by slice, with cells of the form "model / baseline / baseline"."""
    keys = [key for key in _PRIMARY_METRICS if key in sliced_result.model]

    def format_cells(result: PixelResult) -> list[str]:
        predictors = (result.model, *result.baselines.values())
        return [" / ".join(format_number(metrics[key]) for metrics in predictors) for key in keys]

    titles = [METRIC_TEXTS[key] for key in keys]
    return _build_slice_table(sliced_result.slices, COUNT_TITLES, titles, format_cells)


def describe_scene_scores(scores: SceneScores) -> list[str]:
    """Return the sentences that introduce a scene model's tables."""
    exclusions = [
        f"{count:,} {reason.replace('_', ' ')}" for reason, count in scores.left_out.items() if count
    ]
    heading = (
        f"{scores.name}: {format_count(scores.windows, 'window')} ({scores.movers:,} with a mover) in "
        f"{format_count(scores.scenes, 'scene')}. Radial velocity is relative to the radar."
    )
    absent = [field for field in FIELDS if field not in scores.fields]
    notes = {
        f"No answer in {format_count(scores.unanswered, 'window')}, scored as wrong.": scores.unanswered,
        f"Not scored, column missing: {', '.join(absent)}.": absent,
        f"Left out: {', '.join(exclusions)}.": exclusions,
    }
    return [heading, *(note for note, applies in notes.items() if applies)]


def build_scene_sections(scores: SceneScores) -> list[Section]:
    """Return the tables of the direct path, the proposals, the language path, the slices and the classes."""
    table = _build_score_table(scores, scores.baselines[STATIC], [MODEL, RULES, STATIC, CHANCE, MINUS_RULES])
    if RULES in scores.baselines:
        sections = [Section("Direct path", table, [_RULES_LEGEND, *_describe_absent_classes(scores)])]
    else:
        sections = [
            Section("Answers", table, [_SCENE_LEGEND, _NO_RULES_NOTE, *_describe_absent_classes(scores)])
        ]
    if LATTICE in scores.baselines:
        table = _build_score_table(scores, RECALL_RADII_M, [MODEL, LATTICE, RANDOM])
        note = "lattice and random: 64 centres that are placed without any radar."
        sections.append(Section(f"Proposals, on {format_count(scores.targets, 'target')}", table, [note]))
    if language := scores.language:
        table = _build_score_table(language, language.model, [MODEL, DIRECT, RULES, CHANCE, MINUS_RULES])
        table[0] = [title.replace(MODEL, LANGUAGE) for title in table[0]]
        heading = f"Language path, on the {format_count(language.windows, 'window')} that it answered"
        sections.append(Section(heading, table, _describe_absent_classes(language)))
    supports = [
        [field.replace("_", " "), ", ".join(f"{name}: {count:,}" for name, count in counts.items())]
        for field, counts in scores.supports.items()
    ]
    classes = Section("True classes", [["Task", "Windows of each class"], *supports])
    return [*sections, _build_scene_slice_section(scores), classes]


def _describe_absent_classes(result: SceneResult) -> list[str]:
    absent = [
        f"{field.replace('_', ' ')} {name}"
        for field in CORE_FIELDS
        for name, count in result.supports[field].items()
        if not count
    ]
    chance = format_number(result.baselines[CHANCE][CORE], digits=4)
    note = (
        f"No window has {', '.join(absent)}. Only classes that occur are scored, "
        f"so core chance is {chance} here, not {_ALL_CLASSES_CHANCE:.4f}."
    )
    return [note] if absent else []


def _build_scene_slice_section(scores: SceneScores) -> Section:
    """Return the core balanced accuracy by slice, or the first field's metric if a core field is missing."""
    metric = CORE
    has_rules = RULES in scores.baselines
    if scores.fields and not set(CORE_FIELDS) <= set(scores.fields):
        metric = SCENE_TASKS[scores.fields[0]].metric_key
    predictors = (MODEL, RULES, MINUS_RULES, CHANCE) if has_rules else (MODEL, STATIC, CHANCE)
    recalls = list(RECALL_RADII_M)[:1] if LATTICE in scores.baselines else []

    def format_cells(result: SceneResult) -> list[str]:
        cells = [_format_cell(result, predictor, metric) for predictor in predictors]
        return cells + [format_number(result.model[key]) for key in recalls]

    titles = [*map(_format_predictor, predictors), *(METRIC_TEXTS[key] for key in recalls)]
    table = _build_slice_table(scores.slices, ("Scenes", "Windows"), titles, format_cells)
    title = METRIC_TEXTS[metric] if metric in (CORE, RADIAL_MAE) else metric.replace("_", " ").capitalize()
    return Section(f"{title} by slice{', direct path' * has_rules}", table)
