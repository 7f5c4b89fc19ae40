"""Write the manual's screenshots and animation of the simulated demo into assets/, on a 1600x900 display.

PYTHONPATH=tests python tests/benchmarks/screenshot.py [DATA]

DATA is an existing copy of the demo dataset, which saves simulating it again.
"""

import os
import sys
import tempfile
from pathlib import Path

from gui_timing import run_event_loop
from PIL import Image
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication
from support.driver import GuiDriver, wait_until

from dopplerlens.app.demo import ensure_demo_dataset
from dopplerlens.app.gui.launch import apply_theme, show_window
from dopplerlens.app.gui.panels.plots import Plot
from dopplerlens.core import open_project
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.utils.progress import ignore_progress
from dopplerlens.training.evaluating import evaluate_model

ASSETS = Path(__file__).parents[2] / "assets"
ANIMATION_WINDOW_SIZE = (1366, 820)
ANIMATION_WIDTH_PX = 1000
FIRST_FRAME_MS = 1200
FRAME_MS = 400
MAX_ANIMATION_BYTES = 700_000


def grab_window(gui):
    gui.wait_until_idle(300)
    gui.window.grab()  # a plot builds its canvas after its first paint
    run_event_loop(0.3)
    plots = [
        plot for plot in gui.window.findChildren(Plot) if plot.series and not plot.visibleRegion().isEmpty()
    ]
    wait_until(lambda: all(plot.canvas for plot in plots))
    return gui.window.grab()


def save_screenshot(gui, name):
    grab_window(gui).save(str(ASSETS / name), quality=75)


def click_nearest_vehicle(gui, heading_deg):
    """Click the nearest vehicle in the image whose absolute heading is about `heading_deg`."""
    vehicles = (
        shape for shape in gui.state.frames.object_layer.shapes if shape.pixel and shape.speed_mps > 3
    )
    gui.click_pixel(
        *next(shape.pixel for shape in vehicles if abs(abs(shape.heading_deg) - heading_deg) < 20)
    )


def resize_window(gui, width, height):
    gui.window.resize(width, height)
    run_event_loop(0.3)
    gui.window.workspaces.reset_layout()


def save_animation(gui):
    """Save the rest of the scene, from a click on the vehicle ahead."""
    images = []
    click_nearest_vehicle(gui, heading_deg=0)
    location = gui.state.frames.location
    for _ in range(location.frame_index, location.scene.frame_count):
        scaled = grab_window(gui).scaledToWidth(
            ANIMATION_WIDTH_PX, Qt.TransformationMode.SmoothTransformation
        )
        images.append(Image.fromqpixmap(scaled))
        gui.press_keys("Right")
    path, durations_ms = ASSETS / "pinned.webp", [FIRST_FRAME_MS] + [FRAME_MS] * (len(images) - 1)
    images[0].save(path, save_all=True, append_images=images[1:], duration=durations_ms, loop=0, quality=66)
    assert path.stat().st_size < MAX_ANIMATION_BYTES, f"{path} has {path.stat().st_size:,} bytes"


def save_screenshots(data_directory):
    project = open_project(data_directory)
    assert project.dataset.simulated, (
        f"{data_directory} is real data, whose licence forbids committing images"
    )
    evaluate_model(project, Request("radar", split=("all",)))
    application = QApplication([])
    apply_theme(application)
    gui = GuiDriver(show_window(data_directory))
    gui.window.next_step_banner.hide()
    resize_window(gui, *ANIMATION_WINDOW_SIZE)
    gui.press_keys("Right")
    save_animation(gui)
    resize_window(gui, 1600, 900)
    gui.state.frames.seek_frame(gui.state.frames.location._replace(frame_index=4))
    gui.wait_until_idle()
    click_nearest_vehicle(gui, heading_deg=180)
    save_screenshot(gui, "window.jpg")
    gui.press_keys("Esc", "Ctrl+2")
    wait_until(lambda: gui.window.object_review.detail and gui.window.object_panel.plot.canvas)
    save_screenshot(gui, "review.jpg")
    gui.press_keys("Ctrl+4")
    wait_until(lambda: gui.window.evaluate_workspace.detail_loader.is_idle)
    save_screenshot(gui, "evaluate.jpg")
    gui.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["DOPPLERLENS_HOME"]:
        save_screenshots(Path(sys.argv[1]) if sys.argv[1:] else ensure_demo_dataset(ignore_progress))
