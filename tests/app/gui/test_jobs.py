import os
import shlex
import signal

import pytest
from PySide6.QtWidgets import QApplication, QLineEdit
from support.driver import wait_until
from support.jobs import make_run, use_stub_jobs

from dopplerlens.app.gui.dialogs.job_dialog import JobDialog, LaunchForm
from dopplerlens.core.jobs import control
from dopplerlens.core.jobs.records import read_job
from dopplerlens.core.utils.errors import UserError


@pytest.fixture
def create_run(home, tmp_path, monkeypatch):
    with use_stub_jobs(tmp_path, monkeypatch) as run_factory:
        yield run_factory


class StubJobDialog(JobDialog):
    def __init__(self, window, directory):
        super().__init__(window, window.state.session, "Train", window.show_jobs)
        self.directory, self.name = directory, QLineEdit()
        self.form.addRow("Name", self.name)

    def build_cli_arguments(self):
        return ["train", "--out", self.name.text()]

    def capture_inputs(self):
        self.run_name = self.name.text()

    def prepare_run_directory(self, launch, progress):
        if not self.run_name:
            raise UserError("Name the run.")
        return make_run(self.directory / self.run_name, launch, hold=True)


def wait_for_job_state(gui, state):
    wait_until(lambda: gui.window.jobs.selected_status and gui.window.jobs.selected_status.state == state)


def is_in_front(dock):
    return not dock.widget().visibleRegion().isEmpty()


def test_job_starts_from_dialog_and_continues_after_window_closes(
    create_run, gui, launch, simulated, project, tmp_path
):
    dialog = StubJobDialog(gui.window, tmp_path)
    dialog.open()
    gui.click(dialog.start_button)
    assert (gui.dialog, dialog.error_label.text()) == (dialog, "Name the run.")
    gui.click(dialog.name)
    gui.type_text("it's mine")
    gui.click(dialog.advanced)
    dialog.launch_form.device.setCurrentText("cpu")
    gui.click(dialog.copy)
    command = QApplication.clipboard().text()
    assert shlex.split(command)[:6] == ["dopplerlens", "train", "--out", "it's mine", "--device", "cpu"]
    gui.press_keys("Return")
    run = tmp_path / "it's mine"
    assert (gui.dialog, gui.window.jobs.selected, read_job(run).command) == (None, run, command)
    assert is_in_front(gui.window.workspaces.docks["Jobs"])
    gui.close()

    gui = launch(simulated, project.folder)
    window, panel, loaded = gui.window, gui.window.jobs_panel, []
    wait_for_job_state(gui, "running")
    assert window.tool_bar.jobs.text() == "1 running"
    gui.click(window.tool_bar.jobs)
    wait_until(lambda: "step 1" in panel.log.toPlainText() and len(panel.curves.plots) == 3)
    assert panel.log.toPlainText().count("<b>größe</b>") == 1
    series = panel.curves.plots["balanced_accuracy"].plot.series
    assert [(curve.y[-1] == 0.5, curve.dashed) for curve in series if curve.style == "line"] == [
        (False, False),
        (True, True),
    ]

    gui.click(panel.buttons["stop_job"])
    wait_for_job_state(gui, "stopped")
    window.inference.load_model = loaded.append
    gui.click(panel.buttons["load_job_model"])
    assert loaded == [str(run)]
    (run / "0.pid").unlink()
    gui.click(panel.buttons["resume_job"])
    wait_for_job_state(gui, "running")
    wait_until(lambda: (run / "0.pid").exists() and (run / "0.pid").read_text())
    os.kill(int((run / "0.pid").read_text()), signal.SIGKILL)  # simulates the OOM killer
    wait_for_job_state(gui, "failed")
    assert "ran out of memory" in panel.explanation.text() and "ran out of memory" in gui.failures.pop()
    gui.click(panel.buttons["resume_job"])
    wait_for_job_state(gui, "running")
    gui.click(panel.buttons["cancel_job"])
    wait_for_job_state(gui, "cancelled")
    gui.click(panel.buttons["forget_job"])
    wait_until(lambda: panel.currentIndex() == 0 and window.jobs.selected is None)
    assert gui.failures == []


def test_failure_is_reported_and_logs_are_per_job(create_run, gui):
    successful_run, failing_run, panel = (
        create_run("good"),
        create_run("bad", error="bug"),
        gui.window.jobs_panel,
    )
    control.run_in_foreground(successful_run)
    control.start_job(failing_run)
    gui.window.show_jobs(failing_run)
    wait_for_job_state(gui, "failed")
    assert "ZeroDivisionError: <b>division</b>" in panel.explanation.text()
    assert gui.failures == [f"bad: {panel.explanation.text()}"]
    assert not panel.buttons["load_job_model"].isVisible()
    gui.click_row(panel.table, 1)
    wait_until(lambda: "step 2" in panel.log.toPlainText())
    assert "Traceback" not in panel.log.toPlainText()


def test_jobs_tab_is_added_to_older_saved_layout(gui, launch, simulated, project):
    window = gui.window
    assert window.jobs_panel.minimumSizeHint().width() < 700  # leaves room for the other docks
    window.removeDockWidget(dock := window.workspaces.docks["Jobs"])
    dock.setParent(None)
    gui.close()
    gui = launch(simulated, project.folder)
    docks = gui.window.workspaces.docks
    assert gui.window.tabifiedDockWidgets(docks["Labels"]) == [
        docks[name] for name in ("Objects", "Proposals", "Jobs")
    ]
    assert not is_in_front(docks["Jobs"])
    gui.press_keys("Ctrl+J")
    assert is_in_front(docks["Jobs"])
    gui.window.review_queue.set_mode("queue")
    gui.wait_until_idle()
    assert docks["Jobs"].isHidden()
    gui.press_keys("Ctrl+J")
    assert is_in_front(docks["Jobs"])


def test_dock_missing_from_saved_layout_is_not_carried_into_that_workspace(gui, launch, simulated, project):
    gui.press_keys("Ctrl+L")
    gui.window.removeDockWidget(dock := gui.window.workspaces.docks["Objects"])
    dock.setObjectName("absent from the saved layout")
    gui.press_keys("Ctrl+1")
    gui.close()
    gui = launch(simulated, project.folder)
    docks = gui.window.workspaces.docks
    assert not docks["Objects"].isHidden()
    gui.press_keys("Ctrl+L")
    assert docks["Objects"].isHidden()


def test_process_count_follows_slurm_gpus_until_edited(qtbot):
    qtbot.addWidget(form := LaunchForm())
    form.slurm.setChecked(True)
    form.gpus.setValue(4)
    assert form.build_launch().processes == 4
    form.processes.setValue(2)
    form.gpus.setValue(8)
    assert form.build_launch().processes == 2
