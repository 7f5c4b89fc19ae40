"""Small dialogs: the generic form and text viewer, the choosers, and a model's inputs and outputs."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QSize, Qt, QUrl
from PySide6.QtGui import QDesktopServices, QPixmap
from PySide6.QtWidgets import (
    QDialog,
    QDialogButtonBox,
    QFileDialog,
    QFormLayout,
    QInputDialog,
    QLabel,
    QPlainTextEdit,
    QScrollArea,
    QWidget,
)

from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.widgets import (
    ModelField,
    create_column,
    create_label,
    create_row,
    show_text,
    wrap_layout,
)
from dopplerlens.app.rendering.overlay import convert_to_qimage
from dopplerlens.core.questions.records import Answer
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress

if TYPE_CHECKING:
    from dopplerlens.core.datasets.bags.choices import TopicChooser

_Button = QDialogButtonBox.StandardButton


class FormDialog(QDialog):
    """A form that calls `submit` on accept, and stays open to show a `UserError` that it raises."""

    def __init__(self, parent: QWidget, title: str, submit_text: str, submit: Callable[[], object]) -> None:
        super().__init__(parent)
        self._submit = submit
        self.setWindowTitle(title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setMinimumWidth(460)
        self.form = QFormLayout()
        self.error_label = create_label(role="error")
        self.error_label.hide()
        self.buttons = QDialogButtonBox(_Button.Ok | _Button.Cancel)
        self.buttons.button(_Button.Ok).setText(submit_text)
        self.buttons.accepted.connect(self.accept)
        self.buttons.rejected.connect(self.reject)
        self.setLayout(create_column(self.form, self.error_label, None, self.buttons, margin=12))

    def accept(self) -> None:
        try:
            self._submit()
        except UserError as error:
            show_text(self.error_label, str(error))
            self.resize(self.width(), max(self.height(), self.heightForWidth(self.width())))
        else:
            super().accept()


class TextDialog(QDialog):
    def __init__(self, parent: QWidget, title: str, text: str) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.page = QPlainTextEdit(text, readOnly=True)
        self.page.document().setDocumentMargin(8)
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Ok)
        buttons.accepted.connect(self.accept)
        self.setLayout(create_column(self.page, buttons, margin=12))
        buttons.button(QDialogButtonBox.StandardButton.Ok).setFocus()
        self.resize(760, min(140 + self.fontMetrics().lineSpacing() * text.count("\n"), 560))


Openers = Mapping[str, Callable[[], None]]

_DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def choose_dataset(parent: QWidget, openers: Openers) -> None:
    text = "This directory contains several datasets or versions. Select one."
    _create_dialog(parent, "Choose a dataset", text, openers).open()


def choose_topics(
    parent: QWidget, session: Session, chooser: TopicChooser, reason: str, reopen: Callable[[], object]
) -> None:
    from dopplerlens.app.gui.dialogs.topics import TopicsDialog  # it imports the bag libraries

    TopicsDialog(parent, session.tasks, chooser, reason, reopen).open()


def choose_project(parent: QWidget, openers: Openers) -> None:
    text = (
        "Several projects may match these recordings. Select one.\n"
        "Your choice is remembered, and the other projects stay as they are.\n"
        "To keep another's verdicts, run `dopplerlens review export DATA --project OTHER --out other.json`,\n"
        "then `dopplerlens review merge DATA other.json --project CHOSEN`."
    )
    dialog = _create_dialog(parent, "Choose a project", text, openers)
    dialog.setOption(QInputDialog.InputDialogOption.UseListViewForComboBoxItems)
    dialog.resize(min(parent.width(), 800), 240)
    dialog.open()


def _create_dialog(parent: QWidget, title: str, text: str, openers: Openers) -> QInputDialog:
    dialog = QInputDialog(parent)
    dialog.setWindowTitle(title)
    dialog.setLabelText(text)
    dialog.setComboBoxItems(list(openers))
    dialog.textValueSelected.connect(lambda name: openers[name]())
    return dialog


class ModelDialog(FormDialog):
    def __init__(self, parent: QWidget, load: Callable[[str], object]) -> None:
        super().__init__(parent, "Load model", "Load", lambda: load(self.name.get_model_name()))
        self.name = ModelField(_DEFAULT_MODEL)
        self.form.addRow("Name or directory", self.name.create_browse_row())
        description = (
            "A run directory, or a vision-language model. A name is downloaded from Hugging Face once; "
            "the one suggested takes 0.5 GB and runs on a CPU."
        )
        self.form.addRow(create_label(description, "muted"))
        self.name.setFocus()


def save_report(
    parent: QWidget, session: Session, default_name: str, write_report: Callable[[Path, Progress], object]
) -> None:
    """Prompt for an output path, call `write_report` in the background, and open the result."""
    name, _ = QFileDialog.getSaveFileName(parent, "Save report", default_name, "Web page (*.html)")
    if not name:
        return
    output_path = Path(name if Path(name).suffix else f"{name}.html")

    def on_saved(_: object) -> None:
        session.show_message(f"Saved the report as {output_path}")
        QDesktopServices.openUrl(QUrl.fromLocalFile(output_path))

    session.tasks.start_task(
        "Writing the report", partial(write_report, output_path), on_saved
    ).confirm_on_quit = True


_TRANSCRIPT_HEIGHT_PX = 170


class EvidenceDialog(QDialog):
    def __init__(self, parent: QWidget, answer: Answer) -> None:
        super().__init__(parent)
        self.setWindowTitle(f"Inputs and outputs of {answer.model}")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.images = [QLabel(pixmap=QPixmap.fromImage(convert_to_qimage(image))) for image in answer.images]
        scroll_area = QScrollArea(alignment=Qt.AlignmentFlag.AlignCenter)
        scroll_area.setWidget(images := wrap_layout(create_row(*self.images)))
        text = "\n\n".join(
            f"PROMPT  {exchange.prompt}\nREPLY  {exchange.reply}" for exchange in answer.exchanges
        )
        self.transcript = QPlainTextEdit(text, readOnly=True)
        self.transcript.setFixedHeight(_TRANSCRIPT_HEIGHT_PX)
        self.transcript.setVisible(bool(text))  # only a language model has a prompt
        description = "Input images, oldest first." if self.images else "No input images."
        description += " This model takes no prompt." * (not text)
        self.description_label = create_label(f"{description} {answer.note}", "muted")
        self.setLayout(create_column(self.description_label, scroll_area, self.transcript, margin=8))
        preferred_size = images.sizeHint() + QSize(30, 80 + _TRANSCRIPT_HEIGHT_PX * bool(text))
        self.resize(preferred_size.expandedTo(QSize(720, 200)).boundedTo(self.screen().availableSize() * 0.9))
