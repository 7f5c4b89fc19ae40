import shutil

from support.training import prepare_tiny_run, run_jobs_in_process

from dopplerlens.core import open_project
from dopplerlens.core.jobs import state_files
from dopplerlens.core.jobs.control import resume_in_foreground
from dopplerlens.core.jobs.status import get_status
from dopplerlens.core.projects.directory import find_run_project


@run_jobs_in_process()
def test_a_training_resumed_in_a_copy_writes_its_predictions_there(project, tmp_path):
    (project.folder / "runs").mkdir()
    run = prepare_tiny_run(project, project.folder / "runs" / "run", steps=1)
    state_files.reset_state(run, state_files.Attempt("killed", "host", 0.0, in_slurm=False))
    assert get_status(run).state == "interrupted"
    copy = shutil.copytree(project.folder, tmp_path / "copy")
    assert resume_in_foreground(copy / "runs" / "run").state == "finished"
    assert len(list(copy.glob("predictions/*.parquet"))) == 1
    assert not (project.folder / "predictions").exists()


def test_run_inside_another_datasets_project_resolves_to_its_recorded_project(project, simulated_kradar):
    run = open_project(simulated_kradar).folder / "runs" / "run"
    assert find_run_project(run, str(project.folder)) == project.folder
