"""A table of shaded cells that emits a cell's payload when it is clicked, or reached with the keyboard."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from PySide6.QtCore import QEvent, QRect, QSize, Qt, Signal
from PySide6.QtGui import QColor, QFont, QHelpEvent, QKeyEvent, QPainter, QPaintEvent, QPen, QResizeEvent
from PySide6.QtWidgets import (
    QAbstractItemView,
    QHeaderView,
    QSizePolicy,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTableView,
    QToolTip,
)

from dopplerlens.app.gui.panels.text_table import Column, ModelIndex, TableRow, TextTable
from dopplerlens.app.gui.widgets import format_tooltip
from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.markers import create_small_font

_GAP_PX = 2
_MAX_FILL_ALPHA = 0.62
_MAX_MUTED_INTENSITY = 0.3  # muted text is not legible on a stronger fill


class Cell(NamedTuple):
    """The content of one grid cell. It is clickable if `payload` is not None."""

    text: str
    subtitle: str = ""
    tooltip_text: str = ""
    intensity: float = 0.0  # strength of the `colour` fill, from 0 to 1
    colour: str = colours.FAILURE
    payload: object = None
    small_suffix: str = ""  # drawn after `text` in the small font


class CellGrid(TextTable):
    """A table in which the first cell of each row is the row's heading, and the rows share the height."""

    cell_clicked = Signal(object)

    def __init__(self, heading_width_px: int, min_row_height_px: int) -> None:
        super().__init__([Column("", "")], self._build_row)
        self._heading_width_px = heading_width_px
        self._min_row_height_px = min_row_height_px
        self.titles: Sequence[Cell] = ()
        self.rows: Sequence[Sequence[Cell]] = ()
        self.current_payload: object = None
        self.setObjectName("cells")
        self.setItemDelegate(_CellDelegate(self))
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectItems)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.MinimumExpanding)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.row_clicked.connect(self._emit_current_payload)

    def show_cells(
        self, titles: Sequence[Cell], rows: Sequence[Sequence[Cell]], current_payload: object = None
    ) -> None:
        has_new_titles = titles != self.titles
        self.titles = titles
        self.rows = rows
        self.current_payload = current_payload
        self.columns = [Column(f"{title.text}\n{title.subtitle}".strip(), "", None) for title in titles]
        self.show_rows(len(rows))
        if has_new_titles:
            line_count = 1 + any(title.subtitle for title in titles)
            self.horizontalHeader().setFixedHeight(line_count * self.fontMetrics().height() + 4)
            self._distribute_width()
        self.updateGeometry()

    def get_cell_rect(self, row: int, column_index: int) -> QRect:
        """Return a cell's rectangle in viewport coordinates."""
        return self.visualRect(self.model().index(row, column_index))

    def sizeHint(self) -> QSize:
        height_px = self.horizontalHeader().height() + len(self.rows) * self._min_row_height_px
        return QSize(self._heading_width_px, height_px)

    def minimumSizeHint(self) -> QSize:
        return self.sizeHint()

    def paintEvent(self, event: QPaintEvent) -> None:
        QTableView.paintEvent(self, event)  # through the delegate

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        if event.size().width() != event.oldSize().width():
            self._distribute_width()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        previous_index = self.currentIndex()
        super().keyPressEvent(event)
        if self.currentIndex().row() == previous_index.row() and self.currentIndex() != previous_index:
            self._emit_current_payload()

    def is_navigation_key(self, key: int) -> bool:
        return key in (Qt.Key.Key_Left, Qt.Key.Key_Right)  # Up and Down step through the listed cases

    def viewportEvent(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent) and (index := self.indexAt(event.pos())).isValid():
            text = self.rows[index.row()][index.column()].tooltip_text
            QToolTip.showText(event.globalPos(), text and format_tooltip(text), self)
            return True
        return super().viewportEvent(event)

    def _distribute_width(self) -> None:
        width_px = (self.viewport().width() - self._heading_width_px) // max(len(self.titles) - 1, 1)
        for index in range(len(self.titles)):
            self.setColumnWidth(index, width_px if index else self._heading_width_px)

    def _emit_current_payload(self) -> None:
        index = self.currentIndex()
        if index.isValid() and (payload := self.rows[index.row()][index.column()].payload) is not None:
            self.cell_clicked.emit(payload)

    def _build_row(self, row: int) -> TableRow:
        return TableRow([cell.text for cell in self.rows[row]])


class _CellDelegate(QStyledItemDelegate):
    def __init__(self, grid: CellGrid) -> None:
        super().__init__(grid)
        self._grid = grid

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: ModelIndex) -> None:
        cell = self._grid.rows[index.row()][index.column()]
        area = option.rect.adjusted(0, 0, -_GAP_PX, -_GAP_PX)
        painter.save()
        if index.column():
            fill_colour = QColor(cell.colour)
            fill_colour.setAlphaF(_MAX_FILL_ALPHA * min(max(cell.intensity, 0), 1))
            painter.fillRect(area, QColor(colours.BACKDROP))
            painter.fillRect(area, fill_colour)
        is_current = cell.payload == self._grid.current_payload
        if cell.payload is not None and (is_current or option.state & QStyle.StateFlag.State_MouseOver):
            painter.setPen(QPen(QColor(colours.TEXT if is_current else colours.MUTED), 2))
            painter.drawRect(area.adjusted(1, 1, -1, -1))
        self._draw_cell_text(painter, area.adjusted(2, 0, -2, 0), cell, is_heading=index.column() == 0)
        painter.restore()

    def _draw_cell_text(self, painter: QPainter, area: QRect, cell: Cell, is_heading: bool) -> None:
        secondary_font = create_small_font()
        primary_font = self._grid.font()
        subtitle_parts = [(part, secondary_font) for part in re.split("(?=; )", cell.subtitle)]
        lines = [
            [(cell.text, primary_font), (f" {cell.small_suffix}" * bool(cell.small_suffix), secondary_font)],
            subtitle_parts,
        ]
        middle_y = area.center().y()
        baselines = (middle_y - 1, middle_y + 12) if cell.subtitle else (middle_y + 6,)
        for baseline, parts in zip(baselines, lines, strict=False):
            visible_parts: list[tuple[str, QFont, int]] = []
            remaining_width = area.width()
            for text, font in parts:
                painter.setFont(font)
                metrics = painter.fontMetrics()
                elided_text = metrics.elidedText(text, Qt.TextElideMode.ElideRight, remaining_width)
                if elided_text == text or not visible_parts:  # omit later parts that would be elided
                    visible_parts.append((elided_text, font, width := metrics.horizontalAdvance(elided_text)))
                    remaining_width -= width
            left = area.left() + (0 if is_heading else remaining_width // 2)
            for text, font, width in visible_parts:
                is_muted = font is secondary_font and cell.intensity < _MAX_MUTED_INTENSITY
                painter.setFont(font)
                painter.setPen(QColor(colours.MUTED if is_muted else colours.TEXT))
                painter.drawText(left, baseline, text)
                left += width
