"""Turn images into instance masks: detect objects, prompt SAM with their boxes, and resolve overlaps."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from transformers.utils import logging as transformers_logging

from dopplerlens.core.jobs.records import Device
from dopplerlens.core.masks.cache import ImageMasks, SegmenterModels
from dopplerlens.core.masks.instances import Instance, build_instance
from dopplerlens.core.utils.arrays import Image
from dopplerlens.core.utils.errors import ModelError
from dopplerlens.training.camera.detector import Detection, Detector
from dopplerlens.training.camera.mask_predictor import MaskLogits, MaskPredictor
from dopplerlens.training.devices import select_device
from dopplerlens.training.weights import translate_load_errors

_GPU_BATCH_SIZE = 8
_MIN_MASK_PIXEL_COUNT = 12
_MIN_VISIBLE_FRACTION = 0.35  # of a mask; one that others cover more is a second detection of them
_CONFIDENT_SCORE = 0.8


class Segmenter:
    """A detector and a mask predictor on one device. Loading them downloads a Hugging Face name once."""

    def __init__(self, models: SegmenterModels, device: Device = "auto") -> None:
        self.models = models
        torch_device = select_device(device)
        if torch_device.type == "cuda":  # under torchrun, each process of a node takes its own GPU
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        self.batch_size = 1 if torch_device.type == "cpu" else _GPU_BATCH_SIZE
        with _explain_load_errors(models.detector, "--detector"):
            self._detector = Detector(models.detector, torch_device)
        with _explain_load_errors(models.segmenter, "--segmenter"):
            self._mask_predictor = MaskPredictor(models.segmenter, torch_device)

    @torch.inference_mode()
    def segment_images(self, images: Sequence[Image]) -> list[ImageMasks]:
        """Return the masks of each of `images`, which have one size."""
        detections = self._detector.detect_objects(images)
        boxes_px = [
            np.array([detection.box_px for detection in image_detections]).reshape(-1, 4)
            for image_detections in detections
        ]
        logits = self._mask_predictor.predict_masks(images, boxes_px)
        return [
            ImageMasks(self.models, build_instances(*image_results))
            for image_results in zip(images, detections, logits, strict=True)
        ]


@contextmanager
def _explain_load_errors(name: str, option: str) -> Iterator[None]:
    """Raise a `ModelError` with the remedy if `name` cannot be loaded, and hide transformers' reports."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        with translate_load_errors(name):
            yield
    except ModelError as error:
        if error.__cause__ is None:
            raise
        cause = str(error).partition("\n")[0]
        raise ModelError(
            f"{cause}\nCheck the connection to Hugging Face, or give a directory with the model in "
            f"safetensors to `dopplerlens segment {option}`. Radar answers need no masks."
        ) from error
    finally:
        transformers_logging.set_verbosity(verbosity)


def build_instances(
    image: Image, detections: Sequence[Detection], logits: Sequence[MaskLogits]
) -> tuple[Instance, ...]:
    """Return disjoint instances. A rider and the two-wheeler form one."""
    owner_indices, merged_detections = merge_riders(detections)
    index_map = np.full(image.shape[:2], -1, np.int8)
    for index in sorted(range(len(detections)), key=lambda index: _compute_precedence(detections[index])):
        (left, top), values = logits[index]
        index_map[top : top + values.shape[0], left : left + values.shape[1]][values > 0] = owner_indices[
            index
        ]

    instances = []
    for index, detection in merged_detections.items():
        parts = [
            part for part, owner_index in zip(logits, owner_indices, strict=True) if owner_index == index
        ]
        left, top = np.min([part.origin_px for part in parts], axis=0).tolist()
        right, bottom = np.max([np.add(part.origin_px, part.values.shape[::-1]) for part in parts], axis=0)
        mask = index_map[top:bottom, left:right] == index
        predicted_count = max(np.count_nonzero(part.values > 0) for part in parts)
        if mask.sum() >= max(_MIN_MASK_PIXEL_COUNT, _MIN_VISIBLE_FRACTION * predicted_count):
            instances.append(build_instance(*detection, mask, (left, top), image))
    return tuple(instances)


def _compute_precedence(detection: Detection) -> tuple[bool, bool, float]:
    """Return a sort key that is highest for the object that keeps the pixels that several masks share.

    Confident detections come first. Among those a person beats a vehicle, whose mask may include passers-by,
    and otherwise the object that stands lower in the image is the nearer one.
    """
    is_confident = detection.score >= _CONFIDENT_SCORE
    return is_confident, is_confident and detection.category == "pedestrian", detection.box_px[3]


def merge_riders(detections: Sequence[Detection]) -> tuple[list[int], dict[int, Detection]]:
    """Return the index of the object that each detection belongs to, and the objects by that index."""
    owner_indices, merged_detections = list(range(len(detections))), dict(enumerate(detections))
    for vehicle_index, vehicle in enumerate(detections):
        if vehicle.category not in ("bicycle", "motorcycle"):
            continue
        left, top, right, bottom = vehicle.box_px
        # A rider is centred above the vehicle, with the feet between its top and the road.
        offsets_px = {
            index: abs((person.box_px[0] + person.box_px[2] - left - right) / 2)
            for index, person in merged_detections.items()
            if person.category == "pedestrian"
            and person.box_px[1] < top < person.box_px[3] < bottom + 0.1 * (bottom - top)
            and person.box_px[3] - person.box_px[1] < 3 * (bottom - top)
        }
        rider_index = min(offsets_px, key=offsets_px.__getitem__, default=None)
        if rider_index is not None and offsets_px[rider_index] < (right - left) / 2:
            rider = merged_detections.pop(rider_index)
            owner_indices[rider_index] = vehicle_index
            merged_detections[vehicle_index] = Detection(
                "cyclist" if vehicle.category == "bicycle" else "motorcycle",
                max(vehicle.score, rider.score),
                (min(left, rider.box_px[0]), rider.box_px[1], max(right, rider.box_px[2]), bottom),
            )
    return owner_indices, merged_detections
