import cv2
import pytest
from msgspec import structs
from support.scene_predictions import make_scene, make_scene_predictions, write_ablation_cell

from dopplerlens.core.evaluation.ablation_report import (
    describe_effect,
    read_audit,
    summarize_audit,
    write_audit,
)
from dopplerlens.core.evaluation.ablation_study import Effect, compute_conditions, compute_effects
from dopplerlens.core.evaluation.scene_predictions import read_scene_predictions
from dopplerlens.core.failures.run_reports import read_any_scores
from dopplerlens.core.utils.errors import UserError


def build_scene_windows(*correct_counts, **other_paths):
    """Return the windows of one scene per entry of `correct_counts`.

    Each entry is the number of quarters of the scene that the direct path predicts correctly.
    """
    return [
        window
        for index, correct_count in enumerate(correct_counts)
        for window in make_scene_predictions(
            make_scene(index), {"direct": correct_count, "rules": 1, **other_paths}, 4
        )
    ]


def build_prediction_grid(directory, **variants):
    return {
        (variant, "real"): {
            seed: read_scene_predictions(
                write_ablation_cell(directory, variant, seed, "real", windows).predictions
            )
            for seed, windows in by_seed.items()
        }
        for variant, by_seed in variants.items()
    }


def test_audit_reports_exactly_the_injected_effects(tmp_path):
    plan = {
        ("aligned", "real"): build_scene_windows(3, 4, 3, language=3),
        ("aligned", "shuffled"): build_scene_windows(1, 2, 1, language=2),
        ("deranged", "real"): build_scene_windows(4, 3, 3, language=0),
        ("none", "real"): build_scene_windows(3, 4, 3),
        ("no_history", "real"): build_scene_windows(2, 3, 2),
        ("backbone <a|b>", "real"): build_scene_windows(4, 4, 4),
    }
    cells = [
        write_ablation_cell(tmp_path, name, seed, condition, windows)
        for (name, condition), windows in plan.items()
        for seed in (42, 41)
    ]
    report = write_audit(tmp_path, cells[::-1], ["development_validation"], simulated=True)
    effects = {
        (effect.question, effect.minus, effect.path): effect
        for effect in report.effects
        if effect.variant == "aligned"
    }
    assert {key: effect.mean for key, effect in effects.items()} == {
        ("objectives", "deranged", "direct"): 0,
        ("objectives", "none", "direct"): 0,
        ("controls", "shuffled", "direct"): 0.5,
        ("controls", "shuffled", "language"): 0.25,
        ("references", "rules", "direct"): 0.5833,
        ("references", "chance", "direct"): 0.55,
        ("ablations", "no_history", "direct"): 0.25,
        ("backbones", "backbone <a|b>", "direct"): -0.1667,
    }
    shuffled = effects["controls", "shuffled", "direct"]
    ablated = effects["ablations", "no_history", "direct"]
    assert (shuffled.holm_p, ablated.holm_p) == (
        2 * shuffled.p,
        ablated.p,
    )  # Holm families of size 2 and 1
    assert read_audit(tmp_path) == read_any_scores(tmp_path) == report and report.simulated
    tables = (tmp_path / "audit.md").read_text(encoding="utf-8")
    for text in (tables, "\n".join(summarize_audit(report))):
        assert "Simulated data" in text and "not a test result" in text and "cannot go below p = 0.5" in text
        assert (
            "deranged, direct path: no stable difference was observed, and effects from −0.2500 to +0.2500"
            in text
        )
    assert r"backbone \<a\|b>" in tables and cv2.imread(str(tmp_path / "audit.png")).std() > 10


def test_effects_weight_sequences_equally_and_means_weight_windows(tmp_path):
    def compute_statistics(copies):
        aligned, none = (
            build_scene_windows(first) * copies + build_scene_windows(0, second)[48:]
            for first, second in ((4, 2), (2, 2))
        )
        predictions = build_prediction_grid(tmp_path, aligned={1: aligned}, none={1: none})
        return compute_effects(predictions), compute_conditions(predictions)[0].mean

    (effects, mean) = compute_statistics(1)
    (repeated_effects, repeated_mean) = compute_statistics(3)
    assert effects == repeated_effects and (mean, repeated_mean) == (0.75, 0.875)


def test_only_shared_seeds_and_windows_are_paired(tmp_path):
    aligned = {
        1: build_scene_windows(2, 2, 0),
        2: build_scene_windows(4, 4, 0),
        3: build_scene_windows(0, 0, 0),
    }
    none = {1: build_scene_windows(1, 1), 2: build_scene_windows(3, 3), 4: build_scene_windows(4, 4)}
    predictions = build_prediction_grid(tmp_path, aligned=aligned, none=none)
    (effect,) = (
        candidate for candidate in compute_effects(predictions) if candidate.question == "objectives"
    )
    assert (effect.mean, effect.interval, effect.seeds, effect.sequences) == (0.25, (0.25, 0.25), 2, 2)
    assert compute_conditions(predictions)[0].seed_sd == pytest.approx(1 / 3, abs=1e-3)


def test_sentences_follow_the_interval_and_the_adjustment():
    names = {"question": "objectives", "variant": "aligned", "minus": "none", "path": "direct"}
    effect = Effect(mean=0.02, interval=(0.01, 0.03), p=0.03, sign_flip_p=0.25, seeds=3, sequences=8, **names)

    def format_with_changes(**changes):
        return describe_effect(structs.replace(effect, **changes))

    assert "aligned scored higher" in format_with_changes(holm_p=0.03) and "Holm" not in format_with_changes(
        holm_p=0.03
    )
    assert "does not survive Holm" in format_with_changes(holm_p=0.06)
    assert "no language scored higher" in format_with_changes(interval=(-0.03, -0.01))
    assert "not equivalence" in format_with_changes(
        interval=(0.0, 0.03)
    ) and "no conclusion" in format_with_changes(interval=None)


def test_audit_accepts_one_cell_and_rejects_empty_or_duplicate_cells(tmp_path):
    single_cell = write_ablation_cell(tmp_path, "no_doppler", 1, "zeroed", build_scene_windows(2))
    report = write_audit(tmp_path, [single_cell], [], simulated=False)
    assert not report.effects and "Simulated" not in "\n".join(summarize_audit(report))
    for cells, message in (([], "no predictions"), ([single_cell, single_cell], "twice")):
        with pytest.raises(UserError, match=message):
            write_audit(tmp_path, cells, [], simulated=False)
