"""Writes recorded drives in the nuScenes layout: thirteen tables, sensor files and CAN bus poses."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from dopplerlens.core.masks.cache import (
    TRUE_MASKS_DIRECTORY,
    ImageMasks,
    SegmenterModels,
    format_entry_name,
    hash_image_bytes,
)
from dopplerlens.core.simulator.nuscenes.radar_files import encode_radar_file
from dopplerlens.core.simulator.recording import Keyframe
from dopplerlens.core.simulator.sensors.rig import CAMERA_MOUNT, Mount, Rig
from dopplerlens.core.simulator.sensors.truth import TruthTables
from dopplerlens.core.simulator.world import actors
from dopplerlens.core.simulator.world.actors import MIN_MOVING_SPEED_MPS
from dopplerlens.core.simulator.world.drive import WARMUP_S, SimulatedDrive

Row = dict[str, Any]

CATEGORIES = {
    actors.SALOON: "vehicle.car",
    actors.HATCHBACK: "vehicle.car",
    actors.SUV: "vehicle.car",
    actors.VAN: "vehicle.truck",
    actors.TRUCK: "vehicle.truck",
    actors.BUS: "vehicle.bus.rigid",
    actors.PEDESTRIAN: "human.pedestrian.adult",
}
VISIBILITY_PERCENT = (0, 40, 60, 80, 100)

_ATTRIBUTES = (
    "vehicle.moving",
    "vehicle.stopped",
    "vehicle.parked",
    "pedestrian.moving",
    "pedestrian.standing",
)
_PER_DRIVE_TABLES = (
    "log",
    "map",
    "scene",
    "sample",
    "sample_data",
    "ego_pose",
    "calibrated_sensor",
    "instance",
    "sample_annotation",
)

_CAN_PERIOD_US = 20_000
_GRAVITY_MPS2 = 9.81

_MAP_FILE = "maps/simulated.png"


def make_token(*identity: object) -> str:
    """Return a deterministic 32-digit hexadecimal token for `identity`."""
    return hashlib.blake2b("/".join(map(str, identity)).encode(), digest_size=16).hexdigest()


def create_tables(radars: Iterable[Mount]) -> dict[str, list[Row]]:
    """Return the thirteen nuScenes tables, with only the drive-independent rows filled in."""
    sensors = [(CAMERA_MOUNT.channel, "camera"), *((radar.channel, "radar") for radar in radars)]
    levels = [f"v{low}-{high}" for low, high in pairwise(VISIBILITY_PERCENT)]
    return {
        "category": [_create_named_row("category", name) for name in dict.fromkeys(CATEGORIES.values())],
        "attribute": [_create_named_row("attribute", name) for name in _ATTRIBUTES],
        "sensor": [
            {"token": make_token("sensor", name), "channel": name, "modality": modality}
            for name, modality in sensors
        ],
        "visibility": [
            {"token": str(number), "level": level, "description": f"{level[1:]}% is in sight"}
            for number, level in enumerate(levels, start=1)
        ],
        **{name: [] for name in _PER_DRIVE_TABLES},
    }


def link_rows(rows: list[Row]) -> list[Row]:
    """Return the rows with `prev` and `next` filled in."""
    tokens = ["", *(row["token"] for row in rows), ""]
    return [row | {"prev": tokens[index], "next": tokens[index + 2]} for index, row in enumerate(rows)]


def write_json(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n", encoding="utf-8", newline="\n")


def _create_named_row(table: str, name: str) -> Row:
    return {"token": make_token(table, name), "name": name, "description": "Simulated."}


def build_can_bus_rows(drive: SimulatedDrive) -> list[Row]:
    """Return the rows of a drive's CAN bus pose file, at 50 Hz."""
    start_us, end_us = round(WARMUP_S * 1e6), round((WARMUP_S + drive.key.seconds) * 1e6)
    rows = []
    for time_us in range(start_us - _CAN_PERIOD_US, end_us, _CAN_PERIOD_US):
        ego = drive.get_ego_state(time_us * 1e-6)
        rows.append(
            {
                "accel": [ego.acceleration_mps2, ego.speed_mps * ego.yaw_rate_radps, _GRAVITY_MPS2],
                "orientation": ego.rotation_wxyz.tolist(),
                "pos": ego.position_m.tolist(),
                "rotation_rate": [0.0, 0.0, ego.yaw_rate_radps],
                "utime": drive.key.epoch_us + time_us,
                "vel": [ego.speed_mps, 0.0, 0.0],
            }
        )
    return rows


def describe_drive(drive: SimulatedDrive, can_bus: list[Row]) -> str:
    """Return the scene description: weather, maximum speed and manoeuvres."""
    speeds_mps = np.array([row["vel"][0] for row in can_bus])
    yaw_change_rad = sum(row["rotation_rate"][2] for row in can_bus) * _CAN_PERIOD_US * 1e-6
    conditions = {
        "brakes": (np.maximum.accumulate(speeds_mps) - speeds_mps).max() > 3,
        "stops": speeds_mps.min() < MIN_MOVING_SPEED_MPS,
        "left bend": yaw_change_rad > 0.2,
        "right bend": yaw_change_rad < -0.2,
    }
    phrases = [drive.weather.name.capitalize(), f"up to {speeds_mps.max():.0f} m/s"]
    return "Simulated. " + ", ".join(
        [*phrases, *(phrase for phrase, applies in conditions.items() if applies)]
    )


class NuScenesWriter:
    """Writes each drive's sensor files as they arrive, and keeps the tables until `write_tables`."""

    def __init__(self, root: Path, rig: Rig) -> None:
        root.mkdir()
        self.root = root
        self.rig = rig
        self.tables = create_tables(rig.radars)
        self.truth = TruthTables(root)

    def add_drive(self, drive: SimulatedDrive, keyframes: Iterable[Keyframe]) -> None:
        scene_writer = _SceneWriter(self, drive)
        for keyframe in keyframes:
            scene_writer.add_keyframe(keyframe)
        scene_writer.finish_scene()

    def write_tables(self) -> None:
        # The devkit needs a map for every log. This one is blank.
        logs = [log["token"] for log in self.tables["log"]]
        self.tables["map"] = [
            {
                "token": make_token("map", *logs),
                "category": "semantic_prior",
                "filename": _MAP_FILE,
                "log_tokens": logs,
            }
        ]
        self.write_file(_MAP_FILE, cv2.imencode(".png", np.zeros((64, 64), np.uint8))[1].tobytes())
        for name, rows in self.tables.items():
            write_json(self.root / "v1.0-mini" / f"{name}.json", rows)

    def write_file(self, filename: str, content: bytes) -> None:
        path = self.root / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


class _SceneWriter:
    """The rows and files of one drive."""

    def __init__(self, writer: NuScenesWriter, drive: SimulatedDrive) -> None:
        self._writer = writer
        self._drive = drive
        self._name = f"sim-{drive.key.seed}-{drive.key.index:04d}"
        self._epoch_us = drive.key.epoch_us
        self._samples: list[Row] = []
        self._sample_data_rows: dict[Mount, list[Row]] = defaultdict(list)
        self._boxes: dict[int, list[Row]] = defaultdict(list)

    def add_keyframe(self, keyframe: Keyframe) -> None:
        sample_token = self._make_scene_token("sample", keyframe.index)
        key = self._drive.key
        self._samples.append(
            {
                "token": sample_token,
                "timestamp": self._epoch_us + keyframe.time_us,
                "scene_token": self._make_scene_token("scene"),
            }
        )
        for image in keyframe.images:
            self._add_sample_data(
                sample_token, CAMERA_MOUNT, image.time_us, image.jpeg, is_key=image is keyframe.images[-1]
            )
        entry_name = format_entry_name(
            hash_image_bytes(keyframe.images[-1].jpeg), self._writer.rig.camera.width
        )
        masks = ImageMasks(SegmenterModels("simulator", "simulator"), keyframe.instances)
        self._writer.write_file(f"{TRUE_MASKS_DIRECTORY}/{entry_name}", masks.encode_entry())
        for sweeps in keyframe.sweeps.values():
            for sweep in sweeps:
                content = encode_radar_file(
                    sweep, key.create_rng(f"codes {sweep.mount.channel}", sweep.time_us)
                )
                self._add_sample_data(
                    sample_token, sweep.mount, sweep.time_us, content, is_key=sweep is sweeps[-1]
                )
        tracks = {
            actor: self._make_scene_token("instance", actor) for actor in keyframe.nearby_actors.tolist()
        }
        self._add_boxes(sample_token, keyframe, tracks)
        speed_mps = self._drive.get_ego_state(keyframe.time_us * 1e-6).speed_mps
        self._writer.truth.add_frame(sample_token, speed_mps, keyframe.truth, tracks)

    def finish_scene(self) -> None:
        tables = self._writer.tables
        can_bus = build_can_bus_rows(self._drive)
        write_json(self._writer.root / "can_bus" / f"{self._name}_pose.json", can_bus)
        tables["log"].append(
            {
                "token": self._make_scene_token("log"),
                "logfile": self._name,
                "vehicle": "simulator",
                "date_captured": datetime.fromtimestamp(self._epoch_us / 1e6, UTC).date().isoformat(),
                "location": "simulated",
            }
        )
        tables["scene"].append(
            {
                "token": self._make_scene_token("scene"),
                "log_token": self._make_scene_token("log"),
                "nbr_samples": len(self._samples),
                "first_sample_token": self._samples[0]["token"],
                "last_sample_token": self._samples[-1]["token"],
                "name": self._name,
                "description": describe_drive(self._drive, can_bus),
            }
        )
        tables["sample"] += link_rows(self._samples)
        for mount, rows in self._sample_data_rows.items():
            tables["sample_data"] += link_rows(rows)
            tables["calibrated_sensor"].append(
                {
                    "token": self._make_scene_token("calibration", mount.channel),
                    "sensor_token": make_token("sensor", mount.channel),
                    "translation": mount.position_m,
                    "rotation": mount.rotation_wxyz,
                    "camera_intrinsic": self._writer.rig.camera.intrinsics.tolist()
                    if mount == CAMERA_MOUNT
                    else [],
                }
            )
        for actor, boxes in self._boxes.items():
            tables["sample_annotation"] += link_rows(boxes)
            tables["instance"].append(
                {
                    "token": self._make_scene_token("instance", actor),
                    "category_token": make_token(
                        "category", CATEGORIES[self._drive.traffic.actor_types[actor]]
                    ),
                    "nbr_annotations": len(boxes),
                    "first_annotation_token": boxes[0]["token"],
                    "last_annotation_token": boxes[-1]["token"],
                }
            )

    def _make_scene_token(self, *identity: object) -> str:
        # The duration is part of a drive's identity, since its traffic depends on it.
        return make_token(self._name, self._drive.key.seconds, *identity)

    def _add_sample_data(
        self, sample_token: str, mount: Mount, time_us: int, content: bytes, *, is_key: bool
    ) -> None:
        channel = mount.channel
        camera = self._writer.rig.camera
        is_camera = mount == CAMERA_MOUNT
        sample_data_token = self._make_scene_token(channel, time_us)
        timestamp = self._epoch_us + time_us
        suffix = "jpg" if is_camera else "pcd"
        filename = (
            f"{'samples' if is_key else 'sweeps'}/{channel}/{self._name}__{channel}__{timestamp}.{suffix}"
        )
        self._writer.write_file(filename, content)
        ego = self._drive.get_ego_state(time_us * 1e-6)
        self._writer.tables["ego_pose"].append(
            {
                "token": sample_data_token,
                "timestamp": timestamp,
                "rotation": ego.rotation_wxyz.tolist(),
                "translation": ego.position_m.tolist(),
            }
        )
        self._sample_data_rows[mount].append(
            {
                "token": sample_data_token,
                "sample_token": sample_token,
                "ego_pose_token": sample_data_token,
                "calibrated_sensor_token": self._make_scene_token("calibration", channel),
                "timestamp": timestamp,
                "fileformat": suffix,
                "is_key_frame": is_key,
                "height": camera.height if is_camera else 0,
                "width": camera.width if is_camera else 0,
                "filename": filename,
            }
        )

    def _add_boxes(self, sample_token: str, keyframe: Keyframe, tracks: dict[int, str]) -> None:
        traffic = self._drive.traffic
        traffic_state = traffic.interpolate_state(keyframe.time_us * 1e-6)
        centres_m = traffic_state.centres_m.round(4)
        half_angle_rotations = np.sqrt(traffic_state.footprints.forward).round(8)
        return_actors = np.concatenate([truth.actors for truth in keyframe.truth.values()])
        levels = np.digitize(100 * keyframe.visible_fractions, VISIBILITY_PERCENT[:-1])
        for (actor, track), level in zip(tracks.items(), levels, strict=True):
            is_moving = abs(traffic_state.velocity_mps[actor]) > MIN_MOVING_SPEED_MPS
            if traffic.is_pedestrian[actor]:
                attribute = "pedestrian.moving" if is_moving else "pedestrian.standing"
            else:
                attribute = "vehicle." + (
                    "parked" if traffic.parked[actor] else "moving" if is_moving else "stopped"
                )
            self._boxes[actor].append(
                {
                    "token": make_token(sample_token, track),
                    "sample_token": sample_token,
                    "instance_token": track,
                    "visibility_token": str(level),
                    "attribute_tokens": [make_token("attribute", attribute)],
                    "translation": centres_m[actor].tolist(),
                    "size": traffic.size_m[actor, [1, 0, 2]].tolist(),
                    "rotation": [
                        half_angle_rotations[actor].real,
                        0.0,
                        0.0,
                        half_angle_rotations[actor].imag,
                    ],
                    "num_lidar_pts": 0,
                    "num_radar_pts": int(np.count_nonzero(return_actors == actor)),
                }
            )
