"""Find the table directories of nuScenes and TruckScenes, and identify each by its scenes."""

import re
from dataclasses import dataclass
from pathlib import Path

from dopplerlens.core.datasets.nuscenes.index import ensure_index
from dopplerlens.core.datasets.nuscenes.reader import NuScenes
from dopplerlens.core.datasets.nuscenes.scenes import read_scene_rows
from dopplerlens.core.datasets.nuscenes.truckscenes import TruckScenes, is_truckscenes
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.registry import RecordingRegistry
from dopplerlens.core.datasets.sensor_settings import read_overrides
from dopplerlens.core.datasets.signatures import (
    DatasetSignature,
    RecordingSignature,
    get_name_order,
    hash_sweeps,
    sample_files,
)
from dopplerlens.core.utils.files import compute_digest, resolve_directory_path
from dopplerlens.core.utils.progress import Progress

_VERSION = re.compile(r"v1\.0-.*|v\d+\.\d+-(mini|trainval|test)")


@dataclass(frozen=True)
class NuScenesDirectory:
    tables: Path

    @property
    def root(self) -> Path:
        return self.tables.parent

    def compute_signature(self, cache_directory: Path | None, progress: Progress) -> DatasetSignature:
        rows = sorted(read_scene_rows(self.tables), key=lambda row: row.name)
        kind = f"{self._get_reader_class().format}-{self.tables.name}"
        recordings = [RecordingSignature(row.token, row.name) for row in rows]
        return DatasetSignature(
            self.root, kind, f"{kind}-{compute_digest(rows[0].token)}", recordings, self._hash_radar_sample()
        )

    def open_dataset(
        self,
        project_directory: Path,
        signature: DatasetSignature,
        registry: RecordingRegistry,
        progress: Progress,
    ) -> Dataset:
        reader_class = self._get_reader_class()
        index = ensure_index(self.tables, reader_class.schema, project_directory / "cache", progress)
        return reader_class(self.tables, index, registry, read_overrides(project_directory), signature.sweeps)

    def _hash_radar_sample(self) -> str:
        """Hash a sample of radar files, since converters often emit equal tokens for different data."""
        directories = self.root.glob("*/*radar*/", case_sensitive=False)
        for directory in sorted(
            directories, key=lambda path: (path.parent.name != "samples", get_name_order(path.name))
        ):
            if names := sample_files(directory, (".pcd",)):
                return hash_sweeps(directory, names)
        return ""

    def _get_reader_class(self) -> type[NuScenes | TruckScenes]:
        return TruckScenes if is_truckscenes(self.tables) else NuScenes


def find_versions(directory: Path) -> list[NuScenesDirectory]:
    """Return `directory` if it contains the tables, or else its subdirectories named like `v1.0-mini`."""
    # A symlinked table directory is not resolved: the sensor directories are next to the symlink.
    directory = resolve_directory_path(directory)
    if _VERSION.fullmatch(directory.name) and any(directory.glob("*.json")):
        return [NuScenesDirectory(directory)]
    version_paths = (child for child in sorted(directory.glob("v*-*")) if _VERSION.fullmatch(child.name))
    return [NuScenesDirectory(child) for child in version_paths if child.is_dir()]
