"""Commands that write an HTML report of a model's failures or of the review."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dopplerlens.app.cli import options
from dopplerlens.app.cli.console import (
    open_project_with_progress,
    print_result_with_filter,
    print_warnings,
    show_progress_bar,
)
from dopplerlens.app.cli.jobs import format_command, is_pixel_model, launch_job, print_run_result
from dopplerlens.app.cli.options import (
    Device,
    LabelOptions,
    LaunchOptions,
    MaxQuestions,
    ModelTarget,
    ScoredSplit,
    TrainedOn,
    expand_option_groups,
)
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.formatting import format_count

if TYPE_CHECKING:
    from dopplerlens.core.evaluation.requests import Request
    from dopplerlens.core.project import Project


@expand_option_groups(omit=["source"])
def write_model_report(
    data: options.Data,
    model: Annotated[
        list[str],
        Option(help="As in eval, or an evaluation's directory. Repeat to compare with a second."),
    ],
    out: Annotated[Path, Option(help="The .html file to write.")],
    split: ScoredSplit = None,
    view: options.View = None,
    trained_on: TrainedOn = None,
    max_questions: MaxQuestions = None,
    target: ModelTarget = None,
    *,
    label_options: LabelOptions,
    device: Device = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Write one HTML file of a model's scores, causes and worst cases, evaluating it first if need be."""
    from dopplerlens.app.report import check_report_options, write_report
    from dopplerlens.core.evaluation.requests import Request
    from dopplerlens.core.exports.manifest import format_size
    from dopplerlens.training.evaluating import prepare_evaluation
    from dopplerlens.training.runs import format_resume_command, read_snapshot_warnings

    project = open_project_with_progress(data, project_directory)
    launch = LaunchOptions(device).to_launch_config()
    out = check_report_options(project, out, len(model))
    has_label_options = not label_options.is_empty
    run_directories = []
    pending_runs = []
    for name in model:  # prepare all runs first, so that an invalid second model fails early
        inherit = is_pixel_model(name)
        settings = label_options.to_settings(project, "radar", inherit=inherit)
        request = Request(
            name, tuple(split or ()), settings, target, max_questions, trained_on=tuple(trained_on or ())
        )
        if not (run_directory := _find_existing_predictions(project, request, has_label_options)):
            command = format_command(request.build_arguments(project), launch)
            with show_progress_bar() as progress:
                pending_runs.append(
                    run_directory := prepare_evaluation(project, request, None, launch, command, progress)
                )
        run_directories.append(run_directory)
    for run_directory in pending_runs:
        print_warnings(read_snapshot_warnings(run_directory))
        if launch_job(run_directory, background=False).state != "finished":
            raise UserError(
                f"Stopped before the last question. Resume with: {format_resume_command(run_directory)}. "
                "Then give that directory as --model."
            )
    with show_progress_bar() as progress:
        report_summary = write_report(project, run_directories, out, view, progress)
    lines = [
        *report_summary.caveats,
        *(
            f"The evaluation is saved in {run_directory}, which --model also takes."
            for run_directory in pending_runs
        ),
        f"Wrote {out}: {format_size(report_summary.size_bytes)}, with {report_summary.cases} cases.",
    ]
    print_run_result(project, run_directories[0], report_summary, lines, as_json)


@expand_option_groups()
def write_review(
    data: options.Data,
    out: Annotated[Path, Option(help="The .html file to write.")],
    *,
    label_options: LabelOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Write one HTML file of the review: progress, audit, agreement, and example images."""
    from dopplerlens.app.report import write_review_report
    from dopplerlens.core.exports.manifest import format_size

    project = open_project_with_progress(data, project_directory)
    settings = label_options.to_settings(project)
    with show_progress_bar() as progress:
        report_summary = write_review_report(project, out, settings, progress)
    illustrated_label_count = format_count(len(report_summary.pictured), "pictured label")
    print_result_with_filter(
        project,
        settings,
        report_summary,
        [
            (
                f"Wrote {report_summary.out}: {format_size(report_summary.size_bytes)}, with "
                f"{illustrated_label_count}."
            )
        ],
        as_json,
    )


def _find_existing_predictions(project: Project, request: Request, has_label_options: bool) -> Path | None:
    """Return the directory `request.model` if it already contains the requested predictions."""
    from dopplerlens.core.evaluation.model_card import find_card
    from dopplerlens.core.evaluation.predictions import PREDICTIONS_FILE
    from dopplerlens.core.evaluation.requests import Request
    from dopplerlens.core.failures.loading import read_scored_scenes
    from dopplerlens.core.questions.radar_answers import RADAR
    from dopplerlens.core.utils.files import expand_user_path

    run_directory = expand_user_path(request.model).resolve()
    uses_defaults = not has_label_options and request == Request(request.model, settings=request.settings)
    if request.model.lower() == RADAR or not (run_directory / PREDICTIONS_FILE).is_file():
        return None
    if find_card(run_directory) is None:  # an evaluation directory, which has no model to rerun
        print_warnings(
            [f"{run_directory.name} is evaluated already, so it keeps its own scenes and settings."]
            * (not uses_defaults)
        )
        return run_directory
    return (
        run_directory
        if uses_defaults
        and read_scored_scenes(run_directory).keys() <= {scene.id for scene in project.dataset.scenes}
        else None
    )
