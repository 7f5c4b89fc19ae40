"""Write a small drive in the nuScenes layout, as a user's own converter would."""

import json

import cv2
import numpy as np

EGO_MPS, CAR_MPS = 10.0, 14.0
POST_COUNT = 30
START_US = 1_700_000_000_000_000
INTRINSICS = [[250, 0, 160], [0, 250, 90], [0, 0, 1]]
FRONT_CAMERA = {"translation": [1.5, 0, 1.4], "rotation": [0.5, -0.5, 0.5, -0.5]}
BACK_CAMERA = {"translation": [0, 0, 1.4], "rotation": [0.5, -0.5, -0.5, 0.5]}
FRONT_RADAR = {"translation": [3.5, 0, 0.5], "rotation": [1, 0, 0, 0]}
_FLOAT_FIELDS = ("x", "y", "z", "rcs", "vx", "vy", "vx_comp", "vy_comp")
_STATE_FIELDS = ("dyn_prop", "ambig_state", "invalid_state")


def write_converted_nuscenes(
    root,
    cameras=None,
    radar="RADAR_FRONT",
    directory="samples",
    heading_rad=0.5,
    edit_points=None,
    edit_row=None,
):
    """Write 10 samples of a straight drive past posts. Row 0 of each sweep is a car that drives ahead.

    `cameras` maps names to calibrations. `edit_points(points)` changes a sweep's structured array in place,
    and `edit_row(table, row)` a table's row.
    """
    sensors = (cameras or {"CAM_FRONT": FRONT_CAMERA}) | {radar: FRONT_RADAR}
    tables = {
        "scene": [{"token": "scene", "name": "drive-1"}],
        "log": [{"token": "log", "vehicle": "own"}],
        "sensor": [
            {"token": name, "channel": name, "modality": "radar" if name == radar else "camera"}
            for name in sensors
        ],
        "calibrated_sensor": [
            {"token": name, "sensor_token": name, "camera_intrinsic": [] if name == radar else INTRINSICS}
            | mount
            for name, mount in sensors.items()
        ],
        "sample": [],
        "ego_pose": [],
        "sample_data": [],
    }
    for index in range(10):
        time_s, token = index / 10, f"s{index}"
        timestamp = {"timestamp": START_US + index * 100_000}
        tables["sample"].append({"token": token, "scene_token": "scene"} | timestamp)
        pose = {
            "translation": [
                EGO_MPS * time_s * np.cos(heading_rad),
                EGO_MPS * time_s * np.sin(heading_rad),
                0,
            ],
            "rotation": [np.cos(heading_rad / 2), 0, 0, np.sin(heading_rad / 2)],
        }
        tables["ego_pose"].append({"token": token} | pose)
        for name in sensors:
            path = root / directory / name / f"{index}.{'pcd' if name == radar else 'png'}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if name == radar:
                _write_sweep(path, time_s, edit_points)
            else:
                path.write_bytes(cv2.imencode(".png", np.zeros((180, 320), np.uint8))[1])
            tables["sample_data"].append(
                {"sample_token": token, "ego_pose_token": token, "calibrated_sensor_token": name}
                | {
                    "filename": path.relative_to(root).as_posix(),
                    "is_key_frame": True,
                    "width": 320,
                    "height": 180,
                }
                | timestamp
            )
    (root / "v1.0-mini").mkdir()
    for table, rows in tables.items():
        for row in rows if edit_row else ():
            edit_row(table, row)
        (root / "v1.0-mini" / f"{table}.json").write_text(json.dumps(rows))
    return root


def _write_sweep(path, time_s, edit_points):
    rng = np.random.default_rng(0)
    posts_m = rng.uniform(30, 80, POST_COUNT) + 1j * rng.uniform(3, 14, POST_COUNT) * (-1) ** np.arange(
        POST_COUNT
    )
    positions_m = np.append(20 + CAR_MPS * time_s, posts_m) - EGO_MPS * time_s
    fields = [(name, "<f4") for name in _FLOAT_FIELDS] + [(name, "i1") for name in _STATE_FIELDS]
    points = np.zeros(len(positions_m), fields)
    points["x"], points["y"] = positions_m.real, positions_m.imag
    points["vx_comp"][0] = CAR_MPS
    points["vx"] = points["vx_comp"] - EGO_MPS
    points["dyn_prop"][1:], points["ambig_state"] = 1, 3
    if edit_points:
        edit_points(points)
    header = (
        f"FIELDS {' '.join(points.dtype.names)}\nSIZE{' 4' * 8}{' 1' * 3}\nTYPE{' F' * 8}{' I' * 3}\n"
        f"WIDTH {len(points)}\nHEIGHT 1\nPOINTS {len(points)}\nDATA binary\n"
    )
    path.write_bytes(header.encode() + points.tobytes())
