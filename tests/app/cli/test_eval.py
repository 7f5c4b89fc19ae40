import json
import shlex

import pytest
from msgspec import structs
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import ConsensusFilter, LabelSettings, UserError
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.exports.export import write_label_table
from dopplerlens.core.snapshots.pixel_snapshot import read_manifest


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_eval_prints_a_model_beside_its_baselines(simulated):
    scores = json.loads(run_cli("eval", simulated, "--model", "radar", "--split", "all", "--json"))
    assert list(scores["baselines"]) == ["static", "static_world"]
    point_metrics = {name for name in scores["model"] if not name.endswith(("_coverage", "_width_mps"))}
    assert point_metrics == scores["baselines"]["static"].keys()  # a baseline has no intervals
    assert scores["model"]["radial_mae_mps"] < scores["baselines"]["static"]["radial_mae_mps"]
    assert (list(scores["against"]), scores["scenes"], scores["marks"]) == (["boxes"], 2, ["simulated"])
    assert list(scores["slices"]) == ["weather", "time_of_day", "range", "speed"]
    assert all(
        "static" in slice_scores["baselines"]
        for slices in scores["slices"].values()
        for slice_scores in slices.values()
    )
    lines = run_cli("scores", scores["run"]).splitlines()
    assert lines[0].startswith("Simulated data") and lines[3].split()[1:4] == [
        "model",
        "static",
        "static_world",
    ]


def test_request_command_snapshots_the_same_labels(project, tmp_path):
    settings = LabelSettings(ConsensusFilter(sweeps=1), radars=("RADAR_FRONT",), box_occlusion=True)
    write_label_table(project.label(settings), sheet := tmp_path / "their labels.csv")
    request = Request("theirs", ("all",), settings, "relative", 50, str(sheet), ("train",))
    arguments = shlex.split(shlex.join(request.build_arguments(project)))
    scores = json.loads(run_cli(*arguments, "--out", tmp_path / "run", "--json"))
    assert read_manifest(tmp_path / "run" / "labels").settings == structs.replace(
        settings, cameras=("CAM_FRONT",)
    )
    assert (scores["target"], scores["questions"], scores["left_out"]["scenes_trained_on"]) == (
        "relative",
        50,
        1,
    )
    assert (scores["model"]["accuracy"], scores["model"]["radial_mae_mps"]) == (1, 0)
    with pytest.raises(UserError, match="not an empty directory"):
        run_cli(*arguments, "--out", tmp_path / "run")
