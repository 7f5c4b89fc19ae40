import json
import pickle

import numpy as np
import pytest
from support.converted_nuscenes import BACK_CAMERA, EGO_MPS, write_converted_nuscenes
from support.converted_nuscenes import CAR_MPS as NUSCENES_CAR_MPS
from support.log_edits import edit_rows, write_recordings
from support.logs import CAR_MPS, RADAR, edit_points, edit_text, open_log_scene, write_calibration, write_log
from typer.testing import CliRunner

from dopplerlens.app.cli import app
from dopplerlens.core import open_project
from dopplerlens.core.datasets.sensor_settings import ALL, read_overrides
from dopplerlens.core.datasets.validation import validator
from dopplerlens.core.datasets.validation.validator import MisconfiguredSensorError
from dopplerlens.core.geometry.velocity import wrap_speed
from dopplerlens.core.utils.errors import UserError


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def get_finding(data):
    with pytest.raises(MisconfiguredSensorError) as raised:
        open_project(data).label()
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    assert all(key in str(raised.value) for key in raised.value.finding.settings)
    return raised.value.finding


def read_sweep(data, frame_index=5):
    dataset, scene_data = open_log_scene(data)
    return dataset.read_sweep(scene_data.frames[frame_index].radar_records[dataset.radars[0]])


def convert_doppler(convert):
    return lambda points: np.column_stack([points[:, :3], convert(points[:, 3])])


def compensate_doppler(points):
    return convert_doppler(lambda doppler: doppler + 10 * points[:, 0] / np.hypot(*points[:, :2].T))(points)


def mirror_y(points):
    return points * [1, -1, 1, 1]


def tilt_down(points):
    return points + np.outer(points[:, 0] * np.resize([-0.06, -0.06, 0.05], len(points)), [0, 0, 1, 0])


POSES = {"poses": True, "tracks": False}
TRACKS = {"poses": False, "tracks": True}
NEITHER = {"poses": False, "tracks": False}


@pytest.mark.parametrize(
    ("world", "convert", "cause", "settings"),
    [
        (TRACKS, convert_doppler(lambda mps: mps * 3.6), "doppler_unit", {"doppler_unit": "kmh"}),
        (NEITHER, convert_doppler(lambda mps: mps / 0.44704), "doppler_unit", {"doppler_unit": "mph"}),
        (
            POSES,
            convert_doppler(lambda mps: mps * -100),
            "doppler_unit",
            {"doppler_unit": "cmps", "doppler_positive": "approaching"},
        ),
        (POSES, compensate_doppler, "ego_compensation", {"doppler_frame": "ground"}),
        (TRACKS, mirror_y, "mirrored_axis", {"azimuth_positive": "right"}),
        (POSES | {"turn_radps": 0.15}, mirror_y, "mirrored_axis", {"azimuth_positive": "right"}),
        (
            POSES,
            lambda points: points[:, [1, 0, 2, 3]] * [-1, 1, 1, 1],
            "mounting_yaw",
            {"yaw_offset_deg": -90},
        ),
        (NEITHER, lambda points: points * [-1, -1, 1, 1], "mounting_yaw", {"yaw_offset_deg": -180}),
        (POSES, tilt_down, "elevation", {"height_m": 0.6}),
        (POSES, lambda points: points - [0, 0, 3, 0], "elevation", {"elevation_positive": "down"}),
    ],
)
def test_misconfigured_log_is_refused_and_fixed_in_the_project(tmp_path, world, convert, cause, settings):
    log = edit_points(write_log(tmp_path / "log", frames=14, **world), convert)
    contents = {path: path.read_bytes() for path in log.rglob("*.*")}
    finding = get_finding(log)
    assert (finding.cause, finding.settings) == (cause, settings)
    assert "Fixed: " + finding.evidence in run_command("validate", log, "--fix")
    assert read_sweep(log).radial_ground_mps == pytest.approx([CAR_MPS] + [0] * 30, abs=0.2)
    assert {path: path.read_bytes() for path in log.rglob("*.*")} == contents


@pytest.mark.parametrize(("world", "sign"), [(POSES, 1), (NEITHER, 1), (NEITHER, -1)])
def test_undeclared_period_is_estimated(tmp_path, world, sign):
    log = write_log(tmp_path / "log", speed_mps=7, **world)
    edit_points(log, convert_doppler(lambda mps: wrap_speed(sign * mps, 10.4)))
    finding = get_finding(log)
    assert finding.cause == "doppler_period"
    assert finding.settings["doppler_period_mps"] == pytest.approx(10.4, abs=0.05)
    assert ("doppler_positive" in finding.settings) == (sign < 0)
    run_command("validate", log, "--fix")
    assert open_log_scene(log)[0].doppler_period_mps == finding.settings["doppler_period_mps"]


def test_wrap_is_detected_in_doppler_too_noisy_to_fit(tmp_path):
    rng = np.random.default_rng(0)
    log = write_log(tmp_path / "log", frames=12, **NEITHER)
    edit_points(log, convert_doppler(lambda mps: wrap_speed(mps + rng.normal(0, 1.5, len(mps)), 4)))
    assert get_finding(log).settings == {"doppler_period_mps": pytest.approx(4, abs=0.05)}


def test_wrongly_declared_period_is_corrected(tmp_path):
    log = edit_points(write_log(tmp_path / "log", **POSES), convert_doppler(lambda mps: wrap_speed(mps, 8)))
    write_calibration(log, radar={"doppler_period_mps": 10.4})
    assert get_finding(log).settings == {"doppler_period_mps": pytest.approx(8, abs=0.02)}


@pytest.mark.parametrize(("order", "turn_radps"), [("xyzw", 0), ("xyzw", 0.3), ("zwxy", 0.3)])
def test_pose_quaternion_order_is_inferred(tmp_path, order, turn_radps):
    def write_quaternion(row):
        half_yaw_rad = float(row.pop("yaw_rad")) / 2
        components = {"w": np.cos(half_yaw_rad), "x": 0, "y": 0, "z": np.sin(half_yaw_rad)}
        return row | {f"q{column}": components[stored] for column, stored in zip("wxyz", order, strict=True)}

    log = write_log(tmp_path / "log", speed_mps=6, turn_radps=turn_radps, **POSES)
    edit_rows(log / "poses.csv", write_quaternion)
    assert get_finding(log).settings == {"pose_quaternion_order": order}
    write_calibration(log, pose_quaternion_order=order)
    assert np.abs(read_sweep(log).radial_ground_mps[1:]).max() < 0.05


def test_poses_in_another_unit_are_refused_until_ignored(tmp_path):
    log = write_log(tmp_path / "log", **POSES)
    edit_rows(log / "poses.csv", lambda row: row | {"x_m": float(row["x_m"]) * 1.5})
    assert "ego speed of 10.0 m/s, and the poses 15.0" in get_finding(log).evidence
    with pytest.raises(MisconfiguredSensorError, match="--ignore poses"):
        run_command("validate", log, "--fix")
    run_command("validate", log, "--ignore", "poses")
    assert open_log_scene(log)[1].frames[5].ego_speed_mps == pytest.approx(15)


def write_traffic(log, traffic_mps, static_count):
    """Replace all but `static_count` poles with four lanes of traffic, seen from a vehicle at 20 m/s."""
    rng = np.random.default_rng(0)
    start_m = rng.uniform(10, 120, 60) + 1j * rng.choice([-7, -3.5, 0, 3.5], 60)
    for index, path in enumerate(sorted(log.glob("radar/*.csv"))):
        positions_m = start_m + (traffic_mps - 20) * index / 10
        doppler_mps = (traffic_mps - 20) * positions_m.real / np.abs(positions_m) + rng.normal(0, 0.05, 60)
        rows = [f"{xy.real},{xy.imag},0,{mps}" for xy, mps in zip(positions_m, doppler_mps, strict=True)]
        edit_text(path, lambda text, rows=rows: "\n".join([*text.splitlines()[: 2 + static_count], *rows]))
    return log


@pytest.mark.parametrize("poses", [True, False])
@pytest.mark.parametrize(
    ("traffic_mps", "static_count"), [(20, 0), (20, 3), (14.4, 0), (25, 3), (-24.7, 3), (40, 5)]
)
def test_dense_traffic_is_not_refused(tmp_path, poses, traffic_mps, static_count):
    """Traffic at these speeds mimics compensation, km/h, a period, mph and a flipped sign."""
    if traffic_mps == 40 and not poses:
        traffic_mps = 27  # without poses, faster traffic that hides the road looks like fast reversing
    log = write_log(tmp_path / "log", frames=12, speed_mps=20, poses=poses, tracks=False)
    write_traffic(log, traffic_mps, static_count)
    assert open_project(log).label().summary.labels > 300


@pytest.mark.parametrize("world", [POSES, TRACKS, NEITHER])
@pytest.mark.parametrize("speed_mps", [0, -3])
def test_standing_and_reversing_vehicles_are_not_refused(tmp_path, world, speed_mps):
    log = write_log(tmp_path / "log", frames=10, speed_mps=speed_mps, **world)
    assert np.abs(read_sweep(log).radial_ground_mps[1:]).max() < 0.05


def test_second_radar_is_checked_against_the_estimated_poses(tmp_path):
    log = write_log(tmp_path / "log", frames=10, **NEITHER)
    (log / "second").symlink_to("radar")
    rows = [line for line in (log / "timestamps.csv").read_text().splitlines() if line.startswith("radar")]
    edit_text(log / "timestamps.csv", lambda text: text + "\n".join(rows).replace("radar", "second"))
    write_calibration(log, radars={"radar": RADAR, "second": RADAR | {"doppler_positive": "approaching"}})
    assert (get_finding(log).sensor, get_finding(log).cause) == ("second", "doppler_sign")


@pytest.mark.parametrize(("wrong_count", "scope"), [(3, ALL), (1, "rec00")])
def test_fix_applies_only_to_the_recordings_with_the_fault(tmp_path, wrong_count, scope):
    log = write_recordings(tmp_path / "log", 3, frames=6)
    write_calibration(log)
    for index, recording in enumerate(sorted(log.glob("rec*"))):
        (recording / "calibration.json").unlink()
        edit_points(
            recording, lambda points, index=index: points * [1, 1, 1, -1 if index < wrong_count else 1]
        )
    document = json.loads(run_command("validate", log, "--fix", "--json"))
    assert document["overrides"] == [
        {"recording": scope, "sensor": "radar", "key": "doppler_positive", "value": "approaching"}
    ]


def test_result_is_cached_until_the_radar_files_change(tmp_path, monkeypatch):
    log, calls = write_log(tmp_path / "log", frames=8, **POSES), []
    monkeypatch.setattr(
        validator,
        "check_radar",
        lambda *arguments, check=validator.check_radar: calls.append(1) or check(*arguments),
    )
    open_project(log)
    assert not calls
    open_log_scene(log), open_log_scene(log)
    assert len(calls) == 1
    edit_points(log, lambda points: points * [1, 1, 1, -1])
    assert get_finding(log).cause == "doppler_sign"


def test_settings_are_set_and_reset_on_the_command_line(tmp_path):
    log = edit_points(write_log(tmp_path / "log", frames=8, **POSES), convert_doppler(lambda mps: mps * 3.6))
    assert "doppler_unit of radar: kmh" in run_command("validate", log, "--set", "radar.doppler_unit=kmh")
    for assignment in ("doppler_unit", "camera.doppler_unit=kmh", "unit=kmh", "mount_quaternion_order=xyzw"):
        with pytest.raises(UserError, match=assignment.partition("=")[0].rpartition(".")[2]):
            run_command("validate", log, "--set", assignment)
    with pytest.raises(MisconfiguredSensorError):
        run_command("validate", log, "--reset")
    assert not read_overrides(open_project(log).folder).overrides


def negate_doppler(points):
    points["vx"] *= -1


def compensate_twice(points):
    points["vx_comp"] += EGO_MPS


def copy_compensated(points):
    points["vx"] = points["vx_comp"]


def write_xyzw(table, row):
    if "rotation" in row:
        row["rotation"] = np.roll(row["rotation"], -1).tolist()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"edit_points": negate_doppler}, "doppler_sign"),
        ({"edit_points": compensate_twice}, "ego_compensation"),
        ({"edit_points": copy_compensated}, "ego_compensation"),
        ({"edit_row": write_xyzw}, "quaternion_order"),
    ],
)
def test_converted_nuscenes_gets_the_same_checks(tmp_path, options, cause):
    data = write_converted_nuscenes(tmp_path / "data", **options)
    assert get_finding(data).cause == cause
    run_command("validate", data, "--fix")
    assert read_sweep(data).radial_ground_mps == pytest.approx([NUSCENES_CAR_MPS] + [0] * 30, abs=0.01)
    assert open_project(data).label().summary.labels == 310


def test_zero_labels_is_an_error(tmp_path):
    data = write_converted_nuscenes(tmp_path / "data", cameras={"rear": BACK_CAMERA})
    with pytest.raises(UserError, match="no labels: nothing projects into rear"):
        run_command("label", data)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(6))
def test_random_returns_give_no_refusal_and_no_offsets(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def randomize_points(_):
        points = rng.normal(0, (40, 15, 0, 15), (rng.choice([1, 2, 8, 200]), 4))
        return np.where(
            rng.random(points.shape) < 0.05, rng.choice([0, np.nan, np.inf, 1e30], points.shape), points
        )

    project = open_project(
        edit_points(write_log(tmp_path / "log", frames=12, poses=seed % 2), randomize_points)
    )
    assert project.estimate_offsets(project.dataset.scenes[0], "camera").is_empty
