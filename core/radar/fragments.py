"""Track fragments: smoothing them, measuring their extent, and finding those that belong to one object."""

from typing import NamedTuple

import numpy as np

from dopplerlens.core.radar.detections import UNASSIGNED, Detections
from dopplerlens.core.radar.kalman import MEAN, PEDESTRIAN_SIZE_M, VEHICLE_SIZE_M, smooth_tracks
from dopplerlens.core.radar.objects import ObjectClass, ObjectStates
from dopplerlens.core.utils.arrays import Bools, Floats, Ints, find_interval_pairs

_EXTRAPOLATION_S = 1.5  # beyond a track's ends
_WINDOW_S = 0.5  # on each side of a state, for its extent and detection rate
_EXTENT_RANK = 3  # the extent ignores the two most extreme steps of that window
_EXTENT_MARGIN_M = 0.5
_MAX_LENGTH_M = 20.0
# Width and height are interpolated by length, between the longest car and a truck.
_CAR_MAX_LENGTH_M = 5.5
_TRUCK_SIZE_M = (10.0, 2.6, 3.4)

# Fragments are parts of one vehicle if they keep within these gaps for most of their common time.
_MERGE_GAP_M, _MERGE_OFFSET_M, _MERGE_TIME_FRACTION = 1.0, 2.0, 0.7
_MAX_LINK_GAP_S = 2.0  # between consecutive fragments of one object
_MAX_LINK_COST = 4.0  # squared normalised distance


class Fragments(NamedTuple):
    """Smoothed tracks. Track i has the rows of `states` from `starts[i]` to `starts[i + 1]`."""

    states: ObjectStates
    steps: Ints  # of each state
    starts: Ints
    drift_mps: Floats  # per track: how fast its detections recede from the path that their Doppler implies


def smooth_fragments(
    detections: Detections, times_s: Floats, is_pedestrian: Bools, step_s: float
) -> Fragments:
    """Smooth each track of `detections`, and set their `track_residual_mps`. Each `existence` is 1."""
    indices = np.flatnonzero(detections["track"] != UNASSIGNED)
    indices = indices[np.argsort(detections["track"][indices], kind="stable")]
    members = detections.take(indices)
    members["radial_mps"] = members["unwrapped_mps"]
    member_starts = members["track"].searchsorted(np.arange(len(is_pedestrian) + 1))
    first_steps = members["step"][member_starts[:-1]]
    state_counts = members["step"][member_starts[1:] - 1] - first_steps + 1
    starts = np.append(0, state_counts.cumsum())
    estimates, headings = smooth_tracks(members, member_starts, starts, times_s, is_pedestrian)

    track, rows = np.arange(len(is_pedestrian)).repeat(state_counts), np.arange(starts[-1])
    row_offsets = starts[:-1] - first_steps  # from a step to its state's row, per track
    steps, member_rows = rows - row_offsets[track], members["step"] + row_offsets[members["track"]]
    position_m, velocity_mps = (estimates[:, MEAN, ::2] + 1j * estimates[:, MEAN, 1::2]).T
    heading, time_s = headings[:, 0] + 1j * headings[:, 1], times_s[steps]
    centre_m = position_m[member_rows] + velocity_mps[member_rows] * (members["time_s"] - time_s[member_rows])
    offset_m = members["x_m"] + 1j * members["y_m"] - centre_m
    # The real part of a vector times this is its radial component.
    conjugate_line_of_sight = members["sight_x"] - 1j * members["sight_y"]
    detections["track_residual_mps"][indices] = (
        members["radial_mps"] - (velocity_mps[member_rows] * conjugate_line_of_sight).real
    )

    half_window = max(round(_WINDOW_S / step_s), 1)
    window = rows[:, None] + np.arange(-half_window, half_window + 1)
    is_in_track = (window >= starts[track, None]) & (window < starts[track + 1, None])
    window = np.where(is_in_track, window, len(rows))  # a sentinel row
    along_m = (offset_m / heading[member_rows]).real * members["is_inlier"]
    front_m, rear_m = (
        _measure_extent(sign * along_m, member_rows, window) * ~is_pedestrian[track] for sign in (1, -1)
    )
    size_m = np.column_stack([front_m + rear_m] * 3)
    for axis in (1, 2):
        size_m[:, axis] = np.interp(
            size_m[:, 0], (_CAR_MAX_LENGTH_M, _TRUCK_SIZE_M[0]), (VEHICLE_SIZE_M[axis], _TRUCK_SIZE_M[axis])
        )
    size_m[is_pedestrian[track]] = PEDESTRIAN_SIZE_M
    is_detected = np.bincount(member_rows, minlength=len(rows) + 1) > 0

    edges_s = np.concatenate([times_s[:1], (times_s[1:] + times_s[:-1]) / 2, times_s[-1:]])
    start_s, stop_s = edges_s[steps], edges_s[steps + 1]
    start_s[starts[:-1]] -= _EXTRAPOLATION_S
    stop_s[starts[1:] - 1] += _EXTRAPOLATION_S
    states = ObjectStates(
        track=track,
        object_class=np.where(is_pedestrian[track], ObjectClass.PEDESTRIAN.value, ObjectClass.VEHICLE.value),
        time_s=time_s,
        start_s=start_s,
        stop_s=stop_s,
        position_m=position_m + heading * (front_m - rear_m) / 2,
        velocity_mps=velocity_mps,
        velocity_covariance=estimates[:, 2:4, 2:4],
        heading=heading,
        size_m=size_m,
        bottom_m=np.zeros(len(rows)),
        existence=np.ones(len(rows)),
        detection_rate=is_detected[window].sum(axis=1) / is_in_track.sum(axis=1),
        sweep_count=np.bincount(track, is_detected[:-1]).astype(int)[track],
    )
    return Fragments(
        states,
        steps,
        starts,
        _fit_slopes(members["track"], members["time_s"], (offset_m * conjugate_line_of_sight).real),
    )


def _measure_extent(distances_m: Floats, member_rows: Ints, window: Ints) -> Floats:
    """Return how far a vehicle extends in one direction at each state, from its members' `distances_m`."""
    step_extent_m = np.zeros(len(window) + 1)
    np.maximum.at(step_extent_m, member_rows, distances_m)
    extent_m: Floats = np.sort(step_extent_m[window], axis=1)[:, -_EXTENT_RANK] + _EXTENT_MARGIN_M
    return extent_m.clip(VEHICLE_SIZE_M[0] / 2, _MAX_LENGTH_M / 2)


def _fit_slopes(groups: Ints, times_s: Floats, values: Floats) -> Floats:
    """Return the least-squares slope of `values` against `times_s` in each of `groups`."""
    centred_s = times_s - (np.bincount(groups, times_s) / np.bincount(groups))[groups]
    slopes: Floats = np.bincount(groups, centred_s * values) / (np.bincount(groups, centred_s**2) + 1e-9)
    return slopes


def merge_fragments(fragments: Fragments) -> tuple[Ints, Ints]:
    """Return the first fragment of each merged track, and each fragment's merged track."""
    first, second = np.hstack([_pair_parallel_fragments(fragments), _pair_consecutive_fragments(fragments)])
    labels = np.arange(len(fragments.starts) - 1)
    while (labels[first] != labels[second]).any():  # connected components
        lower = np.minimum(labels[first], labels[second])
        np.minimum.at(labels, first, lower)
        np.minimum.at(labels, second, lower)
    roots, merged = np.unique(labels, return_inverse=True)
    return roots, merged


def _pair_parallel_fragments(fragments: Fragments) -> Ints:
    """Return (2, N) pairs of a vehicle and a fragment that moves with it, as the ends of a bus do."""
    states, steps, starts, _ = fragments
    key_m = steps * 1e5 + states.position_m.real  # so that only the states of one step are paired
    first, second = find_interval_pairs(key_m, key_m, _TRUCK_SIZE_M[0])
    is_candidate = (states.track[first] < states.track[second]) & (
        states.object_class[first] == ObjectClass.VEHICLE.value
    )
    first, second = first[is_candidate], second[is_candidate]
    offset_m = (states.position_m[second] - states.position_m[first]) / states.heading[first]
    variance = np.trace(states.velocity_covariance, axis1=1, axis2=2)
    is_same_vehicle = (
        (np.abs(offset_m.real) < (states.size_m[first, 0] + states.size_m[second, 0]) / 2 + _MERGE_GAP_M)
        & (np.abs(offset_m.imag) < _MERGE_OFFSET_M)
        & (
            np.abs(states.velocity_mps[first] - states.velocity_mps[second]) ** 2
            < 1 + 4 * (variance[first] + variance[second])
        )
    )
    keys, counts = np.unique(
        (states.track[first] * len(starts) + states.track[second])[is_same_vehicle], return_counts=True
    )
    pairs = np.array(np.divmod(keys, len(starts)))
    common_counts = steps[starts[1:] - 1][pairs].min(axis=0) - steps[starts[:-1]][pairs].max(axis=0) + 1
    return pairs.compress(counts >= _MERGE_TIME_FRACTION * common_counts, axis=1)


def _pair_consecutive_fragments(fragments: Fragments) -> Ints:
    """Return (2, N) pairs of a fragment and the one that best continues it after a gap."""
    ends, beginnings = fragments.states[fragments.starts[1:] - 1], fragments.states[fragments.starts[:-1]]
    later, earlier = find_interval_pairs(
        beginnings.time_s, ends.time_s + _MAX_LINK_GAP_S / 2 + 1e-3, _MAX_LINK_GAP_S / 2
    )
    end, beginning = ends[earlier], beginnings[later]
    gap_s, is_vehicle = beginning.time_s - end.time_s, end.object_class == ObjectClass.VEHICLE.value
    predicted_m = end.position_m + (end.velocity_mps + beginning.velocity_mps) / 2 * gap_s
    error_m = (beginning.position_m - predicted_m) / end.heading
    variance = np.trace(end.velocity_covariance + beginning.velocity_covariance, axis1=1, axis2=2)
    variance += np.where(is_vehicle, 1.0, 0.2) * gap_s  # from manoeuvres in the gap
    cost = (
        (error_m.real / np.where(is_vehicle, 2.0, 0.7)) ** 2
        + (error_m.imag / np.where(is_vehicle, 0.9, 0.7)) ** 2
        + np.abs(beginning.velocity_mps - end.velocity_mps) ** 2 / variance
    )
    links = np.flatnonzero((cost < _MAX_LINK_COST) & (end.object_class == beginning.object_class))
    links = links[np.argsort(cost[links])]
    for fragment in (earlier, later):  # keep each fragment's lowest-cost link
        links = links[np.sort(np.unique(fragment[links], return_index=True)[1])]
    return np.array([earlier[links], later[links]])
