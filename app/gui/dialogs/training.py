"""The dialog that starts training, with its preview of one example."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import structs
from PySide6.QtCore import QSignalBlocker
from PySide6.QtWidgets import QCheckBox, QComboBox, QFileDialog, QLineEdit, QPushButton, QSpinBox, QWidget

from dopplerlens.app.gui.dialogs.base import EvidenceDialog
from dopplerlens.app.gui.dialogs.job_dialog import JobDialog
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.widgets import (
    create_label,
    create_row,
    parse_names,
    show_text,
    split_arguments,
    wrap_layout,
)
from dopplerlens.core.datasets.time_gaps import select_same_recording
from dopplerlens.core.jobs.records import LaunchConfig
from dopplerlens.core.project import Project
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.questions.records import Answer
from dopplerlens.core.snapshots.splits import Split
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import expand_user_path
from dopplerlens.core.utils.progress import Progress
from dopplerlens.training.model_kind import LoopRecipe, PixelModelKind, SceneModelKind
from dopplerlens.training.recipes import list_presets, read_preset_description, resolve_preset
from dopplerlens.training.registry import MODEL_KINDS, get_model_kind
from dopplerlens.training.runs import get_next_run_directory
from dopplerlens.training.starting import Training, prepare_training

_MODEL_KINDS_BY_NAME = {name: get_model_kind(name) for name in MODEL_KINDS}
_PIXEL_DESCRIPTION = (
    "Trains on the kept labels, using the window's filter, label source and camera, with verdicts applied. "
    "A snapshot is taken at the start, so you can keep reviewing or close the window."
)
_SCENE_DESCRIPTION = (
    "Trains on windows of ten radar sweeps, with tracks and your verdicts on the scene questions as "
    "labels. A snapshot is taken at the start, so you can keep reviewing or close the window."
)
_HOLD_OUT_MODES = _BY_SCENE, _BY_FOLD, _WITHIN_SCENE = (
    "Whole scenes",
    "One fold of the scenes",
    "Each scene's last frames",
)


def create_example_builder(
    session: Session, options: Options, selection: Selection, frames: Frames, recipe: LoopRecipe
) -> Callable[[], Answer]:
    """Return a function that builds one training example for the preview.

    A pixel model uses the selected label, or else the frame's first kept label. A scene model uses the
    frame's window of sweeps.
    """
    kind = _MODEL_KINDS_BY_NAME[recipe.kind_name]
    if isinstance(kind, SceneModelKind):
        if not (session.project and frames.current):
            raise UserError("No frame is shown yet. Go to one to preview its window.")
        return partial(kind.build_example_preview, recipe, session.project, frames.current.labelled.frame.id)
    kept_labels = (
        row.label for row in (selection.selected, *frames.rows) if row and row.label.kept and row.label.u
    )
    if frames.current is None or (label := next(kept_labels, None)) is None:
        raise UserError("This frame has no kept label to preview. Go to one that has.")
    scene_data = frames.current.labelled.scene_data
    camera_record = frames.current.labelled.shot
    question = question_at(scene_data, label.frame, camera_record, label.u or 0, label.v or 0, options.target)
    assert isinstance(kind, PixelModelKind)
    return partial(kind.build_example_preview, recipe, question, label)


class TrainDialog(JobDialog):
    def __init__(
        self,
        parent: QWidget,
        session: Session,
        options: Options,
        selection: Selection,
        frames: Frames,
        project: Project,
        on_launched: Callable[[Path], None],
    ) -> None:
        super().__init__(parent, session, "Train model", on_launched)
        self._project = project
        self._output_directory = get_next_run_directory(project)
        self._training = self._pixel_training_defaults = Training(
            settings=frames.camera_settings, target=options.target
        )
        self.recipe = QComboBox()
        self.steps = QSpinBox(maximum=10**8, singleStep=100)
        self._session = session
        self._options = options
        self._selection = selection
        self._frames = frames
        self.model = QComboBox()
        self.preview = QPushButton("Preview example", autoDefault=False)
        self.model.addItems([kind.title for kind in _MODEL_KINDS_BY_NAME.values()])
        self.overrides_edit = QLineEdit()
        self.description_label = create_label(role="muted")
        self.steps.setSpecialValueText("as in the recipe")
        self.train_on = QLineEdit(placeholderText="The train split, or comma-separated scenes and conditions")
        self.val_edit = QLineEdit(placeholderText="The val split, or the rest")
        self.hold_out = QComboBox()
        self.run_directory_edit = QLineEdit(str(self._output_directory))
        self.fold = QSpinBox(minimum=1, prefix="fold ")
        self.folds = QSpinBox(minimum=2, value=5, prefix="of ")
        self.last_frames = QSpinBox(minimum=1, maximum=10**6, value=10, suffix=" frames")
        self.pack = QCheckBox()
        self.recipe_description_label = create_label(role="muted")
        self.split_description_label = create_label(role="muted")
        self.split_error_label = create_label(role="warning")
        for label in (self.recipe_description_label, self.split_description_label, self.split_error_label):
            label.setMinimumWidth(520)  # otherwise the form reserves height for one word per line
        file_button = QPushButton("File…", autoDefault=False)
        browse_button = QPushButton("Browse…", autoDefault=False)
        self._hold_out_fields = [
            self.val_edit,
            wrap_layout(create_row(self.fold, self.folds, None)),
            wrap_layout(create_row(self.last_frames, None)),
        ]

        self.form.addRow(self.description_label)
        self.form.addRow("Model", create_row(self.model, self.preview, None))
        self.form.addRow(
            "Recipe",
            create_row(self.recipe, file_button, create_label("Steps", wrap=False), self.steps, None),
        )
        self.form.addRow("", self.recipe_description_label)
        self.form.addRow("Overrides", self.overrides_edit)
        self.form.addRow("Train on", self.train_on)
        self.form.addRow("Hold out", create_row(self.hold_out, *self._hold_out_fields))
        self.form.addRow("", self.split_description_label)
        self.form.addRow("", self.split_error_label)
        self.form.addRow("Run directory", create_row(self.run_directory_edit, browse_button))
        self.form.addRow("", self.pack)
        self._on_model_kind_changed()
        self.model.currentTextChanged.connect(self._on_model_kind_changed)
        self.preview.clicked.connect(self._show_example_preview)
        file_button.clicked.connect(self._choose_recipe)
        browse_button.clicked.connect(self._choose_directory)

    def build_cli_arguments(self) -> list[str]:
        return self._build_training().build_arguments(self._project, self._get_output_directory())

    def capture_inputs(self) -> None:
        self._training = self._build_training()
        self._output_directory = self._get_output_directory()

    def prepare_run_directory(self, launch: LaunchConfig, progress: Progress) -> Path:
        return prepare_training(
            self._project, self._training, self._output_directory, launch, progress=progress
        )

    def show_command(self) -> None:
        for index, field in enumerate(self._hold_out_fields):
            field.setVisible(index == self.hold_out.currentIndex())
        with suppress(UserError):  # the command field shows errors in the launch options
            self.recipe_description_label.setText(
                read_preset_description(self._kind, self._get_recipe_name())
            )
        try:
            split = self._describe_split()
            error_message = ""
        except UserError as error:
            split = ""
            error_message = str(error).replace("--train", "“Train on”").replace("--val", "“Hold out”")
        for label, text in ((self.split_description_label, split), (self.split_error_label, error_message)):
            label.setText(text)
            self.form.setRowVisible(label, bool(text))
        self.starts_job = not self.pack.isChecked()
        self.start_button.setText("Start" if self.starts_job else "Pack")
        super().show_command()

    @property
    def _kind(self) -> str:
        return list(_MODEL_KINDS_BY_NAME)[self.model.currentIndex()]

    @property
    def _is_scene_model(self) -> bool:
        return isinstance(_MODEL_KINDS_BY_NAME[self._kind], SceneModelKind)

    def _get_recipe_name(self) -> str:
        return resolve_preset(self._kind, self.recipe.currentText(), self.launch_form.build_launch())

    def _on_model_kind_changed(self) -> None:
        is_scene_model = self._is_scene_model
        hold_out_mode = self.hold_out.currentText()
        self.recipe.clear()
        self.recipe.addItems(list_presets(self._kind))
        with QSignalBlocker(self.hold_out):
            self.hold_out.clear()
            self.hold_out.addItems(
                [mode for mode in _HOLD_OUT_MODES if not (is_scene_model and mode == _WITHIN_SCENE)]
            )
            self.hold_out.setCurrentText(hold_out_mode)
        self.description_label.setText(_SCENE_DESCRIPTION if is_scene_model else _PIXEL_DESCRIPTION)
        self.overrides_edit.setPlaceholderText(
            f"Optional, for example: {_MODEL_KINDS_BY_NAME[self._kind].example_overrides}"
        )
        packed_content = "radar windows" if is_scene_model else "images"
        self.pack.setText(f"Do not train here: pack the run with its {packed_content}, for another machine")

    def _show_example_preview(self) -> None:
        try:
            build_example = create_example_builder(
                self._session,
                self._options,
                self._selection,
                self._frames,
                self._build_training().load_recipe(self.launch_form.build_launch()),
            )
        except UserError as error:
            show_text(self.error_label, str(error))
        else:
            self.run_in_background(
                "Building the example", build_example, lambda example: EvidenceDialog(self, example).show()
            )

    def _build_training(self) -> Training:
        overrides = tuple(
            split_arguments(re.sub(r"\s*=\s*", "=", self.overrides_edit.text()), "The overrides")
        )
        field_values = {
            "model": self._kind,
            "changes": overrides,
            "recipe": self._get_recipe_name(),
            "max_steps": self.steps.value() or None,
        }
        defaults = Training() if self._is_scene_model else self._pixel_training_defaults
        return structs.replace(
            defaults, split=self._build_split(), packed=self.pack.isChecked(), **field_values
        )

    def _get_output_directory(self) -> Path:
        """Return the entered run directory. A relative path is under the project's `runs` directory."""
        if not self.run_directory_edit.text().strip():
            raise UserError("Enter a new directory for the run.")
        return self._project.folder / "runs" / expand_user_path(self.run_directory_edit.text().strip())

    def _build_split(self) -> Split:
        train_on = parse_names(self.train_on)
        val = parse_names(self.val_edit)
        return {
            _BY_SCENE: Split(train_on, val),
            _BY_FOLD: Split(train_on, fold=(self.fold.value(), self.folds.value())),
            _WITHIN_SCENE: Split(train_on, within_scene=self.last_frames.value()),
        }[self.hold_out.currentText()]

    def _describe_split(self) -> str:
        """Return a summary of the selected split. Raise `UserError` if it is invalid for the dataset."""
        training = self._build_training()
        is_scene_model = self._is_scene_model
        split = training.resolve_split(training.load_recipe(self.launch_form.build_launch()))
        train_on, val = training.kind.split_scenes(self._project, split)
        if is_scene_model and not self._project.dataset.has_boxes:
            raise UserError("This dataset has no tracks, which Radar4D-VLM learns from.")
        if self.hold_out.currentText() == _WITHIN_SCENE:
            return f"Scenes: {len(val):,}. Training and validation share scenes, so every metric is flagged."
        counts = f"Scenes: {len(train_on):,} to train on, {len(val):,} held out."
        if select_same_recording(val, train_on):
            return (
                f"{counts} They share a recording, so a time gap separates them and every metric is flagged."
            )
        return f"{counts} None is in both."

    def _choose_recipe(self) -> None:
        if selected_path := QFileDialog.getOpenFileName(self, "Recipe", "", "Recipes (*.toml)")[0]:
            self.recipe.addItem(selected_path)
            self.recipe.setCurrentText(selected_path)

    def _choose_directory(self) -> None:
        if parent := QFileDialog.getExistingDirectory(self, "Select the parent of the run directory"):
            self.run_directory_edit.setText(str(Path(parent) / self._output_directory.name))
