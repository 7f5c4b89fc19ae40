from dataclasses import replace

import cv2
import numpy as np
import pytest

from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.simulator.scenery.raycasting import create_scene_builder
from dopplerlens.core.simulator.sensors.camera import capture_image
from dopplerlens.core.simulator.sensors.radar import PropagationPath, Radar
from dopplerlens.core.simulator.sensors.rig import CAMERA_MOUNT, RADAR_MOUNTS, Rig
from dopplerlens.core.simulator.world.actors import NO_ACTOR
from dopplerlens.core.simulator.world.drive import WEATHER_PRESETS, DriveKey, plan_drive

CLEAR, NIGHT, _, FOG, SNOW = WEATHER_PRESETS
PINHOLE_CAMERA = Rig(image_width=480, camera_sweeps=0, radars=()).camera


@pytest.fixture(scope="module")
def drive():
    return plan_drive(DriveKey(seed=0, index=0, seconds=4.0))


def render_grey_image(drive, time_s):
    world_from_camera = drive.get_ego_state(time_s).world_from_ego @ CAMERA_MOUNT.ego_from_sensor
    scene = create_scene_builder(drive).build_scene(time_s, world_from_camera[:3, 3])
    image = capture_image(drive, scene, PINHOLE_CAMERA, world_from_camera, time_s)
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), scene, world_from_camera


def test_optical_flow_follows_the_geometry(drive):
    before, scene, world_from_before = render_grey_image(drive, 1.0)
    after, _, world_from_after = render_grey_image(drive, 1.15)
    corners = cv2.goodFeaturesToTrack(before, 200, 0.02, 6)
    tracked = cv2.calcOpticalFlowPyrLK(before, after, corners, None, winSize=(9, 9))[0][:, 0]

    rays = PINHOLE_CAMERA.compute_rays(corners[:, 0]) @ world_from_before[:3, :3].T
    depth_m, triangles = scene.cast_rays(np.zeros((3, 1)), rays.T)
    is_static = np.isfinite(depth_m) & (scene.actor_indices[triangles] == NO_ACTOR)
    points_m = scene.camera_position_m + rays[is_static] * depth_m[is_static, None]
    expected = PINHOLE_CAMERA.project_points(transform_points(invert_pose(world_from_after), points_m))
    assert np.median(np.linalg.norm(expected - corners[is_static, 0], axis=1)) > 2
    assert np.median(np.linalg.norm(expected - tracked[is_static], axis=1)) < 0.5


def test_night_is_dark(drive):
    assert (
        render_grey_image(replace(drive, weather=NIGHT), 1.0)[0].mean()
        < 0.5 * render_grey_image(drive, 1.0)[0].mean()
    )


def test_fog_contrast_decreases_with_distance(drive):
    fog = render_grey_image(replace(drive, weather=FOG), 1.0)[0]
    without_fog = render_grey_image(replace(drive, weather=replace(FOG, visibility_m=1e6)), 1.0)[0]
    far = np.s_[120:145, 200:280]
    near = np.s_[220:]
    assert fog[far].std() / without_fog[far].std() < 0.5 < fog[near].std() / without_fog[near].std()


def test_snow_reduces_direct_returns_and_adds_clutter(drive):
    def count_propagation_paths(weather):
        radar = Radar(replace(drive, weather=weather))
        sweeps = [
            radar.simulate_sweep(RADAR_MOUNTS[0], time_us) for time_us in range(500_000, 3_500_000, 75_000)
        ]
        return np.bincount(np.concatenate([sweep.sources.propagation_path for sweep in sweeps]))

    clear = count_propagation_paths(CLEAR)
    snow = count_propagation_paths(SNOW)
    assert snow[PropagationPath.DIRECT] < clear[PropagationPath.DIRECT]
    assert snow[PropagationPath.CLUTTER] > 2 * clear[PropagationPath.CLUTTER]
