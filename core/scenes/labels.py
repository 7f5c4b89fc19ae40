"""Scene labels: answers derived from tracks, for each frame that ends a full window of sweeps.

No sensor file is read. The scene label table has one row per window.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import isnan
from typing import Any

import numpy as np
from msgspec import Struct

from dopplerlens.core.datasets.protocol import Dataset, get_primary_radar
from dopplerlens.core.datasets.records import (
    WINDOW_SWEEPS,
    Frame,
    Scene,
    SceneData,
    compute_track_velocities_mps,
    compute_window_lengths,
)
from dopplerlens.core.geometry.velocity import compute_radial_speed
from dopplerlens.core.labels.records import DECIMALS
from dopplerlens.core.scenes.ontology import (
    CLASSES,
    COUNT,
    FIELDS,
    VELOCITY,
    RadarFrameObject,
    SceneAnswers,
    answers_for,
    format_scene_answer,
    map_category,
)
from dopplerlens.core.utils.errors import DatasetError
from dopplerlens.core.utils.progress import Progress, ignore_progress

SCENE_SOURCE = "scene"  # the source part of a label id
WINDOW_KEY = "window"  # the key part of an id that covers all fields of a window

WINDOW_COLUMNS = {
    **dict.fromkeys(("id", "scene", "frame", *FIELDS, "track"), "VARCHAR"),
    **{COUNT: "INTEGER", VELOCITY: "DOUBLE", "x_m": "DOUBLE", "y_m": "DOUBLE", "unmeasured": "INTEGER"},
}
WindowRow = dict[str, object]


class SceneWindow(Struct, frozen=True, gc=False):
    """The automatic answers for the sweeps that end at a frame."""

    scene: Scene
    frame: str
    answers: SceneAnswers
    nearest: RadarFrameObject | None
    unmeasured: int = 0  # objects in the region with no track velocity; not counted as moving

    def get_label_id(self, field: str = WINDOW_KEY) -> str:
        return make_scene_label_id(self.frame, field)


def make_scene_label_id(frame_id: str, field: str = WINDOW_KEY) -> str:
    return f"{SCENE_SOURCE}:{frame_id}::{field}"


def is_scene_id(label_id: str) -> bool:
    return label_id.partition(":")[0] == SCENE_SOURCE


def require_tracks(dataset: Dataset) -> None:
    if not dataset.has_boxes:
        raise DatasetError(
            f"Scene questions are answered from tracks, and {dataset.root.name} has none. "
            "Add its annotations, or use pixel labels."
        )


def label_scenes(
    dataset: Dataset, scenes: Sequence[Scene], progress: Progress = ignore_progress
) -> list[SceneWindow]:
    """Return the labelled windows of `scenes`, using the dataset's first radar."""
    require_tracks(dataset)
    windows = []
    radar = get_primary_radar(dataset)
    for scene_index, scene_data in enumerate(dataset.drives(scenes, [radar])):
        progress("Answering scene questions", scene_index / len(scenes))
        windows += [
            window for window in label_scene_windows(scene_data, radar) if isinstance(window, SceneWindow)
        ]
    return windows


def label_scene_windows(scene_data: SceneData, radar: str) -> Iterator[SceneWindow | str]:
    """Yield, for each frame, its `SceneWindow` or a message that explains why it has none."""
    objects_by_frame = list_radar_frame_objects(scene_data, radar)
    window_lengths = compute_window_lengths(scene_data.radar_records.get(radar, []))
    for frame in scene_data.frames:
        if frame.boxes is None:
            yield "This frame has no tracks, which answer the scene questions."
        elif radar not in frame.radar_records:
            yield f"This frame has no {radar} sweep."
        elif (window_length := window_lengths[frame.radar_records[radar].timestamp_us]) < WINDOW_SWEEPS:
            yield (
                f"A window needs {WINDOW_SWEEPS} sweeps. This is sweep {window_length} since the start "
                "or a gap."
            )
        else:
            frame_objects = objects_by_frame[frame.index]
            unmeasured_count = sum(
                isnan(radar_object.range_rate_mps) and radar_object.in_region
                for radar_object in frame_objects
            )
            yield SceneWindow(scene_data.scene, frame.id, *answers_for(frame_objects), unmeasured_count)


def list_radar_frame_objects(scene_data: SceneData, radar: str) -> list[list[RadarFrameObject]]:
    """Return each frame's road users in the radar frame, except those annotated as radar-invisible."""
    objects_by_frame: list[list[RadarFrameObject]] = [[] for _ in scene_data.frames]
    frames = [frame for frame in scene_data.frames if frame.boxes and radar in frame.radar_records]
    if frames:
        for frame_index, is_visible, x_m, y_m, range_rate_mps, category_name, track in zip(
            *_compute_object_columns(frames, radar), strict=True
        ):
            if is_visible and (category := map_category(category_name)):
                objects_by_frame[frame_index].append(
                    RadarFrameObject(x_m, y_m, range_rate_mps, category, track)
                )
    return objects_by_frame


def _compute_object_columns(frames: Sequence[Frame], radar: str) -> list[list[Any]]:
    """Return per-box columns: frame index, visibility, x, y, range rate, category and track."""
    boxes = [frame.boxes for frame in frames if frame.boxes]
    radar_records = [frame.radar_records[radar] for frame in frames]
    frame_indices = np.arange(len(frames)).repeat([len(frame_boxes) for frame_boxes in boxes])
    times_us = np.array([record.timestamp_us for record in radar_records])[frame_indices]
    lag_s = (times_us - np.array([frame_boxes.timestamp_us for frame_boxes in boxes])[frame_indices]) * 1e-6
    world_from_radar = np.array([record.world_from_radar for record in radar_records])[frame_indices]
    tracks = [track for frame_boxes in boxes for track in frame_boxes.tracks]
    velocity_mps = np.concatenate(
        [
            frame_boxes.velocity_mps if frame_boxes.relative_mps is None else frame_boxes.relative_mps
            for frame_boxes in boxes
        ]
    )
    centres_m = np.concatenate([frame_boxes.centres_m for frame_boxes in boxes])
    offset_m = centres_m + np.nan_to_num(velocity_mps) * lag_s[:, None] - world_from_radar[:, :3, 3]

    # Differencing the offset, unlike subtracting the radar's velocity, cancels the jitter of the poses.
    track_ids = np.array(tracks)
    order = np.argsort(track_ids, kind="stable")
    relative_mps = np.empty_like(offset_m)
    relative_mps[order] = compute_track_velocities_mps(track_ids[order], offset_m[order], times_us[order])
    relative_mps[np.isnan(velocity_mps)] = np.nan  # the reader detected a track discontinuity

    x_m, y_m = np.einsum("ni,nij->jn", offset_m, world_from_radar[:, :3, :2])
    y_m *= np.copysign(1, world_from_radar[:, 2, 2])  # keeps +y left for a radar mounted upside down
    measurements = np.array([x_m, y_m, compute_radial_speed(offset_m, relative_mps)]).round(DECIMALS) + 0.0
    visibility_masks = [
        np.ones(len(frame_boxes), bool) if frame_boxes.radar_visible is None else frame_boxes.radar_visible
        for frame_boxes in boxes
    ]
    return [
        np.array([frame.index for frame in frames])[frame_indices].tolist(),
        np.concatenate(visibility_masks).tolist(),
        *measurements.tolist(),
        [name for frame_boxes in boxes for name in frame_boxes.categories],
        tracks,
    ]


def count_answer_classes(windows: Sequence[SceneWindow]) -> dict[str, dict[str, int]]:
    """Count the windows in each class of each question."""
    counts = {field: dict.fromkeys(classes, 0) for field, classes in CLASSES.items()}
    for field_index, (field, field_counts) in enumerate(counts.items()):
        for value, count in Counter(window.answers[field_index] for window in windows).items():
            field_counts[format_scene_answer(field, value)] += count  # type: ignore[arg-type]
    return counts


def build_window_row(window: SceneWindow) -> WindowRow:
    """Return the values of `WINDOW_COLUMNS` for `window`. With no mover, its columns are absent."""
    row: WindowRow = {"id": window.get_label_id(), "scene": window.scene.name, "frame": window.frame}
    row |= window.answers._asdict() | {"unmeasured": window.unmeasured}
    nearest = window.nearest
    return row | {"track": nearest.track, "x_m": nearest.x_m, "y_m": nearest.y_m} if nearest else row
