"""Real training jobs, on a network small enough for tests."""

import json
from contextlib import contextmanager, redirect_stdout
from unittest.mock import patch

from safetensors.numpy import load_file

from dopplerlens.core.jobs import process, state_files
from dopplerlens.core.jobs.control import run_in_foreground
from dopplerlens.core.jobs.records import LaunchConfig
from dopplerlens.training.jobs import execute_job
from dopplerlens.training.starting import Training, prepare_training

TINY_RECIPE = {
    "width": 4,
    "dense": False,
    "steps": 24,
    "batch": 2,
    "accumulate": 2,
    "checkpoint_every": 4,
    "precision": "fp32",
}


@contextmanager
def run_jobs_in_process():
    """Run supervised jobs in this process, which saves importing torch in a subprocess for each."""

    def execute_in_process(run, *_):
        with (run / state_files.LOG_FILE).open("a", encoding="utf-8") as log, redirect_stdout(log):
            execute_job(run)
        assert not state_files.has_flag(run, "stopped-early")
        return state_files.Outcome("finished")

    with patch.object(process, "execute_command", execute_in_process), patch.dict("os.environ"):
        yield


def write_tiny_recipe(path, **overrides):
    path.write_text(
        "".join(f"{name} = {json.dumps(value)}\n" for name, value in (TINY_RECIPE | overrides).items())
    )
    return str(path)


def prepare_tiny_run(project, run, processes=1, packed=False, **overrides):
    training = Training(recipe=write_tiny_recipe(run.with_suffix(".toml"), **overrides), packed=packed)
    return prepare_training(project, training, run, LaunchConfig("cpu", processes))


def train_tiny_model(project, run, **options):
    final_status = run_in_foreground(prepare_tiny_run(project, run, **options))
    assert final_status.state == "finished", (run / "log.txt").read_text()
    return run


def load_run_weights(run):
    return load_file(run / "model.safetensors")
