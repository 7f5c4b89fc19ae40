import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from dopplerlens.core import UserError
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.schema import Verdict

WRITER = """
import sys
from pathlib import Path
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.schema import Verdict
log = VerdictLog(Path(sys.argv[1]), "writer")
while True:
    first, _ = log.record([Verdict("radar:f:C:1", "accept"), Verdict("radar:f:C:2", "reject")])
    print(first.uuid, flush=True)
"""


def make_verdict(number=0, note=""):
    return Verdict(f"radar:f:C:{number}", "accept", note=note)


def test_kills_at_random_points_lose_no_saved_verdict_and_split_no_batch(tmp_path):
    log = VerdictLog(tmp_path / "v.sqlite", "reader")
    rng = random.Random(0)
    saved = []
    while len(saved) < 1000:
        with subprocess.Popen(
            [sys.executable, "-c", WRITER, log.path], stdout=subprocess.PIPE, text=True
        ) as writer:
            saved += [writer.stdout.readline().strip() for _ in range(rng.randint(1, 120))]
            time.sleep(rng.uniform(0, 0.005))
            writer.kill()
            saved += writer.stdout.read().split()
        events = log.read_events()
        assert set(saved) <= {event.uuid for event in events} and len(events) % 2 == 0


def test_two_writers_lose_nothing(tmp_path):
    def write_verdicts(name):
        log = VerdictLog(tmp_path / "v.sqlite", name)
        return {log.record([make_verdict(number)])[0].uuid for number in range(60)}

    with ThreadPoolExecutor(2) as pool:
        saved = set().union(*pool.map(write_verdicts, "ab"))
    log = VerdictLog(tmp_path / "v.sqlite", "a")
    assert {event.uuid for event in log.read_events()} == saved and len(saved) == 120
    assert {len(verdicts) for verdicts in log.get_active_verdicts().values()} == {1}


def test_a_full_disk_is_explained_and_loses_nothing(tmp_path):
    log = VerdictLog(tmp_path / "v.sqlite", "a")
    saved = log.record([make_verdict()])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (log.path.stat().st_size + 4096, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Nothing was saved.*full"):
            log.record([make_verdict(number, "x" * 1000) for number in range(100)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert log.read_events() == saved and log.record([make_verdict(1)])


@contextmanager
def drop_root_privileges():
    user = os.geteuid()
    os.seteuid(user or 65534)  # root bypasses file permissions
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("file_mode", [0o444, 0o666])
def test_a_read_only_project_is_explained_and_still_reads(file_mode):
    with tempfile.TemporaryDirectory() as directory:
        log = VerdictLog(Path(directory) / "v.sqlite", "a")
        saved = log.record([make_verdict()])
        log.path.chmod(file_mode)
        log.path.parent.chmod(0o555)
        with drop_root_privileges():
            with pytest.raises(UserError, match=r"Nothing was saved.*read-only"):
                log.record([make_verdict(1)])
            assert log.read_events() == saved
