"""Measure the duration of a call, and the duration and peak memory of a process process_tree."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import psutil

TESTS_DIRECTORY = Path(__file__).parents[1]


class ProcessMeasurement(NamedTuple):
    seconds: float
    peak_gb: float
    output: str
    cpu_seconds: float


def measure_wall_s(function, *arguments):
    start_s = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_s


def measure_cpu_s(function, *arguments):
    start_s = time.process_time()
    function(*arguments)
    return time.process_time() - start_s


def measure_process(*arguments, home):
    """Run Python with `arguments`. A stdout line `READY <time.time()>` overrides the end time."""
    python_path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(TESTS_DIRECTORY))))
    environment = os.environ | {"DOPPLERLENS_HOME": str(home), "PYTHONPATH": python_path}
    with tempfile.TemporaryFile("w+") as output:
        start_s = time.time()
        peak_bytes = 0
        cpu_start_s = _get_children_cpu_s()
        process = psutil.Popen([sys.executable, "-B", *map(str, arguments)], stdout=output, env=environment)
        for poll_index in count():
            if process.poll() is not None:
                break
            with suppress(psutil.Error):
                if poll_index % 8 == 0:  # Listing child processes competes for CPU with the measured command.
                    process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(
                    peak_bytes,
                    sum(member.memory_info().rss for member in process_tree if member.is_running()),
                )
            time.sleep(0.01 if time.time() - start_s < 1 else 0.05)
        end_s = time.time()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, arguments)
        output.seek(0)
        text = output.read()
    ready_times_s = [float(line.split()[1]) for line in text.splitlines() if line.startswith("READY")]
    return ProcessMeasurement(
        (ready_times_s[0] if ready_times_s else end_s) - start_s,
        peak_bytes / 1e9,
        text,
        _get_children_cpu_s() - cpu_start_s,
    )


def _get_children_cpu_s():
    times = os.times()
    return times.children_user + times.children_system
