"""The layers of the camera view: image, boxes, velocity map, label markers, and legend."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field, structs
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QTransform

from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.boxes import BoxGroup, draw_boxes
from dopplerlens.app.rendering.colours import (
    PALETTES,
    ColourBy,
    ColourScale,
    fit_velocity_limit,
    get_scale,
    parse_rgb,
)
from dopplerlens.app.rendering.markers import (
    LEGEND_WIDTH_PX,
    MarkerStyle,
    draw_caption,
    draw_marker,
    get_marker_shape,
    render_label_legend,
    render_scale_legend,
)
from dopplerlens.app.rendering.planes import (
    MAX_SCREEN_COORDINATE_PX,
)
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import CameraRecord, ReturnQuality, SceneData
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.frames import LabelledFrame, compute_box_radial_velocities
from dopplerlens.core.questions.motion_map import MotionMap
from dopplerlens.core.utils.arrays import Floats, Image
from dopplerlens.core.utils.errors import SensorFileError
from dopplerlens.core.verdicts.schema import ReviewedLabel

_Align = Qt.AlignmentFlag

_UNCALIBRATED_MESSAGE = (
    "This camera has no calibration, so nothing can be drawn on it. Use File → Link directory."
)

_SAMPLED_FRAME_COUNT = 12  # of a scene, from which its colour scale is fitted
_MIN_FULL_LEGEND_HEIGHT_PX = 380  # of a view; in a lower one the legend would cover the objects
_HEATMAP_MAX_ALPHA = 170
_MIN_MOVING_PROBABILITY = 0.5  # below this, the heatmap is fully transparent


VelocityLimits = dict[VelocityFrame, float | None]  # in m/s; None where no velocity is known


class DisplayOptions(Struct, frozen=True):
    colour: ColourBy = "ground"
    kept: bool = True
    filtered: bool = True
    boxes: bool = True
    marker_px: float = 5.0
    heatmap: bool = field(default=True, name="heat")  # a dense model's velocities
    proposals: bool = False
    objects: bool = True
    velocity_limit_mps: float | None = None  # of the colour scale; None fits it to the scene

    @property
    def scale(self) -> ColourScale:
        return get_scale(self.colour, self.velocity_limit_mps)

    @property
    def target(self) -> VelocityFrame:
        return "relative" if self.colour == "relative" else "ground"

    def resolve_for_frame(self, labelled: LabelledFrame, scene_limits: VelocityLimits) -> DisplayOptions:
        """Return these options with the scale's limit set, and relative colours if the frame needs them."""
        display = self
        if self.colour == "ground" and labelled.is_relative_only:
            display = structs.replace(self, colour="relative")
        limit_mps = self.velocity_limit_mps or scene_limits[display.target]
        return structs.replace(display, velocity_limit_mps=limit_mps)

    def is_visible(self, row: ReviewedLabel) -> bool:
        is_always_visible = row.status != "unreviewed" or row.label.source == "ego"
        return is_always_visible or (self.kept if row.label.kept else self.filtered)


def fit_scene_limits(dataset: Dataset, scene_data: SceneData) -> VelocityLimits:
    """Return colour limits for the returns of evenly spaced frames, or their boxes if the Doppler wraps.

    One pair of limits serves the whole scene, so that a colour keeps its meaning during playback.
    """
    ground_mps: list[Floats] = [np.zeros(0)]
    relative_mps: list[Floats] = [np.zeros(0)]
    for frame in scene_data.frames[:: ceil(len(scene_data.frames) / _SAMPLED_FRAME_COUNT)]:
        for radar_record in frame.radar_records.values():
            if dataset.has_unambiguous_doppler:
                with suppress(SensorFileError):  # loading that frame reports it
                    sweep = dataset.read_sweep(radar_record)
                    is_valid = sweep.quality <= ReturnQuality.VALID
                    ground_mps.append(sweep.radial_ground_mps[is_valid])
                    relative_mps.append(sweep.radial_relative_mps[is_valid])
            elif boxes := frame.boxes:
                box_relative_mps, box_ground_mps = compute_box_radial_velocities(
                    radar_record, boxes.centres_m, boxes, np.arange(len(boxes))
                )
                ground_mps.append(box_ground_mps)
                relative_mps.append(box_relative_mps)
    return {
        "ground": fit_velocity_limit(np.concatenate(ground_mps)),
        "relative": fit_velocity_limit(np.concatenate(relative_mps)),
    }


class Markers(NamedTuple):
    """The visible labels that have a pixel, in painting order."""

    rows: list[ReviewedLabel]
    styles: list[MarkerStyle]
    uv: Floats
    world_m: Floats  # NaN for an added label, which has no depth
    occluder_xyz_m: Floats

    def find_index(self, label_id: str | None) -> int | None:
        matches = (index for index, row in enumerate(self.rows) if row.label.id == label_id)
        return next(matches, None) if label_id else None


def build_markers(labelled: LabelledFrame, rows: Sequence[ReviewedLabel], display: DisplayOptions) -> Markers:
    """Build the markers of the visible labels.

    `rows` must be in `review_frame` order: the ego speed, the automatic labels, then the added ones.
    `display` must be resolved for the frame.
    """
    labels = labelled.labels
    rows = rows[1:]
    order = [index for index, row in enumerate(rows) if display.is_visible(row)]
    order.sort(key=lambda index: (rows[index].label.kept, rows[index].label.motion == "moving"))
    visible_rows = [rows[index] for index in order]

    def select_marker_values(values: Floats) -> Floats:
        added = np.full((len(rows) - len(values), *values.shape[1:]), np.nan)
        ordered: Floats = np.concatenate([values, added])[order]
        return ordered

    if display.colour in ("range", "rcs"):
        values = select_marker_values(labels.range_m if display.colour == "range" else labels.rcs_dbsm)
    else:
        values = np.array([getattr(row.label, f"radial_{display.colour}_mps") for row in visible_rows], float)
    palette = PALETTES[display.colour]
    palette_indices = display.scale.get_indices(values).tolist()
    styles = [
        MarkerStyle(get_marker_shape(row.label), palette[palette_index], row.label.kept, row.status)
        for row, palette_index in zip(visible_rows, palette_indices, strict=True)
    ]
    uv = np.array([(row.label.u, row.label.v) for row in visible_rows], float).reshape(-1, 2)
    return Markers(
        visible_rows,
        styles,
        uv,
        select_marker_values(labels.world_m),
        select_marker_values(labels.filter_result.occluder_xyz_m),
    )


def draw_markers(painter: QPainter, points: Floats, styles: Sequence[MarkerStyle], radius: float) -> None:
    pixel_ratio = painter.device().devicePixelRatioF()
    for (x, y), style in zip(points.tolist(), styles, strict=True):
        if abs(x) + abs(y) < MAX_SCREEN_COORDINATE_PX:  # false for NaN too
            draw_marker(painter, x, y, style, radius, pixel_ratio)


def draw_legend(
    painter: QPainter, area: QRectF, labelled: LabelledFrame, display: DisplayOptions, simulated: bool
) -> None:
    """Draw the legend, and a caption that identifies the frame."""
    has_boxes = display.boxes and labelled.boxes is not None
    pixel_ratio = painter.device().devicePixelRatioF()
    legend = (
        render_label_legend(display.scale, has_boxes, pixel_ratio)
        if area.height() >= _MIN_FULL_LEGEND_HEIGHT_PX
        else render_scale_legend(display.scale, pixel_ratio)
    )
    painter.drawImage(round(area.right()) - LEGEND_WIDTH_PX - 8, round(area.top()) + 8, legend)
    frame = labelled.frame
    frame_text = f"frame {frame.index + 1} of {len(labelled.scene_data.frames)}"
    caption = "  ·  ".join(["scene " * frame.scene.isdigit() + frame.scene, labelled.shot.sensor, frame_text])
    draw_caption(painter, area, _Align.AlignTop | _Align.AlignLeft, caption)
    if simulated:
        draw_caption(
            painter,
            area.adjusted(0, 26, 0, 0),
            _Align.AlignTop | _Align.AlignLeft,
            "SIMULATED",
            colours.WARNING,
        )


class LoadedImage(NamedTuple):
    """A camera image, or the error message from reading it."""

    image: QImage | None
    error_message: str
    scaled_image: QImage | None = None  # at the view's size, so that painting needs no resampling


class Background(NamedTuple):
    """A frame's camera image and projected boxes."""

    loaded_image: LoadedImage
    box_groups: list[BoxGroup]


def convert_to_qimage(image: Image) -> QImage:
    height, width = image.shape[:2]
    buffer_view = QImage(image.data, width, height, image.strides[0], QImage.Format.Format_RGB888)
    return buffer_view.convertToFormat(
        QImage.Format.Format_RGB32
    )  # a copy, in the format that paints fastest


def load_image(camera_record: CameraRecord, scaled_width_px: int = 0) -> LoadedImage:
    try:
        image = convert_to_qimage(read_image(camera_record))
    except SensorFileError as error:
        return LoadedImage(None, str(error))
    smooth = Qt.TransformationMode.SmoothTransformation
    should_downscale = 0 < scaled_width_px < image.width()
    return LoadedImage(image, "", image.scaledToWidth(scaled_width_px, smooth) if should_downscale else None)


def draw_background(
    painter: QPainter,
    screen_from_plane: QTransform,
    camera_record: CameraRecord,
    background: Background,
    show_boxes: bool,
) -> None:
    bounds = screen_from_plane.mapRect(QRectF(0, 0, camera_record.camera.width, camera_record.camera.height))
    pixel_ratio = painter.device().devicePixelRatioF()
    loaded_image = background.loaded_image
    if loaded_image.image is None:
        painter.fillRect(bounds, QColor(colours.CONTROL_BACKGROUND))
    elif loaded_image.scaled_image and loaded_image.scaled_image.width() == round(
        bounds.width() * pixel_ratio
    ):
        loaded_image.scaled_image.setDevicePixelRatio(pixel_ratio)
        painter.drawImage(bounds.topLeft().toPoint(), loaded_image.scaled_image)
    else:
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        painter.drawImage(bounds, loaded_image.image)
    if show_boxes:
        painter.save()
        painter.setClipRect(bounds)
        draw_boxes(painter, screen_from_plane, background.box_groups, is_on_image=True)
        painter.restore()
    error_message = loaded_image.error_message.replace(
        camera_record.path, f"The image {Path(camera_record.path).name}"
    )
    if text := error_message or _UNCALIBRATED_MESSAGE * (not camera_record.camera.calibrated):
        caption_area = bounds.adjusted(
            0, bounds.height() * 0.7, 0, 0
        )  # clear of the legends and of most markers
        draw_caption(painter, caption_area, _Align.AlignCenter, text, colours.WARNING)


@lru_cache(maxsize=2)
def _render_heatmap(motion_map: MotionMap, scale: ColourScale) -> QImage:
    """Render velocity on the markers' colour scale, with alpha from the moving probability."""
    distribution = motion_map.distribution
    palette = parse_rgb(PALETTES[motion_map.target])
    confidence = np.clip(
        (distribution.moving_probability - _MIN_MOVING_PROBABILITY) / (1 - _MIN_MOVING_PROBABILITY), 0, 1
    )
    rgba = np.dstack(
        [
            palette[scale.get_indices(distribution.moving_mps)],
            confidence * _HEATMAP_MAX_ALPHA,
        ]
    ).astype(np.uint8)
    buffer_view = QImage(
        rgba.data, rgba.shape[1], rgba.shape[0], rgba.strides[0], QImage.Format.Format_RGBA8888
    )
    return buffer_view.convertToFormat(QImage.Format.Format_ARGB32_Premultiplied)


def draw_heatmap(
    painter: QPainter, screen_from_plane: QTransform, motion_map: MotionMap, scale: ColourScale
) -> None:
    map_bounds = QRectF(*motion_map.extent_px)
    top, bottom = motion_map.supervised_v
    painter.save()
    painter.setClipRect(
        screen_from_plane.mapRect(QRectF(map_bounds.left(), top, map_bounds.width(), bottom - top))
    )
    painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
    painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
    painter.drawImage(screen_from_plane.mapRect(map_bounds), _render_heatmap(motion_map, scale))
    painter.restore()
