"""Write each radar of each scene as an own log, plant one misconfiguration, and see what validation names.

PYTHONPATH=tests python tests/benchmarks/misconfiguration.py DATA... [--radars N] [--verbose]

Logs take turns to have poses, tracks, both or neither. A fault is planted where it changes the labels and
the log has a reference for it (see `list_faults`). Correct logs are tried in all four forms.
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from itertools import count, product
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation
from support.logs import POSE_COLUMNS, SIZE_COLUMNS, write_calibration, write_csv

from dopplerlens.core import open_project
from dopplerlens.core.datasets.validation.validator import MisconfiguredSensorError
from dopplerlens.core.geometry.poses import invert_pose
from dopplerlens.core.geometry.velocity import wrap_speed

DURATION_US = 10_000_000
FORMS = list(product((True, False), repeat=2))  # with poses, with tracks
PERIOD_MPS = 10.4
CAUSES = {
    "sign": "doppler_sign",
    "km/h": "doppler_unit",
    "mph": "doppler_unit",
    "wrap": "doppler_period",
    "wrap and sign": "doppler_period",
    "compensated": "ego_compensation",
    "mirror": "mirrored_axis",
    "quaternion": "quaternion_order",
    "elevation": "elevation",
    "yaw 15°": "mounting_yaw",
}


def flatten_pose(pose):
    return [*pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()]


class SourceRecording:
    """The first 10 s of one radar in one scene."""

    def __init__(self, dataset, scene_data, radar):
        self.name = f"{scene_data.scene.name} {radar}"
        self.mount = dataset.get_rig(scene_data.scene).mounts[radar]
        self.has_poses = scene_data.has_poses and not scene_data.poses_estimated
        stop_us = scene_data.frames[0].timestamp_us + DURATION_US
        self.records = [record for record in scene_data.radar_records[radar] if record.timestamp_us < stop_us]
        self.sweeps = [dataset.read_sweep(record) for record in self.records]
        self.speed_mps = np.nanmedian([np.linalg.norm(record.velocity_mps) for record in self.records])
        self.box_rows = [
            [
                frame.timestamp_us,
                track,
                category,
                *flatten_pose(invert_pose(frame.world_from_ego) @ pose),
                *size,
            ]
            for frame in scene_data.frames
            if frame.boxes and frame.timestamp_us < stop_us
            for boxes in [frame.boxes.extrapolate_to(frame.timestamp_us)]
            for track, category, pose, size in zip(
                boxes.tracks, boxes.categories, boxes.world_from_box, boxes.size_m, strict=True
            )
        ]

    def list_faults(self, with_poses, with_tracks):
        """Return the faults to plant. A vehicle must move, and a wrap must affect a tenth of the returns."""
        if not self.speed_mps > 2:
            return []
        doppler_mps = np.concatenate([sweep.radial_relative_mps for sweep in self.sweeps])
        is_wrapped = (np.abs(doppler_mps) > PERIOD_MPS / 2).mean() > 0.1
        conditions = {
            "wrap": is_wrapped,
            "wrap and sign": is_wrapped,
            "mirror": with_poses or with_tracks,
            "quaternion": with_poses,
            "yaw 15°": with_poses,
        }
        return [fault for fault in CAUSES if conditions.get(fault, True)]

    def write_log(self, directory, fault, with_poses, with_tracks):
        columns = {"x_m": 0, "y_m": 1, "z_m": 2, "doppler_mps": 3, "rcs_dbsm": 4}
        write_calibration(directory, radar={"vehicle_from_sensor": self.mount.tolist(), "columns": columns})
        (directory / "radar").mkdir()
        rng, timestamp_rows, pose_rows = np.random.default_rng(0), [], []
        for index, (record, sweep) in enumerate(zip(self.records, self.sweeps, strict=True)):
            np.save(directory / f"radar/{index}.npy", plant_in_sweep(sweep, fault, rng))
            timestamp_rows += [
                (file, record.timestamp_us) for file in (f"radar/{index}.npy", f"camera/{index}.jpg")
            ]
            pose_rows.append(
                [record.timestamp_us, *flatten_pose(record.world_from_radar @ invert_pose(self.mount))]
            )
        write_csv(directory / "timestamps.csv", ["file", "time_us"], timestamp_rows)
        if with_poses:
            header = ["x_m", "y_m", "z_m", "qw", "qx", "qy", "qz"] if fault == "quaternion" else POSE_COLUMNS
            write_csv(directory / "poses.csv", ["time_us", *header], pose_rows)
        if with_tracks:
            write_csv(
                directory / "tracks.csv",
                ["time_us", "track", "category", *POSE_COLUMNS, *SIZE_COLUMNS],
                self.box_rows,
            )


def plant_in_sweep(sweep, fault, rng):
    """Return the valid returns as rows of x, y, z, Doppler and RCS."""
    xyz_m, relative_mps = sweep.xyz_m.copy(), sweep.radial_relative_mps
    doppler = {
        "sign": -relative_mps,
        "km/h": relative_mps * 3.6,
        "mph": relative_mps / 0.44704,
        "wrap": wrap_speed(relative_mps, PERIOD_MPS),
        "wrap and sign": wrap_speed(-relative_mps, PERIOD_MPS),
        "compensated": sweep.radial_ground_mps,
    }.get(fault, relative_mps)
    if fault == "mirror":
        xyz_m[:, 1] *= -1
    elif fault == "yaw 15°":
        xyz_m = Rotation.from_euler("z", 15, degrees=True).apply(xyz_m)
    elif fault == "elevation":
        xyz_m[:, 2] = np.linalg.norm(xyz_m, axis=1) * np.radians(rng.normal(-5, 3, len(xyz_m)))
    return np.column_stack([xyz_m, doppler, sweep.rcs_dbsm])[sweep.quality <= 1]


def run_trial(source, fault, with_poses, with_tracks):
    """Return the finding for which the log is refused, or None."""
    with tempfile.TemporaryDirectory() as directory:
        source.write_log(log := Path(directory, "log"), fault, with_poses, with_tracks)
        dataset = open_project(log, Path(directory, "project")).dataset
        try:
            next(dataset.drives(dataset.scenes))
        except MisconfiguredSensorError as error:
            return error.finding
    return None


def measure_dataset(data, radar_count, is_verbose):
    dataset = open_project(data).dataset
    trial_counts, right_counts, turns = Counter(), Counter(), count()
    for scene_index, scene_data in enumerate(dataset.drives(dataset.scenes)):
        other_radars = np.roll(dataset.radars[1:], -scene_index).tolist()
        for radar in [dataset.radars[0], *other_radars][:radar_count]:
            source = SourceRecording(dataset, scene_data, radar)
            forms = [form for form in FORMS if source.has_poses or not form[0]]
            trials = [(None, form) for form in forms]
            for fault in CAUSES:
                if usable_forms := [form for form in forms if fault in source.list_faults(*form)]:
                    trials.append((fault, usable_forms[(next(turns) + scene_index) % len(usable_forms)]))
            for fault, form in trials:
                finding = run_trial(source, fault, *form)
                is_right = (finding and finding.cause) == CAUSES.get(fault)
                trial_counts[fault or "correct"] += 1
                right_counts[fault or "correct"] += is_right
                if is_verbose and not is_right:
                    outcome = finding and f"{finding.evidence} {json.dumps(finding.settings)}"
                    print(f"  {source.name}, {fault}, {form}: {outcome}")
    correct_count, accepted_count = trial_counts.pop("correct"), right_counts.pop("correct")
    print(f"{data}{' (simulated)' * dataset.simulated}")
    print(f"  Correct logs refused: {correct_count - accepted_count} of {correct_count}")
    print(f"  Right cause: {right_counts.total()} of {trial_counts.total()}")
    print("  " + ", ".join(f"{fault} {right_counts[fault]}/{total}" for fault, total in trial_counts.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--radars", type=int, default=5, help="the most radars per scene")
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["DOPPLERLENS_HOME"] = home
        for path in arguments.data:
            measure_dataset(path, arguments.radars, arguments.verbose)
    print(f"{time.process_time():.0f} CPU seconds")
