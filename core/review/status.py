"""Summarize a project's review: verdict counts, stale verdicts, conflicts, agreement and audit."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

from msgspec import Struct

from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.project import Project
from dopplerlens.core.review.audit import (
    ErrorRateEstimate,
    RemainingErrors,
    estimate_error_rate,
    estimate_remaining_errors,
    load_latest_audit,
)
from dopplerlens.core.scenes.labels import is_scene_id
from dopplerlens.core.utils.database import Connection, connect, enable_disk_spilling
from dopplerlens.core.utils.formatting import format_counts
from dopplerlens.core.verdicts.application import attach_judged_labels
from dopplerlens.core.verdicts.scene_answers import (
    SceneReviewStatus,
    compute_scene_review_status,
)
from dopplerlens.core.verdicts.schema import (
    Verdict,
    are_in_agreement,
    drop_undone_events,
    group_events_by_label,
)

VerdictPairCounts = Counter[tuple[str, str, bool]]  # by both verdict kinds, and whether they agree


class Agreement(Struct, frozen=True):
    """The agreement of two reviewers on the labels that they judged independently."""

    reviewers: tuple[str, str]
    labels: int  # the count that both judged, neither having seen the other's verdict
    agreed: int  # the count on which their verdicts agree
    kappa: float | None  # Cohen's; None where both always gave the same single verdict
    subject: str = "labels"  # or "scene answers"

    @property
    def text(self) -> str:
        kappa = "" if self.kappa is None else f", kappa {self.kappa:.2f}"
        ratio = f"{self.agreed:,} of {self.labels:,} {self.subject}"
        return f"{' and '.join(self.reviewers)} agree on {ratio}{kappa}"


def compute_agreements(histories: Iterable[Sequence[Verdict]]) -> list[Agreement]:
    """Return the agreement of each pair of reviewers. `histories` holds one event list per label."""
    pairs: dict[tuple[str, tuple[str, str]], VerdictPairCounts] = defaultdict(Counter)
    for events in histories:
        subject = "scene answers" if is_scene_id(events[0].label_id) else "labels"
        for (first_reviewer, first), (second_reviewer, second) in combinations(
            sorted(_get_independent_verdicts(events).items()), 2
        ):
            pairs[subject, (first_reviewer, second_reviewer)][
                first.kind, second.kind, are_in_agreement(first, second)
            ] += 1
    return [_compute_pair_agreement(*key, pair_counts) for key, pair_counts in sorted(pairs.items())]


def _get_independent_verdicts(events: Sequence[Verdict]) -> dict[str, Verdict]:
    """Return each reviewer's last verdict that replaces no other reviewer's, directly or indirectly."""
    authors: dict[str, set[str]] = {}
    last_verdicts = {}
    for verdict in drop_undone_events(events):
        replaced_authors = (authors.get(uuid, set()) for uuid in verdict.replaces.split())
        authors[verdict.uuid] = {verdict.reviewer}.union(*replaced_authors)
        if len(authors[verdict.uuid]) == 1:
            last_verdicts[verdict.reviewer] = verdict
    return last_verdicts


def _compute_pair_agreement(
    subject: str, reviewers: tuple[str, str], pair_counts: VerdictPairCounts
) -> Agreement:
    total = pair_counts.total()
    agreed_count = sum(count for (_, _, agrees), count in pair_counts.items() if agrees)
    marginal_products = (
        first_count * second_count
        for (first_kind, _, _), first_count in pair_counts.items()
        for (_, second_kind, _), second_count in pair_counts.items()
        if first_kind == second_kind
    )
    expected_agreement = sum(marginal_products) / total**2
    kappa = (
        None
        if expected_agreement == 1
        else round((agreed_count / total - expected_agreement) / (1 - expected_agreement), 4)
    )
    return Agreement(reviewers, total, agreed_count, kappa, subject)


class ReviewSummary(Struct, frozen=True):
    """The output of `review status`. The field names are its JSON keys."""

    verdicts: dict[str, int]  # label counts by status
    elsewhere: int  # the count of verdicts on scenes, sensors or a source that these labels do not cover
    stale: list[str]  # label ids
    conflicts: list[str]  # label ids
    agreement: list[Agreement]
    audit: ErrorRateEstimate | None
    scene_answers: SceneReviewStatus
    wrong_left: RemainingErrors | None

    def format_lines(self) -> list[str]:
        scene_answers = self.scene_answers
        return [
            f"Verdicts: {format_counts(self.verdicts)}. "
            f"On other sensors or another source: {self.elsewhere:,}.",
            *(
                [f"On scene answers: {format_counts(scene_answers.verdicts)}."]
                if scene_answers.verdicts
                else []
            ),
            *(f"Stale: {label_id}" for label_id in self.stale + scene_answers.stale),
            *(f"Conflict: {label_id}" for label_id in self.conflicts + scene_answers.conflicts),
            *(pair.text for pair in self.agreement),
            *([f"Audit: {self.audit.text}"] if self.audit else []),
            *([self.wrong_left.text] if self.wrong_left else []),
        ]


def list_stale_label_ids(project: Project, store: LabelStore) -> list[str]:
    """Return the ids of labels that have changed since they were judged."""
    if not project.verdicts.count_events():
        return []
    with connect() as database, enable_disk_spilling(database, store.directory.parent):
        attach_judged_labels(database, project.dataset, store, project.verdicts)
        return _query_label_ids(database, "stale")


def compute_review_status(project: Project, store: LabelStore) -> ReviewSummary:
    with connect() as database, enable_disk_spilling(database, store.directory.parent):
        uncovered_count = attach_judged_labels(database, project.dataset, store, project.verdicts)
        return query_review_status(database, project, uncovered_count)


def query_review_status(database: Connection, project: Project, uncovered_count: int) -> ReviewSummary:
    """Return the review status from `database`, which must have the table `judged`.

    `uncovered_count` is the number of verdicts on scenes, sensors or a source that the labels do not cover.
    """
    log = project.verdicts
    audit = load_latest_audit(project)
    query = "SELECT verdict, count(*) FROM judged GROUP BY 1 ORDER BY min(first_seq)"
    return ReviewSummary(
        verdicts=Counter(dict(database.execute(query).fetchall())),
        elsewhere=uncovered_count,
        stale=_query_label_ids(database, "stale"),
        conflicts=_query_label_ids(database, "conflict"),
        agreement=compute_agreements(log.iter_multi_event_histories()) if log.has_several_reviewers() else [],
        audit=estimate_error_rate(audit, group_events_by_label(log.read_events(audit.frames)))
        if audit
        else None,
        scene_answers=compute_scene_review_status(project.dataset, log.get_source_verdicts("scene")),
        wrong_left=estimate_remaining_errors(project),
    )


def _query_label_ids(database: Connection, status: str) -> list[str]:
    rows = database.execute("SELECT id FROM judged WHERE verdict = ? ORDER BY first_seq", [status]).fetchall()
    return [label_id for (label_id,) in rows]
