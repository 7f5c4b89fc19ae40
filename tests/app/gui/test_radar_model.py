import json
import shlex
import shutil
import threading

import numpy as np
import pytest
from PySide6.QtCore import QPoint
from PySide6.QtWidgets import QFileDialog
from support.driver import wait_until
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.app.gui.dialogs.base import EvidenceDialog
from dopplerlens.app.gui.state import inference
from dopplerlens.app.rendering.planes import map_points
from dopplerlens.core.radar.associations import CLUSTERING_BASELINE
from dopplerlens.core.scenes.ontology import CLASSES, VELOCITY, format_scene_answer
from dopplerlens.core.scenes.predictions import ScenePrediction
from dopplerlens.core.utils.errors import ModelError, UserError


class FakeWorker:
    """A fake model worker. It predicts the sweep count as velocity, and its language path can block."""

    def __init__(self, name, project):
        self.name, self.recorded_requests, self.unblocked = name, [], threading.Event()
        self.language_answers = {field: classes[-1] for field, classes in CLASSES.items()}
        self.direct = {field: classes[0] for field, classes in CLASSES.items()}
        self.unblocked.set()

    def wait_until_loaded(self):
        return "scene"

    def get_max_point_count(self):
        return 100

    def predict_scene(self, sweeps, period_mps, language=True):
        self.recorded_requests.append((sweeps[-1].timestamp_us, language))
        answers = {"direct": self.direct | {VELOCITY: float(len(sweeps))}}
        if language and self.unblocked.wait() and self.language_answers is None:
            raise ModelError("The language model is not on disk.")
        answers |= (
            {"language": self.language_answers | {"sweeps": len(sweeps)}}
            if language and self.language_answers
            else {}
        )
        centres_m, (score, speeds_mps, weights) = (
            np.array([[15, 0, 0], [30, -8, 0.0]]),
            np.array([[0.9, 0.05], [-4, 7], [0.75, 0.25]]),
        )
        return ScenePrediction(answers, centres_m, score, speeds_mps, ["large_vehicle", "sedan"], weights)

    def get_exit_reason(self):
        return None

    def close(self):
        self.unblocked.set()


@pytest.fixture
def fake_worker_gui(launch, simulated_kradar, monkeypatch):
    monkeypatch.setattr(inference, "ModelWorker", FakeWorker)
    gui = launch(simulated_kradar)
    gui.window.inference.load_model("scripted")
    wait_until(lambda: gui.window.inference.scene_predictions.current_prediction)
    return gui


def wait_for_prediction(gui):
    predictions = gui.window.inference.scene_predictions
    gui.wait_until_idle()
    wait_until(
        lambda: (
            predictions.current_prediction and predictions.language_answers != "Running the language path…"
        ),
        90,
    )


def test_both_paths_are_compared_with_reviewed_label(fake_worker_gui):
    gui, panel, model = (
        fake_worker_gui,
        fake_worker_gui.window.inspector.scene_prediction_panel,
        fake_worker_gui.window.inference.worker,
    )
    assert "No label. A window needs 10" in panel.notes.text() and "only 1 of the 10" in panel.warning.text()
    assert panel.cells["risk", "direct"].text() == "low"
    questions = gui.window.scene_panel.questions
    truth = gui.state.session.project.label_scenes([gui.state.frames.location.scene.name])[1].answers
    model.direct = {field: format_scene_answer(field, getattr(truth, field)) for field in CLASSES}
    model.language_answers = model.direct | {"risk": "high" if truth.risk == "low" else "low"}
    gui.state.frames.step_frame(10)
    wait_for_prediction(gui)
    assert [panel.cells[field, "direct"].text()[0] for field in CLASSES] == list("✓✓✓✓✓✓")
    assert [panel.cells[field, "language"].text()[0] for field in CLASSES] == list("✓✓✓✕✓✓")
    assert f"{abs(10 - truth.radial_relative_mps):.2f}" in panel.velocity_error.text()
    assert panel.warning.isHidden()
    questions.submit_verdict("risk", "reject")
    assert panel.cells["risk", "language"].text()[0] not in "✓✕" and "rejected" in panel.notes.text()
    gui.state.options.set_blind(True)
    assert panel.isHidden() and gui.window.proposals.cloud is None and not gui.failures


def test_late_prediction_stays_with_its_frame_and_playback_runs_only_direct_path(fake_worker_gui):
    gui, predictions, model = (
        fake_worker_gui,
        fake_worker_gui.window.inference.scene_predictions,
        fake_worker_gui.window.inference.worker,
    )
    model.unblocked.clear()
    gui.state.frames.step_frame(1)
    wait_until(
        lambda: (
            model.recorded_requests[-1]
            == (gui.state.frames.current.labelled.radar_records[0].timestamp_us, True)
        )
    )
    gui.state.frames.step_frame(6)
    gui.wait_until_idle()  # the window stays responsive while the worker is blocked
    assert (
        predictions.current_prediction is None
        and gui.window.inspector.scene_prediction_panel.cells[VELOCITY, "direct"].text() == "–"
    )
    assert not len(gui.window.proposals.associations.centres_m)
    model.unblocked.set()
    wait_for_prediction(gui)
    assert (
        predictions.current_prediction.prediction.answers["direct"][VELOCITY]
        == predictions.language_answers["sweeps"]
        == 8
    )
    model.recorded_requests.clear()
    gui.window.playback.set_rate(0.25)  # the frame interval exceeds the language path's debounce delay
    gui.window.playback.toggle_playback()
    wait_until(lambda: gui.state.frames.location.frame_index == 10 and predictions.current_prediction)
    assert not any(language for _, language in model.recorded_requests) and len(
        set(model.recorded_requests)
    ) == len(model.recorded_requests)
    assert "Pause" in gui.window.inspector.scene_prediction_panel.notes.text()


@pytest.mark.parametrize(
    ("language_answers", "expected_note"), [({}, "no language path"), (None, "not on disk")]
)
def test_direct_path_is_shown_without_language_answer(fake_worker_gui, language_answers, expected_note):
    fake_worker_gui.window.inference.worker.language_answers = language_answers
    fake_worker_gui.state.frames.step_frame(1)
    wait_for_prediction(fake_worker_gui)
    panel = fake_worker_gui.window.inspector.scene_prediction_panel
    assert expected_note in panel.notes.text() and panel.cells[VELOCITY, "direct"].text() == "+2.00"


def test_clicked_proposal_stays_selected_across_frames_until_model_changes(fake_worker_gui):
    gui, window = fake_worker_gui, fake_worker_gui.window
    proposals, proposal_details, table = (
        window.proposals,
        window.inspector.selected_proposal_panel,
        window.proposal_panel.table,
    )
    assert table.columns[0].title == "Model" and table.get_table_row(1).cells[-1] == "low score"
    for view in (window.bev_view, window.camera):
        gui.press_keys("Esc")
        rear_m = proposals.associations.world_m[:1] - proposals.associations.radar_record.world_from_radar[
            :3, :2
        ] @ [2.5, 1]
        point = map_points(
            view.get_view_transform(gui.state.frames.current),
            view.project_to_plane(gui.state.frames.current, rear_m),
        )[0]
        gui.click(view, QPoint(*np.rint(point).astype(int)))
        assert (
            proposal_details.isVisible()
            and proposal_details.title.text() == "Proposal 1: large vehicle, 15.0 m"
        )
    assert (
        proposal_details.speeds.text().startswith("−4.00")
        and proposal_details.score_weight_label.text() == "Score 0.90, weight 0.75"
    )
    assert window.inference.answer.radial_relative_mps == -4
    gui.state.frames.step_frame(5)
    wait_for_prediction(gui)
    assert proposals.selected_index == 0
    window.proposal_source.select_source(CLUSTERING_BASELINE)
    wait_for_prediction(gui)
    assert (
        proposals.associations.source == CLUSTERING_BASELINE
        and window.inspector.scene_prediction_panel.isVisible()
    )
    window.proposal_source.select_source(window.inference.scene_predictions.proposal_source)
    window.inference.load_model("radar")
    gui.wait_until_idle()
    assert (
        proposals.associations.source == CLUSTERING_BASELINE
        and window.inspector.scene_prediction_panel.isHidden()
        and not gui.failures
    )


def test_centres_are_imported_chosen_drawn_and_removed(launch, simulated_kradar, tmp_path, monkeypatch):
    gui = launch(simulated_kradar)
    window, frame = gui.window, gui.state.frames.current.labelled.frame.id
    (sheet := tmp_path / "mine.csv").write_text(f"frame,x_m,y_m\n{frame},20,1\n")
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(sheet), ""))
    for _ in range(2):
        window.commands["import_centres"].trigger()
        gui.wait_until_idle()
    panel = window.proposal_panel
    assert panel.source.currentText() == "Imported detections: mine 2" and panel.table.count == 1
    gui.click(panel.remove_detections_button)
    assert panel.source.count() == 2 and panel.table.count > 20
    panel.source.textActivated.emit("Imported detections: mine")
    gui.wait_until_idle()
    assert window.proposals.associations.centres_m[0, :2] == pytest.approx([20, 1])
    gui.press_keys("Right")
    assert panel.table.count == 0 and "No detections" in panel.table.empty_text and not gui.failures
    assert json.loads(run_cli("proposals", "list", simulated_kradar, "--json"))[0]["centres"] == 1
    for name, options in (("own", []), ("imported", ["--centres", "Mine"])):
        run_cli("render", simulated_kradar, "--frame", frame, "--out", tmp_path / f"{name}.png", *options)
    assert (tmp_path / "own.png").read_bytes() != (tmp_path / "imported.png").read_bytes()


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_trained_run_gives_same_answers_in_window_and_query(launch, simulated_kradar, radar4d_run, tmp_path):
    data = shutil.copytree(simulated_kradar, tmp_path / "data", ignore=shutil.ignore_patterns("*.png"))
    gui = launch(data)
    gui.state.frames.seek_frame(
        gui.state.frames.location._replace(
            scene=gui.state.session.project.scenes(["train"])[0], frame_index=10
        )
    )
    gui.window.inference.load_model(str(radar4d_run))
    gui.wait_until_idle()
    gui.click_pixel(600, 400)  # before the model has loaded
    wait_for_prediction(gui)
    predictions, warning = (
        gui.window.inference.scene_predictions,
        gui.window.inspector.scene_prediction_panel.warning.text(),
    )
    assert "trained on this scene" in warning and "simulated" in warning and gui.window.inference.answer
    assert gui.window.proposal_panel.table.count == 64 and not gui.failures
    query_arguments = [
        "query",
        data,
        "--frame",
        gui.state.frames.current.labelled.frame.id,
        "--pixel",
        600,
        400,
    ]
    scene = json.loads(run_cli(*query_arguments, "--model", radar4d_run, "--json"))["evidence"]["scene"]
    assert (
        scene["language"] == predictions.language_answers
        and scene["direct"] == predictions.current_prediction.prediction.answers["direct"]
    )
    with pytest.raises(UserError, match="no Radar4D-VLM"):
        run_cli("render", *query_arguments[1:4], "--out", tmp_path / "a.png", "--model", "radar")

    gui.window.commands["evaluate"].trigger()
    wait_until(lambda: gui.dialog)
    assert shlex.split(gui.dialog.command_text)[3:5] == ["--model", str(radar4d_run)]
    assert gui.dialog.command_text.endswith(" --background")
    assert not gui.dialog.trained_on.isVisible()
    gui.dialog.predictions.setText("theirs.csv")
    assert gui.dialog.trained_on.isVisible() and "--predictions theirs.csv" in gui.dialog.command_text
    gui.press_keys("Esc")
    gui.window.inference.worker.close()
    wait_until(lambda: gui.failures and gui.state.frames.is_ready)
    assert (
        gui.window.proposals.associations.source == CLUSTERING_BASELINE
        and gui.window.inspector.scene_prediction_panel.isHidden()
    )


def test_train_dialog_omits_options_that_radar_model_ignores(launch, simulated_kradar):
    gui = launch(simulated_kradar)
    gui.state.options.set_target("relative")
    gui.press_keys("Ctrl+T")
    dialog = gui.dialog
    dialog.hold_out.setCurrentIndex(2)
    assert {"--within-scene", "--target", "--source"} <= set(shlex.split(dialog.command_text))
    dialog.model.setCurrentIndex(2)
    dialog.recipe.setCurrentText("paper")
    arguments = shlex.split(dialog.command_text)
    assert arguments[2] == "radar4d" and not {"--within-scene", "--target", "--source", "--camera"} & set(
        arguments
    )
    assert "paper" in arguments and dialog.hold_out.count() == 2
    gui.click(dialog.preview)
    example = dialog.findChild(EvidenceDialog)
    assert len(example.images) == 10 and "Its heads' targets" in example.description_label.text()
    assert "Collision risk" in example.transcript.toPlainText()
    example.close()
    gui.press_keys("Esc")
