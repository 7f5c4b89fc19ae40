"""Train, resume and query a tiny model of each kind on a device, and compare the results with the CPU's."""

from contextlib import redirect_stdout
from io import StringIO

import numpy as np
from accelerate.state import AcceleratorState
from safetensors.numpy import load_file
from support import radar4d, training
from support.tiny_qwen import save_tiny_qwen

from dopplerlens.core.jobs.records import LaunchConfig
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.jobs.status import CurveReader
from dopplerlens.core.questions.records import Question
from dopplerlens.core.snapshots.pixel_snapshot import SNAPSHOT_DIRECTORY, open_label_snapshot
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS, open_radar_snapshot
from dopplerlens.training.runs import load_network
from dopplerlens.training.starting import Training, prepare_training, run_training

MODEL_KINDS = ("compact", "star", "radar4d")


class StopAfterCheckpoint(Reporter):
    def is_stop_requested(self):
        return (self._run_directory / "checkpoint.safetensors").exists()


def get_tiny_settings(kind, directory):
    if kind == "star":
        base = save_tiny_qwen(directory / "base")
        sizes = {"longest_side_px": 192, "labels": 2, "scored": 2, "validation_clips": 2}
        return sizes | {"base": base, "steps": 8, "checkpoint_every": 3}
    if kind == "radar4d":
        return radar4d.TINY_RECIPE | {"base": radar4d.save_tiny_language_model(directory / "base")}
    return training.TINY_RECIPE | {"steps": 8, "scored": 20}


def train_run(project, kind, settings, run, device, reporters=(Reporter,)):
    """Prepare `run`, start or resume it once with each class in `reporters`, and return it."""
    changes = tuple(f"{name}={value}" for name, value in settings.items())
    prepare_training(
        project, Training(kind, changes=changes, recipe=_get_preset(kind)), run, LaunchConfig(device)
    )
    for reporter in reporters:
        try:
            with redirect_stdout(StringIO()):
                run_training(run, reporter(run))
        finally:
            AcceleratorState._reset_state(True)  # It fixes one device and precision per process.
    return run


def _get_preset(kind):
    return "default" if kind == "compact" else "cpu"


def read_first_loss(run):
    curves = CurveReader(run).read_curves()
    return curves.get("proposal_loss", curves["loss"])[1][0]


def read_weights(run):
    checkpoint = load_file(run / "checkpoint.safetensors")
    return np.concatenate([checkpoint[name].ravel() for name in sorted(checkpoint) if "weights/" in name])


def compute_outputs(kind, run, device):
    """Return a model's probabilities of motion, or its speeds in m/s, on held-out data."""
    model = load_network(str(run), device)
    if kind == "radar4d":
        scene = open_radar_snapshot(run / WINDOWS).scenes["val"][0]
        windows = [[scene.load_sweep(index) for index in window.sweeps] for window in scene.windows[:4]]
        predictions = [model.predict_scene(sweeps, None) for sweeps in windows]
        return np.array([prediction.answers["direct"]["radial_relative_mps"] for prediction in predictions])
    snapshot = open_label_snapshot(run / SNAPSHOT_DIRECTORY)
    questions = [
        Question(sample.frame, u, v, sample.clip, "ground")
        for sample in snapshot.get_samples("val")[-2:]
        for u, v in snapshot.get_labels(sample).uv[:4].tolist()
    ]
    return np.array([answer.moving_probability for answer in model.answer(questions)])


def compare_with_cpu(project, kind, directory, device):
    """Return relative differences of losses and weights, and the largest absolute difference of outputs."""
    settings = get_tiny_settings(kind, directory)

    def train_variant(name, run_device, precision, *reporters):
        arguments = project, kind, settings | {"precision": precision}, directory / name, run_device
        return train_run(*arguments, (*reporters, Reporter))

    cpu_loss = read_first_loss(train_variant("cpu", "cpu", "fp32"))
    precisions = ("fp32", "bf16") if device == "cpu" else ("fp32", "bf16", "fp16")
    runs = {precision: train_variant(precision, device, precision) for precision in precisions}
    differences = {f"{name}_loss": abs(read_first_loss(run) / cpu_loss - 1) for name, run in runs.items()}
    resumed = read_weights(train_variant("resumed", device, precisions[-1], StopAfterCheckpoint))
    uninterrupted = read_weights(runs[precisions[-1]])
    differences["resumed_weights"] = np.linalg.norm(resumed - uninterrupted) / np.linalg.norm(uninterrupted)
    expected, actual = (compute_outputs(kind, runs["fp32"], name) for name in ("cpu", device))
    differences["outputs"] = np.abs(actual - expected).max()
    return {name: float(value) for name, value in differences.items()}
