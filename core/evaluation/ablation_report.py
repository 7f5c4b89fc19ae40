"""The ablation study's report: its tables, conclusions and figure, and the files that store them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dopplerlens.core.evaluation.ablation_study import (
    ALIGNED,
    ALPHA,
    AUDIT_FILE,
    CONTROL_TEXTS,
    FIGURE_FILE,
    FORMAT,
    OBJECTIVES,
    REAL,
    TABLES_FILE,
    AblationCell,
    AuditReport,
    Condition,
    Effect,
    EffectCategory,
    PredictionGrid,
    compute_conditions,
    compute_effects,
    compute_min_sign_flip_p,
)
from dopplerlens.core.evaluation.scene_predictions import WindowTable, read_scene_predictions
from dopplerlens.core.evaluation.scores import CHANCE
from dopplerlens.core.evaluation.tasks import CORE, METRIC_TEXTS, RADIAL_MAE
from dopplerlens.core.evaluation.text import format_caveats
from dopplerlens.core.scenes.predictions import DIRECT, LANGUAGE, RULES
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write
from dopplerlens.core.utils.formatting import (
    Section,
    escape_markdown,
    format_count,
    format_markdown_section,
    format_number,
    format_sections,
    format_with_interval,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DIGITS = 4
_HEADINGS: dict[EffectCategory, str] = {
    "objectives": "Value of language supervision",
    "controls": "Dependence on the radar",
    "references": "Learned heads against rules and chance",
    "ablations": "Ablations",
    "backbones": "Other backbones",
}
_METHOD_TEXT = (
    "Effects are differences in core balanced accuracy, paired by seed and window. Each sequence is scored "
    "on its own classes and has equal weight. The 95% intervals and p-values resample seeds and sequences, "
    "never windows. Holm's adjustment is over one table's rows that start from the same variant."
)

_PATH_STYLES = {DIRECT: ("#0072b2", "o"), LANGUAGE: ("#d55e00", "s")}  # colour and marker
_GREY = "#555555"
_LIGHT_GREY = "#b4b9c2"
_PATH_SPACING = 0.26  # between the two paths in one row


def get_display_name(name: str) -> str:
    return CONTROL_TEXTS.get(name) or {"none": "no language"}.get(name, name)


def format_introduction(report: AuditReport) -> list[str]:
    seeds = f"{format_count(len(report.seeds), 'seed')} ({', '.join(map(str, report.seeds))})"
    return [
        f"Audit on {seeds} and {format_count(report.sequences, 'sequence')}. {_METHOD_TEXT}",
        *list_seed_caveats(report),
    ]


def list_seed_caveats(report: AuditReport) -> list[str]:
    """Return the warnings that apply if the effects have too few seeds."""
    min_seed_count = min((effect.seeds for effect in report.effects), default=len(report.seeds))
    lines = []
    if (min_p := compute_min_sign_flip_p(min_seed_count)) > ALPHA:
        lines.append(
            f"With {format_count(min_seed_count, 'seed')}, an exact seed sign-flip test cannot go below p = "
            f"{min_p:g}, so "
            "these comparisons are descriptive, and their intervals may be too narrow."
        )
    if min_seed_count == 1:
        lines.append("One seed gives no estimate of the variance between training runs.")
    return lines


def build_sections(report: AuditReport) -> list[Section]:
    effect_sections = [
        Section(heading, _build_effect_table(category_effects), _list_findings(category, category_effects))
        for category, heading in _HEADINGS.items()
        if (category_effects := [effect for effect in report.effects if effect.question == category])
    ]
    return [*effect_sections, _build_means_section(report.conditions)]


def describe_effect(effect: Effect) -> str:
    """Return the conclusion that the effect's interval supports, as text."""
    prefix = f"{_format_contrast(effect)}, {effect.path} path"
    if effect.interval is None:
        return f"{prefix}: one sequence gives no interval, so there is no conclusion."
    low, high = effect.interval
    bounds = (
        f"from {format_number(low, signed=True, digits=_DIGITS)} to "
        f"{format_number(high, signed=True, digits=_DIGITS)}"
    )
    if low == high == 0:
        return f"{prefix}: the scores are equal on these seeds and sequences."
    if low <= 0 <= high:
        return (
            f"{prefix}: no stable difference was observed, and effects {bounds} fit the data. "
            "This is a bounded non-observation, not equivalence."
        )
    better_name = get_display_name(effect.minus if high < 0 else _get_minuend(effect))
    holm_note = "" if (effect.holm_p or 1.0) < ALPHA else " That does not survive Holm's adjustment."
    return f"{prefix}: {better_name} scored higher; the interval, {bounds}, excludes zero.{holm_note}"


def format_markdown(report: AuditReport) -> str:
    blocks = [
        "# Audit",
        *(f"**{escape_markdown(caveat)}**" for caveat in format_caveats(report)),
        *format_introduction(report),
    ]
    blocks.append(f"![Language supervision, input controls, and references]({FIGURE_FILE})")
    return "\n\n".join([*blocks, *map(format_markdown_section, build_sections(report))]) + "\n"


def _get_minuend(effect: Effect) -> str:
    return REAL if effect.question == "controls" else effect.variant


def _format_contrast(effect: Effect) -> str:
    variant_suffix = f" ({get_display_name(effect.variant)})" * (effect.question == "controls")
    return f"{get_display_name(_get_minuend(effect))} − {get_display_name(effect.minus)}{variant_suffix}"


def _list_findings(category: EffectCategory, effects: Sequence[Effect]) -> list[str]:
    """Return the conclusions for the aligned variant only, as the paper does."""
    main_variant = ALIGNED if any(effect.variant == ALIGNED for effect in effects) else effects[0].variant
    lines = [describe_effect(effect) for effect in effects if effect.variant == main_variant]
    if category == "controls":
        lines.append("A drop shows that a model uses the radar, not that language supervision helped it.")
    return lines


def _build_effect_table(effects: Sequence[Effect]) -> list[list[str]]:
    rows = [
        [
            _format_contrast(effect),
            effect.path,
            format_with_interval(effect.mean, effect.interval, signed=True, digits=_DIGITS),
            *(
                format_number(p_value, digits=_DIGITS)
                for p_value in (effect.p, effect.holm_p, effect.sign_flip_p)
            ),
            f"{effect.seeds} × {effect.sequences}",
        ]
        for effect in effects
    ]
    return [["Contrast", "Path", "Effect", "p", "Holm p", "Sign-flip p", "Seeds × sequences"], *rows]


def select_references(conditions: Sequence[Condition]) -> list[Condition]:
    """Return the objectives' direct paths on real radar, and then the first one's rules and chance."""
    real_conditions = [condition for condition in conditions if condition.control == REAL]
    learned_conditions = [
        condition
        for condition in real_conditions
        if condition.path == DIRECT and condition.variant in OBJECTIVES
    ]
    baseline_conditions = [
        condition
        for condition in real_conditions
        if condition.path in (RULES, CHANCE) and condition.variant == real_conditions[0].variant
    ]
    return learned_conditions + baseline_conditions


def _build_means_section(conditions: Sequence[Condition]) -> Section:
    learned_conditions = [condition for condition in conditions if condition.path in (DIRECT, LANGUAGE)]
    baseline_conditions = [
        condition for condition in select_references(conditions) if condition.path != DIRECT
    ]
    rows = [
        [
            get_display_name(condition.variant) if condition.path in (DIRECT, LANGUAGE) else "reference",
            get_display_name(condition.control),
            condition.path,
            format_with_interval(
                condition.mean,
                None if condition.path == CHANCE else condition.interval,
                signed=False,
                digits=_DIGITS,
            ),
            format_number(condition.seed_sd, digits=_DIGITS),
            format_number(condition.radial_mae_mps),
            f"{len(condition.by_seed)}",
            f"{condition.windows:,}",
        ]
        for condition in (*learned_conditions, *baseline_conditions)
    ]
    header = ["Variant", "Input", "Path", METRIC_TEXTS[CORE], "Seed SD", METRIC_TEXTS[RADIAL_MAE]]
    notes = [
        "Here all windows are pooled, so these means do not subtract to the effects. "
        "The intervals resample sequences only. Chance is that of the classes that occur."
    ]
    if any(
        condition.variant == "deranged" and condition.path == LANGUAGE for condition in learned_conditions
    ):
        notes.append("The deranged language path trained on wrong text, so it does not measure language.")
    return Section("Condition means", [[*header, "Seeds", "Windows"], *rows], notes)


def write_audit(
    run: Path, cells: Sequence[AblationCell], caveats: Sequence[str], simulated: bool
) -> AuditReport:
    """Save the report, its tables and its figure in `run`, with every contrast in `cells`."""
    grid = _read_cells(cells)
    sequences = {
        scene for by_seed in grid.values() for windows in by_seed.values() for scene in windows["scene_id"]
    }
    report = AuditReport(
        simulated=simulated,
        caveats=list(dict.fromkeys([*["simulated"] * simulated, *caveats])),
        seeds=sorted({cell.seed for cell in cells}),
        sequences=len(sequences),
        conditions=compute_conditions(grid),
        effects=compute_effects(grid),
    )
    save_figure(run / FIGURE_FILE, report)
    with atomic_write(run / TABLES_FILE) as temporary_path:
        temporary_path.write_text(format_markdown(report), encoding="utf-8")
    save_document(run / AUDIT_FILE, report)  # last, since it marks the audit as complete
    return report


def read_audit(run: Path) -> AuditReport:
    return read_document(run / AUDIT_FILE, AuditReport, FORMAT, "An audit has a report once it has finished.")


def summarize_audit(report: AuditReport) -> list[str]:
    """Return the lines that the command line prints."""
    return format_sections([*format_caveats(report), *format_introduction(report)], build_sections(report))


def _read_cells(cells: Sequence[AblationCell]) -> PredictionGrid:
    if not cells:
        raise UserError("The audit has no predictions to compare. Resume it until a model has been scored.")
    grid: dict[tuple[str, str], dict[int, WindowTable]] = {}
    for cell in sorted(cells, key=_get_cell_sort_key):
        by_seed = grid.setdefault((cell.variant, cell.control), {})
        if cell.seed in by_seed:
            raise UserError(f"The audit has seed {cell.seed} of {cell.variant} twice. Give each seed once.")
        by_seed[cell.seed] = read_scene_predictions(cell.predictions)
    return grid


def _get_cell_sort_key(cell: AblationCell) -> tuple[int, str, int, int]:
    variant_index, control_index = (
        known_names.index(name) if name in known_names else len(known_names)
        for known_names, name in ((OBJECTIVES, cell.variant), (tuple(CONTROL_TEXTS), cell.control))
    )
    return variant_index, cell.variant, control_index, cell.seed


def save_figure(path: Path, report: AuditReport) -> None:
    from matplotlib.figure import Figure  # slow to import, and reading a report does not need it

    figure = Figure(figsize=(13, 4.4), dpi=130, layout="constrained")
    language_axes, radar_axes, reference_axes = figure.subplots(1, 3)
    objectives = [effect for effect in report.effects if effect.question == "objectives"]
    controls = [effect for effect in report.effects if effect.question == "controls"]
    controls = [effect for effect in controls if effect.variant == controls[0].variant]
    _plot_effects(language_axes, objectives, "Aligned minus objective, direct path")
    for row, effect in enumerate(objectives):
        label = (
            f"{format_number(effect.mean, signed=True, digits=4)}, Holm p = {format_number(effect.holm_p)}"
        )
        language_axes.text(
            0.5,
            row - 0.16,
            label,
            transform=language_axes.get_yaxis_transform(),
            ha="center",
            backgroundcolor="white",
        )
    _plot_effects(
        radar_axes,
        controls,
        "Real radar minus control" + (f", {get_display_name(controls[0].variant)}" if controls else ""),
    )
    if controls:
        legend_lines = {
            line.get_label(): line for line in radar_axes.lines if line.get_label() in _PATH_STYLES
        }
        radar_axes.legend(
            legend_lines.values(),
            [f"{name} path" for name in legend_lines],
            frameon=False,
            ncols=2,
            loc="upper center",
        )
        radar_axes.set_ylim(top=-1.1)
    _plot_condition_means(reference_axes, select_references(report.conditions))
    titles = (
        "(a) Value of language supervision",
        "(b) Dependence on the radar",
        "(c) Against the references",
    )
    for axes, title in zip((language_axes, radar_axes, reference_axes), titles, strict=True):
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("\n".join(format_caveats(report)), color="#a33b00", fontsize=10, parse_math=False)
    caption = "Core balanced accuracy. The 95% intervals resample sequences, and in (a) and (b) also seeds."
    figure.supxlabel("\n".join([caption, *list_seed_caveats(report)]), color=_GREY, fontsize=9)
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path)


def _plot_effects(axes: "Axes", effects: Sequence[Effect], label: str) -> None:
    rows = list(dict.fromkeys(effect.minus for effect in effects))
    paths = list(dict.fromkeys(effect.path for effect in effects))
    for effect in effects:
        path_offset = (paths.index(effect.path) - (len(paths) - 1) / 2) * _PATH_SPACING
        y = rows.index(effect.minus) + path_offset
        colour, marker = _PATH_STYLES[effect.path]
        if effect.interval:
            axes.plot(effect.interval, (y, y), color=colour, linewidth=2)
        axes.plot(effect.mean, y, marker, color=colour, label=effect.path)
    if effects:
        axes.axvline(0, color=_GREY, linewidth=1, linestyle="--")
        axes.locator_params("x", nbins=5)
    _label_axes(axes, rows, label)


def _plot_condition_means(axes: "Axes", conditions: Sequence[Condition]) -> None:
    scored = [(condition, condition.mean) for condition in conditions if condition.mean is not None]
    for row, (condition, mean) in enumerate(scored):
        axes.barh(row, mean, 0.6, color=_PATH_STYLES[DIRECT][0] if condition.path == DIRECT else _LIGHT_GREY)
        low, high = condition.interval if condition.interval and condition.path != CHANCE else (mean, mean)
        axes.plot((low, high), (row, row), color="black", linewidth=1.5)
        axes.text(max(high, mean) + 0.02, row, format_number(mean), va="center")
    axes.set_xlim(0, 1.15)
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
    names = [condition.variant if condition.path == DIRECT else condition.path for condition, _ in scored]
    _label_axes(axes, names, "Direct path, all windows pooled")


def _label_axes(axes: "Axes", rows: Sequence[str], label: str) -> None:
    axes.set_yticks(range(len(rows)), list(map(get_display_name, rows)))
    axes.set_ylim(max(len(rows), 1) - 0.4, -0.6)
    if rows:
        axes.set_xlabel(label)
    else:
        axes.set_xticks([])
        axes.text(0.5, 0.5, "Not part of this audit", transform=axes.transAxes, ha="center", color=_GREY)
