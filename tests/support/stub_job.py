"""A stub training loop, configured by `plan.json` in its run directory."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.utils.errors import UserError

ERRORS = {
    "user": UserError("Scene 7 is in both splits. Take it out of one."),
    "bug": ZeroDivisionError("<b>division</b> by zero"),
}


def run_stub_job(
    run,
    reporter,
    steps=3,
    pause_s=0.0,
    hold=False,
    ignore_stop=False,
    spawn_child=False,
    error=None,
    error_rank=None,
):
    """Run `steps` steps, resuming from the checkpoint if there is one.

    With `hold`, block before the last step until `run` contains a file named `go`. With `ignore_stop`,
    ignore stop requests. With `spawn_child`, spawn a subprocess in a new session. `error` names the entry of
    `ERRORS` to raise, on every rank or on `error_rank`.
    """
    rank = int(os.environ.get("RANK", 0))
    if spawn_child:
        child_process = subprocess.Popen(
            [sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True
        )
        (run / "child.pid").write_text(str(child_process.pid))
    (run / f"{rank}.pid").write_text(str(os.getpid()))
    print(f"rank {rank} of {os.environ.get('WORLD_SIZE', 1)}: <b>größe</b>")
    if error and error_rank in (None, rank):
        raise ERRORS[error]
    if rank:
        return
    checkpoint = run / "checkpoint"
    for step in range(int(checkpoint.read_text()) if checkpoint.exists() else 0, steps):
        while hold and step == steps - 1 and not (run / "go").exists():
            reporter.report_progress("Holding", step / steps)
            if reporter.is_stop_requested() and not ignore_stop:
                reporter.mark_stopped_early()
                (run / "model.json").write_text("{}")
                return
            time.sleep(0.02)
        report_step(reporter, step, steps)
        checkpoint.write_text(str(step + 1))
        time.sleep(pause_s)
    (run / "model.json").write_text("{}")


def report_step(reporter, step, steps):
    decay = math.exp(-4 * step / steps)
    print(f"step {step}")
    reporter.report_progress("Training", step / steps)
    reporter.log_metrics(step, {"loss": 0.2 + decay + 0.05 * math.sin(step)})
    if step % max(steps // 10, 1) == 0:
        scores = {"val_balanced_accuracy": 0.9 - 0.4 * decay, "val_mover_radial_mae_mps": 2 + 4 * decay}
        baselines = {"static_balanced_accuracy": 0.5, "static_mover_radial_mae_mps": 6.2}
        reporter.log_metrics(step, {"val_loss": 0.3 + decay, **scores, **baselines})


if __name__ == "__main__":
    run_directory = Path(sys.argv[1])
    job_reporter = Reporter(run_directory)
    with job_reporter.handle_errors():
        run_stub_job(run_directory, job_reporter, **json.loads((run_directory / "plan.json").read_text()))
