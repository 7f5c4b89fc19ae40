"""The recipe of STAR-VLM."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from dopplerlens.core.questions.clip import ARROW_PX, CLIP_FRAMES, HISTORY_FRAMES, MAX_IMAGE_SIDE_PX
from dopplerlens.core.questions.prompts import TASKS, Marker, PromptConfig, Task
from dopplerlens.training.model_kind import LoopRecipe


class StarRecipe(LoopRecipe, frozen=True, kw_only=True, tag_field="model", tag="star"):
    steps: Annotated[int, Meta(ge=1, le=10**8)] = 100
    batch: Annotated[int, Meta(ge=1, le=64)] = 1  # clips, packed into one sequence
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 0.001
    weight_decay: Annotated[float, Meta(ge=0, le=1)] = 0.0
    checkpoint_every: Annotated[int, Meta(ge=1)] = 25
    scored: Annotated[int, Meta(ge=0)] = 60
    base: Annotated[str, Meta(min_length=1)] = "HuggingFaceTB/SmolVLM-256M-Instruct"
    tuning: Literal["lora", "full"] = "lora"
    rank: Annotated[int, Meta(ge=1, le=512)] = 16
    vision: bool = False  # whether the vision encoder also trains
    checkpointing: bool = False  # gradient checkpointing
    labels: Annotated[int, Meta(ge=2, le=128)] = 4  # maximum per clip
    mask_pixels: bool = False  # whether training draws query pixels from whole masks
    validation_clips: Annotated[int, Meta(ge=1, le=4096)] = 8
    memorise: Annotated[int, Meta(ge=0, le=16)] = 0  # train only on this many labels of one frame
    frames: Annotated[int, Meta(ge=1, le=HISTORY_FRAMES)] = CLIP_FRAMES
    marker: Marker = "both"
    tasks: Annotated[tuple[Task, ...], Meta(min_length=1)] = TASKS
    longest_side_px: Annotated[int, Meta(ge=64, le=4096)] = MAX_IMAGE_SIDE_PX
    arrow_px: Annotated[int, Meta(ge=5, le=200)] = ARROW_PX

    path_fields: ClassVar[tuple[str, ...]] = ("base",)
    list_fields: ClassVar[tuple[str, ...]] = ("val", "tasks")

    @property
    def prompt_config(self) -> PromptConfig:
        tasks = tuple(task for task in TASKS if task in self.tasks)
        return PromptConfig(self.frames, self.marker, "grid", self.longest_side_px, self.arrow_px, tasks)
