import os
import pickle
import shutil
import sqlite3
import struct
import tracemalloc
from contextlib import closing, suppress

import numpy as np
import pytest
import zstandard
from mcap.writer import CompressionType, IndexType
from support.bags import (
    CONTAINERS,
    IMAGE_TOPIC,
    RADAR_TOPIC,
    assert_same_labels,
    collect_labels,
    convert_scene,
    make_stamp,
    write_bag,
    write_mcap,
    write_source_log,
)
from support.logs import open_log_scene

from dopplerlens.core import UserError, judge, open_project
from dopplerlens.core.datasets.bags import chunked_files, containers, timeline
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.utils.errors import DatasetError, SensorFileError


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_container_gives_the_labels_and_images_of_the_source(
    container, messages, source_labels, tmp_path
):
    name = write_bag(tmp_path / "bags", messages, container).name
    path = (tmp_path / "bags").rename(tmp_path / "bag's [é] #1?") / name
    files = list_files(path.parent)
    project = open_project(path)
    assert_same_labels(collect_labels(project), source_labels)
    frame = project.frame("drive/000007")
    assert frame.frame.ego_speed_mps == pytest.approx(10, abs=0.01)
    assert read_image(frame.shot).mean() == pytest.approx(35, abs=1)
    assert frame.scene_data.limitations == ()
    assert (project.dataset.cameras, project.dataset.radars) == (["camera"], ["radar"])
    assert list_files(path.parent) == files


@pytest.mark.parametrize("index_types", [IndexType.ALL, IndexType.NONE])
def test_large_bag_reads_stamps_by_scene(index_types, messages, source_labels, tmp_path, monkeypatch):
    for module in (chunked_files, timeline):
        monkeypatch.setattr(module, "MAX_FULLY_READ_BAG_BYTES", 0)
    project = open_project(write_mcap(tmp_path / "drive.mcap", messages, index_types=index_types))
    assert not list(project.cache.rglob("stamps.npz"))
    assert_same_labels(collect_labels(project), source_labels)


def test_verdicts_follow_a_bag_that_is_converted_and_renamed(messages, tmp_path):
    project = open_project(write_bag(tmp_path / "first", messages, "ros1"))
    label = next(row for row in project.frame("drive/000003").labels.rows() if row.kept)
    project.verdicts.record([judge(label, "reject")])
    shutil.rmtree(tmp_path / "first")
    converted = open_project(write_bag(tmp_path / "second", messages, "ros2-sqlite", "renamed"))
    assert converted.folder == project.folder
    statuses = {item.label.id: item.status for item in converted.reviewed(converted.frame("drive/000003"))}
    assert statuses[label.id] == "rejected"


def test_directory_of_bags_is_one_dataset(messages, tmp_path):
    write_bag(tmp_path / "fleet/monday", messages, "ros2-mcap", "run")
    other = write_source_log(tmp_path, seed=1, frames=6, start_us=1_700_009_000_000_000).dataset
    write_bag(tmp_path / "fleet", convert_scene(other, next(other.drives(other.scenes))), "ros1", "tuesday")
    (tmp_path / "fleet/broken.mcap").write_bytes(b"not a bag")
    dataset = pickle.loads(pickle.dumps(open_project(tmp_path / "fleet").dataset))
    assert {scene.name: scene.frame_count for scene in dataset.scenes} == {"tuesday": 6, "run": 20}
    assert {scene.split for scene in dataset.scenes} == {"train", "val"}
    assert "broken.mcap is not an MCAP file" in dataset.list_missing_components()[-1]
    for scene_data in dataset.drives(dataset.scenes):
        assert len(dataset.read_sweep(scene_data.frames[0].radar_records["radar"]).xyz_m) == 31

    write_bag(tmp_path / "fleet", messages, "mcap", "copy")
    with pytest.raises(DatasetError, match="has the same sweeps"):
        open_project(tmp_path / "fleet")


def test_long_bag_is_cut_into_scenes_that_survive_truncation(messages, tmp_path):
    sweep = next(message for message in messages if message.topic == RADAR_TOPIC)
    sweeps = []
    for index in range(140):
        time_us = 10**15 + index * 500_000
        fields = sweep.fields | {"header": {"stamp": make_stamp(time_us)}, "width": 1 + index % 31}
        sweeps.append(type(sweep)(sweep.topic, sweep.type_name, time_us * 1000, fields))
    scenes = open_project(write_mcap(tmp_path / "drive.mcap", sweeps)).dataset.scenes
    assert [scene.frame_count for scene in scenes] == [60, 80]
    dataset = open_project(write_mcap(tmp_path / "drive.mcap", sweeps[:70])).dataset
    assert [(scene.id, scene.frame_count) for scene in dataset.scenes] == [
        (scenes[0].id, 60),
        (scenes[1].id, 10),
    ]
    assert dataset.find_frame("drive/000062") == (dataset.scenes[1], 2)


@pytest.mark.parametrize(
    "container", ["mcap", "mcap-uncompressed", "mcap-unchunked", "ros1", "ros1-lz4", "ros2-sqlite"]
)
def test_truncated_bag_is_read_up_to_the_damage(container, messages, source_labels, tmp_path):
    path = write_bag(tmp_path, messages, container)
    file = next(path.glob("*.db3")) if path.is_dir() else path
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 7 // 10])
    project = open_project(path)
    labels = collect_labels(project)
    assert 5 <= len(labels) < 20
    times_us = list(labels)[:-3]  # the last speeds lack the later poses
    assert_same_labels(
        *({time_us: rows[time_us] for time_us in times_us} for rows in (labels, source_labels))
    )
    assert "is truncated or damaged" in project.frame("drive/000000").warnings[0]


def test_write_ahead_log_of_a_killed_recorder_is_read_and_left_unchanged(messages, tmp_path):
    file = next(write_bag(tmp_path, messages, "ros2-sqlite").glob("*.db3"))
    (killed := tmp_path / "killed").mkdir()
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.executescript(
            "CREATE TABLE saved AS SELECT * FROM messages; DELETE FROM messages; PRAGMA journal_mode = WAL;"
            "INSERT INTO messages SELECT * FROM saved"
        )
        for suffix in ("", "-wal"):
            shutil.copy(f"{file}{suffix}", killed / f"killed_0.db3{suffix}")
    files = list_files(killed)
    dataset, scene_data = open_log_scene(killed)
    assert len(dataset.read_sweep(scene_data.frames[19].radar_records["radar"]).xyz_m) == 31
    assert list_files(killed) == files


def test_chunk_with_a_wrong_checksum_is_left_out(messages, tmp_path):
    path = write_mcap(tmp_path / "drive.mcap", messages, compression=CompressionType.NONE)
    content = bytearray(path.read_bytes())
    sweep = [message for message in messages if message.topic == RADAR_TOPIC][10]
    content[content.index(sweep.fields["data"].tobytes()) + 2] ^= 0x40
    path.write_bytes(content)
    _, scene_data = open_log_scene(path)
    assert 14 <= len(scene_data.frames) < 20
    assert "has 1 damaged chunks" in scene_data.limitations[0]


def test_rewritten_bag_never_yields_another_image(messages, tmp_path):
    path = write_mcap(tmp_path / "drive.mcap", messages, use_chunking=False)
    camera_record = open_log_scene(path)[1].frames[5].camera_records["camera"]
    for message in messages:
        message.log_time_ns += 10**9
    write_mcap(path, messages, use_chunking=False)
    with pytest.raises(SensorFileError, match="the bag was rewritten"):
        read_image(camera_record)


@pytest.mark.parametrize("container", ["mcap", "mcap-unchunked", "ros1", "ros1-bz2", "ros2-sqlite"])
def test_random_damage_gives_labels_or_a_user_error(container, messages, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_files, "MAX_FULLY_READ_BAG_BYTES", 0)  # so that damage reaches the decoders
    path = write_bag(tmp_path, messages[:22], container)
    file = next(path.glob("*.db3")) if path.is_dir() else path
    original, rng, opened_count = np.fromfile(file, np.uint8), np.random.default_rng(0), 0
    for trial in range(6 * int(os.environ.get("DOPPLERLENS_TEST_EFFORT", 1))):
        content = original.copy()
        positions = rng.choice(np.flatnonzero(original), 1 + trial % 6 * 8)
        content[positions] = rng.integers(0, 256, len(positions))
        content.tofile(file)
        with suppress(UserError):
            project = open_project(path, tmp_path / f"project{trial}")
            opened_count += 1
            frame = next(project.dataset.drives(project.dataset.scenes)).frames[-1]
            read_image(project.frame(frame.id).shot)
    assert opened_count


def make_mcap_record(opcode, content):
    return struct.pack("<BQ", opcode, len(content)) + content


def write_oversized_chunk(path, messages):
    chunk = struct.pack("<QQQII4sQ", 0, 0, 2**40, 0, 4, b"zstd", 0)
    path.write_bytes(b"\x89MCAP0\r\n" + make_mcap_record(6, chunk))


def write_oversized_cloud(path, messages):
    sweep = next(message for message in messages if message.topic == RADAR_TOPIC)
    sweep.fields |= {"width": 2**31, "height": 2**31}
    write_mcap(path, [sweep])


def write_expanding_message(path, messages):
    """Replace the only sweep by a zstd frame that expands to 1 GB, as in a bag with compressed messages."""
    write_mcap(
        path, [next(message for message in messages if message.topic == RADAR_TOPIC)], use_chunking=False
    )
    content = path.read_bytes()
    definitions = content[: content.index(b"cdr\0\0\0\0") + 7]
    run_length_block = struct.pack("<I", 2**17 << 3 | 2)[:3] + b"\0"
    frame = b"\x28\xb5\x2f\xfd\x00\x38" + run_length_block * 2**13
    path.write_bytes(definitions + make_mcap_record(5, struct.pack("<HIQQ", 1, 0, 1, 1) + frame))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (write_oversized_chunk, "a chunk over the limit of 1 GB"),
        (write_oversized_cloud, "over the limit of 1,000,000 points"),
        (write_expanding_message, "over the limit of 1 MB"),
        (lambda path, _: path.write_bytes(b""), "is empty"),
        (
            lambda path, _: path.write_bytes(b"#ROSBAG V1.2\n"),
            "is not an MCAP file, a ROS 1 bag of version 2.0",
        ),
        (
            lambda path, messages: write_mcap(path, messages * 2),
            "over the limit of 100 sensor and pose messages",
        ),
        (
            lambda path, messages: write_mcap(path, [item for item in messages if item.topic == IMAGE_TOPIC]),
            "has no radar data.*/camera/image_raw/compressed",
        ),
    ],
)
def test_unusable_bag_is_refused_with_its_cause_in_little_memory(
    write, cause, messages, tmp_path, monkeypatch
):
    monkeypatch.setattr(chunked_files, "MAX_BAG_MESSAGES", 100)
    monkeypatch.setattr(containers, "MAX_SENSOR_BYTES", 2**20)
    write(tmp_path / "drive.mcap", messages)
    tracemalloc.start()
    try:
        with pytest.raises(DatasetError, match=cause):
            open_project(tmp_path / "drive.mcap")
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_file_that_expands_without_bound_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_SENSOR_BYTES", 2**20)
    (tmp_path / "drive.mcap.zstd").write_bytes(zstandard.compress(bytes(2**24)))
    with pytest.raises(DatasetError, match="expands over the limit of 1,000 times"):
        open_project(tmp_path / "drive.mcap.zstd")
