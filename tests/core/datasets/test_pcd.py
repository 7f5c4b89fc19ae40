import struct
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dopplerlens.core.datasets.sensor_files import read_pcd, read_pcd_fields
from dopplerlens.core.utils.errors import SensorFileError

ENCODINGS = ("ascii", "binary", "binary_compressed")
TYPES = ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
BASIC_FIELDS = [
    ("x", np.full((9, 1), 1.5, "f4")),
    ("_", np.zeros((9, 3), "u1")),
    ("ring", np.full((9, 2), 7, "u2")),
]


def encode_pcd(fields, encoding):
    """Return PCD file content for `fields`, a list of (name, (points, count) array) pairs."""
    count = len(fields[0][1])
    lines = {
        "FIELDS": [name for name, _ in fields],
        "SIZE": [values.itemsize for _, values in fields],
        "TYPE": [values.dtype.kind.upper() for _, values in fields],
        "COUNT": [values.shape[1] for _, values in fields],
        **{"WIDTH": [count], "HEIGHT": [1], "POINTS": [count], "DATA": [encoding]},
    }
    header = "".join(f"{key} {' '.join(map(str, tokens))}\n" for key, tokens in lines.items()).encode()
    if encoding == "binary":
        return header + b"".join(values[row].tobytes() for row in range(count) for _, values in fields)
    if encoding == "ascii":
        rows = (
            [repr(value) for _, values in fields for value in values[row].tolist()] for row in range(count)
        )
        return header + "".join(" ".join(row) + "\n" for row in rows).encode()
    block = b"".join(values.tobytes() for name, values in fields if name != "_")
    runs = (block[start : start + 32] for start in range(0, len(block), 32))
    packed = b"".join(bytes([len(run) - 1]) + run for run in runs)  # LZF's literal runs
    return header + struct.pack("<II", len(packed), len(block)) + packed


@pytest.fixture
def parse_pcd(tmp_path):
    def write_and_read(content):
        (tmp_path / "cloud.pcd").write_bytes(content)
        return read_pcd(str(tmp_path / "cloud.pcd"))

    return write_and_read


@st.composite
def generate_point_fields(draw):
    count = draw(st.integers(0, 4))
    names = draw(st.permutations(["x", "y", "t", "_", "_"]))
    return [(n, draw(arrays(st.sampled_from(TYPES), (count, draw(st.integers(1, 3)))))) for n in names]


@pytest.mark.filterwarnings("error")
@given(fields=generate_point_fields(), encoding=st.sampled_from(ENCODINGS))
def test_every_encoding_round_trips_values_without_padding(parse_pcd, fields, encoding):
    points = parse_pcd(encode_pcd(fields, encoding))
    kept = {name: values for name, values in fields if name != "_"}
    assert points.dtype.names == tuple(kept)
    for name, values in kept.items():
        assert points[name].dtype == values.dtype
        np.testing.assert_array_equal(points[name], values[:, 0] if values.shape[1] == 1 else values)


@pytest.mark.parametrize("options", [{}, {"write_ascii": True}, {"compressed": True}])
def test_reads_files_written_by_open3d(tmp_path, options):
    import open3d

    xyz_m = np.random.default_rng(0).integers(-9, 9, (500, 3)).astype("f4") / 4
    cloud = open3d.t.geometry.PointCloud(xyz_m)
    cloud.point["doppler"] = xyz_m[:, :1].astype(float) * 3
    open3d.t.io.write_point_cloud(str(tmp_path / "cloud.pcd"), cloud, **options)
    points = read_pcd(str(tmp_path / "cloud.pcd"))
    np.testing.assert_array_equal(np.column_stack([points[axis] for axis in "xyz"]), xyz_m)
    np.testing.assert_array_equal(points["doppler"], xyz_m[:, 0] * 3)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_read_pcd_fields_selects_fields_by_name(tmp_path, encoding):
    path = tmp_path / "cloud.pcd"
    path.write_bytes(encode_pcd([*BASIC_FIELDS, ("z", np.array([[np.inf]] + [[2.0]] * 8))], encoding))
    np.testing.assert_array_equal(read_pcd_fields(str(path), ("z", "x"))[:2], [[np.nan, 1.5], [2, 1.5]])
    for names in [("y",), ("x", "ring")]:
        with pytest.raises(SensorFileError, match=f"lacks the fields {names[-1]}"):
            read_pcd_fields(str(path), names)


def test_ascii_reader_accepts_tabs_and_crlf(parse_pcd):
    text = encode_pcd(BASIC_FIELDS, "ascii").replace(b" 7\n", b"\t7.0 \n\n").replace(b"\n", b"\r\n").rstrip()
    assert parse_pcd(text)["ring"].tolist() == [[7, 7]] * 9


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"ascii", b"zip", "DATA must be"),
        (b"SIZE 4 1 2", b"SIZE 4 1", "differ in length"),
        (b"SIZE 4", b"SIZE 3", "no number has TYPE 'F' and SIZE '3'"),
        (b"HEIGHT 1\n", b"", "no HEIGHT line"),
        (b"ring", b"x", "header that cannot be used"),
        (b"COUNT 1", b"COUNT 99999999999", "from 1 to 65536 values"),
        (b"HEIGHT 1\nPOINTS 9", b"HEIGHT 100000000\nPOINTS 900000000", "over the limit"),
        (b"HEIGHT 1\nPOINTS 9", b"HEIGHT 2\nPOINTS 18", "holds 9 of 18 points"),
        (b"1.5", b"1,5", "cannot be read.*1,5"),
        (b" 7\n", b"\n", "cannot be read"),
        (b" 7\n", b" -7\n", "'ring' that its TYPE and SIZE cannot hold"),
    ],
)
def test_errors_name_the_file_and_the_cause(parse_pcd, old, new, message):
    with pytest.raises(SensorFileError, match=rf"cloud\.pcd .*{message}"):
        parse_pcd(encode_pcd(BASIC_FIELDS, "ascii").replace(old, new))


@given(data=st.data(), encoding=st.sampled_from(ENCODINGS))
def test_any_truncation_is_reported(parse_pcd, data, encoding):
    original = encode_pcd(BASIC_FIELDS, encoding).removesuffix(b"\n")
    with pytest.raises(SensorFileError):
        parse_pcd(original[: data.draw(st.integers(0, len(original) - 1))])


@pytest.mark.filterwarnings("error")
@given(
    data=st.data(),
    encoding=st.sampled_from(ENCODINGS),
    inserted_bytes=st.binary(max_size=4) | st.sampled_from([b"-1", b"9" * 30, b" ", b"\n", b"\r", b"\xff"]),
)
def test_damage_gives_the_points_or_a_short_error(parse_pcd, data, encoding, inserted_bytes):
    original = encode_pcd(BASIC_FIELDS, encoding)
    byte_offset = data.draw(st.integers(0, len(original)))
    try:
        assert len(parse_pcd(original[:byte_offset] + inserted_bytes + original[byte_offset + 1 :])) == 9
    except SensorFileError as error:
        assert "cloud.pcd" in str(error) and "\n" not in str(error)


@pytest.mark.filterwarnings("error")
def test_ascii_reader_skips_blank_lines_and_leaves_the_warning_filters_unchanged(parse_pcd):
    expected_filters = list(warnings.filters)
    points = parse_pcd(encode_pcd(BASIC_FIELDS, "ascii").replace(b" 7 7\n", b" 7 7\n\n \r\n"))
    assert points["x"].tolist() == [1.5] * 9
    assert warnings.filters == expected_filters
