"""Read nuScenes' radar PCD files, including those of converters that leave some fields unfilled."""

from collections.abc import Mapping, Sequence
from math import isfinite, isnan
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from dopplerlens.core.datasets.records import RadarRecord, RadarSweep, ReturnQuality, SweepBatch
from dopplerlens.core.datasets.sensor_files import create_corrupt_file_error, read_pcd
from dopplerlens.core.geometry.velocity import (
    MOVING_THRESHOLD_MPS,
    Motion,
    classify_motion,
    compute_radial_speed,
)
from dopplerlens.core.utils.arrays import Ints
from dopplerlens.core.utils.errors import SensorFileError

_NUMERIC_FIELDS = ("x", "y", "z", "vx", "vy", "vx_comp", "vy_comp", "rcs")
_STATE_FIELDS = ("invalid_state", "ambig_state", "dyn_prop")
_NEUTRAL_CODES = (0, 3, 4)  # valid, unambiguous, and unknown motion
_MIN_CONSTANT_COUNT = 20
RADAR_FIELDS = frozenset(_NUMERIC_FIELDS + _STATE_FIELDS)

# One lookup table per state field. A return's quality is the worst of the three.
_VALIDITY, _AMBIGUITY, _DYNAMICS = (
    np.full(256, default, np.int8) for default in (ReturnQuality.INVALID, ReturnQuality.AMBIGUOUS, 0)
)
_VALIDITY[0] = ReturnQuality.STANDARD
_VALIDITY[[4, 8, 9, 11, 15, 16]] = ReturnQuality.VALID
_VALIDITY[[10, 12, 17]] = ReturnQuality.DOUBTFUL
_AMBIGUITY[3] = ReturnQuality.STANDARD
_AMBIGUITY[4] = ReturnQuality.VALID
_DYNAMICS[7] = ReturnQuality.VALID
_DYNAMICS[8:] = ReturnQuality.INVALID
_MOTION = np.full(256, Motion.UNKNOWN, np.int8)
_MOTION[[0, 2, 6]] = Motion.MOVING
_MOTION[[1, 3, 5, 7]] = Motion.STATIONARY
_CROSSING = np.isin(np.arange(256), [5, 6])


def read_radar(path: str, *, is_converted: bool = False) -> RadarSweep:
    """Read a radar file, projecting its velocities onto the lines of sight.

    `is_converted` means that the file may come from another radar, whose converter fills the state fields
    with constants. A constant is then ignored, and the motion class is `UNKNOWN`.
    """
    points = read_pcd(path)
    if missing_fields := RADAR_FIELDS.difference(points.dtype.names or ()):
        raise create_corrupt_file_error(path, f"lacks the fields {', '.join(sorted(missing_fields))}")
    return convert_radar_fields(points, is_converted=is_converted)


def read_published_radars(paths: Sequence[str]) -> SweepBatch | None:
    """Read files of the published dataset, which fill every field, in one conversion.

    Returns None if a file is unreadable or has another layout, or if a field may be unfilled.
    """
    try:
        files = [read_pcd(path) for path in paths]
    except SensorFileError:
        return None
    if len(layouts := {points.dtype for points in files}) != 1 or RADAR_FIELDS.difference(
        files[0].dtype.names or ()
    ):
        return None
    files = [points[:0] if len(points) == 1 and isnan(points["x"][0]) else points for points in files]
    points = np.frombuffer(b"".join(map(np.ndarray.tobytes, files)), layouts.pop())
    sweep = convert_radar_fields(points)
    speeds_mps = sweep.radial_relative_mps, sweep.radial_ground_mps
    is_filled = (
        sweep.motion.any()
        and all(map(np.any, speeds_mps))
        and not np.array_equal(*speeds_mps, equal_nan=True)
    )
    return (
        SweepBatch(sweep, np.array(list(map(len, files))))
        if is_filled and len(sweep.xyz_m) == len(points)
        else None
    )


def convert_radar_fields(
    points: NDArray[Any] | Mapping[str, NDArray[Any]], *, is_converted: bool = False
) -> RadarSweep:
    """Return the sweep of `points`, which have the `RADAR_FIELDS` of a Continental ARS408."""
    with np.errstate(all="ignore"):
        numbers = np.array([points[name] for name in _NUMERIC_FIELDS], float)
        if not isfinite(numbers.sum()):
            if np.isnan(numbers[:, 0]).any():  # how nuScenes stores a sweep with no returns
                numbers = numbers[:, :0]
            numbers[np.isinf(numbers)] = np.nan
        x, y, _, vx, vy, vx_ground, vy_ground, rcs = numbers
        range_m = np.hypot(x, y)
        # (vx, vy) is not parallel to the line of sight, so only its projection onto it is meaningful.
        relative_mps = (vx * x + vy * y) / range_m
        ground_mps = (vx_ground * x + vy_ground * y) / range_m
        states = np.array([points[name] for name in _STATE_FIELDS], np.uint8)[:, : len(x)].astype(int)
    validity, ambiguity, dynamics = states
    if is_converted and len(x):
        for codes, neutral_code in zip(states, _NEUTRAL_CODES, strict=True):
            if (codes == codes[0]).all():
                codes[:] = neutral_code
    elif len(x) >= _MIN_CONSTANT_COUNT and not np.count_nonzero(dynamics):  # no street has only movers
        dynamics[:] = _NEUTRAL_CODES[2]
    quality = np.maximum(np.maximum(_VALIDITY[validity], _AMBIGUITY[ambiguity]), _DYNAMICS[dynamics])
    quality[np.isnan(relative_mps + ground_mps)] = ReturnQuality.INVALID.value
    return RadarSweep(
        numbers[:3].T, relative_mps, ground_mps, rcs, quality, _MOTION[dynamics], _CROSSING[dynamics]
    )


def complete_sweep(sweep: RadarSweep, radar_record: RadarRecord) -> RadarSweep:
    """Compute the speeds and motion classes that the file leaves unfilled, with the poses."""
    relative_mps = sweep.radial_relative_mps
    ground_mps = sweep.radial_ground_mps
    has_relative = np.count_nonzero(relative_mps) > 0
    has_ground = np.count_nonzero(ground_mps) > 0
    is_copy = ground_mps.tobytes() == relative_mps.tobytes()
    # At a standstill, a radar rightly reports equal or zero speeds.
    if (is_copy or not (has_relative and has_ground)) and np.hypot(
        *radar_record.velocity_mps[:2]
    ) > MOVING_THRESHOLD_MPS:
        ego_mps = compute_radial_speed(sweep.xyz_m * (1, 1, 0), radar_record.local_velocity_mps)
        if not has_relative:
            sweep = structs.replace(sweep, radial_relative_mps=ground_mps - ego_mps)
        else:
            sweep = structs.replace(sweep, radial_ground_mps=relative_mps + ego_mps)
    if np.count_nonzero(sweep.motion):
        return sweep
    motion: Ints = classify_motion(sweep.radial_ground_mps).astype(np.int8)
    return structs.replace(sweep, motion=motion)
