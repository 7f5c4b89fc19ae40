"""Kill commands and jobs at seeded points, fill their disk, and move their dataset.

Each output must equal that of a fault-free run. The data is simulated, and paths contain special characters.
`kill` needs a display for the window. `full` needs a small empty disk.
On Linux, this mounts one in a private namespace:

    unshare -rm sh -c 'mount -t tmpfs -o size=200m x DIR
        python tests/benchmarks/fault_tolerance.py full --disk DIR'
"""

import argparse
import os
import random
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import psutil
from session_kills import SESSION_TRIALS
from support.process_faults import (
    SPECIAL_CHARACTERS,
    build_tiny_job_commands,
    fill_disk,
    find_leftover_files,
    hash_outputs,
    run_cli_process,
    start_cli,
    wait_for_error,
    wait_for_exit,
    watch_file_changes,
)

from dopplerlens.core import UserError, open_project
from dopplerlens.core.jobs.status import get_status

_FREE_BYTES = (0, *(4096 * 3**power for power in range(11)))  # from no space to 242 MB


class FaultBenchmark:
    """The simulated datasets and tiny models in `root`, and the CLI arguments of each task."""

    def __init__(self, root):
        self.root = root
        self.data = root / f"data {SPECIAL_CHARACTERS}"
        self.kradar = root / f"k-radar {SPECIAL_CHARACTERS}"
        self.model, language_model, vision_model = (
            root / f"{name} {SPECIAL_CHARACTERS}" for name in ("model", "llama", "qwen")
        )
        self.jobs = build_tiny_job_commands(self.data, self.kradar, self.model, language_model, vision_model)
        self.commands = {
            "index": (["info", self.data], None),
            "index-kradar": (["info", self.kradar], None),
            "label": (["label", self.data], "labels.parquet"),
            "export": (["export", self.data, "--format", "csv"], "labels.csv"),
            "trainer": (["export", self.data, "--format", "trl", "--max-labels", "12"], "trl"),
            "queue": (["review", "queue", self.data], "queue.csv"),
            "report": (["report", self.data, "--model", self.model], "report.html"),
            "pack": ([*self.jobs["compact"], "--pack"], "packed"),
        }
        if not self.model.exists():
            from support.radar4d import save_tiny_language_model
            from support.tiny_qwen import save_tiny_qwen

            save_tiny_language_model(language_model)
            save_tiny_qwen(vision_model)
            run_cli_process("simulate", self.data, "--scenes", 2, "--seconds", 2, "--image-width", 320)
            run_cli_process(
                "simulate", self.kradar, "--format", "kradar", "--scenes", 2, "--seed", 2, "--seconds", 1.3
            )
            run_cli_process(*self.jobs["compact"], "--out", self.model)

    def prepare_task_directory(self, name, parent):
        """Create an empty directory for task `name`. Return it, the CLI arguments and the output path."""
        arguments, output_path = self.commands.get(name) or (self.jobs[name], "run")
        shutil.rmtree(directory := parent / f"{name} {SPECIAL_CHARACTERS}", ignore_errors=True)
        directory.mkdir()
        arguments = [*arguments, "--project", directory / f"project {SPECIAL_CHARACTERS}"]
        if output_path is None:
            return directory, arguments, directory / "no output"
        return (
            directory,
            [*arguments, "--out", output_path := directory / f"{SPECIAL_CHARACTERS} {output_path}"],
            output_path,
        )

    def run_without_faults(self, name, parent):
        """Return the task's output hashes, and the number of file changes observed (at least 1)."""
        directory, arguments, output_path = self.prepare_task_directory(name, parent)
        change_count = len(list(watch_file_changes(directory, process := start_cli(*arguments))))
        assert (error_message := wait_for_error(process)) is None, error_message
        return hash_outputs(output_path), max(change_count, 1)


def restart_task(arguments, output_path):
    """Resume the job if `output_path` contains `job.json`; otherwise rerun the command."""
    return (
        start_cli("jobs", "resume", output_path)
        if (output_path / "job.json").exists()
        else start_cli(*arguments)
    )


def kill_command(benchmark, name, options, rng):
    """Kill a command after a random number of file changes. Its output must be absent or complete."""
    expected, change_count = benchmark.run_without_faults(name, benchmark.root)
    kill_count = 0
    for _ in range(options.kills):
        directory, arguments, output_path = benchmark.prepare_task_directory(name, benchmark.root)
        list(
            islice(
                watch_file_changes(directory, process := start_cli(*arguments)), rng.randint(1, change_count)
            )
        )
        process.kill()
        process.communicate()
        kill_count += process.returncode < 0
        assert hash_outputs(output_path) in ({}, expected), "the output is partially written"
        if not output_path.is_dir():
            run_cli_process(*arguments)
        assert hash_outputs(output_path) == expected and not find_leftover_files(directory), (
            find_leftover_files(directory)
        )
    return f"{kill_count} kills"


def kill_job(benchmark, name, options, rng):
    """Kill a job's supervisor or child at random points, and resume it until it finishes."""
    expected, change_count = benchmark.run_without_faults(name, benchmark.root)
    kill_counts = dict.fromkeys(("supervisor", "child"), 0)
    while sum(kill_counts.values()) < options.kills:
        directory, arguments, output_path = benchmark.prepare_task_directory(name, benchmark.root)
        while not (output_path.exists() and get_status(output_path).state == "finished"):
            process = restart_task(arguments, output_path)
            if sum(kill_counts.values()) < options.kills:
                list(islice(watch_file_changes(directory, process), rng.randint(1, change_count * 2 // 3)))
                target = rng.choice(list(kill_counts))
                kill_counts[target] += _kill_target(process, target)
            stderr = process.communicate()[1]
            assert process.returncode <= 0 or "killed" in stderr, stderr
            if output_path.exists() and (job_status := get_status(output_path)).state != "finished":
                assert job_status.is_resumable and re.search("killed|Not started", job_status.explanation), (
                    job_status
                )
        assert hash_outputs(output_path) == expected and not find_leftover_files(directory), (
            find_leftover_files(directory)
        )
    return ", ".join(f"{kill_count} kills of the {target}" for target, kill_count in kill_counts.items())


def _kill_target(process, target):
    """Kill the supervisor or its child, and assert that all descendants exit. Return the kill count."""
    with suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(process.pid).children(recursive=True)
        jobs = [candidate for candidate in descendants if "dopplerlens.training.jobs" in candidate.cmdline()]
        for candidate in jobs if target == "child" else [process]:
            candidate.kill()
            wait_for_exit(descendants)
            return 1
    return 0


def run_on_full_disk(benchmark, name, options, rng):
    """Retry a task with increasing free space until it succeeds.

    Each failure must leave the previous output file intact.
    """
    expected, _ = benchmark.run_without_faults(name, options.disk)
    directory, arguments, output_path = benchmark.prepare_task_directory(name, options.disk)
    if output_path.suffix:
        output_path.write_text("previous output")
    previous_outputs = hash_outputs(output_path)
    failure_count = 0
    for free_bytes in _FREE_BYTES:
        with fill_disk(options.disk, free_bytes):
            error_message = wait_for_error(restart_task(arguments, output_path))
        if error_message is None:
            break
        failure_count += 1
        assert re.search("Free some space|choose another disk", error_message), error_message
        assert ".partial" not in error_message and not find_leftover_files(directory), (
            error_message,
            find_leftover_files(directory),
        )
        assert name in benchmark.jobs or hash_outputs(output_path) == previous_outputs, (
            "the previous output file was changed"
        )
        if (output_path / "state" / "attempt.json").exists():
            assert "Free some space" in get_status(output_path).explanation, get_status(output_path)
    assert error_message is None and hash_outputs(output_path) == expected
    shutil.rmtree(directory)
    return f"{failure_count} full disks"


def fill_disk_by_pages(benchmark, name, options, rng):
    """Fill the disk at each 4 KiB page of indexing, labelling and export, and verify the cache."""
    data = benchmark.kradar if "kradar" in name else benchmark.data
    directory = options.disk / name

    def export_and_hash():
        open_project(data, directory / "project").export(directory / "labels.csv")
        return hash_outputs(directory / "labels.csv")

    expected = export_and_hash()
    for page_count in count():
        shutil.rmtree(directory)
        with fill_disk(options.disk, page_count * 4096):
            error_message = _capture_user_error(export_and_hash)
        assert error_message is None or "the disk is full" in error_message, error_message
        assert not find_leftover_files(directory) and export_and_hash() == expected
        if error_message is None:
            break
    shutil.rmtree(directory)
    return f"{page_count} full disks"


def _capture_user_error(function):
    try:
        function()
    except UserError as error:
        return str(error)
    return None


def move_dataset(benchmark, name, options, rng):
    """Rename the dataset at a seeded point of the task, restore it, and verify the output."""
    expected, change_count = benchmark.run_without_faults(name, benchmark.root)
    data = (
        benchmark.kradar
        if benchmark.kradar in benchmark.prepare_task_directory(name, benchmark.root)[1]
        else benchmark.data
    )
    errors = set()
    for _ in range(options.kills):
        directory, arguments, output_path = benchmark.prepare_task_directory(name, benchmark.root)
        list(
            islice(
                watch_file_changes(directory, process := start_cli(*arguments)), rng.randint(1, change_count)
            )
        )
        moved_path = data.rename(benchmark.root / "moved")
        try:
            error_message = wait_for_error(process)
        finally:
            moved_path.rename(data)
        if error_message:
            errors.add(error_message.replace(SPECIAL_CHARACTERS, "…"))
            assert wait_for_error(restart_task(arguments, output_path)) is None
        assert hash_outputs(output_path) == expected and not find_leftover_files(directory), error_message
    return "\n  ".join([f"{options.kills} moves", *errors])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fault", choices=("kill", "full", "move"))
    parser.add_argument("tasks", nargs="*", help="Default: all tasks.")
    parser.add_argument("--kills", type=int, default=10, help="The number of kills or moves per task.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--disk", type=Path, help="A small empty file system, for `full`.")
    parser.add_argument(
        "--keep", type=Path, help="A directory that caches the datasets and models between runs."
    )
    options = parser.parse_args()
    failure_count = 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["DOPPLERLENS_HOME"] = str(Path(temporary_directory, SPECIAL_CHARACTERS))
        (root := options.keep or Path(temporary_directory)).mkdir(exist_ok=True)
        benchmark = FaultBenchmark(root)
        page_trials = dict.fromkeys(("pages", "pages-kradar"), fill_disk_by_pages)
        extra_trials = {"kill": SESSION_TRIALS, "full": page_trials, "move": {}}[options.fault]
        for name in options.tasks or [*benchmark.commands, *benchmark.jobs, *extra_trials]:
            kill = kill_job if name in benchmark.jobs else kill_command
            trial = extra_trials.get(
                name, {"kill": kill, "full": run_on_full_disk, "move": move_dataset}[options.fault]
            )
            try:
                outcome = trial(benchmark, name, options, random.Random(f"{options.seed} {name}"))
                print(f"{name}: {outcome}", flush=True)
            except AssertionError as error:
                failure_count += 1
                print(f"{name}: FAILED at line {error.__traceback__.tb_next.tb_lineno}: {error}", flush=True)
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()
