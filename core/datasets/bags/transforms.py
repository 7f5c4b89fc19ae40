"""Sensor mounts and ego poses, from TF and odometry messages."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dopplerlens.core.datasets.bags.message_types import (
    Message,
    get_frame_id,
    get_stamp_ns,
    normalize_frame_id,
)
from dopplerlens.core.datasets.logs.trajectories import EMPTY_TRAJECTORY, Trajectory
from dopplerlens.core.geometry.poses import build_pose_matrix, convert_to_quaternions, invert_pose
from dopplerlens.core.utils.arrays import Floats

Pose = tuple[float, ...]  # x, y, z in metres, then the quaternion's w, x, y, z

# The frame names of REP 105, and their common variants.
_VEHICLE_FRAMES = ("base_link", "base_footprint", "vehicle", "ego", "body", "base")
_WORLD_FRAMES = ("odom", "map", "world", "earth", "utm")
_MAX_MOUNT_VARIATION = 0.005  # in metres and in quaternion components
_MAX_POSITION_M = 1e8
_MAX_EDGE_COUNT = 2000


class Transform(NamedTuple):
    parent: str
    child: str
    stamp_ns: int
    pose: Pose  # parent_from_child


class Edge(Struct, frozen=True):
    """A transform between two frames, as sampled from one topic."""

    topic: str
    parent: str
    child: str
    pose: Pose  # the last sample
    is_moving: bool


def extract_transforms(message: Message) -> list[Transform]:
    """Return the valid transforms in a TF or odometry message."""
    transforms = []
    for item in getattr(message, "transforms", [message]):
        if hasattr(item, "pose"):
            pose = convert_pose(getattr(item.pose, "pose", item.pose))  # ROS wraps it with its covariance
        else:
            transform = getattr(item, "transform", item)
            pose = _convert_vectors(transform.translation, transform.rotation)
        parent = item.parent_frame_id if hasattr(item, "parent_frame_id") else get_frame_id(item)
        child = item.body_frame_id if hasattr(item, "body_frame_id") else item.child_frame_id
        if pose:
            transforms.append(
                Transform(normalize_frame_id(parent), normalize_frame_id(child), get_stamp_ns(item), pose)
            )
    return transforms


def convert_pose(pose: Message) -> Pose | None:
    """Return the values of a pose message, or None if it is unset or not finite."""
    return _convert_vectors(pose.position, pose.orientation)


def _convert_vectors(position: Message, rotation: Message) -> Pose | None:
    values = (position.x, position.y, position.z, rotation.w, rotation.x, rotation.y, rotation.z)
    is_valid = sum(map(abs, values[:3])) < _MAX_POSITION_M and 0.5 < sum(map(abs, values[3:])) < 4
    return values if is_valid else None


def build_matrix(pose: Pose) -> Floats:
    return build_pose_matrix(np.array(pose[:3]), np.array(pose[3:]))


def summarize_edges(topic: str, transforms: Iterable[Transform]) -> list[Edge]:
    poses_by_frames = defaultdict(list)
    for transform in transforms:
        poses_by_frames[transform.parent, transform.child].append(transform.pose)
    is_static = is_static_topic(topic)
    return [
        Edge(topic, *frames, poses[-1], not is_static and _is_varying(np.array(poses)))
        for frames, poses in list(poses_by_frames.items())[:_MAX_EDGE_COUNT]
    ]


def _is_varying(poses: Floats) -> bool:
    poses[:, 3:] *= np.where(poses[:, 3:] @ poses[0, 3:] < 0, -1, 1)[:, None]  # q and -q are one rotation
    return bool(np.ptp(poses, axis=0).max() > _MAX_MOUNT_VARIATION)


def is_static_topic(topic: str) -> bool:
    return topic.lower().endswith("static")


def _get_base_name(frame: str) -> str:
    return frame.rpartition("/")[2].lower()


class FrameTree:
    """The TF tree. A frame is rigidly attached to its parent, unless their edge is a pose of the vehicle."""

    def __init__(self, edges: Iterable[Edge]) -> None:
        self._edges_by_child = {edge.child: edge for edge in edges if edge.child != edge.parent}
        self.frames = sorted(
            {*self._edges_by_child, *(edge.parent for edge in self._edges_by_child.values())}
        )

    def _list_ancestor_edges(self, frame: str) -> list[Edge]:
        """Return the edges from `frame` up to its root, or up to the start of a cycle."""
        edges: dict[str, Edge] = {}
        while frame in self._edges_by_child and frame not in edges:
            edges[frame] = self._edges_by_child[frame]
            frame = edges[frame].parent
        return list(edges.values())

    def _split_ancestor_edges(self, frame: str) -> tuple[list[Edge], list[Edge]]:
        """Return the rigid edges above `frame`, and then the edges from the first pose on."""
        edges = self._list_ancestor_edges(frame)
        pose_indices = [
            index
            for index, edge in enumerate(edges)
            if edge.is_moving or _get_base_name(edge.parent) in _WORLD_FRAMES
        ]
        # A mount that vibrates below the vehicle frame, such as a truck's cab, is treated as rigid.
        vehicle_indices = [
            index + 1 for index, edge in enumerate(edges) if _get_base_name(edge.parent) == _VEHICLE_FRAMES[0]
        ]
        rigid_count = min(
            (index for index in pose_indices if index >= min(vehicle_indices, default=0)), default=len(edges)
        )
        return edges[:rigid_count], edges[rigid_count:]

    def _locate_in_rig(self, frame: str) -> tuple[str, Floats]:
        """Return the root of the frames that are rigidly attached to `frame`, and root_from_frame."""
        root = frame
        root_from_frame = np.eye(4)
        for edge in self._split_ancestor_edges(frame)[0]:
            root = edge.parent
            root_from_frame = build_matrix(edge.pose) @ root_from_frame
        return root, root_from_frame

    def find_mount(self, target_frame: str, source_frame: str) -> Floats | None:
        """Return target_from_source, or None unless the frames are rigidly attached to each other."""
        target_root, root_from_target = self._locate_in_rig(target_frame)
        source_root, root_from_source = self._locate_in_rig(source_frame)
        return invert_pose(root_from_target) @ root_from_source if target_root == source_root else None

    def list_vehicle_frames(self) -> list[str]:
        """Return the frames with a conventional name for a vehicle, the most conventional first."""
        return [frame for name in _VEHICLE_FRAMES for frame in self.frames if _get_base_name(frame) == name]

    def find_vehicle_frame(self, radar_frame: str) -> str:
        """Return a conventionally named frame of the radar's rig, else an upright root, else the radar."""
        for frame in self.list_vehicle_frames():
            if self.find_mount(frame, radar_frame) is not None:
                return frame
        root, root_from_radar = self._locate_in_rig(radar_frame)
        return root if root_from_radar[2, 2] > 0.5 else radar_frame

    def find_pose_edges(self, vehicle_frame: str) -> list[Edge]:
        """Return the edges from the vehicle's rig up to the world frame; empty if TF has no poses.

        The odom frame is preferred to those above it, because REP 105 lets only their poses jump.
        """
        edges = self._split_ancestor_edges(vehicle_frame)[1]
        for index, edge in enumerate(edges):
            if _get_base_name(edge.parent) == "odom" and any(lower.is_moving for lower in edges[: index + 1]):
                return edges[: index + 1]
        # A constant transform is often a placeholder. Doppler finds the speed of a parked vehicle anyway.
        return edges if any(edge.is_moving for edge in edges) else []


def compose_trajectory(
    edges: Sequence[Edge], trajectories: Sequence[Trajectory], child_from_vehicle: Floats
) -> Trajectory:
    """Return the vehicle's poses along the chain of `edges`, at the times of its first moving edge.

    `trajectories` has the samples of each moving edge. `child_from_vehicle` joins the first edge's child.
    """
    if not trajectories or not all(len(trajectory.times_us) for trajectory in trajectories):
        return EMPTY_TRAJECTORY
    times_us = trajectories[0].times_us
    remaining_trajectories = iter(trajectories)
    poses = child_from_vehicle
    for edge in edges:
        if edge.is_moving:
            trajectory = next(remaining_trajectories)
            poses = trajectory.interpolate_poses(times_us.clip(*trajectory.times_us[[0, -1]])) @ poses
        else:
            poses = build_matrix(edge.pose) @ poses
    return Trajectory(times_us, poses[:, :3, 3], convert_to_quaternions(poses[:, :3, :3]))
