"""Perform each GUI action once, and record its duration and the longest stall of the GUI thread.

PYTHONPATH=tests python tests/benchmarks/window_stalls.py DATA [--model RUN]

It needs a display, such as Xvfb. It records verdicts in the dataset's project, and undoes them.
"""

import argparse
import time
from contextlib import contextmanager
from pathlib import Path

import duckdb
from gui_timing import StallMonitor, run_event_loop
from PySide6.QtCore import QEventLoop, QPoint, QTimer
from PySide6.QtWidgets import QApplication, QDialog
from support.driver import GuiDriver, wait_until

from dopplerlens.app.gui.launch import apply_theme, reduce_gui_latency, show_window
from dopplerlens.core.jobs.records import register_run
from dopplerlens.core.verdicts.schema import Verdict

DIALOGS = ("export", "train", "evaluate", "stress", "load_model", "correct", "keys", "manual")


class GuiBenchmark:
    def __init__(self, data):
        self.stall_monitor = StallMonitor()
        self.window = None
        start = time.perf_counter()
        self.window = show_window(data, reviewer="benchmark")
        self.state = self.window.state
        reduce_gui_latency()
        QApplication.processEvents()
        self.stall_monitor.pop_max_stall_ms()  # Discard stalls from before the window was shown.
        with self.measure_gui_action("Open", start=start):
            self.run_event_loop_until(lambda: self.state.is_idle)
        self.gui = GuiDriver(self.window)
        self.gui.press_keys("Ctrl+1")  # The window restores its last workspace, so select Explore.

    def run_event_loop_until(self, is_done):
        """Run a Qt event loop, as the application does, until `is_done()` is true."""
        loop = QEventLoop()
        poll = QTimer(interval=2)
        poll.timeout.connect(lambda: loop.quit() if is_done() else None)
        poll.start()
        loop.exec()

    @contextmanager
    def measure_gui_action(self, name, is_done=lambda: True, start=None):
        if start is None:
            run_event_loop(0.2)
            self.stall_monitor.pop_max_stall_ms()
            start = time.perf_counter()
        yield
        self.run_event_loop_until(lambda: self.state.is_idle and is_done())
        seconds = time.perf_counter() - start
        run_event_loop(0.1)  # Include the repaint in the stall measurement.
        stall_ms, thread_cpu_ms = self.stall_monitor.pop_max_stall_ms()
        print(f"| {name} | {seconds:.2f} s | {stall_ms:.0f} ms | {thread_cpu_ms:.0f} ms |", flush=True)

    def measure_action_sequence(self, name, action, values, pause_s=0.03):
        with self.measure_gui_action(name):
            for value in values:
                action(value)
                run_event_loop(pause_s)

    def measure_explore_workspace(self):
        window, state, gui = self.window, self.state, self.gui
        dataset = state.session.project.dataset
        state.frames.seek_frame(
            state.frames.location._replace(scene=dataset.scenes[0], frame_index=0, camera=dataset.cameras[0])
        )
        self.measure_action_sequence("Step, 15 times", gui.send_key, ["Right"] * 15, 0.1)
        timeline = window.timeline.plot
        positions = [
            round(step / 40 * (state.frames.location.scene.frame_count - 1)) for step in range(40, 10, -1)
        ]
        self.measure_action_sequence(
            "Scrub",
            lambda index: state.frames.seek_frame(state.frames.location._replace(frame_index=index)),
            positions,
        )
        self.measure_action_sequence(
            "Change of scene", gui.send_key, ["PgDown", "PgDown", "PgUp", "PgUp"], 0.2
        )
        gui.click(timeline, QPoint(timeline.width() // 3, 20))
        if pixels := [shape.pixel for shape in state.frames.object_layer.shapes if shape.pixel]:
            with self.measure_gui_action("Pin an object"):
                window.inference.query_pixel(*pixels[0])
            self.measure_action_sequence("Step with it pinned", gui.send_key, ["Right"] * 5, 0.1)
        if dataset.has_unambiguous_doppler:
            window.workspaces.raise_dock("Filter")
            slider = next(
                iter(window.filter_panel.sliders[type(state.options.settings.filter)].values())
            ).slider
            values = [slider.maximum() * index // 30 for index in range(1, 30)]
            self.measure_action_sequence("Filter drag", slider.setValue, [*values, slider.value()])
        self.measure_action_sequence(
            "All radars", lambda names: state.options.update_settings(radars=names), [("all",)]
        )
        cameras = [*dataset.cameras[1:], dataset.cameras[0]]
        self.measure_action_sequence(
            "Each camera",
            lambda name: state.frames.seek_frame(state.frames.location._replace(camera=name)),
            cameras,
            0.2,
        )
        self.measure_action_sequence("Step with all radars", gui.send_key, ["Right"] * 5, 0.1)
        state.options.update_settings(radars=())
        self.measure_action_sequence("Proposals on and off", gui.send_key, "SS", 0.5)
        for dock in ("3D", "Labels", "Objects", "Bird's-eye", "Scene", "Inspector"):
            with self.measure_gui_action(f"First opening of {dock}"):
                window.workspaces.raise_dock(dock)
        state.selection.select_label(state.frames.rows[-1].label.id)
        self.measure_verdict_and_undo("Verdict in Explore")

    def measure_verdict_and_undo(self, name):
        self.measure_action_sequence(name, self.gui.send_key, "U", 0.1)
        self.measure_action_sequence("Undo", self.gui.send_key, ["Ctrl+Z"], 0.1)

    def measure_import_undo(self, max_labels):
        """Accept up to `max_labels` labels in one step, as an import does, and time the undo."""
        project = self.state.session.project
        query = (
            f"SELECT id, u, v, radial_ground_mps FROM {project.label().table} WHERE kept LIMIT {max_labels}"
        )
        rows = duckdb.sql(query).fetchall()
        project.verdicts.record_sheet(
            Verdict(label_id, "accept", u, v, radial_mps, radial_mps) for label_id, u, v, radial_mps in rows
        )
        with self.measure_gui_action(f"Undo an import of {len(rows):,} verdicts"):
            self.gui.send_key("Ctrl+Z")

    def measure_dialogs(self):
        for name in DIALOGS:
            with self.measure_gui_action(f"Dialog: {name}"):
                self.window.commands[name].trigger()
            for dialog in self.window.findChildren(QDialog):
                dialog.close()

    def measure_review_workspace(self):
        review_queue = self.window.review_queue
        with self.measure_gui_action("First opening of Review", lambda: not review_queue.is_busy):
            self.gui.send_key("Ctrl+2")
        with self.measure_gui_action("Another ranking", lambda: not review_queue.is_busy):
            review_queue.update_filter(needs_image=False)
        object_review = self.window.object_review
        wait_until(lambda: object_review.detail, 60)
        for description, key in (
            ("Decision on an object", "A"),
            ("Its undo", "Ctrl+Z"),
            ("Thumbnail grid", "G"),
        ):
            with self.measure_gui_action(description, lambda: object_review.is_idle):
                self.gui.send_key(key)
        with self.measure_gui_action("Queue by label", lambda: not review_queue.is_busy):
            self.gui.send_key("Ctrl+L")
        self.measure_verdict_and_undo("Verdict in Review")
        with self.measure_gui_action("Back to Explore"):
            self.gui.send_key("Ctrl+1")

    def measure_evaluate_workspace(self):
        window = self.window
        evaluation = self.window.evaluation
        with self.measure_gui_action(
            "First opening of Evaluate", lambda: evaluation.is_active and not evaluation.is_busy
        ):
            self.gui.send_key("Ctrl+4")
        if evaluation.analysis:
            grid_slices = [
                score.data_slice
                for row in evaluation.analysis.grid
                for score in row.scores
                if score.question_count
            ]
            self.measure_action_sequence("Change of slice", evaluation.select_slice, grid_slices[:4], 0.4)
            with self.measure_gui_action(
                "Open a case", lambda: window.evaluate_workspace.detail_loader.is_idle
            ):
                window.failure_cases.open_case(0)
            self.measure_verdict_and_undo("Verdict in Evaluate")
        self.gui.send_key("Ctrl+1")

    def measure_model_actions(self, run):
        window = self.window
        with self.measure_gui_action(
            "First opening of a job's curves", lambda: window.jobs_panel.curves.plots
        ):
            register_run(run)
            window.show_jobs(run)
        with self.measure_gui_action("Load a model", lambda: window.inference.model_status != "loading"):
            window.inference.load_model(str(run))
        self.measure_action_sequence("Step with the model", self.gui.send_key, ["Right"] * 5, 0.3)
        with self.measure_gui_action("Query a pixel", lambda: not window.inference.is_pending):
            window.inference.query_pixel(300, 200)


def main(data, model, imported):
    apply_theme(_application := QApplication([]))
    print("| Action | Duration | Longest stall | Longest stall in CPU time |\n|---|---|---|---|")
    benchmark = GuiBenchmark(data)
    benchmark.measure_explore_workspace()
    benchmark.measure_dialogs()
    benchmark.measure_review_workspace()
    benchmark.measure_evaluate_workspace()
    if model:
        benchmark.measure_model_actions(model.absolute())
    benchmark.measure_import_undo(imported)
    print(*benchmark.gui.failures, sep="\n")
    benchmark.gui.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", type=Path, help="a training run")
    parser.add_argument("--imported", type=int, default=100_000, help="verdicts to undo in one step")
    main(**vars(parser.parse_args()))
