"""The `Question` and `Answer` types for one pixel, and the protocols that models implement."""

from collections.abc import Sequence
from math import isnan
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct, structs

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.records import DECIMALS
from dopplerlens.core.utils.arrays import Floats, Image
from dopplerlens.core.utils.formatting import UNKNOWN, format_number

CAMERA = "camera"  # the name of the model that needs no training
TARGET_TEXTS = {"ground": "over ground", "relative": "relative to the sensor"}


def round_speed(speed_mps: float) -> float | None:
    """Return `speed_mps` with the precision of a label, or None for NaN."""
    return None if isnan(speed_mps) else round(float(speed_mps), DECIMALS) + 0.0  # no negative zero


def format_speed(speed_mps: float | None, *, signed: bool = True) -> str:
    return format_number(speed_mps, signed=signed, digits=2)


def format_speed_interval(bounds_mps: tuple[float, float], *, signed: bool = True) -> str:
    return " to ".join(format_speed(bound_mps, signed=signed) for bound_mps in bounds_mps)


class ClipContext(Struct, frozen=True, eq=False):
    """What a geometric model needs beyond a clip: more images, and how the sensors are mounted."""

    neighbors: tuple[CameraRecord, ...]  # earlier and later images in time order; if empty, the clip is used
    ego_from_camera: Floats
    sensor_position_m: Floats  # in the camera frame: the origin of the line of sight, a radar or the camera
    has_poses: bool
    poses_estimated: bool


class Question(Struct, frozen=True, eq=False):
    """A query for the motion class and radial velocity at one pixel, and for the ego speed."""

    frame: str
    u: float
    v: float
    clip: tuple[CameraRecord, ...]  # oldest first; the pixel is in the last
    target: VelocityFrame = "ground"
    context: ClipContext | None = None

    def replace_clip(self, clip: tuple[CameraRecord, ...]) -> "Question":
        """Return this question about `clip`, without the unchanged images around the original one."""
        context = self.context and structs.replace(self.context, neighbors=())
        return structs.replace(self, clip=clip, context=context)


class PromptResponse(Struct, frozen=True):
    prompt: str  # the exact input of the model's tokenizer
    reply: str


class Answer(Struct, frozen=True, eq=False):
    """A model's prediction for one `Question`. Values that it does not predict are None."""

    model: str
    motion: str | None = None
    radial_ground_mps: float | None = None
    radial_relative_mps: float | None = None
    ego_speed_mps: float | None = None
    moving_probability: float | None = None
    radial_interval_mps: tuple[float, float] | None = None  # 90% interval for `Question.target`
    ego_interval_mps: tuple[float, float] | None = None
    untuned: bool = False
    note: str = ""
    evidence: dict[str, Any] = {}
    exchanges: tuple[PromptResponse, ...] = ()
    images: tuple[Image, ...] = ()  # the exact model inputs
    velocity_x_mps: float | None = None  # over ground, in the ego frame at the image timestamp
    velocity_y_mps: float | None = None
    speed_mps: float | None = None
    velocity_std_mps: float | None = None  # of each component
    track: str | None = None  # the id of the object, unique in its scene and model

    def get_radial_mps(self, target: VelocityFrame) -> float | None:
        return self.radial_ground_mps if target == "ground" else self.radial_relative_mps

    def drop_intervals(self) -> "Answer":
        """Return this answer without its intervals, for data unlike those that they were calibrated on."""
        if self.radial_interval_mps is None and self.ego_interval_mps is None:
            return self
        note = f"{self.note} Its intervals were calibrated on other data, so none is shown.".strip()
        return structs.replace(self, radial_interval_mps=None, ego_interval_mps=None, note=note)

    def to_document(self) -> dict[str, Any]:
        """Return all fields except `images` as a JSON-serializable dict."""
        document = structs.asdict(self)
        del document["images"], document["exchanges"]
        return document | {
            "evidence": self.evidence | ({"exchanges": self.exchanges} if self.exchanges else {})
        }

    def format_brief(self, target: VelocityFrame) -> str:
        ego_text = format_speed(self.ego_speed_mps, signed=False)
        return f"{self.motion or UNKNOWN}, {format_speed(self.get_radial_mps(target))}, ego {ego_text}"

    def format_text(self, target: VelocityFrame) -> str:
        radial_text = format_speed(self.get_radial_mps(target))
        ego_text = format_speed(self.ego_speed_mps, signed=False)
        motion = self.motion or "motion unknown"
        if self.radial_interval_mps:
            radial_text += f" (90%: {format_speed_interval(self.radial_interval_mps)})"
        if self.speed_mps and self.motion == "moving":
            motion += f" at {format_speed(self.speed_mps, signed=False)} m/s"
            motion += f" (x {format_speed(self.velocity_x_mps)}, y {format_speed(self.velocity_y_mps)})"
        return f"{motion}, {radial_text} m/s {TARGET_TEXTS[target]}, ego {ego_text} m/s. {self.note}"


class Model(Protocol):
    def answer(self, questions: Sequence[Question]) -> list[Answer]: ...


@runtime_checkable
class LanguageModel(Protocol):
    """A `Model` that also responds to free-form prompts."""

    def prefetch_clip(self, clip: Sequence[CameraRecord], target: VelocityFrame) -> None:
        """Precompute the state shared by all questions about `clip`, to reduce their latency."""

    def generate_pixel_response(self, question: Question, text: str) -> PromptResponse:
        """Respond to the prompt `text` about the clip and pixel of `question`."""

    def generate_video_response(self, camera_records: Sequence[CameraRecord], text: str) -> PromptResponse:
        """Respond to the prompt `text` about the images of `camera_records`."""
