"""Time opening, labelling and stepping against nuscenes-devkit. It needs a display, such as Xvfb.

python tests/benchmarks/nuscenes_speed.py DATA
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from timing import measure_process

BENCHMARK_DIRECTORY = Path(__file__).parent


def print_comparison(task_name, baseline, measurement):
    cells = (f"{run.seconds:.2f} s, {run.peak_gb:.2f} GB" for run in (baseline, measurement))
    print(
        f"| {task_name} | {' | '.join(cells)} | {baseline.seconds / measurement.seconds:.1f}x |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as temporary_directory:
        home = Path(temporary_directory)

        def measure_warm(*arguments, home=home):
            for table in data.glob("v1.0-*/*.json"):  # both sides start from a warm page cache
                table.read_bytes()
            return measure_process(*arguments, home=home)

        print("| Operation | Baseline | Dopplerlens | Ratio |\n|---|---|---|---|")
        devkit = measure_warm(BENCHMARK_DIRECTORY / "devkit_session.py", data)
        print_comparison("First open", devkit, measure_warm(BENCHMARK_DIRECTORY / "window_session.py", data))
        stepping_run = measure_warm(BENCHMARK_DIRECTORY / "window_session.py", data, "--step")
        reopen_runs = sorted(measure_warm(BENCHMARK_DIRECTORY / "window_session.py", data) for _ in range(5))
        print_comparison("Later open, median of 5", devkit, reopen_runs[2])
        devkit_times, gui_times = (
            json.loads(measurement.output.splitlines()[-1]) for measurement in (devkit, stepping_run)
        )
        call_ms, draw_ms = (1000 * median(devkit_times[key]) for key in ("called", "drawn"))
        for mode, times in gui_times.items():
            step_ms = 1000 * median(times)
            print(
                f"| Step, {mode} | {call_ms:.0f} ms; {draw_ms:.0f} ms with pixels | {step_ms:.1f} ms "
                f"| {call_ms / step_ms:.1f}x; {draw_ms / step_ms:.1f}x |"
            )
        baseline = measure_warm(BENCHMARK_DIRECTORY / "devkit_labels.py", data, home / "baseline.csv")
        for name in ("paper", "default"):
            command = ("-m", "dopplerlens.app", "label", data, "--filter", name, "--out", home / "labels.csv")
            print_comparison(
                f"Label from cold, {name} filter", baseline, measure_warm(*command, home=home / name)
            )


if __name__ == "__main__":
    main()
