"""Formatting of the failure explorer's scores for the GUI and the HTML report."""

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.metrics import MetricEstimate
from dopplerlens.core.evaluation.predictions import BASELINE_TEXTS
from dopplerlens.core.evaluation.scores import MODEL
from dopplerlens.core.evaluation.text import SCENE_BASELINE_TEXTS
from dopplerlens.core.failures.records import Slice, format_value
from dopplerlens.core.failures.results import OTHER, Results
from dopplerlens.core.failures.slice_scores import MIN_SCENE_COUNT, SliceScore
from dopplerlens.core.questions.records import TARGET_TEXTS
from dopplerlens.core.utils.formatting import (
    format_count,
    format_interval,
    format_number,
    format_with_interval,
)

_BASELINES = {"pixel": BASELINE_TEXTS, "scene": SCENE_BASELINE_TEXTS}
_DIGITS = 2
COMPARISON_SYMBOLS = {1: "✓", 0: "", -1: "✕"}
LEGEND = (
    "Brackets are 95% intervals from resampling scenes. ✓ and ✕ mark a score that is better or worse than "
    f"the one beneath it, by a paired interval over {MIN_SCENE_COUNT} scenes or more."
)


def format_score_value(value: float | None, *, signed: bool = False) -> str:
    return format_number(value, signed=signed, digits=_DIGITS)


def format_score_interval(estimate: MetricEstimate, *, signed: bool = False) -> str:
    return format_interval(estimate.interval, signed=signed, digits=_DIGITS)


def format_estimate(estimate: MetricEstimate, *, signed: bool = False) -> str:
    return format_with_interval(*estimate, signed=signed, digits=_DIGITS)


def get_primary_reference(score: SliceScore) -> str:
    """Return the predictor that a score is compared with: the other run, or else the best baseline."""
    return OTHER if OTHER in score.rivals else score.best_baseline


def list_displayed_references(score: SliceScore) -> list[str]:
    """Return the reference predictors that are always displayed with the score."""
    return list(dict.fromkeys([get_primary_reference(score), score.best_baseline]))


def get_reference_name(results: Results, reference: str) -> str:
    """Return a baseline's name, or the compared run's name for `OTHER`."""
    if reference != OTHER or not results.other_metadata:
        return reference
    return (
        results.other_metadata.name
        if results.other_metadata.name != results.metadata.name
        else "the other run"
    )


def describe_slice(results: Results, data_slice: Slice) -> str:
    conditions_text = " at ".join(filter(None, (data_slice.weather, data_slice.time_of_day))) or "all scenes"
    parts = [
        f"{results.get_task(data_slice.task).title} in {conditions_text}",
        data_slice.range,
        data_slice.speed,
        data_slice.change,
    ]
    if data_slice.truth and data_slice.predicted:
        parts.append(f"{format_value(data_slice.truth)} predicted as {format_value(data_slice.predicted)}")
    if data_slice.near_mps:
        parts.append(
            f"{format_value(data_slice.near_mps[0])} predicted as {format_value(data_slice.near_mps[1])} m/s"
        )
    return ", ".join(
        filter(None, [*parts, "one bin of uncertainty" * (data_slice.uncertainty_bin is not None)])
    )


def format_model_score(score: SliceScore) -> str:
    """Return the metric's name and estimate, and its value before corrections if they changed it."""
    estimate_text = format_estimate(score.model)
    text = (
        f"balanced accuracy {estimate_text}"
        if score.task.classes
        else f"error {estimate_text} {score.task.unit}"
    )
    if score.uncorrected_value is None:
        return text
    uncorrected_text = format_score_value(score.uncorrected_value)
    text += f", and {uncorrected_text} before corrections"
    if score.model.value is not None and uncorrected_text == format_score_value(score.model.value):
        text += f", a change of {score.model.value - score.uncorrected_value:+.4f}".replace("-", "−")
    return text


def summarize_score(results: Results, score: SliceScore) -> str:
    """Return one sentence with the scores of the model, the other run and the best baseline."""
    references = (
        f"{get_reference_name(results, name)} {format_score_value(score.rivals[name].value)}"
        for name in list_displayed_references(score)
    )
    return (
        f"{describe_slice(results, score.data_slice)}: {'; '.join([format_model_score(score), *references])}."
    )


def format_score_lines(results: Results, score: SliceScore) -> list[str]:
    """Return all details of a score as lines, the most important first."""
    model_text = format_model_score(score).capitalize()
    references = [
        f"{get_reference_name(results, name)} {format_estimate(estimate)}, "
        f"difference {format_estimate(score.differences[name], signed=True)}"
        for name, estimate in score.rivals.items()
    ]
    wrong_text = f"{score.wrong_count:,} of {format_count(score.question_count, 'question')} wrong"
    unanswered_text = f"{score.unanswered_counts[MODEL]:,} unanswered"
    if OTHER in score.unanswered_counts:
        unanswered_text += f", and {score.unanswered_counts[OTHER]:,} by {get_reference_name(results, OTHER)}"
    return [
        model_text,
        *references,
        f"{wrong_text}, in {format_count(score.scene_count, 'scene')}",
        unanswered_text,
    ]


def describe_baselines(results: Results) -> str:
    baseline_names = {name for task in results.tasks for name in results.fields[task.field].references}
    return " ".join(
        f"{name}: {meaning}." for name, meaning in _BASELINES[results.kind].items() if name in baseline_names
    )


def format_scene_name(scene: Scene) -> str:
    """Return the scene's name, prefixed if it is numeric (as in K-Radar) and so resembles a count."""
    return f"{'Scene ' * scene.name.isdigit()}{scene.name}"


def describe_velocity_convention(results: Results) -> str:
    return f"Velocities are radial, {TARGET_TEXTS[results.metadata.target]}, and positive when receding."


def describe_corrections(results: Results) -> str:
    """Return a description of the labels that review has changed since the run, or "" if none."""
    sentences = []
    if results.corrected_count:
        sentences.append(
            f"{format_count(results.corrected_count, 'label')} corrected since this run. Corrections made "
            "only where a model fails favour that model."
        )
    if results.disputed_count:
        sentences.append(
            f"{format_count(results.disputed_count, 'label')} since rejected or disputed, and still counted."
        )
    return " ".join(sentences)
