"""The object queue as a table or a thumbnail grid, and the current object's filmstrip and speed plot."""

import numpy as np
from PySide6.QtCore import QRect, QSize, Qt
from PySide6.QtGui import QColor, QIcon, QPainter, QPaintEvent, QPixmap, QResizeEvent
from PySide6.QtWidgets import (
    QListView,
    QListWidget,
    QListWidgetItem,
    QStackedWidget,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QWidget,
)

from dopplerlens.app.gui.panels.plots import SpeedPlot, SpeedSeries, compute_axis_limits
from dopplerlens.app.gui.panels.text_table import Column, ModelIndex, TableRow, TextTable, draw_empty_text
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.object_review import ObjectReviewController
from dopplerlens.app.gui.state.review_queue import ReviewQueueController
from dopplerlens.app.gui.widgets import (
    ActionRegistry,
    create_action_button,
    create_column,
    create_label,
    create_row,
)
from dopplerlens.app.label_text import STATUS_SYMBOLS
from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.markers import create_small_font
from dopplerlens.app.rendering.object_crops import CROP_SIZE, FILMSTRIP_LENGTH
from dopplerlens.core.review.object_decisions import ObjectLabel
from dopplerlens.core.review.object_queue import ObjectItem
from dopplerlens.core.utils.formatting import format_count, format_counts
from dopplerlens.core.verdicts.schema import get_judged_speed

_COLUMNS = (
    Column("", "✎", numeric=None),
    Column("Wrong", "", numeric=True),
    Column("Object", "pedestrian #888"),
    Column("Range", "", numeric=True),
    Column("Scene", "scene-8888"),
    Column("Reason", ""),
)
_BUTTON_ACTIONS = (
    "accept_object",
    "reject_object",
    "reject_outliers",
    "take_track",
    "take_box",
    "take_model",
)
_PARTIAL_SYMBOL = "◐"  # some of the object's labels have a verdict
_MIN_TILE_WIDTH_PX = 120
_TILE_PADDING_PX = 3
_TEXT_LINE_HEIGHT_PX = 15
_LAYOUT_BATCH_SIZE = 2000  # tiles laid out in one event
_MIN_PLOT_DURATION_S = 2
_OUTLIER_WEIGHT = 1e-3  # in a frame's mean, since an outlier's pixel may be in another box


def format_status_symbol(item: ObjectItem) -> str:
    """Return the symbol of the most frequent status of `item`'s labels, once none is pending."""
    if item.pending_count:
        return _PARTIAL_SYMBOL if item.pending_count < item.label_count else ""
    return STATUS_SYMBOLS[max(item.status_counts, key=item.status_counts.__getitem__)]


def format_object_summary(item: ObjectItem) -> str:
    outliers = format_count(item.outlier_count, "outlier")
    return f"{item.title} in {item.scene}: {format_count(item.label_count, 'label')}, {outliers}"


class ObjectList(QStackedWidget):
    """The object queue. Its table and its grid share one model and one multiple selection."""

    def __init__(self, review_queue: ReviewQueueController, object_review: ObjectReviewController) -> None:
        super().__init__()
        self._review_queue = review_queue
        self._object_review = object_review
        self.table = TextTable(_COLUMNS, self._build_row)
        self.grid = _ThumbnailGrid(self.table, object_review)
        self.addWidget(self.table)
        self.addWidget(self.grid)
        self.table.row_clicked.connect(object_review.select_object)
        self.grid.pressed.connect(lambda model_index: object_review.select_object(model_index.row()))
        self.table.selectionModel().selectionChanged.connect(self._on_selection_changed)
        review_queue.changed.connect(self._refresh_rows)
        object_review.current_changed.connect(self._refresh_rows)

    def show_grid(self, is_grid: bool) -> None:
        self.setCurrentWidget(self.grid if is_grid else self.table)

    def _on_selection_changed(self) -> None:
        spans = self.table.selectionModel().selection()
        rows = {row for span in spans for row in range(span.top(), span.bottom() + 1)}  # type: ignore[attr-defined]
        self._object_review.set_selected_indices(sorted(rows))

    def _refresh_rows(self) -> None:
        is_busy = self._review_queue.is_busy
        self.table.empty_text = "Working…" if is_busy else "No objects match. Change a filter above."
        self.table.show_rows(len(self._object_review.queue or ()))
        self.table.set_current(self._object_review.current_index)
        self.grid.viewport().update()

    def _build_row(self, index: int) -> TableRow:
        assert self._object_review.queue
        item = self._object_review.queue[index]
        cells = (
            f"{item.expected_wrong:.1f}",
            item.title,
            f"{item.range_m:.0f} m",
            item.scene,
            item.reason or "",
        )
        tooltip_lines = (
            format_object_summary(item),
            item.reason_text,
            f"A decision is expected to remove {item.expected_wrong:.1f} wrong labels.",
            format_counts(item.status_counts),
        )
        colour = colours.TEXT if item.pending_count == item.label_count else colours.MUTED
        return TableRow((format_status_symbol(item), *cells), colour, "\n".join(tooltip_lines))


class _ThumbnailGrid(QListView):
    def __init__(self, table: TextTable, object_review: ObjectReviewController) -> None:
        super().__init__(uniformItemSizes=True, isWrapping=True)
        self._table = table
        self._object_review = object_review
        self.setModel(table.model())
        self.setSelectionModel(table.selectionModel())
        self.setSelectionMode(QListView.SelectionMode.ExtendedSelection)
        self.setSelectionBehavior(QListView.SelectionBehavior.SelectRows)
        self.setItemDelegate(_TileDelegate(self, object_review))
        self.setFlow(QListView.Flow.LeftToRight)
        self.setLayoutMode(QListView.LayoutMode.Batched)
        self.setBatchSize(_LAYOUT_BATCH_SIZE)
        self.setVerticalScrollMode(QListView.ScrollMode.ScrollPerPixel)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        object_review.thumbnail_loaded.connect(self.viewport().update)

    def keyboardSearch(self, search: str) -> None:
        """Do nothing: a mistyped shortcut must not move the selection."""

    def resizeEvent(self, event: QResizeEvent) -> None:
        width_px = self.viewport().width() - 1  # Qt wraps an item that touches the right edge
        tile_width_px = width_px // max(width_px // _MIN_TILE_WIDTH_PX, 1)
        image_height_px = tile_width_px * CROP_SIZE.height() // CROP_SIZE.width()
        self.setGridSize(QSize(tile_width_px, image_height_px + 2 * _TEXT_LINE_HEIGHT_PX + _TILE_PADDING_PX))
        super().resizeEvent(event)

    def paintEvent(self, event: QPaintEvent) -> None:
        tile_size = self.gridSize().expandedTo(QSize(1, 1))
        column_count = max(self.viewport().width() // tile_size.width(), 1)
        top_px = self.verticalScrollBar().value()
        first_index = top_px // tile_size.height() * column_count
        stop_index = ((top_px + self.viewport().height()) // tile_size.height() + 1) * column_count
        self._object_review.request_thumbnails(range(first_index, min(stop_index, self._table.count)))
        super().paintEvent(event)
        if not self._table.count:
            draw_empty_text(self, self._table.empty_text)


class _TileDelegate(QStyledItemDelegate):
    def __init__(self, grid: _ThumbnailGrid, object_review: ObjectReviewController) -> None:
        super().__init__(grid)
        self._grid = grid
        self._object_review = object_review

    def sizeHint(self, option: QStyleOptionViewItem, model_index: ModelIndex) -> QSize:
        return self._grid.gridSize()

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, model_index: ModelIndex) -> None:
        if not self._object_review.queue:
            return
        item = self._object_review.queue[model_index.row()]
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(option.rect, QColor(colours.BAR))
        padding_px = _TILE_PADDING_PX
        image_rect = option.rect.adjusted(
            padding_px, padding_px, -padding_px, -2 * _TEXT_LINE_HEIGHT_PX - padding_px
        )
        painter.fillRect(image_rect, QColor(colours.CONTROL_BACKGROUND))
        if (thumbnail := self._object_review.get_thumbnail(model_index.row())) is not None:
            painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
            painter.drawImage(image_rect, thumbnail)
        lines = (
            f"{format_status_symbol(item)} {item.title}".strip(),
            f"{item.range_m:.0f} m, {format_count(item.outlier_count, 'outlier')}",
        )
        painter.setFont(create_small_font())
        painter.setPen(QColor(colours.TEXT if item.pending_count == item.label_count else colours.MUTED))
        for line_index, text in enumerate(lines):
            top_px = image_rect.bottom() + 1 + line_index * _TEXT_LINE_HEIGHT_PX
            painter.drawText(QRect(image_rect.left(), top_px, image_rect.width(), _TEXT_LINE_HEIGHT_PX), text)


class _Filmstrip(QListWidget):
    """A row of crops that fills the width. Shift-clicking a second crop selects the frames between."""

    def __init__(self) -> None:
        super().__init__()
        self.setViewMode(QListView.ViewMode.IconMode)
        self.setMovement(QListView.Movement.Static)
        self.setWrapping(False)
        self.setSelectionMode(QListView.SelectionMode.ContiguousSelection)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setFont(create_small_font())

    def resizeEvent(self, event: QResizeEvent) -> None:
        tile_width_px = min((self.viewport().width() - 1) // FILMSTRIP_LENGTH, CROP_SIZE.width() // 2)
        icon_size = CROP_SIZE.scaled(
            tile_width_px - 2 * _TILE_PADDING_PX, CROP_SIZE.height(), Qt.AspectRatioMode.KeepAspectRatio
        )
        self.setIconSize(icon_size)
        self.setGridSize(
            QSize(tile_width_px, icon_size.height() + _TEXT_LINE_HEIGHT_PX + 2 * _TILE_PADDING_PX)
        )
        self.setFixedHeight(self.gridSize().height() + 2 * self.frameWidth())
        super().resizeEvent(event)


class ObjectDetailPanel(QWidget):
    """The current object's filmstrip, the radial velocities of its labels, and buttons for decisions."""

    def __init__(
        self, frames: Frames, object_review: ObjectReviewController, actions: ActionRegistry
    ) -> None:
        super().__init__()
        self._object_review = object_review
        self.title = create_label(role="heading")
        self.range_label = create_label(role="muted", wrap=False)
        self.filmstrip = _Filmstrip()
        self.plot = SpeedPlot(is_range_selectable=True)
        self.plot.setMinimumHeight(90)
        buttons = (create_action_button(actions[name]) for name in _BUTTON_ACTIONS)
        layout = create_column(
            self.title,
            self.filmstrip,
            self.plot,
            create_row(self.plot.legend, self.range_label),
            create_row(*buttons, None),
            margin=4,
        )
        layout.setStretchFactor(self.plot, 1)  # type: ignore[attr-defined]
        self.setLayout(layout)
        self.filmstrip.itemClicked.connect(self._on_crop_clicked)
        self.plot.time_clicked.connect(object_review.seek_time)
        self.plot.range_changed.connect(lambda: object_review.set_range(self.plot.selected_range_s))
        object_review.current_changed.connect(self._show_object)
        object_review.range_changed.connect(self._show_range)
        frames.changed.connect(self._show_time)
        self._show_object()

    def _show_object(self) -> None:
        item = self._object_review.current
        detail = self._object_review.detail
        self.title.setText(
            f"{format_object_summary(item)} ({item.reason_text.lower()})"
            if item
            else "Select an object in the queue."
        )
        self.filmstrip.clear()
        for crop in detail.crops if detail else ():
            caption = f"{crop.time_s:.1f} s" + f"  ✕{crop.outlier_count}" * bool(crop.outlier_count)
            icon = QIcon(pixmap := QPixmap.fromImage(crop.image))
            icon.addPixmap(pixmap, QIcon.Mode.Selected)  # otherwise Qt tints the selected crop
            self.filmstrip.addItem(QListWidgetItem(icon, caption))
        if item and detail:
            time_limits_s = compute_axis_limits([item.start_s, item.end_s], _MIN_PLOT_DURATION_S)
            self.plot.show_speeds(_build_series(detail.labels), time_limits_s)
        elif self.plot.series:
            self.plot.show_speeds([])
        self._show_range()
        self._show_time()

    def _show_range(self) -> None:
        range_s = self._object_review.range_s
        self.plot.set_selected_range(range_s)
        self.range_label.setText(
            f"Only {range_s[0]:.1f} to {range_s[1]:.1f} s" if range_s else "Shift-drag for a time range"
        )

    def _show_time(self) -> None:
        if self._object_review.detail:
            self.plot.set_cursor_time(self._object_review.current_time_s)

    def _on_crop_clicked(self, list_item: QListWidgetItem) -> None:
        if detail := self._object_review.detail:
            times_s = [detail.crops[index.row()].time_s for index in self.filmstrip.selectedIndexes()]
            self._object_review.set_range((min(times_s), max(times_s)) if len(times_s) > 1 else None)
            self._object_review.seek_time(detail.crops[self.filmstrip.row(list_item)].time_s)


def _build_series(labels: list[ObjectLabel]) -> list[SpeedSeries]:
    """Return the radial velocity of each label, and each source's mean at those labels' pixels per frame."""
    time_s, label_mps, *source_columns = np.array(
        [
            (
                member.time_s,
                get_judged_speed(member.label),
                member.track_radial_mps,
                member.box_radial_mps,
                member.model_radial_mps,
            )
            for member in labels
        ],
        float,
    ).T
    is_outlier = np.array([member.is_outlier for member in labels])
    series = []
    for source, values_mps in zip(("radar", "box", "model"), source_columns, strict=True):
        if (is_known := np.isfinite(values_mps)).any():
            frame_times_s, frame_indices = np.unique(time_s[is_known], return_inverse=True)
            weights = np.where(is_outlier[is_known], _OUTLIER_WEIGHT, 1)
            means_mps = np.bincount(frame_indices, weights * values_mps[is_known]) / np.bincount(
                frame_indices, weights
            )
            series.append(SpeedSeries(source, frame_times_s, means_mps, is_radial=True))
    return [
        *series,
        SpeedSeries("labels", time_s, label_mps, is_radial=True, is_sampled=True, is_outlier=is_outlier),
    ]
