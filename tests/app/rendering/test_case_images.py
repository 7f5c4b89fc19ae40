from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs
from PySide6.QtCore import QRectF
from PySide6.QtGui import QColor, QImage, QPainter
from support.logs import write_log

from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.case_images import CaseRenderer
from dopplerlens.app.rendering.case_panels import draw_case_panels
from dopplerlens.core import open_project
from dopplerlens.core.evaluation.tasks import MOVERS, TASKS
from dopplerlens.core.failures.records import Case
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.radar.associations import ReturnKind

pytestmark = pytest.mark.usefixtures("qapp")


def create_renderer(project):
    return CaseRenderer(project, LabelSettings(), "mine")


def create_fastest_case(project):
    """Return the case of the fastest kept label in the first scene's last frame, and that frame."""
    (scene_data,) = project.dataset.drives(project.scenes()[:1])
    labelled = project.frame(scene_data.frames[-1].id)
    kept = (row for row in labelled.labels.rows() if row.kept)
    label = max(kept, key=lambda row: abs(row.radial_ground_mps or 0))
    location_fields = {
        "scene": scene_data.scene,
        "frame": label.frame,
        "frame_index": labelled.frame.index,
        "camera": label.camera,
    }
    pixel_fields = {"pixel": (label.u, label.v), "range_m": label.depth_m}
    truth = {"radial": label.radial_ground_mps}
    return Case(
        id=label.id, kind="pixel", task=MOVERS, truth=truth, predicted={}, **location_fields, **pixel_fields
    ), labelled


def render_panels(panels):
    image = QImage(560, 170, QImage.Format.Format_RGB32)
    image.fill(0)
    with QPainter(image) as painter:
        draw_case_panels(painter, QRectF(image.rect()), panels)
    return image


def find_colour_pixels(image, colour):
    """Return the (N, 2) x, y coordinates of pixels within 40 of `colour` in every channel."""
    bgr = np.array(image.constBits()).reshape(image.height(), -1, 4)[..., :3]
    return np.argwhere(np.abs(bgr - np.array(QColor(colour).getRgb()[2::-1])).max(axis=2) < 40)[:, ::-1]


def test_pixel_case_is_circled_in_crop_and_centred_on_its_return(project):
    (case, labelled), renderer = create_fastest_case(project), create_renderer(project)
    with ThreadPoolExecutor(1) as pool:
        panels, thumbnail = pool.submit(
            lambda: (renderer.load_geometry(case), renderer.render_thumbnail(case, 200, 120))
        ).result()
    assert np.hypot(*(panels.radar_layer.points - panels.focus).T).min() < 0.05
    assert panels.is_clustering_baseline and panels.simulated and panels.context.box_index is not None
    assert panels.context.radial_mps[panels.context.box_index] == pytest.approx(case.truth["radial"], abs=1)
    assert set(
        find_colour_pixels(render_panels(panels).copy(0, 20, 560, 130), colours.WARNING)[:, 0] // 187
    ) == {0, 1, 2}
    camera = labelled.shot.camera
    centred_case = structs.replace(case, pixel=(camera.width / 2, camera.height / 2), range_m=60.0)
    assert thumbnail.size().toTuple() == (200, 120)
    ring = find_colour_pixels(
        renderer.render_thumbnail(centred_case, 200, 120).copy(80, 52, 40, 40), colours.WARNING
    )
    assert np.median(np.hypot(*(ring - 19.5).T)) == pytest.approx(8, abs=1)
    ego_case = structs.replace(case, id="ego", task=TASKS["pixel"][-1], pixel=None, range_m=None, truth={})
    assert renderer.load_geometry(ego_case).focus is None and render_panels(
        renderer.load_geometry(ego_case)
    ) != render_panels(panels)


def test_scene_case_shows_model_proposals_at_nearest_moving_object(simulated_kradar):
    project = open_project(simulated_kradar)
    window = next(window for window in project.label_scenes() if window.nearest)
    moving_object, renderer = window.nearest, create_renderer(project)
    location_fields = {"scene": window.scene, "frame": window.frame, "frame_index": 0, "camera": ""}
    rows = np.array([[70, 15, 0, 0.9, 0], [moving_object.x_m, moving_object.y_m, 0, 0.8, 7]])
    case = Case(
        id=window.get_label_id(),
        kind="scene",
        task=TASKS["scene"][2],
        truth={},
        predicted={},
        proposals=rows,
        **location_fields,
    )
    panels = renderer.load_geometry(case)
    assert (
        panels.context.radial_mps[panels.context.box_index] == moving_object.range_rate_mps
        and "Doppler modulo" in panels.radar_layer.scale.title
    )
    assert (
        panels.radar_layer.source.name,
        panels.radar_layer.proposal_index,
        panels.radar_layer.kinds[1],
    ) == ("mine", 1, ReturnKind.RECEDING)
    assert len(
        find_colour_pixels(
            render_panels(panels).copy(190, 20, 180, 130), colours.KIND_COLOURS[ReturnKind.RECEDING]
        )
    )
    unmatched_panels = renderer.load_geometry(structs.replace(case, proposals=rows[:1]))
    assert (
        unmatched_panels.radar_layer.proposal_index is None
        and renderer.load_geometry(structs.replace(case, proposals=None)).is_clustering_baseline
    )
    assert len(find_colour_pixels(renderer.render_thumbnail(case, 200, 120), colours.WARNING))


def test_corrupt_files_and_missing_frames_are_reported_in_image(dataset_copy):
    project = open_project(dataset_copy)
    case, labelled = create_fastest_case(project)
    Path(labelled.shot.path).write_bytes(b"no image")
    bev_thumbnail = create_renderer(project).render_thumbnail(case, 200, 120)
    assert len(find_colour_pixels(bev_thumbnail, colours.BACKDROP)) > 200 * 120 / 2
    Path(labelled.radar_records[0].path).unlink()
    renderer = create_renderer(project)
    panels = renderer.load_geometry(case)
    assert (
        panels.radar_layer is None
        and panels.error_message.startswith("The radar file")
        and "missing" in panels.error_message
    )
    assert not render_panels(panels).isNull() and renderer.render_thumbnail(case, 200, 120) != bev_thumbnail
    assert len(
        find_colour_pixels(
            renderer.render_thumbnail(structs.replace(case, frame="gone"), 200, 120), colours.WARNING
        )
    )


def test_a_log_without_tracks_or_poses_has_returns_but_no_boxes(tmp_path):
    write_log(tmp_path / "log", frames=4, tracks=False)
    project = open_project(tmp_path / "log")
    panels = create_renderer(project).load_geometry(create_fastest_case(project)[0])
    assert (
        len(panels.radar_layer.points) == 31
        and panels.context.box_index is None
        and not len(panels.context.boxes)
    )
    assert len(
        find_colour_pixels(render_panels(panels).copy(380, 20, 180, 35), colours.WARNING)
    )  # the warning is drawn
