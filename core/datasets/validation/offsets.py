"""Estimate the yaw and time offset between a radar and a camera.

Each sensor is compared with the vehicle: the radar by its static returns and the boxes, and the camera by
its optical flow. Instance masks compare the two directly, and fill in what that leaves unknown. A time
offset shows only where the speed, the yaw rate or an object's bearing changes.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import Struct, structs

from dopplerlens.core.datasets.calibration import ALL_SCENES, get_calibrations, save_extrinsic_offset
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import CameraRecord, Scene, SceneData
from dopplerlens.core.datasets.sensor_settings import Override, save_overrides
from dopplerlens.core.datasets.validation.doppler_checks import is_within_tolerance
from dopplerlens.core.datasets.validation.geometry_checks import measure_yaw_error_rad
from dopplerlens.core.datasets.validation.regression import (
    Estimate,
    combine_estimates,
    fit_constant,
    fit_line,
    fit_time_shift,
    limit_error,
)
from dopplerlens.core.datasets.validation.samples import (
    SweepSample,
    read_sample,
    select_spread,
)
from dopplerlens.core.datasets.validation.visual_motion import (
    VisualMotion,
    estimate_camera_time_s,
    estimate_camera_yaw_deg,
    measure_visual_motions,
    select_image_pairs,
)
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import compute_norms
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import SensorFileError
from dopplerlens.core.utils.progress import Progress, ignore_progress

_MAX_SCENE_COUNT = 4
_MAX_SWEEP_COUNT = 250  # per scene, as is the next
_MAX_FRAME_COUNT = 80
_MAX_YAW_ERROR_DEG = 0.3  # an estimate with a larger standard error is withheld
_MAX_TIME_ERROR_S = 0.02
_MAX_SURFACE_DISTANCE_M = 4.0  # between a return and its box: 100 ms at a closing speed of 40 m/s
_BOX_ITERATION_COUNT = 8
_BOX_TOLERANCE_S = 0.003  # an estimate that does not converge to this is discarded
_MAX_MASK_DISTANCE_RAD = np.radians(4)
_MIN_MOVING_MPS = 1.0
_CALIBRATION_NAME = "estimated"

ReadMaskBounds = Callable[[CameraRecord], Floats]  # (N, 4) left, top, right, bottom of an image's objects


class SensorOffsets(Struct, frozen=True):
    """Corrections on top of the current settings; None where unobservable. Fields are keys of `--json`."""

    radar: str  # empty in a dataset without one
    camera: str
    radar_yaw_deg: Estimate | None  # to the left
    camera_yaw_deg: Estimate | None  # to the right, so that the two add up
    radar_time_s: Estimate | None  # to add to the timestamps
    camera_time_s: Estimate | None

    @property
    def yaw_deg(self) -> float:
        """How far left of the camera the radar points, beyond what the calibration states."""
        return _get_value(self.radar_yaw_deg) + _get_value(self.camera_yaw_deg)

    @property
    def time_s(self) -> float:
        """What to add to the radar's timestamps to put them on the camera's clock."""
        return _get_value(self.radar_time_s) - _get_value(self.camera_time_s)

    @property
    def is_empty(self) -> bool:
        return not (self.radar_yaw_deg or self.camera_yaw_deg or self.radar_time_s or self.camera_time_s)

    def format_lines(self) -> list[str]:
        def format_estimate(estimate: Estimate | None, scale: float, digit_count: int, unit: str) -> str:
            if estimate is None:
                return "unknown"
            value, error = estimate.value * scale, estimate.standard_error * scale
            return f"{value:+z.{digit_count}f} ± {error:.{digit_count}f}{unit}"

        known_parts = [
            f"yaw {self.yaw_deg:+z.1f}°" * bool(self.radar_yaw_deg or self.camera_yaw_deg),
            f"time {self.time_s * 1000:+z.0f} ms" * bool(self.radar_time_s or self.camera_time_s),
        ]
        summary = ", ".join(filter(None, known_parts)) or "unknown. Choose a scene that moves and turns"
        lines = [
            f"Radar to camera: {summary}",
            f"{self.radar}: yaw (left) {format_estimate(self.radar_yaw_deg, 1, 2, '°')}, "
            f"time {format_estimate(self.radar_time_s, 1000, 0, ' ms')}",
            f"{self.camera}: yaw (right) {format_estimate(self.camera_yaw_deg, 1, 2, '°')}, "
            f"time {format_estimate(self.camera_time_s, 1000, 0, ' ms')}",
        ]
        return lines if self.radar else lines[2:]


def _get_value(estimate: Estimate | None) -> float:
    return estimate.value if estimate else 0.0


def select_neighbor_scenes(dataset: Dataset, scene: Scene) -> list[Scene]:
    """Return `scene` and the next few of its recording."""
    scenes = [other for other in dataset.get_rig(scene).scenes if other.recording_id == scene.recording_id]
    start = min(scenes.index(scene), max(len(scenes) - _MAX_SCENE_COUNT, 0))
    return scenes[start : start + _MAX_SCENE_COUNT]


def estimate_offsets(
    dataset: Dataset,
    scenes: Sequence[Scene],
    camera: str,
    radar: str,
    read_mask_bounds: ReadMaskBounds | None = None,
    progress: Progress = ignore_progress,
) -> SensorOffsets:
    """Estimate the offsets in `scenes`, which share a rig."""
    rig = dataset.get_rig(scenes[0])
    sweeps: list[tuple[SceneData, list[SweepSample]]] = []
    motions: list[tuple[SceneData, list[VisualMotion]]] = []
    frame_samples: list[SweepSample] = []
    mask_rows: list[Floats] = [np.zeros((0, 3))]
    for index, scene_data in enumerate(dataset.drives(scenes, [camera, radar])):
        progress("Estimating offsets", index / len(scenes))
        image_pairs = select_image_pairs(scene_data.camera_records.get(camera, []))
        motions.append((scene_data, list(measure_visual_motions(image_pairs))))
        if radar not in rig.radars or radar not in scene_data.radar_records:
            continue
        sweeps.append((scene_data, samples := []))
        for record in select_spread(scene_data.radar_records[radar], _MAX_SWEEP_COUNT):
            with suppress(SensorFileError):
                samples.append(read_sample(dataset, rig, scene_data, record))
        for frame in select_spread(scene_data.frames, _MAX_FRAME_COUNT):
            with suppress(SensorFileError, KeyError):
                sample = read_sample(dataset, rig, scene_data, frame.radar_records[radar], frame.boxes)
                frame_samples.append(sample)
                if read_mask_bounds and (camera_record := frame.camera_records[camera]).camera.calibrated:
                    mask_rows.append(
                        _measure_mask_bearings(sample, camera_record, read_mask_bounds(camera_record))
                    )
    radar_yaw = limit_error(_estimate_radar_yaw_deg(sweeps), _MAX_YAW_ERROR_DEG)
    if radar_yaw:  # with a yaw error, the returns miss their boxes
        yaw_deg = rig.radars[radar].yaw_offset_deg + radar_yaw.value
        settings = structs.replace(rig.radars[radar], yaw_offset_deg=yaw_deg)
        frame_samples = [replace(sample, settings=settings) for sample in frame_samples]
    doppler_time = _estimate_radar_time_s(sweeps)
    box_time = _estimate_box_time_s(
        frame_samples, _get_value(limit_error(doppler_time, 3 * _MAX_TIME_ERROR_S))
    )
    radar_time = limit_error(
        combine_estimates(doppler_time, limit_error(box_time, _MAX_TIME_ERROR_S)), _MAX_TIME_ERROR_S
    )
    camera_yaw = limit_error(estimate_camera_yaw_deg(motions), _MAX_YAW_ERROR_DEG)
    camera_time = limit_error(estimate_camera_time_s(motions), _MAX_TIME_ERROR_S)
    mask_yaw, mask_time = fit_line(np.vstack(mask_rows))
    if camera_yaw is None and (mask_yaw := limit_error(mask_yaw, _MAX_YAW_ERROR_DEG)):
        camera_yaw = structs.replace(mask_yaw, value=mask_yaw.value - _get_value(radar_yaw))
    if mask_time := limit_error(mask_time, _MAX_TIME_ERROR_S):
        if camera_time is None:
            camera_time = structs.replace(mask_time, value=_get_value(radar_time) - mask_time.value)
        elif radar_time is None:
            radar_time = structs.replace(mask_time, value=mask_time.value + camera_time.value)
    return SensorOffsets(
        radar, camera, radar_yaw, camera_yaw, radar_time, camera_time if camera in rig.cameras else None
    )


def save_offsets(dataset: Dataset, project_directory: Path, scene: Scene, offsets: SensorOffsets) -> None:
    """Add `offsets` to the project's settings for the rig of `scene`. They apply at the next opening."""
    rig = dataset.get_rig(scene)
    all_settings = {**rig.cameras, **rig.radars}
    corrections = (
        (offsets.radar, "yaw_offset_deg", offsets.radar_yaw_deg),
        (offsets.radar, "time_offset_s", offsets.radar_time_s),
        (offsets.camera, "time_offset_s", offsets.camera_time_s),
    )
    overrides = [
        Override(rig.recording, sensor, key, round(getattr(all_settings[sensor], key) + estimate.value, 3))
        for sensor, key, estimate in corrections
        if estimate
    ]
    if offsets.camera_yaw_deg:
        calibrations = get_calibrations(dataset)
        offset = calibrations.get_offset(offsets.camera, scene.name)
        offset = structs.replace(offset, yaw_deg=round(offset.yaw_deg + offsets.camera_yaw_deg.value, 2))
        is_whole_dataset = len(rig.scenes) == len(dataset.scenes)
        for scene_name in [ALL_SCENES] if is_whole_dataset else [other.name for other in rig.scenes]:
            name = calibrations.active or _CALIBRATION_NAME
            save_extrinsic_offset(
                project_directory, name, offsets.camera, scene_name, offset, scene.name * is_whole_dataset
            )
    save_overrides(project_directory, overrides)


def _estimate_radar_yaw_deg(sweeps: Sequence[tuple[SceneData, list[SweepSample]]]) -> Estimate | None:
    return fit_constant(
        [
            (sample.record.timestamp_us * 1e-6, np.degrees(measure_yaw_error_rad(sample)))
            for _, samples in sweeps
            for sample in samples
        ]
    )


def _estimate_radar_time_s(sweeps: Sequence[tuple[SceneData, list[SweepSample]]]) -> Estimate | None:
    """Align the speed in the static returns' Doppler with that of the poses, allowing for a scale error."""
    series = []
    for _, samples in sweeps:
        rows = [
            (
                sample.record.timestamp_us * 1e-6,
                abs(sample.doppler_fit.velocity_mps) if sample.doppler_fit else np.nan,
                np.linalg.norm(sample.pose_velocity_mps[:2]),
            )
            for sample in samples
        ]
        series += [np.array(rows).T] if rows else []

    def compute_rows(shift_s: float) -> Floats:
        rows = [
            np.column_stack(
                [
                    times_s,
                    doppler_mps,
                    np.interp(times_s + shift_s, times_s, pose_mps, np.nan, np.nan),
                    pose_mps,
                ]
            )[pose_mps > _MIN_MOVING_MPS]
            for times_s, doppler_mps, pose_mps in series
        ]
        return np.vstack([np.zeros((0, 4)), *rows])

    return fit_time_shift(compute_rows)


def _estimate_box_time_s(samples: Sequence[SweepSample], initial_shift_s: float) -> Estimate | None:
    """Return the shift at which returns lie equally deep in their boxes, whatever the range rate."""
    shift_s = initial_shift_s
    for _ in range(_BOX_ITERATION_COUNT):  # the shift changes which returns a box gets
        rows = [_measure_box_distances(sample, shift_s) for sample in samples if len(sample.boxes)]
        if (update := fit_line(np.vstack([np.zeros((0, 3)), *rows]))[1]) is None:
            return None
        shift_s += update.value
        if abs(update.value) < _BOX_TOLERANCE_S:
            return Estimate(shift_s, update.standard_error)
    return None


def _measure_box_distances(sample: SweepSample, shift_s: float) -> Floats:
    """Return a row per box of time, range rate, and how far behind its near face its nearest return is."""
    radar_m = sample.record.world_from_radar[:3, 3]
    ranges_m = compute_norms(sample.xyz_m)
    rays = sample.xyz_m @ sample.record.world_from_radar[:3, :3].T / ranges_m[:, None]
    world_from_box = sample.boxes.world_from_box.copy()
    world_from_box[:, :3, 3] += sample.box_relative_mps * shift_s
    depths_m = ranges_m - replace(sample.boxes, world_from_box=world_from_box).compute_entry_distances(
        radar_m, rays, planar=True
    )
    rates_mps = sample.box_relative_mps @ rays.T
    is_own = (np.abs(depths_m) < _MAX_SURFACE_DISTANCE_M) & is_within_tolerance(
        sample.doppler_mps - rates_mps, rates_mps, sample.settings
    )
    rows = [
        (
            sample.record.timestamp_us * 1e-6,
            rates_mps[index, is_own[index]].mean(),
            depths_m[index, is_own[index]].min(),
        )
        for index in np.flatnonzero(is_own.any(axis=1))
    ]
    return np.reshape(rows, (-1, 3))


def _measure_mask_bearings(sample: SweepSample, camera_record: CameraRecord, bounds_px: Floats) -> Floats:
    """Return a row per moving object of time, bearing rate, and its returns' bearing from its mask's centre.

    Bearings are in degrees to the right. Objects are taken to move parallel to the vehicle.
    """
    camera, record = camera_record.camera, sample.record
    ground_mps = sample.doppler_mps + sample.xyz_m @ record.local_velocity_mps / compute_norms(sample.xyz_m)
    is_moving = (
        (np.abs(ground_mps) > _MIN_MOVING_MPS)
        & (np.abs(sample.directions[:, 0]) > 0.5)
        & (not sample.settings.doppler_period_mps)
    )
    forward_mps = sample.doppler_mps[is_moving] / sample.directions[is_moving, 0]
    camera_from_radar = invert_pose(camera_record.world_from_camera) @ record.world_from_radar
    forward_axis = camera_from_radar[:3, :3] @ sample.vehicle_from_radar[0, :3]
    down_axis = -camera_from_radar[:3, :3] @ sample.vehicle_from_radar[2, :3]
    heights_m = sample.offsets_m[is_moving, 2] + sample.vehicle_from_radar[2, 3]
    feet_m = transform_points(camera_from_radar, sample.xyz_m[is_moving]) + heights_m[:, None] * down_axis
    interval_s = (camera_record.timestamp_us - record.timestamp_us) * 1e-6
    feet_m += (ground_mps[is_moving] / sample.directions[is_moving, 0] * interval_s)[:, None] * forward_axis
    x_m, y_m, z_m = feet_m.T
    bearings_rad, dips_rad = np.arctan2(x_m, z_m), np.arctan2(y_m, np.hypot(x_m, z_m))
    rates_radps = forward_mps * (forward_axis[0] * z_m - forward_axis[2] * x_m) / (x_m**2 + z_m**2)
    rows = []
    for left, _, right, bottom in bounds_px[(bounds_px[:, 0] > 1) & (bounds_px[:, 2] < camera.width - 1)]:
        rays = camera.compute_rays(np.array([[left, bottom], [right, bottom]], float))
        edges_rad = np.arctan(rays[:, 0])
        dip_rad = np.arctan(rays[:, 1] / np.hypot(rays[:, 0], 1)).mean()
        offsets_rad = bearings_rad - edges_rad.mean()
        # A return belongs to the object if its foot on the road is level with the mask's lower edge.
        is_own = (np.abs(offsets_rad) < np.ptp(edges_rad) / 2 + _MAX_MASK_DISTANCE_RAD) & (
            np.abs(dips_rad - dip_rad) < 0.2 * abs(dip_rad) + 0.01
        )
        if is_own.any():
            rows.append(
                (
                    record.timestamp_us * 1e-6,
                    *np.degrees([rates_radps[is_own].mean(), np.median(offsets_rad[is_own])]),
                )
            )
    return np.reshape(rows, (-1, 3))
