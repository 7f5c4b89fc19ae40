"""Compute per-label signals that indicate a labelling error."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.datasets.sensor_files import has_image
from dopplerlens.core.geometry.poses import to_xyz
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS, compute_radial_speed
from dopplerlens.core.labels.bulk import (
    LabelStore,
    compute_label_cache_key,
    iter_labelled_frames,
    map_scene_shards,
    write_label_shard,
)
from dopplerlens.core.labels.consensus import ConsensusVotes
from dopplerlens.core.labels.filters import (
    SAME_OBJECT_RADIUS_M,
    VELOCITY_TOLERANCE_MPS,
    find_box_hits,
    find_max_weight_matches,
)
from dopplerlens.core.labels.frames import LabelledFrame, label_frame
from dopplerlens.core.labels.records import Labels, Reason
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.radar.objects import FrameObjects
from dopplerlens.core.utils.arrays import Floats, Ints, find_interval_pairs
from dopplerlens.core.utils.files import compute_digest, get_or_build_cache_entry
from dopplerlens.core.utils.progress import Progress

# disagreement, difference_mps, unconfirmed: the default filter's votes.
# opposing_fraction: the fraction of moving neighbors whose Doppler has the opposite sign.
# other_mps: the radial velocity from the other label source. other_speed_mps: the box's speed (magnitude).
# occluder_track, occluder_class: the id and `ObjectClass` of a moving object that probably hides the return.
# track_mps, track_speed_mps: the radial velocity and speed of that object, or else of the label's own.
# time_s: since the scene's first frame.
ERROR_SIGNAL_COLUMNS = (
    "disagreement",
    "difference_mps",
    "unconfirmed",
    "opposing_fraction",
    "other_mps",
    "other_speed_mps",
    "has_image",
    "occluder_track",
    "occluder_class",
    "track_mps",
    "track_speed_mps",
    "time_s",
)
_MIN_OCCLUSION_PROBABILITY = 0.2  # from which a label is reviewed with its occluder


def compute_error_signals(
    dataset: Dataset,
    cache_directory: Path,
    settings: LabelSettings,
    progress: Progress,
    scenes: Sequence[Scene] = (),
) -> LabelStore:
    """Return the labels of `scenes`, by default of all, with the `ERROR_SIGNAL_COLUMNS`."""
    scenes = scenes or dataset.scenes
    settings = settings.adapt_to_dataset(dataset)

    def build_store(output_directory: Path) -> None:
        list(
            map_scene_shards(
                _write_partition,
                dataset,
                scenes,
                settings,
                output_directory,
                "Ranking labels",
                progress,
            )
        )

    key = compute_digest(
        (
            compute_label_cache_key(dataset, settings, scenes),
            dataset.compute_signature(settings.resolve_cameras(dataset)),
        )
    )
    return LabelStore(
        get_or_build_cache_entry(cache_directory / "error_signals", key, build_store),
        settings,
        scenes,
    )


def _write_partition(
    dataset: Dataset, scenes: Sequence[Scene], settings: LabelSettings, output_path: Path
) -> None:
    frame_labels = []
    signals: list[Floats] = [np.zeros((len(ERROR_SIGNAL_COLUMNS), 0))]
    for labelled in iter_labelled_frames(dataset, scenes, settings, [], boxes=True, tracked=True):
        frame_labels.append(labelled.labels)
        signals.append(compute_frame_signals(dataset, labelled, settings))
    write_label_shard(
        output_path,
        frame_labels,
        **dict(zip(ERROR_SIGNAL_COLUMNS, np.concatenate(signals, axis=1), strict=True)),
    )


def compute_frame_signals(dataset: Dataset, labelled: LabelledFrame, settings: LabelSettings) -> Floats:
    """Return an array of shape (len(ERROR_SIGNAL_COLUMNS), label count), with NaN where unknown."""
    labels = labelled.labels
    camera_record = labelled.shot
    columns = dict.fromkeys(ERROR_SIGNAL_COLUMNS, np.full(len(labels.keys), np.nan))
    columns["has_image"] = np.full(len(labels.keys), float(has_image(camera_record)))
    time_s = (labelled.frame.timestamp_us - labelled.scene_data.frames[0].timestamp_us) * 1e-6
    columns["time_s"] = np.full(len(labels.keys), time_s)
    if labels.source == "boxes":
        columns["other_mps"] = _match_radar_velocities(labels, labelled.radar_labels)
        return np.array(list(columns.values()))
    # The queue always uses the default filter's votes, whichever filter kept the label.
    default_settings = LabelSettings(radars=settings.radars)
    votes = labelled.votes
    if settings.filter != default_settings.filter:
        votes = label_frame(
            dataset,
            labelled.scene_data,
            structs.replace(labelled.frame, boxes=None),
            camera_record.sensor,
            default_settings,
        ).votes
    assert votes is not None
    columns |= {
        "disagreement": votes.disagreement,
        "difference_mps": votes.difference_mps,
        "unconfirmed": votes.unconfirmed * 1.0,
    }
    if labelled.objects is not None:
        columns |= _compute_track_signals(labelled, labelled.objects, votes)
    columns["opposing_fraction"] = _compute_opposing_fraction(labels)
    if labelled.boxes is not None:
        box_matches = find_box_hits(
            labels,
            camera_record,
            labelled.radar_records[0],
            labelled.boxes,
            planar=not dataset.radar_measures_height,
        )
        columns |= {"other_mps": box_matches.radial_ground_mps, "other_speed_mps": box_matches.speed_mps}
    return np.array(list(columns.values()))


def _compute_track_signals(
    labelled: LabelledFrame, objects: FrameObjects, votes: ConsensusVotes
) -> dict[str, Floats]:
    """Return the signals about the object at each label's pixel: its occluder, or else its own object."""
    labels = labelled.labels
    states = objects.states
    # Row -1, for no object, selects the element that is appended to each array.
    is_occluded = np.append(objects.is_listed, False)[votes.occluder_row]
    is_occluded &= votes.disagreement >= _MIN_OCCLUSION_PROBABILITY
    own_rows = objects.find_rows(np.array([int(track or -1) for track in labels.objects.track], int))
    rows = np.where(is_occluded, votes.occluder_row, own_rows)
    velocity_mps = np.append(objects.ground_velocity_mps, complex(np.nan, np.nan))[rows]
    offset_m = labels.world_m - labelled.radar_records[0].world_from_radar[:3, 3]
    return {
        "occluder_track": np.where(is_occluded, np.append(states.track, -1)[rows], np.nan),
        "occluder_class": np.where(is_occluded, np.append(states.object_class, -1)[rows], np.nan),
        "track_mps": compute_radial_speed(offset_m @ objects.world_from_ground[:3, :3], to_xyz(velocity_mps)),
        "track_speed_mps": np.abs(velocity_mps),
    }


def find_neighbor_pairs(world_m: Floats, other_world_m: Floats) -> tuple[Ints, Ints]:
    """Return index pairs into `world_m` and `other_world_m` whose xy distance fits one object."""
    first_indices, second_indices = find_interval_pairs(
        world_m[:, 0], other_world_m[:, 0], SAME_OBJECT_RADIUS_M
    )
    is_close = (
        np.hypot(*(world_m[first_indices] - other_world_m[second_indices])[:, :2].T) <= SAME_OBJECT_RADIUS_M
    )
    return first_indices[is_close], second_indices[is_close]


def _compute_opposing_fraction(labels: Labels) -> Floats:
    """Return, per label, the fraction of its moving neighbors that have the opposite Doppler sign."""
    speed_mps = labels.radial_ground_mps
    fraction = np.zeros(len(labels.keys))
    moving_indices = np.flatnonzero(
        (labels.filter_result.reason == Reason.KEPT) & (np.abs(speed_mps) > MOVING_THRESHOLD_MPS)
    )
    if len(moving_indices) > 1:
        first_indices, second_indices = (
            moving_indices[indices]
            for indices in find_neighbor_pairs(labels.world_m[moving_indices], labels.world_m[moving_indices])
        )
        is_opposing = (speed_mps[first_indices] * speed_mps[second_indices] < 0) & (
            np.abs(speed_mps[first_indices] - speed_mps[second_indices]) > VELOCITY_TOLERANCE_MPS
        )
        fraction[moving_indices] = (
            np.bincount(first_indices, is_opposing)[moving_indices]
            / np.bincount(first_indices)[moving_indices]
        )
    return fraction


def _match_radar_velocities(box_labels: Labels, radar_labels: Labels) -> Floats:
    """Return, for each box label, the Doppler of the nearby kept return that agrees with it best."""
    kept_indices = np.flatnonzero(radar_labels.filter_result.reason == Reason.KEPT)
    box_indices, return_indices = find_neighbor_pairs(box_labels.world_m, radar_labels.world_m[kept_indices])
    speeds_mps = radar_labels.radial_ground_mps[kept_indices]
    differences_mps = np.nan_to_num(
        np.abs(box_labels.radial_ground_mps[box_indices] - speeds_mps[return_indices])
    )
    match_indices = find_max_weight_matches(
        len(box_labels.keys), box_indices, return_indices, -differences_mps
    )
    doppler_mps: Floats = np.append(speeds_mps, np.nan)[match_indices]
    return doppler_mps
