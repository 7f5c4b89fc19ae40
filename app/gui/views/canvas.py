"""Base classes of the camera, BEV and 3D views: zoom, pan, picking and selection markers."""

import numpy as np
from PySide6.QtCore import QEvent, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPen, QTransform, QWheelEvent
from PySide6.QtWidgets import QApplication, QSizePolicy, QWidget

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.loader import LoadedFrame
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.pinned_object import ANNOTATION_PREFIX, PinnedObjectController
from dopplerlens.app.gui.state.proposals import ProposalController
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.markers import MarkerStyle, draw_caption
from dopplerlens.app.rendering.objects import NO_OBJECTS, draw_history, draw_objects
from dopplerlens.app.rendering.overlay import Markers, draw_markers
from dopplerlens.app.rendering.planes import map_points
from dopplerlens.app.rendering.point_cloud import (
    ProjectedCloud,
    compute_point_styles,
    draw_centres,
    draw_cloud,
    draw_proposal_history,
)
from dopplerlens.core.radar.associations import CLUSTERING_BASELINE, Associations
from dopplerlens.core.utils.arrays import Floats

_PICK_RADIUS_PX = 9
_OBJECT_PICK_RADIUS_PX = 18
_MAX_ZOOM = 40
_RING_STYLE = MarkerStyle("ring", colours.WARNING, filled=False)
_RING_RADIUS_FACTOR = 2  # of the marker radius


def find_nearest_point(position: QPointF, points: Floats, radius_px: float = _PICK_RADIUS_PX) -> int | None:
    """Return the index of the (N, 2) screen point nearest `position`, within `radius_px`."""
    distances_px = np.nan_to_num(np.hypot(*(points - (position.x(), position.y())).T), nan=np.inf)
    return int(distances_px.argmin()) if distances_px.min(initial=np.inf) <= radius_px else None


class Canvas(QWidget):
    """A view with zoom and pan. Subclasses project onto a 2D plane, which this maps to the screen."""

    min_zoom = 1.0
    marker_scale = 0.7  # of the marker size in the display options

    def __init__(self, session: Session, options: Options, selection: Selection, frames: Frames) -> None:
        super().__init__()
        self._session = session
        self._options = options
        self._selection = selection
        self._frames = frames
        self.zoom = 1.0
        self._pan_offset = QPointF()
        self._press_position: QPointF | None = None
        self._drag_position: QPointF | None = None
        self.setMouseTracking(True)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        for signal in (frames.rows_changed, selection.changed, selection.hover_changed):
            signal.connect(self.update)
        session.project_opened.connect(self.fit_view)

    @property
    def marker_px(self) -> float:
        return self._options.display.marker_px * self.marker_scale

    def get_extent(self, loaded_frame: LoadedFrame) -> QRectF:
        """Return the rectangle of the plane that is visible at zoom 1."""
        raise NotImplementedError

    def project_to_plane(self, loaded_frame: LoadedFrame, world_m: Floats) -> Floats:
        """Project (..., 3) world points to (..., 2) coordinates on this view's plane."""
        raise NotImplementedError

    def get_marker_points(self, loaded_frame: LoadedFrame, markers: Markers) -> Floats:
        return self.project_to_plane(loaded_frame, markers.world_m)

    def draw_frame(
        self, painter: QPainter, screen_from_plane: QTransform, loaded_frame: LoadedFrame, markers: Markers
    ) -> None:
        raise NotImplementedError

    def handle_click(self, point: QPointF, label_id: str | None, event: QMouseEvent) -> None:
        self._frames.pick_label(label_id)

    def handle_drag(self, loaded_frame: LoadedFrame, delta_px: QPointF, event: QMouseEvent) -> None:
        self._move_view(loaded_frame, -delta_px / self.get_view_transform(loaded_frame).m11())

    def fit_view(self) -> None:
        self.zoom = 1.0
        self._pan_offset = QPointF()
        self.update()

    def get_view_transform(self, loaded_frame: LoadedFrame) -> QTransform:
        """Return the transform from the plane to widget coordinates."""
        extent = self.get_extent(loaded_frame)
        scale = min(self.width() / extent.width(), self.height() / extent.height()) * self.zoom
        origin = QRectF(self.rect()).center() - (extent.center() + self._pan_offset) * scale
        return QTransform(scale, 0, 0, scale, origin.x(), origin.y())

    def paintEvent(self, event: QPaintEvent) -> None:
        loaded_frame = self._frames.current
        markers = self._frames.markers
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor(colours.BACKDROP))
            if loaded_frame and markers:
                self.draw_frame(painter, self.get_view_transform(loaded_frame), loaded_frame, markers)
                self._selection.mark_painted()
            elif error_message := self._frames.error_message:
                draw_caption(
                    painter, QRectF(self.rect()), Qt.AlignmentFlag.AlignCenter, error_message, colours.WARNING
                )

    def draw_selection(
        self, painter: QPainter, screen_from_plane: QTransform, loaded_frame: LoadedFrame, markers: Markers
    ) -> None:
        """Circle the highlighted, hovered and selected labels, and link the last two to occluders."""
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setBrush(Qt.BrushStyle.NoBrush)
        painter.setPen(QPen(QColor(colours.WARNING), 1.2, Qt.PenStyle.DashLine))
        for index in map(markers.find_index, self._selection.highlighted_ids):
            if index is not None:
                painter.drawEllipse(
                    QPointF(
                        *map_points(screen_from_plane, self.get_marker_points(loaded_frame, markers)[index])
                    ),
                    10,
                    10,
                )
        selected_id = self._selection.selected_id
        for label_id, colour in ((self._selection.hovered_id, "white"), (selected_id, colours.WARNING)):
            index = markers.find_index(label_id)
            if index is None:
                continue
            point = map_points(screen_from_plane, self.get_marker_points(loaded_frame, markers)[index])
            occluder = map_points(
                screen_from_plane, self.project_to_plane(loaded_frame, markers.occluder_xyz_m[[index]])[0]
            )
            if np.isnan(point).any():
                continue
            radius = self._options.display.marker_px + 7
            for pen in (QPen(QColor("black"), 3.5), QPen(QColor(colour), 1.8)):
                painter.setPen(pen)
                painter.drawEllipse(QPointF(*point), radius, radius)
                if np.isfinite(occluder).all():
                    painter.drawLine(QPointF(*point), QPointF(*occluder))
                    painter.drawRect(QRectF(occluder[0] - 6, occluder[1] - 6, 12, 12))

    def find_label_id(self, position: QPointF) -> str | None:
        loaded_frame = self._frames.current
        markers = self._frames.markers
        if not (loaded_frame and markers):
            return None
        index = find_nearest_point(
            position,
            map_points(self.get_view_transform(loaded_frame), self.get_marker_points(loaded_frame, markers)),
        )
        return None if index is None else markers.rows[index].label.id

    def wheelEvent(self, event: QWheelEvent) -> None:
        if loaded_frame := self._frames.current:
            anchor = self.get_view_transform(loaded_frame).inverted()[0].map(event.position())
            self.zoom = min(max(self.zoom * 1.25 ** (event.angleDelta().y() / 120), self.min_zoom), _MAX_ZOOM)
            self._move_view(
                loaded_frame,
                anchor - self.get_view_transform(loaded_frame).inverted()[0].map(event.position()),
            )

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._press_position = event.position()
        self._drag_position = None

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        position = event.position()
        loaded_frame = self._frames.current
        if self._press_position is None or loaded_frame is None:
            self._selection.set_hovered_id(self.find_label_id(position))
        elif (
            self._drag_position
            or (position - self._press_position).manhattanLength() > QApplication.startDragDistance()
        ):
            self.handle_drag(loaded_frame, position - (self._drag_position or self._press_position), event)
            self._drag_position = position

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        loaded_frame = self._frames.current
        is_click = self._press_position is not None and self._drag_position is None
        self._press_position = self._drag_position = None
        if (
            loaded_frame
            and is_click
            and self._frames.is_ready
            and event.button() == Qt.MouseButton.LeftButton
        ):
            point = self.get_view_transform(loaded_frame).inverted()[0].map(event.position())
            self.handle_click(point, self.find_label_id(event.position()), event)

    def leaveEvent(self, event: QEvent) -> None:
        self._selection.set_hovered_id(None)

    def _move_view(self, loaded_frame: LoadedFrame, delta: QPointF) -> None:
        max_offset = self.get_extent(loaded_frame).size() * (1 / self.min_zoom - 1 / self.zoom) / 2
        offset = self._pan_offset + delta
        max_x = max_offset.width()
        max_y = max_offset.height()
        self._pan_offset = QPointF(min(max(offset.x(), -max_x), max_x), min(max(offset.y(), -max_y), max_y))
        self.update()


class RadarCanvas(Canvas):
    """A canvas that also draws the radar point cloud, its proposals and the pinned object."""

    def __init__(
        self,
        session: Session,
        options: Options,
        selection: Selection,
        frames: Frames,
        proposals: ProposalController,
        pinned: PinnedObjectController,
    ) -> None:
        super().__init__(session, options, selection, frames)
        self.proposals = proposals
        self.pinned = pinned
        proposals.changed.connect(self.update)
        pinned.changed.connect(self.update)

    def get_cloud_points(self, cloud: ProjectedCloud) -> Floats:
        raise NotImplementedError

    def find_proposal(
        self, loaded_frame: LoadedFrame, associations: Associations, point: QPointF
    ) -> int | None:
        """Return the index of the confident proposal at plane `point`, if the view supports that."""
        return None

    def draw_sweep(
        self, painter: QPainter, screen_from_plane: QTransform, loaded_frame: LoadedFrame, area: QRectF
    ) -> None:
        """Draw the point cloud and its proposals within the screen rectangle `area`."""
        if cloud := self.proposals.cloud:
            styles = compute_point_styles(cloud.associations, self._frames.display)
            painter.save()
            painter.setClipRect(area)
            draw_cloud(painter, screen_from_plane, area, self.get_cloud_points(cloud), styles)
            self.draw_proposals(painter, screen_from_plane, loaded_frame)
            painter.restore()

    def draw_object_layer(
        self, painter: QPainter, screen_from_plane: QTransform, area: QRectF, *, is_on_image: bool
    ) -> None:
        layer = self._frames.object_layer if self._frames.display.objects else NO_OBJECTS
        draw_objects(painter, screen_from_plane, area, layer, self.pinned.shape, is_on_image=is_on_image)

    def draw_pinned_returns(
        self, painter: QPainter, screen_from_plane: QTransform, loaded_frame: LoadedFrame, markers: Markers
    ) -> None:
        """Draw the pinned object's trail, and circle the labels that support its velocity."""
        if not (tracks := self.pinned.label_tracks):
            return
        trail_points = self.project_to_plane(loaded_frame, self.pinned.get_trail_m())
        draw_history(painter, map_points(screen_from_plane, trail_points))
        indices = [index for index, row in enumerate(markers.rows) if row.label.track in tracks]
        points = map_points(screen_from_plane, self.get_marker_points(loaded_frame, markers)[indices])
        draw_markers(painter, points, [_RING_STYLE] * len(indices), self.marker_px * _RING_RADIUS_FACTOR)

    def pin_nearest_object(self, position: QPointF, label_id: str | None) -> None:
        """Pin the object of the clicked label, or else the one whose centre is nearest to `position`."""
        if not (loaded_frame := self._frames.current):
            return
        label = self._selection.selected.label if label_id and self._selection.selected else None
        if label and label.track:
            self._selection.pin_track(ANNOTATION_PREFIX * (label.source == "boxes") + label.track)
            return
        shapes = self._frames.object_layer.shapes
        centres = self.project_to_plane(
            loaded_frame, np.array([shape.world_m for shape in shapes]).reshape(-1, 3)
        )
        points = map_points(self.get_view_transform(loaded_frame), centres)
        index = find_nearest_point(position, points, _OBJECT_PICK_RADIUS_PX)
        self._selection.pin_track(None if index is None else shapes[index].track)

    def draw_proposals(
        self, painter: QPainter, screen_from_plane: QTransform, loaded_frame: LoadedFrame
    ) -> None:
        if history := self.proposals.history:
            points = map_points(screen_from_plane, self.project_to_plane(loaded_frame, history.world_m))
            draw_proposal_history(painter, points, history.age_fraction)
        if associations := self.proposals.associations:
            centres = map_points(screen_from_plane, self.project_to_plane(loaded_frame, associations.world_m))
            kinds = associations.classify_proposals(self._frames.display.target)
            draw_centres(painter, centres, kinds, self.proposals.selected_index)

    def handle_click(self, point: QPointF, label_id: str | None, event: QMouseEvent) -> None:
        super().handle_click(point, label_id, event)
        self.pin_nearest_object(event.position(), label_id)
        if (loaded_frame := self._frames.current) and (associations := self.proposals.associations):
            screen_from_plane = self.get_view_transform(loaded_frame)
            # The clustering baseline's centres are radar peaks, which have no spatial extent.
            index = (
                None
                if associations.source == CLUSTERING_BASELINE
                else self.find_proposal(loaded_frame, associations, point)
            )
            if index is None:
                index = find_nearest_point(
                    event.position(),
                    map_points(screen_from_plane, self.project_to_plane(loaded_frame, associations.world_m)),
                )
            if index is None and (cloud := self.proposals.cloud):
                rows = np.flatnonzero((associations.proposal_indices >= 0) & (associations.prominence > 0))
                row = find_nearest_point(
                    event.position(), map_points(screen_from_plane, self.get_cloud_points(cloud)[rows])
                )
                index = None if row is None else int(associations.proposal_indices[rows[row]])
            # A click on a label does not emit `picked`, so the Labels dock stays in front.
            (self.proposals.select_proposal if label_id else self.proposals.pick_proposal)(index)
