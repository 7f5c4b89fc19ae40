"""The geometry of a failure case, in metres on the BEV plane."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QPointF, QRectF

from dopplerlens.app.rendering.colours import ColourScale, create_cyclic_scale, fit_velocity_limit, get_scale
from dopplerlens.app.rendering.overlay import DisplayOptions
from dopplerlens.app.rendering.planes import compute_bev_from_world, project_to_bev
from dopplerlens.app.rendering.point_cloud import PointStyles, compute_doppler_styles, compute_point_styles
from dopplerlens.core.datasets.records import CameraRecord, Frame, RadarRecord, SceneData
from dopplerlens.core.evaluation.model_proposals import associate_proposals
from dopplerlens.core.evaluation.tasks import RADIAL
from dopplerlens.core.failures.checks.query_points import find_containing_box, is_on_box
from dopplerlens.core.failures.records import Case
from dopplerlens.core.geometry.boxes import NO_BOXES, Boxes
from dopplerlens.core.geometry.poses import transform_points
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.frames import compute_box_radial_velocities
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.radar.associations import (
    ASSOCIATION_RADIUS_M,
    CLUSTERING_BASELINE,
    Associations,
    ProposalSource,
    find_nearest_proposal,
)
from dopplerlens.core.radar.proposer import Proposer
from dopplerlens.core.scenes.labels import list_radar_frame_objects
from dopplerlens.core.scenes.ontology import (
    COUNT,
    REGION_HALF_WIDTH_M,
    REGION_LENGTH_M,
    RadarFrameObject,
    select_moving_objects,
)
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.errors import DatasetError, SensorFileError

_get_cached_objects = lru_cache(8)(list_radar_frame_objects)

_MARGIN_M = 11.0  # around the objects that a panel must show
_DEFAULT_EXTENT = QRectF(
    -REGION_HALF_WIDTH_M, -REGION_LENGTH_M - 4, 2 * REGION_HALF_WIDTH_M, REGION_LENGTH_M + 7
)


class CaseContext(NamedTuple):
    """The sensor records, boxes and target object of a failure case."""

    scene_data: SceneData
    frame: Frame
    camera_record: CameraRecord | None
    radar_record: RadarRecord | None
    target: VelocityFrame
    boxes: Boxes  # at the radar's time
    radial_mps: Floats  # of each box; NaN where unknown
    world_m: Floats | None = None  # of the label, or of the nearest moving object
    box_index: int | None = None  # of the box at `world_m`
    moving_indices: Sequence[int] = ()  # the boxes that a scene question counts, nearest first


def build_case_context(scene_data: SceneData, case: Case, camera: str, radar: str) -> CaseContext:
    frame = next((frame for frame in scene_data.frames if frame.id == case.frame), None)
    if frame is None:
        raise DatasetError(
            f"{scene_data.scene.name} has no frame {case.frame}. Open the dataset that was scored."
        )
    camera_record = frame.camera_records.get(camera)
    radar_record = frame.radar_records.get(radar)
    target: VelocityFrame = "relative" if case.kind == "scene" or not scene_data.has_poses else case.target
    boxes = (
        frame.boxes.extrapolate_to(radar_record.timestamp_us if radar_record else frame.timestamp_us)
        if frame.boxes
        else NO_BOXES
    )
    context = CaseContext(
        scene_data, frame, camera_record, radar_record, target, boxes, np.full(len(boxes), np.nan)
    )
    if case.kind == "scene":
        return _select_nearest_moving_object(context, radar)
    if radar_record:
        relative_mps, ground_mps = compute_box_radial_velocities(
            radar_record, boxes.centres_m, boxes, np.arange(len(boxes))
        )
        context = context._replace(radial_mps=relative_mps if target == "relative" else ground_mps)
    if not (camera_record and case.pixel and case.range_m):
        return context
    world_m = transform_points(
        camera_record.world_from_camera,
        camera_record.camera.compute_rays(np.array([case.pixel])) * case.range_m,
    )
    track = LabelId.from_string(case.id).key
    box_index = boxes.tracks.index(track) if track in boxes.tracks else find_containing_box(boxes, world_m[0])
    return context._replace(world_m=world_m[0], box_index=box_index)


def _select_nearest_moving_object(context: CaseContext, radar: str) -> CaseContext:
    """Return `context` with the nearest moving object as its target.

    Its radial speeds are the ones from which the scene answers are derived.
    """
    objects = _get_cached_objects(context.scene_data, radar)[context.frame.index]
    tracks = context.boxes.tracks
    range_rate_by_track = {radar_object.track: radar_object.range_rate_mps for radar_object in objects}
    moving_indices = [tracks.index(moving_object.track) for moving_object in select_moving_objects(objects)]
    context = context._replace(
        radial_mps=np.array([range_rate_by_track.get(track, np.nan) for track in tracks]),
        moving_indices=moving_indices,
    )
    return (
        context._replace(world_m=context.boxes.centres_m[moving_indices[0]], box_index=moving_indices[0])
        if moving_indices
        else context
    )


class RadarLayer(NamedTuple):
    """The returns and proposals of one sweep, on the BEV plane."""

    points: Floats
    doppler_styles: PointStyles
    scale: ColourScale  # of `doppler_styles`
    association_styles: PointStyles
    source: ProposalSource
    centres: Floats
    kinds: Ints
    radial_mps: Floats
    proposal_index: int | None  # the proposal at the case's object


@dataclass(frozen=True, eq=False)
class CaseGeometry:
    """The data that the BEV panels of one case draw."""

    context: CaseContext
    radar_layer: RadarLayer | None
    error_message: str  # why `radar_layer` is None
    extent: QRectF  # the minimum area that each panel shows
    radar_position: Floats
    focus: Floats | None  # the (2,) BEV position of the case's object
    label_mps: float | None  # of a pixel's label, which may differ from its box's
    simulated: bool

    @property
    def is_clustering_baseline(self) -> bool:
        return self.radar_layer is not None and self.radar_layer.source == CLUSTERING_BASELINE


def load_case_geometry(
    proposer: Proposer, context: CaseContext, case: Case, model_name: str, simulated: bool
) -> CaseGeometry:
    """Read the case's sweep and its history. `model_name` is the source of `case.proposals`."""
    frame = context.frame
    radar_record = context.radar_record
    associations = None
    error_message = "This frame has no radar sweep."
    try:
        if radar_record and case.proposals is not None:
            associations = associate_proposals(
                proposer.build_unassigned(context.scene_data, radar_record), model_name, case.proposals
            )
        elif radar_record:
            associations = proposer.associate_baseline(context.scene_data, radar_record)
    except SensorFileError as error:
        error_message = (
            str(error).replace(radar_record.path, f"The radar file {Path(radar_record.path).name}")
            if radar_record
            else error_message
        )
    if associations and not len(associations.proposal_indices):
        associations = None
        error_message = "The radar reported no returns in this sweep."
    focus = None if context.world_m is None else project_to_bev(frame, context.world_m)
    label_mps = case.truth.get(RADIAL)
    return CaseGeometry(
        context,
        _build_radar_layer(associations, context, focus) if associations else None,
        "" if associations else error_message,
        _compute_extent(project_to_bev(frame, _list_key_points(context, case, associations))),
        project_to_bev(frame, radar_record.world_from_radar[:3, 3]) if radar_record else np.zeros(2),
        focus,
        None if isinstance(label_mps, str) else label_mps,
        simulated,
    )


def _build_radar_layer(associations: Associations, context: CaseContext, focus: Floats | None) -> RadarLayer:
    xyz_m = associations.sweep.xyz_m
    centres = project_to_bev(context.frame, associations.world_m)
    bev_from_radar = (
        compute_bev_from_world(context.frame) @ associations.radar_record.world_from_radar
    ).astype(xyz_m.dtype)
    period_mps = None if associations.sweep.wrapped_mps is None else associations.period_mps
    sweep = associations.sweep
    radial_mps = sweep.radial_relative_mps if context.target == "relative" else sweep.radial_ground_mps
    scale = get_scale(context.target, fit_velocity_limit(radial_mps))
    return RadarLayer(
        transform_points(bev_from_radar, xyz_m)[:, :2],
        compute_doppler_styles(associations, context.target, scale),
        create_cyclic_scale(period_mps) if period_mps else scale,
        compute_point_styles(associations, DisplayOptions(colour=context.target, proposals=True)),
        associations.source,
        centres,
        associations.classify_proposals(context.target),
        associations.compute_radial_mps(context.target),
        None if focus is None else _find_case_proposal(associations, context, np.hypot(*(centres - focus).T)),
    )


def _find_case_proposal(associations: Associations, context: CaseContext, distances_m: Floats) -> int | None:
    """Return the index of the proposal at the case's object, or None.

    A proposal on the object's box counts as within `ASSOCIATION_RADIUS_M`, since a long vehicle's ends are
    far from its centre.
    """
    if context.box_index is not None:
        is_on_case_box = is_on_box(context.boxes, context.box_index, associations.world_m)
        distances_m = np.where(is_on_case_box, np.minimum(distances_m, ASSOCIATION_RADIUS_M), distances_m)
    return find_nearest_proposal(associations, distances_m)


def _list_key_points(context: CaseContext, case: Case, associations: Associations | None) -> Floats:
    """Return the (N, 3) world points to keep in view: the object and a radar model's match for it.

    For a count question, include every true and predicted moving object.
    """
    max_count = None if case.task.field == COUNT else 1
    points_m = [
        *context.boxes.centres_m[list(context.moving_indices[:max_count])],
        *([] if context.world_m is None else [context.world_m]),
    ]
    if associations and case.proposals is not None:
        rows = zip(
            case.proposals[associations.is_confident].tolist(),
            np.flatnonzero(associations.is_confident),
            strict=True,
        )
        moving_objects = select_moving_objects(
            RadarFrameObject(x_m, y_m, radial_mps, "", str(index))
            for (x_m, y_m, _, _, radial_mps), index in rows
        )
        points_m += [
            associations.world_m[int(moving_object.track)] for moving_object in moving_objects[:max_count]
        ]
    return np.array(points_m).reshape(-1, 3)


def _compute_extent(points_m: Floats) -> QRectF:
    if not len(points_m):
        return _DEFAULT_EXTENT
    return QRectF(QPointF(*points_m.min(axis=0) - _MARGIN_M), QPointF(*points_m.max(axis=0) + _MARGIN_M))
