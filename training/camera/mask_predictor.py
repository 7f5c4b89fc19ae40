"""Predict a mask for each detected box with SAM 2, on only the image regions that the boxes need.

SAM's own processor stretches the whole image to 1024×1024 pixels, and decodes each box against all 64×64
embeddings. But distant road users lie in a narrow band at the horizon, and near ones need little resolution.
So the encoder reads one crop for each group, and the decoder reads a window of embeddings around each box.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil, sqrt
from typing import NamedTuple, cast

import cv2
import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, Sam2Model

from dopplerlens.core.utils.arrays import Floats, Image, Ints
from dopplerlens.core.utils.errors import ModelError

_PIXEL_MEAN, _PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, as in all of SAM 2
_TOKEN_PX = 16  # input pixels per image embedding
_LOGIT_PX = 4  # input pixels per mask logit
_INPUT_MULTIPLE_PX = 64  # the encoder needs a multiple of 32; a coarser one lets more images share a batch
_LARGE_BOX_FRACTION = 0.1  # of the image's width, for a box's longer side
_SMALL_BOXES_AREA_FRACTION, _LARGE_BOXES_AREA_FRACTION = 0.15, 0.08  # a crop's limit, of SAM's square input
_CROP_MARGIN_FRACTION = 0.015  # of the image's width
_WINDOW_MULTIPLE_TOKENS, _WINDOW_MARGIN_TOKENS = 8, 2
_BOX_MARGIN_FRACTION, _BOX_MARGIN_PX = 0.08, 3  # how far a mask may extend beyond its box


class MaskLogits(NamedTuple):
    origin_px: tuple[int, int]  # (u, v) of the top left value in the source image
    values: Floats  # (height, width) at the source resolution; positive on the object


class _Crop(NamedTuple):
    """The resized image region that the encoder reads."""

    origin_px: Floats  # (u, v) in the source image
    scale: Floats  # input pixels per source pixel, in x and y
    pixels: Image  # padded to `_INPUT_MULTIPLE_PX`


class MaskPredictor:
    """Any size of SAM 2 or SAM 2.1."""

    def __init__(self, name: str, device: torch.device) -> None:
        model_type = AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
        if model_type not in ("sam2", "sam2_video"):
            raise ModelError(f"The segmenter {name} has model_type={model_type!r}. Choose a SAM 2 model.")
        self._device = device
        self._network = Sam2Model.from_pretrained(name, use_safetensors=True, dtype=torch.float32)
        self._network.to(device).eval()
        self._side_px = cast(int, self._network.prompt_encoder.input_image_size)
        with torch.no_grad():
            self._positional_embeddings = self._network.get_image_wide_positional_embeddings()[0]

    def predict_masks(self, images: Sequence[Image], boxes_px: Sequence[Floats]) -> list[list[MaskLogits]]:
        """Return the logits around each box. `boxes_px` has an (N, 4) array per image, and N may be 0."""
        crops_by_shape = defaultdict(list)
        for image_index, (image, image_boxes_px) in enumerate(zip(images, boxes_px, strict=True)):
            longer_sides_px = (image_boxes_px[:, 2:] - image_boxes_px[:, :2]).max(axis=1)
            is_large = longer_sides_px > _LARGE_BOX_FRACTION * image.shape[1]
            for is_selected, area_fraction in (
                (~is_large, _SMALL_BOXES_AREA_FRACTION),
                (is_large, _LARGE_BOXES_AREA_FRACTION),
            ):
                if is_selected.any():
                    crop = self._crop_image(image, image_boxes_px[is_selected], area_fraction)
                    crops_by_shape[crop.pixels.shape].append((crop, image_index, np.flatnonzero(is_selected)))
        logits_by_box = {}
        for entries in crops_by_shape.values():
            feature_maps = self._encode_crops([crop for crop, _, _ in entries])
            for batch_index, (crop, image_index, box_indices) in enumerate(entries):
                crop_logits = self._decode_boxes(
                    [feature_map[batch_index] for feature_map in feature_maps],
                    crop,
                    boxes_px[image_index][box_indices],
                    images[image_index].shape[1::-1],
                )
                for box_index, logits in zip(box_indices, crop_logits, strict=True):
                    logits_by_box[image_index, int(box_index)] = logits
        return [
            [logits_by_box[image_index, box_index] for box_index in range(len(image_boxes_px))]
            for image_index, image_boxes_px in enumerate(boxes_px)
        ]

    def _crop_image(self, image: Image, boxes_px: Floats, area_fraction: float) -> _Crop:
        """Return the region around `boxes_px`, reduced to at most `area_fraction` of SAM's input."""
        margin_px = _CROP_MARGIN_FRACTION * image.shape[1]
        left, top = (boxes_px[:, :2].min(axis=0) - margin_px).clip(min=0).astype(int)
        right, bottom = np.ceil(boxes_px[:, 2:].max(axis=0) + margin_px).astype(int)
        region = image[top:bottom, left:right]
        size_px = np.array(region.shape[1::-1])
        longest_box_px = (boxes_px[:, 2:] - boxes_px[:, :2]).max()
        scale = min(self._side_px / longest_box_px, self._side_px * sqrt(area_fraction / size_px.prod()), 1.0)
        width, height = (size_px * scale).astype(int).clip(min=1).tolist()
        resized = cv2.resize(region, (width, height), interpolation=cv2.INTER_AREA)
        padded = cv2.copyMakeBorder(
            resized, 0, -height % _INPUT_MULTIPLE_PX, 0, -width % _INPUT_MULTIPLE_PX, cv2.BORDER_CONSTANT
        )
        return _Crop(np.array([left, top], float), (width, height) / size_px, np.asarray(padded, np.uint8))

    def _encode_crops(self, crops: Sequence[_Crop]) -> list[Tensor]:
        """Return the decoder's (batch, channels, rows, columns) feature maps, at strides 4, 8 and 16."""
        pixels = torch.from_numpy(np.stack([crop.pixels for crop in crops])).to(self._device) / 255
        pixels = (pixels - pixels.new_tensor(_PIXEL_MEAN)) / pixels.new_tensor(_PIXEL_STD)
        fine, middle, coarse = self._network.vision_encoder(pixels.permute(0, 3, 1, 2)).fpn_hidden_states
        decoder = self._network.mask_decoder
        embeddings = coarse + self._network.no_memory_embedding.view(1, -1, 1, 1)
        return [decoder.conv_s0(fine), decoder.conv_s1(middle), embeddings]

    def _decode_boxes(
        self, feature_maps: Sequence[Tensor], crop: _Crop, boxes_px: Floats, image_size: Sequence[int]
    ) -> list[MaskLogits]:
        """Decode the boxes of one image, in one batch for each size of window."""
        input_boxes_px = ((boxes_px.reshape(-1, 2, 2) - crop.origin_px) * crop.scale).reshape(-1, 4)
        grid_size = np.array(feature_maps[-1].shape[:0:-1])
        first_tokens, last_tokens = input_boxes_px[:, :2] / _TOKEN_PX, input_boxes_px[:, 2:] / _TOKEN_PX
        multiples = np.ceil(
            (last_tokens - first_tokens + 2 * _WINDOW_MARGIN_TOKENS) / _WINDOW_MULTIPLE_TOKENS
        )
        side_tokens = self._side_px // _TOKEN_PX
        sizes = np.minimum(multiples.astype(int) * _WINDOW_MULTIPLE_TOKENS, grid_size.clip(max=side_tokens))
        starts = np.rint((first_tokens + last_tokens - sizes) / 2).astype(int).clip(0, grid_size - sizes)
        # The positions of each window and of its box are those at the centre of SAM's square input.
        centred_starts = (side_tokens - sizes) // 2
        prompts_px = input_boxes_px + np.tile(centred_starts - starts, 2) * _TOKEN_PX
        prompts = self._network.prompt_encoder(
            None, None, torch.tensor(prompts_px[:, None], dtype=torch.float32, device=self._device), None
        )[0]
        logits_by_index = {}
        for size in np.unique(sizes, axis=0):
            indices = np.flatnonzero((sizes == size).all(axis=1))
            fine, middle, embeddings = (
                _stack_windows(feature_map, starts[indices] * upsampling, size * upsampling)
                for feature_map, upsampling in zip(feature_maps, (4, 2, 1), strict=True)
            )
            positional_embeddings = _stack_windows(self._positional_embeddings, centred_starts[indices], size)
            window_logits = self._network.mask_decoder(
                image_embeddings=embeddings,
                image_positional_embeddings=positional_embeddings,
                sparse_prompt_embeddings=prompts[indices.tolist()],
                dense_prompt_embeddings=self._network.prompt_encoder.no_mask_embed.weight.view(1, -1, 1, 1),
                multimask_output=False,
                high_resolution_features=[fine, middle],
            )[0]
            for index, logits in zip(indices, window_logits[:, 0, 0].float().cpu().numpy(), strict=True):
                window_origin_px = crop.origin_px + starts[index] * _TOKEN_PX / crop.scale
                logits_by_index[int(index)] = _resample_logits(
                    logits, window_origin_px, crop.scale / _LOGIT_PX, boxes_px[index], image_size
                )
        return [logits_by_index[index] for index in range(len(boxes_px))]


def _stack_windows(feature_map: Tensor, starts: Ints, size: Ints) -> Tensor:
    """Return the (N, channels, height, width) windows at the (N, 2) `starts`. Both are in (x, y) order."""
    width, height = size.tolist()
    return torch.stack([feature_map[:, y : y + height, x : x + width] for x, y in starts.tolist()])


def _resample_logits(
    logits: Floats, origin_px: Floats, logits_per_px: Floats, box_px: Floats, image_size: Sequence[int]
) -> MaskLogits:
    """Interpolate `logits`, whose corner is at `origin_px`, to the source pixels around `box_px`."""
    margin_px = _BOX_MARGIN_FRACTION * (box_px[2:] - box_px[:2]) + _BOX_MARGIN_PX
    left, top = (box_px[:2] - margin_px).clip(min=0).astype(int).tolist()
    right, bottom = map(ceil, np.minimum(box_px[2:] + margin_px, image_size))
    offset = (np.array([left, top]) + 0.5 - origin_px) * logits_per_px - 0.5  # between pixel centres
    values = cv2.warpAffine(
        logits,
        np.column_stack([np.diag(logits_per_px), offset]),
        (right - left, bottom - top),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return MaskLogits((left, top), np.asarray(values, np.float32))
