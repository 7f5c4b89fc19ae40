"""Open a dataset in the GUI, then step through its first scene with the arrow key.

`nuscenes_speed.py` runs this as `window_session.py DATA [--step]`.
"""

import json
import sys
import time
from pathlib import Path

from gui_timing import run_event_loop, wait_until_painted

from dopplerlens.app.cli import main
from dopplerlens.app.gui import launch

PAUSES_S = {"paced": 0.1, "continuous": 0}  # between key presses


def measure_frame_steps(gui, pause_s):
    gui.state.frames.seek_frame(gui.state.frames.location._replace(frame_index=0))
    gui.wait_until_idle()
    step_times_s = []
    for _ in range(gui.state.frames.location.scene.frame_count - 1):
        if pause_s:
            run_event_loop(pause_s)
        start = time.perf_counter()
        gui.send_key("Right")
        wait_until_painted(gui.state)
        step_times_s.append(time.perf_counter() - start)
    return step_times_s


def run_benchmark(application):
    """Replace `QApplication.exec`, so that the startup is that of `dopplerlens open`."""
    (window,) = (widget for widget in application.topLevelWidgets() if widget.isVisible())
    wait_until_painted(window.state)
    print("READY", time.time(), time.process_time())
    if "--step" in options:
        from support.driver import GuiDriver

        gui = GuiDriver(window)
        window.resize(1600, 960)
        print(
            json.dumps(
                {
                    mode: [step_s for _ in range(3) for step_s in measure_frame_steps(gui, pause_s)]
                    for mode, pause_s in PAUSES_S.items()
                }
            )
        )
    window.close()


if __name__ == "__main__":
    options = sys.argv[2:]
    sys.argv[1:] = ["open", str(Path(sys.argv[1]))]
    launch.QApplication.exec = run_benchmark
    main()
