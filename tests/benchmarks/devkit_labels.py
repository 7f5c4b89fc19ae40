"""Apply STAR-VLM's labelling rule with nuscenes-devkit alone: the front radar on the front camera.

    python tests/benchmarks/devkit_labels.py DATA OUT.csv

It imports nothing from Dopplerlens, and is the speed baseline and test oracle for `label --filter paper`.
"""

import argparse
import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nuscenes.nuscenes import NuScenes
from nuscenes.utils.data_classes import RadarPointCloud
from nuscenes.utils.geometry_utils import transform_matrix, view_points
from pyquaternion import Quaternion
from scipy.spatial.distance import cdist

RADIUS_PX, DEPTH_GAP_M = 30, 0.3  # the paper's occlusion rule
MIN_DEPTH_M, MARGIN_PX = 1, 1  # as in the devkit's map_pointcloud_to_image
RELATIVE_VELOCITY_ROWS, GROUND_VELOCITY_ROWS = slice(6, 8), slice(8, 10)  # of RadarPointCloud.points
HEADER = ("scene", "frame", "u", "v", "depth_m", "radial_relative_mps", "radial_ground_mps", "kept")


class SensorCapture(NamedTuple):
    sample_data: dict
    intrinsics: np.ndarray  # (3, 3); empty for a radar
    world_from_sensor: np.ndarray  # (4, 4), at this capture's own timestamp


def load_devkit(data_directory):
    (table_directory, *_) = sorted(data_directory.glob("v1.0-*"))
    return NuScenes(version=table_directory.name, dataroot=str(data_directory), verbose=False)


def get_capture(devkit, sample, channel):
    sample_data = devkit.get("sample_data", sample["data"][channel])
    calibration = devkit.get("calibrated_sensor", sample_data["calibrated_sensor_token"])
    world_from_ego, ego_from_sensor = (
        transform_matrix(record["translation"], Quaternion(record["rotation"]))
        for record in (devkit.get("ego_pose", sample_data["ego_pose_token"]), calibration)
    )
    return SensorCapture(
        sample_data, np.array(calibration["camera_intrinsic"]), world_from_ego @ ego_from_sensor
    )


def project_returns(devkit, sample):
    """Return (N, 5) values for `HEADER[2:7]`, of the returns in the image that pass the devkit's mask."""
    radar, camera = (get_capture(devkit, sample, channel) for channel in ("RADAR_FRONT", "CAM_FRONT"))
    cloud = RadarPointCloud.from_file(devkit.get_sample_data_path(radar.sample_data["token"]))
    azimuth_rad = np.arctan2(cloud.points[1], cloud.points[0])
    radial_mps = [
        vx * np.cos(azimuth_rad) + vy * np.sin(azimuth_rad)
        for vx, vy in (cloud.points[RELATIVE_VELOCITY_ROWS], cloud.points[GROUND_VELOCITY_ROWS])
    ]
    cloud.transform(np.linalg.solve(camera.world_from_sensor, radar.world_from_sensor))
    pixels = view_points(cloud.points[:3], camera.intrinsics, normalize=True)[:2].T
    depth_m = cloud.points[2]
    image_size = np.array([camera.sample_data["width"], camera.sample_data["height"]])
    is_in_image = ((pixels > MARGIN_PX) & (pixels < image_size - MARGIN_PX)).all(axis=1)
    return np.column_stack([pixels, depth_m, *radial_mps])[is_in_image & (depth_m > MIN_DEPTH_M)]


def find_occluded(pixels, depth_m):
    """Return (N,) flags: a return within `RADIUS_PX` is more than `DEPTH_GAP_M` nearer."""
    neighbor_depth_m = np.where(cdist(pixels, pixels) <= RADIUS_PX, depth_m, np.inf)
    return depth_m - neighbor_depth_m.min(axis=1, initial=np.inf) > DEPTH_GAP_M


def write_devkit_labels(data_directory, output_path):
    devkit = load_devkit(data_directory)
    with output_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(HEADER)
        for sample in devkit.sample:
            scene_name = devkit.get("scene", sample["scene_token"])["name"]
            returns = project_returns(devkit, sample)
            kept_cells = np.where(find_occluded(returns[:, :2], returns[:, 2]), "false", "true")
            for values, kept in zip(returns.round(4).tolist(), kept_cells.tolist(), strict=True):
                writer.writerow([scene_name, sample["token"], *values, kept])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_path", type=Path)
    write_devkit_labels(**vars(parser.parse_args()))
