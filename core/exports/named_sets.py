"""Named sets: the label ids of a failure slice, saved in the project for review and export."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

import duckdb
from msgspec import Struct

from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.utils.database import Connection, build_parquet_source, connect
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, compute_digest, remove_directory_atomically
from dopplerlens.core.utils.formatting import format_count

SetKind = Literal["pixel", "scene"]

MAX_SET_NAME_LENGTH = 120
_FORMAT = 1
_METADATA_FILENAME = "set.json"
_IDS_FILE_STEM = "ids"
_KIND_DESCRIPTIONS = {"pixel": "pixel labels", "scene": "scene questions"}
_CORRUPT_SET_HINT = "Restore it from a backup, or remove the set."


class NamedSetMetadata(Struct, frozen=True, kw_only=True):
    """The contents of set.json. The field names are stored keys."""

    format: int = _FORMAT
    name: str
    kind: SetKind
    count: int  # of labels, or of windows
    about: str  # a description of the failure slice
    run: str  # the directory of the run whose failures it lists
    view: str  # the label source for a pixel model, or the prediction path for a scene model
    where: dict[str, Any]  # the fields of the failure slice that it was saved from
    settings: LabelSettings  # its source is `view`, and its cameras are those of the labels
    scenes: tuple[str, ...]  # by name

    @property
    def text(self) -> str:
        noun = "window" if self.kind == "scene" else "radar label" if self.view == "radar" else "box label"
        return format_count(self.count, noun)


class NamedSet(NamedTuple):
    """A named set's metadata, and the directory that holds its label ids."""

    metadata: NamedSetMetadata
    directory: Path

    def load_id_table(self, database: Connection) -> None:
        """Create the table `in_set`, which holds the set's label ids."""
        try:
            database.execute(
                "CREATE TABLE in_set AS SELECT id FROM "
                f"{build_parquet_source(self.directory, _IDS_FILE_STEM)}"
            )
        except duckdb.Error as error:
            raise UserError(f"Cannot read the labels in {self.directory}. {_CORRUPT_SET_HINT}") from error

    def resolve_settings(self, requested_settings: LabelSettings) -> LabelSettings:
        """Return the set's settings, or raise `UserError` if `requested_settings` conflict with them."""
        if requested_settings not in (
            LabelSettings(),
            LabelSettings(
                source=self.metadata.settings.source, unwrap_doppler=self.metadata.settings.unwrap_doppler
            ),
            self.metadata.settings,
        ):
            raise UserError(
                "A set fixes its label source, filter and sensors. "
                "Leave out --source, --filter, --camera, --radar and --also."
            )
        return self.metadata.settings

    def read_label_ids(self) -> list[str]:
        with connect() as database:
            self.load_id_table(database)
            return [label_id for (label_id,) in database.execute("FROM in_set").fetchall()]

    def read_frame_ids(self) -> set[str]:
        return {LabelId.from_string(label_id).frame for label_id in self.read_label_ids()}


def validate_set_name(project_directory: Path, name: str) -> str:
    """Return `name` stripped of outer whitespace, or raise `UserError` if it is invalid or in use."""
    name = name.strip()
    if not name or not name.isprintable() or len(name) > MAX_SET_NAME_LENGTH:
        raise UserError(f"Name the set with one line of up to {MAX_SET_NAME_LENGTH} characters.")
    if _get_set_directory(project_directory, name).exists():
        raise UserError(f"There is already a set called {name}. Choose another name.")
    return name


def write_set(project_directory: Path, metadata: NamedSetMetadata, write_ids: Callable[[Path], None]) -> None:
    """Store a set atomically. `write_ids` writes a Parquet file with an `id` column to the given path."""
    with atomic_write(_get_set_directory(project_directory, metadata.name)) as temporary_directory:
        save_document(temporary_directory / _METADATA_FILENAME, metadata)
        write_ids(temporary_directory / f"{_IDS_FILE_STEM}.parquet")


def list_sets(project_directory: Path, error_messages: list[str] | None = None) -> list[NamedSetMetadata]:
    """Return the sets sorted by name. Unreadable sets are skipped, and reported in `error_messages`."""
    named_sets = []
    for directory in (project_directory / "sets").glob("[!.]*/"):
        try:
            named_sets.append(
                read_document(directory / _METADATA_FILENAME, NamedSetMetadata, _FORMAT, _CORRUPT_SET_HINT)
            )
        except UserError as error:
            if error_messages is not None:
                error_messages.append(str(error))
    return sorted(named_sets, key=lambda metadata: metadata.name.casefold())


def open_set(project_directory: Path, name: str, kind: SetKind | None = None) -> NamedSet:
    directory = _require_set_directory(project_directory, name)
    metadata = read_document(directory / _METADATA_FILENAME, NamedSetMetadata, _FORMAT, _CORRUPT_SET_HINT)
    if kind and metadata.kind != kind:
        actual = _KIND_DESCRIPTIONS[metadata.kind]
        expected = _KIND_DESCRIPTIONS[kind]
        raise UserError(
            f"The set {name} holds {actual}, not {expected}. Export it with --kind {metadata.kind}."
        )
    return NamedSet(metadata, directory)


def remove_set(project_directory: Path, name: str) -> None:
    directory = _require_set_directory(project_directory, name)
    try:
        with suppress(FileNotFoundError):  # another process removed it first
            remove_directory_atomically(directory)
    except OSError as error:
        raise UserError(f"Cannot remove {directory}: {error.strerror}.") from error


def make_unique_set_name(project_directory: Path, preferred_name: str) -> str:
    """Return a valid, unused set name: `preferred_name`, with a numeric suffix if needed."""
    stem = (
        "".join(filter(str.isprintable, " ".join(preferred_name.split())))[: MAX_SET_NAME_LENGTH - 8].strip()
        or "Set"
    )
    names = (stem if number == 1 else f"{stem} {number}" for number in count(1))
    return next(name for name in names if not _get_set_directory(project_directory, name).exists())


def _get_set_directory(project_directory: Path, name: str) -> Path:
    """Return the set's directory, named by a hash since `name` may not be a valid filename."""
    return project_directory / "sets" / compute_digest(ascii(name.strip()))


def _require_set_directory(project_directory: Path, name: str) -> Path:
    if not _get_set_directory(project_directory, name).is_dir():
        names = ", ".join(metadata.name for metadata in list_sets(project_directory))
        hint = f"Choose one of: {names}." if names else "Save one from the cases under Evaluate."
        raise UserError(f"There is no set called {name}. {hint}")
    return _get_set_directory(project_directory, name)
