"""Saves a frame with its overlay as an image file, without a display."""

from pathlib import Path

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QGuiApplication, QImage, QPainter, QTransform

from dopplerlens.app.rendering.boxes import build_box_groups
from dopplerlens.app.rendering.markers import draw_caption
from dopplerlens.app.rendering.objects import build_object_layer, draw_objects
from dopplerlens.app.rendering.overlay import (
    Background,
    DisplayOptions,
    build_markers,
    draw_background,
    draw_legend,
    draw_markers,
    fit_scene_limits,
    load_image,
)
from dopplerlens.app.rendering.point_cloud import (
    compute_point_styles,
    draw_centres,
    draw_cloud,
    draw_cloud_legend,
    load_cloud,
    project_cloud,
)
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.labels.frames import LabelledFrame
from dopplerlens.core.project import Project
from dopplerlens.core.radar.associations import CLUSTERING_BASELINE, Associations
from dopplerlens.core.radar.imported_proposals import ImportedCentres
from dopplerlens.core.radar.proposer import Proposer
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write

_LAYOUT_WIDTH_PX = 1100  # markers and text are sized as in a view this wide


def ensure_qt_application() -> None:
    """Create an offscreen Qt application if none exists, since Qt needs one to draw text."""
    if QGuiApplication.instance() is None:
        QGuiApplication(["dopplerlens", "-platform", "offscreen"])


def save_frame_image(
    project: Project,
    labelled: LabelledFrame,
    output_path: Path,
    display: DisplayOptions | None = None,
    centres: ImportedCentres | Associations | None = None,
) -> list[str]:
    """Write the frame's overlay at the source resolution, and return warnings about its files.

    `centres` replace the clustering baseline's proposals.
    """
    output_path = project.checked_output(output_path)
    display = display or DisplayOptions()
    if output_path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"Cannot tell the format of {output_path.name}. End the name in .png or .jpg.")
    ensure_qt_application()
    camera = labelled.shot.camera
    background = Background(load_image(labelled.shot), build_box_groups(labelled))
    display = display.resolve_for_frame(labelled, fit_scene_limits(project.dataset, labelled.scene_data))
    cloud, cloud_warnings = (
        (project_cloud(labelled, centres), [])
        if isinstance(centres, Associations)
        else load_cloud(
            Proposer(project.dataset), labelled, display.proposals, centres or CLUSTERING_BASELINE
        )
    )
    markers = build_markers(labelled, project.reviewed(labelled), display)
    pixel_ratio = max(camera.width / _LAYOUT_WIDTH_PX, 1)
    image = QImage(camera.width, camera.height, QImage.Format.Format_RGB32)
    image.setDevicePixelRatio(pixel_ratio)
    area = QRectF(0, 0, camera.width / pixel_ratio, camera.height / pixel_ratio)
    with QPainter(image) as painter:
        screen_from_plane = QTransform.fromScale(1 / pixel_ratio, 1 / pixel_ratio)
        draw_background(painter, screen_from_plane, labelled.shot, background, display.boxes)
        if cloud:
            draw_cloud(
                painter, screen_from_plane, area, cloud.uv, compute_point_styles(cloud.associations, display)
            )
            if display.proposals:
                uv = camera.project_points(
                    transform_points(invert_pose(labelled.shot.world_from_camera), cloud.associations.world_m)
                )
                draw_centres(
                    painter, uv / pixel_ratio, cloud.associations.classify_proposals(display.target), None
                )
            draw_cloud_legend(painter, area, cloud.associations, display)
        if display.objects:
            draw_objects(painter, screen_from_plane, area, build_object_layer(labelled), is_on_image=True)
        draw_markers(painter, markers.uv / pixel_ratio, markers.styles, display.marker_px)
        draw_legend(painter, area, labelled, display, project.dataset.simulated)
        draw_caption(
            painter, area, Qt.AlignmentFlag.AlignBottom | Qt.AlignmentFlag.AlignLeft, labelled.frame.id
        )
    with atomic_write(output_path) as temporary_path:
        if not image.save(str(temporary_path), quality=85):
            raise OSError("the disk is full or failed")
    return [
        warning
        for warning in dict.fromkeys(
            [background.loaded_image.error_message, *cloud_warnings, *labelled.warnings]
        )
        if warning
    ]
