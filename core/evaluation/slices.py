"""Evaluation slices: groups of questions by scene conditions, range band and speed band."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.utils.arrays import Floats, Ints

UNKNOWN = "unknown"
_BANDS = {
    "range": ("depth_m", (0, 15, 30, 50, 80), "m"),
    "speed": ("abs(true_radial_ground_mps)", (0, MOVING_THRESHOLD_MPS, 2, 5, 10), "m/s"),
}


def get_conditions(scene: Scene) -> tuple[str, str]:
    """Return the weather and the time of day."""
    weather = " and ".join(name for name in scene.conditions if name != "night")
    return weather or "clear", "night" if "night" in scene.conditions else "day"


def collect_conditions(scenes: Iterable[Scene], *extra_conditions: str) -> tuple[str, ...]:
    """Return the sorted weathers and times of day of `scenes`, merged with `extra_conditions`."""
    return tuple(sorted({*extra_conditions, *(name for scene in scenes for name in get_conditions(scene))}))


def get_slice_sort_key(kind: str, name: str) -> tuple[int, str]:
    return ([*list_band_names(kind), UNKNOWN].index(name) if kind in _BANDS else 0), name


def compute_band_indices(kind: str, values: Floats) -> Ints:
    """Return each value's index in `list_band_names(kind)`, or one past the last for NaN."""
    edges = _BANDS[kind][1]
    return np.where(np.isnan(values), len(edges), np.searchsorted(edges[1:], values))


def list_band_names(kind: str) -> list[str]:
    _, edges, unit = _BANDS[kind]
    return [*(f"{low:g}-{high:g} {unit}" for low, high in pairwise(edges)), f"over {edges[-1]:g} {unit}"]


def _build_band_sql(kind: str) -> str:
    (value, edges, _) = _BANDS[kind]
    names = list_band_names(kind)
    cases = " ".join(
        f"WHEN {value} <= {high} THEN '{name}'" for high, name in zip(edges[1:], names, strict=False)
    )
    # A question of ego speed has no pixel, and so is in no band.
    return f"CASE WHEN u IS NULL THEN '' WHEN {value} IS NULL THEN '{UNKNOWN}' {cases} ELSE '{names[-1]}' END"


# SQL on a predictions file for the slice of each kind that a row is in; empty for none.
SLICES = {
    "weather": "weather",
    "time_of_day": "time_of_day",
    **{kind: _build_band_sql(kind) for kind in _BANDS},
}
