"""A stress test request, and the selection of its frames."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain, zip_longest

from msgspec import Struct

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.requests import Request, choose_scenes
from dopplerlens.core.evaluation.slices import get_conditions
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.snapshots.arguments import format_options
from dopplerlens.core.snapshots.pixel_builder import find_candidates
from dopplerlens.core.stress.report import WEATHERS, Weather
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.names import normalize_name_fields
from dopplerlens.core.utils.progress import Progress

DEFAULT_MAX_FRAMES = 60
SLOW_MODEL_QUESTIONS = 100  # a language model takes seconds per question, at every level
_BAD_WEATHER = re.compile("rain|snow|fog|sleet|hail|mist|haze|drizzle")

FramesByScene = Mapping[Scene, frozenset[str] | None]  # None for all of a scene's


class StressRequest(Struct, frozen=True):
    model: str  # a run directory, or a Hugging Face name or directory
    weathers: tuple[Weather, ...] = WEATHERS
    split: tuple[str, ...] = ()  # as in an evaluation; by default the clear held-out scenes
    settings: LabelSettings | None = None  # by default the project's
    max_questions: int | None = None  # by default all for a compact model, and a sample for any other
    max_frames: int = DEFAULT_MAX_FRAMES
    trained_on: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        normalize_name_fields(self, "weathers", "split", "trained_on")
        if not self.weathers or not set(self.weathers) <= set(WEATHERS):
            raise UserError("--weather takes fog or snow. Leave it out for both.")
        if self.max_frames < 1:
            raise UserError(f"--max-frames takes 1 or more. Leave it out for {DEFAULT_MAX_FRAMES}.")

    @property
    def evaluation(self) -> Request:
        return Request(self.model, self.split, self.settings, None, self.max_questions, None, self.trained_on)

    def build_arguments(self, project: Project) -> list[str]:
        """Return the command-line arguments, after `dopplerlens`, that reproduce this request."""
        options: dict[str, Iterable[object]] = {
            "weather": [] if set(self.weathers) == set(WEATHERS) else self.weathers,
            "max-frames": [] if self.max_frames == DEFAULT_MAX_FRAMES else [self.max_frames],
        }
        return ["stress", *self.evaluation.build_arguments(project)[1:], *format_options(options)]


def is_clear(scene: Scene) -> bool:
    """Return whether `scene` has no precipitation or fog. Night and cloud count as clear."""
    return not _BAD_WEATHER.search(" ".join(scene.conditions))


def choose_frames(
    project: Project, request: StressRequest, card: ModelCard | None, progress: Progress
) -> FramesByScene:
    """Return a seeded sample of the frames that have their images, spread evenly over the scenes."""
    scenes = (
        choose_scenes(project, request.split, card)[0]
        if request.split
        else _select_clear_scenes(project, card)
    )
    dataset = project.dataset
    frames_per_scene = []
    cameras = request.evaluation.get_settings(project).resolve_cameras(dataset)
    for candidates in find_candidates(dataset, list(scenes), cameras, {}, progress):
        allowed_frames = scenes[candidates[0].scene] if candidates else None
        frames = {
            (candidate.scene, candidate.frame)
            for candidate in candidates
            if not candidate.skip_reason and (allowed_frames is None or candidate.frame in allowed_frames)
        }
        frames_per_scene.append(sorted(frames, key=lambda entry: compute_digest(entry[1])))
    frames_per_scene = sorted(
        filter(None, frames_per_scene), key=lambda scene_frames: compute_digest(scene_frames[0][0].id)
    )
    if not frames_per_scene:
        raise UserError(
            "No frame to add weather to has its image and an earlier one. Download the camera images, or "
            "choose other scenes with --split."
        )
    # Take one frame from each scene in turn.
    sampled_frames = [entry for entry in chain(*zip_longest(*frames_per_scene)) if entry][
        : request.max_frames
    ]
    frames_by_scene = {
        scene: frozenset(frame for frame_scene, frame in sampled_frames if frame_scene is scene)
        for scene, _ in sampled_frames
    }
    return {scene: frames_by_scene[scene] for scene in scenes if scene in frames_by_scene}


def _select_clear_scenes(project: Project, card: ModelCard | None) -> FramesByScene:
    # Without a card, only the val split is known to be held out. A within-scene run lists its own frames.
    held_out_scenes = choose_scenes(project, ("all",) if card and not card.held_out_frames else (), card)[0]
    if clear_scenes := {scene: frames for scene, frames in held_out_scenes.items() if is_clear(scene)}:
        return clear_scenes
    first_scene = next(iter(held_out_scenes))
    weathers = ", ".join(sorted({get_conditions(scene)[0] for scene in held_out_scenes}))
    prefix = (
        f"The only held-out scene, {first_scene.name}, has"
        if len(held_out_scenes) == 1
        else "Every held-out scene has"
    )
    raise UserError(
        f"{prefix} bad weather already ({weathers}). Hold out a clear scene when training, or add weather on "
        f"top with --split {first_scene.name}."
    )
