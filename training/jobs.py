"""Entry point of a job process. It needs only the run directory: no Qt, dataset reader or project."""

import atexit
import os
import sys
from collections.abc import Callable
from pathlib import Path

from dopplerlens.core.datasets.availability import format_unavailable_message, is_unavailable
from dopplerlens.core.jobs.records import Job, read_job
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.utils.errors import DatasetError, MissingSensorFileError
from dopplerlens.training import disable_openmp_spinning


def execute_job(run: Path) -> None:
    disable_openmp_spinning()
    reporter = Reporter(run)
    with reporter.handle_errors():  # includes the imports, since a server may lack a library
        job = read_job(run)
        try:
            _import_job_handler(job)(run, reporter)
        except MissingSensorFileError as error:
            if job.data and is_unavailable(Path(job.data)):
                raise DatasetError(f"{format_unavailable_message(Path(job.data))} Then resume.") from error
            raise


def _import_job_handler(job: Job) -> Callable[[Path, Reporter], None]:
    if job.kind == "stress":
        from dopplerlens.training.stressing import run_stress

        return run_stress
    if job.kind == "segment":
        from dopplerlens.training.camera.cached_segmenter import run_segmentation

        return run_segmentation
    if job.kind == "eval":
        from dopplerlens.training.evaluating import run_evaluation

        return run_evaluation
    from dopplerlens.training.starting import run_training

    return run_training


if __name__ == "__main__":
    # After a successful job and the libraries' exit handlers, skip the interpreter's teardown, which takes
    # over a second with torch. Output is unbuffered.
    atexit.register(os._exit, 0)
    try:
        execute_job(Path(sys.argv[1]))
    except BaseException:
        atexit.unregister(os._exit)
        raise
