"""Comparisons with the exports and scores in `tests/stored`, from an earlier filter and tracker."""

from pathlib import Path

import numpy as np
import pytest
from support.data import read_csv

from dopplerlens.core.evaluation.model_card import find_card
from dopplerlens.core.evaluation.runner import evaluate_snapshot
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot, save_image_root

PROPOSAL_TRACKS_PATH = Path(__file__).parents[1] / "stored" / "proposal_tracks.npz"
MEASURED_COLUMNS = ("u", "v", "depth_m", "radial_relative_mps", "radial_ground_mps", "ego_speed_mps")


def assert_export_matches_stored(project, output_path, reviewed_count):
    """Export to `output_path`, and compare it with the project's `exported.csv`.

    The filter may change any confidence. For a label without a verdict, it may also change whether the label
    is kept, and override its motion class with a track. Every other value must be the same.
    """
    project.export(output_path)
    stored_rows, actual_rows = (
        {row["id"]: row for row in read_csv(path)} for path in (project.folder / "exported.csv", output_path)
    )
    judged_ids = project.verdicts.get_active_verdicts().keys()
    assert stored_rows.keys() & judged_ids == actual_rows.keys() & judged_ids
    assert len(stored_rows.keys() & judged_ids) == reviewed_count

    shared_ids = [label_id for label_id in stored_rows if label_id in actual_rows]
    assert shared_ids == [label_id for label_id in actual_rows if label_id in stored_rows]
    assert len(shared_ids) > 0.8 * len(stored_rows)
    for label_id in shared_ids:
        expected, actual = stored_rows[label_id].copy(), actual_rows[label_id]
        assert bool(expected.pop("confidence")) == bool(actual["confidence"])
        if label_id not in judged_ids and actual["motion_basis"] == "track":
            expected |= {"motion": "moving", "motion_basis": "track"}
        assert {column: actual[column] for column in expected} == expected

    dropped_rows = [row for label_id, row in stored_rows.items() if label_id not in actual_rows]
    labels = {
        reviewed.label.id: reviewed.label
        for frame_id in {row["frame"] for row in dropped_rows}
        for reviewed in project.reviewed(project.frame(frame_id))
    }
    for row in dropped_rows:
        label = labels[row["id"]]
        assert label.reason in ("occluded", "ghost")
        for column in MEASURED_COLUMNS:
            assert getattr(label, column) == float(row[column])


def evaluate_on_stored_labels(project, model_run, scored_run):
    """Return the scores of the model in `model_run` on the label snapshot of `scored_run`."""
    from dopplerlens.training.runs import load_pixel_network

    save_image_root(scored_run / "labels", project.dataset.root)
    return evaluate_snapshot(
        load_pixel_network(str(model_run), "cpu"),
        model_run.name,
        open_label_snapshot(scored_run / "labels"),
        project.folder / "runs" / "rescored",
        card=find_card(model_run),
    )


def assert_radar4d_reproduces_scores(project, archive_name, model_run, expected):
    """Evaluate `model_run` with the proposal tracks that produced `expected`, and then with current ones."""
    from dopplerlens.training.evaluating import evaluate_model

    with np.load(PROPOSAL_TRACKS_PATH) as arrays:
        seeds_m, paths_m, radial_mps = (
            arrays[f"{archive_name}_{key}"] for key in ("seeds_m", "paths_m", "radial_mps")
        )

    def replay_tracks(history, times_s, centres_m, period_mps):
        distances_m = np.linalg.norm(centres_m[:, None] - seeds_m[:, None], axis=-1)  # window, centre, seed
        window = distances_m.min(axis=2).max(axis=1).argmin()
        rows = distances_m[window].argmin(axis=1)
        np.testing.assert_allclose(centres_m, seeds_m[window, rows], atol=1e-3)
        return paths_m[window, rows].astype(float), radial_mps[window, rows].astype(float)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dopplerlens.training.radar4d.descriptors.track_proposals", replay_tracks)
        actual = evaluate_model(project, str(model_run))
    assert actual.model == pytest.approx(expected.model, abs=0.02)
    assert actual.baselines["rules"] == pytest.approx(expected.baselines["rules"], abs=0.02)

    retracked_mae_mps = evaluate_model(project, str(model_run)).model["radial_mae_mps"]
    assert retracked_mae_mps == pytest.approx(expected.model["radial_mae_mps"], abs=0.25)
