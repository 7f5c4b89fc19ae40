"""The timeline: playback controls above a plot of speed against time, which seeks when it is clicked."""

import numpy as np
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QSizePolicy, QWidget

from dopplerlens.app.gui.panels.plots import Series, SpeedPlot, SpeedSeries
from dopplerlens.app.gui.state.failure_cases import FailureCaseController
from dopplerlens.app.gui.state.frames import Frames, Playback
from dopplerlens.app.gui.state.options import Options
from dopplerlens.app.gui.state.pinned_object import PinnedObjectController
from dopplerlens.app.gui.state.verdict_store import VerdictStore
from dopplerlens.app.gui.widgets import (
    ActionRegistry,
    ValueComboBox,
    create_action_button,
    create_column,
    create_icon,
    create_label,
    create_row,
)
from dopplerlens.app.rendering import colours
from dopplerlens.core.datasets.records import SceneData
from dopplerlens.core.utils.arrays import Floats

_PLAYBACK_RATES = {"1×": 1.0, "2×": 2.0, "5×": 5.0}
_REDRAW_DELAY_MS = 50
_MIN_PLOT_HEIGHT_PX = 56
_STDS_IN_90_PERCENT = 3.29  # the width of a normal distribution's central 90% interval
_TIME_MARGIN_FRACTION = 0.01  # of the scene's duration, so that the cursor is visible at both ends
_TOOLTIP = (
    "Click or drag to seek, scroll to zoom. A square is a reviewed frame.\n"
    "Under Evaluate a triangle is a case, and the shade is the open case's event."
)


class Timeline(QWidget):
    def __init__(
        self,
        options: Options,
        verdicts: VerdictStore,
        frames: Frames,
        playback: Playback,
        pinned: PinnedObjectController,
        failure_cases: FailureCaseController,
        actions: ActionRegistry,
    ) -> None:
        super().__init__()
        self._verdicts = verdicts
        self._frames = frames
        self._pinned = pinned
        self._failure_cases = failure_cases
        self._scene_data: SceneData | None = None
        self._frame_times_s: Floats = np.zeros(0)  # from the scene's first frame
        self._frame_markers: list[Series] = []
        self.plot = SpeedPlot()
        self.plot.setMinimumHeight(_MIN_PLOT_HEIGHT_PX)
        self.time_label = create_label(wrap=False)
        self.time_label.setToolTip(_TOOLTIP)
        # A fixed size spares the layout an update at every frame.
        self.time_label.setFixedSize(self.fontMetrics().size(0, " 888.8 s  ·  ego 88.88 m/s "))
        rate_combo_box = ValueComboBox("Playback speed", playback.set_rate)
        rate_combo_box.set_options(_PLAYBACK_RATES, playback.rate)
        buttons = (
            create_action_button(actions[name], text=False)
            for name in ("previous_frame", "play", "next_frame")
        )
        legend_policy = self.plot.legend.sizePolicy()
        legend_policy.setRetainSizeWhenHidden(True)  # so that the controls stay on the left
        self.plot.legend.setSizePolicy(legend_policy)
        rate_combo_box.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        layout = create_column(
            create_row(*buttons, rate_combo_box, self.time_label, self.plot.legend), self.plot
        )
        layout.setSpacing(2)
        self.setLayout(layout)

        self.plot.time_clicked.connect(self._seek_time)
        playback.changed.connect(
            lambda: actions["play"].setIcon(create_icon("pause" if playback.is_playing else "play"))
        )
        frames.location_changed.connect(self._show_current_time)
        frames.changed.connect(self._on_frame_changed)
        # A model answers at every frame of a playback, so its points are drawn in batches.
        self._redraw_timer = QTimer(self, singleShot=True, interval=_REDRAW_DELAY_MS)
        self._redraw_timer.timeout.connect(self._draw_speeds)
        for signal in (pinned.history_changed, options.changed):
            signal.connect(lambda: None if self._redraw_timer.isActive() else self._redraw_timer.start())
        for signal in (verdicts.changed, options.blind_changed, failure_cases.changed):
            signal.connect(self._update_frame_markers)

    def set_plot_visible(self, is_visible: bool) -> None:
        self.plot.setVisible(is_visible)
        self.plot.legend.setVisible(is_visible)
        vertical_policy = QSizePolicy.Policy.Preferred if is_visible else QSizePolicy.Policy.Fixed
        self.setSizePolicy(QSizePolicy.Policy.Preferred, vertical_policy)

    def _on_frame_changed(self) -> None:
        if self._frames.current and self._frames.current.labelled.scene_data is not self._scene_data:
            self._scene_data = self._frames.current.labelled.scene_data
            timestamps_us = np.array([frame.timestamp_us for frame in self._scene_data.frames])
            self._frame_times_s = (timestamps_us - timestamps_us[0]) * 1e-6
            self._draw_speeds(keep_zoom=False)
            self._update_frame_markers()
            self._show_current_time()

    def _draw_speeds(self, *, keep_zoom: bool = True) -> None:
        if self._scene_data is None:
            return
        ego_speeds_mps = np.array([frame.ego_speed_mps for frame in self._scene_data.frames], float)
        duration_s = self._frame_times_s[-1] or 1.0
        self.plot.show_speeds(
            self._build_object_series() or [SpeedSeries("ego", self._frame_times_s, ego_speeds_mps)],
            (-_TIME_MARGIN_FRACTION * duration_s, (1 + _TIME_MARGIN_FRACTION) * duration_s),
            self._frame_markers,
            keep_zoom=keep_zoom,
        )

    def _build_object_series(self) -> list[SpeedSeries]:
        """Return the pinned object's speed and radial velocity from each source that knows them."""
        series = []
        target = self._frames.label_target
        for source, answers in self._pinned.history.answers.items() if self._pinned.history else ():
            values_mps = np.full((4, len(self._frame_times_s)), np.nan)
            for index, answer in answers.items():
                interval_mps = answer.radial_interval_mps
                radial_std_mps = interval_mps and (interval_mps[1] - interval_mps[0]) / _STDS_IN_90_PERCENT
                row = (
                    answer.speed_mps,
                    answer.velocity_std_mps,
                    answer.get_radial_mps(target),
                    radial_std_mps,
                )
                values_mps[:, index] = np.array(row, float)
            for is_radial, (values, std_mps) in zip((False, True), values_mps.reshape(2, 2, -1), strict=True):
                if (is_known := np.isfinite(values)).any():
                    # A model has answers only for the visited frames, which its line joins.
                    indices = np.flatnonzero(is_known | (source != "model"))
                    series.append(
                        SpeedSeries(
                            source, self._frame_times_s[indices], values[indices], std_mps[indices], is_radial
                        )
                    )
        return series

    def _update_frame_markers(self) -> None:
        """Mark reviewed frames and failure cases on the zero line, and shade the open case's event."""
        if self._scene_data is None:
            return
        times_s = self._frame_times_s.tolist()
        reviewed_times_s = [
            times_s[frame.index]
            for frame in self._scene_data.frames
            if self._verdicts.get_active_verdicts(frame.id)
        ]
        case_times_s, event_times_s = (
            [times_s[index] for index in indices]
            for indices in self._failure_cases.get_timeline_indices(self._scene_data.scene)
        )
        self.plot.set_selected_range((min(event_times_s), max(event_times_s)) if event_times_s else None)
        markers = [
            Series("squares", reviewed_times_s, [0] * len(reviewed_times_s), colours.WARNING, 5),
            Series("triangles", case_times_s, [0] * len(case_times_s), colours.ERROR, 9),
        ]
        if (markers := [series for series in markers if series.x]) != self._frame_markers:
            self._frame_markers = markers
            self._draw_speeds()

    def _show_current_time(self) -> None:
        location = self._frames.location
        if location and self._scene_data and self._scene_data.scene == location.scene:
            time_s = self._frame_times_s[location.frame_index]
            speed_mps = self._scene_data.frames[location.frame_index].ego_speed_mps
            speed_text = "unknown" if speed_mps is None else f"{speed_mps:.2f} m/s"
            self.time_label.setText(f" {time_s:.1f} s  ·  ego {speed_text}")
            self.plot.set_cursor_time(time_s)

    def _seek_time(self, time_s: float) -> None:
        location = self._frames.location
        if location and self._scene_data and self._scene_data.scene == location.scene:
            frame_index = int(np.abs(self._frame_times_s - time_s).argmin())
            self._frames.seek_frame(location._replace(frame_index=frame_index))
