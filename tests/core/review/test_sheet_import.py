import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import load_labelled_frame, read_csv
from support.workbooks import FILE_FORMATS, write_table_file

from dopplerlens.core import LabelSettings, UserError, judge, open_project
from dopplerlens.core.review.sheet_import import import_verdicts

HEADER = "id,verdict,radial_ground_mps,motion,note\n"


@pytest.fixture
def ids(project):
    return [
        row.id
        for row in load_labelled_frame(project).labels.rows()
        if row.kept and row.motion == "stationary"
    ]


@pytest.fixture
def import_sheet(project, tmp_path):
    def write_and_import(content):
        (tmp_path / "sheet.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return import_verdicts(project, tmp_path / "sheet.csv", LabelSettings())

    return write_and_import


def test_sheet_with_semicolons_and_decimal_commas_imports(project, import_sheet, ids):
    lines = [
        "\ufeffReview of Monday, part 2;;;",
        ";;;",
        "Note;ID;Verdict ;Radial Ground MPS",
        f'"=a;b\nc";{ids[0].upper()}; Correct;-4,25',
        ";;;",
        f";{ids[1]};REJECTED;",
        f";{ids[2]};;",
    ]
    result = import_sheet("\r\n".join(lines))
    assert (result.recorded, result.without_verdict) == (2, 1)
    actual = [(v.label_id, v.kind, v.speed_mps, v.note) for v in project.verdicts.read_events()]
    assert actual == [(ids[0], "correct", -4.25, "=a;b\nc"), (ids[1], "reject", None, "")]
    assert import_sheet("\n".join(lines)).recorded == 0
    assert len(project.verdicts.undo_batch()) == 2


def test_an_export_imports_as_no_change(project, import_sheet, ids, tmp_path):
    import_sheet(
        f"{HEADER}{ids[0]},correct,3,,=1+1\n{ids[1]},accept,,,\nego:{ids[0].split(':')[1]}::speed,reject,,,\n"
    )
    project.export(tmp_path / "out.csv")
    assert "'=1+1" in {row["note"] for row in read_csv(tmp_path / "out.csv")}
    result = import_sheet((tmp_path / "out.csv").read_bytes())
    assert (result.recorded, result.unchanged) == (0, 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{id},maybe,,,", "not a verdict"),
        ("{id}999,accept,,,", "no label"),
        ("radar:nowhere:CAM_FRONT:RADAR_FRONT:1,accept,,,", "no frame"),
        (",accept,,,", "not a label id"),
        ("{id},correct,,,", "needs a speed"),
        ("{id},correct,fast,,", "not a speed"),
        ("{id},correct,5,stationary,", "contradicts"),
        ("{id},correct,4,2,,", "more cells"),
        ("{id},accept,5,,", "changes its value"),
        ("{id},accept,,stationary.,", "not a motion class"),
        ("{id},,5,,", "has no verdict"),
        ("{id},,,,check later", "note but no verdict"),
        ("{first},reject,,,", "Row 2 gives the same label"),
        ('{id},reject,,,"open', "quotation mark"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_imported(project, import_sheet, ids, row, message):
    with pytest.raises(UserError, match=f"row 4: .*{message}"):
        import_sheet(f"{HEADER}{ids[0]},accept,,,\n\n{row.format(id=ids[1], first=ids[0])}\n")
    assert not project.verdicts.read_events()


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "no header"), ("id,note\n1,2", "no header"), (b"id,\x81\xff", "CSV UTF-8")],
)
def test_file_that_is_not_a_sheet_is_rejected(import_sheet, content, message):
    with pytest.raises(UserError, match=message):
        import_sheet(content)


@given(body=st.text(',;"\n\r\t\0 a1.-:', max_size=40))
def test_random_text_raises_a_row_error_or_imports_nothing(project, import_sheet, body):
    try:
        assert import_sheet(HEADER + body).recorded == 0
    except UserError as error:
        assert "sheet.csv, row" in str(error)


def test_old_export_does_not_revert_newer_verdicts(project, import_sheet, ids, tmp_path):
    import_sheet(f"{HEADER}{ids[0]},accept,,,\n")
    project.export(tmp_path / "old.csv")
    assert import_sheet(f"{HEADER}{ids[0]},correct,5,,\n").replaced == 1
    assert import_sheet((tmp_path / "old.csv").read_bytes()).recorded == 0
    assert import_sheet(f"{HEADER}{ids[0]},accept,,,\n").recorded == 1


def test_a_sheet_cannot_overrule_another_reviewer(project, simulated, import_sheet, ids):
    label = next(row for row in load_labelled_frame(project).labels.rows() if row.id == ids[0])
    open_project(simulated, project.folder, "colleague").verdicts.record([judge(label, "reject")])
    assert import_sheet(f"{HEADER}{ids[0]},accept,,,\n").conflicts == 1
    assert [verdict.kind for verdict in project.verdicts.get_active_verdicts()[ids[0]]] == [
        "reject",
        "accept",
    ]


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        ("u", "accept,-50", "new calibration"),
        ("radial_relative_mps", "correct,33", "only radial_relative"),
        ("Speed km/h", "correct,3", "would be ignored"),
    ],
)
def test_an_edit_that_would_be_lost_is_refused(import_sheet, ids, columns, cells, message):
    with pytest.raises(UserError, match=message):
        import_sheet(f"id,verdict,{columns},motion\n{ids[0]},{cells},stationary\n")


def test_missing_pixel_is_not_treated_as_a_changed_pixel(import_sheet, ids):
    assert import_sheet(f"id,verdict,u,v\n{ids[0]},reject,NaN,#N/A\n").recorded == 1


def test_unit_in_the_header_is_parsed(project, import_sheet, ids):
    import_sheet(f"id,verdict,Radial ground (m/s)\n{ids[0]},correct,-4.2\n")
    assert project.verdicts.read_events()[0].speed_mps == -4.2


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_sheet_imports_in_every_format(project, ids, tmp_path, file_format):
    rows = [["id", "verdict", "radial_ground_mps", "note"], [ids[0], "correct", -4.25, "Fußgänger"]]
    import_verdicts(project, write_table_file(tmp_path, rows, file_format), LabelSettings())
    assert [(event.speed_mps, event.note) for event in project.verdicts.read_events()] == [
        (-4.25, "Fußgänger")
    ]


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("corrected_speed,comment", "-4.2,oncoming van", "column corrected_speed would be ignored"),
        ("v2,comment", "-4.2,oncoming van", "changes no value.*v2, comment"),
        ("Korrektur", "-4.2", "column korrektur would be ignored"),
        ("note,", ",-4.2", "column unnamed_5 would be ignored"),
        ("answer", "-4.2", "column answer would be ignored"),
        ("ego_speed_mps", "33", "only ego_speed_mps"),
        ("velocity_x_mps", "33", "only the velocity vector"),
    ],
)
def test_a_correction_in_an_unread_column_is_refused(project, import_sheet, columns, cells, expected):
    label = next(row for row in load_labelled_frame(project).labels.rows() if row.kept)
    header = "id,verdict,radial_ground_mps"
    row = f"{label.id},correct,{label.radial_ground_mps:.3f}"
    with pytest.raises(UserError, match=f"row 2: .*{expected}"):
        import_sheet(f"{header},{columns}\n{row},{cells}\n")
    assert not project.verdicts.read_events()


def test_note_columns_are_kept_and_other_columns_are_named(project, import_sheet, ids):
    header = ",id,verdict,note,Comment,Comment,Bemerkung,reason,suspicion,why,Team,new_speed"
    result = import_sheet(f"{header}\n0,{ids[0]},reject,a,b,c,d,ghost,0.1,hidden,north,\n")
    assert project.verdicts.read_events()[0].note == "a; b; c; d; ghost"
    assert result.ignored_columns == ["team"] and "Columns not read: team" in result.text


@pytest.mark.parametrize(
    ("cells", "expected"),
    [("true,ghost", "ghost"), ("false,ghost", ""), ("false,a reflection", "a reflection"), ("true,", "")],
)
def test_text_typed_into_the_filter_reason_column_becomes_a_note(project, import_sheet, ids, cells, expected):
    import_sheet(f"id,kept,reason,verdict\n{ids[0]},{cells},reject\n")
    assert project.verdicts.read_events()[0].note == expected


def test_a_parquet_sheet_imports(project, ids, tmp_path):
    columns = (
        f"'{ids[0]}' AS ID, 'correct' AS verdict, -4.25 AS radial_ground_mps, 'van' AS comment, 1 AS number"
    )
    duckdb.sql(f"SELECT {columns}").write_parquet(str(path := tmp_path / "queue.parquet"))
    assert import_verdicts(project, path, LabelSettings()).ignored_columns == ["number"]
    assert [(event.speed_mps, event.note) for event in project.verdicts.read_events()] == [(-4.25, "van")]
