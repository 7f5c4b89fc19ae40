import pytest
from support.logs import write_log


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "it's a [log] é", poses=True)
