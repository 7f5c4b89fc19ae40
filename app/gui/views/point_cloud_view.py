"""The 3D view of the radar returns and boxes, with an orbit camera. vispy renders it on a thread."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QImage, QMouseEvent, QOffscreenSurface, QPainter, QTransform, QWheelEvent

from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.loader import LoadedFrame
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.pinned_object import PinnedObjectController
from dopplerlens.app.gui.state.proposals import ProposalController
from dopplerlens.app.gui.state.selection import Selection
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import describe_error
from dopplerlens.app.gui.views.canvas import RadarCanvas
from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.markers import create_small_font, draw_caption
from dopplerlens.app.rendering.overlay import DisplayOptions, Markers, draw_markers
from dopplerlens.app.rendering.point_cloud import ProjectedCloud, compute_point_styles
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.radar.associations import Associations
from dopplerlens.core.utils.arrays import Floats

if TYPE_CHECKING:
    from dopplerlens.app.gui.views.point_cloud_renderer import PointCloudRenderer

_GRID_DISTANCES_M = range(0, 101, 20)
_GRID_SEGMENTS_M = np.array(
    [[[offset_m, -40, 0], [offset_m, 40, 0]] for offset_m in _GRID_DISTANCES_M]
    + [[[0, offset_m, 0], [100, offset_m, 0]] for offset_m in range(-40, 41, 20)],
    float,
)
_LABELLED_DISTANCES_M = (20, 40, 60)
_EGO_OUTLINE_M = np.array([[-0.8, -0.9, 0], [2.5, -0.9, 0], [3.5, 0, 0], [2.5, 0.9, 0], [-0.8, 0.9, 0]])
_EGO_SEGMENTS_M = np.stack([_EGO_OUTLINE_M, np.roll(_EGO_OUTLINE_M, 1, axis=0)], axis=1)
_ORBIT_DEG_PER_PX = 0.4
_DISTANCE_LIMITS_M = (3, 400)
_SPARSE_POINT_SIZE_PX = 4
_RENDER_EXECUTOR = ThreadPoolExecutor(1, "3D")  # shared by all windows, since vispy has global state


class OrbitCamera(NamedTuple):
    centre_m: tuple[float, ...] = (24.0, 0.0, 0.0)  # the point that it looks at, in the ego frame
    distance_m: float = 66.0
    heading_deg: float = 0.0  # anticlockwise from the ego vehicle's
    pitch_deg: float = 35.0  # below the horizon


class Vertices(NamedTuple):
    """Points, or line segments between consecutive pairs if `point_size_px` is 0."""

    ego_xyz_m: Floats  # (N, 3)
    rgba: Floats  # (N, 4) from 0 to 1, premultiplied
    point_size_px: float = 0


class RenderedView(NamedTuple):
    image: QImage
    screen_from_ego: Floats  # (4, 4) perspective projection to widget coordinates and depth


class _RenderRequest(NamedTuple):
    loaded_frame_id: int  # the identity of the `LoadedFrame`, whose arrays cannot be compared
    associations: Associations | None
    display: DisplayOptions
    objects: tuple[str, ...]  # the ids of the tracks to draw
    pinned_track: str | None
    camera: OrbitCamera
    size: tuple[int, int, float]  # width, height and device pixel ratio


class PointCloudView(RadarCanvas):
    """A perspective view whose plane coordinates are widget coordinates."""

    def __init__(
        self,
        session: Session,
        options: Options,
        selection: Selection,
        frames: Frames,
        proposals: ProposalController,
        pinned: PinnedObjectController,
    ) -> None:
        super().__init__(session, options, selection, frames, proposals, pinned)
        self.setMinimumSize(160, 160)
        self.setToolTip("Drag to orbit, Shift-drag to pan, scroll to zoom.")
        self.rendered_view: RenderedView | None = None
        self.error_message = ""  # why there is no `rendered_view`
        self.is_rendering = False
        self._camera = OrbitCamera()
        self._request: _RenderRequest | None = None
        self._requested_frame: LoadedFrame | None = None  # keeps the identity in `_request` valid
        self._surface: QOffscreenSurface | None = None
        self._renderer: PointCloudRenderer | None = None  # only the render thread uses it

    def stop_rendering(self) -> None:
        """Destroy the OpenGL context on its own thread, and wait for that."""
        if self._surface:
            self.error_message = "The window is closing."
            _RENDER_EXECUTOR.submit(setattr, self, "_renderer", None).result()

    def fit_view(self) -> None:
        self._camera = OrbitCamera()
        self.update()

    def get_extent(self, loaded_frame: LoadedFrame) -> QRectF:
        return QRectF(self.rect())

    def project_to_plane(self, loaded_frame: LoadedFrame, world_m: Floats) -> Floats:
        ego_from_world = invert_pose(loaded_frame.labelled.frame.world_from_ego)
        return self._project_ego_points(transform_points(ego_from_world, world_m))

    def get_cloud_points(self, cloud: ProjectedCloud) -> Floats:
        assert self._frames.current
        return self._project_ego_points(_get_ego_xyz_m(self._frames.current, cloud.associations))

    def draw_frame(
        self, painter: QPainter, screen_from_plane: QTransform, loaded_frame: LoadedFrame, markers: Markers
    ) -> None:
        self._request_render(loaded_frame)
        if self.rendered_view is None or self.error_message:
            text = self.error_message or "Loading the 3D view…"
            draw_caption(painter, QRectF(self.rect()), Qt.AlignmentFlag.AlignCenter, text, colours.MUTED)
            return
        painter.drawImage(0, 0, self.rendered_view.image)
        painter.setFont(create_small_font())
        painter.setPen(QColor(colours.MUTED))
        tick_points = self._project_ego_points(np.outer(_LABELLED_DISTANCES_M, [1.0, 0, 0]))
        for distance_m, (x, y) in zip(_LABELLED_DISTANCES_M, tick_points.tolist(), strict=True):
            if self.rect().toRectF().contains(x, y) and np.isfinite(x):
                painter.drawText(QPointF(x + 3, y - 3), f"{distance_m} m")
        self.draw_proposals(painter, screen_from_plane, loaded_frame)
        points = self.get_marker_points(loaded_frame, markers)
        draw_markers(painter, points, markers.styles, self.marker_px)
        self.draw_pinned_returns(painter, screen_from_plane, loaded_frame, markers)
        self.draw_selection(painter, screen_from_plane, loaded_frame, markers)

    def handle_drag(self, loaded_frame: LoadedFrame, delta_px: QPointF, event: QMouseEvent) -> None:
        camera = self._camera
        if not event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self._camera = camera._replace(
                heading_deg=camera.heading_deg - delta_px.x() * _ORBIT_DEG_PER_PX,
                pitch_deg=min(max(camera.pitch_deg + delta_px.y() * _ORBIT_DEG_PER_PX, -90), 90),
            )
        elif self.rendered_view:  # move the centre against the drag, at its own depth
            projected = self.rendered_view.screen_from_ego @ [*camera.centre_m, 1]
            projected[:2] -= projected[3] * np.array([delta_px.x(), delta_px.y()])
            centre = np.linalg.solve(self.rendered_view.screen_from_ego, projected)
            self._camera = camera._replace(centre_m=tuple(centre[:3] / centre[3]))
        self.update()

    def wheelEvent(self, event: QWheelEvent) -> None:
        distance_m = self._camera.distance_m / 1.25 ** (event.angleDelta().y() / 120)
        self._camera = self._camera._replace(distance_m=float(np.clip(distance_m, *_DISTANCE_LIMITS_M)))
        self.update()

    def _project_ego_points(self, xyz_m: Floats) -> Floats:
        """Project (..., 3) points as in the displayed image. They are NaN behind the camera."""
        if self.rendered_view is None:
            return np.full((*xyz_m.shape[:-1], 2), np.nan)
        matrix = self.rendered_view.screen_from_ego
        projected = xyz_m @ matrix[:, :3].T + matrix[:, 3]
        points: Floats = projected[..., :2] / np.where(projected[..., 3:] > 0, projected[..., 3:], np.nan)
        return points

    def _request_render(self, loaded_frame: LoadedFrame) -> None:
        """Start a render if the displayed one is outdated. Only one runs at a time, so none queue up."""
        cloud = self.proposals.cloud
        request = _RenderRequest(
            id(loaded_frame),
            cloud.associations if cloud else None,
            self._frames.display,
            tuple(shape.track for shape in self._frames.object_layer.shapes if self._frames.display.objects),
            self._selection.pinned_track,
            self._camera,
            (self.width(), self.height(), self.devicePixelRatioF()),
        )
        if self.is_rendering or self.error_message or request == self._request:
            return
        if self._surface is None:  # Qt creates a surface only on the GUI thread
            self._surface = QOffscreenSurface(parent=self)
            self._surface.create()
        self._request = request
        self._requested_frame = loaded_frame
        self.is_rendering = True
        future = _RENDER_EXECUTOR.submit(self._render_view, self._surface, loaded_frame, request)
        future.add_done_callback(
            lambda _: self._session.tasks.enqueue_call(partial(self._on_rendered, future))
        )

    def _render_view(
        self, surface: QOffscreenSurface, loaded_frame: LoadedFrame, request: _RenderRequest
    ) -> RenderedView:
        from dopplerlens.app.gui.views.point_cloud_renderer import PointCloudRenderer

        self._renderer = self._renderer or PointCloudRenderer(surface)
        return self._renderer.render_view(_build_layers(loaded_frame, request), request.camera, *request.size)

    def _on_rendered(self, future: Future[RenderedView]) -> None:
        self.is_rendering = False
        if error := future.exception():
            self.error_message = describe_error(error)
        else:
            self.rendered_view = future.result()
        self.update()


def _get_ego_xyz_m(loaded_frame: LoadedFrame, associations: Associations) -> Floats:
    # Compose the poses first: float32 is faster, but too imprecise for world coordinates.
    ego_from_world = invert_pose(loaded_frame.labelled.frame.world_from_ego)
    ego_from_radar = ego_from_world @ associations.radar_record.world_from_radar
    return transform_points(ego_from_radar.astype(associations.sweep.xyz_m.dtype), associations.sweep.xyz_m)


def _build_vertices(ego_xyz_m: Floats, colour: str, opacity: float = 1, point_size_px: float = 0) -> Vertices:
    points_m = ego_xyz_m.reshape(-1, 3)
    rgba = np.append(colours.parse_rgb([colour])[0] / 255, 1) * opacity
    return Vertices(points_m, np.tile(rgba, (len(points_m), 1)), point_size_px)


def _build_layers(loaded_frame: LoadedFrame, request: _RenderRequest) -> list[Vertices]:
    """Return the grid, the returns, the boxes, the objects and the ego vehicle, in drawing order."""
    labelled = loaded_frame.labelled
    ego_from_world = invert_pose(labelled.frame.world_from_ego)
    layers = [
        _build_vertices(_GRID_SEGMENTS_M, colours.LINE),
        _build_vertices(transform_points(ego_from_world, labelled.out_of_image_xyz_m), colours.UNKNOWN, 1, 2),
    ]
    if request.associations:
        styles = compute_point_styles(request.associations, request.display)
        xyz_m = _get_ego_xyz_m(loaded_frame, request.associations)[styles.rows]
        rgba = styles.rgba
        split_index = styles.first_bold_index
        size_px = _SPARSE_POINT_SIZE_PX if styles.is_sparse else 1
        layers.append(Vertices(xyz_m[:split_index], rgba[:split_index], size_px))
        layers.append(Vertices(xyz_m[split_index:], rgba[split_index:], size_px + 1))
    layers += [
        _build_vertices(
            transform_points(ego_from_world, group.edges_m),
            colours.CLASS_COLOURS[group.class_name],
            group.get_opacity(is_on_image=False),
        )
        for group in loaded_frame.background.box_groups
        if request.display.boxes
    ]
    if objects := labelled.objects:
        for tracks, colour in (
            (request.objects, colours.TEXT),
            ([request.pinned_track or ""], colours.WARNING),
        ):
            rows = objects.find_rows(np.array([int(track) for track in tracks if track.isdecimal()], int))
            edges_m = objects.build_boxes(rows[rows >= 0]).compute_edges_m()
            layers.append(_build_vertices(transform_points(ego_from_world, edges_m), colour))
    return [*layers, _build_vertices(_EGO_SEGMENTS_M, colours.ACCENT)]
