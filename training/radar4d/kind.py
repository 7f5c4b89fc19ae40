"""Radar4D-VLM's entry in the model registry, and the preview of a training window. Imports no torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.scores import SceneScores
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.jobs.records import Device, read_job
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.questions.records import Answer, PromptResponse, format_speed
from dopplerlens.core.radar.sweeps import SweepInput
from dopplerlens.core.scenes import ontology
from dopplerlens.core.scenes.ontology import (
    CLASSES,
    REGION_HALF_WIDTH_M,
    REGION_LENGTH_M,
    AnswerValue,
    format_scene_answer,
)
from dopplerlens.core.scenes.predictions import SceneModel
from dopplerlens.core.snapshots.radar_builder import create_radar_snapshot, load_nearest_window
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS, DetectionTarget
from dopplerlens.core.snapshots.splits import Split
from dopplerlens.core.utils.arrays import Floats, Image, Ints
from dopplerlens.core.utils.progress import Progress
from dopplerlens.training.model_kind import GpuPreset, SceneModelKind
from dopplerlens.training.radar4d.preparation import (
    build_radar_card,
    read_radar_recipe,
    reject_pixel_settings,
    split_radar_scenes,
    write_run_inputs,
)
from dopplerlens.training.radar4d.recipe import PROMPTS, Objective, Radar4DRecipe, list_answer_words

_HISTORY_PX_PER_M = 2.5
_LAST_PX_PER_M = 5
_CONTRAST_DB = (-3, 15)  # mapped linearly to `_GREY_RANGE`
_GREY_RANGE = (70, 255)
_OUTLINE_RGB = (125, 227, 196)
_FILL_RGB = (40, 125, 100)
_CORNERS = np.array([1 + 1j, 1 - 1j, -1 - 1j, -1 + 1j]) / 2  # of a unit square, as x + iy


class Radar4DKind(SceneModelKind[Radar4DRecipe]):
    recipe_type = Radar4DRecipe
    title = "Radar4D-VLM: scene questions from radar alone"
    example_overrides = "objective=none"
    gpu_preset = GpuPreset("gpu", min_memory_gib=0)

    def split_scenes(self, project: Project, split: Split) -> tuple[list[Scene], list[Scene]]:
        return split_radar_scenes(project, split)

    def create_training_snapshot(
        self,
        project: Project,
        run: Path,
        recipe: Radar4DRecipe,
        split: Split,
        settings: LabelSettings,
        target: VelocityFrame,
        progress: Progress,
    ) -> None:
        reject_pixel_settings(settings)
        write_run_inputs(project, run, split, recipe, progress)

    def build_card(self, run: Path, recipe: Radar4DRecipe) -> ModelCard:
        return build_radar_card(run, recipe)

    def run_training(self, run: Path, recipe: Radar4DRecipe, reporter: Reporter) -> None:
        from dopplerlens.training.radar4d.runner import run_audit, train_radar4d

        if read_job(run).kind == "audit":
            run_audit(run, recipe)
        else:
            train_radar4d(run, recipe, reporter)

    def load_model(self, name: str, card: ModelCard | None, device: Device) -> SceneModel:
        from dopplerlens.training.devices import select_device
        from dopplerlens.training.radar4d.inference import Radar4DModel

        return Radar4DModel(Path(name), select_device(device))

    def create_evaluation_snapshot(
        self,
        project: Project,
        run: Path,
        model_directory: Path,
        scenes: list[Scene],
        settings: LabelSettings,
        progress: Progress,
    ) -> None:
        reject_pixel_settings(settings)
        create_radar_snapshot(
            project, run / WINDOWS, {"val": scenes}, read_radar_recipe(model_directory).points, progress
        )

    def run_evaluation(
        self,
        run: Path,
        model_directory: Path,
        card: ModelCard,
        max_questions: int | None,
        left_out: dict[str, int],
        progress: Progress,
    ) -> SceneScores:
        from dopplerlens.training.radar4d.inference import evaluate_run

        language_window_count = max_questions or read_radar_recipe(model_directory).scored
        device = read_job(run).launch.device
        return evaluate_run(model_directory, card, run, language_window_count, left_out, device, progress)

    def build_example_preview(self, recipe: Radar4DRecipe, project: Project, frame: str) -> Answer:
        return build_window_preview(recipe, project, frame)


def build_window_preview(recipe: Radar4DRecipe, project: Project, frame: str) -> Answer:
    """Return a preview of the window that ends at `frame`, or of the nearest complete window."""
    sweeps, window = load_nearest_window(project, frame, recipe.points)
    (*earlier, last) = sweeps
    answers = window.answers or {}
    images = [_render_bev(sweep, _HISTORY_PX_PER_M) for sweep in earlier if "history" not in recipe.without]
    images.append(_render_bev(last, _LAST_PX_PER_M, window.targets))
    doppler = " It also gets their peaks' Doppler." * ("doppler" not in recipe.without)
    note = (
        f"These are its sweeps from above, {REGION_LENGTH_M:.0f} m ahead and "
        f"{REGION_HALF_WIDTH_M:.0f} m to each "
        f"side. The last is frame {window.frame}, with {len(last.points):,} points.{doppler} The boxes are "
        "targets only; a filled one's range changes, so it is a mover.\n"
        f"Its heads' targets: {', '.join(_format_target(field, answers) for field in ontology.FIELDS)}."
    )
    exchanges = () if recipe.objective == "none" else _build_exchanges(answers, recipe.objective)
    return Answer("Radar4D-VLM", note=note, exchanges=exchanges, images=tuple(images))


def _format_target(field: str, answers: Mapping[str, AnswerValue]) -> str:
    value = answers.get(field, "left out")
    title = ontology.FIELD_TITLES[field].lower()
    if field == ontology.VELOCITY and not isinstance(value, str):
        return f"{title} {format_speed(value)} m/s relative to the radar"
    return f"{title} {format_scene_answer(field, value).replace('_', ' ')}"


def _build_exchanges(answers: Mapping[str, AnswerValue], objective: Objective) -> tuple[PromptResponse, ...]:
    exchanges = []
    for field, prompt in PROMPTS.items():
        if field in answers:
            class_index = CLASSES[field].index(format_scene_answer(field, answers[field])) + (
                objective == "deranged"
            )
            exchanges.append(
                PromptResponse(
                    f"<radar tokens>{prompt}", list_answer_words(field)[class_index % len(CLASSES[field])]
                )
            )
    return tuple(exchanges)


def _render_bev(sweep: SweepInput, px_per_m: float, targets: Sequence[DetectionTarget] = ()) -> Image:
    """Render `sweep` and `targets` in bird's-eye view, with x up and brightness by point contrast."""

    def to_pixels(x_m: Floats, y_m: Floats) -> Ints:
        uv = np.column_stack([REGION_HALF_WIDTH_M - y_m, REGION_LENGTH_M - x_m]) * px_per_m
        return np.asarray(np.floor(uv), np.int32)

    grey = np.zeros((round(REGION_LENGTH_M * px_per_m), round(2 * REGION_HALF_WIDTH_M * px_per_m)), np.uint8)
    x_m, y_m, _, _, contrast_db = np.nan_to_num(sweep.points.astype(np.float32)).T
    uv = to_pixels(x_m, y_m)
    inside = ((uv >= 0) & (uv < grey.shape[::-1])).all(axis=1)
    levels = np.interp(contrast_db[inside], _CONTRAST_DB, _GREY_RANGE).astype(np.uint8)
    np.maximum.at(grey, (uv[inside, 1], uv[inside, 0]), levels)
    point_image = cv2.cvtColor(cv2.dilate(grey, np.ones((2, 2), np.uint8)), cv2.COLOR_GRAY2RGB)
    box_image = np.zeros_like(point_image)
    for target in targets:
        local_corners = _CORNERS.real * target.length_m + 1j * _CORNERS.imag * target.width_m
        corners = complex(target.x_m, target.y_m) + local_corners * np.exp(1j * target.yaw_rad)
        outline = [to_pixels(corners.real, corners.imag)]
        if target.is_moving:
            cv2.fillPoly(box_image, outline, _FILL_RGB)
        cv2.polylines(box_image, outline, True, _OUTLINE_RGB, 1, cv2.LINE_AA)
    return np.asarray(np.maximum(point_image, box_image), np.uint8)
