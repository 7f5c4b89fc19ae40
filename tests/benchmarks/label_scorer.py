"""Score a table of front-camera labels against nuScenes' annotated vehicles, and print JSON.

    PYTHONPATH=tests python tests/benchmarks/label_scorer.py DATA LABELS.csv

The reference for a label is the first vehicle box on its pixel's ray, if the ray enters it before, or at most
1 m beyond, the return. Cycles are excluded. Boxes have unlimited height, since the radar measures none.
A kept label is wrong if its radial velocity over ground is more than 1 m/s from its reference's.
It imports nothing from Dopplerlens.
"""

import argparse
import csv
import json
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
from benchmarks.devkit_labels import get_capture, load_devkit
from nuscenes.utils.geometry_utils import view_points

TOLERANCE_MPS = 1  # also the speed above which a reference counts as a mover
RANGE_MARGIN_M = 1


def compute_entry_range_m(box, origin_m, directions):
    """Return (N,) distances at which (N, 3) unit rays enter the footprint of `box`; inf for a miss."""
    entry_m = np.full(len(directions), -np.inf)
    exit_m = np.full(len(directions), np.inf)
    width_m, length_m, _ = box.wlh
    for axis, extent_m in zip(box.rotation_matrix.T[:2], (length_m, width_m), strict=True):
        slope = directions @ axis
        to_center_m = (box.center - origin_m) @ axis / slope
        to_face_m = extent_m / 2 / np.abs(slope)
        entry_m = np.maximum(entry_m, to_center_m - to_face_m)
        exit_m = np.minimum(exit_m, to_center_m + to_face_m)
    return np.where((entry_m > 0) & (entry_m < exit_m), entry_m, np.inf)


def compute_reference_mps(devkit, sample_token, pixels_and_depths):
    """Return (N,) reference velocities over ground for (N, 3) rows of u, v and depth_m; NaN without one.

    Each is along the radar's line of sight to the label, and positive when receding.
    """
    sample = devkit.get("sample", sample_token)
    camera, radar = (get_capture(devkit, sample, channel) for channel in ("CAM_FRONT", "RADAR_FRONT"))
    u, v, depth_m = pixels_and_depths.T
    camera_xyz_m = np.linalg.inv(camera.intrinsics) @ [u * depth_m, v * depth_m, depth_m]
    world_xyz_m = view_points(camera_xyz_m, camera.world_from_sensor, normalize=False).T
    camera_position_m = camera.world_from_sensor[:3, 3]
    range_m = np.linalg.norm(camera_xyz_m, axis=0)
    directions = (world_xyz_m - camera_position_m) / range_m[:, None]

    # Candidate 0 means no vehicle, and is selected where no box is entered within the margin.
    entry_ranges_m = [range_m + RANGE_MARGIN_M]
    velocities_mps = [np.full(3, np.nan)]
    camera_delay_s = (camera.sample_data["timestamp"] - sample["timestamp"]) / 1e6
    for box in map(devkit.get_box, sample["anns"]):
        if box.name.startswith("vehicle.") and not box.name.endswith("cycle"):
            velocities_mps.append(devkit.box_velocity(box.token))
            box.translate(np.nan_to_num(velocities_mps[-1]) * camera_delay_s)
            entry_ranges_m.append(compute_entry_range_m(box, camera_position_m, directions))
    velocity_mps = np.array(velocities_mps)[np.argmin(entry_ranges_m, axis=0)]
    radar_offset_m = world_xyz_m - radar.world_from_sensor[:3, 3]
    return np.vecdot(velocity_mps, radar_offset_m) / np.linalg.norm(radar_offset_m, axis=1)


def compute_references_mps(data_directory, rows):
    """Return the reference of each of `rows`, which have the keys `frame`, `u`, `v` and `depth_m`."""
    devkit = load_devkit(data_directory)
    get_position = itemgetter("u", "v", "depth_m")
    return np.concatenate(
        [
            compute_reference_mps(devkit, frame, np.array(list(map(get_position, frame_rows)), float))
            for frame, frame_rows in groupby(rows, itemgetter("frame"))
        ]
    )


def score_labels(data_directory, labels_path):
    with labels_path.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["kept"] == "true"]
    reference_mps = compute_references_mps(data_directory, rows)
    error_mps = np.abs(np.array([row["radial_ground_mps"] for row in rows], float) - reference_mps)
    judged_error_mps = error_mps[np.isfinite(error_mps)]
    return {
        "kept": len(rows),
        "judged": len(judged_error_mps),
        "wrong_fraction": float(np.mean(judged_error_mps > TOLERANCE_MPS)),
        "right_on_movers": int(np.sum(np.abs(reference_mps[error_mps <= TOLERANCE_MPS]) > TOLERANCE_MPS)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("labels_path", type=Path)
    print(json.dumps(score_labels(**vars(parser.parse_args()))))
