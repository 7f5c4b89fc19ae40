"""The Help menu's dialogs: the shortcut editor, and the manual in resources/docs."""

from importlib.resources import files
from pathlib import Path

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QImage, QKeySequence, QTextCursor, QTextDocument
from PySide6.QtWidgets import (
    QDialog,
    QDialogButtonBox,
    QFormLayout,
    QKeySequenceEdit,
    QListWidget,
    QScrollArea,
    QTextBrowser,
    QWidget,
)

from dopplerlens.app.gui.dialogs.base import FormDialog
from dopplerlens.app.gui.widgets import ActionRegistry, create_row, wrap_layout
from dopplerlens.core.utils.errors import UserError

_PAGE_NAMES = (
    "quickstart",
    "concepts",
    "datasets",
    "review",
    "training",
    "evaluation",
    "reference",
    "benchmarks",
    "development",
    "changelog",
)
_MARKDOWN = QTextDocument.ResourceType.MarkdownResource
_IMAGE_WIDTH_PX = 760  # fits the dialog at its initial size


class ShortcutsDialog(FormDialog):
    def __init__(self, parent: QWidget, actions: ActionRegistry) -> None:
        super().__init__(parent, "Keyboard shortcuts", "Save", self._save_shortcuts)
        self._actions = actions
        rows = QFormLayout()
        self.editors = {name: QKeySequenceEdit(action.shortcut()) for name, action in actions.items()}
        for name, editor in self.editors.items():
            editor.setMaximumSequenceLength(1)
            editor.setClearButtonEnabled(True)
            rows.addRow(actions[name].iconText(), editor)
        area = QScrollArea(widgetResizable=True)
        area.setWidget(wrap_layout(rows))
        area.setMinimumHeight(460)
        self.form.addRow(area)
        self.buttons.addButton(QDialogButtonBox.StandardButton.RestoreDefaults).clicked.connect(
            self._restore_defaults
        )

    def _restore_defaults(self) -> None:
        for name, editor in self.editors.items():
            editor.setKeySequence(QKeySequence(self._actions.default_keys[name]))

    def _save_shortcuts(self) -> None:
        keys = {name: editor.keySequence().toString() for name, editor in self.editors.items()}
        action_by_key: dict[str, str] = {}
        for name, key in keys.items():
            if key and action_by_key.setdefault(key, name) != name:
                conflicting_actions = " and ".join(
                    f"“{self._actions[action_name].iconText()}”" for action_name in (action_by_key[key], name)
                )
                raise UserError(f"{key} is set for both {conflicting_actions}.")
        self._actions.set_shortcuts(keys)


class _ManualBrowser(QTextBrowser):
    """Adds what Qt's Markdown reader lacks: links to headings, and images scaled to the page."""

    def doSetSource(self, url: QUrl | str, resource_type: QTextDocument.ResourceType = _MARKDOWN) -> None:
        super().doSetSource(url, resource_type)
        fragment = QUrl(url).fragment()
        block = self.document().begin()
        while fragment and block.isValid():
            if block.blockFormat().headingLevel() and block.text().lower().replace(" ", "-") == fragment:
                self.moveCursor(QTextCursor.MoveOperation.End)  # so that the heading scrolls to the top
                self.setTextCursor(QTextCursor(block))
                return
            block = block.next()

    def loadResource(self, resource_type: int, url: QUrl | str) -> object:
        if resource_type != QTextDocument.ResourceType.ImageResource.value:
            return super().loadResource(resource_type, url)
        image = QImage(self.source().resolved(url).toLocalFile())
        pixel_ratio = self.devicePixelRatio()
        image = image.scaledToWidth(
            round(_IMAGE_WIDTH_PX * pixel_ratio), Qt.TransformationMode.SmoothTransformation
        )
        image.setDevicePixelRatio(pixel_ratio)
        return image


class ManualDialog(QDialog):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Dopplerlens manual")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        directory = Path(str(files("dopplerlens.resources"))) / "docs"
        self._paths = [directory / f"{name}.md" for name in _PAGE_NAMES]
        self.titles = QListWidget()
        self.page = _ManualBrowser(openExternalLinks=True)
        self.titles.addItems(
            [path.read_text("utf-8").partition("\n")[0].lstrip("# ") for path in self._paths]
        )
        self.titles.setFixedWidth(180)
        self.page.document().setDocumentMargin(16)
        self.titles.currentRowChanged.connect(self._open_page)
        self.page.sourceChanged.connect(self._select_title)
        self.titles.setCurrentRow(0)
        self.setLayout(create_row(self.titles, self.page, margin=8))
        self.resize(1040, 680)

    def _open_page(self, index: int) -> None:
        if self.page.source().fileName() != self._paths[index].name:
            self.page.setSource(QUrl.fromLocalFile(self._paths[index]))

    def _select_title(self, url: QUrl) -> None:
        self.titles.setCurrentRow(_PAGE_NAMES.index(Path(url.fileName()).stem))
