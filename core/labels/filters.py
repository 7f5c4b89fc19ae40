"""The paper's occlusion filter, and those that use 3D boxes or lidar. The default is in `consensus`.

The paper filter applies STAR-VLM's occlusion rule to the returns that pass nuscenes-devkit's default validity
mask. The box and lidar filters are optional, and run after either.
"""

from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import (
    CameraRecord,
    Frame,
    RadarRecord,
    ReturnQuality,
    SceneData,
    find_record_index,
)
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import (
    compute_radial_speed,
)
from dopplerlens.core.labels.records import FilterResult, Labels, MotionSource, Reason
from dopplerlens.core.labels.sensor_data import PooledReturns
from dopplerlens.core.labels.settings import PaperFilter
from dopplerlens.core.utils.arrays import Bools, Floats, Ints, find_interval_pairs
from dopplerlens.core.utils.errors import MissingSensorFileError

SAME_OBJECT_RADIUS_M = 2.5  # half a car's length
_MAX_SWEEP_GAP_US = 150_000  # per sweep; linear extrapolation is unreliable beyond it
_VIEW_SPACING_PX = 2**20  # pixel offset per view, so that no pair spans two views

VELOCITY_TOLERANCE_MPS = 1.0
_BOX_SURFACE_MARGIN_M = 1.0  # a return this far in front of a box may still belong to it
_MIN_OCCLUDER_HEIGHT_M = 1.2  # excludes cones and barriers, which a planar ray test would hit
_MIN_OCCLUDER_GAP_M = 3.0
_MAX_GROUND_HEIGHT_M, _EGO_RADIUS_M = 0.3, 3.0
# Half-sizes of a return's patch, divided by the focal length. Its height spans a beam of a 32-beam lidar.
_PATCH_HALF_WIDTH, _PATCH_HALF_HEIGHT = 0.006, 0.013
_MIN_LIDAR_POINTS = 2


def find_max_weight_matches(item_count: int, i: Ints, j: Ints, weights: Floats) -> Ints:
    """Return, for each i below `item_count`, the `j` of its maximum-weight pair, or -1 if it has none."""
    max_weights, matches = np.full(item_count, -np.inf), np.full(item_count, -1)
    np.maximum.at(max_weights, i, weights)
    is_max = weights == max_weights[i]
    matches[i[is_max]] = j[is_max]
    return matches


def list_adjacent_records(
    scene_data: SceneData, record: RadarRecord, sweeps_per_side: int
) -> list[RadarRecord]:
    """Return up to `sweeps_per_side` records before and after `record`, from the same radar."""
    if not sweeps_per_side:
        return []
    records = scene_data.radar_records[record.sensor]
    index = find_record_index(records, record.timestamp_us)
    candidates = records[max(index - sweeps_per_side, 0) : index + sweeps_per_side + 1]
    max_gap_us = sweeps_per_side * _MAX_SWEEP_GAP_US
    return [
        other
        for other in candidates
        if other is not record and abs(other.timestamp_us - record.timestamp_us) <= max_gap_us
    ]


def apply_paper_filter(
    rule: PaperFilter, returns: PooledReturns, uv: Floats, depth_m: Floats
) -> FilterResult:
    """Drop masked returns, and those within `rule.radius_px` of a sufficiently nearer return."""
    return_count = len(uv)
    valid_indices = np.flatnonzero(returns.quality == ReturnQuality.STANDARD.value)
    u, v = uv.T
    offset_u_px = (u + _VIEW_SPACING_PX * returns.view_index)[valid_indices]
    far_indices, near_indices = (
        valid_indices[pair_indices]
        for pair_indices in find_interval_pairs(offset_u_px, offset_u_px, rule.radius_px)
    )
    distance_px = np.hypot(u[far_indices] - u[near_indices], v[far_indices] - v[near_indices])
    occludes = (distance_px <= rule.radius_px) & (
        depth_m[far_indices] - depth_m[near_indices] > rule.depth_gap_m
    )
    occluder_index = find_max_weight_matches(
        return_count, far_indices[occludes], near_indices[occludes], -depth_m[near_indices[occludes]]
    )

    reason = np.full(return_count, Reason.MASKED.value)
    reason[valid_indices] = Reason.KEPT
    reason[occluder_index >= 0] = Reason.OCCLUDED
    occluder_xyz_m = np.where(occluder_index[:, None] >= 0, returns.world_m[occluder_index], np.nan)
    return FilterResult(
        reason,
        np.full(return_count, np.nan),
        occluder_xyz_m,
        returns.motion,
        np.full(return_count, MotionSource.RADAR_CODE.value),
    )


class BoxRayHits(NamedTuple):
    """The first box on each label's ray, if it is no further than the label. NaN where there is none."""

    radial_ground_mps: Floats
    speed_mps: Floats
    entry_m: Floats  # (N, 3) world position at which the ray enters the box


def find_box_hits(
    labels: Labels, camera_record: CameraRecord, radar_record: RadarRecord, boxes: Boxes, *, planar: bool
) -> BoxRayHits:
    """Cast a ray from the camera to each label, and return the first box that it hits."""
    camera_position_m = camera_record.world_from_camera[:3, 3]
    rays = labels.world_m - camera_position_m
    ray_fractions = boxes.compute_entry_distances(camera_position_m, rays, planar=planar)
    if planar:
        ray_fractions[boxes.size_m[:, 2] < _MIN_OCCLUDER_HEIGHT_M] = np.inf
    # Row 0 is a sentinel for no hit: it is the minimum wherever every box is behind the label.
    ray_fractions = np.vstack([1 + _BOX_SURFACE_MARGIN_M / labels.depth_m, ray_fractions])
    first_hit_index = ray_fractions.argmin(axis=0)
    velocity_mps = np.vstack([np.full(3, np.nan), boxes.velocity_mps])[first_hit_index]
    entry_m = (
        camera_position_m + rays * np.where(first_hit_index > 0, ray_fractions.min(axis=0), np.nan)[:, None]
    )
    radial_mps = compute_radial_speed(labels.world_m - radar_record.world_from_radar[:3, 3], velocity_mps)
    return BoxRayHits(radial_mps, np.hypot(*velocity_mps[:, :2].T), entry_m)


def drop_behind_boxes(
    labels: Labels, camera_record: CameraRecord, radar_record: RadarRecord, boxes: Boxes, *, planar: bool
) -> None:
    """Drop, in place, the returns occluded by a box with a different radial velocity."""
    hits = find_box_hits(labels, camera_record, radar_record, boxes, planar=planar)
    is_box_nearer = np.linalg.norm(labels.world_m - hits.entry_m, axis=1) > _MIN_OCCLUDER_GAP_M
    velocity_differs = np.abs(hits.radial_ground_mps - labels.radial_ground_mps) > VELOCITY_TOLERANCE_MPS
    _drop_labels(labels, is_box_nearer & velocity_differs, Reason.BEHIND_BOX, hits.entry_m)


def read_lidar_obstacles(dataset: Dataset, frame: Frame) -> Floats:
    """Return the frame's (N, 3) lidar points in the world frame, without ground and ego points."""
    if frame.lidar_record is None:
        raise MissingSensorFileError(f"Frame {frame.id} has no lidar, so the lidar filter skips it.")
    points_m = dataset.read_point_cloud(frame.lidar_record)
    world_m = transform_points(
        frame.lidar_record.world_from_lidar, points_m[np.isfinite(points_m).all(axis=1)]
    )
    x, y, z = transform_points(invert_pose(frame.world_from_ego), world_m).T
    obstacles_m: Floats = world_m[(z > _MAX_GROUND_HEIGHT_M) & (np.hypot(x, y) > _EGO_RADIUS_M)]
    return obstacles_m


def drop_behind_lidar(labels: Labels, camera_record: CameraRecord, world_m: Floats) -> None:
    """Drop, in place, the returns for which most lidar points in the pixel patch are much nearer."""
    in_camera_m = transform_points(invert_pose(camera_record.world_from_camera), world_m)
    uv = camera_record.camera.project_points(in_camera_m)
    focal_px = camera_record.camera.intrinsics[0, 0]
    label_count = len(labels.keys)
    visible_indices = np.flatnonzero(camera_record.camera.is_in_image(uv, in_camera_m[:, 2]))
    point_indices, label_indices = find_interval_pairs(
        uv[visible_indices, 0], labels.uv[:, 0], _PATCH_HALF_WIDTH * focal_px
    )
    is_in_patch = (
        np.abs(uv[visible_indices[point_indices], 1] - labels.uv[label_indices, 1])
        <= _PATCH_HALF_HEIGHT * focal_px
    )
    point_indices, label_indices = visible_indices[point_indices[is_in_patch]], label_indices[is_in_patch]
    is_nearer = in_camera_m[point_indices, 2] < labels.depth_m[label_indices] - _MIN_OCCLUDER_GAP_M
    nearer_count = np.bincount(label_indices[is_nearer], minlength=label_count)
    patch_count = np.bincount(label_indices, minlength=label_count)
    is_occluded = (nearer_count >= _MIN_LIDAR_POINTS) & (2 * nearer_count > patch_count)
    if is_occluded.any():
        nearest_indices = find_max_weight_matches(
            label_count, label_indices, point_indices, -in_camera_m[point_indices, 2]
        )
        _drop_labels(labels, is_occluded, Reason.BEHIND_LIDAR, world_m[nearest_indices])


def _drop_labels(labels: Labels, is_occluded: Bools, reason: Reason, occluder_xyz_m: Floats) -> None:
    is_occluded = is_occluded & (labels.filter_result.reason == Reason.KEPT)
    labels.filter_result.reason[is_occluded] = reason
    labels.filter_result.occluder_xyz_m[is_occluded] = occluder_xyz_m[is_occluded]
