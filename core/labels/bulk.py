"""Parallel labelling of whole scenes into Parquet shards in the project's cache."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.datasets.summary import format_limitations, group_scenes_by_limitation
from dopplerlens.core.geometry.velocity import MOTION_NAMES
from dopplerlens.core.labels.frames import (
    LabelledFrame,
    MissingRecordError,
    label_views,
    load_frame_sensor_data,
)
from dopplerlens.core.labels.records import (
    ARRAY_COLUMNS,
    MOTION_SOURCE_NAMES,
    REASON_NAMES,
    Labels,
    Reason,
    make_ego_label,
    stack_numeric_columns,
)
from dopplerlens.core.labels.sensor_data import FrameSensorData
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.masks.cache import get_mask_cache
from dopplerlens.core.radar.tracks import TRACK_CACHE
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.database import build_parquet_source, connect, load_rows, to_sql_literal
from dopplerlens.core.utils.errors import MissingSensorFileError
from dopplerlens.core.utils.files import compute_digest, get_or_build_cache_entry
from dopplerlens.core.utils.progress import Progress

_VIEW_COLUMNS = {
    **{"view": "INTEGER", "ego_speed_mps": "DOUBLE"},
    **dict.fromkeys(("id_prefix", "scene", "frame", "camera", "source"), "VARCHAR"),
}

_RETURNS_PER_BATCH = 6000  # above this, the paper filter's pair arrays exceed the CPU cache
_VIEWS_PER_SHARD = 1700
_MAX_SERIAL_VIEW_COUNT = 3000
_MAX_PROCESSES = 8


def write_label_shard(output_path: Path, frame_labels: Sequence[Labels], **extra: Floats) -> None:
    """Write `frame_labels` to Parquet as pixel label rows, with any `extra` numeric columns."""
    views = [
        {
            "view": view_index,
            "id_prefix": labels.id_prefix,
            "scene": labels.frame.scene,
            "frame": labels.frame.id,
        }
        | {
            "camera": labels.camera,
            "source": labels.source,
            "ego_speed_mps": make_ego_label(labels.frame).ego_speed_mps,
        }
        for view_index, labels in enumerate(frame_labels)
    ]
    columns = dict(zip(ARRAY_COLUMNS, stack_numeric_columns(frame_labels), strict=True)) | extra
    for name in ("reason", "motion", "basis"):
        columns[name] = np.concatenate(
            [np.zeros(0, int), *(getattr(labels.filter_result, name) for labels in frame_labels)]
        )
    columns["view"] = np.arange(len(frame_labels)).repeat([len(labels.keys) for labels in frame_labels])
    columns["key"] = np.fromiter(chain.from_iterable(labels.keys for labels in frame_labels), object)
    for name in ("track", "object_class"):
        columns[name] = np.concatenate(
            [np.zeros(0, object), *(getattr(labels.objects, name) for labels in frame_labels)]
        )
    query = f"""
        SELECT id_prefix || key AS id, scene, frame, camera, source, u, v, depth_m, radial_relative_mps,
            radial_ground_mps, {_build_name_lookup_sql("motion", MOTION_NAMES)} AS motion,
            {_build_name_lookup_sql("basis", MOTION_SOURCE_NAMES)} AS motion_basis, ego_speed_mps,
            reason = 0 AS kept,
            {_build_name_lookup_sql("reason", REASON_NAMES)} AS reason, confidence,
            track::VARCHAR AS track, object_class::VARCHAR AS object_class,
            {", ".join([*ARRAY_COLUMNS[-3:], *extra])}
        FROM numbers JOIN views USING (view)"""
    with connect(threads=1) as database:
        load_rows(database, "views", _VIEW_COLUMNS, views)
        database.register("numbers", columns)
        # The size limit avoids dictionary encoding of ids and pixels, whose values are unique.
        database.execute(
            f"COPY ({query}) TO {to_sql_literal(output_path)} (COMPRESSION lz4, DICTIONARY_SIZE_LIMIT 4000)"
        )


def _build_name_lookup_sql(code_column: str, names: Sequence[str | None]) -> str:
    return f"[{', '.join(to_sql_literal(name) if name else 'NULL' for name in names)}][{code_column} + 1]"


class LabelSummary(msgspec.Struct):
    """Label and file counts for a `LabelStore`."""

    frames: int = 0
    labels: int = 0
    kept: int = 0
    dropped: dict[str, int] = {}
    frames_without_returns: int = 0
    returns_over_limit: int = 0  # the weakest returns of sweeps with over `MAX_LABELLED_RETURNS`, per camera
    missing_files: int = 0
    damaged_files: int = 0
    problems: list[str] = []  # every corrupt file, the first missing one, and the scenes' limitations


@dataclass(frozen=True)
class LabelStore:
    """Automatic labels in Parquet: every return inside an image, with its filter result."""

    directory: Path
    settings: LabelSettings
    scenes: Sequence[Scene]

    @property
    def table(self) -> str:
        return build_parquet_source(self.directory, "*")

    @property
    def summary(self) -> LabelSummary:
        return msgspec.json.decode((self.directory / "summary.json").read_bytes(), type=LabelSummary)


def label_dataset(
    dataset: Dataset,
    cache_directory: Path,
    settings: LabelSettings,
    scenes: Sequence[Scene],
    progress: Progress,
) -> LabelStore:
    """Return the cached `LabelStore` for `scenes` and `settings`, building it if needed."""
    settings = settings.adapt_to_dataset(dataset)

    def build_store(output_directory: Path) -> None:
        shard_stats = list(
            map_scene_shards(_label_shard, dataset, scenes, settings, output_directory, "Labelling", progress)
        )
        (output_directory / "summary.json").write_bytes(
            msgspec.json.encode(_summarize_shards(scenes, shard_stats))
        )

    directory = get_or_build_cache_entry(
        cache_directory / "labels", compute_label_cache_key(dataset, settings, scenes), build_store
    )
    return LabelStore(directory, settings, scenes)


def compute_label_cache_key(dataset: Dataset, settings: LabelSettings, scenes: Sequence[Scene]) -> str:
    sensors = settings.resolve_sensors(dataset).difference(dataset.cameras)
    settings = structs.replace(
        settings.adapt_to_dataset(dataset), cameras=tuple(settings.resolve_cameras(dataset))
    )
    masks = get_mask_cache(dataset)
    mask_state = masks.compute_state() if masks and settings.uses_masks else []
    scene_ids = [scene.id for scene in scenes]
    return compute_digest(
        (_hash_source_code(), dataset.compute_signature(sensors), mask_state, settings, scene_ids)
    )


@functools.cache
def _hash_source_code() -> str:
    """Return a hash of the source files in `core`, so that a code change invalidates cached labels."""
    core_directory = Path(__file__).parents[1]
    return compute_digest(
        [
            path.read_bytes()
            for path in sorted(core_directory.rglob("*.py"))
            if "simulator" not in path.parts[len(core_directory.parts) :]
        ]
    )


def map_scene_shards[Result](
    process_shard: Callable[[Dataset, Sequence[Scene], LabelSettings, Path], Result],
    dataset: Dataset,
    scenes: Sequence[Scene],
    settings: LabelSettings,
    output_directory: Path,
    stage: str,
    progress: Progress,
) -> Iterator[Result]:
    """Yield the result of `process_shard` for consecutive groups of `scenes`.

    Each call gets its own Parquet path in `output_directory`. Large inputs run in worker processes.
    """
    view_count = sum(scene.frame_count for scene in scenes) * len(settings.resolve_cameras(dataset))
    scenes_per_shard = max(len(scenes) * _VIEWS_PER_SHARD // view_count, 1)
    jobs = [
        (
            dataset,
            scenes[start : start + scenes_per_shard],
            settings,
            output_directory / f"{start:06d}.parquet",
        )
        for start in range(0, len(scenes), scenes_per_shard)
    ]
    progress(stage, 0)
    results = (process_shard(*job) for job in jobs)
    if view_count > _MAX_SERIAL_VIEW_COUNT:
        from joblib import Parallel, cpu_count, delayed

        pool = Parallel(min(cpu_count(), _MAX_PROCESSES), return_as="generator", batch_size=1)
        results = pool(delayed(process_shard)(*job) for job in jobs)
    for completed_count, result in enumerate(results, 1):
        progress(stage, completed_count / len(jobs))
        yield result


def iter_labelled_frames(
    dataset: Dataset,
    scenes: Sequence[Scene],
    settings: LabelSettings,
    missing_messages: list[str],
    *,
    boxes: bool,
    tracked: bool = False,
) -> Iterator[LabelledFrame]:
    """Yield each labelled frame per camera, reporting incomplete frames in `missing_messages`.

    `tracked` gives radar labels their objects even with the paper filter, which does not need tracks.
    """
    settings = settings.adapt_to_dataset(dataset)
    cameras, boxes = settings.resolve_cameras(dataset), boxes or settings.source == "boxes"
    tracked = settings.source == "radar" and (tracked or settings.needs_tracks(dataset))
    sensors = settings.resolve_sensors(dataset).union(dataset.radars if tracked else ())
    for scene_data in dataset.drives(scenes, sensors, boxes=boxes):
        tracks = TRACK_CACHE.load_tracks(dataset, scene_data) if tracked else None
        views, return_count = list[FrameSensorData](), 0
        for frame in scene_data.frames:
            read_sweep = functools.cache(dataset.read_sweep) if len(cameras) > 1 else dataset.read_sweep
            for camera in cameras:
                try:
                    views.append(
                        load_frame_sensor_data(dataset, scene_data, frame, camera, settings, read_sweep)
                    )
                except MissingRecordError as error:
                    missing_messages.append(str(error))
                    continue
                return_count += sum(len(sweep.xyz_m) for sweep in views[-1].sweeps.values())
                if return_count > _RETURNS_PER_BATCH:
                    yield from label_views(dataset, scene_data, views, settings, tracks)
                    views, return_count = [], 0
        if views:
            yield from label_views(dataset, scene_data, views, settings, tracks)


@dataclass
class _ShardStats:
    reason_counts: Counter[int]
    empty_frame_ids: set[str]
    missing_messages: list[str]
    corrupt_messages: list[str]
    limitations: dict[tuple[str, str], None]  # an ordered set of (limitation, scene name)
    returns_over_limit: int = 0


def _label_shard(
    dataset: Dataset, scenes: Sequence[Scene], settings: LabelSettings, output_path: Path
) -> _ShardStats:
    stats, frame_labels = _ShardStats(Counter(), set(), [], [], {}), []
    needs_boxes = settings.source == "boxes" or settings.box_occlusion
    for labelled_frame in iter_labelled_frames(
        dataset, scenes, settings, stats.missing_messages, boxes=needs_boxes
    ):
        frame_labels.append(labelled_frame.labels)
        stats.limitations.update(
            {(limitation, labelled_frame.frame.scene): None for limitation in labelled_frame.limitations}
        )
        stats.returns_over_limit += labelled_frame.returns_over_limit
        if labelled_frame.is_empty:
            stats.empty_frame_ids.add(labelled_frame.frame.id)
        for error in labelled_frame.errors:
            (
                stats.missing_messages
                if isinstance(error, MissingSensorFileError)
                else stats.corrupt_messages
            ).append(str(error))
    write_label_shard(output_path, frame_labels)
    reasons = np.concatenate([np.zeros(0, int), *(labels.filter_result.reason for labels in frame_labels)])
    stats.reason_counts.update(dict(enumerate(np.bincount(reasons).tolist())))
    stats.missing_messages = sorted(set(stats.missing_messages))
    stats.corrupt_messages = sorted(set(stats.corrupt_messages))
    return stats


def _summarize_shards(scenes: Sequence[Scene], shard_stats: list[_ShardStats]) -> LabelSummary:
    reason_counts = sum((stats.reason_counts for stats in shard_stats), Counter[int]())
    del reason_counts[Reason.MASKED]
    missing_messages = [message for stats in shard_stats for message in stats.missing_messages]
    corrupt_messages = [message for stats in shard_stats for message in stats.corrupt_messages]
    limitations = group_scenes_by_limitation(pair for stats in shard_stats for pair in stats.limitations)
    return LabelSummary(
        frames=sum(scene.frame_count for scene in scenes),
        labels=reason_counts.total(),
        kept=reason_counts[Reason.KEPT],
        dropped={
            name: reason_counts[code]
            for code, name in enumerate(REASON_NAMES)
            if name and reason_counts[code]
        },
        frames_without_returns=sum(len(stats.empty_frame_ids) for stats in shard_stats),
        returns_over_limit=sum(stats.returns_over_limit for stats in shard_stats),
        missing_files=len(missing_messages),
        damaged_files=len(corrupt_messages),
        problems=[*corrupt_messages, *missing_messages[:1], *format_limitations(limitations, len(scenes))],
    )
