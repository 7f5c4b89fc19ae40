"""Which object a camera ray meets. Boxes have soft edges, since their positions and sizes are uncertain."""

from math import exp
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.geometry.poses import invert_pose
from dopplerlens.core.radar.kalman import compile_kernel
from dopplerlens.core.radar.objects import FrameObjects, ObjectClass
from dopplerlens.core.utils.arrays import Floats, Ints, find_interval_pairs, select_tuple_rows

# Scales of the logistic edges, each a constant plus a fraction of the range.
_SIDE_SCALE_M, _SIDE_SCALE_RAD = 0.15, 0.004
_TOP_SCALE_M, _TOP_SCALE_RAD = 0.125, 0.005
_CLEARANCE_M = 0.15  # between the road and an object
_TALL_PROBABILITY, _TALL_HEIGHT_M = 0.15, 3.5  # an object may be taller than its returns suggest
_MIN_RANGE_M = 0.5
_MIN_COVERAGE, _EDGE_SCALE_COUNT = 0.018, 4  # the coverage at that many scales outside a box
_PEDESTRIAN_MARGIN_M = 0.5  # added to the width, since people walk in groups that the radar does not resolve

_MIN_MOVING_PROBABILITY, _MIN_STATIC_PROBABILITY = 0.22, 0.05  # for an answer
_ROAD_RANGE_M, _MIN_PROBABILITY_ON_ROAD = 35.0, 0.25  # a ray that reaches the road so near needs more
_RIVAL_RATIO = 2.0  # of the answer's probability to that of any moving object with another velocity
_MOVING_RIVAL_RATIO = 7.0  # of a static answer's probability to that of any moving object
_STATIC_RIVAL_RATIO = 0.2  # of a moving answer's probability to that of any static object in front
_TOLERANCE_MPS = 1.0


class RayHits(NamedTuple):
    """The pairs of a ray and an object that it may meet."""

    ray: Ints
    row: Ints  # of `FrameObjects.states`
    coverage: Floats  # the probability that the object covers the ray, if it exists
    entry_m: Floats  # horizontal distance from the camera


@compile_kernel
def _compute_logistic(value: float) -> float:
    return 1 / (1 + exp(min(-value, 50.0)))


@compile_kernel
def _intersect_boxes(
    boxes: Floats, rays: Floats, pairs: Ints, camera_height_m: float, is_planar: bool
) -> Floats:
    """Return the coverage and the entry distance of (2, N) `pairs` of a ray and a box, as two rows.

    A row of `boxes` is x and y from the camera, the heading's cosine and sine, half the length and the width,
    and the bottom and top heights. `rays` have a horizontal length of one.
    """
    result = np.empty((2, pairs.shape[1]))
    for pair in range(pairs.shape[1]):
        ray, box = rays[pairs[0, pair]], boxes[pairs[1, pair]]
        x_m, y_m, cosine, sine, half_length_m, half_width_m = box[0], box[1], box[2], box[3], box[4], box[5]
        along, across = ray[0] * cosine + ray[1] * sine, ray[1] * cosine - ray[0] * sine
        miss_m = abs(y_m * ray[0] - x_m * ray[1]) - half_length_m * abs(across) - half_width_m * abs(along)
        coverage = _compute_logistic(
            -miss_m / (_SIDE_SCALE_M + _SIDE_SCALE_RAD * abs(x_m * ray[0] + y_m * ray[1]))
        )
        # The slab test, on a box that is enlarged until the ray touches it.
        end_m = (x_m * cosine + y_m * sine) * along - (half_length_m + max(miss_m, 0.0)) * abs(along)
        side_m = (y_m * cosine - x_m * sine) * across - (half_width_m + max(miss_m, 0.0)) * abs(across)
        entry_m = max(end_m / along**2 if along else -np.inf, side_m / across**2 if across else -np.inf)
        if not is_planar:
            height_m, scale_m = (
                camera_height_m + ray[2] * entry_m,
                _TOP_SCALE_M + _TOP_SCALE_RAD * abs(entry_m),
            )
            coverage *= _compute_logistic(2 * (height_m - box[6] - _CLEARANCE_M) / scale_m)
            below_top = _compute_logistic((box[7] - height_m) / scale_m)
            below_tall = _compute_logistic((max(box[7], _TALL_HEIGHT_M) - height_m) / scale_m)
            coverage *= below_top + _TALL_PROBABILITY * (below_tall - below_top)
        result[0, pair], result[1, pair] = coverage, entry_m
    return result


def _transform_rays(
    objects: FrameObjects, camera_record: CameraRecord, rays: Floats
) -> tuple[Floats, Floats]:
    """Return the camera's position and (N, 3) `rays` in the ground frame, scaled to horizontal length one."""
    ground_from_camera = invert_pose(objects.world_from_ground) @ camera_record.world_from_camera
    rays = rays @ ground_from_camera[:3, :3].T
    return ground_from_camera[:3, 3], rays / np.maximum(np.hypot(rays[:, :1], rays[:, 1:2]), 1e-9)


def cast_rays(
    objects: FrameObjects, camera_m: Floats, rays: Floats, widening_m: Floats | float = 0.0, *, planar: bool
) -> RayHits:
    """Intersect ground-frame `rays` of horizontal length one with the objects, widened by `widening_m`.

    `planar` ignores heights, for the returns of a radar that does not measure them.
    """
    states = objects.states
    offset_m, (length_m, width_m, top_m) = states.position_m - complex(*camera_m[:2]), states.size_m.T
    half_sizes_m = np.maximum(np.array([length_m, width_m]) + widening_m, 0.1) / 2
    columns = (
        offset_m.real,
        offset_m.imag,
        states.heading.real,
        states.heading.imag,
        *half_sizes_m,
        states.bottom_m,
        top_m,
    )
    # Only the rays within a box's bounding circle are tested. Bearings are relative to the first ray's.
    range_m, directions = np.abs(offset_m), rays[:, 0] + 1j * rays[:, 1]
    radius_m = np.hypot(*half_sizes_m) + _EDGE_SCALE_COUNT * (_SIDE_SCALE_M + _SIDE_SCALE_RAD * range_m)
    half_angle_rad = np.where(
        radius_m < range_m, np.arcsin(radius_m / np.maximum(range_m, radius_m)), 2 * np.pi
    )
    reference = directions[0].conjugate()
    pairs = np.array(
        find_interval_pairs(np.angle(directions * reference), np.angle(offset_m * reference), half_angle_rad)
    )
    coverage, entry_m = _intersect_boxes(
        np.column_stack(columns), np.ascontiguousarray(rays, float), pairs, float(camera_m[2]), planar
    )
    hits = np.flatnonzero((coverage > _MIN_COVERAGE) & (entry_m > _MIN_RANGE_M))
    return RayHits(pairs[0, hits], pairs[1, hits], coverage[hits], entry_m[hits])


class ObjectHit(NamedTuple):
    """The object that a pixel shows."""

    row: int  # of `FrameObjects.states`
    probability: float
    point_m: Floats  # (3,) where the ray enters it, in the ground frame


def find_objects_at_pixels(
    objects: FrameObjects, camera_record: CameraRecord, uv: Floats
) -> list[ObjectHit | None]:
    """Return the object that each pixel's ray meets first, or None if there is none or it is in doubt."""
    if not (camera_record.camera.calibrated and len(uv)):
        return [None] * len(uv)
    camera_m, rays = _transform_rays(objects, camera_record, camera_record.camera.compute_rays(uv))
    is_pedestrian = objects.states.object_class == ObjectClass.PEDESTRIAN.value
    hits = cast_rays(objects, camera_m, rays, _PEDESTRIAN_MARGIN_M * is_pedestrian, planar=False)
    order = np.lexsort([hits.entry_m, hits.ray])
    hits = select_tuple_rows(hits, order)
    starts = hits.ray.searchsorted(np.arange(len(uv) + 1)).tolist()
    return [
        _select_object(objects, select_tuple_rows(hits, slice(start, stop)), camera_m, ray)
        for ray, start, stop in zip(rays, starts, starts[1:], strict=False)
    ]


def _select_object(objects: FrameObjects, hits: RayHits, camera_m: Floats, ray: Floats) -> ObjectHit | None:
    """Choose among the `hits` of one ray, which are in order of distance."""
    if not len(hits.row):
        return None
    rows, entry_m, states = hits.row, hits.entry_m, objects.states
    probability = hits.coverage * states.existence[rows]
    is_static = states.object_class[rows] == ObjectClass.STATIC.value
    unblocked = probability * np.append(1, np.cumprod(1 - probability * ~is_static)[:-1])
    # Static returns in front of an object that the radar sees well are low, like a kerb, or narrow.
    static_in_front = np.maximum.accumulate(probability * is_static)
    is_seen = states.detection_rate[rows] * states.existence[rows]
    moving_probability = unblocked * (1 - static_in_front * (1 - is_seen)) * ~is_static
    moving, static = moving_probability.argmax(), (unblocked * is_static).argmax()
    static_probability = unblocked[static] * is_static[static]
    is_road = ray[2] * _ROAD_RANGE_M < -camera_m[2]
    if moving_probability[moving] > (_MIN_PROBABILITY_ON_ROAD if is_road else _MIN_MOVING_PROBABILITY):
        radial_mps = (states.velocity_mps[rows] / complex(*ray[:2])).real
        is_rival = ~is_static & (np.abs(radial_mps - radial_mps[moving]) > _TOLERANCE_MPS)
        rival_probability = max(
            _RIVAL_RATIO * unblocked[is_rival].max(initial=0), _STATIC_RIVAL_RATIO * static_probability
        )
        best, best_probability = moving, moving_probability[moving]
    else:
        rival_probability = max(_MOVING_RIVAL_RATIO * moving_probability[moving], _MIN_STATIC_PROBABILITY)
        best, best_probability = static, static_probability
    if best_probability <= rival_probability:
        return None
    return ObjectHit(int(rows[best]), float(best_probability), camera_m + ray * entry_m[best])
