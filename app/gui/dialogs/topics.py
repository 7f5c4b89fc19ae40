"""The dialog that chooses a bag's topics, with a live overlay of the chosen radars on the camera."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from msgspec import structs
from PySide6.QtCore import QPointF, QRectF, QSizeF, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPaintEvent
from PySide6.QtWidgets import (
    QBoxLayout,
    QFileDialog,
    QFormLayout,
    QHBoxLayout,
    QHeaderView,
    QPushButton,
    QSizePolicy,
    QSlider,
    QTreeWidget,
    QTreeWidgetItem,
    QWidget,
)

from dopplerlens.app.gui.dialogs.base import FormDialog
from dopplerlens.app.gui.state.tasks import AsyncCache, TaskRunner
from dopplerlens.app.gui.widgets import (
    ValueComboBox,
    create_column,
    create_label,
    create_row,
    format_tooltip,
    show_text,
)
from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.markers import MarkerStyle, draw_caption, draw_marker
from dopplerlens.app.rendering.overlay import convert_to_qimage
from dopplerlens.core.datasets.bags import settings as bag_settings
from dopplerlens.core.datasets.bags.choices import (
    Preview,
    TopicChooser,
    describe_topic,
    load_preview,
    set_camera_keys,
    set_radar_field,
)
from dopplerlens.core.datasets.bags.rig import BagRig
from dopplerlens.core.datasets.bags.settings import BagSettings
from dopplerlens.core.utils.errors import SensorFileError, UserError
from dopplerlens.core.utils.files import compute_digest

_SLIDER_STEP_COUNT = 200
_MAX_DRAWN_RETURNS = 4000
_MARKER_RADIUS_PX = 5.5
_BEV_RANGE_M = 80.0
_RING_SPACING_M = 20
_CONTENT_STRETCH = 1000  # so that the spacer above a form's buttons gets no height
_JSON_FILTER = "Calibration (*.json)"
_Checked = Qt.CheckState.Checked


class _LoadedPreview(NamedTuple):
    rig: BagRig
    preview: Preview | None
    image: QImage | None
    error_message: str


class PreviewView(QWidget):
    """Shows the returns on the image, or from above if nothing projects into it."""

    def __init__(self) -> None:
        super().__init__()
        self.loaded: _LoadedPreview | None = None
        self.setMinimumSize(560, 330)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)

    def paintEvent(self, event: QPaintEvent) -> None:
        area = QRectF(self.rect())
        with QPainter(self) as painter:
            painter.fillRect(area, QColor(colours.CONTROL_BACKGROUND))
            if not (self.loaded and (preview := self.loaded.preview)):
                return
            if image := self.loaded.image:
                bounds = QRectF(
                    QPointF(), QSizeF(image.size()).scaled(area.size(), Qt.AspectRatioMode.KeepAspectRatio)
                )
                bounds.moveCenter(area.center())
                painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
                painter.drawImage(bounds, image)
                is_visible = ((preview.uv >= 0) & (preview.uv < (image.width(), image.height()))).all(axis=1)
                positions_px = preview.uv * bounds.width() / image.width() + (bounds.left(), bounds.top())
                caption = f"{is_visible.sum():,} of {len(is_visible):,} returns in the image"
            else:
                pixels_per_m = area.height() / _BEV_RANGE_M
                origin = QPointF(area.center().x(), area.height() * 0.9)
                painter.setRenderHint(QPainter.RenderHint.Antialiasing)
                painter.setPen(QColor(colours.UNKNOWN))
                for range_m in range(_RING_SPACING_M, int(_BEV_RANGE_M) + 1, _RING_SPACING_M):
                    painter.drawEllipse(origin, range_m * pixels_per_m, range_m * pixels_per_m)
                positions_px = (origin.x(), origin.y()) - preview.vehicle_xy_m[:, ::-1] * pixels_per_m
                is_visible = (np.abs(positions_px) < 2 * max(self.width(), self.height())).all(axis=1)
                caption = f"{len(is_visible):,} returns from above, with a ring every {_RING_SPACING_M} m"
            indices = np.flatnonzero(is_visible)
            indices = indices[:: len(indices) // _MAX_DRAWN_RETURNS + 1]
            colour_indices = colours.SCALES["relative"].get_indices(preview.radial_relative_mps[indices])
            for (x, y), colour_index in zip(positions_px[indices].tolist(), colour_indices, strict=True):
                style = MarkerStyle("stationary", colours.PALETTES["relative"][colour_index])
                draw_marker(painter, x, y, style, _MARKER_RADIUS_PX, self.devicePixelRatioF())
            alignment = Qt.AlignmentFlag.AlignBottom | Qt.AlignmentFlag.AlignLeft
            draw_caption(
                painter, area, alignment, f"{caption}. Blue approaches the radar, and orange recedes."
            )


class TopicsDialog(FormDialog):
    """Stores the choice in the project, and then calls `reopen`. `reason` says why the dialog opened."""

    def __init__(
        self,
        parent: QWidget,
        tasks: TaskRunner,
        chooser: TopicChooser,
        reason: str,
        reopen: Callable[[], object],
    ) -> None:
        super().__init__(parent, f"Topics of {chooser.recording.signature.name}", "Open", self._save_choice)
        self._chooser = chooser
        self._reopen = reopen
        self._settings = chooser.propose_settings()
        self._rig: BagRig | None = None
        self._request_key: tuple[str, int, str] = ("", 0, "")
        self._previews = AsyncCache[_LoadedPreview](tasks, "bag preview", 8, self._show_preview)
        self.finished.connect(self._previews.stop_worker)
        self._is_open = True
        self.finished.connect(lambda: setattr(self, "_is_open", False))

        self.topic_list = QTreeWidget()
        self.topic_list.setRootIsDecorated(False)
        self.topic_list.setMinimumWidth(540)
        self.topic_list.setHeaderLabels(["Topic", "Frame", "Content"])
        self.topic_list.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self.items = {**self._add_group("Radars", "cloud"), **self._add_group("Cameras", "image")}
        self.topic_list.expandAll()
        self.topic_list.itemChanged.connect(self._on_item_checked)
        self.topic_list.currentItemChanged.connect(self._request_preview)
        self.doppler_field = self._create_combo_box(
            "The field with the relative radial velocity", self._set_doppler_field
        )
        self.camera_info = self._create_combo_box(
            "The first camera's calibration", partial(self._set_camera_key, "camera_info")
        )
        self.rectified = self._create_combo_box(
            "Whether the lens distortion has been removed", partial(self._set_camera_key, "rectified")
        )
        self.poses = self._create_combo_box("The source of the vehicle's poses", self._set_poses)
        options = QFormLayout()
        options.addRow("Doppler field", self.doppler_field)
        options.addRow("CameraInfo", self.camera_info)
        options.addRow("Images", self.rectified)
        options.addRow("Poses", self.poses)
        self.load_button = QPushButton("Load calibration…", autoDefault=False)
        self.load_button.clicked.connect(self._load_calibration)
        self.save_button = QPushButton("Save for other bags…", autoDefault=False)
        self.save_button.clicked.connect(self._export_settings)

        self.view = PreviewView()
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self.slider.setMaximum(_SLIDER_STEP_COUNT)
        self.slider.setToolTip("Time in the recording")
        self.slider.valueChanged.connect(self._request_preview)
        self.notes = create_label(role="muted")
        self.form.addRow(create_label(_drop_command_hint(reason) or "The project stores this choice."))
        left_column = create_column(
            self.topic_list, options, create_row(self.load_button, self.save_button, None)
        )
        columns = QHBoxLayout()
        columns.addLayout(left_column, 2)
        columns.addLayout(create_column(self.view, self.slider), 3)
        layout = cast(QBoxLayout, self.layout())
        layout.insertLayout(1, columns, _CONTENT_STRETCH)
        layout.insertWidget(2, self.notes)
        self.resize(1280, 540)
        self._apply_settings(self._settings)

    def _add_group(self, title: str, role: str) -> dict[str, QTreeWidgetItem]:
        group = QTreeWidgetItem(self.topic_list, [title])
        group.setFlags(Qt.ItemFlag.ItemIsEnabled)
        group.setForeground(0, QColor(colours.MUTED))
        items = {}
        for topic in self._chooser.recording.topics.values():
            if topic.role == role:
                item = items[topic.name] = QTreeWidgetItem(
                    group, [topic.name, topic.frame_id, describe_topic(topic)]
                )
                item.setToolTip(0, format_tooltip(f"{topic.type_name}, {topic.message_count:,} messages"))
                item.setDisabled(bool(topic.error))
        return items

    def _create_combo_box(self, tooltip_text: str, on_selected: Callable[[Any], object]) -> ValueComboBox:
        combo_box = ValueComboBox(tooltip_text, on_selected)
        combo_box.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        combo_box.set_flexible_width()
        return combo_box

    def _list_chosen_topics(self, role: str) -> list[str]:
        """Return the chosen topics of `role`, in the order of their sensors."""
        entries = self._settings.radars if role == "cloud" else self._settings.cameras
        names = [str(entry.get("topic")) for entry in (entries or {}).values()]
        if self._rig:
            sensors = self._rig.calibration.radars if role == "cloud" else self._rig.calibration.cameras
            names = [self._rig.topics.get(sensor, "") for sensor in sensors]
        return [name for name in names if name in self.items]

    def _pin_topics(self) -> BagSettings:
        """Return the settings with the detected topics written out, so that their keys can be set."""
        return bag_settings.choose_topics(
            self._settings, self._list_chosen_topics("cloud"), self._list_chosen_topics("image")
        )

    def _on_item_checked(self, item: QTreeWidgetItem) -> None:
        topic = self._chooser.recording.topics[item.text(0)]
        topics = self._chooser.recording.topics
        is_checked = item.checkState(0) == _Checked
        # Checking a topic replaces another one of the same sensor.
        chosen = [
            name
            for name in self._list_chosen_topics(topic.role or "")
            if name != topic.name
            and not (is_checked and topics[name].frame_id == topic.frame_id and topic.role == "image")
        ] + [topic.name] * is_checked
        radars, cameras = (chosen, None) if topic.role == "cloud" else (None, chosen)
        self._apply_settings(bag_settings.choose_topics(self._pin_topics(), radars, cameras))

    def _set_doppler_field(self, field_name: str) -> None:
        self._apply_settings(set_radar_field(self._pin_topics(), field_name))

    def _set_camera_key(self, key: str, value: str | bool | None) -> None:
        self._apply_settings(set_camera_keys(self._pin_topics(), **{key: value}))

    def _set_poses(self, topic: str | None) -> None:
        self._apply_settings(structs.replace(self._settings, poses=topic))

    def _apply_settings(self, settings: BagSettings) -> None:
        """Resolve `settings`, which reads no message, and show the result in every control."""
        self._settings = settings
        self._rig = None
        try:
            if settings.radars == {}:
                raise UserError("Check at least one radar.")
            self._rig = self._chooser.resolve_rig(settings)
        except UserError as error:
            show_text(self.error_label, _drop_command_hint(str(error)))
        else:
            show_text(self.error_label, "")
        radar_topics = self._list_chosen_topics("cloud")
        camera_topics = self._list_chosen_topics("image")
        self.topic_list.blockSignals(True)
        for name, item in self.items.items():
            item.setCheckState(
                0, _Checked if name in radar_topics + camera_topics else Qt.CheckState.Unchecked
            )
        self.topic_list.blockSignals(False)
        self.topic_list.viewport().update()
        self._show_options(radar_topics, camera_topics)
        self.save_button.setEnabled(self._rig is not None)
        show_text(self.notes, "\n".join(map(_drop_command_hint, self._rig.limitations)) if self._rig else "")
        self._request_preview()

    def _show_options(self, radar_topics: list[str], camera_topics: list[str]) -> None:
        recording = self._chooser.recording
        field_names = recording.topics[radar_topics[0]].field_names if radar_topics else []
        columns = next(iter(self._rig.calibration.radars.values())).columns if self._rig else {}
        self.doppler_field.set_options(
            {name: name for name in field_names}, columns.get("doppler_mps", columns.get("doppler_kmh"))
        )
        camera_entry: Mapping[str, Any] = next(iter((self._settings.cameras or {}).values()), {})
        info_topics = {topic.name: topic.name for topic in recording.list_usable("camera_info")}
        self.camera_info.set_options({"Automatic": None} | info_topics, camera_entry.get("camera_info"))
        self.rectified.set_options(
            {"As the topic's name says": None, "Raw": False, "Rectified": True}, camera_entry.get("rectified")
        )
        pose_topics = [
            topic.name
            for topic in (*recording.list_usable("transforms"), *recording.list_usable("odometry"))
            if any(edge.is_moving for edge in topic.edges)
        ]
        self.poses.set_options(
            {"Automatic": None}
            | {name: name for name in pose_topics}
            | {"Estimate from radar": bag_settings.NONE},
            self._settings.poses,
        )
        self.doppler_field.setEnabled(bool(radar_topics))
        self.camera_info.setEnabled(bool(camera_topics))
        self.rectified.setEnabled(bool(camera_topics))

    def _request_preview(self) -> None:
        if not (rig := self._rig):
            self._request_key = ("", 0, "")
            self.view.loaded = None
            self.view.update()
            return
        current_topic = item.text(0) if (item := self.topic_list.currentItem()) else ""
        cameras = list(rig.calibration.cameras)
        camera = next((name for name in cameras if rig.topics.get(name) == current_topic), cameras[0])
        recording = self._chooser.recording
        fraction = self.slider.value() / _SLIDER_STEP_COUNT

        def load() -> _LoadedPreview:
            try:
                preview = load_preview(recording, rig, camera, fraction)
            except SensorFileError as error:
                return _LoadedPreview(rig, None, None, str(error))
            return _LoadedPreview(
                rig, preview, None if preview.image is None else convert_to_qimage(preview.image), ""
            )

        self._request_key = (compute_digest((self._settings, list(rig.topics))), self.slider.value(), camera)
        self._previews.request_results({self._request_key: load})
        self._show_preview()

    def _show_preview(self) -> None:
        if self._is_open and (result := self._previews.get_result(self._request_key)) is not None:
            self.view.loaded = None if isinstance(result, str) else result
            show_text(self.error_label, result if isinstance(result, str) else result.error_message)
            self.view.update()

    def _load_calibration(self) -> None:
        if name := QFileDialog.getOpenFileName(self, "Load topics and calibration", "", _JSON_FILTER)[0]:
            try:
                self._apply_settings(
                    bag_settings.merge_settings(self._settings, bag_settings.read_settings(Path(name)))
                )
            except UserError as error:
                show_text(self.error_label, str(error))

    def _export_settings(self) -> None:
        if name := QFileDialog.getSaveFileName(self, "Save topics and calibration", "rig.json", _JSON_FILTER)[
            0
        ]:
            try:
                self._chooser.export_settings(self._settings, Path(name))
            except UserError as error:
                show_text(self.error_label, str(error))

    def _save_choice(self) -> None:
        if self._rig is None:
            raise UserError(self.error_label.text())
        bag_settings.save_project_settings(self._chooser.project_directory, self._settings)
        self._reopen()


def _drop_command_hint(message: str) -> str:
    """Return `message` without the command that it suggests, since the dialog has a control for that."""
    return (
        message.partition("Choose with `")[0]
        .replace(
            "Supply it with `dopplerlens topics DATA --calibration FILE`", "Supply it with Load calibration"
        )
        .strip()
    )
