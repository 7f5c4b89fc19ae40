import numpy as np
import pytest
import torch
from msgspec import structs
from support.data import load_labelled_frame
from support.training import run_jobs_in_process, train_tiny_model

from dopplerlens.core import open_project
from dopplerlens.core.evaluation.model_card import find_card
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.snapshots.dense_snapshot import read_dense_labels
from dopplerlens.core.snapshots.pixel_snapshot import open_label_snapshot
from dopplerlens.training.compact.dense_model import _fit_box_flow
from dopplerlens.training.compact.dense_module import DenseTrainingModule
from dopplerlens.training.compact.kind import CompactRecipe
from dopplerlens.training.runs import load_network
from dopplerlens.training.star.examples import ExampleSampler


@pytest.fixture(scope="module")
def dense_run(simulated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dense")
    with pytest.MonkeyPatch.context() as patch, run_jobs_in_process():
        patch.setenv("DOPPLERLENS_HOME", str(directory / "home"))
        project = open_project(simulated, directory / "project")
        return train_tiny_model(project, directory / "run", dense=True, steps=2, accumulate=1, scored=2)


def test_dense_model_answers_every_row_with_a_vector_that_gives_its_radial_velocity(project, dense_run):
    labelled = load_labelled_frame(project)
    question = question_at(labelled.scene_data, labelled.frame.id, labelled.shot, 160, 2, "ground")
    motion_map = load_network(str(dense_run), "cpu").predict_motion_map(question.clip)
    cells = motion_map.cells.copy()
    cells[0] = 5  # every cell moves
    sky, centre = structs.replace(motion_map, cells=cells).answer(
        [question, structs.replace(question, v=100)]
    )
    assert sky.evidence["supervised"] and sky.speed_mps == pytest.approx(
        np.hypot(sky.velocity_x_mps, sky.velocity_y_mps), abs=0.01
    )
    assert centre.radial_ground_mps == pytest.approx(centre.velocity_x_mps, rel=0.05, abs=0.1)
    (without_intervals,) = structs.replace(motion_map, has_intervals=False).answer([question])
    assert (
        sky.radial_interval_mps
        and without_intervals.radial_interval_mps is without_intervals.ego_interval_mps is None
    )
    assert "calibrated on other data" in without_intervals.note


def test_intervals_are_valid_only_on_the_data_of_their_calibration(project, dense_run):
    card = structs.replace(find_card(dense_run), simulated=False)
    assert card.is_in_domain(project.dataset)
    unrelated_card = structs.replace(card, trained_on=("other",), calibrated_on=())
    assert not unrelated_card.is_in_domain(project.dataset)
    assert structs.replace(unrelated_card, simulated=True).is_in_domain(project.dataset)


def test_pixel_targets_are_mirrored_and_time_scaled_with_their_images(dense_run):
    snapshot = open_label_snapshot(dense_run / "labels")
    module = DenseTrainingModule(dense_run, snapshot, CompactRecipe(), read_dense_labels(snapshot.directory))
    samples = snapshot.get_samples("train")[:1]
    batch = dict.fromkeys(("grid_x", "grid_y", "motion"), torch.zeros(1, 1)) | {
        "time_scale": torch.ones(1, 1)
    }
    plain, augmented = (
        module.add_training_targets(batch | changes, samples, torch.tensor([False]), np.random.default_rng(0))
        for changes in ({}, {"mirror_sign": torch.tensor(-1), "time_scale": torch.full((1, 1), 2.0)})
    )
    assert plain["velocity_z_mps"].nan_to_num().abs().max() > 1
    for key, expected in {
        "pixel_x": -plain["pixel_x"],
        "to_left": plain["to_right"],
        "velocity_x_mps": -plain["velocity_x_mps"] / 2,
        "velocity_z_mps": plain["velocity_z_mps"] / 2,
    }.items():
        torch.testing.assert_close(augmented[key], expected, equal_nan=True)


def test_box_flow_fit_recovers_scale_and_shift_and_ignores_unweighted_samples():
    x, y = torch.rand(2, 1, 1, 16, generator=torch.manual_seed(0)) * 0.1
    shift_x, shift_y = -0.2 * x + 0.03, -0.2 * y
    shift_x[..., 0] = 1
    box_flow = _fit_box_flow((torch.arange(16) > 0) / 15, x, y, shift_x, shift_y)
    assert float(box_flow.scale) == pytest.approx(0.8, abs=1e-3)
    assert float(box_flow.previous_x - 0.8 * box_flow.x) == pytest.approx(0.03, abs=1e-4)


def test_star_draws_training_pixels_from_the_dense_labels(dense_run):
    snapshot = open_label_snapshot(dense_run / "labels")
    radar_pixels = {
        tuple(uv)
        for split in ("train", "val")
        for sample in snapshot.get_samples(split)
        for uv in snapshot.get_labels(sample).uv.tolist()
    }
    moved_counts = {}
    for split in ("train", "val"):
        sampler, rng = ExampleSampler(snapshot, split, ["radial"], 8), np.random.default_rng(0)
        questions = [example.question for _ in range(4) for example in sampler.sample_examples(rng)]
        moved_counts[split] = sum((question.u, question.v) not in radar_pixels for question in questions)
    assert moved_counts["train"] > 4 and moved_counts["val"] == 0
