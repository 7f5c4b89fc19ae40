"""The angular extent of each mask in world axes, and the links between one object's masks over time.

An azimuth is the world bearing of a ray, counterclockwise in radians. A slope is its rise per metre of
horizontal range. Neither depends on the camera's rotation or on its lens.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dopplerlens.core.datasets.records import CameraRecord, SceneData
from dopplerlens.core.masks.instances import LARGE_VEHICLE_CATEGORIES, PRIORS, Instance
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

_BORDER_PX = 4  # a mask this close to the image's border is truncated
_CONTACT_PX = 3  # masks this close touch, so that one may occlude the other
_BOX_WEIGHT = 0.5  # of the detector's box, against the mask's bounds

_HALF_WINDOW_US, _WINDOW_STEP_US = 2_100_000, 300_000
_MAX_LINK_GAP_S = 1.1
_MAX_LINK_COST = 7.0  # a negative log likelihood, relative to a perfect match
_RANGE_ERROR = 0.2  # relative, of a range from a size prior
_COLOUR_STD = 0.22  # of log intensities


class Silhouettes(Struct, frozen=True, eq=False):
    """The objects of one image, as arrays with a row per instance."""

    camera_record: CameraRecord
    instances: Sequence[Instance]
    edges: Floats  # (N, 4): the left and right azimuths, and the top and bottom slopes
    is_edge_hidden: Bools  # (N, 4): by the image's border or by a nearer object
    log_colours: Floats  # (N, 9), from `Instance.appearance`

    @property
    def camera_position_m(self) -> Floats:
        return self.camera_record.world_from_camera[:3, 3]

    @property
    def azimuths_rad(self) -> Floats:
        return (self.edges[:, 0] + self.edges[:, 1]) / 2

    @property
    def heights(self) -> Floats:
        """Each object's height divided by its range."""
        return np.maximum(self.edges[:, 2] - self.edges[:, 3], 1e-4)


def select_window_records(scene_data: SceneData, camera_record: CameraRecord) -> tuple[CameraRecord, ...]:
    """Return the frames' images within `_HALF_WINDOW_US` of `camera_record`, without it, in time order.

    A fast camera is thinned on a fixed grid of times, so that adjacent windows share their images.
    """
    records_by_step: dict[int, CameraRecord] = {}
    for frame in scene_data.frames:
        if record := frame.camera_records.get(camera_record.sensor):
            records_by_step.setdefault(record.timestamp_us // _WINDOW_STEP_US, record)
    return tuple(
        record
        for record in records_by_step.values()
        if 0.4 * _WINDOW_STEP_US < abs(record.timestamp_us - camera_record.timestamp_us) < _HALF_WINDOW_US
    )


def wrap_angle(angle_rad: Floats) -> Floats:
    wrapped_rad: Floats = angle_rad - 2 * np.pi * np.rint(angle_rad / (2 * np.pi))
    return wrapped_rad


def compute_world_rays(camera_record: CameraRecord, uv: Floats) -> Floats:
    """Return the (N, 3) rays through the pixels `uv` in world axes, scaled to a horizontal range of 1."""
    rays = camera_record.camera.compute_rays(uv) @ camera_record.world_from_camera[:3, :3].T
    scaled_rays: Floats = rays / np.hypot(rays[:, :1], rays[:, 1:2]).clip(min=1e-6)
    return scaled_rays


@lru_cache(maxsize=64)
def measure_silhouettes(camera_record: CameraRecord, instances: tuple[Instance, ...]) -> Silhouettes:
    edges = np.array([_measure_edges(camera_record, instance) for instance in instances]).reshape(-1, 4)
    is_edge_hidden = [_find_hidden_edges(camera_record, instance, instances) for instance in instances]
    colours = np.array([list(instance.appearance) for instance in instances], float).reshape(-1, 9)
    return Silhouettes(
        camera_record, instances, edges, np.array(is_edge_hidden, bool).reshape(-1, 4), np.log(colours + 20)
    )


def _measure_edges(camera_record: CameraRecord, instance: Instance) -> list[float]:
    # The mask's outline, stretched to the mean of its bounds and the box, whose errors are independent.
    bounds_px = np.array(instance.bounds_px, float)
    box_px = bounds_px + _BOX_WEIGHT * (instance.box_px - bounds_px)
    outline_px = np.concatenate(instance.outlines_px)
    fractions = (outline_px - outline_px.min(axis=0)) / np.ptp(outline_px, axis=0).clip(min=1)
    rays = compute_world_rays(camera_record, box_px[:2] + fractions * (box_px[2:] - box_px[:2]))
    azimuths_rad = np.arctan2(rays[:, 1], rays[:, 0])
    azimuths_rad = azimuths_rad[0] + wrap_angle(azimuths_rad - azimuths_rad[0])
    return [azimuths_rad.max(), azimuths_rad.min(), float(rays[:, 2].max()), float(rays[:, 2].min())]


def _find_hidden_edges(
    camera_record: CameraRecord, instance: Instance, instances: Sequence[Instance]
) -> list[bool]:
    """Return whether the left, right, top and bottom edges may lie outside the visible mask."""
    left, top, right, bottom = instance.bounds_px
    box_left, box_top, box_right, box_bottom = instance.box_px
    is_hidden = [
        min(left, box_left) < _BORDER_PX,
        max(right, box_right) > camera_record.camera.width - _BORDER_PX,
        min(top, box_top) < _BORDER_PX,
        max(bottom, box_bottom) > camera_record.camera.height - _BORDER_PX,
    ]
    for other in instances:
        other_left, other_top, other_right, other_bottom = other.bounds_px
        if other_bottom <= bottom + 1 or other_top > bottom + _CONTACT_PX:
            continue
        if min(bottom, other_bottom) - max(top, other_top) > (bottom - top) / 3:
            is_hidden[0] |= other_left < left < other_right + _CONTACT_PX
            is_hidden[1] |= other_left - _CONTACT_PX < right < other_right
        is_hidden[3] |= min(right, other_right) - max(left, other_left) > (right - left) * 0.7
    return is_hidden


class _LinkState(NamedTuple):
    """The last observation of each object that is being followed."""

    time_s: Floats
    camera_xy_m: Floats  # (N, 2)
    offset_m: Floats  # (N, 2) from the camera, at the range that the size prior gives
    aspect_ratios: Floats
    is_truncated: Bools
    log_colours: Floats
    velocity_mps: Floats  # (N, 2); NaN before the first link


def link_silhouettes(window: Sequence[Silhouettes], reference_index: int) -> Ints:
    """Return the (objects, images) instance index of each object of the reference image; -1 if unseen.

    `window` is in time order. Objects are followed from the reference image to each end of it.
    """
    from scipy.optimize import linear_sum_assignment

    reference = window[reference_index]
    links = np.full((len(reference.instances), len(window)), -1)
    links[:, reference_index] = object_indices = np.arange(len(links))
    heights_m = np.array([PRIORS[instance.category].size_m[2] for instance in reference.instances])
    first_velocity_mps = np.full((len(links), 2), np.nan)
    for image_indices in (range(reference_index + 1, len(window)), range(reference_index - 1, -1, -1)):
        state = _observe_objects(reference, object_indices, heights_m)
        state.velocity_mps[:] = first_velocity_mps
        for image_index in image_indices:
            costs = _compute_link_costs(state, reference.instances, heights_m, window[image_index])
            rows, columns = linear_sum_assignment(costs.clip(max=_MAX_LINK_COST))
            is_linked = costs[rows, columns] < _MAX_LINK_COST
            rows, columns = rows[is_linked], columns[is_linked]
            links[rows, image_index] = columns
            observed = _observe_objects(window[image_index], columns, heights_m[rows])
            displacement_m = (
                observed.camera_xy_m + observed.offset_m - (state.camera_xy_m + state.offset_m)[rows]
            )
            observed.velocity_mps[:] = displacement_m / (observed.time_s - state.time_s[rows])[:, None]
            for state_values, observed_values in zip(state, observed, strict=True):
                state_values[rows] = observed_values
            if image_index == reference_index + 1:
                first_velocity_mps = state.velocity_mps.copy()
    return links


def _observe_objects(silhouettes: Silhouettes, indices: Ints, heights_m: Floats) -> _LinkState:
    azimuths_rad = silhouettes.azimuths_rad[indices]
    heights = silhouettes.heights[indices]
    return _LinkState(
        np.full(len(indices), silhouettes.camera_record.timestamp_us * 1e-6),
        np.tile(silhouettes.camera_position_m[:2], (len(indices), 1)),
        np.column_stack([np.cos(azimuths_rad), np.sin(azimuths_rad)]) * (heights_m / heights)[:, None],
        (silhouettes.edges[indices, 0] - silhouettes.edges[indices, 1]).clip(min=1e-4) / heights,
        silhouettes.is_edge_hidden[indices].any(axis=1),
        silhouettes.log_colours[indices],
        np.full((len(indices), 2), np.nan),
    )


def _compute_link_costs(
    state: _LinkState, instances: Sequence[Instance], heights_m: Floats, candidates: Silhouettes
) -> Floats:
    """Return (objects, candidates) negative log likelihoods of azimuth, size and colour.

    The motion is a mixture: an object stands still, keeps its offset from the camera, keeps its last
    velocity, or moves at any speed that is usual for its class.
    """
    signed_gap_s = candidates.camera_record.timestamp_us * 1e-6 - state.time_s
    gap_s = np.abs(signed_gap_s)
    camera_shift_m = candidates.camera_position_m[:2] - state.camera_xy_m
    speed_std_mps = np.array([PRIORS[instance.category].speed_std_mps for instance in instances]) + 1
    static_offset_m = state.offset_m - camera_shift_m
    has_velocity = np.isfinite(state.velocity_mps[:, 0])
    last_displacement_m = np.nan_to_num(state.velocity_mps) * signed_gap_s[:, None]
    parallax_m = _RANGE_ERROR * np.hypot(*camera_shift_m.T)
    is_vehicle = speed_std_mps > 3
    hypotheses = (  # the weight, the predicted offset, and its standard deviations across and along the ray
        (0.4, static_offset_m, 0.1 * gap_s, parallax_m),
        (0.2 * is_vehicle, state.offset_m, gap_s, 2 * gap_s),
        (1.0 * has_velocity, static_offset_m + last_displacement_m, 0.8 * gap_s, 2 * gap_s),
        (0.3, static_offset_m, speed_std_mps * gap_s * 0.7, speed_std_mps * gap_s * 1.3 + parallax_m),
    )
    is_truncated = state.is_truncated[:, None] | candidates.is_edge_hidden.any(axis=1)
    aspect_ratios = (candidates.edges[:, 0] - candidates.edges[:, 1]).clip(min=1e-4) / candidates.heights
    azimuth_noise_rad = 0.003 + candidates.heights * aspect_ratios * (0.08 + 0.2 * is_truncated)
    size_noise = 0.1 + 0.1 * is_truncated
    last_azimuths_rad = np.arctan2(state.offset_m[:, 1], state.offset_m[:, 0])
    likelihoods = np.zeros(is_truncated.shape)
    for weight, offset_m, tangential_std_m, radial_std_m in hypotheses:
        range_m = np.hypot(*offset_m.T).clip(min=1)
        azimuths_rad = np.arctan2(offset_m[:, 1], offset_m[:, 0])
        turn_rad = _RANGE_ERROR * wrap_angle(azimuths_rad - last_azimuths_rad)
        azimuth_std_rad = np.hypot(azimuth_noise_rad, np.hypot(tangential_std_m / range_m, turn_rad)[:, None])
        size_std = np.hypot(size_noise, (radial_std_m / range_m)[:, None])
        squared_errors = (wrap_angle(candidates.azimuths_rad - azimuths_rad[:, None]) / azimuth_std_rad) ** 2
        squared_errors += (np.log(candidates.heights * (range_m / heights_m)[:, None]) / size_std) ** 2
        densities = np.exp(-squared_errors / 2) * azimuth_noise_rad / azimuth_std_rad * size_noise / size_std
        likelihoods += np.reshape(weight, (-1, 1)) * densities

    colour_costs = ((state.log_colours[:, None] - candidates.log_colours) ** 2).mean(axis=2) / _COLOUR_STD**2
    shape_costs = (np.log(aspect_ratios / state.aspect_ratios[:, None]) / (0.3 + 0.4 * is_truncated)) ** 2 / 2
    kinds, candidate_kinds = (
        np.array([_get_link_kind(instance) for instance in group], str)
        for group in (instances, candidates.instances)
    )
    is_allowed = (kinds[:, None] == candidate_kinds) & ((gap_s > 0) & (gap_s < _MAX_LINK_GAP_S))[:, None]
    costs = -np.log(likelihoods + 1e-30) + 1.5 * np.log1p(colour_costs) + shape_costs
    return np.where(is_allowed, costs, np.inf)


def _get_link_kind(instance: Instance) -> str:
    """Return a key that is equal for the classes that a detector confuses."""
    return "vehicle" if instance.category in LARGE_VEHICLE_CATEGORIES else "other"
