import duckdb
import numpy as np
import pytest
from msgspec import structs
from support.scene_predictions import NO_CENTERS, make_scene, make_scene_predictions

from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.predictions import is_scene_predictions, read_metadata
from dopplerlens.core.evaluation.scene_predictions import (
    AnsweredWindow,
    read_proposals,
    read_scene_predictions,
)
from dopplerlens.core.evaluation.scene_scoring import score_scenes
from dopplerlens.core.evaluation.scoring import score_predictions
from dopplerlens.core.evaluation.tasks import CORE
from dopplerlens.core.failures.run_reports import read_any_scores, summarize_any_scores
from dopplerlens.core.review.predictions import add_run_predictions
from dopplerlens.core.scenes.ontology import VELOCITY, SceneAnswers
from dopplerlens.core.scenes.predictions import LATTICE_M, count_recalled_targets, sample_random_centres
from dopplerlens.core.utils.database import create_database
from dopplerlens.core.utils.errors import UserError

NO_MOVER_ANSWERS = SceneAnswers().to_dict()
APPROACHING_ANSWERS = SceneAnswers(7, "front", "approaching", "high", "sedan", "fast", -8.0).to_dict()


def score_windows(run, windows, caveats=()):
    return score_scenes(run, windows, "radar4d", "abc", list(caveats), {"scenes_trained_on": 2})


def make_window(truth, direct, targets=NO_CENTERS, centres=NO_CENTERS):
    answers = {"direct": direct, "rules": NO_MOVER_ANSWERS}
    return AnsweredWindow(make_scene(0), "0/0", truth, answers, np.array(targets), np.array(centres))


def test_the_controls_cover_the_region_at_four_metres_but_not_at_one_and_a_half():
    targets_m = np.vstack([sample_random_centres(np.random.default_rng(seed)) for seed in range(100)])
    assert LATTICE_M.shape == (64, 2) and len(np.unique(LATTICE_M, axis=0)) == 64
    assert count_recalled_targets(targets_m, LATTICE_M, 4.0) / len(targets_m) > 0.999
    assert count_recalled_targets(targets_m, LATTICE_M, 1.5) / len(targets_m) == pytest.approx(0.19, abs=0.02)
    assert (
        count_recalled_targets(targets_m, NO_CENTERS, 4.0)
        == count_recalled_targets(NO_CENTERS, targets_m, 4.0)
        == 0
    )


def test_every_class_present_gives_the_papers_chance_and_paired_intervals(tmp_path):
    windows = make_scene_predictions(
        make_scene(0, "fog"), {"direct": 9, "rules": 7}
    ) + make_scene_predictions(make_scene(1, "night"), {"direct": 5, "rules": 3})
    scores = score_windows(tmp_path, windows, ["development_validation"])
    assert scores.model[CORE] == pytest.approx(0.7) and scores.intervals["model"][CORE] == (0.5, 0.9)
    assert scores.intervals["model_minus_rules"][CORE] == (0.2, 0.2)  # the same difference in both scenes
    assert scores.baselines["chance"][CORE] == pytest.approx(0.2833, abs=1e-4)
    assert scores.baselines["static"][CORE] == scores.baselines["chance"][CORE]
    fog = scores.slices["weather"]["fog"]
    assert (fog.scenes, fog.model[CORE], fog.intervals["model"][CORE]) == (1, 0.9, None)
    assert scores.slices["time_of_day"]["night"].model[CORE] == 0.5 and scores.language is None
    assert read_any_scores(tmp_path) == scores
    text = "\n".join(summarize_any_scores(scores))
    assert "not a test result" in text and "2 scenes trained on" in text and "No window has" not in text


def test_rare_classes_have_equal_weight_and_absent_classes_raise_chance_level(tmp_path):
    predicted = APPROACHING_ANSWERS | {
        "moving_count": "3+",
        "category": "pedestrian",
        VELOCITY: np.float32(-7),
    }
    scores = score_windows(
        tmp_path,
        [make_window(NO_MOVER_ANSWERS, NO_MOVER_ANSWERS)] * 98
        + [make_window(APPROACHING_ANSWERS, predicted), make_window(APPROACHING_ANSWERS, NO_MOVER_ANSWERS)],
    )
    assert scores.model[CORE] == 0.75 and scores.model["category_balanced_accuracy"] == 0.5
    assert scores.model["all_balanced_accuracy"] == pytest.approx((5 * 0.75 + 0.5) / 6, abs=1e-4)
    assert scores.supports["moving_count"] == {"0": 98, "1": 0, "2": 0, "3+": 2}
    assert (scores.movers, scores.model["radial_mae_mps"]) == (2, 4.5)  # "none" counts as zero
    assert scores.baselines["static"]["radial_mae_mps"] == 8 and scores.baselines["chance"][CORE] == 0.5
    assert "core chance is 0.5000 here, not 0.2833" in "\n".join(summarize_any_scores(scores))


def test_unknown_truth_is_not_scored_and_a_missing_answer_is_wrong(tmp_path):
    without_risk = {field: value for field, value in NO_MOVER_ANSWERS.items() if field != "risk"}
    scores = score_windows(
        tmp_path,
        [
            make_window(without_risk, APPROACHING_ANSWERS),
            make_window(NO_MOVER_ANSWERS, {"risk": "low", "sector": "?"}),
        ],
    )
    assert (scores.model["risk_balanced_accuracy"], scores.model["sector_balanced_accuracy"]) == (1, 0)
    assert scores.model["radial_mae_mps"] is scores.model["proposal_recall"] is None
    assert score_windows(tmp_path, [make_window(without_risk, NO_MOVER_ANSWERS)]).model[CORE] is None


def test_recall_is_pooled_over_targets_at_both_radii(tmp_path):
    near = make_window(
        NO_MOVER_ANSWERS, NO_MOVER_ANSWERS, [[10, 0], [20, 0], [30, 0]], [[10, 1], [10, -1], [20, 3]]
    )
    scores = score_windows(tmp_path, [near, make_window(NO_MOVER_ANSWERS, NO_MOVER_ANSWERS, LATTICE_M[:1])])
    assert (scores.targets, scores.model["proposal_recall"], scores.model["proposal_recall_4m"]) == (
        4,
        0.25,
        0.5,
    )
    assert scores.baselines["lattice"]["proposal_recall_4m"] == 1
    assert list(scores.baselines["random"]) == ["proposal_recall", "proposal_recall_4m"]


def test_language_path_is_compared_with_the_direct_path_on_shared_windows(tmp_path):
    windows = make_scene_predictions(
        make_scene(0), {"direct": 8, "language": 6, "rules": 1}
    ) + make_scene_predictions(make_scene(1), {"direct": 2, "rules": 1})
    scores = score_windows(tmp_path, windows)
    language_scores = scores.language
    assert (scores.model[CORE], language_scores.model[CORE], language_scores.baselines["direct"][CORE]) == (
        0.5,
        0.6,
        0.8,
    )
    assert language_scores.windows == 120 and "radial_mae_mps" not in language_scores.model


def test_predictions_contain_one_row_per_window(tmp_path):
    run = tmp_path / "it's [a] run"
    score_windows(
        run,
        [
            structs.replace(
                make_window(APPROACHING_ANSWERS, NO_MOVER_ANSWERS), scene=make_scene(3, "snow", "night")
            )
        ],
    )
    (run / "predictions.parquet").rename(path := tmp_path / "moved.parquet")
    columns = "scene_id, scene, weather, time_of_day, true_moving_count, direct_risk, language_risk"
    assert duckdb.sql(f"SELECT {columns} FROM '{path}'").fetchall() == [
        ("id3", "drive 3", "snow", "night", "3+", "low", None)
    ]


def test_predictions_store_proposals_and_model_metadata(tmp_path):
    rows = np.array([[10, 1, 0.5, 0.75, -8], [20, -3, 0, 0.25, np.nan]])
    windows = [
        make_window(NO_MOVER_ANSWERS, NO_MOVER_ANSWERS, centres=rows),
        structs.replace(make_window(NO_MOVER_ANSWERS, NO_MOVER_ANSWERS), frame="0/1"),
    ]
    card = ModelCard(kind="radar4d", trained_on=("id7",))
    score_scenes(tmp_path, windows, "mine", "abc", ["simulated"], {}, card)
    saved = read_proposals(path := tmp_path / "predictions.parquet")
    assert list(saved) == ["0/0"] and np.array_equal(saved["0/0"], rows, equal_nan=True)
    metadata = read_metadata(create_database(), tmp_path)
    assert (metadata.name, metadata.card, metadata.snapshot_hash, metadata.simulated) == (
        "mine",
        card,
        "abc",
        True,
    )
    assert is_scene_predictions(path) and "proposals" not in read_scene_predictions(path).columns
    for pixel_function in (score_predictions, lambda run: add_run_predictions(tmp_path, run)):
        with pytest.raises(UserError, match="scene questions, not pixels"):
            pixel_function(tmp_path)


def test_invalid_input_raises_user_errors(tmp_path):
    path = tmp_path / "other.parquet"
    with pytest.raises(UserError, match="no labelled window"):
        score_windows(tmp_path, [])
    with pytest.raises(UserError, match="once it has finished"):
        read_any_scores(tmp_path)
    with pytest.raises(UserError, match="missing"):
        read_scene_predictions(path)
    for metadata, message in (("other: '1'", "scene model's"), ("scene_format: '2', subject: ''", "newer")):
        duckdb.sql(f"COPY (SELECT 1) TO '{path}' (KV_METADATA {{{metadata}}})")
        with pytest.raises(UserError, match=message):
            read_scene_predictions(path)
