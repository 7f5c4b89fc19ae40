"""Tests of simulated K-Radar files, read with K-Radar's conventions and with the dataset reader."""

import csv
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import open_project
from dopplerlens.core.simulator import simulate_kradar
from dopplerlens.core.simulator.kradar import recording
from dopplerlens.core.simulator.kradar.sequence import generate_sequence
from dopplerlens.core.simulator.world.actors import Traffic
from dopplerlens.core.simulator.world.drive import DriveKey
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Cancelled

PERIOD_MPS = 3.865182
RADAR_OFFSET_M = np.array([-2.54, 0.3, 0.7])
FAST_OPTIONS = {"scenes": 1, "seconds": 1, "points": 500, "images": False}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("kradar")
    simulate_kradar(root, scenes=5, seed=0, seconds=1.5, images=False)
    return root


def wrap_doppler(speed_mps):
    return (speed_mps + PERIOD_MPS / 2) % PERIOD_MPS - PERIOD_MPS / 2


def read_files(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def iter_frames(root, sequence="*"):
    """Yield each frame's id, points and label rows."""
    for path in sorted(root.glob(f"kradar_revised_label_v2_1/KRadar_revised_visibility/{sequence}/*.txt")):
        number = path.parent.name
        radar = path.name[:5]
        rows = [line.split(", ") for line in path.read_text().splitlines()[1:]]
        yield f"{number}/{radar}", np.load(root / "pc1p" / number / f"rpc_{radar}.npy"), rows


def read_true_rates(root):
    rows = csv.DictReader((root / "truth" / "tracks.csv").read_text().splitlines())
    return {(row["frame"], row["track"]): float(row["radial_relative_mps"]) for row in rows}


def select_points_in_box(points, row):
    box = np.array(row[4:], float)
    local_m = Rotation.from_euler("z", -box[3], degrees=True).apply(points[:, :3] - box[:3] - RADAR_OFFSET_M)
    return points[(np.abs(local_m) < box[4:] + 0.7).all(axis=1)]


def find_largest_component_centroid(is_changed):
    *_, stats, centroids_px = cv2.connectedComponentsWithStats(is_changed.astype(np.uint8))
    return centroids_px[1 + stats[1:, cv2.CC_STAT_AREA].argmax()]


def test_points_are_cells_of_the_real_grid(root):
    _, points, _ = next(iter_frames(root))
    x, y, z, power, stored_mps, *_, range_bin, azimuth_bin, elevation_bin = points.T
    range_m, azimuth, elevation = range_bin * 0.462890625, *np.radians([azimuth_bin - 53, elevation_bin - 18])
    assert points.shape == (10_135, 11)
    assert x == pytest.approx(range_m * np.cos(elevation) * np.cos(azimuth), abs=1e-3)
    assert y == pytest.approx(-range_m * np.cos(elevation) * np.sin(azimuth), abs=1e-3)
    assert z == pytest.approx(-range_m * np.sin(elevation), abs=1e-3)
    assert stored_mps / 0.060393476 == pytest.approx(np.rint(stored_mps / 0.060393476), abs=1e-3)
    assert np.abs(stored_mps).max() < PERIOD_MPS / 2
    assert 0.02 < power.min() < 1 < power.max()


def test_doppler_is_the_wrapped_rate_plus_half_a_period(root):
    truth = read_true_rates(root)
    rates_mps = []
    stored_mps = []
    for frame, points, rows in iter_frames(root):
        for row in rows:
            if row[3] != "Pedestrian" and len(box_points := select_points_in_box(points, row)) > 10:
                rates_mps.append(truth[frame, row[2]])
                stored_mps.append(box_points[box_points[:, 3].argmax(), 4])
    rates_mps = np.array(rates_mps)
    assert rates_mps.min() < -30 < 15 < rates_mps.max()
    assert np.median(np.abs(wrap_doppler(stored_mps - rates_mps - PERIOD_MPS / 2))) < 0.2
    assert np.median(np.abs(wrap_doppler(stored_mps + rates_mps - PERIOD_MPS / 2))) > 0.5


def test_the_truth_is_the_slope_of_the_labelled_range(root):
    truth = read_true_rates(root)
    frames = list(iter_frames(root, 2))
    ranges_m = [
        {row[2]: np.linalg.norm(np.array(row[4:7], float) + RADAR_OFFSET_M) for row in rows}
        for *_, rows in frames
    ]
    times_s = np.loadtxt(root / "2" / "time_info" / "os2-64.txt", delimiter=",", usecols=1)
    # Within 15 m, a passing car's range is too nonlinear for a finite difference.
    persistent_tracks = [
        track for track, range_m in ranges_m[6].items() if range_m > 15 and track in ranges_m[4]
    ]
    assert persistent_tracks
    for track in persistent_tracks:
        slope_mps = (ranges_m[6][track] - ranges_m[4][track]) / (times_s[6] - times_s[4])
        assert truth[frames[5][0], track] == pytest.approx(slope_mps, abs=0.3)


def test_visibility_flags_match_the_points_in_the_box(root):
    has_points = {"R": [], "L": []}
    for _, points, rows in iter_frames(root):
        for row in rows:
            has_points[row[1]].append(len(select_points_in_box(points, row)) > 0)
    assert np.mean(has_points["R"]) > 0.95
    assert np.mean(has_points["L"]) < 0.4


def test_strong_return_spreads_its_doppler_along_an_arc(root):
    points = max((points for _, points, _ in iter_frames(root, 2)), key=lambda points: points[:, 3].max())
    peak = points[points[:, 3].argmax()]
    arc = points[
        (points[:, 8] == peak[8]) & (points[:, 10] == peak[10]) & (np.abs(points[:, 9] - peak[9]) > 10)
    ]
    assert len(arc) > 40
    assert np.median(arc[:, 4]) == pytest.approx(peak[4], abs=0.3)


def test_the_reader_finds_the_weathers_and_speeds(root, tmp_path):
    dataset = open_project(root, tmp_path / "project").dataset
    assert dataset.simulated
    assert [scene.conditions[-1] for scene in dataset.scenes] == [
        "clear",
        "night",
        "rain",
        "fog",
        "heavy snow",
    ]
    truth = dict(csv.reader((root / "truth" / "frames.csv").read_text().splitlines()))
    for scene_data in dataset.drives(dataset.scenes):
        assert scene_data.frames[7].ego_speed_mps == pytest.approx(
            float(truth[scene_data.frames[7].id]), abs=0.1
        )


def test_stereo_images_match_the_calibration_file(tmp_path):
    sequence = generate_sequence(DriveKey(0, 0, 1.0))
    frame_plan = sequence.frames[0]
    car = min(
        (label for label in frame_plan.labels if label.category == "Sedan" and label.centre_m[0] > 10),
        key=lambda label: label.centre_m[0],
    )
    actors = list(sequence.drive.traffic.actors)
    actors[car.actor] = replace(actors[car.actor], present=~actors[car.actor].present)
    pairs = []
    for simulated_drive in (sequence.drive, replace(sequence.drive, traffic=Traffic(actors))):
        one_frame = replace(
            sequence,
            drive=replace(simulated_drive, weather=replace(simulated_drive.weather, sun=None)),
            frames=[frame_plan],
        )
        list(recording.record_sequences(tmp_path, [one_frame], 1, 100, images=True))
        pairs.append(cv2.imread(str(tmp_path / f"1/cam-front/cam-front_{frame_plan.camera_index:05d}.png")))
    assert pairs[0].shape == (720, 2560, 3)

    calibration = yaml.safe_load((tmp_path / "resources/cam_calib/calib_seq_v2/seq_01/cam_1.yml").read_text())
    roll, pitch, yaw = (
        Rotation.from_euler(axis, calibration[f"{name}_ldr2cam"], degrees=True)
        for axis, name in zip("xyz", ("roll", "pitch", "yaw"), strict=True)
    )
    camera_xyz_m = (roll * pitch * yaw).apply(car.centre_m) + [
        calibration[f"{axis}_ldr2cam"] for axis in "xyz"
    ]
    file_matrix = np.array(
        [[calibration["fx"], 0, calibration["px"]], [0, calibration["fy"], calibration["py"]], [0, 0, 1]]
    )
    distortion = np.array([calibration[f"k{order}"] for order in range(1, 6)])
    camera_matrix, _ = cv2.getOptimalNewCameraMatrix(file_matrix, distortion, (1280, 720), 0)
    expected_px = (camera_matrix @ camera_xyz_m)[:2] / camera_xyz_m[2]
    left_px, right_px = (
        find_largest_component_centroid(view_mask)
        for view_mask in np.hsplit(cv2.absdiff(*pairs).max(axis=2) > 12, 2)
    )
    assert left_px == pytest.approx(expected_px, abs=10)
    assert left_px[0] - right_px[0] == pytest.approx(calibration["fx"] * 0.12 / camera_xyz_m[2], abs=1.5)


def test_parallel_chunks_produce_identical_bytes(tmp_path, monkeypatch):
    simulate_kradar(tmp_path / "whole", **FAST_OPTIONS)
    monkeypatch.setattr(recording, "_FRAMES_PER_JOB", 3)
    simulate_kradar(tmp_path / "parts", **FAST_OPTIONS)
    assert read_files(tmp_path / "parts") == read_files(tmp_path / "whole")


def test_id_depends_on_the_settings_and_dense_sweeps_have_unique_cells(tmp_path):
    changes = [{}, {"seed": 1}, {"seconds": 1.1}, {"points": 150_000}]
    for number, change in enumerate(changes):
        simulate_kradar(tmp_path / str(number), **FAST_OPTIONS | change)
    assert len({json.loads(path.read_text())["id"] for path in tmp_path.glob("*/simulated.json")}) == len(
        changes
    )
    assert len(np.unique(np.load(next(tmp_path.glob("3/pc15p/1/*")))[:, 8:], axis=0)) == 150_000


def test_cancelling_leaves_nothing(tmp_path):
    def cancel_simulation(_, fraction):
        if fraction:
            raise Cancelled

    with pytest.raises(Cancelled):
        simulate_kradar(tmp_path / "out", **FAST_OPTIONS, progress=cancel_simulation)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ("--points 500", "--format kradar"),
        ("--format kradar --image-width 640", "Leave out"),
        ("--format kradar --points 5", "must be"),
        ("--format kradar --sequence 3", "--tracks"),
        ("--format kradar --tracks labels --scenes 2", "--sequence"),
    ],
)
def test_incompatible_options_are_rejected(tmp_path, options, hint):
    error = CliRunner().invoke(app, ["simulate", str(tmp_path / "out"), *options.split()]).exception
    assert isinstance(error, UserError)
    assert hint in str(error)


def test_simulated_labels_are_rejected_as_real_kradar_tracks(root, tmp_path):
    with pytest.raises(UserError, match="not the real"):
        simulate_kradar(tmp_path / "out", tracks=root, images=False)
