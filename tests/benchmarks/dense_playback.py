"""Measure playback of dense sweeps with proposals shown, in the BEV and in the 3D view.

PYTHONPATH=tests python tests/benchmarks/dense_playback.py DATA

Create DATA with `dopplerlens simulate DATA --format kradar --points 150000`. It needs a display.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from PySide6.QtWidgets import QApplication
from support.driver import GuiDriver, wait_until

from dopplerlens.app.gui.launch import apply_theme, reduce_gui_latency, show_window

MAX_RATE = 100  # times the recorded rate


def measure_playback(gui, rate, view, method_name):
    """Play the scene, and describe the rate at which `method_name` of `view` finishes a new frame."""
    gui.state.frames.seek_frame(gui.state.frames.location._replace(frame_index=0))
    wait_until(lambda: gui.state.is_idle and not gui.window.point_cloud_view.is_rendering, 120)
    finish_times_s = {}
    method = getattr(view, method_name)

    def record_finish_time(*arguments):
        result = method(*arguments)
        loaded_frame = next(argument for argument in arguments if hasattr(argument, "labelled"))
        finish_times_s.setdefault(loaded_frame.labelled.frame.id, time.perf_counter())
        return result

    setattr(view, method_name, record_finish_time)
    start_cpu_s = time.process_time()
    gui.window.playback.set_rate(rate)
    gui.window.playback.toggle_playback()
    wait_until(lambda: not gui.window.playback.is_playing and gui.state.frames.is_ready, 600)
    cpu_ms = (time.process_time() - start_cpu_s) * 1000 / len(finish_times_s)
    delattr(view, method_name)
    intervals_s = np.diff(list(finish_times_s.values()))
    return (
        f"{len(finish_times_s)} of {gui.state.frames.location.scene.frame_count} frames, "
        f"{1 / intervals_s.mean():.1f} Hz, longest gap {intervals_s.max() * 1000:.0f} ms, "
        f"{cpu_ms:.0f} CPU ms per frame in all threads"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    apply_theme(application := QApplication([]))
    gui = GuiDriver(show_window(parser.parse_args().data))
    reduce_gui_latency()
    window = gui.window
    gui.state.options.update_display(proposals=True)
    gui.wait_until_idle()
    print(f"{len(gui.state.frames.cloud.bev_m):,} points, window {window.width()}×{window.height()}")
    window.workspaces.raise_dock("Bird's-eye")
    print("BEV, unlimited:", measure_playback(gui, MAX_RATE, window.bev_view, "draw_frame"))
    window.workspaces.raise_dock("3D")
    wait_until(lambda: window.point_cloud_view.rendered_view, 120)
    for name, rate in (("unlimited", MAX_RATE), ("recorded rate", 1)):
        print(f"3D, {name}:", measure_playback(gui, rate, window.point_cloud_view, "_render_view"))
    gui.close()
