import threading

import pytest
from support.drawn_scenes import install_true_masks
from support.driver import wait_until

from dopplerlens.app.gui.state import segmentation as segmentation_module
from dopplerlens.core import open_project
from dopplerlens.core.masks.cache import TRUE_MASKS_DIRECTORY, MaskCache
from dopplerlens.core.utils.errors import ModelError


@pytest.fixture
def stub_worker(monkeypatch):
    """Replace the worker by one that copies the simulator's masks, or raises its `error`."""

    class StubWorker:
        pid = 2**22 + 1  # above any process id
        segmented_records = []  # noqa: RUF012 - shared with the test
        error = None

        def __init__(self, name, project):
            self.project = project

        def segment_image(self, record):
            assert threading.current_thread() is not threading.main_thread()
            if self.error:
                raise self.error
            true_masks = MaskCache(self.project.dataset.root / TRUE_MASKS_DIRECTORY).read_masks(record)
            self.project.masks.save_masks(record, true_masks)
            self.segmented_records.append(record)
            return True

        def close(self):
            pass

    monkeypatch.setattr(segmentation_module, "ModelWorker", StubWorker)
    return StubWorker


@pytest.fixture
def launch_as_real(launch, project, simulated, monkeypatch):
    """Return a function that opens the simulated dataset as if it were real, at its second frame."""

    def open_as_real(*arguments):
        real_project = open_project(*arguments)
        real_project.dataset.simulated = False
        return real_project

    monkeypatch.setattr("dopplerlens.app.gui.state.opening.open_project", open_as_real)

    def launch_window():
        gui = launch(simulated, project.folder)
        gui.state.frames.seek_frame(gui.state.frames.location._replace(frame_index=1))
        gui.wait_until_idle()
        return gui

    return launch_window


def get_sky_answer(gui):
    gui.click_pixel(160, 3)
    return gui.window.inference.reference_answers[0]


def test_offer_is_made_once_and_the_current_frame_is_segmented_first(launch_as_real, stub_worker):
    gui = launch_as_real()
    banner = gui.window.segmentation_banner
    assert banner.isVisible() and "323 MB" in banner.text.text() and not stub_worker.segmented_records
    assert get_sky_answer(gui).motion is None
    current_path = gui.state.frames.current.labelled.shot.path
    gui.click(banner.accept_button)
    wait_until(
        lambda: len(stub_worker.segmented_records) == 4 and not gui.window.segmentation.remaining_count
    )
    gui.wait_until_idle()
    assert stub_worker.segmented_records[0].path == current_path and not banner.isVisible()
    assert "inferred" in get_sky_answer(gui).note
    gui.close()
    assert not launch_as_real().window.segmentation_banner.isVisible()


def test_failed_download_is_reported_and_radar_still_answers(launch_as_real, stub_worker):
    stub_worker.error = ModelError("Cannot load the detector.")
    gui = launch_as_real()
    gui.click(gui.window.segmentation_banner.accept_button)
    wait_until(lambda: gui.failures)
    assert "Cannot load" in gui.failures[0] and "Segment images" in gui.failures[0]
    assert not gui.window.commands["segment"].isChecked()
    label = next(row.label for row in gui.state.frames.rows[1:] if row.label.kept)
    gui.window.inference.query_pixel(label.u, label.v)
    assert gui.window.inference.reference_answers[0].radial_ground_mps == label.radial_ground_mps


def test_camera_model_answers_in_the_window(launch, project, simulated):
    install_true_masks(project)
    gui = launch(simulated, project.folder)
    inference = gui.window.inference
    assert not gui.window.segmentation_banner.isVisible()
    inference.load_model("Camera")
    wait_until(lambda: inference.objects_future and inference.objects_future.done(), 120)
    assert inference.objects_future.exception() is None
    instance = max(
        gui.state.frames.current.labelled.segmentation.instances, key=lambda other: other.mask.sum()
    )
    left, top, right, bottom = instance.bounds_px
    gui.click_pixel((left + right) / 2, (top + bottom) / 2)
    wait_until(lambda: inference.answer)
    assert (
        inference.answer.model == "camera" and "smoothed over" in inference.answer.note and not gui.failures
    )
