"""The on-disk format of a pixel label snapshot: its manifest, clip samples and labels.

Reading a snapshot needs neither the dataset's tables nor the project.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import duckdb
import msgspec
import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from dopplerlens.core.datasets.availability import resolve_moved_directory
from dopplerlens.core.datasets.records import CameraRecord, Scene
from dopplerlens.core.datasets.sensor_files import is_bag_message, read_encoded_image
from dopplerlens.core.geometry.camera import Camera, DistortionModel
from dopplerlens.core.geometry.velocity import MOTION_NAMES, VelocityFrame
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.database import build_parquet_source, connect
from dopplerlens.core.utils.documents import read_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, compute_digest, read_user_file
from dopplerlens.core.utils.progress import Progress, ignore_progress

SplitName = Literal["train", "val"]
_POSE_DECIMALS = 8  # the last bits differ between processors, and would change the hash

LabelSource = Literal["radar", "boxes"]
LABEL_SOURCES: tuple[LabelSource, ...] = ("radar", "boxes")
FORMAT = 3  # format 1 has no `Scene.origin`, and neither it nor format 2 has `VELOCITY_COLUMNS`
VELOCITY_COLUMNS = ("velocity_x_mps", "velocity_y_mps")
MANIFEST_FILE = "manifest.json"
SAMPLES_FILE = "views.json"
LABELS_STEM = "labels"
IMAGE_ROOT_FILE = "image_root.txt"
SNAPSHOT_DIRECTORY = "labels"  # relative to the run directory
_PACKED_IMAGE_DIRECTORY = "images"
_HINT = "Copy the run directory again, or start a new run."


class ClipSample(Struct, frozen=True, eq=False):
    """One frame of one camera, with its clip of preceding images."""

    number: int  # the sample's index in its snapshot
    split_name: SplitName
    scene: Scene
    frame: str
    clip: tuple[CameraRecord, ...]  # oldest first; the labels are in the last
    ego_speed_mps: float | None  # None if unknown or not kept
    skip_reason: str | None = None  # no_image or no_earlier_image; only in an evaluation snapshot


class _StoredCamera(Struct, array_like=True):
    intrinsics: list[list[float]]
    width: int
    height: int
    distortion: list[float] | None
    stereo: bool
    distortion_model: DistortionModel = "rational"  # omitted if rational, so that older hashes stay valid

    def to_camera(self) -> Camera:
        distortion = None if self.distortion is None else np.array(self.distortion)
        return Camera(
            np.array(self.intrinsics),
            self.width,
            self.height,
            distortion,
            self.stereo,
            distortion_model=self.distortion_model,
        )


class _StoredSamples(Struct):
    """The JSON form of the samples. Shared camera records and camera models are stored once."""

    cameras: list[_StoredCamera]
    # Sensor, timestamp, path below the image root, and index in `cameras`.
    camera_records: list[tuple[str, int, str, int]] = msgspec.field(name="shots")
    poses: list[float]  # 16 values per camera record
    # Split, scene id, frame id, indices in `camera_records`, ego speed and skip reason.
    samples: list[tuple[SplitName, str, str, list[int], float | None, str | None]] = msgspec.field(
        name="views"
    )


def encode_samples(samples: Sequence[ClipSample], image_root: Path) -> bytes:
    """Return `samples` as the JSON of `_StoredSamples`, with image paths relative to `image_root`."""
    record_indices = _index_unique_items(record for sample in samples for record in sample.clip)
    camera_keys = {record: _get_camera_key(record.camera) for record in record_indices}
    camera_indices = _index_unique_items(camera_keys.values())
    root_prefix = f"{image_root.as_posix()}/"
    poses = np.array([record.world_from_camera for record in record_indices]).round(_POSE_DECIMALS) + 0.0
    return msgspec.json.encode(
        {
            "cameras": list(camera_indices),
            "shots": [
                (
                    record.sensor,
                    record.timestamp_us,
                    record.path.replace(os.sep, "/").removeprefix(root_prefix),
                    camera_indices[camera_key],
                )
                for record, camera_key in camera_keys.items()
            ],
            "poses": poses.ravel().tolist(),
            "views": [
                (
                    sample.split_name,
                    sample.scene.id,
                    sample.frame,
                    [record_indices[record] for record in sample.clip],
                    sample.ego_speed_mps,
                    sample.skip_reason,
                )
                for sample in samples
            ],
        }
    )


def decode_samples(content: bytes, scenes: Iterable[Scene], image_root: Path) -> list[ClipSample]:
    stored = msgspec.json.decode(content, type=_StoredSamples)
    scenes_by_id = {scene.id: scene for scene in scenes}
    cameras = [stored_camera.to_camera() for stored_camera in stored.cameras]
    poses = np.array(stored.poses).reshape(-1, 4, 4)
    camera_records = [
        CameraRecord(sensor, time_us, f"{image_root}/{path}", pose, cameras[camera])
        for (sensor, time_us, path, camera), pose in zip(stored.camera_records, poses, strict=True)
    ]
    return [
        ClipSample(
            number,
            split_name,
            scenes_by_id[scene],
            frame,
            tuple(camera_records[index] for index in clip),
            ego_speed_mps,
            skip_reason,
        )
        for number, (split_name, scene, frame, clip, ego_speed_mps, skip_reason) in enumerate(stored.samples)
    ]


def _get_camera_key(camera: Camera) -> tuple[object, ...]:
    distortion = None if camera.distortion is None else tuple(camera.distortion.tolist())
    intrinsics = tuple(map(tuple, camera.intrinsics.tolist()))
    key = intrinsics, camera.width, camera.height, distortion, camera.stereo
    return key if camera.distortion_model == "rational" else (*key, camera.distortion_model)


def _index_unique_items[Item](items: Iterable[Item]) -> dict[Item, int]:
    return {item: index for index, item in enumerate(dict.fromkeys(items))}


class Manifest(Struct, frozen=True, kw_only=True):
    """A snapshot's settings and counts."""

    format: int = FORMAT
    hash: str = ""  # of the labels, the samples and all fields but `warnings`, which has local paths
    target: VelocityFrame
    source: LabelSource  # of the training labels
    settings: LabelSettings
    simulated: bool
    licence: str
    scenes: dict[SplitName, list[Scene]]
    within_scene: int | None  # frames held out of each scene, where the splits share their scenes
    frames: dict[SplitName, int]
    frames_left_out: dict[str, int]
    verdicts: dict[str, int]
    left_out: dict[str, int]  # excluded labels of `source` and ego speeds, by reason
    mean_ego_speed_mps: float | None  # of the training frames
    warnings: list[str] = []

    @property
    def has_velocity_columns(self) -> bool:
        return self.format >= 3


class SampleLabels(Struct, frozen=True, eq=False):
    """The labels of a sample, as read-only arrays. A speed or depth is NaN where unknown."""

    uv: Floats  # (N, 2)
    depth_m: Floats
    radial_mps: Floats  # ground or relative, as `Manifest.target` specifies
    radial_ground_mps: Floats
    motion: Ints  # a `Motion`


@dataclass(frozen=True, eq=False)
class LabelSnapshot:
    """An immutable set of clip samples and their pixel labels, identified by a content hash."""

    directory: Path
    manifest: Manifest
    image_root: Path
    _samples: Sequence[ClipSample]
    _labels: SampleLabels  # of all samples
    _row_offsets: Ints  # the first row of each sample's labels from each label source

    @property
    def table(self) -> str:
        """The SQL source of the labels and their ids. `file_row_number` matches `get_row_range`."""
        return _build_table_sql(self.directory)

    def get_samples(self, split_name: SplitName) -> list[ClipSample]:
        return [sample for sample in self._samples if sample.split_name == split_name]

    def get_row_range(self, sample: ClipSample, source: LabelSource | None = None) -> range:
        """Return the sample's rows of `table` from `source`, by default the manifest's."""
        group_index = sample.number * len(LABEL_SOURCES) + LABEL_SOURCES.index(source or self.manifest.source)
        return range(self._row_offsets[group_index], self._row_offsets[group_index + 1])

    def get_labels(self, sample: ClipSample, source: LabelSource | None = None) -> SampleLabels:
        """Return the labels from `source`, by default the manifest's. Only val samples have both."""
        rows = self.get_row_range(sample, source)
        return SampleLabels(*(column[rows.start : rows.stop] for column in structs.astuple(self._labels)))

    def check_images(self) -> None:
        """Raise `UserError` if an image of any clip is missing."""
        if missing_paths := [
            path for path in self._list_image_paths() if not (Path(path).exists() or is_bag_message(path))
        ]:
            raise UserError(
                f"{len(missing_paths):,} of this run's images are missing, such as {missing_paths[0]}. "
                "If the dataset has moved, open it at its new path and resume, or name it in "
                f"{self.directory / IMAGE_ROOT_FILE}."
            )

    def copy_images(self, progress: Progress = ignore_progress) -> None:
        """Copy the clips' images into the snapshot's directory, which makes it self-contained."""
        image_directory = self.directory / _PACKED_IMAGE_DIRECTORY
        if not image_directory.is_dir():
            self.check_images()
            paths = self._list_image_paths()
            with atomic_write(image_directory) as temporary_path:
                for index, path in enumerate(paths):
                    progress("Copying images", index / len(paths))
                    if ".." in (relative_path := Path(path).relative_to(self.image_root)).parts:
                        raise UserError(f"{path} is outside the dataset. Move it inside to pack the run.")
                    (temporary_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
                    (temporary_path / relative_path).write_bytes(read_encoded_image(path, compress=True))
        save_image_root(self.directory, Path(_PACKED_IMAGE_DIRECTORY))

    def _list_image_paths(self) -> list[str]:
        return sorted(
            {record.path for sample in self._samples if not sample.skip_reason for record in sample.clip}
        )


def open_label_snapshot(directory: Path) -> LabelSnapshot:
    """Read a snapshot, and raise `UserError` if its content hash differs from the manifest's."""
    manifest = read_manifest(directory)
    snapshot = read_label_snapshot(directory, manifest)
    if snapshot.manifest.hash != manifest.hash:
        raise UserError(f"The labels in {directory} have changed since the snapshot was saved. {_HINT}")
    return snapshot


def read_manifest(directory: Path) -> Manifest:
    return read_document(directory / MANIFEST_FILE, Manifest, FORMAT, _HINT)


def read_label_snapshot(directory: Path, manifest: Manifest) -> LabelSnapshot:
    """Read the samples and labels, and return them with the recomputed hash in the manifest."""
    directory = directory.absolute()
    image_root = _read_image_root(directory)
    try:
        content = (directory / SAMPLES_FILE).read_bytes()
        samples = decode_samples(content, sum(manifest.scenes.values(), list[Scene]()), image_root)
        columns = _read_columns(directory, manifest)
    except (OSError, ValueError, LookupError, duckdb.Error) as error:
        raise UserError(f"The labels in {directory} are damaged or incomplete. {_HINT}") from error
    # Hash the values rather than the file, whose bytes depend on DuckDB's version.
    hasher = sha256(content)
    for column in columns.values():
        hasher.update(column.data)
        column.flags.writeable = False
    content_hash = compute_digest((hasher.hexdigest(), structs.replace(manifest, hash="", warnings=[])))
    uv = np.column_stack([columns["u"], columns["v"]])
    uv.flags.writeable = False
    radial_mps = columns[f"radial_{manifest.target}_mps"]
    labels = SampleLabels(uv, columns["depth_m"], radial_mps, columns["radial_ground_mps"], columns["motion"])
    row_offsets = np.searchsorted(columns["group_index"], np.arange(len(samples) * len(LABEL_SOURCES) + 1))
    return LabelSnapshot(
        directory, structs.replace(manifest, hash=content_hash), image_root, samples, labels, row_offsets
    )


def _read_image_root(directory: Path) -> Path:
    return directory / read_user_file(directory / IMAGE_ROOT_FILE).strip()


def update_moved_image_root(directory: Path, project_directory: Path) -> None:
    """Update the image root of the snapshot in `directory`, if any, after the dataset has moved."""
    if (directory / IMAGE_ROOT_FILE).is_file():
        previous_root = _read_image_root(directory.absolute())
        if (current_root := resolve_moved_directory(project_directory, previous_root)) != previous_root:
            save_image_root(directory, current_root)


def save_image_root(directory: Path, image_root: Path) -> None:
    with atomic_write(directory / IMAGE_ROOT_FILE) as temporary_path:
        temporary_path.write_text(f"{image_root}\n", encoding="utf-8")


def _build_table_sql(directory: Path) -> str:
    return build_parquet_source(directory, LABELS_STEM, ", file_row_number = true")


def _read_columns(directory: Path, manifest: Manifest) -> dict[str, NDArray[Any]]:
    """Return the label columns as arrays. `group_index` numbers the (sample, label source) pairs."""
    float_columns = ["u", "v", "depth_m", "radial_relative_mps", "radial_ground_mps"]
    float_columns += VELOCITY_COLUMNS if manifest.has_velocity_columns else ()
    float_expressions = ", ".join(f"coalesce({name}, 'NaN') AS {name}" for name in float_columns)
    # The stored columns `view` and `teacher` are the sample index and the label source.
    with connect() as database:
        columns = database.execute(
            f"""SELECT view::BIGINT * {len(LABEL_SOURCES)} + (teacher = 'boxes')::INT AS group_index,
                {float_expressions},
                coalesce(list_position({list(MOTION_NAMES[1:])}, motion), 0)::BIGINT AS motion,
                md5_number_lower(id) AS id
            FROM {_build_table_sql(directory)}"""
        ).fetchnumpy()
    return {name: np.ascontiguousarray(column) for name, column in columns.items()}
