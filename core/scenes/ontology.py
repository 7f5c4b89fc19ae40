"""The scene question ontology: answer classes, labelling rules and implications between answers.

The paper publishes no thresholds, so these were chosen to match its class counts.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from math import atan2, degrees, hypot
from typing import NamedTuple

from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS

REGION_LENGTH_M = 72.0
REGION_HALF_WIDTH_M = 16.0
FRONT_HALF_ANGLE_DEG = 10.0
HIGH_RISK_S = 3.0  # time to collision
MEDIUM_RISK_S = 9.0  # time to collision
MEDIUM_SPEED_MPS = 2.0
FAST_SPEED_MPS = 5.0
THRESHOLDS = {  # as written to export manifests
    "region_m": {"ahead": REGION_LENGTH_M, "each_side": REGION_HALF_WIDTH_M},
    "moving_from_mps": MOVING_THRESHOLD_MPS,
    "front_within_deg": FRONT_HALF_ANGLE_DEG,
    "risk_under_s": {"high": HIGH_RISK_S, "medium": MEDIUM_RISK_S},
    "speed_from_mps": {"medium": MEDIUM_SPEED_MPS, "fast": FAST_SPEED_MPS},
}

AnswerValue = int | float | str
NONE = "none"
COUNT = "moving_count"
VELOCITY = "radial_relative_mps"
CLASSES = {
    COUNT: ("0", "1", "2", "3+"),
    "sector": (NONE, "left", "front", "right"),
    "motion": (NONE, "approaching", "receding"),
    "risk": ("low", "medium", "high"),
    "category": (NONE, "sedan", "large_vehicle", "pedestrian", "other"),
    "speed_bin": (NONE, "slow", "medium", "fast"),
}
FIELDS = (*CLASSES, VELOCITY)
FIELD_TITLES = dict(
    zip(FIELDS, ("Count", "Sector", "Motion", "Risk", "Category", "Speed", "Velocity"), strict=True)
)
CORE_FIELDS = tuple(field for field in CLASSES if field != "category")

_NEAREST_OBJECT_PHRASE = "the nearest object that moves towards or away from our vehicle"
_QUESTIONS = {
    COUNT: "How many objects ahead move towards or away from our vehicle?",
    "sector": f"Where is {_NEAREST_OBJECT_PHRASE}?",
    "motion": f"Which way is {_NEAREST_OBJECT_PHRASE} going?",
    "risk": f"What is the risk of collision with {_NEAREST_OBJECT_PHRASE}?",
    "category": f"What is {_NEAREST_OBJECT_PHRASE}?",
    "speed_bin": f"How fast does the distance to {_NEAREST_OBJECT_PHRASE} change?",
    VELOCITY: f"What is the radial velocity of {_NEAREST_OBJECT_PHRASE}, relative to our vehicle, in m/s, "
    "positive when receding?",
}

# The first match wins: a construction worker is a pedestrian, and a traffic cone is not a vehicle.
_CATEGORY_KEYWORDS = {
    "pedestrian": "pedestrian ped person people human adult child man woman walker worker",
    None: "movable static barrier cone trafficcone bollard pole sign debris rack ego",
    "large_vehicle": "bus coach truck lorry trailer semi tractor construction ambulance train tram caravan "
    "large",
    "sedan": "sedan car van minivan suv pickup taxi police",
}

# An answer overrides contradictory answers later in this order.
PRECEDENCE = (COUNT, VELOCITY, *(field for field in FIELDS if field not in (COUNT, VELOCITY)))


class RadarFrameObject(NamedTuple):
    """An object in the radar frame, with x forward and y left."""

    x_m: float
    y_m: float
    range_rate_mps: float  # relative to the radar, positive when receding; NaN where unknown
    category: str  # one of `CLASSES["category"]`
    track: str = ""

    @property
    def range_m(self) -> float:
        return hypot(self.x_m, self.y_m)

    @property
    def in_region(self) -> bool:
        return 0 < self.x_m < REGION_LENGTH_M and abs(self.y_m) < REGION_HALF_WIDTH_M


class SceneAnswers(NamedTuple):
    """A window's answers, in the order of `FIELDS`. The defaults describe no moving object."""

    moving_count: int = 0  # exact, though the question's last class is 3+
    sector: str = NONE
    motion: str = NONE
    risk: str = "low"
    category: str = NONE
    speed_bin: str = NONE
    radial_relative_mps: float | None = None

    def to_dict(self) -> dict[str, AnswerValue]:
        """Return the answers by field. With no moving object the velocity is `NONE`; None means unknown."""
        return {field: NONE if value is None else value for field, value in zip(FIELDS, self, strict=True)}


def select_moving_objects(objects: Iterable[RadarFrameObject]) -> list[RadarFrameObject]:
    """Return the objects in the region whose range rate reaches `MOVING_THRESHOLD_MPS`, nearest first."""
    moving_objects = [
        radar_object
        for radar_object in objects
        if abs(radar_object.range_rate_mps) >= MOVING_THRESHOLD_MPS and radar_object.in_region
    ]
    return sorted(moving_objects, key=lambda radar_object: radar_object.range_m)


def answers_for(objects: Iterable[RadarFrameObject]) -> tuple[SceneAnswers, RadarFrameObject | None]:
    """Return the answers for `objects`, and the nearest moving object, which they describe."""
    moving_objects = select_moving_objects(objects)
    if not moving_objects:
        return SceneAnswers(), None
    nearest = moving_objects[0]
    range_rate_mps = moving_objects[0].range_rate_mps
    answers = SceneAnswers(
        len(moving_objects),
        classify_sector(nearest.x_m, nearest.y_m),
        classify_radial_direction(range_rate_mps),
        classify_risk(nearest.range_m, range_rate_mps),
        nearest.category,
        classify_speed_bin(range_rate_mps),
        range_rate_mps,
    )
    return answers, nearest


def classify_sector(x_m: float, y_m: float) -> str:
    bearing_deg = degrees(atan2(y_m, x_m))
    return "front" if abs(bearing_deg) <= FRONT_HALF_ANGLE_DEG else "left" if y_m > 0 else "right"


def classify_radial_direction(range_rate_mps: float) -> str:
    return "receding" if range_rate_mps > 0 else "approaching"


def classify_risk(range_m: float, range_rate_mps: float) -> str:
    """Return the risk class from the time to collision."""
    if range_m < -range_rate_mps * HIGH_RISK_S:
        return "high"
    return "medium" if range_m < -range_rate_mps * MEDIUM_RISK_S else "low"


def classify_speed_bin(range_rate_mps: float) -> str:
    speed_mps = abs(range_rate_mps)
    return "slow" if speed_mps < MEDIUM_SPEED_MPS else "medium" if speed_mps < FAST_SPEED_MPS else "fast"


@cache
def format_scene_question(field: str) -> str:
    choices: Sequence[str] = CLASSES.get(field, ())
    return f"{_QUESTIONS[field]} Answer with {'one of: ' + ', '.join(choices) if choices else 'a number'}."


def format_scene_answer(field: str, value: AnswerValue) -> str:
    """Return `value` as a model's target text: a member of the field's `CLASSES`, or a number."""
    if isinstance(value, str):
        return value
    return CLASSES[COUNT][min(int(value), 3)] if field == COUNT else f"{value:.2f}"


@cache
def map_category(name: str) -> str | None:
    """Map a category name to the ontology, or to None for road furniture and the ego trailer."""
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    words |= {word.removesuffix(suffix) for word in words for suffix in ("s", "es")}
    return next(
        (
            category
            for category, keywords in _CATEGORY_KEYWORDS.items()
            if words.intersection(keywords.split())
        ),
        "other",
    )


_NO_MOTION_ANSWERS = SceneAnswers().to_dict()


def infer_implied_answers(field: str, value: AnswerValue, range_m: float | None) -> dict[str, AnswerValue]:
    """Return the answers implied by `field` having `value`, including that one.

    `range_m` is the range of the nearest moving object.
    """
    if value in (NONE, 0):
        return _NO_MOTION_ANSWERS
    implied_answers: dict[str, AnswerValue] = {field: value}
    if field == VELOCITY:
        range_rate_mps = float(value)
        implied_answers |= {
            "motion": classify_radial_direction(range_rate_mps),
            "speed_bin": classify_speed_bin(range_rate_mps),
        }
        if range_m is not None:
            implied_answers["risk"] = classify_risk(range_m, range_rate_mps)
    if implied_answers.get("motion") == "receding":
        implied_answers["risk"] = "low"
    if field == "risk" and value != "low":
        implied_answers["motion"] = "approaching"
    return implied_answers


def are_contradictory(
    first: tuple[str, AnswerValue], second: tuple[str, AnswerValue], range_m: float | None
) -> bool:
    """Return whether two (field, value) answers imply different values for any field."""
    first_implied = infer_implied_answers(*first, range_m)
    second_implied = infer_implied_answers(*second, range_m)
    return any(second_implied.get(field, value) != value for field, value in first_implied.items())
