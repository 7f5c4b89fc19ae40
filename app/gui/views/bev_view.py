"""The bird's-eye view (BEV) of the radar returns, in the ego frame with forward up."""

from collections.abc import Callable

import numpy as np
from PySide6.QtCore import QPointF, QRectF
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPen, QTransform
from PySide6.QtWidgets import QStackedWidget, QWidget

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.inference import InferenceController
from dopplerlens.app.gui.state.loader import LoadedFrame
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.pinned_object import PinnedObjectController
from dopplerlens.app.gui.state.proposals import ProposalController
from dopplerlens.app.gui.state.review_queue import ReviewQueueController
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.views.canvas import RadarCanvas
from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.boxes import draw_boxes
from dopplerlens.app.rendering.markers import MarkerStyle, create_small_font
from dopplerlens.app.rendering.overlay import Markers, draw_markers
from dopplerlens.app.rendering.planes import (
    EGO_OUTLINE,
    build_line_path,
    draw_lines,
    map_points,
    project_to_bev,
)
from dopplerlens.app.rendering.point_cloud import ProjectedCloud
from dopplerlens.core.geometry.poses import transform_points
from dopplerlens.core.radar.associations import ASSOCIATION_RADIUS_M, Associations, find_nearest_proposal
from dopplerlens.core.utils.arrays import Floats

_EXTENT_SIZE_M = (60.0, 80.0)
_REVIEW_EXTENT_M = 44
_GRID_SPACING_M = 20
_MAX_RANGE_M = 240
_GRID_SEGMENTS_M = np.array(
    [
        [[offset_m, -_MAX_RANGE_M], [offset_m, _MAX_RANGE_M]]
        for offset_m in range(-_MAX_RANGE_M, _MAX_RANGE_M + 1, _GRID_SPACING_M)
    ],
    float,
)
_GRID_PATH = build_line_path(np.concatenate([_GRID_SEGMENTS_M, _GRID_SEGMENTS_M[..., ::-1]]))


class BevView(RadarCanvas):
    min_zoom = 0.25

    def __init__(
        self,
        session: Session,
        options: Options,
        selection: Selection,
        frames: Frames,
        proposals: ProposalController,
        pinned: PinnedObjectController,
        inference: InferenceController,
        review_queue: ReviewQueueController,
    ) -> None:
        super().__init__(session, options, selection, frames, proposals, pinned)
        self._inference = inference
        self._review_queue = review_queue
        self.setMinimumSize(160, 160)
        inference.answers_changed.connect(self.update)

    def get_extent(self, loaded_frame: LoadedFrame) -> QRectF:
        """Return an area along the optical axis that includes the ego vehicle.

        In the review queue, return the area around the current item instead.
        """
        item = self._review_queue.current
        markers = self._frames.markers
        if item and markers and (index := markers.find_index(item.label.id)) is not None:
            x, y = np.nan_to_num(self.project_to_plane(loaded_frame, markers.world_m[index]))
            return QRectF(
                x - _REVIEW_EXTENT_M / 2, y - _REVIEW_EXTENT_M / 4, _REVIEW_EXTENT_M, _REVIEW_EXTENT_M
            )  # offset to include occluders
        camera_record = loaded_frame.labelled.shot
        optical_axis = self.project_to_plane(
            loaded_frame,
            transform_points(camera_record.world_from_camera, np.array([[0, 0, 1.0], [0, 0, 0]])),
        )
        x, y = (optical_axis[0] - optical_axis[1]) * _EXTENT_SIZE_M * 0.45
        return QRectF(round(x) - _EXTENT_SIZE_M[0] / 2, round(y) - _EXTENT_SIZE_M[1] / 2, *_EXTENT_SIZE_M)

    def project_to_plane(self, loaded_frame: LoadedFrame, world_m: Floats) -> Floats:
        return project_to_bev(loaded_frame.labelled.frame, world_m)

    def get_cloud_points(self, cloud: ProjectedCloud) -> Floats:
        return cloud.bev_m

    def find_proposal(
        self, loaded_frame: LoadedFrame, associations: Associations, point: QPointF
    ) -> int | None:
        return find_nearest_proposal(
            associations,
            np.hypot(*(self.project_to_plane(loaded_frame, associations.world_m) - (point.x(), point.y())).T),
        )

    def draw_frame(
        self, painter: QPainter, screen_from_plane: QTransform, loaded_frame: LoadedFrame, markers: Markers
    ) -> None:
        labelled = loaded_frame.labelled
        display = self._options.display
        draw_lines(
            painter, screen_from_plane, _GRID_PATH, QColor(colours.CONTROL_BACKGROUND), antialias=False
        )
        painter.setFont(create_small_font())
        painter.setPen(QColor(colours.MUTED))
        for distance_m in range(-_MAX_RANGE_M, _MAX_RANGE_M + 1, _GRID_SPACING_M):
            if 0 < (y := screen_from_plane.map(QPointF(0, -distance_m)).y()) < self.height():
                painter.drawText(QPointF(4, y - 3), f"{abs(distance_m)} m")
        camera = labelled.shot.camera
        if camera.calibrated:
            field_of_view = self._build_ray_path(loaded_frame, [0, camera.width])
            draw_lines(painter, screen_from_plane, field_of_view, QColor(colours.UNKNOWN))
        if question := self._inference.question:
            draw_lines(
                painter,
                screen_from_plane,
                self._build_ray_path(loaded_frame, [question.u]),
                QColor(colours.TEXT),
                0.6,
            )
        self.draw_sweep(painter, screen_from_plane, loaded_frame, QRectF(self.rect()))
        if (associations := self.proposals.associations) and self.proposals.selected_index is not None:
            centre = map_points(
                screen_from_plane,
                self.project_to_plane(loaded_frame, associations.world_m[self.proposals.selected_index]),
            )
            painter.setPen(QColor(colours.WARNING))
            painter.drawEllipse(
                QPointF(*centre),
                ASSOCIATION_RADIUS_M * screen_from_plane.m11(),
                ASSOCIATION_RADIUS_M * screen_from_plane.m11(),
            )
        if display.boxes:
            draw_boxes(painter, screen_from_plane, loaded_frame.background.box_groups, is_on_image=False)
        painter.fillRect(screen_from_plane.mapRect(EGO_OUTLINE), QColor(colours.ACCENT))
        out_of_view_points = np.nan_to_num(
            map_points(screen_from_plane, self.project_to_plane(loaded_frame, labelled.out_of_image_xyz_m)),
            nan=-9,
        )
        if camera.calibrated:
            painter.setPen(QPen(QColor(colours.UNKNOWN), 2))
            painter.drawPointsNp(*np.ascontiguousarray(out_of_view_points.T))
        else:  # no return is a label, so these carry the Doppler colours
            is_relative = display.colour == "relative"
            scale = display.scale if display.colour in ("ground", "relative") else colours.SCALES["ground"]
            indices = scale.get_indices(labelled.out_of_image_mps[:, 0 if is_relative else 1]).tolist()
            styles = [MarkerStyle("stationary", colours.PALETTES["ground"][index]) for index in indices]
            draw_markers(painter, out_of_view_points, styles, self.marker_px)
        points = map_points(screen_from_plane, self.get_marker_points(loaded_frame, markers))
        draw_markers(painter, points, markers.styles, self.marker_px)
        self.draw_object_layer(painter, screen_from_plane, QRectF(self.rect()), is_on_image=False)
        self.draw_pinned_returns(painter, screen_from_plane, loaded_frame, markers)
        self.draw_selection(painter, screen_from_plane, loaded_frame, markers)

    def _build_ray_path(self, loaded_frame: LoadedFrame, columns: list[float]) -> QPainterPath:
        """Return the camera rays through the image `columns` as a path on the BEV plane."""
        camera_record = loaded_frame.labelled.shot
        rays = camera_record.camera.compute_rays(
            np.array([[u, camera_record.camera.height / 2] for u in columns])
        )
        camera_position, *ends = self.project_to_plane(
            loaded_frame,
            transform_points(camera_record.world_from_camera, np.vstack([[0, 0, 0], rays * _MAX_RANGE_M])),
        )
        return build_line_path(np.array([(camera_position, end) for end in ends]))


class MainViewStack(QStackedWidget):
    """The window's main view: the camera, or a BEV for a bag that has radar alone."""

    def __init__(self, camera_view: QWidget, create_bev_view: Callable[[], BevView]) -> None:
        super().__init__()
        self._create_bev_view = create_bev_view
        self.addWidget(camera_view)

    def show_view(self, *, has_camera: bool) -> None:
        if not has_camera and self.count() == 1:
            self.addWidget(self._create_bev_view())
        if view := self.widget(0 if has_camera else 1):
            self.setCurrentWidget(view)
            view.setFocus()
