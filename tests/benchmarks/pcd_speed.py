"""Measure the CPU time to read an ASCII lidar PCD file, against pypcd4, which must be installed."""

import tempfile
from pathlib import Path

import numpy as np
from pypcd4 import PointCloud
from timing import measure_cpu_s

from dopplerlens.core.datasets.sensor_files import read_pcd, read_pcd_fields

POINT_COUNT = 131_072
REPEATS = 15
HEADER = f"""VERSION 0.7
FIELDS x y z intensity t reflectivity ring ambient range
SIZE 4 4 4 4 4 2 2 2 4
TYPE F F F F U U U U U
COUNT 1 1 1 1 1 1 1 1 1
WIDTH {POINT_COUNT}
HEIGHT 1
VIEWPOINT 0 0 0 1 0 0 0
POINTS {POINT_COUNT}
DATA ascii"""
READERS = {
    "Dopplerlens, every field": read_pcd,
    "Dopplerlens, x, y and z": lambda path: read_pcd_fields(path, ("x", "y", "z")),
    "pypcd4": PointCloud.from_path,
}

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    times_s = {name: [] for name in READERS}
    rows = np.column_stack([rng.normal(0, 30, (POINT_COUNT, 3)), rng.integers(0, 999, (POINT_COUNT, 6))])
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = str(Path(temporary_directory) / "cloud.pcd")
        np.savetxt(path, rows, ["%.8g"] * 4 + ["%d"] * 5, header=HEADER, comments="")
        for _ in range(REPEATS):
            for name, read in READERS.items():
                times_s[name].append(measure_cpu_s(read, path))
    for name, reader_times_s in times_s.items():
        print(f"{name}: {np.median(reader_times_s) * 1e3:.0f} ms")
