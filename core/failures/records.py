"""The failure explorer's value types: a choice of runs, a slice of their questions, and one failure case."""

from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.tasks import Kind, Task
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.filters import VELOCITY_TOLERANCE_MPS
from dopplerlens.core.questions.records import format_speed
from dopplerlens.core.scenes.ontology import AnswerValue
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.formatting import UNKNOWN

SensorModality = Literal["camera", "radar"]
NO_ANSWER = "no answer"


class Slice(Struct, frozen=True, omit_defaults=True):
    """A subset of a task's questions. The fields after `speed` filter the cases, but not the scores."""

    task: str
    weather: str | None = None
    time_of_day: str | None = None
    range: str | None = None  # one of `list_band_names("range")`
    speed: str | None = None  # one of `list_band_names("speed")`
    truth: str | None = None  # with `predicted`, the class names of a cell of the confusion matrix
    predicted: str | None = msgspec.field(default=None, name="said")  # `name` is the key in a saved set
    uncertainty_bin: int | None = msgspec.field(default=None, name="stated")  # see `compute_uncertainty_bins`
    near_mps: tuple[float, float] | None = None  # a true and a predicted velocity
    # "fixed": only this run answers correctly. "broken": only the compared run does.
    change: Literal["fixed", "broken"] | None = None

    @property
    def scoring_slice(self) -> "Slice":
        """This slice with only the fields that affect its score."""
        return Slice(self.task, self.weather, self.time_of_day, self.range, self.speed)


class Choice(NamedTuple):
    """The run to analyze, an optional run to compare it with, and which of its results to load."""

    run: Path
    other: Path | None = None  # the run to compare it with
    # The value of `--view`, which is not a camera view: the label source of a pixel run (radar or boxes), or
    # the prediction path of a scene run (direct or language). By default the first that the run has.
    view: str | None = None


class Case(Struct, frozen=True, eq=False, kw_only=True):
    """The worst question of one event: the same failure on the same object over neighbouring frames."""

    id: str  # of its label, or of its whole window
    kind: Kind
    task: Task
    scene: Scene
    frame: str
    frame_index: int  # of the frame in its scene
    camera: str
    pixel: tuple[float, float] | None = None  # None for ego speed and for scene questions
    range_m: float | None = None  # a pixel's depth, or the range of the nearest mover
    mover_track: str | None = None  # of the nearest mover
    target: VelocityFrame = "ground"
    truth: dict[str, AnswerValue]  # by field: a class, or m/s; absent where unknown
    predicted: dict[str, AnswerValue]  # absent where the model gave no answer
    other_predicted: dict[str, AnswerValue] = {}  # the compared run's predictions
    proposals: Floats | None = None  # a radar model's, as rows of x, y, z, score and relative m/s
    question_count: int = 1  # failing questions in the event
    frame_indices: tuple[int, ...] = ()  # of the event's frames

    def is_wrong(self, field: str, answers: dict[str, AnswerValue] | None = None) -> bool | None:
        """Return whether the prediction, or that in `answers`, is wrong; None if `field` has no label."""
        truth = self.truth.get(field)
        predicted = (self.predicted if answers is None else answers).get(field)
        if truth is None:
            return None
        if isinstance(truth, str) or isinstance(predicted, str | None):
            return predicted != truth
        return abs(predicted - truth) > VELOCITY_TOLERANCE_MPS

    @property
    def is_failure(self) -> bool:
        return bool(self.is_wrong(self.task.field))

    @property
    def key(self) -> tuple[object, ...]:
        """A cache key within one run. It includes the truth, since a correction changes the diagnosis."""
        return self.id, self.task.field, *self.truth.values()

    @property
    def captions(self) -> tuple[str, str]:
        """The prediction for the task and the label, formatted for display."""
        unit = "" if self.task.classes else f" {self.task.unit}"
        predicted = self.predicted.get(self.task.field)
        answer = NO_ANSWER.capitalize() if predicted is None else f"Predicted {format_value(predicted)}{unit}"
        return answer, f"Label {format_value(self.truth.get(self.task.field))}{unit}"


def format_value(value: AnswerValue | None) -> str:
    """Return a class name or a speed for display, or `UNKNOWN` for None."""
    if value is None:
        return UNKNOWN
    return value.replace("_", " ") if isinstance(value, str) else format_speed(value)
