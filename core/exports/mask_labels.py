"""Build an image's dense labels from its masks, their radar tracks and the verdicts on those tracks."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Frame, SceneData
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import MOTION_NAMES
from dopplerlens.core.labels.dense import DenseLabels, MaskLabel, Vector
from dopplerlens.core.labels.frames import LabelledFrame, MissingRecordError, label_frame
from dopplerlens.core.labels.records import Label
from dopplerlens.core.labels.segmentation import FrameSegmentation, load_segmentation
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.masks.cache import TRUE_MASKS_DIRECTORY, MaskCache, get_mask_cache
from dopplerlens.core.masks.instances import find_instance_index
from dopplerlens.core.questions.records import round_speed
from dopplerlens.core.radar.tracks import TRACK_CACHE
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.verdicts.application import review_frame
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.schema import ReviewedLabel

MASK_ID_PREFIX = "mask:"
NO_MASKS_MESSAGE = "needs masks and radar labels. Run `dopplerlens segment` first, and use --source radar."
# Around a moving return that no mask explains: half a car to each side, and from the road to a van's roof.
_REGION_OFFSETS_M = np.array([-2.0, -2.0, 2.0, 0.7])


def list_mask_caches(dataset: Dataset) -> list[MaskCache]:
    """Return the non-empty caches that labels may use: the project's, then a simulator's true masks."""
    caches = [
        get_mask_cache(dataset),
        MaskCache(dataset.root / TRUE_MASKS_DIRECTORY) if dataset.simulated else None,
    ]
    return [cache for cache in caches if cache and not cache.is_empty]


def label_masks(
    dataset: Dataset,
    scene_data: SceneData,
    frame: Frame,
    camera: str,
    settings: LabelSettings,
    caches: Sequence[MaskCache],
    verdicts: VerdictLog,
) -> DenseLabels | None:
    """Return the dense labels from the first of `caches` that has the frame's image, or None."""
    record = frame.camera_records.get(camera)
    cache = next((cache for cache in caches if record and cache.read_masks(record)), None)
    if cache is None:
        return None
    try:
        labelled = label_frame(dataset, scene_data, frame, camera, settings, "always")
    except MissingRecordError:
        return None
    segmentation = labelled.segmentation or load_segmentation(
        cache, scene_data, frame, labelled.shot, TRACK_CACHE.load_tracks(dataset, scene_data)
    )
    rows = review_frame(labelled.radar_labels, verdicts.get_active_verdicts([frame.id]))
    return build_dense_labels(labelled, segmentation, rows) if segmentation else None


def build_dense_labels(
    labelled: LabelledFrame, segmentation: FrameSegmentation, rows: Sequence[ReviewedLabel]
) -> DenseLabels | None:
    """Return the image's dense labels, or None without speeds over ground. `rows` have verdicts applied.

    A mask's velocity is known only if radar measured it: by a track, or by static returns if the images agree
    that it stands still. A verdict that disputes a label on the mask makes it unknown.
    """
    if labelled.is_relative_only:
        return None
    record, radar_record = labelled.shot, labelled.radar_records[0]
    instances, rotation = segmentation.instances, record.world_from_camera[:3, :3]
    disputed_tracks, disputed_indices, unknown_regions_px = set(), set(), []
    for row in rows:
        label = row.label
        if label.u is None or label.v is None:
            continue
        if row.status not in ("unreviewed", "accepted"):
            disputed_tracks.add(row.automatic.track)
            disputed_indices.add(find_instance_index(instances, label.u, label.v))
        is_moving = label.kept and label.motion == "moving"
        if is_moving and label.depth_m and find_instance_index(instances, label.u, label.v) is None:
            offsets_px = _REGION_OFFSETS_M * record.camera.intrinsics[0, 0] / label.depth_m
            unknown_regions_px.append(tuple((offsets_px + [label.u, label.v] * 2).round(1).tolist()))
    indices = [
        index
        for index, track_id in enumerate(segmentation.track_ids)
        if segmentation.is_association_certain(index)
        and track_id not in disputed_tracks
        and index not in disputed_indices
    ]
    objects = [MaskLabel(instance) for instance in instances]
    for index, motion in zip(indices, segmentation.get_motions(indices), strict=True):
        if segmentation.has_moving_track(index) or not motion.velocity_mps.any():
            velocity_mps = _to_vector(np.append(motion.velocity_mps, 0) @ rotation)
            track_id = segmentation.track_ids[index]
            objects[index] = MaskLabel(instances[index], track_id, round(motion.range_m, 2), velocity_mps)
    return DenseLabels(
        tuple(objects),
        tuple(unknown_regions_px),
        _to_vector(
            transform_points(invert_pose(record.world_from_camera), radar_record.world_from_radar[:3, 3])
        ),
        _to_vector(radar_record.velocity_mps @ rotation),
    )


class MaskPixelSampler:
    """Moves an export's query pixels from radar returns to seeded pixels of their masks."""

    def __init__(self, dataset: Dataset, settings: LabelSettings, verdicts: VerdictLog) -> None:
        self._caches = list_mask_caches(dataset)
        if settings.source == "boxes" or not self._caches:
            raise UserError(f"--mask-pixels {NO_MASKS_MESSAGE}")
        self._dataset = dataset
        self._settings = settings
        self._verdicts = verdicts
        self._get_scene_data = lru_cache(1)(lambda scene: next(dataset.drives([scene])))

    def move_labels(self, labels: list[Label]) -> list[Label]:
        """Return one image's `labels`. A moved one has the id `mask:...` and its new pixel's speeds."""
        indices = [
            index
            for index, label in enumerate(labels)
            if label.source == "radar"
            and label.motion
            and None not in (label.radial_ground_mps, label.radial_relative_mps)
        ]
        if not indices:
            return labels
        frame_id, camera = labels[0].frame, labels[0].camera
        scene, frame_index = self._dataset.find_frame(frame_id)
        scene_data = self._get_scene_data(scene)
        frame = scene_data.frames[frame_index]
        dense_labels = label_masks(
            self._dataset, scene_data, frame, camera, self._settings, self._caches, self._verdicts
        )
        if dense_labels is None:
            return labels
        moved_indices, pixels = dense_labels.resample_pixels(
            frame.camera_records[camera].camera,
            np.array([(labels[index].u, labels[index].v) for index in indices]),
            np.array([MOTION_NAMES.index(labels[index].motion) for index in indices]),
            np.random.default_rng(int(compute_digest((frame_id, camera)), 16)),
        )
        labels = list(labels)
        for moved_index, (u, v), ground_mps, relative_mps in zip(
            moved_indices,
            pixels.uv.round(1).tolist(),
            pixels.radial_ground_mps,
            pixels.radial_relative_mps,
            strict=True,
        ):
            label = labels[indices[moved_index]]
            labels[indices[moved_index]] = structs.replace(
                label,
                id=MASK_ID_PREFIX + label.id.partition(":")[2],
                u=u,
                v=v,
                radial_ground_mps=round_speed(ground_mps),
                radial_relative_mps=round_speed(relative_mps),
            )
        return labels


def _to_vector(values: Floats) -> Vector:
    x, y, z = values.round(3).tolist()
    return x, y, z
