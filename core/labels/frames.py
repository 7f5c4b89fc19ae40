"""Per-frame labelling from radar returns or 3D boxes, shared by the GUI, CLI and Python API.

Box labels are STAR-VLM's "anno" variant, with one label at each box centre.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
from msgspec import Struct

from dopplerlens.core.datasets.availability import require_available
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import CameraRecord, Frame, RadarRecord, RadarSweep, SceneData
from dopplerlens.core.geometry.boxes import NO_BOXES, Boxes
from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import (
    Motion,
    classify_motion,
    compute_norms,
    compute_radial_speed,
    estimate_path_velocity,
)
from dopplerlens.core.labels.consensus import ConsensusVotes, apply_consensus_filter, describe_objects
from dopplerlens.core.labels.filters import (
    apply_paper_filter,
    drop_behind_boxes,
    drop_behind_lidar,
    list_adjacent_records,
    read_lidar_obstacles,
)
from dopplerlens.core.labels.records import (
    FilterResult,
    LabelObjects,
    Labels,
    MotionSource,
    Reason,
    slice_rows,
)
from dopplerlens.core.labels.segmentation import FrameSegmentation, drop_other_objects, load_segmentation
from dopplerlens.core.labels.sensor_data import (
    FrameSensorData,
    PooledReturns,
    get_view_slices,
    pool_returns,
    project_to_images,
    transform_to_cameras,
)
from dopplerlens.core.labels.settings import ConsensusFilter, Filter, LabelSettings, PaperFilter
from dopplerlens.core.masks.cache import get_mask_cache
from dopplerlens.core.radar.objects import FrameObjects
from dopplerlens.core.radar.scene_returns import MAX_LABELLED_RETURNS, get_sweep_key
from dopplerlens.core.radar.tracks import TRACK_CACHE, SceneTracks
from dopplerlens.core.utils.arrays import Floats, Ints, select_rows
from dopplerlens.core.utils.errors import DatasetError, MissingSensorFileError, SensorFileError

NO_DOPPLER_MESSAGE = "This dataset has no Doppler, so radar gives no speed."
_MAX_LISTED_SWEEPS = 2  # on each side of a frame, whose file errors the frame reports


def classify_box_motion(boxes: Boxes) -> tuple[Ints, Ints]:
    """Return each box's `Motion` and `MotionSource`: its annotated attribute, or else its speed."""
    is_annotated = boxes.motion != Motion.UNKNOWN
    speed_motion = classify_motion(np.hypot(*boxes.velocity_mps[:, :2].T))
    return np.where(is_annotated, boxes.motion, speed_motion), np.where(
        is_annotated, MotionSource.ATTRIBUTE, MotionSource.SPEED
    )


def compute_box_radial_velocities(
    radar_record: RadarRecord, world_m: Floats, boxes: Boxes, box_indices: Ints
) -> tuple[Floats, Floats]:
    """Return the relative and ground radial velocity, in m/s, of each point in `world_m`.

    Point i moves with box `box_indices[i]`, and is measured from the radar of `radar_record`.
    """
    offset_m, ground_mps = world_m - radar_record.world_from_radar[:3, 3], boxes.velocity_mps[box_indices]
    relative_mps = (
        ground_mps - radar_record.velocity_mps
        if boxes.relative_mps is None
        else boxes.relative_mps[box_indices]
    )
    return compute_radial_speed(offset_m, relative_mps), compute_radial_speed(offset_m, ground_mps)


def label_boxes(frame: Frame, camera_record: CameraRecord, radar_record: RadarRecord, boxes: Boxes) -> Labels:
    """Return a label for each box centre in the image. `boxes` must be at the camera timestamp."""
    in_camera_m = transform_points(invert_pose(camera_record.world_from_camera), boxes.centres_m)
    uv = camera_record.camera.project_points(in_camera_m)
    visible_indices = np.flatnonzero(camera_record.camera.is_in_image(uv, in_camera_m[:, 2]))
    world_m, camera_position_m = boxes.centres_m[visible_indices], camera_record.world_from_camera[:3, 3]
    relative_mps, ground_mps = compute_box_radial_velocities(radar_record, world_m, boxes, visible_indices)

    entry_fractions = boxes.compute_entry_distances(camera_position_m, world_m - camera_position_m)
    first_entry = entry_fractions.min(axis=0, initial=np.inf)
    is_occluded = first_entry < entry_fractions[visible_indices, np.arange(len(visible_indices))]
    reason = np.select(
        [is_occluded, boxes.mostly_hidden[visible_indices], np.isnan(ground_mps) & np.isnan(relative_mps)],
        [Reason.BEHIND_BOX, Reason.LOW_VISIBILITY, Reason.NO_VELOCITY],
    )
    occluder_xyz_m = (
        camera_position_m
        + (world_m - camera_position_m) * np.where(is_occluded, first_entry, np.nan)[:, None]
    )
    motion, basis = classify_box_motion(boxes)
    nan_values = np.full(len(visible_indices), np.nan)
    return Labels(
        frame=frame,
        camera=camera_record.sensor,
        source="boxes",
        keys=[boxes.tracks[index] for index in visible_indices],
        uv=uv[visible_indices],
        depth_m=in_camera_m[visible_indices, 2],
        world_m=world_m,
        range_m=np.linalg.norm(world_m - radar_record.world_from_radar[:3, 3], axis=1),
        rcs_dbsm=nan_values,
        radial_relative_mps=relative_mps,
        radial_ground_mps=ground_mps,
        filter_result=FilterResult(
            reason, nan_values, occluder_xyz_m, motion[visible_indices], basis[visible_indices]
        ),
        objects=LabelObjects(
            np.array(boxes.tracks, object)[visible_indices],
            np.array(boxes.categories, object)[visible_indices],
            boxes.velocity_mps[visible_indices] @ frame.world_from_ego[:3, :2],
        ),
    )


class LabelledFrame(Struct, frozen=True, eq=False):
    """The labels of one frame on one camera, with their inputs and any sensor file errors."""

    scene_data: SceneData
    frame: Frame
    shot: CameraRecord  # the camera record of the labelled image; this name is public
    radar_records: list[RadarRecord]  # of this frame, including those with unreadable files
    out_of_image_xyz_m: Floats  # world positions of the returns that project outside the image
    out_of_image_mps: Floats  # (N, 2) their relative and ground radial velocities
    boxes: Boxes | None  # at the camera timestamp
    radar_labels: Labels
    labels: Labels  # from the selected label source
    votes: ConsensusVotes | None  # for `radar_labels`; None unless the consensus filter ran
    errors: list[SensorFileError]
    has_unambiguous_doppler: bool  # if false, `radar_labels` are empty unless radar is the label source
    objects: (
        FrameObjects | None
    )  # tracked by radar, at the camera timestamp; None if the scene was not tracked
    returns_over_limit: int  # the returns that were not labelled, since a sweep has too many
    segmentation: FrameSegmentation | None = None  # None unless the image is segmented

    @property
    def is_empty(self) -> bool:
        return (
            self.has_unambiguous_doppler and not self.radar_labels.keys and not len(self.out_of_image_xyz_m)
        )

    @property
    def is_relative_only(self) -> bool:
        """Whether no ground velocity is known, because the scene or this frame has no valid poses."""
        no_ego = self.frame.ego_speed_mps is None
        return not self.scene_data.has_poses or (
            no_ego and bool(np.isnan(self.labels.radial_ground_mps).all())
        )

    @property
    def warnings(self) -> list[str]:
        """Messages about the frame's radar files. Missing adjacent sweeps are common, so share one."""
        missing_errors = [error for error in self.errors if self._is_missing_adjacent_sweep(error)]
        messages = [str(error) for error in self.errors if error not in missing_errors]
        if self.is_empty and not messages:
            messages.append("The radar reported no returns in this sweep.")
        if missing_errors:
            subject = "sweep is" if len(missing_errors) == 1 else "sweeps are"
            messages.append(
                f"{len(missing_errors)} neighbouring radar {subject} missing, so the filter sees less."
            )
        return messages + self.limitations

    @property
    def limitations(self) -> list[str]:
        """Messages about what cannot be labelled with the scene's data."""
        if self.boxes is None and self.labels.source == "boxes":
            return [*self.scene_data.limitations, "There are no tracks to label from."]
        return list(self.scene_data.limitations)

    def _is_missing_adjacent_sweep(self, error: SensorFileError) -> bool:
        adjacent_records = (
            other
            for radar_record in self.radar_records
            for other in self.scene_data.radar_records[radar_record.sensor]
            if other is not radar_record
        )
        return isinstance(error, MissingSensorFileError) and any(
            other.path in str(error) for other in adjacent_records
        )


class MissingRecordError(DatasetError):
    """The dataset's tables have no camera record or no radar record for a frame."""


def label_frame(
    dataset: Dataset,
    scene_data: SceneData,
    frame: Frame,
    camera: str,
    settings: LabelSettings,
    tracking: Literal["required", "always", "cached"] = "required",
) -> LabelledFrame:
    """Label one frame, tracking its scene if `settings` require that, `always`, or never.

    With `cached`, the result is provisional if it has no `objects`: the default filter then drops only what
    the radar marks as unusable.
    """
    view = load_frame_sensor_data(dataset, scene_data, frame, camera, settings, dataset.read_sweep)
    tracks = None
    if tracking == "cached":
        tracks = TRACK_CACHE.get_tracks(dataset, scene_data)
    elif tracking == "always" or settings.needs_tracks(dataset):
        tracks = TRACK_CACHE.load_tracks(dataset, scene_data)
    return next(label_views(dataset, scene_data, [view], settings, tracks))


def load_frame_sensor_data(
    dataset: Dataset,
    scene_data: SceneData,
    frame: Frame,
    camera: str,
    settings: LabelSettings,
    read_sweep: Callable[[RadarRecord], RadarSweep],  # may be cached, to share sweeps between cameras
) -> FrameSensorData:
    """Read the radar sweeps that label `frame` on `camera`, collecting file errors."""
    radars = settings.resolve_radars(dataset, camera)
    camera_record = frame.camera_records.get(camera)
    radar_records = [frame.radar_records[radar] for radar in radars if radar in frame.radar_records]
    if camera_record and not dataset.radars:
        radar_records = [_create_camera_origin(scene_data, camera_record)]
    if camera_record is None or not radar_records:
        sensor = camera if camera_record is None else " or ".join(radars)
        raise MissingRecordError(f"The tables list no {sensor} record with a pose for frame {frame.id}.")
    view = FrameSensorData(frame, camera, camera_record, radar_records, {}, [])
    if dataset.has_unambiguous_doppler or settings.needs_tracks(dataset):
        for radar_record in radar_records:
            try:
                view.sweeps[radar_record] = read_sweep(radar_record)
            except SensorFileError as error:
                view.errors.append(error.with_traceback(None))
    return view


def _create_camera_origin(scene_data: SceneData, camera_record: CameraRecord) -> RadarRecord:
    """Return a record without a file at the camera, where lines of sight start if there is no radar."""
    records = scene_data.camera_records[camera_record.sensor]
    times_s = np.array([record.timestamp_us - camera_record.timestamp_us for record in records]) * 1e-6
    path_m = np.array([record.world_from_camera[:3, 3] for record in records])
    velocity_mps = estimate_path_velocity(times_s, path_m, np.zeros(1))[0] + (
        0 if scene_data.has_poses else np.nan
    )
    return RadarRecord(
        camera_record.sensor, camera_record.timestamp_us, "", camera_record.world_from_camera, velocity_mps
    )


def require_boxes(dataset: Dataset, settings: LabelSettings) -> None:
    """Raise `DatasetError` if `settings` need 3D boxes and `dataset` has none."""
    if not dataset.has_boxes and (settings.source == "boxes" or settings.box_occlusion):
        raise DatasetError(
            "This dataset has no 3D boxes. Label it from radar alone: --source radar --also none."
        )


def label_views(
    dataset: Dataset,
    scene_data: SceneData,
    views: Sequence[FrameSensorData],
    settings: LabelSettings,
    tracks: SceneTracks | None,
) -> Iterator[LabelledFrame]:
    """Label all `views` in one batch, since per-call NumPy overhead dominates on a single sweep."""
    settings = settings.adapt_to_dataset(dataset)
    require_boxes(dataset, settings)
    objects = (
        [tracks.sample_objects(view.frame, view.camera_record.timestamp_us) for view in views]
        if tracks
        else None
    )
    results = _compute_radar_labels(
        views, settings.filter, tracks, objects, planar=not dataset.radar_measures_height
    )
    for index, (view, (radar_labels, votes, out_of_image_xyz_m, out_of_image_mps)) in enumerate(
        zip(views, results, strict=True)
    ):
        frame, camera_record, radar_record = view.frame, view.camera_record, view.radar_records[0]
        boxes = None if frame.boxes is None else frame.boxes.extrapolate_to(camera_record.timestamp_us)
        if boxes is not None and settings.box_occlusion:
            drop_behind_boxes(
                radar_labels, camera_record, radar_record, boxes, planar=not dataset.radar_measures_height
            )
        if settings.lidar_occlusion and (dataset.has_unambiguous_doppler or settings.source == "radar"):
            try:
                drop_behind_lidar(radar_labels, camera_record, read_lidar_obstacles(dataset, frame))
            except SensorFileError as error:
                view.errors.append(error.with_traceback(None))
        segmentation = load_segmentation(get_mask_cache(dataset), scene_data, frame, camera_record, tracks)
        if segmentation and settings.uses_masks and isinstance(rule := settings.filter, ConsensusFilter):
            drop_other_objects(
                radar_labels, segmentation, radar_record.world_from_radar[:3, 3], rule.tolerance_mps
            )
        if tracks and tracks.errors:
            view.errors.extend(
                sweep_error
                for record in view.radar_records
                for other in list_adjacent_records(scene_data, record, _MAX_LISTED_SWEEPS)
                if (sweep_error := tracks.errors.get(get_sweep_key(other)))
            )
        if view.errors:
            require_available(dataset.root)
        yield LabelledFrame(
            scene_data=scene_data,
            frame=frame,
            shot=camera_record,
            radar_records=view.radar_records,
            out_of_image_xyz_m=out_of_image_xyz_m,
            out_of_image_mps=out_of_image_mps,
            boxes=boxes,
            radar_labels=radar_labels,
            labels=label_boxes(frame, camera_record, radar_record, boxes or NO_BOXES)
            if settings.source == "boxes"
            else radar_labels,
            votes=votes,
            errors=view.errors,
            has_unambiguous_doppler=dataset.has_unambiguous_doppler,
            objects=objects[index] if objects else None,
            segmentation=segmentation,
            returns_over_limit=sum(
                max(len(sweep.xyz_m) - MAX_LABELLED_RETURNS, 0) for sweep in view.sweeps.values()
            )
            * dataset.has_unambiguous_doppler,
        )


def _compute_radar_labels(
    views: Sequence[FrameSensorData],
    rule: Filter,
    tracks: SceneTracks | None,
    objects: Sequence[FrameObjects] | None,
    *,
    planar: bool,
) -> Iterator[tuple[Labels, ConsensusVotes | None, Floats, Floats]]:
    """Yield each view's labels, their votes, and the positions and speeds of returns outside the image."""
    pool = pool_returns(views, tracks)
    in_camera_m = transform_to_cameras(views, pool.view_index, pool.world_m)
    uv, is_in_image = project_to_images(views, pool.view_index, in_camera_m)
    out_of_image_indices = np.flatnonzero(~is_in_image)
    returns = select_rows(pool, np.flatnonzero(is_in_image))
    uv, depth_m = uv.compress(is_in_image, axis=0), in_camera_m[:, 2][is_in_image]
    if isinstance(rule, PaperFilter):
        votes, filter_result = None, apply_paper_filter(rule, returns, uv, depth_m)
    else:
        votes, filter_result = apply_consensus_filter(rule, views, objects, returns, planar=planar)
    label_objects = describe_objects(objects, returns, filter_result.motion)
    keys = _build_label_keys([radar_record.sensor for view in views for radar_record in view.sweeps], returns)
    range_m = compute_norms(returns.offset_m)
    out_of_image_xyz_m = pool.world_m.take(out_of_image_indices, axis=0)
    out_of_image_mps = np.column_stack([pool.radial_relative_mps, pool.radial_ground_mps])[~is_in_image]
    for view, rows, out_of_image_rows in zip(
        views,
        get_view_slices(len(views), returns.view_index),
        get_view_slices(len(views), pool.view_index[out_of_image_indices]),
        strict=True,
    ):
        labels = Labels(
            frame=view.frame,
            camera=view.camera,
            source="radar",
            keys=keys[rows],
            uv=uv[rows],
            depth_m=depth_m[rows],
            world_m=returns.world_m[rows],
            range_m=range_m[rows],
            rcs_dbsm=returns.rcs_dbsm[rows],
            radial_relative_mps=returns.radial_relative_mps[rows],
            radial_ground_mps=returns.radial_ground_mps[rows],
            filter_result=slice_rows(filter_result, rows),
            objects=slice_rows(label_objects, rows),
        )
        yield (
            labels,
            votes and slice_rows(votes, rows),
            out_of_image_xyz_m[out_of_image_rows],
            out_of_image_mps[out_of_image_rows],
        )


def _build_label_keys(radars: list[str], returns: PooledReturns) -> list[str]:
    return list(
        map(
            _format_label_key,
            map(radars.__getitem__, returns.sweep_index.tolist()),
            returns.row_index.tolist(),
        )
    )


@lru_cache(maxsize=4096)  # the same few hundred keys recur in every frame
def _format_label_key(radar: str, row_index: int) -> str:
    return f"{radar}:{row_index}"
