import numpy as np
import pytest
from support.drawn_scenes import REFERENCE_INDEX, TIMES_S, build_boxes, draw_window

from dopplerlens.core.masks.association import assign_boxes, score_associations
from dopplerlens.core.masks.instances import build_instance, find_instance_index
from dopplerlens.core.masks.object_fit import estimate_road_plane, fit_object_motions
from dopplerlens.core.masks.silhouettes import link_silhouettes

# A leading car, an oncoming car, a parked truck, a parked car that leaves the image, a crossing pedestrian.
STREET = [
    ("car", 22, 0, 6, 0),
    ("car", 40, 4.5, -7, 0),
    ("truck", 34, -9, 0, 0),
    ("car", 13, -6, 0, 0),
    ("pedestrian", 24, 8, 0, 1.3),
]


@pytest.mark.parametrize("yaw_rate_radps", [1e-6, 0.08])
def test_fit_recovers_known_velocities_and_finds_the_parked_objects(yaw_rate_radps):
    window, object_indices = draw_window(STREET, yaw_rate_radps=yaw_rate_radps)
    links = link_silhouettes(window, REFERENCE_INDEX)
    motions = fit_object_motions(window, REFERENCE_INDEX, links, 1.5)
    assert sorted(object_indices[REFERENCE_INDEX]) == list(range(len(STREET)))
    for index, instance_indices, motion in zip(object_indices[REFERENCE_INDEX], links, motions, strict=True):
        linked = [
            indices[link] for indices, link in zip(object_indices, instance_indices, strict=True) if link >= 0
        ]
        assert set(linked) == {index} and len(linked) >= 3
        expected_mps = np.array(STREET[index][3:])
        assert (motion.moving_probability > 0.5) == expected_mps.any()
        tolerance_mps = 1.5 if expected_mps[0] < 0 else 0.6  # the size prior's error scales the closing speed
        assert motion.velocity_mps == pytest.approx(expected_mps, abs=tolerance_mps)


def test_uncertainty_grows_with_range():
    window, object_indices = draw_window([("car", 15, -3, 5, 0), ("car", 70, 3, 5, 0)])
    motions = fit_object_motions(window, REFERENCE_INDEX, link_silhouettes(window, REFERENCE_INDEX), 1.5)
    near, far = (motions[object_indices[REFERENCE_INDEX].index(index)] for index in range(2))
    assert far.velocity_covariance[0, 0] > 4 * near.velocity_covariance[0, 0]


def test_camera_height_is_estimated_if_the_vehicle_origin_is_not_on_the_road():
    assert estimate_road_plane(draw_window(STREET)[0], 0.0).camera_height_m == pytest.approx(1.5, abs=0.2)


def test_association_prefers_the_track_that_agrees_over_time():
    window, _ = draw_window([("car", 22, 0, 8, 0)])
    # At the reference image the static decoy has the mask's exact position, and the true track is 1 m off.
    tracks = [("car", 22, 0, 0, 0), ("car", 23, 0.2, 8, 0)]

    def associate(image_slice, reference_index):
        images = window[image_slice]
        boxes = [build_boxes(tracks, time_s) for time_s in TIMES_S[image_slice]]
        links = link_silhouettes(images, reference_index)
        road = estimate_road_plane(images, 1.5)
        return assign_boxes(score_associations(images, reference_index, links, boxes, road)).tolist()

    assert associate(slice(None), REFERENCE_INDEX) == [1]
    tracks.pop()
    assert associate(slice(REFERENCE_INDEX, REFERENCE_INDEX + 1), 0) == [0]
    assert associate(slice(None), REFERENCE_INDEX) == [-1]


def test_click_just_beside_a_mask_selects_it():
    instances = draw_window([("car", 15, 0, 5, 0)])[0][REFERENCE_INDEX].instances
    left, top, _, bottom = instances[0].bounds_px
    px_per_m = (bottom - top) / 1.5
    indices = [
        find_instance_index(instances, left - gap_m * px_per_m, top + 20) for gap_m in (-0.5, 0.15, 0.4)
    ]
    assert indices == [0, 0, None]


def test_click_in_the_middle_of_a_partly_masked_vehicle_selects_it():
    lower_half = np.ones((20, 60), bool)
    image = np.zeros((100, 100, 3), np.uint8)
    truck, person = (
        build_instance(name, 1.0, (10, 10, 70, 90), lower_half, (10, 70), image)
        for name in ("truck", "pedestrian")
    )
    assert [find_instance_index([truck], 40, v) for v in (30, 12)] == [0, None]
    assert find_instance_index([person], 40, 30) is None


def test_fit_follows_highway_traffic():
    window, _ = draw_window([("car", 45, 3, 33, 0)], speed_mps=35)
    (motion,) = fit_object_motions(window, REFERENCE_INDEX, link_silhouettes(window, REFERENCE_INDEX), 1.5)
    assert motion.velocity_mps == pytest.approx((33, 0), abs=1)
