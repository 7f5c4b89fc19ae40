"""Reference velocities for a project's labels, from the annotated vehicles."""

import shutil

import numpy as np
from benchmarks.label_scorer import compute_references_mps
from msgspec import structs
from support.data import edit_table, read_stored_rows

from dopplerlens.core.labels.records import Label


def compute_vehicle_references(project):
    """Return the radial velocity of the vehicle on each label's pixel, by label id; NaN without one."""
    rows = [structs.asdict(Label(*row)) for row in read_stored_rows(project.label())]
    references_mps = compute_references_mps(project.dataset.root, rows)
    return {row["id"]: reference_mps for row, reference_mps in zip(rows, references_mps, strict=True)}


def mark_wrong_queue_items(queue, references_mps):
    """Return whether each label with a reference differs from it by over 1 m/s, in queue order."""
    errors_mps = np.array([item.label.radial_ground_mps - references_mps[item.label.id] for item in queue])
    return np.abs(errors_mps[np.isfinite(errors_mps)]) > 1


def link_without_annotations(nuscenes_directory, output_directory):
    """Create a dataset in `output_directory` with the same sensor files and no boxes, and return its path."""
    output_directory.mkdir()
    for path in nuscenes_directory.resolve().iterdir():
        if path.name.startswith("v1.0-"):
            shutil.copytree(path, output_directory / path.name, copy_function=shutil.copyfile)
            (output_directory / path.name).chmod(0o755)  # the source may be read-only
        else:
            (output_directory / path.name).symlink_to(path)
    for table in ("sample_annotation", "instance"):
        edit_table(output_directory, table, lambda rows: [])
    return output_directory
