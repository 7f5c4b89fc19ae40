"""The dense labels of a training snapshot, in one file beside its pixel labels."""

import zlib
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import msgspec
from msgspec import Struct

from dopplerlens.core.exports.mask_labels import label_masks, list_mask_caches
from dopplerlens.core.labels.dense import DenseLabels
from dopplerlens.core.project import Project
from dopplerlens.core.snapshots.pixel_snapshot import LabelSnapshot
from dopplerlens.core.utils.documents import check_format_version
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write
from dopplerlens.core.utils.progress import Progress

_FORMAT = 1
_FILENAME = "dense.bin"  # deflated MessagePack


class _StoredLabels(Struct):
    format: int
    samples: Sequence[DenseLabels | None]  # by `ClipSample.number`; None unless segmented and for training


def create_dense_labels(project: Project, snapshot: LabelSnapshot, progress: Progress) -> int:
    """Add the dense labels of the segmented training images to `snapshot`, and return their count.

    Where a simulated image is not segmented, its true masks serve. Velocities always come from the radar.
    """
    dataset, settings = project.dataset, snapshot.manifest.settings
    caches = list_mask_caches(dataset)
    samples = snapshot.get_samples("train")
    if settings.source == "boxes" or not caches:
        return 0
    labels: dict[int, DenseLabels | None] = {}
    for scene, scene_samples in groupby(samples, lambda sample: sample.scene):
        progress("Labelling masks", len(labels) / len(samples))
        (scene_data,) = dataset.drives([scene], boxes=settings.box_occlusion)
        frames = {frame.id: frame for frame in scene_data.frames}
        for sample in scene_samples:
            labels[sample.number] = label_masks(
                dataset,
                scene_data,
                frames[sample.frame],
                sample.clip[-1].sensor,
                settings,
                caches,
                project.verdicts,
            )
    if image_count := sum(any(label.track for label in dense.objects) for dense in labels.values() if dense):
        save_dense_labels(snapshot.directory, [labels.get(number) for number in range(max(labels) + 1)])
    return image_count


def save_dense_labels(directory: Path, labels: Sequence[DenseLabels | None]) -> None:
    with atomic_write(directory / _FILENAME) as temporary_path:
        temporary_path.write_bytes(zlib.compress(msgspec.msgpack.encode(_StoredLabels(_FORMAT, labels))))


def read_dense_labels(directory: Path) -> Sequence[DenseLabels | None]:
    """Return the dense labels of each sample of the snapshot in `directory`; empty if it has none."""
    if not (path := directory / _FILENAME).exists():
        return []
    try:
        stored = msgspec.msgpack.decode(zlib.decompress(path.read_bytes()), type=_StoredLabels)
    except (OSError, zlib.error, msgspec.DecodeError) as error:
        raise UserError(f"{path} is damaged. Copy the run directory again, or start a new run.") from error
    check_format_version(path, stored.format, _FORMAT)
    return stored.samples
