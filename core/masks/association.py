"""Associate the masks of an image with 3D tracks, by their agreement over a window of images.

One image cannot tell a car from the barrier behind it, since both have its bearing and a plausible range.
Over time, only the right track keeps the mask's bearing, and closes in as fast as the mask grows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.masks.object_fit import RoadPlane, compute_size_prior
from dopplerlens.core.masks.silhouettes import Silhouettes, wrap_angle
from dopplerlens.core.utils.arrays import Floats, Ints

_MATCH_SCORE = 3.5  # the log likelihood ratio of a perfect match in one image
_HIDDEN_EDGE_COST = 0.6  # a hidden edge fits more boxes, so fitting one is less evidence
_MIN_IMAGE_SCORE = -3.0  # so that one wrong link does not undo the others
_PRIOR_WEIGHT = 0.5  # in images, of a score of zero
_TIME_SCALE_S = 1.5  # of the Gaussian weight of the images around the reference image
_AZIMUTH_STD_RAD, _LATERAL_STD_M = 0.013, 0.35  # of a track's position
_GROUP_LATERAL_STD_M = 0.8  # of a pedestrian's, since radar merges people who walk together
_KERB_HEIGHT_M = 0.15  # on which a pedestrian may stand
_MASK_HEIGHT_STD = 0.06  # relative
_SLOPE_STD = 0.008  # of the ground contact
_SCALE_DRIFT_STD = 0.07  # of the log ratio of a mask's height to the height that the track's range implies


class BoxGeometry(NamedTuple):
    """The (N,) azimuth of each box's centre from a camera, and the horizontal range to its nearest point."""

    azimuths_rad: Floats
    ranges_m: Floats


def compute_box_geometry(boxes: Boxes, camera_position_m: Floats) -> BoxGeometry:
    offsets_m = boxes.centres_m - camera_position_m
    local_offsets_m = np.einsum("ni,nij->nj", offsets_m, boxes.world_from_box[:, :3, :2])
    gaps_m = (np.abs(local_offsets_m) - boxes.size_m[:, :2] / 2).clip(min=0)
    return BoxGeometry(np.arctan2(offsets_m[:, 1], offsets_m[:, 0]), np.hypot(*gaps_m.T).clip(min=0.5))


def score_associations(
    window: Sequence[Silhouettes], reference_index: int, links: Ints, boxes: Sequence[Boxes], road: RoadPlane
) -> Floats:
    """Return the (objects, reference boxes) log likelihood ratios that a mask shows a box.

    `boxes` has the tracks at the timestamp of each image of `window`.
    """
    reference = window[reference_index]
    tracks = boxes[reference_index].tracks
    categories, log_sizes, log_size_stds = map(
        np.array,
        zip(*(compute_size_prior(window, instance_indices) for instance_indices in links), strict=True),
    )
    half_lengths_m, heights_m = np.exp(log_sizes[:, :1]) / 2, np.exp(log_sizes[:, 2:])
    height_stds = log_size_stds[:, 2:] + _MASK_HEIGHT_STD
    is_pedestrian = categories[:, None] == "pedestrian"
    lateral_stds_m = np.where(is_pedestrian, _GROUP_LATERAL_STD_M, _LATERAL_STD_M)
    contact_stds_m = 0.08 * road.camera_height_m + _KERB_HEIGHT_M * is_pedestrian
    shape = (len(window), len(links), len(tracks))
    weights, scores, log_scales = np.zeros(shape), np.zeros(shape), np.zeros(shape)
    is_whole = np.zeros(shape, bool)
    for image_index, (silhouettes, image_boxes) in enumerate(zip(window, boxes, strict=True)):
        indices_by_track = {track: index for index, track in enumerate(image_boxes.tracks)}
        box_indices = np.array([indices_by_track.get(track, -1) for track in tracks], int)
        instance_indices = links[:, image_index]
        if (box_indices < 0).all() or (instance_indices < 0).all():
            continue
        azimuths_rad, ranges_m = (
            values[box_indices] for values in compute_box_geometry(image_boxes, silhouettes.camera_position_m)
        )
        left_rad, right_rad, top, bottom = silhouettes.edges[instance_indices].T[..., None]
        is_left_hidden, is_right_hidden, *is_end_hidden = silhouettes.is_edge_hidden[instance_indices].T[
            ..., None
        ]
        half_width_rad = (left_rad - right_rad) / 2
        offsets_rad = wrap_angle(azimuths_rad - (left_rad + right_rad) / 2)
        # Beyond a hidden side, the centre of the body may lie up to half a length outside the mask.
        slack_rad = np.where(offsets_rad > 0, is_left_hidden, is_right_hidden) * half_lengths_m / ranges_m
        azimuth_errors = (np.abs(offsets_rad) - slack_rad).clip(min=0) / np.hypot(
            0.4 * half_width_rad, np.hypot(_AZIMUTH_STD_RAD, lateral_stds_m / ranges_m)
        )
        log_scales[image_index] = np.log((top - bottom).clip(min=1e-4) * ranges_m / heights_m)
        is_truncated = is_end_hidden[0] | is_end_hidden[1]
        size_errors = np.where(is_truncated, log_scales[image_index].clip(min=0), log_scales[image_index])
        contact_errors = (bottom - road.slope + road.camera_height_m / ranges_m) / np.hypot(
            _SLOPE_STD, contact_stds_m / ranges_m
        )
        contact_errors = np.where(is_end_hidden[1], contact_errors.clip(max=0), contact_errors)
        costs = azimuth_errors**2 / 2 + sum(
            2 * np.log1p(errors**2 / 3) for errors in (size_errors / height_stds, contact_errors)
        )
        hidden_counts = silhouettes.is_edge_hidden[instance_indices].sum(axis=1, keepdims=True)
        costs += _HIDDEN_EDGE_COST * hidden_counts * ~is_pedestrian
        scores[image_index] = (_MATCH_SCORE - costs).clip(min=_MIN_IMAGE_SCORE)
        gap_s = (silhouettes.camera_record.timestamp_us - reference.camera_record.timestamp_us) * 1e-6
        is_observed = (instance_indices >= 0)[:, None] & (box_indices >= 0)
        weights[image_index] = is_observed * np.exp(-((gap_s / _TIME_SCALE_S) ** 2) / 2)
        is_whole[image_index] = ~silhouettes.is_edge_hidden[instance_indices].any(axis=1)[:, None]

    scale_weights = weights * is_whole + 1e-9
    deviations = np.abs(log_scales - np.average(log_scales, 0, scale_weights)) * (scale_weights > 1e-6)
    drift_costs = 2 * np.log1p((np.average(deviations, 0, scale_weights) / _SCALE_DRIFT_STD) ** 2 / 3)
    mean_scores: Floats = (weights * scores).sum(axis=0) / (weights.sum(axis=0) + _PRIOR_WEIGHT)
    return np.where(scores[reference_index] > _MIN_IMAGE_SCORE, mean_scores - drift_costs, _MIN_IMAGE_SCORE)


def assign_boxes(scores: Floats) -> Ints:
    """Return each object's box index, one to one and for the highest total score, or -1 for none."""
    from scipy.optimize import linear_sum_assignment

    box_indices = np.full(len(scores), -1)
    rows, columns = linear_sum_assignment(scores.clip(min=0), maximize=True)
    is_matched = scores[rows, columns] > 0
    box_indices[rows[is_matched]] = columns[is_matched]
    return box_indices
