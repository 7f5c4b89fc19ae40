"""Convert a question to a model's image and token inputs, for both training and inference."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.questions.clip import compute_aligned_size, draw_arrow_marker, read_resized_image
from dopplerlens.core.questions.prompts import PromptConfig, Task, format_prompt
from dopplerlens.core.questions.records import Question
from dopplerlens.core.utils.arrays import Image

Size = tuple[int, int]  # width and height in pixels
_PLACEHOLDER_REPLY = "stationary"


@dataclass(frozen=True)
class ImageInput:
    """One input image, with its size and optional arrow. Equal instances are encoded once."""

    path: str
    timestamp_us: int
    size: Size
    arrow: tuple[float, float] | None  # the marked (u, v), in source pixels
    camera_record: CameraRecord = field(compare=False)


@dataclass(frozen=True)
class Prompt:
    text: str  # with one placeholder for each image
    image_inputs: tuple[ImageInput, ...]


class PromptBuilder:
    """Builds prompts and their inputs for one Hugging Face `processor`."""

    def __init__(self, processor: Any, prompt_config: PromptConfig) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.prompt_config = prompt_config
        self.get_blank_inputs = lru_cache(8)(self._build_blank_inputs)
        self._load_resized_image = lru_cache(16)(
            lambda image_input: read_resized_image(image_input.camera_record, image_input.size)
        )

    def build_task_prompt(self, question: Question, task: Task) -> Prompt:
        image_inputs = self.list_image_inputs(question)
        clip = [image_input.camera_record for image_input in image_inputs]
        pixel = (question.u, question.v)
        text = format_prompt(task, clip, *pixel, question.target, self.prompt_config, image_inputs[-1].size)
        return self.build_text_prompt(image_inputs, text)

    def build_text_prompt(
        self, image_inputs: Sequence[ImageInput], text: str, *, numbered: bool = False
    ) -> Prompt:
        content: list[dict[str, str]] = []
        for number in range(1, len(image_inputs) + 1):
            if numbered:  # one line per frame
                content.append({"type": "text", "text": ("\n" if number > 1 else "") + f"Frame{number}: "})
            content.append({"type": "image"})
        # Escape control tokens in the user's text.
        content.append(
            {"type": "text", "text": self._control_token_pattern.sub(lambda match: " ".join(match[0]), text)}
        )
        turns = [{"role": "user", "content": content}]
        return Prompt(
            self.processor.apply_chat_template(turns, add_generation_prompt=True), tuple(image_inputs)
        )

    def list_image_inputs(self, question: Question) -> list[ImageInput]:
        *history, last = question.clip[-self.prompt_config.frames :]
        arrow = None if self.prompt_config.marker == "coordinates" else (question.u, question.v)
        return [*map(self.create_image_input, history), self.create_image_input(last, arrow)]

    def create_image_input(
        self,
        camera_record: CameraRecord,
        arrow: tuple[float, float] | None = None,
        pixel_range: tuple[int, int] | None = None,
    ) -> ImageInput:
        size = self._compute_input_size(camera_record.camera, pixel_range)
        return ImageInput(camera_record.path, camera_record.timestamp_us, size, arrow, camera_record)

    def render_image(self, image_input: ImageInput) -> Image:
        image = self._load_resized_image(replace(image_input, arrow=None))
        return (
            draw_arrow_marker(
                image, image_input.camera_record, *image_input.arrow, self.prompt_config.arrow_px
            )
            if image_input.arrow
            else image
        )

    def build_model_inputs(self, prompts: Sequence[Prompt]) -> Any:
        """Return the processor's standard model inputs for `prompts`, without a prefix tree."""
        images = [
            [self.render_image(image_input) for image_input in prompt.image_inputs] for prompt in prompts
        ]
        return self.processor(
            text=[prompt.text for prompt in prompts],
            images=images,
            return_tensors="pt",
            **self._resize_options,
        )

    def preprocess_images(self, images: Sequence[Sequence[Any]], device: Any) -> Any:
        """Return the vision tower's inputs on `device` for (3, height, width) `images` of the input size."""
        return self.processor.image_processor(
            images,
            return_tensors="pt",
            input_data_format="channels_first",
            device=device,
            **self._resize_options,
        )

    def tokenize_prompt(self, prompt: Prompt) -> list[int | ImageInput]:
        """Return the token ids of `prompt`, with one `ImageInput` for each image's tokens. Loads no image."""
        first, *rest = prompt.text.split(self.processor.image_token)
        text = first + "".join(
            self._format_image_markup(image_input) + part
            for image_input, part in zip(prompt.image_inputs, rest, strict=True)
        )
        image_inputs = iter(prompt.image_inputs)
        return [
            next(image_inputs) if token == self.image_id else token
            for token in self.tokenizer(text).input_ids
        ]

    def tokenize_reply(self, answer: str) -> list[int]:
        """Return the supervised token ids: those of `answer`, then the end token."""
        return [*self.tokenizer(self.reply_prefix + answer, add_special_tokens=False).input_ids, self.end_id]

    @cached_property
    def image_id(self) -> int:
        return int(self.tokenizer.convert_tokens_to_ids(self.processor.image_token))

    @property
    def reply_prefix(self) -> str:
        """The text that the chat template inserts before a reply, such as a space."""
        return self._reply_template_parts[0]

    @property
    def replies_directly(self) -> bool:
        """Whether the chat template inserts at most a space before a reply, and no reasoning block."""
        return self.reply_prefix in ("", " ")

    @cached_property
    def end_id(self) -> int:
        return int(self.tokenizer(self._reply_template_parts[2], add_special_tokens=False).input_ids[0])

    @cached_property
    def _reply_template_parts(self) -> tuple[str, str, str]:
        """The chat template's text before a reply, a placeholder reply, and the text after it."""
        user_turn = {"role": "user", "content": [{"type": "text", "text": "?"}]}
        assistant_turn = {"role": "assistant", "content": [{"type": "text", "text": _PLACEHOLDER_REPLY}]}
        prompt_text = self.processor.apply_chat_template([user_turn], add_generation_prompt=True)
        return (
            str(self.processor.apply_chat_template([user_turn, assistant_turn]))
            .removeprefix(prompt_text)
            .partition(_PLACEHOLDER_REPLY)
        )

    @cached_property
    def _control_token_pattern(self) -> re.Pattern[str]:
        return re.compile(
            "|".join(re.escape(token) for token in self.tokenizer.get_added_vocab() if token.strip())
        )

    def _format_image_markup(self, image_input: ImageInput) -> str:
        """Return the processor's markup for an image, with repeated image tokens collapsed to one."""
        tokens = self.get_blank_inputs(image_input.size).input_ids[0].tolist()
        return str(self.tokenizer.decode([token for token, _ in groupby(tokens)]))

    def _build_blank_inputs(self, size: Size) -> Any:
        return self.processor(
            text=[self.processor.image_token],
            images=[[np.zeros((*size[::-1], 3), np.uint8)]],
            return_tensors="pt",
            add_special_tokens=False,
            **self._resize_options,
        )

    def _compute_input_size(self, camera: Camera, pixel_range: tuple[int, int] | None) -> Size:
        """Return the size of `camera`'s images in a prompt.

        `pixel_range` bounds their pixel count, in place of `prompt_config.longest_side_px`.
        """
        image_processor = self.processor.image_processor
        if self._tile_px:
            return self._tile_px, self._tile_px
        cell_px = image_processor.patch_size * self._merge_size if self._merge_size else 1
        if pixel_range is None:
            return compute_aligned_size(camera, cell_px, self.prompt_config.longest_side_px)
        if hasattr(image_processor, "max_patches"):  # InternVL would split a larger image into several tiles
            return image_processor.size["width"], image_processor.size["height"]
        height, width = smart_resize(camera.height, camera.width, cell_px, *pixel_range)
        return width, height

    @property
    def _tile_px(self) -> int | None:
        """The side of the one square tile that SmolVLM and Idefics3 are given."""
        tile_size = getattr(self.processor.image_processor, "max_image_size", None)
        return int(tile_size["longest_edge"]) if tile_size else None

    @property
    def _merge_size(self) -> int | None:
        """The side, in patches, of the square that Qwen merges into one token."""
        return getattr(self.processor.image_processor, "merge_size", None)

    @property
    def _resize_options(self) -> dict[str, Any]:
        """The options that stop the processor from resizing or splitting an image of the input size."""
        if self._tile_px:
            return {"do_image_splitting": False, "size": {"longest_edge": self._tile_px}}
        return {"do_resize": False} if self._merge_size else {}
