"""The overview's charts of one slice. Clicking a bar or a point opens its cases."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec import structs
from PySide6.QtCore import QPointF, Qt
from PySide6.QtWidgets import QSizePolicy, QWidget

from dopplerlens.app.gui.panels.plots import Plot, Series, compute_axis_limits
from dopplerlens.app.gui.widgets import create_column, create_label, format_tooltip
from dopplerlens.app.rendering import colours
from dopplerlens.core.failures import text
from dopplerlens.core.failures.exploring import SliceAnalysis
from dopplerlens.core.failures.records import Slice
from dopplerlens.core.utils.arrays import Floats

_PICK_RADIUS_PX = 14
_POINT_COLOUR = f"#99{colours.ACCENT[1:]}"


class Chart(QWidget):
    """The base of a titled plot that reports the slice under a click."""

    def __init__(self, on_slice_selected: Callable[[Slice], object]) -> None:
        super().__init__()
        self.title = create_label(wrap=False)
        self.chart_legend_label = create_label(role="muted", wrap=False)
        self.chart_legend_label.setStyleSheet("font-size: 11px")
        self.plot = Plot()
        self.plot.setCursor(Qt.CursorShape.PointingHandCursor)
        for label in (self.title, self.chart_legend_label):
            label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        layout = create_column(self.title, self.chart_legend_label, self.plot)
        layout.setSpacing(0)
        self.setLayout(layout)
        self._on_slice_selected = on_slice_selected
        self.plot.clicked.connect(self._on_plot_clicked)

    def find_slice_at(self, position: QPointF) -> Slice | None:
        """Return the slice to open for a click at `position`, in the plot's pixels, or None."""
        raise NotImplementedError

    def show_analysis(self, analysis: SliceAnalysis) -> None:
        raise NotImplementedError

    def _on_plot_clicked(self, position: QPointF) -> None:
        if clicked_slice := self.find_slice_at(position):
            self._on_slice_selected(clicked_slice)


class _BarChart(Chart):
    """A bar chart with confidence intervals and a horizontal reference mark on each bar."""

    def __init__(self, on_slice_selected: Callable[[Slice], object]) -> None:
        super().__init__(on_slice_selected)
        self._slices: Sequence[Slice | None] = ()

    def find_slice_at(self, position: QPointF) -> Slice | None:
        if not self._slices:
            return None
        centres_px = self.plot.map_to_pixels(np.outer(range(len(self._slices)), [1, 0]))[:, 0]
        return self._slices[int(np.abs(centres_px - position.x()).argmin())]

    def _set_count_labels(self, question_counts: Sequence[int]) -> None:
        """Label each bar with its question count, since the tallest bar may have very few samples."""
        self.plot.top_tick_labels = [
            f"{count / 1000:.0f}k" if count > 9999 else str(count or "") for count in question_counts
        ]

    def _draw_bars(
        self,
        names: Sequence[str],
        rows: Sequence[Sequence[float | None]],
        slices: Sequence[Slice | None],
        selected_index: int | None,
        y_max: float | None,
    ) -> None:
        """Draw one bar per row of (height, reference, interval lower bound, interval upper bound)."""
        heights, references, lower_bounds, upper_bounds = np.array(rows, float).reshape(-1, 4).T
        indices = np.arange(len(names))
        self._slices = slices
        is_selected = np.full(len(indices), True) if selected_index is None else indices == selected_index
        series = [
            Series("bars", indices[is_selected], heights[is_selected], colours.BAR, name="model"),
            Series("bars", indices[~is_selected], heights[~is_selected], colours.LINE, name="model"),
            Series(
                "pairs",
                indices.repeat(2),
                np.column_stack([lower_bounds, upper_bounds]).ravel(),
                colours.TEXT,
            ),
            Series(
                "pairs", np.add.outer(indices, [-0.4, 0.4]).ravel(), references.repeat(2), colours.WARNING, 2
            ),
        ]
        y_max = y_max or np.nanmax([*heights, *references, *upper_bounds, 0.1])
        self.plot.x_tick_labels = names
        self.plot.show_series(series, (-0.6, max(len(names), 1) - 0.4), (0, y_max * 1.06))


class BandChart(_BarChart):
    """The task's metric in each range band or speed band."""

    def __init__(self, kind: str, on_slice_selected: Callable[[Slice], object]) -> None:
        super().__init__(on_slice_selected)
        self._kind = kind

    def show_analysis(self, analysis: SliceAnalysis) -> None:
        bands = analysis.detail.bands[self._kind]
        overall_score = analysis.detail.score
        kind = self._kind
        selected_band = getattr(analysis.data_slice, kind)
        baseline = text.get_primary_reference(overall_score)
        self.title.setText(f"By {kind} in {'m' if kind == 'range' else 'm/s'}, with counts")
        self.chart_legend_label.setText(
            f"{overall_score.task.metric.capitalize()}; — "
            f"{text.get_reference_name(analysis.results, baseline)}"
        )
        rows = [
            (score.model.value, score.rivals[baseline].value, *(score.model.interval or (None, None)))
            for score in bands.values()
        ]
        # Clicking the selected bar again removes the band filter.
        slices = [
            structs.replace(score.data_slice, **{kind: None})
            if name == selected_band
            else score.data_slice
            if score.question_count
            else None
            for name, score in bands.items()
        ]
        names = [f"{name.split()[1]}+" if name.startswith("over") else name.split()[0] for name in bands]
        self._set_count_labels([score.question_count for score in bands.values()])
        self._draw_bars(
            names,
            rows,
            slices,
            list(bands).index(selected_band) if selected_band else None,
            float(bool(overall_score.task.classes)),
        )
        lines = (
            (
                f"{name}: {text.format_estimate(score.model)}; {score.wrong_count:,} of "
                f"{score.question_count:,} wrong"
            )
            for name, score in bands.items()
        )
        self.title.setToolTip(format_tooltip("\n".join(lines)))


class CalibrationChart(_BarChart):
    """The observed frequency or coverage against the predicted one, per uncertainty bin."""

    def show_analysis(self, analysis: SliceAnalysis) -> None:
        bins = analysis.detail.calibration
        is_classification = bool(analysis.detail.score.task.classes)
        self.title.setText(
            "Calibration"
            + (", by predicted probability" if is_classification else ", by interval width (m/s)")
        )
        legend = "Fraction moving; — predicted" if is_classification else "Coverage; — nominal 90%"
        self.chart_legend_label.setText(legend)
        bin_indices = [entry.bin_index for entry in bins]
        scored_slice = analysis.data_slice.scoring_slice
        slices = [
            structs.replace(
                scored_slice,
                uncertainty_bin=None if bin_index == analysis.data_slice.uncertainty_bin else bin_index,
            )
            for bin_index in bin_indices
        ]
        selected_index = (
            bin_indices.index(analysis.data_slice.uncertainty_bin)
            if analysis.data_slice.uncertainty_bin in bin_indices
            else None
        )
        self._set_count_labels([entry.question_count for entry in bins])
        self._draw_bars(
            [entry.name.replace("0.", ".") for entry in bins],
            [(entry.observed, entry.expected, None, None) for entry in bins],
            slices,
            selected_index,
            1,
        )
        lines = (
            f"{entry.name}: {entry.observed:.0%} against {entry.expected:.0%}, of {entry.question_count:,}"
            for entry in bins
        )
        self.title.setToolTip(format_tooltip("\n".join(lines)))


class ScatterChart(Chart):
    """Predicted against labelled velocity, in m/s."""

    def __init__(self, on_slice_selected: Callable[[Slice], object]) -> None:
        super().__init__(on_slice_selected)
        self.title.setText("Predicted vs label")
        self._slice = Slice("")
        self._points_mps: Floats = np.empty((2, 0))

    def show_analysis(self, analysis: SliceAnalysis) -> None:
        self._slice = analysis.data_slice.scoring_slice
        self._points_mps = (points_mps := analysis.detail.points_mps)
        count = points_mps.shape[1]
        question_count = analysis.detail.score.question_count
        self.chart_legend_label.setText(
            "x: label, y: predicted, m/s"
            + f"; {count:,} of {question_count:,} drawn" * (count < question_count)
        )
        limits = compute_axis_limits([points_mps.min(initial=-1), points_mps.max(initial=1)])
        series = [
            Series("line", limits, limits, colours.UNKNOWN),
            Series("dots", points_mps[0], points_mps[1], _POINT_COLOUR, 4, name="predicted"),
        ]
        if near_mps := analysis.data_slice.near_mps:
            series.append(Series("rings", near_mps[:1], near_mps[1:], colours.TEXT, 2))
        self.plot.show_series(series, limits, limits)

    def find_slice_at(self, position: QPointF) -> Slice | None:
        distances_px = np.hypot(
            *(self.plot.map_to_pixels(self._points_mps.T) - (position.x(), position.y())).T
        )
        if distances_px.min(initial=np.inf) > _PICK_RADIUS_PX:
            return self._slice
        true_mps, predicted_mps = self._points_mps[:, distances_px.argmin()].tolist()
        return structs.replace(self._slice, near_mps=(round(true_mps, 2), round(predicted_mps, 2)))
