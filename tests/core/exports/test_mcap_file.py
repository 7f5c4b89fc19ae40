from collections import defaultdict

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap_protobuf.decoder import DecoderFactory
from support.bags import CLOUD, COMPRESSED, convert_scene, select_messages, write_bag, write_source_log
from support.data import read_csv
from support.logs import CAR_MPS

from dopplerlens.core import judge, open_project


def read_messages(path):
    """Map each topic to the log time and the decoded content of its messages."""
    messages_by_topic = defaultdict(list)
    with path.open("rb") as file:
        for _, channel, record, message in make_reader(
            file, decoder_factories=[DecoderFactory()]
        ).iter_decoded_messages():
            messages_by_topic[channel.topic].append((record.log_time, message))
    return messages_by_topic


@pytest.fixture
def messages(tmp_path):
    dataset = write_source_log(tmp_path, turn_radps=0).dataset
    return convert_scene(dataset, next(dataset.drives(dataset.scenes)))


def test_mcap_has_the_exported_labels_and_the_tracks_at_the_times_of_the_bag(messages, tmp_path):
    images = select_messages(messages, COMPRESSED)
    for image in images:
        image.fields["header"]["stamp"]["nanosec"] += 123  # finer than a frame's microseconds
    project = open_project(write_bag(tmp_path / "bags", messages))
    rejected, car = (
        next(label for label in project.frame(frame_id).labels.rows() if label.id.endswith(":0"))
        for frame_id in ("drive/000009", "drive/000010")
    )
    project.verdicts.record([judge(rejected, "reject")])
    manifest = project.export(tmp_path / "bags/labels.mcap")
    project.export(tmp_path / "labels.csv")
    topics = read_messages(tmp_path / "bags/labels.mcap")

    log_times_ns, annotations = zip(*topics["/dopplerlens/camera/labels"], strict=True)
    assert list(log_times_ns) == [image.log_time_ns for image in images]
    assert annotations[3].circles[0].timestamp.nanos == 300_000_123
    pixels = {
        circle.metadata[0].value: (circle.position.x, circle.position.y)
        for message in annotations
        for circle in message.circles
    }
    assert pixels == {
        row["id"]: (float(row["u"]), float(row["v"])) for row in read_csv(tmp_path / "labels.csv") if row["u"]
    }
    assert car.id in pixels and rejected.id not in pixels
    assert manifest["verdicts"] == {"rejected": 1}

    cloud = topics["/dopplerlens/camera/labels/points"][10][1]
    values = np.frombuffer(cloud.data, "<f4").reshape(-1, cloud.point_stride // 4)
    assert cloud.frame_id == "base_link"
    np.testing.assert_allclose(values[0, :5], [36, 2, 0.5, CAR_MPS - 10, CAR_MPS], atol=0.05)
    (entity,) = topics["/dopplerlens/tracks"][10][1].entities
    assert entity.cubes[0].pose.position.x == pytest.approx(36, abs=3)
    assert entity.arrows[0].shaft_length == pytest.approx(CAR_MPS, abs=0.5)
    # The export is no recording, so the directory that now holds it still opens.
    assert [scene.name for scene in open_project(tmp_path / "bags").dataset.scenes] == ["drive"]


def test_radar_alone_exports_its_tracks(messages, tmp_path):
    open_project(write_bag(tmp_path, select_messages(messages, CLOUD))).export(tmp_path / "tracks.mcap")
    topics = read_messages(tmp_path / "tracks.mcap")
    assert set(topics) == {"/dopplerlens/tracks", "/dopplerlens/tracks/outlines"}
    assert [entity.frame_id for entity in topics["/dopplerlens/tracks"][10][1].entities] == ["radar"]
