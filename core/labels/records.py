"""Pixel label types: `Label` for one table row, and `Labels` for the arrays of one image."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Literal, NamedTuple, get_args

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from dopplerlens.core.datasets.records import Frame
from dopplerlens.core.geometry.velocity import MOTION_NAMES, Motion
from dopplerlens.core.utils.arrays import Floats, Ints

LabelSource = Literal["radar", "boxes", "ego", "manual"]
SOURCES: tuple[LabelSource, ...] = get_args(LabelSource)  # the valid prefixes of a label id
DECIMALS = 4
REASON_TEXTS = {
    "masked": "outside nuscenes-devkit's default validity mask",
    "invalid": "the radar marks it invalid",
    "ambiguous": "its Doppler is not resolved",
    "artefact": "the radar warns of an artefact",
    "occluded": "hidden by a nearer return or object",
    "ghost": "it moves, but not with a confirmed object",
    "behind_box": "hidden by a nearer box",
    "behind_lidar": "the lidar sees a nearer surface",
    "other_object": "its pixel shows another object",
    "low_visibility": "annotated as under 40% visible",
    "no_velocity": "its track gives no velocity",
}


_NUMERIC_COLUMNS = (
    "u",
    "v",
    "depth_m",
    "radial_relative_mps",
    "radial_ground_mps",
    "ego_speed_mps",
    "confidence",
    "rcs_dbsm",
    "velocity_x_mps",
    "velocity_y_mps",
)
ARRAY_COLUMNS = tuple(name for name in _NUMERIC_COLUMNS if name != "ego_speed_mps")

RANGE_BANDS = ("0–20 m", "20–40 m", "40–60 m", "over 60 m")
_RANGE_BAND_EDGES_M = (20, 40, 60)


class Reason(IntEnum):
    """Why a filter dropped a label, or `KEPT`."""

    KEPT = 0
    MASKED = 1
    INVALID = 2
    AMBIGUOUS = 3
    ARTEFACT = 4
    OCCLUDED = 5
    GHOST = 6
    BEHIND_BOX = 7
    BEHIND_LIDAR = 8
    LOW_VISIBILITY = 9
    NO_VELOCITY = 10
    OTHER_OBJECT = 11


REASON_NAMES = tuple(reason.name.lower() if reason else None for reason in Reason)


class MotionSource(IntEnum):
    """The evidence that a label's motion class is derived from."""

    RADAR_CODE = 0
    SPEED = 1
    CODE_AND_SPEED = 2
    ATTRIBUTE = 3
    TRACK = 4


MOTION_SOURCE_NAMES = tuple(source.name.lower() for source in MotionSource)


class Label(Struct, frozen=True, gc=False):
    """One row of the pixel label table. None means unknown."""

    id: str
    scene: str
    frame: str
    camera: str
    source: LabelSource
    u: float | None = None
    v: float | None = None
    depth_m: float | None = None
    radial_relative_mps: float | None = None
    radial_ground_mps: float | None = None
    motion: str | None = None
    motion_basis: str | None = None
    ego_speed_mps: float | None = None
    kept: bool = True
    reason: str | None = None
    confidence: float | None = None
    track: str | None = None  # the id of the label's object, unique in its scene and label source
    object_class: str | None = None
    rcs_dbsm: float | None = None
    velocity_x_mps: float | None = None  # of the object over ground, in the ego frame
    velocity_y_mps: float | None = None


LABEL_COLUMNS = {
    name: "DOUBLE" if name in _NUMERIC_COLUMNS else "VARCHAR" for name in Label.__struct_fields__
}
LABEL_COLUMNS["kept"] = "BOOLEAN"


class LabelId(NamedTuple):
    """A label's identifier, `source:frame:camera:key`, which is independent of the filter.

    It starts with a letter, so that spreadsheets do not convert it to a number.
    """

    source: str
    frame: str
    camera: str
    key: str

    def __str__(self) -> str:
        return ":".join(self)

    @property
    def radar(self) -> str:
        return self.key.rpartition(":")[0] if self.source == "radar" else ""

    @classmethod
    def from_string(cls, text: str) -> "LabelId":
        return cls(*[*text.split(":", 3), "", "", ""][:4])


def make_ego_label(frame: Frame) -> Label:
    """Return the frame's ego-speed label, which all cameras share."""
    speed_mps = None if frame.ego_speed_mps is None else round(frame.ego_speed_mps, DECIMALS)
    label_id = str(LabelId("ego", frame.id, "", "speed"))
    return Label(
        label_id, frame.scene, frame.id, "", "ego", ego_speed_mps=speed_mps, kept=speed_mps is not None
    )


class FilterResult(Struct, eq=False):
    """A filter's per-label output. `reason`, `motion` and `basis` hold enum codes."""

    reason: Ints
    confidence: Floats  # 0 to 1; NaN where the filter gives none
    occluder_xyz_m: Floats  # (N, 3) world position of the occluder; NaN if not occluded
    motion: Ints
    basis: Ints


class LabelObjects(Struct, frozen=True, eq=False):
    """The object of each label. `track` and `object_class` hold strings, or None where there is none."""

    track: NDArray[np.object_]
    object_class: NDArray[np.object_]
    velocity_mps: Floats  # (N, 2) over ground in the ego frame; NaN where unknown

    @classmethod
    def create_unknown(cls, label_count: int) -> "LabelObjects":
        return cls(np.full(label_count, None), np.full(label_count, None), np.full((label_count, 2), np.nan))


class Labels(Struct, frozen=True, eq=False):
    """All candidate labels in one image, kept and dropped, as arrays with a row per label."""

    frame: Frame
    camera: str
    source: LabelSource
    keys: list[str]
    uv: Floats
    depth_m: Floats
    world_m: Floats
    range_m: Floats  # from the radar
    rcs_dbsm: Floats
    radial_relative_mps: Floats
    radial_ground_mps: Floats
    filter_result: FilterResult
    objects: LabelObjects

    @property
    def id_prefix(self) -> str:
        return str(LabelId(self.source, self.frame.id, self.camera, ""))

    def rows(self) -> list[Label]:
        prefix, ego_speed_mps = self.id_prefix, make_ego_label(self.frame).ego_speed_mps
        common_fields = (self.frame.scene, self.frame.id, self.camera, self.source)
        numbers = stack_numeric_columns([self]).T
        values = np.where(np.isnan(numbers), None, numbers).tolist()  # type: ignore[call-overload]
        codes = (
            self.filter_result.motion.tolist(),
            self.filter_result.basis.tolist(),
            self.filter_result.reason.tolist(),
        )
        objects = (self.objects.track.tolist(), self.objects.object_class.tolist())
        return [
            Label(  # type: ignore[call-arg]
                prefix + key, *common_fields, *measured[:5], MOTION_NAMES[motion], MOTION_SOURCE_NAMES[basis],
                ego_speed_mps, not reason, REASON_NAMES[reason], measured[5], track, object_class,
                *measured[6:],
            )
            for key, measured, motion, basis, reason, track, object_class in zip(
                self.keys, values, *codes, *objects, strict=True
            )
        ]  # fmt: skip


def stack_numeric_columns(frame_labels: Sequence[Labels]) -> Floats:
    """Return an array of the labels' `ARRAY_COLUMNS`, a row each, rounded to `DECIMALS`."""
    columns = [
        (
            labels.uv[:, 0],
            labels.uv[:, 1],
            labels.depth_m,
            labels.radial_relative_mps,
            labels.radial_ground_mps,
            labels.filter_result.confidence,
            labels.rcs_dbsm,
            *labels.objects.velocity_mps.T,
        )
        for labels in frame_labels
    ]
    numbers = np.array(
        [np.concatenate(arrays) for arrays in zip(np.zeros((len(ARRAY_COLUMNS), 0)), *columns, strict=True)]
    )
    rounded: Floats = numbers.round(DECIMALS) + 0.0  # no negative zero
    return rounded


def slice_rows[Arrays: Struct](arrays: Arrays, rows: slice) -> Arrays:
    """Return the slice `rows` of a struct whose fields are all arrays, without copying."""
    return type(arrays)(*[field[rows] for field in structs.astuple(arrays)])


def count_kept_and_dropped(labels: Labels) -> Ints:
    """Return label counts indexed by [range band, is not moving, is dropped]."""
    counts = np.zeros((len(RANGE_BANDS), 2, 2), int)
    is_not_moving = labels.filter_result.motion != Motion.MOVING
    is_dropped = labels.filter_result.reason != Reason.KEPT
    np.add.at(
        counts, (np.digitize(labels.range_m, _RANGE_BAND_EDGES_M), is_not_moving * 1, is_dropped * 1), 1
    )
    return counts
