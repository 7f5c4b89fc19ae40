"""Check the quaternion order of poses and mounts, and a radar's handedness, yaw and elevations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.records import Frame
from dopplerlens.core.datasets.sensor_settings import (
    RIG,
    QuaternionOrder,
    Rig,
    SettingValue,
    reorder_quaternions,
)
from dopplerlens.core.datasets.validation.doppler_checks import compute_static_fraction, is_within_tolerance
from dopplerlens.core.datasets.validation.samples import MIN_SPEED_MPS, Finding, SweepSample
from dopplerlens.core.geometry.poses import build_pose_matrix, transform_points
from dopplerlens.core.geometry.velocity import compute_norms
from dopplerlens.core.utils.arrays import Bools, Floats

_MIN_UPRIGHT_COSINE = 0.8
_MIN_HEADING_COSINE = 0.9  # between the vehicle's x axis and its direction of travel
_MAX_REVERSE_MPS = 8.0
_MIN_SAMPLE_COUNT = 3

_MIN_MIRROR_COUNT = 10  # of returns that only the mirrored axes explain
_MIN_MIRROR_RATIO = 2.5  # to those that only the declared axes explain
_MIN_ALIGNED_FRACTION = 0.1
_MIN_TRACK_COUNT = 3  # of parked boxes; one may contain a mirrored pole by chance

_MIN_YAW_SPEED_MPS = 3.0
_MIN_AZIMUTH_SPREAD = 0.1  # the standard deviation of the lines of sight that a yaw estimate needs
_MAX_YAW_ERROR_DEG = 6.0
_MAX_TURNING_SLIP_DEG = 45.0  # without poses; a bumper moves this obliquely only in the tightest turn

_MAX_IMPLAUSIBLE_FRACTION = 0.5
_MIN_ELEVATION_RANGE_M = 10.0  # closer, even a wrong elevation gives a plausible height
_HEIGHT_RANGE_M = (-0.5, 8.0)  # above the road
_HEIGHT_MARGIN_PER_M = 0.01  # of range, for the road's slope
_MAX_RADAR_HEIGHT_M = 2.5
_DEFAULT_HEIGHT_M = 0.6  # of the reflecting parts of a car


def _reorder_rotations(poses: Floats, current_order: QuaternionOrder, order: QuaternionOrder) -> Floats:
    """Return the (N, 4, 4) `poses` as if their quaternions had been read in `order`."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = poses[:, :3, :3].transpose(1, 2, 0)
    outer_products = np.array(  # 4 q qᵀ, of which every non-zero row is parallel to q
        [
            [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
            [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
            [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
            [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
        ]
    )
    wxyz = outer_products[outer_products.diagonal().argmax(axis=1), :, np.arange(len(poses))]
    stored_wxyz = wxyz[:, ["wxyz".index(component) for component in current_order]]
    return build_pose_matrix(poses[:, :3, 3], reorder_quaternions(stored_wxyz, order))


def _describe_order(order: QuaternionOrder) -> str:
    return f"The quaternion order is wrong: the values read as w, x, y, z are {', '.join(order)}"


def check_mount_quaternions(rig: Rig) -> Finding | None:
    """Report an order that stands every sensor upright and outward, where the declared one does not."""
    if (current_order := rig.settings.mount_quaternion_order) is None:
        return None
    names = list(rig.mounts)
    is_camera = np.array([name in rig.cameras for name in names])

    def find_plausible(mounts: Floats) -> Bools:
        up_cosines = np.where(is_camera, -mounts[:, 2, 1], np.abs(mounts[:, 2, 2]))
        outward_m = (mounts[:, :2, 0] * mounts[:, :2, 3]).sum(axis=1)
        is_plausible: Bools = (up_cosines > _MIN_UPRIGHT_COSINE) & (is_camera | (outward_m > -1.5))
        return is_plausible

    mounts = np.array(list(rig.mounts.values()))
    if (is_plausible := find_plausible(mounts)).all():
        return None
    for order in get_args(QuaternionOrder):
        if find_plausible(_reorder_rotations(mounts, current_order, order)).all():
            name = names[is_plausible.argmin()]
            evidence = (
                f"{_describe_order(order)} in the mounts. "
                f"As declared, {name} is overturned or faces the vehicle."
            )
            return Finding("quaternion_order", RIG, evidence, {"mount_quaternion_order": order})
    return None


def check_pose_quaternions(
    rig: Rig, frames: Sequence[Frame], samples: Sequence[SweepSample]
) -> Finding | None:
    """Report an order in which the vehicle drives upright and forwards, where the declared one does not."""
    if (current_order := rig.settings.pose_quaternion_order) is None or len(frames) < 2:
        return None
    poses = np.array([frame.world_from_ego for frame in frames])
    steps_m = np.diff(poses[:, :3, 3], axis=0)
    speeds_mps = np.array([frame.ego_speed_mps or 0 for frame in frames[1:]])
    is_moving = (speeds_mps > MIN_SPEED_MPS) & (compute_norms(steps_m) > 0)
    if not is_moving.any():
        return None
    poses = poses[1:][is_moving]
    travel_directions = steps_m[is_moving] / compute_norms(steps_m[is_moving])[:, None]

    def compute_plausible_fraction(candidate_poses: Floats) -> float:
        is_forward = (candidate_poses[:, :3, 0] * travel_directions).sum(axis=1) > _MIN_HEADING_COSINE
        return float((is_forward & (candidate_poses[:, 2, 2] > _MIN_UPRIGHT_COSINE)).mean())

    if compute_plausible_fraction(poses) > 0.5:
        return None
    is_slow_and_upright = (
        np.median(poses[:, 2, 2]) > _MIN_UPRIGHT_COSINE
        and np.median(speeds_mps[is_moving]) < _MAX_REVERSE_MPS
    )
    if (
        is_slow_and_upright and not compute_static_fraction(samples) < 0.2
    ):  # the Doppler confirms that it reverses
        return None
    for order in get_args(QuaternionOrder):
        if compute_plausible_fraction(_reorder_rotations(poses, current_order, order)) > 0.7:
            evidence = (
                f"{_describe_order(order)} in the poses. "
                "As declared, the vehicle is overturned or off its heading."
            )
            return Finding("quaternion_order", RIG, evidence, {"pose_quaternion_order": order})
    return None


def _mirror_samples(samples: Sequence[SweepSample]) -> tuple[list[SweepSample], dict[str, SettingValue]]:
    """Return the samples mirrored about the mount's boresight, and the settings that do so."""
    settings = samples[0].settings
    changes: dict[str, SettingValue] = {
        "azimuth_positive": "left" if settings.azimuth_positive == "right" else "right"
    }
    if settings.yaw_offset_deg:
        changes["yaw_offset_deg"] = -settings.yaw_offset_deg
    mirrored_settings = structs.replace(settings, **changes)
    return [replace(sample, settings=mirrored_settings) for sample in samples], changes


def _report_mirroring(
    sensor: str, changes: dict[str, SettingValue], reference: str, declared_fits: Bools, mirrored_fits: Bools
) -> Finding | None:
    mirrored_count, declared_count = (
        (mirrored_fits & ~declared_fits).sum(),
        (declared_fits & ~mirrored_fits).sum(),
    )
    if mirrored_count < max(_MIN_MIRROR_COUNT, _MIN_MIRROR_RATIO * declared_count):
        return None
    evidence = (
        f"The y axis or azimuth of {sensor} is mirrored, positive to the {changes['azimuth_positive']}: "
        f"{mirrored_count} returns fit {reference} only that way, and {declared_count} only as declared."
    )
    return Finding("mirrored_axis", sensor, evidence, changes)


def _find_aligned_returns(sample: SweepSample) -> Bools:
    """Return a mask of the returns that the other sweep has at the same world position."""
    assert sample.other_record is not None
    first_m = transform_points(sample.record.world_from_radar, sample.xyz_m)[:, :2] @ (1, 1j)
    second_m = transform_points(sample.other_record.world_from_radar, sample.other_xyz_m)[:, :2] @ (1, 1j)
    distances_m = np.abs(first_m[:, None] - second_m).min(axis=1, initial=np.inf)
    is_aligned: Bools = distances_m < 0.4 + 0.005 * compute_norms(sample.xyz_m)
    return is_aligned


def check_mirroring_by_poses(samples: Sequence[SweepSample]) -> Finding | None:
    """Report a y axis whose mirror image aligns consecutive sweeps. A front radar needs a turn for that."""
    samples = [
        sample
        for sample in samples
        if sample.has_independent_poses and sample.other_record and sample.is_moving
    ]
    if not samples:
        return None
    mirrored_samples, changes = _mirror_samples(samples)
    pairs = [
        (_find_aligned_returns(sample), _find_aligned_returns(mirrored_sample))
        for sample, mirrored_sample in zip(samples, mirrored_samples, strict=True)
    ]
    # Where the vehicle drives along the boresight, the two differ only by noise.
    min_difference = 4 if abs(samples[0].vehicle_from_radar[0, 0]) > 0.7 else 1
    decisive_pairs = [
        (declared, mirrored)
        for declared, mirrored in pairs
        if abs(int(mirrored.sum()) - int(declared.sum()))
        > max(min_difference, _MIN_ALIGNED_FRACTION * len(declared))
    ]
    if len(decisive_pairs) < 2:
        return None
    if sum(
        mirrored.sum() - declared.sum() for declared, mirrored in decisive_pairs
    ) > 0 and check_mounting_yaw(mirrored_samples):
        return None  # mirroring only reduces a yaw error
    declared_fits, mirrored_fits = np.hstack([np.array(pair) for pair in decisive_pairs])
    return _report_mirroring(samples[0].record.sensor, changes, "the poses", declared_fits, mirrored_fits)


def _find_returns_on_boxes(sample: SweepSample) -> Bools:
    """Return a mask of the returns that lie in a box and have its range rate."""
    expected_mps = sample.box_rates_mps
    if sample.settings.doppler_frame == "ground":
        expected_mps = expected_mps + sample.directions @ sample.pose_velocity_mps
    return is_within_tolerance(sample.doppler_mps - expected_mps, sample.box_rates_mps, sample.settings)


def check_mirroring_by_boxes(samples: Sequence[SweepSample]) -> Finding | None:
    """Report a y axis whose mirror image puts the returns on the tracked boxes."""
    if not (samples := [sample for sample in samples if len(sample.boxes)]):
        return None
    mirrored_samples, changes = _mirror_samples(samples)
    declared_fits = np.concatenate([_find_returns_on_boxes(sample) for sample in samples])
    mirrored_fits = [_find_returns_on_boxes(sample) for sample in mirrored_samples]
    tracks, has_mover = set(), False
    for sample, fits in zip(mirrored_samples, mirrored_fits, strict=True):
        box_indices = sample.box_indices[fits]
        tracks |= {sample.boxes.tracks[index] for index in box_indices}
        has_mover |= not (compute_norms(sample.boxes.velocity_mps[box_indices]) < MIN_SPEED_MPS).all()
    if len(tracks) < _MIN_TRACK_COUNT and not has_mover:
        return None
    return _report_mirroring(
        samples[0].record.sensor, changes, "the tracks", declared_fits, np.concatenate(mirrored_fits)
    )


def measure_yaw_error_rad(sample: SweepSample) -> float:
    """Return how far left of its declared mount the radar points, by one sweep's Doppler; NaN if unknown.

    Without measured poses, the vehicle is assumed to drive straight ahead.
    """
    fit = sample.doppler_fit
    if (
        fit is None
        or abs(fit.velocity_mps) < _MIN_YAW_SPEED_MPS
        or sample.weights @ fit.is_inlier < 0.4 * sample.weights.sum()
    ):
        return np.nan
    if np.linalg.norm(sample.directions[fit.is_inlier, :2].std(axis=0)) < _MIN_AZIMUTH_SPREAD:
        return np.nan
    if not sample.has_independent_poses:
        return -float(np.angle(fit.velocity_mps))
    ratio = complex(*sample.pose_velocity_mps[:2]) / fit.velocity_mps
    return float(np.angle(ratio)) if abs(abs(ratio) - 1) < 0.15 else np.nan  # otherwise it fitted traffic


def check_mounting_yaw(samples: Sequence[SweepSample], max_error_deg: float = 180) -> Finding | None:
    """Report a radar whose static returns stream past in another direction than its mount implies.

    An error over `max_error_deg` is not reported.
    """
    errors_rad = np.array([measure_yaw_error_rad(sample) for sample in samples])
    rotations = np.exp(1j * errors_rad[np.isfinite(errors_rad)])
    if len(rotations) < max(
        _MIN_SAMPLE_COUNT, sum(sample.is_moving for sample in samples) / 2, len(samples) / 4
    ):
        return None
    rotation = complex(np.median(rotations.real), np.median(rotations.imag))
    error_deg = float(np.angle(rotation, deg=True))
    spread_deg = float(np.median(np.abs(np.angle(rotations / rotation, deg=True))))
    if abs(error_deg) > max_error_deg:
        return None
    sensor = samples[0].record.sensor
    posed_samples = [sample for sample in samples if sample.has_independent_poses and sample.is_moving]
    if posed_samples and abs(error_deg) < max(_MAX_YAW_ERROR_DEG, 2 * spread_deg):
        return None
    if not posed_samples and (abs(abs(error_deg) - 90) > 90 - _MAX_TURNING_SLIP_DEG or spread_deg > 10):
        return None
    # If the radar measures straight driving, it is the poses that make the vehicle slide.
    slips_deg = [np.angle(complex(*sample.pose_velocity_mps[:2]), deg=True) for sample in posed_samples]
    if (
        slips_deg
        and abs(np.median(slips_deg) - error_deg) < abs(error_deg) / 3
        and abs(error_deg) > _MAX_TURNING_SLIP_DEG / 2
    ):
        evidence = (
            f"The heading in the poses is {abs(error_deg):.0f}° off the direction of travel that "
            f"{sensor} measures. Yaw must be anticlockwise from the world's x axis, in the stated unit."
        )
        return Finding("poses", sensor, evidence)
    yaw_deg = round((samples[0].settings.yaw_offset_deg + error_deg + 180) % 360 - 180, 1)
    evidence = (
        f"The yaw of {sensor} is wrong, or its x and y axes are swapped: by its static returns it points "
        f"{abs(error_deg):.1f}° {'left' if error_deg > 0 else 'right'} of its declared mount."
    )
    return Finding("mounting_yaw", sensor, evidence, {"yaw_offset_deg": yaw_deg})


def check_elevations(samples: Sequence[SweepSample]) -> Finding | None:
    """Report elevations that put most returns under the road or far above it."""
    settings, mount = samples[0].settings, samples[0].vehicle_from_radar
    xyz_m = np.concatenate([sample.xyz_m for sample in samples])
    xyz_m = xyz_m[compute_norms(xyz_m) > _MIN_ELEVATION_RANGE_M]
    if settings.height_m is not None or len(xyz_m) < 30 or not xyz_m[:, 2].any():
        return None
    # A radar that is not above the vehicle's origin shows that the origin is not on the road.
    is_origin_on_road = mount[2, 3] > 0.15
    min_height_m = _HEIGHT_RANGE_M[0] + (0 if is_origin_on_road else mount[2, 3] - _MAX_RADAR_HEIGHT_M)
    margins_m = _HEIGHT_MARGIN_PER_M * compute_norms(xyz_m)

    def compute_implausible_fraction(z_sign: int) -> float:
        heights_m = (xyz_m * (1, 1, z_sign)) @ mount[2, :3] + mount[2, 3]
        return float(
            ((heights_m < min_height_m - margins_m) | (heights_m > _HEIGHT_RANGE_M[1] + margins_m)).mean()
        )

    if (fraction := compute_implausible_fraction(1)) < _MAX_IMPLAUSIBLE_FRACTION:
        return None
    sensor = samples[0].record.sensor
    evidence = f"{fraction:.0%} of its returns lie under the road or far above it."
    if compute_implausible_fraction(-1) < 0.05:
        direction = "down" if settings.elevation_positive == "up" else "up"
        return Finding(
            "elevation",
            sensor,
            f"The elevation of {sensor} is positive {direction}wards: as declared, {evidence}",
            {"elevation_positive": direction},
        )
    height_m = _DEFAULT_HEIGHT_M if is_origin_on_road else round(float(mount[2, 3]), 2)
    return Finding(
        "elevation", sensor, f"The elevations of {sensor} are unusable: {evidence}", {"height_m": height_m}
    )
