"""CLI equivalents of the GUI's operations."""

import json
import shutil

import pytest
from support.data import find_kept_label
from support.evaluation_runs import create_imported_run, is_moving_label
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import PaperFilter, UserError
from dopplerlens.core.datasets.calibration import ExtrinsicOffset, read_calibrations
from dopplerlens.core.exports.named_sets import open_set
from dopplerlens.core.failures.causes.annotations import list_suspect_labels
from dopplerlens.core.labels.settings import load_filter


@pytest.fixture
def run_cli(project, simulated):
    def call_cli(command, *arguments):
        arguments = [*command.split(), simulated, "--project", project.folder, *arguments]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return call_cli


def test_a_calibration_is_saved_for_all_scenes_or_one(run_cli, project):
    first, second = (scene.name for scene in project.dataset.scenes)
    run_cli("calibration", "--save", "mine", "--yaw-deg", "-1.5")
    output = run_cli(
        "calibration", "--save", "mine", "--down-m", "0.2", "--scene", second, "--camera", "cam_front"
    )
    assert "In use: mine" in output and f"CAM_FRONT in {second}: down_m 0.2" in output
    for arguments, message in (
        (["--save", "mine", "--yaw-deg", "11"], "yaw_deg"),
        (["--save", "mine", "--right-m", "nan"], "right_m"),
        (["--save", "mine", "--yaw-deg", "0", "--scene", "nowhere"], "nowhere"),
        (["--save", "mine", "--own"], "one of"),
        (["--yaw-deg", "1"], "--save NAME"),
        (["--save", "mine"], "with --use"),
    ):
        with pytest.raises(UserError, match=message):
            run_cli("calibration", *arguments)
    saved = read_calibrations(project.folder)
    assert [saved.get_offset("CAM_FRONT", name) for name in (first, second)] == [
        ExtrinsicOffset(-1.5),
        ExtrinsicOffset(down_m=0.2),
    ]
    assert run_cli("calibration", "--own", "--json")["active"] == ""


def test_a_filter_is_saved_as_a_preset(run_cli, project):
    output = run_cli("filters", "--save", "tight", "--filter", "paper", "--set", "radius_px=12")
    assert (
        load_filter("tight", project.filters) == PaperFilter(radius_px=12) and "tight: type=paper" in output
    )
    run_cli("filters", "--save", "tight", "--set", "depth_gap_m=1")
    assert load_filter("tight", project.filters) == PaperFilter(radius_px=12, depth_gap_m=1)
    for change in ("radius_px=1000", "sweeps=1", "radius_px"):
        with pytest.raises(UserError, match=change.partition("=")[0]):
            run_cli("filters", "--save", "tight", "--filter", "paper", "--set", change)


def test_verdicts_are_recorded_applied_to_track_and_redone(run_cli, project):
    moving_label = next(
        row for row in project.frame(find_kept_label(project).frame).labels.rows() if row.motion == "moving"
    )
    judged = run_cli(
        "review judge", moving_label.id, "reject", "--reason", "ghost", "--scope", "track", "--json"
    )["judged"]
    assert len(judged) > 1 and {
        verdict.reason for (verdict,) in project.verdicts.get_active_verdicts().values()
    } == {"ghost"}
    run_cli("review undo")
    assert run_cli("review redo", "--json") == {"redone": len(judged)}
    added = run_cli(
        "review add", "--frame", moving_label.frame, "--pixel", 9, 9, "--speed", "36 km/h", "--json"
    )["id"]
    assert project.verdicts.get_active_verdicts()[added][0].speed_mps == 10
    run_cli("review judge", added, "correct", "--speed", "-2")
    run_cli("review judge", added.upper(), "accept")
    assert [verdict.speed_mps for verdict in project.verdicts.get_active_verdicts()[added]] == [-2]
    for arguments, message in (
        (["review judge", moving_label.id, "accept", "--speed", "1"], "go with"),
        (["review judge", f"{moving_label.id}000", "accept"], "has no label"),
        (["review add", "--frame", moving_label.frame, "--pixel", 9, 9000, "--speed", "1"], "outside"),
    ):
        with pytest.raises(UserError, match=message):
            run_cli(*arguments)


def test_cases_are_listed_annotated_and_saved_as_set(run_cli, project, tmp_path):
    run_options = ("--run", create_imported_run(project, tmp_path / "run", is_moving_label))
    result = run_cli("cases", *run_options, "--task", "radial", "--top", 1, "--save-set", "worst", "--json")
    (worst,) = result["first"]
    assert worst["id"] in open_set(project.folder, "worst").read_label_ids() and worst["given"] is None
    run_cli("cause", worst["id"], "suspect_label", *run_options)
    assert list_suspect_labels(project) == {worst["id"]}
    assert "suspect_label, confirmed" in run_cli("cases", *run_options, "--task", "radial", "--top", 1)
    with pytest.raises(UserError, match=r"no weather 'hail'\. Choose one of: clear"):
        run_cli("cases", *run_options, "--weather", "hail")
    with pytest.raises(UserError, match="has no question"):
        run_cli("cause", "radar:x", "model", *run_options)


def test_opening_kradar_warns_about_sibling_nuscenes(simulated, simulated_kradar, tmp_path):
    shutil.copytree(simulated_kradar, tmp_path / "share" / "k")
    (nuscenes_link := tmp_path / "share" / "nu").symlink_to(simulated)
    output = CliRunner().invoke(app, ["sets", str(tmp_path / "share")]).stderr
    assert output == f"Warning: This opens the kradar data, and not {nuscenes_link / 'v1.0-mini'}.\n"
