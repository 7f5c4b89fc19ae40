#!/usr/bin/env python
"""Regenerate the sections of resources/docs/reference.md that come from the command line and the schemas.

.venv/bin/python resources/scripts/update_reference.py
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from typer.main import get_command

from dopplerlens.app.cli import app
from dopplerlens.core.labels.settings import PRESETS
from dopplerlens.training.recipes import load_recipe

RESOURCES = Path(__file__).parents[1]
REFERENCE_PATH = RESOURCES / "docs" / "reference.md"
COMMON_OPTIONS = ("--project", "--json")  # nearly every command has these, so no row lists them
OPTION_GROUPS = {
    "labels": ("--filter", "--also", "--radar"),
    "recipe": ("--recipe", "--set", "--max-steps", "--train", "--val"),
    "job": ("--device", "--slurm", "--partition", "--minutes", "--gpus", "--cpus", "--account", "--sbatch"),
}


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header_line, *lines = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([header_line, "|---" * len(header) + "|", *lines])


def format_codes(values: Iterable[object]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def walk_commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the full name and the Typer command of everything under `group` that can be run."""
    for name, command in group.commands.items():
        is_group = hasattr(command, "commands")
        if not is_group or command.invoke_without_command:
            yield prefix + name, command
        if is_group:
            yield from walk_commands(command, f"{prefix}{name} ")


def get_option_names(command: Any) -> list[str]:
    return [parameter.opts[0] for parameter in command.params if parameter.param_type_name == "option"]


def format_options(option_names: Sequence[str]) -> str:
    """Return `option_names` as a list in which each complete group of `OPTION_GROUPS` is only named."""
    group_names = [name for name, members in OPTION_GROUPS.items() if set(members) <= set(option_names)]
    omitted_names = {*COMMON_OPTIONS, *(member for name in group_names for member in OPTION_GROUPS[name])}
    listed_names = [f"`{name}`" for name in option_names if name not in omitted_names]
    return ", ".join([*listed_names, *(f"*{name}*" for name in group_names)])


def format_commands() -> str:
    rows = []
    for name, command in walk_commands(get_command(app)):
        arguments = [item.name.upper() for item in command.params if item.param_type_name == "argument"]
        summary = re.split(r"[.:](?:\s|$)", " ".join(command.help.split()))[0]
        rows.append([f"`{' '.join([name, *arguments])}`", summary, format_options(get_option_names(command))])
    group_rows = ([f"*{name}*", format_codes(members)] for name, members in OPTION_GROUPS.items())
    return "\n\n".join(
        [
            format_table(["Command", "Purpose", f"Options, besides {format_codes(COMMON_OPTIONS)}"], rows),
            format_table(["Group", "Options"], group_rows),
        ]
    )


def format_constraints(schema: dict[str, Any]) -> str:
    """Return the choices or the interval that a field's JSON `schema` allows, or "" for any value."""
    if "enum" in schema:
        return format_codes(schema["enum"])
    if "items" in schema:
        return format_constraints(schema["items"])
    lower_bound = schema.get("minimum", schema.get("exclusiveMinimum"))
    upper_bound = schema.get("maximum", schema.get("exclusiveMaximum"))
    if lower_bound is None:
        return ""
    lower_text = f"{'>' if 'exclusiveMinimum' in schema else ''}{lower_bound:,}"
    if upper_bound is None:
        return lower_text if "exclusiveMinimum" in schema else f"≥{lower_text}"
    upper_text = f"{'<' if 'exclusiveMaximum' in schema else ''}{upper_bound:,}"
    step_text = f", by {schema['multipleOf']}" if "multipleOf" in schema else ""
    return f"{lower_text}–{upper_text}{step_text}"


def format_setting_rows(presets: Sequence[msgspec.Struct]) -> Iterator[tuple[str, str, str]]:
    """Yield each field of the struct that `presets` share: its name, its constraints and its values."""
    struct_type = type(presets[0])
    properties = msgspec.json.schema(struct_type)["$defs"][struct_type.__name__]["properties"]
    for field in msgspec.structs.fields(struct_type):
        values = [json.dumps(getattr(preset, field.name)).replace('"', "") for preset in presets]
        value_text = values[0] if len(set(values)) == 1 else " / ".join(values)
        yield f"`{field.encode_name}`", format_constraints(properties[field.encode_name]), value_text


def format_filters() -> str:
    rows = ([f"`{name}`", *row] for name, rule in PRESETS.items() for row in format_setting_rows([rule]))
    return format_table(["Filter", "Setting", "Range", "Value"], rows)


def format_recipes() -> str:
    """Return a table per model kind, after one of the rows that are the same for every kind."""
    rows_by_title = {}
    for directory in sorted((RESOURCES / "recipes").iterdir()):
        paths = sorted(directory.glob("*.toml"))
        presets = [load_recipe(directory.name, str(path)) for path in paths]
        title = f"`{directory.name}`: " + " / ".join(f"`{path.stem}`" for path in paths)
        rows_by_title[title] = list(format_setting_rows(presets))
    first_rows, *other_tables = rows_by_title.values()
    shared_rows = [row for row in first_rows if all(row in rows for rows in other_tables)]
    tables = [format_table(["Setting", "Range", "Every model"], shared_rows)]
    for title, rows in rows_by_title.items():
        tables.append(
            format_table(["Setting", "Range", title], (row for row in rows if row not in shared_rows))
        )
    return "\n\n".join(tables)


def render_reference() -> str:
    """Return the text of `REFERENCE_PATH`, with the body of each generated section replaced."""
    sections = {
        "Commands": format_commands(),
        "Filter settings": format_filters(),
        "Recipe settings": format_recipes(),
    }
    text = REFERENCE_PATH.read_text("utf-8")
    for heading, body in sections.items():
        before, marker, after = text.partition(f"\n## {heading}\n")
        text = before + marker + f"\n{body}\n" + after[after.index("\n## ") :]
    return text


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), "utf-8")
