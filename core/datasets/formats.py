"""Detect the format of a dataset's directory or file."""

from pathlib import Path

from dopplerlens.core.datasets.availability import require_directory
from dopplerlens.core.datasets.bags.discovery import find_bags
from dopplerlens.core.datasets.kradar.reader import KRadarDirectory, find_kradar
from dopplerlens.core.datasets.logs.discovery import LogDirectory, find_log
from dopplerlens.core.datasets.nuscenes.discovery import NuScenesDirectory, find_versions
from dopplerlens.core.datasets.protocol import DatasetDirectory
from dopplerlens.core.utils.errors import DatasetError
from dopplerlens.core.utils.files import expand_user_path


class MultipleVersionsError(DatasetError):
    def __init__(self, directory: Path, versions: list[Path]) -> None:
        names = ", ".join(version.name for version in versions)
        super().__init__(f"{directory} holds several versions: {names}. Name one, such as {versions[0]}.")
        self.versions = versions


def _find_nested_versions(directory: Path) -> list[NuScenesDirectory]:
    """Return the nuScenes and TruckScenes versions in the subdirectories, as on a network share."""
    return [version for child in sorted(directory.glob("*/")) for version in find_versions(child)]


def find_dataset(directory: Path) -> DatasetDirectory:
    directory = expand_user_path(directory)
    try:
        if directory.is_file() and (bags := find_bags(directory)):
            return bags
        require_directory(directory, "Choose the dataset's directory, or an .mcap, .bag or .db3 file.")
        versions = find_versions(directory)
        other_dataset = None if versions else find_log(directory) or find_kradar(directory)
        if not (versions or other_dataset):
            versions = _find_nested_versions(directory)
        # A calibration.json without recordings may belong to bags.
        is_empty_log = isinstance(other_dataset, LogDirectory) and not other_dataset.recordings
        if is_empty_log or not (versions or other_dataset):
            other_dataset = find_bags(directory) or other_dataset
        if other_dataset:
            return other_dataset
    except OSError as error:
        raise DatasetError(f"Cannot read {directory}: {error.strerror}.") from error
    if not versions:
        raise DatasetError(
            f"No dataset found in {directory}. Choose the directory that holds the tables of nuScenes or "
            "TruckScenes (such as v1.0-mini), K-Radar's numbered sequences, bags, or a log's "
            "calibration.json."
        )
    if len(versions) > 1:
        raise MultipleVersionsError(directory, [version.tables for version in versions])
    return versions[0]


def list_dataset_choices(directory: Path) -> dict[str, Path]:
    """Map the name of each dataset in `directory` to the path that opens it; empty if unambiguous.

    Logs or K-Radar sequences next to nuScenes are opened by `directory` itself.
    """
    try:
        if not (nested_versions := _find_nested_versions(directory)) and len(find_versions(directory)) < 2:
            return {}
        dataset = find_dataset(directory)
    except MultipleVersionsError as error:
        return {f"{version.parent.name}/{version.name}": version for version in error.versions}
    except OSError:  # a network share may contain directories without read permission
        return {}
    if isinstance(dataset, NuScenesDirectory):
        return {}
    name = "K-Radar" if isinstance(dataset, KRadarDirectory) else "Own logs"
    return {f"{version.root.name}/{version.tables.name}": version.tables for version in nested_versions} | {
        name: directory
    }
