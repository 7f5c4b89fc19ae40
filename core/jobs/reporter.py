"""Report progress, metrics and errors from a job's worker process, and poll for stop requests."""

import math
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from dopplerlens.core.jobs import explanations, state_files
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Cancelled

_WRITE_INTERVAL_S = 0.25
_MIN_ELAPSED_FOR_ETA_S = 2.0


class Reporter:
    """The writer of a job's state files. Only the main process reports; any may use `handle_errors`."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory
        self._stage = ""
        self._written_s = -math.inf
        self._stage_starts: dict[str, tuple[float, float]] = {}  # by stage: start time and fraction

    def report_progress(self, stage: str, fraction: float) -> None:
        now_s = time.monotonic()
        # A resumed job starts at a non-zero fraction, so the rate counts only the progress since then.
        if stage not in self._stage_starts or fraction <= self._stage_starts[stage][1]:
            self._stage_starts[stage] = (now_s, fraction)
        if stage == self._stage and fraction < 1 and now_s - self._written_s < _WRITE_INTERVAL_S:
            return
        self._stage = stage
        self._written_s = now_s
        start_s, start_fraction = self._stage_starts[stage]
        elapsed_s = now_s - start_s
        remaining_s = (
            elapsed_s * max(1 - fraction, 0) / (fraction - start_fraction)
            if elapsed_s > _MIN_ELAPSED_FOR_ETA_S
            else None
        )
        with suppress(PermissionError):  # on Windows, while the GUI reads the file; the next call retries
            state_files.write_state(
                self._run_directory, state_files.ProgressRecord(stage, float(fraction), remaining_s)
            )

    def report_progress_or_stop(self, stage: str, fraction: float) -> None:
        """Report progress, and raise `Cancelled` if a stop was requested."""
        self.report_progress(stage, fraction)
        if self.is_stop_requested():
            raise Cancelled

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        """Append `values` to the metrics file. `val_<metric>` is plotted against `static_<metric>`."""
        record = state_files.MetricsRecord(int(step), {name: float(value) for name, value in values.items()})
        with (self._run_directory / state_files.METRICS_FILE).open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")

    def is_stop_requested(self) -> bool:
        return state_files.has_flag(self._run_directory, "stop")

    def mark_stopped_early(self) -> None:
        """Record that work remains, so that exit code 0 means stopped rather than finished."""
        state_files.set_flag(self._run_directory, "stopped-early")

    @contextmanager
    def handle_stop(self) -> Iterator[None]:
        """Catch `Cancelled`, and mark the job as stopped early."""
        try:
            yield
        except Cancelled:
            self.mark_stopped_early()

    @contextmanager
    def handle_errors(self) -> Iterator[None]:
        """Record an exception as the job's `Failure`, and exit with code 1."""
        try:
            yield
        except Exception as error:
            explanation = explanations.describe_error(error)
            with suppress(OSError):  # the disk may be full
                # Keep the first failure, which is the cause. The others are lost connections.
                if not state_files.read_state(self._run_directory, state_files.Failure):
                    state_files.try_write_state(self._run_directory, state_files.Failure(explanation))
                if not isinstance(error, UserError):
                    traceback.print_exc()
                print(f"Error: {explanation}", file=sys.stderr)
            sys.exit(1)
