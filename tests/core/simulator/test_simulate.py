import json
import subprocess
import sys

import pytest

from dopplerlens.core.simulator import recording, simulate_nuscenes
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Cancelled

SMALL_OPTIONS = {"scenes": 1, "seed": 7, "seconds": 1, "image_width": 96}


def read_files(root):
    return {
        path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }


def parse_table(files, name):
    return json.loads(files[f"v1.0-mini/{name}.json"])


def simulate_and_read(output_directory, **options):
    simulate_nuscenes(output_directory, **SMALL_OPTIONS | options)
    return read_files(output_directory)


@pytest.fixture(scope="module")
def reference_files(tmp_path_factory):
    return simulate_and_read(tmp_path_factory.mktemp("empty"))


@pytest.fixture
def with_workers(monkeypatch):
    monkeypatch.setattr(recording, "_MIN_PIXELS_PER_WORKER", 10_000)


def test_a_seed_gives_the_same_bytes_in_worker_processes(reference_files, tmp_path, with_workers):
    assert simulate_and_read(tmp_path / "again") == reference_files


def test_scene_does_not_depend_on_the_scene_count(reference_files, tmp_path):
    two_scene_files = simulate_and_read(tmp_path / "more", scenes=2)
    for name, content in reference_files.items():
        if name.startswith("truth"):
            assert two_scene_files[name].startswith(content)
        elif not name.startswith("v1.0-mini"):
            assert two_scene_files[name] == content
    for name in ("sample", "sample_data", "sample_annotation", "ego_pose"):
        assert parse_table(two_scene_files, name)[: len(parse_table(reference_files, name))] == parse_table(
            reference_files, name
        )


def test_another_seed_shares_no_tokens(reference_files, tmp_path):
    other = simulate_and_read(tmp_path / "other", seed=8)
    for name in ("scene", "log", "sample", "sample_data", "instance", "sample_annotation"):
        assert not {row["token"] for row in parse_table(reference_files, name)} & {
            row["token"] for row in parse_table(other, name)
        }


def test_sensor_options_leave_the_keyframes_as_they_are(reference_files, tmp_path):
    files = simulate_and_read(tmp_path / "options", camera_sweeps=2, corner_radars=False)
    assert [sensor["channel"] for sensor in parse_table(files, "sensor")] == ["CAM_FRONT", "RADAR_FRONT"]
    assert sum(name.startswith("sweeps/CAM_FRONT/") for name in files) == 2
    assert all(
        reference_files[name] == content for name, content in files.items() if name.startswith("samples/")
    )


def test_progress_rises_to_one(tmp_path):
    fractions = []
    simulate_and_read(tmp_path / "data", progress=lambda _, fraction: fractions.append(fraction))
    assert fractions == [0, 0.5, 1]


@pytest.mark.filterwarnings("error::UserWarning")
def test_cancelling_leaves_nothing(tmp_path, with_workers):
    def cancel_simulation(_, fraction):
        if fraction > 0.1:
            raise Cancelled

    with pytest.raises(Cancelled):
        simulate_and_read(tmp_path / "data", seconds=8, progress=cancel_simulation)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "option",
    [
        {"scenes": 0},
        {"scenes": 1.5},
        {"seed": -1},
        {"seconds": 0.2},
        {"seconds": float("nan")},
        {"image_width": 8},
        {"image_width": 100_000},
        {"camera_sweeps": -1},
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, option):
    with pytest.raises(UserError, match="must be"):
        simulate_and_read(tmp_path / "data", **option)
    assert not list(tmp_path.iterdir())


def test_existing_files_are_not_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for output_directory in (tmp_path, tmp_path / "notes.txt", tmp_path / "notes.txt" / "data"):
        with pytest.raises(UserError):
            simulate_and_read(output_directory)
    assert read_files(tmp_path) == {"notes.txt": b"mine"}


def test_working_directory_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="current directory"):
        simulate_and_read(tmp_path)


def test_open3d_import_failure_is_reported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "open3d", None)
    with pytest.raises(UserError, match="Open3D"):
        simulate_and_read(tmp_path / "data")


def test_importing_does_not_load_open3d():
    code = "import sys, dopplerlens.core.simulator; sys.exit('open3d' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
