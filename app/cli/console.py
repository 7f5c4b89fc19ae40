"""Console output for commands: progress bars, warnings, and results as text or JSON."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from dopplerlens.core.utils.progress import Progress, ignore_progress

if TYPE_CHECKING:
    from dopplerlens.core import LabelSettings, Project


@contextmanager
def show_progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=1, visible=False)
        yield lambda stage, fraction: bar.update(task, description=stage, completed=fraction, visible=True)


def open_project_with_progress(
    dataset_path: Path, project_directory: Path | None, reviewer: str | None = None
) -> Project:
    from dopplerlens.core import open_project
    from dopplerlens.core.datasets.formats import list_dataset_choices
    from dopplerlens.core.utils.files import expand_user_path

    with show_progress_bar() as progress:
        project = open_project(dataset_path, project_directory, reviewer, progress)
    other_paths = sorted(
        set(list_dataset_choices(expand_user_path(dataset_path)).values()) - {expand_user_path(dataset_path)}
    )
    print_warnings([f"This opens the {project.dataset.format} data, and not {path}." for path in other_paths])
    return project


def validate_table_output(project: Project, output_path: Path | None) -> Path | None:
    """Validate a table's `output_path` before the slow computation of its rows, and return it."""
    from dopplerlens.core.utils.database import get_table_format

    if output_path is not None:
        get_table_format(output_path := project.checked_output(output_path))
    return output_path


def print_result(document: object, lines: list[str], as_json: bool) -> None:
    """Print `document` as JSON if `as_json` is true, and otherwise `lines`."""
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(document)).decode() if as_json else "\n".join(lines))


def print_result_with_filter(
    project: Project, settings: LabelSettings | None, document: object, lines: list[str], as_json: bool
) -> None:
    """Call `print_result`, adding the filter of `settings` as a last line and as the JSON key `filter`.

    `settings` is None where no pixel labels were involved, and then nothing is added.
    """
    import msgspec

    from dopplerlens.core.labels.settings import describe_settings, get_filter_name

    if settings is not None:
        document = msgspec.to_builtins(document) | {
            "filter": get_filter_name(settings.filter, project.filters)
        }
        lines = [*lines, describe_settings(settings.adapt_to_dataset(project.dataset), project.filters)]
    print_result(document, lines, as_json)


def print_warnings(messages: list[str], max_count: int = 10) -> None:
    for message in messages[:max_count]:
        print(f"Warning: {message}", file=sys.stderr)
    if len(messages) > max_count:
        print(f"Warning: {len(messages) - max_count:,} more; --json lists them.", file=sys.stderr)
