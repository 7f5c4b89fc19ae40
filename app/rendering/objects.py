"""Tracked objects on the image and in the BEV: their outlines, speeds and velocity vectors."""

from collections.abc import Sequence
from math import isfinite, isnan
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPen, QPolygonF, QTransform

from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.boxes import find_hidden_boxes
from dopplerlens.app.rendering.markers import create_small_font, draw_outlined_path
from dopplerlens.app.rendering.planes import (
    MAX_SCREEN_COORDINATE_PX,
    build_line_path,
    draw_lines,
    project_to_bev,
)
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.labels.frames import LabelledFrame, compute_box_radial_velocities
from dopplerlens.core.masks.instances import Instance
from dopplerlens.core.questions.radar_answers import compute_velocity_std_mps
from dopplerlens.core.utils.arrays import Floats, Ints

_VECTOR_DURATION_S = 1.0  # a velocity vector ends where its object will be after this time
_ARROW_HEAD_PX = 7
_CORNER_FRACTION = 0.25  # of each side of a bounding rectangle that is drawn at each of its corners
_TAG_BACKGROUND = QColor(14, 17, 22, 200)
_PINNED_FILL_ALPHA = 28
_HIDDEN_OPACITY = 0.35
_UNTRACKED_MASK_OPACITY = 0.4


class PlaneShape(NamedTuple):
    """An object on the image plane or the BEV plane."""

    outline: QPainterPath  # empty if the object is outside the image
    velocity: QLineF | None  # on the road, from the object's centre; None unless it moves
    is_closed: bool = True  # whether `outline` encloses an area


class ObjectShape(NamedTuple):
    """One object in one frame. Unknown numbers are NaN."""

    track: str
    category: str
    world_m: Floats  # (3,) centre
    range_m: float  # from the radar
    speed_mps: float  # over ground
    speed_std_mps: float
    heading_deg: float  # of the velocity, anticlockwise from the ego vehicle's
    radial_ground_mps: float
    radial_relative_mps: float
    is_hidden: bool  # behind another object
    pixel: tuple[float, float] | None  # a point on the object, or None if it is outside the image
    image: PlaneShape
    bev: PlaneShape

    @property
    def name(self) -> str:
        return format_object_name(self.category, self.track)


class ObjectLayer(NamedTuple):
    shapes: list[ObjectShape]  # of the moving objects, nearest first
    other_masks: QPainterPath  # the outlines of the image's other instances


NO_OBJECTS = ObjectLayer([], QPainterPath())


def format_object_name(category: str, track: str) -> str:
    """Return a name such as "Vehicle #12". An annotation's long id and category path are shortened."""
    return f"{category.rpartition('.')[2].replace('_', ' ').capitalize()} #{track[:6]}"


def build_object_layer(labelled: LabelledFrame) -> ObjectLayer:
    rows = np.flatnonzero(labelled.objects.is_listed) if labelled.objects else np.zeros(0, int)
    shapes = sorted(build_track_shapes(labelled, rows), key=lambda shape: shape.range_m)
    other_masks = QPainterPath()
    if segmentation := labelled.segmentation:
        listed_tracks = {shape.track for shape in shapes}
        for instance, track in zip(segmentation.instances, segmentation.track_ids, strict=True):
            if track not in listed_tracks:
                other_masks.addPath(_build_mask_path([instance]))
    return ObjectLayer(shapes, other_masks)


def build_track_shapes(labelled: LabelledFrame, rows: Ints) -> list[ObjectShape]:
    """Return the shapes of `rows` of `labelled.objects`."""
    if labelled.objects is None or not len(rows):
        return []
    std_mps = compute_velocity_std_mps(labelled.objects.states[rows])
    return build_box_shapes(labelled, labelled.objects.build_boxes(rows), np.arange(len(rows)), std_mps)


def build_box_shapes(
    labelled: LabelledFrame, boxes: Boxes, indices: Ints, std_mps: Floats
) -> list[ObjectShape]:
    """Return the shapes of `indices` of `boxes`, whose velocities have the deviations `std_mps`."""
    camera_record, radar_record = labelled.shot, labelled.radar_records[0]
    camera_from_world = invert_pose(camera_record.world_from_camera)
    centres_m = boxes.centres_m[indices]
    velocities_mps = boxes.velocity_mps[indices]
    relative_mps, ground_mps = compute_box_radial_velocities(radar_record, centres_m, boxes, indices)
    forward_mps, left_mps = (velocities_mps @ labelled.frame.world_from_ego[:3, :2]).T
    speeds_mps = np.hypot(forward_mps, left_mps)
    bottoms_m = centres_m - boxes.world_from_box[indices, :3, 2] * boxes.size_m[indices, 2:] / 2
    vectors_m = np.stack([bottoms_m, bottoms_m + np.nan_to_num(velocities_mps) * _VECTOR_DURATION_S], axis=1)
    edges_m = transform_points(camera_from_world, boxes.compute_edges_m().reshape(-1, 12, 2, 3)[indices])
    footprints_m = boxes.compute_edges_m(footprint=True).reshape(-1, 4, 2, 3)[indices]
    footprints = project_to_bev(labelled.frame, footprints_m)
    bev_vectors = project_to_bev(labelled.frame, vectors_m).reshape(-1, 4).tolist()
    camera_vectors_m = transform_points(camera_from_world, vectors_m)
    ranges_m = np.linalg.norm(centres_m - radar_record.world_from_radar[:3, 3], axis=1)
    is_hidden = find_hidden_boxes(boxes, camera_record.world_from_camera[:3, 3])[indices]
    shapes = []
    for offset, index in enumerate(indices.tolist()):
        is_moving = speeds_mps[offset] > MOVING_THRESHOLD_MPS
        instances = _list_instances(labelled, boxes.tracks[index])
        image_shape, pixel = _build_image_shape(
            labelled, edges_m[offset], camera_vectors_m[offset] if is_moving else None, instances
        )
        shapes.append(
            ObjectShape(
                boxes.tracks[index],
                instances[0].category if instances else boxes.categories[index],
                centres_m[offset],
                float(ranges_m[offset]),
                float(speeds_mps[offset]),
                float(std_mps[offset]),
                float(np.degrees(np.arctan2(left_mps[offset], forward_mps[offset]))) if is_moving else np.nan,
                float(ground_mps[offset]),
                float(relative_mps[offset]),
                bool(is_hidden[offset]) and not instances,
                pixel,
                image_shape,
                PlaneShape(
                    build_line_path(footprints[offset]),
                    QLineF(*bev_vectors[offset]) if is_moving else None,
                    is_closed=False,
                ),
            )
        )
    return shapes


def _list_instances(labelled: LabelledFrame, track: str) -> list[Instance]:
    if (segmentation := labelled.segmentation) is None:
        return []
    pairs = zip(segmentation.instances, segmentation.track_ids, strict=True)
    return [instance for instance, instance_track in pairs if instance_track == track]


def _build_mask_path(instances: Sequence[Instance]) -> QPainterPath:
    path = QPainterPath()
    for outline_px in (outline_px for instance in instances for outline_px in instance.outlines_px):
        path.addPolygon(QPolygonF([QPointF(u, v) for u, v in outline_px.tolist()]))
        path.closeSubpath()
    return path


def _find_central_pixel(instance: Instance) -> tuple[float, float]:
    """Return the (u, v) of the middle pixel of the mask's widest row."""
    row = int(instance.mask.sum(axis=1).argmax())
    columns = np.flatnonzero(instance.mask[row])
    left, top, _, _ = instance.bounds_px
    return left + int(columns[len(columns) // 2]) + 0.5, top + row + 0.5


def _build_image_shape(
    labelled: LabelledFrame, edges_m: Floats, vector_m: Floats | None, instances: Sequence[Instance]
) -> tuple[PlaneShape, tuple[float, float] | None]:
    """Return the mask's outline or else the corners around the box's edges, and a pixel on the object.

    `edges_m` (12, 2, 3) and `vector_m` (2, 3) are in the camera frame.
    """
    camera = labelled.shot.camera
    points_px = camera.project_segments(edges_m).reshape(-1, 2).clip(0, [camera.width, camera.height])
    if not (instances or (len(points_px) and (np.ptp(points_px, axis=0) > 1).all())):
        return PlaneShape(QPainterPath(), None), None
    segments_px = camera.project_segments(np.zeros((0, 2, 3)) if vector_m is None else vector_m[None])
    velocity = QLineF(*segments_px[0, 0], *segments_px[-1, 1]) if len(segments_px) else None
    if instances:
        return PlaneShape(_build_mask_path(instances), velocity), _find_central_pixel(instances[0])
    (left, top), (right, bottom) = points_px.min(axis=0).tolist(), points_px.max(axis=0).tolist()
    path = QPainterPath()
    for x, other_x in ((left, right), (right, left)):
        for y, other_y in ((top, bottom), (bottom, top)):
            path.moveTo(x + (other_x - x) * _CORNER_FRACTION, y)
            path.lineTo(x, y)
            path.lineTo(x, y + (other_y - y) * _CORNER_FRACTION)
    return PlaneShape(path, velocity, is_closed=False), ((left + right) / 2, (top + bottom) / 2)


def format_object_speed(shape: ObjectShape) -> str:
    """Return the speed over ground, or without ego poses the relative radial velocity."""
    if isnan(shape.speed_mps):
        return "" if isnan(shape.radial_relative_mps) else f"{shape.radial_relative_mps:+z.1f} m/s relative"
    return f"{shape.speed_mps:.1f} m/s"


def draw_objects(
    painter: QPainter,
    screen_from_plane: QTransform,
    area: QRectF,
    layer: ObjectLayer,
    pinned: ObjectShape | None = None,
    *,
    is_on_image: bool,
) -> None:
    """Draw the objects of `layer` and, emphasised, `pinned`. A speed that would cover another is omitted."""
    painter.save()
    painter.setClipRect(area)
    painter.setFont(create_small_font())
    if is_on_image and not layer.other_masks.isEmpty():
        draw_lines(painter, screen_from_plane, layer.other_masks, QColor("white"), _UNTRACKED_MASK_OPACITY)
    tags: list[tuple[QRectF, str, str]] = []  # the outline's screen bounds, the text and its colour
    paths = {False: QPainterPath(), True: QPainterPath()}  # by whether the object is dimmed
    for shape in layer.shapes:
        path, bounds = _build_screen_path(screen_from_plane, shape.image if is_on_image else shape.bev)
        if bounds.intersects(area) and not (pinned and shape.track == pinned.track):
            paths[is_dimmed := shape.is_hidden and is_on_image].addPath(path)
            if not (is_dimmed or shape.speed_mps <= MOVING_THRESHOLD_MPS):
                tags.append((bounds, format_object_speed(shape), colours.TEXT))
    # One-pixel lines are much faster than wide ones. The offset copy keeps them legible on snow.
    draw_lines(painter, QTransform(), paths[True], QColor("white"), _HIDDEN_OPACITY)
    draw_lines(painter, QTransform.fromTranslate(1, 1), paths[False], QColor("black"), 0.7)
    draw_lines(painter, QTransform(), paths[False], QColor("white"))
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    if pinned:
        plane_shape = pinned.image if is_on_image else pinned.bev
        path, bounds = _build_screen_path(screen_from_plane, plane_shape)
        if plane_shape.is_closed:
            fill_colour = QColor(colours.WARNING)
            fill_colour.setAlpha(_PINNED_FILL_ALPHA)
            painter.fillPath(screen_from_plane.map(plane_shape.outline), fill_colour)
        draw_outlined_path(painter, path, colours.WARNING, 1.8)
        if bounds.intersects(area):
            tags.insert(0, (bounds, f"{pinned.name}  {format_object_speed(pinned)}".strip(), colours.WARNING))
    _draw_tags(painter, area, tags, is_above=is_on_image)
    painter.restore()


def draw_history(painter: QPainter, points: Floats) -> None:
    """Draw the pinned object's earlier positions, which are (N, 2) screen `points`, as a dotted trail."""
    is_drawable = np.abs(points).sum(axis=1) < MAX_SCREEN_COORDINATE_PX  # false for NaN too
    segments = np.stack([points[:-1], points[1:]], axis=1)[is_drawable[:-1] & is_drawable[1:]]
    painter.save()
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    draw_lines(painter, QTransform(), build_line_path(segments), QColor(colours.WARNING), 0.7)
    painter.setPen(QPen(QColor(colours.WARNING), 3.5, c=Qt.PenCapStyle.RoundCap))
    painter.drawPointsNp(*np.ascontiguousarray(points[is_drawable].T, float))
    painter.restore()


def _build_screen_path(screen_from_plane: QTransform, shape: PlaneShape) -> tuple[QPainterPath, QRectF]:
    """Return the outline with the velocity arrow, and the bounds of the outline alone."""
    path = screen_from_plane.map(shape.outline)
    bounds = path.controlPointRect()
    arrow = screen_from_plane.map(shape.velocity or QLineF())
    if isfinite(length_px := arrow.length()) and 1 < length_px < MAX_SCREEN_COORDINATE_PX:
        path.moveTo(arrow.p1())
        path.lineTo(arrow.p2())
        for angle_deg in (150, -150):
            barb = QLineF.fromPolar(min(length_px / 2, _ARROW_HEAD_PX), arrow.angle() + angle_deg)
            path.moveTo(arrow.p2())
            path.lineTo(arrow.p2() + barb.p2())
    return path, bounds


def _draw_tags(
    painter: QPainter, area: QRectF, tags: Sequence[tuple[QRectF, str, str]], *, is_above: bool
) -> None:
    """Draw each text above or beside its bounds and within `area`, unless it would overlap an earlier one."""
    metrics = painter.fontMetrics()
    occupied_bounds: list[QRectF] = []
    for outline_bounds, text, colour in tags:
        width, height = metrics.horizontalAdvance(text) + 8, metrics.height() + 1
        left = outline_bounds.center().x() - width / 2 if is_above else outline_bounds.right() + 6
        top = outline_bounds.top() - height - 3 if is_above else outline_bounds.center().y() - height / 2
        left = max(min(left, area.right() - width), area.left())
        bounds = QRectF(round(left), round(max(top, area.top())), width, height)
        if text and not any(map(bounds.intersects, occupied_bounds)):
            occupied_bounds.append(bounds)
            painter.fillRect(bounds, _TAG_BACKGROUND)
            painter.setPen(QColor(colour))
            painter.drawText(bounds.topLeft() + QPointF(4, metrics.ascent() + 1), text)
