"""Time Radar4D-VLM's direct path from file to answers, incrementally and recomputing each window."""

import argparse
import time
from pathlib import Path

import numpy as np

from dopplerlens.core import open_project
from dopplerlens.core.datasets.records import WINDOW_SWEEPS
from dopplerlens.core.radar.sweeps import build_sweep_input
from dopplerlens.training.runs import load_network

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run")
    arguments = parser.parse_args()
    dataset = open_project(arguments.data).dataset
    (scene_data,) = dataset.drives(dataset.scenes[-1:])
    radar_records = scene_data.radar_records[dataset.radars[0]][:40]
    incremental_model = load_network(arguments.run)

    def measure_inference_ms(model, loaded_sweeps, new_records, language=False):
        start = time.perf_counter()
        loaded_sweeps += [
            build_sweep_input(radar_record, dataset.read_sweep(radar_record), model.get_max_point_count())
            for radar_record in new_records
        ]
        model.predict_scene(loaded_sweeps[-WINDOW_SWEEPS:], dataset.doppler_period_mps, language)
        return (time.perf_counter() - start) * 1000

    measure_inference_ms(incremental_model, sweeps := [], radar_records[:WINDOW_SWEEPS], language=True)
    times_ms = []
    for stop in range(WINDOW_SWEEPS + 1, len(radar_records) + 1):
        uncached_model = load_network(arguments.run)
        uncached_model.detector = incremental_model.detector
        times_ms.append(
            (
                measure_inference_ms(incremental_model, sweeps, radar_records[stop - 1 : stop]),
                measure_inference_ms(uncached_model, [], radar_records[stop - WINDOW_SWEEPS : stop]),
            )
        )
    step_ms, recompute_ms = np.median(times_ms, axis=0)
    print(f"{len(dataset.read_sweep(radar_records[0]).xyz_m):,} points per sweep")
    print(f"stepping: {step_ms:.0f} ms, slowest {max(times_ms)[0]:.0f} ms")
    print(f"recomputing: {recompute_ms:.0f} ms, {recompute_ms / step_ms:.1f}x")
    both_ms = np.median([measure_inference_ms(incremental_model, sweeps, [], True) for _ in range(5)])
    print(f"both paths, on cached sweeps: {both_ms:.0f} ms")
