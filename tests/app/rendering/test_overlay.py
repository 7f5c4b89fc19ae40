import numpy as np
import pytest

from dopplerlens.app.rendering.boxes import find_hidden_boxes
from dopplerlens.app.rendering.colours import fit_velocity_limit
from dopplerlens.core.geometry.boxes import Boxes


@pytest.mark.parametrize(
    ("values_mps", "expected_mps"),
    [
        ([0.1] * 800 + [-29.0] * 200, 30),  # a highway
        ([0.1] * 900 + [5.5] * 99 + [70.0], 6),  # one spurious return
        ([0.0, 0.1], 4),
        ([np.nan], None),
    ],
)
def test_velocity_limit_covers_movers_but_not_outliers(values_mps, expected_mps):
    assert fit_velocity_limit(np.array(values_mps)) == expected_mps


def test_box_behind_a_car_is_hidden_unless_it_is_taller():
    centres_m = [[10, 0, 0.8], [20, 0, 0.8], [30, 0, 2], [20, 8, 0.8], [20, -8, 0.8]]
    sizes_m = np.array([[4, 2, 1.6], [4, 2, 1.6], [8, 2.5, 4], [4, 2, 1.6], [4, 2, 1.6]])
    poses = np.tile(np.eye(4), (5, 1, 1))
    poses[:, :3, 3] = centres_m
    is_annotated_hidden = np.arange(5) == 4
    boxes = Boxes(
        0, list("abcde"), ["car"] * 5, np.zeros(5), is_annotated_hidden, poses, sizes_m, sizes_m * 0
    )
    assert find_hidden_boxes(boxes, np.array([0, 0, 1.5])).tolist() == [False, True, False, False, True]
