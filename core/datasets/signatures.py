"""Identify recordings by a sample of their radar files, which timestamps and calibration do not affect."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from heapq import nsmallest
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

_HASHED_SAMPLE_SIZE = 8
SAMPLED_INDICES = (0, 1, 4, 16, 64, 256)
_DIGESTED_BYTES = 65_536
_MIN_EQUAL_PER_CHANGED = 3
_MIN_EQUAL_IN_COPY = 3
_YEAR_2000_US = 946_684_800_000_000


class RecordingSignature(Struct, frozen=True, omit_defaults=True):
    """Only a recording of an own log has the fields from `sweeps` on. Other formats have stable ids."""

    id: str
    name: str
    simulation: str = ""  # equal for one simulated drive at any length
    sweeps: str = ""  # from `hash_sweeps`
    first_file: str = ""  # the first listed sweep with returns
    first_time_us: int = 0
    first_ranges_dm: tuple[int, ...] = ()
    ranges_digest: str = ""  # of the first two sweeps with returns. Invariant to the file format.


class DatasetSignature(NamedTuple):
    root: Path
    kind: str  # the format, and the version or download within it
    fingerprint: str  # the name of a new default project
    recordings: Sequence[RecordingSignature] = ()  # empty if `kind` identifies the dataset
    sweeps: str = ""  # distinguishes converted datasets whose recordings have equal ids


class SweepComparison(NamedTuple):
    equal_count: int  # distinct contents in both samples
    changed_count: int  # file names in both samples, with different contents
    max_equal_count: int

    @property
    def is_same(self) -> bool:
        """A single equal sweep is no evidence: it may be empty, or a recorder's test pattern."""
        required_count = max(min(2, self.max_equal_count), _MIN_EQUAL_PER_CHANGED * self.changed_count)
        return self.equal_count >= max(required_count, 1)

    @property
    def is_different(self) -> bool:
        return self.changed_count >= max(self.equal_count, 1)


def sample_files(directory: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Return a deterministic sample of the file names in `directory` that end in `suffixes`.

    Names chosen by hash are stable when files are removed, and those chosen by index when files are appended.
    """
    names: list[str] = []
    with suppress(OSError), os.scandir(directory) as entries:
        names = [
            entry.name for entry in entries if entry.name.lower().endswith(suffixes) and entry.name[0] != "."
        ]
    names.sort(key=get_name_order)
    by_index = [names[index] for index in SAMPLED_INDICES if index < len(names)]
    return sorted({*by_index, *names[-1:], *nsmallest(_HASHED_SAMPLE_SIZE, names, key=_hash_name)})


def get_name_order(name: str) -> tuple[int, str]:
    """Return a sort key that orders numbered names with or without leading zeros."""
    return len(name), name


def _hash_name(name: str) -> int:
    return crc32(os.fsencode(name))


def hash_sweeps(directory: Path, files: Iterable[str]) -> str:
    """Return `NAME_HASH:CONTENT_HASH` for each readable file, separated by spaces."""
    pairs = []
    for file in files:
        with suppress(OSError), (directory / file).open("rb") as stream:
            pairs.append(f"{_hash_name(file):x}:{sha256(stream.read(_DIGESTED_BYTES)).hexdigest()[:12]}")
    return " ".join(pairs)


def _parse_sweeps(sweeps: str) -> dict[str, str]:
    return dict(pair.partition(":")[::2] for pair in sweeps.split())


def compare_sweeps(first_sweeps: str, second_sweeps: str) -> SweepComparison:
    first = _parse_sweeps(first_sweeps)
    second = _parse_sweeps(second_sweeps)
    first_contents = set(first.values())
    second_contents = set(second.values())
    changed_count = sum(first[name] != second[name] for name in first.keys() & second.keys())
    max_equal_count = min(len(first_contents), len(second_contents))
    return SweepComparison(len(first_contents & second_contents), changed_count, max_equal_count)


def is_same_recording(first: RecordingSignature, second: RecordingSignature) -> bool:
    if not (first.sweeps and second.sweeps):
        return first.id == second.id
    return first.sweeps == second.sweeps or compare_sweeps(first.sweeps, second.sweeps).is_same


def is_converted_recording(first: RecordingSignature, second: RecordingSignature) -> bool:
    """Return whether the sampled files all differ, although the first sweeps have equal ranges."""
    has_equal_ranges = first.ranges_digest == second.ranges_digest != ""
    return has_equal_ranges and not compare_sweeps(first.sweeps, second.sweeps).equal_count


def is_similar_recording(first: RecordingSignature, second: RecordingSignature) -> bool:
    """Return whether `second` may be `first` with rewritten radar files."""
    if not (first.sweeps and second.sweeps):
        return False
    comparison = compare_sweeps(first.sweeps, second.sweeps)
    return (
        comparison.equal_count >= max(2, comparison.changed_count)
        or is_converted_recording(first, second)
        or is_same_start(first.first_time_us, second.first_time_us)
    )


def is_same_start(first_time_us: int, second_time_us: int) -> bool:
    """Equal times are evidence only on a wall clock, since many recorders start at zero."""
    return first_time_us == second_time_us > _YEAR_2000_US


class RecordingIndex:
    """Look up recordings by content, without comparing every pair."""

    def __init__(self, recordings: Sequence[RecordingSignature]) -> None:
        self._recordings = recordings
        self._indices_by_key = defaultdict[str, list[int]](list)
        for index, recording in enumerate(recordings):
            for key in _get_keys(recording):
                self._indices_by_key[key].append(index)

    def find_candidates(self, recording: RecordingSignature) -> list[int]:
        """Return the indices of those that share an id, a start or a digest with `recording`, best first."""
        counts = Counter(index for key in _get_keys(recording) for index in self._indices_by_key.get(key, ()))
        return sorted(counts, key=lambda index: (-counts[index], index))


def _get_keys(recording: RecordingSignature) -> set[str]:
    contents = _parse_sweeps(recording.sweeps).values()
    start = str(recording.first_time_us) if recording.first_time_us > _YEAR_2000_US else ""
    return {recording.id, recording.simulation, recording.ranges_digest, start, *contents} - {""}


def match_recordings(
    stored: Sequence[RecordingSignature], present: Sequence[RecordingSignature], *, similar: bool = False
) -> dict[int, int]:
    """Map indices of `present` to indices of `stored`, one to one.

    With `similar`, an otherwise unmatched recording also matches a similar one, preferably of its name.
    """
    indices_by_name = {recording.name: index for index, recording in enumerate(stored)}
    same_name_indices = {
        index: indices_by_name[recording.name]
        for index, recording in enumerate(present)
        if recording.name in indices_by_name
    }
    matches: dict[int, int] = {}
    matched_indices: set[int] = set()
    get_index = cache(lambda: RecordingIndex(stored))
    for is_match in (is_same_recording, is_similar_recording) if similar else (is_same_recording,):
        for present_index, stored_index in same_name_indices.items():
            if (
                present_index not in matches
                and stored_index not in matched_indices
                and is_match(stored[stored_index], present[present_index])
            ):
                matches[present_index] = stored_index
                matched_indices.add(stored_index)
        for present_index, recording in enumerate(present):
            if present_index in matches or len(matches) == len(stored):
                continue
            for stored_index in get_index().find_candidates(recording):
                if stored_index not in matched_indices and is_match(stored[stored_index], recording):
                    matches[present_index] = stored_index
                    matched_indices.add(stored_index)
                    break
    return matches


def find_copy(recordings: Sequence[RecordingSignature]) -> tuple[int, int] | None:
    """Return the indices of a recording and of a later one that is a copy or an excerpt of it."""
    recording_index = RecordingIndex(recordings)
    for index, recording in enumerate(recordings):
        for other_index in recording_index.find_candidates(recording)[:2]:  # one of them is `recording`
            other = recordings[other_index]
            comparison = compare_sweeps(recording.sweeps, other.sweeps)
            if other_index != index and (
                (other.id, other.sweeps) == (recording.id, recording.sweeps)
                or (comparison.is_same and comparison.equal_count >= _MIN_EQUAL_IN_COPY)
            ):
                return min(index, other_index), max(index, other_index)
    return None


def map_recording_names(
    source: Sequence[RecordingSignature], target: Sequence[RecordingSignature]
) -> dict[str, str | None]:
    """Return the name in `target` of each recording in `source`, by name. None means that it is absent."""
    matches = match_recordings(target, source, similar=True)
    return {
        recording.name: target[matches[index]].name if index in matches else None
        for index, recording in enumerate(source)
    }
