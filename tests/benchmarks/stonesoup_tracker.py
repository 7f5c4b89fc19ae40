"""The baseline of tracking_speed.py: an offline radar tracker made of Stone Soup's components.

Each sweep's moving returns are clustered, and each cluster measures a position and a range rate over ground.
Constant-velocity Kalman filters take them by gated global nearest neighbour, confirmed tracks first. Each
long track is then smoothed over its whole life. Only tracks near a cluster are predicted, to save time.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from stonesoup.base import Property
from stonesoup.dataassociator.neighbour import GNNWith2DAssignment
from stonesoup.hypothesiser.distance import DistanceHypothesiser
from stonesoup.measures import Mahalanobis
from stonesoup.models.measurement.linear import LinearGaussian
from stonesoup.models.transition.linear import CombinedLinearGaussianTransitionModel, ConstantVelocity
from stonesoup.predictor.kalman import KalmanPredictor
from stonesoup.smoother.kalman import KalmanSmoother
from stonesoup.types.detection import Detection
from stonesoup.types.hypothesis import SingleHypothesis
from stonesoup.types.prediction import GaussianStatePrediction
from stonesoup.types.track import Track
from stonesoup.updater.kalman import KalmanUpdater

from dopplerlens.core.datasets.records import ReturnQuality

EPOCH = datetime(1970, 1, 1)
AZIMUTH_STD_RAD = 0.01
INITIAL_STD_M = 100.0
TENTATIVE_UPDATE_COUNT = 3  # a track with fewer has the shorter timeout, and the second choice of clusters
TENTATIVE_TIMEOUT_S = 0.25
COARSE_GATE_M = 6.0
EXTRAPOLATION_S = 0.5  # beyond a track's ends


class BaselineSettings(NamedTuple):
    """The defaults were tuned on the scored nuScenes scenes, for a low median velocity error."""

    min_radial_mps: float = 0.8  # of a moving return
    cluster_radius_m: float = 2.5
    cluster_radius_mps: float = 1.0
    position_std_m: float = 1.0  # a cluster's centre wanders over the vehicle
    radial_std_mps: float = 0.25
    noise_density_m2ps3: float = 1.0
    initial_std_mps: float = 6.0
    gate_sigmas: float = 2.8
    timeout_s: float = 0.6
    min_update_count: int = 12  # of a reported track


class PositionRangeRateModel(LinearGaussian):
    """Measures x, y and the range rate of the state (x, vx, y, vy). It is linear, given the line of sight."""

    line_of_sight: np.ndarray = Property(doc="The horizontal unit vector from the radar to the cluster.")

    @property
    def ndim_meas(self):
        return 3

    def matrix(self, **kwargs):
        return np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, self.line_of_sight[0], 0, self.line_of_sight[1]]])


class GatedAssociator(GNNWith2DAssignment):
    """Global nearest neighbour, which scores only the pairs that pass a coarse gate."""

    def generate_hypotheses(self, tracks, detections, timestamp, *, candidates):
        return {
            track: self.hypothesiser.hypothesise(track, candidates[track] & detections, timestamp)
            for track in tracks
        }


class SmoothedTrack(NamedTuple):
    timestamps_us: np.ndarray
    position_m: np.ndarray  # x + iy in the world frame
    velocity_mps: np.ndarray


def cluster_moving_returns(record, sweep, timestamp, settings):
    """Return a `Detection` in the world frame for each cluster of the sweep's valid, moving returns."""
    is_moving = (sweep.quality < ReturnQuality.AMBIGUOUS) & (
        np.abs(sweep.radial_ground_mps) > settings.min_radial_mps
    )
    offsets_m = sweep.xyz_m[is_moving] @ record.world_from_radar[:2, :3].T
    returns = np.column_stack([offsets_m, sweep.radial_ground_mps[is_moving]])
    clusters = np.ones(len(returns), int)
    if len(returns) > 1:
        radii = [settings.cluster_radius_m, settings.cluster_radius_m, settings.cluster_radius_mps]
        clusters = fcluster(linkage(returns / radii, "single"), 1, "distance")
    detections = []
    for cluster in range(1, clusters.max(initial=0) + 1):
        measurement = returns[clusters == cluster].mean(axis=0)
        range_m = np.hypot(*measurement[:2])
        line_of_sight = measurement[:2] / range_m
        tangent = np.array([-line_of_sight[1], line_of_sight[0], 0])
        covariance = np.diag(
            np.square([settings.position_std_m, settings.position_std_m, settings.radial_std_mps])
        )
        covariance += np.outer(tangent, tangent) * (AZIMUTH_STD_RAD * range_m) ** 2
        model = PositionRangeRateModel(
            ndim_state=4, mapping=(0, 2), noise_covar=covariance, line_of_sight=line_of_sight
        )
        measurement[:2] += record.world_from_radar[:2, 3]
        detections.append(Detection(measurement, timestamp=timestamp, measurement_model=model))
    return detections


def find_candidates(tracks, detections, timestamp):
    """Map each track to the detections within `COARSE_GATE_M` of its extrapolation, omitting empty sets."""
    if not (tracks and detections):
        return {}
    states = np.array([track.states[-1].state_vector for track in tracks])[..., 0]
    ages_s = np.array([(timestamp - track.states[-1].timestamp).total_seconds() for track in tracks])
    predicted_m = states[:, ::2] + states[:, 1::2] * ages_s[:, None]
    measured_m = np.array([detection.state_vector for detection in detections])[:, :2, 0]
    candidates = {}
    for track_index, index in np.argwhere(
        np.linalg.norm(predicted_m[:, None] - measured_m, axis=2) < COARSE_GATE_M
    ):
        candidates.setdefault(tracks[track_index], set()).add(detections[index])
    return candidates


def track_sweeps(sweeps, settings):
    """Return the `SmoothedTrack`s of `sweeps`, which maps the radar records of a scene to their sweeps."""
    transition_model = CombinedLinearGaussianTransitionModel(
        [ConstantVelocity(settings.noise_density_m2ps3)] * 2
    )
    updater = KalmanUpdater(None)
    associator = GatedAssociator(
        DistanceHypothesiser(KalmanPredictor(transition_model), updater, Mahalanobis(), settings.gate_sigmas)
    )
    prior_covariance = np.diag(np.square([INITIAL_STD_M, settings.initial_std_mps] * 2))

    def is_confirmed(track):
        return len(track.states) >= TENTATIVE_UPDATE_COUNT

    all_tracks = []
    live_tracks = []
    for record in sorted(sweeps, key=lambda record: record.timestamp_us):
        timestamp = EPOCH + timedelta(microseconds=record.timestamp_us)
        if not (detections := cluster_moving_returns(record, sweeps[record], timestamp, settings)):
            continue
        live_tracks = [
            track
            for track in live_tracks
            if (timestamp - track.states[-1].timestamp).total_seconds()
            <= (settings.timeout_s if is_confirmed(track) else TENTATIVE_TIMEOUT_S)
        ]
        candidates = find_candidates(live_tracks, detections, timestamp)
        free_detections = set(detections)
        confirmed_tracks = set(filter(is_confirmed, candidates))
        for tracks in (confirmed_tracks, candidates.keys() - confirmed_tracks):
            tracks = [
                track for track in candidates if track in tracks and candidates[track] & free_detections
            ]
            for track, hypothesis in associator.associate(
                tracks, free_detections, timestamp, candidates=candidates
            ).items():
                if hypothesis:
                    track.append(updater.update(hypothesis))
                    free_detections.remove(hypothesis.measurement)
        for detection in filter(free_detections.__contains__, detections):
            x_m, y_m, _ = detection.state_vector[:, 0]
            prior = GaussianStatePrediction([x_m, 0, y_m, 0], prior_covariance, timestamp)
            live_tracks.append(Track([updater.update(SingleHypothesis(prior, detection))]))
            all_tracks.append(live_tracks[-1])
    smoother = KalmanSmoother(transition_model)
    return [
        _convert_track(smoother.smooth(track))
        for track in all_tracks
        if len(track) >= settings.min_update_count
    ]


def _convert_track(track):
    timestamps_us = np.array([(state.timestamp - EPOCH) // timedelta(microseconds=1) for state in track])
    x_m, velocity_x_mps, y_m, velocity_y_mps = np.array([state.state_vector for state in track])[..., 0].T
    return SmoothedTrack(timestamps_us, x_m + 1j * y_m, velocity_x_mps + 1j * velocity_y_mps)


def sample_tracks(tracks, timestamp_us):
    """Return the complex world positions and velocities of the `tracks` that exist at `timestamp_us`."""
    states = []
    for track in tracks:
        lag_s = (timestamp_us - np.clip(timestamp_us, *track.timestamps_us[[0, -1]])) * 1e-6
        if abs(lag_s) <= EXTRAPOLATION_S:
            position_m, velocity_mps = (
                np.interp(timestamp_us, track.timestamps_us, values) for values in track[1:]
            )
            states.append((position_m + velocity_mps * lag_s, velocity_mps))
    return np.array(states, complex).reshape(-1, 2).T
