"""The base of the dialogs that start a job: launch options, the equivalent command, and submission."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

from msgspec import structs
from PySide6.QtCore import QEvent, Qt
from PySide6.QtGui import QFontDatabase, QShowEvent
from PySide6.QtWidgets import (
    QAbstractButton,
    QApplication,
    QCheckBox,
    QComboBox,
    QDialog,
    QDialogButtonBox,
    QDoubleSpinBox,
    QFormLayout,
    QLineEdit,
    QPlainTextEdit,
    QSpinBox,
    QToolButton,
    QWidget,
)

from dopplerlens.app.gui.panels.banners import TaskProgress
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import Task, describe_error
from dopplerlens.app.gui.widgets import (
    create_column,
    create_icon,
    create_label,
    create_row,
    show_text,
    split_arguments,
    wrap_layout,
)
from dopplerlens.core.jobs.control import start_job
from dopplerlens.core.jobs.records import (
    Device,
    LaunchConfig,
    SlurmConfig,
    parse_sbatch_options,
    read_job,
    save_job,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Cancelled, Progress

_Button = QDialogButtonBox.StandardButton
_GPU_SHARING_MESSAGE = (
    "{} stays loaded. If it is on the GPU, the job has that much less memory: "
    "choose the model “radar” in the tool bar to free it."
)
_CHANGE_SIGNALS: dict[type[QWidget], str] = {
    QLineEdit: "textChanged",
    QComboBox: "currentTextChanged",
    QSpinBox: "valueChanged",
    QDoubleSpinBox: "valueChanged",
    QAbstractButton: "toggled",
}


class LaunchForm(QWidget):
    """The device, process count and Slurm options of a job."""

    def __init__(self) -> None:
        super().__init__()
        self.device = QComboBox()
        self.processes = QSpinBox(minimum=1, maximum=64)
        self.device.addItems(get_args(Device))
        self.processes.setToolTip("On each node; usually one per GPU")
        self.slurm = QCheckBox("Submit to Slurm")
        self.partition = QLineEdit(placeholderText="The cluster's default")
        self.account = QLineEdit(placeholderText="Your default")
        self.nodes = QSpinBox(minimum=1, maximum=1024)
        self.minutes = QSpinBox(minimum=1, maximum=10**6)
        self.minutes.setValue(SlurmConfig().minutes)
        self.gpus = QSpinBox(maximum=64)
        self.cpus = QSpinBox(maximum=1024)
        self.cpus.setSpecialValueText("default")
        self.extra = QLineEdit(placeholderText="Extra sbatch options, for example: mem=32G constraint=a100")
        slurm_form = QFormLayout()
        slurm_form.setContentsMargins(0, 0, 0, 0)
        slurm_form.addRow("Partition", create_row(self.partition, *_add_field_labels(Account=self.account)))
        resource_fields = _add_field_labels(Minutes=self.minutes, GPUs=self.gpus, CPUs=self.cpus)
        slurm_form.addRow(
            "Nodes",
            create_row(self.nodes, *resource_fields, create_label("per node", "muted", wrap=False), None),
        )
        slurm_form.addRow("Options", self.extra)
        slurm_widget = wrap_layout(slurm_form)
        slurm_widget.hide()
        self.slurm.toggled.connect(slurm_widget.setVisible)
        self.is_training = True
        self._default_process_count = 1
        self.slurm.toggled.connect(self._update_default_processes)
        self.gpus.valueChanged.connect(self._update_default_processes)
        device_row = create_row(
            *_add_field_labels(Device=self.device, Processes=self.processes), None, self.slurm
        )
        self.setLayout(create_column(device_row, slurm_widget))

    def _update_default_processes(self) -> None:
        """Keep one process per Slurm GPU, unless the user has entered another count."""
        process_count = max(self.gpus.value(), 1) if self.is_training and self.slurm.isChecked() else 1
        if self.processes.value() == self._default_process_count:
            self.processes.setValue(process_count)
        self._default_process_count = process_count

    def disable_multiprocessing(self) -> None:
        self.is_training = False
        for field in (self.processes, self.nodes):
            field.setEnabled(False)

    def build_launch(self) -> LaunchConfig:
        device = get_args(Device)[self.device.currentIndex()]
        return LaunchConfig(
            device, self.processes.value(), self._build_slurm_options() if self.slurm.isChecked() else None
        )

    def _build_slurm_options(self) -> SlurmConfig:
        return SlurmConfig(
            partition=self.partition.text().strip() or None,
            nodes=self.nodes.value(),
            minutes=self.minutes.value(),
            gpus=self.gpus.value(),
            cpus=self.cpus.value() or None,
            account=self.account.text().strip() or None,
            extra=parse_sbatch_options(split_arguments(self.extra.text(), "Slurm's options")),
        )


def _add_field_labels(**fields: QWidget) -> list[QWidget]:
    """Return the widgets in `fields`, each preceded by a label with its keyword."""
    return [widget for name, field in fields.items() for widget in (create_label(name, wrap=False), field)]


class JobDialog(QDialog):
    """The base of dialogs that prepare a run directory and start its job.

    A subclass adds its rows to `form`, and implements `build_cli_arguments`, `prepare_run_directory` and
    optionally `capture_inputs`.
    """

    def __init__(
        self, parent: QWidget, session: Session, title: str, on_launched: Callable[[Path], None]
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setMinimumWidth(660)
        self._session = session
        self._on_launched = on_launched
        self._pending_task: Task | None = None
        self._prepared_runs: dict[tuple[str, ...], Path] = {}  # by arguments
        self.command_text = ""
        self.loaded_model = ""  # the window's model, which may occupy the job's GPU
        self.gpu_sharing_label = create_label(role="muted")
        self.starts_job = True  # if False, only the run directory is created
        self.form = QFormLayout()
        self.error_label = create_label(role="error")
        self.advanced = QToolButton()
        self.launch_form = LaunchForm()
        self.advanced.setText("Advanced")
        self.advanced.setCheckable(True)
        self.advanced.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self.command = QPlainTextEdit(readOnly=True, tabChangesFocus=True)
        self.copy = QToolButton()
        self.command.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
        self.command.setFixedHeight(4 * self.command.fontMetrics().lineSpacing() + 12)
        self.copy.setIcon(create_icon("content-copy"))
        self.copy.setToolTip("Copy the command")
        self.task_progress = TaskProgress(session.tasks)
        self.buttons = QDialogButtonBox(_Button.Ok | _Button.Cancel)
        self.task_progress.cancel.hide()  # the dialog has its own Cancel button
        self.start_button = self.buttons.button(_Button.Ok)
        self.start_button.setText("Start")
        self._fields = wrap_layout(
            create_column(
                self.form, self.gpu_sharing_label, create_row(self.advanced, None), self.launch_form
            )
        )
        heading = create_row(create_label("Equivalent command", "muted"), self.copy)
        footer = create_row(self.task_progress, None, self.buttons)
        self.setLayout(
            create_column(self._fields, None, heading, self.command, self.error_label, footer, margin=12)
        )
        self.error_label.hide()
        self.gpu_sharing_label.hide()
        self._set_advanced_visible(False)
        self.advanced.toggled.connect(self._set_advanced_visible)
        self.copy.clicked.connect(lambda: QApplication.clipboard().setText(self.command_text))
        self.buttons.accepted.connect(self.accept)
        self.buttons.rejected.connect(self.reject)
        self.finished.connect(self._cancel_pending_task)

    def build_cli_arguments(self) -> list[str]:
        """Return the arguments after `dopplerlens`, without launch options. May raise `UserError`."""
        raise NotImplementedError

    def capture_inputs(self) -> None:
        """On Start, copy the widget values that `prepare_run_directory` needs. May raise `UserError`."""

    def prepare_run_directory(self, launch: LaunchConfig, progress: Progress) -> Path:
        """Create and return the run directory, with its `job.json`.

        This runs on a worker thread, so it must not access any widget.
        """
        raise NotImplementedError

    def show_command(self) -> None:
        """Update the equivalent command. Fields of the types in `_CHANGE_SIGNALS` trigger this."""
        try:
            launch = self.launch_form.build_launch()
            argv = [
                "dopplerlens",
                *self.build_cli_arguments(),
                *launch.to_arguments(is_training=self.launch_form.is_training),
                *["--background"] * self.starts_job,
            ]
            self.command_text = shlex.join(argv)
            may_share_gpu = (
                self.loaded_model and self.starts_job and not launch.slurm and launch.device != "cpu"
            )
            show_text(
                self.gpu_sharing_label,
                _GPU_SHARING_MESSAGE.format(Path(self.loaded_model).name) if may_share_gpu else "",
            )
        except UserError as error:
            self.command_text = ""
            self.command.setPlaceholderText(str(error))
        self.command.setPlainText(self.command_text)

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        for widget_type, signal_name in _CHANGE_SIGNALS.items():
            for field in self._fields.findChildren(widget_type):
                getattr(field, signal_name).connect(self.show_command, Qt.ConnectionType.UniqueConnection)
        self.show_command()

    def event(self, event: QEvent) -> bool:
        handled = super().event(event)
        if event.type() == QEvent.Type.LayoutRequest:  # a section was expanded, or an error was shown
            self.resize(self.width(), max(self.heightForWidth(self.width()), self.minimumSizeHint().height()))
        return handled

    def accept(self) -> None:
        if self._pending_task:
            return
        try:
            self.capture_inputs()
            start_job = partial(
                self._prepare_and_start, tuple(self.build_cli_arguments()), self.launch_form.build_launch()
            )
        except UserError as error:
            show_text(self.error_label, str(error))
            return
        self.show_command()
        self.error_label.hide()
        self._pending_task = self._session.tasks.start_task(
            "Preparing the job", start_job, self._on_start_finished
        )
        self._update_enabled_state()

    def run_in_background[Result](
        self, stage: str, function: Callable[[], Result], on_result: Callable[[Result], object]
    ) -> None:
        """Run `function` on a worker thread with the fields disabled, then call `on_result`.

        An exception is shown in the dialog instead.
        """

        def try_function(_: Progress) -> Callable[[], object]:
            try:
                return partial(on_result, function())
            except Exception as error:
                return partial(show_text, self.error_label, describe_error(error))

        def on_finished(continuation: Callable[[], object]) -> None:
            self._pending_task = None
            self._update_enabled_state()
            continuation()

        self.error_label.hide()
        self._pending_task = self._session.tasks.start_task(stage, try_function, on_finished)
        self._update_enabled_state()

    def _prepare_and_start(
        self, arguments: tuple[str, ...], launch: LaunchConfig, progress: Progress
    ) -> Path | str:
        """Return the run directory, or the error message if preparing or starting the job failed."""
        try:
            # Reuse the run directory if only the start failed, for example when Slurm rejected the job.
            if arguments not in self._prepared_runs:
                self._prepared_runs[arguments] = self.prepare_run_directory(launch, progress)
            run = self._prepared_runs[arguments]
            save_job(run, structs.replace(read_job(run), launch=launch, command=self.command_text))
            if self.starts_job:
                progress("Starting the job", 0)
                start_job(run)
        except Cancelled:
            raise
        except Exception as error:
            return describe_error(error)
        return run

    def _on_start_finished(self, result: Path | str) -> None:
        self._pending_task = None
        if isinstance(result, Path):
            super().accept()
            if self.starts_job:
                self._on_launched(result)
            else:
                self._session.show_message(f"Packed {result}. On the other machine, start its run.py.")
        else:
            show_text(self.error_label, result)
            self._update_enabled_state()
            self.start_button.setFocus()  # focus moved to Cancel, which Enter would activate

    def _update_enabled_state(self) -> None:
        for widget in (self._fields, self.start_button):
            widget.setEnabled(self._pending_task is None)

    def _set_advanced_visible(self, is_visible: bool) -> None:
        self.advanced.setIcon(create_icon("chevron-down" if is_visible else "chevron-right"))
        self.launch_form.setVisible(is_visible)

    def _cancel_pending_task(self) -> None:
        if self._pending_task:
            self._pending_task.cancelled = True
