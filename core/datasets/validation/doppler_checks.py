"""Check a radar's Doppler sign, unit, wrap period and ego compensation, and its agreement with the poses.

Each candidate convention is scored on the returns where it and the declared one disagree. Returns are
weighted by area, so that traffic counts little against the static world.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.sensor_settings import MPS_PER_UNIT, Cause, RadarSettings, SettingValue
from dopplerlens.core.datasets.validation.samples import MIN_SPEED_MPS, Finding, SweepSample
from dopplerlens.core.geometry.velocity import compute_norms, compute_radial_speed, wrap_speed
from dopplerlens.core.utils.arrays import Bools, Floats
from dopplerlens.core.utils.errors import SensorFileError

_TOLERANCE_MPS = 0.4
_TOLERANCE_FRACTION = 0.05  # of the speed; allows for a mounting error of 3°
_MIN_SUPPORT = 6.0  # in weighted returns
_MIN_SUPPORT_RATIO = 4.0  # of a candidate's support to the declared convention's
_MIN_FIT_FRACTION = 0.3  # of the returns that can test a candidate
_MIN_WRAPPED_FIT_FRACTION = 0.45  # higher, since up to a fifth of wrapped values fit by chance
_MIN_PERIOD_MPS = 2.0
_MAX_WRAP_COUNT = 12
_MIN_EDGE_COUNT = 8  # of values within 5% of the largest
_PERIOD_PENALTY = 0.8  # a free period fits more by chance than a fixed convention
_MAX_REVERSE_MPS = 8.0

_MIN_SAMPLE_COUNT = 3
_MIN_STATIC_FRACTION = 0.05
_MIN_STATIC_WORLD_WIDTH_M = 20.0  # wider than the lanes of one carriageway
_MAX_SPEED_MISMATCH = 0.2  # a fraction of the speed

_UNIT_NAMES = {"mps": "m/s", "kmh": "km/h", "mph": "mph", "cmps": "cm/s", "mmps": "mm/s"}
_CAUSES_BY_KEY: dict[str, Cause] = {  # in order of precedence
    "doppler_period_mps": "doppler_period",
    "doppler_unit": "doppler_unit",
    "doppler_frame": "ego_compensation",
    "doppler_positive": "doppler_sign",
}


class _Returns(NamedTuple):
    """The sampled returns that have a prediction."""

    raw_doppler: Floats
    relative_mps: Floats
    ego_mps: Floats
    weights: Floats
    sample_index: Floats
    is_tracked: Floats  # 1 if the prediction is a box's range rate, else 0

    def get_expected_mps(self, settings: RadarSettings) -> Floats:
        return self.relative_mps + self.ego_mps if settings.doppler_frame == "ground" else self.relative_mps

    def find_fits(self, settings: RadarSettings) -> Bools:
        residuals_mps = settings.convert_doppler(self.raw_doppler) - self.get_expected_mps(settings)
        speeds_mps = np.fmax(np.abs(self.relative_mps), np.abs(self.ego_mps))
        if (
            settings.doppler_frame == "ground"
        ):  # the radar's own compensation leaves a static return near zero
            speeds_mps = np.abs(self.get_expected_mps(settings))
        return is_within_tolerance(residuals_mps, speeds_mps, settings)


def is_within_tolerance(residuals_mps: Floats, speeds_mps: Floats, settings: RadarSettings) -> Bools:
    """Return a mask of the Doppler residuals that noise explains, modulo the radar's period."""
    tolerances_mps = _TOLERANCE_MPS + _TOLERANCE_FRACTION * np.abs(speeds_mps)
    if period_mps := settings.doppler_period_mps:
        residuals_mps = wrap_speed(residuals_mps, period_mps)
        tolerances_mps = np.minimum(tolerances_mps, period_mps / 10)
    is_within: Bools = np.abs(residuals_mps) < tolerances_mps
    return is_within


def _collect_returns(samples: Sequence[SweepSample]) -> _Returns:
    tables = []
    for index, sample in enumerate(samples):
        sample_indices = np.full(len(sample.weights), index)
        is_tracked = np.isfinite(sample.box_rates_mps)
        tables.append(
            [
                sample.raw_points.doppler_mps,
                *sample.predict_doppler(),
                sample.weights,
                sample_indices,
                is_tracked,
            ]
        )
    table = np.hstack(tables)
    return _Returns(*table[:, np.isfinite(table[1])])


def check_doppler_convention(samples: Sequence[SweepSample]) -> Finding | None:
    """Return the convention that fits the predicted Doppler decisively better than the declared one."""
    declared = samples[0].settings
    sensor = samples[0].record.sensor
    returns = _collect_returns(samples)
    declared_fits = returns.find_fits(declared)
    best_score = 0.0
    finding = None
    for changes in _iter_candidate_changes(returns, declared, declared_fits):
        candidate = structs.replace(declared, **changes)
        fits = returns.find_fits(candidate)
        if (score := _score_candidate(returns, declared, candidate, declared_fits, fits)) > best_score:
            evidence = (
                f"The Doppler of {sensor} {_describe_changes(changes)}: {fits.sum()} returns fit "
                f"{_describe_references(samples)} that way, and {declared_fits.sum()} as declared."
            )
            cause = next(cause for key, cause in _CAUSES_BY_KEY.items() if key in changes)
            best_score = score
            finding = Finding(cause, sensor, evidence, changes)
    return finding


def _score_candidate(
    returns: _Returns, declared: RadarSettings, candidate: RadarSettings, declared_fits: Bools, fits: Bools
) -> float:
    """Return the weight of the returns that `candidate` explains; 0 unless it decisively beats `declared`."""
    # Zero fits every sign and unit, and compensation changes nothing at a standstill.
    is_new_frame = candidate.doppler_frame != declared.doppler_frame
    speeds_mps = np.abs(returns.ego_mps if is_new_frame else returns.get_expected_mps(candidate))
    weights = returns.weights * (speeds_mps > MIN_SPEED_MPS)
    opposition = float(weights @ (declared_fits & ~fits))
    period_mps = candidate.doppler_period_mps
    if period_mps and not declared.doppler_period_mps:
        weights = weights * (speeds_mps > period_mps / 2)
    supports = fits & ~declared_fits & (weights > 0)
    support = weights @ supports
    sweep_count = len(set(returns.sample_index[supports]))
    min_fraction = _MIN_WRAPPED_FIT_FRACTION if period_mps else _MIN_FIT_FRACTION
    if (
        support
        < max(_MIN_SUPPORT, _MIN_SUPPORT_RATIO * opposition, min_fraction * float(weights @ ~declared_fits))
        or sweep_count < _MIN_SAMPLE_COUNT  # one false scan match is no evidence
        or (declared.doppler_period_mps and support < weights @ declared_fits / 2)
    ):
        return 0
    score = float(returns.weights @ fits)
    if not period_mps or period_mps == declared.doppler_period_mps:
        return score
    if support < 2 * sweep_count and returns.is_tracked[supports].mean() < 0.5:
        return 0  # some period makes any one untracked vehicle look static
    span_mps = _measure_span_mps(candidate.convert_doppler(returns.raw_doppler))
    return score * _PERIOD_PENALTY * float(np.sqrt(span_mps / period_mps))  # wrapped values fill their period


def _iter_candidate_changes(
    returns: _Returns, declared: RadarSettings, declared_fits: Bools
) -> Iterator[dict[str, SettingValue]]:
    if returns.weights @ ~declared_fits < _MIN_SUPPORT:
        return
    sign_changes: list[dict[str, SettingValue]] = [{}, {"doppler_positive": _get_opposite_sign(declared)}]
    unit_changes: list[dict[str, SettingValue]] = [
        {} if unit == (declared.doppler_unit or "mps") else {"doppler_unit": unit} for unit in MPS_PER_UNIT
    ]
    yield {"doppler_frame": "ground" if declared.doppler_frame == "relative" else "relative"}
    yield from filter(None, (sign | unit for sign, unit in product(sign_changes, unit_changes)))
    for sign_change in sign_changes:
        unwrapped_settings = structs.replace(declared, doppler_period_mps=None, **sign_change)
        for period_mps in _estimate_periods_mps(returns, unwrapped_settings):
            if abs(period_mps / (declared.doppler_period_mps or np.inf) - 1) > 0.03:
                yield {"doppler_period_mps": period_mps} | sign_change


def _estimate_periods_mps(returns: _Returns, settings: RadarSettings) -> Iterator[float]:
    """Yield the periods that hold every measured value and divide the commonest residual, smallest first."""
    measured_mps = settings.convert_doppler(returns.raw_doppler)
    residuals_mps = np.abs(measured_mps - returns.get_expected_mps(settings))
    if not (is_known := np.isfinite(residuals_mps)).any():
        return
    span_mps = _measure_span_mps(measured_mps)
    edge_count = (np.abs(measured_mps) > 0.95 * span_mps / 2).sum()
    min_period_mps = max(0.95 * span_mps, _MIN_PERIOD_MPS)
    residuals_mps = np.sort(residuals_mps[is_known & (residuals_mps > min_period_mps)])
    if not len(residuals_mps):
        return
    stops = residuals_mps.searchsorted(residuals_mps + 2 * _TOLERANCE_MPS)
    start = int((stops - np.arange(len(stops))).argmax())
    mode_mps = float(np.median(residuals_mps[start : stops[start]]))
    for wrap_count in range(min(int(mode_mps / min_period_mps), _MAX_WRAP_COUNT), 0, -1):
        period_mps = max(mode_mps / wrap_count, span_mps)
        # Values that reach the limit measure the period better than the reference's speed does.
        is_span = edge_count >= _MIN_EDGE_COUNT and period_mps < 1.015 * span_mps + _TOLERANCE_MPS / 2
        yield float(f"{min(span_mps if is_span else period_mps, 500):.3g}")


def _measure_span_mps(measured_mps: Floats) -> float:
    """Return twice the largest magnitude, ignoring up to one distant outlier in 500 values."""
    magnitudes_mps = np.abs(measured_mps)
    limit_mps = 1.05 * np.nanquantile(magnitudes_mps, 0.998, method="higher")
    return 2 * float(magnitudes_mps[magnitudes_mps <= limit_mps].max())


def _get_opposite_sign(settings: RadarSettings) -> str:
    return "approaching" if settings.doppler_positive == "receding" else "receding"


def _describe_changes(changes: dict[str, SettingValue]) -> str:
    phrases = []
    if isinstance(period_mps := changes.get("doppler_period_mps"), float):
        phrases.append(f"wraps at ±{period_mps / 2:.3g} m/s")
    if unit := changes.get("doppler_unit"):
        phrases.append(f"has the unit {_UNIT_NAMES[str(unit)]}")
    if frame := changes.get("doppler_frame"):
        phrases.append(f"is {'already' if frame == 'ground' else 'not'} compensated for the ego motion")
    if sign := changes.get("doppler_positive"):
        phrases.append(f"has the opposite sign, positive when {sign}")
    return " and ".join(phrases)


def _describe_references(samples: Sequence[SweepSample]) -> str:
    is_used = {
        "the poses": any(sample.has_independent_poses and sample.is_moving for sample in samples),
        "the tracks": any((sample.box_indices >= 0).any() for sample in samples),
        "their own change in range": any(sample.scan_match and sample.is_moving for sample in samples),
    }
    return " and ".join([name for name in is_used if is_used[name]][:2]) or "their own change in range"


def check_doppler_span(samples: Sequence[SweepSample]) -> Finding | None:
    """Report Doppler that never reaches the speed at which the matched returns change their range.

    This detects a wrap where scan matching is too coarse to fit the period, as in hard braking.
    """
    speeds_mps = np.array([abs(sample.scan_match.forward_mps) for sample in samples if sample.scan_match])
    doppler_mps = np.concatenate([sample.doppler_mps for sample in samples])
    settings = samples[0].settings
    if settings.doppler_period_mps or settings.doppler_frame == "ground" or np.isnan(doppler_mps).all():
        return None
    span_mps = _measure_span_mps(doppler_mps)
    # A side radar sees no return along the direction of travel.
    max_cosine = max(np.abs(sample.directions[:, 0]).max() for sample in samples)
    exceeding_count = (speeds_mps * max_cosine > 0.6 * span_mps + MIN_SPEED_MPS).sum()
    edge_count = (np.abs(doppler_mps) > 0.95 * span_mps / 2).sum()
    if (
        exceeding_count < max(2 * _MIN_SAMPLE_COUNT, 0.7 * len(speeds_mps))
        or edge_count < _MIN_EDGE_COUNT
        or span_mps < _MIN_PERIOD_MPS
    ):
        return None
    sensor = samples[0].record.sensor
    changes: dict[str, SettingValue] = {"doppler_period_mps": float(f"{span_mps:.3g}")}
    evidence = (
        f"The Doppler of {sensor} {_describe_changes(changes)}: it never exceeds that, while its returns "
        f"pass at {np.median(speeds_mps):.1f} m/s."
    )
    return Finding("doppler_period", sensor, evidence, changes)


def check_reversing(samples: Sequence[SweepSample]) -> Finding | None:
    """Without poses, report a sign that makes the vehicle reverse faster than any does."""
    estimated_mps = np.array(
        [
            (sample.vehicle_from_radar[:3, :3] @ sample.record.local_velocity_mps)[0]
            for sample in samples
            if not sample.has_independent_poses
        ]
    )
    forward_mps = estimated_mps[np.abs(estimated_mps) > 1]
    if not len(forward_mps) or (forward_mps < 0).mean() < 0.9 or np.median(forward_mps) > -_MAX_REVERSE_MPS:
        return None
    sensor = samples[0].record.sensor
    reversing = f"as declared, the vehicle reverses at {-np.median(forward_mps):.0f} m/s"
    if sum(np.sign(sample.scan_match.forward_mps) for sample in samples if sample.scan_match) < -1:
        # The positions recede too, so the Doppler is right and the axes are not.
        settings = samples[0].settings
        if abs(samples[0].vehicle_from_radar[0, 0]) < 0.5:
            side = "left" if settings.azimuth_positive == "right" else "right"
            evidence = f"The y axis or azimuth of {sensor} is mirrored, positive to the {side}: {reversing}."
            return Finding("mirrored_axis", sensor, evidence, {"azimuth_positive": side})
        evidence = f"{sensor} faces 180° away from its declared mount: {reversing}."
        return Finding(
            "mounting_yaw", sensor, evidence, {"yaw_offset_deg": settings.yaw_offset_deg % 360 - 180}
        )
    changes: dict[str, SettingValue] = {"doppler_positive": _get_opposite_sign(samples[0].settings)}
    return Finding(
        "doppler_sign", sensor, f"The Doppler of {sensor} {_describe_changes(changes)}: {reversing}.", changes
    )


def compute_static_fraction(samples: Sequence[SweepSample]) -> float:
    """Return the weighted fraction of returns that are static by the measured poses; NaN without those."""
    static_weight = total_weight = 0.0
    for sample in samples:
        if np.isfinite(sample.pose_velocity_mps).all():
            ego_mps = sample.directions @ sample.pose_velocity_mps
            ground_mps = sample.doppler_mps + ego_mps * (sample.settings.doppler_frame == "relative")
            static_weight += float(sample.weights @ is_within_tolerance(ground_mps, ego_mps, sample.settings))
            total_weight += float(sample.weights.sum())
    return static_weight / total_weight if total_weight > _MIN_SUPPORT else np.nan


def check_pose_speed(samples: Sequence[SweepSample]) -> Finding | None:
    """Report poses whose speed differs from that of the static world in the Doppler."""
    sensor = samples[0].record.sensor
    samples = [sample for sample in samples if np.isfinite(sample.pose_velocity_mps).all()]
    speed_pairs_mps = []
    for sample in samples:
        if (fit := sample.doppler_fit) and sample.weights @ fit.is_inlier > sample.weights.sum() / 2:
            width_m = np.ptp(
                np.quantile(sample.offsets_m[fit.is_inlier, :2], [0.1, 0.9], axis=0), axis=0
            ).min()
            doppler_mps, pose_mps = abs(fit.velocity_mps), float(np.linalg.norm(sample.pose_velocity_mps))
            is_mismatch = abs(doppler_mps - pose_mps) > max(MIN_SPEED_MPS, _MAX_SPEED_MISMATCH * pose_mps)
            if width_m > _MIN_STATIC_WORLD_WIDTH_M and is_mismatch:
                speed_pairs_mps.append((doppler_mps, pose_mps))
    static_fraction = compute_static_fraction([sample for sample in samples if sample.is_moving] or samples)
    if (
        len(speed_pairs_mps) >= max(_MIN_SAMPLE_COUNT, len(samples) / 3)
        and static_fraction < 2 * _MIN_STATIC_FRACTION
    ):
        doppler_mps, pose_mps = np.median(speed_pairs_mps, axis=0)
        return Finding(
            "poses",
            sensor,
            f"The Doppler of {sensor} gives an ego speed of {doppler_mps:.1f} m/s, "
            f"and the poses {pose_mps:.1f} m/s. "
            "Check the units of the poses, the timestamps and the Doppler.",
        )
    if static_fraction < _MIN_STATIC_FRACTION and any(sample.is_moving for sample in samples):
        return Finding(
            "poses",
            sensor,
            f"Only {static_fraction:.0%} of the returns of {sensor} are static by the poses. "
            "Unless it sees only traffic, its speeds over ground are wrong: "
            "check the poses' axes and the mount.",
            is_warning=True,
        )
    return None


def check_ground_speeds(dataset: Dataset, samples: Sequence[SweepSample]) -> Finding | None:
    """Report speeds over ground in the radar's files that contradict its Doppler and the poses."""
    moving_samples = [sample for sample in samples if sample.has_independent_poses and sample.is_moving]
    errors_mps = []
    for sample in moving_samples[:: len(moving_samples) // _MIN_SAMPLE_COUNT or 1]:
        with suppress(SensorFileError):
            sweep = dataset.read_sweep(sample.record)
            ego_mps = compute_radial_speed(sweep.xyz_m, sample.record.local_velocity_mps)
            residuals_mps = np.abs(sweep.radial_ground_mps - sweep.radial_relative_mps - ego_mps)
            if (is_known := np.isfinite(residuals_mps)).any():
                speed_mps = compute_norms(sample.pose_velocity_mps[None])[0]
                errors_mps.append((np.median(residuals_mps[is_known]), speed_mps))
    if not errors_mps:
        return None
    error_mps, speed_mps = np.median(errors_mps, axis=0)
    if (
        error_mps < max(1, _MAX_SPEED_MISMATCH * speed_mps)
        or not compute_static_fraction(moving_samples) > _MIN_FIT_FRACTION
    ):
        return None
    sensor = samples[0].record.sensor
    return Finding(
        "ego_compensation",
        sensor,
        f"The ego compensation in the files of {sensor} is wrong: "
        f"static returns move at {error_mps:.1f} m/s.",
        {"ground_speed_source": "poses"},
    )
