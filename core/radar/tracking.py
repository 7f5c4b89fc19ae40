"""The tracker: from detections to objects, moving or static, with a state at every time.

It works offline. It associates detections into track fragments, smooths them forwards and backwards, merges
the fragments of one object, smooths again, and groups what is left. A step is one radar cycle.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dopplerlens.core.radar.detections import UNASSIGNED, Detections
from dopplerlens.core.radar.fragments import Fragments, merge_fragments, smooth_fragments
from dopplerlens.core.radar.objects import MIN_EXISTENCE, ObjectStates
from dopplerlens.core.radar.search_index import SearchIndex, find_shadowed, measure_clutter, sort_into_cells
from dopplerlens.core.radar.static_objects import build_unconfirmed_states, group_static_detections
from dopplerlens.core.radar.track_search import MAX_WALKING_SPEED_MPS, find_fragments
from dopplerlens.core.utils.arrays import Bools, Floats, Ints, concatenate_tables

_DEFAULT_STEP_S = 0.1  # of a scene with one sweep
_MIN_SCORE, _MIN_MEMBER_COUNT = 8.0, 3  # of a fragment
_MIN_SCORE_PER_STEP = 0.8  # instead, in a scene too short for `_MIN_SCORE`
_MIN_UNCONFIRMED_MPS = 1.0  # slower detections without a track are grouped with the static ones
# With fewer or sparser steps, a moving detection without a track is probably real; otherwise it is clutter.
_MIN_CLUTTER_STEP_COUNT, _MAX_CLUTTER_STEP_S, _SPARSE_EXISTENCE = 5, 0.2, 0.7

# Conditions for unwrapping Doppler.
_MIN_WRAP_MARGIN = 3.0  # by which a fragment's best wrap count must outscore the second best
_MIN_SEEDED_WRAP_MARGIN = 1.0  # for given seeds, whose speeds are not labels
_MAX_DRIFT_PERIODS = 0.3  # the limit on `Fragments.drift_mps`, in Doppler periods
_MIN_STATIC_STEP_COUNT = 6  # to tell a static object from one that moves by a whole period
_MAX_RESIDUAL_MPS = 0.3  # between a detection and its object
_MIN_UNWRAPPED_EXISTENCE = 0.8
# Nearer returns of spray and of the ego vehicle have a constant range, and so form false tracks.
_MIN_UNWRAPPED_RANGE_M = 5.0

# The log odds of a track's existence are linear in the logarithms of its score and its score per step, and
# in the fraction of its detections that lie behind another, as every multipath ghost does. Each term is a
# weight, and the value at which it is zero.
_SCORE_WEIGHT, _NEUTRAL_SCORE = 1.8, 60.0
_RATE_WEIGHT, _NEUTRAL_RATE = 1.0, 1.5
_SHADOW_WEIGHT, _NEUTRAL_SHADOW = 1.5, 0.4
# A vehicle that goes nowhere is usually a few noisy returns, prolonged by static ones as if it stopped.
_MIN_TRAVEL_M, _MIN_TRAVEL_TIME_S, _STANDING_FACTOR = 4.0, 3.0, 0.3
_FULL_STEP_COUNT = 40  # a scene with fewer steps cannot reach the same scores, so they are scaled up


class Tracking(NamedTuple):
    """The objects, and per detection its object and Doppler."""

    states: ObjectStates
    tracks: Ints  # the id of each detection's object, or -1
    radial_mps: Floats  # over ground, unwrapped; NaN where the unwrapping is not confident


def track_detections(
    detections: Detections,
    times_s: Floats,
    period_mps: float | None,
    *,
    measures_height: bool,
    seeds: Ints | None = None,
) -> Tracking:
    """Track `detections`, whose steps have the increasing `times_s`. `period_mps` is that of wrapped Doppler.

    Moving objects get the ids from 1, the likely ones first and in order of appearance. With `seeds`, only
    the moving objects that contain one of those detections are searched for.
    """
    order, cell_starts = sort_into_cells(detections, len(times_s))
    detections, inverse_order = detections.take(order), np.empty_like(order)
    inverse_order[order] = np.arange(len(order))
    # Over a short window, a given peak's height and strength tell it from its neighbours.
    seed_features = np.zeros(2 if period_mps and seeds is not None else 0)
    index = SearchIndex(detections, cell_starts, times_s, float(period_mps or 0), seed_features)
    measure_clutter(index)
    step_s = float(np.median(np.diff(times_s))) if len(times_s) > 1 else _DEFAULT_STEP_S
    moving_states = _track_moving_objects(
        index, _list_seeds(index) if seeds is None else inverse_order[seeds], step_s
    )

    tracks, radial_mps = detections["track"].copy(), detections["radial_mps"].copy()
    is_unassigned = tracks == UNASSIGNED
    is_static = ~detections["is_moving"] | (np.abs(radial_mps) <= (0 if period_mps else _MIN_UNCONFIRMED_MPS))
    groups, static_states = group_static_detections(
        detections, is_unassigned & is_static, moving_states, step_s, measures_height
    )
    first_static_id = tracks.max(initial=-1) + 1
    tracks[groups >= 0] = groups[groups >= 0] + first_static_id
    tables = [moving_states, replace(static_states, track=static_states.track + first_static_id)]
    if period_mps:
        radial_mps = _unwrap_doppler(
            detections, moving_states, np.append(static_states.sweep_count, 0)[groups]
        )
    else:
        is_unconfirmed = is_unassigned & ~is_static & ~detections["is_ambiguous"]
        is_clutter = len(times_s) >= _MIN_CLUTTER_STEP_COUNT and step_s <= _MAX_CLUTTER_STEP_S
        if not is_clutter:
            tables[0] = replace(
                moving_states, existence=np.maximum(moving_states.existence, _SPARSE_EXISTENCE)
            )
        unconfirmed = build_unconfirmed_states(
            detections[is_unconfirmed], 0.0 if is_clutter else _SPARSE_EXISTENCE, step_s
        )
        tables.append(replace(unconfirmed, track=unconfirmed.track + first_static_id + len(static_states)))
        tracks[is_unconfirmed] = tables[-1].track
    states = concatenate_tables(tables)
    tracks[tracks >= 0] += 1
    return Tracking(replace(states, track=states.track + 1), tracks[inverse_order], radial_mps[inverse_order])


def _unwrap_doppler(detections: Detections, moving_states: ObjectStates, static_step_counts: Ints) -> Floats:
    """Return `Tracking.radial_mps`. `static_step_counts` are those of each detection's static group, or 0."""
    static_mps = np.where(detections["is_blind_if_static"], 0, detections["radial_mps"])
    has_unlikely_track = np.isin(
        detections["track"], moving_states.track[moving_states.existence < MIN_EXISTENCE]
    )
    static_counts = np.where(has_unlikely_track, detections["static_count"], static_step_counts)
    is_static = (static_counts >= _MIN_STATIC_STEP_COUNT) & (np.abs(static_mps) < _MAX_RESIDUAL_MPS)
    is_moving = np.isin(
        detections["track"], moving_states.track[moving_states.existence >= _MIN_UNWRAPPED_EXISTENCE]
    )
    is_moving &= detections["is_inlier"] & (np.abs(detections["track_residual_mps"]) < _MAX_RESIDUAL_MPS)
    is_moving &= detections["range_m"] > _MIN_UNWRAPPED_RANGE_M
    return np.select([is_moving, is_static], [detections["unwrapped_mps"], static_mps], np.nan)


def _list_seeds(index: SearchIndex) -> Ints:
    """Return the detections that may start a track, those of fast objects with many returns first."""
    detections = index.detections
    is_seed = detections["is_moving"] & ~detections["is_ambiguous"]
    if index.period_mps:  # an object that moves by whole periods has static Doppler, but leaves no cluster
        is_seed |= detections["static_count"] < _MIN_STATIC_STEP_COUNT
    seeds = np.flatnonzero(is_seed)
    speed_mps = np.minimum(np.abs(detections["radial_mps"][seeds]), MAX_WALKING_SPEED_MPS + 1.5)
    ranked_seeds: Ints = seeds[
        np.argsort(-speed_mps * (detections["moving_count"][seeds] + 1), kind="stable")
    ]
    return ranked_seeds


def _track_moving_objects(index: SearchIndex, seeds: Ints, step_s: float) -> ObjectStates:
    """Return the moving objects' states, with ids from zero, and set the detections' `track` to those."""
    detections, times_s, period_mps = index.detections, index.times_s, index.period_mps
    score, walking_flag, wrap_margin = find_fragments(index, seeds).T
    indices = np.flatnonzero(detections["track"] != UNASSIGNED)
    members = detections.take(indices)  # about a tenth of the detections, so later steps are faster

    is_evidence = (members["is_inlier"] & members["is_moving"]) | bool(period_mps)
    is_kept = _sum_by_track(members, is_evidence, len(score)) >= _MIN_MEMBER_COUNT
    is_kept &= score >= min(_MIN_SCORE, _MIN_SCORE_PER_STEP * len(times_s))
    if period_mps:
        is_kept &= wrap_margin >= (_MIN_SEEDED_WRAP_MARGIN if len(index.seed_features) else _MIN_WRAP_MARGIN)
    _renumber_tracks(members, np.where(is_kept, is_kept.cumsum() - 1, UNASSIGNED))
    fragments = smooth_fragments(members, times_s, walking_flag[is_kept] > 0, step_s)

    first_fragments, merged_tracks = merge_fragments(fragments)
    _renumber_tracks(members, merged_tracks)
    is_pedestrian = _classify_pedestrians(
        members, fragments, merged_tracks, walking_flag[is_kept][first_fragments] > 0, detections
    )
    states, _, starts, drift_mps = smooth_fragments(members, times_s, is_pedestrian, step_s)

    detections["track"][indices] = members["track"]
    shadow_counts = _sum_by_track(members, find_shadowed(index)[indices], len(first_fragments))
    score = np.bincount(merged_tracks, score[is_kept])
    log_odds = (
        _SCORE_WEIGHT * np.log(score * max(_FULL_STEP_COUNT / len(times_s), 1) / _NEUTRAL_SCORE)
        + _RATE_WEIGHT * np.log(score / np.diff(starts) / _NEUTRAL_RATE)
        - _SHADOW_WEIGHT
        * (shadow_counts / _sum_by_track(members, None, len(first_fragments)) - _NEUTRAL_SHADOW)
    )
    existence = 1 / (1 + np.exp(-log_odds))
    first, last = states[starts[:-1]], states[starts[1:] - 1]
    is_standing = (np.abs(last.position_m - first.position_m) < _MIN_TRAVEL_M) & (
        last.time_s - first.time_s > _MIN_TRAVEL_TIME_S
    )
    existence[is_standing & ~is_pedestrian] *= _STANDING_FACTOR
    if period_mps:
        existence[np.abs(drift_mps) > _MAX_DRIFT_PERIODS * period_mps] = 0
    ranks = np.lexsort([states.time_s[starts[:-1]], existence < MIN_EXISTENCE]).argsort()
    _renumber_tracks(members, ranks)
    detections[indices] = members
    return replace(states, track=ranks[states.track], existence=existence[states.track])


def _classify_pedestrians(
    members: Detections, fragments: Fragments, merged_tracks: Ints, is_walking: Bools, detections: Detections
) -> Bools:
    """Return whether each merged track is a pedestrian. `is_walking` is its first fragment's class."""
    if not len(is_walking):
        return is_walking
    counts, state_tracks = (
        _sum_by_track(members, None, len(is_walking)),
        merged_tracks[fragments.states.track],
    )
    speed_mps = np.bincount(state_tracks, np.abs(fragments.states.velocity_mps)) / np.bincount(state_tracks)
    fast_counts = _sum_by_track(
        members, np.abs(members["unwrapped_mps"]) > MAX_WALKING_SPEED_MPS, len(counts)
    )
    # A group of pedestrians fits the vehicle model, but reflects less than the typical return.
    is_weak = _sum_by_track(members, members["strength_db"], len(counts)) / counts < np.median(
        detections["strength_db"][::8]
    )
    is_pedestrian: Bools = (
        (speed_mps < MAX_WALKING_SPEED_MPS) & (fast_counts < counts / 10) & (is_walking | is_weak)
    )
    return is_pedestrian


def _sum_by_track(detections: Detections, values: Floats | Bools | None, track_count: int) -> Floats:
    sums: Floats = np.bincount(detections["track"] + 1, values, track_count + 1)[1:].astype(float)
    return sums


def _renumber_tracks(detections: Detections, new_tracks: Ints) -> None:
    detections["track"] = np.append(new_tracks, UNASSIGNED)[detections["track"]]
