"""Image crops of an object with its labels marked, for the filmstrip and the thumbnail grid."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QLineF, QPointF, QRectF, QSize, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPen

from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.overlay import load_image
from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.review.object_decisions import ObjectLabel

CROP_SIZE = QSize(288, 192)  # twice the largest displayed size, for 200% scaling
FILMSTRIP_LENGTH = 8
_CROP_HEIGHT_M = 4.5  # at the object's depth
_CROP_HEIGHT_LIMITS = (0.08, 1.0)  # as fractions of the image height
_LABEL_SPAN_MARGIN = 1.3  # the crop's minimum width, relative to the horizontal span of the labels
_LABEL_HEIGHT_FRACTION = 0.62  # from the crop's top: radar labels lie low on an object
_MARKER_RADIUS_PX = 7


class ObjectCrop(NamedTuple):
    time_s: float
    outlier_count: int
    image: QImage  # of `CROP_SIZE`


def select_filmstrip_frames(labels: Sequence[ObjectLabel]) -> list[list[ObjectLabel]]:
    """Return the labels of up to `FILMSTRIP_LENGTH` frames, given an object's `labels` in time order.

    The frames are evenly spread, and each is the one with the most outliers in its part of the track.
    """
    frames = [list(members) for _, members in groupby(labels, lambda member: member.label.frame)]
    parts = np.array_split(np.arange(len(frames)), min(len(frames), FILMSTRIP_LENGTH))
    return [max((frames[index] for index in part), key=_count_outliers) for part in parts]


def render_crop(camera_record: CameraRecord, frame_labels: Sequence[ObjectLabel]) -> ObjectCrop:
    """Return the crop around an object's labels in one frame. Outliers are crosses, and other labels dots."""
    source = _compute_crop_rect(camera_record, frame_labels)
    source_image = load_image(camera_record).image
    image = QImage(CROP_SIZE, QImage.Format.Format_RGB32)
    image.fill(QColor(colours.CONTROL_BACKGROUND))
    with QPainter(image) as painter:
        painter.setRenderHints(QPainter.RenderHint.Antialiasing | QPainter.RenderHint.SmoothPixmapTransform)
        if source_image is not None:
            painter.drawImage(QRectF(image.rect()), source_image, source)
        for member in sorted(frame_labels, key=lambda member: member.is_outlier):
            offset = QPointF(member.label.u or 0, member.label.v or 0) - source.topLeft()
            _draw_label(painter, offset * (CROP_SIZE.width() / source.width()), is_outlier=member.is_outlier)
    return ObjectCrop(frame_labels[0].time_s, _count_outliers(frame_labels), image)


def _count_outliers(frame_labels: Sequence[ObjectLabel]) -> int:
    return sum(member.is_outlier for member in frame_labels)


def _compute_crop_rect(camera_record: CameraRecord, frame_labels: Sequence[ObjectLabel]) -> QRectF:
    """Return a rectangle with the aspect ratio of `CROP_SIZE` inside the source image, in its pixels."""
    camera = camera_record.camera
    aspect_ratio = CROP_SIZE.width() / CROP_SIZE.height()
    u, v, depth_m = np.array(
        [(member.label.u, member.label.v, member.label.depth_m) for member in frame_labels]
    ).T
    nearest_index = depth_m.argmin()  # the other labels may be of returns behind the object
    height_px = max(
        _CROP_HEIGHT_M * camera.intrinsics[0, 0] / depth_m[nearest_index],
        _LABEL_SPAN_MARGIN * np.ptp(u) / aspect_ratio,
    )
    height_px = np.clip(height_px, *np.multiply(_CROP_HEIGHT_LIMITS, camera.height))
    height_px = min(height_px, camera.width / aspect_ratio)
    width_px = height_px * aspect_ratio
    left = np.clip((u.min() + u.max() - width_px) / 2, 0, camera.width - width_px)
    top = np.clip(v[nearest_index] - _LABEL_HEIGHT_FRACTION * height_px, 0, camera.height - height_px)
    return QRectF(left, top, width_px, height_px)


def _draw_label(painter: QPainter, centre: QPointF, *, is_outlier: bool) -> None:
    radius = _MARKER_RADIUS_PX
    colour = colours.FAILURE if is_outlier else colours.SOURCE_COLOURS["labels"]
    for pen_colour, extra_width_px in (("white" if is_outlier else "black", 3), (colour, 0)):  # outline first
        width_px = (4 if is_outlier else radius) + extra_width_px
        painter.setPen(QPen(QColor(pen_colour), width_px, Qt.PenStyle.SolidLine, Qt.PenCapStyle.RoundCap))
        if is_outlier:
            for diagonal in (QPointF(radius, radius), QPointF(radius, -radius)):
                painter.drawLine(QLineF(centre - diagonal, centre + diagonal))
        else:
            painter.drawPoint(centre)
