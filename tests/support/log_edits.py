"""Write small multi-recording logs, and apply the edits that users make to them."""

import cv2
import numpy as np
from support.data import read_csv
from support.logs import CAMERA, START_US, write_csv, write_log

HOUR_US = 3_600_000_000


def write_images(recording):
    image = cv2.imencode(".jpg", np.full((CAMERA["height"], CAMERA["width"], 3), 128, np.uint8))[1].tobytes()
    (recording / "camera").mkdir(exist_ok=True)
    for sweep in (recording / "radar").iterdir():
        (recording / "camera" / f"{sweep.stem}.jpg").write_bytes(image)
    return recording


def write_recording(directory, seed, frames=4, **options):
    """Write a recording with images. `seed` sets its content and, by default, its start time."""
    options = {"poses": True, "tracks": False, "start_us": START_US + seed * HOUR_US} | options
    return write_images(write_log(directory, frames, seed=seed, **options))


def write_recordings(log, count=5, **options):
    for seed in range(count):
        write_recording(log / f"rec{seed:02d}", seed, **options)
    return log


def write_long_recording(directory, seed=0, seconds=60):
    """Write a stationary vehicle's recording at 2 Hz, which the reader splits into 30 s scenes."""
    write_recording(directory, seed, 2 * seconds, speed_mps=0, start_us=0)
    for table in ("timestamps.csv", "poses.csv"):
        edit_rows(directory / table, lambda row: row | {"time_us": START_US + 5 * int(row["time_us"])})
    return directory


def edit_rows(path, edit):
    """Replace each row of a CSV file with `edit(row)`, and drop those for which that is None."""
    rows = [row for row in map(edit, read_csv(path)) if row]
    write_csv(path, list(rows[0]), [list(row.values()) for row in rows])


def shift_radar_timestamps(log, offset_us=5_000):
    def shift_timestamp(row):
        return row | {"time_us": int(row["time_us"]) + offset_us * row["file"].startswith("radar")}

    for path in list(log.rglob("timestamps.csv")):
        edit_rows(path, shift_timestamp)


def drop_first_frames(recording, count):
    """Remove frames 0 to `count` - 1 from `timestamps.csv`."""
    edit_rows(recording / "timestamps.csv", lambda row: row if int(row["file"][-8:-4]) >= count else None)
