"""Save and load a trained compact model, and run it: one forward pass answers every pixel of a frame."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
import torch

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.jobs.records import Device
from dopplerlens.core.questions.motion_map import MotionMap
from dopplerlens.core.questions.records import Answer, Question
from dopplerlens.training.compact.calibration import Calibration
from dopplerlens.training.compact.dense_model import DenseNetwork
from dopplerlens.training.compact.images import ROWS, PreprocessedImage, resample_to_source
from dopplerlens.training.compact.model import CompactNetwork, EgoSpeedNetwork, Rig, to_tensors
from dopplerlens.training.compact.motion_inputs import MotionInputReader
from dopplerlens.training.devices import select_device
from dopplerlens.training.weights import MODEL_FILENAME, Tensors, read_network, save_network

_FORMAT = 2  # format 1 has no dense network
_SINGLE_FRAME_NOTE = "No earlier image exists, so there is no motion to read."


class ModelConfig(msgspec.Struct, frozen=True):
    width: int
    rig: Rig
    calibration: Calibration
    steps: int  # completed
    planned_steps: int


def save_model(run_directory: Path, weights: Tensors, config: ModelConfig) -> None:
    save_network(
        run_directory / MODEL_FILENAME, weights, config, _FORMAT if config.rig.sensor_position_m else 1
    )


def build_network(width: int, rig: Rig, target: VelocityFrame) -> EgoSpeedNetwork:
    return (DenseNetwork if rig.sensor_position_m else CompactNetwork)(width, rig, target)


def load_model(run_directory: Path, target: VelocityFrame) -> tuple[EgoSpeedNetwork, ModelConfig]:
    def restore_network(weights: Tensors, config: ModelConfig) -> EgoSpeedNetwork:
        (network := build_network(config.width, config.rig, target)).load_state_dict(weights)
        return network

    return read_network(
        run_directory / MODEL_FILENAME, ModelConfig, _FORMAT, restore_network, "a compact model"
    )


class CompactModel:
    """A `DenseModel`. It keeps the motion map of the last clip."""

    def __init__(self, run_directory: Path, card: ModelCard, device: Device = "auto") -> None:
        self._network, self._config = load_model(run_directory, card.target)
        self._name = run_directory.resolve().name
        self._card = card
        self._device = select_device(device)
        self._network.to(self._device).eval()
        self._reader = MotionInputReader(self._config.rig.rows)
        self._cached_map: tuple[object, MotionMap | None] = (None, None)

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        answers = []
        for _, group in groupby(questions, lambda question: question.clip):
            clip_questions = list(group)
            motion_map = self.predict_motion_map(clip_questions[0].clip)
            answers += (
                motion_map.answer(clip_questions)
                if motion_map
                else [Answer(self._name, note=_SINGLE_FRAME_NOTE)] * len(clip_questions)
            )
        return answers

    def predict_motion_map(self, clip: Sequence[CameraRecord]) -> MotionMap | None:
        key = [(record.path, record.timestamp_us) for record in clip]
        if key != self._cached_map[0]:
            self._cached_map = key, self._run_network(clip) if len(clip) > 1 else None
        return self._cached_map[1]

    @torch.inference_mode()
    def _run_network(self, clip: Sequence[CameraRecord]) -> MotionMap:
        rig = self._config.rig
        calibration = self._config.calibration
        camera = clip[-1].camera
        inputs = to_tensors(self._reader.compute_inputs(clip)[None])
        outputs = self._network({name: tensor.to(self._device) for name, tensor in inputs.items()})
        ego_mps = float(outputs.ego_speed_mps)
        margin_mps = float(outputs.ego_spread_mps) * calibration.ego_interval_scale
        images = self._reader.load_images(clip)
        row_px = camera.height / ROWS
        velocity_mps = None
        if rig.sensor_position_m:  # the camera faces forward, so the ego's x and y are its z and -x
            right_mps, forward_mps = outputs.velocity_mps[0].cpu().numpy()
            velocity_mps = np.stack([forward_mps, -right_mps])
        motion_map = MotionMap(
            model=self._name,
            target=self._card.target,
            extent_px=(0, rig.rows.start * row_px, camera.width, len(rig.rows) * row_px),
            cells=calibration.calibrate_cells(outputs.cells[0].cpu().numpy()),
            uncertain_logit_range=calibration.uncertain_logit_range,
            supervised_v=(
                rig.supervised_fractions[0] * camera.height,
                rig.supervised_fractions[1] * camera.height,
            ),
            ego_speed_mps=round(ego_mps, 3),
            ego_interval_mps=(round(max(ego_mps - margin_mps, 0), 3), round(ego_mps + margin_mps, 3)),
            note=self._format_caveats(clip[-1].sensor, images),
            images=tuple(image.colour for image in images),
            velocity_mps=velocity_mps,
            has_intervals=clip[-1].sensor in rig.cameras,
        )
        return resample_to_source(camera, motion_map)

    def _format_caveats(self, camera: str, images: Sequence[PreprocessedImage]) -> str:
        config = self._config
        caveats = {
            "These images have too little texture to measure motion.": any(
                image.is_blank for image in images
            ),
            "Trained on simulated drives.": self._card.simulated,
            f"Trained on {', '.join(config.rig.cameras)}, not this camera.": camera not in config.rig.cameras,
            f"Stopped at step {config.steps:,} of {config.planned_steps:,}.": config.steps
            < config.planned_steps,
            "Too few held-out labels to calibrate its intervals.": not config.calibration.is_fitted,
        }
        return " ".join(text for text, applies in caveats.items() if applies)
