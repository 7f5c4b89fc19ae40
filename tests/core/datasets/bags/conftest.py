from copy import deepcopy

import pytest
from support.bags import collect_labels, convert_scene, write_source_log


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """The messages of a two-second drive in a turn, and the labels of the log that they were made from."""
    directory = tmp_path_factory.mktemp("source")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOPPLERLENS_HOME", str(directory / "home"))
        project = write_source_log(directory)
        return convert_scene(
            project.dataset, next(project.dataset.drives(project.dataset.scenes))
        ), collect_labels(project)


@pytest.fixture
def messages(source):
    return deepcopy(source[0])


@pytest.fixture
def source_labels(source):
    return source[1]
