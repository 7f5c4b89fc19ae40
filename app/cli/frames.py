"""Commands that render a frame, query a model at pixels, and list the radar's tracks."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from dopplerlens.app.cli import options
from dopplerlens.app.cli.console import (
    open_project_with_progress,
    print_result,
    print_result_with_filter,
    print_warnings,
    show_progress_bar,
)
from dopplerlens.app.cli.options import LabelOptions, expand_option_groups
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.formatting import format_count

if TYPE_CHECKING:
    from dopplerlens.core.labels.settings import LabelSettings
    from dopplerlens.core.project import Project
    from dopplerlens.training.worker import ModelWorker


@expand_option_groups(omit=["cameras"])
def render_frame(
    data: options.Data,
    frame: options.Frame,
    out: Annotated[Path, Option(help="A .png or .jpg file.")],
    colour: Annotated[Literal["ground", "relative", "range", "rcs"], Option(case_sensitive=False)] = "ground",
    boxes: Annotated[bool, Option(help="Draw the 3D boxes.")] = True,
    filtered: Annotated[bool, Option(help="Draw the filtered returns.")] = True,
    proposals: Annotated[
        bool | None, Option(help="Draw proposal associations. By default only where the Doppler wraps.")
    ] = None,
    model: Annotated[str | None, Option(help="Draw the proposals of this Radar4D-VLM run.")] = None,
    centres: Annotated[str | None, Option(help="Draw the imported centres of this name.")] = None,
    camera: options.Camera = None,
    *,
    label_options: LabelOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Save one frame's overlay as a picture."""
    from dopplerlens.app.rendering.frame_image import save_frame_image
    from dopplerlens.app.rendering.overlay import DisplayOptions
    from dopplerlens.core.radar.imported_proposals import read_centres
    from dopplerlens.training.querying import predict_frame

    if sum([model is not None, centres is not None, proposals is False]) > 1:
        raise UserError("Choose one of --model, --centres and --no-proposals.")
    project = open_project_with_progress(data, project_directory)
    settings = label_options.to_settings(project)
    labelled = project.frame(frame, camera, settings)
    imported, model_proposals, problems = (
        None if centres is None else read_centres(project.folder, centres),
        None,
        [],
    )
    if imported and not len(imported.get_centres(labelled.frame.id)):
        problems.append(f"{imported.name} has no centres in this frame.")
    if model is not None:
        prediction, problems = predict_frame(
            project, labelled.scene_data, labelled.frame, _load_radar_model(model), language=False
        )
        model_proposals = prediction.associations
    proposals = (
        bool(imported or model_proposals or not labelled.has_unambiguous_doppler)
        if proposals is None
        else proposals
    )
    display = DisplayOptions(colour=colour, boxes=boxes, filtered=filtered, proposals=proposals)
    problems += save_frame_image(project, labelled, out, display, imported or model_proposals)
    print_warnings(problems)
    print_result_with_filter(
        project, settings, {"out": str(out), "problems": problems}, [f"Wrote {out}"], as_json
    )


@expand_option_groups(omit=["source", "cameras"])
def query_pixel(
    data: options.Data,
    frame: Annotated[str | None, Option("--frame", help=options.FRAME_HELP)] = None,
    pixel: Annotated[tuple[float, float] | None, Option(metavar="U V", help=options.PIXEL_HELP)] = None,
    pixels: Annotated[
        Path | None, Option(help="Instead of --frame and --pixel, a table of id, frame, u, v.")
    ] = None,
    out: Annotated[Path | None, Option(help="A .csv or .parquet file for the answers to --pixels.")] = None,
    model: Annotated[
        str, Option(help="radar, camera, a run directory, or a Hugging Face name or directory.")
    ] = "radar",
    probe: Annotated[
        bool, Option("--probe", help="Also ask with the frame repeated, time reversed, the arrow moved.")
    ] = False,
    text: Annotated[str | None, Option(help="Also put this question to a vision-language model.")] = None,
    target: options.Target = "ground",
    camera: options.Camera = None,
    *,
    label_options: LabelOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Query a model for the motion of the object at a pixel, or at each pixel of a table."""
    if pixels is not None and (frame is not None or pixel is not None or probe or text):
        raise UserError("--pixels excludes --frame, --pixel, --probe and --text, which are for one pixel.")
    if (pixels is None) != (out is None):
        raise UserError("--pixels and --out go together: --pixels CLICKS.csv --out F.csv.")
    if pixels is None and (frame is None or pixel is None):
        raise UserError("Give --frame ID --pixel U V, or a table with --pixels CLICKS.csv --out F.csv.")
    project = open_project_with_progress(data, project_directory)
    settings = label_options.to_settings(project, "radar")
    if pixels is not None and out is not None:
        _query_table(project, settings, model, pixels, out, camera, target, as_json)
    elif frame is not None and pixel is not None:
        _query_single_pixel(
            project, settings, model, frame, pixel, camera, target, as_json, probe=probe, text=text
        )


def _query_table(
    project: Project,
    settings: LabelSettings,
    model: str,
    pixels_path: Path,
    output_path: Path,
    camera: str | None,
    target: options.Target,
    as_json: bool,
) -> None:
    from dopplerlens.training.querying import query_pixels

    with show_progress_bar() as progress:
        manifest = query_pixels(
            project,
            pixels_path,
            output_path,
            model,
            camera=camera,
            target=target,
            settings=settings,
            progress=progress,
        )
    print_warnings(manifest["warnings"])
    lines = [
        f"{model}{' (untuned)' * manifest['untuned']} answered {manifest['answered']:,} of "
        f"{format_count(manifest['rows'], 'pixel')}{' in simulated frames' * project.dataset.simulated}.",
        f"Wrote {output_path}",
    ]
    print_result(manifest | {"out": str(output_path)}, lines, as_json)


def _query_single_pixel(
    project: Project,
    settings: LabelSettings,
    model: str,
    frame: str,
    pixel: tuple[float, float],
    camera: str | None,
    target: options.Target,
    as_json: bool,
    *,
    probe: bool,
    text: str | None,
) -> None:
    from dopplerlens.core.evaluation.model_proposals import build_pixel_answer
    from dopplerlens.core.questions.clip import question_at
    from dopplerlens.core.questions.radar_answers import get_radar_answer
    from dopplerlens.core.questions.sensor_answers import build_probes, get_box_answer
    from dopplerlens.core.scenes.ontology import format_scene_answer
    from dopplerlens.training.models import load_model
    from dopplerlens.training.querying import predict_frame
    from dopplerlens.training.worker import ModelWorker

    labelled = project.frame(frame, camera, settings, tracked=True)
    question = question_at(labelled.scene_data, labelled.frame.id, labelled.shot, *pixel, target)
    print_warnings(labelled.warnings)
    loaded_model = load_model(model, project, settings)
    capability = loaded_model.wait_until_loaded() if isinstance(loaded_model, ModelWorker) else None
    if text and capability != "language":
        raise UserError(f"{model} cannot answer in words. --text needs a vision-language model.")
    probes = build_probes(labelled.scene_data, question) if probe else []
    if isinstance(loaded_model, ModelWorker) and capability == "scene":
        if probe:
            raise UserError(
                "--probe changes the images, which this model never sees. Use `dopplerlens audit`."
            )
        prediction, warnings = predict_frame(
            project, labelled.scene_data, labelled.frame, loaded_model, language=True
        )
        print_warnings(warnings)
        answer, probe_answers = build_pixel_answer(model, prediction, labelled.shot, *pixel), []
        answer.evidence["warnings"] = warnings
    else:
        answer, *probe_answers = loaded_model.answer(
            [question, *(probe_case.question for probe_case in probes)]
        )
    references = [
        get_radar_answer(labelled, project.verdicts.get_active_verdicts([labelled.frame.id]), *pixel, target),
        get_box_answer(labelled, *pixel),
    ]
    document = answer.to_document() | {"frame": labelled.frame.id, "simulated": project.dataset.simulated}
    document["references"] = {other.model: other.to_document() for other in references}
    displayed_answers = [answer, *(other for other in references if other.model != answer.model)]
    fallback_target = "relative" if labelled.is_relative_only else target
    lines = [
        (
            f"{result.model}: "
            f"{result.format_text(fallback_target if result.get_radial_mps(target) is None else target)}"
        )
        for result in displayed_answers
    ]
    for path, fields in answer.evidence.get("scene", {}).items():
        lines.append(
            f"{path}: "
            + ", ".join(f"{name} {format_scene_answer(name, value)}" for name, value in fields.items())
        )
    if pairs := list(zip(probes, probe_answers, strict=True)):
        document["probes"] = {probe_case.name: reply.to_document() for probe_case, reply in pairs}
        lines += [
            f"{probe_case.name}, so {probe_case.expected}: {reply.format_brief(target)}"
            for probe_case, reply in pairs
        ]
    if text and isinstance(loaded_model, ModelWorker):
        document["reply"] = loaded_model.generate_pixel_response(question, text).reply
        lines.append(f"reply: {document['reply']}")
    print_result_with_filter(project, settings, document, lines, as_json)


def export_radar_tracks(
    data: options.Data,
    out: Annotated[Path, Option(help="A .csv or .parquet table, or .json for nuScenes' detection results.")],
    scenes: options.Scenes = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Track vehicles and pedestrians from radar alone: a row per track and frame."""
    project = open_project_with_progress(data, project_directory)
    with show_progress_bar() as progress:
        manifest = project.export_tracks(out, scenes or (), progress)
    print_warnings(manifest["warnings"])
    frames_text = format_count(manifest["frames"], "simulated " * project.dataset.simulated + "frame")
    file_counts = manifest["sensor_files"]
    lines = [
        f"Wrote {format_count(manifest['rows'], 'row')} for {frames_text} to {out}",
        f"Radar files: {file_counts['damaged']:,} damaged, {file_counts['missing']:,} missing.",
    ]
    print_result(manifest | {"out": str(out)}, lines, as_json)


def _load_radar_model(name: str) -> ModelWorker:
    from dopplerlens.training.radar4d.preparation import read_radar_card
    from dopplerlens.training.worker import ModelWorker

    read_radar_card(name)  # rejects any other model before it is loaded or downloaded
    return ModelWorker(name)
