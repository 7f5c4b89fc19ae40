"""The gallery of failure cases. Only visible thumbnails are rendered."""

from PySide6.QtCore import QPoint, QRect, QSize, Qt
from PySide6.QtGui import (
    QColor,
    QImage,
    QKeyEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QStandardItemModel,
)
from PySide6.QtWidgets import (
    QListView,
    QMenu,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QToolButton,
    QWidget,
)

from dopplerlens.app.gui.panels.text_table import ModelIndex, draw_empty_text
from dopplerlens.app.gui.state.evaluation import EvaluationController
from dopplerlens.app.gui.state.failure_cases import CaseDetailLoader, FailureCaseController
from dopplerlens.app.gui.widgets import (
    ActionRegistry,
    create_action_button,
    create_column,
    create_icon,
    create_label,
    create_row,
)
from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.markers import create_small_font
from dopplerlens.core.evaluation.slices import get_conditions
from dopplerlens.core.failures.causes.annotations import CAUSES, Suggestion
from dopplerlens.core.failures.exploring import SliceAnalysis
from dopplerlens.core.failures.records import Case
from dopplerlens.core.failures.text import format_scene_name
from dopplerlens.core.utils.formatting import format_count

_THUMBNAIL_SIZE = QSize(124, 76)
_PADDING_PX = 4
_MIN_ENTRY_WIDTH_PX = 270
_LAYOUT_BATCH_SIZE = 20_000  # cases laid out in one event, which takes about 10 ms
_ENTRY_HEIGHT_PX = _THUMBNAIL_SIZE.height() + 2 * _PADDING_PX


class Gallery(QListView):
    """A scrollable grid of failure cases, each with a thumbnail, a summary and its cause."""

    def __init__(self, case_controller: FailureCaseController, detail_loader: CaseDetailLoader) -> None:
        super().__init__(uniformItemSizes=True, isWrapping=True)
        self.setMouseTracking(True)
        self._case_controller = case_controller
        self._detail_loader = detail_loader
        self._displayed_rows: object = None  # compared by identity to detect a new case list
        self.empty_text = ""
        # The model holds no data, only a row per case: a Python model would make the layout slow.
        self._model = QStandardItemModel(0, 1, self)
        self.setModel(self._model)
        self.setItemDelegate(_CaseDelegate(self, case_controller, detail_loader))
        self.setFlow(QListView.Flow.LeftToRight)
        self.setLayoutMode(QListView.LayoutMode.Batched)
        self.setBatchSize(_LAYOUT_BATCH_SIZE)
        self.setEditTriggers(QListView.EditTrigger.NoEditTriggers)
        self.setVerticalScrollMode(QListView.ScrollMode.ScrollPerPixel)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.verticalScrollBar().setSingleStep(_ENTRY_HEIGHT_PX // 3)
        self.viewport().setCursor(Qt.CursorShape.PointingHandCursor)
        self.pressed.connect(lambda model_index: case_controller.open_case(model_index.row()))
        case_controller.changed.connect(self._update_rows)
        case_controller.current_changed.connect(self._show_current_case)
        detail_loader.loaded.connect(self.viewport().update)
        self._update_rows()

    def get_entry_rect(self, index: int) -> QRect:
        return self.visualRect(self._model.index(index, 0))

    def resizeEvent(self, event: QResizeEvent) -> None:
        width_px = self.viewport().width() - 1  # Qt wraps an item that touches the right edge
        self.setGridSize(QSize(width_px // max(width_px // _MIN_ENTRY_WIDTH_PX, 1), _ENTRY_HEIGHT_PX))
        super().resizeEvent(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        previous_index = self.currentIndex().row()
        super().keyPressEvent(event)
        if self.currentIndex().row() != previous_index:
            self._case_controller.open_case(self.currentIndex().row())

    def keyboardSearch(self, search: str) -> None:
        """Do nothing, since the model has no text."""

    def paintEvent(self, event: QPaintEvent) -> None:
        cases = self._case_controller.cases or ()
        column_count = max(self.viewport().width() // max(self.gridSize().width(), 1), 1)
        first_row = self.verticalScrollBar().value() // _ENTRY_HEIGHT_PX
        stop_row = (self.verticalScrollBar().value() + self.viewport().height()) // _ENTRY_HEIGHT_PX + 1
        visible_indices = range(first_row * column_count, min(stop_row * column_count, len(cases)))
        self._detail_loader.set_visible_cases(
            [cases[index] for index in visible_indices], _THUMBNAIL_SIZE * self.devicePixelRatioF()
        )
        super().paintEvent(event)
        if not cases:
            draw_empty_text(self, self.empty_text)

    def _update_rows(self) -> None:
        cases = self._case_controller.cases
        self._model.setRowCount(len(cases or ()))
        if cases is not None and cases.rows is not self._displayed_rows:
            self._displayed_rows = cases.rows
            self.scrollToTop()
        self.viewport().update()

    def _show_current_case(self) -> None:
        self.setCurrentIndex(self._model.index(self._case_controller.current_index, 0))


class _CaseDelegate(QStyledItemDelegate):
    def __init__(
        self, gallery: Gallery, case_controller: FailureCaseController, detail_loader: CaseDetailLoader
    ) -> None:
        super().__init__(gallery)
        self._gallery = gallery
        self._case_controller = case_controller
        self._detail_loader = detail_loader

    def sizeHint(self, option: QStyleOptionViewItem, model_index: ModelIndex) -> QSize:
        return self._gallery.gridSize()

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, model_index: ModelIndex) -> None:
        area, index = option.rect, model_index.row()
        if not self._case_controller.cases:
            return
        case = self._case_controller.cases[index]
        if index == self._case_controller.current_index:
            painter.fillRect(area, QColor(colours.SELECTION))
        elif option.state & QStyle.StateFlag.State_MouseOver:
            painter.fillRect(area, QColor(colours.PANEL))
        thumbnail_rect = QRect(area.topLeft() + QPoint(_PADDING_PX, _PADDING_PX), _THUMBNAIL_SIZE)
        painter.fillRect(thumbnail_rect, QColor(colours.CONTROL_BACKGROUND))
        if isinstance(thumbnail := self._detail_loader.get_thumbnail(case), QImage):
            painter.drawImage(thumbnail_rect, thumbnail)
        lines = (
            *((text, colours.TEXT) for text in case.captions),
            (format_scene_name(case.scene), colours.MUTED),
            (
                f"{', '.join(get_conditions(case.scene))}; {format_count(len(case.frame_indices), 'frame')}",
                colours.MUTED,
            ),
            self._describe_cause(index, case),
        )
        if (annotation := self._case_controller.get_annotation(index)) and annotation.note:
            create_icon("note-text", colours.ACCENT).paint(
                painter, QRect(thumbnail_rect.topRight() + QPoint(-17, 2), QSize(16, 16))
            )
        left = thumbnail_rect.right() + 8
        text_width = area.right() - thumbnail_rect.right() - 10
        painter.setFont(create_small_font())
        for line_index, (text, colour) in enumerate(lines):
            painter.setPen(QColor(colour))
            elided_text = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, text_width)
            painter.drawText(left, thumbnail_rect.top() + 11 + 15 * line_index, elided_text)

    def _describe_cause(self, index: int, case: Case) -> tuple[str, str]:
        """Return the text and colour of the case's confirmed or suggested cause."""
        if (annotation := self._case_controller.get_annotation(index)) and annotation.cause:
            return f"✓ {CAUSES.get(annotation.cause, annotation.cause)}", colours.ACCENT
        if not case.is_failure:
            return "Correct prediction", colours.BOX
        suggestion = self._detail_loader.get_suggestion(case)
        return f"{CAUSES[suggestion.cause]}?" if isinstance(suggestion, Suggestion) else "", colours.WARNING


class CaseList(QWidget):
    """The gallery with its title, case count and the menu of saved sets."""

    def __init__(
        self,
        evaluation: EvaluationController,
        case_controller: FailureCaseController,
        detail_loader: CaseDetailLoader,
        actions: ActionRegistry,
        sets_menu: QMenu,
    ) -> None:
        super().__init__()
        self._evaluation = evaluation
        self._case_controller = case_controller
        self.title = create_label(role="heading")
        self.case_count_label = create_label(role="muted")
        self.gallery = Gallery(case_controller, detail_loader)
        self.overview_button = create_action_button(actions["overview"])
        self.sets_button = QToolButton()
        self.sets_button.setText("Sets")
        self.sets_button.setIcon(create_icon("bookmark-multiple-outline"))
        self.sets_button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self.sets_button.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        self.sets_button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.sets_button.setToolTip("Save these cases as a set, to review or export")
        self.sets_button.setMenu(sets_menu)
        self.setLayout(
            create_column(
                self.title,
                self.case_count_label,
                self.gallery,
                create_row(self.overview_button, None, self.sets_button),
                margin=4,
            )
        )
        evaluation.changed.connect(self._refresh_widgets)
        case_controller.changed.connect(self._refresh_widgets)
        self._refresh_widgets()

    def _refresh_widgets(self) -> None:
        analysis = self._evaluation.analysis
        self.overview_button.setVisible(self._case_controller.is_open)
        self.sets_button.setEnabled(analysis is not None)
        self.title.setText(analysis.title if analysis else "")
        self.gallery.empty_text = _format_empty_message(analysis)
        hint = "" if self._case_controller.is_open else " Click one to inspect it."
        if analysis and analysis.cases:
            questions = format_count(len(analysis.cases.rows), "question")
            self.case_count_label.setText(
                f"{format_count(len(analysis.cases), 'case')} from {questions}, worst first.{hint}"
            )
        else:
            self.case_count_label.clear()


def _format_empty_message(analysis: SliceAnalysis | None) -> str:
    if analysis is None:
        return "A model's failures will be listed here."
    if analysis.data_slice.change:
        return f"No question was {analysis.data_slice.change} here."
    return (
        "No failures in this slice."
        if analysis.detail.score.question_count
        else "No questions in this slice."
    )
