"""A stress test's corruption levels, its `stress.json` schema, and its tables."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

from msgspec import Struct, field, structs

from dopplerlens.core.evaluation import text
from dopplerlens.core.evaluation.metrics import Intervals, Metrics
from dopplerlens.core.evaluation.predictions import BASELINE_TEXTS, STATIC
from dopplerlens.core.evaluation.scores import NO_SCORES_HINT
from dopplerlens.core.evaluation.tasks import METRIC_TEXTS
from dopplerlens.core.evaluation.text import LABEL_SOURCE_TEXTS
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.questions.records import TARGET_TEXTS
from dopplerlens.core.utils.documents import read_document
from dopplerlens.core.utils.formatting import (
    Section,
    Table,
    format_count,
    format_sections,
    format_with_interval,
)

STRESS_FILE = "stress.json"
IMAGES_DIRECTORY = "pictures"
_FORMAT = 1

Weather = Literal["fog", "snow"]
WEATHERS: tuple[Weather, ...] = ("fog", "snow")

LEGEND = f"{STATIC}: {BASELINE_TEXTS[STATIC]}. A change is from the untouched images. {text.INTERVAL_LEGEND}"
_PRINTED_METRICS = ("mover_radial_mae_mps", "balanced_accuracy", "radial_mae_mps", "ego_speed_mae_mps")


class CorruptionLevel(Struct, frozen=True):
    """One severity of one simulated weather. Severity 0 leaves the images unchanged."""

    weather: Literal["untouched", "fog", "snow"]
    severity: int
    visibility_m: int | None = None  # at which 5% of an object's contrast remains
    flakes_per_m3: int = 0  # counting only individually visible flakes

    @property
    def key(self) -> str:
        return f"{self.weather}-{self.severity}"

    @property
    def title(self) -> str:
        return f"{self.weather.capitalize()}, {self.visibility_m} m" if self.severity else "Untouched"


UNCORRUPTED = CorruptionLevel("untouched", 0)
CORRUPTION_LEVELS = (
    UNCORRUPTED,
    CorruptionLevel("fog", 1, 400),
    CorruptionLevel("fog", 2, 150),
    CorruptionLevel("fog", 3, 60),
    CorruptionLevel("fog", 4, 25),
    CorruptionLevel("snow", 1, 800, 10),
    CorruptionLevel("snow", 2, 400, 30),
    CorruptionLevel("snow", 3, 200, 80),
    CorruptionLevel("snow", 4, 100, 200),
)


def select_levels(weathers: Collection[str]) -> list[CorruptionLevel]:
    return [level for level in CORRUPTION_LEVELS if not level.severity or level.weather in weathers]


class LevelMetrics(Struct, frozen=True):
    """The model's metrics at one level, and their scene-paired changes from the uncorrupted images."""

    model: Metrics
    intervals: Intervals
    change: Metrics
    change_intervals: Intervals


class StressCurves(Struct, frozen=True, kw_only=True):
    """The metrics against one label source. All levels have the same questions and baselines."""

    questions: int  # this and the next three are counts
    movers: int
    frames: int
    scenes: int
    baselines: dict[str, Metrics]
    baseline_intervals: dict[str, Intervals]
    levels: dict[str, LevelMetrics] = field(name="grades")  # by `CorruptionLevel.key`


class StressReport(Struct, frozen=True, kw_only=True):
    """The content of `stress.json`, whose keys are the field names or their `name`."""

    format: int = _FORMAT
    name: str
    target: VelocityFrame
    snapshot_hash: str = field(name="label_set")  # of the label snapshot
    caveats: list[str] = field(name="marks")  # keys of `CAVEAT_TEXTS`
    scenes: list[str]
    frames: int  # the count of frames that the questions were sampled from
    levels: list[CorruptionLevel] = field(name="grades")
    curves_by_label_source: dict[str, StressCurves] = field(name="against")  # radar first
    run: str = ""  # the directory that it was read from

    @property
    def weathers(self) -> list[Weather]:
        return [name for name in WEATHERS if any(level.weather == name for level in self.levels)]

    def list_levels(self, weather: Weather) -> list[CorruptionLevel]:
        """Return the levels of `weather` by increasing severity, starting with `UNCORRUPTED`."""
        return [level for level in self.levels if not level.severity or level.weather == weather]

    def get_image_path(self, level: CorruptionLevel) -> Path:
        return get_sample_image_path(Path(self.run), level)


def get_sample_image_path(run: Path, level: CorruptionLevel) -> Path:
    return run / IMAGES_DIRECTORY / f"{level.key}.jpg"


def read_stress(run: Path) -> StressReport:
    report = read_document(run / STRESS_FILE, StressReport, _FORMAT, NO_SCORES_HINT)
    return structs.replace(report, run=str(run.absolute()))


def describe_stress(report: StressReport, label_source: str) -> str:
    curves = report.curves_by_label_source[label_source]
    scenes_text = (
        ", ".join(report.scenes) if len(report.scenes) <= 2 else format_count(len(report.scenes), "scene")
    )
    return (
        f"{report.name} against {LABEL_SOURCE_TEXTS[label_source]}: the same "
        f"{format_count(curves.questions, 'question')} "
        f"({format_count(curves.movers, 'mover')}) at every level, from "
        f"{format_count(report.frames, 'frame')} "
        f"of {scenes_text}. Radial velocity is {TARGET_TEXTS[report.target]}."
    )


def describe_level(level: CorruptionLevel) -> str:
    flakes_text = f", {level.flakes_per_m3} flakes/m³" if level.flakes_per_m3 else ""
    return (
        f"{level.weather}, visibility {level.visibility_m} m{flakes_text}"
        if level.severity
        else level.weather
    )


def format_introduction(report: StressReport) -> list[str]:
    return [describe_stress(report, next(iter(report.curves_by_label_source)))]


def build_sections(report: StressReport) -> list[Section]:
    """Return a table per main metric against the first label source; `stress.json` has the rest."""
    curves = next(iter(report.curves_by_label_source.values()))
    return [
        Section(
            METRIC_TEXTS[metric],
            build_metric_table(report, curves, metric),
            [LEGEND] * (metric == _PRINTED_METRICS[-1]),
        )
        for metric in _PRINTED_METRICS
    ]


def build_metric_table(report: StressReport, curves: StressCurves, metric: str) -> Table:
    static_estimate = curves.baselines[STATIC].get(metric), curves.baseline_intervals[STATIC].get(metric)
    rows = [["Simulated weather", "Severity", "model", "change", STATIC]]
    for level in report.levels:
        metrics = curves.levels[level.key]
        value = format_with_interval(metrics.model.get(metric), metrics.intervals.get(metric), signed=False)
        change = format_with_interval(
            metrics.change.get(metric), metrics.change_intervals.get(metric), signed=True
        )
        cells = [
            value,
            change if level.severity else "",
            format_with_interval(*static_estimate, signed=False),
        ]
        rows.append([describe_level(level), str(level.severity), *cells])
    return rows


def summarize_stress(report: StressReport) -> list[str]:
    return format_sections(
        [*text.format_caveats(report), *format_introduction(report)], build_sections(report)
    )
