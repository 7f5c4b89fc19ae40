"""The `validate` command: check the sensor settings against the data, and store corrections."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from dopplerlens.app.cli import options
from dopplerlens.app.cli.console import (
    open_project_with_progress,
    print_result,
    print_warnings,
    show_progress_bar,
)
from dopplerlens.core.utils.errors import UserError

if TYPE_CHECKING:
    from dopplerlens.core import Project
    from dopplerlens.core.datasets.sensor_settings import Override
    from dopplerlens.core.datasets.validation.offsets import SensorOffsets
    from dopplerlens.core.datasets.validation.samples import Finding

_MAX_FIXES_PER_RIG = 8


def validate_sensors(
    data: options.Data,
    fix: Annotated[
        bool, Option("--fix", help="Store the settings that fit the data in the project.")
    ] = False,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="[SENSOR.]KEY=VALUE",
            help="Store this sensor setting in the project. Repeatable.",
        ),
    ] = None,
    ignored_checks: Annotated[
        list[str] | None, Option("--ignore", metavar="CAUSE", help="Never refuse for this cause. Repeatable.")
    ] = None,
    reset: Annotated[bool, Option("--reset", help="Remove the stored settings first.")] = False,
    offsets: Annotated[
        bool, Option("--offsets", help="Also estimate yaw and time offsets. With --fix, store them.")
    ] = False,
    camera: options.Camera = None,
    scenes: options.Scenes = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Check every radar's settings against its data. The dataset stays as it is."""
    from dopplerlens.core.datasets.sensor_settings import ALL, RIG, Override, read_overrides, save_overrides
    from dopplerlens.core.datasets.validation.validator import (
        MisconfiguredSensorError,
        list_rigs,
        save_fix,
        validate_dataset,
    )

    if (camera or scenes) and not offsets:
        raise UserError("--camera and --scene need --offsets.")
    project = open_project_with_progress(data, project_directory)
    rigs = list_rigs(project.dataset)
    overrides = [_parse_override(assignment, project) for assignment in assignments or ()]
    if ignored_checks:
        causes = [*(() if reset else rigs[0].settings.ignored_checks), *ignored_checks]
        overrides.append(Override(ALL, RIG, "ignored_checks", sorted(set(causes))))
    if overrides or reset:
        save_overrides(project.folder, overrides, reset=reset)
        project = open_project_with_progress(data, project.folder)
    fixed_findings: list[Finding] = []
    while True:
        try:
            warnings = validate_dataset(project.dataset)
            break
        except MisconfiguredSensorError as error:
            if not (fix and error.finding.settings) or len(fixed_findings) == _MAX_FIXES_PER_RIG * len(rigs):
                raise
            save_fix(project.dataset, project.folder, error.finding, error.rig)
            fixed_findings.append(error.finding)
            project = open_project_with_progress(data, project.folder)
    print_warnings(warnings)
    estimated_offsets = _estimate_offsets(project, scenes, camera, fix) if offsets else None
    stored_overrides = read_overrides(project.folder).overrides
    has_settings = any(rig.radars for rig in rigs)
    lines = [
        *(f"Fixed: {finding.evidence}" for finding in fixed_findings),
        "The sampled sweeps do not contradict the settings."
        if has_settings
        else "This dataset has no radar settings to check.",
        *(estimated_offsets.format_lines() if estimated_offsets else ()),
        *(f"Stored in the project: {override.format_line()}" for override in stored_overrides),
    ]
    print_result(
        {
            "fixed": fixed_findings,
            "warnings": warnings,
            "offsets": estimated_offsets,
            "overrides": stored_overrides,
        },
        lines,
        as_json,
    )


def _estimate_offsets(
    project: Project, scene_names: list[str] | None, camera: str | None, should_save: bool
) -> SensorOffsets:
    from dopplerlens.core.datasets.validation.offsets import save_offsets
    from dopplerlens.core.labels.settings import LabelSettings

    scene = project.scenes(scene_names or ())[0]
    cameras = LabelSettings(cameras=(camera,) if camera else ()).resolve_cameras(project.dataset)
    with show_progress_bar() as progress:
        offsets = project.estimate_offsets(scene, cameras[0], progress)
    if should_save:
        save_offsets(project.dataset, project.folder, scene, offsets)
    return offsets


def _parse_override(assignment: str, project: Project) -> Override:
    """Parse `[SENSOR.]KEY=VALUE`. Without a sensor, a radar's key applies to every radar."""
    from dopplerlens.core.datasets.sensor_settings import ALL, RIG, Override, RigSettings, SensorSettings

    target, separator, value = (part.strip() for part in assignment.partition("="))
    sensor, _, key = target.rpartition(".")
    rig = project.dataset.get_rig(project.dataset.scenes[0])
    if not separator:
        raise UserError(f"--set {assignment} has no value. Write it like --set doppler_unit=kmh.")
    if not rig.radars:
        raise UserError("This dataset has no radar settings.")
    if key in RigSettings.__struct_fields__ and getattr(rig.settings, key) is None:
        raise UserError(f"This format has no setting {key}.")
    sensors = [
        *project.dataset.radars,
        *(project.dataset.cameras if key in SensorSettings.__struct_fields__ else ()),
    ]
    if sensor and sensor not in sensors:
        raise UserError(f"{sensor} has no setting {key}. Name one of {', '.join(sensors)}.")
    if key in RigSettings.__struct_fields__:
        return Override(ALL, RIG, key, value)
    return Override(ALL, ALL if key == "doppler_period_mps" else sensor or ALL, key, value)
