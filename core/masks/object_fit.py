"""Fit a rigid body on a smooth ground path to each object's silhouettes in a window of images.

Range comes from the ground contact and the size prior, range rate from the change in size, and tangential
speed from the bearing. Each object is fitted under several hypotheses, such as parked or driving along the
road, and their marginal likelihoods give the probability that it moves. Under "parked", the ego motion
triangulates the object, so that hypothesis survives only if all views agree on one plausible body.

All fits of a window run as one batch of Levenberg-Marquardt problems.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dopplerlens.core.masks.body_model import (
    DEGREES_OF_FREEDOM,
    BodyModel,
    Measurements,
    Observations,
    Parameter,
    RadarMeasurements,
    collect_observations,
    solve_batch,
)
from dopplerlens.core.masks.instances import LARGE_VEHICLE_CATEGORIES, PRIORS, Category
from dopplerlens.core.masks.silhouettes import Silhouettes
from dopplerlens.core.utils.arrays import Floats, Ints

_ROAD_SLOPE_STD = 0.008  # between the camera and one object, beyond the slope that all objects share
_WALKING_SPEED_MPS, _WALKING_SPEED_STD_MPS = 1.3, 0.35
_RUNNING_SPEED_STD_MPS = 4.0  # also of a rider whose scooter or bicycle was not detected
_DEFAULT_CAMERA_HEIGHT_M = 1.6
_CAMERA_HEIGHT_RANGE_M = (0.8, 4.5)


class ObjectMotion(Struct, frozen=True, eq=False):
    """The estimated state of one object at the reference image, over ground and in world axes."""

    category: Category
    image_count: int  # in which the object was seen
    range_m: float  # horizontal, from the camera to the nearest surface
    moving_probability: float
    velocity_mps: Floats  # (2,); zero if it is more probably stationary
    velocity_covariance: Floats  # (2, 2), about `velocity_mps` and over all hypotheses


class _Hypothesis(NamedTuple):
    object_index: int
    is_moving: bool
    log_probability: float
    means: Floats  # the Gaussian prior of each `Parameter`
    stds: Floats
    initial_values: Floats


def fit_object_motions(
    window: Sequence[Silhouettes],
    reference_index: int,
    links: Ints,
    camera_height_m: float | None = None,
    log_scales: Measurements | None = None,
    radar: RadarMeasurements | None = None,
) -> list[ObjectMotion]:
    """Return the motion of the object in each row of `links`, which is as from `link_silhouettes`.

    `camera_height_m` is above the vehicle's origin, and is refined from the silhouettes. `log_scales` holds
    each object's log size ratio to the previous image that shows it.
    """
    if not len(links):
        return []
    reference_record = window[reference_index].camera_record
    times_us = np.array([silhouettes.camera_record.timestamp_us for silhouettes in window])
    times_s = (times_us - reference_record.timestamp_us) * 1e-6
    camera_xy_m = np.array([silhouettes.camera_position_m[:2] for silhouettes in window])
    camera_xy_m -= camera_xy_m[reference_index]
    observations = collect_observations(window, links, times_s, log_scales, radar)
    road = estimate_road_plane(window, camera_height_m)
    forward = reference_record.world_from_camera[:2, 2]
    travel_m = (
        camera_xy_m[min(reference_index + 1, len(window) - 1)] - camera_xy_m[max(reference_index - 1, 0)]
    )
    road_x, road_y = travel_m if np.hypot(*travel_m) > 0.5 else forward
    ego_speed_mps = float(np.hypot(*(camera_xy_m[-1] - camera_xy_m[0])) / max(np.ptp(times_s), 1e-3))
    categories, hypotheses = [], []
    for object_index, instance_indices in enumerate(links):
        category, log_size, log_size_std = compute_size_prior(window, instance_indices)
        categories.append(category)
        state = _estimate_initial_state(
            observations, object_index, log_size, times_s, camera_xy_m, reference_index
        )
        hypotheses += _list_hypotheses(
            object_index,
            category,
            (log_size, log_size_std),
            state,
            road,
            float(np.arctan2(road_y, road_x)),
            ego_speed_mps,
        )
    object_indices, is_moving, log_probabilities, means, stds, initial_values = map(
        np.array, zip(*hypotheses, strict=True)
    )
    fit_observations = Observations(*(values[object_indices] for values in observations))
    body = BodyModel(times_s, camera_xy_m, reference_index, fit_observations)
    parameters, covariances, log_evidence = solve_batch(body, means, stds, initial_values)
    ranges_m = body.project_bodies(parameters[:, None]).surface_range_m[:, 0, reference_index]
    velocities_mps, velocity_covariances = _compute_velocities(parameters, covariances)
    log_posteriors = log_probabilities + log_evidence
    motions = []
    for object_index, category in enumerate(categories):
        rows = np.flatnonzero(object_indices == object_index)
        weights = np.exp(log_posteriors[rows] - log_posteriors[rows].max())
        weights /= weights.sum()
        moving_probability = float(weights @ is_moving[rows])
        chosen_weights = weights * (is_moving[rows] == (moving_probability > 0.5))
        velocity_mps = np.average(velocities_mps[rows], 0, chosen_weights) * (moving_probability > 0.5)
        errors_mps = velocities_mps[rows] - velocity_mps
        covariance = np.average(
            velocity_covariances[rows] + errors_mps[:, None] * errors_mps[..., None], 0, weights
        )
        image_count = int((links[object_index] >= 0).sum())
        range_m = float(np.average(ranges_m[rows], 0, chosen_weights))
        motions.append(
            ObjectMotion(category, image_count, range_m, moving_probability, velocity_mps, covariance)
        )
    return motions


class RoadPlane(NamedTuple):
    camera_height_m: float
    slope: float  # of the road ahead, in world axes


def estimate_road_plane(window: Sequence[Silhouettes], camera_height_m: float | None) -> RoadPlane:
    """Fit the road to all whole silhouettes: `bottom = slope - camera_height_m * height / height_m`."""
    rows = [
        (edges[3], height / PRIORS[instance.category].size_m[2], PRIORS[instance.category].log_size_std[2])
        for silhouettes in window
        for instance, edges, height, is_hidden in zip(
            silhouettes.instances,
            silhouettes.edges,
            silhouettes.heights,
            silhouettes.is_edge_hidden,
            strict=True,
        )
        if not is_hidden.any()
    ]
    bottoms, inverse_ranges, size_stds = np.array(rows).reshape(-1, 3).T
    is_mounted = camera_height_m is not None and _CAMERA_HEIGHT_RANGE_M[0] < camera_height_m
    travel_m = window[-1].camera_position_m - window[0].camera_position_m
    travel_slope = travel_m[2] / np.hypot(*travel_m[:2]).clip(min=10)
    is_forward = np.sign(travel_m[:2] @ window[0].camera_record.world_from_camera[:2, 2])
    prior = np.array([camera_height_m if is_mounted else _DEFAULT_CAMERA_HEIGHT_M, travel_slope * is_forward])
    prior_precision = np.diag(np.array([0.05 if is_mounted else 0.3, 0.01]) ** -2.0)
    design = np.column_stack([-inverse_ranges, np.ones(len(bottoms))])
    # The images show the same objects again, so together they weigh as much as one.
    variances = (_ROAD_SLOPE_STD**2 + (prior[0] * inverse_ranges * size_stds) ** 2) * len(window)
    estimate = prior
    for _ in range(5):
        weights = 1 / (variances + len(window) * (design @ estimate - bottoms) ** 2 / DEGREES_OF_FREEDOM)
        estimate = np.linalg.solve(
            design.T * weights @ design + prior_precision,
            design.T * weights @ bottoms + prior_precision @ prior,
        )
    return RoadPlane(float(np.clip(estimate[0], *_CAMERA_HEIGHT_RANGE_M)), float(estimate[1]))


def compute_size_prior(
    window: Sequence[Silhouettes], instance_indices: Ints
) -> tuple[Category, Floats, Floats]:
    """Return an object's most frequent class, and the mean and deviation of its log size over all classes."""
    instances = [
        silhouettes.instances[index]
        for silhouettes, index in zip(window, instance_indices, strict=True)
        if index >= 0
    ]
    categories = [instance.category for instance in instances]
    log_sizes = np.log([PRIORS[category].size_m for category in categories])
    variances = np.square([PRIORS[category].log_size_std for category in categories])
    category = max(categories, key=categories.count)
    return category, log_sizes.mean(axis=0), np.sqrt(variances.mean(axis=0) + log_sizes.var(axis=0))


def _estimate_initial_state(
    observations: Observations,
    object_index: int,
    log_size: Floats,
    times_s: Floats,
    camera_xy_m: Floats,
    reference_index: int,
) -> tuple[float, float, Floats]:
    """Return a rough azimuth, range and (2,) velocity, from the size prior alone."""
    left_rad, right_rad, top, bottom, weights = (values[object_index, 0] for values in observations[:5])
    length_m, width_m, height_m = np.exp(log_size)
    azimuths_rad = (left_rad + right_rad) / 2
    ranges_m = height_m / (top - bottom).clip(min=1e-3) + (length_m + width_m) / 4
    positions_m = (
        camera_xy_m + np.column_stack([np.cos(azimuths_rad), np.sin(azimuths_rad)]) * ranges_m[:, None]
    )
    weights = (weights > 0) * np.exp(-(times_s**2))
    centred_s = times_s - np.average(times_s, weights=weights)
    velocity_mps = (weights * centred_s) @ positions_m / (weights @ centred_s**2 + 1e-3)
    return azimuths_rad[reference_index], ranges_m[reference_index], velocity_mps


def _list_hypotheses(
    object_index: int,
    category: Category,
    size_prior: tuple[Floats, Floats],
    initial_state: tuple[float, float, Floats],
    road: RoadPlane,
    road_heading_rad: float,
    ego_speed_mps: float,
) -> list[_Hypothesis]:
    """Return the hypotheses for one object. Most headings are along the road, at `road_heading_rad`."""
    azimuth_rad, range_m, velocity_mps = initial_state
    speed_std_mps = PRIORS[category].speed_std_mps
    if category in (*LARGE_VEHICLE_CATEGORIES, "motorcycle"):  # traffic on a fast road is fast
        speed_std_mps = max(speed_std_mps, ego_speed_mps)
    # Each row: probability, heading, then the deviations of the heading and of its two derivatives, the mean
    # speed, and the deviations of the speed and of its two derivatives.
    rows: list[tuple[float, ...]]
    if category == "pedestrian":
        walking = (0.4, 0.2, 0.1, _WALKING_SPEED_MPS, _WALKING_SPEED_STD_MPS, 0.2, 0.1)
        rows = [(0.35, 0, 1, 0, 0, 0, 0, 0, 0)]
        rows += [(0.6 / 8, turn * np.pi / 4, *walking) for turn in range(8)]
        rows += [(0.05, 0, 0.5, 0.15, 0.08, 0, _RUNNING_SPEED_STD_MPS, 0.5, 0.3)]
    else:
        headings = ((0.55, 0, 0.2), (0.2, np.pi / 2, 0.3), (0.125, np.pi / 4, 0.3), (0.125, -np.pi / 4, 0.3))
        driving = (0.15, 0.08, 0, speed_std_mps, 0.9, 0.6)
        rows = [
            (probability / 2, heading_rad, heading_std_rad, *motion)
            for probability, heading_rad, heading_std_rad in headings
            for motion in ((0, 0, 0, 0, 0, 0), driving)
        ]
    hypotheses = []
    for probability, heading_rad, *heading_stds, speed_mps, speed_std, acceleration_std, jerk_std in rows:
        heading_rad += road_heading_rad
        motion_means = (heading_rad, 0, 0, speed_mps, 0, 0)
        motion_stds = (*heading_stds, speed_std, acceleration_std, jerk_std)
        means = np.array(
            [
                azimuth_rad,
                np.log(range_m),
                *motion_means,
                *size_prior[0],
                road.slope,
                np.log(road.camera_height_m),
            ]
        )
        stds = np.array([0.3, 1.0, *motion_stds, *size_prior[1], _ROAD_SLOPE_STD, 0.05])
        initial_values = means.copy()
        if speed_std and not speed_mps:
            initial_values[Parameter.SPEED] = velocity_mps @ (np.cos(heading_rad), np.sin(heading_rad))
        hypotheses.append(
            _Hypothesis(object_index, speed_std > 0, np.log(probability), means, stds, initial_values)
        )
    return hypotheses


def _compute_velocities(parameters: Floats, covariances: Floats) -> tuple[Floats, Floats]:
    """Return the (fits, 2) velocities and their (fits, 2, 2) covariances."""
    indices = [Parameter.SPEED, Parameter.HEADING]
    speed_mps, heading_rad = parameters[:, indices].T
    cosine, sine = np.cos(heading_rad), np.sin(heading_rad)
    jacobians = np.moveaxis(np.array([[cosine, -speed_mps * sine], [sine, speed_mps * cosine]]), 2, 0)
    velocity_covariances = jacobians @ covariances[:, indices][:, :, indices] @ jacobians.swapaxes(1, 2)
    return jacobians[:, :, 0] * speed_mps[:, None], velocity_covariances
