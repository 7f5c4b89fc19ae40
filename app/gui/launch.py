"""Start Qt, apply the theme and run the window."""

import gc
import signal
import sys
from importlib.resources import files
from pathlib import Path
from string import Template

from PySide6.QtGui import QColor, QPalette
from PySide6.QtWidgets import QApplication
from threadpoolctl import threadpool_limits

from dopplerlens.app.gui.main import MainWindow
from dopplerlens.app.gui.state.opening import DatasetOpener, State
from dopplerlens.app.gui.widgets import create_icon
from dopplerlens.app.rendering import colours

_Role = QPalette.ColorRole


class ModelImportBlocker:
    """A meta path finder that blocks the large, slow model libraries in the GUI process."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("torch", "transformers", "triton"):
            raise ModuleNotFoundError(f"{name} belongs in a model's process, not the window's.", name=name)


def apply_theme(application: QApplication) -> None:
    palette = QPalette(QColor(colours.CONTROL_BACKGROUND), QColor(colours.PANEL))
    roles_by_colour = {
        colours.TEXT: (
            _Role.WindowText,
            _Role.Text,
            _Role.ButtonText,
            _Role.ToolTipText,
            _Role.HighlightedText,
        ),
        colours.BACKDROP: (_Role.Base,),
        colours.CONTROL_BACKGROUND: (_Role.ToolTipBase,),
        colours.SELECTION: (_Role.Highlight,),
        colours.MUTED: (_Role.PlaceholderText,),
        colours.ACCENT: (_Role.Link, _Role.Accent),
    }
    for colour, roles in roles_by_colour.items():
        for role in roles:
            palette.setColor(role, QColor(colour))
    for role in roles_by_colour[colours.TEXT]:
        palette.setColor(QPalette.ColorGroup.Disabled, role, QColor(colours.UNKNOWN))
    application.setStyle("Fusion")
    application.setPalette(palette)
    stylesheet = files("dopplerlens.assets").joinpath("theme.qss").read_text("utf-8")
    application.setStyleSheet(Template(stylesheet).substitute(vars(colours)))
    application.setWindowIcon(create_icon("radar", colours.ACCENT))


def show_window(
    dataset_path: Path | None,
    project_directory: Path | None = None,
    model: str | None = None,
    reviewer: str | None = None,
) -> MainWindow:
    """Show a main window on `dataset_path`, or on the most recent dataset if it is None."""
    state = State()
    opener = DatasetOpener(state)
    # Opening starts first, so that it runs while the widgets are built.
    if dataset_path is not None:
        opener.open_dataset(dataset_path, project_directory, reviewer)
    elif opener.recent_paths:
        opener.open_recent(opener.recent_paths[0])
    window = MainWindow(state, opener)
    state.session.tasks.changed.emit()
    if model:
        window.inference.load_model(model)
    window.show()
    return window


def reduce_gui_latency() -> None:
    """Reduce GUI thread stalls from garbage collection, GIL contention and BLAS threads."""
    gc.freeze()  # later collections skip the existing modules and widgets
    sys.setswitchinterval(0.001)  # a paint acquires the GIL dozens of times, waiting this long each time
    threadpool_limits(1, "blas")  # idle BLAS threads busy-wait after each small matrix product


def run_window(
    dataset_path: Path | None, project_directory: Path | None, model: str | None, reviewer: str | None
) -> None:
    sys.meta_path.insert(0, ModelImportBlocker())
    application = QApplication(["dopplerlens"])
    apply_theme(application)
    window = show_window(dataset_path, project_directory, model, reviewer)
    reduce_gui_latency()
    signal.signal(signal.SIGINT, lambda *_: window.close())
    application.exec()
