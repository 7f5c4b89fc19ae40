"""Detect bags, without importing the libraries that read them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.registry import RecordingRegistry
from dopplerlens.core.datasets.sensor_files import BAG_SUFFIX
from dopplerlens.core.datasets.signatures import DatasetSignature
from dopplerlens.core.utils.errors import DatasetError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress, ignore_progress

if TYPE_CHECKING:
    from dopplerlens.core.datasets.bags.topics import BagContents, RecordingTopics

KIND = "bag"
SETTINGS_FILE = "bag_settings.json"  # in a project
NO_CAMERA_NAME = "no_camera"  # of the placeholder in a bag that has radar alone
ROS2_METADATA_FILE = "metadata.yaml"
FILE_PATTERNS = "*.mcap *.bag *.bag.active *.db3 *.zstd metadata.yaml"

_MAX_DIRECTORY_DEPTH = 2  # such as DAY/DRIVE/DRIVE_0.mcap


@dataclass
class BagDirectory:
    root: Path  # a directory, or a single file
    files: Sequence[Path]
    _contents: "BagContents | None" = None

    def load_contents(self, progress: Progress = ignore_progress) -> "BagContents":
        """Return the recordings and their topics. Each file is indexed once, for all projects."""
        from dopplerlens.core.datasets.bags.topics import load_bag_contents

        self._contents = self._contents or load_bag_contents(self.files, progress)
        return self._contents

    def compute_signature(self, cache_directory: Path | None, progress: Progress) -> DatasetSignature:
        signatures = [recording.signature for recording in self.load_contents(progress).recordings]
        return DatasetSignature(self.root, KIND, f"{KIND}-{compute_digest(signatures[0].id)}", signatures)

    def open_dataset(
        self,
        project_directory: Path,
        signature: DatasetSignature,
        registry: RecordingRegistry,
        progress: Progress,
    ) -> Dataset:
        from dopplerlens.core.datasets.bags.reader import BagDataset

        return BagDataset(self.root, self.load_contents(progress), registry, project_directory, progress)


class BagSettingsError(DatasetError):
    """The topics or the calibration are ambiguous or invalid. The project can store another choice."""

    def __init__(
        self, message: str, project_directory: Path, recording: "RecordingTopics", *, is_ambiguity: bool
    ) -> None:
        super().__init__(message)
        self.project_directory = project_directory
        self.recording = recording
        self.is_ambiguity = is_ambiguity  # the settings are valid, but leave a choice open


def list_bag_files(directory: Path) -> list[Path]:
    """Return the bag files in `directory`, with their numbers in numeric order."""
    with os.scandir(directory) as entries:
        names = {entry.name for entry in entries if BAG_SUFFIX.search(entry.name) and entry.is_file()}
    # A recorder that is killed while it compresses a file leaves both, and ROS 1 keeps a backup as .orig.bag.
    names = {
        name
        for name in names
        if not name.startswith(".")
        and not (name.endswith(".zstd") and name.removesuffix(".zstd") in names)
        and not (name.endswith(".orig.bag") and name.replace(".orig.bag", ".bag") in names)
    }
    return [directory / name for name in sorted(names, key=_get_natural_order)]


def _get_natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def _find_nested_files(directory: Path, depth: int) -> list[Path]:
    files = list_bag_files(directory)
    for child in sorted(
        directory.glob("[!.]*/") if depth else (), key=lambda path: _get_natural_order(path.name)
    ):
        with suppress(OSError):  # a network share may contain directories without read permission
            files += _find_nested_files(child, depth - 1)
    return files


def find_bags(path: Path) -> BagDirectory | None:
    """Return the bags at `path`: a bag file, a ROS 2 bag, or a directory of those. None if there are none."""
    if path.is_file() and path.name != ROS2_METADATA_FILE:
        file = path.parent.resolve() / path.name  # the target of a symlink may lack the suffix
        return BagDirectory(file, [file]) if BAG_SUFFIX.search(path.name) else None
    directory = (path.parent if path.is_file() else path).resolve()
    files = _find_nested_files(directory, _MAX_DIRECTORY_DEPTH) if directory.is_dir() else []
    return BagDirectory(directory, files) if files else None
