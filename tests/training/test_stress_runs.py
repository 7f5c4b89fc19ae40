import json
import shutil
from pathlib import Path

import pytest
from msgspec import structs
from support.training import run_jobs_in_process
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import UserError, open_project
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.evaluation.model_card import ModelCard, save_card
from dopplerlens.core.evaluation.scores import read_scores
from dopplerlens.core.questions.records import Answer
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot
from dopplerlens.core.stress.finding import latest_stress
from dopplerlens.core.stress.requests import StressRequest, choose_frames
from dopplerlens.core.stress.runner import run_stress_test
from dopplerlens.core.utils.progress import Cancelled
from dopplerlens.training.stressing import prepare_stress, stress_model

ERROR_METRIC = "radial_mae_mps"


class ContrastSensitiveModel:
    """A fake model whose error grows as image contrast falls. It records its inputs."""

    def __init__(self):
        self.recorded_requests = []
        self.contrasts = {}
        self.max_file_count = 0

    def answer(self, questions):
        for question in questions:
            for camera_record in question.clip:
                if camera_record.path not in self.contrasts:
                    self.contrasts[camera_record.path] = read_image(camera_record).std()
            if (directory := Path(camera_record.path).parent).name == "degraded":
                self.max_file_count = max(self.max_file_count, len(list(directory.iterdir())))
            self.recorded_requests.append(
                (question.frame, question.u, question.v, [record.path for record in question.clip])
            )
        predicted_mps = [30 + 100 / self.contrasts[question.clip[-1].path] for question in questions]
        return [Answer("contrast", "moving", speed_mps, ego_speed_mps=0) for speed_mps in predicted_mps]


def create_fog_request(name="contrast", **options):
    return StressRequest(name, ("fog",), ("all",), **{"max_frames": 4, "max_questions": 30} | options)


def test_every_level_uses_same_questions_on_fully_degraded_clips(project, simulated):
    model = ContrastSensitiveModel()
    before = sorted(simulated.rglob("*"))
    report = stress_model(project, create_fog_request(), answerer=model)
    run = Path(report.run)
    curves = report.curves_by_label_source["radar"]
    requests_by_level = [
        model.recorded_requests[start : start + 30] for start in range(0, len(model.recorded_requests), 30)
    ]
    for level, requests in zip(report.levels, requests_by_level, strict=True):
        assert [request[:3] for request in requests] == [request[:3] for request in requests_by_level[0]]
        expected_directory = run / "degraded" if level.severity else simulated
        assert all(
            len(clip) > 1 and Path(path).is_relative_to(expected_directory)
            for *_, clip in requests
            for path in clip
        )
        assert report.get_image_path(level).stat().st_size < 100_000
    assert (
        model.max_file_count <= 4
        and not (run / "degraded").exists()
        and sorted(simulated.rglob("*")) == before
    )

    errors = [level_scores.model[ERROR_METRIC] for level_scores in curves.levels.values()]
    assert errors == sorted(set(errors)) and report.caveats[0] == "simulated_weather"
    uncorrupted = curves.levels["untouched-0"]
    worst = curves.levels["fog-4"]
    assert (uncorrupted.change[ERROR_METRIC], uncorrupted.change_intervals[ERROR_METRIC]) == (0, (0, 0))
    assert worst.change[ERROR_METRIC] == pytest.approx(errors[-1] - errors[0], abs=1e-3)
    # With two scenes (one day, one night), the interval bounds equal the per-scene changes.
    first, last = (
        read_scores(run / "grades" / key).slices["time_of_day"] for key in ("untouched-0", "fog-4")
    )
    by_scene = sorted(
        last[name].model[ERROR_METRIC] - first[name].model[ERROR_METRIC] for name in ("day", "night")
    )
    assert worst.change_intervals[ERROR_METRIC] == pytest.approx(by_scene, abs=1e-3)
    assert curves.baselines["static"][ERROR_METRIC] < errors[0]
    assert latest_stress(project, "contrast") == report and latest_stress(project, "other") is None


def test_a_stopped_test_resumes_unless_the_weights_changed(project, tmp_path):
    uninterrupted = stress_model(project, create_fog_request(max_frames=2), answerer=ContrastSensitiveModel())
    labels = open_label_snapshot(Path(uninterrupted.run) / "labels")
    run = tmp_path / "run"

    def run_attempt(model, weights, stop_fraction=2.0):
        def report_progress(stage, fraction):
            if fraction > stop_fraction:
                raise Cancelled

        return run_stress_test(
            model,
            "contrast",
            labels,
            run,
            report_progress,
            weathers=["fog"],
            max_questions=30,
            weights_version=weights,
        )

    with pytest.raises(Cancelled):
        run_attempt(first := ContrastSensitiveModel(), "a", stop_fraction=0.4)
    assert not (run / "degraded").exists() and not (run / "stress.json").exists()
    assert (
        run_attempt(second := ContrastSensitiveModel(), "a").curves_by_label_source
        == uninterrupted.curves_by_label_source
    )
    assert (
        len(first.recorded_requests) > 60
        and len(first.recorded_requests) + len(second.recorded_requests) == 150
    )
    with pytest.raises(Cancelled):
        run_attempt(third := ContrastSensitiveModel(), "b", stop_fraction=0)
    assert third.recorded_requests[0] == first.recorded_requests[0]


def test_the_default_frames_are_clear_unseen_and_spread_over_scenes(project, monkeypatch):
    def select_frames(card, **options):
        frames = choose_frames(project, StressRequest("any", **options), card, lambda *_: None)
        return {scene.name: frame_ids for scene, frame_ids in frames.items()}

    day, night = project.dataset.scenes
    frames_by_scene = select_frames(ModelCard(kind="compact"), max_frames=4)
    assert [len(frame_ids) for frame_ids in frames_by_scene.values()] == [2, 2]
    card = ModelCard(kind="compact", trained_on=(day.id,))
    assert list(select_frames(card)) == [night.name]
    assert select_frames(structs.replace(card, held_out_frames=tuple(frames_by_scene[day.name]))) == {
        day.name: frames_by_scene[day.name]
    }

    snowy = structs.replace(night, conditions=("snow", "night"))
    monkeypatch.setattr(type(project), "scenes", lambda *_: [day, snowy])
    with pytest.raises(UserError, match=rf"only held-out scene.*\(snow\).*--split {night.name}"):
        select_frames(card)


def test_models_without_image_input_are_rejected(project, tmp_path):
    (sheet := tmp_path / "answers.csv").write_text("id\n")
    save_card(tmp_path / "r4d", ModelCard(kind="radar4d"))
    reasons = {
        "Radar": "does not use the images",
        str(tmp_path / "r4d"): "Radar4D-VLM, which does not use the images",
        str(sheet): "saved predictions do not serve",
        "theirs": "saved predictions do not serve",
    }
    for model, reason in reasons.items():
        with pytest.raises(UserError, match=reason):
            prepare_stress(project, StressRequest(model))
    with pytest.raises(UserError, match="--max-frames"):
        StressRequest("any", max_frames=0)
    assert not (project.folder / "runs").exists()


def test_stereo_images_are_degraded_as_their_left_image(simulated_kradar):
    request = create_fog_request(max_frames=1, max_questions=1)
    report = stress_model(
        open_project(simulated_kradar), request, answerer=(model := ContrastSensitiveModel())
    )
    assert len({recorded_request[-1][-1] for recorded_request in model.recorded_requests}) == len(
        report.levels
    )


@run_jobs_in_process()
def test_the_command_runs_on_the_real_frames_of_scene_0061(real_nuscenes, compact_run, tmp_path):
    def run_cli(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    options = ["--split", "scene-0061", "--weather", "fog", "--max-frames", 1, "--out", tmp_path / "run"]
    report = json.loads(run_cli("stress", real_nuscenes, "--model", compact_run, *options, "--json"))
    assert (report["scenes"], report["marks"][:2]) == (
        ["scene-0061"],
        ["simulated_weather", "trained_on_simulated"],
    )
    levels = report["against"]["radar"]["grades"].values()
    # The tiny model always predicts stationary, but its ego speed does depend on the images.
    assert len({level_scores["model"]["ego_speed_mae_mps"] for level_scores in levels}) > 1
    assert not any(level_scores["model"]["unparsed"] for level_scores in levels)
    output = run_cli("scores", shutil.move(tmp_path / "run", tmp_path / "moved"))
    assert output.startswith("Simulated weather") and "fog, visibility 25 m" in output
