"""Compare unwrapped Doppler velocities with the ground truth of simulated K-Radar scenes."""

from itertools import compress

import numpy as np

from dopplerlens.core.datasets.records import WINDOW_SWEEPS
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.radar.proposal_paths import track_proposals
from dopplerlens.core.radar.proposer import Proposer

MAX_SPEED_MPS = 30
_BOX_MARGIN_M = 0.5  # A larger margin would include the poles next to a pedestrian.


def compute_track_errors(dataset, step=1):
    """Return a row for each window and each track that is radar-visible in all ten of its sweeps.

    The columns are the true radial velocity, whether the track is a pedestrian, and the errors at its
    strongest peak and at its best proposal, in m/s. An error is NaN where no velocity is estimated, and
    infinite where the track has no peak or no proposal.
    """
    proposer = Proposer(dataset)
    rows = []
    for scene_data in dataset.drives(dataset.scenes):
        for stop in range(WINDOW_SWEEPS, len(scene_data.frames), step):
            frames = scene_data.frames[stop - WINDOW_SWEEPS : stop]
            visible_tracks = set.intersection(
                *(
                    set(compress(frame.boxes.tracks, frame.boxes.radar_visible if frame.boxes else ()))
                    for frame in frames
                )
            )
            if visible_tracks:
                association = proposer.associate_baseline(scene_data, frames[-1].radar_records["radar"])
                rows += _iter_track_errors(
                    association, scene_data.frames[stop - 2 : stop + 1], visible_tracks
                )
    return np.array(rows)


def compute_range_rate_mps(frames, track, world_m):
    """Return the range rate of point `world_m` on a rigid, possibly rotating, track.

    It is a finite difference over `frames`: the previous, current and next frame.
    """
    poses = [
        (frame, frame.boxes.world_from_box[frame.boxes.tracks.index(track)])
        for frame in frames
        if track in frame.boxes.tracks
    ]
    box_xyz_m = transform_points(invert_pose(poses[1][1]), world_m)
    offsets_m = [
        transform_points(pose, box_xyz_m) - frame.radar_records["radar"].world_from_radar[:3, 3]
        for frame, pose in poses
    ]
    interval_s = (poses[-1][0].timestamp_us - poses[0][0].timestamp_us) * 1e-6
    return (offsets_m[-1] - offsets_m[0]) / interval_s @ offsets_m[1] / np.linalg.norm(offsets_m[1])


def _iter_track_errors(association, frames, visible_tracks):
    radar_record = association.radar_record
    peaks = association.history[-1]
    boxes = frames[1].boxes
    sorted_peaks_m = peaks.xyz_m[np.argsort(-peaks.strength_db)]

    def compute_true_mps(world_m, box_index):
        return compute_range_rate_mps(frames, boxes.tracks[box_index], world_m)

    def find_first_in_box(box_index, xyz_m):
        outside_m = boxes.compute_footprint_distances(transform_points(radar_record.world_from_radar, xyz_m))
        return np.flatnonzero(
            (outside_m[box_index] < _BOX_MARGIN_M) & (outside_m.argmin(axis=0) == box_index)
        )[:1]

    def compute_error(box_index, xyz_m, speeds_mps):
        return (
            speeds_mps[0]
            - compute_true_mps(transform_points(radar_record.world_from_radar, xyz_m[0]), box_index)
            if len(xyz_m)
            else np.inf
        )

    for box_index in map(boxes.tracks.index, sorted(visible_tracks)):
        if abs(speed_mps := compute_true_mps(boxes.centres_m[box_index], box_index)) <= MAX_SPEED_MPS:
            peak_m = sorted_peaks_m[find_first_in_box(box_index, sorted_peaks_m)]
            proposal = find_first_in_box(box_index, association.centres_m)
            _, peak_mps = track_proposals(
                association.history, association.times_s, peak_m, association.period_mps
            )
            yield (
                speed_mps,
                boxes.categories[box_index] == "Pedestrian",
                compute_error(box_index, peak_m, peak_mps),
                compute_error(
                    box_index, association.centres_m[proposal], association.radial_relative_mps[proposal]
                ),
            )
