"""The list of the dataset's scenes, with their conditions and counts of images on disk."""

from PySide6.QtCore import QSignalBlocker, Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QCheckBox, QHeaderView, QLineEdit, QTreeWidget, QTreeWidgetItem, QWidget

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.loader import FrameLocation
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.widgets import (
    create_action_button,
    create_column,
    create_label,
    create_row,
    format_tooltip,
)
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.datasets.summary import format_file_inventory

_MAX_NAME_WIDTH_PX = 96  # TruckScenes' names would otherwise fill the dock's width


def _format_conditions(scene: Scene) -> str:
    """Join the scene's conditions, omitting one that another implies: `snow` with `heavy snow`."""
    names = scene.conditions
    return ", ".join(name for name in names if not any(other.endswith(f" {name}") for other in names))


class SceneList(QWidget):
    def __init__(self, session: Session, frames: Frames, dataset_info_action: QAction) -> None:
        super().__init__()
        self._session = session
        self._frames = frames
        self._items: dict[Scene, QTreeWidgetItem] = {}
        self._camera = ""
        self._scenes_without_images: set[str] = set()
        self.search = QLineEdit(placeholderText="Filter: name, rain, val, truck…", clearButtonEnabled=True)
        self.tree = QTreeWidget()
        self.tree.setRootIsDecorated(False)
        self.tree.setUniformRowHeights(True)
        self.tree.setHeaderLabels(["Scene", "Condition", "Split", "Images"])
        self.tree.header().setStretchLastSection(False)
        self.tree.header().setSectionResizeMode(1, QHeaderView.ResizeMode.Stretch)
        self.with_images_checkbox = QCheckBox()
        self.inventory_label = create_label(role="muted")
        self.with_images_checkbox.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.with_images_checkbox.hide()
        footer = create_row(self.inventory_label, create_action_button(dataset_info_action, text=False))
        self.setLayout(create_column(self.search, self.with_images_checkbox, self.tree, footer, margin=4))
        self.with_images_checkbox.toggled.connect(self._apply_filter)
        self.search.textChanged.connect(self._apply_filter)
        self.search.returnPressed.connect(self.tree.setFocus)
        self.tree.currentItemChanged.connect(self._on_current_item_changed)
        session.project_opened.connect(self._populate_tree)
        session.file_counts_changed.connect(self._count_images)
        session.file_counts_changed.connect(self._show_file_inventory)
        frames.location_changed.connect(self._on_location_changed)

    def _populate_tree(self) -> None:
        assert self._session.project
        with QSignalBlocker(self.tree):
            self.tree.clear()
            self._items = {}
            for scene in self._session.project.dataset.scenes:
                conditions = _format_conditions(scene)
                item = self._items[scene] = QTreeWidgetItem([scene.name, conditions, scene.split])
                item.setToolTip(0, format_tooltip(f"{scene.name}: {scene.description}"))
                item.setToolTip(1, format_tooltip(conditions))
            self.tree.addTopLevelItems(list(self._items.values()))
        for section in (0, 2, 3):
            self.tree.resizeColumnToContents(section)
        self.tree.setColumnWidth(0, min(self.tree.columnWidth(0), _MAX_NAME_WIDTH_PX))
        self.inventory_label.clear()
        self._count_images()
        self._on_location_changed()

    def _show_file_inventory(self) -> None:
        assert self._session.project
        self.inventory_label.setText(
            format_file_inventory(self._session.project.dataset, self._session.file_counts)
        )

    def _count_images(self) -> None:
        camera_file_counts = [
            entry for entry in self._session.file_counts if entry.sensor == self._camera and entry.is_keyframe
        ]
        counts = {entry.scene: f"{entry.present_count}/{entry.listed_count}" for entry in camera_file_counts}
        for scene, item in self._items.items():
            item.setText(3, counts.get(scene.name, ""))
        self.tree.resizeColumnToContents(3)
        scenes_without_images = {entry.scene for entry in camera_file_counts if not entry.present_count}
        self._scenes_without_images = (
            scenes_without_images if len(scenes_without_images) < len(self._items) else set()
        )
        self.with_images_checkbox.setText(
            f"Only the {len(self._items) - len(scenes_without_images):,} with images"
        )
        self.with_images_checkbox.setVisible(bool(self._scenes_without_images))
        self._apply_filter()

    def _apply_filter(self) -> None:
        search_terms = self.search.text().lower().split()
        for scene, item in self._items.items():
            text = " ".join(
                [scene.name, scene.description, scene.split, scene.road, *scene.conditions]
            ).lower()
            is_excluded = self.with_images_checkbox.isChecked() and scene.name in self._scenes_without_images
            item.setHidden(is_excluded or not all(term in text for term in search_terms))

    def _on_current_item_changed(self, current_item: QTreeWidgetItem | None) -> None:
        location = self._frames.location
        scene = next((scene for scene, item in self._items.items() if item is current_item), None)
        if location and scene and scene != location.scene:
            self._frames.seek_frame(FrameLocation(scene, 0, location.camera))

    def _on_location_changed(self) -> None:
        location = self._frames.location
        if location and (item := self._items.get(location.scene)):
            with QSignalBlocker(self.tree):
                self.tree.setCurrentItem(item)
            if location.camera != self._camera:
                self._camera = location.camera
                self._count_images()
