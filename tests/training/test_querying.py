import json
import shutil
from pathlib import Path

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import load_labelled_frame, load_scene_data, read_csv
from support.logs import write_csv
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import UserError, open_project
from dopplerlens.core.exports.answer_table import parse_pixel_coordinate
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.radar import tracks
from dopplerlens.training.models import load_model
from dopplerlens.training.querying import query_pixels

HEADER = "id,frame,u,v"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def frame_id(project):
    return load_scene_data(project).frames[1].id


def query_text(project, text, output_name="answers.csv", model="radar"):
    Path("clicks.csv").write_text(text, "utf-8")
    return query_pixels(project, "clicks.csv", output_name, model)


def invoke_query(project, *arguments):
    arguments = ["query", project.dataset.root, "--project", project.folder, *arguments]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_interleaved_rows_keep_their_order_and_equal_single_queries(project, monkeypatch):
    frames = [load_labelled_frame(project, index, scene) for index in (2, 1) for scene in (1, 0)]
    pixels = [(frame, *frame.labels.uv[index].tolist()) for index in range(4) for frame in frames]
    questions = [
        question_at(frame.scene_data, frame.frame.id, frame.shot, u, v, "ground") for frame, u, v in pixels
    ]
    expected = load_model("radar", project).answer(questions)
    rows = [(f"c{-index}", item.frame, item.u, item.v) for index, item in enumerate(questions)]
    write_csv(Path("clicks.csv"), HEADER.split(","), rows)

    tracked_scenes = []
    track_scene = tracks.track_scene
    monkeypatch.setattr(tracks, "_CACHED_SCENE_COUNT", 1)
    monkeypatch.setattr(tracks.TRACK_CACHE, "_tracks", type(tracks.TRACK_CACHE._tracks)())
    monkeypatch.setattr(
        tracks,
        "track_scene",
        lambda dataset, data: tracked_scenes.append(data.scene) or track_scene(dataset, data),
    )
    manifest = json.loads(invoke_query(project, "--pixels", "clicks.csv", "--out", "a.parquet", "--json"))

    assert len(tracked_scenes) == 2
    assert duckdb.sql("SELECT id, frame, u, v FROM 'a.parquet'").fetchall() == rows
    columns = "motion, track, radial_ground_mps, radial_relative_mps, velocity_y_mps, velocity_std_mps"
    assert duckdb.sql(f"SELECT {columns} FROM 'a.parquet'").fetchall() == [
        tuple(getattr(answer, name) for name in columns.split(", ")) for answer in expected
    ]
    intervals = duckdb.sql("SELECT radial_low_mps, radial_high_mps FROM 'a.parquet'").fetchall()
    assert intervals == [answer.radial_interval_mps or (None, None) for answer in expected]
    assert any(low is not None for low, _ in intervals)
    assert (manifest["rows"], manifest["model"], manifest["dataset"]["simulated"]) == (16, "radar", True)


def test_unknown_values_are_empty_and_ids_stay_text(project, frame_id):
    ids = ["=1+1", "-5", "007", '"a, ""b"""', "", "007"]
    manifest = query_text(project, "\n".join([HEADER, *(f"{name},{frame_id},160,0" for name in ids)]))
    rows = read_csv(Path("answers.csv"))
    assert [row["id"] for row in rows] == ["'=1+1", "'-5", "007", 'a, "b"', "", "007"]
    assert {row[name] for row in rows for name in ("motion", "radial_ground_mps", "speed_mps")} == {""}
    assert manifest["answered"] == 0 and rows[0]["ego_speed_mps"]
    query_pixels(project, "answers.csv", "again.csv")
    assert read_csv(Path("again.csv")) == rows


def test_a_spreadsheet_with_units_and_other_columns_equals_the_clean_table(project, frame_id):
    query_text(project, f"{HEADER}\na,{frame_id},160.5,110\n", "expected.csv")
    header = "Speed;V (px);U (px);Frame;ID;Camera"
    query_text(project, f"My clicks\n\n{header}\n3;110;160,5;{frame_id.upper()};a;cam_front\n")
    assert read_csv(Path("answers.csv")) == read_csv(Path("expected.csv"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("b,nowhere,1,1,", "row 3: .* no frame 'nowhere'"),
        ("b,,1,1,", "row 3: It names no frame"),
        ("b,{frame},320,1,\nc,{frame},1,-1,", r"row 3: Pixel \(320, 1\) is outside the 320×180 image"),
        ("b,{frame},1,,", "row 3: v is ''"),
        ("b,{frame},nan,1,", "row 3: u is 'nan'"),
        ('b,{frame},"1,575",1,', "row 3: .* Write 1575 or 1.575"),
        ("b,{frame},1,1,CAM_ROOF", "row 3: .* no camera CAM_ROOF"),
    ],
)
def test_an_invalid_row_is_named_before_the_model_loads(project, frame_id, rows, message):
    text = f"{HEADER},camera\na,{frame_id},1,1,\n{rows.format(frame=frame_id)}\n"
    with pytest.raises(UserError, match=message):
        query_text(project, text, model="./no-such-run")
    assert not Path("answers.csv").exists()


@pytest.mark.parametrize(("text", "message"), [(HEADER, "no rows"), ("frame,u_px,v_px\nf,1,1", "lacks id")])
def test_an_incomplete_table_is_refused(project, text, message):
    with pytest.raises(UserError, match=message):
        query_text(project, text)


def test_only_unedited_answers_are_overwritten(project, frame_id):
    text = f"{HEADER}\na,{frame_id},160,110\n"
    query_text(project, text)
    query_text(project, text)
    with Path("answers.csv").open("a") as file:
        file.write("\n")
    Path("directory.csv").mkdir()
    for output_name, message in {
        "answers.csv": "verdicts or notes",
        "clicks.csv": "is the table of pixels",
        "answers.txt": "End the name in",
        "directory.csv": "is a directory",
        project.dataset.root / "answers.csv": "dataset",
    }.items():
        with pytest.raises(UserError, match=message):
            query_text(project, text, output_name)
    assert Path("clicks.csv").read_text() == text


@pytest.mark.parametrize(
    "arguments",
    ["", "--frame F", "--pixels c.csv", "--frame F --pixel 1 1 --out a.csv", "--pixels c --out a --probe"],
)
def test_inconsistent_options_are_refused(project, arguments):
    with pytest.raises(UserError, match="--pixels"):
        invoke_query(project, *arguments.split())


def test_radar_answers_without_images_and_warns_of_a_damaged_sweep(project, dataset_copy):
    labelled = load_labelled_frame(project)
    label = next(row for row in labelled.labels.rows() if row.kept)
    shutil.rmtree(dataset_copy / "samples" / "CAM_FRONT")
    copy = open_project(dataset_copy)
    damaged_frame = load_scene_data(copy, 1).frames[1]
    Path(damaged_frame.radar_records["RADAR_FRONT"].path).write_text("damaged")
    manifest = query_text(copy, f"{HEADER}\na,{label.frame},{label.u},{label.v}\nb,{damaged_frame.id},1,1")
    assert float(read_csv(Path("answers.csv"))[0]["radial_ground_mps"]) == label.radial_ground_mps
    assert [
        Path(damaged_frame.radar_records["RADAR_FRONT"].path).name in text for text in manifest["warnings"]
    ] == [True]


def test_an_image_model_leaves_a_frame_without_an_image_unanswered(dataset_copy, compact_run):
    project = open_project(dataset_copy)
    first, second = (load_scene_data(project, scene).frames[2] for scene in (0, 1))
    Path(first.camera_records["CAM_FRONT"].path).unlink()
    text = f"{HEADER}\na,{first.id},160,110\nb,{second.id},160,110"
    manifest = query_text(project, text, model=str(compact_run))
    absent, present = read_csv(Path("answers.csv"))
    assert absent["radial_ground_mps"] == "" and manifest["warnings"] == [absent["note"]]
    assert present["radial_ground_mps"] and 0 <= float(present["moving_probability"]) <= 1
    assert manifest["model"] == compact_run.name


def test_a_radar_network_answers_a_table(simulated_kradar, radar4d_run):
    project = open_project(simulated_kradar)
    frame = load_scene_data(project).frames[-1]
    manifest = query_text(project, f"{HEADER}\na,{frame.id},1,1\nb,{frame.id},2,2", model=str(radar4d_run))
    assert ["proposal" in row["note"].lower() for row in read_csv(Path("answers.csv"))] == [True, True]
    assert "The model trained on simulated data." in manifest["warnings"]


@given(st.integers(0, 819_100), st.sampled_from([",.", ".,", " ,", "\u202f,"]), st.booleans())
def test_parse_pixel_coordinate_reads_each_locale(hundredths, separators, is_grouped):
    text = format(hundredths / 100, ",.2f" if is_grouped else ".2f")
    assert parse_pixel_coordinate("u", text.translate(str.maketrans(",.", separators))) == hundredths / 100


@given(st.text("0123456789.,-e pxnaif", max_size=8))
def test_parse_pixel_coordinate_is_finite_or_raises_user_error(text):
    try:
        coordinate_px = parse_pixel_coordinate("u", text)
    except UserError as error:
        assert repr(text) in str(error)
    else:
        assert abs(coordinate_px) < float("inf")
