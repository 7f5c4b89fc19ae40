"""Recover the recordings of an own log's project that has no `recordings.json`, from its cached index.

Such a project knows a recording only by an id that digests the time and the ranges of its first sweep. The
index holds the times as they were, so the id can be recomputed after the timestamps have been corrected.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import msgspec
from msgspec import Struct, structs

from dopplerlens.core.datasets.logs.discovery import compute_fingerprint
from dopplerlens.core.datasets.logs.identity import ROOT_RECORDING_NAME, compute_recording_id
from dopplerlens.core.datasets.logs.recordings import RecordingTables, load_tables, split_by_time
from dopplerlens.core.datasets.logs.timeline import normalize_id_component
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.datasets.registry import StoredRecording, StoredScene
from dopplerlens.core.datasets.signatures import DatasetSignature, RecordingSignature, is_same_start

_SEARCHED_FILE_COUNT = 2000  # per sensor
_PROBED_RECORDING_COUNT = 8  # if none of these matches, and no id does, the project is another log's


class _Summary(Struct):
    identity: str


def recover_from_runs(scenes: Sequence[Scene], dataset: DatasetSignature) -> list[StoredRecording]:
    """Return the recordings that have the runs' `scenes`, with their ids and splits.

    They match by id or, since correcting the timestamps changes that, by name.
    """
    scenes_by_id = {scene.id.rpartition("-")[0]: scene for scene in scenes}
    present_ids = {recording.id for recording in dataset.recordings}
    scenes_by_name = {
        scene.name.partition("~")[0]: scene for key, scene in scenes_by_id.items() if key not in present_ids
    }
    entries = {}
    for recording in dataset.recordings:
        if scene := scenes_by_id.get(recording.id) or scenes_by_name.get(recording.name):
            name, _, scene_number = scene.name.partition("~")
            entries[name] = StoredRecording(
                structs.replace(recording, id=scene.id.rpartition("-")[0], name=name),
                # The scenes of a long recording are cut again, since a manifest does not have their frames.
                [] if scene_number else [StoredScene(scene.id, split=scene.split)],
            )
    return list(entries.values())


def recover_from_fingerprint(
    fingerprint: str, dataset: DatasetSignature, reviewed_names: Iterable[str]
) -> list[StoredRecording]:
    """Return the recording whose name and id `fingerprint` digests, if `dataset` has it."""
    former_names = [ROOT_RECORDING_NAME, normalize_id_component(dataset.root.name), *reviewed_names]
    return [
        StoredRecording(structs.replace(recording, name=name))
        for recording in dataset.recordings
        for name in dict.fromkeys((recording.name, *former_names))
        if compute_fingerprint(name, recording.id) == fingerprint
    ]


def recover_from_index(
    fingerprint: str, index: Path | None, dataset: DatasetSignature, *, is_same_root: bool
) -> list[StoredRecording] | None:
    """Return the project's recordings; an empty list if it has none of those in `dataset`.

    A recording that `dataset` lacks has an empty name. Return None if `index` is absent or corrupt.
    """
    with suppress(OSError, ValueError, LookupError, EOFError, BadZipFile):
        return _read_index(fingerprint, index, dataset, is_same_root) if index else None
    return None


def _read_index(
    fingerprint: str, index: Path, dataset: DatasetSignature, is_same_root: bool
) -> list[StoredRecording]:
    summaries = msgspec.json.decode((index / "recordings.json").read_bytes(), type=list[_Summary])
    ids = dict.fromkeys(summary.identity for summary in summaries)
    matches = {recording.id: recording for recording in dataset.recordings if recording.id in ids}
    unmatched_by_file = defaultdict[str, list[RecordingSignature]](list)
    for recording in dataset.recordings:
        if matches.get(recording.id) is not recording:
            unmatched_by_file[recording.first_file].append(recording)
    entries = []
    # A small dataset is cheap to compare, and may be a single recording of a large log.
    probed_count = len(ids) if is_same_root or len(dataset.recordings) == 1 else _PROBED_RECORDING_COUNT
    for number, recording_id in enumerate(ids):
        if number == probed_count and not matches:
            return []
        tables = load_tables(index, number)
        if recording_id not in matches and (
            retimed_recording := _pop_match(recording_id, tables, unmatched_by_file, is_same_root)
        ):
            matches[recording_id] = retimed_recording
        signature = RecordingSignature(recording_id, "")
        if match := matches.get(recording_id):
            name = _recover_name(fingerprint, recording_id, match, dataset)
            signature = structs.replace(match, id=recording_id, name=name)
        cuts = split_by_time(tables.get_frame_names(), tables.frames_us)
        entries.append(StoredRecording(signature, [cut.to_stored_scene(recording_id) for cut in cuts]))
    return entries if matches else []


def _pop_match(
    recording_id: str,
    tables: RecordingTables,
    unmatched_by_file: dict[str, list[RecordingSignature]],
    is_same_root: bool,
) -> RecordingSignature | None:
    for times_us, files in tables.captures.values():
        rows = zip(files[:_SEARCHED_FILE_COUNT].tolist(), times_us.tolist(), strict=False)
        for file, time_us in rows:
            for position, recording in enumerate(unmatched_by_file.get(file, ())):
                # A corrected column mapping changes the ranges, but not the time.
                if compute_recording_id(time_us, recording.first_ranges_dm) == recording_id or (
                    is_same_root and is_same_start(time_us, recording.first_time_us)
                ):
                    return unmatched_by_file[file].pop(position)
    return None


def _recover_name(
    fingerprint: str, recording_id: str, recording: RecordingSignature, dataset: DatasetSignature
) -> str:
    """Return the name in the project's frame ids, which depends on the directory that was opened."""
    if compute_fingerprint(ROOT_RECORDING_NAME, recording_id) == fingerprint:
        return ROOT_RECORDING_NAME
    is_single_recording = recording.name == ROOT_RECORDING_NAME and len(dataset.recordings) == 1
    return normalize_id_component(dataset.root.name) if is_single_recording else recording.name
