import csv
import json

import numpy as np
import pytest

from dopplerlens.core.simulator import simulate_kradar
from dopplerlens.core.utils.errors import UserError

RADAR_INDICES = [*range(40, 52), *range(90, 96)]  # with a gap of 3.9 s
FAST_OPTIONS = {"points": 2000, "images": False}


def write_labels(directory, radar_indices=RADAR_INDICES):
    """Write a car approaching at 12 m/s with jitter, and an untracked cyclist in one frame."""
    directory.mkdir(parents=True)
    for radar_index in radar_indices:
        lidar_and_camera = f"{radar_index - 5:05d}_{3 * radar_index:05d}"
        lines = [
            f"* idx(tesseract_os2-64_cam-front_os1-128_cam-lrr)={radar_index:05d}_{lidar_and_camera}"
            f"_{lidar_and_camera}, timestamp={1_647_000_000 + radar_index / 10:.6f}000"
        ]
        if radar_index < 60:
            x_m = 40 - 1.2 * (radar_index - 40) + 0.1 * (radar_index % 3)
            lines.append(f"*, L1, 7, Sedan, {x_m:.4f}, -0.3000, -0.9000, 178.0000, 2.2000, 1.0000, 0.8000")
        if radar_index == 92:
            lines.append("*, R, -1, Bicycle, -9.0000, 4.0000, -0.9000, 3.0000, 0.9000, 0.4000, 0.9000")
        (directory / f"{radar_index:05d}_{radar_index - 5:05d}.txt").write_text("\n".join(lines) + "\n")


@pytest.fixture
def labels(tmp_path):
    for sequence in ("42", "47"):
        write_labels(tmp_path / "labels" / sequence)
    return tmp_path / "labels"


def read_truth_table(root, name):
    return list(csv.DictReader((root / "truth" / f"{name}.csv").read_text().splitlines()))


def test_labels_and_weather_are_kept_and_visibility_flags_are_recomputed(labels, tmp_path):
    output_directory = tmp_path / "out"
    assert simulate_kradar(output_directory, tracks=labels, sequences=[47], **FAST_OPTIONS) == 1
    written_labels = {
        path.name: path.read_text() for path in output_directory.glob("kradar_revised_label_v2_1/*/*/*")
    }
    assert written_labels == {
        path.name: path.read_text().replace("*, R,", "*, L,").replace("L1", "R")
        for path in labels.glob("47/*")
    }
    assert (output_directory / "47" / "description.txt").read_text().strip() == "highway,night,heavysnow"
    marker = json.loads((output_directory / "simulated.json").read_text())
    assert marker["tracks"] == "kradar"
    assert "CC BY-NC-ND" in marker["licence"]
    rates_mps = [
        float(row["radial_relative_mps"])
        for row in read_truth_table(output_directory, "tracks")
        if row["track"] == "7"
    ]
    # Raw label differences give -11 and -14. Smoothing fixes the endpoints, so jitter remains there.
    assert rates_mps[2:-2] == pytest.approx([-12] * 8, abs=0.3)
    assert rates_mps == pytest.approx([-12] * 12, abs=0.9)


def test_poses_are_used_unless_kradar_flags_them(labels, tmp_path):
    poses = np.tile(np.eye(4)[:3].ravel(), (len(RADAR_INDICES), 1))
    poses[:, 3] = 0.3 * (np.array(RADAR_INDICES) - 40)
    (tmp_path / "odometry").mkdir()
    for sequence in (42, 47):
        np.savetxt(tmp_path / "odometry" / f"gt_{sequence}.txt", poses)
    simulate_kradar(tmp_path / "out", tracks=labels, poses=tmp_path / "odometry", **FAST_OPTIONS)
    speeds = {
        (row["frame"][:2], round(float(row["ego_speed_mps"]), 1))
        for row in read_truth_table(tmp_path / "out", "frames")
    }
    assert speeds == {("42", 3.0), ("47", 20.0)}


def test_invalid_track_inputs_are_rejected(labels, tmp_path):
    write_labels(labels / "3", [40, 30_000])
    for output_directory, options, message in (
        (tmp_path / "out", {"sequences": [9]}, "no labels of sequence 9"),
        (tmp_path / "out", {"sequences": [3]}, "over the limit"),
        (tmp_path / "out", {"poses": labels}, "no poses"),
        (labels / "out", {}, "inside the dataset"),
    ):
        with pytest.raises(UserError, match=message):
            simulate_kradar(output_directory, tracks=labels, **options, **FAST_OPTIONS)
        assert not output_directory.exists()
