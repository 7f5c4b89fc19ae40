import shutil
from pathlib import Path

import pytest

from dopplerlens.core import open_project

ARCHIVE_DIRECTORY = Path(__file__).parent


@pytest.fixture(scope="session")
def stored_dataset(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE_DIRECTORY / "drives.tar.xz", directory := tmp_path_factory.mktemp("stored"))
    return directory / "drives"


@pytest.fixture
def open_stored_project(stored_dataset, tmp_path):
    """Return a function that opens a copy of a stored project, whose dataset has since moved."""

    def open_archive(name):
        shutil.unpack_archive(ARCHIVE_DIRECTORY / f"{name}.tar.xz", tmp_path)
        return open_project(stored_dataset, tmp_path / name, "ann")

    return open_archive
