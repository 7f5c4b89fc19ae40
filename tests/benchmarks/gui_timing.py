"""Helpers for GUI benchmarks: event-loop waits, a stall monitor and latency percentiles."""

import time

import numpy as np
from PySide6.QtCore import QEventLoop, Qt, QTimer
from PySide6.QtWidgets import QApplication


def _read_clocks():
    return time.perf_counter(), time.thread_time()


class StallMonitor:
    """Records the intervals between the ticks of a 2 ms timer on the GUI thread."""

    def __init__(self):
        self.ticks = [_read_clocks()]
        self.timer = QTimer(interval=2, timerType=Qt.TimerType.PreciseTimer)
        self.timer.timeout.connect(lambda: self.ticks.append(_read_clocks()))
        self.timer.start()

    def pop_max_stall_ms(self):
        """Return the maximum wall time and thread CPU time between ticks, and reset the record."""
        maxima_s = np.diff([*self.ticks, _read_clocks()], axis=0).max(axis=0)
        self.ticks = [_read_clocks()]
        return maxima_s * 1000


def run_event_loop(seconds):
    loop = QEventLoop()
    QTimer.singleShot(round(seconds * 1000), loop.quit)
    loop.exec()


def wait_until_painted(state):
    """Block until the requested frame has been painted and flushed to the display."""
    while not state.frames.is_ready:
        QApplication.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
    QApplication.processEvents()


def print_latency_row(name, seconds):
    median, p95, maximum = np.percentile(seconds, [50, 95, 100]) * 1000
    print(f"| {name} | {median:.1f} ms | {p95:.1f} ms | {maximum:.1f} ms |", flush=True)
