"""The ablation study's statistics and its `audit.json` schema.

Condition means pool all windows. Effects are paired differences in a table of seeds by sequences; a window
is never treated as a replicate.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct, field, structs

from dopplerlens.core.evaluation.metrics import Interval, compute_interval, get_point_estimate
from dopplerlens.core.evaluation.scene_predictions import WindowTable
from dopplerlens.core.evaluation.scene_scoring import SceneScorer
from dopplerlens.core.evaluation.scores import CHANCE
from dopplerlens.core.evaluation.tasks import CORE, RADIAL_MAE
from dopplerlens.core.labels.records import DECIMALS
from dopplerlens.core.scenes.predictions import DIRECT, LANGUAGE, RULES
from dopplerlens.core.utils.arrays import Floats

AUDIT_FILE = "audit.json"
TABLES_FILE = "audit.md"
FIGURE_FILE = "audit.png"
FORMAT = 1
ALIGNED = "aligned"
REAL = "real"
BACKBONE = "backbone "
OBJECTIVES = (ALIGNED, "deranged", "none")  # any other variant is an ablation, or starts with `BACKBONE`
CONTROL_TEXTS = {
    REAL: "real radar",
    "zeroed": "zeroed radar",
    "shuffled": "scene-local shuffle",
    "repeated": "repeated current sweep",
    "reversed": "reversed history",
    "zero_doppler": "zero Doppler",
}

EffectCategory = Literal["objectives", "controls", "ablations", "backbones", "references"]

ALPHA = 0.05
_RESAMPLE_COUNT = 10_000
_SEED = 0
_MAX_SIGN_FLIP_SEEDS = 20  # a million sign patterns
_TIE_TOLERANCE = 1e-12  # sums that differ by less differ only by rounding

# By variant and control, and then by seed.
PredictionGrid = Mapping[tuple[str, str], Mapping[int, WindowTable]]
_LEARNED_PATHS = (DIRECT, LANGUAGE)


class AblationCell(NamedTuple):
    """One trained model's predictions under one input control."""

    variant: str
    seed: int
    control: str
    predictions: Path


class Condition(Struct, frozen=True, kw_only=True):
    """One path's core balanced accuracy over all windows, so longer sequences have more weight."""

    variant: str
    control: str
    path: str  # direct, language, rules or chance
    by_seed: dict[int, float | None]
    mean: float | None
    seed_sd: float | None
    interval: Interval | None  # 95%, of the mean over these seeds, from resampling sequences
    radial_mae_mps: float | None
    windows: int  # the count of scored windows, for the seed that has the fewest


class EffectEstimate(Struct, frozen=True, kw_only=True):
    """The mean of a table of seeds by sequences. With one sequence, it has no interval and no p-value."""

    mean: float
    interval: Interval | None  # 95%, from resampling seeds and sequences
    p: float | None  # two-sided, from the same resamples
    sign_flip_p: float | None  # exact and two-sided, over seeds; not adjusted
    seeds: int
    sequences: int


class Effect(EffectEstimate, frozen=True, kw_only=True):
    """`variant` on real radar minus `minus`, in core balanced accuracy, with equal sequence weights."""

    question: EffectCategory  # the report section that lists it
    variant: str
    minus: str  # the subtrahend: another variant, a control, rules or chance
    path: str
    holm_p: float | None = None

    @property
    def family(self) -> tuple[EffectCategory, str]:
        """The key shared by the effects whose p-values are Holm-adjusted together."""
        return self.question, self.variant


class AuditReport(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    simulated: bool
    caveats: list[str] = field(name="marks")  # keys of `CAVEAT_TEXTS`
    seeds: list[int]
    sequences: int
    conditions: list[Condition]
    effects: list[Effect]


def compute_crossed_bootstrap(differences: Floats, resample_count: int = _RESAMPLE_COUNT) -> EffectEstimate:
    """Estimate the mean of (seeds, sequences) `differences` with a crossed bootstrap.

    Rows and columns are resampled independently, since both are random samples.
    """
    seed_count, sequence_count = differences.shape
    seed_weights, sequence_weights = _sample_bootstrap_weights(differences.shape, resample_count)
    resampled_means = ((seed_weights @ differences) * sequence_weights).sum(axis=1)
    values = np.append(differences.mean(), resampled_means)
    tail_count = min(
        np.count_nonzero(resampled_means <= _TIE_TOLERANCE),
        np.count_nonzero(resampled_means >= -_TIE_TOLERANCE),
    )
    has_interval = sequence_count > 1  # one sequence gives no variance estimate
    return EffectEstimate(
        mean=round(float(values[0]), DECIMALS) + 0.0,
        interval=compute_interval(values) if has_interval else None,
        p=min(2 * (int(tail_count) + 1) / (resample_count + 1), 1.0) if has_interval else None,
        sign_flip_p=compute_sign_flip_p(differences.mean(axis=1)),
        seeds=seed_count,
        sequences=sequence_count,
    )


@lru_cache(maxsize=1)  # the effects of one study mostly have the same shape
def _sample_bootstrap_weights(shape: tuple[int, ...], resample_count: int) -> list[Floats]:
    """Return (resample_count, size) weights that sum to 1 in each row, for each size in `shape`."""
    rng = np.random.default_rng(_SEED)
    return [rng.multinomial(size, np.full(size, 1 / size), resample_count) / size for size in shape]


def compute_sign_flip_p(by_seed: Floats) -> float | None:
    """Return the fraction of sign patterns whose absolute sum is at least the observed one."""
    if len(by_seed) > _MAX_SIGN_FLIP_SEEDS:
        return None
    sums = np.zeros(1)
    for value in by_seed:
        sums = np.concatenate([sums + value, sums - value])
    return float(np.mean(np.abs(sums) >= abs(sums[0]) - _TIE_TOLERANCE))


def compute_min_sign_flip_p(seed_count: int) -> float:
    """Return the smallest two-sided p-value that a sign-flip test on `seed_count` seeds can give."""
    return 2 * 0.5**seed_count


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return Holm's step-down adjusted p-values, in the order of `p_values`."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [min(float(value), 1.0) for value in adjusted]


class _ConditionKey(NamedTuple):
    variant: str
    control: str
    path: str  # direct, language, rules or chance


def compute_conditions(grid: PredictionGrid) -> list[Condition]:
    """Return the pooled scores of each variant, control and path that has predictions."""
    conditions = []
    for variant, control in grid:
        for path in (*_LEARNED_PATHS, RULES, CHANCE):
            if not (by_seed := _select_answered_windows(grid, _ConditionKey(variant, control, path))):
                continue
            metrics = [SceneScorer(windows).bootstrap_tasks(path) for windows in by_seed.values()]
            core = np.array([seed_metrics[CORE] for seed_metrics in metrics])  # (seeds, 1 + resamples)
            has_velocity = path in (DIRECT, RULES)
            conditions.append(
                Condition(
                    variant=variant,
                    control=control,
                    path=path,
                    by_seed=dict(zip(by_seed, map(get_point_estimate, core), strict=True)),
                    mean=get_point_estimate(core.mean(axis=0)),
                    seed_sd=get_point_estimate(core[:, :1].std(axis=0, ddof=1)) if len(core) > 1 else None,
                    interval=compute_interval(core.mean(axis=0)),
                    radial_mae_mps=get_point_estimate(
                        np.mean([seed_metrics[RADIAL_MAE] for seed_metrics in metrics], axis=0)
                    )
                    if has_velocity
                    else None,
                    windows=min(map(len, by_seed.values())),
                )
            )
    return conditions


def compute_effects(grid: PredictionGrid) -> list[Effect]:
    """Return each effect whose conditions share a seed and a window, Holm-adjusted by family."""
    families: dict[object, list[Effect]] = {}
    for category, subtrahend, first, second in _iter_contrasts(grid):
        if differences := _compute_differences(grid, first, second):
            estimate_fields = structs.asdict(compute_crossed_bootstrap(np.array(differences)))
            effect = Effect(
                **estimate_fields, question=category, variant=first.variant, minus=subtrahend, path=first.path
            )
            families.setdefault(effect.family, []).append(effect)
    return [
        effect if effect.p is None else structs.replace(effect, holm_p=adjusted)
        for family in families.values()
        for effect, adjusted in zip(
            family, apply_holm_correction([member.p or 1.0 for member in family]), strict=True
        )
    ]


def _iter_contrasts(
    grid: PredictionGrid,
) -> Iterator[tuple[EffectCategory, str, _ConditionKey, _ConditionKey]]:
    """Yield each effect's category, its subtrahend's name, and its minuend and subtrahend conditions."""
    for variant, control in grid:
        for path in _LEARNED_PATHS:
            condition = _ConditionKey(variant, control, path)
            aligned = _ConditionKey(ALIGNED, REAL, path)
            if control != REAL:
                yield "controls", control, condition._replace(control=REAL), condition
            elif variant not in OBJECTIVES:
                yield (
                    "backbones" if variant.startswith(BACKBONE) else "ablations",
                    variant,
                    aligned,
                    condition,
                )
            elif path == DIRECT:  # another objective changes the language path's training targets
                if variant != ALIGNED:
                    yield "objectives", variant, aligned, condition
                for reference in (RULES, CHANCE):
                    yield "references", reference, condition, condition._replace(path=reference)


def _select_answered_windows(grid: PredictionGrid, condition: _ConditionKey) -> dict[int, WindowTable]:
    path = DIRECT if condition.path == CHANCE else condition.path
    by_seed = grid.get((condition.variant, condition.control), {})
    return {
        seed: answered_windows
        for seed, windows in by_seed.items()
        if len(answered_windows := windows.select_answered(path))
    }


def _compute_differences(
    grid: PredictionGrid, first: _ConditionKey, second: _ConditionKey
) -> list[list[float]]:
    """Return (seeds, sequences) differences on the windows that both conditions answered, if any."""
    first_by_seed = _select_answered_windows(grid, first)
    second_by_seed = _select_answered_windows(grid, second)
    rows = []
    for seed in sorted(first_by_seed.keys() & second_by_seed.keys()):
        first_windows = first_by_seed[seed].select_shared(second_by_seed[seed])
        second_windows = second_by_seed[seed].select_shared(first_by_seed[seed])
        if len(first_windows):
            scorer = SceneScorer(first_windows)
            second_scores = SceneScorer(second_windows).score_core_by_scene(second.path)
            values = scorer.score_core_by_scene(first.path) - second_scores
            rows.append(
                {
                    scene: difference
                    for scene, difference in zip(scorer.scene_ids, values, strict=True)
                    if np.isfinite(difference)
                }
            )
    sequences = sorted(set.intersection(*map(set, rows))) if rows else []
    return [[row[scene] for scene in sequences] for row in rows] if sequences else []
