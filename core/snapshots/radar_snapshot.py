"""The on-disk format of a radar snapshot. Reading one needs neither the dataset nor the project."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct, structs

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.radar.sweeps import SweepInput
from dopplerlens.core.scenes.ontology import AnswerValue, RadarFrameObject, select_moving_objects
from dopplerlens.core.snapshots.pixel_snapshot import SplitName
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.documents import read_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest

WINDOWS = "windows"  # the snapshot's directory in a run
MANIFEST_FILE = "manifest.json"
FORMAT = 2  # format 1 has no `Scene.origin`
_HINT = "Copy the run directory again, or start a new run."


class DetectionTarget(NamedTuple):
    """A road user in the radar's field of view, in the radar's upright frame."""

    x_m: float
    y_m: float
    z_m: float
    length_m: float
    width_m: float
    height_m: float
    yaw_rad: float
    category: str  # one of the ontology's
    range_rate_mps: float | None

    @property
    def is_moving(self) -> bool:
        """Whether the scene questions count the object as moving."""
        return bool(
            select_moving_objects(
                [RadarFrameObject(self.x_m, self.y_m, self.range_rate_mps or 0.0, self.category)]
            )
        )


class AnnotatedFrame(Struct, frozen=True):
    """A frame with tracks."""

    frame: str
    sweeps: list[int]  # indices into the scene's sweeps, ending with this frame's
    targets: list[DetectionTarget]
    # The scene labels with verdicts applied; an excluded field is absent. None without ten sweeps.
    answers: dict[str, AnswerValue] | None


class SceneIndex(Struct, frozen=True):
    """The content of a scene's JSON file."""

    times_us: list[int]  # of each sweep
    point_ends: list[int]  # the exclusive end row of each sweep in the scene's points file
    peak_ends: list[int]  # the same in its peaks file
    frames: list[AnnotatedFrame]


class RadarManifest(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    hash: str = ""  # of the files and all fields but `warnings`
    simulated: bool
    licence: str
    period_mps: float | None  # of the Doppler, if it wraps
    points: int  # maximum per sweep
    scenes: dict[SplitName, list[Scene]]
    windows: dict[SplitName, int]  # the count of windows with answers
    verdicts: dict[str, int]
    left_out: dict[str, int]
    warnings: list[str] = []


@dataclass(frozen=True, eq=False)
class SnapshotScene:
    """One scene of a radar snapshot, whose files are read on demand."""

    scene: Scene
    stem: Path  # of the scene's files, without their suffixes

    @cached_property
    def index(self) -> SceneIndex:
        return msgspec.json.decode(self.stem.with_suffix(".json").read_bytes(), type=SceneIndex)

    @property
    def windows(self) -> list[AnnotatedFrame]:
        return [frame for frame in self.index.frames if frame.answers is not None]

    def load_sweep(self, sweep_index: int) -> SweepInput:
        points, peaks = (
            np.array(rows[end_rows[sweep_index - 1] if sweep_index else 0 : end_rows[sweep_index]])
            for rows, end_rows in zip(
                self._arrays, (self.index.point_ends, self.index.peak_ends), strict=True
            )
        )
        return SweepInput(self.index.times_us[sweep_index], points, peaks)

    @property  # not cached: hundreds of memory maps would exhaust the file descriptors
    def _arrays(self) -> list[Floats]:
        return [np.load(self.stem.with_suffix(f".{kind}.npy"), "r") for kind in ("points", "peaks")]


@dataclass(frozen=True, eq=False)
class RadarSnapshot:
    manifest: RadarManifest
    scenes: dict[SplitName, list[SnapshotScene]]


def get_scene_stem(directory: Path, split_name: SplitName, scene_index: int) -> Path:
    return directory / f"{split_name}-{scene_index:04d}"


def read_radar_manifest(directory: Path) -> RadarManifest:
    return read_document(directory / MANIFEST_FILE, RadarManifest, FORMAT, _HINT)


def compute_content_hash(directory: Path, manifest: RadarManifest) -> str:
    hasher = sha256()
    for path in sorted(directory.glob("*-*")):
        with path.open("rb") as file:
            while block := file.read(2**24):
                hasher.update(block)
    return compute_digest((hasher.hexdigest(), structs.replace(manifest, hash="", warnings=[])))


def open_radar_snapshot(directory: Path) -> RadarSnapshot:
    """Read a snapshot, and raise `UserError` if its content hash differs from the manifest's."""
    manifest = read_radar_manifest(directory)
    if compute_content_hash(directory, manifest) != manifest.hash:
        raise UserError(f"The windows in {directory} have changed since the snapshot was saved. {_HINT}")
    scenes = {
        split_name: [
            SnapshotScene(scene, get_scene_stem(directory, split_name, scene_index))
            for scene_index, scene in enumerate(split_scenes)
        ]
        for split_name, split_scenes in manifest.scenes.items()
    }
    return RadarSnapshot(manifest, scenes)
