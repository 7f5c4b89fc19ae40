"""Time each feature through the CLI, the Python API and the GUI, starting from an empty project.

PYTHONPATH=tests python tests/benchmarks/feature_speed.py DATA [--model RUN] [--parts NAME…] [--home DIR]

The synthetic inputs scale with DATA: a verdict on every second kept label, and a prediction for every kept
label of every camera. Run it on two datasets, one ten times larger, to see how each cost scales. The `window`
part needs a display, such as Xvfb.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import duckdb
from timing import measure_process

from dopplerlens.core import LabelSettings, open_project
from dopplerlens.core.questions.clip import question_at
from dopplerlens.training.models import load_model

PARTS = ("basics", "api", "rig", "verdicts", "predictions", "window")
ALL_SENSOR_OPTIONS = ("--camera", "all", "--radar", "all")


class FeatureBenchmark:
    """Runs the parts of the benchmark. Each name in `PARTS` has a method `measure_<name>`."""

    def __init__(self, data, model, home):
        self.data = data
        self.model = model
        self.home = home
        self.output_directory = home / "out"
        shutil.rmtree(self.output_directory, ignore_errors=True)
        self.output_directory.mkdir(parents=True)

    def measure_cli_command(self, name, *arguments):
        measurement = measure_process("-m", "dopplerlens.app", *arguments, home=self.home)
        print(
            (
                f"| {name} | {measurement.seconds:.2f} s | {measurement.cpu_seconds:.2f} s | "
                f"{measurement.peak_gb:.2f} GB |"
            ),
            flush=True,
        )

    def measure_dataset_command(self, command, *options, note=""):
        self.measure_cli_command(f"`{command}` {note}".strip(), *command.split(), self.data, *options)

    def measure_basics(self):
        self.measure_cli_command("`--help`", "--help")
        self.measure_dataset_command("info", note="with indexing")
        self.measure_dataset_command("info")
        self.measure_dataset_command("label", "--out", self.output_directory / "labels.csv", note="to CSV")
        self.measure_dataset_command("label", note="from the cache")
        self.measure_dataset_command(
            "label", "--kind", "scene", "--out", self.output_directory / "scenes.csv", note="scene questions"
        )
        dataset = open_project(self.data).dataset
        frame_options = ("--frame", next(dataset.drives(dataset.scenes)).frames[10].id)
        self.measure_dataset_command("render", *frame_options, "--out", self.output_directory / "frame.png")
        if dataset.has_unambiguous_doppler:
            self.measure_dataset_command("query", *frame_options, "--pixel", 300, 200)
        if self.model:
            self.measure_dataset_command(
                "query", *frame_options, "--pixel", 300, 200, "--model", self.model, note="a model"
            )
        self.measure_dataset_command(
            "export", "--out", self.output_directory / "kept.parquet", note="Parquet"
        )
        if dataset.has_unambiguous_doppler:
            self.measure_dataset_command(
                "export", "--out", self.output_directory / "kept.jsonl", note="JSONL"
            )
            trainer_options = ("--format", "trl", "--max-labels", 200, "--out", self.output_directory / "trl")
            self.measure_dataset_command("export", *trainer_options, note="200 labels for a trainer")
        self.measure_dataset_command(
            "export",
            "--kind",
            "scene",
            "--out",
            self.output_directory / "scenes.jsonl",
            note="scene questions",
        )
        self.measure_dataset_command("review queue", "--imageless", note="with computing the error signals")
        self.measure_dataset_command("sets")
        self.measure_cli_command("`jobs`", "jobs")

    def measure_api(self):
        def measure_call(name, function, *arguments):
            start = time.perf_counter()
            cpu_start = time.process_time()
            result = function(*arguments)
            wall_ms = 1000 * (time.perf_counter() - start)
            cpu_ms = 1000 * (time.process_time() - cpu_start)
            print(f"| Python: `{name}` | {wall_ms:.0f} ms | {cpu_ms:.0f} ms | |", flush=True)
            return result

        project = measure_call("open_project", open_project, self.data)
        scene_data = measure_call("drives", next, project.dataset.drives(project.scenes()[:1]))
        labelled = measure_call("frame", project.frame, scene_data.frames[10].id)
        measure_call("reviewed", project.reviewed, labelled)
        question = question_at(scene_data, labelled.frame.id, labelled.shot, 300, 200, "ground")
        measure_call("answer", load_model("radar", project).answer, [question])

    def measure_rig(self):
        self.measure_dataset_command("label", *ALL_SENSOR_OPTIONS, note="all radars on all cameras")
        self.measure_dataset_command(
            "label",
            *ALL_SENSOR_OPTIONS,
            "--out",
            self.output_directory / "rig.csv",
            note="the same from the cache, to CSV",
        )
        (self.output_directory / "rig.csv").unlink()
        self.measure_dataset_command(
            "export", *ALL_SENSOR_OPTIONS, "--out", self.output_directory / "rig.parquet", note="the same"
        )

    def measure_verdicts(self):
        sheet_path = self.output_directory / "verdicts.csv"
        exchange_path = self.output_directory / "verdicts.json"
        ((row_count,),) = duckdb.execute(
            f"""COPY (SELECT id, if(hash(id) % 20 = 0, 'reject', 'accept') AS verdict
            FROM {open_project(self.data).label().table} WHERE kept AND hash(id) % 2 = 0) TO '{sheet_path}'"""
        ).fetchall()
        self.measure_dataset_command("review import", sheet_path, note=f"{row_count:,} verdicts")
        self.measure_dataset_command("review status")
        self.measure_dataset_command("review queue", "--imageless")
        self.measure_dataset_command("review queue", "--imageless", note="again")
        self.measure_dataset_command(
            "export", "--out", self.output_directory / "reviewed.parquet", note="Parquet, with those verdicts"
        )
        self.measure_dataset_command("review report", "--out", self.output_directory / "review.html")
        self.measure_dataset_command("review export", "--out", exchange_path)
        self.measure_dataset_command(
            "review merge", exchange_path, "--project", self.output_directory / "second_reviewer"
        )

    def measure_predictions(self):
        project = open_project(self.data)
        predictions_path = self.output_directory / "predictions.parquet"
        run = self.output_directory / "run"
        table = project.label(LabelSettings(cameras=("all",), radars=("all",))).table
        ((row_count,),) = duckdb.execute(
            f"""COPY (SELECT id, predicted_mps AS radial_ground_mps,
                if(abs(predicted_mps) > 1, 'moving', 'stationary') AS motion
            FROM (SELECT id,
                greatest(-60, least(60, radial_ground_mps)) + hash(id) % 300 / 100 - 1.5 AS predicted_mps
                FROM {table} WHERE kept)) TO '{predictions_path}'"""
        ).fetchall()
        options = (
            "--model",
            "noisy",
            "--predictions",
            predictions_path,
            "--split",
            "all",
            *ALL_SENSOR_OPTIONS,
            "--out",
            run,
        )
        self.measure_dataset_command("eval", *options, note=f"{row_count:,} imported predictions")
        self.measure_cli_command("`scores`", "scores", run)
        self.measure_dataset_command("report", "--model", run, "--out", self.output_directory / "report.html")

    def measure_window(self):
        model = ("--model", self.model) if self.model else ()
        measurement = measure_process(
            Path(__file__).with_name("window_stalls.py"), self.data, *model, home=self.home
        )
        print(f"\n{measurement.output}Peak memory: {measurement.peak_gb:.2f} GB")


def main(data, model, parts, home):
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = FeatureBenchmark(data, model, home or Path(temporary_directory))
        os.environ["DOPPLERLENS_HOME"] = str(benchmark.home)
        print("| Operation | Time | CPU time | Peak memory |\n|---|---|---|---|")
        for part in parts:
            getattr(benchmark, f"measure_{part}")()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", type=Path, help="a training run of the compact model")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--home", type=Path, help="keep the project here, instead of in a temporary directory"
    )
    main(**vars(parser.parse_args()))
