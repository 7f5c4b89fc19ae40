"""Rendering of a full radar sweep, coloured by proposal association or by wrapped Doppler."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPen, QTransform

from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.markers import (
    LEGEND_HEIGHT_PX,
    LEGEND_WIDTH_PX,
    LOW_SCORE_STYLE,
    MarkerStyle,
    draw_marker,
    render_cloud_legend,
)
from dopplerlens.app.rendering.overlay import DisplayOptions
from dopplerlens.app.rendering.planes import MAX_SCREEN_COORDINATE_PX, compute_bev_from_world, map_points
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.frames import LabelledFrame
from dopplerlens.core.questions.records import TARGET_TEXTS
from dopplerlens.core.radar.associations import CLUSTERING_BASELINE, Associations, ProposalSource, ReturnKind
from dopplerlens.core.radar.imported_proposals import ImportedCentres
from dopplerlens.core.radar.proposer import Proposer
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.errors import SensorFileError

ProposalCentres = ProposalSource | ImportedCentres  # a model's cloud is loaded without proposals

_OPACITY_LEVEL_COUNT = 8
_MIN_BOLD_LEVEL = 5  # returns at this opacity level or above are drawn larger
_MAX_DISC_COUNT = 2000  # more returns are drawn as pixels instead of discs
_MAX_LARGE_CROSS_COUNT = 24  # more crosses are drawn smaller
_CYCLIC_PALETTE = colours.create_cyclic_scale(1).build_palette()[:-1]
_PALETTE = [*colours.KIND_COLOURS, *_CYCLIC_PALETTE, *colours.PALETTES["ground"]]
_RGB = colours.parse_rgb(_PALETTE)
_ALPHA = np.geomspace(20, 255, _OPACITY_LEVEL_COUNT)
# Premultiplied ARGB, indexed by [palette index, opacity level].
_ARGB_TABLE = (
    (_ALPHA.astype(int) << 24)
    + ((_RGB[:, None] * _ALPHA[:, None] / 255).astype(int) << [16, 8, 0]).sum(axis=2)
).astype(np.uint32)


@dataclass(frozen=True, eq=False)
class ProjectedCloud:
    """A sweep's associations, with its returns projected to the image (`uv`) and the BEV plane."""

    associations: Associations
    uv: Floats  # (N, 2) source image pixels; NaN behind the camera
    bev_m: Floats  # (N, 2)


class PointStyles(NamedTuple):
    """The row indices and colours of the returns to draw, in order of increasing opacity."""

    rows: Ints
    palette_indices: Ints
    argb: NDArray[np.uint32]
    first_bold_index: int  # points from this index on are drawn larger

    @property
    def is_sparse(self) -> bool:
        return len(self.rows) <= _MAX_DISC_COUNT

    @property
    def rgba(self) -> Floats:
        return self.argb.view(np.uint8).reshape(-1, 4)[:, [2, 1, 0, 3]] / np.float32(255)


def load_cloud(
    proposer: Proposer,
    labelled: LabelledFrame,
    with_proposals: bool,
    centres: ProposalCentres = CLUSTERING_BASELINE,
) -> tuple[ProjectedCloud | None, list[str]]:
    """Return one radar's projected cloud, or None, and any read errors.

    No cloud is loaded if the labels already show the returns and `with_proposals` is false.
    """
    if not labelled.frame.radar_records or (labelled.has_unambiguous_doppler and not with_proposals):
        return None, []
    scene_data = labelled.scene_data
    frame = labelled.frame
    try:
        if isinstance(centres, ImportedCentres):
            rows = centres.get_centres(frame.id)
            associations = proposer.associate_imported(
                scene_data, proposer.get_primary_record(frame), centres.name, rows
            )
        elif centres == CLUSTERING_BASELINE:
            associations = proposer.associate_baseline(scene_data, labelled.radar_records[0])
        else:
            associations = proposer.build_unassigned(scene_data, proposer.get_primary_record(frame), centres)
    except SensorFileError as error:
        return None, [str(error)]
    return project_cloud(labelled, associations), []


def project_cloud(labelled: LabelledFrame, associations: Associations) -> ProjectedCloud:
    world_from_radar = associations.radar_record.world_from_radar
    xyz_m = associations.sweep.xyz_m
    camera_record = labelled.shot
    # Compose the poses first: float32 is faster, but too imprecise for world coordinates.
    camera_from_radar, bev_from_radar = (
        (target_from_world @ world_from_radar).astype(xyz_m.dtype)
        for target_from_world in (
            invert_pose(camera_record.world_from_camera),
            compute_bev_from_world(labelled.frame),
        )
    )
    uv = camera_record.camera.project_points(transform_points(camera_from_radar, xyz_m))
    return ProjectedCloud(associations, uv.astype(np.float32), transform_points(bev_from_radar, xyz_m)[:, :2])


@lru_cache(maxsize=8)
def compute_point_styles(associations: Associations, display: DisplayOptions) -> PointStyles:
    """Return styles that colour each return by its proposal's motion, with opacity from its prominence."""
    wrapped_mps = associations.sweep.wrapped_mps
    palette_indices = (
        associations.classify_returns(display.target)
        if display.proposals
        else np.full(len(associations.proposal_indices), ReturnKind.UNRESOLVED)
    )
    opacity_levels = (associations.prominence * (_OPACITY_LEVEL_COUNT - 1)).astype(np.uint8)
    # Unassigned returns are dimmed, and the others are brightened.
    opacity_levels = np.where(
        palette_indices == ReturnKind.UNASSIGNED.value,
        opacity_levels * 5 // _OPACITY_LEVEL_COUNT,
        np.minimum(opacity_levels + 2 * (opacity_levels > 0), _OPACITY_LEVEL_COUNT - 1),
    )
    if wrapped_mps is not None and associations.period_mps:
        rows = np.flatnonzero(palette_indices == ReturnKind.UNRESOLVED.value)
        cyclic_indices = colours.create_cyclic_scale(associations.period_mps).get_indices(
            np.nan_to_num(wrapped_mps[rows])
        )
        palette_indices[rows] = len(ReturnKind) + cyclic_indices
    rows = np.argsort(opacity_levels, kind="stable")
    first_bold_index = int(opacity_levels[rows].searchsorted(_MIN_BOLD_LEVEL))
    return PointStyles(
        rows,
        palette_indices[rows],
        _ARGB_TABLE[palette_indices[rows], opacity_levels[rows]],
        first_bold_index,
    )


def compute_doppler_styles(
    associations: Associations, target: VelocityFrame, scale: colours.ColourScale
) -> PointStyles:
    """Return styles that colour each return by its wrapped Doppler, or else its radial velocity."""
    styles = compute_point_styles(associations, DisplayOptions())
    sweep = associations.sweep
    if sweep.wrapped_mps is not None and associations.period_mps:
        return styles
    speed_mps = sweep.radial_relative_mps if target == "relative" else sweep.radial_ground_mps
    palette_indices = len(ReturnKind) + len(_CYCLIC_PALETTE) + scale.get_indices(speed_mps[styles.rows])
    opacity_levels = (_ARGB_TABLE[0] >> 24).searchsorted(styles.argb >> 24)
    return styles._replace(palette_indices=palette_indices, argb=_ARGB_TABLE[palette_indices, opacity_levels])


def draw_cloud(
    painter: QPainter,
    screen_from_plane: QTransform,
    area: QRectF,
    points: Floats,
    styles: PointStyles,
    disc_px: float = 7,
) -> None:
    """Draw the (N, 2) plane `points` into the screen rectangle `area`."""
    if styles.is_sparse:
        _draw_discs(painter, map_points(screen_from_plane, points[styles.rows]), styles, disc_px)
        return
    # Qt would take 40 ms for 10,000 markers, so the points are written directly into an image.
    pixel_ratio = painter.device().devicePixelRatioF()
    corner = area.topLeft().toPoint()
    width, height = max(round(area.width() * pixel_ratio), 3), max(round(area.height() * pixel_ratio), 3)
    x = (
        points[:, 0] * (screen_from_plane.m11() * pixel_ratio)
        + (screen_from_plane.dx() - corner.x()) * pixel_ratio
    )
    y = (
        points[:, 1] * (screen_from_plane.m22() * pixel_ratio)
        + (screen_from_plane.dy() - corner.y()) * pixel_ratio
    )
    with np.errstate(invalid="ignore"):
        pixel_indices = y.astype(np.int32) * width + x.astype(np.int32)
    pixel_indices[~((x >= 1) & (x < width - 1) & (y >= 1) & (y < height - 1))] = width * (height + 1) + 1
    pixel_indices = pixel_indices[styles.rows]
    raster = np.zeros(width * (height + 3), np.uint32)  # extra rows receive the clipped points
    raster[pixel_indices] = styles.argb
    for offset in (0, 1, -1, width, -width):
        raster[pixel_indices[styles.first_bold_index :] + offset] = styles.argb[styles.first_bold_index :]
    image = QImage(raster.data, width, height, 4 * width, QImage.Format.Format_ARGB32_Premultiplied)
    image.setDevicePixelRatio(pixel_ratio)
    painter.drawImage(corner, image)


def _draw_discs(painter: QPainter, points: Floats, styles: PointStyles, disc_px: float) -> None:
    painter.save()
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setOpacity(0.75 * painter.opacity())
    is_drawable = np.abs(points).sum(axis=1) < MAX_SCREEN_COORDINATE_PX
    for palette_index in np.unique(styles.palette_indices):
        pen = QPen(
            QColor(_PALETTE[palette_index]),
            disc_px * (0.5 if palette_index == ReturnKind.UNASSIGNED else 1),
        )
        pen.setCapStyle(Qt.PenCapStyle.RoundCap)
        painter.setPen(pen)
        painter.drawPointsNp(
            *np.ascontiguousarray(points[is_drawable & (styles.palette_indices == palette_index)].T, float)
        )
    painter.restore()


def draw_centres(
    painter: QPainter, points: Floats, kinds: Ints, selected_index: int | None, max_radius_px: int = 6
) -> None:
    """Draw a cross per proposal centre, or a small grey dash for a low score (`UNASSIGNED`)."""
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    pixel_ratio = painter.device().devicePixelRatioF()
    radius = min(max_radius_px, 6 if np.count_nonzero(kinds) <= _MAX_LARGE_CROSS_COUNT else 4)
    for index in sorted(
        range(len(kinds)), key=lambda candidate: (candidate == selected_index, -candidate)
    ):  # best score on top
        (x, y) = points[index].tolist()
        colour = colours.KIND_COLOURS[kinds[index]]
        if not abs(x) + abs(y) < MAX_SCREEN_COORDINATE_PX:  # true for NaN too
            continue
        if index == selected_index:
            draw_marker(painter, x, y, MarkerStyle("cross", colours.WARNING), max_radius_px + 1, pixel_ratio)
        elif kinds[index] == ReturnKind.UNASSIGNED:
            draw_marker(painter, x, y, LOW_SCORE_STYLE, 3, pixel_ratio)
        else:  # most proposals are near-static, and must not hide the moving ones
            cross_radius = min(radius, 3) if kinds[index] == ReturnKind.NEAR_STATIC else radius
            draw_marker(painter, x, y, MarkerStyle("cross", colour), cross_radius, pixel_ratio)


def draw_proposal_history(painter: QPainter, points: Floats, age_fractions: Floats) -> None:
    """Draw a proposal's returns from previous sweeps, with older ones darker."""
    painter.save()
    is_drawable = np.abs(points).sum(axis=1) < MAX_SCREEN_COORDINATE_PX
    for age_fraction in np.unique(age_fractions)[::-1].tolist():
        sweep_points = np.ascontiguousarray(points[is_drawable & (age_fractions == age_fraction)].T, float)
        for colour, width in (("black", 5), (colours.get_age_colour(age_fraction), 3)):
            painter.setPen(QPen(QColor(colour), width))
            painter.drawPointsNp(*sweep_points)
    painter.restore()


def draw_cloud_legend(
    painter: QPainter, area: QRectF, associations: Associations, display: DisplayOptions
) -> None:
    """Draw the point cloud's legend below the label legend."""
    title = f"{associations.source.title}\nSpeed {TARGET_TEXTS[display.target]}" * display.proposals
    period_mps = None if associations.sweep.wrapped_mps is None else associations.period_mps
    if title or period_mps:
        has_scores = associations.source != CLUSTERING_BASELINE and display.proposals
        legend = render_cloud_legend(title, has_scores, period_mps, painter.device().devicePixelRatioF())
        painter.drawImage(
            round(area.right()) - LEGEND_WIDTH_PX - 8, round(area.top()) + LEGEND_HEIGHT_PX + 12, legend
        )
