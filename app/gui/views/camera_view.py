"""Views of the camera image: the full frame with its overlay, and a crop around the selected label."""

import numpy as np
from PySide6.QtCore import QEvent, QPointF, QRectF, Qt
from PySide6.QtGui import QMouseEvent, QPainter, QTransform

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.inference import InferenceController
from dopplerlens.app.gui.state.loader import LoadedFrame
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.pinned_object import PinnedObjectController
from dopplerlens.app.gui.state.proposals import ProposalController
from dopplerlens.app.gui.state.review_queue import ReviewQueueController
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.views.canvas import Canvas, RadarCanvas
from dopplerlens.app.label_text import (
    format_answer_summary,
    format_dense_prediction,
    format_depth,
    format_filter_result,
    format_label_name,
    format_label_values,
    format_status,
)
from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.markers import draw_callout, draw_caption, draw_crosshair
from dopplerlens.app.rendering.overlay import (
    LoadedImage,
    Markers,
    draw_background,
    draw_heatmap,
    draw_legend,
    draw_markers,
)
from dopplerlens.app.rendering.planes import map_points
from dopplerlens.app.rendering.point_cloud import ProjectedCloud, draw_cloud_legend
from dopplerlens.core.geometry.camera import NEAR_PLANE_M
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.questions.records import Question
from dopplerlens.core.radar.associations import Associations, find_proposal_at_pixel
from dopplerlens.core.utils.arrays import Floats

_CROP_HALF_HEIGHT_M = 2.2
_CROP_HALF_HEIGHT_LIMITS = (0.06, 0.25)  # fractions of the image height
_Align = Qt.AlignmentFlag


class CameraView(RadarCanvas):
    marker_scale = 1.0

    def __init__(
        self,
        session: Session,
        options: Options,
        selection: Selection,
        frames: Frames,
        proposals: ProposalController,
        pinned: PinnedObjectController,
        inference: InferenceController,
    ) -> None:
        super().__init__(session, options, selection, frames, proposals, pinned)
        self._inference = inference
        self.setCursor(Qt.CursorShape.CrossCursor)
        self.setMinimumSize(320, 180)
        self._cursor_position: QPointF | None = None  # in widget coordinates
        inference.answers_changed.connect(self.update)
        inference.motion_maps.changed.connect(self.update)

    def get_extent(self, loaded_frame: LoadedFrame) -> QRectF:
        camera = loaded_frame.labelled.shot.camera
        return QRectF(0, 0, camera.width, camera.height)

    def project_to_plane(self, loaded_frame: LoadedFrame, world_m: Floats) -> Floats:
        camera_record = loaded_frame.labelled.shot
        return camera_record.camera.project_points(
            transform_points(invert_pose(camera_record.world_from_camera), world_m)
        )

    def get_marker_points(self, loaded_frame: LoadedFrame, markers: Markers) -> Floats:
        return markers.uv

    def get_cloud_points(self, cloud: ProjectedCloud) -> Floats:
        return cloud.uv

    def find_proposal(
        self, loaded_frame: LoadedFrame, associations: Associations, point: QPointF
    ) -> int | None:
        return find_proposal_at_pixel(
            associations, loaded_frame.labelled.shot, int(point.x()), int(point.y())
        )

    def draw_frame(
        self, painter: QPainter, screen_from_plane: QTransform, loaded_frame: LoadedFrame, markers: Markers
    ) -> None:
        assert self._session.project
        display = self._frames.display
        area = QRectF(self.rect())
        self._frames.set_image_width(
            round(
                screen_from_plane.m11() * loaded_frame.labelled.shot.camera.width * self.devicePixelRatioF()
            )
        )
        draw_background(
            painter, screen_from_plane, loaded_frame.labelled.shot, loaded_frame.background, display.boxes
        )
        if (
            display.heatmap
            and (motion_map := self._inference.motion_maps.current_map)
            and motion_map.target == display.colour
        ):  # the map must use the legend's colour scale
            draw_heatmap(painter, screen_from_plane, motion_map, display.scale)
        image_area = screen_from_plane.mapRect(self.get_extent(loaded_frame)) & area
        self.draw_sweep(painter, screen_from_plane, loaded_frame, image_area)
        self.draw_object_layer(painter, screen_from_plane, image_area, is_on_image=True)
        draw_markers(painter, map_points(screen_from_plane, markers.uv), markers.styles, self.marker_px)
        self.draw_pinned_returns(painter, screen_from_plane, loaded_frame, markers)
        self.draw_selection(painter, screen_from_plane, loaded_frame, markers)
        draw_legend(painter, area, loaded_frame.labelled, display, self._session.project.dataset.simulated)
        if cloud := self.proposals.cloud:
            draw_cloud_legend(painter, area, cloud.associations, display)
        if loaded_frame.is_provisional:
            alignment = _Align.AlignBottom | _Align.AlignRight
            draw_caption(
                painter, area, alignment, "Tracking objects; the labels are provisional…", colours.WARNING
            )
        if question := self._inference.question:
            query_point = screen_from_plane.map(QPointF(question.u, question.v))
            draw_crosshair(painter, query_point)
            if rows := self.list_answer_rows():
                draw_callout(painter, area, query_point, rows)
        if text := "\n".join(filter(None, [self.format_cursor_prediction(), self.format_hovered_label()])):
            draw_caption(painter, area, Qt.AlignmentFlag.AlignBottom | Qt.AlignmentFlag.AlignLeft, text)

    def list_answer_rows(self) -> list[tuple[str, str, str]]:
        """Return the source, its colour and its answer, for each source that answers the current query."""
        inference = self._inference
        target = inference.answer_target
        texts = {"model": "running…"} if inference.is_pending else {}
        for source, answer in inference.answers_by_source.items():
            if text := format_answer_summary(answer, target):
                texts[source] = text
        return [
            (source, colours.SOURCE_COLOURS[source], text)
            for source, text in (texts or {"radar": "no evidence at this pixel"}).items()
        ]

    def format_cursor_prediction(self) -> str:
        """Return a dense model's answer for the pixel under the cursor."""
        loaded_frame = self._frames.current
        motion_map = self._inference.motion_maps.current_map
        if loaded_frame is None or motion_map is None or self._cursor_position is None:
            return ""
        point = self.get_view_transform(loaded_frame).inverted()[0].map(self._cursor_position)
        if not self.get_extent(loaded_frame).contains(point):
            return ""
        (answer,) = motion_map.answer(
            [Question(loaded_frame.labelled.frame.id, int(point.x()), int(point.y()), (), motion_map.target)]
        )
        return f"{format_dense_prediction(answer, motion_map.target)}\n{motion_map.note}".strip()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        super().mouseMoveEvent(event)
        self._cursor_position = event.position()
        if self._inference.motion_maps.current_map:
            self.update()

    def leaveEvent(self, event: QEvent) -> None:
        super().leaveEvent(event)
        self._cursor_position = None
        self.update()

    def pin_nearest_object(self, position: QPointF, label_id: str | None) -> None:
        """Do nothing: the answer to the click's query names the object."""

    def format_hovered_label(self) -> str:
        loaded_frame = self._frames.current
        markers = self._frames.markers
        index = markers.find_index(self._selection.hovered_id) if markers else None
        if loaded_frame is None or markers is None or index is None or self._options.is_blind:
            return ""
        row = markers.rows[index]
        occluder_xyz_m = markers.occluder_xyz_m[index]
        lines = [
            f"{format_label_name(row.label)} at {format_depth(row.label)} m: {format_label_values(row.label)}"
        ]
        lines.append(format_filter_result(row.automatic))
        if np.isfinite(occluder_xyz_m).all():
            depth_m = transform_points(
                invert_pose(loaded_frame.labelled.shot.world_from_camera), occluder_xyz_m
            )[2]
            lines[-1] += f" The square marks the occluder, at {depth_m:.1f} m."
        return "\n".join(filter(None, [*lines, format_status(row) if row.active_verdicts else ""]))

    def handle_click(self, point: QPointF, label_id: str | None, event: QMouseEvent) -> None:
        assert self._frames.current
        camera = self._frames.current.labelled.shot.camera
        super().handle_click(point, label_id, event)
        selected = self._selection.selected
        if selected and event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self._inference.query_pixel(selected.label.u or 0, selected.label.v or 0)
        elif 0 <= point.x() < camera.width and 0 <= point.y() < camera.height:
            self._inference.query_pixel(int(point.x()), int(point.y()))


class CropView(Canvas):
    def __init__(
        self,
        session: Session,
        options: Options,
        selection: Selection,
        frames: Frames,
        review_queue: ReviewQueueController,
    ) -> None:
        super().__init__(session, options, selection, frames)
        self._review_queue = review_queue
        self.setMinimumSize(200, 130)
        self.setToolTip(
            "Click to toggle the previous frame, in which a stationary point stays under the crosshair."
        )
        review_queue.current_changed.connect(self.update)
        selection.label_changed.connect(self.fit_view)

    def get_extent(self, loaded_frame: LoadedFrame) -> QRectF:
        camera = loaded_frame.labelled.shot.camera
        label = self._selection.selected.label if self._selection.selected else None
        if label is None or label.u is None or label.v is None:
            return QRectF(0, 0, camera.width, camera.height)
        projected_px = _CROP_HALF_HEIGHT_M * camera.intrinsics[0, 0] / (label.depth_m or 20)
        half_height_px = float(np.clip(projected_px, *np.multiply(_CROP_HALF_HEIGHT_LIMITS, camera.height)))
        return QRectF(
            label.u - half_height_px, label.v - 1.3 * half_height_px, 2 * half_height_px, 2 * half_height_px
        )

    def get_marker_points(self, loaded_frame: LoadedFrame, markers: Markers) -> Floats:
        return np.full_like(markers.uv, np.nan)  # markers would cover the pixels under review

    def handle_click(self, point: QPointF, label_id: str | None, event: QMouseEvent) -> None:
        self._review_queue.toggle_previous_frame()

    def draw_frame(
        self, painter: QPainter, screen_from_plane: QTransform, loaded_frame: LoadedFrame, markers: Markers
    ) -> None:
        selected = self._selection.selected
        area = QRectF(self.rect())
        if selected is None:
            draw_caption(
                painter, area, _Align.AlignCenter, "Select a label to see its image crop.", colours.MUTED
            )
            return
        caption = "current frame"
        if self._review_queue.shows_previous_frame and loaded_frame.previous_image is not None:
            background = loaded_frame.background._replace(
                loaded_image=LoadedImage(loaded_frame.previous_image, "")
            )
            draw_background(
                painter,
                self._compute_alignment(loaded_frame, markers) * screen_from_plane,
                loaded_frame.clip[-2],
                background,
                show_boxes=False,
            )
            gap_us = loaded_frame.clip[-1].timestamp_us - loaded_frame.clip[-2].timestamp_us
            caption = f"{gap_us * 1e-6:.2f} s earlier"
        else:
            draw_background(
                painter,
                screen_from_plane,
                loaded_frame.labelled.shot,
                loaded_frame.background,
                show_boxes=False,
            )
            caption += "; there is no previous frame" * self._review_queue.shows_previous_frame
        if selected.label.u is not None and selected.label.v is not None:
            draw_crosshair(painter, screen_from_plane.map(QPointF(selected.label.u, selected.label.v)))
        draw_caption(painter, area, _Align.AlignTop | _Align.AlignLeft, caption)

    def _compute_alignment(self, loaded_frame: LoadedFrame, markers: Markers) -> QTransform:
        """Return the transform from the previous image to the current one.

        It compensates for ego motion at the selected label's depth.
        """
        index = markers.find_index(self._selection.selected_id)
        if index is None:
            return QTransform()
        previous_record = loaded_frame.clip[-2]
        label = markers.rows[index].label
        previous_xyz_m = transform_points(
            invert_pose(previous_record.world_from_camera), markers.world_m[[index]]
        )
        if label.depth_m is None or not previous_xyz_m[0, 2] > NEAR_PLANE_M:
            return QTransform()
        scale = previous_xyz_m[0, 2] / label.depth_m
        x, y = markers.uv[index] - previous_record.camera.project_points(previous_xyz_m)[0] * scale
        return QTransform(scale, 0, 0, scale, x, y)
