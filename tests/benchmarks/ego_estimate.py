"""Write a dataset's scenes as a log without poses, and compare the estimated ego motion with the true one.

PYTHONPATH=tests python tests/benchmarks/ego_estimate.py DATA
"""

import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
from support.logs import write_scene_as_log

from dopplerlens.core import open_project
from dopplerlens.core.geometry.poses import invert_pose
from dopplerlens.core.labels.frames import classify_box_motion


def format_error_percentiles(errors):
    errors = np.abs(errors)[np.isfinite(errors)]
    return "median {:.3f}, 95% {:.3f}, maximum {:.3f}".format(*np.percentile(errors, [50, 95, 100]))


def get_ego_speeds_mps(scene_data):
    return np.array([frame.ego_speed_mps for frame in scene_data.frames], float)


def compute_yaw_rates_dps(scene_data):
    steps = [
        (invert_pose(first.world_from_ego) @ second.world_from_ego, second.timestamp_us - first.timestamp_us)
        for first, second in pairwise(scene_data.frames)
    ]
    return np.degrees([np.arctan2(step[1, 0], step[0, 0]) / (step_us * 1e-6) for step, step_us in steps])


def classify_scene_boxes(scene_data):
    return np.concatenate([classify_box_motion(frame.boxes)[0] for frame in scene_data.frames])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        source = open_project(sys.argv[1], directory / "source").dataset
        logs = {}
        for name, poses in (("true", True), ("estimated", False)):
            for scene_data in source.drives(source.scenes):
                write_scene_as_log(source, scene_data, directory / name / scene_data.scene.name, poses=poses)
            log = open_project(directory / name, directory / f"{name} project").dataset
            start = time.process_time()
            logs[name] = list(log.drives(log.scenes))
            print(f"{name} poses: {time.process_time() - start:.2f} s of CPU to load")
        rows = [
            (
                reference.scene.name,
                get_ego_speeds_mps(estimated) - get_ego_speeds_mps(reference),
                compute_yaw_rates_dps(estimated) - compute_yaw_rates_dps(reference),
                classify_scene_boxes(reference),
                classify_scene_boxes(estimated),
            )
            for reference, estimated in zip(*logs.values(), strict=True)
        ]
        rows.append(("all", *map(np.concatenate, list(zip(*rows, strict=True))[1:])))
        for name, speed_errors_mps, yaw_rate_errors_dps, reference, estimated in rows:
            print(f"{name}: {np.isfinite(speed_errors_mps).sum()} of {len(speed_errors_mps)} frames known")
            print(
                f"  speed (m/s): {format_error_percentiles(speed_errors_mps)}; yaw rate (°/s): "
                f"{format_error_percentiles(yaw_rate_errors_dps)}"
            )
            confusion_matrix = np.bincount(reference * 3 + estimated, minlength=9).reshape(3, 3).tolist()
            print(f"  boxes, true against estimated, as unknown, stationary, moving: {confusion_matrix}")
