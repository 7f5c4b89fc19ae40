"""Tests that a string passed for a sequence of names is treated as one name."""

from dopplerlens.core import LabelSettings
from dopplerlens.core.evaluation.requests import Request
from dopplerlens.core.snapshots.splits import Split
from dopplerlens.core.stress.requests import StressRequest
from dopplerlens.training.starting import Training


def test_project_methods_take_one_scene_name(project, tmp_path):
    scene = project.dataset.scenes[1]
    assert project.scenes(scene.name) == project.label(scenes=scene.name).scenes == [scene]
    manifest = project.export(tmp_path / "labels.csv", scenes=scene.name)
    assert manifest["splits"] == {scene.split: {scene.name: scene.id}}


def test_structs_store_one_name_or_a_list_as_a_tuple():
    settings = LabelSettings(cameras="CAM_FRONT", radars=["RADAR_FRONT"])
    assert (settings.cameras, settings.radars) == (("CAM_FRONT",), ("RADAR_FRONT",))
    assert Training(changes="steps=5").changes == ("steps=5",)
    assert Split("train", "val") == Split(("train",), ("val",))
    assert Request("radar", "all", trained_on="none") == Request("radar", ("all",), trained_on=("none",))
    request = StressRequest("model", weathers="fog", split="val", trained_on="train")
    assert (request.weathers, request.split, request.trained_on) == (("fog",), ("val",), ("train",))
