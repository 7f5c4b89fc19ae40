import pytest
from support.kradar_files import make_receding_rows, write_labels


@pytest.fixture
def data(tmp_path):
    """Return a K-Radar directory that contains only the labels of sequence 1."""
    directory = tmp_path / "it's [K-Radar] é"
    write_labels(directory / "1" / "info_label", make_receding_rows())
    return directory
