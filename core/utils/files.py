"""File I/O: size-checked reads, atomic writes and cache directories.

Output is built in a hidden temporary directory and renamed on success. Temporary directories left by a killed
process are removed later.
"""

import errno
import os
import platform
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import duckdb
import msgspec
from platformdirs import user_data_path

from dopplerlens.core.utils.errors import DiskFullError, UserError, is_disk_full
from dopplerlens.core.utils.input_limits import MAX_SETTINGS_BYTES, format_size_limit

PARTIAL_PREFIX = ".partial-"  # of the name of a temporary directory
_ON_WINDOWS = os.name == "nt"
_MAX_RENAME_ATTEMPTS = 20
_RETRY_DELAY_S = 0.05

_MAX_CACHE_ENTRIES = 6
_MIN_FREE_BYTES = 2**20  # with less, the disk counts as full
_CHECKSUM_FILE = ".contents"  # in a cache entry: a hash of its file names and sizes
_MAX_TEMPORARY_AGE_S = 24 * 3600  # after which any host's temporary directory in a cache is deleted


@contextmanager
def create_temporary_directory(directory: Path) -> Iterator[Path]:
    """Yield a new subdirectory of `directory`, and delete it when the block exits.

    Its name contains the process id, so that it can be cleaned up if the process is killed.
    """
    directory.mkdir(parents=True, exist_ok=True)
    _remove_orphaned_once(directory)
    temporary_directory = Path(tempfile.mkdtemp(prefix=f"{_get_host_prefix()}{os.getpid()}-", dir=directory))
    try:
        yield temporary_directory
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def replace_atomically(temporary_path: Path, target: Path) -> None:
    """Rename `temporary_path` to `target`, replacing a file or an empty directory."""
    if _ON_WINDOWS:  # Windows cannot replace a directory, or a file that another process has open
        if temporary_path.is_dir() and target.is_dir():
            target.rmdir()
        for _ in range(_MAX_RENAME_ATTEMPTS):
            with suppress(PermissionError):
                temporary_path.replace(target)
                return
            time.sleep(_RETRY_DELAY_S)
    temporary_path.replace(target)


def remove_orphaned_directories(directory: Path) -> None:
    """Delete the temporary directories in `directory` of dead processes on this host.

    Those of other hosts are kept, since they may still be in use.
    """
    with suppress(OSError):
        for temporary_directory in list(directory.glob(f"{_get_host_prefix()}*")):
            import psutil

            pid = temporary_directory.name.removeprefix(_get_host_prefix()).partition("-")[0]
            if pid.isdecimal() and not psutil.pid_exists(int(pid)):
                shutil.rmtree(temporary_directory, ignore_errors=True)


_remove_orphaned_once = cache(remove_orphaned_directories)  # a directory may get thousands of writes


def remove_directory_atomically(directory: Path) -> None:
    """Delete `directory` by renaming it first, so that a killed process cannot leave part of it."""
    with create_temporary_directory(directory.parent) as temporary_directory:
        directory.rename(temporary_directory / directory.name)


def get_final_path(temporary_path: Path) -> Path:
    """Return the path that `temporary_path` will have once all enclosing atomic writes finish."""
    return Path(*(part for part in temporary_path.parts if not part.startswith(PARTIAL_PREFIX)))


@cache
def _get_host_prefix() -> str:
    """Return the name prefix of this host's temporary directories, which the process id follows."""
    host_id = platform.node()
    with suppress(OSError):  # containers may share a hostname but not a PID namespace
        host_id += str(Path("/proc/self/ns/pid").readlink())
    return f"{PARTIAL_PREFIX}{zlib.crc32(host_id.encode()):08x}-"


def compute_digest(value: object) -> str:
    """Return a stable, 16-digit hexadecimal hash of a JSON-serializable `value`."""
    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def expand_user_path(path: Path | str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on an unknown ~name


def get_data_home() -> Path:
    return Path(os.environ.get("DOPPLERLENS_HOME") or user_data_path("dopplerlens", appauthor=False))


def resolve_directory_path(directory: Path) -> Path:
    """Return `directory` as an absolute path, without resolving a symlink in its last component.

    The link's name is kept because a directory's name identifies its content.
    """
    directory = expand_user_path(directory)
    return (
        directory.resolve() if directory.name in ("", "..") else directory.parent.resolve() / directory.name
    )


def check_file_size(path: Path, max_bytes: int) -> None:
    """Raise `UserError` if the file at `path` is larger than `max_bytes`."""
    if path.stat().st_size > max_bytes:
        raise UserError(
            f"{path} is over the limit of {format_size_limit(max_bytes)}. Check that it is the right file."
        )


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `UserError` that names `path`. The block must access no other file."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_user_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`, or raise `UserError` if it is unreadable or over `max_bytes`."""
    with report_read_errors(path := expand_user_path(path)):
        check_file_size(path, max_bytes)
        return path.read_bytes()


def read_user_file(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    """Read a UTF-8 file that is not a table, such as JSON or TOML."""
    try:
        with report_read_errors(path := expand_user_path(path)):
            check_file_size(path, max_bytes)
            return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` on success."""
    try:
        with create_temporary_directory(target.parent) as temporary_directory:
            try:
                yield temporary_directory / target.name
            except (OSError, duckdb.IOException) as error:
                raise _convert_block_error(error, temporary_directory, target) from error
            replace_atomically(temporary_directory / target.name, target)
    except OSError as error:
        raise _convert_write_error(error, target) from error


def _convert_block_error(error: Exception, temporary_directory: Path, target: Path) -> UserError:
    """Return the `UserError` for an I/O error raised in the block of `atomic_write`.

    The block also reads its inputs, so only an error about `temporary_directory` is a failed write.
    """
    filename = getattr(error, "filename", None)
    error_code = getattr(error, "errno", None)
    is_write_error = is_disk_full(error) or error_code in (errno.EFBIG, errno.EROFS)
    if isinstance(filename, str | bytes | os.PathLike) and temporary_directory.name not in str(error):
        if is_write_error:
            return _convert_write_error(error, Path(os.fsdecode(filename)))
        return UserError(f"Cannot read {os.fsdecode(filename)}: {os.strerror(error_code or 0)}.")
    if is_write_error or temporary_directory.name in str(error):
        return _convert_write_error(error, target)
    # NumPy sets no errno when a write is cut short.
    if isinstance(error, OSError) and error_code is None and is_out_of_space(temporary_directory):
        return DiskFullError(_format_disk_full_message(target))
    cause = str(getattr(error, "strerror", None) or error).partition("\n")[0].rstrip(".")
    return UserError(f"{cause}. {get_final_path(target)} was not written.")


def _convert_write_error(error: Exception, target: Path) -> UserError:
    if is_disk_full(error):
        return DiskFullError(_format_disk_full_message(target))
    cause = getattr(error, "strerror", None) or str(error).rsplit(": ", 1)[-1].partition('"')[0]
    return UserError(f"Cannot write {get_final_path(target)}: {cause}.")


def is_out_of_space(directory: Path) -> bool:
    return shutil.disk_usage(directory).free < _MIN_FREE_BYTES


def _format_disk_full_message(target: Path) -> str:
    return f"Cannot write {get_final_path(target)}: the disk is full. Free some space and try again."


def flush_to_disk(temporary_path: Path) -> None:
    """Call `fsync` on `temporary_path`, so that a power loss after its rename leaves no empty file."""
    with temporary_path.open("rb+") as file:
        os.fsync(file.fileno())


def require_replaceable(directory: Path) -> None:
    """Raise `UserError` up front if `atomic_write` could not replace `directory`."""
    try:
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise UserError(
                f"{directory} already exists and is not an empty directory. Name a new or empty one."
            )
        # Replacing the working directory would leave the user's shell in a deleted directory.
        if directory.resolve() == Path.cwd() or os.path.ismount(directory.resolve()):
            raise UserError(
                f"{directory} is the current directory or a drive's root. Name a new directory inside it."
            )
    except OSError as error:
        raise UserError(f"Cannot write {directory}: {error.strerror}.") from error


def get_or_build_cache_entry(cache_directory: Path, key: str, build: Callable[[Path], None]) -> Path:
    """Return `cache_directory/key`, calling `build` to create it if it is missing or incomplete.

    Only the `_MAX_CACHE_ENTRIES` most recently used entries are kept.
    """
    directory = cache_directory / key
    if _is_entry_intact(directory):
        with suppress(OSError):  # a read-only project must still open
            directory.touch()
        return directory
    shutil.rmtree(directory, ignore_errors=True)
    try:
        with atomic_write(directory) as temporary_path:
            temporary_path.mkdir()
            build(temporary_path)
            (temporary_path / _CHECKSUM_FILE).write_text(_hash_file_sizes(temporary_path))
    except UserError:
        if not _is_entry_intact(directory):  # otherwise another process built the entry first
            raise
    with suppress(OSError):
        _prune_cache(cache_directory)
    return directory


def _hash_file_sizes(directory: Path) -> str:
    return compute_digest({path.name: path.stat().st_size for path in directory.glob("[!.]*")})


def _is_entry_intact(directory: Path) -> bool:
    """Return whether a cache entry matches its checksum, which fails after a power loss or deletion."""
    try:
        return (directory / _CHECKSUM_FILE).read_bytes() == _hash_file_sizes(directory).encode()
    except OSError:
        return False


def _prune_cache(cache_directory: Path) -> None:
    entries = sorted(cache_directory.glob("[!.]*"), key=lambda path: path.stat().st_mtime, reverse=True)
    cutoff_time_s = time.time() - _MAX_TEMPORARY_AGE_S
    orphaned_paths = [
        path for path in cache_directory.glob(f"{PARTIAL_PREFIX}*") if path.stat().st_mtime < cutoff_time_s
    ]
    for path in entries[_MAX_CACHE_ENTRIES:] + orphaned_paths:
        shutil.rmtree(path, ignore_errors=True)
