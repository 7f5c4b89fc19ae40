"""Build the command-line arguments that select a project and its label settings."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from dopplerlens.core.labels.settings import LabelSettings, format_filter
from dopplerlens.core.project import Project
from dopplerlens.core.utils.files import get_data_home


def format_options(options: Mapping[str, Iterable[object]]) -> list[str]:
    """Return `--name value` for each value that is not None."""
    pairs = ((name, value) for name, values in options.items() for value in values if value is not None)
    return [argument for name, value in pairs for argument in (f"--{name}", str(value))]


def get_data_directory(project: Project) -> Path:
    """Return a path that opens this dataset, even if its root contains several versions."""
    version = project.dataset.root / project.dataset.version
    return version if version.is_dir() else project.dataset.root


def build_project_arguments(project: Project) -> list[str]:
    is_default = project.folder.parent == (get_data_home() / "projects").absolute()
    return [
        str(get_data_directory(project)),
        *format_options({"project": [] if is_default else [project.folder]}),
    ]


def build_label_arguments(project: Project, settings: LabelSettings) -> list[str]:
    """Return the options that select the filters and sensors of `settings`.

    They include default values and name no saved preset, so that a recorded command gives the same labels
    after the project's settings or presets change. `--source` is the caller's, since evaluation has none.
    """
    is_default_camera = list(settings.resolve_cameras(project.dataset)) == list(project.dataset.cameras[:1])
    return format_options(
        {
            "filter": [format_filter(settings.filter)],
            "camera": [] if is_default_camera else settings.cameras,
            "radar": settings.radars or ["facing"],
            "also": settings.occlusion_filters or ["none"],
        }
    )
