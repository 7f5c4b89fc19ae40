import json

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score
from support.data import load_labelled_frame, read_stored_rows

from dopplerlens.core import LabelSettings, UserError, judge, open_project
from dopplerlens.core.labels.records import Label
from dopplerlens.core.review.audit import (
    allocate_sample,
    compute_weighted_rate,
    estimate_remaining_errors,
    load_latest_audit,
    sample_audit,
)
from dopplerlens.core.review.error_signals import compute_error_signals
from dopplerlens.core.review.status import compute_review_status
from dopplerlens.core.review.verdict_exchange import export_verdicts, merge_verdicts
from dopplerlens.core.utils.progress import ignore_progress
from dopplerlens.core.verdicts.schema import WHOLE_OBJECT_REASON


def draw_project_audit(project, size=30, seed=1):
    return sample_audit(
        project,
        compute_error_signals(project.dataset, project.cache, LabelSettings(), ignore_progress),
        size,
        seed,
    )


def get_status(project):
    return compute_review_status(project, project.label())


def test_one_stratum_gives_wilsons_interval():
    rate, interval = compute_weighted_rate({"a": 10**6}, {"a": 100}, {"a": 10})
    assert rate == 0.1 and interval == pytest.approx((0.0552, 0.1744), abs=1e-4)


@pytest.mark.parametrize("rates", [(0.02, 0.05, 0.3), (0.2, 0.01, 0.01), (0.004, 0.004, 0.5)])
def test_the_estimate_is_unbiased_and_its_interval_covers(rates):
    population = {"a": 90_000, "b": 9_000, "c": 1_000}
    rng = np.random.default_rng(0)
    judged = allocate_sample(population, 200)
    expected = np.average(rates, weights=list(population.values()))
    draws = (
        {name: rng.binomial(judged[name], rate) for name, rate in zip(population, rates, strict=True)}
        for _ in range(2000)
    )
    results = [compute_weighted_rate(population, judged, wrong) for wrong in draws]
    assert np.mean([rate for rate, _ in results]) == pytest.approx(expected, rel=0.05)
    assert np.mean([low <= expected <= high for _, (low, high) in results]) >= 0.93


def test_a_draw_is_seeded_stratified_and_saved(project):
    audit = draw_project_audit(project)
    assert len({label.id for label in audit.labels}) == 30 and set(audit.strata) == set(audit.population)
    assert sum(audit.population.values()) == project.label().summary.kept
    assert (
        draw_project_audit(project).labels
        == audit.labels
        != draw_project_audit(project, seed=2).labels
        == load_latest_audit(project).labels
    )


def test_estimate_uses_only_blind_verdicts(project):
    audit = draw_project_audit(project)
    project.verdicts.record([judge(label, "reject") for label in audit.labels])
    assert (get_status(project).audit.judged, get_status(project).audit.error_rate) == (0, None)

    movers = {label.id for label in audit.labels if label.motion == "moving"}
    project.verdicts.record(
        [judge(label, "reject" if label.id in movers else "accept", audit=True) for label in audit.labels]
    )
    moving = sum(count for name, count in audit.population.items() if name.startswith("moving"))
    result = get_status(project)
    assert result.audit.error_rate == pytest.approx(moving / result.audit.population)
    assert len(result.conflicts) == 30 - len(movers)  # a blind verdict does not replace hidden verdicts

    project.verdicts.record([judge(label, "reject") for label in audit.labels])
    assert get_status(project).audit == result.audit and not get_status(project).conflicts


def test_two_reviewers_merge_compare_and_resolve_conflicts(project, simulated, tmp_path):
    other_reviewer = open_project(simulated, tmp_path / "other", "colleague")
    labels = load_labelled_frame(project).labels.rows()[:8]
    first_kinds = ["accept"] * 5 + ["reject"] * 3
    second_kinds = ["accept"] * 3 + ["reject"] * 5
    project.verdicts.record(map(judge, labels, first_kinds, strict=True))
    other_reviewer.verdicts.record(map(judge, labels, second_kinds, strict=True))

    def sync_verdicts(source_project, target_project):
        export_verdicts(source_project, tmp_path / "verdicts.json")
        return merge_verdicts(target_project, tmp_path / "verdicts.json")

    assert (sync_verdicts(other_reviewer, project).added, sync_verdicts(other_reviewer, project).added) == (
        8,
        0,
    )
    result = get_status(project)
    assert sorted(result.conflicts) == sorted(label.id for label in labels[3:5])
    assert project.export(tmp_path / "a.csv")["left_out"]["conflict"] == 2
    (pair,) = result.agreement
    assert (pair.labels, pair.agreed, pair.kappa) == (
        8,
        6,
        pytest.approx(cohen_kappa_score(first_kinds, second_kinds), abs=1e-4),
    )

    project.verdicts.record([judge(label, "reject") for label in labels[3:5]])
    assert sync_verdicts(project, other_reviewer).conflicts == 0
    assert (
        get_status(other_reviewer).verdicts == get_status(project).verdicts == {"accepted": 3, "rejected": 5}
    )
    assert get_status(project).agreement == [pair]  # resolving a conflict does not count as agreement
    project.verdicts.undo_batch()
    assert sync_verdicts(project, other_reviewer).conflicts == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.update(dopplerlens_verdicts=3), "newer"),
        (lambda file: file["events"][1].update(label_id="radar:elsewhere:C:R:1"), "event 2.*no frame"),
        (lambda file: file["events"][1].update(kind="maybe"), "not a valid file"),
        (lambda file: file["events"][1].update(uuid=""), "incomplete"),
    ],
)
def test_invalid_exchange_file_merges_nothing(project, simulated, tmp_path, damage, message):
    project.verdicts.record(
        [judge(label, "accept") for label in load_labelled_frame(project).labels.rows()[:2]]
    )
    export_verdicts(project, path := tmp_path / "verdicts.json")
    damage(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    other = open_project(simulated, tmp_path / "other")
    with pytest.raises(UserError, match=message):
        merge_verdicts(other, path)
    assert not other.verdicts.read_events()


def test_remaining_errors_follow_the_review(project):
    def record_blind_verdicts(audit):
        kinds = ["reject" if label.motion == "moving" else "accept" for label in audit.labels]
        project.verdicts.record(judge(*pair, audit=True) for pair in zip(audit.labels, kinds, strict=True))
        return kinds.count("reject")

    labels = [Label(*row) for row in read_stored_rows(project.label())]
    wrong_labels = [label for label in labels if label.kept and label.motion == "moving"]
    audit = draw_project_audit(project)
    assert estimate_remaining_errors(project) is None
    expected_count = len(wrong_labels) - record_blind_verdicts(audit)
    assert get_status(project).wrong_left.count == expected_count

    first, second, third, *others = (label for label in wrong_labels if label not in audit.labels)
    project.verdicts.record(
        [
            judge(first, "reject"),
            judge(second, "correct", speed_mps=second.radial_ground_mps + 2),
            judge(third, "reject", reason=WHOLE_OBJECT_REASON),
        ]
    )
    assert estimate_remaining_errors(project).count == expected_count - 2

    project.verdicts.record(judge(label, "reject", reason=WHOLE_OBJECT_REASON) for label in others)
    record_blind_verdicts(draw_project_audit(project, seed=2))
    remaining_errors = estimate_remaining_errors(project)
    assert (remaining_errors.count, remaining_errors.removed_since_audit) == (0, 0)
    assert remaining_errors.interval[1] > 0
