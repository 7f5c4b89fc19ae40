from types import SimpleNamespace

import pytest

from dopplerlens.core import Project, UserError
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.snapshots.splits import Split, split_scenes

SCENES = [
    Scene(f"id-{name}", name, "", (condition,), split, 5)
    for name, condition, split in zip(
        "abcde", ["clear", "fog", "fog", "night", "clear"], ["train"] * 3 + ["val"] * 2, strict=True
    )
]


def get_split_names(split, scenes=SCENES):
    split_scene_lists = split_scenes(Project(None, SimpleNamespace(scenes=scenes), None), split)
    return tuple("".join(scene.name for scene in split_scene_list) for split_scene_list in split_scene_lists)


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        (Split(), ("abc", "de")),
        (Split(train=("fog",)), ("bc", "ade")),
        (Split(val=("fog", "E")), ("ad", "bce")),
        (Split(("a",), ("night",)), ("a", "d")),
        (Split(train=("a",), within_scene=2), ("a", "a")),
    ],
)
def test_unspecified_split_gets_the_remaining_scenes(split, expected):
    assert get_split_names(split) == expected


def test_folds_hold_out_every_scene_once_regardless_of_order():
    folds = [get_split_names(Split(fold=(fold, 3))) for fold in (1, 2, 3)]
    assert sorted("".join(val for _, val in folds)) == list("abcde")
    assert all(sorted(train + val) == list("abcde") for train, val in folds)
    assert get_split_names(Split(fold=(1, 3)), SCENES[::-1])[1] == folds[0][1][::-1]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (Split(("train",), ("fog",)), "b and 1 more are in both"),
        (Split(("clear",), ("a",)), "a is in both"),
        (Split(fold=(0, 3)), "no fold 0 of 3"),
        (Split(fold=(1, 6)), "fewer folds"),
        (Split(val=("a",), fold=(1, 2)), "Leave out --val"),
        (Split(within_scene=0), "1 or more"),
        (Split(within_scene=1, fold=(1, 2)), "Choose one"),
    ],
)
def test_invalid_split_raises_user_error(split, message):
    with pytest.raises(UserError, match=message):
        get_split_names(split)
