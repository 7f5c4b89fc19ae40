"""Colour-blind-safe colour scales, and the theme's named colours."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np

from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.utils.arrays import Floats, Ints

BACKDROP = "#0e1116"
PANEL = "#171b22"
CONTROL_BACKGROUND = "#232934"
LINE = "#333b49"
TEXT = "#e3e7ee"
MUTED = "#98a2b3"
ACCENT = "#5fb3f9"
WARNING = "#f2c14e"
ERROR = "#ff8a80"
BOX = "#7de3c4"
UNKNOWN = "#6b7280"
SELECTION = "#24476b"
BAR = "#3274b5"
FAILURE = "#e0490b"

# The sources of a velocity, in plots and in the inspector.
SOURCE_COLOURS = {"radar": ACCENT, "model": "#e58ff0", "box": BOX, "labels": WARNING, "ego": MUTED}

# Neither blue nor orange, which are the velocity scale's.
CLASS_COLOURS = {"car": BOX, "truck": "#c9e66b", "person": "#ff9ad5", "other": "#b9a4ff", "static": "#c3cad6"}

ColourBy = Literal["ground", "relative", "range", "rcs"]
_STEP_COUNT = 33
_DIVERGING = ("#1552e0", "#4fb0ff", "#dfe3ea", "#ffb03a", "#e0490b")  # blue approaches, as in a blue shift
_SEQUENTIAL = ("#5b3a9e", "#3274b5", "#21a595", "#7ad151", "#fde725")
# Greens and purples, so that wrapped Doppler is not confused with the blue-orange velocity scale.
_CYCLIC = ("#1b9e6b", "#b8e986", "#f7c6f0", "#b04fd6", "#1b9e6b")
KIND_COLOURS = ("#707a8c", "#c3cad6", "#3d9bff", "#ff8c26", "#c78be0")  # indexed by `ReturnKind`


def parse_rgb(colours: Sequence[str]) -> Ints:
    """Return the (N, 3) RGB values of `colours`, which are "#rrggbb" strings."""
    return np.array([list(bytes.fromhex(colour[1:])) for colour in colours])


@dataclass(frozen=True)
class ColourScale:
    title: str
    low: float
    high: float
    stops: tuple[str, ...]
    end_labels: tuple[str, str] = ("", "")

    def get_indices(self, values: Floats) -> Ints:
        """Return an index into `build_palette()` for each value."""
        fraction = np.clip((values - self.low) / (self.high - self.low), 0, 1)
        return np.where(
            np.isnan(fraction), _STEP_COUNT, np.rint(np.nan_to_num(fraction) * (_STEP_COUNT - 1))
        ).astype(int)

    def build_palette(self) -> list[str]:
        """Return the interpolated colours, followed by the colour for NaN."""
        channels = parse_rgb(self.stops).T
        positions = np.linspace(0, len(self.stops) - 1, _STEP_COUNT)
        interpolated = np.array(
            [np.interp(positions, range(len(self.stops)), channel) for channel in channels], np.uint8
        ).T
        return [*(f"#{rgb.tobytes().hex()}" for rgb in interpolated), UNKNOWN]


SCALES: dict[ColourBy, ColourScale] = {
    "ground": ColourScale("Radial m/s over ground", -8, 8, _DIVERGING, ("approaching", "receding")),
    "relative": ColourScale(
        "Radial m/s relative to sensor", -20, 20, _DIVERGING, ("approaching", "receding")
    ),
    "range": ColourScale("Range from the radar, m", 0, 100, _SEQUENTIAL),
    "rcs": ColourScale("Radar cross-section, dBsm", -5, 25, _SEQUENTIAL),
}
PALETTES = {name: scale.build_palette() for name, scale in SCALES.items()}
VELOCITY_LIMITS_MPS = (2, 4, 6, 8, 10, 15, 20, 25, 30, 40, 50, 60, 80)
_MIN_FITTED_LIMIT_MPS = 4  # so that noise is not coloured in a scene where nothing moves
_FITTED_PERCENTILE = 97  # of the moving returns, to ignore the few with a spurious speed
_AGE_SCALE = ColourScale("", 1, 0, ("#7a3b12", "#f2c14e", "#fffbd1"))


def create_cyclic_scale(period_mps: float) -> ColourScale:
    return ColourScale(f"Doppler modulo {period_mps:.2f} m/s", -period_mps / 2, period_mps / 2, _CYCLIC)


@cache
def get_age_colour(age_fraction: float) -> str:
    """Return a sweep's colour. `age_fraction` is 0 for the newest sweep and 1 for the oldest."""
    return _AGE_SCALE.build_palette()[int(_AGE_SCALE.get_indices(np.array(age_fraction)))]


def get_scale(colour: ColourBy, limit_mps: float | None) -> ColourScale:
    """Return the scale for `colour`. A velocity scale spans ±`limit_mps`, unless that is None."""
    if limit_mps is None or colour not in ("ground", "relative"):
        return SCALES[colour]
    return replace(SCALES[colour], low=-limit_mps, high=limit_mps)


def fit_velocity_limit(values_mps: Floats) -> float | None:
    """Return a round limit that covers nearly all of `values_mps`, or None if none is finite."""
    speeds_mps = np.abs(values_mps[np.isfinite(values_mps)])
    if not len(speeds_mps):
        return None
    moving_mps = np.append(speeds_mps[speeds_mps > MOVING_THRESHOLD_MPS], 0)
    required_mps = max(float(np.percentile(moving_mps, _FITTED_PERCENTILE)), _MIN_FITTED_LIMIT_MPS)
    return next((limit for limit in VELOCITY_LIMITS_MPS if limit >= required_mps), VELOCITY_LIMITS_MPS[-1])
