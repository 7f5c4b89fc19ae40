"""Convert simulated nuScenes scenes to the TruckScenes format, keeping sample tokens and `truth/`."""

import json
import shutil

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation

from dopplerlens.core.datasets.sensor_files import read_pcd

CHANNELS = {
    "CAM_FRONT": "CAMERA_LEFT_FRONT",
    "RADAR_FRONT": "RADAR_LEFT_FRONT",
    "RADAR_FRONT_LEFT": "RADAR_LEFT_SIDE",
    "RADAR_FRONT_RIGHT": "RADAR_RIGHT_SIDE",
    "RADAR_BACK_LEFT": "RADAR_LEFT_BACK",
    "RADAR_BACK_RIGHT": "RADAR_RIGHT_BACK",
}
UTM_M = (681_000.0, 5_373_000.0, 0.0)
RADAR_FIELDS = ("x", "y", "z", "vrel_x", "vrel_y", "vrel_z", "rcs")
# Every lidar scan: a wall 12 m ahead, as (N, 3) points.
WALL_M = np.array([(12, y, z) for y in np.arange(-9, 9, 0.05) for z in np.arange(0.4, 2, 0.1)], "f4")
# The simulated radars measure no elevation. Tilting their frames makes z and vrel_z non-zero.
_TILT = Rotation.from_euler("xy", [25, -10], degrees=True)
_POSE_PERIOD_US = 10_000
_OTHER_SENSORS = {"LIDAR_TOP_FRONT": "lidar", "LIDAR_LEFT": "lidar", "XSENSE_CABIN": "imu"}
_IDENTITY_QUATERNION = [1.0, 0.0, 0.0, 0.0]


def write_pcd(path, columns):
    record = np.dtype([(name, values.dtype) for name, values in columns.items()])
    points = np.rec.fromarrays(list(columns.values()), record)
    lines = {
        "VERSION": [0.7],
        "FIELDS": columns,
        "SIZE": [values.itemsize for values in columns.values()],
        "TYPE": [values.dtype.kind.upper() for values in columns.values()],
        "COUNT": [1] * len(columns),
        **{"WIDTH": [len(points)], "HEIGHT": [1], "POINTS": [len(points)], "DATA": ["binary"]},
    }
    header = "".join(f"{key} {' '.join(map(str, items))}\n" for key, items in lines.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header.encode() + points.tobytes())


def convert_to_truckscenes(source, output_directory, version="v1.0-mini", origin_m=UTM_M, pose_noise_m=0.0):
    """Convert dataset `source`, translating the world by `origin_m`, and return `output_directory`."""
    tables = {path.stem: json.loads(path.read_text()) for path in (source / "v1.0-mini").glob("*.json")}
    del tables["map"]  # TruckScenes has no `log` either, but it marks the scenes as simulated.
    _convert_sensors(tables)
    _convert_sample_data(tables, source, output_directory)
    tables |= {"ego_pose": [], "ego_motion_cabin": [], "ego_motion_chassis": [], "weather_annotation": []}
    rng = np.random.default_rng(0)
    for scene in tables["scene"]:
        can_bus = json.loads((source / "can_bus" / f"{scene['name']}_pose.json").read_text())
        _add_ego_motion(tables, scene, can_bus, rng, pose_noise_m)
        scene.update(description=_format_scene_tags(scene["description"].lower()), log_token="")
    _convert_annotations(tables)
    for row in tables["ego_pose"] + tables["sample_annotation"]:
        row["translation"] = np.add(row["translation"], origin_m).tolist()
    (output_directory / version).mkdir()
    for name, rows in tables.items():
        (output_directory / version / f"{name}.json").write_text(json.dumps(rows, indent=1))
    shutil.copytree(source / "truth", output_directory / "truth")
    return output_directory


def _format_scene_tags(description):
    weather = next((name for name in ("rain", "fog", "snow") if name in description), "clear")
    daytime, lighting = ("night", "dark") if "night" in description else ("noon", "illuminated")
    return (
        f"weather.{weather};area.city;daytime.{daytime};season.winter;lighting.{lighting};"
        "structure.regular;construction.unchanged"
    )


def _convert_sensors(tables):
    for sensor in tables["sensor"]:
        sensor["channel"] = CHANNELS[sensor["channel"]]
    for calibration in tables["calibrated_sensor"]:
        if not calibration["camera_intrinsic"]:
            tilted_rotation = Rotation.from_quat(calibration["rotation"], scalar_first=True) * _TILT
            calibration["rotation"] = tilted_rotation.as_quat(scalar_first=True).tolist()
    for name, modality in _OTHER_SENSORS.items():
        tables["sensor"].append({"token": name, "channel": name, "modality": modality})
        calibration = {
            "translation": [0.0, 0.0, 0.0],
            "rotation": _IDENTITY_QUATERNION,
            "camera_intrinsic": [],
        }
        tables["calibrated_sensor"].append({"token": name, "sensor_token": name, **calibration})


def _convert_sample_data(tables, source, output_directory):
    for row in tables["sample_data"]:
        source_path = source / row["filename"]
        kind, channel, _ = row["filename"].split("/")
        row["filename"] = (
            f"{kind}/{CHANNELS[channel]}/{CHANNELS[channel]}_{row['timestamp']}{source_path.suffix}"
        )
        output_path = output_directory / row["filename"]
        if source_path.suffix == ".jpg":
            output_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source_path, output_path)
            continue
        points = read_pcd(str(source_path))
        points = points[~np.isnan(points["x"])]
        xyz_m = np.column_stack([points[axis] for axis in "xyz"]).astype(float)
        radial_per_s = (points["vx"] * xyz_m[:, 0] + points["vy"] * xyz_m[:, 1]) / (xyz_m**2).sum(axis=1)
        xyz_m = xyz_m @ _TILT.as_matrix()
        values = np.column_stack([xyz_m, xyz_m * radial_per_s[:, None], points["rcs"]]).astype("f4")
        write_pcd(output_path, dict(zip(RADAR_FIELDS, values.T, strict=True)))
        row.update(width=len(points), height=1)
    for sample in tables["sample"]:
        name = f"samples/LIDAR_LEFT/LIDAR_LEFT_{sample['timestamp']}.pcd"
        time_us = sample["timestamp"]
        extras = {"intensity": np.ones(len(WALL_M), "f4"), "timestamp": np.full(len(WALL_M), time_us, "u8")}
        write_pcd(output_directory / name, dict(zip("xyz", WALL_M.T, strict=True)) | extras)
        tables["sample_data"].append(
            {"token": f"lidar{sample['token']}", "sample_token": sample["token"], "timestamp": time_us}
            | {"calibrated_sensor_token": "LIDAR_LEFT", "filename": name, "fileformat": "pcd"}
            | {"is_key_frame": True, "width": len(WALL_M), "height": 1, "prev": "", "next": ""}
        )


def _add_ego_motion(tables, scene, can_bus, rng, pose_noise_m):
    """Add poses at 100 Hz, unsynchronised with the sensors, and link each record to the nearest."""
    samples = {row["token"] for row in tables["sample"] if row["scene_token"] == scene["token"]}
    sample_data_rows = [row for row in tables["sample_data"] if row["sample_token"] in samples]
    can_columns = {key: np.array([row[key] for row in can_bus]) for key in can_bus[0]}
    start_us = min(row["timestamp"] for row in sample_data_rows) - 3_700
    ticks_us = np.arange(start_us, max(row["timestamp"] for row in sample_data_rows) + 9_999, _POSE_PERIOD_US)
    can_columns["orientation"] *= np.sign(can_columns["orientation"] @ can_columns["orientation"][0])[:, None]
    interpolated = {
        key: CubicSpline(can_columns["utime"] - start_us, values)(ticks_us - start_us)
        for key, values in can_columns.items()
    }
    interpolated["pos"][:, :2] += rng.normal(0, pose_noise_m, (len(ticks_us), 2))
    interpolated["orientation"] /= np.linalg.norm(interpolated["orientation"], axis=1, keepdims=True)
    for tick, time_us in enumerate(ticks_us.tolist()):
        row = {"token": f"tick{time_us}", "timestamp": time_us}
        pose = {
            "translation": interpolated["pos"][tick].tolist(),
            "rotation": interpolated["orientation"][tick].tolist(),
        }
        # Users of the real tables report float pose timestamps, and a chassis speed that is always zero.
        tables["ego_pose"].append(row | pose | {"timestamp": time_us if tick % 5 else float(time_us)})
        motion_row = row | dict.fromkeys(("vx", "vy", "vz", "ax", "ay", "az", "yaw", "pitch", "roll"), 0.0)
        motion_row |= {
            "yaw_rate": interpolated["rotation_rate"][tick, 2],
            "pitch_rate": 0.0,
            "roll_rate": 0.0,
        }
        tables["ego_motion_chassis"].append(motion_row)
        tables["ego_motion_cabin"].append(motion_row | {"vx": interpolated["vel"][tick, 0]})
    for row in sample_data_rows + [row for row in tables["sample"] if row["token"] in samples]:
        token = f"tick{ticks_us[np.abs(ticks_us - row['timestamp']).argmin()]}"
        row |= dict.fromkeys(("ego_pose_token", "ego_motion_cabin_token", "ego_motion_chassis_token"), token)


def _convert_annotations(tables):
    tables["visibility"] = [{"token": f"visibility{5 - level}", "level": level} for level in range(1, 5)]
    for row in tables["sample_annotation"]:
        row["visibility_token"] = f"visibility{5 - int(row['visibility_token'])}"
    tables["category"].append({"token": "ego_trailer", "name": "vehicle.ego_trailer"})
    tables["instance"].append({"token": "trailer", "category_token": "ego_trailer"})
    poses = {row["token"]: row for row in tables["ego_pose"]}
    for sample in tables["sample"]:
        pose = poses[sample["ego_pose_token"]]
        trailer_offset_m = Rotation.from_quat(pose["rotation"], scalar_first=True).apply([-6, 0, 2])
        tables["sample_annotation"].append(
            {"token": f"trailer{sample['token']}", "sample_token": sample["token"], "prev": "", "next": ""}
            | {"instance_token": "trailer", "visibility_token": "", "attribute_tokens": []}
            | {"translation": trailer_offset_m + pose["translation"], "rotation": pose["rotation"]}
            | {"size": [2.5, 13.6, 4.0]}
        )
