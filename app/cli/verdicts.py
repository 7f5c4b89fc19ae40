"""Command-line equivalents of the Label menu: judge a label, add a label, and redo."""

from typing import Annotated, Literal

from typer import Argument, Option, Typer

from dopplerlens.app.cli import options
from dopplerlens.app.cli.console import open_project_with_progress, print_result, print_result_with_filter
from dopplerlens.app.cli.options import LabelOptions
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.formatting import format_count

app = Typer(rich_markup_mode=None)

Speed = Annotated[
    str | None, Option(help="Such as -4.2 or '15 km/h approaching'; over ground, if the scene has poses.")
]
Motion = Annotated[Literal["moving", "stationary"] | None, Option(case_sensitive=False)]


@app.command("judge")
def record_verdict(
    data: options.Data,
    label_id: Annotated[str, Argument(metavar="ID", help="Of a pixel label or an ego speed.")],
    verdict: Annotated[Literal["accept", "reject", "correct", "unsure"], Argument(case_sensitive=False)],
    speed: Speed = None,
    motion: Motion = None,
    reason: Annotated[str, Option(help="occluded, ghost, 'wrong object' or aliased.")] = "",
    note: str = "",
    scope: Annotated[
        Literal["label", "object", "track"], Option(help="Also judge the other kept labels of this.")
    ] = "label",
    filter_name: options.FilterName = None,
    reviewer: options.Reviewer = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Record a verdict that replaces the active ones, as in a conflict. Accept keeps a correction."""
    from dopplerlens.core.labels.records import SOURCES, LabelId
    from dopplerlens.core.review.object_verdicts import propagate_verdict
    from dopplerlens.core.verdicts.pixel_verdicts import accept_current_values, judge, parse_user_speed
    from dopplerlens.core.verdicts.schema import REJECT_REASONS

    if verdict != "correct" and (speed or motion):
        raise UserError("--speed and --motion go with the verdict correct.")
    if reason and (verdict != "reject" or reason not in REJECT_REASONS):
        raise UserError(f"--reason goes with the verdict reject, and is one of {', '.join(REJECT_REASONS)}.")
    if (parsed_id := LabelId.from_string(normalized_id := label_id.strip().lower())).source not in SOURCES:
        raise UserError(
            f"{label_id!r} is not a pixel label's id. Scene answers are judged by `review import`."
        )
    project = open_project_with_progress(data, project_directory, reviewer)
    radars = [parsed_id.radar] if parsed_id.radar else None
    settings = LabelOptions(
        filter_name, "boxes" if parsed_id.source == "boxes" else "radar", radars=radars
    ).to_settings(project)
    labelled = project.frame(
        LabelId.from_string(label_id).frame, parsed_id.camera, settings, tracked=scope == "track"
    )
    row = next((row for row in project.reviewed(labelled) if row.label.id.lower() == normalized_id), None)
    if row is None:
        raise UserError(f"Its frame has no label {label_id}. Take the id from `label` or `review queue`.")
    speed_mps = parse_user_speed(speed) if speed else None
    new_verdict = (
        accept_current_values(row, note)
        if verdict == "accept"
        else judge(row.automatic, verdict, speed_mps=speed_mps, motion=motion, reason=reason, note=note)
    )
    saved_verdicts = project.verdicts.record(
        propagate_verdict(project, labelled, settings, row.automatic, new_verdict, scope)
    )
    document = {"judged": [event.label_id for event in saved_verdicts]}
    print_result_with_filter(
        project, settings, document, [f"Judged {format_count(len(saved_verdicts), 'label')}."], as_json
    )


@app.command("add")
def add_label(
    data: options.Data,
    frame: options.Frame,
    pixel: options.Pixel,
    speed: Speed = None,
    motion: Motion = None,
    note: str = "",
    camera: options.Camera = None,
    reviewer: options.Reviewer = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Add a label at a pixel that has none."""
    from dopplerlens.core.questions.clip import question_at
    from dopplerlens.core.verdicts.application import create_manual_label
    from dopplerlens.core.verdicts.pixel_verdicts import judge, parse_user_speed

    project = open_project_with_progress(data, project_directory, reviewer)
    labelled = project.frame(frame, camera)
    # `question_at` checks that the pixel is inside the image.
    question = question_at(labelled.scene_data, labelled.frame.id, labelled.shot, *pixel, "ground")
    label = create_manual_label(labelled.frame, labelled.shot.sensor, question.u, question.v)
    speed_mps = parse_user_speed(speed) if speed else None
    project.verdicts.record([judge(label, "correct", speed_mps=speed_mps, motion=motion, note=note)])
    print_result({"id": label.id}, [f"Added {label.id}"], as_json)


@app.command("redo")
def redo_verdicts(
    data: options.Data,
    reviewer: options.Reviewer = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Redo the verdicts that your last undo reverted."""
    count = len(open_project_with_progress(data, project_directory, reviewer).verdicts.redo_batch())
    print_result({"redone": count}, [f"Restored {format_count(count, 'verdict')}."], as_json)
