"""Score unwrapped velocities on a simulated K-Radar dataset, against the wrapped Doppler as a baseline."""

import argparse
from pathlib import Path

import numpy as np
from support.unwrapping import compute_track_errors

from dopplerlens.core import LabelSettings, open_project
from dopplerlens.core.geometry.velocity import wrap_speed
from dopplerlens.core.labels.bulk import iter_labelled_frames
from dopplerlens.core.labels.frames import compute_box_radial_velocities
from dopplerlens.core.radar.proposer import Proposer


def format_error_fractions(error_mps):
    if not len(error_mps):
        return "none"
    abs_error_mps = np.abs(error_mps)
    masks = {
        "within 0.5 m/s": abs_error_mps <= 0.5,
        "error up to 1.5 m/s": (abs_error_mps > 0.5) & (abs_error_mps <= 1.5),
        "larger error": np.isfinite(abs_error_mps) & (abs_error_mps > 1.5),
        "no speed": np.isnan(abs_error_mps),
        "not found": np.isinf(abs_error_mps),
    }
    return f"{len(abs_error_mps):,}: " + ", ".join(
        f"{name} {mask.mean():.1%}" for name, mask in masks.items()
    )


def iter_background_errors(dataset):
    """Yield the radial velocity over ground of each proposal over 2 m from any box, ideally zero."""
    proposer = Proposer(dataset)
    for scene_data in dataset.drives(dataset.scenes):
        for frame in scene_data.frames[9::10] if scene_data.has_poses else ():
            association = proposer.associate_baseline(scene_data, frame.radar_records["radar"])
            yield from association.compute_radial_mps("ground")[
                frame.boxes.compute_footprint_distances(association.world_m).min(0, initial=9) > 2
            ]


def compute_label_errors(dataset):
    """Return the errors of the kept radar labels on moving boxes, and of all kept radar labels, in m/s.

    A label is compared with the box within 0.5 m of it, or with zero if every box is over 2 m away.
    """
    rows, settings = [], LabelSettings().select_source("radar", dataset)
    for labelled in iter_labelled_frames(dataset, dataset.scenes, settings, [], boxes=True):
        labels, boxes = labelled.labels, labelled.frame.boxes
        if len(boxes) and labels.keys:
            distances_m = boxes.compute_footprint_distances(labels.world_m)
            _, box_mps = compute_box_radial_velocities(
                labelled.radar_records[0], labels.world_m, boxes, distances_m.argmin(axis=0)
            )
            true_mps = np.select(
                [distances_m.min(axis=0) < 0.5, distances_m.min(axis=0) > 2], [box_mps, 0], np.nan
            )
            is_scored = (labels.filter_result.reason == 0) & np.isfinite(true_mps + labels.radial_ground_mps)
            rows.append(np.array([labels.radial_ground_mps - true_mps, true_mps])[:, is_scored])
    errors_mps, true_mps = np.concatenate(rows, axis=1)
    return errors_mps[np.abs(true_mps) > 0.5], errors_mps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--step", type=int, default=3, help="Frames between windows")
    arguments = parser.parse_args()
    dataset = open_project(arguments.data).dataset
    true_mps, is_pedestrian, peak_errors_mps, proposal_errors_mps = compute_track_errors(
        dataset, arguments.step
    ).T
    print(f"true speeds from {true_mps.min():.1f} to {true_mps.max():.1f} m/s")
    for name, errors in {
        "perfect Doppler, left wrapped": wrap_speed(true_mps, dataset.doppler_period_mps) - true_mps,
        "all tracks": peak_errors_mps,
        "vehicles": peak_errors_mps[is_pedestrian == 0],
        "pedestrians": peak_errors_mps[is_pedestrian == 1],
        "over 15 m/s": peak_errors_mps[np.abs(true_mps) > 15],
        "all tracks, by their clustering proposal": proposal_errors_mps,
        "proposals on no track": np.array(list(iter_background_errors(dataset))),
        **dict(
            zip(
                ("kept radar labels on movers", "all kept radar labels"),
                compute_label_errors(dataset),
                strict=True,
            )
        ),
    }.items():
        print(f"{name}: {format_error_fractions(errors)}")
