"""The dialog of a run's metrics and baselines, or of an audit's or a stress test's report."""

from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QPixmap
from PySide6.QtWidgets import QComboBox, QDialog, QLabel, QScrollArea, QSizePolicy, QWidget

from dopplerlens.app.gui.panels.stress_panel import StressView
from dopplerlens.app.gui.panels.text_table import Column, TableRow, TextTable
from dopplerlens.app.gui.widgets import create_column, create_label, create_row, show_text, wrap_layout
from dopplerlens.app.rendering import colours
from dopplerlens.core.evaluation import ablation_report as ablation_text
from dopplerlens.core.evaluation import text
from dopplerlens.core.evaluation.ablation_study import FIGURE_FILE, AuditReport
from dopplerlens.core.evaluation.scores import Scores
from dopplerlens.core.evaluation.tasks import METRIC_TEXTS
from dopplerlens.core.failures.run_reports import read_any_scores
from dopplerlens.core.stress import report as stress_text
from dopplerlens.core.stress.report import StressReport
from dopplerlens.core.utils.formatting import Section, Table

_DEFAULT_METRIC = "mover_radial_mae_mps"  # separates a model most clearly from the static baseline
_FIGURE_WIDTH_PX = 1020
_STRESS_VIEW_HEIGHT_PX = 540
_COUNT_TITLES = (*text.COUNT_TITLES, "Windows", "Seeds")


class _MetricTable(TextTable):
    def __init__(self) -> None:
        super().__init__(
            [Column("", "")], lambda index: TableRow(self.cells[index], self._get_row_colour(index))
        )
        self.cells: Table = []
        self._muted_rows: set[int] = set()

    def show_table(self, table: Table, muted_rows: set[int]) -> None:
        titles, *self.cells = table
        self._muted_rows = muted_rows
        measure_width = self.fontMetrics().horizontalAdvance
        widest_texts = (max(column_cells, key=measure_width) for column_cells in zip(*table, strict=True))
        self.columns = [
            Column(
                *title_and_widest, title_and_widest[0] in _COUNT_TITLES and title_and_widest[0] != titles[-1]
            )
            for title_and_widest in zip(titles, widest_texts, strict=True)
        ]
        self.show_rows(len(self.cells))

    def fit_rows(self, count: int) -> None:
        self.setFixedHeight((count + 1) * self.row_height_px + 2)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)

    def _get_row_colour(self, index: int) -> str:
        return colours.MUTED if index in self._muted_rows else colours.TEXT


class ScoresDialog(QDialog):
    def __init__(self, parent: QWidget, run: Path) -> None:
        scores = read_any_scores(run)
        super().__init__(parent)
        self.setWindowTitle(f"Metrics of {run.name if isinstance(scores, AuditReport) else scores.name}")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.caveats_label = create_label(role="warning")
        self.description_label = create_label()
        if isinstance(scores, Scores):
            self._build_pixel_scores_layout(scores)
        elif isinstance(scores, AuditReport):
            self._build_sections_layout(
                ablation_text.format_introduction(scores),
                ablation_text.build_sections(scores),
                self._load_figure(run),
            )
        elif isinstance(scores, StressReport):
            self.stress = StressView()
            self.stress.setFixedHeight(_STRESS_VIEW_HEIGHT_PX)
            self.stress.show_report(scores)
            self.stress.caveats_label.hide()  # the dialog shows the same caveats above the scroll area
            self.stress.description_label.hide()
            self._build_sections_layout(
                stress_text.format_introduction(scores), stress_text.build_sections(scores), self.stress
            )
        else:
            self._build_sections_layout(text.describe_scene_scores(scores), text.build_scene_sections(scores))
        show_text(self.caveats_label, "\n".join(text.format_caveats(scores)))
        self.setMinimumWidth(960)
        self.resize(1080, 680)

    def _load_figure(self, run: Path) -> QLabel | None:
        if (pixmap := QPixmap(run / FIGURE_FILE)).isNull():
            return None
        pixel_ratio = self.devicePixelRatio()
        pixmap = pixmap.scaledToWidth(
            round(_FIGURE_WIDTH_PX * pixel_ratio), Qt.TransformationMode.SmoothTransformation
        )
        pixmap.setDevicePixelRatio(pixel_ratio)
        return QLabel(pixmap=pixmap)

    def _build_sections_layout(
        self, introduction: list[str], sections: list[Section], figure: QWidget | None = None
    ) -> None:
        self.description_label.setText(" ".join(introduction))
        self.tables: dict[str, _MetricTable] = {}
        widgets: list[QWidget] = [self.description_label, figure] if figure else [self.description_label]
        for heading, table, notes in sections:
            self.tables[heading] = metric_table = _MetricTable()
            metric_table.fit_rows(len(table) - 1)
            metric_table.show_table(table, set())
            widgets += [create_label(heading, "heading"), metric_table]
            widgets += [create_label("\n".join(notes), "muted")] if notes else []
        self.page = QScrollArea(widgetResizable=True)
        self.page.setFrameShape(QScrollArea.Shape.NoFrame)
        self.page.setWidget(wrap_layout(create_column(*widgets, None)))
        self.setLayout(create_column(self.caveats_label, self.page, margin=12))

    def _build_pixel_scores_layout(self, scores: Scores) -> None:
        self._scores = scores
        self.label_source_combo = QComboBox()
        self.sliced_metric = QComboBox()
        self.label_source_combo.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        for label_source in scores.results_by_label_source:
            self.label_source_combo.addItem(f"Against {text.LABEL_SOURCE_TEXTS[label_source]}", label_source)
        for metric in scores.model:
            self.sliced_metric.addItem(METRIC_TEXTS[metric], metric)
        self.sliced_metric.setCurrentIndex(self.sliced_metric.findData(_DEFAULT_METRIC))
        self.metrics = _MetricTable()
        self.slices = _MetricTable()
        self.metrics.fit_rows(len(scores.model))
        slice_header = create_row(create_label("By slice", "heading", wrap=False), self.sliced_metric, None)
        legend = create_label(f"{text.LEGEND} A dimmed slice has one scene.", "muted")
        self.setLayout(
            create_column(
                self.caveats_label,
                create_row(self.label_source_combo, self.description_label),
                self.metrics,
                slice_header,
                self.slices,
                legend,
                margin=12,
            )
        )
        self.label_source_combo.currentIndexChanged.connect(self._refresh_tables)
        self.sliced_metric.currentIndexChanged.connect(self._refresh_tables)
        self._refresh_tables()

    def _refresh_tables(self) -> None:
        scores = self._scores
        label_source = self.label_source_combo.currentData()
        result = scores.results_by_label_source[label_source]
        self.description_label.setText(
            f"{text.describe_scores(scores, label_source)} {text.format_exclusions(scores)}"
        )
        self.metrics.show_table(text.build_metric_table(result), set())
        slices = [
            slice_scores for slice_group in result.slices.values() for slice_scores in slice_group.values()
        ]
        single_scene_rows = {index for index, slice_scores in enumerate(slices) if slice_scores.scenes == 1}
        self.slices.show_table(
            text.build_metric_slice_table(result, self.sliced_metric.currentData()), single_scene_rows
        )
