"""Compare a compact model's latency in the GUI with one SmolVLM `generate` call on four frames."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from PySide6.QtCore import QEventLoop, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication
from support.driver import GuiDriver, wait_until
from timing import measure_wall_s

from dopplerlens.app.gui.launch import apply_theme, show_window
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.questions.clip import build_clip
from dopplerlens.core.questions.prompts import format_prompt


def measure_baseline_generate(clip):
    """Return the seconds of three `generate` calls on `clip`, after one warm-up call."""
    from support.star import SMOLVLM
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    network = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    text = {"type": "text", "text": format_prompt("radial", clip, 500, 300, "ground")}
    message = {"role": "user", "content": [*({"type": "image"} for _ in clip), text]}
    prompt = processor.apply_chat_template([message], add_generation_prompt=True)

    def generate_response():
        inputs = processor(
            text=[prompt], images=[[read_image(camera_record) for camera_record in clip]], return_tensors="pt"
        )
        network.generate(**inputs, max_new_tokens=16, do_sample=False)

    return [measure_wall_s(generate_response) for _ in range(4)][1:]


def measure_gui_inference(gui):
    """Return the latencies in seconds by operation, and one clip for the baseline."""
    state = gui.state
    inference = gui.window.inference
    camera = gui.window.camera
    wait_until(lambda: inference.model_status == "ready", 120)
    scene_data = state.frames.current.labelled.scene_data
    camera_model = state.frames.current.labelled.shot.camera
    camera_records = {
        frame.index: frame.camera_records[state.frames.location.camera] for frame in scene_data.frames[3:]
    }
    clips = {
        frame_index: build_clip(scene_data, camera_record, 4)
        for frame_index, camera_record in camera_records.items()
        if Path(camera_record.path).exists()
    }

    def click_random_pixel():
        window_position = camera.mapTo(
            gui.window,
            gui.map_pixel_to_widget(rng.uniform(0.1, 0.9) * camera_model.width, 0.6 * camera_model.height),
        )
        QTest.mouseClick(
            gui.activate_top_window(),
            Qt.MouseButton.LeftButton,
            Qt.KeyboardModifier.NoModifier,
            window_position,
        )
        QApplication.processEvents()
        assert inference.answer

    def seek_frame(frame_index):
        state.frames.seek_frame(state.frames.location._replace(frame_index=frame_index))
        while not (state.frames.is_ready and inference.motion_maps.current_map):
            QApplication.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
        QApplication.processEvents()

    def measure_after_pause(function):
        QTest.qWait(300)
        return measure_wall_s(function)

    rng = np.random.default_rng(0)
    frame_indices = list(clips)
    disjoint_indices = list(clips)[::4] * 2
    QTest.qWait(1000)
    inference.worker.predict_motion_map(clips[frame_indices[-2]])
    latencies_s = {
        "new frame, no image shared": [
            measure_wall_s(
                lambda frame_index=frame_index: inference.worker.predict_motion_map(clips[frame_index])
            )
            for frame_index in disjoint_indices
        ],
        "new frame, the next in order": [
            measure_wall_s(
                lambda frame_index=frame_index: inference.worker.predict_motion_map(clips[frame_index])
            )
            for frame_index in frame_indices
        ],
        "window: jump, until the map is painted": [
            measure_after_pause(lambda frame_index=frame_index: seek_frame(frame_index))
            for frame_index in frame_indices[::4]
        ],
        "window: click a cached frame, until painted": [
            measure_after_pause(click_random_pixel) for _ in range(30)
        ],
    }
    inference.motion_maps.set_worker(inference.worker)  # Clears the motion map cache.
    latencies_s["window: step, until the map is painted"] = [
        measure_after_pause(lambda frame_index=frame_index: seek_frame(frame_index))
        for frame_index in frame_indices
    ]
    return latencies_s, clips[frame_indices[0]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["DOPPLERLENS_HOME"]:
        application = QApplication([])
        apply_theme(application)
        gui = GuiDriver(show_window(arguments.data, model=arguments.run))
        gui.window.resize(1600, 960)
        latencies_s, clip = measure_gui_inference(gui)
        gui.close()
    baseline_s = np.median(measure_baseline_generate(clip))
    print(f"baseline generate: {baseline_s:.2f} s")
    for name, seconds in latencies_s.items():
        median_s, p95_s = np.percentile(seconds, [50, 95])
        print(f"{name}: {median_s * 1e3:.1f} ms, 95% {p95_s * 1e3:.1f} ms, {baseline_s / median_s:.0f}x")
