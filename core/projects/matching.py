"""Decide whether a project directory holds work on a dataset."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from dopplerlens.core.datasets import registry as registries
from dopplerlens.core.datasets.availability import is_unavailable, read_roots
from dopplerlens.core.datasets.formats import find_dataset
from dopplerlens.core.datasets.logs import discovery as logs
from dopplerlens.core.datasets.registry import RecordingRegistry, read_registry
from dopplerlens.core.datasets.signatures import (
    DatasetSignature,
    compare_sweeps,
    match_recordings,
)
from dopplerlens.core.projects.migration import (
    find_cached_index,
    migrate_registry,
    open_verdict_log,
    update_log_registry,
)
from dopplerlens.core.utils.documents import read_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import ignore_progress

MARKER_FILE = "project.json"
_FORMAT = 1
_GENERATED_NAMES = (MARKER_FILE, registries.FILE, "cache")


class ProjectMarker(Struct):
    """The content of `project.json`, whose presence marks a directory as a project."""

    format: int = _FORMAT
    fingerprint: str = ""  # of the dataset, when the project was created


class ProjectMatch(NamedTuple):
    """A project that has, or may have, work on a dataset's recordings."""

    directory: Path
    registry: RecordingRegistry
    is_certain: bool  # if false, the user must confirm the match
    matched_indices: frozenset[int]  # of the dataset's recordings that the project has


def has_work(directory: Path) -> bool:
    """Return whether the project contains any file besides those that opening it creates."""
    return any(path.name not in _GENERATED_NAMES for path in directory.glob("[!.]*"))


def load_registry(directory: Path, dataset: DatasetSignature) -> RecordingRegistry:
    """Return the project's stored registry, or else one reconstructed from `dataset`."""
    return read_registry(directory) or migrate_registry(directory, _read_fingerprint(directory), dataset)


def _read_fingerprint(directory: Path) -> str:
    hint = "Choose another directory with --project."
    return read_document(directory / MARKER_FILE, ProjectMarker, _FORMAT, hint).fingerprint


def match_project(
    directory: Path, dataset: DatasetSignature, cache_directory: Path | None
) -> ProjectMatch | None:
    """Return None if the project in `directory` belongs to another dataset. Nothing is written to it."""
    fingerprint = _read_fingerprint(directory)
    if _get_format(fingerprint) != _get_format(dataset.kind):
        return None
    roots = read_roots(directory)
    stored_registry = read_registry(directory)
    registry = stored_registry or _migrate_from_best_dataset(
        directory, fingerprint, dataset, roots, cache_directory
    )
    if not dataset.recordings:
        return ProjectMatch(directory, registry, True, frozenset()) if registry.kind == dataset.kind else None
    matches = match_recordings(registry.signatures, dataset.recordings)
    # If false, the project's dataset still exists elsewhere, so this is a copy or another dataset.
    is_successor = dataset.root in roots or all(map(is_unavailable, roots))
    if matches:
        is_certain = _is_certain(registry, dataset, len(matches), is_successor)
    elif dataset.kind == logs.KIND and (
        _has_similar_recording(registry, dataset, is_successor)
        if stored_registry
        else _can_have_verdicts_on(directory, dataset, roots)
    ):
        is_certain = False
    else:
        return None
    if dataset.kind == logs.KIND and not stored_registry:
        update_log_registry(registry, directory, dataset)
    return None if is_certain is None else ProjectMatch(directory, registry, is_certain, frozenset(matches))


def _get_format(kind: str) -> str:
    """Return the dataset format in a kind or a fingerprint: "nuscenes" for "nuscenes-v1.0-mini"."""
    return kind.partition("-")[0]


def _migrate_from_best_dataset(
    directory: Path,
    fingerprint: str,
    dataset: DatasetSignature,
    roots: list[Path],
    cache_directory: Path | None,
) -> RecordingRegistry:
    """Reconstruct the registry, preferably from the dataset that the project last opened.

    Another dataset may have equal recording ids.
    """
    registry = migrate_registry(directory, fingerprint, dataset)
    if dataset.root in roots or not match_recordings(registry.signatures, dataset.recordings):
        return registry
    for root in roots:
        with suppress(UserError):  # it has been moved or deleted
            original_dataset = find_dataset(root).compute_signature(cache_directory, ignore_progress)
            original_registry = migrate_registry(directory, fingerprint, original_dataset)
            if match_recordings(original_registry.signatures, original_dataset.recordings):
                return original_registry
    return registry


def _is_certain(
    registry: RecordingRegistry, dataset: DatasetSignature, match_count: int, is_successor: bool
) -> bool | None:
    """Return whether a match of `match_count` recordings is certain; None for another dataset.

    `is_successor` means that the project last opened this root, or that its other roots no longer exist.
    """
    recording_counts = (len(registry.recordings), len(dataset.recordings))
    if registry.kind != dataset.kind:  # versions share scenes, but a table directory may have been renamed
        return False if match_count == max(recording_counts) else None
    if registry.sweeps and dataset.sweeps:
        comparison = compare_sweeps(registry.sweeps, dataset.sweeps)
        if comparison.is_different:
            return False if is_successor else None
        if not (comparison.equal_count or is_successor):
            return False
    return is_successor or match_count == min(recording_counts)


def _has_similar_recording(
    registry: RecordingRegistry, dataset: DatasetSignature, is_successor: bool
) -> bool:
    """Return whether a recording of the log `dataset` may be an edited version of one in `registry`."""
    # The migration may have assigned the project to another log with the same first sweep.
    ids = {signature.id for signature in registry.signatures} if registry.migrated else set()
    return any(recording.id in ids for recording in dataset.recordings) or (
        is_successor and bool(match_recordings(registry.signatures, dataset.recordings, similar=True))
    )


def _can_have_verdicts_on(directory: Path, dataset: DatasetSignature, roots: list[Path]) -> bool:
    """Return whether a log project without a registry may have verdicts on the unmatched `dataset`."""
    if dataset.root in roots:
        return True
    # Without an index nothing identifies the recordings, whose names and timestamps may have changed.
    return all(map(is_unavailable, roots)) and not find_cached_index(directory) and has_verdicts(directory)


def has_verdicts(directory: Path) -> bool:
    return open_verdict_log(directory).count_events() > 0
