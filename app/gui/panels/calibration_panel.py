"""The panel that previews and saves an offset to a camera's extrinsics, and estimates sensor offsets."""

from collections.abc import Callable
from functools import partial

from msgspec import structs
from PySide6.QtWidgets import QLineEdit, QPushButton, QWidget

from dopplerlens.app.gui.dialogs.base import FormDialog
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.widgets import (
    ValueComboBox,
    create_column,
    create_label,
    create_row,
    create_sliders,
    show_text,
)
from dopplerlens.core.datasets.calibration import (
    ALL_SCENES,
    ExtrinsicOffset,
    get_calibrations,
    read_calibrations,
    save_extrinsic_offset,
    set_active_calibration,
)
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.datasets.sensor_settings import read_overrides, save_overrides
from dopplerlens.core.datasets.validation.offsets import SensorOffsets, save_offsets
from dopplerlens.core.utils.errors import UserError

_INSTRUCTIONS = (
    "Adjust the extrinsics until boxes and returns align with the image. Once saved, they apply to labels, "
    "exports and training, and verdicts on pixels that moved are stale until you revert."
)


class CalibrationPanel(QWidget):
    def __init__(
        self, session: Session, options: Options, frames: Frames, reopen_project: Callable[[], None]
    ) -> None:
        super().__init__()
        self._session, self._options, self._frames = session, options, frames
        self._reopen_project = reopen_project
        self.calibration_combo = ValueComboBox("Active calibration", self._on_calibration_selected)
        self.calibration_combo.set_flexible_width()
        self.sliders = create_sliders(ExtrinsicOffset, self._on_slider_changed)
        for name, control in self.sliders.items():
            control.slider.setSingleStep(5 if name.endswith("deg") else 2)
        self.save, self.discard = QPushButton("Save…"), QPushButton("Discard")
        self.save.clicked.connect(self._open_save_dialog)
        self.discard.clicked.connect(lambda: options.set_calibration_preview(None))
        buttons, instructions = create_row(self.save, self.discard), create_label(_INSTRUCTIONS, "muted")
        self._offsets: SensorOffsets | None = None
        self._offsets_scene: Scene | None = None
        self.estimate_button = QPushButton("Estimate offsets")
        self.estimate_button.setToolTip("Measure the yaw and time offset between this camera and its radar")
        self.estimate_button.clicked.connect(self._estimate_offsets)
        self.apply_button = QPushButton("Apply")
        self.apply_button.setToolTip("Store the estimated offsets in the project")
        self.apply_button.clicked.connect(self._apply_offsets)
        self.offsets_label = create_label()
        self.overrides_label = create_label(role="muted")
        self.reset_button = QPushButton("Reset sensor settings")
        self.reset_button.clicked.connect(self._reset_overrides)
        self.setLayout(
            create_column(
                self.calibration_combo,
                *self.sliders.values(),
                buttons,
                instructions,
                create_row(self.estimate_button, self.apply_button),
                self.offsets_label,
                self.overrides_label,
                self.reset_button,
                None,
                margin=8,
            )
        )
        session.project_opened.connect(self._populate_calibrations)
        for signal in (options.changed, frames.location_changed):
            signal.connect(self._refresh_widgets)

    @property
    def extrinsic_offset(self) -> ExtrinsicOffset:
        """The previewed offset, or else the saved offset of the current camera and scene."""
        project, location = self._session.project, self._frames.location
        if self._options.preview_offset is not None or not (project and location):
            return self._options.preview_offset or ExtrinsicOffset()
        return get_calibrations(project.dataset).get_offset(location.camera, location.scene.name)

    def _populate_calibrations(self) -> None:
        project = self._session.project
        assert project
        stored = read_calibrations(project.folder)
        names = {"Dataset calibration": ""} | {
            f"{'Outdated' if name in stored.outdated else 'Saved'}: {name}": name for name in stored.overrides
        }
        self.calibration_combo.set_options(names, get_calibrations(project.dataset).active)
        overrides = read_overrides(project.folder).overrides
        lines = [override.format_line() for override in overrides]
        show_text(self.overrides_label, "\n".join(["Stored in the project:", *lines] if lines else []))
        self.reset_button.setVisible(bool(lines))
        self._offsets = None
        show_text(self.offsets_label, "")
        self._refresh_widgets()

    def _estimate_offsets(self) -> None:
        project, location = self._session.project, self._frames.location
        assert project and location

        def show_offsets(offsets: SensorOffsets) -> None:
            if self._session.project is project:
                self._offsets = offsets
                self._offsets_scene = location.scene
                show_text(self.offsets_label, "\n".join(offsets.format_lines()))
                self._refresh_widgets()

        estimate = partial(project.estimate_offsets, location.scene, location.camera)
        self._session.tasks.start_task("Estimating offsets", estimate, show_offsets)

    def _apply_offsets(self) -> None:
        project = self._session.project
        assert project and self._offsets and self._offsets_scene
        self._save_and_reopen(
            partial(save_offsets, project.dataset, project.folder, self._offsets_scene, self._offsets)
        )

    def _reset_overrides(self) -> None:
        assert self._session.project
        self._save_and_reopen(partial(save_overrides, self._session.project.folder, (), reset=True))

    def _save_and_reopen(self, save: Callable[[], None]) -> None:
        try:
            save()
        except UserError as error:
            self._session.report_error(str(error))
        else:
            self._reopen_project()

    def _refresh_widgets(self) -> None:
        is_previewing, is_editable = self._options.preview_offset is not None, not self._options.is_blind
        for slider in self.sliders.values():
            slider.show_value(self.extrinsic_offset)
            slider.setEnabled(is_editable)
        self.calibration_combo.setEnabled(is_editable)
        for button in (self.estimate_button, self.reset_button):
            button.setEnabled(is_editable)
        self.apply_button.setEnabled(is_editable and self._offsets is not None and not self._offsets.is_empty)
        self.save.setEnabled(is_previewing and is_editable)
        self.discard.setEnabled(is_previewing)  # also in an audit, which a preview blocks

    def _on_slider_changed(self, name: str, value: float) -> None:
        self._options.set_calibration_preview(structs.replace(self.extrinsic_offset, **{name: value}))

    def _on_calibration_selected(self, name: str) -> None:
        assert self._session.project
        try:
            set_active_calibration(self._session.project.folder, name)
        except UserError as error:
            self._session.report_error(str(error))
        self._reopen_project()

    def _open_save_dialog(self) -> None:
        project, location = self._session.project, self._frames.location
        assert project and location
        name_edit = QLineEdit(get_calibrations(project.dataset).active)
        scope_combo = ValueComboBox("Scenes to which the offset applies", lambda _: None)
        scope_combo.set_options(
            {f"Scene {location.scene.name}": 0, "All scenes without their own offset": 1}, 0
        )

        def save_calibration() -> None:
            scene = ALL_SCENES if scope_combo.currentIndex() else location.scene.name
            save_extrinsic_offset(
                project.folder,
                name_edit.text(),
                location.camera,
                scene,
                self.extrinsic_offset,
                replaced_scene=location.scene.name,
            )
            self._session.show_message(
                "Saved. Review → Review summary lists any verdicts that this made stale."
            )
            self._reopen_project()

        dialog = FormDialog(self, f"Save the calibration of {location.camera}", "Save", save_calibration)
        dialog.form.addRow("Name", name_edit)
        dialog.form.addRow("Apply to", scope_combo)
        name_edit.setFocus()
        dialog.open()
