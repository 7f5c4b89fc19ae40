"""Compare the TruckScenes reader with truckscenes-devkit, on simulated scenes converted to its format.

PYTHONPATH=tests python tests/benchmarks/truckscenes_devkit.py SCRATCH [COPIES]

Needs `pip install truckscenes-devkit`. The timings use tables that repeat the scenes COPIES times.
"""

import json
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib
import numpy as np
from support.data import read_csv
from support.truckscenes import CHANNELS, convert_to_truckscenes
from timing import measure_cpu_s, measure_process
from truckscenes import TruckScenes
from truckscenes.utils.data_classes import LidarPointCloud, RadarPointCloud

from dopplerlens.core import open_project
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.simulator import simulate_nuscenes

VERSION = "v1.2-mini"
CAMERA = "CAMERA_LEFT_FRONT"
POSE_NOISE_M = 0.01  # the accuracy that the authors state
SHARED_TABLES = ("attribute", "calibrated_sensor", "category", "sensor", "visibility", "log")
DOPPLERLENS_SCRIPT = """import sys, time
from dopplerlens.core import open_project
dataset = open_project(sys.argv[1]).dataset
dataset.read_sweep(next(dataset.drives(dataset.scenes[:1])).frames[0].radar_records["RADAR_LEFT_FRONT"])
print("READY", time.time())"""
DEVKIT_SCRIPT = f"""import sys, time
sys.path = {sys.path}
from truckscenes import TruckScenes
from truckscenes.utils.data_classes import RadarPointCloud
devkit = TruckScenes("{VERSION}", sys.argv[1], verbose=False)
RadarPointCloud.from_file(devkit.get_sample_data_path(devkit.sample[0]["data"]["RADAR_LEFT_FRONT"]))
print("READY", time.time())"""


def project_sweep(camera_record, radar_record, sweep):
    camera_xyz_m = transform_points(
        invert_pose(camera_record.world_from_camera) @ radar_record.world_from_radar, sweep.xyz_m
    )
    uv = camera_record.camera.project_points(camera_xyz_m)
    return uv[camera_record.camera.is_in_image(uv, camera_xyz_m[:, 2])]


def project_with_devkit(devkit, tokens, radar):
    colormap = matplotlib.colormaps["viridis"]
    points = devkit.explorer.map_pointcloud_to_image(
        tokens[radar], tokens[CAMERA], cmap=colormap, cnorm=False
    )
    return points[0][:2].T


def compare_with_devkit(dataset, devkit, frames):
    differences = defaultdict(list)

    def record_difference(name, actual, expected):
        assert np.shape(actual) == np.shape(expected) and (np.isnan(actual) == np.isnan(expected)).all(), name
        differences[name].extend(np.abs(actual - expected).ravel())

    for frame in frames:
        sample = devkit.get("sample", frame.id)
        paths = {sensor: devkit.get_sample_data_path(token) for sensor, token in sample["data"].items()}
        lidar = LidarPointCloud.from_file(paths["LIDAR_LEFT"]).points
        record_difference("lidar points, m", dataset.read_point_cloud(frame.lidar_record), lidar[:3].T)
        for radar, radar_record in frame.radar_records.items():
            sweep = dataset.read_sweep(radar_record)
            points = RadarPointCloud.from_file(paths[radar]).points
            relative_mps = (points[:3] * points[3:6]).sum(axis=0) / np.linalg.norm(points[:3], axis=0)
            record_difference("radar points, m", sweep.xyz_m, points[:3].T)
            record_difference("relative speeds, m/s", sweep.radial_relative_mps, relative_mps)
            record_difference("cross-sections, dBsm", sweep.rcs_dbsm, points[6])
            pixels = project_sweep(frame.camera_records[CAMERA], radar_record, sweep)
            record_difference("pixels", pixels, project_with_devkit(devkit, sample["data"], radar))
        rows = [devkit.get("sample_annotation", token) for token in sample["anns"]]
        tokens = {
            row["instance_token"]: row["token"]
            for row in rows
            if row["category_name"] != "vehicle.ego_trailer"
        }
        assert sorted(tokens) == frame.boxes.tracks
        for index, track in enumerate(frame.boxes.tracks):
            box = devkit.get_box(tokens[track])
            pose = frame.boxes.world_from_box[index]
            assert box.name == frame.boxes.categories[index]
            record_difference("box centres, m", pose[:3, 3], box.center)
            record_difference("box axes", pose[:3, :3], box.rotation_matrix)
            record_difference("box sizes, m", frame.boxes.size_m[index], box.wlh[[1, 0, 2]])
            record_difference(
                "box velocities, m/s", frame.boxes.velocity_mps[index], devkit.box_velocity(box.token)
            )
    for name, values in differences.items():
        print(f"{name}: {len(values):,} values, largest difference from the devkit {np.nanmax(values):.1e}")


def compare_with_truth(dataset, frames, root):
    sweeps = {
        (frame.id, radar): dataset.read_sweep(radar_record)
        for frame in frames
        for radar, radar_record in frame.radar_records.items()
    }
    errors_mps = [
        sweeps[row["frame"], CHANNELS[row["radar"]]].radial_ground_mps[int(row["row"])]
        - float(row["radial_ground_mps"])
        for row in read_csv(root / "truth" / "returns.csv")
        if row["radial_ground_mps"]
    ]
    true_mps = {row["frame"]: float(row["ego_speed_mps"]) for row in read_csv(root / "truth" / "frames.csv")}
    ego_errors_mps = [frame.ego_speed_mps - true_mps[frame.id] for frame in frames]
    for name, errors in {"ground speeds": errors_mps, "ego speeds": ego_errors_mps}.items():
        median, p95 = np.percentile(np.abs(errors), [50, 95])
        print(f"{name}: {len(errors):,}, absolute error {median:.3f} m/s (median) and {p95:.3f} (95%)")


def replicate_tables(root, output_directory, copies):
    """Copy the dataset with each scene repeated `copies` times under distinct tokens."""
    shutil.rmtree(output_directory, ignore_errors=True)
    shutil.copytree(root, output_directory)
    shared = {name: json.loads((root / VERSION / f"{name}.json").read_text()) for name in SHARED_TABLES}
    shared_tokens = {""} | {row["token"] for rows in shared.values() for row in rows}
    token_pattern = re.compile(r'("(?:\w*token|prev|next|name)": ")([^"]*)')
    for path in (output_directory / VERSION).glob("*.json"):
        if path.stem not in shared and (rows := path.read_text()[1:-1]):
            template = token_pattern.sub(lambda match: match[0] + "@" * (match[2] not in shared_tokens), rows)
            path.write_text(f"[{','.join(template.replace('@', f'-{copy}') for copy in range(copies))}]")
    print(
        f"tables: {sum(path.stat().st_size for path in (output_directory / VERSION).iterdir()) / 1e6:.0f} MB"
    )
    return output_directory


def measure_cpu_ms(function, frames):
    """Return the CPU time per frame of the fastest of five passes over `frames`."""
    return min(measure_cpu_s(list, map(function, frames)) for _ in range(5)) / len(frames) * 1e3


def main(working_directory, copies):
    source = working_directory / "simulated"
    root = working_directory / "truckscenes"
    if not source.exists():
        simulate_nuscenes(source, scenes=4, seed=0, seconds=8, image_width=640)
    for stale_directory in (root, working_directory / "project", working_directory / "home"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    convert_to_truckscenes(source, root, VERSION, pose_noise_m=POSE_NOISE_M)
    dataset = open_project(root, working_directory / "project").dataset
    devkit = TruckScenes(VERSION, str(root), verbose=False)
    frames = [frame for scene_data in dataset.drives(dataset.scenes) for frame in scene_data.frames]
    compare_with_devkit(dataset, devkit, frames)
    compare_with_truth(dataset, frames, root)

    radar = "RADAR_LEFT_FRONT"
    dopplerlens_ms = measure_cpu_ms(
        lambda frame: project_sweep(
            frame.camera_records[CAMERA],
            frame.radar_records[radar],
            dataset.read_sweep(frame.radar_records[radar]),
        ),
        frames,
    )
    devkit_ms = measure_cpu_ms(
        lambda frame: project_with_devkit(devkit, devkit.get("sample", frame.id)["data"], radar), frames
    )
    print(f"read and project a sweep: {dopplerlens_ms:.2f} ms of CPU, devkit {devkit_ms:.2f} ms")
    large_dataset = replicate_tables(root, working_directory / "large", copies)
    for name, program in {
        "first opening": DOPPLERLENS_SCRIPT,
        "later opening": DOPPLERLENS_SCRIPT,
        "devkit": DEVKIT_SCRIPT,
    }.items():
        run = measure_process("-c", program, large_dataset, home=working_directory / "home")
        print(f"{name}, up to the first sweep: {run.seconds:.2f} s, {run.peak_gb:.2f} GB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 100)
