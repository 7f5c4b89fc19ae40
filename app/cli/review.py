"""Commands for review without the GUI: sheets, the queue, audits and verdict exchange."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from dopplerlens.app.cli import options
from dopplerlens.app.cli.console import (
    open_project_with_progress,
    print_result,
    print_result_with_filter,
    print_warnings,
    show_progress_bar,
    validate_table_output,
)
from dopplerlens.app.cli.labels import SavedSetName
from dopplerlens.app.cli.options import LabelOptions, expand_option_groups
from dopplerlens.core.utils.formatting import format_count

if TYPE_CHECKING:
    from dopplerlens.core.review.object_queue import ObjectQueue
    from dopplerlens.core.review.queue import ReviewQueue

app = Typer(help="Import, rank, audit and share verdicts.", no_args_is_help=True, rich_markup_mode=None)
_MAX_LISTED_ITEMS = 10


@app.command("import")
def import_sheet(
    data: options.Data,
    sheet: Annotated[
        Path,
        Argument(help="CSV or .xlsx with id, verdict, and optionally note and the table's value columns."),
    ],
    replace: Annotated[
        bool, Option("--replace", help="Replace your verdicts even where they may be newer than the sheet.")
    ] = False,
    filter_name: options.FilterName = None,
    reviewer: options.Reviewer = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Record the verdicts in a sheet, all or none."""
    from dopplerlens.core.review.sheet_import import import_verdicts

    project = open_project_with_progress(data, project_directory, reviewer)
    settings = LabelOptions(filter_name).to_settings(project)
    with show_progress_bar() as progress:
        result = import_verdicts(project, sheet, settings, progress, replace=replace)
    print_result_with_filter(project, settings, result, [result.text], as_json)


@app.command("undo")
def undo_verdicts(
    data: options.Data,
    reviewer: options.Reviewer = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Undo your last verdict or import."""
    count = len(open_project_with_progress(data, project_directory, reviewer).verdicts.undo_batch())
    print_result({"undone": count}, [f"Undid {format_count(count, 'verdict')}."], as_json)


@app.command("queue")
@expand_option_groups()
def rank_labels(
    data: options.Data,
    out: Annotated[Path | None, Option(help="A .csv or .parquet file for the whole queue.")] = None,
    unit: Annotated[
        Literal["label", "object"],
        Option("--by", case_sensitive=False, help="List each label, or each object over time."),
    ] = "label",
    reason: Annotated[
        str | None, Option(help="marked, track, hidden, box, parked, signs, ghost or model.")
    ] = None,
    verdict: Annotated[
        str, Option(help="unreviewed, stale, conflict, rejected and so on, or any.")
    ] = "unreviewed",
    boxes: Annotated[bool, Option(help="Let the 3D boxes take part in the ranking.")] = True,
    imageless: Annotated[bool, Option("--imageless", help="Include frames whose image is absent.")] = False,
    scenes: options.Scenes = None,
    condition: Annotated[str | None, Option(help="Only scenes with this condition.")] = None,
    label_set: SavedSetName = None,
    *,
    label_options: LabelOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Rank the kept labels by suspicion, or objects by the wrong labels that a decision should remove."""
    from dopplerlens.core.exports.named_sets import open_set
    from dopplerlens.core.review.error_signals import compute_error_signals
    from dopplerlens.core.review.object_queue import ObjectQueue
    from dopplerlens.core.review.queue import QueueFilter, ReviewQueue
    from dopplerlens.core.verdicts.schema import STATUS_BY_KIND

    project = open_project_with_progress(data, project_directory)
    out = validate_table_output(project, out)
    settings = label_options.to_settings(project, inherit=label_set is None)
    if label_set is not None:
        settings = open_set(project.folder, label_set, "pixel").resolve_settings(settings)
    status = None if verdict.lower() == "any" else STATUS_BY_KIND.get(verdict.lower(), verdict.lower())
    queue_filter = QueueFilter(
        tuple(scenes or ()),
        condition,
        reason,
        status,
        use_boxes=boxes,
        needs_image=not imageless,
        label_set=label_set,
    )
    with show_progress_bar() as progress:
        review_queue = (ObjectQueue if unit == "object" else ReviewQueue)(
            project,
            compute_error_signals(project.dataset, project.cache, settings, progress),
            queue_filter,
            progress,
        )
        if out is not None:
            review_queue.write_table(out, progress)
    print_warnings(review_queue.warnings)
    if isinstance(review_queue, ObjectQueue):
        document, lines = _describe_object_queue(review_queue)
    else:
        document, lines = _describe_label_queue(review_queue)
    print_result_with_filter(project, settings, document, lines, as_json)


def _describe_object_queue(review_queue: ObjectQueue) -> tuple[dict[str, object], list[str]]:
    """Return the JSON document and the text lines for the first items of `review_queue`."""
    top_items = list(islice(review_queue, _MAX_LISTED_ITEMS))
    entries = [
        {
            "scene": item.scene,
            "track": item.name,
            "class": item.object_class,
            "range_m": round(item.range_m, 1),
        }
        | {"labels": item.label_count, "outliers": item.outlier_count}
        | {"expected_wrong": round(item.expected_wrong, 2), "why": item.reason_text}
        for item in top_items
    ]
    lines = (
        f"{item.expected_wrong:5.1f}  {item.scene}  {item.title} at {item.range_m:.0f} m, "
        f"{format_count(item.outlier_count, 'outlier')} in {format_count(item.label_count, 'label')}  "
        f"{item.reason_text}"
        for item in top_items
    )
    heading = f"{format_count(len(review_queue), 'object')} in the queue, by expected wrong labels."
    return {"items": len(review_queue), "first": entries}, [heading, *lines]


def _describe_label_queue(review_queue: ReviewQueue) -> tuple[dict[str, object], list[str]]:
    """Return the JSON document and the text lines for the first items of `review_queue`."""
    top_items = list(islice(review_queue, _MAX_LISTED_ITEMS))
    document = {
        "items": len(review_queue),
        "first": [
            {"id": item.label.id, "suspicion": item.suspicion, "why": item.reasons} for item in top_items
        ],
    }
    lines = (f"{item.suspicion:.2f}  {item.label.id}  {'; '.join(item.reasons)}" for item in top_items)
    unranked_note = " Nothing ranks one above another, so their order is random." * (
        bool(top_items) and not top_items[0].suspicion
    )
    heading = f"{format_count(len(review_queue), 'label')} in the queue.{unranked_note}"
    return document, [heading, *lines]


@app.command("status")
@expand_option_groups()
def print_review_status(
    data: options.Data,
    *,
    label_options: LabelOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Count verdicts, list stale ones and conflicts, and give agreement and the audit's estimate."""
    from dopplerlens.core.review.status import compute_review_status

    project = open_project_with_progress(data, project_directory)
    settings = label_options.to_settings(project)
    with show_progress_bar() as progress:
        store = project.label(settings, progress=progress)
    review_summary = compute_review_status(project, store)
    print_result_with_filter(project, settings, review_summary, review_summary.format_lines(), as_json)


@app.command("audit")
@expand_option_groups()
def create_audit(
    data: options.Data,
    size: int = 200,
    seed: Annotated[int | None, Option(help="Give a colleague the same seed for the same labels.")] = None,
    *,
    label_options: LabelOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Draw a new random audit, to be judged blind in the window."""
    from dopplerlens.core.review.audit import sample_audit
    from dopplerlens.core.review.error_signals import compute_error_signals

    project = open_project_with_progress(data, project_directory)
    settings = label_options.to_settings(project)
    with show_progress_bar() as progress:
        new_audit = sample_audit(
            project, compute_error_signals(project.dataset, project.cache, settings, progress), size, seed
        )
    line = f"Drew {len(new_audit.labels)} labels with seed {new_audit.seed}. Judge them under Review, Audit."
    document = {"drawn": len(new_audit.labels), "seed": new_audit.seed, "population": new_audit.population}
    print_result_with_filter(project, settings, document, [line], as_json)


@app.command("export")
def export_events(
    data: options.Data,
    out: Annotated[Path, Option(help="A .json file for a colleague to merge.")],
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Save every verdict, with its history, for another project."""
    from dopplerlens.core.review.verdict_exchange import export_verdicts

    count = export_verdicts(open_project_with_progress(data, project_directory), out)
    print_result({"events": count, "out": str(out)}, [f"Wrote {count:,} events to {out}"], as_json)


@app.command("merge")
def merge_events(
    data: options.Data,
    file: Annotated[Path, Argument(help="From a colleague's `review export`.")],
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Add a colleague's verdicts. Disagreements become conflicts, to be settled in the window."""
    from dopplerlens.core.review.verdict_exchange import merge_verdicts

    result = merge_verdicts(open_project_with_progress(data, project_directory), file)
    print_result(result, [result.text], as_json)


@app.command("predictions")
def import_prediction_sheet(
    data: options.Data,
    sheet: Annotated[Path, Argument(help="CSV or .xlsx with id and radial_ground_mps.")],
    model: Annotated[str, Option(help="The name that the queue shows.")],
    trained_on: Annotated[
        list[str], Option(help="A scene, split or condition that it trained on, or none. Repeatable.")
    ],
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Import a model's predictions on scenes that it did not train on, to rank the queue."""
    from dopplerlens.core.review.predictions import import_predictions

    project = open_project_with_progress(data, project_directory)
    training_scenes = [] if [name.lower() for name in trained_on] == ["none"] else project.scenes(trained_on)
    with show_progress_bar() as progress:
        count = import_predictions(project, sheet, model, training_scenes, progress)
    print_result(
        {"predictions": count},
        [f"Kept {count:,} answers of {model} on scenes that it did not train on."],
        as_json,
    )
