"""A self-contained training directory: one JSONL file per split, PNG images and launch scripts.

Each source image is decoded once for all of its outputs.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import islice
from os import cpu_count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.exports.selection import ExportSample, ExportSelection
from dopplerlens.core.exports.trainer_formats import (
    CELL_PX,
    TrainerDataInfo,
    TrainerFormat,
    get_records_filename,
)
from dopplerlens.core.labels.records import Label
from dopplerlens.core.questions.clip import compute_aligned_size, draw_arrow_marker, read_resized_image
from dopplerlens.core.utils.arrays import Image
from dopplerlens.core.utils.errors import SensorFileError, UserError
from dopplerlens.core.utils.progress import Progress

_MAX_THREADS = 16
_SAMPLE_IMAGE_COUNT = 16
_SAMPLE_EXAMPLE_COUNT = 100
_MANIFEST_BYTES_PER_IMAGE = 110  # a path and its SHA-256


@dataclass
class SourceImage:
    """A dataset image, and the output files derived from it."""

    camera_record: CameraRecord
    stem: str
    files: dict[str, tuple[float, float] | None] = field(default_factory=dict)  # path to arrow pixel

    def add_unmarked_file(self) -> str:
        name = f"{self.stem}.png"
        self.files[name] = None
        return name

    def add_marked_file(self, u: float, v: float) -> str:
        name = f"{self.stem}-{len(self.files):03d}.png"
        self.files[name] = (u, v)
        return name


def get_export_image_size(camera_record: CameraRecord) -> tuple[int, int]:
    return compute_aligned_size(camera_record.camera, CELL_PX)


def write_images(
    sources: Collection[SourceImage], directory: Path, progress: Progress
) -> tuple[dict[str, str], list[str]]:
    """Return the SHA-256 of each file written, and a message for each source that could not be read."""
    hashes: dict[str, str] = {}
    error_messages = []
    file_count = sum(len(source.files) for source in sources)
    pool = ThreadPoolExecutor(min(cpu_count() or 1, _MAX_THREADS))
    try:
        for future in [pool.submit(_write_files, source, directory) for source in sources]:
            progress("Writing images", len(hashes) / file_count)
            try:
                hashes |= future.result()
            except SensorFileError as error:
                error_messages.append(str(error))
    finally:
        pool.shutdown(cancel_futures=True)
    return hashes, error_messages


def estimate_image_bytes(sources: Collection[SourceImage]) -> int:
    """Return the total PNG size, extrapolated from an evenly spaced sample of the output images."""
    camera_records = [source.camera_record for source in sources for _ in source.files]
    step = len(camera_records) // _SAMPLE_IMAGE_COUNT + 1
    sizes = []
    for camera_record in islice(camera_records, step // 2, None, step):
        with suppress(SensorFileError):
            sizes.append(
                len(_encode_png(read_resized_image(camera_record, get_export_image_size(camera_record))))
            )
    return len(camera_records) * sum(sizes) // max(len(sizes), 1)


def _write_files(source: SourceImage, directory: Path) -> dict[str, str]:
    image = read_resized_image(source.camera_record, get_export_image_size(source.camera_record))
    (directory / source.stem).parent.mkdir(parents=True, exist_ok=True)
    hashes = {}
    for name, pixel in source.files.items():
        content = _encode_png(draw_arrow_marker(image, source.camera_record, *pixel) if pixel else image)
        (directory / name).write_bytes(content)
        hashes[name] = sha256(content).hexdigest()
    return hashes


def _encode_png(image: Image) -> bytes:
    import cv2

    # OpenCV's default compression is its fastest; the next level takes 70% longer and saves 7%.
    return cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()


class _Example(NamedTuple):
    sample: ExportSample
    label: Label
    images: list[str]  # relative to the output directory, so that it is relocatable


class TrainerWriteResult(NamedTuple):
    row_count: int
    hashes: dict[str, str]
    warnings: list[str]
    details: dict[str, Any]  # for the manifest


class TrainerDirectoryWriter:
    """Writes a trainer directory. The constructor lists all files, so that their size can be estimated."""

    def __init__(self, selection: ExportSelection, trainer: TrainerFormat) -> None:
        self._selection = selection
        self._trainer = trainer
        self._sources: dict[tuple[str, str], SourceImage] = {}
        self._examples: list[_Example] = []
        for sample, labels in selection.iter_samples():
            self._add_examples(sample, labels)

    @property
    def image_count(self) -> int:
        return sum(len(source.files) for source in self._sources.values())

    def estimate_size_bytes(self) -> int:
        sample_examples = self._examples[:: len(self._examples) // _SAMPLE_EXAMPLE_COUNT + 1]
        text_bytes = (
            sum(len(self._encode_records(example)) for example in sample_examples)
            * len(self._examples)
            // max(len(sample_examples), 1)
        )
        return (
            estimate_image_bytes(self._sources.values())
            + text_bytes
            + self.image_count * _MANIFEST_BYTES_PER_IMAGE
        )

    def write_directory(self, directory: Path, progress: Progress) -> TrainerWriteResult:
        directory.mkdir()
        hashes, warnings = write_images(self._sources.values(), directory, progress)
        complete_examples = [
            example for example in self._examples if all(name in hashes for name in example.images)
        ]
        if not complete_examples:
            raise UserError(f"No clip could be read. {warnings[0]}")
        self._selection.excluded_counts["damaged_image"] += len(self._examples) - len(complete_examples)
        for name in hashes.keys() - {name for example in complete_examples for name in example.images}:
            (directory / name).unlink()
            del hashes[name]

        lines_by_split = defaultdict(list)
        for example in complete_examples:
            lines_by_split[example.sample.scene.split].append(self._encode_records(example))
        files = {
            get_records_filename(split): b"".join(split_lines)
            for split, split_lines in lines_by_split.items()
        }
        row_counts = Counter(
            {split: files[get_records_filename(split)].count(b"\n") for split in sorted(lines_by_split)}
        )
        sizes = sorted({get_export_image_size(source.camera_record) for source in self._sources.values()})
        details = {"rows_by_split": row_counts, "images": {"count": len(hashes), "sizes": sizes}}
        data_info = TrainerDataInfo(tuple(row_counts), max(width * height for width, height in sizes))
        files |= {name: text.encode() for name, text in self._trainer.build_files(data_info).items()}
        for name, content in files.items():
            (directory / name).write_bytes(content)
            hashes[name] = sha256(content).hexdigest()
        if "train" not in row_counts:
            warnings.append("No training scene has questions, so this directory serves for evaluation only.")
        return TrainerWriteResult(row_counts.total(), hashes, warnings, details)

    def _add_examples(self, sample: ExportSample, labels: list[Label]) -> None:
        earlier_paths = [
            self._get_source_image(sample, camera_record).add_unmarked_file()
            for camera_record in sample.clip[:-1]
        ]
        last_image = self._get_source_image(sample, sample.clip[-1])
        marked_paths = [last_image.add_marked_file(label.u or 0, label.v or 0) for label in labels]
        if sample.ego:
            # Inference asks for the ego speed on the marked image, so training does too. It saves a file.
            self._examples.append(
                _Example(
                    sample,
                    sample.ego,
                    [*earlier_paths, marked_paths[0] if marked_paths else last_image.add_unmarked_file()],
                )
            )
        for label, name in zip(labels, marked_paths, strict=True):
            self._examples.append(_Example(sample, label, [*earlier_paths, name]))

    def _get_source_image(self, sample: ExportSample, camera_record: CameraRecord) -> SourceImage:
        stem = f"images/{sample.scene.split}/{len(self._sources):06d}"
        return self._sources.setdefault(
            (sample.scene.id, camera_record.path), SourceImage(camera_record, stem)
        )

    def _encode_records(self, example: _Example) -> bytes:
        sample, label, images = example
        records = [
            self._trainer.build_record(pair, images)
            | {"id": label.id, "task": pair.task, "scene": label.scene}
            for pair in self._selection.build_pairs(sample, label)
        ]
        return msgspec.json.Encoder().encode_lines(records)
