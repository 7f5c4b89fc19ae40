import json
import shutil

import numpy as np
import pytest
from support.bags import (
    CLOUD,
    COMPRESSED,
    IMAGE,
    assert_same_labels,
    collect_labels,
    convert_scene,
    copy_topic,
    make_cloud_fields,
    read_cloud_points,
    select_messages,
    write_bag,
    write_source_log,
)
from support.data import read_csv
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import UserError, open_project
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.snapshots.pixel_snapshot import SNAPSHOT_DIRECTORY, open_label_snapshot


def call_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def create_messages(directory, **options):
    dataset = write_source_log(directory, **options).dataset
    return convert_scene(dataset, next(dataset.drives(dataset.scenes)))


def test_topics_are_chosen_one_at_a_time_and_reused_for_another_bag(tmp_path):
    def write_ambiguous_bag(name, seed):
        messages = create_messages(tmp_path / name, frames=6, seed=seed)
        for message in select_messages(messages, CLOUD):
            message.fields["fields"][4]["name"] = "radial_speed"
        copy_topic(messages, "/radar/points", "/radar/filtered")
        copy_topic(messages, "/camera/image_raw/compressed", "/camera/debug")
        return write_bag(tmp_path / "bags", messages, name=name)

    def list_uses(*arguments):
        document = json.loads(call_cli("topics", *arguments, "--json"))
        return {row["topic"]: row["used_as"] for row in document["topics"] if row["used_as"]}, document[
            "warnings"
        ]

    first, second = write_ambiguous_bag("first", 0), write_ambiguous_bag("second", 1)
    assert "several radar topics" in list_uses(first)[1][0]
    with pytest.raises(UserError, match=r"has no topic /typo .* It has: /radar/filtered, /radar/points"):
        call_cli("topics", first, "--radar", "/typo")
    assert "several camera topics" in list_uses(first, "--radar", "radar/points")[1][0]
    assert "several Doppler fields" in list_uses(first, "--camera", "/camera/image_raw/compressed")[1][0]
    expected_uses = {
        "/radar/points": "radar radar",
        "/camera/image_raw/compressed": "camera camera",
        "/camera/camera_info": "calibration of camera",
        "/tf": "poses",
    }
    assert list_uses(first, "--doppler-field", "doppler", "--out", tmp_path / "rig.json") == (
        expected_uses,
        [],
    )
    assert list_uses(second, "--calibration", tmp_path / "rig.json") == (expected_uses, [])
    assert_same_labels(
        collect_labels(open_project(second)), collect_labels(open_project(tmp_path / "second/log"))
    )
    assert "/tf" not in list_uses(second, "--poses", "none")[0]
    assert "several radar topics" in list_uses(second, "--reset")[1][0]


def test_bag_with_a_flipped_doppler_sign_is_refused_until_it_is_fixed(tmp_path):
    messages = create_messages(tmp_path)
    for message in select_messages(messages, CLOUD):
        points = read_cloud_points(message).copy()
        points["doppler"] *= -1
        message.fields |= make_cloud_fields(points)
    bag = write_bag(tmp_path, messages)
    with pytest.raises(UserError, match='"doppler_positive": "approaching"'):
        call_cli("label", bag)
    call_cli("validate", bag, "--fix")
    assert_same_labels(collect_labels(open_project(bag)), collect_labels(open_project(tmp_path / "log")))


def test_bag_is_reviewed_exported_and_packed_for_training(tmp_path):
    messages = create_messages(tmp_path, frames=60, speed_mps=3.0)
    for index, message in enumerate(select_messages(messages, COMPRESSED)):
        message.type_name = IMAGE
        message.fields |= {
            "width": 160,
            "height": 90,
            "encoding": "rgb8",
            "data": np.full(160 * 90 * 3, index),
        }
    bag = write_bag(tmp_path, messages)
    assert json.loads(call_cli("info", bag, "--json"))["frames_with_image"] == 60
    call_cli("export", bag, "--out", tmp_path / "before.csv")  # beside the bag
    rejected_id, *other_ids = [
        row["id"] for row in read_csv(tmp_path / "before.csv") if row["id"].startswith("radar")
    ]
    call_cli("review", "judge", bag, rejected_id, "reject")
    call_cli("export", bag, "--out", tmp_path / "after.csv")
    assert [
        row["id"] for row in read_csv(tmp_path / "after.csv") if row["id"].startswith("radar")
    ] == other_ids
    project = open_project(bag)
    assert project.export(tmp_path / "trl", "trl", max_labels=3)["images"]["count"] > 3
    assert "inside the bag" in project.export(tmp_path / "questions.jsonl", max_labels=3)["warnings"][-1]
    with pytest.raises(UserError, match="inside the dataset"):
        project.checked_output(bag)

    call_cli("train", "compact", bag, "--out", tmp_path / "run", "--within-scene", 10, "--pack")
    shutil.move(bag, tmp_path / "moved.mcap")
    snapshot = open_label_snapshot(tmp_path / "run" / SNAPSHOT_DIRECTORY)
    snapshot.check_images()
    for record in snapshot.get_samples("train")[-1].clip:
        assert (read_image(record) == record.timestamp_us % 10**8 // 100_000).all()


def test_real_scene_gives_the_same_labels_as_a_bag(real_nuscenes, tmp_path):
    source = open_project(real_nuscenes)
    (scene_data,) = source.dataset.drives(source.scenes("scene-0061"), boxes=False)
    bag = write_bag(tmp_path, convert_scene(source.dataset, scene_data), "ros2-sqlite")
    assert_same_labels(collect_labels(open_project(bag)), collect_labels(source, [scene_data.scene]))
