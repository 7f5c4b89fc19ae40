"""The protocols that every dataset format implements."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from dopplerlens.core.datasets.records import (
    LidarRecord,
    RadarRecord,
    RadarSweep,
    Scene,
    SceneData,
    SensorFileCount,
)
from dopplerlens.core.datasets.registry import RecordingRegistry
from dopplerlens.core.datasets.sensor_settings import Points, Rig
from dopplerlens.core.datasets.signatures import DatasetSignature
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import DatasetError
from dopplerlens.core.utils.progress import Progress


class Dataset(Protocol):
    """A read-only dataset. It is thread-safe, and picklable for worker processes."""

    format: str
    version: str
    root: Path
    linked_directories: Sequence[Path]  # directories outside `root` that contain further files
    licence: str
    simulated: bool
    has_boxes: bool
    radar_measures_height: bool
    has_unambiguous_doppler: bool  # if False, Doppler is aliased and pixel labels come from the boxes
    doppler_period_mps: float | None  # the aliasing period; None if Doppler is unambiguous
    cameras: Sequence[str]  # the default first; at least one, though its images may be absent
    radars: Sequence[str]  # empty in a camera-only log
    lidars: Sequence[str]  # one or none
    scenes: Sequence[Scene]

    def get_facing_radars(self, camera: str) -> Sequence[str]:
        """Return the radars that label this camera by default."""

    def find_frame(self, frame_id: str) -> tuple[Scene, int]:
        """Return a frame's scene and its index there, or raise `DatasetError`."""

    def drives(
        self, scenes: Sequence[Scene], sensors: Collection[str] | None = None, *, boxes: bool = True
    ) -> Iterator[SceneData]:
        """Yield the `SceneData` of each scene, without reading sensor files. Fewer `sensors` load faster."""

    def read_sweep(self, radar_record: RadarRecord) -> RadarSweep:
        """Read one radar file, or raise `SensorFileError`."""

    def get_rig(self, scene: Scene) -> Rig:
        """Return the sensor settings of `scene`, with the project's overrides applied."""

    def read_raw_points(self, radar_record: RadarRecord) -> Points:
        """Read one radar file without applying its `RadarSettings`, or raise `SensorFileError`."""

    def read_point_cloud(self, lidar_record: LidarRecord) -> Floats:
        """Return (N, 3) points in the lidar's frame, or raise `SensorFileError`."""

    def read_odometer_speeds_mps(self, scene_data: SceneData) -> Floats:
        """Return the (frame_count,) speeds that the vehicle's odometer reports; NaN where absent."""

    def count_sensor_files(self) -> list[SensorFileCount]:
        """Count the sensor files on disk now."""

    def list_missing_components(self) -> list[str]:
        """Describe the components of a full download that are missing, other than sensor files."""

    def compute_signature(self, sensors: Collection[str]) -> str:
        """Return a hash that changes when the tables or the files of `sensors` change."""


def get_primary_radar(dataset: Dataset) -> str:
    """Return the radar of scene questions and proposals. Raise `DatasetError` if there is none."""
    if not dataset.radars:
        raise DatasetError("This dataset has no radar. Query it with --model camera, which needs none.")
    return dataset.radars[0]


class DatasetDirectory(Protocol):
    """A dataset that has been recognised on disk, but not indexed."""

    @property
    def root(self) -> Path: ...

    def compute_signature(self, cache_directory: Path | None, progress: Progress) -> DatasetSignature:
        """Return the signature that identifies the project. All datasets share `cache_directory`."""

    def open_dataset(
        self,
        project_directory: Path,
        signature: DatasetSignature,
        registry: RecordingRegistry,
        progress: Progress,
    ) -> Dataset:
        """Build the index in `project_directory/cache` unless it is current, and update `registry`."""
