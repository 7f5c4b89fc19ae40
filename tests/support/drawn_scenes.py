"""Windows of images with the silhouettes of boxes on known paths, and a simulated project's true masks."""

import shutil
from itertools import product

import cv2
import numpy as np

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.poses import build_pose_matrix, invert_pose, transform_points
from dopplerlens.core.masks.cache import TRUE_MASKS_DIRECTORY, SegmenterModels
from dopplerlens.core.masks.instances import build_instance
from dopplerlens.core.masks.silhouettes import measure_silhouettes

CAMERA = Camera(np.array([[640, 0, 400], [0, 640, 225], [0, 0, 1.0]]), 800, 450)
EGO_FROM_CAMERA = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 1.5], [0, 0, 0, 1.0]])
TIMES_S = np.arange(-3, 4) * 0.5
REFERENCE_INDEX = 3
SIZES_M = {"car": (4.3, 1.8, 1.5), "truck": (7.0, 2.3, 3.1), "pedestrian": (0.5, 0.5, 1.75)}


def build_yaw_pose(x_m, y_m, z_m, yaw_rad):
    return build_pose_matrix(
        np.array([x_m, y_m, z_m]), np.array([np.cos(yaw_rad / 2), 0, 0, np.sin(yaw_rad / 2)])
    )


def build_boxes(objects, time_s):
    """Return the boxes of `objects`, rows of (category, x_m, y_m, velocity_x_mps, velocity_y_mps)."""
    categories = [row[0] for row in objects]
    poses = [
        build_yaw_pose(x + vx * time_s, y + vy * time_s, SIZES_M[category][2] / 2, np.arctan2(vy, vx))
        for category, x, y, vx, vy in objects
    ]
    zeros = np.zeros(len(objects), int)
    return Boxes(
        round(time_s * 1e6),
        list(map(str, range(len(objects)))),
        categories,
        zeros,
        zeros > 0,
        np.array(poses),
        np.array([SIZES_M[category] for category in categories]),
        np.array([(*row[3:], 0) for row in objects], float),
    )


def draw_window(objects, speed_mps=8.0, yaw_rate_radps=1e-6):
    """Return the silhouettes at `TIMES_S`, and for each image the object index of each instance."""
    window, object_indices = [], []
    for time_s in TIMES_S:
        position_m = speed_mps * (np.exp(1j * yaw_rate_radps * time_s) - 1) / (1j * yaw_rate_radps)
        world_from_camera = (
            build_yaw_pose(position_m.real, position_m.imag, 0, yaw_rate_radps * time_s) @ EGO_FROM_CAMERA
        )
        boxes = build_boxes(objects, time_s)
        index_map = np.zeros((CAMERA.height, CAMERA.width), np.uint8)
        for index in np.argsort(-np.linalg.norm(boxes.centres_m - world_from_camera[:3, 3], axis=1)):
            corners_m = np.array(list(product((-0.5, 0.5), repeat=3))) * boxes.size_m[index]
            corners_m = transform_points(
                invert_pose(world_from_camera) @ boxes.world_from_box[index], corners_m
            )
            if corners_m[:, 2].min() > 0.5:
                hull = cv2.convexHull(np.rint(16 * (CAMERA.project_points(corners_m) - 0.5)).astype(np.int32))
                cv2.fillConvexPoly(index_map, hull, int(index) + 1, shift=4)
        image = np.full((*index_map.shape, 3), 128, np.uint8)  # equal colours, so that only geometry links
        visible_indices = np.random.default_rng(len(window)).permutation(np.unique(index_map)[1:] - 1)
        instances = []
        for index in visible_indices:
            left, top, width, height = cv2.boundingRect((index_map == index + 1).view(np.uint8))
            box_px = (left, top, left + width, top + height)
            instances.append(
                build_instance(objects[index][0], 1.0, box_px, index_map == index + 1, (0, 0), image)
            )
        record = CameraRecord("camera", round(time_s * 1e6), "", world_from_camera, CAMERA)
        window.append(measure_silhouettes(record, tuple(instances)))
        object_indices.append(visible_indices.tolist())
    return window, object_indices


def install_true_masks(project):
    """Copy a simulated dataset's true masks into the project's cache, as if it had been segmented."""
    shutil.copytree(project.dataset.root / TRUE_MASKS_DIRECTORY, project.masks.directory)
    project.masks.save_models(SegmenterModels("simulator", "simulator"))
