"""Find or create the directory that holds the user's work on a dataset."""

import os
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from msgspec import Struct

from dopplerlens.core.datasets import calibration, registry, sensor_settings
from dopplerlens.core.datasets.availability import guard_dataset_read, read_roots, record_dataset_root
from dopplerlens.core.datasets.bags.discovery import SETTINGS_FILE as BAG_SETTINGS_FILE
from dopplerlens.core.datasets.formats import find_dataset
from dopplerlens.core.datasets.kradar import discovery
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.registry import RecordingRegistry, read_registry
from dopplerlens.core.datasets.signatures import DatasetSignature
from dopplerlens.core.datasets.validation.validator import add_validation
from dopplerlens.core.labels import settings
from dopplerlens.core.masks.cache import PROJECT_MASKS_DIRECTORY, MaskCache, attach_mask_cache
from dopplerlens.core.projects.matching import (
    MARKER_FILE,
    ProjectMarker,
    ProjectMatch,
    has_verdicts,
    has_work,
    match_project,
)
from dopplerlens.core.projects.migration import link_renamed_recordings, open_verdict_log
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import ProjectError, UserError
from dopplerlens.core.utils.files import compute_digest, expand_user_path, get_data_home
from dopplerlens.core.utils.formatting import format_count
from dopplerlens.core.utils.progress import Progress

PROJECT_FILES = (
    MARKER_FILE,
    registry.FILE,
    calibration.FILE,
    sensor_settings.FILE,
    discovery.FILE,
    BAG_SETTINGS_FILE,
    settings.LABEL_SETTINGS_FILE,
)
_FORMAT = 1  # of `_LastProject`


def get_demo_directory() -> Path:
    return get_data_home() / "demo"


def open_project_directory(
    data: Path, project: Path | str | None, progress: Progress
) -> tuple[Path, Dataset]:
    """Return the project directory, `project` or else the default one, and the dataset indexed into it."""
    detected_dataset = find_dataset(data)
    home = get_data_home().absolute()
    directory = expand_user_path(project).absolute() if project else None
    require_outside_dataset(detected_dataset.root, directory or home / "projects")
    cache_directory = (
        None if _is_inside_dataset(detected_dataset.root, home) else home / "cache" / "signatures"
    )
    with guard_dataset_read(detected_dataset.root):
        signature = detected_dataset.compute_signature(cache_directory, progress)
    defaults = DefaultProjects(home, signature, cache_directory)
    match = (
        _match_explicit_project(directory, signature, cache_directory)
        if directory
        else defaults.find_project()
    )
    directory = match.directory if match else directory or defaults.get_new_directory()
    recordings = match.registry if match else RecordingRegistry()
    recordings.kind = signature.kind
    recordings.sweeps = signature.sweeps or recordings.sweeps
    if not match:
        recordings.add_recordings(signature.recordings)
        save_document(directory / registry.FILE, recordings)
        save_document(directory / MARKER_FILE, ProjectMarker(fingerprint=signature.fingerprint))
    elif not (directory / registry.FILE).exists():
        recordings.add_recordings(signature.recordings)
        _update_registry(directory, recordings)  # before indexing, which may prune the migrated index
    defaults.save_default_project(directory, is_chosen=bool(project))

    def open_dataset() -> Dataset:
        dataset = detected_dataset.open_dataset(directory, signature, recordings, progress)
        masks = MaskCache(directory / PROJECT_MASKS_DIRECTORY)
        return calibration.apply_calibration(attach_mask_cache(dataset, masks), directory)

    with guard_dataset_read(detected_dataset.root):
        dataset = open_dataset()
        if link_renamed_recordings(recordings, directory, signature, dataset, progress):
            dataset = open_dataset()
    _update_registry(directory, recordings)
    record_dataset_root(directory, dataset.root)
    return directory, add_validation(dataset, directory)


def _match_explicit_project(
    directory: Path, signature: DatasetSignature, cache_directory: Path | None
) -> ProjectMatch | None:
    """Return None for a new project. An explicit `directory` resolves an uncertain match."""
    if not os.path.exists(directory / MARKER_FILE):  # noqa: PTH110 - Path.exists raises PermissionError
        return None
    if not (match := match_project(directory, signature, cache_directory)):
        raise ProjectError(
            f"{directory} belongs to another dataset. Choose another directory with --project."
        )
    return match


def _update_registry(directory: Path, recordings: RecordingRegistry) -> None:
    if read_registry(directory) != recordings:
        with suppress(UserError):  # a read-only project still opens
            save_document(directory / registry.FILE, recordings)


def find_run_project(run_directory: Path, recorded_project: str | None) -> Path | None:
    """Return the project that `run_directory` was moved or copied with, or else `recorded_project`."""
    if recorded_project is None:
        return None
    recorded_directory = Path(recorded_project)
    parents = run_directory.resolve().parents
    containing_project = next((parent for parent in parents if os.path.isfile(parent / MARKER_FILE)), None)  # noqa: PTH113
    if containing_project is None or containing_project == recorded_directory.resolve():
        return recorded_directory
    # A run that was copied into another dataset's project still belongs to the recorded project.
    with suppress(OSError):
        if (containing_project / MARKER_FILE).read_bytes() != (recorded_directory / MARKER_FILE).read_bytes():
            return recorded_directory
    return containing_project


def _is_inside_dataset(root: Path, path: Path) -> bool:
    """Return whether `path` is in the dataset directory `root`, or in a directory that it links to."""
    # Sensor directories are often symlinks to another disk, and count as part of the dataset.
    dataset_directories = [
        root,
        *(child for child in root.glob("*/") if child.is_symlink()),
    ]
    resolved_path = path.resolve()
    return any(resolved_path.is_relative_to(directory.resolve()) for directory in dataset_directories)


def require_outside_dataset(root: Path, path: Path) -> None:
    if _is_inside_dataset(root, path):
        raise UserError(f"{path} is inside the dataset, which is never written to. Choose another path.")


class AmbiguousProjectError(ProjectError):
    """`candidates` maps each project directory to a description. `new_directory` would start an empty one."""

    def __init__(self, root: Path, directories: Sequence[Path], new_directory: Path) -> None:
        self.candidates = {directory: _describe_project(directory) for directory in directories}
        self.new_directory = new_directory
        merge_hint = _format_merge_hint(root) if sum(map(has_verdicts, directories)) > 1 else ""
        options = [f"--project {shlex.quote(str(path))} ({text})" for path, text in self.candidates.items()]
        super().__init__(
            f"The project of {root} is ambiguous: {format_count(len(options), 'project')} may hold work on "
            f"its recordings.\nChoose once with {' or '.join(options)}, or start an empty one with "
            f"--project {shlex.quote(str(new_directory))}\n{merge_hint}".rstrip()
        )


def _format_merge_hint(root: Path) -> str:
    data = shlex.quote(str(root))
    return (
        f"To keep the verdicts of another, run `dopplerlens review export {data} --project OTHER "
        f"--out other.json`, then `dopplerlens review merge {data} other.json --project CHOSEN`."
    )


def _describe_project(directory: Path) -> str:
    verdict_count = sum(open_verdict_log(directory).count_events_by_frame().values())
    details = [
        format_count(verdict_count, "verdict"),
        format_count(len(list(directory.glob("runs/*/"))), "run"),
    ]
    return ", ".join(details + [f"last used with {root}" for root in read_roots(directory)[:1]])


class _LastProject(Struct):
    """The project that a dataset directory was last opened with, stored in `home/datasets`."""

    format: int
    name: str
    is_chosen: bool  # the user passed the project explicitly


class DefaultProjects:
    """The projects in `home/projects`, as candidates for one dataset."""

    def __init__(self, home: Path, signature: DatasetSignature, cache_directory: Path | None) -> None:
        self._directory = home / "projects"
        self._signature = signature
        self._cache_directory = cache_directory
        self._last_path = (
            home / "datasets" / f"{compute_digest((os.fsencode(signature.root), signature.kind))}.json"
        )
        self._last_project: _LastProject | None = None
        with suppress(UserError):  # without it, all projects are compared
            self._last_project = read_document(self._last_path, _LastProject, _FORMAT, "")

    def find_project(self) -> ProjectMatch | None:
        """Return the matching project, or None if the dataset needs a new one.

        Raise `AmbiguousProjectError` if a project with work matches only uncertainly, or several match.
        """
        last_directories = [self._directory / self._last_project.name] if self._last_project else []
        last_match = next(iter(self._match_projects(last_directories)), None)
        other_directories = [
            path
            for path in sorted(self._directory.glob("*/"))
            if not last_match or path != last_match.directory
        ]
        if (
            last_match
            and last_match.is_certain
            and self._last_project
            and (self._last_project.is_chosen or has_work(last_match.directory))
        ):
            new_indices = set(range(len(self._signature.recordings))) - last_match.matched_indices
            matches = self._match_projects(filter(has_work, other_directories)) if new_indices else []
            if conflicting_matches := [match for match in matches if match.matched_indices & new_indices]:
                raise self._create_error([last_match, *conflicting_matches])
            return last_match
        matches_with_work = self._match_projects(filter(has_work, other_directories))
        matches_with_work += [last_match] if last_match and has_work(last_match.directory) else []
        certain_matches = [match for match in matches_with_work if match.is_certain]
        reviewed_indices = {index for match in matches_with_work for index in match.matched_indices}
        if len(certain_matches) == 1 and reviewed_indices <= certain_matches[0].matched_indices:
            return certain_matches[0]
        if matches_with_work:
            raise self._create_error(matches_with_work)
        if last_match and last_match.is_certain:
            return last_match
        # A project without work still holds the splits.
        matches_without_work = self._match_projects(path for path in other_directories if not has_work(path))
        return max(
            (match for match in matches_without_work if match.is_certain), key=self._rank_match, default=None
        )

    def get_new_directory(self) -> Path:
        """Return an unused project directory, named after the dataset's fingerprint."""
        fingerprint = self._signature.fingerprint
        names = chain([fingerprint], (f"{fingerprint}-{number}" for number in count(2)))
        paths = (self._directory / name for name in names)
        return next(path for path in paths if not os.path.exists(path / MARKER_FILE))  # noqa: PTH110

    def save_default_project(self, directory: Path, *, is_chosen: bool) -> None:
        """Make `directory` this dataset's default project, if it is in the default location."""
        is_known = (
            self._last_project
            and self._last_project.name == directory.name
            and self._last_project.is_chosen >= is_chosen
        )
        if directory.parent == self._directory and not is_known:
            with suppress(UserError, UnicodeError):  # a read-only home still opens
                save_document(self._last_path, _LastProject(_FORMAT, directory.name, is_chosen))

    def _match_projects(self, directories: Iterable[Path]) -> list[ProjectMatch]:
        matches = []
        for directory in directories:
            try:
                if os.path.exists(directory / MARKER_FILE):  # noqa: PTH110 - Path.exists raises PermissionError
                    matches.append(match_project(directory, self._signature, self._cache_directory))
            except UserError:
                # A damaged or newer project is skipped only if its name and roots do not match.
                names = (self._signature.fingerprint, self._last_project.name if self._last_project else "")
                if directory.name in names or self._signature.root in read_roots(directory):
                    raise
        return [match for match in matches if match]

    def _rank_match(self, match: ProjectMatch) -> tuple[int, bool]:
        """Return a sort key that prefers more shared recordings, and then the same dataset root."""
        return len(match.matched_indices), self._signature.root in read_roots(match.directory)

    def _create_error(self, matches: Sequence[ProjectMatch]) -> AmbiguousProjectError:
        directories = [match.directory for match in matches]
        return AmbiguousProjectError(self._signature.root, directories, self.get_new_directory())
