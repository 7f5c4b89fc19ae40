"""Commands for the papers' experiments: STAR-VLM's ablations and TAD, Radar4D-VLM's audit and pruning."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from dopplerlens.app.cli import jobs, options
from dopplerlens.app.cli.console import (
    open_project_with_progress,
    print_result,
    print_warnings,
    show_progress_bar,
)
from dopplerlens.app.cli.jobs import get_invoked_command, launch_job, show_job_progress
from dopplerlens.app.cli.options import (
    DISTRIBUTED_FIELDS,
    Background,
    Device,
    LabelOptions,
    LaunchOptions,
    NewRunDirectory,
    TrainingOptions,
    expand_option_groups,
)
from dopplerlens.core.utils.errors import UserError

if TYPE_CHECKING:
    from dopplerlens.core.questions.records import LanguageModel

app = Typer(rich_markup_mode=None)


@expand_option_groups(omit=["cameras", "seed"])
def run_ablation_study(
    data: options.Data,
    out: Annotated[Path, Option(help="A directory for the runs. Run the command again to resume.")],
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUE", help="A recipe setting, or source=boxes. Repeat. By default the paper's."
        ),
    ] = None,
    *,
    training_options: TrainingOptions,
    label_options: LabelOptions,
    launch_options: LaunchOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Train STAR-VLM with one thing changed at a time, and tabulate the scores."""
    from msgspec import structs, to_builtins

    from dopplerlens.core.evaluation.text import format_comparison
    from dopplerlens.core.labels.settings import describe_settings, get_filter_name
    from dopplerlens.training.ablation import PAPER_ABLATIONS, run_ablation

    launch = launch_options.to_launch_config(is_training=True)
    project = open_project_with_progress(data, project_directory)
    settings = label_options.to_settings(project)
    base_training = structs.replace(training_options.to_training("star"), settings=settings)
    with show_job_progress() as progress:
        scores = run_ablation(project, base_training, vary or PAPER_ABLATIONS, out, launch, progress)
    # The JSON document's keys are the variations, so each one names the filter.
    filter_name = get_filter_name(settings.filter, project.filters)
    document = {change: to_builtins(result) | {"filter": filter_name} for change, result in scores.items()}
    print_result(
        document, [*format_comparison(scores), describe_settings(settings, project.filters)], as_json
    )


def run_tad_benchmark(
    data: options.Data,
    benchmark: Annotated[Path, Option(help="TAD's directory, with a directory for each subset.")],
    out: Annotated[Path, Option(help="The directory of one model's predictions.")],
    model: Annotated[
        str | None, Option(help="Answer what --out lacks with this model. Otherwise only score.")
    ] = None,
    device: Device = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Answer and score the two segment subsets of the TAD benchmark."""
    from dopplerlens.core.evaluation.model_card import find_card
    from dopplerlens.core.evaluation.tad import lock_output_directory, predict_tad, read_segments, score_tad
    from dopplerlens.core.utils.formatting import align_columns

    def load_language_model() -> LanguageModel:
        from dopplerlens.core.questions.records import LanguageModel
        from dopplerlens.training.runs import load_network

        if not isinstance(network := load_network(model or "", device or "auto"), LanguageModel):
            raise UserError(f"{model} cannot answer in words. TAD needs a vision-language model.")
        return network

    if model:
        project = open_project_with_progress(data, project_directory)
        lock_output_directory(out := project.checked_output(out), model)
        with show_progress_bar() as progress:
            missing_image_counts = predict_tad(project.dataset, benchmark, load_language_model, out, progress)
        print_warnings(
            [
                f"{count:,} questions of {name} lack their images, and count as wrong."
                for name, count in missing_image_counts.items()
            ]
        )
        card = find_card(model)
        if card and (
            training_overlap := {scene for scene, _ in read_segments(benchmark)}.intersection(card.trained_on)
        ):
            print_warnings(
                [f"The model trained on {len(training_overlap):,} of TAD's scenes, which inflates its score."]
            )
    elif not any(out.glob("*.jsonl")):
        raise UserError(f"{out} holds no predictions. Name a model to make them with --model.")
    scores = score_tad(benchmark, out)
    rows = [
        [
            score.subset,
            score.about,
            f"{score.questions:,}",
            f"{score.answered:,}",
            f"{score.accuracy:.3f}",
            f"{score.commonest_answer:.3f}",
        ]
        for score in scores
    ]
    print_result(
        scores,
        align_columns([["Subset", "About", "Questions", "Answered", "Accuracy", "Commonest answer"], *rows]),
        as_json,
    )


@app.command("audit")
@expand_option_groups(omit=["seed", *DISTRIBUTED_FIELDS])
def run_audit(
    data: options.Data,
    out: NewRunDirectory = None,
    model: Annotated[
        Path | None, Option(help="A radar4d run whose proposals to use. By default they train first.")
    ] = None,
    seeds: Annotated[
        list[int] | None, Option("--seed", min=0, max=2**32 - 1, help="Repeat. By default 41, 42 and 43.")
    ] = None,
    ablations: Annotated[
        list[str] | None,
        Option("--ablation", help="Such as no_history, or none. Repeat. By default all six."),
    ] = None,
    backbones: Annotated[
        list[str] | None, Option("--backbone", help="Another language model. Repeat.")
    ] = None,
    *,
    training_options: TrainingOptions,
    background: Background = False,
    launch_options: LaunchOptions,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Test whether Radar4D-VLM gains from language and uses its radar: the paper's audit, as one job."""
    from msgspec import structs

    from dopplerlens.core.evaluation.ablation_report import read_audit, summarize_audit
    from dopplerlens.core.utils.files import expand_user_path
    from dopplerlens.training.radar4d.preparation import ABLATIONS, PAPER_SEEDS, AuditPlan, prepare_audit
    from dopplerlens.training.runs import get_next_run_directory, read_snapshot_warnings

    launch = launch_options.to_launch_config()
    names = (name.strip().lower().replace("-", "_") for name in ablations or ABLATIONS)
    backbone_names = (
        str(expand_user_path(name).resolve()) if expand_user_path(name).is_dir() else name
        for name in backbones or ()
    )
    plan = AuditPlan(
        tuple(seeds or PAPER_SEEDS), tuple(name for name in names if name != "none"), tuple(backbone_names)
    )
    training = training_options.to_training("radar4d")
    if model:
        training = structs.replace(training, changes=(*training.changes, f"proposals={model}"))
    project = open_project_with_progress(data, project_directory)
    command = get_invoked_command()
    with show_progress_bar() as progress:
        run_directory = prepare_audit(
            project, training, plan, out or get_next_run_directory(project), launch, command, progress
        )
    print_warnings(read_snapshot_warnings(run_directory))
    status = launch_job(run_directory, background)
    if status.state == "finished":
        audit_report = read_audit(run_directory)
        print_result(
            audit_report,
            [*summarize_audit(audit_report), f"Its tables and figure are in {run_directory}"],
            as_json,
        )
    else:
        print_result(
            {"run": str(run_directory), "state": status.state},
            [str(run_directory), *filter(None, [status.explanation])],
            as_json,
        )


@app.command("prune")
def prune_checkpoint(
    run: jobs.Run, out: Annotated[Path, Option(help="A new directory.")], as_json: options.Json = False
) -> None:
    """Copy a Radar4D-VLM without its language stack. Its direct answers stay the same."""
    from dopplerlens.core.utils.files import expand_user_path
    from dopplerlens.training.radar4d.inference import prune_language_stack

    prune_language_stack(expand_user_path(run), expand_user_path(out))
    print_result({"out": str(out)}, [f"Wrote {out}"], as_json)
