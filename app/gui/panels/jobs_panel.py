"""The job list, with the selected job's progress, metric curves and log."""

from PySide6.QtCore import Qt
from PySide6.QtGui import QFontDatabase, QTextCursor
from PySide6.QtWidgets import (
    QHBoxLayout,
    QPlainTextEdit,
    QProgressBar,
    QScrollArea,
    QSizePolicy,
    QSplitter,
    QStackedWidget,
    QTabBar,
    QWidget,
)

from dopplerlens.app.gui.panels.plots import Legend, Plot, Series
from dopplerlens.app.gui.panels.text_table import Column, TableRow, TextTable
from dopplerlens.app.gui.state.jobs import JobMonitor
from dopplerlens.app.gui.widgets import (
    ActionRegistry,
    create_action_button,
    create_column,
    create_label,
    create_row,
    format_tooltip,
    show_text,
    wrap_layout,
)
from dopplerlens.app.rendering import colours
from dopplerlens.core.jobs.state_files import Curves

_BASELINES = ("static", "rules", "lattice")
_CURVE_COLOURS = {
    "train": colours.ACCENT,
    "val": colours.WARNING,
    **dict.fromkeys(_BASELINES, colours.MUTED),
}
_LEGEND_SYMBOLS = {"train": "—", "val": "●", **dict.fromkeys(_BASELINES, "- -")}
_METRIC_TITLES = {
    "mover_radial_mae_mps": "Mover MAE, m/s",
    "radial_mae_mps": "Radial MAE, m/s",
    "ego_speed_mae_mps": "Ego speed MAE, m/s",
}
_MIN_PLOT_WIDTH_PX = 165

_COLUMNS = (Column("State", "interrupted"), Column("Job", ""))
_STATE_COLOURS = {"running": colours.ACCENT, "failed": colours.ERROR, "interrupted": colours.WARNING}
_TEXT_ACTIONS = ("stop_job", "cancel_job", "resume_job", "load_job_model", "job_scores", "job_failures")
_ICON_ACTIONS = ("job_folder", "forget_job")
_EMPTY_MESSAGE = (
    "No jobs yet. Train a model on your labels, or evaluate one. Jobs continue after the window closes."
)
_MAX_LOG_LINES = 2000


def _parse_curve_name(name: str) -> tuple[str, str]:
    """Split a curve name into its kind (train, val or a baseline) and its metric."""
    kind, _, metric = name.partition("_")
    return (kind, metric) if kind in _CURVE_COLOURS and metric else ("train", name)


class MetricPlot(QWidget):
    def __init__(self, metric: str) -> None:
        super().__init__()
        title = create_label(_METRIC_TITLES.get(metric, metric.replace("_", " ").capitalize()), wrap=False)
        self.legend = Legend()
        self.plot = Plot(log_axes="xy")
        title.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        layout = create_column(title, self.legend, self.plot)
        layout.setSpacing(0)
        self.setLayout(layout)
        self.setMinimumWidth(_MIN_PLOT_WIDTH_PX)
        title.setToolTip(
            format_tooltip(
                f"{metric} by step. Dashes mark a baseline; static always answers stationary and zero."
            )
        )

    def draw_metric_curves(self, curves: Curves, last_step: int) -> None:
        """Plot `curves`, keyed by kind (train, val or a baseline), from step 0 to `last_step`."""
        legend_entries = []
        series = []
        for kind in [kind for kind in _CURVE_COLOURS if kind in curves]:
            (steps, values) = curves[kind]
            colour = _CURVE_COLOURS[kind]
            if kind in _BASELINES:  # extend to the full width, even with a single value
                steps = [0, *steps, last_step]
                values = [values[0], *values, values[-1]]
            series.append(Series("line", steps, values, colour, dashed=kind in _BASELINES, name=kind))
            if kind == "val":
                series.append(Series("dots", steps, values, colour, 4))
            legend_entries.append((f"{_LEGEND_SYMBOLS[kind]} {kind} {values[-1]:.3g}", colour))
        self.legend.show_entries(legend_entries)
        self.plot.show_series(series, x=(0, max(last_step, 1)), keep_zoom=True)


class JobCurves(QScrollArea):
    """A row of plots, one per metric of the selected job."""

    def __init__(self) -> None:
        super().__init__(widgetResizable=True)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.plots: dict[str, MetricPlot] = {}
        self._plot_layout = QHBoxLayout()
        self._plot_layout.setContentsMargins(0, 0, 0, 0)
        self.setWidget(wrap_layout(self._plot_layout))

    def draw_job_curves(self, curves: Curves) -> None:
        by_metric: dict[str, Curves] = {}
        for name, curve in curves.items():
            kind, metric = _parse_curve_name(name)
            by_metric.setdefault(metric, {})[kind] = curve
        if not curves:  # the selected job changed
            while self.plots:
                plot = self.plots.popitem()[1]
                plot.hide()
                plot.deleteLater()
        last_step = max((steps[-1] for steps, _ in curves.values()), default=0)
        for metric, metric_curves in by_metric.items():
            if metric not in self.plots:
                self.plots[metric] = MetricPlot(metric)
                self._plot_layout.addWidget(self.plots[metric])
            self.plots[metric].draw_metric_curves(metric_curves, last_step)


class JobsPanel(QStackedWidget):
    def __init__(self, jobs: JobMonitor, actions: ActionRegistry) -> None:
        super().__init__()
        self._jobs = jobs
        self._is_in_view = False
        self.table = TextTable(_COLUMNS, self._build_row)
        self.table.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.table.row_clicked.connect(lambda index: jobs.select_job(list(jobs.statuses)[index]))
        self.buttons = {
            name: create_action_button(actions[name]) for name in (*_TEXT_ACTIONS, "train", "evaluate")
        }
        self.buttons |= {name: create_action_button(actions[name], text=False) for name in _ICON_ACTIONS}
        self.activity = create_label(wrap=False)
        self.explanation = create_label()
        self.activity.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.explanation.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.bar = QProgressBar(textVisible=False, maximum=1000)
        self.bar.setFixedHeight(4)
        self.tabs = QTabBar(expanding=False, drawBase=False)
        self._pages = QStackedWidget()
        self.tabs.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.tabs.setUsesScrollButtons(False)
        self.tabs.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        self.curves = JobCurves()
        self._no_curves_label = create_label(
            "No curves. They appear after the first training steps.", "muted"
        )
        self._no_curves_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.log = QPlainTextEdit(readOnly=True, maximumBlockCount=_MAX_LOG_LINES)
        self.log.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
        self.log.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.tabs.addTab("Curves")
        self.tabs.addTab("Log")
        for page in (self._no_curves_label, self.curves, self.log):
            self._pages.addWidget(page)
        self._build_layout(actions)
        self.tabs.currentChanged.connect(self._show_page)
        jobs.changed.connect(self._refresh_widgets)
        jobs.curves_changed.connect(self._show_page)
        jobs.selection_changed.connect(self._clear_output)
        jobs.log_appended.connect(self._append_log)
        self._refresh_widgets()

    def set_in_view(self, is_in_view: bool) -> None:
        """Set whether the panel is in view. Qt's `isVisible` is also true behind another dock's tab."""
        self._is_in_view = is_in_view
        self._show_page()

    def _build_layout(self, actions: ActionRegistry) -> None:
        placeholder = create_label(_EMPTY_MESSAGE, "muted")
        placeholder.setAlignment(Qt.AlignmentFlag.AlignCenter)
        start_buttons = create_row(
            None, create_action_button(actions["train"]), create_action_button(actions["evaluate"]), None
        )
        self.addWidget(wrap_layout(create_column(None, placeholder, start_buttons, None, margin=8)))
        table_footer = create_row(self.buttons["train"], self.buttons["evaluate"], None)
        header = create_row(
            self.tabs, self.activity, *(self.buttons[name] for name in (*_TEXT_ACTIONS, *_ICON_ACTIONS))
        )
        detail = create_column(header, self.bar, self.explanation, self._pages)
        detail.setSpacing(3)
        splitter = QSplitter(childrenCollapsible=False)
        # The dock is tabbed with the label table, and must not shrink the camera view or the scene list.
        for widget in (self._pages, self.table, splitter):
            widget.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        splitter.addWidget(wrap_layout(create_column(self.table, table_footer)))
        splitter.addWidget(wrap_layout(detail))
        splitter.setSizes([270, 730])
        self.addWidget(wrap_layout(create_column(splitter, margin=3)))

    def _build_row(self, index: int) -> TableRow:
        run, status = list(self._jobs.statuses.items())[index]
        state = f"{status.done:.0%}" if status.state == "running" else status.state
        tooltip_text = "\n".join(
            filter(None, (status.job.title, str(run), status.activity, status.job.command))
        )
        return TableRow(
            (state, status.job.title), _STATE_COLOURS.get(status.state, colours.TEXT), tooltip_text
        )

    def _refresh_widgets(self) -> None:
        jobs = self._jobs
        status = self._jobs.selected_status
        self.setCurrentIndex(int(bool(jobs.statuses)))
        self.table.show_rows(len(jobs.statuses))
        index = list(jobs.statuses).index(jobs.selected) if jobs.selected in jobs.statuses else -1
        if index != self.table.current:  # otherwise every poll would scroll to the selected row
            self.table.set_current(index)
        for name in (*_TEXT_ACTIONS, *_ICON_ACTIONS):  # hide disabled buttons to save width
            self.buttons[name].setVisible(self.buttons[name].isEnabled())
        activity = (
            "" if status is None else status.activity if status.is_active else status.state.capitalize()
        )
        self.activity.setText(activity)
        self.activity.setToolTip(format_tooltip(activity))
        self.bar.setValue(round(status.done * self.bar.maximum()) if status else 0)
        show_text(self.explanation, status.explanation if status else "")

    def _show_page(self) -> None:
        if self.tabs.currentIndex():
            self._pages.setCurrentWidget(self.log)
        elif not self._jobs.curves:
            self._pages.setCurrentWidget(self._no_curves_label)
        elif self._is_in_view:
            self.curves.draw_job_curves(self._jobs.curves)
            self._pages.setCurrentWidget(self.curves)

    def _clear_output(self) -> None:
        self.log.clear()
        self.curves.draw_job_curves({})

    def _append_log(self, text: str) -> None:
        scroll_bar = self.log.verticalScrollBar()
        cursor = QTextCursor(self.log.document())
        is_at_end = scroll_bar.value() == scroll_bar.maximum()
        cursor.movePosition(QTextCursor.MoveOperation.End)
        cursor.insertText(text)
        if is_at_end:
            scroll_bar.setValue(scroll_bar.maximum())
