"""The Sets menu: saves the listed failure cases as a named set, and shows, reviews or exports a set."""

from functools import partial
from pathlib import Path

import numpy as np
from PySide6.QtWidgets import QLineEdit, QMenu

from dopplerlens.app.gui.dialogs.base import FormDialog
from dopplerlens.app.gui.dialogs.export import ExportDialog
from dopplerlens.app.gui.state.evaluation import EvaluationController
from dopplerlens.app.gui.state.failure_cases import FailureCaseController
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.review_queue import ReviewQueueController
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.widgets import ActionRegistry, create_label
from dopplerlens.core.exports import named_sets
from dopplerlens.core.failures.cases import save_set
from dopplerlens.core.failures.exploring import RowSelection
from dopplerlens.core.failures.records import Slice
from dopplerlens.core.failures.results import Results
from dopplerlens.core.project import Project
from dopplerlens.core.utils.arrays import Ints
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.formatting import format_count


class SetsMenu(QMenu):
    def __init__(
        self,
        actions: ActionRegistry,
        session: Session,
        options: Options,
        frames: Frames,
        evaluation: EvaluationController,
        case_controller: FailureCaseController,
        review_queue: ReviewQueueController,
    ) -> None:
        super().__init__("Sets", actions.window)
        self._session = session
        self._options = options
        self._frames = frames
        self._actions = actions
        self._evaluation = evaluation
        self._case_controller = case_controller
        self._review_queue = review_queue
        self.aboutToShow.connect(self._populate_menu)

    def open_save_dialog(self) -> None:
        analysis = self._evaluation.analysis
        if not (analysis and (project := self._session.project)):
            return
        name_edit = QLineEdit(
            named_sets.make_unique_set_name(project.folder, analysis.title),
            maxLength=named_sets.MAX_SET_NAME_LENGTH,
        )

        def start_saving() -> None:
            set_name = named_sets.validate_set_name(project.folder, name_edit.text())
            description = f"{analysis.results.metadata.name}: {analysis.title}"
            self._session.tasks.start_task(
                "Saving the set",
                lambda _: save_set(project, set_name, analysis.cases, description),
                lambda saved_set: self._session.show_message(
                    f"Saved {saved_set.name}. Use the Sets menu to review or export it."
                ),
            ).confirm_on_quit = True

        dialog = FormDialog(self._actions.window, "Save as set", "Save", start_saving)
        size_text = (
            f"{format_count(len(analysis.cases.rows), 'question')} of "
            f"{format_count(len(analysis.cases), 'case')}"
        )
        dialog.form.addRow(create_label(f"The set will hold the labels of all {size_text}.", "muted"))
        dialog.form.addRow("Name", name_edit)
        name_edit.selectAll()
        name_edit.setFocus()
        dialog.open()

    def _populate_menu(self) -> None:
        self.clear()
        self.addAction(self._actions["save_set"])
        self.addSeparator()
        if (project := self._session.project) is None:
            return
        errors: list[str] = []
        for saved_set in named_sets.list_sets(project.folder, errors):
            submenu = self.addMenu(f"{saved_set.name} ({saved_set.text})".replace("&", "&&"))
            submenu.addAction("Show cases").triggered.connect(partial(self._show_set, project, saved_set))
            if saved_set.kind == "pixel":
                submenu.addAction("Send to review").triggered.connect(
                    partial(self._send_to_review, saved_set)
                )
            submenu.addAction("Export…").triggered.connect(partial(self._export_set, project, saved_set))
            submenu.addSeparator()
            submenu.addAction("Remove").triggered.connect(partial(self._remove_set, project, saved_set))
        if errors:
            self._session.report_error(errors[0])

    def _show_set(self, project: Project, saved_set: named_sets.NamedSetMetadata) -> None:
        def find_rows(results: Results) -> Ints:
            """Return the sorted indices of the labelled rows of `results` whose ids are in `saved_set`."""
            row_indices = np.fromiter(
                results.ids.find_rows(
                    named_sets.open_set(project.folder, saved_set.name).read_label_ids()
                ).values(),
                np.intp,
            )
            if not len(row_indices := np.sort(row_indices[results.has_label[row_indices]])):
                raise UserError(
                    f"None of its questions is scored here. {saved_set.name} was saved from {origin}."
                )
            return row_indices

        origin = f"{Path(saved_set.run).name} ({saved_set.view})"
        self._evaluation.select_slice(Slice(saved_set.where["task"]), RowSelection(saved_set.name, find_rows))

    def _send_to_review(self, saved_set: named_sets.NamedSetMetadata) -> None:
        self._case_controller.close_case()
        self._review_queue.open_named_set(saved_set)

    def _export_set(self, project: Project, saved_set: named_sets.NamedSetMetadata) -> None:
        ExportDialog(
            self._actions.window, self._session, self._options, self._frames, project, saved_set.name
        ).open()

    def _remove_set(self, project: Project, saved_set: named_sets.NamedSetMetadata) -> None:
        message = f"Removed the set {saved_set.name}. Its labels and verdicts are untouched."
        self._session.tasks.start_task(
            "Removing the set",
            lambda _: named_sets.remove_set(project.folder, saved_set.name),
            lambda _: self._session.show_message(message),
        )
