"""Measure the CPU time to open a long log, and to read a radar CSV against `csv` and NumPy."""

import csv
import itertools
import tempfile
from pathlib import Path

import numpy as np
from support.logs import POINT_COLUMNS, START_US, write_csv, write_log
from timing import measure_cpu_s

from dopplerlens.core import open_project
from dopplerlens.core.datasets.logs.calibration import read_calibration
from dopplerlens.core.datasets.logs.radar_files import read_points

FRAME_COUNT = 100_000


def read_with_csv_module(path):
    with path.open() as file:
        return np.array(list(csv.reader(file))[1:], float)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        log = write_log(directory / "log", frames=330, speed_mps=0.5, tracks=False)
        path_templates = ("radar/{:04d}.csv", "camera/{:04d}.jpg")
        rows = [
            (template.format(index), START_US + index * 100_000)
            for index in range(FRAME_COUNT)
            for template in path_templates
        ]
        write_csv(log / "timestamps.csv", ["file", "time_us"], rows)
        for name in ("first", "again"):
            print(
                f"Open {FRAME_COUNT:,} frames, {name}: "
                f"{measure_cpu_s(open_project, log, directory / 'project'):.2f} s"
            )
        dataset = open_project(log, directory / "project").dataset
        for name in ("first", "again"):
            print(
                f"Load a scene without poses, {name}: "
                f"{measure_cpu_s(next, dataset.drives(dataset.scenes)):.2f} s"
            )

        radar = read_calibration(log / "calibration.json").radars["radar"]
        file_counter = itertools.count()
        readers = {
            "Dopplerlens": lambda path: read_points(str(path), radar),
            "csv module": read_with_csv_module,
            "numpy.genfromtxt": lambda path: np.genfromtxt(path, delimiter=",", names=True),
        }
        for return_count in (100, 150_000):
            paths = [directory / f"{next(file_counter)}.csv" for _ in range(5)]
            for path in paths:
                write_csv(
                    path,
                    POINT_COLUMNS,
                    np.random.default_rng(0).normal(0, 30, (return_count, 4)).round(3).tolist(),
                )
            times_s = {
                name: np.median([measure_cpu_s(read, path) for path in paths])
                for name, read in readers.items()
            }
            print(
                f"{return_count:,} returns:",
                ", ".join(f"{name} {time_s * 1e3:.2f} ms" for name, time_s in times_s.items()),
            )
