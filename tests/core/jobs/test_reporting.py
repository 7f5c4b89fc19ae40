import errno
import math
import platform
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from dopplerlens.core.jobs import explanations, reporter, state_files
from dopplerlens.core.jobs.queue import QueueEntry
from dopplerlens.core.jobs.records import LaunchConfig, SlurmConfig, read_job, register_run
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.jobs.status import CurveReader, LogReader, get_all_statuses, get_status
from dopplerlens.core.utils.errors import UserError


def test_curves_keep_the_latest_of_a_repeated_step(tmp_path):
    job_reporter = Reporter(tmp_path)
    reader = CurveReader(tmp_path)
    assert reader.read_curves() == {}
    for step in (1, 2, 3):
        job_reporter.log_metrics(step, {"loss": 9})
    assert reader.read_curves() == {"loss": ([1, 2, 3], [9, 9, 9])}
    job_reporter.log_metrics(2, {"loss": 4, "val_loss": math.inf})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "values": {"lo')
        file.flush()
        assert reader.read_curves()["loss"] == ([1, 2], [9, 4])
        file.write('ss": 1}}\nnot JSON\n')
    assert reader.read_curves()["loss"] == ([1, 2, 3], [9, 4, 1])
    assert math.isnan(reader.read_curves()["val_loss"][1][0])


def test_log_reader_reads_the_tail_without_splitting_utf8_characters(tmp_path):
    reader = LogReader(tmp_path, max_bytes=6)
    data = "a long line 走".encode()
    (tmp_path / "log.txt").write_bytes(data[:-1])
    assert reader.read_new_text() == "ine "
    (tmp_path / "log.txt").write_bytes(data)
    assert (reader.read_new_text(), reader.read_new_text()) == ("走", "")


def test_time_left_counts_only_the_work_since_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(reporter, "time", SimpleNamespace(monotonic=iter([0, 10, 10.01]).__next__))
    job_reporter = Reporter(tmp_path)
    for fraction in (0.5, 0.6, 0.7):
        job_reporter.report_progress("Training", fraction)
    assert state_files.read_state(tmp_path, state_files.ProgressRecord) == state_files.ProgressRecord(
        "Training", 0.6, pytest.approx(40)
    )


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (UserError("Take the scene out."), "Take the scene out."),
        (MemoryError(), "The job ran out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "The job ran out of memory"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "The GPU ran out"),
        (RuntimeError("MPS backend out of memory"), "The GPU ran out"),
        (OSError(errno.ENOSPC, "full"), "The disk is full"),
        (ValueError("bad shape\nsecond line"), "crashed: ValueError: bad shape."),
    ],
)
def test_the_first_error_becomes_the_explanation(tmp_path, error, message):
    for raised_error in (error, ConnectionError("closed by peer")):
        with pytest.raises(SystemExit, match="1"), Reporter(tmp_path).handle_errors():
            raise raised_error
    assert message in state_files.read_state(tmp_path, state_files.Failure).explanation


def test_killed_worker_takes_precedence_over_peer_errors():
    output = "E0102 16:26:46.5 2 torch/distributed/elastic/api.py:1] failed (exitcode: -9) local_rank: 1\n==="
    assert "out of memory" in explanations.describe_exit(1, output, "Connection closed by peer")


@pytest.mark.parametrize(
    ("host", "earlier_s", "message"), [(platform.node(), 3600, "was restarted"), ("gpu-7", 0, "on gpu-7")]
)
def test_job_without_an_exit_record_gets_an_explanation(create_run, host, earlier_s, message):
    run = create_run()
    assert get_status(run).explanation.startswith("Not started")
    state_files.reset_state(
        run, state_files.Attempt("token", host, psutil.boot_time() - earlier_s, in_slurm=False)
    )
    assert get_status(run).state == "interrupted"
    assert message in get_status(run).explanation


def test_disk_full_failure_is_reported_after_space_is_freed(create_run, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "full")

    state_files.reset_state(
        run := create_run(), state_files.Attempt("token", platform.node(), psutil.boot_time(), in_slurm=False)
    )
    with monkeypatch.context() as patch:
        patch.setattr(state_files, "write_state", raise_disk_full)
        with pytest.raises(SystemExit), Reporter(run).handle_errors():
            Reporter(run).report_progress("Training", 0.5)
    assert get_status(run).is_resumable and "disk is full" in get_status(run).explanation


def test_jobs_share_a_machine_only_on_different_gpus():
    zero, one, all_gpus = (QueueEntry(0, "", "", "cuda", frozenset(gpus)) for gpus in ("0", "1", ""))
    assert [zero.has_device_conflict(other) for other in (zero, one, all_gpus)] == [True, False, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "newer Dopplerlens"), ("{", "damaged"), ('{"format": 1}', "damaged")],
)
def test_an_unreadable_job_is_refused_but_still_listed(create_run, text, message):
    register_run(run := create_run())
    (run / "job.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_job(run)
    assert message in get_all_statuses()[run].explanation


@pytest.mark.parametrize(
    "options",
    [{"partition": "a\ntouch x"}, {"extra": {"wrap": "x"}}, {"extra": {"out": "x"}}, {"extra": {"a\nb": ""}}],
)
def test_slurm_options_reject_command_injection(options):
    with pytest.raises(UserError):
        SlurmConfig(**options)


def test_a_default_launch_needs_no_options():
    assert LaunchConfig().to_arguments() == []


def test_supervisor_imports_no_gui_or_optional_dependencies():
    code = "import sys, dopplerlens.core.jobs.control; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"PySide6", "open3d", "nuscenes", "torch", "submitit"} & set(loaded)
