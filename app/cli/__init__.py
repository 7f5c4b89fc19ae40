"""The command-line interface: thin commands over core and training, which they import lazily."""

import io
import sys

import typer

from dopplerlens.app.cli import (
    cases,
    datasets,
    frames,
    jobs,
    labels,
    models,
    proposals,
    report,
    review,
    studies,
    topics,
    validation,
    verdicts,
)
from dopplerlens.core.utils.errors import UserError, is_disk_full

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.callback(invoke_without_command=True)(datasets.run_default_command)
app.command("open")(datasets.open_dataset)
app.command("demo")(datasets.run_demo)
app.command("simulate")(datasets.simulate_dataset)
app.add_typer(datasets.app)
app.command("topics")(topics.configure_topics)
app.command("validate")(validation.validate_sensors)
app.command("calibration")(datasets.configure_calibration)
app.command("filters")(labels.configure_filters)
app.command("settings")(labels.configure_settings)
app.command("label")(labels.generate_labels)
app.command("segment")(models.run_segmentation)
app.command("render")(frames.render_frame)
app.command("query")(frames.query_pixel)
app.command("tracks")(frames.export_radar_tracks)
app.command("export")(labels.export_dataset_labels)
app.command("sets")(labels.list_saved_sets)
app.command("train")(models.run_training)
app.command("ablate")(studies.run_ablation_study)
app.command("tad")(studies.run_tad_benchmark)
app.add_typer(models.app)
app.command("cases")(cases.list_cases)
app.command("cause")(cases.annotate_cause)
app.command("report")(report.write_model_report)
app.command("stress")(models.run_stress_test)
app.add_typer(studies.app)
review.app.add_typer(verdicts.app)
review.app.command("report")(report.write_review)
app.add_typer(review.app, name="review")
app.add_typer(proposals.app, name="proposals")
app.add_typer(jobs.app, name="jobs")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, even where Windows redirects it
    try:
        app(prog_name="dopplerlens")
    except (UserError, OSError) as error:
        is_disk_full_error = isinstance(error, OSError) and is_disk_full(error)
        sys.exit(
            f"Error: {'The disk is full. Free some space and try again.' if is_disk_full_error else error}"
        )
