import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import oversized_files

from dopplerlens.core.utils import input_limits

MANUAL = Path(__file__).parents[3] / "resources" / "docs" / "reference.md"
MAX_PEAK_MB = 250


@pytest.fixture(scope="module")
def rejections(tmp_path_factory):
    directory = tmp_path_factory.mktemp("oversized")
    for name, (write, _, _) in oversized_files.CASES.items():
        write(directory / name)
    process = subprocess.run(
        [sys.executable, "-m", "support.oversized_files", directory],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
    )
    shutil.rmtree(directory)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files, and the peak memory from /proc")
@pytest.mark.parametrize("name", oversized_files.CASES)
def test_oversized_input_is_rejected_with_bounded_memory(rejections, name):
    message, peak_mb = rejections[name]
    assert oversized_files.CASES[name][2] in message and peak_mb < MAX_PEAK_MB


def test_the_manual_states_every_limit():
    for name, max_value in vars(input_limits).items():
        if name.startswith("MAX_"):
            limit_text = (
                input_limits.format_size_limit(max_value) if name.endswith("_BYTES") else f"{max_value:,}"
            )
            assert f" {limit_text} " in MANUAL.read_text("utf-8"), name
