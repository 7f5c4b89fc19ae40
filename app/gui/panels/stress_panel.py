"""The weather stress test's panel: job progress, and a metric against severity with sample images."""

import html
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from PySide6.QtCore import QRect, Qt
from PySide6.QtGui import QPainter, QPaintEvent, QPixmap
from PySide6.QtWidgets import (
    QGridLayout,
    QProgressBar,
    QPushButton,
    QSizePolicy,
    QStackedWidget,
    QWidget,
)

from dopplerlens.app.gui.panels.plots import Y_AXIS_WIDTH_PX, Legend, Plot, Series
from dopplerlens.app.gui.state.jobs import JobMonitor
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.widgets import (
    ValueComboBox,
    create_column,
    create_icon,
    create_label,
    create_row,
    wrap_layout,
)
from dopplerlens.app.rendering import colours
from dopplerlens.core.evaluation.predictions import STATIC
from dopplerlens.core.evaluation.tasks import METRIC_TEXTS
from dopplerlens.core.evaluation.text import LABEL_SOURCE_TEXTS, format_caveats
from dopplerlens.core.stress import report as text
from dopplerlens.core.stress.report import (
    CORRUPTION_LEVELS,
    UNCORRUPTED,
    WEATHERS,
    CorruptionLevel,
    StressCurves,
    StressReport,
)
from dopplerlens.core.utils.formatting import format_number

if TYPE_CHECKING:
    from dopplerlens.core.jobs.status import JobStatus
    from dopplerlens.core.project import Project
    from dopplerlens.core.utils.progress import Progress

_WEATHER_STYLES: dict[str, tuple[str, Literal["dots", "squares"], str, float]] = {
    "fog": (colours.ACCENT, "dots", "●", -0.02),
    "snow": (colours.WARNING, "squares", "■", 0.02),
}
_SEVERITY_COUNT = 1 + max(level.severity for level in CORRUPTION_LEVELS)

_NO_MODEL_MESSAGE = (
    "Select a camera model's run. External predictions cannot be recomputed in simulated weather."
)
_NO_REPORT_MESSAGE = (
    "The stress test measures robustness to fog and snow. It adds simulated weather to clear "
    "frames, and evaluates the same questions at each severity."
)
_RUNNING_MESSAGE = (
    "The curves appear when the last severity is scored. The job continues if the window closes."
)


class SampleImage(QWidget):
    """An image scaled to fit the widget, with a caption."""

    def __init__(self) -> None:
        super().__init__()
        self.sample_pixmap = QPixmap()
        self.caption = ""
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)

    def load_sample_image(self, path: Path, description: str) -> None:
        self.sample_pixmap = QPixmap(path)
        self.setToolTip(f'<img src="{html.escape(str(path))}"><br>{html.escape(description)}')

    def paintEvent(self, event: QPaintEvent) -> None:
        caption_height_px = self.fontMetrics().height() + 2
        pixel_ratio = self.devicePixelRatio()
        available_size = self.rect().adjusted(0, 0, 0, -caption_height_px).size()
        size = self.sample_pixmap.size().scaled(available_size, Qt.AspectRatioMode.KeepAspectRatio)
        top = (available_size.height() - size.height()) // 2
        with QPainter(self) as painter:
            if not self.sample_pixmap.isNull() and not size.isEmpty():  # the file may be missing
                scaled_pixmap = self.sample_pixmap.scaled(
                    size * pixel_ratio, mode=Qt.TransformationMode.SmoothTransformation
                )
                scaled_pixmap.setDevicePixelRatio(pixel_ratio)
                painter.drawPixmap((available_size.width() - size.width()) // 2, top, scaled_pixmap)
            caption_rect = QRect(0, top + size.height(), available_size.width(), caption_height_px)
            caption = self.fontMetrics().elidedText(
                self.caption, Qt.TextElideMode.ElideRight, available_size.width()
            )
            painter.drawText(caption_rect, Qt.AlignmentFlag.AlignCenter, caption)


class StressView(QWidget):
    """A stress report's metric plotted against severity, above a sample image of each level."""

    def __init__(self, *header_widgets: QWidget) -> None:
        super().__init__()
        self.report: StressReport | None = None
        self._metric = "mover_radial_mae_mps"
        self._label_source = ""
        self.metric_combo = ValueComboBox(
            "Metric", lambda name: self._select_curves(name, self._label_source)
        )
        self.label_source_combo = ValueComboBox(
            "Reference labels", lambda name: self._select_curves(self._metric, name)
        )
        self.caveats_label = create_label(role="warning")
        self.description_label = create_label(role="muted")
        self.legend = Legend()
        self.plot = Plot(log_axes="y")
        self.plot.x_tick_labels = [f"severity {severity}" for severity in range(_SEVERITY_COUNT)]
        self.samples = {level: SampleImage() for level in CORRUPTION_LEVELS}
        self._grid = QGridLayout()
        self._grid.setContentsMargins(Y_AXIS_WIDTH_PX, 0, 0, 0)
        self._grid.setSpacing(4)
        for level, sample in self.samples.items():
            row_and_span = (
                (WEATHERS.index(level.weather), 1) if level.weather != "untouched" else (0, len(WEATHERS))
            )
            self._grid.addWidget(sample, row_and_span[0], level.severity, row_and_span[1], 1)
            self._grid.setColumnStretch(level.severity, 1)
        self._samples_widget = wrap_layout(self._grid)
        header = create_row(self.metric_combo, self.label_source_combo, self.legend, *header_widgets)
        for widget in (self.metric_combo, self.label_source_combo, *header_widgets):
            widget.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        self.setLayout(
            create_column(header, self.caveats_label, self.plot, self._samples_widget, self.description_label)
        )
        for widget in (self.plot, self._samples_widget):
            policy = QSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
            policy.setVerticalStretch(1)
            widget.setSizePolicy(policy)

    def show_report(self, report: StressReport) -> None:
        self.report = report
        self.caveats_label.setText(" ".join(format_caveats(report)))
        levels_by_key = {level.key: level for level in report.levels}
        for level, sample in self.samples.items():
            sample.setVisible(level.key in levels_by_key)
            if report_level := levels_by_key.get(level.key):
                sample.load_sample_image(
                    report.get_image_path(report_level),
                    "Simulated " * bool(report_level.severity) + text.describe_level(report_level),
                )
        for row_index, weather in enumerate(WEATHERS):
            self._grid.setRowStretch(row_index, int(weather in report.weathers))
        self._select_curves(self._metric, self._label_source)

    def _select_curves(self, metric: str, label_source: str) -> None:
        if not (report := self.report):
            return
        self._label_source = (
            label_source
            if label_source in report.curves_by_label_source
            else next(iter(report.curves_by_label_source))
        )
        curves = report.curves_by_label_source[self._label_source]
        scored_metrics = [
            name for name, value in curves.levels[UNCORRUPTED.key].model.items() if value is not None
        ]
        self._metric = metric if metric in scored_metrics else scored_metrics[0]
        self.metric_combo.set_options(
            {METRIC_TEXTS.get(name, name): name for name in scored_metrics}, self._metric
        )
        self.label_source_combo.set_options(
            {f"Against {LABEL_SOURCE_TEXTS[name]}": name for name in report.curves_by_label_source},
            self._label_source,
        )
        interval_note = (
            "Bars: 95% intervals by scene." if curves.scenes > 1 else "One scene gives no intervals."
        )
        self.description_label.setText(
            f"{text.describe_stress(report, self._label_source)} Metres are visibility. {interval_note}"
        )
        self._draw_curves(report, curves)
        captions = {level.key: self._format_caption(curves, level) for level in report.levels}
        for level, sample in self.samples.items():
            sample.caption = captions.get(level.key, "")
            sample.update()

    def _format_caption(self, curves: StressCurves, level: CorruptionLevel) -> str:
        level_scores = curves.levels[level.key]
        change = f" ({format_number(level_scores.change.get(self._metric), signed=True, digits=2)})" * bool(
            level.severity
        )
        return f"{level.title}: {format_number(level_scores.model.get(self._metric), digits=2)}{change}"

    def _draw_curves(self, report: StressReport, curves: StressCurves) -> None:
        series = []
        legend = []
        x_limits = (-0.5, _SEVERITY_COUNT - 0.5)
        for weather in report.weathers:
            (colour, symbol, legend_symbol, x_offset) = _WEATHER_STYLES[weather]
            levels = report.list_levels(weather)
            level_scores = [curves.levels[level.key] for level in levels]
            x = np.array([level.severity + x_offset for level in levels])  # avoids overlapping bars
            y = np.array([scores.model.get(self._metric) for scores in level_scores], float)
            intervals = np.array(
                [scores.intervals.get(self._metric) or (np.nan,) * 2 for scores in level_scores]
            )
            series += [
                Series("pairs", x.repeat(2), intervals.ravel(), colour),
                Series("line", x, y, colour, 2),
                Series(symbol, x, y, colour, 8, name=weather),
            ]
            legend.append((f"{legend_symbol} simulated {weather}", colour))
        if (static := curves.baselines[STATIC].get(self._metric)) is not None:
            series.append(Series("line", x_limits, [static] * 2, colours.MUTED, dashed=True))
            legend.append((f"- - static {format_number(static, digits=2)}", colours.MUTED))
        if self._metric.endswith("_mps"):  # include y = 0, so that noise does not look like a trend
            series.append(Series("pairs", x_limits, [0, 0], colours.LINE))
        self.plot.show_series(series, x=x_limits)
        self.legend.show_entries(legend)


def _find_report(project: Project, model: str, _: Progress) -> StressReport | str | None:
    """Return the latest report, or else the reason that `model` cannot be tested, or else None."""
    from dopplerlens.core.stress.finding import get_unsupported_reason, latest_stress

    return latest_stress(project, model) or get_unsupported_reason(model)


class StressPanel(QWidget):
    """The selected model's latest stress report, with controls to start or resume a test."""

    def __init__(
        self, session: Session, jobs: JobMonitor, start_stress_test: Callable[[str], object]
    ) -> None:
        super().__init__()
        self._session = session
        self._jobs = jobs
        self._model: str | None = None
        self._request_key: object = None  # identifies the latest lookup
        self._unfinished_run: Path | None = None
        self._lookup_result: StressReport | str | None = None
        self.view: StressView | None = None
        self.placeholder_label = create_label(role="muted")
        self.activity = create_label()
        self.placeholder_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.start_button = QPushButton(create_icon("weather-fog"), "Run stress test…")
        self.rerun_button = QPushButton("Run again…")
        self.resume_button = QPushButton(create_icon("play"), "Resume")
        self.bar = QProgressBar(textVisible=False, maximum=1000)
        self.bar.setFixedHeight(4)
        self._job_status_widget = wrap_layout(
            create_column(create_row(self.activity, self.resume_button), self.bar)
        )
        self._pages = QStackedWidget()
        self._pages.addWidget(
            wrap_layout(
                create_column(None, self.placeholder_label, create_row(None, self.start_button, None), None)
            )
        )
        self.setLayout(create_column(self._job_status_widget, self._pages, margin=8))
        for button in (self.start_button, self.rerun_button, self.resume_button):
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        for button in (self.start_button, self.rerun_button):
            button.clicked.connect(lambda: self._model and start_stress_test(self._model))
        self.resume_button.clicked.connect(self._resume_job)
        jobs.changed.connect(self._refresh_state)
        session.project_opened.connect(self._refresh_state)
        self._refresh_state()

    def show_model(self, model: str | None) -> None:
        """Show the stress test of `model`: a run directory or a Hugging Face ID, as in `--model`."""
        if model != self._model:
            self._model = model
            self._lookup_result = None
        self._refresh_state()

    def _get_stress_jobs(self) -> dict[Path, JobStatus]:
        if not (self._model and (project := self._session.project)):
            return {}
        from dopplerlens.core.stress.finding import is_stress_job

        statuses = self._jobs.statuses.items()
        return {run: status for run, status in statuses if is_stress_job(status.job, project, self._model)}

    def _refresh_state(self) -> None:
        project = self._session.project
        statuses = self._get_stress_jobs()
        request_key = project, self._model, [run for run, status in statuses.items() if status.has_scores]
        if request_key != self._request_key:
            self._request_key = request_key
            if project and self._model:
                find_report = partial(_find_report, project, self._model)
                self._session.tasks.start_task(
                    "Reading the stress test", find_report, partial(self._on_lookup_finished, request_key)
                )
            else:
                self._lookup_result = None
        # Show an active job, or else the most recent job if it did not finish.
        run = min(statuses, key=lambda run: not statuses[run].is_active, default=None)
        self._unfinished_run = run if run and statuses[run].state != "finished" else None
        self._update_widgets(statuses[self._unfinished_run] if self._unfinished_run else None)

    def _on_lookup_finished(self, request_key: object, lookup_result: StressReport | str | None) -> None:
        if request_key == self._request_key:
            self._lookup_result = lookup_result
            self._refresh_state()

    def _update_widgets(self, status: JobStatus | None) -> None:
        lookup_result = self._lookup_result
        is_active = bool(status and status.is_active)
        self._job_status_widget.setVisible(status is not None)
        if status:
            self.activity.setText(f"{status.job.title}: {status.activity}")
            self.bar.setValue(round(status.done * self.bar.maximum()))
            self.resume_button.setVisible(status.is_resumable)
        self.rerun_button.setEnabled(not is_active)
        if lookup_result is None or isinstance(lookup_result, str):
            self.placeholder_label.setText(
                lookup_result
                or (
                    _RUNNING_MESSAGE
                    if is_active
                    else _NO_REPORT_MESSAGE
                    if self._model
                    else _NO_MODEL_MESSAGE
                )
            )
            self.start_button.setVisible(bool(self._model and not lookup_result and not is_active))
            self._pages.setCurrentIndex(0)
            return
        if self.view is None:
            self.view = StressView(self.rerun_button)
            self._pages.addWidget(self.view)
        if lookup_result is not self.view.report:
            self.view.show_report(lookup_result)
        self._pages.setCurrentWidget(self.view)

    def _resume_job(self) -> None:
        from dopplerlens.core.jobs.control import resume_job

        self._jobs.select_job(self._unfinished_run)
        self._jobs.run_action("Resuming", resume_job)
