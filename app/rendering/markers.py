"""Label markers and their legend. Shape encodes motion, fill the filter result, and a badge the verdict."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QFont, QImage, QLinearGradient, QPainter, QPainterPath, QPen, QPolygonF

from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.colours import ColourScale
from dopplerlens.core.labels.records import Label
from dopplerlens.core.radar.associations import RETURN_KIND_NAMES, ReturnKind

# Outlines are polygons in units of the marker radius. Any other shape is a circle.
_HALF_CROSS = [(0.22, -1.4), (0.22, -0.22), (1.4, -0.22), (1.4, 0.22), (0.22, 0.22), (0.22, 1.4)]
_OUTLINES: dict[str, list[tuple[float, float]]] = {
    "receding": [(0, -1.35), (1.2, 0.85), (-1.2, 0.85)],
    "approaching": [(0, 1.35), (1.2, -0.85), (-1.2, -0.85)],
    "cross": [(x * sign, y * sign) for sign in (1, -1) for x, y in _HALF_CROSS],
    "dash": [(-1, -0.25), (1, -0.25), (1, 0.25), (-1, 0.25)],
    "unknown": [(0, -1.15), (1.15, 0), (0, 1.15), (-1.15, 0)],
}
_SHADOW = QColor(0, 0, 0, 215)  # keeps a pale marker legible on snow

LEGEND_WIDTH_PX = 232
LEGEND_HEIGHT_PX = 97
_SCALE_HEIGHT_PX = 52
_CLASS_ROW_HEIGHT_PX = 15  # of the legend; omitted without boxes
_STATIONARY_RADIUS_FACTOR = 0.62  # most returns are stationary, and must not hide the moving ones
_CROSSHAIR_RADII_PX = (4, 12)  # the gap keeps the queried pixel visible
_CALLOUT_OFFSET_PX = 16
_BACKGROUND = QColor(14, 17, 22, 205)
_Align = Qt.AlignmentFlag


class MarkerStyle(NamedTuple):
    shape: str
    colour: str
    filled: bool = True
    status: str = "unreviewed"


def get_marker_shape(label: Label) -> str:
    if label.motion == "moving":
        return "approaching" if (label.radial_ground_mps or 0) < 0 else "receding"
    return label.motion or "unknown"


def draw_marker(
    painter: QPainter, x: float, y: float, style: MarkerStyle, radius: float, pixel_ratio: float
) -> None:
    half_size = ceil(radius * 1.8) + 3
    painter.drawImage(
        round(x) - half_size, round(y) - half_size, _render_sprite(style, radius, half_size, pixel_ratio)
    )


@lru_cache(maxsize=4096)  # drawing a cached image is several times faster than stroking a path
def _render_sprite(style: MarkerStyle, radius: float, half_size: int, pixel_ratio: float) -> QImage:
    size_px = ceil(2 * half_size * pixel_ratio)
    image = QImage(size_px, size_px, QImage.Format.Format_ARGB32_Premultiplied)
    image.setDevicePixelRatio(pixel_ratio)
    image.fill(Qt.GlobalColor.transparent)
    with QPainter(image) as painter:
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.translate(half_size, half_size)
        shape_path = _build_shape_path(
            style.shape, radius if style.filled or style.shape == "stationary" else radius * 0.75
        )
        if style.filled:
            painter.strokePath(shape_path, QPen(_SHADOW, 2.4))
            painter.fillPath(shape_path, QColor(style.colour))
        else:
            painter.setOpacity(0.8)
            draw_outlined_path(painter, shape_path, style.colour, 1.1)
            painter.setOpacity(1)
        if style.status != "unreviewed":
            is_unresolved = style.status in ("unsure", "stale", "conflict")
            draw_outlined_path(
                painter,
                _build_badge_path(style.status, radius * 1.7),
                colours.WARNING if is_unresolved else "white",
                1.4,
            )
    return image


def draw_outlined_path(painter: QPainter, path: QPainterPath, colour: str, width: float) -> None:
    painter.strokePath(path, QPen(_SHADOW, width + 1.4))
    painter.strokePath(path, QPen(QColor(colour), width))


def _build_shape_path(shape: str, radius: float) -> QPainterPath:
    path = QPainterPath()
    if shape in _OUTLINES:
        path.addPolygon(QPolygonF([QPointF(x, y) * radius for x, y in _OUTLINES[shape]]))
        path.closeSubpath()
    elif shape == "ring":
        path.addEllipse(QPointF(), radius * 1.2, radius * 1.2)
    else:
        path.addEllipse(QPointF(), radius * _STATIONARY_RADIUS_FACTOR, radius * _STATIONARY_RADIUS_FACTOR)
    return path


def _build_badge_path(status: str, radius: float) -> QPainterPath:
    path = QPainterPath()
    bounds = QRectF(-radius, -radius, 2 * radius, 2 * radius)
    if status == "accepted":
        path.addEllipse(bounds)
    elif status == "corrected":
        path.addRect(bounds)
    else:
        strokes = [
            QLineF(bounds.bottomLeft(), bounds.topRight()),
            QLineF(bounds.topLeft(), bounds.bottomRight()),
        ]
        for line in strokes if status == "rejected" else strokes[:1]:
            path.moveTo(line.p1() * 0.8)
            path.lineTo(line.p2() * 0.8)
    return path


LOW_SCORE_STYLE = MarkerStyle("dash", colours.KIND_COLOURS[ReturnKind.UNASSIGNED])


def create_small_font() -> QFont:
    font = QFont()
    font.setPixelSize(11)
    return font


@lru_cache(maxsize=16)
def render_label_legend(scale: ColourScale, has_boxes: bool, pixel_ratio: float) -> QImage:
    image = _create_legend_background(LEGEND_HEIGHT_PX - _CLASS_ROW_HEIGHT_PX * (not has_boxes), pixel_ratio)
    with QPainter(image) as painter:
        _draw_scale(painter, scale, 0)
        entries = {
            "stationary": MarkerStyle("stationary", colours.TEXT),
            "moving": MarkerStyle("receding", colours.TEXT),
            "motion unknown": MarkerStyle("unknown", colours.TEXT),
            "filtered out": MarkerStyle("stationary", colours.TEXT, filled=False),
        }
        _draw_legend_entries(painter, entries, 57)
        left = 10
        for class_name, colour in colours.CLASS_COLOURS.items() if has_boxes else ():
            painter.setPen(QColor(colour))
            painter.drawText(left, LEGEND_HEIGHT_PX - 6, class_name)
            left += painter.fontMetrics().horizontalAdvance(class_name) + 16
    return image


@lru_cache(maxsize=16)
def render_scale_legend(scale: ColourScale, pixel_ratio: float) -> QImage:
    """Render only the colour scale of the label legend."""
    image = _create_legend_background(_SCALE_HEIGHT_PX, pixel_ratio)
    with QPainter(image) as painter:
        _draw_scale(painter, scale, 0)
    return image


@lru_cache(maxsize=16)
def render_cloud_legend(title: str, has_scores: bool, period_mps: float | None, pixel_ratio: float) -> QImage:
    """Render the point cloud's legend. An empty `title` omits the association entries."""
    entries_height_px = 68 * bool(title) + 15 * has_scores
    image = _create_legend_background(entries_height_px + _SCALE_HEIGHT_PX * bool(period_mps), pixel_ratio)
    with QPainter(image) as painter:
        if title:
            painter.setFont(create_small_font())
            painter.setPen(QColor(colours.TEXT))
            lines = (
                painter.fontMetrics().elidedText(line, Qt.TextElideMode.ElideRight, LEGEND_WIDTH_PX - 16)
                for line in title.splitlines()
            )
            painter.drawText(QRectF(10, 5, LEGEND_WIDTH_PX - 12, 30), 0, "\n".join(lines))
            names = RETURN_KIND_NAMES[: ReturnKind.UNRESOLVED]
            entries = {
                name: MarkerStyle("stationary", colours.KIND_COLOURS[index])
                for index, name in enumerate(names)
            }
            if has_scores:
                entries |= {"centre": MarkerStyle("cross", colours.TEXT), "low score": LOW_SCORE_STYLE}
            _draw_legend_entries(painter, entries, 43)
        if period_mps:
            _draw_scale(painter, colours.create_cyclic_scale(period_mps), entries_height_px)
    return image


def _create_legend_background(height: int, pixel_ratio: float) -> QImage:
    image = QImage(
        ceil(LEGEND_WIDTH_PX * pixel_ratio),
        ceil(height * pixel_ratio),
        QImage.Format.Format_ARGB32_Premultiplied,
    )
    image.setDevicePixelRatio(pixel_ratio)
    image.fill(Qt.GlobalColor.transparent)
    with QPainter(image) as painter:
        _draw_background(painter, QRectF(0, 0, LEGEND_WIDTH_PX, height))
    return image


def _draw_scale(painter: QPainter, scale: ColourScale, top: int) -> None:
    painter.setFont(create_small_font())
    painter.setPen(QColor(colours.TEXT))
    bar = QRectF(10, top + 24, LEGEND_WIDTH_PX - 20, 8)
    painter.drawText(QPointF(bar.left(), top + 17), scale.title)
    draw_colour_bar(painter, bar, scale)
    ticks = QRectF(bar.left(), top + 34, bar.width(), 14)
    painter.drawText(ticks, _Align.AlignLeft, f"{scale.low:.3g} {scale.end_labels[0]}".replace("-", "−"))
    painter.drawText(ticks, _Align.AlignHCenter, f"{(scale.low + scale.high) / 2:g}")
    painter.drawText(ticks, _Align.AlignRight, f"{scale.end_labels[1]} {scale.high:.3g}")


def draw_colour_bar(painter: QPainter, bar: QRectF, scale: ColourScale) -> None:
    gradient = QLinearGradient(bar.topLeft(), bar.topRight())
    for index, stop in enumerate(scale.stops):
        gradient.setColorAt(index / (len(scale.stops) - 1), QColor(stop))
    painter.fillRect(bar, gradient)


def _draw_legend_entries(painter: QPainter, entries: dict[str, MarkerStyle], top: int) -> None:
    for index, (text, style) in enumerate(entries.items()):
        x, y = 15 + 122 * (index % 2), top + 15 * (index // 2)
        draw_marker(painter, x, y, style, 4, painter.device().devicePixelRatioF())
        painter.drawText(QPointF(x + 10, y + 4), text)


def draw_caption(
    painter: QPainter, area: QRectF, alignment: Qt.AlignmentFlag, text: str, colour: str = colours.TEXT
) -> None:
    """Draw plain `text` on a dark background, at `alignment` within `area`."""
    painter.setFont(create_small_font())
    flags = alignment.value | Qt.TextFlag.TextWordWrap.value
    bounds = painter.boundingRect(area.adjusted(14, 12, -14, -12), flags, text)
    _draw_background(painter, bounds.adjusted(-6, -4, 6, 4))
    painter.setPen(QColor(colour))
    painter.drawText(
        bounds.adjusted(0, 0, 1, 0), _Align.AlignLeft.value | Qt.TextFlag.TextWordWrap.value, text
    )


def draw_crosshair(painter: QPainter, centre: QPointF) -> None:
    """Mark a queried pixel. Models get the paper's red arrow, which on screen would read as a velocity."""
    path = QPainterPath()
    for direction in (QPointF(1, 0), QPointF(-1, 0), QPointF(0, 1), QPointF(0, -1)):
        path.moveTo(centre + direction * _CROSSHAIR_RADII_PX[0])
        path.lineTo(centre + direction * _CROSSHAIR_RADII_PX[1])
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    draw_outlined_path(painter, path, "white", 1.8)


def draw_callout(
    painter: QPainter, area: QRectF, anchor: QPointF, rows: Sequence[tuple[str, str, str]]
) -> None:
    """Draw `rows` of a title, its colour and a text, below and beside `anchor` but within `area`."""
    painter.setFont(create_small_font())
    metrics = painter.fontMetrics()
    title_width = max(metrics.horizontalAdvance(title) for title, _, _ in rows) + 8
    text_width = max(metrics.horizontalAdvance(text) for _, _, text in rows)
    bounds = QRectF(0, 0, title_width + text_width + 14, len(rows) * metrics.height() + 8)
    bounds.moveTopLeft(anchor + QPointF(_CALLOUT_OFFSET_PX, _CALLOUT_OFFSET_PX))
    if bounds.right() > area.right():
        bounds.moveLeft(max(anchor.x() - _CALLOUT_OFFSET_PX - bounds.width(), area.left()))
    if bounds.bottom() > area.bottom():
        bounds.moveBottom(anchor.y() - _CALLOUT_OFFSET_PX)
    _draw_background(painter, bounds)
    for index, (title, colour, text) in enumerate(rows):
        baseline = bounds.topLeft() + QPointF(7, 4 + index * metrics.height() + metrics.ascent())
        painter.setPen(QColor(colour))
        painter.drawText(baseline, title)
        painter.setPen(QColor(colours.TEXT))
        painter.drawText(baseline + QPointF(title_width, 0), text)


def _draw_background(painter: QPainter, bounds: QRectF) -> None:
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(_BACKGROUND)
    painter.drawRoundedRect(bounds, 5, 5)
