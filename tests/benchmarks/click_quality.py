"""Score a model's answers to seeded clicks on the first camera against the dataset's 3D boxes.

PYTHONPATH=tests python tests/benchmarks/click_quality.py DATA [--model M] [--answer-from DATA] [--seed N]

Each frame gets three clicks on each vehicle and moving pedestrian within 60 m, less those that another box
occludes, and three on the road. An answer is correct within 1 m/s radially, or 0.5 m/s on a pedestrian.
Walls and trees are not annotated and boxes have errors, so a perfect score is not attainable.
"""

import argparse
import csv
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from support.data import read_csv

from dopplerlens.core import LabelSettings, open_project
from dopplerlens.core.datasets.sensor_files import has_image
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import compute_radial_speed
from dopplerlens.core.radar import visibility
from dopplerlens.training.querying import query_pixels

CLICKS_PER_OBJECT = 3
ROAD_CLICKS_PER_FRAME = 3
MAX_RANGE_M = 60.0
MIN_DEPTH_M = 1.0
IMAGE_MARGIN_PX = 5
INNER_BOX_FRACTION = 0.6  # of each side; an object rarely fills the corners of its box
ROAD_BOUNDS_M = ((7, -3, 0), (30, 3, 0))  # in the ego frame
ROAD_CLEARANCE_M = 0.3  # between a road click's ray and any box
MIN_MOVING_VEHICLE_MPS = 1.0
MAX_STATIONARY_VEHICLE_MPS = 0.3
MIN_MOVING_PEDESTRIAN_MPS = 0.5
RADIAL_TOLERANCES_MPS = {
    "Moving vehicles": 1.0,
    "Stationary vehicles": 1.0,
    "Moving pedestrians": 0.5,
    "Road": 1.0,
}
THRESHOLD_GRID = {
    "_MIN_MOVING_PROBABILITY": (0.1, 0.2, 0.4),
    "_RIVAL_RATIO": (1.0, 2.0),
    "_PEDESTRIAN_MARGIN_M": (0.0, 0.5),
}
ANSWER_COLUMNS = (
    "radial_ground_mps",
    "radial_low_mps",
    "radial_high_mps",
    "velocity_x_mps",
    "velocity_y_mps",
)


class Click(NamedTuple):
    """A pixel, and the motion over ground of what it shows."""

    scene: str
    frame: str
    u: float
    v: float
    group: str  # a key of `RADIAL_TOLERANCES_MPS`
    radial_mps: float
    velocity_mps: complex  # x + iy in the ego frame


def get_click_group(category, speed_mps):
    """Return the group of a box with a nuScenes `category`, or None if its class or motion is in doubt."""
    if category.startswith("human") and speed_mps > MIN_MOVING_PEDESTRIAN_MPS:
        return "Moving pedestrians"
    if category.startswith("vehicle") and "cycle" not in category:
        if speed_mps > MIN_MOVING_VEHICLE_MPS:
            return "Moving vehicles"
        if speed_mps < MAX_STATIONARY_VEHICLE_MPS:
            return "Stationary vehicles"
    return None


def project_clicks(camera_record, world_m):
    """Return the (N, 2) pixels of (N, 3) points, and the mask of those in range and inside the margin."""
    camera = camera_record.camera
    in_camera_m = transform_points(invert_pose(camera_record.world_from_camera), world_m)
    uv = camera.project_points(in_camera_m)
    is_inside = (uv > IMAGE_MARGIN_PX) & (uv < np.array([camera.width, camera.height]) - IMAGE_MARGIN_PX)
    is_in_range = (in_camera_m[:, 2] > MIN_DEPTH_M) & (np.linalg.norm(in_camera_m, axis=1) < MAX_RANGE_M)
    return uv.round(1), is_inside.all(axis=1) & is_in_range


def sample_object_clicks(frame, camera_record, radar_record, boxes, rng):
    camera_m = camera_record.world_from_camera[:3, 3]
    box_indices = np.arange(len(boxes)).repeat(CLICKS_PER_OBJECT)
    in_box_m = rng.uniform(-0.5, 0.5, (len(box_indices), 3)) * INNER_BOX_FRACTION * boxes.size_m[box_indices]
    world_m = np.matvec(boxes.world_from_box[box_indices, :3, :3], in_box_m) + boxes.centres_m[box_indices]
    uv, is_valid = project_clicks(camera_record, world_m)
    entry_fractions = boxes.compute_entry_distances(camera_m, world_m - camera_m)
    is_unoccluded = (entry_fractions.argmin(axis=0) == box_indices) & np.isfinite(entry_fractions.min(axis=0))
    for index in np.flatnonzero(is_valid & is_unoccluded):
        box_index = box_indices[index]
        velocity_mps = boxes.velocity_mps[box_index]
        if group := get_click_group(boxes.categories[box_index], np.hypot(*velocity_mps[:2])):
            surface_m = camera_m + (world_m[index] - camera_m) * entry_fractions[box_index, index]
            offset_m = surface_m - radar_record.world_from_radar[:3, 3]
            (radial_mps,) = compute_radial_speed(offset_m[None], velocity_mps[None])
            ego_velocity_mps = complex(*velocity_mps @ frame.world_from_ego[:3, :2])
            yield Click(frame.scene, frame.id, *uv[index], group, radial_mps, ego_velocity_mps)


def sample_road_clicks(frame, camera_record, boxes, rng):
    camera_m = camera_record.world_from_camera[:3, 3]
    world_m = transform_points(frame.world_from_ego, rng.uniform(*ROAD_BOUNDS_M, (ROAD_CLICKS_PER_FRAME, 3)))
    uv, is_valid = project_clicks(camera_record, world_m)
    padded_boxes = replace(boxes, size_m=boxes.size_m + 2 * ROAD_CLEARANCE_M)
    is_clear = np.isinf(padded_boxes.compute_entry_distances(camera_m, world_m - camera_m)).all(axis=0)
    for u, v in uv[is_valid & is_clear]:
        yield Click(frame.scene, frame.id, u, v, "Road", 0.0, 0j)


def sample_clicks(dataset, seed, needs_image):
    """Return the clicks of every annotated frame, or with `needs_image` of those whose image is on disk."""
    rng = np.random.default_rng(seed)
    camera = dataset.cameras[0]
    radar = dataset.get_facing_radars(camera)[0]
    clicks = []
    for scene_data in dataset.drives(dataset.scenes):
        for frame in scene_data.frames:
            camera_record = frame.camera_records.get(camera)
            if not (frame.boxes and camera_record and radar in frame.radar_records):
                continue
            boxes = frame.boxes.extrapolate_to(camera_record.timestamp_us)
            frame_clicks = [
                *sample_object_clicks(frame, camera_record, frame.radar_records[radar], boxes, rng),
                *sample_road_clicks(frame, camera_record, boxes, rng),
            ]
            if not needs_image or has_image(camera_record):
                clicks += frame_clicks
    return clicks


def answer_clicks(project, model, clicks, directory):
    """Return the (N, 5) `ANSWER_COLUMNS` that `query --pixels` gives for `clicks`; NaN where empty."""
    with (directory / "clicks.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [(index, click.frame, click.u, click.v) for index, click in enumerate(clicks)]
        csv.writer(file).writerows([("id", "frame", "u", "v"), *rows])
    query_pixels(
        project, directory / "clicks.csv", directory / "answers.csv", model, settings=LabelSettings()
    )
    rows = read_csv(directory / "answers.csv")
    return np.array([[row[name] or "nan" for name in ANSWER_COLUMNS] for row in rows], float)


def format_scores(clicks, answers):
    """Return the table cells for `clicks`. An absent velocity vector counts as zero in the median error."""
    radial_mps, low_mps, high_mps, velocity_x_mps, velocity_y_mps = answers.T
    expected_mps = np.array([click.radial_mps for click in clicks])
    is_answered = np.isfinite(radial_mps)
    is_correct = np.abs(radial_mps - expected_mps) <= [RADIAL_TOLERANCES_MPS[click.group] for click in clicks]
    velocity_mps = np.nan_to_num(velocity_x_mps + 1j * velocity_y_mps)
    velocity_errors_mps = np.abs(velocity_mps - [click.velocity_mps for click in clicks])
    is_covered = ((low_mps <= expected_mps) & (expected_mps <= high_mps))[np.isfinite(low_mps)]
    return [
        f"{len(clicks):,}",
        *(f"{mask.mean():.3f}" for mask in (is_correct, is_answered & ~is_correct, ~is_answered)),
        f"{np.median(velocity_errors_mps):.2f}",
        f"{is_covered.mean():.1%} of {len(is_covered):,}" if len(is_covered) else "none",
    ]


def print_scores(clicks, answers):
    print(
        "| Scene | Clicks on | Count | Correct | Wrong | Unanswered | Median vector error | In 90% interval |"
    )
    print("|---" * 8 + "|")
    scenes = np.array([click.scene for click in clicks])
    groups = np.array([click.group for click in clicks])
    scene_masks = {"All": np.ones(len(clicks), bool)} | {name: scenes == name for name in np.unique(scenes)}
    group_masks = {name: groups == name for name in RADIAL_TOLERANCES_MPS} | {"Any object": groups != "Road"}
    for scene, is_in_scene in scene_masks.items():
        for group, is_in_group in group_masks.items():
            if len(indices := np.flatnonzero(is_in_scene & is_in_group)):
                cells = format_scores([clicks[index] for index in indices], answers[indices])
                print(f"| {' | '.join([scene, group, *cells])} |")


def answer_leaving_one_scene_out(project, clicks, directory):
    """Answer each scene's clicks with the thresholds that score best on the other scenes.

    The score is the mean over the groups of the correct fraction minus twice the wrong fraction.
    """
    expected_mps = np.array([click.radial_mps for click in clicks])
    tolerances_mps = [RADIAL_TOLERANCES_MPS[click.group] for click in clicks]
    scenes, groups = (np.array([getattr(click, name) for click in clicks]) for name in ("scene", "group"))
    grid_answers = []
    for values in product(*THRESHOLD_GRID.values()):
        with patch.multiple(visibility, **dict(zip(THRESHOLD_GRID, values, strict=True))):
            grid_answers.append(answer_clicks(project, "radar", clicks, directory))
    errors_mps = np.abs(np.array(grid_answers)[..., 0] - expected_mps)
    scores = (errors_mps <= tolerances_mps) - 2.0 * (errors_mps > tolerances_mps)
    answers = np.empty_like(grid_answers[0])
    for scene in np.unique(scenes):
        totals = sum(
            scores[:, (scenes != scene) & (groups == group)].mean(axis=1) for group in np.unique(groups)
        )
        answers[scenes == scene] = grid_answers[totals.argmax()][scenes == scene]
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A dataset with poses, and boxes of nuScenes' categories.")
    parser.add_argument("--model", default="radar")
    parser.add_argument("--answer-from", type=Path, help="A copy of the dataset, such as one without boxes.")
    parser.add_argument(
        "--project", type=Path, help="The project that answers, for its masks. By default a new one."
    )
    parser.add_argument("--with-image", action="store_true", help="Only frames whose image is on disk.")
    parser.add_argument("--leave-one-out", action="store_true", help="Refit the radar thresholds per scene.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        dataset = open_project(arguments.data, directory / "annotated").dataset
        if not (clicks := sample_clicks(dataset, arguments.seed, arguments.with_image)):
            parser.error(f"{arguments.data} has no annotated frame to click on.")
        project = open_project(
            arguments.answer_from or arguments.data, arguments.project or directory / "project"
        )
        if arguments.leave_one_out:
            print_scores(clicks, answer_leaving_one_scene_out(project, clicks, directory))
        else:
            print_scores(clicks, answer_clicks(project, arguments.model, clicks, directory))


if __name__ == "__main__":
    main()
