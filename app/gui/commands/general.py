"""The File, Go, View and Help menus."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtWidgets import QApplication, QFileDialog, QMenu, QWidget

from dopplerlens.app.gui.dialogs.base import TextDialog
from dopplerlens.app.gui.dialogs.export import ExportDialog
from dopplerlens.app.gui.dialogs.help import ManualDialog, ShortcutsDialog
from dopplerlens.app.gui.state.frames import Frames, Playback
from dopplerlens.app.gui.state.opening import DatasetOpener
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.proposals import ProposalController, ProposalSourceController
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.widgets import ActionRegistry
from dopplerlens.app.rendering.colours import VELOCITY_LIMITS_MPS
from dopplerlens.core.datasets.bags import discovery as bags
from dopplerlens.core.datasets.kradar.discovery import link_directory
from dopplerlens.core.datasets.summary import summarize_dataset
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.utils.sheets import SHEET_PATTERNS

_TABLE_FILE_FILTER = f"Tables ({SHEET_PATTERNS});;All files (*)"


def build_file_menu(
    actions: ActionRegistry,
    session: Session,
    options: Options,
    frames: Frames,
    opener: DatasetOpener,
    proposals: ProposalController,
    proposal_source: ProposalSourceController,
) -> None:
    window = actions.window
    add_action = partial(actions.add_action, "&File")

    def choose_dataset() -> None:
        if directory := QFileDialog.getExistingDirectory(window, "Open dataset directory"):
            opener.open_dataset(Path(directory))

    def choose_bag() -> None:
        if name := QFileDialog.getOpenFileName(window, "Open bag", "", f"Bags ({bags.FILE_PATTERNS})")[0]:
            opener.open_dataset(Path(name))

    def link_selected_directory() -> None:
        title = "Link the K-Radar repository, or a directory of point clouds, labels or sequences"
        if (project := session.project) and (directory := QFileDialog.getExistingDirectory(window, title)):
            session.tasks.start_task(
                "Linking", lambda _: link_directory(project.folder, Path(directory)), on_linked
            )

    def on_linked(linked_components: list[str]) -> None:
        session.show_message(f"Linked {', '.join(linked_components)}.")
        opener.reload_dataset()

    def populate_recent_menu(menu: QMenu) -> None:
        menu.clear()
        for path in opener.recent_paths:
            menu.addAction(path.replace("&", "&&")).triggered.connect(
                lambda _=False, path=path: opener.open_recent(path)
            )

    def make_demo(progress: Progress) -> Path:
        from dopplerlens.app.demo import ensure_demo_dataset

        return ensure_demo_dataset(progress)

    def import_detections() -> None:
        title = "Import detections: a table with columns frame, x_m, y_m, and optionally z_m and score"
        if session.project and (
            table_path := QFileDialog.getOpenFileName(window, title, "", _TABLE_FILE_FILTER)[0]
        ):
            proposal_source.import_table(Path(table_path))

    def show_dataset_info() -> None:
        if project := session.project:
            session.tasks.start_task(
                "Reading dataset info",
                lambda _: "\n".join(
                    [*summarize_dataset(project.dataset).format_lines(), f"Project: {project.folder}"]
                ),
                lambda text: TextDialog(window, "Dataset info", text).open(),
            )

    def open_export_dialog() -> None:
        if session.project:
            ExportDialog(window, session, options, frames, session.project).open()

    add_action("open", "Open dataset…", choose_dataset, "Ctrl+O", "folder-open-outline")
    add_action("open_bag", "Open bag…", choose_bag, "", "file-outline")
    recent_menu = actions.get_menu("&File").addMenu("Open recent")
    recent_menu.aboutToShow.connect(partial(populate_recent_menu, recent_menu))
    add_action("demo", "Open demo", lambda: opener.open_dataset(make_demo), "", "car-side")
    add_action("survey", "Dataset info", show_dataset_info, "Ctrl+I", "information-outline")
    link_action = add_action("link", "Link directory…", link_selected_directory, "", "link-variant")
    link_action.setEnabled(False)
    session.project_opened.connect(
        lambda: link_action.setEnabled(bool(session.project and session.project.dataset.format == "kradar"))
    )
    topics_action = add_action("topics", "Choose topics…", opener.request_topics, "", "format-list-checks")
    topics_action.setEnabled(False)
    session.project_opened.connect(
        lambda: topics_action.setEnabled(
            bool(session.project and session.project.dataset.format == bags.KIND)
        )
    )
    add_action("import_centres", "Import detections…", import_detections, "", "import")
    add_action("export", "Export labels…", open_export_dialog, "Ctrl+E", "export")
    add_action(
        "picture",
        "Save frame image…",
        lambda: _save_frame_image(window, session, options, frames, proposals),
        "",
        "image-outline",
    )
    add_action("quit", "Quit", window.close, "Ctrl+Q")


def _save_frame_image(
    window: QWidget, session: Session, options: Options, frames: Frames, proposals: ProposalController
) -> None:
    from dopplerlens.app.rendering.frame_image import save_frame_image

    project = session.project
    current_frame = frames.current
    associations = proposals.associations
    if options.is_blind:
        session.show_message(
            "The image would show verdicts that the blind audit hides. Leave the audit first."
        )
    elif project and current_frame:
        frame = current_frame.labelled.frame
        default_name = f"{frame.scene}-{frame.index + 1}.png"
        if name := QFileDialog.getSaveFileName(
            window, "Save frame image", default_name, "Images (*.png *.jpg)"
        )[0]:
            output_path = Path(name if Path(name).suffix else f"{name}.png")
            save = partial(
                save_frame_image, project, current_frame.labelled, output_path, options.display, associations
            )
            session.tasks.start_task(
                "Rendering the image",
                lambda _: save(),
                lambda _: session.show_message(f"Saved {output_path}"),
            )


def build_go_menu(
    actions: ActionRegistry,
    selection: Selection,
    frames: Frames,
    playback: Playback,
    step_label: Callable[[int], None],
) -> None:
    add_action = partial(actions.add_action, "&Go", auto_repeat=True)

    def copy_id() -> None:
        if frames.current:
            QApplication.clipboard().setText(
                selection.selected.label.id if selection.selected else frames.current.labelled.frame.id
            )

    add_action("previous_frame", "Previous frame", partial(frames.step_frame, -1), "Left", "skip-previous")
    add_action("play", "Play or pause", playback.toggle_playback, "Space", "play", auto_repeat=False)
    add_action("next_frame", "Next frame", partial(frames.step_frame, 1), "Right", "skip-next")
    add_action("previous_label", "Previous label or case", partial(step_label, -1), "Up", "chevron-up")
    add_action("next_label", "Next label or case", partial(step_label, 1), "Down", "chevron-down")
    add_action("previous_scene", "Previous scene", partial(frames.step_scene, -1), "PgUp")
    add_action("next_scene", "Next scene", partial(frames.step_scene, 1), "PgDown")
    add_action("copy_id", "Copy label or frame ID", copy_id, "Ctrl+C")


_COLOUR_MODES = {"Ground Doppler": "ground", "Relative Doppler": "relative", "Range": "range", "RCS": "rcs"}
_VELOCITY_LIMITS = {"Fit the scale to the scene": None} | {
    f"±{limit_mps} m/s": float(limit_mps) for limit_mps in VELOCITY_LIMITS_MPS
}
# By action name: the field of `DisplayOptions`, the menu text, the default shortcut and the icon.
_LAYERS = {
    "kept": ("kept", "Kept returns", "K", "circle"),
    "filtered": ("filtered", "Filtered returns", "H", "circle-outline"),
    "objects": ("objects", "Tracked objects", "D", "selection"),
    "boxes": ("boxes", "3D boxes", "B", "cube-outline"),
    "proposals": ("proposals", "Proposal associations", "S", "scatter-plot-outline"),
    "heat": ("heatmap", "Predicted velocity map", "V", "blur"),
}


def build_view_menu(
    actions: ActionRegistry,
    options: Options,
    show_dock: Callable[[str], None],
    fit_views: Callable[[], None],
    reset_layout: Callable[[], None],
) -> None:
    add_action = partial(actions.add_action, "&View")

    def toggle_layer(name: str, field: str) -> None:
        options.update_display(**{field: actions[name].isChecked()})

    def sync_layer_actions() -> None:
        for name, (field, *_) in _LAYERS.items():
            actions[name].setChecked(getattr(options.display, field))

    def resize_markers(delta_px: float) -> None:
        options.update_display(marker_px=min(max(options.display.marker_px + delta_px, 2), 12))

    for name, (field, text, key, icon_name) in _LAYERS.items():
        add_action(name, text, partial(toggle_layer, name, field), key, icon_name).setCheckable(True)
    sync_layer_actions()
    options.changed.connect(sync_layer_actions)  # selecting a label can enable its layer
    _build_colour_menu(actions, options)
    add_action("calibrate", "Calibrate camera", partial(show_dock, "Calibration"), "", "camera-control")
    add_action("larger", "Larger markers", partial(resize_markers, 1), "]")
    add_action("smaller", "Smaller markers", partial(resize_markers, -1), "[")
    add_action("fit", "Zoom to fit", fit_views, "0", "fit-to-screen-outline")
    add_action("reset_layout", "Reset layout", reset_layout)
    actions.get_menu("&View").addSeparator()


def _build_colour_menu(actions: ActionRegistry, options: Options) -> None:
    """Add the submenu that selects the markers' quantity and the limit of a velocity scale."""
    menu = actions.menus["Colour"] = actions.get_menu("&View").addMenu("Colour")

    def set_option(field: str, value: object, _is_checked: bool = False) -> None:
        options.update_display(**{field: value})

    def populate_menu() -> None:
        menu.clear()
        for field, choices in (("colour", _COLOUR_MODES), ("velocity_limit_mps", _VELOCITY_LIMITS)):
            menu.addSeparator()
            for text, value in choices.items():
                action = menu.addAction(text)
                action.setCheckable(True)
                action.setChecked(getattr(options.display, field) == value)
                action.triggered.connect(partial(set_option, field, value))

    menu.aboutToShow.connect(populate_menu)


def build_help_menu(actions: ActionRegistry) -> None:
    window = actions.window
    add_action = partial(actions.add_action, "&Help")
    add_action("manual", "Manual", lambda: ManualDialog(window).show(), "F1", "book-open-variant")
    add_action(
        "keys",
        "Keyboard shortcuts…",
        lambda: ShortcutsDialog(window, actions).open(),
        "Ctrl+K",
        "keyboard-outline",
    )
