from dopplerlens.core import open_project
from dopplerlens.core.datasets.summary import summarize_dataset
from dopplerlens.core.simulator.simulation import simulate_kradar


def test_simulated_download_opens_completely_with_confirmed_doppler(tmp_path):
    simulate_kradar(tmp_path / "data", scenes=3, seconds=3, points=2000, images=False)
    summary = summarize_dataset(open_project(tmp_path / "data").dataset)
    assert (summary.simulated, summary.frames, summary.limits) == (True, 90, {})
    assert summary.doppler_check.verdict == "confirmed"
