"""Save, load and run a trained Radar4D-VLM: on one radar window, or on every held-out window for scoring."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from hashlib import blake2b
from pathlib import Path

import msgspec
import torch
from msgspec import structs
from torch import Tensor

from dopplerlens.core.datasets.records import WINDOW_SWEEPS
from dopplerlens.core.evaluation.model_card import ModelCard, save_card
from dopplerlens.core.evaluation.scene_predictions import AnsweredWindow, get_target_positions
from dopplerlens.core.evaluation.scene_scoring import score_scenes, select_scene_caveats
from dopplerlens.core.evaluation.scores import SceneScores
from dopplerlens.core.jobs.records import Device
from dopplerlens.core.radar.sweeps import SweepInput
from dopplerlens.core.scenes.ontology import CLASSES, VELOCITY, AnswerValue, RadarFrameObject
from dopplerlens.core.scenes.predictions import DIRECT, LANGUAGE, RULES, ScenePrediction
from dopplerlens.core.snapshots.radar_snapshot import (
    WINDOWS,
    AnnotatedFrame,
    RadarSnapshot,
    SnapshotScene,
    open_radar_snapshot,
)
from dopplerlens.core.utils.files import atomic_write, compute_digest, require_replaceable
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.training.devices import select_device
from dopplerlens.training.radar4d.descriptors import EncodedSweep
from dopplerlens.training.radar4d.inputs import (
    CACHE_DIRECTORY,
    Control,
    InputEncoder,
    Inputs,
    build_window_inputs,
    encode_sweeps,
    list_input_ablations,
)
from dopplerlens.training.radar4d.language import Backbone, BackboneLoader
from dopplerlens.training.radar4d.model import NetworkConfig, Outputs, Radar4D
from dopplerlens.training.radar4d.preparation import DETECTOR_PATH, read_radar_card, read_radar_recipe
from dopplerlens.training.radar4d.proposals.backbone import CATEGORIES
from dopplerlens.training.radar4d.proposals.detector import Detector, load_detector
from dopplerlens.training.radar4d.rules import RuleBaseline
from dopplerlens.training.recipes import save_recipe
from dopplerlens.training.weights import MODEL_FILENAME, Tensors, read_network, save_network

_FORMAT = 1

_WINDOW_BATCH_SIZE = 128
_LANGUAGE_BATCH_SIZE = 8
_MAX_CACHED_SWEEPS = 6 * WINDOW_SWEEPS


class ModelConfig(msgspec.Struct, frozen=True):
    shape: NetworkConfig  # the architecture
    points: int  # the maximum per sweep
    base: str  # the language model; empty if there is no language path to ask
    rules: RuleBaseline
    steps: int


def save_model(run: Path, weights: Tensors, config: ModelConfig) -> None:
    save_network(run / MODEL_FILENAME, weights, config, _FORMAT)


def load_model(run: Path, device: torch.device) -> tuple[Radar4D, ModelConfig]:
    def build_network(weights: Tensors, config: ModelConfig) -> Radar4D:
        (network := Radar4D(config.shape)).load_state_dict(weights)
        return network

    network, config = read_network(run / MODEL_FILENAME, ModelConfig, _FORMAT, build_network, "a Radar4D-VLM")
    return network.to(device).eval().requires_grad_(False), config


def prune_language_stack(run: Path, output_directory: Path) -> None:
    """Copy a model without its projector. It needs no language model, and its direct outputs are the same."""
    card = read_radar_card(run)
    require_replaceable(output_directory)
    network, config = load_model(run, torch.device("cpu"))
    weights = {
        name: weight for name, weight in network.state_dict().items() if not name.startswith("projector.")
    }
    with atomic_write(output_directory) as staging_directory:
        save_model(
            staging_directory,
            weights,
            structs.replace(config, base="", shape=structs.replace(config.shape, language_width=0)),
        )
        (staging_directory / DETECTOR_PATH).parent.mkdir()
        shutil.copyfile(run / DETECTOR_PATH, staging_directory / DETECTOR_PATH)
        save_recipe(staging_directory, read_radar_recipe(run))
        save_card(staging_directory, card)


class Radar4DModel:
    def __init__(
        self,
        run: Path,
        device: torch.device,
        load_backbone: BackboneLoader = Backbone,
    ) -> None:
        self._run = run
        self._device = device
        self._load_backbone = load_backbone
        self.network, self.config = load_model(run, device)
        self._sweep_cache: dict[bytes, EncodedSweep] = {}  # least recently used first

    @cached_property
    def detector(self) -> Detector:
        return load_detector(self._run / DETECTOR_PATH, self._device)

    @cached_property
    def backbone(self) -> Backbone:
        return self._load_backbone(self.config.base, self._device)

    def get_max_point_count(self) -> int:
        return self.config.points

    def predict_scene(
        self, sweeps: Sequence[SweepInput], period_mps: float | None, language: bool = True
    ) -> ScenePrediction:
        sweeps = sweeps[-WINDOW_SWEEPS:]
        keys = [
            blake2b(b"%d" % sweep.timestamp_us + sweep.points.tobytes() + sweep.peaks.tobytes()).digest()
            for sweep in sweeps
        ]
        if uncached_sweeps := {
            key: sweep for key, sweep in zip(keys, sweeps, strict=True) if key not in self._sweep_cache
        }:
            self._sweep_cache.update(
                zip(
                    uncached_sweeps, encode_sweeps(self.detector, list(uncached_sweeps.values())), strict=True
                )
            )
        for key in keys:
            self._sweep_cache[key] = self._sweep_cache.pop(key)
        for key in list(self._sweep_cache)[:-_MAX_CACHED_SWEEPS]:
            del self._sweep_cache[key]
        history = [self._sweep_cache[key] for key in keys]
        inputs = build_window_inputs(history, period_mps, list_input_ablations(self.config.shape.without))
        return next(self.predict_windows(inputs, [0] if language else []))

    def predict_windows(
        self, inputs: Inputs, language_rows: Collection[int] = (), progress: Progress = ignore_progress
    ) -> Iterator[ScenePrediction]:
        """Yield a prediction per window of `inputs`. The slow language path runs only on `language_rows`."""
        language_answers = self._predict_language_answers(
            inputs, sorted(language_rows) if self.config.base else [], progress
        )
        for start in range(0, len(inputs.score), _WINDOW_BATCH_SIZE):
            batch = inputs.select_rows(slice(start, start + _WINDOW_BATCH_SIZE))
            outputs: Outputs = self.network(batch.select_rows(slice(None), self._device))
            answers_by_path = {DIRECT: decode_direct_answers(outputs), RULES: self.config.rules.answer(batch)}
            for index, category_indices in enumerate(outputs.category_logits.argmax(-1).tolist()):
                answers = {path: path_answers[index] for path, path_answers in answers_by_path.items()}
                if start + index in language_answers:
                    answers[LANGUAGE] = language_answers[start + index]
                yield ScenePrediction(
                    answers,
                    batch.centres_m[index].numpy(),
                    batch.score[index].numpy(),
                    outputs.proposal_mps[index].cpu().numpy(),
                    [CATEGORIES[category_index] for category_index in category_indices],
                    outputs.weights[index].cpu().numpy(),
                )

    def _predict_language_answers(
        self, inputs: Inputs, rows: list[int], progress: Progress
    ) -> dict[int, dict[str, AnswerValue]]:
        answers: dict[int, dict[str, AnswerValue]] = {}
        for start in range(0, len(rows), _LANGUAGE_BATCH_SIZE):
            progress("Running the language model", start / len(rows))
            batch_rows = rows[start : start + _LANGUAGE_BATCH_SIZE]
            prefix = self.network(inputs.select_rows(batch_rows, self._device), len(batch_rows)).prefix
            answers.update(
                zip(batch_rows, _decode_classes(self.backbone.compute_log_likelihoods(prefix)), strict=True)
            )
        return answers


def decode_direct_answers(outputs: Outputs) -> list[dict[str, AnswerValue]]:
    speeds_mps = outputs.radial_mps.tolist()
    return [
        answers | {VELOCITY: round(speed, 2)}
        for answers, speed in zip(_decode_classes(outputs.logits), speeds_mps, strict=True)
    ]


def _decode_classes(logits: dict[str, Tensor]) -> list[dict[str, AnswerValue]]:
    rows = zip(*(logits[field].argmax(-1).tolist() for field in CLASSES), strict=True)
    return [{field: CLASSES[field][index] for field, index in zip(CLASSES, row, strict=True)} for row in rows]


def list_windows(scenes: Sequence[SnapshotScene]) -> list[AnnotatedFrame]:
    return [window for scene in scenes for window in scene.windows]


def sample_window_rows(windows: Sequence[AnnotatedFrame], max_count: int) -> list[int]:
    """Return the indices of up to `max_count` windows, or of all for 0.

    Windows are selected by the hash of their frame id, so every run gets the same sample.
    """
    return sorted(
        sorted(range(len(windows)), key=lambda row: compute_digest(windows[row].frame))[: max_count or None]
    )


def predict_scenes(
    model: Radar4DModel,
    encoder: InputEncoder,
    scenes: Sequence[SnapshotScene],
    control: Control,
    language_window_count: int | None,
    progress: Progress,
) -> list[AnsweredWindow]:
    """Return the predictions and ground truth of every window of `scenes`.

    The language path runs on a sample of `language_window_count` windows: all for 0, and none for None.
    """
    inputs = encoder.build_inputs(scenes, model.config.shape.without, control, progress)
    windows = list_windows(scenes)
    model_outputs = model.predict_windows(
        inputs,
        () if language_window_count is None else sample_window_rows(windows, language_window_count),
        progress,
    )
    predictions = []
    for scene, window, output in zip(
        (scene_snapshot.scene for scene_snapshot in scenes for _ in scene_snapshot.windows),
        windows,
        model_outputs,
        strict=True,
    ):
        targets_m = get_target_positions(RadarFrameObject(*target[:2], 0, "") for target in window.targets)
        predictions.append(
            AnsweredWindow(
                scene, window.frame, window.answers or {}, output.answers, targets_m, output.proposals
            )
        )
    return predictions


def get_score_caveats(snapshot: RadarSnapshot, card: ModelCard) -> list[str]:
    return select_scene_caveats(snapshot.manifest.simulated, snapshot.manifest.scenes["val"], card)


def score_model(
    model: Radar4DModel,
    name: str,
    encoder: InputEncoder,
    card: ModelCard,
    run: Path,
    snapshot: RadarSnapshot,
    language_window_count: int | None,
    left_out: dict[str, int],
    progress: Progress,
) -> SceneScores:
    """Score a model on a run's held-out windows, and save the scores there."""
    predictions = predict_scenes(
        model, encoder, snapshot.scenes["val"], "real", language_window_count, progress
    )
    manifest = snapshot.manifest
    caveats = get_score_caveats(snapshot, card)
    return score_scenes(run, predictions, name, manifest.hash, caveats, manifest.left_out | left_out, card)


def evaluate_run(
    model_directory: Path,
    card: ModelCard,
    run: Path,
    language_window_count: int,
    left_out: dict[str, int],
    device: Device,
    progress: Progress,
) -> SceneScores:
    """Score the model in `model_directory` on the snapshot in `run`, and save the scores there."""
    read_radar_card(model_directory)  # its training may have been stopped before it had a model
    snapshot = open_radar_snapshot(run / WINDOWS)
    encoder = InputEncoder(
        model_directory / DETECTOR_PATH,
        run / CACHE_DIRECTORY,
        snapshot.manifest.period_mps,
        select_device(device),
    )
    model = Radar4DModel(model_directory, encoder.device)
    scores = score_model(
        model, model_directory.name, encoder, card, run, snapshot, language_window_count, left_out, progress
    )
    shutil.rmtree(run / CACHE_DIRECTORY, ignore_errors=True)
    return scores
