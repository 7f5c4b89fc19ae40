"""Write small K-Radar datasets that follow the format's specification."""

import numpy as np

from dopplerlens.core import open_project

DOPPLER_PERIOD_MPS = 3.865182
START_S = 1_643_184_735.0
LIDAR_TO_RADAR = np.array([-2.54, 0.3, 0.7])  # a translation, in metres
_INTRINSICS = {"fx": 567.7208, "fy": 577.2137, "px": 628.7208, "py": 369.3069}
# (sensor flag, category, x_m, y_m, velocity_x_mps), with the position in the radar frame at frame 10.
DEFAULT_OBJECTS = [
    ("R", "Sedan", 20, 0, -4),
    ("R", "Bus or Truck", 40, 10, 6),
    ("R", "Pedestrian", 8, -3, 0),
    ("L", "Sedan", 10, 0, -4),
]


def format_label_header(frame, time_s=None):
    """Return a label file's header line. Radar, lidar and camera indices start at 33, 1, 2 and 4."""
    indices = f"{33 + frame:05}_{1 + frame:05}_{2 + 3 * frame:05}_{frame:05}_{4 + 3 * frame:05}"
    timestamp_s = START_S + (frame / 10 if time_s is None else time_s)
    return f"* idx(tesseract_os2-64_cam-front_os1-128_cam-lrr)={indices}, timestamp={timestamp_s:.9f}"


def format_label_row(ids, x, y=0.0, category="Sedan", yaw=0.0):
    return f"*, {ids}, {category}, {x}, {y}, -1.0, {yaw}, 2.0, 1.0, 0.75"


def format_label_filename(frame):
    return f"{33 + frame:05}_{1 + frame:05}.txt"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_labels(directory, frames, times_s=None):
    """Write a label file per frame. `frames` is a list of row lists, or a dict by frame number."""
    for frame, rows in frames.items() if isinstance(frames, dict) else enumerate(frames):
        write_file(
            directory / format_label_filename(frame),
            "\n".join([format_label_header(frame, times_s and times_s[frame]), *rows]),
        )
    return directory


def make_receding_rows(count=12, ids="R, 100"):
    """Return the label rows of `count` frames, in which one car recedes at 5 m/s."""
    return [[format_label_row(ids, 20 + frame / 2)] for frame in range(count)]


def write_poses(directory, sequence, x_m):
    write_file(directory / f"gt_{sequence:02}.txt", "".join(f"1 0 0 {x} 0 1 0 0 0 0 1 0\n" for x in x_m))
    return directory


def format_camera_calibration(**overrides):
    values = {
        **_INTRINSICS,
        **{"k1": -0.02887, "k2": "6e-04", "k3": 0.00396, "k4": -0.00505, "k5": 0.0},
        **{"roll_ldr2cam": 90.0, "pitch_ldr2cam": 0.0, "yaw_ldr2cam": 90.0},
        **{"x_ldr2cam": 0.0, "y_ldr2cam": 0.0, "z_ldr2cam": 0.0},
    }
    return "".join(f"{key}: {value}\n" for key, value in (values | overrides).items())


def write_array(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.asarray(rows))
    return path


def wrap_speed(speed):
    return (np.asarray(speed) + DOPPLER_PERIOD_MPS / 2) % DOPPLER_PERIOD_MPS - DOPPLER_PERIOD_MPS / 2


def load_first_scene(data, **options):
    dataset = open_project(data, **options).dataset
    return next(dataset.drives(dataset.scenes))


def write_tracks(directory, objects=DEFAULT_OBJECTS, indices=range(1, 15), sequence=1):
    """Write a labels-only sequence whose `objects` move at constant velocity."""
    (directory / str(sequence)).mkdir(parents=True, exist_ok=True)
    for index in indices:
        names = "_".join([f"{index:05}"] * 5)
        lines = [f"* idx(tesseract_os2-64_cam-front_os1-128_cam-lrr)={names}, timestamp={1.6e9 + index / 10}"]
        for track, (flag, category, x_m, y_m, speed_mps) in enumerate(objects):
            x_m += speed_mps * (index - 10) / 10 - LIDAR_TO_RADAR[0]
            lines.append(
                f"*, {flag}, {track}, {category}, {x_m}, {y_m - LIDAR_TO_RADAR[1]}, -0.7, 0, 2, 1, 1"
            )
        (directory / str(sequence) / f"{index:05}_{index:05}.txt").write_text("\n".join(lines))
    return directory


def create_tracks_project(tmp_path, *arguments, reviewer="ann", **options):
    data = write_tracks(tmp_path / "labels", *arguments, **options)
    return open_project(data, tmp_path / reviewer, reviewer)
