"""The conventions of a recording's sensors, and the project's overrides of them.

A reader takes the settings from its format, applies the overrides, and converts its radar points with them.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct, ValidationError, convert, structs

from dopplerlens.core.datasets.records import RadarRecord, RadarSweep, Scene, build_sweep
from dopplerlens.core.geometry.velocity import (
    classify_motion,
    compute_norms,
    compute_radial_speed,
    wrap_speed,
)
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.documents import read_document, save_document
from dopplerlens.core.utils.errors import ProjectError, UserError

FILE = "sensor_settings.json"
ALL = "*"  # in an override: every recording, or every radar
RIG = ""  # in an override, instead of a sensor's name: the `RigSettings`
_FORMAT = 1
_MAX_DOPPLER_MPS = 200.0  # above any closing speed between road users
_MIN_FACING_COSINE = 0.25

DopplerUnit = Literal["mps", "kmh", "mph", "cmps", "mmps"]
MPS_PER_UNIT: dict[DopplerUnit, float] = {
    "mps": 1,
    "kmh": 1 / 3.6,
    "mph": 0.44704,
    "cmps": 0.01,
    "mmps": 1e-3,
}
# The components that a table's qw, qx, qy, qz really hold. "zwxy" is w, x, y, z under the header x, y, z, w.
QuaternionOrder = Literal["wxyz", "xyzw", "zwxy"]
Cause = Literal[
    "doppler_sign", "doppler_unit", "doppler_period", "ego_compensation", "mirrored_axis", "quaternion_order",
    "elevation", "mounting_yaw", "poses",
]  # fmt: skip
SettingValue = str | float | list[str] | None


class Points(NamedTuple):
    """One sweep's returns, either raw or converted by `RadarSettings.convert_points`."""

    xyz_m: Floats  # (N, 3) in the radar frame
    doppler_mps: Floats  # if converted: receding positive, and wrapped if the radar has a period
    rcs_dbsm: Floats | None = None
    power: Floats | None = None


class SensorSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings that cameras and radars share."""

    time_offset_s: Annotated[float, Meta(ge=-1, le=1)] = 0.0  # added to the sensor's timestamps

    @property
    def time_offset_us(self) -> int:
        return round(self.time_offset_s * 1e6)


class RadarSettings(SensorSettings, frozen=True, kw_only=True):
    doppler_positive: Literal["receding", "approaching"] = "receding"
    doppler_unit: DopplerUnit | None = None  # None for the format's unit
    doppler_frame: Literal["relative", "ground"] = "relative"  # "ground" if ego-motion compensated
    doppler_period_mps: Annotated[float, Meta(ge=0.1, le=500)] | None = None
    azimuth_positive: Literal["left", "right"] | None = None  # also the direction of y; None for left
    elevation_positive: Literal["up", "down"] = "up"  # also the direction of z
    height_m: Annotated[float, Meta(ge=-5, le=5)] | None = None  # of every return, where elevation is poor
    yaw_offset_deg: Annotated[float, Meta(ge=-180, le=180)] = 0.0  # of the boresight, left of the mount's
    # "poses" ignores the speeds over ground in a format whose files have both kinds.
    ground_speed_source: Literal["radar", "poses"] = "radar"

    def convert_doppler(self, raw_doppler: Floats) -> Floats:
        """Return Doppler in m/s, receding positive. Implausible values, such as sentinels, become NaN."""
        sign = 1 if self.doppler_positive == "receding" else -1
        doppler_mps = raw_doppler * (sign * MPS_PER_UNIT[self.doppler_unit or "mps"])
        doppler_mps[np.abs(doppler_mps) > _MAX_DOPPLER_MPS] = np.nan
        return wrap_speed(doppler_mps, self.doppler_period_mps) if self.doppler_period_mps else doppler_mps

    def convert_positions(self, raw_xyz_m: Floats, vehicle_from_radar: Floats) -> Floats:
        """Return (N, 3) positions in the mount's frame: x forward, y left, z up."""
        xyz_m = raw_xyz_m
        if self.azimuth_positive == "right" or self.elevation_positive == "down" or self.yaw_offset_deg:
            y_sign = -1 if self.azimuth_positive == "right" else 1
            z_sign = -1 if self.elevation_positive == "down" else 1
            cos, sin = np.cos(np.radians(self.yaw_offset_deg)), np.sin(np.radians(self.yaw_offset_deg))
            xyz_m = xyz_m @ np.array([[cos, sin, 0], [-sin * y_sign, cos * y_sign, 0], [0, 0, z_sign]])
        if self.height_m is None:
            return xyz_m
        # The range becomes the horizontal range, and the azimuth is kept.
        azimuth_rad = np.arctan2(xyz_m[:, 1], xyz_m[:, 0])
        xy_m = compute_norms(xyz_m)[:, None] * np.column_stack([np.cos(azimuth_rad), np.sin(azimuth_rad)])
        z_row = vehicle_from_radar[2]
        return np.column_stack([xy_m, (self.height_m - z_row[3] - xy_m @ z_row[:2]) / z_row[2]])

    def convert_points(self, raw_points: Points, vehicle_from_radar: Floats) -> Points:
        return raw_points._replace(
            xyz_m=self.convert_positions(raw_points.xyz_m, vehicle_from_radar),
            doppler_mps=self.convert_doppler(raw_points.doppler_mps),
        )

    def build_sweep(self, points: Points, radar_record: RadarRecord) -> RadarSweep:
        """Return the sweep of converted `points`, compensated with the velocity in `radar_record`."""
        xyz_m, doppler_mps, rcs_dbsm, power = points
        velocity_mps = radar_record.local_velocity_mps
        if self.doppler_frame == "relative":
            if self.doppler_period_mps:
                return build_sweep(xyz_m, rcs_dbsm=rcs_dbsm, wrapped_mps=doppler_mps, power=power)
            return build_sweep(xyz_m, doppler_mps, velocity_mps, rcs_dbsm, power=power)
        relative_mps = doppler_mps - compute_radial_speed(xyz_m, velocity_mps)
        if self.doppler_period_mps:
            wrapped_mps = wrap_speed(relative_mps, self.doppler_period_mps)
            return build_sweep(xyz_m, rcs_dbsm=rcs_dbsm, wrapped_mps=wrapped_mps, power=power)
        # The speed over ground stays known where the ego motion is not.
        return structs.replace(
            build_sweep(xyz_m, doppler_mps, rcs_dbsm=rcs_dbsm, power=power),
            radial_relative_mps=relative_mps,
            radial_ground_mps=doppler_mps,
            motion=classify_motion(doppler_mps).astype(np.int8),
        )


class RigSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of a recording that belong to no sensor. An order is None if the format has none."""

    pose_quaternion_order: QuaternionOrder | None = None
    mount_quaternion_order: QuaternionOrder | None = None
    ignored_checks: tuple[Cause, ...] = ()


class Rig(Struct, frozen=True):
    """Scenes that share their sensor settings, and are therefore validated together."""

    recording: str  # the name in an override; `ALL` if the format has one rig per dataset
    scenes: Sequence[Scene]
    state: str  # a digest that changes with the recording's data
    radars: Mapping[str, RadarSettings] = {}  # empty if the format fixes its conventions
    cameras: Mapping[str, SensorSettings] = {}
    mounts: Mapping[str, Floats] = {}  # `vehicle_from_sensor` of each of those
    settings: RigSettings = RigSettings()
    settings_path: str = ""  # the file that declares the settings, if it exists


def reorder_quaternions(stored_wxyz: Floats, order: QuaternionOrder | None) -> Floats:
    """Return (N, 4) quaternions as w, x, y, z, from columns that really hold the components in `order`."""
    return stored_wxyz[:, [(order or "wxyz").index(component) for component in "wxyz"]]


def reorder_box_quaternions(stored_wxyz: Floats) -> Floats:
    """Return (N, 4) box rotations as w, x, y, z. Boxes are upright, which determines the stored order."""
    orders: tuple[QuaternionOrder, ...] = ("wxyz", "xyzw", "zwxy")
    for order in orders:
        wxyz = reorder_quaternions(stored_wxyz, order)
        if (wxyz[:, 1:3] ** 2).sum() <= 0.02 * len(wxyz):  # a mean tilt of up to 16°
            return wxyz
    return stored_wxyz


def select_facing_radars(vehicle_from_camera: Floats, radar_mounts: Mapping[str, Floats]) -> list[str]:
    """Return the radars whose boresight is within 75° of the camera's optical axis."""
    optical_axis = vehicle_from_camera[:3, 2]
    return [name for name, mount in radar_mounts.items() if mount[:3, 0] @ optical_axis > _MIN_FACING_COSINE]


class Override(Struct, frozen=True, forbid_unknown_fields=True):
    """One setting that the project stores instead of the dataset's."""

    recording: str  # a name, or `ALL`
    sensor: str  # a name, `ALL` for every radar, or `RIG`
    key: str
    value: SettingValue

    def format_line(self) -> str:
        sensor = {ALL: " of every radar", RIG: ""}.get(self.sensor, f" of {self.sensor}")
        return f"{self.key}{sensor}: {self.value}" + f" in {self.recording}" * (self.recording != ALL)


class SensorOverrides(Struct, frozen=True, forbid_unknown_fields=True):
    format: int = _FORMAT
    overrides: tuple[Override, ...] = ()  # a later one takes precedence

    def apply_to[Settings: SensorSettings | RigSettings](
        self, settings: Settings, recording: str, sensor: str = RIG
    ) -> Settings:
        """Return `settings` with the overrides of `sensor` in `recording`."""
        sensor_names = (sensor, ALL) if isinstance(settings, RadarSettings) else (sensor,)
        values = {
            override.key: override.value
            for override in self.overrides
            if override.recording in (recording, ALL) and override.sensor in sensor_names
        }
        if not values:
            return settings
        try:
            return convert(structs.asdict(settings) | values, type(settings), strict=False)
        except ValidationError as error:
            raise ProjectError(
                f"The project's {FILE} has an invalid setting ({error}). Repair it, or move it to ignore it."
            ) from error


def read_overrides(project_directory: Path) -> SensorOverrides:
    if not (path := project_directory / FILE).exists():
        return SensorOverrides()
    return read_document(path, SensorOverrides, _FORMAT, "Repair it, or move it to ignore it.")


def save_overrides(project_directory: Path, overrides: Iterable[Override], *, reset: bool = False) -> None:
    """Add `overrides` to the project's, or replace those if `reset`. They apply at the next opening."""
    stored_overrides = () if reset else read_overrides(project_directory).overrides
    overrides_by_target: dict[tuple[str, str, str], Override] = {}
    for override in (*stored_overrides, *overrides):
        try:
            convert(
                {override.key: override.value},
                RadarSettings if override.sensor else RigSettings,
                strict=False,
            )
        except ValidationError as error:
            raise UserError(f"{override.key} cannot be {override.value!r}: {error}.") from error
        target = override.recording, override.sensor, override.key
        overrides_by_target.pop(target, None)  # reinserted last, for precedence
        overrides_by_target[target] = override
    save_document(project_directory / FILE, SensorOverrides(_FORMAT, tuple(overrides_by_target.values())))
