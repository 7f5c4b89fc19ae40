"""Commands that run a model as a job: train, score, stress with simulated weather, and segment."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from dopplerlens.app.cli import jobs, options
from dopplerlens.app.cli.console import (
    open_project_with_progress,
    print_result,
    print_warnings,
    show_progress_bar,
)
from dopplerlens.app.cli.jobs import (
    format_command,
    get_invoked_command,
    is_pixel_model,
    launch_job,
    print_run_result,
    run_scoring_job,
)
from dopplerlens.app.cli.options import (
    DISTRIBUTED_FIELDS,
    Background,
    LabelOptions,
    LaunchOptions,
    MaxQuestions,
    ModelTarget,
    NewRunDirectory,
    ScoredSplit,
    TrainedOn,
    TrainingOptions,
    expand_option_groups,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.training.registry import MODEL_KINDS

app = Typer(rich_markup_mode=None)


@app.command("eval")
@expand_option_groups(omit=["source", *DISTRIBUTED_FIELDS])
def run_evaluation(
    data: options.Data,
    model: Annotated[
        str,
        Option(
            help="A run directory, a Hugging Face name or directory, radar or camera. "
            "With --predictions, any name."
        ),
    ],
    split: ScoredSplit = None,
    predictions: Annotated[
        Path | None,
        Option(help="Score a .csv or .parquet file instead: pixel answers by id, or scene answers by frame."),
    ] = None,
    trained_on: TrainedOn = None,
    max_questions: MaxQuestions = None,
    out: NewRunDirectory = None,
    target: ModelTarget = None,
    *,
    label_options: LabelOptions,
    background: Background = False,
    launch_options: LaunchOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Score a model beside trivial baselines, on scenes that it did not train on."""
    from msgspec import to_builtins

    from dopplerlens.core.evaluation.requests import Request
    from dopplerlens.core.failures.run_reports import read_any_scores, summarize_any_scores
    from dopplerlens.training.evaluating import prepare_evaluation

    launch = launch_options.to_launch_config()
    project = open_project_with_progress(data, project_directory)
    settings = label_options.to_settings(project, "radar", inherit=is_pixel_model(model))
    predictions_path = str(predictions) if predictions else None
    request = Request(
        model, tuple(split or ()), settings, target, max_questions, predictions_path, tuple(trained_on or ())
    )
    command = format_command(request.build_arguments(project), launch, out)
    with show_progress_bar() as progress:
        run_directory = prepare_evaluation(project, request, out, launch, command, progress)
    if run_scoring_job(project, run_directory, background, as_json):
        scores = read_any_scores(run_directory)
        print_run_result(
            project,
            run_directory,
            to_builtins(scores) | {"run": str(run_directory)},
            [*summarize_any_scores(scores), f"Saved in {run_directory}"],
            as_json,
        )


@app.command("scores")
def print_scores(run: jobs.Run, as_json: options.Json = False) -> None:
    """Print the scores of a finished evaluation, training run or audit."""
    from dopplerlens.core.failures.run_reports import read_any_scores, summarize_any_scores

    run_scores = read_any_scores(run)
    print_result(run_scores, summarize_any_scores(run_scores), as_json)


@expand_option_groups(omit=["source", *DISTRIBUTED_FIELDS])
def run_stress_test(
    data: options.Data,
    model: Annotated[str, Option(help="camera, a run directory, or a Hugging Face name or directory.")],
    weather: Annotated[
        Literal["fog", "snow"] | None, Option(case_sensitive=False, help="By default both.")
    ] = None,
    split: Annotated[
        list[str] | None,
        Option(help="As in eval. By default the clear scenes that the model did not train on."),
    ] = None,
    trained_on: TrainedOn = None,
    max_frames: Annotated[
        int | None, Option(help="Take a seeded sample of this many frames. By default 60.")
    ] = None,
    max_questions: Annotated[
        int | None, Option(help="Ask a seeded sample. By default all, or 100 for a language model.")
    ] = None,
    out: NewRunDirectory = None,
    *,
    label_options: LabelOptions,
    background: Background = False,
    launch_options: LaunchOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Add graded, simulated fog and snow to clear frames, and score a model on the same questions."""
    from dopplerlens.core.stress.report import WEATHERS, read_stress, summarize_stress
    from dopplerlens.core.stress.requests import DEFAULT_MAX_FRAMES, StressRequest
    from dopplerlens.training.stressing import prepare_stress

    launch = launch_options.to_launch_config()
    project = open_project_with_progress(data, project_directory)
    request = StressRequest(
        model,
        (weather,) if weather else WEATHERS,
        tuple(split or ()),
        label_options.to_settings(project, "radar"),
        max_questions,
        DEFAULT_MAX_FRAMES if max_frames is None else max_frames,
        tuple(trained_on or ()),
    )
    command = format_command(request.build_arguments(project), launch, out)
    with show_progress_bar() as progress:
        run_directory = prepare_stress(project, request, out, launch, command, progress)
    if run_scoring_job(project, run_directory, background, as_json):
        stress_report = read_stress(run_directory)
        print_run_result(
            project,
            run_directory,
            stress_report,
            [*summarize_stress(stress_report), f"Saved in {run_directory}, with an image of each level"],
            as_json,
        )


@expand_option_groups()
def run_training(
    model: Annotated[Literal[*MODEL_KINDS], Argument(case_sensitive=False, help="The kind of model.")],  # type: ignore[valid-type]
    data: options.Data,
    out: NewRunDirectory = None,
    *,
    training_options: TrainingOptions,
    fold: Annotated[str | None, Option(metavar="I/K", help="Hold out fold I of K, as in 2/5.")] = None,
    within_scene: Annotated[
        int | None, Option(metavar="N", help="Hold out each scene's last N frames. Marks every score.")
    ] = None,
    pack: Annotated[bool, Option("--pack", help="Do not train: pack the run for another machine.")] = False,
    target: options.Target = "ground",
    label_options: LabelOptions,
    background: Background = False,
    launch_options: LaunchOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Train a model on the kept labels, with verdicts applied, and score it on held-out scenes."""
    from msgspec import structs, to_builtins

    from dopplerlens.core.failures.run_reports import read_any_scores, summarize_any_scores
    from dopplerlens.training.runs import get_next_run_directory, read_snapshot_warnings
    from dopplerlens.training.starting import prepare_training

    launch = launch_options.to_launch_config(is_training=True)
    training = training_options.to_training(model, _parse_fold(fold), within_scene)
    project = open_project_with_progress(data, project_directory)
    settings = label_options.to_settings(project, inherit=training.kind.uses_label_settings)
    training = structs.replace(training, settings=settings, target=target, packed=pack)
    out = out or get_next_run_directory(project)
    command = format_command(training.build_arguments(project, out), launch)
    with show_progress_bar() as progress:
        run_directory = prepare_training(project, training, out, launch, command, progress)
    print_warnings(read_snapshot_warnings(run_directory))
    if pack:
        line = (
            f"Packed {run_directory}. Copy it over, and there: pip install -r requirements.txt && "
            "python run.py"
        )
        print_run_result(
            project, run_directory, {"run": str(run_directory), "state": "packed"}, [line], as_json
        )
        return
    status = launch_job(run_directory, background)
    document = {"run": str(run_directory), "state": status.state}
    lines = [str(run_directory)]
    if status.has_scores:
        scores = read_any_scores(run_directory)
        document = to_builtins(scores) | document
        lines = [*summarize_any_scores(scores), f"Saved in {run_directory}"]
    print_run_result(project, run_directory, document, [*lines, *filter(None, [status.explanation])], as_json)


@expand_option_groups()
def run_segmentation(
    data: options.Data,
    scenes: options.Scenes = None,
    cameras: options.Cameras = None,
    detector: Annotated[
        str | None,
        Option(
            help="An object detector's Hugging Face name or directory. By default DETR, or the last used."
        ),
    ] = None,
    segmenter: Annotated[
        str | None,
        Option(help="A SAM 2 model's Hugging Face name or directory. By default tiny, or the last used."),
    ] = None,
    out: NewRunDirectory = None,
    *,
    background: Background = False,
    launch_options: LaunchOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Detect and outline the road users in each frame, into the project's cache. Downloads two models."""
    from msgspec import structs

    from dopplerlens.training.camera.cached_segmenter import prepare_segmentation, read_segmentation_summary
    from dopplerlens.training.runs import format_resume_command

    launch = launch_options.to_launch_config(is_training=True)  # one process per GPU
    project = open_project_with_progress(data, project_directory)
    run_directory = prepare_segmentation(
        project, scenes or (), cameras or (), detector, segmenter, out, launch, get_invoked_command()
    )
    state = launch_job(run_directory, background).state
    document = {"run": str(run_directory), "state": state}
    if background:
        print_result(document, [str(run_directory)], as_json)
        return
    if state != "finished":
        raise UserError(f"Stopped before the last image. Resume with: {format_resume_command(run_directory)}")
    summary = read_segmentation_summary(run_directory)
    print_warnings(summary.problems)
    line = f"{summary.objects:,} objects in {summary.images:,} images."
    if skipped_count := summary.missing_images + summary.unreadable_images:
        line += f" {skipped_count:,} images are missing or unreadable."
    print_result(structs.asdict(summary) | document, [line], as_json)


def _parse_fold(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d{1,6}) *(?:/|of) *(\d{1,6})", text.strip().lower()):
        return int(match[1]), int(match[2])
    raise UserError(f"{text!r} is not a fold. Write it like 2/5, for the second of five.")
