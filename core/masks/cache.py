"""The project's cache of instance masks, with one file per image.

An entry is keyed by the image's content, so it survives a move of the dataset and a corrected timestamp or
calibration, and a corrupted copy of an image never gets the original's masks. Processes share the cache
without locks, since each file is written atomically.
"""

import os
import zlib
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Struct

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.datasets.sensor_files import read_bytes, read_encoded_image
from dopplerlens.core.masks.instances import Instance
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import SensorFileError, UserError
from dopplerlens.core.utils.files import atomic_write

_FORMAT = 1
_MODELS_FILENAME = "models.json"
PROJECT_MASKS_DIRECTORY = "cache/masks"
TRUE_MASKS_DIRECTORY = "truth/masks"  # in a simulated dataset: a cache of the renderer's own masks
DEFAULT_DOWNLOAD_BYTES = 323_000_000  # the weights of the two default models


class SegmenterModels(Struct, frozen=True):
    """The Hugging Face names or directories of the object detector and the box-prompted segmenter."""

    detector: str = "facebook/detr-resnet-50"
    segmenter: str = "facebook/sam2.1-hiera-tiny"
    format: int = _FORMAT


class ImageMasks(Struct, frozen=True, eq=False):
    """The objects of one image. Their masks do not overlap."""

    models: SegmenterModels
    instances: tuple[Instance, ...]

    def encode_entry(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self))  # zlib adds a checksum


class MaskCache(Struct, frozen=True):
    directory: Path

    @property
    def is_empty(self) -> bool:
        """Whether no image of this project was ever segmented."""
        return not self.directory.is_dir()

    def compute_state(self) -> list[int]:
        """Return a value that changes whenever an entry is written: the times of its directories."""
        return sorted(path.stat().st_mtime_ns for path in self.directory.glob("??"))

    def read_masks(self, camera_record: CameraRecord) -> ImageMasks | None:
        """Return the image's masks; None if it is absent or not segmented, or if its entry is damaged."""
        if self.is_empty:
            return None
        with suppress(OSError, ValueError, SensorFileError, zlib.error, msgspec.DecodeError):
            path = self._get_entry_path(camera_record)
            return _read_entry(path, path.stat().st_mtime_ns)
        return None

    def save_masks(self, camera_record: CameraRecord, masks: ImageMasks) -> None:
        with atomic_write(self._get_entry_path(camera_record)) as temporary_path:
            temporary_path.write_bytes(masks.encode_entry())

    def read_models(self) -> SegmenterModels:
        """Return the models that last segmented this project, or the defaults."""
        with suppress(UserError):
            return read_document(self.directory / _MODELS_FILENAME, SegmenterModels, _FORMAT, "")
        return SegmenterModels()

    def save_models(self, models: SegmenterModels) -> None:
        save_document(self.directory / _MODELS_FILENAME, models)

    def _get_entry_path(self, camera_record: CameraRecord) -> Path:
        return self.directory / format_entry_name(
            _compute_image_digest(camera_record), camera_record.camera.width
        )


def attach_mask_cache(dataset: Dataset, cache: MaskCache) -> Dataset:
    """Return `dataset` with its project's `cache`, which labelling then finds, also in a worker process."""
    vars(dataset)["mask_cache"] = cache
    return dataset


def get_mask_cache(dataset: Dataset) -> MaskCache | None:
    return getattr(dataset, "mask_cache", None)


def format_entry_name(image_digest: str, width_px: int) -> str:
    """Return an entry's path within a cache. The width tells a stereo pair from its left half."""
    return f"{image_digest[:2]}/{image_digest}-{width_px}.v{_FORMAT}"


def hash_image_bytes(content: bytes) -> str:
    return sha256(content).hexdigest()[:32]


def _compute_image_digest(camera_record: CameraRecord) -> str:
    """Return a hash of the image's file, or of its equivalent if it is a message in a bag."""
    try:
        status = os.stat(camera_record.path)  # noqa: PTH116 - a Path costs as much as the call
    except OSError:
        return _hash_message(camera_record)
    return _hash_file(camera_record.path, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=4096)
def _hash_message(camera_record: CameraRecord) -> str:
    return hash_image_bytes(read_encoded_image(camera_record.path))


@lru_cache(maxsize=4096)
def _hash_file(path: str, _size: int, _mtime_ns: int) -> str:
    return hash_image_bytes(read_bytes(path))


@lru_cache(maxsize=256)
def _read_entry(path: Path, _mtime_ns: int) -> ImageMasks:
    return msgspec.msgpack.decode(zlib.decompress(path.read_bytes()), type=ImageMasks)
