"""Shuffle the radar input within each scene of an evaluation, and print the score drop and interval."""

import argparse
import tempfile
from pathlib import Path

from dopplerlens.core.evaluation.ablation_report import summarize_audit, write_audit
from dopplerlens.core.evaluation.ablation_study import AblationCell
from dopplerlens.core.evaluation.scene_predictions import write_scene_predictions
from dopplerlens.core.snapshots.radar_snapshot import WINDOWS, open_radar_snapshot
from dopplerlens.core.utils.progress import ignore_progress
from dopplerlens.training.devices import select_device
from dopplerlens.training.radar4d.inference import Radar4DModel, predict_scenes
from dopplerlens.training.radar4d.inputs import InputEncoder
from dopplerlens.training.radar4d.preparation import DETECTOR_PATH

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("evaluation", type=Path)
    arguments = parser.parse_args()
    device = select_device()
    snapshot = open_radar_snapshot(arguments.evaluation / WINDOWS)
    model = Radar4DModel(arguments.run, device)
    with tempfile.TemporaryDirectory() as temporary_directory:
        encoder = InputEncoder(
            arguments.run / DETECTOR_PATH,
            directory := Path(temporary_directory),
            snapshot.manifest.period_mps,
            device,
        )
        cells = [
            AblationCell("aligned", 0, control, directory / f"{control}.parquet")
            for control in ("real", "shuffled")
        ]
        for cell in cells:
            predictions = predict_scenes(
                model, encoder, snapshot.scenes["val"], cell.control, None, ignore_progress
            )
            write_scene_predictions(cell.predictions, predictions)
        print(*summarize_audit(write_audit(directory, cells, [], snapshot.manifest.simulated)), sep="\n")
