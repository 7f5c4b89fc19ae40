"""Run directories whose jobs are real processes that execute a stub training loop."""

import json
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from dopplerlens.core.jobs import control
from dopplerlens.core.jobs.records import Job, LaunchConfig, save_job
from dopplerlens.core.jobs.status import get_status, list_runs
from dopplerlens.core.utils.errors import UserError

STUB_ENTRY_POINT = (str(Path(__file__).with_name("stub_job.py")),)
CPU_LAUNCH = LaunchConfig("cpu")


def make_run(run, launch=CPU_LAUNCH, kind="train", **plan):
    """Create run directory `run`, whose job calls `stub_job.run_stub_job(**plan)`."""
    save_job(run, Job(kind, run.name, launch))
    (run / "plan.json").write_text(json.dumps(plan))
    return run


@contextmanager
def use_stub_jobs(tmp_path, monkeypatch):
    """Yield a factory of run directories, and cancel every job on exit.

    The paths contain quotes and non-ASCII characters, to expose quoting errors.
    """
    monkeypatch.setattr(control, "ENTRY_POINT", STUB_ENTRY_POINT)
    yield lambda name="run", **plan: make_run(tmp_path / 'it\'s "Läufe" 走' / name, **plan)
    for run in list_runs():
        with suppress(UserError):
            control.cancel_job(run)
            control.wait_for_job(run)


def poll_until(condition, timeout_s=90):
    """Return the first truthy result of `condition()`, and fail after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition!r} was still false after timeout_s={timeout_s}"
        time.sleep(0.02)
    return result


def wait_until_holding(run):
    """Wait until the stub job blocks before its last step, and return `run`."""
    poll_until(lambda: get_status(run).stage == "Holding")
    return run


def get_job_process(run, name="0"):
    """Return the stub job's process with the rank `name`, or its subprocess if `name` is "child"."""
    return psutil.Process(int((run / f"{name}.pid").read_text()))


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
