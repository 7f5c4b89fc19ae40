import shutil

from support.data import find_kept_label
from support.log_edits import write_recording

from dopplerlens.core import judge, open_project


def test_window_reports_missing_dataset_and_finds_project_after_move(launch, dataset_copy):
    gui = launch(dataset_copy)
    project, start_location = gui.state.session.project, gui.state.frames.location
    project.verdicts.record([judge(label := find_kept_label(project), "reject")])
    moved_directory = dataset_copy.rename(dataset_copy.with_name("moved"))
    gui.state.frames.seek_frame(other_location := start_location._replace(scene=project.dataset.scenes[1]))
    gui.wait_until_idle()
    assert "dataset is no longer at" in gui.state.frames.error_message and not gui.failures

    moved_directory.rename(dataset_copy)
    gui.state.frames.seek_frame(start_location)
    gui.state.frames.seek_frame(other_location)
    gui.wait_until_idle()
    assert gui.state.frames.current.labelled.labels.keys and not gui.state.frames.current.warnings
    gui.close()
    assert (
        label.id
        in launch(dataset_copy.rename(moved_directory)).state.session.project.verdicts.get_active_verdicts()
    )


def test_an_ambiguous_log_offers_its_projects_and_remembers_the_choice(launch, tmp_path):
    projects = [
        open_project(write_recording(tmp_path / name / name, seed).parent) for seed, name in enumerate("ab")
    ]
    for project, name in zip(projects, "ab", strict=True):
        project.verdicts.record([judge(project.frame(f"{name}/0002").labels.rows()[0], "reject")])
    shutil.copytree(tmp_path / "b" / "b", tmp_path / "a" / "b")
    gui = launch(tmp_path / "a")
    first, second, last = gui.dialog.comboBoxItems()
    assert first.startswith(f"{projects[0].folder.name}: 1 verdict") and last == "Start an empty project"
    assert second.endswith(f"last used with {tmp_path / 'b'}") and gui.state.session.project is None
    gui.press_keys("Down", "Return")
    assert gui.state.session.project.folder == projects[1].folder == open_project(tmp_path / "a").folder
    assert not gui.failures
