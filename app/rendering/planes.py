"""Projection from the world frame to the BEV plane, and from a 2D plane to the screen."""

import numpy as np
from PySide6.QtCore import QRectF
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPen, QTransform

from dopplerlens.core.datasets.records import Frame
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.utils.arrays import Floats

MAX_SCREEN_COORDINATE_PX = 1e6  # points beyond it are not drawn, since Qt's integers would overflow
EGO_OUTLINE = QRectF(-0.9, -3.5, 1.8, 4.3)  # on the BEV plane, whose origin is the rear axle

_BEV_FROM_EGO = np.array([[0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1.0]])


def project_to_bev(frame: Frame, world_m: Floats) -> Floats:
    """Project (..., 3) world points to (..., 2) BEV coordinates, in metres.

    x points right and y points backward from the ego origin, so that forward is up on the screen.
    """
    return transform_points(compute_bev_from_world(frame), world_m)[..., :2]


def compute_bev_from_world(frame: Frame) -> Floats:
    pose: Floats = _BEV_FROM_EGO @ invert_pose(frame.world_from_ego)
    return pose


def map_points(screen_from_plane: QTransform, points: Floats) -> Floats:
    """Apply `screen_from_plane`, which must only scale and translate, to (..., 2) `points`."""
    screen_points: Floats = points * (screen_from_plane.m11(), screen_from_plane.m22()) + (
        screen_from_plane.dx(),
        screen_from_plane.dy(),
    )
    return screen_points


def build_line_path(segments: Floats) -> QPainterPath:
    """Return a path of the (N, 2, 2) line `segments`."""
    path = QPainterPath()
    for x, y, end_x, end_y in segments.reshape(-1, 4).tolist():
        path.moveTo(x, y)
        path.lineTo(end_x, end_y)
    return path


def draw_lines(
    painter: QPainter,
    screen_from_plane: QTransform,
    lines: QPainterPath,
    colour: QColor,
    opacity: float = 1,
    antialias: bool = True,
) -> None:
    painter.save()
    painter.setRenderHint(QPainter.RenderHint.Antialiasing, antialias)
    painter.setTransform(screen_from_plane, combine=True)
    # A one-pixel cosmetic pen is much faster than a wider one, but needs more opacity at high DPI.
    painter.setOpacity(min(opacity * painter.device().devicePixelRatioF(), 1))
    painter.strokePath(lines, QPen(colour, 0))
    painter.restore()
