"""Export manifests, which record provenance, conventions and exclusions, and size estimates."""

import shutil
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from dopplerlens.core.datasets.bags import discovery as bags
from dopplerlens.core.datasets.calibration import get_calibrations
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.exports.named_sets import NamedSet, NamedSetMetadata
from dopplerlens.core.exports.selection import (
    NO_GROUND_SPEED,
    NOT_FOUND,
    SAMPLE_SEED,
    ExportSelection,
    format_relative_only_warning,
)
from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.questions.clip import ARROW_PX, CLIP_FRAMES, CLIP_GAP_US
from dopplerlens.core.questions.prompts import GRID_SIZE
from dopplerlens.core.radar.scene_returns import MAX_LABELLED_RETURNS
from dopplerlens.core.utils.errors import UserError

_FORMAT = 1
Manifest = dict[str, Any]


def build_export_manifest(
    dataset: Dataset, store: LabelStore, export_format: str, selection: ExportSelection, filter_name: str
) -> Manifest:
    """Return the manifest of a pixel label export, without the file hashes."""
    summary = store.summary
    uncovered_count = selection.uncovered_verdict_count
    warnings = list(summary.problems)
    if uncovered_count and not selection.named_set:
        warnings.append(
            f"{uncovered_count:,} verdicts are on scenes, sensors or a source outside this export."
        )
    if over_cap := selection.excluded_counts["over_cap"]:
        warnings.append(
            f"The cap of {selection.max_labels:,} labels left out {over_cap:,}. Raise --max-labels for more."
        )
    if relative_only_count := selection.excluded_counts[NO_GROUND_SPEED]:
        warnings.append(format_relative_only_warning(relative_only_count))
    if summary.returns_over_limit:
        warnings.append(
            f"{summary.returns_over_limit:,} returns have no label: only the {MAX_LABELLED_RETURNS:,} "
            "strongest of each sweep are labelled."
        )
    if selection.options.heading and not selection.heading_question_count:
        warnings.append(
            "There is no speed-and-heading question, since no label has a velocity vector. That needs poses, "
            "and the default filter or box labels."
        )
    warnings += format_missing_warnings(selection.excluded_counts[NOT_FOUND])
    if export_format == "jsonl" and dataset.format == bags.KIND:
        warnings.append("The image paths name messages inside the bag. A trainer format writes image files.")
    file_counts = {"missing": summary.missing_files, "damaged": summary.damaged_files}
    return build_provenance(dataset, export_format, selection.named_set) | {
        "filter": filter_name,
        "settings": msgspec.to_builtins(store.settings),
        "calibration": _describe_calibration(dataset),
        "convention": {
            "radial_velocity": "m/s along the line from the radar to the return, positive when receding",
            "velocity_vector": "m/s over ground, x forward and y left in the ego frame at the image's time",
            "target": selection.target,
            "pixels": "source image, origin top left",
            "question_grid": GRID_SIZE,
            "clip_frames": CLIP_FRAMES,
            "clip_gap_s": CLIP_GAP_US * 1e-6,
            "arrow_px": ARROW_PX,
        },
        "rows": selection.row_count,
        "cap": {"max_labels": selection.max_labels, "seed": SAMPLE_SEED},
        "options": msgspec.to_builtins(selection.options),
        "verdicts": sort_nonzero_counts(selection.verdict_counts),
        "verdicts_outside_export": uncovered_count,
        "left_out": sort_nonzero_counts(selection.excluded_counts),
        "returns_over_limit": summary.returns_over_limit,
        "sensor_files": file_counts
        if dataset.has_unambiguous_doppler or store.settings.needs_tracks(dataset)
        else dict.fromkeys(file_counts),
        "warnings": warnings,
        "splits": group_scenes_by_split(store.scenes),
    }


def _describe_calibration(dataset: Dataset) -> Manifest | None:
    calibrations = get_calibrations(dataset)
    if not calibrations.active:
        return None
    return {
        "name": calibrations.active,
        "nudges": msgspec.to_builtins(calibrations.overrides.get(calibrations.active, {})),
    }


def format_missing_warnings(count: int) -> list[str]:
    """Return a warning about `count` labels of a named set that the export lacks, or none for 0."""
    return [f"{count:,} of the set's labels are in other scenes, or no longer exist."] if count > 0 else []


def build_provenance(dataset: Dataset, export_format: str, named_set: NamedSet | None = None) -> Manifest:
    """Return the manifest fields common to all exports: versions, time, format, dataset and licence."""
    return {
        "manifest_version": _FORMAT,
        "dopplerlens": version("dopplerlens"),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "format": export_format,
        "dataset": {"format": dataset.format, "version": dataset.version, "simulated": dataset.simulated},
        "licence": dataset.licence,
    } | ({"set": _describe_named_set(named_set.metadata)} if named_set else {})


def _describe_named_set(metadata: NamedSetMetadata) -> Manifest:
    """Return the set's manifest entry. The run's parent path is omitted, since exports are shared."""
    fields = {
        "name": metadata.name,
        "about": metadata.about,
        "count": metadata.count,
        "run": Path(metadata.run).name,
    }
    return fields | {"view": metadata.view, "slice": metadata.where}


def group_scenes_by_split(scenes: Iterable[Scene]) -> dict[str, dict[str, str]]:
    """Return, for each split, a mapping from scene name to scene id."""
    splits: dict[str, dict[str, str]] = {}
    for scene in scenes:
        splits.setdefault(scene.split, {})[scene.name] = scene.id
    return splits


def save_manifest(manifest: Manifest, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def sort_nonzero_counts(counts: Mapping[str, int]) -> dict[str, int]:
    return {name: count for name, count in sorted(counts.items()) if count}


class ExportEstimate(Struct, frozen=True):
    """The row count and approximate size of an export."""

    rows: int
    size_bytes: int
    images: int = 0
    over_cap: int = 0  # labels excluded by `max_labels`
    no_ground_speed: int = 0  # labels that have only a relative velocity

    @property
    def text(self) -> str:
        image_text = f" and {self.images:,} images" if self.images else ""
        cap_text = f" The cap leaves out {self.over_cap:,} labels." if self.over_cap else ""
        relative_text = (
            f" {format_relative_only_warning(self.no_ground_speed)}" if self.no_ground_speed else ""
        )
        return (
            f"{self.rows:,} rows{image_text}, about {format_size(self.size_bytes)}.{cap_text}{relative_text}"
        )


def format_size(size_bytes: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes / 1e3:.0f} kB"


def require_disk_space(size_bytes: int, directory: Path) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if size_bytes > free_bytes:
        raise UserError(
            f"This export needs about {format_size(size_bytes)}, and that disk has {format_size(free_bytes)} "
            "free. Lower --max-labels or choose another disk."
        )
