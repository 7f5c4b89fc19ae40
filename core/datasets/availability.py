"""Detect a moved or unmounted dataset and broken symlinks, and resolve the dataset's new path."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import DatasetError, UserError

_FILE = Path("cache", "places.json")  # the `_RootHistory`, relative to the project
_FORMAT = 1
_MAX_STORED_ROOTS = 20


class _RootHistory(Struct):
    format: int
    roots: list[str]  # the latest first


def is_unavailable(directory: Path) -> bool:
    """Return whether `directory` is missing, unreadable or empty, as an unmounted mount point is."""
    try:
        with os.scandir(directory) as entries:
            return next(entries, None) is None
    except NotADirectoryError:  # a dataset may be a single bag file
        return not os.path.isfile(directory)  # noqa: PTH113 - Path.is_file can raise
    except OSError:
        return True


def require_directory(directory: Path, hint: str) -> None:
    if not directory.is_dir():
        raise DatasetError(f"{directory} {'is a file' if directory.exists() else 'does not exist'}. {hint}")


def require_available(root: Path) -> None:
    """Raise `DatasetError` if `root` is unavailable.

    Missing files are normal in a partial download, so processing would otherwise continue without any file.
    """
    if is_unavailable(root):
        raise DatasetError(format_unavailable_message(root))


def format_unavailable_message(root: Path) -> str:
    return f"The dataset is no longer at {root}. Restore it, or open it at its new path."


@contextmanager
def guard_dataset_read(root: Path) -> Iterator[None]:
    """Raise `DatasetError` if `root` is unavailable when the block exits.

    That error replaces any exception from the block, and discards a result computed without the dataset.
    """
    try:
        yield
    except Exception:
        require_available(root)
        raise
    require_available(root)


def require_no_broken_link(path: str) -> None:
    """Raise `DatasetError` if `path` is below a broken directory symlink.

    If it were treated as a partial download, results that lack the files could be cached under a key that was
    computed while the files were available.
    """
    existing_parent = next(filter(os.path.lexists, Path(path).parents), None)
    if existing_parent and _is_broken_link(existing_parent):
        raise DatasetError(
            f"{_format_broken_link(existing_parent)} Mount that disk, or fix or remove the link."
        )


def describe_broken_links(root: Path) -> list[str]:
    """Return a message for each broken directory symlink in the first two levels below `root`."""
    children = _list_subdirectories(root)
    directories = [
        *children,
        *(grandchild for child in children for grandchild in _list_subdirectories(child)),
    ]
    return [_format_broken_link(directory) for directory in sorted(directories) if _is_broken_link(directory)]


def _list_subdirectories(directory: Path) -> list[Path]:
    """List the subdirectories. A broken symlink counts as one if its name has no extension."""
    with suppress(OSError), os.scandir(directory) as entries:
        return [Path(entry) for entry in entries if "." not in entry.name and not os.path.isfile(entry)]  # noqa: PTH113
    return []


def _is_broken_link(directory: Path) -> bool:
    return os.path.islink(directory) and is_unavailable(directory)  # noqa: PTH114 - Path.is_symlink can raise


def _format_broken_link(link: Path) -> str:
    return f"The link {link} is broken: it points to {link.readlink()}, which is absent, empty or unreadable."


def record_dataset_root(project_directory: Path, root: Path) -> None:
    if (roots := read_roots(project_directory))[:1] != [root]:
        with suppress(UserError, UnicodeError):  # a read-only project still opens
            recent_roots = list(dict.fromkeys(map(str, [root, *roots])))[:_MAX_STORED_ROOTS]
            save_document(project_directory / _FILE, _RootHistory(_FORMAT, recent_roots))


def resolve_moved_directory(project_directory: Path, directory: Path) -> Path:
    """Return the path of an unavailable `directory` under another recorded root, or else `directory`."""
    roots = read_roots(project_directory) if is_unavailable(directory) else []
    for previous_root in filter(directory.is_relative_to, roots):
        # The project may also have been opened on one recording's directory, so prefer roots of equal depth.
        for root in sorted(roots, key=lambda root: (root.parent in roots) != (previous_root.parent in roots)):
            if not is_unavailable(moved_directory := root / directory.relative_to(previous_root)):
                return moved_directory
    return directory


def read_roots(project_directory: Path) -> list[Path]:
    """Return the dataset directories that a project has been opened with, the latest first."""
    with suppress(UserError):
        return list(map(Path, read_document(project_directory / _FILE, _RootHistory, _FORMAT, "").roots))
    return []
