"""Text formatting of counts, numbers and tables, shared by the CLI, the GUI and reports."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

UNKNOWN = "–"

Table = list[list[str]]  # row 0 is the header


class Section(NamedTuple):
    """A titled table, with the notes that are printed below it."""

    heading: str
    table: Table
    notes: Sequence[str] = ()


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized as needed: "1,200 labels"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_counts(counts: Mapping[str, int]) -> str:
    """Return text such as "3 accepted, 1 no image", or "none" if `counts` is empty."""
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items()) or "none"


def format_with_interval(
    value: float | None, interval: tuple[float, float] | None, *, signed: bool, digits: int = 3
) -> str:
    """Return "value [low, high]", or the value alone if `interval` is None."""
    bounds = format_interval(interval, signed=signed, digits=digits)
    return f"{format_number(value, signed=signed, digits=digits)} {bounds}".rstrip()


def format_interval(interval: tuple[float, float] | None, *, signed: bool = False, digits: int = 3) -> str:
    """Return "[low, high]", or an empty string if `interval` is None."""
    if interval is None:
        return ""
    return f"[{', '.join(format_number(bound, signed=signed, digits=digits) for bound in interval)}]"


def format_number(value: float | None, *, signed: bool = False, digits: int = 3) -> str:
    """Return `value` rounded to `digits` with a Unicode minus sign, or `UNKNOWN` for None."""
    if value is None:
        return UNKNOWN
    return f"{round(value, digits) + 0.0:{'+' * signed}.{digits}f}".replace("-", "−")


def format_sections(intro_lines: Sequence[str], sections: Sequence[Section]) -> list[str]:
    """Return `intro_lines`, followed by each section as lines of plain text."""
    lines = list(intro_lines)
    for heading, table, notes in sections:
        lines += ["", f"{heading}:", *align_columns(table), *notes]
    return lines


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line per row, with cells padded to their column's width."""
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]


def format_markdown_section(section: Section) -> str:
    """Return a level-two heading, a table and a list of the notes, as escaped Markdown."""
    header, *rows = section.table
    lines = [
        f"| {' | '.join(map(escape_markdown, cells))} |" for cells in (header, ["---"] * len(header), *rows)
    ]
    notes = "\n".join(f"- {escape_markdown(note)}" for note in section.notes)
    return "\n\n".join(filter(None, [f"## {section.heading}", "\n".join(lines), notes]))


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\|<*`]|(?<=\])\()", r"\\\1", text)
