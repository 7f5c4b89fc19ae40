"""Summary tables of a run: metrics by condition and task, and failure causes by weather."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from msgspec import structs
from PySide6.QtCore import Qt
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QHBoxLayout, QPushButton, QScrollArea, QSizePolicy, QStackedWidget, QWidget

from dopplerlens.app.gui.evaluate.cell_grid import Cell, CellGrid
from dopplerlens.app.gui.evaluate.charts import BandChart, CalibrationChart, ScatterChart
from dopplerlens.app.gui.state.evaluation import EvaluationController
from dopplerlens.app.gui.state.failure_cases import CaseDetailLoader, FailureCaseController
from dopplerlens.app.gui.state.session import Session
from dopplerlens.app.gui.state.tasks import Task
from dopplerlens.app.gui.widgets import (
    ValueComboBox,
    create_column,
    create_label,
    create_row,
    show_text,
    wrap_layout,
)
from dopplerlens.app.rendering import colours
from dopplerlens.core.failures import text
from dopplerlens.core.failures.causes.annotations import CAUSES, MAX_EXAMINED_CASES, CauseCounts, count_causes
from dopplerlens.core.failures.exploring import ConditionRow, RowSelection, SliceAnalysis
from dopplerlens.core.failures.records import NO_ANSWER, Slice, format_value
from dopplerlens.core.failures.slice_scores import BANDS, MIN_SCENE_COUNT, SliceScore
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.formatting import format_count

_MIN_CHART_HEIGHT_PX = 170
_LEGEND = "✓ ✕: clearly better or worse than the first baseline. Red: gap to the best in the column."

_CAUSES_DESCRIPTION = (
    f"Each weather's {MAX_EXAMINED_CASES} worst cases by cause, and all with a confirmed cause. "
    "Unconfirmed causes are suggestions."
)


class Overview(QScrollArea):
    """The grid of metrics by condition and task, above the charts of the selected slice."""

    def __init__(self, evaluation: EvaluationController) -> None:
        super().__init__(widgetResizable=True)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self._evaluation = evaluation
        self.grid = CellGrid(128, 34)
        self.confusion = CellGrid(88, 18)
        self.heading = create_label(role="heading")
        self.metrics_label = create_label()
        self.slice_warnings_label = create_label(role="warning")
        self.grid_legend_label = create_label(role="muted")
        self.grid_legend_label.setStyleSheet("font-size: 11px")
        self.change_buttons = {name: QPushButton() for name in ("fixed", "broken")}
        for name, button in self.change_buttons.items():
            button.setCheckable(True)
            button.setStyleSheet(f":checked {{ background: {colours.SELECTION} }}")
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            button.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
            button.clicked.connect(partial(self._on_change_clicked, name))
        self.band_charts = {kind: BandChart(kind, evaluation.select_slice) for kind in BANDS}
        self.scatter = ScatterChart(evaluation.select_slice)
        self.calibration = CalibrationChart(evaluation.select_slice)
        self._task_chart_stack = QStackedWidget()
        self._task_chart_stack.addWidget(self.scatter)
        self._task_chart_stack.addWidget(
            wrap_layout(create_column(create_label("Confusion (rows: label)"), self.confusion))
        )
        charts = self._chart_layout = QHBoxLayout()
        charts.setContentsMargins(0, 0, 0, 0)
        for chart in (*self.band_charts.values(), self._task_chart_stack, self.calibration):
            chart.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Expanding)
            charts.addWidget(chart, 1)
        self._charts = wrap_layout(charts)
        self._charts.setMinimumHeight(_MIN_CHART_HEIGHT_PX)
        summary_row = create_row(
            wrap_layout(create_column(self.heading, self.metrics_label)), *self.change_buttons.values()
        )
        self.setWidget(
            wrap_layout(
                create_column(
                    self.grid,
                    self.grid_legend_label,
                    summary_row,
                    self.slice_warnings_label,
                    self._charts,
                    margin=6,
                )
            )
        )
        for cell_grid in (self.grid, self.confusion):
            cell_grid.cell_clicked.connect(evaluation.select_slice)
        evaluation.changed.connect(self._refresh_widgets)
        self._refresh_widgets()

    def _on_change_clicked(self, change: str) -> None:
        is_checked = self.change_buttons[change].isChecked()
        if analysis := self._evaluation.analysis:
            self._evaluation.select_slice(
                structs.replace(analysis.data_slice.scoring_slice, change=change if is_checked else None)
            )

    def _refresh_widgets(self) -> None:
        if (analysis := self._evaluation.analysis) is None:
            return
        results = analysis.results
        detail = analysis.detail
        current_slice = analysis.data_slice
        titles = [
            Cell("", tooltip_text=text.LEGEND),
            *(Cell(task.title, task.metric, text.LEGEND) for task in results.tasks),
        ]
        intensities = np.column_stack(
            [
                _compute_intensities(scores)
                for scores in zip(*(grid_row.scores for grid_row in analysis.grid), strict=True)
            ]
        )
        rows = [
            [
                _build_heading_cell(grid_row),
                *map(partial(_build_score_cell, analysis), grid_row.scores, row_intensities, strict=True),
            ]
            for grid_row, row_intensities in zip(analysis.grid, intensities.tolist(), strict=True)
        ]
        self.grid.show_cells(
            titles,
            rows,
            _get_drill_down_slice(
                analysis, Slice(current_slice.task, current_slice.weather, current_slice.time_of_day)
            ),
        )
        self.grid.setMaximumHeight(self.grid.sizeHint().height() * 4 // 3)
        self.grid_legend_label.setText(
            f"{text.describe_velocity_convention(results)} {_LEGEND} {text.describe_baselines(results)}"
        )
        self.heading.setText(
            f"{text.describe_slice(results, current_slice.scoring_slice)}: "
            f"{text.format_model_score(detail.score)}"
        )
        non_breaking_lines = (
            line.replace(" ", "\N{NO-BREAK SPACE}") for line in text.format_score_lines(results, detail.score)
        )
        self.metrics_label.setText("  ·  ".join(list(non_breaking_lines)[1:]))
        show_text(self.slice_warnings_label, " ".join(detail.caveats))
        for name, button in self.change_buttons.items():
            button.setVisible(name in detail.changes)
            button.setText(f"{name.capitalize()}: {detail.changes.get(name, 0):,}")
            button.setToolTip(
                f"The questions that this run has {name}. A second click lists all its failures."
            )
            button.setChecked(current_slice.change == name)
        for chart in (*self.band_charts.values(), self.scatter, self.calibration):
            chart.show_analysis(analysis)
        for kind, chart in self.band_charts.items():
            chart.setVisible(any(score.question_count for score in detail.bands[kind].values()))
        self._task_chart_stack.setCurrentIndex(bool(detail.score.task.classes))
        self._chart_layout.setStretchFactor(self._task_chart_stack, 1 + (len(detail.score.task.classes) > 2))
        self.calibration.setVisible(bool(detail.calibration))
        self._show_confusion(analysis)

    def _show_confusion(self, analysis: SliceAnalysis) -> None:
        classes = analysis.detail.score.task.classes
        counts = analysis.detail.confusion
        answers = [*classes, *[NO_ANSWER] * bool(counts[:, -1:].any())]
        rows = [
            [Cell(format_value(truth))]
            + [
                Cell(
                    f"{count:,}",
                    tooltip_text=(
                        f"{format_value(truth)} → {format_value(predicted)}: "
                        f"{count / max(sum(row_counts), 1):.0%}"
                    ),
                    intensity=count / max(sum(row_counts), 1),
                    colour=colours.BAR if predicted == truth else colours.FAILURE,
                    payload=structs.replace(
                        analysis.data_slice.scoring_slice, truth=truth, predicted=predicted
                    )
                    if count
                    else None,
                )
                for predicted, count in zip(answers, row_counts, strict=False)
            ]
            for truth, row_counts in zip(classes, counts.tolist(), strict=True)
        ]
        titles = [
            Cell(""),
            *(Cell(format_value(predicted), tooltip_text=format_value(predicted)) for predicted in answers),
        ]
        self.confusion.show_cells(titles, rows, analysis.data_slice)


def _build_heading_cell(grid_row: ConditionRow) -> Cell:
    has_warning = len(grid_row.caveats) > (grid_row.scene_count < MIN_SCENE_COUNT)  # scene count is shown
    tooltip_text = "\n".join([grid_row.name, *grid_row.caveats])
    return Cell("⚠ " * has_warning + grid_row.name, format_count(grid_row.scene_count, "scene"), tooltip_text)


def _compute_intensities(scores: Sequence[SliceScore]) -> Floats:
    """Return one task's cell intensities, from 0 to 1, by error in excess of the lowest error.

    Full intensity requires at least twice the lowest error, and an excess of at least 0.05.
    """
    values = np.array([score.model.value for score in scores], float)
    errors = 1 - values if scores[0].task.classes else values
    min_error = np.fmin.reduce(errors)
    intensities: Floats = np.nan_to_num(
        (errors - min_error) / np.fmax.reduce([min_error, *(errors - min_error), 0.05])
    )
    return intensities


def _get_drill_down_slice(analysis: SliceAnalysis, cell_slice: Slice) -> Slice:
    """Return the slice that a cell opens: in a comparison of two runs, only its regressions."""
    return structs.replace(cell_slice, change="broken") if analysis.results.other_metadata else cell_slice


def _build_score_cell(analysis: SliceAnalysis, score: SliceScore, intensity: float) -> Cell:
    if score.model.value is None:
        return Cell(text.format_score_value(None), tooltip_text="No questions in this slice.")
    baseline = text.get_primary_reference(score)
    subtitle_parts = [
        f"{name} {text.format_score_value(score.rivals[name].value)}"
        for name in text.list_displayed_references(score)
    ]
    subtitle_parts += [f"was {text.format_score_value(score.uncorrected_value)}"] * (
        score.uncorrected_value is not None
    )
    return Cell(
        (
            f"{text.COMPARISON_SYMBOLS[score.compare_with(baseline)]} "
            f"{text.format_score_value(score.model.value)}"
        ).strip(),
        "; ".join(subtitle_parts),
        "\n".join(
            [
                text.describe_slice(analysis.results, score.data_slice),
                *text.format_score_lines(analysis.results, score),
            ]
        ),
        intensity,
        payload=_get_drill_down_slice(analysis, score.data_slice),
        small_suffix=text.format_score_interval(score.model),
    )


class CauseTable(QWidget):
    """A table of failure counts by weather and cause, computed in the background while visible."""

    def __init__(
        self,
        session: Session,
        evaluation: EvaluationController,
        case_controller: FailureCaseController,
        detail_loader: CaseDetailLoader,
    ) -> None:
        super().__init__()
        self._session = session
        self._evaluation = evaluation
        self._case_controller = case_controller
        self._detail_loader = detail_loader
        self.task = ValueComboBox("Task", lambda name: evaluation.select_slice(Slice(name)))
        self.description_label = create_label(role="muted")
        self.task.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        self.grid = CellGrid(110, 44)
        self.cause_counts_by_weather: dict[str, CauseCounts] = {}
        self._request_key: object = None
        self._count_task: Task | None = None
        self.setLayout(
            create_column(create_row(self.task, self.description_label), self.grid, None, margin=6)
        )
        self.grid.cell_clicked.connect(lambda cell: self._open_cases(*cell))
        case_controller.changed.connect(self._update_counts)
        session.tasks.changed.connect(self._on_tasks_changed)

    def showEvent(self, event: QShowEvent) -> None:
        self._update_counts()

    def _update_counts(self) -> None:
        analysis = self._evaluation.analysis
        diagnoser = self._detail_loader.diagnoser
        annotations = self._case_controller.annotations
        if not (
            analysis and diagnoser and self.isVisible() and analysis.cases is self._case_controller.cases
        ):
            return
        self.task.set_options(
            {task.title: task.name for task in analysis.results.tasks}, analysis.data_slice.task
        )
        if (request_key := (analysis.results, analysis.data_slice.task, annotations)) != self._request_key:
            if self._count_task:
                self._count_task.cancelled = True
            self._request_key = request_key
            self._show_counts({})
            self.description_label.setText("Diagnosing the cases…")
            count_function = partial(
                count_causes, analysis.results, analysis.data_slice.task, annotations, diagnoser
            )
            self._count_task = self._session.tasks.start_task(
                "Suggesting causes", count_function, self._show_counts
            )
        elif not analysis.selection:
            self.grid.show_cells(self.grid.titles, self.grid.rows)

    def _on_tasks_changed(self) -> None:
        if self._count_task and self._count_task not in self._session.tasks.running:
            self._count_task = None
            if not self.cause_counts_by_weather:  # it failed or was cancelled
                self._request_key = None
                self.description_label.setText("The count was stopped. Open this tab again to repeat it.")

    def _show_counts(self, counts_by_weather: dict[str, CauseCounts]) -> None:
        self.cause_counts_by_weather = counts_by_weather
        self.description_label.setText(_CAUSES_DESCRIPTION)
        rows = [
            [
                Cell(weather, f"{cause_counts.examined_count:,} of {len(cause_counts.cases):,} cases"),
                *(_build_cause_cell(weather, cause_counts, cause) for cause in CAUSES),
            ]
            for weather, cause_counts in counts_by_weather.items()
        ]
        self.grid.show_cells(
            [Cell(""), *(Cell(title, tooltip_text=title) for title in CAUSES.values())], rows
        )
        self.grid.setFixedHeight(self.grid.sizeHint().height())

    def _open_cases(self, weather: str, cause: str) -> None:
        cause_counts = self.cause_counts_by_weather[weather]
        rows = cause_counts.cases.get_event_rows(cause_counts.case_indices[cause])
        title = f"{cause_counts.cases.task.title} in {weather}: {CAUSES[cause].lower()}"
        self._evaluation.select_slice(cause_counts.cases.data_slice, RowSelection(title, lambda _: rows))
        self.grid.show_cells(self.grid.titles, self.grid.rows, (weather, cause))


def _build_cause_cell(weather: str, cause_counts: CauseCounts, cause: str) -> Cell:
    if not (count := len(cause_counts.case_indices.get(cause, ()))):
        return Cell("")
    confirmed = (
        f"{cause_counts.confirmed_counts[cause]} confirmed"
        if cause_counts.confirmed_counts[cause]
        else "suggested"
    )
    return Cell(
        str(count), confirmed, intensity=count / cause_counts.examined_count, payload=(weather, cause)
    )
