"""Detect road users with a pretrained object detector from transformers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torchvision.ops import box_area, box_iou
from transformers import AutoImageProcessor, AutoModelForObjectDetection
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

from dopplerlens.core.masks.instances import LARGE_VEHICLE_CATEGORIES, Category
from dopplerlens.core.utils.arrays import Image
from dopplerlens.core.utils.errors import ModelError

# By the detector's class name, as in COCO, Pascal VOC, Cityscapes and BDD100K.
_CATEGORIES: dict[str, Category] = {
    "car": "car",
    **dict.fromkeys(("truck", "van"), "truck"),
    **dict.fromkeys(("bus", "train", "tram"), "bus"),
    **dict.fromkeys(("motorcycle", "motorbike"), "motorcycle"),
    "bicycle": "bicycle",
    **dict.fromkeys(("person", "pedestrian", "rider"), "pedestrian"),
    **dict.fromkeys(("dog", "horse", "cow", "sheep"), "animal"),
}
MIN_SCORE = 0.4  # a van often splits its probability between car and truck
_DUPLICATE_IOU = 0.65
_MAX_DETECTION_COUNT = 64
_MIN_SIDE_PX = 3
_CONTAINED_FRACTION = 0.9  # of a box's area


class Detection(NamedTuple):
    category: Category
    score: float
    box_px: tuple[float, float, float, float]  # left, top, right, bottom in the source image


class Detector:
    """Any model that `AutoModelForObjectDetection` loads, and whose classes include road users."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._device = device
        self._processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        self._network = AutoModelForObjectDetection.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
        ).eval()
        self._categories = {
            int(index): _CATEGORIES[label.lower()]
            for index, label in self._network.config.id2label.items()
            if label.lower() in _CATEGORIES
        }
        if not self._categories:
            raise ModelError(f"The detector {name} has no class such as car or person. Choose another.")
        _fuse_batch_norms(self._network)
        self._network.to(device, memory_format=torch.channels_last)

    def detect_objects(self, images: Sequence[Image]) -> list[list[Detection]]:
        """Return the road users in each of `images`, which have one size, by decreasing score."""
        batch = torch.from_numpy(np.stack(images)).to(self._device).permute(0, 3, 1, 2)
        inputs = self._processor(images=batch, return_tensors="pt", input_data_format="channels_first")
        outputs = self._network(inputs["pixel_values"].contiguous(memory_format=torch.channels_last))
        outputs.logits, outputs.pred_boxes = outputs.logits.float().cpu(), outputs.pred_boxes.float().cpu()
        height, width = images[0].shape[:2]
        results = self._processor.post_process_object_detection(
            outputs, threshold=MIN_SCORE, target_sizes=[(height, width)] * len(images)
        )
        return [self._select_road_users(result, width, height) for result in results]

    def _select_road_users(self, result: dict[str, torch.Tensor], width: int, height: int) -> list[Detection]:
        boxes_px = result["boxes"].clamp(min=0).minimum(torch.tensor([width, height] * 2))
        is_large_enough = (boxes_px[:, 2:] - boxes_px[:, :2]).amin(1) >= _MIN_SIDE_PX
        detections = [
            Detection(self._categories[label], round(score, 3), tuple(box_px))
            for label, score, box_px, is_kept in zip(
                result["labels"].tolist(),
                result["scores"].tolist(),
                boxes_px.double().round(decimals=1).tolist(),
                is_large_enough.tolist(),
                strict=True,
            )
            if is_kept and label in self._categories
        ]
        return remove_redundant_detections(detections)[:_MAX_DETECTION_COUNT]


def remove_redundant_detections(detections: Sequence[Detection]) -> list[Detection]:
    """Return `detections` by decreasing score, without duplicates and without the occupants of vehicles."""
    detections = sorted(detections, key=lambda detection: -detection.score)
    boxes_px = torch.tensor([detection.box_px for detection in detections]).view(-1, 4)
    ious, areas = box_iou(boxes_px, boxes_px), box_area(boxes_px)
    contained_fractions = (ious * (areas + areas[:, None]) / (1 + ious) / areas[:, None]).tolist()
    is_overlapping = (ious > _DUPLICATE_IOU).tolist()

    def is_duplicate(index: int, other_index: int) -> bool:
        categories = {detections[index].category, detections[other_index].category}
        is_same_kind = len(categories) == 1 or categories <= LARGE_VEHICLE_CATEGORIES
        return is_same_kind and is_overlapping[index][other_index]

    def is_occupant(index: int, vehicle_index: int) -> bool:
        person, vehicle = detections[index], detections[vehicle_index]
        # A pedestrian in front of a vehicle stands at least as low in the image as its wheels.
        return (
            person.category == "pedestrian"
            and vehicle.category in LARGE_VEHICLE_CATEGORIES
            and contained_fractions[index][vehicle_index] > _CONTAINED_FRACTION
            and person.box_px[3] < 0.35 * vehicle.box_px[1] + 0.65 * vehicle.box_px[3]
        )

    kept_indices: list[int] = []
    for index in range(len(detections)):
        if not any(is_duplicate(index, other_index) for other_index in kept_indices):
            kept_indices.append(index)
    return [
        detections[index]
        for index in kept_indices
        if not any(is_occupant(index, vehicle_index) for vehicle_index in kept_indices)
    ]


@torch.no_grad()
def _fuse_batch_norms(network: nn.Module) -> None:
    """Fold each frozen batch norm of a DETR backbone into the convolution that is declared before it."""
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for (_, convolution), (name, norm) in pairwise(children):
            if isinstance(convolution, nn.Conv2d) and isinstance(norm, DetrFrozenBatchNorm2d):
                convolution.weight, convolution.bias = nn.utils.fuse_conv_bn_weights(
                    convolution.weight,
                    convolution.bias,
                    norm.running_mean,
                    norm.running_var,
                    1e-5,  # the constant in `DetrFrozenBatchNorm2d.forward`
                    norm.weight,
                    norm.bias,
                )
                setattr(parent, name, nn.Identity())
