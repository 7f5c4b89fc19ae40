import shutil
import tarfile

import numpy as np
import pytest
from support.kradar_files import load_first_scene, write_file

from dopplerlens.core import open_project
from dopplerlens.core.datasets.kradar.discovery import link_directory
from dopplerlens.core.datasets.kradar.index import detect_label_version, parse_labels
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import compute_radial_speed


@pytest.fixture(scope="module")
def kradar_directory(real_nuscenes):
    if not (directory := real_nuscenes.parent / "kradar").is_dir():
        pytest.skip("needs K-Radar's real labels")
    return directory


def read_text_members(archive):
    with tarfile.open(archive) as files:
        return {file.name: files.extractfile(file).read() for file in files if file.name.endswith(".txt")}


@pytest.fixture(scope="module")
def labels(kradar_directory):
    return {
        version: read_text_members(kradar_directory / f"labels_{version.replace('.', '_')}.tar.xz")
        for version in ("v2.0", "v2.1")
    }


@pytest.fixture(scope="module")
def download(kradar_directory, labels, tmp_path_factory):
    """Sequences 11, 13 and 47, with their poses and the one real image."""
    data = tmp_path_factory.mktemp("kradar")
    for name, content in (labels["v2.1"] | read_text_members(kradar_directory / "odometry.tar.xz")).items():
        if name.split("/")[-2] in ("11", "13", "47", "gt"):
            write_file(data / name, content)
    write_file(
        data / "11" / "cam-front" / "cam-front_00091.png",
        (kradar_directory / "examples" / "img_example.png").read_bytes(),
    )
    return data


@pytest.fixture
def dataset(download, kradar_directory):
    link_directory(open_project(download).folder, kradar_directory / "cam_calib")
    return open_project(download).dataset


def get_frame(dataset, frame_id):
    scene, index = dataset.find_frame(frame_id)
    return next(dataset.drives([scene])).frames[index]


@pytest.mark.parametrize(("version", "visible"), [("v2.0", 0), ("v2.1", 70_098)])
def test_every_real_file_parses(labels, version, visible):
    files = list(map(parse_labels, labels[version].values()))
    rows = [row for file in files for row in file.rows]
    assert (len(files), sum(len(file.boxes) for file in files)) == (34_994, 115_229)
    assert (detect_label_version(rows), sum(row[0] == b"R" for row in rows)) == (version, visible)


@pytest.mark.parametrize(("example", "boxes"), [("v1_0", 10), ("old_header", 6)])
def test_the_real_first_version_opens(kradar_directory, tmp_path, example, boxes):
    (directory := tmp_path / "data" / "9" / "info_label").mkdir(parents=True)
    shutil.copy(kradar_directory / "examples" / f"label_example_{example}.txt", directory / "00064_00031.txt")
    assert len(load_first_scene(directory).frames[0].boxes) == boxes


def test_real_boxes_are_centred_on_their_cars(dataset):
    frame = get_frame(dataset, "11/64")
    indices = [frame.boxes.tracks.index(track) for track in ("102", "104", "105", "112")]
    camera_record = frame.camera_records["cam-front"]
    centres_m = transform_points(invert_pose(camera_record.world_from_camera), frame.boxes.centres_m[indices])
    assert centres_m[:, 2] == pytest.approx([39, 68, 71, 54], abs=0.7)
    u, v = camera_record.camera.project_points(centres_m).T
    assert u == pytest.approx([584, 611, 640, 688], abs=2)
    top_rows, bottom_rows = [361, 364, 361, 363], [385, 377, 376, 379]  # of the cars in the image
    assert (v > top_rows).all() and (v < bottom_rows).all()
    assert read_image(camera_record).shape == (720, 1280, 3)


def test_real_track_range_rates_match_the_doppler_reference_values(dataset):
    frame = get_frame(dataset, "13/69")
    boxes, radar_record = frame.boxes, frame.radar_records["radar"]
    rates_mps = compute_radial_speed(
        boxes.centres_m - radar_record.world_from_radar[:3, 3], boxes.velocity_mps - radar_record.velocity_mps
    )
    assert rates_mps[[boxes.tracks.index(track) for track in ("100", "103")]] == pytest.approx(
        [4.88, -1.73], abs=0.5
    )


def test_real_poses_are_used_only_where_valid(dataset):
    _, overcast, snow = dataset.drives(dataset.scenes)
    speeds = np.array([frame.ego_speed_mps for frame in overcast.frames], float)
    assert np.isnan(speeds[:20]).all() and (speeds[30:] > 15).all()  # poses start at 4 m/s on a highway
    assert not snow.has_poses
