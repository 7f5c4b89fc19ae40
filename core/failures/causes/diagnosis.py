"""Suggest why a case failed, from the dataset alone."""

from collections.abc import Iterable
from threading import Lock

from dopplerlens.core.failures.causes.annotations import Finding, Suggestion
from dopplerlens.core.failures.checks.pixel_checks import check_pixel
from dopplerlens.core.failures.checks.query_points import DatasetCache
from dopplerlens.core.failures.checks.scene_checks import check_scene
from dopplerlens.core.failures.records import Case, SensorModality
from dopplerlens.core.failures.results import Results
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.project import Project
from dopplerlens.core.utils.errors import DatasetError, SensorFileError

_MAX_SENTENCE_COUNT = 6  # of evidence


class Diagnoser:
    """Suggests the cause of a failure case. `senses` are the model's input modalities.

    A fault in another sensor counts only if it affects the label.
    """

    def __init__(self, project: Project, settings: LabelSettings, senses: frozenset[SensorModality]) -> None:
        self._cache = DatasetCache(project.dataset, settings)
        self._modalities = senses

    def suggest(self, case: Case) -> Suggestion:
        """Return the most likely cause of `case`, with the evidence of its data checks."""
        try:
            scene_data = self._cache.get_scene_data(case.scene)
            frame = scene_data.frames[self._cache.dataset.find_frame(case.frame)[1]]
        except (DatasetError, SensorFileError) as error:
            return Suggestion("model", [f"Nothing could be checked. {error}"])
        if case.kind == "scene":
            return choose_cause(check_scene(self._cache, scene_data, frame, case))
        return choose_cause(check_pixel(self._cache, self._modalities, scene_data, frame, case))


class CachedDiagnoser:
    """A thread-safe cache of the suggestions for one run's cases."""

    def __init__(self, project: Project, results: Results) -> None:
        self._diagnoser = Diagnoser(project, results.settings, results.senses)
        self._lock = Lock()
        self._suggestions: dict[object, Suggestion] = {}

    def __call__(self, case: Case) -> Suggestion:
        with self._lock:
            if case.key not in self._suggestions:
                self._suggestions[case.key] = self._diagnoser.suggest(case)
            return self._suggestions[case.key]


def choose_cause(findings: Iterable[Finding]) -> Suggestion:
    """Return the cause of the first finding that has one, preferring findings that are not weak."""
    ranked_findings = sorted(
        findings, key=lambda finding: (finding.cause is None, finding.weak and finding.cause is not None)
    )
    cause = ranked_findings[0].cause if ranked_findings else None
    ranked_findings.sort(key=lambda finding: finding.cause != cause)
    texts = list(dict.fromkeys(finding.text for finding in ranked_findings))[:_MAX_SENTENCE_COUNT]
    return Suggestion(cause or "model", texts or ["Nothing could be checked."])
