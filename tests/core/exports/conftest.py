from dataclasses import replace

import pytest

from dopplerlens.core.exports.export import export_labels
from dopplerlens.core.exports.selection import ExportOptions
from dopplerlens.core.project import open_project
from dopplerlens.core.utils.progress import ignore_progress
from dopplerlens.core.verdicts.log import VerdictLog


@pytest.fixture(scope="session")
def indexed_project(simulated, tmp_path_factory):
    return open_project(simulated, tmp_path_factory.mktemp("exports") / "it's a [project]")


@pytest.fixture
def project(indexed_project, tmp_path):
    """Return a project with an empty verdict log and the session's index and label cache.

    The index and the labels are shared because they take longer to build than an export.
    """
    return replace(indexed_project, verdicts=VerdictLog(tmp_path / "verdicts.sqlite", "tester"))


@pytest.fixture
def export(project, tmp_path):
    """Return a function that exports `source` and returns the output path and the manifest."""

    def run_export(
        kind,
        max_labels=None,
        *,
        name=None,
        target="ground",
        progress=ignore_progress,
        source=project,
        **options,
    ):
        output_path = tmp_path / "exports" / (name or kind)
        labels = (source.dataset, source.label(), source.verdicts)
        return output_path, export_labels(
            *labels,
            kind,
            output_path,
            target,
            progress,
            max_labels,
            filter_name="default",
            options=ExportOptions(**options),
        )

    return run_export


@pytest.fixture
def labels(project):
    """Return the kept pixel labels of a frame that has an earlier image."""
    scene_data = next(project.dataset.drives(project.dataset.scenes))
    reviewed = project.reviewed(project.frame(scene_data.frames[-1].id))
    return [row.label for row in reviewed[1:] if row.label.kept]
