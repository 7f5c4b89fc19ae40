"""Renders the 3D view with vispy, into an image. Import and call it only on the view's render thread.

An OpenGL widget would make Qt composite the whole window with OpenGL, and would compile shaders on the GUI
thread. Both are slow without a GPU, as over a remote desktop.
"""

from typing import Any

import numpy as np
from PySide6.QtGui import QImage, QOffscreenSurface, QOpenGLContext
from vispy import gloo
from vispy.gloo.context import FakeCanvas, set_current_canvas
from vispy.util.transforms import perspective, rotate, scale, translate
from vispy.visuals import Visual
from vispy.visuals.transforms import MatrixTransform

from dopplerlens.app.gui.views.point_cloud_view import OrbitCamera, RenderedView, Vertices
from dopplerlens.app.rendering import colours
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import UserError

_FIELD_OF_VIEW_DEG = 45  # vertical
_NEAR_PLANE_M = 0.5
_FAR_PLANE_M = 2000
_VERTEX_SHADER = """
attribute vec3 a_position;
attribute vec4 a_colour;
uniform float u_size;
varying vec4 v_colour;
void main() {
    gl_Position = $transform(vec4(a_position, 1.0));
    gl_PointSize = u_size;
    v_colour = a_colour;
}
"""
_FRAGMENT_SHADER = """
varying vec4 v_colour;
void main() { gl_FragColor = v_colour; }
"""


class _VertexVisual(Visual):  # type: ignore[misc]
    """Points or line segments with premultiplied colours, drawn in order.

    vispy's `MarkersVisual` takes twice as long in software OpenGL.
    """

    def __init__(self) -> None:
        super().__init__(_VERTEX_SHADER, _FRAGMENT_SHADER)
        self._positions = self.shared_program["a_position"] = gloo.VertexBuffer(np.zeros((1, 3), np.float32))
        self._colours = self.shared_program["a_colour"] = gloo.VertexBuffer(np.zeros((1, 4), np.float32))
        self.set_gl_state(blend=True, blend_func=("one", "one_minus_src_alpha"), depth_test=False)

    def draw_vertices(self, vertices: Vertices, pixel_ratio: float) -> None:
        self._draw_mode = "points" if vertices.point_size_px else "lines"
        self._positions.set_data(np.ascontiguousarray(vertices.ego_xyz_m, np.float32))
        self._colours.set_data(np.ascontiguousarray(vertices.rgba, np.float32))
        self.shared_program["a_position"] = self._positions  # a binding keeps the length that it first had
        self.shared_program["a_colour"] = self._colours
        self.shared_program["u_size"] = float(vertices.point_size_px * pixel_ratio)
        self.draw()

    def _prepare_transforms(self, view: Any) -> None:
        view.view_program.vert["transform"] = view.get_transform()

    def _prepare_draw(self, view: Any) -> None:
        """Do nothing: `draw_vertices` has set the data."""


class PointCloudRenderer:
    def __init__(self, surface: QOffscreenSurface) -> None:
        """Create an OpenGL context on `surface`, or raise `UserError`."""
        self._surface = surface
        self._context = QOpenGLContext()
        if not (self._context.create() and self._context.makeCurrent(surface)):
            raise UserError(
                "The 3D view needs OpenGL, which this display lacks. Install a driver, such as Mesa "
                "(libgl1-mesa-dri), or use the BEV."
            )
        self._canvas = FakeCanvas()  # vispy's name for a canvas whose context belongs to the caller
        self._visual = _VertexVisual()
        self._visual.transform = MatrixTransform()
        self._frame_buffer = gloo.FrameBuffer(gloo.RenderBuffer((1, 1)))

    def render_view(
        self, layers: list[Vertices], camera: OrbitCamera, width: int, height: int, pixel_ratio: float
    ) -> RenderedView:
        """Render `layers` in order, for a widget of `width` by `height` logical pixels."""
        self._context.makeCurrent(self._surface)
        set_current_canvas(self._canvas)
        clip_from_ego = _build_clip_from_ego(camera, width / height)
        self._visual.transform.matrix = clip_from_ego.T
        width_px = round(width * pixel_ratio)
        height_px = round(height * pixel_ratio)
        self._frame_buffer.resize((height_px, width_px))
        with self._frame_buffer:
            gloo.set_viewport(0, 0, width_px, height_px)
            gloo.clear(colours.BACKDROP)
            for vertices in layers:
                if len(vertices.ego_xyz_m):
                    self._visual.draw_vertices(vertices, pixel_ratio)
            rgba = np.ascontiguousarray(self._frame_buffer.read())
        buffer_view = QImage(rgba.data, width_px, height_px, QImage.Format.Format_RGBX8888)
        image = buffer_view.convertToFormat(QImage.Format.Format_RGB32)
        image.setDevicePixelRatio(pixel_ratio)
        screen_from_clip = scale((width / 2, -height / 2, 1)) @ translate((width / 2, height / 2, 0))
        return RenderedView(image, screen_from_clip.T @ clip_from_ego)


def _build_clip_from_ego(camera: OrbitCamera, aspect: float) -> Floats:
    """Return the (4, 4) view and projection of `camera`. OpenGL's camera looks along −z, with y up."""
    row_vector_matrix: Floats = (  # vispy multiplies row vectors, so the first step is on the left
        translate(np.negative(camera.centre_m), float)
        @ rotate(90 - camera.heading_deg, (0, 0, 1))
        @ rotate(camera.pitch_deg - 90, (1, 0, 0))
        @ translate((0, 0, -camera.distance_m))
        @ perspective(_FIELD_OF_VIEW_DEG, aspect, _NEAR_PLANE_M, _FAR_PLANE_M)
    )
    return row_vector_matrix.T
