"""The window's plot widgets. Their pyqtgraph canvas is imported on a thread when a plot is first painted."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PySide6.QtCore import QPointF, QTimer, Signal
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QHBoxLayout, QLabel, QSizePolicy, QWidget

from dopplerlens.app.gui.widgets import create_column, create_label, set_text_colour
from dopplerlens.app.rendering import colours
from dopplerlens.core.utils.arrays import Bools, Floats

if TYPE_CHECKING:
    from dopplerlens.app.gui.panels.plot_canvas import PlotCanvas

Y_AXIS_WIDTH_PX = 34  # the margin left of the data area
AxisLimits = tuple[float, float]
_CANVAS_MODULE = "dopplerlens.app.gui.panels.plot_canvas"
_IMPORT_EXECUTOR = ThreadPoolExecutor(1, "import")
_BUILD_INTERVAL_MS = 15  # between two canvases, so that a page of plots does not stall the GUI thread
_MIN_SPEED_SPAN_MPS = 2.0  # so that the noise of a parked car does not fill the plot
_BAND_STANDARD_DEVIATIONS = 2


class Series(NamedTuple):
    """One data series. Non-finite points are skipped, and leave a gap in a line.

    "pairs" joins every two points. "band" fills between the two columns of an (N, 2) `y`.
    """

    style: Literal["line", "pairs", "dots", "squares", "rings", "crosses", "triangles", "bars", "band"]
    x: ArrayLike
    y: ArrayLike
    colour: str
    size_px: float = 1
    dashed: bool = False
    name: str = ""  # shown with the nearest point's values on hover; a series without one has no hover


class Legend(QWidget):
    """A row of coloured plain-text entries."""

    def __init__(self) -> None:
        super().__init__()
        self.labels: list[QLabel] = []
        self._layout = QHBoxLayout(self)
        self._layout.setContentsMargins(0, 0, 0, 0)
        self._layout.setSpacing(9)
        self._layout.addStretch()
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def show_entries(self, entries: Sequence[tuple[str, str]]) -> None:
        """Show `entries`, each a text and its colour."""
        while len(self.labels) < len(entries):
            self.labels.append(create_label(role="legend", wrap=False))
            self._layout.insertWidget(len(self.labels) - 1, self.labels[-1])
        for index, label in enumerate(self.labels):
            text, colour = entries[index] if index < len(entries) else ("", colours.TEXT)
            label.setText(text)
            set_text_colour(label, colour)


class Plot(QWidget):
    """A plot with zoom, pan and hover values. Its context menu makes the axes in `log_axes` logarithmic."""

    clicked = Signal(QPointF)  # in widget coordinates
    _next_build_s = 0.0  # shared by all plots: the earliest time at which a canvas may be built

    def __init__(self, x_unit: str = "", y_unit: str = "", log_axes: Literal["", "y", "xy"] = "") -> None:
        super().__init__()
        self.units = x_unit, y_unit
        self.log_axes = log_axes
        self.series: Sequence[Series] = ()
        self.x_tick_labels: Sequence[str] = ()  # replace the numeric labels at x = 0, 1, 2…
        self.top_tick_labels: Sequence[str] = ()  # drawn above the plot at x = 0, 1, 2…
        self.limits: tuple[AxisLimits | None, AxisLimits | None] = (None, None)
        self.canvas: PlotCanvas | None = None
        self._import_future: Future[ModuleType] | None = None
        self._build_timer = QTimer(self, interval=_BUILD_INTERVAL_MS)
        self._build_timer.timeout.connect(self._try_build_canvas)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)

    def show_series(
        self,
        series: Sequence[Series],
        x: AxisLimits | None = None,
        y: AxisLimits | None = None,
        *,
        keep_zoom: bool = False,
    ) -> None:
        """Plot `series` within the axis limits `x` and `y`. An axis without limits fits the data."""
        self.series = series
        self.limits = x, y
        if self.canvas:
            self.canvas.draw_series(keep_zoom=keep_zoom)
        else:
            self.update()

    def map_to_pixels(self, points: ArrayLike) -> Floats:
        """Map (..., 2) points from data coordinates to widget pixels. `canvas` must exist."""
        assert self.canvas
        return self.canvas.map_to_pixels(points)

    def paintEvent(self, event: QPaintEvent) -> None:
        if self.canvas is None:
            with QPainter(self) as painter:
                painter.fillRect(self.rect(), QColor(colours.BACKDROP))
            if self.series and self._import_future is None:
                self._import_future = _IMPORT_EXECUTOR.submit(import_module, _CANVAS_MODULE)
                self._build_timer.start()

    def create_canvas(self, module: ModuleType) -> PlotCanvas:
        """Return the canvas, given the imported `plot_canvas` module."""
        canvas: PlotCanvas = module.PlotCanvas(self)
        return canvas

    def _try_build_canvas(self) -> None:
        if self._import_future and self._import_future.done() and time.monotonic() > Plot._next_build_s:
            self._build_timer.stop()
            self.canvas = self.create_canvas(self._import_future.result())
            self.setLayout(create_column(self.canvas))
            self.canvas.draw_series()
            self.canvas.show()
            Plot._next_build_s = time.monotonic() + _BUILD_INTERVAL_MS / 1000


def compute_axis_limits(values: ArrayLike, min_span: float = 0) -> AxisLimits:
    """Return axis limits that contain the finite `values` with a margin, and span at least `min_span`."""
    finite = np.asarray(values, float)
    finite = finite[np.isfinite(finite)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    margin = max((high - low) / 20, (min_span - (high - low)) / 2) or abs(high) / 10 or 1
    return low - margin, high + margin


class SpeedSeries(NamedTuple):
    """One source's velocity against time. NaN is unknown."""

    source: str  # a key of `colours.SOURCE_COLOURS`
    time_s: Floats
    values_mps: Floats
    std_mps: Floats | None = None  # drawn as a band of two standard deviations to each side
    is_radial: bool = False  # a radial velocity is dashed, and a speed is solid
    is_sampled: bool = False  # individual measurements are dots, and may share a time
    is_outlier: Bools | None = None


class SpeedPlot(Plot):
    """Speeds and radial velocities against time, by source, with a time cursor and a selectable time range.

    Clicking or dragging emits `time_clicked`, and Shift-dragging selects a range if `is_range_selectable`.
    `legend` is not in the plot's own layout, so that its owner can put it in a header row.
    """

    time_clicked = Signal(float)
    range_changed = Signal()  # `selected_range_s`, by the user

    def __init__(self, *, is_range_selectable: bool = False) -> None:
        super().__init__(" s", " m/s")
        self.is_range_selectable = is_range_selectable
        self.legend = Legend()
        self.cursor_time_s: float | None = None
        self.selected_range_s: AxisLimits | None = None

    def show_speeds(
        self,
        speeds: Sequence[SpeedSeries],
        time_limits_s: AxisLimits | None = None,
        markers: Sequence[Series] = (),
        *,
        keep_zoom: bool = False,
    ) -> None:
        """Plot `speeds`, then `markers`, which get no legend entry."""
        bands, curves, outliers = [], [], []
        for speed in speeds:
            colour = colours.SOURCE_COLOURS[speed.source]
            name = f"{speed.source} {'radial' if speed.is_radial else 'speed'}"
            if speed.std_mps is not None:
                offsets_mps = np.outer(speed.std_mps * _BAND_STANDARD_DEVIATIONS, [-1, 1])
                bands.append(Series("band", speed.time_s, speed.values_mps[:, None] + offsets_mps, colour))
            if speed.is_sampled:
                curves.append(Series("dots", speed.time_s, speed.values_mps, colour, 4, name=name))
            else:
                curves.append(
                    Series("line", speed.time_s, speed.values_mps, colour, 1.5, speed.is_radial, name)
                )
            if speed.is_outlier is not None and speed.is_outlier.any():
                points = speed.time_s[speed.is_outlier], speed.values_mps[speed.is_outlier]
                outliers.append(Series("crosses", *points, colours.ERROR, 9))
        # The limits ignore the bands, since a new track's uncertainty would flatten every curve.
        values_mps = np.concatenate([[0], *(speed.values_mps for speed in speeds)])
        self.show_series(
            [*bands, *curves, *outliers, *markers],
            time_limits_s,
            compute_axis_limits(values_mps, _MIN_SPEED_SPAN_MPS),
            keep_zoom=keep_zoom,
        )
        entries = [
            (f"{'●' if speed.is_sampled else '▬'} {speed.source}", colours.SOURCE_COLOURS[speed.source])
            for speed in speeds
        ]
        if {speed.is_radial for speed in speeds if not speed.is_sampled} == {False, True}:
            entries.append(("— speed  - - radial", colours.MUTED))
        self.legend.show_entries([*dict.fromkeys(entries), *[("✕ outlier", colours.ERROR)] * bool(outliers)])

    def set_cursor_time(self, time_s: float | None) -> None:
        self.cursor_time_s = time_s
        if self.canvas:
            self.canvas.show_time_markers(time_s, self.selected_range_s)

    def set_selected_range(self, range_s: AxisLimits | None) -> None:
        """Shade the times from `range_s[0]` to `range_s[1]`, without emitting `range_changed`."""
        self.selected_range_s = range_s
        self.set_cursor_time(self.cursor_time_s)

    def create_canvas(self, module: ModuleType) -> PlotCanvas:
        canvas: PlotCanvas = module.PlotCanvas(self, self._on_dragged)
        canvas.show_time_markers(self.cursor_time_s, self.selected_range_s)
        return canvas

    def _on_dragged(self, start_s: float, time_s: float, is_shift_pressed: bool) -> None:
        if is_shift_pressed and self.is_range_selectable:  # a click without a drag clears the range
            self.set_selected_range(
                None if start_s == time_s else (min(start_s, time_s), max(start_s, time_s))
            )
            self.range_changed.emit()
        else:
            self.time_clicked.emit(time_s)
