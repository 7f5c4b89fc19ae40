import math
import random
from statistics import mean

import duckdb
import pytest
from support.data import find_kept_label

from dopplerlens.core import UserError
from dopplerlens.core.evaluation.pixel_import import read_pixel_table
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.review.verdict_sheets import parse_speed
from dopplerlens.training.evaluating import evaluate_model


def score_imported_file(project, path, **options):
    return evaluate_model(project, Request("external", ("all",), predictions=str(path), **options))


def test_exported_predictions_round_trip(project, oracle, tmp_path):
    request = Request("internal", ("all",), target="relative", trained_on=(project.dataset.scenes[0].name,))
    expected = evaluate_model(
        project, request, tmp_path / "run", oracle(untuned=True, moving_probability=0.25)
    )
    path = (tmp_path / "run" / "predictions.parquet").rename(tmp_path / "it's [mine].parquet")
    actual = score_imported_file(project, path)
    assert (actual.results_by_label_source, actual.caveats, actual.left_out) == (
        expected.results_by_label_source,
        expected.caveats,
        expected.left_out,
    )
    duckdb.read_parquet(str(path.rename(tmp_path / "a.parquet"))).write_csv(str(tmp_path / "a.csv"))
    assert (
        score_imported_file(
            project, tmp_path / "a.csv", target="relative", trained_on=request.trained_on
        ).results_by_label_source
        == expected.results_by_label_source
    )


def test_velocity_vectors_are_scored_from_a_model_and_from_its_imported_files(project, oracle, tmp_path):
    model = oracle(velocity_x_mps=3.0, velocity_y_mps=-4.0, velocity_std_mps=2.4)
    expected = evaluate_model(project, Request("internal", ("all",)), tmp_path / "run", model)
    for source, result in expected.results_by_label_source.items():
        errors_mps = [
            math.hypot(label.velocity_x_mps - 3, label.velocity_y_mps + 4)
            for label in model.recorded_requests
            if label.source == source and label.velocity_x_mps is not None
        ]
        assert result.model["velocity_mae_mps"] == pytest.approx(mean(errors_mps), abs=1e-3)
        assert 0 < result.model["velocity_coverage"] < 1
    assert "tracked_velocity" in expected.caveats
    parquet_path = tmp_path / "run" / "predictions.parquet"
    columns = "id, velocity_x_mps AS 'Velocity X (m/s)', velocity_y_mps"
    duckdb.sql(f"SELECT {columns} FROM '{parquet_path}'").write_csv(str(tmp_path / "vectors.csv"))
    assert (
        score_imported_file(project, parquet_path).results_by_label_source == expected.results_by_label_source
    )
    metrics = score_imported_file(project, tmp_path / "vectors.csv").model
    assert metrics["velocity_mae_mps"] == expected.model["velocity_mae_mps"] and metrics["accuracy"] is None


def test_sampled_predictions_are_scored_on_the_same_sample(project, oracle, tmp_path):
    expected = evaluate_model(
        project, Request("internal", ("all",), max_questions=20), tmp_path / "run", oracle()
    )
    actual = score_imported_file(project, tmp_path / "run" / "predictions.parquet")
    assert (actual.results_by_label_source, actual.caveats) == (
        expected.results_by_label_source,
        expected.caveats,
    )


def test_missing_answers_are_wrong_and_a_missing_column_is_null(project, tmp_path):
    label = find_kept_label(project)
    sheet = tmp_path / "sheet.csv"
    sheet.write_text(
        f"My model\n\nID;Motion;Ego speed (m/s)\n{label.id.upper()};Static;7,5\nradar:gone:CAM:R:1;moving;\n"
    )
    scores = score_imported_file(project, sheet)
    assert (list(scores.results_by_label_source), scores.frames, scores.left_out["rows_not_asked"]) == (
        ["radar"],
        6,
        1,
    )
    assert 0 < scores.model["accuracy"] < 2 / scores.questions < 0.1 < 0.9 < scores.model["unparsed"]
    assert scores.model["radial_mae_mps"] is None and scores.baselines["static"]["radial_mae_mps"] > 0
    assert scores.caveats == ["simulated", "training_unknown"] and project.verdicts.read_events() == []


def test_frame_ego_speed_is_the_ego_row_or_the_median(tmp_path):
    rows = ["radar:f:c:1,9", "radar:f:c:2,1", "radar:f:c:3,2", "radar:g:c:1,5", "ego:g::speed,36 km/h"]
    (tmp_path / "a.csv").write_text("\n".join(["id,ego_speed_mps", *rows]))
    database = read_pixel_table(tmp_path / "a.csv").database
    speeds = dict(database.execute("SELECT id, ego_speed_mps FROM predictions").fetchall())
    assert (speeds["ego:f::speed"], speeds["ego:g::speed"]) == (2, 10)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_sql_speed_parsing_matches_parse_speed(tmp_path, name):
    rng = random.Random(0)
    cells = ["", "NaN", "NA", "-0.0", "-0.00001", "1e-7", "+2", "5.", "4,2", "36 km/h", "123456.00005"]
    cells += [f"{rng.uniform(-30, 30):.{decimals}f}" for decimals in (4, 5, 15) for _ in range(300)]
    rows = "".join(f'RADAR:f:c:{index},"{cell}"\n' for index, cell in enumerate(cells))
    (tmp_path / "a.csv").write_text(f"id,radial_ground_mps\n{rows}")
    duckdb.read_csv(str(tmp_path / "a.csv"), all_varchar=True).write_parquet(str(tmp_path / "a.parquet"))
    cursor = read_pixel_table(tmp_path / name).database.execute(
        "SELECT id, radial_ground_mps FROM predictions"
    )
    assert {label_id: repr(mps) for label_id, mps in cursor.fetchall()} == {
        f"radar:f:c:{index}": repr(parse_speed(cell)) for index, cell in enumerate(cells)
    }


def test_a_sheet_of_relative_velocities_sets_the_target(project, tmp_path):
    (tmp_path / "a.csv").write_text(f"id,radial_relative_mps\n{find_kept_label(project).id},-3\n")
    assert score_imported_file(project, tmp_path / "a.csv").target == "relative"
    with pytest.raises(UserError, match="Use --target relative"):
        score_imported_file(project, tmp_path / "a.csv", target="ground")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,note\nradar:f:c:1,x", "one or more of motion"),
        ("a.csv", "id,velocity,motion\nradar:f:c:1,3,moving", "velocity would be ignored"),
        ("a.csv", "id,motion\n17,moving", "row 2: '17' is not a label id"),
        ("a.csv", "id,motion\nradar:f:c:1,1", "row 2: '1' is not a motion class"),
        ("a.csv", "id,motion\nradar:f:c:1,moving\nradar:f:c:1,static", "row 3: Row 2 gives the same label"),
        ("a.csv", "id,radial_ground_mps\nradar:f:c:1,fast", "'fast' is not a speed"),
        ("a.csv", "id,radial_ground_mps\nradar:f:c:1,1_0", "'1_0' is not a speed"),
        ("a.csv", 'id,motion\nradar:f:c:1,moving\nradar:f:c:2,"open', "row 3: A quotation mark"),
        ("a.csv", 'id,motion\nradar:f:c:1,flying\nradar:f:c:2,"open', "row 2: 'flying'"),
        ("a.csv", "id,radial_ground_mps,radial_low_mps\nradar:f:c:1,1,0", "needs both"),
        ("a.csv", "id,velocity_x_mps,velocity_y_mps\nradar:f:c:1,1,", "row 2: A velocity vector needs both"),
        ("a.csv", "id,motion,velocity_std_mps\nradar:f:c:1,moving,-1", "velocity_std_mps is negative"),
        ("a.csv", "id,motion,moving_probability\nradar:f:c:1,moving,80", "not a probability"),
        ("a.csv", "id,motion\nradar:f:c:1,moving", "No id in a.csv is that of a kept label"),
        ("a.parquet", "id,motion", "not a valid Parquet file"),
    ],
)
def test_a_bad_file_is_refused_and_leaves_no_run(project, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        score_imported_file(project, tmp_path / name)
    assert not list(project.folder.glob("runs/*"))
