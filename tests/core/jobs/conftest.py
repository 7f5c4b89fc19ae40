import pytest
from support.jobs import use_stub_jobs


@pytest.fixture
def create_run(home, tmp_path, monkeypatch):
    with use_stub_jobs(tmp_path, monkeypatch) as factory:
        yield factory
