"""The dock layout of each workspace: its default, and saving and restoring the user's changes."""

from collections.abc import Callable, Mapping

from PySide6.QtCore import QByteArray, QObject, Qt, QTimer
from PySide6.QtWidgets import QDockWidget, QMainWindow, QTabBar, QWidget

from dopplerlens.app.gui.state.session import Preferences

WORKSPACES = ("Explore", "Review", "Evaluate")
_LEFT = Qt.DockWidgetArea.LeftDockWidgetArea
_RIGHT = Qt.DockWidgetArea.RightDockWidgetArea
_BOTTOM = Qt.DockWidgetArea.BottomDockWidgetArea
# Saved layouts refer to a dock by its object name, so the name stays when the title changes.
_TITLES = {
    "Desk": "Review queue",
    "Close-up": "Crop",
    "Bird's-eye": "BEV",
    "Cases": "Failures",
    "Case": "Diagnosis",
    "Scene": "Questions",
    "Object": "Filmstrip",
}
_DEFAULT_LAYOUTS = {
    "Explore": {
        "Scenes": _LEFT,
        "Bird's-eye": _LEFT,
        "Inspector": _RIGHT,
        "Labels": _BOTTOM,
    },
    "Review": {"Desk": _LEFT, "Inspector": _RIGHT, "Close-up": _BOTTOM, "Bird's-eye": _BOTTOM},
    "Objects": {"Desk": _LEFT, "Inspector": _RIGHT, "Object": _BOTTOM},  # Review, by object
    "Evaluate": {"Cases": _LEFT},
    "Case": {"Cases": _LEFT, "Case": _RIGHT, "Radar evidence": _BOTTOM, "Bird's-eye": _BOTTOM},
}
# For each tabified dock, the dock that it is tabified with in each workspace.
_INSPECTOR_TAB_GROUP = {"Explore": "Inspector", "Review": "Inspector", "Objects": "Inspector", "Case": "Case"}
_BOTTOM_TAB_GROUP = {
    "Explore": "Labels",
    "Review": "Close-up",
    "Case": "Radar evidence",
    "Evaluate": "Labels",
}
_TABIFIED_WITH = {
    "Inspector": {"Case": "Case"},
    "Scene": _INSPECTOR_TAB_GROUP,
    "Filter": _INSPECTOR_TAB_GROUP,
    "Calibration": _INSPECTOR_TAB_GROUP,
    "3D": dict.fromkeys(("Explore", "Review", "Case"), "Bird's-eye"),
    "Objects": {"Explore": "Labels"},
    "Proposals": {"Explore": "Labels", "Review": "Close-up", "Case": "Radar evidence"},
    "Jobs": _BOTTOM_TAB_GROUP | {"Objects": "Object"},
    "Object": _BOTTOM_TAB_GROUP,
}
_VISIBLE_TABS = {
    "Explore": ("Scene", "Filter", "Calibration", "3D", "Objects", "Proposals", "Jobs"),
    "Case": ("Inspector", "Scene"),
}


class Workspaces(QObject):
    def __init__(self, window: QMainWindow, preferences: Preferences, panels: Mapping[str, QWidget]) -> None:
        super().__init__(window)
        self._window = window
        self._preferences = preferences
        self.current = ""
        self.docks = {name: QDockWidget(_TITLES.get(name, name), window) for name in panels}
        for dock_name, dock in self.docks.items():
            dock.setObjectName(dock_name)
            dock.setWidget(panels[dock_name])
            window.addDockWidget(_BOTTOM if dock_name == "Jobs" else _RIGHT, dock)  # works without a dataset
            dock.hide()
        window.setCorner(Qt.Corner.BottomLeftCorner, _LEFT)
        window.setCorner(Qt.Corner.BottomRightCorner, _RIGHT)

    def show_workspace(self, name: str) -> None:
        if name != self.current:
            self.save_layout()
            self.current = name
            for tab_bar in self._window.findChildren(
                QTabBar, options=Qt.FindChildOption.FindDirectChildrenOnly
            ):
                tab_bar.hide()  # Qt creates new tab bars, and would leave these over the next workspace
            saved_state = self._preferences.get_value(f"layout/{name}", bytes, b"")
            if not self._window.restoreState(QByteArray(saved_state)):
                self.reset_layout()
            else:  # a layout from an older version lacks some docks, which Qt leaves as they are
                missing_names = [
                    dock_name for dock_name in self.docks if _encode_dock_name(dock_name) not in saved_state
                ]
                for dock_name in missing_names:
                    self.docks[dock_name].hide()
                self._add_tabified_docks(
                    [dock_name for dock_name in _TABIFIED_WITH if dock_name in missing_names]
                )

    def watch_visibility(self, dock_name: str, set_visible: Callable[[bool], None]) -> None:
        """Call `set_visible` with the visibility of dock `dock_name` whenever it changes.

        The call is debounced, because each dock is briefly visible while the docks are rearranged.
        """
        debounce_timer = QTimer(self, singleShot=True, interval=0)
        latest_visibility = [False]

        def on_visibility_changed(is_visible: bool) -> None:
            latest_visibility[0] = is_visible
            debounce_timer.start()

        self.docks[dock_name].visibilityChanged.connect(on_visibility_changed)
        debounce_timer.timeout.connect(lambda: set_visible(latest_visibility[0]))

    def raise_dock(self, dock_name: str) -> None:
        self.docks[dock_name].show()
        self.docks[dock_name].raise_()

    def save_layout(self) -> None:
        if self.current:
            self._preferences.set_value(f"layout/{self.current}", self._window.saveState().data())

    def reset_layout(self) -> None:
        window = self._window
        docks = self.docks
        layout = _DEFAULT_LAYOUTS.get(self.current, {})
        for dock in docks.values():
            dock.setFloating(False)
            window.removeDockWidget(dock)
        for dock_name, area in (
            layout | {dock_name: _RIGHT for dock_name in docks if dock_name not in layout}
        ).items():
            window.addDockWidget(area, docks[dock_name])
            docks[dock_name].setVisible(dock_name in layout)
        self._add_tabified_docks(list(_TABIFIED_WITH))
        width, height = window.width(), window.height()
        if self.current == "Explore":
            self._resize_docks({"Scenes": 290, "Inspector": 280}, Qt.Orientation.Horizontal)
            heights = {"Scenes": height * 2 // 5, "Bird's-eye": height * 3 // 5, "Labels": height // 5}
            self._resize_docks(heights, Qt.Orientation.Vertical)
            docks["Objects"].raise_()
        elif self.current == "Review":
            widths = {
                "Desk": max(width // 4, 340),
                "Inspector": 280,
                "Close-up": width // 3,
                "Bird's-eye": width // 5,
            }
            self._resize_docks(widths, Qt.Orientation.Horizontal)
            self._resize_docks({"Close-up": height * 3 // 8}, Qt.Orientation.Vertical)
        elif self.current == "Objects":
            self._resize_docks({"Desk": width * 3 // 10, "Inspector": 280}, Qt.Orientation.Horizontal)
            self._resize_docks({"Object": height * 3 // 8}, Qt.Orientation.Vertical)
        elif self.current:
            widths = {"Cases": 300, "Case": 300, "Radar evidence": width * 3 // 7, "Bird's-eye": width // 8}
            self._resize_docks(
                {dock_name: width_px for dock_name, width_px in widths.items() if dock_name in layout},
                Qt.Orientation.Horizontal,
            )
            self._resize_docks({"Radar evidence": height * 2 // 7}, Qt.Orientation.Vertical)

    def _add_tabified_docks(self, dock_names: list[str]) -> None:
        workspace = self.current or "Explore"
        for dock_name in (dock_name for dock_name in dock_names if workspace in _TABIFIED_WITH[dock_name]):
            dock = self.docks[dock_name]
            front_dock = self.docks[_TABIFIED_WITH[dock_name][workspace]]
            self._window.addDockWidget(_BOTTOM, dock)
            if not front_dock.isFloating():
                self._window.tabifyDockWidget(front_dock, dock)
            has_tab = dock_name in _VISIBLE_TABS.get(self.current, ())
            dock.setVisible(has_tab and not front_dock.isHidden() and not front_dock.isFloating())
            front_dock.raise_()

    def _resize_docks(self, sizes: Mapping[str, int], orientation: Qt.Orientation) -> None:
        self._window.resizeDocks(
            [self.docks[dock_name] for dock_name in sizes], list(sizes.values()), orientation
        )


def _encode_dock_name(dock_name: str) -> bytes:
    """Return `dock_name` as `QMainWindow.saveState` serializes it: a byte count, then UTF-16."""
    return (2 * len(dock_name)).to_bytes(4, "big") + dock_name.encode("utf-16-be")
