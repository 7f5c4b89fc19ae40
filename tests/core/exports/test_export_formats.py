import cmath
import csv
import json
import math
from hashlib import sha256

import duckdb
import pytest
from mcap.reader import make_reader
from mcap_protobuf.decoder import DecoderFactory
from msgspec import structs

from dopplerlens.core import LabelSettings, PaperFilter, open_project
from dopplerlens.core.exports.export import FORMATS, TABLE_FORMATS, estimate_export, locate_manifest
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Cancelled
from dopplerlens.core.verdicts.pixel_verdicts import judge


def read_rows(output_path, kind):
    if kind == "csv":
        return list(csv.DictReader(output_path.read_text().splitlines()))
    if kind == "parquet":
        table = duckdb.connect().read_parquet(str(output_path))
        return [dict(zip(table.columns, row, strict=True)) for row in table.fetchall()]
    if kind == "mcap":
        with output_path.open("rb") as file:
            messages = make_reader(file, decoder_factories=[DecoderFactory()]).iter_decoded_messages()
            return [
                {pair.key: pair.value for pair in circle.metadata}
                for _, channel, _, message in messages
                if channel.topic.endswith("/labels")
                for circle in message.circles
            ]
    files = sorted(output_path.glob("*.jsonl")) if output_path.is_dir() else [output_path]
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def get_pixel_ids(rows):
    return {row["id"] for row in rows if not row["id"].startswith("ego")}


@pytest.mark.parametrize("kind", FORMATS)
def test_verdicts_are_applied_and_counted(project, export, labels, kind):
    rejected, unsure, stale, corrected = labels[:4]
    project.verdicts.record(
        [
            judge(rejected, "reject"),
            judge(unsure, "unsure"),
            judge(structs.replace(stale, u=stale.u + 5), "accept"),
            judge(corrected, "correct", speed_mps=-33.25),
        ]
    )
    output_path, manifest = export(kind)
    rows = read_rows(output_path, kind)
    assert len(rows) == manifest["rows"]
    assert not get_pixel_ids(rows) & {rejected.id, unsure.id, stale.id}
    corrected_json = json.dumps([row for row in rows if row["id"] == corrected.id])
    assert "-33.25" in corrected_json
    assert "moving" in corrected_json
    assert manifest["verdicts"] == {"rejected": 1, "unsure": 1, "stale": 1, "corrected": 1}
    assert [manifest["left_out"][reason] for reason in ("rejected", "unsure", "stale")] == [1, 1, 1]


@pytest.mark.parametrize("kind", FORMATS)
def test_the_manifest_and_the_estimate_match_what_is_written(project, export, kind):
    estimate = estimate_export(project.dataset, project.label(), project.verdicts, kind, "ground", 40)
    output_path, manifest = export(kind, 40)
    saved = locate_manifest(output_path)
    files = [path for path in output_path.parent.rglob("*") if path.is_file() and path != saved]
    hashes = {
        path.relative_to(saved.parent).as_posix(): sha256(path.read_bytes()).hexdigest() for path in files
    }
    assert json.loads(saved.read_text())["sha256"] == manifest["sha256"] == hashes
    assert manifest["dataset"]["simulated"]
    assert manifest["licence"] == project.dataset.licence
    assert estimate.rows == manifest["rows"]
    assert estimate.over_cap == manifest["left_out"]["over_cap"]
    assert estimate.size_bytes == pytest.approx(sum(path.stat().st_size for path in files), rel=0.2)
    assert f"{estimate.rows} rows" in estimate.text


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl", "trl"])
def test_a_cap_draws_the_same_sample_from_every_scene(project, export, kind):
    output_path, manifest = export(kind, 2)
    rows = read_rows(output_path, kind)
    assert len(get_pixel_ids(rows)) == 2
    assert {row["scene"] for row in rows} == {scene.name for scene in project.dataset.scenes}
    assert "cap of 2 labels" in manifest["warnings"][0]
    repeated_path, repeated = export(kind, 2, name="again")
    assert read_rows(repeated_path, kind) == rows
    assert list(repeated["sha256"].values()) == list(manifest["sha256"].values())
    larger, _ = export(kind, 9, name="larger")
    assert get_pixel_ids(rows) < get_pixel_ids(read_rows(larger, kind))


@pytest.mark.parametrize("max_labels", [None, 5])
@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_every_label_is_either_exported_or_counted(project, export, kind, max_labels):
    output_path, manifest = export(kind, max_labels)
    summary = project.label().summary
    ego_labels = 0 if kind in TABLE_FORMATS else summary.frames
    exported = len({row["id"] for row in read_rows(output_path, kind)})
    masked = manifest["left_out"].get("masked", 0)
    assert exported + sum(manifest["left_out"].values()) - masked == summary.labels + ego_labels


def test_verdicts_do_not_change_the_row_order(project, export, labels):
    before = [row["id"] for row in read_rows(export("csv")[0], "csv")]
    project.verdicts.record([judge(labels[0], "accept")])
    rows = read_rows(export("csv")[0], "csv")
    assert [row["id"] for row in rows] == before
    sort_keys = [(row["scene"], row["frame"]) for row in rows]
    assert sort_keys == sorted(sort_keys)


@pytest.mark.parametrize(("kind", "prefix"), [("csv", "'"), ("parquet", "")])
def test_formula_like_notes_are_escaped(project, export, labels, kind, prefix):
    notes = ["=1+1", "+1", "-1", "@sum"]
    project.verdicts.record(
        judge(label, "accept", note=note) for label, note in zip(labels, notes, strict=False)
    )
    saved = {row["note"] for row in read_rows(export(kind)[0], kind) if row["note"]}
    assert saved == {prefix + note for note in notes}


def test_target_selects_the_answer_velocity(export, labels):
    rows = read_rows(export("jsonl", target="relative")[0], "jsonl")
    (row,) = (row for row in rows if row["id"] == labels[0].id and row["task"] == "radial")
    assert float(row["answer"]) == pytest.approx(labels[0].radial_relative_mps, abs=0.006)
    assert "relative" in row["question"]


@pytest.mark.parametrize("kind", ["jsonl", "trl"])
def test_cancelling_leaves_nothing(export, tmp_path, kind):
    def cancel_export(stage, fraction):
        if stage.startswith("Writing") and fraction > 0:
            raise Cancelled

    with pytest.raises(Cancelled):
        export(kind, progress=cancel_export)
    assert not list((tmp_path / "exports").iterdir())


def test_an_earlier_export_survives_when_its_manifest_cannot_be_written(export):
    output_path, _ = export("csv")
    before = output_path.read_bytes()
    locate_manifest(output_path).unlink()
    locate_manifest(output_path).mkdir()
    with pytest.raises(UserError, match="is a directory"):
        export("csv", 3)
    assert output_path.read_bytes() == before


@pytest.mark.parametrize(
    ("kind", "max_labels", "message"), [("xlsx", None, "no export"), ("csv", 0, "at least")]
)
def test_bad_requests_are_refused(export, kind, max_labels, message):
    with pytest.raises(UserError, match=message):
        export(kind, max_labels)


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_cap_takes_corrected_then_accepted_labels_first(project, export, labels, kind):
    corrected, accepted = labels[:2]
    project.verdicts.record([judge(accepted, "accept"), judge(corrected, "correct", speed_mps=3)])
    for max_labels, expected in ((1, {corrected.id}), (2, {corrected.id, accepted.id})):
        assert get_pixel_ids(read_rows(export(kind, max_labels)[0], kind)) == expected


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_reviewed_only_exports_accepted_and_corrected_labels(project, export, labels, kind):
    with pytest.raises(UserError, match="accepted or corrected"):
        export(kind, reviewed_only=True)
    project.verdicts.record(
        [judge(labels[0], "accept"), judge(labels[1], "correct", speed_mps=3), judge(labels[2], "reject")]
    )
    output_path, manifest = export(kind, reviewed_only=True)
    assert {row["id"] for row in read_rows(output_path, kind)} == {labels[0].id, labels[1].id}
    assert manifest["options"]["reviewed_only"] and manifest["left_out"]["unreviewed"] > 0


@pytest.mark.parametrize("max_labels", [None, 7])
def test_balance_exports_equal_class_counts(project, export, max_labels):
    all_motions = [row["motion"] for row in read_rows(export("csv")[0], "csv")]
    output_path, manifest = export("csv", max_labels, balance=True)
    motions = [row["motion"] for row in read_rows(output_path, "csv")]
    expected_count = 3 if max_labels else min(map(all_motions.count, ("moving", "stationary")))
    assert sorted(motions) == ["moving"] * expected_count + ["stationary"] * expected_count
    excluded_counts = [
        manifest["left_out"].get(name, 0) for name in ("unbalanced", "unknown_motion", "over_cap")
    ]
    assert len(motions) + sum(excluded_counts) == len(all_motions)
    assert project.estimate("csv", max_labels=max_labels, balance=True).rows == len(motions)
    with pytest.raises(UserError, match="nothing to balance"):
        export("csv", 1, balance=True)


def test_heading_question_follows_the_velocity_vector(project, export, labels):
    mover = max(labels, key=lambda label: abs(label.velocity_x_mps or 0))
    corrected = next(label for label in labels if label.velocity_x_mps == 0)
    project.verdicts.record([judge(corrected, "correct", speed_mps=5)])
    default_rows = read_rows(export("jsonl")[0], "jsonl")
    output_path, manifest = export("jsonl", heading=True)
    rows = read_rows(output_path, "jsonl")
    answers = {row["id"]: row["answer"] for row in rows if row["task"] == "velocity"}
    assert [row for row in rows if row["task"] != "velocity"] == default_rows and len(rows) == manifest[
        "rows"
    ]
    speed_mps, heading_deg = map(float, answers[mover.id].split(","))
    expected_mps = complex(mover.velocity_x_mps, mover.velocity_y_mps)
    assert cmath.rect(speed_mps, math.radians(heading_deg)) == pytest.approx(expected_mps, rel=0.015)
    assert "0.00, none" in answers.values() and corrected.id not in answers
    with pytest.raises(UserError, match="--heading"):
        export("csv", heading=True)


def test_manifest_counts_returns_over_the_limit(simulated, tmp_path, monkeypatch):
    for module in ("labels.frames", "radar.scene_returns", "exports.manifest"):
        monkeypatch.setattr(f"dopplerlens.core.{module}.MAX_LABELLED_RETURNS", 10)
    project = open_project(simulated, tmp_path / "project")
    manifest = project.export(tmp_path / "labels.csv", settings=LabelSettings(PaperFilter()))
    assert manifest["returns_over_limit"] > 0
    assert f"{manifest['returns_over_limit']:,} returns have no label" in manifest["warnings"][0]
