"""The path and speed of each proposal over a window of sweeps, from the tracker."""

from collections.abc import Sequence

import numpy as np

from dopplerlens.core.geometry.poses import invert_pose, to_xyz
from dopplerlens.core.radar.detections import Returns, SweepPoses, build_detections
from dopplerlens.core.radar.objects import ObjectClass
from dopplerlens.core.radar.odometry import estimate_radar_path, integrate_to_last
from dopplerlens.core.radar.peaks import RadarPeaks, to_complex_xy
from dopplerlens.core.radar.tracking import track_detections
from dopplerlens.core.utils.arrays import Floats

# The `existence` above which a proposal moves with its track, by the Doppler of its nearest peak.
_MIN_MOVING_DOPPLER_EXISTENCE = 0.15
_MIN_STATIC_DOPPLER_EXISTENCE = 0.5


def track_proposals(
    history: Sequence[RadarPeaks], times_s: Floats, centres_m: Floats, period_mps: float | None
) -> tuple[Floats, Floats]:
    """Return each centre's (sweeps, 3) path and its relative radial speed, which is NaN if it is ambiguous.

    A centre moves with the object of the nearest peak in the last sweep of `history`, whose time is zero.
    Each point of a path is in its own sweep's radar frame.
    """
    if not len(centres_m):
        return np.zeros((0, len(history), 3)), np.zeros(0)
    poses, is_speed_known = _build_window_poses(history, times_s, period_mps)
    doppler_mps = np.concatenate([peaks.doppler_mps for peaks in history])
    returns = Returns(
        counts=np.array([len(peaks.xyz_m) for peaks in history]),
        xyz_m=np.concatenate([peaks.xyz_m for peaks in history]),
        relative_mps=doppler_mps if period_mps else np.nan_to_num(doppler_mps),
        ground_mps=np.full(len(doppler_mps), np.nan),
        strength_db=np.concatenate([peaks.strength_db for peaks in history]),
        is_ambiguous=np.isnan(doppler_mps),
    )
    detections = build_detections(poses, returns, period_mps)
    centres = to_complex_xy(centres_m)
    seeds = np.abs(history[-1].xy_m - centres[:, None]).argmin(axis=1) + returns.counts[:-1].sum()
    tracking = track_detections(detections, poses.time_s, period_mps, measures_height=False, seeds=seeds)

    states = tracking.states
    is_tracked = np.isin(states.object_class, (ObjectClass.VEHICLE, ObjectClass.PEDESTRIAN))
    # A proposal is itself evidence of an object, so a weak track suffices if its Doppler is not static.
    existence = np.zeros(states.track.max(initial=0) + 2)  # by id; the last is for no object
    existence[states.track[is_tracked]] = states.existence[is_tracked]
    is_moving = existence[tracking.tracks[seeds]] > np.where(
        detections["is_moving"][seeds], _MIN_MOVING_DOPPLER_EXISTENCE, _MIN_STATIC_DOPPLER_EXISTENCE
    )
    velocities_mps = np.zeros((len(seeds), len(history)), complex)
    for proposal in np.flatnonzero(is_moving):
        rows = states.track == tracking.tracks[seeds[proposal]]
        velocities_mps[proposal] = np.interp(times_s, states.time_s[rows], states.velocity_mps[rows])
    travelled_m = integrate_to_last(times_s, velocities_mps)
    forward, _, _, radar_m = (poses.tracking_from_radar[:, 0] + 1j * poses.tracking_from_radar[:, 1]).T
    paths = (centres[:, None] + travelled_m - radar_m) / forward
    paths_m = to_xyz(paths, centres_m[:, 2:])
    if period_mps is None:
        return paths_m, doppler_mps[seeds].astype(float)
    seed_detections = detections[seeds]
    moving_mps = (velocities_mps[:, -1] * (seed_detections["sight_x"] - 1j * seed_detections["sight_y"])).real
    ground_mps = np.where(is_moving, moving_mps, tracking.radial_mps[seeds])
    return paths_m, np.where(is_speed_known, ground_mps - seed_detections["sensor_radial_mps"], np.nan)


def _build_window_poses(
    history: Sequence[RadarPeaks], times_s: Floats, period_mps: float | None
) -> tuple[SweepPoses, bool]:
    """Return the poses in the last sweep's radar frame, and whether the radar's speed is known.

    Positions are integrated from the velocities, since the timestamps of the poses may jitter.
    """
    radar_from_world = invert_pose(history[-1].radar_record.world_from_radar)
    tracking_from_radar = radar_from_world @ np.array(
        [peaks.radar_record.world_from_radar for peaks in history]
    )
    velocity_mps = (
        np.array([peaks.radar_record.velocity_mps for peaks in history]) @ radar_from_world[:3, :3].T
    )
    if np.isfinite(velocity_mps).all():
        tracking_from_radar[:, :3, 3] = integrate_to_last(times_s, velocity_mps.T).T
    else:
        tracking_from_radar, velocity_mps = estimate_radar_path(history, times_s, period_mps).sample_motion(
            times_s
        )
    time_s = np.ascontiguousarray(times_s, float)
    poses = SweepPoses(
        time_s, np.arange(len(history)), tracking_from_radar, np.nan_to_num(velocity_mps), tracking_from_radar
    )
    return poses, bool(np.isfinite(velocity_mps).all())
