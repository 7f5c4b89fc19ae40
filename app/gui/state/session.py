"""The open project, with the background tasks, preferences and user messages that belong to one window."""

import msgspec
from PySide6.QtCore import QObject, QSettings, Signal

from dopplerlens.app.gui.state.tasks import TaskRunner
from dopplerlens.core.datasets.records import SensorFileCount
from dopplerlens.core.project import Project
from dopplerlens.core.utils.files import get_data_home


class Session(QObject):
    project_opened = Signal()
    project_about_to_close = Signal()  # before `project_closing`, to restore overridden label settings
    project_closing = Signal()
    file_counts_changed = Signal()
    error_reported = Signal(str)
    misconfiguration_detected = Signal(object)  # a `MisconfiguredSensorError`
    message_shown = Signal(str)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.project: Project | None = None
        self.file_counts: list[SensorFileCount] = []  # per scene and sensor; empty until counted
        self.preferences = Preferences()
        self.tasks = TaskRunner(self)
        self.tasks.failed.connect(self.error_reported)

    def set_project(self, project: Project) -> None:
        """Replace `project`. `State.open_project` emits `project_opened` once every part has followed."""
        self.project = project
        self.file_counts = []

    def set_file_counts(self, file_counts: list[SensorFileCount]) -> None:
        self.file_counts = file_counts
        self.file_counts_changed.emit()

    def report_error(self, message: str) -> None:
        """Show `message` in the error banner, until the user dismisses it."""
        self.error_reported.emit(message)

    def show_message(self, message: str) -> None:
        """Show `message` in the status bar. An empty string clears it."""
        self.message_shown.emit(message)


_FORMAT_VERSION = 1


class Preferences:
    def __init__(self) -> None:
        self._settings = QSettings(str(get_data_home() / "window.ini"), QSettings.Format.IniFormat)
        # A file with a newer format version is never modified, so this session saves nothing.
        self._is_read_only = self.get_value("format", int, _FORMAT_VERSION) > _FORMAT_VERSION
        self.set_value("format", _FORMAT_VERSION)

    def get_value[Value](self, key: str, value_type: type[Value], default: Value) -> Value:
        """Return the value of `key`, or `default` if it is missing or not a valid `value_type`."""
        try:
            return msgspec.json.decode(str(self._settings.value(key, "")), type=value_type)
        except msgspec.DecodeError:
            return default

    def set_value(self, key: str, value: object) -> None:
        if not self._is_read_only:
            self._settings.setValue(key, msgspec.json.encode(value).decode())

    def add_recent(self, key: str, value: str, max_count: int = 8) -> None:
        """Move `value` to the front of the list at `key`, keeping at most `max_count` entries."""
        previous_values = [previous for previous in self.get_value(key, list[str], []) if previous != value]
        self.set_value(key, [value, *previous_values][:max_count])

    def flush_changes(self) -> None:
        self._settings.sync()
