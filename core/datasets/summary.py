"""The dataset summary: available and missing files, limitations, and ego-speed consistency."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np
from msgspec import Struct

from dopplerlens.core.datasets.availability import describe_broken_links
from dopplerlens.core.datasets.calibration import get_calibrations
from dopplerlens.core.datasets.kradar.doppler_check import DopplerCheck
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Frame, Scene, SensorFileCount, build_sweep
from dopplerlens.core.datasets.validation.validator import remove_validation
from dopplerlens.core.geometry.velocity import estimate_sensor_velocity
from dopplerlens.core.utils.errors import DatasetError, SensorFileError
from dopplerlens.core.utils.formatting import format_count, format_counts

INFO_HINT = "`dopplerlens info` says what the dataset lacks."
_MAX_LISTED_SCENES = 8

_EGO_CHECK_SCENE_COUNT = 10
_LIMITATION_SCENE_COUNT = 100


def group_scenes_by_limitation(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Map each limitation to its scene names, given (limitation, scene name) pairs."""
    grouped: dict[str, list[str]] = {}
    for limitation, scene in pairs:
        grouped.setdefault(limitation, []).append(scene)
    return grouped


def format_limitations(limitations: Mapping[str, Sequence[str]], scene_count: int) -> list[str]:
    if scene_count == 1:
        return list(limitations)
    return [
        f"{_format_scene_names(names, scene_count)}: {limitation}"
        for limitation, names in limitations.items()
    ]


def _format_scene_names(names: Sequence[str], scene_count: int) -> str:
    if len(names) == scene_count:
        return "Every scene"
    suffix = f" and {len(names) - _MAX_LISTED_SCENES:,} more" * (len(names) > _MAX_LISTED_SCENES)
    return f"Scene{'s' * (len(names) > 1)} {', '.join(names[:_MAX_LISTED_SCENES])}{suffix}"


class EgoSpeedAgreement(Struct, frozen=True):
    """The absolute difference between another source of ego speed and the speed from poses."""

    frames: int
    median_gap_mps: float
    max_gap_mps: float


class DatasetSummary(Struct, frozen=True):
    """The result of `dopplerlens info`. The field names are JSON keys."""

    format: str
    version: str
    simulated: bool
    scenes: int
    frames: int
    frames_with_image: int  # on the default camera
    cameras: Sequence[str]
    radars: Sequence[str]
    conditions: dict[str, int]
    splits: dict[str, int]
    missing: list[str]
    broken_links: list[str]
    ego_speed_check: dict[str, EgoSpeedAgreement]
    licence: str
    limits: dict[str, list[str]]  # scene names by limitation; a sample of a large dataset
    linked: list[str]  # directories outside the root
    doppler_check: DopplerCheck | None
    calibration: str  # the active override; empty for the dataset's calibration
    holdings: str  # from `format_file_inventory`

    def format_lines(self) -> list[str]:
        return [
            f"{self.format} {self.version}{' (simulated)' * self.simulated}",
            f"{format_count(self.scenes, 'scene')}, {self.frames:,} frames, "
            f"{self.frames_with_image:,} with a {self.cameras[0]} image",
            f"Conditions: {format_counts(self.conditions)}",
            f"Splits: {format_counts(self.splits)}",
            f"Sensors: {', '.join([*self.cameras, *self.radars])}",
            self.holdings,
            *(
                f"Ego speed, poses against {source}: median gap {agreement.median_gap_mps} m/s, "
                f"largest {agreement.max_gap_mps} m/s, over {agreement.frames} frames"
                for source, agreement in self.ego_speed_check.items()
            ),
            *([self.doppler_check.format_message()] if self.doppler_check else []),
            *([f"Calibration: {self.calibration}, saved in the project"] if self.calibration else []),
            *(f"Linked: {directory}" for directory in self.linked),
            *self.broken_links,
            *(f"Missing: {description}" for description in self.missing or ["nothing"]),
            *format_limitations(self.limits, self.scenes),
        ]


def summarize_dataset(dataset: Dataset) -> DatasetSummary:
    file_counts = dataset.count_sensor_files()
    problems = list[str]()
    if broken_links := describe_broken_links(dataset.root):
        dataset = remove_validation(dataset)  # which would raise for the links that the summary lists
    ego_speed_check = _check_ego_speed(dataset, problems)
    return DatasetSummary(
        format=dataset.format,
        version=dataset.version,
        simulated=dataset.simulated,
        scenes=len(dataset.scenes),
        frames=sum(scene.frame_count for scene in dataset.scenes),
        frames_with_image=sum(
            file_count.present_count
            for file_count in file_counts
            if file_count.is_keyframe and file_count.sensor == dataset.cameras[0]
        ),
        cameras=dataset.cameras,
        radars=dataset.radars,
        conditions=Counter(condition for scene in dataset.scenes for condition in scene.conditions),
        splits=Counter(scene.split for scene in dataset.scenes),
        missing=_describe_missing_files(file_counts) + dataset.list_missing_components() + problems,
        broken_links=broken_links,
        ego_speed_check=ego_speed_check,
        licence=dataset.licence,
        limits=_collect_limitations(dataset),
        linked=list(map(str, dataset.linked_directories)),
        doppler_check=getattr(dataset, "doppler_check", None),
        calibration=get_calibrations(dataset).active,
        holdings=format_file_inventory(dataset, file_counts),
    )


def format_file_inventory(dataset: Dataset, file_counts: Sequence[SensorFileCount]) -> str:
    """Return a line that states the sweep count, the Doppler type and whether there are 3D boxes."""
    sweep_count = sum(
        file_count.present_count for file_count in file_counts if file_count.sensor in dataset.radars
    )
    check: DopplerCheck | None = getattr(dataset, "doppler_check", None)
    doppler = "Doppler" if dataset.has_unambiguous_doppler else "wrapped Doppler"
    if dataset.format == "kradar" and not (check and check.decoded_as):
        doppler = "no usable Doppler"
    radar = f"{sweep_count:,} radar sweeps, with {doppler}" if sweep_count else "No radar sweeps"
    return f"{radar}. {'Has' if dataset.has_boxes else 'No'} 3D boxes."


def explain_missing_labels(
    dataset: Dataset, cameras: Sequence[str], dropped_counts: Mapping[str, int]
) -> str:
    """Return the likeliest cause and remedy, for a labelling of `cameras` that kept no label."""
    if dropped_counts:
        return f"No label is kept (dropped: {format_counts(dropped_counts)}). Check the flags and filter."
    if not dataset.radars:
        return "There are no labels, since the dataset has no radar."
    if not (dataset.has_unambiguous_doppler or dataset.has_boxes):
        return f"There are no labels: the Doppler wraps, and there are no boxes. {INFO_HINT}"
    return (
        f"There are no labels: nothing projects into {' or '.join(cameras)}. Check its mount and "
        f"intrinsics, or choose the sensors with --camera and --radar. {INFO_HINT}"
    )


def estimate_doppler_ego_speed_mps(dataset: Dataset, frame: Frame) -> float:
    """Return the ego speed that the first radar's Doppler implies; NaN if it cannot be estimated."""
    if not dataset.has_unambiguous_doppler:
        return np.nan
    with suppress(KeyError, SensorFileError, DatasetError):
        radar_record = frame.radar_records[dataset.radars[0]]
        sweep = dataset.read_sweep(radar_record)
        pose_compensated_sweep = build_sweep(
            sweep.xyz_m, sweep.radial_relative_mps, radar_record.local_velocity_mps
        )
        if np.array_equal(pose_compensated_sweep.radial_ground_mps, sweep.radial_ground_mps, equal_nan=True):
            return np.nan  # its speeds over ground come from the poses, so the check would be circular
        radar_velocity_mps = estimate_sensor_velocity(
            sweep.xyz_m, sweep.radial_relative_mps, sweep.radial_ground_mps
        )
        # In a turn the radar also moves laterally; only the longitudinal component is the ego speed.
        return abs(
            float(radar_record.world_from_radar[:3, :2] @ radar_velocity_mps @ frame.world_from_ego[:3, 0])
        )
    return np.nan


def _sample_scenes(dataset: Dataset, count: int) -> Sequence[Scene]:
    return dataset.scenes[:: max(len(dataset.scenes) // count, 1)]


def _collect_limitations(dataset: Dataset) -> dict[str, list[str]]:
    loaded_scenes = dataset.drives(_sample_scenes(dataset, _LIMITATION_SCENE_COUNT), (), boxes=False)
    return group_scenes_by_limitation(
        (limitation, scene_data.scene.name)
        for scene_data in loaded_scenes
        for limitation in scene_data.limitations
    )


def _describe_missing_files(file_counts: list[SensorFileCount]) -> list[str]:
    listed_counts = Counter[str]()
    missing_counts = Counter[str]()
    for file_count in file_counts:
        name = f"{file_count.sensor} {'keyframes' if file_count.is_keyframe else 'sweeps'}"
        listed_counts[name] += file_count.listed_count
        missing_counts[name] += file_count.listed_count - file_count.present_count
    return [
        f"{name}: {count:,} of {listed_counts[name]:,} files"
        for name, count in sorted(missing_counts.items())
        if count
    ]


def _check_ego_speed(dataset: Dataset, problems: list[str]) -> dict[str, EgoSpeedAgreement]:
    differences_mps: dict[str, list[float]] = {"can_bus": [], "doppler": []}
    for scene_data in dataset.drives(_sample_scenes(dataset, _EGO_CHECK_SCENE_COUNT), (), boxes=False):
        pose_speeds_mps = np.array([frame.ego_speed_mps for frame in scene_data.frames], float)
        differences_mps["doppler"].extend(
            pose_speeds_mps - [estimate_doppler_ego_speed_mps(dataset, frame) for frame in scene_data.frames]
        )
        try:
            differences_mps["can_bus"].extend(pose_speeds_mps - dataset.read_odometer_speeds_mps(scene_data))
        except SensorFileError as error:
            problems.append(str(error))
    errors_by_source = {
        source: np.abs(values)[np.isfinite(values)] for source, values in differences_mps.items()
    }
    return {
        source: EgoSpeedAgreement(
            len(errors_mps), round(float(np.median(errors_mps)), 3), round(float(errors_mps.max()), 3)
        )
        for source, errors_mps in errors_by_source.items()
        if len(errors_mps)
    }
