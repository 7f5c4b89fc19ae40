"""Segment images into a project's mask cache, on demand or as a job. Importing this loads no torch."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import batched, chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from dopplerlens.core.datasets.availability import require_available
from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.datasets.sensor_files import has_image, read_image
from dopplerlens.core.jobs.records import Device, Job, LaunchConfig, read_job
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.labels.settings import select_sensors
from dopplerlens.core.masks.cache import ImageMasks, MaskCache, SegmenterModels
from dopplerlens.core.project import Project, open_project
from dopplerlens.core.utils.arrays import Image
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import MissingSensorFileError, SensorFileError, UserError
from dopplerlens.core.utils.files import expand_user_path
from dopplerlens.core.utils.progress import Progress
from dopplerlens.training.runs import choose_run_directory, prepare_job

if TYPE_CHECKING:
    from dopplerlens.training.camera.segmenter import Segmenter

_FORMAT = 1
_PLAN_FILENAME, _SUMMARY_FILENAME = "segmentation-plan.json", "segmentation.json"
_HINT = "Run `dopplerlens segment` again."
_MAX_PROBLEM_COUNT = 20
_CHUNK_SIZE = 256  # images that are looked up in the cache at a time, which bounds the delay of a stop


class CachedSegmenter:
    """Reads masks from a cache, and loads the models only when an image is missing from it."""

    def __init__(self, cache: MaskCache, models: SegmenterModels, device: Device) -> None:
        self.cache = cache
        self._models = models
        self._device = device

    @cached_property
    def _segmenter(self) -> "Segmenter":
        from dopplerlens.training.camera.segmenter import Segmenter

        segmenter = Segmenter(self._models, self._device)
        self.cache.save_models(self._models)
        return segmenter

    def iter_masks(
        self, camera_records: Sequence[CameraRecord]
    ) -> Iterator[tuple[CameraRecord, ImageMasks | SensorFileError]]:
        """Yield each record with its masks, or with the error of its image. Cached ones come first."""
        pending_records = []
        for record in camera_records:
            if masks := self._read_current_masks(record):
                yield record, masks
            elif has_image(record):
                pending_records.append(record)
            else:
                yield record, MissingSensorFileError(f"{record.path} is missing. Download the camera images.")
        for _, same_size_records in groupby(
            pending_records, lambda record: (record.camera.width, record.camera.height)
        ):
            for batch in batched(same_size_records, self._segmenter.batch_size):
                yield from self._segment_batch(batch)

    def _read_current_masks(self, camera_record: CameraRecord) -> ImageMasks | None:
        masks = self.cache.read_masks(camera_record)
        return masks if masks and masks.models == self._models else None

    def _segment_batch(
        self, batch: Sequence[CameraRecord]
    ) -> Iterator[tuple[CameraRecord, ImageMasks | SensorFileError]]:
        images = {}
        with ThreadPoolExecutor(len(batch)) as executor:  # OpenCV releases the GIL
            for record, image in zip(batch, executor.map(_try_read_image, batch), strict=True):
                if masks := self._read_current_masks(record):  # another process was faster
                    yield record, masks
                elif isinstance(image, SensorFileError):
                    yield record, image
                else:
                    images[record] = image
        if images:
            batch_masks = dict(
                zip(images, self._segmenter.segment_images(list(images.values())), strict=True)
            )
            for record, masks in batch_masks.items():
                self.cache.save_masks(record, masks)
            yield from batch_masks.items()


def _try_read_image(camera_record: CameraRecord) -> Image | SensorFileError:
    try:
        return read_image(camera_record)
    except SensorFileError as error:
        return error


class SegmentationPlan(Struct, frozen=True):
    scenes: tuple[str, ...]  # names, splits or conditions; empty for all
    cameras: tuple[str, ...]
    models: SegmenterModels
    format: int = _FORMAT


class SegmentationSummary(Struct):
    """The counts over a job's images, including those that were already cached."""

    images: int = 0
    objects: int = 0
    missing_images: int = 0
    unreadable_images: int = 0
    problems: list[str] = []  # the errors of the first unreadable images
    format: int = _FORMAT

    def add_result(self, result: ImageMasks | SensorFileError) -> None:
        if isinstance(result, ImageMasks):
            self.images += 1
            self.objects += len(result.instances)
        elif isinstance(result, MissingSensorFileError):
            self.missing_images += 1
        else:
            self.unreadable_images += 1
            self.problems = [*self.problems, str(result)][:_MAX_PROBLEM_COUNT]


def prepare_segmentation(
    project: Project,
    scenes: Sequence[str] = (),
    cameras: Sequence[str] = (),
    detector: str | None = None,
    segmenter: str | None = None,
    output_directory: Path | str | None = None,
    launch: LaunchConfig | None = None,
    command: str = "",
) -> Path:
    """Write a job to a new run directory, and return its path. The models default to the project's last."""
    project.scenes(scenes)  # rejects an unknown name before the job is queued
    cameras = select_sensors(cameras, project.dataset.cameras, "camera") or project.dataset.cameras[:1]
    requested_names = {"detector": detector, "segmenter": segmenter}
    models = structs.replace(
        project.masks.read_models(),
        **{role: _resolve_model_name(name) for role, name in requested_names.items() if name is not None},
    )
    run_directory = choose_run_directory(project, output_directory, "segment", cameras[0])
    job = Job("segment", f"Segment {', '.join(cameras)}", launch or LaunchConfig(), command)
    with prepare_job(project, run_directory, job) as staging_directory:
        plan = SegmentationPlan(tuple(scenes), tuple(cameras), models)
        save_document(staging_directory / _PLAN_FILENAME, plan)
    return run_directory


def _resolve_model_name(name: str) -> str:
    """Return the absolute path of a directory, or a Hugging Face name unchanged."""
    path = expand_user_path(name := name.strip())
    if name and path.is_dir():
        return str(path.resolve())
    if not name or name.startswith((".", "~")) or path.is_absolute():
        raise UserError(f"{name!r} is not a directory. Give a model's directory or its Hugging Face name.")
    return name


def run_segmentation(run_directory: Path, reporter: Reporter) -> None:
    """Execute a prepared job. It resumes by skipping cached images.

    Under torchrun each process takes every n-th image. Process 0 then passes over all of them in reverse,
    so it takes over from a slower process, and the cache is complete when it exits.
    """
    job = read_job(run_directory)
    plan = read_document(run_directory / _PLAN_FILENAME, SegmentationPlan, _FORMAT, _HINT)
    rank = int(os.environ.get("RANK", 0))
    process_count = int(os.environ.get("WORLD_SIZE", 1))
    project = open_project(job.data or "", job.project)
    camera_records = [
        frame.camera_records[camera]
        for scene_data in project.dataset.drives(project.scenes(plan.scenes), plan.cameras, boxes=False)
        for camera in plan.cameras
        for frame in scene_data.frames
        if camera in frame.camera_records
    ]
    segmenter = CachedSegmenter(project.masks, plan.models, job.launch.device)
    if rank:
        for _ in segmenter.iter_masks(camera_records[rank::process_count]):
            if reporter.is_stop_requested():
                break
        return
    with reporter.handle_stop():
        summary = _segment_records(
            segmenter, camera_records[::process_count], reporter.report_progress_or_stop
        )
        for shard_index in range(1, process_count):
            for record in reversed(camera_records[shard_index::process_count]):
                reporter.report_progress_or_stop("Checking the other shards", shard_index / process_count)
                summary.add_result(next(segmenter.iter_masks([record]))[1])
        require_available(project.dataset.root)
        if not summary.images:
            cause = summary.problems[0] if summary.problems else "Download the camera images."
            raise UserError(f"These scenes have no readable image of {', '.join(plan.cameras)}. {cause}")
        save_document(run_directory / _SUMMARY_FILENAME, summary)


def _segment_records(
    segmenter: CachedSegmenter, camera_records: Sequence[CameraRecord], progress: Progress
) -> SegmentationSummary:
    summary = SegmentationSummary()
    progress("Segmenting", 0)
    chunk_results = map(segmenter.iter_masks, batched(camera_records, _CHUNK_SIZE))
    for index, (_, result) in enumerate(chain.from_iterable(chunk_results), 1):
        summary.add_result(result)
        progress("Segmenting", index / len(camera_records))
    return summary


def read_segmentation_summary(run_directory: Path) -> SegmentationSummary:
    return read_document(run_directory / _SUMMARY_FILENAME, SegmentationSummary, _FORMAT, _HINT)
