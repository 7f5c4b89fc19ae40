"""The network's inputs, from images, timestamps and intrinsics only, and their disk cache for training."""

import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, cpu_count, delayed
from numpy.typing import NDArray

from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.exports.manifest import format_size
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress
from dopplerlens.training.compact.images import (
    CELL_PX,
    COLUMNS,
    FRAME_COUNT,
    HEIGHT,
    ROWS,
    WIDTH,
    PreprocessedImage,
    load_preprocessed_image,
)
from dopplerlens.training.compact.motion_estimation import (
    FLOW_CHANNEL_COUNT,
    ROAD_PATCHES,
    SHIFT_COUNT,
    compute_road_correlations,
    estimate_flow,
    estimate_rotation,
    to_rotation_matrix,
)

MotionInputs = NDArray[Any]  # structured array; see `build_input_dtype`

_CACHE_PATH = Path("cache", "cues.npy")  # in the run directory; an interrupted run resumes from it
_CLIPS_PER_CHUNK = 20


def build_input_dtype(rows: range) -> np.dtype[Any]:
    return np.dtype(
        [
            ("rays", np.float32, (2, 2)),  # x and y of the first cell's ray, and their steps between cells
            ("gaps_s", np.float32, FRAME_COUNT - 1),  # the latest first, as in `road`
            ("yaw_rad", np.float32),
            # Road-plane correlations by frame pair, patch and travel distance.
            ("road", np.float16, (FRAME_COUNT - 1, len(ROAD_PATCHES), SHIFT_COUNT)),
            ("flow", np.float16, (FLOW_CHANNEL_COUNT, len(rows), COLUMNS)),
            ("colour", np.uint8, (len(rows) * CELL_PX // 2, WIDTH // 2, 3)),
            *[("texture", np.uint8, (HEIGHT, WIDTH))] * (len(rows) == ROWS),  # for `DenseNetwork`
        ],
        align=True,
    )


class MotionInputReader:
    """Computes the inputs of clips. Caches recent images, since consecutive clips share them."""

    def __init__(self, rows: range) -> None:
        self._rows = rows
        self._executor = ThreadPoolExecutor(FRAME_COUNT)
        # The cache must not refer to the reader, since the cycle would keep its threads and images alive.
        self._records = records = dict[tuple[str, int], CameraRecord]()
        self._load_image = lru_cache(2 * FRAME_COUNT)(lambda key: load_preprocessed_image(records[key]))
        self._estimate_ego_motion = lru_cache(2 * FRAME_COUNT)(_estimate_ego_motion)

    def load_images(self, clip: Sequence[CameraRecord]) -> list[PreprocessedImage]:
        # Keyed by path and timestamp: each question has its own copy of the records, and a path may repeat.
        self._records.clear()
        self._records.update({(record.path, record.timestamp_us): record for record in clip[-FRAME_COUNT:]})
        return list(self._executor.map(self._load_image, self._records))

    def compute_inputs(self, clip: Sequence[CameraRecord]) -> MotionInputs:
        """Return the input record of `clip`, which has at least two camera records, oldest first.

        With exactly two, their single frame pair fills both slots.
        """
        images = self.load_images(clip)
        rows = self._rows
        latest_first = slice(None, None, -1)
        frame_steps = list(self._executor.map(self._estimate_ego_motion, images, images[1:]))[latest_first]
        angles_rad = frame_steps[0][0]
        last_image = images[-1]
        focal_px = last_image.intrinsics.diagonal()[:2]
        centre = last_image.intrinsics[:2, 2]
        first_cell = np.array([0, rows.start * CELL_PX]) + (CELL_PX - 1) / 2
        inputs = np.zeros((), build_input_dtype(rows))
        inputs["rays"] = (first_cell - centre) / focal_px, CELL_PX / focal_px
        inputs["gaps_s"] = (
            np.diff([record.timestamp_us for record in clip[-FRAME_COUNT:]])[latest_first] * 1e-6
        )
        inputs["yaw_rad"] = angles_rad[0]
        inputs["road"] = [road for _, road in frame_steps]
        inputs["flow"] = estimate_flow(images[-2], last_image, to_rotation_matrix(angles_rad), rows)
        inputs["colour"] = last_image.colour[rows.start * CELL_PX // 2 : rows.stop * CELL_PX // 2]
        if len(rows) == ROWS:
            inputs["texture"] = last_image.texture
        return inputs


def _estimate_ego_motion(earlier: PreprocessedImage, later: PreprocessedImage) -> tuple[Floats, Floats]:
    angles_rad = estimate_rotation(earlier, later)
    return angles_rad, compute_road_correlations(earlier, later, to_rotation_matrix(angles_rad))


def write_input_cache(
    run_directory: Path, clips: Sequence[Sequence[CameraRecord]], rows: range, progress: Progress
) -> None:
    """Write the inputs of every clip to the cache in `run_directory`, resuming an interrupted write."""
    path = run_directory / _CACHE_PATH
    progress_path = run_directory / _CACHE_PATH.with_name("done")
    done_count = int(progress_path.read_text() or 0) if progress_path.exists() and path.exists() else 0
    if not done_count:
        delete_input_cache(run_directory)
        path.parent.mkdir()
        if (required_bytes := len(clips) * build_input_dtype(rows).itemsize) > shutil.disk_usage(
            run_directory
        ).free:
            raise UserError(
                f"Training needs {format_size(required_bytes)} in {run_directory}. "
                "Free some space, and resume."
            )
        np.lib.format.open_memmap(path, "w+", build_input_dtype(rows), (len(clips),))
    data_offset = np.load(path, mmap_mode="r").offset
    starts = range(done_count, len(clips), _CLIPS_PER_CHUNK)
    tasks = (delayed(_compute_chunk)(clips[start : start + _CLIPS_PER_CHUNK], rows) for start in starts)
    pool = Parallel(cpu_count(), prefer="threads", return_as="generator")  # OpenCV releases the GIL
    with path.open("rb+") as file:  # through a memory map, a full disk would be a bus error
        file.seek(data_offset + done_count * build_input_dtype(rows).itemsize)
        for start, inputs in zip(starts, pool(tasks), strict=True):
            file.writelines(clip_inputs.tobytes() for clip_inputs in inputs)
            file.flush()
            os.fsync(file.fileno())
            progress_path.write_text(str(start + len(inputs)))
            progress("Measuring motion", start / len(clips))


def open_input_cache(run_directory: Path) -> MotionInputs:
    inputs: MotionInputs = np.load(run_directory / _CACHE_PATH, mmap_mode="r")
    return inputs


def delete_input_cache(run_directory: Path) -> None:
    shutil.rmtree(run_directory / _CACHE_PATH.parent, ignore_errors=True)


def _compute_chunk(clips: Sequence[Sequence[CameraRecord]], rows: range) -> list[MotionInputs]:
    return list(map(MotionInputReader(rows).compute_inputs, clips))
