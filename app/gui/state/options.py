"""The options that determine how a frame is labelled and drawn, and their storage in the project."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from msgspec import structs
from PySide6.QtCore import QObject, Signal

from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import describe_error
from dopplerlens.app.rendering.overlay import DisplayOptions
from dopplerlens.app.rendering.point_cloud import ProposalCentres
from dopplerlens.core.datasets.calibration import ExtrinsicOffset
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.settings import LabelSettings, describe_settings
from dopplerlens.core.project import Project
from dopplerlens.core.radar.associations import CLUSTERING_BASELINE
from dopplerlens.core.radar.imported_proposals import ImportedCentres
from dopplerlens.core.utils.errors import UserError


class Options(QObject):
    blind_changed = Signal()  # `changed` follows
    changed = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._session = session
        self.display = session.preferences.get_value("display", DisplayOptions, DisplayOptions())
        self.settings = LabelSettings()
        self.target: VelocityFrame = "ground"
        self.preview_offset: ExtrinsicOffset | None = None  # an unsaved calibration; it disables selection
        self.centres: ProposalCentres = CLUSTERING_BASELINE  # the source of the proposals
        self.model_point_count = 0  # as in `FrameRequest`
        self.is_blind = False  # a blind audit hides everything that hints at a label's correctness
        self.audit_settings: LabelSettings | None = None  # used for the current frame instead of `settings`
        self._override_owner: object = None  # the case or set whose settings replace the project's
        self._stored_settings = StoredSettings(self)
        self._stored_settings.failed.connect(session.error_reported)
        self._stored_settings.changed_externally.connect(self._on_stored_settings_changed)

    @property
    def project_settings(self) -> LabelSettings:
        """Return the settings that commands use. `settings` may differ, for a case, set or label."""
        settings = self._stored_settings.value
        project = self._session.project
        return settings.adapt_to_dataset(project.dataset) if project else settings

    def open_project(self, project: Project, previous: Project | None, target: VelocityFrame) -> None:
        """Reset the options for `project`, without emitting `changed`."""
        if isinstance(self.centres, ImportedCentres) and previous and previous.folder != project.folder:
            self.centres = CLUSTERING_BASELINE
        self._stored_settings.open_project(project)
        self.target = target
        self.preview_offset = None
        self._override_owner = None
        self.settings = self.project_settings
        show_proposals = not project.dataset.has_unambiguous_doppler or self.centres != CLUSTERING_BASELINE
        self.display = structs.replace(self.display, proposals=show_proposals)

    def close_project(self) -> None:
        self._stored_settings.close_project()

    def poll_project_settings(self) -> None:
        """Adopt label settings that another process has saved in the project."""
        self._stored_settings.poll_file()

    def update_display(self, **changes: Any) -> None:
        self.display = structs.replace(self.display, **changes)
        self._session.preferences.set_value("display", self.display)
        self.changed.emit()

    def set_target(self, target: VelocityFrame) -> None:
        self.target = target
        self.changed.emit()

    def update_settings(self, **changes: Any) -> None:
        """Apply `changes`, and save them in the project unless an override is in effect."""
        if self._override_owner is None:
            self._stored_settings.update_settings(changes)
        self.settings = structs.replace(self.settings, **changes)
        self.changed.emit()

    def select_source(self, source: str) -> None:
        if project := self._session.project:
            settings = self.settings.select_source(source, project.dataset)
            self.update_settings(source=source, unwrap_doppler=settings.unwrap_doppler)

    def show_settings(self, settings: LabelSettings) -> None:
        """Label the frames on screen with `settings`, without saving them in the project."""
        if settings != self.settings:
            self.settings = settings
            self.changed.emit()

    def apply_settings_override(self, owner: object, settings: LabelSettings) -> None:
        """Show the settings of a case or set, except `cameras`, until `restore_settings`."""
        settings = structs.replace(settings, cameras=())
        self._override_owner = None if settings == self.project_settings else owner
        self.show_settings(settings)

    def restore_settings(self, owner: object = None) -> None:
        """Show the project's settings again. With an `owner`, do so only if its override is in effect."""
        if owner in (None, self._override_owner):
            self._override_owner = None
            self.show_settings(self.project_settings)

    def set_calibration_preview(self, offset: ExtrinsicOffset | None) -> None:
        """Draw the current camera with `offset` instead of the saved one. None ends the preview."""
        self.preview_offset = offset
        self.changed.emit()

    def drop_calibration_preview(self) -> None:
        """End the preview without emitting `changed`, for a caller that is about to load another camera."""
        self.preview_offset = None

    def use_centres(self, centres: ProposalCentres, model_point_count: int | None = None) -> None:
        """Set the source of the proposals, and show their layer unless it is the clustering baseline."""
        self.centres = centres
        self.model_point_count = self.model_point_count if model_point_count is None else model_point_count
        self.update_display(proposals=self.display.proposals or centres != CLUSTERING_BASELINE)

    def set_blind(self, is_blind: bool, audit_settings: LabelSettings | None = None) -> None:
        if (is_blind, audit_settings) != (self.is_blind, self.audit_settings):
            self.is_blind = is_blind
            self.audit_settings = audit_settings
            self.blind_changed.emit()
            self.changed.emit()

    def _on_stored_settings_changed(self) -> None:
        assert self._session.project
        if self._override_owner is None:
            self.settings = self.project_settings
        self.changed.emit()
        text = describe_settings(self.project_settings, self._session.project.filters)
        self._session.show_message(f"The project's label settings were changed outside this window. {text}")


class StoredSettings(QObject):
    """The project's label settings file, saved in the background and polled for external changes."""

    changed_externally = Signal()  # by a command or another window
    failed = Signal(str)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.value = LabelSettings()
        self._project: Project | None = None
        self._on_disk: LabelSettings | str | None = None  # as last read or written, or the read error
        self._executor = ThreadPoolExecutor(1, "Saving label settings")  # one thread keeps the saves in order
        self._last_save: Future[None] | None = None

    def open_project(self, project: Project) -> None:
        self._project = project
        self._on_disk = None
        self.value = LabelSettings()
        self._reload_settings(project)

    def close_project(self) -> None:
        """Wait for pending saves, so that the next reader of the project sees them."""
        if self._last_save:
            wait([self._last_save])
        self._project = self._last_save = None

    def update_settings(self, changes: dict[str, Any]) -> None:
        if self._project and (value := structs.replace(self.value, **changes)) != self.value:
            self.value = value
            self._last_save = self._executor.submit(self._save_settings, self._project, value)

    def poll_file(self) -> None:
        is_saving = self._last_save is not None and not self._last_save.done()
        if self._project and not is_saving and self._reload_settings(self._project):
            self.changed_externally.emit()

    def _reload_settings(self, project: Project) -> bool:
        """Read the file, and return whether `value` changed. After a failed save, `value` stays."""
        previous = self._on_disk
        try:
            self._on_disk = settings = project.label_settings
        except UserError as error:
            self._on_disk = str(error)
            if self._on_disk != previous:
                self.failed.emit(str(error))
            return False
        if settings in (previous, self.value):
            return False
        self.value = settings
        return True

    def _save_settings(self, project: Project, settings: LabelSettings) -> None:
        try:
            project.save_label_settings(settings)
            self._on_disk = settings
        except Exception as error:
            self.failed.emit(
                f"The label settings were not saved, so only this window uses them. {describe_error(error)}"
            )
