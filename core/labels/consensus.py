"""The default filter: a return is a label if its pixel shows its own object, or one that moves like it.

Only tracked objects and persistent groups of static returns occlude. Static labels are plentiful, so slight
evidence of a moving occluder drops one. Dropping a label on a well-tracked moving object needs more.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS, Motion
from dopplerlens.core.labels.filters import find_max_weight_matches
from dopplerlens.core.labels.records import FilterResult, LabelObjects, MotionSource, Reason, slice_rows
from dopplerlens.core.labels.sensor_data import FrameSensorData, PooledReturns, get_view_slices
from dopplerlens.core.labels.settings import ConsensusFilter
from dopplerlens.core.radar.objects import CLASS_NAMES, MIN_EXISTENCE, FrameObjects, ObjectClass
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

_REASON_BY_QUALITY = np.array([Reason.KEPT, Reason.KEPT, Reason.ARTEFACT, Reason.AMBIGUOUS, Reason.INVALID])
# Times `max_dissent`, these are the tolerated probabilities of occlusion of a static and of a moving label.
_STATIC_SUPPORT = 2.2
_MOVING_SUPPORT = 13.5
_STATIC_OCCLUDER_DISCOUNT = 0.45  # in front of an object that the radar sees in every sweep
_OPACITY = np.array([1.0, 1.0, 0.6, 1.0])  # by `ObjectClass`: a pedestrian fills only a part of the box
_MOVING_WIDENING_M = 0.2  # for the error of a moving object's position
_TOLERANCE_FRACTION = 0.8  # of `tolerance_mps`, since a track's velocity has errors too
_SURFACE_MARGIN_M = 0.5  # a static return this near the front of a moving object may be its wheel
_MIN_OWN_COVERAGE = 0.3  # a return further beside its own object shows the background
_MIN_TRACK_SPEED_MPS = 1.0  # from which a track overrides the radar's motion class


class ConsensusVotes(Struct, frozen=True, eq=False):
    """The evidence for and against each label."""

    disagreement: Floats  # the probability that the likeliest object with another velocity covers the pixel
    difference_mps: Floats  # between that object's radial velocity and the label's
    support: Floats  # times `max_dissent`, the highest `disagreement` at which the label is kept
    existence: Floats  # of the label's own object
    occluder_xyz_m: Floats  # where the ray enters that object; NaN if there is none
    occluder_row: Ints  # of that object in `FrameObjects.states`; -1 if there is none
    unconfirmed: Bools  # moving, but not with a confirmed object
    is_on_mover: Bools  # a return of a confirmed object that moves, even if across the line of sight


def apply_consensus_filter(
    rule: ConsensusFilter,
    views: Sequence[FrameSensorData],
    objects: Sequence[FrameObjects] | None,
    returns: PooledReturns,
    *,
    planar: bool,
) -> tuple[ConsensusVotes, FilterResult]:
    """Drop unusable returns, ghosts and occluded returns. Without `objects`, only unusable ones."""
    count = len(returns.track)
    votes = ConsensusVotes(
        np.zeros(count),
        np.zeros(count),
        np.full(count, _STATIC_SUPPORT),
        np.zeros(count),
        np.full((count, 3), np.nan),
        np.full(count, -1),
        *np.zeros((2, count), bool),
    )
    for view, view_objects, rows in zip(
        views, objects or (), get_view_slices(len(views), returns.view_index), strict=False
    ):
        if rows.stop > rows.start and len(view_objects.states):
            _fill_votes(
                slice_rows(votes, rows),
                rule,
                view_objects,
                view.camera_record,
                slice_rows(returns, rows),
                planar,
            )
    max_disagreement = rule.max_dissent * votes.support
    confidence = max_disagreement / (max_disagreement + votes.disagreement) * (1 + votes.existence) / 2
    reason = _REASON_BY_QUALITY[returns.quality]
    is_usable = reason == Reason.KEPT.value
    reason[is_usable & votes.unconfirmed] = Reason.GHOST
    reason[is_usable & (votes.disagreement > max_disagreement)] = Reason.OCCLUDED
    # A stationary code becomes unknown if the Doppler contradicts it or the object is crossing.
    may_be_moving = returns.crossing | (np.abs(returns.radial_ground_mps) > MOVING_THRESHOLD_MPS)
    motion = np.where(
        (returns.motion == Motion.STATIONARY.value) & may_be_moving, Motion.UNKNOWN.value, returns.motion
    )
    is_overridden = votes.is_on_mover & (motion != Motion.MOVING.value)
    return votes, FilterResult(
        reason,
        confidence,
        np.where((reason == Reason.OCCLUDED.value)[:, None], votes.occluder_xyz_m, np.nan),
        np.where(is_overridden, Motion.MOVING.value, motion),
        np.where(is_overridden, MotionSource.TRACK.value, MotionSource.CODE_AND_SPEED.value),
    )


def _fill_votes(
    votes: ConsensusVotes,
    rule: ConsensusFilter,
    objects: FrameObjects,
    camera_record: CameraRecord,
    returns: PooledReturns,
    planar: bool,
) -> None:
    """Compute the `votes` on one image's `returns`, in place."""
    from dopplerlens.core.radar.visibility import cast_rays

    states, ground_from_world = objects.states, invert_pose(objects.world_from_ground)
    camera_m = transform_points(ground_from_world, camera_record.world_from_camera[None, :3, 3])[0]
    rays = transform_points(ground_from_world, returns.world_m) - camera_m
    distance_m = np.hypot(rays[:, 0], rays[:, 1])
    rays /= distance_m[:, None]
    conjugate_line_of_sight = (
        returns.offset_m
        @ objects.world_from_ground[:3, :2]
        @ [1, -1j]
        / np.linalg.norm(returns.offset_m, axis=1)
    )

    is_static = states.object_class == ObjectClass.STATIC.value
    is_single_return = states.object_class == ObjectClass.UNCONFIRMED.value
    # Where sweeps are too few to confirm anything, the tracker gives single returns an existence.
    is_persistent = (states.sweep_count > rule.sweeps) | is_single_return
    existence = np.where(is_single_return & (rule.sweeps == 0), 1, states.existence * is_persistent)
    own_rows = objects.find_rows(returns.track)
    is_tracked = (own_rows >= 0) & ~is_static[own_rows] & (existence[own_rows] >= MIN_EXISTENCE)
    own_error_mps = np.abs(
        (states.velocity_mps[own_rows] * conjugate_line_of_sight).real - returns.tracked_mps
    )
    is_moving = is_tracked | (np.abs(returns.tracked_mps) > rule.tolerance_mps)

    widening_m = 2 * (rule.half_width_m - ConsensusFilter().half_width_m) + _MOVING_WIDENING_M * ~is_static
    ray_indices, object_rows, coverage, entry_m = cast_rays(
        objects, camera_m, rays, widening_m, planar=planar
    )
    # Each entry of these arrays is an intersection of one ray with one object.
    is_own = (object_rows == own_rows[ray_indices]) & is_tracked[ray_indices]
    own_coverage, limit_m = np.zeros(len(own_rows)), distance_m + _SURFACE_MARGIN_M * ~is_moving
    own_coverage[ray_indices[is_own]] = coverage[is_own]
    limit_m[ray_indices[is_own]] = np.minimum(entry_m[is_own], distance_m[ray_indices[is_own]])
    tolerance_mps = _TOLERANCE_FRACTION * rule.tolerance_mps
    difference_mps = np.abs(
        (states.velocity_mps[object_rows] * conjugate_line_of_sight[ray_indices]).real
        - returns.tracked_mps[ray_indices]
    )
    has_different_velocity = difference_mps > tolerance_mps
    has_different_velocity |= ~is_moving[ray_indices] & (
        np.abs(states.velocity_mps[object_rows]) > rule.tolerance_mps
    )
    discount = (
        _STATIC_OCCLUDER_DISCOUNT
        * (is_tracked * states.detection_rate[own_rows] * existence[own_rows])[ray_indices]
        * is_static[object_rows]
    )
    probability = coverage * (existence * _OPACITY[states.object_class])[object_rows] * (1 - discount)
    pairs = np.flatnonzero(
        has_different_velocity
        & (object_rows != own_rows[ray_indices])
        & (entry_m < limit_m[ray_indices])
        & (probability > 0)
    )
    occluder = find_max_weight_matches(len(own_rows), ray_indices[pairs], pairs, probability[pairs])

    is_occluded = occluder >= 0
    votes.disagreement[is_occluded] = probability[occluder[is_occluded]]
    votes.difference_mps[is_occluded] = difference_mps[occluder[is_occluded]]
    entry_points_m = camera_m + rays[is_occluded] * entry_m[occluder[is_occluded], None]
    votes.occluder_xyz_m[is_occluded] = transform_points(objects.world_from_ground, entry_points_m)
    votes.occluder_row[is_occluded] = object_rows[occluder[is_occluded]]
    votes.existence[:] = states.existence[own_rows] * (own_rows >= 0)
    votes.support[is_tracked] = _MOVING_SUPPORT
    is_consistent = (
        is_tracked
        & (own_error_mps < tolerance_mps)
        & ((own_coverage > _MIN_OWN_COVERAGE) | is_single_return[own_rows])
    )
    votes.unconfirmed[:] = is_moving & ~is_consistent & (rule.sweeps > 0)
    votes.is_on_mover[:] = is_consistent & (
        np.abs(objects.ground_velocity_mps[own_rows]) > _MIN_TRACK_SPEED_MPS
    )


def describe_objects(
    objects: Sequence[FrameObjects] | None, returns: PooledReturns, motion: Ints
) -> LabelObjects:
    """Return the id, class and velocity of each return's object. `motion` is the label's `Motion`."""
    result = LabelObjects.create_unknown(len(returns.track))
    for view_objects, rows in zip(
        objects or (), get_view_slices(len(objects or ()), returns.view_index), strict=True
    ):
        own_rows = view_objects.find_rows(returns.track[rows])
        indices, own_rows = np.flatnonzero(own_rows >= 0) + rows.start, own_rows[own_rows >= 0]
        object_class = view_objects.states.object_class[own_rows]
        is_static = object_class == ObjectClass.STATIC.value
        is_known = view_objects.is_listed[own_rows] | (
            is_static & (motion[indices] == Motion.STATIONARY.value)
        )
        velocity_mps = view_objects.ground_velocity_mps[own_rows[is_known]]
        result.track[indices] = list(map(str, returns.track[indices].tolist()))
        result.object_class[indices] = np.array(CLASS_NAMES, object)[object_class]
        result.velocity_mps[indices[is_known]] = np.column_stack([velocity_mps.real, velocity_mps.imag])
    return result
