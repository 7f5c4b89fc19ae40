import pytest
from support.driver import wait_until
from support.log_edits import write_images
from support.logs import edit_points, write_calibration, write_log

from dopplerlens.core.datasets.sensor_settings import read_overrides


def test_banner_fixes_a_wrong_unit_and_the_panel_applies_a_yaw(launch, tmp_path):
    log = write_images(
        edit_points(
            write_log(tmp_path / "log", frames=50, poses=True), lambda points: points * [1, 1, 1, 3.6]
        )
    )
    write_calibration(log, radar={"yaw_offset_deg": 2})
    gui = launch(log)
    banner, panel, frames = gui.window.banner, gui.window.calibration, gui.state.frames
    wait_until(banner.fix_button.isVisible)
    assert "km/h" in banner.text.text() and frames.current is None
    gui.click(banner.fix_button)
    wait_until(lambda: frames.is_ready)
    assert not banner.isVisible() and "doppler_unit of radar: kmh" in panel.overrides_label.text()

    assert not panel.apply_button.isEnabled()
    panel.estimate_button.click()
    wait_until(panel.apply_button.isEnabled)
    assert "yaw -2.0°" in panel.offsets_label.text()
    panel.apply_button.click()
    wait_until(lambda: "yaw_offset_deg" in panel.overrides_label.text())
    stored = {
        override.key: override.value
        for override in read_overrides(gui.state.session.project.folder).overrides
    }
    assert stored["yaw_offset_deg"] == pytest.approx(0, abs=0.01)

    panel.reset_button.click()
    wait_until(banner.fix_button.isVisible)
