"""Compilation of the Numba kernels ahead of their first use, which would otherwise wait for it."""

import numpy as np

from dopplerlens.core.radar.detections import Returns, SweepPoses, build_detections
from dopplerlens.core.radar.objects import FrameObjects
from dopplerlens.core.radar.tracking import track_detections
from dopplerlens.core.radar.visibility import cast_rays

_SWEEP_COUNT = 10
_SWEEP_INTERVAL_S = 0.1
_START_RANGE_M = 20.0
_SPEED_MPS = 5.0
_DOPPLER_PERIOD_MPS = 4.0


def compile_kernels() -> None:
    """Fill Numba's disk cache by tracking one synthetic vehicle and casting a ray at it."""
    times_s = np.arange(_SWEEP_COUNT) * _SWEEP_INTERVAL_S
    identity_poses = np.tile(np.eye(4), (_SWEEP_COUNT, 1, 1))
    poses = SweepPoses(
        times_s, np.arange(_SWEEP_COUNT), identity_poses, np.zeros((_SWEEP_COUNT, 3)), identity_poses
    )
    forward = np.array([[1.0, 0.0, 0.0]])
    returns = Returns(
        counts=np.ones(_SWEEP_COUNT, int),
        xyz_m=(_START_RANGE_M + _SPEED_MPS * times_s)[:, None] * forward,
        relative_mps=np.full(_SWEEP_COUNT, _SPEED_MPS),
        ground_mps=np.full(_SWEEP_COUNT, np.nan),
        strength_db=np.zeros(_SWEEP_COUNT),
        is_ambiguous=np.zeros(_SWEEP_COUNT, bool),
    )
    for period_mps, planar in ((None, True), (_DOPPLER_PERIOD_MPS, False)):
        detections = build_detections(poses, returns, period_mps)
        states = track_detections(detections, times_s, period_mps, measures_height=not planar).states
        objects = FrameObjects(0, states.sample_states(0.0), np.eye(4), None)
        cast_rays(objects, np.zeros(3), forward, planar=planar)
