import numpy as np
import pytest
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtTest import QTest
from support.driver import wait_until

from dopplerlens.app.gui.panels.plots import Plot, Series, SpeedPlot, SpeedSeries

LEFT_BUTTON, SHIFT = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.ShiftModifier


@pytest.fixture
def show_plot(theme, qtbot):
    def show(plot):
        qtbot.addWidget(plot)
        plot.resize(400, 120)
        plot.show()
        wait_until(lambda: plot.canvas)
        return plot

    return show


def create_line_plot(values):
    plot = Plot(log_axes="xy")
    plot.show_series([Series("line", np.arange(len(values)), values, "red", 2, name="<b>loss")])
    return plot


def count_red_rows(plot):
    image = plot.grab().toImage()
    pixels = np.frombuffer(image.constBits(), np.uint32).reshape(image.height(), -1)
    return np.count_nonzero((pixels & 0xFFFFFF == 0xFF0000).any(axis=1))


def map_to_point(plot, x, y):
    return QPointF(*plot.map_to_pixels([x, y])).toPoint()


def test_long_curve_preserves_single_spike(show_plot):
    values = np.zeros(100_000)
    values[[12_345, 50_000]] = 1, np.nan
    assert count_red_rows(show_plot(create_line_plot(values))) > 60


@pytest.mark.parametrize("values", [[], [np.nan], [np.inf, 1], [0, 0], [1e30, 1e30], [1e-12, 2e-12]])
def test_curve_with_degenerate_range_is_painted_without_error(show_plot, values):
    assert count_red_rows(show_plot(create_line_plot(values))) < 100


def test_log_axis_spaces_decades_evenly_and_hover_shows_the_value(show_plot):
    plot = show_plot(create_line_plot([0, 100, 10, 1]))
    plot.canvas.create_context_menu().actions()[-1].trigger()
    top_px, middle_px, bottom_px = plot.map_to_pixels([[1, 100], [2, 10], [3, 1]])[:, 1]
    assert middle_px - top_px == pytest.approx(bottom_px - middle_px) and bottom_px - top_px > 60
    for offset_px in (3, 2):
        QTest.mouseMove(plot.windowHandle(), map_to_point(plot, 2, 10) + QPoint(offset_px, 0))
    assert plot.canvas.hover_label.text() == "<b>loss: 10 at 2"
    assert plot.canvas.hover_label.textFormat() == Qt.TextFormat.PlainText


def test_zoom_survives_new_points_until_it_is_reset(show_plot):
    plot = show_plot(create_line_plot([3, 2, 1]))
    fitted_px = plot.map_to_pixels([0, 3])
    QTest.wheelEvent(plot.windowHandle(), QPointF(200, 50), QPoint(0, 600))
    plot.show_series(plot.series, keep_zoom=True)
    assert plot.map_to_pixels([0, 3])[0] < 0
    plot.canvas.reset_button.click()
    assert plot.map_to_pixels([0, 3]) == pytest.approx(fitted_px) and plot.canvas.reset_button.isHidden()


def test_speed_plot_reports_clicked_time_and_selected_range(show_plot):
    time_s = np.arange(11.0)
    speeds_mps = np.where(time_s == 4, np.nan, 5)
    plot = SpeedPlot(is_range_selectable=True)
    plot.show_speeds(
        [
            SpeedSeries("radar", time_s, speeds_mps, np.full(11, 0.3)),
            SpeedSeries("labels", time_s, time_s, is_radial=True, is_sampled=True, is_outlier=time_s > 9),
        ]
    )
    clicked_times_s = []
    show_plot(plot).time_clicked.connect(clicked_times_s.append)
    assert [label.text()[2:] for label in plot.legend.labels] == ["radar", "labels", "outlier"]
    assert plot.series[0].y[0] == pytest.approx([4.4, 5.6]) and list(plot.series[-1].x) == [10]

    window = plot.windowHandle()
    QTest.mouseClick(window, LEFT_BUTTON, pos=map_to_point(plot, 3, 5))
    QTest.mousePress(window, LEFT_BUTTON, SHIFT, map_to_point(plot, 8, 5))
    QTest.mouseEvent(
        QTest.MouseAction.MouseMove, window, Qt.MouseButton.NoButton, SHIFT, map_to_point(plot, 6, 5)
    )
    QTest.mouseRelease(window, LEFT_BUTTON, SHIFT, map_to_point(plot, 6, 5))
    assert clicked_times_s == pytest.approx([3], abs=0.05)
    assert plot.selected_range_s == pytest.approx((6, 8), abs=0.05)
