"""Images of failure cases for the gallery and the report, rendered without a display or GUI thread."""

from functools import lru_cache

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPainterPath, QPen, QTransform

from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.case_geometry import (
    CaseContext,
    CaseGeometry,
    build_case_context,
    load_case_geometry,
)
from dopplerlens.app.rendering.case_panels import draw_returns
from dopplerlens.app.rendering.frame_image import ensure_qt_application
from dopplerlens.app.rendering.markers import draw_caption
from dopplerlens.app.rendering.overlay import convert_to_qimage
from dopplerlens.app.rendering.planes import map_points
from dopplerlens.core.datasets.records import CameraRecord, Scene, SceneData
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.failures.records import Case
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.radar.proposer import Proposer
from dopplerlens.core.scenes.ontology import COUNT
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import SensorFileError, UserError

_MAX_CACHED_SCENES = 32
_CROP_WIDTH_M = 14.0  # at the object's depth
_MIN_CROP_FRACTION = 0.2  # of the image's width
_RING_RADIUS_PX = 8
_CAPTION_ALIGNMENT = Qt.AlignmentFlag.AlignBottom | Qt.AlignmentFlag.AlignLeft
_CAPTION_MARGINS = (-6, 0, 6, 6)


class CaseRenderer:
    """Renders the cases of `model_name`. Create it on the main thread; use it on any thread."""

    def __init__(self, project: Project, settings: LabelSettings, model_name: str) -> None:
        ensure_qt_application()
        self._dataset = project.dataset
        self._settings = settings
        self._model_name = model_name
        self._proposer = Proposer(project.dataset)
        self._get_scene_data = lru_cache(_MAX_CACHED_SCENES)(self._load_scene_data)

    def load_geometry(self, case: Case) -> CaseGeometry:
        """Return the BEV geometry of `case`. An unreadable radar file sets its `error_message`.

        Raise `UserError` if the dataset lacks the case's frame.
        """
        return load_case_geometry(
            self._proposer, self._load_context(case), case, self._model_name, self._dataset.simulated
        )

    def render_thumbnail(self, case: Case, width_px: int, height_px: int) -> QImage:
        """Render an image crop around the case's object, or else its BEV, or else an error message."""
        image = QImage(width_px, height_px, QImage.Format.Format_RGB32)
        image.fill(QColor(colours.BACKDROP))
        area = QRectF(image.rect())
        with QPainter(image) as painter:
            try:
                if not _draw_crop(painter, area, case, self._load_context(case)):
                    draw_returns(painter, area, self.load_geometry(case))
                    draw_caption(
                        painter,
                        area.adjusted(*_CAPTION_MARGINS),
                        _CAPTION_ALIGNMENT,
                        "no image",
                        colours.MUTED,
                    )
            except UserError as error:
                draw_caption(painter, area, Qt.AlignmentFlag.AlignCenter, str(error), colours.WARNING)
        return image

    def _load_context(self, case: Case) -> CaseContext:
        dataset = self._dataset
        camera = case.camera or self._settings.resolve_cameras(dataset)[0]
        facing_radars = () if case.kind == "scene" else self._settings.resolve_radars(dataset, camera)
        radar = LabelId.from_string(case.id).radar or (*facing_radars, *dataset.radars)[0]
        return build_case_context(self._get_scene_data(case.scene, camera, radar), case, camera, radar)

    def _load_scene_data(self, scene: Scene, *sensors: str) -> SceneData:
        (scene_data,) = self._dataset.drives([scene], sensors)
        return scene_data


def _draw_crop(painter: QPainter, area: QRectF, case: Case, context: CaseContext) -> bool:
    """Draw the image crop around the case's object, and return whether the image was readable."""
    if (camera_record := context.camera_record) is None:
        return False
    image_boxes = _compute_image_boxes(context, camera_record, case)
    crop = _compute_crop(camera_record, area, case, image_boxes)
    is_half_size = crop.width() >= 1.5 * area.width()
    try:
        image = read_image(camera_record, half_size=is_half_size)
    except SensorFileError:
        return False
    edges_px = (crop.left(), crop.top(), crop.right(), crop.bottom())
    left, top, right, bottom = (round(edge_px / (1 + is_half_size)) for edge_px in edges_px)
    scale = min(area.width() / crop.width(), area.height() / crop.height())
    offset = area.center() - crop.center() * scale
    screen_from_plane = QTransform(scale, 0, 0, scale, offset.x(), offset.y())
    bounds = screen_from_plane.mapRect(crop).toRect()
    cropped_image = convert_to_qimage(np.ascontiguousarray(image[top:bottom, left:right]))
    painter.drawImage(
        bounds, cropped_image.scaled(bounds.size(), mode=Qt.TransformationMode.SmoothTransformation)
    )
    marker_path = QPainterPath()
    for top_left, bottom_right in map_points(screen_from_plane, image_boxes):
        marker_path.addRoundedRect(QRectF(QPointF(*top_left - 3), QPointF(*bottom_right + 3)), 3, 3)
    if case.pixel:
        marker_path.addEllipse(screen_from_plane.map(QPointF(*case.pixel)), _RING_RADIUS_PX, _RING_RADIUS_PX)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    for colour, width in ((QColor(0, 0, 0, 150), 3.6), (QColor(colours.WARNING), 1.8)):
        painter.strokePath(marker_path, QPen(colour, width))
    if context.moving_indices and not len(image_boxes):
        draw_caption(
            painter,
            area.adjusted(*_CAPTION_MARGINS),
            _CAPTION_ALIGNMENT,
            "mover out of view",
            colours.WARNING,
        )
    return True


def _compute_image_boxes(context: CaseContext, camera_record: CameraRecord, case: Case) -> Floats:
    """Return (N, 2, 2) top-left and bottom-right pixels of the nearest moving object's box.

    For a count question, return those of every moving object in view.
    """
    mover_indices = list(context.moving_indices[: None if case.task.field == COUNT else 1])
    edges_m = (
        context.boxes.extrapolate_to(camera_record.timestamp_us)
        .compute_edges_m()
        .reshape(-1, 12, 2, 3)[mover_indices]
    )
    edges = map(
        camera_record.camera.project_segments,
        transform_points(invert_pose(camera_record.world_from_camera), edges_m),
    )
    corners = np.array(
        [[box_edges.min(axis=(0, 1)), box_edges.max(axis=(0, 1))] for box_edges in edges if len(box_edges)]
    )
    return corners.reshape(-1, 2, 2).clip(0, [camera_record.camera.width, camera_record.camera.height])


def _compute_crop(camera_record: CameraRecord, area: QRectF, case: Case, image_boxes: Floats) -> QRectF:
    """Return an image region with the aspect ratio of `area`, or the full image without an object."""
    camera = camera_record.camera
    aspect = area.width() / area.height()
    size = np.array([camera.width, camera.height])
    if not case.pixel and not len(image_boxes):
        return QRectF(0, 0, *size.tolist())
    points = np.array([case.pixel]) if case.pixel else image_boxes.reshape(-1, 2)
    desired_width_px = max(
        _CROP_WIDTH_M * camera.intrinsics[0, 0] / (case.range_m or 20),
        _MIN_CROP_FRACTION * camera.width,
        *1.3 * np.ptp(points, axis=0) * [1, aspect],
    )
    crop_size = min(desired_width_px, camera.width, camera.height * aspect) / np.array([1, aspect])
    # A return lies low on its object, so more is shown above it than below.
    corner = (points.min(axis=0) + points.max(axis=0)) / 2 - crop_size * [0.5, 0.6 if case.pixel else 0.5]
    return QRectF(*corner.clip(0, size - crop_size).tolist(), *crop_size.tolist())
