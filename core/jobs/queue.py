"""Detect the devices without importing torch, and run one job at a time on each, in a per-user FIFO queue.

Each supervisor holds the lock of its queue entry from enqueueing until its job has ended.
"""

import os
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import msgspec

from dopplerlens.core.jobs import state_files
from dopplerlens.core.jobs.records import Device
from dopplerlens.core.jobs.watchdog import kill_processes
from dopplerlens.core.utils.files import get_data_home

_GPU_QUERY_COMMAND = ("nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits")
_QUERY_TIMEOUT_S = 20


def resolve_device(device: Device) -> Device:
    """Return `device`, or for `auto` the one that torch will pick."""
    if device != "auto":
        return device
    if get_gpu_memory_gib() is not None:
        return "cuda"
    return "mps" if (platform.system(), platform.machine()) == ("Darwin", "arm64") else "cpu"


def get_gpu_memory_gib() -> float | None:
    """Return the memory of the smallest visible NVIDIA GPU: 0 if it is unreported, None without a GPU."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible_ids = [name.strip() for name in (visible_devices or "").split(",")]
    # The query lists neither the name nor the memory of a MIG partition.
    is_partition = visible_ids[0].startswith("MIG-")
    sizes_mib = [
        int(size_mib) if size_mib.isdecimal() and not is_partition else 0
        for index, uuid, size_mib in _query_gpus()
        if visible_devices is None
        or is_partition
        or index in visible_ids
        or any(uuid.startswith(name) for name in visible_ids if name)
    ]
    return min(sizes_mib) / 1024 if sizes_mib else None


@cache
def _query_gpus() -> list[tuple[str, str, str]]:
    """Return the index, UUID and memory in MiB of each GPU, as `nvidia-smi` prints them."""
    try:
        result = subprocess.run(
            _GPU_QUERY_COMMAND, capture_output=True, text=True, timeout=_QUERY_TIMEOUT_S, check=True
        )
    except (OSError, subprocess.SubprocessError):  # absent, or installed without a working driver
        return []
    return re.findall(r"^(\d+), (\S+), (.+)$", result.stdout, re.MULTILINE)


class QueueEntry(msgspec.Struct, frozen=True):
    number: int  # the position in the queue; a lower number runs first
    token: str  # `Attempt.token`
    title: str
    device: str
    gpus: frozenset[str]  # the entries of CUDA_VISIBLE_DEVICES; empty for all GPUs

    def has_device_conflict(self, other: "QueueEntry") -> bool:
        shares_gpu = bool(self.gpus & other.gpus) or not self.gpus or not other.gpus
        return self.device == other.device and shares_gpu


def _get_queue_directory() -> Path:
    return get_data_home() / "jobs" / "queues" / platform.node()  # machines may share a home directory


@contextmanager
def enqueue_job(token: str, title: str, device: Device) -> Iterator[None]:
    """Keep a queue entry for `token` until the block exits. This does not wait for the device."""
    directory = _get_queue_directory()
    device = resolve_device(device)
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "") if device == "cuda" else ""
    with state_files.create_mutex(directory):
        number = max((entry.number for entry in _load_entries(directory)), default=0) + 1
        entry = QueueEntry(number, token, title, device, frozenset(visible_devices.replace(",", " ").split()))
        (directory / f"{token}.json").write_bytes(msgspec.json.encode(entry))
        lock = state_files.try_acquire_lock(directory / f"{token}.lock")
    assert lock
    try:
        yield
    finally:
        with state_files.create_mutex(directory):
            lock.release()
            _remove_entry(directory, token)


def list_blocking_entries(token: str) -> list[QueueEntry]:
    """Return the entries that the job with `token` waits for, oldest first."""
    with state_files.create_mutex(directory := _get_queue_directory()):
        entries = _load_entries(directory)
    job_entry = next((entry for entry in entries if entry.token == token), None)
    return [
        other
        for other in entries
        if job_entry and other.number < job_entry.number and other.has_device_conflict(job_entry)
    ]


def _load_entries(directory: Path) -> list[QueueEntry]:
    """Return the active entries in queue order, and clean up those whose supervisor has exited."""
    entries = []
    for path in directory.glob("*.json"):
        if state_files.is_lock_held(path.with_suffix(".lock")):
            entries.append(msgspec.json.decode(path.read_bytes(), type=QueueEntry))
        else:
            # Its supervisor was killed, and perhaps its watchdog too. The device is free only after this.
            kill_processes(path.stem)
            _remove_entry(directory, path.stem)
    return sorted(entries, key=lambda entry: entry.number)


def _remove_entry(directory: Path, token: str) -> None:
    for suffix in (".json", ".lock"):
        with suppress(OSError):
            (directory / f"{token}{suffix}").unlink()
