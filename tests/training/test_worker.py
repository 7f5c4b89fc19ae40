import numpy as np
import pytest
import torch
from support.data import load_labelled_frame
from transformers import AutoModelForImageTextToText, AutoProcessor

from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.utils.errors import ModelError
from dopplerlens.training.models import load_model
from dopplerlens.training.star import inference
from dopplerlens.training.star.inference import load_language_model


def create_question(project, u=200, v=100):
    labelled = load_labelled_frame(project)
    return question_at(labelled.scene_data, labelled.frame.id, labelled.shot, u, v, "ground")


def test_the_evidence_reproduces_the_reply_in_plain_transformers(project, tiny_model, monkeypatch):
    monkeypatch.setattr(inference, "TREE_FAMILIES", ())  # force the generic inference path
    first, second = load_language_model(str(tiny_model)).answer(
        [create_question(project), create_question(project, 60, 120)]
    )
    assert first.untuned and first.exchanges[2].prompt == second.exchanges[2].prompt
    assert first.exchanges[2].reply != second.exchanges[2].reply  # only the arrow differs
    processor = AutoProcessor.from_pretrained(tiny_model)
    network = AutoModelForImageTextToText.from_pretrained(tiny_model)
    for exchange in second.exchanges:
        inputs = processor(
            text=[exchange.prompt], images=[list(second.images)], return_tensors="pt", do_resize=False
        )
        tokens = network.generate(**inputs, max_new_tokens=16, do_sample=False)[
            0, inputs.input_ids.shape[1] :
        ]
        assert processor.decode(tokens, skip_special_tokens=True) == exchange.reply
    assert all(np.array(image.shape[:2]).tolist() == [192, 320] for image in first.images)


def test_a_pickled_checkpoint_is_refused(tiny_model, tmp_path):
    for file in tiny_model.iterdir():
        if file.suffix != ".safetensors":
            (tmp_path / file.name).write_bytes(file.read_bytes())
    torch.save(
        AutoModelForImageTextToText.from_pretrained(tiny_model).state_dict(), tmp_path / "pytorch_model.bin"
    )
    with pytest.raises(ModelError, match="safetensors"):
        load_language_model(str(tmp_path))


def test_worker_reports_directory_without_model(project, tmp_path):
    with pytest.raises(ModelError, match="Cannot load"):
        load_model(str(tmp_path), project).answer([create_question(project)])
