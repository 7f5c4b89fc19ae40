"""Measure review queue latency and verdict durability under SIGKILL. It needs a display, such as Xvfb.

PYTHONPATH=tests python tests/benchmarks/review_latency.py DATA [--filter NAME] [--verdicts N] [--kills]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
from gui_timing import print_latency_row, run_event_loop, wait_until_painted
from PySide6.QtWidgets import QApplication
from support.driver import GuiDriver, wait_until

from dopplerlens.app.gui.launch import apply_theme, show_window
from dopplerlens.core import LabelSettings, judge, open_project
from dopplerlens.core.labels.records import Label
from dopplerlens.core.labels.settings import PRESETS


def open_review_queue(data, label_filter):
    application = QApplication([])
    apply_theme(application)
    gui = GuiDriver(show_window(data))
    gui.state.options.update_settings(filter=label_filter)
    gui.send_key("Ctrl+L")
    wait_until(lambda: gui.window.review_queue.current is not None, 900)
    return gui


def measure_repeatedly(action, repeat_count, pause_s):
    for _ in range(repeat_count):
        run_event_loop(pause_s)
        start = time.perf_counter()
        action()
        yield time.perf_counter() - start


def measure_latency(data, label_filter, verdict_count):
    project = open_project(data)
    store = project.label(LabelSettings(label_filter))
    query = (
        f"FROM (FROM {store.table} WHERE kept) USING SAMPLE reservoir({verdict_count} ROWS) REPEATABLE (0)"
    )
    project.verdicts.record(judge(Label(*row), "accept") for row in duckdb.sql(query).fetchall())
    start = time.perf_counter()
    gui = open_review_queue(data, label_filter)
    review_queue = gui.window.review_queue
    table = gui.window.review_queue_panel.table
    rng = random.Random(0)
    print(
        f"{store.summary.kept:,} kept labels and {verdict_count:,} verdicts; "
        f"first ranking {time.perf_counter() - start:.1f} s"
    )
    start = time.perf_counter()
    review_queue.update_filter(needs_image=False, verdict=None)
    wait_until(lambda: review_queue.current is not None, 900)
    print(f"Ranking all {len(review_queue.items):,} again: {time.perf_counter() - start:.1f} s")

    def scroll_to(position):
        table.verticalScrollBar().setValue(position)
        QApplication.processEvents()

    def accept_item():
        gui.send_key("A")
        wait_until_painted(gui.state)

    def select_random_item():
        review_queue.select_item(rng.randrange(len(review_queue.items)))
        wait_until_painted(gui.state)

    print("| Operation | Median | 95th percentile | Maximum |\n|---|---|---|---|")
    print_latency_row(
        "Scroll by three rows",
        list(measure_repeatedly(lambda: scroll_to(table.verticalScrollBar().value() + 3), 300, 0.01)),
    )
    print_latency_row(
        "Drag the scroll bar anywhere",
        list(measure_repeatedly(lambda: scroll_to(rng.randrange(len(review_queue.items))), 300, 0.01)),
    )
    review_queue.update_filter(needs_image=True, verdict="unreviewed")
    wait_until(lambda: review_queue.current is not None, 900)
    print_latency_row("Verdict to next item, two per second", list(measure_repeatedly(accept_item, 100, 0.5)))
    print_latency_row("Verdict to next item, with no pause", list(measure_repeatedly(accept_item, 100, 0)))
    print_latency_row("Click an item anywhere", list(measure_repeatedly(select_random_item, 50, 0.5)))
    gui.close()


def accept_all_items(gui):
    """Accept each queue item, and print its label id only after the GUI shows the verdict."""
    review_queue = gui.window.review_queue
    while item := review_queue.current:
        gui.send_key("A")
        wait_until_painted(gui.state)
        if review_queue.get_status(item) == "accepted":
            print(item.label.id, flush=True)


def measure_durability(data, filter_name):
    saved_ids = set()
    rng = random.Random(0)
    kill_count = 0
    command = [sys.executable, __file__, data, "--filter", filter_name, "--accept-all"]
    while len(saved_ids) < 1000:
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            saved_ids |= {process.stdout.readline().strip() for _ in range(rng.randint(1, 80))}
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
            saved_ids |= set(process.stdout.read().split())
        kill_count += 1
    lost_ids = saved_ids - open_project(data).verdicts.get_active_verdicts().keys()
    print(f"{len(saved_ids):,} verdicts shown as saved, {kill_count} kills, {len(lost_ids)} lost")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--filter", default="default", choices=PRESETS)
    parser.add_argument("--verdicts", type=int, default=100_000)
    parser.add_argument("--kills", action="store_true")
    parser.add_argument("--accept-all", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.accept_all:
        accept_all_items(open_review_queue(options.data, PRESETS[options.filter]))
        return
    with tempfile.TemporaryDirectory() as os.environ["DOPPLERLENS_HOME"]:
        if options.kills:
            measure_durability(options.data, options.filter)
        else:
            measure_latency(options.data, PRESETS[options.filter], options.verdicts)


if __name__ == "__main__":
    main()
