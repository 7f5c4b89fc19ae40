"""Encodes a sweep as a nuScenes radar PCD file, with simulated status codes."""

import numpy as np

from dopplerlens.core.simulator.sensors.radar import SimulatedSweep
from dopplerlens.core.simulator.world.actors import NO_ACTOR
from dopplerlens.core.simulator.world.road import project_onto
from dopplerlens.core.utils.arrays import Floats, Ints

_RECORD_DTYPE = np.dtype(
    [
        *((name, "<f4") for name in ("x", "y", "z")),
        ("dyn_prop", "i1"),
        ("id", "<i2"),
        *((name, "<f4") for name in ("rcs", "vx", "vy", "vx_comp", "vy_comp")),
        *((name, "i1") for name in ("is_quality_valid", "ambig_state", "x_rms", "y_rms", "invalid_state")),
        *((name, "i1") for name in ("pdh0", "vx_rms", "vy_rms")),
    ]
)

# The `dyn_prop` codes.
(
    _MOVING,
    _STATIONARY,
    _ONCOMING,
    _STATIONARY_CANDIDATE,
    _UNKNOWN,
    _CROSSING_STATIONARY,
    _CROSSING,
    _STOPPED,
) = range(8)
_UNAMBIGUOUS, _AMBIGUOUS, _NO_DOPPLER = 3, 1, 0  # `ambig_state` codes
_VALID, _VALID_LOW_RCS, _OUTSIDE_FIELD = 0, 4, 7  # `invalid_state` codes
# `invalid_state` codes for "valid, with a caveat", and their probabilities. The devkit drops them by default.
_QUALIFIED_VALID_CODES = {9: 0.26, 11: 0.42, 15: 0.1, 16: 0.22}


def encode_radar_file(sweep: SimulatedSweep, rng: np.random.Generator) -> bytes:
    """Return the PCD file of `sweep`. An empty sweep is one NaN point, as in nuScenes."""
    records = np.zeros(len(sweep.position_m), _RECORD_DTYPE)
    direction = sweep.position_m / np.abs(sweep.position_m)
    sensor_mps = sweep.antenna.velocity_mps / sweep.antenna.forward
    ground_mps = sweep.radial_relative_mps + project_onto(sensor_mps, direction)
    compensated_mps = ground_mps * direction
    relative_mps = compensated_mps - sensor_mps
    records["x"], records["y"] = sweep.position_m.real, sweep.position_m.imag
    records["vx"], records["vy"] = relative_mps.real, relative_mps.imag
    records["vx_comp"], records["vy_comp"] = compensated_mps.real, compensated_mps.imag
    records["id"] = np.arange(len(records))
    records["rcs"] = sweep.rcs_dbsm
    records["is_quality_valid"] = 1

    records["dyn_prop"] = _classify_dynamic_property(sweep, ground_mps, rng)
    is_ambiguous = rng.random(len(records)) < np.where(
        np.isin(records["dyn_prop"], (_MOVING, _ONCOMING)), 0.2, 0.003
    )
    records["ambig_state"] = np.where(is_ambiguous, _AMBIGUOUS, _UNAMBIGUOUS)
    is_qualified = rng.random(len(records)) < np.interp(sweep.margin_db, [0, 25], [0.45, 0.25])
    qualified_codes = rng.choice(
        list(_QUALIFIED_VALID_CODES), len(records), p=list(_QUALIFIED_VALID_CODES.values())
    )
    records["invalid_state"] = np.select(
        [sweep.rcs_dbsm < -3, is_qualified], [_VALID_LOW_RCS, qualified_codes], _VALID
    )
    # `pdh0` codes the false-alarm probability: 1 is under 25%, and 3 is 75%.
    records["pdh0"] = np.where(
        rng.random(len(records)) < np.interp(sweep.margin_db, [0, 25], [0.5, 0.2]), 3, 1
    )
    rms_code_range = np.interp(sweep.margin_db, [0, 20], [2.5, 0.3])
    for name, min_code in (("x_rms", 19), ("y_rms", 19), ("vx_rms", 16)):
        records[name] = min_code + np.round(rms_code_range * rng.random(len(records)))
    records["vy_rms"] = 3

    is_unknown = records["dyn_prop"] == _UNKNOWN
    for name, code in (("ambig_state", _NO_DOPPLER), ("invalid_state", _OUTSIDE_FIELD), ("pdh0", 6)):
        records[name][is_unknown] = code

    if not len(records):
        records = np.zeros(1, _RECORD_DTYPE)
        records["x"] = records["y"] = records["z"] = np.nan
    # The devkit's reader needs a byte after the last record.
    return _format_header(len(records)) + records.tobytes() + b"\n"


def _classify_dynamic_property(sweep: SimulatedSweep, ground_mps: Floats, rng: np.random.Generator) -> Ints:
    """Return `dyn_prop` codes from the measured speed. Only crossing and stopped use the true motion."""
    threshold_sample, tracker_sample, stationary_sample, dropout_sample = rng.random((4, len(ground_mps)))
    velocity_mps = sweep.sources.velocity_mps / sweep.antenna.forward
    is_crossing = (np.abs(velocity_mps.imag) > np.abs(velocity_mps.real) + 0.5) & (
        sweep.sources.actor != NO_ACTOR
    )
    is_moving = np.abs(ground_mps) > 0.35 + 0.8 * threshold_sample
    cases = [
        (dropout_sample < 0.05, _UNKNOWN),
        (is_crossing & (tracker_sample < 0.7), _CROSSING),
        (is_moving & (ground_mps > 0), _MOVING),
        (is_moving, _ONCOMING),
        (sweep.from_stopped_vehicle & (tracker_sample < 0.7), _STOPPED),
        (stationary_sample < 0.006, _CROSSING_STATIONARY),
        (stationary_sample < 0.35, _STATIONARY_CANDIDATE),
    ]
    return np.select([condition for condition, _ in cases], [code for _, code in cases], _STATIONARY)


def _format_header(point_count: int) -> bytes:
    names = _RECORD_DTYPE.names or ()
    lines = [
        "# .PCD v0.7 - Point Cloud Data file format",
        "VERSION 0.7",
        "FIELDS " + " ".join(names),
        "SIZE " + " ".join(str(_RECORD_DTYPE[name].itemsize) for name in names),
        "TYPE " + " ".join(_RECORD_DTYPE[name].kind.upper() for name in names),
        "COUNT " + " ".join("1" for _ in names),
        f"WIDTH {point_count}",
        "HEIGHT 1",
        "VIEWPOINT 0 0 0 1 0 0 0",
        f"POINTS {point_count}",
        "DATA binary",
    ]
    return "".join(line + "\n" for line in lines).encode()
