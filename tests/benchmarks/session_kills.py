"""The trials of `fault_tolerance.py` that kill a session while it saves.

As a script, this runs the session that is killed.
"""

import subprocess
import sys
import threading
import time
from pathlib import Path
from uuid import uuid4

import psutil
from support.process_faults import find_leftover_files, wait_for_exit

from dopplerlens.core import ConsensusFilter, open_project
from dopplerlens.core.exports.named_sets import list_sets, open_set, remove_set
from dopplerlens.core.failures.cases import find_cases, save_set
from dopplerlens.core.failures.causes.annotations import read_annotations, save_annotation
from dopplerlens.core.failures.loading import open_results
from dopplerlens.core.failures.records import Slice
from dopplerlens.core.questions.clip import question_at
from dopplerlens.training.worker import ModelWorker, WorkerDiedError


def _collect_saved_ids(name, benchmark, kill_count, rng):
    """Start and kill `kill_count` sessions, and return the ids that they reported as saved."""
    saved_ids = set()
    for _ in range(kill_count):
        command = [sys.executable, __file__, name, benchmark.data, benchmark.model]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as session:
            saved_ids |= {session.stdout.readline().strip() for _ in range(rng.randint(1, 8))}
            time.sleep(rng.uniform(0, 0.1))
            assert session.poll() is None, "the session exited before it was killed"
            descendants = psutil.Process(session.pid).children(recursive=True)
            session.kill()
            saved_ids |= set(session.stdout.read().split())
        wait_for_exit(descendants)
    return saved_ids


def kill_window(benchmark, name, options, rng):
    saved_ids = _collect_saved_ids(name, benchmark, options.kills, rng)
    assert not (lost_ids := saved_ids - open_project(benchmark.data).verdicts.get_active_verdicts().keys()), (
        lost_ids
    )
    return f"{options.kills} kills with a model's process, {len(saved_ids)} verdicts"


def kill_saving_session(benchmark, name, options, rng):
    saved_names = _collect_saved_ids(name, benchmark, options.kills, rng)
    project = open_project(benchmark.data)
    sets = list_sets(project.folder, problems := [])
    assert not problems and all(
        len(open_set(project.folder, named_set.name).read_label_ids()) == named_set.count
        for named_set in sets
    )
    annotations = read_annotations(project, (results := open_results(project, benchmark.model)).metadata)
    assert saved_names <= {named_set.name for named_set in sets} & annotations.keys()
    _save_set_and_annotation(project, results)
    assert not find_leftover_files(project.folder), find_leftover_files(project.folder)
    return f"{options.kills} kills, {len(saved_names)} sets and as many annotations"


def kill_worker(benchmark, name, options, rng):
    scene_data = next((project := open_project(benchmark.data)).dataset.drives(project.scenes()))
    camera_records = [(frame.id, project.frame(frame.id).shot) for frame in scene_data.frames]
    questions = [
        question_at(scene_data, frame, camera_record, 160, 100, "ground")
        for frame, camera_record in camera_records
    ]

    def predict_speeds(worker):
        return [answer.radial_ground_mps for answer in worker.answer(questions)]

    started_s = time.monotonic()
    expected = predict_speeds(ModelWorker(str(benchmark.model)))
    first_call_s = time.monotonic() - started_s
    for _ in range(options.kills):
        worker = ModelWorker(str(benchmark.model))
        threading.Timer(rng.uniform(0, 2 * first_call_s), psutil.Process(worker.pid).kill).start()
        try:
            while True:
                assert predict_speeds(worker) == expected
        except WorkerDiedError as error:
            error_message = str(error)
        assert "was killed" in error_message, error_message
    return f"{options.kills} kills"


def _save_set_and_annotation(project, results):
    name = uuid4().hex
    cases = find_cases(results, Slice("radial"))
    save_set(project, f"{name} to remove", cases, "")
    save_annotation(project, results.metadata, name, "occlusion")
    save_set(project, name, cases, "")
    remove_set(project.folder, f"{name} to remove")
    return name


SESSION_TRIALS = {"window": kill_window, "worker": kill_worker, "sets-and-annotations": kill_saving_session}

if __name__ == "__main__":
    data, model = map(Path, sys.argv[2:])
    if sys.argv[1] == "window":
        from review_latency import accept_all_items, open_review_queue

        (gui := open_review_queue(data, ConsensusFilter())).window.inference.load_model(str(model))
        accept_all_items(gui)
    else:
        evaluation_results = open_results(session_project := open_project(data), model)
        while True:
            print(_save_set_and_annotation(session_project, evaluation_results), flush=True)
