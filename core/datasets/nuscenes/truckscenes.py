"""The MAN TruckScenes implementation of the Dataset protocol, and its changes to nuScenes' schema.

A scene's description is a list of tags, such as `weather.fog;area.highway;daytime.noon`.
"""

from pathlib import Path

import numpy as np
from msgspec import Struct

from dopplerlens.core.datasets.nuscenes.index import (
    ANNOTATIONS_QUERY,
    NUSCENES,
    POSE_COLUMNS_SQL,
    Schema,
    read_table,
)
from dopplerlens.core.datasets.nuscenes.reader import IndexedDataset, sample_readings_at_frames
from dopplerlens.core.datasets.nuscenes.scenes import SceneRow
from dopplerlens.core.datasets.records import (
    LidarRecord,
    RadarRecord,
    RadarSweep,
    Scene,
    SceneData,
    build_sweep,
)
from dopplerlens.core.datasets.sensor_files import read_pcd_fields
from dopplerlens.core.geometry.velocity import compute_norms
from dopplerlens.core.utils.arrays import Floats

_COLUMNS = {
    "ego_pose": NUSCENES.columns["ego_pose"] | {"timestamp": "BIGINT"},
    "visibility": {"token": "VARCHAR", "level": "INTEGER"},
    "ego_motion_cabin": {"timestamp": "BIGINT", "vx": "DOUBLE"},
}
_MOSTLY_HIDDEN = "visibility_token IN (SELECT token FROM visibility WHERE level = 1)"
_LARGE_TABLE_QUERIES = {
    # Poses have their own 100 Hz clock, and each capture points to the nearest.
    "ego_pose": f"SELECT hash(token) AS pose, timestamp AS pose_timestamp, {POSE_COLUMNS_SQL} FROM ego_pose",
    # The truck's own trailer would be the nearest moving object in every frame.
    "sample_annotation": ANNOTATIONS_QUERY.format(mostly_hidden=_MOSTLY_HIDDEN)
    + " WHERE category.name IS DISTINCT FROM 'vehicle.ego_trailer'",
    # The chassis has such a table too, but users report whole scenes in which its speed stays at zero.
    "ego_motion_cabin": "SELECT timestamp, abs(vx) AS speed_mps FROM ego_motion_cabin",
}
TRUCKSCENES = Schema(
    NUSCENES.columns | _COLUMNS,
    NUSCENES.optional_tables | {"visibility", "ego_motion_cabin"},
    NUSCENES.small_queries,
    NUSCENES.large_queries | _LARGE_TABLE_QUERIES,
)

_RADAR_FIELDS = ("x", "y", "z", "vrel_x", "vrel_y", "vrel_z", "rcs")
# Each front corner of the cabin carries two cameras and three radars, so these are nearly co-located.
_RADARS_FACING = {
    f"CAMERA_{side}_{end}": (f"RADAR_{side}_{end}", f"RADAR_{side}_SIDE")
    for side in ("LEFT", "RIGHT")
    for end in ("FRONT", "BACK")
}
_SPEEDS_QUERY = "FROM ego_motion_cabin WHERE timestamp BETWEEN {} - 1000000 AND {} + 1000000"


def describe_scenes(version: str, rows: list[SceneRow], frame_counts: dict[str, int]) -> list[Scene]:
    # Only the devkit lists the official train and val scenes, and it needs Python 3.11 or older.
    return [
        Scene(
            id=row.token,
            name=row.name,
            description=row.description,
            conditions=parse_conditions(row.description),
            split="test" if version.endswith("-test") else "",
            frame_count=frame_counts[row.token],
            road=_parse_tags(row.description).get("area", ""),
        )
        for row in rows
    ]


def parse_conditions(description: str) -> tuple[str, ...]:
    tags = _parse_tags(description)
    # Outdoor darkness counts as night at any time of day, as on a winter evening.
    is_dark_outdoors = tags.get("lighting") == "dark" and tags.get("structure") != "tunnel"
    night = ("night",) if tags.get("daytime") == "night" or is_dark_outdoors else ()
    weather = tags.get("weather")
    # As in nuScenes, `clear` means daytime with no other condition.
    return night if weather is None or (night and weather == "clear") else (*night, weather)


def _parse_tags(description: str) -> dict[str, str]:
    """Return the tag values by group, omitting uninformative tags such as `weather.other_weather`."""
    pairs = (tag.strip().partition(".") for tag in description.lower().split(";"))
    return {group: value for group, _, value in pairs if value and not value.startswith("other_")}


class _Sensor(Struct):
    channel: str


def is_truckscenes(table_directory: Path) -> bool:
    """Return whether the sensor names are TruckScenes'. Both datasets have a `v1.0-mini`."""
    return any(sensor.channel in _RADARS_FACING for sensor in read_table(table_directory, "sensor", _Sensor))


class TruckScenes(IndexedDataset):
    format = "truckscenes"
    radar_measures_height = True
    schema = TRUCKSCENES
    _PUBLISHED_FILE_NAME = ""  # its sensor names already identify it
    _LICENCE = "MAN TruckScenes © MAN Truck & Bus SE, CC BY-NC-SA 4.0: non-commercial use only"
    _RADARS_FACING = _RADARS_FACING
    _LIDAR = "LIDAR_LEFT"  # the devkit's reference, beside the default camera

    def _read_file_sweep(self, radar_record: RadarRecord) -> RadarSweep:
        numbers = read_pcd_fields(radar_record.path, _RADAR_FIELDS)
        xyz_m = numbers[:, :3]
        velocity_mps = numbers[:, 3:6]
        with np.errstate(invalid="ignore"):
            relative_mps = np.einsum("ij,ij->i", xyz_m, velocity_mps) / compute_norms(xyz_m)
        return build_sweep(xyz_m, relative_mps, radar_record.local_velocity_mps, numbers[:, 6])

    def read_point_cloud(self, lidar_record: LidarRecord) -> Floats:
        return read_pcd_fields(lidar_record.path, ("x", "y", "z"))

    def read_odometer_speeds_mps(self, scene_data: SceneData) -> Floats:
        query = _SPEEDS_QUERY.format(scene_data.frames[0].timestamp_us, scene_data.frames[-1].timestamp_us)
        with self._open_cursor() as database:
            readings = database.execute(query).fetchnumpy()
        return sample_readings_at_frames(scene_data, readings["timestamp"], readings["speed_mps"])

    def list_missing_components(self) -> list[str]:
        has_motion = (self.root / self.version / "ego_motion_cabin.json").exists()
        return super().list_missing_components() + ([] if has_motion else ["the cabin's ego motion"])

    def _build_scenes(self, rows: list[SceneRow], frame_counts: dict[str, int]) -> list[Scene]:
        return describe_scenes(self.version, rows, frame_counts)
