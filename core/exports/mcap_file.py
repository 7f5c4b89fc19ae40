"""Write tracks and labels as an MCAP file in Foxglove's schemas, for viewing beside the original recording.

Messages are in the vehicle's TF frame, and carry the stamp and the log time of their frame's image. The file
has no transforms, which would conflict with the original's. Rerun draws neither scene updates nor image
annotations, so tracks and labels are also written as point clouds.
"""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from foxglove_schemas_protobuf.ImageAnnotations_pb2 import ImageAnnotations
from foxglove_schemas_protobuf.PackedElementField_pb2 import PackedElementField
from foxglove_schemas_protobuf.PointCloud_pb2 import PointCloud
from foxglove_schemas_protobuf.Pose_pb2 import Pose
from foxglove_schemas_protobuf.Quaternion_pb2 import Quaternion
from foxglove_schemas_protobuf.SceneUpdate_pb2 import SceneUpdate
from mcap_protobuf.writer import Writer

from dopplerlens.core.datasets.bags.containers import read_message_times_ns
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import CameraRecord, Frame, RadarRecord, Scene
from dopplerlens.core.datasets.sensor_files import NO_IMAGE_NAME, is_bag_message
from dopplerlens.core.exports.selection import ExportSelection
from dopplerlens.core.geometry.boxes import Boxes
from dopplerlens.core.geometry.poses import convert_to_quaternions, invert_pose, transform_points
from dopplerlens.core.labels.records import LABEL_COLUMNS, Label
from dopplerlens.core.radar.tracks import TRACK_CACHE
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.database import fetch_rows
from dopplerlens.core.utils.progress import Progress

_TOPIC_PREFIX = "/dopplerlens"
_DEFAULT_VEHICLE_FRAME = "base_link"
_LABEL_FIELDS = ("radial_relative_mps", "radial_ground_mps", "velocity_x_mps", "velocity_y_mps", "confidence")
_MARKER_DIAMETER_FRACTION = 0.006  # of the image width
_POINTS_PER_EDGE = 12
_ESTIMATE_SCENE_COUNT = 3
_ARROW_DURATION_S = 1.0  # an arrow shows the displacement in this time

Colour = tuple[int, int, int]
_TRACK_COLOUR: Colour = (125, 227, 196)
_APPROACHING_COLOUR: Colour = (79, 176, 255)
_RECEDING_COLOUR: Colour = (255, 176, 58)
_STATIONARY_COLOUR: Colour = (223, 227, 234)
_UNKNOWN_COLOUR: Colour = (107, 114, 128)


def write_mcap(
    selection: ExportSelection,
    dataset: Dataset,
    scenes: Sequence[Scene],
    cameras: Sequence[str],
    output_path: Path,
    progress: Progress,
) -> None:
    with output_path.open("wb") as file, Writer(file) as writer:
        writer.add_metadata(
            "dopplerlens", {"licence": dataset.licence, "simulated": str(dataset.simulated).lower()}
        )
        for scene_index, scene_data in enumerate(dataset.drives(scenes, boxes=False)):
            progress("Writing", scene_index / len(scenes))
            labels_by_view = defaultdict[tuple[str, str], list[Label]](list)
            query = f"""SELECT {", ".join(LABEL_COLUMNS)} FROM selected_labels
                WHERE scene = ? AND u IS NOT NULL ORDER BY length(id), id"""
            for label in (
                Label(*row) for row in fetch_rows(selection.database, query, scene_data.scene.name)
            ):
                labels_by_view[label.frame, label.camera].append(label)
            tracks = TRACK_CACHE.load_tracks(dataset, scene_data)
            frame_id = _get_vehicle_frame(dataset, scene_data.scene)
            for frame in scene_data.frames:
                ego_from_world = invert_pose(frame.world_from_ego)
                stamp_ns, log_time_ns = _get_frame_times_ns(frame, dataset.cameras[0])
                header = {"timestamp": _format_time(stamp_ns), "frame_id": frame_id}
                boxes = tracks.sample_objects(frame).build_boxes()
                messages = {
                    "tracks": _build_scene_update(boxes, ego_from_world, header),
                    "tracks/outlines": _build_outline_cloud(boxes, ego_from_world, header),
                }
                for camera in filter(frame.camera_records.__contains__, cameras):
                    if (record := frame.camera_records[camera]).camera.calibrated:
                        labels = labels_by_view[frame.id, camera]
                        image_stamp_ns = _get_frame_times_ns(frame, camera)[0]
                        messages[f"{camera}/labels"] = _build_annotations(labels, record, image_stamp_ns)
                        messages[f"{camera}/labels/points"] = _build_label_cloud(
                            labels, record, ego_from_world, header
                        )
                for topic, message in messages.items():
                    writer.write_message(f"{_TOPIC_PREFIX}/{topic}", message, log_time_ns, log_time_ns)


def estimate_mcap_bytes(
    selection: ExportSelection,
    dataset: Dataset,
    scenes: Sequence[Scene],
    cameras: Sequence[str],
    progress: Progress,
) -> int:
    """Return the file's size, extrapolated by frame count from a few evenly spaced `scenes`."""
    sampled_scenes = scenes[:: max(len(scenes) - 1, 0) // _ESTIMATE_SCENE_COUNT + 1]
    sampled_frame_count = sum(scene.frame_count for scene in sampled_scenes)
    with tempfile.TemporaryDirectory() as temporary_directory:
        sample_path = Path(temporary_directory) / "sample.mcap"
        write_mcap(selection, dataset, sampled_scenes, cameras, sample_path, progress)
        bytes_per_frame = sample_path.stat().st_size / max(sampled_frame_count, 1)
    return round(bytes_per_frame * sum(scene.frame_count for scene in scenes))


def _get_vehicle_frame(dataset: Dataset, scene: Scene) -> str:
    get_vehicle_frame = getattr(dataset, "get_vehicle_frame", None)  # only a bag names its frames
    return (get_vehicle_frame(scene) if get_vehicle_frame else "") or _DEFAULT_VEHICLE_FRAME


def _get_frame_times_ns(frame: Frame, camera: str) -> tuple[int, int]:
    """Return the stamp and the log time of the frame's image, or of its sweep if there is no camera.

    Foxglove matches an annotation to its image by the exact stamp, so a bag's own is used.
    """
    records: list[CameraRecord | RadarRecord] = [*frame.radar_records.values()]
    if camera in frame.camera_records:
        records.insert(0, frame.camera_records[camera])
    record = next((record for record in records if not record.path.endswith(NO_IMAGE_NAME)), None)
    time_ns = max((record or frame).timestamp_us, 0) * 1000
    if record is None or not is_bag_message(record.path):
        return time_ns, time_ns
    stamp_ns, log_time_ns = read_message_times_ns(record.path)
    return stamp_ns or time_ns, max(log_time_ns, 0)


def _format_time(time_ns: int) -> dict[str, int]:
    return dict(zip(("seconds", "nanos"), divmod(time_ns, 10**9), strict=True))


def _format_vector(values: Floats, keys: str = "xyz") -> dict[str, float]:
    return dict(zip(keys, values.tolist(), strict=True))


def _format_colour(colour: Colour, alpha: float = 1.0) -> dict[str, float]:
    return _format_vector(np.array([*np.divide(colour, 255), alpha]), "rgba")


def _get_label_colour(label: Label) -> Colour:
    if label.motion == "moving":
        return _APPROACHING_COLOUR if (label.radial_ground_mps or 0) < 0 else _RECEDING_COLOUR
    return _STATIONARY_COLOUR if label.motion else _UNKNOWN_COLOUR


def _build_scene_update(boxes: Boxes, ego_from_world: Floats, header: Mapping[str, Any]) -> SceneUpdate:
    """Return an update that replaces the previous frame's objects with a box, an arrow and a text each."""
    update = SceneUpdate()
    update.deletions.add(timestamp=header["timestamp"], type="ALL")
    ego_from_boxes = ego_from_world @ boxes.world_from_box
    for track, category, pose, wxyz, size_m, velocity_mps in zip(
        boxes.tracks,
        boxes.categories,
        ego_from_boxes,
        convert_to_quaternions(ego_from_boxes[:, :3, :3]),
        boxes.size_m,
        boxes.velocity_mps @ ego_from_world[:3, :3].T,
        strict=True,
    ):
        position = _format_vector(pose[:3, 3])
        entity = update.entities.add(id=track, **header)
        entity.cubes.add(
            pose={"position": position, "orientation": _format_vector(wxyz, "wxyz")},
            size=_format_vector(size_m),
            color=_format_colour(_TRACK_COLOUR, 0.4),
        )
        entity.metadata.add(key="class", value=category)
        text = f"{category} {track}"
        if np.isfinite(speed_mps := float(np.hypot(*velocity_mps[:2]))):
            half_yaw_rad = np.arctan2(velocity_mps[1], velocity_mps[0]) / 2
            entity.arrows.add(
                pose={
                    "position": position,
                    "orientation": {"w": np.cos(half_yaw_rad), "z": np.sin(half_yaw_rad)},
                },
                shaft_length=speed_mps * _ARROW_DURATION_S,
                shaft_diameter=0.15,
                head_length=0.5,
                head_diameter=0.5,
                color=_format_colour(_TRACK_COLOUR),
            )
            for key, value_mps in zip(("velocity_x_mps", "velocity_y_mps"), velocity_mps[:2], strict=True):
                entity.metadata.add(key=key, value=f"{value_mps:.2f}")
            text += f", {speed_mps:.1f} m/s"
        entity.texts.add(
            pose={"position": position | {"z": position["z"] + size_m[2]}, "orientation": {"w": 1}},
            billboard=True,
            font_size=12,
            scale_invariant=True,
            color=_format_colour(_TRACK_COLOUR),
            text=text,
        )
    return update


def _build_annotations(
    labels: Sequence[Label], camera_record: CameraRecord, stamp_ns: int
) -> ImageAnnotations:
    annotations = ImageAnnotations(timestamp=_format_time(stamp_ns))
    diameter_px = max(_MARKER_DIAMETER_FRACTION * camera_record.camera.width, 3)
    for label in labels:
        circle = annotations.circles.add(
            timestamp=_format_time(stamp_ns),
            position={"x": label.u, "y": label.v},
            diameter=diameter_px,
            thickness=1,
            fill_color=_format_colour(_get_label_colour(label)),
            outline_color=_format_colour((0, 0, 0)),
        )
        for key in ("id", "track", "motion", *_LABEL_FIELDS):
            if (value := getattr(label, key)) is not None:
                circle.metadata.add(key=key, value=str(value))
    return annotations


def _build_label_cloud(
    labels: Sequence[Label], camera_record: CameraRecord, ego_from_world: Floats, header: Mapping[str, Any]
) -> PointCloud:
    labels = [label for label in labels if label.depth_m is not None]  # a manual label may have none
    names = ("u", "v", "depth_m", *_LABEL_FIELDS)
    columns = {name: np.array([getattr(label, name) for label in labels], float) for name in names}
    uv = np.column_stack([columns.pop("u"), columns.pop("v")])
    rays = camera_record.camera.compute_rays(uv) if labels else np.zeros((0, 3))
    xyz_m = transform_points(
        ego_from_world @ camera_record.world_from_camera, rays * columns.pop("depth_m")[:, None]
    )
    return _build_cloud(xyz_m, list(map(_get_label_colour, labels)), columns, header)


def _build_outline_cloud(boxes: Boxes, ego_from_world: Floats, header: Mapping[str, Any]) -> PointCloud:
    edges_m = transform_points(ego_from_world, boxes.compute_edges_m())
    xyz_m = np.linspace(edges_m[:, 0], edges_m[:, 1], _POINTS_PER_EDGE, axis=1).reshape(-1, 3)
    points_per_box = len(xyz_m) // max(len(boxes), 1)
    columns = {
        "track": np.array(boxes.tracks, float).repeat(points_per_box),
        "speed_mps": np.linalg.norm(boxes.velocity_mps, axis=1).repeat(points_per_box),
    }
    return _build_cloud(xyz_m, [_TRACK_COLOUR] * len(xyz_m), columns, header)


def _build_cloud(
    xyz_m: Floats, colours: Sequence[Colour], columns: Mapping[str, Floats], header: Mapping[str, Any]
) -> PointCloud:
    values = np.column_stack([xyz_m, *columns.values()]).astype("<f4")
    rgba = np.column_stack([np.reshape(colours, (-1, 3)), np.full(len(colours), 255)]).astype(np.uint8)
    value_bytes = values.itemsize * values.shape[1]
    fields = [
        PackedElementField(name=name, offset=values.itemsize * index, type=PackedElementField.FLOAT32)
        for index, name in enumerate([*"xyz", *columns])
    ] + [
        PackedElementField(name=name, offset=value_bytes + index, type=PackedElementField.UINT8)
        for index, name in enumerate(("red", "green", "blue", "alpha"))
    ]
    data = np.hstack([np.ascontiguousarray(values).view(np.uint8), rgba]).tobytes()
    return PointCloud(
        **header,
        pose=Pose(orientation=Quaternion(w=1)),
        point_stride=value_bytes + 4,
        fields=fields,
        data=data,
    )
