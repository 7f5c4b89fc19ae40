"""The label filter's parameters, with kept and dropped counts for the frame and the scene."""

from contextlib import suppress
from functools import partial

from msgspec import structs
from PySide6.QtCore import QObject, Qt, QTimer, Signal
from PySide6.QtWidgets import QCheckBox, QLineEdit, QPushButton, QWidget

from dopplerlens.app.gui.dialogs.base import FormDialog
from dopplerlens.app.gui.panels.text_table import Column, TableRow, TextTable
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.loader import FrameRequest, LoadedFrame
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import Task
from dopplerlens.app.gui.widgets import (
    ValueComboBox,
    create_column,
    create_label,
    create_row,
    create_sliders,
    wrap_layout,
)
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.labels.frames import MissingRecordError, label_frame
from dopplerlens.core.labels.records import RANGE_BANDS, count_kept_and_dropped
from dopplerlens.core.labels.settings import (
    ConsensusFilter,
    PaperFilter,
    describe_settings,
    list_filter_names,
    load_filter,
    save_filter,
)
from dopplerlens.core.utils.arrays import Ints
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress

_COLUMNS = (
    Column("Range", "over 60 m"),
    Column("Moving", "888 / 888", True),
    Column("Not moving", "", True),
)
_SAVED_MESSAGE = "Saved in the project: exports, training and commands use these settings too."
_TEMPORARY_MESSAGE = "These settings are temporary, for a case, set or label. The project keeps its own. {}"
_TOOLTIPS = {
    "radius_px": "A return is dropped when a nearer one lies within this many pixels",
    "depth_gap_m": "Minimum depth gap to the occluding return",
    "sweeps": "An object must be seen in more sweeps than this to occlude. 0 trusts single returns.",
    "half_width_m": "Half the width that a car occludes, with its margin",
    "tolerance_mps": "Speeds closer than this agree",
    "max_dissent": "Scales the tolerated probability of occlusion. Raise it to keep more labels.",
}


class CountsTable(TextTable):
    """Kept and dropped label counts by range band and motion class."""

    def __init__(self) -> None:
        super().__init__(_COLUMNS, lambda index: self._table_rows[index])
        self._table_rows: list[TableRow] = []
        self.empty_text = "Counting…"
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setFixedHeight(self.row_height_px * (len(RANGE_BANDS) + 2) + 4)

    def show_counts(self, counts: Ints | None) -> None:
        band_counts = (
            () if counts is None else zip((*RANGE_BANDS, "all"), [*counts, counts.sum(axis=0)], strict=True)
        )
        self._table_rows = [
            TableRow((band, *(f"{kept} / {dropped}" for kept, dropped in pairs)))
            for band, pairs in band_counts
        ]
        if self._table_rows:  # the last row holds the totals, so it is the widest
            self.columns[1] = _COLUMNS[1]._replace(widest_text=self._table_rows[-1].cells[1])
        self.show_rows(len(self._table_rows))


class FilterPanel(QWidget):
    def __init__(self, session: Session, options: Options, frames: Frames) -> None:
        super().__init__()
        self._session = session
        self._options = options
        self._frames = frames
        self._scene_counter = SceneCounts(session, frames)
        self._is_in_view = False
        self.preset = ValueComboBox(
            "Preset", lambda label_filter: options.update_settings(filter=label_filter)
        )
        self.preset.setPlaceholderText("custom")
        self.preset.set_flexible_width()
        self.save = QPushButton("Save as…")
        self.save.clicked.connect(self._open_save_dialog)
        self.sliders = {
            filter_type: create_sliders(filter_type, self._on_slider_changed)
            for filter_type in (ConsensusFilter, PaperFilter)
        }
        self._groups = {
            filter_type: wrap_layout(create_column(*sliders.values()))
            for filter_type, sliders in self.sliders.items()
        }
        for name, slider in (self.sliders[ConsensusFilter] | self.sliders[PaperFilter]).items():
            slider.setToolTip(_TOOLTIPS[name])
        self.occlusion_checkboxes = {
            "box_occlusion": QCheckBox("Drop if occluded by boxes"),
            "lidar_occlusion": QCheckBox("Drop if occluded by lidar"),
        }
        for name, checkbox in self.occlusion_checkboxes.items():
            checkbox.clicked.connect(partial(self._on_occlusion_toggled, name))
        self.counts = CountsTable()
        self.scene_counts = CountsTable()
        tables = create_column(
            create_label("This frame: kept / dropped", "heading"),
            self.counts,
            create_label("Whole scene", "heading"),
            self.scene_counts,
        )
        self.no_filter_label = create_label("No filter applies to labels from boxes.", "muted")
        self.controls = wrap_layout(
            create_column(
                create_row(self.preset, self.save),
                *self._groups.values(),
                *self.occlusion_checkboxes.values(),
            )
        )
        self.scope = create_label(role="muted")
        self.restore = QPushButton("Use the project's settings")
        self.restore.clicked.connect(lambda: options.restore_settings())
        self.setLayout(
            create_column(
                self.scope, self.restore, self.no_filter_label, self.controls, tables, None, margin=8
            )
        )
        options.changed.connect(self._refresh_widgets)
        frames.changed.connect(self._update_counts)
        self._scene_counter.changed.connect(self._update_counts)

    def set_in_view(self, is_in_view: bool) -> None:
        """Enable counting only while the panel is in view.

        Qt's `isVisible` is also true for a dock behind another tab.
        """
        self._is_in_view = is_in_view
        self._update_counts()

    def _on_slider_changed(self, name: str, value: float) -> None:
        self._options.update_settings(filter=structs.replace(self._options.settings.filter, **{name: value}))

    def _on_occlusion_toggled(self, name: str) -> None:
        self._options.update_settings(**{name: self.occlusion_checkboxes[name].isChecked()})

    def _refresh_widgets(self) -> None:
        project = self._session.project
        settings = self._options.settings
        if project is None:
            return
        is_temporary = settings != self._options.project_settings
        project_settings_text = describe_settings(self._options.project_settings, project.filters)
        self.scope.setText(
            _TEMPORARY_MESSAGE.format(project_settings_text) if is_temporary else _SAVED_MESSAGE
        )
        self.restore.setVisible(is_temporary)
        has_radar_labels = project.dataset.has_unambiguous_doppler or settings.needs_tracks(project.dataset)
        self.no_filter_label.setVisible(not has_radar_labels)
        self.controls.setVisible(has_radar_labels)
        presets = {}
        for name in list_filter_names(project.filters):
            try:
                presets[name] = load_filter(name, project.filters)
            except UserError as error:
                self._session.show_message(str(error))
        self.preset.set_options(presets, settings.filter)
        for filter_type, group in self._groups.items():
            group.setVisible(isinstance(settings.filter, filter_type))
        for slider in self.sliders[type(settings.filter)].values():
            slider.show_value(settings.filter)
        for name, is_available in zip(
            self.occlusion_checkboxes, (project.dataset.has_boxes, project.dataset.lidars), strict=True
        ):
            self.occlusion_checkboxes[name].setChecked(getattr(settings, name))
            self.occlusion_checkboxes[name].setEnabled(bool(is_available) or getattr(settings, name))

    def _update_counts(self) -> None:
        if self._is_in_view and (current_frame := self._frames.current):
            self._scene_counter.request_counts(current_frame)
            self.counts.show_counts(count_kept_and_dropped(current_frame.labelled.labels))
            self.scene_counts.show_counts(self._scene_counter.counts)

    def _open_save_dialog(self) -> None:
        assert self._session.project
        name_edit = QLineEdit()
        filters_directory = self._session.project.filters

        def save_preset() -> None:
            save_filter(name_edit.text().strip(), self._options.settings.filter, filters_directory)
            self._refresh_widgets()

        dialog = FormDialog(self, "Save filter preset", "Save", save_preset)
        dialog.form.addRow("Name", name_edit)
        name_edit.setFocus()
        dialog.open()


_DEBOUNCE_MS = 250  # so that a dragged slider does not start a count at every step


_STAGE = "Counting the scene"


class SceneCounts(QObject):
    """Counts the current scene's kept and dropped labels in a debounced background task."""

    changed = Signal()

    def __init__(self, session: Session, frames: Frames) -> None:
        super().__init__(session)
        self._session = session
        self._frames = frames
        self.counts: Ints | None = None  # indexed by range band, motion class, and kept or dropped
        self._request: FrameRequest | None = None
        self._task: Task | None = None
        self._debounce_timer = QTimer(self, singleShot=True, interval=_DEBOUNCE_MS)
        self._debounce_timer.timeout.connect(self._start_counting)
        session.project_closing.connect(self._reset_counts)

    def request_counts(self, current_frame: LoadedFrame) -> None:
        """Schedule a count of the frame's scene with its settings, unless one was already requested."""
        request = current_frame.request
        scene_request = FrameRequest(
            request.location._replace(frame_index=0), request.settings, preview_offset=request.preview_offset
        )
        is_cancelled = self._task is not None and self._task.cancelled
        if scene_request != self._request or is_cancelled:
            self._reset_counts()
            self._request = scene_request
            self._debounce_timer.start()

    def _start_counting(self) -> None:
        if self._session.project and self._frames.current:
            self.request_counts(self._frames.current)  # the frame may have changed while hidden
            if not self._debounce_timer.isActive():
                self._task = self._session.tasks.start_task(
                    _STAGE,
                    partial(_count_scene_labels, self._session.project.dataset, self._frames.current),
                    self._on_counts_ready,
                )

    def _on_counts_ready(self, counts: Ints) -> None:
        self.counts = counts
        self._task = None
        self.changed.emit()

    def _reset_counts(self) -> None:
        if self._task:
            self._task.cancelled = True
        self._debounce_timer.stop()
        self.counts = self._request = self._task = None


def _count_scene_labels(dataset: Dataset, current_frame: LoadedFrame, progress: Progress) -> Ints:
    scene_data = current_frame.labelled.scene_data
    request = current_frame.request
    counts = 0 * count_kept_and_dropped(current_frame.labelled.labels)
    for index, frame in enumerate(scene_data.frames):
        progress(_STAGE, index / len(scene_data.frames))
        with suppress(MissingRecordError):
            counts += count_kept_and_dropped(
                label_frame(dataset, scene_data, frame, request.location.camera, request.settings).labels
            )
    return counts
