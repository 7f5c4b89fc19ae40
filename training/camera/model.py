"""The `camera` model: motion from images, calibration and poses, without radar, annotations or training."""

from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import estimate_path_velocity
from dopplerlens.core.jobs.records import Device
from dopplerlens.core.masks.cache import ImageMasks, MaskCache
from dopplerlens.core.masks.instances import find_instance_index
from dopplerlens.core.masks.object_fit import ObjectMotion, fit_object_motions
from dopplerlens.core.masks.silhouettes import Silhouettes, link_silhouettes, measure_silhouettes
from dopplerlens.core.questions.mask_answers import Viewpoint, build_background_answer, build_object_answer
from dopplerlens.core.questions.records import CAMERA, Answer, ClipContext, Question
from dopplerlens.core.utils.arrays import Image
from dopplerlens.core.utils.errors import ModelError, SensorFileError
from dopplerlens.training.camera.cached_segmenter import CachedSegmenter
from dopplerlens.training.camera.scale_change import measure_scale_changes

_CACHED_WINDOW_COUNT = 16
_CACHED_IMAGE_COUNT = 32


@lru_cache(maxsize=_CACHED_IMAGE_COUNT)
def _read_grey_image(camera_record: CameraRecord) -> Image:
    return np.asarray(cv2.cvtColor(read_image(camera_record), cv2.COLOR_RGB2GRAY), np.uint8)


class _ImageWindow:
    """The segmented images around one frame. It estimates each object's motion on first use."""

    def __init__(self, window: Sequence[Silhouettes], reference_index: int, context: ClipContext) -> None:
        self._window = window
        self._reference_index = reference_index
        self._context = context
        self._links = link_silhouettes(window, reference_index)
        self._motions: dict[int, ObjectMotion] = {}
        self.instances = window[reference_index].instances
        self._viewpoint = self._compute_viewpoint()

    def _compute_viewpoint(self) -> Viewpoint:
        """Return the sensor's position, and its velocity and the ego speed by differences of the poses."""
        context, reference = self._context, self._window[self._reference_index].camera_record
        records = [silhouettes.camera_record for silhouettes in self._window]
        times_s = np.array([record.timestamp_us - reference.timestamp_us for record in records]) * 1e-6
        camera_from_ego = invert_pose(context.ego_from_camera)
        sensor_path_m, ego_path_m = (
            np.array([transform_points(record.world_from_camera, position_m) for record in records])
            for position_m in (context.sensor_position_m, camera_from_ego[:3, 3])
        )
        sensor_velocity_mps, ego_velocity_mps = (
            estimate_path_velocity(times_s, path_m, np.zeros(1))[0] for path_m in (sensor_path_m, ego_path_m)
        )
        ego_speed_mps = round(float(np.linalg.norm(ego_velocity_mps)), 3)
        return Viewpoint(
            reference,
            reference.world_from_camera @ camera_from_ego,
            sensor_path_m[self._reference_index],
            sensor_velocity_mps,
            ego_speed_mps if context.has_poses and np.isfinite(ego_speed_mps) else None,
            context.has_poses,
        )

    def fit_objects(self, instance_indices: Sequence[int]) -> None:
        if pending_indices := sorted(set(instance_indices) - self._motions.keys()):
            links = self._links[pending_indices]
            motions = fit_object_motions(
                self._window,
                self._reference_index,
                links,
                float(self._context.ego_from_camera[2, 3]),
                measure_scale_changes(self._window, links, _read_grey_image),
            )
            self._motions.update(zip(pending_indices, motions, strict=True))

    def answer_pixel(self, u: float, v: float) -> Answer:
        index = find_instance_index(self.instances, u, v)
        if index is None:
            return build_background_answer(CAMERA, self._viewpoint, u, v)
        self.fit_objects([index])
        motion = self._motions[index]
        if motion.image_count < 2:
            note = f"The {motion.category} at this pixel was found in no other image."
            return Answer(CAMERA, ego_speed_mps=self._viewpoint.ego_speed_mps, note=note)
        later_count = int((self._links[index, self._reference_index + 1 :] >= 0).sum())
        note = (
            f"A {motion.category} at about {motion.range_m:.0f} m, "
            f"smoothed over {motion.image_count} images, {later_count} of them later."
        )
        note += " The poses are estimated from the radar." * self._context.poses_estimated
        answer = build_object_answer(CAMERA, self._viewpoint, u, v, motion, note)
        return structs.replace(answer, evidence=answer.evidence | {"later_images": later_count})


class CameraModel:
    """A `Model` that segments the images around a frame, and fits each object's path through them.

    The ego speed in its answers is that of the poses.
    """

    def __init__(self, masks: MaskCache, device: Device = "auto") -> None:
        self._segmenter = CachedSegmenter(masks, masks.read_models(), device)
        self._windows: dict[object, _ImageWindow] = {}

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        return [self._answer_question(question) for question in questions]

    def segment_image(self, camera_record: CameraRecord) -> bool:
        """Add the image's masks to the cache, and return whether it was readable."""
        return isinstance(next(self._segmenter.iter_masks([camera_record]))[1], ImageMasks)

    def prefetch_objects(self, question: Question) -> None:
        """Estimate the motion of every object in the question's image, so that a click is a lookup."""
        if question.clip[-1].camera.calibrated:
            window = self._get_window(question)
            window.fit_objects(range(len(window.instances)))

    def _answer_question(self, question: Question) -> Answer:
        if not question.clip[-1].camera.calibrated:
            return Answer(CAMERA, note="This camera has no calibration, so its images give no range.")
        try:
            return self._get_window(question).answer_pixel(question.u, question.v)
        except SensorFileError as error:
            return Answer(CAMERA, note=str(error))

    def _get_window(self, question: Question) -> _ImageWindow:
        context, reference = question.context, question.clip[-1]
        if context is None:
            raise ModelError("The camera model needs a question's context. Build it with question_at.")
        records = sorted(
            [*(context.neighbors or question.clip[:-1]), reference], key=lambda record: record.timestamp_us
        )
        # Each question has its own copy of the records, and the window may preview another calibration.
        key = (
            reference.timestamp_us,
            *((record.path, record.timestamp_us, record.world_from_camera.tobytes()) for record in records),
        )
        window = self._windows.pop(key, None) or self._build_window(records, reference, context)
        self._windows[key] = window
        if len(self._windows) > _CACHED_WINDOW_COUNT:
            del self._windows[next(iter(self._windows))]
        return window

    def _build_window(
        self, records: Sequence[CameraRecord], reference: CameraRecord, context: ClipContext
    ) -> _ImageWindow:
        if isinstance(error := next(self._segmenter.iter_masks([reference]))[1], SensorFileError):
            raise error
        results = dict(self._segmenter.iter_masks(records))
        window = [
            measure_silhouettes(record, masks.instances)
            for record in records
            if isinstance(masks := results[record], ImageMasks)
        ]
        reference_index = [silhouettes.camera_record for silhouettes in window].index(reference)
        return _ImageWindow(window, reference_index, context)
