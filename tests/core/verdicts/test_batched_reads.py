"""Tests that reading a verdict log in batches gives the same results as reading it at once."""

import pytest
from msgspec import structs
from support.data import find_kept_label, read_stored_rows

from dopplerlens.core import LabelSettings, UserError, judge, open_project
from dopplerlens.core.review import label_sheets
from dopplerlens.core.review.queue import VerdictCache
from dopplerlens.core.review.sheet_import import import_verdicts
from dopplerlens.core.review.status import compute_review_status
from dopplerlens.core.review.verdict_exchange import export_verdicts, merge_verdicts
from dopplerlens.core.utils import database
from dopplerlens.core.verdicts import application, log


@pytest.fixture
def labels(project):
    return [find_kept_label(project, position, scene) for position in (1, 2, 3) for scene in (1, 0)]


def test_batches_change_no_export_or_count(project, labels, tmp_path, monkeypatch):
    project.verdicts.record(judge(label, "correct", speed_mps=index) for index, label in enumerate(labels))
    project.verdicts.record([judge(labels[0], "reject")])

    def collect_results(name):
        manifest = project.export(tmp_path / name)
        rows = sorted((tmp_path / name).read_text().splitlines())
        return manifest["verdicts"], compute_review_status(project, project.label()).verdicts, rows

    unbatched = collect_results("whole.csv")
    monkeypatch.setattr(log, "_EVENTS_PER_BATCH", 1)
    monkeypatch.setattr(database, "_ROWS_PER_INSERT", 2)
    assert collect_results("batched.csv") == unbatched and unbatched[0] == {"corrected": 5, "rejected": 1}


def test_verdict_cache_loads_the_history_of_only_newly_judged_frames(project, labels):
    project.verdicts.record(judge(label, "accept") for label in labels)
    cache = VerdictCache(project.verdicts)
    audit_cache = VerdictCache(project.verdicts, {labels[1].frame})
    project.verdicts.record([judge(labels[0], "reject")])
    assert (cache.events_by_label, cache.pending_event_count) == ({}, 1)
    for verdict_cache in (cache, audit_cache):
        verdict_cache.load_new_events()
    assert {name: [event.kind for event in events] for name, events in cache.events_by_label.items()} == {
        labels[0].id: ["accept", "reject"]
    }
    assert list(audit_cache.events_by_label) == [labels[1].id] and not cache.pending_event_count


def test_a_sheet_of_most_frames_is_read_against_the_cached_labels(project, simulated, tmp_path, monkeypatch):
    ids = [row[0] for row in read_stored_rows(project.label())][::-3]
    monkeypatch.setattr(label_sheets, "_MAX_BATCH_SCENES", 1)
    monkeypatch.setattr(log, "_EVENTS_PER_BATCH", 50)

    def import_rejections(ids):
        (tmp_path / "sheet.csv").write_text("id,verdict\n" + "".join(f"{name},reject\n" for name in ids))
        return import_verdicts(project, tmp_path / "sheet.csv", LabelSettings())

    with pytest.raises(UserError, match=f"row {len(ids) + 2}: Its frame has no label"):
        import_rejections([*ids, ids[-1] + "999"])
    monkeypatch.setattr(label_sheets, "label_frame", None)
    assert import_rejections([*ids, ids[0].upper()]).recorded == len(ids) > 50
    events = project.verdicts.read_events()
    assert [event.label_id for event in events] == ids and len({event.batch for event in events}) == 1
    assert compute_review_status(project, project.label()).verdicts == {"rejected": len(ids)}

    other_reviewer = open_project(simulated, tmp_path / "colleague")
    export_verdicts(project, tmp_path / "all.json")
    merge_verdicts(other_reviewer, tmp_path / "all.json")
    assert other_reviewer.verdicts.read_events() == events


def test_restored_log_invalidates_the_verdict_cache(project, labels, monkeypatch):
    monkeypatch.setattr(application, "_EVENTS_PER_SNAPSHOT", 2)
    merged_events = [structs.replace(judge(labels[1], "unsure"), uuid="a", batch="A", reviewer="bob")]
    for kind, status in (("accept", "accepted"), ("reject", "rejected")):
        project.verdicts.path.unlink(missing_ok=True)
        project.verdicts.record([judge(labels[0], kind)])
        project.verdicts.merge_events(merged_events)
        assert compute_review_status(project, project.label()).verdicts == {status: 1, "unsure": 1}


def test_undo_returns_the_whole_batch_in_order(project, labels, monkeypatch):
    monkeypatch.setattr(log, "_EVENTS_PER_BATCH", 4)
    saved = project.verdicts.record(judge(label, "accept") for label in [*labels, labels[0]])
    assert list(project.verdicts.undo_batch()) == saved and not project.verdicts.get_active_verdicts()
    assert len(project.verdicts.redo_batch()) == 7 and project.verdicts.get_active_verdicts()[
        labels[0].id
    ] == (
        saved[0],
        saved[6],
    )
