"""Input files that exceed the size limits but are small or sparse on disk, with their readers.

As a script, this reads the files in a directory, and prints each error message with the peak memory so far.
"""

import io
import json
import re
import struct
import sys
import zlib
from pathlib import Path
from zipfile import ZipFile

import duckdb
import numpy as np
from support.workbooks import write_workbook

from dopplerlens.core import UserError
from dopplerlens.core.datasets.kradar.index import read_label_file
from dopplerlens.core.datasets.kradar.radar_files import read_mat, read_product
from dopplerlens.core.datasets.kradar.radar_files import read_points as read_kradar_points
from dopplerlens.core.datasets.logs.calibration import RadarConfig, read_calibration
from dopplerlens.core.datasets.logs.radar_files import read_points
from dopplerlens.core.datasets.logs.trajectories import read_poses
from dopplerlens.core.datasets.nuscenes.index import check_table_file
from dopplerlens.core.datasets.nuscenes.scenes import read_scene_rows
from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.datasets.sensor_files import read_image, read_npy, read_pcd
from dopplerlens.core.evaluation.model_card import find_card
from dopplerlens.core.evaluation.pixel_import import read_pixel_table
from dopplerlens.core.evaluation.scene_import import read_scene_table
from dopplerlens.core.evaluation.tad import read_items
from dopplerlens.core.geometry.camera import Camera
from dopplerlens.core.labels.settings import load_filter
from dopplerlens.core.radar.imported_proposals import read_centre_table
from dopplerlens.core.review.verdict_exchange import merge_verdicts
from dopplerlens.core.utils import input_limits as limits
from dopplerlens.training.recipes import load_recipe


def make_sparse_writer(size, prefix=b""):
    def write_file(path):
        with path.open("wb") as file:
            file.write(prefix)
            file.truncate(len(prefix) + size)

    return write_file


def make_bytes_writer(content):
    return make_sparse_writer(0, content)


def make_repeating_writer(prefix, row, count):
    return lambda path: path.write_bytes(prefix + row * count)


def make_parquet_writer(query):
    return lambda path: duckdb.sql(f"COPY ({query}) TO '{path}' (COMPRESSION zstd)")


def make_workbook_writer(rows):
    return lambda path: write_workbook(path, Sheet1=rows)


def make_false_size_writer(size_bytes):
    """Return a writer of a workbook in which one ZIP member declares `size_bytes` uncompressed."""

    def write_file(path):
        with ZipFile(write_workbook(path, Sheet1=[["id", "motion"]]), "a") as archive:
            archive.writestr("padding.xml", "")
            archive.getinfo("padding.xml").file_size = size_bytes

    return write_file


def build_pcd_header(point_count, encoding, values_per_point=1):
    sizes = f"SIZE 8\nTYPE F\nCOUNT {values_per_point}\nWIDTH {point_count}\nHEIGHT 1\nPOINTS {point_count}"
    return f"FIELDS x\n{sizes}\nDATA {encoding}\n".encode()


def build_npy_header(shape, dtype="<f8"):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue()


def build_png_header(side_length):
    header = b"IHDR" + struct.pack(">IIBBBBB", side_length, side_length, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


def build_jpeg_header(side_length):
    frame = b"\xff\xc0" + struct.pack(">HBHHB", 11, 8, side_length, side_length, 1) + b"\x01\x11\0"
    return b"\xff\xd8" + frame + b"\xff\xda\0\x08\x01\x01\0\0\x3f\0" + bytes(64) + b"\xff\xd9"


def build_mat_header(side_length):
    """Return the header of a MATLAB file that declares a cubic float64 array, without its data."""
    parts = (
        struct.pack("<8I", 6, 8, 6, 0, 5, 12, side_length, side_length)
        + struct.pack("<4I", side_length, 0, 1, 7)
        + b"arr_zyx\0"
    )
    return b"MATLAB 5.0".ljust(124) + b"\0\x01IM" + struct.pack("<II", 14, len(parts)) + parts


def read_camera_image(path):
    read_image(CameraRecord("CAM", 0, str(path), np.eye(4), Camera(np.eye(3), 1600, 900)))


def read_log_sweep(path):
    read_points(str(path), RadarConfig(vehicle_from_sensor=np.eye(4).tolist(), doppler_positive="receding"))


def wrap_str_reader(read):
    return lambda path: read(str(path))


def read_kradar_labels(path):
    try:
        read_label_file(str(path))
    except ValueError as error:  # The indexer records this error instead of raising it.
        raise UserError(error) from error


def read_tad_items(path):
    read_items(path.parent, path.stem)


_HUGE_BYTES = 2**35
_COMPRESSED_BLOCK = struct.pack("<II", 4, 2**32 - 1) + bytes(4)
_PREDICTION_COLUMNS = "'radar:f:c:1' AS id, 'moving' AS motion"
_TAD_COLUMNS = "1 AS idx, 's' AS scene_token, 'k' AS sample_token, 'B' AS answer"

# File name -> (writer, reader, expected substring of the error message).
CASES = {
    "huge.pcd": (make_sparse_writer(_HUGE_BYTES), wrap_str_reader(read_pcd), "limit of 256 MB"),
    "many.pcd": (
        make_bytes_writer(build_pcd_header(limits.MAX_POINTS + 1, "binary")),
        wrap_str_reader(read_pcd),
        "5,000,000 points",
    ),
    "packed.pcd": (
        make_bytes_writer(build_pcd_header(10**6, "binary_compressed", 500) + _COMPRESSED_BLOCK),
        wrap_str_reader(read_pcd),
        "256 MB",
    ),
    "false_header.pcd": (
        make_bytes_writer(build_pcd_header(9, "binary_compressed") + _COMPRESSED_BLOCK),
        wrap_str_reader(read_pcd),
        "wrong size",
    ),
    "short.pcd": (
        make_bytes_writer(build_pcd_header(10**6, "ascii") + b"1\n"),
        wrap_str_reader(read_pcd),
        "too short",
    ),
    "long.pcd": (
        make_repeating_writer(build_pcd_header(1, "ascii"), b"1\n", 10**7),
        wrap_str_reader(read_pcd),
        "more than the 1 points",
    ),
    "false_header.npy": (
        make_bytes_writer(build_npy_header((10**9, 5)) + bytes(40)),
        wrap_str_reader(read_npy),
        "not a valid NumPy array",
    ),
    "rpc_00001.npy": (
        make_sparse_writer(4 * (limits.MAX_POINTS + 1), build_npy_header((limits.MAX_POINTS + 1, 4), "|u1")),
        wrap_str_reader(read_kradar_points),
        "5,000,000 points",
    ),
    "empty_rows.npy": (make_bytes_writer(build_npy_header((10**12, 0))), read_log_sweep, "1,000,000 points"),
    "sweep.csv": (
        make_repeating_writer(b"x_m,y_m,doppler_mps\r", b"1,1,1\r", 10**6 + 2),
        read_log_sweep,
        "1,000,000 points",
    ),
    "huge.png": (make_bytes_writer(build_png_header(30_000)), read_camera_image, "8,192 pixels"),
    "other.png": (
        make_bytes_writer(build_png_header(8000)),
        read_camera_image,
        "not the calibrated 1600×900",
    ),
    "huge.jpg": (make_bytes_writer(build_jpeg_header(30_000)), read_camera_image, "8,192 pixels"),
    "cube_00001.mat": (
        make_sparse_writer(_HUGE_BYTES),
        lambda path: read_product(str(path), None, path),
        "limit of 1 GB",
    ),
    "false_header.mat": (
        make_bytes_writer(build_mat_header(1000)),
        lambda path: read_mat(str(path), "arr_zyx", (2, 2, 2)),
        "of the shape",
    ),
    "00001_00001.txt": (make_sparse_writer(_HUGE_BYTES), read_kradar_labels, "limit of 128 KB"),
    "sample_data.json": (make_sparse_writer(_HUGE_BYTES), check_table_file, "limit of 16 GB"),
    "scene.json": (make_sparse_writer(2**30), lambda path: read_scene_rows(path.parent), "limit of 64 MB"),
    "calibration.json": (make_sparse_writer(2**29), read_calibration, "limit of 1 MB"),
    "recipe.toml": (
        make_sparse_writer(2**29),
        lambda path: load_recipe("compact", str(path)),
        "limit of 1 MB",
    ),
    "preset.json": (
        make_sparse_writer(2**29),
        lambda path: load_filter(str(path), path.parent),
        "limit of 1 MB",
    ),
    "model.json": (make_sparse_writer(_HUGE_BYTES), lambda path: find_card(path.parent), "limit of 1 GB"),
    "verdicts.json": (
        make_sparse_writer(_HUGE_BYTES),
        lambda path: merge_verdicts(None, path),
        "limit of 1 GB",
    ),
    "huge.csv": (make_sparse_writer(_HUGE_BYTES), read_pixel_table, "limit of 1 GB"),
    "poses.csv": (make_sparse_writer(2**29, b"time_s,x_m,y_m\n"), read_poses, "1,000,000 characters"),
    "centres.csv": (
        make_repeating_writer(b"frame,x_m,y_m\n", b"1\n", limits.MAX_ROWS + 1),
        lambda path: read_centre_table(None, path, None),
        "10,000,000 rows",
    ),
    "wide.csv": (make_repeating_writer(b"id,motion", b",a", 10**5), read_pixel_table, "16,384 columns"),
    "huge.xlsx": (make_false_size_writer(2**31), read_pixel_table, "1 GB once unpacked"),
    "stray_cell.xlsx": (
        make_workbook_writer({1: ["id"], 100_000: [None] * 600 + ["x"]}),
        read_pixel_table,
        "30,000,000",
    ),
    "repeated_text.xlsx": (
        make_workbook_writer([["x" * 32_000] * 100] * 400),
        read_pixel_table,
        "1 GB once unpacked",
    ),
    "rows.parquet": (
        make_parquet_writer(
            f"SELECT NULL::INT AS frame, NULL::INT AS sector FROM range({limits.MAX_ROWS + 1})"
        ),
        read_scene_table,
        "10,000,000 rows",
    ),
    "text.parquet": (
        make_parquet_writer(f"SELECT {_PREDICTION_COLUMNS}, repeat('x', 100000) AS note FROM range(11000)"),
        read_pixel_table,
        "1 GB once unpacked",
    ),
    "mc_action.parquet": (
        make_parquet_writer(f"SELECT {_TAD_COLUMNS}, repeat('x', 10000) AS question FROM range(7000)"),
        read_tad_items,
        "64 MB once unpacked",
    ),
    "keysegments.jsonl": (make_sparse_writer(2**29), read_tad_items, "limit of 64 MB"),
}

if __name__ == "__main__":
    results = {}
    for name, (_, read, _) in CASES.items():
        try:
            read(Path(sys.argv[1]) / name)
            message = "The file was accepted."
        except UserError as error:
            message = str(error)
        peak_kb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        results[name] = message, peak_kb / 1024
    print(json.dumps(results))
