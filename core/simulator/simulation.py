"""The simulator's entry points, which validate their arguments and write a dataset directory."""

import json
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from dopplerlens.core.simulator.kradar.real_tracks import LabelDirectory
from dopplerlens.core.simulator.kradar.recording import record_sequences
from dopplerlens.core.simulator.kradar.sequence import FRAME_HZ, Sequence, generate_sequence
from dopplerlens.core.simulator.nuscenes.writer import NuScenesWriter
from dopplerlens.core.simulator.recording import record_keyframes
from dopplerlens.core.simulator.sensors.imaging_radar import CELL_COUNT
from dopplerlens.core.simulator.sensors.rig import KEYFRAME_HZ, RADAR_MOUNTS, Rig
from dopplerlens.core.simulator.sensors.truth import TruthTables
from dopplerlens.core.simulator.world.drive import DriveKey, plan_drive
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, compute_digest, expand_user_path, require_replaceable
from dopplerlens.core.utils.progress import Progress, ignore_progress

_PROGRESS_STAGE = "Simulating drives"
_MAX_POINTS = 300_000


def simulate_nuscenes(
    out: Path,
    *,
    scenes: int,
    seed: int,
    seconds: float = 10.0,
    image_width: int = 800,
    camera_sweeps: int = 0,
    corner_radars: bool = True,
    progress: Progress = ignore_progress,
) -> None:
    """Write simulated drives and their ground truth to `out`, in the nuScenes layout.

    `out` must be a new or empty directory. `seconds` is rounded to whole keyframes. `camera_sweeps` is the
    number of images between two keyframes.
    """
    _validate_drive_arguments(scenes, seed, seconds)
    _require_in_range("The image width", image_width, 64, 3840)
    _require_in_range("The number of camera sweeps", camera_sweeps, 0, 5)
    require_replaceable(out)
    _require_open3d()

    keyframes_per_drive = round(seconds * KEYFRAME_HZ)
    drive_keys = [DriveKey(int(seed), index, keyframes_per_drive / KEYFRAME_HZ) for index in range(scenes)]
    rig = Rig(int(image_width), camera_sweeps, RADAR_MOUNTS if corner_radars else RADAR_MOUNTS[:1])
    progress(_PROGRESS_STAGE, 0.0)
    with atomic_write(out.resolve()) as root, closing(record_keyframes(drive_keys, rig)) as recorded_frames:
        writer = NuScenesWriter(root, rig)
        keyframes = _report_progress(recorded_frames, scenes * keyframes_per_drive, progress)
        for key in drive_keys:
            writer.add_drive(plan_drive(key), islice(keyframes, keyframes_per_drive))
        writer.write_tables()


def simulate_kradar(
    out: Path,
    *,
    scenes: int = 5,
    seed: int = 0,
    seconds: float = 10.0,
    points: int = CELL_COUNT // 100,
    images: bool = True,
    tracks: Path | None = None,
    sequences: Collection[int] = (),
    poses: Path | None = None,
    progress: Progress = ignore_progress,
) -> int:
    """Write simulated sequences to `out` in the K-Radar layout, and return their count.

    `out` must be a new or empty directory. `points` is the number of cells kept from each sweep. `tracks` is
    a directory of K-Radar labels, whose `sequences` (all by default) then override `scenes` and `seconds`.
    `poses` is a directory that contains K-Radar's odometry.
    """
    _validate_drive_arguments(scenes, seed, seconds)
    _require_in_range("The number of points", points, 100, _MAX_POINTS)
    if tracks is None and (sequences or poses):
        raise UserError(
            "Sequences and poses belong to real tracks. Name a K-Radar label directory with --tracks."
        )
    if tracks is not None and out.resolve().is_relative_to(expand_user_path(tracks).resolve()):
        raise UserError(f"{out} is inside the dataset {tracks}. Name a directory outside it.")
    require_replaceable(out)
    if images:
        _require_open3d()

    seed = int(seed)
    points = int(points)
    planned_sequences: Iterator[Sequence]
    with TemporaryDirectory() as temporary_directory:
        if tracks is None:
            frame_counts = [round(seconds * FRAME_HZ)] * scenes
            planned_sequences = (
                generate_sequence(DriveKey(seed, index, frame_count / FRAME_HZ))
                for index, frame_count in enumerate(frame_counts)
            )
            dataset_id = compute_digest((seed, points, images, frame_counts))
            attribution = {}
        else:
            label_directory = LabelDirectory(tracks, sequences, poses, Path(temporary_directory), progress)
            frame_counts = [scene.frame_count for scene in label_directory.dataset.scenes]
            planned_sequences = label_directory.iter_sequences(seed)
            dataset_id = compute_digest((seed, points, images, label_directory.identity))
            attribution = {"tracks": "kradar", "licence": label_directory.dataset.licence}
        progress(_PROGRESS_STAGE, 0.0)
        with atomic_write(out.resolve()) as root:
            root.mkdir()
            metadata = {"format": 1, "seed": seed, "id": dataset_id, **attribution}
            (root / "simulated.json").write_bytes(json.dumps(metadata, indent=2).encode())
            with closing(
                record_sequences(root, planned_sequences, sum(frame_counts), points, images=images)
            ) as recorded_frames:
                tables = TruthTables(root)
                for truth in _report_progress(recorded_frames, sum(frame_counts), progress):
                    tables.add_tracks(truth)
    return len(frame_counts)


def _report_progress[Frame](frames: Iterator[Frame], frame_count: int, progress: Progress) -> Iterator[Frame]:
    for completed_count, frame in enumerate(frames, start=1):
        progress(_PROGRESS_STAGE, completed_count / frame_count)
        yield frame


def _validate_drive_arguments(scenes: int, seed: int, seconds: float) -> None:
    _require_in_range("The number of scenes", scenes, 1, 1000)
    _require_in_range("The seed", seed, 0, 2**32 - 1)
    _require_in_range("The length of a drive in seconds", seconds, 1, 60, integer=False)


def _require_in_range(
    subject: str, value: float, minimum: int, maximum: int, *, integer: bool = True
) -> None:
    if not minimum <= value <= maximum or (integer and not hasattr(value, "__index__")):
        raise UserError(
            f"{subject} must be a {'whole ' if integer else ''}number from {minimum} to {maximum}, "
            f"not {value}."
        )


def _require_open3d() -> None:
    try:
        import open3d  # noqa: F401
    except (ImportError, OSError) as error:
        raise UserError(
            f"The simulator needs Open3D, which did not load: {error}. Install what is missing and try again."
        ) from error
