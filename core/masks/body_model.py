"""The measurement model of a rigid body on a smooth ground path, and a batched solver for its parameters."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from dopplerlens.core.masks.silhouettes import Silhouettes, wrap_angle
from dopplerlens.core.utils.arrays import Bools, Floats, Ints

_ITERATION_COUNT = 12
_FINITE_DIFFERENCE = 1e-4  # in prior standard deviations
DEGREES_OF_FREEDOM = 3  # of the Student-t noise: masks leak, and unknown things occlude them
_EDGE_NOISE_PX, _EDGE_NOISE_FRACTION = 1.5, 0.03  # the fraction is of the silhouette's size
_YAW_NOISE_RAD, _PITCH_NOISE_RAD = 0.001, 0.004  # of a pose, including the suspension's movement
_PATH_HORIZON_S = 1.5  # at this time from the reference image, the path's own error doubles the variance


class Parameter(IntEnum):
    """The columns of a parameter vector. Positions and motion are those at the reference image."""

    AZIMUTH = 0
    LOG_RANGE = 1
    HEADING = 2
    YAW_RATE = 3
    YAW_ACCELERATION = 4
    SPEED = 5  # signed, along the heading
    ACCELERATION = 6
    JERK = 7
    LOG_LENGTH = 8
    LOG_WIDTH = 9
    LOG_HEIGHT = 10
    ROAD_SLOPE = 11
    LOG_CAMERA_HEIGHT = 12


class Measurements(NamedTuple):
    """Optional (objects, images) measurements beyond the silhouettes. NaN values are absent."""

    values: Floats
    std: Floats


class RadarMeasurements(NamedTuple):
    range_m: Measurements  # horizontal, from the camera to the nearest surface
    radial_ground_mps: Measurements  # along `azimuths_rad`
    azimuths_rad: Floats


class Observations(NamedTuple):
    """Arrays of shape (fits, 1, images). The second axis broadcasts over perturbed parameter vectors."""

    left_rad: Floats
    right_rad: Floats
    top: Floats
    bottom: Floats
    azimuth_weights: Floats  # reciprocal standard deviations; zero where the object was not seen
    height_weights: Floats
    slope_weights: Floats
    is_left_hidden: Bools
    is_right_hidden: Bools
    is_top_hidden: Bools
    is_bottom_hidden: Bools
    previous_indices: Ints  # of the previous image that shows the object
    log_scales: Floats  # of the object's size, relative to that image
    scale_weights: Floats
    radar_range_m: Floats
    radar_range_weights: Floats
    radial_mps: Floats
    radial_weights: Floats
    radar_azimuths_rad: Floats


def collect_observations(
    window: Sequence[Silhouettes],
    links: Ints,
    times_s: Floats,
    log_scales: Measurements | None,
    radar: RadarMeasurements | None,
) -> Observations:
    is_seen = links >= 0
    edges = np.zeros((*links.shape, 4))
    is_hidden = np.zeros(edges.shape, bool)
    for image_index, silhouettes in enumerate(window):
        instance_indices = links[is_seen[:, image_index], image_index]
        edges[is_seen[:, image_index], image_index] = silhouettes.edges[instance_indices]
        is_hidden[is_seen[:, image_index], image_index] = silhouettes.is_edge_hidden[instance_indices]
    left_rad, right_rad, top, bottom = np.moveaxis(edges, 2, 0)
    pixel_noise = _EDGE_NOISE_PX / window[0].camera_record.camera.intrinsics[0, 0]
    time_weights = 1 / np.sqrt(1 + (times_s / _PATH_HORIZON_S) ** 4)
    # If a side is hidden, the nearest part of the body may be too.
    height_noise = pixel_noise + _EDGE_NOISE_FRACTION * (top - bottom) * (
        1 + 2 * is_hidden[..., :2].any(axis=2)
    )
    azimuth_noise_rad = pixel_noise + _EDGE_NOISE_FRACTION * (left_rad - right_rad) + _YAW_NOISE_RAD
    seen_indices = np.maximum.accumulate(is_seen * np.arange(len(window)), axis=1)

    def unpack(measurements: Measurements | None) -> tuple[Floats, Floats]:
        values, std = measurements or (np.full(links.shape, np.nan), 1)
        return np.nan_to_num(values), np.where(np.isnan(values), 0, time_weights / std)

    arrays = (
        left_rad,
        right_rad,
        top,
        bottom,
        is_seen * time_weights / azimuth_noise_rad,
        is_seen * time_weights / height_noise,
        is_seen * time_weights / np.hypot(height_noise, _PITCH_NOISE_RAD),
        *np.moveaxis(is_hidden, 2, 0),
        np.pad(seen_indices[:, :-1], ((0, 0), (1, 0))),
        *unpack(log_scales),
        *unpack(radar.range_m if radar else None),
        *unpack(radar.radial_ground_mps if radar else None),
        np.nan_to_num(radar.azimuths_rad) if radar else np.zeros(links.shape),
    )
    return Observations._make(values[:, None] for values in arrays)


class Projection(NamedTuple):
    left_rad: Floats
    right_rad: Floats
    top: Floats
    bottom: Floats
    surface_range_m: Floats
    heading_rad: Floats
    speed_mps: Floats


class BodyModel(NamedTuple):
    """Predicts what each image shows of a box with rounded corners."""

    times_s: Floats
    camera_xy_m: Floats  # (images, 2), relative to the reference image's camera
    reference_index: int
    observations: Observations

    def project_bodies(self, parameters: Floats) -> Projection:
        """Return (fits, variants, images) arrays for (fits, variants, len(Parameter)) `parameters`."""
        azimuth_rad, log_range, heading, yaw_rate, yaw_acceleration, speed, acceleration, jerk, *rest = (
            np.moveaxis(parameters[..., None], 2, 0)
        )
        length_m, width_m, height_m = np.exp(rest[:3])
        road_slope, camera_height_m = rest[3], np.exp(rest[4])
        times_s = self.times_s
        heading_rad = heading + times_s * (yaw_rate + times_s * yaw_acceleration / 2)
        speed_mps = speed + times_s * (acceleration + times_s * jerk / 2)
        cosine, sine = np.cos(heading_rad), np.sin(heading_rad)
        integral = self._build_integration_matrix()
        x_m = (
            np.exp(log_range) * np.cos(azimuth_rad) + (speed_mps * cosine) @ integral - self.camera_xy_m[:, 0]
        )
        y_m = np.exp(log_range) * np.sin(azimuth_rad) + (speed_mps * sine) @ integral - self.camera_xy_m[:, 1]
        # The body's centre from the camera, in the body's axes.
        along_m, across_m = x_m * cosine + y_m * sine, y_m * cosine - x_m * sine
        range_m = np.sqrt(x_m * x_m + y_m * y_m).clip(min=0.1)
        radius_m = 0.2 * width_m
        half_length_m, half_width_m = length_m / 2 - radius_m, width_m / 2 - radius_m
        corner_angles_rad = []
        for corner_x_m, corner_y_m in ((half_length_m, half_width_m), (half_length_m, -half_width_m)):
            lateral_m = (along_m * corner_y_m - across_m * corner_x_m) / range_m
            depth_m = (along_m * corner_x_m + across_m * corner_y_m) / range_m
            corner_angles_rad += [
                np.arctan2(lateral_m, range_m + depth_m),
                np.arctan2(-lateral_m, range_m - depth_m),
            ]

        def compute_surface_range_m(length_fraction: float) -> Floats:
            along_gap_m = (np.abs(along_m) - length_fraction * length_m / 2).clip(min=0)
            across_gap_m = (np.abs(across_m) - width_m / 2).clip(min=0)
            surface_range_m: Floats = np.sqrt(along_gap_m**2 + across_gap_m**2 + 0.01)
            return surface_range_m

        surface_range_m = compute_surface_range_m(1)
        wheel_range_m = compute_surface_range_m(0.75)  # the wheels and the roof end short of the bumpers
        centre_rad = np.arctan2(y_m, x_m)
        rounding_rad = radius_m / (surface_range_m + radius_m)
        return Projection(
            centre_rad + np.maximum.reduce(corner_angles_rad) + rounding_rad,
            centre_rad + np.minimum.reduce(corner_angles_rad) - rounding_rad,
            road_slope + (height_m - camera_height_m) / wheel_range_m,
            road_slope - camera_height_m / wheel_range_m,
            surface_range_m,
            heading_rad,
            speed_mps,
        )

    def _build_integration_matrix(self) -> Floats:
        """Return the matrix that integrates a row of velocities from the reference image, by trapezoids."""
        identity = np.eye(len(self.times_s))
        steps = (identity[:, 1:] + identity[:, :-1]) * np.diff(self.times_s) / 2
        integrals = np.pad(steps.cumsum(axis=1), ((0, 0), (1, 0)))
        matrix: Floats = integrals - integrals[:, [self.reference_index]]
        return matrix

    def compute_residuals(self, parameters: Floats) -> Floats:
        """Return the (fits, variants, residuals) errors in standard deviations."""
        predicted, observed = self.project_bodies(parameters), self.observations

        def forgive_hidden(excess: Floats, is_hidden: Bools) -> Floats:
            """A body may extend beyond a hidden edge, but not end before it."""
            return np.where(is_hidden & (excess > 0), 0, excess)

        heights = predicted.top - predicted.bottom
        log_ranges = np.log(predicted.surface_range_m)
        log_scales = np.take_along_axis(log_ranges, observed.previous_indices, 2) - log_ranges
        radial_mps = predicted.speed_mps * np.cos(predicted.heading_rad - observed.radar_azimuths_rad)
        is_height_hidden = observed.is_top_hidden | observed.is_bottom_hidden
        slope_errors = np.where(
            observed.is_bottom_hidden, predicted.top - observed.top, observed.bottom - predicted.bottom
        )
        residuals = (
            forgive_hidden(wrap_angle(predicted.left_rad - observed.left_rad), observed.is_left_hidden)
            * observed.azimuth_weights,
            forgive_hidden(wrap_angle(observed.right_rad - predicted.right_rad), observed.is_right_hidden)
            * observed.azimuth_weights,
            forgive_hidden(heights - (observed.top - observed.bottom), is_height_hidden)
            * observed.height_weights,
            forgive_hidden(slope_errors, observed.is_top_hidden & observed.is_bottom_hidden)
            * observed.slope_weights,
            (log_scales - observed.log_scales) * observed.scale_weights,
            (predicted.surface_range_m - observed.radar_range_m) * observed.radar_range_weights,
            (radial_mps - observed.radial_mps) * observed.radial_weights,
        )
        return np.concatenate(residuals, axis=2)


def solve_batch(
    body: BodyModel, means: Floats, stds: Floats, initial_values: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return each fit's most probable parameters, their covariance, and its log marginal likelihood.

    The unknowns are in prior standard deviations from the prior mean, so a deviation of 0 fixes a parameter.
    """
    identity = np.eye(len(Parameter))
    perturbations = np.vstack([np.zeros(len(Parameter)), identity * _FINITE_DIFFERENCE])

    def linearize(unknowns: Floats) -> tuple[Floats, Floats, Floats]:
        variants = body.compute_residuals(
            means[:, None] + stds[:, None] * (unknowns[:, None] + perturbations)
        )
        residuals = variants[:, 0]
        jacobian = (variants[:, 1:] - variants[:, :1]) / _FINITE_DIFFERENCE
        weighted_jacobian = (
            jacobian * ((DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + residuals**2))[:, None]
        )
        costs = (DEGREES_OF_FREEDOM + 1) * np.log1p(residuals**2 / DEGREES_OF_FREEDOM).sum(axis=1)
        gradients = (weighted_jacobian @ residuals[..., None])[..., 0] + unknowns
        return (
            costs + (unknowns**2).sum(axis=1),
            gradients,
            weighted_jacobian @ jacobian.swapaxes(1, 2) + identity,
        )

    unknowns = (initial_values - means) / np.where(stds > 0, stds, 1)
    costs, gradients, hessians = linearize(unknowns)
    damping = np.full(len(means), 1.0)
    for _ in range(_ITERATION_COUNT):
        steps = np.linalg.solve(hessians + damping[:, None, None] * identity, gradients[..., None])[..., 0]
        trial_unknowns = (unknowns - steps).clip(-8, 8)
        trial = linearize(trial_unknowns)
        is_better = trial[0] < costs
        for current, new in zip(
            (unknowns, costs, gradients, hessians), (trial_unknowns, *trial), strict=True
        ):
            current[is_better] = new[is_better]
        damping = np.where(is_better, damping / 5, damping * 10 + 1)
    covariances = np.linalg.inv(hessians) * stds[:, None] * stds[..., None]
    return means + stds * unknowns, covariances, -(costs + np.linalg.slogdet(hessians)[1]) / 2
