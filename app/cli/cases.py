"""Command-line equivalents of Evaluate: list a slice's failure cases, save them, and annotate causes."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from dopplerlens.app.cli import options
from dopplerlens.app.cli.console import open_project_with_progress, print_result, show_progress_bar
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.formatting import format_count

if TYPE_CHECKING:
    from dopplerlens.core.failures.results import Results
    from dopplerlens.core.project import Project

Run = Annotated[Path, Option("--run", help="A training run's or an evaluation's directory.")]


def list_cases(
    data: options.Data,
    run: Run,
    task: Annotated[str | None, Option(help="Such as radial, motion or risk. By default the first.")] = None,
    weather: str | None = None,
    time_of_day: str | None = None,
    range_band: Annotated[str | None, Option("--range", help="Such as '15-30 m'.")] = None,
    speed_band: Annotated[str | None, Option("--speed", help="Such as 'over 10 m/s'.")] = None,
    baseline_run: Annotated[Path | None, Option("--against", help="Another run, for --change.")] = None,
    change: Annotated[
        Literal["fixed", "broken"] | None, Option(help="Only cases fixed or broken since that run.")
    ] = None,
    view: options.View = None,
    max_listed: Annotated[int, Option("--top", min=0, help="How many to list.")] = 10,
    set_name: Annotated[
        str | None, Option("--save-set", metavar="NAME", help="Keep all of them as a named set.")
    ] = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """List a slice's worst failures, one for each event, with their causes."""
    from dopplerlens.core.evaluation.slices import list_band_names
    from dopplerlens.core.failures.cases import find_cases, save_set
    from dopplerlens.core.failures.causes.annotations import (
        get_annotation_id,
        match_annotations,
        read_annotations,
    )
    from dopplerlens.core.failures.causes.diagnosis import CachedDiagnoser
    from dopplerlens.core.failures.records import Slice
    from dopplerlens.core.failures.text import describe_slice, describe_velocity_convention

    if change and not baseline_run:
        raise UserError("--change needs the run to compare with. Name it with --against.")
    project = open_project_with_progress(data, project_directory)
    results = _load_results(project, run, baseline_run, view)
    selected_slice = Slice(
        _validate_choice([result_task.name for result_task in results.tasks], task, "task")
        or results.tasks[0].name,
        _validate_choice(results.weathers, weather, "weather"),
        _validate_choice(sorted(set(results.conditions[1].tolist())), time_of_day, "time of day"),
        _validate_choice(list_band_names("range"), range_band, "range"),
        _validate_choice(list_band_names("speed"), speed_band, "speed"),
        change=change,
    )
    failure_cases = find_cases(results, selected_slice)
    title = describe_slice(results, selected_slice)
    lines = [
        *results.caveats,
        describe_velocity_convention(results),
        f"{title}: {format_count(len(failure_cases), 'case')}.",
    ]
    case_documents = []
    if set_name is not None:
        saved_set = save_set(project, set_name, failure_cases, f"{results.metadata.name}: {title}")
        lines.append(f"Saved the set {saved_set.name}: {saved_set.text}.")
    suggest_cause = CachedDiagnoser(project, results)
    annotations = read_annotations(project, results.metadata)
    annotation_ids = match_annotations(failure_cases, annotations)
    for index, case in zip(range(max_listed), failure_cases, strict=False):
        annotation_id = annotation_ids.get(index, get_annotation_id(case))
        annotation = annotations.get(annotation_id)
        suggestion = suggest_cause(case)
        case_documents.append(
            {
                "id": annotation_id,
                "scene": case.scene.name,
                "frame": case.frame,
                "questions": case.question_count,
            }
            | {
                "label": case.truth,
                "said": case.predicted,
                "suggested": suggestion._asdict(),
                "given": annotation,
            }
        )
        cause_description = (
            f"{annotation.cause}, confirmed"
            if annotation and annotation.cause
            else f"{suggestion.cause}, suggested"
        )
        lines.append(f"{annotation_id}  {'; '.join(case.captions)}  ({cause_description})")
    document = {
        "slice": selected_slice,
        "marks": results.caveats,
        "velocity": describe_velocity_convention(results),
        "cases": len(failure_cases),
        "first": case_documents,
    }
    print_result(document, lines, as_json)


def annotate_cause(
    data: options.Data,
    label_id: Annotated[str, Argument(metavar="ID", help="As `cases` lists it.")],
    name: Annotated[str, Argument(metavar="CAUSE", help="Such as camera_blind or suspect_label, or none.")],
    run: Run,
    note: str = "",
    view: options.View = None,
    reviewer: options.Reviewer = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Give a case its cause and its note, replacing any earlier ones."""
    from dopplerlens.core.failures.causes.annotations import find_annotated_rows, save_annotation

    project = open_project_with_progress(data, project_directory, reviewer)
    results = _load_results(project, run, None, view)
    if not any(find_annotated_rows(results, task, [label_id]) for task in results.tasks):
        raise UserError(f"{run} has no question {label_id}. Take an id from `cases`, with the same --view.")
    cause_name = None if name.lower() == "none" else name.lower()
    annotation = save_annotation(project, results.metadata, label_id, cause_name, note).get(label_id)
    print_result({"id": label_id, "given": annotation}, [f"{label_id}: {cause_name or 'no cause'}."], as_json)


def _load_results(
    project: Project, run_directory: Path, other_directory: Path | None, view: str | None
) -> Results:
    from dopplerlens.core.failures.exploring import load_chosen_results
    from dopplerlens.core.failures.records import Choice
    from dopplerlens.core.utils.files import expand_user_path

    with show_progress_bar() as progress:
        choice = Choice(
            expand_user_path(run_directory).resolve(),
            other_directory and expand_user_path(other_directory).resolve(),
            view,
        )
        return load_chosen_results(project, choice, progress)


def _validate_choice(choices: Collection[str], value: str | None, description: str) -> str | None:
    if value is not None and value.lower() not in choices:
        raise UserError(f"This run has no {description} {value!r}. Choose one of: {', '.join(choices)}.")
    return value and value.lower()
