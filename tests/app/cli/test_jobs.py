import json

import pytest
from support.jobs import use_stub_jobs, wait_until_holding
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.app.cli.options import LaunchOptions
from dopplerlens.core.jobs import control
from dopplerlens.core.jobs.records import LaunchConfig, SlurmConfig, read_job
from dopplerlens.core.utils.errors import UserError


@pytest.fixture
def create_run(home, tmp_path, monkeypatch):
    with use_stub_jobs(tmp_path, monkeypatch) as run_factory:
        yield run_factory


def run_jobs_command(*arguments):
    return CliRunner().invoke(app, ["jobs", *map(str, arguments)], catch_exceptions=False).stdout


def test_a_job_is_listed_stopped_resumed_and_forgotten(create_run):
    assert "No jobs yet" in run_jobs_command()
    run = create_run(hold=True)
    run_jobs_command("resume", run, "--background", "--device", "mps")
    wait_until_holding(run)
    (listed,) = json.loads(run_jobs_command("--json"))["jobs"]
    assert (listed["run"], listed["state"], listed["job"]["launch"]["device"]) == (str(run), "running", "mps")
    with pytest.raises(UserError, match="still running"):
        run_jobs_command("forget", run)
    assert run_jobs_command("stop", run).startswith("stopped")
    with pytest.raises(UserError, match="not running"):
        run_jobs_command("cancel", run)
    (run / "go").touch()
    assert run_jobs_command("resume", run).startswith("finished")
    assert read_job(run).launch.device == "mps"
    assert json.loads(run_jobs_command("follow", run, "--json"))["has_model"]
    assert "step 2" in run_jobs_command("log", run, "--follow")
    run_jobs_command("forget", run)
    assert json.loads(run_jobs_command("--json")) == {"jobs": []}
    assert (run / "model.json").exists()


def test_job_failure_raises_the_jobs_error_message(create_run, tmp_path):
    with pytest.raises(UserError, match=r"^Scene 7 is in both splits"):
        run_jobs_command("resume", create_run(error="user"))
    with pytest.raises(UserError, match="Use 1 process"):
        run_jobs_command("resume", create_run("scoring", kind="eval"), "--processes", "2")
    with pytest.raises(UserError, match="Leave it out"):
        run_jobs_command("resume", create_run("wrapped"), "--sbatch", "wrap=true")
    with pytest.raises(UserError, match="not a run directory"):
        run_jobs_command("log", tmp_path)


def test_launch_round_trips_through_cli_arguments(create_run, monkeypatch):
    launch = LaunchConfig(
        "cuda", 4, SlurmConfig("gpu", 2, 60, 4, "lab", {"comment": "a=b c", "exclusive": ""}, cpus=8)
    )
    launches = []
    monkeypatch.setattr(control, "resume_job", lambda run, launch: launches.append(launch))
    run_jobs_command("resume", create_run(), "--background", *launch.to_arguments())
    assert launches == [launch]
    assert LaunchOptions(minutes=5).to_launch_config(launch).slurm.partition == "gpu"
    assert LaunchOptions(slurm=False).to_launch_config(launch) == LaunchConfig("cuda", 4)


def test_training_defaults_to_one_process_per_slurm_gpu():
    launch = LaunchOptions(gpus=4).to_launch_config(is_training=True)
    assert launch.processes == 4
    assert LaunchOptions(gpus=2).to_launch_config(launch, is_training=True).processes == 2
    assert LaunchOptions(gpus=4).to_launch_config().processes == 1

    single_process = LaunchOptions(gpus=4, processes=1).to_launch_config(is_training=True)
    assert single_process.to_arguments(is_training=True)[:2] == ["--processes", "1"]
    assert LaunchOptions(minutes=5).to_launch_config(single_process, is_training=True).processes == 1
