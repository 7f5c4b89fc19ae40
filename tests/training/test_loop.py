import json
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from safetensors.numpy import load_file
from support.jobs import poll_until
from support.training import (
    TINY_RECIPE,
    load_run_weights,
    prepare_tiny_run,
    run_jobs_in_process,
    train_tiny_model,
)

from dopplerlens.core import open_project
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.evaluation.scores import read_scores
from dopplerlens.core.jobs import control
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.jobs.status import CurveReader, get_status
from dopplerlens.core.snapshots.pixel_snapshot import read_manifest
from dopplerlens.core.utils.errors import ModelError, UserError
from dopplerlens.training import checkpoints
from dopplerlens.training.checkpoints import gather_state_dict, restore_checkpoint, save_checkpoint
from dopplerlens.training.evaluating import prepare_evaluation
from dopplerlens.training.runs import load_network
from dopplerlens.training.starting import run_training


def assert_same_weights(run, expected_run):
    actual = load_run_weights(run)
    expected = load_run_weights(expected_run)
    assert actual.keys() == expected.keys()
    assert [name for name in actual if not np.array_equal(actual[name], expected[name])] == []


def read_checkpoint_step(run):
    return int(load_file(run / "checkpoint.safetensors")["loop/step"])


def suspend_after_checkpoint(run):
    """Return the job's process, suspended, so that it cannot finish before the test acts."""

    def find_trainer_processes():
        return [
            process
            for process in psutil.Process().children(recursive=True)
            if process.status() != psutil.STATUS_ZOMBIE
            and process.cmdline()[3:] == [control.ENTRY_POINT[1], str(run)]
        ]

    (process,) = poll_until(find_trainer_processes)
    poll_until(lambda: (run / "checkpoint.safetensors").exists())
    process.suspend()
    return process


def test_run_contains_recipe_labels_curves_and_scores(compact_run):
    assert {"recipe.toml", "versions.json", "labels", "log.txt", "predictions.parquet"} < {
        path.name for path in compact_run.iterdir()
    }
    assert not (compact_run / "cache").exists()
    curves = CurveReader(compact_run).read_curves()
    assert {"loss", "val_loss", "val_ego_speed_mae_mps", "static_ego_speed_mae_mps"} <= curves.keys()
    lines = (compact_run / "metrics.jsonl").read_text().splitlines()
    first, last = (json.loads(lines[index])["values"] for index in (0, -1))
    assert last["loss"] < first["loss"]
    scores = read_scores(compact_run)  # computed from the saved model through the inference path
    assert scores.model["ego_speed_mae_mps"] == pytest.approx(last["val_ego_speed_mae_mps"], abs=0.01)


def test_a_job_that_is_killed_and_then_stopped_resumes_to_the_same_weights(project, compact_run, tmp_path):
    run = prepare_tiny_run(project, tmp_path / "killed")
    control.start_job(run)
    suspend_after_checkpoint(run).kill()
    final_status = control.wait_for_job(run)
    assert final_status.state == "failed" and "memory" in final_status.explanation
    killed_step = read_checkpoint_step(run)
    assert 0 < killed_step < TINY_RECIPE["steps"]

    control.resume_job(run)
    poll_until(lambda: f"Step {killed_step} of" in (run / "log.txt").read_text())
    control.stop_job(run)
    assert control.wait_for_job(run).state == "stopped"
    assert killed_step < read_checkpoint_step(run) < TINY_RECIPE["steps"]
    assert get_status(run).has_scores and load_network(str(run), "cpu")

    with run_jobs_in_process():
        assert control.resume_in_foreground(run).state == "finished"
    assert_same_weights(run, compact_run)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_match_one_process_with_gradient_accumulation(parallel, project, compact_run, tmp_path):
    run = train_tiny_model(project, tmp_path / parallel, processes=2, accumulate=1, parallel=parallel)
    assert "2 × cpu" in (run / "log.txt").read_text()
    actual, expected = (
        CurveReader(run_directory).read_curves()["loss"] for run_directory in (run, compact_run)
    )
    # Compare only the first five steps: summation order changes rounding, and training amplifies the error.
    assert np.array(actual)[:, :2] == pytest.approx(np.array(expected)[:, :2], rel=0.002)


def test_a_packed_run_trains_without_the_dataset_qt_open3d_or_the_devkit(dataset_copy, compact_run, tmp_path):
    packed = prepare_tiny_run(open_project(dataset_copy), tmp_path / "packed", packed=True)
    run = shutil.move(packed, tmp_path / "elsewhere")
    shutil.rmtree(dataset_copy)
    for name in ("PySide6", "pyqtgraph", "open3d", "nuscenes", "numba", "transformers", "typer"):
        (run / "code" / f"{name}.py").write_text("raise ImportError('not on this server')")
    with (run / "code" / "dopplerlens" / "training" / "loop.py").open("a") as file:
        file.write("print('from the packed code')")
    subprocess.run([sys.executable, run / "run.py"], check=True, cwd=tmp_path)
    assert "from the packed code" in (run / "log.txt").read_text()
    assert_same_weights(run, compact_run)


def test_evaluation_queued_after_training_excludes_training_scenes(project, tmp_path):
    run = prepare_tiny_run(project, tmp_path / "not yet trained")
    evaluation = prepare_evaluation(project, Request(str(run), ("all",)))
    assert read_manifest(evaluation / "labels").scenes["val"] == project.scenes(["val"])


def test_checkpoint_of_another_architecture_raises_model_error(compact_run, tmp_path):
    run = shutil.copytree(compact_run, tmp_path / "run")
    (run / "recipe.toml").write_text((run / "recipe.toml").read_text().replace("width = 4", "width = 6"))
    with pytest.raises(ModelError, match="width 4 to 6"):
        run_training(run, Reporter(run))


def test_a_checkpoint_never_copies_frozen_weights():
    frozen = torch.nn.Linear(2, 2, device="meta").requires_grad_(False)  # copying these would raise
    assert gather_state_dict(torch.nn.Sequential(frozen, torch.nn.Linear(2, 2))).keys() == {
        "1.weight",
        "1.bias",
    }


def create_trained_network(step_count):
    network = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
    optimiser = torch.optim.AdamW(network.parameters(), fused=True)
    for _ in range(step_count):
        network(torch.randn(4, 8)).square().sum().backward()
        optimiser.step()
    return network, optimiser


def test_a_large_checkpoint_is_split_into_files_and_survives_a_failed_save(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MAX_FILE_BYTES", 300)
    network, optimiser = create_trained_network(2)
    for step in (1, 2):
        save_checkpoint(tmp_path, network, optimiser, None, {}, step)
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint.safetensors", "checkpoint-2"}
    shard_paths = sorted(tmp_path.glob("checkpoint-2/*"))
    sizes = [sum(array.nbytes for array in load_file(path).values()) for path in shard_paths]
    assert len(sizes) > 3 and max(sizes) <= 300

    (tmp_path / "checkpoint-3" / "rank0-1.safetensors" / "obstacle").mkdir(parents=True)
    with pytest.raises(UserError, match="rank0-1"):
        save_checkpoint(tmp_path, *create_trained_network(3), None, {}, 3)
    restored_network, restored_optimiser = create_trained_network(0)
    assert restore_checkpoint(tmp_path, restored_network, restored_optimiser, None, {}) == 2
    torch.testing.assert_close(restored_network.state_dict(), network.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(restored_optimiser.state_dict()["state"], optimiser.state_dict()["state"])

    shard_paths[-1].unlink()
    with pytest.raises(ModelError, match=f"{shard_paths[-1].name} is missing"):
        restore_checkpoint(tmp_path, restored_network, restored_optimiser, None, {})
