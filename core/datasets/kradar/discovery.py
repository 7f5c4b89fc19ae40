"""Discover the file groups of a K-Radar download, in its root and in linked directories.

Files are recognised by name, and the search is bounded regardless of the size of the tree. A marker file
identifies a simulated download, so that it never shares a project with real data.
"""

import os
import re
import zipfile
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from dopplerlens.core.datasets.availability import require_directory
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import DatasetError
from dopplerlens.core.utils.files import compute_digest, resolve_directory_path
from dopplerlens.core.utils.formatting import format_count

CAMERAS = ("cam-front", "cam-left", "cam-right", "cam-rear")
LIDAR = "os2-64"
# Keyed by file name prefix. Products with Doppler come first, ordered by read time.
RADAR_PRODUCTS = {
    "rpc": "polar points",
    "rdr_sparse_doppler": "cube points with Doppler",
    "polar3d": "polar arrays",
    "tesseract": "tesseracts",
    "spcube": "legacy points",
    "sprdr": "cube points",
    "cube": "cubes",
}
DOPPLER_CUBE = "radar_cube_doppler"
LABEL_FILE = re.compile(r"[0-9]{5}_[0-9]{5}\.txt")

_MAX_DEPTH = 6  # reaches revised labels unpacked inside a clone of the repository
_MAX_DIRECTORIES = 3000
_MAX_ENTRIES = 400  # examined per directory
_PROBED_ENTRY_COUNT = 16  # entries examined to classify a directory of frame files
_SEQUENCE = re.compile(r"(?:seq_)?([0-9]{1,3})(?:_[a-z]\w*)?")  # also 1_lpc and 1_info_label_revised
_FRAME_FILE = re.compile(r"(.+)_[0-9]{5}(\.(?:png|pcd|npy|mat))")
_POSE_FILE = re.compile(r"gt_([0-9]{1,3})\.txt")
_ZIPPED_CALIBRATION = re.compile(r"((?:.*/)?seq_([0-9]{1,3})/)cam_1\.yml")
_FRAME_KINDS = {*CAMERAS, LIDAR, *RADAR_PRODUCTS, DOPPLER_CUBE}
_KINDS_BY_FILE_NAME = {
    "description.txt": "description",
    "info_calib": "radar offset",
    "time_info": "camera times",
}

_MARKER = "simulated.json"

_FORMAT = 1
FILE = "links.json"
_DISPLAY_NAMES = {
    **RADAR_PRODUCTS,
    DOPPLER_CUBE: "Doppler cubes",
    "calibration": "camera calibration",
    "description": "conditions",
}


class FileGroup(Struct, frozen=True):
    """The files of one kind in one sequence, such as its labels or one camera's images."""

    sequence: int
    kind: str
    path: Path
    prefix: str = ""  # of a frame's file name, or of the members of a zip
    suffix: str = ""

    def get_file_name(self, index: int) -> str:
        return f"{self.prefix}{index:05}{self.suffix}"

    def get_file_paths(self, indices: Iterable[int]) -> list[str]:
        directory = f"{self.path}{os.sep}"
        return [directory + self.get_file_name(index) for index in indices]

    def list_file_names(self) -> set[str]:
        """List the frames' files that are on disk now."""
        with suppress(OSError):
            file_names = os.listdir(self.path)  # noqa: PTH208 - Path.iterdir is ten times slower
            return {
                name for name in file_names if name.startswith(self.prefix) and name.endswith(self.suffix)
            }
        return set()


def find_file_groups(root: Path) -> list[FileGroup]:
    """Return the file groups at or under `root`, in breadth-first order."""
    file_groups: list[FileGroup] = []
    queue = deque([(root, 0)])
    visited = set[str]()
    while queue and len(visited) < _MAX_DIRECTORIES:
        directory, depth = queue.popleft()
        if (real_path := os.path.realpath(directory)) in visited:
            continue
        visited.add(real_path)
        if sequence_groups := find_sequence_file_groups(directory):
            file_groups += sequence_groups
            continue
        for entry in _list_entries(directory, _MAX_ENTRIES):
            if pose_match := _POSE_FILE.fullmatch(entry.name):
                file_groups.append(FileGroup(int(pose_match[1]), "poses", Path(entry)))
            elif entry.name.startswith("calib_seq") and entry.name.endswith(".zip"):
                file_groups += _find_zipped_calibrations(Path(entry))
            elif depth < _MAX_DEPTH and _is_directory(entry):
                queue.append((Path(entry), depth + 1))
    return file_groups


def find_sequence_file_groups(directory: Path) -> list[FileGroup]:
    """Return the file groups in a sequence directory; an empty list for any other directory."""
    if (sequence_match := _SEQUENCE.fullmatch(directory.name)) is None:
        return []
    sequence = int(sequence_match[1])
    if file_groups := _detect_frame_files(directory, sequence):
        return file_groups
    for entry in _list_entries(directory, _MAX_ENTRIES):
        if entry.name in _KINDS_BY_FILE_NAME:
            file_groups.append(FileGroup(sequence, _KINDS_BY_FILE_NAME[entry.name], Path(entry)))
        elif entry.name == "cam_1.yml":
            file_groups.append(FileGroup(sequence, "calibration", directory))
        elif _is_directory(entry):
            file_groups += _detect_frame_files(Path(entry), sequence)
    # Other datasets have numbered directories with a description too.
    return file_groups if any(file_group.kind != "description" for file_group in file_groups) else []


def _detect_frame_files(directory: Path, sequence: int) -> list[FileGroup]:
    for entry in _list_entries(directory, _PROBED_ENTRY_COUNT):
        if LABEL_FILE.fullmatch(entry.name):
            return [FileGroup(sequence, "labels", directory, suffix=".txt")]
        if file_match := _FRAME_FILE.fullmatch(entry.name):
            kind = file_match[1].replace("cam_", "cam-")
            if kind in _FRAME_KINDS:
                return [FileGroup(sequence, kind, directory, f"{file_match[1]}_", file_match[2])]
    return []


def _find_zipped_calibrations(path: Path) -> Iterator[FileGroup]:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for member in filter(None, map(_ZIPPED_CALIBRATION.fullmatch, archive.namelist())):
            yield FileGroup(int(member[2]), "calibration", path, member[1])


def _list_entries(directory: Path, max_count: int) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(directory) as entries:
        visible_entries = (entry for entry in entries if not entry.name.startswith((".", "__MACOSX")))
        return sorted(islice(visible_entries, max_count), key=lambda entry: entry.name)
    return []


def _is_directory(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir()
    return False


def hash_file_stats(path: Path) -> int:
    """Return a hash of the names, sizes and mtimes of a file or of a directory's entries."""
    total = 0
    with suppress(OSError), os.scandir(path) if path.is_dir() else nullcontext([path]) as files:
        for file in files:
            try:
                status = file.stat()
            except OSError:  # a broken link counts as absent
                continue
            total += hash(
                (zlib.crc32(file.name.encode(errors="replace")), status.st_size, status.st_mtime_ns)
            )
    return total % 2**63


class Provenance(NamedTuple):
    """The identity and licence of a real or simulated download."""

    fingerprint: str
    licence: str
    real_tracks: bool = True
    simulation: str = ""  # equal for simulations that differ only in length, points or images


# Every copy or subset of the real dataset has this fingerprint.
REAL_PROVENANCE = Provenance(
    "kradar", "K-Radar © KAIST AVELab, CC BY-NC-ND: non-commercial use only, and no sharing of derivatives"
)


class _Simulation(Struct):
    format: int
    id: str
    seed: int | None = None
    licence: str = ""  # of the real tracks that it follows


def detect_provenance(root: Path, file_groups: Iterable[FileGroup]) -> Provenance:
    """Return the provenance of `file_groups`. Raise `DatasetError` if they have more than one."""
    parent_directories = {file_group.path.parent for file_group in file_groups}
    ancestors = {directory for parent in parent_directories for directory in (parent, *parent.parents)}
    markers = {
        directory: _read_simulation_provenance(directory)
        for directory in ancestors
        if (directory / _MARKER).is_file()
    }
    provenances = {
        next(
            (markers[ancestor] for ancestor in (parent, *parent.parents) if ancestor in markers),
            REAL_PROVENANCE,
        )
        for parent in parent_directories
    }
    if len(provenances) > 1:
        raise DatasetError(
            f"{root} holds several downloads, among them the simulated {min(markers)}. Choose one of them."
        )
    return provenances.pop()


def _read_simulation_provenance(directory: Path) -> Provenance:
    simulation = read_document(directory / _MARKER, _Simulation, 1, "Simulate the drives again.")
    licence_terms = f" along real tracks. {simulation.licence}" if simulation.licence else "; free to use"
    seed = simulation.id if simulation.seed is None else simulation.seed
    return Provenance(
        f"{REAL_PROVENANCE.fingerprint}-simulated-{compute_digest(simulation.id)}",
        f"Simulated by Dopplerlens{licence_terms}",
        bool(simulation.licence),
        f"kradar-{'tracks' if simulation.licence else 'traffic'}-{seed}",
    )


class _Links(Struct):
    format: int
    directories: list[str] = field(name="folders")


class _ProjectFingerprint(Struct):
    fingerprint: str


def read_linked_directories(project_directory: Path) -> list[Path]:
    if not (path := project_directory / FILE).exists():
        return []
    return list(map(Path, read_document(path, _Links, _FORMAT, "Delete it and link again.").directories))


def link_directory(project_directory: Path, directory: Path) -> list[str]:
    """Link `directory` to the project, and describe its file groups. It applies on the next open."""
    directory = resolve_directory_path(directory)
    require_directory(directory, "Choose a directory that holds a part of K-Radar.")
    marker = read_document(
        project_directory / "project.json", _ProjectFingerprint, 2**31, "Open the dataset first."
    )
    if not marker.fingerprint.startswith(REAL_PROVENANCE.fingerprint):
        raise DatasetError("Only K-Radar has parts in other directories, and this dataset is not K-Radar.")
    if not (file_groups := find_file_groups(directory)):
        raise DatasetError(
            f"{directory} holds no part of K-Radar. Choose a clone of its repository, or a directory of "
            "calibration, poses, radar points, unzipped labels or numbered sequences."
        )
    if detect_provenance(directory, file_groups).fingerprint != marker.fingerprint:
        raise DatasetError(f"{directory} belongs to another download. Simulated data links only to its own.")
    if project_directory.resolve().is_relative_to(directory.resolve()):
        raise DatasetError(
            f"{directory} holds the project itself. Choose the directory in it that has the data."
        )
    _save_links(project_directory, dict.fromkeys([*read_linked_directories(project_directory), directory]))
    return describe_file_groups(file_groups)


def unlink_directory(project_directory: Path, directory: Path) -> None:
    directory = resolve_directory_path(directory)
    linked_directories = read_linked_directories(project_directory)
    if directory not in linked_directories:
        raise DatasetError(
            f"{directory} is not linked. Linked: {', '.join(map(str, linked_directories)) or 'nothing'}."
        )
    _save_links(project_directory, [linked for linked in linked_directories if linked != directory])


def describe_file_groups(file_groups: Iterable[FileGroup]) -> list[str]:
    sequences = defaultdict[str, set[int]](set)
    for file_group in file_groups:
        sequences[_DISPLAY_NAMES.get(file_group.kind, file_group.kind)].add(file_group.sequence)
    return [
        f"{name} ({format_count(len(sequence_numbers), 'sequence')})"
        for name, sequence_numbers in sorted(sequences.items())
    ]


def _save_links(project_directory: Path, directories: Iterable[Path]) -> None:
    save_document(project_directory / FILE, _Links(_FORMAT, list(map(str, directories))))
