"""Detect a log: a directory of the user's recordings."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dopplerlens.core.datasets.logs.tables import find_table
from dopplerlens.core.datasets.protocol import Dataset, DatasetDirectory
from dopplerlens.core.datasets.registry import RecordingRegistry
from dopplerlens.core.datasets.signatures import DatasetSignature
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress

if TYPE_CHECKING:
    from dopplerlens.core.datasets.logs.identity import RecordingSource

KIND = "log"


@dataclass(frozen=True)
class LogDirectory:
    root: Path
    recordings: Sequence[Path]

    def compute_signature(self, cache_directory: Path | None, progress: Progress) -> DatasetSignature:
        from dopplerlens.core.datasets.logs.identity import load_signatures

        cache_path = cache_directory and cache_directory / f"{compute_digest(os.fsencode(self.root))}.json"
        recordings = load_signatures(self._sources, cache_path, progress)
        fingerprint = compute_fingerprint(recordings[0].name, recordings[0].id)
        return DatasetSignature(self.root, KIND, fingerprint, recordings)

    def open_dataset(
        self,
        project_directory: Path,
        signature: DatasetSignature,
        registry: RecordingRegistry,
        progress: Progress,
    ) -> Dataset:
        from dopplerlens.core.datasets.logs.reader import LogDataset

        return LogDataset(
            self.root, self._sources, signature.recordings, registry, project_directory, progress
        )

    @cached_property
    def _sources(self) -> "list[RecordingSource]":
        from dopplerlens.core.datasets.logs.identity import find_sources

        return find_sources(self.root, self.recordings)


def compute_fingerprint(recording_name: str, recording_id: str) -> str:
    return f"{KIND}-{compute_digest((recording_name, recording_id))}"


def find_log(directory: Path) -> DatasetDirectory | None:
    """Return the log in `directory`, which is one recording or their parent; None if there is none."""
    root = directory.resolve()
    candidates = [root, *(child for child in sorted(root.iterdir()) if not child.name.startswith("."))]
    recordings = [candidate for candidate in candidates if find_table(candidate, "timestamps")]
    return LogDirectory(root, recordings) if recordings or (root / "calibration.json").is_file() else None
