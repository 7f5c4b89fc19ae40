"""Every user table opens the same from a workbook and from text in each encoding that Excel writes."""

import csv
import io
from contextlib import suppress
from zipfile import ZipFile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.corruption import corrupt_bytes, make_fuzz_settings
from support.data import load_labelled_frame
from support.workbooks import FILE_FORMATS, write_table_file, write_workbook

from dopplerlens.core import UserError
from dopplerlens.core.datasets.logs.tables import read_table
from dopplerlens.core.evaluation.pixel_import import read_pixel_table
from dopplerlens.core.evaluation.scene_import import is_scene_table, read_scene_table
from dopplerlens.core.radar.imported_proposals import import_centres
from dopplerlens.core.utils.sheets import detect_encoding, open_sheet

WESTERN_TEXT = st.text('aeZ1 ,;\t"\n-=ßäÖéèçñø€°µ±…“', max_size=12)


def read_notes(path):
    rows = open_sheet(path, ["id", "note"]).read_rows(["id", "note"], [])
    return [(number, cells["note"]) for number, cells in rows]


@given(
    notes=st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=12), max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    preamble_rows=st.lists(st.sampled_from([[], ["A title; with, marks"], ["", ""]]), max_size=3),
)
@example(notes=["−4"], encoding="utf-8", separator=",", quoting=csv.QUOTE_MINIMAL, preamble_rows=[])
def test_any_note_survives_any_dialect(tmp_path, notes, encoding, separator, quoting, preamble_rows):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(
        [*preamble_rows, ["ID", "Note"], *(["x", note] for note in notes)]
    )
    (tmp_path / "s.csv").write_bytes(text.getvalue().encode(encoding))
    assert read_notes(tmp_path / "s.csv") == list(enumerate(map(str.strip, notes), len(preamble_rows) + 2))


@make_fuzz_settings(80)
@given(notes=st.lists(WESTERN_TEXT, max_size=4), file_format=st.sampled_from(["cp1252", "xlsx"]))
@example(notes=["São"], file_format="cp1252")
def test_western_text_survives_cp1252_and_workbooks(tmp_path, notes, file_format):
    notes = ["Fußgänger", *notes]  # makes cp1252 invalid as UTF-8, which "É€" alone is not
    path = write_table_file(
        tmp_path, [["Title"], [], ["ID", "Note"], *(["x", note] for note in notes)], file_format
    )
    assert read_notes(path) == list(enumerate(map(str.strip, notes), 4))


@pytest.mark.parametrize("offset", [2**20 - 1, 2**20, 3 * 2**20])
@pytest.mark.parametrize(("encoding", "expected"), [("cp1252", "cp1252"), ("utf-8", "utf_8_sig")])
def test_detect_encoding_finds_the_only_non_ascii_character(tmp_path, encoding, expected, offset):
    (tmp_path / "large.csv").write_bytes(b"a" * offset + "ß".encode(encoding))
    assert detect_encoding(tmp_path / "large.csv") == expected


def test_a_large_file_with_mixed_encodings_is_refused(tmp_path):
    rows = f"x,ß{'a' * 100_000}\n" * 11
    (tmp_path / "mixed.csv").write_bytes(f"id,note\n{rows}".encode() + "x,ß\n".encode("cp1252"))
    with pytest.raises(UserError, match="mixes encodings"):
        read_notes(tmp_path / "mixed.csv")


@given(numbers=st.lists(st.floats(-1e6, 1e6) | st.integers(-(2**53), 2**53), min_size=1, max_size=5))
@make_fuzz_settings(40)
def test_workbook_numbers_keep_their_value(tmp_path, numbers):
    path = write_table_file(tmp_path, [["id", "note"], *(["x", number] for number in numbers)], "xlsx")
    assert [
        type(number)(note) for number, (_, note) in zip(numbers, read_notes(path), strict=True)
    ] == numbers


def test_the_worksheet_with_the_header_is_read(tmp_path):
    table = {3: [None, "id", "note"], 5: [None, "x", "Fußgänger"]}
    assert read_notes(write_workbook(tmp_path / "a.xlsx", Help=[["Read me"]], Empty=[], Data=table)) == [
        (5, "Fußgänger")
    ]
    with pytest.raises(UserError, match="worksheets 'Monday', 'Tuesday'"):
        read_notes(write_workbook(tmp_path / "b.xlsx", Monday=table, Tuesday=table))


@make_fuzz_settings(100)
@given(data=st.data(), member=st.sampled_from([None, "xl/worksheets/sheet1.xml", "xl/sharedStrings.xml"]))
def test_a_damaged_workbook_is_read_or_refused(tmp_path, data, member):
    intact = write_table_file(tmp_path, [["id", "note"], ["x", 1.5]], "xlsx")
    damaged = tmp_path / "damaged.xlsx"
    if member is None:
        damaged.write_bytes(data.draw(corrupt_bytes(intact.read_bytes())))
    else:
        with ZipFile(intact) as source, ZipFile(damaged, "w") as target:
            for name in source.namelist():
                content = source.read(name)
                target.writestr(name, data.draw(corrupt_bytes(content)) if name == member else content)
    with suppress(UserError):
        assert all(isinstance(note, str) for _, note in read_notes(damaged))


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_predictions_centres_and_log_tables_open_in_every_format(project, tmp_path, file_format):
    def write_rows(*rows):
        return write_table_file(tmp_path, [["Fußgänger"], *rows], file_format)

    path = write_rows(["id", "radial_ground_mps"], ["radar:straße/1:c:r:1", -4.5])
    assert not is_scene_table(path)
    predictions = (
        read_pixel_table(path).database.execute("SELECT id, radial_ground_mps FROM predictions").fetchall()
    )
    assert predictions == [("radar:straße/1:c:r:1", -4.5)]

    path = write_rows(["frame", "moving_count"], ["straße/1", 2])
    assert is_scene_table(path)
    assert [(row.frame, *row.answers.values()) for row in read_scene_table(path).rows] == [
        ("straße/1", {"moving_count": "2"})
    ]

    frame_id = load_labelled_frame(project).frame.id
    centres = import_centres(
        project.dataset, project.folder, write_rows(["frame", "x_m", "y_m"], [frame_id, 12.5, -1])
    ).imported
    assert centres.get_centres(frame_id)[:, :2].tolist() == [[12.5, -1]]

    table = read_table(write_rows(["category", "Time (µs)"], ["Fußgänger", 1700000000123456]), ["category"])
    assert (table.get_strings("category"), table.parse_times_us().tolist()) == (
        ["Fußgänger"],
        [1700000000123456],
    )
