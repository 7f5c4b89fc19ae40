"""Build the network's inputs from a snapshot, with cached proposals and the audit's input controls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from dopplerlens.core.datasets.records import WINDOW_SWEEPS, estimate_sweep_interval_s
from dopplerlens.core.radar.sweeps import SweepInput
from dopplerlens.core.scenes.predictions import LATTICE_M
from dopplerlens.core.snapshots.radar_snapshot import SnapshotScene
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.training.radar4d.descriptors import EncodedSweep, TrackSummary, compute_descriptors
from dopplerlens.training.radar4d.proposals.detector import Detector, SweepProposals, load_detector
from dopplerlens.training.radar4d.recipe import Ablation
from dopplerlens.training.weights import read_tensors, save_tensors

InputTransform = Literal["repeated", "reversed", "zero_doppler", "history", "doppler", "priors", "proposals"]
# The network applies the other ablations.
_INPUT_ABLATIONS: tuple[InputTransform, ...] = ("history", "doppler", "priors", "proposals")

Control = Literal["real", "zeroed", "shuffled", "repeated", "reversed", "zero_doppler"]
CONTROLS: tuple[Control, ...] = get_args(Control)
CACHE_DIRECTORY = "cache"  # relative to the run directory
_RECOVERY_HINT = "Delete it, and resume the job."


class Inputs(NamedTuple):
    """The network's inputs, with one row per window. None derives from an annotation or a pose."""

    centres_m: Tensor  # (windows, 64, 3)
    score: Tensor  # (windows, 64)
    features: Tensor  # (windows, 64, channels)
    priors: Tensor  # (windows, 64, 9), as in `SweepProposals`
    steps: Tensor  # (windows, 64, sweeps, STEP_FEATURE_COUNT): each track's per-sweep features
    summary: Tensor  # (windows, 64, `TrackSummary` fields)
    context: Tensor  # (windows, cells, channels)

    def select_rows(
        self, indices: Sequence[int] | Tensor | slice, device: torch.device | str = "cpu"
    ) -> "Inputs":
        return Inputs(*(field[indices].to(device, torch.float32) for field in self))

    @property
    def summary_fields(self) -> dict[str, Tensor]:
        return dict(zip(TrackSummary._fields, self.summary.unbind(-1), strict=True))


def list_input_ablations(without: Sequence[Ablation]) -> list[InputTransform]:
    return [transform for transform in _INPUT_ABLATIONS if transform in without]


def concatenate_inputs(parts: Sequence[Inputs]) -> Inputs:
    return Inputs(*map(torch.cat, zip(*parts, strict=True)))


def build_window_inputs(
    history: Sequence[EncodedSweep], period_mps: float | None, transforms: Sequence[InputTransform] = ()
) -> Inputs:
    """Return the one-row inputs for the sweeps in `history`, oldest first, after `transforms`."""
    step_s = estimate_sweep_interval_s([sweep.peaks.radar_record.timestamp_us for sweep in history])
    *earlier, current = history
    if "repeated" in transforms:
        earlier = [current] * len(earlier)
    if "reversed" in transforms:
        earlier.reverse()
    history = [current] if "history" in transforms else [*earlier, current]
    for transform, value in (("zero_doppler", 0), ("doppler", np.nan)):
        if transform in transforms:
            history = [_replace_doppler(sweep, value) for sweep in history]
    if "proposals" in transforms:
        history = [sweep._replace(proposals=_replace_with_lattice(sweep.proposals)) for sweep in history]
    proposals = history[-1].proposals
    if "priors" in transforms:
        proposals = proposals._replace(priors=np.zeros_like(proposals.priors))
    steps, summary = compute_descriptors(
        history, np.arange(1 - len(history), 1) * step_s, proposals, period_mps
    )
    # fp16 lets a whole dataset fit in memory. Rounding here makes cached and uncached inputs identical.
    features, steps, context = (
        array.astype(np.float16) for array in (proposals.features, steps, proposals.context)
    )
    arrays = (proposals.centres_m, proposals.score, features, proposals.priors, steps, summary, context)
    return Inputs(*(torch.tensor(array)[None] for array in arrays))


def _replace_doppler(sweep: EncodedSweep, value: float) -> EncodedSweep:
    doppler_mps = np.full_like(sweep.peaks.doppler_mps, value)
    return sweep._replace(peaks=replace(sweep.peaks, doppler_mps=doppler_mps))


def _replace_with_lattice(proposals: SweepProposals) -> SweepProposals:
    centres_m = np.pad(LATTICE_M, ((0, 0), (0, 1))).astype(np.float32)
    score = np.full_like(proposals.score, 0.5)
    priors = np.zeros_like(proposals.priors)
    return proposals._replace(centres_m=centres_m, score=score, features=proposals.lattice, priors=priors)


def encode_sweeps(detector: Detector, sweeps: Sequence[SweepInput]) -> list[EncodedSweep]:
    proposals = detector.predict_proposals([sweep.points for sweep in sweeps])
    return [
        EncodedSweep(sweep.radar_peaks, sweep_proposals)
        for sweep, sweep_proposals in zip(sweeps, proposals, strict=True)
    ]


@dataclass(frozen=True)
class InputEncoder:
    """Builds `Inputs` with the frozen proposal network, and caches them on disk by scene."""

    detector_path: Path
    cache_directory: Path
    period_mps: float | None
    device: torch.device

    @cached_property
    def detector(self) -> Detector:
        return load_detector(self.detector_path, self.device)

    def build_inputs(
        self,
        scenes: Sequence[SnapshotScene],
        without: Sequence[Ablation] = (),
        control: Control = "real",
        progress: Progress = ignore_progress,
    ) -> Inputs:
        """Return a row for each of the scenes' windows, in order."""
        parts = []
        transforms = list_input_ablations(without)
        for scene_index, scene in enumerate(scenes):
            progress("Tracking proposals", scene_index / len(scenes))
            if scene.windows:
                parts.append(self._build_control_inputs(scene, transforms, control))
        return concatenate_inputs(parts)

    def _build_control_inputs(
        self, scene: SnapshotScene, transforms: list[InputTransform], control: Control
    ) -> Inputs:
        if control == "zeroed":
            points, peaks = (np.zeros((0, rows.shape[1]), rows.dtype) for rows in scene.load_sweep(0)[1:])
            empty_history = encode_sweeps(self.detector, [SweepInput(0, points, peaks)]) * WINDOW_SWEEPS
            return concatenate_inputs(
                [build_window_inputs(empty_history, self.period_mps, transforms)] * len(scene.windows)
            )
        if control not in ("real", "shuffled"):
            return self._load_cached_inputs(scene, [*transforms, control])
        inputs = self._load_cached_inputs(scene, transforms)
        if control == "real":
            return inputs
        # A cyclic permutation of the scene's windows, so that none keeps its own inputs.
        order = torch.from_numpy(
            np.random.default_rng(int(compute_digest(scene.scene.id), 16)).permutation(len(scene.windows))
        )
        return Inputs(*(field[order.roll(1)[order.argsort()]] for field in inputs))

    def _load_cached_inputs(self, scene: SnapshotScene, transforms: list[InputTransform]) -> Inputs:
        path = self.cache_directory / f"{'-'.join([scene.stem.name, 'inputs', *transforms])}.safetensors"
        if not path.exists():
            sweeps = list(self._iter_encoded_sweeps(scene))
            windows = [[sweeps[index] for index in window.sweeps] for window in scene.windows]
            save_tensors(
                path,
                concatenate_inputs(
                    [build_window_inputs(history, self.period_mps, transforms) for history in windows]
                )._asdict(),
            )
        return Inputs(**read_tensors(path, _RECOVERY_HINT)[0])

    def _iter_encoded_sweeps(self, scene: SnapshotScene) -> Iterator[EncodedSweep]:
        path = self.cache_directory / f"{scene.stem.name}-proposals.safetensors"
        sweep_count = len(scene.index.times_us)
        if not path.exists():
            proposals = self.detector.predict_proposals(
                scene.load_sweep(index).points for index in range(sweep_count)
            )
            fields = zip(SweepProposals._fields, zip(*proposals, strict=True), strict=True)
            save_tensors(path, {name: torch.from_numpy(np.stack(values)) for name, values in fields})
        tensors = read_tensors(path, _RECOVERY_HINT)[0]
        for index in range(sweep_count):
            yield EncodedSweep(
                scene.load_sweep(index).radar_peaks,
                SweepProposals(**{name: rows[index].numpy() for name, rows in tensors.items()}),
            )
