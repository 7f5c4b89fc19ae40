"""Prompts, target answers and response parsing for STAR-VLM's three tasks, and a fourth for exports.

Each run saves its `PromptConfig`, so that inference uses the same prompts as training.
"""

import re
from collections.abc import Sequence
from math import atan2, degrees, hypot
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS, VelocityFrame
from dopplerlens.core.labels.records import Label
from dopplerlens.core.questions.clip import ARROW_PX, CLIP_FRAMES, MAX_IMAGE_SIDE_PX
from dopplerlens.core.utils.documents import read_document, save_document

Task = Literal["motion", "radial", "ego_speed"]
ExportTask = Task | Literal["velocity"]  # speed and heading, which no model here is trained on
Marker = Literal["both", "arrow", "coordinates"]
TASKS: tuple[Task, ...] = ("motion", "radial", "ego_speed")
_FORMAT = 1
_CONFIG_FILE = "conventions.json"

GRID_SIZE = 1000  # Qwen3-VL's coordinate scale, which is independent of the image size
# On a row of a label table: true exactly where `format_velocity_answer` gives an answer.
HAS_VELOCITY_ANSWER_SQL = f"""velocity_x_mps IS NOT NULL AND motion = if(
    velocity_x_mps * velocity_x_mps + velocity_y_mps * velocity_y_mps > {MOVING_THRESHOLD_MPS**2},
    'moving', 'stationary')"""
_TARGETS = {"ground": "over the ground", "relative": "relative to our vehicle"}
_NUMBER_PATTERN = re.compile(r"(?<![\w.])[-+]?(?:\d+(?:\.\d+)?|\.\d+)")
_OTHER_UNIT_PATTERN = re.compile(r"km|kph|mph|mile|kilomet|knot|feet|ft/")
_MOTION_PATTERN = re.compile(r"(?P<stationary>\b(?:stationary|static|parked)\b)|(?P<moving>\bmoving\b)")
_NEGATION_PATTERN = re.compile(r"\b(?:not|no|never|neither|cannot)\b|n['’]t\b")
_MINUS_PATTERN = re.compile(r"[-−–] ?")


class PromptConfig(Struct, frozen=True):
    """The prompt format of a vision-language model. Exports and external models use the defaults."""

    frames: int = CLIP_FRAMES
    marker: Marker = "both"
    coordinates: Literal["grid", "pixels"] = "grid"  # pixels are those of the resized image
    longest_side_px: int = MAX_IMAGE_SIDE_PX
    arrow_px: int = ARROW_PX
    tasks: tuple[Task, ...] = TASKS
    format: int = _FORMAT


def save_prompt_config(run_directory: Path, prompt_config: PromptConfig) -> None:
    save_document(run_directory / _CONFIG_FILE, prompt_config)


def find_prompt_config(run_directory: Path) -> PromptConfig | None:
    if not (run_directory / _CONFIG_FILE).is_file():
        return None
    return read_document(run_directory / _CONFIG_FILE, PromptConfig, _FORMAT, "Copy the run directory again.")


_DEFAULT_CONFIG = PromptConfig()


class QuestionAnswerPair(NamedTuple):
    task: ExportTask
    question: str
    answer: str


def format_prompt(
    task: ExportTask,
    clip: Sequence[CameraRecord],
    u: float,
    v: float,
    target: VelocityFrame,
    prompt_config: PromptConfig = _DEFAULT_CONFIG,
    image_size: tuple[int, int] = (GRID_SIZE, GRID_SIZE),
) -> str:
    """Return the prompt for `task` about source pixel (u, v) in the last image of `clip`.

    `image_size` is that of the resized image, and is used only with pixel coordinates.
    """
    if task == "ego_speed":
        return f"{_format_clip(clip)} How fast is our vehicle driving, in m/s? Answer with a number."
    camera, on_grid = clip[-1].camera, prompt_config.coordinates == "grid"
    width, height = (GRID_SIZE, GRID_SIZE) if on_grid else image_size
    coordinates = f"({round(u / camera.width * width)}, {round(v / camera.height * height)})"
    scale_phrase = f"on a 0-{GRID_SIZE} grid" if on_grid else "in pixels"
    # Without an arrow the coordinates come last, so that all prompts for a clip share a token prefix.
    subject, suffix = {
        "both": (f"the object at the red arrow, at {coordinates} {scale_phrase}", ""),
        "arrow": ("the object at the red arrow", ""),
        "coordinates": ("the object at the point below", f" The point, {scale_phrase}: {coordinates}"),
    }[prompt_config.marker]
    if task == "motion":
        return f"{_format_clip(clip)} Is {subject} moving or stationary? Answer with one word.{suffix}"
    if task == "velocity":
        return (
            f"{_format_clip(clip)} What are the speed over the ground, in m/s, and the heading of {subject}? "
            "The heading is in degrees to the left of our vehicle's forward direction, from -180 to 180, "
            f"or none if it is stationary. Answer as: speed, heading.{suffix}"
        )
    return (
        f"{_format_clip(clip)} What is the radial velocity of {subject}, {_TARGETS[target]}, in m/s, "
        f"positive when receding? Answer with a number.{suffix}"
    )


def _format_clip(clip: Sequence[CameraRecord]) -> str:
    if len(clip) == 1:
        return "This image is from a camera on our vehicle."
    time_offsets = ", ".join(
        f"{(clip[-1].timestamp_us - record.timestamp_us) * 1e-6:.2f} s ago" for record in clip[:-1]
    )
    return f"These images are from a camera on our vehicle, {time_offsets} and now."


def build_question_pairs(
    label: Label, clip: Sequence[CameraRecord], target: VelocityFrame, *, heading: bool = False
) -> list[QuestionAnswerPair]:
    """Return a question and its answer for each task in which `label` has a known value.

    `heading` adds the task `velocity`.
    """
    radial_mps = label.radial_ground_mps if target == "ground" else label.radial_relative_mps
    answers: dict[ExportTask, str | None] = {
        "motion": label.motion,
        "radial": format_numeric_answer(radial_mps),
    }
    if heading:
        answers["velocity"] = format_velocity_answer(label)
    if label.source == "ego":
        answers = {"ego_speed": format_numeric_answer(label.ego_speed_mps)}
    return [
        QuestionAnswerPair(task, format_prompt(task, clip, label.u or 0, label.v or 0, target), answer)
        for task, answer in answers.items()
        if answer is not None
    ]


def format_velocity_answer(label: Label) -> str | None:
    """Return "speed, heading"; None if `label` has no velocity vector that agrees with its motion class."""
    x_mps, y_mps = label.velocity_x_mps, label.velocity_y_mps
    if x_mps is None or y_mps is None:
        return None
    is_moving = x_mps * x_mps + y_mps * y_mps > MOVING_THRESHOLD_MPS**2  # as in `HAS_VELOCITY_ANSWER_SQL`
    if label.motion != ("moving" if is_moving else "stationary"):
        return None
    heading = round(degrees(atan2(y_mps, x_mps))) if is_moving else "none"
    return f"{format_numeric_answer(hypot(x_mps, y_mps))}, {heading}"


def format_numeric_answer(value: float | None) -> str | None:
    return None if value is None else f"{round(value, 2) + 0.0:.2f}"


def parse_motion_response(response: str) -> str | None:
    """Return the class named in `response`, or None if it names neither or both, or has a negation."""
    text = re.sub(r"(?: not|n['’]t) moving\b", " stationary", f" {response.lower()}")
    class_names = {match.lastgroup for match in _MOTION_PATTERN.finditer(text)}
    return class_names.pop() if len(class_names) == 1 and not _NEGATION_PATTERN.search(text) else None


def parse_speed_response(response: str) -> float | None:
    """Return the speed in the first line of `response`, or None unless it has one number, in m/s."""
    text = _MINUS_PATTERN.sub("-", response.strip().partition("\n")[0].lower())
    numbers = set(_NUMBER_PATTERN.findall(text))
    if len(numbers) != 1 or _OTHER_UNIT_PATTERN.search(text):
        return None
    speed_mps = float(numbers.pop())
    return -abs(speed_mps) if "approaching" in text else speed_mps
