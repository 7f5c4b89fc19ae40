"""Count the decisions that a scripted reviewer needs to remove 80% of the wrong labels, with each queue.

    PYTHONPATH=tests python tests/benchmarks/review_effort.py NUSCENES

The queues are ranked on a copy of the dataset without annotations. The reviewer knows the boxes: a label is
wrong or right as in label_scorer.py, and unscored if no vehicle is on its pixel. Every item costs at least
one decision, in queue order. For an object, the reviewer rejects its outliers or all its labels, over all its
frames or a time range, whichever removes the most wrong labels net of right ones; and again while that gains
two labels. An unscored label counts as right in that choice, unless it is an outlier. With `whole_only` there
are no time ranges and no second decision.
"""

import argparse
import tempfile
from collections import Counter
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
from benchmarks.label_scorer import TOLERANCE_MPS
from support.label_references import compute_vehicle_references, link_without_annotations

from dopplerlens.core import LabelSettings, open_project
from dopplerlens.core.labels.settings import PRESETS
from dopplerlens.core.review.error_signals import compute_error_signals
from dopplerlens.core.review.object_decisions import ObjectDecision, select_decided_labels
from dopplerlens.core.review.object_queue import ObjectQueue
from dopplerlens.core.review.queue import QueueFilter, ReviewQueue
from dopplerlens.core.utils.progress import ignore_progress

TARGET_FRACTION = 0.8
MIN_REPEAT_GAIN = 2  # a second decision on an object must beat a decision on a single label


def classify_label(label, references_mps):
    error_mps = abs(label.radial_ground_mps - references_mps[label.id])
    return "unscored" if np.isnan(error_mps) else "wrong" if error_mps > TOLERANCE_MPS else "right"


def choose_rejection(members, outcomes, whole_only):
    """Return the net gain and the `ObjectDecision` of the best rejection; of equal ones, the smallest."""
    times_s, frame_indices = np.unique([member.time_s for member in members], return_inverse=True)
    frame_ranges = (
        [(0, len(times_s) - 1)] if whole_only else combinations_with_replacement(range(len(times_s)), 2)
    )
    starts, ends = np.array(list(frame_ranges)).T
    gains = np.array(
        [
            {"wrong": 1, "right": -1}.get(outcomes[member.label.id], member.is_outlier - 1)
            for member in members
        ]
    )
    candidates = []
    for outliers_only in (True, False):
        is_selected = np.array([member.is_outlier or not outliers_only for member in members])
        gain_sums, count_sums = (
            np.r_[0, np.bincount(frame_indices, weights).cumsum()]
            for weights in (gains * is_selected, is_selected)
        )
        range_gains = gain_sums[ends + 1] - gain_sums[starts]
        range_counts = count_sums[ends + 1] - count_sums[starts]
        best = np.lexsort((range_counts, -range_gains))[0]
        decision = ObjectDecision("reject", outliers_only, (times_s[starts[best]], times_s[ends[best]]))
        candidates.append((range_gains[best], -range_counts[best], decision))
    gain, _, decision = max(candidates, key=lambda candidate: candidate[:2])
    return gain, decision


def iter_object_rejections(queue, outcomes, whole_only=False):
    """Yield, for each decision, the outcome counts of the labels that it rejects."""
    for index in range(len(queue)):
        members = queue.read_labels(index)
        gain, decision = choose_rejection(members, outcomes, whole_only)
        if gain < 1:
            yield Counter()  # the reviewer accepts the object
        while gain >= 1:
            rejected_ids = {member.label.id for member in select_decided_labels(members, decision)}
            yield Counter(outcomes[label_id] for label_id in rejected_ids)
            members = [member for member in members if member.label.id not in rejected_ids]
            if whole_only or not members:
                break
            gain, decision = choose_rejection(members, outcomes, whole_only)
            gain *= gain >= MIN_REPEAT_GAIN


def count_decisions(rejections, target_count):
    """Return the counts of decisions and of rejected labels by outcome, up to `target_count` wrong ones."""
    totals = Counter()
    for rejected in rejections:
        totals += rejected + Counter(decisions=1)
        if totals["wrong"] >= target_count:
            break
    return totals


def measure_effort(project, settings, references_mps):
    """Return the lengths of both queues, the count of wrong labels, and `count_decisions` by reviewer."""
    signal_store = compute_error_signals(project.dataset, project.cache, settings, ignore_progress)
    label_queue = ReviewQueue(project, signal_store, QueueFilter(needs_image=False))
    object_queue = ObjectQueue(project, signal_store, QueueFilter(needs_image=False))
    outcomes = {item.label.id: classify_label(item.label, references_mps) for item in label_queue}
    wrong_count = list(outcomes.values()).count("wrong")
    reviewers = {
        "by label": (Counter(wrong=int(outcome == "wrong")) for outcome in outcomes.values()),
        "by object": iter_object_rejections(object_queue, outcomes),
        "by object, whole_only": iter_object_rejections(object_queue, outcomes, whole_only=True),
    }
    totals = {
        name: count_decisions(rejections, TARGET_FRACTION * wrong_count)
        for name, rejections in reviewers.items()
    }
    return len(label_queue), len(object_queue), wrong_count, totals


def print_effort(project, references_mps):
    for filter_name in ("paper", "default"):
        settings = LabelSettings(PRESETS[filter_name])
        label_count, object_count, wrong_count, totals = measure_effort(project, settings, references_mps)
        print(
            f"{filter_name}: {label_count:,} labels, {object_count:,} objects, {wrong_count:,} wrong labels"
        )
        for name, counts in totals.items():
            print(
                f"  {name}: {counts['decisions']:,} decisions remove {counts['wrong'] / wrong_count:.0%}, "
                f"and discard {counts['right']:,} right and {counts['unscored']:,} unscored labels"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    data_directory = parser.parse_args().data_directory
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        references_mps = compute_vehicle_references(open_project(data_directory, directory / "annotated"))
        unannotated_directory = link_without_annotations(data_directory, directory / "data")
        print_effort(open_project(unannotated_directory, directory / "project"), references_mps)


if __name__ == "__main__":
    main()
