"""Compare the tracker with a Stone Soup tracker on the same sweeps, and measure how its cost scales.

uv pip install --group benchmarks
PYTHONPATH=tests python tests/benchmarks/tracking_speed.py DATA [--seconds N] [--only comparison|scaling]

Both trackers run on one thread, on sweeps in memory, and times are CPU times. Accuracy is scored on the
annotated vehicles within 60 m that move at over 1 m/s. A track covers a box if its centre is within 1.5 m of
the footprint. A track state is unmatched if it is in range, that fast, and covers no moving box of any class.
"""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from msgspec import structs
from stonesoup_tracker import BaselineSettings, sample_tracks, track_sweeps
from threadpoolctl import threadpool_limits
from timing import measure_cpu_s

from dopplerlens.core import open_project
from dopplerlens.core.geometry.poses import to_xyz
from dopplerlens.core.radar.tracks import track_scene
from dopplerlens.core.utils.arrays import select_rows

MAX_RANGE_M = 60.0
MIN_SPEED_MPS = 1.0
MIN_MATCHED_SPEED_MPS = 0.3  # of a box that explains a track
MATCH_MARGIN_M = 1.5
SCALE_FACTORS = (1, 2, 4)
DUPLICATE_STD_M = 0.3  # of the positions of a return's copies
REPEAT_COUNT = 2  # of each timing of the scaling, whose minimum is reported


class LoadedScene:
    """A scene with its sweeps in memory, which also serves as its dataset."""

    def __init__(self, dataset, scene_data, sweeps):
        self.dataset = dataset
        self.sweeps = sweeps
        records = {radar: [record for record in sweeps if record.sensor == radar] for radar in dataset.radars}
        self.scene_data = structs.replace(scene_data, radar_records=records)
        self.duration_us = np.ptp([record.timestamp_us for record in sweeps]).item()
        self.return_count = sum(len(sweep.xyz_m) for sweep in sweeps.values())

    def __getattr__(self, name):
        return getattr(self.dataset, name)

    def read_sweep(self, record):
        return self.sweeps[record]

    def track_objects(self):
        return track_scene(self, self.scene_data)

    def repeat_sweeps(self, factor):
        """Return the scene driven `factor` times in succession."""
        period_us = self.duration_us + 50_000  # about one radar cycle between the copies

        def shift_timestamp(item, copy_index):
            return structs.replace(item, timestamp_us=item.timestamp_us + copy_index * period_us)

        frames = [
            shift_timestamp(frame, index) for index in range(factor) for frame in self.scene_data.frames
        ]
        sweeps = {
            shift_timestamp(record, index): sweep
            for index in range(factor)
            for record, sweep in self.sweeps.items()
        }
        return LoadedScene(self.dataset, structs.replace(self.scene_data, frames=frames), sweeps)

    def repeat_returns(self, factor):
        """Return the scene with `factor` scattered copies of each return, of which the first is unchanged."""
        rng = np.random.default_rng(0)
        sweeps = {}
        for record, sweep in self.sweeps.items():
            sweeps[record] = select_rows(sweep, np.tile(np.arange(len(sweep.xyz_m)), factor))
            copies_m = sweeps[record].xyz_m[len(sweep.xyz_m) :, :2]
            copies_m += rng.normal(0, DUPLICATE_STD_M, copies_m.shape)
        return LoadedScene(self.dataset, self.scene_data, sweeps)


def load_scene(dataset, scene_data, max_duration_s):
    stop_us = scene_data.frames[0].timestamp_us + max_duration_s * 1e6
    frames = [frame for frame in scene_data.frames if frame.timestamp_us <= stop_us]
    records = (record for history in scene_data.radar_records.values() for record in history)
    sweeps = {record: dataset.read_sweep(record) for record in records if record.timestamp_us <= stop_us}
    return LoadedScene(dataset, structs.replace(scene_data, frames=frames), sweeps)


def score_frame(frame, position_m, velocity_mps):
    """Score tracks, given as complex world positions and velocities at the time of the frame's boxes.

    Return each scored vehicle's velocity error (NaN if no track covers it), and whether each scored track is
    unmatched. Of the tracks that cover a vehicle, the one nearest to its centre counts.
    """
    boxes = frame.boxes
    ego_m = complex(*frame.world_from_ego[:2, 3])
    centres_m = boxes.centres_m[:, :2] @ [1, 1j]
    expected_mps = boxes.velocity_mps[:, :2] @ [1, 1j]
    is_vehicle = np.array([name.startswith("vehicle") and "cycle" not in name for name in boxes.categories])
    is_scored = (
        is_vehicle & (np.abs(expected_mps) > MIN_SPEED_MPS) & (np.abs(centres_m - ego_m) < MAX_RANGE_M)
    )
    is_covering = boxes.compute_footprint_distances(to_xyz(position_m)) < MATCH_MARGIN_M
    errors_mps = []
    for index in np.flatnonzero(is_scored):
        candidates = np.flatnonzero(is_covering[index])
        nearest = min(candidates, key=lambda track: abs(position_m[track] - centres_m[index]), default=None)
        errors_mps.append(np.nan if nearest is None else abs(velocity_mps[nearest] - expected_mps[index]))
    is_matched = is_covering[np.abs(expected_mps) > MIN_MATCHED_SPEED_MPS].any(axis=0)
    is_track_scored = (np.abs(velocity_mps) > MIN_SPEED_MPS) & (np.abs(position_m - ego_m) < MAX_RANGE_M)
    return errors_mps, ~is_matched[is_track_scored]


def score_scenes(scenes, results, sample_states):
    """Return the concatenated results of `score_frame`, given each scene's tracker result."""
    scores = [
        score_frame(frame, *sample_states(result, frame))
        for scene, result in zip(scenes, results, strict=True)
        for frame in scene.scene_data.frames
        if frame.boxes
    ]
    return [np.concatenate(column) for column in zip(*scores, strict=True)]


def sample_our_states(tracks, frame):
    boxes = tracks.sample_objects(frame, frame.boxes.timestamp_us).build_boxes()
    return boxes.centres_m[:, :2] @ [1, 1j], boxes.velocity_mps[:, :2] @ [1, 1j]


def sample_baseline_states(tracks, frame):
    return sample_tracks(tracks, frame.boxes.timestamp_us)


def measure_tracking_s(scenes):
    return sum(min(measure_cpu_s(scene.track_objects) for _ in range(REPEAT_COUNT)) for scene in scenes)


def measure_peak_bytes(scene):
    """Return the peak of the memory that tracking allocates, which includes NumPy's and Numba's arrays."""
    tracemalloc.start()
    scene.track_objects()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes


def print_comparison(scenes):
    start_s = time.process_time()
    our_tracks = [scene.track_objects() for scene in scenes]
    our_s = time.process_time() - start_s
    start_s = time.process_time()
    baseline_tracks = [track_sweeps(scene.sweeps, BaselineSettings()) for scene in scenes]
    baseline_s = time.process_time() - start_s
    rows = {
        "Dopplerlens": (our_s, *score_scenes(scenes, our_tracks, sample_our_states)),
        "Stone Soup": (baseline_s, *score_scenes(scenes, baseline_tracks, sample_baseline_states)),
    }
    is_common = np.isfinite([errors_mps for _, errors_mps, _ in rows.values()]).all(axis=0)
    duration_s = sum(scene.duration_us for scene in scenes) * 1e-6
    print("\n| Tracker | CPU s | × real time | Covered | Median error m/s | Where both cover | Unmatched |")
    print("|---" * 7 + "|")
    for name, (cpu_s, errors_mps, is_unmatched) in rows.items():
        print(
            f"| {name} | {cpu_s:.2f} | {duration_s / cpu_s:.1f} | {np.isfinite(errors_mps).mean():.1%} "
            f"| {np.nanmedian(errors_mps):.2f} | {np.median(errors_mps[is_common]):.2f} "
            f"| {is_unmatched.mean():.1%} of {len(is_unmatched):,} |"
        )
    print(f"{len(is_common):,} moving-vehicle boxes. Stone Soup takes {baseline_s / our_s:.1f}× as long.")


def print_scaling(scenes):
    print("\n| Input | Returns | CPU s | µs per return | Largest peak MB | Peak bytes per return |")
    print("|---" * 6 + "|")
    for name, scale_scene in (("sweeps", LoadedScene.repeat_sweeps), ("density", LoadedScene.repeat_returns)):
        for factor in SCALE_FACTORS:
            scaled_scenes = [scale_scene(scene, factor) for scene in scenes]
            return_count = sum(scene.return_count for scene in scaled_scenes)
            cpu_s = measure_tracking_s(scaled_scenes)
            peaks_bytes = list(map(measure_peak_bytes, scaled_scenes))
            print(
                f"| {factor}× {name} | {return_count:,} | {cpu_s:.2f} | {cpu_s / return_count * 1e6:.2f} "
                f"| {max(peaks_bytes) / 1e6:.0f} | {sum(peaks_bytes) / return_count:.0f} |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A dataset with poses, and boxes of nuScenes' categories.")
    parser.add_argument("--seconds", type=float, default=np.inf, help="Use only this much of each scene.")
    parser.add_argument("--only", choices=("comparison", "scaling"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as project_directory, threadpool_limits(1):
        dataset = open_project(arguments.data, project_directory).dataset
        all_scene_data = list(dataset.drives(dataset.scenes))
        start_s = time.process_time()
        scenes = [load_scene(dataset, scene_data, arguments.seconds) for scene_data in all_scene_data]
        print(
            f"{len(scenes)} scenes, {sum(scene.duration_us for scene in scenes) * 1e-6:.0f} s, "
            f"{sum(len(scene.sweeps) for scene in scenes):,} sweeps, "
            f"{sum(scene.return_count for scene in scenes):,} returns. "
            f"Reading them takes {time.process_time() - start_s:.2f} CPU s, which the times below exclude."
        )
        scenes[0].track_objects()  # loads or compiles the Numba kernels
        if arguments.only != "scaling":
            print_comparison(scenes)
        if arguments.only != "comparison":
            print_scaling(scenes)


if __name__ == "__main__":
    main()
