"""Normalization of parameters that accept one name or several."""

from collections.abc import Iterable

from msgspec import Struct, structs


def normalize_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Return `names` as a tuple. A string is one name, and an empty string is none."""
    if isinstance(names, str):
        return (names,) if names else ()
    return tuple(names)


def normalize_name_fields(struct: Struct, *fields: str) -> None:
    """Apply `normalize_names` to `fields` of a frozen struct, from its `__post_init__`."""
    for field in fields:
        structs.force_setattr(struct, field, normalize_names(getattr(struct, field)))
