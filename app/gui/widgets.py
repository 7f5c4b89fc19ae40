"""Shared widgets, layout helpers and the action registry. User text is never rendered as markup."""

import html
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import qtawesome
from msgspec import Struct, inspect
from PySide6.QtCore import QSignalBlocker, Qt
from PySide6.QtGui import QAction, QIcon, QKeySequence
from PySide6.QtWidgets import (
    QComboBox,
    QFileDialog,
    QHBoxLayout,
    QLabel,
    QLayout,
    QLineEdit,
    QMainWindow,
    QMenu,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QSlider,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from dopplerlens.app.gui.state.session import Preferences
from dopplerlens.app.rendering import colours
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.utils.errors import UserError

_UNITS = {"m": " m", "px": " px", "mps": " m/s", "deg": "°"}


class ValueComboBox(QComboBox):
    """A combo box of named values. It never takes focus, so keyboard shortcuts keep working."""

    def __init__(self, tooltip_text: str, on_selected: Callable[[Any], object]) -> None:
        super().__init__()
        self.setToolTip(tooltip_text)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        self._options: dict[str, object] = {}
        self.textActivated.connect(lambda text: on_selected(self._options[text]))

    def set_flexible_width(self) -> None:
        """Use the width that the layout assigns, regardless of the length of the options."""
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)

    def set_options(self, options: Mapping[str, object], current: object) -> None:
        if options != self._options:
            self._options = dict(options)
            self.clear()
            self.addItems(list(options))
        values = list(options.values())
        self.setCurrentIndex(values.index(current) if current in values else -1)


def create_icon(name: str, colour: str = colours.TEXT) -> QIcon:
    """Return the Material Design icon `name` in `colour`."""
    themed_icon: QIcon = qtawesome.icon(f"mdi6.{name}", color=colour, color_disabled=colours.UNKNOWN)
    return themed_icon


def create_label(text: str = "", role: str = "", *, wrap: bool = True) -> QLabel:
    """Return a plain-text label. `role` is a theme style: heading, muted, warning, error, and so on."""
    label = QLabel(text, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    label.setProperty("role", role)
    if wrap:  # a long path must not widen its panel
        policy = QSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        policy.setHeightForWidth(True)
        label.setSizePolicy(policy)
    return label


def show_text(label: QLabel, text: str) -> None:
    label.setText(text)
    label.setVisible(bool(text))


def set_scored_text(label: QLabel, text: str, is_wrong: bool | None) -> None:
    """Set `text` with a symbol and colour for correct or incorrect; plain if `is_wrong` is None."""
    symbol, colour = {False: ("✓ ", colours.BOX), True: ("✕ ", colours.ERROR), None: ("", colours.TEXT)}[
        is_wrong
    ]
    label.setText(symbol + text)
    set_text_colour(label, colour)


def set_text_colour(label: QLabel, colour: str) -> None:
    if label.property("colour") != colour:  # a style sheet is slow to apply
        label.setProperty("colour", colour)
        label.setStyleSheet(f"QLabel {{ color: {colour} }}")


def format_tooltip(text: str) -> str:
    """Return `text` as escaped rich text, so that a tooltip shows it literally."""
    return f"<qt>{html.escape(text).replace(chr(10), '<br>')}</qt>"


def create_action_button(action: QAction, *, text: bool = True) -> QToolButton:
    button = QToolButton()
    button.setDefaultAction(action)
    button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    if text:
        button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
    return button


def create_row(*items: QWidget | QLayout | None, margin: int = 0) -> QLayout:
    """Return a horizontal layout of `items`, in which None adds a stretch."""
    return _populate_layout(QHBoxLayout(), items, margin)


def create_column(*items: QWidget | QLayout | None, margin: int = 0) -> QLayout:
    return _populate_layout(QVBoxLayout(), items, margin)


def wrap_layout(layout: QLayout) -> QWidget:
    """Return a new widget that holds `layout`."""
    widget = QWidget()
    widget.setLayout(layout)
    return widget


def create_scroll_area(widget: QWidget) -> QScrollArea:
    area = QScrollArea(widgetResizable=True)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    area.setWidget(widget)
    area.setMinimumWidth(250)
    return area


def _populate_layout(
    layout: QHBoxLayout | QVBoxLayout, items: tuple[QWidget | QLayout | None, ...], margin: int
) -> QLayout:
    layout.setContentsMargins(margin, margin, margin, margin)
    layout.setSpacing(5)
    for item in items:
        if item is None:
            layout.addStretch()
        elif isinstance(item, QWidget):
            layout.addWidget(item)
        else:
            layout.addLayout(item)
    return layout


class NumberSlider(QWidget):
    """A slider for a numeric struct field, with the title and range from the field's metadata."""

    def __init__(self, field: inspect.Field, on_changed: Callable[[float], object]) -> None:
        super().__init__()
        assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
        number_type = field.type.type
        assert isinstance(number_type, inspect.IntType | inspect.FloatType)
        self._field_name = field.name
        is_integer = isinstance(number_type, inspect.IntType)
        self._steps_per_unit = 1 if is_integer else 100
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self._value_label = create_label(role="figure", wrap=False)
        self.slider.setRange(
            round((number_type.ge or 0) * self._steps_per_unit),
            round((number_type.le or 0) * self._steps_per_unit),
        )
        self.slider.setPageStep(max(self.slider.maximum() // 20, 1))
        self.slider.valueChanged.connect(lambda step: on_changed(step if is_integer else step / 100))
        title = create_label(field.type.extra_json_schema["title"], wrap=False)
        self.setLayout(create_column(create_row(title, None, self._value_label), self.slider))

    def show_value(self, settings: Struct) -> None:
        value = getattr(settings, self._field_name)
        with QSignalBlocker(self.slider):
            self.slider.setValue(round(value * self._steps_per_unit))
        self._value_label.setText(f"{value:g}{_UNITS.get(self._field_name.rpartition('_')[2], '')}")


def create_sliders(
    struct_type: type[Struct], on_changed: Callable[[str, float], object]
) -> dict[str, NumberSlider]:
    type_info = inspect.type_info(struct_type)
    assert isinstance(type_info, inspect.StructType)
    return {field.name: NumberSlider(field, partial(on_changed, field.name)) for field in type_info.fields}


class ModelField(QLineEdit):
    """A line edit for a model's name or directory. Browsing starts in `runs_directory`."""

    def __init__(self, name: str, placeholder: str = "", runs_directory: Path | None = None) -> None:
        super().__init__(name, placeholderText=placeholder)
        self._runs_directory = runs_directory
        self.selectAll()

    def create_browse_row(self) -> QLayout:
        browse_button = QPushButton("Browse…", autoDefault=False)
        browse_button.clicked.connect(self._on_browse_clicked)
        return create_row(self, browse_button)

    def get_model_name(self) -> str:
        if not (name := self.text().strip()):
            raise UserError("Enter a model's name, or select its directory.")
        return name

    def _on_browse_clicked(self) -> None:
        self.setText(
            QFileDialog.getExistingDirectory(self, "Model directory", str(self._runs_directory or ""))
            or self.text()
        )


def parse_names(field: QLineEdit) -> tuple[str, ...]:
    """Return the comma-separated names in `field`."""
    return tuple(filter(None, map(str.strip, field.text().split(","))))


def split_arguments(text: str, field_name: str) -> list[str]:
    """Split `text` at unquoted whitespace. Backslashes are kept, for Windows paths."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.escape = ""
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError as error:
        raise UserError(f"{field_name} have an unclosed quotation mark. Close it.") from error


def list_scene_groups(scenes: Sequence[Scene]) -> list[str]:
    """Return the sorted split names of `scenes`, followed by their sorted condition names."""
    conditions = {name for scene in scenes for name in scene.conditions}
    return [*sorted({scene.split for scene in scenes}), *sorted(conditions)]


class ActionRegistry(dict[str, QAction]):
    """The actions of `window`, by the name under which their shortcuts are saved."""

    def __init__(self, window: QMainWindow, preferences: Preferences) -> None:
        super().__init__()
        self.window = window
        self._preferences = preferences
        self.default_keys: dict[str, str] = {}
        self.menus: dict[str, QMenu] = {}
        self._custom_keys = preferences.get_value("keys", dict[str, str], {})

    def get_menu(self, title: str) -> QMenu:
        """Return the menu with `title`, creating it on first use."""
        if title not in self.menus:
            self.menus[title] = self.window.menuBar().addMenu(title)
        return self.menus[title]

    def add_action(
        self,
        menu_title: str,
        name: str,
        text: str,
        callback: Callable[[], object],
        key: str = "",
        icon_name: str = "",
        *,
        auto_repeat: bool = False,
    ) -> QAction:
        """Add an action to a menu and to the window, so that its shortcut works from any dock."""
        action = self[name] = QAction(text, self.window, autoRepeat=auto_repeat)
        if icon_name:
            action.setIcon(create_icon(icon_name))
        action.triggered.connect(lambda: callback())
        self.get_menu(menu_title).addAction(action)
        self.window.addAction(action)
        self.default_keys[name] = key
        # The default shortcut is not bound if the user has assigned it to another action.
        self._bind_shortcut(
            name, self._custom_keys.get(name, "" if key in self._custom_keys.values() else key)
        )
        return action

    def set_shortcuts(self, keys: dict[str, str]) -> None:
        """Bind the shortcuts in `keys`, by action name, and save those that differ from the default."""
        self._custom_keys = {name: key for name, key in keys.items() if key != self.default_keys[name]}
        self._preferences.set_value("keys", self._custom_keys)
        for name, key in keys.items():
            self._bind_shortcut(name, key)

    def _bind_shortcut(self, name: str, key: str) -> None:
        action = self[name]
        action.setShortcut(QKeySequence(key))
        shortcut_text = action.shortcut().toString(QKeySequence.SequenceFormat.NativeText)
        action.setToolTip(action.iconText() + f"  ({shortcut_text})" * bool(key))
