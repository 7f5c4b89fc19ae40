import numpy as np
import pytest
from support.logs import RADAR, open_log_scene, write_calibration, write_log, write_scene_as_log

from dopplerlens.core import open_project
from dopplerlens.core.datasets.logs import ego_motion
from dopplerlens.core.datasets.logs.ego_motion import (
    apply_yaw_rate_correction,
    compute_dead_reckoning,
    estimate_radar_velocities,
    extract_measurements,
)
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.poses import build_pose_matrix

MOUNTING = np.array(RADAR["vehicle_from_sensor"], float)
TIMES_US = np.arange(200) * 100_000
SPEEDS_MPS = np.interp(TIMES_US, [0, 14e6, 17e6], [20, 25, 4])  # ends in hard braking


def compute_speed_errors(static, traffic, traffic_mps=12.0, clutter=5):
    """Return the ego speed error of each sweep, in m/s.

    `static` and `traffic` map a time in seconds to the number of static and moving objects.
    """
    rng, sweeps = np.random.default_rng(0), []
    for time_s, speed_mps in zip(TIMES_US * 1e-6, SPEEDS_MPS, strict=True):
        ground_mps = np.repeat([0, traffic_mps, 0], [static(time_s), traffic(time_s), clutter])
        ground_mps[len(ground_mps) - clutter :] = rng.uniform(-30, 30, clutter)
        xyz_m = rng.uniform((10, -30, 0), (120, 30, 0), (len(ground_mps), 3))
        doppler_mps = (ground_mps - speed_mps) * xyz_m[:, 0] / np.linalg.norm(xyz_m, axis=1)
        sweeps.append(extract_measurements(xyz_m, doppler_mps + rng.normal(0, 0.1, len(xyz_m)), MOUNTING))
    return estimate_radar_velocities(TIMES_US, sweeps)[:, 0] - SPEEDS_MPS


@pytest.mark.parametrize("traffic_mps", [12.0, 19.0, -25.0])
def test_estimate_ignores_a_brief_majority_of_moving_returns(traffic_mps):
    errors = compute_speed_errors(lambda _: 12, lambda time_s: 30 if 6 < time_s < 7.5 else 4, traffic_mps)
    assert np.abs(errors).max() < 0.2


@pytest.mark.parametrize("traffic_mps", [12.0, 19.0, -25.0])
@pytest.mark.parametrize("static", [0, 12])
def test_prolonged_traffic_gives_no_wrong_speed(static, traffic_mps):
    errors = compute_speed_errors(
        lambda s: static if 5 < s < 10 else 12, lambda s: 30 if 5 < s < 10 else 0, traffic_mps
    )
    assert not (np.abs(errors) > 0.2).any()
    assert np.isfinite(errors[-50:]).all() or not static


@pytest.mark.parametrize(("static", "traffic"), [(0, 0), (2, 0), (10, 10)])
def test_speed_is_unknown_with_sparse_or_ambiguous_returns(static, traffic):
    assert np.isnan(compute_speed_errors(lambda _: static, lambda _: traffic)).all()


def test_only_a_short_outage_is_interpolated():
    velocity_mps = np.tile([10.0, 0], (200, 1))
    velocity_mps[20:25] = velocity_mps[100:130] = np.nan
    speeds_mps = compute_dead_reckoning(TIMES_US, velocity_mps, MOUNTING).sample_motion(
        TIMES_US[[22, 115, 150]]
    )[1][:, 0]
    assert speeds_mps == pytest.approx([10, np.nan, 10], nan_ok=True)


def test_the_estimate_is_cached_until_a_file_changes(tmp_path, monkeypatch):
    log, runs = write_log(tmp_path / "log"), []
    monkeypatch.setattr(
        ego_motion,
        "estimate_radar_velocities",
        lambda *arguments: runs.append(1) or estimate_radar_velocities(*arguments),
    )
    open_log_scene(log), open_log_scene(log)
    assert len(runs) == 1
    write_log(log, speed_mps=0)
    assert open_log_scene(log)[1].frames[5].ego_speed_mps == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(("count", "parked_mps"), [(5, 0), (2, np.nan)])
def test_yaw_rate_error_never_makes_parked_cars_move(count, parked_mps):
    centres_m = np.array([[30.0, 0, 0], [40, 5, 0], [50, -8, 0], [60, 9, 0], [70, 3, 0]])[:count]
    velocity_mps = np.cross([0, 0, 0.05], centres_m)
    velocity_mps[0, 1] += 9  # a crossing car
    poses = build_pose_matrix(centres_m, np.tile([1.0, 0, 0, 0], (count, 1)))
    boxes = Boxes(0, ["car"] * count, [], np.zeros(count), np.zeros(count), poses, centres_m, velocity_mps)
    apply_yaw_rate_correction(boxes, np.zeros(3), 10.0)
    assert boxes.velocity_mps[1:, 1] == pytest.approx([parked_mps] * (count - 1), abs=1e-6, nan_ok=True)
    assert boxes.velocity_mps[0, 1] > 8.9


def test_estimate_matches_the_speed_of_a_real_scene(real_nuscenes, tmp_path):
    source = open_project(real_nuscenes).dataset
    (reference,) = source.drives(source.scenes[:1])
    write_scene_as_log(source, reference, tmp_path / "log", poses=False)
    times_us, speeds_mps = zip(
        *((f.timestamp_us, f.ego_speed_mps) for f in open_log_scene(tmp_path / "log")[1].frames), strict=True
    )
    errors = [
        np.interp(frame.timestamp_us, times_us, speeds_mps) - frame.ego_speed_mps
        for frame in reference.frames
    ]
    assert np.abs(errors).max() < 0.3


@pytest.mark.parametrize(("speed_mps", "period_mps"), [(7, 10.4), (24, 10.4), (13, 3.9), (0, 10.4)])
def test_wrapped_doppler_gives_the_ego_speed(tmp_path, speed_mps, period_mps):
    log = write_log(tmp_path / "log", frames=10, speed_mps=speed_mps, tracks=False)
    write_calibration(log, radar={"doppler_period_mps": period_mps})  # the reader wraps the values
    speeds_mps = [frame.ego_speed_mps for frame in open_log_scene(log)[1].frames]
    assert speeds_mps == pytest.approx([speed_mps] * 10, abs=0.05)
