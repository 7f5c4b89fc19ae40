import os
import subprocess
import sys

AUDITED_SCRIPT = """
import os, sys
CALLS = ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname")
sys.addaudithook(lambda event, values: event in CALLS and print(event, values))

from dopplerlens.app.report import write_review_report
from dopplerlens.core import open_project
from dopplerlens.core.utils.database import connect
project = open_project(*sys.argv[1:])
project.export("labels.jsonl")
write_review_report(project, "review.html")

# These libraries use the network by default, and the audit hook cannot observe DuckDB's sockets.
with connect() as database:
    assert database.sql("SELECT current_setting('autoinstall_known_extensions')").fetchall() == [(False,)]
import dopplerlens.training
from huggingface_hub import constants
assert constants.HF_HUB_DISABLE_TELEMETRY and os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "1"
"""


def test_labelling_exporting_and_reporting_make_no_network_calls(simulated, tmp_path):
    variable_names = ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_SAFETENSORS_CONVERSION")
    environment = {name: value for name, value in os.environ.items() if name not in variable_names}
    command = [sys.executable, "-c", AUDITED_SCRIPT, simulated, tmp_path / "project"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
