"""Fuzz tests: a dataset with one corrupt file loads valid data or raises `UserError`."""

import json
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from scipy.io import savemat
from support import kradar_files as kradar
from support.corruption import corrupt_bytes, make_corruption_strategy, make_fuzz_settings
from support.data import edit_table, load_scene_data
from support.logs import write_log
from support.truckscenes import convert_to_truckscenes

from dopplerlens.core import LabelSettings, UserError, open_project
from dopplerlens.core.datasets.kradar.radar_files import read_mat
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.labels.frames import label_frame
from dopplerlens.core.utils.errors import SensorFileError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TABLES = ["scene", "sample", "sensor", "calibrated_sensor", "ego_pose", "sample_data", "sample_annotation"]
FORMAT_TABLES = {
    "nuscenes": ["instance", "category", "log"],
    "truckscenes": ["visibility", "ego_motion_cabin"],
}


@contextmanager
def corrupt_temporarily(path, data):
    original = path.read_bytes()
    path.write_bytes(data.draw(make_corruption_strategy(path), label=path.name))
    try:
        with suppress(UserError):
            yield
    finally:
        path.write_bytes(original)


def load_and_label_dataset(directory, project):
    """Open the dataset, load and label every scene, and assert that all poses are finite."""
    dataset = open_project(directory, project).dataset
    dataset.count_sensor_files()
    for scene_data in dataset.drives(dataset.scenes):
        dataset.read_odometer_speeds_mps(scene_data)
        for frame in scene_data.frames:
            assert np.isfinite(frame.world_from_ego).all()
            assert all(
                np.isfinite(camera_record.world_from_camera).all()
                for camera_record in frame.camera_records.values()
            )
        for source in ("radar", "boxes"):
            with suppress(UserError):
                settings = LabelSettings(source=source)
                label_frame(
                    dataset, scene_data, scene_data.frames[0], dataset.cameras[0], settings
                ).labels.rows()


@pytest.fixture(scope="module")
def downloads(simulated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("downloads")
    return {
        "nuscenes": shutil.copytree(simulated, directory / "nuscenes"),
        "truckscenes": convert_to_truckscenes(simulated, directory / "truckscenes"),
    }


@pytest.mark.parametrize("kind", FORMAT_TABLES)
@make_fuzz_settings(12)
@given(data=st.data())
def test_corrupt_table_loads_or_raises(downloads, tmp_path, kind, data):
    name = data.draw(st.randoms(use_true_random=True)).choice(TABLES + FORMAT_TABLES[kind])
    with corrupt_temporarily(downloads[kind] / "v1.0-mini" / f"{name}.json", data):
        load_and_label_dataset(downloads[kind], tmp_path / "project")
    shutil.rmtree(tmp_path / "project", ignore_errors=True)


@pytest.mark.parametrize(
    ("table", "change"),
    [
        ("sensor", {"channel": "\0"}),
        ("sample", {"timestamp": -(2**62)}),
        ("ego_pose", {"translation": [1e308, 0, 0]}),
        ("calibrated_sensor", {"camera_intrinsic": [[None, 0, 160], [0, 250, 90], [0, 0, 1]]}),
        ("calibrated_sensor", {"camera_intrinsic": [[0, 0, 160], [0, 250, 90], [0, 0, 1]]}),
    ],
)
def test_an_impossible_value_is_refused(dataset_copy, table, change):
    edit_table(dataset_copy, table, lambda rows: [row | change for row in rows])
    with pytest.raises(UserError, match=rf"{table}\.json.* no valid"):
        load_scene_data(open_project(dataset_copy))


@pytest.fixture
def dataset_and_scene(dataset_copy):
    project = open_project(dataset_copy)
    return project.dataset, load_scene_data(project)


@make_fuzz_settings(80)
@given(data=st.data())
def test_corrupt_can_bus_file_loads_or_raises(dataset_and_scene, data):
    dataset, scene_data = dataset_and_scene
    path = dataset.root / "can_bus" / f"{scene_data.scene.name}_pose.json"
    readings = json.loads(path.read_text())
    nearest = min(readings, key=lambda row: abs(row["utime"] - scene_data.frames[0].timestamp_us))
    path.write_text(json.dumps([{key: nearest[key] for key in ("utime", "vel")} | {"other": []}]))
    with corrupt_temporarily(path, data):
        assert not (dataset.read_odometer_speeds_mps(scene_data) > 1e4).any()


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@make_fuzz_settings(80)
@given(data=st.data(), halved=st.booleans())
def test_corrupt_image_loads_or_raises(dataset_and_scene, tmp_path, suffix, data, halved):
    camera_record = dataset_and_scene[1].frames[0].camera_records["CAM_FRONT"]
    camera_record = structs.replace(camera_record, path=str(tmp_path / f"image{suffix}"))
    cv2.imwrite(camera_record.path, np.full((180, 320, 3), 90, np.uint8))
    with corrupt_temporarily(Path(camera_record.path), data):
        assert read_image(camera_record, half_size=halved).shape == (
            (90, 160, 3) if halved else (180, 320, 3)
        )


@pytest.mark.parametrize("compressed", [False, True])
@make_fuzz_settings(80)
@given(data=st.data())
def test_corrupt_matlab_tensor_loads_or_raises(tmp_path, compressed, data):
    savemat(path := tmp_path / "cube.mat", {"arr_zyx": np.ones((2, 3, 2))}, do_compression=compressed)
    content = b"MATLAB 5.0".ljust(116) + path.read_bytes()[116:]  # remove the header's timestamp
    path.write_bytes(content[:112] + data.draw(corrupt_bytes(content[112:])))
    with suppress(SensorFileError):
        assert read_mat(str(path), "arr_zyx", (2, 3, 2)).shape == (2, 3, 2)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kind", ["f8", "f4", "i1", "u2", "i8"])
def test_a_tensor_among_other_variables_is_read_as_scipy_wrote_it(tmp_path, compressed, kind):
    cube, path = np.arange(210).reshape(5, 6, 7).astype(kind), str(tmp_path / "cube.mat")
    others = {"note": "text", "a": {"b": 1}, "arr": cube + 1, "wave": cube * 1j}
    savemat(path, others | {"arr_zyx": cube}, do_compression=compressed)
    np.testing.assert_array_equal(read_mat(path, "arr_zyx", cube.shape), cube)
    np.testing.assert_array_equal(read_mat(path, "arr", cube.shape), cube + 1)
    with pytest.raises(SensorFileError, match="holds no wave of real numbers"):
        read_mat(path, "wave", cube.shape)


@pytest.fixture
def sequence(tmp_path):
    root = tmp_path / "k-radar"
    kradar.write_labels(root / "1" / "info_label", kradar.make_receding_rows(6))
    kradar.write_poses(root / "odometry", 1, np.arange(6) / 2)
    kradar.write_file(root / "seq_01" / "cam_1.yml", kradar.format_camera_calibration())
    kradar.write_file(root / "1" / "description.txt", "urban,night,fog")
    kradar.write_file(root / "1/info_calib/calib_radar_lidar.txt", "frame difference,x,y\n32,-2.54,0.3")
    times = (f"{2 + 3 * frame:05}.png, {kradar.START_S + frame / 10}\n" for frame in range(6))
    kradar.write_file(root / "1/time_info/cam-front.txt", "".join(times))
    return root


@pytest.mark.parametrize(
    "name", ["gt_01.txt", "cam_1.yml", "description.txt", "calib_radar*", "cam-front.txt", "00034_*"]
)
@make_fuzz_settings(30)
@given(data=st.data())
def test_corrupt_kradar_text_file_does_not_prevent_opening(sequence, tmp_path, name, data):
    completed = False
    with corrupt_temporarily(next(sequence.rglob(name)), data):
        load_and_label_dataset(sequence, tmp_path / "project")
        completed = True
    assert completed


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("description.txt", "urban;night;fog"),
        ("description.txt", "urban,night,fgo"),
        ("cam-front.txt", "2;7"),
    ],
)
def test_ignored_kradar_file_is_reported(sequence, name, text):
    assert not any(name in limitation for limitation in kradar.load_first_scene(sequence).limitations)
    next(sequence.rglob(name)).write_text(text)
    assert any(name in limitation for limitation in kradar.load_first_scene(sequence).limitations)


@pytest.fixture
def log(tmp_path):
    metadata = {"conditions": ["fog", "night"], "road": "city", "simulated": True}
    kradar.write_file(tmp_path / "log" / "recording.json", json.dumps(metadata))
    return write_log(tmp_path / "log", frames=3, poses=True)


@pytest.mark.parametrize("name", ["calibration.json", "recording.json"])
@make_fuzz_settings(40)
@given(data=st.data())
def test_corrupt_log_settings_load_or_raise(log, tmp_path, name, data):
    with corrupt_temporarily(log / name, data):
        load_and_label_dataset(log, tmp_path / "project")
