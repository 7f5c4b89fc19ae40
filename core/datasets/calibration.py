"""Named overrides of the camera extrinsics, stored in the project and applied on load."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import numpy as np
from msgspec import Meta, Struct, ValidationError, convert, structs

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import CameraRecord, Scene, SceneData
from dopplerlens.core.geometry.poses import build_pose_matrix
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest

FILE = "calibrations.json"
ALL_SCENES = "*"
_FORMAT = 2  # format 1 predates the correction of K-Radar's camera matrix
_OUTDATED_REASON = "was saved before Dopplerlens corrected K-Radar's projection by 14-35 px"


class ExtrinsicOffset(Struct, frozen=True, forbid_unknown_fields=True):
    """A rotation and translation of a camera from its dataset extrinsics, in the camera frame."""

    yaw_deg: Annotated[float, Meta(ge=-10, le=10, title="Yaw (right)")] = 0.0
    pitch_deg: Annotated[float, Meta(ge=-10, le=10, title="Pitch (up)")] = 0.0
    roll_deg: Annotated[float, Meta(ge=-10, le=10, title="Roll (clockwise)")] = 0.0
    right_m: Annotated[float, Meta(ge=-2, le=2, title="x (right)")] = 0.0
    down_m: Annotated[float, Meta(ge=-2, le=2, title="y (down)")] = 0.0
    forward_m: Annotated[float, Meta(ge=-2, le=2, title="z (forward)")] = 0.0

    @property
    def description(self) -> str:
        return (
            ", ".join(f"{name} {value:g}" for name, value in structs.asdict(self).items() if value)
            or "no offset"
        )

    @property
    def original_from_adjusted(self) -> Floats:
        rotation_vector = np.radians([self.pitch_deg, self.yaw_deg, self.roll_deg])
        angle = np.linalg.norm(rotation_vector)
        quaternion = np.array([np.cos(angle / 2), *(rotation_vector / 2 * np.sinc(angle / 2 / np.pi))])
        return build_pose_matrix(np.array([self.right_m, self.down_m, self.forward_m]), quaternion)


CalibrationOverride = dict[str, dict[str, ExtrinsicOffset]]  # by camera, then by scene name or `ALL_SCENES`


class Calibrations(Struct, frozen=True, forbid_unknown_fields=True):
    """The saved overrides of a project, and the name of the active one."""

    format: int = _FORMAT
    active: str = ""  # empty for the dataset's calibration
    overrides: dict[str, CalibrationOverride] = {}
    outdated: tuple[str, ...] = ()  # overrides that may compensate for K-Radar's former projection
    suspended: str = ""  # the outdated override that was active, until the user chooses a calibration

    @property
    def warning(self) -> str:
        if self.suspended:
            return (
                f"The calibration {self.suspended!r} {_OUTDATED_REASON}, so it is turned off. "
                "Confirm that with `dopplerlens calibration DATA --own`, or choose under "
                "View → Calibrate camera."
            )
        if self.active in self.outdated:
            return (
                f"The calibration {self.active!r} {_OUTDATED_REASON}, so it may correct that twice. "
                "Turn it off with `dopplerlens calibration DATA --own`."
            )
        return ""

    def get_offset(self, camera: str, scene: str) -> ExtrinsicOffset:
        by_scene = self.overrides.get(self.active, {}).get(camera, {})
        return by_scene.get(scene, by_scene.get(ALL_SCENES, ExtrinsicOffset()))

    def format_lines(self) -> list[str]:
        lines = [f"In use: {self.active}" if self.active else "In use: the dataset's own"]
        for name, override in self.overrides.items():
            lines.append(f"Saved: {name}" + f", which {_OUTDATED_REASON}" * (name in self.outdated))
            lines += [
                f"  {camera} in {'any scene' if scene == ALL_SCENES else scene}: {offset.description}"
                for camera, by_scene in override.items()
                for scene, offset in by_scene.items()
            ]
        return lines


def read_calibrations(project_directory: Path) -> Calibrations:
    if not (project_directory / FILE).exists():
        return Calibrations()
    return read_document(
        project_directory / FILE, Calibrations, _FORMAT, "Repair it, or move it to ignore it."
    )


def save_extrinsic_offset(
    project_directory: Path,
    name: str,
    camera: str,
    scene: str,
    offset: ExtrinsicOffset,
    replaced_scene: str = "",
) -> None:
    """Store `offset` in the override `name`, and activate it. A new name copies the active override.

    The offset of `replaced_scene` is removed, since it would take precedence over one for `ALL_SCENES`.
    """
    if not (name := name.strip()):
        raise UserError("Give the calibration a name.")
    try:
        convert(structs.asdict(offset), ExtrinsicOffset)  # a value out of range would fail on load
    except ValidationError as error:
        raise UserError(f"The offset is too large. {error}.") from error
    calibrations = read_calibrations(project_directory)
    base_name = name if name in calibrations.overrides else calibrations.active
    override = calibrations.overrides.get(base_name, {})
    other_offsets = {
        other_scene: other_offset
        for other_scene, other_offset in override.get(camera, {}).items()
        if other_scene != replaced_scene
    }
    override = override | {camera: other_offsets | {scene: offset}}
    keeps_old_offsets = sum(map(len, override.values())) > 1
    outdated = set(calibrations.outdated) - {name} | (
        {name} if base_name in calibrations.outdated and keeps_old_offsets else set()
    )
    overrides = calibrations.overrides | {name: override}
    save_document(project_directory / FILE, Calibrations(_FORMAT, name, overrides, tuple(sorted(outdated))))


def set_active_calibration(project_directory: Path, name: str) -> None:
    """Activate the saved override `name`, or the dataset's calibration if `name` is empty."""
    calibrations = read_calibrations(project_directory)
    if name and name not in calibrations.overrides:
        raise UserError(
            f"No calibration is called {name!r}. Saved: {', '.join(calibrations.overrides) or 'none'}."
        )
    save_document(
        project_directory / FILE, structs.replace(calibrations, format=_FORMAT, active=name, suspended="")
    )


def apply_calibration(dataset: Dataset, project_directory: Path) -> Dataset:
    """Return `dataset` with the project's active override applied, after migrating an older file."""
    calibrations = read_calibrations(project_directory)
    if calibrations.format < _FORMAT and dataset.format == "kradar" and not dataset.simulated:
        calibrations = Calibrations(
            _FORMAT, "", calibrations.overrides, tuple(calibrations.overrides), calibrations.active
        )
        with suppress(UserError):  # a read-only project is migrated in memory at each opening
            save_document(project_directory / FILE, calibrations)
    return (
        cast(Dataset, _RecalibratedDataset(dataset, calibrations))
        if calibrations.active or calibrations.suspended
        else dataset
    )


def get_calibrations(dataset: Dataset) -> Calibrations:
    """Return the calibrations that `dataset` was opened with. The file may have changed since."""
    return getattr(dataset, "calibrations", Calibrations())


def transform_camera_poses(scene_data: SceneData, camera: str, old_from_new: Floats) -> SceneData:
    """Return `scene_data` with each pose of `camera` right-multiplied by the (4, 4) `old_from_new`."""
    adjusted_records: dict[CameraRecord, CameraRecord] = {
        record: structs.replace(record, world_from_camera=record.world_from_camera @ old_from_new)
        for record in {
            *scene_data.camera_records[camera],
            *(frame.camera_records[camera] for frame in scene_data.frames if camera in frame.camera_records),
        }
    }
    frames = [
        structs.replace(
            frame,
            camera_records={
                name: adjusted_records.get(record, record) for name, record in frame.camera_records.items()
            },
        )
        for frame in scene_data.frames
    ]
    history = [adjusted_records[record] for record in scene_data.camera_records[camera]]
    return structs.replace(
        scene_data, frames=frames, camera_records=scene_data.camera_records | {camera: history}
    )


@dataclass(frozen=True)
class _RecalibratedDataset:
    source_dataset: Dataset
    calibrations: Calibrations

    def __getattr__(self, name: str) -> Any:
        if name == "source_dataset":  # pickle looks up attributes before it restores the fields
            raise AttributeError(name)
        return getattr(self.source_dataset, name)

    def drives(
        self, scenes: Sequence[Scene], sensors: Collection[str] | None = None, *, boxes: bool = True
    ) -> Iterator[SceneData]:
        for scene_data in self.source_dataset.drives(scenes, sensors, boxes=boxes):
            for camera in scene_data.camera_records:
                if (
                    offset := self.calibrations.get_offset(camera, scene_data.scene.name)
                ) != ExtrinsicOffset():
                    scene_data = transform_camera_poses(scene_data, camera, offset.original_from_adjusted)
            warning = self.calibrations.warning
            yield (
                structs.replace(scene_data, limitations=(*scene_data.limitations, warning))
                if warning
                else scene_data
            )

    def compute_signature(self, sensors: Collection[str]) -> str:
        override = self.calibrations.overrides.get(self.calibrations.active)
        return compute_digest(
            (self.source_dataset.compute_signature(sensors), override, self.calibrations.warning)
        )
