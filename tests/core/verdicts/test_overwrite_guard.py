"""No output replaces a file that holds verdicts."""

import shutil

import duckdb
import pytest
from support.data import find_kept_label
from support.workbooks import FILE_FORMATS, write_table_file

from dopplerlens.core import LabelSettings, UserError, judge, open_project
from dopplerlens.core.exports.export import write_label_table, write_windows
from dopplerlens.core.review.error_signals import compute_error_signals
from dopplerlens.core.review.queue import QueueFilter, ReviewQueue
from dopplerlens.core.review.verdict_exchange import export_verdicts
from dopplerlens.core.verdicts.overwrite_guard import check_safe_to_overwrite

FILLED_ROWS = [["ID", "Verdict", "Note"], ["a", "", ""], ["b", "reject", "Fußgänger"]]


def write_queue(project, path):
    error_signals = compute_error_signals(project.dataset, project.cache, LabelSettings(), lambda *_: None)
    ReviewQueue(project, error_signals, QueueFilter()).write_table(path)


WRITERS = (
    write_queue,
    export_verdicts,
    lambda project, path: write_label_table(project.label(), path),
    lambda project, path: project.export(path, "jsonl"),
    lambda project, path: project.export_scenes(path, "jsonl"),
    lambda project, path: write_windows([], path),
)


def test_no_writer_replaces_a_file_with_verdicts(project, simulated, tmp_path):
    other_reviewer = open_project(simulated, tmp_path / "colleague", "colleague")
    other_reviewer.verdicts.record([judge(find_kept_label(other_reviewer), "reject")])
    export_verdicts(other_reviewer, exchange_path := tmp_path / "theirs.json")
    sheets = [
        write_table_file(tmp_path, FILLED_ROWS, file_format, name=file_format) for file_format in FILE_FORMATS
    ]
    duckdb.read_csv(str(sheets[0])).write_parquet(str(parquet := tmp_path / "sheet.parquet"))
    renamed_workbook = shutil.copy(sheets[-1], tmp_path / "workbook.csv")
    for path in (*sheets, parquet, renamed_workbook, exchange_path, other_reviewer.verdicts.path):
        expected = path.read_bytes()
        for write in WRITERS:
            with pytest.raises(UserError, match=r"verdicts.*Choose another name"):
                write(project, path)
        assert path.read_bytes() == expected


@pytest.mark.parametrize(
    "content",
    [
        b"Title\r\r\nid;verdict\rx;maybe",
        b"id,verdict,comment\nx,,check later",
        b"id,sector,sector_verdict\nx,left,rejected",
        b"id,verdict,verdict\nx,,reject",
        b"id,verdict\nx,,reject",
        pytest.param(f"id,verdict\nxy,{'ß' * 2**15}".encode("utf-8-sig"), id="character_across_64_kb"),
        b'id,u,verdict\nx,"1,\ny,2,reject',
        b"id,verdict\n\x81\xff,\ny,reject",
        "id\tverdict\nx\treject\n".encode("utf-16") + b"\x00" * 2**16 + b"\x00",
    ],
)
def test_a_sheet_that_would_not_import_is_protected_too(tmp_path, content):
    (tmp_path / "sheet.csv").write_bytes(content)
    with pytest.raises(UserError, match="filled in"):
        check_safe_to_overwrite(tmp_path / "sheet.csv")


def test_a_sheet_is_protected_only_once_it_has_a_verdict(tmp_path):
    (path := tmp_path / "sheet.csv").write_text("id,verdict,note\nx,,\n")
    check_safe_to_overwrite(path)
    path.write_text("id,verdict,note\nx,reject,\n")
    with pytest.raises(UserError, match="filled in"):
        check_safe_to_overwrite(path)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_an_unchanged_output_is_replaced(project, tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    label = find_kept_label(project)
    project.verdicts.record([judge(label, "accept", note="fine")])
    write_queue(project, path)
    write_label_table(project.label(), path)
    first = project.export(path)
    project.verdicts.record([judge(label, "reject")])
    assert project.export(path)["rows"] == first["rows"] - 1


def test_an_export_is_protected_once_it_is_edited_even_during_the_next_export(project, tmp_path):
    project.export(path := tmp_path / "out.csv")
    edited = path.read_bytes().replace(b"unreviewed", b"reject", 1)
    with pytest.raises(UserError, match="filled in"):
        project.export(path, progress=lambda *_: path.write_bytes(edited))
    assert path.read_bytes() == edited


def test_only_review_export_overwrites_the_projects_exchange_file(project, tmp_path):
    for expected_count, kind in enumerate(("reject", "accept"), 1):
        project.verdicts.record([judge(find_kept_label(project), kind)])
        assert export_verdicts(project, tmp_path / "mine.json") == expected_count
    with pytest.raises(UserError, match="filled in"):
        project.export(tmp_path / "mine.json", "jsonl")
