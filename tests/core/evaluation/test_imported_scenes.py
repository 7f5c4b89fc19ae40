import duckdb
import numpy as np
import pytest
from support.kradar_files import create_tracks_project, write_tracks

from dopplerlens.core import UserError
from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.evaluation.scene_import import is_scene_table
from dopplerlens.core.evaluation.scene_predictions import (
    AnsweredWindow,
    read_proposals,
    read_scene_predictions,
)
from dopplerlens.core.evaluation.scene_scoring import score_scenes
from dopplerlens.core.evaluation.tasks import CORE, RADIAL_MAE
from dopplerlens.core.exports.export import write_windows
from dopplerlens.core.failures.run_reports import summarize_any_scores
from dopplerlens.core.review.scene_verdicts import judge_answer
from dopplerlens.training.evaluating import evaluate_model
from dopplerlens.training.runs import read_snapshot_warnings

SECTOR_METRIC = "sector_balanced_accuracy"


@pytest.fixture
def track_project(tmp_path):
    """Two sequences of five windows; the nearest moving object approaches from the front at 4 m/s."""
    write_tracks(tmp_path / "labels", sequence=2)
    return create_tracks_project(tmp_path)


def score_table(project, path, text=None, output_directory=None, **options):
    if text is not None:
        path.write_text(text)
    return evaluate_model(
        project, Request("external", predictions=str(path), **{"split": ("all",)} | options), output_directory
    )


@pytest.mark.parametrize("name", ["labels.csv", "labels.parquet"])
def test_label_table_scores_perfectly_until_verdict_changes_ground_truth(track_project, tmp_path, name):
    write_windows(windows := track_project.label_scenes(), path := tmp_path / name)
    scores = score_table(track_project, path, output_directory=tmp_path / "run")
    assert (scores.windows, scores.model[CORE], scores.model[RADIAL_MAE]) == (10, 1, 0)
    assert list(scores.baselines) == ["static", "chance"] and scores.baselines["static"][RADIAL_MAE] == 4
    assert scores.model["proposal_recall"] is None and scores.model_minus_rules == {}
    assert scores.caveats == ["training_unknown"] and read_snapshot_warnings(tmp_path / "run") == []
    assert "no rules baseline" in "\n".join(summarize_any_scores(scores))
    track_project.verdicts.record(
        [judge_answer(track_project.reviewed_window(windows[0]), "sector", "correct", "left")]
    )
    assert score_table(track_project, path).model[SECTOR_METRIC] == 0.5


def test_missing_row_is_scored_wrong_and_missing_column_is_not_scored(track_project, tmp_path):
    rows = ["Frame;Sector;Moving count;Radial relative (m/s)", "1/10;Front;2,0;-3,0", "1/00011;FRONT;3+;"]
    rows += ["1/00012;n/a;;0.1", "2/00010;front;2;-4", "9/00010;left;0;none"]
    scores = score_table(track_project, tmp_path / "a.csv", "\n".join(rows), trained_on=("2",))
    assert (scores.windows, scores.unanswered, scores.caveats) == (5, 2, [])
    assert (scores.model[SECTOR_METRIC], scores.model["moving_count_balanced_accuracy"]) == (0.4, 0.2)
    assert scores.model[RADIAL_MAE] == pytest.approx((1 + 4 + 4.1 + 4 + 4) / 5)
    assert scores.model[CORE] is scores.model["risk_balanced_accuracy"] is None
    assert scores.left_out == {"scenes_trained_on": 1, "rows_of_unknown_frames": 1, "rows_not_asked": 1}
    text = "\n".join(summarize_any_scores(scores))
    assert "No answer in 2 windows" in text and "column missing: motion, risk" in text


def test_run_predictions_keep_rules_and_proposals_only_when_complete(track_project, tmp_path):
    answers = {"direct": {"sector": "front"}, "rules": {"sector": "left"}, "language": {"sector": "front"}}
    windows = [
        AnsweredWindow(
            window.scene, window.frame, {}, answers, np.zeros((0, 2)), np.array([[19, 0, 0, 0.5, -4]])
        )
        for window in track_project.label_scenes(["1"])
    ]
    score_scenes(tmp_path, windows, "mine", "", [], {}, ModelCard(kind="radar4d", simulated=True))
    same_split_scores = score_table(
        track_project, tmp_path / "predictions.parquet", output_directory=tmp_path / "own", split=("1",)
    )
    assert (
        same_split_scores.model[SECTOR_METRIC],
        same_split_scores.baselines["rules"][SECTOR_METRIC],
        same_split_scores.language.windows,
    ) == (1, 0, 5)
    assert same_split_scores.model["proposal_recall"] == pytest.approx(
        1 / 3, abs=1e-4
    ) and same_split_scores.caveats == ["trained_on_simulated"]
    assert len(read_proposals(tmp_path / "own/predictions.parquet")) == 5
    all_split_scores = score_table(
        track_project, tmp_path / "predictions.parquet", output_directory=tmp_path / "wider"
    )
    assert (all_split_scores.model[SECTOR_METRIC], all_split_scores.model["proposal_recall"]) == (
        0.5,
        None,
    ) and summarize_any_scores(all_split_scores)
    assert not read_scene_predictions(tmp_path / "wider/predictions.parquet")["has_rules"].any()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("frame,risk\n1/00010,severe", {}, "row 2: 'severe' is not a risk"),
        ("frame,moving_count\n1/00010,-1", {}, "row 2: .* is not a count"),
        ("frame,risk\n1/00010,low\n1/10,high", {}, "row 3: Row 2 gives the same frame another answer"),
        ("frame,risk\n,low", {}, "names no frame"),
        ("token,risk\n1/00010,low", {}, "no header with the column frame"),
        ("frame,answer\n1/00010,low", {}, "one or more of moving_count"),
        ("frame,risk\n1/00002,low", {}, "No frame in a.csv ends a window"),
        ("frame,risk\n1/00010,low", {"target": "ground"}, "Leave out --target"),
        ("frame,risk\n1/00010,low", {"max_questions": 3}, "Leave out --max-questions"),
    ],
)
def test_a_bad_table_is_refused_and_leaves_no_run(track_project, tmp_path, text, options, message):
    with pytest.raises(UserError, match=message):
        score_table(track_project, tmp_path / "a.csv", text, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("columns", "is_scene"),
    [
        ("'1/1' AS frame, 'none' AS motion", True),
        ("'scene:1/1::window' AS id, '1/1' AS frame, 'none' AS motion", True),
        ("'boxes:1/1:front:7' AS id, '1/1' AS frame, 'moving' AS motion, 'car' AS category", False),
        ("'1/1' AS frame, 3 AS u, 4 AS v, 'moving' AS motion", False),
        ("'boxes:1/1:front:7' AS id, 'moving' AS motion", False),
    ],
)
def test_scene_and_pixel_tables_are_distinguished(tmp_path, columns, is_scene):
    for path in (tmp_path / "a.csv", tmp_path / "a.parquet"):
        duckdb.sql(f"COPY (SELECT {columns}) TO '{path}'")
        assert is_scene_table(path) == is_scene
