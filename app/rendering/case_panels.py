"""A failure case's BEV panels, as in Radar4D-VLM's Figure 2: raw returns, associations and ground truth."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPen, QPolygonF, QTransform

from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.case_geometry import CaseGeometry, RadarLayer
from dopplerlens.app.rendering.markers import (
    MarkerStyle,
    create_small_font,
    draw_caption,
    draw_colour_bar,
    draw_marker,
)
from dopplerlens.app.rendering.planes import EGO_OUTLINE, build_line_path, map_points, project_to_bev
from dopplerlens.app.rendering.point_cloud import PointStyles, draw_centres, draw_cloud
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.questions.records import TARGET_TEXTS, format_speed
from dopplerlens.core.radar.associations import ASSOCIATION_RADIUS_M, RETURN_KIND_NAMES, ReturnKind
from dopplerlens.core.utils.arrays import Floats

_SCALE_BAR_LENGTHS_M = (1, 2, 5, 10, 20, 50, 100)
_MAX_PX_PER_M = 12
_AREA_PER_TAG_PX = 8000  # limits the number of speed tags in a panel
_TAG_BACKGROUND = QColor(14, 17, 22, 190)

_LINE_HEIGHT_PX = 18
_GAP_PX = 6
_LEGEND_ENTRIES = {
    **{
        RETURN_KIND_NAMES[kind]: MarkerStyle("stationary", colours.KIND_COLOURS[kind])
        for kind in (
            ReturnKind.APPROACHING,
            ReturnKind.RECEDING,
            ReturnKind.NEAR_STATIC,
            ReturnKind.UNRESOLVED,
            ReturnKind.UNASSIGNED,
        )
    },
    "centre": MarkerStyle("cross", colours.TEXT),
    "this case": MarkerStyle("stationary", colours.WARNING, filled=False),
    "low score": MarkerStyle("dash", colours.KIND_COLOURS[ReturnKind.UNASSIGNED]),
}
# These are shown only where a proposal is of that kind.
_OPTIONAL_LEGEND_ENTRIES = {
    RETURN_KIND_NAMES[ReturnKind.UNRESOLVED]: ReturnKind.UNRESOLVED,
    "low score": ReturnKind.UNASSIGNED,
}
_LEFT, _RIGHT = (
    alignment | Qt.AlignmentFlag.AlignVCenter
    for alignment in (Qt.AlignmentFlag.AlignLeft, Qt.AlignmentFlag.AlignRight)
)


def draw_returns(painter: QPainter, area: QRectF, geometry: CaseGeometry) -> None:
    """Draw the raw returns without annotations, for a thumbnail."""
    with _draw_panel(
        painter, area, geometry, "" if geometry.radar_layer else "No returns."
    ) as screen_from_plane:
        if radar_layer := geometry.radar_layer:
            _draw_points(painter, screen_from_plane, area, radar_layer, radar_layer.doppler_styles)


def draw_raw_returns(painter: QPainter, area: QRectF, geometry: CaseGeometry) -> None:
    with _draw_panel(painter, area, geometry, geometry.error_message) as screen_from_plane:
        if radar_layer := geometry.radar_layer:
            _draw_points(painter, screen_from_plane, area, radar_layer, radar_layer.doppler_styles)
        _draw_scale_bar(painter, screen_from_plane, area)
        _annotate_ego_vehicle(painter, screen_from_plane, area, geometry)


def draw_associations(painter: QPainter, area: QRectF, geometry: CaseGeometry) -> None:
    with _draw_panel(
        painter, area, geometry, "" if geometry.radar_layer else "No returns, so no associations."
    ) as screen_from_plane:
        if radar_layer := geometry.radar_layer:
            _draw_points(painter, screen_from_plane, area, radar_layer, radar_layer.association_styles)
            draw_centres(
                painter,
                map_points(screen_from_plane, radar_layer.centres),
                radar_layer.kinds,
                radar_layer.proposal_index,
                int(np.clip(screen_from_plane.m11(), 3, 6)),
            )
            if geometry.focus is not None:
                text = (
                    "no proposal"
                    if radar_layer.proposal_index is None
                    else _format_radial_speed(radar_layer.radial_mps[radar_layer.proposal_index])
                )
                _draw_focus_tag(painter, screen_from_plane, area, geometry.focus, text)


def draw_ground_truth(painter: QPainter, area: QRectF, geometry: CaseGeometry) -> None:
    context = geometry.context
    with _draw_panel(
        painter, area, geometry, "This frame has no tracks." * (context.frame.boxes is None)
    ) as screen_from_plane:
        if radar_layer := geometry.radar_layer:
            painter.setOpacity(0.25)
            _draw_points(painter, screen_from_plane, area, radar_layer, radar_layer.doppler_styles)
            painter.setOpacity(1)
        occupied_bounds = []
        mover_tags = _draw_boxes(painter, screen_from_plane, area, geometry)
        if geometry.focus is not None:
            occupied_bounds += [
                _draw_focus_tag(
                    painter, screen_from_plane, area, geometry.focus, _format_ground_truth(geometry)
                ),
                _get_focus_bounds(screen_from_plane, geometry.focus),
            ]
        for point, radial_mps, colour in mover_tags[: round(area.width() * area.height() / _AREA_PER_TAG_PX)]:
            if not any(
                map(
                    _compute_tag_bounds(painter, area, point, _format_radial_speed(radial_mps)).intersects,
                    occupied_bounds,
                )
            ):
                occupied_bounds.append(
                    _draw_tag(painter, area, point, _format_radial_speed(radial_mps), colour)
                )


def _draw_boxes(
    painter: QPainter, screen_from_plane: QTransform, area: QRectF, geometry: CaseGeometry
) -> list[tuple[QPointF, float, str]]:
    """Draw the boxes, and return the tag anchor, radial speed and colour of each moving one in view.

    The result omits the case's box, and is sorted by decreasing absolute speed.
    """
    context = geometry.context
    radar_point = QPointF(*map_points(screen_from_plane, geometry.radar_position))
    mover_tags = []
    edges = map_points(
        screen_from_plane, project_to_bev(context.frame, context.boxes.compute_edges_m(footprint=True))
    ).reshape(-1, 4, 2, 2)
    for index, (box_edges, radial_mps) in enumerate(zip(edges, context.radial_mps.tolist(), strict=True)):
        centre = QPointF(*box_edges.mean(axis=(0, 1)))
        is_moving = abs(radial_mps) >= MOVING_THRESHOLD_MPS
        static_kind = ReturnKind.UNASSIGNED if np.isnan(radial_mps) else ReturnKind.NEAR_STATIC
        colour = colours.KIND_COLOURS[
            (ReturnKind.APPROACHING if radial_mps < 0 else ReturnKind.RECEDING) if is_moving else static_kind
        ]
        painter.strokePath(
            build_line_path(box_edges), QPen(QColor(colour), 2 if index == context.box_index else 1)
        )
        if is_moving and area.contains(centre):
            arrow = QLineF(centre, radar_point)
            arrow.setLength(
                -np.sign(radial_mps) * np.clip(screen_from_plane.m11() * (1.5 + abs(radial_mps) / 4), 7, 45)
            )
            _draw_arrow(painter, arrow, colour)
            mover_tags += [(QPointF(float(box_edges[..., 0].max()) + 3, centre.y()), radial_mps, colour)] * (
                index != context.box_index
            )
    return sorted(mover_tags, key=lambda mover_tag: -abs(mover_tag[1]))


def _format_ground_truth(geometry: CaseGeometry) -> str:
    box_text = (
        None
        if geometry.context.box_index is None
        else _format_radial_speed(geometry.context.radial_mps[geometry.context.box_index])
    )
    if geometry.label_mps is None or box_text == _format_radial_speed(geometry.label_mps):
        return box_text or ""
    return f"label {_format_radial_speed(geometry.label_mps)}" + (f"\nbox {box_text}" if box_text else "")


@contextmanager
def _draw_panel(
    painter: QPainter, area: QRectF, geometry: CaseGeometry, message: str
) -> Iterator[QTransform]:
    """Draw a panel's background, yield its BEV-to-screen transform, then draw its foreground."""
    px_per_m = min(
        area.width() / geometry.extent.width(), area.height() / geometry.extent.height(), _MAX_PX_PER_M
    )
    offset = area.center() - geometry.extent.center() * px_per_m
    screen_from_plane = QTransform(px_per_m, 0, 0, px_per_m, offset.x(), offset.y())
    painter.save()
    painter.setClipRect(area, Qt.ClipOperation.IntersectClip)
    painter.fillRect(area, QColor(colours.BACKDROP))
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setFont(create_small_font())
    if geometry.focus is not None:
        painter.setPen(QPen(QColor(colours.LINE), 1, Qt.PenStyle.DashLine))
        painter.drawLine(screen_from_plane.map(QLineF(*geometry.radar_position, *geometry.focus)))
    painter.fillRect(screen_from_plane.mapRect(EGO_OUTLINE), QColor(colours.ACCENT))
    yield screen_from_plane
    if geometry.focus is not None:
        painter.setPen(QPen(QColor(colours.WARNING), 1.3))
        painter.setBrush(Qt.BrushStyle.NoBrush)
        painter.drawEllipse(_get_focus_bounds(screen_from_plane, geometry.focus))
    if message:
        draw_caption(
            painter, area, Qt.AlignmentFlag.AlignTop | Qt.AlignmentFlag.AlignHCenter, message, colours.WARNING
        )
    painter.restore()


def _get_focus_bounds(screen_from_plane: QTransform, focus: Floats) -> QRectF:
    """Return the screen bounds of the circle around `focus` with the proposal association radius."""
    return screen_from_plane.mapRect(
        QRectF(QPointF(*focus - ASSOCIATION_RADIUS_M), QPointF(*focus + ASSOCIATION_RADIUS_M))
    )


def _draw_points(
    painter: QPainter,
    screen_from_plane: QTransform,
    area: QRectF,
    radar_layer: RadarLayer,
    styles: PointStyles,
) -> None:
    # At high zoom, the single-pixel points of a dense sweep are hard to see, so double their size.
    pixel_size = 2 if screen_from_plane.m11() > _MAX_PX_PER_M * 0.6 and not styles.is_sparse else 1
    downscale = QTransform.fromScale(1 / pixel_size, 1 / pixel_size)
    disc_px = float(np.clip(screen_from_plane.m11() * 0.9, 4, 9))
    painter.save()
    painter.scale(pixel_size, pixel_size)
    draw_cloud(
        painter, screen_from_plane * downscale, downscale.mapRect(area), radar_layer.points, styles, disc_px
    )
    painter.restore()


def _draw_scale_bar(painter: QPainter, screen_from_plane: QTransform, area: QRectF) -> None:
    bar_length_m = max(
        (
            length_m
            for length_m in _SCALE_BAR_LENGTHS_M
            if length_m * screen_from_plane.m11() < area.width() / 4
        ),
        default=1,
    )
    start = area.topLeft() + QPointF(6, 10)
    length = bar_length_m * screen_from_plane.m11()
    painter.fillRect(QRectF(start.x(), start.y() - 1, length, 2), QColor(colours.TEXT))
    _draw_tag(painter, area, start + QPointF(length + 2, 0), f"{bar_length_m} m", colours.TEXT)


def _annotate_ego_vehicle(
    painter: QPainter, screen_from_plane: QTransform, area: QRectF, geometry: CaseGeometry
) -> None:
    """Label the ego vehicle if it is in view, or else draw an arrow to it at the edge of `area`."""
    vehicle_bounds = screen_from_plane.mapRect(EGO_OUTLINE)
    if geometry.focus is None or area.contains(vehicle_bounds.center()):
        _draw_tag(
            painter,
            area,
            QPointF(vehicle_bounds.right() + 2, vehicle_bounds.center().y()),
            "ego vehicle",
            colours.ACCENT,
        )
        return
    ray = screen_from_plane.map(QLineF(*geometry.focus, *geometry.radar_position))
    inner_area = area.adjusted(4, 4, -4, -4)
    edge_parameters = [
        ((high if step > 0 else low) - start) / step
        for start, step, low, high in (
            (ray.x1(), ray.dx(), inner_area.left(), inner_area.right()),
            (ray.y1(), ray.dy(), inner_area.top(), inner_area.bottom()),
        )
        if step
    ]
    tip = ray.pointAt(min(edge_parameters, default=0))
    _draw_arrow(painter, QLineF(tip - (ray.unitVector().p2() - ray.p1()) * 14, tip), colours.ACCENT)
    text = f"ego vehicle, {np.hypot(*(geometry.focus - geometry.radar_position)):.0f} m"
    width = painter.fontMetrics().horizontalAdvance(text)
    if width + 14 > max(tip.x() - area.left(), area.right() - tip.x()):
        text = text.replace(", ", "\n")
    offset_px = (
        10 if tip.x() <= area.center().x() else -10 - _compute_tag_bounds(painter, area, tip, text).width()
    )
    _draw_tag(painter, area, tip + QPointF(offset_px, -4), text, colours.ACCENT)


def _draw_arrow(painter: QPainter, line: QLineF, colour: str) -> None:
    painter.setPen(QPen(QColor(colour), 1.5))
    painter.setBrush(QColor(colour))
    painter.drawLine(line)
    head_points = (
        QLineF.fromPolar(min(line.length() / 2, 5), line.angle() + angle_deg).p2() + line.p2()
        for angle_deg in (155, -155)
    )
    painter.drawPolygon(QPolygonF([line.p2(), *head_points]))


def _draw_focus_tag(
    painter: QPainter, screen_from_plane: QTransform, area: QRectF, focus: Floats, text: str
) -> QRectF:
    bounds = _get_focus_bounds(screen_from_plane, focus)
    return _draw_tag(painter, area, QPointF(bounds.right() + 2, bounds.center().y()), text, colours.WARNING)


def _draw_tag(painter: QPainter, area: QRectF, anchor: QPointF, text: str, colour: str) -> QRectF:
    bounds = _compute_tag_bounds(painter, area, anchor, text)
    if text:
        painter.fillRect(bounds, _TAG_BACKGROUND)
        painter.setPen(QColor(colour))
        painter.drawText(bounds, Qt.AlignmentFlag.AlignCenter, text)
    return bounds


def _compute_tag_bounds(painter: QPainter, area: QRectF, anchor: QPointF, text: str) -> QRectF:
    """Return the bounds of `text` with its left centre at `anchor`, clamped to `area`."""
    size = painter.fontMetrics().size(0, text)
    width, height = size.width() + 4, size.height()
    x = max(min(anchor.x(), area.right() - width), area.left())
    return QRectF(x, max(min(anchor.y() - height / 2, area.bottom() - height), area.top()), width, height)


def _format_radial_speed(radial_mps: float) -> str:
    return "no speed" if np.isnan(radial_mps) else format_speed(float(radial_mps))


def draw_case_panels(painter: QPainter, area: QRectF, geometry: CaseGeometry) -> None:
    """Draw the raw return, association and ground truth panels, with their titles and legends."""
    radar_layer = geometry.radar_layer
    width = (area.width() - 2 * _GAP_PX) // 3
    source_note = (
        ("clustering baseline", colours.WARNING)
        if geometry.is_clustering_baseline
        else (radar_layer.source.name if radar_layer else "", colours.MUTED)
    )
    panels = (
        (draw_raw_returns, "Raw returns", ("SIMULATED" * geometry.simulated, colours.WARNING)),
        (draw_associations, "Associations", source_note),
        (draw_ground_truth, "Truth", (f"m/s {TARGET_TEXTS[geometry.context.target]}", colours.MUTED)),
    )
    painter.save()
    painter.setFont(create_small_font())
    for index, (draw, title, (note, colour)) in enumerate(panels):
        header = QRectF(area.left() + index * (width + _GAP_PX), area.top(), width, _LINE_HEIGHT_PX)
        _draw_elided_text(painter, header, _LEFT, title, colours.TEXT)
        _draw_elided_text(
            painter, header.adjusted(_measure_text_width(painter, title) + 10, 0, 0, 0), _LEFT, note, colour
        )
        draw(
            painter,
            QRectF(header.left(), header.bottom(), width, area.height() - 2 * _LINE_HEIGHT_PX),
            geometry,
        )
    footer = QRectF(area.left(), area.bottom() - _LINE_HEIGHT_PX, width, _LINE_HEIGHT_PX)
    if radar_layer:
        _draw_doppler_legend(painter, footer, radar_layer)
    kinds = radar_layer.kinds if radar_layer else ()
    absent_entries = [text for text, kind in _OPTIONAL_LEGEND_ENTRIES.items() if kind not in kinds]
    entries = [text for text in _LEGEND_ENTRIES if text not in absent_entries]
    _draw_legend_entries(painter, footer.adjusted(width + _GAP_PX, 0, area.width() - width, 0), entries)
    painter.restore()


def _draw_doppler_legend(painter: QPainter, line: QRectF, radar_layer: RadarLayer) -> None:
    scale = radar_layer.scale
    low, high = f"−{scale.high:.2g}", f"+{scale.high:.2g} m/s{'' if scale.end_labels[0] else ', wrapped'}"
    _draw_elided_text(painter, line, _LEFT, low, colours.MUTED)
    _draw_elided_text(painter, line, _RIGHT, high, colours.MUTED)
    draw_colour_bar(
        painter,
        line.adjusted(_measure_text_width(painter, low) + 5, 7, -_measure_text_width(painter, high) - 5, -5),
        scale,
    )


def _draw_legend_entries(painter: QPainter, line: QRectF, entries: list[str]) -> None:
    """Draw `entries` from left to right, omitting those that do not fit in `line`."""
    for text in entries:
        if (entry_width := 13 + _measure_text_width(painter, text)) > line.width():
            return
        draw_marker(
            painter,
            line.left() + 5,
            line.center().y(),
            _LEGEND_ENTRIES[text],
            4,
            painter.device().devicePixelRatioF(),
        )
        _draw_elided_text(painter, line.adjusted(13, 0, 1, 0), _LEFT, text, colours.MUTED)
        line.setLeft(line.left() + entry_width + 7)


def _measure_text_width(painter: QPainter, text: str) -> int:
    return painter.fontMetrics().horizontalAdvance(text)


def _draw_elided_text(
    painter: QPainter, line: QRectF, alignment: Qt.AlignmentFlag, text: str, colour: str
) -> None:
    painter.setPen(QColor(colour))
    painter.drawText(
        line,
        alignment,
        painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, int(line.width())),
    )
