"""Time the Evaluate workspace on a million synthetic predictions. It needs a display, such as Xvfb.

PYTHONPATH=tests python tests/benchmarks/failure_explorer.py DATA
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import duckdb
from gui_timing import StallMonitor, print_latency_row, run_event_loop
from PySide6.QtWidgets import QApplication
from support.driver import GuiDriver, wait_until

from dopplerlens.app.gui.launch import apply_theme, reduce_gui_latency, show_window
from dopplerlens.core import open_project
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.evaluation.scoring import score_predictions
from dopplerlens.training.evaluating import evaluate_model


def create_noisy_run(project, question_count):
    """Return an evaluation run whose predictions are the labels plus noise; about a third are wrong."""
    run = project.folder / "runs" / f"noisy-{question_count}"
    if not run.exists():
        with tempfile.TemporaryDirectory() as temporary_directory:
            duckdb.sql(
                f"""SELECT id, predicted_mps AS radial_ground_mps,
                    if(abs(predicted_mps) > 1, 'moving', 'stationary') AS motion,
                    predicted_mps - 4 * random() AS radial_low_mps,
                    predicted_mps + 4 * random() AS radial_high_mps,
                    random() AS moving_probability
                FROM (SELECT id, radial_ground_mps + 3 * (random() - 0.5) AS predicted_mps
                    FROM {project.label().table} WHERE kept)"""
            ).write_parquet(path := f"{temporary_directory}/predictions.parquet")
            evaluate_model(
                project, Request("noisy", ("all",), max_questions=question_count, predictions=path), run
            )
    return run


def main(data, questions):
    run = create_noisy_run(open_project(data), questions)
    apply_theme(application := QApplication([]))
    gui = GuiDriver(show_window(data))
    reduce_gui_latency()
    window = gui.window
    evaluation = gui.window.evaluation
    stall_monitor = StallMonitor()
    rng = random.Random(0)
    start = time.perf_counter()
    window.show_failures(run)
    gui.wait_until_idle(300)
    analysis = evaluation.analysis
    print(f"{len(analysis.results.camera_frame_indices):,} predictions, {len(analysis.cases):,} cases")
    print(
        f"Opening: {time.perf_counter() - start:.1f} s; longest stall "
        f"{stall_monitor.pop_max_stall_ms()[0]:.0f} ms"
    )

    def measure_slice_change(selected_slice, pause_s=0):
        run_event_loop(pause_s)
        start = time.perf_counter()
        evaluation.select_slice(selected_slice)
        wait_until(lambda: not evaluation.is_busy)
        application.processEvents()  # Include the repaint.
        return time.perf_counter() - start

    grid_slices = [score.data_slice for row in analysis.grid for score in row.scores if score.question_count]
    band_slices = [score.data_slice for bands in analysis.detail.bands.values() for score in bands.values()]
    slices = rng.choices(grid_slices + band_slices, k=80)
    print_latency_row(
        "Change of slice, to the painted window, with no pause",
        [measure_slice_change(selected_slice) for selected_slice in slices],
    )
    print_latency_row(
        "The same while the previous gallery is filling",
        [measure_slice_change(selected_slice, 0.2) for selected_slice in slices],
    )
    print(f"Longest stall: {stall_monitor.pop_max_stall_ms()[0]:.0f} ms")
    measure_slice_change(analysis.grid[0].scores[1].data_slice)
    scroll_bar = window.evaluate_workspace.case_list.gallery.verticalScrollBar()
    detail_loader = window.evaluate_workspace.detail_loader
    fill_times_s = []
    stall_monitor.pop_max_stall_ms()
    for _ in range(30):
        start = time.perf_counter()
        scroll_bar.setValue(rng.randrange(scroll_bar.maximum()))
        application.processEvents()
        wait_until(lambda: detail_loader.is_idle)
        fill_times_s.append(time.perf_counter() - start)
    print_latency_row("Jump in the gallery, to all its images and causes", fill_times_s)
    print(f"Longest stall: {stall_monitor.pop_max_stall_ms()[0]:.0f} ms")
    gui.close()
    start = time.perf_counter()
    score_predictions(run)
    print(f"Baseline, scoring the file again in DuckDB as eval does: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--questions", type=int, default=1_100_000)
    main(**vars(parser.parse_args()))
