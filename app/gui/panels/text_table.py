"""A read-only item view whose rows come from a callback, so that only the visible ones are formatted."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from PySide6.QtCore import (
    QAbstractTableModel,
    QEvent,
    QItemSelectionModel,
    QModelIndex,
    QPersistentModelIndex,
    QRect,
    Qt,
    Signal,
)
from PySide6.QtGui import QColor, QKeyEvent, QKeySequence, QMouseEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import QAbstractItemView, QApplication, QHeaderView, QTableView

from dopplerlens.app.gui.widgets import format_tooltip
from dopplerlens.app.rendering import colours

ModelIndex = QModelIndex | QPersistentModelIndex
_TEXT_MARGIN_PX = 6
_CELL_PADDING_PX = 2 * _TEXT_MARGIN_PX + 2
_MAX_COPIED_ROW_COUNT = 2000  # more would stall the GUI thread; export the table instead
_ROOT_INDEX = QModelIndex()
_DISPLAY_ROLE = int(Qt.ItemDataRole.DisplayRole)
_ALIGNMENT_ROLE = int(Qt.ItemDataRole.TextAlignmentRole)
_TOOLTIP_ROLE = int(Qt.ItemDataRole.ToolTipRole)
_ALIGNMENTS = {  # by `Column.numeric`
    False: (Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter).value,
    True: (Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter).value,
    None: Qt.AlignmentFlag.AlignCenter.value,
}
_NAVIGATION_KEYS = {Qt.Key.Key_Up, Qt.Key.Key_Down, Qt.Key.Key_PageUp, Qt.Key.Key_PageDown}
_FORMULA_PREFIXES = ("=", "@", "+", "-")


class Column(NamedTuple):
    title: str
    widest_text: str  # sets the column's initial width; the last column takes the remaining width
    numeric: bool | None = False  # numbers are right-aligned, text is left-aligned, and None centres


class TableRow(NamedTuple):
    cells: Sequence[str]
    colour: str = colours.TEXT
    tooltip_text: str = ""


class _RowModel(QAbstractTableModel):
    def __init__(self, table: TextTable) -> None:
        super().__init__(table)
        self._table = table
        self.columns: list[Column] = []
        self.row_count = 0

    def set_row_count(self, row_count: int) -> None:
        """Add or remove rows at the end, which keeps the scroll position, unlike a reset."""
        if row_count > self.row_count:
            self.beginInsertRows(_ROOT_INDEX, self.row_count, row_count - 1)
            self.row_count = row_count
            self.endInsertRows()
        elif row_count < self.row_count:
            self.beginRemoveRows(_ROOT_INDEX, row_count, self.row_count - 1)
            self.row_count = row_count
            self.endRemoveRows()

    def rowCount(self, parent: ModelIndex = _ROOT_INDEX) -> int:
        return self.row_count

    def columnCount(self, parent: ModelIndex = _ROOT_INDEX) -> int:
        return len(self.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _DISPLAY_ROLE) -> Any:
        if role == _DISPLAY_ROLE and orientation == Qt.Orientation.Horizontal:
            return self.columns[section].title
        if role == _ALIGNMENT_ROLE and orientation == Qt.Orientation.Horizontal:
            return _ALIGNMENTS[self.columns[section].numeric]
        return None

    def data(self, index: ModelIndex, role: int = _DISPLAY_ROLE) -> Any:
        if role == _DISPLAY_ROLE:
            return self._table.get_table_row(index.row()).cells[index.column()]
        if role == _TOOLTIP_ROLE and (text := self._table.get_table_row(index.row()).tooltip_text):
            return format_tooltip(text)
        return None


class TextTable(QTableView):
    """A table with keyboard navigation, resizable columns, and copying of the selected rows.

    After changing `columns` or what `get_table_row` returns, call `show_rows`.
    """

    row_clicked = Signal(int)  # by the user, also with the keyboard
    hovered = Signal(int)  # -1 when the pointer is over no row
    title_clicked = Signal(int)

    def __init__(self, columns: Sequence[Column], get_table_row: Callable[[int], TableRow]) -> None:
        super().__init__(showGrid=False, wordWrap=False)
        self.setTabKeyNavigation(False)
        self.setMouseTracking(True)
        self.columns = list(columns)
        self.get_table_row = get_table_row
        self.empty_text = ""
        self._model = _RowModel(self)
        self.setModel(self._model)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setHorizontalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
        self.verticalHeader().hide()
        self.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.verticalHeader().setMinimumSectionSize(0)
        self.verticalHeader().setDefaultSectionSize(self.row_height_px)
        header = self.horizontalHeader()
        header.setStretchLastSection(True)
        header.setHighlightSections(False)
        header.setMinimumSectionSize(_CELL_PADDING_PX)
        header.setFixedHeight(self.row_height_px)
        header.sectionPressed.disconnect()  # it would select the column
        header.sectionEntered.disconnect()
        header.sectionClicked.connect(self.title_clicked)
        self._update_columns()

    @property
    def row_height_px(self) -> int:
        return self.fontMetrics().height() + 6

    @property
    def count(self) -> int:
        return self._model.row_count

    @property
    def current(self) -> int:
        """The index of the highlighted row, or -1."""
        return self.currentIndex().row() if self.selectionModel().hasSelection() else -1

    def show_rows(self, row_count: int) -> None:
        if row_count <= self.current:
            self.selectionModel().clear()
        self._model.set_row_count(row_count)
        self._update_columns()
        self.viewport().update()

    def set_current(self, row: int) -> None:
        """Highlight `row` and scroll to it, without emitting `row_clicked`. -1 clears the highlight."""
        if row < 0:
            self.selectionModel().clear()
        elif row != self.current:
            flags = QItemSelectionModel.SelectionFlag.ClearAndSelect | QItemSelectionModel.SelectionFlag.Rows
            self.selectionModel().setCurrentIndex(self._model.index(row, 0), flags)
        self.viewport().update()

    def get_row_rect(self, row: int) -> QRect:
        """Return the rectangle of `row` in viewport coordinates."""
        return QRect(0, self.rowViewportPosition(row), self.viewport().width(), self.rowHeight(row))

    def copy_selected_rows(self) -> None:
        """Copy the column titles and the selected rows as tab-separated text."""
        rows = list(dict.fromkeys(chain.from_iterable(self._list_selected_spans())))
        lines = [[column.title for column in self.columns]]
        lines += [list(self.get_table_row(row).cells) for row in rows[:_MAX_COPIED_ROW_COUNT]]
        if omitted_count := len(rows[_MAX_COPIED_ROW_COUNT:]):
            lines.append([f"{omitted_count:,} more rows were not copied."])
        QApplication.clipboard().setText("\n".join("\t".join(map(_escape_cell, cells)) for cells in lines))

    def is_navigation_key(self, key: int) -> bool:
        """Return whether the table, when it has the focus, receives `key` before the window's shortcuts."""
        return key in _NAVIGATION_KEYS

    def keyboardSearch(self, search: str) -> None:
        """Do nothing: a mistyped shortcut must not move the selection."""

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QKeyEvent) and event.type() == QEvent.Type.ShortcutOverride:
            is_copy = event.matches(QKeySequence.StandardKey.Copy) and self.selectionModel().hasSelection()
            # A table in a dock behind another tab can still have the focus.
            if (is_copy or self.is_navigation_key(event.key())) and not self.visibleRegion().isEmpty():
                event.accept()
                return True
        return super().event(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.matches(QKeySequence.StandardKey.Copy):
            self.copy_selected_rows()
            return
        previous_row = self.current
        super().keyPressEvent(event)
        if self.current not in (previous_row, -1):
            self.row_clicked.emit(self.current)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if (row := self.rowAt(round(event.position().y()))) >= 0:
            super().mousePressEvent(event)
            self.row_clicked.emit(row)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        # The base class would move the current row in a drag, away from the row that `row_clicked` reported.
        self.hovered.emit(self.rowAt(round(event.position().y())))

    def leaveEvent(self, event: QEvent) -> None:
        self.hovered.emit(-1)

    def paintEvent(self, event: QPaintEvent) -> None:
        """Paint the visible rows in one pass.

        The default delegate queries seven roles of each cell, which doubles the time of a frame step.
        """
        if not self.count:
            draw_empty_text(self, self.empty_text)
            return
        last_row = self.rowAt(event.rect().bottom())
        spans = [
            (
                self.columnViewportPosition(index) + _TEXT_MARGIN_PX,
                self.columnWidth(index) - 2 * _TEXT_MARGIN_PX,
            )
            for index in range(len(self._model.columns))
        ]
        selected_spans = self._list_selected_spans()
        with QPainter(self.viewport()) as painter:
            for row in range(max(self.rowAt(0), 0), self.count if last_row < 0 else last_row + 1):
                area = self.get_row_rect(row)
                table_row = self.get_table_row(row)
                if any(row in span for span in selected_spans):
                    painter.fillRect(area, QColor(colours.SELECTION))
                    table_row = table_row._replace(colour=colours.TEXT)
                self._draw_row(painter, area, spans, table_row)

    def _draw_row(
        self, painter: QPainter, area: QRect, spans: list[tuple[int, int]], table_row: TableRow
    ) -> None:
        """Draw each cell of `table_row` within its column's (left, width) in `spans`."""
        metrics = self.fontMetrics()
        baseline = area.top() + (area.height() - metrics.height()) // 2 + metrics.ascent()
        painter.setPen(QColor(table_row.colour))
        for (left, width), column, cell in zip(spans, self._model.columns, table_row.cells, strict=False):
            # Glyphs average at least 3 px, so characters beyond width // 3 need not be measured.
            text = cell[: max(width // 3, 0)]
            if (text_width := metrics.horizontalAdvance(text)) > width:
                text, text_width = metrics.elidedText(text, Qt.TextElideMode.ElideRight, width), width
            painter.drawText(left + (width - text_width if column.numeric else 0), baseline, text)

    def _list_selected_spans(self) -> list[range]:
        selection = self.selectionModel().selection()
        spans = (selection.at(index) for index in range(selection.count()))
        return sorted((range(span.top(), span.bottom() + 1) for span in spans), key=lambda span: span.start)

    def _update_columns(self) -> None:
        if self.columns == self._model.columns:
            return
        previous_columns = self._model.columns
        if len(self.columns) == len(previous_columns):
            self._model.columns = list(self.columns)
            self._model.headerDataChanged.emit(Qt.Orientation.Horizontal, 0, len(self.columns) - 1)
        else:
            self._model.beginResetModel()
            self._model.columns = list(self.columns)
            self._model.endResetModel()
        for index, column in enumerate(self.columns):
            if [column] != previous_columns[index : index + 1] or len(self.columns) != len(previous_columns):
                texts = [*column.title.splitlines(), column.widest_text]
                self.setColumnWidth(
                    index, max(map(self.fontMetrics().horizontalAdvance, texts)) + _CELL_PADDING_PX
                )


def draw_empty_text(view: QAbstractItemView, text: str) -> None:
    """Draw `text` in the middle of an item view that has no items. Call it from `paintEvent`."""
    with QPainter(view.viewport()) as painter:
        painter.setPen(QColor(colours.MUTED))
        flags = Qt.AlignmentFlag.AlignCenter.value | Qt.TextFlag.TextWordWrap.value
        painter.drawText(view.viewport().rect().adjusted(12, 0, -12, 0), flags, text)


def _escape_cell(cell: str) -> str:
    """Return `cell` on one line, such that a spreadsheet reads a number or text, but never a formula."""
    text = " ".join(cell.split())
    number_text = text.replace("−", "-")
    if number_text.lstrip("+-").replace(".", "", 1).isdecimal():
        return number_text
    return "'" * text.startswith((*_FORMULA_PREFIXES, '"')) + text
