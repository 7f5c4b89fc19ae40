"""Selection, resizing and marking of the images in a question's clip."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import CameraRecord, SceneData, find_record_index
from dopplerlens.core.datasets.sensor_files import has_image, read_image
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.geometry.poses import invert_pose
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.masks.silhouettes import select_window_records
from dopplerlens.core.questions.records import Answer, ClipContext, Model, Question
from dopplerlens.core.utils.arrays import Image
from dopplerlens.core.utils.errors import UserError

CLIP_FRAMES = 2  # images per prompt
HISTORY_FRAMES = 4  # images per `Question`; each model uses the most recent ones that it needs
CLIP_GAP_US = 500_000
# A smaller arrow, such as DepthLM's nine pixels, takes a model about twice as long to learn.
ARROW_PX = 30
MAX_IMAGE_SIDE_PX = 1280
_RED = (255, 0, 0)


def build_clip(
    scene_data: SceneData, camera_record: CameraRecord, frame_count: int = CLIP_FRAMES
) -> tuple[CameraRecord, ...]:
    """Return up to `frame_count` records about `CLIP_GAP_US` apart that end at `camera_record`.

    They are ordered oldest first. The clip is shorter if an earlier image is not on disk.
    """
    records, clip = scene_data.camera_records[camera_record.sensor], [camera_record]
    while len(clip) < frame_count:
        target_us = clip[0].timestamp_us - CLIP_GAP_US
        start, stop = (find_record_index(records, target_us + sign * CLIP_GAP_US // 2) for sign in (-1, 1))
        candidates = sorted(records[start:stop], key=lambda other: abs(other.timestamp_us - target_us))
        earlier_record = next((other for other in candidates if has_image(other)), None)
        if earlier_record is None:
            break
        clip.insert(0, earlier_record)
    return tuple(clip)


def question_at(
    drive: SceneData, frame_id: str, shot: CameraRecord, u: float, v: float, target: VelocityFrame
) -> Question:
    """Return the question about source pixel (u, v) of `shot`; raise `UserError` if it is out of bounds."""
    if not (0 <= u < shot.camera.width and 0 <= v < shot.camera.height):
        raise UserError(
            f"Pixel ({u:g}, {v:g}) is outside the {shot.camera.width}×{shot.camera.height} image."
        )
    clip = build_clip(drive, shot, HISTORY_FRAMES)
    return Question(frame_id, u, v, clip, target, build_clip_context(drive, shot))


@lru_cache(maxsize=2)
def build_clip_context(scene_data: SceneData, camera_record: CameraRecord) -> ClipContext:
    frame = min(scene_data.frames, key=lambda frame: abs(frame.timestamp_us - camera_record.timestamp_us))
    camera_from_world = invert_pose(camera_record.world_from_camera)
    radar_poses = [camera_from_world @ record.world_from_radar for record in frame.radar_records.values()]
    facing_pose = max(
        radar_poses, key=lambda pose: pose[2, 0], default=np.eye(4)
    )  # its x along the camera's z
    return ClipContext(
        select_window_records(scene_data, camera_record),
        invert_pose(frame.world_from_ego) @ camera_record.world_from_camera,
        facing_pose[:3, 3],
        has_poses=scene_data.has_poses and frame.ego_speed_mps is not None,
        poses_estimated=scene_data.poses_estimated,
    )


class ContextModel:
    """A `Model` that adds each question's `context` from `dataset`, which a label snapshot does not store."""

    def __init__(self, model: Model, dataset: Dataset) -> None:
        self._model = model
        self._dataset = dataset
        self._get_scene_data = lru_cache(1)(lambda scene: next(dataset.drives([scene], boxes=False)))

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        return self._model.answer([self._add_context(question) for question in questions])

    def _add_context(self, question: Question) -> Question:
        scene_data = self._get_scene_data(self._dataset.find_frame(question.frame)[0])
        return structs.replace(question, context=build_clip_context(scene_data, question.clip[-1]))


def compute_arrow_polygon(u: float, v: float, length_px: float) -> list[tuple[float, float]]:
    """Return the polygon of an arrow with its tip at (u, v).

    It points right, except near the left edge, where it points left to stay inside the image.
    """
    signed_length_px = length_px if u >= length_px else -length_px
    half_outline = [(0.0, 0.0), (0.45, 0.27), (0.45, 0.08), (1.0, 0.08)]
    outline = half_outline + [(axial, -lateral) for axial, lateral in reversed(half_outline[1:])]
    return [(u - axial * signed_length_px, v + lateral * length_px) for axial, lateral in outline]


def compute_aligned_size(
    camera: Camera, cell_px: int, longest_side_px: int = MAX_IMAGE_SIDE_PX
) -> tuple[int, int]:
    """Return the model input (width, height) for `camera`, rounded to multiples of `cell_px`."""
    scale = min(longest_side_px / max(camera.width, camera.height), 1)
    width, height = (
        max(round(side * scale / cell_px), 1) * cell_px for side in (camera.width, camera.height)
    )
    return width, height


def read_resized_image(camera_record: CameraRecord, size: tuple[int, int]) -> Image:
    import cv2

    return np.asarray(cv2.resize(read_image(camera_record), size, interpolation=cv2.INTER_AREA), np.uint8)


def draw_arrow_marker(
    image: Image, camera_record: CameraRecord, u: float, v: float, arrow_px: int = ARROW_PX
) -> Image:
    """Return a copy of the resized `image` with an arrow at source pixel (u, v).

    Drawing after resizing keeps the arrow sharp.
    """
    import cv2

    height, width = image.shape[:2]
    outline = compute_arrow_polygon(
        u * width / camera_record.camera.width, v * height / camera_record.camera.height, arrow_px
    )
    marked_image = image.copy()
    cv2.fillPoly(marked_image, [np.rint(outline).astype(np.int32)], _RED)
    return marked_image
