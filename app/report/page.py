"""Render a report template to one HTML file, and draw its plots with matplotlib."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from importlib.resources import files
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, FunctionLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dopplerlens.core.evaluation.metrics import MetricEstimate
from dopplerlens.core.evaluation.predictions import STATIC
from dopplerlens.core.evaluation.slices import get_conditions
from dopplerlens.core.evaluation.tasks import METRIC_TEXTS
from dopplerlens.core.exports.manifest import build_provenance
from dopplerlens.core.failures import text
from dopplerlens.core.failures.causes.annotations import CAUSES
from dopplerlens.core.failures.exploring import COVERAGE, SliceDetail
from dopplerlens.core.failures.records import NO_ANSWER, format_value
from dopplerlens.core.failures.results import OTHER, Results
from dopplerlens.core.failures.slice_scores import SliceScore
from dopplerlens.core.failures.text import format_estimate, get_reference_name
from dopplerlens.core.project import Project
from dopplerlens.core.stress.report import StressReport, Weather
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write
from dopplerlens.core.utils.formatting import format_count

_SERIES_OFFSET = 0.07  # in ticks, between series at one tick, so that their error bars do not overlap
# The colour, marker, line style and legend symbol of the model, the comparison run and a baseline.
_SERIES_STYLES = {
    "model": ("#0068a8", "o", "-", "●"),
    "other": ("#c25400", "s", "-", "■"),
    "baseline": ("#6b7484", "D", "--", "◆"),
}
_TEXT_COLOUR = "#5b6577"
_GRID_COLOUR = "#d9dee7"
_FIGURE_SIZE_INCHES = (3.75, 2.7)
_AXES_BOUNDS = (0.15, 0.22, 0.83, 0.75)  # left, bottom, width and height, as fractions of the figure
# Maps a key of `_SERIES_STYLES` to the series name and one estimate per x tick.
SeriesByStyle = Mapping[str, tuple[str, Sequence[MetricEstimate]]]


def check_html_path(project: Project, output_path: Path | str) -> Path:
    output_path = project.checked_output(output_path)
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise UserError(
            f"A report is one HTML file, and {output_path.name} has another extension. End it in .html."
        )
    if output_path.is_dir():
        raise UserError(f"{output_path} is a directory. Choose another name.")
    return output_path


def save_page(project: Project, template: str, context: dict[str, Any], output_path: Path) -> None:
    """Render `template` to `output_path`. Every value is escaped; the templates mark none as safe."""
    directory = files("dopplerlens.resources").joinpath("report")
    environment = Environment(
        loader=FunctionLoader(lambda name: directory.joinpath(name).read_text("utf-8")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "provenance": build_provenance(project.dataset, "html"),
        "text": text,
        "format_count": format_count,
        "format_value": format_value,
        "get_conditions": get_conditions,
        "CAUSES": CAUSES,
        "NO_ANSWER": NO_ANSWER,
        "OTHER": OTHER,
    }
    with atomic_write(output_path) as temporary_path:
        temporary_path.write_text(
            environment.get_template(template).render(context), "utf-8", errors="replace"
        )


class Plot(NamedTuple):
    """A plot for a template. Run names are in `legend` and not in the image, so they are escaped as text."""

    title: str
    image_uri: str  # an SVG data URI
    description: str  # the plotted values, as the image's alternative text
    legend: Sequence[tuple[str, str, str]] = ()  # each series' CSS class, symbol and name
    note: str = ""


def build_task_plots(results: Results, detail: SliceDetail) -> list[Plot]:
    """Return the plots of `detail` that have data: metric by range or speed bin, scatter and calibration."""
    plots = [_build_band_plot(results, kind, scores, detail.score) for kind, scores in detail.bands.items()]
    return [plot for plot in (*plots, _build_scatter_plot(detail), _build_calibration_plot(detail)) if plot]


def build_stress_plot(report: StressReport, label_source: str, weather: Weather, metric: str) -> Plot | None:
    """Plot `metric` at each visibility level of `weather`, for the model and the static baseline."""
    curves = report.curves_by_label_source[label_source]
    levels = report.list_levels(weather)
    level_metrics = [curves.levels[level.key] for level in levels]
    estimates = [
        MetricEstimate(metrics.model.get(metric), metrics.intervals.get(metric)) for metrics in level_metrics
    ]
    baseline_estimates = [MetricEstimate(curves.baselines[STATIC].get(metric))] * len(levels)
    return _build_line_plot(
        f"Simulated {weather}",
        "Visibility in m",
        METRIC_TEXTS[metric],
        [(str(level.visibility_m or "uncorrupted"), "") for level in levels],
        {"model": (report.name, estimates), "baseline": (STATIC, baseline_estimates)},
        is_fraction="accuracy" in metric,
    )


def _build_band_plot(
    results: Results, kind: str, bands: Mapping[str, SliceScore], overall: SliceScore
) -> Plot | None:
    """Plot the metric per bin of `kind` (range or speed). The keys of `bands` end in the unit."""
    scores = bands.values()
    lines = {"model": (results.metadata.name, [score.model for score in scores])}
    for style, reference in (("other", OTHER), ("baseline", overall.best_baseline)):
        if reference in overall.rivals:
            lines[style] = (
                get_reference_name(results, reference),
                [score.rivals[reference] for score in scores],
            )
    return _build_line_plot(
        f"By {kind}",
        f"{kind.capitalize()} in {next(iter(bands)).split()[-1]}, and questions",
        overall.task.metric.capitalize(),
        [(name.rpartition(" ")[0], f"{score.question_count:,}") for name, score in bands.items()],
        lines,
        is_fraction=bool(overall.task.classes),
    )


def _build_calibration_plot(detail: SliceDetail) -> Plot | None:
    bins = detail.calibration
    has_classes = bool(detail.score.task.classes)
    return _build_line_plot(
        "Calibration",
        f"{'Predicted probability' if has_classes else 'Interval width in m/s'}, and questions",
        "Fraction moving" if has_classes else f"Fraction inside the {COVERAGE:.0%} interval",
        [(calibration_bin.name, f"{calibration_bin.question_count:,}") for calibration_bin in bins],
        {
            "model": ("observed", [MetricEstimate(calibration_bin.observed) for calibration_bin in bins]),
            "baseline": ("predicted", [MetricEstimate(calibration_bin.expected) for calibration_bin in bins]),
        },
        is_fraction=True,
    )


def _build_scatter_plot(detail: SliceDetail) -> Plot | None:
    if not (points_mps := detail.points_mps).size:
        return None
    axes = _create_axes("Label, m/s", "Predicted, m/s")
    limits_mps = [points_mps.min(), points_mps.max()]
    axes.plot(limits_mps, limits_mps, "--", color=_TEXT_COLOUR, linewidth=0.8)
    unique_points_mps = np.unique(points_mps.round(2), axis=1)  # each marker adds to the file's size
    axes.plot(*unique_points_mps, ".", color=_SERIES_STYLES["model"][0], alpha=0.6, markeredgewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    note = (
        f"{points_mps.shape[1]:,} of {format_count(detail.score.question_count, 'question')}, with the worst"
    )
    note *= points_mps.shape[1] < detail.score.question_count  # empty unless the points are subsampled
    return Plot("Predicted vs label", _encode_svg_uri(axes), "Predicted against labelled velocity", (), note)


def _build_line_plot(
    title: str,
    x_label: str,
    y_label: str,
    tick_labels: Sequence[tuple[str, str]],
    lines: SeriesByStyle,
    *,
    is_fraction: bool,
) -> Plot | None:
    """Return None if no estimate has a value. `tick_labels` holds the text and sublabel of each x tick."""
    descriptions = [
        f"{name}, {tick_text}: {format_estimate(estimate)}"
        for name, estimates in lines.values()
        for (tick_text, _), estimate in zip(tick_labels, estimates, strict=True)
        if estimate.value is not None
    ]
    if not descriptions:
        return None
    axes = _create_axes(x_label, y_label)
    for series_index, (style, (_, estimates)) in enumerate(lines.items()):
        colour, marker, line_style, _ = _SERIES_STYLES[style]
        x = np.arange(len(estimates)) + _SERIES_OFFSET * (series_index - (len(lines) - 1) / 2)
        intervals = np.array([estimate.interval or (np.nan, np.nan) for estimate in estimates])
        values = np.array([estimate.value for estimate in estimates], float)
        axes.vlines(x, intervals[:, 0], intervals[:, 1], colors=colour, alpha=0.55, linewidth=1)
        axes.plot(x, values, marker + line_style, color=colour, markersize=4, linewidth=1.3, clip_on=False)
    axes.set_xticks(range(len(tick_labels)), ["\n".join(label) for label in tick_labels])
    axes.set_xlim(-0.5, len(tick_labels) - 0.5)
    axes.set_ylim(0, 1 if is_fraction else max(axes.get_ylim()[1], 0.1))
    legend = [(style, _SERIES_STYLES[style][3], name) for style, (name, _) in lines.items()]
    return Plot(title, _encode_svg_uri(axes), "\n".join(descriptions), legend)


def _create_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(_FIGURE_SIZE_INCHES).add_axes(_AXES_BOUNDS, frame_on=False, axisbelow=True)
    axes.set_xlabel(x_label, color=_TEXT_COLOUR, fontsize=9)
    axes.set_ylabel(y_label, color=_TEXT_COLOUR, fontsize=9)
    axes.tick_params(length=0, labelsize=8.5, labelcolor=_TEXT_COLOUR)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color=_GRID_COLOUR)
    return axes


def _encode_svg_uri(axes: Axes) -> str:
    figure = axes.get_figure(root=True)
    assert figure
    with rc_context({"svg.fonttype": "none"}):  # text instead of glyph outlines, which are larger and slower
        figure.savefig(buffer := BytesIO(), format="svg")
    return f"data:image/svg+xml;base64,{b64encode(buffer.getvalue()).decode()}"
