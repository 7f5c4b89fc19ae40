"""Measure opening and seeking in a large simulated MCAP, against rosbags' reader.

Usage: bag_speed.py FILE.mcap [GIGABYTES] [zstd|none]
The file is written unless it exists. It needs a display.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from mcap.writer import CompressionType
from rosbags.highlevel import AnyReader
from support import bags
from support.logs import CAMERA, RADAR, START_US
from timing import measure_cpu_s, measure_process

from dopplerlens.core import open_project
from dopplerlens.core.datasets.bags.containers import read_message
from dopplerlens.core.datasets.bags.discovery import find_bags
from dopplerlens.core.geometry.camera import Camera

SPEED_MPS = 10.0
CHUNK_BYTES = 768 * 1024  # ros2 bag's default
SEEK_COUNT = 200
FIRST_FRAME_CODE = """
import sys, time
from dopplerlens.core import LabelSettings, PaperFilter, open_project
from dopplerlens.core.datasets.sensor_files import read_image
project = open_project(sys.argv[2])
scene_data = next(project.dataset.drives(project.dataset.scenes))
settings = LabelSettings(PaperFilter()) if sys.argv[1] == "paper" else None
frame = project.frame(scene_data.frames[0].id, settings=settings)
assert frame.labels.keys and read_image(frame.shot).any()
print("READY", time.time(), time.process_time())
"""


def generate_messages(byte_count):
    """Yield two 1080p JPEG cameras at 30 Hz, a radar at 15 Hz and poses at 90 Hz, on a straight road."""
    rng = np.random.default_rng(0)
    noise_images = (cv2.resize(rng.integers(0, 256, (150, 260, 3), np.uint8), (1920, 1080)) for _ in range(7))
    jpegs = [cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 70])[1] for image in noise_images]
    camera_info = bags.make_camera_info_fields(
        Camera(np.array([[1200.0, 0, 960], [0, 1200, 540], [0, 0, 1]]), 1920, 1080)
    )
    mounts = {"radar": RADAR, "left": CAMERA, "right": CAMERA}
    transforms = [
        bags.make_transform("base_link", frame, 0, np.array(config["vehicle_from_sensor"], float))
        for frame, config in mounts.items()
    ]
    yield bags.BagMessage("/tf_static", bags.TF, START_US * 1000, {"transforms": transforms})
    poles_m = rng.uniform((0, -30), (100, 30), (200, 2))
    for tick in range(int(byte_count / (2 * len(jpegs[0]))) * 3):
        time_us, pose = START_US + tick * 10**6 // 90, np.eye(4)
        pose[0, 3] = SPEED_MPS * tick / 90
        yield bags.BagMessage(
            "/tf",
            bags.TF,
            time_us * 1000,
            {"transforms": [bags.make_transform("odom", "base_link", time_us, pose)]},
        )
        if tick % 6 == 0:
            x_m, y_m = 2 + (poles_m[:, 0] - pose[0, 3]) % 100, poles_m[:, 1]
            columns = [x_m, y_m, 0 * x_m, -SPEED_MPS * x_m / np.hypot(x_m, y_m)]
            points = np.rec.fromarrays(columns, [(name, "f4") for name in ("x", "y", "z", "doppler")])
            yield bags.make_message(
                "/radar/points", bags.CLOUD, time_us, "radar", **bags.make_cloud_fields(points)
            )
        for index, camera in enumerate(("left", "right") if tick % 3 == 0 else ()):
            jpeg = jpegs[(tick // 3 * 2 + index) % len(jpegs)]
            yield bags.make_message(
                f"/{camera}/camera_info", bags.CAMERA_INFO, time_us, camera, **camera_info
            )
            yield bags.make_message(
                f"/{camera}/image_raw/compressed", bags.COMPRESSED, time_us, camera, format="jpeg", data=jpeg
            )


def evict_from_page_cache(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_opening(path):
    for name, arguments in [
        ("Python API, without tracking", ["-c", FIRST_FRAME_CODE, "paper"]),
        ("Python API, tracking the scene", ["-c", FIRST_FRAME_CODE, "default"]),
        ("Window", [Path(__file__).with_name("window_session.py")]),
    ]:
        with tempfile.TemporaryDirectory() as home:
            evict_from_page_cache(path)
            for stage in ("first frame, cold page cache", "reopening"):
                result = measure_process(*arguments, path, home=home)
                cpu_s = float(result.output.partition("READY")[2].split()[1])  # of all threads, so far
                print(f"{name}, {stage}: {result.seconds:.2f} s, {cpu_s:.2f} CPU s, {result.peak_gb:.2f} GB")


def measure_seeking(path, topic):
    """Time the decoding of the first message of `topic` after a random time, with both files open."""
    recording = find_bags(path).load_contents().recordings[0].open_recording()
    log_times_ns = recording.get_messages(topic).rows[:, 1].copy()
    times_ns = np.random.default_rng(0).integers(log_times_ns[0], log_times_ns[-1], SEEK_COUNT).tolist()
    with AnyReader([path]) as reader:
        connections = [connection for connection in reader.connections if connection.topic == topic]

        def seek_with_rosbags(time_ns):
            connection, _, data = next(reader.messages(connections, time_ns, time_ns + 10**8))
            return reader.deserialize(data, connection.msgtype)

        def seek(time_ns):
            return read_message(recording.get_address(topic, log_times_ns.searchsorted(time_ns)))

        for time_ns in times_ns:  # this also fills the page cache for both
            assert seek(time_ns).data.tobytes() == seek_with_rosbags(time_ns).data.tobytes()
        own_s, rosbags_s = (
            median(measure_cpu_s(function, time_ns) for time_ns in times_ns)
            for function in (seek, seek_with_rosbags)
        )
    print(
        f"Seek in {topic}: {own_s * 1e3:.3f} CPU ms, "
        f"rosbags {rosbags_s * 1e3:.3f}: {rosbags_s / own_s:.1f} times"
    )


def measure_scene_loading(path):
    dataset = open_project(path).dataset
    next(dataset.drives(dataset.scenes))
    for stage in ("first", "later"):
        start_s = time.process_time()
        next(dataset.drives(dataset.scenes[-2:]))
        print(f"Another scene, {stage} visit: {time.process_time() - start_s:.3f} CPU s")


if __name__ == "__main__":
    bag_path, gigabytes, compression = Path(sys.argv[1]), *sys.argv[2:], *("10", "zstd")[len(sys.argv) - 2 :]
    if not bag_path.exists():
        bags.write_mcap(
            bag_path,
            generate_messages(float(gigabytes) * 1e9),
            chunk_size=CHUNK_BYTES,
            compression=CompressionType[compression.upper()],
        )
    print(f"{bag_path.stat().st_size / 1e9:.1f} GB")
    measure_opening(bag_path)
    with tempfile.TemporaryDirectory() as os.environ["DOPPLERLENS_HOME"]:
        for topic in ("/left/image_raw/compressed", "/radar/points"):
            measure_seeking(bag_path, topic)
        measure_scene_loading(bag_path)
