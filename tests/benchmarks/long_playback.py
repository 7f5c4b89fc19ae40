"""Measure the GUI's memory during continuous playback. It needs a display, such as Xvfb.

PYTHONPATH=tests python tests/benchmarks/long_playback.py DATA [--minutes 30] [--rate 1] [--proposals]
"""

import argparse
import gc
import time
from pathlib import Path

import numpy as np
import psutil
from PySide6.QtCore import QObject, QTimer
from PySide6.QtWidgets import QApplication
from support.driver import GuiDriver

from dopplerlens.app.gui.launch import apply_theme, reduce_gui_latency, show_window

INTERVAL_COUNT = 10


def main(data, minutes, rate, proposals):
    apply_theme(application := QApplication([]))
    gui = GuiDriver(show_window(data))
    reduce_gui_latency()
    window = gui.window
    state = gui.state
    process = psutil.Process()
    state.options.update_display(proposals=proposals)
    window.playback.set_rate(rate)
    start = time.monotonic()
    samples = []
    rows = []
    frame_count = 0

    def count_frame():
        nonlocal frame_count
        frame_count += 1

    def ensure_playing():
        if not window.playback.is_playing:
            state.frames.step_scene(1)
            window.playback.toggle_playback()

    def sample_memory():
        """Record each interval's minimum and maximum RSS, which varies with the prefetched images."""
        samples.append(process.memory_info().rss / 1e6)
        if (minute := (time.monotonic() - start) / 60) >= minutes * (len(rows) + 1) / INTERVAL_COUNT:
            rows.append((minute, min(samples), max(samples)))
            objects = f"{len(gc.get_objects()):,} | {len(window.findChildren(QObject)):,}"
            print(
                f"| {minute:.1f} | {frame_count:,} | {min(samples):.0f} | {max(samples):.0f} | {objects} |",
                flush=True,
            )
            samples.clear()
        if len(rows) == INTERVAL_COUNT:
            application.exit()

    state.frames.changed.connect(count_frame)
    timer = QTimer(interval=200)
    timer.timeout.connect(ensure_playing)
    timer.timeout.connect(sample_memory)
    timer.start()
    print(f"| Minute | Frames | Minimum MB | Maximum MB | Python objects | Qt objects |\n{'|---' * 6}|")
    window.playback.toggle_playback()
    application.exec()
    timer.stop()
    steady_state_rows = np.array(rows[2:])  # Every cache is full after two intervals.
    min_slope, max_slope = np.polyfit(steady_state_rows[:, 0], steady_state_rows[:, 1:], 1)[0]
    print(
        f"MB per minute: {min_slope:+.2f} in the minimum, {max_slope:+.2f} in the maximum; "
        f"{len(gui.failures)} errors"
    )
    gui.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=float, default=1, help="a multiple of the recorded frame rate")
    parser.add_argument("--proposals", action="store_true")
    main(**vars(parser.parse_args()))
