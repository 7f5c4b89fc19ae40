import io
import itertools
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.logs import RADAR, edit_text, open_log_scene, write_log

from dopplerlens.core.datasets.logs import radar_files
from dopplerlens.core.datasets.logs.calibration import RadarConfig
from dopplerlens.core.datasets.logs.radar_files import read_points
from dopplerlens.core.datasets.logs.tables import read_table
from dopplerlens.core.utils.errors import DatasetError, MissingSensorFileError, SensorFileError

FILE_COUNTER = itertools.count()
PCD = "FIELDS x y z v_r\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nWIDTH 1\nHEIGHT 1\nPOINTS 1\nDATA "
VENDOR_COLUMNS_SETUP = {"columns": {"x_m": "x", "y_m": "y", "z_m": "z", "doppler_mps": "v_r"}}
INDEXED_COLUMNS_SETUP = {"columns": {"x_m": 0, "y_m": 1, "doppler_mps": 2}}
POLAR = "range_m,azimuth_deg,doppler_mps\n5,-53.130102,-2.5\n"


def encode_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def write_and_read_points(directory, suffix, content, **setup):
    path = directory / f"{next(FILE_COUNTER)}.{suffix}"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_points(str(path), msgspec.convert(RADAR | setup, RadarConfig))


@pytest.mark.parametrize(
    ("suffix", "content", "setup"),
    [
        ("csv", "x_m,y_m,doppler_mps\n3,-4,-2.5", {}),
        ("csv", "\ufeffSweep 1\r\n\r\nX (m); Y (m);Doppler (m/s);Note\r\n3,0;−4;-2,5;a car\r\n;;;\r\n", {}),
        ("csv", 'x_m,y_m,doppler_mps\n3,-4,"2,5"\n', {"doppler_positive": "approaching"}),
        ("csv", "x_m\ty_m\tSpeed\n3\t-4\t-9\n", {"columns": {"doppler_kmh": "Speed"}}),
        ("csv", POLAR, {"azimuth_positive": "left"}),
        ("csv", POLAR.replace("-53", "53"), {"azimuth_positive": "right"}),
        ("csv", "x_m,y_m,z_m,doppler_mps\n2.4,-3.2,-3,-2.5", {"height_m": 0.5}),
        ("pcd", f"{PCD}ascii\n3 -4 0 -2.5\n", VENDOR_COLUMNS_SETUP),
        (
            "PCD",
            f"{PCD}binary\n".encode() + np.array([3, -4, 0, -2.5], "<f4").tobytes(),
            VENDOR_COLUMNS_SETUP,
        ),
        ("npy", encode_npy(np.array([[3, -4, -2.5]], ">f4")), INDEXED_COLUMNS_SETUP),
        (
            "npy",
            encode_npy(np.array([(3, -4, -2.5)], [("x_m", "i2"), ("y_m", "f4"), ("doppler_mps", "f8")])),
            {},
        ),
    ],
)
def test_every_file_format_gives_the_same_return(tmp_path, suffix, content, setup):
    points = write_and_read_points(tmp_path, suffix, content, **setup)
    assert [*points.xyz_m.ravel(), *points.doppler_mps] == pytest.approx([3, -4, 0, -2.5], abs=1e-5)


def test_elevation_sets_the_z_coordinate(tmp_path):
    text = "range_m,azimuth_rad,elevation_deg,doppler_mps\n10,0,30,1\n"
    assert write_and_read_points(tmp_path, "csv", text, azimuth_positive="left").xyz_m[0] == pytest.approx(
        [75**0.5, 0, 5]
    )


def test_blank_cells_and_empty_sweeps_are_accepted(tmp_path):
    assert np.isnan(
        write_and_read_points(tmp_path, "csv", "x_m,y_m,doppler_mps\n1,2,\n3,4,3.4e38\n").doppler_mps
    ).all()
    assert write_and_read_points(tmp_path, "csv", "x_m,y_m,doppler_mps\n").xyz_m.shape == (0, 3)
    assert write_and_read_points(
        tmp_path, "npy", encode_npy(np.array([])), **INDEXED_COLUMNS_SETUP
    ).xyz_m.shape == (0, 3)


@pytest.mark.parametrize(
    ("suffix", "content", "setup", "message"),
    [
        ("csv", "x,y,doppler_mps\n1,2,3\n", {}, "no column x_m"),
        ("csv", "x_m,y_m,z,doppler_mps\n1,2,3,4\n", {}, "no column z_m"),
        ("csv", "x_m,y_m,speed\n1,2,3\n", {}, "doppler_mps"),
        ("csv", "x_m,y_m,doppler_mps\n1,5,2,5,3,5\n", {}, "row 2: It has more cells"),
        ("csv", "x_m;y_m;doppler_mps\n1.234;1;1\n2,5;1;1\n", {}, "row 3: .* one decimal mark"),
        ("csv", POLAR, {}, "azimuth_positive"),
        ("csv", POLAR.replace("deg", "rad"), {"azimuth_positive": "left"}, "more than a turn"),
        ("npy", encode_npy(np.ones((2, 3))), {}, '"columns"'),
        ("npy", encode_npy(np.ones((2, 2))), INDEXED_COLUMNS_SETUP, "no column 2"),
        ("npy", encode_npy(np.ones((2, 3)))[:-5], INDEXED_COLUMNS_SETUP, "not a valid"),
        ("npy", encode_npy(np.array([[{}, {}, {}]])), INDEXED_COLUMNS_SETUP, "of numbers"),
    ],
)
def test_ambiguous_or_malformed_radar_files_are_rejected(tmp_path, suffix, content, setup, message):
    with pytest.raises(SensorFileError, match=message):
        write_and_read_points(tmp_path, suffix, content, **setup)


def test_absent_and_oversized_files_are_named(tmp_path, monkeypatch):
    with pytest.raises(MissingSensorFileError, match=r"none\.csv"):
        read_points(str(tmp_path / "none.csv"), msgspec.convert(RADAR, RadarConfig))
    monkeypatch.setattr(radar_files, "MAX_LOG_RETURNS", 2)
    with pytest.raises(SensorFileError, match="over the limit"):
        write_and_read_points(tmp_path, "csv", "x_m,y_m,doppler_mps\n" + "1,2,3\n" * 3)


def parse_time_cell(directory, header, cell):
    (directory / "t.csv").write_text(f"File;{header}\na;{cell}\n", "utf-8")
    return read_table(directory / "t.csv", ["file"]).parse_times_us()[0]


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("Time (s)", "1700000000,25"),
        ("timestamp_ms", "1700000000250"),
        ("Time [µs]", "1.700000000250000000e+15"),
        ("time_ns", "'1700000000250000000"),
        ("time", "2023-11-14 22:13:20.25"),
        ("Timestamp", "2023-11-14T23:13:20.250+01:00"),
    ],
)
def test_times_are_read_in_their_stated_unit(tmp_path, header, cell):
    assert parse_time_cell(tmp_path, header, cell) == 1_700_000_000_250_000


@pytest.mark.parametrize(
    ("header", "cell", "message"),
    [
        ("time_ns", "1,70000E+18", "lost digits"),
        ("time", "1700000000", "name the column time_s"),
        ("time", "01/02/2024 10:00:00", "not a time"),
        ("time_s", "1700000000250000", "too large for its unit"),
        ("time_ms", "1,100", "decimals or thousands"),
        ("when", "1", "needs one time column"),
    ],
)
def test_ambiguous_times_are_rejected(tmp_path, header, cell, message):
    with pytest.raises(DatasetError, match=message):
        parse_time_cell(tmp_path, header, cell)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("timestamps.csv", "time_us", "time_ns", "Check the time column's unit"),
        (
            "timestamps.csv",
            "radar/0001",
            "../radar/0001",
            "row 4: .* not a file in the directory of a sensor",
        ),
        ("timestamps.csv", "radar/0001", "radar/0002", "two files named 0002"),
        ("timestamps.csv", "0100000", "0200000", "same time"),
        ("timestamps.csv", "jpg,17", "jpg,18", "one clock"),
        ("poses.csv", "\n17", "\n16", "one clock"),
        ("poses.csv", "yaw_rad", "yaw", "yaw_rad or yaw_deg"),
        ("poses.csv", "0100000", "0200000", "another position"),
        ("tracks.csv", "0100000", "0200000", "listed twice"),
        ("tracks.csv", ",4,2,", ",400,2,", "row 2: A size"),
    ],
)
def test_invalid_table_error_names_the_file(log, name, old, new, message):
    edit_text(log / name, lambda text: text.replace(old, new))
    with pytest.raises(DatasetError, match=f"{name}.*{message}"):
        open_log_scene(log)


DAMAGE = st.tuples(
    st.floats(0, 1),
    st.integers(0, 12),
    st.sampled_from([b"", b",", b";", b'"', b"\n", b"-", b"e99", b"nan", b"inf", b"\0", b"\xff", b"9" * 20]),
)


def corrupt_bytes(content, offset_fraction, length, inserted_bytes):
    byte_offset = int(offset_fraction * len(content))
    return content[:byte_offset] + inserted_bytes + content[byte_offset + length :]


@given(
    st.sampled_from(
        [("csv", b"x_m,y_m,doppler_mps\n1,2,3\n4.5,6,7\n"), ("npy", encode_npy(np.ones((2, 3))))]
    ),
    DAMAGE,
)
def test_a_damaged_radar_file_is_read_or_refused(tmp_path, sample, damage):
    suffix, content = sample
    with suppress(SensorFileError):
        points = write_and_read_points(
            tmp_path,
            suffix,
            corrupt_bytes(content, *damage),
            **INDEXED_COLUMNS_SETUP if suffix == "npy" else {},
        )
        assert points.xyz_m.shape == (len(points.doppler_mps), 3)


@settings(max_examples=100)
@given(st.sampled_from(["calibration.json", "timestamps.csv", "poses.csv", "tracks.csv"]), DAMAGE)
def test_a_damaged_table_is_read_or_refused(tmp_path, name, damage):
    log = write_log(tmp_path / str(next(FILE_COUNTER)), frames=3, poses=True)
    (log / name).write_bytes(corrupt_bytes((log / name).read_bytes(), *damage))
    with suppress(DatasetError):
        assert open_log_scene(log)[1].frames
