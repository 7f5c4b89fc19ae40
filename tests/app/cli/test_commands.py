import json
import os
import shutil
import subprocess
import sys

import cv2
import duckdb
import pytest
from support.data import edit_table, find_kept_label, load_labelled_frame, load_scene_data, read_csv

from dopplerlens.core import judge, open_project


def run_cli(*arguments, should_succeed=True):
    headless_environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    }
    command = [sys.executable, "-m", "dopplerlens.app", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=headless_environment)
    assert (result.returncode == 0) == should_succeed, result.stderr
    return result


def test_simulate_then_info(tmp_path):
    run_cli(
        "simulate",
        tmp_path / "sim",
        "--format",
        "nuscenes",
        "--scenes",
        1,
        "--seconds",
        2,
        "--image-width",
        320,
    )
    info = json.loads(run_cli("info", tmp_path / "sim", "--json").stdout)
    assert (info["format"], info["scenes"], info["simulated"], info["missing"]) == ("nuscenes", 1, True, [])
    assert "(simulated)" in run_cli("info", tmp_path / "sim").stdout


def test_label_writes_the_same_table_in_both_formats(simulated, tmp_path):
    summary = json.loads(
        run_cli("label", simulated, "--filter", "paper", "--out", tmp_path / "a.csv", "--json").stdout
    )
    run_cli("label", simulated, "--filter", "Paper", "--out", tmp_path / "a.PARQUET")
    rows = read_csv(tmp_path / "a.csv")
    assert (len(rows), sum(row["kept"] == "true" for row in rows)) == (summary["labels"], summary["kept"])
    parquet_ids = duckdb.read_parquet(str(tmp_path / "a.PARQUET")).select("id").fetchall()
    assert parquet_ids == [(row["id"],) for row in rows]


def test_render_needs_no_display_and_puts_markers_on_their_pixels(project, simulated, tmp_path):
    labelled = load_labelled_frame(project)
    run_cli("render", simulated, "--frame", labelled.frame.id, "--out", tmp_path / "a.png", "--no-boxes")
    changed = (cv2.imread(str(tmp_path / "a.png")) != cv2.imread(labelled.shot.path)).any(axis=2)
    assert all(changed[round(row.v), round(row.u)] for row in labelled.labels.rows() if row.kept)
    assert not changed[-4:].any()


def test_query(project, simulated, tiny_model):
    label = find_kept_label(project)
    common_arguments = ("query", simulated, "--frame", label.frame, "--json", "--pixel")
    answer = json.loads(run_cli(*common_arguments, label.u, label.v, "--model", "radar").stdout)
    assert (answer["radial_ground_mps"], answer["evidence"]["label"]) == (label.radial_ground_mps, label.id)
    assert json.loads(run_cli(*common_arguments, 160, 2).stdout)["motion"] is None
    answer = json.loads(run_cli(*common_arguments, label.u, label.v, "--model", tiny_model).stdout)
    assert answer["untuned"] and len(answer["evidence"]["exchanges"]) == 3


def test_export(simulated, tmp_path):
    manifest = json.loads(
        run_cli("export", simulated, "--format", "csv", "--out", tmp_path / "a.csv", "--json").stdout
    )
    assert len(read_csv(tmp_path / "a.csv")) == manifest["rows"] > 0


def test_demo_without_display_writes_image(simulated, home):
    shutil.copytree(simulated, home / "demo")
    image_path = run_cli("demo").stdout.rpartition(" is at ")[2].strip()
    assert cv2.imread(image_path).shape == (180, 320, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["open"], "no display"),
        (["label", "--out", "{tmp}/a.xlsx"], ".csv or .parquet"),
        (["label", "--filter", "best"], "no filter"),
        (["label", "--camera", "roof"], "no camera ROOF"),
        (["label", "--out", "{tmp}/home/projects/../../plain/a.csv"], "Cannot write"),
        (["render", "--frame", "nope", "--out", "{tmp}/a.png"], "no frame"),
        (["query", "--frame", "{frame}", "--pixel", "999", "5"], "outside"),
        (["export", "--format", "xml", "--out", "{tmp}/a.xml"], "no export format"),
    ],
)
def test_user_error_prints_at_most_two_lines(project, simulated, tmp_path, arguments, cause):
    (tmp_path / "plain").write_text("a file, not a folder")
    formatted_arguments = [
        argument.format(tmp=tmp_path, frame=load_scene_data(project).frames[0].id) for argument in arguments
    ]
    result = run_cli(formatted_arguments[0], simulated, *formatted_arguments[1:], should_succeed=False)
    assert cause in result.stderr and len(result.stderr.splitlines()) <= 2 and not result.stdout


def test_review_queue_import_export_and_merge(simulated, tmp_path):
    run_cli("review", "queue", simulated, "--filter", "paper", "--out", tmp_path / "queue.csv")
    header, first_row, *other_rows = (tmp_path / "queue.csv").read_text().splitlines()
    (tmp_path / "queue.csv").write_text("\n".join([header, first_row + "reject", *other_rows]))
    assert (
        json.loads(run_cli("review", "import", simulated, tmp_path / "queue.csv", "--json").stdout)[
            "recorded"
        ]
        == 1
    )
    run_cli("review", "export", simulated, "--out", tmp_path / "mine.json")
    other_project_options = ("--project", tmp_path / "other")
    run_cli("review", "merge", simulated, tmp_path / "mine.json", *other_project_options)
    run_cli("review", "audit", simulated, "--size", 20, *other_project_options)
    status = json.loads(run_cli("review", "status", simulated, "--json", *other_project_options).stdout)
    assert status["verdicts"] == {"rejected": 1} and status["audit"]["drawn"] == 20


def test_relabelling_lists_stale_verdicts(dataset_copy):
    project = open_project(dataset_copy)
    label = find_kept_label(project)
    project.verdicts.record([judge(label, "accept")])
    edit_table(
        dataset_copy, "calibrated_sensor", lambda rows: [row | {"translation": [1, 1, 1]} for row in rows]
    )
    result = run_cli("label", dataset_copy, "--json")
    assert json.loads(result.stdout)["stale"] == [label.id] and label.id in result.stderr


def test_trainer_export_prints_size_estimate_first(simulated, tmp_path):
    common_arguments = ("export", simulated, "--format", "trl", "--max-labels", 4)
    estimate = run_cli(*common_arguments, "--estimate").stdout.splitlines()[0]
    assert run_cli(*common_arguments, "--out", tmp_path / "trl").stderr.startswith(estimate)
    assert (tmp_path / "trl" / "manifest.json").exists()


def test_directory_with_two_datasets_reports_the_opened_one(simulated, simulated_kradar, tmp_path):
    (tmp_path / "share").mkdir()
    for name, data in {"nuscenes": simulated, "k-radar": simulated_kradar}.items():
        (tmp_path / "share" / name).symlink_to(data)
    assert "opens the kradar data, and not" in run_cli("info", tmp_path / "share").stderr
