import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support.jobs import STUB_ENTRY_POINT, get_job_process, has_exited, poll_until, wait_until_holding

from dopplerlens.core.jobs import control, state_files, supervisor
from dopplerlens.core.jobs.records import LaunchConfig, SlurmConfig
from dopplerlens.core.jobs.status import CurveReader, get_status, list_runs
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Cancelled


def start_and_wait(run):
    control.start_job(run)
    return wait_until_holding(run)


def spawn_foreground_job(run):
    code = (
        "import sys, pathlib, signal; from dopplerlens.core.jobs import control; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "control.ENTRY_POINT = sys.argv[2:]; control.run_in_foreground(pathlib.Path(sys.argv[1]))"
    )
    return subprocess.Popen([sys.executable, "-c", code, run, *STUB_ENTRY_POINT])


def test_a_stopped_job_keeps_its_model_and_resumes_after_a_move(create_run):
    run = start_and_wait(create_run(hold=True))
    assert (get_status(run).state, get_status(run).done) == ("running", pytest.approx(2 / 3))
    with pytest.raises(UserError, match="already running"):
        control.start_job(run)
    assert not get_status(shutil.copytree(run, run.with_name("copy"))).is_active
    control.stop_job(run)
    stopped = control.wait_for_job(run)
    assert (stopped.state, stopped.has_model, stopped.is_resumable) == ("stopped", True, True)

    moved = run.rename(run.with_name("moved"))
    (moved / "go").touch()
    assert control.resume_in_foreground(moved).state == "finished"
    assert CurveReader(moved).read_curves()["loss"][0] == [0, 1, 2]
    assert (moved / "log.txt").read_text("utf-8").count("größe") == 2
    assert json.loads((moved / "versions.json").read_text())["python"] == sys.version.split()[0]
    assert list_runs() == [moved]
    with pytest.raises(UserError, match="has finished"):
        control.resume_job(moved)


def test_jobs_queue_per_device_and_cancel_terminates_every_process(create_run):
    first = start_and_wait(create_run("first", hold=True, ignore_stop=True, spawn_child=True))
    second, third, fourth = (create_run(name, hold=True) for name in ("second", "third", "fourth"))
    for run in (second, third, fourth):
        control.start_job(run)
    assert [get_status(run).waits_for for run in (second, third, fourth)] == ["first", "second", "third"]
    assert control.run_in_foreground(create_run("elsewhere", launch=LaunchConfig("cuda"))).state == "finished"
    control.cancel_job(second)
    assert control.wait_for_job(second).state == "cancelled"
    assert not (second / "0.pid").exists()

    control.stop_job(first)
    assert get_status(first).state == "stopping"
    processes = [get_job_process(first), get_job_process(first, "child")]
    control.cancel_job(first)
    assert control.wait_for_job(first).state == "cancelled"
    assert all(map(has_exited, processes))
    assert (first / "checkpoint").read_text() == "2"
    wait_until_holding(third)
    assert get_status(fourth).activity == "Waiting for third"
    control.stop_job(fourth)
    assert control.wait_for_job(fourth).state == "stopped"


def test_killing_a_foreground_job_leaves_no_orphan(create_run):
    run = create_run(hold=True, spawn_child=True)
    with spawn_foreground_job(run) as caller:
        processes = [get_job_process(wait_until_holding(run)), get_job_process(run, "child")]
        caller.kill()
    poll_until(lambda: all(map(has_exited, processes)))
    assert get_status(run).state == "interrupted"
    assert "was killed" in get_status(run).explanation


def test_the_next_job_ends_an_orphan_whose_watchdog_was_killed_too(create_run):
    worker = get_job_process(start_and_wait(create_run("first", hold=True)))
    parent = worker.parent()
    (watchdog,) = set(parent.children()) - {worker}
    watchdog.kill()
    parent.kill()
    poll_until(lambda: has_exited(parent))
    assert control.run_in_foreground(create_run("second")).state == "finished"
    assert has_exited(worker)


def test_ctrl_c_cancels_a_foreground_job(create_run):
    run = create_run(hold=True)
    with spawn_foreground_job(run) as caller:
        worker = get_job_process(wait_until_holding(run))
        caller.send_signal(signal.SIGINT)
    assert (get_status(run).state, has_exited(worker)) == ("cancelled", True)


def test_externally_killed_job_is_reported_as_out_of_memory(create_run):
    run = create_run(hold=True)
    final_status = control.run_in_foreground(
        run, lambda stage, fraction: stage == "Holding" and kill_worker_once(run)
    )
    assert final_status.state == "failed"
    assert "ran out of memory" in final_status.explanation


def kill_worker_once(run):
    if not (run / "killed").exists():
        (run / "killed").touch()
        get_job_process(run).kill()


def test_start_removes_the_partial_checkpoint_of_a_killed_job(create_run):
    (temporary_path := (run := create_run()) / "proposals" / ".partial-of-any-machine").mkdir(parents=True)
    assert control.run_in_foreground(run).state == "finished" and not temporary_path.exists()


def test_progress_may_cancel(create_run):
    def cancel_job(stage, fraction):
        raise Cancelled

    assert control.run_in_foreground(create_run(hold=True), cancel_job).state == "cancelled"


def test_deleting_the_run_directory_terminates_the_job(create_run):
    run = start_and_wait(create_run(hold=True))
    supervisor_process = get_job_process(run).parent()
    run.rename(run.with_name("bin"))
    poll_until(lambda: has_exited(supervisor_process))
    assert not run.exists()


def test_failing_rank_is_reported_in_a_two_process_job(create_run):
    run = create_run("$$ run", launch=LaunchConfig("cpu", processes=2), hold=True, error="bug", error_rank=1)
    final_status = control.run_in_foreground(run)
    assert final_status.state == "failed"
    assert "ZeroDivisionError: <b>division</b> by zero" in final_status.explanation
    assert "rank 1 of 2" in (run / "log.txt").read_text("utf-8")


def test_a_crash_before_any_report_shows_its_last_line(create_run, monkeypatch):
    monkeypatch.setattr(control, "ENTRY_POINT", ("-c", "import absent_package"))
    assert "No module named 'absent_package'" in control.run_in_foreground(create_run()).explanation


def test_without_slurm_a_submission_is_refused(create_run, monkeypatch):
    monkeypatch.setenv("PATH", "")
    run = create_run(launch=LaunchConfig(slurm=SlurmConfig()))
    with pytest.raises(UserError, match="sbatch is not on this machine"):
        control.start_job(run)
    assert get_status(run).is_resumable


def test_a_live_job_is_seen_from_a_host_that_cannot_see_its_lock(create_run, monkeypatch, tmp_path):
    run = start_and_wait(create_run(hold=True))
    (partial_checkpoint := run / ".partial-checkpoint").mkdir()
    first_host = platform.node()
    monkeypatch.setattr(platform, "node", lambda: "login-2")
    monkeypatch.setattr(state_files, "get_lock_path", lambda _: tmp_path / "local.lock")
    assert get_status(run).state == "running"
    with pytest.raises(UserError, match="already running"):
        control.resume_in_foreground(run)
    assert partial_checkpoint.exists()
    with monkeypatch.context() as patch:  # as if the heartbeats had ceased
        patch.setattr(state_files, "HEARTBEAT_TIMEOUT_S", 0)
        assert get_status(run).state == "interrupted" and first_host in get_status(run).explanation
    control.stop_job(run)
    assert control.wait_for_job(run).state == "stopped"
    (run / "go").touch()
    assert control.resume_in_foreground(run).state == "finished"


def test_the_supervisor_renews_its_heartbeat(create_run, monkeypatch):
    monkeypatch.setattr(supervisor, "_HEARTBEAT_INTERVAL_S", 0.01)
    run = create_run(hold=True)

    def wait_for_heartbeat(stage, fraction):
        start_s = time.time()
        poll_until(lambda: state_files.read_state(run, state_files.Attempt).heartbeat_s > start_s, 10)
        raise Cancelled

    assert control.run_in_foreground(run, wait_for_heartbeat).state == "cancelled"


@pytest.mark.parametrize(
    ("launch", "expected_options"),
    [
        (LaunchConfig(processes=4, slurm=SlurmConfig(gpus=4)), ["--mem=96G"]),
        (LaunchConfig(processes=2, slurm=SlurmConfig()), ["--mem=16G"]),
        (LaunchConfig(slurm=SlurmConfig(gpus=1, extra={"mem": "5G"})), ["--mem=5G"]),
        (LaunchConfig(slurm=SlurmConfig(gpus=1, extra={"mem-per-gpu": "9G"})), ["--mem-per-gpu=9G"]),
    ],
)
def test_a_submission_requests_host_memory_once(create_run, monkeypatch, tmp_path, launch, expected_options):
    script_path = tmp_path / "submitted.sh"
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\ncp "$1" "{script_path}"\necho "no such node" >&2; exit 1')
    (tmp_path / "srun").touch()
    for name in ("sbatch", "srun"):
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(UserError, match="Slurm refused the job: no such node") as refusal:
        control.start_job(create_run(launch=launch))
    assert [word for word in script_path.read_text().split() if "--mem" in word] == expected_options
    assert ("--sbatch mem=" in str(refusal.value)) == (not launch.slurm.extra)


def has_idle_slurm():
    idle = ["sinfo", "--noheader", "--states=idle", "--format=%N"]
    return shutil.which("sbatch") and subprocess.run(idle, capture_output=True).stdout.strip()


def test_a_job_in_slurm_saves_when_warned_of_its_time_limit(create_run):
    if not has_idle_slurm():
        pytest.skip("needs Slurm with an idle node")
    run = create_run(launch=LaunchConfig("cpu", slurm=SlurmConfig(partition="no such partition")), hold=True)
    with pytest.raises(UserError, match="Slurm refused"):
        control.start_job(run)
    control.resume_job(run, LaunchConfig("cpu", slurm=SlurmConfig(minutes=30, extra={"mem": "0"})))
    with pytest.raises(UserError, match="already running"):
        control.resume_in_foreground(run)
    poll_until(lambda: (run / "checkpoint").exists())
    (log,) = run.glob("slurm/*_log.out")
    subprocess.run(["scancel", "--signal=USR2", log.name.partition("_")[0]], check=True)
    final_status = control.wait_for_job(run)
    assert (final_status.state, final_status.has_model) == ("stopped", True)
    assert "time limit" in final_status.explanation
