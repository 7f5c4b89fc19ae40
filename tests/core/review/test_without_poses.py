"""Tests of reviewing labels that have only a relative radial velocity."""

import json
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs
from support.data import load_labelled_frame, read_csv

from dopplerlens.core import LabelSettings, UserError, judge
from dopplerlens.core.review.error_signals import compute_error_signals
from dopplerlens.core.review.object_verdicts import propagate_verdict
from dopplerlens.core.review.queue import QueueFilter, ReviewQueue
from dopplerlens.core.review.sheet_import import import_verdicts
from dopplerlens.core.utils.progress import ignore_progress
from dopplerlens.core.verdicts.schema import apply_verdicts


class WithoutPoses:
    has_unambiguous_doppler = False

    def __init__(self, dataset):
        self.dataset = dataset

    def __getattr__(self, name):
        return getattr(self.dataset, name)

    def drives(self, *arguments, **options):
        for scene_data in self.dataset.drives(*arguments, **options):
            yield structs.replace(
                scene_data, frames=list(map(self.remove_poses, scene_data.frames)), has_poses=False
            )

    def remove_poses(self, frame):
        if boxes := frame.boxes:
            known = boxes.velocity_mps
            classes = 0 * boxes.motion
            boxes = replace(
                boxes, velocity_mps=known * np.nan, relative_mps=known - (8, 0, 0), motion=classes
            )
        return structs.replace(frame, ego_speed_mps=None, boxes=boxes)


@pytest.fixture
def project(project):
    return replace(project, dataset=WithoutPoses(project.dataset))


@pytest.fixture
def label(project):
    return next(row for row in load_labelled_frame(project, 2).labels.rows() if row.kept)


def test_verdicts_are_on_the_relative_speed(label):
    assert apply_verdicts(label, [judge(label, "accept")]).label == label
    corrected = apply_verdicts(label, [judge(label, "correct", speed_mps=-12)]).label
    assert corrected == structs.replace(label, radial_relative_mps=-12)
    parked = apply_verdicts(label, [judge(label, "correct", motion="stationary")]).label
    assert parked == structs.replace(label, motion="stationary", motion_basis="reviewer")
    for change in ({"radial_relative_mps": 33.0}, {"radial_ground_mps": 33.0}):
        assert apply_verdicts(structs.replace(label, **change), [judge(label, "accept")]).status == "stale"


def test_track_correction_sets_the_class_and_keeps_per_frame_speeds(project, label):
    def apply_track_correction(**entry):
        return propagate_verdict(
            project,
            load_labelled_frame(project, 2),
            LabelSettings(),
            label,
            judge(label, "correct", **entry),
            "track",
        )

    verdicts = apply_track_correction(motion="stationary")
    assert len(verdicts) > 1 and all(verdict.speed_mps == verdict.judged_mps for verdict in verdicts)
    with pytest.raises(UserError, match="changes along a track"):
        apply_track_correction(motion="stationary", speed_mps=-12)


def test_queue_sheet_and_table(project, label, tmp_path):
    sheet = tmp_path / "sheet.csv"
    sheet.write_text(f"id,verdict,radial_ground_mps\n{label.id},correct,-12")
    with pytest.raises(UserError, match="Give radial_relative_mps instead"):
        import_verdicts(project, sheet, LabelSettings())
    sheet.write_text(sheet.read_text().replace("ground", "relative"))
    import_verdicts(project, sheet, LabelSettings())
    error_signals = compute_error_signals(project.dataset, project.cache, LabelSettings(), ignore_progress)
    assert [item.label for item in ReviewQueue(project, error_signals, QueueFilter(verdict="corrected"))] == [
        label
    ]
    project.export(tmp_path / "out.csv")
    (row,) = (row for row in read_csv(tmp_path / "out.csv") if row["id"] == label.id)
    assert (row["radial_relative_mps"], row["radial_ground_mps"], row["motion"]) == ("-12.0", "", "")
    assert import_verdicts(project, tmp_path / "out.csv", LabelSettings()).recorded == 0


def test_questions_need_the_relative_target(project, label, tmp_path):
    output_path = tmp_path / "out.jsonl"
    with pytest.raises(UserError, match=r"no poses.*--target relative"):
        project.export(output_path)
    project.export(output_path, target="relative")
    assert {json.loads(line)["task"] for line in output_path.read_text().splitlines()} == {"radial"}
    project.verdicts.record([judge(label, "correct", motion="moving")])
    manifest = project.export(output_path)
    assert manifest["rows"] == 1 and manifest["left_out"]["no_ground_speed"] > 0
    assert "--target relative" in manifest["warnings"][-1]
