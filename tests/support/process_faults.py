"""Fault-injection helpers: run CLI commands in subprocesses, watch their files, and fill their disk."""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from support import radar4d, training

SPECIAL_CHARACTERS = """it's "a" [b] (c) {d} $HOME 100%s x=y 雷达 ж"""
_OUTPUT_PATTERNS = (
    "*model.safetensors",
    "proposals.safetensors",
    "*.parquet",
    "*.csv",
    "*.jsonl",
    "*.png",
    "*.html",
)
_IGNORED_FILES = {"metrics.jsonl"}  # A resumed run logs the steps after its checkpoint twice.


def start_cli(*arguments):
    command = [sys.executable, "-m", "dopplerlens.app", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_error(process):
    """Wait for `process`, and return its error message, or None if it succeeded.

    Assert that the message has at most two lines and no traceback.
    """
    stderr = process.communicate()[1]
    if not process.returncode:
        return None
    error = stderr[stderr.find("Error: ") :].strip()  # Skip any preceding warning or estimate.
    is_concise = "Traceback" not in stderr and error.startswith("Error: ") and error.count("\n") < 2
    assert is_concise, f"code {process.returncode}: {stderr}"
    return error


def run_cli_process(*arguments):
    error = wait_for_error(start_cli(*arguments))
    assert error is None, error


def format_set_options(values):
    return [argument for name, value in values.items() for argument in ("--set", f"{name}={value}")]


def build_tiny_job_commands(data, kradar, model, language_model, vision_model):
    """Return the CLI arguments of a small job of each kind, without --out and --project."""
    radar_options = format_set_options(radar4d.TINY_RECIPE | {"base": language_model})
    star_options = format_set_options({"base": vision_model, "checkpoint_every": 2, "scored": 4, "steps": 6})
    return {
        "compact": ["train", "compact", data, *format_set_options(training.TINY_RECIPE)],
        "eval": ["eval", data, "--model", model],
        "stress": ["stress", data, "--model", model, "--split", "val", "--weather", "fog"],
        "radar4d": ["train", "radar4d", kradar, *radar_options],
        "star": ["train", "star", data, "--recipe", "cpu", *star_options],
        "audit": ["audit", kradar, *radar_options, "--seed", "1", "--seed", "2", "--ablation", "none"],
    }


def hash_outputs(output_path):
    """Return the SHA-256 of each model, table and image at or below `output_path`, by relative path."""
    paths = (
        [output_path]
        if output_path.is_file()
        else [path for pattern in _OUTPUT_PATTERNS for path in output_path.rglob(pattern)]
    )
    return {
        str(path.relative_to(output_path)): hashlib.sha256(_read_comparable_bytes(path)).hexdigest()
        for path in paths
        if path.name not in _IGNORED_FILES
    }


def _read_comparable_bytes(path):
    if path.suffix != ".safetensors":
        return path.read_bytes()
    content = path.read_bytes()  # Skip the header, whose metadata order is not deterministic.
    return content[8 + int.from_bytes(content[:8], "little") :]


def find_leftover_files(directory):
    return [str(path.relative_to(directory)) for path in directory.rglob(".partial-*")]


def watch_file_changes(directory, process):
    """Yield each time a file below `directory` changes, until `process` exits."""
    previous_entries = None
    while process.poll() is None:
        entries = set()
        for parent, _, names in os.walk(directory):
            for name in ("", *names):
                with suppress(OSError):
                    entries.add((parent, name, Path(parent, name).stat().st_mtime_ns))
        if previous_entries is not None and entries != previous_entries:
            yield
        previous_entries = entries
        time.sleep(0.004)


def wait_for_exit(processes):
    deadline = time.monotonic() + 30
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process.cmdline()} is still running"
                time.sleep(0.05)


@contextmanager
def fill_disk(disk, free_bytes):
    """Fill the file system of `disk` for the duration of the block, leaving `free_bytes` free."""
    filler_path = disk / "filler"
    with filler_path.open("wb") as file:
        if (size := shutil.disk_usage(disk).free - free_bytes) > 0:
            os.posix_fallocate(file.fileno(), 0, size)
    try:
        yield
    finally:
        filler_path.unlink()
