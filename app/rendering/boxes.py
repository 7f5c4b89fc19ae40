"""Annotated 3D boxes, coloured by class, with those that the camera cannot see dimmed."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PySide6.QtGui import QColor, QPainter, QPainterPath, QTransform

from dopplerlens.app.rendering.colours import CLASS_COLOURS
from dopplerlens.app.rendering.planes import build_line_path, draw_lines, project_to_bev
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.labels.frames import LabelledFrame
from dopplerlens.core.scenes.ontology import map_category
from dopplerlens.core.utils.arrays import Bools, Floats

_CLASS_NAMES = {
    "sedan": "car",
    "large_vehicle": "truck",
    "pedestrian": "person",
    "other": "other",
    None: "static",
}
_VISIBLE_OPACITY = 0.7
_DIMMED_IMAGE_OPACITY = 0.18
_DIMMED_BEV_OPACITY = 0.45  # boxes do not overlap from above
_STATIC_OPACITY_FACTOR = 0.55  # barriers and cones are many, and never move
_SAMPLE_HEIGHT_FRACTIONS = (0.0, 0.3)  # of a box's height, above its centre


class BoxGroup(NamedTuple):
    """The boxes of a frame that share a class and a visibility."""

    class_name: str  # a key of `CLASS_COLOURS`
    is_hidden: bool
    edges_m: Floats  # (N, 2, 3) in the world frame
    image_path: QPainterPath  # in source image pixels
    bev_path: QPainterPath

    def get_opacity(self, *, is_on_image: bool) -> float:
        dimmed_opacity = _DIMMED_IMAGE_OPACITY if is_on_image else _DIMMED_BEV_OPACITY
        opacity = dimmed_opacity if self.is_hidden else _VISIBLE_OPACITY
        return opacity * (_STATIC_OPACITY_FACTOR if self.class_name == "static" else 1)


@lru_cache(maxsize=256)
def get_class_name(category: str) -> str:
    """Return the key of `CLASS_COLOURS` for a dataset's `category`."""
    return _CLASS_NAMES[map_category(category)]


def find_hidden_boxes(boxes: Boxes, camera_position_m: Floats) -> Bools:
    """Return which boxes are annotated as mostly hidden, or have their centre and top behind other boxes."""
    is_occluded = np.ones(len(boxes), bool)
    for height_fraction in _SAMPLE_HEIGHT_FRACTIONS:
        targets_m = boxes.centres_m + boxes.world_from_box[:, :3, 2] * boxes.size_m[:, 2:] * height_fraction
        entry_fractions = boxes.compute_entry_distances(camera_position_m, targets_m - camera_position_m)
        is_occluded &= entry_fractions.min(axis=0, initial=np.inf) < entry_fractions.diagonal()
    is_hidden: Bools = is_occluded | boxes.mostly_hidden
    return is_hidden


def build_box_groups(labelled: LabelledFrame) -> list[BoxGroup]:
    """Return the frame's boxes in painting order, which starts with the hidden ones."""
    boxes = labelled.boxes
    camera_record = labelled.shot
    if not boxes:
        return []
    is_hidden = find_hidden_boxes(boxes, camera_record.world_from_camera[:3, 3])
    edges_m = boxes.compute_edges_m().reshape(len(boxes), -1, 2, 3)
    camera_edges_m = transform_points(invert_pose(camera_record.world_from_camera), edges_m)
    footprints_m = project_to_bev(labelled.frame, boxes.compute_edges_m(footprint=True)).reshape(-1, 4, 2, 2)
    indices_by_key: dict[tuple[bool, str], list[int]] = {}
    for index, key in enumerate(zip(is_hidden.tolist(), map(get_class_name, boxes.categories), strict=True)):
        indices_by_key.setdefault(key, []).append(index)
    return [
        BoxGroup(
            class_name,
            is_group_hidden,
            edges_m[indices].reshape(-1, 2, 3),
            build_line_path(camera_record.camera.project_segments(camera_edges_m[indices].reshape(-1, 2, 3))),
            build_line_path(footprints_m[indices]),
        )
        for (is_group_hidden, class_name), indices in sorted(indices_by_key.items(), reverse=True)
    ]


def draw_boxes(
    painter: QPainter, screen_from_plane: QTransform, groups: list[BoxGroup], *, is_on_image: bool
) -> None:
    """Draw `groups` as wireframes on the image plane, or else as footprints on the BEV plane."""
    for group in groups:
        draw_lines(
            painter,
            screen_from_plane,
            group.image_path if is_on_image else group.bev_path,
            QColor(CLASS_COLOURS[group.class_name]),
            group.get_opacity(is_on_image=is_on_image),
        )
