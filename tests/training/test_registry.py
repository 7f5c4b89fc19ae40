import pytest
from support.data import load_labelled_frame
from support.training import run_jobs_in_process

from dopplerlens.core.evaluation.model_card import ModelCard, find_card, save_card
from dopplerlens.core.jobs.records import LaunchConfig
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.utils.errors import ModelError
from dopplerlens.training.registry import MODEL_KINDS
from dopplerlens.training.runs import load_network
from dopplerlens.training.starting import Training, train_model


def test_new_model_kind_needs_one_directory_and_one_entry(project, tmp_path, monkeypatch):
    monkeypatch.setitem(MODEL_KINDS, "toy", "support.toy_model.kind:ToyKind")
    run = tmp_path / "run"
    with run_jobs_in_process():
        scores = train_model(
            project, run, Training("toy", changes=("target_mps=3", "scored=20")), LaunchConfig("cpu")
        )

    labelled = load_labelled_frame(project)
    question = question_at(labelled.scene_data, labelled.frame.id, labelled.shot, 200, 100, "ground")
    (answer,) = load_network(str(run)).answer([question])
    assert answer.radial_ground_mps == pytest.approx(3, abs=0.3)
    assert (find_card(run).kind, find_card(run).sensor) == ("toy", "camera")
    assert scores.name == "run"


def test_unknown_model_kind_is_an_error(tmp_path):
    save_card(tmp_path, ModelCard(kind="newer"))
    with pytest.raises(ModelError, match=r"no model kind 'newer'.*compact, star, radar4d"):
        load_network(str(tmp_path))


@pytest.mark.parametrize(("kind", "sensor"), [("star", "camera"), ("radar4d", "radar"), ("other", None)])
def test_stored_card_without_sensor_gets_it_from_its_kind(kind, sensor, tmp_path):
    (tmp_path / "model.json").write_text(f'{{"format": 1, "kind": "{kind}"}}')
    assert find_card(tmp_path).sensor == sensor
