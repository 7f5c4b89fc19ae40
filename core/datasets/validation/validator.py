"""Validate each radar of a recording before its first scene is used, and store the fixes in the project."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from msgspec import Struct, structs

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Scene, SceneData
from dopplerlens.core.datasets.sensor_settings import ALL, RIG, Override, Rig, read_overrides, save_overrides
from dopplerlens.core.datasets.validation import doppler_checks, geometry_checks
from dopplerlens.core.datasets.validation.samples import Finding, load_samples, select_spread
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import DatasetError, UserError
from dopplerlens.core.utils.files import compute_digest

_FORMAT = 2  # increment when a check changes
_COMPARED_RIG_COUNT = 5  # the recordings that decide whether a fix applies to all


class MisconfiguredSensorError(DatasetError):
    """The data of `rig` contradicts its settings."""

    def __init__(self, finding: Finding, rig: Rig) -> None:
        super().__init__(finding, rig)  # the arguments with which a worker process pickles it
        self.finding = finding
        self.rig = rig

    def __str__(self) -> str:
        location = f"Recording {self.rig.recording}: " if self.rig.recording not in (ALL, "log") else ""
        return f"{location}{self.finding.evidence}\n{self._format_remedy()}"

    def _format_remedy(self) -> str:
        if not self.finding.settings:
            return f"If the data is right, run `dopplerlens validate DATA --ignore {self.finding.cause}`."
        settings = format_settings(self.finding)
        if Path(self.rig.settings_path).is_file():
            return (
                f"Set {settings} in {self.rig.settings_path}, or run `dopplerlens validate DATA --fix` "
                "to store that in the project."
            )
        return f"Run `dopplerlens validate DATA --fix` to store {settings} in the project."


def format_settings(finding: Finding) -> str:
    """Return the settings that fix `finding`, as in `"doppler_unit": "kmh" for front_radar`."""
    return json.dumps(finding.settings)[1:-1] + f" for {finding.sensor}" * (finding.sensor != RIG)


def check_radar(dataset: Dataset, rig: Rig, radar: str) -> Finding | None:
    """Return the first contradiction between the data of `radar` and its settings, or None.

    The order matters: each check assumes that the settings tested before it are right.
    """
    samples, posed_frames = load_samples(dataset, rig, radar)
    if not (samples := [sample for sample in samples if len(sample.xyz_m)]):
        return None
    checks: list[Callable[[], Finding | None]] = [
        lambda: geometry_checks.check_mount_quaternions(rig),
        lambda: geometry_checks.check_pose_quaternions(rig, posed_frames, samples),
        lambda: geometry_checks.check_mirroring_by_poses(samples),
        lambda: geometry_checks.check_mounting_yaw(samples, max_error_deg=30),  # more may be a wrong sign
        lambda: doppler_checks.check_doppler_convention(samples),
        lambda: doppler_checks.check_doppler_span(samples),
        lambda: geometry_checks.check_mirroring_by_boxes(samples),
        lambda: doppler_checks.check_reversing(samples),
        lambda: geometry_checks.check_mounting_yaw(samples),
        lambda: geometry_checks.check_elevations(samples),
        lambda: doppler_checks.check_ground_speeds(dataset, samples),
        lambda: doppler_checks.check_pose_speed(samples),  # last, since it may only warn
    ]
    findings = filter(None, (check() for check in checks))
    return next((finding for finding in findings if finding.cause not in rig.settings.ignored_checks), None)


class _PassedValidation(Struct):
    format: int
    warning: str


class _ValidatedDataset:
    """Validates lazily, so that opening costs nothing and a misconfigured dataset still has a project."""

    def __init__(self, unvalidated_dataset: Dataset, cache_directory: Path) -> None:
        self.unvalidated_dataset = unvalidated_dataset
        self._cache_directory = cache_directory
        self._warnings_by_radar: dict[tuple[str, str], str] = {}

    def __getattr__(self, name: str) -> Any:
        if name == "unvalidated_dataset":  # pickle looks up attributes before it restores the fields
            raise AttributeError(name)
        return getattr(self.unvalidated_dataset, name)

    def drives(
        self, scenes: Sequence[Scene], sensors: Collection[str] | None = None, *, boxes: bool = True
    ) -> Iterator[SceneData]:
        for scene_data in self.unvalidated_dataset.drives(scenes, sensors, boxes=boxes):
            rig = self.unvalidated_dataset.get_rig(scene_data.scene)
            warnings = [
                self.validate_radar(rig, radar) for radar in scene_data.radar_records if radar in rig.radars
            ]
            yield structs.replace(scene_data, limitations=(*scene_data.limitations, *filter(None, warnings)))

    def validate_radar(self, rig: Rig, radar: str) -> str:
        """Return a warning or an empty string, or raise `MisconfiguredSensorError`. Only a pass is cached."""
        if (key := (rig.recording, radar)) not in self._warnings_by_radar:
            digest = compute_digest((_FORMAT, key, rig.state, rig.radars[radar], rig.settings))
            path = self._cache_directory / f"{digest}.json"
            try:
                result = read_document(path, _PassedValidation, _FORMAT, "")
            except UserError:
                finding = check_radar(self.unvalidated_dataset, rig, radar)
                if finding and not finding.is_warning:
                    raise MisconfiguredSensorError(finding, rig) from None
                result = _PassedValidation(_FORMAT, finding.evidence if finding else "")
                with suppress(UserError):  # a read-only project is validated at each opening
                    save_document(path, result)
            self._warnings_by_radar[key] = result.warning
        return self._warnings_by_radar[key]


def add_validation(dataset: Dataset, project_directory: Path) -> Dataset:
    """Return `dataset` with a `drives` that raises `MisconfiguredSensorError` for wrong settings."""
    return cast(Dataset, _ValidatedDataset(dataset, project_directory / "cache" / "validation"))


def remove_validation(dataset: Dataset) -> Dataset:
    return getattr(dataset, "unvalidated_dataset", dataset)


def list_rigs(dataset: Dataset) -> list[Rig]:
    return list({rig.recording: rig for rig in map(dataset.get_rig, dataset.scenes)}.values())


def validate_dataset(dataset: Dataset) -> list[str]:
    """Validate every radar of every recording. Return the warnings, or raise `MisconfiguredSensorError`."""
    assert isinstance(dataset, _ValidatedDataset)
    return [
        warning
        for rig in list_rigs(dataset)
        for radar in rig.radars
        if (warning := dataset.validate_radar(rig, radar))
    ]


def save_fix(dataset: Dataset, project_directory: Path, finding: Finding, rig: Rig) -> None:
    """Store the settings of `finding` in the project, for the next opening. If it has none, ignore it.

    Settings apply to every recording if all declare theirs in one file and most have the same fault.
    """
    if not finding.settings:
        ignored_checks: list[str] = [*rig.settings.ignored_checks, finding.cause]
        save_overrides(project_directory, [Override(rig.recording, RIG, "ignored_checks", ignored_checks)])
        return
    dataset = remove_validation(dataset)
    rigs = list_rigs(dataset)
    stored_keys = {
        override.key for override in read_overrides(project_directory).overrides if override.recording == ALL
    }

    def has_same_fault(other_rig: Rig) -> bool:
        radars = [radar for radar in other_rig.radars if finding.sensor in (radar, RIG)]
        other_finding = check_radar(dataset, other_rig, radars[0]) if radars else None
        return other_finding is not None and other_finding.cause == finding.cause

    compared_rigs = select_spread(rigs, _COMPARED_RIG_COUNT)
    is_shared = len(rigs) == 1 or (
        all(other_rig.settings_path == rig.settings_path for other_rig in rigs)
        and stored_keys.isdisjoint(finding.settings)
        and 2 * sum(map(has_same_fault, compared_rigs)) > len(compared_rigs)
    )
    overrides = [
        Override(ALL, ALL, key, value)  # a dataset has one period
        if key == "doppler_period_mps"
        else Override(ALL if is_shared else rig.recording, finding.sensor, key, value)
        for key, value in finding.settings.items()
    ]
    save_overrides(project_directory, overrides)
