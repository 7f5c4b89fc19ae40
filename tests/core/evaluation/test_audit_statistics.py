import numpy as np
import pytest
from scipy import stats

from dopplerlens.core.evaluation.ablation_study import (
    apply_holm_correction,
    compute_crossed_bootstrap,
    compute_min_sign_flip_p,
    compute_sign_flip_p,
)


def sample_null_effects(rng, seeds, sequences):
    """Return (seeds, sequences) zero-mean noise with seed, sequence and interaction components."""
    return sum(rng.normal(0, 0.02, shape) for shape in ((seeds, 1), (1, sequences), (seeds, sequences)))


def test_holm_gives_the_textbook_values():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert apply_holm_correction([0.7, 0.8]) == [1, 1] and apply_holm_correction([0.02]) == [0.02]


def test_the_sign_flip_test_is_exact_and_needs_six_seeds():
    values = np.random.default_rng(0).normal(0.5, 1, 8)
    assert (
        compute_sign_flip_p(values)
        == stats.permutation_test([values], np.mean, permutation_type="samples").pvalue
    )
    assert compute_sign_flip_p(np.array([0.1, 0.2, 0.3])) == compute_min_sign_flip_p(3) == 0.25
    assert (
        compute_min_sign_flip_p(5) > 0.05 > compute_min_sign_flip_p(6)
        and compute_sign_flip_p(np.zeros(3)) == 1
    )


def test_injected_effect_is_detected():
    estimate = compute_crossed_bootstrap(0.1 + sample_null_effects(np.random.default_rng(1), 3, 8))
    assert 0 < estimate.interval[0] < 0.1 < estimate.interval[1] and estimate.p < 0.001


def test_null_coverage_is_about_95_percent():
    rng = np.random.default_rng(2)
    estimates = [
        compute_crossed_bootstrap(sample_null_effects(rng, 12, 16), resample_count=1000) for _ in range(2000)
    ]
    assert (
        0.92 < np.mean([estimate.interval[0] <= 0 <= estimate.interval[1] for estimate in estimates]) < 0.975
    )
    assert 0.02 < np.mean([estimate.p < 0.05 for estimate in estimates]) < 0.08


@pytest.mark.parametrize("axis", [0, 1])
def test_replication_along_one_axis_does_not_narrow_the_interval(axis):
    table = np.repeat(np.expand_dims([-0.1, 0.1, 0.3], axis), 50, axis)
    assert compute_crossed_bootstrap(table).interval == (-0.1, 0.3)


def test_one_sequence_gives_no_interval_and_no_difference_is_not_significant():
    estimate = compute_crossed_bootstrap(np.array([[0.1], [0.2], [0.3]]))
    assert (estimate.mean, estimate.interval, estimate.p) == (0.2, None, None)
    assert compute_crossed_bootstrap(np.zeros((3, 8))).p == 1
