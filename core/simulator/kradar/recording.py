"""Runs K-Radar's sensors along sequences, and writes its layout with v2.1 labels and polar points."""

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
from threadpoolctl import ThreadpoolController

from dopplerlens.core.geometry.poses import invert_pose
from dopplerlens.core.simulator.kradar.sequence import (
    CALIBRATION_FILE_INTRINSICS,
    CAMERA_FROM_LIDAR_M,
    CAMERA_ROLL_PITCH_YAW_DEG,
    FRONT_CAMERA,
    RADAR_FROM_LIDAR_M,
    BoxLabel,
    Sequence,
    SequenceFrame,
    build_camera_from_lidar,
    build_lidar_from_radar,
    compute_world_from_ego,
)
from dopplerlens.core.simulator.recording import run_in_workers
from dopplerlens.core.simulator.scenery.raycasting import create_scene_builder
from dopplerlens.core.simulator.sensors.camera import StereoCamera
from dopplerlens.core.simulator.sensors.imaging_radar import CELL_COUNT, DetectedCells, ImagingRadar
from dopplerlens.core.simulator.sensors.radar import compute_antenna_state
from dopplerlens.core.simulator.sensors.truth import FrameTruth, TrackTruth
from dopplerlens.core.simulator.world.actors import EGO_INDEX
from dopplerlens.core.simulator.world.road import project_onto
from dopplerlens.core.utils.arrays import Image

_LABEL_DIRECTORY = "kradar_revised_label_v2_1/KRadar_revised_visibility"
_HEADER_SENSOR_NAMES = "tesseract_os2-64_cam-front_os1-128_cam-lrr"
# Together these halve the PNG file size.
_SIX_BIT_MASK = np.uint8(0b11111100)
_PNG_OPTIONS = (cv2.IMWRITE_PNG_COMPRESSION, 1, cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_RLE)


class SequenceWriter:
    """Writes one sequence's files below `root`."""

    def __init__(self, root: Path, sequence: Sequence) -> None:
        self._root = root
        self._sequence = sequence
        self._number = sequence.number

    def format_frame_id(self, frame: SequenceFrame) -> str:
        return f"{self._number}/{frame.radar_index:05d}"

    def write_metadata(self) -> None:
        """Write the per-sequence files: description, calibration, timestamps and odometry."""
        sequence = self._sequence
        number = self._number
        frames = self._sequence.frames
        self._write_lines(f"{number}/description.txt", [sequence.description])
        index_offset = frames[0].radar_index - frames[0].lidar_index
        x_m, y_m, _ = RADAR_FROM_LIDAR_M
        self._write_lines(
            f"{number}/info_calib/calib_radar_lidar.txt",
            ["frame difference,x,y", f"{index_offset},{x_m},{y_m}"],
        )
        self._write_lines(
            f"{number}/time_info/os2-64.txt",
            (
                f"os2-64_{frame.lidar_index:05d}.pcd, {self._format_timestamp(frame.time_us)}"
                for frame in frames
            ),
        )
        self._write_lines(
            f"{number}/time_info/cam-front.txt",
            dict.fromkeys(
                f"{_format_image_name(frame)}, {self._format_timestamp(frame.camera_time_us)}"
                for frame in frames
            ),
        )
        self._write_lines(
            f"resources/cam_calib/calib_seq_v2/seq_{number:02d}/cam_1.yml", _format_camera_calibration()
        )
        poses = [
            compute_world_from_ego(sequence.drive.traffic.interpolate_state(frame.time_us * 1e-6))
            @ sequence.ego_from_lidar
            for frame in frames
        ]
        self._write_lines(
            f"resources/odometry/gt/gt_{number:02d}.txt",
            (" ".join(f"{value:e}" for value in pose[:3].ravel()) for pose in invert_pose(poses[0]) @ poses),
        )

    def add_sweep(self, frame: SequenceFrame, cells: DetectedCells) -> None:
        """Write the points, and the labels with a flag for whether the radar detected each object."""
        range_m, azimuth_rad, elevation_rad = cells.polar
        planar_range_m = range_m * np.cos(elevation_rad)
        xyz_m = [
            planar_range_m * np.cos(azimuth_rad),
            planar_range_m * np.sin(azimuth_rad),
            range_m * np.sin(elevation_rad),
        ]
        columns = [*xyz_m, cells.power, cells.stored_mps, range_m, azimuth_rad, elevation_rad, *cells.bins.T]
        point_directory = f"pc{max(1, round(100 * len(range_m) / CELL_COUNT))}p"
        np.save(
            self._prepare_path(f"{point_directory}/{self._number}/rpc_{frame.radar_index:05d}.npy"),
            np.stack(columns, axis=1, dtype=np.float32),
        )

        # The second lidar and the other cameras are not simulated, but a header must name their frames.
        indices = (frame.radar_index, *(frame.lidar_index, frame.camera_index) * 2)
        joined_indices = "_".join(f"{index:05d}" for index in indices)
        header = (
            f"* idx({_HEADER_SENSOR_NAMES})={joined_indices}, "
            f"timestamp={self._format_timestamp(frame.time_us)}"
        )
        detected_actors = set(cells.detected_actors.tolist())
        self._write_lines(
            f"{_LABEL_DIRECTORY}/{self._number}/{frame.radar_index:05d}_{frame.lidar_index:05d}.txt",
            [
                header,
                *(
                    _format_label_row(label, "R" if label.actor in detected_actors else "L")
                    for label in frame.labels
                ),
            ],
        )

    def add_image(self, frame: SequenceFrame, stereo_pair: Image) -> None:
        png = cv2.imencode(
            ".png", cv2.cvtColor(stereo_pair & _SIX_BIT_MASK, cv2.COLOR_RGB2BGR), _PNG_OPTIONS
        )[1]
        self._prepare_path(f"{self._number}/cam-front/{_format_image_name(frame)}").write_bytes(png.tobytes())

    def _format_timestamp(self, time_us: int) -> str:
        seconds, microseconds = divmod(self._sequence.epoch_us + time_us, 1_000_000)
        return f"{seconds}.{microseconds:06d}000"

    def _write_lines(self, name: str, lines: Iterable[str]) -> None:
        self._prepare_path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8", newline="\n")

    def _prepare_path(self, name: str) -> Path:
        path = self._root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _format_image_name(frame: SequenceFrame) -> str:
    return f"cam-front_{frame.camera_index:05d}.png"


def _format_label_row(label: BoxLabel, flag: str) -> str:
    box = (*label.centre_m, label.yaw_deg, *(label.size_m / 2))
    # The reader adds a suffix to each segment of an interrupted track, and maps the id -1 to "none".
    track = label.track.partition(".")[0].replace("none", "-1")
    return ", ".join(["*", flag, track, label.category, *(f"{value:z.4f}" for value in box)])


def _format_camera_calibration() -> list[str]:
    (fx, _, px), (_, fy, py), _ = CALIBRATION_FILE_INTRINSICS
    values = {"cam_number": 1, "fx": fx, "fy": fy, "px": px, "py": py}
    values |= {f"k{order}": k for order, k in enumerate(np.asarray(FRONT_CAMERA.distortion), start=1)}
    names = ("roll", "pitch", "yaw", "x", "y", "z")
    extrinsics = (*CAMERA_ROLL_PITCH_YAW_DEG, *CAMERA_FROM_LIDAR_M)
    values |= {f"{name}_ldr2cam": value for name, value in zip(names, extrinsics, strict=True)}
    return [f"{name}: {value}" for name, value in sorted(values.items())]


_FRAMES_PER_JOB = 200
_FRAMES_PER_JOB_WITH_IMAGES = 20


def record_sequences(
    root: Path, sequences: Iterable[Sequence], frame_count: int, point_count: int, *, images: bool
) -> Generator[FrameTruth, None, None]:
    """Yield each frame's truth, in order, once it is written. Closing the generator stops the workers."""
    chunk_size = _FRAMES_PER_JOB_WITH_IMAGES if images else _FRAMES_PER_JOB
    jobs = (
        partial(_record_chunk, root, sequence, slice(start, start + chunk_size), point_count, images=images)
        for sequence in sequences
        for start in range(0, len(sequence.frames), chunk_size)
    )
    with closing(run_in_workers(jobs, max_workers=1 + frame_count // (2 * chunk_size))) as chunks:
        yield from chain.from_iterable(chunks)


def _record_chunk(
    root: Path, sequence: Sequence, chunk: slice, point_count: int, *, images: bool
) -> list[FrameTruth]:
    """Record the frames in `chunk`, in any order or process. The first chunk also writes the metadata."""
    writer = SequenceWriter(root, sequence)
    if chunk.start == 0:
        writer.write_metadata()
    if images:
        _record_images(writer, sequence, chunk)
    traffic = sequence.drive.traffic
    radar = ImagingRadar(sequence.drive, point_count)
    frame_truths = []
    ego_from_radar = sequence.ego_from_lidar @ build_lidar_from_radar()
    thread_pools = ThreadpoolController()
    for frame in sequence.frames[chunk]:
        traffic_state = traffic.interpolate_state(frame.time_us * 1e-6)
        world_from_radar = compute_world_from_ego(traffic_state) @ ego_from_radar
        with thread_pools.limit(limits=1):  # matmul rounding depends on the thread count
            cells = radar.simulate_sweep(frame.time_us, traffic_state, world_from_radar)
        writer.add_sweep(frame, cells)

        antenna = compute_antenna_state(traffic_state, world_from_radar)
        offset_m = traffic_state.footprints.centre_m - antenna.position_m
        height_offset_m = traffic_state.centres_m[:, 2] - world_from_radar[2, 3]
        range_m = np.hypot(np.abs(offset_m), height_offset_m)
        relative_mps, ground_mps = (
            project_onto(traffic_state.velocity_mps - reference_mps, offset_m) / range_m
            for reference_mps in (antenna.velocity_mps, 0)
        )
        tracks = [
            TrackTruth(label.track, range_m[label.actor], relative_mps[label.actor], ground_mps[label.actor])
            for label in frame.labels
        ]
        frame_truths.append(
            FrameTruth(writer.format_frame_id(frame), abs(traffic_state.velocity_mps[EGO_INDEX]), tracks)
        )
    return frame_truths


def _record_images(writer: SequenceWriter, sequence: Sequence, chunk: slice) -> None:
    scene_builder = create_scene_builder(sequence.drive)
    camera = StereoCamera(FRONT_CAMERA)
    ego_from_camera = sequence.ego_from_lidar @ invert_pose(build_camera_from_lidar())
    for frame in sequence.frames[chunk]:
        time_s = frame.camera_time_us * 1e-6
        world_from_camera = (
            compute_world_from_ego(sequence.drive.traffic.interpolate_state(time_s)) @ ego_from_camera
        )
        writer.add_image(frame, camera.render_pair(scene_builder, world_from_camera, time_s))
