"""Datasets, labels and review, without Qt or torch. Start with `open_project`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dopplerlens.core.labels.settings import ConsensusFilter, LabelSettings, PaperFilter
    from dopplerlens.core.project import Project, open_project
    from dopplerlens.core.utils.errors import UserError
    from dopplerlens.core.verdicts.pixel_verdicts import judge

__all__ = ["ConsensusFilter", "LabelSettings", "PaperFilter", "Project", "UserError", "judge", "open_project"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `dopplerlens --help` loads neither NumPy nor DuckDB.
    if name in __all__:
        for path in ("utils.errors", "labels.settings", "verdicts.pixel_verdicts", "project"):
            if hasattr(module := import_module(f"{__name__}.{path}"), name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
