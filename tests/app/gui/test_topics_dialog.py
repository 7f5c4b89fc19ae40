import numpy as np
from PySide6.QtCore import QPoint
from support.bags import convert_scene, copy_topic, write_bag, write_source_log
from support.driver import wait_until

from dopplerlens.app.gui.views.bev_view import BevView
from dopplerlens.core import open_project


def toggle_topic(gui, topic):
    topic_list = gui.dialog.topic_list
    area = topic_list.visualRect(topic_list.indexFromItem(gui.dialog.items[topic]))
    gui.click(topic_list.viewport(), QPoint(area.left() + 10, area.center().y()))


def test_ambiguous_bag_is_previewed_chosen_and_then_opened_without_its_camera(launch, tmp_path):
    dataset = write_source_log(tmp_path).dataset
    messages = convert_scene(dataset, next(dataset.drives(dataset.scenes)))
    for message in copy_topic(messages, "/radar/points", "/radar/filtered"):
        message.fields["width"] = 5
    bag = write_bag(tmp_path / "bags", messages)
    gui = launch(bag)
    wait_until(lambda: gui.dialog and gui.dialog.view.loaded)
    view = gui.dialog.view
    assert len(view.loaded.preview.uv) == 31

    toggle_topic(gui, "/radar/points")
    assert gui.dialog.error_label.text() == "Check at least one radar."
    toggle_topic(gui, "/radar/filtered")
    gui.dialog.slider.setValue(gui.dialog.slider.maximum())
    wait_until(lambda: view.loaded and view.loaded.preview.image.mean() > 90)  # the last image has level 95
    preview_uv = view.loaded.preview.uv
    gui.press_keys("Return")
    wait_until(lambda: gui.state.frames.current)
    label_uv = open_project(bag).frame("drive/000019").labels.uv
    assert np.nanmin(np.abs(label_uv[:, None] - preview_uv).sum(axis=2), axis=1).max() < 0.01
    assert gui.window.main_views.currentWidget() is gui.window.camera

    gui.window.commands["topics"].trigger()
    wait_until(lambda: gui.dialog and gui.dialog.view.loaded)
    toggle_topic(gui, "/camera/image_raw/compressed")
    gui.press_keys("Return")
    wait_until(
        lambda: isinstance(gui.window.main_views.currentWidget(), BevView) and gui.state.frames.current
    )
    gui.wait_until_idle()
    assert len(gui.state.frames.current.labelled.out_of_image_xyz_m) == 5
    assert gui.failures == []
