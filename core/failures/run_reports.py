"""Read and summarize any report in a run directory: pixel or scene scores, an audit or a stress test."""

import sys
from pathlib import Path

from msgspec import Struct

from dopplerlens.core.evaluation import ablation_report, text
from dopplerlens.core.evaluation.ablation_study import AUDIT_FILE, AuditReport
from dopplerlens.core.evaluation.scores import (
    NO_SCORES_HINT,
    SCENE_KIND,
    SCORES_FILE,
    SceneScores,
    Scores,
    read_scene_scores,
    read_scores,
)
from dopplerlens.core.stress.report import STRESS_FILE, StressReport, read_stress, summarize_stress
from dopplerlens.core.utils.documents import read_document
from dopplerlens.core.utils.formatting import format_sections

AnyScores = Scores | SceneScores | AuditReport | StressReport


class _ScoresHeader(Struct):
    kind: str = "pixel"


def read_any_scores(run: Path) -> AnyScores:
    if (run / AUDIT_FILE).is_file():
        return ablation_report.read_audit(run)
    if (run / STRESS_FILE).is_file():
        return read_stress(run)
    # Each kind's own reader checks the format.
    kind = read_document(run / SCORES_FILE, _ScoresHeader, sys.maxsize, NO_SCORES_HINT).kind
    return read_scene_scores(run) if kind == SCENE_KIND else read_scores(run)


def summarize_any_scores(scores: AnyScores) -> list[str]:
    """Return the lines that the command line prints."""
    if isinstance(scores, StressReport):
        return summarize_stress(scores)
    if isinstance(scores, SceneScores):
        return format_sections(
            [*text.format_caveats(scores), *text.describe_scene_scores(scores)],
            text.build_scene_sections(scores),
        )
    return (
        ablation_report.summarize_audit(scores)
        if isinstance(scores, AuditReport)
        else text.summarize_scores(scores)
    )
