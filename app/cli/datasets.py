"""Commands that open a dataset in the GUI, and that describe, extend, calibrate and simulate datasets."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option, Typer

from dopplerlens.app.cli import options
from dopplerlens.app.cli.console import (
    open_project_with_progress,
    print_result,
    print_warnings,
    show_progress_bar,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.formatting import format_count

app = Typer()

ModelName = Annotated[
    str | None, Option("--model", help="camera, a run directory, or a Hugging Face name or directory.")
]


@app.command("info")
def print_dataset_info(
    data: options.Data, project_directory: options.ProjectDirectory = None, as_json: options.Json = False
) -> None:
    """Summarize a dataset's contents and its missing files."""
    from msgspec import structs

    from dopplerlens.core.datasets.summary import summarize_dataset
    from dopplerlens.core.datasets.validation.validator import remove_validation

    project = open_project_with_progress(data, project_directory)
    summary = summarize_dataset(project.dataset)
    (scene_data,) = remove_validation(project.dataset).drives(project.dataset.scenes[:1], (), boxes=False)
    lines = [
        *summary.format_lines(),
        f"First frame: {scene_data.frames[0].id}",
        f"Project: {project.folder}",
    ]
    extras = {"first_frame": scene_data.frames[0].id, "project": str(project.folder)}
    print_result(structs.asdict(summary) | extras, lines, as_json)


@app.command("link")
def link_directories(
    data: options.Data,
    directories: Annotated[
        list[Path],
        Argument(metavar="FOLDER...", help="The K-Radar repository, radar points, labels or more sequences."),
    ],
    remove: Annotated[bool, Option("--remove", help="Unlink these directories.")] = False,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Link other directories that hold parts of a K-Radar download."""
    from dopplerlens.core.datasets.kradar.discovery import (
        link_directory,
        read_linked_directories,
        unlink_directory,
    )
    from dopplerlens.core.datasets.kradar.reader import NoLabelsError

    try:
        linked_project_directory = open_project_with_progress(data, project_directory).folder
    except NoLabelsError as error:  # the directories being linked may contain the labels
        linked_project_directory = error.project
    linked_contents: dict[str, list[str]] = {}
    for directory in directories:
        if remove:
            unlink_directory(linked_project_directory, directory)
        else:
            linked_contents[str(directory)] = link_directory(linked_project_directory, directory)
        if not as_json:  # print now, since a later directory may be rejected
            print(
                f"Forgot {directory}"
                if remove
                else f"Linked {directory}: {', '.join(linked_contents[str(directory)])}"
            )
    if as_json:
        print_result(
            {
                "found": linked_contents,
                "linked": list(map(str, read_linked_directories(linked_project_directory))),
            },
            [],
            as_json,
        )


def configure_calibration(
    data: options.Data,
    use: Annotated[str | None, Option(metavar="NAME", help="Use this saved calibration.")] = None,
    use_original: Annotated[bool, Option("--own", help="Use the dataset's own calibration.")] = False,
    save: Annotated[
        str | None, Option(metavar="NAME", help="Save the offset below as this calibration, and use it.")
    ] = None,
    yaw_deg: Annotated[
        float | None, Option(help="Turn the camera right, from where the dataset puts it.")
    ] = None,
    pitch_deg: Annotated[float | None, Option(help="Tilt it up.")] = None,
    roll_deg: Annotated[float | None, Option(help="Roll it clockwise.")] = None,
    right_m: Annotated[float | None, Option(help="Move it right.")] = None,
    down_m: Annotated[float | None, Option(help="Move it down.")] = None,
    forward_m: Annotated[float | None, Option(help="Move it forward.")] = None,
    camera: options.Camera = None,
    scenes: options.Scenes = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Save, list or choose corrected calibrations. The dataset stays as it is."""
    from dopplerlens.core.datasets import calibration
    from dopplerlens.core.labels.settings import LabelSettings

    values = (yaw_deg, pitch_deg, roll_deg, right_m, down_m, forward_m)
    offset = calibration.ExtrinsicOffset(*(value or 0 for value in values))
    has_offset = set(values) != {None}
    if sum([use is not None, use_original, save is not None]) > 1:
        raise UserError("Choose one of --use, --own and --save.")
    if save is None and (has_offset or camera or scenes):
        raise UserError("Name the calibration for this offset with --save NAME.")
    if save is not None and not has_offset:  # a zero offset would overwrite the saved one
        raise UserError(f"Give an offset to save, such as --yaw-deg 0.4, or choose {save} with --use.")
    project = open_project_with_progress(data, project_directory)
    if save is not None:
        scene_names = [scene.name for scene in project.scenes(scenes)] if scenes else [calibration.ALL_SCENES]
        for camera_name in LabelSettings(cameras=(camera,) if camera else ()).resolve_cameras(
            project.dataset
        ):
            for scene_name in scene_names:
                calibration.save_extrinsic_offset(project.folder, save, camera_name, scene_name, offset)
    elif use is not None or use_original:
        calibration.set_active_calibration(project.folder, use or "")
    calibrations = calibration.read_calibrations(project.folder)
    hints = ["`dopplerlens review status` lists any verdicts that this made stale."] * (save is not None)
    print_warnings([calibrations.warning] if calibrations.warning else [])
    print_result(calibrations, [*calibrations.format_lines(), *hints], as_json)


def simulate_dataset(
    out: Annotated[Path, Argument(help="A new or empty directory.")],
    layout: Annotated[Literal["nuscenes", "kradar"], Option("--format", case_sensitive=False)] = "nuscenes",
    scenes: Annotated[int | None, Option(help="How many drives: 5 unless given.")] = None,
    seed: int = 0,
    seconds: Annotated[float | None, Option(help="The length of each drive: 10 unless given.")] = None,
    image_width: Annotated[int | None, Option(help="For nuscenes: 800 unless given.")] = None,
    points: Annotated[int | None, Option(help="For kradar: in each sweep, 10,135 unless given.")] = None,
    no_images: Annotated[bool, Option("--no-images", help="For kradar: radar and labels only.")] = False,
    tracks: Annotated[
        Path | None, Option(help="For kradar: follow this K-Radar label directory's tracks.")
    ] = None,
    sequence: Annotated[list[int] | None, Option(help="With --tracks: only this one. Repeatable.")] = None,
    poses: Annotated[Path | None, Option(help="With --tracks: a directory with K-Radar's odometry.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write simulated drives, with known answers, in a real layout."""
    from dopplerlens.core.simulator import simulate_kradar, simulate_nuscenes

    if layout == "kradar" and image_width is not None:
        raise UserError("K-Radar's images have one size. Leave out --image-width.")
    kradar_options = {"points": points, "tracks": tracks, "sequences": sequence, "poses": poses}
    if layout == "nuscenes" and (no_images or _drop_none_values(kradar_options)):
        raise UserError("--points, --no-images, --tracks, --sequence and --poses need --format kradar.")
    if tracks and (scenes, seconds) != (None, None):
        raise UserError("Real tracks have their own number and length. Choose among them with --sequence.")
    scene_count = 5 if scenes is None else scenes
    options = _drop_none_values(
        {"scenes": scene_count, "seconds": seconds, "image_width": image_width, **kradar_options}
    )
    with show_progress_bar() as progress:
        if layout == "kradar":
            scene_count = simulate_kradar(out, seed=seed, images=not no_images, progress=progress, **options)
        else:
            simulate_nuscenes(out, seed=seed, progress=progress, **options)
    document = {"format": layout, "scenes": scene_count, "seed": seed, "out": str(out)}
    attribution = ["The tracks are K-Radar's, and its licence applies: see simulated.json."] * bool(tracks)
    print_result(
        document, [f"Wrote {format_count(scene_count, 'simulated drive')} to {out}", *attribution], as_json
    )


def _drop_none_values(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def run_default_command(context: Context) -> None:
    """Turn automotive radar into motion labels for camera models. With no command, opens the window."""
    if context.invoked_subcommand is None:
        _show_window(None)


def open_dataset(
    data: options.Data,
    project_directory: options.ProjectDirectory = None,
    model: ModelName = None,
    reviewer: options.Reviewer = None,
) -> None:
    """Open a dataset in the window."""
    from dopplerlens.core.datasets.formats import MultipleVersionsError, find_dataset

    try:
        find_dataset(data)
    except MultipleVersionsError:
        if not _has_display():  # otherwise the window offers the choice
            raise
    _show_window(data, project_directory, model, reviewer)


def run_demo(project_directory: options.ProjectDirectory = None, model: ModelName = None) -> None:
    """Simulate a few drives once, label them, and open the window."""
    from dopplerlens.app.demo import ensure_demo_dataset
    from dopplerlens.core.labels.settings import describe_settings

    with show_progress_bar() as progress:
        data = ensure_demo_dataset(progress)
    project = open_project_with_progress(data, project_directory)
    with show_progress_bar() as progress:
        summary = project.label(progress=progress).summary
    print(f"Labelled {summary.frames} simulated frames in {data}: {summary.kept:,} labels kept.")
    print(describe_settings(project.label_settings, project.filters))
    if _has_display():
        _show_window(data, project_directory, model)
        return
    from dopplerlens.app.rendering.frame_image import save_frame_image

    (scene_data,) = project.dataset.drives(project.dataset.scenes[:1])
    image_path = project.folder / "overlay.png"
    save_frame_image(project, project.frame(scene_data.frames[1].id), image_path)
    print(f"There is no display for the window. An overlay image is at {image_path}")


def _has_display() -> bool:
    if os.environ.get("QT_QPA_PLATFORM") in ("offscreen", "minimal"):
        return False
    return sys.platform != "linux" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))
    )


def _show_window(
    dataset_path: Path | None,
    project_directory: Path | None = None,
    model: str | None = None,
    reviewer: str | None = None,
) -> None:
    if not _has_display() and not os.environ.get("QT_QPA_PLATFORM"):
        raise UserError(
            "There is no display for the window. Use info, label, render, query or export instead."
        )
    from dopplerlens.app.gui.launch import run_window

    run_window(dataset_path, project_directory, model, reviewer)
