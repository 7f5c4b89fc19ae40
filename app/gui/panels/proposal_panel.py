"""Panels for radar proposals: their table, and the selected one's details and range-time plot."""

from math import isnan

import numpy as np
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QSizePolicy, QSplitter, QStackedWidget, QToolButton, QWidget

from dopplerlens.app.gui.panels.plots import Plot, Series
from dopplerlens.app.gui.panels.text_table import Column, TableRow, TextTable
from dopplerlens.app.gui.state.frames import Frames
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.proposals import ProposalController, ProposalSourceController
from dopplerlens.app.gui.widgets import (
    ValueComboBox,
    create_column,
    create_icon,
    create_label,
    create_row,
    show_text,
    wrap_layout,
)
from dopplerlens.app.label_text import format_fraction
from dopplerlens.app.rendering import colours
from dopplerlens.core.questions.records import format_speed
from dopplerlens.core.radar.associations import (
    CLUSTERING_BASELINE,
    MIN_CONFIDENT_SCORE,
    RETURN_KIND_NAMES,
    ProposalHistory,
    ReturnKind,
)

_KINEMATIC_COLUMNS = (
    Column("Range, m", "888.8", numeric=True),
    Column("Relative, m/s", "−88.88", numeric=True),
    Column("Ground, m/s", "−88.88", numeric=True),
)
_SCORE_COLUMN = Column("Score", "8.88", numeric=True)
_MOTION_COLUMN = Column("Motion", "")
_WEIGHT_COLUMN = Column("Weight", "8.88", numeric=True)
_COLUMNS = {
    "stand-in": (Column("Cluster", "64", numeric=True), *_KINEMATIC_COLUMNS, _MOTION_COLUMN),
    "imported": (Column("Imported", "64", numeric=True), _SCORE_COLUMN, *_KINEMATIC_COLUMNS, _MOTION_COLUMN),
    "model": (
        Column("Model", "64", numeric=True),
        _SCORE_COLUMN,
        _WEIGHT_COLUMN,
        *_KINEMATIC_COLUMNS,
        Column("Category", ""),
    ),
}
_EMPTY_MESSAGES = {
    "stand-in": "This frame has no radar returns.",
    "imported": "No detections were imported for this frame.",
    "model": "The model has no proposals for this frame yet.",
}
_LOW_SCORE_TOOLTIP = (
    f"Its score is under {MIN_CONFIDENT_SCORE}: probably no object, so its speed and category mean little."
)
_DISABLED_MESSAGE = "Show proposal associations (View menu) to list the 64 strongest radar clusters."
_AMBIGUOUS_TOOLTIP = (
    "Doppler unwrapping is ambiguous, so its speed is unknown. Its returns show wrapped Doppler."
)

_WEIGHT_TOOLTIP = (
    "The weight is its share of the kinematic token, which favours what is near, moving and confident"
)


class RangePlot(QWidget):
    """The range of a proposal's returns against time, with its range rate and Doppler aliases."""

    def __init__(self) -> None:
        super().__init__()
        self.title = create_label(role="muted", wrap=False)
        self.plot = Plot(" s", " m")
        self.title.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.title.setToolTip(
            "Range (m) against time (s). The dashed lines are the aliases one Doppler period away."
        )
        self.setLayout(create_column(self.title, self.plot, margin=3))

    def draw_range_history(
        self, range_history: ProposalHistory, rate_name: str, relative_mps: float, period_mps: float | None
    ) -> None:
        endpoints_s = range_history.sweep_times_s[[0, -1]]
        aliases_mps = relative_mps + np.array([-period_mps, period_mps] if period_mps else [])
        alias_ranges_m = range_history.current_range_m + np.outer(aliases_mps, endpoints_s)
        self.plot.show_series(
            [
                *(
                    Series("line", endpoints_s, endpoints_m, colours.UNKNOWN, dashed=True)
                    for endpoints_m in alias_ranges_m
                ),
                Series(
                    "line",
                    endpoints_s,
                    range_history.current_range_m + endpoints_s * relative_mps,
                    colours.ACCENT,
                    2,
                ),
                Series(
                    "dots", range_history.time_s, range_history.range_m, colours.WARNING, 5, name="return"
                ),
            ]
        )
        slope_text = f"{rate_name}: {format_speed(relative_mps)} m/s"
        self.title.setText("Range rate is ambiguous" if isnan(relative_mps) else slope_text)


class ProposalPanel(QSplitter):
    """The table of the frame's proposals, beside the source selector and the range-time plot."""

    def __init__(
        self,
        options: Options,
        frames: Frames,
        proposals: ProposalController,
        source_controller: ProposalSourceController,
    ) -> None:
        super().__init__(childrenCollapsible=False)
        self._options = options
        self._frames = frames
        self._proposals = proposals
        self._source_controller = source_controller
        self.table = TextTable(_COLUMNS["stand-in"], self._build_row)
        self._pages = QStackedWidget()
        self.table.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.table.row_clicked.connect(proposals.select_proposal)
        self.range_plot = RangePlot()
        placeholder = create_label(
            "Click a proposal, here or in a view, to see its returns over the sweeps.", "muted"
        )
        placeholder.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._pages.addWidget(placeholder)
        self._pages.addWidget(self.range_plot)
        self.source = ValueComboBox("Proposal source", source_controller.select_source)
        self.remove_detections_button = QToolButton()
        self.source.set_flexible_width()
        self.remove_detections_button.setIcon(create_icon("delete-outline"))
        self.remove_detections_button.setToolTip(
            "Remove these detections from the project. The source file is kept."
        )
        self.remove_detections_button.setAccessibleName("Remove these detections")
        self.remove_detections_button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.remove_detections_button.clicked.connect(source_controller.remove_current_source)
        for widget in (
            self.table,
            wrap_layout(
                create_column(create_row(self.source, self.remove_detections_button), self._pages, margin=2)
            ),
        ):
            widget.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
            self.addWidget(widget)
        self.setSizes([700, 300])
        source_controller.changed.connect(self._populate_sources)
        self._populate_sources()
        proposals.changed.connect(self._refresh_widgets)
        frames.rows_changed.connect(self._populate_table)

    def _populate_sources(self) -> None:
        self.source.set_options(
            {source.title: source for source in self._source_controller.available_sources},
            self._source_controller.current,
        )
        self.remove_detections_button.setVisible(self._source_controller.current.kind == "imported")

    def _populate_table(self) -> None:
        associations = self._proposals.associations
        kind = (associations.source if associations else self._source_controller.current).kind
        self.table.columns = list(_COLUMNS[kind])
        self.table.empty_text = (
            _EMPTY_MESSAGES[kind] if self._options.display.proposals else _DISABLED_MESSAGE
        )
        self.table.show_rows(len(associations.centres_m) if associations else 0)

    def _refresh_widgets(self) -> None:
        associations = self._proposals.associations
        index = self._proposals.selected_index
        range_history = self._proposals.history
        self._populate_table()
        self.table.set_current(-1 if index is None else index)
        if associations and range_history and index is not None:
            rate_name = "Predicted range rate" if associations.source.kind == "model" else "Range rate"
            self.range_plot.draw_range_history(
                range_history,
                rate_name,
                float(associations.radial_relative_mps[index]),
                associations.period_mps,
            )
        self._pages.setCurrentIndex(range_history is not None)

    def _build_row(self, index: int) -> TableRow:
        associations = self._proposals.associations
        assert associations and self._frames.current
        target = self._frames.display.target
        kind = associations.classify_proposals(target)[index]
        speeds = (
            float(associations.compute_radial_mps(velocity_frame)[index])
            for velocity_frame in ("relative", "ground")
        )
        cells = [str(index + 1)]
        if associations.source != CLUSTERING_BASELINE:
            cells.append(format_fraction(associations.score, index))
        if associations.source.kind == "model":
            cells.append(format_fraction(associations.weights, index))
        cells.append(f"{np.linalg.norm(associations.centres_m[index]):.1f}")
        cells += [format_speed(None if np.isnan(speed) else speed) for speed in speeds]
        if not associations.is_confident[index]:
            return TableRow([*cells, "low score"], colours.MUTED, _LOW_SCORE_TOOLTIP)
        tooltip_text = _AMBIGUOUS_TOOLTIP if kind == ReturnKind.UNRESOLVED and associations.period_mps else ""
        class_name = (
            associations.categories[index].replace("_", " ")
            if associations.categories
            else RETURN_KIND_NAMES[kind]
        )
        return TableRow([*cells, class_name], colours.KIND_COLOURS[kind], tooltip_text)


class SelectedProposalPanel(QWidget):
    """The selected proposal's velocities, score and weight. Hidden for the clustering baseline."""

    def __init__(self, proposals: ProposalController) -> None:
        super().__init__()
        self._proposals = proposals
        self.title = create_label(role="heading")
        self.speeds = create_label()
        self.score_weight_label = create_label()
        self.warning = create_label(role="warning")
        self.setLayout(create_column(self.title, self.speeds, self.score_weight_label, self.warning))
        proposals.changed.connect(self._refresh_widgets)
        self.hide()

    def _refresh_widgets(self) -> None:
        associations = self._proposals.associations
        index = self._proposals.selected_index
        if associations is None or index is None or associations.source == CLUSTERING_BASELINE:
            self.hide()
            return
        category = associations.categories[index].replace("_", " ") if associations.categories else "imported"
        self.title.setText(
            f"Proposal {index + 1}: {category}, {np.linalg.norm(associations.centres_m[index]):.1f} m"
        )
        relative_text, ground_text = (
            format_speed(None if np.isnan(speed) else float(speed))
            for speed in (
                associations.compute_radial_mps("relative")[index],
                associations.compute_radial_mps("ground")[index],
            )
        )
        self.speeds.setText(f"{relative_text} m/s relative, {ground_text} over ground")
        has_weights = associations.weights is not None
        self.score_weight_label.setText(
            f"Score {format_fraction(associations.score, index)}"
            + f", weight {format_fraction(associations.weights, index)}" * has_weights
        )
        self.score_weight_label.setToolTip(_WEIGHT_TOOLTIP * has_weights)
        show_text(
            self.warning, "" if associations.is_confident[index] else "A low score: probably no object."
        )
        self.show()
