import shutil

import numpy as np
import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QOpenGLContext
from PySide6.QtWidgets import QFileDialog
from support.driver import wait_until

from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.planes import map_points
from dopplerlens.core.datasets.calibration import ExtrinsicOffset
from dopplerlens.core.geometry.poses import transform_points
from dopplerlens.core.radar.associations import ReturnKind


@pytest.fixture
def radar_gui(launch, simulated_kradar):
    gui = launch(simulated_kradar)
    gui.state.frames.step_frame(10)
    gui.wait_until_idle()
    return gui


def count_colour_pixels(widget, colour):
    image = widget.grab().toImage()
    return (np.frombuffer(image.constBits(), np.uint32) & 0xFFFFFF == int(colour[1:], 16)).sum()


def wait_until_rendered(point_cloud_view):
    point_cloud_view.grab()  # painting requests the render
    wait_until(lambda: not point_cloud_view.is_rendering)


def find_isolated_proposal(points, widget):
    distances_px = np.nan_to_num(np.linalg.norm(points[:, None] - points, axis=2), nan=99) + 99 * np.eye(
        len(points)
    )
    is_inside = ((points > 20) & (points < (widget.width() - 20, widget.height() - 20))).all(axis=1)
    return int((distances_px.min(axis=1) * is_inside).argmax())


def test_associations_are_drawn_and_selected_proposal_tracks_its_object(radar_gui):
    gui, window = radar_gui, radar_gui.window
    proposals, static_colour = window.proposals, colours.KIND_COLOURS[ReturnKind.NEAR_STATIC]
    assert gui.state.options.settings.source == "boxes" and window.proposal_panel.table.count > 20
    pixel_counts = [count_colour_pixels(view, static_colour) for view in (window.camera, window.bev_view)]
    for view in (window.camera, window.bev_view):
        points = map_points(
            view.get_view_transform(gui.state.frames.current),
            view.project_to_plane(gui.state.frames.current, proposals.associations.world_m),
        )
        index = find_isolated_proposal(points, view)
        gui.click(view, QPoint(*np.rint(points[index]).astype(int)))
        assert proposals.selected_index == window.proposal_panel.table.current == index

    window.workspaces.raise_dock("Proposals")
    window.proposal_panel.table.verticalScrollBar().setValue(0)
    gui.click_row(window.proposal_panel.table, 0)
    assert proposals.selected_index == 0
    assert len(set(window.proposal_panel.range_plot.plot.series[-1].x)) >= 8
    position_m = proposals.associations.world_m[0]
    gui.press_keys("Right")
    assert np.linalg.norm(proposals.associations.world_m[proposals.selected_index] - position_m) < 6

    gui.press_keys("S")
    assert proposals.associations is None and proposals.history is None and gui.state.frames.cloud
    assert all(
        count_colour_pixels(view, static_colour) < previous_count / 2
        for view, previous_count in zip((window.camera, window.bev_view), pixel_counts, strict=True)
    )
    assert not gui.failures


def test_3d_view_shows_sweep_and_selects_proposal(radar_gui):
    gui, point_cloud_view = radar_gui, radar_gui.window.point_cloud_view
    gui.window.workspaces.raise_dock("3D")
    wait_until_rendered(point_cloud_view)
    image = point_cloud_view.rendered_view.image
    assert count_colour_pixels(point_cloud_view, colours.KIND_COLOURS[ReturnKind.NEAR_STATIC]) > 100
    return_points = point_cloud_view.get_cloud_points(gui.state.frames.cloud)
    is_inside = ((return_points > 0) & (return_points < (image.width(), image.height()))).all(axis=1)
    return_colours = [image.pixelColor(int(x), int(y)).name() for x, y in return_points[is_inside][::10]]
    assert return_colours.count(colours.BACKDROP) < 0.05 * len(return_colours)  # picking matches OpenGL
    current_frame, centre = gui.state.frames.current, point_cloud_view.rect().center()
    # A reference point, and three points offset by 1 m forward, left and up.
    world_m = transform_points(
        current_frame.labelled.frame.world_from_ego, np.eye(4, 3, -1) + np.array([24, 0, 0])
    )
    first, ahead, left, above = point_cloud_view.project_to_plane(current_frame, world_m)
    assert ahead[1] < first[1] and left[0] < first[0] and above[1] < first[1]
    gui.drag_mouse(point_cloud_view, centre, centre + QPoint(60, 0))
    wait_until_rendered(point_cloud_view)
    assert (
        point_cloud_view.project_to_plane(current_frame, world_m)[1, 0] < first[0]
    )  # near points follow the drag
    gui.drag_mouse(point_cloud_view, centre, centre + QPoint(30, 20), Qt.KeyboardModifier.ShiftModifier)
    wait_until_rendered(point_cloud_view)
    assert point_cloud_view.project_to_plane(current_frame, world_m)[0] - first == pytest.approx(
        [30, 20], abs=0.01
    )
    points = point_cloud_view.project_to_plane(current_frame, gui.window.proposals.associations.world_m)
    index = find_isolated_proposal(points, point_cloud_view)
    gui.click(point_cloud_view, QPoint(*np.rint(points[index]).astype(int)))
    assert gui.window.proposals.selected_index == index


def test_3d_view_explains_missing_opengl(gui, monkeypatch):
    monkeypatch.setattr(QOpenGLContext, "create", lambda _: False)
    gui.window.workspaces.raise_dock("3D")
    wait_until_rendered(gui.window.point_cloud_view)
    assert "needs OpenGL" in gui.window.point_cloud_view.error_message and not gui.failures


def test_unambiguous_doppler_radar_shows_associations_on_request(gui):
    assert gui.state.frames.cloud is None
    gui.press_keys("Right", "Right", "S")
    frame_proposals = gui.window.proposals.associations
    assert (
        len(frame_proposals.history) == 10 and np.isfinite(frame_proposals.compute_radial_mps("ground")).all()
    )


def test_window_warns_about_missing_calibration_and_poses_until_linked(
    launch, simulated_kradar, tmp_path, monkeypatch
):
    data = shutil.copytree(simulated_kradar, tmp_path / "download")
    (repository := tmp_path / "repository").mkdir()
    shutil.move(data / "resources", repository)
    shutil.copy(data / "simulated.json", repository)
    gui = launch(data)
    gui.state.frames.step_frame(10)
    gui.wait_until_idle()
    warning = gui.window.inspector.frame_diagnostics.warning.text()
    assert (
        "calibration" in warning
        and "poses" in warning
        and "unknown" in gui.window.inspector.frame_diagnostics.diagnostics_label.text()
    )
    assert (
        not gui.state.frames.markers.rows
        and np.isnan(gui.state.frames.cloud.uv).all()
        and gui.state.frames.label_target == "relative"
    )
    assert np.isfinite(gui.window.proposals.associations.compute_radial_mps("relative")).any()
    gui.click_pixel(600, 400)
    assert "no calibration" in gui.window.inspector.answers.notes.text()

    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(repository))
    gui.window.commands["link"].trigger()
    wait_until(lambda: gui.state.frames.is_ready and gui.state.frames.markers.rows)
    assert (
        gui.state.frames.location.frame_index == 10
        and gui.state.frames.label_target == "ground"
        and not gui.failures
    )


def test_extrinsic_offset_is_previewed_and_saved_by_name(gui):
    panel, state = gui.window.calibration, gui.state
    row = next(row for row in state.frames.markers.rows if 100 < row.label.u < 220)

    def measure_shift_px():
        gui.wait_until_idle()
        return (
            next(
                current_row.label.u
                for current_row in state.frames.rows
                if current_row.label.id == row.label.id
            )
            - row.label.u
        )

    gui.window.commands["calibrate"].trigger()
    panel.sliders["yaw_deg"].slider.setValue(200)
    assert (preview_shift_px := measure_shift_px()) < -5
    state.frames.pick_label(row.label.id)
    assert state.selection.selected is None  # a verdict would depend on an unsaved calibration
    gui.click(panel.save)
    gui.type_text("<b>mine")
    gui.press_keys("Return")
    assert (
        state.options.preview_offset is None
        and panel.calibration_combo.currentText() == "Saved: <b>mine"
        and measure_shift_px() == preview_shift_px
    )
    panel.sliders["yaw_deg"].slider.setValue(0)
    assert measure_shift_px() == pytest.approx(0, abs=1e-3)
    gui.click(panel.discard)
    assert measure_shift_px() == preview_shift_px
    panel.calibration_combo.textActivated.emit("Dataset calibration")
    assert measure_shift_px() == 0 and not gui.failures


def test_panels_fit_and_mark_inapplicable_controls(launch, simulated_kradar):
    gui = launch(simulated_kradar)
    gui.window.resize(1366, 768)
    tree = gui.window.scenes.tree
    tree.topLevelItem(0).setText(1, "heavy snow, sleet, overcast, night")
    wait_until(lambda: tree.topLevelItem(0).text(3))
    assert tree.header().length() <= tree.viewport().width()
    assert tree.columnWidth(3) >= tree.sizeHintForColumn(3)
    assert (
        gui.window.filter_panel.controls.isHidden() and not gui.window.filter_panel.no_filter_label.isHidden()
    )


def test_calibration_preview_can_be_discarded_during_audit(gui):
    panel = gui.window.calibration
    gui.state.options.set_calibration_preview(ExtrinsicOffset(yaw_deg=1))
    gui.state.options.set_blind(True)
    assert not panel.save.isEnabled() and not panel.sliders["yaw_deg"].slider.isEnabled()
    panel.discard.click()
    assert gui.state.options.preview_offset is None
