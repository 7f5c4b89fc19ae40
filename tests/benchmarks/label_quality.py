"""Measure the error rate of each filter's labels, on real and on simulated scenes.

PYTHONPATH=tests python tests/benchmarks/label_quality.py [--real DATA] [--simulated DATA] [--log DATA]

Real labels are scored by the rule of label_scorer.py, and simulated ones against the exact truth.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import duckdb
import numpy as np
from support.data import read_csv
from support.label_references import compute_vehicle_references, mark_wrong_queue_items

from dopplerlens.core import ConsensusFilter, LabelSettings, PaperFilter, open_project
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS, Motion
from dopplerlens.core.labels.filters import find_box_hits
from dopplerlens.core.review.error_signals import compute_error_signals
from dopplerlens.core.review.queue import QueueFilter, ReviewQueue
from dopplerlens.core.utils.progress import ignore_progress

PAPER_SETTINGS = LabelSettings(PaperFilter())
DEFAULT_SETTINGS = LabelSettings()
FILTER_GRID = [
    ConsensusFilter(*parameters) for parameters in product((2,), (1.3, 1.5, 1.7), (1.0,), (0.02, 0.03, 0.045))
]
RADAR_FLAGS = ("invalid", "ambiguous", "artefact")
HEADER = "| Labels | Kept | Judged | Wrong | Right on movers |\n|---|---|---|---|---|"


def count_labels_by_scene(project, settings, references_mps):
    """Return (scene_count, 4) label counts: kept, with a reference, wrong, and correct on movers."""
    kept = duckdb.sql(f"FROM {project.label(settings).table} WHERE kept").fetchnumpy()
    reference_mps = np.array([references_mps[label_id] for label_id in kept["id"]])
    error_mps = np.abs(kept["radial_ground_mps"] - reference_mps)
    flags = np.array(
        [
            np.ones(len(error_mps)),
            np.isfinite(error_mps),
            error_mps > 1,
            (error_mps <= 1) & (np.abs(reference_mps) > 1),
        ],
        int,
    )
    return np.array([flags[:, kept["scene"] == scene.name].sum(axis=1) for scene in project.dataset.scenes])


def print_counts(name, counts):
    kept, judged, wrong, movers = counts
    print(f"| {name} | {kept:,} | {judged:,} | {wrong / max(judged, 1):.1%} | {movers:,} |")


def run_leave_one_scene_out(project, references_mps):
    """Score each scene with the filter parameters selected on all the other scenes.

    The selection minimises the error rate, subject to keeping at least 2.4 times the paper filter's labels
    and 1.5 times its correct labels on movers.
    """
    paper_counts = count_labels_by_scene(project, PAPER_SETTINGS, references_mps)
    grid_counts = np.array(
        [
            count_labels_by_scene(project, LabelSettings(label_filter), references_mps)
            for label_filter in FILTER_GRID
        ]
    )
    held_out_counts = []
    for scene_index, scene in enumerate(project.dataset.scenes):
        kept, judged, wrong, movers = (grid_counts.sum(axis=1) - grid_counts[:, scene_index]).T
        paper_kept, _, _, paper_movers = paper_counts.sum(axis=0) - paper_counts[scene_index]
        best_index = np.where(
            (kept >= 2.4 * paper_kept) & (movers >= 1.5 * paper_movers), wrong / judged, np.inf
        ).argmin()
        held_out_counts.append(grid_counts[best_index, scene_index])
        paper_error_rate = paper_counts[scene_index, 2] / paper_counts[scene_index, 1]
        print_counts(
            f"{scene.name} held out (paper: {paper_error_rate:.1%}), {FILTER_GRID[best_index]}",
            held_out_counts[-1],
        )
    print_counts("Held out, pooled", np.sum(held_out_counts, axis=0))


def compare_motion_rules(project):
    """Compare rules that classify a kept return as moving, against the speed of its enclosing box."""
    rows = []
    for frame in (
        frame for scene_data in project.dataset.drives(project.dataset.scenes) for frame in scene_data.frames
    ):
        default_frame = project.frame(frame.id)
        paper_frame = project.frame(frame.id, settings=PAPER_SETTINGS)
        labels = default_frame.labels
        outside_m = default_frame.boxes.compute_footprint_distances(default_frame.labels.world_m)
        box_mps = np.hypot(*default_frame.boxes.velocity_mps[outside_m.argmin(axis=0), :2].T)
        is_usable = (labels.filter_result.reason == 0) & (outside_m.min(axis=0) <= 0.3) & np.isfinite(box_mps)
        columns = [
            box_mps > MOVING_THRESHOLD_MPS,
            paper_frame.labels.filter_result.motion,
            labels.radial_ground_mps,
            labels.filter_result.motion,
        ]
        rows.append(np.array(columns)[:, is_usable])
    is_moving, radar_motion, radial_mps, default_motion = np.concatenate(rows, axis=1)
    speed_motion = np.where(np.abs(radial_mps) > MOVING_THRESHOLD_MPS, Motion.MOVING, Motion.STATIONARY)
    print("\n| Motion rule | Labelled | Wrong |\n|---|---|---|")
    for name, motion in (
        ("Radar's code", radar_motion),
        ("Speed", speed_motion),
        ("Default", default_motion),
    ):
        is_known = motion != Motion.UNKNOWN
        error_rate = ((motion == Motion.MOVING) != is_moving)[is_known].mean()
        print(f"| {name} | {is_known.sum():,} | {error_rate:.1%} |")


def print_report(project, references_mps):
    print(HEADER)
    for name, settings in (
        ("Paper", PAPER_SETTINGS),
        ("Default", DEFAULT_SETTINGS),
        ("With boxes", LabelSettings(box_occlusion=True)),
    ):
        print_counts(name, count_labels_by_scene(project, settings, references_mps).sum(axis=0))
    for name, settings in (("paper", PAPER_SETTINGS), ("default", DEFAULT_SETTINGS)):
        error_signals = compute_error_signals(project.dataset, project.cache, settings, ignore_progress)
        wrong = mark_wrong_queue_items(
            ReviewQueue(project, error_signals, QueueFilter(use_boxes=False, needs_image=False)),
            references_mps,
        )
        print(
            f"First tenth of the queue, {name} filter, no boxes: {wrong[: len(wrong) // 10].mean():.1%} wrong"
        )


def print_weather_report(project, truth_by_id):
    """Print the default filter's recall of valid direct returns on visible movers, and its error rate."""
    labels = duckdb.sql(
        f"SELECT id, scene, kept, reason, radial_ground_mps FROM {project.label().table}"
    ).fetchall()
    conditions = {scene.name: scene.conditions[0] for scene in project.dataset.scenes}
    for condition in dict.fromkeys(conditions.values()):
        mover_flags, wrong_flags = [], []
        for label_id, scene, kept, reason, radial_mps in labels:
            truth = truth_by_id[label_id]
            if (
                conditions[scene] == condition
                and truth["seen_radial_ground_mps"]
                and reason not in RADAR_FLAGS
            ):
                seen_mps = float(truth["seen_radial_ground_mps"])
                mover_flags += [kept] * bool(
                    truth["kind"] == "direct" and truth["track"] and abs(seen_mps) > 1
                )
                wrong_flags += [abs(radial_mps - seen_mps) > 1] * kept
        print(
            f"{condition}: keeps {np.mean(mover_flags):.1%} of {len(mover_flags):,} on movers; "
            f"{np.mean(wrong_flags):.1%} wrong"
        )


def print_log_report(project):
    """Print the default filter's recall of the right labels on a log's annotated boxes, and its errors."""
    rows = []
    for scene_data in project.dataset.drives(project.dataset.scenes):
        for labelled in (project.frame(frame.id) for frame in scene_data.frames):
            labels = labelled.labels
            hits = find_box_hits(
                labels, labelled.shot, labelled.radar_records[0], labelled.boxes, planar=True
            )
            rows.append(
                [np.abs(hits.radial_ground_mps - labels.radial_ground_mps), labels.filter_result.reason == 0]
            )
    error_mps, is_kept = np.concatenate(rows, axis=1)
    kept_errors_mps = error_mps[(is_kept > 0) & np.isfinite(error_mps)]
    print(f"Keeps {is_kept[error_mps <= 1].sum():.0f} of {np.sum(error_mps <= 1)} right labels on boxes")
    print(f"{np.sum(kept_errors_mps > 1)} of {len(kept_errors_mps)} kept labels on boxes are wrong")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--real", "--simulated", "--log"):
        parser.add_argument(option, type=Path)
    real, simulated, log = vars(parser.parse_args()).values()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if real:
            project = open_project(real, Path(temporary_directory) / "real")
            references_mps = compute_vehicle_references(project)
            print("Real")
            print_report(project, references_mps)
            run_leave_one_scene_out(project, references_mps)
            compare_motion_rules(project)
        if log:
            print_log_report(open_project(log, Path(temporary_directory) / "log"))
        if simulated:
            print("\nSimulated")
            rows = {
                f"radar:{row['frame']}:CAM_FRONT:{row['radar']}:{row['row']}": row
                for row in read_csv(simulated / "truth" / "returns.csv")
            }
            project = open_project(simulated, Path(temporary_directory) / "simulated")
            print_report(
                project, {key: float(row["seen_radial_ground_mps"] or "nan") for key, row in rows.items()}
            )
            print_weather_report(project, rows)
            kept_flags = duckdb.sql(f"SELECT id, kept FROM {project.label().table}").fetchall()
            for kind in ("direct", "hidden", "ghost", "clutter"):
                kept = [kept for label_id, kept in kept_flags if rows[label_id]["kind"] == kind]
                print(f"Default keeps {np.mean(kept):.1%} of {len(kept):,} {kind} returns")


if __name__ == "__main__":
    main()
