"""Objects for the detections that no track took: groups of static returns, and unconfirmed moving ones."""

from math import floor

import numpy as np

from dopplerlens.core.radar.detections import AZIMUTH_STD_RAD, UNASSIGNED, Detections
from dopplerlens.core.radar.kalman import VEHICLE_SIZE_M, compile_kernel
from dopplerlens.core.radar.objects import MIN_EXISTENCE, ObjectClass, ObjectStates
from dopplerlens.core.utils.arrays import Bools, ComplexXY, Floats, Ints, find_interval_pairs

_RADIUS_M = 1.5  # of a group
_CELL_M, _GRID_SIZE = 2 * _RADIUS_M, 128
_MAX_GAP_S = 2.0  # between a group's returns
_TIME_MARGIN_S = 1.0  # for which a group is assumed before its first return and after its last
_MIN_SIZE_M = 1.0
# A group is as likely solid as not at this product of its return count and its returns per cycle.
_SOLID_EVIDENCE = 12.0
_MAX_SOLID_PROBABILITY = 0.9  # a planar radar cannot tell a low rail from a wall
_MIN_SOLID_HEIGHT_M = 0.5
_DRIVEN_OVER_FACTOR = 0.2  # of the solid probability of a group that a vehicle passes over, such as a drain
_DRIVEN_OVER_RADIUS_M, _DRIVING_SPEED_MPS = 1.2, 1.5
_BATCH_S = 5.0  # vehicles and groups are paired in batches, so that the cost is linear in the scene's length
_STATIC_STD_MPS = 0.1
_UNCONFIRMED_SIZE_M = (2.5, 2.5, VEHICLE_SIZE_M[2])
_UNCONFIRMED_STD_MPS = 6.0  # across the line of sight

# Columns of a group's row in `_accumulate_groups`. XX, XY and YY are weighted sums of squared deviations.
_X, _Y, _WEIGHT, _XX, _XY, _YY, _FIRST_S, _LAST_S, _COUNT, _STEP, _STEP_COUNT, _BOTTOM, _TOP = range(13)


@compile_kernel
def _accumulate_groups(detections: Detections, is_static: Bools) -> tuple[Ints, Floats]:
    """Return the group of each static detection or -1, and a row of statistics per group.

    A detection joins the nearest group that was seen recently within `_RADIUS_M`, or starts one. Each grid
    cell holds a linked list of its groups.
    """
    labels, groups, group_count = np.full(len(detections), UNASSIGNED), np.empty((len(detections), 13)), 0
    heads, links = np.full((_GRID_SIZE, _GRID_SIZE), -1), np.empty(len(detections), np.int64)
    for index in range(len(detections)):
        if not is_static[index]:
            continue
        detection, nearest, nearest_m2 = detections[index], UNASSIGNED, _RADIUS_M**2
        first_row, first_column = floor(detection.x_m / _CELL_M - 0.5), floor(detection.y_m / _CELL_M - 0.5)
        for corner in range(4):
            row, column = (first_row + corner // 2) % _GRID_SIZE, (first_column + corner % 2) % _GRID_SIZE
            previous, other = -1, heads[row, column]
            while other >= 0:
                if detection.time_s - groups[other, _LAST_S] <= _MAX_GAP_S:
                    previous = other
                    distance_m2 = (groups[other, _X] - detection.x_m) ** 2 + (
                        groups[other, _Y] - detection.y_m
                    ) ** 2
                    if distance_m2 < nearest_m2:
                        nearest, nearest_m2 = other, distance_m2
                elif previous < 0:
                    heads[row, column] = links[other]
                else:
                    links[previous] = links[other]
                other = links[other]
        if nearest == UNASSIGNED:
            nearest, group_count = group_count, group_count + 1
            row, column = (
                floor(detection.x_m / _CELL_M) % _GRID_SIZE,
                floor(detection.y_m / _CELL_M) % _GRID_SIZE,
            )
            links[nearest], heads[row, column] = heads[row, column], nearest
            for statistic in range(13):
                groups[nearest, statistic] = 0.0
            groups[nearest, _FIRST_S], groups[nearest, _STEP] = detection.time_s, -1
            groups[nearest, _BOTTOM] = groups[nearest, _TOP] = detection.height_m
        group, weight = groups[nearest], 1 / (0.1 + (AZIMUTH_STD_RAD * detection.range_m) ** 2)
        dx, dy, fraction = (
            detection.x_m - group[_X],
            detection.y_m - group[_Y],
            weight / (group[_WEIGHT] + weight),
        )
        group[_X] += fraction * dx
        group[_Y] += fraction * dy
        group[_XX] += group[_WEIGHT] * fraction * dx * dx
        group[_XY] += group[_WEIGHT] * fraction * dx * dy
        group[_YY] += group[_WEIGHT] * fraction * dy * dy
        group[_WEIGHT] += weight
        group[_COUNT] += 1
        group[_STEP_COUNT] += group[_STEP] != detection.step
        group[_STEP], group[_LAST_S], labels[index] = detection.step, detection.time_s, nearest
        group[_BOTTOM], group[_TOP] = (
            min(group[_BOTTOM], detection.height_m),
            max(group[_TOP], detection.height_m),
        )
    return labels, groups[:group_count]


def group_static_detections(
    detections: Detections, is_static: Bools, moving: ObjectStates, step_s: float, measures_height: bool
) -> tuple[Ints, ObjectStates]:
    """Return each detection's group or -1, and the groups' states, with ids from zero.

    `detections` are in order of step, and `step_s` is the duration of one.
    """
    labels, groups = _accumulate_groups(detections, is_static)
    x_m, y_m, weight, xx, xy, yy, first_s, last_s, count, _, step_count, bottom_m, top_m = groups.T
    position_m, anisotropy_m2 = x_m + 1j * y_m, (xx - yy + 2j * xy) / weight
    variances_m2 = ((xx + yy) / weight + np.abs(anisotropy_m2) * [[1], [-1]]) / 2  # along the principal axes
    evidence = count**2 / ((last_s - first_s) / step_s + 4)
    existence = _MAX_SOLID_PROBABILITY * evidence / (evidence + _SOLID_EVIDENCE)

    existence[_find_driven_over(position_m, first_s, last_s, moving)] *= _DRIVEN_OVER_FACTOR
    if measures_height:
        existence *= np.clip(top_m / _MIN_SOLID_HEIGHT_M, 0, 1) ** 4
        # What reflects at bumper height usually stands on the road, and its top reflects little.
        bottom_m, top_m = (
            np.where(bottom_m > VEHICLE_SIZE_M[2], bottom_m, 0),
            np.maximum(2 * top_m, 0.1).clip(0, top_m + 1),
        )
    else:
        bottom_m, top_m = np.zeros(len(groups)), np.full(len(groups), VEHICLE_SIZE_M[2])
    return labels, ObjectStates(
        track=np.arange(len(groups)),
        object_class=np.full(len(groups), ObjectClass.STATIC.value),
        time_s=first_s,
        start_s=first_s - _TIME_MARGIN_S,
        stop_s=last_s + _TIME_MARGIN_S,
        position_m=position_m,
        velocity_mps=np.zeros(len(groups), complex),
        velocity_covariance=np.tile(_STATIC_STD_MPS**2 * np.eye(2), (len(groups), 1, 1)),
        heading=np.exp(0.5j * np.angle(anisotropy_m2)),
        size_m=np.column_stack(
            [*(_MIN_SIZE_M + 3 * np.sqrt(np.maximum(variances_m2, 0))), np.maximum(top_m, 0.1)]
        ),
        bottom_m=bottom_m,
        existence=existence,
        detection_rate=np.zeros(len(groups)),
        sweep_count=step_count.astype(int),
    )


def _find_driven_over(position_m: ComplexXY, first_s: Floats, last_s: Floats, moving: ObjectStates) -> Bools:
    """Return the mask of the groups that a vehicle passes over between their first and last returns."""
    is_driving = (moving.object_class == ObjectClass.VEHICLE.value) & (moving.existence > MIN_EXISTENCE)
    driving = moving[is_driving & (np.abs(moving.velocity_mps) > _DRIVING_SPEED_MPS)]
    is_driven_over, batch_starts_s = np.zeros(len(position_m), bool), driving.time_s // _BATCH_S * _BATCH_S
    for start_s in np.unique(batch_starts_s):
        vehicle_m, time_s = (
            driving.position_m[batch_starts_s == start_s],
            driving.time_s[batch_starts_s == start_s],
        )
        active = np.flatnonzero((first_s < start_s + _BATCH_S) & (last_s > start_s))
        state, group = find_interval_pairs(vehicle_m.real, position_m.real[active], _DRIVEN_OVER_RADIUS_M)
        group, time_s = active[group], time_s[state]
        is_near = np.abs(vehicle_m.imag[state] - position_m.imag[group]) < _DRIVEN_OVER_RADIUS_M
        is_driven_over[group[is_near & (first_s[group] < time_s) & (time_s < last_s[group])]] = True
    return is_driven_over


def build_unconfirmed_states(detections: Detections, existence: float, step_s: float) -> ObjectStates:
    """Return an object for each of the moving `detections`, whose tangential velocity is unknown."""
    count, time_s = len(detections), detections["time_s"].astype(float)
    sight = detections["sight_x"] + 1j * detections["sight_y"].astype(float)
    direction = np.exp(1j * np.angle(sight))
    across = np.stack([-direction.imag, direction.real], axis=1)
    return ObjectStates(
        track=np.arange(count),
        object_class=np.full(count, ObjectClass.UNCONFIRMED.value),
        time_s=time_s,
        start_s=time_s - step_s,
        stop_s=time_s + step_s,
        position_m=detections["x_m"] + 1j * detections["y_m"].astype(float),
        velocity_mps=direction * detections["radial_mps"],
        velocity_covariance=_UNCONFIRMED_STD_MPS**2 * across[:, :, None] * across[:, None]
        + _STATIC_STD_MPS**2 * np.eye(2),
        heading=direction,
        size_m=np.tile(_UNCONFIRMED_SIZE_M, (count, 1)),
        bottom_m=np.zeros(count),
        existence=np.full(count, existence),
        detection_rate=np.ones(count),
        sweep_count=np.ones(count, int),
    )
