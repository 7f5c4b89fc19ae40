"""The HTML report on reviewed labels: verdict counts, label lists and images."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, structs, to_builtins

from dopplerlens.app.label_text import format_verdict
from dopplerlens.app.rendering.case_images import CaseRenderer
from dopplerlens.app.report.failures import render_case_images
from dopplerlens.app.report.page import check_html_path, save_page
from dopplerlens.core.datasets.availability import guard_dataset_read
from dopplerlens.core.datasets.calibration import get_calibrations
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.sensor_files import has_image
from dopplerlens.core.evaluation.tasks import MOVERS, RADIAL
from dopplerlens.core.failures.records import Case
from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.labels.records import LABEL_COLUMNS, Label
from dopplerlens.core.labels.settings import LabelSettings, get_filter_name
from dopplerlens.core.project import Project
from dopplerlens.core.review.audit import load_latest_audit
from dopplerlens.core.review.status import ReviewSummary, query_review_status
from dopplerlens.core.utils.database import (
    Connection,
    connect,
    count_rows_by,
    enable_disk_spilling,
    load_rows,
)
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.verdicts.application import attach_judged_labels, find_scenes_with_frames
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.schema import ReviewedLabel, apply_verdicts, get_judged_speed, is_relative_only

MAX_LISTED_LABELS = 20
_MAX_CANDIDATES = 100  # labels searched for images; each may require loading a scene
_GROUP_SQL = "if(origin IN ('added', 'ego'), origin, if(kept, 'kept', 'dropped'))"
# One label of each frame, since a verdict on an object covers many similar labels.
_REJECTED_SQL = """(
        FROM judged JOIN reasons USING (seq) WHERE origin = 'store'
        QUALIFY row_number() OVER (PARTITION BY reject_reason, frame ORDER BY seq) = 1)
    ORDER BY row_number() OVER (PARTITION BY reject_reason ORDER BY seq), reject_reason = '', reject_reason"""
_CORRECTED_SQL = """(
        SELECT *, abs(speed_mps - coalesce(radial_ground_mps, radial_relative_mps)) AS change_mps
        FROM judged WHERE verdict = 'corrected' AND origin = 'store')
    QUALIFY row_number() OVER (PARTITION BY frame ORDER BY change_mps DESC, seq) = 1
    ORDER BY change_mps DESC, seq"""

_MAX_IMAGES = 4  # per verdict status


class ReviewStatistics(NamedTuple):
    status: ReviewSummary
    statuses: dict[str, Counter[str]]  # by what was judged: kept, dropped, ego or added
    reviewers: Counter[str]  # of each label's last verdict
    reasons: Counter[str]
    conflicts: list[Label]
    stale: list[Label]
    rejected: list[Label]  # round-robin by reason
    corrected: list[Label]  # the largest change first


def compute_review_statistics(project: Project, store: LabelStore) -> ReviewStatistics:
    with connect() as database, enable_disk_spilling(database, store.directory.parent):
        other_source_count = attach_judged_labels(database, project.dataset, store, project.verdicts)
        _load_reasons(database, project.verdicts)
        statuses = defaultdict[str, Counter[str]](Counter)
        query = f"SELECT {_GROUP_SQL}, verdict, count(*) FROM judged GROUP BY ALL"
        for group, status, count in database.execute(query).fetchall():
            statuses[group][status] = count
        return ReviewStatistics(
            query_review_status(database, project, other_source_count),
            statuses,
            count_rows_by(database, "reviewer", "judged"),
            count_rows_by(database, "reject_reason", "reasons"),
            _query_labels(
                database, "judged WHERE verdict = 'conflict' ORDER BY first_seq", MAX_LISTED_LABELS
            ),
            _query_labels(database, "judged WHERE verdict = 'stale' ORDER BY first_seq", MAX_LISTED_LABELS),
            _query_labels(database, _REJECTED_SQL, _MAX_CANDIDATES),
            _query_labels(database, _CORRECTED_SQL, _MAX_CANDIDATES),
        )


def _load_reasons(database: Connection, log: VerdictLog) -> None:
    rejections = database.execute("SELECT seq::BIGINT AS seq FROM judged WHERE verdict = 'rejected'")
    batches = log.iter_column_batches("seq, reason", map(int, rejections.fetchnumpy()["seq"]))
    rows = ({"seq": seq, "reject_reason": reason} for batch in batches for seq, reason in batch)
    load_rows(database, "reasons", {"seq": "BIGINT", "reject_reason": "VARCHAR"}, rows)


def _query_labels(database: Connection, source: str, max_count: int) -> list[Label]:
    query = f"SELECT {', '.join(LABEL_COLUMNS)} FROM {source} LIMIT {max_count}"
    return [Label(*row) for row in database.execute(query).fetchall()]


class ReviewReportSummary(Struct, frozen=True):
    out: str
    size_bytes: int
    pictured: list[str]  # the ids of the labels whose images are shown


def write_review_report(
    project: Project,
    out: Path | str,
    settings: LabelSettings | None = None,
    progress: Progress = ignore_progress,
) -> ReviewReportSummary:
    """Write an HTML report on the active verdicts for the labels of `settings`.

    `settings` defaults to the project's.
    """
    out = check_html_path(project, out)
    dataset = project.dataset
    store = project.label(settings, progress=progress)
    settings = store.settings
    with guard_dataset_read(dataset.root):
        progress("Computing statistics", 0)
        statistics = compute_review_statistics(project, store)
        renderer = CaseRenderer(project, settings, "")
        cards = []
        examples = [
            _sort_by_image_presence(dataset, group)[:_MAX_IMAGES]
            for group in (statistics.rejected, statistics.corrected)
        ]
        selected = _apply_active_verdicts(project, [label for group in examples for label in group])
        for index, row in enumerate(selected):
            progress("Drawing labels", index / len(selected))
            case = _build_case(dataset, row)
            cards.append((row, case, *render_case_images(renderer, case)))
    audit = load_latest_audit(project)
    context = {
        "status": statistics.status,
        "statistics": statistics,
        "conflicts": _apply_active_verdicts(project, statistics.conflicts),
        "stale": _apply_active_verdicts(project, statistics.stale),
        "summary": store.summary,
        "scene_count": len(store.scenes),
        "settings": settings,
        "preset": get_filter_name(settings.filter, project.filters),
        "filter_parameters": to_builtins(settings.filter),
        "sensors": sorted(settings.resolve_sensors(dataset)),
        "calibration": get_calibrations(dataset).active,
        "audit": audit,
        "audit_differs": bool(
            audit and _resolve_cameras(audit.settings, dataset) != _resolve_cameras(settings, dataset)
        ),
        "cards": cards,
        "MAX_LISTED_LABELS": MAX_LISTED_LABELS,
        "format_verdict": format_verdict,
    }
    save_page(project, "review.html", context, out)
    return ReviewReportSummary(str(out), out.stat().st_size, [row.label.id for row in selected])


def _resolve_cameras(settings: LabelSettings, dataset: Dataset) -> LabelSettings:
    """Return `settings` with explicit cameras, since the GUI names the default and the CLI omits it."""
    return structs.replace(settings, cameras=tuple(settings.resolve_cameras(dataset)))


def _apply_active_verdicts(project: Project, labels: Sequence[Label]) -> list[ReviewedLabel]:
    active_verdicts = project.verdicts.get_active_verdicts([label.frame for label in labels])
    return [
        apply_verdicts(label, active_verdicts[label.id]) for label in labels if label.id in active_verdicts
    ]


def _sort_by_image_presence(dataset: Dataset, labels: Sequence[Label]) -> list[Label]:
    """Return `labels` with those whose image exists first, since a download may be partial."""
    scenes = list(find_scenes_with_frames(dataset, {label.frame for label in labels}))
    loaded_scenes = dataset.drives(scenes, {label.camera for label in labels}, boxes=False)
    camera_records = {
        frame.id: frame.camera_records for scene_data in loaded_scenes for frame in scene_data.frames
    }
    return sorted(labels, key=lambda label: not has_image(camera_records[label.frame][label.camera]))


def _build_case(dataset: Dataset, row: ReviewedLabel) -> Case:
    """Return the automatic label as a `Case`, so that the failure renderer can draw it."""
    label = row.automatic
    speed_mps = get_judged_speed(row.automatic)
    scene, frame_index = dataset.find_frame(label.frame)
    return Case(
        id=label.id,
        kind="pixel",
        task=MOVERS,
        scene=scene,
        frame=label.frame,
        frame_index=frame_index,
        camera=label.camera,
        pixel=None if label.u is None or label.v is None else (label.u, label.v),
        range_m=label.depth_m,
        target="relative" if is_relative_only(label) else "ground",
        truth={} if speed_mps is None else {RADIAL: speed_mps},
        predicted={},
    )
