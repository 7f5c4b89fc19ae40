"""Versioned JSON documents, as stored in project and run directories."""

from contextlib import suppress
from pathlib import Path

import msgspec

from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, check_file_size, flush_to_disk
from dopplerlens.core.utils.input_limits import MAX_TABLE_BYTES


class _FormatHeader(msgspec.Struct):
    format: int


def save_document(path: Path, document: msgspec.Struct) -> None:
    """Write `document` to `path` atomically, as indented JSON."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
        flush_to_disk(temporary_path)


def check_format_version(path: Path, version: int, max_version: int) -> None:
    """Raise `UserError` if the format `version` of the file at `path` exceeds `max_version`."""
    if version > max_version:
        raise UserError(f"{path} was written by a newer Dopplerlens. Upgrade to open it.")


def check_existing_format_version(path: Path, max_version: int) -> None:
    """Raise `UserError` if `path` exists with a format version above `max_version`."""
    with suppress(OSError, ValueError, msgspec.DecodeError):  # a missing or corrupt file may be replaced
        check_format_version(
            path, msgspec.json.decode(path.read_bytes(), type=_FormatHeader).format, max_version
        )


def read_document[Document: msgspec.Struct](
    path: Path, document_type: type[Document], max_version: int, hint: str
) -> Document:
    """Decode the JSON file at `path` as `document_type`, or raise `UserError`.

    `max_version` is the latest format that `document_type` supports. `hint` is appended to the error message
    for an unreadable file.
    """
    try:
        check_file_size(path, MAX_TABLE_BYTES)
        content = path.read_bytes()
        check_format_version(path, msgspec.json.decode(content, type=_FormatHeader).format, max_version)
        return msgspec.json.decode(content, type=document_type)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', error)}. {hint}") from error
