"""Kill all of a job's processes, even when their supervisor is killed.

They are identified by a token in their environment. Process groups and parent pids are insufficient: torchrun
starts each worker in its own session, and an orphan loses its parent.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

_TOKEN_VARIABLE = "DOPPLERLENS_JOB_TOKEN"

# A detached process receives neither SIGINT nor SIGHUP from the terminal.
DETACHED_POPEN_OPTIONS: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    DETACHED_POPEN_OPTIONS = {
        "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    }


def kill_processes(token: str) -> None:
    """Kill the processes whose environment has `token`, and wait until they have exited."""
    while processes := _find_processes(token):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.02)


def _find_processes(token: str) -> list[psutil.Process]:
    processes = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):  # owned by another user, or already exited
            if (process := psutil.Process(pid)).environ().get(_TOKEN_VARIABLE) == token:
                processes.append(process)
    return processes


@contextmanager
def run_watchdog(token: str) -> Iterator[dict[str, str]]:
    """Yield an environment whose processes are killed when this block or this process exits."""
    command = [sys.executable, "-P", "-m", __name__, token]
    devnull = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=devnull, stderr=devnull, **DETACHED_POPEN_OPTIONS
    ):
        try:
            yield {**os.environ, _TOKEN_VARIABLE: token}
        finally:
            kill_processes(token)


if __name__ == "__main__":
    sys.stdin.buffer.read()  # returns when the supervisor's end of the pipe closes, even if it is killed
    kill_processes(sys.argv[1])
