"""Small helpers for reading results and editing a dataset."""

import csv
import json

import duckdb
import numpy as np

from dopplerlens.core.datasets.records import CameraRecord, Frame, RadarRecord, RadarSweep, Scene, SceneData
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.poses import build_pose_matrix
from dopplerlens.core.geometry.velocity import classify_motion
from dopplerlens.core.labels.frames import label_frame
from dopplerlens.core.questions.clip import draw_arrow_marker, read_resized_image


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_stored_rows(store):
    return duckdb.sql(f"FROM {store.table}").fetchall()


def edit_table(data_directory, name, edit):
    """Rewrite nuScenes table `name`. `edit(rows)` returns new rows, or modifies them and returns None."""
    path = next(data_directory.glob(f"v1.0-*/{name}.json"))
    rows = json.loads(path.read_text())
    edited_rows = edit(rows)
    path.write_text(json.dumps(rows if edited_rows is None else edited_rows))


def load_scene_data(project, scene=0):
    return next(project.dataset.drives(project.dataset.scenes[scene:]))


def load_labelled_frame(project, frame_index=1, scene=0, **options):
    return project.frame(load_scene_data(project, scene).frames[frame_index].id, **options)


def find_kept_label(project, frame_index=1, scene=0):
    """Return the first stationary label that the filter keeps in the frame, skipping row 0."""
    rows = project.reviewed(load_labelled_frame(project, frame_index, scene))[1:]
    return next(row.automatic for row in rows if row.automatic.kept and row.automatic.motion == "stationary")


class StubDataset:
    """An in-memory dataset with one frame, a stationary ego, and a camera 1 m above the radar.

    Each sweep is a list of (x_m, y_m, radial_mps[, quality]) rows, with x forward and y left.
    """

    cameras = ("CAM",)
    radars = ("RADAR",)
    version = "stub"
    radar_measures_height = False
    has_unambiguous_doppler = has_boxes = True
    SWEEP_INTERVAL_S = 0.075
    doppler_period_mps = None
    rcs_dbsm = 10

    def __init__(self, sweeps, boxes=None):
        world_from_camera = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 1.5], [0, 0, 0, 1.0]])
        camera = Camera(np.array([[1250, 0, 800], [0, 1250, 450], [0, 0, 1.0]]), 1600, 900)
        world_from_radar = np.eye(4)
        world_from_radar[2, 3] = 0.5
        self.sweeps = sweeps
        middle_index = len(sweeps) // 2
        times_us = [
            round((index - middle_index) * self.SWEEP_INTERVAL_S * 1e6) for index in range(len(sweeps))
        ]
        radar_records = [
            RadarRecord("RADAR", time_us, str(index), world_from_radar, np.zeros(3))
            for index, time_us in enumerate(times_us)
        ]
        camera_record = CameraRecord("CAM", 0, "absent.jpg", world_from_camera, camera)
        frame = Frame(
            "f",
            "s",
            0,
            0,
            np.eye(4),
            0.0,
            {"CAM": camera_record},
            {"RADAR": radar_records[middle_index]},
            boxes,
        )
        self.drive = SceneData(
            Scene("s", "s", "", (), "train", 1), [frame], {"CAM": [camera_record]}, {"RADAR": radar_records}
        )

    @classmethod
    def from_constant_velocity(cls, returns, boxes=None):
        """Return a dataset of 21 sweeps in which each return moves along its line of sight."""
        offsets_s = np.arange(-10, 11) * cls.SWEEP_INTERVAL_S
        return cls(
            [
                [
                    (*np.array([x, y]) * (1 + speed_mps * offset_s / np.hypot(x, y)), speed_mps, *rest)
                    for x, y, speed_mps, *rest in returns
                ]
                for offset_s in offsets_s
            ],
            boxes,
        )

    def get_facing_radars(self, camera):
        return self.radars

    def read_sweep(self, radar_record):
        rows = np.array([(*row, 0)[:4] for row in self.sweeps[int(radar_record.path)]], float).reshape(-1, 4)
        x, y, speed, quality = rows.T
        xyz = np.column_stack([x, y, 0 * x])
        return RadarSweep(
            xyz,
            speed,
            speed,
            0 * x + self.rcs_dbsm,
            quality.astype(int),
            classify_motion(speed),
            np.zeros(len(x), bool),
        )

    def compute_labelled_frame(self, settings):
        return label_frame(self, self.drive, self.drive.frames[0], "CAM", settings)

    def list_filter_reasons(self, settings):
        return [label.reason for label in self.compute_labelled_frame(settings).labels.rows()]


def make_car_boxes(*rows):
    """Return 4 m by 2 m boxes from (x_m, y_m, velocity_x_mps) rows."""
    x, y, speed = np.array(rows, float).T
    poses = build_pose_matrix(np.column_stack([x, y, 0 * x + 0.8]), np.tile([1.0, 0, 0, 0], (len(x), 1)))
    velocity = np.column_stack([speed, 0 * speed, 0 * speed])
    track_ids = [f"car{index}" for index in range(len(x))]
    zeros = np.zeros(len(x), int)
    sizes = np.tile([4, 2, 1.6], (len(x), 1))
    return Boxes(0, track_ids, ["vehicle.car"] * len(x), zeros, zeros > 0, poses, sizes, velocity)


def render_clip_images(question, size):
    """Return the clip's last two images at `size`, with the query arrow drawn on the last."""
    *history, last = (read_resized_image(camera_record, size) for camera_record in question.clip[-2:])
    return [*history, draw_arrow_marker(last, question.clip[-1], question.u, question.v)]
