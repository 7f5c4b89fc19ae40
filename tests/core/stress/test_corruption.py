import numpy as np
import pytest

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.stress.corruption import add_weather, estimate_distance_map
from dopplerlens.core.stress.report import UNCORRUPTED, CorruptionLevel

NO_POINTS = np.empty((0, 3))
FOG = CorruptionLevel("fog", 1, 60)
SNOW = CorruptionLevel("snow", 1, 10**6, 200)


def make_level_camera_record(altitude_m=1.5):
    pose = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, altitude_m], [0, 0, 0, 1.0]])
    return CameraRecord(
        "front", 0, "", pose, Camera(np.array([[300, 0, 200], [0, 300, 120], [0, 0, 1.0]]), 400, 240)
    )


def compute_distance_m(xyz_m, points_m, camera_record=None):
    camera_record = camera_record or make_level_camera_record()
    u, v = (camera_record.camera.project_points(np.array([xyz_m], float))[0] / 2).astype(int)
    return estimate_distance_map(camera_record, np.array(points_m, float).reshape(-1, 3))[0][v, u]


def to_linear_intensity(levels):
    return (levels / 255) ** 2.2


@pytest.mark.parametrize(("altitude_m", "height_m"), [(2.5, 2.5), (480, 1.5)])
def test_the_road_lies_below_the_camera(altitude_m, height_m):
    assert compute_distance_m((0, height_m, 10), [], make_level_camera_record(altitude_m)) == pytest.approx(
        10.2, rel=0.05
    )


def test_labelled_objects_get_their_label_depth():
    points_m = [(-3, 1, 12), (2, 1, 40)]
    assert compute_distance_m((2, 0, 40), []) > 100
    for x_m, _, depth_m in points_m:  # a metre above the label, as on a windscreen
        assert compute_distance_m((x_m, 0, depth_m), points_m) == pytest.approx(
            np.hypot(x_m, depth_m), rel=0.1
        )


@pytest.mark.parametrize("depth_m", [15, 30, 60])
def test_contrast_falls_to_five_percent_at_the_visibility(depth_m):
    image = np.full((240, 400, 3), 180, np.uint8)
    image[110:130, 190:210] = 0
    wall_m = np.array([(x_m, 0, depth_m) for x_m in (-1, 0, 1)], float)
    fogged = to_linear_intensity(add_weather(image, make_level_camera_record(), wall_m, FOG, 0, 1))
    contrast = 1 - fogged[116:124, 196:204].mean() / to_linear_intensity(180)
    assert contrast == pytest.approx(0.05 ** (depth_m / 60), abs=0.015)


def test_fog_keeps_night_dark_and_desaturates_the_sky():
    night = np.full((240, 400, 3), 20, np.uint8)
    night[40:50, ::10] = 255
    assert add_weather(night, make_level_camera_record(), NO_POINTS, FOG, 0, 1)[100:].mean() < 25
    day = np.full((240, 400, 3), (90, 150, 230), np.uint8)
    red, _, blue = add_weather(
        day, make_level_camera_record(), NO_POINTS, CorruptionLevel("fog", 1, 400), 0, 1
    )[:50].mean(axis=(0, 1))
    assert abs(blue - red) < 2
    assert add_weather(day, make_level_camera_record(), NO_POINTS, UNCORRUPTED, 0, 1) is day


def test_snowflakes_are_seeded_and_their_coverage_matches_their_density():
    black = np.zeros((240, 400, 3), np.uint8)
    first, again, other = (
        add_weather(black, make_level_camera_record(), NO_POINTS, SNOW, 8, seed) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and np.corrcoef(first.ravel(), other.ravel())[0, 1] < 0.2
    occluded_fraction = 200 * 5.5 * np.pi / 4 * 0.0057**2  # flakes in a column of air, times their area
    assert to_linear_intensity(first).mean() / 0.5 == pytest.approx(occluded_fraction, rel=0.5)
