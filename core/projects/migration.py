"""Build the registry of a project that has no `recordings.json`, and link its verdicts to recordings."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import duckdb
import msgspec
from msgspec import Struct

from dopplerlens.core.datasets.availability import read_roots
from dopplerlens.core.datasets.kradar.discovery import REAL_PROVENANCE
from dopplerlens.core.datasets.logs import discovery as logs
from dopplerlens.core.datasets.nuscenes.scenes import find_scene_tokens, get_official_splits
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.datasets.registry import RecordingRegistry, StoredRecording, StoredScene, assign_splits
from dopplerlens.core.datasets.signatures import DatasetSignature, RecordingSignature
from dopplerlens.core.labels.frames import label_frame
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.utils.database import build_parquet_source, connect
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.schema import Verdict, is_stale

_PROBE_COUNT = 3  # verdicts per recording name that are compared with a recording's labels
_PROBED_FRAME_COUNT = 20  # frames per recording name that are searched for such verdicts


class _RunManifest(Struct):
    """The part of a snapshot's manifest that lists its scenes by split."""

    scenes: dict[str, list[Scene]]


def open_verdict_log(project_directory: Path) -> VerdictLog:
    """Return a project's verdict log, for reading only."""
    return VerdictLog(project_directory / "verdicts.sqlite", reviewer="")


def find_cached_index(project_directory: Path) -> Path | None:
    """Return the directory of the project's most recently used dataset index, or None."""
    index_directories = project_directory.glob("cache/index/[!.]*")
    return max(index_directories, key=lambda path: path.stat().st_mtime_ns, default=None)


def migrate_registry(
    project_directory: Path, fingerprint: str, dataset: DatasetSignature
) -> RecordingRegistry:
    """Reconstruct the registry of the project whose marker stores `fingerprint`.

    The registry has no recordings if the project has none of the recordings in `dataset`.
    """
    index_directory = find_cached_index(project_directory)
    kind, _, suffix = fingerprint.rpartition("-")
    entries: list[StoredRecording] = []
    if fingerprint.startswith(REAL_PROVENANCE.fingerprint):
        kind = fingerprint
        sequences = project_directory.glob("cache/kradar/labels/[0-9]*")
        entries = _create_entries([f"{kind}-{path.name}" for path in sequences])
        entries = entries or _create_run_entries(project_directory)
    elif kind == dataset.kind == logs.KIND:
        from dopplerlens.core.datasets.logs.migration import recover_from_fingerprint, recover_from_index

        is_same_root = dataset.root in read_roots(project_directory)
        recovered_entries = recover_from_index(
            fingerprint, index_directory, dataset, is_same_root=is_same_root
        )
        if recovered_entries is None:
            recovered_entries = recover_from_fingerprint(
                fingerprint, dataset, _group_frames(project_directory)
            )
        entries = recovered_entries
    elif logs.KIND not in (kind, dataset.kind):
        entries = _create_entries(_read_scene_tokens(index_directory))
        entries = entries or _infer_scenes(project_directory, suffix, dataset)
    official_names = get_official_splits(kind) if kind.startswith("nuscenes") else {}
    official_ids = {recording.id for recording in dataset.recordings if recording.name in official_names}
    assign_splits([entry for entry in entries if entry.scenes and entry.signature.id not in official_ids])
    return RecordingRegistry(kind=kind, sweeps=dataset.sweeps, migrated=True, recordings=entries)


def update_log_registry(
    registry: RecordingRegistry, project_directory: Path, dataset: DatasetSignature
) -> None:
    """Add the recordings that verdicts and runs refer to, once the project matches the log `dataset`."""
    from dopplerlens.core.datasets.logs.migration import recover_from_runs

    linked_names = {signature.name for signature in registry.signatures}
    registry.unlinked_names = sorted(_group_frames(project_directory).keys() - linked_names)
    if not any(entry.scenes for entry in registry.recordings):
        recovered = recover_from_runs(_read_run_scenes(project_directory), dataset)
        entries = {entry.signature.id: entry for entry in recovered}
        registry.recordings = [
            *entries.values(),
            *(entry for entry in registry.recordings if entry.signature.id not in entries),
        ]


def _infer_scenes(
    project_directory: Path, first_token_digest: str, dataset: DatasetSignature
) -> list[StoredRecording]:
    """Return the nuScenes scenes that the runs, the verdicts or the fingerprint of a project refer to."""
    entries = _create_run_entries(project_directory)
    sample_tokens = open_verdict_log(project_directory).count_events_by_frame()
    table_directory = dataset.root / dataset.kind.partition("-")[2]
    reviewed_tokens = find_scene_tokens(table_directory, sample_tokens) if sample_tokens else set()
    run_tokens = {entry.signature.id for entry in entries}
    return entries + [
        StoredRecording(recording)
        for recording in dataset.recordings
        if recording.id not in run_tokens
        and (recording.id in reviewed_tokens or compute_digest(recording.id) == first_token_digest)
    ]


def _create_entries(scene_ids: Sequence[str]) -> list[StoredRecording]:
    """Return one registry entry per scene id, each a recording with a single scene."""
    return [
        StoredRecording(RecordingSignature(scene_id, ""), [StoredScene(scene_id)])
        for scene_id in sorted(scene_ids)
    ]


def _create_run_entries(project_directory: Path) -> list[StoredRecording]:
    """Return a registry entry for each scene of the project's runs, with its split."""
    return [
        StoredRecording(RecordingSignature(scene.id, ""), [StoredScene(scene.id, split=scene.split)])
        for scene in _read_run_scenes(project_directory)
    ]


def _read_run_scenes(project_directory: Path) -> list[Scene]:
    """Return each scene of the project's runs, with the split that it had in the latest of them."""
    scenes: dict[str, Scene] = {}
    manifests = project_directory.glob("runs/*/*/manifest.json")
    for path in sorted(manifests, key=lambda path: path.stat().st_mtime_ns):
        with suppress(OSError, ValueError):  # a corrupt manifest is reported when its run is opened
            split_scenes = msgspec.json.decode(path.read_bytes(), type=_RunManifest).scenes.values()
            scenes |= {scene.id: scene for scene in chain.from_iterable(split_scenes)}
    return list(scenes.values())


def _read_scene_tokens(index_directory: Path | None) -> list[str]:
    if index_directory:
        with suppress(duckdb.Error), connect(threads=1) as database:  # a corrupt index counts as absent
            query = f"SELECT DISTINCT scene_token FROM {build_parquet_source(index_directory, 'frames')}"
            return [token for (token,) in database.execute(query).fetchall()]
    return []


def _group_frames(project_directory: Path) -> dict[str, list[str]]:
    """Return the ids of an own log's frames that have verdicts, by recording name."""
    frames_by_name = defaultdict[str, list[str]](list)
    for frame_id in open_verdict_log(project_directory).count_events_by_frame():
        frames_by_name[frame_id.partition("/")[0]].append(frame_id)
    return dict(frames_by_name)


def link_renamed_recordings(
    registry: RecordingRegistry,
    project_directory: Path,
    signature: DatasetSignature,
    dataset: Dataset,
    progress: Progress,
) -> bool:
    """Restore the name in its verdicts to each recording that was renamed before the migration.

    A recording is matched if it has the reviewed labels, or if its directory has that name again. Return
    whether a name changed, in which case `dataset` must be opened again.
    """
    if not registry.unlinked_names:
        return False
    names = [entry.signature.name for entry in registry.add_recordings(signature.recordings)]
    absent_names = registry.get_absent_names()
    restored_names = {
        name: recording.name
        for name, recording in zip(names, signature.recordings, strict=True)
        if recording.name in absent_names
    }
    candidate_names = [name for name in names if name not in registry.probed_names]
    if not (restored_names or candidate_names):
        return False
    frames_by_name = _group_frames(project_directory)
    verdict_log = open_verdict_log(project_directory)
    probes_by_name = {
        name: _select_probes(verdict_log, frames_by_name[name])
        for name in frames_by_name.keys() & {*absent_names, *candidate_names}
    }
    renames = _match_probes(dataset, probes_by_name, candidate_names, progress)
    renames |= {name: restored for name, restored in restored_names.items() if name not in frames_by_name}
    registry.rename_recordings(renames)
    registry.probed_names = sorted({*registry.probed_names, *(renames.get(name, name) for name in names)})
    registry.unlinked_names = sorted(frames_by_name.keys() - {stored.name for stored in registry.signatures})
    return bool(renames)


def _select_probes(verdict_log: VerdictLog, frame_ids: Sequence[str]) -> list[Verdict]:
    """Return the latest verdicts on automatic pixel labels, with which to identify their recording.

    A verdict on an ego speed or a manual label would match any recording.
    """
    verdicts = [
        active_verdicts[-1]
        for label_id, active_verdicts in verdict_log.get_active_verdicts(
            frame_ids[:_PROBED_FRAME_COUNT]
        ).items()
        if active_verdicts
        and active_verdicts[-1].judged_u is not None
        and LabelId.from_string(label_id).source != "manual"
    ]
    return sorted(verdicts, key=lambda verdict: verdict.time)[-_PROBE_COUNT:]


def _match_probes(
    dataset: Dataset,
    probes_by_name: dict[str, list[Verdict]],
    candidate_names: Sequence[str],
    progress: Progress,
) -> dict[str, str]:
    """Map each of `candidate_names` to another name, if the verdicts of that name match only it."""
    confirmed_names = {
        name
        for name in candidate_names
        if name in probes_by_name
        and (not probes_by_name[name] or _has_reviewed_labels(dataset, name, probes_by_name[name]))
    }
    matches = defaultdict[str, list[str]](list)
    for index, candidate in enumerate(candidate_names):
        progress("Linking verdicts to recordings", index / len(candidate_names))
        for name in (
            () if candidate in confirmed_names else probes_by_name.keys() - confirmed_names - {candidate}
        ):
            if _has_reviewed_labels(dataset, candidate, probes_by_name[name]):
                matches[name].append(candidate)
    renames: dict[str, str] = {}
    for name in sorted(matches, key=lambda name: (len(matches[name]), -len(probes_by_name[name]), name)):
        if len(remaining := [candidate for candidate in matches[name] if candidate not in renames]) == 1:
            renames[remaining[0]] = name
    return renames


def _has_reviewed_labels(dataset: Dataset, recording_name: str, verdicts: Sequence[Verdict]) -> bool:
    """Return whether most of `verdicts` would apply to that recording, without being stale."""
    match_count = 0
    for verdict in verdicts:
        label_id = LabelId.from_string(verdict.label_id)
        label_id = label_id._replace(frame=f"{recording_name}/{label_id.frame.partition('/')[2]}")
        settings = (
            LabelSettings(radars=(label_id.radar,)) if label_id.radar else LabelSettings(source="boxes")
        )
        with suppress(UserError):  # the recording lacks that frame or sensor
            scene, frame_index = dataset.find_frame(label_id.frame)
            (scene_data,) = dataset.drives([scene])
            labels = label_frame(
                dataset, scene_data, scene_data.frames[frame_index], label_id.camera, settings
            ).labels.rows()
            match_count += any(label.id == str(label_id) and not is_stale(verdict, label) for label in labels)
    return 2 * match_count > len(verdicts)
