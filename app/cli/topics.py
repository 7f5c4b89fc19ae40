"""The command that lists a bag's topics and stores the choice among them."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dopplerlens.app.cli import options
from dopplerlens.app.cli.console import open_project_with_progress, print_result, print_warnings
from dopplerlens.core.utils.errors import UserError


def configure_topics(
    data: options.Data,
    radars: Annotated[
        list[str] | None,
        Option("--radar", metavar="TOPIC", help="Repeat for several; the first defines the frames."),
    ] = None,
    cameras: Annotated[
        list[str] | None, Option("--camera", metavar="TOPIC", help="Repeat for several, or say none.")
    ] = None,
    poses: Annotated[
        str | None,
        Option(metavar="TOPIC", help="A TF or odometry topic, or none to estimate them from radar."),
    ] = None,
    doppler_field: Annotated[
        str | None, Option(metavar="FIELD", help="The radars' field with the relative radial velocity.")
    ] = None,
    camera_info: Annotated[str | None, Option(metavar="TOPIC", help="The first camera's CameraInfo.")] = None,
    rectified: Annotated[
        bool | None,
        Option("--rectified/--raw", help="The first camera's images. By default as the topic's name says."),
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="Store this file's topics and calibration in the project.")
    ] = None,
    reset: Annotated[bool, Option("--reset", help="Forget the stored choice.")] = False,
    out: Annotated[
        Path | None, Option(help="Write the choice as JSON, for --calibration on other bags.")
    ] = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """List a bag's topics, or choose the ones to use. The project stores the choice."""
    from dopplerlens.core.datasets.bags import choices
    from dopplerlens.core.datasets.bags import settings as bag_settings
    from dopplerlens.core.datasets.bags.discovery import BagDirectory, BagSettingsError
    from dopplerlens.core.datasets.bags.reader import resolve_rigs
    from dopplerlens.core.datasets.formats import find_dataset

    if not isinstance(bags := find_dataset(data), BagDirectory):
        raise UserError(f"{data} is not a bag, so it has no topics.")
    try:
        project_directory = open_project_with_progress(data, project_directory).folder
    except BagSettingsError as error:
        project_directory = error.project_directory

    settings = (
        bag_settings.AUTOMATIC_SETTINGS if reset else bag_settings.read_project_settings(project_directory)
    )
    if calibration:
        settings = bag_settings.merge_settings(settings, bag_settings.read_settings(calibration))
    settings = bag_settings.choose_topics(settings, radars or None, cameras or None, poses)
    if doppler_field:
        settings = choices.set_radar_field(settings, doppler_field)
    if camera_keys := {
        key: value
        for key, value in [("camera_info", camera_info), ("rectified", rectified)]
        if value is not None
    }:
        settings = choices.set_camera_keys(settings, **camera_keys)
    is_changed = any([radars, cameras, poses, doppler_field, camera_keys, calibration, reset])

    rig = None
    problem = ""
    try:
        recording, rig = resolve_rigs(bags.root, bags.load_contents(), project_directory, settings)[0][0]
    except BagSettingsError as error:
        # A choice that leaves another one open is stored, so that they can be made one at a time.
        if out or (is_changed and not (error.is_ambiguity or reset)):
            raise
        recording = error.recording
        problem = str(error)
    if is_changed:
        bag_settings.save_project_settings(project_directory, settings)
    if out:
        output_path = open_project_with_progress(data, project_directory).checked_output(out)
        choices.TopicChooser(bags.root, recording, project_directory).export_settings(settings, output_path)

    rows = choices.list_topic_rows(recording, rig)
    width = max(len(row.topic) for row in rows)
    lines = [
        f"{row.topic:<{width}}  {row.type}, {row.messages:,} messages, {row.details}"
        + f", in {row.frame}" * bool(row.frame)
        + f"  ← {row.used_as}" * bool(row.used_as)
        for row in rows
    ]
    warnings = [problem] if problem else rig.limitations if rig else []
    print_result(
        {"recording": recording.signature.name, "topics": rows, "warnings": warnings}, lines, as_json
    )
    print_warnings(warnings)
