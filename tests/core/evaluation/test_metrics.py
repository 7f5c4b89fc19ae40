"""Tests of the evaluation metrics on prediction tables small enough to score by hand."""

import pytest

from dopplerlens.core.evaluation import text
from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.predictions import PREDICTION_COLUMNS, PredictionMetadata
from dopplerlens.core.evaluation.runner import save_and_score
from dopplerlens.core.evaluation.scores import read_scores
from dopplerlens.core.utils.database import connect, load_rows

COLUMNS = {
    **dict.fromkeys(("id", "against", "scene_id", "weather", "time_of_day", "true_motion"), "VARCHAR"),
    **dict.fromkeys(
        ("view", "row_index", "u", "depth_m", "true_radial_mps", "true_radial_ground_mps"), "DOUBLE"
    ),
    "true_ego_speed_mps": "DOUBLE",
    **dict.fromkeys(("true_velocity_x_mps", "true_velocity_y_mps"), "DOUBLE"),
}


def make_pixel_row(true_motion, true_mps, motion=None, mps=None, **extra_fields):
    truth = {"true_motion": true_motion, "true_radial_mps": true_mps, "true_radial_ground_mps": true_mps}
    return (
        {"against": "radar", "u": 1, "depth_m": 20, "motion": motion, "radial_ground_mps": mps}
        | truth
        | extra_fields
    )


def make_ego_row(true_mps, mps=None, **extra_fields):
    return {"against": "ego", "true_ego_speed_mps": true_mps, "ego_speed_mps": mps} | extra_fields


@pytest.fixture
def score_rows(tmp_path):
    def compute_scores(rows, **metadata):
        scene_fields = {"scene_id": "a", "weather": "clear", "time_of_day": "day"}
        rows = [
            scene_fields | {"id": str(index), "view": 0, "row_index": index} | row
            for index, row in enumerate(rows)
        ]
        with connect() as database:
            load_rows(database, "questions", COLUMNS, rows)
            load_rows(database, "predictions", PREDICTION_COLUMNS, rows)
            scores = save_and_score(database, PredictionMetadata(name="it's", **metadata), tmp_path)
        assert read_scores(tmp_path) == scores
        return scores

    return compute_scores


ROWS = [
    make_pixel_row("stationary", 0.0, "stationary", 0.5),
    make_pixel_row("stationary", 0.0, "stationary", 0.0),
    make_pixel_row("stationary", 0.0, None, 0.5),
    make_pixel_row("moving", -4.0, "moving", -3.0),
    make_pixel_row("moving", 6.0, "stationary", None),
    make_pixel_row(None, 2.0, "moving", 2.0),
    make_pixel_row("moving", None, "moving", 50.0),
    make_ego_row(4.0, 5.0),
    make_ego_row(10.0, None),
]


def test_metrics_and_baselines_match_hand_computed_values(score_rows):
    scores = score_rows(ROWS)
    assert scores.model == {
        "accuracy": 0.6667,
        "balanced_accuracy": 0.6667,
        "radial_mae_mps": 1.3333,  # (0.5 + 0.5 + 1 + 6) / 6
        "mover_radial_mae_mps": 3.5,
        "ego_speed_mae_mps": 2.0,  # the missing prediction is scored as the mean, 7
        "unparsed": 0.2143,  # 3 of 14
    }
    static = dict(zip(scores.model, [0.5, 0.5, 2.0, 5.0, 3.0, 0.0], strict=True))
    assert scores.baselines == {"static": static, "static_world": static | {"ego_speed_mae_mps": 0.0}}
    assert scores.model_minus_static["mover_radial_mae_mps"] == -1.5
    assert (scores.questions, scores.movers, scores.frames, scores.scenes) == (7, 3, 2, 1)
    assert {interval for metrics in scores.intervals.values() for interval in metrics.values()} == {None}


def test_static_baseline_uses_the_training_mean_and_abstaining_does_not_beat_it(score_rows):
    rows = [
        make_pixel_row("stationary", 0.25),
        make_pixel_row("moving", 3.75),
        make_ego_row(4.0),
        make_ego_row(10.0),
    ]
    scores = score_rows(rows, card=ModelCard(kind="x", mean_ego_speed_mps=1.0))
    assert scores.baselines["static"]["ego_speed_mae_mps"] == 6.0
    assert list(scores.model_minus_static.values()) == [-0.5, -0.5, 0, 0, 0, 1]


def test_static_world_baseline_predicts_relative_velocity_of_stationary_points(score_rows):
    rows = [
        make_pixel_row("stationary", 0.0, true_radial_mps=-10.0, radial_relative_mps=-9.0),
        make_pixel_row("moving", 4.0, true_radial_mps=-6.0, radial_relative_mps=-6.0),
    ]
    scores = score_rows(rows, target="relative")
    errors = [metrics["radial_mae_mps"] for metrics in (scores.model, *scores.baselines.values())]
    assert errors == [0.5, 8.0, 2.0]


def test_coverage_counts_a_missing_interval_as_a_miss(score_rows):
    rows = [
        make_pixel_row("stationary", 0.0, radial_low_mps=-1, radial_high_mps=1),
        make_pixel_row("stationary", 0.0),
        make_pixel_row("stationary", 0.0, radial_low_mps=0, radial_high_mps=2),
        make_pixel_row("moving", 9.0, radial_low_mps=0, radial_high_mps=8),
        make_ego_row(4.0, 4.5, ego_low_mps=3.5, ego_high_mps=5),
    ]
    scores = score_rows(rows, card=ModelCard(kind="x", calibrated_on=("a",)))
    assert list(scores.model.items())[6:] == [
        ("radial_coverage", 0.5),
        ("mover_radial_coverage", 0.0),
        ("ego_speed_coverage", 1.0),
        ("radial_width_mps", 4.0),
        ("ego_speed_width_mps", 1.5),
    ]
    assert scores.caveats == ["calibrated_here"]


def test_slices_and_label_sources_are_scored_separately(score_rows):
    fog = {"scene_id": "b", "weather": "fog", "time_of_day": "night"}
    rows = [
        make_pixel_row("moving", 1.0, "moving", 1.0, depth_m=10),
        make_pixel_row("moving", -12.0, "stationary", -2.0, depth_m=90, **fog),
        make_pixel_row("stationary", 0.0, "stationary", 0.0, depth_m=None, **fog),
        make_pixel_row("moving", 3.0, "moving", 0.0, against="boxes"),
        make_ego_row(5.0, 7.0, **fog),
    ]
    scores = score_rows(rows)
    errors = {
        kind: [
            (name, slice_scores.questions, slice_scores.model["radial_mae_mps"])
            for name, slice_scores in slices.items()
        ]
        for kind, slices in scores.slices.items()
    }
    assert errors == {
        "weather": [("clear", 1, 0), ("fog", 2, 5)],
        "time_of_day": [("day", 1, 0), ("night", 2, 5)],
        "range": [("0-15 m", 1, 0), ("over 80 m", 1, 10), ("unknown", 1, 0)],
        "speed": [("0-0.5 m/s", 1, 0), ("0.5-2 m/s", 1, 0), ("over 10 m/s", 1, 10)],
    }
    clear, fog = scores.slices["weather"].values()
    assert (clear.model["balanced_accuracy"], clear.model["ego_speed_mae_mps"]) == (None, None)
    assert (fog.scenes, fog.model["ego_speed_mae_mps"], fog.baselines["static"]["radial_mae_mps"]) == (
        1,
        2,
        6,
    )
    boxes = scores.results_by_label_source["boxes"]
    assert (boxes.questions, boxes.model["radial_mae_mps"], boxes.model["ego_speed_mae_mps"]) == (1, 3, 2)
    assert (scores.model, scores.scenes, boxes.scenes) == (
        scores.results_by_label_source["radar"].model,
        2,
        1,
    )


def test_intervals_resample_scenes_and_the_difference_is_paired(score_rows):
    rows = [
        make_pixel_row("moving", speed_mps, "moving", 1.0, scene_id=scene)
        for scene, speed_mps in (("a", 2.0), ("b", 10.0))
        for _ in range(100)
    ]
    scores = score_rows([*rows, make_ego_row(4.0, 5.0)])
    intervals = {predictor: metrics["radial_mae_mps"] for predictor, metrics in scores.intervals.items()}
    assert intervals == {
        "model": (1, 9),
        "static": (2, 10),
        "static_world": (2, 10),
        "model_minus_static": (-1, -1),
    }
    assert scores.intervals["model"]["ego_speed_mae_mps"] is None  # only one scene has ego rows
    expected_cells = ["5.000 [1.000, 9.000]", *["6.000 [2.000, 10.000]"] * 2, "−1.000 [−1.000, −1.000]"]
    assert text.build_metric_table(scores)[3] == ["Radial error (m/s)", *expected_cells]


def make_vector_row(true_motion, true_xy_mps, xy_mps=(None, None), **extra_fields):
    names = ("true_velocity_x_mps", "true_velocity_y_mps", "velocity_x_mps", "velocity_y_mps")
    vectors = dict(zip(names, (*true_xy_mps, *xy_mps), strict=True))
    return make_pixel_row(true_motion, 0.0, true_motion, 0.0, **vectors, **extra_fields)


def test_the_velocity_vector_has_baselines_slices_and_intervals(score_rows):
    rows = [
        make_vector_row("moving", (6, 8), (3, 4)),
        make_vector_row("moving", (6, 8), scene_id="b"),
        make_vector_row("stationary", (None, None), (9, 9)),
    ]
    scores = score_rows(rows)
    assert scores.model["velocity_mae_mps"] == 7.5  # 5, and the static baseline's 10 for no prediction
    assert scores.baselines["static"]["velocity_mae_mps"] == 10
    assert scores.baselines["static_world"]["velocity_mae_mps"] == 10
    assert scores.intervals["model_minus_static"]["velocity_mae_mps"] == (-5, 0)
    assert scores.slices["weather"]["clear"].model["velocity_mae_mps"] == 7.5
    assert (scores.model["velocity_unparsed"], scores.model["unparsed"]) == (0.5, 0)
    assert "velocity_coverage" not in scores.model
    printed = "\n".join(text.summarize_scores(scores))
    assert printed.count("Vector error, movers (m/s)") == 2 and "7.500 / 10.000 / 10.000" in printed


def test_the_vector_coverage_uses_the_circle_of_a_2d_gaussian(score_rows):
    rows = [
        make_vector_row("moving", (0, 5), (0, 7.1), velocity_std_mps=1),
        make_vector_row("moving", (0, 5), (1.6, 6.6), velocity_std_mps=1),  # 2.26 standard deviations off
        make_vector_row("stationary", (0, 0), (0, 0), velocity_std_mps=0.1),
        make_vector_row("stationary", (0, 0), (0, 0), velocity_std_mps=0.1),
    ]
    metrics = score_rows(rows).model
    assert (metrics["velocity_coverage"], metrics["mover_velocity_coverage"]) == (0.75, 0.5)
    assert (
        metrics["mover_velocity_mae_mps"] == 2 * metrics["velocity_mae_mps"] == pytest.approx(2.18, abs=0.01)
    )


@pytest.mark.parametrize(("label_source", "has_caveat"), [("radar", True), ("boxes", False)])
def test_vectors_scored_against_tracks_have_a_caveat(score_rows, label_source, has_caveat):
    scores = score_rows([make_vector_row("moving", (6, 8), (3, 4), against=label_source)])
    assert ("tracked_velocity" in scores.caveats) == has_caveat


def test_a_model_or_labels_without_vectors_get_no_vector_metric(score_rows):
    with_vectors = score_rows([make_vector_row("moving", (6, 8), (3, 4))])
    for row in (make_vector_row("moving", (6, 8)), make_vector_row("moving", (None, None), (3, 4))):
        scores = score_rows([row])
        assert "velocity_mae_mps" not in scores.model and "tracked_velocity" not in scores.caveats
    *_, header, first_row, second_row, _, _ = text.format_comparison({"a": scores, "b": with_vectors})
    assert "Vector error" in header and "5.000" in second_row and "5.000" not in first_row
