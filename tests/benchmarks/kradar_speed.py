"""Time opening K-Radar's labels and reading a dense sweep, each against a minimal baseline.

python tests/benchmarks/kradar_speed.py LABELS, where LABELS holds the unpacked v2.1 sequences.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import measure_cpu_s

from dopplerlens.core import open_project

REPEATS = 5
DOPPLER_PERIOD_MPS = 3.865182


def measure_median_cpu_s(function):
    """Return the median CPU time of `function(repeat_index)`."""
    return np.median([measure_cpu_s(function, repeat_index) for repeat_index in range(REPEATS)])


def parse_labels_baseline(labels):
    """Parse the label files without validating them or deriving tracks and velocities."""
    frames = []
    for path in sorted(labels.rglob("*.txt")):
        header, *lines = path.read_text().splitlines()
        rows = [line.split(", ") for line in lines]
        frames.append((float(header.split("=")[-1]), [(*row[1:4], *map(float, row[4:])) for row in rows]))
    return frames


def read_points_baseline(path):
    """Load a sweep, translate its positions and wrap its Doppler, without validation."""
    rows = np.load(path)
    return rows[:, :3] + 0.2, rows[:, 3], rows[:, 4] % DOPPLER_PERIOD_MPS - DOPPLER_PERIOD_MPS / 2


def main(labels, working_directory):
    def open_dataset(project_index=0):
        return open_project(labels, working_directory / str(project_index)).dataset

    print(f"Baseline parser: {measure_median_cpu_s(lambda _: parse_labels_baseline(labels)):.2f} s")
    print(f"First opening: {measure_median_cpu_s(open_dataset):.2f} s")
    print(f"Later opening: {measure_median_cpu_s(open_dataset):.2f} s")
    dataset = open_dataset()
    print(
        "Loading a sequence: "
        f"{measure_median_cpu_s(lambda _: next(dataset.drives(dataset.scenes))) * 1e3:.0f} ms"
    )
    box_count = sum(
        len(frame.boxes) for scene_data in dataset.drives(dataset.scenes) for frame in scene_data.frames
    )
    print(f"{sum(scene.frame_count for scene in dataset.scenes):,} frames, {box_count:,} boxes")

    first_label_path = min(labels.rglob("1/*.txt"))
    points_path = (
        working_directory / "data" / "points" / "1" / f"rdr_sparse_doppler_{first_label_path.name[:5]}.npy"
    )
    points_path.parent.mkdir(parents=True)
    np.save(points_path, np.random.default_rng(0).uniform(-1.9, 1.9, (150_000, 5)))
    (working_directory / "data" / "1").symlink_to(first_label_path.parent)
    dense_dataset = open_project(working_directory / "data", working_directory / "dense").dataset
    radar_record = next(dense_dataset.drives(dense_dataset.scenes)).frames[0].radar_records["radar"]
    print(
        "150,000 points, NumPy baseline: "
        f"{measure_median_cpu_s(lambda _: read_points_baseline(points_path)) * 1e3:.1f} ms"
    )
    print(
        "150,000 points: "
        f"{measure_median_cpu_s(lambda _: dense_dataset.read_sweep(radar_record)) * 1e3:.1f} ms"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1]).resolve(), Path(temporary_directory))
