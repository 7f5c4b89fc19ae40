"""The export dialog: it selects content and output path, estimates the size and starts the task."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs
from PySide6.QtCore import QSignalBlocker
from PySide6.QtWidgets import QCheckBox, QComboBox, QFileDialog, QLineEdit, QPushButton, QSpinBox, QWidget

from dopplerlens.app.gui.dialogs.base import FormDialog
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import Task
from dopplerlens.app.gui.widgets import create_label, create_row
from dopplerlens.core.exports.export import (
    DEFAULT_MAX_LABELS,
    FORMATS,
    TABLE_FORMATS,
    TRAINER_FORMATS,
    check_export,
)
from dopplerlens.core.exports.manifest import Manifest
from dopplerlens.core.exports.named_sets import NamedSetMetadata, list_sets
from dopplerlens.core.exports.scene_questions import SCENE_FORMATS
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.settings import LabelSettings, describe_settings
from dopplerlens.core.project import Project
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress

_LABELS_DESCRIPTION = (
    "Uses the window's label settings and velocity frame. Rejected, unsure and stale labels are left out."
)
_SET_DESCRIPTION = (
    "Uses the set's own filter and label source. Rejected, unsure and stale labels are left out."
)
_SCENES_DESCRIPTION = "Answered from tracks. Rejected, unsure and stale answers are left out."
_MANIFEST_DESCRIPTION = "A manifest records the settings, the sign convention, hashes and the licence."
_TABLE_DESCRIPTION = "A flat table"
_FILE_DESCRIPTIONS = {
    "jsonl": "A question and its answer on each line",
    "mcap": "Tracks and labels, to open beside the recording in Foxglove or Rerun",
}
_TRAINER_DESCRIPTION = "A directory in this trainer's format, with the marked images"
# By the keyword parameter of `Project.export`.
_FLAG_TEXTS = {
    "reviewed_only": "Reviewed only",
    "balance": "Balance classes",
    "heading": "Speed-and-heading question",
    "mask_pixels": "Query pixels from masks",
}


class ExportDialog(FormDialog):
    def __init__(
        self,
        parent: QWidget,
        session: Session,
        options: Options,
        frames: Frames,
        project: Project,
        label_set: str | None = None,
    ) -> None:
        super().__init__(parent, "Export labels", "Export", self._start_export)
        assert frames.location
        self._session = session
        self._options = options
        self._project = project
        self._confirmed_overwrite_path = ""
        self._estimate_task: Task | None = None
        self.format_combo = QComboBox()
        self.scenes = QComboBox()
        self.cameras = QComboBox()
        self.content = QComboBox()
        self.description_label = create_label(_LABELS_DESCRIPTION, "muted")
        self.content.addItems(["Pixel labels", *["Scene questions"] * project.dataset.has_boxes])
        self.format_combo.addItems(FORMATS)
        self.scenes.addItems(
            ["all", frames.location.scene.name, *sorted({scene.split for scene in project.dataset.scenes})]
        )
        self.cameras.addItems([frames.location.camera, "all"])
        self._sets = list_sets(project.folder)
        self.label_set = QComboBox()
        self.label_set.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.label_set.addItems(["None: all labels", *(saved_set.name for saved_set in self._sets)])
        self.max_labels_spin = QSpinBox(minimum=1, maximum=10**8, singleStep=1000)
        self.max_labels_spin.setKeyboardTracking(False)
        self.max_labels_spin.setValue(DEFAULT_MAX_LABELS)
        self.flag_boxes = {name: QCheckBox(text) for name, text in _FLAG_TEXTS.items()}
        self._flag_row = create_row(*self.flag_boxes.values(), None)
        self.path = QLineEdit()
        browse_button = QPushButton("Choose…", autoDefault=False)
        self.size_label = create_label()
        self.form.addRow("Set", self.label_set)
        self.form.setRowVisible(self.label_set, bool(self._sets))
        self.form.addRow("Export", self.content)
        self.format_description_label = create_label(role="muted")
        self.form.addRow("Format", create_row(self.format_combo, self.format_description_label))
        self.form.addRow("Scenes", self.scenes)
        self.form.addRow("Cameras", self.cameras)
        self.form.addRow("Options", self._flag_row)
        self.form.addRow("Max labels", self.max_labels_spin)
        self.form.addRow("Save as", create_row(self.path, browse_button))
        self.form.addRow("Size", self.size_label)
        self.form.addRow(self.description_label)
        self.form.addRow(create_label(_MANIFEST_DESCRIPTION, "muted"))
        self.setMinimumSize(660, 310)
        browse_button.clicked.connect(self._choose_output_path)
        self.content.currentIndexChanged.connect(self._populate_formats)
        self.label_set.currentIndexChanged.connect(self._on_set_changed)
        self.format_combo.currentIndexChanged.connect(self._update_default_path)
        for signal in (
            self.format_combo.currentIndexChanged,
            self.scenes.currentIndexChanged,
            self.cameras.currentIndexChanged,
            self.max_labels_spin.valueChanged,
            *(box.toggled for box in self.flag_boxes.values()),
        ):
            signal.connect(self._estimate_size)
        self.finished.connect(self._cancel_estimate)
        if label_set in (names := [saved_set.name for saved_set in self._sets]):
            self.label_set.setCurrentIndex(names.index(label_set) + 1)
        else:
            self._populate_formats()
        self.path.setFocus()

    @property
    def _selected_set(self) -> NamedSetMetadata | None:
        return [None, *self._sets][self.label_set.currentIndex()]

    @property
    def _is_trainer_format(self) -> bool:
        return self.format_combo.currentText() in TRAINER_FORMATS

    @property
    def _is_scene_export(self) -> bool:
        return self.content.currentIndex() == 1

    def _on_set_changed(self) -> None:
        if self._selected_set:
            with QSignalBlocker(self.content):
                self.content.setCurrentIndex(self._selected_set.kind == "scene")
        self.content.setEnabled(not self._selected_set)
        self._populate_formats()

    def _populate_formats(self) -> None:
        export_format = self.format_combo.currentText()
        with QSignalBlocker(self.format_combo):
            self.format_combo.clear()
            self.format_combo.addItems(SCENE_FORMATS if self._is_scene_export else FORMATS)
            self.format_combo.setCurrentText(export_format)
        self.form.setRowVisible(self.cameras, not self._is_scene_export and not self._selected_set)
        self.form.setRowVisible(self._flag_row, not self._is_scene_export)
        description = (
            _SCENES_DESCRIPTION
            if self._is_scene_export
            else _SET_DESCRIPTION
            if self._selected_set
            else _LABELS_DESCRIPTION
        )
        if not self._is_scene_export:
            description = (
                f"{describe_settings(self._get_export_arguments()[1], self._project.filters)} {description}"
            )
        self.description_label.setText(
            f"{self._selected_set.about}\n{description}".strip() if self._selected_set else description
        )
        self._update_default_path()
        self._estimate_size()

    def _get_export_arguments(self) -> tuple[str, LabelSettings, list[str], VelocityFrame, int | None]:
        """Return the format, label settings, scenes, velocity frame and maximum label count."""
        settings = structs.replace(self._options.settings, cameras=(self.cameras.currentText(),))
        settings = self._selected_set.settings if self._selected_set else settings
        scenes = [self.scenes.currentText()] if self.scenes.currentIndex() else []
        max_labels = self.max_labels_spin.value() if self._is_trainer_format else None
        return self.format_combo.currentText(), settings, scenes, self._options.target, max_labels

    def _get_flags(self) -> dict[str, Any]:
        return {name: box.isChecked() and box.isEnabled() for name, box in self.flag_boxes.items()}

    def _update_default_path(self) -> None:
        directory = Path(self.path.text()).parent if self.path.text() else self._project.folder / "exports"
        stem = "scene-questions" if self._is_scene_export else "labels"
        if self._selected_set:
            stem = "-".join(re.findall(r"[^\W_]+", self._selected_set.name[:60])) or stem
        self.path.setText(
            str(
                directory
                / f"{stem}{'-' if self._is_trainer_format else '.'}{self.format_combo.currentText()}"
            )
        )
        self.path.selectAll()
        file_description = _FILE_DESCRIPTIONS.get(self.format_combo.currentText(), _TABLE_DESCRIPTION)
        self.format_description_label.setText(
            _TRAINER_DESCRIPTION if self._is_trainer_format else file_description
        )
        for name in ("heading", "mask_pixels"):
            self.flag_boxes[name].setEnabled(self.format_combo.currentText() not in TABLE_FORMATS)
        self.form.setRowVisible(self.max_labels_spin, self._is_trainer_format)

    def _estimate_size(self) -> None:
        self._cancel_estimate()
        self.size_label.setText("Estimating…")
        project = self._project
        export_arguments = self._get_export_arguments()
        export_format, _, scenes, *_ = export_arguments
        name = self._selected_set.name if self._selected_set else None
        is_scene_export = self._is_scene_export
        flags = self._get_flags()

        def format_estimate(progress: Progress) -> str:
            if is_scene_export:
                return project.estimate_scenes(export_format, scenes, progress, label_set=name).text
            return project.estimate(*export_arguments, progress, label_set=name, **flags).text

        self._estimate_task = self._session.tasks.start_task(
            "Estimating", format_estimate, self.size_label.setText
        )

    def _cancel_estimate(self) -> None:
        if self._estimate_task:
            self._estimate_task.cancelled = True

    def _choose_output_path(self) -> None:
        selected_path, _ = QFileDialog.getSaveFileName(self, "Export to", self.path.text())
        if selected_path:
            self._confirmed_overwrite_path = selected_path  # the file dialog has confirmed the overwrite
            self.path.setText(selected_path)

    def _start_export(self) -> None:
        project = self._project
        export_arguments = self._get_export_arguments()
        text = self.path.text().strip()
        # The export's task checks the content of an existing file, which takes seconds if it is large.
        output_path = project.check_output_location(text)
        check_export(self.format_combo.currentText(), output_path)
        if output_path.is_file() and text != self._confirmed_overwrite_path:
            self._confirmed_overwrite_path = text
            raise UserError(f"{output_path.name} exists. Export again to replace it.")

        def on_exported(manifest: Manifest) -> None:
            filter_text = [f"Filter: {manifest['filter']}."] if "filter" in manifest else []
            self._session.show_message(
                " ".join(
                    [
                        f"Exported {manifest['rows']:,} rows to {output_path}.",
                        *filter_text,
                        *manifest["warnings"],
                    ]
                )
            )

        export_format, _, scenes, *_ = export_arguments
        name = self._selected_set.name if self._selected_set else None
        export = partial(project.export, output_path, *export_arguments, label_set=name, **self._get_flags())
        if self._is_scene_export:
            export = partial(project.export_scenes, output_path, export_format, scenes, label_set=name)
        self._session.tasks.start_task("Exporting", export, on_exported).confirm_on_quit = True
