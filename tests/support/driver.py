"""A GUI test driver that injects mouse and key events at the window-system level."""

import time

from PySide6.QtCore import QEventLoop, QPoint, QPointF, Qt
from PySide6.QtGui import QKeySequence
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication

DEFAULT_LABEL_OPTIONS = [
    "--filter",
    "default",
    "--radar",
    "facing",
    "--also",
    "none",
]  # As they appear in the command line that a dialog displays.


def wait_until(condition, timeout_s=30):
    """Process Qt events until `condition()` is true, and fail after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"{condition!r} was still false after timeout_s={timeout_s}"
        QApplication.processEvents(QEventLoop.ProcessEventsFlag.AllEvents)
        time.sleep(0.001)
    QApplication.processEvents()


class GuiDriver:
    """Sends input to the main window, and collects the errors that it reports in `failures`."""

    def __init__(self, window):
        self.window = window
        self.state = self.window.state
        self.failures = []
        self.state.session.error_reported.connect(self.failures.append)
        self.wait_until_idle()

    def wait_until_idle(self, timeout_s=30):
        wait_until(lambda: self.state.is_idle, timeout_s)

    @property
    def dialog(self):
        return QApplication.activeModalWidget()

    def activate_top_window(self):
        """Activate the modal dialog, or else the main window, and return its `QWindow`.

        Xvfb has no window manager to assign the keyboard focus.
        """
        top_window = self.dialog or self.window
        if QApplication.activeWindow() is not top_window:
            QTest.qWaitForWindowExposed(top_window)
            top_window.activateWindow()
            wait_until(lambda: QApplication.activeWindow() is top_window)
        return top_window.windowHandle()

    def send_key(self, key):
        """Send one key combination without waiting for background work."""
        combination = QKeySequence(key)[0]
        QTest.keyClick(self.activate_top_window(), combination.key(), combination.keyboardModifiers())

    def press_keys(self, *keys):
        """Send each key combination, and wait until the application is idle after each."""
        for key in keys:
            self.send_key(key)
            self.wait_until_idle()

    def type_text(self, text):
        for character in text:
            QTest.keyClick(self.activate_top_window(), character)

    def click(self, widget, point=None, modifier=Qt.KeyboardModifier.NoModifier):
        window_position = widget.mapTo(widget.window(), widget.rect().center() if point is None else point)
        QTest.mouseClick(self.activate_top_window(), Qt.MouseButton.LeftButton, modifier, window_position)
        self.wait_until_idle()

    def move_mouse(self, widget, point):
        for offset_px in (1, 0):
            QTest.mouseMove(
                self.activate_top_window(), widget.mapTo(self.window, point + QPoint(offset_px, 0))
            )
        QApplication.processEvents()

    def map_pixel_to_widget(self, u, v):
        """Return the camera widget's coordinates of source-image pixel (`u`, `v`)."""
        return self.window.camera.get_view_transform(self.state.frames.current).map(QPointF(u, v)).toPoint()

    def click_pixel(self, u, v):
        self.click(self.window.camera, self.map_pixel_to_widget(u, v))

    def click_plot(self, plot, values):
        wait_until(lambda: plot.canvas)
        self.click(plot, QPointF(*plot.map_to_pixels(values)).toPoint())

    def drag_mouse(self, widget, start, end, modifier=Qt.KeyboardModifier.NoModifier):
        start, end = (widget.mapTo(self.window, point) for point in (start, end))
        QTest.mousePress(self.activate_top_window(), Qt.MouseButton.LeftButton, modifier, start)
        QTest.mouseEvent(
            QTest.MouseAction.MouseMove, self.activate_top_window(), Qt.MouseButton.NoButton, modifier, end
        )
        QTest.mouseRelease(self.activate_top_window(), Qt.MouseButton.LeftButton, modifier, end)

    def click_row(self, table, row):
        self.click(table.viewport(), table.get_row_rect(row).center())

    def close(self):
        self.window.close()
        QApplication.processEvents()
