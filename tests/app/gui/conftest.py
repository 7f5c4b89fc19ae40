import pytest
from PySide6.QtWidgets import QApplication
from support.driver import GuiDriver

from dopplerlens.app.gui.launch import apply_theme, show_window


@pytest.fixture(scope="session")
def theme(qapp):
    apply_theme(qapp)


@pytest.fixture
def launch(theme, qtbot):
    """Yield a function that opens windows, which close at teardown. qtbot fails on errors in slots."""
    drivers = []

    def launch_window(*arguments, **options):
        drivers.append(GuiDriver(show_window(*arguments, **options)))
        return drivers[-1]

    yield launch_window
    while dialog := QApplication.activeModalWidget():  # an open modal dialog would block later tests
        dialog.close()
    for driver in drivers:
        driver.close()


@pytest.fixture
def gui(launch, project, simulated):
    return launch(simulated, project.folder)
