"""Plant a yaw of up to 3° and a time offset of up to 100 ms in each scene, and measure their recovery.

PYTHONPATH=tests python tests/benchmarks/sensor_offsets.py DATA... [--trials N] [--masks DIRECTORY]

They are planted in the first radar and the first camera by turns. Real data has offsets of its own, so there
the error is that of the change from the unplanted estimate. `--masks` is a project's cache/masks.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from dopplerlens.core import open_project
from dopplerlens.core.datasets.calibration import ALL_SCENES, ExtrinsicOffset, save_extrinsic_offset
from dopplerlens.core.datasets.sensor_settings import ALL, Override, save_overrides

LIMITS = {"yaw_deg": 0.3, "time_s": 0.02}


def estimate_with_planted_offsets(data, project, scene, sensor_kind, yaw_deg, time_s):
    """Return the estimates of a dataset in which the right corrections are `yaw_deg` and `time_s`."""
    camera, radars = project.dataset.cameras[0], project.dataset.radars
    sensor = radars[0] if sensor_kind == "radar" else camera
    overrides = [Override(ALL, sensor, "time_offset_s", -time_s)]
    overrides += [Override(ALL, sensor, "yaw_offset_deg", -yaw_deg)] * (sensor_kind == "radar")
    save_overrides(project.folder, overrides, reset=True)
    camera_offset = ExtrinsicOffset(yaw_deg=-yaw_deg * (sensor_kind == "camera"))
    save_extrinsic_offset(project.folder, "planted", camera, ALL_SCENES, camera_offset)
    planted_project = open_project(data, project.folder)
    (planted_scene,) = planted_project.scenes(scene.name)
    return planted_project.estimate_offsets(planted_scene, camera)


def measure_dataset(data, project, trial_count):
    rng, errors = np.random.default_rng(0), defaultdict(list)
    imaged_scenes = {
        count.scene
        for count in project.dataset.count_sensor_files()
        if count.sensor == project.dataset.cameras[0] and count.present_count > 5
    }
    for scene in project.dataset.scenes:
        baseline = estimate_with_planted_offsets(data, project, scene, "camera", 0, 0)
        kinds = ["radar"] * bool(project.dataset.radars) + ["camera"] * (scene.name in imaged_scenes)
        for sensor_kind in kinds * trial_count:
            planted = {"yaw_deg": rng.uniform(-3, 3), "time_s": rng.uniform(-0.1, 0.1)}
            offsets = estimate_with_planted_offsets(data, project, scene, sensor_kind, **planted)
            for name, value in planted.items():
                estimate, own_estimate = (
                    getattr(result, f"{sensor_kind}_{name}") for result in (offsets, baseline)
                )
                own_value = 0 if project.dataset.simulated else own_estimate.value if own_estimate else np.nan
                errors[sensor_kind, name].append(
                    abs(estimate.value - own_value - value) if estimate else np.nan
                )
    print(f"{data}{' (simulated)' * project.dataset.simulated}")
    for (sensor_kind, name), values in errors.items():
        known = np.array(values)[np.isfinite(values)]
        statistics = f", median error {np.median(known):.3f}, largest {known.max():.3f}" if len(known) else ""
        print(
            f"  {sensor_kind} {name}: estimated in {len(known)} of {len(values)} trials, "
            f"within {LIMITS[name]} in {(known <= LIMITS[name]).sum()}{statistics}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=3, help="per scene and sensor")
    parser.add_argument("--masks", type=Path)
    arguments = parser.parse_args()
    for path in arguments.data:
        with tempfile.TemporaryDirectory() as directory:
            opened_project = open_project(path, directory)
            if arguments.masks:
                opened_project.masks.directory.symlink_to(arguments.masks.resolve())
            measure_dataset(path, opened_project, arguments.trials)
