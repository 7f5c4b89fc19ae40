import shutil
from pathlib import Path

import numpy as np
import pytest

from dopplerlens.core import open_project
from dopplerlens.core.evaluation.model_proposals import build_pixel_answer, predict_window
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.radar.associations import ReturnKind
from dopplerlens.core.radar.proposer import Proposer, assign_returns_by_score
from dopplerlens.core.scenes.predictions import ScenePrediction

CENTRES_M = np.array([[40, 0.8, 0], [12, 0, 0], [20, -6, 0.0]])


class FixedSceneModel:
    """Model stub that predicts a far car, a near car that mostly occludes it, and a low score."""

    def predict_scene(self, sweeps, period_mps, language=True):
        score, speeds_mps, weights = np.array([[0.9, 0.8, 0.1], [3, -5, 9], [0.2, 0.7, 0.1]])
        return ScenePrediction(
            {"direct": {"risk": "high"}}, CENTRES_M, score, speeds_mps, ["sedan"] * 3, weights
        )


def load_first_scene(data, directory):
    dataset = open_project(data, directory).dataset
    return dataset, next(dataset.drives(dataset.scenes[:1]))


def test_low_score_centre_gets_only_returns_outside_confident_centres():
    returns_m, centres_m = (
        np.array([[13, 0, 0], [16, 0, 0], [30, 0, 0.0]]),
        np.array([[13, 0, 0], [10, 0, 0.0]]),
    )
    assert assign_returns_by_score(returns_m, centres_m, np.array([0.1, 0.9])).tolist() == [1, 0, -1]
    assert assign_returns_by_score(returns_m, centres_m, np.array([np.nan, 0.9])).tolist() == [0, 0, -1]


def test_pixel_gets_the_nearest_confident_object_on_its_ray(simulated_kradar, tmp_path):
    dataset, scene_data = load_first_scene(simulated_kradar, tmp_path)
    proposer, frame = Proposer(dataset), scene_data.frames[10]
    radar_record, camera_record = proposer.get_primary_record(frame), frame.camera_records[dataset.cameras[0]]
    prediction = predict_window(
        FixedSceneModel(), "runs/mine", proposer.build_window(scene_data, radar_record, 100), language=False
    )

    def query_point(*xyz_m):
        camera_xyz_m = transform_points(
            invert_pose(camera_record.world_from_camera) @ radar_record.world_from_radar,
            np.array([xyz_m], float),
        )
        return build_pixel_answer(
            "mine", prediction, camera_record, *camera_record.camera.project_points(camera_xyz_m)[0]
        )

    rear = query_point(10, 0.5, -0.4)
    assert rear.radial_relative_mps == -5 and rear.evidence["proposal"]["weight"] == 0.7
    assert rear.radial_ground_mps == pytest.approx(radar_record.local_velocity_mps[0] - 5, abs=0.01)
    assert rear.ego_speed_mps is None and rear.evidence["scene"] == {"direct": {"risk": "high"}}
    assert query_point(*CENTRES_M[0]).radial_relative_mps == 3
    assert query_point(*CENTRES_M[2]).radial_relative_mps is None and query_point(12, 0, 4).motion is None
    proposals = prediction.associations
    assert (proposals.proposal_indices == 2).any() and (
        proposals.classify_returns("relative")[proposals.proposal_indices == 2] == ReturnKind.UNASSIGNED
    ).all()


def test_stepping_reads_every_file_once_and_a_window_starts_after_a_corrupt_file(simulated_kradar, tmp_path):
    dataset, scene_data = load_first_scene(
        shutil.copytree(simulated_kradar, tmp_path / "data"), tmp_path / "project"
    )
    read_paths = []

    class RecordingDataset:
        def __getattr__(self, name):
            return getattr(dataset, name)

        def read_sweep(self, radar_record):
            read_paths.append(radar_record.path)
            return dataset.read_sweep(radar_record)

    proposer, radar_records = Proposer(RecordingDataset()), scene_data.radar_records[dataset.radars[0]]
    for radar_record in radar_records[9:]:
        assert len(proposer.build_window(scene_data, radar_record, 100).sweeps) == 10
        proposer.associate_baseline(scene_data, radar_record)
    assert read_paths == [radar_record.path for radar_record in radar_records]
    Path(radar_records[6].path).write_bytes(b"damaged")
    sweeps = Proposer(dataset).build_window(scene_data, radar_records[9], 100).sweeps
    assert [sweep.timestamp_us for sweep in sweeps] == [
        radar_record.timestamp_us for radar_record in radar_records[7:10]
    ]
