"""Make a stored project: `make.py NAME` writes `NAME.tar.xz`, with the release below on `PYTHONPATH`.

| NAME | Release | Content |
|---|---|---|
| first | 7c48368 | Verdicts in log format 1, a preset and an audit. It also writes `drives.tar.xz`. |
| second | Verdict log format 2 | Every kind of work, with a compact run |
| third | Verdict log format 2 | A STAR run and a Radar4D-VLM run |
| fourth | 88f3be8 | An own log, and its default project with verdicts, the index and a run of each model |

`make.py tracks` writes `proposal_tracks.npz`: the inputs and outputs of 88f3be8's proposal tracker when it
evaluates the stored Radar4D-VLM runs.

The archives represent what users have on disk, so never regenerate one. When a format changes, add an archive
and its tests.
"""

import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from dopplerlens.core import ConsensusFilter, LabelSettings, judge, open_project
from dopplerlens.core.labels.settings import save_filter
from dopplerlens.core.progress import silent
from dopplerlens.core.review.audit import draw_audit
from dopplerlens.core.review.predictions import save_predictions
from dopplerlens.core.review.reviewed import blank_label, review_ego
from dopplerlens.core.review.sharing import export_verdicts
from dopplerlens.core.review.suspects import gather_evidence
from dopplerlens.core.simulator import simulate_nuscenes

HERE = Path(__file__).resolve().parent
_OF_ONE_MACHINE = ("state", "log.txt", "versions.json", "index", "evidence", "truth", "doppler")


def store(folder, excluded_names=_OF_ONE_MACHINE):
    def anonymous(member):
        path = Path(member.name)
        if path.name in excluded_names or path.suffix == ".lock" or path.parts[-2:] == ("cache", "labels"):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(HERE / f"{folder.name}.tar.xz", "w:xz", preset=9) as archive:
        archive.add(folder, folder.name, filter=anonymous)


def review(project):
    """Do each kind of work that the first release had."""
    drive = next(project.dataset.drives(project.scenes()))
    labelled = project.frame(drive.frames[1].id)
    first, second, third, fourth, fifth = [row for row in labelled.labels.rows() if row.kept][:5]
    added = blank_label(labelled.frame, labelled.shot.sensor, 12, 34)
    for verdict in (
        judge(first, "accept", note="accepted"),
        judge(second, "reject", note="rejected"),
        judge(third, "correct", speed_mps=-4.25, note="corrected é 雷达"),
        judge(fourth, "unsure", note="unsure"),
        judge(added, "correct", speed_mps=2.5, note="added"),
        judge(review_ego(drive.frames[2], {}).automatic, "correct", speed_mps=7.5, note="ego"),
        judge(fifth, "reject", note="undone"),
    ):
        project.verdicts.record([verdict])
    project.verdicts.undo()
    save_filter("wide", ConsensusFilter(sweeps=3, half_width_m=2.5), project.filters)
    audit = draw_audit(
        project, gather_evidence(project.dataset, project.cache, LabelSettings(), silent), 20, 1
    )
    blind = [label for label in audit.labels if label.frame != first.frame][:3]
    project.verdicts.record(judge(label, "accept", audit=True) for label in blind)
    save_predictions(project, "elsewhere", {fifth.id: 9.0}, ())
    project.export(project.folder / "exported.csv")
    export_verdicts(project, project.folder / "handed-over.json")


def coarsen(path):
    """Zero the low bits of each number, so that the file compresses. Its layout stays."""
    import numpy as np
    from safetensors import safe_open
    from safetensors.numpy import save_file

    with safe_open(path, "np") as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    for tensor in tensors.values():
        if tensor.dtype == np.float32 and tensor.ndim:
            tensor.view(np.uint32)[...] &= 0xFFC00000
    save_file(tensors, path, metadata)


def later_work(project):
    from support.training import train_tiny

    from dopplerlens.core.datasets.calibration import Nudge, save_nudge, use_calibration
    from dopplerlens.core.datasets.kradar.links import link_folder
    from dopplerlens.core.failures.cases import find_cases
    from dopplerlens.core.failures.causes.tags import save_tag
    from dopplerlens.core.failures.reading.loading import open_results
    from dopplerlens.core.failures.records import Slice
    from dopplerlens.core.failures.sets import save_set
    from dopplerlens.core.proposals.imported import import_centres
    from dopplerlens.core.review.scene_verdicts import judge_answer
    from dopplerlens.core.simulator import simulate_kradar
    from dopplerlens.core.stress.choosing import StressRequest
    from dopplerlens.training.evaluating import evaluate_model
    from dopplerlens.training.stressing import stress_model

    window, runs = project.label_scenes()[0], project.folder / "runs"
    project.verdicts.record([judge_answer(project.reviewed_window(window), "risk", "unsure", note="scene")])
    save_nudge(project.folder, "tilted", "CAM_FRONT", window.scene.name, Nudge(pitch_deg=1.5))
    use_calibration(project.folder, "")
    (sheet := Path("detector.csv")).write_text(f"frame,x_m,y_m,score\n{window.frame},20,-1.5,0.75\n")
    import_centres(project, sheet)
    runs.mkdir()
    train_tiny(project, runs / "trained", steps=4)
    for path in (runs / "trained").glob("*.safetensors"):
        coarsen(path)
    evaluate_model(project, str(runs / "trained"), runs / "evaluated")
    stress_model(project, StressRequest(str(runs / "trained"), ("fog",), ("val",)), runs / "stressed")
    for picture in (runs / "stressed").rglob("*.jpg"):
        picture.unlink()
    results = open_results(project, runs / "evaluated")
    cases = find_cases(results, Slice("radial"))
    save_set(project, "Worst é", cases, "wrong speeds")
    save_tag(project, results.subject, results.ids.of(cases.rows)[0], "occlusion", "behind a van")
    simulate_kradar(kradar := Path("kradar").absolute(), scenes=1, seed=0, seconds=1.3)
    link_folder(open_project(kradar, project.folder / "k-radar").folder, kradar)
    shutil.rmtree(project.folder / "k-radar" / "cache")


def papers_runs(project):
    """Their pretrained bases and their checkpoints are too large to keep."""
    from support import radar4d, tiny_qwen

    from dopplerlens.core.jobs.records import Launch
    from dopplerlens.training.evaluating import evaluate_model
    from dopplerlens.training.starting import Training, prepare_training

    (runs := project.folder / "runs").mkdir()
    llama, qwen = radar4d.save_tiny_language_model(Path("llama")), tiny_qwen.save_tiny_qwen(Path("qwen"))
    # Untrained proposals all but tie, and another processor's rounding would pick others.
    radar4d.finish(
        radar4d.prepare_tiny(
            project, runs / "radar4d", llama, width=8, proposal_steps=150, checkpoint_every=150
        )
    )
    changes = (f"base={qwen}", "rank=1", "marker=arrow", "frames=3", "scored=12")
    radar4d.finish(
        prepare_training(project, Training("star", "cpu", 2, changes=changes), runs / "star", Launch("cpu"))
    )
    for path in list(runs.rglob("checkpoint.safetensors")):
        path.unlink()
    for path in (runs / "radar4d").rglob("*.safetensors"):
        coarsen(path)
    evaluate_model(project, str(runs / "radar4d"), runs / "radar4d-evaluated")


def store_own_log(directory):
    """Store the log and `DOPPLERLENS_HOME` together, since the project is in its default location."""
    from support.log_edits import write_long_recording, write_recordings
    from support.training import train_tiny

    os.environ["DOPPLERLENS_HOME"] = str(directory / "home")
    log = write_recordings(directory / "log", frames=12, tracks=True)
    project = open_project(log, reviewer="ann")
    review(project)
    for scene in project.scenes():
        label = project.frame(f"{scene.name}/0005").labels.rows()[0]
        project.verdicts.record([judge(label, "reject", note=scene.name)])
    project.export(project.folder / "exported.csv")
    papers_runs(project)
    compact_run = train_tiny(project, project.folder / "runs" / "compact", steps=4)
    (compact_run / "checkpoint.safetensors").unlink(missing_ok=True)
    coarsen(compact_run / "model.safetensors")
    long_project = open_project(write_long_recording(directory / "long", seed=9), reviewer="ann")
    long_project.verdicts.record([judge(long_project.frame("log/0005").labels.rows()[0], "reject")])
    store(directory, {*_OF_ONE_MACHINE, "jobs"} - {"index"})


def store_proposal_tracks():
    import numpy as np

    from dopplerlens.training.evaluating import evaluate_model
    from dopplerlens.training.radar4d import descriptors
    from dopplerlens.training.radar4d.saving import prune

    track_proposals, calls = descriptors.follow, []

    def record_call(history, times_s, seeds_m, period_mps):
        calls.append((seeds_m, *track_proposals(history, times_s, seeds_m, period_mps)))
        return calls[-1][1:]

    descriptors.follow = record_call
    for name in ("drives", "third", "fourth"):
        shutil.unpack_archive(HERE / f"{name}.tar.xz")
    os.environ["DOPPLERLENS_HOME"] = str(Path("fourth/home").absolute())
    arrays = {}
    for name, project in (("third", open_project("drives", "third")), ("fourth", open_project("fourth/log"))):
        prune(project.folder / "runs" / "radar4d", direct_run := Path(f"direct-{name}").absolute())
        evaluate_model(project, str(direct_run))
        for key, values in zip(("seeds_m", "paths_m", "radial_mps"), zip(*calls, strict=True), strict=True):
            arrays[f"{name}_{key}"] = np.array(values, np.float32)
        calls.clear()
    np.savez_compressed(HERE / "proposal_tracks.npz", **arrays)


def main(name):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if name == "tracks":
            store_proposal_tracks()
            return
        if name == "fourth":
            store_own_log(Path(name).absolute())
            return
        os.environ["DOPPLERLENS_HOME"] = scratch
        if name == "first":
            simulate_nuscenes(Path("drives"), scenes=2, seed=0, seconds=1.5, image_width=160)
            store(Path("drives"))
        else:
            shutil.unpack_archive(HERE / "drives.tar.xz")
        project = open_project(Path("drives").absolute(), name, "ann")
        for work in {"first": [review], "second": [review, later_work], "third": [papers_runs]}[name]:
            work(project)
        store(project.folder)


if __name__ == "__main__":
    main(sys.argv[1])
