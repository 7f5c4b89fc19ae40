import numpy as np
from support.data import load_scene_data

from dopplerlens.core.datasets.records import build_sweep
from dopplerlens.core.datasets.summary import estimate_doppler_ego_speed_mps


def test_doppler_ego_speed_is_nan_when_derived_from_poses(project, monkeypatch):
    dataset, frame = project.dataset, load_scene_data(project).frames[1]
    assert abs(estimate_doppler_ego_speed_mps(dataset, frame) - frame.ego_speed_mps) < 0.5
    radar_record = frame.radar_records[dataset.radars[0]]
    sweep = dataset.read_sweep(radar_record)
    derived = build_sweep(sweep.xyz_m, sweep.radial_relative_mps, radar_record.local_velocity_mps)
    monkeypatch.setattr(dataset, "read_sweep", lambda _: derived)
    assert np.isnan(estimate_doppler_ego_speed_mps(dataset, frame))
