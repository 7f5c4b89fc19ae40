"""The blind audit: a stratified random sample of the kept labels, and the error rate that it estimates."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from datetime import UTC, datetime
from math import sqrt
from random import Random
from secrets import randbelow

from msgspec import Struct

from dopplerlens.core.datasets.summary import INFO_HINT
from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.labels.filters import VELOCITY_TOLERANCE_MPS
from dopplerlens.core.labels.records import LABEL_COLUMNS, Label
from dopplerlens.core.labels.settings import PRESETS, ConsensusFilter, LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.utils.database import connect
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.verdicts.application import attach_active_verdicts
from dopplerlens.core.verdicts.schema import (
    WHOLE_OBJECT_REASON,
    Verdict,
    apply_verdicts,
    get_active_verdicts,
    get_review_status,
    group_events_by_label,
    is_stale,
)

MIN_AUDIT_SIZE = 12
MAX_AUDIT_SIZE = 10_000
_FORMAT = 1
_FILTER_VERSION = 2  # of the `ConsensusFilter` algorithm; version 1 did not use tracks
_Z_95 = 1.959964  # the standard normal quantile of a two-sided 95% interval
_STRATUM_SQL = """concat(if(motion = 'moving', 'moving', 'other'), ', ',
    CASE WHEN depth_m < 20 THEN '0-20 m' WHEN depth_m < 40 THEN '20-40 m' ELSE 'over 40 m' END)"""


class Audit(Struct, frozen=True):
    """A stratified random sample of the kept labels, for blind review."""

    format: int
    drawn: str  # the ISO 8601 time of sampling
    seed: int
    settings: LabelSettings
    population: dict[str, int]  # kept labels that have an image, by stratum
    labels: list[Label]  # in the order of review
    strata: list[str]  # of each label
    event_count: int = 0  # of the verdict log at the time of sampling
    removed_ids: list[str] = []  # of the sampled labels that a verdict had already excluded or corrected
    filter_version: int = 1

    @property
    def is_outdated(self) -> bool:
        """Whether `settings` kept other labels at the time of sampling, with an earlier filter algorithm."""
        uses_filter = isinstance(self.settings.filter, ConsensusFilter) and self.settings.source == "radar"
        return uses_filter and self.filter_version < _FILTER_VERSION

    @property
    def frames(self) -> list[str]:
        return list({label.frame for label in self.labels})

    @property
    def text(self) -> str:
        filter_name = next(
            (name for name, preset in PRESETS.items() if preset == self.settings.filter), "custom"
        )
        label_source = (
            "box labels" if self.settings.source == "boxes" else f"radar labels, {filter_name} filter"
        )
        return f"Drawn {self.drawn[:10]} from {label_source}."


class ErrorRateEstimate(Struct, frozen=True):
    """The result of an audit. The field names are JSON keys of `review status`."""

    drawn: int  # the sample size
    judged: int  # the count of sampled labels that were accepted, rejected or corrected
    wrong: int  # the count that were rejected or corrected
    unsure: int  # the count that are unsure or in conflict
    population: int  # the count of labels that the sample was drawn from
    error_rate: float | None = None  # None until every stratum has a verdict
    interval: tuple[float, float] | None = None  # 95%
    outdated: bool = False  # see `Audit.is_outdated`

    @property
    def text(self) -> str:
        counts_summary = f"{self.judged} of {self.drawn} judged, {self.wrong} wrong, {self.unsure} unsure."
        if self.outdated:
            counts_summary = f"The filter has changed since this sample; draw a new audit. {counts_summary}"
        if self.error_rate is None or self.interval is None:
            return f"{counts_summary} The estimate needs a verdict in every stratum."
        low, high = self.interval
        rate = f"{self.error_rate:.1%} (95%: {low:.1%} to {high:.1%})"
        return f"{counts_summary} Error rate {rate} of {self.population:,} labels."


class RemainingErrors(Struct, frozen=True):
    """The estimated count of wrong labels that an export would still contain."""

    count: int
    interval: tuple[int, int]  # 95%
    removed_since_audit: int

    @property
    def text(self) -> str:
        low, high = self.interval
        return (
            f"Wrong labels left: about {self.count:,} (95%: {low:,} to {high:,}), "
            f"with {self.removed_since_audit:,} removed since the audit."
        )


def sample_audit(
    project: Project, signal_store: LabelStore, size: int = 200, seed: int | None = None
) -> Audit:
    """Sample and save a new audit. Earlier audits stay in the project, and their verdicts stay active."""
    if not MIN_AUDIT_SIZE <= size <= MAX_AUDIT_SIZE:
        raise UserError(f"An audit has {MIN_AUDIT_SIZE} to {MAX_AUDIT_SIZE:,} labels.")
    seed = randbelow(10**9) if seed is None else seed
    eligible_sql = (
        f"(SELECT *, {_STRATUM_SQL} AS stratum FROM {signal_store.table} WHERE kept AND has_image = 1)"
    )
    rows = []
    with connect() as database:
        population = dict(
            database.execute(f"SELECT stratum, count(*) FROM {eligible_sql} GROUP BY 1 ORDER BY 1").fetchall()
        )
        if not population:
            raise UserError(f"There is no kept label with an image, so nothing to audit. {INFO_HINT}")
        for stratum, count in allocate_sample(population, size).items():
            query = f"""SELECT stratum, {", ".join(LABEL_COLUMNS)} FROM {eligible_sql}
                WHERE stratum = ? ORDER BY md5(id || ?) LIMIT ?"""
            rows += database.execute(query, [stratum, str(seed), count]).fetchall()
    Random(seed).shuffle(rows)  # so that any prefix is also a random sample
    now = datetime.now(UTC)
    labels = [Label(*row[1:]) for row in rows]
    strata = [row[0] for row in rows]
    event_count = project.verdicts.count_events()
    verdicts = project.verdicts.get_active_verdicts(list({label.frame for label in labels}))
    removed_ids = [
        label.id
        for label in labels
        if apply_verdicts(label, verdicts.get(label.id, ())).status not in ("unreviewed", "accepted")
    ]
    audit = Audit(
        _FORMAT,
        now.isoformat(),
        seed,
        signal_store.settings,
        population,
        labels,
        strata,
        event_count,
        removed_ids,
        _FILTER_VERSION,
    )
    save_document(project.folder / "audits" / f"{now:%Y%m%d-%H%M%S-%f}.json", audit)
    return audit


def allocate_sample(population: Mapping[str, int], size: int) -> dict[str, int]:
    """Allocate `size` samples by the square root of stratum size, to oversample rare moving labels."""
    counts = Counter[str]()
    for _ in range(min(size, sum(population.values()))):
        unexhausted_strata = (name for name, total in population.items() if counts[name] < total)
        counts[min(unexhausted_strata, key=lambda name: counts[name] / sqrt(population[name]))] += 1
    return counts


def load_latest_audit(project: Project) -> Audit | None:
    path = max((project.folder / "audits").glob("*.json"), default=None)
    return None if path is None else read_document(path, Audit, _FORMAT, "Sample a new audit.")


def estimate_error_rate(
    audit: Audit, events: Mapping[str, Sequence[Verdict]], removed_ids: Container[str] = ()
) -> ErrorRateEstimate:
    """Estimate the error rate from blind verdicts only, since the queue's ranking would bias it.

    `events` is keyed by label id. A label in `removed_ids` does not count as an error.
    """
    judged_counts = Counter[str]()
    error_counts = Counter[str]()
    unsure_count = 0
    for label, stratum in zip(audit.labels, audit.strata, strict=True):
        blind_verdicts = get_active_verdicts([event for event in events.get(label.id, ()) if event.audit])
        verdicts = [verdict for verdict in blind_verdicts if not is_stale(verdict, label)]
        if get_review_status(verdicts) in ("unsure", "conflict"):
            unsure_count += 1
        elif verdicts:
            judged_counts[stratum] += 1
            error_counts[stratum] += verdicts[-1].kind != "accept" and label.id not in removed_ids
    counts = (
        len(audit.labels),
        judged_counts.total(),
        error_counts.total(),
        unsure_count,
        sum(audit.population.values()),
    )
    if judged_counts.keys() != audit.population.keys():
        return ErrorRateEstimate(*counts, outdated=audit.is_outdated)
    error_rate, interval = compute_weighted_rate(audit.population, judged_counts, error_counts)
    return ErrorRateEstimate(*counts, error_rate, interval, audit.is_outdated)


def estimate_remaining_errors(project: Project) -> RemainingErrors | None:
    """Return the latest audit's estimate of wrong labels, minus those rejected or corrected since.

    Return None without an audit that has an error rate and is not outdated. A label that was only rejected
    with its object is not subtracted, since it may have been right; the next audit accounts for it.
    """
    if (audit := load_latest_audit(project)) is None or audit.is_outdated:
        return None
    events = group_events_by_label(project.verdicts.read_events(audit.frames))
    estimate = estimate_error_rate(audit, events, set(audit.removed_ids))
    if estimate.error_rate is None or estimate.interval is None:
        return None
    query = f"""SELECT count(DISTINCT id) FROM active_verdicts
        WHERE seq > ? AND split_part(id, ':', 1) = ? AND list_contains(?, split_part(id, ':', 3))
            AND NOT list_contains(?::VARCHAR[], id) AND (kind = 'reject' AND reject_reason <> ?
                OR kind = 'correct' AND abs(speed_mps - judged_mps) > {VELOCITY_TOLERANCE_MPS})"""
    cameras = list(audit.settings.resolve_cameras(project.dataset))
    parameters = [audit.event_count, audit.settings.source, cameras, audit.removed_ids, WHOLE_OBJECT_REASON]
    with connect() as database:
        attach_active_verdicts(database, project.verdicts, project.cache)
        ((removed_count,),) = database.execute(query, parameters).fetchall()
    count, low, high = (
        max(round(rate * estimate.population) - removed_count, 0)
        for rate in (estimate.error_rate, *estimate.interval)
    )
    return RemainingErrors(count, (low, high), removed_count)


def compute_weighted_rate(
    population: Mapping[str, int], judged_counts: Mapping[str, int], error_counts: Mapping[str, int]
) -> tuple[float, tuple[float, float]]:
    """Return the population's error rate and Wilson's 95% interval at Kish's effective sample size."""
    weights = {name: count / sum(population.values()) for name, count in population.items()}
    rate = min(sum(weight * error_counts[name] / judged_counts[name] for name, weight in weights.items()), 1)
    z_squared_over_n = _Z_95**2 * sum(weight**2 / judged_counts[name] for name, weight in weights.items())
    centre = rate + z_squared_over_n / 2
    half_width = sqrt(z_squared_over_n * rate * (1 - rate) + z_squared_over_n**2 / 4)
    return rate, (
        max(centre - half_width, 0) / (1 + z_squared_over_n),
        min((centre + half_width) / (1 + z_squared_over_n), 1),
    )
