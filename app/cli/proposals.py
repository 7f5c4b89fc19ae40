"""Commands for an external detector's centres, which the overlay can show instead of the baseline's."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from dopplerlens.app.cli import options
from dopplerlens.app.cli.console import (
    open_project_with_progress,
    print_result,
    print_warnings,
    show_progress_bar,
)

app = Typer(help="Import, list and remove a detector's centres.", no_args_is_help=True, rich_markup_mode=None)


@app.command("import")
def import_sheet(
    data: options.Data,
    sheet: Annotated[
        Path, Argument(help="CSV with frame, x_m, y_m, and optionally z_m and score, in the radar's frame.")
    ],
    name: Annotated[str, Option(help="By default the file's.", show_default=False)] = "",
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Keep a sheet's centres in the project, all or none."""
    from dopplerlens.core.radar.imported_proposals import import_centres

    project = open_project_with_progress(data, project_directory)
    with show_progress_bar() as progress:
        imported, warnings = import_centres(project.dataset, project.folder, sheet, name, progress)
    print_warnings(warnings)
    document = {"name": imported.name, "frames": imported.frames, "centres": imported.centres}
    print_result(document | {"warnings": warnings}, [f"Imported {imported.description}."], as_json)


@app.command("list")
def list_imported_centres(
    data: options.Data, project_directory: options.ProjectDirectory = None, as_json: options.Json = False
) -> None:
    """List the imported centres."""
    from dopplerlens.core.radar.imported_proposals import list_centres

    imports = list_centres(open_project_with_progress(data, project_directory).folder)
    print_result(
        imports, [imported.description for imported in imports] or ["No centres have been imported."], as_json
    )


@app.command("remove")
def remove_imported_centres(
    data: options.Data,
    name: Annotated[str, Argument(help="As `proposals list` shows it.")],
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Remove imported centres from the project. Their sheet stays."""
    from dopplerlens.core.radar.imported_proposals import remove_centres

    remove_centres(open_project_with_progress(data, project_directory).folder, name)
    print_result({"removed": name}, [f"Removed {name}."], as_json)
