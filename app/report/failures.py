"""The HTML report on a model's failures: scores, failure cases with causes, and the latest stress test."""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field
from PySide6.QtCore import QBuffer, QRectF, Qt
from PySide6.QtGui import QColor, QImage, QPainter

from dopplerlens.app.rendering import colours
from dopplerlens.app.rendering.case_images import CaseRenderer
from dopplerlens.app.rendering.case_panels import draw_case_panels
from dopplerlens.app.rendering.markers import draw_caption
from dopplerlens.app.report.page import Plot, build_stress_plot, build_task_plots, check_html_path, save_page
from dopplerlens.core.datasets.availability import guard_dataset_read
from dopplerlens.core.evaluation.scores import SceneScores, Scores
from dopplerlens.core.evaluation.tasks import METRIC_TEXTS
from dopplerlens.core.evaluation.text import describe_scene_scores, format_caveats, format_exclusions
from dopplerlens.core.failures.cases import CaseList, find_cases
from dopplerlens.core.failures.causes.annotations import (
    MAX_EXAMINED_CASES,
    CauseAnnotation,
    CauseCounts,
    Suggestion,
    count_causes,
    find_cases_with_annotated,
    match_annotations,
    read_annotations,
)
from dopplerlens.core.failures.causes.diagnosis import CachedDiagnoser
from dopplerlens.core.failures.exploring import (
    ConditionRow,
    build_condition_grid,
    compute_slice_detail,
    get_model_argument,
    load_chosen_results,
)
from dopplerlens.core.failures.records import Case, Choice, Slice
from dopplerlens.core.failures.results import Results
from dopplerlens.core.failures.run_reports import read_any_scores
from dopplerlens.core.failures.slice_scores import SliceScorer
from dopplerlens.core.labels.filters import VELOCITY_TOLERANCE_MPS
from dopplerlens.core.project import Project
from dopplerlens.core.scenes.labels import is_scene_id
from dopplerlens.core.stress import report as text
from dopplerlens.core.stress.finding import latest_stress
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.formatting import Section
from dopplerlens.core.utils.progress import Progress, ignore_progress

# Limits on the cases per group. Each case adds about 0.1 MB.
_MAX_WORST = 8
_MAX_CHANGED = 3
_MAX_ANNOTATED = 12
_CHANGES: tuple[Literal["broken", "fixed"], ...] = ("broken", "fixed")
_CROP_SIZE_PX = (360, 270)
_PANELS_SIZE_PX = (740, 270)
_PIXEL_RATIO = 1.5


CaseEntry = tuple[CaseList, int]  # a case list and an index in it

_STRESS_METRICS = ("mover_radial_mae_mps", "balanced_accuracy")
_STRESS_IMAGE_PX = 400


class CaseCard(NamedTuple):
    case: Case
    image_uri: str  # a data URI
    panels_uri: str
    suggestion: Suggestion
    annotation: CauseAnnotation | None
    notes: list[tuple[str, str]]  # reviewer and note


class CaseCardBuilder:
    def __init__(self, project: Project, results: Results) -> None:
        self._project = project
        self._results = results
        self._renderer = CaseRenderer(project, results.settings, results.metadata.name)
        self.suggest_cause = CachedDiagnoser(project, results)
        self.annotations = read_annotations(project, results.metadata)

    def choose_cases(self, task: str, cause_counts: Mapping[str, CauseCounts]) -> dict[str, list[CaseEntry]]:
        """Return the groups of cases to display, by group name.

        With a compared run, "broken" has the questions that only that run answers correctly, and "fixed"
        those that only this run does. They may appear again in "worst", "others" or "annotated", and those
        three groups share no question.
        """
        results = self._results
        displayed_rows = set[int]()
        groups: dict[str, list[CaseEntry]] = {}
        for change in _CHANGES if results.other_metadata else ():
            cases = find_cases(results, Slice(task, change=change))
            groups[change] = list(islice(_iter_entries(cases), _MAX_CHANGED))
        by_task = {
            other_task.name: find_cases_with_annotated(results, Slice(other_task.name), self.annotations)
            for other_task in results.tasks
        }
        by_weather = zip_longest(
            *(islice(_iter_entries(counts.cases), _MAX_WORST) for counts in cause_counts.values())
        )
        max_count = max(_MAX_WORST // max(len(cause_counts), 1), 1) * len(cause_counts)
        groups["worst"] = _select_new_entries(
            (entry for rank in by_weather for entry in rank if entry), max_count, displayed_rows
        )
        others = [cases for name, cases in by_task.items() if name != task]
        count_per_task = 1 + (len(groups["worst"]) < _MAX_WORST)
        groups["others"] = [
            entry
            for cases in others
            for entry in _select_new_entries(_iter_entries(cases), count_per_task, displayed_rows)
        ]
        annotated = (
            (cases, index)
            for cases in by_task.values()
            for index in sorted(match_annotations(cases, self.annotations))
        )
        groups["annotated"] = _select_new_entries(annotated, _MAX_ANNOTATED, displayed_rows)
        return groups

    def build_card(self, cases: CaseList, index: int) -> CaseCard:
        case = cases[index]
        annotated = match_annotations(cases, self.annotations).get(index)
        annotation = self.annotations[annotated] if annotated else None
        active_verdicts = self._project.verdicts.get_active_verdicts([case.frame])
        verdicts = [
            verdict
            for label_id, label_verdicts in active_verdicts.items()
            if label_id == case.id or (case.kind == "scene" and is_scene_id(label_id))
            for verdict in label_verdicts
        ]
        notes = dict.fromkeys(
            (record.reviewer, record.note) for record in (annotation, *verdicts) if record and record.note
        )
        return CaseCard(
            case, *render_case_images(self._renderer, case), self.suggest_cause(case), annotation, list(notes)
        )


def render_case_images(renderer: CaseRenderer, case: Case) -> tuple[str, str]:
    """Return the case's camera crop and its bird's-eye panels, as data URIs."""
    crop = renderer.render_thumbnail(case, *(round(side * _PIXEL_RATIO) for side in _CROP_SIZE_PX))
    width, height = (round(side * _PIXEL_RATIO) for side in _PANELS_SIZE_PX)
    panels = QImage(width, height, QImage.Format.Format_RGB32)
    area = QRectF(0, 0, *_PANELS_SIZE_PX)
    panels.setDevicePixelRatio(_PIXEL_RATIO)
    panels.fill(QColor(colours.PANEL))
    with QPainter(panels) as painter:
        try:
            draw_case_panels(painter, area.adjusted(6, 2, -6, -2), renderer.load_geometry(case))
        except UserError as error:
            draw_caption(painter, area, Qt.AlignmentFlag.AlignCenter, str(error), colours.WARNING)
    return encode_jpeg_uri(crop), encode_jpeg_uri(panels)


def encode_jpeg_uri(image: QImage) -> str:
    image.save(buffer := QBuffer(), "JPEG", 80)  # type: ignore[call-overload]
    return f"data:image/jpeg;base64,{b64encode(buffer.data().data()).decode()}"


def _iter_entries(cases: CaseList) -> Iterator[CaseEntry]:
    return ((cases, index) for index in range(len(cases)))


def _select_new_entries(
    entries: Iterator[CaseEntry], max_count: int, displayed_rows: set[int]
) -> list[CaseEntry]:
    selected: list[CaseEntry] = []
    for cases, index in entries:
        if len(selected) == max_count:
            break
        if (row := int(cases.worst_rows[index])) not in displayed_rows:
            displayed_rows.add(row)
            selected.append((cases, index))
    return selected


class StressSection(NamedTuple):
    caveats: list[str]
    description: str
    plots: list[Plot]
    tables: list[Section]
    image_rows: list[list[tuple[str, str]]]  # for each weather, each level's title and data URI


def build_stress_section(project: Project, results: Results) -> StressSection | None:
    if not (report := latest_stress(project, get_model_argument(results.run) or "")):
        return None
    label_source = (
        results.view
        if results.view in report.curves_by_label_source
        else next(iter(report.curves_by_label_source))
    )
    plots = (
        build_stress_plot(report, label_source, weather, metric)
        for metric in _STRESS_METRICS
        for weather in report.weathers
    )
    curves = report.curves_by_label_source[label_source]
    images = {level: _load_stress_image(report.get_image_path(level)) for level in report.levels}
    return StressSection(
        format_caveats(report),
        f"{text.describe_stress(report, label_source)} {text.LEGEND}",
        [plot for plot in plots if plot],
        [
            Section(METRIC_TEXTS[metric], text.build_metric_table(report, curves, metric))
            for metric in _STRESS_METRICS
        ],
        [
            [(level.title, images[level]) for level in report.list_levels(weather) if images[level]]
            for weather in report.weathers
        ],
    )


def _load_stress_image(path: Path) -> str:
    """Return the scaled image as a data URI, or "" if the file has been deleted."""
    if (image := QImage(str(path))).isNull():
        return ""
    return encode_jpeg_uri(image.scaledToWidth(_STRESS_IMAGE_PX, Qt.TransformationMode.SmoothTransformation))


class ReportSummary(Struct, frozen=True):
    out: str
    size_bytes: int
    models: list[str]
    runs: list[str]
    view: str  # the label source or prediction path that is scored; see `Choice.view`
    caveats: list[str] = field(name="marks")  # on the scores, such as simulated data
    cases: int  # the count of cases in the report


def check_report_options(project: Project, output_path: Path | str, model_count: int = 1) -> Path:
    """Validate the options before any model runs, and return the output path."""
    if model_count not in (1, 2):
        raise UserError(f"A report is of one model, or compares two, not {model_count}.")
    return check_html_path(project, output_path)


def write_report(
    project: Project,
    runs: Path | str | Sequence[Path | str],
    out: Path | str,
    view: str | None = None,
    progress: Progress = ignore_progress,
) -> ReportSummary:
    """Write an HTML report on the first of `runs`, compared with the second if there is one.

    `view` is a pixel run's label source (radar or boxes) or a scene run's prediction path (direct or
    language); by default the first that all the runs have.
    """
    run_directories = [Path(runs)] if isinstance(runs, Path | str) else [Path(run) for run in runs]
    out = check_report_options(project, out, len(run_directories))
    compared_run = run_directories[1] if len(run_directories) > 1 else None
    results = load_chosen_results(project, Choice(run_directories[0], compared_run, view), progress)
    with guard_dataset_read(project.dataset.root):
        context = _build_context(project, results, progress)
    save_page(project, "failures.html", context, out)
    return ReportSummary(
        str(out),
        out.stat().st_size,
        [metadata.name for metadata in (results.metadata, results.other_metadata) if metadata],
        [str(directory) for directory in run_directories],
        results.view,
        list(results.caveats),
        sum(map(len, context["groups"].values())),
    )


def _build_context(project: Project, results: Results, progress: Progress) -> dict[str, Any]:
    progress("Scoring", 0)
    scorer = SliceScorer(results)
    builder = CaseCardBuilder(project, results)
    details = [compute_slice_detail(scorer, Slice(task.name)) for task in results.tasks]
    cause_counts = {
        task: count_causes(results, task.name, builder.annotations, builder.suggest_cause, progress)
        for task in results.tasks
    }
    # The first task that has failures, or else the first task.
    main_task = max(details, key=lambda detail: detail.score.wrong_count > 0).score.task
    selected = builder.choose_cases(main_task.name, cause_counts[main_task])
    groups: dict[str, list[Any]] = {name: [] for name in selected}
    entries = [(name, entry) for name, group_entries in selected.items() for entry in group_entries]
    for index, (name, entry) in enumerate(entries):
        progress("Drawing cases", index / len(entries))
        groups[name].append(builder.build_card(*entry))
    return {
        "results": results,
        "exclusion_notes": _describe_exclusions(results.run),
        "grid": (grid := build_condition_grid(scorer)),
        "rows_by_caveat": _group_rows_by_caveat(grid),
        "details": [(detail, build_task_plots(results, detail)) for detail in details],
        "main_task": main_task,
        "cause_counts_by_task": cause_counts,
        "groups": groups,
        "stress": build_stress_section(project, results),
        "MAX_EXAMINED_CASES": MAX_EXAMINED_CASES,
        "VELOCITY_TOLERANCE_MPS": VELOCITY_TOLERANCE_MPS,
    }


def _group_rows_by_caveat(grid: Sequence[ConditionRow]) -> dict[str, list[str]]:
    return {
        caveat: [other_row.name for other_row in grid if caveat in other_row.caveats]
        for row in grid
        for caveat in row.caveats
    }


def _describe_exclusions(run: Path) -> list[str]:
    scores = read_any_scores(run)
    if isinstance(scores, SceneScores):
        return describe_scene_scores(scores)[1:]
    return [format_exclusions(scores)] if isinstance(scores, Scores) else []
