"""The commands and the Python API use the project's label settings unless an option overrides them."""

import json
import shlex
import shutil

import pytest
from msgspec import structs
from PySide6.QtCore import QSettings
from support.data import load_labelled_frame, load_scene_data
from support.evaluation_runs import create_imported_run, is_moving_label
from support.training import write_tiny_recipe
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import ConsensusFilter, LabelSettings, PaperFilter, UserError, open_project
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.exports.export import write_label_table
from dopplerlens.core.failures.cases import find_cases, save_set
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.records import Slice
from dopplerlens.core.jobs.records import read_job
from dopplerlens.core.labels.settings import format_filter, load_filter, save_filter
from dopplerlens.core.snapshots.pixel_snapshot import read_manifest
from dopplerlens.core.stress.requests import StressRequest
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.training.evaluating import prepare_evaluation
from dopplerlens.training.starting import Training, prepare_training
from dopplerlens.training.stressing import prepare_stress

PAPER = LabelSettings(PaperFilter())
CUSTOM = LabelSettings(PaperFilter(radius_px=12), "boxes", radars=("all",), box_occlusion=True)


def call_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def run_cli(project):
    return lambda *arguments: call_cli(*arguments, project.dataset.root, "--project", project.folder)


def get_snapshot_settings(run_directory):
    return structs.replace(read_manifest(run_directory / "labels").settings, cameras=())


def test_commands_use_and_name_the_projects_filter(project, run_cli, tmp_path):
    assert run_cli("settings", "--filter", "paper") == "Filter: paper.\n"
    frame = load_scene_data(project).frames[1].id
    for command in (
        ["label"],
        ["export", "--estimate"],
        ["export", "--out", tmp_path / "labels.csv"],
        ["render", "--frame", frame, "--out", tmp_path / "frame.png"],
        ["query", "--frame", frame, "--pixel", 160, 90],
    ):
        assert run_cli(*command).endswith("\nFilter: paper.\n"), command
        assert json.loads(run_cli(*command, "--json"))["filter"] == "paper", command
    manifest = json.loads((tmp_path / "labels.csv.manifest.json").read_text())
    assert (manifest["filter"], manifest["settings"]["filter"]["type"]) == ("paper", "paper")
    paper_count, default_count = (
        project.label(settings).summary.kept for settings in (PAPER, LabelSettings())
    )
    assert json.loads(run_cli("label", "--json"))["kept"] == paper_count != default_count
    assert json.loads(run_cli("label", "--filter", "default", "--json"))["kept"] == default_count
    assert project.label_settings == PAPER


def test_option_overrides_only_its_setting(project, run_cli):
    project.save_label_settings(CUSTOM)
    run_cli("settings", "--also", "none")
    assert project.label_settings == structs.replace(CUSTOM, box_occlusion=False)
    run_cli("settings", "--radar", "facing", "--source", "radar")
    assert project.label_settings == LabelSettings(CUSTOM.filter)
    assert (
        run_cli("settings", "--radar", "radar_front")
        == "Filter: paper,radius_px=12.0. Radars: RADAR_FRONT.\n"
    )
    with pytest.raises(UserError, match="no radar NOSE"):
        run_cli("settings", "--radar", "nose")


def test_python_api_uses_the_projects_settings(project, tmp_path):
    project.save_label_settings(PAPER)
    assert project.label().settings == PAPER
    assert (
        load_labelled_frame(project).labels.rows()
        == load_labelled_frame(project, settings=PAPER).labels.rows()
    )
    assert project.export(tmp_path / "labels.csv")["filter"] == "paper"
    assert project.export(tmp_path / "labels.csv", settings=LabelSettings())["filter"] == "default"
    assert get_snapshot_settings(prepare_training(project, Training(), tmp_path / "run")) == PAPER
    assert get_snapshot_settings(prepare_evaluation(project, Request("radar"))) == PAPER
    stress_request = StressRequest("model", split="all", max_frames=1)
    assert get_snapshot_settings(prepare_stress(project, stress_request, loads_model=False)) == PAPER
    with pytest.raises(UserError, match="holds your work"):
        project.export(project.folder / "label_settings.json", "jsonl")


@pytest.mark.parametrize(
    ("kind", "label_filter"),
    [("train", ConsensusFilter(sweeps=1, max_dissent=0.1)), ("eval", ConsensusFilter())],
)
def test_recorded_command_gives_the_same_labels_after_the_settings_change(
    project, run_cli, tmp_path, kind, label_filter
):
    save_filter("mine", label_filter, project.filters)
    project.save_label_settings(LabelSettings(label_filter))
    if kind == "train":
        command = ["train", "compact", "--pack", "--recipe", write_tiny_recipe(tmp_path / "recipe.toml")]
    else:
        write_label_table(project.label(), tmp_path / "answers.csv")
        command = ["eval", "--model", "theirs", "--predictions", tmp_path / "answers.csv"]
    invocation = [*command, "--out", tmp_path / "first", "--json"]
    assert json.loads(run_cli(*invocation))["filter"] == (
        "default" if label_filter == ConsensusFilter() else "mine"
    )
    project.save_label_settings(CUSTOM)
    save_filter("mine", PaperFilter(), project.filters)
    shutil.rmtree(project.cache)
    call_cli(*shlex.split(read_job(tmp_path / "first").command)[1:], "--out", tmp_path / "second")
    first, second = (read_manifest(tmp_path / name / "labels") for name in ("first", "second"))
    assert (second.hash, get_snapshot_settings(tmp_path / "second")) == (
        first.hash,
        LabelSettings(label_filter),
    )


def test_sets_and_scene_questions_ignore_the_projects_settings(project, run_cli, tmp_path):
    results = open_results(project, create_imported_run(project, tmp_path / "run", is_moving_label))
    saved = save_set(project, "worst", find_cases(results, Slice("radial")), "")
    project.save_label_settings(CUSTOM)
    manifest = json.loads(run_cli("export", "--set", "worst", "--out", tmp_path / "set.csv", "--json"))
    assert (manifest["filter"], manifest["rows"]) == ("default", saved.count)
    assert project.estimate("csv", label_set="worst").rows == saved.count
    assert "filter" not in json.loads(run_cli("label", "--kind", "scene", "--json"))
    assert Training("radar4d").get_settings(project) == LabelSettings()


def test_settings_in_the_previous_releases_preferences_are_migrated_once(project, simulated, home):
    preferences = QSettings(str(home / "window.ini"), QSettings.Format.IniFormat)
    bookmark = (
        '{"scene":"it\'s \\"é\\"; 100%","position":3,"camera":"CAM_FRONT","settings":{"filter":{'
        '"type":"paper","radius_px":12.0,"depth_gap_m":0.3},"source":"boxes","cameras":[],"radars":["all"],'
        '"box_occlusion":true,"lidar_occlusion":false},"target":"ground"}'
    )
    preferences.setValue(f"bookmarks/{compute_digest(str(project.folder))}", bookmark)
    preferences.setValue("format", "1")
    preferences.sync()
    assert open_project(simulated, project.folder).label_settings == CUSTOM
    assert open_project(simulated).label_settings == LabelSettings()
    project.save_label_settings(LabelSettings())
    assert open_project(simulated, project.folder).label_settings == LabelSettings()


def test_damaged_or_newer_settings_file_is_refused(project, run_cli):
    path = project.folder / "label_settings.json"
    path.write_text("{")
    with pytest.raises(UserError, match=r"label_settings\.json.*--reset"):
        project.label()
    assert run_cli("settings", "--reset") == "Filter: default.\n"
    with pytest.raises(UserError, match="sweeps"):
        project.save_label_settings(LabelSettings(ConsensusFilter(sweeps=9)))
    path.write_text('{"format": 99}')
    for command in (["label"], ["settings", "--reset"]):
        with pytest.raises(UserError, match="newer Dopplerlens"):
            run_cli(*command)
    assert path.read_text() == '{"format": 99}'


@pytest.mark.parametrize(
    ("label_filter", "expected"),
    [
        (PaperFilter(), "paper"),
        (ConsensusFilter(sweeps=3, max_dissent=0.05), "default,sweeps=3,max_dissent=0.05"),
        (PaperFilter(depth_gap_m=1e-5), "paper,depth_gap_m=1e-05"),
    ],
)
def test_formatted_filter_loads_without_a_preset(label_filter, expected, tmp_path):
    assert (format_filter(label_filter), load_filter(expected, tmp_path)) == (expected, label_filter)
