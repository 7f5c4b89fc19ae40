"""Create an immutable snapshot of the pixel labels, so that later review cannot change a run."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from os.path import commonpath
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msgspec import structs

from dopplerlens.core.datasets.availability import guard_dataset_read, require_available
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import CameraRecord, Scene
from dopplerlens.core.datasets.time_gaps import GAP_REASON, HeldOutSpans
from dopplerlens.core.exports.manifest import sort_nonzero_counts
from dopplerlens.core.exports.selection import (
    VIEW_COLUMNS,
    count_reviewed,
    format_relative_only_warning,
    join_labels_to_views,
    try_build_clip,
)
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.bulk import label_dataset
from dopplerlens.core.labels.records import DECIMALS, LABEL_COLUMNS
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.questions.clip import HISTORY_FRAMES
from dopplerlens.core.snapshots import pixel_snapshot
from dopplerlens.core.snapshots.pixel_snapshot import (
    ClipSample,
    LabelSnapshot,
    LabelSource,
    Manifest,
    SplitName,
    encode_samples,
)
from dopplerlens.core.snapshots.splits import Split, split_scenes
from dopplerlens.core.utils.database import Connection, connect, load_rows, write_table
from dopplerlens.core.utils.documents import save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, require_replaceable
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.verdicts.application import ActiveVerdicts, attach_reviewed_labels, review_ego
from dopplerlens.core.verdicts.schema import get_reviewed_ego_speed

_SPLIT_NAMES: tuple[SplitName, ...] = ("train", "val")
_COLUMNS = (
    "id",
    "u",
    "v",
    "depth_m",
    "radial_relative_mps",
    "radial_ground_mps",
    "motion",
    *pixel_snapshot.VELOCITY_COLUMNS,
)


class ClipCandidate(NamedTuple):
    """One frame of one camera, which is assigned to `split_name` or excluded for `skip_reason`."""

    scene: Scene
    frame: str
    camera: str
    clip: tuple[CameraRecord, ...]
    ego_speed_mps: float | None
    skip_reason: str | None
    split_name: SplitName | None = None


def find_candidates(
    dataset: Dataset,
    scenes: Sequence[Scene],
    cameras: Sequence[str],
    verdicts: ActiveVerdicts,
    progress: Progress,
) -> Iterator[list[ClipCandidate]]:
    """Yield each scene's candidates, in time order."""
    for scene_index, scene_data in enumerate(dataset.drives(scenes, cameras, boxes=False)):
        progress("Finding clips", scene_index / len(scenes))
        scene_candidates = []
        for frame in scene_data.frames:
            ego_speed_mps = get_reviewed_ego_speed(review_ego(frame, verdicts))
            for camera in cameras:
                clip, skip_reason = try_build_clip(
                    scene_data, frame.camera_records.get(camera), HISTORY_FRAMES
                )
                scene_candidates.append(
                    ClipCandidate(scene_data.scene, frame.id, camera, clip, ego_speed_mps, skip_reason)
                )
        yield scene_candidates


def assign_scene_to_split(
    scene_candidates: Sequence[ClipCandidate], split_name: SplitName
) -> list[ClipCandidate]:
    return [
        candidate if candidate.skip_reason else candidate._replace(split_name=split_name)
        for candidate in scene_candidates
    ]


def split_within_scene(
    scene_candidates: Sequence[ClipCandidate], val_frame_count: int
) -> list[ClipCandidate]:
    """Hold out the last `val_frame_count` frames. Training clips end before any held-out clip starts."""
    usable_candidates = [candidate for candidate in scene_candidates if not candidate.skip_reason]
    val_frames = set(
        list(dict.fromkeys(candidate.frame for candidate in usable_candidates))[-val_frame_count:]
    )
    val_start_us = min(
        (candidate.clip[0].timestamp_us for candidate in usable_candidates if candidate.frame in val_frames),
        default=0,
    )

    def assign_split(candidate: ClipCandidate) -> ClipCandidate:
        if candidate.frame in val_frames:
            return candidate._replace(split_name="val")
        if candidate.clip[-1].timestamp_us < val_start_us:
            return candidate._replace(split_name="train")
        return candidate._replace(skip_reason=GAP_REASON)

    return [candidate if candidate.skip_reason else assign_split(candidate) for candidate in scene_candidates]


def apply_split_gap(candidates: Sequence[ClipCandidate]) -> list[ClipCandidate]:
    """Exclude the training frames that are near a held-out scene of the same recording."""
    held_out = HeldOutSpans()
    gap_frames = set()
    for candidate in candidates:
        if candidate.split_name == "val":
            held_out.add_times(candidate.scene, [record.timestamp_us for record in candidate.clip])
    for scene, frame, _, clip, _, _, split_name in candidates:
        if split_name == "train" and held_out.is_near(scene, clip[0].timestamp_us, clip[-1].timestamp_us):
            gap_frames.add(frame)
    return [
        candidate._replace(split_name=None, skip_reason=GAP_REASON)
        if candidate.frame in gap_frames
        else candidate
        for candidate in candidates
    ]


def select_evaluation_clips(
    scene_candidates: Sequence[ClipCandidate], allowed_frames: Collection[str] | None
) -> list[ClipCandidate]:
    """Assign `allowed_frames` to val, including frames without images, which some models do not need."""
    return [
        candidate._replace(split_name="val" if candidate.clip else None)
        if allowed_frames is None or candidate.frame in allowed_frames
        else candidate._replace(skip_reason="trained_on")
        for candidate in scene_candidates
    ]


def require_both_splits(candidates: Sequence[ClipCandidate], val_frame_count: int | None) -> None:
    """Raise `UserError`, with the remedy, if `candidates` lack a training or a validation clip."""
    split_names = {candidate.split_name for candidate in candidates}
    if "train" not in split_names and "val" in split_names and val_frame_count:
        raise UserError(
            f"Holding out the last {val_frame_count} frames, and a gap before them, leaves none to train on. "
            "Lower --within-scene."
        )
    if "train" not in split_names:
        raise UserError(
            "No training scene has a frame with its image and an earlier one. Download the camera "
            "images, or name scenes that have them with --train."
        )
    if "val" not in split_names:
        raise UserError(
            "No validation scene has a frame with its image and an earlier one. Name scenes that have them "
            "with --val, or hold out the last N frames of each training scene with --within-scene N."
        )


def create_label_snapshot(
    project: Project,
    directory: Path,
    split: Split,
    settings: LabelSettings,
    target: VelocityFrame = "ground",
    progress: Progress = ignore_progress,
) -> LabelSnapshot:
    """Write a snapshot with a train and a val split to `directory`. Every sample has its images."""
    train_scenes, val_scenes = map(set, split_scenes(project, split))
    scenes = [scene for scene in project.dataset.scenes if scene in train_scenes or scene in val_scenes]
    cameras = settings.resolve_cameras(project.dataset)
    verdicts = project.verdicts.get_source_verdicts("ego")
    candidates: list[ClipCandidate] = []
    for scene_candidates in find_candidates(project.dataset, scenes, cameras, verdicts, progress):
        if split.within_scene:
            candidates += split_within_scene(scene_candidates, split.within_scene)
        else:
            candidates += assign_scene_to_split(
                scene_candidates, "train" if scene_candidates[0].scene in train_scenes else "val"
            )
    candidates = apply_split_gap(candidates)
    require_available(project.dataset.root)
    require_both_splits(candidates, split.within_scene)
    return _write_snapshot(project, directory, candidates, settings, target, split.within_scene, progress)


def create_evaluation_snapshot(
    project: Project,
    directory: Path,
    scenes: Mapping[Scene, Collection[str] | None],
    settings: LabelSettings,
    target: VelocityFrame = "ground",
    progress: Progress = ignore_progress,
) -> LabelSnapshot:
    """Write a val-only snapshot of the frames in `scenes`, where None selects all of a scene's.

    Some samples may lack their images.
    """
    cameras = settings.resolve_cameras(project.dataset)
    verdicts = project.verdicts.get_source_verdicts("ego")
    candidates_by_scene = find_candidates(project.dataset, list(scenes), cameras, verdicts, progress)
    candidates = [
        candidate
        for scene_candidates in candidates_by_scene
        for candidate in select_evaluation_clips(scene_candidates, scenes[scene_candidates[0].scene])
    ]
    return _write_snapshot(project, directory, candidates, settings, target, None, progress)


def _write_snapshot(
    project: Project,
    directory: Path,
    candidates: Sequence[ClipCandidate],
    settings: LabelSettings,
    target: VelocityFrame,
    within_scene: int | None,
    progress: Progress,
) -> LabelSnapshot:
    """Write the `candidates` that have a split, with their labels, and count the others in the manifest."""
    dataset = project.dataset
    directory = project.checked_output(directory)
    require_replaceable(directory)
    settings = structs.replace(
        settings.adapt_to_dataset(dataset), cameras=tuple(settings.resolve_cameras(dataset))
    )
    assigned_candidates = [
        (candidate.split_name, candidate) for candidate in candidates if candidate.split_name
    ]
    samples = [
        ClipSample(
            sample_index,
            split_name,
            candidate.scene,
            candidate.frame,
            candidate.clip,
            candidate.ego_speed_mps,
            candidate.skip_reason,
        )
        for sample_index, (split_name, candidate) in enumerate(assigned_candidates)
    ]
    samples_by_split = {
        split_name: {sample.frame: sample for sample in samples if sample.split_name == split_name}
        for split_name in _SPLIT_NAMES
    }
    scenes_by_split = {
        split_name: list(dict.fromkeys(sample.scene for sample in samples_by_split[split_name].values()))
        for split_name in _SPLIT_NAMES
    }
    skip_reasons = {
        candidate.frame: candidate.skip_reason
        for candidate in candidates
        if candidate.skip_reason
        and not any(candidate.frame in samples_by_split[split_name] for split_name in _SPLIT_NAMES)
    }
    ego_speeds_mps = [
        sample.ego_speed_mps
        for sample in samples_by_split["train"].values()
        if sample.ego_speed_mps is not None
    ]
    with connect() as database, atomic_write(directory) as temporary_path, guard_dataset_read(dataset.root):
        temporary_path.mkdir()
        _load_samples(database, candidates)
        all_scenes = list(dict.fromkeys(candidate.scene for candidate in candidates))
        verdict_counts, exclusion_counts, warnings = _add_labels(
            database, project, all_scenes, settings, target, "true", progress
        )
        other_source: LabelSource = "boxes" if settings.source == "radar" else "radar"
        other_settings = structs.replace(settings, source=other_source)
        has_other_source = (
            dataset.has_boxes and other_settings.adapt_to_dataset(dataset).source == other_source
        )
        if has_other_source and scenes_by_split["val"]:
            # Manual labels are stored only with the primary label source, so that ids are unique.
            condition = "part = 'val' AND source <> 'manual'"
            _add_labels(
                database, project, scenes_by_split["val"], other_settings, target, condition, progress
            )
        # The stored columns `view` and `teacher` are the sample index and the label source.
        query = "FROM snapshot_labels ORDER BY view, teacher = 'boxes', length(id), id"
        write_table(database, query, temporary_path / f"{pixel_snapshot.LABELS_STEM}.parquet", progress)
        # Some images may lie on a linked disk.
        image_root = Path(
            commonpath({dataset.root, *(record.path for sample in samples for record in sample.clip)})
        )
        (temporary_path / pixel_snapshot.SAMPLES_FILE).write_bytes(encode_samples(samples, image_root))
        pixel_snapshot.save_image_root(temporary_path, image_root.absolute())
        manifest = Manifest(
            target=target,
            source=settings.source,
            settings=settings,
            simulated=dataset.simulated,
            licence=dataset.licence,
            scenes=scenes_by_split,
            within_scene=within_scene,
            frames={
                split_name: len(samples_by_frame) for split_name, samples_by_frame in samples_by_split.items()
            },
            frames_left_out=sort_nonzero_counts(Counter(skip_reasons.values())),
            verdicts=sort_nonzero_counts(verdict_counts),
            left_out=sort_nonzero_counts(exclusion_counts),
            mean_ego_speed_mps=round(fmean(ego_speeds_mps), DECIMALS) if ego_speeds_mps else None,
            warnings=warnings,
        )
        snapshot = pixel_snapshot.read_label_snapshot(temporary_path, manifest)
        save_document(temporary_path / pixel_snapshot.MANIFEST_FILE, snapshot.manifest)
    return replace(snapshot, directory=directory.absolute())


def _load_samples(database: Connection, candidates: Sequence[ClipCandidate]) -> None:
    """Create the table `views` of `candidates`, which `join_labels_to_views` reads, and an empty result."""
    sample_indices = count()
    rows = (
        {"frame": candidate.frame, "camera": candidate.camera, "part": candidate.split_name}
        | ({"view": next(sample_indices)} if candidate.split_name else {"gap": candidate.skip_reason})
        for candidate in candidates
    )
    load_rows(database, "views", VIEW_COLUMNS | {"part": "VARCHAR"}, rows)
    columns = ", ".join(f"{name} {LABEL_COLUMNS[name]}" for name in _COLUMNS)
    database.execute(f"CREATE TABLE snapshot_labels (view INTEGER, teacher VARCHAR, {columns})")


def _add_labels(
    database: Connection,
    project: Project,
    scenes: Sequence[Scene],
    settings: LabelSettings,
    target: VelocityFrame,
    condition: str,
    progress: Progress,
) -> tuple[Counter[str], Counter[str], list[str]]:
    """Insert the labels of `settings.source` that satisfy the SQL `condition` into `snapshot_labels`.

    Return the counts by verdict, the counts by exclusion reason, and the warnings.
    """
    store = label_dataset(project.dataset, project.cache, settings, scenes, progress)
    progress("Saving the label snapshot", 0)
    attach_reviewed_labels(database, project.dataset, store, project.verdicts)
    verdict_counts, exclusion_counts = count_reviewed(database)
    exclusion_counts.update(join_labels_to_views(database, target))
    database.execute(
        f"""INSERT INTO snapshot_labels SELECT view, '{settings.source}', {", ".join(_COLUMNS)}
        FROM sample_labels WHERE exclusion_reason IS NULL AND {condition}"""
    )
    relative_only_warnings = (
        [format_relative_only_warning(label_count)]
        if (label_count := exclusion_counts["no_ground_speed"])
        else []
    )
    return verdict_counts, exclusion_counts, store.summary.problems + relative_only_warnings
