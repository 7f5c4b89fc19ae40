"""Workflows that span several panels, from opening a new dataset to exchanging results."""

import ast
import shutil
from pathlib import Path

import pytest
from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QImage, QTextDocument
from PySide6.QtWidgets import QFileDialog, QTabBar
from support.data import find_kept_label
from support.driver import wait_until
from support.manual import DOCS

from dopplerlens.app import gui as gui_package
from dopplerlens.app.gui.dialogs.base import EvidenceDialog
from dopplerlens.app.gui.dialogs.help import ManualDialog
from dopplerlens.app.gui.widgets import split_arguments
from dopplerlens.core import judge
from dopplerlens.core.datasets.calibration import ALL_SCENES, ExtrinsicOffset, save_extrinsic_offset
from dopplerlens.core.labels.settings import PaperFilter
from dopplerlens.core.utils.errors import UserError


def read_and_close_dialog(gui):
    gui.wait_until_idle()
    text = gui.dialog.page.toPlainText()
    gui.press_keys("Return")
    return text


def test_directory_offers_all_datasets_and_reopens_selected_one(
    launch, simulated, simulated_kradar, tmp_path
):
    (shared_directory := tmp_path / "share").mkdir()
    (shared_directory / "nu").symlink_to(simulated)
    shutil.copytree(simulated_kradar, shared_directory / "k")
    gui = launch(shared_directory)
    assert gui.dialog.comboBoxItems() == ["nu/v1.0-mini", "K-Radar"]
    gui.press_keys("Down", "Return")
    assert "wrapped Doppler" in gui.window.scenes.inventory_label.text()
    gui.close()
    assert launch(None).state.session.project.dataset.format == "kradar"


def test_partial_download_lists_missing_files_and_usable_scenes(launch, dataset_copy, project):
    (scene_data,) = project.dataset.drives(project.dataset.scenes[:1])
    for camera_record in scene_data.camera_records["CAM_FRONT"]:
        (dataset_copy / Path(camera_record.path).relative_to(project.dataset.root)).unlink(missing_ok=True)
    gui = launch(dataset_copy)
    scenes = gui.window.scenes
    assert (
        scenes.with_images_checkbox.isVisible()
        and "with Doppler. Has 3D boxes." in scenes.inventory_label.text()
    )
    scenes.with_images_checkbox.click()
    assert [scenes.tree.topLevelItem(index).isHidden() for index in range(2)] == [True, False]
    gui.press_keys("Ctrl+I")
    assert "Missing: CAM_FRONT keyframes" in read_and_close_dialog(gui)


def test_the_summary_lists_a_verdict_that_a_calibration_made_stale(gui, project):
    project.verdicts.record([judge(label := find_kept_label(project), "accept")])
    save_extrinsic_offset(project.folder, "turned", "CAM_FRONT", ALL_SCENES, ExtrinsicOffset(yaw_deg=0.5))
    gui.window.opener.reload_dataset()
    gui.wait_until_idle()
    gui.window.commands["summary"].trigger()
    assert f"Stale: {label.id}" in read_and_close_dialog(gui)


def test_same_seed_samples_subset_of_larger_audit(gui):
    gui.press_keys("Ctrl+3")
    panel, review_queue, sampled_ids = gui.window.review_queue_panel, gui.window.review_queue, []
    for size in (60, 12):
        panel.size_box.setValue(size)
        gui.click(panel.new_sample_button)
        wait_until(lambda: review_queue.current is not None)
        sampled_ids.append({item.label.id for item in review_queue.items})
        assert f"Seed {review_queue.audit.seed}." in panel.summary.text()
        panel.seed.setText(f" {review_queue.audit.seed}")
    assert sampled_ids[1] < sampled_ids[0]


def test_review_queue_shows_remapped_keys_and_table_shows_velocity_frame(gui):
    gui.window.commands.set_shortcuts({"reject_2": "G"})
    assert "G\xa0ghost" in gui.window.review_queue_panel.shortcuts_label.text()
    assert gui.window.table.columns[3].title.endswith("over ground")
    gui.state.options.set_target("relative")
    assert gui.window.table.columns[3].title.endswith("relative")


def test_frame_is_saved_as_image(gui, tmp_path, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "frame"), ""))
    gui.window.commands["picture"].trigger()
    gui.wait_until_idle()
    assert QImage(str(tmp_path / "frame.png")).width() == gui.state.frames.current.labelled.shot.camera.width


def test_training_previews_an_example_and_warns_of_overlap_and_of_a_loaded_model(gui, project):
    gui.press_keys("Right", "Right", "Down", "Down", "Ctrl+T")
    dialog, name = gui.dialog, project.dataset.scenes[0].name
    gui.click(dialog.preview)
    example = dialog.findChild(EvidenceDialog)
    assert len(example.images) == 3
    assert f"target is: {gui.state.selection.selected.label.motion}" in example.description_label.text()
    example.close()
    assert dialog.gpu_sharing_label.isHidden() and dialog.split_error_label.isHidden()
    dialog.loaded_model = "runs/run-7"
    for field in (dialog.train_on, dialog.val_edit):
        field.setText(name)
    assert (
        f"{name} is in both" in dialog.split_error_label.text()
        and "--" not in dialog.split_error_label.text()
    )
    assert dialog.gpu_sharing_label.text().startswith("run-7 stays loaded")
    dialog.launch_form.device.setCurrentText("cpu")
    assert dialog.gpu_sharing_label.isHidden()


def test_zero_width_timeline_is_painted_without_warnings(gui, qtlog):
    wait_until(lambda: gui.window.timeline.plot.canvas)
    gui.window.timeline.plot.resize(0, 46)
    assert not [record.message for record in qtlog.records if "QPainter" in record.message]


def test_unclosed_session_restores_frame_filter_and_workspace(gui, launch):
    gui.window.workspace_restorer.save_timer.start(0)
    gui.state.options.update_settings(filter=(custom_filter := PaperFilter(radius_px=12)))
    gui.press_keys("PgDown", "Right", "Ctrl+3")
    wait_until(lambda: not gui.window.workspace_restorer.save_timer.isActive())
    second = launch(None)
    assert (second.state.frames.location, second.state.options.settings.filter) == (
        gui.state.frames.location,
        custom_filter,
    )
    assert second.window.review_queue.mode == "audit" and second.state.options.is_blind


def test_workspace_switch_leaves_no_stale_dock_tabs(gui):
    def list_dock_tabs():
        bars = gui.window.findChildren(QTabBar, options=Qt.FindChildOption.FindDirectChildrenOnly)
        return sorted(bar.tabText(0) for bar in bars if not bar.visibleRegion().isEmpty())

    gui.press_keys("Ctrl+3", "Ctrl+1")
    assert list_dock_tabs() == ["BEV", "Inspector", "Labels"]


def test_typed_options_keep_their_backslashes():
    text = r"""base=C:\runs\new#1 "init=D:\my runs\" x='a b'"""
    assert split_arguments(text, "") == [r"base=C:\runs\new#1", "init=D:\\my runs\\", "x=a b"]
    with pytest.raises(UserError, match="The changes have an unclosed quotation mark"):
        split_arguments("a='b", "The changes")


def test_manual_dialog_lists_pages_scales_images_and_follows_heading_links(qtbot):
    dialog = ManualDialog(None)
    dialog.show()
    qtbot.waitExposed(dialog)
    page = dialog.page
    assert dialog.titles.count() == len(list(DOCS.iterdir()))
    image = page.document().resource(
        QTextDocument.ResourceType.ImageResource, QUrl("../../assets/window.jpg")
    )
    assert 0 < image.deviceIndependentSize().width() <= page.viewport().width()

    page.setSource(QUrl("concepts.md#scene-questions"))
    assert dialog.titles.currentItem().text() == "Concepts"
    assert page.textCursor().block().text() == "Scene questions"
    assert 0 <= page.cursorRect().top() < 50
    dialog.close()


STATE_COMPONENT_NAMES = {"session", "options", "selection", "verdicts", "frames"}


def test_no_module_assigns_to_state_component_attributes():
    assignments = [
        f"{path.name}:{node.lineno}"
        for path in Path(gui_package.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value).rpartition(".")[2].lstrip("_") in STATE_COMPONENT_NAMES
    ]
    assert assignments == []
