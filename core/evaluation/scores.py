"""The scores of a pixel or scene model, as `scores.json` stores them and `eval --json` prints them."""

from pathlib import Path

from msgspec import Struct, field

from dopplerlens.core.evaluation.metrics import Intervals, MetricEstimate, Metrics
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.scenes.ontology import FIELDS
from dopplerlens.core.utils.documents import read_document, save_document

SCORES_FILE = "scores.json"
NO_SCORES_HINT = "A run has scores once it has finished."
# Predictors: the keys of `intervals`, like the baselines' names.
MODEL = "model"
DIFFERENCE = "model_minus_static"
MINUS_RULES = "model_minus_rules"
# Scene baselines.
CHANCE = "chance"
LATTICE = "lattice"
RANDOM = "random"
SCENE_KIND = "scene"  # distinguishes a scene model's scores from a pixel model's
CAVEAT_TEXTS = {
    "simulated": "Simulated data: these scores do not predict performance on real drives.",
    "trained_on_simulated": "The model trained on simulated data.",
    "untuned": "Untuned model: it was never trained on these questions.",
    "within_scene": "Within-recording split: the model trained on other frames of the same recordings. "
    "The scores do not measure generalisation.",
    "calibrated_here": "The scored scenes also calibrated the intervals, which overstates their coverage.",
    "training_unknown": "The model's training scenes are unknown, so none were left out. "
    "Name them with --trained-on.",
    "tracked_velocity": "Against radar labels, the reference velocity vectors are the radar tracker's "
    "estimates, so the vector error measures agreement with it. Only box labels have annotated vectors.",
    "sample": "A seeded sample of the questions.",
    "development_validation": "Development validation: these scenes chose the checkpoint, "
    "so this is not a test result.",
    "simulated_weather": "Simulated weather: fog and snow are drawn onto the images, and real ones differ.",
    "not_clear": "Some of these scenes had bad weather already.",
}
_FORMAT = 1
_SCENE_FORMAT = 1


class PixelResult(Struct, frozen=True, kw_only=True):
    """The metrics of a pixel model and its baselines on one set of questions."""

    model: Metrics
    baselines: dict[str, Metrics]
    model_minus_static: Metrics
    intervals: dict[str, Intervals]  # 95%, for model, each baseline and the difference
    questions: int  # the count of pixel questions
    movers: int
    frames: int  # the count of frames whose ego speed is scored
    scenes: int  # the count of scenes with a question


class SlicedResult(PixelResult, frozen=True, kw_only=True):
    slices: dict[str, dict[str, PixelResult]]  # by kind, such as weather, and then by name


class Scores(SlicedResult, frozen=True, kw_only=True):
    """A pixel model's scores. The inherited fields repeat the first of `results_by_label_source`."""

    format: int = _FORMAT
    name: str
    target: VelocityFrame
    snapshot_hash: str = field(name="label_set")  # of the label snapshot
    caveats: list[str] = field(name="marks")  # keys of `CAVEAT_TEXTS`
    left_out: dict[str, int]  # the counts of excluded scenes, frames and rows, by reason
    results_by_label_source: dict[str, SlicedResult] = field(name="against")  # radar first


class SceneResult(Struct, frozen=True, kw_only=True):
    """The metrics of one prediction path (direct or language) and its baselines on one set of windows.

    A baseline has only the metrics that apply to it.
    """

    model: Metrics
    baselines: dict[str, Metrics]
    model_minus_rules: Metrics  # empty where there is no `rules` baseline
    intervals: dict[str, Intervals]  # 95%, for model, each baseline and the difference
    supports: dict[str, dict[str, int]]  # window counts, by task and then by true class
    windows: int
    movers: int  # the count of windows with a mover
    targets: int  # the count of annotated objects that the proposals should recall
    scenes: int


class SceneScores(SceneResult, frozen=True, kw_only=True):
    """The inherited fields are those of the direct prediction path on every window."""

    format: int = _SCENE_FORMAT
    kind: str = SCENE_KIND
    name: str
    snapshot_hash: str = field(name="label_set")  # of the radar snapshot
    caveats: list[str] = field(name="marks")  # keys of `CAVEAT_TEXTS`
    left_out: dict[str, int]  # the counts of excluded scenes, windows and rows, by reason
    slices: dict[str, dict[str, SceneResult]]  # by kind, such as weather, and then by name
    language: SceneResult | None  # on the windows that it answered, with `direct` among its baselines
    fields: tuple[str, ...] = FIELDS  # fewer if imported predictions have no column for one
    unanswered: int = 0  # the count of windows without a prediction


def get_estimate(result: PixelResult | SceneResult, predictor: str, metric: str) -> MetricEstimate:
    """Return a metric of `predictor`, a key of `result.intervals`. Chance is exact, and has no interval."""
    metrics: Metrics = (
        result.baselines[predictor] if predictor in result.baselines else getattr(result, predictor)
    )
    interval = None if predictor == CHANCE else result.intervals[predictor].get(metric)
    return MetricEstimate(metrics.get(metric), interval)


def save_scores(run: Path, scores: Scores) -> None:
    save_document(run / SCORES_FILE, scores)


def read_scores(run: Path) -> Scores:
    return read_document(run / SCORES_FILE, Scores, _FORMAT, NO_SCORES_HINT)


def read_scene_scores(run: Path) -> SceneScores:
    return read_document(run / SCORES_FILE, SceneScores, _SCENE_FORMAT, NO_SCORES_HINT)
