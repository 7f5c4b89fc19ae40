import io
import json
import os
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat
from support.kradar_files import (
    DOPPLER_PERIOD_MPS,
    LIDAR_TO_RADAR,
    format_label_row,
    load_first_scene,
    wrap_speed,
    write_array,
    write_file,
    write_labels,
)
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import open_project
from dopplerlens.core.datasets.kradar import radar_files
from dopplerlens.core.datasets.kradar.radar_files import read_points
from dopplerlens.core.datasets.records import ReturnQuality
from dopplerlens.core.datasets.summary import summarize_dataset
from dopplerlens.core.utils.errors import MissingSensorFileError, SensorFileError


def read_first_sweep(data):
    return open_project(data).dataset.read_sweep(load_first_scene(data).frames[0].radar_records["radar"])


def write_mat(path, name, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, {name: array})
    return path


def convert_polar_to_cartesian(range_bin, azimuth_deg, elevation_deg):
    azimuth, elevation = np.radians([azimuth_deg, elevation_deg])
    return (
        range_bin
        * 0.462890625
        * np.array(
            [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)]
        )
    )


def test_the_two_real_doppler_values_decode_to_their_range_rates(data):
    write_array(data / "pc1p" / "1" / "rpc_00033.npy", [[9, 0, 0, 1, -0.91], [9, 0, 0, 1, 0.29]])
    sweep = read_first_sweep(data)
    assert sweep.wrapped_mps == pytest.approx(wrap_speed([4.88, -1.73]), abs=0.1)
    assert np.isnan([sweep.radial_relative_mps, sweep.radial_ground_mps]).all()


@pytest.mark.parametrize(
    ("path_prefix", "columns", "shift_m"),
    [
        ("pc1p/1/rpc", 11, 0),
        ("pc10p/1/rpc", 5, 0),
        ("rtnh_wider_1p_1/1/sprdr", 4, 0.2),
        ("rtnh_wider_1p_1_doppler/1/rdr_sparse_doppler", 5, 0.2),
        ("1/sparse_cube/spcube", 4, 0.2),
        ("1/sparse_cube/spcube", 5, 0.2),
    ],
)
def test_every_point_product_is_read(data, path_prefix, columns, shift_m):
    write_array(data / f"{path_prefix}_00033.npy", np.array([[9, 2, 1, 7, 1.0, *[0] * 6]])[:, :columns])
    sweep = read_first_sweep(data)
    assert sweep.xyz_m[0] == pytest.approx(np.array([9, 2, 1]) + shift_m)
    assert sweep.power.tolist() == [7] and sweep.xyz_m.dtype == sweep.power.dtype == np.float32
    assert any("no Doppler" in limitation for limitation in load_first_scene(data).limitations) == (
        columns == 4
    )
    if columns == 4:
        assert sweep.wrapped_mps is None
    else:
        assert (
            sweep.wrapped_mps == pytest.approx([1 - DOPPLER_PERIOD_MPS / 2])
            and sweep.wrapped_mps.dtype == np.float32
        )


@pytest.mark.parametrize(("with_doppler", "chosen"), [(8, "rdr_sparse_doppler"), (1, "sprdr")])
def test_doppler_is_preferred_unless_it_is_only_a_sample(data, with_doppler, chosen):
    for index in range(12):
        write_array(data / "a" / "1" / f"sprdr_{33 + index:05}.npy", np.ones((1, 4)))
    for index in range(with_doppler):
        write_array(data / "b" / "1" / f"rdr_sparse_doppler_{33 + index:05}.npy", np.ones((1, 5)))
    assert load_first_scene(data).frames[0].radar_records["radar"].path.endswith(f"{chosen}_00033.npy")


def test_sentinel_and_infinite_values_are_marked(data):
    write_array(data / "pc1p" / "1" / "rpc_00033.npy", [[9, 0, 0, 1, -10], [np.inf, 0, 0, 1, 0]])
    sweep = read_first_sweep(data)
    assert np.isnan(sweep.wrapped_mps[0]) and sweep.quality.tolist() == [
        ReturnQuality.STANDARD,
        ReturnQuality.INVALID,
    ]
    assert not np.isinf(sweep.xyz_m).any()  # inf would warn in every transform


@pytest.mark.parametrize("rows", [np.ones(5), np.ones((2, 3)), [["a"] * 5], np.array([[{}] * 5])])
def test_invalid_point_file_error_names_the_file(data, rows):
    with pytest.raises(MissingSensorFileError):
        read_first_sweep(data)
    write_array(data / "pc1p" / "1" / "rpc_00033.npy", rows)
    with pytest.raises(SensorFileError, match="rpc_00033"):
        read_first_sweep(data)


@given(st.integers(0, 200), st.integers(0, 30), st.binary(max_size=4))
def test_corrupt_point_file_is_read_or_raises(tmp_path, byte_offset, removed, inserted):
    np.save(original := io.BytesIO(), np.ones((2, 5)))
    path = write_file(
        tmp_path / "rpc_00001.npy",
        original.getvalue()[:byte_offset] + inserted + original.getvalue()[byte_offset + removed :],
    )
    with suppress(SensorFileError):
        assert read_points(str(path)).xyz_m.shape[1] == 3


def test_a_tesseract_is_reduced_once_with_doppler_that_may_straddle_the_wrap(data, monkeypatch):
    cells = np.zeros((64, 256, 37, 107), np.uint8)
    cells[0, 0] = 255  # leakage
    cells[[63, 0, 1], 40, 16, 43] = 50, 100, 50
    cells[[16, 17], 80, 18, 53] = 60
    write_mat(data / "1" / "radar_tesseract" / "tesseract_00033.mat", "arrDREA", cells)
    sweep = read_first_sweep(data)
    assert sweep.xyz_m == pytest.approx(
        np.array([convert_polar_to_cartesian(40, 10, 2), convert_polar_to_cartesian(80, 0, 0)]), abs=1e-4
    )
    assert sweep.wrapped_mps == pytest.approx([0, 16.5 * DOPPLER_PERIOD_MPS / 64], abs=1e-4)
    monkeypatch.delattr(radar_files, "read_mat")
    assert (read_first_sweep(data).xyz_m == sweep.xyz_m).all()


def test_a_polar_array_keeps_its_strongest_cells(data):
    planes = np.ones((2, 256, 107, 37), np.float32)
    planes[:, 40, 43, 16] = 9, -1
    write_array(data / "rdr_polar_3d" / "1" / "polar3d_00033.npy", planes)
    sweep = read_first_sweep(data)
    assert len(sweep.xyz_m) == radar_files.MAX_TENSOR_CELLS
    assert sweep.xyz_m[sweep.power.argmax()] == pytest.approx(convert_polar_to_cartesian(40, 10, 2), abs=1e-4)
    assert sweep.wrapped_mps[sweep.power.argmax()] == pytest.approx(DOPPLER_PERIOD_MPS / 2 - 1)


def test_cube_is_flipped_and_reads_doppler_from_the_doppler_cube(data):
    cube = np.full((150, 400, 250), -1, np.int8)
    cube[149 - 80, 210, 50] = 1
    write_mat(data / "1" / "radar_zyx_cube" / "cube_00033.mat", "arr_zyx", cube)
    sweep = read_first_sweep(data)
    assert sweep.xyz_m.tolist() == [[20, 4, 2]] and sweep.wrapped_mps is None
    write_mat(data / "1" / "radar_cube_doppler" / "radar_cube_doppler_00033.mat", "arr_zyx", cube)
    assert read_first_sweep(data).wrapped_mps == pytest.approx([1 - DOPPLER_PERIOD_MPS / 2])


def test_invalid_tensor_error_names_the_file(data):
    path = write_mat(data / "1" / "radar_tesseract" / "tesseract_00033.mat", "arrDREA", np.ones((2, 2)))
    for size, message in [
        (path.stat().st_size, "holds no arrDREA"),
        (140, "MATLAB"),
        (0, "MATLAB"),
        (2**30 + 1, "limit"),
    ]:
        os.truncate(path, size)
        with pytest.raises(SensorFileError, match=f"tesseract_00033.mat.*{message}"):
            read_first_sweep(data)


RATES_MPS = np.array([0.5, -0.6, 1.4, -1.45, 4.4, -7.2, 2.4, -3.3])


def write_traffic(tmp_path, encode_rates, frame_count=12):
    """Write cars with constant range rates, whose returns store `encode_rates(RATES_MPS)`."""
    bearings, frames = np.linspace(-0.6, 0.6, len(RATES_MPS)), []
    for index in range(frame_count):
        xy_m = (40 + RATES_MPS * index / 10)[:, None] * np.column_stack([np.cos(bearings), np.sin(bearings)])
        frames.append(
            [format_label_row(f"R, {car}", *(xy - LIDAR_TO_RADAR[:2])) for car, xy in enumerate(xy_m)]
        )
        returns = np.column_stack(
            [xy_m, np.tile([-0.3, 1], (len(xy_m), 1)), wrap_speed(encode_rates(RATES_MPS))]
        )
        write_array(tmp_path / "data" / "pc1p" / "1" / f"rpc_{33 + index:05}.npy", returns.repeat(3, axis=0))
    return write_labels(tmp_path / "data" / "1", frames).parent


@pytest.mark.parametrize(("sign", "offset"), [(1, 0.5), (-1, 0), (-1, 0.5), (1, 0)])
def test_doppler_convention_is_inferred_from_tracks(tmp_path, sign, offset):
    data, is_default = (
        write_traffic(tmp_path, lambda rates: sign * rates + offset * DOPPLER_PERIOD_MPS),
        (sign, offset) == (1, 0.5),
    )
    assert summarize_dataset(open_project(data).dataset).doppler_check.verdict == (
        "confirmed" if is_default else "differs"
    )
    assert read_first_sweep(data).wrapped_mps[::3] == pytest.approx(wrap_speed(RATES_MPS), abs=1e-4)
    assert (
        any("fits the tracks better" in limitation for limitation in load_first_scene(data).limitations)
        != is_default
    )


def test_doppler_is_omitted_when_no_convention_fits(tmp_path):
    rng = np.random.default_rng(0)
    data = write_traffic(
        tmp_path, lambda rates: rng.uniform(0, DOPPLER_PERIOD_MPS, len(rates)), frame_count=30
    )
    assert read_first_sweep(data).wrapped_mps is None
    assert any("No Doppler is given" in limitation for limitation in load_first_scene(data).limitations)


def test_default_doppler_convention_is_kept_with_few_boxes(tmp_path):
    check = summarize_dataset(
        open_project(write_traffic(tmp_path, lambda rates: rates, frame_count=6)).dataset
    ).doppler_check
    assert (check.verdict, check.decoded_as, check.boxes) == ("unconfirmed", "+rate + half a period", 16)


def test_info_gives_the_check_in_json(tmp_path):
    data = write_traffic(tmp_path, lambda rates: rates + DOPPLER_PERIOD_MPS / 2)
    check = json.loads(CliRunner().invoke(app, ["info", str(data), "--json"]).stdout)["doppler_check"]
    assert (
        check["median_error_mps"].pop(check["decoded_as"])
        < 0.01
        < 0.5
        < min(check["median_error_mps"].values())
    )
