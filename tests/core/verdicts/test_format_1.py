"""Tests that verdict logs and exchange files of format version 1 load without data loss."""

import json
import sqlite3
from contextlib import closing

from msgspec import structs
from support.data import find_kept_label

from dopplerlens.core import judge
from dopplerlens.core.review.verdict_exchange import merge_verdicts
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.schema import Verdict

FORMAT_1_SQL = """
CREATE TABLE events (
    seq INTEGER PRIMARY KEY, frame TEXT NOT NULL, label_id TEXT NOT NULL, kind TEXT NOT NULL,
    judged_u REAL, judged_v REAL, judged_mps REAL, speed_mps REAL, motion TEXT,
    reason TEXT NOT NULL, note TEXT NOT NULL, audit INTEGER NOT NULL,
    uuid TEXT NOT NULL UNIQUE, batch TEXT NOT NULL, reviewer TEXT NOT NULL, time TEXT NOT NULL,
    replaces TEXT NOT NULL, reverses TEXT NOT NULL);
INSERT INTO events VALUES
    (1, 'f', 'radar:f:C:R:1', 'correct', 1, 2, 3, 4, 'moving', '', 'é', 1, 'a', 'A', 'ann', 't', '', ''),
    (2, 'f', 'radar:f:C:R:1', 'reject', 1, 2, 3, NULL, NULL, 'ghost', '', 0, 'b', 'B', 'ann', 't', 'a', ''),
    (3, 'f', 'radar:f:C:R:1', 'undo', NULL, NULL, NULL, NULL, NULL, '', '', 0, 'c', 'C', 'ann', 't', '', 'b');
CREATE INDEX events_by_frame ON events (frame, label_id);
CREATE TRIGGER no_update BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER no_delete BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END;
PRAGMA user_version = 1;
"""


def test_format_1_log_is_read_unmodified_and_upgraded_on_first_write(tmp_path):
    log = VerdictLog(tmp_path / "verdicts.sqlite", "ann")
    with closing(sqlite3.connect(log.path)) as database:
        database.executescript(FORMAT_1_SQL)
    stored = log.path.read_bytes()
    events = log.read_events()
    corrected = Verdict("radar:f:C:R:1", "correct", 1, 2, 3, 4, "moving", "", "é", True, "a", "A", "ann", "t")
    assert log.get_active_verdicts(["f"]) == {corrected.label_id: (corrected,)}
    assert log.count_events() == len(events) and log.count_events_by_frame(after_sequence=1) == {
        "f": len(events) - 1
    }
    assert log.path.read_bytes() == stored  # so a read-only project opens too

    assert [event.uuid for event in log.redo_batch()] == ["c"]
    (saved,) = log.record([Verdict("scene:f::moving_count", "correct", judged_answer=2, answer=3)])
    assert log.read_events()[:3] == events and log.read_events()[-1] == saved


def test_format_1_exchange_file_merges(project, tmp_path):
    verdict = structs.replace(judge(find_kept_label(project), "reject"), uuid="a", batch="A", reviewer="bob")
    event = dict(list(structs.asdict(verdict).items())[:16])
    (tmp_path / "bob.json").write_text(json.dumps({"dopplerlens_verdicts": 1, "events": [event]}))
    assert merge_verdicts(project, tmp_path / "bob.json").added == 1 and project.verdicts.read_events() == [
        verdict
    ]
