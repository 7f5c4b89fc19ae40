"""The tool bar of window-wide options: sensors, layers, colours, the model and jobs."""

from functools import partial

from PySide6.QtCore import QSize, Qt
from PySide6.QtWidgets import QMenu, QSizePolicy, QToolBar, QToolButton, QWidget

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.inference import InferenceController
from dopplerlens.app.gui.state.jobs import JobMonitor
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.widgets import ActionRegistry, ValueComboBox, create_icon, format_tooltip
from dopplerlens.app.rendering import colours
from dopplerlens.core.labels.settings import has_doppler
from dopplerlens.core.masks.cache import DEFAULT_DOWNLOAD_BYTES
from dopplerlens.core.questions.radar_answers import RADAR
from dopplerlens.core.questions.records import CAMERA

_MIN_CAMERA_WIDTH_PX = 80
_TARGETS = {"Velocity frame: ground": "ground", "Velocity frame: relative": "relative"}


class ToolBar(QToolBar):
    def __init__(
        self,
        session: Session,
        options: Options,
        frames: Frames,
        inference: InferenceController,
        jobs: JobMonitor,
        actions: ActionRegistry,
        workspace_tabs: QWidget,
    ) -> None:
        super().__init__("Tools", movable=False)
        self.setObjectName("tools")
        self.setIconSize(QSize(16, 16))
        self.toggleViewAction().setVisible(False)
        self._session = session
        self._options = options
        self._frames = frames
        self._inference = inference
        self._actions = actions
        self.camera = ValueComboBox("Camera", self._on_camera_selected)
        self.radars = ValueComboBox(
            "The radars that label this camera", lambda names: options.update_settings(radars=names)
        )
        self.source = ValueComboBox("Source of the auto-labels", options.select_source)
        self.colour = QToolButton(popupMode=QToolButton.ToolButtonPopupMode.InstantPopup)
        self.colour.setIcon(create_icon("palette-outline"))
        self.colour.setToolTip("Marker colour and its scale")
        self.colour.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.colour.setMenu(actions.menus["Colour"])
        self.target = ValueComboBox(
            "Reference frame of the radial velocity in queries and labels", options.set_target
        )
        self.model = QToolButton(popupMode=QToolButton.ToolButtonPopupMode.InstantPopup)
        self.model.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self.model.setMenu(QMenu(self.model))
        self.model.menu().aboutToShow.connect(self._populate_model_menu)
        self.jobs = QToolButton(toolButtonStyle=Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self.jobs.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.jobs.clicked.connect(actions["jobs"].trigger)
        # With a long model name at 1366 px, only the camera selector may shrink.
        self.camera.setMinimumWidth(_MIN_CAMERA_WIDTH_PX)
        for fixed_widget in (workspace_tabs, self.radars, self.source, self.target):
            fixed_widget.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        spacer = QWidget()
        spacer.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Preferred)
        for widget in (workspace_tabs, self.camera, self.radars, self.source, self.colour):
            self.addWidget(widget)
        self.addActions([actions[name] for name in ("kept", "filtered", "objects", "boxes", "proposals")])
        self.addAction(actions["heat"])
        inference.motion_maps.changed.connect(
            lambda: actions["heat"].setVisible(inference.motion_maps.is_available)
        )
        actions["heat"].setVisible(False)
        for widget in (spacer, self.target, self.model, self.jobs):
            self.addWidget(widget)
        options.changed.connect(self._refresh_widgets)
        frames.location_changed.connect(self._show_camera)
        inference.model_changed.connect(self._show_model)
        jobs.changed.connect(partial(self._show_jobs, jobs))
        self._show_model()
        self._show_jobs(jobs)

    def _on_camera_selected(self, camera: str) -> None:
        if self._frames.location:
            self._frames.seek_frame(self._frames.location._replace(camera=camera))

    def _show_camera(self) -> None:
        if self._session.project and self._frames.location:
            self.camera.set_options(
                {name: name for name in self._session.project.dataset.cameras}, self._frames.location.camera
            )

    def _refresh_widgets(self) -> None:
        if self._session.project:
            dataset = self._session.project.dataset
            radars = {"Facing radars": (), "All radars": ("all",)} | {
                name.removeprefix("RADAR_"): (name,) for name in dataset.radars
            }
            self.radars.set_options(radars, self._options.settings.radars)
            sources = (
                {"Label source: radar": "radar"} if has_doppler(dataset) or not dataset.has_boxes else {}
            )
            sources |= {"Label source: boxes": "boxes"} if dataset.has_boxes else {}
            self.source.set_options(sources, self._options.settings.source)
        for combo_box in (self.camera, self.radars, self.source):
            combo_box.setEnabled(not self._options.is_blind)
        self.target.set_options(_TARGETS, self._options.target)

    def _show_model(self) -> None:
        inference = self._inference
        status = {"loading": "Loading", "ready": "Model", "dead": "Stopped"}[inference.model_status]
        name = self.fontMetrics().elidedText(
            inference.model_name.rstrip("/").split("/")[-1], Qt.TextElideMode.ElideRight, 100
        )
        self.model.setText(f"{status}: {name}".replace("&", "&&"))
        self.model.setToolTip(format_tooltip(inference.model_error or inference.model_name))
        self.model.setIcon(
            create_icon("alert", colours.ERROR) if inference.model_status == "dead" else create_icon("brain")
        )

    def _show_jobs(self, jobs: JobMonitor) -> None:
        states = [status.state for status in jobs.statuses.values() if status.is_active]
        counts = {"running": len(states) - states.count("queued"), "queued": states.count("queued")}
        texts = [f"{count} {state}" for state, count in counts.items() if count]
        self.jobs.setText(texts[0] if texts else "Jobs")  # both do not fit on a small screen
        self.jobs.setToolTip("\n".join([*texts, self._actions["jobs"].toolTip()]))
        self.jobs.setIcon(create_icon("progress-clock", colours.ACCENT if texts else colours.TEXT))

    def _populate_model_menu(self) -> None:
        menu = self.model.menu()
        menu.clear()
        recent_names = self._session.preferences.get_value("models", list[str], [])
        for name in dict.fromkeys([RADAR, CAMERA, *recent_names]):
            text = name.replace("&", "&&")
            if name == CAMERA and name not in recent_names:
                text += f" (downloads {DEFAULT_DOWNLOAD_BYTES / 1e6:.0f} MB once)"
            menu.addAction(text).triggered.connect(partial(self._load_model, name))
        menu.addSeparator()
        menu.addActions([self._actions["load_model"], self._actions["restart_model"]])

    def _load_model(self, name: str) -> None:
        self._inference.load_model(name)
