"""Tests of atomic writes under simulated Windows rename semantics."""

from pathlib import Path

import pytest

from dopplerlens.core.utils import files
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write


@pytest.fixture
def pending_failures(monkeypatch):
    """Return a list in which each entry fails one rename, as an open handle on the target would."""
    failures = []
    replace = Path.replace

    def replace_like_windows(temporary_path, target):
        if target.is_dir() or (failures and failures.pop()):
            raise PermissionError(13, "Access is denied")
        return replace(temporary_path, target)

    monkeypatch.setattr(Path, "replace", replace_like_windows)
    monkeypatch.setattr(files, "_ON_WINDOWS", True)
    monkeypatch.setattr(files, "_RETRY_DELAY_S", 0)
    return failures


def test_directory_replaces_only_an_empty_directory(pending_failures, tmp_path):
    (output_path := tmp_path / "out").mkdir()
    with atomic_write(output_path) as temporary_path:
        (temporary_path / "first").mkdir(parents=True)
    with pytest.raises(UserError, match="Cannot write"), atomic_write(output_path) as temporary_path:
        (temporary_path / "second").mkdir(parents=True)
    assert [path.name for path in output_path.iterdir()] == ["first"]


def test_transient_lock_is_retried_and_a_persistent_lock_is_reported(pending_failures, tmp_path):
    pending_failures += [True] * 3
    with atomic_write(output_path := tmp_path / "out.csv") as temporary_path:
        temporary_path.write_text("first")
    pending_failures += [True] * 1000
    with pytest.raises(UserError, match="Access is denied"), atomic_write(output_path) as temporary_path:
        temporary_path.write_text("second")
    assert output_path.read_text() == "first"
