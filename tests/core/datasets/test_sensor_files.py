from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import load_scene_data

from dopplerlens.core.datasets import sensor_files
from dopplerlens.core.datasets.nuscenes.radar_files import read_radar
from dopplerlens.core.datasets.records import ReturnQuality
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.geometry.velocity import Motion
from dopplerlens.core.utils.errors import MissingSensorFileError, SensorFileError

RETURN = {"x": 30, "y": 40, "z": 0, "vx": -10, "vy": 5, "vx_comp": 3, "vy_comp": 4, "rcs": 7}
CODES = {"dyn_prop": 0, "ambig_state": 3, "invalid_state": 0}


def encode_radar_pcd(*changes, order=(*RETURN, *CODES), tail=b""):
    record = np.dtype([(name, "i1" if name in CODES else "<f4") for name in order])
    rows = np.array([tuple((RETURN | CODES | change)[name] for name in order) for change in changes], record)
    lines = [
        f"# .PCD\nFIELDS {' '.join(order)}",
        f"SIZE {' '.join('1' if name in CODES else '4' for name in order)}",
        f"TYPE {' '.join('I' if name in CODES else 'F' for name in order)}",
        f"WIDTH {len(rows)}\nHEIGHT 1\nPOINTS {len(rows)}\nDATA binary\n",
    ]
    return "\n".join(lines).encode() + rows.tobytes() + tail


@pytest.fixture
def parse_sweep(tmp_path):
    def write_and_read(content):
        (tmp_path / "sweep.pcd").write_bytes(content)
        return read_radar(str(tmp_path / "sweep.pcd"))

    return write_and_read


@given(order=st.permutations([*RETURN, *CODES]), tail=st.binary(max_size=50))
def test_fields_are_read_by_name_and_projected_radially(parse_sweep, order, tail):
    sweep = parse_sweep(encode_radar_pcd({}, order=order, tail=tail))
    assert (sweep.radial_relative_mps.tolist(), sweep.radial_ground_mps.tolist()) == ([-2], [5])


def test_state_codes(parse_sweep):
    codes = [
        {},
        {"dyn_prop": 7},
        {"dyn_prop": 4},
        {"invalid_state": 11},
        {"ambig_state": 1},
        {"invalid_state": 6},
    ]
    sweep = parse_sweep(encode_radar_pcd(*codes, {"vx": np.inf}))
    names = [ReturnQuality(quality).name for quality in sweep.quality]
    assert names == ["STANDARD", "VALID", "STANDARD", "VALID", "AMBIGUOUS", "INVALID", "INVALID"]
    assert sweep.motion[:3].tolist() == [Motion.MOVING, Motion.STATIONARY, Motion.UNKNOWN]


def test_a_nan_first_point_means_no_returns(parse_sweep):
    assert parse_sweep(encode_radar_pcd({"x": np.nan})).xyz_m.shape == (0, 3)


@given(data=st.data())
def test_any_truncation_is_reported(parse_sweep, data):
    original = encode_radar_pcd({}, {})
    with pytest.raises(SensorFileError, match=r"sweep\.pcd (is empty|is truncated|has no valid PCD header)"):
        parse_sweep(original[: data.draw(st.integers(0, len(original) - 1))])


@pytest.mark.filterwarnings("error")
@given(
    byte_offset=st.integers(0, 260),
    inserted_bytes=st.binary(min_size=1, max_size=4) | st.sampled_from([b"-1", b"9" * 30, b" "]),
)
def test_damage_gives_a_sweep_or_a_clear_error(parse_sweep, byte_offset, inserted_bytes):
    original = encode_radar_pcd({}, {})
    try:
        sweep = parse_sweep(original[:byte_offset] + inserted_bytes + original[byte_offset + 1 :])
    except SensorFileError as error:
        assert "sweep.pcd" in str(error)
    else:
        assert len(sweep.xyz_m) in (0, 2)


def test_oversized_file_is_rejected_before_reading(parse_sweep, monkeypatch):
    monkeypatch.setattr(sensor_files, "MAX_SENSOR_BYTES", 100)
    with pytest.raises(SensorFileError, match="over the limit"):
        parse_sweep(encode_radar_pcd({}))


def test_missing_and_truncated_images(dataset_copy):
    from dopplerlens.core import open_project

    camera_record = load_scene_data(open_project(dataset_copy)).frames[0].camera_records["CAM_FRONT"]
    path = Path(camera_record.path)
    assert read_image(camera_record).shape == (180, 320, 3)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(SensorFileError, match="not a whole, readable image"):
        read_image(camera_record)
    path.unlink()
    with pytest.raises(MissingSensorFileError, match="is missing"):
        read_image(camera_record)
