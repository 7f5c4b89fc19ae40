"""The pyqtgraph widget inside a `Plot`. The import takes half a second, so `Plot` does it on a thread."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyqtgraph as pg
from numpy.typing import ArrayLike
from PySide6.QtCore import QEvent, QPointF, Qt
from PySide6.QtGui import QColor, QContextMenuEvent, QMouseEvent, QPainterPath, QPolygonF, QResizeEvent
from PySide6.QtWidgets import (
    QApplication,
    QGraphicsItem,
    QGraphicsPathItem,
    QGraphicsRectItem,
    QMenu,
    QToolButton,
)

from dopplerlens.app.gui.panels.plots import Y_AXIS_WIDTH_PX, AxisLimits, Plot, Series, compute_axis_limits
from dopplerlens.app.gui.widgets import create_icon, create_label
from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.markers import create_small_font
from dopplerlens.core.utils.arrays import Floats

# Receives the x value at the press, the current x value, and whether Shift is pressed.
DragHandler = Callable[[float, float, bool], object]
_SYMBOLS = {"dots": "o", "squares": "s", "rings": "o", "crosses": "x", "triangles": "t"}
_RING_DIAMETER_PX = 14
_BAR_WIDTH = 0.7  # in data units; bars are 1 apart
_BAND_ALPHA = 48
_X_AXIS_HEIGHT_PX = 17
_HOVER_RADIUS_PX = 24
_CURSOR_HALF_LENGTH_PX = 4000  # from y = 0; the data area clips it
_MAX_SMOOTH_POINT_COUNT = 1000  # a longer line is downsampled, and drawn thin without antialiasing
_AXIS_INDICES = {"x": 0, "y": 1}


class _Axis(pg.AxisItem):  # type: ignore[misc]
    """An axis in the window's theme, whose tick labels end in `unit`."""

    def __init__(self, orientation: str, unit: str = "") -> None:
        super().__init__(orientation, pen=colours.LINE, textPen=colours.MUTED, tickPen=colours.UNKNOWN)
        self._unit = unit
        font = create_small_font()
        font.setPixelSize(10)
        self.setStyle(
            tickFont=font, tickTextOffset=3, maxTickLevel=1, maxTextLevel=1, hideOverlappingLabels=False
        )
        self.setTickDensity(0.6)
        self.setZValue(-1000)  # the grid is behind the data

    def tickStrings(self, values: list[float], scale: float, spacing: float) -> list[str]:
        numbers = [10**value for value in values] if self.logMode else values
        texts = (f"{number / 1000:.4g}k" if abs(number) >= 1000 else f"{number:z.4g}" for number in numbers)
        return [text.replace("-", "−") + self._unit for text in texts]

    def show_labels(self, labels: Sequence[str]) -> None:
        """Put `labels` at 0, 1, 2…, or restore the numeric ticks if there are none."""
        self.setTicks([list(enumerate(labels))] if labels else None)


class PlotCanvas(pg.PlotWidget):  # type: ignore[misc]
    """Draws the series of `plot`. With `on_dragged`, the left button calls it instead of panning."""

    def __init__(self, plot: Plot, on_dragged: DragHandler | None = None) -> None:
        axes = {"left": _Axis("left"), "bottom": _Axis("bottom", plot.units[0]), "top": _Axis("top")}
        super().__init__(plot, colours.BACKDROP, axisItems=axes, enableMenu=False)
        self._plot = plot
        self._on_dragged = on_dragged
        self._axes: dict[str, pg.AxisItem] = axes
        self._view_box = self.plotItem.getViewBox()
        self._series_items: list[QGraphicsItem] = []
        self._is_logarithmic = np.zeros(2, bool)  # for x and y
        self._press_position: QPointF | None = None
        self._cursor_line: QGraphicsRectItem | None = None
        self._range_region: pg.LinearRegionItem | None = None
        self.hover_label = create_label(role="hover", wrap=False)
        self.hover_label.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.reset_button = QToolButton()
        self.reset_button.setToolTip("Reset zoom")
        self.reset_button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.reset_button.setIcon(create_icon("fit-to-screen-outline"))
        self.reset_button.clicked.connect(self.reset_zoom)
        for widget in (self.hover_label, self.reset_button):
            widget.setParent(self)
            widget.hide()

        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.plotItem.hideButtons()
        self.plotItem.layout.setContentsMargins(0, 6, 12, 0)
        axes["left"].setWidth(Y_AXIS_WIDTH_PX)
        axes["left"].setGrid(70)
        axes["bottom"].setHeight(_X_AXIS_HEIGHT_PX)
        self._view_box.disableAutoRange()
        self._view_box.setMouseEnabled(x=True, y=on_dragged is None)
        self._view_box.sigRangeChangedManually.connect(self._on_zoomed)

    def draw_series(self, *, keep_zoom: bool = False) -> None:
        """Replace the items with those of the plot's series."""
        self._axes["bottom"].show_labels(self._plot.x_tick_labels)
        self._axes["top"].show_labels(self._plot.top_tick_labels)
        self.plotItem.showAxis("top", bool(self._plot.top_tick_labels))
        for item in self._series_items:
            self._view_box.removeItem(item)
        self._series_items = [self._create_item(series) for series in self._plot.series]
        for item in self._series_items:
            self._view_box.addItem(item, ignoreBounds=True)
        if self._on_dragged:  # the time cursor moves at every frame, so cache what lies beneath it
            for item in [*self._series_items, *self._axes.values()]:
                item.setCacheMode(QGraphicsItem.CacheMode.DeviceCoordinateCache)
        if not keep_zoom or self.reset_button.isHidden():
            self.reset_zoom()

    def reset_zoom(self) -> None:
        points = np.vstack([np.empty((0, 2)), *map(self._get_scaled_points, self._plot.series)])
        x_limits, y_limits = (
            limits if limits and not is_logarithmic else compute_axis_limits(values)
            for limits, is_logarithmic, values in zip(
                self._plot.limits, self._is_logarithmic, points.T, strict=True
            )
        )
        self._view_box.setRange(xRange=x_limits, yRange=y_limits, padding=0)
        self.reset_button.hide()

    def set_logarithmic(self, axis: str, is_logarithmic: bool) -> None:
        """Set the scale of `axis`, which is "x" or "y". A logarithmic axis shows only positive values."""
        self._is_logarithmic[_AXIS_INDICES[axis]] = is_logarithmic
        self._axes["bottom" if axis == "x" else "left"].setLogMode(is_logarithmic)
        self.draw_series()

    def show_time_markers(self, cursor_x: float | None, selected_range: AxisLimits | None) -> None:
        """Show a vertical cursor at `cursor_x` and shade `selected_range`. None hides either."""
        if self._cursor_line is None or self._range_region is None:
            # Unlike `pg.InfiniteLine`, a plain item moves without calls into Python.
            self._cursor_line = QGraphicsRectItem(-1, -_CURSOR_HALF_LENGTH_PX, 2, 2 * _CURSOR_HALF_LENGTH_PX)
            self._cursor_line.setFlag(QGraphicsItem.GraphicsItemFlag.ItemIgnoresTransformations)
            self._cursor_line.setPen(Qt.PenStyle.NoPen)
            self._cursor_line.setBrush(QColor(colours.TEXT))
            self._range_region = pg.LinearRegionItem(
                brush=colours.SELECTION + "a0", pen=colours.ACCENT, movable=False
            )
            for item, z_value in ((self._cursor_line, 1000), (self._range_region, -10)):
                self._view_box.addItem(item, ignoreBounds=True)
                item.setZValue(z_value)
        self._cursor_line.setVisible(cursor_x is not None)
        self._cursor_line.setX(cursor_x or 0)
        self._range_region.setVisible(selected_range is not None)
        if selected_range:
            self._range_region.setRegion(selected_range)

    def map_to_pixels(self, points: ArrayLike) -> Floats:
        """Map (..., 2) points from data coordinates to widget pixels."""
        area = self._view_box.sceneBoundingRect()
        low, high = np.array(self._view_box.viewRange()).T
        fractions = (self._scale_points(np.asarray(points, float)) - low) / (high - low)
        points_px: Floats = fractions * (area.width(), -area.height()) + (area.left(), area.bottom())
        return points_px

    def create_context_menu(self) -> QMenu:
        menu = QMenu(self)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        menu.addAction("Reset zoom").triggered.connect(self.reset_zoom)
        for axis in self._plot.log_axes:
            action = menu.addAction(f"Logarithmic {axis} axis")
            action.setCheckable(True)
            action.setChecked(bool(self._is_logarithmic[_AXIS_INDICES[axis]]))
            action.toggled.connect(partial(self.set_logarithmic, axis))
        return menu

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        self.create_context_menu().popup(event.globalPos())

    def resizeEvent(self, event: QResizeEvent | None) -> None:
        super().resizeEvent(event)
        if event:  # pyqtgraph passes None from its constructor
            self._move_reset_button()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        is_left_button = event.button() == Qt.MouseButton.LeftButton
        self._press_position = event.position() if is_left_button else None
        if is_left_button and self._on_dragged:
            self.mouseMoveEvent(event)
        elif event.button() != Qt.MouseButton.RightButton:
            super().mousePressEvent(event)

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self.mousePressEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self._on_dragged and self._press_position is not None:
            start_x, current_x = (
                self._view_box.mapSceneToView(position).x()
                for position in (self._press_position, event.position())
            )
            self._on_dragged(start_x, current_x, bool(event.modifiers() & Qt.KeyboardModifier.ShiftModifier))
        else:
            super().mouseMoveEvent(event)
        self._show_hover_values(event.position())

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        press_position, self._press_position = self._press_position, None
        if press_position is None or self._on_dragged is None:
            super().mouseReleaseEvent(event)
        if (
            press_position is not None
            and (event.position() - press_position).manhattanLength() < QApplication.startDragDistance()
        ):
            self._plot.clicked.emit(event.position())

    def leaveEvent(self, event: QEvent) -> None:
        super().leaveEvent(event)
        self.hover_label.hide()

    def _on_zoomed(self) -> None:
        self._move_reset_button()
        self.reset_button.show()

    def _move_reset_button(self) -> None:
        self.reset_button.adjustSize()
        self.reset_button.move(self.width() - self.reset_button.width() - 4, 4)

    def _show_hover_values(self, position: QPointF) -> None:
        """Show the values of the nearest point of a named series, if it is within `_HOVER_RADIUS_PX`."""
        text, min_distance_px = "", float(_HOVER_RADIUS_PX)
        for series in self._plot.series:
            if series.name and len(points := np.column_stack([series.x, series.y]).astype(float)):
                offsets_px = self.map_to_pixels(points) - (position.x(), position.y())
                distances_px = np.nan_to_num(np.hypot(*offsets_px.T), nan=np.inf)
                if distances_px.min() < min_distance_px:
                    min_distance_px = distances_px.min()
                    text = self._format_point(series.name, *points[distances_px.argmin()])
        self.hover_label.setText(text)
        self.hover_label.adjustSize()
        left = min(round(position.x()) + 12, self.width() - self.hover_label.width())
        self.hover_label.move(max(left, 0), max(round(position.y()) - self.hover_label.height() - 6, 0))
        self.hover_label.setVisible(bool(text))

    def _format_point(self, name: str, x: float, y: float) -> str:
        x_unit, y_unit = self._plot.units
        tick_labels = self._plot.x_tick_labels
        x_text = tick_labels[round(x)] if tick_labels else f"{round(x, 2):z,.8g}{x_unit}"
        return f"{name}: {y:z.3g}{y_unit} at {x_text}"

    def _scale_points(self, points: Floats) -> Floats:
        """Return (..., 2) `points` with the logarithm on each logarithmic axis, and NaN for infinities."""
        with np.errstate(divide="ignore", invalid="ignore"):
            scaled = np.where(self._is_logarithmic, np.log10(points), points)
        return np.where(np.isfinite(scaled), scaled, np.nan)

    def _get_scaled_points(self, series: Series) -> Floats:
        """Return the (N, 2) view coordinates of `series`. A band has two points for each x."""
        x = np.repeat(series.x, 2) if series.style == "band" else series.x
        return self._scale_points(np.column_stack([x, np.ravel(series.y)]).astype(float))

    def _create_item(self, series: Series) -> QGraphicsItem:
        points = self._get_scaled_points(series)
        finite_points = points[np.isfinite(points).all(axis=1)]
        colour = QColor(series.colour)
        is_plain_line = series.style != "pairs" and not series.dashed  # downsampling loses gaps and style
        item: QGraphicsItem
        if series.style == "band":
            item = _create_band_item(points, colour)
        elif series.style == "bars":
            x, heights = finite_points.T
            item = pg.BarGraphItem(x=x, height=heights, width=_BAR_WIDTH, brush=colour, pen=pg.mkPen(None))
        elif series.style == "rings":
            pen = pg.mkPen(colour, width=series.size_px)
            item = pg.ScatterPlotItem(*finite_points.T, size=_RING_DIAMETER_PX, pen=pen, brush=None)
        elif series.style in _SYMBOLS or len(finite_points) == 1:  # a one-point line would be invisible
            symbol, size_px = _SYMBOLS.get(series.style, "o"), max(series.size_px, 4)
            item = pg.ScatterPlotItem(*finite_points.T, symbol=symbol, size=size_px, pen=None, brush=colour)
        elif len(points) == len(finite_points) > _MAX_SMOOTH_POINT_COUNT and is_plain_line:
            item = pg.PlotDataItem(*finite_points.T, pen=colour, autoDownsample=True, downsampleMethod="peak")
        else:
            line_style = Qt.PenStyle.DashLine if series.dashed else Qt.PenStyle.SolidLine
            pen = pg.mkPen(colour, width=series.size_px, style=line_style)
            is_connected = np.isfinite(points + np.roll(points, -1, axis=0)).all(axis=1)
            is_connected[1::2] &= series.style != "pairs"
            item = pg.PlotCurveItem(*points.T, pen=pen, connect=is_connected, antialias=True)
        return item


def _create_band_item(points: Floats, colour: QColor) -> QGraphicsPathItem:
    """Fill between alternate rows of the (2N, 2) `points`, with a gap where a value is NaN."""
    bounds = points.reshape(-1, 2, 2)
    is_finite = np.isfinite(bounds).all(axis=(1, 2))
    path = QPainterPath()
    for start, stop in np.flatnonzero(np.diff(is_finite, prepend=False, append=False)).reshape(-1, 2):
        outline = np.vstack([bounds[start:stop, 0], bounds[start:stop, 1][::-1]])
        path.addPolygon(QPolygonF([QPointF(x, y) for x, y in outline.tolist()]))
    colour.setAlpha(_BAND_ALPHA)
    item = QGraphicsPathItem(path)
    item.setPen(Qt.PenStyle.NoPen)
    item.setBrush(colour)
    return item
