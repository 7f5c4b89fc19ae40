"""Commands that generate and export labels."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from dopplerlens.app.cli import options
from dopplerlens.app.cli.console import (
    open_project_with_progress,
    print_result,
    print_result_with_filter,
    print_warnings,
    show_progress_bar,
    validate_table_output,
)
from dopplerlens.app.cli.options import LabelOptions, expand_option_groups
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.formatting import format_count, format_counts

if TYPE_CHECKING:
    from dopplerlens.core.labels.settings import LabelSettings
    from dopplerlens.core.project import Project

LabelKind = Annotated[
    Literal["pixel", "scene"],
    Option("--kind", case_sensitive=False, help="Pixel labels, or Radar4D-VLM's scene questions."),
]
SavedSetName = Annotated[
    str | None, Option("--set", help="Only this saved set, with its label source and filter.")
]
_FORMATS_HELP = (
    "csv, parquet, mcap, jsonl, llamafactory, ms-swift, trl or qwen-vl-finetune. By default as --out ends."
)


@expand_option_groups()
def generate_labels(
    data: options.Data,
    out: Annotated[Path | None, Option(help="A .csv or .parquet file for the table.")] = None,
    label_kind: LabelKind = "pixel",
    *,
    label_options: LabelOptions,
    scenes: options.Scenes = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Make pixel labels: a row for each return inside the image. Or answer the scene questions."""
    from msgspec import structs

    from dopplerlens.core.datasets.summary import explain_missing_labels
    from dopplerlens.core.exports.export import write_label_table
    from dopplerlens.core.labels.settings import has_doppler
    from dopplerlens.core.review.status import list_stale_label_ids

    project = open_project_with_progress(data, project_directory)
    out = validate_table_output(project, out)
    settings = label_options.to_settings(project, inherit=label_kind == "pixel")
    if label_kind == "scene":
        _reject_pixel_options(settings)
        _label_scenes(project, scenes or [], out, as_json)
        return
    with show_progress_bar() as progress:
        store = project.label(settings, scenes or (), progress)
        if out is not None:
            write_label_table(store, out, progress)
    summary = store.summary
    stale_ids = list_stale_label_ids(project, store)
    print_warnings(summary.problems)
    _warn_stale_verdicts(stale_ids)
    is_source_overridden = store.settings.source != settings.source
    radar_was_read = project.dataset.has_unambiguous_doppler or settings.needs_tracks(project.dataset)
    file_summary = (
        f"Sensor files: {summary.damaged_files:,} damaged, {summary.missing_files:,} missing. "
        f"Frames without returns: {summary.frames_without_returns:,}."
    )
    lines = [
        *(
            [
                "Doppler is ambiguous or absent, so the labels come from the boxes."
                + " --source radar unwraps it by tracking." * has_doppler(project.dataset)
            ]
            if is_source_overridden
            else []
        ),
        f"{summary.labels:,} labels in {summary.frames:,}{' simulated' * project.dataset.simulated} frames, "
        f"{summary.kept:,} kept. Dropped: {format_counts(summary.dropped)}.",
        file_summary
        if radar_was_read
        else "No radar file was read. `dopplerlens info` counts the missing ones.",
        *([f"Wrote {out}"] if out else []),
    ]
    extra_fields = {
        "source": store.settings.source,
        "simulated": project.dataset.simulated,
        "stale": stale_ids,
    }
    unknown_fields = () if radar_was_read else ("damaged_files", "missing_files", "frames_without_returns")
    print_result_with_filter(
        project,
        settings,
        structs.asdict(summary) | dict.fromkeys(unknown_fields) | extra_fields,
        lines,
        as_json,
    )
    if not summary.kept:
        raise UserError(
            explain_missing_labels(
                project.dataset, settings.resolve_cameras(project.dataset), summary.dropped
            )
        )


def _label_scenes(project: Project, scene_names: list[str], output_path: Path | None, as_json: bool) -> None:
    from dopplerlens.core.exports.export import write_windows
    from dopplerlens.core.scenes.labels import count_answer_classes
    from dopplerlens.core.verdicts.scene_answers import summarize_window_verdicts

    with show_progress_bar() as progress:
        windows = project.label_scenes(scene_names, progress)
        if output_path is not None:
            write_windows(windows, output_path, progress)
    dataset = project.dataset
    scenes = project.scenes(scene_names)
    classes = count_answer_classes(windows)
    stale_ids = summarize_window_verdicts(
        dataset, scenes, windows, project.verdicts.get_source_verdicts("scene")
    ).stale
    _warn_stale_verdicts(stale_ids)
    frame_count = sum(scene.frame_count for scene in scenes)
    unmeasured_count = sum(window.unmeasured > 0 for window in windows)
    lines = [
        f"{len(windows):,} windows of ten unbroken sweeps in "
        f"{frame_count:,}{' simulated' * dataset.simulated} "
        f"frames. {unmeasured_count:,} hold an object whose track gives no velocity.",
        *(
            f"{field}: {', '.join(f'{name} ({count:,})' for name, count in counts.items())}"
            for field, counts in classes.items()
        ),
        *([f"Wrote {output_path}"] if output_path else []),
    ]
    summary = {
        "windows": len(windows),
        "frames": frame_count,
        "with_unmeasured": unmeasured_count,
        "classes": classes,
    }
    print_result(summary | {"simulated": dataset.simulated, "stale": stale_ids}, lines, as_json)


def _reject_pixel_options(settings: LabelSettings, max_labels: int | None = None) -> None:
    from dopplerlens.core.labels.settings import LabelSettings

    if settings not in (LabelSettings(), LabelSettings(source="boxes")) or max_labels is not None:
        raise UserError(
            "Scene questions come from tracks, as the first radar sees them. "
            "Leave out --filter, --camera, --radar, --also and --max-labels."
        )


def _warn_stale_verdicts(stale_ids: list[str]) -> None:
    print_warnings(
        [f"The verdict on {label_id} is stale: its label has changed or is gone." for label_id in stale_ids]
    )


@expand_option_groups()
def export_dataset_labels(
    data: options.Data,
    out: Annotated[Path | None, Option(help="The file to write or, for a trainer, a new directory.")] = None,
    export_format: Annotated[str | None, Option("--format", help=_FORMATS_HELP)] = None,
    label_kind: LabelKind = "pixel",
    label_set: SavedSetName = None,
    max_labels: Annotated[
        int | None, Option(help="Reviewed labels first, then a seeded sample. Trainers get 5,000 by default.")
    ] = None,
    reviewed_only: Annotated[
        bool, Option("--reviewed-only", help="Only accepted and corrected labels.")
    ] = False,
    balance: Annotated[bool, Option("--balance", help="As many moving as stationary labels.")] = False,
    heading: Annotated[bool, Option("--heading", help="Add a speed-and-heading question.")] = False,
    mask_pixels: Annotated[
        bool, Option("--mask-pixels", help="Draw query pixels from whole masks, not only at radar returns.")
    ] = False,
    estimate: Annotated[bool, Option("--estimate", help="Only estimate the output size.")] = False,
    target: options.Target = "ground",
    *,
    label_options: LabelOptions,
    scenes: options.Scenes = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Export the kept labels, with verdicts applied, and a manifest."""
    from dopplerlens.core.exports.export import TRAINER_FORMATS, check_export
    from dopplerlens.core.exports.named_sets import open_set

    if out is None and not estimate:
        raise UserError("Give an output path with --out, or use --estimate.")
    project = open_project_with_progress(data, project_directory)
    export_format = (export_format or (out.suffix[1:] if out else "csv")).lower()
    saved_set = None if label_set is None else open_set(project.folder, label_set).metadata
    is_scene_export = label_kind == "scene" or (saved_set is not None and saved_set.kind == "scene")
    inherit = not (is_scene_export or saved_set)
    scene_names = scenes or []
    settings = label_options.to_settings(project, inherit=inherit)
    request = (export_format, settings, scene_names, target, max_labels)
    flags: dict[str, Any] = {
        "reviewed_only": reviewed_only,
        "balance": balance,
        "heading": heading,
        "mask_pixels": mask_pixels,
    }
    applied_settings = None if is_scene_export else saved_set.settings if saved_set else settings
    if is_scene_export:
        _reject_pixel_options(settings, max_labels)
        if any(flags.values()):
            raise UserError(
                "--reviewed-only, --balance, --heading and --mask-pixels apply only to pixel labels."
            )
    if out is None or estimate:
        with show_progress_bar() as progress:
            size_estimate = (
                project.estimate_scenes(export_format, scene_names, progress, label_set=label_set)
                if is_scene_export
                else project.estimate(*request, progress, label_set=label_set, **flags)
            )
        print_result_with_filter(project, applied_settings, size_estimate, [size_estimate.text], as_json)
        return
    with show_progress_bar() as progress:
        if is_scene_export:
            manifest = project.export_scenes(out, export_format, scene_names, progress, label_set=label_set)
        else:
            check_export(export_format, project.checked_output(out), max_labels)
            if export_format in TRAINER_FORMATS:
                print(
                    project.estimate(*request, progress, label_set=label_set, **flags).text, file=sys.stderr
                )
            manifest = project.export(out, *request, progress, label_set=label_set, **flags)
    print_warnings(manifest["warnings"])
    lines = [
        f"Wrote {format_count(manifest['rows'], 'row')} to {out}",
        f"Verdicts applied: {format_counts(manifest['verdicts'])}.",
        f"Left out: {format_counts(manifest['left_out'])}.",
    ]
    print_result_with_filter(project, applied_settings, manifest, lines, as_json)


def configure_filters(
    data: options.Data,
    save: Annotated[str | None, Option(metavar="NAME", help="Save a preset under this name.")] = None,
    filter_name: Annotated[
        str | None, Option("--filter", help="What to start from. By default the preset itself, if it exists.")
    ] = None,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Change a setting of it first.")
    ] = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """List the filter presets that --filter and the window offer, or save one."""
    import msgspec

    from dopplerlens.core.labels.settings import list_filter_names, load_filter, override_filter, save_filter

    if save is None and (changes or filter_name):
        raise UserError("Name the new preset with --save NAME.")
    presets_directory = open_project_with_progress(data, project_directory).filters
    if save is not None:
        base_name = filter_name or (save if save in list_filter_names(presets_directory) else "default")
        save_filter(
            save, override_filter(load_filter(base_name, presets_directory), changes or ()), presets_directory
        )
    presets = {
        name: msgspec.to_builtins(load_filter(name, presets_directory))
        for name in list_filter_names(presets_directory)
    }
    lines = [
        f"{name}: {' '.join(f'{key}={value}' for key, value in rule.items())}"
        for name, rule in presets.items()
    ]
    print_result(presets, lines, as_json)


@expand_option_groups(omit=["cameras"])
def configure_settings(
    data: options.Data,
    *,
    label_options: LabelOptions,
    reset: Annotated[bool, Option("--reset", help="Start from the built-in defaults.")] = False,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Show or change the project's label settings, which the window and every command use by default."""
    project = open_project_with_progress(data, project_directory)
    if reset or not label_options.is_empty:
        settings = label_options.to_settings(project, inherit=not reset)
        project.save_label_settings(settings)
    settings = project.label_settings
    print_result_with_filter(project, settings, {"settings": settings}, [], as_json)


def list_saved_sets(
    data: options.Data,
    remove: Annotated[str | None, Option(help="Remove this set. Its labels and verdicts stay.")] = None,
    project_directory: options.ProjectDirectory = None,
    as_json: options.Json = False,
) -> None:
    """List the sets saved under Evaluate or by `cases`, which `review queue` and `export` take with --set."""
    from dopplerlens.core.exports.named_sets import list_sets, remove_set

    project = open_project_with_progress(data, project_directory)
    problems = list[str]()
    if remove is not None:
        remove_set(project.folder, remove)
    saved_sets = list_sets(project.folder, problems)
    print_warnings(problems)
    lines = [f"{saved_set.name}: {saved_set.text}. {saved_set.about}" for saved_set in saved_sets]
    lines = lines or ["No sets. Save one with `cases --save-set`, or under Evaluate."]
    print_result(
        {"sets": saved_sets, "problems": problems},
        [f"Removed {remove}."] * (remove is not None) + lines,
        as_json,
    )
