import json
import os
import subprocess
import sys
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from msgspec import structs
from support.data import edit_table, load_labelled_frame
from support.evaluation_runs import create_imported_run, is_moving_label
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.app.report import write_report, write_review_report
from dopplerlens.core import LabelSettings, PaperFilter, UserError, judge, open_project
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.failures.cases import find_cases, save_set
from dopplerlens.core.failures.causes.annotations import save_annotation
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.records import Slice
from dopplerlens.core.review.audit import sample_audit
from dopplerlens.core.review.error_signals import compute_error_signals
from dopplerlens.core.stress.requests import StressRequest
from dopplerlens.core.utils.progress import ignore_progress
from dopplerlens.training.evaluating import evaluate_model
from dopplerlens.training.stressing import stress_model

# Without `qapp`, the report would create a Qt application in which later tests could not open windows.
pytestmark = pytest.mark.usefixtures("qapp")

MARKUP = """</title></svg><blink x="1" y='2'>&lt;{{ 7 * 7 }}"""


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.parts = []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.parts.append(data)


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_report_escapes_names_and_notes_and_has_no_external_resources(dataset_copy, tmp_path):
    edit_table(dataset_copy, "scene", lambda rows: [row | {"name": f"{row['name']}{MARKUP}"} for row in rows])
    project = open_project(dataset_copy, reviewer=f"me{MARKUP}")
    first_run = create_imported_run(project, tmp_path / "ours", is_moving_label, f"ours{MARKUP}")
    second_run = create_imported_run(
        project, tmp_path / "theirs", lambda label: label.u < 160, f"theirs{MARKUP}"
    )
    results = open_results(project, first_run)
    annotated, changed = (
        find_cases(results, Slice("mover_radial"))[0],
        find_cases(results, Slice("radial"))[1],
    )
    save_annotation(project, results.metadata, annotated.id, "doppler_wrap", f"note{MARKUP}")
    label = next(row for row in project.frame(changed.frame).labels.rows() if row.id == changed.id)
    project.verdicts.record([judge(label, "correct", speed_mps=label.radial_ground_mps + 5)])

    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(
            write_report, project, [first_run, second_run], tmp_path / "report.html"
        ).result()
    page = ParsedPage(tmp_path / "report.html")
    assert not {"blink", "script", "link"} & set(page.tags)
    for prefix in ("ours", "theirs", "note", "me", annotated.scene.name.removesuffix(MARKUP)):
        assert f"{prefix}{MARKUP}" in page.text
    plot_uris = [link for link in page.links if link.startswith("data:image/svg+xml;base64,")]
    plots = [b64decode(uri.partition(",")[2], validate=True).decode() for uri in plot_uris]
    assert any("Predicted, m/s" in plot for plot in plots) and not any("blink" in plot for plot in plots)
    encoded_images = [
        link.removeprefix("data:image/jpeg;base64,")
        for link in page.links
        if link[0] != "#" and link not in plot_uris
    ]
    assert len(encoded_images) == 2 * report.cases > 0
    assert all(
        b64decode(encoded_image, validate=True).startswith(b"\xff\xd8") for encoded_image in encoded_images
    )
    for expected_text in (
        "Simulated data",
        "1 label corrected",
        "before corrections",
        "1 confirmed",
        annotated.frame,
    ):
        assert expected_text in page.text
    assert "Doppler wrap confirmed by" in page.text and "✕ +" in page.text and "✓ moving" in page.text
    assert "Broken: only" in page.text and "None in" not in page.text


def test_report_reuses_saved_evaluation_without_display(project, simulated, tmp_path):
    run_directory = create_imported_run(project, tmp_path / "run", is_moving_label)
    arguments = ["report", simulated, "--model", run_directory, "--project", project.folder, "--json"]
    command = [sys.executable, "-c", "from dopplerlens.app.cli import main; main()", *arguments]
    headless_environment = {
        name: value for name, value in os.environ.items() if name not in ("DISPLAY", "QT_QPA_PLATFORM")
    }
    result = subprocess.run(
        [*command, "--out", tmp_path / "a.html"], env=headless_environment, capture_output=True, check=True
    )
    assert (
        json.loads(result.stdout)["runs"] == [str(run_directory)] and not (project.folder / "runs").exists()
    )
    assert "All scenes ⚠ 2 scenes 5.00 [5.00, 5.00]" in ParsedPage(tmp_path / "a.html").text


def test_training_run_report_includes_predictions_and_stress_test(project, simulated, compact_run, tmp_path):
    stress_model(project, StressRequest(str(compact_run), ("fog",), ("val",), max_questions=5, max_frames=1))
    arguments = ["report", simulated, "--project", project.folder, "--model", compact_run]
    assert json.loads(run_cli(*arguments, "--out", tmp_path / "a.html", "--json"))["runs"] == [
        str(compact_run)
    ]
    page = ParsedPage(tmp_path / "a.html")
    assert "Simulated weather:" in page.text and "Fog, 25 m" in page.text and "Calibration" in page.text


def test_radar_is_evaluated_first_and_compared_on_common_label_source(project, simulated, tmp_path):
    run_directory = create_imported_run(project, tmp_path / "run", is_moving_label, source="boxes")
    arguments = [
        "report",
        simulated,
        "--project",
        project.folder,
        "--model",
        run_directory,
        "--model",
        "radar",
    ]
    for options, message in (
        (["--out", tmp_path / "a.pdf"], "End it in .html"),
        (["--out", simulated / "a.html"], "inside the dataset"),
        (["--out", tmp_path / "a.html", "--model", "radar"], "not 3"),
    ):
        with pytest.raises(UserError, match=message):
            run_cli(*arguments, *options)
    assert not (project.folder / "runs").exists()
    report = json.loads(run_cli(*arguments, "--split", "all", "--out", tmp_path / "a.html", "--json"))
    assert (report["models"], report["view"]) == (["guesses", "radar"], "boxes")


def test_a_scene_model_without_failures_has_a_report(simulated_kradar, tmp_path):
    project = open_project(simulated_kradar)
    project.export_scenes(sheet := tmp_path / "all.csv")
    request = Request("theirs", ("all",), predictions=str(sheet), trained_on=("none",))
    evaluate_model(project, request, tmp_path / "run")
    assert write_report(project, [tmp_path / "run"], tmp_path / "a.html").cases == 0
    assert "All scenes ⚠ 2 scenes 1.00" in ParsedPage(tmp_path / "a.html").text


def test_commands_accept_saved_set(project, simulated, tmp_path):
    results = open_results(
        project, create_imported_run(project, tmp_path / "run", is_moving_label, source="boxes"), "boxes"
    )
    count = save_set(project, "fog", find_cases(results, Slice("radial")), "Why.").count
    data = (simulated, "--project", project.folder)
    assert run_cli("sets", *data) == f"fog: {count} box labels. Why.\n"
    assert json.loads(run_cli("review", "queue", *data, "--set", "fog", "--json"))["items"] == count
    assert f"Wrote {count} rows" in run_cli("export", *data, "--set", "fog", "--out", tmp_path / "fog.csv")
    assert json.loads(run_cli("sets", *data, "--remove", "fog", "--json"))["sets"] == []


def test_review_report_counts_all_verdicts_and_shows_example_images(dataset_copy, tmp_path):
    project = open_project(dataset_copy, reviewer=f"me{MARKUP}")
    output_path = tmp_path / "review.html"
    audit = sample_audit(
        project,
        compute_error_signals(project.dataset, project.cache, LabelSettings(), ignore_progress),
        12,
        0,
    )
    frames = [load_labelled_frame(project, index) for index in range(3)]
    (
        (without_image, *_),
        (ghost, second_ghost, small_error, large_error, disputed, moved, *_),
        (without_reason, *_),
    ) = ([row for row in frame.labels.rows() if row.kept and row not in audit.labels] for frame in frames)
    Path(frames[0].shot.path).unlink()
    project.verdicts.record(
        [
            *(judge(label, "accept", audit=True) for label in audit.labels),
            *(
                judge(label, "reject", reason="ghost", note=f"note{MARKUP}")
                for label in (without_image, ghost, second_ghost)
            ),
            judge(without_reason, "reject"),
            judge(small_error, "correct", speed_mps=small_error.radial_ground_mps + 1),
            judge(large_error, "correct", speed_mps=-31.5),
            judge(disputed, "accept"),
            judge(structs.replace(moved, u=moved.u + 9), "accept"),
        ]
    )
    replace(project.verdicts, reviewer="you").record([judge(disputed, "unsure")], overrule_others=False)

    assert write_review_report(project, output_path).pictured == [
        without_reason.id,
        ghost.id,
        without_image.id,
        large_error.id,
    ]
    page = ParsedPage(output_path)
    kept = project.label().summary.kept
    assert not {"blink", "script", "link"} & set(page.tags)
    assert len(page.links) == 8 and all(link.startswith("data:image/jpeg;base64,/9j/") for link in page.links)
    for expected_text in (
        "Simulated data",
        f"20 of {kept:,} kept labels judged 0.0% wrong by the audit (95%: 0.0% to ",
        f"Kept automatically, of {kept:,} 20 12 2 4 0 1 1",
        "ghost 3 (75%) no reason given 1 (25%)",
        f"me{MARKUP} and you agree on 0 of 1",
        f"Unresolved conflicts Label Verdicts {disputed.id}",
        f"calibration. Label Verdicts {moved.id}",
        f"frame {without_reason.frame}",
        f"rejected as ghost “note{MARKUP}”",
        "−31.50",
    ):
        assert expected_text in page.text
    assert "another label source" not in page.text
    write_review_report(project, output_path, LabelSettings(PaperFilter()))
    assert (
        "another label source" in ParsedPage(output_path).text
        and "paper filter: type=paper radius_px=30" in ParsedPage(output_path).text
    )


def test_review_report_without_verdicts_has_no_error_rate(project, simulated, tmp_path):
    run_cli("review", "report", simulated, "--project", project.folder, "--out", tmp_path / "a.html")
    page = ParsedPage(tmp_path / "a.html")
    assert (
        "None of these labels has a verdict" in page.text
        and "%" not in page.text.partition("labels judged")[2]
    )
