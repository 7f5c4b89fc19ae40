"""Files written by a newer version are rejected and left unmodified."""

import json
import sqlite3
from contextlib import closing

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from dopplerlens.core import ConsensusFilter, UserError, open_project
from dopplerlens.core.datasets.calibration import ExtrinsicOffset, save_extrinsic_offset
from dopplerlens.core.datasets.kradar.discovery import read_linked_directories
from dopplerlens.core.exports.named_sets import open_set
from dopplerlens.core.failures.causes.annotations import save_annotation
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.run_reports import read_any_scores
from dopplerlens.core.jobs.control import run_in_foreground
from dopplerlens.core.jobs.reporter import Reporter
from dopplerlens.core.labels.settings import load_filter, save_filter
from dopplerlens.core.radar.imported_proposals import read_centres
from dopplerlens.core.review.audit import load_latest_audit
from dopplerlens.core.review.predictions import build_predictions_query, save_predictions
from dopplerlens.core.utils.database import create_database, to_sql_literal
from dopplerlens.training.evaluating import run_evaluation
from dopplerlens.training.runs import load_network
from dopplerlens.training.starting import run_training
from dopplerlens.training.stressing import run_stress


def make_run_action(name, action):
    return lambda project: action(project.folder / "runs" / name)


def make_job_action(name, job_function):
    return make_run_action(name, lambda run: job_function(run, Reporter(run)))


def open_evaluation_results(project):
    return open_results(project, project.folder / "runs" / "evaluated")


def make_model_loader(name):
    return make_run_action(name, lambda run: load_network(str(run), "cpu"))


SECOND_PROJECT_CASES = [
    ("project.json", lambda project: open_project(project.dataset.root, project.folder)),
    ("recordings.json", lambda project: open_project(project.dataset.root, project.folder)),
    ("verdicts.sqlite", lambda project: project.verdicts.get_active_verdicts()),
    ("verdicts.sqlite", lambda project: project.verdicts.undo_batch()),
    ("calibrations.json", lambda project: open_project(project.dataset.root, project.folder)),
    (
        "calibrations.json",
        lambda project: save_extrinsic_offset(project.folder, "new", "CAM_FRONT", "", ExtrinsicOffset()),
    ),
    ("k-radar/links.json", lambda project: read_linked_directories(project.folder / "k-radar")),
    ("filters/*.json", lambda project: load_filter("wide", project.filters)),
    ("filters/*.json", lambda project: save_filter("wide", ConsensusFilter(), project.filters)),
    ("audits/*.json", load_latest_audit),
    ("proposals/*.json", lambda project: read_centres(project.folder, "detector")),
    (
        "causes/*.json",
        lambda project: save_annotation(
            project, open_evaluation_results(project).metadata, "any", "occlusion"
        ),
    ),
    ("sets/*/set.json", lambda project: open_set(project.folder, "Worst é")),
    ("predictions/*.parquet", build_predictions_query),
    ("predictions/*.parquet", lambda project: save_predictions(project, "elsewhere", {}, ())),
    ("runs/trained/job.json", make_run_action("trained", run_in_foreground)),
    ("runs/trained/recipe.toml", make_job_action("trained", run_training)),
    ("runs/trained/labels/manifest.json", make_job_action("trained", run_training)),
    ("runs/trained/model.json", make_model_loader("trained")),
    ("runs/trained/model.safetensors", make_model_loader("trained")),
    ("runs/evaluated/evaluation.json", make_job_action("evaluated", run_evaluation)),
    ("runs/evaluated/predictions.parquet", open_evaluation_results),
    ("runs/evaluated/scores.json", make_run_action("evaluated", read_any_scores)),
    ("runs/stressed/stress-plan.json", make_job_action("stressed", run_stress)),
    ("runs/stressed/stress.json", make_run_action("stressed", read_any_scores)),
]
THIRD_PROJECT_CASES = [
    ("runs/radar4d/windows/manifest.json", make_job_action("radar4d", run_training)),
    ("runs/radar4d/model.safetensors", make_model_loader("radar4d")),
    ("runs/radar4d/proposals/*.safetensors", lambda project: make_model_loader("radar4d")(project).detector),
    (
        "runs/radar4d/predictions.parquet",
        lambda project: open_results(project, project.folder / "runs" / "radar4d"),
    ),
    ("runs/radar4d/scores.json", make_run_action("radar4d", read_any_scores)),
    ("runs/star/conventions.json", make_model_loader("star")),
]


def set_newer_version(path):
    """Set the file's format version to 99. JSON, TOML and Parquet files also get another schema."""
    if path.suffix == ".json":
        path.write_text(json.dumps({"format": 99, "fingerprint": []}))
    elif path.suffix == ".toml":
        path.write_text("format = 99\n")
    elif path.suffix == ".sqlite":
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 99")
    elif path.suffix == ".parquet":
        create_database().execute(
            f"COPY (SELECT 1) TO {to_sql_literal(path)} (KV_METADATA {{format: '99', subject: '[]'}})"
        )
    else:
        with safe_open(path, "np") as file:
            metadata = file.metadata()
        save_file(load_file(path), path, metadata | {"version": "99"})


def read_project_files(project):
    files = (path for path in project.folder.rglob("*") if path.is_file() and "cache" not in path.parts)
    return {path: path.read_bytes() for path in files if path.suffix != ".lock"}


@pytest.mark.parametrize("name", ["second", "third"])
def test_newer_formats_are_rejected_and_unmodified(open_stored_project, name):
    project = open_stored_project(name)
    for pattern, action in {"second": SECOND_PROJECT_CASES, "third": THIRD_PROJECT_CASES}[name]:
        originals = {path: path.read_bytes() for path in project.folder.glob(pattern)}
        assert originals, pattern
        for path in originals:
            set_newer_version(path)
        before = read_project_files(project)
        with pytest.raises(UserError, match="newer Dopplerlens"):
            action(project)
        assert read_project_files(project) == before, pattern
        for path, content in originals.items():
            path.write_bytes(content)


def test_newer_checkpoint_is_rejected_regardless_of_contents(tmp_path):
    import torch

    from dopplerlens.training.checkpoints import restore_checkpoint
    from dopplerlens.training.weights import save_tensors

    save_tensors(tmp_path / "checkpoint.safetensors", {"loop/format": torch.tensor(99)})
    network = torch.nn.Linear(1, 1)
    with pytest.raises(UserError, match="newer Dopplerlens"):
        restore_checkpoint(tmp_path, network, torch.optim.AdamW(network.parameters()), None, {})


def test_newer_preferences_are_not_overwritten(home):
    from dopplerlens.app.gui.state.session import Preferences

    home.mkdir()
    (path := home / "window.ini").write_text(original_text := "[General]\nformat=99\nrecent=another layout\n")
    (preferences := Preferences()).add_recent("recent", "drives")
    preferences.flush_changes()
    assert path.read_text() == original_text
