"""Create an immutable snapshot of radar sweeps, detection targets and reviewed scene labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from math import atan2, isnan
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.availability import guard_dataset_read
from dopplerlens.core.datasets.protocol import Dataset, get_primary_radar
from dopplerlens.core.datasets.records import Frame, RadarRecord, Scene, SceneData, get_sweep_window
from dopplerlens.core.datasets.time_gaps import GAP_REASON, HeldOutSpans, find_held_out_spans
from dopplerlens.core.geometry.poses import invert_pose
from dopplerlens.core.project import Project
from dopplerlens.core.radar.sweeps import SweepInput, build_sweep_input, correct_inverted_mount
from dopplerlens.core.scenes.labels import (
    SceneWindow,
    label_scene_windows,
    list_radar_frame_objects,
    require_tracks,
)
from dopplerlens.core.scenes.ontology import AnswerValue, RadarFrameObject
from dopplerlens.core.snapshots import radar_snapshot
from dopplerlens.core.snapshots.pixel_snapshot import SplitName
from dopplerlens.core.snapshots.radar_snapshot import (
    AnnotatedFrame,
    DetectionTarget,
    RadarManifest,
    SceneIndex,
)
from dopplerlens.core.utils.documents import save_document
from dopplerlens.core.utils.errors import SensorFileError, UserError
from dopplerlens.core.utils.files import atomic_write
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.verdicts.application import ActiveVerdicts
from dopplerlens.core.verdicts.scene_answers import ReviewedWindow, review_window

_SPLIT_TITLES = {"train": "training", "val": "held-out"}


@dataclass
class _SnapshotStats:
    """The counts and sensor file errors collected for a snapshot's manifest."""

    verdicts: Counter[str] = field(default_factory=Counter)
    exclusion_counts: Counter[str] = field(default_factory=Counter)
    errors: list[str] = field(default_factory=list)


def create_radar_snapshot(
    project: Project,
    directory: Path,
    scenes_by_split: Mapping[SplitName, Sequence[Scene]],
    max_points: int,
    progress: Progress = ignore_progress,
) -> RadarManifest:
    """Write a radar snapshot to `directory`, omitting the scenes that have no usable frame.

    Raise `UserError` if a split in `scenes_by_split` has no window.
    """
    dataset = project.dataset
    verdicts = project.verdicts.get_source_verdicts("scene")
    stats = _SnapshotStats()
    require_tracks(dataset)
    kept_scenes: dict[SplitName, list[Scene]] = {"train": [], "val": []}
    window_counts: dict[SplitName, int] = {"train": 0, "val": 0}
    processed_count = 0
    scene_count = sum(map(len, scenes_by_split.values()))
    with atomic_write(directory) as temporary_path, guard_dataset_read(dataset.root):
        temporary_path.mkdir()
        held_out = find_held_out_spans(
            dataset, scenes_by_split.get("train", ()), scenes_by_split.get("val", ())
        )
        for split_name, scenes in scenes_by_split.items():
            for scene_data in dataset.drives(scenes, dataset.radars[:1]) if scenes else ():
                progress("Saving the radar snapshot", processed_count / scene_count)
                processed_count += 1
                requested_frames = (
                    _drop_gap_frames(scene_data, held_out, stats)
                    if split_name == "train"
                    else scene_data.frames
                )
                sweeps, frames = _build_frames(
                    dataset, scene_data, requested_frames, verdicts, max_points, stats
                )
                if frames:
                    _save_scene(
                        radar_snapshot.get_scene_stem(
                            temporary_path, split_name, len(kept_scenes[split_name])
                        ),
                        sweeps,
                        frames,
                    )
                    kept_scenes[split_name].append(scene_data.scene)
                    window_counts[split_name] += sum(frame.answers is not None for frame in frames)
            if not window_counts[split_name]:
                hint = stats.errors[0] if stats.errors else "Choose other scenes."
                raise UserError(
                    f"No {_SPLIT_TITLES[split_name]} scene has ten radar sweeps in a row with tracks. {hint}"
                )
        extra_error_count = len(stats.errors) - 1
        manifest = RadarManifest(
            simulated=dataset.simulated,
            licence=dataset.licence,
            period_mps=dataset.doppler_period_mps,
            points=max_points,
            scenes=kept_scenes,
            windows=window_counts,
            verdicts=dict(sorted(stats.verdicts.items())),
            left_out=dict(sorted(stats.exclusion_counts.items())),
            warnings=stats.errors[:1]
            + [f"{extra_error_count:,} more radar files are missing or damaged."] * (extra_error_count > 0),
        )
        manifest = structs.replace(
            manifest, hash=radar_snapshot.compute_content_hash(temporary_path, manifest)
        )
        save_document(temporary_path / radar_snapshot.MANIFEST_FILE, manifest)
    return manifest


def _drop_gap_frames(scene_data: SceneData, held_out: HeldOutSpans, stats: _SnapshotStats) -> list[Frame]:
    """Return the frames that are not near a held-out scene of the same recording."""
    frames = [
        frame
        for frame in scene_data.frames
        if not held_out.is_near(scene_data.scene, frame.timestamp_us, frame.timestamp_us)
    ]
    if gap_count := len(scene_data.frames) - len(frames):
        stats.exclusion_counts[f"frames_{GAP_REASON}"] += gap_count
    return frames


def load_nearest_window(
    project: Project, frame: str, max_points: int
) -> tuple[list[SweepInput], AnnotatedFrame]:
    """Return the window of `frame` in snapshot form; if it has none, the nearest in its scene."""
    dataset = project.dataset
    stats = _SnapshotStats()
    require_tracks(dataset)
    scene, requested_index = dataset.find_frame(frame)
    scene_data = next(dataset.drives([scene], dataset.radars[:1]))
    window_indices = [
        frame_index
        for frame_index, window in enumerate(label_scene_windows(scene_data, get_primary_radar(dataset)))
        if isinstance(window, SceneWindow)
    ]
    if not window_indices:
        raise UserError(f"{scene.name} lacks ten radar sweeps in a row with tracks. Go to another scene.")
    nearest_frame = scene_data.frames[
        min(window_indices, key=lambda frame_index: abs(frame_index - requested_index))
    ]
    sweeps, frames = _build_frames(
        dataset, scene_data, [nearest_frame], project.verdicts.get_source_verdicts("scene"), max_points, stats
    )
    if stats.errors:
        raise SensorFileError(stats.errors[0])
    return sweeps, frames[0]


def _build_frames(
    dataset: Dataset,
    scene_data: SceneData,
    requested_frames: Sequence[Frame],
    verdicts: ActiveVerdicts,
    max_points: int,
    stats: _SnapshotStats,
) -> tuple[list[SweepInput], list[AnnotatedFrame]]:
    """Return the readable sweeps in the windows of `requested_frames`, and the frames that index them.

    A frame is omitted if its own sweep is unreadable, and has no answers if its window is incomplete.
    """

    def read_sweep(radar_record: RadarRecord) -> SweepInput | None:
        try:
            return build_sweep_input(radar_record, dataset.read_sweep(radar_record), max_points)
        except SensorFileError as error:
            stats.errors.append(str(error))
            return None

    radar = get_primary_radar(dataset)
    records_by_frame = {
        frame: get_sweep_window(scene_data, frame.radar_records[radar])
        for frame in requested_frames
        if frame.boxes is not None and radar in frame.radar_records
    }
    radar_records = list(
        dict.fromkeys(
            radar_record for window_records in records_by_frame.values() for radar_record in window_records
        )
    )
    with ThreadPoolExecutor(2) as pool:
        sweeps = {
            radar_record: sweep
            for radar_record, sweep in zip(radar_records, pool.map(read_sweep, radar_records), strict=True)
            if sweep
        }
    sweep_indices = {radar_record: sweep_index for sweep_index, radar_record in enumerate(sweeps)}
    frames = []
    for frame, window, objects in zip(
        scene_data.frames,
        label_scene_windows(scene_data, radar),
        list_radar_frame_objects(scene_data, radar),
        strict=True,
    ):
        if frame not in records_by_frame:
            continue
        window_indices = [
            sweep_indices[radar_record]
            for radar_record in records_by_frame[frame]
            if radar_record in sweep_indices
        ]
        is_complete = len(window_indices) == len(records_by_frame[frame])
        if isinstance(window, SceneWindow) and not is_complete:
            stats.exclusion_counts["windows_lacking_a_sweep"] += 1
        if records_by_frame[frame][-1] in sweep_indices:
            answers = (
                _get_reviewed_answers(window, verdicts, stats)
                if isinstance(window, SceneWindow) and is_complete
                else None
            )
            frames.append(
                AnnotatedFrame(
                    frame.id,
                    window_indices,
                    [
                        _build_target(frame, frame.radar_records[radar], radar_object)
                        for radar_object in objects
                    ],
                    answers,
                )
            )
    return list(sweeps.values()), frames


def _get_reviewed_answers(
    window: SceneWindow, verdicts: ActiveVerdicts, stats: _SnapshotStats
) -> dict[str, AnswerValue]:
    reviewed = review_window(window, verdicts)
    stats.verdicts.update(
        answer.status for answer in reviewed.answers.values() if answer.status != "unreviewed"
    )
    return select_kept_answers(reviewed, stats.exclusion_counts)


def select_kept_answers(reviewed: ReviewedWindow, exclusion_counts: Counter[str]) -> dict[str, AnswerValue]:
    """Return the answers that review keeps, and add the others to `exclusion_counts`."""
    answers = reviewed.answers.values()
    exclusion_counts.update(
        f"answers_{answer.exclusion_reason}" for answer in answers if answer.exclusion_reason
    )
    return {
        answer.field: answer.value
        for answer in answers
        if not answer.exclusion_reason and answer.value is not None
    }


def _build_target(frame: Frame, radar_record: RadarRecord, radar_object: RadarFrameObject) -> DetectionTarget:
    assert frame.boxes
    box_index = frame.boxes.tracks.index(radar_object.track)
    heading, centre_m = correct_inverted_mount(
        radar_record,
        (invert_pose(radar_record.world_from_radar) @ frame.boxes.world_from_box[box_index])[:3, ::3].T,
    )
    z_m, length_m, width_m, height_m, yaw_rad = np.round(
        [centre_m[2], *frame.boxes.size_m[box_index], atan2(heading[1], heading[0])], 3
    ).tolist()
    range_rate_mps = None if isnan(radar_object.range_rate_mps) else radar_object.range_rate_mps
    return DetectionTarget(
        radar_object.x_m,
        radar_object.y_m,
        z_m,
        length_m,
        width_m,
        height_m,
        yaw_rad,
        radar_object.category,
        range_rate_mps,
    )


def _save_scene(path_stem: Path, sweeps: list[SweepInput], frames: list[AnnotatedFrame]) -> None:
    """Write a scene's concatenated points and peaks as NumPy files, and its `SceneIndex` as JSON."""
    times_us, point_arrays, peaks = zip(*sweeps, strict=True)
    for kind, rows in (("points", point_arrays), ("peaks", peaks)):
        np.save(path_stem.with_suffix(f".{kind}.npy"), np.concatenate(rows))
    point_ends, peak_ends = (np.cumsum(list(map(len, rows))).tolist() for rows in (point_arrays, peaks))
    index = SceneIndex(list(times_us), point_ends, peak_ends, frames)
    path_stem.with_suffix(".json").write_bytes(msgspec.json.encode(index))
