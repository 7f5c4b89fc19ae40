"""Inject faults into simulated scenes, evaluate trained models, and score the suggested causes.

A failure case is counted if an injected fault affects its question, and the same model answered that question
correctly without the fault. The control is every failure case of the unmodified scenes.
"""

import argparse
import os
import pickle
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from support import fault_injection

from dopplerlens.core import open_project
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.evaluation.tasks import MOVERS
from dopplerlens.core.failures.cases import find_cases
from dopplerlens.core.failures.causes.diagnosis import Diagnoser
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.records import Slice
from dopplerlens.core.simulator import simulate_kradar, simulate_nuscenes
from dopplerlens.core.simulator.world.drive import DriveKey
from dopplerlens.training.evaluating import evaluate_model

SECONDS = 8
KRADAR_SECONDS = 6
INJECTED_CAUSES = ("camera_blind", "no_return", "doppler_wrap", "suspect_label")


def build_trials(seed, scene_count):
    """Return (expected cause, dataset, injector, [(model, label source), ...]) by trial name."""
    fog = partial(
        fault_injection.inject_fog, keys=[DriveKey(seed, index, SECONDS) for index in range(scene_count)]
    )
    compact_on_radar = ("compact", "radar")
    compact_on_boxes = ("compact", "boxes")
    radar_on_boxes = ("radar", "boxes")
    return {
        "fog": ("camera_blind", "nuscenes", fog, [compact_on_radar, compact_on_boxes]),
        "removed": ("no_return", "nuscenes", fault_injection.remove_returns, [radar_on_boxes]),
        "removed-4d": ("no_return", "kradar", fault_injection.remove_returns, [("radar4d", None)]),
        "wrapped": (
            "doppler_wrap",
            "nuscenes",
            fault_injection.wrap_doppler,
            [radar_on_boxes, compact_on_radar],
        ),
        "doppler": ("suspect_label", "nuscenes", fault_injection.corrupt_radar_labels, [compact_on_radar]),
        "boxes": (
            "suspect_label",
            "nuscenes",
            fault_injection.corrupt_boxes,
            [radar_on_boxes, compact_on_boxes],
        ),
        "attributes": (
            "suspect_label",
            "nuscenes",
            fault_injection.flip_attributes,
            [radar_on_boxes, compact_on_boxes],
        ),
        "boxes-4d": ("suspect_label", "kradar", fault_injection.corrupt_boxes, [("radar4d", None)]),
    }


class DiagnosisBenchmark:
    """Reuses the datasets and runs that exist in `directory`, so only the diagnosis is repeated."""

    def __init__(self, directory, seed, scene_count, models):
        self.directory = directory
        self.seed = seed
        self.models = models
        self.scene_count = scene_count
        self.suggestion_times_s = []

    def open_dataset_project(self, name):
        return open_project(self.directory / name, self.directory / "projects" / name)

    def simulate_datasets(self):
        if not (self.directory / "nuscenes").exists():
            simulate_nuscenes(
                self.directory / "nuscenes", scenes=self.scene_count, seed=self.seed, seconds=SECONDS
            )
        if "radar4d" in self.models and not (self.directory / "kradar").exists():
            simulate_kradar(
                self.directory / "kradar",
                scenes=self.scene_count,
                seed=self.seed,
                seconds=KRADAR_SECONDS,
                images=False,
            )

    def load_evaluation_results(self, name, model, label_source):
        project = self.open_dataset_project(name)
        run = self.directory / "runs" / f"{name}-{model}"
        if not run.exists():
            max_questions = 1 if model == "radar4d" else None  # Language decoding is slow and not scored.
            evaluate_model(project, Request(self.models[model], ("all",), max_questions=max_questions), run)
        return open_results(project, run, label_source)

    def inject_fault(self, name, source, injector):
        """Corrupt a copy of dataset `source`, and return the function from a case to its severity."""
        shutil.rmtree(self.directory / name, ignore_errors=True)
        shutil.copytree(self.directory / source, self.directory / name)
        return injector(self.open_dataset_project(name), np.random.default_rng([self.seed, *name.encode()]))

    def find_fault_cases(self, name, source, injector, pairs):
        """Return the severity of each counted case, by (model, label source) and (case id, task)."""
        cache_path = self.directory / f"{name}.pickle"
        if not cache_path.exists():
            get_severity = self.inject_fault(name, source, injector)
            severities_by_pair = {}
            for pair in pairs:
                baseline_results = self.load_evaluation_results(source, *pair)
                cases = list_all_cases(self.load_evaluation_results(name, *pair))
                rows = baseline_results.ids.find_rows({case.id for case in cases})
                severities_by_pair[pair] = {
                    (case.id, case.task.name): get_severity(case)
                    for case in cases
                    if case.id in rows
                    and is_correct(baseline_results, case.task, rows[case.id])
                    and get_severity(case)
                }
            cache_path.write_bytes(pickle.dumps(severities_by_pair))
        return pickle.loads(cache_path.read_bytes())

    def iter_cause_suggestions(self, name, pair, case_keys=None):
        results = self.load_evaluation_results(name, *pair)
        diagnoser = Diagnoser(self.open_dataset_project(name), results.settings, results.senses)
        for case in list_all_cases(results):
            if case_keys is None or (case.id, case.task.name) in case_keys:
                started_s = time.process_time()
                suggestion = diagnoser.suggest(case)
                self.suggestion_times_s.append(time.process_time() - started_s)
                yield case, suggestion


def list_all_cases(results):
    return [
        case for task in results.tasks if task != MOVERS for case in find_cases(results, Slice(task.name))
    ]


def is_correct(results, task, row):
    return results.get_scored_mask(task)[row] and not results.fields[task.field].is_wrong[row]


def format_cause_counts(name, cause_counts, cause=None):
    total = sum(cause_counts.values())
    summary = (
        f"{cause_counts[cause]} of {total} ({cause_counts[cause] / max(total, 1):.0%})"
        if cause
        else f"{total} cases"
    )
    return f"{name:<44}{summary:<20}" + ", ".join(
        f"{other_cause} {count}" for other_cause, count in cause_counts.most_common() if other_cause != cause
    )


def score_suggestions(benchmark, print_misses):
    """Print the suggested causes for each trial, for each injected cause, and for the control."""
    counts_by_fault = {cause: Counter() for cause in INJECTED_CAUSES}
    control_datasets = {}
    for name, (cause, source, injector, pairs) in build_trials(benchmark.seed, benchmark.scene_count).items():
        if not (pairs := [pair for pair in pairs if pair[0] in benchmark.models]):
            continue
        for pair, severities in benchmark.find_fault_cases(name, source, injector, pairs).items():
            counts_by_severity = defaultdict(Counter)
            control_datasets[pair] = source
            for case, suggestion in benchmark.iter_cause_suggestions(name, pair, severities):
                counts_by_severity[severities[case.id, case.task.name]][suggestion.cause] += 1
                if print_misses and suggestion.cause != cause:
                    print(
                        "MISS", name, pair, case.id, case.task.name, *case.captions, case.range_m, *suggestion
                    )
            cause_counts = sum(counts_by_severity.values(), Counter())
            counts_by_fault[cause] += cause_counts
            print(
                format_cause_counts(f"{name}: {pair[0]} against {pair[1] or 'tracks'}", cause_counts, cause)
            )
            print(
                *(
                    format_cause_counts(f"    {severity}", counts_by_severity[severity], cause)
                    for severity in sorted(counts_by_severity)
                ),
                sep="\n",
            )
    print("\nBy fault, with the wrong suggestions:")
    print(
        *(format_cause_counts(cause, cause_counts, cause) for cause, cause_counts in counts_by_fault.items()),
        sep="\n",
    )
    correct_and_total = np.array(
        [(cause_counts[cause], sum(cause_counts.values())) for cause, cause_counts in counts_by_fault.items()]
    )
    print(
        f"All: {correct_and_total[:, 0].sum()} of {correct_and_total[:, 1].sum()} "
        f"({correct_and_total[:, 0].sum() / correct_and_total[:, 1].sum():.1%})"
    )
    print(
        "Mean of the four faults: "
        f"{np.mean(correct_and_total[:, 0] / np.maximum(correct_and_total[:, 1], 1)):.1%}\n\nControl:"
    )
    for pair, source in control_datasets.items():
        counts_by_weather = defaultdict(Counter)
        for case, suggestion in benchmark.iter_cause_suggestions(source, pair):
            counts_by_weather[", ".join(case.scene.conditions) if pair[0] == "compact" else "all"][
                suggestion.cause
            ] += 1
        for weather, cause_counts in counts_by_weather.items():
            print(format_cause_counts(f"{pair[0]} against {pair[1] or 'tracks'}, {weather}", cause_counts))
    mean_ms = 1e3 * np.mean(benchmark.suggestion_times_s)
    p99_ms = 1e3 * np.percentile(benchmark.suggestion_times_s, 99)
    print(f"\nA suggestion takes {mean_ms:.1f} ms of CPU time on average, and 99% under {p99_ms:.0f} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seed", type=int, required=True, help="A simulator seed that the models were not trained on"
    )
    parser.add_argument("--compact", required=True, help="A compact run, trained on simulated drives")
    parser.add_argument("--radar4d", help="A Radar4D-VLM run, trained on simulated K-Radar")
    parser.add_argument("--keep", type=Path, help="A directory that caches this seed's datasets and runs")
    parser.add_argument("--scenes", type=int, default=10, help="The number of scenes of each format")
    parser.add_argument("--misses", action="store_true", help="Print each wrong suggestion")
    arguments = parser.parse_args()
    runs = {"radar": "radar", "compact": arguments.compact, "radar4d": arguments.radar4d}
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["DOPPLERLENS_HOME"] = temporary_directory
        benchmark = DiagnosisBenchmark(
            arguments.keep or Path(temporary_directory),
            arguments.seed,
            arguments.scenes,
            {name: run for name, run in runs.items() if run},
        )
        benchmark.simulate_datasets()
        score_suggestions(benchmark, arguments.misses)
