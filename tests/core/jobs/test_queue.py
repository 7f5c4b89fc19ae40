import os

import pytest

from dopplerlens.core.jobs import queue
from dopplerlens.training.recipes import load_recipe

TWO_GPUS = "echo '0, GPU-aa11, 81559'; echo '1, GPU-bb22, 8188'"


@pytest.fixture(autouse=True)
def clear_gpu_cache():
    queue._query_gpus.cache_clear()
    yield
    queue._query_gpus.cache_clear()


@pytest.mark.parametrize(
    ("script", "visible", "expected_device", "expected_preset"),
    [
        ("echo 'NVIDIA-SMI has failed'; exit 9", None, "cpu", "cpu"),
        ("echo 'No devices were found'", None, "cpu", "cpu"),
        ("echo '0, GPU-aa11, 24564'", None, "cuda", "lora"),
        ("echo '0, GPU-aa11, [N/A]'", None, "cuda", "cpu"),
        (TWO_GPUS, None, "cuda", "cpu"),
        (TWO_GPUS, "0", "cuda", "lora"),
        (TWO_GPUS, "GPU-aa", "cuda", "lora"),
        (TWO_GPUS, "MIG-cc33", "cuda", "cpu"),
        (TWO_GPUS, "", "cpu", "cpu"),
        (TWO_GPUS, "-1", "cpu", "cpu"),
    ],
)
def test_the_default_recipe_needs_a_working_gpu_with_enough_memory(
    tmp_path, monkeypatch, script, visible, expected_device, expected_preset
):
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert queue.resolve_device("auto") == expected_device
    assert load_recipe("star") == load_recipe("star", expected_preset)
