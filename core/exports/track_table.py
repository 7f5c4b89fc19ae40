"""Export of the radar's tracks: a table with a row per track and frame, or nuScenes detection results."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dopplerlens.core.datasets.availability import guard_dataset_read
from dopplerlens.core.datasets.protocol import Dataset, get_primary_radar
from dopplerlens.core.datasets.records import Frame, Scene, SceneData
from dopplerlens.core.datasets.summary import format_limitations, group_scenes_by_limitation
from dopplerlens.core.exports.export import TABLE_FORMATS, check_output_file, write_file_with_manifest
from dopplerlens.core.exports.manifest import Manifest, build_provenance, group_scenes_by_split
from dopplerlens.core.geometry.poses import convert_to_quaternions, invert_pose, transform_points
from dopplerlens.core.geometry.velocity import Motion
from dopplerlens.core.labels.bulk import map_scene_shards
from dopplerlens.core.labels.records import DECIMALS
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.radar.objects import FrameObjects
from dopplerlens.core.radar.tracks import SceneTracks, track_scene
from dopplerlens.core.utils.database import (
    build_parquet_source,
    connect,
    enable_disk_spilling,
    load_rows,
    to_sql_literal,
    write_table,
)
from dopplerlens.core.utils.errors import MissingSensorFileError, UserError
from dopplerlens.core.utils.files import create_temporary_directory
from dopplerlens.core.utils.progress import Progress

_NUMERIC_COLUMNS = (
    *("x_m", "y_m", "z_m", "yaw_rad"),
    *("world_x_m", "world_y_m", "world_z_m", "world_yaw_rad"),
    *("length_m", "width_m", "height_m"),
    *("velocity_x_mps", "velocity_y_mps", "speed_mps", "relative_x_mps", "relative_y_mps"),
    *("covariance_xx_m2ps2", "covariance_xy_m2ps2", "covariance_yy_m2ps2", "existence"),
)
TRACK_COLUMNS = {
    **{"scene": "VARCHAR", "frame": "VARCHAR", "timestamp_us": "BIGINT"},
    **dict.fromkeys(("track", "object_class"), "VARCHAR"),
    **dict.fromkeys(_NUMERIC_COLUMNS, "DOUBLE"),
    "return_count": "INTEGER",
}

MAX_DETECTIONS_PER_FRAME = 500  # the limit of nuScenes' detection benchmark
_MIN_TRUCK_LENGTH_M = 6.0  # longer than any car or van
_DETECTION_META = {
    "use_camera": False,
    "use_lidar": False,
    "use_radar": True,
    "use_map": False,
    "use_external": False,
}
_STILL_ATTRIBUTES = {"vehicle": "vehicle.stopped", "pedestrian": "pedestrian.standing"}


def build_track_rows(tracks: SceneTracks, frame: Frame) -> list[dict[str, Any]]:
    """Return a row of `TRACK_COLUMNS` for each listed object in `frame`, by id. Unknown values are NaN."""
    objects = tracks.sample_objects(frame)
    rows = np.flatnonzero(objects.is_listed)
    rows = rows[np.argsort(objects.states.track[rows])]
    states = objects.states[rows]
    boxes = objects.build_boxes(rows)
    velocity_mps = objects.ground_velocity_mps[rows]
    world_yaw_rad = np.arctan2(boxes.world_from_box[:, 1, 0], boxes.world_from_box[:, 0, 0])
    world_poses = np.column_stack([boxes.centres_m, world_yaw_rad])
    if objects.assumed_ego_mps is None:
        relative_mps = np.full(len(rows), complex(np.nan, np.nan))
    else:
        relative_mps = states.velocity_mps - objects.assumed_ego_mps
        world_poses[:] = np.nan
    numbers = np.column_stack(
        [
            transform_points(invert_pose(frame.world_from_ego), boxes.centres_m),
            np.angle(states.heading),
            world_poses,
            boxes.size_m,
            *(velocity_mps.real, velocity_mps.imag, np.abs(velocity_mps)),
            *(relative_mps.real, relative_mps.imag),
            states.velocity_covariance[:, [0, 0, 1], [0, 1, 1]],
            states.existence,
        ]
    )
    return_counts = _count_returns(tracks, frame)
    location = (frame.scene, frame.id, frame.timestamp_us)
    return [
        dict(
            zip(TRACK_COLUMNS, (*location, track, category, *values, return_counts[int(track)]), strict=True)
        )
        for track, category, values in zip(
            boxes.tracks, boxes.categories, (numbers.round(DECIMALS) + 0.0).tolist(), strict=True
        )
    ]


def _count_returns(tracks: SceneTracks, frame: Frame) -> Counter[int]:
    """Return each object's number of returns in the frame's own sweeps, one from each radar."""
    counts = Counter[int]()
    for radar_record in frame.radar_records.values():
        if returns := tracks.get_returns(radar_record):
            counts.update(returns.track.tolist())
    return counts


def build_detections(objects: FrameObjects, frame_id: str) -> list[dict[str, Any]]:
    """Return the likeliest listed objects as boxes of nuScenes' detection results, in the world frame."""
    rows = np.flatnonzero(objects.is_listed)
    rows = rows[np.argsort(-objects.states.existence[rows], kind="stable")[:MAX_DETECTIONS_PER_FRAME]]
    boxes = objects.build_boxes(rows)
    vectors = {
        "translation": boxes.centres_m,
        "size": boxes.size_m[:, [1, 0, 2]],  # width, length, height
        "rotation": convert_to_quaternions(boxes.world_from_box[:, :3, :3]),
        "velocity": boxes.velocity_mps[:, :2],
        "detection_score": objects.states.existence[rows],
    }
    values = {name: array.round(DECIMALS).tolist() for name, array in vectors.items()}
    vehicle_names = np.where(boxes.size_m[:, 0] < _MIN_TRUCK_LENGTH_M, "car", "truck").tolist()
    return [
        {
            "sample_token": frame_id,
            **{name: column[index] for name, column in values.items()},
            "detection_name": vehicle_names[index] if category == "vehicle" else category,
            "attribute_name": f"{category}.moving"
            if motion == Motion.MOVING
            else _STILL_ATTRIBUTES[category],
        }
        for index, (category, motion) in enumerate(zip(boxes.categories, boxes.motion, strict=True))
    ]


@dataclass
class _ShardSummary:
    row_count: int = 0
    missing_count: int = 0
    first_missing_message: str = ""
    corrupt_messages: list[str] = field(default_factory=list)
    limitations: list[tuple[str, str]] = field(default_factory=list)  # (limitation, scene name)


def _iter_tracked_scenes(
    dataset: Dataset, scenes: Sequence[Scene], summary: _ShardSummary
) -> Iterator[tuple[SceneData, SceneTracks]]:
    """Track one scene at a time, and record its file errors and limitations in `summary`."""
    for scene_data in dataset.drives(scenes, dataset.radars, boxes=False):
        tracks = track_scene(dataset, scene_data)
        for error in tracks.errors.values():
            if isinstance(error, MissingSensorFileError):
                summary.missing_count += 1
                summary.first_missing_message = summary.first_missing_message or str(error)
            else:
                summary.corrupt_messages.append(str(error))
        summary.limitations += [(limitation, scene_data.scene.name) for limitation in scene_data.limitations]
        yield scene_data, tracks


def _write_table_shard(
    dataset: Dataset, scenes: Sequence[Scene], settings: LabelSettings, output_path: Path
) -> _ShardSummary:
    summary = _ShardSummary()

    def iter_rows() -> Iterator[dict[str, Any]]:
        for scene_data, tracks in _iter_tracked_scenes(dataset, scenes, summary):
            rows = [row for frame in scene_data.frames for row in build_track_rows(tracks, frame)]
            summary.row_count += len(rows)
            yield from rows

    with connect(threads=1) as database:
        load_rows(database, "tracks", TRACK_COLUMNS, iter_rows())  # NaN becomes NULL
        database.execute(f"COPY tracks TO {to_sql_literal(output_path)} (FORMAT parquet, COMPRESSION lz4)")
    return summary


def _write_detection_shard(
    dataset: Dataset, scenes: Sequence[Scene], settings: LabelSettings, output_path: Path
) -> _ShardSummary:
    """Write a line of JSON for each frame: its member of the object `results`."""
    summary = _ShardSummary()
    with output_path.with_suffix(".txt").open("wb") as file:
        for scene_data, tracks in _iter_tracked_scenes(dataset, scenes, summary):
            if not scene_data.has_poses:
                raise UserError(
                    f"Scene {scene_data.scene.name} has no poses, and detection results are in the world "
                    "frame. Write .csv or .parquet, or choose other scenes with --scene."
                )
            for frame in scene_data.frames:
                detections = build_detections(
                    tracks.sample_objects(frame, frame.sample_timestamp_us), frame.id
                )
                summary.row_count += len(detections)
                file.write(b"%b:%b\n" % (msgspec.json.encode(frame.id), msgspec.json.encode(detections)))
    return summary


def _join_detection_shards(shard_paths: Iterable[Path], output_path: Path) -> None:
    with output_path.open("wb") as output_file:
        output_file.write(b'{"meta":%b,"results":{' % msgspec.json.encode(_DETECTION_META))
        separator = b"\n"
        for shard_path in shard_paths:
            with shard_path.open("rb") as shard_file:
                for line in shard_file:
                    output_file.write(separator + line.rstrip())
                    separator = b",\n"
        output_file.write(b"\n}}\n")


def export_tracks(
    dataset: Dataset, scenes: Sequence[Scene], output_path: Path, progress: Progress
) -> Manifest:
    """Write the tracks of `scenes` in the format of the suffix of `output_path`, and return the manifest."""
    export_format = output_path.suffix[1:].lower()
    if export_format not in (*TABLE_FORMATS, "json"):
        raise UserError(
            f"Cannot tell the format of {output_path.name}. End the name in .csv, .parquet or .json."
        )
    check_output_file(output_path)
    get_primary_radar(dataset)  # raises if there is none
    if not (dataset.has_unambiguous_doppler or dataset.doppler_period_mps):
        raise UserError(
            "This dataset's radar has no Doppler, which tracking needs. Query it with --model camera."
        )
    summaries: list[_ShardSummary] = []

    def write_content(temporary_path: Path) -> None:
        write_shard = _write_detection_shard if export_format == "json" else _write_table_shard
        with create_temporary_directory(temporary_path.parent) as directory, guard_dataset_read(dataset.root):
            summaries.extend(
                map_scene_shards(
                    write_shard, dataset, scenes, LabelSettings(), directory, "Tracking", progress
                )
            )
            if export_format == "json":
                _join_detection_shards(sorted(directory.glob("*.txt")), temporary_path)
            else:
                with connect() as database, enable_disk_spilling(database, directory):
                    write_table(
                        database, f"FROM {build_parquet_source(directory, '*')}", temporary_path, progress
                    )

    def build_manifest() -> Manifest:
        return build_provenance(dataset, export_format) | _summarize_shards(scenes, summaries)

    return write_file_with_manifest(output_path, write_content, build_manifest)


def _summarize_shards(scenes: Sequence[Scene], summaries: Sequence[_ShardSummary]) -> Manifest:
    corrupt_messages = [message for summary in summaries for message in summary.corrupt_messages]
    missing_messages = [summary.first_missing_message for summary in summaries if summary.missing_count]
    limitations = group_scenes_by_limitation(pair for summary in summaries for pair in summary.limitations)
    return {
        "rows": sum(summary.row_count for summary in summaries),
        "frames": sum(scene.frame_count for scene in scenes),
        "sensor_files": {
            "missing": sum(summary.missing_count for summary in summaries),
            "damaged": len(corrupt_messages),
        },
        "warnings": [*corrupt_messages, *missing_messages[:1], *format_limitations(limitations, len(scenes))],
        "splits": group_scenes_by_split(scenes),
    }
