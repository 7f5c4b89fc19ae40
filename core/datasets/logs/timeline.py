"""Parse `timestamps.csv`, and pair radar sweeps with camera images to form frames."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.datasets.logs.calibration import Calibration
from dopplerlens.core.datasets.logs.radar_files import POINT_SUFFIXES
from dopplerlens.core.datasets.logs.tables import Table
from dopplerlens.core.utils.arrays import Ints
from dopplerlens.core.utils.errors import DatasetError

PAIRING_TOLERANCE_US = 100_000
_SWEEP_INTERVAL_RANGE_US = (1_000, 5_000_000)
_MAX_NAME_LENGTH = 128
_INVALID_ID_CHARACTER = re.compile(r"[^\w.@+-]")


class Captures(NamedTuple):
    """One sensor's files in time order."""

    times_us: Ints
    files: NDArray[Any]  # relative to the recording's directory


def normalize_id_component(name: str) -> str:
    """Return `name` with each character that is invalid in a frame id replaced by a hyphen."""
    return _INVALID_ID_CHARACTER.sub("-", name)


def get_frame_name(file: str) -> str:
    return normalize_id_component(file.partition("/")[2].rpartition(".")[0])


def parse_file_column(table: Table, calibration: Calibration) -> tuple[list[str], list[str]]:
    """Return each row's sensor and file."""
    sensor_names = {name.lower(): name for name in (*calibration.cameras, *calibration.radars)}
    files = [cell.replace("\\", "/").removeprefix("./") for cell in table.get_strings("file")]
    sensors = []
    for row_index, file in enumerate(files):
        directory, _, name = file.partition("/")
        sensor = sensor_names.get(directory.lower())
        if (
            sensor is None
            or "/" in name
            or "\0" in name
            or "." not in name[1:-1]
            or len(name) > _MAX_NAME_LENGTH
        ):
            raise table.create_row_error(
                row_index,
                f"{file[:80]!r} is not a file in the directory of a sensor, like SENSOR/000001.jpg. "
                f"calibration.json names {', '.join(sensor_names.values())}.",
            )
        if sensor in calibration.radars and not name.lower().endswith(POINT_SUFFIXES):
            raise table.create_row_error(
                row_index, f"{file} is a radar file, and must end in .csv, .tsv, .txt, .pcd or .npy."
            )
        sensors.append(sensor)
    return sensors, files


def group_captures_by_sensor(table: Table, calibration: Calibration) -> dict[str, Captures]:
    sensors, files = (np.array(column, str) for column in parse_file_column(table, calibration))
    times_us = table.parse_times_us()
    captures = {}
    for sensor, config in (*calibration.cameras.items(), *calibration.radars.items()):
        row_indices = np.flatnonzero(sensors == sensor)
        row_indices = row_indices[np.argsort(times_us[row_indices], kind="stable")]
        steps_us = np.diff(times_us[row_indices])
        if not steps_us.all():
            raise table.create_row_error(
                int(row_indices[steps_us.argmin() + 1]),
                f"Another file of {sensor} has the same time. If a spreadsheet rounded the times, "
                "write the file again.",
            )
        if len(steps_us) and sensor == calibration.frame_sensor:
            _require_plausible_rate(table.path, sensor, float(np.median(steps_us)))
        seen_names = set()
        for row_index, file in zip(row_indices.tolist(), files[row_indices].tolist(), strict=True):
            if (name := get_frame_name(file).lower()) in seen_names:
                raise table.create_row_error(
                    row_index, f"{sensor} has two files named {name}. List each once."
                )
            seen_names.add(name)
        captures[sensor] = Captures(times_us[row_indices] + config.time_offset_us, files[row_indices])
    return captures


def _require_plausible_rate(path: Path, sensor: str, step_us: float) -> None:
    if not _SWEEP_INTERVAL_RANGE_US[0] <= step_us <= _SWEEP_INTERVAL_RANGE_US[1]:
        raise DatasetError(
            f"{path} puts the files of {sensor} {step_us / 1e6:g} s apart. Check the time column's unit."
        )


def find_nearest_indices(times_us: Ints, query_times_us: Ints) -> Ints:
    """Return the index of the nearest of the sorted, non-empty `times_us` for each query time."""
    next_indices = times_us.searchsorted(query_times_us).clip(max=len(times_us) - 1)
    previous_indices = (next_indices - 1).clip(min=0)
    return np.where(
        query_times_us - times_us[previous_indices] <= times_us[next_indices] - query_times_us,
        previous_indices,
        next_indices,
    )


def pair_nearest_times(sweeps_us: Ints, images_us: Ints) -> tuple[Ints, Ints]:
    """Return the indices of the sorted, non-empty times that are mutually nearest, within 0.1 s."""
    image_indices = find_nearest_indices(images_us, sweeps_us)
    is_mutual = find_nearest_indices(sweeps_us, images_us)[image_indices] == np.arange(len(sweeps_us))
    sweep_indices = np.flatnonzero(
        is_mutual & (np.abs(images_us[image_indices] - sweeps_us) <= PAIRING_TOLERANCE_US)
    )
    return sweep_indices, image_indices[sweep_indices]


def match_sweeps_to_images(
    path: Path, captures: dict[str, Captures], calibration: Calibration
) -> tuple[Ints, Ints]:
    """Return the indices of the first radar's sweeps and first camera's images that are mutually nearest."""
    radar = calibration.frame_sensor  # without a radar, each image is paired with itself
    camera = next(iter(calibration.cameras))
    sweeps_us = captures[radar].times_us
    images_us = captures[camera].times_us
    if not (len(sweeps_us) and len(images_us)):
        raise DatasetError(f"{path} lists no file of {camera if len(sweeps_us) else radar}. Give each a row.")
    sweep_indices, image_indices = pair_nearest_times(sweeps_us, images_us)
    if not len(sweep_indices):
        raise DatasetError(
            f"{path} has no image of {camera} within 0.1 s of a sweep of {radar}. Put both on one clock."
        )
    return sweep_indices, image_indices
