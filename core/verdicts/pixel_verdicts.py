"""Creation and validation of verdicts on pixel and ego-speed labels, and parsing of speeds."""

import re
from math import isfinite

from dopplerlens.core.geometry.velocity import MOTION_NAMES, MOVING_THRESHOLD_MPS
from dopplerlens.core.labels.records import Label
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.verdicts.schema import (
    VERDICT_KINDS,
    ReviewedLabel,
    Verdict,
    VerdictKind,
    get_judged_speed,
    is_relative_only,
)

MAX_SPEED_MPS = 70.0
MAX_NOTE_CHARACTERS = 2000

_MPS_PER_UNIT = {"m/s": 1.0, "mps": 1.0, "km/h": 1 / 3.6, "kmh": 1 / 3.6, "kph": 1 / 3.6, "mph": 0.44704}
_SIGN_BY_DIRECTION = {"approaching": -1, "receding": 1}
_SPEED_PATTERN = re.compile(
    rf"(?P<sign>[-+])? ?(?P<magnitude>([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?) ?"
    rf"(?P<unit>{'|'.join(_MPS_PER_UNIT)})? ?(?P<direction>{'|'.join(_SIGN_BY_DIRECTION)})?"
)
_DECIMAL_PATTERN = re.compile(r"-?[0-9]{1,9}\.[0-9]+")
_PUNCTUATION_TO_ASCII = str.maketrans({"−": "-", "–": "-", ",": "."})


def judge(
    label: Label,
    kind: VerdictKind,
    *,
    speed_mps: float | None = None,
    motion: str | None = None,
    reason: str = "",
    note: str = "",
    audit: bool = False,
) -> Verdict:
    """Return a validated verdict on an automatic label. A correction needs `speed_mps` or `motion`."""
    check_kind_and_note(kind, note)
    check_motion(motion)
    if kind == "correct":
        speed_mps, motion = _resolve_correction(label, speed_mps, motion)
    elif kind == "accept":
        speed_mps = get_judged_speed(label)
        motion = label.motion or motion
        if speed_mps is None:
            raise UserError("This label has no automatic value to accept. Correct it instead.")
    else:
        speed_mps = None
        motion = None
    return Verdict(
        label.id, kind, label.u, label.v, get_judged_speed(label), speed_mps, motion, reason, note, audit
    )


def accept_current_values(row: ReviewedLabel, note: str = "") -> Verdict:
    """Return a verdict that confirms the current values of `row`, including any earlier correction."""
    if row.status != "corrected":
        return judge(row.automatic, "accept", note=note)
    last_verdict = row.active_verdicts[-1]
    return judge(
        row.automatic,
        "correct",
        speed_mps=last_verdict.speed_mps,
        motion=last_verdict.motion,
        note=note or last_verdict.note,
    )


def check_kind_and_note(kind: str, note: str) -> None:
    if kind not in VERDICT_KINDS:
        raise UserError(f"{kind!r} is not a verdict. Use {', '.join(VERDICT_KINDS)}.")
    check_note(note)


def check_motion(motion: str | None) -> None:
    if motion not in MOTION_NAMES:
        raise UserError(f"{str(motion)[:40]!r} is not a motion class. Use moving or stationary.")


def check_note(note: str) -> None:
    if len(note) > MAX_NOTE_CHARACTERS:
        raise UserError(f"The note is over the limit of {MAX_NOTE_CHARACTERS} characters.")


def check_speed(speed_mps: float | None) -> None:
    if speed_mps is not None and not abs(speed_mps) <= MAX_SPEED_MPS:
        raise UserError(f"{speed_mps:g} m/s is beyond the limit of {MAX_SPEED_MPS:g} m/s. Was it in km/h?")


def _resolve_correction(
    label: Label, speed_mps: float | None, motion: str | None
) -> tuple[float | None, str | None]:
    """Validate a correction, and return (speed_mps, motion) with an omitted value inferred."""
    if speed_mps is None and motion is None:
        raise UserError("A correction needs a speed or a motion class.")
    check_speed(speed_mps)
    if label.source == "ego":
        if speed_mps is None or speed_mps < 0:
            raise UserError("The ego speed must be a number, and not negative.")
        return speed_mps, None
    if is_relative_only(label):  # a relative velocity does not determine the motion class
        return (label.radial_relative_mps if speed_mps is None else speed_mps), motion
    if speed_mps is None:
        return (0.0 if motion == "stationary" else label.radial_ground_mps), motion
    if motion == "stationary" and abs(speed_mps) > MOVING_THRESHOLD_MPS:
        raise UserError(
            f"Stationary contradicts {speed_mps:g} m/s over ground; the limit is {MOVING_THRESHOLD_MPS} m/s."
        )
    # "moving" with zero radial velocity is valid, since the object may be crossing.
    return speed_mps, motion or ("moving" if abs(speed_mps) > MOVING_THRESHOLD_MPS else "stationary")


def parse_user_speed(text: str) -> float:
    """Return the speed in m/s from text such as `-4.2`, `−4,2 m/s` or `15 km/h approaching`.

    Valid speeds are below 1000, so a comma is always a decimal separator.
    """
    if _DECIMAL_PATTERN.fullmatch(text):  # fast path for tables with millions of rows
        return round(float(text), 4) + 0.0
    match = _SPEED_PATTERN.fullmatch(
        " ".join(text.lower().translate(_PUNCTUATION_TO_ASCII).split()).lstrip("'")
    )
    if match is None or not isfinite(float(match["magnitude"])):
        raise UserError(f"{text[:40]!r} is not a speed. Write it like -4.2, -4.2 m/s or 15 km/h approaching.")
    sign = {"-": -1, "+": 1}.get(match["sign"], _SIGN_BY_DIRECTION.get(match["direction"], 1))
    if sign != _SIGN_BY_DIRECTION.get(match["direction"], sign):
        raise UserError(f"The sign of {text!r} contradicts its direction: receding is positive.")
    return round(sign * float(match["magnitude"]) * _MPS_PER_UNIT[match["unit"] or "m/s"], 4) + 0.0
